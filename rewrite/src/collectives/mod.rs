//! Rewriting of per-device code, where the collectives are.
//!
//! Each pass returns a [`Derived`] module, whose claims the partitioner's checker can confirm, or nothing if it has
//! nothing to change.

mod combine;
mod cones;
mod offsets;
mod overlap;
mod writer;

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use shardwright_cluster::Cluster;
use shardwright_graph::{Derived, Lineage, Module, Node, Region};

use self::writer::Writer;
use crate::Options;

/// For each rule that changed the code, how often it did.
pub type Fired = BTreeMap<&'static str, usize>;

/// A change to one region at a time.
trait Pass {
    type Changes;

    fn find(&mut self, region: &Region) -> Option<Self::Changes>;

    /// Writes the whole region, with the changes.
    fn write(&mut self, changes: Self::Changes, out: &mut Writer);
}

/// The name and identity of each rule that only applies after partitioning.
pub fn collective_rules() -> impl Iterator<Item = (&'static str, &'static str)> {
    crate::rules::of_collectives().map(|rule| (rule.name, rule.identity)).chain([combine::RULE, overlap::RULE])
}

/// The second saturation: gives each collective, with the slices, converts and sums around it, its cheapest form.
pub fn saturate_collectives(module: &Module, cluster: &Cluster, options: &Options) -> Option<(Derived, Fired)> {
    let mut pass = cones::Cones::new(cluster, options);
    Some((run(&mut pass, module)?, pass.fired))
}

/// Sends independent collectives together, where latency takes more time than their bytes.
pub fn combine_collectives(module: &Module, cluster: &Cluster, options: &Options) -> Option<(Derived, Fired)> {
    let mut pass = options.allows(combine::RULE.0, false).then(|| combine::Combine::new(cluster))?;
    Some((run(&mut pass, module)?, [(combine::RULE.0, pass.fired)].into()))
}

/// Cuts a gather and the products that read it into pieces, so that each piece travels while the one before it is
/// multiplied. `exposed` gives the seconds that the core waits for one run of a collective.
pub fn overlap_gathers(
    module: &Module,
    cluster: &Cluster,
    options: &Options,
    exposed: &dyn Fn(&Node) -> f64,
) -> Option<(Derived, Fired)> {
    let mut pass = options.allows(overlap::RULE.0, false).then_some(overlap::Overlap { cluster, exposed, fired: 0 })?;
    Some((run(&mut pass, module)?, [(overlap::RULE.0, pass.fired)].into()))
}

fn run(pass: &mut impl Pass, module: &Module) -> Option<Derived> {
    let (mut changed, mut functions) = (FxHashMap::default(), FxHashMap::default());
    for (id, function) in &module.functions {
        if let Some((body, lineage)) = run_on(pass, &function.body) {
            changed.insert(id, body);
            functions.insert(id, lineage);
        }
    }
    (!changed.is_empty()).then(|| {
        let replace = |(id, function): (_, &shardwright_graph::Function)| {
            function.with_body(changed.remove(&id).unwrap_or_else(|| function.body.clone()))
        };
        Derived { module: Module { functions: module.functions.iter().map(replace).collect(), ..*module }, functions }
    })
}

fn run_on<P: Pass>(pass: &mut P, region: &Region) -> Option<(Region, Lineage)> {
    let mut inner = FxHashMap::default();
    for (id, node) in region.nodes() {
        for (at, region) in node.regions.iter().enumerate() {
            inner.extend(run_on(pass, region).map(|changed| ((id, at), changed)));
        }
    }
    let changes = pass.find(region);
    (changes.is_some() || !inner.is_empty()).then(|| {
        let mut out = Writer::new(region, inner);
        match changes {
            Some(changes) => pass.write(changes, &mut out),
            None => region.nodes().for_each(|(id, _)| out.copy(id)),
        }
        out.finish()
    })
}

/// Whether `node` is one op on ordinary tensors in the device's memory.
fn is_plain(region: &Region, node: &Node) -> bool {
    !crate::optimize::is_boundary(region, node) && node.operands.iter().all(|&operand| !region[operand].is_annotated())
}
