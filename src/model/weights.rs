//! `run --weights`: a model's first arguments come from a checkpoint, and only the others from the inputs.

use std::path::Path;

use shardwright_graph::eval::Tensor;
use shardwright_graph::{Builder, Function, Port};
use shardwright_models::{Narrow, Step};

use super::Model;
use crate::arrays::{self, Checkpoint};
use crate::{Cause, Inputs, Options, Program};

const TOKENS: &str = "tokens";

/// A model with its open checkpoint.
pub(crate) struct Weights<'a> {
    model: &'a Model,
    checkpoint: Checkpoint,
}

impl<'a> Weights<'a> {
    /// Opens the checkpoint, and sets the `options` left open to what gives every token's logits: the forward step, at
    /// the size of the tokens and in the type of the weights. A saved plan has settled them already.
    pub fn open(program: &'a Program, path: &Path, inputs: &Inputs, options: &mut Options) -> Result<Self, Cause> {
        let only = "to a built-in model or a config.json, or beside a file of inputs";
        let model = program.model().ok_or(Cause::Inapplicable { option: "--weights", only })?;
        let checkpoint = Checkpoint::open(path)?;
        if program.saved().is_none() {
            let given = &mut options.model;
            let has_limited_room = matches!(given.step, Some(Step::Train | Step::Prefill));
            if has_limited_room && given.parallel.is_some_and(|parallel| parallel.ep > 1) {
                let only = "to steps that drop no token, and with ep those are forward and decode";
                return Err(Cause::Inapplicable { option: "--weights", only });
            }
            given.dtype = given.dtype.or(checkpoint.element());
            if matches!(given.step.get_or_insert(Step::Forward), Step::Forward | Step::Prefill) {
                let size = token_size(inputs)?;
                given.batch = given.batch.or(size.map(|[batch, _]| batch));
                given.seq = given.seq.or(size.map(|[_, seq]| seq));
            }
        }
        Ok(Self { model, checkpoint })
    }

    /// All arguments of `main`. `read` gives those of a function that takes only the ones after the weights.
    pub fn arguments(
        self,
        main: &Function,
        read: impl FnOnce(Function) -> Result<Vec<Tensor>, Cause>,
    ) -> Result<Vec<Tensor>, Cause> {
        let (types, arrays) = (main.body.types(main.body.parameters()), self.model.architecture.weights());
        let narrow: Vec<_> = types[..arrays.len()].iter().filter_map(|ty| Narrow::of(ty.element())).collect();
        // Each narrow matrix has its scales after all weights.
        let count = arrays.len() + narrow.len();
        let (mut b, arguments) = (Builder::new(), main.arguments[count..].to_vec());
        let element = types[0].element();
        for &ty in &types[count..] {
            b.parameter(ty);
        }
        let rest = Function { arguments, ..Function::new("main", b.finish(&[])) };
        let others = read(rest.clone())?;
        Self::check_tokens(self.model, &rest, &others)?;
        let mut weights = self.checkpoint.load(&self.model.architecture, element)?;
        if let Some(&narrow) = narrow.first() {
            weights = self.model.architecture.quantize(weights, narrow)?;
        }
        Ok([weights, others].concat())
    }

    /// Refuses tokens outside the vocabulary among the `inputs` of `main`. A lookup would clamp such an id, and give
    /// plausible logits.
    pub fn check_tokens(model: &Model, main: &Function, inputs: &[Tensor]) -> Result<(), Cause> {
        let vocab = model.architecture.vocab;
        let tokens = main.arguments.iter().position(|port| port.name == Some(TOKENS.into()));
        let ids = tokens.and_then(|at| inputs.get(at)).map_or(Vec::new(), Tensor::to_integers);
        let outside = ids.into_iter().find(|id| !(0..vocab as i128).contains(id));
        outside.map_or(Ok(()), |id| Err(Cause::Token { id, vocab }))
    }
}

/// The batch and the sequence length of inputs that are only tokens.
fn token_size(inputs: &Inputs) -> Result<Option<[usize; 2]>, Cause> {
    let shape = match inputs {
        Inputs::Random(_) => None,
        Inputs::File(path) => {
            arrays::read_shapes(path, &[Port { name: Some(TOKENS.into()), ..Port::default() }])?.remove(0)
        }
        Inputs::Tensors(tensors) => tensors.first().map(|tensor| tensor.shape().into()),
    };
    // A lone sequence then gets an error that asks for a batch of one.
    Ok(shape.and_then(|shape| match shape[..] {
        [seq] => Some([1, seq]),
        [batch, seq] => Some([batch, seq]),
        _ => None,
    }))
}
