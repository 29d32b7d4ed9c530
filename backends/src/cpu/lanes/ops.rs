//! The loop of each elementwise op, for each type of lane.

use bytemuck::Pod;
use half::{bf16, f16};
use pulp::Arch;
use shardwright_graph::{BinaryOp, Comparison, ElementType, Op, UnaryOp};

use super::memory::{E4M3, E5M2, Stored};
use super::{CHUNK, Function, Lanes, lane, math, vectorized};

/// The loop of a closure on one, two or three lanes.
macro_rules! each {
    (|$x:ident: $a:ty| $body:expr) => {
        each!(|$x: $a, _y: $a, _z: $a| $body)
    };
    (|$x:ident: $a:ty, $y:ident: $b:ty| $body:expr) => {
        each!(|$x: $a, $y: $b, _z: $a| $body)
    };
    (|$x:ident: $a:ty, $y:ident: $b:ty, $z:ident: $c:ty| $body:expr) => {{
        let function: Function = |arch, count, operands, result| {
            // SAFETY: The caller of a `Function` provides whole chunks.
            unsafe {
                map(
                    arch,
                    count,
                    operands,
                    result,
                    #[inline(always)]
                    |$x: $a, $y: $b, $z: $c| $body,
                )
            }
        };
        function
    }};
}

/// The same for a function too slow to apply to the rest of a chunk.
macro_rules! one_by_one {
    ($float:ty, |$x:ident, $y:ident| $body:expr) => {{
        let function: Function = |_, count, [x, y, _], result| {
            // SAFETY: As above.
            let at =
                |lanes: Lanes, at| unsafe { *lanes.data.cast::<$float>().add(if lanes.is_splat { 0 } else { at }) };
            for index in 0..count {
                let ($x, $y) = (at(x, index), at(y, index));
                // SAFETY: As above.
                unsafe { *result.cast::<$float>().add(index) = $body };
            }
        };
        function
    }};
}

/// Gives `$with` the Rust type of each type of lane.
macro_rules! by_lane {
    ($lane:expr, $with:ident $(, $extra:tt)*) => {
        match $lane {
            ElementType::F32 => $with!(f32 $(, $extra)*),
            ElementType::F64 => $with!(f64 $(, $extra)*),
            ElementType::I32 => $with!(i32 $(, $extra)*),
            ElementType::UI32 => $with!(u32 $(, $extra)*),
            ElementType::I64 => $with!(i64 $(, $extra)*),
            _ => $with!(u64 $(, $extra)*),
        }
    };
}

/// Operands that the closure ignores are the first one again.
#[inline(always)]
unsafe fn map<A: Pod, B: Pod, C: Pod, R: Pod>(
    arch: Arch,
    count: usize,
    operands: [Lanes; 3],
    result: *mut u8,
    f: impl Fn(A, B, C) -> R,
) {
    vectorized!(arch, {
        // In locals, which a write to the result cannot change.
        let ([mut a, mut b, mut c], result) = (operands.map(|lanes| lanes.data), result.cast::<[R; CHUNK]>());
        let steps = operands.map(|lanes| if lanes.is_splat { 0 } else { CHUNK });
        for at in 0..count.div_ceil(CHUNK) {
            let mut chunk_result = [R::zeroed(); CHUNK];
            // SAFETY: The operands are read in full before the result, which may be one of them, is written.
            unsafe {
                let (x, y, z) = (&*a.cast::<[A; CHUNK]>(), &*b.cast::<[B; CHUNK]>(), &*c.cast::<[C; CHUNK]>());
                for lane in 0..CHUNK {
                    chunk_result[lane] = f(x[lane], y[lane], z[lane]);
                }
                result.add(at).write(chunk_result);
            }
            a = a.wrapping_add(steps[0] * size_of::<A>());
            b = b.wrapping_add(steps[1] * size_of::<B>());
            c = c.wrapping_add(steps[2] * size_of::<C>());
        }
    });
}

/// The loop of `op`, whose first operand that is no predicate has elements `from`. [`narrowing`] must follow it.
pub fn function(op: &Op, from: ElementType, to: ElementType) -> Option<Function> {
    use ElementType::*;
    let (own, result) = (lane(from)?, lane(to)?);
    match *op {
        Op::Unary(op) => unary(op, from, own),
        Op::Binary(op) => binary(op, from, own),
        Op::Compare { direction, total_order } if !(total_order && from.is_float()) => Some(compare(direction, own)),
        Op::Select if own.bits() == 32 => Some(each!(|p: u32, x: u32, y: u32| if p != 0 { x } else { y })),
        Op::Select => Some(each!(|p: u32, x: u64, y: u64| if p != 0 { x } else { y })),
        Op::Fma if own == F32 => Some(each!(|x: f32, y: f32, z: f32| x.mul_add(y, z))),
        Op::Fma if own == F64 => Some(each!(|x: f64, y: f64, z: f64| x.mul_add(y, z))),
        // By way of `f32` it would round twice.
        Op::Convert if from == F64 && to.is_float() && to.bits() < 32 => None,
        Op::Convert => Some(convert(own, result, to == Bool)),
        _ => None,
    }
}

