//! Writing a region again with its ops gathered into launches.

use cranelift_entity::SecondaryMap;
use shardwright_graph::{Attributes, Builder, Intern, NodeId, Op, Region, Target, Value, ValueMap};

/// Ops that are written together.
pub(super) struct Group {
    /// Where they run; `None` leaves them outside all launches.
    pub target: Option<Intern<Target>>,
    pub nodes: Vec<NodeId>,
}

/// `region` as `groups`, which come in an order in which they can run. An op that is in no group is repeated in each
/// that needs it.
pub(super) fn gather(region: &Region, groups: &[Group]) -> Region {
    let mut group_of = vec![None; region.node_bound()];
    for (number, group) in groups.iter().enumerate() {
        group.nodes.iter().for_each(|id| group_of[id.index()] = Some(number));
    }
    let mut leaves = SecondaryMap::<Value, bool>::with_capacity(region.value_bound());
    region.outputs().iter().for_each(|&output| leaves[output] = true);
    for (id, node) in region.nodes() {
        let from_elsewhere = |operand: &&Value| group_of[region[**operand].node.index()] != group_of[id.index()];
        node.operands.iter().filter(from_elsewhere).for_each(|&operand| leaves[operand] = true);
    }

    let mut b = Builder::new();
    let (mut outer, mut inner) = (ValueMap::new(), ValueMap::new());
    let mut needs = Needs { region, group_of, seen_by: SecondaryMap::new() };
    let parameters: Vec<_> = region.parameters().iter().map(|&parameter| region[parameter].node).collect();
    copy(&mut b, region, &parameters, &mut outer);
    for (number, group) in groups.iter().enumerate().filter(|(_, group)| !group.nodes.is_empty()) {
        let operands = group.nodes.iter().flat_map(|&id| region[id].operands.iter().copied());
        let (mut nodes, inputs) = needs.of(number, operands.collect());
        nodes.extend(&group.nodes);
        nodes.sort_unstable();
        let Some(target) = group.target else {
            copy(&mut b, region, &nodes, &mut outer);
            continue;
        };
        let mut launch = Builder::with_capacity(inputs.len() + nodes.len());
        for &input in &inputs {
            launch.origin = region.definition(input).origin;
            inner[input] = launch.parameter(region.ty(input));
            launch.set_placement(inner[input], region[input].placement);
        }
        copy(&mut launch, region, &nodes, &mut inner);
        let outputs = group.nodes.iter().flat_map(|&id| region[id].results.iter());
        let outputs: Vec<_> = outputs.filter(|&result| leaves[result]).collect();
        b.origin = region[group.nodes[0]].origin;
        let body = vec![launch.finish(&inner.all(&outputs))];
        let results = b.node(Op::Launch(target), &outer.all(&inputs), &region.types(&outputs), body, Attributes::EMPTY);
        for (&output, result) in outputs.iter().zip(results.iter()) {
            outer[output] = result;
            b.set_placement(result, region[output].placement);
        }
    }
    let (mut nodes, _) = needs.of(groups.len(), region.outputs().to_vec());
    nodes.sort_unstable();
    copy(&mut b, region, &nodes, &mut outer);
    b.finish(&outer.all(region.outputs()))
}

struct Needs<'a> {
    region: &'a Region,
    group_of: Vec<Option<usize>>,
    /// The last group that needed each value.
    seen_by: SecondaryMap<Value, Option<usize>>,
}

impl Needs<'_> {
    /// The ops that `group` repeats to get the `pending` values, and the values that it takes from outside.
    fn of(&mut self, group: usize, mut pending: Vec<Value>) -> (Vec<NodeId>, Vec<Value>) {
        let (mut repeated, mut inputs) = (Vec::new(), Vec::new());
        while let Some(value) = pending.pop() {
            let id = self.region[value].node;
            if self.seen_by[value].replace(group) == Some(group) || self.group_of[id.index()] == Some(group) {
                continue;
            }
            if self.group_of[id.index()].is_some() || self.region[id].op == Op::Parameter {
                inputs.push(value);
            } else {
                repeated.push(id);
                pending.extend(&self.region[id].operands);
            }
        }
        inputs.sort_unstable();
        (repeated, inputs)
    }
}

/// Copies `nodes` of `region`, whose operands `map` has, and adds their results to it.
fn copy(b: &mut Builder, region: &Region, nodes: &[NodeId], map: &mut ValueMap) {
    nodes.iter().for_each(|&id| b.copy_through(region, &region[id], map));
}
