//! Quantized programs against their float originals.

use shardwright_graph::eval::{Tensor, Tolerance, evaluate};
use shardwright_graph::{Module, Op, print, read, verify};
use shardwright_rewrite::inline;
use shardwright_rewrite::quantize::{Affine, Format, Lifted, Scheme, affine};
use strum::IntoEnumIterator;

use crate::{assert_close, assert_same_results, module, random_inputs};

const MLP: &str = "func.func @main(%x: tensor<4x16xf32>, %w: tensor<8x16xf32>, %b: tensor<8xf32>, %v: tensor<48xf32>) -> tensor<4x6xf32> {
  %t = stablehlo.transpose %w, dims = [1, 0] : (tensor<8x16xf32>) -> tensor<16x8xf32>
  %0 = stablehlo.dot_general %x, %t, contracting_dims = [1] x [0] : (tensor<4x16xf32>, tensor<16x8xf32>) -> tensor<4x8xf32>
  %1 = stablehlo.broadcast_in_dim %b, dims = [1] : (tensor<8xf32>) -> tensor<4x8xf32>
  %2 = stablehlo.add %0, %1 : tensor<4x8xf32>
  %z = stablehlo.constant dense<0.0> : tensor<4x8xf32>
  %3 = stablehlo.maximum %2, %z : tensor<4x8xf32>
  %r = stablehlo.reshape %v : (tensor<48xf32>) -> tensor<6x8xf32>
  %4 = stablehlo.dot_general %r, %3, contracting_dims = [1] x [1] : (tensor<6x8xf32>, tensor<4x8xf32>) -> tensor<6x4xf32>
  %5 = stablehlo.transpose %4, dims = [1, 0] : (tensor<6x4xf32>) -> tensor<4x6xf32>
  return %5 : tensor<4x6xf32>
}";

const CONVOLUTIONS: &str = "func.func @main(%x: tensor<2x6x6x4xf32>, %w: tensor<3x3x4x4xf32>, %v: tensor<3x3x2x4xf32>) -> tensor<2x3x3x4xf32> {
  %0 = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {pad = [[1, 1], [1, 1]]} {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (tensor<2x6x6x4xf32>, tensor<3x3x4x4xf32>) -> tensor<2x6x6x4xf32>
  %z = stablehlo.constant dense<0.0> : tensor<2x6x6x4xf32>
  %1 = stablehlo.maximum %0, %z : tensor<2x6x6x4xf32>
  %low = stablehlo.constant dense<0xFF800000> : tensor<f32>
  %2 = \"stablehlo.reduce_window\"(%1, %low) <{window_dimensions = array<i64: 1, 2, 2, 1>, window_strides = array<i64: 1, 2, 2, 1>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %m = stablehlo.maximum %a, %b : tensor<f32>
    stablehlo.return %m : tensor<f32>
  }) : (tensor<2x6x6x4xf32>, tensor<f32>) -> tensor<2x3x3x4xf32>
  %3 = stablehlo.convolution(%2, %v) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {pad = [[1, 1], [1, 1]]} {batch_group_count = 1 : i64, feature_group_count = 2 : i64} : (tensor<2x3x3x4xf32>, tensor<3x3x2x4xf32>) -> tensor<2x3x3x4xf32>
  return %3 : tensor<2x3x3x4xf32>
}";

const SCAN: &str = "func.func @main(%x: tensor<4x8xf32>, %w: tensor<3x8x8xf32>) -> tensor<4x8xf32> {
  %zero = stablehlo.constant dense<0> : $I
  %0:3 = stablehlo.while(%i = %zero, %h = %x, %s = %w) : $I, tensor<4x8xf32>, tensor<3x8x8xf32> cond {
    %n = stablehlo.constant dense<3> : $I
    %c = stablehlo.compare LT, %i, %n : ($I, $I) -> tensor<i1>
    stablehlo.return %c : tensor<i1>
  } do {
    %1 = stablehlo.dynamic_slice %s, %i, %zero, %zero, sizes = [1, 8, 8] : (tensor<3x8x8xf32>, $I, $I, $I) -> tensor<1x8x8xf32>
    %2 = stablehlo.reshape %1 : (tensor<1x8x8xf32>) -> tensor<8x8xf32>
    %3 = stablehlo.dot_general %h, %2, contracting_dims = [1] x [0] : (tensor<4x8xf32>, tensor<8x8xf32>) -> tensor<4x8xf32>
    %4 = stablehlo.add %3, %h : tensor<4x8xf32>
    %one = stablehlo.constant dense<1> : $I
    %j = stablehlo.add %i, %one : $I
    stablehlo.return %j, %4, %s : $I, tensor<4x8xf32>, tensor<3x8x8xf32>
  }
  return %0#1 : tensor<4x8xf32>
}";

