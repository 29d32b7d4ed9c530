//! Plays a lowered plan on the GPUs. The reference evaluator cuts the inputs into tiles and joins the outputs.

use std::collections::hash_map::Entry;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use rustc_hash::FxHashMap;
use shardwright_graph::eval::{
    Backend, Devices, EvalError, PerDevice, Tensor, check_memory, evaluate_on, running_groups,
};
use shardwright_graph::{Collective, CollectiveKind, Located, Module, Origin, Type};
use shardwright_simulator::{Addresses, Computation, Control, ExchangeId, HOST_ADDRESSES, Launch, Sequencer, Step};

use super::exchange::{Leg, Message};
use super::gpu::{self, Device, Recording};
use super::nccl::{Communicators, Nccl};
use super::routine::{ALIGNMENT, bytes};
use super::{CudaError, Lowered};
use crate::cpu::Outcome;

/// A recording has a node for each launch on each device, with its loops unrolled.
const MOST_RECORDED: u64 = 100_000;

/// A plan whose kernels are compiled and whose memory is allocated.
pub struct Executable<'a> {
    module: &'a Module,
    lowered: Lowered,
    /// Holding the lock also reserves the memory.
    state: Mutex<State>,
    /// By position. Each has its buffers, then those that the plan leaves on the host, and then its boxes.
    devices: Vec<Device>,
    has_nccl: bool,
    /// Whether a run is the same calls on one stream every time.
    is_recordable: bool,
}

/// What one run leaves for the next.
#[derive(Default)]
struct State {
    /// Those of each group of positions that has exchanged something.
    communicators: FxHashMap<Vec<usize>, Communicators>,
    /// Whether a run has ended, so that the constants are in place.
    has_run: bool,
    recording: Option<Recording>,
    /// The time of the last run.
    seconds: f64,
}

impl<'a> Executable<'a> {
    /// Loads `lowered`, which was made from `module`. Each device gets a GPU if there are enough; otherwise all share
    /// the first.
    pub fn new(module: &'a Module, lowered: Lowered) -> Result<Self, CudaError> {
        let count = module.mesh.devices();
        let used = if gpu::count_gpus()? >= count { count } else { 1 };
        let has_nccl = used > 1 && !lowered.exchanges.is_empty();
        if has_nccl {
            Nccl::get()?;
        }
        let gpus = gpu::load(&lowered, used)?;
        let boxes = lowered.exchanges.values().map(|legs| legs.iter().flat_map(|leg| leg.boxes(has_nccl)).sum());
        let bytes = boxes_start(&lowered) + boxes.max().unwrap_or(0);
        let device = |at: usize| Device::new(gpus[at % used].clone(), bytes, [at, module.mesh.device_id(at)]);
        let devices = (0..count).map(device).collect::<Result<_, _>>()?;
        let launches = queued_launches(&lowered, &lowered.program.steps).filter(|_| used == 1);
        let is_recordable = launches.is_some_and(|each| each.saturating_mul(count as u64) <= MOST_RECORDED);
        Ok(Self { module, lowered, state: Mutex::default(), devices, has_nccl, is_recordable })
    }

    /// Runs one step on whole `inputs`.
    pub fn run(&self, inputs: &[Tensor]) -> Result<Outcome, Located<EvalError>> {
        let outputs = evaluate_on(self, self.module, inputs)?;
        Ok(Outcome { outputs, seconds: self.state().seconds })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Backend for Executable<'_> {
    fn run_program(
        &self,
        _: usize,
        host: &dyn Devices,
        inputs: &dyn Fn() -> PerDevice,
    ) -> Option<Result<PerDevice, Located<EvalError>>> {
        Some(Player { executable: self, host, state: &mut self.state() }.call(&inputs()))
    }
}

impl From<CudaError> for EvalError {
    fn from(error: CudaError) -> Self {
        Self::Device(error.to_string())
    }
}

fn boxes_start(lowered: &Lowered) -> u64 {
    (lowered.program.memory_bytes + lowered.program.host_bytes).next_multiple_of(ALIGNMENT)
}

/// How many launches `steps` make, unless the host has to wait for one of them.
fn queued_launches(lowered: &Lowered, steps: &[Step]) -> Option<u64> {
    let is_on_gpu = |computation: &Computation| matches!(lowered.routines.get(computation), Some(Some(_)));
    let is_queued = |launch: &Launch| match lowered.exchanges.get(&launch.kernel) {
        Some(legs) => legs.iter().flat_map(Leg::computations).all(is_on_gpu),
        None => lowered.program.kernels[launch.kernel].computation.iter().all(is_on_gpu),
    };
    steps.iter().try_fold(0_u64, |total, step| {
        total.checked_add(match step {
            Step::Run(launch) => is_queued(launch).then_some(1)?,
            Step::Start(id) => is_queued(&lowered.program.exchanges[*id].launch).then_some(1)?,
            Step::Await(_) => 0,
            Step::Repeat(trips, body) => queued_launches(lowered, body)?.checked_mul(*trips)?,
            Step::Control(_) => return None,
        })
    })
}

/// One run. Devices are numbered as `host` lists them.
struct Player<'a> {
    executable: &'a Executable<'a>,
    host: &'a dyn Devices,
    state: &'a mut State,
}

