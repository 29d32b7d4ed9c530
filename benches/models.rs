//! Building, differentiating and partitioning the largest dense model, and the search for a model's plan.

use criterion::Criterion;
use shardwright::models::Remat;
use shardwright::{ModelOptions, Options, Program, RematChoice, Stage, Strategy, compile, plan};

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let program = Program::built_in("llama3.1-405b").unwrap();
    let parallel = Some("fsdp=128,tp=8".parse().unwrap());
    let model = ModelOptions { parallel, remat: Some(RematChoice::Fixed(Remat::Full)), ..ModelOptions::default() };
    let by_hand = Options { model, ..Options::default() };
    let on_tpus =
        Options { cluster: Some("tpu-v5p:1024".into()), strategy: Some(Strategy::Propagate), ..Options::default() };

    let mut group = criterion.benchmark_group("llama3.1-405b");
    group.sample_size(20);
    group.bench_function("build", |b| b.iter(|| compile(&program, Stage::Input, &by_hand).unwrap()));
    group.bench_function("partition", |b| b.iter(|| compile(&program, Stage::Partitioned, &by_hand).unwrap()));
    group.bench_function("plan", |b| b.iter(|| plan(&program, &on_tpus).unwrap()));
    group.finish();

    let program = Program::built_in("llama3.1-70b").unwrap();
    let on_tpus = Options { cluster: Some("tpu-v5p:256".into()), ..Options::default() };
    let mut group = criterion.benchmark_group("llama3.1-70b");
    group.sample_size(10);
    group.bench_function("search", |b| b.iter(|| plan(&program, &on_tpus).unwrap()));
    group.finish();
    let (model, chips) = (Program::built_in("llama3.1-70b").unwrap(), Some("tpu-v6e:64".into()));
    let (workload, options) = (Default::default(), Options { cluster: chips, ..Options::default() });
    criterion
        .bench_function("serve llama3.1-70b", |b| b.iter(|| shardwright::serve(&model, &workload, &options).unwrap()));
    criterion.final_summary();
}
