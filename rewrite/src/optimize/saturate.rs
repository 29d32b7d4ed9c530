//! Reading a region into an e-graph, and applying rules until nothing changes.
//!
//! Rules run on each term as soon as it is added, so that the ops after it already see its equals, and most of the
//! work is done in that one pass. Later rounds visit only the terms whose operands have changed.

use cranelift_entity::EntityRef;
use egg::Id;
use shardwright_graph::{ElementType, Node, NodeId, Op, Region, Value};
use smallvec::SmallVec;

use super::{Options, Report, Stop};
use crate::egraph::{Graph, Provenance, Term};
use crate::loaded::LoadedRule;
use crate::rules::{RuleSet, Search};

/// The e-graph of a region.
pub(super) struct Saturated {
    pub graph: Graph,
    /// For each node of the input, the first rule that fired on it.
    pub first_rules: Vec<Option<&'static str>>,
    /// If explanations are wanted: each term, the class that a rule found equal to it, and that rule.
    pub unions: Vec<(Id, Id, &'static str)>,
    classes: Vec<Id>,
    /// For each node of the input, whether it stays as it is.
    boundaries: Vec<bool>,
}

struct Runner<'a> {
    graph: Graph,
    rules: &'a RuleSet,
    loaded: &'a [&'a LoadedRule],
    first_rules: Vec<Option<&'static str>>,
    unions: Option<Vec<(Id, Id, &'static str)>>,
    /// For each term so far, the time at which the rules last saw it.
    visited: Vec<u32>,
    budget: usize,
    report: Report,
}

/// Saturates `region` between its `boundaries`, which are at least those of [`boundaries`].
pub(super) fn saturate(
    region: &Region,
    boundaries: Vec<bool>,
    rules: &RuleSet,
    options: &Options,
) -> (Saturated, Report) {
    let loaded: Vec<_> =
        options.loaded.rules().iter().filter(|rule| options.allows(rule.name, rule.needs_fast_math)).collect();
    let mut runner = Runner {
        graph: Graph::new(),
        rules,
        loaded: &loaded,
        first_rules: Vec::with_capacity(region.node_count()),
        unions: options.explain.then(Vec::new),
        visited: Vec::new(),
        budget: options.work_per_op * region.node_count(),
        report: Report::default(),
    };
    let mut classes = vec![Id::default(); region.value_bound()];
    for (id, node) in region.nodes() {
        runner.first_rules.resize(runner.first_rules.len().max(id.index() + 1), None);
        let graph = &mut runner.graph;
        graph.provenance = Provenance { node: id, rule: None };
        if boundaries[id.index()] {
            node.results.iter().for_each(|value| classes[value.index()] = graph.boundary(value, region.ty(value)));
        } else {
            let operands: SmallVec<[Id; 4]> = node.operands.iter().map(|operand| classes[operand.index()]).collect();
            classes[node.result().index()] = graph.add(node.op.clone(), &operands, region.ty(node.result()));
        }
        runner.visit_new();
    }
    runner.finish(0);
    runner.visit_together();
    (
        Saturated {
            graph: runner.graph,
            first_rules: runner.first_rules,
            unions: runner.unions.unwrap_or_default(),
            classes,
            boundaries,
        },
        runner.report,
    )
}

/// For each node, whether it [is a boundary](is_boundary).
pub(super) fn boundaries(region: &Region) -> Vec<bool> {
    let mut boundaries = vec![false; region.node_bound()];
    region.nodes().for_each(|(id, node)| boundaries[id.index()] = is_boundary(region, node));
    boundaries
}

/// Whether a node stays as it is. Its results are unknowns to the e-graph, and its operands must be computed.
pub(crate) fn is_boundary(region: &Region, node: &Node) -> bool {
    use Op::*;
    let is_plain = |value: Value| {
        let ty = region.ty(value);
        ty.quantization().is_none() && ty.element() != ElementType::Token && ty.elements() > 0
    };
    let is_pure = match &node.op {
        // Two constants whose data was left out need not be equal.
        Constant(literal) => literal.bytes().is_some(),
        Parameter | CustomCall(_) | Composite(_) | OptimizationBarrier | ShardingConstraint => false,
        PropagationBarrier(_) | PartitionId => false,
        op => !op.has_effects(),
    };
    !(is_pure && node.results.len() == 1 && node.regions.is_empty() && node.attributes.is_empty())
        || region[node.result()].is_annotated()
        || !(is_plain(node.result()) && node.operands.iter().all(|&operand| is_plain(operand)))
}

