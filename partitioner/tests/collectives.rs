//! The rewrites after partitioning, and the checker that proves them, against the reference evaluator.

use std::collections::BTreeSet;

use fastrand::Rng;
use shardwright_cluster::Cluster;
use shardwright_graph::CollectiveKind::*;
use shardwright_graph::eval::{Tensor, evaluate};
use shardwright_graph::*;
use shardwright_partitioner::check_rewritten;
use shardwright_rewrite::{
    Fired, Options, collective_rules, combine_collectives, overlap_gathers, saturate_collectives,
};

const DEVICES: usize = 8;
const SUM: Combiner = Combiner::Binary(BinaryOp::Add);

fn axis(size: usize, stride: usize) -> Axes {
    Axis { stride, size }.into()
}

fn cluster() -> Cluster {
    Cluster::parse("tpu-v5e:8", None).unwrap()
}

/// A program in which each device applies `body` to its own tensors of `types`.
fn per_device(types: &[Type], body: impl FnOnce(&mut Builder, &[Value]) -> Vec<Value>) -> Module {
    let (mut inner, all) = (Builder::new(), Axes::all(DEVICES));
    let parameters: Vec<_> = types.iter().map(|&ty| inner.parameter(ty)).collect();
    let outputs = body(&mut inner, &parameters);
    let whole = |ty: &Type| ty.with_size(0, ty.shape()[0] * DEVICES);
    let split = |ty: &Type| Layout::replicated(ty.rank()).with_dim(0, all).closed();
    let results = inner.types(&outputs);
    let manual =
        Manual { axes: all, inputs: types.iter().map(split).collect(), outputs: results.iter().map(split).collect() };
    let mut b = Builder::new();
    let arguments: Vec<_> = types.iter().map(|ty| b.parameter(whole(ty))).collect();
    let (op, results) = (Op::Manual(Intern::new(manual)), results.iter().map(whole).collect::<Vec<_>>());
    let results: Vec<_> =
        b.node(op, &arguments, &results, vec![inner.finish(&outputs)], Attributes::EMPTY).iter().collect();
    let module = Module::new(Mesh::new([("x", 2), ("y", 2), ("z", 2)]), Function::new("main", b.finish(&results)));
    verify(&module).unwrap();
    module
}

/// The device's own part along `axes`, as JAX writes it if `by_division`.
fn part(b: &mut Builder, value: Value, dim: usize, axes: Axes, by_division: bool) -> Value {
    let (index, ty) = (Type::scalar(ElementType::I32), b.ty(value));
    let length = ty.shape()[dim] / axes.size();
    let with = |b: &mut Builder, op, value, number: usize| {
        let number = b.fill_integer(number as i128, index);
        b.binary(op, value, number)
    };
    let coordinate = if by_division {
        let position = b.op(Op::AxisIndex(Axes::all(DEVICES)), &[], index);
        let above = with(b, BinaryOp::Divide, position, axes[0].stride);
        with(b, BinaryOp::Remainder, above, axes.size())
    } else {
        b.op(Op::AxisIndex(axes), &[], index)
    };
    let (mut start, zero) = (with(b, BinaryOp::Multiply, coordinate, length), b.fill_integer(0, index));
    if by_division {
        let (is_negative, wrapped) = (b.compare(Comparison::Lt, start, zero), with(b, BinaryOp::Add, start, 64));
        start = b.select(is_negative, wrapped, start);
    }
    let starts: Vec<_> = (0..ty.rank()).map(|at| if at == dim { start } else { zero }).collect();
    b.dynamic_slice(value, &starts, ty.with_size(dim, length).shape())
}

/// Integers of any size. Floats are small whole numbers, whose sums are exact, and the special values.
fn inputs(module: &Module, rng: &mut Rng) -> Vec<Tensor> {
    let special = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, -0.0];
    let tensor = |ty: Type| match ty.element().integer_range() {
        Some((low, high)) => Tensor::from_integers(ty, (0..ty.elements()).map(|_| rng.i128(low..=high))),
        None => {
            let float = |_| special.get(rng.usize(..200)).copied().unwrap_or_else(|| rng.i32(-2..3).into());
            Tensor::from_floats(ty, (0..ty.elements()).map(float))
        }
    };
    module.main().body.types(module.main().body.parameters()).into_iter().map(tensor).collect()
}

