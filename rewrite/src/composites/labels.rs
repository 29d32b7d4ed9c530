//! Factors that several ops share: their factor rules, joined along the values between them.

use rustc_hash::FxHashMap;
use shardwright_graph::{FactorKind, List, Node, NodeId, Region, TensorFactors, Type, Value, rule_of};
use smallvec::{SmallVec, smallvec};

/// Some factors. In a dimension they go from major to minor, and none has size one.
pub(super) type Factors = SmallVec<[usize; 4]>;

/// The factors of each dimension of a tensor.
pub(super) type Label = Vec<Factors>;

/// The labels of some nodes. A factor may later turn out to be another, or a product, so labels are compared only
/// once they are [resolved](Self::resolve).
#[derive(Default)]
pub(super) struct Labels {
    /// The size of each factor, and the factors that it stands for, if any.
    factors: Vec<(usize, Factors)>,
    values: FxHashMap<Value, Label>,
    /// The operands of each node, and then its result.
    nodes: FxHashMap<NodeId, Vec<Label>>,
}

impl Labels {
    /// Labels the `nodes`, whose results and `shared` operands have the same factors for all of them.
    pub fn of(region: &Region, nodes: impl Iterator<Item = NodeId>, shared: impl Fn(Value) -> bool) -> Option<Self> {
        let mut labels = Self::default();
        for id in nodes {
            let node = &region[id];
            let tensors = labels.relate(region, node)?;
            for (value, label) in node.operands.iter().copied().chain(node.results.iter()).zip(&tensors) {
                if value == node.result() || shared(value) {
                    let known = labels.values.entry(value).or_insert_with(|| label.clone()).clone();
                    labels.unify(&known, label)?;
                }
            }
            labels.nodes.insert(id, tensors);
        }
        Some(labels)
    }

    /// The operands and the result of a labelled node.
    pub fn tensors(&self, id: NodeId) -> &[Label] {
        &self.nodes[&id]
    }

    /// The label of a result or a shared operand.
    pub fn value(&self, value: Value) -> &Label {
        &self.values[&value]
    }

    pub fn size(&self, factor: usize) -> usize {
        self.factors[factor].0
    }

    /// New labels for the operands and results of `node`, unless it mixes up its indices.
    pub fn relate(&mut self, region: &Region, node: &Node) -> Option<Vec<Label>> {
        let (rule, first) = (rule_of(region, node), self.factors.len());
        let is_plain = |kind| matches!(kind, FactorKind::Free | FactorKind::Reduced(_));
        self.factors.extend(rule.factors.iter().map(|factor| (factor.size, Factors::new())));
        let values = node.operands.iter().copied().chain(node.results.iter());
        let label = |(dims, ty): (TensorFactors, Type)| {
            let dim = |(factors, &size): (&List<usize>, &usize)| {
                let real = factors.iter().filter(|&&factor| rule.factors[factor].size > 1);
                let is_covered = real.clone().map(|&factor| rule.factors[factor].size).product::<usize>() == size;
                (is_covered && real.clone().all(|&factor| is_plain(rule.factors[factor].kind)))
                    .then(|| real.map(|factor| first + factor).collect())
            };
            dims.iter().zip(ty.shape()).map(dim).collect()
        };
        rule.tensors().zip(values.map(|value| region.ty(value))).map(label).collect()
    }

    /// Makes two labels of one tensor equal, and splits factors where that takes it.
    pub fn unify(&mut self, left: &Label, right: &Label) -> Option<()> {
        for (left, right) in left.iter().zip(right) {
            while let Some((a, b)) = self.parts(left).into_iter().zip(self.parts(right)).find(|(a, b)| a != b) {
                let [small, large] = if (self.size(a), a) < (self.size(b), b) { [a, b] } else { [b, a] };
                let rest = self.size(large) / self.size(small);
                if rest * self.size(small) != self.size(large) {
                    return None;
                }
                self.factors[large].1 = smallvec![small];
                if rest > 1 {
                    let minor = self.factors.len();
                    self.factors[large].1.push(minor);
                    self.factors.push((rest, Factors::new()));
                }
            }
        }
        Some(())
    }

    /// What `factors` stand for by now.
    pub fn parts(&self, factors: &[usize]) -> Factors {
        let parts = |&factor: &usize| match &self.factors[factor].1[..] {
            [] => smallvec![factor],
            parts => self.parts(parts),
        };
        factors.iter().flat_map(parts).collect()
    }

    /// What each dimension of `label` stands for by now.
    pub fn resolve(&self, label: &Label) -> Label {
        label.iter().map(|dim| self.parts(dim)).collect()
    }

    /// All the factors of `label`.
    pub fn all(&self, label: &Label) -> Factors {
        label.iter().flat_map(|dim| self.parts(dim)).collect()
    }

    /// The factors of `label` that `other` lacks.
    pub fn without(&self, label: &Label, other: &Label) -> Factors {
        let other = self.all(other);
        self.all(label).into_iter().filter(|factor| !other.contains(factor)).collect()
    }

    /// Whether no factor occurs twice in `label`, as one does when a tensor meets its own transpose.
    pub fn is_distinct(&self, label: &Label) -> bool {
        let all = self.all(label);
        all.iter().enumerate().all(|(at, factor)| !all[..at].contains(factor))
    }
}
