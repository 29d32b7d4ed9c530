use insta::assert_snapshot;
use shardwright::Budget;

use crate::{check, json};

const ON: &str = "--cluster tpu-v5e:8 --strategy propagate";

/// The exit status, and what follows the summary.
fn verdict(line: &str) -> String {
    let text = check(line);
    format!("{}\n{}", text.lines().next().unwrap(), text.rsplit("\n\n").next().unwrap())
}

#[test]
fn each_limit_fails_with_its_lines() {
    let limits = "--max-time 30us --max-memory 1MiB --max-bytes 0 --max-collectives all-to-all=0,all_reduce=1KiB";
    assert_snapshot!(verdict(&format!("plan constrained.mlir {ON} {limits}")), @r"
    status 1
    OVER BUDGET: the step takes 39.8 us, over the limit of 30.0 us
         25.7 us  mlp.py:10
         8.91 us  mlp.py:8
         3.17 us  mlp.py:7
         1.94 us  mlp.py:9
    OVER BUDGET: the memory peaks at 1.38 MiB, over the limit of 1.00 MiB
         512 KiB  arg1 (params['up'])
         512 KiB  arg2 (params['down'])
         128 KiB  arg0 (batch)
         128 KiB  dot_general at mlp.py:7
         128 KiB  all_to_all at mlp.py:8
    OVER BUDGET: a device sends 384 KiB, over the limit of 0 B
         288 KiB  mlp.py:10
        96.0 KiB  mlp.py:8
    OVER BUDGET: all_to_all has 2 runs, over the limit of 0 runs
           1 run  mlp.py:8: sharding_constraint needs [{data,model}, {}] but gets [{data}, {model}]
           1 run  mlp.py:10: dot_general needs [{data}, {model}] but gets [{data,model}, {}]
    OVER BUDGET: all_reduce has 192 KiB, over the limit of 1.00 KiB
         192 KiB  mlp.py:10: the result needs [{data}, {}] but gets [{data}, {}] unreduced={model}
    ");
    assert_eq!(verdict(&format!("plan mlp.mlir {ON} --max-collectives all_gather=0")), "status 0\nThe budget holds.\n");
}

#[test]
fn an_option_takes_the_place_of_the_files_limit() {
    let line = format!("plan mlp.mlir {ON} --budget ../../../examples/budget/budget.toml");
    assert_eq!(json(&line)["budget"]["holds"], true);
    assert!(verdict(&format!("{line} --max-time 1ns")).starts_with("status 1\nOVER BUDGET: the step takes"));
}

#[test]
fn an_uncosted_op_fails_a_time_limit_until_it_is_allowed() {
    let program = "../../../examples/kernels.mlir";
    let names = json(&format!("plan {program}"))["uncosted"].as_array().unwrap().clone();
    let names: Vec<_> = names.iter().map(|op| op.as_str().unwrap().split(' ').next().unwrap()).collect();
    for line in [format!("plan {program} --max-time 1000s"), format!("diff {program} {program} --max-slowdown 5")] {
        assert!(verdict(&line).starts_with("status 1\nOVER BUDGET: the time leaves out ops"), "{line}");
        assert!(check(&format!("{line} --allow-uncosted {}", names.join(","))).starts_with("status 0"));
    }
}

#[test]
fn a_file_is_read_as_editors_save_it_and_a_mistake_has_its_line() {
    let budget: Budget = "\u{feff}time = 1.5\r\nmemory = '2 GiB'\r\n".parse().unwrap();
    assert_eq!((budget.max_time, budget.max_memory), (Some(1.5), Some(2 << 30)));
    let error = |text: &str| text.parse::<Budget>().unwrap_err().to_string();
    assert!(error("time = 1\nmemry = 2").starts_with("line 2: unknown field `memry`"));
    assert!(error("[collectives]\n\ngather = 0").starts_with("line 3: `gather` is not one of all_gather"));
    assert!(error("time = 'soon'").starts_with("line 1: `soon` is not a time"));
    assert!(error("").starts_with("it sets no limit"));
}

#[test]
fn a_diff_follows_lines_that_moved_and_adds_up() {
    assert_snapshot!(check(&format!("diff mlp.mlir constrained.mlir {ON} --max-slowdown 5% --markdown")), @r"
    status 1
    |                         | before         | after             |
    |-------------------------|----------------|-------------------|
    | cluster                 | tpu-v5e:2x4    | tpu-v5e:2x4       |
    | mesh                    | data=2,model=4 | data=2,model=4    |
    | step                    | 20.1 us        | 39.8 us (+97.9%)  |
    | waiting for collectives | 13.7 us        | 31.5 us (+130.4%) |
    | sent                    | 192 KiB        | 384 KiB (+100.0%) |
    | compute                 | 134 MFLOP      | 134 MFLOP (same)  |
    | peak memory             | 1.38 MiB       | 1.38 MiB (same)   |
    | fits                    | yes            | yes               |

    | time     | sent      | collective runs     | line      |
    |----------|-----------|---------------------|-----------|
    | +8.91 us | +96.0 KiB | all\_to\_all 0 to 1 | mlp.py:10 |
    | +8.91 us | +96.0 KiB | all\_to\_all 0 to 1 | mlp.py:8  |
    | +1.94 us |           |                     | mlp.py:9  |
    | -85.2 ns |           |                     | mlp.py:7  |

    OVER BUDGET: the step takes 39.8 us (+97.9%), more than 5% longer
    ");
    let diff = json(&format!("diff mlp.mlir constrained.mlir {ON}"));
    assert!(diff["other_seconds"].as_f64().unwrap().abs() < 1e-9);
    assert!(json(&format!("diff mlp.mlir mlp.mlir {ON}"))["lines"].as_array().unwrap().is_empty());
    let renamed = include_str!("programs/mlp.mlir").replace("mlp.py", "checkout/mlp.py");
    assert!(
        crate::check_stdin(&format!("diff mlp.mlir - {ON}"), renamed).contains("No line's time or traffic changed")
    );
}
