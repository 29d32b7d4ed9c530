//! Sums and chains of linear ops.

use egg::Id;
use shardwright_graph::{BinaryOp, CollectiveKind, Combiner, Dims, Dot, Intern, Op, Shape, Type};

use super::transposes::swapped;
use super::{Rewrite, Search, ops};
use crate::egraph::{Graph, Term};

/// A product is not distributed over a longer row of sums. On a residual stream, each layer's would be spread over all
/// the layers before it.
const MOST_SUMS: usize = 4;

pub(super) const RULES: &[Rewrite] = &[
    Rewrite::exact(
        "product-once",
        "dot(y, x) = transpose(dot(x, y)), if the program has that too",
        ops!(Op::Dot(_)),
        Search::Term(product_once),
    ),
    Rewrite::linear(
        "factor-out",
        "f(x, w) + f(y, w) = f(x + y, w), also for a difference, if f is a product or a collective that is linear there",
        ops!(Op::Binary(BinaryOp::Add | BinaryOp::Subtract)),
        Search::Pair(ops!(Op::Dot(_) | Op::Collective(_)), factor_out),
    ),
    Rewrite::linear(
        "distribute",
        "dot(x, w + dot(a, b)) = dot(x, w) + dot(x, dot(a, b)), on either side",
        ops!(Op::Dot(_)),
        Search::Term(distribute),
    ),
    Rewrite::linear(
        "reassociate",
        "dot(dot(a, b), c) = dot(a, dot(b, c)), in whichever direction saves FLOPs, without batch dimensions",
        ops!(Op::Dot(_)),
        Search::Term(|graph, term| (0..2).find_map(|side| reassociate(graph, term, side))),
    ),
];

/// Whether `term` is linear in this operand alone.
pub(super) fn is_linear_in(graph: &mut Graph, term: &Term, at: usize) -> bool {
    if let Op::Collective(collective) = term.op {
        let sums = Combiner::Binary(BinaryOp::Add);
        return match collective.kind {
            CollectiveKind::AllReduce(combiner) | CollectiveKind::ReduceScatter(_, combiner) => combiner == sums,
            _ => true,
        };
    }
    let linearity = graph.rule(term).linearity;
    linearity.over == Some(BinaryOp::Add) && linearity.sets.iter().any(|set| **set == [at])
}

/// Whether a sum may move from the result of `term` to an operand, or back, and be no narrower there. A product adds up
/// in at least 32 bits, whatever its types.
pub(super) fn keeps_its_sums(graph: &Graph, term: &Term) -> bool {
    let element = term.ty.element();
    let is_wide = match term.op {
        Op::Dot(dot) => dot.algorithm.is_none() && element.bits() >= 32,
        _ => element.bits() >= 16,
    };
    is_wide && term.operands.iter().all(|&operand| graph.ty(operand).element() == element)
}

fn product_once(graph: &mut Graph, term: &Term) -> Option<Id> {
    let (Op::Dot(dot), &[y, x]) = (&term.op, &*term.operands) else { return None };
    let (batch, rank) = (dot.batch[0].len(), term.ty.rank());
    let middle = graph.ty(x).rank() - dot.contracting[1].len();
    let order: Dims = (0..batch).chain(middle..rank).chain(batch..middle).collect();
    let mut shape = Shape::from_slice(term.ty.shape());
    order.iter().zip(term.ty.shape()).for_each(|(&dim, &size)| shape[dim] = size);
    let other = graph.lookup(Op::Dot(Intern::new(swapped(dot)?)), &[x, y], term.ty.with_shape(&shape))?;
    (!graph.same(x, y)).then(|| graph.add(Op::Transpose(order), &[other], term.ty))
}

fn factor_out(graph: &mut Graph, outer: &Term, first: &Term) -> Option<Id> {
    let differing = |second: &Term| {
        let pairs = first.operands.iter().zip(&second.operands).enumerate();
        let mut differing = pairs.filter(|&(_, (&a, &b))| !graph.same(a, b));
        let (at, (&a, &b)) = differing.next().filter(|_| differing.next().is_none())?;
        (graph.ty(a) == graph.ty(b)).then_some((at, [a, b]))
    };
    let (at, terms) =
        graph.members(outer.operands[1]).iter().filter(|second| second.op == first.op).find_map(differing)?;
    (keeps_its_sums(graph, first) && is_linear_in(graph, first, at)).then(|| {
        let mut operands = first.operands.clone();
        operands[at] = graph.add(outer.op.clone(), &terms, graph.ty(terms[0]));
        graph.add(first.op.clone(), &operands, outer.ty)
    })
}

