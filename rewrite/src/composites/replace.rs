//! Putting kernels in the place of their nodes.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use petgraph::visit::{EdgeRef, IntoEdgeReferences};
use rustc_hash::FxHashMap;
use shardwright_graph::{Builder, NodeId, Region, ValueMap};

use super::kernels::Kernel;
use super::masks::finish;

/// `region` with the kernels of these `attentions`, unless none can be put in.
pub(super) fn replace(region: &Region, mut attentions: Vec<Vec<Kernel>>) -> Option<Region> {
    while !attentions.is_empty() {
        let kernels: FxHashMap<NodeId, &Kernel> = attentions
            .iter()
            .flatten()
            .flat_map(|kernel| kernel.replaced.iter().map(move |&id| (id, kernel)))
            .collect();
        let (order, waiting) = order(region, &kernels);
        // Kernels can wait for each other where their ops did not. Then the first attention that waits stays as it is.
        let waits = |kernels: &Vec<Kernel>| kernels.iter().any(|kernel| waiting[kernel.replaced[0].index()] > 0);
        match attentions.iter().position(waits) {
            Some(at) => _ = attentions.remove(at),
            None => return Some(emit(region, &order, &kernels)),
        }
    }
    None
}

/// The nodes that can run, as near to their old order as the kernels allow, and for each node the number of others
/// that it still waits for. A kernel stands at the first node that it replaces.
fn order(region: &Region, kernels: &FxHashMap<NodeId, &Kernel>) -> (Vec<NodeId>, Vec<usize>) {
    let place = |id: NodeId| kernels.get(&id).map_or(id, |kernel| kernel.replaced[0]);
    let places = || region.nodes().map(|(id, _)| id).filter(|&id| place(id) == id);
    let kept = region.graph().edge_references().filter(|edge| !kernels.contains_key(&edge.target()));
    let mut edges: Vec<_> = kept.map(|edge| (place(edge.source()), edge.target())).collect();
    for (id, kernel) in places().filter_map(|id| Some((id, kernels.get(&id)?))) {
        edges.extend(kernel.operands.iter().map(|&operand| (place(region[operand].node), id)));
    }
    edges.sort_unstable();
    let mut waiting = vec![0; region.node_bound()];
    edges.iter().for_each(|(_, user)| waiting[user.index()] += 1);
    let mut ready: BinaryHeap<_> = places().filter(|id| waiting[id.index()] == 0).map(Reverse).collect();
    let mut order = Vec::with_capacity(region.node_count());
    while let Some(Reverse(id)) = ready.pop() {
        order.push(id);
        for &(_, user) in edges[edges.partition_point(|edge| edge.0 < id)..].iter().take_while(|edge| edge.0 == id) {
            waiting[user.index()] -= 1;
            ready.extend((waiting[user.index()] == 0).then_some(Reverse(user)));
        }
    }
    (order, waiting)
}

fn emit(region: &Region, order: &[NodeId], kernels: &FxHashMap<NodeId, &Kernel>) -> Region {
    let (mut b, mut map) = (Builder::with_capacity(order.len()), ValueMap::with_capacity(region.value_bound()));
    for id in order {
        let node = &region[*id];
        let Some(kernel) = kernels.get(id) else {
            b.copy_through(region, node, &mut map);
            continue;
        };
        b.origin = node.origin;
        let operands = map.all(&kernel.operands);
        let results = kernel.recognized.add(&mut b, &operands, kernel.rule, kernel.body.clone());
        for (old, new) in kernel.replaced.iter().map(|&id| region[id].result()).zip(results.iter()) {
            b.set_sharding(new, region[old].sharding);
            b.set_placement(new, region[old].placement);
            map[old] = new;
        }
    }
    finish(b, region, &map)
}
