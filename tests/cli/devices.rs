//! Ops that name devices, under the options that give a mesh other ids or repeat it.

use crate::check_stdin;

const PIPELINE: &str = "--parallel pp=2 --microbatch 2 --batch-arguments 0";
const PARTITION_ID: &str = "
    %id = stablehlo.partition_id : tensor<ui32>
    %number = stablehlo.convert %id : (tensor<ui32>) -> tensor<i32>
    %offset = stablehlo.broadcast_in_dim %number, dims = [] : (tensor<i32>) -> tensor<4x1xi32>
    %r = stablehlo.add %t, %offset : tensor<4x1xi32>";
const IRREGULAR_GROUPS: &str = r#"
    %r = "stablehlo.all_reduce"(%t) <{replica_groups = dense<[[0, 3], [1, 2]]> : tensor<2x2xi64>,
        channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>, use_global_device_ids}> ({
    ^bb0(%p: tensor<i32>, %q: tensor<i32>):
      %s = stablehlo.add %p, %q : tensor<i32>
      stablehlo.return %s : tensor<i32>
    }) : (tensor<4x1xi32>) -> tensor<4x1xi32>"#;
const SEND: &str = r#"
    %token = stablehlo.after_all : !stablehlo.token
    %sent = "stablehlo.send"(%t, %token) <{channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>,
        source_target_pairs = dense<[[0, 1], [1, 0]]> : tensor<2x2xi64>}>
        : (tensor<4x1xi32>, !stablehlo.token) -> !stablehlo.token
    %r, %done = "stablehlo.recv"(%sent) <{channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>,
        source_target_pairs = dense<[[0, 1], [1, 0]]> : tensor<2x2xi64>}>
        : (!stablehlo.token) -> (tensor<4x1xi32>, !stablehlo.token)"#;

/// Two products, and then `ops` that make `%r` from each device's column `%t`.
fn program(ops: &str) -> String {
    format!(
        r#"sdy.mesh @mesh = <["d"=4]>
        func.func @main(%x: tensor<4x4xi32>, %a: tensor<4x4xi32>, %b: tensor<4x4xi32>) -> tensor<4x4xi32> {{
          %h = stablehlo.dot %x, %a : (tensor<4x4xi32>, tensor<4x4xi32>) -> tensor<4x4xi32>
          %y = stablehlo.dot %h, %b : (tensor<4x4xi32>, tensor<4x4xi32>) -> tensor<4x4xi32>
          %m = sdy.manual_computation(%y) in_shardings=[<@mesh, [{{}}, {{"d"}}]>]
              out_shardings=[<@mesh, [{{}}, {{"d"}}]>] manual_axes={{"d"}} (%t: tensor<4x1xi32>) {{
            {ops}
            sdy.return %r : tensor<4x1xi32>
          }} : (tensor<4x4xi32>) -> tensor<4x4xi32>
          return %m : tensor<4x4xi32>
        }}"#
    )
}

/// The line that shows the first row of the result, or else the error's.
fn outcome(text: &str, options: &str) -> String {
    let transcript = check_stdin(&format!("run - {options}"), text);
    transcript.lines().find(|line| line.starts_with("out0") || line.starts_with("error")).expect(&transcript).into()
}

fn check_same(ops: &str, options: &[&str]) {
    let (text, expected) = (program(ops), outcome(&program(ops), "--backend reference"));
    assert!(expected.starts_with("out0"), "{expected}");
    options.iter().for_each(|options| assert_eq!(outcome(&text, options), expected, "{options}"));
}

#[test]
fn partition_ids_and_listed_groups_keep_their_meaning() {
    let both = format!("{PIPELINE} --devices 7,0,6,1,5,2,4,3 --backend tpu-sim");
    check_same(PARTITION_ID, &["--devices 2,0,3,1", PIPELINE, &both]);
    check_same(IRREGULAR_GROUPS, &["--devices 2,0,3,1", PIPELINE, &both]);
}

#[test]
fn an_export_under_other_ids_gives_the_same_results() {
    let text = program(PARTITION_ID);
    let export = check_stdin("compile - --emit partitioned --devices 2,0,3,1", &*text);
    assert_eq!(outcome(export.strip_prefix("status 0\n").unwrap(), "--backend reference"), outcome(&text, ""));
}

#[test]
fn a_partition_id_in_a_device_order_is_not_renumbered() {
    let text = program(PARTITION_ID).replace(r#"["d"=4]"#, r#"["d"=4], device_ids=[3, 2, 1, 0]"#);
    assert!(outcome(&text, "--devices 2,0,3,1").contains("would change the `partition_id` at line 8"));
    assert!(outcome(&text, PIPELINE).contains("partition_id names devices by their ids"));
}

#[test]
fn sends_run_on_every_backend_but_not_in_replicas() {
    check_same(SEND, &["", "--backend tpu-sim", "--devices 2,0,3,1"]);
    assert!(outcome(&program(SEND), "--replicas 2").contains("to a program without send, recv"));
}
