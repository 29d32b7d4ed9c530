//! What production programs hold: Pallas kernels, open-ended loops, composites and approximate top-k.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::*;

const HEADS: &str = "tensor<1x2x512x128xbf16>";
/// The FLOPs of a forward kernel for one block of 128 queries and keys in both of those heads.
const BLOCK: u64 = 2 * 128 * 128 * 4 * 128;

fn run(line: &str, text: &str) -> String {
    let output = command(line).write_stdin(text).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn plan(text: &str, options: &str) -> serde_json::Value {
    serde_json::from_str(&run(format!("plan - --json {options}").trim(), text)).unwrap()
}

/// The FLOPs of one Pallas kernel, unless it is uncosted. An operand is a type, or a constant with its type.
fn check_kernel(name: &str, attributes: &str, operands: &[&str], result: &str) -> Option<u64> {
    let (mut arguments, mut constants, mut values, mut types) = (Vec::new(), String::new(), Vec::new(), Vec::new());
    for (at, operand) in operands.iter().enumerate() {
        match operand.split_once(" : ") {
            Some(_) => constants += &format!("%v{at} = stablehlo.constant {operand}\n"),
            None => arguments.push(format!("%v{at}: {operand}")),
        }
        values.push(format!("%v{at}"));
        types.push(operand.rsplit(" : ").next().unwrap());
    }
    let [arguments, values, types] = [arguments.join(", "), values.join(", "), types.join(", ")];
    let attributes = attributes.replace('\'', "\\22");
    let text = format!(
        r#"func.func @main({arguments}) -> {result} {{
        {constants}%r = stablehlo.custom_call @tpu_custom_call({values}) {{kernel_name = "{name}", {attributes}}} : ({types}) -> {result}
        return %r : {result}
        }}"#
    );
    let summary = plan(&text, "--cluster tpu-v5p:1");
    summary["uncosted"].as_array().unwrap().is_empty().then(|| summary["kernel_flops_per_device"].as_u64().unwrap())
}

#[test]
fn splash_skips_the_blocks_that_its_table_masks() {
    let blocks = r#"mhlo.frontend_attributes = {kernel_metadata = "{'block_q\\': 128, 'block_kv\\': 128}"}"#;
    let splash = |table, last: &[&str]| {
        let operands = [&["tensor<1x4x4xi8>", table, HEADS, HEADS, HEADS], last].concat();
        check_kernel("splash_mha_fwd_no_residuals", blocks, &operands, HEADS)
    };
    let window = "dense<[[[1, 0, 0, 0], [2, 1, 0, 0], [0, 2, 1, 0], [0, 0, 2, 1]]]> : tensor<1x4x4xi8>";
    assert_eq!(splash(window, &[]), Some(7 * BLOCK));
    assert_eq!(splash("tensor<1x4x4xi8>", &[]), Some(16 * BLOCK));
    assert_eq!(splash("tensor<1x4x4xi8>", &["tensor<512x128xi32>"]), Some(10 * BLOCK));
    assert_eq!(check_kernel("splash_mha_fwd_no_residuals", blocks, &["tensor<4xf32>"], HEADS), None);
}

