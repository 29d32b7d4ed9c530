//! The families that descend from Llama and share its keys.

use serde_json::Value;

use super::Family::{self, *};
use super::keys::{Index, Keys, Setting, depth};
use super::rope::Rotations;
use super::{Note, Result, experts};
use crate::{Activation, Architecture, Attention, AttentionKind, Latent, Layer, Mlp, Naming, Norm, NormKind};

pub fn read(family: Family, keys: &mut Keys, notes: &mut Vec<Note>) -> Result<Architecture> {
    let gemma = matches!(family, Gemma2 | Gemma3Text);
    keys.only("use_bidirectional_attention", false)?;
    keys.only("is_causal", true)?;
    let embed: usize = keys.required("hidden_size")?;
    let count = keys.required("num_hidden_layers")?;
    let count = depth(keys, "num_hidden_layers", count)?;
    let mlp = mlp(family, keys)?;
    let (attention, rotated) = match family {
        DeepseekV3 => latent_attention(keys)?,
        _ => grouped_attention(family, keys, embed)?,
    };
    let rotations = Rotations::read(family, keys, rotated, notes)?;
    let windows = windows(family, keys, count)?;
    let experts = experts::of_layers(family, keys, count, mlp.width)?;
    let layer = |(window, experts): (Option<usize>, _)| Layer {
        window,
        rope: Some(if window.is_some() { rotations.sliding } else { rotations.full }),
        experts,
    };
    Ok(Architecture {
        naming: if family == Mixtral { Naming::Mixtral } else { Naming::Llama },
        vocab: size(family, keys, "vocab_size", 262_208)?,
        embed,
        embed_scale: if gemma { (embed as f64).sqrt() } else { 1.0 },
        learned_positions: None,
        tied_embeddings: keys.or("tie_word_embeddings", gemma)?,
        logit_cap: match family {
            Gemma2 | Gemma3Text => keys.nullable("final_logit_softcapping", (family == Gemma2).then_some(30.0))?,
            _ => None,
        },
        norm: match family {
            Nemotron => Norm { kind: NormKind::Layer, one_centred: true, epsilon: keys.or("norm_eps", 1e-5)? },
            _ => {
                let epsilon = keys.or("rms_norm_eps", if family == Mixtral { 1e-5 } else { 1e-6 })?;
                Norm { kind: NormKind::Rms, one_centred: gemma, epsilon }
            }
        },
        post_norms: gemma,
        attention: Attention { scale: attention.scale * rotations.score_factor, ..attention },
        mlp,
        layers: windows.into_iter().zip(experts).map(layer).collect(),
    })
}

/// A main size, which only Gemma 3 may leave out, as its published configs do.
fn size(family: Family, keys: &mut Keys, key: &str, in_gemma3: usize) -> Result<usize> {
    if family == Gemma3Text { keys.or(key, in_gemma3) } else { keys.required(key) }
}

fn mlp(family: Family, keys: &mut Keys) -> Result<Mlp> {
    Ok(Mlp {
        width: keys.required("intermediate_size")?,
        activation: match family {
            Gemma2 | Gemma3Text => {
                keys.skip("hidden_act");
                keys.or("hidden_activation", Activation::GeluTanh)?
            }
            Nemotron => keys.or("hidden_act", Activation::ReluSquared)?,
            _ => keys.or("hidden_act", Activation::Silu)?,
        },
        gated: family != Nemotron,
        bias: matches!(family, Llama | Nemotron) && keys.or("mlp_bias", false)?,
    })
}

