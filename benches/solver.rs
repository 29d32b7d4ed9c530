//! The time that the solver takes to come near its bound, on generated training steps.

use criterion::Criterion;
use shardwright::solver::{Budget, StopReason, solve, training_step};

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("solver");
    group.sample_size(10);
    for (layers, choices, gap) in [(30, 16, 0.01), (280, 16, 0.01), (280, 48, 0.02), (30, 128, 0.03)] {
        let budget = Budget { work: 100_000_000_000, gap, ..Budget::UNLIMITED };
        let problem = training_step(layers, choices, 0);
        group.bench_function(format!("{layers} layers, {choices} choices, gap {gap}"), |bencher| {
            bencher.iter(|| assert_ne!(solve(&problem, &budget).stopped, StopReason::Work));
        });
    }
}
