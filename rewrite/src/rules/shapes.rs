//! Reshapes and broadcasts.

use egg::Id;
use shardwright_graph::{Dims, Op, PadDim, Shape, Type};
use smallvec::SmallVec;

use super::{Rewrite, Search, ops};
use crate::egraph::{Graph, Term};

pub(super) const RULES: &[Rewrite] = &[
    Rewrite::exact(
        "no-op",
        "move(x) = convert(x) = x, if the type and the place of every element stay",
        ops!(
            Op::Broadcast(_)
                | Op::Reshape
                | Op::Transpose(_)
                | Op::Reverse(_)
                | Op::Slice(_)
                | Op::Pad(_)
                | Op::Concatenate(_)
                | Op::DynamicSlice
                | Op::Convert
                | Op::BitcastConvert
        ),
        Search::Term(no_op),
    ),
    Rewrite::exact(
        "reshape-of-reshape",
        "reshape(reshape(x)) = reshape(x), also for broadcasts and transposes that only add or move ones",
        may_reshape,
        Search::Pair(may_reshape, |graph, outer, inner| {
            (is_reshape(graph, outer) && is_reshape(graph, inner)).then(|| reshape(graph, inner.operands[0], outer.ty))
        }),
    ),
    Rewrite::exact(
        "broadcast-of-broadcast",
        "broadcast(broadcast(x, a), b) = broadcast(x, b[a])",
        ops!(Op::Broadcast(_)),
        Search::Pair(ops!(Op::Broadcast(_)), |graph, outer, inner| {
            let (Op::Broadcast(second), Op::Broadcast(first)) = (&outer.op, &inner.op) else { return None };
            Some(graph.add(Op::Broadcast(first.iter().map(|&dim| second[dim]).collect()), &inner.operands, outer.ty))
        }),
    ),
    Rewrite::exact(
        "broadcast-of-reshape",
        "broadcast(reshape(x)) = broadcast(x), if the reshape only adds or drops ones",
        ops!(Op::Broadcast(_)),
        Search::Pair(ops!(Op::Reshape), broadcast_of_reshape),
    ),
    Rewrite::exact(
        "reshape-of-broadcast",
        "reshape(broadcast(x)) = broadcast(x), if the reshape keeps the dimensions of x whole",
        ops!(Op::Reshape),
        Search::Pair(ops!(Op::Broadcast(_)), reshape_of_broadcast),
    ),
    Rewrite::exact(
        "elementwise-of-broadcasts",
        "f(broadcast(x), broadcast(y)) = broadcast(f(x, y)), for elementwise f and like broadcasts or splats",
        Op::is_elementwise,
        Search::Term(elementwise_of_broadcasts),
    ),
];

fn no_op(graph: &mut Graph, term: &Term) -> Option<Id> {
    let x = term.operands[0];
    let changes_nothing = graph.ty(x) == term.ty
        && match term.op {
            Op::Broadcast(_) | Op::Transpose(_) => is_reshape(graph, term),
            Op::Reverse(dims) => dims.iter().all(|&dim| term.ty.shape()[dim] == 1),
            Op::Pad(dims) => dims.iter().all(|&dim| dim == PadDim::NONE),
            _ => true,
        };
    changes_nothing.then_some(x)
}

fn may_reshape(op: &Op) -> bool {
    matches!(op, Op::Reshape | Op::Broadcast(_) | Op::Transpose(_))
}

/// Whether a term has the elements of its operand, in the same order.
fn is_reshape(graph: &Graph, term: &Term) -> bool {
    let from = graph.ty(term.operands[0]);
    match term.op {
        Op::Broadcast(dims) => {
            from.elements() == term.ty.elements() && long_dims(from).map(|dim| dims[dim]).is_sorted()
        }
        Op::Transpose(dims) => long_dims(term.ty).map(|dim| dims[dim]).is_sorted(),
        _ => term.op == Op::Reshape,
    }
}

