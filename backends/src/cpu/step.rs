//! One step of a program on all its devices, in lockstep.

use std::time::{Duration, Instant};

use cranelift_entity::SecondaryMap;
use rayon::prelude::*;
use shardwright_graph::eval::{Devices, EvalError, PerDevice};
use shardwright_graph::{Located, Region};
use shardwright_simulator::{Control, ExchangeId, KernelId, Launch, Program, Sequencer};
use smallvec::SmallVec;

use super::GRAIN;
use super::compile::Compiled;
use super::context::{Context, Pointer};
use super::memory::Memory;
use crate::launches::ALIGNMENT;

/// How a kernel of the program runs.
pub enum Code {
    Compiled(Compiled),
    /// A kernel for each operand of a collective, and the devices of each group. The region is for when only some
    /// devices run.
    Collective(Vec<Compiled>, Vec<Vec<usize>>, Region),
    Interpreted(Region),
}

/// The launches of a kernel in a step, and their time.
pub type Times = SecondaryMap<KernelId, (u64, Duration)>;

pub struct Step<'a> {
    pub program: &'a Program,
    pub code: &'a [Code],
    pub memory: &'a mut Memory,
    pub devices: &'a dyn Devices,
    /// The position in the mesh and the id of each device that runs.
    pub places: &'a [(usize, usize)],
    pub times: &'a mut Times,
}

type Buffers = SmallVec<[Pointer; 32]>;
/// The position and the id of a device, and its buffers for a kernel.
type Device = ((usize, usize), Buffers);

/// The bytes of the space that `kernel` works in, up to each part and in all.
pub fn scratch_offsets(kernel: &Compiled) -> impl Iterator<Item = usize> {
    let bytes =
        kernel.scratch.iter().map(|ty| (ty.elements() * ty.element().width()).next_multiple_of(ALIGNMENT as usize));
    [0].into_iter().chain(bytes).scan(0, |total, bytes| {
        *total += bytes;
        Some(*total)
    })
}

/// Runs `count` jobs that each touch `elements`, and tells each how many threads it may keep busy.
fn share_out(count: usize, elements: usize, job: impl Fn(usize, usize) + Sync) {
    let threads = rayon::current_num_threads();
    if count == 1 || count * elements < GRAIN / 2 {
        return (0..count).for_each(|at| job(at, threads));
    }
    let own = if count.is_multiple_of(threads) || count >= 4 * threads { 1 } else { threads };
    (0..count).into_par_iter().for_each(|at| job(at, own));
}

/// The devices that run a kernel together, given its [`sharing`](Compiled::sharing).
fn teams(devices: &mut [Device], sharing: Option<(usize, usize)>) -> SmallVec<[&[Device]; 8]> {
    let Some((buffer, most)) = sharing else { return devices.chunks(1).collect() };
    let shared = |(_, buffers): &Device| buffers[buffer].0;
    devices.sort_by_key(shared);
    let alike = devices.chunk_by(|a, b| shared(a) == shared(b));
    alike.flat_map(|all| all.chunks(all.len().div_ceil(all.len().div_ceil(most)))).collect()
}

impl Step<'_> {
    fn launch(&mut self, launch: &Launch, running: &[usize]) -> Result<(), EvalError> {
        let (memory, places, addresses) = (&*self.memory, self.places, &launch.addresses);
        let types = &self.program.kernels[launch.kernel].arguments;
        match &self.code[launch.kernel.as_u32() as usize] {
            Code::Compiled(kernel) => {
                let buffers = |device: usize| {
                    let mut buffers: Buffers = addresses.iter().map(|&it| memory.pointer(device, it)).collect();
                    if !kernel.scratch.is_empty() {
                        let Pointer(scratch) = buffers.pop().expect("scratch space is the last argument");
                        buffers.extend(scratch_offsets(kernel).map(|offset| Pointer(scratch.wrapping_add(offset))));
                    }
                    buffers
                };
                let mut devices: SmallVec<[_; 1]> = running.iter().map(|&it| (places[it], buffers(it))).collect();
                let teams = teams(&mut devices, kernel.sharing());
                let elements = types.iter().map(|ty| ty.elements()).sum::<usize>() * running.len() / teams.len().max(1);
                share_out(teams.len(), elements, |at, threads| {
                    let team = teams[at].iter();
                    let team: SmallVec<[_; 8]> = team
                        .map(|&((position, id), ref buffers)| Context {
                            position,
                            id,
                            threads,
                            ..Context::alone(buffers)
                        })
                        .collect();
                    // SAFETY: These are the buffers that the planner gave this kernel, and each device writes to its own.
                    unsafe { kernel.run(&team) };
                });
            }
            Code::Collective(kernels, groups, _) if running.len() == places.len() => {
                for (operand, kernel) in kernels.iter().enumerate() {
                    share_out(groups.len(), types[operand].elements() * groups[0].len(), |at, threads| {
                        let all = |address| groups[at].iter().map(move |&device| memory.pointer(device, address));
                        let buffers: Buffers =
                            all(addresses[operand]).chain(all(addresses[kernels.len() + operand])).collect();
                        // SAFETY: As above, and no device is in two groups. Only an all-reduce is planned in place.
                        unsafe { kernel.run(&[Context { threads, ..Context::alone(&buffers) }]) };
                    });
                }
            }
            Code::Collective(.., region) | Code::Interpreted(region) => {
                let (inputs, outputs) = addresses.split_at(region.parameters().len());
                let read =
                    |&device: &usize| inputs.iter().zip(types).map(|(&at, &ty)| memory.read(device, at, ty)).collect();
                let (arguments, positions): (PerDevice, Vec<_>) =
                    running.iter().map(|it| (read(it), places[*it].0)).unzip();
                // Launches from many lines share the region, so its own lines say nothing.
                let results = self.devices.evaluate(region, &positions, &arguments).map_err(|error| error.cause)?;
                for (&device, results) in running.iter().zip(results) {
                    outputs
                        .iter()
                        .zip(&results)
                        .for_each(|(&address, result)| self.memory.write(device, address, result));
                }
            }
        }
        Ok(())
    }
}

impl Sequencer for Step<'_> {
    type Error = Located<EvalError>;

    fn run(&mut self, launch: &Launch, running: &[usize]) -> Result<(), Self::Error> {
        let start = Instant::now();
        self.launch(launch, running).map_err(|cause| launch.origin.error(cause))?;
        let (launches, time) = &mut self.times[launch.kernel];
        (*launches, *time) = (*launches + 1, *time + start.elapsed());
        Ok(())
    }

    fn start(&mut self, exchange: ExchangeId, running: &[usize]) -> Result<(), Self::Error> {
        self.run(&self.program.exchanges[exchange].launch, running)
    }

    fn finish(&mut self, _: ExchangeId) -> Result<(), Self::Error> {
        Ok(())
    }

    fn scalar(&mut self, control: &Control, device: usize) -> Result<i128, Self::Error> {
        let buffers = [self.memory.pointer(device, control.address)];
        // SAFETY: The address is that of a scalar of this type.
        Ok(unsafe { Context::alone(&buffers).integer(0, control.ty.element(), 0) }.into())
    }
}
