//! Comparing tensors, within a tolerance.

use super::Tensor;
use super::codec::Bits;
use crate::{ElementKind, FloatFormat, Type};

/// How far a float may be from the expected one: `absolute + relative * |expected|`, or else `ulps` steps of its
/// format. Integers must be equal. Any NaN equals any other, and the two zeros are equal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tolerance {
    /// The distance that is always allowed.
    pub absolute: f64,
    /// The further distance allowed, as a fraction of the expected value.
    pub relative: f64,
    /// The steps from one representable value to the next that are allowed.
    pub ulps: u64,
}

/// How a tensor differs from the expected one.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say what each variant and field is")]
pub enum Mismatch {
    #[error("the type is {got}, not {expected}")]
    Type { got: Type, expected: Type },
    #[error("element {index:?} is {got}, not {expected} ({wrong} of {total} differ)")]
    Element { index: Box<[usize]>, got: Box<str>, expected: Box<str>, wrong: usize, total: usize },
    #[error("element {index:?} is less than {ulps} steps from the expected one")]
    TooClose { index: Box<[usize]>, ulps: u64 },
}

impl Tolerance {
    /// Equal values only.
    pub const EXACT: Self = Self::new(0.0, 0.0);

    /// An absolute and a relative distance.
    pub const fn new(absolute: f64, relative: f64) -> Self {
        Self { absolute, relative, ulps: 0 }
    }

    fn allows(self, format: FloatFormat, got: f64, expected: f64) -> bool {
        if !got.is_finite() || !expected.is_finite() {
            return got == expected || (got.is_nan() && expected.is_nan());
        }
        let step = |value: f64| i128::from(format.encode(value.abs())) * if value < 0.0 { -1 } else { 1 };
        (got - expected).abs() <= self.absolute + self.relative * expected.abs()
            || step(got).abs_diff(step(expected)) <= self.ulps.into()
    }
}

/// Describes the first element of `got` that is not within `tolerance` of `expected`. The parts of complex numbers
/// are compared one by one.
pub fn compare(got: &Tensor, expected: &Tensor, tolerance: Tolerance) -> Result<(), Mismatch> {
    let (ty, codec) = (expected.ty(), expected.codec());
    if got.ty() != ty {
        return Err(Mismatch::Type { got: got.ty(), expected: ty });
    }
    let is_close = closeness(expected, tolerance);
    let mut wrong = got.bits().zip(expected.bits()).enumerate().filter(|&(_, (a, b))| !is_close(a, b));
    let Some((first, (got, expected))) = wrong.next() else { return Ok(()) };
    Err(Mismatch::Element {
        index: coordinates(ty, first),
        got: codec.describe(got).into(),
        expected: codec.describe(expected).into(),
        wrong: 1 + wrong.count(),
        total: ty.elements(),
    })
}

/// Describes the first element of `got` that is less than `ulps` steps from that of `expected`, which has its type.
pub(super) fn keep_apart(got: &Tensor, expected: &Tensor, ulps: u64) -> Result<(), Mismatch> {
    let Some(fewer) = ulps.checked_sub(1) else { return Ok(()) };
    let is_close = closeness(expected, Tolerance { ulps: fewer, ..Tolerance::EXACT });
    let first = got.bits().zip(expected.bits()).position(|(a, b)| is_close(a, b));
    first.map_or(Ok(()), |first| Err(Mismatch::TooClose { index: coordinates(got.ty(), first), ulps }))
}

/// Whether an element is within `tolerance` of one of `expected`.
fn closeness(expected: &Tensor, tolerance: Tolerance) -> impl Fn(Bits, Bits) -> bool + use<> {
    let (codec, format) = (expected.codec(), expected.element().real().float_format());
    move |a, b| {
        let allows = |a, b| format.is_some_and(|format| tolerance.allows(format, a, b));
        a == b || {
            let (a, b) = (codec.complex(a), codec.complex(b));
            allows(a.re, b.re) && (codec.kind != ElementKind::Complex || allows(a.im, b.im))
        }
    }
}

fn coordinates(ty: Type, element: usize) -> Box<[usize]> {
    (0..ty.rank()).map(|dim| element / ty.shape()[dim + 1..].iter().product::<usize>() % ty.shape()[dim]).collect()
}
