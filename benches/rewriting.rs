//! Both saturations, on a training step with its layers in loops, and on a far larger one with its layers unrolled.

use criterion::{Criterion, Throughput};
use shardwright::cluster::Cluster;
use shardwright::graph::{self, Module};
use shardwright::models::Remat;
use shardwright::{ModelOptions, Options, Program, RematChoice, Stage, compile, partitioner, rewrite};

const STEP: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/qwen3_train.mlir.gz");

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    for (module, cluster) in [(inlined(Program::open(STEP).unwrap().text()), "tpu-v5e:8"), (unrolled(), "tpu-v5p:1024")]
    {
        let cluster = Cluster::parse(cluster, None).unwrap();
        let mut group = criterion.benchmark_group(format!("{} ops", module.op_count()));
        group.sample_size(20).throughput(Throughput::Elements(module.op_count() as u64));
        group.bench_function("optimize", |b| b.iter(|| rewrite::optimize(&module, &cluster, &Default::default())));
        let optimized = rewrite::optimize(&module, &cluster, &Default::default()).0;
        let shardings = partitioner::propagate(&optimized, &cluster).unwrap();
        let (partitioned, _) = partitioner::partition(&optimized, &shardings, &cluster).unwrap();
        group.bench_function("collectives", |b| b.iter(|| rewrite_collectives(&partitioned, &cluster)));
        group.finish();
    }
    criterion.final_summary();
}

/// The second saturation and the combining of small collectives, with their proofs.
fn rewrite_collectives(partitioned: &Module, cluster: &Cluster) -> Option<Module> {
    [rewrite::saturate_collectives, rewrite::combine_collectives].into_iter().fold(None, |latest, pass| {
        let module = latest.as_ref().unwrap_or(partitioned);
        let derived = pass(module, cluster, &Default::default());
        derived.iter().for_each(|(derived, _)| partitioner::check_rewritten(module, derived).unwrap());
        derived.map(|(derived, _)| derived.module).or(latest)
    })
}

/// The training step of Llama 3.1 405B, with ops of their own for each of its 126 layers.
fn unrolled() -> Module {
    let parallel = Some("fsdp=128,tp=8".parse().unwrap());
    let model = ModelOptions { parallel, remat: Some(RematChoice::Fixed(Remat::Full)), ..ModelOptions::default() };
    let program = Program::built_in("llama3.1-405b").unwrap();
    let step = compile(&program, Stage::Input, &Options { model, ..Options::default() }).unwrap();
    rewrite::unroll_layers(&inlined(&step.text))
}

fn inlined(text: &str) -> Module {
    rewrite::inline(graph::read(text).unwrap()).unwrap()
}
