//! An op with its types and factor rule, and the translation between layouts and splits of its factors.

use rustc_hash::FxHashMap;
use shardwright_cluster::Cluster;
use shardwright_graph::*;
use smallvec::{SmallVec, smallvec};

/// The axes that split each factor of a rule.
pub type Split = SmallVec<[Axes; 8]>;

/// All that decisions about a node depend on. A program has few distinct ones, so decisions are memoized on them.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Signature {
    pub op: Op,
    /// The types of the operands, and then of the results. "Tensor" numbers index this list.
    pub types: SmallVec<[Type; 4]>,
    pub rule: Rule,
    pub constants: Constants,
    /// Whether a layout of one tensor says all there is to say about the others, as when they all have every factor.
    pub passes_through: bool,
    /// For each factor, whether it shares a dimension with another.
    compound: SmallVec<[bool; 8]>,
}

/// What constant operands say about a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Constants {
    /// Its [`fixed_starts`].
    pub starts: Option<Dims>,
    /// Whether it is a windowed reduction that starts from the identity.
    pub from_identity: bool,
}

type Key = (Op, usize, SmallVec<[Type; 4]>, Constants);

/// Finds the signatures of nodes, deriving each rule once.
#[derive(Default)]
pub struct Signatures(FxHashMap<Key, Intern<Signature>>);

impl Signatures {
    pub fn of(&mut self, region: &Region, node: &Node) -> Intern<Signature> {
        let types = node.operands.iter().copied().chain(node.results.iter()).map(|value| region.ty(value)).collect();
        let from_identity = match node.op {
            Op::ReduceWindow(_, Combiner::Binary(op)) => is_identity(region, node.operands[1], op),
            _ => false,
        };
        let constants = Constants { starts: fixed_starts(region, node).map(|starts| starts[..].into()), from_identity };
        *self.0.entry((node.op.clone(), node.operands.len(), types, constants)).or_insert_with_key(
            |(op, _, types, _)| Signature::new(op.clone(), types.clone(), rule_of(region, node), constants),
        )
    }
}

/// Whether `value` is a constant that `op` ignores.
pub fn is_identity(region: &Region, value: Value, op: BinaryOp) -> bool {
    region
        .splat(value)
        .is_some_and(|literal| Some(literal) == Literal::identity(op, region.ty(value).element()).as_ref())
}

impl Signature {
    pub fn new(op: Op, types: SmallVec<[Type; 4]>, rule: Rule, constants: Constants) -> Intern<Self> {
        let compound = (0..rule.factors.len()).map(|factor| rule.is_compound(factor)).collect();
        let has_all = |tensor: TensorFactors| tensor.iter().map(|dim| dim.len()).sum::<usize>() == rule.factors.len();
        let passes_through = matches!(op, Op::Reshape | Op::DynamicSlice | Op::DynamicUpdateSlice)
            || rule.tensors().all(|tensor| tensor.is_empty() || has_all(tensor));
        Intern::new(Self { op, types, rule, constants, passes_through, compound })
    }

    pub fn operand_count(&self) -> usize {
        self.rule.operands.len()
    }

    /// The factors of each dimension of a tensor.
    pub fn factors(&self, tensor: usize) -> TensorFactors {
        self.rule.operands.get(tensor).copied().unwrap_or_else(|| self.rule.results[tensor - self.operand_count()])
    }

    /// The dimension of a tensor that has `factor`.
    pub fn dim_of(&self, tensor: usize, factor: usize) -> Option<usize> {
        self.factors(tensor).iter().position(|dim| dim.contains(&factor))
    }

    /// The factors that `split` splits although that takes more than the op on tiles, with their axes.
    pub fn special<'a>(&'a self, split: &'a Split) -> impl Iterator<Item = (usize, Axes)> + 'a {
        let is_simple =
            |factor: usize| matches!(self.rule.factors[factor].kind, FactorKind::Free | FactorKind::Reduced(_));
        split.iter().copied().enumerate().filter(move |&(factor, axes)| !axes.is_empty() && !is_simple(factor))
    }

    /// The split that splits nothing.
    pub fn unsplit(&self) -> Split {
        smallvec![Axes::NONE; self.rule.factors.len()]
    }

