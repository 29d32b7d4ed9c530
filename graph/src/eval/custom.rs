//! The custom calls whose meaning we know: the assertions of StableHLO's tests, and some that JAX emits.

use super::compare::keep_apart;
use super::ops::Site;
use super::settings::{malformed, number};
use super::{EvalError, Tensor, Tolerance, compare, linalg, random, sort};
use crate::ElementType;

pub fn call(site: &Site<'_>, operands: Vec<Tensor>) -> Result<Vec<Tensor>, EvalError> {
    let name = site.op.name();
    let results = match (name, operands.as_slice(), site.types) {
        (_, [got, expected], _) if let Some(tolerance) = assertion(site) => {
            let least = number(site, "min_ulp_difference").unwrap_or(0.0) as u64;
            let outcome = compare(got, expected, tolerance).and_then(|()| keep_apart(got, expected, least));
            outcome.map_err(|mismatch| EvalError::AssertionFailed { name, mismatch })?;
            site.types.iter().map(|&ty| Tensor::from_integers(ty, std::iter::repeat(1))).collect()
        }
        ("LayoutConstraint" | "MoveToHost" | "MoveToDevice" | "Pin" | "Unpin", ..) => operands,
        ("AllocateBuffer" | "CreateBuffer", [], types) => types.iter().map(|&ty| Tensor::zeros(ty)).collect(),
        ("ApproxTopK", [first, ..], [ty, ..]) => {
            // The exact answer is one that the approximation may give.
            let inputs = &operands[..operands.len() / 2];
            let dim = number(site, "reduction_dim").ok_or_else(|| malformed(site))? as usize;
            let fits = matches!((ty.shape().get(dim), first.shape().get(dim)), (Some(kept), Some(all)) if kept <= all);
            if !fits || inputs.is_empty() || inputs.iter().any(|input| input.shape() != first.shape()) {
                return Err(malformed(site));
            }
            sort::first_sorted(inputs, dim, ty.shape()[dim], site.regions.get(0)?)?
        }
        ("TopK", [x], &[values, indices]) => {
            let fits = matches!((values.shape(), x.shape()), ([kept @ .., k], [all @ .., n]) if kept == all && k <= n);
            if !fits || values.shape() != indices.shape() {
                return Err(malformed(site));
            }
            sort::top_k(x.clone(), indices)?
        }
        ("cu_threefry2x32" | "cu_threefry2x32_ffi" | "hip_threefry2x32_ffi", [a, b, c, d], _) => {
            if operands.iter().any(|x| x.ty() != a.ty().with_element(ElementType::UI32)) {
                return Err(malformed(site));
            }
            random::threefry_each([a, b], [c, d])
        }
        _ => linalg::call(site, &operands)?.ok_or_else(|| malformed(site))?,
    };
    // The verifier knows nothing of a custom call's types.
    if results.iter().map(Tensor::ty).eq(site.types.iter().copied()) { Ok(results) } else { Err(malformed(site)) }
}

/// The tolerance of an assertion, or `None` for any other call.
fn assertion(site: &Site<'_>) -> Option<Tolerance> {
    let absolute = |default| Tolerance::new(number(site, "tolerance").unwrap_or(default), 0.0);
    Some(match site.op.name().strip_prefix("check.")? {
        "expect_eq" | "expect_eq_const" => Tolerance::EXACT,
        "expect_close" => {
            Tolerance { ulps: number(site, "max_ulp_difference").unwrap_or(3.0) as u64, ..Tolerance::EXACT }
        }
        "expect_almost_eq" => absolute(1e-3),
        "eq" | "expect_almost_eq_const" => absolute(1e-4),
        _ => return None,
    })
}
