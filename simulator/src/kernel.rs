//! The instructions of the units.
//!
//! A kernel's instructions are issued in order, each into the queue of one unit. A unit works through its queue in
//! order, and only semaphores order the work of different units.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use cranelift_entity::{PrimaryMap, entity_impl};
use shardwright_graph::{Axes, Combiner, Op, Precision, Region, Shape, Type};
use smallvec::SmallVec;

use crate::{Affine, Tile, Window};

/// Code for the units. It is the same wherever its arguments lie.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// The tensors in HBM that it reads, then those that it writes, and then any that it works in.
    pub arguments: Vec<Type>,
    /// The count that each semaphore starts with.
    pub semaphores: PrimaryMap<Semaphore, u32>,
    /// For a collective, the rings that its group is the product of.
    pub rings: Vec<Ring>,
    /// One past the highest scratchpad address.
    pub scratchpad_bytes: u64,
    /// The instructions.
    pub body: Vec<Instruction>,
    /// What a stated kernel computes from its inputs, or how a collective combines two elements where that is
    /// [`Combiner::Region`]. A kernel that is only to be timed needs none.
    pub computation: Option<Computation>,
}

/// Ops that no instruction spells out. Two are equal if they share their region.
#[derive(Clone, Debug)]
pub struct Computation(pub Arc<Region>);

/// A counting semaphore of a kernel.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Semaphore(u32);
entity_impl!(Semaphore, "s");

/// A part of the device with its own queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Unit {
    /// The systolic arrays, together.
    Matrix,
    /// The vector and transcendental units.
    Vector,
    /// The engine that moves tiles between HBM and the scratchpad.
    Dma,
    /// The two links along this dimension of the topology.
    Link(u8),
    /// The link to the host's memory.
    Host,
}

/// An instruction of a kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Instruction {
    /// Work for a unit.
    Execute(Box<Operation>),
    /// Holds up the unit until the semaphore is positive, and takes one from it. The count is claimed at issue, so
    /// an earlier instruction must be the one that signals it.
    Wait(Unit, Semaphore),
    /// Adds one to the semaphore once all of the unit's earlier work is complete.
    Signal(Unit, Semaphore),
    /// A counted loop.
    Loop(Box<Loop>),
}

/// A loop over a grid. Its counters follow those of the loops around it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Loop {
    /// The limit of each counter, slowest first.
    pub counts: Shape,
    /// What is issued for each point.
    pub body: Vec<Instruction>,
    /// What is issued for each point after the body of the next. Stores go here, so that they do not hold up the
    /// next loads.
    pub trailing: Vec<Instruction>,
    /// If given, what the first counter runs over on the device with each index along these axes. Its limit in
    /// `counts` is then the mean length, which is what is timed.
    pub by_device: Option<(Axes, Vec<Range<usize>>)>,
}

/// Work for a unit. How long it takes never depends on a counter.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    /// Copies from HBM. What lies outside the tensor reads as zero.
    Load(Window, Tile),
    /// Copies to HBM. What lies outside the tensor is dropped.
    Store(Tile, Window),
    /// Adds the products of tiles `[batch, m, k]` and `[batch, k, n]` to a tile `[batch, m, n]`.
    Matmul {
        /// The tile that streams through the array.
        lhs: Tile,
        /// The tile that stays in it.
        rhs: Tile,
        /// Whether the elements of `rhs` lie in the order `[batch, n, k]`.
        transposed: bool,
        /// The sums.
        sums: Tile,
        /// The sums start from zero where this is zero.
        restart: Affine,
        /// How exactly 32-bit floats are multiplied.
        precision: Precision,
    },
    /// An elementwise op. A dimension of size one is repeated. Where `bf16` tiles meet `f32` ones, it works in `f32`.
    Vector(Op, SmallVec<[Tile; 3]>, Tile),
    /// Writes a window of the tensor of this type that an op with no operands defines.
    Generate(Op, Type, Window, Tile),
    /// Combines `input` into `output`, along the dimensions in which that has size one.
    Reduce {
        /// How two elements combine.
        combiner: Combiner,
        /// The elements.
        input: Tile,
        /// The scalar or tile that `output` starts from where `restart` is zero.
        initial: Tile,
        /// The running result.
        output: Tile,
        /// See `initial`.
        restart: Affine,
    },
    /// One step along a ring, which all members take at once.
    Send(Send),
    /// The kernel's whole [`Computation`], at a stated cost. Several in one kernel say what each unit does of it.
    Stated {
        /// The op that it is named after.
        op: Op,
        /// The unit that it occupies.
        unit: Unit,
        /// For how long.
        cycles: u64,
        /// The further cycles until the kernel is complete.
        latency: u64,
    },
}

