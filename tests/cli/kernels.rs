//! `--kernels`: factor rules and costs for custom calls.

use super::*;

const PROGRAM: &str = "../../../examples/kernels.mlir";
const KERNELS: &str = "--kernels ../../../examples/kernels.toml";
const FLOPS: u64 = 2 * 4096 * 1024 * 2048;

/// What `plan` says about the example program under a file with this `text`.
fn check_file(text: &str) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), text).unwrap();
    transcript(command(&format!("plan {PROGRAM} --cluster tpu-v5e:4 --kernels")).arg(file.path()))
}

#[test]
fn described_calls_are_split_timed_and_counted() {
    assert_eq!(json(&format!("plan {PROGRAM} --cluster tpu-v5e:4"))["uncosted"].as_array().unwrap().len(), 2);
    for chip in ["tpu-v5e", "h100", "ideal"] {
        let summary = json(&format!("plan {PROGRAM} --cluster {chip}:4 {KERNELS}"));
        assert_eq!(summary["uncosted"], serde_json::json!([]));
        assert_eq!(summary["kernel_flops_per_device"], FLOPS / 4, "{chip}");
        assert_eq!(summary["bytes_sent_per_device"], 0);
        assert!(summary["step_seconds"].as_f64().unwrap() > 2e-6 + 5e-12 * 1024.0 * 2048.0);
    }
}

#[test]
fn a_cost_follows_microbatches() {
    let summary = json(&format!("plan {PROGRAM} --cluster tpu-v5e:1 {KERNELS} --microbatch 1024 --batch-arguments 0"));
    assert_eq!(summary["kernel_flops_per_device"], FLOPS);
}

#[test]
fn the_export_has_the_calls_on_tiles_and_nothing_added() {
    let text = check(&format!("compile {PROGRAM} --mesh x=4 --shard 0=x {KERNELS} --emit partitioned"));
    assert!(
        text.contains(r#"{kernel_name = "fused_matmul"} : (tensor<1024x1024xbf16>, tensor<1024x2048xbf16>)"#),
        "{text}"
    );
    assert!(!text.contains("sharding_rule"));
}

#[test]
fn a_saved_plan_keeps_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("step.plan").display().to_string();
    let first = json(&format!("plan {PROGRAM} --cluster tpu-v5e:4 {KERNELS} -o {path}"));
    assert_eq!(json(&format!("plan {path}"))["step_seconds"], first["step_seconds"]);
    assert_eq!(json(&format!("plan {path} --cluster tpu-v5e:8"))["kernel_flops_per_device"], FLOPS / 8);
}

#[test]
fn mistakes_have_their_lines() {
    for (keys, expected) in [
        ("flop = 1", "line 3: unknown field `flop`"),
        ("", "line 2: this kernel needs a `rule`"),
        ("seconds = -1", "line 3: `-1` is no factor and no number"),
        ("rule = '(t,d) -> (t,d'", "line 3: expected `,` or `)` in the rule, and found its end"),
        ("rule = '(t,d) -> (t,d)'\nbytes = '4*t*e'", "line 4: the rule has no factor `e`"),
        ("flops = 1\n[[kernel]]\ntarget = 'rms_norm'\nflops = 2", "line 5: line 2 has this target and name already"),
        ("flops = 't'", "the cost names the factor `t`, but the call has no rule"),
        (
            "rule = '(t) -> (t)'",
            "@rms_norm does not fit the entry at line 2 of --kernels: the rule gives operand 0 rank 1",
        ),
        ("rule = '(t) -> (t)'", "kernels.mlir:4:"),
    ] {
        let said = check_file(&format!("[[kernel]]\ntarget = 'rms_norm'\n{keys}"));
        assert!(said.starts_with("status 2") && said.contains(expected), "{said}");
    }
}
