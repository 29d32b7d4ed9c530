//! Executes single kernels, and compares them with the reference evaluator.

use insta::assert_snapshot;
use shardwright_graph::analysis::Schedule;
use shardwright_graph::attention::Attention;
use shardwright_graph::eval::{Reference, Tensor, Tolerance, compare, evaluate, evaluate_op};
use shardwright_graph::generate::{self, Family};
use shardwright_graph::*;
use shardwright_simulator::{Core, ExecuteError, Instruction, Loop, Memory, padded_bytes};

use super::*;

const CORE: Core = Core { backend: &Reference, scratchpad_bytes: u64::MAX, position: 0, id: 0 };

fn cluster() -> Cluster {
    Cluster::parse("tpu-v5e:1", None).unwrap()
}

/// What `kernel` leaves in all its arguments, the first of which hold `inputs`.
fn execute(core: Core, kernel: &Kernel, inputs: &[Tensor]) -> Result<Vec<Tensor>, ExecuteError> {
    let (mut memory, mut top) = (Memory::default(), 0);
    let addresses: Vec<_> = kernel.arguments.iter().map(|&ty| (top, top += padded_bytes(ty)).0).collect();
    addresses.iter().zip(inputs).for_each(|(&address, input)| memory.write_tensor(address, input));
    Core { scratchpad_bytes: core.scratchpad_bytes.min(kernel.scratchpad_bytes), ..core }.run(
        kernel,
        &addresses,
        &mut memory,
    )?;
    Ok(addresses.iter().zip(&kernel.arguments).map(|(&address, &ty)| memory.read_tensor(address, ty)).collect())
}

/// Runs each fusion of `region` whole and split, in large and in tiny tiles. Gives the number of fusions.
fn check(region: &Region, inputs: &[Tensor], tolerance: Tolerance, case: &str) -> usize {
    let mut values: FxHashMap<_, _> = region.parameters().iter().copied().zip(inputs.iter().cloned()).collect();
    for (_, node) in region.nodes().filter(|(_, node)| node.op != Op::Parameter) {
        let operands: Vec<_> = node.operands.iter().map(|operand| values[operand].clone()).collect();
        // What follows an op with a region has no values to compare with.
        let Ok(results) = evaluate_op(&node.op, &operands, &region.result_types(node)) else { return 0 };
        values.extend(node.results.iter().zip(results));
    }
    let (cluster, groups) = (cluster(), Schedule::of(region).groups);
    let machine = Machine::new(&cluster).unwrap();
    let mut fusions = 0;
    for group in groups.iter().filter(|group| group.kind != GroupKind::View) {
        let fusion = Fusion::of(region, group).unwrap().vectorized(&machine);
        let mut inputs: Vec<_> = group.inputs.iter().map(|input| values[input].clone()).collect();
        inputs.extend(analysis::updated_operands(&region[group.anchor]).iter().map(|old| values[old].clone()));
        for (limit, holds, retries) in [(None, true, 0), (None, false, 16), (Some(2), true, 15)] {
            let room = Room::new(&cluster.chip().scratchpad, holds);
            let kernel = tiled::candidates(&fusion, limit, room, &machine).nth(retries);
            let kernel = kernel.unwrap_or_else(|| panic!("{case}: {} is not tiled", region[group.anchor].op.name()));
            let got = execute(CORE, &kernel, &inputs).unwrap_or_else(|error| panic!("{case}: {error}\n{kernel}"));
            for (got, output) in got[group.inputs.len()..].iter().zip(&group.outputs) {
                assert_eq!(compare(got, &values[output], tolerance), Ok(()), "{case}\n{kernel}");
            }
        }
        fusions += 1;
    }
    fusions
}

/// Small whole numbers for the parameters of `region`.
fn numbers(region: &Region) -> Vec<Tensor> {
    let mut random = fastrand::Rng::with_seed(1);
    let types = region.types(region.parameters());
    types.iter().map(|&ty| Tensor::from_integers(ty, std::iter::repeat_with(|| random.i128(-3..4)))).collect()
}

