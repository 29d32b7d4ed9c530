//! Telling the batch from the state among the arguments of a step.

use std::collections::BTreeMap;

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashSet;
use shardwright_graph::{ElementType, Op, Region, Type, Value};

use super::BatchError;

/// How many of the arguments with one leading size an error lists.
const ARGUMENTS_SHOWN: usize = 4;

/// The arguments of an inlined step that hold its batch: those that no result updates, if they share a leading size.
/// Random keys and single rows are left out, and so are, if that settles it, arguments with the type of a result, as
/// weights have that of their gradients.
pub fn batch_arguments(step: &Region) -> Result<Vec<usize>, BatchError> {
    let (updated, results) = (updated(step), FxHashSet::from_iter(step.types(step.outputs())));
    let by_size = |skipped: &FxHashSet<Type>| {
        let mut groups = BTreeMap::<usize, Vec<usize>>::new();
        for (at, &parameter) in step.parameters().iter().enumerate() {
            let ty = step.ty(parameter);
            let is_key = ty.element() == ElementType::UI32 && matches!(ty.shape(), [2 | 4]);
            if let [size @ (2..), ..] = *ty.shape()
                && !(is_key || updated[parameter] || skipped.contains(&ty))
            {
                groups.entry(size).or_default().push(at);
            }
        }
        groups
    };
    let groups = by_size(&FxHashSet::default());
    if let Some(only) = [&groups, &by_size(&results)].into_iter().find(|groups| groups.len() == 1) {
        return Ok(only.values().flatten().copied().collect());
    }
    let describe = |(size, arguments): (&usize, &Vec<usize>)| {
        let shown: Vec<_> = arguments.iter().take(ARGUMENTS_SHOWN).map(|at| format!("arg{at}")).collect();
        format!("{size} ({}{})", shown.join(", "), if arguments.len() > shown.len() { ", ..." } else { "" })
    };
    let sizes: Vec<_> = groups.iter().map(describe).collect();
    Err(if sizes.is_empty() { BatchError::NoArguments } else { BatchError::Ambiguous(sizes.join(", ")) })
}

/// The number of examples: the leading size that all the `batch_arguments` must have.
pub fn batch_size(step: &Region, batch_arguments: &[usize]) -> Result<usize, BatchError> {
    let leading = |at: usize| {
        let size = step.parameters().get(at).and_then(|&parameter| step.ty(parameter).shape().first());
        size.copied().ok_or(BatchError::NoDimension(at))
    };
    let first = *batch_arguments.first().ok_or(BatchError::NoArguments)?;
    let size = leading(first)?;
    for &other in batch_arguments {
        let other_size = leading(other)?;
        if other_size != size {
            return Err(BatchError::Sizes { first, size, other, other_size });
        }
    }
    Ok(size)
}

/// The values that reach a result element by element.
fn updated(step: &Region) -> SecondaryMap<Value, bool> {
    let mut updated = SecondaryMap::new();
    step.outputs().iter().for_each(|&output| updated[output] = true);
    for (_, node) in step.nodes().rev() {
        for (number, result) in node.results.iter().enumerate() {
            let sources = match node.op {
                _ if !updated[result] => continue,
                Op::While | Op::OptimizationBarrier => &node.operands[number..=number],
                Op::ShardingConstraint | Op::PropagationBarrier(_) | Op::Case | Op::Manual(_) => &node.operands,
                Op::Scatter(..) | Op::DynamicUpdateSlice => &node.operands[number..=number],
                _ if node.op.is_elementwise() => &node.operands[..],
                _ => continue,
            };
            for &source in sources {
                updated[source] |= step.ty(source).shape() == step.ty(result).shape();
            }
        }
    }
    updated
}
