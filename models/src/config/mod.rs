//! Hugging Face's `config.json`, read as `transformers` reads it.
//!
//! A model's main sizes must be given, since a default there would plan some other model. Other settings take the
//! defaults of their family. No setting is dropped in silence: each is used, known to leave the graph alone, refused,
//! or named in [`Config::notes`].

mod builtin;
mod decoder;
mod experts;
mod gpt2;
mod keys;
mod notes;
mod rope;
#[cfg(test)]
mod tests;

use strum::VariantNames;

use crate::Architecture;
pub use builtin::{BUILTINS, Builtin};
use keys::Keys;
pub use notes::Note;

/// A model, and what its `config.json` says that the graph leaves out.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// What the model computes.
    pub architecture: Architecture,
    /// What it leaves out.
    pub notes: Vec<Note>,
}

/// Why a `config.json` or a name gives no model.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    /// The text is not a JSON object.
    #[error("not a valid config.json: {0}")]
    Json(#[from] serde_json::Error),
    /// No built-in model has this name.
    #[error("no built-in model is named `{name}`; {}", builtin::advice(name))]
    UnknownName {
        /// The name as given.
        name: String,
    },
    /// The `model_type` is not one that we build.
    #[error("unknown model family `{0}`; `model_type` may be {all}", all = Family::VARIANTS.join(", "))]
    UnknownFamily(String),
    /// A key that has no safe default is absent.
    #[error("the config has no `{0}`")]
    Missing(String),
    /// A value is of the wrong kind, out of range, or one that we do not build.
    #[error("`{key}` is {found}, but must be {expected}")]
    Invalid {
        /// The key, with those of the objects around it.
        key: String,
        /// Its value.
        found: String,
        /// What would be accepted.
        expected: String,
    },
    /// The sizes are each in range, but not their product.
    #[error("the config's sizes multiply to a tensor of more than 2^50 elements")]
    TooLarge,
}

impl Config {
    /// Reads the text of a `config.json`.
    pub fn parse(text: &str) -> Result<Self> {
        let mut keys = Keys::new(serde_json::from_str(text.trim_start_matches('\u{feff}'))?);
        let model_type: String = keys.required("model_type")?;
        let family = model_type.parse().map_err(|_| ConfigError::UnknownFamily(model_type.clone()))?;
        let mut notes = Vec::new();
        let architecture = match family {
            Family::Gpt2 => gpt2::read(&mut keys)?,
            Family::Gemma3 => language_model(&mut keys, &mut notes)?,
            _ => decoder::read(family, &mut keys, &mut notes)?,
        };
        check_size(&architecture)?;
        notes.extend(notes::on_leftovers(&model_type, &keys));
        Ok(Self { architecture, notes })
    }
}

type Result<T> = std::result::Result<T, ConfigError>;

/// The values of `model_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
enum Family {
    Llama,
    Mistral,
    Mixtral,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Gemma2,
    Gemma3,
    Gemma3Text,
    Gpt2,
    Nemotron,
    DeepseekV3,
}

/// The text model within Gemma 3's multimodal wrapper.
fn language_model(keys: &mut Keys, notes: &mut Vec<Note>) -> Result<Architecture> {
    let mut text = keys.object("text_config")?.ok_or_else(|| keys.missing("text_config"))?;
    text.only("model_type", "gemma3_text")?;
    let mut architecture = decoder::read(Family::Gemma3Text, &mut text, notes)?;
    architecture.tied_embeddings = keys.or("tie_word_embeddings", architecture.tied_embeddings)?;
    keys.take_back(text);
    Ok(architecture)
}

/// Keeps counts of elements and bytes, which later passes multiply further, well within 64 bits.
fn check_size(model: &Architecture) -> Result<()> {
    let experts = model.layers.iter().filter_map(|layer| layer.experts);
    let widths = experts.map(|experts| experts.count * experts.width + experts.shared_width.unwrap_or(0));
    let widest = widths.fold(model.mlp.width.max(model.attention.heads * model.attention.head_dim), usize::max);
    match widest.checked_mul(model.embed * model.layers.len()) {
        Some(elements) if elements <= 1 << 50 => Ok(()),
        _ => Err(ConfigError::TooLarge),
    }
}
