use proptest::prelude::*;
use shardwright_cluster::Cluster;
use shardwright_graph::{Axis, BinaryOp, Collective, CollectiveKind, Combiner, DeviceSet, Groups};

use super::sharing::{Flow, fair_rates, last_end};
use super::{Links, Router, routed_link};

const GATHER: CollectiveKind = CollectiveKind::AllGather(0);
const REDUCE: CollectiveKind = CollectiveKind::AllReduce(Combiner::Binary(BinaryOp::Add));
const EXCHANGE: CollectiveKind = CollectiveKind::AllToAll { split: 0, concat: 0 };

/// The time of one collective, with nothing else on the links, from the flows of all its groups.
fn routed_seconds(cluster: &Cluster, collective: Collective, operand_bytes: u64) -> f64 {
    let moving = Router::new(Links::actual(cluster)).cost(collective, operand_bytes).seconds(operand_bytes);
    cluster.chip().interconnect.collective_seconds + moving
}

/// A cluster of a preset, a shape and further lines of a cluster file.
fn cluster(preset: &str, shape: &[usize], more: &str) -> Cluster {
    Cluster::from_toml(&format!("format = 1\npreset = '{preset}'\nshape = {shape:?}\n{more}")).unwrap()
}

fn along(size: usize, stride: usize) -> Groups {
    Groups::Axes(Axis { stride, size }.into())
}

fn permute(pairs: &[(usize, usize)]) -> CollectiveKind {
    CollectiveKind::Permute(pairs.into())
}

/// `expected` is the time of the bytes alone, in units of the operand crossing one link of the outermost dimension.
#[track_caller]
fn check(cluster: &Cluster, kind: CollectiveKind, groups: Groups, expected: f64) {
    let seconds = routed_seconds(cluster, Collective { kind, groups }, 1 << 50);
    let crossings = seconds * cluster.dimensions()[0].link.bytes_per_second / (1u64 << 50) as f64;
    assert!((crossings - expected).abs() < 1e-5, "{crossings}");
}

#[test]
fn a_flow_takes_what_others_leave_and_speeds_up_when_they_end() {
    let flow = |bytes, links: &[usize]| Flow { bytes, route: links.iter().map(|&link| (link, 1.0)).collect() };
    let flows = [flow(1.0, &[0]), flow(1.0, &[0, 1]), flow(11.0, &[1])];
    assert_eq!(fair_rates(&flows.each_ref(), &[2.0, 4.0]), [1.0, 1.0, 3.0]);
    assert_eq!(last_end(&flows, &[2.0, 4.0]), 3.0);
}

#[test]
fn rings_use_both_ways_and_lines_cannot() {
    let torus = cluster("tpu-v5e", &[8, 16], "");
    check(&torus, GATHER, along(16, 1), 7.5);
    check(&torus, GATHER, along(8, 16), 7.0);
    check(&torus, GATHER, along(4, 4), 1.5 * 4.0);
    check(&torus, EXCHANGE, along(16, 1), 2.0);
    check(&torus, EXCHANGE, along(8, 16), 2.0);
}

#[test]
fn permutes_share_only_the_links_that_they_cross_the_same_way() {
    let line = cluster("tpu-v5e", &[1, 4], "");
    check(&line, permute(&[(0, 1), (1, 2), (2, 3), (3, 0)]), along(4, 1), 1.0);
    check(&line, permute(&[(0, 2), (1, 3), (2, 0), (3, 1)]), along(4, 1), 2.0);
    // The two cores of a chip share its links, so one that sends alone has twice its share.
    let cores = cluster("tpu-7x", &[1, 1, 2], "");
    check(&cores, permute(&[(0, 2)]), along(4, 1), 0.5);
    check(&cores, permute(&[(0, 2), (1, 3)]), along(4, 1), 1.0);
}

#[test]
fn listed_groups_and_device_orders_are_routed_where_they_lie() {
    let line = cluster("tpu-v5e", &[1, 4], "");
    check(&line, GATHER, along(2, 1), 1.0);
    check(&line, GATHER, Groups::from_lists(&[vec![0, 3], vec![1, 2]], 4), 2.0);
    check(&line.clone().with_device_order([0, 2, 1, 3].into()), GATHER, along(2, 1), 2.0);
    check(&line.with_device_order([0, 2, 1, 3].into()), GATHER, along(4, 1), 3.0);
    // An L of three chips is no grid, and the two of them here have no link in common.
    let corners = Groups::from_lists(&[vec![0, 1, 3], vec![5, 7, 8]], 9);
    check(&cluster("tpu-v5e", &[3, 3], ""), GATHER, corners, 2.0);
}