impl<'a> Player<'a> {
    fn call(&mut self, arguments: &[Vec<Tensor>]) -> Result<PerDevice, Located<EvalError>> {
        let Lowered { program, results, .. } = &self.executable.lowered;
        let (all, unplaced) = (Vec::from_iter(0..arguments.len()), |cause| Origin::default().error(cause));
        for &(address, ty, ref literal) in program.constants.iter().filter(|_| !self.state.has_run) {
            let constant = check_memory(ty).and_then(|()| Tensor::from_literal(literal, ty)).map_err(unplaced)?;
            self.write(&[address], &vec![vec![constant]; all.len()], &all).map_err(unplaced)?;
        }
        self.write(&program.arguments, arguments, &all).map_err(unplaced)?;
        let (Executable { devices, is_recordable, .. }, failed) =
            (self.executable, |it: CudaError| unplaced(it.into()));
        // Recording costs more than it saves in a single run.
        if *is_recordable && self.state.has_run && self.state.recording.is_none() {
            self.state.recording = devices[0].gpu.record(|| self.play(&program.steps, &all)).map_err(failed)??;
        }
        let start = Instant::now();
        match &self.state.recording {
            Some(recording) => recording.start().map_err(failed)?,
            None => self.play(&program.steps, &all)?,
        }
        devices.iter().try_for_each(|device| device.gpu.wait()).map_err(failed)?;
        (self.state.seconds, self.state.has_run) = (start.elapsed().as_secs_f64(), true);
        self.read(&program.results, results, &all).map_err(unplaced)
    }

