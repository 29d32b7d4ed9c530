//! The accelerator instruction set and cycle-level simulator of Shardwright.
//!
//! A [`Program`] is what one device runs: [`Kernel`]s on the core, and collectives on the links beside them.
//! [`simulate`] times it with an event model in whole cycles. This crate knows nothing of how programs are made.

mod address;
mod chakra;
mod contention;
mod early;
mod events;
mod execute;
mod history;
mod kernel;
mod lockstep;
mod machine;
mod network;
mod occupancy;
mod profile;
mod program;
mod recording;
mod report;
mod sequencer;
mod systolic;
#[cfg(test)]
mod tests;
mod text;
mod ticks;
mod timeline;

pub use address::{Affine, Tile, ViewStep, Window, padded_bytes};
pub use chakra::{Chakra, ChakraError};
pub use events::KernelTime;
pub use execute::{Access, Call, Core, ExecuteError, Memory, Place};
pub use history::{Act, History, Message, Turn};
pub use kernel::{Blocks, Computation, Instruction, Kernel, Loop, Operation, Ring, Semaphore, Send, Unit};
pub use lockstep::Sequencer;
pub use machine::Machine;
pub use network::routed_link;
pub use occupancy::MemoryPoint;
pub use profile::{Share, Task, TaskKind};
pub use program::{
    Addresses, Control, ControlKind, Exchange, ExchangeId, HOST_ADDRESSES, KernelId, Launch, Program, Step,
};
pub use recording::Recording;
pub use report::{CollectiveTime, RegionReport, Report, TimeSplit, Uncosted};
use shardwright_cluster::Cluster;
pub use shardwright_cluster::{LANES, SUBLANES, padded_elements};
pub use timeline::{Activity, Slice, Timeline, Track};

/// Why a program cannot be timed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SimulateError {
    /// The chip is not built as the instruction set assumes.
    #[error("the chip `{0}` does not run the accelerator's instructions; name a TPU cluster, such as tpu-v5p:8")]
    NoAccelerator(String),
    /// An instruction is for a unit that the device does not have.
    #[error("the device has no unit {0}")]
    NoSuchUnit(Unit),
    /// A kernel's tiles do not fit.
    #[error("a kernel needs {needed} bytes of scratchpad, and the chip has {available}")]
    Scratchpad {
        /// The bytes that the kernel addresses.
        needed: u64,
        /// The size of the scratchpad.
        available: u64,
    },
    /// A unit waits for ever.
    #[error("deadlock: {unit} waits for semaphore s{semaphore}, which no earlier instruction signals")]
    Deadlock {
        /// The unit that waits.
        unit: Unit,
        /// The number of the semaphore.
        semaphore: usize,
    },
    /// The sequencer waits for ever.
    #[error("deadlock: the program awaits collective x{0}, which is not running")]
    NeverStarted(usize),
    /// The count of cycles overflows.
    #[error("the program takes more than 2^64 cycles")]
    TooLong,
}

/// Times one step of `program` on a device of `cluster`.
pub fn simulate(program: &Program, cluster: &Cluster) -> Result<Report, SimulateError> {
    Machine::new(cluster)?.time_program(program)
}
