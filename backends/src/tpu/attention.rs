//! Fused attention as loops over blocks of scores, which never leave the scratchpad.
//!
//! A block of the results stays there while blocks of the other sequence stream past. Each block of results has its
//! own loop, over only the blocks in which it has a visible score. The block is cut into strips of rows, so that
//! the matrix unit works on one strip while the vector unit takes the softmax of another.

use std::ops::Range;

use shardwright_graph::analysis::Group;
use shardwright_graph::attention::{self, BLOCK, Fused, Pass};
use shardwright_graph::{Attributes, Axes, BinaryOp, Node, Op, Region, Rule, Shape, Type};
use shardwright_simulator::{Affine, Instruction, Kernel, Loop, Machine, Operation, SUBLANES, Semaphore, Unit, Window};
use smallvec::smallvec;

use super::fusion::Fusion;
use super::softmax::{KEY, QUERY, Softmax};
use super::stage::Scratchpad;
use super::tiling::{Counters, Cut};

/// The most strips of a block of results.
const STRIPS: usize = 4;
/// The longest block that is tried.
const LONGEST: usize = 4 * BLOCK;

/// An attention kernel, apart from where it stands. Equal calls share their code.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Call {
    rule: Rule,
    attributes: Attributes,
    arguments: Vec<Type>,
    /// Which argument each operand is, and then each result.
    tensors: Shape,
    /// The axes that split the queries, if that matters to the mask.
    split: Axes,
}

/// What all loops of a kernel share.
struct Writer<'a> {
    call: &'a Call,
    fused: attention::Kernel,
    pad: Scratchpad<'a>,
    /// The sequence that stays, and the one that streams.
    sides: [usize; 2],
    /// The length of a strip of the first, and of a block of the second.
    extents: [usize; 2],
    /// The strips in a block of the first.
    strips: usize,
    /// These count the free slots of streaming blocks, the free slots of results, and the results to be stored.
    semaphores: [Semaphore; 3],
}

impl Call {
    /// The call that `group` makes, if it is attention with no padding among the terms of its sums.
    pub fn of(region: &Region, group: &Group) -> Option<Self> {
        let node = &region[group.anchor];
        let (Op::Composite(composite), Some(fused)) = (&node.op, attention::Kernel::of(node)) else { return None };
        let values = [&*group.inputs, &*group.outputs].concat();
        let argument = |value| values.iter().position(|&other| other == value);
        let tensors = node.operands.iter().copied().chain(node.results.iter()).map(argument).collect::<Option<_>>()?;
        let (rule, arguments) = (composite.rule?, region.types(&values).into_vec());
        let mut call = Self { rule, attributes: node.attributes, arguments, tensors, split: Axes::NONE };
        let is_masked = fused.attention.causal || fused.attention.window.is_some_and(|back| back < call.length(KEY));
        if is_masked && call.length(QUERY) < call.all_queries() {
            call.split = query_axes(&node.regions[0])?;
        }
        // The partitioner hides padding with selects of its own.
        let selects = node.regions[0].nodes().filter(|(_, node)| node.op == Op::Select).count();
        (selects <= usize::from(is_masked)).then_some(call)
    }

    /// A call of the kernel that the recognized attention `node` is priced as.
    pub fn standing_for(node: &Node, fused: &Fused) -> Self {
        let (arguments, devices) = (fused.types(), fused.all_queries.div_ceil(fused.sizes[1].max(1)));
        let split = if fused.kernel.attention.causal && devices > 1 { Axes::all(devices) } else { Axes::NONE };
        Self {
            rule: fused.rule(),
            attributes: node.attributes,
            tensors: (0..arguments.len()).collect(),
            arguments,
            split,
        }
    }

    /// The code for `fused`, in the blocks that are quickest within a scratchpad of `bytes`. Long ones hide latencies,
    /// and short ones skip more of a mask.
    pub fn kernel(&self, fused: attention::Kernel, bytes: u64, machine: &Machine) -> Option<Kernel> {
        let blocks = (0..).map(|halvings| LONGEST >> halvings).take_while(|&block| block >= SUBLANES);
        let cycles = |kernel: &Kernel| machine.time_kernel(kernel).map_or(u64::MAX, |time| time.cycles);
        blocks.filter_map(|block| self.in_blocks(fused, block, bytes)).take(3).min_by_key(cycles)
    }

