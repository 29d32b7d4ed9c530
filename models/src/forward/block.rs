//! The pieces that all parts of a model are made of: weights, norms, projections and MLPs.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use shardwright_graph::BinaryOp::{Add, Maximum, Multiply, Subtract};
use shardwright_graph::analysis::matrix_flops;
use shardwright_graph::*;
use shardwright_rewrite::name_value;

use crate::Logical::{Batch, ResidualSequence, Sequence, Whole};
use crate::arrays::Part;
use crate::narrow::{others, widen};
use crate::{Activation, Architecture, Array, Logical, Naming, Norm, NormKind, Settings};

/// The dimensions of the residual stream.
pub(super) const RESIDUAL: &[Logical] = &[Batch, ResidualSequence, Whole];

/// A builder, with the weights of one layer or those outside all layers.
pub(super) struct Block<'a> {
    pub b: &'a mut Builder,
    pub model: &'a Architecture,
    pub settings: &'a Settings,
    weights: Vec<(&'a Array, Value)>,
    /// Within a loop, which layer of the stacked weights this is.
    pub index: Option<Value>,
    /// The model FLOPs so far.
    pub flops: f64,
}

impl<'a> Block<'a> {
    pub fn new(
        b: &'a mut Builder,
        model: &'a Architecture,
        settings: &'a Settings,
        weights: Vec<(&'a Array, Value)>,
    ) -> Self {
        Self { b, model, settings, weights, index: None, flops: 0.0 }
    }

    /// Names the ops that follow.
    pub fn enter(&mut self, name: &str) {
        self.b.origin = super::named(name);
    }

    pub fn shape(&self, value: Value) -> &'static [usize] {
        self.b.ty(value).shape()
    }

    /// The type that statistics are computed in.
    pub fn wide(&self) -> ElementType {
        if self.settings.compute == ElementType::F64 { ElementType::F64 } else { ElementType::F32 }
    }

    pub fn has(&self, part: Part) -> bool {
        self.weights.iter().any(|(array, _)| array.part == part)
    }

    /// The weight of `part`, in the compute type.
    pub fn weight(&mut self, part: Part) -> Value {
        let (weight, scales) = self.matrix(part);
        let Some(scales) = scales else { return weight };
        let dims = others(self.shape(weight).len(), &[self.summed_dim()]);
        widen(self.b, weight, scales, &dims, self.settings.compute)
    }

    /// The matrix of `part` as a product takes it: in the compute type, or else narrow, with a scale for each output.
    pub fn matrix(&mut self, part: Part) -> (Value, Option<Value>) {
        let mut own = self.weights.iter().filter(|(array, _)| array.part == part && !array.is_bias);
        match (own.next(), own.next()) {
            (Some(&(_, numbers)), Some(&(_, scales))) => (self.unstack(numbers), Some(self.unstack(scales))),
            _ => (self.weight_as(part, self.settings.compute), None),
        }
    }

    /// The type of a product that has yet to be multiplied by `scales`, if any. It would overflow f16.
    pub fn unscaled_type(&self, scales: Option<Value>) -> ElementType {
        if scales.is_some() && self.settings.compute == ElementType::F16 { self.wide() } else { self.settings.compute }
    }

    pub fn weight_as(&mut self, part: Part, element: ElementType) -> Value {
        self.load(part, false, element).expect("the catalog lists every weight that its architecture uses")
    }

    /// This layer's entry of `stacked`.
    pub fn unstack(&mut self, stacked: Value) -> Value {
        let (Some(index), shape) = (self.index, self.shape(stacked)) else { return stacked };
        let starts = self.starts(shape.len(), &[(0, index)]);
        let entry = self.b.dynamic_slice(stacked, &starts, &[&[1], &shape[1..]].concat());
        self.b.reshape(entry, &shape[1..])
    }

    /// Starts for `rank` dimensions, which are zero unless `given`.
    pub fn starts(&mut self, rank: usize, given: &[(usize, Value)]) -> Vec<Value> {
        let mut starts = vec![self.b.fill_integer(0, Type::scalar(ElementType::I32)); rank];
        given.iter().for_each(|&(dim, start)| starts[dim] = start);
        starts
    }

    pub fn constrain(&mut self, value: Value, dims: &[Logical]) -> Value {
        self.constrain_to(value, self.settings.axes.layout(self.shape(value), dims))
    }

    pub fn constrain_to(&mut self, value: Value, layout: Layout) -> Value {
        if self.settings.axes.is_empty() { value } else { self.b.constrain(value, layout.closed()) }
    }

