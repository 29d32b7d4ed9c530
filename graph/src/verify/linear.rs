//! Linear algebra.

use super::reduction::window_count;
use super::site::{Check, Given, Kinds, Site, count, dimensions, require};
use crate::{Convolution, Dims, Dot, ElementType, FftKind, RaggedDot, Shape, TriangularSolve};

pub(super) fn dot(site: Site, dot: &Dot) -> Check {
    let ([lhs, rhs], result) = site.plain()?;
    paired_dimensions(dot, lhs, rhs)?;
    product_elements(lhs, rhs, result)?;
    let is_clear = dot.algorithm.is_none() || dot.precision == Dot::default().precision;
    require(is_clear, "it cannot have both an algorithm and a precision")?;
    let is_float = |name: &str| name == "tf32" || name.parse().is_ok_and(ElementType::is_float);
    let is_known = dot.algorithm.is_none() || (0..2).all(|side| dot.precision_type(side).is_some_and(is_float));
    require(is_known, "its algorithm must give each operand a float type as its precision")?;
    result.has_shape(&dot.result_shape(lhs.shape(), rhs.shape()))
}

pub(super) fn ragged_dot(site: Site, ragged: &RaggedDot) -> Check {
    let ([lhs, rhs, sizes], result) = site.plain()?;
    let RaggedDot { dot, ragged_dim, group_dim, .. } = *ragged;
    paired_dimensions(&dot, lhs, rhs)?;
    product_elements(lhs, rhs, result)?;
    dimensions("the ragged dimension", &[&[ragged_dim]], lhs.rank())?;
    let right = [&*dot.batch[1], &*dot.contracting[1], group_dim.as_slice()];
    dimensions("the right batch, contracting and group dimensions", &right, rhs.rank())?;
    sizes.holds(Kinds::INTEGER)?;
    let &[ref leading @ .., groups] = sizes.shape() else { return sizes.must(false, "have a dimension") };

    let is_summed = dot.contracting[0].contains(&ragged_dim);
    let is_free = !is_summed && !dot.batch[0].contains(&ragged_dim);
    require(group_dim.is_some() == is_free, "it needs a group dimension exactly when the ragged dimension is free")?;
    rhs.must(group_dim.is_none_or(|dim| rhs.shape()[dim] == groups), "have one entry for each group")?;

    // The sizes are shared, or given for each index of the batch and of the like dimensions before the ragged one.
    let alike: Shape =
        if is_summed { Shape::from_slice(&dot.contracting[0]) } else { dot.free_dims(0, lhs.rank()).collect() };
    let before = dot.batch[0].iter().chain(&alike).take_while(|&&dim| dim != ragged_dim).map(|&dim| lhs.shape()[dim]);
    sizes
        .must(leading.is_empty() || before.eq(leading.iter().copied()), "match the dimensions before the ragged one")?;

    let left = dot.batch[0].iter().copied().chain(dot.free_dims(0, lhs.rank())).map(|dim| lhs.shape()[dim]);
    let right = dot.free_dims(1, rhs.rank()).filter(|&dim| Some(dim) != group_dim).map(|dim| rhs.shape()[dim]);
    result.has_shape(&is_summed.then_some(groups).into_iter().chain(left).chain(right).collect::<Shape>())
}