/// The loop that brings lanes into the range and precision of `element`. An integer's takes the bits to spare as well.
pub fn narrowing(element: ElementType) -> Option<Function> {
    use ElementType::*;
    Some(match element {
        BF16 => each!(|x: f32| bf16::narrow(x).widen()),
        F16 => each!(|x: f32| f16::narrow(x).widen()),
        F8E4M3FN => each!(|x: f32| E4M3::narrow(x).widen()),
        F8E5M2 => each!(|x: f32| E5M2::narrow(x).widen()),
        I2 | I4 | I8 | I16 => each!(|x: i32, spare: u32| x.wrapping_shl(spare).wrapping_shr(spare)),
        UI2 | UI4 | UI8 | UI16 => each!(|x: u32, spare: u32| x.wrapping_shl(spare).wrapping_shr(spare)),
        _ => return None,
    })
}

fn unary(op: UnaryOp, element: ElementType, lane: ElementType) -> Option<Function> {
    use UnaryOp::*;
    macro_rules! float {
        ($t:ty) => {
            match op {
                Abs => each!(|x: $t| x.abs()),
                Ceil => each!(|x: $t| x.ceil()),
                Floor => each!(|x: $t| x.floor()),
                IsFinite => each!(|x: $t| u32::from(x.is_finite())),
                Negate => each!(|x: $t| -x),
                RoundNearestAfz => each!(|x: $t| x.round()),
                RoundNearestEven => each!(|x: $t| x.round_ties_even()),
                Rsqrt => each!(|x: $t| 1.0 / x.sqrt()),
                Sign => each!(|x: $t| if x == 0.0 { x } else { x.signum() }),
                Sqrt => each!(|x: $t| x.sqrt()),
                Square => each!(|x: $t| x * x),
                _ => return None,
            }
        };
    }
    macro_rules! integer {
        ($t:ty) => {
            match op {
                CountLeadingZeros if element == lane => each!(|x: $t| x.leading_zeros() as $t),
                Popcnt if element == lane => each!(|x: $t| x.count_ones() as $t),
                Negate => each!(|x: $t| x.wrapping_neg()),
                Not => each!(|x: $t| !x),
                Square => each!(|x: $t| x.wrapping_mul(x)),
                _ => return None,
            }
        };
    }
    Some(match (lane, op) {
        (_, Not) if element == ElementType::Bool => each!(|x: u32| x ^ 1),
        _ if element == ElementType::Bool => return None,
        (ElementType::F32, Exponential) => each!(|x: f32| math::exp(x)),
        (ElementType::F32, ExponentialMinusOne) => each!(|x: f32| math::exp_m1(x)),
        (ElementType::F32, Log) => each!(|x: f32| math::ln(x)),
        (ElementType::F32, LogPlusOne) => each!(|x: f32| math::ln_1p(x)),
        (ElementType::F32, Logistic) => each!(|x: f32| math::logistic(x)),
        (ElementType::F32, Tanh) => each!(|x: f32| math::tanh(x)),
        (ElementType::F32, Erf) => each!(|x: f32| math::erf(x)),
        (ElementType::F32, Erfc) => each!(|x: f32| math::erfc(x)),
        (ElementType::F32, Sine) => angle::<0>,
        (ElementType::F32, Cosine) => angle::<1>,
        (ElementType::F32, _) => float!(f32),
        (ElementType::F64, Exponential) => one_by_one!(f64, |x, _y| x.exp()),
        (ElementType::F64, Log) => one_by_one!(f64, |x, _y| x.ln()),
        (ElementType::F64, Tanh) => one_by_one!(f64, |x, _y| x.tanh()),
        (ElementType::F64, _) => float!(f64),
        (ElementType::I32, Abs) => each!(|x: i32| x.wrapping_abs()),
        (ElementType::I32, Sign) => each!(|x: i32| x.signum()),
        (ElementType::I64, Abs) => each!(|x: i64| x.wrapping_abs()),
        (ElementType::I64, Sign) => each!(|x: i64| x.signum()),
        (ElementType::I32 | ElementType::UI32, _) => integer!(u32),
        _ => integer!(u64),
    })
}

/// The sine, this many quarters of a turn ahead.
unsafe fn angle<const QUARTERS: u64>(arch: Arch, count: usize, operands: [Lanes; 3], result: *mut u8) {
    // SAFETY: This is a `Function`.
    let angles = unsafe { std::slice::from_raw_parts(operands[0].data.cast::<f32>(), count) };
    let function = match vectorized!(arch, angles.iter().fold(false, |any, x| any | (x.abs() > math::LARGEST_ANGLE))) {
        true => one_by_one!(f32, |x, _y| if QUARTERS == 0 { x.sin() } else { x.cos() }),
        false => each!(|x: f32| if x == 0.0 && QUARTERS == 0 { x } else { math::sine(x, QUARTERS) }),
    };
    // SAFETY: So is that.
    unsafe { function(arch, count, operands, result) };
}

