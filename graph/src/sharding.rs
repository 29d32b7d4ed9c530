//! Where the parts of a value live, and the constraints that a user puts on that.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{Axes, Axis, BinaryOp, Intern, List, Shape, Type};

/// How a tensor is spread over the mesh, interned.
///
/// Dimension `d` of size `n` is cut into `dims[d].size()` tiles of `n.div_ceil(tiles)` elements, and a device holds
/// tile `dims[d].index(position)`. What a tile holds past the end of the tensor is padding, and may be anything.
/// Devices that differ along unreduced axes hold terms that still have to be combined. Along every other axis they
/// hold copies.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Layout(Intern<LayoutData>);

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
struct LayoutData {
    dims: SmallVec<[Axes; 6]>,
    unreduced: Axes,
    reduction: BinaryOp,
    order: List<usize>,
}

/// A layout with Shardy's constraints on how propagation may extend it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ShardingData {
    /// The axes that are already decided.
    pub layout: Layout,
    /// Bit `d` is set if dimension `d` may be split further.
    pub open: u64,
    /// Each dimension's priority, lower first; empty if all are zero.
    pub priorities: List<u32>,
    /// The axes that may not split the value.
    pub replicated: Axes,
}

/// An interned sharding annotation.
pub type Sharding = Intern<ShardingData>;

/// The memory that holds a value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum MemorySpace {
    /// The accelerator's own memory.
    #[default]
    Device,
    /// The memory of the device's host.
    Host,
}

/// A set of mesh positions, as sorted runs. The default is every device of the enclosing region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceSet(List<(usize, usize)>);

/// The devices and the memory that hold a value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Placement {
    /// The devices that hold a part of it.
    pub devices: DeviceSet,
    /// Their memory that it is in.
    pub memory: MemorySpace,
}

impl Layout {
    /// A layout with the given axes for each dimension.
    pub fn new(dims: impl IntoIterator<Item = Axes>) -> Self {
        let dims = dims.into_iter().collect();
        Self(Intern::new(LayoutData { dims, unreduced: Axes::NONE, reduction: BinaryOp::Add, order: List::EMPTY }))
    }

    /// The whole tensor on every device.
    pub fn replicated(rank: usize) -> Self {
        Self::new(std::iter::repeat_n(Axes::NONE, rank))
    }

