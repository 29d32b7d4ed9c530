//! Partitions and simulates candidates in parallel, and picks one. The result does not depend on the threads.

use std::sync::{Mutex, PoisonError};

use rayon::iter::{ParallelBridge, ParallelIterator};
use shardwright_partitioner::{self as partitioner, Shardings};

use super::roles::{Usage, batch_of};
use super::{Estimate, Figures, Progress, RunnerUp, SearchSummary, Watch};
use crate::Cause;
use crate::pipeline::Pipeline;
use crate::units::{bytes, flops, percent, seconds};

/// Times within this factor of the best count as equal, since the simulator cannot tell them apart for sure.
const TIE: f64 = 1.01;
/// About what a TPU computes while it sends one byte. It ranks plans of equal time.
const FLOPS_PER_BYTE: f64 = 1000.0;

/// A plan that has yet to be made.
pub(crate) struct Candidate<'a> {
    /// Where it comes from, such as `propagation`.
    pub label: String,
    /// The options that select it, if any do.
    pub option: Option<String>,
    /// Whether it may win: XLA can run it as one SPMD module, or the user asked for a plan of its kind.
    pub may_win: bool,
    make: Box<dyn FnOnce() -> Result<Sharded, Cause> + Send + 'a>,
}

/// An optimized program with a layout for each value.
pub(crate) struct Sharded {
    pub pipeline: Pipeline<'static>,
    pub shardings: Shardings,
}

/// The candidates that have run so far, numbered in the order in which they were given.
pub(crate) struct Contest {
    watch: Watch,
    entries: Vec<Entry>,
    dismissed: Vec<RunnerUp>,
}

/// The best plan of a contest.
pub(crate) struct Winner {
    /// The candidate's number.
    pub number: usize,
    /// Its plan, with the contest's account in `search`.
    pub pipeline: Pipeline<'static>,
}

struct Entry {
    label: String,
    option: Option<String>,
    may_win: bool,
    strategy: String,
    /// What a search of its own found, if it had one.
    estimate: Option<Estimate>,
    /// Nothing until it has run.
    outcome: Option<Result<Figures, Cause>>,
    /// Dropped once it cannot win, since a large plan takes hundreds of megabytes.
    plan: Option<Pipeline<'static>>,
}

impl<'a> Candidate<'a> {
    /// A candidate that may win, and that no option selects.
    pub fn new(label: impl Into<String>, make: impl FnOnce() -> Result<Sharded, Cause> + Send + 'a) -> Self {
        Self { label: label.into(), option: None, may_win: true, make: Box::new(make) }
    }

    /// The same, selected by `option`.
    pub fn with_option(self, option: impl Into<String>) -> Self {
        Self { option: Some(option.into()), ..self }
    }
}

impl Sharded {
    /// Completes the annotations of an optimized program by propagation.
    pub fn propagated(pipeline: Pipeline<'static>) -> Result<Self, Cause> {
        Ok(Self { shardings: partitioner::propagate(&pipeline.module, &pipeline.cluster)?, pipeline })
    }
}

impl Contest {
    /// Starts a search, which lasts until the contest is dropped.
    pub fn new(watch: &Watch) -> Self {
        watch.tell(Progress::Solving);
        Self { watch: watch.clone(), entries: Vec::new(), dismissed: Vec::new() }
    }

    /// Runs one round of `candidates`, starting them in order, and gives the figures of each that has any. After a stop,
    /// they run only until there is a plan.
    pub fn run(&mut self, candidates: Vec<Candidate>) -> Vec<Option<Figures>> {
        let first = self.entries.len();
        let mut makers = Vec::new();
        for Candidate { label, option, may_win, make } in candidates {
            self.entries.push(Entry {
                label,
                option,
                may_win,
                strategy: String::new(),
                estimate: None,
                outcome: None,
                plan: None,
            });
            makers.push(make);
        }
        self.tell();
        let shared = Mutex::new(&mut *self);
        let contest = || shared.lock().unwrap_or_else(PoisonError::into_inner);
        (first..).zip(makers).par_bridge().for_each(|(number, make)| {
            if contest().is_over() {
                return;
            }
            let tried = make().and_then(|Sharded { pipeline, shardings }| pipeline.try_out(shardings));
            let tried = tried.map(|(plan, figures)| (describe(&plan), plan, figures));
            let losers = contest().record(number, tried);
            drop(losers);
        });
        self.entries[first..].iter().map(Entry::figures).collect()
    }

