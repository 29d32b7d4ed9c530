//! The calibration set: its files, their checks, and which arguments are weights.

use std::collections::VecDeque;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::Serialize;
use shardwright_graph::eval::Tensor;
use shardwright_graph::{ElementType, Function, Module, Op};

use super::{QuantizeError, QuantizeOptions};
use crate::model::Weights;
use crate::units::count;
use crate::{ArrayError, Cause, Error, Inputs, Program, arrays};

/// How the weights were told from the other arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum WeightRule {
    /// They were given apart from the samples.
    Given,
    /// They are the float arguments that are equal in the first two samples.
    Equal,
    /// No two samples differ at the start, so they are the right operands of products.
    RightOperands,
}

/// A tensor for each argument.
pub(super) struct Sample {
    name: String,
    pub inputs: Vec<Tensor>,
}

/// A stream of checked samples.
pub(super) struct Samples<'a> {
    program: &'a Program,
    module: &'a Module,
    source: &'a mut dyn Iterator<Item = io::Result<Inputs>>,
    /// The last arguments of the program, by which a file's arrays are named: all but those from a checkpoint.
    named: Function,
    /// By argument.
    weights: Vec<Option<Tensor>>,
    /// Whether it is an error for a sample to have other weights.
    are_weights_fixed: bool,
    /// Those that were read to find the weights.
    ahead: VecDeque<Sample>,
    pub rule: WeightRule,
    /// How many have been read.
    pub count: usize,
}

/// The `.npz` and `.safetensors` files in `folder`, in the order of their names.
pub fn calibration_files(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let name = folder.display().to_string();
    let entries = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = entries.map_err(|source| Cause::Load { name: name.clone(), source })?;
    files.retain(|file| {
        let is_hidden = file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        let has = |wanted| file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted));
        !is_hidden && (has("npz") || has("safetensors"))
    });
    files.sort();
    if files.is_empty() { Err(Cause::from(QuantizeError::NoFiles { folder: name }).into()) } else { Ok(files) }
}

/// The next of `source`, which has given `index` samples so far.
pub(super) fn take(
    source: &mut dyn Iterator<Item = io::Result<Inputs>>,
    index: usize,
) -> Result<Option<Inputs>, Cause> {
    source.next().transpose().map_err(|source| Cause::Load { name: format!("sample {index}"), source })
}

impl Sample {
    pub fn error(&self, why: impl Display) -> Cause {
        refuse(&self.name, why)
    }
}

impl<'a> Samples<'a> {
    /// Reads the weights, and as many samples as it takes to find them.
    pub fn open(
        program: &'a Program,
        module: &'a Module,
        first: Inputs,
        source: &'a mut dyn Iterator<Item = io::Result<Inputs>>,
        checkpoint: Option<Weights>,
        asked: &QuantizeOptions,
    ) -> Result<Self, Cause> {
        let main = module.main();
        let (mut named, mut weights) = (main.clone(), vec![None; main.arguments.len()]);
        if let Some(checkpoint) = checkpoint {
            let loaded = checkpoint.arguments(main, |others| {
                named = others;
                Ok(Vec::new())
            })?;
            weights.iter_mut().zip(loaded).for_each(|(weight, loaded)| *weight = Some(loaded));
        } else if let Some(path) = &asked.weights {
            weights = arrays::read_weights(path, main)?;
        }
        if let Some(path) = &asked.weights
            && let Some(index) = weights.iter().position(|weight| weight.as_ref().is_some_and(has_nan))
        {
            return Err(refuse(&path.display().to_string(), format!("{} has a NaN", main.argument_label(index))));
        }
        let rule = if asked.weights.is_some() { WeightRule::Given } else { WeightRule::Equal };
        let (are_weights_fixed, ahead) = (asked.narrow_weights || rule == WeightRule::Given, VecDeque::new());
        let mut samples = Self { program, module, source, named, weights, are_weights_fixed, ahead, rule, count: 0 };
        let first = samples.load(first)?;
        let second = if rule == WeightRule::Given { None } else { samples.read()? };
        if rule != WeightRule::Given {
            let is_weight = match second.as_ref().filter(|second| second.inputs != first.inputs) {
                Some(second) => first.inputs.iter().zip(&second.inputs).map(|(a, b)| a == b).collect(),
                None => {
                    samples.rule = WeightRule::RightOperands;
                    right_operands(main)
                }
            };
            let weight = |(input, is): (&Tensor, bool)| (is && input.element().is_float()).then(|| input.clone());
            samples.weights = first.inputs.iter().zip(is_weight).map(weight).collect();
        }
        samples.ahead.extend([first].into_iter().chain(second));
        Ok(samples)
    }

