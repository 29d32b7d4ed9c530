//! Equality saturation, region by region.
//!
//! A region is read into an e-graph and saturated ([`saturate`]). Its classes are put in an order that rules out
//! cycles ([`order`]), each gets the term that makes the whole graph cheapest ([`extract`], by [`cost`]), and the
//! chosen terms are written back in the input's order ([`emit`]). That is done once for equal [`regions`], and for the
//! equal [`parts`] of a large one; and again, with more ops left alone, if the result outgrows the [`memory`].

mod cost;
mod emit;
mod explain;
mod extract;
mod memory;
mod order;
mod parts;
mod regions;
mod saturate;
mod savings;

use std::collections::BTreeMap;

use shardwright_cluster::Cluster;
use shardwright_graph::{Module, Region};

pub use self::explain::Explanation;
use self::memory::Room;
pub(crate) use self::saturate::is_boundary;
use crate::rules::RuleSet;
use crate::{Rewrite, RuleFile};

/// Which rules to use, and for how long.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Options {
    /// Whether to use the rules that assume finite values, ignore the sign of zero or change rounding.
    pub fast_math: bool,
    /// More rules in Rust, which are tried after the built-in ones.
    pub added: Vec<&'static Rewrite>,
    /// More rules from a file, which are tried last.
    pub loaded: RuleFile,
    /// The names of [`rules`](crate::rules()) and loaded rules to leave out.
    pub disabled: Vec<String>,
    /// Whether to fill [`Report::explanations`].
    pub explain: bool,
    /// How many times a rule may be tried, on average, for each op of a region.
    pub work_per_op: usize,
}

/// What [`optimize`] did.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    /// Why the search ended.
    pub stop: Stop,
    /// For each rule that fired, how many new equalities it found.
    pub fired: BTreeMap<&'static str, usize>,
    /// The estimated seconds that each rule saved, on whole tensors and with each op counted once. What merging equal
    /// ops saved is under `None`.
    pub saved_seconds: BTreeMap<Option<&'static str>, f64>,
    /// Why each rewritten value equals the input's, region by region.
    pub explanations: Vec<Explanation>,
    /// How many times a rule was tried.
    pub work: usize,
    /// The number of ops in the input.
    pub ops_before: usize,
    /// The number of ops in the result.
    pub ops_after: usize,
}

/// Why saturation ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stop {
    /// In every region, no rule had anything more to add.
    #[default]
    Saturated,
    /// Some region used up its budget of work.
    Budget,
}

/// The e-graph of a region, and what was chosen from it.
struct Solved {
    saturated: saturate::Saturated,
    choices: extract::Choices,
    report: Report,
}

/// An equal module that costs no more on `cluster`. The input must be valid and [inlined](crate::inline()).
pub fn optimize(module: &Module, cluster: &Cluster, options: &Options) -> (Module, Report) {
    let (main, rules) = (module.main(), &RuleSet::new(options));
    let (body, report) = match cluster.memory_bytes() {
        None => optimize_region(&main.body, cluster, rules, options),
        Some(bytes) => {
            let donations: Vec<_> = main.arguments.iter().map(|port| port.donation).collect();
            let room = Room { bytes: Some(bytes.saturating_mul(cluster.devices() as u64)), donations: &donations };
            regions::optimize_within(&main.body, room, cluster, rules, options)
        }
    };
    let optimized = module.with_body(body);
    let report = Report { ops_before: module.op_count(), ops_after: optimized.op_count(), ..report };
    (optimized, report)
}

impl Default for Options {
    fn default() -> Self {
        Self {
            fast_math: false,
            explain: false,
            added: Vec::new(),
            loaded: RuleFile::default(),
            disabled: Vec::new(),
            work_per_op: 200,
        }
    }
}

impl Options {
    /// Whether a rule is in use.
    pub(crate) fn allows(&self, name: &str, needs_fast_math: bool) -> bool {
        (self.fast_math || !needs_fast_math) && self.disabled.iter().all(|disabled| disabled != name)
    }
}

impl Report {
    /// Adds the report of a region or a part. What was only done for the first of its kind counts once.
    fn absorb(&mut self, inner: &Self, is_first: bool) {
        self.stop = self.stop.max(inner.stop);
        if is_first {
            self.work += inner.work;
            self.explanations.extend_from_slice(&inner.explanations);
        }
        inner.fired.iter().for_each(|(rule, count)| *self.fired.entry(rule).or_default() += count);
        inner.saved_seconds.iter().for_each(|(&rule, saved)| *self.saved_seconds.entry(rule).or_default() += saved);
    }
}

/// Optimizes a region and those within it, with no limit on memory.
pub(crate) fn optimize_region(
    region: &Region,
    cluster: &Cluster,
    rules: &RuleSet,
    options: &Options,
) -> (Region, Report) {
    regions::optimize_within(region, Room { bytes: None, donations: &[] }, cluster, rules, options)
}
