//! What a variable can be on one mesh. Each axis goes to one factor or dimension, to the terms of a sum, or nowhere.

use shardwright_cluster::Cluster;
use shardwright_graph::*;
use smallvec::{SmallVec, smallvec};

use crate::lower::Method;
use crate::reshard::Planner;
use crate::signature::{Signature, Split};
use crate::strategy::{Strategy, complete};

/// The most choices of a variable, besides those of propagation. Meshes of four or more axes can have more.
const MOST_CHOICES: usize = 200;
/// The most ways to give out axes that are looked at.
const MOST_ASSIGNMENTS: usize = 1 << 13;
/// A dimension is split unevenly only into tiles of at least this length.
const LEAST_UNEVEN: usize = 32;

/// All that a variable's choices depend on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Domain {
    Tiles(TileDomain),
    Op(Box<OpDomain>),
}

/// The layouts of a tensor, or of elementwise ops.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct TileDomain {
    pub shape: Shape,
    /// The layout from propagation, which is always a choice.
    pub seed: Layout,
    pub manual: Axes,
    pub annotation: Option<Sharding>,
    pub even: bool,
    pub has_terms: bool,
    /// Whether each layout is there twice: as the tensor that flows in, and as a copy of it.
    pub is_copy: bool,
}

/// The splits of an op.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct OpDomain {
    pub signature: Intern<Signature>,
    /// The sets of operands that may be terms, as bits.
    pub linear_sets: u8,
    /// Whether each tensor is read from memory or written to it.
    pub moved: SmallVec<[bool; 4]>,
    pub seeds: SmallVec<[Option<Layout>; 4]>,
    pub manual: Axes,
}

#[derive(Clone)]
pub struct Choice {
    pub split: Option<Split>,
    pub layouts: SmallVec<[Layout; 4]>,
    /// Its time for each unit of the variable's weight.
    pub seconds: f64,
    /// Whether it is the very tensor that flows in, and takes no memory.
    pub is_alias: bool,
}

impl Domain {
    pub fn choices(&self, axes: &[Axis], planner: &Planner) -> Vec<Choice> {
        let outside =
            |taken: Axes| axes.iter().copied().filter(|&axis| !taken.overlaps(axis.into())).collect::<Vec<_>>();
        match self {
            Self::Tiles(tiles) => {
                let asked =
                    tiles.annotation.map_or(Axes::NONE, |asked| asked.layout.used_axes().union(asked.replicated));
                tiles.choices(&outside(tiles.manual.union(asked)), planner)
            }
            Self::Op(op) => op.choices(&outside(op.manual), planner),
        }
    }
}

impl TileDomain {
    fn choices(&self, axes: &[Axis], planner: &Planner) -> Vec<Choice> {
        let (rank, asked) = (self.shape.len(), self.annotation.map(|annotation| annotation.layout));
        let least = asked.unwrap_or_else(|| Layout::replicated(rank));
        let takes = |place: usize, added: usize| match self.shape.get(place) {
            Some(&size) => {
                self.annotation.is_none_or(|annotation| annotation.is_open(place))
                    && can_split(size, least.dims()[place].size() * added, self.even)
            }
            None => self.has_terms,
        };
        let layout = |given: &Split| {
            let split = least.with_dims(least.dims().iter().zip(given).map(|(&first, &more)| first.then(more)));
            if given[rank].is_empty() { split } else { split.with_unreduced(given[rank], BinaryOp::Add) }
        };
        let (cluster, elements) = (planner.cluster, self.shape.iter().map(|&size| size.max(1) as f64).product::<f64>());
        let choice = |layout: Layout| {
            let share = cluster.stored_elements(&layout.tile_shape(&self.shape)) as f64 / elements;
            let seconds = share / cluster.chip().memory.sustained_bytes_per_second();
            Choice { split: None, layouts: smallvec![layout], seconds, is_alias: false }
        };
        let choices = assignments(axes, rank + 1, takes).iter().map(|given| choice(layout(given))).collect();
        let seed = self.seed.with_unreduced(least.unreduced(), least.reduction());
        let mut choices = best_of(choices, [choice(seed)]);
        if self.is_copy {
            choices.extend(choices.clone().into_iter().map(|choice| Choice { is_alias: true, ..choice }));
        }
        choices
    }
}

