//! Each rule fires where it should and not where its condition fails, and keeps every bit on awkward inputs.

use std::collections::BTreeSet;

use fastrand::Rng;
use shardwright_cluster::Cluster;
use shardwright_graph::BinaryOp::*;
use shardwright_graph::ElementType::*;
use shardwright_graph::eval::{Tensor, evaluate};
use shardwright_graph::*;
use shardwright_rewrite::{Options, Report, optimize, rules};
use strum::VariantArray;

use crate::awkward::{inputs, retyped};
use crate::picks::{siblings, take, window};
use crate::{assert_same_results, program};

type Build = fn(&mut Builder) -> Value;

const FLOATS: [f64; 12] =
    [f64::NAN, f64::INFINITY, -f64::INFINITY, 0.0, -0.0, 1.0, -1.0, 1e-40, 3e38, 1.003, -300.5, 65519.0];

/// A rule, a program that it simplifies and what is left, and a like program that it must leave alone.
#[rustfmt::skip]
const CASES: &[(&str, Build, &str, Build)] = &[
    ("move-splat",
        |b| { let c = b.fill_float(2.0, ty(&[4, 6])); b.slice(c, &[1, 0], &[2, 6]) }, "broadcast_in_dim(constant)",
        |b| { let [c, d] = [2.0, 3.0].map(|v| b.fill_float(v, ty(&[4]))); b.concatenate(&[c, d], 0) }),
    ("fold-splats",
        |b| { let c = b.fill_float(2.0, ty(&[40, 60])); b.unary(UnaryOp::Sqrt, c) }, "broadcast_in_dim(constant)",
        |b| { let iota = b.op(Op::Iota(0), &[], ty(&[4])); b.unary(UnaryOp::Sqrt, iota) }),
    ("fold-splats",
        |b| { let c = b.fill_float(2e9, ty(&[40, 60])); b.binary(Add, c, c) }, "broadcast_in_dim(constant)",
        |b| with(b, Add, F32, 2e9)),
    ("fold-constants",
        |b| { let c = ramp(b, 6); b.reduce(Add, c, &[0]) }, "constant",
        |b| { let c = ramp(b, 6); b.broadcast(c, &[2, 6], &[1]) }),
    ("fold-constants",
        |b| { let c = ramp(b, 1024); b.unary(UnaryOp::Sqrt, c) }, "constant",
        |b| { let c = ramp(b, 1025); b.unary(UnaryOp::Sqrt, c) }),
    ("neutral-element", |b| with(b, Add, F32, -0.0), "x", |b| with(b, Add, F32, 0.0)),
    ("neutral-element", |b| with(b, Subtract, F32, 0.0), "x", |b| with(b, Subtract, F32, -0.0)),
    ("neutral-element", |b| with(b, Multiply, BF16, 1.0), "x", |b| with(b, Multiply, ComplexF32, 1.0)),
    ("absorbing-element", |b| with(b, Multiply, I32, 0.0), "broadcast_in_dim(constant)", |b| with(b, Multiply, F32, 0.0)),
    ("idempotent",
        |b| { let x = x(b, &[12]); b.binary(Maximum, x, x) }, "x",
        |b| { let [x, y] = [x(b, &[12]), x(b, &[12])]; b.binary(Maximum, x, y) }),
    ("involution", |b| twice(b, UnaryOp::Negate, UnaryOp::Negate), "x", |b| twice(b, UnaryOp::Abs, UnaryOp::Negate)),
    ("known-select",
        |b| { let p = b.fill_integer(0, Type::new(&[12], Bool)); let x = x(b, &[12]); let y = b.unary(UnaryOp::Abs, x); b.select(p, x, y) }, "abs(x)",
        |b| { let p = b.parameter(Type::new(&[12], Bool)); let [x, y] = [x(b, &[12]), x(b, &[12])]; b.select(p, x, y) }),
    ("add-zero", |b| with(b, Add, F32, 0.0), "x", |b| with(b, Add, F32, 1e-30)),
    ("multiply-zero", |b| with(b, Multiply, F32, 0.0), "broadcast_in_dim(constant)", |b| with(b, Multiply, F32, 1e-30)),
    ("subtract-self",
        |b| { let x = x(b, &[12]); b.binary(Subtract, x, x) }, "broadcast_in_dim(constant)",
        |b| { let [x, y] = [x(b, &[12]), x(b, &[12])]; b.binary(Subtract, x, y) }),
    ("no-op",
        |b| { let x = x(b, &[1, 12, 1]); b.transpose(x, &[2, 1, 0]) }, "x",
        |b| { let x = x(b, &[4, 4]); b.transpose(x, &[1, 0]) }),
    ("no-op",
        |b| { let x = x(b, &[1, 12]); b.op(Op::Reverse([0].into()), &[x], b.ty(x)) }, "x",
        |b| { let (x, c) = (x(b, &[12]), b.fill_float(0.0, ty(&[]))); b.pad(x, c, &[PadDim { low: 1, high: -1, interior: 0 }]) }),
    ("reshape-of-reshape",
        |b| { let x = x(b, &[3, 4]); let y = b.broadcast(x, &[3, 1, 4], &[0, 2]); b.reshape(y, &[2, 6]) }, "reshape(x)",
        |b| { let x = x(b, &[3, 4]); let y = b.transpose(x, &[1, 0]); b.reshape(y, &[2, 6]) }),
    ("broadcast-of-broadcast",
        |b| { let x = x(b, &[12]); let y = b.broadcast(x, &[12, 2], &[0]); b.broadcast(y, &[2, 3, 12], &[2, 0]) }, "broadcast_in_dim(x)",
        |b| { let x = x(b, &[12]); let y = b.broadcast(x, &[12, 2], &[0]); let z = b.slice(y, &[0, 0], &[6, 2]); b.broadcast(z, &[3, 6, 2], &[1, 2]) }),
    ("broadcast-of-reshape",
        |b| { let x = x(b, &[12]); let y = b.reshape(x, &[12, 1]); b.broadcast(y, &[12, 5], &[0, 1]) }, "broadcast_in_dim(x)",
        |b| { let x = x(b, &[12]); let y = b.reshape(x, &[3, 4]); b.broadcast(y, &[3, 5, 4], &[0, 2]) }),
    ("reshape-of-broadcast",
        |b| { let x = x(b, &[12]); let y = b.broadcast(x, &[6, 12], &[1]); b.reshape(y, &[2, 3, 12]) }, "broadcast_in_dim(x)",
        |b| { let x = x(b, &[12]); let y = b.broadcast(x, &[6, 12], &[1]); b.reshape(y, &[12, 6]) }),
    ("elementwise-of-broadcasts", |b| sum_of_broadcasts(b, 0), "broadcast_in_dim(add(x, x))", |b| sum_of_broadcasts(b, 1)),
    ("transpose-of-transpose",
        |b| { let x = x(b, &[2, 3, 4]); let y = b.transpose(x, &[1, 2, 0]); b.transpose(y, &[0, 2, 1]) }, "transpose(x)",
        |b| { let x = x(b, &[2, 3, 4]); let y = b.transpose(x, &[1, 2, 0]); let z = b.reshape(y, &[12, 2]); b.transpose(z, &[1, 0]) }),
    ("transpose-of-broadcast",
        |b| { let x = x(b, &[3, 4]); let y = b.broadcast(x, &[2, 3, 4], &[1, 2]); b.transpose(y, &[1, 2, 0]) }, "broadcast_in_dim(x)",
        |b| { let x = x(b, &[3, 4]); let y = b.broadcast(x, &[2, 3, 4], &[1, 2]); b.transpose(y, &[0, 2, 1]) }),
    ("broadcast-of-transpose",
        |b| { let x = x(b, &[3, 4]); let y = b.transpose(x, &[1, 0]); b.broadcast(y, &[3, 2, 4], &[2, 0]) }, "broadcast_in_dim(x)",
        |b| { let x = x(b, &[3, 4]); let y = b.transpose(x, &[1, 0]); b.broadcast(y, &[4, 2, 3], &[0, 2]) }),
    ("dot-of-transpose",
        |b| { let x = x(b, &[2, 3, 4]); let y = b.transpose(x, &[1, 2, 0]); product(b, y) }, "dot_general(x, x)",
        |b| { let x = x(b, &[2, 3, 4]); let y = b.transpose(x, &[1, 0, 2]); product(b, y) }),
    ("transpose-of-dot",
        |b| { let x = x(b, &[2, 3, 4]); let y = product(b, x); b.transpose(y, &[2, 0, 1]) }, "dot_general(x, x)",
        |b| { let x = x(b, &[2, 3, 4]); let y = product(b, x); b.transpose(y, &[2, 1, 0]) }),
    ("convert-of-widening", |b| converted(b, [BF16, F32, BF16]), "x", |b| converted(b, [F32, BF16, F32])),
    ("convert-of-widening", |b| converted(b, [I8, F32, I32]), "convert(x)", |b| converted(b, [I16, F32, I8])),
    ("convert-of-rounding", |b| converted(b, [F32, BF16, F32]), "x", |b| converted(b, [F32, F8E5M2, F32])),
    ("slice-of-slice",
        |b| { let x = x(b, &[24]); let y = b.slice_dim(x, 0, SliceDim { start: 1, stride: 2 }, 11); b.slice_dim(y, 0, SliceDim { start: 2, stride: 3 }, 3) }, "slice(x)",
        |b| { let x = x(b, &[24]); let y = b.slice(x, &[1], &[20]); let z = b.reshape(y, &[4, 5]); b.slice(z, &[1, 1], &[3, 4]) }),
    ("slice-of-concatenate", |b| joined_and_cut(b, 13), "slice(x)", |b| joined_and_cut(b, 11)),
    ("slice-of-pad", |b| padded_and_cut(b, 0, 2), "x", |b| padded_and_cut(b, 0, 1)),
    ("slice-of-pad", |b| padded_and_cut(b, 0, 2), "x", |b| padded_and_cut(b, 1, 2)),
    ("concatenate-of-slices", |b| cut_and_joined(b, [0, 12]), "x", |b| cut_and_joined(b, [12, 0])),
    ("slice-first",
        |b| { let x = x(b, &[8, 6]); let y = b.unary(UnaryOp::Exponential, x); b.slice(y, &[3, 0], &[1, 6]) }, "exponential(slice(x))",
        |b| { let x = x(b, &[8, 6]); let y = b.op(Op::Reverse([0].into()), &[x], b.ty(x)); b.slice(y, &[3, 0], &[1, 6]) }),
    ("slice-first",
        |b| { let y = chain(b, F32, &[30, 4, 20]); b.slice(y, &[3, 0], &[1, 20]) }, "dot_general(slice(x), x)",
        |b| { let y = chain(b, F32, &[30, 4, 20]); b.slice(y, &[3, 0], &[20, 20]) }),
    ("broadcast-last",
        |b| { let x = x(b, &[2, 4]); let y = b.broadcast(x, &[2, 30, 4], &[0, 2]); product(b, y) }, "broadcast_in_dim(dot_general(broadcast_in_dim(x), x))",
        |b| { let x = x(b, &[2, 3]); let y = b.broadcast(x, &[2, 3, 4], &[0, 1]); product(b, y) }),
    ("sum-first",
        |b| { let y = chain(b, I32, &[30, 4, 20]); b.reduce(Add, y, &[0]) }, "reshape(dot_general(reshape(reduce(x, constant)), x))",
        |b| { let y = chain(b, BF16, &[30, 4, 20]); b.reduce(Add, y, &[0]) }),
    ("narrow-first", |b| gathered(b, BF16), "all_gather(convert(x))", |b| gathered(b, F64)),
    ("product-once",
        |b| { let [x, y] = [x(b, &[12, 30]), x(b, &[12, 30])]; let [p, q] = [[x, y], [y, x]].map(|pair| contracted(b, pair, [1, 1])); b.binary(Maximum, p, q) },
        "maximum(dot_general(x, x), transpose(dot_general(x, x)))",
        |b| { let [x, y] = [x(b, &[12, 12]), x(b, &[12, 12])]; let [p, q] = [[x, y], [y, x]].map(|pair| contracted(b, pair, [1, 0])); b.binary(Maximum, p, q) }),
    ("factor-out", |b| branches(b, I32, Subtract), "dot_general(subtract(x, x), x)", |b| branches(b, BF16, Add)),
    ("factor-out", |b| branches(b, I32, Add), "dot_general(add(x, x), x)", |b| branches(b, I32, Multiply)),
    ("distribute", |b| adapted(b, I32), "add(dot_general(x, x), dot_general(dot_general(x, x), x))", |b| adapted(b, BF16)),
    ("reassociate", |b| chain(b, I32, &[20, 30, 20, 2]), "dot_general(x, dot_general(x, x))", |b| chain(b, I32, &[2, 30, 20, 20])),
    ("reassociate", |b| chain(b, I32, &[20, 30, 20, 20, 2]), "dot_general(x, dot_general(x, dot_general(x, x)))", |b| chain(b, BF16, &[20, 30, 20, 2])),
    ("dynamic-slice-first",
        |b| { let y = chain(b, F32, &[30, 4, 20]); window(b, y, 0) }, "dot_general(dynamic_slice(x, x, constant), x)",
        |b| { let y = gathered(b, F32); window(b, y, 0) }),
    ("gather-first",
        |b| { let y = chain(b, F32, &[30, 4, 20]); take(b, y, 0, 0, &[3]) }, "dot_general(gather(x, x), x)",
        |b| { let x = x(b, &[30, 4]); let y = b.collective(CollectiveKind::AllGather(1), Axes::NONE, x); take(b, y, 0, 0, &[3]) }),
    ("gather-first",
        |b| { let x = x(b, &[2, 30, 4]); let y = product(b, x); take(b, y, 1, 1, &[]) }, "reshape(dot_general(gather(x, reshape(x)), x))",
        |b| { let y = chain(b, F32, &[30, 4, 20]); take(b, y, 1, 1, &[]) }),
    ("gather-last",
        |b| { let x = x(b, &[3, 8]); let y = take(b, x, 0, 0, &[4, 6]); product(b, y) }, "gather(dot_general(reshape(x), x), x)",
        |b| { let x = x(b, &[2, 3, 3]); let y = take(b, x, 2, 0, &[24]); product(b, y) }),
    ("merge-siblings",
        |b| { let [p, q] = siblings(b, 48, 2); b.binary(Maximum, p, q) },
        "maximum(slice(dot_general(x, concatenate(x, x))), slice(dot_general(x, concatenate(x, x))))",
        |b| { let [x, v] = [x(b, &[64, 64]), x(b, &[64, 2])]; (0..2).fold(v, |v, _| { let y = b.unary(UnaryOp::Tanh, v); contracted(b, [x, y], [1, 0]) }) }),
];

