//! Showing that a mask is causal, by evaluating it for any key that is later than its query.

use shardwright_graph::*;

/// A score at most this high has no weight in a softmax. It is the mildest constant that masks commonly use.
const HIDING: f64 = -9984.0;
/// The ops that one question may visit.
const FUEL: usize = 256;

/// Whether `scores` are hidden wherever the index along the second of `dims` is above that along the first.
pub(super) fn hides_later_keys(region: &Region, scores: Value, dims: (usize, usize)) -> bool {
    evaluate(region, scores, [Some(dims.0), Some(dims.1)], &mut { FUEL }).is_some_and(Known::hides)
}

/// What all the elements above the diagonal are.
#[derive(Clone, Copy, PartialEq)]
enum Known {
    Number(f64),
    /// The index of the query (0) or of the key (1).
    Index(usize),
    /// Something with a hiding number added.
    Hidden,
}

use Known::{Hidden, Index, Number};

impl Known {
    fn hides(self) -> bool {
        self == Hidden || matches!(self, Number(number) if number <= HIDING)
    }
}

/// `dims` are the dimensions of `value` along the queries and the keys, where it has them.
fn evaluate(region: &Region, value: Value, dims: [Option<usize>; 2], fuel: &mut usize) -> Option<Known> {
    *fuel = fuel.checked_sub(1)?;
    let (node, ty) = (region.definition(value), region.ty(value));
    let (element, truth) = (ty.element(), |holds: bool| Number(f64::from(holds)));
    let index = |side: usize| counts_to(element, ty.shape()[dims[side]?]).then_some(Index(side));
    let mut operand = |at: usize| evaluate(region, node.operands[at], dims_of(region, node, at, dims)?, fuel);
    match node.op {
        Op::Constant(ref literal) => constant(literal, ty, dims).map(Number),
        Op::Iota(dim) => index(dims.iter().position(|&own| own == Some(dim))?),
        Op::Broadcast(_) | Op::Reshape | Op::Transpose(_) | Op::ShardingConstraint => operand(0),
        Op::Convert => match operand(0)? {
            Index(side) => index(side),
            known => (element.is_float() || known == Number(0.0) || known == Number(1.0)).then_some(known),
        },
        Op::Unary(UnaryOp::Not) if element == ElementType::Bool => Some(truth(operand(0)? == Number(0.0))),
        Op::Compare { direction, total_order: false } => {
            let (left, right) = match (operand(0)?, operand(1)?) {
                (Number(left), Number(right)) => (left, right),
                (Index(left), Index(right)) => (left as f64, right as f64),
                _ => return None,
            };
            Some(truth(direction.holds(left.partial_cmp(&right))))
        }
        Op::Select => match operand(0) {
            Some(Number(chosen)) => operand(if chosen == 0.0 { 2 } else { 1 }),
            _ => (operand(1)?.hides() && operand(2)?.hides()).then_some(Hidden),
        },
        Op::Binary(op) => binary(op, element, [operand(0), operand(1)]),
        _ => None,
    }
}

fn binary(op: BinaryOp, element: ElementType, operands: [Option<Known>; 2]) -> Option<Known> {
    let (has, is_float) = (|number: f64| operands.contains(&Some(Number(number))), element.is_float());
    let is_boolean = element == ElementType::Bool;
    match (op, operands) {
        (BinaryOp::And | BinaryOp::Multiply, _) if !is_float && has(0.0) => Some(Number(0.0)),
        (BinaryOp::Or, _) if is_boolean && has(1.0) => Some(Number(1.0)),
        (BinaryOp::And | BinaryOp::Or, [left, right]) if is_boolean && left == right => left,
        (BinaryOp::Add, [Some(Number(0.0)), other] | [other, Some(Number(0.0))]) => other,
        (_, [Some(Number(left)), Some(Number(right))]) if is_float => match op {
            BinaryOp::Add => Some(Number(left + right)),
            BinaryOp::Subtract => Some(Number(left - right)),
            BinaryOp::Multiply => Some(Number(left * right)),
            _ => None,
        },
        (BinaryOp::Add, _) if is_float && operands.iter().flatten().any(|known| known.hides()) => Some(Hidden),
        _ => None,
    }
}

/// Where operand `at` has the `dims` of the result, unless one of them is only a part of a dimension on either side.
fn dims_of(region: &Region, node: &Node, at: usize, dims: [Option<usize>; 2]) -> Option<[Option<usize>; 2]> {
    let rule = rule_of(region, node);
    let find = |dim: Option<usize>| {
        let Some(dim) = dim else { return Some(None) };
        let [factor] = rule.results[0][dim][..] else { return None };
        let found = rule.operands[at].iter().position(|factors| factors.contains(&factor));
        let is_whole = found.is_none_or(|dim| rule.operands[at][dim].len() == 1);
        (is_whole && rule.factors[factor].kind == FactorKind::Free).then_some(found)
    };
    Some([find(dims[0])?, find(dims[1])?])
}

/// The one number that a constant has above its diagonal.
fn constant(literal: &Literal, ty: Type, dims: [Option<usize>; 2]) -> Option<f64> {
    let (element, shape) = (ty.element(), ty.shape());
    let number = |at| match element.is_float() {
        true => literal.float_at(element, at),
        false => literal.integer_at(element, at).and_then(|whole| i32::try_from(whole).ok()).map(f64::from),
    };
    if literal.is_splat(element) {
        return number(0);
    }
    let [queries, keys] = [dims[0]?, dims[1]?].map(|dim| (shape[dim + 1..].iter().product::<usize>(), shape[dim]));
    let mut above = (0..ty.elements()).filter(|at| at / keys.0 % keys.1 > at / queries.0 % queries.1).map(number);
    let first = above.next()??;
    above.all(|other| other == Some(first)).then_some(first)
}

/// Whether `element` holds every index below `size` exactly.
fn counts_to(element: ElementType, size: usize) -> bool {
    match element.integer_range() {
        Some((_, greatest)) => size as i128 <= greatest + 1,
        None => element.is_float() && element.bits() >= 32 && size <= 1 << f32::MANTISSA_DIGITS,
    }
}
