//! Byte-addressed memory, of which only the written pages take room.

use std::ops::Range;

use rustc_hash::FxHashMap;
use shardwright_graph::eval::Tensor;
use shardwright_graph::{ElementType, Type};

use crate::address::element_bits;

const PAGE: usize = 1 << 14;
/// What bytes hold at first. As a float it is a NaN, so that using it shows in the results.
const POISON: u8 = 0xff;

/// The HBM of a device, and from 2^63 on the memory of its host.
///
/// A tensor's elements lie in row-major order from its address on, and its padding follows them, so a reshape moves
/// nothing. Elements of two or four bits share bytes, low bits first.
#[derive(Clone, Debug, Default)]
pub struct Memory {
    pages: FxHashMap<u64, Box<[u8]>>,
}

impl Memory {
    /// The tensor of `ty` at `address`.
    pub fn read_tensor(&self, address: u64, ty: Type) -> Tensor {
        self.read_runs(address, ty, whole(ty))
    }

    /// Puts `tensor` at `address`.
    pub fn write_tensor(&mut self, address: u64, tensor: &Tensor) {
        self.write_runs(address, tensor, whole(tensor.ty()));
    }

    /// Fills `bytes` from `address` on.
    pub fn read(&self, address: u64, bytes: &mut [u8]) {
        for (page, offset, part) in pieces(address, bytes.len()) {
            match self.pages.get(&page) {
                Some(data) => bytes[part.clone()].copy_from_slice(&data[offset..][..part.len()]),
                None => bytes[part].fill(POISON),
            }
        }
    }

    /// Puts `bytes` at `address`.
    pub fn write(&mut self, address: u64, bytes: &[u8]) {
        for (page, offset, part) in pieces(address, bytes.len()) {
            let data = self.pages.entry(page).or_insert_with(|| vec![POISON; PAGE].into());
            data[offset..][..part.len()].copy_from_slice(&bytes[part]);
        }
    }

    /// A tensor of `ty` that is zero but for `runs`: each is an index into the elements at `address`, and the
    /// elements of the tensor that come from there on.
    pub(super) fn read_runs(&self, address: u64, ty: Type, runs: impl Iterator<Item = Run>) -> Tensor {
        let mut tensor = Tensor::zeros(ty);
        let (bytes, width) = (tensor.as_mut_slice::<u8>(), ty.element().width());
        for (first, run) in runs {
            if element_bits(ty.element()) >= 8 {
                self.read(address + first * width as u64, &mut bytes[run.start * width..run.end * width]);
                continue;
            }
            for (index, at) in (first..).zip(run) {
                let (offset, shift, _) = packed(index, ty.element());
                self.read(address + offset, &mut bytes[at..=at]);
                bytes[at] >>= shift;
            }
        }
        // An element that does not fill its byte has only one valid form.
        if ty.element().bits() < 8 { Tensor::from_bytes(ty, bytes).unwrap_or(tensor) } else { tensor }
    }

    /// The reverse of [`read_runs`](Self::read_runs).
    pub(super) fn write_runs(&mut self, address: u64, tensor: &Tensor, runs: impl Iterator<Item = Run>) {
        let (bytes, width) = (tensor.bytes(), tensor.element().width());
        for (first, run) in runs {
            if element_bits(tensor.element()) >= 8 {
                self.write(address + first * width as u64, &bytes[run.start * width..run.end * width]);
                continue;
            }
            for (index, at) in (first..).zip(run) {
                let ((offset, shift, mask), mut byte) = (packed(index, tensor.element()), [0]);
                self.read(address + offset, &mut byte);
                self.write(address + offset, &[byte[0] & !mask | bytes[at] << shift & mask]);
            }
        }
    }
}

/// Elements of a tile that lie side by side in memory, after the index there of the first.
pub(super) type Run = (u64, Range<usize>);

/// All elements of `ty` as one run. A token takes no memory.
fn whole(ty: Type) -> impl Iterator<Item = Run> {
    (ty.element() != ElementType::Token).then(|| (0, 0..ty.elements())).into_iter()
}

/// The bytes that hold `count` elements at `address`, from the one at `first` on.
pub(super) fn span(address: u64, element: ElementType, first: u64, count: usize) -> Range<u64> {
    let bits = element_bits(element);
    address + first * bits / 8..address + ((first + count as u64) * bits).div_ceil(8)
}

/// The byte of an element that shares it, the element's first bit there, and all its bits.
fn packed(index: u64, element: ElementType) -> (u64, u64, u8) {
    let bits = element_bits(element);
    let shift = index * bits % 8;
    (index * bits / 8, shift, ((1 << bits) - 1) << shift)
}

/// Each page that `length` bytes at `address` reach, with the offset in it and the part of them that lies there.
fn pieces(address: u64, length: usize) -> impl Iterator<Item = (u64, usize, Range<usize>)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let at = address.wrapping_add(done as u64);
        let offset = (at % PAGE as u64) as usize;
        let part = done..length.min(done + PAGE - offset);
        done = part.end;
        (!part.is_empty()).then_some((at / PAGE as u64, offset, part))
    })
}
