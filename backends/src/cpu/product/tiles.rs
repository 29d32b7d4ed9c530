//! The innermost kernels of products: a few rows times a panel of columns, summed in vector registers.

use bytemuck::Pod;
use shardwright_graph::ElementType;

/// The most rows of a tile, and the most columns.
pub const ROWS: usize = 6;
pub const WIDEST: usize = 64;

/// The operands of a tile.
pub struct Operands<In, Sum> {
    /// The number of groups of terms.
    pub steps: usize,
    /// Rows of terms, this many elements apart.
    pub left: (*const In, isize),
    /// For each step, a group for each column. Steps are this many elements apart.
    pub right: (*const In, isize),
    /// What each row's sums start from.
    pub starts: *const Sum,
    /// Rows of sums, this many elements apart.
    pub sums: (*mut Sum, usize),
    /// Whether to add to them, and not to replace them.
    pub adds: bool,
}

/// A way to multiply.
pub trait Tile: 'static {
    type In: Pod;
    type Sum: Pod;
    /// The consecutive terms that one lane takes at once.
    const GROUP: usize;
    /// The lanes of a vector, and the most vectors in a row of the tile.
    const LANES: usize;
    const VECTORS: usize;

    /// An element of the right operand, as the instruction takes it.
    #[inline(always)]
    fn right(element: Self::In) -> Self::In {
        element
    }

    /// What makes up for [`right`](Self::right) in a row with these terms.
    #[inline(always)]
    fn start(_terms: &[Self::In]) -> Self::Sum {
        bytemuck::Zeroable::zeroed()
    }

    fn add(a: Self::Sum, b: Self::Sum) -> Self::Sum;

    /// # Safety
    ///
    /// The processor has the instructions, and the operands hold `R` rows of `V` vectors.
    unsafe fn multiply<const R: usize, const V: usize>(operands: &Operands<Self::In, Self::Sum>);
}

/// Multiplies any number of rows by one panel, tile by tile.
///
/// # Safety
///
/// As for [`Tile::multiply`], but only the right operand is padded to whole vectors. `spare` has room for a tile.
#[inline(always)]
pub unsafe fn multiply_panel<T: Tile>(
    mut operands: Operands<T::In, T::Sum>,
    [mut rows, columns]: [usize; 2],
    spare: *mut T::Sum,
) {
    macro_rules! with_rows {
        ($rows:expr) => {
            match columns.div_ceil(T::LANES) {
                1 => ($rows, T::multiply::<$rows, 1> as unsafe fn(&_)),
                2 => ($rows, T::multiply::<$rows, 2> as _),
                3 => ($rows, T::multiply::<$rows, 3> as _),
                _ => ($rows, T::multiply::<$rows, 4> as _),
            }
        };
    }
    while rows > 0 {
        let (height, multiply) = match rows {
            ROWS.. => with_rows!(ROWS),
            2..ROWS => with_rows!(2),
            _ => with_rows!(1),
        };
        let Operands { left: (left, left_apart), starts, sums: (sums, apart), adds, .. } = operands;
        // SAFETY: The tile's rows are among the caller's.
        unsafe {
            if columns.is_multiple_of(T::LANES) {
                multiply(&operands);
            } else {
                multiply(&Operands { sums: (spare, WIDEST), adds: false, ..operands });
                for at in 0..height {
                    let to = std::slice::from_raw_parts_mut(sums.add(at * apart), columns);
                    let from = std::slice::from_raw_parts(spare.add(at * WIDEST), columns);
                    to.iter_mut().zip(from).for_each(|(to, &from)| *to = if adds { T::add(*to, from) } else { from });
                }
            }
        }
        operands.left.0 = left.wrapping_offset(height as isize * left_apart);
        (operands.starts, operands.sums.0) = (starts.wrapping_add(height), sums.wrapping_add(height * apart));
        rows -= height;
    }
}

/// Does something with the [`Tile`] that is chosen.
pub trait WithTile {
    type Output;
    fn with<T: Tile>(self) -> Self::Output;
}

