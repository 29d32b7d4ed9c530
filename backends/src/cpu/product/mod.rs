//! Matrix products. Operands are packed block by block, from tables of offsets, so any order of dimensions and the
//! windows of a convolution need no copy of their own. Each sum is taken in one order, whatever the threads.

mod tiles;

use std::ops::Range;

use bytemuck::Zeroable;
use shardwright_graph::ElementType;

use self::tiles::{Operands, ROWS, Tile, WithTile};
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
/// The most columns of a tile.
const WIDEST: usize = 64;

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
    block: unsafe fn(&Product, &Context, usize, Range<usize>, Range<usize>),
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
    type Output = unsafe fn(&Product, &Context, usize, Range<usize>, Range<usize>);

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
        Self { sides, sums: (buffer, apart), block, epilogue: None }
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

    /// # Safety
    ///
    /// The buffers of `context` are those of the kernel that this product was compiled for.
    pub unsafe fn run(&self, context: &Context) {
        let [left, right] = &self.sides;
        let (matrices, rows, columns) = (left.matrices.len(), left.free.len(), right.free.len());
        let threads = context.threads.min(matrices * rows.max(ROWS) * columns * left.terms.len() / GRAIN).max(1);
        let (mut down, mut across) = (rows.div_ceil(HEIGHT), columns.div_ceil(WIDTH));
        // Blocks are cut further until the threads have even shares.
        for _ in 0..threads {
            let tasks = matrices * down * across;
            if tasks.is_multiple_of(threads) || tasks >= 8 * threads {
                break;
            }
            if columns / across > (rows / down).max(WIDEST) { across += 1 } else { down += 1 }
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
                (self.block)(self, context, matrix, own.clone(), columns.clone());
                let own = matrix * rows + own.start..matrix * rows + own.end;
                self.epilogue.iter().for_each(|it| it.run_part(context, own.clone(), columns.clone(), 0));
            }
        });
    }
}

unsafe fn block<T: Tile>(
    product: &Product,
    context: &Context,
    matrix: usize,
    rows: Range<usize>,
    columns: Range<usize>,
) {
    let ([left, right], (buffer, [matrix_apart, row_apart])) = (&product.sides, product.sums);
    let (depth, panel) = (left.terms.len(), T::LANES * T::VECTORS);
    let most = depth.div_ceil(depth.div_ceil(DEPTH * T::GROUP)).next_multiple_of(T::GROUP);
    // Rows that are a power of two apart would share cache sets.
    let apart = (most + 1).next_multiple_of(64 / size_of::<T::In>());
    let (height, width) = (rows.len().next_multiple_of(ROWS), columns.len().next_multiple_of(panel));
    let bytes = (height * apart + most * width) * size_of::<T::In>() + (height + ROWS * WIDEST) * size_of::<T::Sum>();
    // SAFETY: The workspace has room for the four parts. Offsets lie within the operands, and the block within the sums.
    PACKED.with(|it| {
        it.with(bytes, |space| unsafe {
            let first = |side: &Side| {
                context.buffers[side.buffer].0.cast::<T::In>().offset(side.base + side.matrices.table[matrix])
            };
            let packed_left = space.cast::<T::In>();
            let packed_right = packed_left.add(height * apart);
            let spare = packed_right.add(most * width).cast::<T::Sum>();
            let starts = spare.add(ROWS * WIDEST);
            let sums = context.buffers[buffer]
                .0
                .cast::<T::Sum>()
                .add(matrix * matrix_apart + rows.start * row_apart + columns.start);
            for start in (0..depth).step_by(most) {
                let terms = start..depth.min(start + most);
                let steps = terms.len().div_ceil(T::GROUP);
                vectorized!(context.arch, {
                    pack_left::<T>(left, first(left), rows.clone(), terms.clone(), (packed_left, apart), starts);
                    pack_right::<T>(right, first(right), columns.clone(), terms.clone(), packed_right);
                });
                for column in (0..columns.len()).step_by(panel) {
                    let (own, adds) = (panel.min(columns.len() - column), start > 0);
                    let multiply = [T::multiply::<1>, T::multiply::<2>, T::multiply::<3>, T::multiply::<4>]
                        [own.div_ceil(T::LANES) - 1];
                    for row in (0..rows.len()).step_by(ROWS) {
                        let (left, right) = (
                            (packed_left.add(row * apart).cast_const(), apart),
                            packed_right.add(column * steps * T::GROUP),
                        );
                        let corner = sums.add(row * row_apart + column);
                        let operands =
                            Operands { steps, left, right, starts: starts.add(row), sums: (corner, row_apart), adds };
                        if row + ROWS <= rows.len() && own.is_multiple_of(T::LANES) {
                            multiply(&operands);
                            continue;
                        }
                        multiply(&Operands { sums: (spare, WIDEST), adds: false, ..operands });
                        for at in 0..ROWS.min(rows.len() - row) {
                            let to = std::slice::from_raw_parts_mut(corner.add(at * row_apart), own);
                            let from = std::slice::from_raw_parts(spare.add(at * WIDEST), own);
                            to.iter_mut()
                                .zip(from)
                                .for_each(|(to, &from)| *to = if adds { T::add(*to, from) } else { from });
                        }
                    }
                }
            }
        })
    });
}

