//! Whether rewriting has made a region outgrow its memory, and which ops of the input would have to stay as they were.

use std::cmp::Reverse;

use cranelift_entity::EntityRef;
use egg::Id;
use shardwright_graph::analysis::{MemoryProfile, Schedule, memory_profile};
use shardwright_graph::{Donation, MemorySpace, Node, NodeId, Op, Region, Value};

use super::Solved;

/// The memory for the tensors of a region, which are taken to be split evenly over its devices.
#[derive(Clone, Copy)]
pub(super) struct Room<'a> {
    /// Nothing if there is no limit.
    pub bytes: Option<u64>,
    pub donations: &'a [Donation],
}

impl Room<'_> {
    /// The room for the regions of `node`.
    pub fn within(self, node: &Node) -> Self {
        let devices = if let Op::Manual(manual) = node.op { manual.axes.size() as u64 } else { 1 };
        Self { bytes: self.bytes.map(|bytes| bytes / devices), donations: &[] }
    }

    /// Whether `output` does not fit although `input` does. Most regions are cleared by a rough count, before fusion.
    pub fn is_outgrown(self, input: &Region, output: &Region) -> bool {
        let may_be = |bytes: u64| {
            let peak = rough_peak(output);
            peak > bytes.into() && peak > rough_peak(input)
        };
        self.bytes.is_some_and(may_be) && !self.holds(output) && self.holds(input)
    }

    pub fn holds(self, region: &Region) -> bool {
        self.excess(&self.profile(region)) == 0
    }

    /// Marks as `kept` the nodes of `input` whose merging or rewriting holds the largest tensors at the peak of
    /// `output`, and says whether there were any. `values` has the output's value for each class.
    pub fn blame(
        self,
        input: &Region,
        solved: &Solved,
        output: &Region,
        values: &[Option<Value>],
        kept: &mut [bool],
    ) -> bool {
        let (Solved { saturated, choices, .. }, profile) = (solved, self.profile(output));
        let mut live = profile.buffers.clone();
        live.retain(|it| it.space == MemorySpace::Device && (it.first..=it.last).contains(&profile.peak_step));
        live.sort_by_key(|buffer| Reverse(buffer.bytes));
        let mut holders = vec![None; output.value_bound()];
        live.iter().enumerate().for_each(|(at, buffer)| holders[buffer.value.index()] = Some(at));
        for (_, node) in output.nodes().filter(|(_, node)| node.operands.len() == 1 && node.results.len() == 1) {
            // What is not stored may be computed from its operand where it is needed.
            holders[node.result().index()] = holders[node.result().index()].or(holders[node.operands[0].index()]);
        }
        let holder = |class: Id| holders[values[usize::from(saturated.graph.find(class))]?.index()];

        let ops = || input.nodes().filter(|&(id, _)| !saturated.is_boundary(id));
        let mut sharers = vec![0; values.len()];
        ops().for_each(|(_, node)| sharers[usize::from(saturated.class(node.result()))] += 1);
        let is_merged = |node: &Node| sharers[usize::from(saturated.class(node.result()))] > 1;
        let mut causes: Vec<Vec<NodeId>> = vec![Vec::new(); live.len()];
        for (id, node) in ops().filter(|(_, node)| is_merged(node)) {
            holder(saturated.class(node.result())).inspect(|&buffer| causes[buffer].push(id));
        }
        for id in (0..values.len()).filter_map(|class| choices.get(class.into())) {
            let (term, made) = (&saturated.graph.terms()[usize::from(id)], saturated.graph.provenance_of(id));
            let touched = term.operands.iter().copied().chain([id]).filter(|_| made.rule.is_some());
            touched.filter_map(holder).for_each(|buffer| causes[buffer].push(made.node));
        }

        let (excess, mut freed) = (self.excess(&profile), 0u64);
        for (buffer, causes) in live.iter().zip(causes).filter(|(_, causes)| !causes.is_empty()) {
            if freed < excess {
                causes.iter().for_each(|id| kept[id.index()] = true);
                freed = freed.saturating_add(buffer.bytes);
            }
        }
        // If what an op reads stayed merged, that would be held in its place.
        for (id, node) in ops().rev() {
            if kept[id.index()] && is_merged(node) {
                let sources = node.operands.iter().map(|&operand| input[operand].node);
                let merged = sources.filter(|&source| !saturated.is_boundary(source) && is_merged(&input[source]));
                merged.for_each(|source| kept[source.index()] = true);
            }
        }
        freed > 0
    }

    fn profile(self, region: &Region) -> MemoryProfile<'_> {
        memory_profile(region, &Schedule::of(region), self.donations)
    }

    fn excess(self, profile: &MemoryProfile) -> u64 {
        self.bytes.map_or(0, |bytes| profile.peak.total().saturating_sub(bytes))
    }
}

/// The most bytes in use at once if every op but a broadcast stored its results, and no parameter were freed.
fn rough_peak(region: &Region) -> u128 {
    let bytes = |value: Value| u128::from(region.ty(value).bytes());
    let stored = |value: Value| match region.definition(value).op {
        Op::Parameter | Op::Broadcast(_) => 0,
        _ => bytes(value),
    };
    let mut is_live = vec![false; region.value_bound()];
    let mut revive = |value: Value| !std::mem::replace(&mut is_live[value.index()], true);
    let mut live: u128 = region.outputs().iter().copied().filter(|&value| revive(value)).map(stored).sum();
    let mut peak = live;
    for (_, node) in region.nodes().rev() {
        live +=
            node.operands.iter().copied().chain(node.results.iter()).filter(|&it| revive(it)).map(stored).sum::<u128>();
        peak = peak.max(live + node.regions.iter().map(rough_peak).max().unwrap_or(0));
        live -= node.results.iter().map(stored).sum::<u128>();
    }
    peak + region.parameters().iter().copied().map(bytes).sum::<u128>()
}
