//! What a step is asked to be.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use shardwright_graph::ElementType;
use strum::{Display, EnumString, IntoStaticStr, VariantNames};

use crate::{Parallel, StepError};

/// Everything about a step but its model.
#[derive(Clone, Debug, PartialEq)]
pub struct StepOptions {
    /// What it does.
    pub step: Step,
    /// The sequences on all devices together.
    pub batch: usize,
    /// The tokens in each; for [`Step::Decode`], the room in the cache.
    pub seq: usize,
    /// The type of activations, and of weights as they are used. `f8E4M3FN` is bf16 with the layers' products in fp8.
    pub dtype: ElementType,
    /// What the matrices are stored in, if not in `dtype`. Training has no such weights.
    pub weight_dtype: Option<Narrow>,
    /// What the cache is stored in, if not in `dtype`.
    pub cache_dtype: Option<Narrow>,
    /// For [`Step::Decode`], the tokens in each sequence's cache on average, if it is not full.
    pub context: Option<usize>,
    /// How it is split.
    pub parallel: Parallel,
    /// The sequences that each shard of the batch takes at a time in training, if not all of its own.
    pub microbatch: Option<usize>,
    /// What training recomputes.
    pub remat: Remat,
    /// The values that training keeps in host memory, whatever `remat` says.
    pub offload: Vec<ValueName>,
    /// How attention is computed.
    pub attention: AttentionMethod,
}

/// What a model does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString, VariantNames, Serialize, Deserialize)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Step {
    /// One update of the weights.
    #[default]
    Train,
    /// The cache of whole sequences, and the logits of their last tokens.
    Prefill,
    /// One more token for each sequence in a cache.
    Decode,
    /// The logits of every token.
    Forward,
}

/// A format of one byte for each number, with scales beside the numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames, Serialize, Deserialize)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Narrow {
    /// Integers from -127 to 127.
    Int8,
    /// `f8E4M3FN`.
    Fp8,
}

/// How attention is computed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, EnumString, VariantNames, Serialize, Deserialize)]
#[strum(serialize_all = "lowercase")]
pub enum AttentionMethod {
    /// By kernels that never store the scores.
    #[default]
    Flash,
    /// By plain ops.
    Unfused,
}

/// What the backward pass computes again. It parses from, and displays as, `none`, `attention`, `full` or `NAME,...`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Remat {
    /// Nothing.
    None,
    /// The scores of unfused attention.
    Attention,
    /// All but each layer's input and these values.
    AllBut(Vec<ValueName>),
    /// Each layer, from its input.
    Full,
}

/// A value of each layer that can be kept for the backward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr, VariantNames, Serialize, Deserialize)]
#[strum(serialize_all = "snake_case")]
pub enum ValueName {
    /// The residual stream as it enters.
    LayerInput,
    /// The queries.
    Query,
    /// The keys.
    Key,
    /// The values.
    Value,
    /// What attention gives, before its projection.
    Context,
    /// What that projection gives.
    OutProj,
    /// What the MLP's first projections give.
    MlpIn,
    /// What its last gives.
    MlpOut,
}

impl StepOptions {
    /// The number of microbatches in a training step.
    pub fn microbatches(&self) -> usize {
        self.microbatch.map_or(1, |each| self.batch / (each * self.parallel.batch_shards()))
    }

    /// The tokens that one step works through.
    pub fn tokens(&self) -> u64 {
        self.batch as u64 * self.new_tokens() as u64
    }

    /// Those of one sequence.
    pub fn new_tokens(&self) -> usize {
        if self.step == Step::Decode { 1 } else { self.seq }
    }
}

impl Remat {
    /// The usual policies, from the least recomputation to the most.
    pub fn ladder(attention: AttentionMethod) -> Vec<Self> {
        use ValueName::*;
        let mut policies = vec![Self::None];
        policies.extend((attention == AttentionMethod::Unfused).then_some(Self::Attention));
        let kept: [&[_]; 3] =
            [&[Query, Key, Value, Context, OutProj, MlpIn, MlpOut], &[Query, Key, Value, Context, OutProj], &[Context]];
        policies.extend(kept.map(|names| Self::AllBut(names.to_vec())));
        policies.push(Self::Full);
        policies
    }
}

impl FromStr for Remat {
    type Err = StepError;

    fn from_str(text: &str) -> Result<Self, StepError> {
        let name = |name: &str| name.trim().parse().map_err(|_| StepError::UnknownPolicy(name.trim().into()));
        Ok(match text.trim() {
            "none" => Self::None,
            "attention" => Self::Attention,
            "full" => Self::Full,
            names => Self::AllBut(names.trim_end_matches(',').split(',').map(name).collect::<Result<_, _>>()?),
        })
    }
}

impl fmt::Display for Remat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("none"),
            Self::Attention => f.write_str("attention"),
            Self::AllBut(names) => f.write_str(&names.iter().map(<&str>::from).collect::<Vec<_>>().join(",")),
            Self::Full => f.write_str("full"),
        }
    }
}
