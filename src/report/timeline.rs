//! The step as rows of numbers for the page to draw.

use std::collections::BTreeMap;
use std::mem::{Discriminant, discriminant};

use rustc_hash::FxHashMap;
use serde::Serialize;
use serde_json::Value;
use shardwright_graph::{Intern, Reason, Type};
use shardwright_simulator::{Activity, Slice, TaskKind, Track, Unit};

use crate::Plan;
use crate::places::{PlaceKey, place_key};
use crate::trace::track_name;

/// The points of the memory curves of all regions, and the fewest of one.
const MEMORY_POINTS: usize = 8000;
const FEWEST_MEMORY_POINTS: usize = 128;
/// A burst of collectives can take hundreds of queues, which are empty for the rest of the step.
const QUEUES_SHOWN: usize = 3;
/// Times are whole ticks, of which the step has this many.
const TICKS: f64 = 1e9;

#[derive(Serialize)]
pub(super) struct Timeline {
    step_seconds: f64,
    ticks: f64,
    labels: Vec<Label>,
    regions: Vec<Region>,
    /// The region that needs the most memory.
    fullest: usize,
}

/// What slices that are alike have in common.
#[derive(Serialize)]
struct Label {
    /// A colour of the style sheet.
    colour: &'static str,
    name: String,
    details: Value,
}

#[derive(Serialize)]
struct Region {
    name: String,
    lanes: Vec<Lane>,
    /// Ticks, each with the bytes in use until the next.
    memory: Vec<(i64, u64)>,
    memory_limit: Option<u64>,
}

/// A row in which no two slices overlap.
#[derive(Serialize)]
struct Lane {
    name: String,
    /// Whether it shows while its region is folded.
    is_main: bool,
    /// Whether it shows only on request.
    is_extra: bool,
    /// For each slice: the ticks since the last one's end, its length, and twice its label's number, plus one if it is
    /// on the critical path.
    slices: Vec<[i64; 3]>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Row {
    Pieces,
    /// The loops that are within this many others.
    Loops(usize),
    Track(Track),
}

#[derive(Default)]
struct Labels<'a> {
    labels: Vec<Label>,
    numbers: FxHashMap<(Discriminant<Activity<'a>>, Key<'a>), usize>,
}

/// All that a label is made from, so that the layers of an unrolled model share theirs.
#[derive(PartialEq, Eq, Hash)]
enum Key<'a> {
    Number(u64),
    Task {
        kind: TaskKind,
        op: &'static str,
        place: PlaceKey,
        reason: Option<Intern<Reason>>,
        types: &'a [Type],
        busy_bits: u64,
    },
}

impl Timeline {
    pub fn of(plan: &Plan) -> Self {
        let (report, mut labels) = (&plan.report, Labels::default());
        let slices = report.timeline().regions;
        let points = (MEMORY_POINTS / slices.len().max(1)).max(FEWEST_MEMORY_POINTS);
        let tick = |seconds: f64| (seconds / report.step_seconds * TICKS).round() as i64;
        let mut regions = Vec::new();
        for (number, slices) in slices.iter().enumerate() {
            let mut lanes = Vec::new();
            for (row, slices) in rows(slices) {
                let (mut numbers, mut now) = (Vec::with_capacity(slices.len()), 0);
                for slice in slices {
                    let (start, end, label) = (tick(slice.start), tick(slice.end), labels.number(plan, slice));
                    numbers.push([start - now, end - start, 2 * label as i64 + i64::from(slice.is_critical)]);
                    now = end;
                }
                let is_main = matches!(row, Row::Pieces | Row::Track(Track::Core));
                let is_extra = matches!(row, Row::Track(Track::Queue(QUEUES_SHOWN..)));
                lanes.push(Lane { name: row.name(plan), is_main, is_extra, slices: numbers });
            }
            let memory = report.memory_over_time(number, points);
            regions.push(Region {
                name: plan.region_name(number),
                lanes,
                memory: memory.iter().map(|point| (tick(point.seconds), point.bytes)).collect(),
                memory_limit: report
                    .regions
                    .get(number)
                    .map_or(report.memory_limit_bytes, |own| own.memory_limit_bytes),
            });
        }
        let (step_seconds, fullest) = (report.step_seconds, report.history.fullest);
        Self { step_seconds, ticks: TICKS, labels: labels.labels, regions, fullest }
    }
}

/// The slices of each row, in the order of time. Pieces and loops get rows above the core's.
fn rows<'a>(slices: &[Slice<'a>]) -> BTreeMap<Row, Vec<Slice<'a>>> {
    let (mut rows, mut loop_ends) = (BTreeMap::<Row, Vec<Slice>>::new(), Vec::new());
    for &slice in slices {
        let row = match slice.activity {
            Activity::Piece(_) => Row::Pieces,
            Activity::Loop(_) => {
                loop_ends.retain(|&end| end > slice.start);
                loop_ends.push(slice.end);
                Row::Loops(loop_ends.len() - 1)
            }
            _ => Row::Track(slice.track),
        };
        rows.entry(row).or_default().push(slice);
    }
    rows.values_mut().for_each(|row| row.sort_by(|a, b| a.start.total_cmp(&b.start).then(a.end.total_cmp(&b.end))));
    rows
}

impl Row {
    fn name(self, plan: &Plan) -> String {
        match self {
            Self::Pieces => "pieces".into(),
            Self::Loops(_) => "loops".into(),
            Self::Track(Track::Unit(Unit::Link(at))) if let Some(link) = plan.summary.links.get(usize::from(at)) => {
                format!("link {}", link.name)
            }
            Self::Track(track) => track_name(track),
        }
    }
}

impl<'a> Labels<'a> {
    fn number(&mut self, plan: &Plan, slice: Slice<'a>) -> usize {
        let key = match slice.activity {
            Activity::Work(task) | Activity::Stall(task) => Key::Task {
                kind: task.kind,
                op: task.op,
                place: place_key(task.origin),
                reason: task.origin.reason,
                types: task.arguments,
                busy_bits: task.busy().map(|(_, seconds)| seconds).sum::<f64>().to_bits(),
            },
            Activity::Loop(count) | Activity::Iterations(count) => Key::Number(count),
            Activity::Piece(piece) => Key::Number(piece as u64),
            Activity::Idle => Key::Number(0),
        };
        *self.numbers.entry((discriminant(&slice.activity), key)).or_insert_with(|| {
            let (_, name, details) = plan.describe(&Slice { track: Track::Core, is_critical: false, ..slice });
            self.labels.push(Label { colour: colour(slice.activity), name, details });
            self.labels.len() - 1
        })
    }
}

fn colour(activity: Activity) -> &'static str {
    match activity {
        Activity::Work(task) => match task.kind {
            TaskKind::Kernel if task.busy().any(|(unit, _)| unit == Unit::Matrix) => "matrix",
            TaskKind::Kernel => "vector",
            TaskKind::Collective(..) => "collective",
            TaskKind::Transfer | TaskKind::Message(_) => "transfer",
        },
        Activity::Stall(task) if !matches!(task.kind, TaskKind::Message(_)) => "stall",
        Activity::Stall(_) | Activity::Idle => "bubble",
        Activity::Loop(_) | Activity::Iterations(_) => "loop",
        Activity::Piece(piece) => ["piece0", "piece1", "piece2", "piece3"][piece % 4],
    }
}
