//! Loops that stream weights past a few activations, as decoding does.
//!
//! A TPU's compiler keeps such activations in the scratchpad from one kernel to the next, and copies weights into the
//! rest of it ahead of their use. So the memory goes on working during collectives and small kernels.

use shardwright_cluster::ChipKind;

use crate::{KernelTime, Launch, Machine, Program, Step, Unit};

/// How far the DMA engine is ahead of the kernels, in its own cycles.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Lead {
    cycles: u64,
    /// The time that it takes to fill the part of the scratchpad that kernels leave.
    most: u64,
}

impl Lead {
    /// No lead yet. There is room for one only if `program` has weights to fetch.
    pub fn new(program: &Program, machine: &Machine) -> Self {
        let chip = machine.cluster.chip();
        let spare = chip.scratchpad.tile_bytes.map_or(0, |tiles| chip.scratchpad.bytes.saturating_sub(tiles));
        let is_used = chip.kind == ChipKind::Tpu && has_weights(&program.steps);
        Self { cycles: 0, most: if is_used { machine.dma_cycles(spare) } else { 0 } }
    }

    /// Fetches for `cycles` in which no kernel needs the memory, beside collectives that take `share` of it.
    pub fn gain(&mut self, cycles: u64, share: f64) {
        self.cycles = self.cycles.saturating_add((cycles as f64 * (1.0 - share)) as u64).min(self.most);
    }

    /// Runs `launch`, which by itself takes `time`, and gives the cycles that it saves.
    pub fn run(&mut self, launch: &Launch, time: &KernelTime, share: f64, program: &Program, machine: &Machine) -> u64 {
        // A stated cost has no launch of its own, and does not say how much of it is arithmetic.
        let start = machine.launch_cycles(&program.kernels[launch.kernel]);
        let Some(bytes) = launch.weight_bytes.filter(|_| self.most > 0 && start > 0) else {
            self.gain(time.cycles.saturating_sub(time.busy(Unit::Dma)), share);
            return 0;
        };
        let (loading, working) = (machine.dma_cycles(bytes), start + time.busy(Unit::Matrix) + time.busy(Unit::Vector));
        let cycles = working.max(loading.saturating_sub(self.cycles)).min(time.cycles);
        self.cycles = self.cycles.saturating_add(cycles).saturating_sub(loading).min(self.most);
        time.cycles - cycles
    }
}

fn has_weights(steps: &[Step]) -> bool {
    steps.iter().any(|step| match step {
        Step::Run(launch) => launch.weight_bytes.is_some(),
        Step::Repeat(_, body) => has_weights(body),
        Step::Control(control) => control.blocks.iter().any(|(_, block)| has_weights(block)),
        Step::Start(_) | Step::Await(_) => false,
    })
}
