//! Choosing one term for each class, with shared work counted once.
//!
//! The search starts from the input's own terms, and counts each class's users. To try another term it adds that
//! term's uses and drops the old one's; the classes that come to life or die give the exact change in total cost.
//! A change stays if it saves, or if it costs nothing and shortens the path from the boundaries, which lets users
//! leave a shared op one at a time. So the total never rises.
//!
//! Some changes only gain together: those that need the same new class, as the slices of a merged product do, and those
//! that take all the users from an old one. So once no single change is left, each such set is tried as a whole.

#[cfg(test)]
mod tests;

use egg::Id;
use rustc_hash::FxHashSet;
use shardwright_cluster::Cluster;
use shardwright_graph::Region;
use smallvec::SmallVec;

use super::cost::{Cost, cost_of};
use super::order::Order;
use super::saturate::Saturated;

/// The most sweeps over the classes. A sweep can only gain from what the one before it changed downstream.
const MAX_SWEEPS: usize = 8;

/// For each class that the result needs, its term.
pub(super) struct Choices(Vec<Option<Id>>);

struct Extractor<'a> {
    order: &'a Order<'a>,
    /// The cost of each term.
    costs: Vec<Cost>,
    /// For each class: its term, its number of uses, and the longest path to it.
    chosen: Vec<Id>,
    uses: Vec<u32>,
    depths: Vec<u32>,
    stack: Vec<Id>,
    /// The classes whose uses the last change moved, each with its uses before.
    touched: Vec<(Id, u32)>,
    /// The changes that lost in this sweep.
    losers: Vec<Loser>,
}

/// A change that loses by itself, and a class whose cost it might share with others.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Loser {
    shared: Id,
    class: Id,
    loss: Cost,
    term: Id,
    /// How many uses it takes from `shared`, or zero if it brings that to life.
    dropped: u32,
}

pub(super) fn extract(region: &Region, saturated: &Saturated, cluster: &Cluster) -> Choices {
    let (graph, order) = (&saturated.graph, &Order::new(region, saturated));
    let costs: Vec<Cost> = (0..graph.terms().len()).map(|term| cost_of(graph, term.into(), cluster)).collect();
    let (chosen, zeros) = (vec![Id::default(); costs.len()], vec![0; costs.len()]);
    let (stack, touched, losers) = <_>::default();
    let mut extractor = Extractor { order, costs, chosen, uses: zeros.clone(), depths: zeros, stack, touched, losers };
    for &class in &order.classes {
        extractor.chosen[usize::from(class)] = order.candidates(class).next().expect("a ranked class has a term");
    }
    let boundaries = region.nodes().filter(|&(id, _)| saturated.is_boundary(id));
    let roots = boundaries.flat_map(|(_, node)| node.operands.iter()).chain(region.outputs());
    extractor.count(roots.map(|&root| saturated.class(root)), 1);
    for sweep in 0..MAX_SWEEPS {
        if !extractor.sweep(sweep == 0) && !extractor.try_together() {
            break;
        }
    }
    Choices(extractor.chosen.iter().zip(&extractor.uses).map(|(&term, &uses)| (uses > 0).then_some(term)).collect())
}

impl Choices {
    /// For an e-graph of `count` classes with one term each, of which the first is not needed.
    pub fn all_but_first(count: usize) -> Self {
        Self((0..count).map(|class| (class > 0).then_some(class.into())).collect())
    }

    pub fn get(&self, class: Id) -> Option<Id> {
        self.0[usize::from(class)]
    }
}