fn joined_and_cut(b: &mut Builder, start: usize) -> Value {
    let parts = [x(b, &[12]), x(b, &[12])];
    let whole = b.concatenate(&parts, 0);
    b.slice(whole, &[start], &[8])
}

fn padded_and_cut(b: &mut Builder, interior: usize, start: usize) -> Value {
    let (x, c) = (x(b, &[12]), b.fill_float(7.0, ty(&[])));
    let padded = b.pad(x, c, &[PadDim { low: 2, high: 3, interior }]);
    b.slice(padded, &[start], &[12])
}

fn cut_and_joined(b: &mut Builder, starts: [usize; 2]) -> Value {
    let x = x(b, &[24, 2]);
    let parts = starts.map(|start| b.slice(x, &[start, 0], &[12, 2]));
    b.concatenate(&parts, 0)
}

fn contracted(b: &mut Builder, [lhs, rhs]: [Value; 2], dims: [usize; 2]) -> Value {
    b.dot(Dot { contracting: dims.map(|dim| [dim].into()), ..Dot::default() }, lhs, rhs, b.ty(lhs).element())
}

/// Matrices with these sizes, multiplied from the left.
fn chain(b: &mut Builder, element: ElementType, sizes: &[usize]) -> Value {
    let matrices: Vec<_> = sizes.windows(2).map(|shape| b.parameter(Type::new(shape, element))).collect();
    matrices.into_iter().reduce(|lhs, rhs| contracted(b, [lhs, rhs], [1, 0])).unwrap()
}

