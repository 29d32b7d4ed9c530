//! How long each instruction takes on a chip.

use shardwright_cluster::{ChipKind, Cluster, Fabric};
use shardwright_graph::{BinaryOp, Combiner, ElementType, Op, Precision, UnaryOp};

use crate::events::time_kernel;
use crate::recording::Log;
use crate::sequencer::{play, time_program};
use crate::systolic::Array;
use crate::*;

/// A device of a cluster, as the event model sees it.
#[derive(Clone, Copy, Debug)]
pub struct Machine<'a> {
    pub(crate) cluster: &'a Cluster,
    clock_hz: f64,
    /// The share of the HBM's bandwidth that the DMA engine gets.
    memory_share: f64,
}

/// An amount of work a cycle. It is in fixed point, so that adding it up cycle by cycle rounds no differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rate(pub u128);

/// What an instruction asks of its unit. The event model has a formula for its time, and the tick model works it off.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Demand {
    /// Bytes to or from HBM.
    Transfer { bytes: u64 },
    /// A product of `[batch, m, k, n]`, at so many beats a cycle.
    Product { sizes: [usize; 4], rate: Rate },
    /// Instructions on whole registers.
    Vector { simple: u64, transcendental: u64, transposes: u64 },
    /// A time that is known already.
    Timed { cycles: u64, latency: u64 },
}

impl<'a> Machine<'a> {
    /// A device of `cluster`, whose chips must be TPUs.
    pub fn new(cluster: &'a Cluster) -> Result<Self, SimulateError> {
        match cluster.chip().kind {
            ChipKind::Tpu => Ok(Self::with_clock(cluster, cluster.chip().clock_hz)),
            _ => Err(SimulateError::NoAccelerator(cluster.chip().name.clone())),
        }
    }

    /// A device of any chip, on another clock. It is for programs in which every cost is stated.
    pub fn with_clock(cluster: &'a Cluster, clock_hz: f64) -> Self {
        Self { cluster, clock_hz, memory_share: 1.0 }
    }

    pub(crate) fn with_memory_share(self, memory_share: f64) -> Self {
        Self { memory_share, ..self }
    }

    /// Times one kernel.
    pub fn time_kernel(&self, kernel: &Kernel) -> Result<KernelTime, SimulateError> {
        time_kernel(kernel, self, true)
    }

    /// Times one step of `program`.
    pub fn time_program(&self, program: &Program) -> Result<Report, SimulateError> {
        time_program(program, self, true)
    }

    /// Like [`Machine::time_program`], and keeps the report's history.
    pub fn record_program(&self, program: &Program) -> Result<Report, SimulateError> {
        play(program, self, true, Log(Some(Vec::new())))
    }

    /// The length of `cycles`.
    pub fn seconds(&self, cycles: u64) -> f64 {
        cycles as f64 / self.clock_hz
    }

    /// The whole cycles that cover `seconds`.
    pub fn cycles(&self, seconds: f64) -> u64 {
        (seconds * self.clock_hz).ceil() as u64
    }

    /// The cycles for which the DMA engine moves `bytes`.
    pub fn dma_cycles(&self, bytes: u64) -> u64 {
        self.dma_rate().cycles(bytes)
    }

    /// The further cycles until the last of them arrives.
    pub fn dma_latency(&self) -> u64 {
        self.cycles(self.cluster.chip().memory.latency_seconds)
    }

    /// The cycles for which the arrays multiply `[batch, m, k]` by `[batch, k, n]`.
    pub fn matmul_cycles(&self, sizes: [usize; 4], element: ElementType, precision: Precision) -> u64 {
        self.matrix_rate(element, precision).cycles(self.array().beats(sizes).busy)
    }

    /// The cycles for which the vector units apply `op` to `elements` of a type.
    pub fn vector_cycles(&self, op: &Op, elements: u64, element: ElementType) -> u64 {
        self.time_of(self.vector_demand(op, elements, element, 0)).0
    }

    /// The bytes that the DMA engine moves.
    pub(crate) fn dma_rate(&self) -> Rate {
        Rate::new(self.memory_share * self.cluster.chip().memory.sustained_bytes_per_second() / self.clock_hz)
    }

    pub(crate) fn array(&self) -> Array {
        Array::of(&self.cluster.chip().matrix)
    }

    /// The beats that the arrays take together. They share a product evenly, and so act as one faster array.
    fn matrix_rate(&self, element: ElementType, precision: Precision) -> Rate {
        let matrix = &self.cluster.chip().matrix;
        Rate::new(matrix.count as f64 * matrix.rate(element, precision) * matrix.sustained)
    }

    /// The cycles before a kernel's first instruction. A stated cost includes them.
    pub(crate) fn launch_cycles(&self, kernel: &Kernel) -> u64 {
        let chip = self.cluster.chip();
        match kernel.body.first() {
            None => 0,
            Some(Instruction::Execute(first)) if matches!(**first, Operation::Stated { .. }) => 0,
            _ if kernel.rings.is_empty() => self.cycles(chip.kernel_seconds),
            _ => self.cycles(chip.interconnect.collective_seconds),
        }
    }

    pub(crate) fn check_scratchpad(&self, kernel: &Kernel) -> Result<(), SimulateError> {
        let (needed, available) = (kernel.scratchpad_bytes, self.cluster.chip().scratchpad.bytes);
        if needed > available { Err(SimulateError::Scratchpad { needed, available }) } else { Ok(()) }
    }

    /// The cycles for which `operation` occupies its unit, and the further cycles until its result arrives.
    pub(crate) fn cost(&self, operation: &Operation, kernel: &Kernel) -> Result<(u64, u64), SimulateError> {
        Ok(self.time_of(self.demand(operation, kernel)?))
    }

