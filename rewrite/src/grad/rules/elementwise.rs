//! Elementwise functions. In the formulas `x` and `y` are the operands, `r` the result and `g` its cotangent.

use std::cell::RefCell;
use std::f64::consts::{FRAC_2_SQRT_PI, TAU};

use shardwright_graph::Comparison::{Eq, Ge, Gt, Le, Lt, Ne};
use shardwright_graph::{BinaryOp, Builder, ElementType, Op, UnaryOp, Value};

use super::term::Term;
use super::{Site, conjugate, total};

pub(super) fn unary(b: &mut Builder, site: &Site, op: UnaryOp) -> Option<Value> {
    use UnaryOp::*;
    let is_complex = b.ty(site.operand()).element().is_complex();
    let b = RefCell::new(b);
    let [x, r, g] = Term::all(&b, [site.operand(), site.result, site.cotangent]);
    let term = match op {
        Abs if is_complex => (g / r).when(r.is(Ne, 0.0), 0.0).cast(x) * x.with(conjugate),
        Abs => g.when(x.is(Ge, 0.0), -g),
        Sign => {
            let length = x.apply(Abs);
            ((g - (g * r * r).with(conjugate)) / (length * 2.0).cast(x)).when(length.is(Ne, 0.0), 0.0)
        }
        Real => g,
        Imag => g.constant(0.0).binary(BinaryOp::Complex, -g),
        Negate => -g,
        Square => g * (x + x),
        Sqrt => g * (0.5 / r),
        Rsqrt => g * (r / x * -0.5),
        Cbrt => g / (r * r * 3.0),
        Exponential => g * r,
        ExponentialMinusOne => g * (r + 1.0),
        Log => g / x,
        LogPlusOne => g / (x + 1.0),
        Logistic => g * (r * (1.0 - r)),
        Sine => g * x.apply(Cosine),
        Cosine => -(g * x.apply(Sine)),
        Tan => g * (r * r + 1.0),
        Sinh => g * x.apply(Cosh),
        Cosh => g * x.apply(Sinh),
        Tanh => g * ((1.0 + r) * (1.0 - r)),
        Asin => g * ((1.0 + x) * (1.0 - x)).apply(Rsqrt),
        Acos => -(g * ((1.0 + x) * (1.0 - x)).apply(Rsqrt)),
        Atan => g / (x * x + 1.0),
        Asinh => g * (x * x + 1.0).apply(Rsqrt),
        Acosh => g * ((x + 1.0).apply(Rsqrt) * (x - 1.0).apply(Rsqrt)),
        Atanh => g / ((1.0 + x) * (1.0 - x)),
        Erf => g * ((-(x * x)).apply(Exponential) * FRAC_2_SQRT_PI),
        Erfc => g * ((-(x * x)).apply(Exponential) * -FRAC_2_SQRT_PI),
        ErfInv => g * ((r * r).apply(Exponential) / FRAC_2_SQRT_PI),
        Lgamma => g * x.apply(Digamma),
        Digamma => g * x.constant(1.0).binary(BinaryOp::Polygamma, x),
        BesselI1e => g * (bessel_i0e(x) - r * (x.apply(Sign) + 1.0 / x)).when(x.is(Ne, 0.0), 0.5),
        _ => return None,
    };
    Some(term.value)
}

pub(super) fn binary(b: &mut Builder, site: &Site, op: BinaryOp) -> Option<Value> {
    use BinaryOp::*;
    let b = RefCell::new(b);
    let [x, y, r, g] = Term::all(&b, [site.operands[0], site.operands[1], site.result, site.cotangent]);
    let (own, other) = if site.at == 0 { (x, y) } else { (y, x) };
    let term = match (op, site.at) {
        (Add, _) | (Subtract | Remainder | NextAfter, 0) => g,
        (Subtract, _) => -g,
        (Multiply, _) => g * other,
        (Divide, 0) => g / y,
        (Divide, _) => -(g / y * r),
        (Remainder, _) => g * ((r - x) / y),
        // Equal operands share the cotangent.
        (Maximum | Minimum, _) => g.when(other.is(Ne, r), g * 0.5).when(own.is(Eq, r), 0.0),
        (Power, 0) => g * (y * x.binary(Power, y - 1.0)).when(y.is(Ne, 0.0), 0.0),
        (Power, _) => g * (r * x.when(x.is(Ne, 0.0), 1.0).apply(UnaryOp::Log)),
        (Atan2, 0) => g * (y / (x * x + y * y)),
        (Atan2, _) => -(g * (x / (x * x + y * y))),
        (Complex, 0) => g.apply(UnaryOp::Real),
        (Complex, _) => -g.apply(UnaryOp::Imag),
        (Polygamma, 1) => g * (x + 1.0).binary(Polygamma, y),
        (Zeta, 1) => -(g * (x * (x + 1.0).binary(Zeta, y))),
        _ => return None,
    };
    Some(term.value)
}

/// A select, clamp or fused multiply-add.
pub(super) fn ternary(b: &mut Builder, site: &Site) -> Value {
    let (shape, is_scalar) = (b.ty(site.result).shape(), b.ty(site.operand()).rank() == 0);
    let operands = [0, 1, 2].map(|at| {
        let operand = site.operands[at];
        if b.ty(operand).rank() == 0 { b.broadcast(operand, shape, &[]) } else { operand }
    });
    let b = RefCell::new(b);
    let ([x, y, z], [g]) = (Term::all(&b, operands), Term::all(&b, [site.cotangent]));
    let term = match (&site.node.op, site.at) {
        (Op::Select, 1) => g.when(x, 0.0),
        (Op::Select, _) => g.constant(0.0).when(x, g),
        (Op::Clamp, 0) => g.when(x.is(Gt, y).binary(BinaryOp::And, x.is(Lt, z)), 0.0),
        (Op::Clamp, 1) => g.when(y.is(Gt, x).binary(BinaryOp::And, y.is(Lt, z)), 0.0),
        (Op::Clamp, _) => g.when(z.is(Lt, x.binary(BinaryOp::Maximum, y)), 0.0),
        (_, 0) => g * y,
        (_, 1) => g * x,
        _ => g,
    };
    if is_scalar { term.with(total).value } else { term.value }
}

/// `exp(-|x|) I0(x)`, which CHLO lacks: by the power series of `I0` near zero, and its asymptotic series beyond.
fn bessel_i0e<'a, 'b>(given: Term<'a, 'b>) -> Term<'a, 'b> {
    const NEAR: f64 = 16.0;
    const TERMS: u32 = 32;
    let wide = |b: &mut Builder, x| if b.ty(x).element().bits() < 32 { b.convert(x, ElementType::F32) } else { x };
    let x = given.with(wide).apply(UnaryOp::Abs);
    // Each term is the one before, times `z` and a ratio.
    let series = |z: Term<'a, 'b>, ratio: fn(f64) -> f64| {
        (1..=TERMS).rev().fold(z.constant(1.0), |rest, k| rest * z * ratio(k.into()) + 1.0)
    };
    let near = series(x * x, |k| 0.25 / (k * k)) * (-x).apply(UnaryOp::Exponential);
    let far = series(1.0 / x, |k| (2.0 * k - 1.0) * (2.0 * k - 1.0) / (8.0 * k)) * (x * TAU).apply(UnaryOp::Rsqrt);
    near.when(x.is(Le, NEAR), far).cast(given)
}
