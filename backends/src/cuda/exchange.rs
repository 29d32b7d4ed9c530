//! A collective as messages of bytes, with a kernel that packs them and one that unpacks them.

use std::sync::Arc;

use shardwright_graph::{
    Attributes, BinaryOp, Builder, Collective, CollectiveKind, Combiner, ElementType, Op, SliceDim, Type, Value,
};
use shardwright_simulator::{Computation, Kernel};

use super::element::widened;
use super::nccl::data_type;
use super::routine::{ALIGNMENT, bytes};

/// The exchange of one operand.
pub(super) struct Leg {
    pub kind: CollectiveKind,
    pub members: usize,
    /// What one member sends to another.
    pub message: Type,
    /// Puts the operand's messages one after another in an outbox, if they are not so already.
    pub pack: Option<Computation>,
    /// Makes the result from an inbox with the message of each member, if that is not the result already.
    pub unpack: Option<Computation>,
}

/// Some bytes from one member to another, with their offsets in what the one sends and the other receives.
pub(super) struct Message {
    pub ranks: [usize; 2],
    pub offsets: [u64; 2],
}

/// The leg of each operand, unless the collective is ragged, and so has a computation of its own.
pub(super) fn legs(Collective { kind, groups }: Collective, kernel: &Kernel) -> Option<Vec<Leg>> {
    if matches!(kind, CollectiveKind::AllToAll { .. }) && kernel.computation.is_some() {
        return None;
    }
    let members = groups.size();
    let leg = |&operand: &Type| {
        let (message, pack) = match kind {
            CollectiveKind::ReduceScatter(dim, _) | CollectiveKind::AllToAll { split: dim, .. } => {
                let message = operand.with_size(dim, operand.shape()[dim] / members);
                (message, swapping(message, dim, members, [0, 1]))
            }
            _ => (operand, None),
        };
        let unpack = match kind {
            CollectiveKind::AllGather(dim) | CollectiveKind::AllToAll { concat: dim, .. } => {
                swapping(message, dim, members, [1, 0])
            }
            CollectiveKind::AllReduce(combiner) | CollectiveKind::ReduceScatter(_, combiner) => {
                Some(combining(message, members, combiner, kernel.computation.as_ref()))
            }
            CollectiveKind::Broadcast | CollectiveKind::Permute(_) => None,
        };
        Leg { kind, members, message, pack, unpack }
    };
    Some(kernel.arguments[..kernel.arguments.len() / 2].iter().map(leg).collect())
}

impl Leg {
    /// The messages within one group.
    pub fn messages(&self) -> Vec<Message> {
        let (size, ranks) = (bytes(self.message), 0..self.members);
        let whole = |sender, receiver| Message { ranks: [sender, receiver], offsets: [0, 0] };
        let step = match self.kind {
            CollectiveKind::Broadcast => return ranks.map(|receiver| whole(0, receiver)).collect(),
            CollectiveKind::Permute(pairs) => return pairs.iter().map(|&(from, to)| whole(from, to)).collect(),
            CollectiveKind::AllGather(_) | CollectiveKind::AllReduce(_) => 0,
            CollectiveKind::ReduceScatter(..) | CollectiveKind::AllToAll { .. } => size,
        };
        let message = |from, to| Message { ranks: [from, to], offsets: [to as u64 * step, from as u64 * size] };
        ranks.clone().flat_map(|from| ranks.clone().map(move |to| message(from, to))).collect()
    }

    /// Those that pack and unpack.
    pub fn computations(&self) -> impl Iterator<Item = &Computation> {
        self.pack.iter().chain(&self.unpack)
    }

    /// Whether it is a sum that NCCL can form.
    pub fn is_plain_sum(&self) -> bool {
        const SUM: Combiner = Combiner::Binary(BinaryOp::Add);
        matches!(self.kind, CollectiveKind::AllReduce(SUM) | CollectiveKind::ReduceScatter(_, SUM))
            && self.message.quantization().is_none()
            && data_type(self.message.element()).is_some()
    }

    /// The bytes of its outbox and of its inbox.
    pub fn boxes(&self, has_nccl: bool) -> [u64; 2] {
        let received = if has_nccl && self.is_plain_sum() { 1 } else { self.members };
        [(&self.pack, self.members), (&self.unpack, received)].map(|(kernel, messages)| {
            kernel.as_ref().map_or(0, |_| (messages as u64 * bytes(self.message)).next_multiple_of(ALIGNMENT))
        })
    }
}

/// Changes between messages that are joined along `dim` and messages that follow each other. The input has the
/// dimensions before `dim`, and the members, in this `order`.
fn swapping(message: Type, dim: usize, members: usize, order: [usize; 2]) -> Option<Computation> {
    let sizes = [message.shape()[..dim].iter().product(), members];
    let shape = [sizes[order[0]], sizes[order[1]], message.shape()[dim..].iter().product()];
    (!sizes.contains(&1)).then(|| {
        let mut b = Builder::new();
        let input = b.parameter(Type::new(&shape, message.element()));
        let output = b.transpose(input, &[1, 0, 2]);
        Computation(Arc::new(b.finish(&[output])))
    })
}

/// Combines the members' messages in the order of their ranks.
fn combining(message: Type, members: usize, combiner: Combiner, function: Option<&Computation>) -> Computation {
    let (mut b, own) = (Builder::new(), message.element());
    let element: ElementType = if combiner == Combiner::Binary(BinaryOp::Add) { widened(own) } else { own };
    let inbox = b.parameter(Type::new(&[members, message.elements()], own));
    let mut term = |start| {
        let row = b.slice_dim(inbox, 0, SliceDim { start, stride: 1 }, 1);
        b.convert(row, element)
    };
    let (first, rest): (Value, Vec<_>) = (term(0), (1..members).map(term).collect());
    let total = rest.into_iter().fold(first, |total, term| match (combiner, function) {
        (Combiner::Binary(op), _) => b.binary(op, total, term),
        (Combiner::Region, Some(Computation(region))) => {
            b.node(Op::Map, &[total, term], &[b.ty(term)], vec![region.as_ref().clone()], Attributes::EMPTY).get(0)
        }
        _ => term,
    });
    let total = b.convert(total, own);
    Computation(Arc::new(b.finish(&[total])))
}
