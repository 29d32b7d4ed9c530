//! Everything that can go wrong, with the line of the program that it is about.

use std::{fmt, io};

use annotate_snippets::{Level, Renderer};
use shardwright_backends::LowerError;
use shardwright_backends::cuda::CudaError;
use shardwright_backends::xla::ExportError;
use shardwright_cluster::ClusterError;
use shardwright_graph::eval::EvalError;
use shardwright_graph::{DescribeError, Located, Origin, ReadError, VerifyError};
use shardwright_models::StepError;
use shardwright_partitioner::pipeline::{CutError, ScheduleError};
use shardwright_partitioner::{PartitionError, PlaceError, SplitError};
use shardwright_rewrite::{BatchError, CheckError, GradError, InlineError, LiftError, SharedWriteError};

use crate::{ArrayError, Excerpt, OutOfMemory, Pin, PinError};

/// The longest message shown. A cause may quote the program, whose words have no limit.
const MESSAGE_BYTES: usize = 1000;
/// Wider than any excerpt, so that the renderer does not clip it again.
const RENDER_COLUMNS: usize = 200;

/// A failed operation. It displays as `file:line:column: cause`, and [`render`](Self::render) adds the line.
#[derive(Debug)]
pub struct Error(Box<(Cause, Option<Excerpt>)>);

