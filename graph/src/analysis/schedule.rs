//! A region as a list of kernels.

use cranelift_entity::EntityRef;
use smallvec::SmallVec;

use super::fusion::{Fusion, fuse};
use super::loops::counted_loop_in;
use super::role::{returned, updated_operands};
use super::scope::Scope;
use super::work::{bytes_written, part_of, share_read, share_written};
use super::{CountedLoop, Work, op_order};
use crate::{CollectiveKind, Node, NodeId, Op, Region, Value, ValueList};

/// The fusion groups of a region, in the order in which they run.
///
/// Parameters and dead ops are in no group, and a constant only if it fills a shape with one element or is fused. A
/// group reads parameters, constants and the outputs of earlier groups.
#[derive(Clone, Debug, Default)]
pub struct Schedule {
    /// The groups.
    pub groups: Vec<Group>,
}

/// Ops that run as one kernel, and pass values to each other without storing them.
#[derive(Clone, Debug)]
pub struct Group {
    /// What sort of kernel it is.
    pub kind: GroupKind,
    /// The op that gives it its kind. In an elementwise group it is the last.
    pub anchor: NodeId,
    /// Its ops, in an order in which they can run. A cheap op may be in several groups.
    pub nodes: SmallVec<[NodeId; 4]>,
    /// The values that it reads from memory, each once.
    pub inputs: ValueList,
    /// The values that it stores.
    pub outputs: ValueList,
    /// Its arithmetic and memory traffic. Views and control ops have none of their own.
    pub work: Work,
    /// For a control op, the schedule of each of its regions.
    pub regions: Vec<Schedule>,
    /// For a loop, its counter and trip count, if it has them.
    pub counted: Option<CountedLoop>,
}

/// The sorts of kernel. Only the first four hold more than one op.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum GroupKind {
    /// Elementwise ops, and ops that move or pick elements.
    Elementwise,
    /// One reduction, with such ops before and after it.
    Reduce,
    /// One matrix product or convolution, with cheap ops before it and any elementwise ones after.
    Matmul,
    /// One update of a part of a buffer, after the ops that compute that part.
    Update,
    /// A reshape, a barrier or the like: its results are its operands' buffers, and nothing runs.
    View,
    /// A collective.
    Collective,
    /// An op that moves data to or from the host, or out of the region.
    Transfer,
    /// An op that runs its regions, such as a loop.
    Control,
    /// A sort, fused attention, a custom call or any other op that is a kernel by itself.
    Other,
}

/// What the kernel of a matrix product or convolution can take in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Products {
    /// It is generated, with cheap ops before it and any elementwise ones after.
    Generated,
    /// It is a library's, as on a GPU. It reads views of stored values, and can only add a tensor to its result.
    Library,
}

impl Schedule {
    /// Orders the ops of `region` and fuses them, and likewise those of its loops and branches.
    pub fn of(region: &Region) -> Self {
        Self::with(region, Products::Generated)
    }

    /// Like [`of`](Self::of), for a target with these `products`.
    pub fn with(region: &Region, products: Products) -> Self {
        Self::in_scope(&Scope::new(region), products)
    }

    fn in_scope(scope: &Scope, products: Products) -> Self {
        let region = scope.region;
        let mut describer = Describer {
            region,
            is_stored: returned(region),
            is_local: vec![false; region.node_bound()],
            shares: vec![None; region.value_bound()],
        };
        // Readers come first, so that a group knows which of its values to store.
        let fusions = fuse(region, &op_order(region), products);
        let mut groups: Vec<_> = fusions.iter().map(|fusion| describer.describe(fusion)).collect();
        groups.reverse();
        for group in groups.iter_mut().filter(|group| group.kind == GroupKind::Control) {
            let node = &region[group.anchor];
            group.regions =
                node.regions.iter().map(|inner| Self::in_scope(&scope.enter(node, inner), products)).collect();
            group.counted = counted_loop_in(scope, node);
        }
        Self { groups }
    }
}

impl Group {
    /// Whether it can write an output over an input with as many elements.
    pub fn is_pointwise(&self, region: &Region) -> bool {
        match &region[self.anchor].op {
            Op::Collective(collective) => matches!(collective.kind, CollectiveKind::AllReduce(_)),
            _ => self.kind == GroupKind::Elementwise && self.nodes.iter().all(|&id| keeps_positions(&region[id].op)),
        }
    }

