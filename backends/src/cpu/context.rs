//! What a kernel runs with: its buffers, its device, and threads.

use std::cell::RefCell;
use std::ops::Range;

use pulp::Arch;
use rayon::prelude::*;
use shardwright_graph::ElementType;
use shardwright_graph::eval::Tensor;

/// The start of a buffer. Tasks that share it write to different parts.
#[derive(Clone, Copy)]
pub struct Pointer(pub *mut u8);

// SAFETY: It is only an address. Whoever reads or writes through it says why that is sound.
unsafe impl Send for Pointer {}
// SAFETY: As above.
unsafe impl Sync for Pointer {}

#[derive(Clone, Copy)]
pub struct Context<'a> {
    /// The kernel's inputs, its outputs, and the space that it works in.
    pub buffers: &'a [Pointer],
    /// The device's position in the mesh, and its id.
    pub position: usize,
    pub id: usize,
    /// The threads that the kernel may keep busy.
    pub threads: usize,
    pub arch: Arch,
}

/// A cache line.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Line(#[expect(dead_code, reason = "it is read through pointers")] [u8; 64]);

/// Memory of a thread's own, which grows in the first step and is kept.
#[derive(Default)]
pub struct Workspace(RefCell<Vec<Line>>);

impl Pointer {
    /// The data of a tensor that is only read.
    pub fn reading(tensor: &Tensor) -> Self {
        Self(tensor.bytes().as_ptr().cast_mut())
    }

    /// The data of a tensor, which is copied first if it is shared.
    pub fn writing(tensor: &mut Tensor) -> Self {
        Self(tensor.as_mut_slice::<u8>().as_mut_ptr())
    }
}

impl<'a> Context<'a> {
    /// For a kernel that has all threads to itself, and does not ask where it runs.
    pub fn alone(buffers: &'a [Pointer]) -> Self {
        Self { buffers, position: 0, id: 0, threads: rayon::current_num_threads(), arch: Arch::new() }
    }

    /// Runs each of `tasks`.
    pub fn spread(&self, tasks: usize, task: impl Fn(usize) + Sync) {
        match self.threads.min(tasks) {
            0 | 1 => (0..tasks).for_each(task),
            _ => (0..tasks).into_par_iter().for_each(&task),
        }
    }

    /// The address of an element of a buffer.
    pub fn at(&self, buffer: usize, element: ElementType, offset: isize) -> *mut u8 {
        self.buffers[buffer].0.wrapping_offset(offset.wrapping_mul(element.width() as isize))
    }

    /// An integer of a buffer. An unsigned one beyond `i64` is taken as the greatest.
    pub unsafe fn integer(&self, buffer: usize, element: ElementType, offset: isize) -> i64 {
        use ElementType::*;
        let address = self.at(buffer, element, offset);
        // SAFETY: The caller's offset lies within the buffer.
        unsafe {
            match element {
                I32 => address.cast::<i32>().read().into(),
                I64 => address.cast::<i64>().read(),
                UI32 => address.cast::<u32>().read().into(),
                UI64 => address.cast::<u64>().read().try_into().unwrap_or(i64::MAX),
                I16 => address.cast::<i16>().read().into(),
                UI16 => address.cast::<u16>().read().into(),
                I2 | I4 | I8 => address.cast::<i8>().read().into(),
                _ => address.read().into(),
            }
        }
    }
}

impl Workspace {
    /// Applies `work`, which must not start other tasks, to at least this many bytes.
    pub fn with<R>(&self, bytes: usize, work: impl FnOnce(*mut u8) -> R) -> R {
        let mut lines = self.0.borrow_mut();
        if lines.len() * size_of::<Line>() < bytes {
            lines.resize(bytes.div_ceil(size_of::<Line>()), Line([0; 64]));
        }
        work(lines.as_mut_ptr().cast())
    }
}

/// One of `parts` nearly equal ranges that make up `total`, in whole `unit`s.
pub fn share(total: usize, unit: usize, part: usize, parts: usize) -> Range<usize> {
    let edge = |part: usize| (total.div_ceil(unit) * part / parts * unit).min(total);
    edge(part)..edge(part + 1)
}