fn broadcast_of_reshape(graph: &mut Graph, outer: &Term, inner: &Term) -> Option<Id> {
    let (Op::Broadcast(dims), x) = (&outer.op, inner.operands[0]) else { return None };
    let only_ones = long_sizes(graph.ty(x)).eq(long_sizes(inner.ty));
    only_ones.then(|| spread(graph, x, long_dims(inner.ty).map(|dim| dims[dim]).collect(), outer.ty))
}

fn reshape_of_broadcast(graph: &mut Graph, outer: &Term, inner: &Term) -> Option<Id> {
    let (Op::Broadcast(dims), x) = (&inner.op, inner.operands[0]) else { return None };
    // A dimension is kept if the result has one of its size with as many elements before it.
    let extent = |ty: Type, dim: usize| (ty.with_shape(&ty.shape()[..dim]).elements(), ty.shape()[dim]);
    let kept = |dim: usize| long_dims(outer.ty).find(|&new| extent(outer.ty, new) == extent(inner.ty, dims[dim]));
    let dims = long_dims(graph.ty(x)).map(kept).collect::<Option<Dims>>()?;
    Some(spread(graph, x, dims, outer.ty))
}

fn elementwise_of_broadcasts(graph: &mut Graph, term: &Term) -> Option<Id> {
    let lead = term.operands.iter().copied().find(|&operand| graph.splat(operand).is_none())?;
    // Of several broadcasts, that of the least tensor saves the most.
    let options = broadcasts(graph, lead).filter(|&(_, x)| graph.ty(x).elements() < term.ty.elements());
    let sources = |dims: Dims, small: Type| {
        let source = |&operand: &Id| match graph.splat(operand) {
            Some(_) => Some(operand),
            None => broadcasts(graph, operand)
                .find_map(|(other, x)| (other == dims && graph.ty(x).shape() == small.shape()).then_some(x)),
        };
        term.operands.iter().map(source).collect::<Option<SmallVec<[Id; 4]>>>()
    };
    let options = options.filter_map(|(dims, x)| Some((dims, graph.ty(x), sources(dims, graph.ty(x))?)));
    let (dims, small, mut operands) = options.min_by_key(|(_, small, _)| (small.elements(), small.rank()))?;
    for operand in &mut operands {
        if let Some(splat) = graph.splat(*operand).cloned() {
            *operand = graph.literal(splat, graph.ty(*operand).with_shape(small.shape()));
        }
    }
    let result = graph.add(term.op.clone(), &operands, term.ty.with_shape(small.shape()));
    Some(graph.add(Op::Broadcast(dims), &[result], term.ty))
}

/// The dimensions and the operand of each broadcast in a class.
fn broadcasts(graph: &Graph, class: Id) -> impl Iterator<Item = (Dims, Id)> {
    graph.members(class).iter().filter_map(|term| match term.op {
        Op::Broadcast(dims) => Some((dims, term.operands[0])),
        _ => None,
    })
}

/// A broadcast of `x` in which its dimensions of more than one element become `dims`.
fn spread(graph: &mut Graph, x: Id, dims: Dims, ty: Type) -> Id {
    let squeezed = reshape(graph, x, ty.with_shape(&long_sizes(graph.ty(x)).collect::<Shape>()));
    graph.add(Op::Broadcast(dims), &[squeezed], ty)
}

pub(super) fn reshape(graph: &mut Graph, x: Id, ty: Type) -> Id {
    if graph.ty(x) == ty { x } else { graph.add(Op::Reshape, &[x], ty) }
}

/// The dimensions that have more than one element.
fn long_dims(ty: Type) -> impl Iterator<Item = usize> {
    (0..ty.rank()).filter(move |&dim| ty.shape()[dim] > 1)
}

fn long_sizes(ty: Type) -> impl Iterator<Item = usize> {
    ty.shape().iter().copied().filter(|&size| size > 1)
}
