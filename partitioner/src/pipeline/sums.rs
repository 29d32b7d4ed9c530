//! Sums of scalars from several stages, added up stage by stage so that each sends only one.

use std::collections::BTreeMap;

use shardwright_graph::{BinaryOp, Builder, Node, NodeId, Op, Region, Value, ValueMap};

/// `region` with each tree of scalar additions regrouped by the `stages` of its terms, and the new number of `tracked`.
pub(super) fn regroup(region: &Region, stages: &[Option<usize>], tracked: NodeId) -> (Region, NodeId) {
    let is_sum = |id: NodeId| stages[id.index()].is_some() && is_scalar_addition(region, &region[id]);
    let mut is_inner = vec![false; region.node_bound()];
    for (id, node) in region.nodes().filter(|&(id, _)| is_sum(id)) {
        let mut users = region.users(node.result());
        is_inner[id.index()] = users.next().is_some_and(|(user, _)| is_sum(user)) && users.next().is_none();
    }
    region.outputs().iter().for_each(|&output| is_inner[region[output].node.index()] = false);

    let (mut b, mut map) = (Builder::with_capacity(region.node_count()), ValueMap::new());
    for (id, node) in region.nodes().filter(|(id, _)| !is_inner[id.index()]) {
        if !is_sum(id) {
            b.copy_through(region, node, &mut map);
            continue;
        }
        b.origin = node.origin;
        let (mut pending, mut parts) = (vec![node.operands[1], node.operands[0]], BTreeMap::<_, Value>::new());
        while let Some(term) = pending.pop() {
            let maker = region[term].node;
            if is_inner[maker.index()] {
                pending.extend(region[maker].operands.iter().rev());
            } else {
                let add = |part: &mut Value| *part = b.binary(BinaryOp::Add, *part, map[term]);
                parts.entry(stages[maker.index()]).and_modify(add).or_insert(map[term]);
            }
        }
        let total = parts.into_values().reduce(|total, part| b.binary(BinaryOp::Add, total, part));
        map[node.result()] = total.expect("an addition has terms");
    }
    let tracked = b[map[region[tracked].result()]].node;
    (b.finish(&map.all(region.outputs())), tracked)
}

fn is_scalar_addition(region: &Region, node: &Node) -> bool {
    node.op == Op::Binary(BinaryOp::Add)
        && region.ty(node.result()).rank() == 0
        && !region[node.result()].is_annotated()
}
