//! Ragged products and exchanges: their results, their balanced load, and `--imbalance`.

use serde_json::Value;

use super::*;

/// The FLOPs of the eight rows that a device of `experts.mlir` gets.
const FLOPS: u64 = 2 * 8 * 256 * 256;
const PROGRAM: &str = include_str!("programs/experts.mlir");

/// The bytes and the seconds of each collective of that `kind`, but for the exchange of offsets.
fn exchanges(summary: &Value, kind: &str) -> (u64, f64) {
    let rows = summary["collectives"].as_array().unwrap().iter().filter(|row| row["kind"] == kind);
    let rows = rows.map(|row| (row["bytes_sent"].as_u64().unwrap(), row["seconds"].as_f64().unwrap()));
    rows.filter(|&(bytes, _)| bytes > 100).fold((0, 0.0), |sum, row| (sum.0 + row.0, sum.1 + row.1))
}

/// The kernel FLOPs of `experts.mlir`, with `ops` that make the product's rows `%new` from `%rows`.
fn flops_after(ops: &str) -> Value {
    // Only the exchange before the product is left to bound it.
    let text = PROGRAM.replace("%groups =", &format!("{ops}\n%groups =")).replace("(%rows, %w,", "(%new, %w,");
    let text = text.replace("@ragged_all_to_all(%product", "@other(%product");
    let mut command = command("plan - --cluster tpu-v5e:4 --no-rewrite --json");
    let output = command.write_stdin(text).assert().success().get_output().stdout.clone();
    serde_json::from_slice::<Value>(&output).unwrap()["kernel_flops_per_device"].clone()
}

#[test]
fn a_partitioned_exchange_gives_the_results_of_a_plain_one() {
    let [cpu, reference, tpu] = ["cpu", "reference", "tpu-sim"].map(|backend| {
        let text = check(&format!("run experts.mlir --backend {backend}"));
        text.lines().filter(|line| line.contains("out0")).collect::<String>()
    });
    assert_eq!(cpu, "out0: tensor<i32> [0]");
    assert_eq!([&reference, &tpu], [&cpu; 2]);
}

#[test]
fn an_exchange_keeps_its_positions_under_other_device_ids() {
    let text = check("run experts.mlir --devices 2,0,3,1");
    assert!(text.contains("out0: tensor<i32> [0]"), "{text}");
    let export = check("compile experts.mlir --devices 2,0,3,1 --emit partitioned");
    assert_eq!(export.matches("backend_config = {replica_groups = dense<[[2, 0, 3, 1]]> : ").count(), 2, "{export}");
}

#[test]
fn an_exchange_is_not_replicated() {
    assert!(check("run experts.mlir --replicas 2").contains("to a program without send, recv or ragged_all_to_all"));
}

