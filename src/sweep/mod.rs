//! `sweep`: one plan for each combination of some options' values.

mod plot;
mod table;

use std::str::FromStr;
use std::sync::atomic::{AtomicUsize, Ordering};

use indexmap::IndexMap;
use rayon::prelude::*;
use serde::Serialize;

use crate::summary::as_object;
use crate::{Cause, Error, Options, Program, Summary, SyntaxError, Watch, plan, set_options};

/// The most points of a sweep.
const MAX_POINTS: usize = 1_000_000;
/// The options in whose values a comma has a meaning of its own.
const LISTS: [&str; 9] = ["mesh", "parallel", "shard", "devices", "remat", "offload", "slow", "no-rule", "set"];

/// Values for an option or for a key of a cluster file, written `NAME=VALUE,...`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Variation {
    /// The option without its dashes, or a dotted key such as `chip.memory.bytes_per_second`.
    pub name: String,
    /// Its values.
    pub values: Vec<String>,
}

/// What [`sweep`] gives.
#[derive(Clone, Debug, Serialize)]
pub struct Sweep {
    /// Every point. The last option changes fastest.
    pub points: Vec<Point>,
    /// The number of the fastest point that fits, from zero.
    pub best: Option<usize>,
}

/// One combination of values.
#[derive(Clone, Debug, Serialize)]
pub struct Point {
    /// Each option with its value.
    #[serde(serialize_with = "as_object")]
    pub options: Vec<(String, String)>,
    /// Its plan's figures, unless it failed.
    #[serde(flatten)]
    pub outcome: Option<Outcome>,
    /// Why it failed.
    pub error: Option<String>,
    /// Whether it fits, and no other point is as fast in as little memory.
    pub on_frontier: bool,
}

/// The figures of one point, under the keys of `plan --json`.
#[derive(Clone, Debug, Serialize)]
#[expect(missing_docs, reason = "`Summary` describes them")]
pub struct Outcome {
    pub step_seconds: f64,
    pub peak_memory_bytes: u64,
    pub fits: bool,
    pub bytes_sent_per_device: u64,
    pub communication_seconds: f64,
    pub utilization: f64,
    pub tokens_per_second: Option<f64>,
    pub devices: usize,
    /// The search's winner, or else the mesh.
    pub strategy: String,
    /// The number of ops that the time leaves out.
    pub uncosted: usize,
}

/// Plans every combination of `variations` over `options`, on all cores. Variations of one name add up. `progress` is
/// told the points that are done, and their total. A point that fails is no error: it has the reason.
pub fn sweep(
    program: &Program,
    variations: &[Variation],
    options: &Options,
    progress: &(dyn Fn(usize, usize) + Sync),
) -> Result<Sweep, Error> {
    let mut axes = IndexMap::<&str, Vec<&str>>::new();
    for Variation { name, values } in variations {
        axes.entry(name).or_default().extend(values.iter().map(String::as_str));
    }
    // A mistyped name or value is the user's to fix, and not one more row.
    for (name, value) in axes.iter().flat_map(|(name, values)| values.iter().map(move |value| (*name, *value))) {
        apply(&mut Options::default(), name, value)
            .map_err(|why| Cause::Variation(format!("{name}={value}: {why}")))?;
    }
    let total = axes.values().try_fold(1, |total: usize, values| total.checked_mul(values.len()));
    let Some(total) = total.filter(|total| (1..=MAX_POINTS).contains(total)) else {
        return Err(Cause::Variation(format!("must give from 1 to {MAX_POINTS} points")).into());
    };
    let (done, stop) = (AtomicUsize::new(0), &options.watch.stop);
    let quiet = Options { watch: Watch { stop: stop.clone(), progress: None }, ..options.clone() };
    let point = |mut number: usize| {
        let mut settings = Vec::new();
        for (name, values) in axes.iter().rev() {
            settings.insert(0, (name.to_string(), values[number % values.len()].to_string()));
            number /= values.len();
        }
        let planned = try_point(program, &quiet, &settings);
        progress(done.fetch_add(1, Ordering::Relaxed) + 1, total);
        Point { options: settings, error: planned.as_ref().err().cloned(), outcome: planned.ok(), on_frontier: false }
    };
    Ok(Sweep::of((0..total).into_par_iter().with_max_len(1).map(point).collect()))
}

fn try_point(program: &Program, base: &Options, settings: &[(String, String)]) -> Result<Outcome, String> {
    let mut options = base.clone();
    settings.iter().try_for_each(|(name, value)| apply(&mut options, name, value)).map_err(|why| why.to_string())?;
    let summary = (!base.watch.is_stopped()).then(|| plan(program, &options).map(|plan| plan.summary));
    match summary.filter(|_| !base.watch.is_stopped()) {
        Some(summary) => summary.map(Outcome::of).map_err(|error| error.to_string()),
        None => Err("the sweep was interrupted".into()),
    }
}

fn apply(options: &mut Options, name: &str, value: &str) -> Result<(), SyntaxError> {
    if !name.contains('.') {
        return set_options(options, [(name, value)]);
    }
    options.set.push(format!("{name}={value}"));
    Ok(())
}

impl Sweep {
    fn of(mut points: Vec<Point>) -> Self {
        let figures = |(at, point): (usize, &Point)| {
            point.outcome.as_ref().filter(|it| it.fits).map(|it| (it.step_seconds, it.peak_memory_bytes, at))
        };
        let mut fitting: Vec<_> = points.iter().enumerate().filter_map(figures).collect();
        fitting.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
        let mut least = u64::MAX;
        for &(_, bytes, at) in &fitting {
            points[at].on_frontier = bytes < least;
            least = least.min(bytes);
        }
        Self { points, best: fitting.first().map(|&(.., at)| at) }
    }
}

impl Outcome {
    fn of(summary: Summary) -> Self {
        let mesh: Vec<_> = summary.mesh.iter().map(|(name, size)| format!("{name}={size}")).collect();
        Self {
            step_seconds: summary.step_seconds,
            peak_memory_bytes: summary.peak_memory_bytes,
            fits: summary.fits,
            bytes_sent_per_device: summary.bytes_sent_per_device,
            communication_seconds: summary.time.communication_seconds,
            utilization: summary.utilization,
            tokens_per_second: summary.model.map(|model| model.tokens_per_second),
            devices: summary.devices,
            strategy: summary.search.map(|it| it.strategy).filter(|it| !it.is_empty()).unwrap_or(mesh.join(",")),
            uncosted: summary.uncosted.len(),
        }
    }
}

impl FromStr for Variation {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        let parts = text.split_once('=').map(|(name, values)| (name.trim().trim_start_matches('-'), values.trim()));
        let (name, values) = parts
            .filter(|(name, values)| !name.is_empty() && !values.is_empty())
            .ok_or_else(|| SyntaxError("expected NAME=VALUE,..., as in `batch=256,512`".into()))?;
        let values = match LISTS.contains(&&*name.replace('_', "-")) {
            true => vec![values.into()],
            false => values.split_terminator(',').map(|value| value.trim().into()).collect(),
        };
        Ok(Self { name: name.into(), values })
    }
}
