use insta::assert_snapshot;

use crate::{check, json};

const ON: &str = "--cluster tpu-v5e:8 --strategy propagate";

#[test]
fn a_collective_has_two_shardings_their_sources_and_a_change_that_was_tried() {
    assert_snapshot!(check(&format!("explain constrained.mlir {ON}")), @r"
    status 0
    The core waits 31.5 us of the step's 39.8 us for 3 collectives.
    Best change: remove the constraint at mlp.py:8, for a step of 20.1 us (-49.5%).

    1. all_reduce over model at mlp.py:10
       costs   13.7 us exposed of 13.7 us; 192 KiB sent in 1 run
       moves   tensor<256x512xbf16> from dot_general at mlp.py:10
       has     [{data}, {}] unreduced={model}: a sum runs over a split dimension, since arg2 (params['down']) splits its dimension 0 over model
       needs   [{data}, {}]: its user needs the total
       change  take model off dimension 0 of arg2 (params['down'])
               The step then takes 27.6 us (-30.7%), in 2.88 MiB (+109.1%)

    2. all_to_all over model at mlp.py:8
       costs   8.91 us exposed of 8.91 us; 96.0 KiB sent in 1 run
       moves   tensor<256x2048xbf16> from dot_general at mlp.py:7
       has     [{data}, {model}]: arg1 (params['up']) splits its dimension 1 over model
       needs   [{data,model}, {}]: the constraint at mlp.py:8 splits its dimension 0 over model
       change  remove the constraint at mlp.py:8
               The step then takes 20.1 us (-49.5%), in 1.38 MiB (same)

    3. all_to_all over model at mlp.py:10
       costs   8.91 us exposed of 8.91 us; 96.0 KiB sent in 1 run
       moves   tensor<256x2048xbf16> from tanh at mlp.py:9
       has     [{data,model}, {}]: the constraint at mlp.py:8 splits its dimension 0 over model
       needs   [{data}, {model}]: arg2 (params['down']) splits its dimension 0 over model
       change  remove the constraint at mlp.py:8
               The step then takes 20.1 us (-49.5%), in 1.38 MiB (same)
    ");
}

#[test]
fn a_constraint_is_blamed_for_the_collectives_that_it_causes_elsewhere() {
    let explained = json("explain gated.mlir --cluster tpu-v5p:64 --strategy propagate --no-rewrite");
    let rows = explained["collectives"].as_array().unwrap().iter();
    let rows = rows.map(|it| format!("{} {} {} {}\n", it["kind"], it["source"], it["callers"], it["remedy"]["change"]));
    assert_snapshot!(rows.collect::<String>(), @r#"
    "all_gather" "gated.py:17" [] "remove the constraint at gated.py:17"
    "all_reduce" "gated.py:18" [] "take model off dimension 0 of arg0 (params['down'])"
    "all_reduce" "gated.py:16" [] "take data off dimension 0 of arg3 (x), here and in 2 other places"
    "all_reduce" "gated.py:18" [] "take data off dimension 0 of arg3 (x), here and in 2 other places"
    "all_gather" "gated.py:18" [] "remove the constraint at gated.py:17"
    "#);
}

#[test]
fn a_value_has_its_splits_and_the_collectives_that_move_it() {
    assert_snapshot!(check(&format!("explain mlp.mlir {ON} --value mlp.py:8")), @r"
    status 0
    tensor<256x2048xbf16> from tanh at mlp.py:8
       layout  [{data}, {model}]
       tile    tensor<128x512xbf16>, 128 KiB, on 1 device
       split   dimension 0 over data: arg0 (batch) splits its dimension 0 over data
       split   dimension 1 over model: arg2 (params['down']) splits its dimension 0 over model

    No collective moves it.
    ");
    assert_eq!(json(&format!("explain mlp.mlir {ON} --value *up*"))["values"][0]["copies"], 2);
    assert_eq!(json(&format!("explain mlp.mlir {ON} --value mlp.py:9"))["collectives"][0]["kind"], "all_reduce");
    assert!(check("explain mlp.mlir --value nothing").starts_with("status 2\nstderr:\nerror: --value: no argument"));
}

#[test]
fn the_peak_has_its_largest_values() {
    assert_snapshot!(check(&format!("explain mlp.mlir {ON} --peak --top 2")), @r"
    status 0
    The peak is 1.38 MiB of 16.0 GiB, at 3.26 us of the step's 20.1 us.
    arguments 1.12 MiB, temporaries 256 KiB

      512 KiB  tensor<512x512xbf16> arg1 (params['up'])
               an argument with copies along data; splitting arg1 (params['up']) there too would free 256 KiB

      512 KiB  tensor<512x512xbf16> arg2 (params['down'])
               an argument with copies along data; splitting arg2 (params['down']) there too would free 256 KiB
    ");
}

#[test]
fn searched_saved_piped_and_partitioned_programs_are_explained() {
    let folder = tempfile::tempdir().unwrap();
    let [saved, regions] = ["mlp.plan", "mlp.regions"].map(|name| folder.path().join(name).display().to_string());
    json(&format!("plan mlp.mlir --cluster h100:8 -o {saved}"));
    json(&format!("compile mlp.mlir --emit regions -o {regions}"));
    let model = "llama.json --cluster tpu-v5e:4 --seq 64";
    for program in [&saved, &regions, model, &format!("{model} --parallel pp=2,tp=2")] {
        let [explained, planned] = ["explain --top 1", "plan"].map(|command| json(&format!("{command} {program}")));
        assert_eq!(explained["step_seconds"], planned["step_seconds"], "{program}");
        assert_eq!(explained["collectives"][0]["source"], planned["collectives"][0]["source"]);
        assert!(json(&format!("explain --peak {program}"))["peak"].is_object());
    }
}
