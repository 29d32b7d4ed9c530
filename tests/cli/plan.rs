//! `plan`, and the options that choose the mesh, the cluster and the shardings.

use insta::assert_snapshot;
use serde_json::json;

use crate::{check, check_stdin, command, json};

/// The mesh, and the FLOPs and bytes of one device.
fn costs(options: &str) -> String {
    let summary = json(&format!("plan {options} --strategy propagate"));
    let [mesh, flops, sent] = ["mesh", "matmul_flops_per_device", "bytes_sent_per_device"].map(|key| &summary[key]);
    format!("{mesh}: {flops} FLOP, {sent} B")
}

#[test]
fn the_summary_names_each_collective_with_its_line_and_reason() {
    assert_snapshot!(check("plan mlp.mlir --strategy propagate"), @r"
    status 0
    mlp.mlir on ideal:8 (8 devices)

    Mesh      data=2, model=4
    Step      331 ns
              matrix unit 41%, vector unit 0%, waiting for memory 0%, for collectives 59%
    Busy      matrix 41%, link0 59%
    Critical  59% (197 ns) all_reduce at mlp.py:9
              20% (67.1 ns) dot_general at mlp.py:7
              20% (67.1 ns) dot_general at mlp.py:9
    Compute   134 MFLOP a device, 41% of the bf16 peak
    Traffic   192 KiB sent by each device
    Memory    1.38 MiB a device, with no limit
              arguments 1.12 MiB, temporaries 256 KiB

    Costliest collectives (1 of 1)
     exposed   total  runs     sent  what, where and why
      197 ns  197 ns     1  192 KiB  all_reduce over model at mlp.py:9
                                       the result needs [{data}, {}] but gets [{data}, {}] unreduced={model}
    ");
}

#[test]
fn json_figures_match_the_arithmetic() {
    let summary = json("plan mlp.mlir --cluster tpu-v5e:8");
    let flops = 2 * (2 * 128 * 512 * 512);
    assert_eq!(summary["mesh"], json!({"data": 2, "model": 4}));
    assert_eq!(summary["matmul_flops_per_device"], flops);
    // A ring all-reduce over four devices sends one and a half times its 128 x 512 elements of two bytes.
    assert_eq!(summary["bytes_sent_per_device"], 128 * 512 * 2 * 3 / 2);
    assert_eq!((&summary["fits"], &summary["uncosted"]), (&json!(true), &json!([])));

    let total = |key: &str| summary[key].as_object().unwrap().values().map(|part| part.as_f64().unwrap()).sum::<f64>();
    let step = summary["step_seconds"].as_f64().unwrap();
    assert!(step > f64::from(flops) / 197e12);
    assert!((total("time") / step - 1.0).abs() < 1e-9);
    assert_eq!(total("memory"), summary["peak_memory_bytes"].as_f64().unwrap());
}

#[test]
fn a_plan_that_does_not_fit_is_printed_with_status_one() {
    assert_snapshot!(check("plan mlp.mlir --strategy propagate --memory 1MiB"), @r"
    status 1
    mlp.mlir on ideal:8 (8 devices)

    Mesh      data=2, model=4
    Step      331 ns
              matrix unit 41%, vector unit 0%, waiting for memory 0%, for collectives 59%
    Busy      matrix 41%, link0 59%
    Critical  59% (197 ns) all_reduce at mlp.py:9
              20% (67.1 ns) dot_general at mlp.py:7
              20% (67.1 ns) dot_general at mlp.py:9
    Compute   134 MFLOP a device, 41% of the bf16 peak
    Traffic   192 KiB sent by each device
    Memory    1.38 MiB of 1.00 MiB a device: DOES NOT FIT, by 384 KiB
              arguments 1.12 MiB, temporaries 256 KiB
    Largest   512 KiB tensor<512x512xbf16>: arg1 (params['up'])
              512 KiB tensor<512x512xbf16>: arg2 (params['down'])
              128 KiB tensor<128x512xbf16>: arg0 (batch)

    Costliest collectives (1 of 1)
     exposed   total  runs     sent  what, where and why
      197 ns  197 ns     1  192 KiB  all_reduce over model at mlp.py:9
                                       the result needs [{data}, {}] but gets [{data}, {}] unreduced={model}
    ");
}

#[test]
fn unknown_costs_are_named() {
    let program = "func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
      %0 = stablehlo.custom_call @mystery(%x) : (tensor<8xf32>) -> tensor<8xf32>
      return %0 : tensor<8xf32>
    }";
    assert_snapshot!(check_stdin("plan -", program), @r"
    status 0
    <stdin> on ideal:1 (1 device)

    Mesh      one device
    Step      0.00 ns, a lower bound without what is uncosted
              matrix unit 0%, vector unit 0%, waiting for memory 100%, for collectives 0%
    Busy      dma 100%
    Critical  100% (0.00 ns) mystery at line 2
    Compute   0 FLOP a device, 0% of the bf16 peak
    Traffic   0 B sent by each device
    Memory    64 B a device, with no limit
              arguments 32 B, results 32 B
    Uncosted  mystery at line 2
    ");
}

#[test]
fn an_unannotated_program_runs_whole_on_each_device() {
    assert_eq!(costs("matmul.mlir"), "{}: 128 FLOP, 0 B");
    assert_eq!(costs("matmul.mlir --cluster tpu-v3:2"), r#"{"devices":4}: 128 FLOP, 0 B"#);
    assert_eq!(costs("mlp.mlir --ignore-annotations"), "{}: 1073741824 FLOP, 0 B");
}

#[test]
fn pins_match_by_index_or_name_and_the_last_wins() {
    let split_batch = r#"{"x":2,"y":2}: 32 FLOP, 0 B"#;
    for pins in ["0=x+y", "arg0=x+y,_", "bat*=y+x,?", "*=_,x --shard params['?']= --shard batch=x+y"] {
        assert_eq!(costs(&format!("matmul.mlir --mesh x=2,y=2 --shard {pins}")), split_batch, "{pins}");
    }
    let data_parallel = costs("mlp.mlir --ignore-annotations --mesh data=4 --shard batch=data");
    assert_eq!(data_parallel, r#"{"data":4}: 268435456 FLOP, 0 B"#);
}

#[test]
fn slices_and_cluster_files_describe_the_same_cluster() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("pod.toml");
    std::fs::write(&file, "format = 1\npreset = \"tpu-v5e\"\nshape = [2, 2]\nslices = 2\n").unwrap();
    let named = check("plan mlp.mlir --cluster tpu-v5e:8 --slices 2");
    assert!(named.contains("2 slices of tpu-v5e:2x2"), "{named}");
    assert_eq!(crate::transcript(command("plan mlp.mlir --cluster").arg(file)), named);
}

#[test]
fn the_readme_example_plans() {
    let summary = json("plan ../../../examples/qwen3_train.mlir.gz --cluster tpu-v5e:8");
    assert_eq!(summary["mesh"], json!({"fsdp": 4, "tensor": 2}));
    assert!((0.05..1.0).contains(&summary["utilization"].as_f64().unwrap()));
    assert!(summary["collectives"][0]["source"].as_str().unwrap().contains(".py:"));
}

#[test]
fn unlike_devices_that_run_one_program_go_at_the_slowest_pace() {
    let file = "../../../examples/mixed_cluster.toml";
    let step = |cluster: &str| {
        json(&format!("plan mlp.mlir --ignore-annotations --strategy propagate --mesh x=4 --cluster {cluster}"))
    };
    let (mixed, slow, small) = (step(file), step("cpu:4"), step("tpu-v5e:4"));
    assert_eq!(mixed["cluster"], "tpu-v5e:1x2 + cpu:2");
    assert_eq!(mixed["time"]["matrix_seconds"], slow["time"]["matrix_seconds"]);
    assert_eq!(mixed["memory_limit_bytes"], small["memory_limit_bytes"]);
}

#[test]
fn a_helpers_line_is_split_by_scope_and_only_text_has_relative_paths() {
    let file = crate::programs().canonicalize().unwrap().join("dense.py");
    let dot = |operand: &str, scope: &str| {
        let ty = "tensor<64x64xf32>";
        format!(r#"stablehlo.dot {operand}, %x : ({ty}, {ty}) -> {ty} loc("jit(f)/{scope}/dot_general"({file:?}:3:1))"#)
    };
    let text = format!(
        "func.func @main(%x: tensor<64x64xf32>) -> tensor<64x64xf32> {{
          %0 = {}\n %1 = {}\n %2 = {}\n return %2 : tensor<64x64xf32> }}",
        dot("%x", "layers_0/up"),
        dot("%0", "layers_1/up"),
        dot("%1", "head"),
    );
    let summary = crate::check_stdin("plan - --no-rewrite", text.clone());
    let critical: Vec<_> = summary.lines().filter_map(|line| Some(line.split_once("dot_general at ")?.1)).collect();
    assert_eq!(critical, ["dense.py:3 in layers_*/up", "dense.py:3 in head"]);
    assert!(crate::check_stdin("plan - --no-rewrite --json", text).contains(&format!("{}:3 in head", file.display())));
}
