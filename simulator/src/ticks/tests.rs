use proptest::prelude::*;
use shardwright_cluster::{Cluster, Dataflow};
use shardwright_graph::{BinaryOp, Combiner, ElementType, Op, Precision, Shape, UnaryOp};

use super::wavefront::Wavefront;
use super::*;
use crate::events::time_kernel;
use crate::systolic::{Array, Beats};
use crate::{Affine, Loop, Operation, Tile, Window};

const DATAFLOWS: [Dataflow; 3] = [Dataflow::WeightStationary, Dataflow::OutputStationary, Dataflow::InputStationary];
const UNITS: [Unit; 3] = [Unit::Dma, Unit::Matrix, Unit::Vector];
/// Pairs of semaphores, for empty and for full buffers.
const PAIRS: usize = 3;

/// `[m, n, k]`, the rows and columns of the array, and the index of the last cycle under each of [`DATAFLOWS`], as
/// SCALE-Sim 3.0.0 reports them with no stalls.
const SCALE_SIM: [([usize; 3], [usize; 2], &[u64]); 14] = [
    ([1, 1, 1], [128, 128], &[382, 254]),
    ([128, 128, 128], [128, 128], &[509, 381, 509]),
    ([256, 256, 256], [128, 128], &[2551, 2039, 2551]),
    ([512, 512, 512], [128, 128], &[14303, 12255, 14303]),
    ([100, 200, 300], [128, 128], &[2891, 1107, 1745]),
    ([129, 129, 129], [128, 128], &[2043, 1531, 2043]),
    ([1, 512, 384], [128, 128], &[4595, 2551, 2681]),
    ([333, 77, 1000], [128, 128], &[5719, 3761, 11015]),
    ([1000, 130, 64], [128, 128], &[2763, 5087, 4095]),
    ([100, 200, 300], [32, 64], &[9039, 6303, 6519]),
    ([37, 21, 50], [16, 8], &[899, 647, 1179]),
    ([7, 9, 5], [4, 4], &[101, 65, 75]),
    ([300, 520, 260], [256, 256], &[6395, 4619, 5143]),
    ([1024, 1024, 1024], [128, 128], &[89983, 81791]),
];

fn tile(shape: &[usize], element: ElementType) -> Tile {
    Tile::new(0, Shape::from_slice(shape), element)
}

fn matmul([batch, m, k, n]: [usize; 4], element: ElementType) -> Operation {
    let [lhs, rhs, sums] = [[batch, m, k], [batch, k, n], [batch, m, n]].map(|shape| tile(&shape, element));
    Operation::Matmul { lhs, rhs, transposed: false, sums, restart: Affine::default(), precision: Precision::Highest }
}

/// The sums and the beats of a product that goes through the cells.
fn multiply(array: Array, sizes: [usize; 4], operands: [Vec<f32>; 2]) -> (Vec<f32>, Beats) {
    let (mut wavefront, mut beats) = (Wavefront::new(array, sizes, operands), Beats { busy: 0, draining: 0 });
    while !wavefront.is_done() {
        *(if wavefront.lets_next_begin() { &mut beats.draining } else { &mut beats.busy }) += 1;
        wavefront.beat();
    }
    (wavefront.into_sums(), beats)
}

#[test]
fn without_overlap_the_cycles_are_those_of_scale_sim() {
    for ([m, n, k], [rows, columns], last_cycles) in SCALE_SIM {
        for (dataflow, last) in DATAFLOWS.into_iter().zip(last_cycles) {
            let (sizes, busy) = ([1, m, k, n], last + 1);
            let array = Array { rows, columns, dataflow, load_rows: 1, overlaps_loading: false };
            assert_eq!(array.beats(sizes), Beats { busy, draining: 0 }, "{sizes:?} {array:?}");
            if rows <= 16 {
                assert_eq!(multiply(array, sizes, [m, n].map(|free| vec![1.0; free * k])).1.busy, busy);
            }
            // The arrays of a chip are square.
            if rows == columns {
                let mut chip = Cluster::parse("tpu-v5e:1", None).unwrap().chip().clone();
                let matrix = &mut chip.matrix;
                (matrix.count, matrix.size, matrix.sustained, chip.kernel_seconds) = (1, rows, 1.0, 0.0);
                (matrix.dataflow, matrix.load_rows, matrix.overlaps_loading) = (dataflow, 1, false);
                let cluster = Cluster::from_toml(&Cluster::new(chip, &[1], None).unwrap().to_toml()).unwrap();
                let kernel = Kernel { body: vec![matmul(sizes, ElementType::BF16).into()], ..Kernel::default() };
                assert_eq!(Machine::new(&cluster).unwrap().time_kernel(&kernel).unwrap().cycles, busy);
            }
        }
    }
}

fn arrays() -> impl Strategy<Value = Array> {
    (1..6usize, 1..6usize, 0..3usize, 1..4usize, any::<bool>()).prop_map(
        |(rows, columns, dataflow, load_rows, overlaps_loading)| Array {
            rows,
            columns,
            dataflow: DATAFLOWS[dataflow],
            load_rows,
            overlaps_loading,
        },
    )
}

