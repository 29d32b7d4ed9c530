//! The ops that one device runs by itself.

use super::scalar::{self, ScalarFunction};
use super::view::View;
use super::{Backend, EvalError, Tensor};
use super::{custom, dot, elementwise, fft, indexing, movement, quantized, random, reduce, solve, sort};
use crate::ElementType::{F32, F64};
use crate::{Attributes, BinaryOp, Combiner, ElementType, Indexing, Op, Type, WindowDim};

/// An op, with all that it needs besides its operands.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub op: &'a Op,
    /// The types of its results.
    pub types: &'a [Type],
    pub attributes: Attributes,
    pub backend: &'a dyn Backend,
    pub regions: &'a dyn Regions,
    /// The hidden state of `rng`.
    pub seed: u64,
}

/// The regions of an op.
pub trait Regions: Sync {
    /// The region with this number, which takes and returns scalars.
    fn get(&self, number: usize) -> Result<ScalarFunction<'_>, EvalError>;
}

/// An op outside its node has none.
impl Regions for Op {
    fn get(&self, _: usize) -> Result<ScalarFunction<'_>, EvalError> {
        Err(EvalError::Unsupported { op: self.name(), why: "it needs its regions" })
    }
}

impl<'a> Site<'a> {
    /// The results. The data of an operand that nothing else holds may be reused.
    pub fn apply(&self, mut operands: Vec<Tensor>) -> Result<Vec<Tensor>, EvalError> {
        let mut all_types = operands.iter().map(Tensor::ty).chain(self.types.iter().copied());
        if all_types.any(|ty| ty.quantization().is_some()) {
            return self.apply_quantized(operands);
        }
        if let [ty] = *self.types
            && let Some(result) = self.backend.kernel(self.op, &mut operands, ty)
        {
            return Ok(vec![result]);
        }
        self.apply_stored(operands)
    }

    /// All of `terms` combined element by element, in order, into a tensor of `ty`. A region is region 0.
    pub fn combine(&self, terms: &[Tensor], combiner: Combiner, ty: Type) -> Result<Tensor, EvalError> {
        let wide = ty.with_element(accumulator(combiner, ty.element(), Some(F32)));
        let mut total = terms[0].clone().convert(wide.element());
        for term in &terms[1..] {
            let pair = vec![total, term.clone().convert(wide.element())];
            total = match combiner {
                Combiner::Binary(op) => {
                    Site { op: &Op::Binary(op), types: &[wide], ..*self }.apply(pair)?.swap_remove(0)
                }
                _ => reduce::map(&pair, &mut self.combiner(combiner, 0, wide.element())?, wide)?,
            };
        }
        Ok(total.convert(ty.element()))
    }

    fn apply_quantized(&self, operands: Vec<Tensor>) -> Result<Vec<Tensor>, EvalError> {
        let computes = matches!(
            self.op,
            Op::Iota(_)
                | Op::Dot(_)
                | Op::Convolution(_)
                | Op::Cholesky { .. }
                | Op::TriangularSolve(_)
                | Op::Reduce(_, Combiner::Binary(_))
                | Op::ReduceWindow(_, Combiner::Binary(_))
                | Op::Scatter(_, Combiner::Binary(_))
        );
        if !computes && (!self.op.is_elementwise() || *self.op == Op::Map) {
            return self.apply_stored(operands);
        }
        let types: Vec<_> = self.types.iter().map(|&ty| quantized::expressed(ty)).collect();
        let operands = operands.into_iter().map(quantized::dequantize).collect();
        let results = Site { types: &types, ..*self }.apply(operands)?;
        Ok(results.into_iter().zip(self.types).map(|(result, &ty)| quantized::quantize(result, ty)).collect())
    }

    /// Applies the op to the elements as they are stored.
    fn apply_stored(&self, mut operands: Vec<Tensor>) -> Result<Vec<Tensor>, EvalError> {
        let unsupported = |why| Err(EvalError::Unsupported { op: self.op.name(), why });
        match self.op {
            Op::Reduce(dims, combiner) => {
                let (operands, combine) = self.accumulating(operands, *combiner, 0, Some(F64))?;
                Ok(self.rounded(reduce::reduce(&operands, dims, combine)?))
            }
            Op::ReduceWindow(window, combiner) => {
                let (operands, combine) =
                    self.accumulating(operands, *combiner, 0, WindowDim::is_long(window).then_some(F32))?;
                Ok(self.rounded(reduce::reduce_window(&operands, window, self.types[0].shape(), combine)?))
            }
            Op::SelectAndScatter(window, combiner) => {
                let (terms, combine) = self.accumulating(operands.split_off(1), *combiner, 1, Some(F32))?;
                let operands = [&operands[0], &terms[0], &terms[1]];
                Ok(self.rounded(vec![reduce::select_and_scatter(operands, window, self.regions.get(0)?, combine)?]))
            }
            Op::Scatter(indexing, combiner) => self.scatter(indexing, *combiner, operands),
            Op::Sort { dimension, .. } => sort::sort(&operands, *dimension, self.regions.get(0)?),
            Op::TopK => sort::top_k(operands.swap_remove(0), self.types[1]),
            Op::RngBitGenerator(algorithm) => random::rng_bit_generator(*algorithm, &operands[0], self.types[1]),
            Op::CustomCall(_) => custom::call(self, operands),
            Op::OptimizationBarrier | Op::ShardingConstraint | Op::PropagationBarrier(_) => Ok(operands),
            Op::ShardingGroup(_) => Ok(Vec::new()),
            Op::Opaque(name) => Err(EvalError::UnknownOp(name.as_str())),
            _ => match self.types {
                &[ty] if let Some(result) = self.single_result(operands, ty)? => Ok(vec![result]),
                _ => unsupported("it needs the rest of its program"),
            },
        }
    }

