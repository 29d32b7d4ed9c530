//! Recognizes the reducer of an argmax or argmin, so that it can run as two plain reductions.

use shardwright_graph::{BinaryOp, Comparison, Node, Op, Region, Value};

/// The op that picks the best element, if `node` reduces values and their indices as JAX does: a NaN wins, and so does
/// the lower index among equals.
pub(crate) fn extremum(node: &Node) -> Option<BinaryOp> {
    let (Op::Reduce(..), [region]) = (&node.op, &*node.regions) else { return None };
    let (&[old, old_at, new, new_at], &[value, index]) = (region.parameters(), region.outputs()) else { return None };
    let compares = |value, direction, sides: [Value; 2]| {
        operands(region, value, Op::Compare { direction, total_order: false }) == Some(sides)
    };
    let ([wins, first, second], [stays, first_at, second_at]) =
        (operands(region, value, Op::Select)?, operands(region, index, Op::Select)?);
    let [better, is_nan] = operands(region, wins, Op::Binary(BinaryOp::Or))?;
    let [also_wins, wins_tie] = operands(region, stays, Op::Binary(BinaryOp::Or))?;
    let [equal, earlier] = operands(region, wins_tie, Op::Binary(BinaryOp::And))?;
    let is_match = [first, second, first_at, second_at, also_wins] == [old, new, old_at, new_at, wins]
        && compares(is_nan, Comparison::Ne, [old, old])
        && compares(equal, Comparison::Eq, [old, new])
        && compares(earlier, Comparison::Lt, [old_at, new_at])
        && region.ty(index).element().is_integer();
    let ways = [(Comparison::Gt, BinaryOp::Maximum), (Comparison::Lt, BinaryOp::Minimum)];
    ways.into_iter().find(|&(direction, _)| is_match && compares(better, direction, [old, new])).map(|(_, op)| op)
}

/// The operands from which `op` gives `value`, if it does.
fn operands<const N: usize>(region: &Region, value: Value, op: Op) -> Option<[Value; N]> {
    let node = Some(region.definition(value)).filter(|node| node.op == op)?;
    node.operands[..].try_into().ok()
}
