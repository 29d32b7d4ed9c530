//! The reshard planner: the cheapest way from one layout of a tensor to another.
//!
//! A plan is a shortest path whose states are layouts and whose edges are collectives, priced on the cluster. No
//! state has a larger tile than both ends, unless uneven sizes leave no other way.

mod moves;
mod pairs;
mod steps;
#[cfg(test)]
mod tests;

use std::rc::Rc;

use pairs::{deal_rounds, permutation, permuted_axes};
use rustc_hash::FxHashMap;
use shardwright_cluster::Cluster;
use shardwright_graph::*;
use smallvec::SmallVec;
pub use steps::emit_step;

/// A deal is one permute for each part, so many parts would swamp the program.
const MAX_DEAL: usize = 8;

/// After so many layouts, the search for a path heads straight for its goal. After twice as many it gives up.
const PATIENCE: usize = 256;

/// One step of a plan, and the layout that it leaves.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub action: Action,
    pub to: Layout,
}

/// What a step does. The layouts before and after say the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Each device keeps a part of its tile.
    Slice,
    /// The last axes of this dimension are gathered.
    Gather(usize),
    /// The last axes of some dimensions move to the ends of others.
    AllToAll,
    /// Whole tiles change hands.
    Permute,
    /// An all-to-all to this layout and then a permute, in one: each part goes straight to its last owner.
    Deal(Layout),
    /// Terms are combined on every device.
    AllReduce,
    /// Terms are combined, and their axes split this dimension.
    ReduceScatter(usize),
    /// The one element of this dimension becomes a term, and the padding on other devices zero.
    Isolate(usize),
    /// Copies become terms: all but the first are replaced by the identity.
    Unreduce,
}

/// The steps from one layout to another, and their time.
#[derive(Debug, Default)]
pub struct Plan {
    pub steps: SmallVec<[Step; 3]>,
    pub seconds: f64,
}

/// Plans reshards on one cluster, each once.
pub struct Planner<'a> {
    pub cluster: &'a Cluster,
    /// The axes that no enclosing manual region has taken. Devices that differ along others hold unrelated data.
    pub free: Axes,
    /// The time of one FLOP: the unit of costs that only break ties.
    pub tick: f64,
    plans: FxHashMap<(Type, Layout, Layout, Axes), Rc<Plan>>,
}

/// A layout that the search has reached.
struct Visit {
    step: Step,
    seconds: f64,
    parent: usize,
    done: bool,
}

impl<'a> Planner<'a> {
    pub fn new(cluster: &'a Cluster, free: Axes) -> Self {
        Self { cluster, free, tick: cluster.matmul_seconds(1.0, ElementType::BF16), plans: FxHashMap::default() }
    }

    /// The time that it takes to reshard.
    pub fn seconds(&mut self, ty: Type, from: Layout, to: Layout) -> f64 {
        if from == to { 0.0 } else { self.plan(ty, from, to).seconds }
    }

    /// The cheapest plan.
    pub fn plan(&mut self, ty: Type, from: Layout, to: Layout) -> Rc<Plan> {
        if let Some(plan) = self.plans.get(&(ty, from, to, self.free)) {
            return Rc::clone(plan);
        }
        let steps = self.steps(ty, from, to);
        let plan = Rc::new(Plan { seconds: self.path_seconds(ty, from, &steps), steps });
        self.plans.insert((ty, from, to, self.free), Rc::clone(&plan));
        plan
    }

    /// The time of the way that always exists, on which every dimension that changes is whole in between.
    pub fn seconds_through_whole(&self, ty: Type, from: Layout, to: Layout) -> f64 {
        self.path_seconds(ty, from, &moves::through_whole(from, with_kept_terms(from, to)))
    }

    /// The time of `steps` on a tensor of `ty`, which need not be the one that they were planned for.
    pub fn path_seconds(&self, ty: Type, from: Layout, steps: &[Step]) -> f64 {
        let sources = std::iter::once(from).chain(steps.iter().map(|step| step.to));
        sources.zip(steps).map(|(from, &step)| self.step_seconds(ty, from, step)).sum()
    }

    /// The time of one collective on operands of `bytes`.
    pub fn collective_seconds(&self, kind: CollectiveKind, axes: Axes, bytes: u64) -> f64 {
        self.cluster.collective_seconds(&Collective { kind, groups: Groups::Axes(axes) }, bytes)
    }

    /// The search sees neither device orders nor axes that become unreduced, so those are steps around it.
    fn steps(&self, ty: Type, from: Layout, to: Layout) -> SmallVec<[Step; 3]> {
        let plain = |layout: Layout| if layout.order().is_empty() { layout } else { layout.with_order(List::EMPTY) };
        let (start, end) = (plain(from), plain(to));
        let goal = with_kept_terms(from, end);

        let mut steps = SmallVec::<[Step; 3]>::new();
        let path = self.search(ty, start, goal).unwrap_or_else(|| moves::through_whole(start, goal));
        let first = (start != from).then_some(Step { action: Action::Permute, to: start });
        let unreduce = (goal != end).then_some(Step { action: Action::Unreduce, to: end });
        let last = (end != to).then_some(Step { action: Action::Permute, to });
        for step in first.into_iter().chain(path).chain(unreduce).chain(last) {
            let before = steps.iter().rev().nth(1).map_or(from, |step| step.to);
            match steps.last_mut() {
                Some(earlier) if let Some(deal) = self.deal(ty, before, *earlier, step) => *earlier = deal,
                Some(earlier) if earlier.action == Action::Permute && step.action == Action::Permute => *earlier = step,
                _ => steps.push(step),
            }
        }
        steps
    }

