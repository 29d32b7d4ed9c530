//! Steps with 8-bit numbers stay near what `transformers` gave in floats, and are not quite it.

use shardwright_graph::Op;
use shardwright_models::Narrow::{self, Fp8, Int8};

use super::*;

/// Grouped attention with windows, GPT-2's layout with biases, and latent attention with experts.
const CASES: [&str; 3] = ["gemma2", "gpt2", "deepseek_v3"];

#[test]
fn narrow_weights_give_what_the_floats_that_they_stand_for_give() {
    for (name, narrow) in CASES.into_iter().zip([Fp8, Int8, Int8]) {
        let case = Case::open(name);
        let (arrays, weights) = (case.model.weights(), case.model.quantize(case.weights.clone(), narrow).unwrap());
        let mut scales = weights[arrays.len()..].iter().map(Tensor::to_floats);
        let widen = |numbers: &Tensor| {
            if numbers.element() == F32 {
                return numbers.clone();
            }
            let (shape, scales) = (numbers.shape(), scales.next().unwrap());
            let summed = if name == "gpt2" { 1 } else { shape.len() - 1 };
            let inner: usize = shape[summed + 1..].iter().product();
            let scaled =
                |(at, number): (usize, f64)| number * scales[at / (shape[summed] * inner) * inner + at % inner];
            Tensor::from_floats(Type::new(shape, F32), numbers.to_floats().into_iter().enumerate().map(scaled))
        };
        let floats: Vec<_> = weights[..arrays.len()].iter().map(widen).collect();
        let logits = |weights: &[Tensor], weight_dtype, parallel| {
            let options = StepOptions { weight_dtype, ..options(&case, Step::Forward, Flash, parallel) };
            run(build(&case, &options), &[weights, &[case.expected("tokens")]].concat()).remove(0)
        };
        let expected = logits(&floats, None, "dp=1");
        for parallel in splits(&case) {
            assert_close(&logits(&weights, Some(narrow), parallel), &expected, &format!("{name}, {parallel}"));
        }
    }
}

/// The bounds are wide because these models are tiny and random, and a small error can change a token's experts.
#[test]
fn narrow_weights_and_caches_serve_nearly_the_same_logits() {
    for case in CASES.map(Case::open) {
        check_serving(&case, Int8, splits(&case)[0], 0.1);
        check_serving(&case, Int8, splits(&case)[1], 0.1);
        check_serving(&case, Fp8, splits(&case)[2], 0.35);
    }
}

#[test]
fn fp8_training_has_three_narrow_products_for_each_matrix_and_nearly_the_same_gradients() {
    for name in ["llama", "mixtral"] {
        let mut case = Case::open(name);
        // Rounding cannot change the experts of a token that visits them all.
        case.model.layers.iter_mut().flat_map(|layer| &mut layer.experts).for_each(|it| it.top_k = it.count);
        let (_, expected) = train(&case, build(&case, &options(&case, Step::Train, Flash, "dp=1")));
        let module =
            build(&case, &StepOptions { dtype: Fp8.element(), ..options(&case, Step::Train, Flash, splits(&case)[2]) });
        let (main, mut products) = (module.main().clone(), 0);
        main.body.walk(&mut |region, node| {
            let is_narrow = |at: usize| region.ty(node.operands[at]).element() == Fp8.element();
            products += usize::from(matches!(node.op, Op::Dot(_) | Op::RaggedDot(_)) && is_narrow(0) && is_narrow(1));
        });
        assert_eq!(products, 3 * 7, "{name}");
        let (_, gradients) = train(&case, module);
        let flat = |tensors: &[Tensor]| tensors.iter().flat_map(Tensor::to_floats).collect::<Vec<_>>();
        assert_near(&flat(&gradients), &flat(&expected), 0.3, name);
    }
}

/// Prefills all tokens but the last, and decodes that.
fn check_serving(case: &Case, narrow: Narrow, parallel: &str, most: f64) {
    let (tokens, logits) = (case.expected("tokens"), case.expected("logits"));
    let (known, weights) = (tokens.shape()[1] - 1, case.model.quantize(case.weights.clone(), narrow).unwrap());
    let options = |step, parallel| StepOptions {
        weight_dtype: Some(narrow),
        cache_dtype: Some(narrow),
        ..options(case, step, Flash, parallel)
    };
    let prefill = build(case, &StepOptions { seq: known, ..options(Step::Prefill, "dp=1") });
    let outputs = run(prefill, &[&weights[..], &[prompt(&tokens, known)]].concat());

    let decode = options(Step::Decode, parallel);
    let cache =
        outputs[1..].iter().zip(decode.cache(&case.model)).map(|(cache, (array, _))| with_room(cache, array.shape[2]));
    let position = Tensor::from_integers(Type::scalar(I32), [known as i128]);
    let outputs =
        run(build(case, &decode), &[weights, cache.collect(), vec![column(&tokens, known), position]].concat());
    assert_near(&outputs[0].to_floats(), &column(&logits, known).to_floats(), most, &format!("{narrow}, {parallel}"));
}

#[track_caller]
fn assert_near(got: &[f64], expected: &[f64], most: f64, what: &str) {
    let squares: f64 = got.iter().zip(expected).map(|(got, expected)| (got - expected).powi(2)).sum();
    let error = (squares / expected.iter().map(|value| value * value).sum::<f64>()).sqrt();
    assert!(got.len() == expected.len() && (1e-4..most).contains(&error), "{what}: a relative error of {error}");
}
