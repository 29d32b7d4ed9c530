//! Following a block of elements backwards through ops that only move them.

use num_integer::Integer;
use rustc_hash::FxHashMap;
use shardwright_graph::*;
use smallvec::SmallVec;

use super::position::{Mask, number};

/// The index `start + stride * k[variable]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Index {
    pub variable: usize,
    pub start: i64,
    pub stride: i64,
}

pub type Indices = SmallVec<[Index; 4]>;

/// A box of elements, one for each `k` below `counts`, of a value on one device.
#[derive(Debug)]
pub struct Block {
    pub counts: SmallVec<[i64; 4]>,
    /// Where each element is in the value that the block has been followed to.
    pub at: Indices,
    /// Other indices over the same variables, which stay in step when the block is cut.
    pub companion: Indices,
    pub position: usize,
    /// The op that combined each element with another on the way, if any.
    pub combined: Option<BinaryOp>,
}

/// Where a block comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Leaf {
    Value(Value),
    Constant(Literal),
}

pub type Leaves = SmallVec<[(Block, Leaf); 1]>;

/// For each permute of some per-device code, the rank that sends to each receiver.
pub struct Senders(FxHashMap<Intern<Collective>, FxHashMap<usize, usize>>);

/// A way backwards through one region.
pub struct Walk<'a> {
    pub region: &'a Region,
    /// Those of the region if it is per-device code, in which positions, masks and permutes have a meaning.
    pub senders: Option<&'a Senders>,
    /// The values that end the walk.
    pub stops: &'a (dyn Fn(Value) -> bool + Sync),
    /// Which operand to follow through the one op that may combine two elements.
    pub side: Option<usize>,
}

/// Where one step back takes a block.
enum Way {
    /// All of it goes on to this value.
    Whole(Value),
    /// Its parts have been queued.
    Parted,
}

impl Senders {
    pub fn of(code: &Region) -> Self {
        let mut permutes = FxHashMap::default();
        code.walk(&mut |_, node| {
            if let Op::Collective(collective) = node.op
                && let CollectiveKind::Permute(pairs) = collective.kind
            {
                permutes.entry(collective).or_insert_with(|| pairs.iter().map(|&(from, to)| (to, from)).collect());
            }
        });
        Self(permutes)
    }
}

impl Index {
    pub fn fixed(start: i64) -> Self {
        Self { variable: 0, start, stride: 0 }
    }
}

impl Clone for Block {
    /// A `SmallVec` clones item by item, which is several times as slow as a copy.
    fn clone(&self) -> Self {
        let (at, companion) = (Indices::from_slice(&self.at), Indices::from_slice(&self.companion));
        Self { counts: SmallVec::from_slice(&self.counts), at, companion, ..*self }
    }
}

impl Block {
    /// All of a value of `shape`.
    pub fn whole(shape: &[usize], position: usize) -> Self {
        let at: Indices = (0..shape.len()).map(|variable| Index { variable, start: 0, stride: 1 }).collect();
        let counts = shape.iter().map(|&size| size as i64).chain([1]).collect();
        let mut block = Self { counts, companion: at.clone(), at, position, combined: None };
        (0..shape.len()).for_each(|variable| block.restrict(variable, 0, 1, shape[variable] as i64));
        block
    }

    /// The least and the greatest value of an index.
    pub fn bounds(&self, index: Index) -> (i64, i64) {
        let last = index.start + index.stride * (self.counts[index.variable] - 1);
        (index.start.min(last), index.start.max(last))
    }

    /// Cuts the block into the parts whose index in `dim` is in `mask`, marked true, and the rest.
    pub fn cut(self, dim: usize, mask: Mask) -> SmallVec<[(Self, bool); 2]> {
        let Index { variable, start, stride } = self.at[dim];
        let holds =
            |index: i64| (mask.first..mask.end).contains(&index) && index.rem_euclid(mask.modulus) == mask.phase;
        let (least, greatest) = self.bounds(self.at[dim]);
        let is_inside = mask.modulus == 1 && mask.first <= least && greatest < mask.end;
        let mut parts = SmallVec::new();
        if stride == 0 || is_inside || greatest < mask.first || mask.end <= least {
            parts.push((self, holds(start)));
            return parts;
        }
        // Within each class of `k` the remainder is the same, and the mask is an interval.
        let (period, count) = (mask.modulus / mask.modulus.gcd(&stride), self.counts[variable]);
        for class in 0..period.min(count) {
            let (origin, pace, count) = (start + class * stride, stride * period, (count - class - 1) / period + 1);
            let (near, far) = if pace > 0 { (mask.first, mask.end) } else { (mask.end - 1, mask.first - 1) };
            let [enter, leave] = [near, far].map(|border| Integer::div_ceil(&(border - origin), &pace).clamp(0, count));
            for (first, end) in [(0, enter), (enter, leave.max(enter)), (leave.max(enter), count)]
                .into_iter()
                .filter(|(first, end)| first < end)
            {
                let mut part = self.clone();
                part.restrict(variable, class + first * period, period, end - first);
                parts.push((part, holds(origin + first * pace)));
            }
        }
        parts
    }

