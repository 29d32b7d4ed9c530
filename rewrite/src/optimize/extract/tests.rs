//! Extraction against the cheapest acyclic choice of terms, found by trying them all.

use fastrand::Rng;
use shardwright_graph::*;

use super::super::saturate::{boundaries, saturate};
use super::*;
use crate::Options;
use crate::egraph::Graph;
use crate::rules::RuleSet;

const GRAPHS: u64 = 1000;

struct Exact<'a> {
    graph: &'a Graph,
    costs: Vec<Cost>,
    /// The terms of each class, and the one that is being tried.
    terms: Vec<Vec<usize>>,
    chosen: Vec<Option<usize>>,
    best: Cost,
}

impl Exact<'_> {
    fn search(&mut self, needed: &[usize], total: Cost) {
        match needed {
            _ if total >= self.best => {}
            [] => self.best = total,
            [rest @ .., class] if self.chosen[*class].is_some() => self.search(rest, total),
            &[ref rest @ .., class] => {
                for term in self.terms[class].clone() {
                    if !self.reaches(term, class) {
                        self.chosen[class] = Some(term);
                        self.search(&[rest, &self.operands(term)].concat(), total + self.costs[term]);
                        self.chosen[class] = None;
                    }
                }
            }
        }
    }

    fn reaches(&self, term: usize, class: usize) -> bool {
        self.operands(term)
            .iter()
            .any(|&it| it == class || self.chosen[it].is_some_and(|term| self.reaches(term, class)))
    }

    fn operands(&self, term: usize) -> Vec<usize> {
        self.graph.terms()[term].operands.iter().map(|&operand| self.graph.find(operand).into()).collect()
    }
}

/// Eight ops on matrices, many of which have several users.
fn program(seed: u64) -> Region {
    let (mut b, mut rng) = (Builder::new(), Rng::with_seed(seed));
    let shapes = [[64, 64], [64, 64], [64, 4], [64, 4], [4, 64], [4, 4]];
    let mut values: Vec<_> = shapes.iter().map(|shape| b.parameter(Type::new(shape, ElementType::F32))).collect();
    for _ in 0..8 {
        let x = values[if rng.bool() { values.len() - 1 - rng.usize(..2) } else { rng.usize(..values.len()) }];
        let (shape, kind) = (b.ty(x).shape(), rng.usize(..8));
        let suits = |&y: &Value| if kind < 4 { b.ty(y).shape()[0] == shape[1] } else { b.ty(y) == b.ty(x) };
        let other = rng.choice(values.iter().copied().filter(suits).collect::<Vec<_>>());
        let product = Dot { contracting: [[1].into(), [0].into()], ..Dot::default() };
        values.push(match (kind, other) {
            (..4, Some(y)) => b.dot(product, x, y, ElementType::F32),
            (4, Some(y)) => b.binary(BinaryOp::Add, x, y),
            (5 | 6, _) if shape[0] == 64 => b.slice(x, &[rng.usize(..60), 0], &[4, shape[1]]),
            _ => b.transpose(x, &[1, 0]),
        });
    }
    let outputs: Vec<_> = values[shapes.len()..].iter().copied().filter(|&it| b.users(it).next().is_none()).collect();
    b.finish(&outputs)
}

/// The cost of what extraction chooses, over the least possible.
fn excess(seed: u64, cluster: &Cluster) -> f64 {
    let (region, options) = (program(seed), Options::default());
    let saturated = saturate(&region, boundaries(&region), &RuleSet::new(&options), &options).0;
    let (graph, choices) = (&saturated.graph, extract(&region, &saturated, cluster));
    let ids = || (0..graph.terms().len()).map(Id::from);
    let costs: Vec<_> = ids().map(|term| cost_of(graph, term, cluster)).collect();
    let found = ids().filter_map(|class| choices.get(class)).map(|term| costs[usize::from(term)]).sum();
    let mut terms = vec![Vec::new(); costs.len()];
    ids().for_each(|term| terms[usize::from(graph.find(term))].push(term.into()));
    let mut exact = Exact { graph, chosen: vec![None; costs.len()], costs, terms, best: found + 1 };
    exact.search(&region.outputs().iter().map(|&output| saturated.class(output).into()).collect::<Vec<_>>(), 0);
    assert!(exact.best <= found, "seed {seed}: the choice has a cycle");
    found as f64 / exact.best.max(1) as f64 - 1.0
}

#[test]
fn extraction_seldom_misses_the_cheapest_form() {
    let cluster = Cluster::parse("tpu-v5e:1", None).unwrap();
    let misses: Vec<f64> = (0..GRAPHS).map(|seed| excess(seed, &cluster)).filter(|&excess| excess > 0.0).collect();
    let (mean, most) = (misses.iter().sum::<f64>() / GRAPHS as f64, misses.iter().copied().fold(0.0, f64::max));
    let account =
        format!("{} of {GRAPHS} missed; {:.2}% on average, {:.0}% at most", misses.len(), 100.0 * mean, 100.0 * most);
    insta::assert_snapshot!(account, @"12 of 1000 missed; 0.13% on average, 31% at most");
}
