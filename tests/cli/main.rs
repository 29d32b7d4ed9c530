//! The command line, as a user drives it. Commands run in `programs/`.

mod budgets;
mod clusters;
mod combinations;
mod compile;
mod devices;
mod errors;
mod experts;
mod explain;
mod files;
mod grad;
mod kernels;
mod microbatches;
mod models;
mod mutations;
mod pipelines;
mod placement;
mod plan;
mod production;
mod quantize;
mod regions;
mod replicas;
mod report;
mod rules;
mod run;
mod search;
mod serve;
mod solve;
mod state;
mod strategies;
mod stress;
mod sweep;
mod tidy;
mod traces;
mod trends;
mod weights;
mod xla;

use std::ops::Range;
use std::path::Path;

use assert_cmd::Command;
use insta::assert_snapshot;

/// The command for a line of words, none of which holds a space.
fn process(line: &str) -> std::process::Command {
    let mut process = std::process::Command::new(env!("CARGO_BIN_EXE_shardwright"));
    process.current_dir(programs()).args(line.split_whitespace());
    process
}

fn command(line: &str) -> Command {
    Command::from_std(process(line))
}

fn programs() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/programs"))
}

/// The exit status, then standard output, then standard error.
fn transcript(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    let stderr = if stderr.is_empty() { stderr } else { format!("stderr:\n{stderr}") };
    format!("status {}\n{stdout}{stderr}", output.status.code().unwrap())
}

fn check(line: &str) -> String {
    transcript(&mut command(line))
}

fn check_stdin(line: &str, stdin: impl Into<Vec<u8>>) -> String {
    transcript(command(line).write_stdin(stdin))
}

/// The one object that a successful command prints with `--json`.
fn json(line: &str) -> serde_json::Value {
    serde_json::from_slice(&command(line).arg("--json").assert().success().get_output().stdout).unwrap()
}

/// The seeds of a generated test: those of `SHARDWRIGHT_SEEDS=0..10000`, or else the `quick` ones.
fn seeds(quick: Range<u64>) -> Range<u64> {
    let Ok(range) = std::env::var("SHARDWRIGHT_SEEDS") else { return quick };
    let (start, end) = range.split_once("..").expect("a range such as 0..1000");
    start.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn list_shows_one_topic() {
    assert_snapshot!(check("list backends"), @r"
    status 0
    Backends
      cpu        Every device of the plan in this process, with real collectives
      reference  The plain meaning of each op, without rewriting or partitioning
      tpu-sim    The TPU instructions that `plan` times, on every device's simulated memory
      xla        The exported program, compiled by XLA for the devices that JAX has
      cuda       Generated kernels on NVIDIA GPUs. It has not been run on one
    ");
}

#[test]
fn everything_listed_is_accepted() {
    let listing = json("list");
    let names = |topic: &str| {
        let entries = listing[topic].as_array().unwrap();
        assert!(!entries.is_empty());
        entries.iter().map(|entry| entry["name"].as_str().unwrap()).collect::<Vec<_>>()
    };
    for chip in names("chips") {
        assert!(json(&format!("plan matmul.mlir --cluster {chip}:2"))["step_seconds"].as_f64().unwrap() > 0.0);
    }
    for stage in names("stages") {
        assert_eq!(json(&format!("compile mlp.mlir --cluster tpu-v5e:8 --emit {stage}"))["stage"], stage);
    }
    // The Python tests run the one that needs JAX, and tests/cuda the one that needs a GPU.
    for backend in names("backends").into_iter().filter(|name| !["xla", "cuda"].contains(name)) {
        assert_eq!(json(&format!("run matmul.mlir --backend {backend}"))["backend"], backend);
    }
    assert!(names("rules").contains(&"involution"));
}
