//! `compile`: stop at a stage and give its text.

use std::path::Path;

use clap::ValueEnum;
use serde::Serialize;
use shardwright_backends::{LowerError, cuda, tpu, xla};
use shardwright_graph::{Module, print};

use crate::modules::modules;
use crate::output::write_folder;
use crate::overwrite::InputFiles;
use crate::pipeline::{self, Pipeline};
use crate::plan::DEFAULT_CHIP;
use crate::{Cause, Error, Options, Program, Shortfall, placement};

/// The stages that have a text form, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    /// StableHLO as it was read
    Input,
    /// StableHLO after inlining and rewriting
    Optimized,
    /// StableHLO with the chosen Shardy annotations, for XLA to partition
    Annotated,
    /// Per-device StableHLO with its collectives, which XLA runs as it is
    Partitioned,
    /// The plan, with its `replicate` and `parallel_execute` regions
    Regions,
    /// One per-device StableHLO module for each region, and their schedule
    Modules,
    /// The accelerator's instructions
    Tpu,
    /// The kernels of the cuda backend, as CUDA C
    Cuda,
}

/// What [`compile`] gives.
#[derive(Clone, Debug)]
pub struct Compiled {
    /// The program at that stage.
    pub text: String,
    /// For [`Stage::Modules`], the parts of the text, each with a name for its file.
    pub files: Vec<(String, String)>,
    /// How much memory is missing, if the program is partitioned and does not fit its cluster.
    pub shortfall: Option<Shortfall>,
    inputs: InputFiles,
}

/// Takes `program` as far as `stage`.
pub fn compile(program: &Program, stage: Stage, options: &Options) -> Result<Compiled, Error> {
    let compiled = emit(program, stage, options).map_err(|cause| program.error(cause))?;
    Ok(Compiled { inputs: InputFiles::of(program, options), ..compiled })
}

impl Compiled {
    /// Writes the text to the file at `path`, or each of its parts to a file in the folder at `path`, which is made if
    /// need be. All are written or none, and the modules of further regions that were there are removed.
    pub fn write(&self, path: &Path) -> Result<(), Error> {
        if self.files.is_empty() {
            return self.inputs.write(path, |out| out.write_all(self.text.as_bytes()));
        }
        write_folder(path, &self.inputs, ["region_", ".mlir"], |draft| {
            self.files.iter().try_for_each(|(name, text)| draft.add(name, |out| out.write_all(text.as_bytes())))
        })
    }

    fn new(text: String, shortfall: Option<Shortfall>) -> Self {
        Self { text, files: Vec::new(), shortfall, inputs: InputFiles::default() }
    }
}

fn emit(program: &Program, stage: Stage, options: &Options) -> Result<Compiled, Cause> {
    let is_one_program = matches!(stage, Stage::Optimized | Stage::Annotated | Stage::Partitioned | Stage::Cuda);
    let options = if is_one_program { &placement::for_xla(program, options) } else { options };
    let optimized = || Pipeline::optimized(program, options, DEFAULT_CHIP);
    let whole = |text| Ok(Compiled::new(text, None));
    match stage {
        Stage::Input => whole(print(&pipeline::read(program, options, DEFAULT_CHIP)?.module)),
        Stage::Optimized => whole(print(&optimized()?.module)),
        Stage::Annotated => whole(xla::export_annotated(optimized()?.annotate()?.module)),
        Stage::Partitioned => per_device(optimized()?, |module| Ok(xla::export(module)?)),
        Stage::Regions => per_device(optimized()?, |module| Ok(print(module))),
        Stage::Modules => {
            let mut files = Vec::new();
            let compiled = per_device(optimized()?, |module| {
                files = modules(module);
                // The separator is the one that MLIR's tools split their input at.
                Ok(files.iter().map(|(_, text)| text.as_str()).collect::<Vec<_>>().join("// -----\n"))
            })?;
            Ok(Compiled { files, ..compiled })
        }
        Stage::Cuda => {
            let Pipeline { module, cluster, .. } = optimized()?.partition()?;
            let lowered = cuda::lower(&module, &cluster)?;
            let shortfall = Shortfall::between(lowered.memory_bytes(), cluster.memory_bytes());
            Ok(Compiled::new(lowered.to_string(), shortfall))
        }
        Stage::Tpu => {
            let mut pipeline = optimized()?.partition()?;
            let Pipeline { module, cluster, .. } = &pipeline;
            let (text, shortfall) = match tpu::lower(module, cluster) {
                Ok(lowered) => (lowered.to_string(), Shortfall::between(lowered.memory_bytes, cluster.memory_bytes())),
                Err(LowerError::UnlikePrograms) => {
                    (tpu::listing(module, cluster)?, Shortfall::of(&pipeline.simulate()?))
                }
                Err(error) => return Err(error.into()),
            };
            Ok(Compiled::new(text, shortfall))
        }
    }
}

fn per_device(optimized: Pipeline, spell: impl FnOnce(&Module) -> Result<String, Cause>) -> Result<Compiled, Cause> {
    let mut pipeline = optimized.partition()?;
    // Finding the peak takes a schedule, so it is skipped where there is no limit.
    let shortfall = match pipeline.cluster.memory_bytes() {
        None => None,
        Some(_) => Shortfall::of(&pipeline.simulate()?),
    };
    Ok(Compiled::new(spell(&pipeline.module)?, shortfall))
}
