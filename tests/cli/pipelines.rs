//! Steps as pipelines.

use insta::assert_snapshot;
use shardwright::Backend;

use crate::models::{check_close, check_same, outputs_of};
use crate::{check, json};

const IMPORTED: &str = "../../../examples/tiny_llama_train.mlir.gz";

#[test]
fn a_model_gives_the_results_of_its_plain_step() {
    let variants = [
        "--parallel pp=2,fsdp=2 --interleave 2 --remat full",
        "--parallel pp=4,tp=2 --microbatch 2 --schedule zero-bubble",
        "--parallel dp=2,pp=2 --microbatch 2 --schedule examples/weights_last.toml",
        "--parallel pp=2 --microbatch 8",
    ];
    check_same("tied.json", "--step train", &variants);
    check_same("mixtral.json", "--step train", &["--parallel pp=2,ep=2 --microbatch 2 --schedule gpipe"]);
}

#[test]
fn an_imported_step_gives_its_own_results() {
    let expected = outputs_of(IMPORTED, Backend::Reference, "");
    for options in ["--parallel pp=2 --microbatch 2", "--parallel pp=2 --microbatch 4"] {
        check_close(&outputs_of(IMPORTED, Backend::Cpu, options), &expected, options);
    }
}

#[test]
fn data_parallelism_spans_slices_before_the_stages() {
    let summary = check("plan tied.json --seq 8 --batch 8 --cluster tpu-v5e:8 --slices 2 --parallel dp=2,pp=2,tp=2");
    assert!(summary.contains("dp=2, pp=2, tp=2") && summary.contains(" 0-1,4-5: "), "{summary}");
}

#[test]
fn the_stages_run_as_the_instructions_that_are_timed() {
    let step = "--step train --batch 4 --seq 4 --dtype f32";
    let staged = format!("{step} --parallel pp=2,fsdp=2 --microbatch 1");
    let expected = outputs_of("tied.json", Backend::Reference, step);
    check_close(&outputs_of("tied.json", Backend::TpuSim, &staged), &expected, &staged);
}

#[test]
fn pipelines_are_verified() {
    for program in ["tied.json --seq 8 --batch 8 --parallel pp=2,tp=2", &format!("{IMPORTED} --parallel pp=2")] {
        assert_eq!(json(&format!("verify {program} --schedule zero-bubble"))["unchecked"], 0);
    }
}

#[test]
fn mistakes_are_named() {
    let lines = [
        "plan llama.json --parallel pp=2 --interleave 2",
        "plan mlp.mlir --ignore-annotations --mesh pp=2 --parallel pp=2 --shard 0=pp,_ --batch-arguments 0",
        "plan llama.json --parallel pp=2 --step decode",
        "plan llama.json --parallel pp=2 --schedule 2f2b",
        "plan llama.json --parallel pp=2 --batch 4 --schedule ../../../examples/weights_last.toml",
        "plan llama.json --interleave 2",
        &format!("plan {IMPORTED} --parallel pp=2 --cluster h100:8"),
        &format!("plan {IMPORTED} --parallel pp=2,tp=2"),
        &format!("plan {IMPORTED} --parallel pp=2 --microbatch 3"),
    ];
    assert_snapshot!(lines.map(|line| check(line).replace("\nstderr:\n", " ")).concat(), @r"
    status 2 error: the 2 layers are too few for pp 2 x --interleave 2 layer groups
    status 2 error: the mesh axis `pp` is for the stages, but the program splits a tensor along it; give that axis another name
    status 2 error: pp in --parallel applies only to --step train
    status 2 error: --schedule 2f2b: there is no such schedule; give FILE.toml or one of gpipe, 1f1b, interleaved, zero-bubble
    status 2 error: the schedule does not suit this pipeline: F0.2 is missing
    status 2 error: --interleave applies only to a pipeline; give --parallel pp=N
    status 2 error: the mesh pp=2,data=2,model=4 has 2 x 2 x 4 = 16 devices, but the cluster h100:8 has 8; each stage takes the program's whole mesh, so change --cluster or pp
    status 2 error: --parallel with more than pp applies only to a built-in model or a config.json, and this is StableHLO
    status 2 error: the batch of 8 is not a multiple of --microbatch 3 x 2 shards
    ");
}

#[test]
fn a_saved_plan_keeps_its_schedule() {
    let folder = tempfile::tempdir().unwrap();
    let [schedule, saved] = ["own.toml", "step.plan"].map(|name| folder.path().join(name).display().to_string());
    std::fs::write(&schedule, include_str!("../../examples/weights_last.toml")).unwrap();
    let source = check(&format!("plan train.mlir --parallel pp=2 --microbatch 32 --schedule {schedule} -o {saved}"));
    std::fs::remove_file(schedule).unwrap();
    assert!(source.starts_with("status 0"), "{source}");
    assert_eq!(check(&format!("plan {saved}")), source);
    assert!(check(&format!("verify {saved}")).starts_with("status 0"));
}
