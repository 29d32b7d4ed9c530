//! Why the chosen form of a value equals the input's.
//!
//! An e-graph with explanations numbers its terms differently, which could change what is extracted. So the unions of
//! the search are replayed in a second one. There each term is a leaf, which keeps a proof to the steps of one value.

use egg::{EGraph, Id, define_language};
use rustc_hash::FxHashMap;
use shardwright_graph::{Op, Origin, Region, Type};

use super::extract::Choices;
use super::saturate::Saturated;
use crate::egraph::Graph;

/// The reason of a step between two terms of one op whose operands are equal.
const CONGRUENCE: &str = "equal operands";

/// How many levels of ops a form shows.
const DEPTH: usize = 2;

/// The way from an op of the input to the form that took its place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Explanation {
    /// Where the op came from.
    pub origin: Origin,
    /// The type of its value.
    pub ty: Type,
    /// Its form, such as `(negate (negate v0))`. Equal values of a region have the same name.
    pub form: String,
    /// Each further form, with the rule that makes it equal to the one before, in either direction.
    pub steps: Vec<(String, &'static str)>,
}

define_language! {
    enum Leaf {
        Term(usize),
    }
}

/// An explanation for each value that is still needed, and has another form than in the input.
pub(super) fn explain(region: &Region, saturated: &Saturated, choices: &Choices) -> Vec<Explanation> {
    let graph = &saturated.graph;
    let mut proofs = replay(saturated);
    let mut explanations = Vec::new();
    for (at, term) in graph.terms().iter().enumerate() {
        let (id, made) = (Id::from(at), graph.provenance_of(at.into()));
        let Some(chosen) = choices.get(graph.find(id)).filter(|&chosen| chosen != id && made.rule.is_none()) else {
            continue;
        };
        let proof = proofs.explain_id_equivalence(id, chosen).explanation_trees;
        let steps = proof.iter().filter_map(|step| {
            let Leaf::Term(term) = step.node;
            Some((form(graph, term.into(), DEPTH), step.forward_rule.or(step.backward_rule)?.as_str()))
        });
        let (origin, steps) = (region[made.node].origin, steps.collect());
        explanations.push(Explanation { origin, ty: term.ty, form: form(graph, id, DEPTH), steps });
    }
    explanations
}

/// An e-graph with a leaf for each term, under the same number and in the same classes.
fn replay(saturated: &Saturated) -> EGraph<Leaf, ()> {
    let graph = &saturated.graph;
    // Looking for the shortest proof would go through the whole graph for each value.
    let mut proofs = EGraph::default().with_explanations_enabled().without_explanation_length_optimization();
    for at in 0..graph.terms().len() {
        proofs.add(Leaf::Term(at));
    }
    for &(term, equal, rule) in &saturated.unions {
        proofs.union_trusted(term, equal, rule);
    }
    let mut firsts = FxHashMap::default();
    for (at, term) in graph.terms().iter().enumerate() {
        let mut term = term.clone();
        term.operands.iter_mut().for_each(|operand| *operand = graph.find(*operand));
        let first = *firsts.entry((graph.find(at.into()), term)).or_insert(Id::from(at));
        if proofs.find(first) != proofs.find(at.into()) {
            proofs.union_trusted(at.into(), first, CONGRUENCE);
        }
    }
    proofs.rebuild();
    proofs
}

fn form(graph: &Graph, id: Id, depth: usize) -> String {
    let term = &graph.terms()[usize::from(id)];
    let is_number = matches!(term.op, Op::Constant(_)) || (depth < DEPTH && !matches!(term.op, Op::Parameter));
    let number = graph.splat(id).filter(|_| is_number).and_then(|splat| {
        let integer = splat.integer_at(term.ty.element(), 0).map(|value| value.to_string());
        integer.or_else(|| splat.float_at(term.ty.element(), 0).map(|value| format!("{value:?}")))
    });
    match number {
        Some(number) => number,
        None if depth == 0 || term.operands.is_empty() => format!("v{}", graph.find(id)),
        None => {
            let operands: Vec<_> = term.operands.iter().map(|&operand| form(graph, operand, depth - 1)).collect();
            format!("({} {})", term.op.name(), operands.join(" "))
        }
    }
}
