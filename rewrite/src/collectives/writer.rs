//! Writing a region anew, and noting which new value stands for each old one.

use rustc_hash::FxHashMap;
use shardwright_graph::{Builder, Lineage, NodeId, Region, Value, ValueList};

pub(super) struct Writer<'a> {
    pub old: &'a Region,
    pub b: Builder,
    lineage: Lineage,
    /// The inner regions that have changed.
    inner: FxHashMap<(NodeId, usize), (Region, Lineage)>,
}

impl<'a> Writer<'a> {
    pub fn new(old: &'a Region, inner: FxHashMap<(NodeId, usize), (Region, Lineage)>) -> Self {
        Self { old, b: Builder::with_capacity(old.node_count()), lineage: Lineage::default(), inner }
    }

    pub fn value(&self, old: Value) -> Value {
        self.lineage.values[old].expect("operands are written before their users")
    }

    pub fn values(&self, old: &[Value]) -> ValueList {
        old.iter().map(|&value| self.value(value)).collect()
    }

    pub fn define(&mut self, old: Value, new: Value) {
        self.lineage.values[old] = new.into();
    }

    /// Writes a node as it was, but for its inner regions.
    pub fn copy(&mut self, id: NodeId) {
        let node = &self.old[id];
        let operands = self.values(&node.operands);
        let region = |(at, old): (usize, &Region)| match self.inner.remove(&(id, at)) {
            Some((new, lineage)) => {
                self.lineage.inner.insert((id, at), lineage);
                new
            }
            None => old.clone(),
        };
        let regions = node.regions.iter().enumerate().map(region).collect();
        let results = self.b.copy(self.old, node, &operands, regions);
        node.results.iter().zip(results.iter()).for_each(|(old, new)| self.define(old, new));
    }

    pub fn finish(self) -> (Region, Lineage) {
        let outputs = self.values(self.old.outputs());
        let mut region = self.b.finish(&outputs);
        region.remove_dead();
        (region, self.lineage)
    }
}
