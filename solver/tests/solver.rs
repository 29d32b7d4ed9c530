//! The solver against brute force, and its promises on larger problems.

use std::sync::atomic::AtomicBool;
use std::time::Instant;

use fastrand::Rng;
use shardwright_solver::{Budget, Cost, FORBIDDEN, Problem, Solution, StopReason, solve, training_step};

const AMPLE: Budget = Budget { work: 1 << 40, ..Budget::UNLIMITED };

/// A problem that is also kept in plain lists, to be evaluated without the crate.
#[derive(Default)]
struct Small {
    problem: Problem,
    costs: Vec<Vec<Cost>>,
    edges: Vec<(usize, usize, Vec<Cost>, u64)>,
    usages: Vec<(usize, Vec<u64>, Vec<std::ops::Range<u64>>)>,
}

impl Small {
    /// One cost in eight is `rare`, if that is given, and some edges force one end's choice.
    fn new(seed: u64, rare: Option<Cost>) -> Self {
        let (mut small, mut random) = (Self::default(), Rng::with_seed(seed));
        let digits = random.u32(1..=13);
        let costs = |random: &mut Rng, count: usize| -> Vec<Cost> {
            let mut cost = || {
                rare.filter(|_| random.u8(..8) == 0).unwrap_or_else(|| {
                    let digits = random.u32(digits / 2..=digits);
                    random.u64(0..=10u64.pow(digits))
                })
            };
            (0..count).map(|_| cost()).collect()
        };
        let (count, stretch) = (random.usize(1..=7), 1 << (20 * random.u32(0..2)));
        let mut variables = Vec::new();
        for variable in 0..count {
            let choices = if variable == 0 { random.usize(1..=11) } else { random.usize(1..=4) };
            small.costs.push(costs(&mut random, choices));
            variables.push(small.problem.add_variable(small.costs[variable].clone()));
            for _ in 0..random.usize(0..=2) {
                let amounts: Vec<u64> = (0..choices).map(|_| random.u64(0..20)).collect();
                let intervals: Vec<_> =
                    (0..random.usize(1..=3)).map(|_| stretch * random.u64(0..6)..stretch * random.u64(2..9)).collect();
                small.problem.add_usage(variables[variable], &amounts, intervals.clone());
                small.usages.push((variable, amounts, intervals));
            }
        }
        for _ in 0..random.usize(0..=2 * count) {
            let (first, second, weight) = (random.usize(0..count), random.usize(0..count), random.u64(0..4));
            let (rows, columns) = (small.costs[first].len(), small.costs[second].len());
            let mut entries = costs(&mut random, rows * columns);
            if let Some(rare) = rare.filter(|_| random.u8(..4) == 0) {
                (0..rows * columns)
                    .filter(|at| at % columns != at / columns % columns)
                    .for_each(|at| entries[at] = rare);
            }
            let table = small.problem.add_table(rows, columns, entries.clone());
            small.problem.add_edge(variables[first], variables[second], table, weight);
            small.edges.push((first, second, entries, weight));
        }
        small
    }

    /// The cost and the peak.
    fn evaluate(&self, choices: &[usize]) -> (u128, u64) {
        let own = self.costs.iter().zip(choices).map(|(costs, &choice)| u128::from(costs[choice]));
        let shared = self.edges.iter().map(|(first, second, costs, weight)| {
            u128::from(costs[choices[*first] * self.costs[*second].len() + choices[*second]]) * u128::from(*weight)
        });
        let live = || {
            self.usages.iter().flat_map(|(at, amounts, lives)| lives.iter().map(|life| (life, amounts[choices[*at]])))
        };
        let load = |time| live().filter(|(life, _)| life.contains(&time)).map(|(_, amount)| amount).sum();
        (own.chain(shared).sum(), live().map(|(life, _)| load(life.start)).max().unwrap_or(0))
    }

    fn outcomes(&self) -> Vec<(u128, u64)> {
        let digits = |mut number: usize| -> Vec<usize> {
            let digit = |costs: &Vec<Cost>| {
                let digit = number % costs.len();
                number /= costs.len();
                digit
            };
            self.costs.iter().map(digit).collect()
        };
        (0..self.costs.iter().map(Vec::len).product()).map(|number| self.evaluate(&digits(number))).collect()
    }
}

