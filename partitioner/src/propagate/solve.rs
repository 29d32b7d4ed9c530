//! Letting axes flow through the network until nothing changes.
//!
//! Links that pass a layout through unchanged go first, since they never have to guess. The others go by how good a
//! [`Guide`] woke them, and then in program order.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use rustc_hash::FxHashMap;
use shardwright_graph::*;
use smallvec::SmallVec;

use super::network::{ABSENT, Network};
use crate::signature::{Signature, Split};
use crate::strategy::{Chooser, Offer, Request, Strategy, complete};

/// A tensor's layout so far, and how it may grow.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct State {
    layout: Layout,
    /// Bit `d` is set if dimension `d` may gain axes.
    open: u64,
    /// The axes that it may not gain.
    barred: Axes,
    even: bool,
}

/// How much a layout says about the tensors around it, best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Guide {
    /// It comes from an annotation within the program, which says how to compute.
    Constraint,
    /// It comes from an argument or result, which may only say how to store.
    Port,
    /// It is that of a broadcast's small operand, or of one that is sliced at run-time indices of a split dimension
    /// and so has to move anyway.
    Poor,
}

type States = SmallVec<[Option<State>; 3]>;

/// The tensors of a link that gain axes, by their place in it, with their new layouts.
type Changes = SmallVec<[(usize, Layout); 2]>;

/// The layout of every tensor of `network`, whose links are left joining leaders.
pub fn solve(network: &mut Network, chooser: Chooser) -> Vec<Layout> {
    for member in network.members.iter_mut().filter(|member| **member != ABSENT) {
        *member = network.tensors[*member as usize].leader;
    }
    let mut blank = Vec::new();
    let states = network.tensors.iter().map(|tensor| {
        while blank.len() <= tensor.ty.rank() {
            blank.push(Layout::replicated(blank.len()));
        }
        State { layout: blank[tensor.ty.rank()], open: u64::MAX, barred: Axes::NONE, even: tensor.even }
    });
    let states = states.collect();
    let mut priorities: Vec<u32> = network
        .tensors
        .iter()
        .flat_map(|tensor| tensor.annotation)
        .flat_map(|a| a.priorities.as_slice())
        .copied()
        .collect();
    priorities.push(0);
    priorities.sort_unstable();
    priorities.dedup();

    let mut solver = Solver::new(network, states, chooser);
    for priority in priorities {
        solver.admit(priority);
        solver.run();
    }
    network.tensors.iter().map(|tensor| solver.states[tensor.leader as usize].layout).collect()
}

struct Solver<'a> {
    network: &'a Network,
    states: Vec<State>,
    chooser: Chooser<'a>,
    /// The links of tensor `t` are `links[starts[t]..starts[t + 1]]`.
    starts: Vec<u32>,
    links: Vec<u32>,
    /// For each link that waits, the best guide that woke it.
    queued: Vec<Option<Guide>>,
    passing: VecDeque<u32>,
    others: BinaryHeap<Reverse<(Guide, u32)>>,
    outcomes: FxHashMap<(Intern<Signature>, States), Changes>,
}

impl<'a> Solver<'a> {
    fn new(network: &'a Network, states: Vec<State>, chooser: Chooser<'a>) -> Self {
        let mut starts = vec![0; states.len() + 1];
        network.members.iter().filter(|&&member| member != ABSENT).for_each(|&member| starts[member as usize] += 1);
        let mut total = 0;
        for start in &mut starts {
            total += *start;
            *start = total;
        }
        let mut links = vec![0; total as usize];
        for link in (0..network.links.len() as u32).rev() {
            for &member in members(network, link).iter().filter(|&&member| member != ABSENT) {
                starts[member as usize] -= 1;
                links[starts[member as usize] as usize] = link;
            }
        }
        let (queued, passing, others) = (vec![None; network.links.len()], VecDeque::new(), BinaryHeap::new());
        Self { network, states, chooser, starts, links, queued, passing, others, outcomes: FxHashMap::default() }
    }

