//! Attention that a program spells in plain ops.

use insta::assert_snapshot;
use shardwright::graph::attention::Recognized;
use shardwright::models::AttentionMethod;
use shardwright::rewrite::{fuse_attention, recognize};
use shardwright::{Options, Program, Strategy, plan};

use super::*;

const MASKS: [Mask; 6] = [Mask::Without, Mask::Causal, Mask::Added, Mask::Backwards, Mask::Segments, Mask::Bias];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mask {
    Without,
    Causal,
    /// Causal, as a large negative term.
    Added,
    /// It hides the earlier keys.
    Backwards,
    /// Causal within the segments that an argument gives.
    Segments,
    /// An argument for each head, query and key.
    Bias,
}

/// One way to spell attention.
#[derive(Clone, Copy, Debug)]
struct Form {
    mask: Mask,
    tokens: usize,
    /// The dimensions of the scores along which the maximum and the sum are taken.
    along: [usize; 2],
    soft_cap: bool,
    /// Whether the sum divides the context, and not the weights.
    divides_late: bool,
    returns_weights: bool,
}

const PLAIN: Form = Form {
    mask: Mask::Without,
    tokens: 16,
    along: [3, 3],
    soft_cap: false,
    divides_late: false,
    returns_weights: false,
};

/// The mask of `form`, for 2 sequences and 4 heads.
fn mask(b: &mut Builder, form: Form, segments: Value) -> Value {
    let (shape, square) = ([2, 4, form.tokens, form.tokens], Type::new(&[form.tokens; 2], ElementType::I32));
    let [queries, keys] = [0, 1].map(|dim| b.op(Op::Iota(dim), &[], square));
    let seen = b.compare(if form.mask == Mask::Backwards { Comparison::Ge } else { Comparison::Le }, keys, queries);
    let seen = b.broadcast(seen, &shape, &[2, 3]);
    if form.mask != Mask::Segments {
        return seen;
    }
    let signs = b.unary(UnaryOp::Sign, segments);
    let [queries, keys] = [2, 3].map(|dim| b.broadcast(signs, &shape, &[0, dim]));
    let same = b.compare(Comparison::Eq, queries, keys);
    b.binary(BinaryOp::And, same, seen)
}

/// The context and the weights. Two query heads share each key head, and the softmax sees all four as one dimension.
fn attend(b: &mut Builder, form: Form, [query, key, value, bias, seen]: [Value; 5]) -> [Value; 2] {
    let (n, by_head) = (form.tokens, |left: usize, right: usize| Dot {
        batch: [[0, 1].into(), [0, 1].into()],
        contracting: [[left].into(), [right].into()],
        ..Dot::default()
    });
    let products = b.dot(by_head(4, 3), query, key, ElementType::F32);
    let mut scores = b.reshape(products, &[2, 4, n, n]);
    if form.soft_cap {
        scores = b.unary(UnaryOp::Tanh, scores);
    }
    let [zero, hidden] = [0.0, -1e9].map(|number| b.fill_float(number, b.ty(scores)));
    let term = match form.mask {
        Mask::Added => Some(b.select(seen, zero, hidden)),
        Mask::Bias => Some(b.broadcast(bias, &[2, 4, n, n], &[1, 2, 3])),
        _ => None,
    };
    scores = match term {
        Some(term) => b.binary(BinaryOp::Add, scores, term),
        None if form.mask == Mask::Without => scores,
        None => b.select(seen, scores, hidden),
    };
    let spread = |b: &mut Builder, op, value, along: usize| {
        let rows = b.reduce(op, value, &[along]);
        (rows, b.broadcast(rows, &[2, 4, n, n], &[0, 1, 5 - along]))
    };
    let (_, peaks) = spread(b, BinaryOp::Maximum, scores, form.along[0]);
    let shifted = b.binary(BinaryOp::Subtract, scores, peaks);
    let exponentials = b.unary(UnaryOp::Exponential, shifted);
    let (sums, divisors) = spread(b, BinaryOp::Add, exponentials, form.along[1]);
    let weights = if form.divides_late { exponentials } else { b.binary(BinaryOp::Divide, exponentials, divisors) };
    let grouped = b.reshape(weights, &[2, 2, 2, n, n]);
    let context = b.dot(by_head(4, 2), grouped, value, ElementType::F32);
    if !form.divides_late {
        return [context, weights];
    }
    let sums = b.reshape(sums, &[2, 2, 2, n]);
    let divisors = b.broadcast(sums, b.ty(context).shape(), &[0, 1, 2, 3]);
    [b.binary(BinaryOp::Divide, context, divisors), weights]
}

