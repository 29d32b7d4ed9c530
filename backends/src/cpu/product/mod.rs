//! Matrix products. Operands are packed block by block, from tables of offsets, so any order of dimensions and the
//! windows of a convolution need no copy of their own. Each sum is taken in one order, whatever the threads.

mod pack;
mod tiles;

use std::ops::Range;

use shardwright_graph::ElementType;

use self::tiles::{Operands, ROWS, Tile, WIDEST, WithTile};
use super::context::{Context, Workspace, share};
use super::fused::{Loop, View};
use super::lanes::vectorized;
use super::offsets::{Offsets, Steps, strides};

/// The most rows, groups of terms and columns of a block. Both packed operands then stay in the second-level cache.
const HEIGHT: usize = 384;
const DEPTH: usize = 256;
const WIDTH: usize = 384;
/// The multiplications that are worth a task of their own.
const GRAIN: usize = 1 << 19;
/// The most rows for which packing the right operand would cost more than it saves.
const THIN: usize = 2 * ROWS;
/// The most columns of a block with so few rows.
const THIN_WIDTH: usize = 8 * WIDTH;
/// The rows of an unpacked right operand that are read side by side. Processors fetch ahead only in so many.
const STREAMS: usize = 8;

thread_local!(static PACKED: Workspace = Workspace::default());

/// An operand: its buffer, its first element, and the steps of its matrices, its free dimension and its terms.
pub struct Factor {
    pub buffer: usize,
    pub base: isize,
    pub steps: [Steps; 3],
}

struct Side {
    buffer: usize,
    base: isize,
    matrices: Offsets,
    free: Offsets,
    terms: Offsets,
}

pub struct Product {
    sides: [Side; 2],
    /// The buffer of the sums, and the distances between their matrices and their rows.
    sums: (usize, [usize; 2]),
    /// The distance between the terms of the right operand, if it is best read where it lies.
    thin_stride: Option<isize>,
    block: <Block as WithTile>::Output,
    /// What runs on each block of sums while it is in the cache.
    pub epilogue: Option<Loop>,
}

/// The type that a product sums in, if this processor multiplies operands of `element` as they are.
pub fn sum_type(element: ElementType) -> Option<ElementType> {
    tiles::choose(element, Block).map(|_| match element {
        ElementType::BF16 => ElementType::F32,
        ElementType::I8 => ElementType::I32,
        other => other,
    })
}

struct Block;

impl WithTile for Block {
    type Output = unsafe fn(&Product, &[Context], usize, Range<usize>, Range<usize>);

    fn with<T: Tile>(self) -> Self::Output {
        block::<T>
    }
}

impl Product {
    /// No size may be zero, and `element` has a [`sum_type`].
    pub fn new(element: ElementType, factors: [Factor; 2], buffer: usize, mut apart: [usize; 2]) -> Self {
        let mut sides = factors.map(|Factor { buffer, base, steps }| {
            let [matrices, free, terms] = steps.map(|steps| Offsets::new(&steps));
            Side { buffer, base, matrices, free, terms }
        });
        // One column would leave most lanes idle, and lies in memory as one row does.
        if sides[1].free.len() == 1 && apart[1] == 1 {
            apart[1] = sides[0].free.len();
            sides.swap(0, 1);
        }
        let block = tiles::choose(element, Block).expect("operands are converted to a type that has a tile");
        let [left, right] = &sides;
        let thin_stride = right.terms.stride.filter(|_| left.free.len() <= THIN && right.free.run == right.free.len());
        Self { sides, sums: (buffer, apart), thin_stride, block, epilogue: None }
    }

    /// The rows of all matrices and their columns, if the sums are one matrix of that size.
    pub fn extent(&self) -> Option<[usize; 2]> {
        let [left, right] = &self.sides;
        let is_dense = self.sums.1[1] == right.free.len();
        is_dense.then(|| [left.matrices.len() * left.free.len(), right.free.len()])
    }

    /// Whether a loop over `sizes` with these `views` goes through the sums in their order, and reads no others.
    pub fn lines_up_with(&self, sizes: &[usize], views: &[View]) -> bool {
        let in_order = strides(sizes);
        let is_aligned =
            |view: &View| (0..sizes.len()).all(|dim| sizes[dim] == 1 || view.strides[dim] == in_order[dim]);
        let mut of_sums = views.iter().filter(|view| view.buffer == self.sums.0).peekable();
        of_sums.peek().is_some() && of_sums.all(|view| view.base == 0 && view.shifts.is_empty() && is_aligned(view))
    }

    /// The buffer of the right operand, and how many devices that share it have rows enough to fill a block.
    pub fn sharing(&self) -> (usize, usize) {
        (self.sides[1].buffer, HEIGHT.div_ceil(self.sides[0].free.len()))
    }

