//! Running out of memory as an error message, where Rust would abort.

#![expect(unsafe_code, reason = "an allocator hands out raw addresses")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{self, Write};

use shardwright_graph::eval::is_checking_memory;

use super::Status;

/// The system's allocator, which ends the process with a message and status 2 if it has no memory to give.
pub struct Allocator;

// SAFETY: every call goes to `System` as it is, and so does every result that is returned.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        granted(unsafe { System.alloc(layout) }, layout.size())
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        granted(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        granted(unsafe { System.realloc(block, layout, bytes) }, bytes)
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        unsafe { System.dealloc(block, layout) }
    }
}

/// A check that fails has a better message, with the tensor and its line.
#[inline]
fn granted(block: *mut u8, bytes: usize) -> *mut u8 {
    if block.is_null() && !is_checking_memory() { give_up(bytes) } else { block }
}

#[cold]
fn give_up(bytes: usize) -> ! {
    // The lock keeps other threads that fail from saying the same. Writing a number allocates nothing.
    let mut stderr = io::stderr().lock();
    _ = writeln!(stderr, "error: out of memory: this machine or the limits of this process refused {bytes} more bytes");
    crate::output::discard_drafts(false);
    signal_hook::low_level::exit(Status::BadInput as i32)
}
