//! Tensors with data.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use num_complex::Complex64;

use super::EvalError;
use super::codec::{Bits, Codec};
use crate::{ElementType, Literal, Type};

/// A type and its elements, row-major and encoded as in a [`Literal`]. Cloning shares the data, and writing to shared
/// data copies it first. Tensors are equal when their types and bits are.
#[derive(Clone, PartialEq, Eq)]
pub struct Tensor {
    ty: Type,
    buffer: Arc<Buffer>,
}

/// Elements packed into words, which are aligned for every typed view. Bytes past the last element are zero.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Buffer {
    width: usize,
    words: Vec<u64>,
}

thread_local! {
    static IS_CHECKING: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is within [`check_memory`], so that an allocator may refuse it without ending the process.
pub fn is_checking_memory() -> bool {
    IS_CHECKING.get()
}

/// Fails if the system would refuse the memory for a tensor of `ty`, where making one would end the process.
pub fn check_memory(ty: Type) -> Result<(), EvalError> {
    const SURELY_AVAILABLE: usize = 1 << 24;
    let bytes = ty.elements().saturating_mul(ty.element().width());
    let mut probe = Vec::<u8>::new();
    IS_CHECKING.set(true);
    let available = bytes <= SURELY_AVAILABLE || probe.try_reserve_exact(bytes).is_ok();
    IS_CHECKING.set(false);
    // An allocation that nothing uses may be optimized away, and then it always succeeds.
    std::hint::black_box(&probe);
    available.then_some(()).ok_or(EvalError::OutOfMemory(ty))
}

impl Tensor {
    /// A tensor whose bits are all zero.
    pub fn zeros(ty: Type) -> Self {
        let width = ty.element().width();
        Self { ty, buffer: Arc::new(Buffer { width, words: vec![0; (ty.elements() * width).div_ceil(8).max(1)] }) }
    }

    /// Real numbers, converted to the elements of `ty`. Any elements past the last value are zero.
    pub fn from_floats(ty: Type, values: impl IntoIterator<Item = f64>) -> Self {
        let codec = Codec::new(ty.element());
        Self::from_bits(ty, values.into_iter().map(|value| codec.encode_float(value)))
    }

    /// Whole numbers, converted to the elements of `ty`. Any elements past the last value are zero.
    pub fn from_integers(ty: Type, values: impl IntoIterator<Item = i128>) -> Self {
        let codec = Codec::new(ty.element());
        Self::from_bits(ty, values.into_iter().map(|value| codec.encode_integer(value)))
    }

    /// Little-endian elements of [`ElementType::width`] bytes each.
    pub fn from_bytes(ty: Type, bytes: &[u8]) -> Result<Self, EvalError> {
        if ty.elements().checked_mul(ty.element().width()) != Some(bytes.len()) {
            return Err(EvalError::DataLength { ty, given: bytes.len() });
        }
        let mut tensor = Self::zeros(ty);
        tensor.as_mut_slice().copy_from_slice(bytes);
        let codec = tensor.codec();
        Ok(match ty.element().bits() {
            1 => Self::from_bits(ty, tensor.bits().map(|bits| (bits != 0).into())),
            2..8 => Self::from_bits(ty, tensor.bits().map(|bits| codec.encode_raw(bits))),
            _ => tensor,
        })
    }

    /// The value of a constant of `ty`.
    pub fn from_literal(literal: &Literal, ty: Type) -> Result<Self, EvalError> {
        let bytes = literal.bytes().ok_or(EvalError::ElidedConstant)?;
        match literal.bits_at(ty.element(), 0) {
            Some(bits) if literal.is_splat(ty.element()) => Ok(Self::filled(ty, bits)),
            _ => Self::from_bytes(ty, bytes),
        }
    }

    /// The data of a constant with this value.
    pub fn to_literal(&self) -> Literal {
        Literal::new(self.element(), self.bytes().to_vec())
    }

    /// The type.
    pub fn ty(&self) -> Type {
        self.ty
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &'static [usize] {
        self.ty.shape()
    }

    /// The type of the elements.
    pub fn element(&self) -> ElementType {
        self.ty.element()
    }

    /// The little-endian elements, [`ElementType::width`] bytes each.
    pub fn bytes(&self) -> &[u8] {
        self.as_slice()
    }

    /// The data as plain numbers, such as `f32` for a tensor of `f32`, or `u16` for one of `bf16`.
    ///
    /// # Panics
    ///
    /// If the size of `T` does not divide that of the data.
    pub fn as_slice<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(&bytemuck::cast_slice::<_, u8>(&self.buffer.words)[..self.byte_count()])
    }

    /// Like [`as_slice`](Self::as_slice), to write. Shared data is copied first.
    pub fn as_mut_slice<T: Pod>(&mut self) -> &mut [T] {
        let bytes = self.byte_count();
        bytemuck::cast_slice_mut(&mut bytemuck::cast_slice_mut::<_, u8>(&mut self.buffer_mut().words)[..bytes])
    }

    /// Whether another tensor has the same data, so that writing would copy it.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.buffer) > 1
    }

    /// The elements as the nearest real numbers, without any imaginary parts.
    pub fn to_floats(&self) -> Vec<f64> {
        self.floats().collect()
    }

    /// The same, one by one.
    pub fn floats(&self) -> impl Iterator<Item = f64> {
        let codec = self.codec();
        self.bits().map(move |bits| codec.float(bits))
    }

    /// The elements of an integer or boolean tensor. Those of any other are truncated.
    pub fn to_integers(&self) -> Vec<i128> {
        let codec = self.codec();
        match self.element().integer_range() {
            Some(_) => self.bits().map(|bits| codec.integer(bits)).collect(),
            None => self.bits().map(|bits| codec.float(bits) as i128).collect(),
        }
    }

    /// The same values as `element`, as the op `convert` gives them.
    pub fn convert(self, element: ElementType) -> Self {
        if element == self.element() {
            return self;
        }
        let (source, target) = (self.codec(), Codec::new(element));
        Self::from_bits(self.ty.with_element(element), self.bits().map(|bits| target.convert(source, bits)))
    }

    pub(super) fn from_bits(ty: Type, elements: impl Iterator<Item = Bits>) -> Self {
        let mut tensor = Self::zeros(ty);
        let buffer = tensor.buffer_mut();
        (0..ty.elements()).zip(elements).for_each(|(index, bits)| buffer.set(index, bits));
        tensor
    }

    pub(super) fn filled(ty: Type, bits: Bits) -> Self {
        if bits == 0 { Self::zeros(ty) } else { Self::from_bits(ty, std::iter::repeat(bits)) }
    }

    pub(super) fn from_complex(ty: Type, values: &[Complex64]) -> Self {
        let codec = Codec::new(ty.element());
        Self::from_bits(ty, values.iter().map(|&value| codec.encode_complex(value)))
    }

    pub(super) fn to_complex(&self) -> Vec<Complex64> {
        let codec = self.codec();
        self.bits().map(|bits| codec.complex(bits)).collect()
    }

    /// The same data as `ty`, which must have as many bytes.
    pub(super) fn retype(mut self, ty: Type) -> Self {
        if ty.element().width() != self.buffer.width {
            self.buffer_mut().width = ty.element().width();
        }
        Self { ty, ..self }
    }

    pub(super) fn codec(&self) -> Codec {
        Codec::new(self.element())
    }

    /// The element at row-major `index`.
    pub(super) fn get(&self, index: usize) -> Bits {
        self.buffer.get(index)
    }

    /// The value of an integer scalar.
    pub(super) fn integer(&self) -> i128 {
        self.element().wrap(self.get(0) as i128)
    }

    pub(super) fn bits(&self) -> impl Iterator<Item = Bits> {
        (0..self.ty.elements()).map(|index| self.get(index))
    }

    pub(super) fn buffer_mut(&mut self) -> &mut Buffer {
        Arc::make_mut(&mut self.buffer)
    }

    /// A number that is the same for two living tensors just when they share their data.
    pub(super) fn address(&self) -> usize {
        Arc::as_ptr(&self.buffer).addr()
    }

    fn byte_count(&self) -> usize {
        self.ty.elements() * self.buffer.width
    }
}

