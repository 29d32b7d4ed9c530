//! The weights and the cache of a model: their names, shapes and logical axes.

use shardwright_graph::{ElementType, Layout, Type};

use crate::Logical::{Batch, Embed, Expert, Heads, Sequence, Vocab, Whole};
use crate::stacks::{Stack, loops};
use crate::{Architecture, AttentionKind, AxisMapping, Experts, Layer, Logical, Mlp, Naming, NormKind, ValueName};

/// A weight, or a part of the key-value cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Array {
    /// A weight's name in a Hugging Face checkpoint. Each slice in it, as in `model.layers.[0:32].mlp.up_proj.weight`,
    /// is a leading dimension that stacks the checkpoint's tensors with those numbers.
    pub name: String,
    /// Those dimensions, then the checkpoint's. Only GPT-2's `c_attn` differs: its last is reshaped to `[3, -1]`.
    pub shape: Vec<usize>,
    /// What each dimension means.
    pub dims: Vec<Logical>,
    pub(crate) part: Part,
    pub(crate) is_bias: bool,
    /// Whether it holds the scales of the narrow array of its part.
    pub(crate) is_scale: bool,
    /// The first layer of its stack.
    pub(crate) layer: Option<usize>,
}

/// What an array is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Embedding,
    Positions,
    FinalNorm,
    Logits,
    AttentionNorm,
    AttentionPostNorm,
    MlpNorm,
    MlpPostNorm,
    QueryKeyValue,
    Query,
    Key,
    Value,
    Out,
    QueryNorm,
    KeyNorm,
    QueryDown,
    KeyValueDown,
    KeyValueUp,
    Gate,
    Up,
    Down,
    Router,
    RouterCorrection,
    ExpertGate,
    ExpertUp,
    ExpertDown,
}

/// A size and its meaning.
type Dim = (usize, Logical);

/// Collects the arrays of the model, one scope at a time.
struct Catalog<'a> {
    model: &'a Architecture,
    arrays: Vec<Array>,
    stack: Option<Stack>,
}

impl Array {
    /// Its type, with `element`.
    pub fn ty(&self, element: ElementType) -> Type {
        Type::new(&self.shape, element)
    }

    /// How `mapping` splits it.
    pub fn layout(&self, mapping: &AxisMapping) -> Layout {
        mapping.layout(&self.shape, &self.dims)
    }

    /// The first layer of its stack, unless it is outside the layers.
    pub fn first_layer(&self) -> Option<usize> {
        self.layer
    }

    /// For a matrix of a layer, the named value that its product gives or leads to.
    pub fn gives(&self) -> Option<ValueName> {
        Some(match self.part {
            _ if self.is_bias || self.is_scale => return None,
            Part::QueryKeyValue | Part::Query | Part::QueryDown => ValueName::Query,
            Part::Key | Part::KeyValueDown | Part::KeyValueUp => ValueName::Key,
            Part::Value => ValueName::Value,
            Part::Out => ValueName::OutProj,
            Part::Gate | Part::Up | Part::ExpertGate | Part::ExpertUp => ValueName::MlpIn,
            Part::Down | Part::ExpertDown => ValueName::MlpOut,
            _ => return None,
        })
    }

    /// Whether training changes it by its gradient. A router's correction bias has none.
    pub fn is_trained(&self) -> bool {
        self.part != Part::RouterCorrection
    }
}

impl Architecture {
    /// The weights, in the order that [`forward`](crate::forward()) takes them.
    pub fn weights(&self) -> Vec<Array> {
        let mut catalog = Catalog { model: self, arrays: Vec::new(), stack: None };
        let table = [(self.vocab, Vocab), (self.embed, Embed)];
        catalog.add(Part::Embedding, catalog.spell("model.embed_tokens.weight", "wte.weight"), &table);
        if let Some(rows) = self.learned_positions {
            let name = catalog.spell("model.embed_positions.weight", "wpe.weight");
            catalog.add(Part::Positions, name, &[(rows, Whole), (self.embed, Embed)]);
        }
        for stack in loops(&self.layers).concat() {
            catalog.stack = Some(stack);
            catalog.layer(&self.layers[stack.first]);
        }
        catalog.stack = None;
        catalog.norm(Part::FinalNorm, catalog.spell("model.norm", "ln_f"), self.embed, self.norm.kind);
        if !self.tied_embeddings {
            catalog.add(Part::Logits, "lm_head.weight", &table);
        }
        catalog.arrays
    }

