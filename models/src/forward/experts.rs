//! Routed experts, as ragged products of sorted tokens.
//!
//! Tokens form groups that each lie on one device, and each group is sorted alone. A visit is one token's trip to one
//! expert. Without expert parallelism there is one row for each visit, so nothing is dropped and nothing is padded.
//! With it, the experts form shards, and each group fills a buffer of fixed size for each shard. Those buffers change
//! places in an all-to-all, which is only a change of layout here.

use shardwright_graph::BinaryOp::{Add, Divide, Minimum, Multiply, Remainder, Subtract};
use shardwright_graph::*;

use super::block::{Block, RESIDUAL};
use crate::arrays::Part;
use crate::narrow::widen;
use crate::{Experts, Logical};

/// The axes that split groups of tokens, shards of experts, and the hidden width.
#[derive(Clone, Copy)]
struct Split {
    groups: Axes,
    shards: Axes,
    width: Axes,
}

impl Block<'_> {
    /// The weighted sum of each token's experts, and the shared ones.
    pub(super) fn experts(&mut self, experts: Experts, input: Value) -> Value {
        self.enter("layers/experts/dispatch");
        let (shape, axes) = (self.shape(input), self.settings.axes);
        let [batch, sequence] = [0, 1].map(|dim| axes.layout(shape, &[Logical::Batch, Logical::Sequence]).dims()[dim]);
        let weights = axes.layout(&[experts.count, experts.width], &[Logical::Expert, Logical::Mlp]).dims();
        let split = Split { groups: sequence.then(batch), shards: weights[0], width: weights[1] };
        // A group for each sequence leaves the batch free to be split later.
        let (across, along) = (if batch.is_empty() { shape[0] } else { batch.size() }, sequence.size());
        let cut = [across, shape[0] / across, along, shape[1] / along, shape[2]];
        let (groups, size) = (across * along, cut[1] * cut[3]);
        let tokens = self.b.reshape(input, &cut);
        let tokens = self.b.transpose(tokens, &[2, 0, 1, 3, 4]);
        let tokens = self.b.reshape(tokens, &[groups, size, shape[2]]);
        let tokens = self.constrain_to(tokens, Layout::new([split.groups, Axes::NONE, Axes::NONE]));

        let [chosen, weights] = self.route(experts, tokens);
        self.enter("layers/experts/dispatch");
        let [chosen, weights] = [chosen, weights].map(|each| self.b.reshape(each, &[groups, size * experts.top_k]));
        let (outputs, weights) = if split.shards.is_empty() {
            (self.visit(tokens, chosen, split, Load::FULL), weights)
        } else {
            let (outputs, delivered) = self.visit_shards(experts, tokens, chosen, split);
            let zeros = self.b.fill_float(0.0, self.b.ty(weights));
            (outputs, self.b.select(delivered, weights, zeros))
        };

        let weights = self.b.convert(weights, self.settings.compute);
        let weighted = self.combine(Multiply, outputs, weights, &[0, 1]);
        let weighted = self.b.reshape(weighted, &[along, across, cut[1], cut[3], experts.top_k, shape[2]]);
        let sums = self.b.reduce(Add, weighted, &[4]);
        let sums = self.b.transpose(sums, &[1, 2, 0, 3, 4]);
        let routed = self.b.reshape(sums, shape);
        let routed = self.constrain(routed, RESIDUAL);
        experts.shared_width.map_or(routed, |_| {
            let shared = self.mlp(input);
            self.b.binary(Add, routed, shared)
        })
    }

    /// The output for each visit in `chosen`, which is `[groups, visits]`, and whether its buffer had room for it.
    fn visit_shards(&mut self, experts: Experts, tokens: Value, chosen: Value, split: Split) -> (Value, Value) {
        let [groups, size, embed] = [0, 1, 2].map(|dim| self.shape(tokens)[dim]);
        let (shards, visits) = (split.shards.size(), size * experts.top_k);
        let local = experts.count / shards;
        let worst = size * experts.top_k.min(local);
        let even = visits as f64 / shards as f64;
        let room =
            self.settings.expert_capacity.map_or(worst, |factor| ((even * factor).ceil() as usize).clamp(1, worst));

        // In sorted order, the visits to one shard are a run. A buffer is the `room` visits from the start of its run.
        let shard = self.with_number(Divide, chosen, local as f64);
        let [order, ranks] = self.sort(shard);
        let [starts, lengths] = [Comparison::Lt, Comparison::Eq].map(|direction| self.tally(shard, direction, shards));
        let buffers = [groups, shards, room];
        let offsets = self.b.op(Op::Iota(2), &[], Type::new(&buffers, ElementType::I32));
        let places = self.combine(Add, offsets, starts, &[0, 1]);
        let places = self.with_number(Minimum, places, (visits - 1) as f64);
        let sources = self.rows(order, places, 1);
        let senders = self.with_number(Divide, sources, experts.top_k as f64);
        let (sent, wanted) = (self.rows(tokens, senders, 1), self.rows(chosen, sources, 1));
        let wanted = self.with_number(Remainder, wanted, local as f64);
        let lengths = self.b.broadcast(lengths, &buffers, &[0, 1]);
        let filled = self.b.compare(Comparison::Lt, offsets, lengths);
        let nobody = self.b.fill_integer(local as i128, self.b.ty(wanted));
        let wanted = self.b.select(filled, wanted, nobody);

        let (none, rest) = (Axes::NONE, split.groups.without(split.shards));
        let (home, away) = ([split.groups, none, none, split.width], [rest, split.shards, none, split.width]);
        let merged = [shards, rest.size(), groups / rest.size() * room, embed];
        let [sent, wanted] = [sent, wanted].map(|buffer| {
            let rank = self.shape(buffer).len();
            let buffer = self.exchange(buffer, home, away);
            let buffer = self.b.transpose(buffer, &[1, 0, 2, 3][..rank]);
            self.b.reshape(buffer, &merged[..rank])
        });
        let outputs = self.visit(sent, wanted, Split { groups: rest, ..split }, Load::balanced(even / room as f64));
        let outputs = self.b.reshape(outputs, &[shards, groups, room, embed]);
        let outputs = self.b.transpose(outputs, &[1, 0, 2, 3]);
        let outputs = self.exchange(outputs, away, home);
        let outputs = self.b.reshape(outputs, &[groups, shards * room, embed]);

        let start = self.rows(starts, shard, 1);
        let offset = self.b.binary(Subtract, ranks, start);
        let last = self.b.fill_integer(room as i128 - 1, self.b.ty(offset));
        let delivered = self.b.compare(Comparison::Le, offset, last);
        let (buffer, offset) = (self.with_number(Multiply, shard, room as f64), self.b.binary(Minimum, offset, last));
        let slots = self.b.binary(Add, buffer, offset);
        (self.rows(outputs, slots, 1), delivered)
    }

    /// The output for each visit in `chosen`, which is `[groups, visits]` or `[shards, groups, visits]`. Each of
    /// `tokens` makes as many visits, one after another. A visit to a number past the last expert gives zeros, and
    /// `load` is the share of the others.
    fn visit(&mut self, tokens: Value, chosen: Value, split: Split, load: Load) -> Value {
        let along = self.shape(chosen).len() - 1;
        let leading = &[split.shards, split.groups][2 - along..];
        let layout = |last: Axes| Layout::new(leading.iter().copied().chain([Axes::NONE, last]));
        let [order, ranks] = self.sort(chosen);
        let senders = self.with_number(Divide, order, (self.shape(chosen)[along] / self.shape(tokens)[along]) as f64);
        let sorted = self.rows(tokens, senders, along);
        // Rows from other shards arrive in columns, which are gathered here and scattered in the backward pass.
        let columns = split.width.split_dividing(self.model.embed).0;
        let sorted = if split.shards.is_empty() { sorted } else { self.constrain_to(sorted, layout(columns)) };
        let sorted = self.constrain_to(sorted, layout(Axes::NONE));

        let down = self.matrix(Part::ExpertDown);
        let owners = down.1.map(|_| self.rows(chosen, order, along));
        let sizes = self.tally(chosen, Comparison::Eq, self.shape(down.0)[0] / split.shards.size());
        self.enter("layers/experts/up");
        let hidden = self.hidden([Part::ExpertGate, Part::ExpertUp], |block, part| {
            let matrices = block.matrix(part);
            let projected = block.ragged(sorted, matrices, sizes, owners, load);
            block.constrain_to(projected, layout(split.width))
        });
        self.enter("layers/experts/down");
        let outputs = self.ragged(hidden, down, sizes, owners, load);
        self.enter("layers/experts/combine");
        self.rows(outputs, ranks, along)
    }

    /// Each run of `rows`, whose lengths are `sizes`, times its expert's matrix. Narrow matrices need each row's expert
    /// in `owners`, to pick its scales.
    fn ragged(
        &mut self,
        rows: Value,
        (matrices, scales): (Value, Option<Value>),
        sizes: Value,
        owners: Option<Value>,
        load: Load,
    ) -> Value {
        let (shape, each) = (self.shape(rows), self.shape(matrices));
        let (last, batch) = (shape.len() - 1, shape.len() - 3);
        let matrices =
            self.b.reshape(matrices, &[&shape[..batch], &[self.shape(sizes)[last - 1]], &each[1..]].concat());
        let shards: Dims = (0..batch).collect();
        let dot = Dot { batch: [shards; 2], contracting: [[last].into(), [batch + 2].into()], ..Dot::default() };
        let op = Op::RaggedDot(Intern::new(RaggedDot { dot, ragged_dim: last - 1, group_dim: Some(batch), load }));
        let ty = Type::new(&[&shape[..last], &[each[1]]].concat(), self.unscaled_type(scales));
        let product = self.b.op(op, &[rows, matrices, sizes], ty);
        let product = self.counted(product);
        let Some((scales, owners)) = scales.zip(owners) else { return product };
        let scales = self.b.reshape(scales, &self.shape(matrices)[..batch + 2]);
        let scales = self.rows(scales, owners, batch);
        widen(self.b, product, scales, &Vec::from_iter(0..=last), self.settings.compute)
    }

    /// `buffers`, moved from one layout to the other.
    fn exchange(&mut self, buffers: Value, from: [Axes; 4], to: [Axes; 4]) -> Value {
        [from, to].iter().fold(buffers, |buffers, axes| {
            let dims = axes.iter().zip(self.shape(buffers)).map(|(axes, &size)| axes.split_dividing(size).0);
            self.constrain_to(buffers, Layout::new(dims))
        })
    }

    /// For each of `0..count`, how many `numbers` along the last dimension compare so with it.
    fn tally(&mut self, numbers: Value, direction: Comparison, count: usize) -> Value {
        let matches = self.compare_with_each(numbers, direction, count);
        let matches = self.b.convert(matches, ElementType::I32);
        self.b.reduce(Add, matches, &[self.shape(numbers).len() - 1])
    }

    /// The indices that sort `keys` along the last dimension, and each key's place in that order.
    fn sort(&mut self, keys: Value) -> [Value; 2] {
        let order = self.sorting_indices(keys);
        [order, self.sorting_indices(order)]
    }

    fn sorting_indices(&mut self, keys: Value) -> Value {
        let (ty, mut comparator) = (self.b.ty(keys), self.b.inner());
        let [left, right, ..] = [(); 4].map(|()| comparator.parameter(Type::scalar(ty.element())));
        let less = comparator.compare(Comparison::Lt, left, right);
        let (dimension, regions) = (ty.rank() - 1, vec![comparator.finish(&[less])]);
        let indices = self.b.op(Op::Iota(dimension), &[], ty);
        self.b
            .node(Op::Sort { dimension, stable: true }, &[keys, indices], &[ty, ty], regions, Attributes::EMPTY)
            .get(1)
    }
}
