//! `run`: execute a program on this machine.

use std::fmt;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Instant;

use clap::ValueEnum;
use serde::{Serialize, Serializer};
use shardwright_backends::{cpu, cuda, tpu};
use shardwright_graph::eval::{self, Tensor};
use shardwright_graph::{Located, Module, Op, ReadError};
use shardwright_rewrite::repeat_steps;

use crate::model::Weights;
use crate::overwrite::InputFiles;
use crate::pipeline::Pipeline;
use crate::{Cause, Error, Options, Profile, Program, arrays, jax, memory, placement, replicas, units};

/// The chip of the cluster when none is named.
pub(crate) const DEFAULT_CHIP: &str = "cpu";
/// The same for the simulator.
const DEFAULT_TPU: &str = "tpu-v5e";
/// The same for CUDA.
const DEFAULT_GPU: &str = "h100";
/// The largest float among random inputs.
const LARGEST_RANDOM: f64 = 0.1;

/// What executes a program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Backend {
    /// Every device of the plan in this process, with real collectives
    #[default]
    Cpu,
    /// The plain meaning of each op, without rewriting or partitioning
    Reference,
    /// The TPU instructions that `plan` times, on every device's simulated memory
    TpuSim,
    /// The exported program, compiled by XLA for the devices that JAX has
    Xla,
    /// Generated kernels on NVIDIA GPUs. It has not been run on one
    Cuda,
}

/// The arguments of a run, as whole arrays.
#[derive(Clone, Debug)]
pub enum Inputs {
    /// Random ones, from this seed.
    Random(u64),
    /// An `.npz` or `.safetensors` file, with arrays called `arg0`, `arg1`, ... or by the arguments' names.
    File(PathBuf),
    /// One tensor for each argument.
    Tensors(Vec<Tensor>),
}

/// The options that only [`run`] takes.
#[derive(Clone, Debug, Default)]
pub struct RunOptions {
    /// What executes the program.
    pub backend: Backend,
    /// How many steps a run has, each on the state that the one before it left. By default, one.
    pub steps: Option<NonZeroUsize>,
    /// How many more runs to time, after a first one. The last gives the outputs.
    pub time: usize,
    /// Whether to give the time of each kernel in the last run.
    pub profile: bool,
    /// Whether outputs get the names that the program gives its results, in place of `out0`, `out1`, ....
    pub named_outputs: bool,
    /// A model's Hugging Face checkpoint: a `.safetensors` file, or a folder of shards. The inputs are then only the
    /// arguments after the weights. For any other program, a file with the arrays that the inputs' file lacks.
    pub weights: Option<PathBuf>,
    /// The processes that share the run.
    pub hosts: jax::Hosts,
}

/// What [`run`] gives.
#[derive(Clone, Debug, Serialize)]
pub struct Run {
    /// What executed the program.
    pub backend: Backend,
    /// The number of devices in the mesh.
    pub devices: usize,
    /// The seed of the inputs, if there were any and they were random.
    pub random_seed: Option<u64>,
    /// The whole results. JSON has only their types.
    #[serde(serialize_with = "types")]
    pub outputs: Vec<Tensor>,
    /// A distinct name for each output.
    pub output_names: Vec<String>,
    /// The time from the program's text to being ready to run.
    pub compile_seconds: f64,
    /// The median of the timed runs, or the time of the only run.
    pub run_seconds: f64,
    /// The kernels, if they were asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<Profile>,
    #[serde(skip)]
    pub(crate) inputs: InputFiles,
}

/// Compiles `program` and runs it on `inputs`.
pub fn run(program: &Program, inputs: Inputs, run: &RunOptions, options: &Options) -> Result<Run, Error> {
    let files = input_files(program, &inputs, run, options);
    Ok(Run { inputs: files, ..execute(program, inputs, run, options).map_err(|cause| program.error(cause))? })
}

/// The files that a run reads.
pub(crate) fn input_files(program: &Program, inputs: &Inputs, run: &RunOptions, options: &Options) -> InputFiles {
    InputFiles::of(program, options).and(inputs.file()).and(&run.weights)
}

impl Inputs {
    pub(crate) fn file(&self) -> Option<&Path> {
        if let Self::File(path) = self { Some(path) } else { None }
    }

    /// One tensor for each argument of `module`.
    pub(crate) fn load(self, module: &Module) -> Result<Vec<Tensor>, Cause> {
        match self {
            Self::Random(seed) => random_inputs(module, seed),
            Self::File(path) => arrays::read_inputs(&path, module.main()),
            Self::Tensors(tensors) => Ok(tensors),
        }
    }

    /// The same, where `weights` give the first arguments.
    pub(crate) fn load_after(self, weights: Option<Weights>, module: &Module) -> Result<Vec<Tensor>, Cause> {
        match weights {
            Some(weights) => weights.arguments(module.main(), |others| self.load(&Module::new(module.mesh, others))),
            None => self.load(module),
        }
    }
}