    /// The number of weights, with tied ones counted once.
    pub fn parameter_count(&self) -> u64 {
        let elements =
            |array: &Array| array.shape.iter().fold(1, |count: u64, &size| count.saturating_mul(size as u64));
        self.weights().iter().map(elements).fold(0, u64::saturating_add)
    }

    /// The key-value cache for `batch` sequences of up to `length` tokens, in the order that
    /// [`forward`](crate::forward()) takes it. Each array is `[layers, batch, length, heads, width]`. Latent attention
    /// keeps one head: the compressed vector, then the rotated part of the keys. A layer with a window keeps only
    /// that many tokens, each at its position modulo the window.
    pub fn cache(&self, batch: usize, length: usize) -> Vec<Array> {
        let mut catalog = Catalog { model: self, arrays: Vec::new(), stack: None };
        for stack in loops(&self.layers).concat() {
            catalog.stack = Some(stack);
            let length = self.layers[stack.first].window.map_or(length, |window| window.min(length));
            let dims = |heads, width| [(batch, Batch), (length, Sequence), (heads, Heads(heads)), (width, Whole)];
            match self.attention.kind {
                AttentionKind::Grouped { kv_heads, .. } => {
                    catalog.add(Part::Key, "cache.keys", &dims(kv_heads, self.attention.head_dim));
                    catalog.add(Part::Value, "cache.values", &dims(kv_heads, self.attention.head_dim));
                }
                AttentionKind::Latent(latent) => {
                    let width = latent.kv_rank + self.layers[stack.first].rotated_dims();
                    catalog.add(Part::Key, "cache.latents", &dims(1, width));
                }
            }
        }
        catalog.arrays
    }
}

impl Layer {
    pub(crate) fn rotated_dims(&self) -> usize {
        self.rope.map_or(0, |rope| rope.dims)
    }
}