    /// An all-to-all between two dimensions and a permute as one step, if that is quicker.
    fn deal(&self, ty: Type, from: Layout, first: Step, second: Step) -> Option<Step> {
        let changed = from.dims().iter().zip(first.to.dims()).filter(|(from, to)| from != to).count();
        if (first.action, second.action, changed) != (Action::AllToAll, Action::Permute, 2)
            || !second.to.order().is_empty()
        {
            return None;
        }
        let deal = Step { action: Action::Deal(first.to), to: second.to };
        let apart = self.step_seconds(ty, from, first) + self.step_seconds(ty, first.to, second);
        (gained_axes(from, first.to).size() <= MAX_DEAL && self.step_seconds(ty, from, deal) < apart).then_some(deal)
    }

    /// Dijkstra's algorithm. Moves are few and aim at the goal, so a list serves as the queue.
    fn search(&self, ty: Type, start: Layout, goal: Layout) -> Option<Vec<Step>> {
        let tile = |layout: Layout| layout.tile_shape(ty.shape()).iter().product::<usize>();
        let limit = tile(start).max(tile(goal));
        let origin = Step { action: Action::Slice, to: start };
        let mut visits = vec![Visit { step: origin, seconds: 0.0, parent: 0, done: false }];
        let mut steps = Vec::new();
        let distance = |layout: Layout| {
            let dims = layout.dims().iter().zip(goal.dims()).filter(|(own, wanted)| own != wanted).count();
            dims + usize::from(layout.unreduced() != goal.unreduced())
        };
        let (mut at, mut expanded) = (0, 0);
        while visits[at].step.to != goal {
            expanded += 1;
            visits[at].done = true;
            let (here, so_far) = (visits[at].step.to, visits[at].seconds);
            moves::towards(ty, here, goal, self.free, &mut steps);
            for step in steps.drain(..).filter(|step| tile(step.to) <= limit) {
                let visit =
                    Visit { step, seconds: so_far + self.step_seconds(ty, here, step), parent: at, done: false };
                match visits.iter_mut().find(|known| known.step.to == step.to) {
                    Some(known) if visit.seconds < known.seconds => *known = visit,
                    Some(_) => {}
                    None => visits.push(visit),
                }
            }
            let open = visits.iter().enumerate().filter(|(_, visit)| !visit.done && expanded <= 2 * PATIENCE);
            let remaining = |visit: &Visit| if expanded > PATIENCE { distance(visit.step.to) } else { 0 };
            at = open.min_by(|(_, a), (_, b)| remaining(a).cmp(&remaining(b)).then(a.seconds.total_cmp(&b.seconds)))?.0;
        }
        while at != 0 {
            steps.push(visits[at].step);
            at = visits[at].parent;
        }
        steps.reverse();
        Some(steps)
    }

    /// Tiles that change hands load the links as an all-to-all does. Its price needs no loop over the devices.
    fn permute_seconds(&self, axes: Axes, bytes: u64) -> f64 {
        let sent = bytes as f64 * axes.size() as f64 / (axes.size() as f64 - 1.0).max(1.0);
        self.collective_seconds(CollectiveKind::AllToAll { split: 0, concat: 0 }, axes, sent.round() as u64) + self.tick
    }

    fn step_seconds(&self, ty: Type, from: Layout, step: Step) -> f64 {
        let (to, combiner) = (step.to, Combiner::Binary(from.reduction()));
        let bytes = (from.tile_shape(ty.shape()).iter().product::<usize>() * ty.element().width()) as u64;
        let (kind, axes) = match step.action {
            Action::Deal(middle) => {
                let (moving, permuted) = (gained_axes(from, middle), permuted_axes(middle, to, self.free));
                return moving.size() as f64
                    * self.permute_seconds(permuted.union(moving), bytes / moving.size() as u64);
            }
            Action::Permute => return self.permute_seconds(permuted_axes(from, to, self.free), bytes),
            Action::Slice | Action::Isolate(_) | Action::Unreduce => return self.tick * 1e-3,
            Action::Gather(dim) => (CollectiveKind::AllGather(dim), from.dims()[dim].without(to.dims()[dim])),
            Action::AllToAll => (CollectiveKind::AllToAll { split: 0, concat: 0 }, gained_axes(from, to)),
            Action::AllReduce => (CollectiveKind::AllReduce(combiner), from.unreduced().without(to.unreduced())),
            Action::ReduceScatter(dim) => (CollectiveKind::ReduceScatter(dim, combiner), gained_axes(from, to)),
        };
        // Among plans of equal time, fewer steps win.
        self.collective_seconds(kind, axes, bytes) + self.tick
    }
}

/// `to`, with only those terms that `from` has already.
fn with_kept_terms(from: Layout, to: Layout) -> Layout {
    let kept = if from.reduction() == to.reduction() { to.unreduced().within(from.unreduced()) } else { Axes::NONE };
    to.with_unreduced(kept, to.reduction())
}

/// The axes that a step adds to the ends of dimensions, dimension by dimension.
fn gained_axes(from: Layout, to: Layout) -> Axes {
    let gained = from.dims().iter().zip(to.dims()).filter_map(|(&from, to)| to.strip_prefix(from));
    gained.fold(Axes::NONE, Axes::then)
}
