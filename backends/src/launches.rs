//! Code as launches of fusion groups on planned buffers, for the backends that compile each group themselves.

use shardwright_cluster::Cluster;
use shardwright_graph::analysis::Group;
use shardwright_graph::{Collective, Region, Type};
use shardwright_simulator::{Computation, Kernel, KernelId, Machine, Program, Unit};

use crate::LowerError;
use crate::schedule::{self, Code, Kernels, Library, Target};
use crate::timing::ClosedForm;

/// The cycles of a kernel's stated cost are ticks of this many a second.
pub(crate) const TICK_HZ: f64 = 1e11;
/// Every buffer starts at a multiple of this many bytes.
pub(crate) const ALIGNMENT: u64 = 64;

/// The program for `code`. Every kernel but a collective has a computation, and one more argument if `scratch` asks
/// for bytes. Tensors are dense and row-major. Arguments, constants and results each have an address to themselves,
/// but a result may be that of a donated argument.
pub(crate) fn lower(
    code: Code,
    cluster: &Cluster,
    scratch: &mut dyn FnMut(&Computation) -> u64,
) -> Result<Program, LowerError> {
    let machine = Machine::with_clock(cluster, TICK_HZ);
    let mut target = Native { costs: ClosedForm::new(cluster, machine), scratch };
    schedule::program(code, Library::new(cluster, machine, &mut target))
}

struct Native<'a, 'b> {
    costs: ClosedForm<'a>,
    scratch: &'b mut dyn FnMut(&Computation) -> u64,
}

impl Target for Native<'_, '_> {
    fn overlaps(&self) -> bool {
        false
    }

    fn is_native(&self) -> bool {
        true
    }

    fn scratch(&mut self, computation: &Computation) -> u64 {
        (self.scratch)(computation)
    }

    fn bytes(&self, ty: Type) -> u64 {
        let bytes = (ty.elements() as u64).saturating_mul(ty.element().width() as u64);
        bytes.max(1).checked_next_multiple_of(ALIGNMENT).unwrap_or(u64::MAX)
    }

    fn group(&mut self, _: &Region, _: &Group, _: &mut Kernels) -> Option<KernelId> {
        None
    }

    fn cost(&mut self, region: &Region, group: &Group) -> Option<(f64, Unit)> {
        self.costs.cost(region, group)
    }

    fn copy(&mut self, _: Type, _: &mut Kernels) -> Option<KernelId> {
        None
    }

    fn collective(&self, collective: Collective, operands: &[Type], results: &[Type]) -> Kernel {
        self.costs.collective(collective, operands, results)
    }
}
