//! `run`, and arrays in and out.
//!
//! NumPy wrote `arrays.npz`, with `savez_compressed`: f32 in Fortran order, bf16, big-endian i32, i4, and a boolean.

use std::fs::File;
use std::io::Read;

use insta::assert_snapshot;
use shardwright::graph::eval::{Tensor, Tolerance, compare};
use shardwright::graph::{ElementType, Type};
use shardwright::{Backend, Inputs, Options, Program, RunOptions};
use shardwright_backends::cuda::CudaError;
use zip::ZipArchive;

use crate::{check, check_stdin, command, json, programs, transcript};

/// The transcript of a run without its times.
fn outputs(line: &str) -> String {
    check(line).lines().filter(|line| !line.starts_with("Compiled for")).collect::<Vec<_>>().join("\n")
}

#[test]
fn arrays_are_read_in_any_order_of_axes_and_bytes() {
    assert_snapshot!(outputs("run identity.mlir --inputs arrays.npz"), @r"
    status 0
    out0: tensor<2x3xf32> [0.0, 1.0, 2.0, 3.0, ...]
    out1: tensor<2xbf16> [1.5, -2.0]
    out2: tensor<2xi32> [1, -300]
    out3: tensor<2xi4> [7, -2]
    out4: tensor<i1> [true]
    ");
}

#[test]
fn outputs_are_written_as_numpy_writes_them() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("out.npz");
    command("run identity.mlir --inputs arrays.npz -o").arg(&file).assert().success().stdout("");
    let mut archive = ZipArchive::new(File::open(file).unwrap()).unwrap();
    let arrays = (0..archive.len()).map(|index| {
        let (mut member, mut data) = (archive.by_index(index).unwrap(), Vec::new());
        let header = npyz::NpyHeader::from_reader(&mut member).unwrap();
        member.read_to_end(&mut data).unwrap();
        let data: String = data.iter().map(|byte| format!("{byte:02x}")).collect();
        format!("{} {} {:?} {:?} {data}", member.name(), header.dtype().descr(), header.shape(), header.order())
    });
    assert_snapshot!(arrays.collect::<Vec<_>>().join("\n"), @r"
    out0.npy '<f4' [2, 3] C 000000000000803f0000004000004040000080400000a040
    out1.npy '<V2' [2] C c03f00c0
    out2.npy '<i4' [2] C 01000000d4feffff
    out3.npy '<V1' [2] C 070e
    out4.npy '<b1' [] C 01
    ");
}

#[test]
fn wrong_arrays_are_named() {
    let run = |arguments: &str| {
        check_stdin("run - --inputs arrays.npz", format!("func.func @main({arguments}) {{ return }}"))
    };
    let all = "%a: tensor<2x3xf32>, %b: tensor<2xbf16>, %c: tensor<2xi32>, %d: tensor<2xi4>, %e: tensor<i1>";
    let transcripts = [
        check("run matmul.mlir --inputs arrays.npz"),
        run("%a: tensor<2x3xf32>, %b: tensor<2xf16>"),
        run("%a: tensor<2x3xf32>"),
        run(&format!("{all}, %f: tensor<f32>")),
        check("run matmul.mlir --inputs matmul.mlir"),
    ];
    assert_snapshot!(transcripts.concat(), @r"
    status 2
    stderr:
    error: cannot take the inputs from arrays.npz: arg0 (batch) must be tensor<4x8xf32>, but the array is tensor<2x3xf32>
    status 2
    stderr:
    error: cannot take the inputs from arrays.npz: arg1 must be tensor<2xf16>, but the array is tensor<2xbf16>
    status 2
    stderr:
    error: cannot take the inputs from arrays.npz: it has an array `arg1`, but the program takes only 1 argument
    status 2
    stderr:
    error: cannot take the inputs from arrays.npz: it has no array for arg5, which is tensor<f32>; name it arg5, or as the program does
    status 2
    stderr:
    error: cannot take the inputs from matmul.mlir: it is neither an .npz archive nor a .safetensors file
    ");
}

#[test]
fn random_inputs_are_seeded_and_announced() {
    let first = outputs("run matmul.mlir");
    assert!(first.ends_with("note: the inputs were random, from seed 0; give yours with --inputs"), "{first}");
    assert_eq!(outputs("run matmul.mlir"), first);
    assert_ne!(outputs("run matmul.mlir --seed 1").lines().nth(1), first.lines().nth(1));
}

#[test]
fn timing_gives_both_times() {
    let run = json("run matmul.mlir --time 3 --mesh x=4 --shard 0=x");
    assert_eq!(run["devices"], 4);
    assert!(["compile_seconds", "run_seconds"].iter().all(|key| run[key].as_f64().unwrap() > 0.0));
}

#[test]
fn a_failed_assertion_is_a_no() {
    let program = "func.func @main() {
  %a = stablehlo.constant dense<[1.0, 2.0]> : tensor<2xf32>
  %b = stablehlo.constant dense<[1.0, 2.5]> : tensor<2xf32>
  stablehlo.custom_call @check.expect_eq(%a, %b) : (tensor<2xf32>, tensor<2xf32>) -> ()
  return
}";
    assert_snapshot!(check_stdin("run -", program), @r"
    status 1
    stderr:
    error: <stdin>:4:3: the assertion check.expect_eq failed: element [1] is 2.0, not 2.5 (1 of 2 differ)
      |
    4 |   stablehlo.custom_call @check.expect_eq(%a, %b) : (tensor<2xf32>, tensor<2xf32>) -> ()
      |   ^^^^^^^^^^^^^^^^^^^^^
    ");
}

#[test]
fn a_real_step_on_eight_devices_equals_the_reference() {
    let program = Program::open(programs().join("../../../examples/tiny_llama_train.mlir.gz")).unwrap();
    let [split, whole] = [Backend::Cpu, Backend::Reference].map(|backend| {
        let run = RunOptions { backend, ..RunOptions::default() };
        shardwright::run(&program, Inputs::Random(0), &run, &Options::default()).unwrap()
    });
    assert_eq!((split.devices, split.outputs.len()), (8, whole.outputs.len()));
    for (got, expected) in split.outputs.iter().zip(&whole.outputs) {
        assert!(expected.to_floats().iter().all(|x| x.is_finite()));
        compare(got, expected, Tolerance::new(1e-6, 1e-4)).unwrap();
    }
}

#[test]
fn cuda_without_a_gpu_says_what_is_missing() {
    let transcript = transcript(command("run identity.mlir --backend cuda").env("CUDA_VISIBLE_DEVICES", ""));
    let causes = [CudaError::NoDriver, CudaError::NoGpu].map(|cause| format!("status 2\nstderr:\nerror: {cause}"));
    assert!(causes.iter().any(|cause| cause == transcript.trim_end()), "{transcript}");
}

#[test]
fn the_simulator_runs_on_tpus_only() {
    assert_eq!(
        outputs("run identity.mlir --inputs arrays.npz --backend tpu-sim"),
        outputs("run identity.mlir --inputs arrays.npz")
    );
    assert_snapshot!(check("run identity.mlir --backend tpu-sim --cluster h100:1"), @r"
    status 2
    stderr:
    error: the chip `h100` does not run the accelerator's instructions; name a TPU cluster, such as tpu-v5p:8
    ");
}

#[test]
fn dynamic_dimensions_come_from_the_inputs_or_an_option() {
    let text = "func.func @main(%x: tensor<?x?xf32>) -> tensor<?x?xf32> { return %x : tensor<?x?xf32> }";
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("in.npz");
    let ty = Type::new(&[5, 2], ElementType::F32);
    shardwright::write_arrays(&file, &[("arg0".into(), Tensor::zeros(ty))]).unwrap();
    for (options, expected) in [
        (&*format!("--inputs {}", file.display()), "tensor<5x2xf32>"),
        ("--shape 0=3x4", "tensor<3x4xf32>"),
        ("--dynamic-size 6", "tensor<6x6xf32>"),
        ("", "--dynamic-size N"),
    ] {
        let transcript = check_stdin(&format!("run - {options}"), text);
        assert!(transcript.contains(expected), "{transcript}");
    }
}

#[test]
fn a_profile_has_each_kernel_with_both_times() {
    let run = json("run mlp.mlir --profile");
    let kernels = run["profile"].as_array().unwrap();
    assert!(kernels.iter().any(|kernel| kernel["op"] == "dot_general" && kernel["interpreted"] == false));
    assert!(kernels.iter().all(|it| it["measured_seconds"].is_f64() && it["simulated_seconds"].as_f64() > Some(0.0)));
    assert!(check("run mlp.mlir --profile --backend reference").contains("--profile applies only to the cpu backend"));
    assert!(check("cluster h100:8 --measure").contains("--measure applies only to a cluster of cpu chips"));
}

#[test]
fn a_products_algorithm_rounds_its_operands() {
    let program = |ty: &str, passes: usize| {
        format!(
            "func.func @main(%a: tensor<4xf32>, %b: tensor<4xf32>) -> tensor<f32> {{
              %0 = stablehlo.dot_general %a, %b, contracting_dims = [0] x [0], algorithm = <lhs_precision_type = {ty},
                rhs_precision_type = {ty}, accumulation_type = f32, lhs_component_count = 1, rhs_component_count = 1,
                num_primitive_operations = {passes}, allow_imprecise_accumulation = false>
                : (tensor<4xf32>, tensor<4xf32>) -> tensor<f32>
              return %0 : tensor<f32>
            }}"
        )
    };
    let (coarse, fine) = (1.0 / 512.0, 1.0 / 4096.0);
    let vector = |value| Tensor::from_floats(Type::new(&[4], ElementType::F32), [value; 4]);
    let (mesh, shard) = (shardwright::parse_mesh("x=2").ok(), vec!["0=x".parse().unwrap()]);
    let options = Options { mesh, shard, ..Options::default() };
    for (ty, passes, kept) in
        [("bf16", 1, 0.0), ("tf32", 1, coarse), ("f32", 1, coarse + fine), ("bf16", 6, coarse + fine)]
    {
        for backend in [Backend::Reference, Backend::Cpu, Backend::TpuSim] {
            let inputs = Inputs::Tensors(vec![vector(1.0 + coarse + fine), vector(1.0)]);
            let run = RunOptions { backend, ..RunOptions::default() };
            let outputs =
                shardwright::run(&Program::new("dot", program(ty, passes)), inputs, &run, &options).unwrap().outputs;
            assert_eq!(outputs[0].to_floats(), [4.0 * (1.0 + kept)], "{ty} on {backend:?}");
        }
    }
    assert!(check_stdin("run -", program("bf17", 1)).contains("a float type as its precision"));
}

#[test]
fn a_product_rounds_a_total_and_not_its_terms() {
    let text = "func.func @main(%x: tensor<64x2xf32>, %v: tensor<2x64xf32>, %w: tensor<64xf32>) -> tensor<64xf32> {
      %0 = stablehlo.dot %x, %v : (tensor<64x2xf32>, tensor<2x64xf32>) -> tensor<64x64xf32>
      %1 = stablehlo.dot_general %0, %w, contracting_dims = [1] x [0], algorithm = <lhs_precision_type = bf16,
        rhs_precision_type = bf16, accumulation_type = f32, lhs_component_count = 1, rhs_component_count = 1,
        num_primitive_operations = 1, allow_imprecise_accumulation = false>
        : (tensor<64x64xf32>, tensor<64xf32>) -> tensor<64xf32>
      return %1 : tensor<64xf32>
    }";
    let floats = |shape: &[usize], pattern: &[f64]| {
        Tensor::from_floats(Type::new(shape, ElementType::F32), pattern.iter().copied().cycle())
    };
    let mut options = Options::default();
    let pins = [("mesh", "x=2"), ("shard", "0=_,x"), ("shard", "1=x"), ("shard", "2="), ("strategy", "propagate")];
    shardwright::set_options(&mut options, pins).unwrap();
    // In bf16 the two terms would cancel.
    let inputs = vec![floats(&[64, 2], &[1025.0, -1024.0]), floats(&[2, 64], &[1.0]), floats(&[64], &[1.0])];
    let run = shardwright::run(&Program::new("dot", text), Inputs::Tensors(inputs), &RunOptions::default(), &options);
    assert_eq!(run.unwrap().outputs[0].to_floats(), [64.0; 64]);
}

#[test]
fn the_export_keeps_each_kind_of_host_memory() {
    let text = r#"func.func @main(%x: tensor<4xf32> {mhlo.memory_kind = "unpinned_host"})
        -> (tensor<4xf32> {mhlo.memory_kind = "pinned_host"}) { return %x : tensor<4xf32> }"#;
    let export = check_stdin("compile - --mesh x=2 --emit partitioned", text);
    let kinds: Vec<_> =
        export.split("mhlo.memory_kind = \"").skip(1).filter_map(|rest| rest.split('"').next()).collect();
    assert_eq!(kinds, ["unpinned_host", "pinned_host"], "{export}");
}
