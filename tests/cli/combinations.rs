//! Generated programs under generated options, against the reference evaluator.

use fastrand::Rng;
use rayon::prelude::*;
use shardwright::backends::xla::ExportError;
use shardwright::graph::eval::{self, Tensor, Tolerance};
use shardwright::graph::generate::{self, Annotations, Family};
use shardwright::graph::{Module, print};
use shardwright::{Backend, Cause, Error, Inputs, Options, Program, RunOptions, Stage, Strategy};

use crate::seeds;

/// Ops that a pipeline can usually cut.
const LAYERS: &[Family] = {
    use Family::*;
    &[Dot, Dot, Dot, Dot, Elementwise, Inexact, Select, Constraint, Reduce, Transpose, Broadcast, While, Manual]
};

/// A program, and how to run it.
struct Case {
    module: Module,
    /// The inputs of each replica.
    inputs: Vec<Vec<Tensor>>,
    settings: Vec<(&'static str, String)>,
    backend: Backend,
    /// The stage whose text is run in the program's place.
    stage: Option<Stage>,
    is_saved: bool,
}

enum Failure {
    Error(Error),
    Wrong(String),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl Case {
    fn draw(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut coin = rng.fork();
        let mut chance = |odds: f64| coin.f64() < odds;
        let (stages, replicas) = rng.choice([(1, 1), (1, 1), (1, 2), (2, 1)]).unwrap();
        let is_cut = stages > 1 || chance(0.2);
        let mut shape = generate::Options { steps: rng.usize(2..10), uneven: chance(0.7), ..<_>::default() };
        shape.annotations = rng.choice([Annotations::None, Annotations::Closed, Annotations::Full]).unwrap();
        if is_cut && chance(0.8) {
            shape.families = LAYERS.into();
        }
        let generate::Program { module, inputs } = generate::program(seed, &shape);

        let devices = module.mesh.devices() * stages * replicas;
        let backend = if chance(0.3) { Backend::TpuSim } else { Backend::Cpu };
        let chips = if backend == Backend::TpuSim { &["tpu-v5e", "tpu-v5p"][..] } else { &["cpu", "h100", "ideal"] };
        let mut ids: Vec<_> = (0..devices).map(|id| id.to_string()).collect();
        rng.shuffle(&mut ids);
        let flag = String::new;
        let settings = [
            (true, "cluster", format!("{}:{devices}", rng.choice(chips).unwrap())),
            (devices.is_multiple_of(2) && chance(0.2), "slices", "2".into()),
            (chance(0.3), "devices", ids.join(",")),
            (chance(0.15), "memory", "2KiB".into()),
            (chance(0.1), "slow", "chip:0=0.5".into()),
            // A search on many devices is slow in a debug build.
            (chance(0.3) || devices > 8, "strategy", "propagate".into()),
            (chance(0.2), "ignore-annotations", flag()),
            (chance(0.2), "no-rewrite", flag()),
            (chance(0.1), "attention", "flash".into()),
            (chance(0.25), "grad", flag()),
            (replicas > 1, "replicas", replicas.to_string()),
            (stages > 1, "parallel", format!("pp={stages}")),
            (stages > 1, "schedule", rng.choice(["gpipe", "1f1b", "zero-bubble"]).unwrap().into()),
            (is_cut, "microbatch", "1".into()),
            (is_cut, "batch-arguments", "0".into()),
        ];
        let settings = settings.into_iter().filter(|it| it.0).map(|(_, name, value)| (name, value)).collect();
        // The elements in reverse keep within the bounds on which the program is well conditioned.
        let reversed = |input: &Tensor| {
            let bytes: Vec<_> = input.bytes().rchunks(input.element().width()).flatten().copied().collect();
            Tensor::from_bytes(input.ty(), &bytes).unwrap()
        };
        let inputs = [inputs.clone(), inputs.iter().map(reversed).collect()][..replicas].to_vec();
        let texts =
            if stages > 1 { &[Stage::Regions][..] } else { &[Stage::Regions, Stage::Partitioned, Stage::Annotated] };
        let stage = rng.choice(texts).copied().filter(|_| chance(0.3));
        Self { module, inputs, settings, backend, stage, is_saved: chance(0.3) }
    }

    fn check(&self) -> Result<(), Failure> {
        let (mut program, mut options) = (Program::new("generated", print(&self.module)), Options::default());
        shardwright::set_options(&mut options, self.settings.iter().map(|(name, value)| (*name, &**value))).unwrap();
        let run = |program: &Program, inputs, backend, options: &Options| {
            let run = RunOptions { backend, ..RunOptions::default() };
            shardwright::run(program, Inputs::Tensors(inputs), &run, options).map(|run| run.outputs)
        };
        let plain = Options { grad: options.grad.clone(), ..Options::default() };
        let each = self.inputs.iter().map(|inputs| run(&program, inputs.clone(), Backend::Reference, &plain));
        let expected = stack(&each.collect::<Result<Vec<_>, _>>()?);

        if self.is_saved {
            let file = tempfile::NamedTempFile::new().unwrap();
            shardwright::save_plan(&program, &options, file.path())?;
            (program, options) = (Program::open(file.path())?, Options::default());
            if !shardwright::verify(&program, &options)?.holds() {
                return Err(Failure::Wrong("the saved plan is not verified".into()));
            }
        }
        if let Some(stage) = self.stage {
            program = Program::new("emitted", shardwright::compile(&program, stage, &options)?.text);
            options = Options { strategy: Some(Strategy::Propagate), ..Options::default() };
        }
        let got = run(&program, stack(&self.inputs), self.backend, &options)?;
        assert_eq!(got.len(), expected.len());
        for (number, (got, expected)) in got.iter().zip(&expected).enumerate() {
            // Gradients are not whole numbers, and have no bound.
            let is_rounded = plain.grad.is_some() && expected.element().is_float();
            let largest = if is_rounded { expected.floats().fold(0.0, |most, x| x.abs().max(most)) } else { 0.0 };
            let share = if expected.element().bits() < 32 { 0.05 } else { 1e-4 };
            let tolerance = Tolerance::new(generate::TOLERANCE.absolute + share * largest, 0.0);
            eval::compare(got, expected, tolerance).map_err(|why| Failure::Wrong(format!("result {number}: {why}")))?;
        }
        Ok(())
    }

    fn describe(&self) -> String {
        let options: String = self.settings.iter().map(|(name, value)| format!("--{name} {value} ")).collect();
        format!("{options}on {:?}, through {:?}, saved: {}", self.backend, self.stage, self.is_saved)
    }
}

/// Each replica's arrays, along a leading dimension if there are several replicas.
fn stack(replicas: &[Vec<Tensor>]) -> Vec<Tensor> {
    let stacked = |(at, first): (usize, &Tensor)| {
        let ty = first.ty().with_shape(&[&[replicas.len()], first.shape()].concat());
        Tensor::from_bytes(ty, &replicas.iter().flat_map(|own| own[at].bytes()).copied().collect::<Vec<_>>()).unwrap()
    };
    if let [only] = replicas { only.clone() } else { replicas[0].iter().enumerate().map(stacked).collect() }
}

/// Whether the program has no gradient, no batch or no layers for the options to work on, or meshes that cannot be exported.
fn is_unsuited(error: &Error) -> bool {
    use Cause::*;
    matches!(
        error.cause(),
        Grad(_) | NothingToVary { .. } | Batch(_) | Microbatch { .. } | Cut(_) | Export(ExportError::NoCommonMesh)
    )
}

#[test]
fn options_together_keep_the_results_or_are_refused_with_their_cause() {
    let outcome = |seed| {
        let case = Case::draw(seed);
        let why = match std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| case.check())) {
            Ok(Ok(())) => return Ok(true),
            Ok(Err(Failure::Error(error))) if is_unsuited(&error) => return Ok(false),
            Ok(Err(Failure::Error(error))) => error.to_string(),
            Ok(Err(Failure::Wrong(why))) => why,
            Err(_) => "panicked".into(),
        };
        Err((format!("seed {seed}: {why}\n  {}", case.describe()), print(&case.module)))
    };
    let outcomes: Vec<_> = seeds(0..48).into_par_iter().map(outcome).collect();
    let failures: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect();
    if let Some((headline, text)) = failures.iter().min_by_key(|(_, text)| text.len()) {
        let headlines: Vec<_> = failures.iter().take(30).map(|(headline, _)| &**headline).collect();
        panic!("{} seeds fail:\n{}\n\nThe shortest is {headline}\n{text}", failures.len(), headlines.join("\n"));
    }
    let compared = outcomes.iter().filter(|&outcome| *outcome == Ok(true)).count();
    assert!(3 * compared >= outcomes.len(), "only {compared} of {} were compared", outcomes.len());
}
