//! The factor rule of each op.

use FactorKind::{Addressed, Free, Neighbours, Reduced, Whole};

use super::draft::Draft;
use crate::*;

/// The factor rule of a node of `region`. An op that we know nothing about, or that passes its operands on to
/// regions or results one by one, gets a rule with no factors: it takes and gives whole tensors.
pub fn rule_of(region: &Region, node: &Node) -> Rule {
    let (operands, results) = (region.types(&node.operands), region.result_types(node));
    match &node.op {
        Op::CustomCall(call) if let Some(rule) = call.factor_rule() => return without_lone_factors(rule),
        Op::Composite(composite) if let Some(rule) = composite.rule => return rule,
        _ => {}
    }
    let mut draft = Draft::new(&operands, &results);
    if operands.iter().chain(&results).all(|ty| ty.elements() > 0) {
        match fixed_starts(region, node) {
            Some(_) => fixed_window(&mut draft, &node.op),
            None => describe_factors(&mut draft, &node.op),
        }
        if node.op == Op::Convert && widens(operands[0].element(), results[0].element()) {
            draft.linear(BinaryOp::Add, &[&[0]]);
        } else if let Some(result) = results.first().filter(|_| !rounds_operands(&node.op, &operands)) {
            describe_linearity(&mut draft, &node.op, result.element());
        }
    }
    draft.finish()
}

/// Exporters write a dimension that relates to nothing as a factor of its own, with no kind. Outside code cannot be
/// split along a factor that an operand and every result do not share.
fn without_lone_factors(rule: Rule) -> Rule {
    let mut rule = RuleData::clone(&rule);
    for (number, factor) in rule.factors.iter_mut().enumerate().filter(|(_, factor)| factor.kind == Free) {
        let has_it = |tensor: &TensorFactors| tensor.iter().any(|dim| dim.contains(&number));
        if !rule.operands.iter().any(has_it) || !rule.results.iter().all(has_it) {
            factor.kind = Whole;
        }
    }
    Intern::new(rule)
}

