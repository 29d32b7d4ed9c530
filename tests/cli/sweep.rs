use insta::assert_snapshot;

use crate::{check, json};

#[test]
fn a_table_has_every_point_and_the_reason_of_one_that_failed() {
    assert_snapshot!(check("sweep mlp.mlir --vary cluster=tpu-v5e:8,tpu-v5e:4 memory=1MiB --vary memory=1GiB"), @r"
    status 0
        cluster    memory  step     peak      sent     utilization  chip time
     1  tpu-v5e:8  1MiB    20.1 us  1.38 MiB  192 KiB  3%           161 us     does not fit; data parallel over 2, tensor parallel over 4
     2  tpu-v5e:8  1GiB    20.1 us  1.38 MiB  192 KiB  3%           161 us     BEST; data parallel over 2, tensor parallel over 4
     3  tpu-v5e:4  1MiB    -        -         -        -            -          FAILED: the mesh data=2,model=4 has 2 x 4 = 8 devices, but the cluster tpu-v5e:2x2 has 4; change --cluster, or give --ignore-annotations and another --mesh
     4  tpu-v5e:4  1GiB    -        -         -        -            -          FAILED: the mesh data=2,model=4 has 2 x 4 = 8 devices, but the cluster tpu-v5e:2x2 has 4; change --cluster, or give --ignore-annotations and another --mesh
    ");
}

#[test]
fn a_point_is_the_plan_of_its_options_over_the_others() {
    let base = "llama.json --seq 64 --cluster tpu-v5e:4 --no-rewrite";
    let sweep = json(&format!("sweep {base} --vary parallel=fsdp=2,tp=2 chip.memory.bytes_per_second=1e9,1e12"));
    let plan = json(&format!("plan {base} --parallel fsdp=2,tp=2 --set chip.memory.bytes_per_second=1e12"));
    assert_eq!((&sweep["points"][1]["step_seconds"], &sweep["best"]), (&plan["step_seconds"], &1.into()));
    let per_chip = sweep["points"][1]["tokens_per_second_per_chip"].as_f64().unwrap();
    assert_eq!(per_chip * 4.0, plan["tokens_per_second"]);
    assert!(sweep["points"][0]["step_seconds"].as_f64() > plan["step_seconds"].as_f64());
}

#[test]
fn files_have_every_point_and_no_formula() {
    let folder = tempfile::tempdir().unwrap();
    let [csv, plot] = ["a.csv", "a.svg"].map(|name| folder.path().join(name));
    json(&format!("sweep mlp.mlir --vary cluster=h100:8,=SUM(A1) --csv {} --plot {}", csv.display(), plot.display()));
    let [csv, plot] = [csv, plot].map(|file| std::fs::read_to_string(file).unwrap());
    let rows: Vec<_> = csv.lines().collect();
    assert!(rows[0].starts_with("cluster,step_seconds,") && rows[1].starts_with("h100:8,"), "{csv}");
    assert!(rows[2].starts_with("'=SUM(A1),,") && rows.len() == 3, "{csv}");
    assert!(plot.starts_with("<svg") && plot.contains("step time"));
}

#[test]
fn a_mistyped_name_or_value_is_refused() {
    assert_snapshot!(check("sweep mlp.mlir --vary bach=1"), @r"
    status 2
    stderr:
    error: --vary bach=1: unexpected argument '--bach' found; tip: a similar argument exists: '--batch'
    ");
    assert!(check("sweep mlp.mlir --vary batch=many").contains("invalid value 'many'"));
    assert!(check("plan mlp.mlir --set chip.memory.speed=1").contains("cannot set chip.memory.speed=1: unknown field"));
}
