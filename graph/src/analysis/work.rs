//! The arithmetic and the memory traffic of a kernel.

use super::role::{picks, total_bytes, updated_operands};
use crate::attention::{Decoding, Fused};
use crate::{BinaryOp, ElementType, Node, Op, Precision, Region, UnaryOp};

/// What one kernel does, for a roofline.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    /// Two for each multiply-add of a matrix product or convolution.
    pub matrix_flops: f64,
    /// The wider operand type and the higher precision of that product.
    pub matrix_operands: Option<(ElementType, Precision)>,
    /// Simple operations, each on one element.
    pub vector_ops: f64,
    /// Operations such as `exp`, each on one element.
    pub transcendentals: f64,
    /// The bytes read from memory, if each is read once.
    pub bytes_read: u64,
    /// The bytes written to memory.
    pub bytes_written: u64,
    /// The time that a custom call's cost gives it, whatever the other figures.
    pub stated_seconds: Option<f64>,
}

impl Work {
    /// The work of `node` as a kernel of its own. The regions of a loop or a choice are not included.
    pub fn of_op(region: &Region, node: &Node) -> Self {
        if let Some(stated) = Self::stated(region, node) {
            return stated;
        }
        let read = |(at, &operand)| (region.ty(operand).bytes() as f64 * share_read(region, node, at)) as u64;
        let bytes_read = node.operands.iter().enumerate().map(read).fold(0, u64::saturating_add);
        let bytes_written = part_of(bytes_written(region, node), share_written(node));
        let mut work = Self { bytes_read, bytes_written, ..Self::default() };
        work.add_arithmetic(region, node, 1.0);
        work
    }

    /// The bytes read and written.
    pub fn bytes_moved(&self) -> u64 {
        self.bytes_read.saturating_add(self.bytes_written)
    }

    /// The work of `node`, if it is a custom call with a cost.
    pub(super) fn stated(region: &Region, node: &Node) -> Option<Self> {
        let Op::CustomCall(call) = node.op else { return None };
        call.work(&region.types(&node.operands), &region.result_types(node))
    }

    /// The arithmetic of `node`, if it is a kernel of attention.
    pub(super) fn of_attention(region: &Region, node: &Node) -> Option<Self> {
        let decoding = || Decoding::of(region, node).map(|kernel| kernel.arithmetic(region, node));
        Fused::of(region, node).map(|kernel| kernel.arithmetic()).or_else(decoding)
    }

    /// Adds the arithmetic of computing `share` of the result of `node`.
    pub(super) fn add_arithmetic(&mut self, region: &Region, node: &Node, share: f64) {
        if let Some(arithmetic) = Self::of_attention(region, node) {
            // Nothing is fused with it.
            let (bytes_read, bytes_written) = (self.bytes_read, self.bytes_written);
            return *self = Self { bytes_read, bytes_written, ..arithmetic };
        }
        let operand = |at: usize| region.ty(node.operands[at]);
        let elements = |at: usize| operand(at).elements() as f64;
        let results = node.results.iter().map(|result| region.ty(result).elements() as f64).sum::<f64>() * share;
        let combine = || node.regions.iter().map(Region::op_count).sum::<usize>().max(1) as f64;
        let log = |size: usize| f64::from(size.max(2).ilog2());
        let last_size = |at: usize| operand(at).shape().last().copied().unwrap_or(1);
        let window_size = |window: &crate::Window| window.iter().map(|dim| dim.size as f64).product::<f64>();
        let precision = match &node.op {
            Op::Dot(dot) => Some(dot.precision),
            Op::RaggedDot(ragged) => Some(ragged.dot.precision),
            Op::Convolution(convolution) => Some(convolution.precision),
            _ => None,
        };
        if let Some([left, right]) = precision {
            let wider = std::cmp::max_by_key(operand(0).element(), operand(1).element(), |element| element.bits());
            self.matrix_flops += matrix_flops(region, node);
            self.matrix_operands = Some((wider, left.max(right)));
        } else if is_transcendental(&node.op) {
            self.transcendentals += results;
        }
        self.vector_ops += match &node.op {
            op if op.is_elementwise() => results * combine(),
            Op::Iota(_) | Op::Pad(_) | Op::Gather(_) => results,
            Op::Reduce(..) => elements(0) * combine(),
            // Long windows are running sums, which take a logarithmic number of passes.
            Op::ReduceWindow(window, _) => {
                let direct = results * window_size(window);
                direct.min(2.0 * elements(0).max(results) * log(window_size(window) as usize)) * combine()
            }
            Op::SelectAndScatter(window, _) => elements(1) * window_size(window) * combine(),
            Op::Scatter(..) => elements(node.operands.len() - 1) * combine(),
            // A bitonic network.
            Op::Sort { dimension, .. } => {
                let stages = log(operand(0).shape()[*dimension]);
                (results + elements(0) * combine()) * stages * (stages + 1.0) / 2.0
            }
            Op::TopK => 2.0 * elements(0) * log(last_size(0)),
            Op::Fft(_, rank) => {
                5.0 * elements(0) * operand(0).shape().iter().rev().take(*rank).map(|&size| log(size)).sum::<f64>()
            }
            Op::Cholesky { .. } => elements(0) * last_size(0) as f64 / 3.0,
            Op::TriangularSolve(_) => elements(1) * last_size(0) as f64,
            // Twenty rounds of an add, a rotation and an exclusive or give two words.
            Op::Rng(_) | Op::RngBitGenerator(_) => 30.0 * results,
            _ => 0.0,
        };
    }
}