fn branches(b: &mut Builder, element: ElementType, op: BinaryOp) -> Value {
    let [x, y, weight] = [(); 3].map(|()| b.parameter(Type::new(&[12, 12], element)));
    let [first, second] = [x, y].map(|input| contracted(b, [input, weight], [1, 0]));
    b.binary(op, first, second)
}

/// A few rows, times a weight with an update of low rank.
fn adapted(b: &mut Builder, element: ElementType) -> Value {
    let [x, weight] = [2, 48].map(|rows| b.parameter(Type::new(&[rows, 48], element)));
    let update = chain(b, element, &[48, 4, 48]);
    let merged = b.binary(Add, weight, update);
    contracted(b, [x, merged], [1, 0])
}

fn gathered(b: &mut Builder, element: ElementType) -> Value {
    let x = x(b, &[24]);
    let whole = b.collective(CollectiveKind::AllGather(0), Axes::NONE, x);
    b.convert(whole, element)
}

fn ty(shape: &[usize]) -> Type {
    Type::new(shape, F32)
}

fn x(b: &mut Builder, shape: &[usize]) -> Value {
    b.parameter(ty(shape))
}

fn ramp(b: &mut Builder, size: usize) -> Value {
    b.constant(Literal::from_integers(F32, 0..size as i128), ty(&[size]))
}

