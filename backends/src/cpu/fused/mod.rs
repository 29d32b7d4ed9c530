//! A fused loop: instructions that run on one block of an index space at a time, with values in the first-level cache.

mod block;

use std::ops::Range;

use shardwright_graph::{Axes, ElementType, Shape};
use smallvec::SmallVec;

use self::block::{Block, Cursor, Splat, fill};
use super::GRAIN;
use super::context::{Context, Workspace, share};
use super::lanes::{BLOCK, CHUNK, Function, Lanes, Move, Reducer, Rows};

/// Room for a block of the widest lanes. The rest keeps registers out of each other's cache sets.
const REGISTER_BYTES: usize = 8 * BLOCK + 320;
/// The rows and columns of a block where some tensor is read across its rows.
const SQUARE: usize = 32;
/// The elements from which a loop's tensors are taken to come from main memory.
const STREAMED: usize = 1 << 18;
/// Up to this many instructions, a loop reads so evenly that the processor fetches ahead better by itself.
const FEW_INSTRUCTIONS: usize = 6;
/// The most tensors that are fetched ahead.
const MOST_STREAMS: usize = 8;
/// The most columns that a shortcut takes at once, which keeps the rounding errors of a long sum small.
const LONGEST_ROW: usize = 16 * BLOCK;
/// The most tasks of a loop, and so the most partial results of a reduction.
const MOST_TASKS: usize = 64;

thread_local!(static REGISTERS: Workspace = Workspace::default());

pub type Strides = SmallVec<[isize; 6]>;

/// Where the element for each index of the space is.
#[derive(Clone, Debug, PartialEq)]
pub struct View {
    pub buffer: usize,
    pub element: ElementType,
    pub base: isize,
    pub strides: Strides,
    /// The stride of each of the loop's run-time starts.
    pub shifts: SmallVec<[(usize, isize); 1]>,
}

/// A stored scalar that says where a window starts.
#[derive(Clone, Copy, PartialEq)]
pub struct Start {
    pub buffer: usize,
    pub element: ElementType,
    pub greatest: usize,
}

/// Instruction `i` defines value `i`.
pub enum Instruction {
    Load(usize, Move),
    /// The offsets of a view, as `i64`.
    Offsets(usize),
    /// These bits in every lane of this many bytes.
    Constant(u64, usize),
    /// The device's coordinate along some axes, or its id, as `i64`.
    Position(Option<Axes>),
    /// A function of values, with results of this many bytes.
    Apply(Function, [usize; 3], usize),
    /// Writes or accumulates a value.
    Write(usize, Move, usize),
}

pub struct Loop {
    /// The index space, with at least two dimensions.
    pub sizes: Shape,
    pub views: Vec<View>,
    pub starts: Vec<Start>,
    instructions: Vec<Instruction>,
    /// The register of each value, and the bytes of its lanes.
    registers: Vec<(usize, usize)>,
    register_count: usize,
    /// The lanes of each constant, in the order of the instructions.
    constants: Vec<Splat>,
    /// The rows and columns of a block.
    block: [usize; 2],
    /// The tasks along the rows and the columns, and the rows that must stay together.
    tasks: [usize; 2],
    rows_together: usize,
    /// The views that run in order through more memory than the caches hold, if there is arithmetic to hide that behind.
    streams: Vec<usize>,
    shortcut: Option<Shortcut>,
    /// Whether its blocks are squares of large tensors, with rows too short for the processor to fetch ahead in.
    is_across: bool,
    reduction: Option<Reduction>,
}

/// What a loop does with whole rows, if it only moves them from its first view to its second and so needs no lanes.
#[derive(Clone, Copy)]
enum Shortcut {
    Copy,
    Accumulate(Move),
}

/// The view that a loop accumulates into.
#[derive(Clone, Copy)]
pub struct Reduction {
    pub view: usize,
    pub reducer: Reducer,
    pub elements: usize,
    /// The number of copies that tasks accumulate into, one after the other in the buffer.
    pub copies: usize,
}

