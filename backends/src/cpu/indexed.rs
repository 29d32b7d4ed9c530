//! Gathers and scatters.

use shardwright_graph::{ElementType, Indexing, Type};

use super::GRAIN;
use super::context::Context;
use super::lanes::{Move, Rows};
use super::offsets::{Offsets, Steps, strides};

/// A gather of windows from an operand, or a scatter of windows into it. All three tensors are row-major.
pub struct Indexed {
    /// The buffers of the operand, the indices and the windows.
    buffers: [usize; 3],
    element: ElementType,
    index_element: ElementType,
    /// For each dimension that runs over windows: its size, and its stride in those three.
    batch: Vec<(usize, [isize; 3])>,
    /// For each component of an index: its offset, its greatest value, and its stride in the operand.
    components: Vec<(isize, i64, isize)>,
    /// The runs of one window: their offsets in the operand and in the windows, and their length.
    runs: Vec<[isize; 2]>,
    run: usize,
    direction: Direction,
}

#[derive(Clone, Copy)]
pub enum Direction {
    Gather,
    /// With the loop that combines updates into the operand, or none to replace its elements.
    Scatter(Option<Move>),
}

impl Indexed {
    /// None of the `types`, which are in the order of the `buffers`, is empty.
    pub fn new(indexing: &Indexing, buffers: [usize; 3], types: [Type; 3], direction: Direction) -> Self {
        let [operand, indices, windows] = types.map(Type::shape);
        let [in_operand, in_indices, in_windows] = [operand, indices, windows].map(strides);
        let sizes = indexing.window_sizes(operand, windows);
        let batch = indexing.index_dims(windows.len()).map(|(dim, index_dim)| {
            let paired = indexing.index_batch_dims.iter().position(|&other| other == index_dim);
            let own = paired.map_or(0, |at| in_operand[indexing.operand_batch_dims[at]]);
            (windows[dim], [own, in_indices[index_dim], in_windows[dim]])
        });
        let apart = in_indices.get(indexing.index_vector_dim).copied().unwrap_or(0);
        let component = |(at, &dim): (isize, &usize)| (at * apart, (operand[dim] - sizes[dim]) as i64, in_operand[dim]);
        let dims: Vec<_> = (0..)
            .zip(indexing.window_dim_of_operand(operand.len()))
            .filter_map(|(own, dim)| Some((own, dim?)))
            .collect();
        let steps = |stride: &dyn Fn(usize, usize) -> isize| -> Steps {
            dims.iter().map(|&(own, dim)| (windows[dim], stride(own, dim))).collect()
        };
        let [from, to] =
            [steps(&|own, _| in_operand[own]), steps(&|_, dim| in_windows[dim])].map(|steps| Offsets::new(&steps));
        let run = from.run.min(to.run);
        Self {
            buffers,
            element: types[0].element(),
            index_element: types[1].element(),
            batch: batch.filter(|&(size, _)| size != 1).collect(),
            components: (0..).zip(indexing.index_map.iter()).map(component).collect(),
            runs: from.table.iter().zip(&to.table).step_by(run).map(|(&from, &to)| [from, to]).collect(),
            run,
            direction,
        }
    }

    /// # Safety
    ///
    /// The buffers of `context` are those of the kernel that this was compiled for.
    pub unsafe fn run(&self, context: &Context) {
        let count: usize = self.batch.iter().map(|&(size, _)| size).product();
        // Updates of one element are combined in the order of the indices.
        let tasks = match self.direction {
            Direction::Gather => (count * self.runs.len() * (self.run + 8) / GRAIN).clamp(1, count.min(64)),
            Direction::Scatter(_) => 1,
        };
        context.spread(tasks, |task| {
            let (mut window, end) = (count * task / tasks, count * (task + 1) / tasks);
            let (length, step) = self.batch.last().copied().unwrap_or((1, [0; 3]));
            while window < end {
                let (mut offsets, mut rest) = ([0; 3], window);
                for &(size, strides) in self.batch.iter().rev() {
                    (0..3).for_each(|at| offsets[at] += (rest % size) as isize * strides[at]);
                    rest /= size;
                }
                let along = (length - window % length).min(end - window);
                for _ in 0..along {
                    // SAFETY: The offsets are those of a window.
                    unsafe { self.move_window(context, offsets) };
                    (0..3).for_each(|at| offsets[at] += step[at]);
                }
                window += along;
            }
        });
    }

    #[inline(always)]
    unsafe fn move_window(&self, context: &Context, [mut start, vector, place]: [isize; 3]) {
        let [operand, indices, windows] = self.buffers;
        let bytes = self.run * self.element.width();
        // SAFETY: A start is clamped, or else the window is dropped, so every run lies within the operand.
        unsafe {
            for &(offset, greatest, stride) in &self.components {
                let index = context.integer(indices, self.index_element, vector + offset);
                if matches!(self.direction, Direction::Scatter(_)) && !(0..=greatest).contains(&index) {
                    return;
                }
                start += index.clamp(0, greatest) as isize * stride;
            }
            for &[from, to] in &self.runs {
                let (held, own) =
                    (context.at(operand, self.element, start + from), context.at(windows, self.element, place + to));
                match self.direction {
                    Direction::Gather => copy(held, own, bytes),
                    Direction::Scatter(None) => copy(own, held, bytes),
                    Direction::Scatter(Some(combine)) => {
                        combine(context.arch, Rows { data: held, sizes: [1, self.run], strides: [0, 1] }, own)
                    }
                }
            }
        }
    }
}

/// Single elements are common, and not worth a call.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: The caller's ranges are valid and apart.
    unsafe {
        match bytes {
            2 => to.copy_from_nonoverlapping(from, 2),
            4 => to.copy_from_nonoverlapping(from, 4),
            8 => to.copy_from_nonoverlapping(from, 8),
            _ => to.copy_from_nonoverlapping(from, bytes),
        }
    }
}
