use insta::assert_snapshot;
use shardwright_cluster::Cluster;

use super::*;
use crate::{partition, propagate};

const STAGES: usize = 2;
/// On the mesh `stage=2,data=2`.
const STAGE: Axis = Axis { stride: 2, size: STAGES };
const DATA: Axis = Axis { stride: 1, size: 2 };

fn stage(index: usize) -> Target {
    Target { axes: STAGE.into(), index, on_host: false }
}

fn launch(
    b: &mut Builder,
    target: Target,
    operands: &[Value],
    build: impl FnOnce(&mut Builder, &[Value]) -> Vec<Value>,
) -> Vec<Value> {
    let mut inner = Builder::new();
    let parameters: Vec<_> = operands.iter().map(|&operand| inner.parameter(b.ty(operand))).collect();
    let outputs = build(&mut inner, &parameters);
    let types = inner.types(&outputs);
    b.node(Op::Launch(Intern::new(target)), operands, &types, vec![inner.finish(&outputs)], Attributes::EMPTY)
        .iter()
        .collect()
}

/// Runs `step` on the counter, the `carried` values and the `others`, and returns what is carried.
fn repeat(
    b: &mut Builder,
    trips: usize,
    carried: &[Value],
    others: &[Value],
    step: impl FnOnce(&mut Builder, &[Value]) -> Vec<Value>,
) -> Vec<Value> {
    let index = Type::scalar(ElementType::I32);
    let operands = [&[b.fill_integer(0, index)], carried, others].concat();
    let (mut condition, mut body, types) = (Builder::new(), Builder::new(), b.types(&operands));
    let counter = types.iter().map(|&ty| condition.parameter(ty)).collect::<Vec<_>>()[0];
    let bound = condition.fill_integer(trips as i128, index);
    let goes_on = condition.compare(Comparison::Lt, counter, bound);
    let parameters: Vec<_> = types.iter().map(|&ty| body.parameter(ty)).collect();
    let one = body.fill_integer(1, index);
    let outputs = [vec![body.binary(BinaryOp::Add, parameters[0], one)], step(&mut body, &parameters)].concat();
    let regions = vec![condition.finish(&[goes_on]), body.finish(&outputs)];
    b.node(Op::While, &operands, &types[..outputs.len()], regions, Attributes::EMPTY).iter().skip(1).collect()
}

fn product(b: &mut Builder, left: Value, right: Value, over: [usize; 2]) -> Value {
    b.dot(Dot { contracting: over.map(|dim| [dim].into()), ..Dot::default() }, left, right, ElementType::F32)
}

/// A program on arguments of `shapes`, each split along `data` on the given dimension.
fn program(shapes: &[(&[usize], Option<usize>)], build: impl FnOnce(&mut Builder, &[Value]) -> Vec<Value>) -> Module {
    let mut b = Builder::new();
    let parameters: Vec<_> = shapes.iter().map(|(shape, _)| b.parameter(Type::new(shape, ElementType::F32))).collect();
    let outputs = build(&mut b, &parameters);
    let mut main = Function::new("main", b.finish(&outputs));
    for (port, &(shape, split)) in main.arguments.iter_mut().zip(shapes) {
        let dims = (0..shape.len()).map(|dim| if Some(dim) == split { DATA.into() } else { Axes::NONE });
        port.sharding = Some(Layout::new(dims).closed());
    }
    let module = Module::new(Mesh::new([("stage", STAGES), ("data", 2)]), main);
    verify(&module).unwrap();
    module
}

