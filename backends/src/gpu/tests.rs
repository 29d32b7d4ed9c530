use shardwright_cluster::Cluster;
use shardwright_graph::attention::Attention;
use shardwright_graph::{Builder, CollectiveKind, Dot, Function, Mesh, Module, Type, read};

use super::*;
use crate::time;
use crate::tpu::tests::on_each_device;

const GPUS: [&str; 4] = ["a100-80g", "h100", "h200", "b200"];

fn seconds(chip: &str, module: &Module) -> f64 {
    time(&on_each_device(module), &Cluster::parse(chip, None).unwrap()).unwrap().step_seconds
}

/// The cost of `[batch, rows, depth, columns]`, with nothing fused.
fn product(chip: &Chip, [batch, rows, depth, columns]: [usize; 4]) -> Cost {
    let bytes = |elements: usize| 2 * (batch * elements) as u64;
    let (bytes_read, bytes_written) = (bytes((rows + columns) * depth), bytes(rows * columns));
    let operands = (ElementType::BF16, Precision::Default);
    Product { batch, rows, columns, depth, operands, bytes_read, bytes_written, vector_cycles: 0 }.cost(Gpu::new(chip))
}

/// The time on an H100 of `ops`, which compute `%r` from `%a` and `%b`. `A`, `B` and `R` stand for their types.
fn program(shapes: [&str; 3], ops: &str) -> f64 {
    let text = format!("func.func @main(%a: A, %b: B) -> R {{\n{ops}\nreturn %r : R\n}}");
    let name = |text: String, (name, shape): (char, &str)| text.replace(name, &format!("tensor<{shape}xbf16>"));
    seconds("h100", &read(&"ABR".chars().zip(shapes).fold(text, name)).unwrap())
}

/// The time of attention with 16 heads of 128, forwards or both ways.
fn attend(chip: &str, attention: Attention, [batch, queries, keys]: [usize; 3], backwards: bool) -> f64 {
    let mut b = Builder::new();
    let query = b.parameter(Type::new(&[batch, queries, 16, 1, 128], ElementType::BF16));
    let [key, value] = [(); 2].map(|()| b.parameter(Type::new(&[batch, keys, 16, 128], ElementType::BF16)));
    let results = attention.flash(&mut b, [query, key, value]);
    let gradients = backwards.then(|| attention.flash_backward(&mut b, [query, key, value], results, query, None));
    let body = b.finish(gradients.as_ref().map_or(&results[..1], |gradients| gradients));
    seconds(chip, &Module::new(Mesh::default(), Function::new("main", body)))
}

#[track_caller]
fn check(ratio: f64, expected: std::ops::Range<f64>) {
    assert!(expected.contains(&ratio), "{ratio}");
}

#[test]
fn one_more_block_costs_a_wave() {
    let chip = Chip::preset("h100").unwrap();
    let gpu = Gpu::new(&chip);
    let time = |blocks| {
        let (streamed_bytes, stored_bytes, memory_bytes, serial_seconds) = Default::default();
        let (operands, flops, stages, is_split) = ((ElementType::BF16, Precision::Default), 1e9, 1.0, false);
        let grid = Grid {
            blocks,
            operands,
            flops,
            serial_seconds,
            stages,
            streamed_bytes,
            stored_bytes,
            memory_bytes,
            is_split,
        };
        gpu.time(&grid).0 - chip.kernel_seconds
    };
    check(time(100.0) / time(1.0), 0.999..1.001);
    check(time(133.0) / time(1.0), 1.999..2.001);
    check(time(265.0) / time(1.0), 2.999..3.001);
    // With all at work, power runs short.
    check(time(132.0) / time(1.0), 1.14..1.16);
}

#[test]
fn a_row_beyond_full_waves_costs_far_more_than_its_share() {
    let chip = Chip::preset("h100").unwrap();
    // These make 11 by 12 of the largest tiles, one for each SM.
    let [full, over] = [2816, 2817].map(|rows| product(&chip, [1, rows, 4096, 1536]).0);
    check(over / full, 1.1..2.0);
}

#[test]
fn a_deep_product_with_few_results_is_split() {
    let chip = Chip::preset("h100").unwrap();
    let (seconds, unit) = product(&chip, [1, 64, 1 << 20, 64]);
    check(seconds * chip.memory.sustained_bytes_per_second() / f64::from(256 << 20), 1.0..1.2);
    assert_eq!(unit, Unit::Dma);
}

#[test]
fn products_take_longer_as_they_grow_and_never_beat_the_roofline() {
    let mut rng = fastrand::Rng::with_seed(1);
    for name in GPUS {
        let cluster = Cluster::parse(name, None).unwrap();
        for _ in 0..100 {
            let sizes = [4, 15, 15, 15].map(|most| 2f64.powf(rng.f64() * f64::from(most)) as usize);
            let seconds = product(cluster.chip(), sizes).0;
            let flops = 2.0 * sizes.iter().product::<usize>() as f64;
            assert!(seconds > cluster.matmul_seconds(flops, ElementType::BF16), "{name} {sizes:?}");
            for dim in 0..4 {
                let mut doubled = sizes;
                doubled[dim] *= 2;
                let ratio = product(cluster.chip(), doubled).0 / seconds;
                assert!(ratio >= 1.0, "{name} {sizes:?} {dim}: {ratio}");
            }
        }
    }
}