/// What went wrong.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages say it all")]
pub enum Cause {
    #[error("cannot read {name}: {source}")]
    Load { name: String, source: io::Error },
    #[error("cannot write {name}: {source}")]
    Write { name: String, source: io::Error },
    #[error("cannot write {name}: it is also {role}; choose another name")]
    Overwrite { name: String, role: &'static str },
    #[error(transparent)]
    Chakra(#[from] shardwright_simulator::ChakraError),
    #[error("cannot take the inputs from {name}: {source}")]
    Inputs { name: String, source: ArrayError },
    #[error("cannot take the weights from {name}: {source}")]
    Weights { name: String, source: ArrayError },
    #[error("the numbers would not be this model's: {0}; to compute without that, take it out of the config.json")]
    LeftOut(shardwright_models::Note),
    #[error("the tokens include {id}, but the model's vocabulary is 0 to {}", vocab - 1)]
    Token { id: i128, vocab: usize },
    #[error("cannot run the program: {0}")]
    Memory(#[from] OutOfMemory),

    #[error(transparent)]
    Quantize(#[from] crate::QuantizeError),
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    #[error("{name}: {source}")]
    ClusterFile { name: String, source: ClusterError },
    #[error("the mesh {mesh} has {arithmetic} devices, but the cluster {cluster} has {available}; {remedy}")]
    DeviceCount { mesh: String, arithmetic: String, cluster: String, available: String, remedy: &'static str },
    #[error("--mesh {given} is not the program's mesh {own}; {remedy}")]
    OtherMesh { given: String, own: String, remedy: &'static str },
    #[error("--devices {0}")]
    Devices(String),
    #[error("a saved plan has fixed shapes; give --dynamic-size and --shape with the program that it was made from")]
    FixedShapes,
    #[error("--parallel multiplies to {arithmetic}, but the cluster {cluster} has {available} devices")]
    ParallelCount { arithmetic: String, cluster: String, available: String },
    #[error("the {layers} layers are too few for pp {stages} x --interleave {groups} layer groups")]
    TooFewLayers { layers: usize, stages: usize, groups: usize },
    #[error("the batch of {batch} is not a multiple of --microbatch {examples} x {shards} shards")]
    Microbatch { batch: usize, examples: usize, shards: usize },
    #[error("{0}; name the batch with --batch-arguments")]
    UnknownBatch(BatchError),
    #[error("--batch-arguments: no argument matches `{pattern}`; the program has {arguments}")]
    NoBatchArgument { pattern: String, arguments: String },
    #[error("--schedule {name}: {source}")]
    Schedule { name: String, source: ScheduleError },
    #[error("{option} applies only {only}")]
    Inapplicable { option: &'static str, only: &'static str },
    #[error(transparent)]
    Step(#[from] StepError),
    #[error("--shared {0}")]
    SharedState(shardwright_rewrite::UnclearState),
    #[error("--steps {0}")]
    State(#[from] shardwright_rewrite::UnclearState),
    #[error("--grad: no float argument matches `{pattern}`; the program has {arguments}")]
    NothingToVary { pattern: String, arguments: String },
    #[error("--shared: no argument matches `{pattern}`; the program has {arguments}")]
    NothingToShare { pattern: String, arguments: String },
    #[error("--no-rule: there is no rule named `{0}`; `shardwright list rules` shows the built-in ones")]
    UnknownRule(String),
    #[error("@{target} does not fit {from}: {}", source.cause)]
    Describe { target: String, from: String, source: Box<Located<DescribeError>> },
    #[error("--trips: no loop without a known count is at `{place}`; there are such loops at: {others}")]
    NoLoop { place: String, others: String },
    #[error("the strategy `{name}` has no plan: {why}")]
    Sharder { name: String, why: String },
    #[error(
        "a plan file cannot hold extensions in Rust; plan without saving, or give them again with a plan that was saved without them"
    )]
    SavedExtensions,
    #[error("--value: no argument, line or op matches `{pattern}`; the arguments are {arguments}")]
    NoValue { pattern: String, arguments: String },
    #[error("--vary {0}")]
    Variation(String),
    #[error("--shard {pin}: {source}")]
    Pin { pin: Pin, source: PinError },

    #[error(transparent)]
    Read(#[from] Located<ReadError>),
    #[error(transparent)]
    Verify(#[from] Located<VerifyError>),
    #[error(transparent)]
    Inline(#[from] Located<InlineError>),
    #[error(transparent)]
    Lift(#[from] Located<LiftError>),
    #[error(transparent)]
    SharedWrite(#[from] Located<SharedWriteError>),
    #[error(transparent)]
    Grad(#[from] Located<GradError>),
    #[error(transparent)]
    GradCheck(#[from] Located<CheckError>),
    #[error(transparent)]
    Place(#[from] Located<PlaceError>),
    #[error(transparent)]
    Batch(#[from] Located<BatchError>),
    #[error(transparent)]
    Cut(#[from] Located<CutError>),
    #[error(transparent)]
    Partition(#[from] Located<PartitionError>),
    #[error(transparent)]
    Split(#[from] Located<SplitError>),
    #[error("{0}{remedy}", remedy = if *.0 == ExportError::NoSpmdForm { "; --emit modules gives one module for each region" } else { "" })]
    Export(#[from] ExportError),
    #[error(transparent)]
    Xla(#[from] crate::XlaError),
    #[error(transparent)]
    Lower(#[from] LowerError),
    #[error(transparent)]
    Cuda(#[from] CudaError),
    #[error(transparent)]
    Evaluate(#[from] Located<EvalError>),
}

impl Error {
    /// What went wrong.
    pub fn cause(&self) -> &Cause {
        &self.0.0
    }

    /// The place in the program, if the error has one.
    pub fn excerpt(&self) -> Option<&Excerpt> {
        self.0.1.as_ref()
    }

    /// Whether the program ran and one of its own assertions failed, as opposed to its being refused.
    pub fn is_failed_assertion(&self) -> bool {
        matches!(self.cause(), Cause::Evaluate(Located { cause: EvalError::AssertionFailed { .. }, .. }))
    }

    /// The place, the cause and the marked line, as several lines of plain text.
    pub fn render(&self) -> String {
        let mut message = self.to_string();
        if message.len() > MESSAGE_BYTES {
            let tail = message.ceil_char_boundary(message.len() - MESSAGE_BYTES / 2);
            message.replace_range(message.floor_char_boundary(MESSAGE_BYTES / 2)..tail, "...");
        }
        let elements = self.excerpt().map(Excerpt::elements).unwrap_or_default();
        Renderer::plain().term_width(RENDER_COLUMNS).render(&[Level::ERROR.primary_title(message).elements(elements)])
    }

    pub(crate) fn new(cause: Cause, excerpt: Option<Excerpt>) -> Self {
        Self(Box::new((cause, excerpt)))
    }
}

impl Cause {
    pub(crate) fn origin(&self) -> Option<Origin> {
        match *self {
            Self::Read(Located { origin, .. })
            | Self::Verify(Located { origin, .. })
            | Self::Inline(Located { origin, .. })
            | Self::Lift(Located { origin, .. })
            | Self::SharedWrite(Located { origin, .. })
            | Self::Grad(Located { origin, .. })
            | Self::GradCheck(Located { origin, .. })
            | Self::Place(Located { origin, .. })
            | Self::Batch(Located { origin, .. })
            | Self::Cut(Located { origin, .. })
            | Self::Partition(Located { origin, .. })
            | Self::Split(Located { origin, .. })
            | Self::Evaluate(Located { origin, .. }) => Some(origin),
            Self::Describe { ref source, .. } => Some(source.origin),
            _ => None,
        }
    }
}

impl From<Cause> for Error {
    fn from(cause: Cause) -> Self {
        Self::new(cause, None)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.excerpt() {
            Some(place) => write!(f, "{place}: {}", self.cause()),
            None => self.cause().fmt(f),
        }
    }
}

impl std::error::Error for Error {}
