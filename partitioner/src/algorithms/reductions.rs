//! Reductions that run in two stages, with a small all-gather between them.

use shardwright_graph::*;

use super::{Along, Problem};
use crate::emit::Emitter;

/// Whether each result covers everything before it along one dimension, or everything after it.
pub(super) fn is_cumulative(window: Window, along: Along) -> bool {
    WindowDim::cumulative(&window, &vec![along.size; window.len()]).is_some_and(|(dim, _)| dim == along.dim)
}

pub(super) fn prefix_sum(out: &mut Emitter, problem: &Problem) -> ValueList {
    let Op::ReduceWindow(window, combiner @ Combiner::Binary(op)) = *problem.op else { return ValueList::new() };
    let Along { dim, axes, size } =
        problem.along(window.iter().position(|&window| window != WindowDim::POINT).unwrap_or(0));
    let (ty, identity, is_forward) = (out.ty(problem.operands[0]), problem.operands[1], window[dim].padding.low > 0);
    let (length, tile) = (ty.shape()[dim], out.mask_padding(problem.operands[0], dim, axes, size, identity));
    let reach = length as i64 - 1;
    let padding =
        if is_forward { PadDim { low: reach, ..PadDim::NONE } } else { PadDim { high: reach, ..PadDim::NONE } };
    let window = (0..ty.rank())
        .map(|at| if at == dim { WindowDim { size: length, padding, ..WindowDim::POINT } } else { WindowDim::POINT });
    let scanned = out.op(Op::ReduceWindow(window.collect(), combiner), &[tile, identity], ty);

    let total = out.range(scanned, dim, if is_forward { length - 1 } else { 0 }, 1);
    let totals = out.collective(CollectiveKind::AllGather(dim), axes, total);
    let rank = out.offset(axes, 1);
    let (earlier, identities) = (
        out.indices(axes.size(), if is_forward { Comparison::Lt } else { Comparison::Gt }, rank),
        out.spread(identity, totals),
    );
    let earlier = out.select_along(earlier, dim, totals, identities);
    let carry = out.reduce(op, earlier, &[dim]);
    let carry = out.broadcast(carry, ty.shape(), &(0..ty.rank()).filter(|&at| at != dim).collect::<Shape>());
    [out.binary(op, carry, scanned)][..].into()
}

pub(super) fn two_stage(out: &mut Emitter, problem: &Problem) -> ValueList {
    let Op::Reduce(dims, combiner) = *problem.op else { return ValueList::new() };
    let ((tiles, initial), types) = (problem.operands.split_at(problem.operands.len() / 2), problem.results());
    let mask = |out: &mut Emitter, tile, fill| {
        dims.iter()
            .map(|&dim| problem.along(dim))
            .fold(tile, |tile, along| out.mask_padding(tile, along.dim, along.axes, along.size, fill))
    };
    let tiles: ValueList = tiles.iter().zip(initial).map(|(&tile, &fill)| mask(out, tile, fill)).collect();
    let reduce = |out: &mut Emitter, tiles: &[Value], dims| {
        out.node(
            Op::Reduce(dims, combiner),
            &[tiles, initial].concat(),
            &types,
            problem.regions.to_vec(),
            Attributes::EMPTY,
        )
    };
    let axes = dims.iter().fold(Axes::NONE, |axes, &dim| axes.then(problem.along(dim).axes));
    let mut partials: ValueList = reduce(out, &tiles, dims).iter().collect();
    for partial in &mut partials {
        let row = out.reshape(*partial, &[&[1], types[0].shape()].concat());
        *partial = out.collective(CollectiveKind::AllGather(0), axes, row);
    }
    reduce(out, &partials, [0].into()).iter().collect()
}

/// The element that top-k puts last: for floats, a NaN with the sign bit and all its payload set.
pub(super) fn lowest(element: ElementType) -> Option<Literal> {
    match element.float_format() {
        Some(format) => format.has_infinity().then(|| Literal::new(element, vec![0xff; element.width()])),
        None => Literal::identity(BinaryOp::Maximum, element),
    }
}

/// Candidates arrive in the order of their indices, so ties still go to the lower index.
pub(super) fn top_k(out: &mut Emitter, problem: &Problem) -> ValueList {
    let (ty, types) = (out.ty(problem.operands[0]), problem.results());
    let Along { dim, axes, size } = problem.along(ty.rank() - 1);
    let Some(lowest) = lowest(ty.element()) else { return ValueList::new() };
    let lowest = out.constant(lowest, ty.with_shape(&[]));
    let tile = out.mask_padding(problem.operands[0], dim, axes, size, lowest);
    let own = out.node(Op::TopK, &[tile], &types, Vec::new(), Attributes::EMPTY);
    let offset = out.offset(axes, ty.shape()[dim] as i64);
    let offset = out.convert(offset, types[1].element());
    let offset = out.spread(offset, own.get(1));
    let indices = out.binary(BinaryOp::Add, own.get(1), offset);
    let [values, indices] = [own.get(0), indices].map(|own| out.collective(CollectiveKind::AllGather(dim), axes, own));

    let best = out.node(Op::TopK, &[values], &types, Vec::new(), Attributes::EMPTY);
    let (batch, last) = ((0..dim).collect(), [dim].into());
    let indexing = Indexing {
        collapsed_dims: last,
        index_map: last,
        operand_batch_dims: batch,
        index_batch_dims: batch,
        index_vector_dim: ty.rank(),
        ..Indexing::default()
    };
    [best.get(0), out.op(Op::Gather(Intern::new(indexing)), &[indices, best.get(1)], types[1])][..].into()
}
