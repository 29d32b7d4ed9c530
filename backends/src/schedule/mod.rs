//! The order of a device's kernels and the addresses of its buffers, for any target.
//!
//! Fusion groups become tasks on buffers (`storage`), the tasks are ordered so that collectives overlap with kernels
//! (`overlap`), and the buffers get addresses (`offsets`). Loops stay rolled: each has an arena, which is one buffer
//! of the region around it.

mod emit;
mod library;
mod offsets;
mod overlap;
mod prefetch;
mod storage;
#[cfg(test)]
mod tests;

use cranelift_entity::{PrimaryMap, SecondaryMap, entity_impl};
pub(crate) use library::{Kernels, Library, Target};
use shardwright_graph::analysis::{Schedule, donated_slots};
use shardwright_graph::{Collective, Donation, Origin, Region, Type};
use shardwright_simulator::{KernelId, Program};
use smallvec::SmallVec;
use storage::{Boundary, Destination};

use crate::LowerError;

/// Far beyond any memory, and small enough that no sum of buffers overflows.
const MOST_BYTES: u64 = 1 << 62;
/// How often the memory that overlap may take is halved, before it gets none.
const ATTEMPTS: u32 = 3;

/// Per-device code without calls.
#[derive(Clone, Copy)]
pub(crate) struct Code<'a> {
    pub region: &'a Region,
    /// For each parameter, whether its buffer may be reused.
    pub donations: &'a [Donation],
}

/// The program that runs `code`, with the kernels of `library`.
pub(crate) fn program(Code { region, donations }: Code, mut library: Library) -> Result<Program, LowerError> {
    let cluster = library.cluster;
    let ahead = library.target.overlaps().then(|| prefetch::fetch_ahead(region)).flatten();
    let region = ahead.as_ref().unwrap_or(region);
    let is_native = library.target.is_native();
    let destination = |slot: Option<_>| match slot.and_then(|slot| region.parameter_number(slot)) {
        Some(at) => Destination::Parameter(at),
        None if is_native => Destination::Given,
        None => Destination::Own,
    };
    let boundary = Boundary {
        writable: donations.iter().map(|&donation| donation != Donation::Kept).collect(),
        destinations: donated_slots(region, donations).into_iter().map(destination).collect(),
    };
    let arguments = region.parameters().iter().map(|&value| library.reserve(region, value)).collect();
    let argument_bytes = library.reserved;
    let given = |(&to, &value)| if to == Destination::Given { library.reserve(region, value) } else { 0 };
    let outputs: Vec<_> = boundary.destinations.iter().zip(region.outputs()).map(given).collect();
    let mut plan = storage::plan(region, &Schedule::with(region, cluster.products()), &boundary, &mut library)?;
    if library.requested > MOST_BYTES {
        return Err(LowerError::TooLarge);
    }

    let limit = cluster.memory_bytes().map_or(u64::MAX, |bytes| bytes.saturating_sub(library.reserved));
    if plan.arrange(library.target.overlaps().then_some(u64::MAX)) > limit && library.target.overlaps() {
        // Gaps between buffers and the arenas of loops both take more than the order itself accounts for.
        let spare = limit.saturating_sub(plan.arrange(Some(0)));
        if spare > 0 && !(0..ATTEMPTS).any(|halved| plan.arrange(Some(spare >> halved)) <= limit) {
            plan.arrange(Some(0));
        }
    }
    let memory_bytes = library.reserved + plan.extent;
    let arena_start = library.reserved;
    let mut program = Program { arguments, argument_bytes, arena_start, memory_bytes, ..library.finish() };
    emit::emit(&plan, arena_start, &outputs, &mut program);
    Ok(program)
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct BufferId(u32);
entity_impl!(BufferId, "b");

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct TaskId(u32);
entity_impl!(TaskId, "t");

/// What a region has to do, in an order that needs little memory.
#[derive(Debug, Default)]
struct TaskGraph {
    tasks: PrimaryMap<TaskId, Task>,
    /// The size of each buffer, which is zero if the region does not own it. It lives from its first use to its last.
    buffers: PrimaryMap<BufferId, u64>,
    /// The buffers that live to the end.
    kept: Vec<BufferId>,
}

#[derive(Debug, Default)]
struct Task {
    /// The tasks that must be complete first, each once.
    after: SmallVec<[TaskId; 4]>,
    /// What it reads or writes, each once.
    buffers: SmallVec<[BufferId; 4]>,
    /// Its cycles.
    time: u64,
    /// For a collective or a transfer, the links that it takes, as bits. Anything else takes the core.
    links: Option<u8>,
    /// Whether it is a collective that takes the core too.
    holds_core: bool,
    /// Whether it is a matrix product or a loop.
    heavy: bool,
    /// See [`Launch::weight_bytes`](shardwright_simulator::Launch::weight_bytes).
    weight_bytes: Option<u64>,
}

/// A place in the order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Slot {
    Run(TaskId),
    Start(TaskId),
    Await(TaskId),
}

