//! Optimizing all the regions of a function: equal ones are saturated once, and the others in parallel.

use std::hash::{Hash, Hasher};

use rayon::prelude::*;
use rustc_hash::FxHashMap;
use shardwright_cluster::Cluster;
use shardwright_graph::{Node, NodeId, Region};

use super::memory::Room;
use super::parts::{kinds, solve_by_parts};
use super::saturate::{boundaries, is_boundary, saturate};
use super::{Options, Report, Solved, emit, explain, extract, savings};
use crate::rules::RuleSet;

/// How often a region is saturated again, with more of its ops left as they are, so that it fits.
const MOST_RETRIES: usize = 4;
/// How many of a region's nodes its hash covers.
const HASHED_NODES: usize = 16;

#[derive(Clone, Copy)]
struct Solver<'a> {
    cluster: &'a Cluster,
    rules: &'a RuleSet,
    options: &'a Options,
}

/// For the address of each region: its solution, and whether it is the first that has it.
type Solutions<'a> = FxHashMap<usize, (&'a Solved, bool)>;

/// A region as the e-graph sees it, without its origins and inner regions.
struct Outline<'a>(&'a Region);

pub(super) fn optimize_within(
    body: &Region,
    room: Room,
    cluster: &Cluster,
    rules: &RuleSet,
    options: &Options,
) -> (Region, Report) {
    let solver = Solver { cluster, rules, options };
    let mut regions = vec![body];
    body.walk(&mut |_, node| regions.extend(&node.regions));
    let (firsts, kinds) = kinds(regions.iter().map(|region| Outline(region)));
    let solve = |&first: &usize| {
        let whole = |region: &Region| solver.solve(region, boundaries(region));
        solve_by_parts(regions[first], whole).unwrap_or_else(|| whole(regions[first]))
    };
    let solved: Vec<_> = firsts.par_iter().map(solve).collect();
    let solution = |(at, &kind): (usize, &usize)| (address(regions[at]), (&solved[kind], firsts[kind] == at));
    solver.write(body, &kinds.iter().enumerate().map(solution).collect(), room)
}

impl Solver<'_> {
    fn solve(self, region: &Region, boundaries: Vec<bool>) -> Solved {
        let (saturated, report) = saturate(region, boundaries, self.rules, self.options);
        let choices = extract::extract(region, &saturated, self.cluster);
        let saved_seconds = savings::savings(region, &saturated, &choices, self.cluster);
        let explanations =
            if self.options.explain { explain::explain(region, &saturated, &choices) } else { Vec::new() };
        Solved { saturated, choices, report: Report { saved_seconds, explanations, ..report } }
    }

    fn write(self, region: &Region, solutions: &Solutions, room: Room) -> (Region, Report) {
        let inner = region.nodes().flat_map(|(_, node)| node.regions.iter().map(|inner| (inner, room.within(node))));
        let inner: Vec<_> = inner.collect();
        let (inner, reports): (Vec<_>, Vec<_>) =
            inner.par_iter().map(|&(inner, room)| self.write(inner, solutions, room)).unzip();
        let (mut solved, is_first) = solutions[&address(region)];
        let (mut output, mut values) = emit::emit(region, &solved.saturated, &solved.choices, inner.into_iter());
        let retried;
        if room.is_outgrown(region, &output) {
            let mut kept = boundaries(region);
            let mut last: Option<Solved> = None;
            for retries in 0.. {
                let blamed = last.as_ref().unwrap_or(solved);
                if retries == MOST_RETRIES || !room.blame(region, blamed, &output, &values, &mut kept) {
                    return (region.clone(), Report::default());
                }
                let Solved { saturated, choices, .. } = last.insert(self.solve(region, kept.clone()));
                let inner = output.nodes().flat_map(|(_, node)| node.regions.iter().cloned());
                (output, values) = emit::emit(region, saturated, choices, inner);
                if room.holds(&output) {
                    break;
                }
            }
            retried = last;
            solved = retried.as_ref().unwrap_or(solved);
        }
        output.remove_dead();
        let mut report = Report::default();
        report.absorb(&solved.report, is_first);
        reports.iter().for_each(|inner| report.absorb(inner, true));
        (output, report)
    }
}

impl PartialEq for Outline<'_> {
    fn eq(&self, other: &Self) -> bool {
        let (a, b) = (self.0, other.0);
        let is_alike = |((i, x), (j, y)): ((NodeId, &Node), (NodeId, &Node))| {
            (i, &x.op, &x.operands, x.results) == (j, &y.op, &y.operands, y.results)
                && x.results.iter().all(|value| a.ty(value) == b.ty(value))
                && is_boundary(a, x) == is_boundary(b, y)
        };
        (a.node_count(), a.outputs()) == (b.node_count(), b.outputs()) && a.nodes().zip(b.nodes()).all(is_alike)
    }
}

impl Eq for Outline<'_> {}

impl Hash for Outline<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.node_count().hash(state);
        for (_, node) in self.0.nodes().rev().take(HASHED_NODES) {
            (&node.op, self.0.result_types(node)).hash(state);
        }
    }
}

fn address(region: &Region) -> usize {
    std::ptr::from_ref(region).addr()
}
