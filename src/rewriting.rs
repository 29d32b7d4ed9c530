//! `--rules` and `--no-rule`, and the account of equality saturation in a summary.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Formatter};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use shardwright_cluster::Cluster;
use shardwright_graph::Module;
use shardwright_rewrite::{self as rewrite, Explanation, RuleError, RuleFile, Stop};

use crate::places::place;
use crate::units::{count, seconds};
use crate::{Cause, Options, SyntaxError};

/// How many rules the text names. JSON has them all.
const RULES_SHOWN: usize = 2;

/// Rewrite rules of the user's own. A saved plan keeps their text, and they are tried again when it is read.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rules {
    parsed: RuleFile,
    pub(crate) file: Option<PathBuf>,
}

/// What equality saturation did. Its seconds are estimates for whole tensors on one chip, with each op counted once.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RewriteSummary {
    /// Why it ended: `saturated` if no rule had more to add, and `budget` if some region ran out of attempts.
    pub stop: String,
    /// The number of ops that it was given.
    pub ops_before: usize,
    /// The number of ops that it left.
    pub ops_after: usize,
    /// What it saved by computing equal ops once.
    pub merged_seconds: f64,
    /// The rules that fired, the one that saved most first.
    pub rules: Vec<RuleSummary>,
    /// With `--explain-rewrites`, each value that has another form than in the input.
    pub explanations: Vec<RewriteChain>,
    /// Whether the plan is of the program as it was written, since that simulates faster.
    #[serde(default)]
    pub undone: bool,
    /// The rules that changed the collectives after partitioning, and how often each did.
    pub collective_rules: BTreeMap<String, usize>,
    /// The rules whose changes to the collectives were left out, since the checker could not prove them.
    #[serde(default)]
    pub unproved_rules: BTreeSet<String>,
    /// What became of each of the user's own rules.
    #[serde(default)]
    pub own_rules: BTreeMap<String, RuleFate>,
}

/// What became of a rule that the user added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RuleFate {
    /// It found a new equality, and is among [`RewriteSummary::rules`].
    Fired,
    /// It was tried, and found none.
    NeverFired,
    /// It was not tried, for lack of `--fast-math`.
    NeedsFastMath,
}

/// The way from an op of the input to the form that took its place.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RewriteChain {
    /// The op's line in the program's text, or zero.
    pub line: u32,
    /// The type of its value.
    #[serde(rename = "type")]
    pub ty: String,
    /// Its form in the input.
    pub form: String,
    /// The forms that follow. The last was chosen.
    pub steps: Vec<RewriteStep>,
    /// The op's place in the user's own code, or else in the program's text.
    #[serde(default)]
    pub source: String,
}

/// One link of a [`RewriteChain`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RewriteStep {
    /// The next form.
    pub form: String,
    /// The rule that makes it equal to the one before, or `equal operands`.
    pub rule: String,
}

/// A rule that fired.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RuleSummary {
    /// Its name.
    pub name: String,
    /// How many new equalities it found.
    pub fired: usize,
    /// The cost of the ops that it removed, less that of those it added. It is negative if another rule got the gain.
    pub saved_seconds: f64,
}

impl Rules {
    /// Reads a file of rules, and tries each.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, SyntaxError> {
        let text = std::fs::read_to_string(&path).map_err(|error| SyntaxError(format!("cannot read it: {error}")))?;
        let rules = Self::try_from(text).map_err(|error| SyntaxError(error.to_string()))?;
        Ok(Self { file: Some(path.as_ref().into()), ..rules })
    }
}

impl TryFrom<String> for Rules {
    type Error = RuleError;

    fn try_from(text: String) -> Result<Self, RuleError> {
        RuleFile::parse(&text).map(|parsed| Self { parsed, file: None })
    }
}

/// Where the text came from does not count.
impl PartialEq for Rules {
    fn eq(&self, other: &Self) -> bool {
        self.parsed == other.parsed
    }
}

impl From<Rules> for String {
    fn from(rules: Rules) -> Self {
        rules.parsed.text().into()
    }
}

impl RewriteSummary {
    /// The lines of the text summary.
    pub(crate) fn lines(&self) -> impl Iterator<Item = String> {
        let fired: Vec<_> = self.collective_rules.iter().map(|(name, times)| format!("{name} {times}x")).collect();
        let collectives = (!fired.is_empty()).then(|| format!("after partitioning: {}", fired.join(", ")));
        let unproved = Vec::from_iter(self.unproved_rules.iter().map(String::as_str));
        let unproved = (!unproved.is_empty())
            .then(|| format!("left out, since the checker could not prove the result: {}", unproved.join(", ")));
        let own: Vec<_> = self.own_rules.iter().map(|(name, &fate)| self.own_line(name, fate)).collect();
        self.first_line().into_iter().chain(own).chain(collectives).chain(unproved)
    }

