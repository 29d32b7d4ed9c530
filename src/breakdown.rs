//! Where a step's time and memory go: by unit, by kernel, along the critical path, and over time.

use std::hash::Hash;

use rustc_hash::FxHashMap;
use serde::Serialize;
use shardwright_cluster::{ChipKind, Cluster};
use shardwright_graph::Type;
use shardwright_simulator::{Report, Share, Task, Unit};

use crate::places::{place, place_key};
use crate::summary::as_object;
use crate::units::{percent, seconds};

/// The most rows of a list. What is left is added up in one more.
const ROWS: usize = 100;
const MEMORY_POINTS: usize = 128;
/// How many rows of the critical path the text shows.
const PATH_SHOWN: usize = 3;
/// The `kind` and the `op` of the row that holds the rest.
const REST: &str = "other";

/// Where a step's time and memory go.
#[derive(Clone, Debug, Serialize)]
pub struct Breakdown {
    /// The length of the step in the chip's cycles, if the chip has a cycle-level model.
    pub step_cycles: Option<u64>,
    /// The units that work.
    pub units: Vec<UnitUse>,
    /// The kernels of the core, by op, source line and types, costliest first.
    pub kernels: Vec<KernelSummary>,
    /// The chain of work that sets the step, by op and source line, costliest first. It adds up to the step.
    pub critical_path: Vec<OpTime>,
    /// Times in seconds, each with the bytes in use until the next. The highest is the peak.
    pub memory_over_time: Vec<(f64, u64)>,
}

/// How much one unit works in a step.
#[derive(Clone, Debug, Serialize)]
pub struct UnitUse {
    /// Its name in the instructions.
    pub unit: String,
    /// The time in which it works.
    pub busy_seconds: f64,
    /// The same in cycles, if the chip has a cycle-level model.
    pub busy_cycles: Option<u64>,
    /// The same as a share of the step.
    pub utilization: f64,
}

/// The runs of one op at one place, added up.
#[derive(Clone, Debug, Serialize)]
pub struct OpTime {
    /// `kernel`, `collective`, `transfer` or `message`; `other` in the row that adds up what the list has no room for.
    pub kind: &'static str,
    /// The main op's name.
    pub op: &'static str,
    /// The place in the user's own code, or else in the program's text.
    pub source: String,
    /// How often it runs.
    pub runs: u64,
    /// The time of all runs.
    pub seconds: f64,
}

/// The runs of one kernel at one place, added up.
#[derive(Clone, Debug, Serialize)]
pub struct KernelSummary {
    /// What and where it is, and its time.
    #[serde(flatten)]
    pub time: OpTime,
    /// The tensors that it reads, and then those that it writes.
    pub types: Vec<String>,
    /// The part of that time in which each unit works.
    #[serde(serialize_with = "as_object")]
    pub busy_seconds: Vec<(String, f64)>,
}

/// Shares that are alike, or with no task, the rest.
#[derive(Default)]
struct Row<'a> {
    task: Option<Task<'a>>,
    runs: u64,
    seconds: f64,
    busy: Vec<(Unit, f64)>,
}

impl Breakdown {
    pub(crate) fn of(report: &Report, cluster: &Cluster) -> Self {
        let busiest = report.regions.get(report.history.busiest);
        let chip = busiest.map_or(cluster, |region| cluster.part(region.devices)).chip();
        let has_cycles = chip.kind == ChipKind::Tpu && !busiest.is_some_and(|region| region.on_host);
        let cycles = |seconds: f64| has_cycles.then(|| (seconds * chip.clock_hz).round() as u64);
        let mut busy = report.busy.clone();
        busy.sort_by_key(|&(unit, _)| unit);
        let unit = |(unit, busy_seconds): (Unit, f64)| UnitUse {
            unit: unit.to_string(),
            busy_seconds,
            busy_cycles: cycles(busy_seconds),
            utilization: busy_seconds / report.step_seconds,
        };
        let kernel = |row: Row| KernelSummary {
            time: row.time(),
            types: row.task.iter().flat_map(|task| task.arguments).map(Type::to_string).collect(),
            busy_seconds: row.busy.iter().map(|(unit, seconds)| (unit.to_string(), *seconds)).collect(),
        };
        let memory = report.memory_over_time(report.history.fullest, MEMORY_POINTS);
        Self {
            step_cycles: report.step_cycles.or(cycles(report.step_seconds)),
            units: busy.into_iter().map(unit).collect(),
            kernels: rows(report.kernels(), |task| task.arguments).into_iter().map(kernel).collect(),
            critical_path: rows(report.critical_path(), |task| task.kind.name()).iter().map(Row::time).collect(),
            memory_over_time: memory.into_iter().map(|point| (point.seconds, point.bytes)).collect(),
        }
    }

    /// The units that work for a share of the step that shows.
    pub(crate) fn unit_line(&self) -> Option<String> {
        let shown = self.units.iter().filter(|unit| unit.utilization >= 0.005);
        let shown: Vec<_> = shown.map(|unit| format!("{} {}", unit.unit, percent(unit.utilization, 1.0))).collect();
        (!shown.is_empty()).then(|| shown.join(", "))
    }

    pub(crate) fn path_lines(&self, step_seconds: f64) -> impl Iterator<Item = String> {
        let shown = self.critical_path.iter().take(PATH_SHOWN).filter(move |row| row.seconds >= 0.005 * step_seconds);
        shown.map(move |row| {
            format!("{} ({}) {} at {}", percent(row.seconds, step_seconds), seconds(row.seconds), row.op, row.source)
        })
    }
}

/// Adds up the shares that agree in op, [`place`] and `detail`.
fn rows<'a, K: Hash + Eq>(shares: Vec<Share<'a>>, detail: impl Fn(&Task<'a>) -> K) -> Vec<Row<'a>> {
    let (mut rows, mut numbers) = (Vec::<Row>::new(), FxHashMap::default());
    for Share { task, runs, seconds } in shares {
        let place = place_key(task.origin);
        let number = *numbers.entry((task.op, place, detail(&task))).or_insert_with(|| {
            rows.push(Row { task: Some(task), ..Row::default() });
            rows.len() - 1
        });
        rows[number].add(runs, seconds, task.busy().map(|(unit, once)| (unit, once * runs as f64)));
    }
    rows.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    if rows.len() > ROWS {
        let mut rest = Row::default();
        rows.drain(ROWS..).for_each(|row| rest.add(row.runs, row.seconds, row.busy.into_iter()));
        rows.push(rest);
    }
    rows
}

impl Row<'_> {
    fn add(&mut self, runs: u64, seconds: f64, busy: impl Iterator<Item = (Unit, f64)>) {
        self.runs = self.runs.saturating_add(runs);
        self.seconds += seconds;
        for (unit, seconds) in busy {
            match self.busy.binary_search_by_key(&unit, |&(unit, _)| unit) {
                Ok(at) => self.busy[at].1 += seconds,
                Err(at) => self.busy.insert(at, (unit, seconds)),
            }
        }
    }

    fn time(&self) -> OpTime {
        let Self { task, runs, seconds, .. } = *self;
        let (kind, op) = task.map_or((REST, REST), |task| (task.kind.name(), task.op));
        OpTime { kind, op, source: task.map(|task| place(task.origin)).unwrap_or_default(), runs, seconds }
    }
}
