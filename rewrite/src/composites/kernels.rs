//! The ops around some scores, shared out among kernels.
//!
//! Each product or reduction that reads the scores belongs to one kernel, which computes the scores again for itself.
//! The factors that it sums say which: the keys, the queries, or others.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::{FxHashMap, FxHashSet};
use shardwright_graph::attention::{Part, Recognized};
use shardwright_graph::*;

use super::labels::{Factors, Label, Labels};
use super::rows::reduction;
use super::scores::Scores;
use super::{causal, is_annotation, is_local, masks};

/// The most ops of a kernel, which also bounds the depth of the recursion that copies them.
const MOST_OPS: usize = 256;

/// A composite that is ready to take the place of some nodes.
pub(super) struct Kernel {
    pub recognized: Recognized,
    /// The nodes whose results it gives, in order.
    pub replaced: Vec<NodeId>,
    pub operands: ValueList,
    /// The operands that have an element for each query and key, with the number of such pairs.
    pub masks: Vec<(Value, usize)>,
    pub rule: Rule,
    pub body: Region,
}

/// The kernels for `scores`, if their ops have the factors of attention.
pub(super) fn of(region: &Region, scores: &Scores) -> Option<Vec<Kernel>> {
    let mut attention = Attention::new(region, scores)?;
    let groups = attention.groups()?;
    let is_tanh = |&id: &NodeId| region[id].op == Op::Unary(UnaryOp::Tanh);
    let (causal, soft_cap) = (attention.is_causal(), scores.nodes.iter().any(is_tanh));
    groups
        .into_iter()
        .map(|((part, _), exits)| attention.kernel(Recognized { part, causal, soft_cap }, exits))
        .collect()
}

/// Scores with their factors.
struct Attention<'a> {
    region: &'a Region,
    scores: &'a Scores<'a>,
    labels: Labels,
    /// The label of the scores.
    all: Label,
    keys: usize,
    /// The longest factor that the key lacks. The others are heads that share a key.
    queries: Option<usize>,
    /// Which operand of the first product is the key.
    key_side: usize,
}

/// The decomposition of a kernel, as it grows backwards from its results.
struct Body<'a, 'b> {
    attention: &'b mut Attention<'a>,
    b: Builder,
    exits: &'b [NodeId],
    /// The nodes that depend on those, and so cannot give operands.
    later: FxHashSet<NodeId>,
    /// The values of the scores and the exits.
    own: FxHashMap<Value, Value>,
    /// Any other value, once for each way in which its dimensions are used.
    others: FxHashMap<(Value, Label), Value>,
    operands: Vec<(Value, Label)>,
    visits: usize,
}

impl<'a> Attention<'a> {
    fn new(region: &'a Region, scores: &'a Scores) -> Option<Self> {
        let nodes = scores.nodes.union(&scores.exits).copied();
        let labels = Labels::of(region, nodes, |value| scores.holds(region, value))?;
        let sums = scores.exits.contains(&scores.softmax.sum).then(|| region[scores.softmax.sum].result())?;
        let all = labels.value(region[scores.product].result()).clone();
        let [keys] = labels.without(&all, labels.value(sums))[..] else { return None };
        let sides = labels.tensors(scores.product);
        let key_side = (0..2).find(|&side| labels.without(&sides[side], &sides[1 - side])[..] == [keys])?;
        let length = |&factor: &usize| (labels.size(factor) == labels.size(keys), labels.size(factor));
        let queries = labels.without(&all, &sides[key_side]).into_iter().max_by_key(length);
        let element = region.ty(region[scores.product].operands[0]).element();
        let attention = Self { region, scores, labels, all, keys, queries, key_side };
        (element.is_float() && element.bits() >= 16).then_some(attention)
    }

