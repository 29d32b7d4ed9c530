use fastrand::Rng;
use shardwright_cluster::Cluster;
use shardwright_graph::eval::{Backend, Tensor, Tolerance, compare, evaluate, evaluate_op, random_inputs};
use shardwright_graph::*;
use shardwright_partitioner::{partition, propagate};
use strum::VariantArray;

use super::ops::Cpu;
use super::*;
use crate::tpu::tests::on_each_device;

use ElementType::{Bool, I4, I8, I16, I32, I64, UI8, UI32, UI64};

const FLOATS: [ElementType; 4] = [ElementType::F32, ElementType::BF16, ElementType::F16, ElementType::F64];

/// The backend agrees with the reference evaluator, and exactly with itself.
#[track_caller]
fn check(module: &Module, inputs: &[Tensor], tolerance: Tolerance) {
    let (outputs, expected) = (run(module, inputs).unwrap(), evaluate(module, inputs).unwrap());
    assert_eq!(outputs.len(), expected.len());
    for (got, expected) in outputs.iter().zip(&expected) {
        assert_eq!(compare(got, expected, tolerance), Ok(()), "{:?}", module.main().body);
    }
    assert_eq!(run(module, inputs).unwrap(), outputs);
    if module.mesh.devices() == 1 && module.device_programs().is_none() {
        check_compiled(&on_each_device(module), inputs, tolerance);
    }
}

/// So does a partitioned module as compiled kernels, twice on the same memory. Gives its kernels.
#[track_caller]
fn check_compiled(module: &Module, inputs: &[Tensor], tolerance: Tolerance) -> Vec<KernelProfile> {
    let executable = Executable::new(module, &cluster(module));
    let (outputs, expected) = (executable.run(inputs).unwrap().outputs, evaluate(module, inputs).unwrap());
    for (got, expected) in outputs.iter().zip(&expected) {
        assert_eq!(compare(got, expected, tolerance), Ok(()), "{}", print(module));
    }
    assert_eq!(executable.run(inputs).unwrap().outputs, outputs);
    executable.profile().unwrap_or_default()
}

fn cluster(module: &Module) -> Cluster {
    Cluster::parse(&format!("cpu:{}", module.mesh.devices()), None).unwrap()
}

fn module(mesh: Mesh, b: Builder, outputs: &[Value]) -> Module {
    Module::new(mesh, Function::new("main", b.finish(outputs)))
}

