//! The attributes of linear algebra.

use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr};

use crate::{Dims, ElementType, Load, Name, Op, Shape, Type, Window};

/// TensorFloat-32, which is a precision and no element type.
const TF32: Op = Op::ReducePrecision { exponent_bits: 8, mantissa_bits: 10 };

/// How exactly an accelerator should multiply an operand.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, EnumString, IntoStaticStr, Serialize, Deserialize,
)]
#[strum(serialize_all = "UPPERCASE")]
#[expect(missing_docs, reason = "the variants are StableHLO's names")]
pub enum Precision {
    #[default]
    Default,
    High,
    Highest,
}

/// A general matrix product. The result has the batch dimensions, then the left's free ones, then the right's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Dot {
    /// The batch dimensions of the left and right operand.
    pub batch: [Dims; 2],
    /// The summed dimensions of the left and right operand.
    pub contracting: [Dims; 2],
    /// The precision of each operand.
    pub precision: [Precision; 2],
    /// The text between the brackets of an `algorithm` attribute.
    pub algorithm: Option<Name>,
}

/// A matrix product in which one dimension of the left operand is cut into groups at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RaggedDot {
    /// The product within a group.
    pub dot: Dot,
    /// The ragged dimension of the left operand.
    pub ragged_dim: usize,
    /// The dimension of the right operand that has one entry per group.
    pub group_dim: Option<usize>,
    /// The share of the ragged dimension that the groups cover. It is not printed.
    pub load: Load,
}

impl RaggedDot {
    /// A product whose groups cover all rows.
    pub fn new(dot: Dot, ragged_dim: usize, group_dim: Option<usize>) -> Self {
        Self { dot, ragged_dim, group_dim, load: Load::FULL }
    }
}

/// A convolution. Each tensor's dimension numbers list two special dimensions, then the spatial ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Convolution {
    /// The input's batch, feature and spatial dimensions.
    pub input: Dims,
    /// The kernel's output feature, input feature and spatial dimensions.
    pub kernel: Dims,
    /// The result's batch, feature and spatial dimensions.
    pub output: Dims,
    /// The window over each spatial dimension.
    pub window: Window,
    /// The precision of each operand.
    pub precision: [Precision; 2],
}

/// The direction and domain of a Fourier transform.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, EnumString, IntoStaticStr, Serialize, Deserialize,
)]
#[strum(serialize_all = "UPPERCASE")]
#[expect(missing_docs, reason = "the variants are StableHLO's names")]
pub enum FftKind {
    Fft,
    Ifft,
    Rfft,
    Irfft,
}

/// Which triangular system to solve.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TriangularSolve {
    /// Whether it is `a x = b`, not `x a = b`.
    pub left_side: bool,
    /// Whether `a` is lower triangular.
    pub lower: bool,
    /// Whether the diagonal of `a` is taken to be ones.
    pub unit_diagonal: bool,
    /// Whether `a` is transposed first.
    pub transpose: bool,
    /// Whether `a` is also conjugated.
    pub conjugate: bool,
}

impl Op {
    /// For each side of a product on `operands`, the elementwise ops that round it as the algorithm asks, with their types.
    pub fn operand_rounding(&self, operands: &[Type]) -> [Vec<(Op, Type)>; 2] {
        let dot = match self {
            Self::Dot(dot) => &**dot,
            Self::RaggedDot(ragged) => &ragged.dot,
            _ => return Default::default(),
        };
        [0, 1].map(|side| dot.rounding(side, operands[side]))
    }
}

impl Dot {
    /// The elementwise ops, with their types, that round an operand as the algorithm asks. One that splits operands into
    /// components or passes only approaches the full precision, and gets that.
    pub(crate) fn rounding(&self, side: usize, operand: Type) -> Vec<(Op, Type)> {
        let counts = ["lhs_component_count", "rhs_component_count", "num_primitive_operations"];
        let is_split = || counts.iter().any(|key| self.algorithm_field(key).is_some_and(|count| count != "1"));
        let own = operand.element().float_format().filter(|_| operand.quantization().is_none());
        let (Some(name), Some(own)) = (self.precision_type(side).filter(|_| !is_split()), own) else {
            return Vec::new();
        };
        let loses = |element: &ElementType| {
            element
                .float_format()
                .is_some_and(|to| to.mantissa_bits < own.mantissa_bits || to.exponent_bits < own.exponent_bits)
        };
        match name.parse().ok().filter(loses) {
            Some(element) => vec![(Op::Convert, operand.with_element(element)), (Op::Convert, operand)],
            None if name == "tf32" && operand.element().bits() >= 32 => vec![(TF32, operand)],
            None => Vec::new(),
        }
    }

    /// The name of the type that the algorithm rounds an operand to.
    pub(crate) fn precision_type(&self, side: usize) -> Option<&'static str> {
        self.algorithm_field(["lhs_precision_type", "rhs_precision_type"][side])
    }

    fn algorithm_field(&self, key: &str) -> Option<&'static str> {
        let mut fields = self.algorithm?.as_str().split(',').filter_map(|field| field.split_once('='));
        fields.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim())
    }

    /// The dimensions of operand `side`, of `rank`, that are neither batched nor summed.
    pub fn free_dims(&self, side: usize, rank: usize) -> impl Iterator<Item = usize> + use<> {
        let (batch, contracting) = (self.batch[side], self.contracting[side]);
        (0..rank).filter(move |dim| !batch.contains(dim) && !contracting.contains(dim))
    }

    /// The shape of the product.
    pub(crate) fn result_shape(&self, lhs: &[usize], rhs: &[usize]) -> Shape {
        let left = self.batch[0].iter().copied().chain(self.free_dims(0, lhs.len())).map(|dim| lhs[dim]);
        left.chain(self.free_dims(1, rhs.len()).map(|dim| rhs[dim])).collect()
    }
}

impl Convolution {
    /// The `feature_group_count`, from the shapes of the input and the kernel.
    pub fn feature_groups(&self, input: &[usize], kernel: &[usize]) -> usize {
        input[self.input[1]].checked_div(kernel[self.kernel[1]]).unwrap_or(1).max(1)
    }

    /// The `batch_group_count`, from the shapes of the input and the result.
    pub fn batch_groups(&self, input: &[usize], output: &[usize]) -> usize {
        input[self.input[0]].checked_div(output[self.output[0]]).unwrap_or(1).max(1)
    }
}