    /// How `layout` splits the factors of a tensor. Axes that fall on no factor are left out.
    pub fn project(&self, tensor: usize, layout: Layout) -> Split {
        let mut split = self.unsplit();
        for (factors, &axes) in self.factors(tensor).iter().zip(layout.dims()).filter(|(_, axes)| !axes.is_empty()) {
            let mut rest = axes;
            for &factor in factors.iter() {
                let size = self.rule.factors[factor].size;
                (split[factor], rest) =
                    if self.compound[factor] { rest.split_dividing(size) } else { (rest, Axes::NONE) };
                if split[factor].size() != size {
                    break;
                }
            }
        }
        split
    }

    /// The axes of a dimension made of `factors`. A factor's axes count only if those before it are fully split.
    pub fn dim_axes(&self, factors: &[usize], split: &Split) -> Axes {
        factors[..self.expressible(factors, split)].iter().fold(Axes::NONE, |axes, &factor| axes.then(split[factor]))
    }

    /// The layout of a tensor under `split`.
    pub fn layout(&self, tensor: usize, split: &Split) -> Layout {
        Layout::new(self.factors(tensor).iter().map(|factors| self.dim_axes(factors, split)))
    }

    /// Drops from `split` whatever the layout of some tensor cannot express.
    pub fn make_expressible(&self, split: &mut Split) {
        if !self.compound.contains(&true) {
            return;
        }
        for (factor, axes) in split.iter_mut().enumerate().filter(|&(factor, _)| self.compound[factor]) {
            *axes = axes.split_dividing(self.rule.factors[factor].size).0;
        }
        let dims = || self.rule.tensors().flat_map(|tensor| tensor.as_slice());
        let hidden = |split: &Split| {
            dims()
                .flat_map(|dim| &dim[self.expressible(dim, split)..])
                .copied()
                .find(|&factor| !split[factor].is_empty())
        };
        while let Some(factor) = hidden(split) {
            split[factor] = Axes::NONE;
        }
    }

    /// The matrix FLOPs of one device under `split`.
    pub fn flops(&self, split: &Split) -> f64 {
        if !matches!(self.op, Op::Dot(_) | Op::RaggedDot(_) | Op::Convolution(_) | Op::Composite(_)) {
            return 0.0;
        }
        let tiles = self.rule.factors.iter().zip(split).map(|(factor, axes)| factor.size.div_ceil(axes.size()) as f64);
        if let Op::Composite(composite) = self.op
            && let Ok(pass) = composite.name.parse::<attention::Pass>()
            && let Ok(sizes) = tiles.clone().collect::<Vec<_>>().try_into()
        {
            return pass.flops(&sizes);
        }
        if let Op::Composite(composite) = self.op
            && let Ok(part) = composite.name.parse::<attention::Part>()
            && let Some(flops) = part.flops(&self.rule, &tiles.clone().map(|size| size as usize).collect::<Shape>())
        {
            return flops;
        }
        if let Op::Composite(composite) = self.op
            && let Some(flops) = attention::Decoding::flops(&composite, tiles.clone())
        {
            return flops;
        }
        2.0 * tiles.product::<f64>()
    }

    /// The time of the op on tiles in `layouts`, if the cluster's cost model or the op's own cost gives one.
    pub fn given_seconds(&self, layouts: &[Layout], cluster: &Cluster) -> Option<f64> {
        let call = if let Op::CustomCall(call) = self.op { Some(call) } else { None };
        if call.is_none() && cluster.chip().cost_model.is_none() {
            return None;
        }
        let tiles: SmallVec<[Type; 4]> = self.types.iter().zip(layouts).map(|(&ty, it)| it.tile_type(ty)).collect();
        let (operands, results) = tiles.split_at(self.operand_count());
        let own = || Some(cluster.roofline_seconds(&call?.work(operands, results)?));
        cluster.modelled_seconds(&self.op, operands, results).or_else(own)
    }

    /// How many of the leading `factors` of a dimension can have axes.
    fn expressible(&self, factors: &[usize], split: &Split) -> usize {
        let partial = factors.iter().position(|&factor| split[factor].size() != self.rule.factors[factor].size);
        partial.map_or(factors.len(), |at| at + 1)
    }
}
