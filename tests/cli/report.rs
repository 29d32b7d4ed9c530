//! `plan --report`. What its scripts do is tested in `tests/browser/`.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::read::GzDecoder;
use insta::assert_snapshot;
use serde_json::{Value, json};

use crate::{check, command};

const PIPELINE: &str = "llama.json --cluster tpu-v5e:4 --parallel pp=2,fsdp=2 --seq 128 --batch 16 --remat none";

/// The page, and the summary of the same plan.
fn report(plan: &str) -> (String, Value) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("report.html");
    let output = command(&format!("plan {plan} --json --report")).arg(&file).output().unwrap();
    (fs::read_to_string(file).unwrap(), serde_json::from_slice(&output.stdout).unwrap())
}

/// What lies between each `open` and the next `close`.
fn between<'a>(page: &'a str, open: &str, close: char) -> Vec<&'a str> {
    page.split(open).skip(1).map(|rest| rest.split(close).next().unwrap()).collect()
}

fn drawings(page: &str) -> Value {
    let packed = BASE64_STANDARD.decode(between(page, r#"type="application/gzip">"#, '<')[0]).unwrap();
    serde_json::from_reader(GzDecoder::new(&packed[..])).unwrap()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

#[test]
fn every_plan_has_every_section_and_the_tables_that_apply() {
    let tables = |plan: &str| {
        let (page, _) = report(plan);
        let sections = ["summary", "timeline", "memory", "collectives", "shardings", "links", "work", "runners-up"];
        assert_eq!(between(&page, r#"<section id=""#, '"'), sections, "{plan}");
        assert!(!page.contains("NaN") && !page.contains("://") && page.len() < 200_000, "{plan}");
        between(&page, r#"class="table" id=""#, '"').join(" ")
    };
    assert_eq!(tables("identity.mlir"), "largest arguments critical-path kernels");
    assert_eq!(tables("mlp.mlir --strategy propagate"), "largest lines causes arguments critical-path kernels");
    assert_eq!(tables(PIPELINE), "regions lines causes arguments dimensions critical-path kernels");
    assert!(tables("llama.json --cluster tpu-v5e:4 --seq 128").ends_with("kernels plans"));
}

#[test]
fn a_plan_that_does_not_fit_says_so_first() {
    let (page, summary) = report("mlp.mlir --cluster tpu-v5e:8 --strategy propagate --memory 1KiB");
    assert_eq!(summary["fits"], false);
    assert!(between(&page, r#"class="warning">"#, '<')[0].starts_with("the plan does not fit"));
}

#[test]
fn lanes_are_in_order_and_the_curves_reach_the_peak() {
    for plan in [PIPELINE, "gpt2 --cluster h100:4 --parallel fsdp=2,tp=2 --seq 256 --remat full"] {
        let (page, summary) = report(plan);
        let timeline = &drawings(&page)["timeline"];
        for lane in list(&timeline["regions"]).iter().flat_map(|region| list(&region["lanes"])) {
            let mut end = 0;
            for slice in list(&lane["slices"]) {
                let [gap, length, mark] = [0, 1, 2].map(|at| slice[at].as_u64().expect("slices do not overlap"));
                assert!(timeline["labels"][mark as usize / 2].is_object());
                end += gap + length;
            }
            assert!(end == 1_000_000_000 || end < 1_000_000_000 && lane["name"] != "core", "{plan}: {}", lane["name"]);
        }
        let memory = list(&timeline["regions"]).iter().flat_map(|region| list(&region["memory"]));
        assert_eq!(memory.map(|point| point[1].as_u64()).max().unwrap(), summary["peak_memory_bytes"].as_u64());
    }
}

#[test]
fn arguments_say_who_holds_what() {
    let up = &drawings(&report("mlp.mlir").0)["arguments"][1];
    assert_eq!((&up["dims"], &up["bytes"]), (&json!([["", []], ["model", [[1, 4]]]]), &json!(512 * 512 * 2)));
    assert_eq!(up["holders"], json!([{"devices": [[0, 8]], "on_host": false, "cuts": []}]));

    let stages = drawings(&report(PIPELINE).0);
    let [first, second] = list(&stages["arguments"][2]["holders"]) else { panic!("each stage has some layers") };
    assert_eq!((&first["devices"], &second["devices"]), (&json!([[0, 2]]), &json!([[2, 4]])));
    assert_eq!(list(&first["cuts"]).last().unwrap()[2], second["cuts"][0][1]);
}

#[test]
fn names_stay_text() {
    let folder = tempfile::tempdir().unwrap();
    let (program, file) = (folder.path().join("<img src=d onerror=alert(4)>.mlir"), folder.path().join("out.html"));
    fs::copy(crate::programs().join("hostile.mlir"), &program).unwrap();
    command("plan --cluster tpu-v5e:2 --strategy propagate --report").arg(&file).arg(program).assert().success();
    let page = fs::read_to_string(file).unwrap();
    assert!(!page.contains("<img") && !page.contains("<!--") && !page.contains("&amp;"));
    assert_eq!(["<script", "</script>", "</pre>"].map(|tag| page.matches(tag).count()), [2, 2, 1]);
    for name in ["a", "b", "c", "d"] {
        assert!(page.contains(&format!("&#60;img src={name} onerror")), "{name}");
    }
    assert_eq!(drawings(&page)["arguments"][0]["name"], "arg0 (</script><img src=b onerror=alert(2)>)");
}

#[test]
fn a_report_that_cannot_be_written_is_an_error() {
    assert_snapshot!(check("plan mlp.mlir --report .").lines().next().unwrap(), @"status 2");
}
