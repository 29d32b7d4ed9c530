//! Activations with a static scale.
//!
//! Quantizing never changes the order of two numbers, so it commutes with ops that move or pick them. It is moved up
//! through those, and fused with the layer before if it gets there.

use shardwright_graph::BinaryOp::{Add, Maximum, Multiply};
use shardwright_graph::*;

use super::Affine;
use super::numbers::{SCALE, clamp, fold, with_broadcast, with_number};
use super::writer::{Writer, annotate};

/// The most ops that a scale is followed through, which bounds the recursion.
const REACH: usize = 32;

impl Writer<'_> {
    /// `value` as the int8 numbers of `affine`.
    pub fn activation(&mut self, value: Value, affine: Affine) -> Value {
        self.propagate(value, affine, REACH)
    }

    fn propagate(&mut self, value: Value, affine: Affine, reach: usize) -> Value {
        if let Some(&(_, stored)) = self.stored.get(&value).into_iter().flatten().find(|it| it.0 == affine) {
            return stored;
        }
        let (source, node) = (self.source, self.source.definition(value));
        let stored = match keeps_scale(source, node).filter(|_| reach > 0 && !self.is_needed_in_float(value)) {
            Some(data) => {
                let mut operands = ValueList::new();
                for operand in &node.operands {
                    let ty = source.ty(*operand).with_element(ElementType::I8);
                    // What is not data is a pool's initial value or a ReLU's zero.
                    let other = if node.op == Op::Binary(Maximum) { affine.zero_point } else { i8::MIN.into() };
                    operands.push(if data.contains(operand) {
                        self.propagate(*operand, affine, reach - 1)
                    } else {
                        self.b.fill_integer(other.into(), ty)
                    });
                }
                self.replay(node, &operands)
            }
            None => self.quantize(value, affine),
        };
        self.stored.entry(value).or_default().push((affine, stored));
        stored
    }

    /// Whether the op that makes `value` would have to run twice, if it ran on integers.
    fn is_needed_in_float(&self, value: Value) -> bool {
        let users = || self.source.users(value);
        let is_narrow = |(user, at): (NodeId, usize)| at < 2 && self.task.chosen(&self.source[user]).is_some();
        self.source.outputs().contains(&value) || (users().count() > 1 && !users().all(is_narrow))
    }

    fn quantize(&mut self, value: Value, affine: Affine) -> Value {
        let (b, mut least) = (&mut self.b, affine.range.0);
        let steps = match self.sums.get(&value) {
            // Each scale that is wanted comes straight from the sums, so that nothing is rounded twice.
            Some(sums) => {
                least = if sums.is_rectified { affine.zero_point } else { least };
                let [factors] = fold(b, sums.scales, |b, it| [with_number(b, Multiply, it, 1.0 / affine.scale)]);
                let floats = b.convert(sums.value, SCALE);
                with_broadcast(b, Multiply, floats, factors, &sums.dims)
            }
            None => {
                let is_own = dequantized(self.source, value).and_then(Affine::of) == Some(affine);
                let floats = b.convert(self.map[if is_own { unquantized(self.source, value) } else { value }], SCALE);
                // A program's own pair divides, and a product could round a tie the other way.
                let (op, number) =
                    if is_own { (BinaryOp::Divide, affine.scale) } else { (Multiply, 1.0 / affine.scale) };
                with_number(b, op, floats, number)
            }
        };
        let shifted = if affine.zero_point == 0 { steps } else { with_number(b, Add, steps, affine.zero_point as f64) };
        let clamped = clamp(b, shifted, least as f64, affine.range.1 as f64);
        let rounded = b.unary(UnaryOp::RoundNearestEven, clamped);
        let stored = b.convert(rounded, ElementType::I8);
        annotate(b, stored, self.source[value]);
        stored
    }
}

/// The scale that the program has given to `value` already, if any.
pub(super) fn given_range(region: &Region, mut value: Value) -> Option<Affine> {
    while let Some(&[operand]) = keeps_scale(region, region.definition(value)) {
        value = operand;
    }
    Affine::of(dequantized(region, value)?)
}

/// The quantized type that the float `value` is converted from, if any.
pub(super) fn dequantized(region: &Region, value: Value) -> Option<Type> {
    let node = region.definition(value);
    (node.op == Op::Convert).then(|| region.ty(node.operands[0])).filter(|ty| ty.quantization().is_some())
}

/// The floats before the pair that ends in the [`dequantized`] `value`; itself if it is not the end of a pair.
pub(super) fn unquantized(region: &Region, value: Value) -> Value {
    let node = region.definition(region.definition(value).operands[0]);
    if node.op == Op::Convert && region.ty(node.operands[0]).element().is_float() { node.operands[0] } else { value }
}

/// The number of the operand of `node`, if it is a ReLU.
pub(super) fn rectified(region: &Region, node: &Node) -> Option<usize> {
    let is_zero = |at: usize| number(region, node.operands[at]) == Some(0.0);
    (0..2).find(|&at| node.op == Op::Binary(BinaryOp::Maximum) && is_zero(1 - at))
}

/// The operands whose scale the result of `node` has too, if it is such an op.
fn keeps_scale<'a>(region: &Region, node: &'a Node) -> Option<&'a [Value]> {
    match node.op {
        Op::Reshape
        | Op::Transpose(_)
        | Op::Slice(_)
        | Op::Reverse(_)
        | Op::Concatenate(_)
        | Op::ShardingConstraint => Some(&node.operands),
        Op::ReduceWindow(_, Combiner::Binary(Maximum)) => {
            (number(region, node.operands[1]) == Some(f64::NEG_INFINITY)).then(|| &node.operands[..1])
        }
        _ => rectified(region, node).map(|at| &node.operands[at..=at]),
    }
}

fn number(region: &Region, value: Value) -> Option<f64> {
    region.splat(value)?.float_at(region.ty(value).element(), 0)
}
