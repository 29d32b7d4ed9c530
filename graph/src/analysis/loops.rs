//! Loops that run a fixed number of times.

use super::scope::{Scope, holds, is_invariant, source};
use crate::{Attributes, BinaryOp, Comparison, Name, Node, Op, Region};

/// The attribute of a loop that says how often it is taken to run. It only weighs costs.
const STATED_TRIPS: &str = "shardwright.trips";

/// A loop whose counter goes from a constant, by a constant step, to a constant bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CountedLoop {
    /// Which carried value is the counter.
    pub counter: usize,
    /// The counter in the first iteration.
    pub start: i128,
    /// What each iteration adds to it.
    pub step: i128,
    /// The number of times that the body runs.
    pub trips: u64,
}

/// The number of times that the body of `node` runs, if it is a counted loop.
pub fn trip_count(region: &Region, node: &Node) -> Option<u64> {
    counted_loop(region, node).map(|counted| counted.trips)
}

/// The number of times that costs count the body of `node`, if it is a counted loop or has a stated count.
pub fn expected_trips(region: &Region, node: &Node) -> Option<u64> {
    trip_count(region, node).or_else(|| stated_trips(node))
}

/// The count that a user gave the loop `node`.
pub fn stated_trips(node: &Node) -> Option<u64> {
    let (_, text) = node.attributes.iter().find(|(key, _)| key.as_str() == STATED_TRIPS)?;
    text.as_str().split(':').next()?.trim().parse::<u32>().ok().map(u64::from)
}

/// The `attributes` of a loop, with `trips` as its stated count.
pub fn with_stated_trips(attributes: Attributes, trips: u64) -> Attributes {
    let others = attributes.iter().copied().filter(|(key, _)| key.as_str() != STATED_TRIPS);
    others.chain([(Name::new(STATED_TRIPS), Name::new(&trips.to_string()))]).collect()
}

/// The counter of `node`, if it is a loop that has one. The bound and the step may be constants inside the loop,
/// operands that it only reads, or carried values that it does not change.
pub fn counted_loop(region: &Region, node: &Node) -> Option<CountedLoop> {
    counted_loop_in(&Scope::new(region), node)
}

/// Like [`counted_loop`], but constants may also come from the regions further out.
pub(super) fn counted_loop_in(scope: &Scope, node: &Node) -> Option<CountedLoop> {
    let (Op::While, [condition, body]) = (&node.op, &*node.regions) else { return None };
    let test = condition.definition(source(condition, *condition.outputs().first()?));
    let Op::Compare { direction, .. } = test.op else { return None };
    let (side, counter) = (0..2).find_map(|side| {
        let at = condition.parameter_number(source(condition, test.operands[side]))?;
        (!is_invariant(node, at)).then_some((side, at))
    })?;
    let bound = scope.enter(node, condition).integer(test.operands[1 - side], None)?;
    let start = scope.integer(node.operands[counter], None)?;

    let update = body.definition(source(body, body.outputs()[counter]));
    let is_counter = |at: usize| source(body, update.operands[at]) == body.parameters()[counter];
    let term = |at: usize| scope.enter(node, body).integer(update.operands[at], None);
    let step = match update.op {
        Op::Binary(BinaryOp::Add) if is_counter(0) => term(1)?,
        Op::Binary(BinaryOp::Add) if is_counter(1) => term(0)?,
        Op::Binary(BinaryOp::Subtract) if is_counter(0) => -term(1)?,
        _ => return None,
    };

    let continues =
        |counter| if side == 0 { holds(direction, counter, bound) } else { holds(direction, bound, counter) };
    let trips = if continues(start) {
        // The loop ends on the step that reaches the bound or on the one after, or else it never does.
        let reached = (bound - start).checked_div(step).filter(|&steps| steps >= 0)?;
        let last = if direction == Comparison::Ne { reached } else { reached + 1 };
        (reached..=last).find(|trips| !continues(start + trips * step))?
    } else {
        0
    };
    let (least, greatest) = scope.region.ty(node.operands[counter]).element().integer_range()?;
    let never_wraps = (least..=greatest).contains(&(start + trips * step));
    never_wraps.then_some(CountedLoop { counter, start, step, trips: trips.try_into().ok()? })
}
