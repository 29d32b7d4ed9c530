//! Rotary embeddings. Older configs have `rope_theta` beside `rope_scaling`; newer ones have all in `rope_parameters`.

use serde_json::Value;

use super::keys::{Keys, Setting};
use super::notes::{Changes, Note};
use super::{Family, Result};
use crate::{Rope, RopeScaling};

/// The rotations of a model's two kinds of layer.
pub struct Rotations {
    pub full: Rope,
    pub sliding: Rope,
    /// What DeepSeek multiplies attention scores by in a long context; 1 in other families.
    pub score_factor: f64,
}

impl Rotations {
    /// Reads them for heads of which `width` elements, the value of `width_key`, may be rotated.
    pub fn read(
        family: Family,
        keys: &mut Keys,
        (width_key, width): (&str, usize),
        notes: &mut Vec<Note>,
    ) -> Result<Self> {
        let (base, context) = match family {
            Family::Llama => (1e4, 2048),
            Family::Mistral => (1e4, 131_072),
            Family::Mixtral | Family::Gemma3Text => (1e6, 131_072),
            Family::Qwen2 | Family::Qwen3 | Family::Qwen3Moe => (1e4, 32_768),
            Family::Gemma2 => (1e4, 8192),
            _ => (1e4, 4096),
        };
        let mut reader = Reader {
            family,
            notes,
            rope: Rope {
                base: keys.or("rope_theta", base)?,
                dims: width,
                interleaved: family == Family::DeepseekV3 && keys.or("rope_interleave", true)?,
                scaling: RopeScaling::None,
            },
            fraction: if family == Family::Nemotron { keys.or("partial_rotary_factor", 0.5)? } else { 1.0 },
            context: keys.or("max_position_embeddings", context)?,
            score_factor: 1.0,
        };
        let mut local = None;
        if family == Family::Gemma3Text {
            let global = reader.rope;
            let mut by_kind = keys.object("rope_parameters")?.unwrap_or_else(|| Keys::new(Default::default()));
            reader.rope.base = keys.or("rope_local_base_freq", 1e4)?;
            reader.apply(&mut by_kind, "sliding_attention")?;
            local = Some(std::mem::replace(&mut reader.rope, global));
            reader.apply(&mut by_kind, "full_attention")?;
            keys.take_back(by_kind);
            reader.apply(keys, "rope_scaling")?;
        } else if !reader.apply(keys, "rope_scaling")? {
            reader.apply(keys, "rope_parameters")?;
        }
        if reader.fraction > 1.0 {
            return Err(keys.invalid("partial_rotary_factor", reader.fraction, "at most 1"));
        }
        let dims = (width as f64 * reader.fraction) as usize;
        if dims == 0 || dims % 2 == 1 {
            return Err(keys.invalid(
                width_key,
                width,
                format!("such that its rotated part, now {dims}, is whole pairs"),
            ));
        }
        let full = Rope { dims, ..reader.rope };
        Ok(Self { full, sliding: local.unwrap_or(full), score_factor: reader.score_factor })
    }
}

/// The settings so far, which an object of parameters overrides.
struct Reader<'a> {
    family: Family,
    notes: &'a mut Vec<Note>,
    rope: Rope,
    fraction: f64,
    context: usize,
    score_factor: f64,
}

impl Reader<'_> {
    /// Applies the object under `key`, and says whether there was one.
    fn apply(&mut self, outer: &mut Keys, key: &str) -> Result<bool> {
        let Some(mut keys) = outer.object(key)? else { return Ok(false) };
        self.rope.base = keys.or("rope_theta", self.rope.base)?;
        if self.family == Family::Nemotron {
            self.fraction = keys.or("partial_rotary_factor", self.fraction)?;
        }
        let kind = keys.or("type", "default".to_owned())?;
        self.rope.scaling = match keys.or("rope_type", kind)?.as_str() {
            "default" => RopeScaling::None,
            "linear" => RopeScaling::Linear(keys.required("factor")?),
            "llama3" => self.llama3(&mut keys)?,
            "yarn" => self.yarn(&mut keys)?,
            "dynamic" => {
                keys.skip("factor");
                let text = format!(
                    "dynamic rope scaling is left out, which changes results beyond {} positions",
                    self.context
                );
                self.notes.push(Note { text, changes: Changes::Beyond(self.context) });
                RopeScaling::None
            }
            other => {
                return Err(keys.invalid(
                    "rope_type",
                    Value::from(other),
                    "one of default, linear, llama3, yarn, dynamic",
                ));
            }
        };
        outer.take_back(keys);
        Ok(true)
    }

    fn llama3(&self, keys: &mut Keys) -> Result<RopeScaling> {
        let (low, high) = (keys.required("low_freq_factor")?, keys.required("high_freq_factor")?);
        if high <= low {
            return Err(keys.invalid("high_freq_factor", high, format!("above `low_freq_factor`, which is {low}")));
        }
        Ok(RopeScaling::Llama3 {
            factor: keys.required("factor")?,
            low_freq_factor: low,
            high_freq_factor: high,
            original_context: keys.or("original_max_position_embeddings", self.context)?,
        })
    }

    fn yarn(&mut self, keys: &mut Keys) -> Result<RopeScaling> {
        let original_context = keys.or("original_max_position_embeddings", self.context)?;
        let implied = self.context as f64 / original_context as f64;
        let factor = keys.or("factor", implied)?;
        // YaRN (Peng et al., 2023) sharpens attention by the logarithm of the factor.
        let sharpening = |weight: f64| 1.0 + 0.1 * weight * libm::log(factor.max(1.0));
        let Weight(rotated) = keys.or("mscale", Weight(0.0))?;
        let Weight(whole) = keys.or("mscale_all_dim", Weight(0.0))?;
        if self.family == Family::DeepseekV3 {
            self.score_factor = sharpening(whole) * sharpening(whole);
        }
        let usual =
            if rotated > 0.0 && whole > 0.0 { sharpening(rotated) / sharpening(whole) } else { sharpening(1.0) };
        Ok(RopeScaling::Yarn {
            factor,
            beta_slow: keys.or("beta_slow", 1.0)?,
            beta_fast: keys.or("beta_fast", 32.0)?,
            original_context,
            truncate: keys.or("truncate", true)?,
            attention_factor: keys.or("attention_factor", usual)?,
        })
    }
}

/// A number for which zero means "unset".
struct Weight(f64);

impl Setting for Weight {
    const EXPECTED: &str = "a number that is not negative";

    fn from_json(value: &Value) -> Option<Self> {
        value.as_f64().filter(|&number| number >= 0.0).map(Self)
    }
}