fn build<const N: usize>(types: [Type; N], body: impl FnOnce(&mut Builder, [Value; N]) -> Vec<Value>) -> Region {
    let mut b = Builder::new();
    let parameters = types.map(|ty| b.parameter(ty));
    let outputs = body(&mut b, parameters);
    b.finish(&outputs)
}

fn f32s(shape: &[usize]) -> Type {
    Type::new(shape, ElementType::F32)
}

/// The kernel of a region that is one fusion, for a scratchpad of `bytes`.
fn only_kernel(region: &Region, bytes: u64) -> Kernel {
    let (cluster, groups) = (cluster(), Schedule::of(region).groups);
    let ([group], room) = (&*groups, Room::new(&cluster.chip().scratchpad, false)) else { panic!("several kernels") };
    tiled::kernel(&Fusion::of(region, group).unwrap(), bytes, room, &Machine::new(&cluster).unwrap()).unwrap()
}

fn product(b: &mut Builder, lhs: Value, rhs: Value) -> Value {
    b.dot(Dot { contracting: [[1].into(), [0].into()], ..Dot::default() }, lhs, rhs, ElementType::F32)
}

#[test]
fn generated_fusions_give_the_reference_results_in_any_tiles() {
    use Family::*;
    let regular =
        [Elementwise, Inexact, Select, Convert, Constant, DynamicSlice, Gather, Dot, Convolution, Reduce, ReduceWindow];
    let families = [Family::MOVEMENT, &regular].concat();
    let options = generate::Options { families, steps: 8, mesh: Some(Mesh::default()), ..Default::default() };
    let fusions = (0..60).map(|seed| {
        let generate::Program { module, inputs } = generate::program(seed, &options);
        check(&module.main().body, &inputs, generate::TOLERANCE, &format!("seed {seed}"))
    });
    assert!(fusions.sum::<usize>() > 100);
}

#[test]
fn a_product_masks_what_it_computes_past_its_summed_dimension() {
    let region = build([f32s(&[131, 259]), f32s(&[259, 3])], |b, [lhs, rhs]| {
        let [lhs, rhs] = [lhs, rhs].map(|side| {
            let one = b.fill_float(1.0, b.ty(side));
            b.binary(BinaryOp::Add, side, one)
        });
        vec![product(b, lhs, rhs)]
    });
    assert_eq!(check(&region, &numbers(&region), Tolerance::EXACT, "ragged"), 1);
}

#[test]
fn a_reduction_takes_its_initial_value_once() {
    let region = build([f32s(&[3, 11]), f32s(&[])], |b, [x, initial]| {
        vec![b.op(Op::Reduce([1].into(), Combiner::Binary(BinaryOp::Add)), &[x, initial], f32s(&[3]))]
    });
    let inputs = [numbers(&region).swap_remove(0), Tensor::from_floats(f32s(&[]), [100.0])];
    assert_eq!(check(&region, &inputs, Tolerance::EXACT, "initial"), 1);
}

