//! Shrunk models of each family give what `transformers` gave on the same weights. `../record.py` made the recordings.

mod case;
mod checkpoints;
mod narrow;

use shardwright_graph::ElementType::{F32, I32};
use shardwright_graph::eval::Tensor;
use shardwright_graph::{Module, Type};
use shardwright_models::AttentionMethod::{self, Flash, Unfused};
use shardwright_models::{BUILTINS, Config, Remat, Step, StepOptions, step};

use case::{Case, assert_close, run};

macro_rules! cases {
    ($($name:ident),*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn both_spellings_of_the_config_agree() {
                let case = Case::open(stringify!($name));
                assert_eq!(case.model, case.resaved());
            }

            #[test]
            fn logits() {
                check_logits(&Case::open(stringify!($name)));
            }

            #[test]
            fn prefill_and_decode() {
                check_serving(&Case::open(stringify!($name)));
            }

            #[test]
            fn gradients() {
                check_training(&Case::open(stringify!($name)));
            }
        }
    )*};
}

cases! { llama, llama_biased, mistral, mixtral, qwen2, qwen3, qwen3_moe, gemma2, gemma3, gpt2, nemotron }
cases! { deepseek_v3, deepseek_v3_plain }

#[test]
fn builtins_have_the_parameter_counts_of_transformers() {
    let counts: serde_json::Value = serde_json::from_str(include_str!("../recorded/parameters.json")).unwrap();
    for model in BUILTINS {
        let ours = Config::parse(model.json).unwrap().architecture.parameter_count();
        assert_eq!(counts[model.name], ours, "{}", model.name);
    }
}

fn check_logits(case: &Case) {
    let inputs = [&case.weights[..], &[case.expected("tokens")]].concat();
    for attention in [Flash, Unfused] {
        for parallel in splits(case) {
            let outputs = run(build(case, &options(case, Step::Forward, attention, parallel)), &inputs);
            assert_close(&outputs[0], &case.expected("logits"), &format!("{attention:?}, {parallel}"));
        }
    }
}

fn check_serving(case: &Case) {
    let (tokens, logits) = (case.expected("tokens"), case.expected("logits"));
    let length = tokens.shape()[1];
    for parallel in splits(case) {
        let prefill = build(case, &options(case, Step::Prefill, Flash, parallel));
        let outputs = run(prefill, &[&case.weights[..], std::slice::from_ref(&tokens)].concat());
        assert_close(&outputs[0], &column(&logits, length - 1), &format!("prefill, {parallel}"));

        let known = length - 3;
        let prefill = build(case, &StepOptions { seq: known, ..options(case, Step::Prefill, Flash, "dp=1") });
        let mut outputs = run(prefill, &[&case.weights[..], &[prompt(&tokens, known)]].concat());
        let decode = build(case, &options(case, Step::Decode, Flash, parallel));
        for (cache, array) in outputs[1..].iter_mut().zip(case.model.cache(tokens.shape()[0], length)) {
            *cache = with_room(cache, array.shape[2]);
        }
        for at in known..length {
            let position = Tensor::from_integers(Type::scalar(I32), [at as i128]);
            outputs = run(decode.clone(), &[&case.weights, &outputs[1..], &[column(&tokens, at), position]].concat());
            assert_close(&outputs[0], &column(&logits, at), &format!("decode at {at}, {parallel}"));
        }
    }
}

fn check_training(case: &Case) {
    let [whole, sequences, other] = splits(case);
    check_gradients(case, options(case, Step::Train, Flash, whole));
    check_gradients(case, StepOptions { microbatch: Some(2), ..options(case, Step::Train, Unfused, whole) });
    check_gradients(case, StepOptions { remat: Remat::Full, ..options(case, Step::Train, Flash, sequences) });
    check_gradients(case, StepOptions { remat: Remat::Attention, ..options(case, Step::Train, Unfused, other) });
}

fn check_gradients(case: &Case, options: StepOptions) {
    let (loss, gradients) = train(case, build(case, &options));
    assert_close(&loss, &case.expected("loss"), &format!("loss, {options:?}"));
    let expected = case.model.weights().into_iter().zip(case.gradients()).filter(|(array, _)| array.is_trained());
    for (gradient, (array, expected)) in gradients.iter().zip(expected) {
        assert_close(gradient, &expected, &format!("{}, {options:?}", array.name));
    }
}

/// The loss, and the gradients of the trained weights. After the first step, Adam's mean is a tenth of the clipped one.
fn train(case: &Case, module: Module) -> (Tensor, Vec<Tensor>) {
    let main = module.main().clone();
    let state = main.body.parameters().iter().skip(case.weights.len()).map(|&value| Tensor::zeros(main.body.ty(value)));
    let mut inputs: Vec<_> = case.weights.iter().cloned().chain(state).collect();
    *inputs.last_chunk_mut().unwrap() = ["tokens", "targets"].map(|name| case.expected(name));
    let outputs = run(module, &inputs);
    let output = |name: &str| &outputs[main.results.iter().position(|port| port.name == Some(name.into())).unwrap()];

    let scale = 10.0 * output("gradient_norm").to_floats()[0].max(1.0);
    let gradients = case.model.weights().into_iter().filter(|array| array.is_trained()).map(|array| {
        let mean = output(&format!("adam.mean.{}", array.name));
        Tensor::from_floats(mean.ty(), mean.to_floats().iter().map(|x| scale * x))
    });
    (output("loss").clone(), gradients.collect())
}

/// One device, and two meshes of eight.
fn splits(case: &Case) -> [&'static str; 3] {
    ["dp=1", "fsdp=2,cp=2,tp=2", if case.has_experts() { "dp=2,ep=2,tp=2" } else { "dp=2,tp=4" }]
}

fn options(case: &Case, step: Step, attention: AttentionMethod, parallel: &str) -> StepOptions {
    let ([batch, seq], parallel) = (case.expected("tokens").shape().try_into().unwrap(), parallel.parse().unwrap());
    let (microbatch, remat, offload) = (None, Remat::None, Vec::new());
    StepOptions {
        step,
        batch,
        seq,
        dtype: F32,
        weight_dtype: None,
        cache_dtype: None,
        context: None,
        parallel,
        microbatch,
        remat,
        offload,
        attention,
    }
}

fn build(case: &Case, options: &StepOptions) -> Module {
    step(&case.model, options).unwrap().module
}

/// `cache` with room for `length` tokens. Decoding must mask or overwrite what fills that room.
fn with_room(cache: &Tensor, length: usize) -> Tensor {
    let (values, width) = (cache.to_floats(), cache.shape()[3] * cache.shape()[4]);
    let pad = |row: &[f64]| [row, &vec![7.0; length * width - row.len()]].concat();
    Tensor::from_floats(cache.ty().with_size(2, length), values.chunks(cache.shape()[2] * width).flat_map(pad))
}

/// `tokens[:, :known]`.
fn prompt(tokens: &Tensor, known: usize) -> Tensor {
    let ids = tokens.to_integers();
    Tensor::from_integers(
        tokens.ty().with_size(1, known),
        ids.chunks(tokens.shape()[1]).flat_map(|row| &row[..known]).copied(),
    )
}

/// `tensor[:, at:at + 1]`.
fn column(tensor: &Tensor, at: usize) -> Tensor {
    let width: usize = tensor.shape()[2..].iter().product();
    let values = tensor.to_floats();
    let column = values.chunks(width).skip(at).step_by(tensor.shape()[1]).flatten().copied();
    Tensor::from_floats(tensor.ty().with_size(1, 1), column)
}
