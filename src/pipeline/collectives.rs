//! The rewrites after partitioning, each of which is checked.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use shardwright_cluster::ChipKind;
use shardwright_graph::{Derived, Module, Node, Op};
use shardwright_partitioner::{Proof, check_rewritten};
use shardwright_rewrite::{self as rewrite, Fired};
use shardwright_simulator::Report;

use super::Pipeline;
use crate::{Shortfall, rewriting};

impl Pipeline<'_> {
    /// Rewrites the collectives of a partitioned `module`, and counts its new ops as proved. Keeps the simulation of the
    /// result, if there had to be one.
    pub(super) fn rewrite_collectives(&mut self, mut module: Module, proof: &mut Proof) -> Module {
        self.report = None;
        let Some(summary) = self.rewriting.as_mut().filter(|it| !it.undone && module.mesh.devices() > 1) else {
            return module;
        };
        let (cluster, options, ops) = (&self.cluster, rewriting::options(&self.options), module.op_count());
        let (mut fired, unproved) = (Fired::new(), &mut summary.unproved_rules);
        unproved.clear();
        for pass in [rewrite::saturate_collectives, rewrite::combine_collectives] {
            if let Some((next, rules)) = proved(&module, pass(&module, cluster, &options), unproved) {
                module = next;
                fired.extend(rules);
            }
        }
        // Only a simulation shows which gathers the core waits for, and whether cutting them helps. A model's step
        // stands for a job that a training framework runs, with whole gathers.
        let time = |module: &Module| shardwright_backends::time(module, cluster).ok();
        let overlaps = matches!(cluster.chip().kind, ChipKind::Tpu | ChipKind::Gpu) && self.step.is_none();
        self.report = overlaps.then(|| time(&module)).flatten();
        if let Some(before) = &self.report
            && let cut = rewrite::overlap_gathers(&module, cluster, &options, &exposed_seconds(before))
            && let Some((next, rules)) = proved(&module, cut, unproved)
            && let Some(after) = time(&next).filter(|after| rank(after) < rank(before))
        {
            (module, self.report) = (next, Some(after));
            fired.extend(rules);
        }
        proof.proved = (proof.proved + module.op_count()).saturating_sub(ops);
        summary.collective_rules = fired.into_iter().map(|(name, times)| (name.into(), times)).collect();
        module
    }
}

/// What a pass made of `module`, unless the checker cannot prove it. Its rules are then added to `unproved`.
fn proved(
    module: &Module,
    outcome: Option<(Derived, Fired)>,
    unproved: &mut BTreeSet<String>,
) -> Option<(Module, Fired)> {
    let (derived, fired) = outcome?;
    if check_rewritten(module, &derived).is_err() {
        unproved.extend(fired.into_keys().map(String::from));
        return None;
    }
    Some((derived.module, fired))
}

fn rank(report: &Report) -> (u64, f64) {
    (Shortfall::of(report).map_or(0, |it| it.peak_bytes - it.limit_bytes), report.step_seconds)
}

/// For a collective, how long the core waits for one run of it, on average over those of the same origin.
fn exposed_seconds(report: &Report) -> impl Fn(&Node) -> f64 + use<> {
    let mut totals = FxHashMap::<_, (f64, f64)>::default();
    for time in &report.collectives {
        let (seconds, runs) = totals.entry((time.origin, time.collective)).or_default();
        (*seconds, *runs) = (*seconds + time.exposed_seconds, *runs + time.runs as f64);
    }
    move |node| {
        let Op::Collective(collective) = node.op else { return 0.0 };
        totals.get(&(node.origin, *collective)).map_or(0.0, |(seconds, runs)| seconds / runs.max(1.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::RewriteSummary;

    #[test]
    fn a_result_that_is_not_proved_is_dropped_and_named() {
        let module = |ty: &str| {
            let text = format!("func.func @main(%x: tensor<{ty}>) -> tensor<{ty}> {{ return %x : tensor<{ty}> }}");
            shardwright_graph::read(&text).unwrap()
        };
        let wrong = (Derived { module: module("8xf32"), functions: <_>::default() }, Fired::from([("widen", 1)]));
        let mut summary = RewriteSummary::default();
        assert!(proved(&module("4xf32"), Some(wrong), &mut summary.unproved_rules).is_none());
        assert_eq!(Vec::from_iter(summary.lines()), ["left out, since the checker could not prove the result: widen"]);
    }
}