impl OpDomain {
    fn choices(&self, axes: &[Axis], planner: &Planner) -> Vec<Choice> {
        let (signature, factors) = (&*self.signature, &self.signature.rule.factors);
        let takes = |place: usize, ways: usize| match factors.get(place) {
            Some(factor) => !factor.blocked && can_split(factor.size, ways, false),
            None => self.linear_sets != 0,
        };
        let mut choices = Vec::new();
        for mut split in assignments(axes, factors.len() + 1, takes) {
            let terms = split.pop().unwrap_or_default();
            if terms.is_empty() {
                choices.extend(self.choice(&split, &[], None, planner).filter(|choice| self.is_tidy(choice)));
                continue;
            }
            let terms = Layout::replicated(0).with_unreduced(terms, BinaryOp::Add);
            let sets = signature.rule.linearity.sets.iter().take(8).enumerate();
            for (_, set) in sets.filter(|&(number, _)| self.linear_sets >> number & 1 == 1) {
                choices.extend(self.choice(&split, set, Some(terms), planner).filter(|choice| self.is_tidy(choice)));
            }
        }
        best_of(choices, self.seed_splits().iter().filter_map(|split| self.choice(split, &[], None, planner)))
    }

    /// The splits that propagation suggests: each tensor's, completed by the others'.
    fn seed_splits(&self) -> Vec<Split> {
        let seeds = self.seeds.iter().enumerate().rev().filter_map(|(at, seed)| Some((at, (*seed)?)));
        let own: Vec<_> = seeds.take(4).map(|(at, seed)| self.signature.project(at, seed)).collect();
        let completed = own.iter().map(|first| {
            let mut split = first.clone();
            own.iter().for_each(|other| complete(&mut split, other));
            self.signature.make_expressible(&mut split);
            split
        });
        completed.collect()
    }

    fn choice(&self, split: &Split, linear: &[usize], terms: Option<Layout>, planner: &Planner) -> Option<Choice> {
        let (signature, cluster) = (&*self.signature, planner.cluster);
        let mut expressible = split.clone();
        signature.make_expressible(&mut expressible);
        let strategy = Strategy::new(signature, (expressible == *split).then_some(expressible)?, linear, terms)?;
        let exchanging = match (strategy.plain, terms) {
            (true, _) => 0.0,
            (false, Some(_)) => return None,
            (false, None) => Method::of(signature, split)?.seconds(planner, signature, &strategy),
        };
        let bytes = |at: usize| tile_bytes(cluster, signature.types[at], strategy.layouts[at]);
        // An op that picks elements reads no more than it gives.
        let picks = matches!(signature.op, Op::Slice(_) | Op::DynamicSlice | Op::Gather(_));
        let moved =
            |at: usize| if picks && at == 0 { bytes(0).min(bytes(signature.operand_count())) } else { bytes(at) };
        let moved: f64 = (0..self.moved.len()).filter(|&at| self.moved[at]).map(|at| moved(at) as f64).sum();
        let element = signature.types.first().map_or(ElementType::F32, |ty| ty.element());
        let computing = cluster.matmul_seconds(signature.flops(split), element);
        let moving = moved / cluster.chip().memory.sustained_bytes_per_second();
        let seconds = exchanging + signature.given_seconds(&strategy.layouts, cluster).unwrap_or(computing.max(moving));
        Some(Choice { split: Some(strategy.split), layouts: strategy.layouts, seconds, is_alias: false })
    }

    /// Whether no tensor gets tiles that are mostly padding. A factor may be longer in one tensor than in another.
    fn is_tidy(&self, choice: &Choice) -> bool {
        let dims = self
            .signature
            .types
            .iter()
            .zip(&choice.layouts)
            .flat_map(|(ty, layout)| ty.shape().iter().zip(layout.dims()));
        dims.into_iter().all(|(&size, axes)| axes.is_empty() || can_split(size, axes.size(), false))
    }
}

pub fn tile_bytes(cluster: &Cluster, ty: Type, layout: Layout) -> u64 {
    cluster.stored_elements(&layout.tile_shape(ty.shape())).saturating_mul(ty.element().width() as u64)
}

fn can_split(size: usize, ways: usize, even: bool) -> bool {
    size >= ways && (size.is_multiple_of(ways) || !even && size / ways >= LEAST_UNEVEN)
}

/// The ways to give some of `axes` to `places`, each of which `takes` only some numbers of ways. The first gives none.
fn assignments(axes: &[Axis], places: usize, takes: impl Fn(usize, usize) -> bool) -> Vec<Split> {
    let mut all: Vec<Split> = vec![smallvec![Axes::NONE; places]];
    for &axis in axes {
        for at in 0..all.len().min(MOST_ASSIGNMENTS / places) {
            for place in 0..places {
                if takes(place, all[at][place].size() * axis.size) {
                    let mut given = all[at].clone();
                    given[place] = given[place].then(axis.into());
                    all.push(given);
                }
            }
        }
    }
    all
}

/// The first of `choices`, the quickest of the rest, and `seeds`.
fn best_of(mut choices: Vec<Choice>, seeds: impl IntoIterator<Item = Choice>) -> Vec<Choice> {
    if choices.len() > MOST_CHOICES {
        choices[1..].sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        choices.truncate(MOST_CHOICES);
    }
    for seed in seeds {
        if choices.iter().all(|choice| choice.layouts != seed.layouts) {
            choices.push(seed);
        }
    }
    choices
}
