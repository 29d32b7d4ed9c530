//! Choosing how to split one op: the cheapest of the splits that its tensors suggest.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use shardwright_graph::*;
use smallvec::SmallVec;

use crate::lower::Method;
use crate::reshard::Planner;
use crate::signature::{Signature, Split};

/// One way to run an op on tiles.
#[derive(Clone, Debug)]
pub struct Strategy {
    pub split: Split,
    /// The layout that each operand must have, and then the layout that each result gets.
    pub layouts: SmallVec<[Layout; 4]>,
    /// The type of each result's tile, once the strategy is chosen.
    pub types: SmallVec<[Type; 1]>,
    /// Whether the op on tiles is all there is to it: no mask, offset or exchange.
    pub plain: bool,
}

/// The tiles that an operand already has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Offer {
    /// Any, for nothing.
    Any,
    /// These two layouts, which may be the same.
    Held([Layout; 2]),
    /// This layout, outside a loop. A tile of up to `room` bytes can be made there once for `repeats` uses.
    Invariant { layout: Layout, repeats: u64, room: u64 },
}

/// An op to split, and what surrounds it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Request {
    pub signature: Intern<Signature>,
    pub offers: SmallVec<[Offer; 3]>,
    /// The layout that each result is wanted in.
    pub targets: SmallVec<[Layout; 1]>,
    /// If a result that stays unreduced is combined with others later, how many runs of the op share that reduction.
    pub shared_reduction: Option<u64>,
    /// The split, if a search has chosen it. What is left to choose is whether terms pass through.
    pub split: Option<Intern<Split>>,
}

/// Chooses strategies, each once.
pub struct Chooser<'a> {
    pub planner: Planner<'a>,
    chosen: FxHashMap<(Request, Axes), Rc<Strategy>>,
}

impl Offer {
    pub fn layouts(self) -> impl Iterator<Item = Layout> {
        let (first, second) = match self {
            Self::Any => (None, None),
            Self::Held([first, second]) => (Some(first), (second != first).then_some(second)),
            Self::Invariant { layout, .. } => (Some(layout), None),
        };
        first.into_iter().chain(second)
    }
}

impl Strategy {
    /// The strategy for `split`, in which the operands `linear` are terms along the axes of `terms`.
    pub fn new(signature: &Signature, split: Split, linear: &[usize], terms: Option<Layout>) -> Option<Self> {
        let (rule, operands) = (&signature.rule, signature.operand_count());
        let passed = terms.map_or(Axes::NONE, Layout::unreduced);
        let (mut reduction, mut summed, mut plain) = (terms.map(Layout::reduction), Axes::NONE, true);
        for (factor, &axes) in split.iter().enumerate().filter(|(_, axes)| !axes.is_empty()) {
            let Factor { size, kind, .. } = rule.factors[factor];
            plain &=
                kind == FactorKind::Free || matches!(kind, FactorKind::Reduced(_)) && size.is_multiple_of(axes.size());
            let combiner = match kind {
                FactorKind::Reduced(op) => op,
                FactorKind::Addressed | FactorKind::Neighbours if !rule.in_results(factor) => {
                    selection(signature.types[0].element())
                }
                _ => continue,
            };
            if *reduction.get_or_insert(combiner) != combiner {
                return None;
            }
            summed = summed.union(axes);
        }
        let reduction = reduction.unwrap_or(BinaryOp::Add);
        let layouts = (0..signature.types.len()).map(|tensor| {
            let is_result = tensor >= operands;
            let own = if is_result || rule.counted_once.contains(&tensor) { summed } else { Axes::NONE };
            let unreduced = if is_result || linear.contains(&tensor) { own.union(passed) } else { own };
            signature.layout(tensor, &split).with_unreduced(unreduced, reduction)
        });
        Some(Self { layouts: layouts.collect(), types: SmallVec::new(), split, plain })
    }
}

/// The reduction that recovers an element which one device holds and all others give as zero.
pub fn selection(element: ElementType) -> BinaryOp {
    if element == ElementType::Bool { BinaryOp::Or } else { BinaryOp::Add }
}

