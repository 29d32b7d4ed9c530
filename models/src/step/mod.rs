//! A model's steps as whole modules: training, prefill, decode and a plain forward pass.

mod adamw;
mod fp8;
mod loss;
mod options;
mod signature;
mod train;

use shardwright_graph::{ElementType, Located, Module, Type};
use shardwright_rewrite::{GradError, MicrobatchError};
use strum::VariantNames;

pub use self::options::{AttentionMethod, Narrow, Remat, Step, StepOptions, ValueName};
use self::signature::Signature;
use crate::Logical::{Batch, ResidualSequence, Sequence, Vocab};
use crate::{Architecture, Inputs, Settings, forward};

/// The most elements that a step's activations may have, so that counts of their bytes stay within 64 bits.
const MOST_ELEMENTS: f64 = (1u64 << 56) as f64;
/// Training and prefill give each shard of experts room for its even share of the tokens, times this.
const EXPERT_CAPACITY: f64 = 1.25;
/// With at most this many tokens in a shard of the batch, routing is too uneven for that, and there is room for all.
const FEW_TOKENS: usize = 256;

/// What [`step`] gives.
#[derive(Clone, Debug)]
pub struct BuiltStep {
    /// The step, annotated for its mesh.
    pub module: Module,
    /// The matrix FLOPs of all devices without recomputation, with causal attention counted half.
    pub model_flops: f64,
}

/// Why a step cannot be built, or its options not read.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it all")]
pub enum StepError {
    #[error("`{0}` is not a kind of parallelism; the kinds are dp, fsdp, tp, cp, ep and pp")]
    UnknownKind(String),
    #[error("`{0}` is there twice")]
    RepeatedKind(String),
    #[error("`{0}` has no positive size, as in `tp=8`")]
    Ways(String),
    #[error("`{0}` names no value; give auto, none, attention or full, or some of {names}", names = ValueName::VARIANTS.join(", "))]
    UnknownPolicy(String),