/// Devices in a row along one dimension of the topology.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ring {
    /// The dimension of the topology.
    pub link: u8,
    /// The number of devices.
    pub members: usize,
    /// The links between neighbours. As many rings share each link.
    pub spacing: usize,
    /// Whether the last member is a neighbour of the first.
    pub closed: bool,
}

/// Blocks that go each way along a ring.
///
/// The data of a collective is one block for each member of the group. A block that has not been received is read
/// from the operand. One that is received goes to its place in the result, or if it has none, waits to be sent on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Send {
    /// The ring, among the kernel's.
    pub ring: usize,
    /// What goes to a later member, and what to an earlier one.
    pub blocks: [Option<Blocks>; 2],
    /// How many members away the receiver is.
    pub hops: usize,
    /// How many such messages cross the busiest link.
    pub flows: usize,
    /// How the receiver combines a block with its own.
    pub combiner: Combiner,
}

/// A part of some blocks. An open ring sends no block whose member would lie beyond its ends.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Blocks {
    /// For each ring, how far ahead of the sender the blocks' member is, or `None` for all members.
    pub members: SmallVec<[Option<Affine>; 3]>,
    /// The bytes of each block.
    pub bytes: Range<u64>,
}

impl Kernel {
    /// The unit that executes `operation`.
    pub(crate) fn unit_of(&self, operation: &Operation) -> Unit {
        match operation {
            Operation::Load(..) | Operation::Store(..) => Unit::Dma,
            Operation::Matmul { .. } => Unit::Matrix,
            Operation::Vector(..) | Operation::Generate(..) | Operation::Reduce { .. } => Unit::Vector,
            Operation::Send(send) => Unit::Link(self.rings[send.ring].link),
            Operation::Stated { unit, .. } => *unit,
        }
    }
}

impl PartialEq for Computation {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Computation {}

impl Hash for Computation {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl Unit {
    /// Every unit that a device can have.
    pub(crate) const ALL: [Self; 9] = {
        use Unit::*;
        [Matrix, Vector, Dma, Link(0), Link(1), Link(2), Link(3), Link(4), Host]
    };

    /// Its place in [`Unit::ALL`].
    pub(crate) fn index(self) -> usize {
        match self {
            Self::Matrix => 0,
            Self::Vector => 1,
            Self::Dma => 2,
            Self::Link(dimension) => 3 + usize::from(dimension),
            Self::Host => Self::ALL.len() - 1,
        }
    }
}

impl Instruction {
    /// A loop of one counter, with nothing trailing.
    pub fn repeat(count: usize, body: Vec<Self>) -> Self {
        Loop { counts: Shape::from_slice(&[count]), body, ..Loop::default() }.into()
    }
}

impl From<Operation> for Instruction {
    fn from(operation: Operation) -> Self {
        Self::Execute(Box::new(operation))
    }
}

impl From<Loop> for Instruction {
    fn from(repeated: Loop) -> Self {
        Self::Loop(Box::new(repeated))
    }
}

impl Loop {
    /// The number of points.
    pub fn points(&self) -> u64 {
        self.counts.iter().fold(1, |points, &count| points.saturating_mul(count as u64))
    }
}

impl Blocks {
    /// The bytes in all, where the group is the product of `rings`.
    pub fn total_bytes(&self, rings: &[Ring]) -> u64 {
        let whole = rings.iter().zip(&self.members).filter(|(_, member)| member.is_none());
        (self.bytes.end - self.bytes.start) * whole.map(|(ring, _)| ring.members as u64).product::<u64>()
    }
}
