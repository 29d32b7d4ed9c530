//! A library user's additions to the compiler. `docs/extending.md` is the guide.

use std::fmt;
use std::sync::Arc;

use shardwright_cluster::{Cluster, CostModel};
use shardwright_rewrite::Rewrite;

use crate::{CallModel, Sharder};

/// Code that runs within the passes. It equals only its own clones, and a plan that uses any cannot be saved.
#[derive(Clone, Default)]
pub struct Extensions {
    /// More rules for equality saturation, which are tried after the built-in ones.
    pub rewrites: Vec<&'static Rewrite>,
    /// Factor rules and costs for custom calls. The first that describes a call wins, and `--kernels` comes last.
    pub calls: Vec<Arc<dyn CallModel>>,
    /// Times for ops, in place of the built-in ones.
    pub costs: Option<Arc<dyn CostModel>>,
    /// More candidates for the search. Under [`Strategy::Propagate`](crate::Strategy) they are the only ones.
    pub strategies: Vec<Arc<dyn Sharder>>,
}

impl Extensions {
    /// `cluster` with the cost model, if there is one.
    pub(crate) fn price(&self, cluster: Cluster) -> Cluster {
        self.costs.iter().cloned().fold(cluster, Cluster::with_cost_model)
    }
}

impl PartialEq for Extensions {
    fn eq(&self, other: &Self) -> bool {
        fn same<T: ?Sized>(a: &[Arc<T>], b: &[Arc<T>]) -> bool {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| Arc::ptr_eq(a, b))
        }
        self.rewrites == other.rewrites
            && same(&self.calls, &other.calls)
            && same(self.costs.as_slice(), other.costs.as_slice())
            && same(&self.strategies, &other.strategies)
    }
}

impl fmt::Debug for Extensions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Extensions").field("rewrites", &self.rewrites).finish_non_exhaustive()
    }
}
