//! Cutting a joint region into a forward and a backward region. The values that cross the cut are the residuals.

use cranelift_entity::{EntityRef, SecondaryMap};
use petgraph::graph::{DiGraph, NodeIndex};
use shardwright_graph::analysis::{UNCUTTABLE, sink_side};
use shardwright_graph::{Builder, Combiner, MemorySpace, Name, Node, Op, Region, Value, ValueList, ValueMap};

use super::activity::Flags;
use super::rules::barrier;
use super::rules::gathered_axes;
use super::{Keep, Remat};

/// The name of the values that [`Remat::Attention`] computes again.
const SCORES: &str = "scores";

/// The forward and backward pass of a region, in one.
pub(super) struct Joint {
    pub region: Region,
    /// The values numbered below this belong to the forward pass.
    pub forward_values: usize,
    /// The number of outputs that belong to the forward pass.
    pub outputs: usize,
    pub choices: Choices,
}

/// What the names in a region ask for.
#[derive(Default)]
pub(super) struct Choices {
    /// The values to keep, and where.
    pub kept: SecondaryMap<Value, Option<MemorySpace>>,
    /// The values named as attention scores.
    pub scores: Flags,
}

/// How the backward pass can get a parameter of the forward pass.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    /// It has it, and it is the same in each iteration.
    Invariant,
    /// It has it.
    Given,
    /// Only as a residual.
    Carried,
}

/// A joint region, with its residuals chosen.
pub(super) struct Split {
    joint: Joint,
    /// The values that the forward pass hands over, and where they wait.
    pub residuals: Vec<(Value, MemorySpace)>,
    /// The forward values that the backward pass computes for itself.
    remade: Flags,
    /// Whether that takes real work.
    recomputes: bool,
}

impl Choices {
    /// Notes that `value` has `name`.
    pub fn name(&mut self, region: &Region, value: Value, name: Name, keep: &Keep) {
        self.scores[value] |= name.as_str() == SCORES;
        let memory = match &keep.remat {
            _ if keep.offload.contains(&name) => MemorySpace::Host,
            Remat::Only(names) if names.contains(&name) => MemorySpace::Device,
            _ => return,
        };
        // The derivative of a kernel reads its results as they were, so all of those are kept in the name's place.
        let kernel = region.definition(before(region, value, |op| is_view(op) || *op == Op::ShardingConstraint));
        if matches!(kernel.op, Op::Composite(_)) {
            kernel.results.iter().for_each(|result| self.kept[result] = Some(memory));
        } else {
            self.kept[before(region, value, is_view)] = Some(memory);
        }
    }
}

impl Joint {
    /// Chooses the residuals. `access` describes the parameters of the forward pass.
    pub fn split(self, access: &[Access], remat: &Remat) -> Split {
        let region = &self.region;
        let free = self.free_values(access);
        let scores = if *remat == Remat::Attention { self.around_scores() } else { Flags::new() };
        let keeps_few = matches!(remat, Remat::Full | Remat::Only(_));
        let light = if keeps_few { Flags::new() } else { self.cheaper_remade(&free, &scores) };
        let mut needed = Flags::with_capacity(region.value_bound());
        region.outputs()[self.outputs..].iter().for_each(|&output| needed[output] = true);
        let (mut residuals, mut remade, mut recomputes) = (Vec::new(), Flags::new(), false);
        for (_, node) in region.nodes().rev() {
            let mut runs = !self.is_forward(node);
            for value in node.results.iter().rev().filter(|&value| needed[value] && value.index() < self.forward_values)
            {
                let kept = self.choices.kept[value];
                let is_free = free[value] || is_repeat(region, node) || light[value] && !scores[value];
                if let Some(at) = region.parameter_number(value) {
                    residuals.extend((access[at] == Access::Carried).then(|| (value, kept.unwrap_or_default())));
                } else if kept.is_none() && !node.has_effects() && (is_free || scores[value] || keeps_few) {
                    (runs, remade[value]) = (true, true);
                    recomputes |= !is_free;
                } else {
                    residuals.push((value, kept.unwrap_or_default()));
                }
            }
            if runs {
                node.operands.iter().for_each(|&operand| needed[operand] = true);
            }
        }
        residuals.reverse();
        Split { joint: self, residuals, remade, recomputes }
    }

    fn is_forward(&self, node: &Node) -> bool {
        node.results.iter().next().is_none_or(|value| value.index() < self.forward_values)
    }

