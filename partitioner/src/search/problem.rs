//! The cost network of a program on one mesh, and what its solution means.

use cranelift_entity::{EntityRef, PrimaryMap};
use rustc_hash::FxHashMap;
use shardwright_cluster::Cluster;
use shardwright_graph::*;
use shardwright_solver::{self as solver, Budget, Cost, FORBIDDEN, Problem};
use smallvec::SmallVec;

use super::choices::{Choice, tile_bytes};
use super::prices::Prices;
use super::survey::{DomainId, Flow, Port};
use super::{Limits, Search};
use crate::reshard::Planner;
use crate::signature::Split;

/// The cost of a step in which nothing is split and every flow takes a collective's fixed time.
const REFERENCE_COST: f64 = 1e13;
/// The solver's work on one mesh, and how near the bound is near enough.
const WORK: u64 = 200_000_000;
const GAP: f64 = 0.002;
/// If nothing fits, the quickest plan may take this much more memory than the smallest.
const LEEWAY: f64 = 1.03;

/// What was chosen for a variable.
#[derive(Clone, Debug)]
pub struct Decision {
    pub split: Option<Intern<Split>>,
    pub layouts: SmallVec<[Layout; 4]>,
}

pub struct Outcome {
    pub seconds: f64,
    pub lower_bound: f64,
    pub peak_bytes: u64,
    pub decisions: Vec<Decision>,
}

/// It gives up early if no plan can take less than the seconds `to_beat`.
pub fn solve(search: &Search, mesh: Mesh, cluster: &Cluster, limits: Limits, to_beat: Option<f64>) -> Outcome {
    let (free, classes) = (mesh.all_axes().without(search.pinned), &search.classes);
    let axes: Vec<_> =
        mesh.digits().map(|(_, axis)| axis).filter(|&axis| axis.size > 1 && free.contains(axis.into())).collect();
    let planner = Planner::new(cluster, free);
    let choices: PrimaryMap<DomainId, _> =
        search.survey.domains.values().map(|domain| domain.choices(&axes, &planner)).collect();
    let whole: f64 = classes.variables.values().map(|it| it.weight * choices[it.domain][0].seconds).sum();
    let flows: f64 = classes.flows.values().map(|&runs| runs as f64).sum();
    let unit = (whole + flows * cluster.chip().interconnect.collective_seconds).max(planner.tick) / REFERENCE_COST;

    let mut writer = Writer { search, choices: &choices, unit, problem: Problem::default(), variables: Vec::new() };
    writer.add_variables();
    writer.add_flows(&mut Prices::new(planner, &axes));
    writer.add_tiles(cluster, free.size() as u64);
    let cutoff = to_beat.map(|seconds| (seconds / unit).ceil() as Cost);
    let mut problem = writer.problem;
    let budget = Budget { work: WORK, gap: GAP, cutoff, deadline: None, stop: Some(limits.stop) };
    let mut within = |bytes: u64| {
        problem.set_limit(bytes);
        solver::solve(&problem, &budget)
    };
    let mut solution = within(limits.memory_bytes.unwrap_or(u64::MAX));
    if !solution.fits {
        solution =
            Some(within((solution.peak as f64 * LEEWAY) as u64)).filter(|closest| closest.fits).unwrap_or(solution);
    }
    let decisions = classes.variables.values().zip(&solution.choices).map(|(variable, &choice)| {
        let Choice { split, layouts, .. } = choices[variable.domain][choice].clone();
        Decision { split: split.map(Intern::new), layouts }
    });
    let [seconds, lower_bound] =
        [solution.cost, solution.lower_bound.min(solution.cost)].map(|cost| cost as f64 * unit);
    Outcome { seconds, lower_bound, peak_bytes: solution.peak, decisions: decisions.collect() }
}

