//! Gathers and dynamic slices, moved through any op along the dimensions that its factor rule leaves free.
//!
//! None passes a collective, since each device has indices of its own.

use egg::Id;
use shardwright_graph::{Indexing, Intern, Literal, Op, Shape, Type};
use smallvec::SmallVec;

use super::factors::{THINNEST, free_factor, only_place, places};
use super::shapes::reshape;
use super::{Rewrite, Search, ops};
use crate::egraph::{Graph, Term};

pub(super) const RULES: &[Rewrite] = &[
    Rewrite::exact(
        "dynamic-slice-first",
        "dynamic_slice(f(x, y), i) = f(dynamic_slice(x, i), y), for a thin slice along free factors of f",
        ops!(Op::DynamicSlice),
        Search::Pair(lets_picks_pass, dynamic_slice_first),
    ),
    Rewrite::exact(
        "gather-first",
        "gather(f(x, y), i) = f(gather(x, i), y), for a few rows along a free factor of f",
        ops!(Op::Gather(_)),
        Search::Pair(lets_picks_pass, gather_first),
    ),
    Rewrite::exact(
        "gather-last",
        "f(gather(x, i), y) = gather(f(x, y), i), for many times the rows of x, along free factors of f that y lacks",
        ops!(Op::Dot(_) | Op::Convolution(_) | Op::Reduce(..)),
        Search::Term(|graph, term| (0..term.operands.len()).find_map(|at| gather_last(graph, term, at))),
    ),
];

/// A gather of whole rows along one dimension, which leaves the other dimensions in their order.
struct Rows {
    indexing: Intern<Indexing>,
    indices: Id,
    /// The operand's dimension that the indices address. Its batch dimensions come before that.
    along: usize,
    /// The result's dimensions that run over the indices of one batch.
    index_dims: Shape,
    /// The number of those indices.
    count: usize,
}

impl Rows {
    fn of(graph: &Graph, gather: &Term) -> Option<Self> {
        let (&Op::Gather(indexing), &[operand, indices]) = (&gather.op, &*gather.operands) else { return None };
        let (&[along], whole, result) = (&*indexing.index_map, graph.ty(operand).shape(), gather.ty.shape()) else {
            return None;
        };
        // The operand's dimension that each of the result's runs along.
        let (mut sources, mut index_dims) = (Shape::from_elem(along, result.len()), Shape::new());
        for (dim, within) in indexing.window_dim_of_operand(whole.len()).enumerate() {
            let size = within.map_or(1, |within| result[within]);
            let is_batch = indexing.operand_batch_dims.contains(&dim);
            if if is_batch { dim > along } else { size != if dim == along { 1 } else { whole[dim] } } {
                return None;
            }
            within.inspect(|&within| sources[within] = dim);
        }
        for (dim, own) in indexing.index_dims(result.len()) {
            match indexing.index_batch_dims.iter().position(|&batch| batch == own) {
                Some(number) => sources[dim] = indexing.operand_batch_dims[number],
                None => index_dims.push(dim),
            }
        }
        let count = index_dims.iter().map(|&dim| result[dim]).product();
        (sources.is_sorted() && indexing.operand_batch_dims.is_sorted()).then_some(Self {
            indexing,
            indices,
            along,
            index_dims,
            count,
        })
    }

    /// The same rows of `operand`, along its last of `dims` and batched by the others. It keeps its rank.
    fn take(&self, graph: &mut Graph, operand: Id, dims: &[usize]) -> Id {
        let (ty, batches) = (graph.ty(operand), dims.len() - 1);
        let result = ty.with_size(dims[batches], self.count);
        let shape: Shape = dims.iter().map(|&dim| result.shape()[dim]).chain([1]).collect();
        let indices = reshape(graph, self.indices, graph.ty(self.indices).with_shape(&shape));
        let indexing = Indexing {
            window_dims: (0..ty.rank()).filter(|dim| !dims.contains(dim)).collect(),
            collapsed_dims: dims[batches..].into(),
            operand_batch_dims: dims[..batches].into(),
            index_batch_dims: (0..batches).collect(),
            index_map: dims[batches..].into(),
            index_vector_dim: dims.len(),
            ..Indexing::default()
        };
        graph.add(Op::Gather(Intern::new(indexing)), &[operand, indices], result)
    }
}

/// Picked indices would break an op's promise that they are sorted or distinct.
fn lets_picks_pass(op: &Op) -> bool {
    match op {
        Op::Gather(indexing) | Op::Scatter(indexing, _) => !indexing.sorted && !indexing.unique,
        _ => !matches!(op, Op::Collective(_) | Op::Slice(_) | Op::DynamicSlice),
    }
}

