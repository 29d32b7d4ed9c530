//! Moved elements: each block of a per-device value is followed back to the tiles that it came from, and the same
//! block of the original value must lead to the same elements.
//!
//! Blocks are as large as the masks and borders allow, so the work does not grow with the tensor. Devices are tried
//! one by one only along the axes that the code or the movement depends on.

use std::ops::Range;

use rayon::prelude::*;
use shardwright_graph::*;
use smallvec::SmallVec;

use super::block::{Block, Index, Leaf, Leaves, Walk};
use super::position::Mask;
use super::{Flaw, Frame, Shared, Verdict, require};
use crate::witness::Tile;

/// Fewer devices are not worth a task of their own.
const DEVICES_IN_TASK: usize = 32;

/// What a per-device value must hold of an original one.
pub struct Extent {
    pub spans: SmallVec<[Span; 4]>,
    /// The layout whose terms it holds.
    pub terms: Layout,
    /// What it holds where a span is filled.
    pub fill: Option<Fill>,
}

/// In one dimension of `length`, each index `i` in `own` is the original's `first + coordinate * step + i`.
#[derive(Clone, PartialEq, Eq)]
pub struct Span {
    pub axes: Axes,
    pub first: i64,
    pub step: i64,
    pub own: Range<i64>,
    pub length: usize,
    /// Whether all other indices, and those past the original's ends, hold the fill. Otherwise they hold anything.
    pub is_filled: bool,
}

pub enum Fill {
    Constant(Literal),
    /// A scalar of the original program.
    Scalar(Value),
}

impl Extent {
    /// A tile in `layout`.
    pub fn of(layout: Layout, ty: Type) -> Self {
        let span = |(&axes, length): (&Axes, usize)| Span {
            axes,
            first: 0,
            step: length as i64,
            own: 0..length as i64,
            length,
            is_filled: false,
        };
        Self {
            spans: layout.dims().iter().zip(layout.tile_shape(ty.shape())).map(span).collect(),
            terms: layout,
            fill: None,
        }
    }
}

/// One comparison of a per-device value with an original one.
struct Comparison<'a> {
    frame: &'a Frame<'a>,
    value: Value,
    extent: &'a Extent,
    premises: &'a [Tile],
    side: Option<usize>,
    /// No original value before this one is looked into.
    floor: Value,
}

impl Frame<'_> {
    /// Checks that `tile` follows from `premises` by moving elements.
    pub(super) fn moved(&self, shared: &Shared, premises: &[Tile], tile: Tile, code: &[NodeId]) -> Verdict {
        let extent = Extent::of(tile.layout, self.source.ty(tile.value));
        let is_premise = premises.iter().any(|premise| premise.value == tile.value);
        let combines =
            !is_premise && matches!(self.source.definition(tile.value).op, Op::Scatter(_, Combiner::Binary(_)));
        let sides: &[_] = if combines { &[Some(0), Some(1)] } else { &[None] };
        sides
            .iter()
            .try_for_each(|&side| self.comparison(tile.value, &extent, premises, side).run(shared, tile.local, code))
    }

    /// Checks that `local` holds `extent` of the value that `tile` is a tile of.
    pub(super) fn holds(
        &self,
        shared: &Shared,
        local: Value,
        tile: &Tile,
        extent: &Extent,
        premises: &[Tile],
        code: &[NodeId],
    ) -> Verdict {
        if local == tile.local && extent.spans == Extent::of(tile.layout, self.source.ty(tile.value)).spans {
            return Ok(());
        }
        self.comparison(tile.value, extent, premises, None).run(shared, local, code)
    }

    fn comparison<'a>(
        &'a self,
        value: Value,
        extent: &'a Extent,
        premises: &'a [Tile],
        side: Option<usize>,
    ) -> Comparison<'a> {
        let tensors = premises.iter().map(|tile| tile.value).filter(|&value| self.source.ty(value).rank() > 0);
        let floor =
            if premises.iter().any(|tile| tile.value == value) { value } else { tensors.min().unwrap_or_default() };
        Comparison { frame: self, value, extent, premises, side, floor }
    }
}

