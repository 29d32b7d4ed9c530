//! The loops that accumulate reductions.

use std::convert::identity;
use std::hint::black_box;

use bytemuck::Pod;
use half::bf16;
use pulp::Arch;
use shardwright_graph::{BinaryOp, ElementType};

use super::memory::Stored;
use super::{Move, Rows, math, vectorized};

/// How a reduction takes in lanes.
#[derive(Clone, Copy)]
pub struct Reducer {
    /// Combines the lanes into the rows, whose elements are lanes too, and either adjacent or all the same one.
    pub accumulate: Move,
    /// The same for terms that are stored as `bf16`, if the lanes are `f32`.
    pub of_bf16: Option<Move>,
    /// The bits of the lane that changes nothing.
    pub identity: u64,
}

/// The reduction by `op` of this type of `lane`.
pub fn reducer(op: BinaryOp, lane: ElementType) -> Option<Reducer> {
    use BinaryOp::*;
    use ElementType::*;
    /// From how to read a term as a lane, how to combine two lanes, and how to fold a row of terms.
    macro_rules! reducer {
        ($t:ty, $identity:expr, $read:expr, $f:expr, |$terms:ident| $total:expr) => {{
            // SAFETY: This is a `Move`.
            let accumulate: Move = |arch, rows, lanes| unsafe {
                accumulate::<_, $t>(
                    arch,
                    (rows, lanes),
                    $read,
                    $f,
                    #[inline(always)]
                    |$terms| $total,
                )
            };
            let mut bits = [0; 8];
            bits[..size_of::<$t>()].copy_from_slice(&<$t>::to_le_bytes($identity));
            Reducer { accumulate, of_bf16: None, identity: u64::from_le_bytes(bits) }
        }};
    }
    // Integers may be folded in any order, which the compiler chooses.
    macro_rules! by {
        ($t:ty, $identity:expr, $f:expr) => {
            reducer!($t, $identity, identity, $f, |terms| fold(terms, $identity, identity, $f))
        };
    }
    macro_rules! in_parts {
        ($t:ty, $read:expr, $identity:expr, $f:expr) => {
            reducer!($t, $identity, $read, $f, |terms| fold_in_parts(terms, $identity, $read, $f))
        };
    }
    // Integers in the floats' order compare in one instruction. With the identity moved to one end of their range, the
    // NaNs of both signs lie at the other.
    macro_rules! extreme {
        ($t:ty, $read:expr, $key:ty, $identity:expr, $f:path, $best:ident, $end:ident) => {
            reducer!($t, $identity, $read, $f, |terms| {
                let flip = |bits: $key| bits ^ (bits >> (<$key>::BITS - 1) & <$key>::MAX);
                let shift = <$key>::$end - flip(bytemuck::cast($identity));
                let key = |term| flip(bytemuck::cast::<$t, _>($read(term))).wrapping_add(shift);
                bytemuck::cast(flip(fold(terms, <$key>::$end, key, Ord::$best).wrapping_sub(shift)))
            })
        };
    }
    macro_rules! float {
        ($t:ty, $read:expr, $key:ty, $maximum:path, $minimum:path) => {
            match op {
                Add => in_parts!($t, $read, -0.0, |x, y| x + y),
                Multiply => in_parts!($t, $read, 1.0, |x, y| x * y),
                Maximum => extreme!($t, $read, $key, <$t>::NEG_INFINITY, $maximum, max, MIN),
                Minimum => extreme!($t, $read, $key, <$t>::INFINITY, $minimum, min, MAX),
                _ => return None,
            }
        };
    }
    macro_rules! integer {
        ($t:ty, $bits:ty) => {
            match op {
                Add => by!($bits, 0, <$bits>::wrapping_add),
                Multiply => by!($bits, 1, <$bits>::wrapping_mul),
                And => by!($bits, !0, |x, y| x & y),
                Or => by!($bits, 0, |x, y| x | y),
                Xor => by!($bits, 0, |x, y| x ^ y),
                Maximum => by!($t, <$t>::MIN, Ord::max),
                Minimum => by!($t, <$t>::MAX, Ord::min),
                _ => return None,
            }
        };
    }
    Some(match lane {
        F32 => Reducer {
            of_bf16: Some(float!(f32, bf16::widen, i32, math::maximum, math::minimum).accumulate),
            ..float!(f32, identity, i32, math::maximum, math::minimum)
        },
        F64 => float!(f64, identity, i64, math::wide_maximum, math::wide_minimum),
        I32 => integer!(i32, u32),
        UI32 => integer!(u32, u32),
        I64 => integer!(i64, u64),
        UI64 => integer!(u64, u64),
        _ => return None,
    })
}

#[inline(always)]
unsafe fn accumulate<Term: Pod, T: Pod>(
    arch: Arch,
    (Rows { data, sizes, strides }, terms): (Rows, *mut u8),
    read: impl Fn(Term) -> T,
    f: impl Fn(T, T) -> T,
    total: impl Fn(&[Term]) -> T,
) {
    // SAFETY: This is a `Move`.
    vectorized!(arch, unsafe {
        for row in 0..sizes[0] {
            let totals = data.cast::<T>().offset(row as isize * strides[0]);
            let terms = std::slice::from_raw_parts(terms.cast::<Term>().add(row * sizes[1]), sizes[1]);
            if strides[1] == 0 {
                *totals = f(*totals, total(terms));
            } else {
                let totals = std::slice::from_raw_parts_mut(totals, sizes[1]);
                totals.iter_mut().zip(terms).for_each(|(total, &term)| *total = f(*total, read(term)));
            }
        }
    });
}

/// Unlike an iterator's, it is sure to be inlined.
#[inline(always)]
fn fold<Term: Copy, T>(terms: &[Term], mut total: T, read: impl Fn(Term) -> T, f: impl Fn(T, T) -> T) -> T {
    for &term in terms {
        total = f(total, read(term));
    }
    total
}

/// Folds floats, which the compiler may not reorder, in independent parts.
#[inline(always)]
fn fold_in_parts<Term: Copy, T: Copy>(
    terms: &[Term],
    start: T,
    read: impl Fn(Term) -> T + Copy,
    f: impl Fn(T, T) -> T + Copy,
) -> T {
    if terms.len() < 16 {
        return fold(terms, start, read, f);
    }
    let ((wide, rest), mut parts) = (terms.split_at(terms.len() / 64 * 64), [start; 16]);
    if !wide.is_empty() {
        parts = fold_chunks(&fold_chunks(wide, [start; 64], read, f), parts, identity, f);
    }
    if rest.len() >= 16 {
        parts = fold_chunks(rest, parts, read, f);
    }
    let [a, b, c, d] = fold_chunks(&parts, [start; 4], identity, f);
    fold(rest.as_chunks::<16>().1, f(f(a, c), f(b, d)), read, f)
}

/// Folds each whole chunk of `N` terms into the `parts`.
#[inline(always)]
fn fold_chunks<Term: Copy, T: Copy, const N: usize>(
    terms: &[Term],
    mut parts: [T; N],
    read: impl Fn(Term) -> T,
    f: impl Fn(T, T) -> T,
) -> [T; N] {
    for chunk in terms.as_chunks::<N>().0 {
        for at in 0..N {
            parts[at] = f(parts[at], read(chunk[at]));
        }
    }
    // Otherwise the narrower steps that follow would set the width of this one's vectors.
    black_box(parts)
}
