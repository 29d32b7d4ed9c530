//! Inputs that break careless rules, and a program at another element type.

use fastrand::Rng;
use shardwright_graph::eval::Tensor;
use shardwright_graph::*;

const SPECIALS: [f64; 5] = [f64::NAN, f64::INFINITY, -f64::INFINITY, 0.0, -0.0];

/// Small whole numbers, whose sums are exact in any order, among few or many of NaN, infinities, zeros of either sign and
/// integers that overflow.
pub fn inputs(module: &Module, seed: u64) -> Vec<Tensor> {
    let (body, mut rng) = (&module.main().body, Rng::with_seed(seed));
    let rarity = [1, 4, 32, 1024][seed as usize % 4];
    let tensor = |ty: Type| match ty.element().integer_range() {
        Some((least, greatest)) => {
            let value = |_| match rng.usize(..rarity) {
                0 => [least, greatest, rng.i128(least..=greatest)][rng.usize(..3)],
                _ => rng.i128(-1..8).clamp(least, greatest),
            };
            Tensor::from_integers(ty, (0..ty.elements()).map(value))
        }
        None => {
            let value = |_| if rng.usize(..rarity) == 0 { SPECIALS[rng.usize(..5)] } else { rng.i8(-3..=3).into() };
            Tensor::from_floats(ty, (0..ty.elements()).map(value))
        }
    };
    body.types(body.parameters()).into_iter().map(tensor).collect()
}

/// `module` with `to` in the place of `from`, if that is valid.
pub fn retyped(module: &Module, from: ElementType, to: ElementType) -> Option<Module> {
    let (body, mut b) = (&module.main().body, Builder::new());
    for (_, node) in body.nodes() {
        let old = body.ty(node.result());
        let ty = if old.element() == from { old.with_element(to) } else { old };
        match &node.op {
            Op::Parameter => b.parameter(ty),
            Op::Constant(literal) => {
                b.constant(Tensor::from_literal(literal, old).ok()?.convert(ty.element()).to_literal(), ty)
            }
            op => b.op(op.clone(), &node.operands, ty),
        };
    }
    Some(module.with_body(b.finish(body.outputs()))).filter(|module| verify(module).is_ok())
}
