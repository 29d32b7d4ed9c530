//! Each rule against central differences.

use super::*;

/// Applies `write` to complex arguments, and mixes both parts of its result.
#[track_caller]
fn check_complex(shapes: &[&[usize]], write: impl FnOnce(&mut Builder, &[Value]) -> Value) {
    check(&shapes.iter().flat_map(|&shape| [shape; 2]).collect::<Vec<_>>(), |b, x| {
        let numbers: Vec<_> = x.chunks(2).map(|parts| b.binary(Complex, parts[0], parts[1])).collect();
        let result = write(b, &numbers);
        let [real, imaginary] = [UnaryOp::Real, UnaryOp::Imag].map(|part| b.unary(part, result));
        let imaginary = affine(b, imaginary, 0.7, 0.0);
        b.binary(Add, real, imaginary)
    });
}

fn random_window(random: &mut fastrand::Rng) -> WindowDim {
    let padding = PadDim { low: random.i64(-1..3), high: random.i64(0..3), interior: random.usize(0..2) };
    WindowDim {
        size: random.usize(1..4),
        stride: random.usize(1..4),
        dilation: random.usize(1..3),
        padding,
        reversed: false,
    }
}

/// `matrices`, with a heavy diagonal.
fn dominant(b: &mut Builder, matrices: Value) -> Value {
    let ty = b.ty(matrices);
    let [row, column] = [1, 2].map(|dim| b.op(Op::Iota(dim), &[], ty.with_element(I32)));
    let (is_diagonal, real) = (b.compare(Comparison::Eq, row, column), b.unary(UnaryOp::Real, matrices));
    let heavy = affine(b, real, 1.0, 5.0);
    let heavy = b.convert(heavy, ty.element());
    b.select(is_diagonal, heavy, matrices)
}

#[test]
fn unary_functions() {
    use UnaryOp::*;
    for &op in UnaryOp::VARIANTS.iter().filter(|op| !matches!(op, IsFinite | Not | Popcnt | CountLeadingZeros)) {
        let (scale, shift) = match op {
            Log | Sqrt | Rsqrt | Acosh | Lgamma | Digamma => (1.0, 2.5),
            BesselI1e => (30.0, 0.0),
            _ => (0.9, 0.0),
        };
        check(&[&[8]], |b, x| {
            let x = affine(b, x[0], scale, shift);
            b.unary(op, x)
        });
    }
    for op in [Abs, Sign, Sqrt, Rsqrt, Exponential, Log, Tanh, Sine, Asin, Acosh, Atanh] {
        check_complex(&[&[3]], |b, x| b.unary(op, x[0]));
    }
}

#[test]
fn binary_and_ternary_functions() {
    for op in [Add, Subtract, Multiply, Divide, Remainder, Maximum, Minimum, Atan2] {
        check(&[&[5], &[5]], |b, x| b.binary(op, x[0], x[1]));
    }
    check(&[&[3]], |b, x| b.binary(Maximum, x[0], x[0]));
    check(&[&[3], &[3]], |b, x| {
        let base = affine(b, x[0], 1.0, 2.0);
        b.binary(Power, base, x[1])
    });
    for op in [Polygamma, Zeta] {
        check(&[&[3]], |b, x| {
            let (order, x) = (b.fill_float(2.0, b.ty(x[0])), affine(b, x[0], 1.0, 2.0));
            b.binary(op, order, x)
        });
    }
    check_complex(&[&[2], &[2]], |b, x| b.binary(Divide, x[0], x[1]));
    check(&[&[4], &[4], &[4]], |b, x| b.op(Op::Fma, x, b.ty(x[0])));
    check(&[&[12], &[12], &[12]], |b, x| b.op(Op::Clamp, x, b.ty(x[1])));
    check(&[&[], &[12], &[]], |b, x| b.op(Op::Clamp, x, b.ty(x[1])));
    check(&[&[6], &[6]], |b, x| {
        let is_less = b.compare(Comparison::Lt, x[0], x[1]);
        b.select(is_less, x[0], x[1])
    });
    check(&[&[3], &[3]], |b, x| {
        let body = region(&[Type::scalar(F64); 2], |b, x| vec![b.binary(Atan2, x[0], x[1])]);
        apply(b, Op::Map, x, &[b.ty(x[0])], vec![body])[0]
    });
}

