//! Laws that hold for any op, along the dimensions that its factor rule leaves free.

use egg::Id;
use shardwright_graph::{BinaryOp, CollectiveKind, Combiner, Dims, FactorKind, Op, RuleData, Shape, SliceDim};
use smallvec::SmallVec;

use super::products::{is_linear_in, keeps_its_sums};
use super::slices::WHOLE;
use super::{Rewrite, Search, ops};
use crate::egraph::{Graph, Term};

/// A slice that keeps more than one element in this many is mostly one of several that need them all.
pub(super) const THINNEST: usize = 4;

pub(super) const RULES: &[Rewrite] = &[
    Rewrite::exact(
        "slice-first",
        "slice(f(x, y)) = f(slice(x), slice(y)), for a thin slice along free factors of f",
        ops!(Op::Slice(_)),
        Search::Pair(|op| !matches!(op, Op::Slice(_)), slice_first),
    ),
    Rewrite::exact(
        "broadcast-last",
        "f(broadcast(x), y) = broadcast(f(x, y)), along free factors of f that y lacks",
        ops!(Op::Dot(_) | Op::Reduce(..) | Op::Collective(_)),
        Search::Term(broadcast_last),
    ),
    Rewrite::linear(
        "sum-first",
        "sum(f(x, y)) = f(sum(x), y), if f is linear in x, along free factors of f that y lacks",
        ops!(Op::Reduce(_, Combiner::Binary(BinaryOp::Add))),
        Search::Pair(ops!(Op::Dot(_) | Op::Collective(_)), sum_first),
    ),
    Rewrite::exact(
        "narrow-first",
        "convert(send(x)) = send(convert(x)), for a narrower type and a collective that only moves elements",
        ops!(Op::Convert),
        Search::Pair(ops!(Op::Collective(_)), narrow_first),
    ),
];

fn slice_first(graph: &mut Graph, outer: &Term, inner: &Term) -> Option<Id> {
    let Op::Slice(cuts) = outer.op else { return None };
    let is_thin = outer.ty.elements() * THINNEST <= inner.ty.elements();
    if inner.operands.is_empty() || !(is_thin || matches!(inner.op, Op::Collective(_))) {
        return None;
    }
    let rule = graph.rule(inner);
    let is_cut = |&dim: &usize| outer.ty.shape()[dim] != inner.ty.shape()[dim];
    let mut windows: SmallVec<[(SmallVec<[SliceDim; 6]>, Shape); 3]> = (inner.operands.iter())
        .map(|&operand| graph.ty(operand).shape())
        .map(|shape| (shape.iter().map(|_| WHOLE).collect(), shape.into()))
        .collect();
    for dim in (0..cuts.len()).filter(is_cut) {
        for (operand, own) in places(&rule, free_factor(&rule, dim)?) {
            (windows[operand].0[own], windows[operand].1[own]) = (cuts[dim], outer.ty.shape()[dim]);
        }
    }
    let sliced = inner.operands.iter().zip(windows).map(|(&operand, (cuts, shape))| match graph.ty(operand) {
        ty if *ty.shape() == *shape => operand,
        ty => graph.add(Op::Slice(cuts[..].into()), &[operand], ty.with_shape(&shape)),
    });
    let operands: SmallVec<[Id; 4]> = sliced.collect();
    Some(graph.add(inner.op.clone(), &operands, outer.ty))
}

fn broadcast_last(graph: &mut Graph, term: &Term) -> Option<Id> {
    (0..term.operands.len()).find_map(|at| {
        let (source, dims) = graph.members(term.operands[at]).iter().find_map(|inner| match inner.op {
            Op::Broadcast(dims) if inner.ty.elements() > graph.ty(inner.operands[0]).elements() => {
                Some((inner.operands[0], dims))
            }
            _ => None,
        })?;
        let (rule, lengths) = (graph.rule(term), graph.ty(source).shape());
        let is_repeated = |own: usize| dims.iter().zip(lengths).all(|(&dim, &length)| dim != own || length == 1);
        let (mut operand, mut result) = (graph.ty(term.operands[at]), term.ty);
        for dim in (0..term.ty.rank()).filter(|&dim| term.ty.shape()[dim] > 1) {
            if let Some((_, own)) = only_place(&rule, dim).filter(|&(holder, own)| holder == at && is_repeated(own)) {
                (operand, result) = (operand.with_size(own, 1), result.with_size(dim, 1));
            }
        }
        (result != term.ty).then(|| {
            let mut operands = term.operands.clone();
            operands[at] = graph.add(Op::Broadcast(dims), &[source], operand);
            let once = graph.add(term.op.clone(), &operands, result);
            graph.add(Op::Broadcast((0..result.rank()).collect()), &[once], term.ty)
        })
    })
}

