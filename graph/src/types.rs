//! Tensor types.

use std::fmt;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{ElementType, Intern, List};

/// The sizes of a tensor's dimensions, or any other short list of numbers.
pub type Shape = SmallVec<[usize; 6]>;

/// The interned type of a value: a tensor with a static shape. A token is a scalar of [`ElementType::Token`]. The
/// handle of a [variable](Self::variable) has the shape and elements of the tensor that it holds.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Type(Intern<TypeData>);

#[derive(PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
struct TypeData {
    shape: Shape,
    element: ElementType,
    quantization: Option<Intern<Quantization>>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_variable: bool,
}

/// What the stored integers of a uniform quantized type mean: `(stored - zero_point) * scale`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Quantization {
    /// The floating-point type that the integers stand for.
    pub expressed: ElementType,
    /// The least and greatest stored value.
    pub range: (i64, i64),
    /// The dimension that has one scale per index, or `None` for one scale in all.
    pub dimension: Option<usize>,
    /// The scales, as the bits of an `f64`.
    pub scales: List<u64>,
    /// The zero points, one for each scale.
    pub zero_points: List<i64>,
}

impl Type {
    /// The size of a `?` dimension. Only the reader has such types, until it has given them their sizes.
    pub(crate) const DYNAMIC: usize = usize::MAX;

    /// A tensor of `shape`.
    pub fn new(shape: &[usize], element: ElementType) -> Self {
        Self::quantized(shape, element, None)
    }

    /// A tensor of rank zero.
    pub fn scalar(element: ElementType) -> Self {
        Self::new(&[], element)
    }

    /// A tensor that stores `element` and means what `quantization` says.
    pub fn quantized(shape: &[usize], element: ElementType, quantization: Option<Intern<Quantization>>) -> Self {
        Self(Intern::new(TypeData { shape: Shape::from_slice(shape), element, quantization, is_variable: false }))
    }

    /// The handle of a variable that holds a tensor of this type.
    pub fn variable(self) -> Self {
        Self(Intern::new(TypeData { shape: self.0.shape.clone(), is_variable: true, ..*self.0 }))
    }

    /// Whether it is the handle of a variable.
    pub fn is_variable(self) -> bool {
        self.0.is_variable
    }

    /// The tensor that a variable holds. Any other type is itself.
    pub fn held(self) -> Self {
        if self.is_variable() { Self::quantized(self.shape(), self.element(), self.quantization()) } else { self }
    }

    /// The size of each dimension.
    #[inline]
    pub fn shape(self) -> &'static [usize] {
        &self.0.as_ref().shape
    }

    /// The number of dimensions.
    pub fn rank(self) -> usize {
        self.0.shape.len()
    }

    pub(crate) fn is_dynamic(self) -> bool {
        self.0.shape.contains(&Self::DYNAMIC)
    }

    /// The type of the stored elements.
    pub fn element(self) -> ElementType {
        self.0.element
    }

    /// The meaning of the stored elements, if the type is quantized.
    pub fn quantization(self) -> Option<Intern<Quantization>> {
        self.0.quantization
    }

    /// The number of elements.
    pub fn elements(self) -> usize {
        self.0.shape.iter().fold(1, |count, &size| count.saturating_mul(size))
    }

    /// The bytes that a device needs for it: a boolean takes one, and 2- and 4-bit elements are packed.
    pub fn bytes(self) -> u64 {
        let elements = self.elements() as u64;
        match self.element().bits() {
            bits @ (2 | 4) => elements.div_ceil(u64::from(8 / bits)),
            _ => elements.saturating_mul(self.element().width() as u64),
        }
    }

    /// The same elements in another shape.
    pub fn with_shape(self, shape: &[usize]) -> Self {
        if shape == self.shape() { self } else { Self::quantized(shape, self.element(), self.quantization()) }
    }

    /// The same type with another size in one dimension.
    pub fn with_size(self, dimension: usize, size: usize) -> Self {
        let mut shape = self.0.shape.clone();
        shape[dimension] = size;
        self.with_shape(&shape)
    }

    /// The same shape with other, unquantized elements.
    pub fn with_element(self, element: ElementType) -> Self {
        Self::new(self.shape(), element)
    }
}

/// Displays the MLIR spelling.
impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_variable() {
            return write!(f, "!shardwright.variable<{}>", self.held());
        }
        let element = self.element();
        if element == ElementType::Token {
            return f.write_str(element.name());
        }
        f.write_str("tensor<")?;
        for &size in self.shape() {
            if size == Self::DYNAMIC { f.write_str("?x")? } else { write!(f, "{size}x")? }
        }
        match self.quantization() {
            Some(quantization) => quantization.write(element, f)?,
            None => f.write_str(element.name())?,
        }
        f.write_str(">")
    }
}

impl fmt::Debug for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Quantization {
    fn write(&self, storage: ElementType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "!quant.uniform<{}", storage.name().replace("ui", "u"))?;
        let (least, greatest) = self.range;
        if storage.integer_range() != Some((least.into(), greatest.into())) {
            write!(f, "<{least}:{greatest}>")?;
        }
        let pairs = self.scales.iter().zip(&*self.zero_points);
        let pairs: Vec<_> = pairs.map(|(&scale, zero)| format!("{:.17e}:{zero}", f64::from_bits(scale))).collect();
        match self.dimension {
            Some(dimension) => write!(f, ":{}:{dimension}, {{{}}}>", self.expressed, pairs.join(",")),
            None => write!(f, ":{}, {}>", self.expressed, pairs.join(",")),
        }
    }
}