fn with(b: &mut Builder, op: BinaryOp, element: ElementType, constant: f64) -> Value {
    let x = b.parameter(Type::new(&[24], element));
    let constant = b.fill_float(constant, b.ty(x));
    b.binary(op, x, constant)
}

fn twice(b: &mut Builder, first: UnaryOp, second: UnaryOp) -> Value {
    let x = x(b, &[12]);
    let y = b.unary(first, x);
    b.unary(second, y)
}

fn sum_of_broadcasts(b: &mut Builder, second_dim: usize) -> Value {
    let [x, y] = [0, second_dim].map(|dim| {
        let x = x(b, &[12]);
        b.broadcast(x, &[12, 12], &[dim])
    });
    b.binary(Add, x, y)
}

/// The product of the last dimension of `lhs` with a new matrix.
fn product(b: &mut Builder, lhs: Value) -> Value {
    let rhs = x(b, &[b.ty(lhs).shape()[2], 5]);
    b.dot(Dot { contracting: [[2].into(), [0].into()], ..Dot::default() }, lhs, rhs, F32)
}

fn converted(b: &mut Builder, [from, via, to]: [ElementType; 3]) -> Value {
    let x = b.parameter(Type::new(&[24], from));
    let y = b.convert(x, via);
    b.convert(y, to)
}

