mod recorded;

use cranelift_entity::EntityRef;
use proptest::prelude::*;
use shardwright_graph::{Axes, Collective, CollectiveKind, Groups, Op, Origin};

use super::*;
use crate::sequencer::time_program;

fn cluster() -> Cluster {
    Cluster::parse("tpu-v5p:4x4x4", None).unwrap()
}

fn work(unit: Unit, cycles: u64) -> Instruction {
    Operation::Stated { op: Op::Map, unit, cycles, latency: 0 }.into()
}

fn kernel(semaphores: &[u32], body: Vec<Instruction>) -> Kernel {
    Kernel { semaphores: semaphores.iter().copied().collect(), body, ..Kernel::default() }
}

fn launch(kernel: usize) -> Launch {
    Launch {
        kernel: KernelId::new(kernel),
        addresses: Addresses::new(),
        op: "map",
        origin: Origin::default(),
        weight_bytes: None,
        live_bytes: 0,
    }
}

/// A program in which kernel `i` is also collective `i`.
fn program(kernels: &[(Unit, u64)], steps: Vec<Step>) -> Program {
    let collective = Collective { kind: CollectiveKind::AllGather(0), groups: Groups::Axes(Axes::all(4)) };
    let exchanges = (0..kernels.len())
        .map(|at| Exchange { collective: Some(collective), operand_bytes: 0, launch: launch(at) })
        .collect();
    let kernels = kernels.iter().map(|&(unit, cycles)| kernel(&[], vec![work(unit, cycles)])).collect();
    Program { kernels, exchanges, steps, ..Program::default() }
}

/// The cycles of `tiles` loads and products through `slots` buffers, after the launch.
fn pipeline(slots: u32, tiles: usize, load: u64, multiply: u64) -> u64 {
    use Instruction::{Signal, Wait};
    let (empty, full) = (Semaphore::new(0), Semaphore::new(1));
    let loading = [Wait(Unit::Dma, empty), work(Unit::Dma, load), Signal(Unit::Dma, full)];
    let multiplying = [Wait(Unit::Matrix, full), work(Unit::Matrix, multiply), Signal(Unit::Matrix, empty)];
    let kernel = kernel(&[slots, 0], vec![Instruction::repeat(tiles, [loading, multiplying].concat())]);
    let cluster = cluster();
    let machine = Machine::new(&cluster).unwrap();
    machine.time_kernel(&kernel).unwrap().cycles - machine.launch_cycles(&kernel)
}

#[test]
fn two_buffers_hide_the_shorter_stage() {
    assert_eq!(pipeline(1, 100, 30, 50), 100 * 80);
    assert_eq!(pipeline(2, 100, 30, 50), 30 + 100 * 50);
    assert_eq!(pipeline(2, 1 << 40, 50, 30), (50 << 40) + 30);
}

#[test]
fn a_wait_that_nothing_signals_is_a_deadlock() {
    let starved = Instruction::repeat(3, vec![Instruction::Wait(Unit::Vector, Semaphore::new(0))]);
    let error = Machine::new(&cluster()).unwrap().time_kernel(&kernel(&[2], vec![starved])).unwrap_err();
    assert_eq!(error.to_string(), "deadlock: vector waits for semaphore s0, which no earlier instruction signals");
    let unstarted = program(&[(Unit::Link(0), 1)], vec![Step::Await(ExchangeId::new(0))]);
    assert_eq!(simulate(&unstarted, &cluster()), Err(SimulateError::NeverStarted(0)));
}

#[test]
fn collectives_hide_behind_kernels_and_contend_for_links() {
    let cycles = |second: Unit| {
        let [a, b] = [1, 2].map(ExchangeId::new);
        let body = vec![Step::Start(a), Step::Start(b), Step::Run(launch(0)), Step::Await(a), Step::Await(b)];
        let program =
            program(&[(Unit::Matrix, 100), (Unit::Link(0), 70), (second, 80)], vec![Step::Repeat(1000, body)]);
        let report = simulate(&program, &cluster()).unwrap();
        let exposed = (report.collectives[1].exposed_seconds * cluster().chip().clock_hz).round();
        (report.step_cycles.unwrap(), exposed, report.collectives[1].runs)
    };
    assert_eq!(cycles(Unit::Link(1)), (100_000, 0.0, 1000));
    assert_eq!(cycles(Unit::Link(0)), (150_000, 50_000.0, 1000));
}

/// Kernels and loops, with collectives in flight around them.
fn steps() -> impl Strategy<Value = Vec<Step>> {
    (0..2usize).prop_map(|at| vec![Step::Run(launch(at))]).prop_recursive(4, 12, 3, |inner| {
        (0..12u64, 2..6usize, any::<bool>(), prop::collection::vec(inner, 1..3)).prop_map(
            |(trips, at, looped, blocks)| {
                let id = ExchangeId::new(at);
                let around = || [vec![Step::Start(id)], blocks.concat(), vec![Step::Await(id)]].concat();
                if looped { vec![Step::Repeat(trips, blocks.concat())] } else { around() }
            },
        )
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn skipping_trips_of_a_step_changes_nothing(steps in steps(), cycles in prop::array::uniform6(1..200u64)) {
        let units = [Unit::Matrix, Unit::Vector, Unit::Link(0), Unit::Link(0), Unit::Link(1), Unit::Link(1)];
        let (cluster, program) = (cluster(), program(&units.into_iter().zip(cycles).collect::<Vec<_>>(), steps));
        let machine = Machine::new(&cluster).unwrap();
        prop_assert_eq!(time_program(&program, &machine, true).unwrap(), time_program(&program, &machine, false).unwrap());
    }
}
