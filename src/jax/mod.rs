//! `run --backend xla`: a Python process hands the exported program to jaxlib.
//!
//! That process never opens a file of arrays. Once XLA has compiled the program, it asks for the blocks of the
//! arguments that its own devices hold, and only those are read.

mod hosts;
mod worker;

use std::io;
use std::num::NonZeroUsize;
use std::time::Instant;

use serde_json::{Value, json};
use shardwright_backends::xla;
use shardwright_graph::eval::{self, Tensor};
use shardwright_graph::{Donation, ElementType, MemorySpace, Module, Port, Type};

use self::hosts::Group;
pub use self::hosts::Hosts;
use self::worker::Worker;
use crate::arrays::{self, Block};
use crate::model::Weights;
use crate::units::count;
use crate::{Cause, Inputs, Run, RunOptions, python};

/// Why a program did not run through JAX.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it all")]
pub enum XlaError {
    #[error(
        "--backend xla needs JAX, but `{python}` failed ({0}); run `pip install jax`, or set SHARDWRIGHT_PYTHON to a Python that has it",
        python = python::interpreter().display()
    )]
    Missing(String),
    #[error("cannot run the program through XLA: {0}")]
    Failed(String),
    #[error("cannot run the program through XLA: {0}")]
    Io(#[from] io::Error),
    #[error("process {process} of {processes} stopped: {cause}; if another failed first, its own message says why")]
    Stopped { process: usize, processes: usize, cause: String },
    #[error("a run on many hosts needs all of --coordinator, --processes and --process")]
    IncompleteHosts,
    #[error("--coordinator {0} is not HOST:PORT")]
    Address(String),
    #[error("--process {process} is not among --processes {processes}, which count from 0")]
    NoSuchProcess { process: usize, processes: usize },
    #[error(
        "the plan has {}, which {processes} processes cannot share equally; name the devices of all hosts with --cluster",
        count(*.devices, "device")
    )]
    UnequalShares { devices: usize, processes: usize },
}

/// Runs the partitioned `module`, whose compilation began at `start`.
pub(crate) fn run(
    module: &Module,
    inputs: Inputs,
    weights: Option<Weights>,
    run: &RunOptions,
    start: Instant,
) -> Result<Run, Cause> {
    let (text, devices, group) = (xla::export(module)?, module.mesh.devices(), run.hosts.group()?);
    if let Some(Group { processes, .. }) = group.filter(|group| !devices.is_multiple_of(group.processes)) {
        return Err(XlaError::UnequalShares { devices, processes }.into());
    }
    let (main, planning) = (module.main(), start.elapsed());
    let random_seed = if let Inputs::Random(seed) = inputs { Some(seed) } else { None };
    let is_file = matches!(inputs, Inputs::File(_)) && weights.is_none();
    let inputs = if is_file { inputs } else { Inputs::Tensors(inputs.load_after(weights, module)?) };
    // Bad inputs are refused before the wait for JAX.
    blocks(&inputs, module, &vec![Vec::new(); main.arguments.len()])?;

    let job = json!({
        "devices": devices,
        "arguments": ports(&main.arguments, &main.body.types(main.body.parameters())),
        "results": ports(&main.results, &main.body.types(main.body.outputs())),
        "state": main.state(),
        "steps": run.steps.map_or(1, NonZeroUsize::get),
        "time": run.time,
        "seed": random_seed,
        "group": group,
    });
    let converse = || -> Result<Run, Cause> {
        let start = Instant::now();
        let mut worker = Worker::start()?;
        worker.send(job.to_string().as_bytes())?;
        worker.send(text.as_bytes())?;
        let wanted: Vec<Vec<Block>> = worker.receive_json()?;
        let compile_seconds = (planning + start.elapsed()).as_secs_f64();
        let blocks = blocks(&inputs, module, &wanted)?;
        blocks.into_iter().flatten().try_for_each(|block| worker.send(block.bytes()))?;

        let mut output_names = arrays::result_names(main, run.named_outputs);
        output_names.retain(|_| run.hosts.has_results());
        let types = main.body.types(&main.body.outputs()[..output_names.len()]);
        let outputs = types.iter().map(|&ty| receive_result(&mut worker, ty)).collect::<Result<_, _>>()?;
        // This comes only once every process has finished.
        let run_seconds = worker.receive_json()?;
        let random_seed = random_seed.filter(|_| !main.arguments.is_empty());
        let (backend, profile, inputs) = (run.backend, None, <_>::default());
        Ok(Run { backend, devices, random_seed, outputs, output_names, compile_seconds, run_seconds, profile, inputs })
    };
    converse().map_err(|cause| match (cause, group) {
        (Cause::Xla(XlaError::Failed(cause)), Some(Group { process, processes, .. })) => {
            XlaError::Stopped { process, processes, cause }.into()
        }
        (cause, _) => cause,
    })
}

fn ports(ports: &[Port], types: &[Type]) -> Vec<Value> {
    let describe = |(port, ty): (&Port, &Type)| {
        json!({
            "element": ty.element().name(),
            "shape": ty.shape(),
            "memory_kind": (port.placement.memory == MemorySpace::Host).then(|| port.memory_kind()),
            "donated": port.donation != Donation::default(),
        })
    };
    ports.iter().zip(types).map(describe).collect()
}

/// The `wanted` blocks of each argument, from a file or from tensors.
fn blocks(inputs: &Inputs, module: &Module, wanted: &[Vec<Block>]) -> Result<Vec<Vec<Tensor>>, Cause> {
    let tensors = match inputs {
        Inputs::File(path) => return arrays::read_blocks(path, module.main(), wanted),
        Inputs::Tensors(tensors) => tensors,
        Inputs::Random(_) => unreachable!("they have been drawn"),
    };
    eval::check_inputs(module, tensors)?;
    let cut = |(tensor, blocks): (&Tensor, &Vec<Block>)| blocks.iter().map(|block| block.of(tensor)).collect();
    Ok(tensors.iter().zip(wanted).map(cut).collect::<io::Result<_>>().map_err(XlaError::Io)?)
}

fn receive_result(worker: &mut Worker, ty: Type) -> Result<Tensor, XlaError> {
    let bytes = worker.receive()?;
    if ty.element() == ElementType::Token {
        return Ok(Tensor::zeros(ty));
    }
    Ok(Tensor::from_bytes(ty, &bytes).map_err(io::Error::other)?)
}