    /// Lets a candidate lose unmade, since its arguments alone take `excess_bytes` more than a device has. It gets no number.
    pub fn dismiss(&mut self, candidate: Candidate, excess_bytes: u64) {
        let why = format!("over memory by {} with its arguments alone", bytes(excess_bytes as f64));
        let Candidate { label: source, option, .. } = candidate;
        self.dismissed.push(RunnerUp { strategy: String::new(), source, option, figures: None, why });
    }

    /// The number that the next candidate gets.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// The number and the figures of the candidate that would win now.
    pub fn leader(&self) -> Option<(usize, Figures)> {
        self.best(|entry| entry.may_win)
    }

    /// The winner, or the first candidate's error if all failed.
    pub fn finish(&mut self) -> Result<Winner, Cause> {
        let Some((number, won)) = self.leader() else {
            let failure = self.entries.drain(..).filter(|entry| entry.may_win).find_map(|entry| entry.outcome?.err());
            return Err(failure.expect("a contest has a candidate that may win"));
        };
        let other = self.best(|entry| !entry.may_win);
        let other =
            other.filter(|(_, other)| other.fits() && (!won.fits() || other.step_seconds * TIE < won.step_seconds));
        let other = other.map(|(number, _)| number);

        let ran = self.entries.iter().enumerate().filter(|(_, entry)| entry.outcome.is_some());
        let mut losers: Vec<_> =
            ran.filter(|&(at, _)| at != number && Some(at) != other).map(|(_, entry)| entry).collect();
        losers.sort_by(|a, b| match (a.figures(), b.figures()) {
            (Some(a), Some(b)) => a.rank(&b),
            (a, b) => a.is_none().cmp(&b.is_none()),
        });
        // Several candidates often come to the same plan.
        losers.retain(|entry| entry.figures() != Some(won));
        losers.dedup_by(|a, b| a.figures().is_some() && a.figures() == b.figures());
        let summary = SearchSummary {
            strategy: self.entries[number].strategy.clone(),
            source: self.entries[number].label.clone(),
            option: self.entries[number].option.clone(),
            simulated: self.entries.iter().filter_map(Entry::figures).count(),
            estimate: self.entries[number].estimate.or(self.entries.iter().find_map(|entry| entry.estimate)),
            runners_up: losers.iter().map(|entry| entry.against(&won)).chain(self.dismissed.drain(..)).collect(),
            alternative: other.map(|other| self.entries[other].against(&won)),
            interrupted: self.watch.is_stopped(),
            ..SearchSummary::default()
        };
        let mut pipeline = self.entries[number].plan.take().expect("a plan that can win is kept");
        pipeline.search = Some(summary);
        Ok(Winner { number, pipeline })
    }

    fn is_over(&self) -> bool {
        self.watch.is_stopped() && self.leader().is_some()
    }

    /// Enters a candidate's outcome, and gives back the plans that can no longer win.
    fn record(
        &mut self,
        number: usize,
        tried: Result<(String, Pipeline<'static>, Figures), Cause>,
    ) -> Vec<Pipeline<'static>> {
        let entry = &mut self.entries[number];
        entry.outcome = Some(tried.map(|(strategy, plan, figures)| {
            entry.estimate = plan.search.as_ref().and_then(|search| search.estimate);
            (entry.strategy, entry.plan) = (strategy, Some(plan));
            figures
        }));
        self.tell();
        let first = self.first(|entry| entry.may_win);
        let can_win = |entry: &Entry| entry.may_win && entry.figures().zip(first).is_some_and(|(a, b)| ties(&a, &b));
        self.entries.iter_mut().filter(|entry| !can_win(entry)).filter_map(|entry| entry.plan.take()).collect()
    }

