//! The arithmetic that makes narrow numbers and their scales.

use shardwright_graph::BinaryOp::{Divide, Maximum, Minimum, Multiply};
use shardwright_graph::eval::{Tensor, evaluate};
use shardwright_graph::*;

/// The least magnitude that a scale is made for, so that zeros are not divided by zero.
const LEAST_PEAK: f64 = 1e-12;
/// The type of all scales.
pub(super) const SCALE: ElementType = ElementType::F32;

/// `value` as numbers of `element`, a signed integer or a float, and the f32 scales that give it back. The elements
/// along the sorted `dims` share a scale, which puts the largest of them at the end of the range.
pub fn narrow(b: &mut Builder, value: Value, dims: &[usize], element: ElementType) -> [Value; 2] {
    let (shape, wide) = (b.ty(value).shape(), b.convert(value, SCALE));
    let whole = || element.integer_range().map_or(1.0, |(_, greatest)| greatest as f64);
    let largest = element.float_format().map_or_else(whole, FloatFormat::largest);
    let magnitudes = b.unary(UnaryOp::Abs, wide);
    let peaks = b.reduce(Maximum, magnitudes, dims);
    let peaks = with_number(b, Maximum, peaks, LEAST_PEAK);
    let scales = with_number(b, Multiply, peaks, 1.0 / largest);
    let ends = b.fill_float(largest, b.ty(peaks));
    let inverses = b.binary(Divide, ends, peaks);
    let kept: Shape = (0..shape.len()).filter(|dim| !dims.contains(dim)).collect();
    let scaled = with_broadcast(b, Multiply, wide, inverses, &kept);
    // A narrow float may have no infinity, and turn what is beyond its range into NaN.
    let scaled = if element.is_integer() {
        b.unary(UnaryOp::RoundNearestEven, scaled)
    } else {
        clamp(b, scaled, -largest, largest)
    };
    [b.convert(scaled, element), scales]
}

/// Like [`narrow`], where each tile of shape `group` shares a scale. The scales have the rank of `value`.
pub(super) fn narrow_groups(b: &mut Builder, value: Value, group: &[usize], element: ElementType) -> [Value; 2] {
    let shape = b.ty(value).shape();
    let (split, shared) = split_groups(shape, group);
    let value = b.reshape(value, &split);
    let [numbers, scales] = narrow(b, value, &shared, element);
    [b.reshape(numbers, shape), b.reshape(scales, &scale_shape(shape, group))]
}

/// The scale of each element of a tensor of `shape`, from those of its tiles of shape `group`.
pub(super) fn spread(b: &mut Builder, scales: Value, shape: &[usize], group: &[usize]) -> Value {
    let (split, shared) = split_groups(shape, group);
    let (kept, sizes): (Shape, Shape) =
        split.iter().copied().enumerate().filter(|(dim, _)| !shared.contains(dim)).unzip();
    let scales = b.reshape(scales, &sizes);
    let scales = b.broadcast(scales, &split, &kept);
    b.reshape(scales, shape)
}

/// The number of tiles of shape `group` along each dimension.
pub(super) fn scale_shape(shape: &[usize], group: &[usize]) -> Shape {
    shape.iter().zip(group).map(|(size, group)| size / group).collect()
}

/// `op` of each element of `value` and `number`.
pub(super) fn with_number(b: &mut Builder, op: BinaryOp, value: Value, number: f64) -> Value {
    let number = b.fill_float(number, b.ty(value));
    b.binary(op, value, number)
}

/// `op` of `value` and `other`, which runs along its dimensions `dims`.
pub(super) fn with_broadcast(b: &mut Builder, op: BinaryOp, value: Value, other: Value, dims: &[usize]) -> Value {
    let other = b.broadcast(other, b.ty(value).shape(), dims);
    b.binary(op, value, other)
}

/// `value`, kept between two numbers.
pub(super) fn clamp(b: &mut Builder, value: Value, least: f64, greatest: f64) -> Value {
    let value = with_number(b, Minimum, value, greatest);
    with_number(b, Maximum, value, least)
}

/// What `build` makes of `operand`. If that is a constant, so are the results.
pub(super) fn fold<const N: usize>(
    b: &mut Builder,
    operand: Value,
    build: impl Fn(&mut Builder, Value) -> [Value; N],
) -> [Value; N] {
    let Op::Constant(literal) = b.definition(operand).op.clone() else { return build(b, operand) };
    let (mut inner, ty) = (Builder::new(), b.ty(operand));
    let parameter = inner.parameter(ty);
    let results = build(&mut inner, parameter);
    if literal.bytes().is_none() {
        return results.map(|result| b.constant(Literal::ELIDED, inner.ty(result)));
    }
    let module = Module::new(Mesh::default(), Function::new("main", inner.finish(&results)));
    match Tensor::from_literal(&literal, ty).ok().and_then(|tensor| evaluate(&module, &[tensor]).ok()) {
        Some(tensors) => std::array::from_fn(|at| b.constant(tensors[at].to_literal(), tensors[at].ty())),
        // It is too large to hold here.
        None => build(b, operand),
    }
}

/// Whether `ty` has floats that are worth narrowing.
pub(super) fn is_wide(ty: Type) -> bool {
    ty.element().is_float() && ty.element().bits() >= 16 && ty.elements() > 0 && !ty.is_variable()
}

/// `shape` with each dimension that has several groups of several elements cut in two, and the dimensions of that
/// which run within a group.
fn split_groups(shape: &[usize], group: &[usize]) -> (Shape, Shape) {
    let (mut split, mut shared) = (Shape::new(), Shape::new());
    for (&size, &group) in shape.iter().zip(group) {
        if group == 1 || group < size {
            split.push(size / group);
        }
        if group > 1 {
            shared.push(split.len());
            split.push(group);
        }
    }
    (split, shared)
}