/// A table that a slice reads too, and then a batched product of two activations.
const TIED: &str = "func.func @main(%x: tensor<2x4x8xf32>, %w: tensor<8x8xf32>) -> (tensor<2x4x4xf32>, tensor<1x8xf32>) {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [2] x [1] : (tensor<2x4x8xf32>, tensor<8x8xf32>) -> tensor<2x4x8xf32>
  %t = stablehlo.transpose %x, dims = [1, 2, 0] : (tensor<2x4x8xf32>) -> tensor<4x8x2xf32>
  %1 = stablehlo.dot_general %0, %t, batching_dims = [0] x [2], contracting_dims = [2] x [1] : (tensor<2x4x8xf32>, tensor<4x8x2xf32>) -> tensor<2x4x4xf32>
  %2 = stablehlo.slice %w [0:1, 0:8] : (tensor<8x8xf32>) -> tensor<1x8xf32>
  return %1, %2 : tensor<2x4x4xf32>, tensor<1x8xf32>
}";

const BRANCHES: &str = "func.func @main(%x: tensor<4x8xf32>, %w: tensor<8x8xf32>, %v: tensor<8x8xf32>) -> tensor<4x8xf32> {
  %i = stablehlo.constant dense<1> : $I
  %0 = \"stablehlo.case\"(%i) ({
    %1 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<4x8xf32>, tensor<8x8xf32>) -> tensor<4x8xf32>
    stablehlo.return %1 : tensor<4x8xf32>
  }, {
    %2 = stablehlo.dot_general %x, %v, contracting_dims = [1] x [1] : (tensor<4x8xf32>, tensor<8x8xf32>) -> tensor<4x8xf32>
    stablehlo.return %2 : tensor<4x8xf32>
  }) : ($I) -> tensor<4x8xf32>
  return %0 : tensor<4x8xf32>
}";

const STATIC: Format = Format { scheme: Scheme::StaticInt8, block: None };

/// A program whose arguments after the first are weights, calibrated on its inputs.
struct Case {
    float: Module,
    lifted: Lifted,
    inputs: Vec<Tensor>,
    ranges: Vec<(f64, f64)>,
}

impl Case {
    fn new(text: &str) -> Self {
        let float = inline(module(text)).unwrap();
        let (lifted, inputs) = (Lifted::new(&float, &[false, true, true, true]), random_inputs(&float));
        let mut case = Self { float, lifted, inputs, ranges: Vec::new() };
        case.ranges = case.readings(&case.lifted.observed(true)).iter().map(|ends| (ends[0], ends[1])).collect();
        case
    }

    /// The results of `probed` after the program's own, which must be unchanged.
    fn readings(&self, probed: &Module) -> Vec<Vec<f64>> {
        verify(probed).unwrap();
        let [own, all] = [&self.float, probed].map(|it| evaluate(it, &self.inputs).unwrap());
        own.iter().zip(&all).for_each(|(own, got)| assert_eq!(own.bytes(), got.bytes()));
        all[own.len()..].iter().map(Tensor::to_floats).collect()
    }

    fn quantized(&self, format: Format) -> Module {
        self.lifted.quantized(format, &[true; 2], &self.ranges, false).module
    }
}