fn sum_first(graph: &mut Graph, outer: &Term, inner: &Term) -> Option<Id> {
    let (&Op::Reduce(dims, sum), &[_, initial]) = (&outer.op, &*outer.operands) else { return None };
    let is_zero = graph.splat(initial)?.bytes()?.iter().all(|&byte| byte == 0);
    if !is_zero || outer.ty.element() != inner.ty.element() || !keeps_its_sums(graph, inner) {
        return None;
    }
    let rule = graph.rule(inner);
    let places: SmallVec<[_; 4]> = dims.iter().map(|&dim| only_place(&rule, dim)).collect::<Option<_>>()?;
    let at = places.first()?.0;
    if places.iter().any(|&(holder, _)| holder != at) || !is_linear_in(graph, inner, at) {
        return None;
    }
    let whole = graph.ty(inner.operands[at]);
    let (summed, kept): (Shape, Shape) = (0..whole.rank()).partition(|&dim| places.contains(&(at, dim)));
    let shape: Shape = kept.iter().map(|&dim| whole.shape()[dim]).collect();
    let total =
        graph.add(Op::Reduce(Dims::from(&*summed), sum), &[inner.operands[at], initial], whole.with_shape(&shape));
    let mut operands = inner.operands.clone();
    operands[at] = graph.add(Op::Reshape, &[total], summed.iter().fold(whole, |ty, &dim| ty.with_size(dim, 1)));
    let once = graph.add(inner.op.clone(), &operands, dims.iter().fold(inner.ty, |ty, &dim| ty.with_size(dim, 1)));
    Some(graph.add(Op::Reshape, &[once], outer.ty))
}

fn narrow_first(graph: &mut Graph, outer: &Term, inner: &Term) -> Option<Id> {
    let (Op::Collective(collective), &[operand]) = (&inner.op, &*inner.operands) else { return None };
    // A permute's zeros need not be zeros of the narrower type, which may have none.
    let only_moves = matches!(
        collective.kind,
        CollectiveKind::AllGather(_) | CollectiveKind::AllToAll { .. } | CollectiveKind::Broadcast
    );
    (only_moves && outer.ty.bytes() < inner.ty.bytes()).then(|| {
        let narrow = graph.add(Op::Convert, &[operand], outer.ty.with_shape(graph.ty(operand).shape()));
        graph.add(inner.op.clone(), &[narrow], outer.ty)
    })
}

/// The factor that is all of a dimension of the result, if the op treats each of its indices by itself.
pub(super) fn free_factor(rule: &RuleData, dim: usize) -> Option<usize> {
    let &[factor] = rule.results.first()?.get(dim)?.as_slice() else { return None };
    (rule.factors[factor].kind == FactorKind::Free && !rule.is_compound(factor)).then_some(factor)
}

/// Each operand that has `factor`, with its dimension.
pub(super) fn places(rule: &RuleData, factor: usize) -> impl Iterator<Item = (usize, usize)> {
    let place = move |(at, dims): (usize, &shardwright_graph::TensorFactors)| {
        Some((at, dims.iter().position(|dim| dim.contains(&factor))?))
    };
    rule.operands.iter().enumerate().filter_map(place)
}

/// The one operand, with its dimension, that a free dimension of the result runs along.
pub(super) fn only_place(rule: &RuleData, dim: usize) -> Option<(usize, usize)> {
    let mut places = places(rule, free_factor(rule, dim)?);
    places.next().filter(|_| places.next().is_none())
}
