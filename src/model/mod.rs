//! Built-in models and `config.json` as programs: the options and the cluster settle a step, which is then a module like
//! any other.

mod estimate;
mod options;
mod search;
mod shortlist;
mod weights;

use std::{fmt, io};

use serde::{Deserialize, Serialize};
use shardwright_cluster::Cluster;
use shardwright_graph::{ElementType, Mesh, Module};
use shardwright_models::{self as models, Architecture, BuiltStep, Config, Note, Parallel, Remat, Step, StepOptions};
use shardwright_partitioner::pipeline::{Extent, Schedule};

pub use self::options::{ModelOptions, RematChoice};
pub(crate) use self::search::is_searched;
pub(crate) use self::weights::Weights;
use crate::pipeline::Pipeline;
use crate::plan::DEFAULT_CHIP;
use crate::search::Sharded;
use crate::{Cause, Figures, Options, Strategy, stages, target, units};

const DEFAULT_SEQ: usize = 4096;

/// A model, before any step is chosen.
#[derive(Clone, Debug)]
pub(crate) struct Model {
    /// Its `config.json`, from which a saved plan makes the model again.
    pub json: String,
    /// What that says and the graph leaves out.
    pub notes: Vec<Note>,
    architecture: Architecture,
}

/// The step that was built for a model, with every default settled.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelStep {
    /// What the model does.
    pub step: Step,
    /// The sequences on all devices together.
    pub batch: usize,
    /// The tokens in each.
    pub seq: usize,
    /// The tokens that one step works through.
    pub tokens: u64,
    /// What a training step recomputes, as `--remat` spells it.
    pub remat: Option<String>,
    /// The classic strategy that it is annotated with, as `--parallel` spells it, unless each op's sharding is searched.
    pub parallel: Option<String>,
    /// The sequences in a microbatch for each shard of the batch, if gradients are accumulated.
    pub microbatch: Option<usize>,
    /// The number of weights.
    pub parameters: u64,
    /// The matrix FLOPs of all devices without recomputation, with causal attention counted half.
    pub model_flops: f64,
}

impl Model {
    /// Whether `text` is a `config.json`. No StableHLO starts as a JSON object does.
    pub fn is_config(text: &str) -> bool {
        text.trim_start_matches('\u{feff}').trim_start().strip_prefix('{').is_some_and(|rest| !rest.starts_with("-#"))
    }

    /// The model of a `config.json`.
    pub fn new(json: String) -> io::Result<Self> {
        let Config { architecture, notes } = Config::parse(&json).map_err(io::Error::other)?;
        Ok(Self { json, notes, architecture })
    }

    /// The step that `options` ask for.
    pub(crate) fn build(&self, options: &Options, default_chip: &str) -> Result<Built, Cause> {
        let (mut step, cluster) = self.settle(options, default_chip)?;
        let (schedule, memory_bytes) = (stages::schedule(&options.model)?, cluster.memory_bytes());
        let is_open = options.model.parallel.is_none() && !options.ignore_annotations;
        if is_open
            && options.strategy != Some(Strategy::Propagate)
            && let Some(built) = search::search(self, &step, &cluster, options, default_chip)?
        {
            return Ok(built);
        }
        // Annotations that a search will replace still tell how much memory a policy needs.
        let is_searched = is_searched(true, options);
        let mut tried = options.clone();
        if is_searched && options.ignore_annotations {
            (tried.ignore_annotations, tried.mesh, tried.shard) = (false, None, Vec::new());
            tried.model.parallel = Some(step.parallel);
        }
        let mut policies = match &options.model.remat {
            Some(RematChoice::Fixed(remat)) => vec![remat.clone()],
            _ if let (Some(schedule), Some(bytes)) = (&schedule, memory_bytes) => {
                self.pipeline_ladder(&step, options.model.groups(), schedule, bytes)?
            }
            _ if step.step == Step::Train => self.ladder(&step, &cluster),
            _ => vec![Remat::None],
        }
        .into_iter();
        loop {
            step.remat = policies.next().unwrap_or(Remat::Full);
            let (module, described) = self.step(&step, options.mesh)?;
            let has_choice = policies.len() > 0 && memory_bytes.is_some();
            let trial = has_choice.then(|| try_out(&module, &described, &tried, default_chip)).transpose()?;
            if trial.as_ref().is_none_or(|(_, figures)| figures.fits()) {
                return Ok(Built {
                    module,
                    step: described,
                    trial: trial.filter(|_| !is_searched).map(|(trial, _)| trial),
                });
            }
        }
    }

    /// The policies, without those that are estimated to need far more memory than there is.
    fn ladder(&self, step: &StepOptions, cluster: &Cluster) -> Vec<Remat> {
        let mut ladder = Remat::ladder(step.attention);
        if let Some(bytes) = cluster.memory_bytes().filter(|_| models::check(&self.architecture, step).is_ok()) {
            let costs = estimate::Estimator::new(&self.architecture).split(step, cluster).costs(step);
            let may_fit = |remat: &Remat| costs.under(remat, &step.offload, 1).bytes <= search::HOPELESS * bytes as f64;
            ladder.retain(|remat| *remat == Remat::Full || may_fit(remat));
        }
        ladder
    }