/// A region's tasks with their meaning, and once it is arranged, their order and addresses.
#[derive(Default)]
struct Plan {
    graph: TaskGraph,
    actions: PrimaryMap<TaskId, Action>,
    homes: SecondaryMap<BufferId, Home>,
    outputs: Vec<BufferId>,
    slots: Vec<Slot>,
    offsets: SecondaryMap<BufferId, u64>,
    extent: u64,
}

/// Where a buffer is.
#[derive(Clone, Copy, Default, PartialEq)]
enum Home {
    #[default]
    Arena,
    Parameter(usize),
    Output(usize),
    Fixed(u64),
}

enum Action {
    /// It only orders other tasks.
    Barrier,
    Launch {
        kernel: KernelId,
        arguments: SmallVec<[BufferId; 4]>,
        op: &'static str,
        origin: Origin,
        /// What it exchanges, with the bytes of its operands.
        collective: Option<(Collective, u64)>,
    },
    Regions(Box<Regions>),
}

/// The regions of a loop or a choice.
struct Regions {
    /// Each with the number of times that it is taken to run.
    plans: Vec<(Plan, u64)>,
    flow: Flow,
    parameters: Vec<BufferId>,
    outputs: Vec<BufferId>,
    arena: BufferId,
}

/// What decides how often regions run.
#[derive(Clone, Copy)]
enum Flow {
    /// Nothing but the program.
    Counted,
    /// The output of the first region, which has this type.
    While(Type),
    /// This index.
    Case(BufferId, Type),
}

impl Plan {
    /// Orders the tasks and places the buffers, here and in all inner regions. Gives the bytes that they need.
    fn arrange(&mut self, slack: Option<u64>) -> u64 {
        for action in self.actions.values_mut() {
            if let Action::Regions(regions) = action {
                let extents = regions.plans.iter_mut().map(|(plan, _)| plan.arrange(slack));
                self.graph.buffers[regions.arena] = extents.max().unwrap_or(0);
            }
        }
        self.slots = overlap::overlap(&self.graph, slack);
        (self.offsets, self.extent) = offsets::assign(&self.graph, &self.slots);
        self.extent
    }

    /// The cycles of one run, if nothing overlaps.
    fn time(&self) -> u64 {
        self.graph.tasks.values().fold(0, |time, task| time.saturating_add(task.time))
    }
}

impl TaskGraph {
    /// The slots of a task that overlaps with nothing.
    fn slots_of(&self, id: TaskId) -> impl Iterator<Item = Slot> {
        let is_collective = self.tasks[id].links.is_some();
        let first = if is_collective { Slot::Start(id) } else { Slot::Run(id) };
        std::iter::once(first).chain(is_collective.then_some(Slot::Await(id)))
    }
}

impl Task {
    fn each_link(&self) -> impl Iterator<Item = usize> + use<> {
        let links = self.links.unwrap_or(0);
        (0..8).filter(move |link| links >> link & 1 == 1)
    }
}

impl Slot {
    fn task(self) -> TaskId {
        let (Self::Run(id) | Self::Start(id) | Self::Await(id)) = self;
        id
    }
}