/// The extremes and special values of a type, then random ones.
fn awkward(ty: Type, rng: &mut Rng) -> Tensor {
    let count = ty.elements();
    match ty.element().integer_range() {
        Some((least, greatest)) => {
            let random = std::iter::repeat_with(|| rng.i128(least..=greatest));
            Tensor::from_integers(ty, [least, greatest, 0, 1].into_iter().chain(random).take(count))
        }
        None => {
            let skipped = if count < 24 { rng.usize(..FLOATS.len()) } else { 0 };
            let random = std::iter::repeat_with(|| (rng.f64() - 0.5) * f64::powi(2.0, rng.i32(-20..20)));
            Tensor::from_floats(ty, FLOATS.into_iter().skip(skipped).chain(random).take(count))
        }
    }
}

fn expression(region: &Region, value: Value) -> String {
    let node = region.definition(value);
    let operands: Vec<_> = node.operands.iter().map(|&operand| expression(region, operand)).collect();
    match node.op {
        Op::Parameter => "x".into(),
        _ if operands.is_empty() => node.op.name().into(),
        _ => format!("{}({})", node.op.name(), operands.join(", ")),
    }
}

/// The optimized expression. Without fast math, its results are compared with the original's.
fn check(build: impl FnOnce(&mut Builder) -> Value, fast_math: bool) -> (String, Report) {
    let original = program(build);
    let (optimized, report) = optimize(&original, &Cluster::ideal(1), &Options { fast_math, ..Options::default() });
    verify(&optimized).unwrap();
    let (body, mut rng) = (&optimized.main().body, Rng::with_seed(0));
    if !fast_math && !report.fired.is_empty() {
        for _ in 0..3 {
            let inputs: Vec<_> = body.types(body.parameters()).iter().map(|&ty| awkward(ty, &mut rng)).collect();
            assert_same_results(&original, &optimized, &inputs, &print(&original));
        }
    }
    (expression(body, body.outputs()[0]), report)
}

#[test]
fn each_rule_fires_only_where_its_condition_holds() {
    for &(name, matching, expected, other) in CASES {
        let fast_math = rules().find(|rule| rule.name == name).unwrap().needs_fast_math;
        let (result, report) = check(matching, fast_math);
        assert_eq!((name, result.as_str(), report.fired.contains_key(name)), (name, expected, true));
        assert!(!check(other, fast_math).1.fired.contains_key(name), "{name} fired where it should not");
        assert_eq!(check(matching, false).1.fired.contains_key(name), !fast_math, "{name}");
    }
}

