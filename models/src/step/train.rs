//! The training step: the loss, its gradients, and the optimizer.

use shardwright_graph::{ElementType, Name, Type, Value};
use shardwright_rewrite::{self as rewrite, Keep, gradient, microbatch};

use super::adamw::AdamW;
use super::loss::loss;
use super::signature::Signature;
use super::{Remat, StepError, StepOptions, ValueName};
use crate::Logical::{Batch, Layer, Sequence};
use crate::arrays::Part;
use crate::forward::named;
use crate::{Architecture, Array, Settings};

/// Each product of the forward pass has two of its size in the backward pass.
const PASSES: f64 = 3.0;

/// Adds a training step, and gives its model FLOPs.
pub(super) fn train(
    main: &mut Signature,
    model: &Architecture,
    options: &StepOptions,
    settings: &Settings,
) -> Result<f64, StepError> {
    let (arrays, master) = (model.weights(), master_type(options.compute()));
    let trained: Vec<_> = (0..arrays.len()).filter(|&at| arrays[at].is_trained()).collect();
    let weights: Vec<_> = arrays.iter().map(|array| main.array("", array, master)).collect();
    let [means, variances] = ["adam.mean.", "adam.variance."]
        .map(|prefix| Vec::from_iter(trained.iter().map(|&at| main.array(prefix, &arrays[at], master))));
    let count = main.argument("count", Type::scalar(ElementType::I32), &[]);
    let learning_rate = main.argument("learning_rate", Type::scalar(master), &[]);
    let text = Type::new(&[options.batch, options.seq], ElementType::I32);
    let data = ["tokens", "targets"].map(|name| main.argument(name, text, &[Batch, Sequence]));

    // Matrices are narrowed once, while they are split, so that they and their gradients travel in the narrow type.
    main.b.origin = named("weights");
    let narrow = |(array, &weight): (&Array, &Value)| {
        main.b.convert(weight, if is_matrix(array) && array.part != Part::Router { options.compute() } else { master })
    };
    let mut operands: Vec<_> = arrays.iter().zip(&weights).map(narrow).collect();
    let microbatches = options.microbatches();
    let text = text.with_size(0, options.batch / microbatches);
    let (loss, flops) = loss(model, settings, &main.b.types(&operands), text, options.loss_tiles(model))?;
    let mut step = gradient(&loss, &trained, &keep(options))?;
    // The loop is what tells a pipeline's stages from the optimizer, so there even one microbatch has it.
    if microbatches > 1 || options.parallel.pp > 1 {
        step = microbatch(&step, &[arrays.len(), arrays.len() + 1], microbatches)?;
    }
    operands.extend(data);
    let results = main.b.splice(&step, &operands);

    main.b.origin = named("gradients");
    let place = |(&at, &gradient): (&usize, &Value)| main.constrain(gradient, &arrays[at].dims);
    let gradients: Vec<_> = trained.iter().zip(&results[2..]).map(place).collect();
    main.b.origin = named("optimizer");
    let adam = AdamW::new(&mut main.b, count, learning_rate, &gradients);
    main.result("loss", results[1], &[]);
    main.result("gradient_norm", adam.norm, &[]);
    let update = |(number, &at): (usize, &usize)| {
        let old = [weights[at], means[number], variances[number]];
        (old, adam.update(&mut main.b, old, gradients[number], is_matrix(&arrays[at])))
    };
    let states: Vec<_> = trained.iter().enumerate().map(update).collect();
    for kind in 0..3 {
        states.iter().for_each(|(old, new)| main.update(old[kind], new[kind]));
    }
    main.update(count, adam.count);
    Ok(PASSES * flops * microbatches as f64)
}

pub(super) fn master_type(compute: ElementType) -> ElementType {
    if compute == ElementType::F64 { compute } else { ElementType::F32 }
}

fn is_matrix(array: &Array) -> bool {
    !array.is_bias && array.dims.iter().filter(|&&dim| dim != Layer).count() > 1
}

fn keep(options: &StepOptions) -> Keep {
    let names = |names: &[ValueName]| names.iter().map(|name| Name::new(name.into())).collect();
    let remat = match &options.remat {
        Remat::None => rewrite::Remat::None,
        Remat::Attention => rewrite::Remat::Attention,
        Remat::AllBut(kept) => rewrite::Remat::Only(names(kept)),
        Remat::Full => rewrite::Remat::Full,
    };
    Keep { remat, offload: names(&options.offload) }
}