/// Two products in the place of one can only pay if one of them then reassociates.
fn distribute(graph: &mut Graph, term: &Term) -> Option<Id> {
    if !keeps_its_sums(graph, term) {
        return None;
    }
    for side in 0..2 {
        let with = |part: Id| {
            let mut product = term.clone();
            product.operands[side] = part;
            product
        };
        let pays = |sum: &&Term| sum.operands.iter().any(|&part| regrouped(graph, &with(part), side).is_some());
        let sum = sums(graph, term.operands[side]).find(pays).cloned();
        if let Some(sum) = sum.filter(|sum| !has_sums(graph, sum, MOST_SUMS)) {
            let parts = [0, 1].map(|at| graph.add(term.op.clone(), &with(sum.operands[at]).operands, term.ty));
            return Some(graph.add(sum.op, &parts, term.ty));
        }
    }
    None
}

fn sums(graph: &Graph, class: Id) -> impl Iterator<Item = &Term> {
    graph.members(class).iter().filter(|sum| matches!(sum.op, Op::Binary(BinaryOp::Add | BinaryOp::Subtract)))
}

/// Whether a row of `count` more sums leads to `sum`.
fn has_sums(graph: &Graph, sum: &Term, count: usize) -> bool {
    let mut inner = sum.operands.iter().filter_map(|&part| sums(graph, part).next());
    count == 0 || inner.any(|inner| has_sums(graph, inner, count - 1))
}

fn reassociate(graph: &mut Graph, term: &Term, side: usize) -> Option<Id> {
    let Regrouped { first, pair, ty, second, last } = regrouped(graph, term, side)?;
    let mut operands = [last; 2];
    operands[1 - side] = graph.add(Op::Dot(Intern::new(first)), &pair, ty);
    Some(graph.add(Op::Dot(Intern::new(second)), &operands, term.ty))
}

/// A chain of two products in its other order: `first` of `pair` gives a `ty`, which `second` joins with `last`.
struct Regrouped {
    first: Dot,
    pair: [Id; 2],
    ty: Type,
    second: Dot,
    last: Id,
}

/// The other order of `term` and a product on its `side`, if that takes fewer FLOPs. The middle operand of the chain then
/// meets the far one first.
fn regrouped(graph: &Graph, term: &Term, side: usize) -> Option<Regrouped> {
    let is_plain = |term: &Term, dot: &Dot| dot.batch[0].is_empty() && keeps_its_sums(graph, term);
    let Op::Dot(outer) = term.op else { return None };
    let (away, far) = (1 - side, term.operands[1 - side]);
    let regroup = |product: &Term| {
        let Op::Dot(inner) = product.op else { return None };
        let is_alike = inner.precision == outer.precision && inner.precision[0] == inner.precision[1];
        if !is_alike || !is_plain(product, &inner) {
            return None;
        }
        let (last, middle) = (product.operands[side], product.operands[away]);
        let [last_shape, middle_shape, far_shape] = [last, middle, far].map(|class| graph.ty(class).shape());
        // The dimensions of the inner product that the middle operand gives must hold all that the outer one sums.
        let free: Shape = inner.free_dims(away, middle_shape.len()).collect();
        let before = if away == 1 { product.ty.rank() - free.len() } else { 0 };
        let own = |&dim: &usize| free.get(dim.checked_sub(before)?).copied();
        let mut first = *outer;
        first.contracting[side] = outer.contracting[side].iter().map(own).collect::<Option<_>>()?;

        let kept: Shape = first.free_dims(side, middle_shape.len()).collect();
        let mut sizes = [Shape::new(), Shape::new()];
        sizes[side] = kept.iter().map(|&dim| middle_shape[dim]).collect();
        sizes[away] = first.free_dims(away, far_shape.len()).map(|dim| far_shape[dim]).collect();
        let before = if side == 1 { sizes[0].len() } else { 0 };
        let place = |dim: &usize| Some(before + kept.iter().position(|kept| kept == dim)?);
        let mut second = *inner;
        second.contracting[away] = inner.contracting[away].iter().map(place).collect::<Option<_>>()?;

        let size = |dims: Dims, shape: &[usize]| dims.iter().map(|&dim| shape[dim] as f64).product::<f64>();
        let (inner_sum, outer_sum) =
            (size(inner.contracting[side], last_shape), size(outer.contracting[away], far_shape));
        let (between, results) =
            (sizes.iter().flatten().map(|&size| size as f64).product::<f64>(), term.ty.elements() as f64);
        let saves =
            between * outer_sum + results * inner_sum < product.ty.elements() as f64 * inner_sum + results * outer_sum;
        let mut pair = [far; 2];
        pair[side] = middle;
        saves.then(|| Regrouped { first, pair, ty: term.ty.with_shape(&sizes.concat()), second, last })
    };
    is_plain(term, &outer).then(|| graph.members(term.operands[side]).iter().find_map(regroup))?
}