    /// The exits of each kernel, under its part and the factors that it sums.
    fn groups(&self) -> Option<BTreeMap<(Part, Factors), Vec<NodeId>>> {
        let Self { region, scores, labels, .. } = self;
        let rows = labels.without(&self.all, &labels.tensors(scores.product)[self.key_side]);
        let mut backward: BTreeSet<_> = scores.pullback.into_iter().collect();
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for &id in scores.nodes.union(&scores.exits) {
            let (node, is_product) = (&region[id], matches!(region[id].op, Op::Dot(_)));
            if node.operands.iter().any(|&operand| backward.contains(&region[operand].node)) {
                backward.insert(id);
            }
            let thin = node.operands.iter().zip(labels.tensors(id)).filter(|(it, _)| !scores.holds(region, **it));
            let is_wide = |label| {
                let factors = labels.all(label);
                factors.contains(&self.keys) && factors.iter().any(|factor| rows.contains(factor))
            };
            if is_product && (thin.clone().count() == 0 || thin.clone().any(|(_, label)| is_wide(label))) {
                return None;
            } else if !scores.exits.contains(&id) {
                continue;
            }
            let summed = labels.without(&self.all, labels.value(node.result()));
            let part = match summed[..] == [self.keys] {
                true if backward.contains(&id) => Part::QueryGradient,
                true => Part::Forward,
                false if is_product && summed == rows => Part::KeyGradients,
                false if backward.contains(&id) && scores.nodes.contains(&id) => Part::BiasGradient,
                false => reduction(node, BinaryOp::Add).map(|_| Part::BiasGradient)?,
            };
            groups.entry((part, summed)).or_default().push(id);
        }
        // More products than attention has would go unpriced.
        let products = |exits: &[NodeId]| exits.iter().filter(|&&id| matches!(region[id].op, Op::Dot(_))).count();
        let is_priced =
            groups.iter().all(|((part, _), ids)| products(ids) <= 1 + usize::from(*part == Part::KeyGradients));
        // A loss over logits has products around its softmax too, but its gradients need no product with a value.
        let has = |wanted| groups.iter().any(|((part, _), exits)| *part == wanted && products(exits) > 0);
        let is_attention = if has(Part::KeyGradients) { scores.pullback.is_some() } else { has(Part::Forward) };
        (is_priced && is_attention).then_some(groups)
    }

    fn is_causal(&self) -> bool {
        let input = self.scores.softmax.input;
        let dim = |factor| self.labels.resolve(self.labels.value(input)).iter().position(|dim| dim[..] == [factor]);
        let queries = self.queries.filter(|&queries| self.labels.size(queries) <= self.labels.size(self.keys));
        self.scores.holds(self.region, input)
            && queries
                .and_then(dim)
                .zip(dim(self.keys))
                .is_some_and(|dims| causal::hides_later_keys(self.region, input, dims))
    }

    /// The number of pairs of a query and a key, if `label` has both.
    fn pairs(&self, label: &Label) -> Option<usize> {
        let (factors, both) = (self.labels.all(label), self.labels.parts(&[self.queries?, self.keys]));
        both.iter()
            .all(|factor| factors.contains(factor))
            .then(|| both.iter().map(|&it| self.labels.size(it)).product())
    }

    /// The query, the key and the value. Without a product that reads the value, the key stands in for it.
    fn inputs(&self, part: Part, exits: &[NodeId]) -> [(Value, Label); 3] {
        let Self { region, scores, labels, .. } = self;
        let operand = |id: NodeId, side: usize| (region[id].operands[side], labels.tensors(id)[side].clone());
        let [query, key] = [1 - self.key_side, self.key_side].map(|side| operand(scores.product, side));
        let readers = if part == Part::Forward { exits } else { scores.pullback.as_slice() };
        let products = readers.iter().filter(|&&id| matches!(region[id].op, Op::Dot(_)));
        let keys = labels.parts(&[self.keys])[0];
        let is_value =
            |(value, label): &(Value, Label)| !scores.holds(region, *value) && labels.all(label).contains(&keys);
        let value = products.flat_map(|&id| [0, 1].map(|side| operand(id, side))).find(is_value);
        [query, key.clone(), value.unwrap_or(key)]
    }

    fn kernel(&mut self, recognized: Recognized, exits: Vec<NodeId>) -> Option<Kernel> {
        let (region, inputs) = (self.region, self.inputs(recognized.part, &exits));
        let later = descendants(region, &exits);
        if inputs.iter().any(|(value, _)| later.contains(&region[*value].node)) {
            return None;
        }
        let (b, own, others, operands) = <_>::default();
        let mut body = Body { attention: self, b, exits: &exits, later, own, others, operands, visits: 0 };
        inputs.into_iter().for_each(|(value, label)| _ = body.receive(value, &label));
        let outputs: ValueList = exits.iter().map(|&id| body.compute(region[id].result())).collect::<Option<_>>()?;
        let Body { b, operands, .. } = body;
        Some(Kernel {
            recognized,
            rule: self.rule(&operands, &exits)?,
            replaced: exits,
            masks: operands.iter().filter_map(|(value, label)| Some((*value, self.pairs(label)?))).collect(),
            operands: operands.into_iter().map(|(value, _)| value).collect(),
            body: b.finish(&outputs),
        })
    }

