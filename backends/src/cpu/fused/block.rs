//! The instructions of a loop, run on one block.

use pulp::Arch;

use super::{Instruction, Loop, MOST_STREAMS, REGISTER_BYTES, Shortcut, View};
use crate::cpu::context::Context;
use crate::cpu::lanes::{CHUNK, Lanes, Rows, vectorized};

/// The bytes of a cache line.
const LINE: usize = 64;

pub struct Block<'a> {
    pub of: &'a Loop,
    pub context: &'a Context<'a>,
    pub registers: *mut u8,
    /// Each view at the first of some rows, and the block's place from there.
    pub cursors: &'a [Cursor],
    pub corner: [usize; 2],
    pub sizes: [usize; 2],
}

/// A view within a plane of the last two dimensions.
#[derive(Clone, Copy)]
pub struct Cursor {
    buffer: *mut u8,
    pub offset: isize,
    strides: [isize; 2],
    /// The bytes of an element.
    width: usize,
}

/// One chunk of equal lanes.
#[repr(align(64))]
pub struct Splat([u64; CHUNK]);

impl Cursor {
    pub fn new(context: &Context, view: &View) -> Self {
        let strides = *view.strides.last_chunk().expect("there are two dimensions");
        Self { buffer: context.buffers[view.buffer].0, offset: 0, strides, width: view.element.width() }
    }

    /// The same view, some rows and columns further.
    #[inline(always)]
    fn moved(self, [down, across]: [usize; 2]) -> Self {
        Self { offset: self.offset + down as isize * self.strides[0] + across as isize * self.strides[1], ..self }
    }

    #[inline(always)]
    fn data(self) -> *mut u8 {
        self.buffer.wrapping_offset(self.offset.wrapping_mul(self.width as isize))
    }
}

impl Splat {
    pub fn new(bits: u64, width: usize) -> Self {
        Self([if width == 4 { bits << 32 | bits } else { bits }; CHUNK])
    }
}

