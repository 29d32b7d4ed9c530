//! Matrix FLOPs and bytes sent by one device in one run.
//!
//! A loop's body counts once for each trip and its condition once more. A choice counts as the branch that sends the
//! most, or else computes the most. Collectives count as [`CollectiveKind::bytes_sent`] says.

use std::collections::BTreeSet;

use super::loops::{counted_loop_in, stated_trips};
use super::role::is_uncosted;
use super::scope::Scope;
use super::{Work, as_all_to_all, matrix_flops};
use crate::{Collective, CollectiveKind, Groups, Node, Op, Region, Shape};

/// What one device computes and sends.
#[derive(Clone, Debug, Default)]
pub struct Counts<'a> {
    /// Two for each multiply-add of a matrix product or convolution.
    pub matmul_flops: f64,
    /// The same for ragged products, fused kernels and custom calls with a cost.
    pub kernel_flops: f64,
    /// The bytes that all collectives send.
    pub bytes_sent: f64,
    /// Each collective, in program order.
    pub collectives: Vec<CollectiveCount<'a>>,
    /// The ops whose cost is unknown, and the loops without a trip count, which are counted once.
    pub uncosted: Vec<&'a Node>,
}

/// One collective op, over all the times that it runs.
#[derive(Clone, Copy, Debug)]
pub struct CollectiveCount<'a> {
    /// The op.
    pub node: &'a Node,
    /// What it exchanges, and among whom.
    pub collective: Collective,
    /// The number of times that it runs.
    pub times: u64,
    /// The size of its operands.
    pub operand_bytes: u64,
    /// The bytes that it sends in all of its runs.
    pub bytes_sent: f64,
}

/// Counts `region` and all regions within it.
pub fn count(region: &Region) -> Counts<'_> {
    let mut counts = Counts::default();
    counts.add_region(&Scope::new(region), region, 1);
    counts
}

impl<'a> Counts<'a> {
    fn add_region(&mut self, scope: &Scope, region: &'a Region, times: u64) {
        for (_, node) in region.nodes() {
            match &node.op {
                Op::Dot(_) | Op::Convolution(_) => self.matmul_flops += times as f64 * matrix_flops(region, node),
                Op::RaggedDot(_) => self.kernel_flops += times as f64 * matrix_flops(region, node),
                Op::Composite(_) if let Some(work) = Work::of_attention(region, node) => {
                    self.kernel_flops += times as f64 * work.matrix_flops;
                }
                Op::CustomCall(_) if let Some(work) = Work::stated(region, node) => {
                    self.kernel_flops += times as f64 * work.matrix_flops;
                }
                Op::CustomCall(_) if let Some((collective, sent)) = as_all_to_all(region, node) => {
                    self.add_collective(scope, node, collective, sent.bytes(), times);
                }
                Op::Collective(collective) => {
                    let operand_bytes = super::role::total_bytes(region, node.operands.iter().copied());
                    self.add_collective(scope, node, **collective, operand_bytes, times);
                }
                Op::While => {
                    let trips =
                        counted_loop_in(scope, node).map(|counted| counted.trips).or_else(|| stated_trips(node));
                    self.uncosted.extend(trips.is_none().then_some(node));
                    let trips = trips.unwrap_or(1);
                    for (inner, runs) in node.regions.iter().zip([trips.saturating_add(1), trips]) {
                        self.add_region(&scope.enter(node, inner), inner, times.saturating_mul(runs));
                    }
                }
                Op::Case
                | Op::Composite(_)
                | Op::Manual(_)
                | Op::Launch(_)
                | Op::Replicate(_)
                | Op::ParallelExecute(_) => {
                    self.add_costliest_region(scope, node, times);
                }
                op if is_uncosted(op) => self.uncosted.push(node),
                _ => {}
            }
        }
    }

    fn add_costliest_region(&mut self, scope: &Scope, node: &'a Node, times: u64) {
        let mut costliest = Self::default();
        for inner in &node.regions {
            let mut counts = Self::default();
            counts.add_region(&scope.enter(node, inner), inner, times);
            self.uncosted.append(&mut counts.uncosted);
            let cost = |counts: &Self| (counts.bytes_sent, counts.matmul_flops, counts.kernel_flops);
            if cost(&counts) > cost(&costliest) {
                costliest = counts;
            }
        }
        self.matmul_flops += costliest.matmul_flops;
        self.kernel_flops += costliest.kernel_flops;
        self.bytes_sent += costliest.bytes_sent;
        self.collectives.append(&mut costliest.collectives);
    }

    fn add_collective(
        &mut self,
        scope: &Scope,
        node: &'a Node,
        collective: Collective,
        operand_bytes: u64,
        times: u64,
    ) {
        let mut sent = collective.kind.bytes_sent(collective.groups.size(), operand_bytes);
        if let CollectiveKind::AllReduce(_) = collective.kind {
            // Compilers turn it into a reduce-scatter over the pieces and an all-reduce of one, which saves the gather.
            let pieces = pieces_kept(scope, node, collective.groups).unwrap_or(1) as f64;
            sent -= (pieces - 1.0) / pieces * operand_bytes as f64;
        }
        let bytes_sent = sent.round() * times as f64;
        self.bytes_sent += bytes_sent;
        self.collectives.push(CollectiveCount { node, collective, times, operand_bytes, bytes_sent });
    }
}

/// The number of different pieces that the members of a group keep of an all-reduce whose only user slices it.
fn pieces_kept(scope: &Scope, all_reduce: &Node, groups: Groups) -> Option<usize> {
    let region = scope.region;
    let mut whole = (all_reduce.results.len() == 1).then(|| all_reduce.result())?;
    let slice = loop {
        let mut users = region.users(whole);
        let (Some((user, 0)), None) = (users.next(), users.next()) else { return None };
        match region[user].op {
            Op::Reshape | Op::DynamicSlice if region.outputs().contains(&whole) => return None,
            Op::Reshape => whole = region[user].result(),
            Op::DynamicSlice => break &region[user],
            _ => return None,
        }
    };
    let (whole, piece) = (region.ty(whole), region.ty(slice.result()));
    let starts = |rank: usize| {
        let start = |(dim, &start)| {
            let room: usize = whole.shape()[dim] - piece.shape()[dim];
            Some(scope.integer(start, Some(groups.first_member(rank)))?.clamp(0, room as i128) as usize)
        };
        (0usize..).zip(&slice.operands[1..]).map(start).collect::<Option<Shape>>()
    };
    let pieces = (0..groups.size()).map(starts).collect::<Option<BTreeSet<_>>>()?.len();
    let tiles = piece.bytes().saturating_mul(pieces as u64) <= whole.bytes() && groups.size().is_multiple_of(pieces);
    tiles.then_some(pieces)
}