    /// The rule of a kernel, with its factors in the order that [`Recognized`] asks for.
    fn rule(&self, operands: &[(Value, Label)], exits: &[NodeId]) -> Option<Rule> {
        let labels = &self.labels;
        let results: Vec<_> = exits.iter().map(|&id| labels.value(self.region[id].result())).collect();
        let tensors = operands.iter().map(|(_, label)| label).chain(results.iter().copied());
        let [keys] = labels.parts(&[self.keys])[..] else { return None };
        if !tensors.clone().chain([&self.all]).all(|label| labels.is_distinct(label)) {
            return None;
        }
        let (of_scores, summed) = (labels.all(&self.all), labels.without(&self.all, results[0]));
        let mut order: Vec<_> = [keys].into_iter().chain(labels.parts(self.queries.as_slice())).collect();
        for factor in tensors.clone().flat_map(|label| labels.all(label)) {
            order.extend((!order.contains(&factor)).then_some(factor));
        }
        let kind = |factor| match factor {
            _ if factor == keys || !of_scores.contains(&factor) => FactorKind::Whole,
            _ if summed.contains(&factor) => FactorKind::Reduced(BinaryOp::Add),
            _ => FactorKind::Free,
        };
        let mut factors: Vec<_> =
            order.iter().map(|&it| Factor { size: labels.size(it), kind: kind(it), blocked: false }).collect();
        let mut dim = |parts: Factors| -> List<usize> {
            if parts.is_empty() {
                // The text of a rule names a factor for every dimension.
                factors.push(Factor { size: 1, kind: FactorKind::Whole, blocked: false });
                return [factors.len() - 1].into();
            }
            parts.iter().filter_map(|part| order.iter().position(|known| known == part)).collect()
        };
        let mut tensors: Vec<TensorFactors> =
            tensors.map(|label| labels.resolve(label).into_iter().map(&mut dim).collect()).collect();
        let results = tensors.split_off(operands.len());
        Some(Intern::new(RuleData { factors, operands: tensors, results, ..RuleData::default() }))
    }
}

impl Body<'_, '_> {
    /// Computes a value of the scores or of an exit.
    fn compute(&mut self, value: Value) -> Option<Value> {
        if let Some(&known) = self.own.get(&value) {
            return Some(known);
        }
        let tensors = self.attention.labels.tensors(self.attention.region[value].node).to_vec();
        let copy = self.copy(value, &tensors)?;
        self.own.insert(value, copy);
        Some(copy)
    }

    /// Gets any value, for a use in which its dimensions have the factors of `label`.
    fn get(&mut self, value: Value, label: &Label) -> Option<Value> {
        let (region, scores) = (self.attention.region, self.attention.scores);
        let (id, node) = (region[value].node, region.definition(value));
        if scores.nodes.contains(&id) || self.exits.contains(&id) {
            let known = self.attention.labels.value(value).clone();
            self.attention.labels.unify(&known, label)?;
            return self.compute(value);
        }
        let key = (value, self.attention.labels.resolve(label));
        if let Some(&known) = self.others.get(&key) {
            return Some(known);
        }
        let is_later = self.later.contains(&id);
        let is_mask = || self.attention.pairs(label).is_some_and(|pairs| masks::recipe(region, value, pairs).is_some());
        let copy = if masks::is_generated(region, node) {
            self.copy(value, &[])?
        } else if is_local(region, node)
            && (is_later || matches!(node.op, Op::Broadcast(_)) || is_mask())
            && let Some(tensors) = self.attention.labels.relate(region, node)
            && self.attention.labels.unify(&tensors[node.operands.len()], label).is_some()
        {
            self.copy(value, &tensors)?
        } else {
            return (!is_later).then(|| self.receive(value, label));
        };
        self.others.insert(key, copy);
        Some(copy)
    }

    /// Takes `value` as the next operand.
    fn receive(&mut self, value: Value, label: &Label) -> Value {
        let parameter = self.b.parameter(self.attention.region.ty(value));
        self.operands.push((value, label.clone()));
        self.others.insert((value, self.attention.labels.resolve(label)), parameter);
        parameter
    }

    /// Copies the definition of `value`, without annotations: the kernel's rule says how its ops are split.
    fn copy(&mut self, value: Value, tensors: &[Label]) -> Option<Value> {
        self.visits += 1;
        let region = self.attention.region;
        let node = (self.visits <= MOST_OPS).then(|| region.definition(value))?;
        let operands: ValueList = node
            .operands
            .iter()
            .zip(tensors)
            .map(|(&operand, label)| self.get(operand, label))
            .collect::<Option<_>>()?;
        if is_annotation(&node.op) {
            return Some(operands[0]);
        }
        self.b.origin = node.origin;
        Some(self.b.node(node.op.clone(), &operands, &[region.ty(value)], Vec::new(), node.attributes).get(0))
    }
}

/// The nodes that depend on some of the sorted `exits`, and come before the last.
fn descendants(region: &Region, exits: &[NodeId]) -> FxHashSet<NodeId> {
    let (mut found, mut pending) = (FxHashSet::default(), exits.to_vec());
    while let Some(id) = pending.pop() {
        pending.extend(region.graph().neighbors(id).filter(|user| Some(user) < exits.last() && found.insert(*user)));
    }
    found
}
