//! Products in fp8, with one scale for each tensor, taken from its largest magnitude as it is used.
//!
//! This comes after differentiation, so that the products of the backward pass are narrowed like any other.

use std::collections::BTreeMap;

use shardwright_graph::{BinaryOp, ElementType, Node, Op, Region, Value, ValueList};

use crate::Narrow;
use crate::narrow::widen;

/// `region` with the projections of its layers in fp8. Attention, routers and the logits stay as they are.
pub(super) fn narrow_products(region: &Region) -> Region {
    // A tensor is cast once for all the products that read it.
    let mut casts = BTreeMap::<Value, [Value; 2]>::new();
    region.rebuild(|b, node, operands| {
        let mut operands = ValueList::from_slice(operands);
        let mut scale = None;
        if is_projection(region, node) {
            b.origin = node.origin;
            for operand in &mut operands[..2] {
                let ty = b.ty(*operand);
                if ty.element() == ElementType::BF16 {
                    let cast = || Narrow::Fp8.quantize(b, *operand, &Vec::from_iter(0..ty.rank()));
                    let [numbers, own] = *casts.entry(*operand).or_insert_with(cast);
                    *operand = numbers;
                    scale = Some(scale.map_or(own, |other| b.binary(BinaryOp::Multiply, other, own)));
                }
            }
        }
        let inner = |inner: &Region| if node.op == Op::While { narrow_products(inner) } else { inner.clone() };
        let results = b.copy(region, node, &operands, node.regions.iter().map(inner).collect());
        let Some(scale) = scale else { return results.into() };
        // Partial sums pass through a product in their own type, and so are added up no sooner than they were.
        let element = region.ty(node.result()).element();
        let scale = b.convert(scale, element);
        ValueList::from_slice(&[widen(b, results.get(0), scale, &[], element)])
    })
}

fn is_projection(region: &Region, node: &Node) -> bool {
    let name = node.origin.source.and_then(|source| source.name).map_or("", |name| name.as_str());
    let suits = |&operand: &Value| [ElementType::BF16, Narrow::Fp8.element()].contains(&region.ty(operand).element());
    matches!(node.op, Op::Dot(_) | Op::RaggedDot(_))
        && name.starts_with("layers/")
        && !["layers/attention/context", "layers/experts/router"].contains(&name)
        && node.operands[..2].iter().all(suits)
}
