//! Quantization: products on integers or 8-bit floats, with their scales as ordinary tensors.
//!
//! ```
//! use shardwright_graph::{Builder, Dot, ElementType, Function, Mesh, Module, Type};
//! use shardwright_rewrite::quantize::{Format, Lifted, Scheme};
//!
//! let mut b = Builder::new();
//! let [x, w] = [[2, 8], [8, 4]].map(|shape| b.parameter(Type::new(&shape, ElementType::F32)));
//! let dot = Dot { contracting: [[1][..].into(), [0][..].into()], ..Dot::default() };
//! let y = b.dot(dot, x, w, ElementType::F32);
//! let lifted = Lifted::new(&Module::new(Mesh::default(), Function::new("main", b.finish(&[y]))), &[false, true]);
//! let module = lifted.quantized(Format { scheme: Scheme::WeightInt8, block: None }, &[true], &[], true).module;
//! let body = &module.main().body;
//! assert_eq!(body.ty(body.parameters()[1]).to_string(), "tensor<8x4xi8>");
//! ```

mod activations;
mod affine;
mod arguments;
mod lift;
mod numbers;
mod probes;
mod products;
mod unreached;
mod weights;
mod writer;

use serde::{Deserialize, Serialize};
use shardwright_graph::{ElementType, Module, Origin, Type};
use strum::{Display, EnumIter, EnumString, IntoStaticStr, VariantNames};

pub use affine::{Affine, AffineError, affine};
use lift::Site;
pub use numbers::narrow;
pub use unreached::Unreached;
use writer::{Arguments, Goal, Task};

/// The most products of two bytes whose sum, with any zero point, is sure to fit in 32 bits.
const MOST_TERMS: usize = 1 << 16;

/// Which operands of a product become narrow, and where their scales come from.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    Display,
    EnumIter,
    EnumString,
    IntoStaticStr,
    VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Scheme {
    /// Both in int8. An activation has one scale and zero point, from its calibrated range.
    StaticInt8,
    /// Both in int8. Each row of an activation gets its scale as the program runs.
    DynamicInt8,
    /// Weights in int8, and the product in float.
    WeightInt8,
    /// Weights in int4, and the product in float.
    WeightInt4,
    /// Both in `f8E4M3FN`, with scales as in dynamic int8.
    Fp8,
}

/// A scheme, and which weights share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Format {
    /// The scheme.
    pub scheme: Scheme,
    /// In a weight-only scheme, the terms of a sum that share a scale. Otherwise, and in a layer where it divides no
    /// summed dimension, each output channel has one.
    pub block: Option<usize>,
}

/// A dot, ragged dot or convolution of floats.
#[derive(Clone, Debug)]
pub struct Layer {
    /// Its weight's argument, or else its scope. A repeated name ends in `#2`, `#3` and so on.
    pub name: String,
    /// Where the product came from.
    pub origin: Origin,
    /// The product's op.
    pub op: &'static str,
    /// Its weight as it is stored: in a scan, the whole stack. A product of two activations has none.
    pub weight: Option<Type>,
    /// The argument that holds the weight, unless that is a constant.
    pub weight_argument: Option<usize>,
    /// Its work, over all trips of the loops around it.
    pub flops: f64,
}

/// A module in which each layer, with its bias and activation, is a named composite.
#[derive(Clone, Debug)]
pub struct Lifted {
    module: Module,
    layers: Vec<Layer>,
    sites: Vec<Site>,
    tensors: usize,
}

/// A quantized program.
#[derive(Clone, Debug)]
pub struct Quantized {
    /// The program.
    pub module: Module,
    /// If its arguments differ from the original's, the program that makes them from those.
    pub converter: Option<Module>,
}

impl Scheme {
    /// The type of its narrow numbers.
    pub fn element(self) -> ElementType {
        match self {
            Self::StaticInt8 | Self::DynamicInt8 | Self::WeightInt8 => ElementType::I8,
            Self::WeightInt4 => ElementType::I4,
            Self::Fp8 => ElementType::F8E4M3FN,
        }
    }

    /// Whether it needs calibrated ranges.
    pub fn is_static(self) -> bool {
        self == Self::StaticInt8
    }

    /// Whether activations stay in float.
    pub fn is_weight_only(self) -> bool {
        matches!(self, Self::WeightInt8 | Self::WeightInt4)
    }
}

impl Lifted {
    /// Finds the layers of a module that is [inlined](crate::inline) and not partitioned. `is_weight` says which
    /// arguments are weights; constants always are.
    pub fn new(module: &Module, is_weight: &[bool]) -> Self {
        lift::lift(module, is_weight)
    }

    /// The layers, in the order in which they run.
    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    /// The float products that are no layers.
    pub fn unreached(&self) -> Vec<Unreached> {
        let mut found = Vec::new();
        unreached::find(&self.module.main().body, None, &mut found);
        found
    }

    /// The number of activations whose ranges a static scheme needs.
    pub fn tensors(&self) -> usize {
        self.tensors
    }

    /// Why `layer` stays in float under `scheme` even if it is chosen, if it does.
    pub fn obstacle(&self, scheme: Scheme, layer: usize) -> Option<&'static str> {
        let site = &self.sites[layer];
        if scheme.is_weight_only() {
            self.layers[layer].weight.is_none().then_some("it has no weight")
        } else if site.is_ragged() {
            Some("only a weight-only scheme takes a ragged product")
        } else if scheme.element().is_integer() && site.terms > MOST_TERMS {
            Some("its sums could overflow 32 bits")
        } else {
            (scheme.is_static() && !site.is_observable).then_some("it is in a branch, or a loop of unknown length")
        }
    }

    /// A module that returns the results of `main`, and then one f32 tensor for each of the [`tensors`](Self::tensors):
    /// with `extremes` its least and greatest element, which are NaN if any is, and otherwise all its elements.
    pub fn observed(&self, extremes: bool) -> Module {
        let format = Format { scheme: Scheme::StaticInt8, block: None };
        Task { lifted: self, goal: Goal::Observe { extremes }, format, ranges: &[] }.write(Arguments::Float).0
    }

    /// A module that returns the results of `main`, and then an `f32[2]` for each layer: the sum of squared differences
    /// between its quantized and float product on the float inputs, and the float product's sum of squared deviations
    /// from its mean along the last dimension.
    pub fn compared(&self, format: Format, ranges: &[(f64, f64)]) -> Module {
        Task { lifted: self, goal: Goal::Compare, format, ranges }.write(Arguments::Float).0
    }

    /// The module with the `chosen` layers in `format`. A static scheme needs one of `ranges` for each of the
    /// [`tensors`](Self::tensors), and leaves a layer in float if its range is missing or not finite.
    ///
    /// With `narrow_arguments`, weight arguments that only those layers use become narrow, and their scales follow the
    /// other arguments.
    pub fn quantized(
        &self,
        format: Format,
        chosen: &[bool],
        ranges: &[(f64, f64)],
        narrow_arguments: bool,
    ) -> Quantized {
        let task = Task { lifted: self, goal: Goal::Quantize { chosen }, format, ranges };
        if narrow_arguments {
            arguments::narrowed(&task)
        } else {
            Quantized { module: task.write(Arguments::Float).0, converter: None }
        }
    }
}
