//! The errors that quantization causes on a few samples, in each layer and in the outputs.
//!
//! An error is a root mean square, relative to the float values' spread along their last dimension. Their magnitude
//! would be the wrong yardstick: logits may share a large offset, which means nothing.

use shardwright_backends::cpu::Executable;
use shardwright_cluster::Cluster;
use shardwright_graph::Module;
use shardwright_graph::eval::Tensor;

use super::samples::{Sample, has_nan};
use crate::pipeline::Pipeline;
use crate::run::DEFAULT_CHIP;
use crate::{Cause, Options};

/// A module that has been partitioned for this machine.
pub(super) struct Runnable(Module, Cluster);

/// What the float program does on some samples.
pub(super) struct Baseline<'a> {
    samples: &'a [Sample],
    /// For each sample.
    outputs: Vec<Vec<Tensor>>,
    /// The error of each layer alone, on its float inputs.
    pub layer_errors: Vec<f64>,
}

/// A squared error, and the squared spread that it is judged against.
#[derive(Clone, Copy, Default)]
struct Squares {
    error: f64,
    spread: f64,
}

impl Runnable {
    pub fn new(mut module: Module) -> Result<Self, Cause> {
        shardwright_rewrite::round_operands(&mut module);
        let options = Options { ignore_annotations: true, ..Options::default() };
        let pipeline = Pipeline::start_from(module, None, None, &options, DEFAULT_CHIP)?.optimize().partition()?;
        Ok(Self(pipeline.module, pipeline.cluster))
    }

    pub fn compile(&self) -> Executable<'_> {
        Executable::new(&self.0, &self.1)
    }
}

impl<'a> Baseline<'a> {
    /// Runs `compared`, whose last results are the squares of the `layers`.
    pub fn new(compared: Module, layers: usize, samples: &'a [Sample]) -> Result<Self, Cause> {
        let runnable = Runnable::new(compared)?;
        let (executable, mut sums, mut outputs) = (runnable.compile(), vec![Squares::default(); layers], Vec::new());
        for sample in samples {
            let mut results = executable.run(&sample.inputs)?.outputs;
            for (sum, squares) in sums.iter_mut().zip(results.split_off(results.len() - layers)) {
                let squares = squares.to_floats();
                (sum.error, sum.spread) = (sum.error + squares[0], sum.spread + squares[1]);
            }
            if let Some(index) = results.iter().position(has_nan) {
                return Err(sample.error(format_args!("the float program gives a NaN in out{index}")));
            }
            outputs.push(results);
        }
        Ok(Self { samples, outputs, layer_errors: sums.into_iter().map(Squares::ratio).collect() })
    }

    /// The greatest error among the results of `quantized`.
    pub fn output_error(&self, quantized: Module) -> Result<f64, Cause> {
        let mut sums = vec![Squares::default(); quantized.main().results.len()];
        let runnable = Runnable::new(quantized)?;
        let executable = runnable.compile();
        for (sample, floats) in self.samples.iter().zip(&self.outputs) {
            let outputs = executable.run(&sample.inputs)?.outputs;
            sums.iter_mut().zip(floats.iter().zip(&outputs)).for_each(|(sum, (float, other))| sum.add(float, other));
        }
        Ok(sums.into_iter().map(Squares::ratio).fold(0.0, f64::max))
    }
}

impl Squares {
    fn add(&mut self, float: &Tensor, quantized: &Tensor) {
        let row = float.shape().last().map_or(1, |&size| size.max(1));
        for (floats, others) in float.to_floats().chunks(row).zip(quantized.to_floats().chunks(row)) {
            // A mask's infinities are no part of the spread, and a lone number has only its magnitude.
            let finite = || floats.iter().zip(others).filter(|(x, _)| x.is_finite());
            let count = finite().count();
            let mean = if count > 1 { finite().map(|(x, _)| x).sum::<f64>() / count as f64 } else { 0.0 };
            for (x, y) in finite() {
                (self.error, self.spread) = (self.error + (x - y).powi(2), self.spread + (x - mean).powi(2));
            }
        }
    }

    /// Infinite if there is an error but no spread, or a NaN.
    fn ratio(self) -> f64 {
        match (self.error / self.spread).sqrt() {
            _ if self.error == 0.0 => 0.0,
            ratio if ratio.is_nan() => f64::INFINITY,
            ratio => ratio,
        }
    }
}
