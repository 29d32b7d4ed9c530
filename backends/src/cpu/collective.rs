//! A collective as one kernel for a whole group, which reads each member's operand and writes each member's result.

use shardwright_graph::{Builder, CollectiveKind, Combiner, ElementType, SliceDim, Type, Value};

use super::compile::Compiled;

/// A larger group would need a kernel of more parts than it is worth.
const MOST_MEMBERS: usize = 64;

/// The kernel for one operand of type `sent`, unless the interpreter is to do it.
pub fn kernel(kind: CollectiveKind, members: usize, sent: Type) -> Option<Compiled> {
    (members <= MOST_MEMBERS).then_some(())?;
    let mut b = Builder::new();
    let operands: Vec<_> = (0..members).map(|_| b.parameter(sent)).collect();
    let shares = |b: &mut Builder, dim: usize, rank: usize| -> Vec<Value> {
        let size = sent.shape()[dim] / members;
        operands.iter().map(|&it| b.slice_dim(it, dim, SliceDim { start: rank * size, stride: 1 }, size)).collect()
    };
    let combine = |b: &mut Builder, terms: &[Value], combiner: Combiner| {
        let Combiner::Binary(op) = combiner else { return None };
        let element = sent.element();
        let wide = if element.is_float() && element.bits() < 32 { ElementType::F32 } else { element };
        let terms: Vec<_> = terms.iter().map(|&term| b.convert(term, wide)).collect();
        let total = terms.into_iter().reduce(|total, term| b.binary(op, total, term))?;
        Some(b.convert(total, element))
    };
    let results = match kind {
        CollectiveKind::AllReduce(combiner) => {
            let total = combine(&mut b, &operands, combiner)?;
            return Compiled::new(&b.finish(&vec![total; members])).filter(|kernel| kernel.scratch.is_empty());
        }
        CollectiveKind::AllGather(dim) => vec![b.concatenate(&operands, dim); members],
        CollectiveKind::ReduceScatter(dim, combiner) => {
            let result = |rank| {
                let terms = shares(&mut b, dim, rank);
                combine(&mut b, &terms, combiner)
            };
            (0..members).map(result).collect::<Option<_>>()?
        }
        CollectiveKind::AllToAll { split, concat } => {
            let result = |rank| {
                let parts = shares(&mut b, split, rank);
                b.concatenate(&parts, concat)
            };
            (0..members).map(result).collect()
        }
        CollectiveKind::Broadcast => vec![operands[0]; members],
        CollectiveKind::Permute(pairs) => {
            let mut received = vec![b.fill_integer(0, sent); members];
            pairs.iter().for_each(|&(sender, receiver)| received[receiver] = operands[sender]);
            received
        }
    };
    Compiled::apart(&b.finish(&results)).filter(|kernel| kernel.scratch.is_empty())
}