    fn forward_nodes(&self) -> impl DoubleEndedIterator<Item = &Node> {
        self.region.nodes().map(|(_, node)| node).filter(|node| self.is_forward(node))
    }

    /// The values that are the same in each iteration, or follow by light work from those and from counters.
    fn free_values(&self, access: &[Access]) -> Flags {
        let (mut invariant, mut free) = (Flags::new(), Flags::new());
        for (&parameter, &access) in self.region.parameters().iter().zip(access) {
            let ty = self.region.ty(parameter);
            invariant[parameter] = access == Access::Invariant;
            // It is cheaper to keep an index than the slice that it picks.
            free[parameter] = access != Access::Carried || (ty.rank() == 0 && ty.element().is_integer());
        }
        for node in self.forward_nodes().filter(|node| node.op != Op::Parameter && !node.has_effects()) {
            let all = |flags: &Flags| node.operands.iter().all(|&operand| flags[operand]);
            let (is_invariant, is_free) = (all(&invariant), all(&free) && is_light(&node.op));
            for value in node.results.iter() {
                (invariant[value], free[value]) = (is_invariant, is_invariant || is_free);
            }
        }
        free
    }

    /// The values that light ops remake, so that the fewest bytes are kept: a norm or an activation keeps only its input.
    ///
    /// Each value is an edge as wide as its bytes, between what cannot be remade and the backward pass. The residuals
    /// are the minimum cut that is nearest to that pass.
    fn cheaper_remade(&self, free: &Flags, scores: &Flags) -> Flags {
        let (region, mut network) = (&self.region, DiGraph::new());
        (0..2 * self.forward_values).for_each(|_| _ = network.add_node(()));
        let (source, sink) = (network.add_node(()), network.add_node(()));
        let [made, read] = [0, 1].map(|end| move |value: Value| NodeIndex::new(2 * value.index() + end));
        let mut join = |from, to, capacity| _ = network.add_edge(from, to, capacity);
        for node in self.forward_nodes() {
            // A constraint may stand for a collective, and a barrier is there to keep its results.
            let is_local = !matches!(node.op, Op::ShardingConstraint | Op::OptimizationBarrier);
            for value in node.results.iter().filter(|&value| !free[value] && self.choices.kept[value].is_none()) {
                let is_never_kept = scores[value] || is_repeat(region, node);
                join(
                    made(value),
                    read(value),
                    if is_never_kept { UNCUTTABLE } else { region.ty(value).bytes().into() },
                );
                if is_never_kept || is_light(&node.op) && is_local {
                    node.operands.iter().for_each(|&operand| join(read(operand), made(value), UNCUTTABLE));
                } else {
                    join(source, made(value), UNCUTTABLE);
                }
            }
        }
        let backward = region.nodes().filter(|(_, node)| !self.is_forward(node)).flat_map(|(_, node)| &node.operands);
        let wanted = backward.chain(&region.outputs()[self.outputs..]);
        wanted
            .filter(|value| value.index() < self.forward_values)
            .for_each(|&value| join(read(value), sink, UNCUTTABLE));

        let (is_behind, mut remade) = (sink_side(&network, source, sink), Flags::new());
        (0..self.forward_values).map(Value::new).for_each(|value| remade[value] = is_behind[made(value).index()]);
        remade
    }

    /// The named scores, with what leads to them from the product before and from them to the product after.
    fn around_scores(&self) -> Flags {
        let mut scores = self.choices.scores.clone();
        let size = |value| self.region.ty(value).elements();
        let is_between = |node: &&Node| is_light(&node.op) || matches!(node.op, Op::Reduce(..));
        for node in self.forward_nodes().rev().filter(is_between) {
            if let Some(result) = node.results.iter().find(|&result| scores[result]) {
                node.operands.iter().for_each(|&operand| scores[operand] |= size(operand) == size(result));
            }
        }
        for node in self.forward_nodes().filter(is_between) {
            if node.operands.iter().any(|&operand| scores[operand]) {
                node.results.iter().for_each(|result| scores[result] = true);
            }
        }
        scores
    }
}

impl Split {
    /// The joint region, which gives the residuals their types.
    pub fn region(&self) -> &Region {
        &self.joint.region
    }

