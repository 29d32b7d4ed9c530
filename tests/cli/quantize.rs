//! `quantize`.

use std::fs;

use insta::assert_snapshot;
use serde_json::Value;
use shardwright::graph::eval::Tensor;
use shardwright::graph::{ElementType, Type};
use shardwright::write_arrays;
use tempfile::TempDir;

use crate::{command, transcript};

const MLP: &str = r#"
func.func @main(%x: tensor<16x32xf32> loc("x"), %a: tensor<32x32xf32> loc("up"), %b: tensor<32x32xf32> loc("down"),
    %c: tensor<32x32xf32> loc("head")) -> tensor<16x32xf32> {
  %0 = stablehlo.dot %x, %a : (tensor<16x32xf32>, tensor<32x32xf32>) -> tensor<16x32xf32>
  %1 = stablehlo.tanh %0 : tensor<16x32xf32>
  %2 = stablehlo.dot %1, %b : (tensor<16x32xf32>, tensor<32x32xf32>) -> tensor<16x32xf32>
  %3 = stablehlo.dot %2, %c : (tensor<16x32xf32>, tensor<32x32xf32>) -> tensor<16x32xf32>
  return %3 : tensor<16x32xf32>
}"#;
const QUANTIZE: &str = "quantize mlp.mlir --calibration set -o out.mlir";

/// A folder with the program, its weights, and a set of samples.
struct Case(TempDir);

fn matrix(rows: usize, seed: u64, offset: f64) -> Tensor {
    let mut random = fastrand::Rng::with_seed(seed);
    let values = (0..rows * 32).map(|_| offset + random.f64() - 0.5);
    Tensor::from_floats(Type::new(&[rows, 32], ElementType::F32), values)
}

/// An `offset` in the last weight shifts all outputs of a row alike, and takes up most of the narrow range.
fn weights(offset: f64) -> Vec<(&'static str, Tensor)> {
    vec![("arg1", matrix(32, 101, 0.0)), ("arg2", matrix(32, 102, 0.0)), ("arg3", matrix(32, 103, offset))]
}

impl Case {
    fn new(samples: u64, offset: f64) -> Self {
        let case = Self(TempDir::new().unwrap());
        fs::write(case.0.path().join("mlp.mlir"), MLP).unwrap();
        fs::create_dir(case.0.path().join("set")).unwrap();
        case.write("w.npz", weights(offset));
        (0..samples).for_each(|at| case.write(&format!("set/{at}.npz"), vec![("arg0", matrix(16, at, 0.0))]));
        case
    }