impl<'a> Chooser<'a> {
    pub fn new(planner: Planner<'a>) -> Self {
        Self { planner, chosen: FxHashMap::default() }
    }

    /// The strategy that takes least time: resharding the operands, running the op, and resharding the results.
    pub fn choose(&mut self, request: Request) -> Rc<Strategy> {
        let key = (request, self.planner.free);
        if let Some(strategy) = self.chosen.get(&key) {
            return Rc::clone(strategy);
        }
        let request = &key.0;
        let mut candidates = self.candidates(request);
        let mut best = (0, f64::INFINITY);
        for (at, candidate) in candidates.iter().enumerate().filter(|_| candidates.len() > 1) {
            let seconds = self.seconds(request, candidate, best.1);
            if seconds < best.1 {
                best = (at, seconds);
            }
        }
        let mut strategy = candidates.swap_remove(best.0);
        let results = request.signature.types.iter().zip(&strategy.layouts).skip(request.offers.len());
        strategy.types = results.map(|(&ty, layout)| layout.tile_type(ty)).collect();
        let strategy = Rc::new(strategy);
        self.chosen.insert(key, Rc::clone(&strategy));
        strategy
    }

    /// The time of `strategy`, or something above `bound` as soon as it is clear that it is above.
    pub fn seconds(&mut self, request: &Request, strategy: &Strategy, bound: f64) -> f64 {
        let (signature, planner) = (&*request.signature, &mut self.planner);
        let element = signature.types.first().map_or(ElementType::F32, |ty| ty.element());
        let tiles = signature.types.iter().zip(&strategy.layouts);
        let elements: usize = tiles.map(|(ty, layout)| layout.tile_shape(ty.shape()).iter().product::<usize>()).sum();
        let given = signature.given_seconds(&strategy.layouts, planner.cluster);
        let mut seconds =
            given.unwrap_or_else(|| planner.cluster.matmul_seconds(signature.flops(&strategy.split), element));
        // Other work only breaks ties, and an unreduced result that is worth keeping counts for more than that.
        seconds += elements as f64 * planner.tick * 1e-3;
        if !strategy.plain {
            let method = Method::of(signature, &strategy.split);
            seconds += method.map_or(f64::INFINITY, |method| method.seconds(planner, signature, strategy));
        }
        for (tensor, (&ty, &layout)) in signature.types.iter().zip(&strategy.layouts).enumerate() {
            if seconds > bound {
                break;
            }
            seconds += match request.offers.get(tensor) {
                Some(&Offer::Invariant { layout: held, repeats, room }) if layout.tile_type(ty).bytes() <= room => {
                    planner.seconds(ty, held, layout) / repeats as f64
                }
                Some(offer) => {
                    offer.layouts().map(|held| planner.seconds(ty, held, layout)).reduce(f64::min).unwrap_or(0.0)
                }
                None => {
                    let shared = request.shared_reduction.filter(|_| !layout.unreduced().is_empty());
                    let target = request.targets[tensor - request.offers.len()];
                    planner.seconds(ty, layout, target) * shared.map_or(1.0, |runs| 0.99 / runs as f64)
                }
            };
        }
        seconds
    }

    fn candidates(&self, request: &Request) -> Vec<Strategy> {
        let signature = &*request.signature;
        let offered =
            request.offers.iter().enumerate().flat_map(|(at, offer)| offer.layouts().map(move |held| (at, held)));
        let wanted = (request.offers.len()..).zip(request.targets.iter().copied());
        let proposals: SmallVec<[Split; 4]> =
            wanted.chain(offered).map(|(at, layout)| signature.project(at, layout)).collect();
        let sidesteps = proposals.iter().flat_map(|proposal| sidesteps(signature, proposal));
        let splits: Vec<Split> = match request.split {
            Some(split) => vec![Split::clone(&split)],
            None => self.splits(signature, &proposals).into_iter().chain(sidesteps).collect(),
        };
        let mut candidates: Vec<_> =
            splits.iter().filter_map(|split| Strategy::new(signature, split.clone(), &[], None)).collect();

        let linearity = signature.rule.linearity;
        for set in linearity.sets.iter() {
            let held = set.iter().flat_map(|&operand| request.offers[operand].layouts());
            let fits = |layout: &Layout| linearity.over.is_none_or(|over| over == layout.reduction());
            let unreduced = held.filter(|layout| !layout.unreduced().is_empty() && fits(layout));
            // Terms along fewer axes become terms along more for nothing.
            let widest = unreduced.reduce(|first, other| match other.unreduced().contains(first.unreduced()) {
                true if other.unreduced() != first.unreduced() => other,
                _ => first,
            });
            let Some(terms) = widest else { continue };
            for split in &splits {
                let mut split: Split = split.iter().map(|axes| axes.without(terms.unreduced())).collect();
                signature.make_expressible(&mut split);
                candidates.extend(Strategy::new(signature, split, set, Some(terms)).filter(|strategy| strategy.plain));
            }
        }
        if candidates.is_empty() || candidates.iter().all(|candidate| !candidate.plain) {
            candidates.extend(Strategy::new(signature, signature.unsplit(), &[], None));
        }
        candidates
    }