    /// Reveals the annotated dimensions of this priority. Until its turn a dimension is closed and shows no axes.
    fn admit(&mut self, priority: u32) {
        for (number, tensor) in self.network.tensors.iter().enumerate() {
            let Some(annotation) = tensor.annotation else { continue };
            let (state, wanted) = (&mut self.states[number], annotation.layout);
            if annotation.priorities.is_empty() && priority == 0 {
                (state.layout, state.open, state.barred) = (wanted, annotation.open, annotation.replicated);
            } else if !annotation.priorities.is_empty() {
                let due = |dim: usize| annotation.priority(dim) == priority;
                let so_far = state.layout.dims().iter().zip(wanted.dims()).enumerate();
                state.layout =
                    wanted.with_dims(so_far.map(|(dim, (&now, &wanted))| if due(dim) { wanted } else { now }));
                let shown = (0..tensor.ty.rank()).filter(|&dim| annotation.priority(dim) <= priority);
                state.open = annotation.open & shown.fold(0, |mask, dim| mask | 1 << dim);
                state.barred = annotation.replicated.union(wanted.used_axes());
            }
            if !annotation.priorities.is_empty() || !state.layout.is_replicated() {
                self.wake(number, if tensor.even { Guide::Port } else { Guide::Constraint });
            }
        }
    }

    fn run(&mut self) {
        while let Some(link) = self.passing.pop_front().or_else(|| self.others.pop().map(|Reverse((_, link))| link)) {
            let Some(guide) = self.queued[link as usize] else { continue };
            let (signature, tensors) = (self.network.links[link as usize].signature, members(self.network, link));
            let states: States = tensors.iter().map(|&tensor| self.states.get(tensor as usize).copied()).collect();
            let mut present = states.iter().flatten().map(|state| state.layout);
            let first = present.next();
            let aligned = signature.op.is_elementwise() || signature.op == Op::ShardingConstraint;
            if !(aligned && present.all(|layout| Some(layout) == first)) {
                let outcome = self.outcomes.entry((signature, states));
                let changes =
                    outcome.or_insert_with_key(|(_, states)| flow(&mut self.chooser, signature, states)).clone();
                for (at, layout) in changes {
                    // A tensor that is in a link twice takes only the first change.
                    let tensor = tensors[at] as usize;
                    if grows_into(self.states[tensor].layout, layout) {
                        self.states[tensor].layout = layout;
                        self.wake(tensor, guide.min(Guide::Port));
                    }
                }
            }
            self.queued[link as usize] = None;
        }
    }

    fn wake(&mut self, tensor: usize, guide: Guide) {
        for &link in &self.links[self.starts[tensor] as usize..self.starts[tensor + 1] as usize] {
            let signature = self.network.links[link as usize].signature;
            let is_poor = members(self.network, link)[0] as usize == tensor
                && match signature.op {
                    Op::Broadcast(_) => !signature.passes_through,
                    Op::DynamicSlice => {
                        signature.special(&signature.project(0, self.states[tensor].layout)).next().is_some()
                    }
                    _ => false,
                };
            let (guide, queued) = (if is_poor { Guide::Poor } else { guide }, &mut self.queued[link as usize]);
            if queued.is_none_or(|earlier| guide < earlier) {
                *queued = Some(guide);
                if signature.passes_through && !is_poor {
                    self.passing.push_back(link);
                } else {
                    self.others.push(Reverse((guide, link)));
                }
            }
        }
    }
}

fn members(network: &Network, link: u32) -> &[u32] {
    let range = &network.links[link as usize].members;
    &network.members[range.start as usize..range.end as usize]
}

fn grows_into(layout: Layout, longer: Layout) -> bool {
    layout.dims().iter().zip(longer.dims()).all(|(&axes, longer)| longer.strip_prefix(axes).is_some())
}

