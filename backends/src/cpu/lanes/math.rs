//! Functions of `f32` without branches, so that loops over them vectorize. Each is within 3 units in the last place.

use std::f32::consts::{LN_2, LOG2_E};
use std::f64::consts as wide;

/// Adding it rounds a small float to a whole number, which its low bits then hold.
const ROUNDER: f32 = 12_582_912.0;
const WIDE_ROUNDER: f64 = 6_755_399_441_055_744.0;
/// What `LN_2` lacks.
const LN_2_REST: f32 = (wide::LN_2 - LN_2 as f64) as f32;
/// What `FRAC_PI_2` lacks.
const FRAC_PI_2_REST: f64 = 6.123_233_995_736_766e-17;
/// Up to here, two terms of pi reduce an angle exactly enough.
pub const LARGEST_ANGLE: f32 = 1e9;

/// The Chebyshev interpolant of `erf(x) / x` in `x * x`, up to one.
const ERF: [f64; 7] = [
    1.128379165848351,
    -0.3761262666672094,
    0.1128359471516665,
    -0.02685421201089788,
    0.005189087423965636,
    -0.0008016864292008972,
    7.875875079272581e-05,
];
/// That of `erfc(x) exp(x * x) / t` in `t - 1/2`, where `t = 2 / (2 + x)`.
const ERFC: [f64; 11] = [
    0.5107913543780812,
    0.6871607187198747,
    0.5589435481438892,
    0.14576499979037677,
    -0.17204571794991594,
    -0.1035560297705569,
    0.09797403425160248,
    0.05264968875075636,
    -0.07526366458458339,
    -0.009867570659771984,
    0.032625554690696106,
];

/// The greater, where NaN wins and +0 is above -0.
macro_rules! extremes {
    ($maximum:ident, $minimum:ident, $float:ty) => {
        #[inline(always)]
        pub fn $maximum(x: $float, y: $float) -> $float {
            let other = if x == y { <$float>::from_bits(x.to_bits() & y.to_bits()) } else { y };
            if x > y || x.is_nan() { x } else { other }
        }

        #[inline(always)]
        pub fn $minimum(x: $float, y: $float) -> $float {
            let other = if x == y { <$float>::from_bits(x.to_bits() | y.to_bits()) } else { y };
            if x < y || x.is_nan() { x } else { other }
        }
    };
}
extremes!(maximum, minimum, f32);
extremes!(wide_maximum, wide_minimum, f64);

#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let (power, rest) = split(x.clamp(-104.0, 89.0));
    // In two steps, since the result may be subnormal or infinite.
    (rest + 1.0) * two_to(power >> 1) * two_to(power - (power >> 1))
}

#[inline(always)]
pub fn exp_m1(x: f32) -> f32 {
    let near = small_exp_m1(x.clamp(-20.0, 20.0));
    if x > 20.0 { exp(x) } else { near.copysign(x) }
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let rise = small_exp_m1((2.0 * x.abs()).clamp(0.0, 20.0));
    (rise / (rise + 2.0)).copysign(x)
}