    /// `value`, constrained, under a name that recomputation can keep it by.
    pub fn mark(&mut self, value: Value, dims: &[Logical], name: &str) -> Value {
        let value = self.constrain(value, dims);
        name_value(self.b, value, name)
    }

    /// `op` of `value` and `small`, whose dimensions are `dims` of `value`.
    pub fn combine(&mut self, op: BinaryOp, value: Value, small: Value, dims: &[usize]) -> Value {
        let small = self.b.broadcast(small, self.shape(value), dims);
        self.b.binary(op, value, small)
    }

    /// `op` of `value` and a constant.
    pub fn with_number(&mut self, op: BinaryOp, value: Value, number: f64) -> Value {
        let number = self.b.fill_float(number, self.b.ty(value));
        self.b.binary(op, value, number)
    }

    pub fn scale(&mut self, value: Value, factor: f64) -> Value {
        if factor == 1.0 { value } else { self.with_number(Multiply, value, factor) }
    }

    /// `width` elements of the last dimension, from `start`.
    pub fn columns(&mut self, value: Value, start: usize, width: usize) -> Value {
        self.b.slice_dim(value, self.shape(value).len() - 1, SliceDim { start, stride: 1 }, width)
    }

    /// The entries of `table` at `indices`, along the dimension after the `batch` leading ones that both share.
    pub fn rows(&mut self, table: Value, indices: Value, batch: usize) -> Value {
        let (leading, row) = (self.shape(indices), &self.shape(table)[batch + 1..]);
        let indexing = Indexing {
            window_dims: (leading.len()..leading.len() + row.len()).collect(),
            collapsed_dims: [batch].into(),
            operand_batch_dims: (0..batch).collect(),
            index_batch_dims: (0..batch).collect(),
            index_map: [batch].into(),
            index_vector_dim: leading.len(),
            ..Indexing::default()
        };
        let ty = self.b.ty(table).with_shape(&[leading, row].concat());
        self.b.op(Op::Gather(Intern::new(indexing)), &[table, indices], ty)
    }

    /// Counts the FLOPs of the matrix product `value`.
    pub fn counted(&mut self, value: Value) -> Value {
        self.flops += matrix_flops(self.b, self.b.definition(value));
        value
    }

    /// The sum over the last dimension of `value` and dimension `summed` of `matrix`.
    pub fn product(&mut self, value: Value, matrix: Value, summed: usize, element: ElementType) -> Value {
        let dot = Dot { contracting: [[self.shape(value).len() - 1].into(), [summed].into()], ..Dot::default() };
        let product = self.b.dot(dot, value, matrix, element);
        self.counted(product)
    }

    /// The projection `part` of the last dimension, with its bias.
    pub fn linear(&mut self, part: Part, value: Value) -> Value {
        let (product, scales) = self.bare_product(part, value);
        self.finish_product(part, product, scales)
    }

    /// A projection back to the residual stream. Scales and the bias come after the devices' terms are summed.
    pub fn linear_to_residual(&mut self, part: Part, value: Value) -> Value {
        let (product, scales) = self.bare_product(part, value);
        // Saying that the terms are partial sums keeps the matrix split, here and in the backward pass.
        let Settings { axes, .. } = *self.settings;
        let inner = if part == Part::Out { Logical::Heads(self.model.attention.heads) } else { Logical::Mlp };
        let split = axes.layout(self.shape(value), &[Batch, Sequence, inner]);
        let terms = split.with_dim(2, Axes::NONE).with_unreduced(split.dims()[2], Add);
        let product = if terms.unreduced().is_empty() { product } else { self.constrain_to(product, terms) };
        let product = self.constrain(product, RESIDUAL);
        self.finish_product(part, product, scales)
    }

    /// `value` normalized over its last dimension, and scaled by the weight of `part`.
    pub fn norm(&mut self, part: Part, norm: Norm, value: Value) -> Value {
        let (wide, last) = (self.wide(), self.shape(value).len() - 1);
        let leading = Vec::from_iter(0..last);
        let mut value = self.b.convert(value, wide);
        if norm.kind == NormKind::Layer {
            let mean = self.mean(value);
            value = self.combine(Subtract, value, mean, &leading);
        }
        let squares = self.b.binary(Multiply, value, value);
        let variance = self.mean(squares);
        let variance = self.with_number(Add, variance, norm.epsilon);
        let inverse = self.b.unary(UnaryOp::Rsqrt, variance);
        let value = self.combine(Multiply, value, inverse, &leading);

        let weight = self.weight_as(part, wide);
        let weight = if norm.one_centred { self.with_number(Add, weight, 1.0) } else { weight };
        let value = self.combine(Multiply, value, weight, &[last]);
        let value = self.add_bias(part, value);
        self.b.convert(value, self.settings.compute)
    }