/// Ordinary values, mixed with those at the edges of the type.
fn awkward(ty: Type, random: &mut Rng) -> Tensor {
    let edges = [0.0, -0.0, 1.0, -1.0, 31.0, 32.0, 3e9, -3e9, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
    let value = || if random.bool() { edges[random.usize(..edges.len())] } else { random.f64() * 40.0 - 20.0 };
    Tensor::from_floats(ty, std::iter::repeat_with(value))
}

#[test]
fn elementwise_kernels_agree_whichever_operand_they_overwrite() {
    let (mut random, mut compared) = (Rng::with_seed(1), 0);
    for element in [I4, I8, UI8, I16, I32, UI32, I64, UI64, Bool].into_iter().chain(FLOATS) {
        let ty = Type::new(&[200], element);
        let flags = ty.with_element(ElementType::Bool);
        let mut cases =
            vec![(Op::Select, vec![flags, ty, ty], ty), (Op::Select, vec![flags.with_shape(&[]), ty, ty], ty)];
        let unary = |&op: &UnaryOp| (Op::Unary(op), vec![ty], if op == UnaryOp::IsFinite { flags } else { ty });
        cases.extend(UnaryOp::VARIANTS.iter().map(unary));
        cases.extend(BinaryOp::VARIANTS.iter().map(|&op| (Op::Binary(op), vec![ty, ty], ty)));
        let targets = FLOATS.into_iter().chain([I4, I8, UI8, I32, UI32, I64, Bool]);
        cases.extend(targets.map(|to| (Op::Convert, vec![ty], ty.with_element(to))));
        for (&direction, total_order) in Comparison::VARIANTS.iter().flat_map(|op| [(op, false), (op, true)]) {
            cases.push((Op::Compare { direction, total_order }, vec![ty, ty], flags));
        }
        for ((op, types, ty), held) in cases.iter().flat_map(|case| (0..3).map(move |held| (case, held))) {
            let mut operands: Vec<_> = types.iter().map(|&ty| awkward(ty, &mut random)).collect();
            let Ok(expected) = evaluate_op(op, &operands, &[*ty]) else { continue };
            let held: Vec<_> =
                operands.iter().take(held).map(|operand| (operand.clone(), operand.bytes().to_vec())).collect();
            let Some(got) = Cpu.kernel(op, &mut operands, *ty) else { continue };
            let ulps = if matches!(op, Op::Unary(_) | Op::Binary(BinaryOp::Atan2 | BinaryOp::Power)) { 3 } else { 0 };
            assert_eq!(compare(&got, &expected[0], Tolerance { ulps, ..Tolerance::EXACT }), Ok(()), "{op:?} {types:?}");
            assert!(held.iter().all(|(operand, before)| operand.bytes() == before));
            compared += 1;
        }
    }
    assert!(compared > 300);
}

#[test]
fn an_operand_that_nothing_else_holds_is_reused() {
    let ty = Type::new(&[3 * GRAIN - 1], ElementType::F32);
    let (held, free) = (Tensor::from_integers(ty, 0..), Tensor::from_integers(ty, 1..));
    let address = free.bytes().as_ptr();
    let result = Cpu.kernel(&Op::Binary(BinaryOp::Subtract), &mut vec![held.clone(), free], ty).unwrap();
    assert_eq!(result.bytes().as_ptr(), address);
    assert!(result.as_slice::<f32>().iter().all(|&difference| difference == -1.0));
}

#[test]
fn reductions_agree() {
    for mut random in (0..200).map(Rng::with_seed) {
        let shape: Vec<_> = (0..random.usize(1..5)).map(|_| random.usize(0..12)).collect();
        let dims: Vec<_> = (0..shape.len()).filter(|_| random.bool()).collect();
        let op = [BinaryOp::Add, BinaryOp::Maximum, BinaryOp::Minimum][random.usize(..3)];
        let (mut b, ty) = (Builder::new(), Type::new(&shape, FLOATS[random.usize(..4)]));
        let x = b.parameter(ty);
        let result = b.reduce(op, x, &dims);
        let module = module(Mesh::default(), b, &[result]);
        // Sums of small whole numbers are exact in any order.
        check(&module, &[Tensor::from_integers(ty, std::iter::repeat_with(|| random.i128(-9..9)))], Tolerance::EXACT);
        if op != BinaryOp::Add {
            check(&module, &[awkward(ty, &mut random)], Tolerance::EXACT);
        }
    }
}

#[test]
fn dots_agree_in_any_order_of_dimensions() {
    for mut random in (0..200).map(Rng::with_seed) {
        // Each factor is batched, summed, or free on one side.
        let factors: Vec<_> = (0..random.usize(0..6)).map(|_| (random.usize(..4), random.usize(1..6))).collect();
        let (mut b, mut dot, element) = (Builder::new(), Dot::default(), FLOATS[random.usize(..4)]);
        let [lhs, rhs] = [0, 1].map(|side| {
            let mut order: Vec<_> = (0..factors.len()).filter(|&factor| factors[factor].0 != 3 - side).collect();
            random.shuffle(&mut order);
            let dims = |role| {
                let with_role = (0..factors.len()).filter(|&factor| factors[factor].0 == role);
                with_role.filter_map(|factor| order.iter().position(|&other| other == factor)).collect()
            };
            (dot.batch[side], dot.contracting[side]) = (dims(0), dims(1));
            b.parameter(Type::new(&order.iter().map(|&factor| factors[factor].1).collect::<Vec<_>>(), element))
        });
        let result = b.dot(dot, lhs, rhs, element);
        let module = module(Mesh::default(), b, &[result]);
        check(&module, &random_inputs(&module, random.u64(..)), Tolerance { ulps: 1, ..Tolerance::new(1e-5, 0.0) });
    }
}

#[test]
fn a_partitioned_product_with_uneven_rows_agrees() {
    let mesh = Mesh::new([("replica", 2), ("rows", 2), ("depth", 2)]);
    let [replica, rows, depth] = ["replica", "rows", "depth"].map(|name| Axes::from(mesh.axis(name).unwrap()));
    let [x, w, y] = [[131, 96], [96, 80], [131, 80]].map(|shape| Type::new(&shape, ElementType::F32));
    let [x_layout, w_layout, y_layout] = [[rows, depth], [depth, replica], [rows, replica]].map(Layout::new);

    let mut b = Builder::new();
    let (lhs, rhs) = (b.parameter(x_layout.tile_type(x)), b.parameter(w_layout.tile_type(w)));
    let partial = b.dot(Dot { contracting: [[1].into(), [0].into()], ..Dot::default() }, lhs, rhs, ElementType::F32);
    let sum = b.collective(CollectiveKind::AllReduce(Combiner::Binary(BinaryOp::Add)), depth, partial);
    let (inputs, outputs) = ([(0, x_layout), (1, w_layout)].into(), [(0, y_layout)].into());
    let parallel =
        Op::ParallelExecute([DeviceProgram { devices: DeviceSet::ALL, on_host: false, inputs, outputs }].into());
    let body = [parallel, Op::Replicate(replica)].into_iter().fold(b.finish(&[sum]), |inner, op| {
        let mut b = Builder::new();
        let operands = [b.parameter(x), b.parameter(w)];
        let result = b.node(op, &operands, &[y], vec![inner], Attributes::EMPTY).get(0);
        b.finish(&[result])
    });
    let module = Module::new(mesh, Function::new("main", body));
    check(&module, &random_inputs(&module, 1), Tolerance::new(1e-4, 0.0));
    // Replicas have their own data, so each must run.
    assert!(!check_compiled(&module, &random_inputs(&module, 1), Tolerance::new(1e-4, 0.0)).is_empty());
}

#[test]
fn bf16_is_rounded_only_where_the_program_can_tell() {
    let text = "func.func @main(%x: tensor<bf16>, %tiny: tensor<bf16>) -> (tensor<bf16>, tensor<i1>, tensor<f32>) {
      %sum = stablehlo.add %x, %tiny : tensor<bf16>
      %back = stablehlo.subtract %sum, %x : tensor<bf16>
      %same = stablehlo.compare EQ, %sum, %x : (tensor<bf16>, tensor<bf16>) -> tensor<i1>
      %wide = stablehlo.convert %sum : (tensor<bf16>) -> tensor<f32>
      %asked = stablehlo.convert %wide : (tensor<f32>) -> tensor<bf16>
      %kept = stablehlo.convert %asked : (tensor<bf16>) -> tensor<f32>
      return %back, %same, %kept : tensor<bf16>, tensor<i1>, tensor<f32>
    }";
    let inputs = [256.0, 0.5].map(|value| Tensor::from_floats(Type::scalar(ElementType::BF16), [value]));
    let outputs = run(&read(text).unwrap(), &inputs).unwrap();
    assert_eq!(outputs.iter().flat_map(Tensor::to_floats).collect::<Vec<_>>(), [0.5, 1.0, 256.0]);
}

