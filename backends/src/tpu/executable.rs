//! Runs a plan as the instructions that the simulator times.
//!
//! The reference evaluator cuts the inputs into tiles, carries messages between regions and joins the outputs. What
//! each device does with its tiles is its program.

#[cfg(test)]
mod tests;

use shardwright_cluster::Cluster;
use shardwright_graph::eval::{Devices, EvalError, PerDevice, Tensor, evaluate_on};
use shardwright_graph::{Donation, Located, Module, Type};
use shardwright_simulator::{Call, ExecuteError, Machine, Program};

use super::lower_code;
use crate::regions::{Regions, has_regions};
use crate::schedule::Code;
use crate::timing::with_only_code;
use crate::{LowerError, cpu};

/// A partitioned module with the instructions of all its devices.
pub struct Executable<'a> {
    module: &'a Module,
    programs: Programs<'a>,
}

enum Programs<'a> {
    One(Box<Lowered>),
    Several(Regions<'a>),
}

/// Some code as instructions.
pub(crate) struct Lowered {
    program: Program,
    cluster: Cluster,
    donations: Vec<Donation>,
    results: Vec<Type>,
}

impl<'a> Executable<'a> {
    /// Lowers `module` for `cluster`, whose chips must be TPUs.
    pub fn new(module: &'a Module, cluster: &Cluster) -> Result<Self, LowerError> {
        cluster.groups().try_for_each(|(_, group)| Machine::new(group).map(drop))?;
        let programs = if has_regions(module) {
            Programs::Several(Regions::new(module, cluster)?)
        } else {
            Programs::One(Box::new(with_only_code(module, cluster, |code| Lowered::new(code, cluster.clone()))?))
        };
        Ok(Self { module, programs })
    }

    /// The whole outputs for whole `inputs`. A race, or an access outside a memory, is an [`EvalError::Fault`].
    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>, Located<EvalError>> {
        let run = |number: usize, devices: &dyn Devices, tiles: &dyn Fn() -> PerDevice| match &self.programs {
            Programs::One(lowered) => Some(lowered.run(devices, &tiles())),
            Programs::Several(regions) => regions.is_on_devices(number).then(|| regions.run(number, devices, tiles())),
        };
        cpu::with_backend(self.module, |cpu| evaluate_on(&cpu::WithPrograms(cpu, &run), self.module, inputs))
    }
}

impl Lowered {
    pub fn new(code: Code, cluster: Cluster) -> Result<Self, LowerError> {
        let (donations, results) = (code.donations.to_vec(), code.region.types(code.region.outputs()).to_vec());
        Ok(Self { program: lower_code(code, &cluster)?, cluster, donations, results })
    }

    pub fn run(&self, devices: &dyn Devices, arguments: &[Vec<Tensor>]) -> Result<PerDevice, Located<EvalError>> {
        let Self { program, cluster, donations, results } = self;
        Call { program, cluster, donations, results }.execute(devices, arguments).map_err(|error| {
            error.origin.error(match error.cause {
                ExecuteError::Eval(cause) => cause,
                fault => EvalError::Fault(fault.to_string()),
            })
        })
    }
}