impl Run {
    /// Writes the outputs, whole or not at all: as safetensors if `path` ends so, and otherwise as `.npz`.
    pub fn write_outputs(&self, path: &Path) -> Result<(), Error> {
        self.inputs.check([path])?;
        let arrays: Vec<_> = self.output_names.iter().cloned().zip(self.outputs.iter().cloned()).collect();
        arrays::write_arrays(path, &arrays)
    }
}

fn execute(program: &Program, inputs: Inputs, run: &RunOptions, options: &Options) -> Result<Run, Cause> {
    let start = Instant::now();
    run.hosts.check(run.backend)?;
    if run.profile && run.backend != Backend::Cpu {
        return Err(Cause::Inapplicable { option: "--profile", only: "to the cpu backend" });
    }
    let is_xla = run.backend == Backend::Xla;
    let is_one_program = is_xla || run.backend == Backend::Cuda;
    let mut options = if is_one_program { placement::for_xla(program, options) } else { options.clone() };
    let is_beside = program.model().is_none() && matches!(inputs, Inputs::File(_));
    let checkpoint = run.weights.as_ref().filter(|_| !is_beside);
    let weights = checkpoint.map(|path| Weights::open(program, path, &inputs, &mut options)).transpose()?;
    let chip = match run.backend {
        Backend::TpuSim => DEFAULT_TPU,
        Backend::Cuda => DEFAULT_GPU,
        _ => DEFAULT_CHIP,
    };
    let begin = if run.backend == Backend::Reference { Pipeline::start } else { Pipeline::optimized };
    let pipeline = start_for(&inputs, &options, |options| begin(program, options, chip))?;
    program.check_complete(pipeline.step.as_ref())?;
    if !is_xla {
        check_draws(&pipeline.module)?;
        memory::check_run(&pipeline.module, matches!(inputs, Inputs::Tensors(_)) && weights.is_none())?;
    }
    let Pipeline { mut module, cluster, options, .. } =
        if run.backend == Backend::Reference { pipeline } else { pipeline.partition()? };
    let steps = run.steps.unwrap_or(NonZeroUsize::MIN);
    if steps.get() > 1 && !replicas::shares_state(module.main(), &options) {
        shardwright_rewrite::pair_state(module.main_mut())?;
    }
    let state = module.main().state();
    if steps.get() > 1 && state.iter().all(Option::is_none) {
        let only = "to a program with state: a variable that it writes, or a donated argument that a result replaces";
        return Err(Cause::Inapplicable { option: "--steps", only });
    }
    let inputs = match (inputs, &run.weights) {
        (Inputs::File(file), Some(path)) if is_beside => {
            Inputs::Tensors(arrays::read_beside(&file, module.main(), &arrays::read_weights(path, module.main())?)?)
        }
        (inputs, _) => inputs,
    };
    if is_xla {
        return jax::run(&module, inputs, weights, run, start);
    }
    shardwright_rewrite::round_operands(&mut module);
    // State that must move between devices after each step does so as whole arrays. The simulator runs just the
    // program that is timed, which is one step.
    let is_simulated = run.backend == Backend::TpuSim;
    let launches = if !is_simulated && repeat_steps(&mut module, steps) { 1 } else { steps.get() };
    let executable = is_simulated.then(|| tpu::Executable::new(&module, &cluster)).transpose()?;
    let native = (run.backend == Backend::Cpu).then(|| cpu::Executable::new(&module, &cluster));
    let kernels = || native.as_ref().and_then(cpu::Executable::profile).map(Profile::new);
    if run.profile && kernels().is_none() {
        let only = "to a plan that is one program, without `rng` ops, for at most 256 devices";
        return Err(Cause::Inapplicable { option: "--profile", only });
    }
    let gpus = (run.backend == Backend::Cuda).then(|| cuda::lower(&module, &cluster)).transpose()?;
    let gpus = gpus.map(|lowered| cuda::Executable::new(&module, lowered)).transpose()?;
    let compile_seconds = start.elapsed().as_secs_f64();

    let seed = if let Inputs::Random(seed) = inputs { Some(seed) } else { None };
    let inputs = inputs.load_after(weights, &module)?;
    let launch = |inputs: &[Tensor]| {
        let start = Instant::now();
        let outputs = match (&native, &executable) {
            (Some(native), _) => return native.run(inputs).map(|it| (it.outputs, it.seconds)),
            (_, Some(executable)) => executable.run(inputs),
            _ if let Some(gpus) = &gpus => return gpus.run(inputs).map(|it| (it.outputs, it.seconds)),
            _ => eval::evaluate(&module, inputs),
        };
        Ok((outputs?, start.elapsed().as_secs_f64()))
    };
    let timed_run = || -> Result<_, Cause> {
        let (mut outputs, mut seconds) = launch(&inputs)?;
        for _ in 1..launches {
            let next = state.iter().zip(&inputs).map(|(next, input)| next.map_or(input, |at| &outputs[at]).clone());
            let step = launch(&next.collect::<Vec<_>>())?;
            (outputs, seconds) = (step.0, seconds + step.1);
        }
        Ok((outputs, seconds))
    };
    let mut times = (0..run.time).map(|_| Ok(timed_run()?.1)).collect::<Result<Vec<f64>, Cause>>()?;
    let (outputs, last_seconds) = timed_run()?;
    // The first run only warms up.
    times.first_mut().into_iter().for_each(|first| *first = last_seconds);
    times.sort_by(f64::total_cmp);
    let run_seconds = match times.len() {
        0 => last_seconds,
        count => f64::midpoint(times[(count - 1) / 2], times[count / 2]),
    };
    let random_seed = seed.filter(|_| !inputs.is_empty());
    let output_names = arrays::result_names(module.main(), run.named_outputs);
    Ok(Run {
        backend: run.backend,
        devices: module.mesh.devices(),
        random_seed,
        outputs,
        output_names,
        compile_seconds,
        run_seconds,
        profile: run.profile.then(kernels).flatten(),
        inputs: InputFiles::default(),
    })
}

