//! What a term costs, in bytes of memory traffic that take the same time.

use egg::Id;
use shardwright_cluster::Cluster;
use shardwright_graph::Op;

use crate::egraph::{Graph, Term};
use crate::rules::MERGE_SIBLINGS;

/// Whole numbers, so that a sum does not depend on its order and ties are exact.
pub(super) type Cost = i128;

/// What any op costs, so that the fewest ops win among equals.
const PER_OP: Cost = 64;

/// Far more than any real op costs, and far from overflow.
const MAX_COMPUTE: f64 = 1e28;

/// The [`cost`] of a term, with the reshard that it may bring.
///
/// Shardings are not known yet, so merged products are charged for the worst. If their weights are sharded along the
/// joined dimension, the concatenation and each slice are an exchange between all devices. If they are replicated, each
/// device makes the whole concatenation.
pub(super) fn cost_of(graph: &Graph, id: Id, cluster: &Cluster) -> Cost {
    let term = &graph.terms()[usize::from(id)];
    let (own, devices) = (cost(graph, term, cluster), cluster.devices());
    let is_seam = matches!(term.op, Op::Concatenate(_) | Op::Slice(_));
    if devices == 1 || !is_seam || graph.provenance_of(id).rule != Some(MERGE_SIBLINGS) {
        return own;
    }
    let network = &cluster.chip().interconnect;
    let seconds = term.ty.bytes() as f64 / network.link.bytes_per_second + devices as f64 * network.collective_seconds;
    let copies = if matches!(term.op, Op::Slice(_)) { 1 } else { devices as Cost };
    (own + as_bytes(seconds, cluster)).max(own * copies)
}

pub(super) fn cost(graph: &Graph, term: &Term, cluster: &Cluster) -> Cost {
    let read = || term.operands.iter().map(|&operand| Cost::from(graph.ty(operand).bytes())).sum::<Cost>();
    let written = Cost::from(term.ty.bytes());
    let as_bytes = |seconds: f64| as_bytes(seconds, cluster);
    match &term.op {
        Op::Parameter => 0,
        Op::Constant(_) | Op::Iota(_) | Op::Reshape => PER_OP,
        // The users of a broadcast read its operand.
        Op::Broadcast(_) => PER_OP + read(),
        // A product's kernel takes in a reduction of its result.
        Op::Reduce(..) if graph.members(term.operands[0]).iter().any(|it| matches!(it.op, Op::Dot(_))) => {
            PER_OP + written
        }
        Op::Slice(_) | Op::DynamicSlice => PER_OP + 2 * written,
        Op::Gather(_) => PER_OP + 2 * written + Cost::from(graph.ty(term.operands[1]).bytes()),
        Op::Dot(dot) => {
            let lhs = graph.ty(term.operands[0]);
            let terms: f64 = dot.contracting[0].iter().map(|&dim| lhs.shape()[dim] as f64).product();
            let seconds = cluster.matmul_seconds(2.0 * terms * term.ty.elements() as f64, lhs.element());
            PER_OP + read() + written + as_bytes(seconds)
        }
        Op::Collective(collective) => {
            PER_OP + read() + written + as_bytes(cluster.collective_seconds(collective, read() as u64))
        }
        _ => PER_OP + read() + written,
    }
}

fn as_bytes(seconds: f64, cluster: &Cluster) -> Cost {
    (seconds * cluster.chip().memory.sustained_bytes_per_second()).min(MAX_COMPUTE) as Cost
}
