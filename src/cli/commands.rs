//! The commands: each loads its files, calls the library function of its name, and shows the answer.

use std::io;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::overwrite::InputFiles;
use crate::units::parse_seconds;
use crate::{Backend, Budget, Error, Inputs, Options, Program, Question, RunOptions, Stage, Topic, Workload};
use clap::{Args, Subcommand};
use serde_json::json;

use super::terminal::{Terminal, unless_closed};
use super::{Status, progress, quantize, studies};

/// The file name that stands for a standard stream.
const STANDARD_STREAM: &str = "-";

#[derive(Subcommand)]
pub enum Command {
    /// Optimize, shard, partition and simulate a program, and summarize the plan
    Plan(Plan),
    /// Stop at a stage and print it
    Compile(Compile),
    /// Execute a program on this machine
    Run(Run),
    /// Show that the partitioned program equals the original
    Verify(Job),
    /// Say why each collective is there, how a value is split, or what fills the memory
    Explain {
        #[command(flatten)]
        question: Question,
        #[command(flatten)]
        job: Job,
    },
    /// Plan prefill and decoding of a model as a service: latency, throughput and the largest batch
    Serve {
        #[command(flatten)]
        job: Job,
        #[command(flatten)]
        workload: Workload,
    },
    /// Make dots and convolutions narrow, as far as sample inputs show that to be harmless
    Quantize(quantize::Quantize),
    /// Plan every combination of some options' values
    Sweep(studies::Sweep),
    /// Compare two plans, line by line
    Diff(studies::Diff),
    /// Run the sharding solver on a problem in the format of the IOPDDL contest
    Solve {
        /// A JSON file, plain or gzipped; `-` for standard input
        file: PathBuf,
        /// How long to take at most, reading included
        #[arg(long, value_name = "S", default_value = "10", value_parser = parse_seconds)]
        seconds: f64,
    },
    /// Print a cluster as a file, to edit and give to --cluster
    Cluster {
        /// `CHIP:N`, `CHIP:AxBxC`, or a `FILE.toml` to check
        cluster: String,
        /// The chips form N equal slices, joined by the data-centre network
        #[arg(long, value_name = "N")]
        slices: Option<usize>,
        /// Give a cluster of cpu chips the rates that one core of this machine reaches
        #[arg(long)]
        measure: bool,
    },
    /// List the built-in models, chips, rewrite rules, stages and backends
    List {
        /// What to list [default: everything]
        topic: Option<Topic>,
    },
}

#[derive(Args)]
pub struct Job {
    /// StableHLO, a built-in model's name, a Hugging Face config.json or its folder, or a saved plan; `-` for standard input
    program: PathBuf,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Args)]
pub struct Plan {
    /// Save the plan; every command takes the file as its program
    #[arg(short, long, value_name = "FILE.plan")]
    output: Option<PathBuf>,
    /// Write a report: one page that any browser opens offline
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// Write the step's timeline, for Perfetto
    #[arg(long, value_name = "FILE.json")]
    trace: Option<PathBuf>,
    /// Write a Chakra trace of each device to this folder, for ASTRA-sim
    #[arg(long, value_name = "DIR")]
    chakra: Option<PathBuf>,
    /// A file of limits, where no option sets them
    #[arg(long, value_name = "FILE.toml", help_heading = "Budget")]
    budget: Option<PathBuf>,
    #[command(flatten)]
    job: Job,
    #[command(flatten)]
    limits: Budget,
}

#[derive(Args)]
pub struct Compile {
    /// The stage to print [default with --grad: input]
    #[arg(long, value_name = "STAGE", required_unless_present = "grad")]
    emit: Option<Stage>,
    /// Compare the gradients with central differences, in place of printing the program
    #[arg(long, requires = "grad", conflicts_with_all = ["emit", "output"])]
    check: bool,
    /// The arrays to check the gradients at, as for `run` [default: random ones]
    #[arg(long, value_name = "IN.npz", requires = "check")]
    inputs: Option<PathBuf>,
    /// Write it to this file, or `modules` to this folder [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    job: Job,
}