    /// The axes that split each dimension.
    #[inline]
    pub fn dims(self) -> &'static [Axes] {
        &self.0.as_ref().dims
    }

    /// The axes along which devices hold terms to be combined, in mesh order.
    pub fn unreduced(self) -> Axes {
        self.0.unreduced
    }

    /// The op that combines the terms.
    pub fn reduction(self) -> BinaryOp {
        self.0.reduction
    }

    /// For a layout on a mesh with another device order: the device at position `order[p]` holds what position `p`
    /// would hold. Empty otherwise.
    pub fn order(self) -> List<usize> {
        self.0.order
    }

    /// The axes that split any dimension, in mesh order.
    pub fn split_axes(self) -> Axes {
        let mut axes = SmallVec::<[Axis; 6]>::new();
        self.dims().iter().for_each(|dim| axes.extend_from_slice(dim));
        axes.sort_unstable_by(|a, b| b.cmp(a));
        axes.into_iter().collect()
    }

    /// The axes along which devices hold different data, in mesh order.
    pub fn used_axes(self) -> Axes {
        self.split_axes().union(self.unreduced())
    }

    /// Whether every device holds the whole, finished tensor.
    pub fn is_replicated(self) -> bool {
        self.unreduced().is_empty() && self.dims().iter().all(|axes| axes.is_empty())
    }

    /// The same layout with other axes on every dimension.
    pub fn with_dims(self, dims: impl IntoIterator<Item = Axes>) -> Self {
        let dims: SmallVec<_> = dims.into_iter().collect();
        if dims == self.0.dims { self } else { Self(Intern::new(LayoutData { dims, ..*self.0 })) }
    }

    /// The same layout with other axes on one dimension.
    pub fn with_dim(self, dimension: usize, axes: Axes) -> Self {
        self.with_dims(self.dims().iter().enumerate().map(|(at, &old)| if at == dimension { axes } else { old }))
    }

    /// The same tiles, holding terms that `reduction` combines along `axes`.
    pub fn with_unreduced(self, axes: Axes, reduction: BinaryOp) -> Self {
        let (unreduced, reduction) = (axes.sorted(), if axes.is_empty() { BinaryOp::Add } else { reduction });
        if (unreduced, reduction) == (self.unreduced(), self.reduction()) {
            return self;
        }
        Self(Intern::new(LayoutData { unreduced, reduction, ..(*self.0).clone() }))
    }

    /// The same tiles with their terms combined.
    pub fn reduced(self) -> Self {
        self.with_unreduced(Axes::NONE, BinaryOp::Add)
    }

    /// The same layout in another device order; see [`Layout::order`].
    pub fn with_order(self, order: List<usize>) -> Self {
        let changes_nothing = self.is_replicated() || order.iter().copied().eq(0..order.len());
        Self(Intern::new(LayoutData { order: if changes_nothing { List::EMPTY } else { order }, ..(*self.0).clone() }))
    }

    /// The shape of one device's tile of a tensor of `shape`.
    pub fn tile_shape(self, shape: &[usize]) -> Shape {
        shape.iter().zip(self.dims()).map(|(size, axes)| size.div_ceil(axes.size())).collect()
    }

    /// The type of one device's tile.
    pub fn tile_type(self, ty: Type) -> Type {
        ty.with_shape(&self.tile_shape(ty.shape()))
    }

    /// The type of all tiles together, with their padding.
    pub fn padded_type(self, ty: Type) -> Type {
        let sizes = ty.shape().iter().zip(self.dims()).map(|(size, axes)| size.next_multiple_of(axes.size()));
        ty.with_shape(&sizes.collect::<Shape>())
    }

    /// Where the tile of the device at `position` starts in a tensor of `shape`. It may be past the end.
    pub fn tile_start(self, shape: &[usize], position: usize) -> Shape {
        let position = self.order().iter().position(|&holder| holder == position).unwrap_or(position);
        self.tile_shape(shape).iter().zip(self.dims()).map(|(tile, axes)| tile * axes.index(position)).collect()
    }

    /// Whether no tile of a tensor of `shape` has padding.
    pub fn divides(self, shape: &[usize]) -> bool {
        shape.iter().zip(self.dims()).all(|(size, axes)| size.is_multiple_of(axes.size()))
    }

    /// The annotation that allows exactly this layout.
    pub fn closed(self) -> Sharding {
        Intern::new(ShardingData { layout: self, open: 0, priorities: List::EMPTY, replicated: Axes::NONE })
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.dims().fmt(f)?;
        if !self.unreduced().is_empty() {
            write!(f, " {}{:?}", self.reduction().name(), self.unreduced())?;
        }
        if !self.order().is_empty() {
            write!(f, " order{:?}", self.order())?;
        }
        Ok(())
    }
}

impl ShardingData {
    /// Whether `dimension` may be split further.
    pub fn is_open(&self, dimension: usize) -> bool {
        self.open >> dimension & 1 == 1
    }

    /// The priority of `dimension`, lower first.
    pub fn priority(&self, dimension: usize) -> u32 {
        self.priorities.get(dimension).copied().unwrap_or(0)
    }
}

impl DeviceSet {
    /// Every device of the enclosing region.
    pub const ALL: Self = Self(List::EMPTY);

    /// The devices at `positions`, of which there must be at least one.
    pub fn only(positions: impl IntoIterator<Item = usize>) -> Self {
        let mut positions: Vec<_> = positions.into_iter().collect();
        positions.sort_unstable();
        Self(positions.chunk_by(|a, b| b - a <= 1).map(|run| (run[0], run[run.len() - 1] + 1)).collect())
    }

    /// The runs of positions, where the enclosing region has `devices`.
    pub fn runs(self, devices: usize) -> impl Iterator<Item = Range<usize>> {
        let all = (self == Self::ALL).then_some(0..devices);
        self.0.as_slice().iter().map(|&(start, end)| start..end).chain(all)
    }

    /// Whether the device at `position` is in the set.
    pub fn contains(self, position: usize) -> bool {
        self.runs(usize::MAX).any(|run| run.contains(&position))
    }
}
