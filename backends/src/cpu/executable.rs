//! A partitioned module, compiled for this machine.

use std::borrow::Cow;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use rustc_hash::FxHashMap;
use shardwright_cluster::Cluster;
use shardwright_graph::eval::{Devices, EvalError, PerDevice, Tensor, evaluate_on};
use shardwright_graph::{
    Attributes, Builder, Collective, CollectiveKind, Intern, Located, Module, Op, Origin, Type, ValueList,
};
use shardwright_simulator::{Computation, Kernel, KernelId, Launch, Machine, Program, Sequencer};

use super::compile::Compiled;
use super::memory::Memory;
use super::step::{Code, Step, Times, scratch_offsets};
use super::{WithPrograms, collective, precision, with_backend};
use crate::launches;
use crate::timing::with_only_code;

/// Beyond this many devices, the interpreter gains more by computing what they share only once.
const MOST_DEVICES: usize = 256;

/// A partitioned module that is ready to run, with the memory that it keeps from step to step.
pub struct Executable<'a> {
    module: Cow<'a, Module>,
    /// None if the module is interpreted.
    planned: Option<Planned>,
}

/// What a run gives.
pub struct Outcome {
    /// The whole results.
    pub outputs: Vec<Tensor>,
    /// The time from the devices having their arguments to their having their results.
    pub seconds: f64,
}

/// A kernel's share of the last run.
#[derive(Clone, Debug)]
pub struct KernelProfile {
    /// The name of its main op.
    pub op: &'static str,
    /// Where the first of its launches came from.
    pub origin: Origin,
    /// The types of its inputs and outputs.
    pub arguments: Vec<Type>,
    /// Whether it has no compiled form, and is interpreted.
    pub is_interpreted: bool,
    /// How often it ran.
    pub launches: u64,
    /// The time that those launches took, for all devices.
    pub measured_seconds: f64,
    /// Their time on one of the cluster's devices.
    pub simulated_seconds: f64,
}

struct Planned {
    program: Program,
    cluster: Cluster,
    code: Vec<Code>,
    state: Mutex<State>,
}

struct State {
    memory: Memory,
    times: Times,
    seconds: f64,
}

impl<'a> Executable<'a> {
    /// Compiles `module` with the fusion groups, order and buffers that it is timed with on `cluster`. A module with
    /// several regions, calls or `rng` ops is interpreted instead.
    pub fn new(module: &'a Module, cluster: &Cluster) -> Self {
        let module = precision::widen(module).map_or(Cow::Borrowed(module), Cow::Owned);
        Self { planned: Planned::new(&module, cluster), module }
    }

    /// Runs one step on whole `inputs`.
    pub fn run(&self, inputs: &[Tensor]) -> Result<Outcome, Located<EvalError>> {
        let (start, module) = (Instant::now(), &*self.module);
        let outputs = with_backend(module, |cpu| match &self.planned {
            Some(planned) => evaluate_on(
                &WithPrograms(cpu, &|_, devices, tiles| Some(planned.run(devices, tiles()))),
                module,
                inputs,
            ),
            None => evaluate_on(cpu, module, inputs),
        })?;
        let seconds = self.planned.as_ref().map_or_else(|| start.elapsed().as_secs_f64(), |it| it.state().seconds);
        Ok(Outcome { outputs, seconds })
    }

    /// The kernels of the last run, slowest first. An interpreted module has none.
    pub fn profile(&self) -> Option<Vec<KernelProfile>> {
        let planned @ Planned { program, code, cluster, .. } = self.planned.as_ref()?;
        let (machine, mut state, mut profile) =
            (Machine::with_clock(cluster, launches::TICK_HZ), planned.state(), Vec::new());
        program.each_launch(&mut |&Launch { kernel: id, op, origin, .. }| {
            let ((launches, time), kernel) = (std::mem::take(&mut state.times[id]), &program.kernels[id]);
            let code = &code[id.as_u32() as usize];
            let has_scratch = matches!(code, Code::Compiled(compiled) if !compiled.scratch.is_empty());
            profile.extend((launches > 0).then(|| KernelProfile {
                op,
                origin,
                arguments: kernel.arguments[..kernel.arguments.len() - usize::from(has_scratch)].to_vec(),
                is_interpreted: matches!(code, Code::Interpreted(_)),
                launches,
                measured_seconds: time.as_secs_f64(),
                simulated_seconds: machine.time_kernel(kernel).map_or(0.0, |it| it.cycles as f64) * launches as f64
                    / launches::TICK_HZ,
            }));
        });
        profile.sort_by(|a, b| b.measured_seconds.total_cmp(&a.measured_seconds));
        Some(profile)
    }
}