/// Checks every format on `text`, and returns the arguments that it has in weight-only int4 with blocks.
#[track_caller]
fn check(text: &str) -> String {
    let case = Case::new(text);
    let expected = evaluate(&case.float, &case.inputs).unwrap()[0].to_floats();
    let mut signature = String::new();
    for format in Scheme::iter().flat_map(|scheme| [None, Some(4)].map(|block| Format { scheme, block })) {
        let quantized = read(&print(&case.quantized(format))).unwrap();
        verify(&quantized).unwrap();
        let got = evaluate(&quantized, &case.inputs).unwrap().remove(0);
        let noise: f64 = got.to_floats().iter().zip(&expected).map(|(got, expected)| (got - expected).powi(2)).sum();
        let error = (noise / expected.iter().map(|it| it * it).sum::<f64>()).sqrt();
        let limit = match format.scheme {
            Scheme::WeightInt4 => 0.16,
            Scheme::Fp8 => 0.08,
            _ => 0.02,
        };
        let is_float = case.lifted.obstacle(format.scheme, 0).is_some();
        assert!(error < limit && (error < 1e-6) == is_float, "{format:?}: {error}\n{}", print(&quantized));

        let narrow = case.lifted.quantized(format, &[true; 2], &case.ranges, true);
        verify(&narrow.module).unwrap();
        let inputs = narrow.converter.map_or(case.inputs.clone(), |it| evaluate(&it, &case.inputs).unwrap());
        assert_eq!(evaluate(&narrow.module, &inputs).unwrap()[0].bytes(), got.bytes(), "{format:?}");
        if format.scheme == Scheme::WeightInt4 {
            signature = format!("{:?}", inputs.iter().map(Tensor::ty).collect::<Vec<_>>()).replace("tensor", "");
        }

        let errors = case.readings(&case.lifted.compared(format, &case.ranges));
        assert_eq!(errors.len(), case.lifted.layers().len());
        assert!(errors.iter().all(|sums| sums[0] <= sums[1] * limit * limit), "{format:?}: {errors:?}");
        assert_eq!(errors.iter().all(|sums| sums[0] == 0.0), is_float);
    }
    let ends = |all: &Vec<f64>| all.iter().fold((f64::MAX, f64::MIN), |ends, &it| (it.min(ends.0), it.max(ends.1)));
    assert_eq!(case.readings(&case.lifted.observed(false)).iter().map(ends).collect::<Vec<_>>(), case.ranges);
    assert_eq!(case.ranges.len(), case.lifted.tensors());
    let unchosen = case.lifted.quantized(STATIC, &[false; 2], &case.ranges, true).module;
    assert_same_results(&case.float, &unchosen, &case.inputs, "no layer");
    signature
}

/// The ops of `module` that are among `names`, with their result types.
fn ops(module: &Module, names: &[&str]) -> String {
    let mut found = Vec::new();
    module.main().body.walk(&mut |region, node| {
        let is_listed = names.contains(&node.op.name())
            && (!matches!(node.op, Op::Constant(_)) || region.splat(node.result()).is_none());
        found.extend(is_listed.then(|| format!("{} {}", node.op.name(), region.ty(node.result()).element())));
    });
    found.join(", ")
}

#[test]
fn weights_are_followed_through_views() {
    assert_eq!(check(MLP), "[<4x16xf32>, <8x16xi4>, <8xf32>, <48xi4>, <8x4xf32>, <12xf32>]");
}

#[test]
fn convolutions_pad_with_the_zero_point_and_pool_in_integers() {
    assert_eq!(check(CONVOLUTIONS), "[<2x6x6x4xf32>, <3x3x4x4xi4>, <3x3x2x4xi4>, <3x3x1x4xf32>, <1x1x1x4xf32>]");
    let found = ops(&Case::new(CONVOLUTIONS).quantized(STATIC), &["pad", "convolution", "reduce_window"]);
    assert_eq!(found, "convolution i32, reduce_window i8, pad i8, convolution i32");
}

#[test]
fn a_scan_reads_a_narrow_stack() {
    assert_eq!(check(SCAN), "[<4x8xf32>, <3x8x8xi4>, <3x2x8xf32>]");
    let lifted = Case::new(SCAN).lifted;
    let layer = &lifted.layers()[0];
    assert_eq!((&*layer.name, layer.weight.unwrap().elements(), layer.flops), ("arg1", 192, 3.0 * 512.0));
}

#[test]
fn a_weight_with_another_use_stays_float() {
    assert_eq!(check(TIED), "[<2x4x8xf32>, <8x8xf32>]");
}

#[test]
fn branches_work_in_all_but_the_static_scheme() {
    assert_eq!(check(BRANCHES), "[<4x8xf32>, <8x8xi4>, <8x8xi4>, <2x8xf32>, <8x2xf32>]");
}