/// Copies the terms of each row next to each other, with zeros up to a whole group and a whole tile.
#[inline(always)]
unsafe fn pack_left<T: Tile>(
    side: &Side,
    data: *const T::In,
    rows: Range<usize>,
    terms: Range<usize>,
    (packed, apart): (*mut T::In, usize),
    starts: *mut T::Sum,
) {
    const TOGETHER: usize = 16;
    let (places, padded) = (&side.free.table[rows], terms.len().next_multiple_of(T::GROUP));
    // SAFETY: See `block`.
    unsafe {
        if side.terms.run >= 4 {
            for (row, &place) in places.iter().enumerate() {
                for (at, length) in side.terms.runs(terms.clone()) {
                    packed
                        .add(row * apart + at - terms.start)
                        .copy_from_nonoverlapping(data.offset(place + side.terms.table[at]), length);
                }
            }
        } else {
            for (group, places) in places.chunks(TOGETHER).enumerate() {
                for (at, &term) in side.terms.table[terms.clone()].iter().enumerate() {
                    for (row, &place) in (group * TOGETHER..).zip(places) {
                        *packed.add(row * apart + at) = *data.offset(place + term);
                    }
                }
            }
        }
        for row in 0..places.len().next_multiple_of(ROWS) {
            let own = std::slice::from_raw_parts_mut(packed.add(row * apart), padded);
            own[if row < places.len() { terms.len() } else { 0 }..].fill(T::In::zeroed());
            *starts.add(row) = T::start(own);
        }
    }
}

/// Writes panel after panel: for each step, the group of terms of each column.
#[inline(always)]
unsafe fn pack_right<T: Tile>(
    side: &Side,
    data: *const T::In,
    columns: Range<usize>,
    terms: Range<usize>,
    packed: *mut T::In,
) {
    const TOGETHER: usize = 16;
    let (panel, steps, offsets) = (T::LANES * T::VECTORS, terms.len().div_ceil(T::GROUP), &side.terms.table[terms]);
    let whole = offsets.len() / T::GROUP;
    // SAFETY: See `block`.
    unsafe {
        // Each panel's first column and its places, its width with padding, and where it goes.
        let panels = side.free.table[columns.clone()].chunks(panel).enumerate().map(|(at, places)| {
            (
                columns.start + at * panel,
                places,
                places.len().next_multiple_of(T::LANES),
                packed.add(at * panel * steps * T::GROUP),
            )
        });
        let is_run = |first: usize, count: usize| first / side.free.run == (first + count - 1) / side.free.run;
        for (_, places, width, to) in panels.clone() {
            let from = if places.len() < width { 0 } else { whole };
            std::slice::from_raw_parts_mut(to, steps * width * T::GROUP)[from * width * T::GROUP..]
                .fill(T::In::zeroed());
        }
        for first_step in (0..whole).step_by(TOGETHER) {
            let own = first_step..whole.min(first_step + TOGETHER);
            for (first, places, width, to) in panels.clone() {
                if is_run(first, places.len()) {
                    for step in own.clone() {
                        let to =
                            std::slice::from_raw_parts_mut(to.add(step * width * T::GROUP), places.len() * T::GROUP);
                        let from: [_; 4] =
                            std::array::from_fn(|at| data.offset(places[0] + offsets[step * T::GROUP + at % T::GROUP]));
                        for (column, group) in to.chunks_exact_mut(T::GROUP).enumerate() {
                            (0..T::GROUP).for_each(|at| group[at] = T::right(*from[at].add(column)));
                        }
                    }
                    continue;
                }
                let offsets = &offsets[own.start * T::GROUP..own.end * T::GROUP];
                for (column, &place) in places.iter().enumerate() {
                    let to = to.add((own.start * width + column) * T::GROUP);
                    for (step, group) in offsets.chunks_exact(T::GROUP).enumerate() {
                        (0..T::GROUP).for_each(|at| {
                            *to.add(step * width * T::GROUP + at) = T::right(*data.offset(place + group[at]))
                        });
                    }
                }
            }
        }
        for (at, &offset) in offsets[whole * T::GROUP..].iter().enumerate() {
            for (_, places, width, to) in panels.clone() {
                for (column, &place) in places.iter().enumerate() {
                    *to.add((whole * width + column) * T::GROUP + at) = T::right(*data.offset(place + offset));
                }
            }
        }
    }
}
