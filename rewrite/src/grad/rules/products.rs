//! Matrix products and convolutions. The cotangent of one factor is a product of the other with the result's.

use shardwright_graph::*;

use super::reductions::{dilated, transposed};
use super::{Site, cast, positions};

/// A factor, with a label for each of its dimensions. Dimensions that run together have the same label.
#[derive(Clone, Copy)]
struct Factor<'a> {
    value: Value,
    labels: &'a [usize],
    precision: Precision,
}

pub(super) fn dot(b: &mut Builder, site: &Site, dot: &Dot, ragged: Option<&RaggedDot>) -> Value {
    // The left operand's dimensions label themselves, and the right one's own follow.
    let ranks = [0, 1].map(|side| b.ty(site.operands[side]).rank());
    let group = ranks[0] + ranks[1];
    let mut labels: [Shape; 2] = [(0..ranks[0]).collect(), (ranks[0]..group).collect()];
    for [left, right] in [dot.batch, dot.contracting] {
        left.iter().zip(right.iter()).for_each(|(&left, &right)| labels[1][right] = left);
    }
    if let Some(dim) = ragged.and_then(|ragged| ragged.group_dim) {
        labels[1][dim] = group;
    }
    let is_grouped = ragged.is_some_and(|ragged| dot.contracting[0].contains(&ragged.ragged_dim));
    let free = (0..2).flat_map(|side| dot.free_dims(side, ranks[side]).map(move |dim| (side, dim)));
    let free = free.map(|(side, dim)| labels[side][dim]).filter(|&label| label != group);
    let result: Shape =
        is_grouped.then_some(group).into_iter().chain(dot.batch[0].iter().copied()).chain(free).collect();

    let (wanted, side) = (&labels[site.at], 1 - site.at);
    let (cotangent, other) = factors(b, site, dot.precision);
    let cotangent = Factor { value: cotangent, labels: &result, precision: dot.precision[site.at] };
    let other = Factor { value: other, labels: &labels[side], precision: dot.precision[side] };
    let shared = |label: &usize| *label != group && cotangent.labels.contains(label) && other.labels.contains(label);
    // Group sizes may vary along the batch, so a ragged product keeps its order.
    let batch = if ragged.is_some() { &dot.batch[0][..] } else { &wanted[..] };
    let batch: Shape = batch.iter().copied().filter(shared).collect();
    let summed: Shape = result.iter().copied().filter(|label| shared(label) && !batch.contains(label)).collect();
    let order = |factors: [Factor; 2]| -> Shape {
        let own = factors.into_iter().flat_map(|factor| factor.labels.iter().copied());
        let own = own.filter(|label| !shared(label) && *label != group);
        wanted.contains(&group).then_some(group).into_iter().chain(batch.iter().copied()).chain(own).collect()
    };
    // Of the two orders of the factors, the better one needs no transpose.
    let is_valid = |[left, _]: &[Factor; 2]| {
        ragged.is_none_or(|ragged| left.labels.contains(&ragged.ragged_dim) && !left.labels.contains(&group))
    };
    let orders = [[cotangent, other], [other, cotangent]].into_iter().filter(is_valid);
    let pair = orders.min_by_key(|&pair| order(pair) != *wanted).unwrap_or([cotangent, other]);

    let dims = |of: &Shape| pair.map(|factor| Dims::from(&*positions(factor.labels, of.iter().copied())));
    let (order, own) = (order(pair), b.ty(site.operand()));
    let element = b.ty(cotangent.value).element();
    let algorithm = dot.algorithm.filter(|_| own.element() == element);
    let dot = Dot { batch: dims(&batch), contracting: dims(&summed), precision: pair.map(|f| f.precision), algorithm };
    let shape: Shape = positions(wanted, order.iter().copied()).iter().map(|&dim| own.shape()[dim]).collect();
    let (ty, [left, right]) = (Type::new(&shape, element), pair);
    let product = match ragged {
        None => b.op(Op::Dot(Intern::new(dot)), &[left.value, right.value], ty),
        Some(ragged) => {
            let ragged_dim = positions(left.labels, [ragged.ragged_dim])[0];
            let ragged =
                RaggedDot { dot, ragged_dim, group_dim: positions(right.labels, [group]).first().copied(), ..*ragged };
            b.op(Op::RaggedDot(Intern::new(ragged)), &[left.value, right.value, site.operands[2]], ty)
        }
    };
    b.transpose(product, &positions(&order, wanted.iter().copied()))
}

