//! Cutting a whole step into microbatches.
//!
//! [`follow`] finds what each microbatch holds of each value, and [`emit`] writes the ops for one microbatch. Here
//! they are put into a loop, between the ops that need no microbatch and those that need the sums over all.

mod arguments;
mod emit;
mod follow;
mod indexing;

use cranelift_entity::SecondaryMap;
use shardwright_graph::*;

pub use arguments::{batch_arguments, batch_size};
use emit::Emitter;
use follow::{Follower, Plan, Time};

use crate::microbatch::{Digit, Role, accumulate};

/// Why a step cannot be cut into microbatches.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it all")]
pub enum BatchError {
    #[error("no argument looks like a batch: each is a scalar, a random key, or updated by a result")]
    NoArguments,
    #[error("it is not clear which arguments are the batch: those that no result updates start with the sizes {0}")]
    Ambiguous(String),
    #[error("argument {0} has no batch dimension")]
    NoDimension(usize),
    #[error("the batch arguments {first} and {other} start with different sizes, {size} and {other_size}")]
    Sizes { first: usize, size: usize, other: usize, other_size: usize },
    #[error("a batch of {size} cannot be cut into {count} equal microbatches")]
    Count { size: usize, count: usize },
    #[error("the batch cannot be cut into microbatches: this {0} does not keep examples apart, and is not a sum")]
    Mixes(&'static str),
    #[error("the batch cannot be cut into microbatches: this {0} pairs each example with the others")]
    Pairs(&'static str),
    #[error(
        "the batch cannot be cut into microbatches: this {sum} combines all examples, and the {user}{} needs the \
         result while they are still at work",
        if *.line == 0 { String::new() } else { format!(" on line {}", .line) }
    )]
    NeedsTotal { sum: &'static str, user: &'static str, line: u32 },
    #[error("the batch cannot be cut into microbatches: this {0} has effects, which each microbatch would repeat")]
    Effects(&'static str),
}

type Outcome<T> = Result<T, Located<BatchError>>;

/// The same inlined step as a loop over `count` microbatches. Its results are equal, but for the order of sums.
///
/// The batch is the first dimension of the `batch_arguments`, and is dealt out as by [`microbatch`](crate::microbatch).
/// Examples may meet only in sums and like reductions, whose results no example needs. The exception is a sum of the
/// inputs that takes no product or loop, such as the count of real tokens, which is computed beforehand.
///
/// The loop carries an `i32` counter, then an accumulator for each sum, in at least `f32`, and each result that has a
/// part for every example.
pub fn split_batch(step: &Region, batch_arguments: &[usize], count: usize) -> Result<Region, Located<BatchError>> {
    let size = batch_size(step, batch_arguments).map_err(|cause| Origin::default().error(cause))?;
    if count == 0 || count > size || !size.is_multiple_of(count) || i32::try_from(count).is_err() {
        return Err(Origin::default().error(BatchError::Count { size, count }));
    }
    let batched = indexing::with_batch_dims(step);
    let step = batched.as_ref().unwrap_or(step);
    let role = |at| if batch_arguments.contains(&at) { Role::Part(Digit::leading(count)) } else { Role::Shared };
    let mut follower = Follower::default();
    let plan = follower.step(step, &Vec::from_iter((0..step.parameters().len()).map(role)))?;
    let (needed, results) = needed_afterwards(step, &plan);

    // All that could come first is written, and what the loop does not read is removed at the end.
    let (mut b, mut whole) = (Builder::with_capacity(step.node_count()), ValueMap::new());
    for (id, node) in step.nodes().filter(|&(id, _)| plan.can_precede(id)) {
        copy(&mut b, step, &plan, id, node, &mut whole);
    }
    let roles: Vec<_> = results.iter().map(|&result| plan.roles[result]).collect();
    let (body, feeds) = Emitter::step(&mut follower, step, &plan, &whole, &results)?;
    let totals = accumulate(&mut b, &body, &feeds, &roles, count);
    for (&result, total) in results.iter().zip(totals) {
        b.origin = step.definition(result).origin;
        whole[result] = b.convert(total, step.ty(result).element());
    }
    for (id, node) in step.nodes().filter(|&(id, _)| plan.time(id) != Time::Before) {
        let is_needed = node.has_effects() || node.results.iter().any(|result| needed[result]);
        if is_needed && (plan.time(id) == Time::After || node.op == Op::OptimizationBarrier) {
            copy(&mut b, step, &plan, id, node, &mut whole);
        }
    }
    let mut split = b.finish(&whole.all(step.outputs()));
    split.remove_dead();
    Ok(split)
}

/// Which values are needed whole once the loop has ended, and those of them that the loop must give.
fn needed_afterwards(step: &Region, plan: &Plan) -> (SecondaryMap<Value, bool>, Vec<Value>) {
    let (mut needed, mut results) = (SecondaryMap::new(), Vec::new());
    step.outputs().iter().for_each(|&output| needed[output] = true);
    for (id, node) in step.nodes().rev() {
        let wanted: ValueList = node.results.iter().filter(|&result| needed[result]).collect();
        match plan.time(id) {
            Time::Before => {}
            Time::Within if node.op == Op::OptimizationBarrier => {
                wanted.iter().for_each(|&result| needed[node.operands[step.result_number(result)]] = true);
            }
            Time::Within => results.extend(wanted.iter().rev()),
            Time::After if wanted.is_empty() && !node.has_effects() => {}
            Time::After => node.operands.iter().for_each(|&operand| needed[operand] = true),
        }
    }
    results.reverse();
    (needed, results)
}

/// Writes `node` for the whole batch. A barrier among examples stays in the loop, and here passes its operands on.
fn copy(b: &mut Builder, step: &Region, plan: &Plan, id: NodeId, node: &Node, whole: &mut ValueMap) {
    let mut values = whole.all(&node.operands);
    if node.op != Op::OptimizationBarrier || plan.time(id) != Time::Within {
        values = b.copy(step, node, &values, node.regions.to_vec()).iter().collect();
    }
    whole.bind(node.results.iter(), values);
}