    #[error("ep={0} splits experts, but this model has none; give those ways to fsdp")]
    NoExperts(usize),
    #[error("the {size} {what} are not a multiple of {arithmetic}")]
    Indivisible { what: &'static str, size: usize, arithmetic: String },
    #[error("{0} must be at least 1")]
    Zero(&'static str),
    #[error("--seq {seq} is more than the {learned} positions that this model has learned")]
    Positions { seq: usize, learned: usize },
    #[error("{batch} sequences of {seq} tokens are too many for one step")]
    TooLarge { batch: usize, seq: usize },
    #[error("a model computes in bf16, f16, f32, f64 or fp8, and not in {0}")]
    Dtype(ElementType),
    #[error("{option} applies only to --step {steps}")]
    OtherStep { option: &'static str, steps: &'static str },
    #[error("--context {context} is more than the cache holds; raise --seq, which is {seq}")]
    Context { context: usize, seq: usize },
    #[error(transparent)]
    Microbatch(#[from] MicrobatchError),
    #[error(transparent)]
    Gradient(#[from] Located<GradError>),
}

/// Builds a step of `model`. `docs/models.md` lists the arguments and results of each.
pub fn step(model: &Architecture, options: &StepOptions) -> Result<BuiltStep, StepError> {
    check(model, options)?;
    let settings = Settings {
        compute: options.compute(),
        context: options.context,
        flash: options.attention == AttentionMethod::Flash,
        axes: options.parallel.mapping(),
        expert_capacity: options.expert_capacity(),
    };
    let mut signature = Signature::new(settings.axes);
    let model_flops = match options.step {
        Step::Train => train::train(&mut signature, model, options, &settings)?,
        Step::Prefill | Step::Decode | Step::Forward => infer(&mut signature, model, options, &settings),
    };
    let mut main = signature.finish();
    if options.has_fp8_products() {
        main.body = fp8::narrow_products(&main.body);
    }
    Ok(BuiltStep { module: Module::new(options.parallel.mesh(), main), model_flops })
}

impl StepOptions {
    /// The step's [`Settings::expert_capacity`].
    pub fn expert_capacity(&self) -> Option<f64> {
        let shard_tokens = self.tokens() as usize / self.parallel.batch_shards();
        (self.step != Step::Forward && shard_tokens > FEW_TOKENS).then_some(EXPERT_CAPACITY)
    }

    /// Into how many tiles the loss of a training step is cut.
    pub fn loss_tiles(&self, model: &Architecture) -> usize {
        // A stage keeps what its forward pass computes until the backward pass, so there tiles would save nothing.
        if self.parallel.pp > 1 {
            1
        } else {
            loss::tiles(model, self.parallel, [self.batch / self.microbatches(), self.seq])
        }
    }
}

/// Refuses the `options` that [`step`] would, without building anything.
pub fn check(model: &Architecture, options: &StepOptions) -> Result<(), StepError> {
    let StepOptions { step, batch, seq, dtype, microbatch, context, .. } = *options;
    let sizes = [
        ("--batch", batch),
        ("--seq", seq),
        ("--microbatch", microbatch.unwrap_or(1)),
        ("--context", context.unwrap_or(1)),
    ];
    if let Some((option, _)) = sizes.into_iter().find(|&(_, size)| size == 0) {
        return Err(StepError::Zero(option));
    }
    let misplaced = [
        ("--weight-dtype", "prefill, decode or forward", options.weight_dtype.is_some() && step == Step::Train),
        (
            "--cache-dtype",
            "prefill or decode",
            options.cache_dtype.is_some() && matches!(step, Step::Train | Step::Forward),
        ),
        ("--context", "decode", context.is_some() && step != Step::Decode),
    ];
    if let Some((option, steps, _)) = misplaced.into_iter().find(|&(.., is_misplaced)| is_misplaced) {
        return Err(StepError::OtherStep { option, steps });
    }
    if let Some(context) = context.filter(|&context| context > seq) {
        return Err(StepError::Context { context, seq });
    }
    if !matches!(options.compute(), ElementType::BF16 | ElementType::F16 | ElementType::F32 | ElementType::F64) {
        return Err(StepError::Dtype(dtype));
    }
    if let Some(learned) = model.learned_positions.filter(|&learned| seq > learned) {
        return Err(StepError::Positions { seq, learned });
    }
    // Scores count even under flash attention, whose decomposition holds them.
    let widest =
        (model.vocab.max(model.mlp.width * model.layers.len()) as f64).max(seq as f64 * model.attention.heads as f64);
    if batch as f64 * seq as f64 * widest > MOST_ELEMENTS {
        return Err(StepError::TooLarge { batch, seq });
    }
    options.parallel.check(model, options)
}

/// Adds a step without gradients, and gives its model FLOPs.
fn infer(main: &mut Signature, model: &Architecture, options: &StepOptions, settings: &Settings) -> f64 {
    let StepOptions { step, batch, .. } = *options;
    let weights = Vec::from_iter(options.weights(model).iter().map(|(array, element)| main.array("", array, *element)));
    let arrays = options.cache(model);
    let cache = arrays.iter().map(|(array, element)| match step {
        Step::Decode => main.array("", array, *element),
        _ => main.b.fill_float(0.0, array.ty(*element)),
    });
    let cache: Vec<_> = cache.collect();
    let tokens =
        main.argument("tokens", Type::new(&[batch, options.new_tokens()], ElementType::I32), &[Batch, Sequence]);
    let position = (step == Step::Decode).then(|| main.argument("position", Type::scalar(ElementType::I32), &[]));

    let inputs = Inputs { weights: &weights, tokens, cache: &cache, position, last_only: step == Step::Prefill };
    let outputs = forward(&mut main.b, model, settings, inputs);
    main.result("logits", outputs.logits, &[Batch, ResidualSequence, Vocab]);
    for (((array, _), &old), new) in arrays.iter().zip(&cache).zip(outputs.cache) {
        if step == Step::Decode { main.update(old, new) } else { main.result(&array.name, new, &array.dims) }
    }
    outputs.model_flops
}