fn have_equal_results(a: &Module, b: &Module, rng: &mut Rng) -> bool {
    let inputs = inputs(a, rng);
    let [a, b] = [a, b].map(|module| evaluate(module, &inputs).unwrap());
    let are_equal = |(a, b): (&Tensor, &Tensor)| match a.element().is_float() {
        true => a.to_floats().iter().zip(b.to_floats()).all(|(a, b)| *a == b || (a.is_nan() && b.is_nan())),
        false => a.bytes() == b.bytes(),
    };
    a.iter().zip(&b).all(are_equal)
}

/// The rules that fired. What they made must be valid, proved and right.
#[track_caller]
fn confirmed(module: &Module, outcome: Option<(Derived, Fired)>) -> Vec<&'static str> {
    let Some((derived, fired)) = outcome else { return Vec::new() };
    let context = || format!("{fired:?}\n{}\n{}", print(module), print(&derived.module));
    verify(&derived.module).unwrap_or_else(|error| panic!("{error}: {}", context()));
    check_rewritten(module, &derived).unwrap_or_else(|error| panic!("{error}: {}", context()));
    assert!(have_equal_results(module, &derived.module, &mut Rng::with_seed(0)), "{}", context());
    fired.into_keys().collect()
}

#[derive(Clone, Copy)]
enum Step {
    Send(CollectiveKind, Axes),
    Part(usize, Axes),
    Convert(ElementType),
    /// All but the first row of a dimension.
    Slice(usize),
    /// The first row of a dimension, repeated.
    Repeat(usize),
}

fn apply(b: &mut Builder, value: Value, step: Step) -> Option<Value> {
    let shape = b.ty(value).shape();
    let divides = |dim: usize, axes: Axes| shape[dim].is_multiple_of(axes.size());
    Some(match step {
        Step::Send(ReduceScatter(dim, _) | AllToAll { split: dim, .. }, axes) if !divides(dim, axes) => return None,
        Step::Send(kind, axes) => b.collective(kind, axes, value),
        Step::Part(dim, axes) => divides(dim, axes).then(|| part(b, value, dim, axes, axes.len() == 1 && dim == 0))?,
        Step::Convert(element) => b.convert(value, element),
        Step::Slice(dim) => {
            (shape[dim] > 1).then(|| b.slice_dim(value, dim, SliceDim { start: 1, stride: 1 }, shape[dim] - 1))?
        }
        Step::Repeat(dim) => {
            let row = b.slice_dim(value, dim, SliceDim::WHOLE, 1);
            b.broadcast(row, shape, &[0, 1])
        }
    })
}

fn chain(ty: Type, steps: &[Step]) -> Module {
    per_device(&[ty], |b, x| vec![steps.iter().fold(x[0], |x, &step| apply(b, x, step).unwrap_or(x))])
}

fn random_step(rng: &mut Rng, elements: [ElementType; 2]) -> Step {
    let all = [axis(2, 1), axis(2, 2), axis(2, 4), axis(4, 1), axis(4, 2), axis(2, 1).then(axis(2, 4))];
    let (axes, dim) = (all[rng.usize(..all.len())], rng.usize(..2));
    let combiner = if rng.u8(..5) == 0 { Combiner::Binary(BinaryOp::Maximum) } else { SUM };
    match rng.u8(..14) {
        0 | 1 => Step::Send(AllGather(dim), axes),
        2 | 3 => Step::Send(AllReduce(combiner), axes),
        4 | 5 => Step::Send(ReduceScatter(dim, combiner), axes),
        6 => Step::Send(AllToAll { split: dim, concat: rng.usize(..2) }, axes),
        7 => Step::Send(if dim == 0 { Permute([(0, 1)].into()) } else { Broadcast }, axes),
        8 | 9 => Step::Part(dim, axes),
        10 | 11 => Step::Convert(elements[dim]),
        12 => Step::Slice(dim),
        _ => Step::Repeat(dim),
    }
}

fn saturated(module: &Module, cluster: &Cluster) -> Vec<&'static str> {
    confirmed(module, saturate_collectives(module, cluster, &Options::default()))
}

