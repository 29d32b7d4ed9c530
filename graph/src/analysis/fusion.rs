//! Which ops share a kernel.
//!
//! Ops are visited from last to first. A cheap op is repeated in every kernel that uses it. Any other joins the
//! earliest kernel that uses it, if that computes each of its elements just once; it is also stored if others need
//! it. A kernel runs where its last op stood, so every value is stored before it is read, and no cycle can form.

use cranelift_entity::EntityRef;
use smallvec::SmallVec;

use super::role::{is_fusible, is_irregular, kind_of, picks, returned, total_bytes, updated_operands};
use super::{GroupKind, Products, is_transcendental};
use crate::{BinaryOp, Node, NodeId, Op, Region};

/// The most ops that are repeated to avoid storing one value. This bound keeps fusion linear.
const MOST_REPEATED_OPS: u32 = 12;
/// Beyond this many ops, a kernel takes in only cheap ones.
const MOST_OPS: usize = 256;
/// The same for a kernel with an irregular op, whose cost is only stated.
const MOST_IRREGULAR_OPS: usize = 8;
/// An op that keeps more alive than its result moves past at most this many products, collectives and loops.
const MOST_LANDMARKS_PASSED: u32 = 3;

/// The ops of one kernel.
pub(super) struct Fusion {
    pub kind: GroupKind,
    pub anchor: NodeId,
    /// Last to first, each with whether this is the kernel that stores its results, if any does.
    pub members: SmallVec<[(NodeId, bool); 4]>,
    /// The number of landmarks before it.
    stage: u32,
}

/// The kernels of `region`, last to first, when its nodes run in `order`. Dead nodes are in none.
pub(super) fn fuse(region: &Region, order: &[NodeId], products: Products) -> Vec<Fusion> {
    let uses = vec![Uses::new(); region.node_bound()];
    let mut fuser = Fuser { region, products, facts: facts(region, order), uses, fusions: Vec::new() };
    let returned = returned(region);
    for &id in order.iter().rev() {
        fuser.visit(id, region[id].results.iter().any(|result| returned[result.index()]));
    }
    fuser.fusions
}

/// How a kernel reads a value, from the most to the least that it can fuse.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Access {
    /// Element for element with what the kernel returns, so an anchor may produce it.
    Aligned,
    /// Each element once.
    Whole,
    /// Each element at most once.
    Partial,
    /// Elements more than once.
    Repeated,
    /// From memory, at any offset and with any strides.
    Strided,
    /// From memory.
    Stored,
}

type Uses = SmallVec<[(u32, Access); 2]>;

#[derive(Clone, Copy, Default)]
struct Facts {
    kind: Option<GroupKind>,
    /// The number of landmarks before it.
    stage: u32,
    /// What it takes to compute it again from stored values, if that is cheap.
    repeat: Option<Repeat>,
    /// Whether running it later keeps more alive.
    is_urgent: bool,
}

#[derive(Clone, Copy)]
struct Repeat {
    ops: u32,
    reads: u64,
    holds: u64,
}

