//! Built-in models and configs as programs.

use std::collections::BTreeSet;

use clap::Parser;
use insta::assert_snapshot;
use shardwright::graph::eval::{self, Tensor};
use shardwright::{Backend, Inputs, Options, Program, RunOptions};

use crate::{check, json, programs};

#[derive(Parser)]
struct Line {
    #[command(flatten)]
    options: Options,
}

/// All outputs of a small step on the same random inputs.
fn outputs(config: &str, backend: Backend, options: &str) -> Vec<f64> {
    outputs_of(config, backend, &format!("--batch 8 --seq 4 --dtype f32 {options}"))
}

/// All float outputs of a program on the same random inputs.
pub fn outputs_of(file: &str, backend: Backend, options: &str) -> Vec<f64> {
    let line = format!("run {options}");
    let (program, Line { options }) =
        (Program::open(programs().join(file)).unwrap(), Line::parse_from(line.split_whitespace()));
    let run = shardwright::run(&program, Inputs::Random(0), &RunOptions { backend, ..Default::default() }, &options);
    let outputs = run.unwrap().outputs;
    outputs.iter().filter(|output| output.element().is_float()).flat_map(|output| output.to_floats()).collect()
}

/// Checks that each of `variants`, partitioned, gives the results of the plain step.
pub fn check_same(config: &str, step: &str, variants: &[&str]) {
    let expected = outputs(config, Backend::Reference, step);
    for variant in variants {
        let options = format!("{step} {variant}");
        check_close(&outputs(config, Backend::Cpu, &options), &expected, &options);
    }
}

pub fn check_close(found: &[f64], expected: &[f64], options: &str) {
    let is_close = |(a, b): (&f64, &f64)| (a - b).abs() <= 1e-6 + 1e-4 * b.abs();
    assert!(found.len() == expected.len() && found.iter().zip(expected).all(is_close), "{options}");
}

/// The kinds and axes of the collectives that send at least a hundredth of the bytes.
fn collectives(line: &str) -> String {
    let summary = json(line);
    let least = summary["bytes_sent_per_device"].as_u64().unwrap() / 100;
    let rows =
        summary["collectives"].as_array().unwrap().iter().filter(|row| row["bytes_sent"].as_u64() >= Some(least));
    let kinds: BTreeSet<_> = rows.map(|row| format!("{} over {}", row["kind"], row["over"]).replace('"', "")).collect();
    Vec::from_iter(kinds).join("; ")
}

#[test]
fn training_gives_the_same_results_however_it_is_run() {
    let variants = [
        "--parallel dp=2,fsdp=2",
        "--parallel fsdp=2,cp=2,tp=2 --remat full",
        "--parallel tp=4 --remat query,mlp_in --offload layer_input",
        "--parallel fsdp=2 --microbatch 2",
        "--parallel dp=2,fsdp=2,tp=2 --microbatch 1",
        "--attention unfused --remat attention",
    ];
    check_same("llama.json", "--step train", &variants);
    check_same("mixtral.json", "--step train", &["--parallel ep=2,tp=2 --remat full"]);
}

#[test]
fn the_gradient_norm_is_the_slope_of_the_loss_and_a_step_goes_down_it() {
    let program = Program::open(programs().join("llama.json")).unwrap();
    let Line { options } = Line::parse_from("run --batch 2 --seq 4 --dtype f64".split_whitespace());
    let mut inputs = eval::random_inputs(&shardwright::plan(&program, &options).unwrap().module, 0);
    let weights = (inputs.len() - 4) / 3;
    let filled = |like: &Tensor, value: f64| Tensor::from_floats(like.ty(), like.to_floats().iter().map(|_| value));
    for (at, input) in inputs.iter_mut().enumerate().take(3 * weights + 2).skip(weights) {
        *input = filled(input, if at > 3 * weights { 1e-3 } else { 0.0 });
    }
    let step = |inputs: &[Tensor]| {
        shardwright::run(&program, Inputs::Tensors(inputs.to_vec()), &RunOptions::default(), &options).unwrap().outputs
    };
    let first = step(&inputs);
    let [loss, norm] = [0, 1].map(|at| first[at].to_floats()[0]);
    assert!(step(&[&first[2..], &inputs[3 * weights + 1..]].concat())[0].to_floats()[0] < loss);

    // The first mean is a tenth of the clipped gradient, so it gives the direction of the steepest ascent.
    let (distance, mean_norm) = (1e-7, 0.1 * norm.min(1.0));
    for at in 0..weights {
        let pairs = inputs[at].to_floats().into_iter().zip(first[2 + weights + at].to_floats());
        inputs[at] = Tensor::from_floats(inputs[at].ty(), pairs.map(|(old, mean)| old + distance * mean / mean_norm));
    }
    let slope = (step(&inputs)[0].to_floats()[0] - loss) / distance;
    assert!((slope / norm - 1.0).abs() < 1e-4, "{slope} against {norm}");
}

