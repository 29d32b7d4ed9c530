//! Laws of collectives. `part_a(x)` is the slice of `x` that the device's coordinate along the axes `a` selects.

use egg::Id;
use shardwright_graph::CollectiveKind::{self, *};
use shardwright_graph::{Axes, BinaryOp, Collective, Combiner, Groups, Intern, Literal, Op, Type};
use smallvec::SmallVec;

use super::converts::holds;
use super::{Rewrite, Search, ops};
use crate::egraph::{Graph, Term};

pub(super) const RULES: &[Rewrite] = &[
    Rewrite::linear(
        "merge-collectives",
        "f_a(f_b(x)) = f_ab(x), for two all-reduces, or two gathers or reduce-scatters of one dimension",
        ops!(Op::Collective(_)),
        Search::Pair(ops!(Op::Collective(_)), merge),
    ),
    Rewrite::linear(
        "gather-of-scatter",
        "all_gather_a(reduce_scatter_a(x)) = all_reduce_a(x), in one dimension",
        ops!(Op::Collective(_)),
        Search::Pair(ops!(Op::Collective(_)), gather_of_scatter),
    ),
    Rewrite::linear(
        "scatter-first",
        "reduce_scatter_a(all_reduce_b(x)) = all_reduce_b(reduce_scatter_a(x))",
        ops!(Op::Collective(_)),
        Search::Pair(ops!(Op::Collective(_)), scatter_first),
    ),
    Rewrite::linear(
        "split-all-reduce",
        "convert(all_reduce(x)) = all_gather(convert(reduce_scatter(x))), for a narrower type",
        ops!(Op::Convert),
        Search::Pair(ops!(Op::Collective(_)), split_all_reduce),
    ),
    Rewrite::linear(
        "part-of-all-reduce",
        "part_a(all_reduce_ab(x)) = all_reduce_b(reduce_scatter_a(x))",
        ops!(Op::DynamicSlice),
        Search::Pair(ops!(Op::Collective(_)), part_of_all_reduce),
    ),
    Rewrite::exact(
        "part-of-gather",
        "part_a(all_gather_a(x)) = x in the gathered dimension, and all_to_all_a(x) in another",
        ops!(Op::DynamicSlice),
        Search::Pair(ops!(Op::Collective(_)), part_of_gather),
    ),
    Rewrite::exact(
        "part-first",
        "part_a(f_b(x)) = f_b(part_a(x)), for other axes, in a dimension that the collective leaves alone",
        ops!(Op::DynamicSlice),
        Search::Pair(ops!(Op::Collective(_)), part_first),
    ),
    Rewrite::exact(
        "widen-last",
        "send(convert(x)) = convert(send(x)), for a wider type and a collective that only moves elements",
        ops!(Op::Collective(_)),
        Search::Pair(ops!(Op::Convert), widen_last),
    ),
];

/// The dimension that a dynamic slice cuts, and the axes along which devices take their own parts of it.
struct Part {
    dim: usize,
    axes: Axes,
}

fn merge(graph: &mut Graph, outer: &Term, inner: &Term) -> Option<Id> {
    let ((kind, last), (other, first)) = (over_axes(outer)?, over_axes(inner)?);
    let axes = match kind {
        _ if kind != other || last.overlaps(first) => return None,
        AllReduce(combiner) if is_regroupable(combiner) => last.union(first),
        ReduceScatter(_, combiner) if is_regroupable(combiner) => first.then(last),
        AllGather(_) => last.then(first),
        _ => return None,
    };
    Some(send(graph, kind, axes, inner.operands[0], outer.ty))
}

fn gather_of_scatter(graph: &mut Graph, outer: &Term, inner: &Term) -> Option<Id> {
    let ((AllGather(dim), axes), (ReduceScatter(cut, combiner), same)) = (over_axes(outer)?, over_axes(inner)?) else {
        return None;
    };
    ((dim, axes) == (cut, same) && is_regroupable(combiner))
        .then(|| send(graph, AllReduce(combiner), axes.sorted(), inner.operands[0], outer.ty))
}

fn scatter_first(graph: &mut Graph, outer: &Term, inner: &Term) -> Option<Id> {
    let ((scatter @ ReduceScatter(_, combiner), own), (reduce, rest)) = (over_axes(outer)?, over_axes(inner)?) else {
        return None;
    };
    (reduce == AllReduce(combiner) && is_regroupable(combiner) && !own.overlaps(rest)).then(|| {
        let scattered = send(graph, scatter, own, inner.operands[0], outer.ty);
        send(graph, reduce, rest, scattered, outer.ty)
    })
}

fn split_all_reduce(graph: &mut Graph, outer: &Term, inner: &Term) -> Option<Id> {
    let (AllReduce(combiner), axes) = over_axes(inner)? else { return None };
    let dim = inner.ty.shape().iter().position(|size| size.is_multiple_of(axes.size()))?;
    (outer.ty.bytes() < inner.ty.bytes() && is_regroupable(combiner)).then(|| {
        let part = inner.ty.with_size(dim, inner.ty.shape()[dim] / axes.size());
        let scattered = send(graph, ReduceScatter(dim, combiner), axes, inner.operands[0], part);
        let narrow = graph.add(Op::Convert, &[scattered], outer.ty.with_shape(part.shape()));
        send(graph, AllGather(dim), axes, narrow, outer.ty)
    })
}

