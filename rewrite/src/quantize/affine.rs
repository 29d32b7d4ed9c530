//! Scales and zero points from ranges.

use shardwright_graph::{ElementType, Type};

/// The meaning of stored integers: `(stored - zero_point) * scale`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Affine {
    /// The distance between neighbouring numbers.
    pub scale: f64,
    /// The integer that stands for zero.
    pub zero_point: i64,
    /// The least and greatest stored integer.
    pub range: (i64, i64),
}

/// Why a range has no scale.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum AffineError {
    /// No integer type has that many bits.
    #[error("cannot quantize to {0} bits; use 1 to 32")]
    Bits(u32),
    /// The ends are in the wrong order, or one is not finite.
    #[error("cannot quantize the range from {0} to {1}; its ends must be finite and in order")]
    Range(f64, f64),
}

/// The scale and zero point of a fake-quant range, as MLIR's quantization dialect computes them. `bits` is rounded up
/// to 4, 8, 16 or 32, and `narrow_range` leaves out the least integer.
pub fn affine(min: f64, max: f64, bits: u32, narrow_range: bool, signed: bool) -> Result<Affine, AffineError> {
    if !(1..=32).contains(&bits) {
        return Err(AffineError::Bits(bits));
    }
    if !(min <= max && (max - min).is_finite()) {
        return Err(AffineError::Range(min, max));
    }
    let count = 1_i64 << bits.next_power_of_two().max(4);
    let first = if signed { -count / 2 } else { 0 };
    let range = (first + i64::from(narrow_range), first + count - 1);
    if (max - min).abs() < f64::EPSILON {
        return Ok(Affine { scale: 1.0, zero_point: range.0, range });
    }
    let (least, greatest) = (range.0 as f64, range.1 as f64);
    let scale = (max - min) / (greatest - least);
    // Either end gives the zero point. The one with the smaller terms has less rounding error, which decides ties.
    let is_low = least.abs() + (min / scale).abs() < greatest.abs() + (max / scale).abs();
    let zero = if is_low { least - min / scale } else { greatest - max / scale };
    Ok(Affine { scale, zero_point: zero.clamp(least, greatest).round() as i64, range })
}

impl Affine {
    /// For int8 activations that were seen between `min` and `max`. Zero is always among the numbers.
    pub(super) fn covering((min, max): (f64, f64), is_symmetric: bool) -> Option<Self> {
        let peak = (min <= max).then(|| max.max(-min))?;
        if is_symmetric {
            Some(Self { zero_point: 0, ..affine(-peak, peak, 8, true, true).ok()? })
        } else {
            affine(min.min(0.0), max.max(0.0), 8, false, true).ok()
        }
    }

    /// The numbers of a quantized type with one scale, stored in int8, if they fit.
    pub(super) fn of(ty: Type) -> Option<Self> {
        let given = ty.quantization().filter(|given| given.dimension.is_none() && ty.element().bits() <= 8)?;
        let shift = if ty.element() == ElementType::UI8 { 128 } else { 0 };
        let (range, zero_point) = ((given.range.0 - shift, given.range.1 - shift), given.zero_points[0] - shift);
        (range.0..=range.1).contains(&zero_point).then(|| Self {
            scale: f64::from_bits(given.scales[0]),
            zero_point,
            range,
        })
    }
}