/// A step of two linear layers, whose weights are stacked. Its launches are forward on 0, both ways on 1, and
/// backward on 0.
fn pipeline(trips: usize) -> Module {
    program(&[(&[2, 4, 4], Some(2)), (&[trips.max(1), 6, 4], Some(1))], |b, x| {
        let weights = [0, 1].map(|layer| {
            let slice = b.slice(x[0], &[layer, 0, 0], &[1, 4, 4]);
            b.reshape(slice, &[4, 4])
        });
        let zeros = b.fill_integer(0, b.ty(weights[0]));
        let sums = repeat(b, trips, &[zeros, zeros], &[weights[0], weights[1], x[1]], |b, x| {
            let zero = b.fill_integer(0, b.ty(x[0]));
            let batch = b.dynamic_slice(x[5], &[x[0], zero, zero], &[1, 6, 4]);
            let batch = b.reshape(batch, &[6, 4]);
            let first = launch(b, stage(0), &[batch, x[3]], |b, x| {
                vec![product(b, x[0], x[1], [1, 0]), b.unary(UnaryOp::Abs, x[0])]
            });
            let second = launch(b, stage(1), &[first[0], x[4]], |b, x| {
                let error = product(b, x[0], x[1], [1, 0]);
                vec![product(b, error, x[1], [1, 1]), product(b, x[0], error, [0, 0])]
            });
            let back = launch(b, stage(0), &[first[1], second[0]], |b, x| vec![product(b, x[0], x[1], [0, 0])]);
            vec![b.binary(BinaryOp::Add, x[1], back[0]), b.binary(BinaryOp::Add, x[2], second[1])]
        });
        let layers = [0, 1].map(|at| {
            let new =
                launch(b, stage(at), &[weights[at], sums[at]], |b, x| vec![b.binary(BinaryOp::Subtract, x[0], x[1])]);
            b.reshape(new[0], &[1, 4, 4])
        });
        vec![b.concatenate(&layers, 0)]
    })
}

/// An order from lists such as `a0 c1`: launch 0 of iteration 0, and then launch 2 of iteration 1.
fn order(lists: &[&str]) -> Order {
    let task =
        |word: &str| Task { launch: usize::from(word.as_bytes()[0] - b'a'), iteration: word[1..].parse().unwrap() };
    Order(lists.iter().enumerate().map(|(at, list)| (stage(at), list.split_whitespace().map(task).collect())).collect())
}

fn partitioned(module: &Module) -> Module {
    let cluster = Cluster::ideal(module.mesh.devices());
    partition(module, &propagate(module, &cluster).unwrap(), &cluster).unwrap().0
}

/// The devices, the inputs and the transfers and calls of each region, or why there are none.
fn check(module: &Module, order: &Order) -> String {
    let split = match split(partitioned(module), order) {
        Ok(split) => split,
        Err(error) => return error.to_string(),
    };
    verify(&split).unwrap();
    let split = read(&print(&split)).unwrap();
    verify(&split).unwrap();
    let describe = |(program, region): (DeviceProgram, &Region)| {
        let words = region.nodes().filter_map(|(_, node)| match (&node.op, channels::end(node)) {
            (Op::Call(callee), _) => Some(split.functions[*callee].name.replace("main.launch_", "call")),
            (_, Some((channel, _))) => Some(format!("{}{channel}", node.op.name())),
            (op, _) => node.has_effects().then(|| op.name().to_owned()),
        });
        let (host, inputs) = (if program.on_host { "hosts of " } else { "" }, region.types(region.parameters()));
        let inputs: Vec<_> = inputs.iter().map(|ty| ty.shape()).collect();
        format!(
            "{host}{:?} {inputs:?}: {}\n",
            program.devices.runs(4).collect::<Vec<_>>(),
            words.collect::<Vec<_>>().join(" ")
        )
    };
    split.device_programs().unwrap().into_iter().map(describe).collect()
}

