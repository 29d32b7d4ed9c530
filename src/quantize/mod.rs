//! `quantize`: narrow the products of a program, as far as sample inputs show that to be harmless.

mod choice;
mod measure;
mod ranges;
mod report;
mod samples;

use std::io;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use shardwright_graph::eval::Tensor;
use shardwright_graph::print;
use shardwright_rewrite::quantize::{Format, Lifted, Scheme};
use shardwright_rewrite::{inline, lift_variables};
use strum::VariantNames;

pub use self::choice::Reason;
use self::measure::Runnable;
pub use self::ranges::Ranges;
pub use self::report::{Cost, FloatProducts, Quantization, QuantizedLayer};
use self::samples::{Sample, Samples};
pub use self::samples::{WeightRule, calibration_files};
use crate::model::Weights;
use crate::overwrite::InputFiles;
use crate::pipeline::{self, Input};
use crate::run::{DEFAULT_CHIP, start_for};
use crate::{Cause, Error, Inputs, Options, Program, SyntaxError, memory};

/// The most samples that errors are measured on, which stay in memory.
const MOST_MEASURED: usize = 4;
/// Measuring takes about four runs of a sample, so one sample in this many adds a quarter to the calibration.
const SAMPLES_PER_MEASURED: usize = 16;

/// The options that only [`quantize`] takes.
#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Quantization")]
pub struct QuantizeOptions {
    /// The arguments that all samples share, which then hold only the others; for a model, its checkpoint
    #[arg(long, value_name = "FILE")]
    pub weights: Option<PathBuf>,
    /// What becomes narrow [default: static-int8]
    #[arg(long, value_parser = PossibleValuesParser::new(Scheme::VARIANTS).try_map(|name| name.parse::<Scheme>()))]
    pub scheme: Option<Scheme>,
    /// Give every N weights of a channel their own scale, in a weight-only scheme
    #[arg(long, value_name = "N")]
    pub block: Option<NonZeroUsize>,
    /// How the samples set the range of an activation [default: min-max]
    #[arg(long, value_name = "METHOD")]
    pub ranges: Option<Ranges>,
    /// Quantize only the layers that match, even if they are sensitive
    #[arg(long, value_name = "GLOB")]
    pub include: Vec<String>,
    /// Leave the layers that match in float
    #[arg(long, value_name = "GLOB")]
    pub exclude: Vec<String>,
    /// Leave the worst layers in float until the output error is within this, as in 0.02
    #[arg(long, value_name = "FRACTION", value_parser = parse_fraction)]
    pub max_error: Option<f64>,
    /// Whether weight arguments become narrow, with their scales after the other arguments.
    #[arg(skip)]
    pub narrow_weights: bool,
}

