//! A step's time and traffic, by line of the user's code.

use indexmap::IndexMap;

use crate::Plan;
use crate::places::{PlaceKey, place, place_key};

/// What one line costs in a step, on the busiest device.
#[derive(Clone, Debug, Default)]
pub(crate) struct LineCost {
    pub source: String,
    /// The time of its kernels, and that in which the core waits for its collectives.
    pub seconds: f64,
    pub bytes_sent: u64,
    /// The runs of each kind of collective.
    pub collectives: IndexMap<&'static str, u64>,
}

/// The cost of each line that has one.
pub(crate) fn by_line(plan: &Plan) -> IndexMap<PlaceKey, LineCost> {
    let mut lines = IndexMap::<_, LineCost>::new();
    let blank = |origin| move || LineCost { source: place(origin), ..LineCost::default() };
    for share in plan.report.kernels() {
        lines.entry(place_key(share.task.origin)).or_insert_with(blank(share.task.origin)).seconds += share.seconds;
    }
    for row in &plan.summary.collectives {
        let line = lines.entry(place_key(row.origin)).or_insert_with(blank(row.origin));
        line.seconds += row.exposed_seconds;
        line.bytes_sent = line.bytes_sent.saturating_add(row.bytes_sent);
        let runs = line.collectives.entry(row.kind).or_default();
        *runs = runs.saturating_add(row.runs);
    }
    lines
}
