//! Pinned devices, hosts and unlike devices.

use shardwright_cluster::Cluster;
use shardwright_graph::{Mesh, Module, Op};
use shardwright_partitioner as partitioner;

use crate::saved::Saved;
use crate::{Cause, Options, Program};

/// What `settle` makes of the module's mesh. If that does not suit the cluster and serves only to pin values, a larger
/// one may take its place.
pub(crate) fn widen(
    module: &Module,
    settle: impl Fn(Mesh) -> Result<(Mesh, Cluster), Cause>,
) -> Result<(Mesh, Cluster), Cause> {
    settle(module.mesh).or_else(|error| {
        let wider = partitioner::is_only_pinned(module).then(|| settle(Mesh::default()).ok()).flatten();
        wider.filter(|(mesh, _)| mesh.devices() >= module.mesh.devices()).ok_or(error)
    })
}

/// `module` with its ops in launches, if they do not all run on all devices.
pub(crate) fn place(module: Module, cluster: &Cluster, options: &Options) -> Result<Module, Cause> {
    if options.no_placement {
        return Ok(module);
    }
    Ok(partitioner::place(&module, cluster, options.host_embeddings)?.unwrap_or(module))
}

/// The options for a stage that XLA or the CUDA backend is to run. Each follows pins and calls hosts by itself, within one program.
pub(crate) fn for_xla(program: &Program, given: &Options) -> Options {
    let saved = program.saved();
    let options = Saved::options_under(saved, given);
    let is_ready = saved.is_some_and(|saved| {
        let mut has_launches = false;
        saved.optimized.main().body.walk(&mut |_, node| has_launches |= matches!(node.op, Op::Launch(_)));
        saved.options == options && !has_launches
    });
    Options { no_placement: given.no_placement || (!is_ready && options.host_embeddings.is_none()), ..given.clone() }
}
