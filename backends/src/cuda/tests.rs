use insta::assert_snapshot;
use shardwright_graph::read;

use super::*;

/// The stages and kernels of a function that is taken to be one fusion group.
fn check(signature: &str, body: &str) -> String {
    let module = read(&format!("func.func @main{signature} {{\n{body}\n}}")).unwrap();
    let mut kernels = Kernels::default();
    let routine = kernels.routine(&module.main().body);
    let kernels = kernels.source(0..kernels.count()).split_off(kernels.source(0..0).len());
    let Some(routine) = routine else { return format!("on the host{kernels}") };
    let stage = |stage: &Stage| match stage {
        Stage::Kernel { number, blocks, threads, .. } => format!("kernel{number}: {blocks} x {threads} threads\n"),
        Stage::Gemm(it) => {
            let factors = it.factors.map(|it| (it.place.argument, it.is_transposed, it.leading, it.batch_stride));
            format!("gemm: {} of {}x{}x{}, {factors:?}\n", it.batch, it.rows, it.columns, it.depth)
        }
        Stage::Copy { bytes, .. } => format!("copy: {bytes}\n"),
    };
    format!("{}scratch: {}{kernels}", routine.stages.iter().map(stage).collect::<String>(), routine.scratch_bytes)
}

/// Only the stages.
fn stages(signature: &str, body: &str) -> String {
    check(signature, body).lines().take_while(|line| !line.starts_with("extern")).collect::<Vec<_>>().join("\n")
}

