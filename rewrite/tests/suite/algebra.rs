//! The laws of linear ops, on integers: their sums wrap around, and so are the same in any order.

use std::collections::BTreeMap;

use fastrand::Rng;
use shardwright_cluster::Cluster;
use shardwright_graph::analysis::count;
use shardwright_graph::eval::Tensor;
use shardwright_graph::*;
use shardwright_rewrite::{Options, optimize};

use crate::assert_same_results;

struct Chain {
    b: Builder,
    rng: Rng,
}

impl Chain {
    fn size(&mut self) -> usize {
        [1, 2, 3, 9][self.rng.usize(..4)]
    }

    fn argument(&mut self, shape: &[usize]) -> Value {
        self.b.parameter(Type::new(shape, ElementType::I32))
    }

    /// Some dimensions of `value`, in any order.
    fn dims(&mut self, value: Value, most: usize) -> Shape {
        let mut dims: Shape = (0..self.b.ty(value).rank()).collect();
        self.rng.shuffle(&mut dims);
        dims.truncate(self.rng.usize(1..=most));
        dims
    }

    /// The products of each of `values` with one new operand, on a random side and over random dimensions.
    fn products<const N: usize>(&mut self, values: [Value; N]) -> [Value; N] {
        let (shape, own) = (self.b.ty(values[0]).shape(), self.dims(values[0], 2));
        let free = self.rng.usize(1..=2).min(4 + own.len() - shape.len());
        let mut places: Shape = (0..own.len() + free).collect();
        self.rng.shuffle(&mut places);
        let mut sizes: Shape = places.iter().map(|_| self.size()).collect();
        own.iter().zip(&places).for_each(|(&dim, &place)| sizes[place] = shape[dim]);
        let (other, side, batch) = (self.argument(&sizes), self.rng.usize(..2), usize::from(self.rng.usize(..6) == 0));
        let batch = if shape.len() + free - own.len() < 4 { batch.min(own.len()) } else { 0 };
        let mut dims = [&own[..], &places[..own.len()]];
        dims.rotate_left(side);
        let dot = Dot {
            batch: dims.map(|dims| dims[..batch].into()),
            contracting: dims.map(|dims| dims[batch..].into()),
            ..Dot::default()
        };
        values.map(|value| {
            let mut operands = [value, other];
            operands.rotate_left(side);
            self.b.dot(dot, operands[0], operands[1], ElementType::I32)
        })
    }

    fn step(&mut self, value: Value) -> Value {
        let shape = self.b.ty(value).shape();
        match self.rng.usize(..9) {
            0 => {
                let other = self.argument(shape);
                let [first, second] = self.products([value, other]);
                self.b.binary([BinaryOp::Add, BinaryOp::Subtract][self.rng.usize(..2)], first, second)
            }
            1 => {
                let other = self.argument(shape);
                self.b.binary(BinaryOp::Subtract, other, value)
            }
            2 if shape.len() > 1 => {
                let dims = self.dims(value, 1);
                self.b.reduce(BinaryOp::Add, value, &dims)
            }
            3 => {
                let dim = self.dims(value, 1)[0];
                self.b.slice_dim(value, dim, SliceDim { start: self.rng.usize(..shape[dim]), stride: 1 }, 1)
            }
            4 if shape.len() < 4 => {
                let (at, mut wider) = (self.rng.usize(..=shape.len()), Shape::from_slice(shape));
                wider.insert(at, 5);
                self.b.broadcast(value, &wider, &(0..wider.len()).filter(|&dim| dim != at).collect::<Shape>())
            }
            _ => self.products([value])[0],
        }
    }
}

fn integers(module: &Module, rng: &mut Rng) -> Vec<Tensor> {
    let body = &module.main().body;
    let random = |ty: Type| Tensor::from_integers(ty, (0..ty.elements()).map(|_| rng.i32(..).into()));
    body.types(body.parameters()).into_iter().map(random).collect()
}

#[test]
fn random_chains_of_linear_ops_keep_their_results() {
    let mut fired = BTreeMap::<_, usize>::new();
    for seed in 0..400 {
        let mut chain = Chain { b: Builder::new(), rng: Rng::with_seed(seed) };
        let shape = [chain.size(), chain.size()];
        let first = chain.argument(&shape);
        let result = (0..4).fold(first, |value, _| chain.step(value));
        let original = Module::new(Mesh::default(), Function::new("main", chain.b.finish(&[result])));
        let (optimized, report) = optimize(&original, &Cluster::ideal(1), &Options::default());
        verify(&optimized).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        assert_same_results(&original, &optimized, &integers(&original, &mut chain.rng), &format!("seed {seed}"));
        report.fired.keys().for_each(|rule| *fired.entry(rule.to_string()).or_default() += 1);
    }
    for rule in ["slice-first", "broadcast-last", "sum-first", "factor-out", "distribute", "reassociate"] {
        assert!(fired.get(rule) >= Some(&3), "{rule}: {fired:?}");
    }
}

