//! Keeping the meaning of ops that name devices, when their mesh is repeated or its devices get other ids.

use shardwright_graph::{Collective, Groups, Intern, Module, Node, Op, Origin, Region};

/// Makes each `partition_id` give what it does now, whatever ids the devices get and however often the mesh is repeated.
/// JAX computes a device's place along an axis from it.
///
/// It is then the device's position, so this fails, with the op's place, if the mesh has a device order of its own.
pub fn fix_partition_ids(module: &mut Module) -> Result<(), Origin> {
    let (mesh, mut first) = (module.mesh, None);
    for function in module.functions.values_mut() {
        replace_ops(&mut function.body, &mut |node| {
            (node.op == Op::PartitionId).then(|| {
                first.get_or_insert(node.origin);
                Op::AxisIndex(mesh.all_axes())
            })
        });
    }
    first.filter(|_| !mesh.device_ids.is_empty()).map_or(Ok(()), Err)
}

/// Repeats each listed group of `region`, whose mesh has this many `devices`, in each of the mesh's `copies`.
pub(crate) fn repeat_groups(region: &mut Region, devices: usize, copies: usize) {
    replace_ops(region, &mut |node| {
        let Op::Collective(collective) = node.op else { return None };
        let Groups::Listed(lists) = collective.groups else { return None };
        let in_copy = |copy| lists.iter().map(move |list| list.iter().map(|at| copy * devices + at).collect());
        let groups = Groups::Listed((0..copies).flat_map(in_copy).collect());
        Some(Op::Collective(Intern::new(Collective { groups, ..*collective })))
    });
}

fn replace_ops(region: &mut Region, other: &mut impl FnMut(&Node) -> Option<Op>) {
    for id in Vec::from_iter(region.nodes().map(|(id, _)| id)) {
        region.regions_mut(id).iter_mut().for_each(|inner| replace_ops(inner, other));
        if let Some(op) = other(&region[id]) {
            region.set_op(id, op);
        }
    }
}
