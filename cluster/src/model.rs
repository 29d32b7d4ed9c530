//! A user's own times for ops.

use std::fmt;
use std::sync::Arc;

use shardwright_graph::{Op, Type};

use crate::Cluster;

/// Times that take the place of the built-in ones, both in the search and in the simulation.
pub trait CostModel: Send + Sync {
    /// The time of the kernel that runs `op` on one device of `cluster`, with the elementwise ops that are fused with
    /// it, or nothing to leave that to the built-in model. The types are those of the tiles. Collectives are not asked
    /// about.
    fn seconds(&self, op: &Op, operands: &[Type], results: &[Type], cluster: &Cluster) -> Option<f64>;
}

/// A [`CostModel`] that equals only its own clones.
#[derive(Clone)]
pub struct SharedCostModel(Arc<dyn CostModel>);

impl Cluster {
    /// The same cluster with `model` on each device. A cluster file does not hold it.
    pub fn with_cost_model(mut self, model: Arc<dyn CostModel>) -> Self {
        self.chip.cost_model = Some(SharedCostModel(model));
        for group in self.mix.iter_mut().flat_map(|mix| &mut mix.groups) {
            group.chip.cost_model = self.chip.cost_model.clone();
        }
        self
    }

    /// What its cost model says about `op` on these tiles, if it has one and that gives a finite time of zero or more.
    pub fn modelled_seconds(&self, op: &Op, operands: &[Type], results: &[Type]) -> Option<f64> {
        let model = self.chip().cost_model.as_ref().filter(|_| !matches!(op, Op::Collective(_)))?;
        model.0.seconds(op, operands, results, self).filter(|seconds| (0.0..f64::INFINITY).contains(seconds))
    }
}

impl PartialEq for SharedCostModel {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for SharedCostModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SharedCostModel")
    }
}
