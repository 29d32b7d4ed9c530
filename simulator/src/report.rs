//! What a simulation finds.

use std::fmt;

use shardwright_graph::{Collective, DeviceSet, Origin};

use crate::{History, Unit};

/// The time and memory of one step on one device.
///
/// In a plan with several regions, the times are those of the busiest device, and the memory that of the fullest.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    /// The length of the step.
    pub step_seconds: f64,
    /// The length of the step in the chip's cycles, or `None` if it has closed-form costs or several regions.
    pub step_cycles: Option<u64>,
    /// The most device memory that the step needs, with padding.
    pub peak_memory_bytes: u64,
    /// The memory of that device, if it has a limit.
    pub memory_limit_bytes: Option<u64>,
    /// The part of the peak which holds the arguments.
    pub argument_bytes: u64,
    /// Where the time goes.
    pub split: TimeSplit,
    /// The seconds that each unit works, for the units that do.
    pub busy: Vec<(Unit, f64)>,
    /// Every collective, in the order in which they start.
    pub collectives: Vec<CollectiveTime>,
    /// What the figures leave out.
    pub uncosted: Vec<Uncosted>,
    /// Each region, unless the plan is one program for every device.
    pub regions: Vec<RegionReport>,
    /// What happens when. It is empty unless the step was recorded.
    pub history: History,
}

/// One device, or one device's share of its host, in one region of a plan.
#[derive(Clone, Debug, PartialEq)]
pub struct RegionReport {
    /// The devices of the region.
    pub devices: DeviceSet,
    /// Whether it runs on their hosts.
    pub on_host: bool,
    /// The name of the chip that runs it.
    pub chip: String,
    /// The time in which it runs its code.
    pub busy_seconds: f64,
    /// The rest of the step, in which it waits for other regions or is done.
    pub bubble_seconds: f64,
    /// The most of its memory that is in use at once.
    pub peak_memory_bytes: u64,
    /// Its memory, if that has a limit.
    pub memory_limit_bytes: Option<u64>,
    /// The memory that its arguments take.
    pub argument_bytes: u64,
    /// The most that it keeps in its host's memory between two pieces of code.
    pub host_bytes: u64,
    /// The FLOPs of matrix products and convolutions.
    pub matmul_flops: f64,
    /// The FLOPs of custom kernels and ragged products.
    pub kernel_flops: f64,
    /// The bytes of its collectives and its sends.
    pub bytes_sent: f64,
}

/// Seconds that add up to the step.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TimeSplit {
    /// The matrix unit works.
    pub matrix: f64,
    /// The vector unit works, in time that the matrix unit leaves.
    pub vector: f64,
    /// Both wait for memory, or for a kernel to start.
    pub memory_stalls: f64,
    /// The core waits for a collective, or for a transfer to or from the host.
    pub exposed_communication: f64,
    /// The device waits for other regions, or is done before them.
    pub bubble: f64,
}

/// One collective of the program, summed over all the times that it runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CollectiveTime {
    /// The name of its op.
    pub op: &'static str,
    /// What is exchanged, and by whom.
    pub collective: Collective,
    /// Where it came from, and why.
    pub origin: Origin,
    /// The bytes of its operands, in one run.
    pub operand_bytes: u64,
    /// How often it runs in a step.
    pub runs: u64,
    /// The time that it takes, without waiting for links.
    pub seconds: f64,
    /// The time that the core waits for it.
    pub exposed_seconds: f64,
}

/// A part of the program whose cost is unknown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Uncosted {
    /// The op's name. A `while` has no known trip count, and is counted once.
    pub name: &'static str,
    /// Where it came from.
    pub origin: Origin,
}

impl Report {
    /// The seconds in which collectives use the busiest link along one of the cluster's dimensions.
    pub fn link_seconds(&self, dimension: usize) -> f64 {
        let is_link = |unit: Unit| matches!(unit, Unit::Link(link) if usize::from(link) == dimension);
        self.busy.iter().find(|&&(unit, _)| is_link(unit)).map_or(0.0, |&(_, seconds)| seconds)
    }
}

impl fmt::Display for Uncosted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.origin.source {
            Some(source) => write!(f, "{} at {source}", self.name),
            None => write!(f, "{} at line {}", self.name, self.origin.line),
        }
    }
}
