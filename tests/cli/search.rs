//! The search, which is the default strategy.

use insta::assert_snapshot;
use serde_json::{Value, json};
use shardwright::graph::eval;

use crate::{check, check_stdin, command, json};

const TRAIN: &str = "train.mlir --cluster tpu-v5e:16";

fn seconds(summary: &Value) -> f64 {
    summary["step_seconds"].as_f64().unwrap()
}

/// The summary of a plan that does not fit.
fn refused(line: &str) -> Value {
    serde_json::from_slice(&command(line).arg("--json").assert().code(1).get_output().stdout).unwrap()
}

/// The exit status, and the lines of the summary that are about the search.
fn account(transcript: &str) -> String {
    let mut is_wanted = true;
    let lines = transcript.lines().filter(|line| {
        let titles = ["status", "Mesh", "Strategy", "Search", "Others", "To fit"];
        is_wanted = if line.starts_with(' ') { is_wanted } else { titles.iter().any(|title| line.starts_with(title)) };
        is_wanted
    });
    lines.collect::<Vec<_>>().join("\n")
}

#[test]
fn the_summary_names_the_strategy_the_gap_and_the_runners_up() {
    assert_snapshot!(account(&check("plan train.mlir --cluster ideal:8")), @r"
    status 0
    Mesh      fsdp=8
    Strategy  FSDP over 8
    Search    4 plans simulated, and the best is from classic FSDP
              gap 0.1% in the cost model, which has no overlap: 373 us against a bound of 373 us
    Others    data parallel over 8 (search): no faster
              data parallel over 8 (classic data parallelism): no faster
              replicated over 8 (propagation): 7.4x as slow, with 2.41 ms more computing
    ");
}

#[test]
fn the_search_is_never_slower_than_what_people_write() {
    let searched = json(&format!("plan {TRAIN}"));
    assert!((0.0..0.1).contains(&searched["gap"].as_f64().unwrap()));
    for pins in ["*=", "batch=x", "*=x", "up=_,x --shard down=x"] {
        let by_hand = json(&format!("plan {TRAIN} --strategy propagate --mesh x=16 --shard {pins}"));
        assert!(seconds(&searched) <= 1.01 * seconds(&by_hand), "{pins}");
        assert_eq!((by_hand.get("gap"), by_hand.get("search")), (None, None));
    }
}

#[test]
fn one_device_needs_no_search() {
    let summary = json("plan train.mlir --cluster tpu-v5e:1");
    assert_eq!((&summary["gap"], &summary["search"]["simulated"]), (&json!(0.0), &json!(0)));
}

#[test]
fn a_given_mesh_and_pins_hold() {
    let options = format!("{TRAIN} --mesh a=8,b=2 --shard down=_,b");
    assert_eq!(json(&format!("plan {options}"))["mesh"], json!({"a": 8, "b": 2}));
    let text = check(&format!("compile {options} --emit partitioned"));
    assert!(
        text.contains(r#"%arg2: tensor<4096x1024xbf16> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"b"}]>"#),
        "{text}"
    );
}

#[test]
fn memory_is_a_hard_limit() {
    let roomy = json("plan train.mlir --cluster ideal:64");
    let limit = roomy["peak_memory_bytes"].as_u64().unwrap() * 9 / 10;
    let tight = json(&format!("plan train.mlir --cluster ideal:64 --memory {limit}"));
    assert!(tight["peak_memory_bytes"].as_u64().unwrap() <= limit);
}

#[test]
fn if_nothing_fits_the_cluster_that_is_named_does() {
    for chips in [1, 2] {
        // One microbatch of the whole batch keeps the search from making room with smaller ones.
        let closest = refused(&format!("plan train.mlir --cluster tpu-v5e:{chips} --memory 200MiB --microbatch 64"));
        assert!(!closest["largest_values"].as_array().unwrap().is_empty());
        let larger = closest["search"]["enough"]["cluster"].as_str().unwrap();
        assert_eq!(json(&format!("plan train.mlir --cluster {larger} --memory 200MiB --microbatch 64"))["fits"], true);
    }
}

#[test]
fn what_cannot_be_split_fits_no_cluster() {
    let program = "func.func @main(%x: tensor<1024x1024xf32>) -> tensor<1024x1024xf32> {
      %0 = stablehlo.custom_call @mystery(%x) : (tensor<1024x1024xf32>) -> tensor<1024x1024xf32>
      return %0 : tensor<1024x1024xf32>
    }";
    let text = check_stdin("plan - --cluster ideal:2 --memory 3MiB", program);
    assert!(text.starts_with("status 1") && text.contains("To fit    no larger cluster was found"), "{text}");
}

#[test]
fn all_commands_and_a_saved_plan_share_one_decision() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("train.plan").display().to_string();
    assert_eq!(check(&format!("plan {TRAIN} -o {file}")), check(&format!("plan {TRAIN}")));
    let stages = ["optimized", "annotated", "partitioned", "regions"].map(|stage| format!("compile --emit {stage}"));
    for line in stages.iter().map(String::as_str).chain(["plan", "plan --strategy search", "verify"]) {
        assert_eq!(check(&format!("{line} {file}")), check(&format!("{line} {TRAIN}")), "{line}");
    }
    assert_eq!(json(&format!("plan {file} --strategy propagate"))["mesh"], json!({"devices": 16}));
}

#[test]
fn the_plan_does_not_depend_on_the_threads() {
    let with =
        |threads: &str| crate::transcript(command(&format!("plan {TRAIN} --json")).env("RAYON_NUM_THREADS", threads));
    assert_eq!(with("1"), with("5"));
}

#[test]
fn a_searched_plan_gives_the_results_of_one_device() {
    let results = |cluster: &str| {
        let program = shardwright::Program::open(crate::programs().join("matmul.mlir")).unwrap();
        let options = shardwright::Options { cluster: Some(cluster.into()), ..<_>::default() };
        shardwright::run(&program, shardwright::Inputs::Random(0), &<_>::default(), &options).unwrap().outputs
    };
    assert_eq!(json("plan matmul.mlir --cluster ideal:4")["matmul_flops_per_device"], 32);
    eval::compare(&results("ideal:4")[0], &results("ideal:1")[0], eval::Tolerance::new(1e-5, 1e-7)).unwrap();
}

#[test]
fn rewriting_never_makes_a_plan_slower() {
    let program = "../../../examples/qwen3_train.mlir.gz --cluster tpu-v4:8 --strategy propagate";
    // The first saturation loses on this step, and the rules on collectives more than make up for that.
    let options = ["", "--no-rule combine-small,widen-last,factor-out", "--no-rewrite"];
    let [default, losing, plain] = options.map(|option| json(&format!("plan {program} {option}")));
    assert!(seconds(&default) < seconds(&plain));
    assert_eq!((seconds(&losing), &losing["rewriting"]["undone"]), (seconds(&plain), &Value::Bool(true)));
}