    /// Writes the forward pass on `arguments`. Returns its outputs, and the residuals.
    pub fn forward(&self, b: &mut Builder, arguments: &[Value]) -> (ValueList, ValueList) {
        let region = self.region();
        let mut map = ValueMap::with_capacity(region.value_bound());
        map.bind(region.parameters(), arguments);
        self.copy(b, &mut map, self.joint.forward_nodes(), |_| true);
        let residuals = self.residuals.iter().map(|&(value, _)| map[value]).collect();
        (map.all(&region.outputs()[..self.joint.outputs]), residuals)
    }

    /// Writes the backward pass, and returns the cotangents of the inputs. `arguments` are those parameters of the
    /// forward pass that are not carried.
    pub fn backward(
        &self,
        b: &mut Builder,
        arguments: &[Option<Value>],
        residuals: &[Value],
        cotangents: &[Value],
        accumulators: &[Value],
    ) -> ValueList {
        let region = self.region();
        let mut given: ValueList = residuals.iter().chain(cotangents).copied().collect();
        if self.recomputes {
            // Nothing may merge the second computation with the first, or start it before its cotangents are there.
            given = barrier(b, &given).iter().collect();
            // Otherwise a residual would take the layout of its readers, and be gathered before the barrier.
            for (held, &(value, _)) in given.iter_mut().zip(&self.residuals) {
                *held = region[value].sharding.map_or(*held, |sharding| b.constrain(*held, sharding));
            }
        }
        let mut map = ValueMap::with_capacity(region.value_bound());
        let (forward, backward) = region.parameters().split_at(arguments.len());
        forward.iter().zip(arguments).for_each(|(&parameter, argument)| map[parameter] = argument.unwrap_or_default());
        let receivers = self.residuals.iter().map(|(value, _)| value).chain(backward);
        receivers.zip(given.iter().chain(accumulators)).for_each(|(&old, &new)| map[old] = new);

        let is_written = |value: Value| self.remade[value] || value.index() >= self.joint.forward_values;
        let nodes = region.nodes().map(|(_, node)| node).filter(|node| node.results.iter().any(is_written));
        self.copy(b, &mut map, nodes, is_written);
        map.all(&region.outputs()[self.joint.outputs..])
    }

    fn copy<'a>(
        &self,
        b: &mut Builder,
        map: &mut ValueMap,
        nodes: impl Iterator<Item = &'a Node>,
        is_written: impl Fn(Value) -> bool,
    ) {
        let origin = b.origin;
        for node in nodes.filter(|node| node.op != Op::Parameter) {
            let results = b.copy(self.region(), node, &map.all(&node.operands), node.regions.to_vec());
            let pairs = node.results.iter().zip(results.iter());
            pairs.filter(|&(old, _)| is_written(old)).for_each(|(old, new)| map[old] = new);
        }
        b.origin = origin;
    }
}

/// The value that `value` comes from through ops that `skips`.
pub(super) fn before(region: &Region, mut value: Value, skips: impl Fn(&Op) -> bool) -> Value {
    while skips(&region.definition(value).op) {
        value = region.definition(value).operands[0];
    }
    value
}

fn is_view(op: &Op) -> bool {
    matches!(op, Op::Reshape | Op::Transpose(_))
}

/// Whether the result of `node` only repeats its operand, which is then the better one to keep.
fn is_repeat(region: &Region, node: &Node) -> bool {
    match node.op {
        Op::Broadcast(_) => true,
        Op::ShardingConstraint => !gathered_axes(region, node.operands[0], node.result()).is_empty(),
        Op::Convert => region.ty(node.operands[0]).bytes() <= region.ty(node.result()).bytes(),
        _ => is_view(&node.op),
    }
}

/// Whether `op` does a fixed amount of work for each element of its result.
fn is_light(op: &Op) -> bool {
    use Op::*;
    op.is_elementwise()
        || is_view(op)
        || matches!(op, Broadcast(_) | Reverse(_) | Slice(_) | Pad(_) | Concatenate(_) | DynamicSlice | Gather(_))
        || matches!(op, BitcastConvert | ShardingConstraint | PropagationBarrier(_) | OptimizationBarrier)
}

/// The one op of a combining region, but for the sharding constraint that JAX puts on its result.
pub(crate) fn plain_combiner(region: &Region) -> Option<Combiner> {
    let node = region.definition(before(region, *region.outputs().first()?, |op| *op == Op::ShardingConstraint));
    let Op::Binary(op) = node.op else { return None };
    (*node.operands == *region.parameters()).then_some(Combiner::Binary(op))
}