impl Block<'_> {
    /// # Safety
    ///
    /// The block lies within the loop's space.
    pub unsafe fn run(&self) {
        // SAFETY: So do its rows. Those of a view that is accumulated into are in scratch space.
        unsafe {
            match self.of.shortcut {
                None => self.compute(),
                Some(Shortcut::Copy) => {
                    self.each_row(|from, to| to.data().copy_from(from.data(), self.sizes[1] * to.width))
                }
                Some(Shortcut::Accumulate(accumulate)) if self.rows(0).sizes[0] == 1 => {
                    accumulate(self.context.arch, self.rows(1), self.rows(0).data)
                }
                Some(Shortcut::Accumulate(accumulate)) => self.each_row(|from, to| {
                    let totals = Rows { data: to.data(), sizes: [1, self.sizes[1]], strides: to.strides };
                    accumulate(self.context.arch, totals, from.data())
                }),
            }
        }
    }

    /// Applies `work` to each row of the first two views.
    fn each_row(&self, work: impl Fn(Cursor, Cursor)) {
        let (from, to) = (self.cursor(0), self.cursor(1));
        (0..self.sizes[0]).for_each(|row| work(from.moved([row, 0]), to.moved([row, 0])));
    }

    unsafe fn compute(&self) {
        let Loop { instructions, registers, register_count, reduction, streams, .. } = self.of;
        let (arch, count, mut constants) = (self.context.arch, self.sizes[0] * self.sizes[1], self.of.constants.iter());
        if self.of.is_across {
            self.prefetch_square();
        }
        // Each instruction fetches a share of the next block, so that memory is busy while it computes.
        let mut ahead = [(std::ptr::null_mut::<u8>(), 0); MOST_STREAMS];
        let ahead = &mut ahead[..streams.len()];
        for (ahead, &view) in ahead.iter_mut().zip(streams) {
            let (rows, bytes) = (self.rows(view), count * self.cursors[view].width);
            if rows.sizes[0] == 1 {
                *ahead = (rows.data.wrapping_add(bytes), bytes.div_ceil(LINE * instructions.len()));
            }
        }
        // SAFETY: Each register holds a block, and the values follow the registers. An instruction reads only values
        // before it, and a tensor that is both read and written is so at the same index.
        unsafe {
            let values = self.registers.add(register_count * REGISTER_BYTES).cast::<Lanes>();
            for (at, (instruction, &(register, width))) in instructions.iter().zip(registers).enumerate() {
                for &(next, lines) in &*ahead {
                    (at * lines..(at + 1) * lines).for_each(|line| prefetch(next.wrapping_add(LINE * line)));
                }
                let own = self.registers.add(register * REGISTER_BYTES);
                let first = |data: *const u8| {
                    if width == 4 { data.cast::<u32>().read().into() } else { data.cast::<u64>().read() }
                };
                let splat = |bits: u64| {
                    fill(arch, own, width, CHUNK, bits);
                    Lanes { data: own, is_splat: true }
                };
                values.add(at).write(match *instruction {
                    Instruction::Load(view, load) => match self.rows(view) {
                        rows @ Rows { sizes: [1, _], strides: [_, 0], .. } => {
                            load(arch, Rows { sizes: [1, CHUNK], ..rows }, own);
                            Lanes { data: own, is_splat: true }
                        }
                        rows if self.are_lanes(view, rows) => Lanes { data: rows.data, is_splat: false },
                        rows => {
                            load(arch, rows, own);
                            Lanes { data: own, is_splat: false }
                        }
                    },
                    Instruction::Offsets(view) => {
                        self.offsets(view, std::slice::from_raw_parts_mut(own.cast(), count));
                        Lanes { data: own, is_splat: false }
                    }
                    Instruction::Constant(..) => {
                        let Splat(lanes) = constants.next().expect("each constant has its lanes");
                        Lanes { data: lanes.as_ptr().cast(), is_splat: true }
                    }
                    Instruction::Position(axes) => {
                        splat(axes.map_or(self.context.id, |it| it.index(self.context.position)) as u64)
                    }
                    Instruction::Apply(function, operands, _) => {
                        let operands = operands.map(|operand| *values.add(operand));
                        if operands.iter().all(|operand| operand.is_splat) {
                            function(arch, 1, operands, own);
                            splat(first(own))
                        } else {
                            // The last result goes straight to its tensor.
                            if let [Instruction::Write(view, _, value)] = instructions[at + 1..]
                                && let rows = self.rows(view)
                                && (value == at && reduction.is_none() && self.are_lanes(view, rows))
                            {
                                return function(arch, count, operands, rows.data);
                            }
                            function(arch, count, operands, own);
                            Lanes { data: own, is_splat: false }
                        }
                    }
                    Instruction::Write(view, write, value) => {
                        let (Lanes { mut data, is_splat }, rows) = (*values.add(value), self.rows(view));
                        if is_splat {
                            fill(arch, own, width, count, first(data));
                            data = own;
                        }
                        if data != rows.data {
                            write(arch, rows, data.cast_mut());
                        }
                        continue;
                    }
                });
            }
        }
    }

    /// A view at the corner.
    #[inline(always)]
    fn cursor(&self, view: usize) -> Cursor {
        self.cursors[view].moved(self.corner)
    }

    /// The block's elements of a view, as one row if they follow each other or are all the same.
    #[inline(always)]
    fn rows(&self, view: usize) -> Rows {
        let cursor @ Cursor { strides, .. } = self.cursor(view);
        let is_even = self.sizes[0] == 1 || strides[0] == strides[1] * self.sizes[1] as isize;
        let sizes = if is_even { [1, self.sizes[0] * self.sizes[1]] } else { self.sizes };
        Rows { data: cursor.data(), sizes, strides }
    }

    /// Whether the rows are whole chunks of lanes as they lie.
    #[inline(always)]
    fn are_lanes(&self, view: usize, rows: Rows) -> bool {
        rows.sizes[0] == 1
            && rows.strides[1] == 1
            && rows.sizes[1].is_multiple_of(CHUNK)
            && self.cursors[view].width >= 4
    }

    #[inline(never)]
    fn offsets(&self, view: usize, lanes: &mut [isize]) {
        let (Cursor { offset, strides, .. }, columns) = (self.cursor(view), self.sizes[1]);
        vectorized!(
            self.context.arch,
            for (row, lanes) in (0..).zip(lanes.chunks_mut(columns)) {
                (0..).zip(lanes).for_each(|(column, lane)| *lane = offset + row * strides[0] + column * strides[1]);
            }
        );
    }

    /// Fetches the block to the right of this one.
    #[inline(never)]
    fn prefetch_square(&self) {
        for next in (0..self.cursors.len()).map(|view| self.cursor(view).moved([0, self.sizes[1]])) {
            let (lines, length, step) = match next.strides {
                [0, _] | [_, 0] => continue,
                [_, 1] => (self.sizes[0], self.sizes[1], [1, 0]),
                [1, _] => (self.sizes[1], self.sizes[0], [0, 1]),
                _ => continue,
            };
            for start in (0..lines).map(|line| next.moved(step.map(|it| it * line)).data()) {
                // A row seldom starts where a cache line does.
                (0..length * next.width / LINE + 1).for_each(|line| prefetch(start.wrapping_add(LINE * line)));
            }
        }
    }
}

#[inline(always)]
fn prefetch(_address: *const u8) {
    // SAFETY: A prefetch reads nothing, whatever its address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
    }
}

/// Writes `count` lanes of `width` bytes.
///
/// # Safety
///
/// There is room for them.
#[inline(never)]
pub unsafe fn fill(arch: Arch, data: *mut u8, width: usize, count: usize, bits: u64) {
    // SAFETY: The caller has room for the lanes.
    vectorized!(arch, unsafe {
        match width {
            4 => std::slice::from_raw_parts_mut(data.cast::<u32>(), count).fill(bits as u32),
            _ => std::slice::from_raw_parts_mut(data.cast::<u64>(), count).fill(bits),
        }
    });
}