    fn device(&self, number: usize) -> &'a Device {
        &self.executable.devices[self.host.positions()[number]]
    }

    fn positions(&self, running: &[usize]) -> Vec<usize> {
        running.iter().map(|&number| self.host.positions()[number]).collect()
    }

    /// The program's addresses as those of a device.
    fn local(&self, addresses: &[u64]) -> Addresses {
        let top = self.executable.lowered.program.memory_bytes;
        addresses.iter().map(|&at| at.checked_sub(HOST_ADDRESSES).map_or(at, |offset| top + offset)).collect()
    }

    fn read(&self, addresses: &[u64], types: &[Type], running: &[usize]) -> Result<PerDevice, EvalError> {
        let own = |&number: &usize| {
            let tensor = |(at, &ty)| Tensor::from_bytes(ty, &self.device(number).read(at, bytes(ty))?);
            self.local(addresses).into_iter().zip(types).map(tensor).collect()
        };
        running.iter().map(own).collect()
    }

    fn write(&self, addresses: &[u64], tensors: &[Vec<Tensor>], running: &[usize]) -> Result<(), EvalError> {
        for (&number, own) in running.iter().zip(tensors) {
            self.local(addresses)
                .into_iter()
                .zip(own)
                .try_for_each(|(at, it)| self.device(number).write(at, it.bytes()))?;
        }
        Ok(())
    }

    fn compute(&self, computation: &Computation, addresses: &[u64], running: &[usize]) -> Result<(), EvalError> {
        if let Some(Some(routine)) = self.executable.lowered.routines.get(computation) {
            let addresses = self.local(addresses);
            let run = |stage| running.iter().try_for_each(|&number| self.device(number).run(stage, &addresses));
            return Ok(routine.stages.iter().try_for_each(run)?);
        }
        let Computation(region) = computation;
        let (inputs, outputs) = addresses.split_at(region.parameters().len());
        let arguments = self.read(inputs, &region.types(region.parameters()), running)?;
        let results = self.host.evaluate(region, &self.positions(running), &arguments).map_err(|error| error.cause)?;
        self.write(outputs, &results, running)
    }

    fn exchange(
        &mut self,
        collective: Collective,
        legs: &[Leg],
        addresses: &[u64],
        running: &[usize],
    ) -> Result<(), EvalError> {
        let (Executable { lowered, devices, has_nccl, .. }, positions) = (self.executable, self.positions(running));
        let groups = running_groups(collective.kind.name(), collective.groups, &positions, devices.len())?;
        let (addresses, mut top, mut waiting) = (self.local(addresses), boxes_start(lowered), Vec::new());
        let (operands, results) = addresses.split_at(legs.len());
        for ((leg, &operand), &result) in legs.iter().zip(operands).zip(results) {
            let [outbox, inbox] = leg.boxes(*has_nccl).map(|bytes| {
                top += bytes;
                top - bytes
            });
            if let Some(pack) = &leg.pack {
                self.compute(pack, &[operand, outbox], running)?;
            }
            if matches!(leg.kind, CollectiveKind::Broadcast | CollectiveKind::Permute(_)) {
                running.iter().try_for_each(|&number| self.device(number).clear(result, bytes(leg.message)))?;
            }
            // A result may lie over another operand, which has yet to be sent.
            let is_summed = *has_nccl && leg.is_plain_sum();
            let is_direct = leg.unpack.is_none() || is_summed && (result == operand || !operands.contains(&result));
            let ends = [leg.pack.as_ref().map_or(operand, |_| outbox), if is_direct { result } else { inbox }];
            for group in groups.iter().filter(|_| bytes(leg.message) > 0) {
                self.send(group.iter().map(|&member| positions[member]).collect(), leg, ends)?;
            }
            waiting.extend((!is_direct).then_some((leg, is_summed, inbox, result)));
        }
        for (leg, is_summed, inbox, result) in waiting {
            match &leg.unpack {
                Some(unpack) if !is_summed => self.compute(unpack, &[inbox, result], running)?,
                _ => {
                    let mut devices = running.iter().map(|&number| self.device(number));
                    devices.try_for_each(|device| device.copy(result, (device, inbox), bytes(leg.message)))?;
                }
            }
        }
        Ok(())
    }

    /// Starts the messages of `leg` among the devices at `positions`.
    fn send(&mut self, positions: Vec<usize>, leg: &Leg, [from, to]: [u64; 2]) -> Result<(), CudaError> {
        let members: Vec<_> = positions.iter().map(|&position| &self.executable.devices[position]).collect();
        if !self.executable.has_nccl {
            return leg.messages().into_iter().try_for_each(|Message { ranks, offsets }| {
                members[ranks[1]].copy(to + offsets[1], (members[ranks[0]], from + offsets[0]), bytes(leg.message))
            });
        }
        let communicators = match self.state.communicators.entry(positions) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(entry) => entry.insert(Communicators::new(&members)?),
        };
        communicators.exchange(&members, leg, [from, to])
    }
}

impl Sequencer for Player<'_> {
    type Error = Located<EvalError>;

    fn run(&mut self, launch: &Launch, running: &[usize]) -> Result<(), Self::Error> {
        let mut computation = self.executable.lowered.program.kernels[launch.kernel].computation.iter();
        computation
            .try_for_each(|it| self.compute(it, &launch.addresses, running))
            .map_err(|it| launch.origin.error(it))
    }

    fn start(&mut self, id: ExchangeId, running: &[usize]) -> Result<(), Self::Error> {
        let lowered = &self.executable.lowered;
        let (exchange, launch) = (&lowered.program.exchanges[id], &lowered.program.exchanges[id].launch);
        match exchange.collective.zip(lowered.exchanges.get(&launch.kernel)) {
            Some((collective, legs)) => {
                self.exchange(collective, legs, &launch.addresses, running).map_err(|cause| launch.origin.error(cause))
            }
            None => self.run(launch, running),
        }
    }

    /// Each GPU has one stream, so later work already waits.
    fn finish(&mut self, _: ExchangeId) -> Result<(), Self::Error> {
        Ok(())
    }

    fn scalar(&mut self, control: &Control, device: usize) -> Result<i128, Self::Error> {
        let read = self.read(&[control.address], &[control.ty], &[device]).map_err(|it| Origin::default().error(it))?;
        Ok(read[0][0].to_integers()[0])
    }
}
