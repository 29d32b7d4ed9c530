//! Variables, and `run --steps`.

use std::num::NonZeroUsize;

use shardwright::graph::eval::{Tensor, Tolerance, compare, evaluate, evaluate_in_place, random_inputs};
use shardwright::graph::*;
use shardwright::{Backend, Inputs, Options, Program, RunOptions, cluster, partitioner, rewrite};

use crate::{check, check_stdin, command};

const EXAMPLE: &str = include_str!("../../examples/variables.mlir");

/// Adds `%x` to the state `%s`, and returns the sum and the old state. `ARGUMENT` and `RESULT` are its attributes.
const ACCUMULATE: &str = r#"sdy.mesh @mesh = <["x"=2]>
func.func @main(%s: tensor<3xi32> {ARGUMENT} loc("state.sum"),  %x: tensor<3xi32>) -> (tensor<3xi32> {RESULT}, tensor<3xi32>) {
  %sum = stablehlo.add %s, %x : tensor<3xi32>
  return %sum, %s : tensor<3xi32>, tensor<3xi32>
}"#;
const SPLIT: &str = r#"sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>"#;

fn steps(text: &str, inputs: &[Tensor], backend: Backend, steps: usize) -> Vec<Tensor> {
    let run = RunOptions { backend, steps: NonZeroUsize::new(steps), ..RunOptions::default() };
    let (program, inputs) = (Program::new("test", text), Inputs::Tensors(inputs.to_vec()));
    shardwright::run(&program, inputs, &run, &Options::default()).unwrap().outputs
}

#[test]
fn steps_on_tiles_equal_reads_and_writes() {
    let module = read(EXAMPLE).unwrap();
    let shrink = |input: Tensor| Tensor::from_floats(input.ty(), input.to_floats().iter().map(|x| x / 8.0));
    let inputs: Vec<_> = random_inputs(&module, 1).into_iter().map(shrink).collect();
    let mut variables = inputs.clone();
    let losses: Vec<_> = (0..4).map(|_| evaluate_in_place(&module, &mut variables).unwrap().remove(0)).collect();
    assert_ne!(losses[2], losses[3]);
    for backend in [Backend::Cpu, Backend::Reference, Backend::TpuSim] {
        let outputs = steps(EXAMPLE, &inputs, backend, 4);
        assert_eq!(outputs.len(), 3);
        for (got, expected) in outputs.iter().zip([&losses[3], &variables[0], &variables[1]]) {
            compare(got, expected, Tolerance::new(1e-6, 1e-4)).unwrap();
        }
    }
}

#[test]
fn donated_state_is_kept_in_any_layout() {
    let whole = "sdy.sharding = #sdy.sharding<@mesh, [{}]>";
    for donation in ["tf.aliasing_output = 0 : i32", "jax.buffer_donor = true"] {
        for result in [SPLIT, whole, ""] {
            let text = ACCUMULATE.replace("ARGUMENT", &format!("{donation}, {SPLIT}"));
            let named = [result, r#"jax.result_info = "result[0].sum""#].join(", ");
            let text = text.replace("RESULT", named.trim_start_matches(", "));
            let module = read(&text).unwrap();
            let tensor =
                |elements| Tensor::from_integers(module.main().body.ty(module.main().body.outputs()[0]), elements);
            let outputs = steps(&text, &[[1, 2, 3], [10, 20, 30]].map(tensor), Backend::Cpu, 3);
            assert_eq!(outputs, [[31, 62, 93], [21, 42, 63]].map(tensor), "{text}");
        }
    }
}

#[test]
fn an_argument_takes_the_sharding_of_its_aliased_result() {
    let text = r#"sdy.mesh @mesh = <["x"=2]>
    func.func @main(%unread: tensor<4xi32> {tf.aliasing_output = 0 : i32}) -> (tensor<4xi32> {RESULT}) {
      %fresh = stablehlo.iota dim = 0 : tensor<4xi32>
      return %fresh : tensor<4xi32>
    }"#;
    let annotated = check_stdin("compile - --emit annotated", text.replace("RESULT", SPLIT));
    let signature = annotated.lines().find(|line| line.contains("@main")).unwrap();
    assert_eq!(signature.matches(SPLIT).count(), 2, "{annotated}");
}

#[test]
fn variables_survive_a_saved_plan() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("variables.plan");
    command("plan ../../../examples/variables.mlir -o").arg(&file).assert().success();
    let input = command("compile --emit input").arg(&file).output().unwrap().stdout;
    assert!(String::from_utf8(input).unwrap().contains("!shardwright.variable<tensor<8x4xf32>>"));
}

