//! When to stop.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use crate::Cost;

/// How long the solver may go on. It always finishes a first solution, however small the budget.
#[derive(Clone, Copy, Debug)]
pub struct Budget<'a> {
    /// Table entries to visit, roughly, over all threads. One core visits a few thousand in a microsecond.
    pub work: u64,
    /// Stop once the cost exceeds the lower bound by no more than this fraction of the cost.
    pub gap: f64,
    /// Stop once no solution can cost less than this.
    pub cutoff: Option<Cost>,
    /// Stop at this time. The answer then depends on the machine.
    pub deadline: Option<Instant>,
    /// Stop once this is set.
    pub stop: Option<&'a AtomicBool>,
}

/// Why the solver stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopReason {
    /// No better solution exists.
    Optimal,
    /// The cost is within [`Budget::gap`] of the bound.
    Gap,
    /// The bound has reached [`Budget::cutoff`].
    Cutoff,
    /// It has done [`Budget::work`].
    Work,
    /// The deadline passed.
    Deadline,
    /// [`Budget::stop`] was set.
    Interrupted,
}

impl Budget<'_> {
    /// Goes on until the solution is proved to be the best.
    pub const UNLIMITED: Self = Self { work: u64::MAX, gap: 0.0, cutoff: None, deadline: None, stop: None };

    /// Why to stop after this much work, if there is a reason.
    pub(crate) fn exhausted(&self, work: u64) -> Option<StopReason> {
        if self.stop.is_some_and(|stop| stop.load(Ordering::Relaxed)) {
            Some(StopReason::Interrupted)
        } else if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            Some(StopReason::Deadline)
        } else {
            (work >= self.work).then_some(StopReason::Work)
        }
    }

    /// The first half of the work and of the remaining time.
    pub(crate) fn halved(&self) -> Self {
        let now = Instant::now();
        let deadline = self.deadline.map(|deadline| now + deadline.saturating_duration_since(now) / 2);
        Self { work: self.work / 2, deadline, ..*self }
    }
}

/// The work that one step of scalar bookkeeping counts for, beside a table entry in a vector.
pub(crate) const STEP: u64 = 16;