#[test]
fn inference_gives_the_same_results_however_it_is_split() {
    for step in ["--step prefill", "--step decode", "--step forward"] {
        check_same("llama.json", step, &["--parallel dp=2,tp=2", "--parallel fsdp=2,cp=2"]);
    }
}

#[test]
fn each_kind_of_parallelism_has_its_classic_collectives() {
    let of = |model: &str, parallel: &str| collectives(&format!("plan {model} --parallel {parallel}"));
    assert_eq!(of("llama3-8b", "dp=8"), "all_reduce over dp");
    assert_eq!(of("llama3-8b", "fsdp=8"), "all_gather over fsdp; reduce_scatter over fsdp");
    assert_eq!(of("llama3-8b", "tp=8"), "all_gather over tp; reduce_scatter over tp");
    assert_eq!(of("llama3-8b", "cp=8"), "all_gather over cp; reduce_scatter over cp");
    assert_eq!(of("mixtral-8x7b", "ep=8"), "all_gather over ep; all_to_all over ep; reduce_scatter over ep");
}

#[test]
fn gradients_cross_data_parallelism_once_a_step() {
    let sent = |options: &str| {
        let summary = json(&format!("plan llama3-8b --cluster h100:16 --remat full --microbatch 1 {options}"));
        let rows = summary["collectives"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|row| row["over"] == "dp" && row["kind"] == "all_reduce");
        rows.map(|row| row["bytes_sent"].as_u64().unwrap()).sum::<u64>()
    };
    for parallel in ["dp=2,fsdp=8", "dp=2,tp=8"] {
        let [few, many] = [32, 128].map(|batch| sent(&format!("--parallel {parallel} --batch {batch}")));
        assert!(few > 0 && many == few, "{parallel}: {few} and {many}");
    }
    assert_eq!(json("verify llama.json --batch 8 --parallel dp=2,fsdp=2 --microbatch 1")["unchecked"], 0);
}

/// Korthikanti et al., arXiv:2205.05198, count 34 bytes for each element of the residual stream, two of them for dropout.
#[test]
fn tensor_parallelism_splits_all_that_a_layer_keeps() {
    let peak = |remat: &str| {
        let step = "--cluster a100-80g:8 --memory 1024GiB --parallel tp=8 --batch 1 --seq 2048 --attention unfused";
        json(&format!("plan gpt3-175b {step} --remat {remat}"))["peak_memory_bytes"].as_f64().unwrap()
    };
    let each = (peak("attention") - peak("full")) / f64::from(96 * 2048 / 8 * 12288);
    assert!((16.0..32.0).contains(&each), "{each}");
}

#[test]
fn a_policy_repeats_only_the_products_that_gradients_need() {
    let flops = |remat: &str| {
        let summary = json(&format!("plan llama.json --seq 8 --remat {remat}"));
        ["matmul_flops_per_device", "kernel_flops_per_device"].map(|key| summary[key].as_f64().unwrap())
    };
    let ([products, kernels], for_each_column) = (flops("none"), f64::from(2 * 2 * 8 * 16));
    let (attention, mlp_in) = (16.0 + 8.0 + 8.0 + 16.0, 2.0 * 32.0);
    assert_eq!(flops("full")[0] - products, for_each_column * (attention + mlp_in));
    assert!(flops("full")[1] > kernels);
    assert_eq!(flops("query,key,value,context,out_proj"), [products + for_each_column * mlp_in, kernels]);
}

