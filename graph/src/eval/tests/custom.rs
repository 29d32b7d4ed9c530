use insta::assert_snapshot;

use super::ops::check;
use super::*;

/// The results of a custom call, to four decimal places. `target` may be followed by its settings.
fn call(target: &str, operands: &[&str], results: &[&str]) -> String {
    let (target, settings) = target.split_once(' ').unwrap_or((target, ""));
    let op = format!("custom_call {{call_target_name = \"{target}\", mhlo.backend_config = {{{settings}}}}}");
    let round = |word: &str| {
        let (number, rest) = word.split_at(word.trim_end_matches([' ', ',', '[', ']', '(', ')']).len());
        let rounded = number.parse::<f64>().map(|value| format!("{}{rest}", (value * 1e4).round() / 1e4 + 0.0));
        rounded.unwrap_or(word.into())
    };
    check(&op, operands, results).split_inclusive([' ', '[', ']', '(', ')']).map(round).collect()
}

/// What four devices give from `%x`, their two of the numbers 1 to 8, when `body` makes `%y` of the same type.
fn on_devices(body: &str) -> String {
    outcome(&format!(
        r#"sdy.mesh @mesh = <["x"=4]>
        func.func @main() -> tensor<8xi32> {{
          %all = stablehlo.constant dense<[1, 2, 3, 4, 5, 6, 7, 8]> : tensor<8xi32>
          %joined = sdy.manual_computation(%all) in_shardings=[<@mesh, [{{"x"}}]>] out_shardings=[<@mesh, [{{"x"}}]>]
              manual_axes={{"x"}} (%x: tensor<2xi32>) {{
            %token = stablehlo.after_all : !stablehlo.token
            {body}
            sdy.return %y : tensor<2xi32>
          }} : (tensor<8xi32>) -> tensor<8xi32>
          return %joined : tensor<8xi32>
        }}"#
    ))
}

