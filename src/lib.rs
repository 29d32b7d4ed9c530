//! A cluster-aware partitioning compiler for StableHLO programs.
//!
//! [`plan`], [`compile`], [`run`], [`verify`], [`explain`], [`sweep`], [`serve`], [`quantize`], [`diff`] and [`list`] are the commands of the same names, and [`Options`] holds their options.
//! Only [`cli`] prints.
//!
//! ```
//! use shardwright::{Options, Program, parse_mesh, plan};
//!
//! let program = Program::new("matmul.mlir", "
//!     func.func @main(%x: tensor<512x1024xbf16>, %w: tensor<1024x256xbf16>) -> tensor<512x256xbf16> {
//!       %0 = stablehlo.dot %x, %w : (tensor<512x1024xbf16>, tensor<1024x256xbf16>) -> tensor<512x256xbf16>
//!       return %0 : tensor<512x256xbf16>
//!     }");
//! let options = Options {
//!     cluster: Some("tpu-v5e:4".into()),
//!     mesh: Some(parse_mesh("data=4")?),
//!     shard: vec!["0=data".parse()?],
//!     ..Options::default()
//! };
//! let summary = plan(&program, &options)?.summary;
//! assert_eq!(summary.matmul_flops_per_device, 2 * 128 * 1024 * 256);
//! assert_eq!(summary.bytes_sent_per_device, 0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod arrays;
mod boundary;
mod breakdown;
mod budget;
mod calibrate;
mod calls;
pub mod cli;
mod compile;
mod composites;
mod convert;
mod diff;
mod error;
mod excerpt;
mod explain;
mod extensions;
mod grad;
mod jax;
mod kernels;
mod lines;
mod links;
mod list;
mod memory;
mod model;
mod modules;
mod options;
mod output;
mod overwrite;
mod pin;
mod pipeline;
mod placement;
mod places;
mod plan;
mod profile;
mod program;
mod python;
mod quantize;
mod replicas;
mod report;
mod rewriting;
mod run;
mod saved;
mod search;
mod serve;
mod settings;
mod solve;
mod stages;
mod summary;
mod sweep;
mod target;
mod trace;
mod trips;
mod unannotate;
mod units;
mod verify;

pub use arrays::{ArrayError, write_arrays};
pub use boundary::{Boundary, PortSharding};
pub use breakdown::{Breakdown, KernelSummary, OpTime, UnitUse};
pub use budget::{Budget, CollectiveLimit, Offence, Verdict};
pub use calibrate::measure_cluster;
pub use calls::{Call, CallModel, Constant};
pub use compile::{Compiled, Stage, compile};
pub use composites::{CompositeSummary, FlashSaving};
pub use diff::{Compared, Diff, LineChange, Tolerance, diff};
pub use error::{Cause, Error};
pub use excerpt::Excerpt;
pub use explain::{
    CollectiveAccount, Explanation, PeakAccount, PeakValue, Question, Remedy, Side, ValueAccount, explain,
};
pub use extensions::Extensions;
pub use grad::{ArgumentCheck, GradientReport, check_gradient};
pub use jax::{Hosts, XlaError};
pub use kernels::Kernels;
pub use links::{AxisPart, Form, LinkSummary};
pub use list::{Entry, Listing, Topic, list};
pub use memory::OutOfMemory;
pub use model::{ModelOptions, ModelStep, RematChoice};
pub use options::{Options, Strategy, SyntaxError, parse_mesh};
pub use output::write_file;
pub use pin::{Pin, PinError};
pub use places::with_relative_paths;
pub use plan::{Plan, plan, save_plan};
pub use profile::{Profile, ProfiledKernel};
pub use program::Program;
pub use quantize::{
    Cost, FloatProducts, Quantization, QuantizeError, QuantizeOptions, QuantizedLayer, Ranges, Reason, WeightRule,
    calibration_files, quantize,
};
pub use rewriting::{RewriteChain, RewriteStep, RewriteSummary, RuleFate, RuleSummary, Rules};
pub use run::{Backend, Inputs, Run, RunOptions, run};
pub use search::{Enough, Estimate, Figures, Progress, Proposal, RunnerUp, SearchSummary, Sharder, Watch};
pub use serve::{Phase, Service, Workload, serve};
pub use settings::set_options;
pub use solve::{Solved, solve, solve_from_reader};
pub use summary::{
    CollectiveSummary, LargeValue, MemorySplit, ModelSummary, RegionSummary, Shortfall, Summary, TimeSplit,
};
pub use sweep::{Outcome, Point, Sweep, Variation, sweep};
pub use target::open_cluster;
pub use trips::Trips;
pub use verify::{Verification, verify};
pub use {
    shardwright_backends as backends, shardwright_cluster as cluster, shardwright_graph as graph,
    shardwright_models as models, shardwright_partitioner as partitioner, shardwright_rewrite as rewrite,
    shardwright_simulator as simulator, shardwright_solver as solver,
};
