//! The sequencers of all devices that run one program.
//!
//! An exchange does all its work as it starts: no order of its work could give other results, since
//! whatever touches its buffers before it is awaited is reported.

use shardwright_cluster::Cluster;
use shardwright_graph::eval::{Devices, PerDevice, Task, Tensor, check_memory};
use shardwright_graph::{CollectiveKind, Donation, Located, Origin, Region, Type};

use super::claims::Claims;
use super::links::Links;
use super::{Core, ExecuteError, Memory};
use crate::{Computation, Control, ExchangeId, Launch, Program, Sequencer};

/// A program, with what it takes to call it.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    /// The code of every device.
    pub program: &'a Program,
    /// The devices that it was made for.
    pub cluster: &'a Cluster,
    /// For each argument, whether the program may write over it.
    pub donations: &'a [Donation],
    /// The type of each result.
    pub results: &'a [Type],
}

type Outcome<T = ()> = Result<T, Located<ExecuteError>>;

impl Call<'_> {
    /// The results of each of `devices`, after it has run the program on its own `arguments`.
    pub fn execute(self, devices: &dyn Devices, arguments: &[Vec<Tensor>]) -> Outcome<PerDevice> {
        let Self { program, cluster, donations, results } = self;
        let unplaced = |cause: ExecuteError| Origin::default().error(cause);
        let (mut claims, mut constants) = (Claims::new(program), Memory::default());
        for &(address, ty, ref literal) in &program.constants {
            let constant = check_memory(ty).and_then(|()| Tensor::from_literal(literal, ty));
            constants.write_tensor(address, &constant.map_err(|cause| unplaced(cause.into()))?);
            claims.protect(address, ty);
        }
        let given = program.arguments.iter().zip(arguments.first().into_iter().flatten()).zip(donations);
        for ((&address, argument), _) in given.filter(|&(_, &donation)| donation == Donation::Kept) {
            claims.protect(address, argument.ty());
        }
        let load = |arguments: &Vec<Tensor>| {
            let mut memory = constants.clone();
            write_all(&mut memory, &program.arguments, arguments);
            memory
        };
        let memories = arguments.iter().map(load).collect();
        let mut sequencers = Sequencers { program, cluster, devices, memories, claims };
        let all: Vec<_> = (0..arguments.len()).collect();
        sequencers.play(&program.steps, &all)?;
        for (&address, &ty) in program.results.iter().zip(results) {
            sequencers.claims.read(address, ty).map_err(unplaced)?;
        }
        Ok(sequencers.read(&program.results, results, &all))
    }
}

/// Devices are numbered as `devices` lists them, and `running` is always a sorted list of such numbers.
struct Sequencers<'a> {
    program: &'a Program,
    cluster: &'a Cluster,
    devices: &'a dyn Devices,
    memories: Vec<Memory>,
    claims: Claims<'a>,
}

impl Sequencer for Sequencers<'_> {
    type Error = Located<ExecuteError>;

    fn run(&mut self, launch: &Launch, running: &[usize]) -> Outcome {
        self.launch(launch, running).map_err(|cause| launch.origin.error(cause))
    }

    fn start(&mut self, id: ExchangeId, running: &[usize]) -> Outcome {
        self.exchange(id, running).map_err(|cause| self.program.exchanges[id].launch.origin.error(cause))
    }

    fn finish(&mut self, id: ExchangeId) -> Outcome {
        self.claims.release(id).map_err(|cause| Origin::default().error(cause))
    }

    fn scalar(&mut self, &Control { address, ty, .. }: &Control, device: usize) -> Outcome<i128> {
        self.claims.read(address, ty).map_err(|cause| Origin::default().error(cause))?;
        Ok(self.memories[device].read_tensor(address, ty).to_integers()[0])
    }
}

impl Sequencers<'_> {
    fn exchange(&mut self, id: ExchangeId, running: &[usize]) -> Result<(), ExecuteError> {
        let exchange = &self.program.exchanges[id];
        // An all-to-all has a computation only if it is ragged, and then its instructions just stand for its load.
        let is_computed = self.program.kernels[exchange.launch.kernel].computation.is_some();
        match exchange.collective.filter(|it| !(is_computed && matches!(it.kind, CollectiveKind::AllToAll { .. }))) {
            None => self.launch(&exchange.launch, running)?,
            Some(collective) => {
                self.claims.check(&exchange.launch, true)?;
                let kernel = &self.program.kernels[exchange.launch.kernel];
                let (operands, results) = exchange.launch.addresses.split_at(kernel.arguments.len() / 2);
                let (cluster, devices, positions) = (self.cluster, self.devices, &self.positions(running));
                let links = Links { kernel, collective, cluster, devices, positions };
                let received = links.exchange(&self.read(operands, &kernel.arguments, running))?;
                self.write(results, &received, running);
            }
        }
        self.claims.hold(id);
        Ok(())
    }

    fn launch(&mut self, launch: &Launch, running: &[usize]) -> Result<(), ExecuteError> {
        self.claims.check(launch, false)?;
        let kernel = &self.program.kernels[launch.kernel];
        if let Some(Computation(region)) = &kernel.computation {
            return self.compute(region, launch, running);
        }
        let (backend, mesh, positions) = (self.devices.backend(), self.devices.mesh(), self.devices.positions());
        let scratchpad_bytes = self.cluster.chip().scratchpad.bytes;
        let mut outcomes: Vec<_> = running.iter().map(|_| Ok(())).collect();
        let memories = self.memories.iter_mut().enumerate().filter(|(device, _)| running.binary_search(device).is_ok());
        let tasks = memories.zip(&mut outcomes).map(|((device, memory), outcome)| {
            let position = positions[device];
            let core = Core { backend, scratchpad_bytes, position, id: mesh.device_id(position) };
            Box::new(move || *outcome = core.run(kernel, &launch.addresses, memory)) as Task<'_>
        });
        backend.run_tasks(tasks.collect());
        outcomes.into_iter().collect()
    }

    /// Runs a stated kernel, whose ops are `region`.
    fn compute(&mut self, region: &Region, launch: &Launch, running: &[usize]) -> Result<(), ExecuteError> {
        let (inputs, outputs) = launch.addresses.split_at(region.parameters().len());
        let arguments = self.read(inputs, &self.program.kernels[launch.kernel].arguments, running);
        // Launches from many lines share the region, so its own lines say nothing.
        let results =
            self.devices.evaluate(region, &self.positions(running), &arguments).map_err(|error| error.cause)?;
        self.write(outputs, &results, running);
        Ok(())
    }

    fn positions(&self, running: &[usize]) -> Vec<usize> {
        running.iter().map(|&device| self.devices.positions()[device]).collect()
    }

    fn read(&self, addresses: &[u64], types: &[Type], running: &[usize]) -> PerDevice {
        let read = |memory: &Memory| addresses.iter().zip(types).map(|(&at, &ty)| memory.read_tensor(at, ty)).collect();
        running.iter().map(|&device| read(&self.memories[device])).collect()
    }

    fn write(&mut self, addresses: &[u64], tensors: &[Vec<Tensor>], running: &[usize]) {
        running.iter().zip(tensors).for_each(|(&device, own)| write_all(&mut self.memories[device], addresses, own));
    }
}

fn write_all(memory: &mut Memory, addresses: &[u64], tensors: &[Tensor]) {
    addresses.iter().zip(tensors).for_each(|(&address, tensor)| memory.write_tensor(address, tensor));
}