fn facts(region: &Region, order: &[NodeId]) -> Vec<Facts> {
    let mut facts = vec![Facts::default(); region.node_bound()];
    let mut stage = 0;
    for &id in order {
        let node = &region[id];
        let kind = kind_of(region, node);
        let mut cost = Repeat { ops: 1, reads: 0, holds: 0 };
        for (at, &operand) in node.operands.iter().enumerate() {
            if at > 0 && node.operands[at - 1] == operand {
                continue;
            }
            let (producer, bytes) = (facts[region[operand].node.index()], region.ty(operand).bytes());
            let stored = Repeat { ops: 0, reads: bytes, holds: if producer.kind.is_some() { bytes } else { 0 } };
            let Repeat { ops, reads, holds } = producer.repeat.unwrap_or(stored);
            cost.ops += ops;
            cost.reads = cost.reads.saturating_add(reads);
            cost.holds = cost.holds.saturating_add(holds);
        }
        let bytes = total_bytes(region, node.results.iter());
        if picks(&node.op) {
            cost.reads = cost.reads.min(bytes);
        }
        // The slack admits the small operands of a scaling or a normalization, and the indices of a slice.
        let limit = bytes.saturating_add(bytes / 8 + 16);
        let is_simple = !is_transcendental(&node.op) && !matches!(node.op, Op::Gather(_));
        let is_cheap = is_simple && cost.ops <= MOST_REPEATED_OPS && cost.reads <= limit;
        // Repeating a broadcast always beats storing it, whatever came before.
        let repeat = match node.op {
            Op::Broadcast(_) | Op::Reshape if !is_cheap => Some(Repeat { ops: MOST_REPEATED_OPS, ..cost }),
            _ => is_cheap.then_some(cost),
        };
        let repeat = repeat.filter(|_| kind.is_some_and(|kind| is_fusible(node, kind)));
        facts[id.index()] = Facts { kind, stage, repeat, is_urgent: cost.holds > limit };
        stage += u32::from(matches!(kind, Some(GroupKind::Matmul | GroupKind::Collective | GroupKind::Control)));
    }
    facts
}

struct Fuser<'a> {
    region: &'a Region,
    products: Products,
    facts: Vec<Facts>,
    /// For each node not yet visited, the kernels that read it.
    uses: Vec<Uses>,
    fusions: Vec<Fusion>,
}

impl Fuser<'_> {
    fn visit(&mut self, id: NodeId, is_returned: bool) {
        let (node, facts) = (&self.region[id], self.facts[id.index()]);
        let Some(kind) = facts.kind else { return };
        // Earliest kernel first, each with its most demanding access.
        let mut uses = std::mem::take(&mut self.uses[id.index()]);
        if !is_strided_view(&node.op) {
            uses.iter_mut()
                .filter(|(_, access)| *access == Access::Strided)
                .for_each(|(_, access)| *access = Access::Stored);
        }
        uses.sort_unstable_by(|a, b| b.cmp(a));
        uses.dedup_by_key(|&mut (fusion, _)| fusion);
        if uses.is_empty() && !is_returned && !node.has_effects() {
            return;
        }

        if let Some(repeat) = facts.repeat {
            let fuses = |&(fusion, access): &(u32, Access)| access < Access::Stored && self.may_move(id, fusion);
            let is_stored = is_returned || !uses.iter().all(fuses);
            let bytes = self.region.ty(node.result()).bytes();
            if !is_stored || kind == GroupKind::Elementwise && repeat.reads <= bytes / 2 {
                uses.retain(|user| fuses(user));
                // A scalar constant needs no kernel to store it.
                if is_stored && !(matches!(node.op, Op::Constant(_)) && self.region.ty(node.result()).rank() == 0) {
                    self.start(id, kind);
                }
                return uses.into_iter().for_each(|(fusion, access)| self.join(id, fusion, access, false));
            }
        }

        let is_shared = is_returned || uses.len() > 1;
        match uses.first() {
            Some(&(fusion, access)) if self.may_join(id, kind, fusion, access, is_shared) => {
                if !is_fusible(node, kind) {
                    let fusion = &mut self.fusions[fusion as usize];
                    (fusion.kind, fusion.anchor, fusion.stage) = (kind, id, facts.stage);
                }
                self.join(id, fusion, access, true);
            }
            _ => self.start(id, kind),
        }
    }

    fn may_join(&self, id: NodeId, kind: GroupKind, at: u32, access: Access, is_shared: bool) -> bool {
        let (node, fusion) = (&self.region[id], &self.fusions[at as usize]);
        let suits = match kind {
            GroupKind::Matmul if self.products == Products::Library && !self.only_accumulates(node, fusion) => false,
            GroupKind::Matmul | GroupKind::Reduce => access == Access::Aligned && fusion.kind == GroupKind::Elementwise,
            // A view that is stored anyway costs nothing by itself.
            _ if !is_fusible(node, kind) || kind == GroupKind::View && is_shared => false,
            _ if is_shared => access <= Access::Whole,
            _ => access <= Access::Partial || access == Access::Repeated && self.region.ty(node.result()).rank() == 0,
        };
        let is_irregular = is_irregular(&node.op) || is_irregular(&self.region[fusion.anchor].op);
        suits
            && fusion.members.len() < if is_irregular { MOST_IRREGULAR_OPS } else { MOST_OPS }
            && self.may_move(id, at)
    }

    /// Whether `fusion` is what a library can do to a product: add one tensor to it, and store it in another type.
    /// One with an operand of 8 bits can also apply its scales.
    fn only_accumulates(&self, product: &Node, fusion: &Fusion) -> bool {
        let is_scaled = product.operands.iter().any(|&operand| self.region.ty(operand).element().bits() == 8);
        let ops = fusion.members.iter().map(|&(id, _)| &self.region[id].op);
        let ops = ops.filter(|op| !(is_scaled && matches!(op, Op::Binary(BinaryOp::Multiply))));
        let mut work = ops.filter(|op| !is_strided_view(op) && !matches!(op, Op::Convert | Op::Broadcast(_)));
        matches!((work.next(), work.next()), (None | Some(Op::Binary(BinaryOp::Add)), None))
    }

    /// Whether the node may run as late as the kernel does.
    fn may_move(&self, id: NodeId, fusion: u32) -> bool {
        let facts = self.facts[id.index()];
        let passed = self.fusions[fusion as usize].stage - facts.stage;
        match facts.kind {
            // A product is a landmark itself.
            Some(GroupKind::Matmul) => passed <= 1,
            _ => !facts.is_urgent || passed <= MOST_LANDMARKS_PASSED,
        }
    }

    fn start(&mut self, id: NodeId, kind: GroupKind) {
        let stage = self.facts[id.index()].stage;
        self.fusions.push(Fusion { kind, anchor: id, members: SmallVec::new(), stage });
        let fuses = matches!(kind, GroupKind::Elementwise | GroupKind::Reduce | GroupKind::Matmul | GroupKind::Update);
        self.join(id, self.fusions.len() as u32 - 1, if fuses { Access::Aligned } else { Access::Stored }, true);
    }

    fn join(&mut self, id: NodeId, fusion: u32, access: Access, stores: bool) {
        let (region, node) = (self.region, &self.region[id]);
        self.fusions[fusion as usize].members.push((id, stores));
        let is_call = self.products == Products::Library && self.facts[id.index()].kind == Some(GroupKind::Matmul);
        let access = if is_call { Access::Strided } else { access };
        for (at, &operand) in node.operands.iter().enumerate() {
            self.uses[region[operand].node.index()].push((fusion, access.max(operand_access(region, node, at))));
        }
    }
}