fn describe_factors(draft: &mut Draft, op: &Op) {
    let result = draft.results().start;
    let free_if = |free: bool, otherwise: FactorKind| if free { Free } else { otherwise };
    match op {
        op if op.is_elementwise() => draft.align_all(|_| Free),
        Op::ShardingConstraint | Op::PropagationBarrier(_) => draft.align_all(|_| Free),
        Op::BitcastConvert => {
            let shared = draft.shape(0).len().min(draft.shape(1).len());
            draft.align_all(|dim| free_if(dim < shared, Whole));
        }
        Op::Iota(along) => draft.align_all(|dim| free_if(dim != *along, Addressed)),
        Op::Broadcast(dims) => {
            for (dim, &size) in draft.shape(1).iter().enumerate() {
                let source = dims.iter().position(|&to| to == dim).filter(|&from| draft.shape(0)[from] == size);
                draft.factor(Free, source.map(|from| (0, from)).into_iter().chain([(1, dim)]));
            }
        }
        Op::Reshape => draft.reshape(),
        Op::Transpose(dims) => dims.iter().enumerate().for_each(|(to, &from)| draft.factor(Free, [(0, from), (1, to)])),
        Op::Reverse(dims) => draft.align_all(|dim| free_if(!dims.contains(&dim), Neighbours)),
        Op::Slice(_) => {
            let (from, to) = (draft.shape(0), draft.shape(1));
            draft.align_all(|dim| free_if(from[dim] == to[dim], Neighbours));
        }
        Op::Pad(dims) => draft.align_all(|dim| free_if(dims[dim] == PadDim::NONE, Neighbours)),
        Op::Concatenate(along) => draft.align_all(|dim| free_if(dim != *along, Neighbours)),
        Op::DynamicSlice => {
            for (dim, (from, to)) in draft.shape(0).iter().zip(draft.shape(result)).enumerate() {
                if from == to {
                    draft.aligned(Free, dim);
                } else {
                    draft.factor(Addressed, [(0, dim)]);
                    draft.part(Addressed, *to, [(result, dim)]);
                }
            }
        }
        Op::DynamicUpdateSlice => {
            for (dim, (whole, update)) in draft.shape(0).iter().zip(draft.shape(1)).enumerate() {
                if whole == update {
                    draft.aligned(Free, dim);
                } else {
                    draft.factor(Addressed, [(0, dim), (result, dim)]);
                }
            }
        }
        Op::Gather(indexing) => indexed(draft, indexing, &[0], 1, &[2], Free),
        Op::Scatter(indexing, combiner) => {
            let count = draft.results().len();
            let wholes: Shape = (0..count).chain(draft.results()).collect();
            let updates: Shape = (count + 1..result).collect();
            indexed(draft, indexing, &wholes, count, &updates, reduced(*combiner));
            draft.count_once(0);
        }
        Op::Dot(dot) => product(draft, dot),
        Op::RaggedDot(ragged) => ragged_product(draft, ragged),
        Op::Convolution(convolution) => convolve(draft, convolution),
        Op::Reduce(dims, combiner) => {
            let (inputs, results) = (0..draft.results().len(), draft.results());
            for dim in 0..draft.shape(0).len() {
                let places = inputs.clone().map(|input| (input, dim));
                let kept = dim - dims.iter().filter(|&&reduced| reduced < dim).count();
                if dims.contains(&dim) {
                    draft.factor(reduced(*combiner), places);
                } else {
                    draft.factor(Free, places.chain(results.clone().map(|result| (result, kept))));
                }
            }
            draft.count_once(1);
        }
        Op::ReduceWindow(window, _) => draft.align_all(|dim| free_if(window[dim] == WindowDim::POINT, Neighbours)),
        Op::SelectAndScatter(window, _) => draft.align_all(|dim| free_if(window[dim] == WindowDim::POINT, Neighbours)),
        Op::Sort { dimension, .. } => draft.align_all(|dim| free_if(dim != *dimension, Whole)),
        Op::TopK => {
            let last = draft.shape(0).len() - 1;
            (0..last).for_each(|dim| draft.aligned(Free, dim));
            draft.factor(Whole, [(0, last)]);
        }
        Op::Fft(_, transformed) => batched(draft, draft.shape(0).len() - transformed),
        Op::Cholesky { .. } => batched(draft, draft.shape(0).len() - 2),
        Op::TriangularSolve(solve) => {
            let batch = draft.shape(0).len() - 2;
            (0..batch).for_each(|dim| draft.aligned(Free, dim));
            let independent = batch + usize::from(solve.left_side);
            draft.factor(Free, [(1, independent), (2, independent)]);
        }
        Op::Collective(collective) if draft.results().len() == 1 => draft.align_all(|dim| match collective.kind {
            CollectiveKind::AllGather(along) | CollectiveKind::ReduceScatter(along, _) => free_if(dim != along, Whole),
            CollectiveKind::AllToAll { split, concat } => free_if(dim != split && dim != concat, Whole),
            CollectiveKind::AllReduce(_) | CollectiveKind::Broadcast | CollectiveKind::Permute(_) => Free,
        }),
        Op::CustomCall(call) if !call.has_side_effect => library_call(draft, &call.target),
        _ => {}
    }
}

/// An op that reads or writes one window at [`fixed_starts`].
fn fixed_window(draft: &mut Draft, op: &Op) {
    let (whole, result) = (draft.shape(0), draft.results().start);
    let window: Vec<_> = match op {
        Op::Scatter(indexing, _) => indexing.window_dim_of_operand(whole.len()).map(|dim| Some((2, dim?))).collect(),
        _ => (0..whole.len()).map(|dim| Some((if *op == Op::DynamicSlice { result } else { 1 }, dim))).collect(),
    };
    for (dim, place) in window.into_iter().enumerate() {
        let is_full = place.is_some_and(|(tensor, within)| draft.shape(tensor)[within] == whole[dim]);
        let update = place.filter(|&(tensor, _)| tensor != result);
        draft.factor(if is_full { Free } else { Neighbours }, update.into_iter().chain([(0, dim), (result, dim)]));
    }
}

/// Whether a conversion is exact, so that terms may as well be summed after it.
fn widens(from: ElementType, to: ElementType) -> bool {
    from.is_float() && to.is_float() && from.bits() < to.bits() && to.bits() >= 32
}