/// The query, the key, the value, the bias and the segments.
fn arguments(b: &mut Builder, n: usize) -> [Value; 5] {
    let shapes: [&[usize]; 5] = [&[2, 2, 2, n, 3], &[2, 2, n, 3], &[2, 2, n, 3], &[4, n, n], &[2, n]];
    shapes.map(|shape| b.parameter(Type::new(shape, ElementType::F32)))
}

/// A loss of the attention, and its gradients.
fn step(form: Form) -> Region {
    let mut b = Builder::new();
    let [query, key, value, bias, segments] = arguments(&mut b, form.tokens);
    let seen = mask(&mut b, form, segments);
    let [context, weights] = attend(&mut b, form, [query, key, value, bias, seen]);
    let waves = b.unary(UnaryOp::Sine, context);
    let loss = b.reduce(BinaryOp::Add, waves, &[0, 1, 2, 3, 4]);
    with_gradients(b.finish(&[loss, weights][..1 + usize::from(form.returns_weights)]))
}

fn with_gradients(forward: Region) -> Region {
    let forward = whole(forward);
    let options = Options { grad: Some(["0", "1", "2", "3"].map(String::from).into()), ..Options::default() };
    let text = shardwright::compile(&Program::new("step", print(&forward)), shardwright::Stage::Input, &options);
    rewrite::inline(read(&text.unwrap().text).unwrap()).unwrap().main().body.clone()
}

/// `module` with its attention fused, which must give the same bits.
#[track_caller]
fn fused(module: &Module) -> Module {
    let mut fused = module.clone();
    fuse_attention(&mut fused);
    verify(&fused).unwrap();
    assert_agree(&fused, module, 0.0);
    assert_eq!(recognize(&fused), recognize(module));
    fused
}

fn kernels(region: &Region) -> Vec<Recognized> {
    let mut kernels = Vec::new();
    region.walk(&mut |_, node| kernels.extend(Recognized::of(node)));
    kernels
}

/// Whether `region` or a loop in it has a value for each sequence, query and key.
fn stores_scores(region: &Region) -> bool {
    region.nodes().any(|(_, node)| {
        let is_scores = |ty: &Type| ty.rank() > 3 && ty.shape().ends_with(&[16, 16]);
        region.result_types(node).iter().any(is_scores) || node.op == Op::While && stores_scores(&node.regions[1])
    })
}

#[test]
fn every_form_is_fused_both_ways_and_gives_the_same_bits() {
    for mask in MASKS {
        for (soft_cap, divides_late) in [(false, false), (true, true)] {
            let form = Form { mask, soft_cap, divides_late, ..PLAIN };
            let fused = fused(&whole(step(form)));
            let kernels = kernels(&fused.main().body);
            let causal = matches!(mask, Mask::Causal | Mask::Added | Mask::Segments);
            assert_eq!(kernels.len(), 3 + usize::from(mask == Mask::Bias), "{form:?}");
            assert!(kernels.iter().all(|it| (it.causal, it.soft_cap) == (causal, soft_cap)), "{form:?}");
            assert!(!stores_scores(&fused.main().body), "{form:?}");
        }
    }
}

#[test]
fn near_misses_stay_as_they_are() {
    let counts = |form| {
        let census = recognize(&fused(&whole(step(form))));
        (census.softmaxes, census.attentions)
    };
    assert_eq!(counts(PLAIN), (1, 1));
    assert_eq!(counts(Form { along: [2, 3], ..PLAIN }), (0, 0));
    assert_eq!(counts(Form { along: [2, 2], ..PLAIN }), (1, 0));
    assert_eq!(counts(Form { returns_weights: true, ..PLAIN }), (1, 0));
}

#[test]
fn a_loss_over_logits_is_no_attention() {
    let mut b = Builder::new();
    let shapes: [&[usize]; 4] = [&[6, 3], &[16, 3], &[6, 16], &[6]];
    let [rows, table, labels, weights] = shapes.map(|shape| b.parameter(Type::new(shape, ElementType::F32)));
    let logits = b.dot(Dot { contracting: [[1].into(), [1].into()], ..Dot::default() }, rows, table, ElementType::F32);
    let peaks = b.reduce(BinaryOp::Maximum, logits, &[1]);
    let peaks = b.broadcast(peaks, &[6, 16], &[0]);
    let shifted = b.binary(BinaryOp::Subtract, logits, peaks);
    let exponentials = b.unary(UnaryOp::Exponential, shifted);
    let sums = b.reduce(BinaryOp::Add, exponentials, &[1]);
    let logs = b.unary(UnaryOp::Log, sums);
    let losses = b.binary(BinaryOp::Multiply, logs, weights);
    let loss = b.reduce(BinaryOp::Add, losses, &[0]);
    let census = recognize(&whole(with_gradients(b.finish(&[loss, labels]))));
    assert_eq!((census.softmaxes, census.attentions), (1, 0));
}