#[test]
fn generated_programs_agree() {
    for seed in 0..150 {
        let program = generate::program(seed, &generate::Options::default());
        check(&program.module, &program.inputs, generate::TOLERANCE);
    }
}

#[test]
fn generated_programs_agree_when_sharded_and_compiled() {
    let mut kernels = Vec::new();
    for seed in 0..200 {
        let generate::Program { mut module, inputs } = generate::program(seed, &generate::Options::default());
        module.main_mut().arguments.iter_mut().skip(seed as usize % 4).for_each(|it| it.donation = Donation::Donated);
        let cluster = cluster(&module);
        let (module, _) = partition(&module, &propagate(&module, &cluster).unwrap(), &cluster).unwrap();
        kernels.extend(check_compiled(&module, &inputs, generate::TOLERANCE));
    }
    let interpreted = kernels.iter().filter(|kernel| kernel.is_interpreted).count();
    assert!(interpreted * 5 < kernels.len(), "{interpreted} of {}", kernels.len());
}

#[test]
fn large_products_are_exact_on_whole_numbers() {
    let mut random = Rng::with_seed(3);
    for (element, sum) in [(ElementType::F32, ElementType::F32), (ElementType::BF16, ElementType::F32), (I8, I32)] {
        for ([rows, depth, columns], transposed) in
            [([1, 300, 70], false), ([390, 17, 1], true), ([7, 1100, 401], true)]
        {
            let mut b = Builder::new();
            let shapes = [[rows, depth], if transposed { [columns, depth] } else { [depth, columns] }];
            let types = shapes.map(|shape| Type::new(&shape, element));
            let [lhs, rhs] = types.map(|ty| b.parameter(ty));
            let contracting = [[1].into(), [usize::from(transposed)].into()];
            let product = b.dot(Dot { contracting, ..Dot::default() }, lhs, rhs, sum);
            let result = b.unary(UnaryOp::Abs, product);
            let inputs = types.map(|ty| Tensor::from_integers(ty, std::iter::repeat_with(|| random.i128(-128..128))));
            check(&module(Mesh::default(), b, &[result]), &inputs, Tolerance::EXACT);
        }
    }
}