#[test]
fn an_argmax_finds_the_first_best_element_or_nan() {
    let text = "func.func @main(%x: tensor<4x3xf32>) -> tensor<4xi32> {
      %at = stablehlo.iota dim = 1 : tensor<4x3xi32>
      %least = stablehlo.constant dense<0xFF800000> : tensor<f32>
      %zero = stablehlo.constant dense<0> : tensor<i32>
      %0:2 = stablehlo.reduce(%x init: %least), (%at init: %zero) across dimensions = [1]
          : (tensor<4x3xf32>, tensor<4x3xi32>, tensor<f32>, tensor<i32>) -> (tensor<4xf32>, tensor<4xi32>)
        reducer(%a: tensor<f32>, %b: tensor<f32>) (%i: tensor<i32>, %j: tensor<i32>) {
          %1 = stablehlo.compare GT, %a, %b, FLOAT : (tensor<f32>, tensor<f32>) -> tensor<i1>
          %2 = stablehlo.compare NE, %a, %a, FLOAT : (tensor<f32>, tensor<f32>) -> tensor<i1>
          %3 = stablehlo.or %1, %2 : tensor<i1>
          %4 = stablehlo.compare EQ, %a, %b, FLOAT : (tensor<f32>, tensor<f32>) -> tensor<i1>
          %5 = stablehlo.compare LT, %i, %j, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
          %6 = stablehlo.and %4, %5 : tensor<i1>
          %7 = stablehlo.or %3, %6 : tensor<i1>
          %8 = stablehlo.select %3, %a, %b : tensor<i1>, tensor<f32>
          %9 = stablehlo.select %7, %i, %j : tensor<i1>, tensor<i32>
          stablehlo.return %8, %9 : tensor<f32>, tensor<i32>
        }
      return %0#1 : tensor<4xi32>
    }";
    let rows = [[1.0, 5.0, 5.0], [9.0, f64::NAN, f64::NAN], [f64::NEG_INFINITY; 3], [-3.0, -2.0, -1.0]];
    let kernel = only_kernel(&read(text).unwrap().main().body, 1 << 20);
    let got = execute(CORE, &kernel, &[Tensor::from_floats(f32s(&[4, 3]), rows.concat())]).unwrap();
    assert_eq!(got.iter().find(|tensor| tensor.element() == ElementType::I32).unwrap().to_integers(), [1, 1, 0, 2]);
}

#[test]
fn a_chain_of_bf16_is_rounded_once() {
    let ty = Type::new(&[2], ElementType::BF16);
    let region = build([ty], |b, [large]| {
        let small = b.fill_float(1.0, ty);
        let sum = b.binary(BinaryOp::Add, large, small);
        vec![b.binary(BinaryOp::Subtract, sum, large)]
    });
    let kernel = only_kernel(&region, 1 << 20);
    let inputs = [Tensor::from_floats(ty, [1024.0; 2])];
    assert_eq!(execute(CORE, &kernel, &inputs).unwrap()[1].to_floats(), [1.0; 2]);
}

#[test]
fn a_fusion_that_does_not_fit_is_split() {
    let region = build([Type::new(&[40], ElementType::I32)], |b, [x]| {
        vec![(0..100).fold(x, |sum, at| b.binary([BinaryOp::Add, BinaryOp::Multiply][at % 2], sum, x))]
    });
    let (kernel, inputs) = (only_kernel(&region, 16 << 10), numbers(&region));
    let expected = evaluate(&Module::new(Mesh::default(), Function::new("main", region)), &inputs).unwrap();
    assert!(kernel.arguments.len() > 2);
    assert_eq!(execute(CORE, &kernel, &inputs).unwrap()[1], expected[0]);
}

/// Removes the wait with this number, if there is one.
fn remove_wait(block: &mut Vec<Instruction>, number: &mut usize) -> bool {
    for at in 0..block.len() {
        match &mut block[at] {
            Instruction::Wait(..) if *number == 0 => return (block.remove(at), true).1,
            Instruction::Wait(..) => *number -= 1,
            Instruction::Loop(inner) => {
                let Loop { body, trailing, .. } = &mut **inner;
                if remove_wait(body, number) || remove_wait(trailing, number) {
                    return true;
                }
            }
            _ => {}
        }
    }
    false
}

/// The error of `kernel` without each of its waits in turn.
fn without_each_wait(kernel: &Kernel, inputs: &[Tensor]) -> String {
    let outcome = |mut number: usize| {
        let mut kernel = kernel.clone();
        remove_wait(&mut kernel.body, &mut number)
            .then(|| execute(CORE, &kernel, inputs).map_or_else(|error| error.to_string(), |_| "not needed".into()))
    };
    (0..).map_while(outcome).collect::<Vec<_>>().join("\n")
}