/// Such a product is not linear: it would round each term of a sum, where the program rounds their total.
fn rounds_operands(op: &Op, operands: &[Type]) -> bool {
    op.operand_rounding(operands).iter().any(|steps| !steps.is_empty())
}

fn describe_linearity(draft: &mut Draft, op: &Op, element: ElementType) {
    use BinaryOp::{Add, Divide, Multiply, Subtract};
    let inexact = element.is_float() || element.is_complex();
    match *op {
        Op::Broadcast(_) | Op::Reshape | Op::Transpose(_) | Op::Reverse(_) | Op::Slice(_) => draft.moves([0]),
        Op::DynamicSlice | Op::Gather(_) => draft.moves([0]),
        Op::Pad(_) | Op::DynamicUpdateSlice => draft.moves([0, 1]),
        Op::Concatenate(_) => draft.moves(draft.operands()),
        Op::Select => draft.moves([1, 2]),
        Op::Unary(UnaryOp::Negate) | Op::Fft(..) => draft.linear(Add, &[&[0]]),
        Op::Binary(Divide) if inexact => draft.linear(Add, &[&[0]]),
        Op::Binary(Subtract) => draft.linear(Add, &[&[0, 1]]),
        Op::Binary(Multiply) | Op::Dot(_) | Op::RaggedDot(_) | Op::Convolution(_) => draft.linear(Add, &[&[0], &[1]]),
        Op::Binary(op) | Op::Reduce(_, Combiner::Binary(op)) if op.is_reduction() => draft.linear(op, &[&[0, 1]]),
        Op::Scatter(_, Combiner::Binary(op)) if op.is_reduction() => draft.linear(op, &[&[0, 2]]),
        _ => {}
    }
}

fn reduced(combiner: Combiner) -> FactorKind {
    match combiner {
        Combiner::Binary(op) if op.is_reduction() => Reduced(op),
        _ => Whole,
    }
}

/// The leading `batch` dimensions of all tensors are independent problems.
fn batched(draft: &mut Draft, batch: usize) {
    draft.align_all(|dim| if dim < batch { Free } else { Whole });
}

/// Library routines whose meaning exporters rely on. Their leading dimensions are batches of matrices.
fn library_call(draft: &mut Draft, target: &str) {
    if target.starts_with("lapack_") && !draft.operands().is_empty() {
        let batch = &draft.shape(0)[..draft.shape(0).len().saturating_sub(2)];
        if (0..draft.results().end).all(|tensor| draft.shape(tensor).starts_with(batch)) {
            (0..batch.len()).for_each(|dim| draft.aligned(Free, dim));
        }
    }
}

/// A gather or scatter between the tensors `wholes` and `windows`. Indices that no batch dimension of the whole
/// tensors matches get a factor of kind `unmatched`.
fn indexed(
    draft: &mut Draft,
    indexing: &Indexing,
    wholes: &[usize],
    indices: usize,
    windows: &[usize],
    unmatched: FactorKind,
) {
    let (whole, window) = (draft.shape(wholes[0]), draft.shape(windows[0]));
    let at = |tensors: &[usize], dim: usize| tensors.iter().map(|&tensor| (tensor, dim)).collect::<Vec<_>>();
    for (window_dim, index_dim) in indexing.index_dims(window.len()) {
        let mut places = at(windows, window_dim);
        places.push((indices, index_dim));
        let batch = indexing.index_batch_dims.iter().position(|&dim| dim == index_dim);
        places.extend(batch.into_iter().flat_map(|number| at(wholes, indexing.operand_batch_dims[number])));
        draft.factor(if batch.is_some() { Free } else { unmatched }, places);
    }
    for (dim, window_dim) in indexing.window_dim_of_operand(whole.len()).enumerate() {
        let addressed = indexing.index_map.contains(&dim);
        match window_dim {
            _ if indexing.operand_batch_dims.contains(&dim) => {}
            Some(within) if window[within] == whole[dim] => {
                draft.factor(Free, [at(wholes, dim), at(windows, within)].concat());
            }
            _ if addressed && window_dim.is_none_or(|within| window[within] == 1) => {
                draft.factor(Addressed, at(wholes, dim))
            }
            _ => draft.factor(Whole, at(wholes, dim)),
        }
    }
}

