//! Chains of conversions.

use egg::Id;
use shardwright_graph::{ElementType, Op};

use super::{Rewrite, Search, ops};
use crate::egraph::{Graph, Term};

pub(super) const RULES: &[Rewrite] = &[
    Rewrite::exact(
        "convert-of-widening",
        "convert(convert(x)) = convert(x), if the inner one loses nothing",
        ops!(Op::Convert),
        Search::Pair(ops!(Op::Convert), |graph, outer, inner| {
            let [from, via, to] = elements(graph, outer, inner);
            // Out of range, an integer wraps but a float saturates.
            let wraps_alike = from.is_float() == via.is_float() || !to.is_integer() || holds(to, from);
            (holds(via, from) && wraps_alike).then(|| convert(graph, outer, inner))
        }),
    ),
    Rewrite::fast(
        "convert-of-rounding",
        "convert(convert(x)) = convert(x), among floats of 16 bits or more",
        ops!(Op::Convert),
        Search::Pair(ops!(Op::Convert), |graph, outer, inner| {
            let is_wide_float = |element: ElementType| element.is_float() && element.bits() >= 16;
            elements(graph, outer, inner).into_iter().all(is_wide_float).then(|| convert(graph, outer, inner))
        }),
    ),
];

fn elements(graph: &Graph, outer: &Term, inner: &Term) -> [ElementType; 3] {
    [graph.ty(inner.operands[0]), inner.ty, outer.ty].map(|ty| ty.element())
}

fn convert(graph: &mut Graph, outer: &Term, inner: &Term) -> Id {
    let x = inner.operands[0];
    if graph.ty(x) == outer.ty { x } else { graph.add(Op::Convert, &[x], outer.ty) }
}

/// Whether `wide` has every value of `narrow`.
pub(super) fn holds(wide: ElementType, narrow: ElementType) -> bool {
    let wide_format = wide.float_format().filter(|format| format.has_infinity());
    match (wide.integer_range(), wide_format, narrow.integer_range(), narrow.float_format()) {
        (Some((low, high)), _, Some((least, greatest)), _) => low <= least && greatest <= high,
        (_, Some(format), Some((least, greatest)), _) => {
            let magnitude = greatest.max(-least);
            magnitude <= 2 << format.mantissa_bits && magnitude as f64 <= format.largest()
        }
        // A format without infinities uses its top exponent for numbers, and so needs one more bit.
        (_, Some(format), _, Some(other)) => {
            format.mantissa_bits >= other.mantissa_bits
                && format.exponent_bits >= other.exponent_bits + u32::from(!other.has_infinity())
        }
        _ => false,
    }
}