#[test]
fn a_convolution_costs_what_its_patches_would() {
    let convolution = program(
        ["32x66x66x256", "3x3x256x512", "32x64x64x512"],
        "%r = stablehlo.convolution(%a, %b) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
           {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (A, B) -> R",
    );
    let patches = product(&Chip::preset("h100").unwrap(), [1, 32 * 64 * 64, 9 * 256, 512]).0;
    check(convolution / patches, 0.95..1.0);
}

#[test]
fn a_batch_fills_waves_and_thin_products_leave_the_tensor_cores() {
    let dot =
        "%r = stablehlo.dot_general %a, %b, batching_dims = [0] x [0], contracting_dims = [2] x [1] : (A, B) -> R";
    check(
        program(["8x128x512", "8x512x128", "8x128x128"], dot) / program(["1x128x512", "1x512x128", "1x128x128"], dot),
        1.0..1.2,
    );
    // Inner products, which only have to be read.
    check(program(["1000000x1x8", "1000000x8x1", "1000000x1x1"], dot) / (34e6 / 3.35e12), 1.0..1.5);
    assert!(program(["0x128x512", "0x512x128", "0x128x128"], dot) < 1e-5);
}

#[test]
fn an_activation_after_a_product_costs_a_pass_over_its_results() {
    let shapes = ["8192x1024", "1024x8192", "8192x8192"];
    let dot = "stablehlo.dot_general %a, %b, contracting_dims = [1] x [0] : (A, B) -> R";
    let plain = program(shapes, &format!("%r = {dot}"));
    let fused = program(shapes, &format!("%p = {dot}\n%t = stablehlo.tanh %p : R\n%r = stablehlo.tanh %t : R"));
    // In units of one more pass over the results.
    check((fused - plain) / (4.0 * 8192.0 * 8192.0 / 3.35e12), 1.0..1.3);
}

#[test]
fn attention_skips_masked_tiles() {
    let causal = Attention::causal(128);
    let time = |attention| attend("h100", attention, [2, 8192, 8192], false);
    let full = time(Attention { causal: false, ..causal });
    check(time(causal) / full, 0.5..0.56);
    check(time(Attention { window: Some(1024), ..causal }) / full, 0.12..0.2);
    check(time(Attention { soft_cap: Some(30.0), ..causal }) / time(causal), 1.1..1.4);
}

#[test]
fn gradients_of_attention_take_five_products_to_its_two() {
    for chip in GPUS {
        let [forwards, both] = [false, true].map(|both| attend(chip, Attention::causal(128), [4, 4096, 4096], both));
        check(both / forwards - 1.0, 2.2..3.6);
    }
}

#[test]
fn one_query_splits_its_keys_among_the_multiprocessors() {
    let bytes = 2.0 * 65536.0 * 16.0 * 128.0 * 2.0;
    check(attend("h100", Attention::causal(128), [1, 1, 65536], false) / (bytes / 3.35e12), 1.0..1.4);
}

#[test]
fn a_collective_takes_multiprocessors_from_the_product_beside_it() {
    let (mut b, mesh) = (Builder::new(), Mesh::new([("x", 8)]));
    let [sent, matrix] = [16384, 8192].map(|size| b.parameter(Type::new(&[size, size], ElementType::BF16)));
    let dot = Dot { contracting: [[1].into(), [0].into()], ..Dot::default() };
    let gathered = b.collective(CollectiveKind::AllGather(0), mesh.all_axes(), sent);
    let product = b.dot(dot, matrix, matrix, ElementType::BF16);
    let module = Module::new(mesh, Function::new("main", b.finish(&[gathered, product])));
    let split = time(&on_each_device(&module), &Cluster::parse("h100:8", None).unwrap()).unwrap().split;
    let alone = program(["8192x8192"; 3], "%r = stablehlo.dot %a, %b : (A, B) -> R");
    check((split.matrix + split.vector + split.memory_stalls) / alone, 1.2..1.25);
}

#[test]
fn the_matrix_unit_counts_while_memory_bounds_a_product() {
    let (mut b, cluster) = (Builder::new(), Cluster::parse("h100", None).unwrap());
    let [lhs, rhs] = [[8192, 8192], [8192, 128]].map(|shape| b.parameter(Type::new(&shape, ElementType::BF16)));
    let product = b.dot(Dot { contracting: [[1].into(), [0].into()], ..Dot::default() }, lhs, rhs, ElementType::BF16);
    let module = Module::new(Mesh::default(), Function::new("main", b.finish(&[product])));
    let report = time(&on_each_device(&module), &cluster).unwrap();
    check(report.split.matrix / cluster.matmul_seconds(2.0 * 8192.0 * 8192.0 * 128.0, ElementType::BF16), 0.999..1.001);
    check(report.split.memory_stalls / report.step_seconds, 0.5..0.8);
}
