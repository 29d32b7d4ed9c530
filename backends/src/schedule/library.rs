//! What all regions of a program share: its distinct kernels, and the memory that is never reused.

use std::sync::Arc;

use cranelift_entity::PrimaryMap;
use rustc_hash::FxHashMap;
use shardwright_cluster::{ChipKind, Cluster};
use shardwright_graph::analysis::{Group, GroupKind, Work, as_all_to_all, is_uncosted};
use shardwright_graph::{Builder, Collective, ElementType, Literal, MemorySpace, Op, Region, Type, Value, ValueList};
use shardwright_simulator::{
    Computation, HOST_ADDRESSES, Kernel, KernelId, KernelTime, Machine, Operation, Program, SimulateError, Uncosted,
    Unit, padded_bytes,
};

use crate::form::Form;

/// What makes the kernels of one sort of chip. A kernel's arguments are its inputs, its outputs, and then any
/// space that it works in.
pub(crate) trait Target {
    /// Whether collectives run beside kernels.
    fn overlaps(&self) -> bool;

    /// Whether a real device runs the computations of its kernels, and hands over each result as a buffer of its own.
    fn is_native(&self) -> bool {
        false
    }

    /// The bytes that the kernel for a computation works in.
    fn scratch(&mut self, _: &Computation) -> u64 {
        0
    }

    /// The bytes of memory that a tensor takes.
    fn bytes(&self, ty: Type) -> u64 {
        padded_bytes(ty)
    }

    /// The kernel for `group`, unless its cost is to be stated.
    fn group(&mut self, region: &Region, group: &Group, kernels: &mut Kernels) -> Option<KernelId>;

    /// The stated seconds of `group` and the unit that bounds them, if the roofline does not give them.
    fn cost(&mut self, _: &Region, _: &Group) -> Option<(f64, Unit)> {
        None
    }

    /// The kernel that copies a tensor, unless its cost is to be stated.
    fn copy(&mut self, ty: Type, kernels: &mut Kernels) -> Option<KernelId>;

    /// The kernel for a collective.
    fn collective(&self, collective: Collective, operands: &[Type], results: &[Type]) -> Kernel;
}

/// The distinct kernels of a program.
pub(crate) type Kernels = PrimaryMap<KernelId, Kernel>;

/// The kernels and fixed data of a program under construction.
pub(crate) struct Library<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) target: &'a mut dyn Target,
    /// The bytes of arguments and constants.
    pub(super) reserved: u64,
    /// The bytes of all buffers, as if none were reused.
    pub(super) requested: u64,
    machine: Machine<'a>,
    program: Program,
    times: PrimaryMap<KernelId, KernelTime>,
    stated: FxHashMap<Kernel, KernelId>,
    collectives: FxHashMap<(Collective, Vec<Type>, Option<Computation>), KernelId>,
    constants: FxHashMap<(Literal, Type), u64>,
    computations: FxHashMap<Form, Computation>,
}

/// A kernel of one instruction.
fn stated(op: &Op, arguments: Vec<Type>, unit: Unit, cycles: u64) -> Kernel {
    Kernel {
        arguments,
        body: vec![Operation::Stated { op: op.clone(), unit, cycles, latency: 0 }.into()],
        ..Kernel::default()
    }
}

/// The ops of `group` by themselves, from its inputs to its outputs.
fn extract(region: &Region, group: &Group) -> Region {
    let mut b = Builder::with_capacity(group.inputs.len() + group.nodes.len());
    let mut copies: FxHashMap<Value, Value> =
        group.inputs.iter().map(|&input| (input, b.parameter(region.ty(input)))).collect();
    for node in group.nodes.iter().map(|&id| &region[id]) {
        let operands: ValueList = node.operands.iter().map(|operand| copies[operand]).collect();
        copies.extend(node.results.iter().zip(b.copy(region, node, &operands, node.regions.to_vec()).iter()));
    }
    b.finish(&group.outputs.iter().map(|output| copies[output]).collect::<ValueList>())
}

impl<'a> Library<'a> {
    /// An empty library.
    pub fn new(cluster: &'a Cluster, machine: Machine<'a>, target: &'a mut dyn Target) -> Self {
        let (program, times, stated, collectives, constants, computations) = Default::default();
        Self {
            cluster,
            target,
            reserved: 0,
            requested: 0,
            machine,
            program,
            times,
            stated,
            collectives,
            constants,
            computations,
        }
    }

    /// A program with the kernels and constants, and no steps.
    pub(super) fn finish(self) -> Program {
        self.program
    }

