//! A TPU keeps tensors in whole vector registers.

use smallvec::SmallVec;

use crate::{ChipKind, Cluster};

/// The rows of a vector register.
pub const SUBLANES: usize = 8;
/// The columns of a vector register.
pub const LANES: usize = 128;

impl Cluster {
    /// The elements that a tensor of `shape` takes up in a device's memory.
    pub fn stored_elements(&self, shape: &[usize]) -> u64 {
        match self.chip().kind {
            ChipKind::Tpu => padded_elements(shape),
            _ => shape.iter().fold(1, |elements, &size| elements.saturating_mul(size as u64)),
        }
    }
}

/// The elements that a block of `shape` takes up in whole vector registers. The two dimensions that waste the least
/// lie along the sublanes and the lanes, and a vector fills one row after another.
pub fn padded_elements(shape: &[usize]) -> u64 {
    let dims: SmallVec<[u64; 6]> = shape.iter().filter(|&&size| size != 1).map(|&size| size as u64).collect();
    let elements = dims.iter().fold(1, |count: u64, &size| count.saturating_mul(size));
    if dims.len() < 2 || elements == 0 {
        return elements.div_ceil(LANES as u64).saturating_mul(LANES as u64);
    }
    // Most shapes need no padding, and what follows divides.
    let lanes = dims.iter().position(|size| size.is_multiple_of(LANES as u64));
    let has_rows =
        |lanes| dims.iter().enumerate().any(|(dim, size)| dim != lanes && size.is_multiple_of(SUBLANES as u64));
    if lanes.is_some_and(has_rows) {
        return elements;
    }
    let padded = |sublanes: u64, lanes: u64| {
        let face = sublanes.next_multiple_of(SUBLANES as u64).saturating_mul(lanes.next_multiple_of(LANES as u64));
        (elements / sublanes / lanes).saturating_mul(face)
    };
    let pairs = (0..dims.len()).flat_map(|a| (0..dims.len()).filter(move |&b| a != b).map(move |b| (a, b)));
    pairs.map(|(a, b)| padded(dims[a], dims[b])).min().unwrap_or(elements)
}
