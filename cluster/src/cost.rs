//! Closed-form times. None allocates, and none loops over the devices along an axis.
//!
//! A collective is a fixed cost, the latency of its longest path, and the time of its busiest link. It runs in one
//! phase for each fabric that it crosses, with the farthest carrying the least. On a TPU the phases follow each
//! other, and on other chips they are pipelined. GPUs follow NCCL instead.

use shardwright_graph::analysis::{Products, Work};
use shardwright_graph::{Collective, CollectiveKind, ElementType, Groups, Precision};
use smallvec::SmallVec;

use crate::{ChipKind, Cluster, Fabric, Span};

/// A permute is judged by about this many of its pairs.
const SAMPLED_PAIRS: usize = 32;

impl Cluster {
    /// The time of one collective, with nothing else on the links, when each device holds `operand_bytes`.
    pub fn collective_seconds(&self, collective: &Collective, operand_bytes: u64) -> f64 {
        let Collective { kind, groups } = *collective;
        let (members, bytes) = (groups.size(), operand_bytes as f64);
        let interconnect = &self.chip().interconnect;
        if members <= 1 {
            return 0.0;
        }
        if self.is_ideal() {
            return kind.bytes_sent(members, operand_bytes) / interconnect.link.bytes_per_second;
        }
        let moving = match kind {
            _ if self.uses_nccl() => self.nccl_seconds(collective, bytes),
            CollectiveKind::AllGather(_) => self.ring_seconds(&self.spans(groups), bytes * members as f64),
            CollectiveKind::ReduceScatter(..) => self.ring_seconds(&self.spans(groups), bytes),
            // A reduce-scatter, or a scatter, and then an all-gather.
            CollectiveKind::AllReduce(_) | CollectiveKind::Broadcast => {
                2.0 * self.ring_seconds(&self.spans(groups), bytes)
            }
            CollectiveKind::AllToAll { .. } => self.all_to_all_seconds(&self.spans(groups), bytes),
            CollectiveKind::Permute(pairs) => self.permute_seconds(groups, &pairs, bytes),
        };
        interconnect.collective_seconds + moving
    }

    /// How the chip's matrix products are made.
    pub fn products(&self) -> Products {
        if self.chip().kind == ChipKind::Gpu { Products::Library } else { Products::Generated }
    }

    /// The share of a GPU's multiprocessors that run a collective's thread blocks while it is under way.
    pub fn collective_multiprocessors(&self) -> f64 {
        crate::nccl::CHANNELS / self.chip().vector.count as f64
    }

    /// Whether the core can run no kernel while `collective` is under way. Between slices, the hosts do the sums.
    pub fn holds_core(&self, collective: &Collective) -> bool {
        let is_in_slice = |span: &Span| self.dimensions[span.dimension].fabric != Fabric::Network;
        self.chip().interconnect.reduces_on_core
            && matches!(collective.kind, CollectiveKind::AllReduce(_) | CollectiveKind::ReduceScatter(..))
            && self.spans(collective.groups).iter().any(is_in_slice)
    }

    /// The time of `flops` of matrix products on operands of `element`, at the sustained rate.
    pub fn matmul_seconds(&self, flops: f64, element: ElementType) -> f64 {
        let element = if self.is_ideal() { element.real() } else { element };
        flops / (self.chip().peak_flops(element) * self.chip().matrix.sustained)
    }

    /// The time of one kernel, from [`Work::of_op`] or a fusion group: its fixed cost, and the longest of what its
    /// matrix units, its vector units and its memory need.
    pub fn roofline_seconds(&self, work: &Work) -> f64 {
        if let Some(seconds) = work.stated_seconds {
            return seconds;
        }
        let [matrix, vector, memory] = self.unit_seconds(work);
        if self.is_ideal() {
            matrix + memory
        } else {
            self.chip().least_kernel_seconds() + memory.max(matrix.max(vector))
        }
    }

    /// How long the matrix units, the vector units and the memory each need for `work`, at their sustained rates.
    pub fn unit_seconds(&self, work: &Work) -> [f64; 3] {
        let chip = self.chip();
        let memory = work.bytes_moved() as f64 / chip.memory.sustained_bytes_per_second();
        let (element, precision) = work.matrix_operands.unwrap_or((ElementType::BF16, Precision::Default));
        if self.is_ideal() {
            return [self.matmul_seconds(work.matrix_flops, element), 0.0, memory];
        }
        let matrix = work.matrix_flops / (chip.matrix.flops_per_cycle(element, precision) * chip.matrix.sustained);
        [matrix / chip.clock_hz, chip.vector.cycles(work) / chip.clock_hz, memory]
    }

