//! Lowering to the accelerator's instructions.

mod attention;
mod collective;
mod executable;
mod fusion;
#[cfg(test)]
mod kernel_tests;
mod passes;
mod softmax;
mod stage;
#[cfg(test)]
pub(crate) mod tests;
mod tiled;
mod tiling;
mod view;

use attention::Call;
pub use executable::Executable;
pub(crate) use executable::Lowered;
use fusion::Fusion;
use rustc_hash::FxHashMap;
use shardwright_cluster::Cluster;
use shardwright_graph::analysis::{Group, GroupKind};
use shardwright_graph::attention::{Fused, Recognized};
use shardwright_graph::{Collective, Module, Op, Region, Type};
use shardwright_simulator::{Kernel, KernelId, Machine, Program, Unit};
use tiling::Room;

pub use crate::regions::listing;
use crate::schedule::{self, Code, Kernels, Library, Target};
use crate::timing::{LowerError, with_only_code};

/// The instructions that each device of `cluster` runs for a partitioned module. The program displays as text.
/// A plan with several regions has no one program, but a [`listing`].
pub fn lower(module: &Module, cluster: &Cluster) -> Result<Program, LowerError> {
    Machine::new(cluster)?;
    with_only_code(module, cluster, |code| lower_code(code, cluster))
}

pub(crate) fn lower_code(code: Code, cluster: &Cluster) -> Result<Program, LowerError> {
    let machine = Machine::new(cluster)?;
    let (known, attentions, recognized) = <_>::default();
    let mut target = Tpu { cluster, machine, known, attentions, recognized };
    schedule::program(code, Library::new(cluster, machine, &mut target))
}

struct Tpu<'a> {
    cluster: &'a Cluster,
    machine: Machine<'a>,
    /// By the fusion, and whether it is a product that opens the program.
    known: FxHashMap<(Fusion, bool), Option<KernelId>>,
    attentions: FxHashMap<Call, Option<KernelId>>,
    /// The cycles of the kernels that recognized attention is priced as.
    recognized: FxHashMap<Call, Option<u64>>,
}

impl Tpu<'_> {
    fn tiled(&mut self, fusion: Fusion, kernels: &mut Kernels) -> Option<KernelId> {
        let scratchpad = &self.cluster.chip().scratchpad;
        let opens_program = kernels.is_empty() && fusion.ops().any(|(_, fused)| matches!(fused.op, Op::Dot(_)));
        let room = Room::new(scratchpad, opens_program);
        let lower = |(fusion, _): &(Fusion, bool)| {
            tiled::kernel(fusion, scratchpad.bytes, room, &self.machine).map(|kernel| kernels.push(kernel))
        };
        *self.known.entry((fusion, opens_program)).or_insert_with_key(lower)
    }
}

impl Target for Tpu<'_> {
    fn overlaps(&self) -> bool {
        true
    }

    fn group(&mut self, region: &Region, group: &Group, kernels: &mut Kernels) -> Option<KernelId> {
        match group.kind {
            GroupKind::Transfer => None,
            GroupKind::Other => {
                let (call, bytes) = (Call::of(region, group)?, self.cluster.chip().scratchpad.bytes);
                let fused = Fused::of(region, &region[group.anchor])?;
                let lower =
                    |call: &Call| call.kernel(fused.kernel, bytes, &self.machine).map(|kernel| kernels.push(kernel));
                *self.attentions.entry(call).or_insert_with_key(lower)
            }
            _ => self.tiled(Fusion::of(region, group)?, kernels),
        }
    }

    /// Recognized attention takes as long as our own kernel of its sizes, unless its masks or its precision bound it.
    fn cost(&mut self, region: &Region, group: &Group) -> Option<(f64, Unit)> {
        let (node, chip) = (&region[group.anchor], self.cluster.chip());
        let fused = Recognized::of(node).and_then(|_| Fused::of(region, node))?;
        let time = |call: &Call| {
            let kernel = call.kernel(fused.kernel, chip.scratchpad.bytes, &self.machine)?;
            self.machine.time_kernel(&kernel).ok().map(|time| time.cycles)
        };
        let cycles = (*self.recognized.entry(Call::standing_for(node, &fused)).or_insert_with_key(time))?;
        let seconds = cycles as f64 / chip.clock_hz;
        (seconds >= self.cluster.roofline_seconds(&group.work)).then_some((seconds, Unit::Matrix))
    }

    fn copy(&mut self, ty: Type, kernels: &mut Kernels) -> Option<KernelId> {
        self.tiled(Fusion::copy(ty), kernels)
    }

    fn collective(&self, collective: Collective, operands: &[Type], results: &[Type]) -> Kernel {
        collective::kernel(collective, operands, results, self.cluster)
    }
}
