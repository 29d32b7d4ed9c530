//! Kernels whose decomposition is a program's own ops, in whatever form and with whatever masks it has.

use strum::{EnumString, IntoStaticStr};

use super::kernel::ATTRIBUTES;
use super::{Attention, Fused, Kernel, Pass};
use crate::*;

/// One kernel of an attention that was found in a program.
///
/// Its first operands are the query, the key and the value. The first factor of its rule is the keys, and the first
/// that only the query has, if any, is the queries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recognized {
    /// Which part of the attention it is.
    pub part: Part,
    /// Whether its mask is known to hide every later key.
    pub causal: bool,
    /// Whether the scores go through a `tanh`.
    pub soft_cap: bool,
}

/// The kernels of a recognized attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumString, IntoStaticStr)]
pub enum Part {
    /// The context, and the statistics of each row.
    #[strum(serialize = "shardwright.attention")]
    Forward,
    /// The gradient of the query, and the backward pass's sums of each row.
    #[strum(serialize = "shardwright.attention_dq")]
    QueryGradient,
    /// The gradients of the key and the value.
    #[strum(serialize = "shardwright.attention_dkv")]
    KeyGradients,
    /// The gradient of a bias: another sum of scores, or one layer's term of it.
    #[strum(serialize = "shardwright.attention_dbias")]
    BiasGradient,
}

impl Recognized {
    /// The kernel that `node` is, if any. One that communicates, as it might once it is partitioned, is just a composite.
    pub fn of(node: &Node) -> Option<Self> {
        let Op::Composite(composite) = node.op else { return None };
        let part = composite.name.parse().ok()?;
        composite.rule.filter(|rule| rule.operands.len() >= 3 && !rule.factors.is_empty())?;
        let (_, text) = node.attributes.iter().find(|(name, _)| name.as_str() == ATTRIBUTES)?;
        let [causal, soft_cap] = ["causal = true", "soft_cap = true"].map(|flag| text.contains(flag));
        let communicates = node.regions[0].nodes().any(|(_, node)| matches!(node.op, Op::Collective(_)));
        (!communicates).then_some(Self { part, causal, soft_cap })
    }

    /// Adds the composite.
    pub fn add(self, b: &mut Builder, operands: &[Value], rule: Rule, decomposition: Region) -> Results {
        let op = Op::Composite(Intern::new(Composite { name: Name::new(self.part.into()), rule: Some(rule) }));
        let text = format!("{{causal = {}, soft_cap = {}}}", self.causal, self.soft_cap);
        let types = decomposition.types(decomposition.outputs());
        b.node(op, operands, &types, vec![decomposition], [(Name::new(ATTRIBUTES), Name::new(&text))].into())
    }

    /// The kernel that `node`, which is this one, is priced as.
    pub(super) fn fused(self, region: &Region, node: &Node) -> Fused {
        let (rule, query) = (rule_of(region, node), region.ty(node.operands[0]));
        let mut tiles: Vec<_> = rule.factors.iter().map(|factor| factor.size).collect();
        let whole = sizes(&rule, &tiles);
        // A dimension's major factors are split first.
        for (factors, &size) in rule.operands[0].iter().zip(query.shape()) {
            factors.iter().rev().fold(size, |rest, &factor| {
                tiles[factor] = tiles[factor].min(rest);
                rest.div_ceil(tiles[factor].max(1))
            });
        }
        let precisions = node.regions[0].nodes().filter_map(|(_, node)| match node.op {
            Op::Dot(dot) => dot.precision.into_iter().max(),
            _ => None,
        });
        let attention =
            Attention { scale: 1.0, causal: self.causal, window: None, soft_cap: self.soft_cap.then_some(1.0) };
        Fused {
            kernel: Kernel { attention, pass: self.part.pass() },
            sizes: sizes(&rule, &tiles),
            all_queries: whole[1],
            operands: (query.element(), precisions.max().unwrap_or_default()),
        }
    }
}

impl Part {
    /// The FLOPs of a kernel with this `rule`, if nothing is masked, when its factors have the sizes `tiles`.
    pub fn flops(self, rule: &RuleData, tiles: &[usize]) -> Option<f64> {
        (rule.operands.len() >= 3 && !tiles.is_empty())
            .then(|| self.pass().flops(&sizes(rule, tiles).map(|size| size as f64)))
    }

    fn pass(self) -> Pass {
        match self {
            Self::Forward => Pass::Forward,
            Self::QueryGradient | Self::BiasGradient => Pass::QueryGradient,
            Self::KeyGradients => Pass::KeyGradients,
        }
    }
}

/// The [`Fused::sizes`] of a kernel whose factors have the sizes `tiles`. All sequences count as heads of one.
fn sizes(rule: &RuleData, tiles: &[usize]) -> [usize; 7] {
    let has = |operand: usize, factor: usize| rule.operands[operand].iter().any(|dim| dim.contains(&factor));
    let [mut heads, mut head_size, mut value_size] = [1usize; 3];
    let mut rows = Shape::new();
    for (factor, &size) in tiles.iter().enumerate().skip(1) {
        let grow = |product: &mut usize, operand| {
            *product = product.saturating_mul(if has(operand, factor) { size } else { 1 })
        };
        if rule.factors[factor].kind == FactorKind::Whole {
            grow(&mut head_size, 0);
            grow(&mut value_size, 2);
        } else if has(1, factor) {
            grow(&mut heads, 0);
        } else if has(0, factor) {
            rows.push(size);
        }
    }
    [1, rows.first().copied().unwrap_or(1), heads, rows.iter().skip(1).product(), head_size, tiles[0], value_size]
}
