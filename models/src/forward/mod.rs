//! The forward pass, as ordinary ops.

mod attention;
mod block;
mod cache;
mod experts;
mod layers;
mod rope;
mod router;
#[cfg(test)]
mod tests;

use shardwright_graph::{
    BinaryOp, Builder, ElementType, Intern, Name, Op, Origin, SliceDim, Source, Type, UnaryOp, Value,
};

use crate::Logical::{Batch, ResidualSequence, Vocab};
use crate::arrays::Part;
use crate::{Architecture, Array, AxisMapping};
use block::{Block, RESIDUAL};

/// How a model is computed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Settings {
    /// The type of activations. Weights of another type are converted where they are used.
    pub compute: ElementType,
    /// Whether attention is a fused kernel. Attention to a cache that is split by position never is.
    pub flash: bool,
    /// The tokens in each sequence's cache on average, if it is not full. It changes costs, and no result.
    pub context: Option<usize>,
    /// The mesh axes that activations are constrained to.
    pub axes: AxisMapping,
    /// Under expert parallelism, the room that a device has for each other's tokens, as a multiple of an even share.
    /// Tokens beyond it skip that expert. `None` makes room for the worst case, which is exact but costs as much.
    pub expert_capacity: Option<f64>,
}

/// What a forward pass reads.
#[derive(Clone, Copy, Debug)]
pub struct Inputs<'a> {
    /// One value for each of [`Architecture::weights`], or of [`StepOptions::weights`](crate::StepOptions::weights).
    pub weights: &'a [Value],
    /// Token numbers, as `[batch, sequence]`.
    pub tokens: Value,
    /// One value of the compute type for each of [`Architecture::cache`], or one for each of
    /// [`StepOptions::cache`](crate::StepOptions::cache), or nothing if no cache is kept.
    pub cache: &'a [Value],
    /// An `i32` scalar: how many tokens came before, if `tokens` continue each cached sequence by one. Without it, they
    /// start their sequences.
    pub position: Option<Value>,
    /// Whether only the last token gets logits.
    pub last_only: bool,
}

/// What a forward pass gives.
#[derive(Clone, Debug)]
pub struct Outputs {
    /// `[batch, sequence, vocab]` in the compute type. The sequence is one long if only the last token gets logits.
    pub logits: Value,
    /// The cache, with the tokens' keys and values written in.
    pub cache: Vec<Value>,
    /// The FLOPs of its matrix products, without masked scores and unused room for experts. Training takes three
    /// times as many.
    pub model_flops: f64,
}

impl Settings {
    /// Flash attention and exact experts in `compute`, with no annotations.
    pub fn new(compute: ElementType) -> Self {
        Self { compute, flash: true, context: None, axes: AxisMapping::default(), expert_capacity: None }
    }
}

/// Adds the forward pass of `model` to `b`. Like the builder, it trusts the shapes of its inputs.
pub fn forward(b: &mut Builder, model: &Architecture, settings: &Settings, inputs: Inputs) -> Outputs {
    let origin = b.origin;
    let (head, cache, layer_flops) = Head::after_layers(b, model, settings, inputs);
    let (logits, head_flops) = head.logits(b, model, settings);
    b.origin = origin;
    Outputs { logits, cache, model_flops: layer_flops + head_flops }
}

/// What the logits are made from.
#[derive(Clone, Copy)]
pub(crate) struct Head {
    /// The residual stream, after its last norm.
    pub hidden: Value,
    /// The output matrix.
    pub table: Value,
}

impl Head {
    /// Adds the forward pass up to the logits. Also gives the cache and the model FLOPs.
    pub fn after_layers(
        b: &mut Builder,
        model: &Architecture,
        settings: &Settings,
        inputs: Inputs,
    ) -> (Self, Vec<Value>, f64) {
        let arrays = model.scaled_weights(inputs.weights.iter().any(|&weight| b.ty(weight).element().bits() == 8));
        let weights: Vec<_> = arrays.iter().zip(inputs.weights.iter().copied()).collect();
        let mut block = Block::new(b, model, settings, in_stack(&weights, None));
        let hidden = block.embed(inputs.tokens, inputs.position);
        let (hidden, cache) = block.layers(hidden, &weights, inputs);
        (block.head(hidden, inputs.last_only), cache, block.flops)
    }

    /// Adds the logits, and gives them with their model FLOPs.
    pub fn logits(self, b: &mut Builder, model: &Architecture, settings: &Settings) -> (Value, f64) {
        let mut block = Block::new(b, model, settings, Vec::new());
        (block.logits(self), block.flops)
    }
}

/// The origin of ops that summaries call `name`.
pub(crate) fn named(name: &str) -> Origin {
    let source = Source { name: Some(Name::new(name)), ..Source::default() };
    Origin { source: Some(Intern::new(source)), ..Origin::default() }
}

/// The arrays of the stack that starts at `layer`, or those outside all stacks.
fn in_stack<'a>(arrays: &[(&'a Array, Value)], layer: Option<usize>) -> Vec<(&'a Array, Value)> {
    arrays.iter().copied().filter(|(array, _)| array.layer == layer).collect()
}

impl Block<'_> {
    fn embed(&mut self, tokens: Value, position: Option<Value>) -> Value {
        self.enter("embedding");
        let table = self.weight(Part::Embedding);
        let hidden = self.rows(table, tokens, 0);
        let mut hidden = self.scale(hidden, self.model.embed_scale);
        if self.model.learned_positions.is_some() {
            let (table, positions) = (self.weight(Part::Positions), self.positions(self.shape(tokens)[1], position));
            let learned = self.rows(table, positions, 0);
            hidden = self.combine(BinaryOp::Add, hidden, learned, &[1, 2]);
        }
        self.constrain(hidden, RESIDUAL)
    }

    fn head(&mut self, mut hidden: Value, last_only: bool) -> Head {
        self.enter("final_norm");
        if last_only {
            let start = self.shape(hidden)[1] - 1;
            hidden = self.b.slice_dim(hidden, 1, SliceDim { start, stride: 1 }, 1);
        }
        let hidden = self.norm(Part::FinalNorm, self.model.norm, hidden);
        self.enter("logits");
        let table = self.weight(if self.model.tied_embeddings { Part::Embedding } else { Part::Logits });
        Head { hidden, table }
    }

    fn logits(&mut self, Head { hidden, table }: Head) -> Value {
        self.enter("logits");
        let mut logits = self.product(hidden, table, 1, self.settings.compute);
        if let Some(cap) = self.model.logit_cap {
            let scaled = self.scale(logits, 1.0 / cap);
            let squashed = self.b.unary(UnaryOp::Tanh, scaled);
            logits = self.scale(squashed, cap);
        }
        // Tensor parallelism splits the positions of a vocabulary that it does not divide.
        self.constrain(logits, &[Batch, ResidualSequence, Vocab])
    }

    /// The positions of `length` tokens, from `first` or else from zero.
    fn positions(&mut self, length: usize, first: Option<Value>) -> Value {
        let offsets = self.b.op(Op::Iota(0), &[], Type::new(&[length], ElementType::I32));
        first.map_or(offsets, |first| self.combine(BinaryOp::Add, offsets, first, &[]))
    }
}
