use insta::assert_snapshot;
use shardwright_graph::analysis::count;

use super::choices::{Domain, TileDomain};
use super::prices::Prices;
use super::*;
use crate::partition;
use crate::reshard::Planner;

/// A step of gradient descent on `layers` products, each of `batch` rows and `width` columns. The last argument is the batch.
fn descent(layers: usize, batch: usize, width: usize) -> Module {
    let mut b = Builder::new();
    let weights: Vec<_> = (0..layers).map(|_| b.parameter(Type::new(&[width, width], ElementType::F32))).collect();
    let mut inputs = vec![b.parameter(Type::new(&[batch, width], ElementType::F32))];
    let product = |b: &mut Builder, lhs, rhs, [left, right]: [usize; 2]| {
        let dot = Dot { contracting: [[left].into(), [right].into()], ..Dot::default() };
        b.dot(dot, lhs, rhs, ElementType::F32)
    };
    for (layer, &weight) in weights.iter().enumerate() {
        let output = product(&mut b, inputs[layer], weight, [1, 0]);
        inputs.push(b.unary(UnaryOp::Tanh, output));
    }
    let (mut cotangent, mut updated) = (inputs[layers], weights.clone());
    for layer in (0..layers).rev() {
        let gradient = product(&mut b, inputs[layer], cotangent, [0, 0]);
        cotangent = product(&mut b, cotangent, weights[layer], [1, 1]);
        updated[layer] = b.binary(BinaryOp::Subtract, weights[layer], gradient);
    }
    updated.push(cotangent);
    let mut main = Function::new("main", b.finish(&updated));
    main.arguments[..layers].iter_mut().enumerate().for_each(|(at, port)| port.donation = Donation::Aliased(at));
    Module::new(Mesh::new([("x", 8)]), main)
}

/// The layouts of the first and last arguments in the best plan, and how many collectives of each kind it has.
fn check(module: &Module, memory_bytes: Option<u64>) -> String {
    let (search, cluster) = (Search::new(module).unwrap(), Cluster::ideal(8));
    let found = search.on_mesh(module.mesh, &cluster, Limits { memory_bytes, stop: &AtomicBool::new(false) });
    let shardings = search.shardings(&found);
    let partitioned = partition(module, &shardings, &cluster).unwrap().0;
    let mut kinds = std::collections::BTreeMap::<_, u64>::new();
    for collective in count(&partitioned.main().body).collectives {
        *kinds.entry(collective.collective.kind.name()).or_default() += collective.times;
    }
    let parameters = module.main().body.parameters();
    let [weight, batch] =
        [0, parameters.len() - 1].map(|at| module.mesh.describe_layout(shardings.layout(parameters[at])));
    format!("{weight} {batch} {kinds:?}{}", if found.fits { "" } else { " does not fit" })
}