#[test]
fn sorts_argmaxes_and_cumulative_sums_are_compiled() {
    let text = r#"func.func @main(%x: tensor<5x70xf32>, %i: tensor<5x70xi32>)
        -> (tensor<5x70xi32>, tensor<5x70xi32>, tensor<5x3xi32>, tensor<5xi32>, tensor<5x70xi32>, tensor<5x70xi32>) {
      %sorted:2 = "stablehlo.sort"(%x, %i) <{dimension = 1 : i64, is_stable = true}> ({
      ^bb0(%a: tensor<f32>, %b: tensor<f32>, %c: tensor<i32>, %d: tensor<i32>):
        %left = stablehlo.abs %a : tensor<f32>
        %right = stablehlo.abs %b : tensor<f32>
        %less = stablehlo.compare LT, %left, %right, TOTALORDER : (tensor<f32>, tensor<f32>) -> tensor<i1>
        stablehlo.return %less : tensor<i1>
      }) : (tensor<5x70xf32>, tensor<5x70xi32>) -> (tensor<5x70xf32>, tensor<5x70xi32>)
      %down = "stablehlo.sort"(%i) <{dimension = 0 : i64}> ({
      ^bb0(%a: tensor<i32>, %b: tensor<i32>):
        %more = stablehlo.compare GT, %a, %b : (tensor<i32>, tensor<i32>) -> tensor<i1>
        stablehlo.return %more : tensor<i1>
      }) : (tensor<5x70xi32>) -> tensor<5x70xi32>
      %top, %at = chlo.top_k(%x, k = 3) : tensor<5x70xf32> -> (tensor<5x3xf32>, tensor<5x3xi32>)
      %places = stablehlo.iota dim = 1 : tensor<5x70xi32>
      %least = stablehlo.constant dense<0xFF800000> : tensor<f32>
      %zero = stablehlo.constant dense<0> : tensor<i32>
      %best:2 = stablehlo.reduce(%x init: %least), (%places init: %zero) across dimensions = [1]
          : (tensor<5x70xf32>, tensor<5x70xi32>, tensor<f32>, tensor<i32>) -> (tensor<5xf32>, tensor<5xi32>)
        reducer(%a: tensor<f32>, %b: tensor<f32>) (%c: tensor<i32>, %d: tensor<i32>) {
        %0 = stablehlo.compare GT, %a, %b : (tensor<f32>, tensor<f32>) -> tensor<i1>
        %1 = stablehlo.compare NE, %a, %a : (tensor<f32>, tensor<f32>) -> tensor<i1>
        %2 = stablehlo.or %0, %1 : tensor<i1>
        %3 = stablehlo.compare EQ, %a, %b : (tensor<f32>, tensor<f32>) -> tensor<i1>
        %4 = stablehlo.compare LT, %c, %d : (tensor<i32>, tensor<i32>) -> tensor<i1>
        %5 = stablehlo.and %3, %4 : tensor<i1>
        %6 = stablehlo.or %2, %5 : tensor<i1>
        %7 = stablehlo.select %2, %a, %b : tensor<i1>, tensor<f32>
        %8 = stablehlo.select %6, %c, %d : tensor<i1>, tensor<i32>
        stablehlo.return %7, %8 : tensor<f32>, tensor<i32>
      }
      %sums = "stablehlo.reduce_window"(%i, %zero) <{window_dimensions = array<i64: 1, 70>,
          padding = dense<[[0, 0], [69, 0]]> : tensor<2x2xi64>}> ({
      ^bb0(%a: tensor<i32>, %b: tensor<i32>):
        %sum = stablehlo.add %a, %b : tensor<i32>
        stablehlo.return %sum : tensor<i32>
      }) : (tensor<5x70xi32>, tensor<i32>) -> tensor<5x70xi32>
      %rests = "stablehlo.reduce_window"(%i, %zero) <{window_dimensions = array<i64: 1, 70>,
          padding = dense<[[0, 0], [0, 69]]> : tensor<2x2xi64>}> ({
      ^bb0(%a: tensor<i32>, %b: tensor<i32>):
        %sum = stablehlo.add %a, %b : tensor<i32>
        stablehlo.return %sum : tensor<i32>
      }) : (tensor<5x70xi32>, tensor<i32>) -> tensor<5x70xi32>
      return %sorted#1, %down, %at, %best#1, %sums, %rests
        : tensor<5x70xi32>, tensor<5x70xi32>, tensor<5x3xi32>, tensor<5xi32>, tensor<5x70xi32>, tensor<5x70xi32>
    }"#;
    let (module, mut random) = (read(text).unwrap(), Rng::with_seed(4));
    let inputs = [ElementType::F32, I32].map(|element| awkward(Type::new(&[5, 70], element), &mut random));
    let kernels = check_compiled(&on_each_device(&module), &inputs, Tolerance::EXACT);
    assert!(kernels.len() >= 6 && kernels.iter().all(|kernel| !kernel.is_interpreted), "{kernels:?}");
}

