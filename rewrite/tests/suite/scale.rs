//! Repeated regions and layers are saturated once, and the result stays within memory.

use shardwright_cluster::Cluster;
use shardwright_graph::BinaryOp::{Add, Multiply};
use shardwright_graph::analysis::{Schedule, memory_profile};
use shardwright_graph::eval::random_inputs;
use shardwright_graph::generate::{self, Annotations};
use shardwright_graph::*;
use shardwright_rewrite::{Options, Report, inline, optimize};

use crate::{assert_same_results, program};

const PRODUCT: fn() -> Dot = || Dot { contracting: [[1].into(), [0].into()], ..Dot::default() };

fn matrix(b: &mut Builder, shape: [usize; 2]) -> Value {
    b.parameter(Type::new(&shape, ElementType::F32))
}

fn run(module: &Module, options: &Options) -> (Module, Report) {
    let (optimized, report) = optimize(module, &Cluster::ideal(1), options);
    verify(&optimized).unwrap();
    (optimized, report)
}

/// Layers of ten nodes, of which four ops are needed. All compute one value from a shared mask, and read one constant.
fn layers(count: usize) -> Module {
    program(|b| {
        let [x, mask] = [(); 2].map(|()| matrix(b, [2, 2]));
        let one = b.fill_float(1.0, b.ty(x));
        (0..count).fold(x, |x, _| {
            let weight = matrix(b, [2, 2]);
            let turned = b.transpose(weight, &[1, 0]);
            let y = b.dot(PRODUCT(), x, turned, ElementType::F32);
            let y = b.binary(Multiply, y, one);
            let y = [UnaryOp::Negate, UnaryOp::Negate, UnaryOp::Tanh].into_iter().fold(y, |y, op| b.unary(op, y));
            let bias = b.unary(UnaryOp::Sine, mask);
            let y = b.binary(Add, y, bias);
            b.op(Op::OptimizationBarrier, &[y], b.ty(y))
        })
    })
}

#[test]
fn repeated_layers_are_saturated_once() {
    let (module, few) = (layers(500), run(&layers(5), &Options::default()).1);
    let on = |threads, explain| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| run(&module, &Options { explain, ..Options::default() }))
    };
    let (optimized, report) = on(1, false);
    assert_same_results(&module, &optimized, &random_inputs(&module, 0), "layers");
    assert_eq!((few.ops_after, report.ops_after, report.fired["involution"]), (4 * 5 + 1, 4 * 500 + 1, 500));
    assert!(report.work < few.work, "{report:?}");
    assert_eq!(print(&optimized), print(&on(4, true).0));
}

#[test]
fn a_large_region_of_random_programs_keeps_its_results() {
    let reordering = shardwright_rewrite::rules().filter(|rule| rule.reorders_sums).map(|rule| rule.name.into());
    let options = Options { disabled: reordering.collect(), ..Options::default() };
    let programs = generate::Options { annotations: Annotations::None, ..generate::Options::default() };
    let (mut b, mut inputs, mut outputs, mut apart) = (Builder::new(), Vec::new(), Vec::new(), 0);
    for seed in (0..60).cycle() {
        let generated = generate::program(seed, &programs);
        let module = inline(generated.module).unwrap();
        if b.node_count() > 4500 {
            break;
        } else if module.mesh.devices() == 1 && !module.main().body.has_effects() {
            let body = &module.main().body;
            let arguments: Vec<_> = body.types(body.parameters()).into_iter().map(|ty| b.parameter(ty)).collect();
            outputs.extend(b.splice(body, &arguments));
            inputs.extend(generated.inputs);
            apart += run(&module, &options).1.work;
        }
    }
    let module = Module::new(Mesh::default(), Function::new("main", b.finish(&outputs)));
    let (optimized, report) = run(&module, &options);
    assert_same_results(&module, &optimized, &inputs, "random programs");
    assert!(report.work < apart);
}

#[test]
fn equal_regions_are_saturated_once_and_keep_their_lines() {
    let branches = |count: u32| {
        program(|b| {
            let (index, x) = (b.parameter(Type::scalar(ElementType::I32)), matrix(b, [2, 2]));
            let branch = |line| {
                let mut b = Builder::new();
                b.origin = Origin::at(line, 1);
                let x = matrix(&mut b, [2, 2]);
                let y = [UnaryOp::Negate, UnaryOp::Negate, UnaryOp::Tanh].into_iter().fold(x, |y, op| b.unary(op, y));
                b.finish(&[y])
            };
            b.node(Op::Case, &[index, x], &[b.ty(x)], (1..=count).map(branch).collect(), Attributes::EMPTY).get(0)
        })
    };
    let [(_, one), (optimized, three)] = [1, 3].map(|count| run(&branches(count), &Options::default()));
    assert_eq!((three.work, three.fired["involution"], three.ops_after), (one.work, 3, 4));
    let body = &optimized.main().body;
    let lines = body.definition(body.outputs()[0]).regions.iter().map(|it| it.definition(it.outputs()[0]).origin.line);
    assert!(lines.eq(1..=3));
}

/// The products that are left without a limit on memory, and with only as much as the input needs. A needless pair of
/// negations at the end must go in both cases.
fn products_by_memory(build: impl FnOnce(&mut Builder) -> Value) -> [usize; 2] {
    let peak =
        |module: &Module| memory_profile(&module.main().body, &Schedule::of(&module.main().body), &[]).peak.total();
    let module = program(|b| {
        let y = build(b);
        (0..2).fold(y, |y, _| b.unary(UnaryOp::Negate, y))
    });
    let [free, tight] = [Cluster::ideal(1), Cluster::ideal(1).with_memory(peak(&module))]
        .map(|cluster| optimize(&module, &cluster, &Options::default()).0);
    assert!(peak(&free) > peak(&module) && peak(&tight) <= peak(&module));
    assert!(!print(&tight).contains("negate"));
    [free, tight].map(|module| print(&module).matches("dot_general").count())
}

#[test]
fn equal_ops_far_apart_stay_apart_if_their_result_does_not_fit_between() {
    let products = products_by_memory(|b| {
        let [x, v, w, first] = [[256, 2], [2, 256], [2, 256], [2, 256]].map(|shape| matrix(b, shape));
        [v, w, v].into_iter().fold(first, |y, weight| {
            let weight = b.unary(UnaryOp::Tanh, weight);
            let large = b.dot(PRODUCT(), x, weight, ElementType::BF16);
            let y = b.convert(y, ElementType::BF16);
            b.dot(PRODUCT(), y, large, ElementType::F32)
        })
    });
    assert_eq!(products, [5, 6]);
}

#[test]
fn a_cheaper_form_that_does_not_fit_is_not_taken() {
    let products = products_by_memory(|b| {
        let [first, second] = crate::picks::siblings(b, 4096, 8).map(|y| b.reduce(BinaryOp::Maximum, y, &[0]));
        b.binary(Add, first, second)
    });
    assert_eq!(products, [1, 2]);
}
