//! The search on a reduced network: the relaxation first, and then rounds of independent tasks.

use fastrand::Rng;
use rayon::prelude::*;

use crate::assignment::Assignment;
use crate::branch::Cases;
use crate::budget::{Budget, StopReason};
use crate::dual::Dual;
use crate::fuse::fuse;
use crate::neighbourhood::Regions;
use crate::network::Network;
use crate::prices::Prices;

/// The steps of the relaxation before the first round, unless they would take most of a small budget.
const FIRST_STEPS: usize = 60;
/// The tasks of a round. Their number does not depend on the machine, so that the answer does not.
const TASKS: u64 = 4;

/// Less work than this takes no longer than waking a thread.
const WORTH_A_THREAD: u64 = 1_000_000;

/// The state of a search.
pub struct Search<'a> {
    pub best: Assignment,
    /// The work done so far.
    pub work: u64,
    network: &'a Network,
    dual: Dual,
    cases: Option<Cases>,
    steps: usize,
    rounds: u64,
}

impl<'a> Search<'a> {
    pub fn new(network: &'a Network) -> Self {
        let (best, dual) = (Assignment::new(network, vec![0; network.len()]), Dual::new(network, Prices::new(network)));
        Self { best, work: 0, network, dual, cases: None, steps: 0, rounds: 0 }
    }

    /// No valid solution costs less.
    pub fn bound(&self) -> f64 {
        let bound = self.cases.as_ref().map_or(0.0, Cases::bound).max(self.dual.bound);
        bound.min(self.dual.target(&self.best)).ceil()
    }

    /// Searches until the budget gives a reason to stop, or until `is_hopeless` while nothing valid is known.
    pub fn run(&mut self, budget: &Budget, mut is_hopeless: impl FnMut(u64) -> Option<StopReason>) -> StopReason {
        loop {
            let is_hurried = self.best.is_valid() && self.work > budget.work / 5 * 2;
            if self.steps < FIRST_STEPS && !is_hurried {
                self.work += self.dual.step(self.network, &mut self.best);
                self.steps += 1;
            } else {
                self.round(budget);
            }
            let is_closed = self.dual.is_within(0.0, &self.best) || self.cases.as_ref().is_some_and(Cases::is_done);
            // The first steps are taken for free until something fits, and where nothing does they lower the peak.
            let is_settled = self.best.is_valid() || self.steps >= FIRST_STEPS;
            if is_closed && is_settled {
                return StopReason::Optimal;
            } else if self.best.is_valid() && self.bound() >= self.best.cost * (1.0 - budget.gap) {
                return StopReason::Gap;
            } else if self.best.is_valid() && budget.cutoff.is_some_and(|cutoff| self.bound() >= cutoff as f64) {
                return StopReason::Cutoff;
            } else if let Some(reason) =
                budget.exhausted(self.work).filter(|&reason| is_settled || reason != StopReason::Work)
            {
                return reason;
            } else if is_settled
                && !self.best.is_valid()
                && let Some(reason) = is_hopeless(self.work)
            {
                return reason;
            }
        }
    }

    /// Runs tasks of equal work, each on its own copy of the best solution, and then takes what they found in order.
    fn round(&mut self, budget: &Budget) {
        let Self { network, dual, best, .. } = self;
        let network = *network;
        self.rounds += 1;
        // Rounds grow with the work so far, so that a search of any length ends with several of them.
        let share = (self.work / 32).min(200 * dual.messages.work).max(10 * dual.messages.work);
        let share = share.min(budget.work.saturating_sub(self.work) / TASKS + 1);
        let is_over = || budget.exhausted(0).is_some();
        let regions = Regions::new(network, dual, &is_over);
        // One case takes many steps, so branching waits until a task can afford them.
        if self.cases.is_none() && share >= Cases::STEPS as u64 * dual.messages.work {
            self.cases = Some(Cases::new(dual));
        }

        type Task<'a> = Box<dyn FnMut(&mut Assignment) -> u64 + Send + 'a>;
        let mut tasks: Vec<Task> = Vec::new();
        tasks.push(Box::new(|best| dual.step(network, best)));
        if let Some(cases) = &mut self.cases {
            tasks.push(Box::new(|best| cases.step(network, best, &is_over)));
        }
        for task in tasks.len() as u64..TASKS {
            let (regions, mut random) = (&regions, Rng::with_seed(self.rounds * TASKS + task));
            tasks.push(Box::new(move |best| regions.improve(best, share, &mut random)));
        }
        let run = |mut task: Task| {
            let (mut found, mut work) = (best.clone(), 0);
            while work < share && !is_over() {
                match task(&mut found) {
                    0 => break,
                    more => work += more,
                }
            }
            (found, work)
        };
        let results: Vec<(Assignment, u64)> = match share < WORTH_A_THREAD {
            true => tasks.into_iter().map(run).collect(),
            false => tasks.into_par_iter().with_max_len(1).map(run).collect(),
        };
        let start = best.clone();
        for (mut found, work) in results {
            self.work += work;
            if found.rank() < start.rank() {
                // The lesser of the two offers the other only what it changed.
                if found.rank() < best.rank() {
                    std::mem::swap(best, &mut found);
                }
                let pick = |variable: usize| if found.choices[variable] == start.choices[variable] { &*best } else { &found }.choices[variable];
                let proposal: Vec<u32> = (0..network.len()).map(pick).collect();
                self.work += fuse(network, &dual.prices, best, &proposal);
            }
        }
    }
}
