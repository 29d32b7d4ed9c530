//! Damaged files and option values are refused or planned, and never cause a panic. StableHLO text, saved plans and
//! arrays have such tests beside their readers.

use std::fs;
use std::time::Duration;

use fastrand::Rng;
use shardwright::cluster::Cluster;
use shardwright::{Budget, Options, Program, Variation, plan, set_options};

use crate::{programs, seeds};

const EXTREMES: [&str; 12] =
    ["0", "1", "2", "3", "-1", "0.5", "", "4294967296", "9223372036854775807", "1e-300", "1e300", "nan"];
const KERNELS: &str = include_str!("../../examples/kernels.mlir");
const MLP: &str = include_str!("programs/mlp.mlir");
const TRAIN: &str = include_str!("programs/train.mlir");

/// Changes one number, word, line or character of ASCII `text`, or nests it deeply.
fn mutate(text: &str, random: &mut Rng) -> String {
    let pick = |random: &mut Rng, is_part: fn(char) -> bool| {
        let from = random.usize(..text.len());
        let at = text[from..].find(is_part).map(|found| from + found).or(text.find(is_part)).unwrap_or(0);
        at..text[at..].find(|next| !is_part(next)).map_or(text.len(), |length| at + length)
    };
    let (at, deep) = (random.usize(..text.len()), random.choice(["[", "(", "{\"a\":"]).unwrap().repeat(20_000));
    let (range, replacement) = match random.u8(..10) {
        0..5 => (pick(random, |c| c.is_ascii_digit() || c == '.'), random.choice(EXTREMES).unwrap()),
        5 => (pick(random, char::is_alphanumeric), &text[pick(random, char::is_alphanumeric)]),
        6 => (pick(random, |c| c != '\n' && c != ','), ""),
        7 => (at..at, &*deep),
        _ => (at..at + 1, random.choice(["", "é", "\"", "-", "=", ",", " ", ":", "\0"]).unwrap()),
    };
    [&text[..range.start], replacement, &text[range.end..]].concat()
}

/// Gives `accepts` damaged copies of `text`. It must take the original, and some of the copies but not all.
fn check(text: &str, accepts: impl Fn(&str) -> bool) {
    assert!(accepts(text), "{text}");
    let attempt = |seed: u64| {
        let damaged = mutate(text, &mut Rng::with_seed(seed));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| accepts(&damaged)));
        outcome.unwrap_or_else(|_| panic!("seed {seed}: {damaged:.3000}"))
    };
    let outcomes: Vec<_> = seeds(0..40).map(attempt).collect();
    assert!(outcomes.contains(&true) && outcomes.contains(&false), "{text}");
}

/// Whether `program` is planned under these `settings`.
fn is_planned(program: &str, settings: &[(&str, &str)]) -> bool {
    let mut options = Options::default();
    let settings = settings.iter().copied().chain([("strategy", "propagate")]);
    let program = Program::from_reader("program", program.as_bytes()).ok();
    let planned = set_options(&mut options, settings).ok().and(program).and_then(|it| plan(&it, &options).ok());
    planned.inspect(|plan| assert!(plan.summary.step_seconds.is_finite(), "{}", plan.summary)).is_some()
}

/// Damages the file of `option`.
fn check_file(option: &str, text: &str, program: &str, others: &[(&str, &str)]) {
    let file = tempfile::Builder::new().suffix(".toml").tempfile().unwrap();
    let lines = text.lines().filter_map(|line| line.split('#').next());
    check(&lines.collect::<Vec<_>>().join("\n"), |damaged| {
        fs::write(&file, damaged).unwrap();
        is_planned(program, &[others, &[(option, file.path().to_str().unwrap())]].concat())
    });
}

#[test]
fn cluster_files() {
    for cluster in ["tpu-v5e:8", "h100:8"] {
        check_file("cluster", &Cluster::parse(cluster, None).unwrap().to_toml(), MLP, &[]);
    }
}

#[test]
fn kernels_schedules_and_rules() {
    check_file("kernels", include_str!("../../examples/kernels.toml"), KERNELS, &[("cluster", "tpu-v5e:2")]);
    let pipeline = [("parallel", "pp=2"), ("microbatch", "32")];
    check_file("schedule", "warmup = 1\nweight_delay = 1", TRAIN, &pipeline);
    check_file("rules", "twice [i32]: (multiply ?x 2) => (add ?x ?x)", MLP, &[]);
}

#[test]
fn configs() {
    let text = fs::read_to_string(programs().join("mixtral.json")).unwrap();
    check(&text, |damaged| is_planned(damaged, &[("step", "decode"), ("seq", "4")]));
}

#[test]
fn budgets() {
    let plan = plan(&Program::new("mlp", MLP), &Options::default()).unwrap();
    let text = "time = \"100ms\"\nbytes = 4096\n[collectives]\nall_reduce = 2\nall_gather = \"4GiB\"";
    check(text, |damaged| damaged.parse::<Budget>().map(|budget| budget.check(&plan).to_string()).is_ok());
}

#[test]
fn contest_problems() {
    let text = r#"{"problem": {"nodes": {"intervals": [[0, 7], [4, 9]], "costs": [[5], [5, 6]], "usages": [[1], [5, 2]]},
        "edges": {"nodes": [[0, 1]], "costs": [[3, 4]]}, "usage_limit": 5}}"#;
    check(text, |damaged| {
        shardwright::solve_from_reader("problem", damaged.as_bytes(), Duration::from_secs(1)).is_ok()
    });
}

#[test]
fn option_values() {
    let cluster = ("cluster", "tpu-v5e:8");
    for (option, value) in [
        ("shard", "1=data+model,?"),
        ("slow", "chip:5=0.5,link:0-1=0.25"),
        ("set", "chip.memory.bytes_per_second=4e12"),
        ("trips", "100"),
    ] {
        check(value, |damaged| is_planned(MLP, &[cluster, (option, damaged)]));
    }
    check("data=2,model=4", |damaged| is_planned(MLP, &[("ignore-annotations", ""), ("mesh", damaged)]));
    let program = Program::new("mlp", MLP);
    check("memory=1GiB,2e9", |damaged| {
        let sweep = |it: Variation| shardwright::sweep(&program, &[it], None, &Options::default(), &|_, _| ()).is_ok();
        damaged.parse().is_ok_and(sweep)
    });
}