    fn write(&self, name: &str, arrays: Vec<(&str, Tensor)>) {
        let arrays: Vec<_> = arrays.into_iter().map(|(name, array)| (name.to_owned(), array)).collect();
        write_arrays(&self.0.path().join(name), &arrays).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    fn check(&self, line: &str) -> String {
        transcript(command(line).current_dir(self.0.path()))
    }

    fn json(&self, line: &str) -> Value {
        let output = self.check(&format!("{line} --json"));
        serde_json::from_str(output.strip_prefix("status 0\n").expect(&output)).unwrap()
    }

    fn quantize(&self, options: &str) -> Value {
        self.json(&format!("{QUANTIZE} --weights w.npz {options}"))
    }

    /// The output of a program on the first sample.
    fn run(&self, line: &str) -> Vec<f32> {
        self.json(&format!("run {line} --inputs set/0.npz -o y.safetensors"));
        let file = self.read("y.safetensors");
        file[file.len() - 16 * 32 * 4..].as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
    }
}

fn reasons(report: &Value) -> Vec<&str> {
    report["layers"].as_array().unwrap().iter().map(|layer| layer["why_not"].as_str().unwrap_or("")).collect()
}

fn distance(a: &[f32], b: &[f32]) -> f64 {
    let squares: f32 = a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum();
    f64::from(squares / a.iter().map(|a| a * a).sum::<f32>()).sqrt()
}

#[test]
fn the_report_sets_errors_beside_savings() {
    let case = Case::new(3, 20.0);
    assert_snapshot!(case.check(&format!("{QUANTIZE} --weights w.npz --scheme weight-int8 --cluster ideal:1")), @r"
    status 0
     Layer   Error  Time    Weights  In float
     up      0.40%        -3.00 KiB
     down    0.38%        -3.00 KiB
     head   17.18%                   sensitive

    Quantized 2 of 3 layers to weight-int8, with 3 samples
    Sensitive, so left in float: head
    Output error: 29.66% on 3 samples
    On ideal:1: step 0.10 ns (+0.0%), peak memory 19.1 KiB (+6.2%)
    That converts the weights on every run. With --narrow-weights, as in the table: step 0.10 ns (same), peak memory 12.2 KiB (-31.9%)
    ");
}

#[test]
fn every_scheme_and_range_method_keeps_the_signature_and_reports_its_true_error() {
    let case = Case::new(3, 0.0);
    let float = case.run("mlp.mlir --weights w.npz");
    let ranges = ["min-max", "mean", "percentile", "mse"].map(|method| (format!("--ranges {method}"), 0.06));
    let schemes = [("dynamic-int8", 0.03), ("weight-int8", 0.02), ("weight-int4 --block 8", 0.2), ("fp8", 0.15)];
    for (options, limit) in ranges.into_iter().chain(schemes.map(|(name, limit)| (format!("--scheme {name}"), limit))) {
        let report = case.quantize(&format!("--include * {options}"));
        assert_eq!((reasons(&report), &report["samples"]), (vec![""; 3], &3.into()), "{options}");
        let error = distance(&float, &case.run("out.mlir --weights w.npz"));
        let ratio = report["output_error"].as_f64().unwrap() / error;
        assert!(error < limit && (0.7..1.4).contains(&ratio), "{options}: {error}, reported as {ratio} of that");
    }
}

#[test]
fn layers_stay_in_float_by_sensitivity_name_and_limit() {
    let case = Case::new(2, 20.0);
    let report = case.quantize("--max-error 1");
    assert_eq!(reasons(&report), ["", "", "sensitive"]);
    let name = report["layers"][0]["name"].as_str().unwrap();
    assert_eq!(reasons(&case.quantize(&format!("--include * --exclude {name}"))), ["excluded", "", ""]);
    assert_eq!(reasons(&case.quantize(&format!("--include {name}"))), ["", "excluded", "excluded"]);
    let limit = 1.001 * report["output_error"].as_f64().unwrap();
    let limited = case.quantize(&format!("--include * --max-error {limit}"));
    assert_eq!((reasons(&limited), &limited["output_error"]), (vec!["", "", "max-error"], &report["output_error"]));
    assert_eq!(reasons(&case.quantize("--max-error 0")), ["max-error", "max-error", "sensitive"]);
}

#[test]
fn weights_are_found_in_the_samples() {
    let case = Case::new(0, 0.0);
    for (at, rule) in [(0, "right-operands"), (1, "equal")] {
        case.write(&format!("set/{at}.npz"), [weights(0.0), vec![("x", matrix(16, at, 0.0))]].concat());
        let report = case.json(&format!("{QUANTIZE} --scheme weight-int8 --narrow-weights n.npz"));
        assert_eq!((reasons(&report), &report["weight_rule"]), (vec![""; 3], &rule.into()));
    }
    case.write("set/2.npz", [weights(1.0), vec![("x", matrix(16, 2, 0.0))]].concat());
    assert_snapshot!(case.check(&format!("{QUANTIZE} --narrow-weights n.npz")), @r"
    status 2
    stderr:
    error: cannot calibrate with set/2.npz: arg3 (head) is a weight, but has other values here; --weights gives just the weights
    ");
}

#[test]
fn sharded_over_eight_devices_it_gives_the_same_outputs() {
    let case = Case::new(2, 0.0);
    for scheme in ["static-int8", "dynamic-int8", "weight-int8", "weight-int4 --block 8", "fp8"] {
        case.quantize(&format!("--scheme {scheme}"));
        let converting = case.run("out.mlir --weights w.npz");
        case.quantize(&format!("--scheme {scheme} --narrow-weights n.npz"));
        let sharded = "out.mlir --mesh x=2,y=4 --shard 0=x,_ --shard 1=_,y --shard 2=y,_ --shard 3=x,y";
        assert_eq!(case.json(&format!("verify {sharded}"))["unchecked"], 0, "{scheme}");
        let whole = case.run("out.mlir --weights n.npz");
        assert!(distance(&whole, &converting) < 1e-5, "{scheme}");
        assert!(distance(&whole, &case.run(&format!("{sharded} --weights n.npz"))) < 1e-5, "{scheme}");
    }
}

#[test]
fn a_model_takes_its_checkpoint_and_samples_of_tokens() {
    let (case, model) = (Case::new(0, 0.0), concat!(env!("CARGO_MANIFEST_DIR"), "/models/tests/recorded/gpt2"));
    for file in ["config.json", "model.safetensors"] {
        fs::copy(format!("{model}/{file}"), case.0.path().join(file)).unwrap();
    }
    let tokens = |from| vec![("tokens", Tensor::from_integers(Type::new(&[2, 6], ElementType::I32), from..from + 12))];
    case.write("set/0.npz", tokens(0));
    let line = "quantize config.json --weights model.safetensors --calibration set -o out.mlir";
    for options in ["--scheme weight-int8", "--ranges mse --cluster tpu-v5e:2"] {
        let report = case.json(&format!("{line} {options} --narrow-weights n.safetensors"));
        assert!((1e-4..0.2).contains(&report["output_error"].as_f64().unwrap()), "{report}");
        assert!(report["layers"][0]["bytes_saved"].as_i64().unwrap() > 0, "{report}");
        case.json("run out.mlir --weights n.safetensors --inputs set/0.npz");
    }
    case.write("set/1.npz", tokens(13));
    assert_snapshot!(case.check(line), @r"
    status 2
    stderr:
    error: cannot calibrate with set/1.npz: the tokens include 24, but the model's vocabulary is 0 to 23
    ");
}

#[test]
fn errors_name_the_file() {
    let case = Case::new(0, 0.0);
    let check = |options: &str| case.check(&format!("{QUANTIZE} {options}")).replace("status 2\nstderr:\n", "");
    let mut errors = check("");
    case.write("set/0.npz", vec![("x", matrix(16, 0, 0.0))]);
    for options in ["", "--weights w.npz --exclude none", "--block 4", "--scheme weight-int8 --ranges mean"] {
        errors += &check(options);
    }
    for bad in [matrix(8, 0, 0.0), matrix(16, 0, f64::NAN), matrix(16, 0, f64::INFINITY)] {
        case.write("set/1.npz", vec![("x", bad)]);
        errors += &check("--weights w.npz");
    }
    assert_snapshot!(errors, @r"
    error: set has no .npz or .safetensors file to calibrate with
    error: cannot calibrate with set/0.npz: it has no array for arg1 (up), which is tensor<32x32xf32>; name it arg1, or as the program does
    error: --exclude: no layer matches `none`; the layers are up, down, head
    error: --block applies only to weight-int8 and weight-int4
    error: --ranges applies only to static-int8
    error: cannot take the inputs from set/1.npz: arg0 (x) must be tensor<16x32xf32>, but the array is tensor<8x32xf32>
    error: cannot calibrate with set/1.npz: arg0 (x) has a NaN
    error: cannot calibrate with set/1.npz: it gives a layer a NaN or an infinity
    ");
    assert!(!case.0.path().join("out.mlir").exists());
}

#[test]
fn a_saved_plan_is_priced_on_its_own_cluster() {
    let case = Case::new(2, 0.0);
    case.json("plan mlp.mlir --cluster tpu-v5e:2 -o mlp.plan");
    let saved = case.json("quantize mlp.plan --calibration set --weights w.npz -o out.mlir");
    let source = case.quantize("--cluster tpu-v5e:2");
    for key in ["cluster", "float", "quantized", "with_narrow_weights"] {
        assert_eq!(saved[key], source[key], "{key}");
    }
}

#[test]
fn every_scheme_runs_on_unlike_devices() {
    let case = Case::new(2, 0.0);
    fs::write(case.0.path().join("mixed.toml"), include_str!("../../examples/mixed_cluster.toml")).unwrap();
    for scheme in ["static-int8", "dynamic-int8", "weight-int4 --block 8", "fp8"] {
        case.quantize(&format!("--scheme {scheme} --cluster mixed.toml"));
        let [mixed, plain] = ["--cluster mixed.toml", "--backend reference"]
            .map(|it| case.run(&format!("out.mlir --weights w.npz {it}")));
        assert!(distance(&plain, &mixed) < 1e-3, "{scheme}");
    }
}

#[test]
fn products_that_no_scheme_reaches_are_named() {
    let case = Case::new(2, 0.0);
    let first = "%0 = stablehlo.dot %x, %a : (tensor<16x32xf32>, tensor<32x32xf32>) -> tensor<16x32xf32>";
    let manual = r#"%0 = sdy.manual_computation(%x, %a) in_shardings=[<@mesh, [{"d"}, {}]>, <@mesh, [{}, {}]>]
        out_shardings=[<@mesh, [{"d"}, {}]>] manual_axes={"d"} (%p: tensor<8x32xf32>, %q: tensor<32x32xf32>) {
      %r = stablehlo.dot %p, %q : (tensor<8x32xf32>, tensor<32x32xf32>) -> tensor<8x32xf32>
      sdy.return %r : tensor<8x32xf32>
    } : (tensor<16x32xf32>, tensor<32x32xf32>) -> tensor<16x32xf32>"#;
    let text = format!(r#"sdy.mesh @mesh = <["d"=2]>{}"#, MLP.replace(first, manual));
    let said = "the dot_general at line 6 stays in float, since it is in a shard_map";
    for (result, expected) in [("%3", "No layer: "), ("%1", "error: no product of the program can be quantized: ")] {
        fs::write(case.0.path().join("mlp.mlir"), text.replace("return %3", &format!("return {result}"))).unwrap();
        let report = case.check(&format!("{QUANTIZE} --weights w.npz"));
        assert!(report.contains(&format!("{expected}{said}\n")), "{report}");
    }
}

#[test]
fn replicas_are_refused() {
    let refusal = Case::new(1, 0.0).check(&format!("{QUANTIZE} --weights w.npz --replicas 2"));
    assert!(refusal.contains("quantize applies only to one replica's program"), "{refusal}");
}

#[test]
fn each_expert_gets_its_own_scales() {
    const EXPERTS: &str = r#"
    func.func @main(%x: tensor<16x32xf32>, %w: tensor<64x32xf32> loc("experts")) -> tensor<16x32xf32> {
      %sizes = stablehlo.constant dense<8> : tensor<2xi32>
      %each = stablehlo.reshape %w : (tensor<64x32xf32>) -> tensor<2x32x32xf32>
      %0 = "chlo.ragged_dot"(%x, %each, %sizes) <{ragged_dot_dimension_numbers = #chlo.ragged_dot<
        lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [1], lhs_ragged_dimensions = [0],
        rhs_group_dimensions = [0]>}> : (tensor<16x32xf32>, tensor<2x32x32xf32>, tensor<2xi32>) -> tensor<16x32xf32>
      return %0 : tensor<16x32xf32>
    }"#;
    let case = Case::new(2, 0.0);
    fs::write(case.0.path().join("mlp.mlir"), EXPERTS).unwrap();
    // Under the first expert's scales, the second would be all zeros.
    let both = matrix(64, 7, 0.0);
    let values = both.floats().enumerate().map(|(at, value)| if at < 32 * 32 { value } else { value / 1000.0 });
    case.write("w.npz", vec![("arg1", Tensor::from_floats(both.ty(), values))]);
    let float = case.run("mlp.mlir --weights w.npz");
    for (scheme, limit, bytes) in [("weight-int8", 0.01, 6144), ("weight-int4 --block 8", 0.1, 6144)] {
        let report = case.quantize(&format!("--scheme {scheme} --narrow-weights narrow.npz"));
        assert_eq!(report["layers"][0]["bytes_saved"], bytes, "{scheme}");
        let narrow = case.run("out.mlir --weights narrow.npz --cluster cpu:2");
        for (float, narrow) in float.chunks(8 * 32).zip(narrow.chunks(8 * 32)) {
            assert!((1e-4..limit).contains(&distance(float, narrow)), "{scheme}");
        }
    }
    assert_eq!(reasons(&case.quantize("")), ["only a weight-only scheme takes a ragged product"]);
}
