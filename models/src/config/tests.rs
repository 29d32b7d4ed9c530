use insta::assert_snapshot;
use serde_json::{Value, json};

use super::*;

fn said(config: &Config) -> String {
    config.notes.iter().map(Note::to_string).collect::<Vec<_>>().join("\n")
}

/// The notes or the error for a built-in model's config with some keys changed. `"absent"` removes a key.
fn check(name: &str, changes: Value) -> String {
    let mut config: Value = serde_json::from_str(Builtin::named(name).unwrap().json).unwrap();
    let keys = config.as_object_mut().unwrap();
    keys.extend(changes.as_object().unwrap().clone());
    keys.retain(|_, value| value != "absent");
    Config::parse(&config.to_string()).map_or_else(|error| format!("error: {error}"), |config| said(&config))
}

#[test]
fn builtins_use_all_their_keys() {
    for model in BUILTINS {
        assert_eq!(check(model.name, json!({})), "", "{}", model.name);
    }
}

#[test]
fn near_misses_get_a_suggestion() {
    for (typed, meant) in [
        ("llama-3.1-70b", Some("llama3.1-70b")),
        ("meta-llama/Meta-Llama-3.1-405B-Instruct", Some("llama3.1-405b")),
        ("lama2-7b", Some("llama2-7b")),
        ("mixtral", Some("mixtral-8x7b")),
        ("deepseek-v3", Some("deepseek3-671b")),
        ("llama2-7b.mlir", None),
        ("step", None),
        ("", None),
    ] {
        assert_eq!(Builtin::nearest(typed).map(|model| model.name), meant, "{typed}");
    }
    assert_snapshot!(Config::builtin("gtp2").unwrap_err(), @"no built-in model is named `gtp2`; did you mean `gpt2`?");
}

#[test]
fn a_byte_order_mark_and_crlf_are_accepted() {
    let saved = format!("\u{feff}{}", BUILTINS[0].json.replace('\n', "\r\n"));
    assert_eq!(Config::parse(&saved).unwrap(), Config::builtin(BUILTINS[0].name).unwrap());
}

#[test]
fn errors_name_their_cause() {
    let errors = [
        check("llama2-7b", json!({"model_type": "bert"})),
        check("llama2-7b", json!({"model_type": "absent"})),
        check("llama2-7b", json!({"hidden_size": "absent"})),
        check("llama2-7b", json!({"hidden_size": "4096"})),
        check("llama2-7b", json!({"num_attention_heads": 0})),
        check("llama2-7b", json!({"num_key_value_heads": 5})),
        check("llama2-7b", json!({"num_hidden_layers": 1000000})),
        check("llama2-7b", json!({"hidden_size": 16777216, "intermediate_size": 16777216})),
        check("llama2-7b", json!({"head_dim": 7})),
        check("llama2-7b", json!({"hidden_act": "mish"})),
        check("llama2-7b", json!({"rope_scaling": {"type": "longrope"}})),
        check("llama2-7b", json!({"rope_parameters": {"rope_type": "linear"}})),
        check("qwen3-32b", json!({"layer_types": ["full_attention"]})),
        check("mixtral-8x7b", json!({"num_experts_per_tok": 9})),
        check("mixtral-8x7b", json!({"num_experts": 4})),
        check("deepseek3-671b", json!({"scoring_func": "softmax"})),
        check("deepseek3-671b", json!({"topk_group": 9})),
        check("gemma3-12b", json!({"use_bidirectional_attention": true})),
        check("gpt2", json!({"scale_attn_by_inverse_layer_idx": true})),
        check("gpt2", json!({"model_type": "gemma3", "text_config": {}})),
    ];
    assert_snapshot!(errors.join("\n"), @r#"
    error: unknown model family `bert`; `model_type` may be llama, mistral, mixtral, qwen2, qwen3, qwen3_moe, gemma2, gemma3, gemma3_text, gpt2, nemotron, deepseek_v3
    error: the config has no `model_type`
    error: the config has no `hidden_size`
    error: `hidden_size` is "4096", but must be a whole number from 1 to 16777216
    error: `num_attention_heads` is 0, but must be a whole number from 1 to 16777216
    error: `num_key_value_heads` is 5, but must be a divisor of `num_attention_heads`, which is 32
    error: `num_hidden_layers` is 1000000, but must be at most 4096
    error: the config's sizes multiply to a tensor of more than 2^50 elements
    error: `head_dim` is 7, but must be such that its rotated part, now 7, is whole pairs
    error: `hidden_act` is "mish", but must be one of silu, swish, gelu, gelu_new, gelu_fast, gelu_pytorch_tanh, relu, relu2
    error: `rope_scaling.rope_type` is "longrope", but must be one of default, linear, llama3, yarn, dynamic
    error: the config has no `rope_parameters.factor`
    error: `layer_types` is a list of 1, but must be as long as `num_hidden_layers`, which is 64
    error: `num_experts_per_tok` is 9, but must be at most `num_local_experts`, which is 8
    error: `num_experts` is 4, but must be 8, since it is another name for `num_local_experts`
    error: `scoring_func` is "softmax", but must be "sigmoid": no other value is supported
    error: `topk_group` is 9, but must be from 1, to hold `num_experts_per_tok` experts, to `n_group`, which is 8
    error: `use_bidirectional_attention` is true, but must be false: no other value is supported
    error: `scale_attn_by_inverse_layer_idx` is true, but must be false: no other value is supported
    error: the config has no `text_config.hidden_size`
    "#);
}

#[test]
fn what_the_graph_leaves_out_is_said() {
    let notes = [
        check("gpt2", json!({"attn_pdrop": 0.1, "embd_pdrop": 0.0, "summary_first_dropout": 0.1, "n_ctx": 1024})),
        check("deepseek3-671b", json!({"num_nextn_predict_layers": 1, "quantization_config": {"fmt": "e4m3"}})),
        check("llama2-7b", json!({"sliding_window": 128, "num_key_value_head": 8, "use_cache": true})),
        check("llama2-7b", json!({"rope_scaling": {"type": "dynamic", "factor": 2.0, "alpha": 3}})),
        check("llama2-7b", json!({"architectures": ["LlamaForSequenceClassification"]})),
    ];
    assert_snapshot!(notes.join("\n"), @r#"
    dropout is left out (`attn_pdrop`)
    multi-token prediction is left out (`num_nextn_predict_layers`)
    quantization is left out: weights have the step's element type (`quantization_config`)
    ignoring `sliding_window`, `num_key_value_head`, which this llama model does not use
    dynamic rope scaling is left out, which changes results beyond 4096 positions
    ignoring `rope_scaling.alpha`, which this llama model does not use
    the model is built with a language-model head (`architectures`)
    "#);
}

#[test]
fn the_multimodal_wrapper_gives_its_text_model() {
    let wrapper = json!({
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "boi_token_index": 255999,
        "vision_config": {"hidden_size": 1152},
        "text_config": {
            "model_type": "gemma3_text", "hidden_size": 3840, "intermediate_size": 15360, "num_hidden_layers": 48,
            "num_attention_heads": 16, "num_key_value_heads": 8, "sliding_window": 1024,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    });
    let config = Config::parse(&wrapper.to_string()).unwrap();
    assert_eq!(config.architecture, Config::builtin("gemma3-12b").unwrap().architecture);
    assert_eq!(said(&config), "the vision tower is left out (`vision_config`)");
}