    /// The result of an op that has just one, or `None` for the ops that only the interpreter can run.
    fn single_result(&self, mut operands: Vec<Tensor>, ty: Type) -> Result<Option<Tensor>, EvalError> {
        let x = operands.as_slice();
        Ok(Some(match self.op {
            Op::Constant(literal) => Tensor::from_literal(literal, ty)?,
            Op::Iota(dimension) => movement::iota(*dimension, ty),
            Op::Map => reduce::map(x, &mut self.regions.get(0)?, ty)?,
            op if op.is_elementwise() => elementwise::apply(op, x, ty)?,
            Op::BitcastConvert => movement::bitcast(operands.swap_remove(0), ty),
            Op::Broadcast(dims) => movement::broadcast(&x[0], dims, ty),
            Op::Reshape => operands.swap_remove(0).retype(ty),
            Op::Transpose(dims) => View::whole(x[0].shape()).select(dims.iter().copied()).read(&x[0], ty),
            Op::Reverse(dims) => movement::reverse(&x[0], dims),
            Op::Slice(dims) => movement::slice(&x[0], dims, ty),
            Op::Pad(dims) => movement::pad(&x[0], x[1].get(0), dims),
            Op::Concatenate(dimension) => movement::concatenate(x, *dimension, ty),
            Op::DynamicSlice => movement::clamped_block(x[0].shape(), &x[1..], ty.shape()).read(&x[0], ty),
            Op::DynamicUpdateSlice => {
                let block = movement::clamped_block(ty.shape(), &x[2..], x[1].shape());
                let mut result = operands.remove(0);
                block.write(&mut result, &operands[0]);
                result
            }
            Op::Gather(indexing) => indexing::gather(indexing, &x[0], &x[1], ty),
            Op::Dot(dot) => dot::dot(self.backend, dot, &x[0], &x[1], ty)?,
            Op::RaggedDot(dot) => dot::ragged_dot(self.backend, dot, [&x[0], &x[1], &x[2]], ty)?,
            Op::Convolution(convolution) => dot::convolution(self.backend, convolution, &x[0], &x[1], ty)?,
            Op::Fft(kind, count) => fft::fft(*kind, *count, &x[0], ty),
            Op::Cholesky { lower } => solve::cholesky(&x[0], *lower).0,
            Op::TriangularSolve(system) => solve::triangular_solve(*system, &x[0], &x[1]),
            Op::Rng(distribution) => random::rng(*distribution, &x[0], &x[1], self.seed, ty),
            Op::AfterAll => Tensor::zeros(ty),
            _ => return Ok(None),
        }))
    }

    fn scatter(
        &self,
        indexing: &Indexing,
        combiner: Combiner,
        mut operands: Vec<Tensor>,
    ) -> Result<Vec<Tensor>, EvalError> {
        let indices = operands.remove(self.types.len());
        let (mut results, combine) = self.accumulating(operands, combiner, 0, Some(F32))?;
        let updates = results.split_off(self.types.len());
        Ok(self.rounded(indexing::scatter(indexing, results, &indices, &updates, combine)?))
    }

    /// `terms`, which go with each result in turn, in the types in which they are combined, and the function that
    /// combines them. Sums of floats are at least as wide as any `least`.
    fn accumulating(
        &self,
        terms: Vec<Tensor>,
        combiner: Combiner,
        region: usize,
        least: Option<ElementType>,
    ) -> Result<(Vec<Tensor>, ScalarFunction<'a>), EvalError> {
        let elements = self.types.iter().cycle().map(|ty| accumulator(combiner, ty.element(), least));
        let terms: Vec<_> = terms.into_iter().zip(elements).map(|(term, element)| term.convert(element)).collect();
        let combine = self.combiner(combiner, region, terms[0].element())?;
        Ok((terms, combine))
    }

    fn combiner(
        &self,
        combiner: Combiner,
        region: usize,
        element: ElementType,
    ) -> Result<ScalarFunction<'a>, EvalError> {
        match combiner {
            Combiner::Region => self.regions.get(region),
            Combiner::Replace => Ok(Box::new(|values| {
                values.rotate_left(values.len() / 2);
                Ok(())
            })),
            Combiner::Binary(op) => Ok(scalar::of(elementwise::function(&Op::Binary(op), element, element)?)),
        }
    }

    fn rounded(&self, results: Vec<Tensor>) -> Vec<Tensor> {
        results.into_iter().zip(self.types).map(|(result, ty)| result.convert(ty.element())).collect()
    }
}

/// The type in which results of `element` are combined, if sums of floats are at least as wide as `least`.
fn accumulator(combiner: Combiner, element: ElementType, least: Option<ElementType>) -> ElementType {
    let is_sum = combiner == Combiner::Binary(BinaryOp::Add) && element.real().is_float();
    let wider = least.filter(|least| is_sum && element.real().bits() < least.bits());
    wider.map_or(element, |real| real.complex().filter(|_| element.is_complex()).unwrap_or(real))
}
