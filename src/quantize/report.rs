//! What quantization costs in error and saves on the cluster.

use std::fmt;
use std::path::Path;

use comfy_table::{CellAlignment, Table, presets};
use indexmap::IndexMap;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;
use shardwright_cluster::Cluster;
use shardwright_graph::eval::Tensor;
use shardwright_graph::{Module, Origin};
use shardwright_rewrite::quantize::{Format, Layer, Lifted, Scheme, Unreached};
use shardwright_simulator::Report;

use super::{Ranges, Reason, WeightRule};
use crate::overwrite::InputFiles;
use crate::pipeline::Pipeline;
use crate::places::place;
use crate::run::DEFAULT_CHIP;
use crate::saved::Saved;
use crate::units::{bytes, change, count, seconds, signed};
use crate::{Cause, Error, ModelStep, Options, write_arrays};

/// What [`quantize`](super::quantize) gives. The fields from `scheme` on are the keys of `quantize --json`.
#[derive(Clone, Debug, Serialize)]
pub struct Quantization {
    /// The quantized program, as StableHLO.
    #[serde(skip)]
    pub text: String,
    /// If its weight arguments were made narrow, all of them and their scales, named `arg0`, `arg1`, ....
    #[serde(skip)]
    pub weights: Vec<(String, Tensor)>,
    /// What is narrow.
    pub scheme: Scheme,
    /// How the ranges of activations were set, if the scheme has any.
    pub ranges: Option<Ranges>,
    /// How the weights were told from the other arguments.
    pub weight_rule: WeightRule,
    /// The number of samples.
    pub samples: usize,
    /// How many of the first samples the errors were measured on.
    pub measured_samples: usize,
    /// The time to read the samples and find the ranges.
    pub calibration_seconds: f64,
    /// The time to measure the errors and choose the layers.
    pub measuring_seconds: f64,
    /// The error of the worst result: a root mean square, as a share of its spread along the last dimension.
    pub output_error: f64,
    /// The dots and convolutions, in the program's order.
    pub layers: Vec<QuantizedLayer>,
    /// The products that no scheme reaches.
    pub unreached: Vec<FloatProducts>,
    /// The cluster that the costs are for.
    pub cluster: String,
    /// The cost of the float program.
    pub float: Cost,
    /// The cost of the quantized one.
    pub quantized: Cost,
    /// Its cost with narrow weight arguments, if it has float ones that it converts on every run.
    pub with_narrow_weights: Option<Cost>,
    #[serde(skip)]
    pub(super) inputs: InputFiles,
}

/// A dot or a convolution. Its savings are those with the weights stored narrow.
#[derive(Clone, Debug, Serialize)]
pub struct QuantizedLayer {
    /// The name that `--include` and `--exclude` match.
    pub name: String,
    /// The op's name.
    pub op: &'static str,
    /// The place in the user's own code, or else in the program's text.
    pub source: String,
    /// The error of its product if it alone is quantized, measured like the output error. None if it cannot be.
    pub error: Option<f64>,
    /// Whether it is quantized.
    pub quantized: bool,
    /// Why it is not.
    pub why_not: Option<Reason>,
    /// How much less of the simulated step's critical path it takes.
    pub seconds_saved: f64,
    /// How much smaller its weight is, over all devices that split it.
    pub bytes_saved: i64,
}

/// Products that are no layers, all for one reason.
#[derive(Clone, Debug, Serialize)]
pub struct FloatProducts {
    /// The reason.
    pub why: &'static str,
    /// How many there are.
    pub count: usize,
    /// The first one's op.
    pub op: &'static str,
    /// The first one's place.
    pub source: String,
}

/// A simulated step.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Cost {
    /// Its length.
    pub step_seconds: f64,
    /// The most memory in use at once on a device.
    pub peak_memory_bytes: u64,
}

impl Quantization {
    /// Writes the program, whole or not at all.
    pub fn write(&self, path: &Path) -> Result<(), Error> {
        self.inputs.write(path, |out| out.write_all(self.text.as_bytes()))
    }

    /// Writes the [`weights`](Self::weights): as safetensors if `path` ends so, and otherwise as `.npz`.
    pub fn write_weights(&self, path: &Path) -> Result<(), Error> {
        self.inputs.check([path]).and_then(|()| write_arrays(path, &self.weights))
    }
}

impl FloatProducts {
    pub(super) fn of(lifted: &Lifted) -> Vec<Self> {
        let mut by_reason = IndexMap::new();
        for Unreached { origin, op, why } in lifted.unreached() {
            by_reason.entry(why).or_insert_with(|| Self { why, count: 0, op, source: place(origin) }).count += 1;
        }
        by_reason.into_values().collect()
    }
}

impl fmt::Display for FloatProducts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} at {} stays in float, since {}", self.op, self.source, self.why)?;
        if self.count > 1 { write!(f, " ({} more like it)", self.count - 1) } else { Ok(()) }
    }
}

impl Cost {
    pub(super) fn of(report: &Report) -> Self {
        Self { step_seconds: report.step_seconds, peak_memory_bytes: report.peak_memory_bytes }
    }
}

