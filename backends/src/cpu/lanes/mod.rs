//! Loops over a block of elements, compiled for each set of vector instructions and chosen at run time.
//!
//! In a block, elements are *lanes* of 32 or 64 bits: narrow floats are `f32`, and narrow integers and booleans are `i32`
//! or `u32`. Loops go in whole chunks, so they have no tails, and a splat is one chunk that is read again and again.

mod math;
mod memory;
mod ops;
mod reduce;
mod transpose;

use pulp::Arch;
use shardwright_graph::{ElementKind, ElementType};

pub use self::memory::{Move, Rows, load, store};
pub use self::ops::{function, narrowing};
pub use self::reduce::{Reducer, reducer};
pub use self::transpose::{SIDE, transpose};

/// The lanes that a loop takes at once.
pub const CHUNK: usize = 64;
/// The most lanes of a block.
pub const BLOCK: usize = 1024;

/// An operand of a loop.
#[derive(Clone, Copy)]
pub struct Lanes {
    pub data: *const u8,
    /// Whether all lanes are equal, and only one chunk of them is there.
    pub is_splat: bool,
}

/// Writes `count` lanes, and perhaps the rest of their last chunk. The result may be where an operand of its type is.
pub type Function = unsafe fn(arch: Arch, count: usize, operands: [Lanes; 3], result: *mut u8);

/// The type of the lanes that hold `element`, if any do.
pub fn lane(element: ElementType) -> Option<ElementType> {
    use ElementType::*;
    match (element.kind(), element) {
        (_, F64 | I64 | UI64) => Some(element),
        (_, F32 | BF16 | F16 | F8E4M3FN | F8E5M2) => Some(F32),
        (ElementKind::Signed, _) => Some(I32),
        (ElementKind::Unsigned | ElementKind::Bool, _) => Some(UI32),
        _ => None,
    }
}

/// Runs `work` with the vector instructions of `arch`. It must be inlined for them to apply.
macro_rules! vectorized {
    ($arch:expr, $work:expr) => {
        $crate::cpu::lanes::dispatch(
            $arch,
            #[inline(always)]
            move || $work,
        )
    };
}
pub(super) use vectorized;

/// The bound makes `work` a closure that is called once. Any other kind is called through a function that the compiler
/// may not inline, which then has only the baseline's instructions.
#[inline(always)]
pub fn dispatch<R>(arch: Arch, work: impl FnOnce() -> R) -> R {
    arch.dispatch(work)
}
