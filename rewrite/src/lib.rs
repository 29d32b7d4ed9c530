//! Graph-to-graph passes on whole tensors: inlining, and equality saturation.
//!
//! ```
//! use shardwright_cluster::Cluster;
//! use shardwright_graph::{Builder, ElementType, Function, Mesh, Module, Type};
//! use shardwright_rewrite::{Options, inline, optimize};
//!
//! let mut b = Builder::new();
//! let x = b.parameter(Type::new(&[8, 4], ElementType::F32));
//! let once = b.transpose(x, &[1, 0]);
//! let twice = b.transpose(once, &[1, 0]);
//! let module = inline(Module::new(Mesh::default(), Function::new("main", b.finish(&[twice])))).unwrap();
//! let (optimized, report) = optimize(&module, &Cluster::ideal(1), &Options::default());
//! assert_eq!(optimized.op_count(), 0);
//! assert!(report.fired.contains_key("transpose-of-transpose"));
//! ```

mod batch;
mod collectives;
mod composites;
mod egraph;
mod factors;
mod grad;
mod inline;
mod loaded;
mod microbatch;
mod optimize;
pub mod quantize;
mod replicate;
mod rounding;
mod rules;
mod state;
mod steps;
mod unroll;
mod variables;

pub use batch::{BatchError, batch_arguments, batch_size, split_batch};
pub use collectives::{Fired, collective_rules, combine_collectives, overlap_gathers, saturate_collectives};
pub use composites::{Census, fuse_attention, recognize};
pub use egg::Id as Class;
pub use egraph::{Graph, Term};
pub use grad::{
    CheckError, GradError, GradientCheck, Keep, Remat, check_gradient, gradient, name_value, stop_gradient, strip_marks,
};
pub use inline::{InlineError, inline, inline_around_composites};
pub use loaded::{RuleError, RuleFile};
pub use microbatch::{MicrobatchError, in_tiles, microbatch};
pub use optimize::{Explanation, Options, Report, Stop, optimize};
pub use replicate::{Replicas, SharedWriteError};
pub use rounding::round_operands;
pub use rules::{Rewrite, rules};
pub use state::{UnclearState, pair_state};
pub use steps::repeat_steps;
pub use unroll::unroll_layers;
pub use variables::{LiftError, lift_variables};

/// The name of every built-in rule, of either saturation.
pub fn rule_names() -> impl Iterator<Item = &'static str> {
    rules().map(|rule| rule.name).chain(collective_rules().map(|(name, _)| name))
}
