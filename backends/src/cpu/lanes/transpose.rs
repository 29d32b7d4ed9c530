//! Transposes of 32-bit words, in vector registers where the processor has them.

use std::ops::Range;

use pulp::Arch;

/// The side of a square that is turned at once.
pub const SIDE: usize = 8;

/// Writes each word of each of the `rows` to the row of `to` that its column numbers. Those are `apart` words apart.
///
/// # Safety
///
/// Both sides have those words, which need not be aligned, and they do not overlap.
#[inline(always)]
pub unsafe fn transpose(
    arch: Arch,
    [rows, columns]: [usize; 2],
    row: impl Fn(usize) -> *const u32,
    to: *mut u32,
    apart: usize,
) {
    let one_by_one = |rows: Range<usize>, columns: Range<usize>| {
        for at in rows {
            let from = row(at);
            for column in columns.clone() {
                // SAFETY: The word is one of the caller's.
                unsafe { to.add(column * apart + at).write_unaligned(from.add(column).read_unaligned()) };
            }
        }
    };
    let [height, width] = match arch {
        #[cfg(target_arch = "x86_64")]
        Arch::V3(_) | Arch::V4(_) => {
            let sizes = [rows / SIDE * SIDE, columns / SIDE * SIDE];
            // SAFETY: Both have AVX, and the words are among the caller's.
            unsafe { squares(sizes, &row, to, apart) };
            sizes
        }
        _ => [0, 0],
    };
    if width < columns {
        one_by_one(0..height, width..columns);
    }
    one_by_one(height..rows, 0..columns);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn squares([rows, columns]: [usize; 2], row: &impl Fn(usize) -> *const u32, to: *mut u32, apart: usize) {
    use std::arch::x86_64::*;
    // Four squares at a time use whole cache lines on both sides.
    for top in (0..rows).step_by(2 * SIDE) {
        let height = (rows - top).min(2 * SIDE);
        let lines: [_; 2 * SIDE] = std::array::from_fn(|at| row(top + at.min(height - 1)).cast::<f32>());
        for left in (0..columns).step_by(2 * SIDE) {
            for (down, lines) in lines[..height].as_chunks::<SIDE>().0.iter().enumerate() {
                for column in (left..columns.min(left + 2 * SIDE)).step_by(SIDE / 2) {
                    // SAFETY: See `transpose`.
                    unsafe {
                        // Each half of a register holds a square of four, and both are turned at once.
                        let load = |at: usize| _mm256_loadu2_m128(lines[at + 4].add(column), lines[at].add(column));
                        let (a, b, c, d) = (load(0), load(1), load(2), load(3));
                        let low = [_mm256_unpacklo_ps(a, c), _mm256_unpacklo_ps(b, d)];
                        let high = [_mm256_unpackhi_ps(a, c), _mm256_unpackhi_ps(b, d)];
                        let to = to.cast::<f32>().add(column * apart + top + down * SIDE);
                        _mm256_storeu_ps(to, _mm256_unpacklo_ps(low[0], low[1]));
                        _mm256_storeu_ps(to.add(apart), _mm256_unpackhi_ps(low[0], low[1]));
                        _mm256_storeu_ps(to.add(2 * apart), _mm256_unpacklo_ps(high[0], high[1]));
                        _mm256_storeu_ps(to.add(3 * apart), _mm256_unpackhi_ps(high[0], high[1]));
                    }
                }
            }
        }
    }
}
