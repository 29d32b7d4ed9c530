//! `--no-rule`, `--rules`, and the account of the rules that fired.

use std::fs;

use insta::assert_snapshot;

use crate::{check, check_stdin, command, json};

const EXPONENTIALS: &str = "func.func @main(%x: tensor<64xf32>, %y: tensor<64xf32>) -> tensor<64xf32> {
  %0 = stablehlo.exponential %x : tensor<64xf32>
  %1 = stablehlo.exponential %y : tensor<64xf32>
  %2 = stablehlo.multiply %0, %1 : tensor<64xf32>
  return %2 : tensor<64xf32>
}";
const JOIN: &str = "join [fast-math]: (multiply (exponential ?x) (exponential ?y)) => (exponential (add ?x ?y))";

/// The transcript of `line` on `program`, with `rules` in a file.
fn check_rules(line: &str, rules: &str, program: &str) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(file.path(), rules).unwrap();
    let path = file.path().to_str().unwrap();
    crate::transcript(command(line).args(["--rules", path]).write_stdin(program)).replace(path, "FILE")
}

#[test]
fn a_rule_can_be_turned_off() {
    assert_eq!(check("compile matmul.mlir --emit optimized --no-rule no-op,involution").matches("negate").count(), 2);
    assert_snapshot!(check("plan matmul.mlir --no-rule no-op,involutoin"), @r"
    status 2
    stderr:
    error: --no-rule: there is no rule named `involutoin`; `shardwright list rules` shows the built-in ones
    ");
    assert!(check("list rules").contains("-(-x) = not(not(x)) = x"));
}

#[test]
fn a_plan_says_what_each_rule_saved() {
    let rewriting = &json("plan matmul.mlir --cluster tpu-v5e:1")["rewriting"];
    assert_eq!((&rewriting["stop"], &rewriting["rules"][0]["name"]), (&"saturated".into(), &"involution".into()));
    assert!(rewriting["rules"][0]["saved_seconds"].as_f64().unwrap() > 0.0);
    assert_eq!(rewriting["merged_seconds"], 0.0);
    assert!(json("plan matmul.mlir --no-rewrite").get("rewriting").is_none());
    assert!(check_stdin("plan -", EXPONENTIALS).lines().all(|line| !line.starts_with("Rewrites")));
}

#[test]
fn a_loaded_rule_applies_where_it_may() {
    let count = |options: &str, rules: &str| {
        check_rules(&format!("compile - --emit optimized {options}"), rules, EXPONENTIALS)
            .matches("exponential")
            .count()
    };
    assert_eq!(count("--fast-math", &format!("\u{feff}# Mine.\r\n\r\n{JOIN} # One less.\r\n")), 1);
    assert_eq!(count("", JOIN), 2);
    assert_eq!(count("--fast-math --no-rule join", JOIN), 2);
    assert_eq!(count("--fast-math", &JOIN.replace("fast-math", "fast-math f64")), 2);
}

#[test]
fn a_plan_says_what_became_of_each_loaded_rule() {
    let rules = format!("{JOIN}\nswap: (multiply ?x ?y) => (multiply ?y ?x)\nidle: (abs (abs ?x)) => (abs ?x)");
    let lines = |options: &str| {
        let summary = check_rules(&format!("plan - --cluster tpu-v5e:1 {options}"), &rules, EXPONENTIALS);
        summary.lines().filter_map(|line| Some(format!("{}\n", line.split_once("your rule ")?.1))).collect::<String>()
    };
    assert_snapshot!(lines("") + &lines("--fast-math --no-rule idle,swap"), @r"
    idle never fired
    join was not tried, since it needs --fast-math
    swap fired 1x, but saved nothing by itself
    join fired 1x, and saved 0.78 ns
    ");
}

#[test]
fn a_wrong_rule_is_refused_with_a_counterexample() {
    assert_snapshot!(check_rules("plan matmul.mlir", "\nzero: (add ?x 0) => ?x", ""), @r"
    status 2
    stderr:
    error: invalid value 'FILE' for '--rules <FILE>': line 2: `zero` is wrong for f32: with ?x = -0.0 the left side is 0.0 and the right side is -0.0

    For more information, try '--help'.
    ");
}

#[test]
fn a_saved_plan_keeps_the_text_of_its_rules() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("join.plan");
    let path = path.to_str().unwrap();
    let summary = check_rules(&format!("plan - --fast-math --cluster tpu-v5e:1 -o {path}"), JOIN, EXPONENTIALS);
    assert!(summary.contains("Rewrites  saturated, 1 rule fired; saved on whole tensors: join "), "{summary}");
    for options in ["", "--cluster tpu-v5p:1"] {
        assert_eq!(json(&format!("plan {path} {options}"))["rewriting"]["rules"][0]["name"], "join");
    }
    assert_eq!(json(&format!("plan {path} --no-rule join"))["rewriting"]["ops_after"], 3);
}

#[test]
fn explanations_give_the_chain_of_rules() {
    let rules = format!("{JOIN}\nswap: (add ?x ?y) => (add ?y ?x)");
    let summary = check_rules("plan - --fast-math --explain-rewrites", &rules, EXPONENTIALS);
    assert_snapshot!(summary[summary.find("Rewritten").unwrap()..], @r"
    Rewritten tensor<64xf32> at line 4
        (multiply (exponential v0) (exponential v1))
      = (exponential (add v0 v1))  by join
    ");
    assert_eq!(
        json("plan matmul.mlir --explain-rewrites")["rewriting"]["explanations"][0]["steps"][0]["rule"],
        "involution"
    );
    assert_eq!(json("plan matmul.mlir")["rewriting"]["explanations"], serde_json::json!([]));
}