    /// The code in blocks of `block` queries and keys, if they fit.
    pub fn in_blocks(&self, fused: attention::Kernel, block: usize, bytes: u64) -> Option<Kernel> {
        if self.arguments.iter().any(|ty| ty.elements() == 0) {
            return None;
        }
        let sides = if fused.pass == Pass::KeyGradients { [KEY, QUERY] } else { [QUERY, KEY] };
        let fusion = &Fusion::copy(self.ty(QUERY));
        let mut pad = Scratchpad::new(fusion, self.arguments.clone());
        let semaphores = [2, 2, 0].map(|count| pad.semaphore(count));
        let strips = (block / SUBLANES).clamp(1, STRIPS);
        let extents = [self.length(sides[0]).min(block / strips), self.length(sides[1]).min(block)];
        let mut writer = Writer { call: self, fused, pad, sides, extents, strips, semaphores };
        let fits = (0..self.length(sides[0])).step_by(strips * extents[0]).all(|first| {
            writer.add_loop(first);
            writer.pad.kernel.scratchpad_bytes <= bytes
        });
        fits.then_some(writer.pad.kernel)
    }

    fn ty(&self, tensor: usize) -> Type {
        self.arguments[self.tensors[tensor]]
    }

    /// The length of a sequence on one device.
    fn length(&self, side: usize) -> usize {
        self.ty(side).shape()[1]
    }

    /// The queries of all devices.
    fn all_queries(&self) -> usize {
        self.rule.factors[self.rule.operands[QUERY][1][0]].size
    }

    fn factors(&self, tensor: usize) -> impl Iterator<Item = usize> {
        self.rule.tensors().skip(tensor).take(1).flat_map(|dims| dims.as_slice()).map(|dim| dim[0])
    }
}

