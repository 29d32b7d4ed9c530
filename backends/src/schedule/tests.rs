use cranelift_entity::EntityRef;
use proptest::prelude::*;

use super::*;

/// Tasks that each write one buffer: its bytes, the cycles, the link if it is a collective, and the tasks it reads.
fn graph(tasks: &[(u64, u64, Option<u8>, Vec<usize>)]) -> TaskGraph {
    let mut graph = TaskGraph::default();
    for (bytes, time, link, reads) in tasks {
        let written = graph.buffers.push(*bytes);
        let buffers = reads.iter().map(|&at| BufferId::new(at)).chain([written]).collect();
        let after = reads.iter().map(|&at| TaskId::new(at)).collect();
        graph.tasks.push(Task {
            after,
            buffers,
            time: *time,
            links: link.map(|link| 1 << link),
            heavy: link.is_none(),
            holds_core: false,
            weight_bytes: None,
        });
    }
    graph
}

fn check(tasks: &[(u64, u64, Option<u8>, Vec<usize>)], slack: u64, expected: &str) {
    assert_eq!(words(&graph(tasks), slack), expected);
}

fn words(graph: &TaskGraph, slack: u64) -> String {
    let slots = overlap::overlap(graph, Some(slack));
    let words: Vec<_> = slots.iter().map(|slot| format!("{slot:?}").replace("(t", "").replace(')', "")).collect();
    words.join(" ")
}

#[test]
fn a_gather_starts_one_layer_ahead_if_there_is_room() {
    let gather = || (100, 8, Some(0), vec![]);
    let layer = |reads: &[usize]| (1, 10, None, reads.to_vec());
    let tasks = [gather(), layer(&[0]), gather(), layer(&[1, 2]), gather(), layer(&[3, 4])];
    check(&tasks, u64::MAX, "Start0 Await0 Start2 Run1 Await2 Start4 Run3 Await4 Run5");
    check(&tasks, 0, "Start0 Await0 Run1 Start2 Await2 Run3 Start4 Await4 Run5");
}

#[test]
fn other_work_goes_before_an_await() {
    let tasks = [(8, 10, None, vec![]), (1, 10, Some(0), vec![0]), (1, 1, None, vec![1]), (8, 10, None, vec![])];
    check(&tasks, u64::MAX, "Run0 Start1 Run3 Await1 Run2");
}

fn graphs() -> impl Strategy<Value = TaskGraph> {
    let reads = prop::collection::vec(any::<prop::sample::Index>(), 0..3);
    prop::collection::vec((0..50u64, 0..20u64, prop::option::weighted(0.3, 0..2u8), reads), 1..400).prop_map(|tasks| {
        let earlier = |at: usize, reads: Vec<prop::sample::Index>| {
            let reads: std::collections::BTreeSet<_> =
                reads.iter().filter(|_| at > 0).map(|read| read.index(at)).collect();
            reads.into_iter().collect()
        };
        let tasks = tasks
            .into_iter()
            .enumerate()
            .map(|(at, (bytes, time, link, reads))| (bytes, time, link, earlier(at, reads)));
        graph(&tasks.collect::<Vec<_>>())
    })
}

/// The first and last slot of each buffer.
fn lives(graph: &TaskGraph, slots: &[Slot]) -> Vec<std::ops::RangeInclusive<usize>> {
    let mut lives = vec![None; graph.buffers.len()];
    for (at, slot) in slots.iter().enumerate() {
        graph.tasks[slot.task()].buffers.iter().for_each(|buffer| lives[buffer.index()].get_or_insert((at, at)).1 = at);
    }
    lives.into_iter().map(|life| life.unwrap()).map(|(first, last)| first..=last).collect()
}

fn peak(graph: &TaskGraph, slots: &[Slot]) -> u64 {
    let lives = lives(graph, slots);
    let live =
        |at| graph.buffers.values().zip(&lives).filter(|(_, life)| life.contains(&at)).map(|(bytes, _)| bytes).sum();
    (0..slots.len()).map(live).max().unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn an_order_keeps_dependences_and_the_limit_and_live_buffers_are_apart(graph in graphs(), slack in 0..300u64, patience in 0..4usize) {
        let slots = overlap::overlap(&graph, Some(slack));
        let mut is_complete = vec![false; graph.tasks.len()];
        for slot in &slots {
            prop_assert!(graph.tasks[slot.task()].after.iter().all(|earlier| is_complete[earlier.index()]));
            prop_assert!(!std::mem::replace(&mut is_complete[slot.task().index()], !matches!(slot, Slot::Start(_))));
        }
        prop_assert!(is_complete.iter().all(|&is_complete| is_complete));
        prop_assert!(peak(&graph, &slots) <= peak(&graph, &overlap::overlap(&graph, None)) + slack);

        let ((offsets, extent), lives) = (offsets::assign_within(&graph, &slots, patience, 1), lives(&graph, &slots));
        for (a, &bytes) in graph.buffers.iter().filter(|&(_, &bytes)| bytes > 0) {
            prop_assert!(offsets[a] + bytes <= extent);
            let meets = |b: &BufferId| *b != a && lives[a.index()].contains(lives[b.index()].start()) && graph.buffers[*b] > 0;
            for b in graph.buffers.keys().filter(meets) {
                prop_assert!(offsets[a] + bytes <= offsets[b] || offsets[b] + graph.buffers[b] <= offsets[a]);
            }
        }
    }
}

#[test]
fn a_reduction_that_holds_the_core_waits_for_free_links_and_is_awaited_at_once() {
    let kernel = |reads: &[usize]| (1, 10, None, reads.to_vec());
    let tasks = [kernel(&[]), (9, 20, Some(0), vec![]), (1, 5, Some(0), vec![0]), kernel(&[0]), kernel(&[1, 2, 3])];
    let mut graph = graph(&tasks);
    graph.tasks[TaskId::new(2)].holds_core = true;
    assert_eq!(words(&graph, u64::MAX), "Start1 Run0 Run3 Await1 Start2 Await2 Run4");
}

#[test]
fn what_prepares_a_transfer_goes_before_the_kernel_that_hides_it() {
    let tasks = [(1, 100, None, vec![]), (1, 1, None, vec![]), (9, 50, Some(0), vec![1]), (1, 1, None, vec![0, 2])];
    let mut graph = graph(&tasks);
    graph.tasks[TaskId::new(1)].heavy = false;
    assert_eq!(words(&graph, u64::MAX), "Run1 Start2 Run0 Await2 Run3");
}