    /// The size of a new buffer for `ty`.
    pub(super) fn request(&mut self, ty: Type) -> u64 {
        let bytes = self.target.bytes(ty);
        self.requested = self.requested.saturating_add(bytes);
        bytes
    }

    /// An address that `value` has to itself.
    pub(super) fn reserve(&mut self, region: &Region, value: Value) -> u64 {
        let bytes = self.request(region.ty(value));
        let (top, base) = match region[value].placement.memory {
            MemorySpace::Device => (&mut self.reserved, 0),
            MemorySpace::Host => (&mut self.program.host_bytes, HOST_ADDRESSES),
        };
        base | std::mem::replace(top, top.saturating_add(bytes))
    }

    /// The address of the constant `value`.
    pub(super) fn constant(&mut self, region: &Region, value: Value, literal: &Literal) -> u64 {
        let key = (literal.clone(), region.ty(value));
        if let Some(&address) = self.constants.get(&key).filter(|_| *literal != Literal::ELIDED) {
            return address;
        }
        let address = self.reserve(region, value);
        self.program.constants.push((address, key.1, literal.clone()));
        self.constants.insert(key, address);
        address
    }

    /// Notes that the cost of the anchor of `group` is unknown.
    pub(super) fn note_uncosted(&mut self, region: &Region, group: &Group) {
        let node = &region[group.anchor];
        self.program.uncosted.push(Uncosted { name: node.op.name(), origin: node.origin });
    }

    /// The kernel for a group that runs on the core.
    pub(super) fn group(&mut self, region: &Region, group: &Group) -> KernelId {
        let modelled = self.modelled(region, group);
        if modelled.is_none()
            && let Some(kernel) = self.target.group(region, group, &mut self.program.kernels)
        {
            return kernel;
        }
        // A gather is never an anchor, but it is what makes its kernel irregular.
        let gather = group.nodes.iter().map(|&id| &region[id].op).find(|op| matches!(op, Op::Gather(_)));
        let (op, work) = (gather.unwrap_or(&region[group.anchor].op), &group.work);
        if is_uncosted(op) && modelled.is_none() {
            self.note_uncosted(region, group);
        }
        let mut arguments: Vec<_> = group.inputs.iter().chain(&group.outputs).map(|&value| region.ty(value)).collect();
        let computation = self.computation(|| extract(region, group));
        let scratch = computation.as_ref().map(|it| self.target.scratch(it)).filter(|&bytes| bytes > 0);
        arguments.extend(scratch.map(|bytes| Type::new(&[bytes as usize], ElementType::UI8)));
        if group.kind != GroupKind::Transfer {
            let kernel = if let Some((seconds, unit)) = modelled {
                stated(op, arguments, unit, self.machine.cycles(seconds))
            } else if let Some(cost) = self.target.cost(region, group) {
                self.shared_out(op, arguments, work, cost)
            } else {
                self.roofline(op, arguments, work)
            };
            return self.intern(Kernel { computation, ..kernel });
        }
        let host = self.cluster.chip().host;
        // A tensor that is filled on the host does not cross the link.
        let is_filled = group.outputs.first().is_some_and(|&output| region.splat(output).is_some());
        let bytes = if is_filled { 0 } else { work.bytes_read.max(work.bytes_written) };
        let seconds = host.latency_seconds + bytes as f64 / host.bytes_per_second;
        let unit = if op.has_effects() { Unit::Dma } else { Unit::Host };
        self.intern(Kernel { computation, ..stated(op, arguments, unit, self.machine.cycles(seconds)) })
    }

    /// The kernel that copies a tensor.
    pub(super) fn copy(&mut self, ty: Type) -> KernelId {
        let work = Work { bytes_read: ty.bytes(), bytes_written: ty.bytes(), ..Work::default() };
        let tiled = self.target.copy(ty, &mut self.program.kernels);
        tiled.unwrap_or_else(|| {
            let computation = self.computation(|| {
                let mut b = Builder::new();
                let input = b.parameter(ty);
                b.finish(&[input])
            });
            self.intern(Kernel { computation, ..self.roofline(&Op::Convert, vec![ty, ty], &work) })
        })
    }