/// Solves seeded problems with no limit, with limits that bind, and with one that nothing meets.
fn check(rare: Option<Cost>, verify: impl Fn(Option<u128>, &dyn Fn(&Budget) -> Solution)) {
    for seed in 0..150 {
        let mut small = Small::new(seed, rare);
        let outcomes = small.outcomes();
        let least = outcomes.iter().map(|&(_, peak)| peak).min().unwrap();
        let free = outcomes.iter().min().unwrap().1;
        for limit in [None, Some((least + free) / 2), Some(least), Some(least.saturating_sub(1))] {
            limit.into_iter().for_each(|limit| small.problem.set_limit(limit));
            let fits = |peak| limit.is_none_or(|limit| peak <= limit);
            let optimum = outcomes.iter().filter(|&&(_, peak)| fits(peak)).map(|&(cost, _)| cost).min();
            verify(optimum, &|budget| {
                let solution = solve(&small.problem, budget);
                assert_eq!((solution.cost, solution.peak), small.evaluate(&solution.choices), "seed {seed}");
                assert_eq!(solution.fits, fits(solution.peak), "seed {seed}");
                assert!(solution.lower_bound <= optimum.unwrap_or(solution.cost), "seed {seed}, limit {limit:?}");
                solution
            });
        }
    }
}

#[test]
fn small_problems_are_solved_exactly() {
    check(None, |optimum, solve| {
        let solution = solve(&AMPLE);
        assert_eq!(solution.fits.then_some(solution.cost), optimum);
        assert_eq!((solution.lower_bound, solution.stopped), (solution.cost, StopReason::Optimal));
    });
}

#[test]
fn forbidden_costs_are_avoided_before_the_limit_is_met() {
    check(Some(FORBIDDEN), |optimum, solve| {
        let solution = solve(&AMPLE);
        match optimum.filter(|&optimum| optimum < FORBIDDEN.into()) {
            Some(optimum) => assert_eq!((solution.fits, solution.cost, solution.lower_bound), (true, optimum, optimum)),
            None => assert!(!solution.fits || solution.cost >= FORBIDDEN.into()),
        }
    });
}

#[test]
fn the_contests_great_costs_are_paid_if_nothing_else_fits() {
    check(Some(10u64.pow(18)), |optimum, solve| {
        let solution = solve(&AMPLE);
        assert_eq!(solution.fits, optimum.is_some());
        // Sums this large are compared as floats.
        assert!(optimum.is_none_or(|optimum| solution.cost - optimum <= optimum >> 48));
    });
}

#[test]
fn the_bound_holds_on_any_budget() {
    for rare in [None, Some(FORBIDDEN)] {
        check(rare, |_, solve| {
            for work in [0, 30_000, 1_000_000] {
                let solution = solve(&Budget { work, ..AMPLE });
                assert!(solution.lower_bound <= solution.cost);
            }
        });
    }
}

#[test]
fn an_empty_problem_costs_nothing() {
    let solution = solve(&Problem::default(), &AMPLE);
    assert_eq!((solution.choices.len(), solution.cost, solution.fits), (0, 0, true));
}

#[test]
fn where_nothing_fits_the_peak_is_least_and_the_rest_is_cheap() {
    let mut problem = Problem::default();
    let (large, small) = (problem.add_variable(vec![0, 7]), problem.add_variable(vec![0, 3]));
    problem.add_usage(large, &[90, 50], Some(0..1));
    problem.add_usage(small, &[40, 10], Some(1..2));
    problem.set_limit(20);
    let solution = solve(&problem, &AMPLE);
    assert_eq!((solution.choices, solution.peak, solution.fits), (vec![1, 0], 50, false));
}

#[test]
fn more_work_gives_a_better_answer() {
    let problem = training_step(12, 14, 0);
    let [short, long] = [0, 200_000_000].map(|work| solve(&problem, &Budget { work, ..AMPLE }));
    assert!(short.fits && long.fits && long.cost < short.cost && long.lower_bound > short.lower_bound);
    assert!(long.cost * 100 < long.lower_bound * 101, "{} against {}", long.cost, long.lower_bound);
}

#[test]
fn the_answer_does_not_depend_on_the_threads() {
    let (problem, budget) = (training_step(12, 14, 1), Budget { work: 200_000_000, ..AMPLE });
    let [one, five] = [1, 5].map(|threads| {
        rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(|| solve(&problem, &budget))
    });
    assert_eq!((one.stopped, &one), (StopReason::Work, &five));
}

#[test]
fn each_part_of_the_budget_stops_the_search() {
    let (problem, stop) = (training_step(12, 14, 2), AtomicBool::new(true));
    for (budget, reason) in [
        (Budget { gap: 0.1, ..AMPLE }, StopReason::Gap),
        (Budget { cutoff: Some(1), ..AMPLE }, StopReason::Cutoff),
        (Budget { work: 1, ..AMPLE }, StopReason::Work),
        (Budget { deadline: Some(Instant::now()), ..AMPLE }, StopReason::Deadline),
        (Budget { stop: Some(&stop), ..AMPLE }, StopReason::Interrupted),
    ] {
        let solution = solve(&problem, &budget);
        assert_eq!((solution.stopped, solution.cost), (reason, problem.cost(&solution.choices)));
    }
}