#[derive(Args)]
pub struct Run {
    /// An .npz or .safetensors file of whole arrays, named arg0, arg1, ... or as the arguments are [default: random ones]
    #[arg(long, value_name = "IN.npz")]
    inputs: Option<PathBuf>,
    /// A model's Hugging Face checkpoint or the folder of its shards, or some of a program's arrays; --inputs holds the rest
    #[arg(long, value_name = "model.safetensors", requires = "inputs")]
    weights: Option<PathBuf>,
    /// The seed of the random inputs
    #[arg(long, value_name = "N", default_value_t = 0, conflicts_with = "inputs")]
    seed: u64,
    /// Write the results to this .npz or .safetensors file, as out0, out1, ...
    #[arg(short, long, value_name = "OUT.npz")]
    output: Option<PathBuf>,
    /// Name the results as the program does
    #[arg(long)]
    named_outputs: bool,
    /// What executes the program
    #[arg(long, value_enum, default_value_t)]
    backend: Backend,
    /// Run N steps, each on the state that the one before it left; the results are the last step's
    #[arg(long, value_name = "N")]
    steps: Option<NonZeroUsize>,
    /// Run N more times, and report the median
    #[arg(long, value_name = "N")]
    time: Option<usize>,
    /// Show each kernel's measured time beside its simulated time
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    job: Job,
    #[command(flatten)]
    hosts: crate::Hosts,
}

impl Command {
    pub fn execute(mut self, terminal: Terminal) -> Result<Status, Error> {
        if let Self::Plan(Plan { job, .. })
        | Self::Compile(Compile { job, .. })
        | Self::Run(Run { job, .. })
        | Self::Explain { job, .. }
        | Self::Verify(job) = &mut self
        {
            job.options.watch = progress::watch(terminal);
        }
        match self {
            Self::Plan(plan) => return plan.execute(terminal),
            Self::Compile(Compile { check: true, inputs, job, .. }) => {
                let inputs = inputs.map_or(Inputs::Random(0), Inputs::File);
                let report = crate::check_gradient(&job.load(terminal)?, inputs, &job.options)?;
                terminal.answer(&report)?;
                return Ok(Status::of(report.holds()));
            }
            Self::Compile(compile) => compile.execute(terminal)?,
            Self::Run(run) => run.execute(terminal)?,
            Self::Verify(job) => {
                let verification = crate::verify(&job.load(terminal)?, &job.options)?;
                terminal.answer(&verification)?;
                return Ok(Status::of(verification.holds()));
            }
            Self::Explain { question, job } => {
                terminal.answer(&crate::explain(&job.load(terminal)?, &question, &job.options)?)?;
            }
            Self::Serve { job, workload } => {
                let service = crate::serve(&job.load(terminal)?, &workload, &job.options)?;
                terminal.answer(&service)?;
                return Ok(Status::of(service.holds()));
            }
            Self::Quantize(quantize) => quantize.execute(terminal)?,
            Self::Sweep(sweep) => return sweep.execute(terminal),
            Self::Diff(diff) => return diff.execute(terminal),
            Self::Solve { file, seconds } => {
                let seconds = Duration::from_secs_f64(seconds);
                let solved = match file == Path::new(STANDARD_STREAM) {
                    true => crate::solve_from_reader("<stdin>", io::stdin().lock(), seconds)?,
                    false => crate::solve(&file, seconds)?,
                };
                terminal.answer(&solved)?;
                return Ok(Status::of(solved.fits));
            }
            Self::Cluster { cluster, slices, measure } => {
                let open = if measure { crate::measure_cluster } else { crate::open_cluster };
                let cluster = open(&Options { cluster: Some(cluster), slices, ..Options::default() })?;
                match terminal.json {
                    true => terminal.object(&json!({"cluster": cluster.to_string(), "text": cluster.to_toml()}))?,
                    false => terminal.text(&cluster.to_toml())?,
                }
            }
            Self::List { topic } => terminal.answer(&crate::list(topic)?)?,
        }
        Ok(Status::Success)
    }
}

