//! Transformers as ordinary graphs. This crate knows nothing of hardware, files or terminals.

mod architecture;
mod arrays;
mod checkpoint;
mod config;
mod forward;
mod logical;
mod narrow;
mod parallel;
mod stacks;
mod step;

pub use architecture::*;
pub use arrays::Array;
pub use checkpoint::CheckpointError;
pub use config::{BUILTINS, Builtin, Config, ConfigError, Note};
pub use forward::{Inputs, Outputs, Settings, forward};
pub use logical::{AxisMapping, Logical};
pub use parallel::{Parallel, divisors};
pub use step::{AttentionMethod, BuiltStep, Narrow, Remat, Step, StepError, StepOptions, ValueName, check, step};
