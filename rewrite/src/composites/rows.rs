//! Softmaxes and norms: a statistic of each row, spread over that row again.

use std::collections::BTreeSet;

use shardwright_graph::{BinaryOp, Combiner, Node, NodeId, Op, Region, UnaryOp, Value};

use super::labels::Labels;
use super::{is_local, is_view};

/// The most ops between two steps of a softmax or a norm.
const REACH: usize = 10;

/// `sum(exp(x - max(x)))` along the same factors of `x`. What is divided by the sum may come much later.
pub(super) struct Softmax {
    /// What the maximum is subtracted from.
    pub input: Value,
    pub exponentials: Value,
    pub sum: NodeId,
}

impl Softmax {
    /// The softmax whose exponential is the node `id`.
    pub fn at(region: &Region, id: NodeId) -> Option<Self> {
        let node = &region[id];
        if node.op != Op::Unary(UnaryOp::Exponential) {
            return None;
        }
        let mut path = BTreeSet::from([id]);
        let difference = source(region, node.operands[0], &mut path);
        let (Op::Binary(BinaryOp::Subtract), &[input, shift]) = op_of(region, difference) else { return None };
        let peaks = source(region, shift, &mut path);
        let reduced = reduction(region.definition(peaks), BinaryOp::Maximum)?;
        if source(region, input, &mut path) != source(region, reduced, &mut path) {
            return None;
        }
        let sum = sum_of(region, node.result(), REACH, &mut path)?;
        path.extend([difference, peaks].map(|value| region[value].node));
        let labels = Labels::of(region, path.into_iter(), |value| region.splat(value).is_none())?;
        let [all, peaks, sums] = [node.result(), peaks, region[sum].result()].map(|value| labels.value(value));
        let along = labels.without(all, sums);
        let is_softmax = !along.is_empty() && along == labels.without(all, peaks) && labels.is_distinct(all);
        is_softmax.then_some(Self { input, exponentials: node.result(), sum })
    }
}

/// Whether `node` is the root of a norm: of each row's mean square or variance, by which the rows are then scaled.
pub(super) fn is_norm(region: &Region, node: &Node) -> bool {
    let scaling = match node.op {
        Op::Unary(UnaryOp::Rsqrt) => BinaryOp::Multiply,
        Op::Unary(UnaryOp::Sqrt) => BinaryOp::Divide,
        _ => return false,
    };
    // The norm of a whole tensor, by which gradients are clipped, has no rows.
    region.ty(node.result()).elements() > 1
        && squared_elements(region, node.operands[0], REACH)
            .is_some_and(|elements| scales(region, node.result(), scaling, elements, REACH))
}

fn op_of(region: &Region, value: Value) -> (&Op, &[Value]) {
    let node = region.definition(value);
    (&node.op, &node.operands)
}

/// The operand of `node`, if that is a reduction by `op`.
pub(super) fn reduction(node: &Node, op: BinaryOp) -> Option<Value> {
    matches!(node.op, Op::Reduce(_, Combiner::Binary(own)) if own == op).then(|| node.operands[0])
}

/// The operand that `node` passes on, but for its form and for elements that it replaces by a constant.
fn passed_on(region: &Region, node: &Node) -> Option<Value> {
    let choices = match node.op {
        Op::Binary(BinaryOp::Maximum) => &node.operands[..],
        Op::Select => &node.operands[1..],
        _ => return is_view(&node.op).then(|| node.operands[0]),
    };
    (0..2).find(|&at| region.splat(choices[1 - at]).is_some()).map(|at| choices[at])
}

/// The first value that is passed on to `value`. The nodes on the way join `path`.
fn source(region: &Region, mut value: Value, path: &mut BTreeSet<NodeId>) -> Value {
    while let Some(operand) = passed_on(region, region.definition(value)) {
        path.insert(region[value].node);
        value = operand;
    }
    value
}

/// A sum of `value`. It and the nodes on the way join `path`.
fn sum_of(region: &Region, value: Value, reach: usize, path: &mut BTreeSet<NodeId>) -> Option<NodeId> {
    let reach = reach.checked_sub(1)?;
    let mut users: Vec<_> = region.users(value).map(|(id, _)| id).collect();
    // The forward pass comes first.
    users.sort();
    users.into_iter().find_map(|id| {
        let node = &region[id];
        let sum = match reduction(node, BinaryOp::Add) {
            Some(operand) if operand == value => id,
            _ if passed_on(region, node) == Some(value) => sum_of(region, node.result(), reach, path)?,
            _ => return None,
        };
        path.insert(id);
        Some(sum)
    })
}

/// The size of the tensor whose squares are summed on the way to the statistic `value`.
fn squared_elements(region: &Region, value: Value, reach: usize) -> Option<usize> {
    let (node, reach, rows) = (region.definition(value), reach.checked_sub(1)?, region.ty(value).elements());
    if is_local(region, node) {
        let mut statistics = node.operands.iter().filter(|&&operand| region.ty(operand).elements() == rows);
        return statistics.find_map(|&operand| squared_elements(region, operand, reach));
    }
    let first = |value| source(region, value, &mut BTreeSet::new());
    let squares = first(reduction(node, BinaryOp::Add)?);
    let is_two = |value| {
        let element = region.ty(value).element();
        element.is_float() && region.splat(value).and_then(|it| it.float_at(element, 0)) == Some(2.0)
    };
    let is_square = match op_of(region, squares) {
        (Op::Unary(UnaryOp::Square), _) => true,
        (Op::Binary(BinaryOp::Multiply), &[left, right]) => first(left) == first(right),
        (Op::Binary(BinaryOp::Power), &[_, exponent]) => {
            is_two(first(exponent)) || region.integer(first(exponent)) == Some(2)
        }
        _ => false,
    };
    is_square.then(|| region.ty(squares).elements())
}

/// Whether a tensor of this many `elements` is scaled by `value`, which a gain may multiply first.
fn scales(region: &Region, value: Value, scaling: BinaryOp, elements: usize, reach: usize) -> bool {
    let Some(reach) = reach.checked_sub(1) else { return false };
    region.users(value).any(|(id, at)| {
        let node = &region[id];
        if is_view(&node.op) {
            return scales(region, node.result(), scaling, elements, reach);
        }
        if node.op == Op::Binary(BinaryOp::Divide) && at == 1 && region.splat(node.operands[0]).is_some() {
            return scaling == BinaryOp::Divide && scales(region, node.result(), BinaryOp::Multiply, elements, reach);
        }
        let is_scaling = node.op == Op::Binary(scaling) && (scaling == BinaryOp::Multiply || at == 1);
        is_scaling
            && (region.ty(node.result()).elements() == elements
                || scales(region, node.result(), BinaryOp::Multiply, elements, reach))
    })
}
