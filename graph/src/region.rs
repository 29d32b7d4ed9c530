//! Regions: graphs of ops with parameters and outputs.
//!
//! A region is isolated: what an inner region needs from outside is an operand of its op, and a parameter of its
//! own. Nodes are numbered in an order in which they can run. Only a [`Builder`](crate::Builder) adds nodes, so a
//! pass that changes ops builds a new region.

use std::ops::Index;

use cranelift_entity::{EntityRef, PrimaryMap, entity_impl};
use petgraph::Direction;
use petgraph::stable_graph::{NodeIndex, StableDiGraph};
use petgraph::visit::{EdgeRef, IntoNodeReferences, NodeIndexable};
use smallvec::SmallVec;

use crate::{Attributes, Literal, Op, Origin, Placement, Sharding, Type};

/// A result of a node, numbered densely within its region.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(u32);
entity_impl!(Value, "%");

/// A node, numbered within its region in execution order.
pub type NodeId = NodeIndex<u32>;

/// A short list of values.
pub type ValueList = SmallVec<[Value; 4]>;

/// The results of one node, which are numbered consecutively.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Results {
    pub(crate) start: u32,
    pub(crate) end: u32,
}

/// An op with its operands, results and regions.
#[derive(Clone, Debug)]
pub struct Node {
    /// What it computes.
    pub op: Op,
    /// What it reads.
    pub operands: ValueList,
    /// What it defines.
    pub results: Results,
    /// Its inner regions, as [`Op`] describes them.
    pub regions: Box<[Region]>,
    /// The attributes that `op` does not hold. They pass through to the export.
    pub attributes: Attributes,
    /// Where it came from.
    pub origin: Origin,
}

/// Why one node must run before another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edge {
    /// The target reads a result of the source as the operand with this number.
    Operand(u32),
    /// Both have effects, and the source's come first.
    Effect,
}

/// What is known about a value.
#[derive(Clone, Copy, Debug)]
pub struct ValueInfo {
    /// Its type.
    pub ty: Type,
    /// The node that defines it.
    pub node: NodeId,
    /// Its sharding annotation.
    pub sharding: Option<Sharding>,
    /// The devices and memory that hold it.
    pub placement: Placement,
}

/// A graph of ops. Index it with a [`NodeId`] for a [`Node`], or with a [`Value`] for a [`ValueInfo`].
#[derive(Clone, Debug, Default)]
pub struct Region {
    pub(crate) graph: StableDiGraph<Node, Edge>,
    pub(crate) values: PrimaryMap<Value, ValueInfo>,
    pub(crate) parameters: Vec<Value>,
    pub(crate) outputs: Vec<Value>,
    pub(crate) last_effect: Option<NodeId>,
}

impl Results {
    /// The result with this number.
    pub fn get(self, index: usize) -> Value {
        debug_assert!(index < self.len());
        Value(self.start + index as u32)
    }

    /// The number of results.
    pub fn len(self) -> usize {
        (self.end - self.start) as usize
    }

    /// Whether there are none.
    pub fn is_empty(self) -> bool {
        self.start == self.end
    }

    /// The results in order.
    pub fn iter(self) -> impl DoubleEndedIterator<Item = Value> + ExactSizeIterator + Clone {
        (self.start..self.end).map(Value)
    }
}

impl Node {
    /// The first result, which for most ops is the only one.
    pub fn result(&self) -> Value {
        self.results.get(0)
    }

    /// Whether it must run even if nothing reads its results, and in order with others like it.
    pub fn has_effects(&self) -> bool {
        self.op.has_effects() || self.regions.iter().any(Region::has_effects)
    }
}

impl ValueInfo {
    /// Whether it has a sharding, or a placement other than the default.
    pub fn is_annotated(&self) -> bool {
        self.sharding.is_some() || self.placement != Placement::default()
    }
}