    fn tell(&self) {
        self.watch.tell(Progress::Simulating {
            done: self.entries.iter().filter(|entry| entry.outcome.is_some()).count(),
            total: self.entries.len(),
            best_seconds: self.first(|entry| entry.may_win).filter(Figures::fits).map(|first| first.step_seconds),
        });
    }

    /// The figures that rank first among the entries that `are_in`.
    fn first(&self, are_in: impl Fn(&Entry) -> bool) -> Option<Figures> {
        self.entries.iter().filter(|entry| are_in(entry)).filter_map(Entry::figures).min_by(Figures::rank)
    }

    /// The cheapest of the entries that tie with the first, and of equal ones the earliest.
    fn best(&self, are_in: impl Fn(&Entry) -> bool) -> Option<(usize, Figures)> {
        let first = self.first(&are_in)?;
        let entries = self.entries.iter().enumerate().filter(|(_, entry)| are_in(entry));
        let tied = entries.filter_map(|(number, entry)| Some((number, entry.figures().filter(|it| ties(it, &first))?)));
        tied.min_by(|(_, a), (_, b)| price(a).total_cmp(&price(b)).then(a.rank(b)))
    }
}

impl Drop for Contest {
    fn drop(&mut self) {
        self.watch.tell(Progress::Finished);
    }
}

impl Entry {
    fn figures(&self) -> Option<Figures> {
        self.outcome.as_ref()?.as_ref().ok().copied()
    }

    fn against(&self, winner: &Figures) -> RunnerUp {
        let why = match &self.outcome {
            Some(Ok(figures)) => compare(figures, winner),
            Some(Err(cause)) => format!("failed: {cause}"),
            None => "not tried".into(),
        };
        let (strategy, source, option) = (self.strategy.clone(), self.label.clone(), self.option.clone());
        RunnerUp { strategy, source, option, figures: self.figures(), why }
    }
}

fn describe(plan: &Pipeline) -> String {
    let usage = plan.partitioned().map(|partitioned| Usage::of(partitioned, &batch_of(plan.module.main())));
    usage.map(|usage| usage.describe(plan.options.model.stages() > 1)).unwrap_or_default()
}

fn ties(figures: &Figures, first: &Figures) -> bool {
    figures.excess_bytes == first.excess_bytes && figures.step_seconds <= first.step_seconds * TIE
}

fn price(figures: &Figures) -> f64 {
    figures.flops + FLOPS_PER_BYTE * figures.bytes_sent
}

/// How a plan differs from the winner, by what decides between them.
fn compare(plan: &Figures, winner: &Figures) -> String {
    let delay = plan.step_seconds - winner.step_seconds;
    if plan.excess_bytes > winner.excess_bytes {
        format!("over memory by {}", bytes(plan.excess_bytes as f64))
    } else if plan.excess_bytes < winner.excess_bytes {
        format!("needs {} and takes {}", bytes(plan.peak_memory_bytes as f64), seconds(plan.step_seconds))
    } else if plan.step_seconds * TIE < winner.step_seconds {
        format!("{} less time, {} a step", percent(-delay, winner.step_seconds), seconds(plan.step_seconds))
    } else if plan.step_seconds > winner.step_seconds * TIE {
        let waiting = plan.communication_seconds - winner.communication_seconds;
        let bubble = plan.bubble_seconds - winner.bubble_seconds;
        let parts =
            [(delay - waiting - bubble, "computing"), (waiting, "waiting for collectives"), (bubble, "in the bubble")];
        let (part, what) = parts.into_iter().fold(parts[0], |most, next| if next.0 > most.0 { next } else { most });
        let slower = match plan.step_seconds / winner.step_seconds {
            times @ 2.0..1e6 => format!("{times:.1}x as slow"),
            ..2.0 => format!("{} slower", percent(delay, winner.step_seconds)),
            _ => "slower".into(),
        };
        format!("{slower}, with {} more {what}", seconds(part))
    } else if plan.bytes_sent > winner.bytes_sent {
        format!("as fast, but sends {} more", bytes(plan.bytes_sent - winner.bytes_sent))
    } else if plan.flops > winner.flops {
        format!("as fast, but computes {} more", flops(plan.flops - winner.flops))
    } else {
        "no faster".into()
    }
}
