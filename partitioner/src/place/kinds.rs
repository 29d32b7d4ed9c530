//! Which kind of device runs each op of a program that splits nothing.
//!
//! The sum of all times is made least: each op's roofline on its kind, and one transfer of a value to each other kind
//! that reads it. Arguments and results are held wherever they are needed.

use cranelift_entity::{EntityRef, SecondaryMap};
use shardwright_cluster::Cluster;
use shardwright_graph::analysis::{Work, expected_trips};
use shardwright_graph::*;

use super::cut::Problem;
use super::hosts::is_for_host;
use super::survey::{Roles, cluster_name};

/// `region` with the ops that are cheaper to repeat than to send repeated, and for each of its nodes the position of
/// the first device of its kind.
pub fn choose(region: &Region, roles: &Roles, cluster: &Cluster) -> (Region, Vec<usize>) {
    let firsts: Vec<_> = cluster.groups().map(|(positions, _)| positions.start).collect();
    let link = cluster.link(DeviceSet::only([firsts[0]]), DeviceSet::only([firsts[1]]));
    let transfer = |value: Value| picoseconds(link.seconds(region.ty(value).bytes()));
    let mut members = vec![Vec::new(); region.value_bound()];
    for (id, node) in roles.ops(region) {
        let made = roles.sources(region, node).filter(|&source| roles.is_op(region[source].node));
        made.chain(node.results.iter()).for_each(|value| members[value.index()].push(roles.leader(id).index()));
    }
    let nets = members.into_iter().enumerate().filter(|(_, items)| items.len() > 1);
    let problem = Problem {
        costs: cluster.groups().map(|(_, group)| costs_on(region, roles, group)).collect(),
        nets: nets.map(|(value, items)| (items, transfer(Value::new(value)))).collect(),
    };
    let labels = problem.solve();
    let homes: Vec<_> = (0..labels.len()).map(|at| labels[roles.leader(NodeId::new(at)).index()]).collect();
    let runs: Vec<_> = (0..firsts.len())
        .map(|kind| ops_of_kind(region, roles, |id| homes[id.index()] == kind, &problem.costs[kind], transfer))
        .collect();
    let (repeated, kinds) = repeat(region, &homes, &runs);
    (repeated, kinds.into_iter().map(|kind| firsts[kind]).collect())
}

/// What each leader takes on one device of `group`. What the device cannot run is done by its host, there and back.
fn costs_on(region: &Region, roles: &Roles, group: &Cluster) -> Vec<u64> {
    let (host, mut costs) = (group.host(DeviceSet::ALL), vec![0u64; region.node_bound()]);
    for (id, node) in roles.ops(region) {
        let time = if is_for_host(region, node, group) {
            let moved = roles.sources(region, node).chain(node.results.iter());
            let transfers = moved.map(|value| group.chip().host.seconds(region.ty(value).bytes()));
            seconds(region, node, &host) + transfers.sum::<f64>()
        } else {
            seconds(region, node, group)
        };
        let cost = &mut costs[roles.leader(id).index()];
        *cost = cost.saturating_add(picoseconds(time));
    }
    costs
}

fn seconds(region: &Region, node: &Node, device: &Cluster) -> f64 {
    let inner = node.regions.iter().map(|inner| inner.nodes().map(|(_, node)| seconds(inner, node, device)).sum());
    match node.op {
        Op::Parameter | Op::Constant(_) | Op::Broadcast(_) | Op::Reshape | Op::ShardingConstraint => 0.0,
        Op::While => expected_trips(region, node).unwrap_or(1) as f64 * inner.sum::<f64>(),
        Op::Composite(composite) if composite.rule.is_none() => inner.sum(),
        Op::Case => inner.fold(0.0, f64::max),
        _ => device.roofline_seconds(&Work::of_op(region, node)),
    }
}

/// For each node, whether one kind runs it: those at home there, and those that it repeats to save a transfer.
fn ops_of_kind(
    region: &Region,
    roles: &Roles,
    is_home: impl Fn(NodeId) -> bool,
    costs: &[u64],
    transfer: impl Fn(Value) -> u64,
) -> Vec<bool> {
    let (mut prices, mut is_worth) = (SecondaryMap::<Value, u64>::new(), vec![false; region.node_bound()]);
    for (id, node) in roles.ops(region).filter(|&(id, _)| !is_home(id)) {
        let is_repeatable = node.results.len() == 1 && !node.has_effects() && cluster_name(node).is_none();
        let again =
            roles.sources(region, node).map(|source| prices[source]).fold(costs[id.index()], u64::saturating_add);
        is_worth[id.index()] = is_repeatable && again < transfer(node.result());
        node.results
            .iter()
            .for_each(|result| prices[result] = if is_worth[id.index()] { again } else { transfer(result) });
    }
    let mut runs = vec![false; region.node_bound()];
    for (id, node) in region.nodes().rev() {
        // A light op is copied too, so that it reads this kind's copy of its operand.
        runs[id.index()] |= is_home(id) && roles.is_op(id);
        for producer in node.operands.iter().map(|&operand| region[operand].node) {
            let is_light = !roles.is_op(producer) && region[producer].op != Op::Parameter;
            runs[producer.index()] |= runs[id.index()] && (is_light || is_worth[producer.index()]);
        }
    }
    runs
}

/// A copy of each node at home and on each other kind that runs it, with the kind of each copy.
fn repeat(region: &Region, homes: &[usize], runs: &[Vec<bool>]) -> (Region, Vec<usize>) {
    let (mut b, mut kinds) = (Builder::with_capacity(region.node_count()), Vec::new());
    let mut copies = vec![ValueMap::new(); runs.len()];
    for (id, node) in region.nodes() {
        let home = homes[id.index()];
        for kind in [home].into_iter().chain((0..runs.len()).filter(|&kind| kind != home && runs[kind][id.index()])) {
            let operands: ValueList = node.operands.iter().map(|&operand| copies[kind][operand]).collect();
            let results = b.copy(region, node, &operands, node.regions.to_vec());
            kinds.push(kind);
            let readers = if kind == home { &mut copies[..] } else { &mut copies[kind..=kind] };
            for map in readers {
                map.bind(node.results.iter(), results.iter());
            }
        }
    }
    let outputs = region.outputs().iter().map(|&output| copies[homes[region[output].node.index()]][output]);
    let mut repeated = b.finish(&outputs.collect::<ValueList>());
    repeated.remove_dead();
    (repeated, kinds)
}

fn picoseconds(seconds: f64) -> u64 {
    (seconds * 1e12) as u64
}
