//! The process under signals, limits and any number of threads.

#![cfg(unix)]

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::{check, check_stdin, process, programs};

/// Everything under `folder`, with each file's contents.
fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let (mut found, mut open) = (BTreeMap::new(), vec![folder.to_owned()]);
    while let Some(path) = open.pop() {
        open.extend(fs::read_dir(&path).into_iter().flatten().map(|entry| entry.unwrap().path()));
        found.insert(path.strip_prefix(folder).unwrap().into(), fs::read(&path).unwrap_or_default());
    }
    found
}

/// The status and the messages of a command line under the shell's `ulimit`.
fn limited(limit: &str, line: &str) -> (Option<i32>, String) {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!(r#"ulimit {limit} && exec "$@""#), "sh", env!("CARGO_BIN_EXE_shardwright")]);
    let output = shell.args(line.split(' ')).env("RAYON_NUM_THREADS", "1").current_dir(programs()).output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn a_signal_leaves_the_old_files_and_no_draft() {
    let folder = tempfile::tempdir().unwrap();
    let traces = |devices| {
        let line = format!("plan matmul.mlir --strategy propagate --cluster ideal:{devices} --chakra");
        process(&line).arg(folder.path()).stdout(Stdio::null()).spawn().unwrap()
    };
    assert!(traces(2).wait().unwrap().success());
    let old = contents(folder.path());
    for (name, number) in [("INT", 2), ("TERM", 15)] {
        // So many files take long enough for the signal to come first.
        let mut child = traces(100_000);
        while fs::read_dir(&folder).unwrap().count() < old.len() {
            assert_eq!(child.try_wait().unwrap(), None);
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        Command::new("sh").args(["-c", &format!("kill -{name} {}", child.id())]).status().unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(number));
        assert!(contents(folder.path()) == old);
    }
}

#[test]
fn a_full_disk_is_one_error_and_leaves_the_old_file() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("out.npz");
    fs::write(&file, "old").unwrap();
    let old = contents(folder.path());
    let (status, messages) =
        limited("-f 1", &format!("run llama.json --step forward --seq 8 --batch 16 --dtype f32 -o {}", file.display()));
    let last = messages.lines().skip(1).collect::<Vec<_>>();
    assert!(matches!(last[..], [line] if line.starts_with("error: cannot write")), "{messages}");
    assert_eq!((status, contents(folder.path())), (Some(2), old));
}

#[cfg(target_os = "linux")]
#[test]
fn running_out_of_memory_is_an_error() {
    let (status, messages) = limited("-v 500000", "plan mlp.mlir --budget /dev/zero");
    assert!(status == Some(2) && messages.starts_with("error: out of memory"), "{status:?} {messages}");
    // Where the need is known beforehand, the message says what it is for.
    let (status, messages) = limited("-v 500000", "run train.mlir");
    assert!(status == Some(2) && messages.starts_with("error: cannot run the program: it needs"), "{messages}");
}

#[test]
fn a_dash_is_no_file_name() {
    assert!(check("plan mlp.mlir -o -").contains("`-` as an output applies only to `compile`"));
    assert_eq!(check("compile mlp.mlir --emit input -o -"), check("compile mlp.mlir --emit input"));
}

#[test]
fn a_damaged_config_is_not_blamed_on_the_options() {
    let refusal = check_stdin("plan - --batch 2", "// Mine.\n{\"model_type\": \"llama\"}");
    assert!(refusal.contains("error: <stdin>:2:1"), "{refusal}");
}

#[test]
fn output_is_the_same_on_any_number_of_threads() {
    let outputs = |threads: &str| {
        let folder = tempfile::tempdir().unwrap();
        let lines = [
            "plan train.mlir --cluster tpu-v5e:4 -o @/p.plan --report @/r.html --trace @/t.json --chakra @/chakra --json",
            "plan llama.json --cluster h100:2 --step forward --seq 8",
            "compile train.mlir --cluster h100:4 --emit partitioned",
            "sweep mlp.mlir --vary cluster=tpu-v5e:8,h100:8,cpu:8 --csv @/s.csv --plot @/s.svg",
            "run llama.json --step forward --seq 8 --parallel tp=2 -o @/out.npz",
        ];
        let printed = lines.map(|line| {
            let mut command = crate::command(&line.replace('@', folder.path().to_str().unwrap()));
            command.env("RAYON_NUM_THREADS", threads).assert().success().get_output().stdout.clone()
        });
        (printed, contents(folder.path()))
    };
    assert!(outputs("1") == outputs("7"));
}
