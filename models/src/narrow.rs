//! Numbers of one byte: the arrays that hold them, their scales, and the ops that make them.

use shardwright_graph::BinaryOp::Multiply;
use shardwright_graph::eval::{EvalError, Tensor, evaluate};
use shardwright_graph::*;

use crate::{Architecture, Array, Logical, Naming, Narrow, Step, StepOptions};

/// The type of all scales.
const SCALE: ElementType = ElementType::F32;

impl Narrow {
    /// The type of its numbers.
    pub fn element(self) -> ElementType {
        match self {
            Self::Int8 => ElementType::I8,
            Self::Fp8 => ElementType::F8E4M3FN,
        }
    }

    /// The format whose numbers are `element`, if any.
    pub fn of(element: ElementType) -> Option<Self> {
        [Self::Int8, Self::Fp8].into_iter().find(|narrow| narrow.element() == element)
    }

    /// `value` in this format, and the scales that give it back. The elements along `dims` share a scale, which puts
    /// the largest of them at the end of the range.
    pub(crate) fn quantize(self, b: &mut Builder, value: Value, dims: &[usize]) -> [Value; 2] {
        shardwright_rewrite::quantize::narrow(b, value, dims, self.element())
    }
}

impl StepOptions {
    /// The type of activations. Under fp8, only the operands of products are narrower.
    pub fn compute(&self) -> ElementType {
        if self.has_fp8_products() { ElementType::BF16 } else { self.dtype }
    }

    /// Whether the products of the layers are in fp8.
    pub(crate) fn has_fp8_products(&self) -> bool {
        self.dtype == Narrow::Fp8.element()
    }

    /// The weights that a step without gradients takes, with their types: those of [`Architecture::weights`], and then
    /// the scales of the narrow ones.
    pub fn weights(&self, model: &Architecture) -> Vec<(Array, ElementType)> {
        let narrow = |array: &Array| self.weight_dtype.filter(|_| array.gives().is_some());
        let typed = |array: Array| {
            let element = if array.is_scale { SCALE } else { narrow(&array).map_or(self.compute(), Narrow::element) };
            (array, element)
        };
        model.scaled_weights(self.weight_dtype.is_some()).into_iter().map(typed).collect()
    }

    /// The arrays of the step's cache, with their types. In a narrow one, each stack's scales follow its arrays.
    pub fn cache(&self, model: &Architecture) -> Vec<(Array, ElementType)> {
        if matches!(self.step, Step::Train | Step::Forward) {
            return Vec::new();
        }
        let element = self.cache_dtype.map_or(self.compute(), Narrow::element);
        let arrays = model.scaled_cache(self.batch, self.seq, self.cache_dtype.is_some());
        let typed = |array: Array| if array.is_scale { (array, SCALE) } else { (array, element) };
        arrays.into_iter().map(typed).collect()
    }
}

impl Architecture {
    /// Turns the float [`weights`](Self::weights) into those that a step with such narrow matrices takes.
    pub fn quantize(&self, mut weights: Vec<Tensor>, narrow: Narrow) -> Result<Vec<Tensor>, Located<EvalError>> {
        let mut scales = Vec::new();
        for (array, weight) in self.weights().iter().zip(&mut weights).filter(|(array, _)| array.gives().is_some()) {
            let mut b = Builder::new();
            let matrix = b.parameter(weight.ty());
            let both = narrow.quantize(&mut b, matrix, &[self.summed_dim(array)]);
            let module = Module::new(Mesh::default(), Function::new("main", b.finish(&both)));
            let mut results = evaluate(&module, std::slice::from_ref(weight))?;
            *weight = results.remove(0);
            scales.append(&mut results);
        }
        Ok([weights, scales].concat())
    }

    /// The weights and, if `is_narrow`, a scale for each output of each matrix of the layers.
    pub(crate) fn scaled_weights(&self, is_narrow: bool) -> Vec<Array> {
        let weights = self.weights();
        let scale = |matrix: &Array| {
            let (mut scale, summed) = (matrix.scale(), self.summed_dim(matrix));
            scale.shape.remove(summed);
            scale.dims.remove(summed);
            // Vectors are too small to be worth FSDP's gathers.
            scale.dims.iter_mut().filter(|dim| **dim == Logical::Embed).for_each(|dim| *dim = Logical::Whole);
            scale
        };
        let scales = weights.iter().filter(|array| is_narrow && array.gives().is_some()).map(scale).collect();
        [weights, scales].concat()
    }

    /// The cache and, if `is_narrow`, a scale for each head of each token.
    pub(crate) fn scaled_cache(&self, batch: usize, length: usize, is_narrow: bool) -> Vec<Array> {
        let scale = |array: &Array| Array { shape: [&array.shape[..4], &[1]].concat(), ..array.scale() };
        let mut arrays = Vec::new();
        for stack in self.cache(batch, length).chunk_by(|a, b| a.layer == b.layer) {
            arrays.extend(stack.iter().cloned().chain(stack.iter().filter(|_| is_narrow).map(scale)));
        }
        arrays
    }

    /// The dimension of a stacked `matrix` that its product sums over.
    fn summed_dim(&self, matrix: &Array) -> usize {
        let is_transposed = self.naming == Naming::Gpt2 && !matrix.dims.contains(&Logical::Expert);
        if is_transposed { 1 } else { matrix.shape.len() - 1 }
    }
}

impl Array {
    fn scale(&self) -> Self {
        Self { name: format!("{}_scale", self.name), is_scale: true, ..self.clone() }
    }
}

/// `numbers` as `element`, times the `scales` that run along its dimensions `dims`, in the type of those.
pub(crate) fn widen(b: &mut Builder, numbers: Value, scales: Value, dims: &[usize], element: ElementType) -> Value {
    let numbers = b.convert(numbers, b.ty(scales).element());
    let scales = b.broadcast(scales, b.ty(numbers).shape(), dims);
    let scaled = b.binary(Multiply, numbers, scales);
    b.convert(scaled, element)
}

/// The dimensions below `rank` that are not among `dims`.
pub(crate) fn others(rank: usize, dims: &[usize]) -> Vec<usize> {
    (0..rank).filter(|dim| !dims.contains(dim)).collect()
}