    /// The kernel for `group`, which is a collective, with what it exchanges and the bytes of its operands.
    pub(super) fn collective(&mut self, region: &Region, group: &Group) -> (KernelId, Collective, u64) {
        let node = &region[group.anchor];
        let Op::Collective(collective) = node.op else { return self.ragged_exchange(region, group) };
        let (collective, operands, results) = (*collective, region.types(&node.operands), region.result_types(node));
        let computation = node.regions.first().and_then(|combiner| self.computation(|| combiner.clone()));
        let known = self.collectives.entry((collective, [&*operands, &*results].concat(), computation.clone()));
        let kernel = *known.or_insert_with(|| {
            self.program.kernels.push(Kernel { computation, ..self.target.collective(collective, &operands, &results) })
        });
        (kernel, collective, operands.iter().map(|ty| ty.bytes()).sum())
    }

    /// Its sizes are data, so it has the instructions of an all-to-all of its load, and a computation for its results.
    fn ragged_exchange(&mut self, region: &Region, group: &Group) -> (KernelId, Collective, u64) {
        let (collective, sent) = as_all_to_all(region, &region[group.anchor]).expect("any other collective is ragged");
        let arguments = group.inputs.iter().chain(&group.outputs).map(|&value| region.ty(value)).collect();
        let computation = self.computation(|| extract(region, group));
        let kernel = Kernel { arguments, computation, ..self.target.collective(collective, &[sent], &[sent]) };
        (self.intern(kernel), collective, sent.bytes())
    }

    /// The types of the arguments of `kernel`.
    pub(super) fn arguments(&self, kernel: KernelId) -> &[Type] {
        &self.program.kernels[kernel].arguments
    }

    /// How `kernel` runs by itself.
    pub(super) fn time(&mut self, kernel: KernelId) -> Result<&KernelTime, SimulateError> {
        while !self.times.is_valid(kernel) {
            self.times.push(self.machine.time_kernel(&self.program.kernels[self.times.next_key()])?);
        }
        Ok(&self.times[kernel])
    }

    /// The time of `group` and the unit that it occupies, if the cluster's cost model gives one.
    fn modelled(&self, region: &Region, group: &Group) -> Option<(f64, Unit)> {
        self.cluster.chip().cost_model.as_ref().filter(|_| group.kind != GroupKind::Transfer)?;
        let node = &region[group.anchor];
        let seconds =
            self.cluster.modelled_seconds(&node.op, &region.types(&node.operands), &region.result_types(node))?;
        Some((seconds, if group.work.matrix_operands.is_some() { Unit::Matrix } else { Unit::Vector }))
    }

    /// A kernel that takes as long as the closed form says.
    fn roofline(&self, op: &Op, arguments: Vec<Type>, work: &Work) -> Kernel {
        let seconds = self.cluster.roofline_seconds(work);
        let moving = Work { bytes_read: work.bytes_read, bytes_written: work.bytes_written, ..Work::default() };
        let unit = match work.matrix_operands {
            _ if self.cluster.roofline_seconds(&moving) >= seconds => Unit::Dma,
            Some(_) => Unit::Matrix,
            None => Unit::Vector,
        };
        self.shared_out(op, arguments, work, (seconds, unit))
    }

    /// A kernel of `seconds`. On a GPU each unit works for as long as its part of `work` needs, as in a TPU's tiled
    /// kernels. Elsewhere, or if `work` does not tell the parts, the `unit` that bounds the kernel works throughout.
    fn shared_out(&self, op: &Op, arguments: Vec<Type>, work: &Work, (seconds, unit): (f64, Unit)) -> Kernel {
        let all = self.machine.cycles(seconds);
        let is_thin_product = unit == Unit::Vector && work.matrix_operands.is_some();
        if self.cluster.chip().kind != ChipKind::Gpu || work.stated_seconds.is_some() || is_thin_product {
            return stated(op, arguments, unit, all);
        }
        let part = |(unit, seconds): (Unit, f64)| {
            let cycles = self.machine.cycles(seconds).min(all);
            Operation::Stated { op: op.clone(), unit, cycles, latency: all - cycles }.into()
        };
        let parts = [Unit::Matrix, Unit::Vector, Unit::Dma].into_iter().zip(self.cluster.unit_seconds(work));
        Kernel { arguments, body: parts.map(part).collect(), ..Kernel::default() }
    }

    /// The one computation with the ops of `region`. A program that is only timed needs none.
    fn computation(&mut self, region: impl FnOnce() -> Region) -> Option<Computation> {
        let region = (self.cluster.chip().kind == ChipKind::Tpu || self.target.is_native()).then(region)?;
        Some(self.computations.entry(Form::of(&region)).or_insert_with(|| Computation(Arc::new(region))).clone())
    }

    fn intern(&mut self, kernel: Kernel) -> KernelId {
        *self.stated.entry(kernel).or_insert_with_key(|kernel| self.program.kernels.push(kernel.clone()))
    }
}
