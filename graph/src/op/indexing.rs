//! The attributes of ops that pick elements by position.

use serde::{Deserialize, Serialize};

use crate::{Dims, List, Shape};

/// One dimension of a slice: result index `i` reads `start + i * stride`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SliceDim {
    /// The first index.
    pub start: usize,
    /// The distance between indices.
    pub stride: usize,
}

/// One dimension of a pad. Negative edges remove elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PadDim {
    /// Elements added before the first.
    pub low: i64,
    /// Elements added after the last.
    pub high: i64,
    /// Elements added between neighbours.
    pub interior: usize,
}

/// One dimension of a sliding window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WindowDim {
    /// The elements in a window. In a convolution it equals the kernel's size.
    pub size: usize,
    /// The distance between windows.
    pub stride: usize,
    /// The distance between a window's elements.
    pub dilation: usize,
    /// The padding of the input; `interior` is one less than its dilation.
    pub padding: PadDim,
    /// Whether a convolution reads the window backwards.
    pub reversed: bool,
}

/// A sliding window.
pub type Window = List<WindowDim>;

/// The dimension numbers of a gather or scatter. "Windows" are a gather's result or a scatter's updates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Indexing {
    /// The dimensions of the windows that run within one window: `offset_dims` or `update_window_dims`.
    pub window_dims: Dims,
    /// The operand dimensions in which a window has one element and no dimension: `collapsed_slice_dims` or
    /// `inserted_window_dims`.
    pub collapsed_dims: Dims,
    /// The operand dimensions that are batched with the indices.
    pub operand_batch_dims: Dims,
    /// The dimensions of the indices that match `operand_batch_dims`.
    pub index_batch_dims: Dims,
    /// The operand dimension that each component of an index addresses.
    pub index_map: Dims,
    /// The dimension of the indices that holds the components; their rank if there is just one.
    pub index_vector_dim: usize,
    /// The program's promise that the indices are sorted.
    pub sorted: bool,
    /// The program's promise that a scatter's indices are distinct.
    pub unique: bool,
}

impl SliceDim {
    /// Every element, from the first.
    pub const WHOLE: Self = Self { start: 0, stride: 1 };

    /// The least limit that yields `size` elements.
    pub fn limit(self, size: usize) -> usize {
        self.start + size.checked_sub(1).map_or(0, |steps| steps * self.stride + 1)
    }
}

impl PadDim {
    /// No padding.
    pub const NONE: Self = Self { low: 0, high: 0, interior: 0 };

    /// The size of a dimension of `size` once padded, unless that is negative or too large.
    pub fn padded(self, size: usize) -> Option<usize> {
        let gaps = size.saturating_sub(1).checked_mul(self.interior)?;
        usize::try_from(size as i128 + gaps as i128 + i128::from(self.low) + i128::from(self.high)).ok()
    }
}

impl WindowDim {
    /// The dimension along which each result of `window` covers everything of `shape` up to it, or everything from it
    /// on, with whether it is the latter.
    pub fn cumulative(window: &[Self], shape: &[usize]) -> Option<(usize, bool)> {
        let mut others = window.iter().enumerate().filter(|(_, it)| **it != Self::POINT);
        let ((dim, &own), None) = (others.next()?, others.next()) else { return None };
        let reach = shape[dim] as i64 - 1;
        let whole = |(low, high)| Self { size: shape[dim], padding: PadDim { low, high, interior: 0 }, ..Self::POINT };
        [(reach, 0), (0, reach)].map(whole).contains(&own).then_some((dim, own.padding.low == 0))
    }

    /// Whether a sum over `window` accumulates in at least `f32`. A short one rounds at every step, as StableHLO's tests
    /// expect, but a long one would stall: in `bf16`, 256 + 1 is 256.
    pub fn is_long(window: &[Self]) -> bool {
        const MOST_ROUNDED_STEPS: usize = 16;
        window.iter().map(|dim| dim.size).fold(1, usize::saturating_mul) > MOST_ROUNDED_STEPS
    }

    /// The window that is each element by itself.
    pub const POINT: Self = Self { size: 1, stride: 1, dilation: 1, padding: PadDim::NONE, reversed: false };

    /// The distance that one window covers.
    pub fn span(self) -> usize {
        self.size.checked_sub(1).map_or(0, |steps| steps.saturating_mul(self.dilation).saturating_add(1))
    }

    /// The number of windows over an input of `size`.
    pub fn count(self, size: usize) -> usize {
        let padded = self.padding.padded(size).filter(|&padded| padded > 0);
        padded.and_then(|padded| padded.checked_sub(self.span())).map_or(0, |room| room / self.stride + 1)
    }
}

impl Indexing {
    /// For each dimension of an operand of `rank`, the dimension of the windows that runs along it.
    pub fn window_dim_of_operand(&self, rank: usize) -> impl Iterator<Item = Option<usize>> {
        let mut window_dims = self.window_dims.iter().copied();
        (0..rank).map(move |dim| {
            let hidden = self.collapsed_dims.contains(&dim) || self.operand_batch_dims.contains(&dim);
            if hidden { None } else { window_dims.next() }
        })
    }

    /// Each dimension of windows of `rank` that runs over the indices, with that dimension of the indices.
    pub fn index_dims(&self, rank: usize) -> impl Iterator<Item = (usize, usize)> {
        (0..rank).filter(|dim| !self.window_dims.contains(dim)).zip((0..).filter(|&dim| dim != self.index_vector_dim))
    }

    /// The size of one window in each operand dimension, which is a gather's `slice_sizes`.
    pub fn window_sizes(&self, operand: &[usize], windows: &[usize]) -> Shape {
        let dims = self.window_dim_of_operand(operand.len());
        dims.zip(operand).map(|(dim, &size)| dim.map_or(size.min(1), |dim| windows[dim])).collect()
    }
}