impl Loop {
    /// `inner` is a length that the last dimension should have.
    pub fn new(
        mut sizes: Shape,
        mut views: Vec<View>,
        starts: Vec<Start>,
        instructions: Vec<Instruction>,
        reduction: Option<Reduction>,
        inner: Option<usize>,
    ) -> Self {
        collapse(&mut sizes, &mut views, inner);
        let last = sizes.len() - 1;
        let across = views.iter().filter(|view| view.strides[last].abs() >= 16);
        let across = across.filter_map(|view| view.strides.iter().position(|stride| stride.abs() == 1)).next();
        let across = across.filter(|_| reduction.is_none() && inner.is_none());
        if let Some(dim) = across {
            sizes.swap(dim, last - 1);
            views.iter_mut().for_each(|view| view.strides.swap(dim, last - 1));
        }
        let columns = sizes[last].clamp(1, if across.is_some() { SQUARE } else { BLOCK });
        let rows = if columns == sizes[last] || across.is_some() { BLOCK / columns } else { 1 };
        // Whole chunks can be read where they lie.
        let rows = (1..=rows).rev().find(|rows| (rows * columns).is_multiple_of(CHUNK)).unwrap_or(rows);
        let (registers, register_count) = allocate(&instructions, &views);
        let constant = |instruction: &Instruction| match *instruction {
            Instruction::Constant(bits, width) => Some(Splat::new(bits, width)),
            _ => None,
        };
        let constants = instructions.iter().filter_map(constant).collect();
        let (block, tasks) = ([rows, columns], [1; 2]);
        let is_stream =
            |view: &View| view.strides[last] == 1 && (0..last).all(|dim| sizes[dim] == 1 || view.strides[dim] > 0);
        let is_large =
            sizes.iter().product::<usize>() >= STREAMED && inner.is_none() && instructions.len() > FEW_INSTRUCTIONS;
        let streams = (0..views.len()).filter(|&at| is_large && is_stream(&views[at]) && across.is_none());
        let streams = streams.take(MOST_STREAMS).collect();
        let shortcut = shortcut(&instructions, &views, reduction);
        let is_across = across.is_some() && sizes.iter().product::<usize>() >= STREAMED;
        let mut this = Self {
            sizes,
            views,
            starts,
            instructions,
            registers,
            register_count,
            constants,
            block,
            tasks,
            rows_together: 1,
            streams,
            shortcut,
            is_across,
            reduction,
        };
        this.divide();
        this
    }

    pub fn reduction(&self) -> Option<Reduction> {
        self.reduction
    }

    /// The number of rows, which are all dimensions but the last, and of columns.
    pub fn extent(&self) -> [usize; 2] {
        let (&columns, rows) = self.sizes.split_last().expect("there are two dimensions");
        [rows.iter().product(), columns]
    }

    /// Cuts the space into tasks. They depend on the shapes alone, and so does the order of every sum.
    fn divide(&mut self) {
        let ([rows, columns], last) = (self.extent(), self.sizes.len() - 1);
        let mut wanted = (rows * columns * self.instructions.len().max(4) / (4 * GRAIN)).clamp(1, MOST_TASKS);
        if let Some(reduction) = &mut self.reduction {
            let strides = &self.views[reduction.view].strides;
            let kept: usize = (0..last).take_while(|&dim| strides[dim] != 0).map(|dim| self.sizes[dim]).product();
            if kept >= wanted.min(8) {
                (self.tasks, self.rows_together) = ([wanted.min(kept), 1], (rows / kept).max(1));
                return;
            }
            wanted = wanted.min(rows * columns / (16 * reduction.elements).max(1)).max(1);
        }
        let along_rows = wanted.min(rows.div_ceil(self.block[0])).max(1);
        self.tasks = [along_rows, (wanted / along_rows).min(columns.div_ceil(BLOCK)).max(1)];
        self.rows_together = self.block[0];
        self.reduction.iter_mut().for_each(|reduction| reduction.copies = self.tasks[0] * self.tasks[1]);
    }

    /// # Safety
    ///
    /// The buffers of `context` are those of the kernel that this loop was compiled for.
    pub unsafe fn run(&self, context: &Context) {
        let [rows, columns] = self.extent();
        let totals = self.reduction.map(|it| (it, &self.views[it.view]));
        // SAFETY: The buffer of a reduction has room for its copies, and tasks that share one have rows of their own.
        unsafe {
            if let Some((Reduction { reducer, elements, copies, .. }, view)) = totals {
                fill(
                    context.arch,
                    context.at(view.buffer, view.element, 0),
                    view.element.width(),
                    elements * copies,
                    reducer.identity,
                );
            }
            context.spread(self.tasks[0] * self.tasks[1], |task| {
                let rows = share(rows, self.rows_together, task / self.tasks[1], self.tasks[0]);
                let copy = self.reduction.filter(|it| it.copies > 1).map_or(0, |it| task * it.elements);
                self.run_part(context, rows, share(columns, BLOCK, task % self.tasks[1], self.tasks[1]), copy);
            });
            if let Some((Reduction { reducer, elements, copies, .. }, view)) = totals.filter(|(it, _)| it.copies > 1) {
                let first = Rows {
                    data: context.at(view.buffer, view.element, 0),
                    sizes: [copies - 1, elements],
                    strides: [0, 1],
                };
                (reducer.accumulate)(context.arch, first, context.at(view.buffer, view.element, elements as isize));
            }
        }
    }

