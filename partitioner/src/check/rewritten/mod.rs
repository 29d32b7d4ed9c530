//! A proof that rewritten per-device code equals the code that it replaces.
//!
//! The pass claims a new value for old ones, and the claims are confirmed in the old order. Either both come from the
//! same op on values that are known to be equal, or every element of both, on every device, has the same
//! [normal form](element) in terms of such values. So the outputs are equal, up to the order of sums across devices.
//! The proof knows none of the pass's rules.

mod element;
mod index;

use cranelift_entity::SecondaryMap;
use cranelift_entity::packed_option::PackedOption;
use shardwright_graph::{Derived, Lineage, Module, Node, NodeId, Op, Origin, Region, Value};

use self::element::{Place, Tracer, reshaped};
use self::index::{Index, Variable};
use super::{Failure, Flaw, failure};
use crate::PartitionError;

/// Checks that `new` computes what the per-device code of `old` does.
pub fn check_rewritten(old: &Module, new: &Derived) -> Result<(), Failure> {
    old.functions.iter().try_for_each(|(id, function)| {
        check_region(&function.body, &new.module.functions[id].body, new.functions.get(&id), old.mesh.devices())
    })
}

/// Two regions, and the values that are known to be equal so far.
struct Pair<'a> {
    old: &'a Region,
    new: &'a Region,
    /// Without one, the new region is a copy.
    lineage: Option<&'a Lineage>,
    devices: usize,
    equals: SecondaryMap<Value, PackedOption<Value>>,
    is_known: SecondaryMap<Value, bool>,
}

fn check_region(old: &Region, new: &Region, lineage: Option<&Lineage>, devices: usize) -> Result<(), Failure> {
    let mut pair = Pair { old, new, lineage, devices, equals: SecondaryMap::new(), is_known: SecondaryMap::new() };
    let at_boundary = || Origin::default().error(PartitionError::Unproved { op: "region".into(), flaw: Flaw::Region });
    if old.types(old.parameters()) != new.types(new.parameters()) {
        return Err(at_boundary());
    }
    old.parameters().iter().zip(new.parameters()).for_each(|(&old, &new)| pair.conclude(old, new));
    let mut effects = new.nodes().map(|(_, node)| node).filter(|node| new.has_effects() && node.has_effects());
    for (id, node) in old.nodes().filter(|(_, node)| node.op != Op::Parameter) {
        if !node.has_effects() {
            pair.confirm(id)?;
        } else if !effects.next().map_or(Ok(false), |other| pair.confirm_copy(id, other))? {
            return Err(failure(node, Flaw::Effect));
        }
    }
    if let Some(extra) = effects.next() {
        return Err(failure(extra, Flaw::Effect));
    }
    if pair.are_equal(old.outputs(), new.outputs()) { Ok(()) } else { Err(at_boundary()) }
}

impl Pair<'_> {
    /// Confirms the claims about the results of a node without effects.
    fn confirm(&mut self, id: NodeId) -> Result<(), Failure> {
        let node = &self.old[id];
        let Some(first) = node.results.iter().find_map(|old| self.claim(old)) else { return Ok(()) };
        if self.confirm_copy(id, self.new.definition(first))? {
            return Ok(());
        }
        for old in node.results.iter() {
            let Some(new) = self.claim(old) else { continue };
            if self.old.ty(old) != self.new.ty(new) || self.have_equal_elements(old, new) != Some(true) {
                return Err(failure(node, Flaw::Element));
            }
            self.conclude(old, new);
        }
        Ok(())
    }

    /// The value that is said to equal `old`, if the new region computes it.
    fn claim(&self, old: Value) -> Option<Value> {
        let new = self.lineage.map_or(Some(old), |lineage| lineage.values[old].expand())?;
        (new.as_u32() < self.new.value_bound() as u32 && self.new.graph().contains_node(self.new[new].node))
            .then_some(new)
    }

    /// Whether `new` is the same op on equal operands. If so, their results are equal.
    fn confirm_copy(&mut self, id: NodeId, new: &Node) -> Result<bool, Failure> {
        let old = &self.old[id];
        let is_alike =
            |(a, b): (Value, Value)| (self.old.ty(a), self.old[a].placement) == (self.new.ty(b), self.new[b].placement);
        let is_copy = (&old.op, old.attributes, old.regions.len(), old.results.len())
            == (&new.op, new.attributes, new.regions.len(), new.results.len())
            && self.are_equal(&old.operands, &new.operands)
            && old.results.iter().zip(new.results.iter()).all(is_alike);
        if is_copy {
            for (at, (old, new)) in old.regions.iter().zip(&new.regions).enumerate() {
                check_region(old, new, self.lineage.and_then(|it| it.inner.get(&(id, at))), self.devices)?;
            }
            old.results.iter().zip(new.results.iter()).for_each(|(old, new)| self.conclude(old, new));
        }
        Ok(is_copy)
    }

    fn are_equal(&self, old: &[Value], new: &[Value]) -> bool {
        old.iter().map(|&value| self.equals[value].expand()).eq(new.iter().copied().map(Some))
    }

    fn conclude(&mut self, old: Value, new: Value) {
        (self.equals[old], self.is_known[new]) = (new.into(), true);
    }

    /// Compares the normal forms. A value that is joined from pieces is compared piece by piece.
    fn have_equal_elements(&self, old: Value, new: Value) -> Option<bool> {
        let open = |value: Value| Some(self.new.definition(value)).filter(|_| !self.is_known[value]);
        let joined = open(new).filter(|node| node.op == Op::Reshape).map_or(new, |node| node.operands[0]);
        let shape = self.new.ty(joined).shape();
        let (along, lengths) = match open(joined) {
            Some(node @ &Node { op: Op::Concatenate(dim), .. }) => {
                (Some(dim), node.operands.iter().map(|&piece| self.new.ty(piece).shape()[dim]).collect())
            }
            _ => (None, vec![0]),
        };
        let before = Tracer { region: self.old, known: &|value| self.equals[value].expand() };
        let after = Tracer { region: self.new, known: &|value| self.is_known[value].then_some(value) };
        let mut start = 0;
        for length in lengths {
            let index = |(dim, &size): (usize, &usize)| match along {
                Some(along) if along == dim => Index::all(Variable::Index(dim), length).plus(&start.into()),
                _ => Index::all(Variable::Index(dim), size),
            };
            let place = Place::new(Index::all(Variable::Device, self.devices), shape.iter().enumerate().map(index));
            let same = Place { index: reshaped(&place.index, shape, self.old.ty(old).shape()), ..place.clone() };
            if before.element(old, same)? != after.element(joined, place)? {
                return Some(false);
            }
            start += length;
        }
        Some(true)
    }
}
