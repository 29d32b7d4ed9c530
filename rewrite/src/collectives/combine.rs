//! Sending small collectives together.
//!
//! Ops are taken in order. A small collective waits for others like it, and so do the cheap ops that need its result.
//! All that wait go at once when a product, a loop or a large collective needs one of them, or when they keep too
//! much memory alive. Since none of them depends on another, that makes no cycle.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};
use shardwright_cluster::Cluster;
use shardwright_graph::analysis::updated_operands;
use shardwright_graph::{Attributes, Collective, CollectiveKind, Intern, Node, NodeId, Op, Region, Value, ValueList};
use smallvec::{SmallVec, smallvec};

use super::writer::Writer;
use super::{Pass, is_plain};

pub(super) const RULE: (&str, &str) =
    ("combine-small", "f(x), f(y) = f(x, y), for independent all-reduces or gathers whose time is mostly latency");

/// Waiting ops may keep this share of a device's memory alive.
const MEMORY_SHARE: u64 = 64;
/// The longest chain of waiting collectives. Each link makes the ops after it be looked at once more.
const MAX_CHAIN: u8 = 6;

pub(super) struct Combine<'a> {
    cluster: &'a Cluster,
    is_small: FxHashMap<(Intern<Collective>, u64), bool>,
    /// The number of collectives that were saved.
    pub fired: usize,
}

/// Ops that run as one.
type Step = SmallVec<[NodeId; 1]>;

#[derive(Default)]
struct Waiting {
    groups: Vec<Step>,
    /// The ops that need them, in order.
    followers: Vec<NodeId>,
    /// The values that those keep alive, and their bytes.
    held: FxHashSet<Value>,
    bytes: u64,
}

impl<'a> Combine<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        Self { cluster, is_small: FxHashMap::default(), fired: 0 }
    }

    fn is_small(&mut self, region: &Region, node: &Node) -> bool {
        let Op::Collective(collective) = node.op else { return false };
        // StableHLO's other collectives take one operand.
        if !matches!(collective.kind, CollectiveKind::AllReduce(_) | CollectiveKind::AllGather(_))
            || !is_plain(region, node)
        {
            return false;
        }
        let (bytes, seconds) =
            (region.ty(node.operands[0]).bytes(), |n| self.cluster.collective_seconds(&collective, n));
        *self.is_small.entry((collective, bytes)).or_insert_with(|| seconds(bytes) < 2.0 * seconds(0))
    }
}

impl Pass for Combine<'_> {
    type Changes = Vec<Step>;

    fn find(&mut self, region: &Region) -> Option<Vec<Step>> {
        region.nodes().filter(|(_, node)| self.is_small(region, node)).nth(1)?;
        let budget = self.cluster.memory_bytes().map_or(u64::MAX, |bytes| bytes / MEMORY_SHARE);
        let mut queue: VecDeque<NodeId> = region.nodes().map(|(id, _)| id).collect();
        let (mut steps, mut waiting) = (Vec::with_capacity(queue.len()), Waiting::default());
        // For each op that waits, the most waiting collectives on a path to it.
        let mut chains = vec![0u8; region.node_bound()];
        loop {
            let Some(id) = queue.pop_front() else {
                if waiting.groups.is_empty() {
                    break;
                }
                waiting.release(&mut steps, &mut queue, &mut chains);
                continue;
            };
            let (node, is_small) = (&region[id], self.is_small(region, &region[id]));
            let chain_of = |value: Value| chains[region[value].node.index()];
            let chain = node.operands.iter().map(|&operand| chain_of(operand)).max().unwrap_or(0);
            let is_kept = |&value: &Value| chain_of(value) == 0 && region.definition(value).op != Op::Parameter;
            let kept: ValueList = node.operands.iter().copied().filter(is_kept).collect();
            let bytes = waiting.bytes_with(region, &kept);
            let overwritten = if node.op == Op::While { &node.operands } else { updated_operands(node) };
            let is_urgent = if chain > 0 {
                chain >= MAX_CHAIN || bytes > budget || !(is_small || is_cheap(node))
            } else {
                node.has_effects() || overwritten.iter().any(|operand| waiting.held.contains(operand))
            };
            if is_urgent && !waiting.groups.is_empty() {
                queue.push_front(id);
                waiting.release(&mut steps, &mut queue, &mut chains);
            } else if chain > 0 || is_small {
                chains[id.index()] = chain + u8::from(is_small);
                waiting.held.extend(node.operands.iter().copied());
                waiting.bytes = bytes;
                if chain > 0 { waiting.followers.push(id) } else { waiting.join(region, id) }
            } else {
                steps.push(smallvec![id]);
            }
        }
        let saved = region.node_count() - steps.len();
        self.fired += saved;
        (saved > 0).then_some(steps)
    }

    fn write(&mut self, steps: Vec<Step>, out: &mut Writer) {
        let old = out.old;
        for step in steps {
            if let [only] = *step {
                out.copy(only);
                continue;
            }
            let operands: ValueList = step.iter().map(|&id| out.value(old[id].operands[0])).collect();
            let types: Vec<_> = step.iter().map(|&id| old.ty(old[id].result())).collect();
            out.b.origin = old[step[0]].origin;
            let results = out.b.node(old[step[0]].op.clone(), &operands, &types, Vec::new(), Attributes::EMPTY);
            step.iter().zip(results.iter()).for_each(|(&id, new)| out.define(old[id].result(), new));
        }
    }
}

impl Waiting {
    fn bytes_with(&self, region: &Region, values: &[Value]) -> u64 {
        let more = values.iter().filter(|value| !self.held.contains(value));
        more.fold(self.bytes, |bytes, &value| bytes.saturating_add(region.ty(value).bytes()))
    }

    fn join(&mut self, region: &Region, id: NodeId) {
        let (node, element) = (&region[id], |node: &Node| region.ty(node.result()).element());
        // A kernel takes each buffer once.
        let is_new = |group: &Step| region.users(node.operands[0]).all(|(user, _)| !group.contains(&user));
        let is_like = |first: &Node| first.op == node.op && element(first) == element(node);
        match self.groups.iter_mut().find(|group| is_like(&region[group[0]]) && is_new(group)) {
            Some(group) => group.push(id),
            None => self.groups.push(smallvec![id]),
        }
    }

    /// Sends the groups, and puts their followers back at the head of the queue.
    fn release(&mut self, steps: &mut Vec<Step>, queue: &mut VecDeque<NodeId>, chains: &mut [u8]) {
        let Self { groups, followers, .. } = std::mem::take(self);
        groups.iter().flatten().chain(&followers).for_each(|id| chains[id.index()] = 0);
        steps.extend(groups);
        followers.into_iter().rev().for_each(|id| queue.push_front(id));
    }
}

/// Whether nothing is lost by putting `node` off.
fn is_cheap(node: &Node) -> bool {
    use Op::*;
    let moves = matches!(node.op, Broadcast(_) | Reshape | Transpose(_) | Slice(_) | DynamicSlice | Concatenate(_));
    node.regions.is_empty() && (moves || node.op.is_elementwise() || matches!(node.op, Reduce(..)))
}
