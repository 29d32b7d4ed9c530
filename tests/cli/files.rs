//! Saved plans, and arrays by name.

use std::fs;

use insta::assert_snapshot;
use shardwright::graph::eval::Tensor;
use shardwright::graph::{ElementType, Type};
use tempfile::TempDir;

use crate::{check, check_stdin, command, programs, transcript};

const NAMED: &str = r#"func.func @main(%w: tensor<2xbf16> loc("params['mlp']['w']"), %x: tensor<2xbf16> loc("x"))
    -> (tensor<2xbf16> {jax.result_info = "result['sum']"}, tensor<2xbf16>) {
  %0 = stablehlo.add %w, %x : tensor<2xbf16>
  return %0, %x : tensor<2xbf16>, tensor<2xbf16>
}"#;

/// The transcript of a command in `folder`, without its times.
fn check_in(folder: &TempDir, line: &str) -> String {
    let transcript = transcript(command(line).current_dir(folder));
    transcript.split_inclusive('\n').filter(|line| !line.starts_with("Compiled for")).collect()
}

/// A folder with only `mlp.plan`, whose source and cluster file are gone.
fn saved(options: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let (source, cluster) = (folder.path().join("mlp.mlir"), folder.path().join("cluster.toml"));
    fs::copy(programs().join("mlp.mlir"), &source).unwrap();
    fs::write(&cluster, "format = 1\nshape = [8]\npreset = 'tpu-v5e'").unwrap();
    assert!(check_in(&folder, &format!("plan mlp.mlir -o mlp.plan {options}")).starts_with("status 0"));
    [source, cluster].iter().try_for_each(fs::remove_file).unwrap();
    folder
}

fn run_named(file: &str, names: &[&str]) -> String {
    let folder = tempfile::tempdir().unwrap();
    let array = |at: usize| Tensor::from_floats(Type::new(&[2], ElementType::BF16), [at as f64, 1.5]);
    let arrays: Vec<_> = names.iter().enumerate().map(|(at, &name)| (name.into(), array(at))).collect();
    shardwright::write_arrays(&folder.path().join(file), &arrays).unwrap();
    fs::write(folder.path().join("named.mlir"), NAMED).unwrap();
    check_in(&folder, &format!("run named.mlir --named-outputs --inputs {file}"))
}

#[test]
fn a_saved_plan_answers_as_its_source_does() {
    let folder = saved("--cluster cluster.toml --memory 1GiB --no-rewrite");
    let stages = ["input", "optimized", "annotated", "partitioned", "regions", "tpu"];
    let others = ["plan", "plan --json", "run", "run --backend reference"].map(String::from);
    for line in stages.map(|stage| format!("compile --emit {stage}")).into_iter().chain(others) {
        let source = check(&format!("{line} mlp.mlir --cluster tpu-v5e:8 --memory 1GiB --no-rewrite"));
        let source: String = source.split_inclusive('\n').filter(|line| !line.starts_with("Compiled for")).collect();
        assert_eq!(check_in(&folder, &format!("{line} mlp.plan")), source, "{line}");
    }
}

#[test]
fn other_options_plan_again() {
    let folder = saved("--cluster tpu-v5e:8 --memory 1GiB");
    let remesh = "--ignore-annotations --mesh x=8 --shard 0=x";
    for (given, whole) in [
        ("--cluster h100:8", "--cluster h100:8"),
        ("--memory 1MiB", "--cluster tpu-v5e:8 --memory 1MiB"),
        (remesh, &format!("--cluster tpu-v5e:8 --memory 1GiB {remesh}")),
    ] {
        assert_eq!(check_in(&folder, &format!("plan mlp.plan {given}")), check(&format!("plan mlp.mlir {whole}")));
    }
}

