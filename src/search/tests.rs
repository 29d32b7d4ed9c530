use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use super::roles::{Usage, batch_of};
use super::*;
use crate::pipeline::Pipeline;
use crate::plan::DEFAULT_CHIP;
use crate::{Cause, Options, Program, Strategy, parse_mesh, plan};

const TRAIN: &str = include_str!("../../tests/cli/programs/train.mlir");
const EXPERTS: &str = r#"
    func.func @main(%x: tensor<8x16x32xf32> loc("batch"), %w: tensor<8x32x32xf32> loc("w")) -> tensor<8x16x32xf32> {
      %0 = stablehlo.dot_general %x, %w, batching_dims = [0] x [0], contracting_dims = [2] x [1]
        : (tensor<8x16x32xf32>, tensor<8x32x32xf32>) -> tensor<8x16x32xf32>
      return %0 : tensor<8x16x32xf32>
    }"#;

fn pinned(mesh: &str, pins: &str) -> Options {
    let shard = pins.split_whitespace().map(|pin| pin.parse().unwrap()).collect();
    Options { mesh: Some(parse_mesh(mesh).unwrap()), shard, strategy: Some(Strategy::Propagate), ..Options::default() }
}

/// The words for the plan that propagation makes of `pins`, and the names of its axes.
fn words(text: &str, mesh: &str, pins: &str) -> String {
    let module = plan(&Program::new("step", text), &pinned(mesh, pins)).unwrap().module;
    let usage = Usage::of(&module, &[0]);
    let names: Vec<_> = usage.named_mesh().axes.iter().map(|(name, _)| name.as_str()).collect();
    format!("{} [{}]", usage.describe(false), names.join(" "))
}

#[test]
fn strategies_are_named_from_the_plan() {
    let train = |pins: &str| words(TRAIN, "x=4,y=2", &format!("*= {pins}"));
    assert_eq!(train(""), "replicated over 8 [devices_0 devices_1]");
    assert_eq!(train("batch=x+y"), "data parallel over 8 [data_0 data_1]");
    assert_eq!(train("batch=x,y"), "data parallel over 4, sequence parallel over 2 [data sequence]");
    assert_eq!(train("batch=x,_,y"), "data parallel over 4, activations split over 2 [data split]");
    assert_eq!(train("batch=x up=x,y down=y,x momentum=x,y"), "FSDP over 4, tensor parallel over 2 [fsdp model]");
    assert_eq!(
        train("batch=x+y momentum=y"),
        "data parallel over 4, data parallel with split optimizer state over 2 [data_0 data_1]"
    );
    assert_eq!(words(EXPERTS, "x=8", "*=x"), "expert parallel over 8 [expert]");
}

#[test]
fn the_batch_is_what_no_result_updates() {
    let program = Program::new("step", TRAIN);
    assert_eq!(batch_of(Pipeline::start(&program, &Options::default(), DEFAULT_CHIP).unwrap().module.main()), [0]);
}

#[test]
fn weights_with_as_many_rows_as_the_batch_are_still_weights() {
    let text = "func.func @main(%up: tensor<8x8xf32>, %x: tensor<8x8xf32>, %down: tensor<8x8xf32>) -> tensor<8x8xf32> {
      %0 = stablehlo.dot %x, %up : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
      %1 = stablehlo.tanh %down : tensor<8x8xf32>
      %2 = stablehlo.dot %0, %1 : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
      return %2 : tensor<8x8xf32>
    }";
    let program = Program::new("perceptron", text);
    assert_eq!(batch_of(Pipeline::start(&program, &Options::default(), DEFAULT_CHIP).unwrap().module.main()), [1]);
}

/// The account of a contest between these pins of the training step, of which those marked `!` may not win.
fn contest(memory: Option<u64>, entries: &[&str]) -> Result<SearchSummary, Cause> {
    let program = Program::new("step", TRAIN);
    let candidates = entries.iter().map(|&label| {
        let (options, program) = (Options { memory, ..pinned("x=4", label.trim_start_matches('!')) }, &program);
        let make = move || Sharded::propagated(Pipeline::optimized(program, &options, DEFAULT_CHIP)?.fork());
        let mut candidate = Candidate::new(label, make);
        candidate.may_win = !label.starts_with('!');
        candidate
    });
    let mut contest = Contest::new(&Watch::default());
    contest.run(candidates.collect());
    Ok(contest.finish()?.pipeline.search.unwrap())
}

#[test]
fn the_fastest_wins_and_the_others_say_why_they_lost() {
    let summary = contest(None, &["*=", "nothing=x", "batch=x", "up=_,x"]).unwrap();
    assert_eq!((summary.source.as_str(), summary.simulated), ("batch=x", 3));
    insta::assert_snapshot!(summary.runners_up.iter().map(|it| format!("{it}\n")).collect::<String>(), @r"
    tensor parallel over 4 (up=_,x): 25% slower, with 176 us more waiting for collectives
    replicated over 4 (*=): 3.9x as slow, with 2.06 ms more computing
    nothing=x: failed: --shard nothing=x: no argument matches; the program has arg0 (batch), arg1 (up), arg2 (down), arg3 (momentum)
    ");
}

#[test]
fn a_plan_that_fits_beats_a_faster_one() {
    let (fast, small) = ("batch=x", "batch=x up=x down=x momentum=x");
    let peak = contest(None, &[fast, "!batch=x up=x down=x momentum=x"]).unwrap().runners_up[0]
        .figures
        .unwrap()
        .peak_memory_bytes;
    let summary = contest(Some(peak), &[fast, small]).unwrap();
    assert_eq!(summary.source, small);
    assert!(summary.runners_up[0].why.starts_with("over memory by"), "{summary:?}");
    assert_eq!(contest(Some(1), &[fast, small]).unwrap().source, small);
}

#[test]
fn a_faster_plan_of_another_kind_is_only_reported() {
    let summary = contest(None, &["*=", "!batch=x"]).unwrap();
    assert_eq!((summary.source.as_str(), summary.alternative.unwrap().source.as_str()), ("*=", "!batch=x"));
    assert_eq!(contest(None, &["batch=x", "!*="]).unwrap().alternative, None);
}

#[test]
fn if_all_fail_the_first_error_is_returned() {
    let error = contest(None, &["first=x", "second=x"]).unwrap_err();
    assert!(error.to_string().starts_with("--shard first=x"), "{error}");
}

#[test]
fn a_stop_returns_the_best_plan_so_far() {
    let (program, events) = (Program::new("step", TRAIN), Arc::new(Mutex::new(Vec::new())));
    let search = |stops: bool| {
        let (mut watch, events) = (Watch::default(), events.clone());
        let stop = watch.stop.clone();
        watch.progress = Some(Arc::new(move |progress| {
            stop.store(stops, Ordering::Relaxed);
            events.lock().unwrap().push(progress);
        }));
        let options = Options { cluster: Some("tpu-v5e:16".into()), watch, ..Options::default() };
        // With more threads, several plans would be under way when the first is done.
        let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
        pool.install(|| plan(&program, &options)).unwrap().summary
    };
    let (whole, stopped) = (search(false), search(true));
    let events = events.lock().unwrap();
    assert_eq!((events.first(), events.last()), (Some(&Progress::Solving), Some(&Progress::Finished)));
    assert!(stopped.fits && stopped.to_string().contains("INTERRUPTED"));
    let [whole, stopped] = [whole, stopped].map(|summary| summary.search.unwrap());
    assert!(!whole.interrupted && whole.simulated > 3);
    assert_eq!((stopped.interrupted, stopped.simulated), (true, 1));
}