fn binary(op: BinaryOp, element: ElementType, lane: ElementType) -> Option<Function> {
    use BinaryOp::*;
    macro_rules! float {
        ($t:ty, $maximum:path, $minimum:path) => {
            match op {
                Add => each!(|x: $t, y: $t| x + y),
                Atan2 => one_by_one!($t, |x, y| x.atan2(y)),
                Divide => each!(|x: $t, y: $t| x / y),
                Maximum => each!(|x: $t, y: $t| $maximum(x, y)),
                Minimum => each!(|x: $t, y: $t| $minimum(x, y)),
                Multiply => each!(|x: $t, y: $t| x * y),
                Power => one_by_one!($t, |x, y| x.powf(y)),
                Remainder => one_by_one!($t, |x, y| x % y),
                Subtract => each!(|x: $t, y: $t| x - y),
                _ => return None,
            }
        };
    }
    // Division by zero and shifts by the width or more are as in XLA.
    macro_rules! ordered {
        ($t:ty) => {
            match op {
                Divide => one_by_one!($t, |x, y| if y == 0 { !0 } else { x.wrapping_div(y) }),
                Remainder => one_by_one!($t, |x, y| if y == 0 { x } else { x.wrapping_rem(y) }),
                Maximum => each!(|x: $t, y: $t| x.max(y)),
                _ => each!(|x: $t, y: $t| x.min(y)),
            }
        };
    }
    macro_rules! bits {
        ($t:ty, $signed:ty) => {
            match op {
                Add => each!(|x: $t, y: $t| x.wrapping_add(y)),
                And => each!(|x: $t, y: $t| x & y),
                Multiply => each!(|x: $t, y: $t| x.wrapping_mul(y)),
                Or => each!(|x: $t, y: $t| x | y),
                Subtract => each!(|x: $t, y: $t| x.wrapping_sub(y)),
                Xor => each!(|x: $t, y: $t| x ^ y),
                _ if element != lane && element.kind() != shardwright_graph::ElementKind::Unsigned => return None,
                ShiftLeft => each!(|x: $t, y: $t| if y < <$t>::BITS as $t { x << y } else { 0 }),
                ShiftRightLogical => each!(|x: $t, y: $t| if y < <$t>::BITS as $t { x >> y } else { 0 }),
                ShiftRightArithmetic if element == lane => each!(|x: $signed, y: $t| x >> y.min(<$t>::BITS as $t - 1)),
                _ => return None,
            }
        };
    }
    Some(match (lane, op) {
        (_, Add) if element == ElementType::Bool => return binary(Or, lane, lane),
        _ if element == ElementType::Bool && !op.is_reduction() => return None,
        (ElementType::F32, _) => float!(f32, math::maximum, math::minimum),
        (ElementType::F64, _) => float!(f64, math::wide_maximum, math::wide_minimum),
        (ElementType::I32, Divide | Remainder | Maximum | Minimum) => ordered!(i32),
        (ElementType::UI32, Divide | Remainder | Maximum | Minimum) => ordered!(u32),
        (ElementType::I64, Divide | Remainder | Maximum | Minimum) => ordered!(i64),
        (ElementType::UI64, Divide | Remainder | Maximum | Minimum) => ordered!(u64),
        (ElementType::I32 | ElementType::UI32, _) => bits!(u32, i32),
        _ => bits!(u64, i64),
    })
}

fn compare(direction: Comparison, lane: ElementType) -> Function {
    macro_rules! compare {
        ($t:ty) => {
            match direction {
                Comparison::Eq => each!(|x: $t, y: $t| u32::from(x == y)),
                Comparison::Ne => each!(|x: $t, y: $t| u32::from(x != y)),
                Comparison::Ge => each!(|x: $t, y: $t| u32::from(x >= y)),
                Comparison::Gt => each!(|x: $t, y: $t| u32::from(x > y)),
                Comparison::Le => each!(|x: $t, y: $t| u32::from(x <= y)),
                Comparison::Lt => each!(|x: $t, y: $t| u32::from(x < y)),
            }
        };
    }
    by_lane!(lane, compare)
}

#[allow(clippy::unnecessary_cast, reason = "one macro serves every pair of types")]
fn convert(from: ElementType, to: ElementType, to_bool: bool) -> Function {
    macro_rules! cast {
        ($to:ty, $from:ty) => {
            each!(|x: $from| x as $to)
        };
    }
    macro_rules! from {
        ($from:ty) => {
            if to_bool { each!(|x: $from| u32::from(x != 0 as $from)) } else { by_lane!(to, cast, $from) }
        };
    }
    match (from, to) {
        // Rust's saturating cast does not vectorize.
        (ElementType::F32, ElementType::I32) => each!(|x: f32| {
            const LIMIT: f32 = 2_147_483_520.0;
            // The conversion is unchecked, and sound since the value is finite and in range.
            let within = (if x.is_nan() { 0.0 } else { x.clamp(i32::MIN as f32, LIMIT) }).to_int_unchecked();
            if x > LIMIT { i32::MAX } else { within }
        }),
        _ => by_lane!(from, from),
    }
}
