//! Grouped and latent self-attention, and their cache.

use shardwright_graph::attention::{Attention, Stage};
use shardwright_graph::{Dot, SliceDim, Value};
use shardwright_rewrite::{name_value, stop_gradient};

use super::block::Block;
use crate::Logical::{Batch, Heads, Sequence, Whole};
use crate::arrays::Part;
use crate::{AttentionKind, Latent, Layer, Logical};

/// What one layer's attention needs besides its input and weights.
pub(super) struct Context {
    pub layer: Layer,
    /// The cosines and sines of the tokens.
    pub rotation: Option<[Value; 2]>,
    /// The number of earlier tokens, if they are to be read from the cache.
    pub position: Option<Value>,
    /// The arrays of the layer's whole stack.
    pub cache: Vec<Value>,
}

impl Block<'_> {
    pub(super) fn attention(&mut self, input: Value, context: &mut Context) -> Value {
        let mixed = match self.model.attention.kind {
            AttentionKind::Grouped { kv_heads, qk_norm } => self.grouped(input, kv_heads, qk_norm, context),
            AttentionKind::Latent(latent) => self.latent(input, latent, context),
        };
        self.enter("layers/attention/out_proj");
        let shape = self.shape(mixed);
        let mixed = self.b.reshape(mixed, &[shape[0], shape[1], shape[2..].iter().product()]);
        self.linear_to_residual(Part::Out, mixed)
    }

    fn grouped(&mut self, input: Value, kv_heads: usize, qk_norm: bool, context: &mut Context) -> Value {
        self.enter("layers/attention/query_key_value");
        let fused = self.has(Part::QueryKeyValue).then(|| self.linear(Part::QueryKeyValue, input));
        let (group, width) = (self.model.attention.heads / kv_heads, self.model.attention.head_dim);
        let projections: [(_, _, _, &[usize]); 3] = [
            ("query", Part::Query, Some(Part::QueryNorm), &[kv_heads, group, width]),
            ("key", Part::Key, Some(Part::KeyNorm), &[kv_heads, width]),
            ("value", Part::Value, None, &[kv_heads, width]),
        ];
        let [query, key, value] = [0, 1, 2].map(|at| {
            let (name, part, norm, shape) = projections[at];
            self.enter(&format!("layers/attention/{name}"));
            let flat = match fused {
                Some(fused) => self.b.slice_dim(fused, 2, SliceDim { start: at, stride: 1 }, 1),
                None => self.linear(part, input),
            };
            let heads = self.split_heads(flat, shape);
            let heads = self.mark(heads, &self.head_dims(heads), name);
            let Some(norm) = norm else { return heads };
            let heads = if qk_norm { self.norm(norm, self.model.norm, heads) } else { heads };
            self.place(heads, 0, context)
        });
        self.remember(0, key, context);
        self.remember(1, value, context);
        match context.position {
            Some(position) => self.recall(query, position, width, context),
            None => self.attend([query, key, value], context),
        }
    }

    fn latent(&mut self, input: Value, latent: Latent, context: &mut Context) -> Value {
        let (heads, width, rank) = (self.model.attention.heads, self.model.attention.head_dim, latent.kv_rank);
        let rotated = context.layer.rotated_dims();
        let plain = width - rotated;

        self.enter("layers/attention/query");
        let source = latent.query_rank.map_or(input, |_| {
            let compressed = self.linear(Part::QueryDown, input);
            self.norm(Part::QueryNorm, latent.norm, compressed)
        });
        let query = self.linear(Part::Query, source);
        let query = self.split_heads(query, &[heads, 1, width]);
        let query = self.mark(query, &self.head_dims(query), "query");
        let query = self.place(query, plain, context);

        self.enter("layers/attention/latent");
        let both = self.linear(Part::KeyValueDown, input);
        let both = self.constrain(both, &[Batch, Sequence, Whole]);
        let (compressed, shared) = (self.columns(both, 0, rank), self.columns(both, rank, rotated));
        let (compressed, shared) = (self.norm(Part::KeyNorm, latent.norm, compressed), self.place(shared, 0, context));
        if !context.cache.is_empty() {
            let entry = self.b.concatenate(&[compressed, shared], 2);
            let entry = self.split_heads(entry, &[1, rank + rotated]);
            self.remember(0, entry, context);
            if let Some(position) = context.position {
                return self.absorbed(query, position, latent, context);
            }
        }

        self.enter("layers/attention/key_value");
        let expanded = self.linear(Part::KeyValueUp, compressed);
        let expanded = self.split_heads(expanded, &[heads, plain + latent.value_dim]);
        let (own, value) = (self.columns(expanded, 0, plain), self.columns(expanded, plain, latent.value_dim));
        let shared = self.b.broadcast(shared, self.b.ty(own).with_size(3, rotated).shape(), &[0, 1, 3]);
        let key = self.b.concatenate(&[own, shared], 3);
        let dims = self.head_dims(key);
        let (key, value) = (self.mark(key, &dims, "key"), self.mark(value, &dims, "value"));
        self.attend([query, key, value], context)
    }

    /// Latent attention straight to the cached compressed vectors, which would cost far more to expand: the keys'
    /// expansion is applied to the queries, and that of the values to the result.
    fn absorbed(&mut self, query: Value, position: Value, latent: Latent, context: &Context) -> Value {
        self.enter("layers/attention/key_value");
        let (heads, width, rank) = (self.model.attention.heads, self.model.attention.head_dim, latent.kv_rank);
        let plain = width - context.layer.rotated_dims();
        let expansion = self.weight(Part::KeyValueUp);
        let expansion = self.b.reshape(expansion, &[heads, plain + latent.value_dim, rank]);
        let [keys, values] = [(0, plain), (plain, latent.value_dim)]
            .map(|(start, size)| self.b.slice_dim(expansion, 1, SliceDim { start, stride: 1 }, size));

        let query = self.split_heads(query, &[1, heads, width]);
        let (own, shared) = (self.columns(query, 0, plain), self.columns(query, plain, width - plain));
        let own = self.for_each_head(own, keys, 1);
        let query = self.b.concatenate(&[own, shared], 4);
        let mixed = self.recall(query, position, rank, context);
        self.for_each_head(mixed, values, 2)
    }

    /// The product of each head of `[batch, tokens, 1, heads, width]` with its own matrix.
    fn for_each_head(&mut self, heads: Value, matrices: Value, summed: usize) -> Value {
        let dot = Dot { batch: [[3].into(), [0].into()], contracting: [[4].into(), [summed].into()], ..Dot::default() };
        let product = self.b.dot(dot, heads, matrices, self.settings.compute);
        let product = self.counted(product);
        self.b.transpose(product, &[1, 2, 3, 0, 4])
    }

    pub(super) fn attention_within(&self, window: Option<usize>) -> Attention {
        let (scale, soft_cap) = (self.model.attention.scale, self.model.attention.score_cap);
        Attention { scale, causal: true, window, soft_cap }
    }

    fn attend(&mut self, inputs: [Value; 3], context: &Context) -> Value {
        self.enter("layers/attention/context");
        let attention = self.attention_within(context.layer.window);
        self.flops += attention.model_flops(self.shape(inputs[0]), self.shape(inputs[2]));
        let mixed = if self.settings.flash {
            let inputs = [inputs[0], self.all_positions(inputs[1]), self.all_positions(inputs[2])];
            attention.flash(self.b, inputs)[0]
        } else {
            attention.unfused(self.b, inputs, None, |b, stage, value| match stage {
                Stage::Scores => name_value(b, value, "scores"),
                Stage::Peaks => stop_gradient(b, value),
            })
        };
        self.mark(mixed, &self.head_dims(mixed), "context")
    }

    /// Context parallelism leaves queries where they are, and gathers keys and values.
    fn all_positions(&mut self, heads: Value) -> Value {
        if self.settings.axes.sequence.is_empty() {
            return heads;
        }
        let mut dims = self.head_dims(heads);
        let heads = self.constrain(heads, &dims);
        dims[1] = Whole;
        self.constrain(heads, &dims)
    }

    /// `heads` with the layer's rotation, if it has one, applied from element `start`.
    fn place(&mut self, heads: Value, start: usize, context: &Context) -> Value {
        context.layer.rope.zip(context.rotation).map_or(heads, |(rope, tables)| self.rotate(heads, start, rope, tables))
    }

    /// `value` with all that follows its batch and tokens in `shape`.
    fn split_heads(&mut self, value: Value, shape: &[usize]) -> Value {
        self.b.reshape(value, &[&self.shape(value)[..2], shape].concat())
    }

    /// What the dimensions of queries, keys or values mean. A group takes the axes that key heads have no room for.
    pub(super) fn head_dims(&self, heads: Value) -> Vec<Logical> {
        let shape = self.shape(heads);
        let counts = shape[2..shape.len() - 1].iter().map(|&count| Heads(count));
        [Batch, Sequence].into_iter().chain(counts).chain([Whole]).collect()
    }
}
