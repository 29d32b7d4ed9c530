//! Gathers, dynamic slices and merged products, in random forms.

use std::collections::BTreeMap;

use fastrand::Rng;
use shardwright_cluster::Cluster;
use shardwright_graph::ElementType::{F32, I32};
use shardwright_graph::*;
use shardwright_rewrite::{Options, optimize};

use crate::awkward::inputs;
use crate::{assert_same_results, program};

/// Rows of `x` along a dimension, at indices of `shape` for each index of its first `batches` dimensions.
pub fn take(b: &mut Builder, x: Value, along: usize, batches: usize, shape: &[usize]) -> Value {
    let whole = b.ty(x).shape();
    let result = [&whole[..along], shape, &whole[along + 1..]].concat();
    let indices = b.parameter(Type::new(&[&whole[..batches], shape, &[1]].concat(), I32));
    let indexing = Indexing {
        window_dims: (batches..along).chain(along + shape.len()..result.len()).collect(),
        collapsed_dims: [along].into(),
        operand_batch_dims: (0..batches).collect(),
        index_batch_dims: (0..batches).collect(),
        index_map: [along].into(),
        index_vector_dim: batches + shape.len(),
        ..Indexing::default()
    };
    b.op(Op::Gather(Intern::new(indexing)), &[x, indices], b.ty(x).with_shape(&result))
}

pub fn window(b: &mut Builder, x: Value, along: usize) -> Value {
    let starts: Vec<_> = (0..b.ty(x).rank()).map(|_| b.parameter(Type::scalar(I32))).collect();
    b.dynamic_slice(x, &starts, b.ty(x).with_size(along, 1).shape())
}

/// Products of one tall matrix with two of so many `columns`.
pub fn siblings(b: &mut Builder, rows: usize, columns: usize) -> [Value; 2] {
    let [x, v, w] = [[rows, 64], [64, columns], [64, columns]].map(|shape| b.parameter(Type::new(&shape, F32)));
    [v, w].map(|weight| b.dot(Dot { contracting: [[1].into(), [0].into()], ..Dot::default() }, x, weight, F32))
}

fn step(b: &mut Builder, rng: &mut Rng, x: Value) -> Value {
    let shape = b.ty(x).shape();
    let dim = rng.usize(..shape.len());
    match rng.usize(..8) {
        0 | 1 if (2..4).contains(&shape.len()) => {
            let indices: &[usize] = [&[][..], &[2], &[1, 2], &[9], &[4, 3]][rng.usize(..5)];
            take(b, x, dim, rng.usize(..=dim), indices)
        }
        2 => window(b, x, dim),
        3 => {
            let mut order: Shape = (0..shape.len()).collect();
            rng.shuffle(&mut order);
            b.transpose(x, &order)
        }
        4 if shape.len() > 2 => b.reduce(BinaryOp::Maximum, x, &[dim]),
        5 => {
            let bias = b.parameter(Type::new(&shape[dim..=dim], F32));
            let bias = b.broadcast(bias, shape, &[dim]);
            b.binary(BinaryOp::Add, x, bias)
        }
        _ => {
            let weight = b.parameter(Type::new(&[shape[dim], 2 + 6 * rng.usize(..2)], F32));
            b.dot(Dot { contracting: [[dim].into(), [0].into()], ..Dot::default() }, x, weight, F32)
        }
    }
}

#[test]
fn random_picks_keep_every_bit() {
    let reordering = shardwright_rewrite::rules().filter(|rule| rule.reorders_sums).map(|rule| rule.name.into());
    let (options, mut saved) = (Options { disabled: reordering.collect(), ..Options::default() }, BTreeMap::new());
    for seed in 0..400 {
        let mut rng = Rng::with_seed(seed);
        let original = program(|b| {
            let shape: Shape = (0..rng.usize(2..4)).map(|_| [2, 2, 8][rng.usize(..3)]).collect();
            let x = b.parameter(Type::new(&shape, F32));
            (0..3).fold(x, |x, _| step(b, &mut rng, x))
        });
        let (optimized, report) = optimize(&original, &Cluster::ideal(1), &options);
        verify(&optimized).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        assert_same_results(&original, &optimized, &inputs(&original, seed), &format!("seed {seed}"));
        report.saved_seconds.keys().flatten().for_each(|&rule| *saved.entry(rule).or_insert(0) += 1);
    }
    for rule in ["gather-first", "gather-last", "dynamic-slice-first"] {
        assert!(saved.get(rule) >= Some(&3), "{rule}: {saved:?}");
    }
}

#[test]
fn siblings_merge_only_if_that_pays_for_the_worst_shardings() {
    let products = |columns: usize, cluster: &str| {
        let module = program(|b| {
            let [first, second] = siblings(b, 1 << 20, columns);
            b.binary(BinaryOp::Maximum, first, second)
        });
        let optimized = optimize(&module, &Cluster::parse(cluster, None).unwrap(), &Options::default()).0;
        optimized.main().body.nodes().filter(|(_, node)| matches!(node.op, Op::Dot(_))).count()
    };
    assert_eq!([products(8, "tpu-v5e:1"), products(64, "tpu-v5e:1")], [1, 2]);
    assert_eq!([products(1, "tpu-v5e:8"), products(8, "tpu-v5e:8")], [1, 2]);
}