impl Region {
    /// The nodes in execution order, [`Op::Parameter`] included.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = (NodeId, &Node)> {
        self.graph.node_references()
    }

    /// The number of nodes, not counting those of inner regions.
    pub fn node_count(&self) -> usize {
        self.graph.node_count()
    }

    /// One more than the highest node number: the length of a side table.
    pub fn node_bound(&self) -> usize {
        self.graph.node_bound()
    }

    /// One more than the highest value number: the length of a side table.
    pub fn value_bound(&self) -> usize {
        self.values.len()
    }

    /// The number of ops here and in all inner regions, without parameters.
    pub fn op_count(&self) -> usize {
        let inner: usize = self.nodes().flat_map(|(_, node)| &node.regions).map(Self::op_count).sum();
        inner + self.node_count() - self.parameters.len()
    }

    /// Calls `visit` with every node, here and in all inner regions, and the region that holds it.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Region, &'a Node)) {
        for (_, node) in self.nodes() {
            visit(self, node);
            node.regions.iter().for_each(|inner| inner.walk(visit));
        }
    }

    /// The graph, for petgraph's algorithms.
    pub fn graph(&self) -> &StableDiGraph<Node, Edge> {
        &self.graph
    }

    /// The values that the region receives.
    pub fn parameters(&self) -> &[Value] {
        &self.parameters
    }

    /// The values that the region returns.
    pub fn outputs(&self) -> &[Value] {
        &self.outputs
    }

    /// The type of `value`.
    pub fn ty(&self, value: Value) -> Type {
        self.values[value].ty
    }

    /// The types of `values`.
    pub fn types(&self, values: &[Value]) -> SmallVec<[Type; 4]> {
        values.iter().map(|&value| self.ty(value)).collect()
    }

    /// The types of a node's results.
    pub fn result_types(&self, node: &Node) -> SmallVec<[Type; 4]> {
        node.results.iter().map(|value| self.ty(value)).collect()
    }

    /// The node that defines `value`.
    pub fn definition(&self, value: Value) -> &Node {
        &self.graph[self.values[value].node]
    }

    /// Which of its node's results `value` is.
    pub fn result_number(&self, value: Value) -> usize {
        value.index() - self.definition(value).results.start as usize
    }

    /// Which parameter `value` is, if any.
    pub fn parameter_number(&self, value: Value) -> Option<usize> {
        self.parameters.binary_search(&value).ok()
    }

    /// The nodes that read `value`, each with the number of the operand, latest first. Outputs are not counted.
    pub fn users(&self, value: Value) -> impl Iterator<Item = (NodeId, usize)> {
        self.graph.edges_directed(self.values[value].node, Direction::Outgoing).filter_map(move |edge| {
            match *edge.weight() {
                Edge::Operand(at) if self.graph[edge.target()].operands[at as usize] == value => {
                    Some((edge.target(), at as usize))
                }
                _ => None,
            }
        })
    }

    /// The one element of `value`, if it is a constant or a broadcast of one in which all elements are equal.
    pub fn splat(&self, mut value: Value) -> Option<&Literal> {
        loop {
            let node = self.definition(value);
            match &node.op {
                Op::Constant(literal) => return literal.is_splat(self.ty(value).element()).then_some(literal),
                Op::Broadcast(_) | Op::Reshape | Op::ShardingConstraint => value = node.operands[0],
                _ => return None,
            }
        }
    }

    /// The one element of an integer or boolean [`splat`](Self::splat).
    pub fn integer(&self, value: Value) -> Option<i128> {
        self.splat(value)?.integer_at(self.ty(value).element(), 0)
    }

    /// The region's one op, if that takes all the parameters and gives all the outputs, in order.
    pub fn only_op(&self) -> Option<&Node> {
        let (_, node) = self.nodes().next_back()?;
        let is_whole = self.node_count() == self.parameters.len() + 1
            && *node.operands == *self.parameters
            && node.results.iter().eq(self.outputs.iter().copied());
        is_whole.then_some(node)
    }

    /// Whether any node has effects.
    pub fn has_effects(&self) -> bool {
        self.last_effect.is_some()
    }

    /// Sets the sharding annotation of `value`.
    pub fn set_sharding(&mut self, value: Value, sharding: Option<Sharding>) {
        self.values[value].sharding = sharding;
    }

    /// Sets the placement of `value`.
    pub fn set_placement(&mut self, value: Value, placement: Placement) {
        self.values[value].placement = placement;
    }

    /// The origin of a node, to change.
    pub fn origin_mut(&mut self, node: NodeId) -> &mut Origin {
        &mut self.graph[node].origin
    }

    /// Gives a node other attributes.
    pub fn set_attributes(&mut self, node: NodeId, attributes: Attributes) {
        self.graph[node].attributes = attributes;
    }

    /// Gives a node another op with the same operands, results and effects.
    pub fn set_op(&mut self, node: NodeId, op: Op) {
        self.graph[node].op = op;
    }

    /// Gives a node another op without effects, and other operands, which must be defined before it.
    pub fn replace(&mut self, node: NodeId, op: Op, operands: &[Value]) {
        self.graph.retain_edges(|graph, edge| {
            graph[edge] == Edge::Effect || graph.edge_endpoints(edge).is_some_and(|(_, target)| target != node)
        });
        for (at, &operand) in operands.iter().enumerate() {
            self.graph.add_edge(self.values[operand].node, node, Edge::Operand(at as u32));
        }
        (self.graph[node].op, self.graph[node].operands) = (op, operands.into());
    }

    /// The inner regions of a node, to change. They must keep their types, and gain no effects.
    pub fn regions_mut(&mut self, node: NodeId) -> &mut [Region] {
        &mut self.graph[node].regions
    }

    /// Removes the nodes that no output or effect depends on. Parameters stay, and so do all numbers. Inner regions
    /// are left as they are.
    pub fn remove_dead(&mut self) {
        let mut live = vec![false; self.node_bound()];
        self.outputs.iter().for_each(|&output| live[self.values[output].node.index()] = true);
        for id in (0..live.len()).rev().map(NodeId::new) {
            let Some(node) = self.graph.node_weight(id) else { continue };
            if live[id.index()] || node.op == Op::Parameter || node.has_effects() {
                node.operands.iter().for_each(|&operand| live[self.values[operand].node.index()] = true);
            } else {
                self.graph.remove_node(id);
            }
        }
    }
}

impl Index<NodeId> for Region {
    type Output = Node;

    fn index(&self, node: NodeId) -> &Node {
        &self.graph[node]
    }
}

impl Index<Value> for Region {
    type Output = ValueInfo;

    fn index(&self, value: Value) -> &ValueInfo {
        &self.values[value]
    }
}