#[test]
fn auto_recomputes_no_more_than_it_must() {
    let plan = |options: &str| json(&format!("plan llama.json --cluster h100:1 --seq 256 {options}"));
    let (roomy, full) = (plan(""), plan("--remat full"));
    assert_eq!(roomy["remat"], "none");
    assert_eq!(roomy["model_flops"], full["model_flops"]);
    let tight = plan(&format!("--memory {}", roomy["peak_memory_bytes"].as_u64().unwrap() - 1));
    assert!(tight["remat"] != "none" && tight["remat"] != "full", "{}", tight["remat"]);
}

#[test]
fn a_saved_model_is_planned_again_under_other_options() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("step.plan").display().to_string();
    let first = json(&format!("plan llama.json --seq 16 --parallel tp=2 --remat full -o {file}"));
    assert_eq!(json(&format!("plan {file}")), first);
    for other in ["--cluster h100:4", "--step decode --cluster h100:4"] {
        let remat = if other.contains("decode") { "" } else { "--remat full" };
        assert_eq!(json(&format!("plan {file} {other}")), json(&format!("plan llama.json --seq 16 {remat} {other}")));
    }
}

#[test]
fn mistakes_are_named() {
    let lines = [
        "plan llama3.1-70 --cluster tpu-v5p:8",
        "plan llama.json --cluster tpu-7x:4 --parallel fsdp=4,tp=4",
        "plan llama.json --parallel dp=2,fsdp=4 --batch 12",
        "plan llama.json --parallel dp=2 --batch 12 --microbatch 4",
        "plan llama.json --parallel tp=3",
        "plan llama.json --parallel ep=2",
        "plan llama.json --batch 0",
        "plan llama.json --batch 99999999999999999",
        "plan llama.json --step decode --remat full",
        "plan llama.json --weight-dtype int8",
        "plan llama.json --step decode --seq 8 --context 9",
        "plan gpt2 --seq 2048",
        "plan matmul.mlir --batch 8",
    ];
    assert_snapshot!(lines.map(|line| check(line).replace("\nstderr:\n", " ")).concat(), @r"
    status 2 error: cannot read llama3.1-70: no built-in model is named `llama3.1-70`; did you mean `llama3.1-70b`?
    status 2 error: --parallel multiplies to fsdp 4 x tp 4 = 16, but the cluster tpu-7x:1x2x2 has 4 chips x 2 = 8 devices
    status 2 error: the 12 sequences of --batch are not a multiple of dp 2 x fsdp 4 = 8
    status 2 error: the 12 sequences of --batch are not a multiple of dp 2 x --microbatch 4 = 8
    status 2 error: the 4 attention heads are not a multiple of tp 3
    status 2 error: ep=2 splits experts, but this model has none; give those ways to fsdp
    status 2 error: --batch must be at least 1
    status 2 error: 99999999999999999 sequences of 4096 tokens are too many for one step
    status 2 error: --remat applies only to --step train
    status 2 error: --weight-dtype applies only to --step prefill, decode or forward
    status 2 error: --context 9 is more than the cache holds; raise --seq, which is 8
    status 2 error: --seq 2048 is more than the 1024 positions that this model has learned
    status 2 error: --batch applies only to a built-in model or a config.json, and this is StableHLO
    ");
}

#[test]
fn decoding_reads_narrow_weights_and_only_the_cache_in_use() {
    let figures = |options: &str| {
        let plan =
            json(&format!("plan llama3-8b --step decode --cluster tpu-v5e:4 --parallel tp=4 --batch 32 {options}"));
        ["step_seconds", "peak_memory_bytes"].map(|key| plan[key].as_f64().unwrap())
    };
    let (full, short, part) = (figures("--seq 8192"), figures("--seq 512"), figures("--seq 8192 --context 512"));
    assert!((part[0] / short[0] - 1.0).abs() < 0.02 && full[0] > 2.0 * part[0], "{full:?} {short:?} {part:?}");
    assert_eq!(part[1], full[1]);
    let narrow = figures("--seq 8192 --weight-dtype int8 --cache-dtype fp8");
    assert!((0..2).all(|at| (0.5..0.7).contains(&(narrow[at] / full[at]))), "{narrow:?} {full:?}");
}