#[test]
fn each_law_fires_on_its_case_and_not_on_a_near_miss() {
    use ElementType::{BF16, F32};
    use Step::*;
    let (x, y, xy, greatest) = (axis(2, 4), axis(2, 2), axis(4, 2), Combiner::Binary(BinaryOp::Maximum));
    let (gather, reduce, scatter) = (AllGather(0), AllReduce(SUM), ReduceScatter(0, SUM));
    let cases: &[(&str, &[Step], &[Step])] = &[
        ("merge-collectives", &[Send(reduce, x), Send(reduce, y)], &[Send(reduce, x), Send(reduce, x)]),
        ("merge-collectives", &[Send(gather, x), Send(gather, y)], &[Send(gather, x), Send(AllGather(1), y)]),
        ("gather-of-scatter", &[Send(scatter, x), Send(gather, x)], &[Send(scatter, x), Send(gather, y)]),
        ("scatter-first", &[Send(reduce, x), Send(scatter, y)], &[Send(AllReduce(greatest), x), Send(scatter, y)]),
        ("split-all-reduce", &[Send(reduce, x), Convert(BF16)], &[Send(reduce, x), Convert(ElementType::F64)]),
        ("part-of-all-reduce", &[Send(reduce, xy), Part(0, y)], &[Send(scatter, xy), Part(0, y)]),
        ("part-of-gather", &[Send(gather, x), Part(0, x)], &[Send(gather, x), Part(0, y)]),
        ("part-of-gather", &[Send(gather, xy), Part(1, xy)], &[Send(gather, xy), Part(1, x)]),
        ("part-first", &[Send(gather, x), Part(1, y)], &[Send(gather, x), Part(0, y)]),
        ("widen-last", &[Convert(ElementType::F64), Send(gather, x)], &[Convert(ElementType::F64), Send(reduce, x)]),
        ("narrow-first", &[Send(gather, x), Convert(BF16)], &[Send(scatter, x), Convert(BF16)]),
        ("slice-first", &[Send(gather, x), Slice(1)], &[Send(gather, x), Slice(0)]),
        ("broadcast-last", &[Repeat(1), Send(gather, x)], &[Repeat(0), Send(scatter, x)]),
    ];
    // Some laws save bytes, and others latency.
    let fired = |steps| {
        let module = chain(Type::new(&[8, 4], F32), steps);
        [cluster(), Cluster::ideal(DEVICES)].map(|cluster| saturated(&module, &cluster)).concat()
    };
    for &(name, case, miss) in cases {
        assert!(fired(case).contains(&name), "{name}: {:?}", fired(case));
        assert!(fired(miss).is_empty(), "{name} fired on its near miss");
    }
    let tested: BTreeSet<_> = cases.iter().map(|case| case.0).chain(["combine-small", "overlap-gather"]).collect();
    assert!(collective_rules().all(|(name, _)| tested.contains(name)));
}

#[test]
fn sums_of_like_collectives_are_sent_once() {
    let sum_of = |axes: [Axes; 2]| {
        per_device(&[Type::new(&[4, 4], ElementType::I32); 2], |b, x| {
            let [left, right] = [0, 1].map(|at| b.collective(AllReduce(SUM), axes[at], x[at]));
            vec![b.binary(BinaryOp::Subtract, left, right)]
        })
    };
    assert_eq!(saturated(&sum_of([axis(2, 1); 2]), &cluster()), ["factor-out"]);
    assert!(saturated(&sum_of([axis(2, 1), axis(2, 2)]), &cluster()).is_empty());
}

#[test]
fn generated_chains_are_proved_and_give_the_same_results() {
    let (mut rng, mut fired, clusters) = (Rng::with_seed(1), BTreeSet::new(), [cluster(), Cluster::ideal(DEVICES)]);
    for case in 0..1200 {
        use ElementType::*;
        let elements = [[I32, I16], [F64, F32]][case % 2];
        let steps: Vec<_> = (0..rng.usize(2..5)).map(|_| random_step(&mut rng, elements)).collect();
        fired.extend(saturated(&chain(Type::new(&[4, 4], elements[rng.usize(..2)]), &steps), &clusters[case / 2 % 2]));
    }
    let missed: Vec<_> = collective_rules().map(|(name, _)| name).filter(|name| !fired.contains(name)).collect();
    assert_eq!(missed, ["combine-small", "overlap-gather"]);
}