#[test]
fn elimination_pivots_and_reports_singular_matrices() {
    let batch = "[[[1.0, 2.0], [4.0, 4.0]], [[1.0, 2.0], [1.0, 2.0]]] : 2x2x2xf64";
    assert_snapshot!(call("lapack_dgetrf_ffi", &[batch], &["2x2x2xf64", "2x2xi32", "2xi32"]), @r"
    tensor<2x2x2xf64> [4, 4, 0.25, 1, 1, 2, 1, 0]
    tensor<2x2xi32> [2, 2, 1, 2]
    tensor<2xi32> [0, 2]
    ");
    assert_snapshot!(call("cu_lu_pivots_to_permutation", &["[2, 2] : 2xi32"], &["3xi32"]), @"tensor<3xi32> [2, 0, 1]");
    let system = [
        "[0.0, 1.0, 1.0] : 3xf64",
        "[0.0, 1.0, 3.0] : 3xf64",
        "[2.0, 1.0, 0.0] : 3xf64",
        "[[4.0], [6.0], [11.0]] : 3x1xf64",
    ];
    assert_snapshot!(call("cusparse_gtsv2_ffi", &system, &["3x1xf64"]), @"tensor<3x1xf64> [1, 2, 3]");
}

#[test]
fn reflectors_are_stored_as_lapack_stores_them() {
    assert_snapshot!(call("Qr", &["[[3.0, 0.0], [4.0, 5.0]] : 2x2xf64"], &["2x2xf64", "2xf64"]), @r"
    tensor<2x2xf64> [-5, -4, 0.5, 3]
    tensor<2xf64> [1.6, 0]
    ");
    let factored = ["[[-5.0, -4.0], [0.5, 3.0]] : 2x2xf64", "[1.6, 0.0] : 2xf64"];
    assert_snapshot!(call("lapack_dorgqr_ffi", &factored, &["2x2xf64"]), @"tensor<2x2xf64> [-0.6, -0.8, -0.8, 0.6]");
}

#[test]
fn spectra_are_sorted_and_read_one_triangle() {
    let line = |text: String, at: usize| text.lines().nth(at).unwrap().to_owned();
    let eigh = |uplo| line(call(uplo, &["[[2.0, 3.0], [1.0, 2.0]] : 2x2xf64"], &["2x2xf64", "2xf64", "i32"]), 1);
    assert_snapshot!(eigh("lapack_dsyevd_ffi mode = 86 : ui8, uplo = 76 : ui8"), @"tensor<2xf64> [1, 3]");
    assert_snapshot!(eigh("cusolver_syevd_ffi lower = false"), @"tensor<2xf64> [-1, 5]");
    let svd = |a, at| {
        line(call("lapack_dgesdd_ffi mode = 65 : ui8", &[a], &["2x3xf64", "2xf64", "2x2xf64", "3x3xf64", "i32"]), at)
    };
    assert_snapshot!(svd("[[3.0, 2.0, 2.0], [2.0, 3.0, -2.0]] : 2x3xf64", 1), @"tensor<2xf64> [5, 3]");
    assert_snapshot!(svd("1.0 : 2x3xf64", 1), @"tensor<2xf64> [2.4495, 0]");
    assert_snapshot!(svd("0x7FF8000000000000 : 2x3xf64", 4), @"tensor<i32> [1]");
    let results = ["2xf64", "2xf64", "2x2xcomplex<f64>", "2x2xcomplex<f64>", "i32"];
    assert_snapshot!(line(call("lapack_dgeev_ffi", &["[[1.0, -2.0], [2.0, 1.0]] : 2x2xf64"], &results), 1), @"tensor<2xf64> [2, -2]");
}

#[test]
fn eigenvectors_of_a_matrix_of_rank_one_have_length_one() {
    let text = "func.func @main() -> tensor<12x12xf64> {
        %a = stablehlo.constant dense<1.0> : tensor<12x12xf64>
        %v, %w = stablehlo.custom_call @Eigh(%a) : (tensor<12x12xf64>) -> (tensor<12x12xf64>, tensor<12xf64>)
        return %v : tensor<12x12xf64> }";
    for row in evaluate(&read(text).unwrap(), &[]).unwrap()[0].to_floats().chunks(12) {
        assert!((row.iter().map(|x| x * x).sum::<f64>() - 1.0).abs() < 1e-12, "{row:?}");
    }
}

#[test]
fn results_of_the_wrong_shape_are_refused() {
    assert_snapshot!(call("Qr", &["1.0 : 2x2xf64"], &["3x2xf64", "2xf64"]), @"line 3: Qr cannot run: its operands, results or settings are not as expected");
}

#[test]
fn a_receive_gets_its_senders_data_or_zeros() {
    let settings = "<{channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>,
        source_target_pairs = dense<[[0, 1], [3, 0]]> : tensor<2x2xi64>}>";
    let send = format!(
        r#"%sent = "stablehlo.send"(%x, %token) {settings} : (tensor<2xi32>, !stablehlo.token) -> !stablehlo.token"#
    );
    let receive = format!(
        r#"%y, %done = "stablehlo.recv"(%token) {settings} : (!stablehlo.token) -> (tensor<2xi32>, !stablehlo.token)"#
    );
    assert_snapshot!(on_devices(&format!("{send}\n{receive}")), @"tensor<8xi32> [7, 8, 1, 2, 0, 0, 0, 0]");
    assert_snapshot!(on_devices(&receive), @"line 7: this receive would wait forever: no send on channel 1 can come before it");
    let infeed = r#"%y, %done = "stablehlo.infeed"(%token) : (!stablehlo.token) -> (tensor<2xi32>, !stablehlo.token)"#;
    assert_snapshot!(on_devices(infeed), @"line 7: infeed cannot run: there is no host to feed it; pass the data as an argument");
    let outfeed = r#"%done = "stablehlo.outfeed"(%x, %token) : (tensor<2xi32>, !stablehlo.token) -> !stablehlo.token
        %y = stablehlo.negate %x : tensor<2xi32>"#;
    assert_snapshot!(on_devices(outfeed), @"line 7: outfeed cannot run: there is no host to take its data; return the data as a result");
}

#[test]
fn a_ragged_exchange_writes_over_its_output() {
    let exchange = |sizes: &str| {
        on_devices(&format!(
            "%starts = stablehlo.constant dense<[1, 0]> : tensor<2xi32>
            %sizes = stablehlo.constant dense<{sizes}> : tensor<2xi32>
            %ids = stablehlo.constant dense<[0, 0]> : tensor<2xi32>
            %y = stablehlo.custom_call @ragged_all_to_all(%x, %x, %starts, %sizes, %ids, %sizes)
              {{backend_config = {{replica_groups = dense<[[0, 2], [1, 3]]> : tensor<2x2xi64>}}}} : ({}) -> tensor<2xi32>",
            ["tensor<2xi32>"; 6].join(", ")
        ))
    };
    assert_snapshot!(exchange("[1, 0]"), @"tensor<8xi32> [6, 2, 8, 4, 5, 6, 7, 8]");
    assert_snapshot!(exchange("[2, 0]"), @"line 10: ragged_all_to_all cannot run: its offsets and sizes reach outside its operands");
}

#[test]
fn each_row_of_a_ragged_dot_may_have_its_own_groups() {
    let op = "chlo.ragged_dot {ragged_dot_dimension_numbers = #chlo.ragged_dot<lhs_contracting_dimensions = [0, 1],
      rhs_contracting_dimensions = [0, 1], lhs_ragged_dimensions = [1]>}";
    let operands = ["[[1, 2], [30, 40]] : 2x2xi32", "1 : 2x2xi32", "[[2, 0], [1, 1]] : 2x2xi32"];
    assert_snapshot!(check(op, &operands, &["2xi32"]), @"tensor<2xi32> [33, 40]");
}