#[test]
fn a_short_cumulative_sum_of_narrow_floats_rounds_at_every_step() {
    let (mut b, ty) = (Builder::new(), Type::new(&[16], ElementType::BF16));
    let (x, zero) = (b.parameter(ty), b.fill_integer(0, ty.with_shape(&[])));
    let window = WindowDim { size: 16, padding: PadDim { low: 15, high: 0, interior: 0 }, ..WindowDim::POINT };
    let sums = b.op(Op::ReduceWindow([window].into(), Combiner::Binary(BinaryOp::Add)), &[x, zero], ty);
    check(&module(Mesh::default(), b, &[sums]), &[Tensor::from_integers(ty, [65; 16])], Tolerance::EXACT);
}

#[test]
fn a_long_cumulative_sum_of_narrow_floats_does_not_stall() {
    let (mut b, ty) = (Builder::new(), Type::new(&[320], ElementType::BF16));
    let (x, zero) = (b.parameter(ty), b.fill_integer(0, ty.with_shape(&[])));
    let window = WindowDim { size: 320, padding: PadDim { low: 319, ..PadDim::NONE }, ..WindowDim::POINT };
    let sums = b.op(Op::ReduceWindow([window].into(), Combiner::Binary(BinaryOp::Add)), &[x, zero], ty);
    let (module, ones) = (module(Mesh::default(), b, &[sums]), [Tensor::from_integers(ty, std::iter::repeat(1))]);
    assert_eq!(evaluate(&module, &ones).unwrap(), [Tensor::from_integers(ty, 1..)]);
    check(&module, &ones, Tolerance::EXACT);
}