/// Chips on which an instruction takes tens of cycles, at rates that are not whole numbers.
fn chips() -> impl Strategy<Value = Cluster> {
    let base = Cluster::parse("tpu-v5e:1", None).unwrap().chip().clone();
    let figures = ([1..4usize, 1..4, 1..4, 1..4], [0.3..1.0, 0.3..1.0], [0..30u32, 0..30]);
    (arrays(), figures).prop_map(move |(array, ([count, alus, transcendental, transpose], shares, waits))| {
        let mut chip = base.clone();
        let (matrix, vector) = (&mut chip.matrix, &mut chip.vector);
        (matrix.count, matrix.size, matrix.load_rows) = (count, array.rows, array.load_rows);
        (matrix.dataflow, matrix.overlaps_loading) = (array.dataflow, array.overlaps_loading);
        (vector.alus, vector.transcendental_cycles, vector.transpose_cycles) = (alus, transcendental, transpose);
        [matrix.sustained, chip.memory.sustained] = shares;
        [chip.kernel_seconds, chip.memory.latency_seconds] = waits.map(|cycles| f64::from(cycles) / chip.clock_hz);
        Cluster::new(chip, &[1], None).unwrap()
    })
}

/// An instruction that works, and its unit.
fn work() -> impl Strategy<Value = (Unit, Instruction)> {
    let elements = prop::sample::select(vec![ElementType::BF16, ElementType::I8, ElementType::F32]);
    (0..6u8, [0..3usize, 0..7, 1..7, 1..7], elements).prop_map(|(kind, sizes @ [_, m, k, _], element)| {
        let (block, window) = (tile(&[4 * m, 40 * k], element), Window { argument: None, view: vec![], start: vec![] });
        let operation = match kind {
            0 => Operation::Load(window, block),
            1 => Operation::Store(block, window),
            2 => matmul(sizes, element),
            3 => {
                let op = [UnaryOp::Negate, UnaryOp::Exponential, UnaryOp::Logistic, UnaryOp::Sine][k % 4];
                Operation::Vector(Op::Unary(op), [block.clone()].into_iter().collect(), block)
            }
            4 => Operation::Reduce {
                combiner: Combiner::Binary(BinaryOp::Add),
                input: block,
                initial: tile(&[], element),
                output: tile(&[4 * m, 1], element),
                restart: Affine::default(),
            },
            _ => Operation::Stated { op: Op::Map, unit: UNITS[k % 3], cycles: 5 * m as u64, latency: 0 },
        };
        (Kernel::default().unit_of(&operation), operation.into())
    })
}

/// Nested loops of up to `trips` over `blocks`.
fn kernels(blocks: impl Strategy<Value = Vec<Instruction>> + 'static, trips: usize) -> impl Strategy<Value = Kernel> {
    let body = blocks.prop_recursive(3, 8, 3, move |inner| {
        (0..trips, prop::collection::vec(inner, 1..4)).prop_map(|(count, mut blocks)| {
            let trailing = if blocks.len() > 1 { blocks.remove(0) } else { Vec::new() };
            vec![Loop { counts: Shape::from_slice(&[count]), body: blocks.concat(), trailing, by_device: None }.into()]
        })
    });
    (body, prop::array::uniform::<_, PAIRS>(1..4u32)).prop_map(|(body, slots)| Kernel {
        semaphores: slots.into_iter().flat_map(|slots| [slots, 0]).collect(),
        body,
        ..Kernel::default()
    })
}

/// One unit fills a buffer and another empties it. Such code never deadlocks.
fn hand_overs() -> impl Strategy<Value = Vec<Instruction>> {
    (0..PAIRS, work(), work()).prop_map(|(pair, (from, fill), (to, empty))| {
        use Instruction::{Signal, Wait};
        let (free, full) = (Semaphore::new(2 * pair), Semaphore::new(2 * pair + 1));
        vec![Wait(from, free), fill, Signal(from, full), Wait(to, full), empty, Signal(to, free)]
    })
}

/// Work, waits and signals in any order.
fn jumbles() -> impl Strategy<Value = Vec<Instruction>> {
    let instruction = (0..4u8, 0..2usize, work()).prop_map(|(kind, semaphore, (unit, work))| match kind {
        0 => Instruction::Wait(unit, Semaphore::new(semaphore)),
        1 => Instruction::Signal(unit, Semaphore::new(semaphore)),
        _ => work,
    });
    prop::collection::vec(instruction, 1..8)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn the_cells_compute_the_product_in_the_beats_of_the_formula(
        array in arrays(),
        sizes @ [batch, m, k, n] in [1..3usize, 0..12, 0..12, 0..12],
        values in prop::collection::vec(-9..10i8, 2 * 2 * 12 * 12),
    ) {
        let mut values = values.into_iter().map(f32::from);
        let [lhs, rhs] = [m, n].map(|free| values.by_ref().take(batch * free * k).collect::<Vec<_>>());
        let term = |at: usize, inner: usize| lhs[at / n * k + inner] * rhs[(at / n / m * k + inner) * n + at % n];
        let sums = (0..batch * m * n).map(|at| (0..k).map(|inner| term(at, inner)).sum()).collect();
        prop_assert_eq!(multiply(array, sizes, [lhs, rhs]), (sums, array.beats(sizes)));
    }

    #[test]
    fn ticks_and_events_agree_on_pipelines(cluster in chips(), kernel in kernels(hand_overs(), 9)) {
        let machine = Machine::new(&cluster).unwrap();
        prop_assert_eq!(machine.tick_kernel(&kernel).unwrap(), machine.time_kernel(&kernel).unwrap());
    }

    #[test]
    fn ticks_and_events_agree_on_any_order_and_on_deadlocks(cluster in chips(), kernel in kernels(jumbles(), 6)) {
        let machine = Machine::new(&cluster).unwrap();
        prop_assert_eq!(machine.tick_kernel(&kernel), machine.time_kernel(&kernel));
    }

    #[test]
    fn skipping_periods_changes_nothing(cluster in chips(), kernel in kernels(prop_oneof![3 => hand_overs(), 1 => jumbles()], 25)) {
        let machine = Machine::new(&cluster).unwrap();
        prop_assert_eq!(time_kernel(&kernel, &machine, true), time_kernel(&kernel, &machine, false));
    }
}