#[test]
fn the_work_on_a_residual_stream_grows_with_its_length() {
    let work = |layers: usize| {
        let mut b = Builder::new();
        let product = Dot { contracting: [[1].into(), [0].into()], ..Dot::default() };
        let mut stream = b.parameter(Type::new(&[64, 8], ElementType::F32));
        for _ in 0..layers {
            let [up, down] = [(); 2].map(|()| b.parameter(Type::new(&[8, 8], ElementType::F32)));
            let hidden = b.dot(product, stream, up, ElementType::F32);
            let hidden = b.unary(UnaryOp::Tanh, hidden);
            let update = b.dot(product, hidden, down, ElementType::F32);
            stream = b.binary(BinaryOp::Add, stream, update);
        }
        let module = Module::new(Mesh::default(), Function::new("main", b.finish(&[stream])));
        optimize(&module, &Cluster::ideal(1), &Options::default()).1.work
    };
    assert!(work(100) <= 10 * work(10), "{} and {}", work(10), work(100));
}

/// The bytes that each of four devices sends before and after rewriting `body`, which gets two tiles of 2 by 16.
fn sent(body: impl FnOnce(&mut Builder, Axes, [Value; 2]) -> Value) -> [f64; 2] {
    let (mesh, tile) = (Mesh::new([("x", 4)]), Type::new(&[2, 16], ElementType::I32));
    let (axes, mut inner, mut b) = (mesh.all_axes(), Builder::new(), Builder::new());
    let tiles = [tile; 2].map(|ty| inner.parameter(ty));
    let result = body(&mut inner, axes, tiles);
    let (rows, ty) = (Layout::new([axes, Axes::NONE]).closed(), inner.ty(result));
    let manual = Manual { axes, inputs: [rows; 2].into(), outputs: [rows].into() };
    let operands = [tile.with_size(0, 8); 2].map(|ty| b.parameter(ty));
    let (types, regions) = ([ty.with_size(0, 4 * ty.shape()[0])], vec![inner.finish(&[result])]);
    let result = b.node(Op::Manual(Intern::new(manual)), &operands, &types, regions, Attributes::EMPTY).get(0);
    let original = Module::new(mesh, Function::new("main", b.finish(&[result])));
    let optimized = optimize(&original, &Cluster::ideal(4), &Options::default()).0;
    verify(&optimized).unwrap();
    assert_same_results(&original, &optimized, &integers(&original, &mut Rng::with_seed(0)), "collectives");
    [original, optimized].map(|module| count(&module.main().body).bytes_sent)
}

#[test]
fn collectives_send_less() {
    let gather = CollectiveKind::AllGather(0);
    let twice = |op: BinaryOp| {
        sent(|b, axes, tiles| {
            let [x, y] = tiles.map(|tile| b.collective(CollectiveKind::AllReduce(Combiner::Binary(op)), axes, tile));
            b.binary(BinaryOp::Subtract, x, y)
        })
    };
    assert_eq!([twice(BinaryOp::Add), twice(BinaryOp::Maximum)], [[384.0, 192.0], [384.0, 384.0]]);
    let after_gather = |then: fn(&mut Builder, Value) -> Value| {
        sent(|b, axes, [x, _]| {
            let whole = b.collective(gather, axes, x);
            then(b, whole)
        })
    };
    assert_eq!(after_gather(|b, x| b.convert(x, ElementType::I8)), [384.0, 96.0]);
    assert_eq!(after_gather(|b, x| b.slice(x, &[0, 3], &[8, 2])), [384.0, 48.0]);
    assert_eq!(after_gather(|b, x| b.slice(x, &[3, 0], &[1, 16])), [384.0, 384.0]);
    let repeated = sent(|b, axes, [x, _]| {
        let wide = b.broadcast(x, &[2, 16, 8], &[0, 1]);
        let whole = b.collective(gather, axes, wide);
        b.reshape(whole, &[8, 128])
    });
    assert_eq!(repeated, [3072.0, 384.0]);
}

#[test]
fn a_sum_of_constants_over_devices_is_not_folded_as_if_there_were_one() {
    let counted = sent(|b, axes, _| {
        let one = b.constant(Literal::from_integers(ElementType::I32, [1]), Type::new(&[1, 1], ElementType::I32));
        b.collective(CollectiveKind::AllReduce(Combiner::Binary(BinaryOp::Add)), axes, one)
    });
    assert_eq!(counted, [6.0, 6.0]);
}