impl Planned {
    fn new(module: &Module, cluster: &Cluster) -> Option<Self> {
        let mut is_plain = true;
        // The interpreter seeds each draw by its place in the program's own order.
        module.main().body.walk(&mut |_, node| is_plain &= !matches!(node.op, Op::Rng(_) | Op::Transfer(_)));
        let devices = module.mesh.devices();
        let programs = module.device_programs().filter(|all| all.len() == 1)?;
        (is_plain && devices <= MOST_DEVICES && (0..devices).all(|at| programs[0].0.devices.contains(at)))
            .then_some(())?;

        let mut compiled = FxHashMap::<Computation, Option<Compiled>>::default();
        let mut scratch = |computation: &Computation| {
            let kernel = compiled.entry(computation.clone()).or_insert_with(|| Compiled::new(&computation.0));
            kernel.as_ref().and_then(|kernel| scratch_offsets(kernel).last()).unwrap_or(0) as u64
        };
        let lowered = with_only_code(module, cluster, |code| {
            let program = launches::lower(code, cluster, &mut scratch)?;
            let memory = Memory::new(&program, code.donations, &code.region.types(code.region.outputs()));
            Ok((program, memory))
        });
        // Whatever stops this, the interpreter either does without or reports with its line.
        let (program, Ok(memory)) = lowered.ok()? else { return None };
        let exchanges = program.exchanges.values().filter_map(|it| Some((it.launch.kernel, it.collective?)));
        let collectives: FxHashMap<KernelId, Collective> = exchanges.collect();
        let code = program.kernels.iter().map(|(id, kernel)| match (collectives.get(&id), &kernel.computation) {
            // An all-to-all has a computation only if it is ragged.
            (Some(&collective), own)
                if own.is_none() || !matches!(collective.kind, CollectiveKind::AllToAll { .. }) =>
            {
                exchange(collective, kernel, devices)
            }
            (_, computation) => {
                let computation = computation.as_ref()?;
                let compiled = compiled.remove(computation).flatten().or_else(|| Compiled::new(&computation.0));
                Some(compiled.map_or_else(|| Code::Interpreted((*computation.0).clone()), Code::Compiled))
            }
        });
        let code = code.collect::<Option<_>>()?;
        let state = Mutex::new(State { memory, times: Times::with_capacity(program.kernels.len()), seconds: 0.0 });
        Some(Self { program, cluster: cluster.clone(), code, state })
    }

    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self, devices: &dyn Devices, arguments: PerDevice) -> Result<PerDevice, Located<EvalError>> {
        let (Self { program, code, .. }, unplaced) = (self, |cause| Origin::default().error(cause));
        let State { memory, times, seconds } = &mut *self.state();
        memory.load(arguments).map_err(unplaced)?;
        let places: Vec<_> = devices.positions().iter().map(|&at| (at, devices.mesh().device_id(at))).collect();
        let (all, start): (Vec<_>, _) = ((0..places.len()).collect(), Instant::now());
        times.clear();
        Step { program, code, memory, devices, places: &places, times }.play(&program.steps, &all)?;
        *seconds = start.elapsed().as_secs_f64();
        memory.results().map_err(unplaced)
    }
}

/// The code of a collective among all `devices`.
fn exchange(collective: Collective, kernel: &Kernel, devices: usize) -> Option<Code> {
    let groups = collective.groups.members(devices);
    let (operands, results) = kernel.arguments.split_at(kernel.arguments.len() / 2);
    let mut b = Builder::new();
    let parameters: ValueList = operands.iter().map(|&ty| b.parameter(ty)).collect();
    let combiner = kernel.computation.iter().map(|it| (*it.0).clone()).collect();
    let results = b.node(Op::Collective(Intern::new(collective)), &parameters, results, combiner, Attributes::EMPTY);
    let region = b.finish(&results.iter().collect::<ValueList>());
    let members = groups.first()?.len();
    let is_even = groups.iter().all(|group| group.len() == members) && groups.len() * members == devices;
    let kernels = operands.iter().map(|&ty| collective::kernel(collective.kind, members, ty).filter(|_| is_even));
    Some(match kernels.collect() {
        Some(kernels) => Code::Collective(kernels, groups, region),
        None => Code::Interpreted(region),
    })
}