#[test]
fn moves() {
    check(&[&[3, 1, 2]], |b, x| b.broadcast(x[0], &[2, 2, 1, 2, 3], &[4, 1, 0]));
    check(&[&[2, 3, 4]], |b, x| b.transpose(x[0], &[1, 2, 0]));
    check(&[&[2, 3]], |b, x| b.op(Op::Reverse([1].into()), x, b.ty(x[0])));
    check(&[&[9]], |b, x| b.slice_dim(x[0], 0, SliceDim { start: 1, stride: 3 }, 2));
    let padding = [PadDim { low: -1, high: 2, interior: 1 }, PadDim { low: 1, high: -1, interior: 0 }];
    check(&[&[3, 2], &[]], |b, x| b.pad(x[0], x[1], &padding));
    check(&[&[2, 1], &[2, 3]], |b, x| b.concatenate(&[x[0], x[1], x[0]], 1));
    check(&[&[6], &[2]], |b, x| {
        let [one, two, far] = [1, 2, 9].map(|start| integers(b, &[], &[start]));
        let updated = b.dynamic_update_slice(x[0], x[1], &[far]);
        let slices = [one, two, far].map(|start| b.dynamic_slice(updated, &[start], &[3]));
        b.concatenate(&slices, 0)
    });
}

#[test]
fn gathers_and_scatters_with_repeated_and_stray_indices() {
    let (first, second) = (Dims::from([0]), Dims::from([1]));
    let rows = Indexing { window_dims: second, collapsed_dims: first, index_vector_dim: 1, ..Indexing::default() };
    for (index_map, values) in [(first, &[1, 7, 1, -1][..]), ([1, 0].into(), &[1, 2, 0, 2, 0, 5, -1, 0])] {
        let (indexing, shape) = (Intern::new(Indexing { index_map, ..rows }), [4, index_map.len()]);
        check(&[&[3, 3]], |b, x| {
            let indices = integers(b, &shape, values);
            b.op(Op::Gather(indexing), &[x[0], indices], Type::new(&[4, 2], F64))
        });
        for combiner in
            [Add, Subtract, Multiply, Maximum, Minimum].map(Combiner::Binary).into_iter().chain([Combiner::Replace])
        {
            check(&[&[3, 3], &[4, 2]], |b, x| {
                let indices = integers(b, &shape, values);
                b.op(Op::Scatter(indexing, combiner), &[x[0], indices, x[1]], b.ty(x[0]))
            });
        }
    }
}

#[test]
fn sort_and_top_k() {
    for result in 0..2 {
        check(&[&[4, 2], &[4, 2]], |b, x| {
            let order = region(&[Type::scalar(F64); 4], |b, x| vec![b.compare(Comparison::Gt, x[0], x[1])]);
            apply(b, Op::Sort { dimension: 0, stable: false }, x, &b.types(x), vec![order])[result]
        });
    }
    check(&[&[2, 5]], |b, x| apply(b, Op::TopK, x, &[F64, I32].map(|element| Type::new(&[2, 2], element)), vec![])[0]);
}

