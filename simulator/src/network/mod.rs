//! The flow model: messages routed over directed links, which they share max-min fairly.
//!
//! One device stands for all as long as every group meets the same links in the same way. Flows time the rest:
//! permutes in a torus, groups that cut across the topology, and sends between regions. They also give the delay that
//! slow links, a fat tree or a device order add to any collective.

mod links;
mod patterns;
mod sharing;
#[cfg(test)]
mod tests;
mod traffic;

use cranelift_entity::{EntitySet, PrimaryMap};
use links::Links;
use patterns::{Cost, Crossing, Motion, Pattern};
use rustc_hash::FxHashMap;
use shardwright_cluster::{Cluster, Fabric, Link};
use shardwright_graph::{Collective, CollectiveKind, DeviceSet};
use smallvec::SmallVec;
use traffic::Traffic;

use crate::{Exchange, KernelId, KernelTime, Machine, Program};

/// The way from each device of `from` to the one of the same rank in `to`, when all of them send at once. The cluster
/// must be of like chips.
pub fn routed_link(cluster: &Cluster, from: DeviceSet, to: DeviceSet) -> Link {
    let links = Links::actual(cluster);
    let devices = |set: DeviceSet| set.runs(cluster.devices()).flatten().map(|position| links.device_at(position));
    let mut traffic = Traffic::new(&links);
    let latency_seconds = patterns::messages(&mut traffic, devices(from).zip(devices(to)));
    Link { bytes_per_second: traffic.time().0.recip(), latency_seconds }
}

/// Corrects the `times` of the collectives for which one device cannot stand for all.
pub(crate) fn retime(program: &Program, machine: &Machine, times: &mut PrimaryMap<KernelId, KernelTime>) {
    let cluster = machine.cluster;
    let (mut actual, mut uniform) = (Router::new(Links::actual(cluster)), Router::new(Links::uniform(cluster)));
    let mut seen = EntitySet::new();
    for &Exchange { collective, operand_bytes: bytes, ref launch } in program.exchanges.values() {
        let Some(collective) = collective.filter(|collective| collective.groups.size() > 1) else { continue };
        if !seen.insert(launch.kernel) {
            continue;
        }
        let is_routed = !cluster.is_ideal() && (cluster.routes_all_chips() || !is_symmetric(cluster, collective));
        if !is_routed && cluster.is_uniform() {
            continue;
        }
        let (time, cost) = (&mut times[launch.kernel], actual.cost(collective, bytes));
        let seconds = if is_routed {
            cluster.chip().interconnect.collective_seconds + cost.seconds(bytes)
        } else {
            // The kernel knows of protocols and of waits between steps, so the flows only give the difference.
            let (now, then) = (cost.seconds(bytes), uniform.cost(collective, bytes).seconds(bytes));
            let own = machine.seconds(time.cycles);
            match now / then {
                ratio if ratio > 1.0 + 1e-9 => own + now - then,
                ratio if ratio < 1.0 - 1e-9 => own * ratio,
                _ => continue,
            }
        };
        let busy = cost.busy.iter().map(|per_byte| machine.cycles(per_byte * bytes as f64));
        time.stretch(machine.cycles(seconds), busy);
    }
}

/// Whether the first group, by its spans alone, shows what every link carries.
fn is_symmetric(cluster: &Cluster, Collective { kind, groups }: Collective) -> bool {
    let is_exact = cluster.spans(groups).iter().all(|span| span.exact);
    match has(cluster, Fabric::Torus) {
        true => is_exact && !matches!(kind, CollectiveKind::Permute(_)),
        // On one switch any devices are like any others.
        false => is_exact || !has(cluster, Fabric::Network),
    }
}

fn has(cluster: &Cluster, fabric: Fabric) -> bool {
    cluster.dimensions().iter().any(|dimension| dimension.fabric == fabric)
}

/// Routes each pattern once, whatever its sizes.
struct Router<'a> {
    links: Links<'a>,
    known: FxHashMap<Pattern, SmallVec<[Cost; 2]>>,
}

impl<'a> Router<'a> {
    fn new(links: Links<'a>) -> Self {
        Self { links, known: FxHashMap::default() }
    }

    /// The cost of the algorithm that is fastest for `bytes`.
    fn cost(&mut self, collective: Collective, bytes: u64) -> Cost {
        let (links, (pattern, size, times)) = (&self.links, Pattern::of(collective));
        let costs = self.known.entry(pattern).or_insert_with(|| {
            let tree = (pattern.motion == Motion::Spread && links.cluster.slices() > 2).then_some(Crossing::Tree);
            [Crossing::Ring].into_iter().chain(tree).map(|way| patterns::cost(links, pattern, way)).collect()
        });
        let scaled = costs.iter().map(|cost| cost.scaled(size, times));
        scaled.min_by(|a, b| a.seconds(bytes).total_cmp(&b.seconds(bytes))).expect("there is always a ring")
    }
}