    fn own_line(&self, name: &str, fate: RuleFate) -> String {
        match (self.rules.iter().find(|rule| rule.name == name), fate) {
            (Some(rule), _) if rule.saved_seconds > 0.0 => {
                format!("your rule {name} fired {}x, and saved {}", rule.fired, seconds(rule.saved_seconds))
            }
            (Some(rule), _) => format!("your rule {name} fired {}x, but saved nothing by itself", rule.fired),
            (None, RuleFate::NeedsFastMath) => format!("your rule {name} was not tried, since it needs --fast-math"),
            (None, _) => format!("your rule {name} never fired"),
        }
    }

    fn first_line(&self) -> Option<String> {
        if self.undone {
            return Some("undone, since the program simulates faster as it is written".into());
        }
        let stop = if self.stop == "budget" { "out of budget" } else { &self.stop };
        let best = self.rules.iter().take(RULES_SHOWN).filter(|rule| rule.saved_seconds > 0.0);
        let best: Vec<_> = best.map(|rule| format!("{} {}", rule.name, seconds(rule.saved_seconds))).collect();
        let savings =
            if best.is_empty() { String::new() } else { format!("; saved on whole tensors: {}", best.join(", ")) };
        (!self.rules.is_empty()).then(|| format!("{stop}, {} fired{savings}", count(self.rules.len(), "rule")))
    }
}

impl From<Explanation> for RewriteChain {
    fn from(Explanation { origin, ty, form, steps }: Explanation) -> Self {
        let steps = steps.into_iter().map(|(form, rule)| RewriteStep { form, rule: rule.into() }).collect();
        let source = if origin.line > 0 || origin.source.is_some() { place(origin) } else { String::new() };
        Self { line: origin.line, ty: ty.to_string(), form, steps, source }
    }
}

impl Display for RewriteChain {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let place = if self.source.is_empty() { String::new() } else { format!(" at {}", self.source) };
        writeln!(f, "Rewritten {}{place}\n    {}", self.ty, self.form)?;
        self.steps.iter().try_for_each(|step| writeln!(f, "  = {}  by {}", step.form, step.rule))
    }
}

/// The names of the rules that the user added, each with whether it needs fast math.
fn own_rules(options: &Options) -> impl Iterator<Item = (&'static str, bool)> {
    let loaded =
        options.rules.iter().flat_map(|Rules { parsed, .. }| parsed.names().map(|it| (it, parsed.needs_fast_math(it))));
    loaded.chain(options.extensions.rewrites.iter().map(|rule| (rule.name, rule.needs_fast_math)))
}

/// Refuses a `--no-rule` that names no rule.
pub(crate) fn check_names(options: &Options) -> Result<(), Cause> {
    let is_known = |name: &str| rewrite::rule_names().chain(own_rules(options).map(|it| it.0)).any(|it| it == name);
    options.no_rule.iter().find(|name| !is_known(name)).map_or(Ok(()), |name| Err(Cause::UnknownRule(name.clone())))
}

pub(crate) fn options(options: &Options) -> rewrite::Options {
    rewrite::Options {
        fast_math: options.fast_math,
        explain: options.explain_rewrites,
        disabled: options.no_rule.clone(),
        added: options.extensions.rewrites.clone(),
        loaded: options.rules.clone().map(|rules| rules.parsed).unwrap_or_default(),
        ..rewrite::Options::default()
    }
}

pub(crate) fn optimize(module: &Module, cluster: &Cluster, given: &Options) -> (Module, RewriteSummary) {
    let (module, report) = rewrite::optimize(module, cluster, &options(given));
    let saved = |rule| report.saved_seconds.get(&rule).copied().unwrap_or_default();
    let rule = |(&name, &fired)| RuleSummary { name: String::from(name), fired, saved_seconds: saved(Some(name)) };
    let mut rules: Vec<_> = report.fired.iter().map(rule).collect();
    rules.sort_by(|a, b| b.saved_seconds.total_cmp(&a.saved_seconds));
    let stop = match report.stop {
        Stop::Saturated => "saturated",
        Stop::Budget => "budget",
    };
    let (ops_before, ops_after) = (report.ops_before, report.ops_after);
    let merged_seconds = saved(None);
    let fate = |(name, needs_fast_math): (&str, bool)| match report.fired.contains_key(name) {
        true => (name.into(), RuleFate::Fired),
        false if needs_fast_math && !given.fast_math => (name.into(), RuleFate::NeedsFastMath),
        false => (name.into(), RuleFate::NeverFired),
    };
    let own_rules = own_rules(given).filter(|it| given.no_rule.iter().all(|name| name != it.0)).map(fate).collect();
    let explanations = report.explanations.into_iter().map(RewriteChain::from).collect();
    (
        module,
        RewriteSummary {
            stop: stop.into(),
            ops_before,
            ops_after,
            merged_seconds,
            rules,
            explanations,
            own_rules,
            ..<_>::default()
        },
    )
}
