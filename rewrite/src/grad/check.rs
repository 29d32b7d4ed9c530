//! The gradient checker: entries of the Jacobian from reverse mode, against central differences, in `f64`.

use shardwright_graph::eval::{EvalError, Tensor, evaluate, random_inputs};
use shardwright_graph::*;

use super::marks::{is_stop, strip};
use super::{GradError, Keep, gradient, validate};

/// The step of a central difference.
const STEP: f64 = 1e-6;
/// The greatest error that passes.
const TOLERANCE: f64 = 1e-5;
/// A derivative below this share of the result is compared absolutely, since its difference is mostly rounding.
const FLOOR: f64 = 1e-3;
/// A tensor with more elements than this is probed in random directions, not element by element.
const MAX_BASIS: usize = 24;
/// The number of those directions.
const DIRECTIONS: u64 = 3;

/// How the gradient for one argument compares with central differences.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GradientCheck {
    /// The number of the argument.
    pub argument: usize,
    /// The number of derivatives that were compared.
    pub entries: usize,
    /// The greatest relative error among them.
    pub error: f64,
    /// That derivative, by reverse mode.
    pub derivative: f64,
    /// That derivative, by a central difference.
    pub difference: f64,
}

/// Why a gradient could not be checked.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it all")]
pub enum CheckError {
    #[error(transparent)]
    Grad(#[from] GradError),
    #[error(transparent)]
    Eval(#[from] EvalError),
    #[error("the first result is not finite on these inputs, so it has no derivative there; give other inputs")]
    NotFinite,
}

impl GradientCheck {
    /// Whether the two agree.
    pub fn holds(&self) -> bool {
        self.error <= TOLERANCE
    }
}

/// Compares the Jacobian of result 0 of an inlined `module` with central differences at `inputs`, for each argument
/// in `wrt`. All floats are widened to `f64` first, and stopped gradients flow, since differences cannot stop.
pub fn check_gradient(
    module: &Module,
    wrt: &[usize],
    keep: &Keep,
    inputs: &[Tensor],
) -> Result<Vec<GradientCheck>, Located<CheckError>> {
    validate(&module.main().body, wrt).map_err(cause)?;
    let body = widen(&strip(&module.main().body, &is_stop));
    // Kernels choose their own accumulators, so the gradient is widened as well.
    let backward = widen(&gradient(&weighted(&body), wrt, keep).map_err(cause)?);
    let [forward, backward] = [body, backward].map(|body| Module::new(module.mesh, Function::new("main", body)));
    let inputs: Vec<_> = inputs.iter().map(|input| to_wide(input.clone())).collect();
    let result = evaluate(&forward, &inputs).map_err(cause)?.swap_remove(0);
    let values = result.to_floats();
    if !values.iter().all(|value| value.is_finite()) {
        return Err(Origin::default().error(CheckError::NotFinite));
    }
    let mut rows = Vec::new();
    for weights in probes(result.ty()) {
        let given = [&inputs[..], &[Tensor::from_floats(result.ty(), weights.iter().copied())]].concat();
        rows.push((evaluate(&backward, &given).map_err(cause)?, weights));
    }

    let check = |(number, &argument): (usize, &usize)| {
        let (mut worst, ty) = (GradientCheck { argument, ..GradientCheck::default() }, inputs[argument].ty());
        if !ty.element().is_float() {
            return Err(Origin::default().error(GradError::Argument { index: argument, ty }.into()));
        }
        for direction in probes(ty) {
            let [ahead, behind] = [STEP, -STEP].map(|step| {
                let (mut moved, point) = (inputs.clone(), inputs[argument].to_floats());
                moved[argument] = Tensor::from_floats(ty, point.iter().zip(&direction).map(|(x, d)| x + step * d));
                evaluate(&forward, &moved).map(|outputs| outputs[0].to_floats()).map_err(cause)
            });
            let slopes: Vec<_> =
                ahead?.iter().zip(behind?).map(|(ahead, behind)| (ahead - behind) / (2.0 * STEP)).collect();
            for (outputs, weights) in &rows {
                let (derivative, difference) =
                    (dot(&outputs[1 + number].to_floats(), &direction), dot(&slopes, weights));
                let size: f64 = values.iter().zip(weights).map(|(value, weight)| (value * weight).abs()).sum();
                let error = (derivative - difference).abs() / (difference.abs() + FLOOR * (size + FLOOR));
                let error = if error.is_nan() { f64::INFINITY } else { error };
                if error >= worst.error {
                    worst = GradientCheck { error, derivative, difference, ..worst };
                }
                worst.entries += 1;
            }
        }
        Ok(worst)
    };
    wrt.iter().enumerate().map(check).collect()
}

fn cause(error: Located<impl Into<CheckError>>) -> Located<CheckError> {
    error.origin.error(error.cause.into())
}

fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

/// The directions in which a tensor of `ty` is probed.
fn probes(ty: Type) -> Vec<Vec<f64>> {
    let count = ty.elements();
    if count <= MAX_BASIS {
        return (0..count).map(|one| (0..count).map(|at| f64::from(at == one)).collect()).collect();
    }
    let mut b = Builder::new();
    b.parameter(ty);
    let module = Module::new(Mesh::default(), Function::new("main", b.finish(&[])));
    // These seeds are far from those that users give for the inputs.
    (0..DIRECTIONS).map(|number| random_inputs(&module, !number)[0].to_floats()).collect()
}

/// The region that multiplies output 0 of `region` by one more parameter.
fn weighted(region: &Region) -> Region {
    let mut b = Builder::new();
    let parameters: ValueList = region.parameters().iter().map(|&old| b.parameter(region.ty(old))).collect();
    let result = b.splice(region, &parameters)[0];
    let weights = b.parameter(b.ty(result));
    let product = b.binary(BinaryOp::Multiply, result, weights);
    b.finish(&[product])
}

fn wide(ty: Type) -> Type {
    match ty.element() {
        element if element.is_float() => ty.with_element(ElementType::F64),
        element if element.is_complex() => ty.with_element(ElementType::F64.complex().unwrap_or(element)),
        _ => ty,
    }
}

fn to_wide(tensor: Tensor) -> Tensor {
    let ty = wide(tensor.ty());
    if ty == tensor.ty() { tensor } else { tensor.convert(ty.element()) }
}

/// `region` with no rounding to anything narrower than `f64`.
fn widen(region: &Region) -> Region {
    region.rebuild(|b, node, operands| {
        b.origin = node.origin;
        let types: Vec<_> = node.results.iter().map(|result| wide(region.ty(result))).collect();
        let value = match &node.op {
            Op::Parameter => b.parameter(types[0]),
            Op::ReducePrecision { .. } => operands[0],
            // These have a meaning only in their own types.
            Op::Constant(_) | Op::BitcastConvert => {
                let narrow =
                    operands.iter().zip(&node.operands).map(|(&new, &old)| b.convert(new, region.ty(old).element()));
                let narrow: ValueList = narrow.collect();
                let result = b.copy(region, node, &narrow, Vec::new()).get(0);
                b.convert(result, types[0].element())
            }
            op => {
                let regions = node.regions.iter().map(widen).collect();
                let results = b.node(op.clone(), operands, &types, regions, node.attributes);
                results
                    .iter()
                    .zip(node.results.iter())
                    .for_each(|(new, old)| b.set_sharding(new, region[old].sharding));
                return results.iter().collect();
            }
        };
        ValueList::from_slice(&[value])
    })
}