#[test]
fn a_removed_wait_is_a_race() {
    let region = build([f32s(&[900, 130]), f32s(&[130, 2])], |b, [lhs, rhs]| vec![product(b, lhs, rhs)]);
    assert_snapshot!(without_each_wait(&only_kernel(&region, 200 << 10), &numbers(&region)), @r"
    race at scratchpad 0x0: matrix reads after dma writes, and no semaphore orders them
    not needed
    race at scratchpad 0x0: dma writes after matrix reads, and no semaphore orders them
    race at scratchpad 0x0: matrix reads after dma writes, and no semaphore orders them
    not needed
    race at scratchpad 0x20000: vector reads after matrix writes, and no semaphore orders them
    race at scratchpad 0x22000: dma reads after vector writes, and no semaphore orders them
    ");
}

#[test]
fn a_spilled_value_must_arrive_before_it_is_loaded() {
    let region = build([f32s(&[4, 4])], |b, [x]| {
        let square = product(b, x, x);
        let transposed = b.transpose(square, &[1, 0]);
        vec![b.binary(BinaryOp::Add, square, transposed)]
    });
    let errors = without_each_wait(&only_kernel(&region, 1 << 20), &numbers(&region));
    assert!(errors.contains("race at HBM 0x2000: dma reads after dma writes"), "{errors}");
}

#[test]
fn tiles_must_fit_and_be_written_before_they_are_read() {
    let region = build([f32s(&[8, 128])], |b, [x]| vec![b.unary(UnaryOp::Negate, x)]);
    let (mut kernel, inputs) = (only_kernel(&region, 1 << 20), numbers(&region));
    assert_snapshot!(execute(Core { scratchpad_bytes: 8191, ..CORE }, &kernel, &inputs).unwrap_err(), @"overflow: a tile ends at byte 8192 of a scratchpad of 8191 bytes");
    let Instruction::Loop(tiles) = &mut kernel.body[0] else { panic!("{kernel}") };
    tiles.body.retain(|step| !matches!(step, Instruction::Execute(load) if load.to_string().starts_with("load")));
    assert_snapshot!(execute(CORE, &kernel, &inputs).unwrap_err(), @"vector reads scratchpad 0x0, which the kernel has not written");
}

#[test]
fn attention_and_its_gradients_give_the_reference_results_in_small_blocks() {
    let plain = Attention { scale: 0.3, causal: false, window: None, soft_cap: None };
    let causal = Attention { causal: true, ..plain };
    let everything = Attention { window: Some(5), soft_cap: Some(1.5), ..causal };
    let near = Attention { window: Some(9), ..plain };
    for (attention, queries, keys) in
        [(plain, 9, 19), (causal, 24, 24), (causal, 20, 9), (everything, 19, 35), (near, 27, 27)]
    {
        let shapes: [&[usize]; 4] =
            [&[1, queries, 3, 2, 3], &[1, keys, 3, 3], &[1, keys, 3, 2], &[1, queries, 3, 2, 2]];
        let region = build(shapes.map(f32s), |b, [query, key, value, cotangent]| {
            let results = attention.flash(b, [query, key, value]);
            attention.flash_backward(b, [query, key, value], results, cotangent, None).into()
        });
        let groups = Schedule::of(&region).groups;
        let calls: Vec<_> = groups.iter().filter_map(|group| Some((Call::of(&region, group)?, group.anchor))).collect();
        assert_eq!(calls.len(), 3);
        for (call, anchor) in calls {
            let (node, mut inputs) = (&region[anchor], numbers(&region[anchor].regions[0]));
            // A log-sum-exp is never far below a score.
            inputs.get_mut(4).into_iter().for_each(|sums| *sums = Tensor::from_integers(sums.ty(), (4..8).cycle()));
            let decomposition = Module::new(Mesh::default(), Function::new("main", node.regions[0].clone()));
            let fused = shardwright_graph::attention::Kernel::of(node).unwrap();
            let (kernel, expected) =
                (call.in_blocks(fused, 8, u64::MAX).unwrap(), evaluate(&decomposition, &inputs).unwrap());
            let got = execute(CORE, &kernel, &inputs).unwrap_or_else(|error| panic!("{error}\n{kernel}"));
            for (got, expected) in got[inputs.len()..].iter().zip(&expected) {
                assert_eq!(compare(got, expected, Tolerance::new(1e-4, 1e-4)), Ok(()), "{attention:?}\n{kernel}");
            }
        }
    }
}