#[test]
fn moves_become_indices_and_narrow_floats_round_after_each_op() {
    let body = "%0 = stablehlo.transpose %x, dims = [1, 0] : (tensor<3x2xbf16>) -> tensor<2x3xbf16>
        %1 = stablehlo.broadcast_in_dim %y, dims = [1] : (tensor<3xbf16>) -> tensor<2x3xbf16>
        %2 = stablehlo.maximum %0, %1 : tensor<2x3xbf16>
        %3 = stablehlo.convert %2 : (tensor<2x3xbf16>) -> tensor<2x3xi8>
        return %3 : tensor<2x3xi8>";
    assert_snapshot!(check("(%x: tensor<3x2xbf16>, %y: tensor<3xbf16>) -> tensor<2x3xi8>", body), @r#"
    kernel0: 1 x 256 threads
    scratch: 0
    extern "C" __global__ void kernel0(bf16* b0, bf16* b1, i8* b2, int position, int id) {
      typedef i32 Index;
      const Index i = Index(blockIdx.x) * 256 + threadIdx.x;
      if (i >= 6) return;
      bf16 v1 = b0[(i % 3) * 2 + (i / 3)];
      bf16 v2 = b1[(i % 3)];
      bf16 v3 = bf16::nearest(op_maximum(v1.wide(), v2.wide()));
      i8 v4 = saturate<i8>(v3.wide());
      b2[i] = v4;
    }
    "#);
}

#[test]
fn a_block_reduces_each_long_row() {
    let body = "%0 = stablehlo.constant dense<0.0> : tensor<f32>
        %1 = stablehlo.reduce(%x init: %0) applies stablehlo.add across dimensions = [1]
            : (tensor<5x100xf32>, tensor<f32>) -> tensor<5xf32>
        %2 = stablehlo.log %1 : tensor<5xf32>
        return %2 : tensor<5xf32>";
    assert_snapshot!(check("(%x: tensor<5x100xf32>) -> tensor<5xf32>", body), @r#"
    kernel0: 5 x 32 threads
    scratch: 0
    extern "C" __global__ void kernel0(f32* b0, f32* b1, int position, int id) {
      typedef i32 Index;
      const Index i = blockIdx.x, lane = threadIdx.x;
      f32 v1 = 0.0f;
      f32 v2 = v1;
      f32 v3 = f32();
      for (Index k4 = lane; k4 < 100; k4 += 32) {
        f32 v5 = b0[i * 100 + k4];
        if (k4 == lane) {
          v3 = v5;
        }
        else {
          v3 = op_add(v3, v5);
        }
      }
      __shared__ f32 shared6[32];
      shared6[lane] = v3;
      __syncthreads();
      for (int half = 16; half > 0; half /= 2) {
        if (lane < half) {
          shared6[lane] = op_add(shared6[lane], shared6[lane + half]);
        }
        __syncthreads();
      }
      v2 = op_add(v2, shared6[0]);
      f32 v7 = v2;
      f32 v8 = op_log(v7);
      if (lane > 0) return;
      b1[i] = v8;
    }
    "#);
}

#[test]
fn a_reduction_with_few_results_is_done_in_parts() {
    let sum = |dims: &str, result: &str| {
        let body = format!(
            "%0 = stablehlo.constant dense<0.0> : tensor<f32>
            %1 = stablehlo.reduce(%x init: %0) applies stablehlo.add across dimensions = [{dims}]
                : (tensor<4096x2048xf32>, tensor<f32>) -> tensor<{result}f32>
            return %1 : tensor<{result}f32>"
        );
        stages(&format!("(%x: tensor<4096x2048xf32>) -> tensor<{result}f32>"), &body)
    };
    assert_eq!(sum("0, 1", ""), "kernel0: 1024 x 256 threads\nkernel1: 1 x 128 threads\nscratch: 4096");
    assert_eq!(sum("0", "2048x"), "kernel0: 1024 x 256 threads\nkernel1: 2048 x 32 threads\nscratch: 1048576");
    assert_eq!(sum("1", "4096x"), "kernel0: 4096 x 256 threads\nscratch: 0");
}

#[test]
fn a_convolution_is_a_product_of_patches_which_a_pointwise_one_reads_in_place() {
    let convolve = |layout: &str, [x, w, y]: [&str; 3]| {
        let body = format!(
            "%0 = stablehlo.convolution(%x, %w) dim_numbers = {layout}, window = {{}}
                {{batch_group_count = 1 : i64, feature_group_count = 1 : i64}}
                : (tensor<{x}xf32>, tensor<{w}xf32>) -> tensor<{y}xf32>
            return %0 : tensor<{y}xf32>"
        );
        stages(&format!("(%x: tensor<{x}xf32>, %w: tensor<{w}xf32>) -> tensor<{y}xf32>"), &body)
    };
    assert_snapshot!(convolve("[b, 0, f]x[0, i, o]->[b, 0, f]", ["2x9x4", "3x4x5", "2x7x5"]), @r"
    kernel0: 1 x 256 threads
    gemm: 1 of 5x14x12, [(1, false, 5, 0), (3, false, 12, 0)]
    scratch: 768
    ");
    assert_snapshot!(convolve("[b, f, 0]x[o, i, 0]->[b, f, 0]", ["2x4x9", "5x4x1", "2x5x9"]), @r"
    gemm: 2 of 9x5x4, [(0, false, 9, 36), (1, false, 4, 0)]
    scratch: 0
    ");
}

#[test]
fn a_product_copies_only_the_operand_that_cublas_cannot_read() {
    let body = "%0 = stablehlo.dot_general %x, %y, batching_dims = [2] x [0], contracting_dims = [1] x [2]
            : (tensor<3x4x2xf32>, tensor<2x5x4xf32>) -> tensor<2x3x5xf32>
        return %0 : tensor<2x3x5xf32>";
    assert_snapshot!(check("(%x: tensor<3x4x2xf32>, %y: tensor<2x5x4xf32>) -> tensor<2x3x5xf32>", body), @r#"
    kernel0: 1 x 256 threads
    gemm: 2 of 5x3x4, [(1, true, 4, 20), (3, false, 4, 12)]
    scratch: 256
    extern "C" __global__ void kernel0(f32* b0, f32* b1, int position, int id) {
      typedef i32 Index;
      const Index i = Index(blockIdx.x) * 256 + threadIdx.x;
      if (i >= 24) return;
      f32 v1 = b0[(i / 4 % 3) * 8 + (i % 4) * 2 + (i / 12)];
      b1[i] = v1;
    }
    "#);
}

#[test]
fn a_scatter_takes_rows_in_order_and_columns_at_once() {
    let body = r#"%0 = "stablehlo.scatter"(%x, %i, %u) <{scatter_dimension_numbers = #stablehlo.scatter<
            update_window_dims = [1], inserted_window_dims = [0], scatter_dims_to_operand_dims = [0],
            index_vector_dim = 1>}> ({
            ^bb0(%a: tensor<f32>, %b: tensor<f32>):
                %s = stablehlo.add %a, %b : tensor<f32>
                stablehlo.return %s : tensor<f32>
        }) : (tensor<9x4xf32>, tensor<3xi32>, tensor<3x4xf32>) -> tensor<9x4xf32>
        return %0 : tensor<9x4xf32>"#;
    let signature = "(%x: tensor<9x4xf32>, %i: tensor<3xi32>, %u: tensor<3x4xf32>) -> tensor<9x4xf32>";
    assert_snapshot!(check(signature, body), @r#"
    kernel0: 1 x 256 threads
    scratch: 0
    extern "C" __global__ void kernel0(i32* b0, f32* b1, f32* b2, int position, int id) {
      typedef i32 Index;
      const Index i = Index(blockIdx.x) * 256 + threadIdx.x;
      if (i >= 4) return;
      for (Index k1 = 0; k1 < 3; k1 += 1) {
        i32 v2 = b0[k1];
        const Index at3 = clamp_start(v2, 8) + 0;
        if (!is_start(v2, 8)) continue;
        f32 v4 = b1[k1 * 4 + i];
        b2[at3 * 4 + i] = op_add(b2[at3 * 4 + i], v4);
      }
    }
    "#);
}

#[test]
fn a_group_with_complex_numbers_leaves_no_kernel() {
    let body = "%0 = stablehlo.negate %x : tensor<2xf32>
        %1 = stablehlo.abs %z : (tensor<3xcomplex<f32>>) -> tensor<3xf32>
        return %0, %1 : tensor<2xf32>, tensor<3xf32>";
    let signature = "(%x: tensor<2xf32>, %z: tensor<3xcomplex<f32>>) -> (tensor<2xf32>, tensor<3xf32>)";
    assert_eq!(check(signature, body), "on the host");
}