impl Buffer {
    pub fn get(&self, index: usize) -> Bits {
        let (word, shift, mask) = self.locate(index);
        let high = if self.width == 16 { self.words[word + 1] } else { 0 };
        Bits::from(high) << 64 | Bits::from(self.words[word] >> shift & mask)
    }

    pub fn set(&mut self, index: usize, bits: Bits) {
        let (word, shift, mask) = self.locate(index);
        self.words[word] = self.words[word] & !(mask << shift) | (bits as u64 & mask) << shift;
        if self.width == 16 {
            self.words[word + 1] = (bits >> 64) as u64;
        }
    }

    /// The first word of an element, its first bit there, and a mask of its width.
    fn locate(&self, index: usize) -> (usize, usize, u64) {
        let byte = index * self.width;
        (byte / 8, byte % 8 * 8, !u64::MAX.unbounded_shl(8 * self.width as u32))
    }
}

/// Shows the type and the first elements: as many as the precision says, or 64.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = f.precision().unwrap_or(64);
        let elements: Vec<_> = self.bits().take(shown).map(|bits| self.codec().describe(bits)).collect();
        let rest = if self.ty.elements() > shown { ", ..." } else { "" };
        write!(f, "{} [{}{rest}]", self.ty, elements.join(", "))
    }
}