    /// An all-gather into, or a reduce-scatter from, a buffer of `bytes`.
    fn ring_seconds(&self, spans: &[Span], mut bytes: f64) -> f64 {
        let side = |spans: &[Span]| {
            (spans.iter().map(|span| span.size).product(), self.dimensions[spans[0].dimension].bandwidth(&spans[0]))
        };
        let mut busiest = 0.0;
        for phase in self.phases(spans) {
            let sides: SmallVec<[(usize, f64); 3]> =
                phase.chunk_by(|a, b| a.dimension == b.dimension).map(side).collect();
            let each = sides.iter().zip(ring_shares(&sides));
            let each = each.map(|(&(members, bandwidth), share)| share * (1.0 - 1.0 / members as f64) / bandwidth);
            busiest = self.and_then(busiest, bytes * each.fold(0.0, f64::max));
            bytes /= sides.iter().map(|&(members, _)| members as f64).product::<f64>();
        }
        self.latency(spans) + busiest
    }

    /// The whole operand crosses each dimension. In a torus the busiest link is the one between two halves.
    fn all_to_all_seconds(&self, spans: &[Span], bytes: f64) -> f64 {
        let seconds = |span: &Span| {
            let dimension = &self.dimensions[span.dimension];
            let parts = match dimension.fabric {
                Fabric::Torus => span.size / 2 * span.size.div_ceil(2),
                _ => span.size - 1,
            };
            bytes * parts as f64 / span.size as f64 / dimension.bandwidth(span)
        };
        let phases = self.phases(spans).map(|phase| phase.iter().map(seconds).fold(0.0, f64::max));
        self.latency(spans) + phases.fold(0.0, |before, phase| self.and_then(before, phase))
    }

    /// The spans of each fabric.
    fn phases<'a>(&self, spans: &'a [Span]) -> impl Iterator<Item = &'a [Span]> {
        spans.chunk_by(|a, b| self.dimensions[a.dimension].fabric == self.dimensions[b.dimension].fabric)
    }

    /// The time of two phases on different fabrics.
    fn and_then(&self, first: f64, second: f64) -> f64 {
        if self.chip().kind == ChipKind::Tpu { first + second } else { first.max(second) }
    }

    /// A link carries as many messages as the mean message takes hops in its direction, and at least one for each
    /// of the groups that share it.
    fn permute_seconds(&self, groups: Groups, pairs: &[(usize, usize)], bytes: f64) -> f64 {
        let sample = sample(pairs);
        let share = pairs.len() as f64 / (groups.size() * sample.len().max(1)) as f64;
        let (mut loads, mut latency) = ([[0; 2]; 5], 0.0f64);
        for (from, to) in sample.map(|&(from, to)| (groups.first_member(from), groups.first_member(to))) {
            let mut path = 0.0;
            for (dimension, load) in self.dimensions.iter().zip(&mut loads) {
                let hops = dimension.hops(from, to);
                load[usize::from(hops < 0)] += hops.unsigned_abs();
                path += hops.unsigned_abs() as f64 * dimension.link.latency_seconds;
            }
            latency = latency.max(path);
        }
        let spans = self.spans(groups);
        let used = self.dimensions.iter().enumerate().zip(loads).filter(|&(_, load)| load != [0, 0]);
        let seconds = used.map(|((at, dimension), [forwards, backwards])| {
            let span = spans.iter().find(|span| span.dimension == at && dimension.fabric == Fabric::Torus);
            let sharing = span.map_or(1, |span| span.stride);
            bytes * (forwards.max(backwards) as f64 * share).max(sharing as f64) / dimension.link.bytes_per_second
        });
        latency + seconds.fold(0.0, f64::max)
    }

    fn latency(&self, spans: &[Span]) -> f64 {
        let seconds = |span: &Span| {
            let dimension = &self.dimensions[span.dimension];
            let hops = match dimension.fabric {
                Fabric::Torus if span.wraps => span.size / 2 * span.stride,
                Fabric::Torus => (span.size - 1) * span.stride,
                Fabric::Chip | Fabric::Switch => span.size - 1,
                // Between slices, small messages go by a tree.
                Fabric::Network => span.size.next_power_of_two().ilog2() as usize,
            };
            hops as f64 * dimension.link.latency_seconds
        };
        spans.iter().map(seconds).sum()
    }
}

/// The pairs by which a permute is judged.
pub(crate) fn sample(pairs: &[(usize, usize)]) -> impl ExactSizeIterator<Item = &(usize, usize)> {
    // An odd step does not fall in with dimensions whose sizes are powers of two.
    pairs.iter().step_by((pairs.len() / SAMPLED_PAIRS) | 1)
}

/// How much of a buffer goes round each of the `sides` of a grid, which are given by their members and bandwidths.
///
/// The buffer is cut in proportion to the bandwidths, so that all links work at once. Each part starts on its own side
/// and takes the others in turn, smaller at every one.
pub fn ring_shares(sides: &[(usize, f64)]) -> SmallVec<[f64; 3]> {
    let total: f64 = sides.iter().map(|&(_, bandwidth)| bandwidth).sum();
    let mut shares = SmallVec::from_elem(0.0, sides.len());
    for (first, &(_, bandwidth)) in sides.iter().enumerate() {
        let mut part = bandwidth / total;
        for at in (first..sides.len()).chain(0..first) {
            shares[at] += part;
            part /= sides[at].0 as f64;
        }
    }
    shares
}
