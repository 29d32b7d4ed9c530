//! Dots and convolutions, all as batches of matrix products.

use std::num::Wrapping;
use std::ops::{AddAssign, Mul};

use super::movement::{pad_for_windows, windows};
use super::view::{Step, View};
use super::{Backend, EvalError, Tensor, check_memory, elementwise};
use crate::{BinaryOp, Convolution, Dot, ElementKind, Op, RaggedDot, Shape, Type, WindowDim};

/// A batch of matrices within a tensor's data.
#[derive(Clone, Debug)]
pub struct Matrices {
    /// The data.
    pub tensor: Tensor,
    /// The number of matrices, rows and columns.
    pub shape: [usize; 3],
    /// The distance in elements between neighbouring matrices, rows and columns.
    pub strides: [usize; 3],
}

pub fn dot(backend: &dyn Backend, dot: &Dot, lhs: &Tensor, rhs: &Tensor, ty: Type) -> Result<Tensor, EvalError> {
    let round = |side: usize, operand: &Tensor| {
        let mut steps = dot.rounding(side, operand.ty()).into_iter();
        steps.try_fold(operand.clone(), |operand, (op, ty)| elementwise::apply(&op, &[operand], ty))
    };
    let (lhs, rhs) = (&round(0, lhs)?, &round(1, rhs)?);
    let groups = |side: usize, operand: &Tensor| {
        let whole = View::whole(operand.shape());
        let [batch, summed] = [dot.batch, dot.contracting].map(|dims| whole.select(dims[side].iter().copied()));
        (batch, whole.select(dot.free_dims(side, operand.ty().rank())), summed)
    };
    let (batch, rows, summed) = groups(0, lhs);
    let left = Matrices::new(lhs, [batch, rows, summed])?;
    let (batch, columns, summed) = groups(1, rhs);
    Ok(matmul(backend, &left, &Matrices::new(rhs, [batch, summed, columns])?, ty))
}

/// One dot for each group. What lies past the last group is zero.
pub fn ragged_dot(
    backend: &dyn Backend,
    &RaggedDot { dot: within, ragged_dim, group_dim, .. }: &RaggedDot,
    [lhs, rhs, sizes]: [&Tensor; 3],
    ty: Type,
) -> Result<Tensor, EvalError> {
    if within.batch[0].contains(&ragged_dim) {
        return dot(backend, &within, lhs, rhs, ty);
    }
    let summed = within.contracting[0].iter().position(|&dim| dim == ragged_dim);
    let (batch, leading) = (within.batch[0].len(), sizes.ty().rank() - 1);
    // The dimensions that index the sizes, then the ragged one: each in the left, the right and the result.
    let in_batch =
        (0..batch).map(|at| (within.batch[0][at], Some(within.batch[1][at]), Some(at + usize::from(summed.is_some()))));
    let alike: Vec<_> = match summed {
        Some(at) => (0..=at).map(|at| (within.contracting[0][at], Some(within.contracting[1][at]), None)).collect(),
        None => within.free_dims(0, ragged_dim + 1).zip(batch..).map(|(dim, at)| (dim, None, Some(at))).collect(),
    };
    let cuts: Vec<_> = in_batch.chain(alike.iter().copied()).take(leading).chain(alike.last().copied()).collect();
    let accumulates = cuts[..leading].iter().any(|cut| cut.2.is_none());

    let mut result = Tensor::zeros(ty);
    for (row, groups) in sizes.to_integers().chunks(sizes.shape()[leading].max(1)).enumerate() {
        let steps = View::whole(&sizes.shape()[..leading]).dims;
        let mut start = 0;
        for (group, &size) in groups.iter().enumerate() {
            let size = size.clamp(0, (lhs.shape()[ragged_dim] - start) as i128) as usize;
            let [mut left, mut right, mut place] = [lhs.shape(), rhs.shape(), ty.shape()].map(View::whole);
            let ranges = steps.iter().map(|step| (row / step.stride as usize % step.size, 1)).chain([(start, size)]);
            for (&(in_left, in_right, in_result), (start, size)) in cuts.iter().zip(ranges) {
                left.narrow(in_left, start, 1, size);
                in_right.into_iter().for_each(|dim| right.narrow(dim, start, 1, size));
                in_result.into_iter().for_each(|dim| place.narrow(dim, start, 1, size));
            }
            match group_dim {
                Some(dim) => right.narrow(dim, group, 1, 1),
                None => place.narrow(0, group, 1, 1),
            }
            let read = |view: &View, tensor: &Tensor| view.read(tensor, tensor.ty().with_shape(&view.shape()));
            let block = ty.with_shape(&place.shape());
            let mut product = dot(backend, &within, &read(&left, lhs), &read(&right, rhs), block)?;
            if accumulates {
                product = elementwise::apply(&Op::Binary(BinaryOp::Add), &[read(&place, &result), product], block)?;
            }
            place.write(&mut result, &product);
            start += size;
        }
    }
    Ok(result)
}