struct Writer<'a> {
    search: &'a Search,
    choices: &'a PrimaryMap<DomainId, Vec<Choice>>,
    /// The seconds of one unit of cost.
    unit: f64,
    problem: Problem,
    variables: Vec<solver::Variable>,
}

/// The layouts that a port has under its variable's choices.
struct Side {
    distinct: Vec<Layout>,
    /// For each choice, its place in `distinct`, and whether it is an alias.
    places: Vec<(usize, bool)>,
}

impl Writer<'_> {
    fn add_variables(&mut self) {
        for variable in self.search.classes.variables.values() {
            let costs = self.choices[variable.domain].iter().map(|choice| self.cost(choice.seconds * variable.weight));
            self.variables.push(self.problem.add_variable(costs.collect()));
        }
    }

    fn add_flows(&mut self, prices: &mut Prices) {
        // Many ports of many domains have the same layouts, and then share their tables.
        let (mut sides, mut numbers, mut known) = (Vec::new(), FxHashMap::default(), FxHashMap::default());
        let mut tables = FxHashMap::default();
        for (&Flow { ends, ty, manual }, &runs) in &self.search.classes.flows {
            let [from, to] = ends.map(|port| {
                *numbers.entry((self.domain(port), port.tensor, manual)).or_insert_with(|| {
                    let inside =
                        |layout: Layout| layout.with_dims(layout.dims().iter().map(|axes| axes.without(manual)));
                    let choices = self.choices[self.domain(port)].iter();
                    let layouts: Vec<_> = choices.map(|it| (inside(it.layouts[port.tensor]), it.is_alias)).collect();
                    *known.entry(layouts).or_insert_with_key(|layouts| {
                        sides.push(Side::of(layouts));
                        sides.len() - 1
                    })
                })
            });
            let table = *tables.entry((from, to, ty)).or_insert_with(|| {
                let (from, to) = (&sides[from], &sides[to]);
                let costs = self.table(prices.table(ty, &from.distinct, &to.distinct), from, to);
                self.problem.add_table(from.places.len(), to.places.len(), costs)
            });
            let [first, second] = ends.map(|port| self.variables[port.variable.index()]);
            self.problem.add_edge(first, second, table, runs);
        }
    }

    fn table(&self, seconds: Vec<f64>, from: &Side, to: &Side) -> Vec<Cost> {
        let cost = |row: usize, &(column, is_alias): &(usize, bool)| match is_alias {
            true if from.distinct[row] != to.distinct[column] => FORBIDDEN,
            _ => self.cost(seconds[row * to.distinct.len() + column]),
        };
        from.places.iter().flat_map(|&(row, _)| to.places.iter().map(move |place| cost(row, place))).collect()
    }

    fn add_tiles(&mut self, cluster: &Cluster, devices: u64) {
        for (tile, lives) in &self.search.classes.tiles {
            let share = if tile.is_excess { tile.ty.bytes() / devices } else { 0 };
            let bytes = |choice: &Choice| match choice.is_alias {
                true => 0,
                false => tile_bytes(cluster, tile.ty, choice.layouts[tile.port.tensor]).saturating_sub(share),
            };
            let usages: Vec<_> = self.choices[self.domain(tile.port)].iter().map(bytes).collect();
            self.problem.add_usage(self.variables[tile.port.variable.index()], &usages, lives.iter().cloned());
        }
    }

    fn domain(&self, port: Port) -> DomainId {
        self.search.classes.variables[port.variable].domain
    }

    fn cost(&self, seconds: f64) -> Cost {
        ((seconds / self.unit).ceil() as Cost).min(FORBIDDEN / 1024)
    }
}

impl Side {
    fn of(layouts: &[(Layout, bool)]) -> Self {
        let mut distinct = indexmap::IndexSet::<_, rustc_hash::FxBuildHasher>::default();
        let places = layouts.iter().map(|&(layout, is_alias)| (distinct.insert_full(layout).0, is_alias)).collect();
        Self { distinct: distinct.into_iter().collect(), places }
    }
}