#[test]
fn the_pairs_of_a_send_are_renumbered_in_both_spellings() {
    for (before, after) in [
        (
            "source_target_pairs = dense<[[0, 1], [3, 0]]> : tensor<2x2xi64>",
            "dense<[[2, 0], [1, 2]]> : tensor<2x2xi64>",
        ),
        (r#"mhlo.frontend_attributes = {_xla_send_recv_source_target_pairs = "{{0,1},{3,0}}"}"#, r#""{{2,0},{1,2}}"}"#),
    ] {
        let send = format!(
            r#"%token = stablehlo.after_all : !stablehlo.token
            %posted = "stablehlo.send"(%x, %token) {{channel_handle = #stablehlo.channel_handle<handle = 9, type = 1>,
                {before}}} : (tensor<8x256xi32>, !stablehlo.token) -> !stablehlo.token
            %fetched:2 = "stablehlo.recv"(%posted) {{channel_handle = #stablehlo.channel_handle<handle = 9, type = 1>,
                {before}}} : (!stablehlo.token) -> (tensor<8x256xi32>, !stablehlo.token)
            %starts ="#
        );
        let export = check_stdin("compile - --devices 2,0,3,1 --emit partitioned", PROGRAM.replace("%starts =", &send));
        assert_eq!(export.matches(after).count(), 2, "{export}");
    }
}

#[test]
fn a_balanced_exchange_costs_what_a_plain_one_does() {
    for chip in ["tpu-v5e", "h100", "ideal"] {
        let summary = json(&format!("plan experts.mlir --cluster {chip}:4 --no-rewrite"));
        assert_eq!(summary["uncosted"], serde_json::json!([]));
        assert_eq!(summary["kernel_flops_per_device"], FLOPS, "{chip}");
        let (ragged, plain) = (exchanges(&summary, "ragged_all_to_all"), exchanges(&summary, "all_to_all"));
        assert_eq!((ragged.0, ragged), (2 * 6 * 256 * 4, plain), "{chip}");
        assert!(summary["bytes_sent_per_device"].as_u64().unwrap() >= ragged.0 + plain.0);
    }
}

#[test]
fn imbalance_adds_work_until_the_buffers_are_full() {
    let plan = |factor: u64| json(&format!("plan experts.mlir --cluster ideal:4 --imbalance {factor}"));
    let balanced = plan(1);
    for (factor, times) in [(2, 2), (100, 4)] {
        let summary = plan(factor);
        assert_eq!(summary["kernel_flops_per_device"], FLOPS * times);
        assert_eq!(exchanges(&summary, "ragged_all_to_all").0, exchanges(&balanced, "ragged_all_to_all").0 * times);
        assert!(summary["step_seconds"].as_f64() > balanced["step_seconds"].as_f64());
        assert_eq!(summary["peak_memory_bytes"], balanced["peak_memory_bytes"]);
    }
    assert!(check("plan experts.mlir --imbalance 0.5").contains("a number of at least 1"));
}

#[test]
fn rows_are_followed_through_permutations_and_loops() {
    let permuted = r#"%up = stablehlo.iota dim = 0 : tensor<32x1xi32>
        %order = stablehlo.reverse %up, dims = [0] : tensor<32x1xi32>
        %new = "stablehlo.gather"(%rows, %order) <{dimension_numbers = #stablehlo.gather<offset_dims = [1],
            collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64: 1, 256>}>
            : (tensor<32x256xi32>, tensor<32x1xi32>) -> tensor<32x256xi32>"#;
    assert_eq!(flops_after(permuted), FLOPS);
    let looped = "%count, %new = stablehlo.while(%i = %zero, %held = %rows) : tensor<i32>, tensor<32x256xi32> cond {
          %two = stablehlo.constant dense<2> : tensor<i32>
          %more = stablehlo.compare LT, %i, %two : (tensor<i32>, tensor<i32>) -> tensor<i1>
          stablehlo.return %more : tensor<i1>
        } do {
          %one = stablehlo.constant dense<1> : tensor<i32>
          %next = stablehlo.add %i, %one : tensor<i32>
          %squares = stablehlo.multiply %held, %held : tensor<32x256xi32>
          stablehlo.return %next, %squares : tensor<i32>, tensor<32x256xi32>
        }";
    assert_eq!(flops_after(looped), FLOPS);
}

#[test]
fn rows_that_only_share_a_size_with_a_buffer_are_full() {
    let unrelated = "%flat = stablehlo.reshape %w : (tensor<1x256x256xi32>) -> tensor<256x256xi32>
        %new = stablehlo.slice %flat [0:32, 0:256] : (tensor<256x256xi32>) -> tensor<32x256xi32>";
    assert_eq!(flops_after(unrelated), 4 * FLOPS);
}

#[test]
fn a_models_experts_work_on_their_tokens_and_not_on_their_room() {
    let flops = |options: &str| {
        let line = "plan mixtral-8x7b --cluster ideal:8 --step prefill --seq 512 --attention unfused";
        json(&format!("{line} {options}"))["kernel_flops_per_device"].as_f64().unwrap()
    };
    let routed = 32.0 * 2.0 * 512.0 * 3.0 * 2.0 * 4096.0 * 14336.0;
    for (options, times) in
        [("ep=8", 1.0), ("ep=8 --imbalance 1.1", 1.1), ("ep=8 --imbalance 3", 1.25), ("dp=8 --imbalance 3", 1.0)]
    {
        let ratio = flops(&format!("--parallel {options}")) / routed;
        assert!((ratio - times).abs() < 1e-9, "{options}: {ratio}");
    }
}
