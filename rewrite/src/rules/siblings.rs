//! Products that share an operand, as one product and slices of it.

use egg::Id;
use rustc_hash::FxHashMap;
use shardwright_graph::{Op, SliceDim};
use smallvec::SmallVec;

use super::factors::only_place;
use super::slices::WHOLE;
use super::{Rewrite, Search, ops};
use crate::egraph::{Graph, Provenance, Term};

/// The rule's name. What it joins and cuts may be sharded along that very dimension, which has a price.
pub(crate) const MERGE_SIBLINGS: &str = "merge-siblings";

/// How many ops may be moved up so that a later product's own operand is ready for the first.
const MOST_MOVED: usize = 2;

pub(super) const RULES: &[Rewrite] = &[Rewrite::exact(
    MERGE_SIBLINGS,
    "f(x, v), f(x, w) = slices of f(x, concatenate(v, w)), along a free factor of a product that a large x lacks",
    ops!(Op::Dot(_) | Op::Convolution(_)),
    Search::Together(merge_siblings),
)];

/// Products that differ only in operand `at`, and in its size along `own`, which is `dim` of their results.
struct Siblings {
    at: usize,
    own: usize,
    dim: usize,
    terms: SmallVec<[Id; 4]>,
}

fn merge_siblings(graph: &mut Graph, products: &[Id]) -> Vec<(Id, Id)> {
    let (mut groups, mut numbers) = (Vec::new(), FxHashMap::default());
    for (&id, at) in products.iter().flat_map(|id| [(id, 0), (id, 1)]) {
        if saved_bytes(graph, id, at) <= 0 {
            continue;
        }
        let term = term(graph, id).clone();
        let (rule, shared, other) = (graph.rule(&term), graph.find(term.operands[1 - at]), term.operands[at]);
        for dim in 0..term.ty.rank() {
            let Some((_, own)) = only_place(&rule, dim).filter(|&(holder, _)| holder == at) else { continue };
            let types = (graph.ty(other).with_size(own, 1), term.ty.with_size(dim, 1));
            let number = *numbers.entry((term.op.clone(), shared, at, dim, types)).or_insert_with(|| {
                groups.push(Siblings { at, own, dim, terms: SmallVec::new() });
                groups.len() - 1
            });
            let terms = &mut groups[number].terms;
            let is_in_time = terms.first().is_none_or(|&first| is_ready(graph, other, first, MOST_MOVED));
            if is_in_time && terms.iter().all(|&sibling| !graph.same(sibling, id)) {
                terms.push(id);
            }
        }
    }
    groups.iter().filter_map(|group| merge(graph, group)).flatten().collect()
}

/// Each sibling, with its slice of one product of all, if that moves fewer bytes.
fn merge(graph: &mut Graph, &Siblings { at, own, dim, ref terms }: &Siblings) -> Option<Vec<(Id, Id)>> {
    let Term { op, mut operands, ty, .. } = term(graph, terms[0]).clone();
    let saved: i128 = terms.iter().map(|&id| saved_bytes(graph, id, at)).sum();
    if saved <= graph.ty(operands[1 - at]).bytes().into() {
        return None;
    }
    let derive_from = |graph: &mut Graph, id: Id| {
        graph.provenance = Provenance { rule: Some(MERGE_SIBLINGS), ..graph.provenance_of(id) };
    };
    let parts: SmallVec<[Id; 4]> = terms.iter().map(|&id| term(graph, id).operands[at]).collect();
    let length = terms.iter().map(|&id| graph.ty(id).shape()[dim]).sum();
    derive_from(graph, terms[0]);
    operands[at] = graph.add(Op::Concatenate(own), &parts, graph.ty(parts[0]).with_size(own, length));
    let (merged, mut start) = (graph.add(op, &operands, ty.with_size(dim, length)), 0);
    let slice = |&id: &Id| {
        let cuts = (0..ty.rank()).map(|cut| if cut == dim { SliceDim { start, ..WHOLE } } else { WHOLE }).collect();
        start += graph.ty(id).shape()[dim];
        derive_from(graph, id);
        (id, graph.add(Op::Slice(cuts), &[merged], graph.ty(id)))
    };
    Some(terms.iter().map(slice).collect())
}

/// What a product gains by joining others: it no longer reads the shared operand, but its own and its result are copied.
fn saved_bytes(graph: &Graph, id: Id, at: usize) -> i128 {
    let (Term { operands, ty, .. }, bytes) = (term(graph, id), |class| i128::from(graph.ty(class).bytes()));
    bytes(operands[1 - at]) - 2 * (bytes(operands[at]) + i128::from(ty.bytes()))
}

/// Whether `class` is older than `first`, or a few ops away from such, and so does not depend on it.
fn is_ready(graph: &Graph, class: Id, first: Id, moves: usize) -> bool {
    let term = term(graph, class);
    let can_move = || term.operands.iter().all(|&operand| is_ready(graph, operand, first, moves - 1));
    class < first || (class != first && moves > 0 && term.boundary().is_none() && can_move())
}

fn term(graph: &Graph, id: Id) -> &Term {
    &graph.terms()[usize::from(id)]
}