    /// The dense MLP, or the shared experts.
    pub fn mlp(&mut self, input: Value) -> Value {
        self.enter("layers/mlp/up");
        let hidden = self.hidden([Part::Gate, Part::Up], |block, part| {
            let projected = block.linear(part, input);
            block.constrain(projected, &[Batch, Sequence, Logical::Mlp])
        });
        self.enter("layers/mlp/down");
        self.linear_to_residual(Part::Down, hidden)
    }

    /// The hidden activations of an MLP, whose projections come from `project`.
    pub fn hidden(&mut self, [gate, up]: [Part; 2], mut project: impl FnMut(&mut Self, Part) -> Value) -> Value {
        let mut named = |block: &mut Self, part| {
            let projected = project(block, part);
            name_value(block.b, projected, "mlp_in")
        };
        let gate = self.model.mlp.gated.then(|| named(self, gate));
        let up = named(self, up);
        let activated = self.activate(gate.unwrap_or(up));
        if gate.is_some() { self.b.binary(Multiply, activated, up) } else { activated }
    }

    fn activate(&mut self, x: Value) -> Value {
        let odd = match self.model.mlp.activation {
            Activation::Silu => {
                let sigmoid = self.b.unary(UnaryOp::Logistic, x);
                return self.b.binary(Multiply, x, sigmoid);
            }
            Activation::Relu => return self.with_number(Maximum, x, 0.0),
            Activation::ReluSquared => {
                let positive = self.with_number(Maximum, x, 0.0);
                return self.b.binary(Multiply, positive, positive);
            }
            Activation::Gelu => {
                let scaled = self.scale(x, FRAC_1_SQRT_2);
                self.b.unary(UnaryOp::Erf, scaled)
            }
            // Hendrycks and Gimpel's approximation: `tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))`.
            Activation::GeluTanh => {
                let square = self.b.binary(Multiply, x, x);
                let cube = self.b.binary(Multiply, square, x);
                let cube = self.scale(cube, 0.044715);
                let sum = self.b.binary(Add, x, cube);
                let scaled = self.scale(sum, FRAC_2_PI.sqrt());
                self.b.unary(UnaryOp::Tanh, scaled)
            }
        };
        let (shifted, half) = (self.with_number(Add, odd, 1.0), self.scale(x, 0.5));
        self.b.binary(Multiply, half, shifted)
    }

    fn mean(&mut self, value: Value) -> Value {
        let shape = self.shape(value);
        let sum = self.b.reduce(Add, value, &[shape.len() - 1]);
        self.scale(sum, 1.0 / shape[shape.len() - 1] as f64)
    }

    /// The dimension of a projection's matrix that faces its input.
    fn summed_dim(&self) -> usize {
        usize::from(self.model.naming != Naming::Gpt2)
    }

    /// A projection without its bias, and the scales that it lacks.
    fn bare_product(&mut self, part: Part, value: Value) -> (Value, Option<Value>) {
        let (matrix, scales) = self.matrix(part);
        (self.product(value, matrix, self.summed_dim(), self.unscaled_type(scales)), scales)
    }

    fn finish_product(&mut self, part: Part, product: Value, scales: Option<Value>) -> Value {
        let outputs = Vec::from_iter(2..self.shape(product).len());
        let scaled = scales.map_or(product, |scales| widen(self.b, product, scales, &outputs, self.settings.compute));
        self.add_bias(part, scaled)
    }

    fn add_bias(&mut self, part: Part, value: Value) -> Value {
        let ty = self.b.ty(value);
        let Some(bias) = self.load(part, true, ty.element()) else { return value };
        self.combine(Add, value, bias, &Vec::from_iter(ty.rank() - self.shape(bias).len()..ty.rank()))
    }

    fn load(&mut self, part: Part, is_bias: bool, element: ElementType) -> Option<Value> {
        let &(_, stacked) = self.weights.iter().find(|(array, _)| (array.part, array.is_bias) == (part, is_bias))?;
        let weight = self.unstack(stacked);
        Some(self.b.convert(weight, element))
    }
}