pub(super) fn convolution(site: Site, convolution: &Convolution) -> Check {
    let ([input, kernel], result) = site.plain()?;
    product_elements(input, kernel, result)?;
    let rank = convolution.window.len() + 2;
    for (tensor, dims) in [(input, convolution.input), (kernel, convolution.kernel), (result, convolution.output)] {
        tensor.must(tensor.rank() == rank, "have two dimensions more than the window")?;
        count("dimension numbers", dims.len(), rank)?;
        dimensions("the dimension numbers", &[&dims], rank)?;
    }
    let input_size = |role: usize| input.shape()[convolution.input[role]];
    let kernel_size = |role: usize| kernel.shape()[convolution.kernel[role]];
    let feature_groups = convolution.feature_groups(input.shape(), kernel.shape());
    let batch_groups = convolution.batch_groups(input.shape(), result.shape());
    input.must(input_size(1) == feature_groups * kernel_size(1), "have a multiple of the kernel's input features")?;
    require(feature_groups == 1 || batch_groups == 1, "it cannot group both features and batches")?;
    input.must(input_size(0).is_multiple_of(batch_groups), "have a multiple of the result's batch")?;
    let groups = feature_groups * batch_groups;
    kernel.must(kernel_size(0).is_multiple_of(groups), "have as many output features in each group")?;

    let mut shape = Shape::from_slice(result.shape());
    shape[convolution.output[0]] = input_size(0) / batch_groups;
    shape[convolution.output[1]] = kernel_size(0);
    for (role, &dim) in (2..).zip(convolution.window.iter()) {
        kernel.must(kernel_size(role) == dim.size, "have the size of the window")?;
        shape[convolution.output[role]] = window_count(dim, input_size(role))?;
    }
    result.has_shape(&shape)
}

pub(super) fn fft(site: Site, kind: FftKind, rank: usize) -> Check {
    let ([operand], result) = site.plain()?;
    require((1..=3).contains(&rank), "it must transform one, two or three dimensions")?;
    let (signal, spectrum) = if kind == FftKind::Irfft { (result, operand) } else { (operand, result) };
    signal.must(signal.rank() >= rank, "have the transformed dimensions")?;
    if matches!(kind, FftKind::Fft | FftKind::Ifft) {
        operand.holds(Kinds::COMPLEX)?;
        return result.is(operand.ty);
    }
    let Some(complex) = signal.ty.element().complex() else { return signal.must(false, "hold f32 or f64") };
    let mut shape = Shape::from_slice(signal.shape());
    if let Some(last) = shape.last_mut().filter(|last| **last > 0) {
        *last = *last / 2 + 1;
    }
    spectrum.is_tensor(&shape, complex)
}

pub(super) fn cholesky(site: Site) -> Check {
    let ([matrices], result) = site.plain()?;
    square(matrices)?;
    result.matches(matrices)
}

pub(super) fn triangular_solve(site: Site, solve: TriangularSolve) -> Check {
    let ([a, b], result) = site.plain()?;
    square(a)?;
    let (mut shape, free) = (Shape::from_slice(a.shape()), a.rank() - if solve.left_side { 1 } else { 2 });
    shape[free] = b.shape().get(free).copied().unwrap_or(1);
    b.is_like(a, &shape)?;
    require(solve.transpose || !solve.conjugate, "it cannot conjugate without transposing")?;
    result.matches(b)
}

fn square(matrices: Given) -> Check {
    matrices.holds(Kinds::INEXACT)?;
    matrices.must(matches!(matrices.shape(), [.., rows, columns] if rows == columns), "hold square matrices")
}

fn paired_dimensions(dot: &Dot, lhs: Given, rhs: Given) -> Check {
    dimensions("the left batch and contracting dimensions", &[&dot.batch[0], &dot.contracting[0]], lhs.rank())?;
    dimensions("the right batch and contracting dimensions", &[&dot.batch[1], &dot.contracting[1]], rhs.rank())?;
    count("right batch dimensions", dot.batch[1].len(), dot.batch[0].len())?;
    count("right contracting dimensions", dot.contracting[1].len(), dot.contracting[0].len())?;
    let agree = |[left, right]: [Dims; 2]| {
        left.iter().zip(right.iter()).all(|(&left, &right)| lhs.shape()[left] == rhs.shape()[right])
    };
    rhs.must(agree(dot.batch), "have the size of operand 0 in each batch dimension")?;
    rhs.must(agree(dot.contracting), "have the size of operand 0 in each contracting dimension")
}

/// Exporters mix the element types of a product freely, as long as no imaginary part is lost.
fn product_elements(lhs: Given, rhs: Given, result: Given) -> Check {
    lhs.holds(Kinds::ANY)?;
    rhs.holds(Kinds::ANY)?;
    result.holds(if lhs.meaning().is_complex() || rhs.meaning().is_complex() { Kinds::COMPLEX } else { Kinds::ANY })
}