fn part_of_all_reduce(graph: &mut Graph, outer: &Term, inner: &Term) -> Option<Id> {
    let (Part { dim, axes }, (reduce @ AllReduce(combiner), all)) = (part(graph, outer)?, over_axes(inner)?) else {
        return None;
    };
    let rest = all.without(axes);
    (all.contains(axes) && rest.size() * axes.size() == all.size() && is_regroupable(combiner)).then(|| {
        let scattered = send(graph, ReduceScatter(dim, combiner), axes, inner.operands[0], outer.ty);
        send(graph, reduce, rest, scattered, outer.ty)
    })
}

fn part_of_gather(graph: &mut Graph, outer: &Term, inner: &Term) -> Option<Id> {
    let (Part { dim, axes }, (AllGather(concat), same)) = (part(graph, outer)?, over_axes(inner)?) else { return None };
    let tile = inner.operands[0];
    (axes == same)
        .then(|| if dim == concat { tile } else { send(graph, AllToAll { split: dim, concat }, axes, tile, outer.ty) })
}

fn part_first(graph: &mut Graph, outer: &Term, inner: &Term) -> Option<Id> {
    let (Part { dim, axes }, (kind, others)) = (part(graph, outer)?, over_axes(inner)?);
    let is_left_alone = match kind {
        AllGather(along) | ReduceScatter(along, _) => along != dim,
        AllToAll { split, concat } => split != dim && concat != dim,
        AllReduce(_) | Broadcast | Permute(_) => true,
    };
    (is_left_alone && !axes.overlaps(others)).then(|| {
        let (source, start) = (inner.operands[0], outer.operands[1 + dim]);
        let index = graph.ty(start);
        let zero = graph.literal(Literal::from_integers(index.element(), [0]), index);
        let starts = (0..outer.ty.rank()).map(|at| if at == dim { start } else { zero });
        let operands: SmallVec<[Id; 6]> = std::iter::once(source).chain(starts).collect();
        let cut = graph.add(Op::DynamicSlice, &operands, graph.ty(source).with_size(dim, outer.ty.shape()[dim]));
        graph.add(inner.op.clone(), &[cut], outer.ty)
    })
}

fn widen_last(graph: &mut Graph, outer: &Term, inner: &Term) -> Option<Id> {
    let (kind @ (AllGather(_) | AllToAll { .. } | Broadcast), axes) = over_axes(outer)? else { return None };
    let narrow = graph.ty(inner.operands[0]);
    (narrow.bytes() < inner.ty.bytes() && holds(inner.ty.element(), narrow.element())).then(|| {
        let sent = send(graph, kind, axes, inner.operands[0], narrow.with_shape(outer.ty.shape()));
        graph.add(Op::Convert, &[sent], outer.ty)
    })
}

fn over_axes(term: &Term) -> Option<(CollectiveKind, Axes)> {
    let Op::Collective(collective) = term.op else { return None };
    let Groups::Axes(axes) = collective.groups else { return None };
    Some((collective.kind, axes))
}

/// Whether the terms may be combined in any order.
fn is_regroupable(combiner: Combiner) -> bool {
    use BinaryOp::*;
    matches!(combiner, Combiner::Binary(Add | Multiply | Maximum | Minimum | And | Or | Xor))
}

/// A collective; `operand` itself if each device is alone in its group.
fn send(graph: &mut Graph, kind: CollectiveKind, axes: Axes, operand: Id, ty: Type) -> Id {
    let collective = Collective { kind, groups: Groups::Axes(axes) };
    if axes.is_empty() { operand } else { graph.add(Op::Collective(Intern::new(collective)), &[operand], ty) }
}

fn part(graph: &Graph, slice: &Term) -> Option<Part> {
    let (whole, own) = (graph.ty(slice.operands[0]).shape(), slice.ty.shape());
    let mut cut = (0..own.len()).filter(|&dim| whole[dim] != own[dim]);
    let dim = cut.next().filter(|_| cut.next().is_none())?;
    let coordinate = |class: Id| {
        graph.members(class).iter().find_map(|term| if let Op::AxisIndex(axes) = term.op { Some(axes) } else { None })
    };
    let is_length = |class: Id| {
        graph.splat(class).and_then(|step| step.integer_at(graph.ty(class).element(), 0)) == Some(own[dim] as i128)
    };
    let start = slice.operands[1 + dim];
    let scaled = |term: &&Term| term.op == Op::Binary(BinaryOp::Multiply) && is_length(term.operands[1]);
    let axes = coordinate(graph.members(start).iter().find(scaled)?.operands[0])?;
    (axes.size() * own[dim] == whole[dim]).then_some(Part { dim, axes })
}
