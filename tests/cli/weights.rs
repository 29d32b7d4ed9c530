//! `run --weights`, on the recordings of `transformers`.

use std::fs;
use std::path::Path;

use insta::assert_snapshot;
use safetensors::SafeTensors;
use serde_json::Map;
use shardwright::graph::eval::{Tensor, Tolerance, compare};
use shardwright::graph::{ElementType, Type};
use shardwright::write_arrays;

use crate::{command, programs, transcript};

const RECORDED: &str = "../../../models/tests/recorded";

fn tensor(file: &Path, name: &str, element: ElementType) -> Tensor {
    let bytes = fs::read(programs().join(file)).unwrap();
    let view = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
    Tensor::from_bytes(Type::new(view.shape(), element), view.data()).unwrap()
}

fn recorded(name: &str, element: ElementType) -> Tensor {
    tensor(&Path::new(RECORDED).join("gpt2/expected.safetensors"), name, element)
}

/// The logits that the shrunk GPT-2 gives for `tokens`, or else the transcript.
fn check(options: &str, tokens: Tensor, element: ElementType) -> Result<Tensor, String> {
    let folder = tempfile::tempdir().unwrap();
    let [inputs, output] = ["in.npz", "out.safetensors"].map(|name| folder.path().join(name));
    write_arrays(&inputs, &[("tokens".into(), tokens)]).unwrap();
    let mut run = command(&format!("run {RECORDED}/gpt2 {options}").replace('@', RECORDED));
    let said = transcript(run.arg("--inputs").arg(inputs).arg("-o").arg(&output));
    if output.exists() { Ok(tensor(&output, "out0", element)) } else { Err(said.replace(RECORDED, "@")) }
}

#[test]
fn a_checkpoint_gives_the_logits_of_transformers() {
    let (tokens, expected) = (recorded("tokens", ElementType::I32), recorded("logits", ElementType::F32));
    for options in ["--weights @/gpt2/model.safetensors", "--weights @/gpt2 --parallel fsdp=4,tp=2"] {
        let logits = check(&format!("{options} --dtype f32"), tokens.clone(), ElementType::F32).unwrap();
        compare(&logits, &expected, Tolerance::new(2e-5, 1e-4)).unwrap();
    }
    let as_stored = check("--weights @/gpt2", tokens, ElementType::BF16).unwrap();
    compare(&as_stored.convert(ElementType::F32), &expected, Tolerance::new(0.15, 0.0)).unwrap();
}

#[test]
fn wrong_weights_and_tokens_are_named() {
    let error = |options, id| {
        let tokens = Tensor::from_integers(Type::new(&[1, 2], ElementType::I32), [1, id]);
        check(options, tokens, ElementType::F32).unwrap_err()
    };
    let errors = [error("--weights @/llama", 2), error("--weights @", 2), error("--weights @/gpt2", 24)];
    assert_snapshot!(errors.concat(), @r#"
    status 2
    stderr:
    error: cannot take the weights from @/llama: it has no tensor `wte.weight`
    status 2
    stderr:
    error: cannot take the weights from @: it has no file named model*.safetensors
    status 2
    stderr:
    error: the tokens include 24, but the model's vocabulary is 0 to 23
    "#);
}

#[test]
fn a_checkpoint_never_runs_with_dropped_tokens() {
    let tokens = recorded("tokens", ElementType::I32);
    let error = check("--weights @/gpt2 --step prefill --parallel ep=2", tokens, ElementType::F32).unwrap_err();
    assert!(error.contains("--weights applies only to steps that drop no token"), "{error}");
}

#[test]
fn what_the_graph_leaves_out_is_an_error_where_it_changes_numbers() {
    let folder = tempfile::tempdir().unwrap();
    let config = fs::read_to_string(programs().join(RECORDED).join("llama/config.json")).unwrap();
    let dynamic = r#"{"rope_scaling": {"rope_type": "dynamic", "factor": 2}, "max_position_embeddings": 4}"#;
    for (keys, allowed, refused) in [
        (r#"{"attention_dropout": 0.1}"#, "run . --seq 4 --step forward", "run . --seq 4"),
        (dynamic, "run . --seq 4 --step forward", "run . --seq 8 --step forward"),
        (r#"{"auto_map": {"AutoModel": "own.Model"}}"#, "plan . --seq 4", "run . --seq 4 --step forward"),
    ] {
        let [mut config, keys] = [&*config, keys].map(|text| serde_json::from_str::<Map<_, _>>(text).unwrap());
        config.extend(keys);
        fs::write(folder.path().join("config.json"), serde_json::to_string(&config).unwrap()).unwrap();
        let [allowed, refused] = [allowed, refused].map(|line| transcript(command(line).current_dir(&folder)));
        assert!(allowed.starts_with("status 0") && allowed.contains("warning: "), "{allowed}");
        assert!(refused.starts_with("status 2") && refused.contains("would not be this model's"), "{refused}");
    }
}
