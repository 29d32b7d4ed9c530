//! Budgets: limits on a plan, for performance tests.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::path::Path;
use std::str::FromStr;

use clap::Args;
use serde::{Deserialize, Serialize};
use shardwright_cluster::parse_bytes;

use crate::units::{self, bytes, parse_seconds, seconds};
use crate::{Cause, Error, Plan, SyntaxError, lines};

const KINDS: [&str; 6] =
    ["all_gather", "all_reduce", "all_to_all", "collective_broadcast", "collective_permute", "reduce_scatter"];
/// How many lines an offence names.
const LINES_SHOWN: usize = 5;

/// Limits on one step and one device. Each field is the command-line option of the same name.
#[derive(Args, Clone, Debug, Default, PartialEq)]
#[command(next_help_heading = "Budget")]
pub struct Budget {
    /// The longest step, as in `1.5s` or `20ms`
    #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
    pub max_time: Option<f64>,
    /// The highest peak of a device's memory, as in `60GiB`
    #[arg(long, value_name = "BYTES", value_parser = parse_size)]
    pub max_memory: Option<u64>,
    /// The most that a device sends in a step
    #[arg(long, value_name = "BYTES", value_parser = parse_size)]
    pub max_bytes: Option<u64>,
    /// The most runs or bytes of a kind of collective in a step, as in `all_to_all=0,all_gather=2GiB`
    #[arg(long, value_name = "KIND=LIMIT,...", value_delimiter = ',')]
    pub max_collectives: Vec<CollectiveLimit>,
    /// Ops without a cost that a time limit may leave out, by name
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub allow_uncosted: Vec<String>,
}

/// A limit on one kind of collective, written `KIND=RUNS` or `KIND=SIZE` with a unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CollectiveLimit {
    kind: &'static str,
    most: u64,
    is_bytes: bool,
}

/// Whether a plan keeps to a budget.
#[derive(Clone, Debug, Serialize)]
pub struct Verdict {
    /// Whether it fits in memory and is within every limit.
    pub holds: bool,
    /// Each limit that it exceeds.
    pub offences: Vec<Offence>,
}

/// A limit that a plan exceeds.
#[derive(Clone, Debug, Serialize)]
pub struct Offence {
    /// `time`, `memory`, `fits`, `bytes`, `uncosted` or a kind of collective.
    pub limit: &'static str,
    /// What is wrong, with the figures.
    pub message: String,
    /// The lines that add most to it, each with its amount.
    pub lines: Vec<(String, String)>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct BudgetFile {
    time: Option<toml::Spanned<toml::Value>>,
    memory: Option<toml::Spanned<toml::Value>>,
    bytes: Option<toml::Spanned<toml::Value>>,
    #[serde(default)]
    allow_uncosted: Vec<String>,
    #[serde(default)]
    collectives: BTreeMap<String, toml::Spanned<toml::Value>>,
}

impl Budget {
    /// Reads a TOML file of limits.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let read = std::fs::read_to_string(&path).and_then(|text| text.parse().map_err(std::io::Error::other));
        read.map_err(|source| Cause::Load { name: path.as_ref().display().to_string(), source }.into())
    }

    /// These limits, and those of `other` where these have none.
    pub fn or(mut self, other: Self) -> Self {
        let is_new = |limit: &CollectiveLimit| self.max_collectives.iter().all(|own| own.kind != limit.kind);
        let more: Vec<_> = other.max_collectives.into_iter().filter(is_new).collect();
        self.max_collectives.extend(more);
        self.allow_uncosted.extend(other.allow_uncosted);
        let (max_time, max_memory) = (self.max_time.or(other.max_time), self.max_memory.or(other.max_memory));
        Self { max_time, max_memory, max_bytes: self.max_bytes.or(other.max_bytes), ..self }
    }

    /// Holds `plan` to the limits. One that does not fit its cluster fails any budget.
    pub fn check(&self, plan: &Plan) -> Verdict {
        let (summary, costs) = (&plan.summary, lines::by_line(plan));
        let by_line = |amount: &dyn Fn(&lines::LineCost) -> f64| {
            costs.values().map(|line| (line.source.clone(), amount(line))).collect::<Vec<_>>()
        };
        let values = || summary.largest_values.iter().map(|it| (it.name.clone(), it.bytes as f64)).collect();
        let (mut offences, peak) = (Vec::new(), summary.peak_memory_bytes as f64);
        let mut judge = |limit, what: &str, actual: f64, most: Option<f64>, unit: fn(f64) -> String, lines: Vec<_>| {
            if let Some(most) = most.filter(|&most| actual > most) {
                let message = format!("{what} {}, over the limit of {}", unit(actual), unit(most));
                offences.push(Offence { limit, message, lines: largest(lines, unit) });
            }
        };
        let float = |limit: Option<u64>| limit.map(|limit| limit as f64);
        judge("time", "the step takes", summary.step_seconds, self.max_time, seconds, by_line(&|it| it.seconds));
        judge("memory", "the memory peaks at", peak, float(self.max_memory), bytes, values());
        judge("fits", "the plan does not fit: it needs", peak, float(summary.memory_limit_bytes), bytes, values());
        let (sent, lines) = (summary.bytes_sent_per_device as f64, by_line(&|it| it.bytes_sent as f64));
        judge("bytes", "a device sends", sent, float(self.max_bytes), bytes, lines);
        for &CollectiveLimit { kind, most, is_bytes } in &self.max_collectives {
            let rows = summary.collectives.iter().filter(|row| row.kind == kind);
            let amount = |row: &crate::CollectiveSummary| if is_bytes { row.bytes_sent } else { row.runs } as f64;
            let lines: Vec<_> = rows.map(|row| (format!("{}: {}", row.source, row.reason), amount(row))).collect();
            let unit: fn(f64) -> String = if is_bytes { bytes } else { |runs| units::count(runs as usize, "run") };
            judge(kind, &format!("{kind} has"), lines.iter().map(|it| it.1).sum(), float(Some(most)), unit, lines);
        }
        offences.extend(self.max_time.and_then(|_| uncosted(plan, &self.allow_uncosted)));
        Verdict { holds: offences.is_empty(), offences }
    }
}

