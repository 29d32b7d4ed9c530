//! Ops that make each element by itself.

use super::site::{Check, Kinds, Site, require};
use crate::{BinaryOp, ElementType, RngAlgorithm, RngDistribution, Shape, UnaryOp};

pub(super) fn unary(site: Site, op: UnaryOp) -> Check {
    use UnaryOp::*;
    let ([operand], result) = site.plain()?;
    operand.holds(match op {
        Abs | Sign => Kinds::SIGNED,
        Negate | Square => Kinds::NUMBER,
        Not => Kinds::BITS,
        CountLeadingZeros | Popcnt => Kinds::INTEGER,
        Ceil | Floor | IsFinite | RoundNearestAfz | RoundNearestEven => Kinds::FLOAT,
        Digamma | Erf | ErfInv | Erfc | Lgamma => Kinds::FLOAT,
        _ => Kinds::INEXACT,
    })?;
    let element = operand.ty.element();
    match op {
        IsFinite => result.is_tensor(operand.shape(), ElementType::Bool),
        Abs | Real | Imag if element.is_complex() => result.is_tensor(operand.shape(), element.real()),
        _ => result.matches(operand),
    }
}

pub(super) fn binary(site: Site, op: BinaryOp) -> Check {
    let ([lhs, rhs], result) = site.plain()?;
    lhs.holds(kinds_of(op))?;
    rhs.matches(lhs)?;
    if op != BinaryOp::Complex {
        return result.matches(lhs);
    }
    match lhs.ty.element().complex() {
        Some(complex) => result.is_tensor(lhs.shape(), complex),
        None => lhs.must(false, "hold f32 or f64"),
    }
}

/// The elements that `op` takes.
pub(super) fn kinds_of(op: BinaryOp) -> Kinds {
    use BinaryOp::*;
    match op {
        Add | Maximum | Minimum | Multiply => Kinds::ANY,
        And | Or | Xor => Kinds::BITS,
        Divide | Power | Remainder | Subtract => Kinds::NUMBER,
        ShiftLeft | ShiftRightArithmetic | ShiftRightLogical => Kinds::INTEGER,
        Atan2 => Kinds::INEXACT,
        _ => Kinds::FLOAT,
    }
}

pub(super) fn compare(site: Site, total_order: bool) -> Check {
    let ([lhs, rhs], result) = site.plain()?;
    lhs.holds(if total_order { Kinds::FLOAT } else { Kinds::ANY })?;
    rhs.matches(lhs)?;
    result.is_tensor(lhs.shape(), ElementType::Bool)
}

pub(super) fn select(site: Site) -> Check {
    let ([predicate, on_true, on_false], result) = site.plain()?;
    predicate.is_tensor(if predicate.rank() == 0 { &[] } else { on_true.shape() }, ElementType::Bool)?;
    on_true.holds(Kinds::ANY)?;
    on_false.matches(on_true)?;
    result.matches(on_true)
}

pub(super) fn clamp(site: Site) -> Check {
    let ([least, operand, greatest], result) = site.plain()?;
    operand.holds(Kinds::ANY)?;
    for bound in [least, greatest] {
        bound.is_like(operand, if bound.rank() == 0 { &[] } else { operand.shape() })?;
    }
    result.matches(operand)
}

pub(super) fn fma(site: Site) -> Check {
    let ([a, b, c], result) = site.plain()?;
    a.holds(Kinds::FLOAT)?;
    [b, c, result].into_iter().try_for_each(|other| other.matches(a))
}

pub(super) fn convert(site: Site) -> Check {
    let ([operand], result) = site.plain()?;
    for (one, other) in [(operand, result), (result, operand)] {
        one.holds(Kinds::ANY)?;
        let is_expressed = other.ty.quantization().is_none() || one.meaning() == other.meaning();
        one.must(is_expressed, "hold the floats that the quantized type stands for")?;
    }
    result.has_shape(operand.shape())
}

pub(super) fn bitcast_convert(site: Site) -> Check {
    let ([operand], result) = site.plain()?;
    operand.holds(Kinds::ANY)?;
    result.holds(if operand.ty.element().is_complex() { Kinds::COMPLEX } else { Kinds::REAL })?;
    let (wide, narrow) =
        if operand.ty.element().bits() >= result.ty.element().bits() { (operand, result) } else { (result, operand) };
    let (wide_bits, narrow_bits) = (wide.ty.element().bits(), narrow.ty.element().bits());
    require(wide_bits.is_multiple_of(narrow_bits), "one element type must be a whole number of the other")?;
    let parts = (wide_bits > narrow_bits).then_some((wide_bits / narrow_bits) as usize);
    narrow.has_shape(&wide.shape().iter().copied().chain(parts).collect::<Shape>())
}

pub(super) fn reduce_precision(site: Site, exponent_bits: u32) -> Check {
    let ([operand], result) = site.plain()?;
    operand.holds(Kinds::FLOAT)?;
    require(exponent_bits > 0, "the exponent needs at least one bit")?;
    result.matches(operand)
}

pub(super) fn map(site: Site) -> Check {
    let inputs = site.node.operands.len().max(1);
    site.arity(inputs, 1, 1)?;
    let result = site.result(0);
    result.holds(Kinds::ANY)?;
    for (operand, parameter) in site.operands().zip(site.parameters(0, inputs)?) {
        operand.holds(Kinds::ANY)?;
        operand.has_shape(result.shape())?;
        parameter.is_like(operand, &[])?;
    }
    site.outputs(0, 1)?.try_for_each(|output| output.is_like(result, &[]))
}

pub(super) fn rng(site: Site, distribution: RngDistribution) -> Check {
    let (bounds, result) = site.plain::<2>()?;
    result.holds(if distribution == RngDistribution::Normal { Kinds::FLOAT } else { Kinds::REAL })?;
    bounds.into_iter().try_for_each(|bound| bound.is_like(result, &[]))
}

pub(super) fn rng_bit_generator(site: Site, algorithm: RngAlgorithm) -> Check {
    site.arity(1, 2, 0)?;
    let (state, bits) = (site.operand(0), site.result(1));
    state.holds(Kinds::INTEGER)?;
    state.must(state.rank() == 1, "have one dimension")?;
    match algorithm {
        RngAlgorithm::Default => {}
        RngAlgorithm::ThreeFry => state.must(state.ty.bytes() == 16, "have two 64-bit words")?,
        RngAlgorithm::Philox => state.must(matches!(state.ty.bytes(), 16 | 24), "have two or three 64-bit words")?,
    }
    site.result(0).is(state.ty)?;
    bits.must(bits.ty.element().is_integer() || bits.ty.element().is_float(), "hold integers or floats")
}
