//! `solve`, on problems in the contest's format.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use insta::assert_snapshot;

use crate::{check, check_stdin};

/// Two nodes that would rather agree, and that are both live at time 1.
const PAIR: &str = r#"{"problem": {
    "nodes": {"intervals": [[0, 2], [1, 3]], "costs": [[0, 4], [0, 1]], "usages": [[8, 2], [8, 2]]},
    "edges": {"nodes": [[0, 1]], "costs": [[0, 5, 5, 0]]},
    "usage_limit": 10}}"#;

fn check_changed(from: &str, to: &str) -> String {
    check_stdin("solve -", PAIR.replace(from, to))
}

#[test]
fn the_summary_gives_the_cost_the_bound_and_the_peak() {
    assert_snapshot!(check_stdin("solve - --seconds 60", PAIR), @r"
    status 0
    Nodes        2; --json lists their choices
    Cost         5
    Lower bound  5, so this is optimal
    Peak usage   4 of 10
    ");
    assert_snapshot!(check_changed("usage_limit", "name"), @r"
    status 0
    Nodes        2; --json lists their choices
    Cost         0
    Lower bound  0, so this is optimal
    Peak usage   16, with no limit
    ");
    assert_snapshot!(check_changed("10}", "3}"), @r"
    status 1
    Nodes        2; --json lists their choices
    Cost         5
    Peak usage   4; nothing fits in 3
    ");
}

#[test]
fn a_gzipped_file_gives_exact_sums_beyond_64_bits() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let huge = PAIR.replace("[[0, 4], [0, 1]]", &format!("[[{0}, {0}], [{0}, {0}]]", u64::MAX)).replace("10}", "4}");
    GzEncoder::new(file.as_file(), Compression::fast()).write_all(huge.as_bytes()).unwrap();
    assert_snapshot!(check(&format!("solve {} --json", file.path().display())), @r#"
    status 0
    {
      "cost": 36893488147419103230,
      "lower_bound": 36893488110525616128,
      "peak": 4,
      "usage_limit": 4,
      "fits": true,
      "complete": true,
      "choices": [
        1,
        1
      ]
    }
    "#);
}

#[test]
fn a_bad_problem_is_refused_with_its_cause() {
    let changes = [
        ("problem", "graph"),
        ("10}}", "10"),
        ("[0, 4]", "[0, -4]"),
        ("[0, 4]", "[]"),
        ("[0, 4]", "[0, 4, 6]"),
        ("[[0, 2], ", "["),
        ("[[0, 1]]", "[[0, 2]]"),
        ("5, 5", "5"),
    ];
    let mut refusals = changes.map(|(from, to)| check_changed(from, to)).to_vec();
    refusals.extend(["solve missing.json", "solve - --seconds nan"].map(check));
    assert_snapshot!(refusals.concat().replace("status 2\nstderr:\n", ""), @r"
    error: cannot read <stdin>: missing field `problem` at line 4 column 23
    error: cannot read <stdin>: EOF while parsing an object at line 4 column 21
    error: cannot read <stdin>: invalid value: integer `-4`, expected u64 at line 2 column 61
    error: cannot read <stdin>: node 0 has no strategy
    error: cannot read <stdin>: node 0 has 3 costs but 2 usages
    error: cannot read <stdin>: `nodes.intervals` has length 1, but `nodes.costs` has length 2
    error: cannot read <stdin>: edge 0 names node 2, but there are 2 nodes, numbered from 0
    error: cannot read <stdin>: edge 0 has 3 costs, but its nodes have 2 x 2 strategies
    error: cannot read missing.json: No such file or directory (os error 2)
    error: invalid value 'nan' for '--seconds <S>': `nan` is not a time; write seconds, or a number and a unit such as 20ms

    For more information, try '--help'.
    ");
}