pub(super) fn simulate(
    module: Module,
    step: Option<ModelStep>,
    saved: Option<&Saved>,
    options: &Options,
) -> Result<(Report, Cluster), Cause> {
    let mut pipeline =
        Pipeline::start_from(module, step, saved, options, DEFAULT_CHIP)?.changed().optimize().partition()?;
    Ok((pipeline.simulate()?, pipeline.cluster))
}

/// The rows for the layers, from the module with `narrow` weights and the simulations before and after.
pub(super) fn layers(
    lifted: &Lifted,
    format: Format,
    reasons: &[Option<Reason>],
    errors: &[f64],
    narrow: &Module,
    [before, after]: [&Report; 2],
) -> Vec<QuantizedLayer> {
    // Quantized layers with one origin share its saving by their FLOPs.
    let (mut saved, mut flops) = (FxHashMap::<Origin, f64>::default(), FxHashMap::<Origin, f64>::default());
    for (report, sign) in [(before, 1.0), (after, -1.0)] {
        report.critical_path().iter().for_each(|it| *saved.entry(it.task.origin).or_default() += sign * it.seconds);
    }
    for (layer, _) in lifted.layers().iter().zip(reasons).filter(|(_, reason)| reason.is_none()) {
        *flops.entry(layer.origin).or_default() += layer.flops;
    }
    let (body, mut counted) = (&narrow.main().body, FxHashSet::default());
    let row = |((layer, &why_not), &error): ((&Layer, &Option<Reason>), &f64)| {
        let quantized = why_not.is_none();
        // An argument that something else reads stays wide.
        let mut is_narrowed = |index: usize| {
            Some(body.ty(body.parameters()[index]).element()) != layer.weight.map(|ty| ty.element())
                && counted.insert(index)
        };
        let is_smaller = quantized && layer.weight_argument.is_none_or(&mut is_narrowed);
        let share = if quantized { layer.flops / flops[&layer.origin].max(1.0) } else { 0.0 };
        QuantizedLayer {
            name: layer.name.clone(),
            op: layer.op,
            source: place(layer.origin),
            error: (error.is_finite() && !matches!(why_not, Some(Reason::Obstacle(_)))).then_some(error),
            quantized,
            why_not,
            seconds_saved: saved.get(&layer.origin).filter(|_| quantized).map_or(0.0, |saved| saved * share),
            bytes_saved: if is_smaller { bytes_saved(layer, format) } else { 0 },
        }
    };
    lifted.layers().iter().zip(reasons).zip(errors).map(row).collect()
}

/// Scales count only where each block has one.
fn bytes_saved(layer: &Layer, format: Format) -> i64 {
    let Some(weight) = layer.weight else { return 0 };
    let narrow = (weight.elements() * format.scheme.element().bits() as usize).div_ceil(8);
    let scales = format.block.map_or(0, |block| weight.elements() / block * weight.element().width());
    weight.bytes() as i64 - (narrow + scales) as i64
}

fn share(error: f64) -> String {
    format!("{:.2}%", 100.0 * error)
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new();
        table.load_preset(presets::NOTHING).set_header(["Layer", "Error", "Time", "Weights", "In float"]);
        for layer in &self.layers {
            table.add_row([
                layer.name.clone(),
                layer.error.map(share).unwrap_or_default(),
                signed(-layer.seconds_saved, seconds),
                signed(-layer.bytes_saved as f64, bytes),
                layer.why_not.map(|reason| reason.to_string()).unwrap_or_default(),
            ]);
        }
        table.column_iter_mut().skip(1).take(3).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
        writeln!(f, "{}\n", table.trim_fmt())?;

        let quantized = self.layers.iter().filter(|layer| layer.quantized).count();
        let (layers, samples) = (count(self.layers.len(), "layer"), count(self.samples, "sample"));
        writeln!(f, "Quantized {quantized} of {layers} to {}, with {samples}", self.scheme)?;
        let sensitive = self.layers.iter().filter(|layer| layer.why_not == Some(Reason::Sensitive));
        let sensitive: Vec<_> = sensitive.map(|layer| layer.name.as_str()).collect();
        if !sensitive.is_empty() {
            writeln!(f, "Sensitive, so left in float: {}", sensitive.join(", "))?;
        }
        self.unreached.iter().try_for_each(|products| writeln!(f, "No layer: {products}"))?;
        if self.weight_rule == WeightRule::RightOperands {
            writeln!(f, "Without two samples that differ, the right operands of products were taken for the weights")?;
        }
        writeln!(f, "Output error: {} on {}", share(self.output_error), count(self.measured_samples, "sample"))?;
        let cost = |cost: Cost| {
            let time = change(self.float.step_seconds, cost.step_seconds, seconds);
            let memory = change(self.float.peak_memory_bytes as f64, cost.peak_memory_bytes as f64, bytes);
            format!("step {time}, peak memory {memory}")
        };
        writeln!(f, "On {}: {}", self.cluster, cost(self.quantized))?;
        self.with_narrow_weights.iter().try_for_each(|&narrow| {
            writeln!(
                f,
                "That converts the weights on every run. With --narrow-weights, as in the table: {}",
                cost(narrow)
            )
        })
    }
}