impl Writer<'_> {
    /// Adds the loop, over sequences and heads, for the block of results that starts at `first`.
    fn add_loop(&mut self, first: usize) {
        let (call, sides, extents, [free, stored, ready]) = (self.call, self.sides, self.extents, self.semaphores);
        let operands = call.rule.operands.len();
        let (mut streaming, unmasked) = (self.streaming(first), self.unmasked(first));
        let first_met = if streaming.by_device.is_some() { 0 } else { self.visible(first, 0).start };
        let mut cuts: Vec<Option<Cut>> = vec![None; call.rule.factors.len()];
        let [mut outer, mut inner] = [Counters::default(), Counters::default()];
        let starts = [Affine::constant(first as i64), Affine::constant((first_met * extents[1]) as i64)];
        for (level, (side, mut start)) in sides.into_iter().zip(starts).enumerate() {
            if level == 1 {
                outer = inner.clone();
                start = start.plus(outer.0.len(), extents[1] as i64);
                // Counts that depend on the device are even, so that the slots alternate on each.
                inner.0.push(if streaming.by_device.is_some() { 2 } else { streaming.counts[0] });
            }
            let shape = call.ty(side).shape();
            for (dim, factor) in call.factors(side).enumerate().take(shape.len() - 1) {
                cuts[factor].get_or_insert_with(|| match dim {
                    1 => Cut { extents: smallvec![extents[level]], start: vec![start.clone()], ragged: false },
                    _ => inner.cut(&[shape[dim]], smallvec![1]),
                });
            }
        }
        streaming.counts.extend_from_slice(&inner.0[outer.0.len() + 1..]);
        // The window of a tensor under the current block, and the shape of its tile.
        let (staying, strips) = (call.factors(sides[0]).nth(1), self.rows(first).len().div_ceil(extents[0]));
        let block = |tensor: usize, strip: usize| {
            let dim = |(factor, &size): (usize, &usize)| match &cuts[factor] {
                Some(_) if Some(factor) == staying => {
                    (Affine::constant((first + strip * extents[0]) as i64), extents[0])
                }
                Some(cut) => (cut.start[0].clone(), cut.extents[0]),
                None => (Affine::default(), size),
            };
            let (start, shape): (_, Shape) = call.factors(tensor).zip(call.ty(tensor).shape()).map(dim).unzip();
            (Window { argument: Some(call.tensors[tensor]), view: Vec::new(), start }, shape)
        };

        let pad = &mut self.pad;
        if !pad.kernel.body.is_empty() {
            let drained = pad.hand_over(Unit::Dma, Unit::Vector);
            pad.kernel.body.extend(drained);
            pad.top = 0;
        }
        let (mut body, mut step) = (Vec::new(), vec![Instruction::Wait(Unit::Dma, free)]);
        let streamed = call.factors(sides[1]).nth(1);
        let load = |pad: &mut Scratchpad, code: &mut Vec<Instruction>, tensor, strip, counters: &Counters| {
            let (window, shape) = block(tensor, strip);
            let tile = pad.allocate(shape, call.ty(tensor).element(), Some(&counters.parity()));
            code.push(Operation::Load(window, tile.clone()).into());
            tile
        };
        let streams = |tensor: usize| call.factors(tensor).any(|factor| Some(factor) == streamed);
        let shared: Vec<_> =
            (0..operands).map(|tensor| streams(tensor).then(|| load(pad, &mut step, tensor, 0, &inner))).collect();
        step.extend(pad.hand_over(Unit::Dma, Unit::Matrix));

        let (queries, keys) = (call.length(QUERY), call.length(KEY));
        let overhangs = sides[1] == KEY && (streaming.by_device.is_some() || !keys.is_multiple_of(extents[1]));
        let (mut plain_step, mut weighing, mut closings) = (step.clone(), Vec::new(), Vec::new());
        let mut trailing = vec![Instruction::Wait(Unit::Dma, ready)];
        for strip in 0..strips {
            let own =
                |tensor: usize| shared[tensor].clone().unwrap_or_else(|| load(pad, &mut body, tensor, strip, &outer));
            let tiles: Vec<_> = (0..operands).map(own).collect();
            let result = |tensor: usize| {
                let (window, shape) = block(tensor, strip);
                let tile = pad.allocate(shape, call.ty(tensor).element(), Some(&outer.parity()));
                trailing.push(Operation::Store(tile.clone(), window).into());
                tile
            };
            let results: Vec<_> = (operands..call.tensors.len()).map(result).collect();
            let mut softmax = Softmax::new(pad, self.fused, &tiles, &results);
            let [mut position, key] = [QUERY, KEY].map(|side| block(side, strip).0.start.swap_remove(1));
            position.constant += keys as i64 - call.all_queries() as i64;
            let [scoring, masking, softening, weighing_rows] =
                softmax.meet(position, (call.split, queries), key, keys, overhangs);
            let [opening, closing] = softmax.finish(&results);
            plain_step.extend(scoring.iter().chain(&softening).cloned());
            step.extend([scoring, masking, softening].into_iter().flatten());
            weighing.extend(weighing_rows);
            body.extend(opening);
            closings.extend(closing);
        }
        weighing.push(Instruction::Signal(Unit::Matrix, free));
        step.extend_from_slice(&weighing);
        if let Some([plain, rest]) = unmasked {
            body.push(Loop { body: [plain_step, weighing].concat(), ..plain }.into());
            streaming = rest;
        }
        body.push(Loop { body: step, ..streaming }.into());
        body.extend(pad.hand_over(Unit::Matrix, Unit::Vector));
        body.push(Instruction::Wait(Unit::Vector, stored));
        body.extend(closings);
        body.push(Instruction::Signal(Unit::Vector, ready));
        trailing.push(Instruction::Signal(Unit::Dma, stored));
        pad.kernel.body.push(Loop { counts: outer.0, body, trailing, by_device: None }.into());
    }

    /// The rows of the block of results that starts at `first`.
    fn rows(&self, first: usize) -> Range<usize> {
        first..self.call.length(self.sides[0]).min(first + self.strips * self.extents[0])
    }

    /// An empty loop over the blocks that the one at `first` meets.
    fn streaming(&self, first: usize) -> Loop {
        let (split, devices) = (self.call.split, self.call.split.size());
        let visible: Vec<_> = (0..devices).map(|device| self.visible(first, device)).collect();
        let mean = (visible.iter().map(Range::len).sum::<usize>() + devices / 2) / devices;
        let even = |blocks: Range<usize>| blocks.start..blocks.start + blocks.len().next_multiple_of(2);
        let by_device = (devices > 1).then(|| (split, visible.into_iter().map(even).collect()));
        Loop { counts: smallvec![mean], by_device, ..Loop::default() }
    }

    /// The same in two parts, if it begins with keys that all its queries see, which need no mask.
    fn unmasked(&self, first: usize) -> Option<[Loop; 2]> {
        let (call, attention) = (self.call, self.fused.attention);
        let applies = self.sides[0] == QUERY && attention.causal && attention.window.is_none();
        let lead = call.length(KEY).checked_sub(call.all_queries()).filter(|_| applies)?;
        let Loop { counts, by_device, .. } = self.streaming(first);
        let whole = by_device.map_or_else(|| std::iter::once(0..counts[0]).collect(), |(_, ranges)| ranges.to_vec());
        let seen = |device: usize| (lead + device * call.length(QUERY) + first) / self.extents[1];
        let (plain, rest): (Vec<_>, Vec<_>) =
            whole.iter().enumerate().map(|(device, blocks)| (0..seen(device), seen(device)..blocks.end)).unzip();
        let mean = plain.iter().map(Range::len).sum::<usize>() / plain.len();
        let part = |count: usize, ranges: Vec<_>| Loop {
            counts: smallvec![count],
            by_device: Some((call.split, ranges.into_iter().collect())),
            ..Loop::default()
        };
        (mean > 0).then(|| [part(mean, plain), part(counts[0] - mean, rest)])
    }

    /// The streaming blocks in which the block at `first` has a visible score, on the device with this share of the
    /// queries.
    fn visible(&self, first: usize, device: usize) -> Range<usize> {
        let [queries, keys] = [QUERY, KEY].map(|side| self.call.length(side) as i64);
        let (attention, length) = (self.fused.attention, self.call.length(self.sides[1]));
        // A query that sees no key weighs all alike.
        let lead = keys - self.call.all_queries() as i64;
        let back = attention.window.filter(|&back| (back as i64) < keys).map(|back| back as i64 - 1);
        if lead < 0 || back == Some(-1) || (back.is_none() && !attention.causal) {
            return 0..length.div_ceil(self.extents[1]);
        }
        let (position, ahead) = (lead + device as i64 * queries, attention.causal.then_some(0));
        let (shift, before, after) =
            if self.sides[0] == QUERY { (position, back, ahead) } else { (-position, ahead, back) };
        let [start, end] = [first, self.rows(first).end].map(|at| at as i64 + shift);
        let start = before.map_or(0, |before| (start - before).clamp(0, length as i64) as usize);
        let end = after.map_or(length, |after| (end + after).clamp(0, length as i64) as usize);
        if start < end { start / self.extents[1]..end.div_ceil(self.extents[1]) } else { 0..0 }
    }
}

/// The axes by which a partitioned decomposition offsets the rows of its mask.
fn query_axes(region: &Region) -> Option<Axes> {
    let is_rows = |value| region.definition(value).op == Op::Iota(0) && region.ty(value).rank() == 2;
    let (_, sum) =
        region.nodes().find(|(_, node)| node.op == Op::Binary(BinaryOp::Add) && is_rows(node.operands[0]))?;
    let mut offset = region.definition(sum.operands[1]);
    loop {
        match offset.op {
            Op::AxisIndex(axes) => return Some(axes),
            _ => offset = region.definition(*offset.operands.first()?),
        }
    }
}
