//! The options that describe a model's step.

use std::fmt;
use std::num::NonZeroUsize;
use std::str::FromStr;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::{Deserialize, Serialize};
use shardwright_graph::ElementType;
use shardwright_models::{AttentionMethod, Narrow, Parallel, Remat, Step, StepError, ValueName};
use strum::VariantNames;

/// The step of a built-in model or a `config.json`. Each field is the command-line option of the same name.
#[derive(Args, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[command(next_help_heading = "Model")]
pub struct ModelOptions {
    /// What the model does [default: train]
    #[arg(long, value_parser = one_of::<Step>(Step::VARIANTS))]
    pub step: Option<Step>,

    /// Sequences on all devices together [default: one for each device]
    #[arg(long, value_name = "N")]
    pub batch: Option<usize>,

    /// Tokens in a sequence, or in the cache of `decode` [default: 4096, or as many positions as the model has learned]
    #[arg(long, value_name = "N")]
    pub seq: Option<usize>,

    /// The type of activations, and of weights as they are used; `fp8` is bf16 with the layers' products in fp8 [default: bf16]
    #[arg(long, value_name = "T", value_parser = dtype())]
    pub dtype: Option<ElementType>,

    /// What the matrices are stored in, for steps other than `train` [default: as --dtype]
    #[arg(long, value_name = "T", value_parser = one_of::<Narrow>(Narrow::VARIANTS))]
    pub weight_dtype: Option<Narrow>,

    /// What the cache of `prefill` and `decode` is stored in [default: as --dtype]
    #[arg(long, value_name = "T", value_parser = one_of::<Narrow>(Narrow::VARIANTS))]
    pub cache_dtype: Option<Narrow>,

    /// Tokens in each sequence's cache on average, which is all that `decode` reads of it [default: all of --seq]
    #[arg(long, value_name = "N")]
    pub context: Option<usize>,

    /// The ways of each kind of parallelism, as in `dp=2,fsdp=64,tp=4,pp=1,cp=1,ep=1` [default: searched]
    #[arg(long, value_name = "KIND=N,...")]
    pub parallel: Option<Parallel>,

    /// Accumulate gradients over microbatches of N sequences for each data-parallel shard [default: searched; with pp, 1]
    #[arg(long, value_name = "N")]
    pub microbatch: Option<usize>,

    /// Layer groups in each pipeline stage [default: 1]
    #[arg(long, value_name = "N")]
    pub interleave: Option<NonZeroUsize>,

    /// The order of a pipeline's work: one of `list schedules`, or `FILE.toml` [default: 1f1b, or else interleaved]
    #[arg(long, value_name = "NAME")]
    pub schedule: Option<String>,

    /// What is recomputed: `auto`, `none`, `attention`, `full`, or all but the values `NAME,...` [default: auto]
    #[arg(long, value_name = "POLICY")]
    pub remat: Option<RematChoice>,

    /// Kept values that wait in host memory
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = one_of::<ValueName>(ValueName::VARIANTS))]
    pub offload: Vec<ValueName>,

    /// How attention is computed [default: flash for a model, and as it is written for StableHLO]
    #[arg(long, value_parser = one_of::<AttentionMethod>(AttentionMethod::VARIANTS))]
    pub attention: Option<AttentionMethod>,
}

/// The value of `--remat`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RematChoice {
    /// The policy that recomputes least among those that fit in memory.
    Auto,
    /// This policy.
    Fixed(Remat),
}

impl ModelOptions {
    /// The options of a saved plan, with those that are given here in their place.
    pub(crate) fn over(&self, saved: &Self, is_same_cluster: bool) -> Self {
        let step = self.step.or(saved.step);
        let training = if step.unwrap_or_default() == Step::Train { saved } else { &Self::default() };
        let parallel = self.parallel.or(saved.parallel.filter(|_| is_same_cluster));
        let piped = if parallel.is_some_and(|parallel| parallel.pp > 1) { saved } else { &Self::default() };
        let runs = |steps: &[Step]| steps.contains(&step.unwrap_or_default());
        Self {
            step,
            batch: self.batch.or(saved.batch),
            seq: self.seq.or(saved.seq),
            dtype: self.dtype.or(saved.dtype),
            weight_dtype: self.weight_dtype.or(saved.weight_dtype.filter(|_| !runs(&[Step::Train]))),
            cache_dtype: self.cache_dtype.or(saved.cache_dtype.filter(|_| runs(&[Step::Prefill, Step::Decode]))),
            context: self.context.or(saved.context.filter(|_| runs(&[Step::Decode]) && self.seq.is_none())),
            parallel,
            microbatch: self.microbatch.or(training.microbatch),
            interleave: self.interleave.or(piped.interleave),
            schedule: self.schedule.as_ref().or(piped.schedule.as_ref()).cloned(),
            remat: self.remat.as_ref().or(training.remat.as_ref()).cloned(),
            offload: if self.offload.is_empty() { &training.offload } else { &self.offload }.clone(),
            attention: self.attention.or(saved.attention),
        }
    }

    /// The number of pipeline stages.
    pub(crate) fn stages(&self) -> usize {
        self.parallel.map_or(1, |parallel| parallel.pp)
    }

    /// The number of layer groups in each stage.
    pub(crate) fn groups(&self) -> usize {
        self.interleave.map_or(1, NonZeroUsize::get)
    }

    /// The size of a microbatch in each shard of the batch, if there are microbatches.
    pub(crate) fn examples_in_microbatch(&self) -> Option<usize> {
        self.microbatch.or((self.stages() > 1).then_some(1))
    }

    /// The first option that is given and that an imported program cannot take.
    pub(crate) fn first_for_models(&self) -> Option<&'static str> {
        first_of([
            ("--step", self.step.is_some()),
            ("--batch", self.batch.is_some()),
            ("--seq", self.seq.is_some()),
            ("--dtype", self.dtype.is_some()),
            ("--weight-dtype", self.weight_dtype.is_some()),
            ("--cache-dtype", self.cache_dtype.is_some()),
            ("--context", self.context.is_some()),
            ("--parallel with more than pp", self.parallel.is_some_and(|parallel| parallel.devices() > parallel.pp)),
            ("--remat", self.remat.is_some()),
            ("--offload", !self.offload.is_empty()),
        ])
    }

    /// The first option that is given and is about gradients.
    pub(super) fn first_for_training(&self) -> Option<&'static str> {
        first_of([
            ("--microbatch", self.microbatch.is_some()),
            ("pp in --parallel", self.stages() > 1),
            ("--remat", self.remat.is_some()),
            ("--offload", !self.offload.is_empty()),
        ])
    }
}

impl FromStr for RematChoice {
    type Err = StepError;

    fn from_str(text: &str) -> Result<Self, StepError> {
        if text.trim() == "auto" { Ok(Self::Auto) } else { text.parse().map(Self::Fixed) }
    }
}

pub(super) fn first_of<const N: usize>(options: [(&'static str, bool); N]) -> Option<&'static str> {
    options.into_iter().find_map(|(name, is_given)| is_given.then_some(name))
}

fn dtype() -> impl TypedValueParser<Value = ElementType> {
    let names = PossibleValuesParser::new(["bf16", "f16", "f32", "f64", "fp8"]);
    names.try_map(|name| if name == "fp8" { Ok(Narrow::Fp8.element()) } else { name.parse() })
}

fn one_of<T>(names: &'static [&'static str]) -> impl TypedValueParser<Value = T>
where
    T: FromStr<Err: std::error::Error + fmt::Debug + Send + Sync> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(names).try_map(|name| name.parse::<T>())
}
