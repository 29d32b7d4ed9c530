//! The arithmetic of attention.

use super::kernel::{HEAD_SIZE, KEYS, QUERIES, VALUE_SIZE};
use super::{Attention, Kernel, Pass, Recognized};
use crate::analysis::{Work, is_transcendental};
use crate::{BinaryOp, ElementType, Node, Op, Precision, Region, UnaryOp, rule_of};

/// The queries, and the keys, of the square blocks in which a kernel works. It skips a block that is all masked.
pub const BLOCK: usize = 512;

/// A fused kernel with the sizes that it has on one device: all that its cost depends on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fused {
    /// What it computes.
    pub kernel: Kernel,
    /// The dimensions of the query, then the keys and the value size.
    pub sizes: [usize; 7],
    /// The queries of all devices.
    pub all_queries: usize,
    /// The type and the precision of its products.
    pub operands: (ElementType, Precision),
}

impl Attention {
    /// The FLOPs of the forward pass as model FLOPs utilization counts them, for a query and a value of these shapes:
    /// only the visible area of the scores, which for a causal mask is half. Training takes three times as many.
    pub fn model_flops(self, query: &[usize], value: &[usize]) -> f64 {
        let (queries, keys) = (query[1] as f64, value[1] as f64);
        // The area of the scores whose keys are at least `back` positions behind their queries.
        let behind = |back: f64| ((keys - back).max(0.0).powi(2) - (keys - queries - back).max(0.0).powi(2)) / 2.0;
        let seen = if self.causal { behind(0.0) } else { queries * keys };
        let area = seen - self.window.map_or(0.0, |window| behind(window as f64));
        2.0 * area * (query[0] * query[2] * query[3]) as f64 * (query[4] + value[3]) as f64
    }

    /// The share of all scores that are in blocks with a visible one.
    fn visited_share(self, queries: usize, keys: usize, block: usize) -> f64 {
        let visited = |first: usize| {
            let rows = block.min(queries - first);
            let position = |query: usize| (query + keys).saturating_sub(queries);
            let end = if self.causal { position(first + rows).next_multiple_of(block).min(keys) } else { keys };
            let start = self.window.map_or(0, |window| position(first + 1).saturating_sub(window) / block * block);
            rows as f64 * end.saturating_sub(start) as f64
        };
        (0..queries).step_by(block).map(visited).sum::<f64>() / (queries as f64 * keys as f64).max(1.0)
    }
}

impl Fused {
    /// The kernel that `node` is, or is priced as.
    pub fn of(region: &Region, node: &Node) -> Option<Self> {
        let Some(kernel) = Kernel::of(node) else { return Some(Recognized::of(node)?.fused(region, node)) };
        let [query, value] = [0, 2].map(|at| region.ty(node.operands[at]));
        let (&[batch, queries, heads, group, head_size], &[_, keys, _, value_size]) = (query.shape(), value.shape())
        else {
            return None;
        };
        Some(Self {
            kernel,
            sizes: [batch, queries, heads, group, head_size, keys, value_size],
            all_queries: rule_of(region, node).factors[QUERIES].size,
            operands: (query.element(), Precision::Default),
        })
    }

    /// The share of its scores that it computes, if its blocks have `block` queries and keys.
    ///
    /// Devices that split the queries are taken to share the visible blocks evenly, as they do when a job deals out
    /// its tokens in a balanced order.
    pub fn visited_share(&self, block: usize) -> f64 {
        self.kernel.attention.visited_share(self.all_queries, self.sizes[KEYS], block)
    }

    /// Its arithmetic, without its memory traffic.
    pub fn arithmetic(&self) -> Work {
        let (sizes, steps) = (self.sizes.map(|size| size as f64), self.kernel.steps());
        let scores = sizes[..HEAD_SIZE].iter().product::<f64>() * sizes[KEYS] * self.visited_share(BLOCK);
        Work {
            matrix_flops: scores * self.kernel.pass.flops_per_score(sizes[HEAD_SIZE], sizes[VALUE_SIZE]),
            matrix_operands: Some(self.operands),
            vector_ops: scores * steps.len() as f64,
            transcendentals: scores * steps.iter().filter(|op| is_transcendental(op)).count() as f64,
            ..Work::default()
        }
    }
}

impl Kernel {
    /// The ops that each score goes through between the products.
    pub fn steps(self) -> Vec<Op> {
        let [add, subtract, multiply, maximum] =
            [BinaryOp::Add, BinaryOp::Subtract, BinaryOp::Multiply, BinaryOp::Maximum].map(Op::Binary);
        let Attention { causal, window, soft_cap, .. } = self.attention;
        let mut steps = vec![multiply.clone()];
        steps.extend(soft_cap.iter().flat_map(|_| [Op::Unary(UnaryOp::Tanh), multiply.clone()]));
        steps.extend((causal || window.is_some()).then_some(Op::Select));
        steps.extend((self.pass == Pass::Forward).then_some(maximum));
        steps.extend([subtract.clone(), Op::Unary(UnaryOp::Exponential)]);
        if self.pass == Pass::Forward {
            steps.push(add);
        } else {
            steps.extend((self.pass == Pass::KeyGradients).then_some(Op::Convert));
            steps.extend(soft_cap.iter().flat_map(|_| [multiply.clone(), subtract.clone(), multiply.clone()]));
            steps.extend([subtract, multiply]);
        }
        steps.push(Op::Convert);
        steps
    }
}

impl Pass {
    /// The FLOPs of the kernel, if nothing is masked, when the factors of its rule have these sizes.
    pub fn flops(self, sizes: &[f64; 7]) -> f64 {
        let scores = sizes[..HEAD_SIZE].iter().product::<f64>() * sizes[KEYS];
        scores * self.flops_per_score(sizes[HEAD_SIZE], sizes[VALUE_SIZE])
    }

    /// Gradients compute the scores again.
    pub fn flops_per_score(self, head_size: f64, value_size: f64) -> f64 {
        2.0 * match self {
            Self::Forward => head_size + value_size,
            Self::QueryGradient => 2.0 * head_size + value_size,
            Self::KeyGradients => 2.0 * (head_size + value_size),
        }
    }
}