#[test]
fn the_checker_accepts_no_false_claim() {
    let (mut rng, ty) = (Rng::with_seed(2), Type::new(&[4, 4], ElementType::I32));
    let (mut accepted, mut rejected) = (0, 0);
    for _ in 0..3000 {
        let elements = [ElementType::I32, ElementType::I16];
        let mut steps: Vec<_> = (0..rng.usize(2..4)).map(|_| random_step(&mut rng, elements)).collect();
        let old = chain(ty, &steps);
        if rng.bool() {
            steps.swap(0, 1)
        } else {
            steps[rng.usize(..2)] = random_step(&mut rng, elements)
        }
        let new = chain(ty, &steps);
        let [(id, before), (_, after)] = [&old, &new].map(|module| module.main().body.nodes().next_back().unwrap());
        let (mut outer, mut inner) = (Lineage::default(), Lineage::default());
        if old.main().body.ty(before.result()) != new.main().body.ty(after.result()) {
            continue;
        }
        inner.values[before.regions[0].outputs()[0]] = after.regions[0].outputs()[0].into();
        outer.values[before.result()] = after.result().into();
        outer.inner.insert((id, 0), inner);
        let claim = Derived { functions: [(old.entry, outer)].into_iter().collect(), module: new.clone() };
        if check_rewritten(&old, &claim).is_ok() {
            assert!(have_equal_results(&old, &new, &mut rng), "{}\n{}", print(&old), print(&new));
            accepted += 1;
        } else {
            rejected += 1;
        }
    }
    assert!(accepted > 300 && rejected > 300, "{accepted} accepted, {rejected} rejected");
}

#[test]
fn small_collectives_travel_together_unless_one_needs_the_other() {
    let program = |ty: Type, is_chained: bool| {
        per_device(&[ty; 3], |b, x| {
            let mut results = Vec::new();
            for &x in x {
                let x = results.last().filter(|_| is_chained).map_or(x, |&last| b.binary(BinaryOp::Add, x, last));
                let total = b.collective(AllReduce(SUM), axis(4, 1), x);
                let scaled = b.binary(BinaryOp::Multiply, total, x);
                results.push(b.collective(AllGather(0), axis(2, 4), scaled));
                results.push(b.collective(AllReduce(SUM), axis(4, 1), scaled));
            }
            results
        })
    };
    let saved = |module: &Module, cluster: &Cluster| {
        let outcome = combine_collectives(module, cluster, &Options::default());
        let saved = outcome.as_ref().map(|(_, fired)| fired["combine-small"]);
        confirmed(module, outcome);
        saved
    };
    let small = Type::new(&[2], ElementType::I32);
    assert_eq!(saved(&program(small, false), &cluster()), Some(6));
    assert_eq!(saved(&program(small, true), &cluster()), None);
    assert_eq!(saved(&program(small, false), &Cluster::ideal(DEVICES)), None);
    assert_eq!(saved(&program(Type::new(&[1 << 24], ElementType::I32), false), &cluster()), None);
}

#[test]
fn a_gather_is_cut_only_if_the_core_waits_and_only_products_read_it() {
    // A chip so slow that products of these sizes are worth overlapping.
    let mut chip = cluster().chip().clone();
    chip.matrix.sustained = 1e-9;
    let cluster = Cluster::with_devices(chip, DEVICES, None).unwrap();
    for (gathered, side) in [(0, 0), (1, 0), (0, 1), (1, 1)] {
        let program = |is_also_returned: bool| {
            let tile = Type::new(if gathered == 0 { &[256, 2] } else { &[512, 1] }, ElementType::I32);
            per_device(&[tile, Type::new(&[3, 2], ElementType::I32)], |b, x| {
                let whole = b.collective(AllGather(gathered), axis(2, 2), x[0]);
                let dot = Dot { contracting: [[1].into(), [1].into()], ..Dot::default() };
                let (operands, element) = (if side == 0 { [whole, x[1]] } else { [x[1], whole] }, ElementType::I32);
                let product = b.dot(dot, operands[0], operands[1], element);
                if is_also_returned { vec![product, whole] } else { vec![product] }
            })
        };
        let fired = |module: &Module, seconds: f64| {
            confirmed(module, overlap_gathers(module, &cluster, &Options::default(), &|_| seconds))
        };
        assert_eq!(fired(&program(false), 1.0), ["overlap-gather"]);
        assert!(fired(&program(false), 0.0).is_empty() && fired(&program(true), 1.0).is_empty());
    }
}
