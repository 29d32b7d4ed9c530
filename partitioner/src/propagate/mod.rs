//! Propagation: completing the annotations to a layout for every value, with Shardy's meaning of them.
//!
//! The program becomes a flat network of tensors, joined by links that each carry a factor rule. Axes then flow
//! along factors until nothing changes. A tensor only ever gains axes, at the end of its open dimensions.

pub mod network;
mod solve;

use shardwright_cluster::Cluster;
use shardwright_graph::{ElementType, Located, Module};

use self::network::Network;
use crate::reshard::Planner;
use crate::strategy::Chooser;
use crate::{PartitionError, Shardings};

/// Chooses a layout for every value of `module`. Where annotations conflict, the time on `cluster` decides.
pub fn propagate(module: &Module, cluster: &Cluster) -> Result<Shardings, Located<PartitionError>> {
    Ok(propagate_over(module, cluster)?.0)
}

/// Like [`propagate`], with the network over which the axes flowed.
pub(crate) fn propagate_over(
    module: &Module,
    cluster: &Cluster,
) -> Result<(Shardings, Network), Located<PartitionError>> {
    let (mut network, body, first_result) = network::build(module)?;
    let is_huge = network.tensors.iter().any(|tensor| tensor.ty.shape().iter().any(|&size| size >= 1 << 29));
    let index_type = if is_huge { ElementType::I64 } else { ElementType::I32 };
    let free = module.mesh.all_axes().without(network.pinned);
    let layouts = solve::solve(&mut network, Chooser::new(Planner::new(cluster, free)));
    Ok((Shardings { layouts, body, first_result, index_type, free, searched: None }, network))
}