#[test]
fn dots() {
    check(&[&[2, 3, 2, 4], &[3, 2, 4, 2]], |b, x| b.dot(product([&[2], &[1]], [&[3, 1], &[2, 0]]), x[0], x[1], F64));
    for contracting in [[&[1][..], &[0]], [&[1], &[1]], [&[0], &[0]], [&[0], &[1]]] {
        let both = check(&[&[3, 3], &[3, 3]], |b, x| b.dot(product([&[], &[]], contracting), x[0], x[1], F64));
        assert_eq!(count(&both, "transpose"), 0);
    }
    let ragged = |shapes: &[&[usize]], dot, ragged_dim, group_dim, shape: &[usize]| {
        check(shapes, |b, x| {
            let (sizes, op) = (integers(b, &[3], &[1, 0, 3]), Intern::new(RaggedDot::new(dot, ragged_dim, group_dim)));
            b.op(Op::RaggedDot(op), &[x[0], x[1], sizes], Type::new(shape, F64))
        })
    };
    ragged(&[&[5, 2], &[3, 2, 4]], product([&[], &[]], [&[1], &[1]]), 0, Some(0), &[5, 4]);
    ragged(&[&[2, 5], &[5, 4]], product([&[], &[]], [&[1], &[0]]), 1, None, &[3, 2, 4]);
    ragged(&[&[4, 2, 3], &[4, 3, 2]], product([&[0], &[0]], [&[2], &[1]]), 0, None, &[4, 2, 2]);
}

#[test]
fn convolutions() {
    let mut random = fastrand::Rng::with_seed(0);
    for (feature_groups, batch_groups) in [(1, 1), (2, 1), (1, 2)].repeat(6) {
        let window = [(); 2].map(|()| WindowDim { reversed: random.bool(), ..random_window(&mut random) });
        let sizes = [
            [2 * batch_groups, 2 * feature_groups, 6, 7],
            [4, 2, window[0].size, window[1].size],
            [2, 4, window[0].count(6), window[1].count(7)],
        ];
        let [(input, inputs), (kernel, kernels), (output, outputs)] = sizes.map(|sizes| {
            let (mut dims, mut shape) = ([0, 1, 2, 3], [0; 4]);
            random.shuffle(&mut dims);
            dims.iter().zip(sizes).for_each(|(&dim, size)| shape[dim] = size);
            (Dims::from(dims), shape)
        });
        let op =
            Intern::new(Convolution { input, kernel, output, window: window.into(), precision: Default::default() });
        check(&[&inputs, &kernels], |b, x| b.op(Op::Convolution(op), x, Type::new(&outputs, F64)));
    }
}

#[test]
fn reductions_and_windows() {
    let mut random = fastrand::Rng::with_seed(0);
    let cumulative = WindowDim { size: 7, padding: PadDim { low: 6, ..PadDim::NONE }, ..WindowDim::POINT };
    for op in [Add, Multiply, Maximum, Minimum] {
        check(&[&[3, 2, 3]], |b, x| b.reduce(op, x[0], &[0, 2]));
        check(&[&[5, 2], &[]], |b, x| b.op(Op::Reduce([0].into(), Combiner::Binary(op)), x, Type::new(&[2], F64)));
        for dim in std::iter::repeat_with(|| random_window(&mut random)).take(6).chain([cumulative]) {
            check(&[&[7, 2]], |b, x| {
                let initial = if op == Add || op == Multiply { f64::from(op == Multiply) } else { 0.1 };
                let initial = b.fill_float(initial, Type::scalar(F64));
                let op = Op::ReduceWindow([dim, WindowDim::POINT].into(), Combiner::Binary(op));
                b.op(op, &[x[0], initial], Type::new(&[dim.count(7), 2], F64))
            });
        }
    }
    check(&[&[5], &[5]], |b, x| {
        let best = region(&[Type::scalar(F64); 4], |b, x| {
            let stays = b.compare(Comparison::Gt, x[0], x[2]);
            vec![b.select(stays, x[0], x[2]), b.select(stays, x[1], x[3])]
        });
        let least = b.fill_float(-9.0, Type::scalar(F64));
        apply(
            b,
            Op::Reduce([0].into(), Combiner::Region),
            &[x[0], x[1], least, least],
            &[Type::scalar(F64); 2],
            vec![best],
        )[1]
    });
    check(&[&[6], &[4], &[]], |b, x| {
        let select = region(&[Type::scalar(F64); 2], |b, x| vec![b.compare(Comparison::Ge, x[0], x[1])]);
        let dim =
            WindowDim { size: 3, stride: 2, padding: PadDim { low: 1, high: 2, interior: 0 }, ..WindowDim::POINT };
        apply(b, Op::SelectAndScatter([dim].into(), SUM), x, &[b.ty(x[0])], vec![select])[0]
    });
}