#[test]
fn a_slow_link_holds_up_only_what_crosses_it() {
    let slow = |part: &str| cluster("tpu-v5e", &[4, 16], &format!("slow = ['{part}=0.25']"));
    for part in ["link:0-1", "link:0-15", "link:37"] {
        check(&slow(part), GATHER, along(16, 1), 4.0 * 7.5);
    }
    check(&slow("link:0-16"), GATHER, along(16, 1), 7.5);
    check(&slow("link:3-4"), GATHER, along(4, 1), 3.0);
    check(&cluster("h100", &[8], "slow = ['link:3=0.5']"), REDUCE, along(8, 1), 2.0 * 1.75);
    let nodes = cluster("h100", &[8], "slices = 2\nslow = ['network:9=0.5']");
    check(&nodes, GATHER, along(2, 8), 2.0);
    check(&nodes, permute(&[(0, 8)]), along(16, 1), 1.0);
}

#[test]
fn a_spine_holds_up_what_leaves_the_leaves() {
    let tree = cluster("h100", &[8], "slices = 16\nfat_tree = { slices_per_leaf = 4, oversubscription = 4 }");
    check(&tree, GATHER, along(4, 8), 3.0);
    // One node in four sends beyond its leaf, which the spine just carries.
    check(&tree, GATHER, along(16, 8), 15.0);
    check(&tree, GATHER, along(4, 32), 4.0 * 3.0);
    check(&tree, EXCHANGE, along(16, 8), 4.0 * 12.0 / 16.0);
}

#[test]
fn small_messages_cross_the_network_by_a_tree() {
    let nodes = cluster("h100", &[1], "slices = 64");
    let (link, fixed) = (nodes.dimensions()[0].link, nodes.chip().interconnect.collective_seconds);
    let seconds = routed_seconds(&nodes, Collective { kind: GATHER, groups: along(64, 1) }, 0);
    assert!(((seconds - fixed) / link.latency_seconds - 6.0).abs() < 1e-9);
}

#[test]
fn sends_between_regions_share_their_links() {
    let share = |more: &str| {
        let line = cluster("tpu-v5e", &[1, 4], more);
        let link = routed_link(&line, DeviceSet::only(0..2), DeviceSet::only(2..4));
        (link.bytes_per_second / line.dimensions()[0].link.bytes_per_second * 100.0).round()
    };
    assert_eq!(["", "slow = ['link:1-2=0.5']", "slow = ['link:0-1=0.1']"].map(share), [50.0, 25.0, 10.0]);
}

fn flows() -> impl Strategy<Value = Vec<Flow>> {
    let route = prop::collection::btree_map(0..6usize, 0.1..1.0, 1..4);
    let flow = (1.0..9.0, route).prop_map(|(bytes, route)| Flow { bytes, route: route.into_iter().collect() });
    prop::collection::vec(flow, 1..80)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    /// Rates are max-min fair exactly when each flow is among the fastest on some full link.
    #[test]
    fn every_flow_has_a_bottleneck(flows in flows(), capacities in prop::array::uniform6(1.0..5.0)) {
        let rates = fair_rates(&flows.iter().collect::<Vec<_>>(), &capacities);
        let (mut used, mut fastest, mut loads) = ([0.0; 6], [0.0f64; 6], [0.0; 6]);
        for (flow, &rate) in flows.iter().zip(&rates) {
            for &(link, share) in &flow.route {
                used[link] += share * rate / capacities[link];
                loads[link] += share * flow.bytes / capacities[link];
                fastest[link] = fastest[link].max(rate);
            }
        }
        prop_assert!(used.iter().all(|&used| used < 1.0 + 1e-9));
        for (flow, rate) in flows.iter().zip(rates) {
            prop_assert!(flow.route.iter().any(|&(link, _)| used[link] > 1.0 - 1e-9 && fastest[link] < rate + 1e-9));
        }
        let end = last_end(&flows, &capacities);
        prop_assert!(loads.iter().all(|&load| load < end * (1.0 + 1e-6)));
    }
}