impl Comparison<'_> {
    fn run(&self, shared: &Shared, local: Value, code: &[NodeId]) -> Verdict {
        let (spans, whole) = (&self.extent.spans, self.frame.source.ty(self.value));
        let (ty, lengths): (_, Shape) = (self.frame.local.ty(local), spans.iter().map(|span| span.length).collect());
        require(ty == whole.with_shape(&lengths) && self.extent.terms.order().is_empty(), Flaw::Layout)?;
        if ty.elements() == 0 {
            return Ok(());
        }
        let stops = |value: Value| self.premises.iter().any(|tile| tile.local == value);
        let walk = Walk { region: self.frame.local, senders: Some(&shared.senders), stops: &stops, side: self.side };
        let axes = self.axes_that_matter(shared, code);
        let is_right = |rank: usize| {
            let position = axes.with_index(0, rank);
            self.blocks(position).into_iter().all(|(block, is_filled)| {
                walk.leaves(local, block).iter().all(|(part, leaf)| self.is_right(part, leaf, position, is_filled))
            })
        };
        require((0..axes.size()).into_par_iter().with_min_len(DEVICES_IN_TASK).all(is_right), Flaw::Element)
    }

    /// The blocks of a device's value that must hold something, each with whether that is the fill. Their companion
    /// indices are those of the original.
    fn blocks(&self, position: usize) -> Vec<(Block, bool)> {
        let (spans, whole) = (&self.extent.spans, self.frame.source.ty(self.value).shape());
        let mut blocks =
            vec![(Block::whole(&spans.iter().map(|span| span.length).collect::<Shape>(), position), false)];
        for (dim, span) in spans.iter().enumerate() {
            let offset = span.first + span.axes.index(position) as i64 * span.step;
            let real = Mask::range(span.own.start.max(-offset), span.own.end.min(whole[dim] as i64 - offset));
            for (block, is_filled) in std::mem::take(&mut blocks) {
                for (mut part, is_real) in
                    block.cut(dim, real).into_iter().filter(|(_, is_real)| *is_real || span.is_filled)
                {
                    part.companion[dim].start += offset;
                    blocks.push((part, is_filled || !is_real));
                }
            }
        }
        blocks
    }

    /// Whether a part of the value on the device at `position`, which comes from `leaf`, is what it must be.
    fn is_right(&self, part: &Block, leaf: &Leaf, position: usize, is_filled: bool) -> bool {
        let Leaf::Value(local) = *leaf else {
            return (is_filled || self.extent.terms.unreduced().is_empty())
                && self.matches(part.clone(), leaf, is_filled);
        };
        self.premises.iter().filter(|tile| tile.local == local).any(|tile| {
            let (shape, layout, terms) = (self.frame.source.ty(tile.value).shape(), tile.layout, self.extent.terms);
            let mut block = part.clone();
            layout
                .tile_start(shape, part.position)
                .iter()
                .enumerate()
                .for_each(|(dim, &start)| block.map(dim, start as i64, 1));
            let is_real = block.at.iter().zip(shape).all(|(&index, &size)| block.bounds(index).1 < size as i64);
            let same_term = (layout.unreduced(), layout.reduction()) == (terms.unreduced(), terms.reduction())
                && [layout.unreduced(), self.frame.manual]
                    .iter()
                    .all(|axes| axes.index(position) == axes.index(part.position));
            let combined = block.combined.take();
            let leaves = self.original(tile.value, block, None);
            let is_plain_fill =
                is_filled && layout.is_replicated() && matches!(self.extent.fill, Some(Fill::Constant(_)));
            is_real
                && (same_term || is_plain_fill)
                && leaves.iter().all(|(block, leaf)| self.matches(Block { combined, ..block.clone() }, leaf, is_filled))
        })
    }

    /// Whether the original elements at a block's companion indices come from `leaf`, at the block's own indices.
    fn matches(&self, mut block: Block, leaf: &Leaf, is_filled: bool) -> bool {
        std::mem::swap(&mut block.at, &mut block.companion);
        let combined = block.combined.take();
        let value = match (is_filled, &self.extent.fill) {
            (false, _) => self.value,
            (true, Some(Fill::Scalar(scalar))) => {
                block.at.clear();
                *scalar
            }
            (true, Some(Fill::Constant(literal))) => {
                return combined.is_none() && *leaf == Leaf::Constant(literal.clone());
            }
            (true, None) => return false,
        };
        let parts = self.original(value, block, self.side);
        parts.iter().all(|(part, own)| own == leaf && part.at == part.companion && part.combined == combined)
    }

    fn original(&self, value: Value, block: Block, side: Option<usize>) -> Leaves {
        let source = self.frame.source;
        let combines = |at: Value| matches!(source.definition(at).op, Op::Scatter(_, Combiner::Binary(_)));
        let stops = |at: Value| at <= self.floor || (at != value && combines(at));
        Walk { region: source, senders: None, stops: &stops, side }.leaves(value, block)
    }

    /// The axes along which devices may differ in more than the data of their tiles. Along the others, a dimension is
    /// split alike in all tiles, and neither program treats one of its indices differently from another.
    fn axes_that_matter(&self, shared: &Shared, code: &[NodeId]) -> Axes {
        let (source, spans) = (self.frame.source, &self.extent.spans);
        let mut all = SmallVec::<[Axes; 8]>::new();
        for &id in code {
            match self.frame.local[id].op {
                Op::AxisIndex(axes) => all.push(axes),
                Op::Collective(collective) if let Groups::Axes(axes) = collective.groups => all.push(axes),
                _ => {}
            }
        }
        let (shape, plain) =
            (source.ty(self.value).shape(), Extent::of(self.extent.terms, source.ty(self.value)).spans);
        let leaves = self.original(self.value, Block::whole(shape, 0), self.side);
        let is_untouched = |dim: usize| {
            let is_straight =
                |index: &Index| index.stride == 0 || index.variable != dim || (index.start, index.stride) == (0, 1);
            spans[dim] == plain[dim]
                && leaves
                    .iter()
                    .all(|(block, _)| block.counts[dim] == shape[dim] as i64 && block.at.iter().all(is_straight))
        };
        let untouched: SmallVec<[(usize, Axes); 4]> =
            (0..shape.len()).filter(|&dim| is_untouched(dim)).map(|dim| (shape[dim], spans[dim].axes)).collect();
        all.extend((0..shape.len()).filter(|&dim| !is_untouched(dim)).map(|dim| spans[dim].axes));
        for tile in self
            .premises
            .iter()
            .filter(|tile| !self.premises.iter().any(|other| other.value == self.value) || tile.value == self.value)
        {
            let dims: SmallVec<[_; 4]> =
                source.ty(tile.value).shape().iter().copied().zip(tile.layout.dims().iter().copied()).collect();
            all.extend(dims.iter().filter(|dim| !untouched.contains(dim)).map(|&(_, axes)| axes));
            all.extend(untouched.iter().filter(|dim| !dims.is_empty() && !dims.contains(dim)).map(|&(_, axes)| axes));
        }
        let mut matter = all.iter().fold(Axes::NONE, |matter, &axes| matter.union(axes));
        // An axis that shares a digit with one that matters is tried whole.
        let others = spans.iter().map(|span| span.axes).chain([self.extent.terms.unreduced(), self.frame.manual]);
        all.extend(others.filter(|axes| axes.overlaps(matter)));
        matter = all.iter().fold(matter, |matter, &axes| matter.union(axes));
        if all.iter().all(|&axes| matter.contains(axes)) { matter } else { Axes::all(shared.devices) }
    }
}