    /// Runs on all `devices`, with one packed copy of the right operand and the threads of the first.
    ///
    /// # Safety
    ///
    /// Their buffers are those of the kernel that this product was compiled for, and they share that operand.
    pub unsafe fn run(&self, devices: &[Context]) {
        let ([left, right], context) = (&self.sides, &devices[0]);
        let (matrices, rows, columns) = (left.matrices.len(), left.free.len(), right.free.len());
        let height = devices.len() * rows;
        let threads = context.threads.min(matrices * height.max(ROWS) * columns * left.terms.len() / GRAIN).max(1);
        let width = if self.thin_stride.is_some() { THIN_WIDTH } else { WIDTH };
        let (mut down, mut across) = (rows.div_ceil(HEIGHT), columns.div_ceil(width));
        // Blocks are cut further until the threads have even shares.
        for _ in 0..threads {
            let tasks = matrices * down * across;
            if tasks.is_multiple_of(threads) || tasks >= 8 * threads {
                break;
            }
            if columns / across > (height / down).max(WIDEST) { across += 1 } else { down += 1 }
        }
        Context { threads, ..*context }.spread(matrices * down * across, |task| {
            let matrix = task / (down * across);
            let (own, columns) =
                (share(rows, ROWS, task / across % down, down), share(columns, WIDEST, task % across, across));
            if own.is_empty() || columns.is_empty() {
                return;
            }
            // SAFETY: Each task has a block of the sums to itself.
            unsafe {
                (self.block)(self, devices, matrix, own.clone(), columns.clone());
                let own = matrix * rows + own.start..matrix * rows + own.end;
                for device in devices {
                    self.epilogue.iter().for_each(|it| it.run_part(device, own.clone(), columns.clone(), 0));
                }
            }
        });
    }
}

/// The sums of some rows and columns of one matrix, for each of `devices`.
unsafe fn block<T: Tile>(
    product: &Product,
    devices: &[Context],
    matrix: usize,
    rows: Range<usize>,
    columns: Range<usize>,
) {
    let ([left, right], (buffer, [matrix_apart, row_apart])) = (&product.sides, product.sums);
    let (arch, depth, panel) = (devices[0].arch, left.terms.len(), T::LANES * T::VECTORS);
    let most = depth.div_ceil(depth.div_ceil(DEPTH * T::GROUP)).next_multiple_of(T::GROUP);
    // Rows that are a power of two apart would share cache sets.
    let apart = (most + 1).next_multiple_of(64 / size_of::<T::In>());
    let left_in_place = left.free.stride.filter(|_| T::GROUP == 1 && left.terms.run == depth);
    let right_in_place = product.thin_stride.filter(|_| T::GROUP == 1);
    let unpacked = right_in_place.map_or(0, |_| columns.len() / panel * panel);
    let (height, width) = (devices.len() * rows.len(), (columns.len() - unpacked).next_multiple_of(panel));
    let bytes = (height * apart + most * width) * size_of::<T::In>() + (height + ROWS * WIDEST) * size_of::<T::Sum>();
    // SAFETY: The workspace has room for the four parts. Offsets lie within the operands, and the block within the sums.
    PACKED.with(|it| {
        it.with(bytes, |space| unsafe {
            let first = |side: &Side, device: &Context| {
                let data = device.buffers[side.buffer].0.cast_const().cast::<T::In>();
                data.offset(side.base + side.matrices.table[matrix])
            };
            let packed_left = space.cast::<T::In>();
            let packed_right = packed_left.add(height * apart);
            let spare = packed_right.add(most * width).cast::<T::Sum>();
            let starts = spare.add(ROWS * WIDEST);
            starts.write_bytes(0, height);
            let weights = first(right, &devices[0]);
            for start in (0..depth).step_by(most) {
                let terms = start..depth.min(start + most);
                let steps = terms.len().div_ceil(T::GROUP);
                let (rows, columns, terms) = (&rows, &columns, &terms);
                vectorized!(arch, {
                    for (at, device) in devices.iter().enumerate().filter(|_| left_in_place.is_none()) {
                        let (to, starts) = (packed_left.add(at * rows.len() * apart), starts.add(at * rows.len()));
                        let from = (left, first(left, device));
                        pack::left::<T>(arch, from, rows.clone(), terms.clone(), (to, apart), starts);
                    }
                    let packed = columns.start + unpacked..columns.end;
                    pack::right::<T>(arch, (right, weights), packed, terms.clone(), packed_right);
                });
                // Some steps of the panel at a column, for all rows.
                let multiply = |column: usize, steps: Range<usize>, right: (*const T::In, isize)| {
                    for (at, device) in devices.iter().enumerate() {
                        let (own, own_apart) = match left_in_place {
                            Some(stride) => {
                                (first(left, device).offset(left.free.table[rows.start]).add(start), stride)
                            }
                            None => (packed_left.add(at * rows.len() * apart).cast_const(), apart as isize),
                        };
                        let corner = matrix * matrix_apart + rows.start * row_apart + columns.start + column;
                        let operands = Operands {
                            steps: steps.len(),
                            left: (own.add(steps.start * T::GROUP), own_apart),
                            right,
                            starts: starts.add(at * rows.len()),
                            sums: (device.buffers[buffer].0.cast::<T::Sum>().add(corner), row_apart),
                            adds: start + steps.start > 0,
                        };
                        tiles::multiply_panel::<T>(operands, [rows.len(), panel.min(columns.len() - column)], spare);
                    }
                };
                if let Some(stride) = right_in_place {
                    let together = if right.free.len() > WIDEST { STREAMS } else { steps };
                    for step in (0..steps).step_by(together) {
                        let row = weights.offset(right.terms.table[start + step]).add(columns.start);
                        for column in (0..unpacked).step_by(panel) {
                            multiply(column, step..steps.min(step + together), (row.add(column), stride));
                        }
                    }
                }
                for column in (unpacked..columns.len()).step_by(panel) {
                    let width = panel.min(columns.len() - column).next_multiple_of(T::LANES);
                    let from = packed_right.add((column - unpacked) * steps * T::GROUP);
                    multiply(column, 0..steps, (from, (width * T::GROUP) as isize));
                }
            }
        })
    });
}