#[test]
fn fourier_transforms() {
    for kind in [FftKind::Fft, FftKind::Ifft] {
        check_complex(&[&[2, 3]], |b, x| b.op(Op::Fft(kind, 2), x, b.ty(x[0])));
    }
    for length in [4, 5] {
        check_complex(&[&[3, 3]], |b, x| b.op(Op::Fft(FftKind::Irfft, 2), x, Type::new(&[3, length], F64)));
        check_complex(&[&[2, length]], |b, x| {
            let real = b.unary(UnaryOp::Real, x[0]);
            b.op(Op::Fft(FftKind::Rfft, 2), &[real], b.ty(x[0]).with_size(1, 3))
        });
    }
}

#[test]
fn triangular_factors_and_systems() {
    for lower in [false, true] {
        check_complex(&[&[1, 3, 3]], |b, x| {
            let matrices = dominant(b, x[0]);
            b.op(Op::Cholesky { lower }, &[matrices], b.ty(matrices))
        });
    }
    for bits in 0..24 {
        let [left_side, lower, unit_diagonal] = [1, 2, 4].map(|bit| bits & bit != 0);
        let solve = TriangularSolve { left_side, lower, unit_diagonal, transpose: bits >= 8, conjugate: bits >= 16 };
        check_complex(&[&[1, 2, 2], if left_side { &[1, 2, 3] } else { &[1, 3, 2] }], |b, x| {
            let matrices = dominant(b, x[0]);
            b.op(Op::TriangularSolve(solve), &[matrices, x[1]], b.ty(x[1]))
        });
    }
}

#[test]
fn bf16_values_have_bf16_cotangents() {
    let both = check(&[&[2, 3], &[3, 2]], |b, x| {
        let [left, right] = [x[0], x[1]].map(|value| b.convert(value, BF16));
        let held = apply(b, Op::OptimizationBarrier, &[left, right], &b.types(&[left, right]), vec![]);
        b.dot(product([&[], &[]], [&[1], &[0]]), held[0], held[1], F32)
    });
    let body = &both.main().body;
    let dots = body.nodes().filter(|(_, node)| matches!(node.op, Op::Dot(_)));
    assert_eq!(dots.map(|(_, node)| body.ty(node.result()).element()).collect::<Vec<_>>(), [F32, BF16, BF16]);
    assert_eq!(count(&both, "optimization_barrier"), 2);
}

#[test]
fn a_stopped_gradient_is_zero_and_hides_what_has_no_derivative() {
    let source = program(&[&[2], &[2]], |b, x| {
        let unknown = b.binary(Zeta, x[1], x[1]);
        let constant = stop_gradient(b, unknown);
        b.binary(Add, x[0], constant)
    });
    let both = module(gradient(&source.main().body, &[0, 1], &Keep::default()).unwrap());
    let outputs = evaluate(&both, &random_inputs(&both, 0)).unwrap();
    assert_eq!([outputs[1].to_floats(), outputs[2].to_floats()], [[1.0; 2], [0.0; 2]]);
    assert_eq!(count(&both, "reshape") + count(&module(strip_marks(&source.main().body)), "reshape"), 0);
}

#[test]
fn the_checker_notices_a_jump() {
    let source = program(&[&[]], |b, x| b.unary(UnaryOp::Floor, x[0]));
    let one = Tensor::from_floats(Type::scalar(F64), [1.0]);
    assert!(!check_gradient(&source, &[0], &Keep::default(), &[one]).unwrap()[0].holds());
}