/// The offence of having ops without a cost, other than those that are `allowed`, under a limit on time.
pub(crate) fn uncosted(plan: &Plan, allowed: &[String]) -> Option<Offence> {
    let unknown = plan.report.uncosted.iter().filter(|op| allowed.iter().all(|name| name.trim() != op.name));
    let lines: Vec<_> = unknown.map(|op| (op.to_string(), "unknown".into())).collect();
    let message = "the time leaves out ops that have no cost; give them one, or name them in allow-uncosted".into();
    (!lines.is_empty()).then_some(Offence { limit: "uncosted", message, lines })
}

fn largest(mut lines: Vec<(String, f64)>, unit: fn(f64) -> String) -> Vec<(String, String)> {
    lines.sort_by(|a, b| b.1.total_cmp(&a.1));
    lines.into_iter().filter(|it| it.1 > 0.0).take(LINES_SHOWN).map(|(line, amount)| (line, unit(amount))).collect()
}

/// A size, which unlike a memory may be zero.
fn parse_size(text: &str) -> Result<u64, SyntaxError> {
    let is_zero = text.trim().trim_end_matches(char::is_alphabetic).trim().parse() == Ok(0.0);
    if is_zero { Ok(0) } else { parse_bytes(text).map_err(|error| SyntaxError(error.to_string())) }
}

impl FromStr for CollectiveLimit {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        let parts = text.split_once('=').map(|(kind, limit)| (kind.trim().replace('-', "_"), limit.trim()));
        let (kind, limit) = parts.ok_or_else(|| SyntaxError("expected KIND=LIMIT, as in `all_to_all=0`".into()))?;
        let known = KINDS.into_iter().find(|known| known.eq_ignore_ascii_case(&kind));
        let kind = known.ok_or_else(|| SyntaxError(format!("`{kind}` is not one of {}", KINDS.join(", "))))?;
        Ok(Self { kind, most: parse_size(limit)?, is_bytes: limit.ends_with(char::is_alphabetic) })
    }
}

/// Reads the text of a budget file.
impl FromStr for Budget {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        fn field<T>(
            text: &str,
            value: &toml::Spanned<toml::Value>,
            parse: impl Fn(&str) -> Result<T, SyntaxError>,
        ) -> Result<T, SyntaxError> {
            let written = value.get_ref().as_str().map_or_else(|| value.get_ref().to_string(), String::from);
            parse(&written).map_err(|error| SyntaxError::at(text, value.span().start, error))
        }
        let file: BudgetFile = toml::from_str(text)
            .map_err(|error| SyntaxError::at(text, error.span().map_or(0, |span| span.start), error.message()))?;
        let limit = |(kind, value)| field(text, value, |limit| format!("{kind}={limit}").parse());
        let budget = Self {
            max_time: file.time.map(|value| field(text, &value, parse_seconds)).transpose()?,
            max_memory: file.memory.map(|value| field(text, &value, parse_size)).transpose()?,
            max_bytes: file.bytes.map(|value| field(text, &value, parse_size)).transpose()?,
            max_collectives: file.collectives.iter().map(limit).collect::<Result<_, _>>()?,
            allow_uncosted: Vec::new(),
        };
        if budget == Self::default() {
            return Err(SyntaxError("it sets no limit; give `time`, `memory`, `bytes` or `[collectives]`".into()));
        }
        Ok(Self { allow_uncosted: file.allow_uncosted, ..budget })
    }
}

impl Display for Verdict {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.holds {
            return writeln!(f, "The budget holds.");
        }
        for Offence { message, lines, .. } in &self.offences {
            writeln!(f, "OVER BUDGET: {message}")?;
            lines.iter().try_for_each(|(line, amount)| writeln!(f, "  {amount:>10}  {line}"))?;
        }
        Ok(())
    }
}
