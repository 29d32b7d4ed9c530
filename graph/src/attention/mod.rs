//! Attention, as plain ops or as fused kernels that never store the scores.
//!
//! | Tensor | Dimensions |
//! | --- | --- |
//! | query | batch, queries, key heads, query heads for each key head, head size |
//! | key | batch, keys, key heads, head size |
//! | value | batch, keys, key heads, value size |
//! | context | batch, queries, key heads, query heads for each key head, value size |
//! | log-sum-exp | batch, key heads, queries, query heads for each key head |
//! | scores | those of the log-sum-exp, then keys |
//!
//! A kernel is an [`Op::Composite`] with a factor rule, and with the plain ops as its decomposition. Its masks come
//! from iotas in there, so they stay right when the queries are split. A [`Recognized`] kernel has a program's own ops
//! and dimensions instead, and is priced as the [`Fused`] kernel of the same sizes.
//!
//! ```
//! use shardwright_graph::attention::Attention;
//! use shardwright_graph::{Builder, ElementType, Type};
//!
//! let mut b = Builder::new();
//! let query = b.parameter(Type::new(&[2, 16, 4, 2, 8], ElementType::BF16));
//! let [key, value] = [(); 2].map(|()| b.parameter(Type::new(&[2, 16, 4, 8], ElementType::BF16)));
//! let [context, _] = Attention::causal(8).flash(&mut b, [query, key, value]);
//! assert_eq!(b.ty(context), b.ty(query));
//! ```

mod cost;
mod decoding;
mod decomposition;
mod kernel;
mod recognized;

pub use cost::{BLOCK, Fused};
pub use decoding::Decoding;
pub use decomposition::HIDDEN;
pub use kernel::{Kernel, Pass};
pub use recognized::{Part, Recognized};

use crate::{BinaryOp, Builder, Value};

/// What an attention computes, apart from its shapes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// What the products of queries and keys are multiplied by.
    pub scale: f64,
    /// Whether a query sees no later key. The last query is at the position of the last key.
    pub causal: bool,
    /// If given, a query sees no key that is this many positions back, or more.
    pub window: Option<usize>,
    /// If given, a scaled score `s` becomes `cap * tanh(s / cap)`.
    pub soft_cap: Option<f64>,
}

/// A value on the way through [`Attention::unfused`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The masked scores, and later the probabilities.
    Scores,
    /// The greatest score of each row. It only keeps the exponentials in range, so the context has no slope in it.
    Peaks,
}

impl Attention {
    /// Causal attention with the usual scale for heads of `head_size`.
    pub fn causal(head_size: usize) -> Self {
        Self { scale: 1.0 / (head_size as f64).sqrt(), causal: true, window: None, soft_cap: None }
    }

    /// The context and the log-sum-exp of `[query, key, value]`, from one kernel.
    pub fn flash(self, b: &mut Builder, inputs: [Value; 3]) -> [Value; 2] {
        let results = Kernel { attention: self, pass: Pass::Forward }.add(b, &inputs);
        [results.get(0), results.get(1)]
    }

    /// The gradients of the `inputs` of [`flash`](Self::flash), from its `results`, the `cotangent` of the context
    /// and, if it has one, that of the log-sum-exp.
    ///
    /// It takes two kernels, because the queries are independent in one gradient and summed in the other two.
    pub fn flash_backward(
        self,
        b: &mut Builder,
        inputs: [Value; 3],
        results: [Value; 2],
        cotangent: Value,
        log_sum_cotangent: Option<Value>,
    ) -> [Value; 3] {
        let ([query, key, value], [context, log_sum]) = (inputs, results);
        let [left, right] = [context, cotangent].map(|factor| b.convert(factor, b.ty(log_sum).element()));
        let products = b.binary(BinaryOp::Multiply, left, right);
        let sums = b.reduce(BinaryOp::Add, products, &[4]);
        let mean = b.transpose(sums, &[0, 2, 1, 3]);
        let mean = log_sum_cotangent.map_or(mean, |direct| b.binary(BinaryOp::Subtract, mean, direct));
        let operands = [query, key, value, cotangent, log_sum, mean];
        let [queries, keys] =
            [Pass::QueryGradient, Pass::KeyGradients].map(|pass| Kernel { attention: self, pass }.add(b, &operands));
        [queries.get(0), keys.get(0), keys.get(1)]
    }

    /// The context of `[query, key, value]`, from plain ops.
    ///
    /// `position` is an `i32` scalar: where the first query stands among the keys, if the last is not at their end.
    /// What `mark` returns takes the place of the value that it is given. The scores are stored in the type of the query,
    /// and the softmax computes in at least `f32`.
    pub fn unfused(
        self,
        b: &mut Builder,
        inputs: [Value; 3],
        position: Option<Value>,
        mut mark: impl FnMut(&mut Builder, Stage, Value) -> Value,
    ) -> Value {
        let products = decomposition::pairwise(b, inputs[0], inputs[1], b.ty(inputs[0]).element());
        self.forward(b, products, inputs[2], position, &mut mark).context
    }
}