impl Extractor<'_> {
    /// Tries every other term of each class once, and says whether any was better.
    fn sweep(&mut self, with_unused: bool) -> bool {
        let mut has_changed = false;
        self.losers.clear();
        for &class in &self.order.classes {
            let at = usize::from(class);
            self.depths[at] = self.depth(self.chosen[at]);
            let is_used = self.uses[at] > 0;
            if (with_unused || is_used) && self.order.candidates(class).nth(1).is_some() {
                // An unused class gets the term that would be best for a new user.
                self.count([class], 1);
                for term in self.order.candidates(class) {
                    has_changed |= self.try_term(class, term, is_used && !has_changed);
                }
                self.count([class], -1);
            }
        }
        has_changed
    }

    fn try_term(&mut self, class: Id, new: Id, notes_loser: bool) -> bool {
        let (at, old) = (usize::from(class), self.chosen[usize::from(class)]);
        if new == old {
            return false;
        }
        let (loss, depth) = (self.switch(class, new), self.depth(new));
        if (loss, depth) < (0, self.depths[at]) {
            self.depths[at] = depth;
            return true;
        }
        if notes_loser {
            self.touched.sort_by_key(|&(shared, _)| shared);
            self.touched.dedup_by_key(|&mut (shared, _)| shared);
            for &(shared, before) in &self.touched {
                let (after, term) = (self.uses[usize::from(shared)], self.chosen[usize::from(shared)]);
                if after > 0 && (before == 0 || after < before) && self.order.operands(term).next().is_some() {
                    self.losers.push(Loser { shared, class, loss, term: new, dropped: before.saturating_sub(after) });
                }
            }
        }
        self.switch(class, old);
        false
    }

    /// Tries each set of losers that share a class, and says whether any gained.
    fn try_together(&mut self) -> bool {
        let (mut losers, mut tried, mut has_changed) = (std::mem::take(&mut self.losers), FxHashSet::default(), false);
        losers.sort_unstable();
        losers.dedup_by_key(|loser| (loser.shared, loser.class));
        for set in losers.chunk_by(|a, b| a.shared == b.shared).filter(|set| set.len() > 1) {
            if set.iter().map(|loser| loser.dropped).sum::<u32>() >= self.uses[usize::from(set[0].shared)] {
                let changes: SmallVec<[_; 4]> = set.iter().map(|loser| (loser.class, loser.term)).collect();
                has_changed |= tried.insert(changes.clone()) && self.try_changes(&changes);
            }
        }
        has_changed
    }

    /// Makes all `changes`, takes back each that the others are better without, and keeps the rest if they gain.
    fn try_changes(&mut self, changes: &[(Id, Id)]) -> bool {
        let olds: SmallVec<[_; 4]> = changes.iter().map(|&(class, _)| self.chosen[usize::from(class)]).collect();
        let mut total: Cost = changes.iter().map(|&(class, new)| self.switch(class, new)).sum();
        for (&(class, new), &old) in changes.iter().zip(&olds).filter(|_| changes.len() > 2) {
            match self.switch(class, old) {
                change @ ..0 => total += change,
                _ => _ = self.switch(class, new),
            }
        }
        if total >= 0 {
            changes.iter().zip(olds).for_each(|(&(class, _), old)| _ = self.switch(class, old));
        }
        total < 0
    }

    /// Gives a class another term, and returns the change in total cost.
    fn switch(&mut self, class: Id, new: Id) -> Cost {
        let old = std::mem::replace(&mut self.chosen[usize::from(class)], new);
        self.touched.clear();
        if self.uses[usize::from(class)] == 0 {
            return 0;
        }
        let added = self.costs[usize::from(new)] + self.count(self.order.operands(new), 1);
        added - self.costs[usize::from(old)] - self.count(self.order.operands(old), -1)
    }

    /// Adds or drops one use of each class, and returns the cost of all that came to life or died.
    fn count(&mut self, classes: impl IntoIterator<Item = Id>, step: i32) -> Cost {
        let mut total = 0;
        self.stack.extend(classes);
        while let Some(class) = self.stack.pop() {
            let uses = &mut self.uses[usize::from(class)];
            let before = std::mem::replace(uses, uses.wrapping_add_signed(step));
            self.touched.push((class, before));
            if before == 0 || *uses == 0 {
                let term = self.chosen[usize::from(class)];
                total += self.costs[usize::from(term)];
                self.stack.extend(self.order.operands(term));
            }
        }
        total
    }

    fn depth(&self, term: Id) -> u32 {
        self.order.operands(term).map(|operand| self.depths[usize::from(operand)] + 1).max().unwrap_or(0)
    }
}
