//! Reads from the host's memory, one iteration ahead.
//!
//! A backward pass needs a layer's offloaded values as soon as it reaches that layer, so within one iteration nothing
//! can hide their transfer. Each iteration therefore fetches for the next, and carries what it fetched. The last one
//! fetches in vain, at a start that the slice clamps.

use std::collections::BTreeSet;

use cranelift_entity::SecondaryMap;
use shardwright_graph::analysis::{CountedLoop, counted_loop, is_invariant};
use shardwright_graph::{
    BinaryOp, Builder, MemorySpace, Node, NodeId, Op, Region, Results, Value, ValueList, ValueMap,
};

/// `region` with its loops fetching ahead, unless it keeps nothing on the host.
pub(super) fn fetch_ahead(region: &Region) -> Option<Region> {
    let mut reads_host = false;
    region.walk(&mut |region, node| reads_host |= is_fetch(region, node));
    reads_host.then(|| rebuild(region))
}

fn is_fetch(region: &Region, node: &Node) -> bool {
    let memory = |value: Value| region[value].placement.memory;
    node.op == Op::DynamicSlice
        && memory(node.operands[0]) == MemorySpace::Host
        && memory(node.result()) == MemorySpace::Device
}

fn rebuild(region: &Region) -> Region {
    let (mut builder, mut map) = (Builder::with_capacity(region.node_count()), ValueMap::new());
    for &parameter in region.parameters() {
        map[parameter] = builder.copy(region, region.definition(parameter), &[], Vec::new()).get(0);
    }
    for (_, node) in region.nodes().filter(|(_, node)| node.op != Op::Parameter) {
        copy(&mut builder, region, node, &mut map);
    }
    builder.finish(&map.all(region.outputs()))
}

fn copy(builder: &mut Builder, region: &Region, node: &Node, map: &mut ValueMap) {
    let operands = map.all(&node.operands);
    let results = match Fetches::of(region, node) {
        Some(fetches) => fetches.rotate(builder, region, operands),
        None => builder.copy(region, node, &operands, node.regions.iter().map(rebuild).collect()),
    };
    map.bind(node.results.iter(), results.iter());
}

/// The reads of a counted loop whose place follows from its counter alone.
struct Fetches<'a> {
    node: &'a Node,
    body: &'a Region,
    counted: CountedLoop,
    /// What they give.
    values: Vec<Value>,
    /// They, and the ops that compute where they start.
    chain: BTreeSet<NodeId>,
}

impl<'a> Fetches<'a> {
    fn of(region: &Region, node: &'a Node) -> Option<Self> {
        let counted = counted_loop(region, node).filter(|counted| counted.trips > 1)?;
        let body = &node.regions[1];
        let mut is_known = SecondaryMap::<Value, bool>::new();
        for (at, &parameter) in body.parameters().iter().enumerate() {
            is_known[parameter] = at == counted.counter || is_invariant(node, at);
        }
        let mut values = Vec::new();
        for (_, inner) in body.nodes().filter(|(_, inner)| inner.op != Op::Parameter && inner.regions.is_empty()) {
            if inner.has_effects() || !inner.operands.iter().all(|&operand| is_known[operand]) {
                continue;
            }
            if is_fetch(body, inner) {
                values.push(inner.result());
            } else if !matches!(inner.op, Op::Collective(_)) {
                inner.results.iter().for_each(|result| is_known[result] = body.ty(result).elements() == 1);
            }
        }
        let (mut chain, mut pending) = (BTreeSet::new(), values.clone());
        while let Some(value) = pending.pop() {
            if body.parameter_number(value).is_none() && chain.insert(body[value].node) {
                pending.extend(body.definition(value).operands.iter().copied());
            }
        }
        (!values.is_empty()).then_some(Self { node, body, counted, values, chain })
    }

    /// Adds the first fetches and the loop, whose further results are its last fetches.
    fn rotate(&self, builder: &mut Builder, region: &Region, mut operands: ValueList) -> Results {
        let Self { node, .. } = *self;
        let first = self.fetch(builder, &operands);
        let mut types = region.result_types(node);
        types.extend(builder.types(&first));
        operands.insert_many(node.results.len(), first);
        builder.origin = node.origin;
        let regions = vec![self.condition(), self.body()];
        let results = builder.node(Op::While, &operands, &types, regions, node.attributes);
        for (old, new) in node.results.iter().zip(results.iter()) {
            builder.set_placement(new, region[old].placement);
        }
        results
    }

    /// Adds the fetches of the iteration that has these `arguments`.
    fn fetch(&self, builder: &mut Builder, arguments: &[Value]) -> ValueList {
        let mut map = ValueMap::new();
        map.bind(self.body.parameters(), arguments);
        self.chain.iter().for_each(|&id| copy(builder, self.body, &self.body[id], &mut map));
        map.all(&self.values)
    }

    /// A region with the parameters of `old`, which it gives, and after the carried ones those that were fetched.
    fn begin(&self, old: &Region) -> (Builder, ValueList, ValueList) {
        let mut builder = Builder::with_capacity(old.node_count());
        let repeat = |builder: &mut Builder, parameters: &[Value]| -> ValueList {
            parameters.iter().map(|&value| builder.copy(old, old.definition(value), &[], Vec::new()).get(0)).collect()
        };
        let (carried, read) = old.parameters().split_at(self.node.results.len());
        let mut parameters = repeat(&mut builder, carried);
        let fetched = self.values.iter().map(|&value| builder.parameter(self.body.ty(value))).collect();
        parameters.extend(repeat(&mut builder, read));
        (builder, parameters, fetched)
    }

    fn condition(&self) -> Region {
        let (mut builder, parameters, _) = self.begin(&self.node.regions[0]);
        let outputs = builder.splice(&self.node.regions[0], &parameters);
        builder.finish(&outputs)
    }

    fn body(&self) -> Region {
        let (body, mut map) = (self.body, ValueMap::new());
        let (mut builder, mut parameters, fetched) = self.begin(body);
        let olds = body.parameters().iter().chain(&self.values);
        olds.zip(parameters.iter().chain(&fetched)).for_each(|(&old, &new)| map[old] = new);
        let is_fetched = |node: &Node| node.results.iter().any(|result| self.values.contains(&result));
        for (_, node) in body.nodes().filter(|(_, node)| node.op != Op::Parameter && !is_fetched(node)) {
            copy(&mut builder, body, node, &mut map);
        }
        let mut outputs = map.all(body.outputs());
        // The loop's own increment overwrites the counter, and so has to wait for all that read it.
        let counter = &mut parameters[self.counted.counter];
        let step = builder.fill_integer(self.counted.step, builder.ty(*counter));
        *counter = builder.binary(BinaryOp::Add, *counter, step);
        outputs.extend(self.fetch(&mut builder, &parameters));
        let mut body = builder.finish(&outputs);
        body.remove_dead();
        body
    }
}