#[test]
fn newer_and_damaged_plans_are_refused() {
    let file = fs::read(saved("").path().join("mlp.plan")).unwrap();
    let mut newer = file.clone();
    newer[b"\x94\xb0shardwright plan".len()] = 99;
    assert_snapshot!(check_stdin("plan -", newer) + &check_stdin("plan -", &file[..file.len() / 2]), @r"
    status 2
    stderr:
    error: cannot read <stdin>: the plan has format 99, and this version reads format 13; upgrade Shardwright
    status 2
    stderr:
    error: cannot read <stdin>: the plan is damaged: its checksum is wrong, so it was cut short or changed
    ");
}

#[test]
fn arrays_go_by_name_or_position() {
    let expected = run_named("in.npz", &["arg0", "arg1"]);
    assert_snapshot!(expected, @r"
    status 0
    result['sum']: tensor<2xbf16> [1.0, 3.0]
    out1: tensor<2xbf16> [1.0, 1.5]
    ");
    assert_eq!(run_named("in.npz", &["arr_0", "arr_1"]), expected);
    assert_eq!(run_named("in.npz", &["params['mlp']['w']", "arg1"]), expected);
    assert_eq!(run_named("in.safetensors", &["params.mlp.w", "x"]), expected);
}

#[test]
fn wrong_names_are_explained() {
    let cases: [&[&str]; 3] = [&["x", "params.mpl.w"], &["arg0", "arg1", "x"], &["x"]];
    assert_snapshot!(cases.map(|names| run_named("in.safetensors", names)).concat(), @r"
    status 2
    stderr:
    error: cannot take the inputs from in.safetensors: it has an array `params.mpl.w`, but no argument has that name; did you mean `params['mlp']['w']`?
    status 2
    stderr:
    error: cannot take the inputs from in.safetensors: the arrays `arg1` and `x` are both for arg1 (x)
    status 2
    stderr:
    error: cannot take the inputs from in.safetensors: it has no array for arg0 (params['mlp']['w']), which is tensor<2xbf16>; name it arg0, or as the program does
    ");
}

#[test]
fn options_may_be_typed_loosely() {
    let loose = ["--cluster", "TPU-v5e: 2×2 ", "--mesh", "a=2, b=2,", "--shard", "0 = None, b", "--memory", "1_000 MB"];
    let strict = check("plan matmul.mlir --cluster tpu-v5e:2x2 --mesh a=2,b=2 --shard 0=_,b --memory 1GB");
    assert!(strict.starts_with("status 0"));
    assert_eq!(transcript(command("plan matmul.mlir").args(loose)), strict);
}

/// The files were saved by the version that introduced their format, and are never saved again.
#[test]
fn files_of_each_format_still_open() {
    let source = check("plan mlp.mlir --cluster tpu-v5e:8 --memory 1GiB");
    assert!(source.starts_with("status 0"));
    assert_eq!(check("plan saved/mlp-13.plan"), source);
    let saved = fs::read_to_string(programs().join("saved/cluster-1.toml")).unwrap();
    let opened = check("cluster saved/cluster-1.toml");
    assert!(opened.starts_with("status 0"));
    assert_eq!(saved.lines().find(|line| !opened.contains(line)), None);
}

#[test]
fn an_output_replaces_no_input_and_no_other_output() {
    let folder = tempfile::tempdir().unwrap();
    let programs = ["named.mlir", "in.npz", "c.toml", "model.safetensors", "region_0.mlir", "region_9.mlir"];
    let others = [("rules", ""), ("kernels", "kernel = []"), ("config.json", include_str!("programs/llama.json"))];
    let files = || programs.into_iter().map(|name| (name, NAMED)).chain(others);
    files().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    for (line, role) in [
        ("plan named.mlir --report ./named.mlir", "an input"),
        ("compile named.mlir --emit optimized -o named.mlir", "an input"),
        ("run named.mlir --inputs in.npz -o in.npz", "an input"),
        ("sweep named.mlir --vary cluster=cpu:1 --csv named.mlir", "an input"),
        ("sweep named.mlir --vary cluster=c.toml --csv c.toml", "an input"),
        ("plan named.mlir --rules rules -o rules", "an input"),
        ("plan named.mlir --kernels kernels --trace kernels", "an input"),
        ("plan . -o config.json", "an input"),
        ("run . --weights . --inputs in.npz -o model.safetensors", "an input"),
        ("compile region_0.mlir --emit modules -o .", "an input"),
        ("compile region_9.mlir --emit modules -o .", "an input"),
        ("plan named.mlir -o out --trace ./out", "another output"),
    ] {
        let transcript = check_in(&folder, line);
        assert!(
            transcript.starts_with("status 2") && transcript.contains(&format!("it is also {role}")),
            "{transcript}"
        );
    }
    assert!(files().all(|(name, text)| fs::read_to_string(folder.path().join(name)).unwrap() == text));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), files().count());
}

#[test]
fn the_library_keeps_its_inputs_too() {
    use shardwright::{Cause, Inputs, Options, Program, RunOptions, Stage};

    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("named.mlir");
    fs::write(&file, NAMED).unwrap();
    let (program, options) = (Program::open(&file).unwrap(), Options::default());
    let plan = shardwright::plan(&program, &options).unwrap();
    let sweep = shardwright::sweep(&program, &[], None, &options, &|_, _| ()).unwrap();
    for written in [
        shardwright::save_plan(&program, &options, &file).map(drop),
        plan.write_report(&file),
        plan.write_trace(&file),
        sweep.write_csv(&file),
        sweep.write_plot(&file),
        shardwright::compile(&program, Stage::Input, &options).unwrap().write(&file),
        shardwright::run(&program, Inputs::Random(0), &RunOptions::default(), &options).unwrap().write_outputs(&file),
    ] {
        assert!(matches!(written.unwrap_err().cause(), Cause::Overwrite { .. }));
    }
    assert_eq!(fs::read_to_string(file).unwrap(), NAMED);
}

#[test]
fn names_cannot_steer_the_terminal() {
    let transcript = check_stdin("run - --named-outputs", NAMED.replace("'sum'", r"\1B[2J"));
    assert!(transcript.contains("result[\u{fffd}[2J]: tensor"), "{transcript}");
}
