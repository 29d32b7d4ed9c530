//! `--ignore-annotations`: an inlined module without its mesh and shardings.

use shardwright_graph::{DeviceSet, Mesh, Module, Op, Placement, Region, ValueList};

/// Drops every annotation. Memory spaces stay, since they do not say how a value is split or which device has it. A
/// program that refers to devices itself keeps its mesh, and its manual regions keep their boundary shardings.
pub(crate) fn unannotate(module: &Module) -> Module {
    let mut bare = module.with_body(strip(&module.main().body));
    let main = bare.main_mut();
    main.arguments
        .iter_mut()
        .chain(&mut main.results)
        .for_each(|port| (port.sharding, port.placement) = (None, unpinned(port.placement)));
    let mut keeps_mesh = false;
    main.body.walk(&mut |_, node| keeps_mesh |= needs_mesh(&node.op));
    if !keeps_mesh {
        bare.mesh = Mesh::default();
    }
    bare
}

/// Whether `op` refers to devices itself.
pub(crate) fn needs_mesh(op: &Op) -> bool {
    matches!(op, Op::Manual(_) | Op::Collective(_) | Op::AxisIndex(_) | Op::PartitionId)
}

fn strip(region: &Region) -> Region {
    region.rebuild(|b, node, operands| match node.op {
        Op::ShardingGroup(_) => ValueList::new(),
        Op::PropagationBarrier(_) => operands.into(),
        Op::ShardingConstraint if unpinned(region[node.result()].placement) == b[operands[0]].placement => {
            operands.into()
        }
        _ => {
            let results = b.copy(region, node, operands, node.regions.iter().map(strip).collect());
            for result in results.iter() {
                b.set_sharding(result, None);
                b.set_placement(result, unpinned(b[result].placement));
            }
            results.into()
        }
    })
}

fn unpinned(placement: Placement) -> Placement {
    Placement { devices: DeviceSet::ALL, ..placement }
}