/// The attention, and the key and value of the width that is rotated.
fn grouped_attention(family: Family, keys: &mut Keys, embed: usize) -> Result<(Attention, (&'static str, usize))> {
    let heads = size(family, keys, "num_attention_heads", 8)?;
    let usual_kv_heads = match family {
        Mistral | Mixtral => 8,
        Qwen2 | Qwen3 => 32,
        Qwen3Moe | Gemma2 | Gemma3Text => 4,
        _ => heads,
    };
    let kv_heads = keys.nullable("num_key_value_heads", Some(usual_kv_heads))?.unwrap_or(heads);
    keys.divide(("num_attention_heads", heads), ("num_key_value_heads", kv_heads))?;
    let head_dim = match (keys.optional("head_dim")?, family) {
        (Some(width), _) => width,
        (None, Qwen3) => 128,
        (None, Gemma2 | Gemma3Text) => 256,
        (None, _) => keys.divide(("hidden_size", embed), ("num_attention_heads", heads))?,
    };
    let variance = match family {
        Gemma2 | Gemma3Text => keys.or("query_pre_attn_scalar", 256.0)?,
        _ => head_dim as f64,
    };
    let bias = !matches!(family, Mistral | Mixtral | Qwen2) && keys.or("attention_bias", false)?;
    let attention = Attention {
        heads,
        head_dim,
        kind: AttentionKind::Grouped { kv_heads, qk_norm: matches!(family, Qwen3 | Qwen3Moe | Gemma3Text) },
        scale: variance.sqrt().recip(),
        score_cap: if family == Gemma2 { keys.nullable("attn_logit_softcapping", Some(50.0))? } else { None },
        qkv_bias: bias || family == Qwen2,
        out_bias: bias,
    };
    Ok((attention, ("head_dim", head_dim)))
}

/// As [`grouped_attention`], for DeepSeek.
fn latent_attention(keys: &mut Keys) -> Result<(Attention, (&'static str, usize))> {
    let heads: usize = keys.required("num_attention_heads")?;
    let rotated: usize = keys.or("qk_rope_head_dim", 64)?;
    let head_dim = keys.or("qk_nope_head_dim", 128usize)? + rotated;
    keys.only("num_key_value_heads", heads)?;
    // `transformers` writes these two, and works them out again when it reads.
    keys.skip("head_dim");
    keys.skip("qk_head_dim");
    let latent = Latent {
        query_rank: keys.nullable("q_lora_rank", Some(1536))?,
        kv_rank: keys.or("kv_lora_rank", 512)?,
        value_dim: keys.or("v_head_dim", 128)?,
        // `rms_norm_eps` does not reach these norms.
        norm: Norm { kind: NormKind::Rms, one_centred: false, epsilon: 1e-6 },
    };
    let bias = keys.or("attention_bias", false)?;
    let attention = Attention {
        heads,
        head_dim,
        kind: AttentionKind::Latent(latent),
        scale: (head_dim as f64).sqrt().recip(),
        score_cap: None,
        qkv_bias: bias,
        out_bias: bias,
    };
    Ok((attention, ("qk_rope_head_dim", rotated)))
}

/// Each layer's sliding window.
fn windows(family: Family, keys: &mut Keys, count: usize) -> Result<Vec<Option<usize>>> {
    let window = match family {
        Qwen2 | Qwen3 | Qwen3Moe if !keys.or("use_sliding_window", false)? => {
            keys.skip("sliding_window");
            keys.skip("max_window_layers");
            None
        }
        Llama | Nemotron | DeepseekV3 => return Ok(vec![None; count]),
        _ => keys.nullable("sliding_window", (family != Mixtral).then_some(4096))?,
    };
    let (first, period) = match family {
        Qwen2 | Qwen3 => (keys.or("max_window_layers", Index(28))?.0, usize::MAX),
        Gemma2 => (0, 2),
        Gemma3Text => (0, keys.or("sliding_window_pattern", 6)?),
        Mistral => (0, usize::MAX),
        _ => return Ok(vec![window; count]),
    };
    let Some(Sliding(listed)) = keys.optional("layer_types")? else {
        return Ok((0..count).map(|layer| window.filter(|_| layer >= first && (layer + 1) % period != 0)).collect());
    };
    if listed.len() != count {
        let expected = format!("as long as `num_hidden_layers`, which is {count}");
        return Err(keys.invalid("layer_types", format!("a list of {}", listed.len()), expected));
    }
    if window.is_none() && listed.contains(&true) {
        return Err(keys.invalid("sliding_window", "off", "set, since `layer_types` has sliding layers"));
    }
    Ok(listed.into_iter().map(|slides| window.filter(|_| slides)).collect())
}

/// Whether each layer has a sliding window.
struct Sliding(Vec<bool>);

impl Setting for Sliding {
    const EXPECTED: &str = r#"a list of "full_attention" and "sliding_attention""#;

    fn from_json(value: &Value) -> Option<Self> {
        let slides = |kind: &Value| match kind.as_str()? {
            "sliding_attention" => Some(true),
            "full_attention" => Some(false),
            _ => None,
        };
        value.as_array()?.iter().map(slides).collect::<Option<_>>().map(Self)
    }
}
