//! What each rule saved: the cost of the input's ops that are gone, less that of the new ones.
//!
//! A new op counts against the rule that made it. An op that is gone counts for the rule that replaced it or, if
//! nothing needs its value any more, for the rule that removed a user. So the parts add up to the change in cost.

use std::collections::BTreeMap;

use egg::Id;
use shardwright_cluster::Cluster;
use shardwright_graph::Region;

use super::cost::{Cost, cost, cost_of};
use super::extract::Choices;
use super::saturate::Saturated;
use crate::egraph::Term;

/// The seconds that each rule saved. What merging equal ops saved is under `None`.
pub(super) fn savings(
    region: &Region,
    saturated: &Saturated,
    choices: &Choices,
    cluster: &Cluster,
) -> BTreeMap<Option<&'static str>, f64> {
    let (graph, terms) = (&saturated.graph, saturated.graph.terms());
    let mut saved: BTreeMap<_, Cost> = BTreeMap::new();
    // For each class: whether its chosen term is an op of the input, and the rule that removed a user.
    let (mut is_kept, mut removers) = (vec![false; terms.len()], vec![None; terms.len()]);
    for (id, node) in region.nodes().rev().filter(|&(id, _)| !saturated.is_boundary(id)) {
        let class = saturated.class(node.result());
        let operands = || node.operands.iter().map(|&operand| saturated.class(operand));
        let is_node = |term: &Term| term.op == node.op && term.operands.iter().map(|&id| graph.find(id)).eq(operands());
        let rule = match choices.get(class) {
            Some(chosen) if is_node(&terms[usize::from(chosen)]) => {
                if !std::mem::replace(&mut is_kept[usize::from(class)], true) {
                    continue;
                }
                None
            }
            Some(chosen) => {
                let made = graph.provenance_of(chosen);
                made.rule.filter(|_| made.node == id).or(saturated.first_rules[id.index()])
            }
            None => removers[usize::from(class)].or(saturated.first_rules[id.index()]),
        };
        let own = graph.members(class).iter().find(|term| is_node(term));
        *saved.entry(rule).or_default() += own.map_or(0, |term| cost(graph, term, cluster));
        for operand in operands() {
            removers[usize::from(operand)] = removers[usize::from(operand)].or(rule);
        }
    }
    for new in (0..terms.len()).filter(|&class| !is_kept[class]).filter_map(|class| choices.get(Id::from(class))) {
        *saved.entry(graph.provenance_of(new).rule).or_default() -= cost_of(graph, new, cluster);
    }
    let bandwidth = cluster.chip().memory.sustained_bytes_per_second();
    saved.into_iter().map(|(rule, cost)| (rule, cost as f64 / bandwidth)).collect()
}