    /// Keeps `count` values of a variable, `step` apart.
    fn restrict(&mut self, variable: usize, first: i64, step: i64, count: i64) {
        self.counts[variable] = count;
        for index in self
            .at
            .iter_mut()
            .chain(&mut self.companion)
            .filter(|index| index.variable == variable && index.stride != 0)
        {
            let start = index.start + index.stride * first;
            *index =
                if count == 1 { Index::fixed(start) } else { Index { variable, start, stride: index.stride * step } };
        }
    }

    /// Changes the index in `dim` from `i` to `offset + i * scale`.
    pub fn map(&mut self, dim: usize, offset: i64, scale: i64) {
        let index = &mut self.at[dim];
        (index.start, index.stride) = (offset + index.start * scale, index.stride * scale);
    }

    /// The part of the block within a box, moved to the box's own indices. The other parts go to `outside`.
    fn cut_box(mut self, starts: &[i64], sizes: &[usize], mut outside: impl FnMut(Self)) -> Option<Self> {
        for (dim, (&start, &size)) in starts.iter().zip(sizes).enumerate() {
            let ((least, greatest), end) = (self.bounds(self.at[dim]), start + size as i64);
            if least < start || end <= greatest {
                let mut inside = None;
                for (part, is_inside) in self.cut(dim, Mask::range(start, end)) {
                    if is_inside { inside = Some(part) } else { outside(part) }
                }
                self = inside?;
            }
        }
        starts.iter().enumerate().for_each(|(dim, &start)| self.map(dim, -start, 1));
        Some(self)
    }
}