    pub(crate) fn demand(&self, operation: &Operation, kernel: &Kernel) -> Result<Demand, SimulateError> {
        let over = |op: &Op, tile: &Tile, across_lanes: u64| {
            self.vector_demand(op, padded_elements(&tile.shape), tile.element, across_lanes)
        };
        Ok(match operation {
            Operation::Load(window, tile) | Operation::Store(tile, window) => {
                let tensor = window.argument.and_then(|argument| kernel.arguments.get(argument));
                let bytes = tile.bytes() as f64 * tensor.map_or(1.0, |ty| window.density(ty.shape()));
                Demand::Transfer { bytes: bytes as u64 }
            }
            Operation::Matmul { lhs, rhs, precision, .. } => {
                let sizes = [lhs.shape[0], lhs.shape[1], lhs.shape[2], rhs.shape[2]];
                let [left, right] = [lhs, rhs].map(|operand| self.matrix_rate(operand.element, *precision));
                Demand::Product { sizes, rate: left.min(right) }
            }
            Operation::Vector(op, _, tile) | Operation::Generate(op, _, _, tile) => over(op, tile, 0),
            Operation::Reduce { combiner, input, output, .. } => {
                let op = if let Combiner::Binary(op) = *combiner { Op::Binary(op) } else { Op::Map };
                over(&op, input, padded_elements(&output.shape))
            }
            Operation::Send(send) => {
                let (cycles, latency) = self.send_cost(send, &kernel.rings)?;
                Demand::Timed { cycles, latency }
            }
            &Operation::Stated { cycles, latency, .. } => Demand::Timed { cycles, latency },
        })
    }

    /// What is left `across_lanes` of the registers is combined through the transpose unit.
    fn vector_demand(&self, op: &Op, elements: u64, element: ElementType, across_lanes: u64) -> Demand {
        let registers = |elements: u64| elements.div_ceil(self.cluster.chip().vector.elements() as u64);
        // Lanes are 32 bits wide. Wider elements take an instruction for each pair of their words.
        let words = u64::from(element.bits().div_ceil(32).max(1));
        let in_all = |each: u64| registers(elements).saturating_mul(each * words * words);
        let (simple, transcendental) = instructions(op);
        Demand::Vector {
            simple: in_all(simple),
            transcendental: in_all(transcendental),
            transposes: registers(across_lanes),
        }
    }

    fn time_of(&self, demand: Demand) -> (u64, u64) {
        match demand {
            Demand::Transfer { bytes } => (self.dma_cycles(bytes), self.dma_latency()),
            Demand::Product { sizes, rate } => {
                let beats = self.array().beats(sizes);
                (rate.cycles(beats.busy), beats.draining)
            }
            Demand::Vector { simple, transcendental, transposes } => {
                let vector = &self.cluster.chip().vector;
                let special = transcendental.saturating_mul(vector.transcendental_cycles as u64);
                let across = transposes.saturating_mul(vector.transpose_cycles as u64);
                (simple.div_ceil(vector.alus as u64).max(special).saturating_add(across), 0)
            }
            Demand::Timed { cycles, latency } => (cycles, latency),
        }
    }

    fn send_cost(&self, send: &Send, rings: &[Ring]) -> Result<(u64, u64), SimulateError> {
        let ring = rings[send.ring];
        let dimension = self.cluster.dimensions().get(usize::from(ring.link));
        let dimension = dimension.ok_or(SimulateError::NoSuchUnit(Unit::Link(ring.link)))?;
        let [forward, backward] =
            send.blocks.each_ref().map(|blocks| blocks.as_ref().map_or(0.0, |blocks| blocks.total_bytes(rings) as f64));
        let (bytes, hops) = match dimension.fabric {
            Fabric::Torus => (forward.max(backward) * (send.flows * ring.spacing) as f64, send.hops * ring.spacing),
            // One port reaches every other device.
            Fabric::Chip | Fabric::Switch | Fabric::Network => (forward + backward, 1),
        };
        let link = dimension.link;
        Ok((self.cycles(bytes / link.bytes_per_second), self.cycles(hops as f64 * link.latency_seconds)))
    }
}

impl Rate {
    /// One unit of work.
    pub const ONE: u128 = 1 << 32;

    fn new(per_cycle: f64) -> Self {
        Self(((per_cycle * Self::ONE as f64) as u128).max(1))
    }

    fn cycles(self, work: u64) -> u64 {
        (u128::from(work) * Self::ONE).div_ceil(self.0).try_into().unwrap_or(u64::MAX)
    }
}

/// The simple and the transcendental instructions that `op` takes for one register. These are estimates: the
/// instruction sequences of a TPU are not public.
fn instructions(op: &Op) -> (u64, u64) {
    use {BinaryOp as B, UnaryOp as U};
    match op {
        Op::Unary(U::Exponential | U::Log | U::Rsqrt | U::Tanh) | Op::Binary(B::Divide) => (2, 1),
        Op::Unary(U::Sqrt | U::ExponentialMinusOne | U::LogPlusOne) | Op::Binary(B::Remainder) => (4, 1),
        Op::Unary(U::Logistic | U::Cbrt) | Op::Binary(B::Power) => (4, 2),
        Op::Unary(U::Square) => (1, 0),
        // Polynomials, after a reduction of the range.
        Op::Unary(U::Sine | U::Cosine | U::Tan) | Op::Binary(B::Atan2) => (24, 1),
        Op::Unary(op) if op.is_chlo() => (24, 1),
        Op::Binary(op) if op.is_chlo() => (24, 1),
        Op::ReducePrecision { .. } | Op::Map => (4, 0),
        Op::Clamp | Op::Fma => (2, 0),
        _ => (1, 0),
    }
}
