//! Copying ops from one region into another, which is how every pass changes a program.

use std::borrow::Borrow;
use std::ops::{Index, IndexMut};

use cranelift_entity::SecondaryMap;

use crate::{Builder, Node, Op, Region, Results, Value, ValueList};

/// For each value of a region, its counterpart in another.
#[derive(Clone, Debug, Default)]
pub struct ValueMap(SecondaryMap<Value, Value>);

impl ValueMap {
    /// A map without counterparts.
    pub fn new() -> Self {
        Self::default()
    }

    /// The same, with room for this many `values`.
    pub fn with_capacity(values: usize) -> Self {
        Self(SecondaryMap::with_capacity(values))
    }

    /// The counterpart of each of `values`.
    pub fn all(&self, values: &[Value]) -> ValueList {
        values.iter().map(|&value| self[value]).collect()
    }

    /// Makes each of `new` the counterpart of the value at its place in `old`.
    pub fn bind(&mut self, old: impl IntoIterator<Item: Borrow<Value>>, new: impl IntoIterator<Item: Borrow<Value>>) {
        old.into_iter().zip(new).for_each(|(old, new)| self[*old.borrow()] = *new.borrow());
    }
}

impl Index<Value> for ValueMap {
    type Output = Value;

    fn index(&self, old: Value) -> &Value {
        &self.0[old]
    }
}

impl IndexMut<Value> for ValueMap {
    fn index_mut(&mut self, old: Value) -> &mut Value {
        &mut self.0[old]
    }
}

impl Region {
    /// A region in which `write` gives the results of each node of this one, from the counterparts of its operands.
    /// It gets the parameters too. To keep a node, it calls [`Builder::copy`].
    pub fn rebuild(&self, mut write: impl FnMut(&mut Builder, &Node, &[Value]) -> ValueList) -> Self {
        self.try_rebuild(|b, node, operands| Some(write(b, node, operands))).expect("every node is written")
    }

    /// Like [`rebuild`](Self::rebuild), unless `write` gives up on a node.
    pub fn try_rebuild(
        &self,
        mut write: impl FnMut(&mut Builder, &Node, &[Value]) -> Option<ValueList>,
    ) -> Option<Self> {
        let (mut b, mut map) = (Builder::with_capacity(self.node_count()), ValueMap::with_capacity(self.value_bound()));
        for (_, node) in self.nodes() {
            let results = write(&mut b, node, &map.all(&node.operands))?;
            map.bind(node.results.iter(), results);
        }
        Some(b.finish(&map.all(self.outputs())))
    }
}

impl Builder {
    /// Adds a copy of a node of `source`, with its origin and annotations, on other operands and regions.
    pub fn copy(&mut self, source: &Region, node: &Node, operands: &[Value], regions: Vec<Region>) -> Results {
        self.origin = node.origin;
        let results = self.node(node.op.clone(), operands, &source.result_types(node), regions, node.attributes);
        if node.op == Op::Parameter {
            self.region.parameters.push(results.get(0));
        }
        for (old, new) in node.results.iter().zip(results.iter()) {
            self.set_sharding(new, source[old].sharding);
            self.set_placement(new, source[old].placement);
        }
        results
    }

    /// Adds a copy of a node of `source` on the counterparts of its operands, and notes those of its results.
    pub fn copy_through(&mut self, source: &Region, node: &Node, map: &mut ValueMap) {
        let results = self.copy(source, node, &map.all(&node.operands), node.regions.to_vec());
        map.bind(node.results.iter(), results.iter());
    }

    /// Adds a copy of all of `source`, applied to `arguments`, and returns its outputs.
    pub fn splice(&mut self, source: &Region, arguments: &[Value]) -> ValueList {
        let mut map = ValueMap::with_capacity(source.value_bound());
        map.bind(source.parameters(), arguments);
        for (_, node) in source.nodes().filter(|(_, node)| node.op != Op::Parameter) {
            self.copy_through(source, node, &mut map);
        }
        map.all(source.outputs())
    }
}

impl From<Results> for ValueList {
    fn from(results: Results) -> Self {
        results.iter().collect()
    }
}
