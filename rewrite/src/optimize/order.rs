//! An order of classes in which the extractor can choose terms freely.
//!
//! An e-graph has cycles: `x` is also `x * 1`. It also hides some, since a boundary's result depends on operands that
//! the e-graph does not show. So classes are ranked as the input first needs them, each after the operands of its
//! terms where that is possible, and a boundary's results no sooner than the boundary. A term may be chosen if its
//! operands rank before its class. Any such choice is acyclic and keeps the boundaries in order.

use egg::Id;
use shardwright_graph::Region;

use super::saturate::Saturated;
use crate::egraph::Graph;

/// How many levels of new terms may lie between an op's class and the classes that are already ranked.
const MAX_DEPTH: usize = 6;

const UNRANKED: u32 = u32::MAX;
const IN_PROGRESS: u32 = u32::MAX - 1;

/// The classes that can be computed, and the terms that may compute them.
pub(super) struct Order<'a> {
    /// The classes, by rank.
    pub classes: Vec<Id>,
    graph: &'a Graph,
    ranks: Vec<u32>,
    /// The oldest term of each class, and after each term the next of its class. Once the classes are ranked, only
    /// the terms that may be chosen are listed.
    first: Vec<Option<Id>>,
    next: Vec<Option<Id>>,
}

impl<'a> Order<'a> {
    pub fn new(region: &Region, saturated: &'a Saturated) -> Self {
        let graph = &saturated.graph;
        let count = graph.terms().len();
        let (first, next) = <_>::default();
        let mut order = Self { classes: Vec::with_capacity(count), graph, ranks: vec![UNRANKED; count], first, next };
        (order.first, order.next) = order.link(|_| true);
        for (id, node) in region.nodes() {
            let is_boundary = saturated.is_boundary(id);
            for class in node.results.iter().map(|value| saturated.class(value)) {
                if is_boundary && order.rank(class) == UNRANKED {
                    order.push(class);
                }
                order.place(class, MAX_DEPTH);
            }
        }
        (order.first, order.next) = order.link(|term| {
            let rank = order.rank(graph.find(term));
            order.operands(term).all(|operand| order.rank(operand) < rank)
        });
        order
    }

    /// The terms that may compute `class`, oldest first.
    pub fn candidates(&self, class: Id) -> impl Iterator<Item = Id> {
        std::iter::successors(self.first[usize::from(class)], |&term| self.next[usize::from(term)])
    }

    /// The classes that a term reads.
    pub fn operands(&self, term: Id) -> impl Iterator<Item = Id> + use<'a> {
        let graph = self.graph;
        graph.terms()[usize::from(term)].operands.iter().map(|&operand| graph.find(operand))
    }

    fn link(&self, is_listed: impl Fn(Id) -> bool) -> (Vec<Option<Id>>, Vec<Option<Id>>) {
        let (mut first, mut next) = (vec![None; self.ranks.len()], vec![None; self.ranks.len()]);
        for term in (0..self.ranks.len()).rev().map(Id::from).filter(|&term| is_listed(term)) {
            next[usize::from(term)] = first[usize::from(self.graph.find(term))].replace(term);
        }
        (first, next)
    }

    fn rank(&self, class: Id) -> u32 {
        self.ranks[usize::from(class)]
    }

    fn push(&mut self, class: Id) {
        self.ranks[usize::from(class)] = self.classes.len() as u32;
        self.classes.push(class);
    }

    /// Ranks `class` if some term can compute it by now, and says whether it is ranked.
    fn place(&mut self, class: Id, depth: usize) -> bool {
        if self.rank(class) != UNRANKED || depth == 0 {
            return self.rank(class) < IN_PROGRESS;
        }
        self.ranks[usize::from(class)] = IN_PROGRESS;
        let (mut cursor, mut is_computable) = (self.first[usize::from(class)], false);
        while let Some(term) = cursor {
            is_computable |= self.graph.terms()[usize::from(term)].boundary().is_none()
                && self.operands(term).all(|operand| self.rank(operand) != IN_PROGRESS)
                && self.operands(term).all(|operand| self.place(operand, depth - 1));
            cursor = self.next[usize::from(term)];
        }
        if is_computable {
            self.push(class);
        } else {
            self.ranks[usize::from(class)] = UNRANKED;
        }
        is_computable
    }
}