    /// Each proposal by itself, and completed by the others in turn, as far as the op can run that way.
    pub fn splits(&self, signature: &Signature, proposals: &[Split]) -> Vec<Split> {
        let mut distinct = SmallVec::<[&Split; 4]>::new();
        for proposal in proposals {
            // Beyond a few, orders of precedence add nothing that matters.
            if !distinct.contains(&proposal) && distinct.len() < 6 {
                distinct.push(proposal);
            }
        }
        let mut splits = Vec::new();
        let mut add = |mut split: Split| {
            signature.make_expressible(&mut split);
            if !splits.contains(&split) {
                splits.push(split);
            }
        };
        for (first, &leader) in distinct.iter().enumerate() {
            let others = || (1..distinct.len()).map(|offset| distinct[(first + offset) % distinct.len()]);
            let orders: [SmallVec<[&Split; 4]>; 2] = [others().collect(), others().rev().collect()];
            for order in &orders[..if distinct.len() > 2 { 2 } else { 1 }] {
                let mut split = leader.clone();
                for &next in order.iter().chain([&leader]) {
                    add(runnable(signature, &split, false));
                    add(runnable(signature, &split, true));
                    complete(&mut split, next);
                }
            }
        }
        splits
    }
}

/// `split` without the axes that the op cannot be split along. Unless `special`, that is all that need more than the
/// op on tiles.
fn runnable(signature: &Signature, split: &Split, special: bool) -> Split {
    let mut kept = split.clone();
    signature.special(split).for_each(|(factor, _)| kept[factor] = Axes::NONE);
    for (factor, axes) in signature.special(split).filter(|_| special) {
        kept[factor] = axes;
        if Method::of(signature, &kept).is_none() {
            kept[factor] = Axes::NONE;
        }
    }
    kept
}

/// The splits that move the axes of factors which need the whole dimension onto one free factor.
fn sidesteps(signature: &Signature, split: &Split) -> Vec<Split> {
    let factors = &signature.rule.factors;
    let stuck = signature.special(split).filter(|&(factor, _)| factors[factor].kind == FactorKind::Whole);
    let axes = stuck.fold(Axes::NONE, |all, (_, axes)| all.then(axes));
    let takes_them = |&factor: &usize| {
        !axes.is_empty()
            && factors[factor].kind == FactorKind::Free
            && factors[factor].size.is_multiple_of(split[factor].size() * axes.size())
    };
    let moved = |factor: usize| {
        let mut moved = runnable(signature, split, false);
        moved[factor] = moved[factor].then(axes);
        signature.make_expressible(&mut moved);
        moved
    };
    (0..factors.len()).filter(takes_them).map(moved).collect()
}

/// Adds to each factor of `split` the axes of `proposal` that are still unused, if it continues what is there.
pub fn complete(split: &mut Split, proposal: &Split) {
    for (factor, &axes) in proposal.iter().enumerate().filter(|(_, axes)| !axes.is_empty()) {
        if let Some(rest) = axes.strip_prefix(split[factor]) {
            split[factor] = split[factor].then(split.iter().fold(rest, |rest, &used| rest.without(used)));
        }
    }
}
