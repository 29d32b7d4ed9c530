//! The CPU, CUDA, TPU and XLA backends of Shardwright.

mod argmax;
pub mod cpu;
pub mod cuda;
mod form;
mod gpu;
mod launches;
#[cfg(test)]
mod network_tests;
mod regions;
mod schedule;
mod timing;
pub mod tpu;
pub mod xla;

pub use timing::{LowerError, time};
