//! `sweep`: one plan for each combination of some options' values.

mod plot;
mod table;

use std::str::FromStr;
use std::sync::atomic::{AtomicUsize, Ordering};

use clap::{Args, Command};
use indexmap::IndexMap;
use rayon::prelude::*;
use serde::Serialize;

use crate::overwrite::InputFiles;
use crate::summary::as_object;
use crate::{Cause, Error, Options, Program, Service, Summary, SyntaxError, Watch, Workload, plan, serve, set_options};

/// The most points of a sweep.
const MAX_POINTS: usize = 1_000_000;
/// The options in whose values a comma has a meaning of its own.
const LISTS: [&str; 10] =
    ["prefill-parallel", "mesh", "parallel", "shard", "devices", "remat", "offload", "slow", "no-rule", "set"];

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
    /// The number of the fastest point that fits, from zero: for a model, in tokens a second. Of services, the one with the most throughput within
    /// the limits.
    pub best: Option<usize>,
    #[serde(skip)]
    inputs: InputFiles,
}

/// One combination of values.
#[derive(Clone, Debug, Serialize)]
pub struct Point {
    /// Each option with its value.
    #[serde(serialize_with = "as_object")]
    pub options: Vec<(String, String)>,
    /// Its plan's figures, unless it failed or is a service.
    #[serde(flatten)]
    pub outcome: Option<Outcome>,
    /// Its figures if it is a service.
    #[serde(flatten)]
    pub service: Option<Service>,
    /// Why it failed.
    pub error: Option<String>,
    /// Whether it fits, and no other point is as fast in as little memory, or serves as much as quickly.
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
    /// The step times the cluster's chips, which is what it costs.
    pub chip_seconds: f64,
    pub tokens_per_second_per_chip: Option<f64>,
    /// The search's winner, or else the mesh.
    pub strategy: String,
    /// The number of ops that the time leaves out.
    pub uncosted: usize,
}

/// Plans every combination of `variations` over `options`, on all cores, as services if there is a `workload`.
/// Variations of one name add up. `progress` is told the points that are done, and their total.
/// A point that fails is no error: it has the reason.
pub fn sweep(
    program: &Program,
    variations: &[Variation],
    workload: Option<&Workload>,
    options: &Options,
    progress: &(dyn Fn(usize, usize) + Sync),
) -> Result<Sweep, Error> {
    let mut axes = IndexMap::<&str, Vec<&str>>::new();
    for Variation { name, values } in variations {
        axes.entry(name).or_default().extend(values.iter().map(String::as_str));
    }
    // A mistyped name or value is the user's to fix, and not one more row.
    for (name, value) in axes.iter().flat_map(|(name, values)| values.iter().map(move |value| (*name, *value))) {
        apply(&mut Options::default(), workload.cloned().as_mut(), name, value)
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
        let mut point = Point { options: settings, outcome: None, service: None, error: None, on_frontier: false };
        point.error = point.plan(program, workload.cloned(), quiet.clone()).err();
        progress(done.fetch_add(1, Ordering::Relaxed) + 1, total);
        point
    };
    let points = (0..total).into_par_iter().with_max_len(1).map(point).collect();
    Ok(Sweep::of(points, input_files(program, variations, workload, options)))
}

/// The files that a sweep reads. Any value may name one.
pub(crate) fn input_files(
    program: &Program,
    variations: &[Variation],
    workload: Option<&Workload>,
    options: &Options,
) -> InputFiles {
    let values = variations.iter().flat_map(|variation| &variation.values);
    let names = values.chain(workload.and_then(|workload| workload.prefill_cluster.as_ref()));
    InputFiles::of(program, options).and(names.map(|name| name.trim()))
}

fn apply(options: &mut Options, workload: Option<&mut Workload>, name: &str, value: &str) -> Result<(), SyntaxError> {
    let is_of_serving =
        || Workload::augment_args(Command::new("")).get_arguments().any(|it| it.get_id() == &name.replace('-', "_"));
    match workload.filter(|_| is_of_serving()) {
        Some(workload) => set_options(workload, [(name, value)]),
        None if name.contains('.') => set_options(options, [("set", &*format!("{name}={value}"))]),
        None => set_options(options, [(name, value)]),
    }
}

impl Point {
    fn plan(&mut self, program: &Program, mut workload: Option<Workload>, mut options: Options) -> Result<(), String> {
        let mut set = std::mem::take(&mut options.set);
        for (name, value) in &self.options {
            apply(&mut options, workload.as_mut(), name, value).map_err(|why| why.to_string())?;
            set.append(&mut options.set);
        }
        options.set = set;
        match workload {
            _ if options.watch.is_stopped() => return Err("the sweep was interrupted".into()),
            Some(workload) => serve(program, &workload, &options).map(|service| self.service = Some(service)),
            None => {
                plan(program, &options).map(|plan| self.outcome = Some(Outcome::of(plan.summary, plan.cluster.chips())))
            }
        }
        .map_err(|error| error.to_string())
    }

    /// The figure that matters most and the one that it trades against, both better when less, if the point fits.
    fn costs(&self) -> Option<(f64, f64)> {
        let planned =
            self.outcome.as_ref().filter(|it| it.fits).map(|it| (it.step_seconds, it.peak_memory_bytes as f64));
        planned.or(self
            .service
            .as_ref()
            .filter(|it| it.fits)
            .map(|it| (-it.tokens_per_second_per_chip, it.token_seconds)))
    }
}

impl Sweep {
    fn of(mut points: Vec<Point>, inputs: InputFiles) -> Self {
        let mut fitting: Vec<_> =
            points.iter().enumerate().filter_map(|(at, point)| Some((point.costs()?, at))).collect();
        fitting.sort_by(|(a, _), (b, _)| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
        let mut least = f64::INFINITY;
        for &((_, second), at) in &fitting {
            points[at].on_frontier = second < least;
            least = least.min(second);
        }
        // Steps of different batches compare by their tokens.
        let tokens = |at: usize| points[at].outcome.as_ref().and_then(|it| it.tokens_per_second).unwrap_or(0.0);
        fitting.sort_by(|a, b| tokens(b.1).total_cmp(&tokens(a.1)));
        let best = fitting.iter().map(|&(_, at)| at).find(|&at| points[at].service.as_ref().is_none_or(Service::holds));
        Self { points, best, inputs }
    }

    fn is_of_services(&self) -> bool {
        self.points.iter().any(|point| point.service.is_some())
    }
}

impl Outcome {
    fn of(summary: Summary, chips: usize) -> Self {
        let tokens_per_second = summary.model.map(|model| model.tokens_per_second);
        let mesh: Vec<_> = summary.mesh.iter().map(|(name, size)| format!("{name}={size}")).collect();
        Self {
            step_seconds: summary.step_seconds,
            peak_memory_bytes: summary.peak_memory_bytes,
            fits: summary.fits,
            bytes_sent_per_device: summary.bytes_sent_per_device,
            communication_seconds: summary.time.communication_seconds,
            utilization: summary.utilization,
            tokens_per_second,
            devices: summary.devices,
            chip_seconds: summary.step_seconds * chips as f64,
            tokens_per_second_per_chip: tokens_per_second.map(|tokens| tokens / chips as f64),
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