/// The tensors of one link that gain axes, with their new layouts.
fn flow(chooser: &mut Chooser, signature: Intern<Signature>, states: &States) -> Changes {
    let operands = signature.operand_count();
    let receives = |tensor: usize| match signature.op {
        Op::PropagationBarrier(flow) => flow == if tensor < operands { Flow::Backward } else { Flow::Forward },
        _ => true,
    };
    let present = || states.iter().enumerate().filter_map(|(tensor, state)| Some((tensor, (*state)?)));
    if present().all(|(_, state)| state.open == 0) {
        return SmallVec::new();
    }
    let proposals: SmallVec<[Split; 3]> =
        present().map(|(tensor, state)| signature.project(tensor, state.layout)).collect();
    let mut merged = signature.unsplit();
    proposals.iter().for_each(|proposal| complete(&mut merged, proposal));
    let agree = proposals
        .iter()
        .all(|proposal| proposal.iter().zip(&merged).all(|(&axes, all)| all.strip_prefix(axes).is_some()));
    let winner = if agree { merged } else { cheapest(chooser, signature, states, &proposals) };

    let changes = present().filter(|&(tensor, _)| receives(tensor)).filter_map(|(tensor, state)| {
        let mut layout = extended(&signature, tensor, state, &winner);
        // What lost at this op can still suit a tensor that does not have the winning factor.
        for proposal in proposals.iter().filter(|_| !agree) {
            let mut split = signature.project(tensor, layout);
            complete(
                &mut split,
                &proposal
                    .iter()
                    .zip(&winner)
                    .map(|(&lost, won)| if won.is_empty() && tensor < operands { lost } else { *won })
                    .collect(),
            );
            layout = extended(&signature, tensor, State { layout, ..state }, &split);
        }
        (layout != state.layout).then_some((tensor, layout))
    });
    changes.collect()
}

/// The split that costs least if every tensor follows it as far as it can.
fn cheapest(chooser: &mut Chooser, signature: Intern<Signature>, states: &States, proposals: &[Split]) -> Split {
    let mut best = (signature.unsplit(), f64::INFINITY);
    for split in chooser.splits(&signature, proposals) {
        let Some(strategy) = Strategy::new(&signature, split, &[], None) else { continue };
        let layout = |tensor: usize| states[tensor].map(|state| extended(&signature, tensor, state, &strategy.split));
        let (operands, tensors) = (signature.operand_count(), states.len());
        let offers = (0..operands).map(|at| layout(at).map_or(Offer::Any, |held| Offer::Held([held; 2]))).collect();
        let targets = (operands..tensors).map(|at| layout(at).unwrap_or(strategy.layouts[at])).collect();
        let seconds = chooser.seconds(
            &Request { signature, offers, targets, shared_reduction: None, split: None },
            &strategy,
            best.1,
        );
        if seconds < best.1 {
            best = (strategy.split, seconds);
        }
    }
    best.0
}

/// The layout of a tensor once its open dimensions have taken what they can of `split`.
fn extended(signature: &Signature, tensor: usize, state: State, split: &Split) -> Layout {
    if state.open == 0 {
        return state.layout;
    }
    let mut own = signature.project(tensor, state.layout);
    for (factor, axes) in own.iter_mut().enumerate().filter(|&(factor, _)| !signature.rule.factors[factor].blocked) {
        *axes = split[factor];
    }
    let mut taken = state.layout.used_axes().union(state.barred);
    let dims =
        signature.factors(tensor).as_slice().iter().zip(state.layout.dims()).zip(signature.types[tensor].shape());
    state.layout.with_dims(dims.enumerate().map(|(dim, ((factors, &axes), &size))| {
        let more =
            signature.dim_axes(factors, &own).strip_prefix(axes).filter(|_| size > 1 && state.open >> dim & 1 == 1);
        let mut more = more.unwrap_or_default().prefix_outside(taken);
        if state.even || factors.len() > 1 {
            more = more.split_dividing(if size.is_multiple_of(axes.size()) { size / axes.size() } else { 1 }).0;
        }
        taken = taken.then(more);
        axes.then(more)
    }))
}
