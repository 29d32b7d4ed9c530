//! Lowering to per-device code: each op on tiles, with the communication between them.
//!
//! Ops are lowered in program order. The propagated layout of a result is what its users are expected to want, and
//! each op is split in the way that is cheapest between the tiles that exist and that expectation.

mod addressed;
mod control;
mod halo;
mod method;
mod movement;
mod ops;
mod scope;
mod terms;

pub use control::ASSUMED_TRIPS;
pub use method::Method;
use scope::{Context, Scope};
use shardwright_cluster::Cluster;
use shardwright_graph::*;
pub use terms::deferrable;

use crate::Shardings;
use crate::emit::Emitter;
use crate::reshard::Planner;
use crate::strategy::Chooser;
use crate::witness::Witness;

/// The program that each device runs, in its `replicate` and `parallel_execute` regions, and the claims from which
/// the checker proves it.
pub fn lower(module: &Module, shardings: &Shardings, cluster: &Cluster) -> (Module, Witness) {
    let (partitioned, witness, _) = lower_noting_reshards(module, shardings, cluster);
    (partitioned, witness)
}

/// The origin of each reshard that [`lower`] makes, with the tensor that it moves.
pub fn reshards(module: &Module, shardings: &Shardings, cluster: &Cluster) -> Vec<(Origin, usize)> {
    lower_noting_reshards(module, shardings, cluster).2
}

fn lower_noting_reshards(
    module: &Module,
    shardings: &Shardings,
    cluster: &Cluster,
) -> (Module, Witness, Vec<(Origin, usize)>) {
    let body = &module.main().body;
    let inputs: Vec<_> = body.parameters().iter().map(|&parameter| shardings.layout(parameter)).collect();
    let outputs: Vec<_> = (0..body.outputs().len()).map(|number| shardings.result(number)).collect();

    // Half of what the arguments leave may hold tensors that are larger, or live longer, only to save traffic.
    let arguments: u64 =
        body.parameters().iter().zip(&inputs).map(|(&value, layout)| layout.tile_type(body.ty(value)).bytes()).sum();
    let room = cluster.memory_bytes().map_or(u64::MAX, |memory| memory.saturating_sub(arguments) / 2);
    let mut context =
        Context { shardings, chooser: Chooser::new(Planner::new(cluster, shardings.free)), room, reshards: Vec::new() };

    let mut out = Emitter::new(Builder::with_capacity(body.node_count() * 5 / 4), shardings.index_type);
    let mut scope = Scope::new(body, &shardings.body, &mut context, &mut out);
    for ((&parameter, &layout), port) in body.parameters().iter().zip(&inputs).zip(&module.main().arguments) {
        let local = scope.parameter(parameter, layout);
        scope.out.set_placement(local, Placement { memory: port.placement.memory, ..Placement::default() });
    }
    let (results, witness) = scope.lower(&outputs, "the result".into());
    let mut program = out.builder.finish(&results);
    program.remove_dead();

    let mut partitioned = module.with_body(wrap(body, program, &inputs, &outputs, module.mesh));
    shardings.close_ports(partitioned.main_mut(), body.parameters());
    (partitioned, witness, context.reshards)
}

/// The body of `main` around one per-device program.
fn wrap(body: &Region, program: Region, inputs: &[Layout], outputs: &[Layout], mesh: Mesh) -> Region {
    let replicas = replica_axes(&program, inputs.iter().chain(outputs).copied(), mesh);
    let numbered = |layouts: &[Layout]| layouts.iter().copied().enumerate().collect();
    let device_program =
        DeviceProgram { devices: DeviceSet::ALL, on_host: false, inputs: numbered(inputs), outputs: numbered(outputs) };
    [Op::ParallelExecute([device_program].into()), Op::Replicate(replicas)].into_iter().fold(program, |inner, op| {
        let mut b = Builder::new();
        let operands: Vec<_> = body.parameters().iter().map(|&parameter| b.parameter(body.ty(parameter))).collect();
        let results = b.node(op, &operands, &body.types(body.outputs()), vec![inner], Attributes::EMPTY);
        b.finish(&results.iter().collect::<Vec<_>>())
    })
}

/// The axes along which devices get the same data, never communicate and cannot tell each other apart.
fn replica_axes(program: &Region, boundary: impl Iterator<Item = Layout>, mesh: Mesh) -> Axes {
    let mut replicas = mesh.all_axes();
    for layout in boundary {
        if !replicas.is_empty() {
            replicas = if layout.order().is_empty() { replicas.without(layout.used_axes()) } else { Axes::NONE };
        }
    }
    if !replicas.is_empty() {
        program.walk(&mut |_, node| match node.op {
            Op::AxisIndex(axes) => replicas = replicas.without(axes),
            Op::Launch(target) => replicas = replicas.without(target.axes),
            Op::Collective(collective) if let Groups::Axes(axes) = collective.groups => {
                replicas = replicas.without(axes)
            }
            Op::Collective(_) | Op::PartitionId => replicas = Axes::NONE,
            _ => {}
        });
    }
    replicas
}