#[test]
fn a_norm_scales_rows_by_the_root_of_their_squares() {
    let norms = |power: UnaryOp, root: UnaryOp, scaling: BinaryOp| {
        let mut b = Builder::new();
        let x = b.parameter(Type::new(&[4, 8], ElementType::F32));
        let powers = b.unary(power, x);
        let sums = b.reduce(BinaryOp::Add, powers, &[1]);
        let roots = b.unary(root, sums);
        let factors = b.broadcast(roots, &[4, 8], &[0]);
        let scaled = b.binary(scaling, x, factors);
        recognize(&whole(b.finish(&[scaled]))).norms
    };
    assert_eq!(norms(UnaryOp::Square, UnaryOp::Rsqrt, BinaryOp::Multiply), 1);
    assert_eq!(norms(UnaryOp::Square, UnaryOp::Sqrt, BinaryOp::Divide), 1);
    assert_eq!(norms(UnaryOp::Square, UnaryOp::Sqrt, BinaryOp::Multiply), 0);
    assert_eq!(norms(UnaryOp::Abs, UnaryOp::Rsqrt, BinaryOp::Multiply), 0);
}

#[test]
fn a_hoisted_mask_is_built_in_the_kernel() {
    let (form, mut b) = (Form { mask: Mask::Segments, ..PLAIN }, Builder::new());
    let [query, key, value, bias, segments] = arguments(&mut b, form.tokens);
    let operands =
        [b.fill_integer(0, Type::scalar(ElementType::I32)), query, key, value, bias, mask(&mut b, form, segments)];
    let region = |is_body: bool| {
        let mut inner = Builder::new();
        let [counter, inputs @ ..] = operands.map(|operand| inner.parameter(b.ty(operand)));
        let one = inner.fill_integer(1, inner.ty(counter));
        let outputs = match is_body {
            true => vec![inner.binary(BinaryOp::Add, counter, one), attend(&mut inner, form, inputs)[0]],
            false => vec![inner.compare(Comparison::Le, counter, one)],
        };
        inner.finish(&outputs)
    };
    let (regions, types) = (vec![region(false), region(true)], b.types(&operands[..2]));
    let last = b.node(Op::While, &operands, &types, regions, Attributes::EMPTY).get(1);
    let fused = fused(&whole(b.finish(&[last])));
    assert!(!stores_scores(&fused.main().body));
    assert!(matches!(kernels(&fused.main().body)[..], [Recognized { causal: true, .. }]));
}

#[test]
fn kernels_split_along_sequences_heads_and_queries() {
    for mask in [Mask::Segments, Mask::Bias] {
        for query in ["x _ _ _ _", "_ x _ _ _", "_ _ x _ _", "_ _ _ x _"] {
            let module = module(Mesh::new([("x", 2)]), step(Form { mask, ..PLAIN }), &[query], &[]);
            let partitioned = partitioned(&fused(&module), &cluster("tpu-v5p:2"));
            assert_agree(&partitioned, &module, 1e-4);
            assert_eq!(kernels(device_program(&partitioned)).len(), 3 + usize::from(mask == Mask::Bias), "{query}");
        }
    }
}

#[test]
fn the_summary_foretells_what_flash_saves() {
    let program = Program::new("step", print(&whole(step(Form { mask: Mask::Causal, tokens: 8192, ..PLAIN }))));
    let mut found = String::new();
    for chip in ["tpu-v5p:1", "h100:1"] {
        let [plain, flash] = [None, Some(AttentionMethod::Flash)].map(|attention| {
            let (cluster, strategy) = (Some(chip.into()), Some(Strategy::Propagate));
            let mut options = Options { cluster, strategy, memory: Some(3 << 30), ..Options::default() };
            options.model.attention = attention;
            plan(&program, &options).unwrap().summary
        });
        assert!(!plain.fits && flash.fits && flash.uncosted.is_empty());
        let foretold = plain.composites.as_ref().unwrap().flash.unwrap();
        let saved = plain.step_seconds - flash.step_seconds;
        assert!(foretold.fits && saved > 0.0 && (foretold.saved_seconds / saved - 1.0).abs() < 0.1, "{chip}");
        assert!(plain.to_string().contains("a device, and fit\n"));
        found = flash.to_string().lines().find(|line| line.starts_with("Found")).unwrap().into();
    }
    assert_snapshot!(found, @"Found     1 softmax, 0 norms, 1 attention (1 with gradients), as flash kernels");
}
