//! Changes that would remove a collective. Each is tried: the program is planned again with it.

use rayon::prelude::*;
use rustc_hash::FxHashMap;
use serde::Serialize;
use shardwright_graph::{Function, Intern, Layout, Origin, Region, Sharding, ShardingData};
use shardwright_partitioner::{Anchor, Meeting, Provenance, Site};

use super::{Code, CollectiveAccount};
use crate::pipeline::Pipeline;
use crate::places::place_key;
use crate::search::Recipe;
use crate::units::count;
use crate::{CollectiveSummary, Figures, Plan, plan};

/// A change to the program's annotations that removes a collective. Others may take its place.
#[derive(Clone, Debug, Serialize)]
pub struct Remedy {
    /// What to change.
    pub change: String,
    /// The plan's figures after the change.
    pub figures: Figures,
}

#[derive(Clone, PartialEq)]
enum Change {
    /// The constraints that the same code made, as those of a backward pass are, say nothing.
    DropConstraint(Origin),
    DropResult(usize),
    /// These sites lose their split.
    Unsplit(Vec<Anchor>),
}

type Row<'a> = (&'a mut CollectiveAccount, Option<Meeting>);

/// The changes that have been tried on one plan.
pub(super) struct Trials<'a> {
    pipeline: &'a Pipeline<'static>,
    code: &'a Code<'a>,
    plan: &'a Plan,
    changes: Vec<Change>,
    /// For each change, the figures and the collectives that it leads to.
    outcomes: Vec<Option<(Figures, Vec<CollectiveSummary>)>>,
}

impl<'a> Trials<'a> {
    pub fn new(pipeline: &'a Pipeline<'static>, code: &'a Code<'a>, plan: &'a Plan) -> Self {
        Self { pipeline, code, plan, changes: Vec::new(), outcomes: Vec::new() }
    }

    /// Gives each of `rows` the best change that its meeting suggests: at one site or else, since a split is mostly
    /// written down in several places, at all of those.
    pub fn find(mut self, provenance: &Provenance, mut rows: Vec<Row>) {
        self.try_changes(&mut rows, |anchor| match anchor.site {
            Site::Constraint(origin) => Some(Change::DropConstraint(origin)),
            Site::Result(index) if anchor.is_given => Some(Change::DropResult(index)),
            Site::Argument(_) if !anchor.axes.is_empty() => Some(Change::Unsplit(vec![anchor])),
            _ => None,
        });
        rows.retain(|(row, _)| row.remedy.is_none());
        self.try_changes(&mut rows, |anchor| {
            (!anchor.axes.is_empty()).then(|| Change::Unsplit(provenance.peers(anchor)))
        });
    }

    fn try_changes(&mut self, rows: &mut [Row], undo: impl Fn(Anchor) -> Option<Change>) {
        let mut number = |change: Change| {
            self.changes.iter().position(|known| change.is_like(known)).unwrap_or_else(|| {
                self.changes.push(change);
                self.changes.len() - 1
            })
        };
        let anchors = |meeting: &Option<Meeting>| {
            meeting.iter().flat_map(|it| [it.needed.1, it.held.1]).flatten().collect::<Vec<_>>()
        };
        let suggested: Vec<Vec<_>> = rows
            .iter()
            .map(|(_, meeting)| anchors(meeting).into_iter().filter_map(&undo).map(&mut number).collect())
            .collect();
        let untried = &self.changes[self.outcomes.len()..];
        self.outcomes.par_extend(untried.par_iter().map(|change| try_out(self.pipeline, change)));

        // One stray annotation often causes collectives far from it, so a change that gains may serve any row.
        let own = plan::figures(&self.plan.module, &self.plan.report);
        let gains = |&at: &usize| self.outcomes[at].as_ref().is_some_and(|(figures, _)| figures.rank(&own).is_le());
        let gainful: Vec<_> = (0..self.changes.len()).filter(gains).collect();
        for ((row, _), suggested) in rows.iter_mut().zip(suggested) {
            let remedies = suggested.iter().chain(&gainful).filter_map(|&at| self.remedy(at, &row.summary));
            row.remedy = remedies.min_by(|a, b| a.figures.rank(&b.figures));
        }
    }

    /// The change with this number, if it removes `row`, and does not just give it another reason.
    fn remedy(&self, at: usize, row: &CollectiveSummary) -> Option<Remedy> {
        let (figures, left) = self.outcomes[at].as_ref()?;
        let key = |it: &CollectiveSummary| (it.kind, it.groups, place_key(it.origin));
        let sent = |all: &[CollectiveSummary]| -> f64 {
            all.iter().filter(|it| key(it) == key(row)).map(|it| it.bytes_sent as f64).sum()
        };
        let is_gone = left.iter().all(|it| (key(it), it.origin) != (key(row), row.origin))
            && sent(left) < sent(&self.plan.summary.collectives);
        is_gone.then(|| Remedy { change: self.changes[at].describe(self.code), figures: *figures })
    }
}

