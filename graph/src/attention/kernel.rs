//! The fused kernels as composites: their names, attributes and factor rules.

use std::fmt::Write;

use strum::{EnumString, IntoStaticStr};

use super::decomposition::widened;
use super::{Attention, Fused};
use crate::*;

pub(super) const ATTRIBUTES: &str = "composite_attributes";

// The factors, and those of each sort of tensor.
pub(super) const BATCH: usize = 0;
pub(super) const QUERIES: usize = 1;
pub(super) const HEADS: usize = 2;
pub(super) const GROUP: usize = 3;
pub(super) const HEAD_SIZE: usize = 4;
pub(super) const KEYS: usize = 5;
pub(super) const VALUE_SIZE: usize = 6;
pub(super) const QUERY: &[usize] = &[BATCH, QUERIES, HEADS, GROUP, HEAD_SIZE];
const KEY: &[usize] = &[BATCH, KEYS, HEADS, HEAD_SIZE];
const VALUE: &[usize] = &[BATCH, KEYS, HEADS, VALUE_SIZE];
pub(super) const CONTEXT: &[usize] = &[BATCH, QUERIES, HEADS, GROUP, VALUE_SIZE];
const ROW: &[usize] = &[BATCH, HEADS, QUERIES, GROUP];
/// The operands of a gradient. The forward pass has the first three.
const OPERANDS: [&[usize]; 6] = [QUERY, KEY, VALUE, CONTEXT, ROW, ROW];

/// One fused kernel of an attention.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Kernel {
    /// What the attention computes.
    pub attention: Attention,
    /// Which part of it this is.
    pub pass: Pass,
}

/// The kernels of an attention. A gradient takes the query, key and value, the cotangent of the context, the
/// log-sum-exp, and for each row the mean cotangent of its probabilities.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr)]
pub enum Pass {
    /// The context and the log-sum-exp.
    #[strum(serialize = "shardwright.flash_attention")]
    Forward,
    /// The gradient of the query.
    #[strum(serialize = "shardwright.flash_attention_dq")]
    QueryGradient,
    /// The gradients of the key and the value.
    #[strum(serialize = "shardwright.flash_attention_dkv")]
    KeyGradients,
}

impl Kernel {
    /// The kernel that `node` is, if any. One with another rule or unknown attributes is just a composite.
    pub fn of(node: &Node) -> Option<Self> {
        let Op::Composite(composite) = node.op else { return None };
        let (pass, rule) = (composite.name.parse::<Pass>().ok()?, composite.rule?);
        let has_factors = |given: &[TensorFactors], expected: &[&[usize]]| {
            let same = |(given, expected): (&TensorFactors, &&[usize])| {
                given.iter().map(|dim| dim.as_slice()).eq(expected.chunks(1))
            };
            given.len() == expected.len() && given.iter().zip(expected).all(same)
        };
        if !has_factors(&rule.operands, pass.operands()) || !has_factors(&rule.results, pass.results()) {
            return None;
        }
        let (_, text) = node.attributes.iter().find(|(name, _)| name.as_str() == ATTRIBUTES)?;
        let mut attention = Attention { scale: 1.0, causal: false, window: None, soft_cap: None };
        for entry in text.strip_prefix('{')?.strip_suffix('}')?.split(',') {
            let (name, typed) = entry.split_once('=')?;
            let value = typed.split(':').next()?.trim();
            match name.trim() {
                "causal" => attention.causal = value.parse().ok()?,
                "scale" => attention.scale = value.parse().ok()?,
                "soft_cap" => attention.soft_cap = Some(value.parse().ok()?),
                "window" => attention.window = Some(value.parse().ok()?),
                _ => return None,
            }
        }
        Some(Self { attention, pass })
    }

    /// Adds the composite.
    pub(super) fn add(self, b: &mut Builder, operands: &[Value]) -> Results {
        let mut inner = b.inner();
        let parameters: ValueList = operands.iter().map(|&operand| inner.parameter(b.ty(operand))).collect();
        let outputs = self.attention.decompose(&mut inner, self.pass, &parameters);
        let rule = self.pass.rule(b.ty(operands[0]).shape(), b.ty(operands[2]).shape());
        let op = Op::Composite(Intern::new(Composite { name: Name::new(self.pass.into()), rule: Some(rule) }));
        let types = inner.types(&outputs);
        b.node(op, operands, &types, vec![inner.finish(&outputs)], self.attributes())
    }

    fn attributes(self) -> Attributes {
        let Attention { scale, causal, window, soft_cap } = self.attention;
        let mut text = format!("{{causal = {causal}, scale = {scale:.16e} : f64");
        _ = soft_cap.map(|cap| write!(text, ", soft_cap = {cap:.16e} : f64"));
        _ = window.map(|window| write!(text, ", window = {window} : i64"));
        [(Name::new(ATTRIBUTES), Name::new(&(text + "}")))].into()
    }
}

impl Fused {
    /// The rule of this kernel, with the queries of all devices.
    pub fn rule(&self) -> Rule {
        let [batch, _, heads, group, head_size, keys, value_size] = self.sizes;
        self.kernel.pass.rule(&[batch, self.all_queries, heads, group, head_size], &[batch, keys, heads, value_size])
    }

    /// The types of its operands, and then of its results.
    pub fn types(&self) -> Vec<Type> {
        let (pass, element) = (self.kernel.pass, self.operands.0);
        let ty = |&factors: &&[usize]| {
            let shape: Shape = factors.iter().map(|&factor| self.sizes[factor]).collect();
            Type::new(&shape, if factors == ROW { widened(element) } else { element })
        };
        pass.operands().iter().chain(pass.results()).map(ty).collect()
    }
}

impl Pass {
    fn operands(self) -> &'static [&'static [usize]] {
        if self == Self::Forward { &OPERANDS[..3] } else { &OPERANDS }
    }

    fn results(self) -> &'static [&'static [usize]] {
        match self {
            Self::Forward => &[CONTEXT, ROW],
            Self::QueryGradient => &[QUERY],
            Self::KeyGradients => &[KEY, VALUE],
        }
    }

    fn rule(self, query: &[usize], value: &[usize]) -> Rule {
        let factor = |(number, &size)| {
            let kind = match number {
                QUERIES | GROUP if self == Self::KeyGradients => FactorKind::Reduced(BinaryOp::Add),
                BATCH | QUERIES | HEADS | GROUP => FactorKind::Free,
                _ => FactorKind::Whole,
            };
            Factor { size, kind, blocked: false }
        };
        let tensors =
            |tensors: &[&[usize]]| tensors.iter().map(|dims| dims.chunks(1).map(List::from).collect()).collect();
        Intern::new(RuleData {
            factors: query.iter().chain([&value[1], &value[3]]).enumerate().map(factor).collect(),
            operands: tensors(self.operands()),
            results: tensors(self.results()),
            ..RuleData::default()
        })
    }
}
