//! How each op takes part in a kernel.

use cranelift_entity::EntityRef;

use super::GroupKind;
use crate::attention::{Decoding, Fused};
use crate::{Combiner, CustomCall, MemorySpace, Node, Op, Region, Value};

/// The kind of kernel that `node` would be by itself, or `None` if it needs none.
pub(super) fn kind_of(region: &Region, node: &Node) -> Option<GroupKind> {
    let kind = match &node.op {
        Op::Parameter | Op::ShardingGroup(_) => return None,
        Op::Constant(_) if region.splat(node.result()).is_none() => return None,
        Op::Constant(_) | Op::Iota(_) | Op::AxisIndex(_) | Op::PartitionId => GroupKind::Elementwise,
        Op::Broadcast(_) | Op::Transpose(_) | Op::Reverse(_) | Op::Pad(_) | Op::Concatenate(_) => {
            GroupKind::Elementwise
        }
        Op::Slice(_) | Op::DynamicSlice | Op::Gather(_) => GroupKind::Elementwise,
        op if op.is_elementwise() && *op != Op::Map => GroupKind::Elementwise,
        Op::Reshape | Op::BitcastConvert | Op::ShardingConstraint | Op::PropagationBarrier(_) => GroupKind::View,
        Op::OptimizationBarrier | Op::AfterAll => return Some(GroupKind::View),
        Op::Dot(_) | Op::RaggedDot(_) | Op::Convolution(_) => GroupKind::Matmul,
        Op::Reduce(..) | Op::ReduceWindow(..) => GroupKind::Reduce,
        Op::DynamicUpdateSlice | Op::Scatter(..) => GroupKind::Update,
        Op::Collective(_) => return Some(GroupKind::Collective),
        Op::CustomCall(call) if call.exchange.is_some() => return Some(GroupKind::Collective),
        Op::Composite(_) if Fused::of(region, node).is_some() || Decoding::of(region, node).is_some() => {
            GroupKind::Other
        }
        Op::While
        | Op::Case
        | Op::Composite(_)
        | Op::Manual(_)
        | Op::Launch(_)
        | Op::Replicate(_)
        | Op::ParallelExecute(_) => {
            return Some(GroupKind::Control);
        }
        Op::Transfer(_) => GroupKind::Transfer,
        Op::CustomCall(call) if call.cost.is_none() && is_debug_callback(call) => GroupKind::Transfer,
        _ => GroupKind::Other,
    };
    let on_host = |value: Value| region[value].placement.memory == MemorySpace::Host;
    let (reads, writes) = (node.operands.iter().copied().any(on_host), node.results.iter().any(on_host));
    let transfers = if kind == GroupKind::View { reads != writes } else { reads || writes };
    Some(if transfers { GroupKind::Transfer } else { kind })
}

/// Whether `node` can be computed an element at a time inside another kernel.
pub(super) fn is_fusible(node: &Node, kind: GroupKind) -> bool {
    kind == GroupKind::Elementwise
        || kind == GroupKind::View && !matches!(node.op, Op::OptimizationBarrier | Op::AfterAll)
}

/// Whether `op` takes in other ops, but does not go through its elements in a fixed order with a fixed function.
pub(super) fn is_irregular(op: &Op) -> bool {
    matches!(
        op,
        Op::Scatter(..) | Op::RaggedDot(_) | Op::Reduce(_, Combiner::Region) | Op::ReduceWindow(_, Combiner::Region)
    )
}

/// Whether `op` reads only as many elements of its first operand as it returns.
pub(super) fn picks(op: &Op) -> bool {
    matches!(op, Op::Slice(_) | Op::DynamicSlice | Op::Gather(_))
}

/// The leading operands that `node` overwrites in part, one for each result.
pub fn updated_operands(node: &Node) -> &[Value] {
    let count = if matches!(node.op, Op::DynamicUpdateSlice | Op::Scatter(..)) { node.results.len() } else { 0 };
    &node.operands[..count]
}

/// Whether nothing says what `op` costs. A debug callback costs only its transfer.
pub fn is_uncosted(op: &Op) -> bool {
    match op {
        Op::CustomCall(call) => call.cost.is_none() && call.exchange.is_none() && !is_debug_callback(call),
        Op::Call(_) | Op::Opaque(_) => true,
        _ => false,
    }
}

/// A callback without effects is there for what it computes, which takes an unknown time.
fn is_debug_callback(call: &CustomCall) -> bool {
    call.has_side_effect && call.target.ends_with("_callback")
}

pub(super) fn total_bytes(region: &Region, values: impl IntoIterator<Item = Value>) -> u64 {
    values.into_iter().fold(0, |bytes, value| bytes.saturating_add(region.ty(value).bytes()))
}

/// For each value, whether the region returns it.
pub(super) fn returned(region: &Region) -> Vec<bool> {
    let mut returned = vec![false; region.value_bound()];
    region.outputs().iter().for_each(|output| returned[output.index()] = true);
    returned
}