#[test]
fn constants_fold_and_a_bias_is_whole_if_it_fits() {
    let layer = |column: f64| {
        Case::new(&format!(
            "func.func @main(%x: tensor<8x2xf32>) -> tensor<8x2xf32> {{
              %w = stablehlo.constant dense<[[0.5, {column:.1}], [-0.3, 0.0]]> : tensor<2x2xf32>
              %b = stablehlo.constant dense<[0.25, -1.0]> : tensor<2xf32>
              %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<8x2xf32>, tensor<2x2xf32>) -> tensor<8x2xf32>
              %1 = stablehlo.broadcast_in_dim %b, dims = [1] : (tensor<2xf32>) -> tensor<8x2xf32>
              %2 = stablehlo.add %1, %0 : tensor<8x2xf32>
              return %2 : tensor<8x2xf32>
            }}"
        ))
    };
    for (case, last) in [(layer(0.7), "add i32"), (layer(0.0), "add f32")] {
        let quantized = case.quantized(STATIC);
        assert_close(&case.float, &quantized, &case.inputs, Tolerance { absolute: 0.01, relative: 0.0, ulps: 0 }, last);
        assert!(ops(&quantized, &["add"]).ends_with(last));
        assert!(ops(&quantized, &["constant"]).contains("constant i8"));
        assert_eq!(ops(&quantized, &["reduce"]), "");
    }
}

#[test]
fn fake_quant_pairs_give_the_scales() {
    let case = Case::new(
        &"func.func @main(%x: tensor<4x8xf32>, %w: tensor<8x2xf32>) -> tensor<4x2xf32> {
          %0 = stablehlo.uniform_quantize %x : (tensor<4x8xf32>) -> $X
          %1 = stablehlo.uniform_dequantize %0 : ($X) -> tensor<4x8xf32>
          %2 = stablehlo.uniform_quantize %w : (tensor<8x2xf32>) -> $W
          %3 = stablehlo.uniform_dequantize %2 : ($W) -> tensor<8x2xf32>
          %4 = stablehlo.dot_general %1, %3, contracting_dims = [1] x [0] : (tensor<4x8xf32>, tensor<8x2xf32>) -> tensor<4x2xf32>
          return %4 : tensor<4x2xf32>
        }"
        .replace("$X", "tensor<4x8x!quant.uniform<u8:f32, 0.1:3>>")
        .replace("$W", "tensor<8x2x!quant.uniform<i8:f32:1, {0.07, 0.003}>>"),
    );
    let quantized = case.quantized(STATIC);
    assert_close(&case.float, &quantized, &case.inputs, Tolerance { absolute: 1e-6, relative: 0.0, ulps: 0 }, "pairs");
    assert_eq!((case.lifted.tensors(), &*ops(&quantized, &["dot_general"])), (0, "dot_general i32"));
    assert!(!print(&quantized).contains("!quant"));
}

#[test]
fn a_nan_is_observed_and_leaves_its_layer_in_float() {
    let mut case = Case::new(SCAN);
    case.inputs[0] = Tensor::from_floats(case.inputs[0].ty(), (0..32).map(|at| if at == 5 { f64::NAN } else { 1.0 }));
    let ends = &case.readings(&case.lifted.observed(true))[0];
    assert!(ends.iter().all(|end| end.is_nan()));
    case.ranges = vec![(ends[0], ends[1])];
    assert_eq!(ops(&case.quantized(STATIC), &["dot_general"]), "dot_general f32");
}

/// The expected values were measured from `fakeQuantAttrsToType` in MLIR's quantization dialect.
#[test]
fn ranges_give_the_scales_of_mlir() {
    for (given, scale, zero_point, range) in [
        (affine(-1.0, 1.0, 8, false, false), 0.00784313725490196, 128, (0, 255)),
        (affine(-1.0, 1.0, 8, false, true), 0.00784313725490196, -1, (-128, 127)),
        (affine(-2.5, 3.0, 8, true, true), 0.021653543307086614, -12, (-127, 127)),
        (affine(-1.0, 2.0, 3, false, false), 0.2, 5, (0, 15)),
        (affine(-10.0, -2.0, 8, false, true), 0.03137254901960784, 127, (-128, 127)),
        (affine(3.0, 3.0, 8, false, true), 1.0, -128, (-128, 127)),
    ] {
        assert_eq!(given, Ok(Affine { scale, zero_point, range }));
    }
    assert!(affine(1.0, -1.0, 8, false, true).is_err() && affine(-1.0, 1.0, 33, false, true).is_err());
}