/// For each group, a matrix with one window in each row, times the kernel.
pub fn convolution(
    backend: &dyn Backend,
    convolution: &Convolution,
    input: &Tensor,
    kernel: &Tensor,
    ty: Type,
) -> Result<Tensor, EvalError> {
    let mut result = Tensor::zeros(ty);
    if ty.elements() == 0 || kernel.ty().elements() == 0 {
        return Ok(result);
    }
    let (&[batch, feature], spatial) = (&leading(&convolution.input), &convolution.input[2..]);
    let (mut window, mut counts) = (vec![WindowDim::POINT; ty.rank()], Shape::from_slice(input.shape()));
    for (at, &dim) in spatial.iter().enumerate() {
        (window[dim], counts[dim]) = (convolution.window[at], ty.shape()[convolution.output[2 + at]]);
    }
    let padded = pad_for_windows(input, 0, &window);
    let (firsts, elements) = windows(padded.shape(), &window, &counts);

    let feature_groups = convolution.feature_groups(input.shape(), kernel.shape());
    let batch_groups = convolution.batch_groups(input.shape(), ty.shape());
    let groups = feature_groups * batch_groups;
    let (by_batch, batch) = split(firsts.dims[batch], batch_groups);
    let (by_feature, feature) = split(firsts.dims[feature], feature_groups);
    let led_by = |first: Step, view: &View, rest: &[usize]| {
        view.with_dims([first].into_iter().chain(rest.iter().map(|&dim| view.dims[dim])))
    };
    let left = [
        firsts.with_dims([by_batch, by_feature]),
        led_by(batch, &firsts, spatial),
        led_by(feature, &elements, spatial),
    ];

    let weights = View::whole(kernel.shape());
    let (by_group, outputs) = split(weights.dims[convolution.kernel[0]], groups);
    let summed = weights.select(convolution.kernel[1..].iter().copied());
    let right = [weights.with_dims([by_group]), summed, weights.with_dims([outputs])];
    let product = matmul(backend, &Matrices::new(&padded, left)?, &Matrices::new(kernel, right)?, ty);

    let whole = View::whole(ty.shape());
    let [batch, feature] = leading(&convolution.output);
    let (by_group, outputs) = split(whole.dims[feature], groups);
    let rows = led_by(whole.dims[batch], &whole, &convolution.output[2..]);
    whole.with_dims([by_group].into_iter().chain(rows.dims).chain([outputs])).write(&mut result, &product);
    Ok(result)
}

fn leading(dims: &[usize]) -> [usize; 2] {
    [dims[0], dims[1]]
}

/// A dimension as `groups` runs: the step between runs, and the step within one.
fn split(step: Step, groups: usize) -> (Step, Step) {
    let size = step.size / groups;
    (step.every(size, groups), step.every(1, size))
}

impl Matrices {
    /// The matrices whose batch, rows and columns each run over one view of `tensor`. The data is copied only if a
    /// view is not evenly spaced.
    fn new(tensor: &Tensor, views: [View; 3]) -> Result<Self, EvalError> {
        let shape = views.each_ref().map(View::elements);
        if let [Some(batch), Some(rows), Some(columns)] = views.each_ref().map(spacing) {
            return Ok(Self { tensor: tensor.clone(), shape, strides: [batch, rows, columns] });
        }
        let ty = tensor.ty().with_shape(&shape);
        check_memory(ty)?;
        let start = views.iter().map(|view| view.start).sum();
        let view = View { start, dims: views.into_iter().flat_map(|view| view.dims).collect() };
        Ok(Self { tensor: view.read(tensor, ty), shape, strides: [shape[1] * shape[2], shape[2], 1] })
    }

    /// The elements in row-major order, picked from the decoded `data`.
    fn pick<T: Copy>(&self, data: Vec<T>) -> Vec<T> {
        let steps =
            self.shape.into_iter().zip(self.strides).map(|(size, stride)| Step { size, stride: stride as isize });
        View { start: 0, dims: steps.collect() }.offsets().map(|offset| data[offset]).collect()
    }
}

/// The one distance between the elements of a view that starts at zero, if there is one.
fn spacing(view: &View) -> Option<usize> {
    let steps: Vec<_> = view.dims.iter().filter(|step| step.size != 1).collect();
    let even = steps.windows(2).all(|pair| pair[0].stride == pair[1].stride * pair[1].size as isize);
    usize::try_from(steps.last().map_or(1, |step| step.stride)).ok().filter(|_| even && view.start == 0)
}

fn matmul(backend: &dyn Backend, lhs: &Matrices, rhs: &Matrices, ty: Type) -> Tensor {
    if ty.elements() == 0 || lhs.shape[2] == 0 {
        return Tensor::zeros(ty);
    }
    let integers = |tensor: &Tensor| tensor.to_integers().into_iter().map(|value| Wrapping(value as i64)).collect();
    backend.matmul(lhs, rhs, ty).unwrap_or_else(|| match ty.element().kind() {
        ElementKind::Float => Tensor::from_floats(ty, multiply(lhs, rhs, Tensor::to_floats)),
        ElementKind::Complex => Tensor::from_complex(ty, &multiply(lhs, rhs, Tensor::to_complex)),
        _ => Tensor::from_integers(ty, multiply(lhs, rhs, integers).into_iter().map(|sum| sum.0.into())),
    })
}

fn multiply<T>(lhs: &Matrices, rhs: &Matrices, decode: impl Fn(&Tensor) -> Vec<T>) -> Vec<T>
where
    T: Copy + Default + AddAssign + Mul<Output = T>,
{
    let ([batch, rows, depth], columns) = (lhs.shape, rhs.shape[2]);
    let (left, right) = (lhs.pick(decode(&lhs.tensor)), rhs.pick(decode(&rhs.tensor)));
    let mut product = vec![T::default(); batch * rows * columns];
    for (row, (sums, factors)) in product.chunks_mut(columns).zip(left.chunks(depth)).enumerate() {
        let matrix = &right[row / rows * depth * columns..];
        for (&factor, terms) in factors.iter().zip(matrix.chunks(columns)) {
            sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += factor * term);
        }
    }
    product
}
