//! Masks and biases that are cheaper to build where they are used than to store.
//!
//! Exporters hoist a mask out of the loop over layers. It moves back in here, so that a kernel can build it.

use std::collections::{BTreeMap, BTreeSet};

use shardwright_graph::{Builder, Node, NodeId, Op, Region, Value, ValueList, ValueMap};

use super::{attentions, is_local};

/// The most ops that build a mask. Random numbers take more, so dropout's mask is stored.
const MOST_OPS: usize = 48;

/// The ops that build a value from others that are smaller together.
pub(super) struct Recipe {
    nodes: BTreeSet<NodeId>,
    inputs: BTreeSet<Value>,
}

/// How to build `value` without storing anything that has as many elements as there are `pairs` of a query and a key,
/// as far as local ops allow.
pub(super) fn recipe(region: &Region, value: Value, pairs: usize) -> Option<Recipe> {
    let (mut nodes, mut inputs, mut pending) = (BTreeSet::new(), BTreeSet::new(), vec![value]);
    while let Some(value) = pending.pop() {
        let node = region.definition(value);
        if !(is_generated(region, node) || is_local(region, node) && region.ty(value).elements() >= pairs) {
            inputs.insert(value);
        } else if nodes.insert(region[value].node) {
            (nodes.len() <= MOST_OPS).then(|| pending.extend(&node.operands))?;
        }
    }
    let bytes = inputs.iter().fold(0, |bytes, &input| region.ty(input).bytes().saturating_add(bytes));
    (!nodes.is_empty() && bytes <= region.ty(value).bytes()).then_some(Recipe { nodes, inputs })
}

/// Whether `node` gives its elements without reading memory.
pub(super) fn is_generated(region: &Region, node: &Node) -> bool {
    matches!(node.op, Op::Iota(_)) || matches!(node.op, Op::Constant(_)) && region.splat(node.result()).is_some()
}

/// Makes the loops of `region` build the masks that their attention reads.
pub(super) fn sink(region: &mut Region) {
    let recipes = |node: &Node| -> BTreeMap<usize, Recipe> {
        wanted(node)
            .into_iter()
            .filter_map(|(at, pairs)| Some((at, recipe(region, node.operands[at], pairs)?)))
            .collect()
    };
    let loops: BTreeMap<_, _> =
        region.nodes().map(|(id, node)| (id, recipes(node))).filter(|(_, recipes)| !recipes.is_empty()).collect();
    if loops.is_empty() {
        return;
    }
    let (mut b, mut map) = (Builder::with_capacity(region.node_count()), ValueMap::new());
    for (id, node) in region.nodes() {
        let Some(recipes) = loops.get(&id) else {
            b.copy_through(region, node, &mut map);
            continue;
        };
        let (operands, regions) = with_recipes(region, node, recipes);
        let results = b.copy(region, node, &map.all(&operands), regions);
        map.bind(node.results.iter(), results.iter());
    }
    *region = finish(b, region, &map);
}

/// The region that returns the counterparts of the outputs of `source`, without dead code.
pub(super) fn finish(b: Builder, source: &Region, map: &ValueMap) -> Region {
    let mut region = b.finish(&map.all(source.outputs()));
    region.remove_dead();
    region
}

/// If `node` is a loop, the operands that it only reads and that are masks in it, each with its number of pairs.
fn wanted(node: &Node) -> BTreeMap<usize, usize> {
    let (Op::While, [_, body]) = (&node.op, &*node.regions) else { return BTreeMap::new() };
    let mut masks: Vec<_> = attentions(body).into_iter().flatten().flat_map(|kernel| kernel.masks).collect();
    for (_, inner) in body.nodes() {
        for (at, pairs) in wanted(inner) {
            let mask = inner.operands[at];
            let inputs = recipe(body, mask, pairs).map_or_else(|| [mask].into(), |recipe| recipe.inputs);
            masks.extend(inputs.into_iter().filter(|&it| body.ty(it).elements() >= pairs).map(|it| (it, pairs)));
        }
    }
    let parameters = masks.into_iter().filter_map(|(mask, pairs)| Some((body.parameter_number(mask)?, pairs)));
    parameters.filter(|&(at, _)| at >= node.results.len()).collect()
}

/// The operands and regions of the loop `node`, if it builds some of its operands itself.
fn with_recipes(region: &Region, node: &Node, recipes: &BTreeMap<usize, Recipe>) -> (ValueList, Vec<Region>) {
    let kept = || (0..node.operands.len()).filter(|at| !recipes.contains_key(at));
    let inputs: BTreeSet<Value> = recipes.values().flat_map(|recipe| &recipe.inputs).copied().collect();
    let nodes: BTreeSet<NodeId> = recipes.values().flat_map(|recipe| &recipe.nodes).copied().collect();
    let rebuild = |inner: &Region| {
        let (mut b, mut outside, mut inside) = (Builder::new(), ValueMap::new(), ValueMap::new());
        for at in kept() {
            b.copy_through(inner, inner.definition(inner.parameters()[at]), &mut inside);
        }
        inputs.iter().for_each(|&input| outside[input] = b.parameter(region.ty(input)));
        nodes.iter().for_each(|&id| b.copy_through(region, &region[id], &mut outside));
        recipes.keys().for_each(|&at| inside[inner.parameters()[at]] = outside[node.operands[at]]);
        for (_, node) in inner.nodes().filter(|(_, node)| node.op != Op::Parameter) {
            b.copy_through(inner, node, &mut inside);
        }
        finish(b, inner, &inside)
    };
    let regions = node.regions.iter().map(rebuild).collect();
    (kept().map(|at| node.operands[at]).chain(inputs).collect(), regions)
}