    /// The policies for a pipeline, without those that keep too much for `memory_bytes` in any case. Planning a pipeline
    /// unrolls its layers, so that is judged from the much smaller plan of the whole model on one stage.
    fn pipeline_ladder(
        &self,
        step: &StepOptions,
        interleave: usize,
        schedule: &Schedule,
        memory_bytes: u64,
    ) -> Result<Vec<Remat>, Cause> {
        let whole = |remat: &Remat| {
            let step =
                StepOptions { remat: remat.clone(), parallel: Parallel { pp: 1, ..step.parallel }, ..step.clone() };
            let (module, described) = self.step(&step, None)?;
            try_out(&module, &described, &Options::default(), DEFAULT_CHIP)
                .map(|(_, figures)| figures.peak_memory_bytes)
        };
        let (least, stages) = (whole(&Remat::Full)?, step.parallel.pp);
        let extent = Extent { stages, interleave, microbatches: step.microbatches() };
        // A schedule that does not suit is reported by the cut.
        let share = schedule.most_held(extent).unwrap_or(0) as f64 / (stages * interleave) as f64;
        let mut ladder = Remat::ladder(step.attention);
        while let [first, _, ..] = &ladder[..]
            && least as f64 / stages as f64 + whole(first)?.saturating_sub(least) as f64 * share > memory_bytes as f64
        {
            ladder.remove(0);
        }
        Ok(ladder)
    }

    /// The step with its defaults, and the cluster.
    fn settle(&self, options: &Options, default_chip: &str) -> Result<(StepOptions, Cluster), Cause> {
        let given = &options.model;
        let step = given.step.unwrap_or_default();
        let sizes = [("--dynamic-size", options.dynamic_size.is_some()), ("--shape", !options.shape.is_empty())];
        if let Some(option) = options::first_of(sizes) {
            return Err(Cause::Inapplicable { option, only: "to StableHLO; size a model with --batch and --seq" });
        }
        if let Some(option) = given.first_for_training().filter(|_| step != Step::Train) {
            return Err(Cause::Inapplicable { option, only: "to --step train" });
        }

        let wanted = given.parallel.map(Parallel::devices).or(options.mesh.map(|mesh| mesh.devices()));
        let cluster = target::cluster(options, default_chip, wanted.unwrap_or(1), None)?;
        let devices = cluster.devices();
        let parallel = given.parallel.unwrap_or(Parallel::fsdp(devices, cluster.slices()));
        if parallel.devices() != devices {
            let (arithmetic, available) = (parallel.arithmetic(), target::describe_devices(&cluster));
            return Err(Cause::ParallelCount { arithmetic, cluster: cluster.to_string(), available });
        }
        let (layers, groups) = (self.architecture.layers.len(), given.groups());
        if parallel.pp > 1 && layers < parallel.pp.saturating_mul(groups) {
            return Err(Cause::TooFewLayers { layers, stages: parallel.pp, groups });
        }
        let step = StepOptions {
            step,
            batch: given.batch.unwrap_or(devices),
            seq: given.seq.unwrap_or(self.architecture.learned_positions.unwrap_or(DEFAULT_SEQ).min(DEFAULT_SEQ)),
            dtype: given.dtype.unwrap_or(ElementType::BF16),
            weight_dtype: given.weight_dtype,
            cache_dtype: given.cache_dtype,
            context: given.context,
            parallel,
            microbatch: given.examples_in_microbatch(),
            remat: Remat::None,
            offload: given.offload.clone(),
            attention: given.attention.unwrap_or_default(),
        };
        Ok((step, cluster))
    }

    /// Builds `step`, on the user's `mesh` if that only has other names for its axes, or finer ones.
    fn step(&self, step: &StepOptions, mesh: Option<Mesh>) -> Result<(Module, ModelStep), Cause> {
        let BuiltStep { mut module, model_flops } = models::step(&self.architecture, step)?;
        module.mesh = mesh.filter(|mesh| step.parallel.lies_on(mesh)).unwrap_or(module.mesh);
        let described = ModelStep {
            step: step.step,
            batch: step.batch,
            seq: step.seq,
            tokens: step.tokens(),
            remat: (step.step == Step::Train).then(|| step.remat.to_string()),
            parallel: Some(step.parallel.to_string()),
            microbatch: step.microbatch,
            parameters: self.architecture.parameter_count(),
            model_flops,
        };
        Ok((module, described))
    }
}

/// Displays the model's main sizes on one line.
impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Architecture { layers, embed, attention, .. } = &self.architecture;
        let parameters = units::large(self.architecture.parameter_count() as f64);
        write!(f, "{parameters} parameters, {} layers of width {embed}, {} heads", layers.len(), attention.heads)?;
        let experts = layers.iter().find_map(|layer| layer.experts);
        experts.map_or(Ok(()), |experts| write!(f, ", {} of {} experts", experts.top_k, experts.count))
    }
}

/// A model's step.
pub(crate) struct Built {
    pub module: Module,
    pub step: ModelStep,
    /// Its plan, if one was made to see whether it fits.
    pub trial: Option<Pipeline<'static>>,
}

/// The plan of `module`.
fn try_out(
    module: &Module,
    step: &ModelStep,
    options: &Options,
    default_chip: &str,
) -> Result<(Pipeline<'static>, Figures), Cause> {
    let started = Pipeline::start_from(module.clone(), Some(step.clone()), None, options, default_chip)?;
    let Sharded { pipeline, shardings } = Sharded::propagated(started.optimize())?;
    pipeline.try_out(shardings)
}