/// Refuses `rng` where each device would expect numbers of its own, as in replicas: all have the same hidden state.
fn check_draws(module: &Module) -> Result<(), Cause> {
    let mut draw = None;
    module.main().body.walk(&mut |_, node| {
        if matches!(node.op, Op::Manual(manual) if manual.axes.size() > 1) {
            node.regions[0]
                .walk(&mut |_, inner| draw = draw.or(matches!(inner.op, Op::Rng(_)).then_some(inner.origin)));
        }
    });
    let why = "all replicas or shards would draw the same numbers; use rng_bit_generator with a state for each";
    draw.map_or(Ok(()), |origin| Err(origin.error(eval::EvalError::Unsupported { op: "rng", why }).into()))
}

/// Starts the pipeline with `begin`. Dynamic dimensions that the options leave open take their sizes from `inputs`.
pub(crate) fn start_for<T>(
    inputs: &Inputs,
    options: &Options,
    begin: impl Fn(&Options) -> Result<T, Cause>,
) -> Result<T, Cause> {
    let started = begin(options);
    let Err(Cause::Read(Located { cause: ReadError::DynamicArgument { ports, .. }, .. })) = &started else {
        return started;
    };
    let shapes = match inputs {
        Inputs::Random(_) => return started,
        _ if options.replicas.is_some_and(|count| count > 1) => {
            let only = "to static shapes, so give one replica's with --dynamic-size or --shape";
            return Err(Cause::Inapplicable { option: "--replicas", only });
        }
        Inputs::File(path) => arrays::read_shapes(path, ports)?,
        Inputs::Tensors(tensors) => tensors.iter().map(|tensor| Some(tensor.shape().into())).collect(),
    };
    let given = (0..ports.len()).zip(shapes).filter_map(|(index, shape)| Some((index.to_string(), shape?)));
    let options = Options { shape: given.chain(options.shape.iter().cloned()).collect(), ..options.clone() };
    begin(&options)
}

/// Floats are small and positive, since a program may take any of them for a weight, a variance or a rate.
fn random_inputs(module: &Module, seed: u64) -> Result<Vec<Tensor>, Cause> {
    let body = &module.main().body;
    for &parameter in body.parameters() {
        eval::check_memory(body.ty(parameter)).map_err(|cause| body.definition(parameter).origin.error(cause))?;
    }
    let shrink = |input: Tensor| {
        if !input.element().is_float() {
            return input;
        }
        Tensor::from_floats(input.ty(), input.floats().map(|x| LARGEST_RANDOM * x.abs()))
    };
    Ok(eval::random_inputs(module, seed).into_iter().map(shrink).collect())
}

fn types<S: Serializer>(outputs: &[Tensor], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(outputs.iter().map(|output| output.ty().to_string()))
}

/// Displays the first outputs, each with its type and first elements, and the times.
impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const OUTPUTS_SHOWN: usize = 16;
        const ELEMENTS_SHOWN: usize = 4;
        for (name, output) in self.output_names.iter().zip(&self.outputs).take(OUTPUTS_SHOWN) {
            writeln!(f, "{name}: {output:.ELEMENTS_SHOWN$?}")?;
        }
        if self.outputs.len() > OUTPUTS_SHOWN {
            writeln!(f, "and {} more outputs", self.outputs.len() - OUTPUTS_SHOWN)?;
        }
        self.profile.iter().try_for_each(|profile| profile.fmt(f))?;
        let (compile, run) = (units::seconds(self.compile_seconds), units::seconds(self.run_seconds));
        writeln!(f, "Compiled for {} in {compile}; ran in {run}", units::count(self.devices, "device"))
    }
}