/// Why a program cannot be quantized as asked.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it all")]
pub enum QuantizeError {
    #[error("there are no samples to calibrate with")]
    NoSamples,
    #[error("{folder} has no .npz or .safetensors file to calibrate with")]
    NoFiles { folder: String },
    #[error("cannot calibrate with {name}: {why}")]
    Sample { name: String, why: String },
    #[error("the program has no float dot or convolution to quantize")]
    NoLayers,
    #[error("no product of the program can be quantized: {0}")]
    Unreached(FloatProducts),
    #[error("{option}: no layer matches `{pattern}`; the layers are {layers}")]
    NoMatch { option: &'static str, pattern: String, layers: String },
}

/// Quantizes `program`. The `samples` are taken one at a time, and `options` say which cluster the savings are for.
pub fn quantize(
    program: &Program,
    samples: impl IntoIterator<Item = io::Result<Inputs>>,
    quantize: &QuantizeOptions,
    options: &Options,
) -> Result<Quantization, Error> {
    let mut files = Vec::new();
    let note = |sample: &io::Result<Inputs>| files.extend(sample.iter().filter_map(Inputs::file).map(PathBuf::from));
    let done = execute(program, &mut samples.into_iter().inspect(note), quantize, options.clone());
    let done = done.map_err(|cause| program.error(cause))?;
    Ok(Quantization { inputs: input_files(program, &files, quantize, options), ..done })
}

/// The files that quantizing with the files of `samples` reads.
pub(crate) fn input_files(
    program: &Program,
    samples: &[PathBuf],
    asked: &QuantizeOptions,
    options: &Options,
) -> InputFiles {
    InputFiles::of(program, options).and(samples).and(&asked.weights)
}

impl QuantizeOptions {
    fn format(&self) -> Result<Format, Cause> {
        let scheme = self.scheme.unwrap_or(Scheme::StaticInt8);
        let (option, only) = match self.ranges {
            _ if self.block.is_some() && !scheme.is_weight_only() => ("--block", "to weight-int8 and weight-int4"),
            Some(_) if !scheme.is_static() => ("--ranges", "to static-int8"),
            _ => return Ok(Format { scheme, block: self.block.map(NonZeroUsize::get) }),
        };
        Err(Cause::Inapplicable { option, only })
    }
}

fn execute(
    program: &Program,
    source: &mut dyn Iterator<Item = io::Result<Inputs>>,
    asked: &QuantizeOptions,
    mut options: Options,
) -> Result<Quantization, Cause> {
    let format = asked.format()?;
    let first = samples::take(source, 0)?.ok_or(QuantizeError::NoSamples)?;
    let checkpoint = asked.weights.as_ref().filter(|_| program.model().is_some());
    let checkpoint = checkpoint.map(|path| Weights::open(program, path, &first, &mut options)).transpose()?;
    let Input { module, step, .. } =
        start_for(&first, &options, |options| pipeline::read(program, options, DEFAULT_CHIP))?;
    program.check_complete(step.as_ref())?;
    if module.replicate().is_some() {
        return Err(Cause::Inapplicable { option: "quantize", only: "to a program that is not partitioned yet" });
    }
    let module = lift_variables(inline(module)?)?;
    if !module.replica_axes().is_empty() {
        let only = "to one replica's program; give --replicas when you plan or run the result";
        return Err(Cause::Inapplicable { option: "quantize", only });
    }
    memory::check_run(&module, false)?;
    // This comes before the calibration, so that a mistake in the options loses no work.
    let price = |module| report::simulate(module, step.clone(), program.saved(), &options);
    let (float, cluster) = price(module.clone())?;

    let mut samples = Samples::open(program, &module, first, source, checkpoint, asked)?;
    let (is_weight, weight_rule) = (samples.is_weight(), samples.rule);
    if asked.narrow_weights && !is_weight.contains(&true) {
        return Err(Cause::Inapplicable { option: "--narrow-weights", only: "to a program with weight arguments" });
    }
    let lifted = Lifted::new(&module, &is_weight);
    let mut reasons = choice::by_name(&lifted, format.scheme, asked)?;

    let start = Instant::now();
    let method = format.scheme.is_static().then(|| asked.ranges.unwrap_or_default());
    let (observers, mut measured) = calibrate(&lifted, &mut samples, method)?;
    let ranges = observers.ranges();
    let calibration_seconds = start.elapsed().as_secs_f64();
    if method.is_some() && asked.max_error.is_none() {
        measured.truncate((samples.count / SAMPLES_PER_MEASURED).max(1));
    }

    let baseline = measure::Baseline::new(lifted.compared(format, &ranges), lifted.layers().len(), &measured)?;
    if asked.include.is_empty() {
        choice::spare_sensitive(&mut reasons, &baseline.layer_errors);
    }
    let build = |chosen: &[bool], narrow| lifted.quantized(format, chosen, &ranges, narrow);
    let output_error = choice::meet_limit(&mut reasons, &baseline.layer_errors, asked.max_error, |chosen| {
        baseline.output_error(build(chosen, false).module)
    })?;
    let measuring_seconds = start.elapsed().as_secs_f64() - calibration_seconds;

    let chosen = choice::chosen(&reasons);
    let narrow = build(&chosen, true);
    let (narrowed, _) = price(narrow.module.clone())?;
    let layers = report::layers(&lifted, format, &reasons, &baseline.layer_errors, &narrow.module, [&float, &narrowed]);
    let wide = (!asked.narrow_weights && narrow.converter.is_some()).then(|| build(&chosen, false).module);
    let text = print(wide.as_ref().unwrap_or(&narrow.module));
    let (quantized, with_narrow_weights) = match wide {
        Some(wide) => (Cost::of(&price(wide)?.0), Some(Cost::of(&narrowed))),
        None => (Cost::of(&narrowed), None),
    };
    let weights = match (asked.narrow_weights, narrow.converter) {
        (false, _) => Vec::new(),
        (true, None) => name_weights(measured[0].inputs.clone(), &is_weight),
        (true, Some(converter)) => {
            name_weights(Runnable::new(converter)?.compile().run(&measured[0].inputs)?.outputs, &is_weight)
        }
    };
    Ok(Quantization {
        text,
        weights,
        scheme: format.scheme,
        ranges: method,
        weight_rule,
        samples: samples.count,
        measured_samples: measured.len(),
        calibration_seconds,
        measuring_seconds,
        output_error,
        layers,
        unreached: FloatProducts::of(&lifted),
        cluster: cluster.to_string(),
        float: Cost::of(&float),
        quantized,
        with_narrow_weights,
        inputs: InputFiles::default(),
    })
}

/// Reads all samples. Gives what was seen of each activation if there is a `method`, and the first samples.
fn calibrate(
    lifted: &Lifted,
    samples: &mut Samples,
    method: Option<Ranges>,
) -> Result<(ranges::Observers, Vec<Sample>), Cause> {
    let observed = method.map(|method| Runnable::new(lifted.observed(method.needs_only_extremes()))).transpose()?;
    let executable = observed.as_ref().map(Runnable::compile);
    let mut observers = ranges::Observers::new(lifted.tensors(), method.unwrap_or_default());
    let mut kept = Vec::new();
    while let Some(sample) = samples.read()? {
        if let Some(executable) = &executable {
            let outputs = executable.run(&sample.inputs)?.outputs;
            if !observers.add(&outputs[outputs.len() - lifted.tensors()..]) {
                return Err(sample.error("it gives a layer a NaN or an infinity"));
            }
        }
        if kept.len() < MOST_MEASURED {
            kept.push(sample);
        }
    }
    Ok((observers, kept))
}

/// The weights among `arguments`, and the scales that follow the program's own arguments, as `run` names them.
fn name_weights(arguments: Vec<Tensor>, is_weight: &[bool]) -> Vec<(String, Tensor)> {
    let weights = arguments.into_iter().enumerate().filter(|&(index, _)| is_weight.get(index) != Some(&false));
    weights.map(|(index, tensor)| (format!("arg{index}"), tensor)).collect()
}

fn parse_fraction(text: &str) -> Result<f64, SyntaxError> {
    let fraction = text.parse().ok().filter(|fraction| (0.0..=1.0).contains(fraction));
    fraction.ok_or_else(|| SyntaxError("expected a number from 0 to 1, such as 0.02 for 2%".into()))
}