/// An exact rule keeps every bit. On floats, a law of linear ops keeps the finite results and makes no other finite, and
/// fast math keeps the finite ones.
#[test]
fn every_rule_holds_on_special_floats_and_on_integers_that_overflow() {
    let (mut on_floats, mut on_integers) = (BTreeSet::new(), BTreeSet::new());
    for &(name, matching, ..) in CASES {
        let (rule, written) = (rules().find(|rule| rule.name == name).unwrap(), program(matching));
        let options = Options { fast_math: rule.needs_fast_math, ..Options::default() };
        let changes = [(F32, F32), (F32, I32), (F32, UI8), (I32, F32), (BF16, I8)];
        let mut forms: Vec<_> = changes.iter().filter_map(|&(from, to)| retyped(&written, from, to)).collect();
        let mut seen = BTreeSet::new();
        forms.retain(|module| seen.insert(print(module)));
        for original in &forms {
            let (optimized, report) = optimize(original, &Cluster::ideal(1), &options);
            let is_float = original.main().body.ty(original.main().body.outputs()[0]).element().is_float();
            if !report.fired.contains_key(name) {
                continue;
            }
            if is_float { &mut on_floats } else { &mut on_integers }.insert(name);
            for inputs in (0..8).map(|seed| inputs(original, seed)) {
                if !(is_float && (rule.reorders_sums || rule.needs_fast_math)) {
                    assert_same_results(original, &optimized, &inputs, name);
                    continue;
                }
                let [before, after] = [original, &optimized].map(|it| evaluate(it, &inputs).unwrap()[0].to_floats());
                for (x, y) in before.into_iter().zip(after) {
                    let holds = if x.is_finite() { x == y } else { rule.needs_fast_math || !y.is_finite() };
                    assert!(holds, "{name} makes {x} into {y}");
                }
            }
        }
    }
    let lacking =
        |tried: BTreeSet<_>| rules().map(|rule| rule.name).filter(|name| !tried.contains(name)).collect::<Vec<_>>();
    // These apply to one kind of number only.
    assert_eq!(lacking(on_floats), ["absorbing-element"]);
    assert_eq!(lacking(on_integers), ["add-zero", "multiply-zero", "convert-of-rounding"]);
}

#[test]
fn every_rule_has_a_case_and_its_own_name() {
    let names: BTreeSet<_> = rules().map(|rule| rule.name).collect();
    assert_eq!(names, CASES.iter().map(|case| case.0).collect());
    assert_eq!(names.len(), rules().count());
}

fn real_types() -> impl Iterator<Item = ElementType> + Clone {
    ElementType::VARIANTS.iter().copied().filter(|element| !element.is_complex() && *element != Token)
}

#[test]
fn no_chain_of_conversions_changes_a_bit() {
    let mut shortened = 0;
    for (from, via) in real_types().flat_map(|from| real_types().map(move |via| (from, via))) {
        for to in [from, Bool, I8, UI8, I32, UI64, F8E4M3FN, BF16, F16, F32] {
            shortened += check(|b| converted(b, [from, via, to]), false).1.fired.len();
        }
    }
    assert!(shortened > 1000);
}

#[test]
fn no_op_with_a_special_constant_changes_a_bit() {
    let mut simplified = 0;
    for element in real_types() {
        let mut ops = vec![Add, Multiply, Maximum, Minimum];
        ops.extend([Subtract, Divide].into_iter().filter(|_| element != Bool));
        ops.extend([And, Or, Xor].into_iter().filter(|_| !element.is_float()));
        ops.extend([ShiftLeft, ShiftRightArithmetic, ShiftRightLogical].into_iter().filter(|_| element.is_integer()));
        for (op, constant) in ops.into_iter().flat_map(|op| FLOATS[..7].iter().map(move |&constant| (op, constant))) {
            for side in 0..2 {
                let build = |b: &mut Builder| {
                    let ty = Type::new(&[24], element);
                    let operands = [b.parameter(ty), b.fill_float(constant, ty)];
                    b.binary(op, operands[side], operands[1 - side])
                };
                simplified += check(build, false).1.fired.len();
            }
        }
    }
    assert!(simplified > 500);
}