impl Saturated {
    /// An e-graph that was filled in another way, with the class of each value.
    pub fn without_rules(graph: Graph, classes: Vec<Id>, boundaries: Vec<bool>) -> Self {
        Self { graph, first_rules: Vec::new(), unions: Vec::new(), classes, boundaries }
    }

    pub fn is_boundary(&self, node: NodeId) -> bool {
        self.boundaries[node.index()]
    }

    /// The class of a value of the input.
    pub fn class(&self, value: Value) -> Id {
        self.graph.find(self.classes[value.index()])
    }
}

impl Runner<'_> {
    /// Runs rounds until one finds no new equality. The last round started with so many `equalities`.
    fn finish(&mut self, mut equalities: usize) {
        while self.report.stop == Stop::Saturated && self.equalities() > equalities {
            equalities = self.equalities();
            self.graph.rebuild();
            for at in 0..self.visited.len() {
                let mut operands = self.graph.terms()[at].operands.iter();
                if operands.any(|&operand| self.graph.has_changed_since(operand, self.visited[at])) {
                    self.visit(at);
                    self.visit_new();
                }
            }
        }
    }

    /// Applies the rules that look at many terms at once.
    fn visit_together(&mut self) {
        for rule in self.rules.iter() {
            let (Search::Together(search), graph) = (rule.search, &self.graph) else { continue };
            let ids = || (0..graph.terms().len()).map(Id::from);
            let mut is_in_input = vec![false; graph.terms().len()];
            for id in ids().filter(|&id| graph.provenance_of(id).rule.is_none()) {
                is_in_input[usize::from(graph.find(id))] = true;
            }
            let is_root = |&id: &Id| (rule.root)(&graph.terms()[usize::from(id)].op);
            let terms: Vec<_> = ids().filter(is_root).filter(|&id| is_in_input[usize::from(graph.find(id))]).collect();
            let before = self.equalities();
            for (id, equal) in search(&mut self.graph, &terms) {
                self.graph.provenance = Provenance { rule: Some(rule.name), ..self.graph.provenance_of(id) };
                self.attempt(rule.name, id, |_| Some(equal));
            }
            self.visit_new();
            self.finish(before);
        }
    }

    fn equalities(&self) -> usize {
        self.report.fired.values().sum()
    }

    fn visit_new(&mut self) {
        while self.visited.len() < self.graph.terms().len() {
            self.visited.push(0);
            self.visit(self.visited.len() - 1);
        }
    }

    fn visit(&mut self, at: usize) {
        self.visited[at] = self.graph.now();
        let id = Id::from(at);
        if self.graph.terms()[at].operands.is_empty() {
            return;
        }
        let (term, node) = (self.graph.terms()[at].clone(), self.graph.provenance_of(id).node);
        for rule in self.rules.iter().filter(|rule| (rule.root)(&term.op)) {
            // No term is cheaper than a constant.
            if self.graph.is_literal(id) {
                return;
            }
            self.graph.provenance = Provenance { node, rule: Some(rule.name) };
            match rule.search {
                Search::Term(search) => self.attempt(rule.name, id, |graph| search(graph, &term)),
                Search::Pair(is_inner, search) => {
                    for inner in self.producers(term.operands[0], is_inner) {
                        self.attempt(rule.name, id, |graph| search(graph, &term, &inner));
                    }
                }
                Search::Together(_) => {}
            }
        }
        for rule in self.loaded {
            if self.graph.is_literal(id) || self.report.stop == Stop::Budget {
                return;
            }
            self.graph.provenance = Provenance { node, rule: Some(rule.name) };
            for classes in rule.matches(&self.graph, &term) {
                self.attempt(rule.name, id, |graph| rule.apply(graph, &classes, term.ty));
            }
        }
    }

    /// The terms of `class` with an op of some kind, other than those that need the class itself.
    fn producers(&self, class: Id, is_wanted: fn(&Op) -> bool) -> SmallVec<[Term; 2]> {
        let is_cyclic = |term: &Term| term.operands.iter().any(|&operand| self.graph.same(operand, class));
        self.graph.members(class).iter().filter(|term| is_wanted(&term.op) && !is_cyclic(term)).cloned().collect()
    }

    fn attempt(&mut self, rule: &'static str, id: Id, search: impl FnOnce(&mut Graph) -> Option<Id>) {
        if self.report.work == self.budget {
            self.report.stop = Stop::Budget;
            return;
        }
        self.report.work += 1;
        if let Some(equal) = search(&mut self.graph).filter(|&equal| self.graph.union(id, equal)) {
            self.unions.iter_mut().for_each(|unions| unions.push((id, equal, rule)));
            *self.report.fired.entry(rule).or_default() += 1;
            self.first_rules[self.graph.provenance.node.index()].get_or_insert(rule);
        }
    }
}
