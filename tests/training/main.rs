//! The parts of a training step that every pass must know: fused attention, microbatches and the host's memory.

mod attention;
mod microbatch;
mod offload;
mod recognized;

use shardwright::cluster::Cluster;
use shardwright::graph::eval::{Tensor, Tolerance, compare, evaluate};
use shardwright::graph::*;
use shardwright::{partitioner, rewrite};

/// A module for `body`, whose first arguments and results are split along the named axes, `_` for none.
fn module(mesh: Mesh, body: Region, arguments: &[&str], results: &[&str]) -> Module {
    let mut main = Function::new("main", body);
    let axes = |name: &str| mesh.axis(name).into_iter().collect::<Axes>();
    for (port, dims) in main.arguments.iter_mut().zip(arguments).chain(main.results.iter_mut().zip(results)) {
        port.sharding = Some(Layout::new(dims.split_whitespace().map(axes)).closed());
    }
    let module = Module::new(mesh, main);
    verify(&module).unwrap();
    module
}

fn whole(body: Region) -> Module {
    module(Mesh::default(), body, &[], &[])
}

/// `module` after all passes, once it has been printed and read back.
fn partitioned(module: &Module, cluster: &Cluster) -> Module {
    partitioned_directly(&read(&print(module)).unwrap(), cluster)
}

fn partitioned_directly(module: &Module, cluster: &Cluster) -> Module {
    let module = rewrite::inline(module.clone()).unwrap();
    let (module, _) = rewrite::optimize(&module, cluster, &rewrite::Options::default());
    let shardings = partitioner::propagate(&module, cluster).unwrap();
    let (partitioned, proof) = partitioner::partition(&module, &shardings, cluster).unwrap();
    assert_eq!(proof.unchecked, 0);
    verify(&partitioned).unwrap();
    partitioned
}

fn device_program(partitioned: &Module) -> &Region {
    partitioned.device_programs().unwrap()[0].1
}

fn cluster(spec: &str) -> Cluster {
    Cluster::parse(spec, None).unwrap()
}

fn random_inputs(module: &Module) -> Vec<Tensor> {
    let (body, mut rng) = (&module.main().body, fastrand::Rng::with_seed(5));
    let random = |ty: Type| Tensor::from_floats(ty, (0..ty.elements()).map(|_| rng.f64() * 2.0 - 1.0));
    body.types(body.parameters()).into_iter().map(random).collect()
}

#[track_caller]
fn assert_agree(module: &Module, reference: &Module, tolerance: f64) {
    let inputs = random_inputs(reference);
    let [got, expected] = [module, reference].map(|module| evaluate(module, &inputs).unwrap());
    assert_eq!(got.len(), expected.len());
    for (got, expected) in got.iter().zip(&expected) {
        compare(got, expected, Tolerance::new(tolerance, tolerance)).unwrap();
    }
}

/// Each collective of a device, with the number of times that it runs.
fn collectives(partitioned: &Module) -> String {
    let counts = analysis::count(device_program(partitioned)).collectives;
    let each = counts.iter().map(|count| format!("{} x{}", count.collective.kind.name(), count.times));
    each.collect::<Vec<_>>().join(", ")
}
