//! What a search found besides its winner.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::units::{bytes, count, seconds};

/// How many runners-up the text shows. JSON has them all.
const RUNNERS_UP_SHOWN: usize = 3;

/// The account of a search.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SearchSummary {
    /// The winner in users' words: `FSDP over 64, tensor parallel over 4`.
    pub strategy: String,
    /// Where the winner came from: `search`, `propagation`, or a classic strategy.
    pub source: String,
    /// The options that select the winner, if any do.
    pub option: Option<String>,
    /// The number of plans that were simulated.
    pub simulated: usize,
    /// The best plan under the additive cost model, on the winner's mesh if that was searched.
    pub estimate: Option<Estimate>,
    /// The other plans, best first.
    pub runners_up: Vec<RunnerUp>,
    /// A better plan that XLA cannot run as one SPMD module, and that therefore has to be asked for.
    pub alternative: Option<RunnerUp>,
    /// If nothing fits, what would.
    pub enough: Option<Enough>,
    /// Whether the search was stopped before its end.
    pub interrupted: bool,
}

/// A time under the additive cost model, which has no overlap, and so is not a simulated time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Estimate {
    /// The time of the best plan that was found.
    pub seconds: f64,
    /// No plan on that mesh takes less.
    pub lower_bound_seconds: f64,
    /// The memory that the model expects that plan to need on each device.
    pub peak_memory_bytes: u64,
}

/// A plan that did not win.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunnerUp {
    /// The plan in users' words, or nothing if it was not made.
    pub strategy: String,
    /// Where it came from.
    pub source: String,
    /// The options that select it, if any do.
    pub option: Option<String>,
    /// Its simulation, if it came that far.
    pub figures: Option<Figures>,
    /// How it compares with the winner.
    pub why: String,
}

/// What plans are compared by. Sizes are for one device.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Figures {
    /// The length of one step.
    pub step_seconds: f64,
    /// The part of it in which the core waits for collectives.
    pub communication_seconds: f64,
    /// The part in which it waits for other regions.
    pub bubble_seconds: f64,
    /// The FLOPs of matrix products and kernels.
    pub flops: f64,
    /// The bytes that collectives and sends move.
    pub bytes_sent: f64,
    /// The most memory in use at once.
    pub peak_memory_bytes: u64,
    /// The bytes of that which the device does not have; zero if the plan fits.
    pub excess_bytes: u64,
}

/// The smallest cluster of the same chip, by doubling, on which a plan is expected to fit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Enough {
    /// That cluster as `--cluster` spells it, or nothing if none that was tried would do.
    pub cluster: Option<String>,
    /// Its devices, or those of the largest that was tried.
    pub devices: usize,
    /// The memory that each is expected to need.
    pub peak_memory_bytes: u64,
    /// Whether that takes dropping the mesh, the annotations and the pins that were given.
    pub is_unpinned: bool,
}

impl SearchSummary {
    /// The titles and lines that go below a plan's figures.
    pub(crate) fn sections(&self) -> [(&'static str, Vec<String>); 4] {
        let (plans, source) = (count(self.simulated, "plan"), &self.source);
        let mut account = Vec::new();
        if self.simulated > 0 {
            let cut_short = if self.interrupted { "INTERRUPTED; " } else { "" };
            account.push(format!("{cut_short}{plans} simulated, and the best is from {source}"));
            account.extend(telling(&self.option));
            account.extend(self.estimate.as_ref().map(Estimate::to_string));
        }
        let shown = self
            .runners_up
            .iter()
            .take(RUNNERS_UP_SHOWN)
            .flat_map(|plan| [plan.to_string()].into_iter().chain(telling(&plan.option)));
        let alternative = self.alternative.iter().flat_map(|plan| {
            let how =
                plan.option.as_ref().map(|option| format!("XLA cannot run it as one module; select it with {option}"));
            [plan.to_string()].into_iter().chain(how)
        });
        [
            ("Search", account),
            ("Others", shown.chain(crate::summary::and_more(self.runners_up.len(), RUNNERS_UP_SHOWN)).collect()),
            ("Faster", alternative.collect()),
            ("To fit", self.enough.iter().map(Enough::to_string).collect()),
        ]
    }
}

/// A line for the options that select a plan, unless its source says as much.
fn telling(option: &Option<String>) -> Option<String> {
    option.as_ref().filter(|option| !option.starts_with("--strategy")).map(|option| format!("  {option}"))
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (time, bound) = (seconds(self.seconds), seconds(self.lower_bound_seconds));
        let gap = if self.gap() < 10.0 { format!("{:.1}%", 100.0 * self.gap()) } else { "over 1000%".into() };
        write!(f, "gap {gap} in the cost model, which has no overlap: {time} against a bound of {bound}")
    }
}

impl fmt::Display for RunnerUp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { strategy, source, why, .. } = self;
        if strategy.is_empty() { write!(f, "{source}: {why}") } else { write!(f, "{strategy} ({source}): {why}") }
    }
}

impl fmt::Display for Enough {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (peak, devices) = (bytes(self.peak_memory_bytes as f64), count(self.devices, "device"));
        let terms = if self.is_unpinned { " with --ignore-annotations and no --mesh or --shard" } else { "" };
        match &self.cluster {
            Some(cluster) => write!(f, "--cluster {cluster} should do{terms}, at about {peak} a device"),
            None => {
                write!(f, "no larger cluster was found that would do: with {devices}, each still needs about {peak}")
            }
        }
    }
}

impl Estimate {
    /// How far the time is above the bound: 0.01 is 1%.
    pub fn gap(self) -> f64 {
        let excess = self.seconds - self.lower_bound_seconds;
        // A bound of zero says nothing, and JSON has no infinity.
        if excess > 0.0 { excess / self.lower_bound_seconds.max(self.seconds * f64::EPSILON) } else { 0.0 }
    }
}

impl Figures {
    /// Plans that fit come first, by time. The others follow by how much memory they lack.
    pub(crate) fn rank(&self, other: &Self) -> std::cmp::Ordering {
        self.excess_bytes.cmp(&other.excess_bytes).then(self.step_seconds.total_cmp(&other.step_seconds))
    }

    /// Whether the plan fits in memory.
    pub fn fits(&self) -> bool {
        self.excess_bytes == 0
    }
}
