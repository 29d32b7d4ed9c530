//! `diff`: what changed between two plans, and at which lines.

use std::collections::{BTreeSet, VecDeque};
use std::fmt::{self, Display, Formatter};

use clap::Args;
use comfy_table::{Table, presets};
use indexmap::IndexMap;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use crate::lines::{LineCost, by_line};
use crate::places::{PlaceKey, place_key};
use crate::summary::and_more;
use crate::units::{bytes, change, flops, seconds, signed};
use crate::{Figures, Offence, Plan, Verdict, budget, plan};
use shardwright_graph::Name;

const LINES_SHOWN: usize = 15;
/// A line's time has changed if it moved by this share of the step.
const NOTICEABLE: f64 = 1e-4;

/// How much slower the second plan may be. Each field is the command-line option of the same name.
#[derive(Args, Clone, Debug, Default)]
pub struct Tolerance {
    /// Fail if the second step is longer by more than this many percent
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    pub max_slowdown: Option<f64>,
    /// Ops without a cost that this limit may leave out, by name
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub allow_uncosted: Vec<String>,
}

/// What [`diff`] gives.
#[derive(Clone, Debug, Serialize)]
pub struct Diff {
    /// The first plan.
    pub before: Compared,
    /// The second.
    pub after: Compared,
    /// The lines whose time or traffic changed, the largest change in time first.
    pub lines: Vec<LineChange>,
    /// The change in time that belongs to none of them, such as a pipeline's bubble.
    pub other_seconds: f64,
    /// The verdict, if there was a limit.
    pub budget: Option<Verdict>,
}

/// One of the two plans.
#[derive(Clone, Debug, Serialize)]
pub struct Compared {
    /// The cluster.
    pub cluster: String,
    /// The mesh, as `--mesh` spells it.
    pub mesh: String,
    /// Its time, traffic and memory.
    #[serde(flatten)]
    pub figures: Figures,
    /// The ops that its time leaves out.
    pub uncosted: Vec<String>,
}

/// The change at one line: the second plan's figures less the first's.
#[derive(Clone, Debug, Serialize)]
pub struct LineChange {
    /// The line in the second program, or in the first if it is gone.
    pub source: String,
    /// The time of its kernels, and that in which the core waits for its collectives.
    pub seconds: f64,
    /// The bytes that its collectives send.
    pub bytes_sent: i64,
    /// Each kind of collective whose runs changed, with their number before and after.
    pub collectives: Vec<(&'static str, u64, u64)>,
}

/// Compares two plans. A line that has only moved within its file, or whose file has another name, counts as the same line.
pub fn diff(before: &Plan, after: &Plan, tolerance: &Tolerance) -> Diff {
    let (mut old, moved, blank) = (by_line(before), counterparts(before, after), LineCost::default());
    let mut lines = Vec::new();
    for (key, new) in by_line(after) {
        let old = moved.get(&key).and_then(|key| old.swap_remove(key));
        lines.push(LineChange::between(old.as_ref().unwrap_or(&blank), &new, &new.source));
    }
    lines.extend(old.values().map(|old| LineChange::between(old, &blank, &format!("{} (before)", old.source))));
    let (first, second) = (before.summary.step_seconds, after.summary.step_seconds);
    lines.retain(|line| line.bytes_sent != 0 || line.seconds.abs() > NOTICEABLE * first.max(second));
    lines.sort_by(|a, b| b.seconds.abs().total_cmp(&a.seconds.abs()).then_with(|| a.source.cmp(&b.source)));
    let budget = tolerance.max_slowdown.map(|percent| {
        let slower = (second > first * (1.0 + percent / 100.0)).then(|| Offence {
            limit: "time",
            message: format!("the step takes {}, more than {percent}% longer", change(first, second, seconds)),
            lines: Vec::new(),
        });
        let misfit = crate::Budget::default().check(after).offences.into_iter().filter(|_| before.summary.fits);
        let uncosted = budget::uncosted(after, &tolerance.allow_uncosted);
        let offences: Vec<_> = slower.into_iter().chain(misfit).chain(uncosted).collect();
        Verdict { holds: offences.is_empty(), offences }
    });
    let other_seconds = lines.iter().fold(second - first, |rest, line| rest - line.seconds);
    Diff { before: Compared::of(before), after: Compared::of(after), lines, other_seconds, budget }
}

/// For each line of `after`, that of `before`: the next in the same file with the same ops, or else the same number.
fn counterparts(before: &Plan, after: &Plan) -> FxHashMap<PlaceKey, PlaceKey> {
    let contents = |plan: &Plan| {
        let mut lines = IndexMap::<PlaceKey, BTreeSet<_>>::new();
        for function in plan.module.functions.values() {
            function.body.walk(&mut |_, node| {
                let column = node.origin.source.and_then(|it| it.users_frames().next()).map(|it| it.column);
                let own = node.origin.reason.is_none().then_some((node.op.name(), column));
                lines.entry(place_key(node.origin)).or_default().extend(own);
            });
        }
        lines.sort_by_cached_key(|&(file, line, scope), _| (file.map(Name::as_str), line, scope.map(Name::as_str)));
        lines
    };
    let (mut unclaimed, new) = (contents(before), contents(after));
    // Files that only one side has count as one: they are renamed, or in another checkout.
    let [old_files, new_files] =
        [&unclaimed, &new].map(|lines| lines.keys().map(|key| key.0).collect::<FxHashSet<_>>());
    let file =
        |(file, _, scope): PlaceKey| (file.filter(|_| old_files.contains(&file) && new_files.contains(&file)), scope);
    let mut alike = FxHashMap::<_, VecDeque<PlaceKey>>::default();
    unclaimed.iter().for_each(|(&key, ops)| alike.entry((file(key), ops.clone())).or_default().push_back(key));
    let mut pairs = FxHashMap::default();
    for (&key, ops) in new.iter().filter(|(_, ops)| !ops.is_empty()) {
        if let Some(old) = alike.get_mut(&(file(key), ops.clone())).and_then(VecDeque::pop_front) {
            unclaimed.swap_remove(&old);
            pairs.insert(key, old);
        }
    }
    new.keys().filter(|key| unclaimed.contains_key(*key)).for_each(|&key| _ = pairs.entry(key).or_insert(key));
    pairs
}

impl Compared {
    fn of(plan: &Plan) -> Self {
        Self {
            cluster: plan.summary.cluster.clone(),
            mesh: crate::target::describe(&plan.module.mesh),
            figures: plan::figures(&plan.module, &plan.report),
            uncosted: plan.summary.uncosted.clone(),
        }
    }
}

impl LineChange {
    fn between(old: &LineCost, new: &LineCost, source: &str) -> Self {
        let kinds: BTreeSet<_> = old.collectives.keys().chain(new.collectives.keys()).copied().collect();
        let runs = |line: &LineCost, kind| line.collectives.get(kind).copied().unwrap_or(0);
        let collectives = kinds.into_iter().map(|kind| (kind, runs(old, kind), runs(new, kind)));
        Self {
            source: source.into(),
            seconds: new.seconds - old.seconds,
            bytes_sent: new.bytes_sent.wrapping_sub(old.bytes_sent) as i64,
            collectives: collectives.filter(|(_, old, new)| old != new).collect(),
        }
    }
}

impl Diff {
    /// Whether the second plan is within the limit, if there is one.
    pub fn holds(&self) -> bool {
        self.budget.as_ref().is_none_or(|verdict| verdict.holds)
    }

