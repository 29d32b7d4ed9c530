//! What the hardware is: chips, how they are joined, and closed-form costs of ops and collectives.
//!
//! ```
//! use shardwright_cluster::Cluster;
//! use shardwright_graph::{Axes, Collective, CollectiveKind, Groups};
//!
//! let cluster = Cluster::parse("tpu-v5p:64", None)?;
//! assert_eq!(cluster.to_string(), "tpu-v5p:4x4x4");
//! let gather = Collective { kind: CollectiveKind::AllGather(0), groups: Groups::Axes(Axes::all(64)) };
//! assert!(cluster.collective_seconds(&gather, 1 << 20) < 1e-3);
//! # Ok::<(), shardwright_cluster::ClusterError>(())
//! ```

mod chip;
mod cluster;
mod cost;
mod error;
mod file;
mod model;
mod nccl;
mod padding;
mod parts;
mod presets;
mod shape;
mod site;
mod topology;
mod units;

pub use chip::{
    Cache, Chip, ChipKind, Dataflow, Interconnect, Link, MatrixRates, MatrixUnits, Memory, Scratchpad, Topology,
    VectorUnits, Wraparound,
};
pub use cluster::Cluster;
pub use cost::ring_shares;
pub use error::ClusterError;
pub use model::{CostModel, SharedCostModel};
pub use padding::{LANES, SUBLANES, padded_elements};
pub use site::{FatTree, Slow, SlowPart};
pub use topology::{Dimension, Fabric, Span, Spans};
pub use units::parse_bytes;
