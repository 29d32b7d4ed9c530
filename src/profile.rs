//! `run --profile`: each kernel's measured time, beside the simulator's.

use std::fmt;

use comfy_table::{Table, presets};
use serde::Serialize;
use shardwright_backends::cpu::KernelProfile;

use crate::places::place;
use crate::units;

/// The kernels that the text shows. JSON has all.
const SHOWN: usize = 20;

/// The kernels of a run, slowest first.
#[derive(Clone, Debug, Serialize)]
#[serde(transparent)]
pub struct Profile(pub Vec<ProfiledKernel>);

/// All launches of one kernel in a step.
#[derive(Clone, Debug, Serialize)]
pub struct ProfiledKernel {
    /// The name of its main op.
    pub op: &'static str,
    /// The line of its first launch.
    pub source: String,
    /// The types of its inputs and outputs.
    pub arguments: Vec<String>,
    /// Whether the interpreter ran it, for want of a compiled form.
    pub interpreted: bool,
    /// How often it ran.
    pub launches: u64,
    /// The time that this machine took for all devices.
    pub measured_seconds: f64,
    /// The time that one of the cluster's devices would take.
    pub simulated_seconds: f64,
}

impl Profile {
    pub(crate) fn new(kernels: Vec<KernelProfile>) -> Self {
        let row = |kernel: KernelProfile| ProfiledKernel {
            op: kernel.op,
            source: place(kernel.origin),
            arguments: kernel.arguments.iter().map(ToString::to_string).collect(),
            interpreted: kernel.is_interpreted,
            launches: kernel.launches,
            measured_seconds: kernel.measured_seconds,
            simulated_seconds: kernel.simulated_seconds,
        };
        Self(kernels.into_iter().map(row).collect())
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new();
        table.load_preset(presets::NOTHING);
        table.set_header(["Kernel", "Result", "Launches", "Measured", "Simulated", "Source"]);
        let totals = |kernels: &[ProfiledKernel]| {
            let seconds = |of: fn(&ProfiledKernel) -> f64| units::seconds(kernels.iter().map(of).sum());
            let launches: u64 = kernels.iter().map(|it| it.launches).sum();
            [launches.to_string(), seconds(|it| it.measured_seconds), seconds(|it| it.simulated_seconds)]
        };
        for kernel in self.0.iter().take(SHOWN) {
            let name = format!("{}{}", kernel.op, if kernel.interpreted { " (interpreted)" } else { "" });
            let first = [name, kernel.arguments.last().cloned().unwrap_or_default()];
            table.add_row(first.into_iter().chain(totals(std::slice::from_ref(kernel))).chain([kernel.source.clone()]));
        }
        table.add_row([format!("all {}", self.0.len()), String::new()].into_iter().chain(totals(&self.0)));
        writeln!(f, "{}", table.trim_fmt())
    }
}