    /// The comparison as Markdown, for a pull request.
    pub fn markdown(&self) -> String {
        let escape = |text: String| -> String {
            let is_markup = |c: char| "\\`*_[]<>|&~#@!$".contains(c);
            let plain = |c: char| if c.is_control() { ' ' } else { c };
            text.chars().flat_map(|c| is_markup(c).then_some('\\').into_iter().chain([plain(c)])).collect()
        };
        let notes = self
            .notes()
            .flat_map(|note| note.lines().map(|it| format!("\n{}\n", escape(it.trim().into()))).collect::<Vec<_>>());
        self.tables(presets::ASCII_MARKDOWN, escape) + &notes.collect::<String>()
    }

    fn tables(&self, preset: &str, escape: impl Fn(String) -> String) -> String {
        let (old, new) = (&self.before, &self.after);
        let figure = |name: &str, of: fn(&Figures) -> f64, unit: fn(f64) -> String| {
            [name.into(), unit(of(&old.figures)), change(of(&old.figures), of(&new.figures), unit)]
        };
        let fits = |plan: &Compared| if plan.figures.fits() { "yes" } else { "NO" }.into();
        let mesh = |plan: &Compared| if plan.mesh.is_empty() { "one device" } else { &plan.mesh }.into();
        let figures = [
            ["cluster".into(), old.cluster.clone(), new.cluster.clone()],
            ["mesh".into(), mesh(old), mesh(new)],
            figure("step", |it| it.step_seconds, seconds),
            figure("waiting for collectives", |it| it.communication_seconds, seconds),
            figure("sent", |it| it.bytes_sent, bytes),
            figure("compute", |it| it.flops, flops),
            figure("peak memory", |it| it.peak_memory_bytes as f64, bytes),
            ["fits".into(), fits(old), fits(new)],
        ];
        let mut table = Table::new();
        table.load_preset(preset).set_header(["", "before", "after"]).add_rows(figures.map(|row| row.map(&escape)));
        let mut text = table.trim_fmt() + "\n";
        let row = |line: &LineChange| {
            let runs: Vec<_> =
                line.collectives.iter().map(|(kind, old, new)| format!("{kind} {old} to {new}")).collect();
            [signed(line.seconds, seconds), signed(line.bytes_sent as f64, bytes), runs.join(", "), line.source.clone()]
        };
        if !self.lines.is_empty() {
            let mut table = Table::new();
            table.load_preset(preset).set_header(["time", "sent", "collective runs", "line"]);
            table.add_rows(self.lines.iter().take(LINES_SHOWN).map(|line| row(line).map(&escape)));
            text += &format!("\n{}\n", table.trim_fmt());
        }
        text
    }

    fn notes(&self) -> impl Iterator<Item = String> {
        let step = self.before.figures.step_seconds.max(self.after.figures.step_seconds);
        let other = (self.other_seconds.abs() > 0.005 * step).then(|| {
            format!("{} belongs to no line: bubbles, transfers and small changes.", signed(self.other_seconds, seconds))
        });
        let uncosted = [("first", &self.before), ("second", &self.after)].into_iter().flat_map(|(which, plan)| {
            plan.uncosted.iter().map(move |op| format!("The {which} step leaves out {op}, which has no cost."))
        });
        let same = self.lines.is_empty().then(|| "No line's time or traffic changed.".into());
        let verdict = self.budget.iter().map(|verdict| verdict.to_string().trim_end().into());
        and_more(self.lines.len(), LINES_SHOWN).into_iter().chain(same).chain(other).chain(uncosted).chain(verdict)
    }
}

impl Display for Diff {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&self.tables(presets::NOTHING, |text| text))?;
        self.notes().try_for_each(|note| writeln!(f, "\n{note}"))
    }
}

fn parse_percent(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim().trim_end_matches('%').trim().parse().ok();
    percent.filter(|&percent: &f64| percent >= 0.0).ok_or("expected a percentage, such as 2 or 0.5%")
}