/// Repeats a statement for each row of the tallest tile, without a loop.
macro_rules! for_each_row {
    (|$row:ident| $body:expr) => {
        for_each_row!(|$row| $body, 0 1 2 3 4 5)
    };
    (|$row:ident| $body:expr, $($number:literal)*) => {{
        const _: [usize; ROWS] = [$($number),*];
        $({
            let $row: usize = $number;
            $body
        })*
    }};
}

macro_rules! tile {
    (
        $(#[$features:meta])* $name:ident: [$in:ty; $group:expr] as $word:ty => [$sum:ty; $lanes:expr] as $vector:ty, $vectors:expr,
        splat: $splat:expr, step: $step:expr, add: $add:expr $(, $($more:item)*)?
    ) => {
        pub struct $name;

        impl Tile for $name {
            type In = $in;
            type Sum = $sum;
            const GROUP: usize = $group;
            const LANES: usize = $lanes;
            const VECTORS: usize = $vectors;

            #[inline(always)]
            fn add(a: $sum, b: $sum) -> $sum {
                $add(a, b)
            }

            $(#[$features])*
            unsafe fn multiply<const R: usize, const V: usize>(operands: &Operands<$in, $sum>) {
                let &Operands { steps, left: (left, apart), right: (right, stride), starts, sums: (out, out_apart), adds } = operands;
                // SAFETY: The caller's operands have these elements. Vectors are plain numbers of the same size.
                unsafe {
                    let vector = |lanes: [$sum; $lanes]| std::mem::transmute_copy::<_, $vector>(&lanes);
                    let mut sums: [[$vector; V]; R] = std::array::from_fn(|row| [vector([*starts.add(row); $lanes]); V]);
                    for step in 0..steps {
                        let columns = right.offset(step as isize * stride).cast::<[$vector; V]>().read_unaligned();
                        for (row, sums) in sums.iter_mut().enumerate() {
                            let terms = $splat(left.offset(row as isize * apart).cast::<$word>().add(step).read_unaligned());
                            for at in 0..V {
                                sums[at] = $step(sums[at], terms, columns[at]);
                            }
                        }
                    }
                    let store = |row: usize, sums: [$vector; V]| {
                        for (at, sum) in sums.iter().enumerate() {
                            let place = out.add(row * out_apart).cast::<[$sum; $lanes]>().add(at);
                            let mut lanes = std::mem::transmute_copy::<_, [$sum; $lanes]>(sum);
                            if adds {
                                let old = place.read_unaligned();
                                (0..$lanes).for_each(|lane| lanes[lane] = $add(old[lane], lanes[lane]));
                            }
                            place.write_unaligned(lanes);
                        }
                    };
                    // If the compiler leaves a loop over the rows rolled, it keeps the sums in memory at every step above,
                    // and products take twice as long.
                    for_each_row!(|row| if row < R { store(row, sums[row]) });
                }
            }

            $($($more)*)?
        }
    };
}

/// A tile that the compiler vectorizes as it can.
macro_rules! plain {
    ($name:ident, $t:ty, $lanes:expr, $multiply:expr, $add:expr) => {
        tile!($name: [$t; 1] as $t => [$t; $lanes] as [$t; $lanes], 2, splat: |x: $t| x,
            step: |sums: [$t; $lanes], x: $t, y: [$t; $lanes]| std::array::from_fn(|at| $add(sums[at], $multiply(x, y[at]))), add: $add);
    };
}
plain!(PlainF32, f32, 4, std::ops::Mul::mul, std::ops::Add::add);
plain!(PlainF64, f64, 2, std::ops::Mul::mul, std::ops::Add::add);
plain!(PlainI32, i32, 4, i32::wrapping_mul, i32::wrapping_add);
plain!(PlainI64, i64, 2, i64::wrapping_mul, i64::wrapping_add);

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;
    use std::ops::Add;

    use super::{Operands, ROWS, Tile};

    tile!(#[target_feature(enable = "avx512f")] WideF32: [f32; 1] as f32 => [f32; 16] as __m512, 4,
        splat: _mm512_set1_ps, step: |sum, x, y| _mm512_fmadd_ps(x, y, sum), add: Add::add);
    tile!(#[target_feature(enable = "avx512f")] WideF64: [f64; 1] as f64 => [f64; 8] as __m512d, 4,
        splat: _mm512_set1_pd, step: |sum, x, y| _mm512_fmadd_pd(x, y, sum), add: Add::add);
    tile!(#[target_feature(enable = "avx2,fma")] NarrowF32: [f32; 1] as f32 => [f32; 8] as __m256, 2,
        splat: _mm256_set1_ps, step: |sum, x, y| _mm256_fmadd_ps(x, y, sum), add: Add::add);
    tile!(#[target_feature(enable = "avx2,fma")] NarrowF64: [f64; 1] as f64 => [f64; 4] as __m256d, 2,
        splat: _mm256_set1_pd, step: |sum, x, y| _mm256_fmadd_pd(x, y, sum), add: Add::add);
    tile!(#[target_feature(enable = "avx2")] NarrowI32: [i32; 1] as i32 => [i32; 8] as __m256i, 2,
        splat: _mm256_set1_epi32, step: |sum, x, y| _mm256_add_epi32(sum, _mm256_mullo_epi32(x, y)), add: i32::wrapping_add);
    tile!(#[target_feature(enable = "avx512f,avx512bf16")] WideBf16: [u16; 2] as f32 => [f32; 16] as __m512, 4,
        splat: _mm512_set1_ps,
        step: |sum, x, y| _mm512_dpbf16_ps(sum, transmute::<__m512, __m512bh>(x), transmute::<__m512, __m512bh>(y)),
        add: Add::add);

    /// The instruction takes one operand unsigned, so 128 is added to that, and taken off again for each row.
    macro_rules! bytes {
        ($features:literal, $name:ident, $lanes:expr, $vector:ty, $vectors:expr, $splat:expr, $dot:expr) => {
            tile!(#[target_feature(enable = $features)] $name: [i8; 4] as i32 => [i32; $lanes] as $vector, $vectors,
                splat: $splat, step: |sum, x, y| $dot(sum, y, x), add: i32::wrapping_add,
                #[inline(always)]
                fn right(element: i8) -> i8 {
                    element ^ i8::MIN
                }
                #[inline(always)]
                fn start(terms: &[i8]) -> i32 {
                    -128 * terms.iter().map(|&term| i32::from(term)).sum::<i32>()
                }
            );
        };
    }
    bytes!("avx512f,avx512vnni", WideI8, 16, __m512i, 4, _mm512_set1_epi32, _mm512_dpbusd_epi32);
    bytes!("avx2,avxvnni", NarrowI8, 8, __m256i, 2, _mm256_set1_epi32, _mm256_dpbusd_avx_epi32);
}

/// Applies `work` to this processor's best tile for operands of `element`, if it has one.
pub fn choose<W: WithTile>(element: ElementType, work: W) -> Option<W::Output> {
    use ElementType::*;
    #[cfg(target_arch = "x86_64")]
    {
        let is_wide = is_x86_feature_detected!("avx512f");
        let is_narrow = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
        match element {
            F32 if is_wide => return Some(work.with::<x86::WideF32>()),
            F64 if is_wide => return Some(work.with::<x86::WideF64>()),
            BF16 if is_wide && is_x86_feature_detected!("avx512bf16") => return Some(work.with::<x86::WideBf16>()),
            I8 if is_wide && is_x86_feature_detected!("avx512vnni") => return Some(work.with::<x86::WideI8>()),
            I8 if is_narrow && is_x86_feature_detected!("avxvnni") => return Some(work.with::<x86::NarrowI8>()),
            F32 if is_narrow => return Some(work.with::<x86::NarrowF32>()),
            F64 if is_narrow => return Some(work.with::<x86::NarrowF64>()),
            I32 if is_narrow => return Some(work.with::<x86::NarrowI32>()),
            _ => {}
        }
    }
    match element {
        F32 => Some(work.with::<PlainF32>()),
        F64 => Some(work.with::<PlainF64>()),
        I32 => Some(work.with::<PlainI32>()),
        I64 => Some(work.with::<PlainI64>()),
        _ => None,
    }
}