impl Catalog<'_> {
    fn layer(&mut self, layer: &Layer) {
        let Architecture { embed, norm, post_norms, mlp, .. } = *self.model;
        self.norm(Part::AttentionNorm, self.spell("input_layernorm", "ln_1"), embed, norm.kind);
        self.attention(layer);
        if post_norms {
            self.norm(Part::AttentionPostNorm, "post_attention_layernorm", embed, norm.kind);
            self.norm(Part::MlpNorm, "pre_feedforward_layernorm", embed, norm.kind);
            self.norm(Part::MlpPostNorm, "post_feedforward_layernorm", embed, norm.kind);
        } else {
            self.norm(Part::MlpNorm, self.spell("post_attention_layernorm", "ln_2"), embed, norm.kind);
        }
        match layer.experts {
            Some(experts) => self.experts(experts),
            None => self.mlp("mlp", mlp),
        }
    }

    fn attention(&mut self, layer: &Layer) {
        let (attention, embed) = (self.model.attention, (self.model.embed, Embed));
        let (width, bias) = (attention.head_dim, attention.qkv_bias);
        let heads = |count: usize, width: usize| (count * width, Heads(count));
        let queries = heads(attention.heads, width);
        let mut context = queries;
        match attention.kind {
            AttentionKind::Grouped { kv_heads, qk_norm } => {
                if self.model.naming == Naming::Gpt2 && kv_heads == attention.heads {
                    self.linear(Part::QueryKeyValue, "attn.c_attn", embed, &[(3, Whole), queries], bias);
                } else {
                    self.linear(Part::Query, "self_attn.q_proj", embed, &[queries], bias);
                    self.linear(Part::Key, "self_attn.k_proj", embed, &[heads(kv_heads, width)], bias);
                    self.linear(Part::Value, "self_attn.v_proj", embed, &[heads(kv_heads, width)], bias);
                }
                if qk_norm {
                    self.norm(Part::QueryNorm, "self_attn.q_norm", width, self.model.norm.kind);
                    self.norm(Part::KeyNorm, "self_attn.k_norm", width, self.model.norm.kind);
                }
            }
            AttentionKind::Latent(latent) => {
                if let Some(rank) = latent.query_rank {
                    self.linear(Part::QueryDown, "self_attn.q_a_proj", embed, &[(rank, Whole)], bias);
                    self.norm(Part::QueryNorm, "self_attn.q_a_layernorm", rank, latent.norm.kind);
                    self.linear(Part::Query, "self_attn.q_b_proj", (rank, Embed), &[queries], false);
                } else {
                    self.linear(Part::Query, "self_attn.q_proj", embed, &[queries], false);
                }
                let (rank, rotated) = (latent.kv_rank, layer.rotated_dims());
                self.linear(
                    Part::KeyValueDown,
                    "self_attn.kv_a_proj_with_mqa",
                    embed,
                    &[(rank + rotated, Whole)],
                    bias,
                );
                self.norm(Part::KeyNorm, "self_attn.kv_a_layernorm", rank, latent.norm.kind);
                let expanded = heads(attention.heads, width - rotated + latent.value_dim);
                self.linear(Part::KeyValueUp, "self_attn.kv_b_proj", (rank, Embed), &[expanded], false);
                context = heads(attention.heads, latent.value_dim);
            }
        }
        self.linear(Part::Out, self.spell("self_attn.o_proj", "attn.c_proj"), context, &[embed], attention.out_bias);
    }

    fn mlp(&mut self, scope: &str, mlp: Mlp) {
        let (embed, hidden) = ((self.model.embed, Embed), (mlp.width, Logical::Mlp));
        if mlp.gated {
            self.linear(Part::Gate, &format!("{scope}.gate_proj"), embed, &[hidden], mlp.bias);
        }
        self.linear(Part::Up, &format!("{scope}.{}", self.spell("up_proj", "c_fc")), embed, &[hidden], mlp.bias);
        self.linear(Part::Down, &format!("{scope}.{}", self.spell("down_proj", "c_proj")), hidden, &[embed], mlp.bias);
    }

    fn experts(&mut self, experts: Experts) {
        let (scope, [gate, up, down]) = match self.model.naming {
            Naming::Mixtral => ("block_sparse_moe", ["w1", "w3", "w2"]),
            Naming::Llama | Naming::Gpt2 => ("mlp", ["gate_proj", "up_proj", "down_proj"]),
        };
        let (embed, hidden) = ((self.model.embed, Embed), (experts.width, Logical::Mlp));
        self.add(Part::Router, &format!("{scope}.gate.weight"), &[(experts.count, Whole), embed]);
        if experts.correction_bias {
            self.add(
                Part::RouterCorrection,
                &format!("{scope}.gate.e_score_correction_bias"),
                &[(experts.count, Whole)],
            );
        }
        let all = Stack { first: 0, step: 1, count: experts.count };
        let matrices = [
            (Part::ExpertGate, gate, hidden, embed),
            (Part::ExpertUp, up, hidden, embed),
            (Part::ExpertDown, down, embed, hidden),
        ];
        for (part, name, output, input) in matrices.into_iter().skip(usize::from(!self.model.mlp.gated)) {
            self.add(part, &format!("{scope}.experts.{all}.{name}.weight"), &[(experts.count, Expert), output, input]);
        }
        if let Some(width) = experts.shared_width {
            self.mlp(&format!("{scope}.shared_experts"), Mlp { width, bias: false, ..self.model.mlp });
        }
    }

    fn linear(&mut self, part: Part, name: &str, input: Dim, output: &[Dim], bias: bool) {
        let dims = if self.model.naming == Naming::Gpt2 { [&[input], output] } else { [output, &[input]] };
        self.add(part, &format!("{name}.weight"), &dims.concat());
        if bias {
            // Vectors are too small to be worth FSDP's gathers.
            let dims: Vec<_> =
                output.iter().map(|&(size, dim)| (size, if dim == Embed { Whole } else { dim })).collect();
            self.add(part, &format!("{name}.bias"), &dims);
        }
    }

    fn norm(&mut self, part: Part, name: &str, width: usize, kind: NormKind) {
        self.add(part, &format!("{name}.weight"), &[(width, Whole)]);
        if kind == NormKind::Layer {
            self.add(part, &format!("{name}.bias"), &[(width, Whole)]);
        }
    }

    fn add(&mut self, part: Part, name: &str, dims: &[Dim]) {
        let layers = self.stack.map(|stack| (stack.count, Logical::Layer));
        let (shape, dims) = layers.iter().chain(dims).copied().unzip();
        let is_bias = name.ends_with(".bias");
        let name = match self.stack {
            Some(stack) => format!("{}.{stack}.{name}", self.spell("model.layers", "h")),
            None => name.to_owned(),
        };
        self.arrays.push(Array {
            name,
            shape,
            dims,
            part,
            is_bias,
            is_scale: false,
            layer: self.stack.map(|stack| stack.first),
        });
    }

    fn spell(&self, usual: &'static str, gpt2: &'static str) -> &'static str {
        if self.model.naming == Naming::Gpt2 { gpt2 } else { usual }
    }
}
