//! `explain`: why each collective is there, how one value is split, and what fills the memory.

mod code;
mod peak;
mod remedy;
mod text;

use clap::Args;
use serde::Serialize;
use shardwright_graph::{Axes, Groups, Layout, Module};
use shardwright_partitioner::{Anchor, Meeting, Provenance, Site, Traced};
use wildmatch::WildMatch;

use self::code::Code;
pub use self::peak::{PeakAccount, PeakValue};
pub use self::remedy::Remedy;
use self::remedy::Trials;
use crate::pipeline::Pipeline;
use crate::places::place;
use crate::plan::{DEFAULT_CHIP, finish};
use crate::search::Sharded;
use crate::{Cause, CollectiveSummary, Error, Options, Program, pin};

const TOP: usize = 10;

/// What [`explain`] is asked. By default, about the collectives.
#[derive(Args, Clone, Debug, Default)]
pub struct Question {
    /// Explain values: an argument's name or index, a line as in `model.py:42`, or an op's name; `*` is a wildcard
    #[arg(long, value_name = "PATTERN")]
    pub value: Option<String>,
    /// Explain the memory peak
    #[arg(long, conflicts_with = "value")]
    pub peak: bool,
    /// How many collectives or values to explain in full [default: 10]
    #[arg(long, value_name = "N")]
    pub top: Option<usize>,
}

/// What [`explain`] gives. It has the part that was asked for.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Explanation {
    /// The length of the plan's step.
    pub step_seconds: f64,
    /// The most memory that a device uses.
    pub peak_memory_bytes: u64,
    /// Every collective, or those that move the values, the most exposed first.
    pub collectives: Vec<CollectiveAccount>,
    /// The values that were asked for.
    pub values: Vec<ValueAccount>,
    /// How many more values match.
    pub more_values: usize,
    /// The memory peak.
    pub peak: Option<PeakAccount>,
    #[serde(skip)]
    top: usize,
}

/// Collectives that are alike, and their cause.
#[derive(Clone, Debug, Serialize)]
pub struct CollectiveAccount {
    /// Their kind, line, bytes and time.
    #[serde(flatten)]
    pub summary: CollectiveSummary,
    /// The lines of the user's code that lead to that line, nearest first.
    pub callers: Vec<String>,
    /// The value that they move, if they change its layout.
    pub value: Option<String>,
    /// The sharding that it had.
    pub held: Option<Side>,
    /// The sharding that was needed.
    pub needed: Option<Side>,
    /// The best change that was found, for the first few.
    pub remedy: Option<Remedy>,
}

/// A sharding, and where it came from.
#[derive(Clone, Debug, Serialize)]
pub struct Side {
    /// The axes of each dimension, or of the one that is meant.
    pub sharding: String,
    /// The line, argument or result that it goes back to.
    pub source: Option<String>,
    /// The same as a phrase.
    pub why: String,
}

/// How one value is split.
#[derive(Clone, Debug, Serialize)]
pub struct ValueAccount {
    /// The argument, or the op and its line.
    pub name: String,
    /// Its whole type.
    #[serde(rename = "type")]
    pub ty: String,
    /// Its layout.
    pub sharding: String,
    /// The type of one device's tile.
    pub tile: String,
    /// The size of that.
    pub tile_bytes: u64,
    /// The number of devices that hold the same tile.
    pub copies: usize,
    /// Each dimension that is split.
    pub splits: Vec<Side>,
}

/// Plans `program`, and answers `question` about the plan.
pub fn explain(program: &Program, question: &Question, options: &Options) -> Result<Explanation, Error> {
    answer(program, question, options).map_err(|cause| program.error(cause))
}

fn answer(program: &Program, question: &Question, options: &Options) -> Result<Explanation, Cause> {
    let advised = Pipeline::optimized(program, options, DEFAULT_CHIP)?.advise()?;
    let sharded = if question.peak { None } else { advised.sharded()? };
    let plan = finish(program, advised)?;
    let (summary, top) = (&plan.summary, question.top.unwrap_or(TOP));
    let (step_seconds, peak_memory_bytes) = (summary.step_seconds, summary.peak_memory_bytes);
    let mut answer = Explanation { step_seconds, peak_memory_bytes, top, ..Explanation::default() };
    if question.peak {
        return Ok(Explanation { peak: Some(PeakAccount::of(&plan, top)), ..answer });
    }
    let Some(Sharded { pipeline, shardings }) = &sharded else {
        if question.value.is_some() {
            return Err(Cause::Inapplicable { option: "--value", only: "to a program that is not partitioned yet" });
        }
        let code = Code::of(&plan.module);
        answer.collectives = summary.collectives.iter().map(|row| account(&code, row, None)).collect();
        return Ok(answer);
    };
    let (module, provenance) = (&pipeline.module, Provenance::new(&pipeline.module, shardings, &pipeline.cluster)?);
    let (code, mut rows) = (Code::of(module), Vec::from_iter(&summary.collectives));
    if let Some(pattern) = &question.value {
        let values = matching(pattern, module, &provenance)?;
        let shown = &values[..values.len().min(top)];
        rows.retain(|row| shown.iter().any(|value| provenance.moves(row.origin, value)));
        answer.values = shown.iter().map(|value| value_account(&code, &provenance, value)).collect();
        answer.more_values = values.len() - shown.len();
    }
    let meetings: Vec<_> = rows.iter().map(|row| provenance.meeting(row.origin, axes_of(&plan.module, row))).collect();
    answer.collectives = rows.iter().zip(&meetings).map(|(row, meeting)| account(&code, row, *meeting)).collect();
    let trials = Trials::new(pipeline, &code, &plan);
    trials.find(&provenance, answer.collectives.iter_mut().zip(meetings).take(top).collect());
    Ok(answer)
}