#[test]
fn a_large_batch_is_split_and_wide_weights_stay_where_they_are() {
    let plans = [(1 << 16, 1024), (512, 1 << 15)].map(|(batch, width)| check(&descent(4, batch, width), None));
    assert_snapshot!(plans.join("\n"), @r#"
    [{}, {}] [{x}, {}] {"all_gather": 4, "reduce_scatter": 4}
    [{}, {x}] [{}, {}] {"all_gather": 2, "all_reduce": 2, "reduce_scatter": 2}
    "#);
}

#[test]
fn a_weight_is_gathered_again_for_its_gradient_when_memory_is_short() {
    let (module, weights) = (descent(40, 1 << 14, 4096), 40 << 26);
    assert_snapshot!([None, Some(weights), Some(1000)].map(|memory| check(&module, memory)).join("\n"), @r#"
    [{}, {}] [{x}, {}] {"all_gather": 40, "reduce_scatter": 40}
    [{}, {}] [{x}, {}] {"all_gather": 52, "reduce_scatter": 40}
    [{x}, {}] [{x}, {}] {"all_gather": 67, "reduce_scatter": 40} does not fit
    "#);
}

#[test]
fn an_annotation_holds_and_the_rest_is_completed() {
    let mut module = descent(4, 1 << 16, 1024);
    let columns = Layout::new([Axes::NONE, module.mesh.all_axes()]);
    module.main_mut().arguments[4].sharding = Some(columns.closed());
    assert_snapshot!(check(&module, None), @r#"[{}, {}] [{}, {x}] {"all_gather": 4, "all_to_all": 1, "reduce_scatter": 4}"#);
}

#[test]
fn a_lone_result_is_not_tied_to_an_argument_that_only_has_its_type() {
    let mut b = Builder::new();
    let [x, w] = [[4, 4096], [4096, 4096]].map(|shape| b.parameter(Type::new(&shape, ElementType::F32)));
    let y = b.dot(Dot { contracting: [[1].into(), [0].into()], ..Dot::default() }, x, w, ElementType::F32);
    let module = Module::new(Mesh::new([("x", 8)]), Function::new("main", b.finish(&[y])));
    assert_snapshot!(check(&module, None), @"[{}, {}] [{}, {x}] {}");
}

#[test]
fn uneven_tiles_seldom_seem_cheaper_to_move_than_they_are() {
    let too_cheap = |mesh| {
        let ratios = price_ratios(mesh, &[4099, 1024]);
        let least = ratios.iter().copied().fold(f64::INFINITY, f64::min);
        format!("{} of {}, at least {least:.2}", ratios.iter().filter(|&&ratio| ratio < 0.99).count(), ratios.len())
    };
    assert_eq!(too_cheap(Mesh::new([("x", 16), ("y", 4)])), "0 of 256, at least 1.00");
    assert_eq!(too_cheap(Mesh::new([("x", 8), ("y", 4), ("z", 2)])), "86 of 4096, at least 0.43");
}

#[test]
fn like_layers_are_tied() {
    let classes = |layers| Search::new(&descent(layers, 64, 32)).unwrap().classes.variables.len();
    assert_eq!(classes(1000), classes(3000));
    assert!(classes(1000) < classes(100));
}

/// The search's price over the planner's, for each pair of layouts of a tensor of `shape` on `mesh`.
fn price_ratios(mesh: Mesh, shape: &[usize]) -> Vec<f64> {
    let ty = Type::new(shape, ElementType::BF16);
    let cluster = Cluster::parse("tpu-v5p:64", None).unwrap().arranged_for(&mesh);
    let axes: Vec<_> = mesh.digits().map(|(_, axis)| axis).collect();
    let mut planner = Planner::new(&cluster, mesh.all_axes());
    let (shape, seed) = (ty.shape().into(), Layout::replicated(ty.rank()));
    let tiles =
        TileDomain { shape, seed, manual: Axes::NONE, annotation: None, even: false, has_terms: true, is_copy: false };
    let layouts: Vec<_> =
        Domain::Tiles(tiles).choices(&axes, &planner).iter().map(|choice| choice.layouts[0]).collect();
    let table = Prices::new(Planner::new(&cluster, mesh.all_axes()), &axes).table(ty, &layouts, &layouts);
    let planned = |at: usize| planner.seconds(ty, layouts[at / layouts.len()], layouts[at % layouts.len()]);
    table.iter().zip((0..).map(planned)).map(|(price, planned)| (price + 1e-10) / (planned + 1e-10)).collect()
}

#[test]
fn a_pattern_has_the_planners_price() {
    let ratios = price_ratios(Mesh::new([("x", 16), ("y", 4)]), &[1024, 4096, 512]);
    assert_eq!(ratios.len(), 25 * 25);
    assert!(ratios.iter().all(|ratio| (ratio - 1.0).abs() <= 0.01), "{ratios:.2?}");
}

#[test]
fn meshes_follow_the_cluster() {
    let shapes = |spec: &str, slices| {
        let cluster = Cluster::parse(spec, slices).unwrap();
        let first = meshes::first(&cluster);
        let all = first.iter().copied().chain(meshes::around(&cluster, &first));
        format!("{:?}", all.map(|mesh| mesh.axes.iter().map(|axis| axis.1).collect::<Vec<_>>()).collect::<Vec<_>>())
    };
    assert_eq!(shapes("tpu-v5p:64", None), "[[64], [32, 2], [16, 4], [8, 8], [2, 32]]");
    assert_eq!(shapes("tpu-v5e:64", Some(2)), "[[64], [32, 2], [16, 4], [8, 8], [2, 32], [2, 16, 2]]");
    assert_eq!(shapes("ideal:7", None), "[[7]]");
}