#[test]
fn the_loop_is_unrolled_in_the_given_order() {
    assert_snapshot!(check(&pipeline(2), &Order::default()), @r"
    [0..2] [[2, 3, 4], [4, 2]]: call0 send2 recv1 call2 call0 send2 recv1 call2
    [2..4] [[4, 2]]: recv2 call1 send1 recv2 call1 send1
    ");
    assert_snapshot!(check(&pipeline(3), &order(&["a0 a1 c0 a2 c1 c2", "b0 b1 b2"])), @r"
    [0..2] [[3, 3, 4], [4, 2]]: call0 send2 call0 send2 recv1 call2 call0 send2 recv1 call2 recv1 call2
    [2..4] [[4, 2]]: recv2 call1 send1 recv2 call1 send1 recv2 call1 send1
    ");
    assert_snapshot!(check(&pipeline(0), &Order::default()), @r"
    [0..2] [[4, 2]]: 
    [2..4] [[4, 2]]:
    ");
}

#[test]
fn what_is_sent_early_is_received_early() {
    assert_snapshot!(check(&pipeline(2), &order(&["a1 a0 c0 c1"])), @r"
    [0..2] [[2, 3, 4], [4, 2]]: call0 send2 call0 send2 recv1 call2 recv1 call2
    [2..4] [[4, 2]]: recv2 recv2 call1 send1 call1 send1
    ");
}

#[test]
fn an_order_that_cannot_run_is_refused() {
    let orders = ["a0 c0 a1", "a0 c0 a1 c1 c1", "a0 b0", "a0 c0 a2", "c0 a0 a1 c1", "a1 a0 c1 c0"];
    assert_snapshot!(orders.map(|list| check(&pipeline(2), &order(&[list]))).join("\n"), @r"
    the schedule of index 0 along stage lacks launch 2 of iteration 1
    the schedule of index 0 along stage repeats launch 2 of iteration 1
    the schedule of index 0 along stage has another target's launch 1 of iteration 0
    the schedule of index 0 along stage has a task that the loop lacks: launch 0 of iteration 2
    the schedule runs launch 2 of iteration 0 before launch 0 of iteration 0, which it depends on
    the schedule runs launch 2 of iteration 1 before launch 2 of iteration 0, which it depends on
    ");
    let echo = program(&[(&[4], None)], |b, x| {
        repeat(b, 1, x, &[], |b, x| {
            let first = launch(b, stage(0), &x[1..], |b, x| vec![b.unary(UnaryOp::Abs, x[0])]);
            let second = launch(b, stage(1), &first, |b, x| vec![b.unary(UnaryOp::Negate, x[0])]);
            launch(b, stage(0), &second, |b, x| vec![b.unary(UnaryOp::Sign, x[0])])
        })
    });
    assert_snapshot!(check(&echo, &order(&["c0 a0"])), @"the regions deadlock: region 0 waits on channel 1 for region 1; region 1 waits on channel 2 for region 0");
}

/// Draws random numbers on each target in turn.
fn draws(b: &mut Builder, targets: &[Target], x: Value) -> Vec<Value> {
    let draw = |b: &mut Builder, x: &[Value]| {
        let bounds = [0, 1].map(|bound| b.fill_integer(bound, b.ty(x[0]).with_shape(&[])));
        vec![b.op(Op::Rng(RngDistribution::Uniform), &bounds, b.ty(x[0]))]
    };
    targets.iter().flat_map(|&target| launch(b, target, &[x], draw)).collect()
}

#[test]
fn effects_keep_their_order_across_targets() {
    let host = Target { on_host: true, ..Target::default() };
    let module = program(&[(&[4], None)], |b, x| {
        draws(b, &[host], x[0]);
        repeat(b, 2, &[], x, |b, x| draws(b, &[stage(0), stage(1)], x[1])[..0].to_vec());
        draws(b, &[stage(1)], x[0])
    });
    assert_snapshot!(check(&module, &Order::default()), @r"
    [0..2] []: recv1 call0 send3 recv2 call0 send3
    [2..4] []: recv3 call1 send2 recv3 call1 rng
    hosts of [0..2] []: rng send1
    ");
}

#[test]
fn ops_outside_launches_stay_off_the_host() {
    let host = Target { on_host: true, ..Target::default() };
    let module = program(&[(&[4, 4], Some(0))], |b, x| {
        let before = launch(b, host, x, |b, x| vec![b.unary(UnaryOp::Abs, x[0])]);
        let sum = b.binary(BinaryOp::Add, before[0], x[0]);
        let square = product(b, sum, sum, [0, 0]);
        launch(b, host, &[square], |b, x| vec![b.unary(UnaryOp::Negate, x[0])])
    });
    assert_snapshot!(check(&module, &Order::default()), @r"
    [0..4] [[2, 4]]: recv1 send2
    hosts of [0..4] [[2, 4]]: send1 recv2
    ");
}

#[test]
fn a_launch_in_a_launch_is_refused() {
    let module = program(&[(&[4], None)], |b, x| launch(b, stage(0), x, |b, x| draws(b, &[stage(1)], x[0])));
    assert_snapshot!(check(&module, &Order::default()), @"this `launch` holds a launch, which must stand in main itself or in the body of one loop with a fixed count");
}

/// `split` with the nodes of one region changed by `edit`, which may alter the op and the operands, or drop the node.
fn damaged(split: &Module, region: usize, mut edit: impl FnMut(&mut Op, &mut ValueList) -> bool) -> Module {
    let mut module = split.clone();
    let main = &mut module.main_mut().body;
    let (replicate, _) = main.nodes().find(|(_, node)| matches!(node.op, Op::Replicate(_))).unwrap();
    let replica = &mut main.regions_mut(replicate)[0];
    let (parallel, _) = replica.nodes().next_back().unwrap();
    let old = &mut replica.regions_mut(parallel)[region];
    let (mut b, mut map) = (Builder::new(), ValueMap::new());
    for (_, node) in old.nodes() {
        let (mut node, mut operands) = (node.clone(), node.operands.iter().map(|&operand| map[operand]).collect());
        if edit(&mut node.op, &mut operands) {
            let results = b.copy(old, &node, &operands, node.regions.to_vec());
            map.bind(node.results.iter(), results.iter());
        }
    }
    *old = b.finish(&map.all(old.outputs()));
    module
}

fn is_send(op: &Op) -> bool {
    op.name() == "send"
}

#[test]
fn damaged_regions_are_rejected() {
    let single = partitioned(&pipeline(2));
    let (split, claims) = split_unchecked(&single, &order(&["a0 a1 c0 c1"])).unwrap().unwrap();
    let verdict = |module: &Module, claims: &Claims| check::check(&single, module, claims).unwrap_err().to_string();
    let mut count = 0;
    let dropped = damaged(&split, 0, |op, _| !is_send(op) || std::mem::replace(&mut count, 1) == 1);
    let mut first = None;
    let stale = damaged(&split, 0, |op, operands| {
        if is_send(op) {
            operands[0] = *first.get_or_insert(operands[0]);
        }
        true
    });
    let other_op = damaged(&split, 1, |op, _| {
        if *op == Op::Binary(BinaryOp::Subtract) {
            *op = Op::Binary(BinaryOp::Add);
        }
        true
    });
    let mut swapped = claims.clone();
    swapped.iterations[1].reverse();
    let verdicts =
        [verdict(&dropped, &claims), verdict(&stale, &claims), verdict(&other_op, &claims), verdict(&split, &swapped)];
    assert_snapshot!(verdicts.join("\n"), @r"
    the sends and receives on channel 2 do not match: 1 against 2
    the checker rejects the regions: a call gets the wrong values, or computes others
    the checker rejects the regions: an op is not one of the program's, on its operands
    the checker rejects the regions: a call gets the wrong values, or computes others
    ");
}

#[test]
fn swapped_channels_are_rejected() {
    let verdict = |shapes: [&[usize]; 2]| {
        let single = partitioned(&program(&shapes.map(|shape| (shape, None)), |b, x| {
            let made = launch(b, stage(0), x, |b, x| vec![b.unary(UnaryOp::Abs, x[0]), b.unary(UnaryOp::Abs, x[1])]);
            launch(b, stage(1), &made, |b, x| vec![b.unary(UnaryOp::Negate, x[0]), b.unary(UnaryOp::Negate, x[1])])
        }));
        let (split, claims) = split_unchecked(&single, &Order::default()).unwrap().unwrap();
        let swapped = damaged(&split, 0, |op, _| {
            if let Op::Transfer(transfer) = op
                && let Transfer::Send { channel, host } = **transfer
            {
                *transfer = Intern::new(Transfer::Send { channel: 3 - channel, host });
            }
            true
        });
        check::check(&single, &swapped, &claims).unwrap_err().to_string()
    };
    assert_snapshot!([verdict([&[4], &[4]]), verdict([&[4], &[2]])].join("\n"), @r"
    the checker rejects the regions: a result is another value
    channel 1 is sent (tensor<2xf32>), but received as (tensor<4xf32>)
    ");
}

#[test]
fn effects_with_no_token_between_them_are_rejected() {
    let single = partitioned(&program(&[(&[4], None)], |b, x| draws(b, &[stage(0), stage(1)], x[0])));
    let (split, claims) = split_unchecked(&single, &Order::default()).unwrap().unwrap();
    let silent = damaged(&damaged(&split, 0, |op, _| !is_send(op)), 1, |op, _| op.name() != "recv");
    assert_snapshot!(check::check(&single, &silent, &claims).unwrap_err(), @"the checker rejects the regions: an op with effects is out of order");
}

/// Launches on random targets, and ops between them, of the `values` so far.
fn grow(b: &mut Builder, random: &mut fastrand::Rng, values: &mut Vec<Value>, launches: usize) {
    for is_launch in (0..launches).flat_map(|_| [false, true, false]) {
        let operands = [(); 2].map(|()| values[random.usize(..values.len())]);
        let kind = random.u8(..4);
        let combine = |b: &mut Builder, x: &[Value]| match kind {
            0 => {
                let square = product(b, x[0], x[1], [0, 0]);
                vec![b.unary(UnaryOp::Tanh, square)]
            }
            1 => vec![b.transpose(x[0], &[1, 0])],
            _ => vec![b.binary(BinaryOp::Subtract, x[0], x[1])],
        };
        let target = Target { on_host: random.u8(..4) == 0, ..stage(random.usize(..STAGES)) };
        values.extend(if is_launch { launch(b, target, &operands, combine) } else { combine(b, &operands) });
    }
}

#[test]
fn random_launches_give_the_reference_results() {
    for seed in 0..48 {
        let mut random = fastrand::Rng::with_seed(seed);
        let module = program(&[(&[4, 4], Some(0)), (&[4, 4], None)], |b, x| {
            let (mut values, trips) = (x.to_vec(), random.usize(..4));
            grow(b, &mut random, &mut values, seed as usize % 3);
            let operands = [(); 5].map(|()| values[random.usize(..values.len())]);
            values.extend(repeat(b, trips, &operands[..3], &operands[3..], |b, x| {
                let count = b.convert(x[0], ElementType::F32);
                let mut values = [&x[1..], &[b.broadcast(count, &[4, 4], &[])]].concat();
                grow(b, &mut random, &mut values, 3);
                [0, 6, 12].map(|least| values[random.usize(least..values.len())]).to_vec()
            }));
            grow(b, &mut random, &mut values, 2);
            values.split_off(values.len() - 9)
        });
        let split =
            split(partitioned(&module), &Order::default()).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        verify(&split).unwrap();
        assert_equal(&split, &module);
    }
}

#[test]
fn a_pipeline_gives_the_reference_results() {
    for order in [Order::default(), order(&["a0 a1 c0 a2 c1 c2"]), order(&["a2 a0 a1 c0 c1 c2"])] {
        assert_equal(&split(partitioned(&pipeline(3)), &order).unwrap(), &pipeline(3));
    }
}

fn assert_equal(split: &Module, module: &Module) {
    let inputs = eval::random_inputs(module, 0);
    let [got, expected] = [split, module].map(|module| eval::evaluate(module, &inputs).unwrap());
    got.iter()
        .zip(&expected)
        .for_each(|(got, expected)| eval::compare(got, expected, eval::Tolerance::new(1e-3, 1e-3)).unwrap());
}
