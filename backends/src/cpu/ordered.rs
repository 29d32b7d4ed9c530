//! Work along one dimension that must go in order: sorts and cumulative reductions.

use std::cell::RefCell;
use std::ops::AddAssign;

use pulp::Arch;
use shardwright_graph::{BinaryOp, ElementType, Type};

use super::GRAIN;
use super::context::{Context, share};
use super::lanes::{self, Move, Rows};

thread_local! {
    static NARROW: RefCell<Vec<u64>> = RefCell::default();
    static WIDE: RefCell<Vec<u128>> = RefCell::default();
}

/// Orders each line of some tensors by ascending integer keys, stably, and keeps the first of each.
pub struct Sort {
    /// The buffer of the keys, and their type.
    pub keys: (usize, Type),
    pub dimension: usize,
    pub kept: usize,
    /// The buffers of each tensor before and after, and its elements.
    pub tensors: Vec<(usize, usize, ElementType)>,
}

/// Combines each row of a buffer with the one before it, in place.
pub struct Scan {
    pub buffer: usize,
    /// The first dimension runs over the rows.
    pub ty: Type,
    pub accumulate: Move,
}

impl Sort {
    /// # Safety
    ///
    /// The buffers of `context` are those of the kernel that this sort was compiled for.
    pub unsafe fn run(&self, context: &Context) {
        let ty = self.keys.1;
        let lines = ty.elements() / ty.shape()[self.dimension];
        let tasks = (16 * ty.elements() / GRAIN).clamp(1, lines);
        // A key lies above its index in one word, so that no two are equal and any sort is stable.
        context.spread(tasks, |task| {
            // SAFETY: Each task has its lines to itself.
            share(lines, 1, task, tasks).for_each(|line| unsafe {
                if ty.element() == ElementType::I32 {
                    let pack = |key: *mut u8, at| u64::from(key.cast::<u32>().read() ^ 1 << 31) << 32 | at as u64;
                    NARROW.with_borrow_mut(|words| self.sort(context, line, words, pack, |word| word as u32 as usize));
                } else {
                    let pack = |key: *mut u8, at| u128::from(key.cast::<u64>().read() ^ 1 << 63) << 64 | at as u128;
                    WIDE.with_borrow_mut(|words| self.sort(context, line, words, pack, |word| word as u64 as usize));
                }
            });
        });
    }

    unsafe fn sort<W: Ord + Copy>(
        &self,
        context: &Context,
        line: usize,
        words: &mut Vec<W>,
        pack: impl Fn(*mut u8, usize) -> W,
        index: impl Fn(W) -> usize,
    ) {
        let (keys, ty) = self.keys;
        let (length, inner) = (ty.shape()[self.dimension], ty.shape()[self.dimension + 1..].iter().product::<usize>());
        let place = |length: usize, at: usize| ((line / inner * length + at) * inner + line % inner) as isize;
        let (from, to) = (place(length, 0), place(self.kept, 0));
        words.clear();
        let (first, apart) = (context.at(keys, ty.element(), from), inner * ty.element().width());
        // Once some words have been dropped, most others are dropped by one comparison.
        let mut dropped = None;
        for word in (0..length).map(|at| pack(first.wrapping_add(at * apart), at)) {
            if dropped.is_none_or(|least| word < least) {
                words.push(word);
                if words.len() == 2 * self.kept + 16 {
                    dropped = Some(*words.select_nth_unstable(self.kept).1);
                    words.truncate(self.kept);
                }
            }
        }
        words.sort_unstable();
        words.truncate(self.kept);
        for &(before, after, element) in &self.tensors {
            let (from, to) = (context.at(before, element, from), context.at(after, element, to));
            let moves = words.iter().enumerate().map(|(at, &word)| (index(word) * inner, at * inner));
            // SAFETY: The indices lie within the line.
            unsafe {
                match element.width() {
                    1 => permute::<u8>(from, to, moves),
                    2 => permute::<u16>(from, to, moves),
                    4 => permute::<u32>(from, to, moves),
                    _ => permute::<u64>(from, to, moves),
                }
            }
        }
    }
}

unsafe fn permute<T>(from: *mut u8, to: *mut u8, moves: impl Iterator<Item = (usize, usize)>) {
    // SAFETY: The caller's offsets lie within both buffers.
    moves.for_each(|(source, at)| unsafe { to.cast::<T>().add(at).write(from.cast::<T>().add(source).read()) });
}

/// Adds a row of narrow floats to another, rounding as each step of a window does.
unsafe fn add_rounded<T: Copy + AddAssign>(_: Arch, totals: Rows, terms: *mut u8) {
    // SAFETY: This is a `Move` of two rows that lie apart.
    (0..totals.sizes[1]).for_each(|at| unsafe { *totals.data.cast::<T>().add(at) += *terms.cast::<T>().add(at) });
}

impl Scan {
    /// The loop that combines rows of `element` in that very type.
    pub fn step(op: BinaryOp, element: ElementType) -> Option<Move> {
        match (op, element) {
            (BinaryOp::Add, ElementType::BF16) => Some(add_rounded::<half::bf16>),
            (BinaryOp::Add, ElementType::F16) => Some(add_rounded::<half::f16>),
            _ if lanes::lane(element) == Some(element) => Some(lanes::reducer(op, element)?.accumulate),
            _ => None,
        }
    }

    /// # Safety
    ///
    /// The buffers of `context` are those of the kernel that this scan was compiled for.
    pub unsafe fn run(&self, context: &Context) {
        let (rows, element) = (self.ty.shape()[0], self.ty.element());
        let columns = self.ty.elements() / rows;
        let tasks = (self.ty.elements() / GRAIN).min(columns / 256).max(1);
        context.spread(tasks, |task| {
            let own = share(columns, 16, task, tasks);
            let at = |row: usize| context.at(self.buffer, element, (row * columns + own.start) as isize);
            for row in 1..rows {
                let totals = Rows { data: at(row), sizes: [1, own.len()], strides: [0, 1] };
                // SAFETY: Each task has its columns to itself.
                unsafe { (self.accumulate)(context.arch, totals, at(row - 1)) };
            }
        });
    }
}