/// Whether `outer` keeps few elements of `inner`. Picking along a sharded dimension sends what is picked, so that must
/// not become wider.
fn is_worth_moving(graph: &Graph, outer: &Term, inner: &Term) -> bool {
    let narrows = inner.op == Op::Convert && graph.ty(inner.operands[0]).bytes() > inner.ty.bytes();
    !inner.operands.is_empty() && !narrows && outer.ty.elements().saturating_mul(THINNEST) <= inner.ty.elements()
}

fn dynamic_slice_first(graph: &mut Graph, outer: &Term, inner: &Term) -> Option<Id> {
    let rule = is_worth_moving(graph, outer, inner).then(|| graph.rule(inner))?;
    let cuts = (0..outer.ty.rank()).filter(|&dim| outer.ty.shape()[dim] != inner.ty.shape()[dim]);
    let cuts: SmallVec<[_; 4]> = cuts.map(|dim| Some((dim, free_factor(&rule, dim)?))).collect::<Option<_>>()?;
    let index = graph.ty(outer.operands[1]);
    let zero = graph.literal(Literal::from_integers(index.element(), [0]), index);
    let mut operands = inner.operands.clone();
    for (at, operand) in operands.iter_mut().enumerate() {
        let mut ty = graph.ty(*operand);
        let mut arguments = SmallVec::<[Id; 6]>::from_elem(zero, 1 + ty.rank());
        arguments[0] = *operand;
        for &(dim, factor) in &cuts {
            for (_, own) in places(&rule, factor).filter(|&(holder, _)| holder == at) {
                (ty, arguments[1 + own]) = (ty.with_size(own, outer.ty.shape()[dim]), outer.operands[1 + dim]);
            }
        }
        if ty != graph.ty(*operand) {
            *operand = graph.add(Op::DynamicSlice, &arguments, ty);
        }
    }
    Some(graph.add(inner.op.clone(), &operands, outer.ty))
}

fn gather_first(graph: &mut Graph, outer: &Term, inner: &Term) -> Option<Id> {
    let rows = is_worth_moving(graph, outer, inner).then(|| Rows::of(graph, outer))??;
    let rule = graph.rule(inner);
    let dims = rows.indexing.operand_batch_dims.iter().copied().chain([rows.along]);
    let factors: Shape = dims.map(|dim| free_factor(&rule, dim)).collect::<Option<_>>()?;
    // An operand that has the rows must have the batch too, since each batch has indices of its own.
    let own_dims = |(at, _)| {
        let own = |&factor: &usize| Some(places(&rule, factor).find(|&(holder, _)| holder == at)?.1);
        Some((at, factors.iter().map(own).collect::<Option<Shape>>().filter(|dims| dims.is_sorted())?))
    };
    let holders: SmallVec<[_; 3]> = places(&rule, *factors.last()?).map(own_dims).collect::<Option<_>>()?;
    let mut operands = inner.operands.clone();
    for (at, dims) in holders {
        operands[at] = rows.take(graph, operands[at], &dims);
    }
    let few = graph.add(inner.op.clone(), &operands, inner.ty.with_size(rows.along, rows.count));
    Some(reshape(graph, few, outer.ty))
}

fn gather_last(graph: &mut Graph, term: &Term, at: usize) -> Option<Id> {
    let (table, rows) = graph.members(term.operands[at]).iter().find_map(|gather| {
        let (rows, table) = (Rows::of(graph, gather)?, gather.operands[0]);
        let repeats = graph.ty(table).shape()[rows.along].saturating_mul(THINNEST) <= rows.count;
        (repeats && rows.indexing.operand_batch_dims.is_empty()).then_some((table, rows))
    })?;
    let rule = graph.rule(term);
    let in_result = |&own: &usize| (0..term.ty.rank()).find(|&dim| only_place(&rule, dim) == Some((at, own)));
    let dims = rows.index_dims.iter().map(in_result).collect::<Option<Shape>>().filter(|dims| dims.is_sorted())?;
    // The table's rows take the first dimension of the indices, and the others stay with one element.
    let length = graph.ty(table).shape()[rows.along];
    let once =
        |ty: Type, dims: &[usize]| dims.iter().fold(ty, |ty, &dim| ty.with_size(dim, 1)).with_size(dims[0], length);
    let mut operands = term.operands.clone();
    operands[at] = reshape(graph, table, once(graph.ty(operands[at]), &rows.index_dims));
    let all = graph.add(term.op.clone(), &operands, once(term.ty, &dims));
    let indexing = Indexing {
        window_dims: (0..term.ty.rank()).filter(|dim| !dims.contains(dim)).collect(),
        collapsed_dims: dims[..].into(),
        index_map: dims[..1].into(),
        ..*rows.indexing
    };
    Some(graph.add(Op::Gather(Intern::new(indexing)), &[all, rows.indices], term.ty))
}
