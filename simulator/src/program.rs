//! What the sequencer of one device runs: kernels on buffers, and collectives in the background.

use cranelift_entity::{PrimaryMap, entity_impl};
use shardwright_graph::{Collective, Literal, Origin, Type};
use smallvec::SmallVec;

use crate::{Kernel, Uncosted};

/// The code of one device, which stands for all the devices that run the same.
#[derive(Clone, Debug, Default)]
pub struct Program {
    /// Each distinct kernel, once.
    pub kernels: PrimaryMap<KernelId, Kernel>,
    /// The collectives that steps start and await.
    pub exchanges: PrimaryMap<ExchangeId, Exchange>,
    /// What runs, in order.
    pub steps: Vec<Step>,
    /// The HBM address of each argument.
    pub arguments: Addresses,
    /// The HBM address of each result.
    pub results: Addresses,
    /// The data that lies in HBM before the program starts, each with its address.
    pub constants: Vec<(u64, Type, Literal)>,
    /// The bytes of HBM that hold the arguments.
    pub argument_bytes: u64,
    /// The first address of the buffers that are reused. Below it each buffer has its place to itself.
    pub arena_start: u64,
    /// One past the highest HBM address.
    pub memory_bytes: u64,
    /// The bytes that it takes of the host's memory.
    pub host_bytes: u64,
    /// The ops and loops whose cost is unknown.
    pub uncosted: Vec<Uncosted>,
}

impl Program {
    /// Visits each launch once, in the order of the steps.
    pub fn each_launch(&self, visit: &mut dyn FnMut(&Launch)) {
        self.visit_launches(&self.steps, visit);
    }

    fn visit_launches(&self, steps: &[Step], visit: &mut dyn FnMut(&Launch)) {
        for step in steps {
            match step {
                Step::Run(launch) => visit(launch),
                Step::Start(id) => visit(&self.exchanges[*id].launch),
                Step::Await(_) => {}
                Step::Repeat(_, body) => self.visit_launches(body, visit),
                Step::Control(control) => {
                    control.blocks.iter().for_each(|(_, block)| self.visit_launches(block, visit))
                }
            }
        }
    }
}

/// A kernel of a program.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct KernelId(u32);
entity_impl!(KernelId, "k");

/// A collective of a program, and the semaphore that it signals when it is complete.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ExchangeId(u32);
entity_impl!(ExchangeId, "x");

/// The first address of the host's memory.
pub const HOST_ADDRESSES: u64 = 1 << 63;

/// Byte addresses in HBM, or from [`HOST_ADDRESSES`] on in the host's memory.
pub type Addresses = SmallVec<[u64; 4]>;

/// An instruction of the sequencer.
#[derive(Clone, Debug)]
pub enum Step {
    /// Runs a kernel on the core, to its end.
    Run(Launch),
    /// Starts a collective on the links, and goes on.
    Start(ExchangeId),
    /// Waits until a collective is complete.
    Await(ExchangeId),
    /// Runs steps this many times.
    Repeat(u64, Vec<Step>),
    /// Runs steps as a scalar in memory says.
    Control(Box<Control>),
}

/// A loop or a choice that depends on data.
#[derive(Clone, Debug)]
pub struct Control {
    /// Which of the two it is.
    pub kind: ControlKind,
    /// The address of the scalar.
    pub address: u64,
    /// Its type.
    pub ty: Type,
    /// Blocks of steps, each with the number of times that it is taken to run when it is timed.
    pub blocks: Vec<(u64, Vec<Step>)>,
}

/// How the scalar of a [`Control`] picks among its blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ControlKind {
    /// The first block computes the scalar. As long as that is true, the second runs, and then the first again.
    While,
    /// The block with that number runs, or the last if there is none.
    Case,
}

/// A kernel with its buffers.
#[derive(Clone, Debug)]
pub struct Launch {
    /// The code.
    pub kernel: KernelId,
    /// The address of each of its arguments.
    pub addresses: Addresses,
    /// The name of its main op.
    pub op: &'static str,
    /// Where that op came from.
    pub origin: Origin,
    /// The bytes of all buffers that are live as it begins, its own among them.
    pub live_bytes: u64,
    /// If its activations stay in the scratchpad, the bytes that it reads besides. Nothing writes those, so they may
    /// be fetched before it starts.
    pub weight_bytes: Option<u64>,
}

/// A collective, or a transfer to or from the host's memory, with its buffers.
#[derive(Clone, Debug)]
pub struct Exchange {
    /// What is exchanged, and by whom. A transfer has none.
    pub collective: Option<Collective>,
    /// The bytes of a collective's operands.
    pub operand_bytes: u64,
    /// The kernel that drives the links.
    pub launch: Launch,
}
