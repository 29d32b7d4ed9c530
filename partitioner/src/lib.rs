//! From a program on whole tensors to the program that each device runs.
//!
//! [`propagate`] completes the user's annotations to a layout for every value, and a [`Search`] finds the best
//! completion. [`partition`] then chooses the
//! cheapest way to split each op, given the tiles that its operands have, and inserts the communication, and has the
//! result checked. Both take a verified module with one function and no calls.

mod algorithms;
mod annotate;
mod check;
mod devices;
mod emit;
mod error;
mod exchange;
mod host;
mod lower;
pub mod pipeline;
mod place;
mod propagate;
mod provenance;
mod reshard;
mod search;
mod shardings;
mod signature;
mod split;
mod strategy;
mod witness;

pub use annotate::annotate;
pub use check::{Flaw, Proof, check_rewritten};
pub use devices::fix_partition_ids;
pub use error::PartitionError;
pub use place::{PlaceError, is_only_pinned, place};
pub use propagate::propagate;
pub use provenance::{Anchor, Meeting, Provenance, Site, Traced};
pub use search::{Found, Limits, Search};
pub use shardings::Shardings;
use shardwright_cluster::Cluster;
use shardwright_graph::{Located, Module};
pub use split::{Order, SplitError, Task, Wait, check_channels, split};

/// The program that each device runs, in its `replicate` and `parallel_execute` regions, and the checker's account of
/// why it equals `module`. A program that the checker rejects is never returned.
pub fn partition(
    module: &Module,
    shardings: &Shardings,
    cluster: &Cluster,
) -> Result<(Module, Proof), Located<PartitionError>> {
    let (mut partitioned, witness) = lower::lower(module, shardings, cluster);
    let proof = check::check(module, shardings, &partitioned, &witness)?;
    host::place(&mut partitioned.main_mut().body);
    Ok((partitioned, proof))
}
