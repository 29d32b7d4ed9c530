//! What a `config.json` says that the graph leaves out, and which results that changes.

use std::fmt;

use serde_json::Value;
use wildmatch::WildMatch;

use super::keys::Keys;
use crate::Step;

/// Keys about tokenizing, initializing, generating or saving, and others that leave the graph as it is.
const INERT: &str = "_* *_token_id *_token_index *_version *.js_config dtype torch_dtype use_cache cache_implementation \
    initializer_range pretraining_tp ep_size n_ctx summary_* task_specific_params reorder_and_upcast_attn id2label \
    label2id return_dict output_attentions output_hidden_states gradient_checkpointing mm_tokens_per_image \
    is_llama_config sliding_window_size router_aux_loss_coef aux_loss_alpha seq_aux max_length temperature top_k top_p";

/// Parts of a model that we leave out, after the keys that switch them on.
const LEFT_OUT: [(&str, &str, Changes); 8] = [
    ("*_dropout *_pdrop", "dropout is left out", Changes::Training),
    ("router_jitter_noise", "the router's noise is left out", Changes::Training),
    ("output_router_logits", "the load-balancing loss is left out", Changes::Training),
    ("num_nextn_predict_layers num_mtp_layers", "multi-token prediction is left out", Changes::Training),
    ("vision_config", "the vision tower is left out", Changes::Nothing),
    ("quantization_config", "quantization is left out: weights have the step's element type", Changes::All),
    ("auto_map", "the model's own code is not read: the graph is that of its `model_type`", Changes::All),
    ("architectures", "the model is built with a language-model head", Changes::All),
];

/// Something that a `config.json` says and the graph leaves out. It displays as one sentence.
#[derive(Clone, Debug, PartialEq)]
pub struct Note {
    pub(super) text: String,
    pub(super) changes: Changes,
}

/// The steps whose results differ from those of `transformers`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Changes {
    Nothing,
    Training,
    /// Those with more positions than this.
    Beyond(usize),
    All,
}

impl Note {
    /// Whether `step`, on sequences of `seq` tokens, gives other numbers than the model that is described.
    pub fn changes(&self, step: Step, seq: usize) -> bool {
        match self.changes {
            Changes::Nothing => false,
            Changes::Training => step == Step::Train,
            Changes::Beyond(positions) => seq > positions,
            Changes::All => true,
        }
    }
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// One note for each part that is left out, and one for the keys that mean nothing to this family.
pub fn on_leftovers(model_type: &str, keys: &Keys) -> Vec<Note> {
    let mut left = keys.leftovers();
    left.retain(|(path, value)| is_on(value) && !matches(INERT, path) && !is_language_model(path, value));
    let mut take = |patterns: &str| {
        let paths = left.extract_if(.., |(path, _)| matches(patterns, path));
        let quoted: Vec<String> = paths.map(|(path, _)| format!("`{}`", path.escape_debug())).collect();
        (!quoted.is_empty()).then(|| quoted.join(", "))
    };
    let part = |(keys, text, changes)| Some(Note { text: format!("{text} ({})", take(keys)?), changes });
    let mut notes: Vec<Note> = LEFT_OUT.into_iter().filter_map(part).collect();
    let ignored = take("*").map(|keys| format!("ignoring {keys}, which this {model_type} model does not use"));
    notes.extend(ignored.map(|text| Note { text, changes: Changes::Nothing }));
    notes
}

/// Whether one of the space-separated `patterns` matches the path's last key, or all of it.
fn matches(patterns: &str, path: &str) -> bool {
    let last = path.rsplit('.').next().unwrap_or(path);
    patterns.split(' ').map(WildMatch::new).any(|pattern| pattern.matches(last) || pattern.matches(path))
}

fn is_on(value: &Value) -> bool {
    !(value.is_null() || value == false || value.as_f64() == Some(0.0))
}

/// Whether this is the list of `transformers` classes, and all of them predict tokens.
fn is_language_model(path: &str, classes: &Value) -> bool {
    let predicts =
        |class: &Value| class.as_str().is_some_and(|name| matches("*CausalLM *LMHeadModel *Generation", name));
    matches("architectures", path) && classes.as_array().is_some_and(|classes| classes.iter().all(predicts))
}
