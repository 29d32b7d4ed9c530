//! Inlining that leaves a program's own composites whole, so that a compiler after ours can still replace them.

use petgraph::unionfind::UnionFind;
use shardwright_graph::*;

use super::{InlineError, inline};

/// Like [`inline`], but a composite gets the factor rule that its decomposition implies, and so stays one op.
///
/// One with products, control flow, effects or annotations is inlined still, since a rule would hide ways to split it.
pub fn inline_around_composites(mut module: Module) -> Result<Module, Located<InlineError>> {
    let mut is_any_held = false;
    for function in module.functions.values_mut() {
        // The rule follows once the calls in the decomposition are gone. Until then an empty one holds the op.
        set_rules(&mut function.body, None, &mut |_| {
            is_any_held = true;
            Some(Intern::new(RuleData::default()))
        });
    }
    let mut module = inline(module)?;
    if !is_any_held {
        return Ok(module);
    }
    set_rules(&mut module.main_mut().body, Some(Intern::new(RuleData::default())), &mut implied_rule);
    inline(module)
}

/// Gives each composite whose rule is `old` the one that `new` has for its decomposition.
fn set_rules(region: &mut Region, old: Option<Rule>, new: &mut impl FnMut(&Region) -> Option<Rule>) {
    for id in Vec::from_iter(region.nodes().filter(|(_, node)| !node.regions.is_empty()).map(|(id, _)| id)) {
        region.regions_mut(id).iter_mut().for_each(|inner| set_rules(inner, old, new));
        // Exporters wrap CHLO's ops as composites only to carry them.
        if let Op::Composite(composite) = region[id].op
            && composite.rule == old
            && !composite.name.starts_with("chlo.")
        {
            let rule = new(&region[id].regions[0]);
            region.set_op(id, Op::Composite(Intern::new(Composite { rule, ..*composite })));
        }
    }
}

/// A factor for each set of dimensions that every op of `body` splits freely and together.
fn implied_rule(body: &Region) -> Option<Rule> {
    let values = || body.nodes().flat_map(|(_, node)| node.results.iter());
    let width = values().map(|value| body.ty(value).rank()).max()?;
    let slot = |value: Value, dim: usize| cranelift_entity::EntityRef::index(value) * width + dim;
    // The last set is that of the dimensions which stay whole.
    let whole = body.value_bound() * width;
    let mut sets = UnionFind::<usize>::new(whole + 1);
    for (_, node) in body.nodes().filter(|(_, node)| node.op != Op::Parameter) {
        let is_plain = matches!(
            node.op,
            Op::Constant(_) | Op::Iota(_) | Op::Broadcast(_) | Op::Reshape | Op::Transpose(_) | Op::Reduce(..)
        ) || matches!(node.op, Op::Slice(_) | Op::Concatenate(_) | Op::Pad(_) | Op::Reverse(_))
            || node.op.is_elementwise();
        if !is_plain || node.has_effects() || node.results.iter().any(|result| body[result].is_annotated()) {
            return None;
        }
        let rule = rule_of(body, node);
        let mut first = vec![None; rule.factors.len()];
        for (value, tensor) in node.operands.iter().copied().chain(node.results.iter()).zip(rule.tensors()) {
            for (dim, factors) in tensor.iter().enumerate() {
                let other = match **factors {
                    [factor] if rule.factors[factor].kind == FactorKind::Free && !rule.is_compound(factor) => {
                        *first[factor].get_or_insert(slot(value, dim))
                    }
                    _ => whole,
                };
                sets.union(slot(value, dim), other);
            }
        }
    }

    let sets_of = |value: Value| (0..body.ty(value).rank()).map(|dim| sets.find(slot(value, dim))).collect::<Vec<_>>();
    let times = |value: Value, set: usize| sets_of(value).into_iter().filter(|&other| other == set).count();
    let is_free = |set: usize| {
        set != sets.find(whole)
            && values().all(|value| times(value, set) <= 1)
            && body.outputs().iter().all(|&output| times(output, set) == 1)
    };
    let output = *body.outputs().first()?;
    let dims = sets_of(output).into_iter().zip(body.ty(output).shape());
    let (free, sizes): (Vec<usize>, Vec<usize>) = dims.filter(|&(set, _)| is_free(set)).unzip();
    let tensor = |&value: &Value| -> TensorFactors {
        sets_of(value).iter().map(|set| free.iter().position(|it| it == set).into_iter().collect()).collect()
    };
    Some(Intern::new(RuleData {
        factors: sizes.into_iter().map(|size| Factor { size, kind: FactorKind::Free, blocked: false }).collect(),
        operands: body.parameters().iter().map(tensor).collect(),
        results: body.outputs().iter().map(tensor).collect(),
        ..RuleData::default()
    }))
}