fn product(draft: &mut Draft, dot: &Dot) {
    let mut result_dims = 0..;
    for ((&left, &right), dim) in dot.batch[0].iter().zip(&*dot.batch[1]).zip(&mut result_dims) {
        draft.factor(Free, [(0, left), (1, right), (2, dim)]);
    }
    for side in 0..2 {
        for (free, dim) in dot.free_dims(side, draft.shape(side).len()).zip(&mut result_dims) {
            draft.factor(Free, [(side, free), (2, dim)]);
        }
    }
    for (&left, &right) in dot.contracting[0].iter().zip(&*dot.contracting[1]) {
        draft.factor(Reduced(BinaryOp::Add), [(0, left), (1, right)]);
    }
}

/// As a product, but the ragged dimension and the groups stay whole. Group sizes split with what indexes them.
fn ragged_product(draft: &mut Draft, ragged: &RaggedDot) {
    let RaggedDot { dot, ragged_dim, group_dim, .. } = *ragged;
    let is_summed = dot.contracting[0].contains(&ragged_dim);
    let alike: Shape = if is_summed { dot.contracting[0][..].into() } else { dot.free_dims(0, ragged_dim).collect() };
    let indexing: Shape = dot.batch[0].iter().copied().chain(alike).take(draft.shape(2).len() - 1).collect();
    let sizes = |left: usize| indexing.iter().position(|&dim| dim == left).map(|dim| (2, dim)).into_iter();
    let kind = |left: usize, kind| if left == ragged_dim { Whole } else { kind };
    // Groups along a summed dimension are the result's first dimension.
    let mut result_dims = usize::from(is_summed)..;
    for ((&left, &right), dim) in dot.batch[0].iter().zip(&*dot.batch[1]).zip(&mut result_dims) {
        draft.factor(kind(left, Free), sizes(left).chain([(0, left), (1, right), (3, dim)]));
    }
    for (free, dim) in dot.free_dims(0, draft.shape(0).len()).zip(&mut result_dims) {
        draft.factor(kind(free, Free), sizes(free).chain([(0, free), (3, dim)]));
    }
    for (free, dim) in
        dot.free_dims(1, draft.shape(1).len()).filter(|&dim| Some(dim) != group_dim).zip(&mut result_dims)
    {
        draft.factor(Free, [(1, free), (3, dim)]);
    }
    for (&left, &right) in dot.contracting[0].iter().zip(&*dot.contracting[1]) {
        draft.factor(kind(left, Reduced(BinaryOp::Add)), sizes(left).chain([(0, left), (1, right)]));
    }
}

fn convolve(draft: &mut Draft, convolution: &Convolution) {
    let Convolution { input, kernel, output, window, .. } = *convolution;
    let (batch_in, features_in) = ((0, input[0]), (0, input[1]));
    let (kernel_out, kernel_in) = ((1, kernel[0]), (1, kernel[1]));
    let (batch_out, features_out) = ((2, output[0]), (2, output[1]));
    let feature_groups = convolution.feature_groups(draft.shape(0), draft.shape(1));
    let batch_groups = convolution.batch_groups(draft.shape(0), draft.shape(2));
    draft.part(Free, feature_groups, [features_in, kernel_out, features_out]);
    draft.part(Free, batch_groups, [batch_in, kernel_out, features_out]);
    draft.part(Free, draft.shape(2)[output[0]], [batch_in, batch_out]);
    draft.part(Free, draft.shape(2)[output[1]] / feature_groups / batch_groups, [kernel_out, features_out]);
    draft.part(Reduced(BinaryOp::Add), draft.shape(1)[kernel[1]], [features_in, kernel_in]);
    for (spatial, &window) in (2..).zip(&*window) {
        let kind = if window == WindowDim::POINT { Free } else { Neighbours };
        // The input runs along both the windows and the kernel, and goes with the longer. In a kernel's gradient that is the kernel.
        let places = [(2, output[spatial]), (1, kernel[spatial])];
        let [longer, shorter] =
            if window.size > draft.shape(2)[output[spatial]] { [places[1], places[0]] } else { places };
        draft.factor(kind, [(0, input[spatial]), longer]);
        draft.part(Whole, draft.shape(shorter.0)[shorter.1], [shorter]);
    }
}