    /// The leading operands of the anchor that its results start out as: a loop's carries, or what is updated.
    pub fn overwritten<'a>(&self, region: &'a Region) -> &'a [Value] {
        let anchor = &region[self.anchor];
        if anchor.op == Op::While { &anchor.operands } else { updated_operands(anchor) }
    }

    /// Whether each of the [`overwritten`](Self::overwritten) operands can change in place, given the `buffer` that
    /// each value lies in.
    pub fn in_place<Id: Ord>(&self, region: &Region, buffer: impl Fn(Value) -> Id) -> SmallVec<[bool; 4]> {
        let (anchor, overwritten) = (&region[self.anchor], self.overwritten(region));
        if overwritten.is_empty() {
            return SmallVec::new();
        }
        // A loop may carry every weight of a model.
        let mut read: SmallVec<[Id; 8]> = anchor.operands.iter().map(|&operand| buffer(operand)).collect();
        read.sort_unstable();
        let can_change = |own: Id| {
            let is_only_operand = read.get(read.partition_point(|other| *other < own) + 1) != Some(&own);
            is_only_operand
                && (anchor.op != Op::DynamicUpdateSlice
                    || self.reads_before_writing(region, |value| buffer(value) == own))
        };
        overwritten.iter().map(|&operand| can_change(buffer(operand))).collect()
    }

    /// Whether no op that is fused into an update reads an element of its buffer after that has been written.
    fn reads_before_writing(&self, region: &Region, is_in_buffer: impl Fn(Value) -> bool) -> bool {
        let anchor = &region[self.anchor];
        let (whole, part) = (region.ty(anchor.operands[0]), region.ty(anchor.operands[1]));
        // A slice of the buffer is either the updated part, or lies apart from it.
        let is_aligned = |slice: &Node| {
            let fits = |dim: usize| {
                [1, whole.shape()[dim]].contains(&part.shape()[dim])
                    || slice.operands[1 + dim] == anchor.operands[2 + dim]
            };
            slice.op == Op::DynamicSlice
                && (region.ty(slice.operands[0]), region.ty(slice.result())) == (whole, part)
                && (0..whole.rank()).all(fits)
        };
        let mut from_slices = ValueList::new();
        self.nodes.iter().filter(|&&id| id != self.anchor).map(|&id| &region[id]).all(|node| {
            let is_safe = if node.operands.iter().any(|&operand| is_in_buffer(operand)) {
                is_aligned(node)
            } else if node.operands.iter().any(|operand| from_slices.contains(operand)) {
                keeps_positions(&node.op)
            } else {
                return true;
            };
            from_slices.extend(node.results.iter());
            is_safe
        })
    }
}

/// Whether `op` leaves the elements of an operand that is as large as its result in their order.
pub fn keeps_positions(op: &Op) -> bool {
    match op {
        Op::Broadcast(dims) => dims.is_sorted(),
        _ => op.is_elementwise() || matches!(op, Op::Constant(_) | Op::Iota(_) | Op::Reshape),
    }
}

struct Describer<'a> {
    region: &'a Region,
    /// For each value, whether it is returned or a later group reads it.
    is_stored: Vec<bool>,
    /// For each node, whether it is in the current group.
    is_local: Vec<bool>,
    /// For each value, the share of its elements that the current group needs.
    shares: Vec<Option<f64>>,
}

impl Describer<'_> {
    fn describe(&mut self, fusion: &Fusion) -> Group {
        let (region, &Fusion { kind, anchor, .. }) = (self.region, fusion);
        let nodes: SmallVec<[NodeId; 4]> = fusion.members.iter().rev().map(|&(id, _)| id).collect();
        let (mut inputs, mut outputs, mut work) = (ValueList::new(), ValueList::new(), Work::default());
        nodes.iter().for_each(|id| self.is_local[id.index()] = true);
        let written = share_written(&region[anchor]);
        for (at, &(id, stores)) in fusion.members.iter().enumerate() {
            let node = &region[id];
            let mut share = 0.0f64;
            for result in node.results.iter().rev() {
                share = share.max(self.shares[result.index()].take().unwrap_or(0.0));
                if at == 0 || stores && self.is_stored[result.index()] {
                    share = written;
                    outputs.push(result);
                    let whole = node.results.len() == 1;
                    let bytes = if whole { bytes_written(region, node) } else { region.ty(result).bytes() };
                    work.bytes_written = work.bytes_written.saturating_add(part_of(bytes, written));
                }
            }
            // What a ragged product reads has its load in it already.
            if id == anchor && written < 1.0 {
                share = 1.0;
            }
            work.add_arithmetic(region, node, share);
            for (at, &operand) in node.operands.iter().enumerate().rev() {
                let needed = &mut self.shares[operand.index()];
                if needed.is_none() && !self.is_local[region[operand].node.index()] {
                    inputs.push(operand);
                }
                *needed = Some((needed.unwrap_or(0.0) + share * share_read(region, node, at)).min(1.0));
            }
        }
        nodes.iter().for_each(|id| self.is_local[id.index()] = false);
        for &input in &inputs {
            self.is_stored[input.index()] = true;
            let bytes = region.ty(input).bytes() as f64 * self.shares[input.index()].take().unwrap_or(0.0);
            work.bytes_read = work.bytes_read.saturating_add(bytes.round() as u64);
        }
        inputs.reverse();
        outputs.reverse();
        if matches!(kind, GroupKind::View | GroupKind::Control) {
            work = Work::default();
        }
        let work = Work::stated(region, &region[anchor]).unwrap_or(work);
        Group { kind, anchor, nodes, inputs, outputs, work, regions: Vec::new(), counted: None }
    }
}