#[test]
fn long_rows_and_columns_are_reduced_exactly() {
    let mut random = Rng::with_seed(5);
    let elements = [ElementType::F32, ElementType::BF16, ElementType::F64, I32];
    for (element, op) in
        elements.into_iter().flat_map(|it| [BinaryOp::Add, BinaryOp::Maximum, BinaryOp::Minimum].map(|op| (it, op)))
    {
        // With and without a gap between the rows, and an op before the reduction.
        for (length, gap, is_negated) in [(16, 0, false), (83, 3, false), (1100, 0, false), (1100, 3, true)] {
            let (mut b, ty) = (Builder::new(), Type::new(&[5, length + gap], element));
            let x = b.parameter(ty);
            let x = b.slice_dim(x, 1, SliceDim { start: gap, stride: 1 }, length);
            let x = if is_negated { b.unary(UnaryOp::Negate, x) } else { x };
            let results = [0, 1].map(|dim| b.reduce(op, x, &[dim]));
            let mut values: Vec<_> = (0..ty.elements()).map(|_| f64::from(random.i32(-9..9))).collect();
            for (row, edge) in [f64::NAN, -f64::NAN, f64::INFINITY, f64::NEG_INFINITY].into_iter().enumerate() {
                values[row * (length + gap) + gap + random.usize(..length)] = edge;
            }
            check(&module(Mesh::default(), b, &results), &[Tensor::from_floats(ty, values)], Tolerance::EXACT);
        }
    }
}

#[test]
fn transposes_move_every_element() {
    for element in [I8, ElementType::BF16, ElementType::F32, I64] {
        for (shape, order) in [(&[45, 75][..], &[1, 0][..]), (&[24, 3, 17], &[2, 1, 0]), (&[2, 9, 8], &[0, 2, 1])] {
            let (mut b, ty) = (Builder::new(), Type::new(shape, element));
            let x = b.parameter(ty);
            let result = b.transpose(x, order);
            let input = Tensor::from_integers(ty, (0..).map(|at| at % 127));
            check(&module(Mesh::default(), b, &[result]), &[input], Tolerance::EXACT);
        }
    }
}

#[test]
fn products_are_exact_however_their_operands_lie() {
    let mut random = Rng::with_seed(6);
    for (element, sum) in [(ElementType::F32, ElementType::F32), (ElementType::BF16, ElementType::F32), (I8, I32)] {
        for ([rows, depth, columns], turns) in
            [[3, 36, 131], [17, 44, 21]].into_iter().flat_map(|it| (0..4).map(move |turns| (it, turns)))
        {
            let (mut b, contracting) = (Builder::new(), [turns % 2, turns / 2]);
            let shape = |side: usize, free: usize| if contracting[side] == 0 { [depth, free] } else { [free, depth] };
            let types = [shape(0, rows), shape(1, columns)].map(|shape| Type::new(&shape, element));
            let [lhs, rhs] = types.map(|ty| b.parameter(ty));
            let product =
                b.dot(Dot { contracting: contracting.map(|dim| [dim].into()), ..Dot::default() }, lhs, rhs, sum);
            let inputs = types.map(|ty| Tensor::from_integers(ty, std::iter::repeat_with(|| random.i128(-128..128))));
            check(&module(Mesh::default(), b, &[product]), &inputs, Tolerance::EXACT);
        }
    }
}

#[test]
fn devices_that_share_weights_agree_on_any_number_of_threads() {
    // Each half of the weights is shared by four devices. Few rows read them in place, and more pack them.
    for rows in [12, 68] {
        let text = format!(
            r#"sdy.mesh @mesh = <["data"=4, "model"=2]>
            func.func @main(%x: tensor<{rows}x70xf32> {{sdy.sharding = #sdy.sharding<@mesh, [{{"data"}}, {{}}]>}},
                %w: tensor<70x300xf32> {{sdy.sharding = #sdy.sharding<@mesh, [{{}}, {{"model"}}]>}}) -> tensor<{rows}x300xf32> {{
              %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0]
                : (tensor<{rows}x70xf32>, tensor<70x300xf32>) -> tensor<{rows}x300xf32>
              %z = stablehlo.abs %y : tensor<{rows}x300xf32>
              return %z : tensor<{rows}x300xf32>
            }}"#
        );
        let whole = read(&text).unwrap();
        let (cluster, inputs) = (cluster(&whole), random_inputs(&whole, 1));
        let (module, _) = partition(&whole, &propagate(&whole, &cluster).unwrap(), &cluster).unwrap();
        assert!(check_compiled(&module, &inputs, Tolerance::new(1e-4, 0.0)).iter().all(|it| !it.is_interpreted));
        let outputs = [1, 3].map(|threads| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| Executable::new(&module, &cluster).run(&inputs).unwrap().outputs)
        });
        assert_eq!(outputs[0], outputs[1]);
    }
}