impl Plan {
    fn execute(self, terminal: Terminal) -> Result<Status, Error> {
        let (program, options) = (self.job.load(terminal)?, &self.job.options);
        // Each writer checks too, but only after the work, and without knowing of the others.
        let outputs = [&self.output, &self.report, &self.trace];
        InputFiles::of(&program, options).and(&self.budget).check(outputs.into_iter().flatten())?;
        let budget = self.limits.or(self.budget.map(Budget::open).transpose()?.unwrap_or_default());
        let mut plan = match &self.output {
            Some(file) => crate::save_plan(&program, options, file)?,
            None => crate::plan(&program, options)?,
        };
        self.report.iter().try_for_each(|file| unless_closed(plan.write_report(file)))?;
        self.trace.iter().try_for_each(|file| unless_closed(plan.write_trace(file)))?;
        self.chakra.iter().try_for_each(|folder| plan.write_chakra(folder))?;
        plan.summary.budget = (budget != Budget::default()).then(|| budget.check(&plan));
        terminal.answer(&plan.summary)?;
        let status = Status::of(plan.summary.budget.as_ref().map_or(plan.summary.fits, |verdict| verdict.holds));
        // The process is about to end, which frees the memory at once.
        std::mem::forget(plan);
        Ok(status)
    }
}

impl Job {
    pub fn load(&self, terminal: Terminal) -> Result<Program, Error> {
        load(&self.program, terminal)
    }
}

pub fn load(path: &Path, terminal: Terminal) -> Result<Program, Error> {
    let program = match path == Path::new(STANDARD_STREAM) {
        true => Program::from_reader("<stdin>", io::stdin().lock())?,
        false => Program::open(path)?,
    };
    program.warnings().iter().for_each(|warning| terminal.remark("warning", warning));
    Ok(program)
}

impl Compile {
    fn execute(self, terminal: Terminal) -> Result<(), Error> {
        let file = self.output.filter(|path| path != Path::new(STANDARD_STREAM));
        let (program, stage) = (self.job.load(terminal)?, self.emit.unwrap_or(Stage::Input));
        InputFiles::of(&program, &self.job.options).check(&file)?;
        let compiled = crate::compile(&program, stage, &self.job.options)?;
        if let Some(shortfall) = &compiled.shortfall {
            terminal.remark("warning", shortfall);
        }
        if let Some(file) = &file {
            unless_closed(compiled.write(file))?;
        }
        match (file, terminal.json) {
            (Some(file), true) => terminal.object(&json!({"stage": stage, "output": file.to_string_lossy()})),
            (Some(_), false) => Ok(()),
            (None, true) => terminal.object(&json!({"stage": stage, "text": compiled.text})),
            (None, false) => terminal.text(&compiled.text),
        }
    }
}

impl Run {
    fn execute(self, terminal: Terminal) -> Result<(), Error> {
        let start = Instant::now();
        let program = self.job.load(terminal)?;
        let load_seconds = start.elapsed().as_secs_f64();

        let inputs = self.inputs.map_or(Inputs::Random(self.seed), Inputs::File);
        let run_options = RunOptions {
            backend: self.backend,
            steps: self.steps,
            time: self.time.unwrap_or(0),
            profile: self.profile,
            named_outputs: self.named_outputs,
            weights: self.weights,
            hosts: self.hosts,
        };
        crate::run::input_files(&program, &inputs, &run_options, &self.job.options).check(&self.output)?;
        let mut run = crate::run(&program, inputs, &run_options, &self.job.options)?;
        run.compile_seconds += load_seconds;
        if let Some(seed) = run.random_seed {
            terminal.remark("note", format_args!("the inputs were random, from seed {seed}; give yours with --inputs"));
        }
        match self.output {
            Some(file) => {
                if run_options.hosts.has_results() {
                    unless_closed(run.write_outputs(&file))?;
                }
                // The file may be standard output itself, so nothing is printed that was not asked for.
                if terminal.json || self.time.is_some() || self.profile { terminal.answer(&run) } else { Ok(()) }
            }
            None => terminal.answer(&run),
        }
    }
}
