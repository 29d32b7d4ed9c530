//! Keeps `bf16` intermediates in `f32`, as XLA does by default (`xla_allow_excess_precision`).
//!
//! The processor computes in `f32` anyway, and rounding after every op only adds error. A value is still rounded where
//! the program converts to `bf16`, where it leaves its region, where a discontinuous op, such as a comparison, reads
//! it, and on its way into and out of a matrix product, as on a matrix unit. Other narrow floats round after every op,
//! since programs rely on where they overflow.

use cranelift_entity::SecondaryMap;
use shardwright_graph::ElementType::{BF16, F32, F64};
use shardwright_graph::{BinaryOp, CollectiveKind, Combiner, Module, Op, Region, UnaryOp, Value, ValueList};

/// `module` with excess precision, unless it has no `bf16`.
pub fn widen(module: &Module) -> Option<Module> {
    let mut has_bf16 = false;
    for function in module.functions.values() {
        function
            .body
            .walk(&mut |region, node| has_bf16 |= node.results.iter().any(|value| region.ty(value).element() == BF16));
    }
    let mut module = has_bf16.then(|| module.clone())?;
    module.functions.values_mut().for_each(|function| function.body = widen_region(&function.body));
    Some(module)
}

fn widen_region(region: &Region) -> Region {
    let mut unrounded = SecondaryMap::<Value, Option<Value>>::new();
    let is_narrow = |value: Value| region.ty(value).element() == BF16;
    let mut widened = region.rebuild(|b, node, rounded| {
        let has_excess = node.operands.iter().any(|&operand| unrounded[operand].is_some());
        let is_widened = match node.op {
            Op::Convert => has_excess && matches!(region.ty(node.result()).element(), F32 | F64),
            _ => rounds(&node.op) || (has_excess && moves(&node.op)),
        };
        let mut types = region.result_types(node);
        b.origin = node.origin;
        if !is_widened || types.iter().any(|ty| ty.quantization().is_some()) {
            return b.copy(region, node, rounded, node.regions.iter().map(widen_region).collect()).into();
        }
        let mut operands = ValueList::from_slice(rounded);
        for (new, &old) in operands.iter_mut().zip(&node.operands).filter(|(_, old)| is_narrow(**old)) {
            *new = unrounded[old].unwrap_or_else(|| b.convert(*new, F32));
        }
        types.iter_mut().filter(|ty| ty.element() == BF16).for_each(|ty| *ty = ty.with_element(F32));
        let results = b.node(node.op.clone(), &operands, &types, Vec::new(), node.attributes);
        let round = |(old, new)| {
            unrounded[old] = is_narrow(old).then_some(new);
            if is_narrow(old) { b.convert(new, BF16) } else { new }
        };
        node.results.iter().zip(results.iter()).map(round).collect()
    });
    widened.remove_dead();
    widened
}

/// Whether `op` is continuous arithmetic, whose results would be rounded.
pub fn rounds(op: &Op) -> bool {
    use UnaryOp::*;
    match op {
        Op::Unary(op) => !matches!(op, Ceil | Floor | IsFinite | RoundNearestAfz | RoundNearestEven | Sign),
        Op::Binary(op) | Op::Reduce(_, Combiner::Binary(op)) => {
            !matches!(op, BinaryOp::NextAfter | BinaryOp::Remainder)
        }
        Op::Fma => true,
        _ => false,
    }
}

/// Whether `op` passes excess precision on. Collectives do, so that partial sums are not rounded one by one.
pub fn moves(op: &Op) -> bool {
    use CollectiveKind::{AllReduce, ReduceScatter};
    use Op::*;
    match op {
        Collective(op) => !matches!(op.kind, AllReduce(Combiner::Region) | ReduceScatter(_, Combiner::Region)),
        Broadcast(_) | Reshape | Transpose(_) | Reverse(_) | Slice(_) | Pad(_) | Concatenate(_) | DynamicSlice => true,
        Select | Clamp | ShardingConstraint => true,
        _ => false,
    }
}