    /// Runs some rows and columns on this thread. A reduction goes into the copy at this offset.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run). No other thread has that part.
    pub unsafe fn run_part(&self, context: &Context, rows: Range<usize>, columns: Range<usize>, copy: usize) {
        let last = self.sizes.len() - 1;
        // SAFETY: A start is a stored scalar.
        let start =
            |start: &Start| unsafe { context.integer(start.buffer, start.element, 0) }.clamp(0, start.greatest as i64);
        let starts: SmallVec<[i64; 8]> = self.starts.iter().map(start).collect();
        let base = |(at, view): (usize, &View)| {
            let own = if self.reduction.is_some_and(|it| it.view == at) { copy as isize } else { 0 };
            view.shifts.iter().fold(view.base + own, |base, &(start, stride)| base + starts[start] as isize * stride)
        };
        let bases: SmallVec<[isize; 32]> = self.views.iter().enumerate().map(base).collect();
        let mut cursors: SmallVec<[_; 32]> = self.views.iter().map(|view| Cursor::new(context, view)).collect();
        let mut row = rows.start;
        let bookkeeping = self.instructions.len() * size_of::<Lanes>();
        REGISTERS.with(|it| {
            it.with(self.register_count * REGISTER_BYTES + bookkeeping, |registers| {
                // One plane of the last two dimensions at a time.
                while row < rows.end {
                    cursors.iter_mut().zip(&bases).for_each(|(cursor, &base)| cursor.offset = base);
                    let mut rest = row;
                    for dim in (0..last).rev() {
                        let index = (rest % self.sizes[dim]) as isize;
                        for (cursor, view) in cursors.iter_mut().zip(&self.views) {
                            cursor.offset += index * view.strides[dim];
                        }
                        rest /= self.sizes[dim];
                    }
                    let count = (self.sizes[last - 1] - row % self.sizes[last - 1]).min(rows.end - row);
                    let [height, width] = match columns.len().max(1) {
                        width if self.shortcut.is_some() => [count, width.min(LONGEST_ROW)],
                        width if width < self.block[1] => [BLOCK / width, width],
                        _ => self.block,
                    };
                    for top in (0..count).step_by(height) {
                        for left in columns.clone().step_by(width) {
                            let sizes = [height.min(count - top), width.min(columns.end - left)];
                            let block =
                                Block { of: self, context, registers, cursors: &cursors, corner: [top, left], sizes };
                            // SAFETY: The block lies within the space, and so its views within their buffers.
                            unsafe { block.run() };
                        }
                    }
                    row += count;
                }
            })
        });
    }
}

fn shortcut(instructions: &[Instruction], views: &[View], reduction: Option<Reduction>) -> Option<Shortcut> {
    let ([Instruction::Load(0, _), Instruction::Write(1, ..)], [from, to]) = (instructions, views) else { return None };
    let is_adjacent = |view: &View| view.strides.last() == Some(&1);
    is_adjacent(from).then_some(())?;
    match reduction {
        None => (from.element == to.element && is_adjacent(to)).then_some(Shortcut::Copy),
        Some(it) if from.element == to.element => Some(Shortcut::Accumulate(it.reducer.accumulate)),
        Some(it) => it.reducer.of_bf16.filter(|_| from.element == ElementType::BF16).map(Shortcut::Accumulate),
    }
}

/// Drops dimensions of one, and joins neighbours that every view steps through evenly.
fn collapse(sizes: &mut Shape, views: &mut [View], inner: Option<usize>) {
    for dim in (0..sizes.len()).rev() {
        let is_even = |view: &View| view.strides[dim] == view.strides[dim + 1] * sizes[dim + 1] as isize;
        let is_full = dim + 2 == sizes.len() && Some(sizes[dim + 1]) == inner;
        if sizes[dim] == 1 || (dim + 1 < sizes.len() && !is_full && views.iter().all(is_even)) {
            let size = sizes.remove(dim);
            views.iter_mut().for_each(|view| _ = view.strides.remove(dim));
            sizes.get_mut(dim).into_iter().for_each(|next| *next *= size);
        }
    }
    while sizes.len() < 2 {
        sizes.insert(0, 1);
        views.iter_mut().for_each(|view| view.strides.insert(0, 0));
    }
}

/// A register for each value, with the bytes of its lanes, and the number of registers.
fn allocate(instructions: &[Instruction], views: &[View]) -> (Vec<(usize, usize)>, usize) {
    let reads = |instruction: &Instruction| match *instruction {
        Instruction::Apply(_, operands, _) => Some(operands),
        Instruction::Write(_, _, value) => Some([value; 3]),
        _ => None,
    };
    let mut last_use: Vec<_> = (0..instructions.len()).collect();
    for (at, instruction) in instructions.iter().enumerate() {
        reads(instruction).into_iter().flatten().for_each(|value| last_use[value] = at);
    }
    let (mut registers, mut free, mut count) = (Vec::<(usize, usize)>::new(), Vec::new(), 0);
    for (at, instruction) in instructions.iter().enumerate() {
        let width = match *instruction {
            Instruction::Load(view, _) | Instruction::Write(view, ..) => views[view].element.width().max(4),
            Instruction::Constant(_, width) | Instruction::Apply(_, _, width) => width,
            Instruction::Offsets(_) | Instruction::Position(_) => 8,
        };
        let register = free.pop().unwrap_or(count);
        count = count.max(register + 1);
        registers.push((register, width));
        for value in reads(instruction).into_iter().flatten().chain([at]) {
            if last_use[value] == at {
                last_use[value] = usize::MAX;
                free.push(registers[value].0);
            }
        }
    }
    (registers, count)
}
