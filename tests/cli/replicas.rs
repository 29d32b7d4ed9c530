//! `--replicas` and `--shared`.

use insta::assert_snapshot;
use shardwright::graph::eval::{Tolerance, compare};
use shardwright::{Backend, Inputs, Options, Program, RunOptions, Stage};

use crate::check_stdin;

const EXAMPLE: &str = include_str!("../../examples/replicas.mlir");

fn first_line(line: &str, text: &str) -> String {
    check_stdin(line, text).lines().find(|line| line.starts_with("error")).unwrap_or("no error").into()
}

#[test]
fn replicas_of_any_number_of_cores_give_the_reference_results() {
    let program = Program::new("example", EXAMPLE);
    for shared in [vec![], vec!["w".to_string()]] {
        let plain = Options { shared, ..Options::default() };
        let run = |program: &Program, backend, options: &Options| {
            let run = RunOptions { backend, ..RunOptions::default() };
            shardwright::run(program, Inputs::Random(1), &run, options).unwrap().outputs
        };
        let expected = run(&program, Backend::Reference, &plain);
        assert_eq!(expected[1].shape().len(), 2 - plain.shared.len());
        let shard = vec!["x=_,devices".parse().unwrap()];
        let split = Options { cluster: Some("cpu:8".into()), shard, ..plain.clone() };
        let stage =
            |stage, options| Program::new("stage", shardwright::compile(&program, stage, options).unwrap().text);
        for outputs in [
            run(&program, Backend::Cpu, &plain),
            run(&program, Backend::Cpu, &split),
            run(&stage(Stage::Input, &plain), Backend::Cpu, &split),
            run(&stage(Stage::Partitioned, &split), Backend::Cpu, &Options::default()),
        ] {
            for (actual, expected) in outputs.iter().zip(&expected) {
                compare(actual, expected, Tolerance { relative: 1e-5, absolute: 1e-7, ulps: 0 }).unwrap();
            }
        }
        assert!(shardwright::verify(&program, &split).unwrap().holds());
    }
}

#[test]
fn the_plan_tells_shared_operands_from_the_rest() {
    let plan = check_stdin("compile - --shared w --emit regions", EXAMPLE);
    assert!(plan.contains(r#"[{"replica"}]>, per_replica = array<i64: 1, 2>, shared = array<i64: 0>"#), "{plan}");
}

#[test]
fn tensorflows_aliases_are_donations() {
    let alias = "mhlo.input_output_alias = [{alias = {kind = \"may_alias\", parameter_index = array<i64>, \
                 parameter_number = 0 : i64}, output_index = array<i64: 1>}], mhlo.num_replicas";
    let text = EXAMPLE.replace(" {tf.aliasing_output = 1 : i32}", "").replace("mhlo.num_replicas", alias);
    assert_eq!(check_stdin("compile - --emit input", text), check_stdin("compile - --emit input", EXAMPLE));
}

#[test]
fn mistakes_name_their_remedy() {
    let uncounted = EXAMPLE.replace("attributes {mhlo.num_replicas = 4 : i32}", "");
    let errors = [
        first_line("run -", &uncounted),
        first_line("run - --replicas 2", &uncounted),
        first_line("run - --replicas 0", &uncounted),
        first_line("run - --replicas 2", EXAMPLE),
        first_line("run - --cluster cpu:6", EXAMPLE),
        first_line("run - --shared v", EXAMPLE),
        first_line("run - --shared w", &EXAMPLE.replace("multiply %all", "multiply %own")),
    ];
    assert_snapshot!(errors.join("\n"), @r"
    error: <stdin>:7:5: invalid `all_reduce` (tensor<3xf32>) -> (tensor<3xf32>): its groups name device 1, but the mesh has only devices below 1; if they are replicas, give their number with --replicas
    error: <stdin>:7:67: there is no replica 2 among 2; give their number with --replicas
    error: <stdin>:1:1: there must be at least one replica
    error: <stdin>:2:20: the program is for 4 replicas, not 2
    error: the mesh replica=4 has 4 devices, but the cluster cpu:6 has 6; every replica needs the same number, so change --cluster or --replicas
    error: --shared: no argument matches `v`; the program has arg0 (w), arg1 (x), arg2 (y)
    error: <stdin>:10:5: this value is written to arg0 (w), which the replicas share, but it depends on each replica's own arg1 (x) and so may differ between them; reduce it across replicas first, or do not share that argument
    ");
}

#[test]
fn replicas_do_not_share_their_random_numbers() {
    let text = "func.func @main(%a: tensor<f32>, %b: tensor<f32>) -> tensor<2xf32> {
      %shape = stablehlo.constant dense<2> : tensor<1xi64>
      %0 = stablehlo.rng %a, %b, %shape, distribution = UNIFORM : (tensor<f32>, tensor<f32>, tensor<1xi64>) -> tensor<2xf32>
      return %0 : tensor<2xf32>
    }";
    assert_eq!(first_line("plan - --replicas 2", text), "no error");
    assert_snapshot!(first_line("run - --replicas 2", text), @"error: <stdin>:3:7: rng cannot run: all replicas or shards would draw the same numbers; use rng_bit_generator with a state for each");
}

#[test]
fn a_mesh_that_is_written_in_place_needs_a_name() {
    let text =
        r#"func.func @main(%x: tensor<4xf32> {sdy.sharding = #sdy.sharding<mesh<["a"=2]>, [{"a"}]>}) { return }"#;
    assert!(first_line("plan - --replicas 2", text).ends_with("with replicas, give it a name in an `sdy.mesh`"));
}
