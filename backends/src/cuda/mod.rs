//! Runs a plan on NVIDIA GPUs: fusion groups as CUDA C that NVRTC compiles, products by cuBLAS, and collectives by
//! NCCL or by copies. The libraries are loaded when a plan is run, so building needs none of them.
//!
//! This backend has not been run on a GPU; `docs/cuda.md` says how it is checked.

mod element;
mod exchange;
mod executable;
mod fold;
mod gemm;
mod gpu;
mod nccl;
mod routine;
#[cfg(test)]
mod tests;
mod value;
mod writer;

use std::collections::BTreeSet;
use std::fmt;

use exchange::Leg;
pub use executable::Executable;
use routine::{Kernels, Routine, Stage};
use rustc_hash::FxHashMap;
use shardwright_cluster::Cluster;
use shardwright_graph::{Module, Op, Type};
use shardwright_simulator::{Computation, KernelId, Program};

use crate::cpu::precision;
use crate::timing::with_only_code;
use crate::{LowerError, launches};

/// Why a plan cannot run on this machine's GPUs.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CudaError {
    /// There is no driver.
    #[error("the cuda backend needs NVIDIA's driver, and libcuda was not found; use `--backend cpu` on this machine")]
    NoDriver,
    /// The driver has no device.
    #[error("NVIDIA's driver finds no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES")]
    NoGpu,
    /// One of CUDA's libraries is missing.
    #[error("the cuda backend cannot load {0}; install it, and put its folder in LD_LIBRARY_PATH")]
    NoLibrary(&'static str),
    /// A device's buffers do not fit.
    #[error("GPU {gpu} has no room for the {bytes} bytes of device {device}")]
    OutOfMemory {
        /// The number of the GPU.
        gpu: usize,
        /// The device's position in the mesh.
        device: usize,
        /// What it needs.
        bytes: u64,
    },
    /// NVRTC refuses the kernels, or the GPU's architecture.
    #[error("NVRTC cannot compile the kernels that `compile --emit cuda` prints: {0}")]
    Compile(String),
    /// The library with this name returns this status.
    #[error("{0} failed with {1}")]
    Call(&'static str, String),
}

/// What every device of a plan does on a GPU. It displays as the CUDA C of its kernels.
pub struct Lowered {
    program: Program,
    results: Vec<Type>,
    kernels: Kernels,
    /// A computation without a routine runs on the host.
    routines: FxHashMap<Computation, Option<Routine>>,
    /// The legs of each collective's kernel.
    exchanges: FxHashMap<KernelId, Vec<Leg>>,
    /// The ops of each computation that runs on the host.
    on_host: BTreeSet<String>,
}

/// Generates the kernels of a partitioned module in which all devices run the same code. This needs no CUDA.
pub fn lower(module: &Module, cluster: &Cluster) -> Result<Lowered, LowerError> {
    let widened = precision::widen(module);
    with_only_code(widened.as_ref().unwrap_or(module), cluster, |code| {
        let (program, kernels, routines, exchanges, on_host) = Default::default();
        let results = code.region.types(code.region.outputs()).to_vec();
        let mut lowered = Lowered { program, results, kernels, routines, exchanges, on_host };
        let program = launches::lower(code, cluster, &mut |computation| lowered.add(computation))?;
        for exchange in program.exchanges.values() {
            let id = exchange.launch.kernel;
            if !lowered.exchanges.contains_key(&id)
                && let Some(legs) = exchange.collective.and_then(|it| exchange::legs(it, &program.kernels[id]))
            {
                legs.iter().flat_map(Leg::computations).for_each(|it| _ = lowered.add(it));
                lowered.exchanges.insert(id, legs);
            }
        }
        Ok(Lowered { program, ..lowered })
    })
}

impl Lowered {
    /// The bytes of a device's buffers, without those that collectives pass through.
    pub fn memory_bytes(&self) -> u64 {
        self.program.memory_bytes
    }

    /// Makes the routine of `computation`, and gives the bytes of its scratch space.
    fn add(&mut self, computation: &Computation) -> u64 {
        let Computation(region) = computation;
        let routine = self.routines.entry(computation.clone()).or_insert_with(|| self.kernels.routine(region));
        if routine.is_none() {
            let ops = region.nodes().map(|(_, node)| &node.op).filter(|op| **op != Op::Parameter);
            // The names of these are the program's own text.
            let names = ops.map(|op| match op {
                Op::CustomCall(_) => "custom_call",
                Op::Composite(_) => "composite",
                Op::Opaque(_) => "unknown",
                _ => op.name(),
            });
            self.on_host.insert(Vec::from_iter(names.collect::<BTreeSet<_>>()).join(", "));
        }
        routine.as_ref().map_or(0, |routine| routine.scratch_bytes)
    }

    fn products(&self) -> usize {
        let stages = self.routines.values().flatten().flat_map(|routine| &routine.stages);
        stages.filter(|stage| matches!(stage, Stage::Gemm(_))).count()
    }
}

impl fmt::Display for Lowered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kernels, products, collectives) = (self.kernels.count(), self.products(), self.exchanges.len());
        writeln!(f, "// Distinct kernels: {kernels}; cuBLAS products: {products}; collectives: {collectives}")?;
        self.on_host.iter().try_for_each(|ops| writeln!(f, "// On the host: {ops}"))?;
        write!(f, "\n{}", self.kernels.source(0..kernels))
    }
}
