//! Copies a block of an operand into the order in which tiles read it.

use std::ops::Range;

use bytemuck::Zeroable;
use pulp::Arch;

use super::Side;
use super::tiles::Tile;
use crate::cpu::lanes::{SIDE, transpose};

/// The rows, or the steps, that are copied side by side.
const TOGETHER: usize = 16;

/// Copies the terms of each row next to each other, with zeros up to a whole group.
///
/// # Safety
///
/// The side's offsets from `data` lie within its operand, and `packed` and `starts` have room for the rows.
#[inline(always)]
pub unsafe fn left<T: Tile>(
    arch: Arch,
    (side, data): (&Side, *const T::In),
    rows: Range<usize>,
    terms: Range<usize>,
    (packed, apart): (*mut T::In, usize),
    starts: *mut T::Sum,
) {
    let (places, offsets) = (&side.free.table[rows.clone()], &side.terms.table[terms.clone()]);
    // SAFETY: The caller has these elements.
    unsafe {
        if side.terms.run >= 4 {
            for (at, length) in side.terms.runs(terms.clone()) {
                let (from, to) = (data.offset(side.terms.table[at]), packed.add(at - terms.start));
                for (row, &place) in places.iter().enumerate() {
                    to.add(row * apart).copy_from_nonoverlapping(from.offset(place), length);
                }
            }
        } else if side.free.run >= SIDE && size_of::<T::In>() == 4 {
            for (at, length) in side.free.runs(rows.clone()) {
                let term = |term: usize| data.offset(side.free.table[at] + offsets[term]).cast();
                transpose(arch, [offsets.len(), length], term, packed.add((at - rows.start) * apart).cast(), apart);
            }
        } else {
            for (group, places) in places.chunks(TOGETHER).enumerate() {
                for (at, &term) in offsets.iter().enumerate() {
                    for (row, &place) in (group * TOGETHER..).zip(places) {
                        *packed.add(row * apart + at) = *data.offset(place + term);
                    }
                }
            }
        }
        for row in 0..places.len() {
            let own = std::slice::from_raw_parts_mut(packed.add(row * apart), terms.len().next_multiple_of(T::GROUP));
            own[terms.len()..].fill(T::In::zeroed());
            *starts.add(row) = T::start(own);
        }
    }
}

/// Writes panel after panel: for each step, the group of terms of each column.
///
/// # Safety
///
/// As for [`left`], with room for whole panels.
#[inline(always)]
pub unsafe fn right<T: Tile>(
    arch: Arch,
    (side, data): (&Side, *const T::In),
    columns: Range<usize>,
    terms: Range<usize>,
    packed: *mut T::In,
) {
    let (panel, steps) = (T::LANES * T::VECTORS, terms.len().div_ceil(T::GROUP));
    let offsets = &side.terms.table[terms.clone()];
    let whole = offsets.len() / T::GROUP;
    // SAFETY: The caller has these elements.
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
        let run = side.terms.run;
        if T::GROUP * size_of::<T::In>() == 4 && run >= SIDE * T::GROUP && run.is_multiple_of(T::GROUP) {
            for (_, places, width, to) in panels {
                for (at, length) in side.terms.runs(terms.clone()) {
                    let column = |column: usize| data.offset(places[column] + side.terms.table[at]).cast();
                    let to = to.add((at - terms.start) * width).cast();
                    transpose(arch, [places.len(), length / T::GROUP], column, to, width);
                }
                for element in std::slice::from_raw_parts_mut(to, steps * width * T::GROUP) {
                    *element = T::right(*element);
                }
            }
            return;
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