#[inline(always)]
pub fn logistic(x: f32) -> f32 {
    let small = exp(-x.abs());
    (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}

#[inline(always)]
pub fn ln(x: f32) -> f32 {
    wide_ln(x.into()) as f32
}

#[inline(always)]
pub fn ln_1p(x: f32) -> f32 {
    if x.abs() < 1e-8 { x } else { wide_ln(1.0 + f64::from(x)) as f32 }
}

#[inline(always)]
pub fn erf(x: f32) -> f32 {
    let size = f64::from(x.abs());
    let value = if size < 1.0 { size * polynomial(size * size, ERF) } else { 1.0 - tail(size) };
    (value as f32).copysign(x)
}

#[inline(always)]
pub fn erfc(x: f32) -> f32 {
    let tail = tail(x.abs().into());
    (if x < 0.0 { 2.0 - tail } else { tail }) as f32
}

/// The sine of `x` plus some `quarters` of a turn, up to [`LARGEST_ANGLE`].
#[inline(always)]
pub fn sine(x: f32, quarters: u64) -> f32 {
    let rounded = f64::from(x).mul_add(wide::FRAC_2_PI, WIDE_ROUNDER);
    let (turns, quadrant) = (rounded - WIDE_ROUNDER, rounded.to_bits().wrapping_add(quarters));
    let rest = turns.mul_add(-FRAC_PI_2_REST, turns.mul_add(-wide::FRAC_PI_2, x.into()));
    let odd = rest * polynomial(-rest * rest, [1.0, 1.0 / 6.0, 1.0 / 120.0, 1.0 / 5040.0, 1.0 / 362880.0]);
    let even = polynomial(-rest * rest, [1.0, 0.5, 1.0 / 24.0, 1.0 / 720.0, 1.0 / 40320.0, 1.0 / 3628800.0]);
    let size = if quadrant & 1 == 0 { odd } else { even };
    f64::from_bits(size.to_bits() ^ (quadrant & 2) << 62) as f32
}

/// `n` and `r` with `exp(x) = 2^n (1 + r)`.
#[inline(always)]
fn split(x: f32) -> (i32, f32) {
    let rounded = x.mul_add(LOG2_E, ROUNDER);
    let whole = rounded - ROUNDER;
    let r = whole.mul_add(-LN_2_REST, whole.mul_add(-LN_2, x));
    let terms = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5];
    let series = terms.into_iter().fold(1.0f32 / 5040.0, |sum, term| sum.mul_add(r, term));
    (rounded.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32, series.mul_add(r * r, r))
}

#[inline(always)]
fn two_to(power: i32) -> f32 {
    f32::from_bits((power.wrapping_add(127) as u32) << 23)
}

#[inline(always)]
fn small_exp_m1(x: f32) -> f32 {
    let (power, rest) = split(x);
    rest.mul_add(two_to(power), two_to(power) - 1.0)
}

/// The logarithm to single precision, by the series of `atanh`. `x` is not subnormal.
#[inline(always)]
fn wide_ln(x: f64) -> f64 {
    let shifted = x.to_bits().wrapping_add(1f64.to_bits() - wide::FRAC_1_SQRT_2.to_bits());
    let power = f64::from_bits(shifted >> 52 | WIDE_ROUNDER.to_bits()) - (WIDE_ROUNDER + 1023.0);
    let near_one = f64::from_bits((shifted & ((1 << 52) - 1)) + wide::FRAC_1_SQRT_2.to_bits());
    let ratio = (near_one - 1.0) / (near_one + 1.0);
    let series = ratio * polynomial(ratio * ratio, [2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0]);
    let special = if x == 0.0 { f64::NEG_INFINITY } else { if x > 0.0 { x } else { f64::NAN } };
    if x > 0.0 && x < f64::INFINITY { power.mul_add(wide::LN_2, series) } else { special }
}

/// `erfc` of a number that is not negative.
#[inline(always)]
fn tail(x: f64) -> f64 {
    let x = x.clamp(0.0, 10.1);
    let (t, rounded) = (2.0 / (2.0 + x), (-x * x).mul_add(wide::LOG2_E, WIDE_ROUNDER));
    let rest = (rounded - WIDE_ROUNDER).mul_add(-wide::LN_2, -x * x);
    let terms = [1.0, 1.0, 0.5, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0];
    let scale = f64::from_bits(rounded.to_bits().wrapping_add(1023) << 52);
    t * polynomial(t - 0.5, ERFC) * polynomial(rest, terms) * scale
}

#[inline(always)]
fn polynomial<const N: usize>(x: f64, coefficients: [f64; N]) -> f64 {
    let mut sum = coefficients[N - 1];
    for at in (0..N - 1).rev() {
        sum = sum.mul_add(x, coefficients[at]);
    }
    sum
}
