//! What a region costs on any target: trip counts, FLOPs and traffic, the kernels that it runs, and its memory.
//!
//! The analyses take a per-device region, or any other without calls, and are linear in its ops.
//!
//! ```
//! use shardwright_graph::analysis::{Schedule, memory_profile};
//! use shardwright_graph::{BinaryOp, Builder, ElementType, Type};
//!
//! let mut b = Builder::new();
//! let x = b.parameter(Type::new(&[8, 100], ElementType::F32));
//! let squares = b.binary(BinaryOp::Multiply, x, x);
//! let sums = b.reduce(BinaryOp::Add, squares, &[1]);
//! let region = b.finish(&[sums]);
//!
//! // One kernel, which never stores the squares.
//! let schedule = Schedule::of(&region);
//! assert_eq!(schedule.groups.len(), 1);
//! assert_eq!(memory_profile(&region, &schedule, &[]).peak.total(), 3200 + 32);
//! ```

mod buffers;
mod counts;
mod experts;
mod flow;
mod fusion;
mod loops;
mod memory;
mod order;
mod replicas;
mod role;
mod schedule;
mod scope;
mod work;

pub use buffers::{Buffer, MemoryKind};
pub use counts::{CollectiveCount, Counts, count};
pub use experts::{as_all_to_all, balance_experts, grouped_product, has_exchange};
pub use flow::{UNCUTTABLE, sink_side};
pub use loops::{CountedLoop, counted_loop, expected_trips, stated_trips, trip_count, with_stated_trips};
pub use memory::{
    LiveValue, MemoryProfile, MemoryUse, device_donations, donated_slots, inner_buffers, memory_profile,
    program_buffers,
};
pub(crate) use order::op_order;
pub use replicas::{Difference, Differences, differences};
pub use role::{is_uncosted, updated_operands};
pub use schedule::{Group, GroupKind, Products, Schedule, keeps_positions};
pub use scope::is_invariant;
pub(crate) use work::is_transcendental;
pub use work::{Work, matrix_flops};

#[cfg(test)]
mod tests;