/// Whether the result of `op` is its operand's memory, at some offset and with some strides.
fn is_strided_view(op: &Op) -> bool {
    matches!(op, Op::Reshape | Op::Transpose(_) | Op::Slice(_) | Op::DynamicSlice)
}

/// How `node` reads its operand `at` to compute each element of its result once.
fn operand_access(region: &Region, node: &Node, at: usize) -> Access {
    let elements = |value| region.ty(value).elements();
    match node.op {
        _ if at < updated_operands(node).len() => Access::Stored,
        Op::Dot(_) | Op::RaggedDot(_) | Op::Convolution(_) | Op::ReduceWindow(..) => Access::Repeated,
        Op::Gather(_) => Access::Repeated,
        Op::Slice(_) | Op::DynamicSlice | Op::Pad(_) if at == 0 => Access::Partial,
        Op::Concatenate(_) | Op::Scatter(..) => Access::Partial,
        Op::DynamicUpdateSlice if at == 1 => Access::Whole,
        Op::Reduce(..) if at < node.results.len() => Access::Whole,
        Op::DynamicSlice | Op::DynamicUpdateSlice | Op::Pad(_) | Op::Reduce(..) => Access::Repeated,
        _ if node.results.iter().next().map(elements) == Some(elements(node.operands[at])) => Access::Aligned,
        _ => Access::Repeated,
    }
}