fn try_out(pipeline: &Pipeline<'static>, change: &Change) -> Option<(Figures, Vec<CollectiveSummary>)> {
    let mut trial = pipeline.fork();
    change.apply(trial.module.main_mut());
    // A classic strategy has already written its annotations.
    let recipe = if let Recipe::Classic(_) = pipeline.recipe { Recipe::Propagation } else { pipeline.recipe };
    let shardings = recipe.follow(&mut trial).ok()?;
    let (mut trial, figures) = trial.try_out(shardings).ok()?;
    let report = trial.simulate().ok()?;
    Some((figures, plan::collectives(&trial.module.mesh, &report.collectives)))
}

impl Change {
    fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (&Self::DropConstraint(a), &Self::DropConstraint(b)) => is_same_code(a, b),
            (Self::Unsplit(a), Self::Unsplit(b)) => a.len() == b.len() && b.contains(&a[0]),
            _ => self == other,
        }
    }

    fn apply(&self, main: &mut Function) {
        match self {
            &Self::DropConstraint(origin) => edit_constraints(&mut main.body, &|own, sharding| {
                let blank = Layout::replicated(sharding.layout.dims().len());
                let open = (0..blank.dims().len()).fold(0, |open, dim| open | 1 << dim);
                if is_same_code(own, origin) { Intern::new(ShardingData { open, ..*blank.closed() }) } else { sharding }
            }),
            &Self::DropResult(index) => main.results[index].sharding = None,
            Self::Unsplit(anchors) => {
                let state = main.state();
                for anchor in anchors {
                    let sharding = Some(unsplit(anchor.layout, anchor).closed());
                    match anchor.site {
                        Site::Argument(index) => {
                            main.arguments[index].sharding = sharding;
                            state[index].into_iter().for_each(|next| main.results[next].sharding = sharding);
                        }
                        Site::Result(index) => main.results[index].sharding = sharding,
                        Site::Constraint(_) | Site::Manual(_) => {}
                    }
                }
                let by_site: FxHashMap<_, _> =
                    anchors.iter().map(|it| ((it.site, it.layout.dims().len()), it)).collect();
                edit_constraints(&mut main.body, &|own, sharding| {
                    let anchor = by_site.get(&(Site::Constraint(own), sharding.layout.dims().len()));
                    anchor.map_or(sharding, |it| {
                        Intern::new(ShardingData { layout: unsplit(sharding.layout, it), ..*sharding })
                    })
                });
            }
        }
    }

    fn describe(&self, code: &Code) -> String {
        match self {
            &Self::DropConstraint(origin) => format!("remove {}", code.subject(Site::Constraint(origin))),
            &Self::DropResult(index) => format!("leave the sharding of {} open", code.subject(Site::Result(index))),
            Self::Unsplit(anchors) => {
                let first = anchors.iter().find(|it| matches!(it.site, Site::Argument(_))).unwrap_or(&anchors[0]);
                let (subject, axes) = (code.subject(first.site), code.module.mesh.describe_axes(first.axes));
                let others =
                    (anchors.len() > 1).then(|| format!(", here and in {}", count(anchors.len() - 1, "other place")));
                format!("take {axes} off dimension {} of {subject}{}", first.dim, others.unwrap_or_default())
            }
        }
    }
}

fn unsplit(layout: Layout, anchor: &Anchor) -> Layout {
    layout.with_dim(anchor.dim, layout.dims()[anchor.dim].without(anchor.axes))
}

fn edit_constraints(region: &mut Region, edit: &dyn Fn(Origin, Sharding) -> Sharding) {
    for id in region.nodes().map(|(id, _)| id).collect::<Vec<_>>() {
        region.regions_mut(id).iter_mut().for_each(|inner| edit_constraints(inner, edit));
        for value in region[id].results.iter() {
            region.set_sharding(value, region[value].sharding.map(|sharding| edit(region[id].origin, sharding)));
        }
    }
}

/// Whether two ops have the same stack of lines in the user's code, or else the same place in the program.
fn is_same_code(a: Origin, b: Origin) -> bool {
    let lines =
        |origin: Origin| origin.source.into_iter().flat_map(|it| it.users_frames()).map(|it| (it.file, it.line));
    match a.source.and_then(|source| source.file) {
        Some(_) => lines(a).eq(lines(b)),
        None => (a.line, a.source) == (b.line, b.source),
    }
}