#[test]
fn flash_takes_its_grid_and_mask_from_its_body() {
    let flash = |name, arrays: &[[u64; 4]], ops: &str| {
        let arrays = arrays.iter().flat_map(|array| [9, 65].into_iter().chain(array.map(u64::to_le_bytes).concat()));
        let body = BASE64_STANDARD.encode(Vec::from_iter(arrays.chain(ops.bytes())));
        check_kernel(name, &format!(r#"backend_config = "{{'body': '{body}'}}""#), &[HEADS; 3], HEADS)
    };
    let arrays = [[1, 1, 128, 128], [1, 2, 4, 4]];
    assert_eq!(flash("_flash_attention_kernel", &arrays, ""), Some(16 * BLOCK));
    assert_eq!(flash("_flash_attention_kernel", &arrays, "tpu.iota"), Some(10 * BLOCK));
    assert_eq!(flash("_flash_attention_dq_kernel", &arrays, "tpu.iota"), Some(15 * BLOCK));
    assert_eq!(flash("_flash_attention_kernel", &[], ""), None);
}

#[test]
fn paged_attention_reads_the_whole_table() {
    let (query, pages) = ("tensor<4x8x128xbf16>", "tensor<2x512x16x128xbf16>");
    let operands = ["tensor<4xi32>", "tensor<256xi32>", "tensor<1xi32>", "tensor<1xi32>", query, pages, pages];
    let flops = check_kernel("paged_flash_attention_kernel", r#"backend_config = """#, &operands, query);
    assert_eq!(flops, Some(4 * (4 * 8 * 128) * (64 * 16)));
}

#[test]
fn another_kernel_has_its_own_estimate_unless_it_communicates() {
    let estimate = |remote: u64| {
        let config = format!("{{'cost_estimate': {{'flops':1000, 'remote_bytes_transferred':{remote}}}}}");
        check_kernel("mine", &format!(r#"backend_config = "{config}""#), &[HEADS], HEADS)
    };
    assert_eq!([estimate(0), estimate(8)], [Some(1000), None]);
}

#[test]
fn a_loop_takes_its_count_from_an_option() {
    let text = "func.func @main(%x: tensor<64x64xf32>, %n: tensor<i32>) -> tensor<64x64xf32> {
      %r:2 = stablehlo.while(%a = %x, %i = %n) : tensor<64x64xf32>, tensor<i32> cond {
        %zero = stablehlo.constant dense<0> : tensor<i32>
        %more = stablehlo.compare GT, %i, %zero : (tensor<i32>, tensor<i32>) -> tensor<i1>
        stablehlo.return %more : tensor<i1>
      } do {
        %b = stablehlo.dot_general %a, %a, contracting_dims = [1] x [0] : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
        %two = stablehlo.constant dense<2> : tensor<i32>
        %j = stablehlo.divide %i, %two : tensor<i32>
        stablehlo.return %b, %j : tensor<64x64xf32>, tensor<i32>
      }
      return %r#0 : tensor<64x64xf32>
    }";
    let once = plan(text, "--cluster tpu-v5p:1");
    assert_eq!(once["uncosted"], serde_json::json!(["while at line 2"]));
    for trips in ["100", "2=100,7"] {
        let summary = plan(text, &format!("--cluster tpu-v5p:1 --trips {trips}"));
        assert_eq!(summary["uncosted"], serde_json::json!([]));
        assert_eq!(summary["matmul_flops_per_device"], 100 * 2 * 64 * 64 * 64);
        assert!(summary["step_seconds"].as_f64().unwrap() > 20.0 * once["step_seconds"].as_f64().unwrap());
    }
    assert!(check_stdin("plan - --trips 3=100", text).contains("there are such loops at: line 2"));
}

#[test]
fn a_composite_and_an_approximate_top_k_stay_whole_on_their_tiles() {
    let text = r#"func.func public @main(%x: tensor<8x64xf32>) -> tensor<8x4xf32> {
      %y = stablehlo.composite "example.centre" %x {composite_attributes = {k = 1 : i64}, decomposition = @centre} : (tensor<8x64xf32>) -> tensor<8x64xf32>
      %least = stablehlo.constant dense<0.0> : tensor<f32>
      %r = stablehlo.custom_call @ApproxTopK(%y, %least) {mhlo.backend_config = {reduction_dim = 1 : i64, top_k = 4 : i64}} : (tensor<8x64xf32>, tensor<f32>) -> tensor<8x4xf32>
      return %r : tensor<8x4xf32>
    }
    func.func private @centre(%x: tensor<8x64xf32>) -> tensor<8x64xf32> {
      %zero = stablehlo.constant dense<0.0> : tensor<f32>
      %sum = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<8x64xf32>, tensor<f32>) -> tensor<8xf32>
      %wide = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> tensor<8x64xf32>
      %y = stablehlo.subtract %x, %wide : tensor<8x64xf32>
      return %y : tensor<8x64xf32>
    }"#;
    let export = run("compile - --mesh x=4 --shard 0=x --emit partitioned", text);
    let line = |word| export.lines().find(|line| line.contains(word)).unwrap_or_else(|| panic!("{export}"));
    assert!(line("\"example.centre\"").contains("{k = 1 : i64}"));
    assert!(line("\"example.centre\"").contains("(tensor<2x64xf32>) -> tensor<2x64xf32>"));
    assert!(line("@ApproxTopK").contains("-> tensor<2x4xf32>"));
    assert_eq!(plan(text, "--mesh x=4 --shard 0=x")["uncosted"], serde_json::json!([]));
}
