//! Loops between tensors in memory and lanes: loads and stores.

use std::mem::MaybeUninit;
use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
use pulp::Arch;
use shardwright_graph::ElementType;

use super::{BLOCK, SIDE, transpose, vectorized};

/// Some rows of a tensor in memory. As lanes they follow each other without gaps.
#[derive(Clone, Copy)]
pub struct Rows {
    pub data: *mut u8,
    /// The number of rows, and of elements in each.
    pub sizes: [usize; 2],
    /// The distance in elements between rows, and within one.
    pub strides: [isize; 2],
}

/// Moves exactly the elements of the rows to or from the lanes. The two do not overlap.
pub type Move = unsafe fn(Arch, Rows, lanes: *mut u8);

/// An element as it is stored.
pub trait Stored: Pod {
    type Lane: Pod;
    fn widen(self) -> Self::Lane;
    fn narrow(lane: Self::Lane) -> Self;
}

macro_rules! cast {
    ($($stored:ty => $lane:ty),*) => {$(
        impl Stored for $stored {
            type Lane = $lane;
            #[inline(always)]
            fn widen(self) -> $lane {
                self as $lane
            }
            #[inline(always)]
            fn narrow(lane: $lane) -> Self {
                lane as Self
            }
        }
    )*};
}
cast!(i8 => i32, i16 => i32, u8 => u32, u16 => u32, u32 => u32, u64 => u64);

impl Stored for bf16 {
    type Lane = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn narrow(lane: f32) -> Self {
        let bits = lane.to_bits();
        let rounded = if lane.is_nan() { bits | 1 << 22 } else { bits + 0x7fff + (bits >> 16 & 1) };
        Self::from_bits((rounded >> 16) as u16)
    }
}

/// `half`'s own conversions branch, or call out for each element.
impl Stored for f16 {
    type Lane = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        let (sign, size) = (u32::from(self.to_bits() & 0x8000) << 16, u32::from(self.to_bits() & 0x7fff) << 13);
        let finite = (f32::from_bits(size) * f32::from_bits((127 + 112) << 23)).to_bits();
        f32::from_bits(sign | if size >= 0x1f << 23 { size | 0xff << 23 } else { finite })
    }

    #[inline(always)]
    fn narrow(lane: f32) -> Self {
        let (sign, size) = (lane.to_bits() >> 16 & 0x8000, lane.to_bits() & 0x7fff_ffff);
        let normal = (size + 0xfff + (size >> 13 & 1)).wrapping_sub(112 << 23) >> 13;
        // In a sum with a half, the last bit is worth the least subnormal.
        let subnormal = (f32::from_bits(size) + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
        let number = if size < 113 << 23 { subnormal } else { normal.min(0x7c00) };
        Self::from_bits((sign | if lane.is_nan() { 0x7e00 } else { number }) as u16)
    }
}

macro_rules! byte_float {
    ($name:ident, $element:ident) => {
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        pub struct $name(u8);
        // SAFETY: It is a byte, of which every value is valid.
        unsafe impl Zeroable for $name {}
        // SAFETY: As above.
        unsafe impl Pod for $name {}

        impl Stored for $name {
            type Lane = f32;

            fn widen(self) -> f32 {
                static VALUES: LazyLock<[f32; 256]> = LazyLock::new(|| {
                    let format = ElementType::$element.float_format().expect("it is a float");
                    std::array::from_fn(|bits| format.decode(bits as u64) as f32)
                });
                VALUES[usize::from(self.0)]
            }

            fn narrow(lane: f32) -> Self {
                Self(ElementType::$element.float_format().expect("it is a float").encode(lane.into()) as u8)
            }
        }
    };
}
byte_float!(E4M3, F8E4M3FN);
byte_float!(E5M2, F8E5M2);

macro_rules! by_storage {
    ($element:expr, $function:ident) => {{
        use ElementType::*;
        match $element {
            BF16 => $function::<bf16>,
            F16 => $function::<f16>,
            F8E4M3FN => $function::<E4M3>,
            F8E5M2 => $function::<E5M2>,
            I2 | I4 | I8 => $function::<i8>,
            I16 => $function::<i16>,
            Bool | UI2 | UI4 | UI8 => $function::<u8>,
            UI16 => $function::<u16>,
            F32 | I32 | UI32 => $function::<u32>,
            _ => $function::<u64>,
        }
    }};
}

/// The loop that loads elements of a type that has lanes.
pub fn load(element: ElementType) -> Move {
    unsafe fn load<T: Stored>(arch: Arch, Rows { data, sizes, strides }: Rows, lanes: *mut u8) {
        let [height, width] = sizes;
        if strides[0] == 1 && strides[1].abs() > 1 && height.min(width) >= SIDE && size_of::<T::Lane>() == 4 {
            let mut widened = MaybeUninit::<[u32; BLOCK]>::uninit();
            // SAFETY: This is a `Move` of at most a block, whose columns are rows in memory.
            return unsafe {
                let (from, apart) = if size_of::<T>() == 4 {
                    (data.cast::<u32>(), strides[1])
                } else {
                    let turned = Rows { data, sizes: [width, height], strides: [strides[1], 1] };
                    load::<T>(arch, turned, widened.as_mut_ptr().cast());
                    (widened.as_mut_ptr().cast(), height as isize)
                };
                transpose(arch, [width, height], |at| from.offset(at as isize * apart), lanes.cast(), width);
            };
        }
        // SAFETY: This is a `Move`.
        vectorized!(arch, unsafe {
            for row in 0..sizes[0] {
                let from = data.cast::<T>().offset(row as isize * strides[0]);
                let to = std::slice::from_raw_parts_mut(lanes.cast::<T::Lane>().add(row * sizes[1]), sizes[1]);
                match strides[1] {
                    0 => to.fill((*from).widen()),
                    1 => to
                        .iter_mut()
                        .zip(std::slice::from_raw_parts(from, sizes[1]))
                        .for_each(|(to, x)| *to = x.widen()),
                    stride => (0..).zip(to).for_each(|(at, to)| *to = (*from.offset(at * stride)).widen()),
                }
            }
        });
    }
    by_storage!(element, load)
}

/// The loop that stores them. It rounds floats and cuts integers to whole bytes.
pub fn store(element: ElementType) -> Move {
    unsafe fn store<T: Stored>(arch: Arch, Rows { data, sizes, strides }: Rows, lanes: *mut u8) {
        // SAFETY: This is a `Move`.
        vectorized!(arch, unsafe {
            for row in 0..sizes[0] {
                let to = data.cast::<T>().offset(row as isize * strides[0]);
                let from = std::slice::from_raw_parts(lanes.cast::<T::Lane>().add(row * sizes[1]), sizes[1]);
                match strides[1] {
                    1 => std::slice::from_raw_parts_mut(to, sizes[1])
                        .iter_mut()
                        .zip(from)
                        .for_each(|(to, &x)| *to = T::narrow(x)),
                    stride => (0..).zip(from).for_each(|(at, &x)| *to.offset(at * stride) = T::narrow(x)),
                }
            }
        });
    }
    by_storage!(element, store)
}