#[test]
fn steps_do_not_guess_which_result_is_state() {
    let text = ACCUMULATE.replace("ARGUMENT", "jax.buffer_donor = true").replace("RESULT", "");
    let transcript = check_stdin("run - --steps 2", text);
    assert!(transcript.contains("cannot tell which tensor<3xi32> result is the next value of arg0"), "{transcript}");
}

#[test]
fn steps_need_state() {
    let transcript = check("run matmul.mlir --steps 2");
    assert!(transcript.contains("--steps applies only to a program with state"), "{transcript}");
}

#[test]
fn a_variable_is_updated_in_place() {
    let text = "func.func @main(%v: !shardwright.variable<tensor<256xf32>>) {
      %old = shardwright.read %v : tensor<256xf32>
      %new = stablehlo.negate %old : tensor<256xf32>
      shardwright.write %v, %new : tensor<256xf32>
      return
    }";
    let memory = shardwright::plan(&Program::new("test", text), &Options::default()).unwrap().summary.memory;
    assert_eq!([memory.argument_bytes, memory.result_bytes, memory.temporary_bytes], [1024, 0, 0]);
}

/// Two devices each update one row of the state, and the second needs the result of the first.
#[test]
fn regions_keep_their_parts_of_the_state() {
    let (mesh, row) = (Mesh::new([("stage", 2)]), Type::new(&[4], ElementType::I32));
    let mut b = Builder::new();
    let (state, mut x) = (b.parameter(row.with_shape(&[2, 4])), b.parameter(row));
    let rows = [0, 1].map(|index| {
        let mut inner = Builder::new();
        let [lhs, rhs] = [row; 2].map(|ty| inner.parameter(ty));
        let sum = inner.binary(BinaryOp::Add, lhs, rhs);
        let passed = inner.unary(UnaryOp::Negate, sum);
        let slice = b.slice(state, &[index, 0], &[1, 4]);
        let (old, target) = (b.reshape(slice, &[4]), Target { axes: mesh.all_axes(), index, on_host: false });
        let regions = vec![inner.finish(&[sum, passed])];
        let results = b.node(Op::Launch(Intern::new(target)), &[old, x], &[row; 2], regions, Attributes::EMPTY);
        x = results.get(1);
        b.reshape(results.get(0), &[1, 4])
    });
    let updated = b.concatenate(&rows, 0);
    let mut whole = Module::new(mesh, Function::new("main", b.finish(&[updated, x])));
    whole.main_mut().arguments[0].donation = Donation::Aliased(0);

    let cluster = cluster::Cluster::ideal(2);
    let shardings = partitioner::propagate(&whole, &cluster).unwrap();
    let (partitioned, _) = partitioner::partition(&whole, &shardings, &cluster).unwrap();
    let mut regions = partitioner::split(partitioned, &Default::default()).unwrap();
    assert_eq!(regions.device_programs().unwrap().len(), 2);
    for module in [&mut whole, &mut regions] {
        assert!(rewrite::repeat_steps(module, NonZeroUsize::new(3).unwrap()), "{}", print(module));
        verify(module).unwrap();
    }
    let inputs = random_inputs(&whole, 0);
    assert_eq!(evaluate(&regions, &inputs).unwrap(), evaluate(&whole, &inputs).unwrap());
}

#[test]
fn shared_state_is_not_taken_for_the_loss_whose_buffer_it_has() {
    let text = r#"func.func @main(%s: tensor<f32> {tf.aliasing_output = 0 : i32} loc("state.scale"), %x: tensor<f32>)
        -> (tensor<f32> {jax.result_info = "result[0]"}, tensor<f32> {jax.result_info = "result[1].scale"}) {
      %loss = stablehlo.negate %s : tensor<f32>
      %next = stablehlo.add %s, %s : tensor<f32>
      return %loss, %next : tensor<f32>, tensor<f32>
    }"#;
    let options = Options { replicas: Some(2), shared: vec!["0".into()], ..Options::default() };
    let floats = |shape: &[usize]| Tensor::from_floats(Type::new(shape, ElementType::F32), std::iter::repeat(1.0));
    let run = RunOptions { steps: 3.try_into().ok(), ..RunOptions::default() };
    let inputs = Inputs::Tensors(vec![floats(&[]), floats(&[2])]);
    let outputs = shardwright::run(&Program::new("test", text), inputs, &run, &options).unwrap().outputs;
    assert_eq!(outputs.iter().map(Tensor::to_floats).collect::<Vec<_>>(), [vec![-4.0, -4.0], vec![8.0]]);
    let unclear = check_stdin("plan - --replicas 2 --shared 0", text.replace("state.scale", "s"));
    assert!(unclear.contains("--shared cannot tell which tensor<f32> result"), "{unclear}");
}