fn axes_of(module: &Module, row: &CollectiveSummary) -> Axes {
    if let Some(Groups::Axes(axes)) = row.groups { axes } else { module.mesh.all_axes() }
}

fn account(code: &Code, row: &CollectiveSummary, meeting: Option<Meeting>) -> CollectiveAccount {
    let (module, axes) = (code.module, axes_of(code.module, row));
    let side = |(layout, anchor): (Layout, Option<Anchor>), otherwise: &str| {
        let mut side = Side::of(code, module.mesh.describe_layout(layout), anchor, otherwise);
        if anchor.is_some() && layout.unreduced().overlaps(axes) {
            side.why = format!("a sum runs over a split dimension, since {}", side.why);
        } else if anchor.is_some_and(|it| !layout.used_axes().contains(it.axes)) {
            side.why = format!("its user needs that axis for another dimension, since {}", side.why);
        }
        side
    };
    CollectiveAccount {
        summary: row.clone(),
        callers: code.callers(row.origin),
        value: meeting.map(|meeting| format!("{} {}", meeting.value.ty, name(module, &meeting.value))),
        held: meeting.map(|meeting| side(meeting.held, "that is the cheapest way to make it")),
        needed: meeting.map(|meeting| {
            let is_summed = meeting.held.0.unreduced().without(meeting.needed.0.unreduced()).overlaps(axes);
            side(meeting.needed, if is_summed { "its user needs the total" } else { "its user runs on such tiles" })
        }),
        remedy: None,
    }
}

fn value_account(code: &Code, provenance: &Provenance, value: &Traced) -> ValueAccount {
    let (mesh, tile) = (code.module.mesh, value.layout.tile_type(value.ty));
    let split = |(dim, &axes): (usize, &Axes)| {
        let sharding = format!("dimension {dim} over {}", mesh.describe_axes(axes));
        (!axes.is_empty()).then(|| Side::of(code, sharding, provenance.anchor(value, dim), "the search chose it"))
    };
    ValueAccount {
        name: name(code.module, value),
        ty: value.ty.to_string(),
        sharding: mesh.describe_layout(value.layout),
        tile: tile.to_string(),
        tile_bytes: tile.bytes(),
        copies: mesh.devices() / value.layout.used_axes().size(),
        splits: value.layout.dims().iter().enumerate().filter_map(split).collect(),
    }
}

impl Side {
    fn of(code: &Code, sharding: String, anchor: Option<Anchor>, otherwise: &str) -> Self {
        let Some(anchor) = anchor else { return Self { sharding, source: None, why: otherwise.into() } };
        let (subject, dim) = (code.subject(anchor.site), anchor.dim);
        let deed = match anchor.axes.is_empty() {
            true => format!("keeps its dimension {dim} whole"),
            false => format!("splits its dimension {dim} over {}", code.module.mesh.describe_axes(anchor.axes)),
        };
        let why = format!("{subject} {deed}{}", if anchor.is_given { "" } else { ", as the plan chose" });
        let source = match anchor.site {
            Site::Constraint(origin) | Site::Manual(origin) => place(origin),
            Site::Argument(_) | Site::Result(_) => subject,
        };
        Self { sharding, source: Some(source), why }
    }
}

fn name(module: &Module, value: &Traced) -> String {
    match value.argument {
        Some(index) => module.main().argument_label(index),
        None => format!("from {} at {}", value.op, place(value.origin)),
    }
}

/// The arguments that match `pattern`, or else the values whose line or name does, largest first.
fn matching<'a>(pattern: &str, module: &Module, provenance: &'a Provenance) -> Result<Vec<&'a Traced>, Cause> {
    let (arguments, glob) = (pin::matching(pattern, module.main()), WildMatch::new(&format!("*{pattern}")));
    let is_match = |value: &&Traced| match value.argument {
        Some(index) => arguments.contains(&index),
        None if !arguments.is_empty() || value.op == "parameter" => false,
        None => {
            let name = value.origin.source.and_then(|source| source.name);
            glob.matches(&place(value.origin))
                || glob.matches(&crate::places::line(value.origin))
                || name.is_some_and(|name| glob.matches(&name))
        }
    };
    let mut values: Vec<_> = provenance.values().iter().filter(is_match).collect();
    values.sort_by_key(|value| std::cmp::Reverse(value.ty.bytes()));
    if values.is_empty() {
        return Err(Cause::NoValue { pattern: pattern.into(), arguments: pin::describe_arguments(module.main()) });
    }
    Ok(values)
}
