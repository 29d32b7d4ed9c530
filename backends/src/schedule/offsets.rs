//! Addresses for buffers, so that those that are live together do not overlap.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use cranelift_entity::SecondaryMap;
use smallvec::{SmallVec, smallvec};

use super::{BufferId, Slot, TaskGraph};

/// After so many rounds without a gap, the search for one skips half of the addresses that are left. Otherwise each of
/// many buffers that live together would step over all the others.
const PATIENCE: usize = 64;
/// The further rounds that all buffers together may take before anything is skipped, since that can waste memory.
const SPARE_ROUNDS: usize = 1 << 20;

/// Runs of addresses with gaps between them: the end of each, by its start.
#[derive(Clone, Default)]
struct Runs(BTreeMap<u64, u64>);

/// The addresses that are taken in a span of slots: a node of a segment tree.
#[derive(Clone, Default)]
struct Span {
    /// By buffers that live through all of it, and not through all of the span above.
    throughout: Runs,
    /// By those, and by all buffers of the spans below.
    at_times: Runs,
}

/// Each buffer's offset, and one past the highest address. The largest buffer goes first, each into the lowest gap
/// that is soon found.
pub(super) fn assign(graph: &TaskGraph, slots: &[Slot]) -> (SecondaryMap<BufferId, u64>, u64) {
    assign_within(graph, slots, PATIENCE, SPARE_ROUNDS)
}

pub(super) fn assign_within(
    graph: &TaskGraph,
    slots: &[Slot],
    patience: usize,
    mut spare: usize,
) -> (SecondaryMap<BufferId, u64>, u64) {
    let lives = lives(graph, slots);
    let sized = graph.buffers.iter().filter(|&(_, &bytes)| bytes > 0);
    let mut largest_first: Vec<_> = sized.filter_map(|(id, &bytes)| Some((bytes, lives[id]?, id))).collect();
    // Of equal buffers the longest lived goes first, so that short lives do not cut up the space.
    largest_first.sort_by_key(|&(bytes, (first, last), _)| Reverse((bytes, last - first)));

    let (mut offsets, mut extent) = (SecondaryMap::new(), 0);
    let leaves = (slots.len() + 1).next_power_of_two();
    let mut tree = vec![Span::default(); 2 * leaves];
    let (mut inside, mut above) = (Vec::new(), Vec::new());
    for (bytes, (first, last), id) in largest_first {
        cover(leaves + first as usize..leaves + last as usize + 1, &mut inside, &mut above);
        let taken = inside.iter().map(|&at| &tree[at].at_times).chain(above.iter().map(|&at| &tree[at].throughout));
        let mut offset = 0;
        // Moving up to clear one span may run into a buffer of another, so go round until all agree.
        let highest = |address| taken.clone().map(|runs| runs.end_before(address)).max().unwrap_or(0);
        for round in 1usize.. {
            let tried = offset;
            offset = taken.clone().fold(offset, |offset, runs| runs.end_before(offset + bytes).max(offset));
            if offset == tried {
                break;
            } else if round >= patience && spare > 0 {
                spare -= 1;
            } else if round >= patience {
                offset = highest(offset.midpoint(highest(u64::MAX))).max(offset);
            }
        }
        inside.iter().for_each(|&at| tree[at].throughout.add(offset..offset + bytes));
        inside.iter().chain(&above).for_each(|&at| tree[at].at_times.add(offset..offset + bytes));
        offsets[id] = offset;
        extent = extent.max(offset + bytes);
    }
    (offsets, extent)
}

/// Finds the fewest spans that make up `leaves`, and the spans `above` any of those. Span `i` is above `2i` and `2i + 1`.
fn cover(leaves: Range<usize>, inside: &mut Vec<usize>, above: &mut Vec<usize>) {
    inside.clear();
    above.clear();
    let mut pending: SmallVec<[_; 32]> = smallvec![(1usize, leaves.start.ilog2())];
    while let Some((span, height)) = pending.pop() {
        let (start, end) = (span << height, (span + 1) << height);
        if leaves.start <= start && end <= leaves.end {
            inside.push(span);
        } else if leaves.start < end && start < leaves.end {
            above.push(span);
            pending.extend([(2 * span, height - 1), (2 * span + 1, height - 1)]);
        }
    }
}

impl Runs {
    /// The end of the last run that starts before `address`, or zero.
    fn end_before(&self, address: u64) -> u64 {
        self.0.range(..address).next_back().map_or(0, |(_, &end)| end)
    }

    fn add(&mut self, mut new: Range<u64>) {
        while let Some((&start, &end)) = self.0.range(..=new.end).next_back().filter(|&(_, &end)| new.start <= end) {
            new = new.start.min(start)..new.end.max(end);
            if start == new.start {
                break;
            }
            self.0.remove(&start);
        }
        self.0.insert(new.start, new.end);
    }
}

/// The bytes of the buffers that are live in each slot.
pub(super) fn live_bytes(graph: &TaskGraph, slots: &[Slot]) -> impl Iterator<Item = u64> {
    let mut changes = vec![0i64; slots.len() + 2];
    for (id, life) in lives(graph, slots).iter() {
        if let Some((first, last)) = *life {
            changes[first as usize] += graph.buffers[id] as i64;
            changes[last as usize + 1] -= graph.buffers[id] as i64;
        }
    }
    changes.into_iter().scan(0, |bytes, change| {
        *bytes += change;
        Some(*bytes as u64)
    })
}

/// The first and the last slot in which each buffer is used.
fn lives(graph: &TaskGraph, slots: &[Slot]) -> SecondaryMap<BufferId, Option<(u32, u32)>> {
    let mut lives = SecondaryMap::<BufferId, Option<(u32, u32)>>::with_capacity(graph.buffers.len());
    let uses = slots.iter().map(|slot| &*graph.tasks[slot.task()].buffers).chain([&*graph.kept]);
    for (buffers, at) in uses.zip(0..) {
        buffers.iter().for_each(|&buffer| lives[buffer].get_or_insert((at, at)).1 = at);
    }
    lives
}
