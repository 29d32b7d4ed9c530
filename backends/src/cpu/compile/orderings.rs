//! Rewrites the ops that order elements: an argmax becomes two reductions, and a sort gets integer keys.

use shardwright_graph::*;

use super::simplify::total_order_key;
use crate::argmax::extremum;

/// `region` after those rewrites, if any applies. Its sorts have no comparator, and their keys as first operand.
pub fn rewrite(region: &Region) -> Option<Region> {
    let is_ordering = |node: &Node| matches!(node.op, Op::Sort { .. } | Op::TopK | Op::Reduce(_, Combiner::Region));
    region.nodes().any(|(_, node)| is_ordering(node)).then_some(())?;
    region.try_rebuild(|b, node, operands| {
        let types = region.result_types(node);
        let sort =
            |b: &mut Builder, op: Op, operands: &[Value]| b.node(op, operands, &types, Vec::new(), Attributes::EMPTY);
        Some(match node.op {
            Op::Reduce(dims, Combiner::Region) => argmax(b, extremum(node)?, dims, operands, &types)?,
            Op::Sort { .. } => {
                let keys = keys(b, &node.regions[0], operands[0])?;
                sort(b, node.op.clone(), &[&[keys], operands].concat()).into()
            }
            Op::TopK => {
                let (ty, keys) = (b.ty(operands[0]), ascending(b, operands[0], Comparison::Gt)?);
                let places = b.op(Op::Iota(ty.rank() - 1), &[], ty.with_element(types[1].element()));
                sort(b, Op::TopK, &[keys, operands[0], places]).into()
            }
            _ => b.copy(region, node, operands, node.regions.to_vec()).into(),
        })
    })
}

/// The best value, and the least index that has it.
fn argmax(b: &mut Builder, op: BinaryOp, dims: Dims, operands: &[Value], types: &[Type]) -> Option<ValueList> {
    let &[values, indices, first, first_index] = operands else { return None };
    let best = b.op(Op::Reduce(dims, Combiner::Binary(op)), &[values, first], types[0]);
    let (shape, (_, greatest)) = (b.ty(values).shape(), types[1].element().integer_range()?);
    let candidates = |b: &mut Builder, values: Value, best: Value, indices: Value| {
        let (is_equal, is_nan) = (b.compare(Comparison::Eq, values, best), b.compare(Comparison::Ne, values, values));
        let (is_best, none) = (b.binary(BinaryOp::Or, is_equal, is_nan), b.fill_integer(greatest, b.ty(indices)));
        b.select(is_best, indices, none)
    };
    let spread = b.broadcast(best, shape, &(0..shape.len()).filter(|dim| !dims.contains(dim)).collect::<Shape>());
    let own = candidates(b, values, spread, indices);
    let [first, first_index] = [first, first_index].map(|it| b.broadcast(it, types[0].shape(), &[]));
    let (least, initial) = (b.reduce(BinaryOp::Minimum, own, &dims), candidates(b, first, best, first_index));
    Some([best, b.binary(BinaryOp::Minimum, least, initial)].into_iter().collect())
}

/// The keys of `operand`, if the comparator orders one function of it totally.
fn keys(b: &mut Builder, comparator: &Region, operand: Value) -> Option<Value> {
    let compare = comparator.definition(comparator.outputs()[0]);
    let Op::Compare { direction, total_order } = compare.op else { return None };
    let (sides, shape) = ([compare.operands[0], compare.operands[1]], b.ty(operand).shape());
    (total_order || !comparator.ty(sides[0]).element().is_float()).then_some(())?;
    let mut known = vec![([comparator.parameters()[0], comparator.parameters()[1]], operand)];
    let values = apply(b, comparator, sides, shape, &mut known)?;
    ascending(b, values, direction)
}

/// The function that gives both `sides`, each from its own element, applied to a whole tensor of `shape`.
fn apply(
    b: &mut Builder,
    comparator: &Region,
    sides: [Value; 2],
    shape: &[usize],
    known: &mut Vec<([Value; 2], Value)>,
) -> Option<Value> {
    if let Some(&(_, value)) = known.iter().find(|(own, _)| *own == sides) {
        return Some(value);
    }
    let ([left, right], ty) = (sides.map(|side| comparator.definition(side)), comparator.ty(sides[0]));
    (left.op == right.op && ty == comparator.ty(sides[1]) && ty.rank() == 0).then_some(())?;
    let value = match &left.op {
        Op::Constant(literal) => b.fill(literal.clone(), ty.with_shape(shape)),
        op if op.is_elementwise() => {
            let operands =
                left.operands.iter().zip(&right.operands).map(|(&x, &y)| apply(b, comparator, [x, y], shape, known));
            let operands: ValueList = operands.collect::<Option<_>>()?;
            b.op(op.clone(), &operands, ty.with_shape(shape))
        }
        _ => return None,
    };
    known.push((sides, value));
    Some(value)
}

/// `i32` or `i64` keys that ascend as `values` go in `direction`.
fn ascending(b: &mut Builder, values: Value, direction: Comparison) -> Option<Value> {
    use ElementType::*;
    let keys = match b.ty(values).element() {
        element if element.is_float() => total_order_key(b, values),
        UI32 | I64 => b.convert(values, I64),
        element if element.bits() <= 32 && element.integer_range().is_some() => b.convert(values, I32),
        _ => return None,
    };
    match direction {
        Comparison::Lt => Some(keys),
        Comparison::Gt => Some(b.unary(UnaryOp::Not, keys)),
        _ => None,
    }
}