pub(super) fn convolution(b: &mut Builder, site: &Site, forward: &Convolution) -> Value {
    let &Convolution { input, kernel, output, window, precision } = forward;
    let [inputs, kernels, outputs] = [site.operands[0], site.operands[1], site.result].map(|value| b.ty(value).shape());
    let (cotangent, other) = factors(b, site, precision);
    let ty = b.ty(cotangent).with_shape(b.ty(site.operand()).shape());
    let swapped = |dims: Dims| [dims[1], dims[0]].into_iter().chain(dims[2..].iter().copied()).collect();
    let spatial = || (2..).zip(window.iter()).map(|(role, &dim)| (dim, inputs[input[role]], outputs[output[role]]));
    let reverse = |b: &mut Builder, value: Value, reversed: bool| {
        let dims = kernel[2..].iter().zip(window.iter()).filter(|(_, dim)| dim.reversed == reversed);
        let dims: Dims = dims.map(|(&dim, _)| dim).collect();
        if dims.is_empty() { value } else { b.op(Op::Reverse(dims), &[value], b.ty(value)) }
    };
    if site.at == 1 {
        // The batch is summed over, so groups of features become groups of the batch, and the other way round.
        let window = spatial().map(|(dim, input, output)| {
            let reach = dilated(output, dim.stride) + dim.span() as i64 - 1;
            let high = reach - dilated(input, dim.padding.interior + 1) - dim.padding.low;
            let padding = PadDim { high, ..dim.padding };
            WindowDim { size: output, stride: dim.dilation, dilation: dim.stride, padding, reversed: false }
        });
        let (input, kernel, output) = (swapped(input), swapped(output), swapped(kernel));
        let op =
            Op::Convolution(Intern::new(Convolution { input, kernel, output, window: window.collect(), precision }));
        let product = b.op(op, &[other, cotangent], ty);
        return reverse(b, product, true);
    }
    let batch_groups = forward.batch_groups(inputs, outputs);
    let groups = batch_groups * forward.feature_groups(inputs, kernels);
    let weights = move_groups(b, other, groups, kernel[0], kernel[1]);
    let weights = reverse(b, weights, false);
    let window = spatial().map(|(dim, input, output)| WindowDim { reversed: false, ..transposed(dim, input, output) });
    let op = Convolution { input: output, kernel: swapped(kernel), output: input, window: window.collect(), precision };
    let ty = ty.with_size(input[0], outputs[output[0]]).with_size(input[1], inputs[input[1]] * batch_groups);
    let product = b.op(Op::Convolution(Intern::new(op)), &[cotangent, weights], ty);
    move_groups(b, product, batch_groups, input[1], input[0])
}

/// The cotangent and the other operand, in the element type in which they are multiplied.
fn factors(b: &mut Builder, site: &Site, precision: [Precision; 2]) -> (Value, Value) {
    let (other, element) = (site.operands[1 - site.at], |value| b.ty(value).element());
    // A product of bf16 operands stays one, even if it accumulates in f32.
    let is_narrow =
        precision == [Precision::Default; 2] && [other, site.operand()].map(element) == [ElementType::BF16; 2];
    let element = if is_narrow { ElementType::BF16 } else { element(site.cotangent) };
    (cast(b, site.cotangent, element), cast(b, other, element))
}

/// Takes a major factor of `groups` out of dimension `from`, and makes it the major factor of dimension `to`.
fn move_groups(b: &mut Builder, value: Value, groups: usize, from: usize, to: usize) -> Value {
    if groups == 1 {
        return value;
    }
    let mut shape = Shape::from_slice(b.ty(value).shape());
    shape[from] /= groups;
    let mut apart = shape.clone();
    apart.insert(from, groups);
    let mut order: Shape = (0..apart.len()).filter(|&dim| dim != from).collect();
    order.insert(to, from);
    shape[to] *= groups;
    let value = b.reshape(value, &apart);
    let value = b.transpose(value, &order);
    b.reshape(value, &shape)
}