/// Two for each multiply-add of `node`, if it is a matrix product or a convolution. Padding and the holes of a
/// dilation count as work. Of a ragged product's rows, only its load does.
pub fn matrix_flops(region: &Region, node: &Node) -> f64 {
    let shape = |at: usize| region.ty(node.operands[at]).shape();
    let product = |shape: &[usize]| shape.iter().map(|&size| size as f64).product::<f64>();
    let (dot, group_dim, share) = match &node.op {
        Op::Dot(dot) => (**dot, None, 1.0),
        Op::RaggedDot(ragged) => (ragged.dot, ragged.group_dim, ragged.load.share()),
        Op::Convolution(convolution) => {
            let per_result = convolution.kernel[1..].iter().map(|&dim| shape(1)[dim] as f64).product::<f64>();
            return 2.0 * product(region.ty(node.result()).shape()) * per_result;
        }
        _ => return 0.0,
    };
    let columns = dot.free_dims(1, shape(1).len()).filter(|&dim| Some(dim) != group_dim);
    2.0 * share * product(shape(0)) * columns.map(|dim| shape(1)[dim] as f64).product::<f64>()
}

/// Whether `op` is an elementwise function that takes a special unit or many instructions.
pub fn is_transcendental(op: &Op) -> bool {
    use UnaryOp::*;
    match op {
        Op::Unary(Abs | Ceil | CountLeadingZeros | Floor | Imag | IsFinite | Negate | Not | Popcnt | Real) => false,
        Op::Unary(RoundNearestAfz | RoundNearestEven | Sign | Square) => false,
        Op::Unary(_) => true,
        Op::Binary(op) => matches!(op, BinaryOp::Atan2 | BinaryOp::Power | BinaryOp::Polygamma | BinaryOp::Zeta),
        _ => false,
    }
}

/// The share of its operand `at` that `node` reads.
pub(super) fn share_read(region: &Region, node: &Node, at: usize) -> f64 {
    let elements = |value| region.ty(value).elements().max(1) as f64;
    let updated = updated_operands(node).len();
    let touched = match node.op {
        Op::RaggedDot(ragged) if at == 0 || at == 1 && ragged.group_dim.is_none() => return ragged.load.share(),
        Op::DynamicUpdateSlice if at == 0 => 0.0,
        Op::Composite(_) if let Some(kernel) = Decoding::of(region, node) => {
            return kernel.share_read(region, node, at);
        }
        Op::Scatter(..) if at < updated => elements(node.operands[updated + 1]),
        _ if at == 0 && picks(&node.op) => elements(node.result()),
        _ => return 1.0,
    };
    (touched / elements(node.operands[at])).min(1.0)
}

/// The share of its result that `node` computes. A ragged product leaves out the rows past its groups.
pub(super) fn share_written(node: &Node) -> f64 {
    match node.op {
        Op::RaggedDot(ragged) if !ragged.dot.contracting[0].contains(&ragged.ragged_dim) => ragged.load.share(),
        _ => 1.0,
    }
}

/// That `share` of `bytes`.
pub(super) fn part_of(bytes: u64, share: f64) -> u64 {
    if share < 1.0 { (bytes as f64 * share).round() as u64 } else { bytes }
}

/// The bytes that `node` writes if all of its results are stored, and updates are made in place.
pub(super) fn bytes_written(region: &Region, node: &Node) -> u64 {
    let whole = total_bytes(region, node.results.iter());
    match node.op {
        Op::DynamicUpdateSlice => region.ty(node.operands[1]).bytes(),
        Op::Scatter(..) => total_bytes(region, node.operands[node.results.len() + 1..].iter().copied()).min(whole),
        _ => whole,
    }
}