impl Walk<'_> {
    /// The parts of `block` of `value`, each with where it comes from.
    pub fn leaves(&self, mut value: Value, mut block: Block) -> Leaves {
        let (mut pending, mut leaves) = (Vec::new(), Leaves::new());
        loop {
            if let Some(leaf) = self.follow(value, &mut block, &mut pending) {
                if matches!(leaf, Leaf::Constant(_)) {
                    block.at.clear();
                }
                leaves.push((block, leaf));
            }
            let Some(next) = pending.pop() else { return leaves };
            (value, block) = next;
        }
    }

    /// Takes `block` back to its leaf, or until it is cut into parts that are left in `pending`.
    fn follow(&self, mut value: Value, block: &mut Block, pending: &mut Vec<(Value, Block)>) -> Option<Leaf> {
        loop {
            let (node, stops) = (self.region.definition(value), (self.stops)(value));
            if stops && self.senders.is_some() {
                return Some(Leaf::Value(value));
            }
            if let Some(literal) = self.region.splat(value) {
                return Some(Leaf::Constant(literal.clone()));
            }
            match if stops { None } else { self.step(node, block, pending) } {
                Some(Way::Whole(next)) => value = next,
                Some(Way::Parted) => return None,
                None => return Some(self.dead_end(node, block).unwrap_or(Leaf::Value(value))),
            }
        }
    }

    /// A device that a permute sends nothing gets zeros.
    fn dead_end(&self, node: &Node, block: &Block) -> Option<Leaf> {
        let zeros = || Leaf::Constant(Literal::from_integers(self.region.ty(node.result()).element(), [0]));
        self.sender(node, block.position)?.is_none().then(zeros)
    }

    /// For a permute, the device that sends to `position`, if any does.
    fn sender(&self, node: &Node, position: usize) -> Option<Option<usize>> {
        let Op::Collective(collective) = node.op else { return None };
        let Groups::Axes(axes) = collective.groups else { return None };
        let sender = self.senders?.0.get(&collective)?.get(&axes.index(position));
        (node.operands.len() == 1).then(|| sender.map(|&sender| axes.with_index(position, sender)))
    }

    /// Moves `block` of a node's result to the operand that it comes from, or adds its parts to `next`. It stays as it is
    /// if the node does more than move elements.
    fn step(&self, node: &Node, block: &mut Block, next: &mut Vec<(Value, Block)>) -> Option<Way> {
        let operands = &node.operands;
        let shape = |at: usize| self.region.ty(operands[at]).shape();
        match node.op {
            Op::Slice(dims) => {
                dims.iter().enumerate().for_each(|(dim, slice)| block.map(dim, slice.start as i64, slice.stride as i64))
            }
            Op::Reverse(dims) => dims.iter().for_each(|&dim| block.map(dim, shape(0)[dim] as i64 - 1, -1)),
            Op::DynamicSlice => {
                let starts = self.starts(node, node.result(), block.position)?;
                starts.iter().enumerate().for_each(|(dim, &start)| block.map(dim, start, 1));
            }
            Op::Broadcast(dims) => {
                block.at = dims
                    .iter()
                    .zip(shape(0))
                    .map(|(&dim, &size)| if size == 1 { Index::fixed(0) } else { block.at[dim] })
                    .collect();
            }
            Op::Collective(_) => block.position = self.sender(node, block.position)??,
            Op::Binary(op) if self.senders.is_some() && block.combined.is_none() => {
                let operand = operands[self.side?];
                block.combined = Some(op);
                return Some(Way::Whole(operand));
            }
            Op::Select if self.senders.is_some() => {
                let (dim, mask) = Mask::of(self.region, operands[0], block.position)?;
                let parts = block.clone().cut(dim, mask).into_iter();
                next.extend(parts.map(|(part, holds)| (operands[if holds { 1 } else { 2 }], part)));
                return Some(Way::Parted);
            }
            Op::Concatenate(dim) => {
                let (mut start, (least, greatest)) = (0, block.bounds(block.at[dim]));
                for (at, &operand) in operands.iter().enumerate() {
                    let end = start + shape(at)[dim] as i64;
                    if start <= greatest && least < end {
                        for (mut part, _) in
                            block.clone().cut(dim, Mask::range(start, end)).into_iter().filter(|(_, holds)| *holds)
                        {
                            part.map(dim, -start, 1);
                            next.push((operand, part));
                        }
                    }
                    start = end;
                }
                return Some(Way::Parted);
            }
            Op::Pad(dims) => {
                pad(node, &dims, shape(0), block.clone(), next);
                return Some(Way::Parted);
            }
            Op::DynamicUpdateSlice | Op::Scatter(..) => return self.update(node, block, next),
            _ => return None,
        }
        Some(Way::Whole(operands[0]))
    }

    fn update(&self, node: &Node, block: &Block, next: &mut Vec<(Value, Block)>) -> Option<Way> {
        let (whole, update) = (node.operands[0], node.operands[if node.op == Op::DynamicUpdateSlice { 1 } else { 2 }]);
        let starts = self.starts(node, update, block.position)?;
        let (dims, combined): (SmallVec<[_; 6]>, _) = match node.op {
            Op::Scatter(indexing, combiner) => {
                let combined = if let Combiner::Binary(op) = combiner {
                    Some((op, self.side.filter(|_| block.combined.is_none())?))
                } else {
                    None
                };
                (indexing.window_dim_of_operand(starts.len()).collect(), combined)
            }
            _ => ((0..starts.len()).map(Some).collect(), None),
        };
        let sizes: Shape = dims.iter().map(|dim| dim.map_or(1, |dim| self.region.ty(update).shape()[dim])).collect();
        let misses = |((&index, &start), &size): ((&Index, &i64), &usize)| {
            let (least, greatest) = block.bounds(index);
            greatest < start || start + size as i64 <= least
        };
        if block.at.iter().zip(&starts).zip(&sizes).any(misses) {
            return Some(Way::Whole(whole));
        }
        let inside = block.clone().cut_box(&starts, &sizes, |part| next.push((whole, part)));
        next.extend(inside.map(|mut part| {
            part.combined = part.combined.or(combined.map(|(op, _)| op));
            if matches!(combined, Some((_, 0))) {
                starts.iter().enumerate().for_each(|(dim, &start)| part.map(dim, start, 1));
                return (whole, part);
            }
            part.at = part.at.iter().zip(&dims).filter_map(|(&index, dim)| dim.map(|_| index)).collect();
            (update, part)
        }));
        Some(Way::Parted)
    }

    /// The clamped starts of a node's one window.
    fn starts(&self, node: &Node, window: Value, position: usize) -> Option<SmallVec<[i64; 6]>> {
        if self.senders.is_none() {
            return Some(fixed_starts(self.region, node)?.iter().map(|&start| start as i64).collect());
        }
        let (whole, window) = (self.region.ty(node.operands[0]).shape(), self.region.ty(window).shape());
        let starts =
            node.operands[node.operands.len().checked_sub(whole.len())?..].iter().zip(whole.iter().zip(window));
        let start = |(&start, (whole, window)): (&Value, (&usize, &usize))| {
            // Whatever it is, a start is clamped to zero if the window is the whole dimension.
            if whole == window {
                return Some(0);
            }
            Some(number(self.region, start, position)?.clamp(0, (whole - window) as i64))
        };
        starts.map(start).collect::<Option<_>>().filter(|_| !matches!(node.op, Op::Scatter(..)))
    }
}

fn pad(node: &Node, dims: &[PadDim], shape: &[usize], block: Block, next: &mut Vec<(Value, Block)>) {
    let mut inside = vec![block];
    for (dim, padding) in dims.iter().enumerate().filter(|(_, padding)| **padding != PadDim::NONE) {
        let (first, modulus) = (padding.low, padding.interior as i64 + 1);
        let mask = Mask {
            first,
            end: first + (shape[dim] as i64 - 1) * modulus + 1,
            modulus,
            phase: first.rem_euclid(modulus),
        };
        for (mut part, holds) in std::mem::take(&mut inside).into_iter().flat_map(|block| block.cut(dim, mask)) {
            if holds {
                let index = &mut part.at[dim];
                (index.start, index.stride) = ((index.start - first) / modulus, index.stride / modulus);
                inside.push(part);
            } else {
                next.push((node.operands[1], Block { at: Indices::new(), ..part }));
            }
        }
    }
    next.extend(inside.into_iter().map(|part| (node.operands[0], part)));
}
