//! The search for shardings: a split for every op and a layout for every value, as one cost network.
//!
//! [`survey`] turns the program into variables and the tensors that flow between them, and [`ties`] merges variables
//! that look alike. Neither depends on the mesh. On each mesh, [`choices`] lists what a variable can be, [`prices`]
//! has the reshard planner price the flows, and the solver chooses under the memory limit.

mod choices;
mod frame;
mod meshes;
mod prices;
mod problem;
mod survey;
#[cfg(test)]
mod tests;
mod ties;
mod timeline;

use std::sync::atomic::{AtomicBool, Ordering};

use cranelift_entity::EntityRef;
use rayon::prelude::*;
use shardwright_cluster::Cluster;
use shardwright_graph::*;

use self::problem::Decision;
use self::survey::Survey;
use self::ties::Classes;
use crate::propagate::propagate_over;
use crate::shardings::Searched;
use crate::{PartitionError, Shardings};

/// A plan that takes more than this share of the memory keeps no gathered tile longer than the search meant it to.
const TIGHT: f64 = 0.7;

/// A mesh of several axes must save this share of the time on one axis, which is simpler to read and to use.
const WORTH_AN_AXIS: f64 = 0.003;

/// A program, ready to be searched on any mesh.
pub struct Search {
    /// The layouts that propagation gives, which the search replaces wherever it has a variable.
    propagated: Shardings,
    /// The axes that tell the targets of launches apart.
    pinned: Axes,
    survey: Survey,
    classes: Classes,
}

/// What bounds a search.
#[derive(Clone, Copy, Debug)]
pub struct Limits<'a> {
    /// The memory of a device.
    pub memory_bytes: Option<u64>,
    /// Once this is set, the search returns the best that it has.
    pub stop: &'a AtomicBool,
}

/// The best plan that was found on one mesh. Its figures are those of the search's own model, in which nothing overlaps.
#[derive(Clone, Debug)]
pub struct Found {
    /// The mesh.
    pub mesh: Mesh,
    /// The cluster, arranged for it.
    pub cluster: Cluster,
    /// The time of a step.
    pub seconds: f64,
    /// No plan on this mesh that treats like ops alike takes less.
    pub lower_bound: f64,
    /// The estimated peak of a device's memory.
    pub peak_bytes: u64,
    /// Whether that is within the limit. If not, the plan is the quickest of those that come closest.
    pub fits: bool,
    is_tight: bool,
    /// What was chosen for each class.
    decisions: Vec<Decision>,
}

impl Search {
    /// Surveys `module`, which has one function and no calls.
    pub fn new(module: &Module) -> Result<Self, Located<PartitionError>> {
        let (propagated, network) = propagate_over(module, &Cluster::ideal(module.mesh.devices()))?;
        let survey = Survey::of(module, &network, &propagated);
        Ok(Self { propagated, pinned: network.pinned, classes: Classes::of(&survey), survey })
    }

    /// The best plan on `mesh`, for which `cluster` is arranged.
    pub fn on_mesh(&self, mesh: Mesh, cluster: &Cluster, limits: Limits) -> Found {
        self.against(None, mesh, cluster, limits)
    }

    /// The same, or any plan on `mesh` if none takes less than the seconds `to_beat`.
    fn against(&self, to_beat: Option<f64>, mesh: Mesh, cluster: &Cluster, limits: Limits) -> Found {
        let outcome = problem::solve(self, mesh, cluster, limits, to_beat);
        let share = limits.memory_bytes.map_or(0.0, |bytes| outcome.peak_bytes as f64 / bytes as f64);
        let problem::Outcome { seconds, lower_bound, peak_bytes, decisions } = outcome;
        let (fits, is_tight) = (share <= 1.0, share > TIGHT);
        Found { mesh, cluster: cluster.clone(), seconds, lower_bound, peak_bytes, fits, is_tight, decisions }
    }

    /// The best plan on each of several meshes of all devices, best first, for a module that is bound to no mesh.
    pub fn over_meshes(&self, cluster: &Cluster, limits: Limits) -> Vec<Found> {
        let search = |to_beat, mesh: Mesh| self.against(to_beat, mesh, &cluster.clone().arranged_for(&mesh), limits);
        let meshes = meshes::first(cluster);
        let mut found = vec![search(None, meshes[0])];
        let worthwhile = found[0].fits.then(|| found[0].seconds * (1.0 - WORTH_AN_AXIS));
        let add = |found: &mut Vec<Found>, meshes: &[Mesh]| {
            let wanted = meshes.par_iter().filter(|_| !limits.stop.load(Ordering::Relaxed));
            found.extend(wanted.map(|&mesh| search(worthwhile, mesh)).collect::<Vec<_>>());
            let excess = |found: &Found| if found.fits { 0 } else { found.peak_bytes };
            found.sort_by(|a, b| excess(a).cmp(&excess(b)).then(a.seconds.total_cmp(&b.seconds)));
        };
        add(&mut found, &meshes[1..]);
        let tried: Vec<_> = found.iter().map(|found| found.mesh).collect();
        add(&mut found, &meshes::around(cluster, &tried));
        if let Some(worthwhile) = worthwhile {
            found.retain(|found| found.mesh == meshes[0] || found.fits && found.seconds < worthwhile);
        }
        found
    }

    /// The layouts and splits of `found`, for the module on its mesh.
    pub fn shardings(&self, found: &Found) -> Shardings {
        let decision = |variable| &found.decisions[self.classes.of[variable].index()];
        let layout = |port: survey::Port| decision(port.variable).layouts[port.tensor];
        let mut shardings = self.propagated.clone();
        for (chosen, port) in shardings.layouts.iter_mut().zip(&self.survey.ports) {
            *chosen = port.map_or(*chosen, layout);
        }
        let mut searched = Searched { splits: vec![None; shardings.layouts.len()], kept: Vec::new() };
        for &(result, variable, signature) in &self.survey.ops {
            let Decision { split, layouts } = decision(variable);
            let own = || Intern::new(signature.project(signature.operand_count(), layouts[0]));
            searched.splits[result] = Some(split.unwrap_or_else(own));
        }
        if found.is_tight {
            searched.kept = shardings.layouts.clone();
            self.survey.copies.iter().for_each(|&(tensor, port)| searched.kept[tensor] = layout(port));
        }
        Shardings { free: found.mesh.all_axes().without(self.pinned), searched: Some(searched), ..shardings }
    }
}
