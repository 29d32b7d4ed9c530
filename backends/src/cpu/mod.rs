//! Runs every device of a plan in this process.
//!
//! An [`Executable`] compiles each fusion group to fused loops and products (`compile`), and plays the shared
//! schedule on buffers that were planned ahead (`step`). What that does not cover, such as several regions at once, is
//! interpreted op by op with the same kernels (`ops`). No sum's order depends on scheduling, so results repeat exactly
//! on one machine.
#![expect(unsafe_code, reason = "kernels use vector instructions, on buffers that the planner keeps apart")]

mod collective;
mod compile;
mod context;
mod executable;
mod fused;
mod indexed;
mod lanes;
mod memory;
mod offsets;
mod ops;
mod ordered;
pub(crate) mod precision;
mod product;
mod step;
#[cfg(test)]
mod tests;

pub use executable::{Executable, KernelProfile, Outcome};
pub(crate) use ops::{WithPrograms, with_backend};
use shardwright_graph::eval::{EvalError, Tensor, evaluate_on};
use shardwright_graph::{Located, Module};

/// The elements that are worth a task of their own.
const GRAIN: usize = 1 << 15;

/// Interprets a module, partitioned or not, on whole `inputs`. Unlike the reference evaluator, and like XLA, it may
/// keep intermediate `bf16` values in `f32`.
pub fn run(module: &Module, inputs: &[Tensor]) -> Result<Vec<Tensor>, Located<EvalError>> {
    let widened = precision::widen(module);
    let module = widened.as_ref().unwrap_or(module);
    with_backend(module, |backend| evaluate_on(backend, module, inputs))
}
