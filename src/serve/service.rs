//! The figures of a service.

use std::fmt::{self, Display, Formatter};

use serde::Serialize;

use crate::summary::section;
use crate::units::{bytes, count, large, percent, seconds};

/// What [`serve`](super::serve) gives. Times are those of a request that waits in no queue.
#[derive(Clone, Debug, Serialize)]
pub struct Service {
    /// The tokens of a prompt.
    pub prompt: usize,
    /// The tokens that a request generates.
    pub generate: usize,
    /// The time to the first token: prefill, and the cache's way to the decoding slice.
    pub first_token_seconds: f64,
    /// The time for each further token, with the prefills that interrupt decoding.
    pub token_seconds: f64,
    /// The requests that are served in a second.
    pub requests_per_second: f64,
    /// The tokens that are generated in a second, for each chip of both phases.
    pub tokens_per_second_per_chip: f64,
    /// The most sequences whose caches fit at their full length.
    pub largest_batch: usize,
    /// Whether both phases fit in memory.
    pub fits: bool,
    /// Whether the times are within the limits.
    pub within_limits: bool,
    /// The time that a cache takes between the slices, if there are two.
    pub transfer_seconds: Option<f64>,
    /// One step of prefill.
    pub prefill: Phase,
    /// One step of decoding.
    pub decode: Phase,
}

/// One step of one phase.
#[derive(Clone, Debug, Serialize)]
pub struct Phase {
    /// Its cluster.
    pub cluster: String,
    /// Its strategy, as `--parallel` spells it.
    pub parallel: String,
    /// Its sequences.
    pub batch: usize,
    /// Its time.
    pub step_seconds: f64,
    /// The most memory that a device needs, with what the other phase keeps there.
    pub peak_memory_bytes: u64,
    /// A device's memory.
    pub memory_limit_bytes: Option<u64>,
    /// The share of its cluster's time that it takes.
    pub busy: f64,
    #[serde(skip)]
    pub(super) argument_bytes: u64,
    /// The bytes of one sequence's cache, on all devices together.
    #[serde(skip)]
    pub(super) cache_bytes: f64,
    /// The number of copies of the model that share the batch.
    #[serde(skip)]
    pub(super) replicas: usize,
}

impl Phase {
    pub(super) fn load(&self) -> f64 {
        self.memory_limit_bytes.map_or(0.0, |limit| self.peak_memory_bytes as f64 / limit as f64)
    }

    fn lines(&self) -> [String; 2] {
        let limit = self.memory_limit_bytes.map(|limit| format!(" of {}", bytes(limit as f64))).unwrap_or_default();
        let (step, peak) = (seconds(self.step_seconds), bytes(self.peak_memory_bytes as f64));
        let verdict = if self.load() > 1.0 { ": DOES NOT FIT" } else { "" };
        [
            format!("{}, --parallel {}, busy {}", self.cluster, self.parallel, percent(self.busy, 1.0)),
            format!("{step} for {}, in {peak}{limit}{verdict}", count(self.batch, "sequence")),
        ]
    }
}

impl Service {
    /// Whether it fits, and is within the limits.
    pub fn holds(&self) -> bool {
        self.fits && self.within_limits
    }

    pub(super) fn memory_load(&self) -> f64 {
        self.prefill.load().max(self.decode.load())
    }
}

impl Display for Service {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (prompt, generate) = (count(self.prompt, "token"), self.generate);
        section(f, "Requests", [format!("{prompt} in and {generate} out; {:.3} a second", self.requests_per_second)])?;
        let (first, each) = (seconds(self.first_token_seconds), seconds(self.token_seconds));
        let verdict = if self.within_limits { "" } else { ": OVER THE LIMIT" };
        section(f, "Latency", [format!("{first} to the first token, and {each} for each after it{verdict}")])?;
        section(f, "Speed", [format!("{} tokens a second for each chip", large(self.tokens_per_second_per_chip))])?;
        section(
            f,
            "Batch",
            [format!("{}; the largest whose cache fits is {}", self.decode.batch, self.largest_batch)],
        )?;
        section(f, "Prefill", self.prefill.lines())?;
        section(f, "Transfer", self.transfer_seconds.map(|it| format!("{} for each cache", seconds(it))))?;
        section(f, "Decode", self.decode.lines())
    }
}