    /// By argument.
    pub fn is_weight(&self) -> Vec<bool> {
        self.weights.iter().map(Option::is_some).collect()
    }

    pub fn read(&mut self) -> Result<Option<Sample>, Cause> {
        match self.ahead.pop_front() {
            Some(sample) => Ok(Some(sample)),
            None => take(self.source, self.count)?.map(|inputs| self.load(inputs)).transpose(),
        }
    }

    fn load(&mut self, inputs: Inputs) -> Result<Sample, Cause> {
        let (main, is_given) = (self.module.main(), self.rule == WeightRule::Given);
        let name = match &inputs {
            Inputs::File(path) => path.display().to_string(),
            _ => format!("sample {}", self.count),
        };
        self.count += 1;
        let mut own = vec![None; main.arguments.len()];
        let open: Vec<_> = (0..own.len()).filter(|&index| !is_given || self.weights[index].is_none()).collect();
        match inputs {
            Inputs::File(path) => {
                own.truncate(own.len() - self.named.arguments.len());
                own.extend(arrays::read_present(&path, &self.named)?);
            }
            Inputs::Tensors(tensors) if tensors.len() != open.len() => {
                let why = format!("it has {}, but needs {}", count(tensors.len(), "array"), open.len());
                return Err(refuse(&name, why));
            }
            Inputs::Tensors(tensors) => open.iter().zip(tensors).for_each(|(&index, it)| own[index] = Some(it)),
            Inputs::Random(_) => {
                let random = inputs.load(self.module)?;
                open.iter().for_each(|&index| own[index] = Some(random[index].clone()));
            }
        }
        let inputs = own.into_iter().enumerate().map(|(index, own)| self.settle(index, own));
        let inputs: Vec<_> = inputs.collect::<Result<_, _>>().map_err(|why| refuse(&name, why))?;
        if let Some(model) = self.program.model() {
            Weights::check_tokens(model, main, &inputs).map_err(|cause| refuse(&name, cause))?;
        }
        Ok(Sample { name, inputs })
    }

    /// The tensor for an argument, from a sample's `own` and the weights, or what is wrong with the sample.
    fn settle(&self, index: usize, own: Option<Tensor>) -> Result<Tensor, String> {
        let main = self.module.main();
        let (expected, label) = (main.body.ty(main.body.parameters()[index]), || main.argument_label(index));
        match (own, &self.weights[index]) {
            (None, Some(weight)) if self.rule == WeightRule::Given => Ok(weight.clone()),
            (None, _) if expected.element() == ElementType::Token => Ok(Tensor::zeros(expected)),
            (None, _) => {
                let index = index - (main.arguments.len() - self.named.arguments.len());
                Err(ArrayError::Missing { argument: label(), index, expected }.to_string())
            }
            // The samples that are kept then share one copy.
            (Some(own), Some(weight)) if own == *weight => Ok(weight.clone()),
            (Some(own), _) if (own.shape(), own.element()) != (expected.shape(), expected.element()) => {
                Err(ArrayError::Mismatch { argument: label(), expected, given: own.ty().to_string() }.to_string())
            }
            (Some(own), _) if has_nan(&own) => Err(format!("{} has a NaN", label())),
            (Some(_), Some(_)) if self.are_weights_fixed => {
                Err(format!("{} is a weight, but has other values here; --weights gives just the weights", label()))
            }
            (Some(own), _) => Ok(own),
        }
    }
}

pub(super) fn has_nan(tensor: &Tensor) -> bool {
    // Without an early exit, the loop is vectorized.
    let any = |floats: Tensor| floats.as_slice::<f32>().iter().fold(false, |any, x| any | x.is_nan());
    tensor.element().is_float() && any(tensor.clone().convert(ElementType::F32))
}

/// Which arguments are the right operand of a dot or a convolution, perhaps after ops that have no other operand.
fn right_operands(main: &Function) -> Vec<bool> {
    let (body, mut is_right) = (&main.body, vec![false; main.arguments.len()]);
    for (_, node) in body.nodes().filter(|(_, node)| matches!(node.op, Op::Dot(_) | Op::Convolution(_))) {
        let mut value = node.operands[1];
        while let [operand] = body.definition(value).operands[..] {
            value = operand;
        }
        if let Some(index) = body.parameters().iter().position(|&parameter| parameter == value) {
            is_right[index] = true;
        }
    }
    is_right
}

fn refuse(name: &str, why: impl Display) -> Cause {
    QuantizeError::Sample { name: name.into(), why: why.to_string() }.into()
}
