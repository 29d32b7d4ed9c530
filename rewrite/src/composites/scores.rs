//! All the values of an attention that have an element for each query and key.

use std::collections::BTreeSet;

use rustc_hash::FxHashSet;
use shardwright_graph::{BinaryOp, Combiner, NodeId, Op, Region, Value};

use super::is_local;
use super::rows::{Softmax, reduction};

/// The most nodes that are looked at around one softmax. Dropout's random numbers take some hundreds.
const MOST_NODES: usize = 1024;

/// What comes of the product of queries and keys an element at a time, forwards and backwards.
pub(super) struct Scores<'a> {
    pub softmax: &'a Softmax,
    /// The product of the queries and the keys.
    pub product: NodeId,
    /// In a backward pass, the product of the values and the cotangent.
    pub pullback: Option<NodeId>,
    /// Those two, and the local ops that depend on them.
    pub nodes: BTreeSet<NodeId>,
    /// The products and reductions that read them, and those of them that join a sum over layers.
    pub exits: BTreeSet<NodeId>,
}

impl<'a> Scores<'a> {
    /// The scores that `softmax` is taken of, if they come from a product and need not be stored.
    pub fn around(region: &Region, softmax: &'a Softmax, returned: &FxHashSet<Value>) -> Option<Self> {
        let mut seen = FxHashSet::default();
        let [product] = products(region, softmax.exponentials, &mut seen)?[..] else { return None };
        let mut scores = Self { softmax, product, pullback: None, nodes: BTreeSet::new(), exits: BTreeSet::new() };
        let (elements, mut pending) = (region.ty(softmax.exponentials).elements(), vec![product]);
        // A sum may be this attention's own, or one over all layers that share a bias. That shows only at the end.
        let mut sums = Vec::<NodeId>::new();
        while let Some(id) = pending.pop().or_else(|| scores.take_own(region, &mut sums)) {
            let value = region[id].result();
            if !scores.nodes.insert(id) {
                continue;
            } else if returned.contains(&value) || region.ty(value).elements() != elements {
                return None;
            }
            for found in products(region, value, &mut seen)? {
                scores.pullback.replace(found).is_none().then(|| pending.push(found))?;
            }
            for (user, _) in region.users(value) {
                match region[user].op {
                    Op::Binary(BinaryOp::Add) if is_only_summed(region, user) => sums.push(user),
                    _ if is_local(region, &region[user]) => pending.push(user),
                    Op::Dot(_) | Op::Reduce(_, Combiner::Binary(_)) => _ = scores.exits.insert(user),
                    _ => return None,
                }
            }
        }
        if !scores.nodes.is_disjoint(&scores.exits) {
            return None;
        }
        let terms = sums.iter().flat_map(|&id| &region[id].operands).map(|&term| region[term].node);
        scores.exits.extend(terms.filter(|id| scores.nodes.contains(id)));
        Some(scores)
    }

    pub fn holds(&self, region: &Region, value: Value) -> bool {
        self.nodes.contains(&region[value].node)
    }

    /// Takes one of the `sums` whose terms are all scores.
    fn take_own(&self, region: &Region, sums: &mut Vec<NodeId>) -> Option<NodeId> {
        let at = sums.iter().position(|&id| region[id].operands.iter().all(|&term| self.holds(region, term)))?;
        Some(sums.swap_remove(at))
    }
}

/// Whether the result of `id` is only a term of further sums, of which the last is a reduction.
fn is_only_summed(region: &Region, mut id: NodeId) -> bool {
    loop {
        let mut users = region.users(region[id].result());
        match (users.next(), users.next()) {
            (Some((user, _)), None) if region[user].op == Op::Binary(BinaryOp::Add) => id = user,
            (Some((user, _)), None) => return reduction(&region[user], BinaryOp::Add).is_some(),
            _ => return false,
        }
    }
}

/// The products as large as `value` from which local ops lead to it, apart from those `seen` before.
fn products(region: &Region, value: Value, seen: &mut FxHashSet<Value>) -> Option<Vec<NodeId>> {
    let (elements, mut pending, mut found) = (region.ty(value).elements(), vec![value], Vec::new());
    while let Some(value) = pending.pop() {
        if region.ty(value).elements() != elements || !seen.insert(value) {
            continue;
        }
        let node = region.definition(value);
        if matches!(node.op, Op::Dot(_)) {
            found.push(region[value].node);
        } else if is_local(region, node) {
            pending.extend(&node.operands);
        }
    }
    (seen.len() <= MOST_NODES).then_some(found)
}
