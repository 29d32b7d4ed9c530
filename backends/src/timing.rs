//! The time and memory of a step, on any cluster.

use shardwright_cluster::{ChipKind, Cluster};
use shardwright_graph::analysis::{Group, device_donations};
use shardwright_graph::{Collective, DeviceSet, Intern, Module, Op, Region, Type};
use shardwright_simulator::{Kernel, KernelId, Machine, Operation, Report, SimulateError, Unit};

use crate::gpu::TileModel;
use crate::schedule::{self, Code, Kernels, Library, Target};
use crate::{regions, tpu};

/// Closed-form costs are counted in ticks of this many a second, so that one FLOP of the ideal chip still shows.
const FINE_HZ: f64 = 1e15;
/// The ticks for a step of hours, which would overflow the fine ones.
const COARSE_HZ: f64 = 1e6;

/// Why a module cannot be lowered or timed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LowerError {
    /// The module still has global shapes.
    #[error("the module is not partitioned")]
    NotPartitioned,
    /// The devices do not all run the same code.
    #[error("the plan has several regions or functions, so it is not one program for every device")]
    UnlikePrograms,
    /// Regions are cut at their top level only.
    #[error("channel {0} joins two regions from within a loop, branch or function, which can be run but not timed")]
    NestedTransfer(i64),
    /// A receive is never served.
    #[error("deadlock: region {region} waits forever to receive on channel {channel}")]
    Deadlock {
        /// The number of the region that waits.
        region: usize,
        /// The channel's handle.
        channel: i64,
    },
    /// The mesh does not fit on the cluster.
    #[error("the mesh has {mesh} devices, and the cluster only {cluster}")]
    TooFewDevices {
        /// The devices of the mesh.
        mesh: usize,
        /// The devices of the cluster.
        cluster: usize,
    },
    /// Addresses would overflow.
    #[error("the tensors of one device take more than 2^62 bytes")]
    TooLarge,
    /// The simulator refuses the chip or the code.
    #[error(transparent)]
    Simulate(#[from] SimulateError),
}

/// Times one step of a partitioned module. On TPUs it is lowered and simulated. On other chips the same schedule is
/// played with each kernel and collective at its closed-form cost. Unlike devices that run the same code take the time
/// of the slowest. In a plan with several regions, each piece of code is timed like that.
pub fn time(module: &Module, cluster: &Cluster) -> Result<Report, LowerError> {
    if regions::has_regions(module) {
        return regions::time(module, cluster);
    }
    let kinds = cluster.kinds(DeviceSet::ALL);
    with_only_code(module, cluster, |code| slowest(kinds.iter().map(|kind| time_code(code, kind))))
}

/// Applies `work` to the code that every device of `module` runs.
pub(crate) fn with_only_code<T>(
    module: &Module,
    cluster: &Cluster,
    work: impl FnOnce(Code) -> Result<T, LowerError>,
) -> Result<T, LowerError> {
    if regions::has_regions(module) {
        return Err(LowerError::UnlikePrograms);
    }
    let Some(&[(device, region)]) = module.device_programs().as_deref() else { return Err(LowerError::NotPartitioned) };
    check_devices(module, cluster)?;
    work(Code { region, donations: &device_donations(module.main(), &device) })
}

pub(crate) fn check_devices(module: &Module, cluster: &Cluster) -> Result<(), LowerError> {
    let (mesh, cluster) = (module.mesh.devices(), cluster.devices());
    if mesh > cluster { Err(LowerError::TooFewDevices { mesh, cluster }) } else { Ok(()) }
}

/// The longest of the `reports` of one piece of code, with the most memory that any needs.
pub(crate) fn slowest(mut reports: impl Iterator<Item = Result<Report, LowerError>>) -> Result<Report, LowerError> {
    let first = reports.next().unwrap_or_else(|| Ok(Report::default()))?;
    reports.try_fold(first, |a, b| {
        let b = b?;
        let fullest = if a.peak_memory_bytes < b.peak_memory_bytes { &b } else { &a };
        let Report { peak_memory_bytes, argument_bytes, .. } = *fullest;
        Ok(Report { peak_memory_bytes, argument_bytes, ..if a.step_seconds < b.step_seconds { b } else { a } })
    })
}

/// Times one run of `code` on like chips.
pub(crate) fn time_code(code: Code, cluster: &Cluster) -> Result<Report, LowerError> {
    if cluster.chip().kind == ChipKind::Tpu {
        return Ok(Machine::new(cluster)?.record_program(&tpu::lower_code(code, cluster)?)?);
    }
    let play = |clock_hz: f64| {
        let machine = Machine::with_clock(cluster, clock_hz);
        let mut target = ClosedForm::new(cluster, machine);
        let program = schedule::program(code, Library::new(cluster, machine, &mut target))?;
        Ok(Report { step_cycles: None, ..machine.record_program(&program)? })
    };
    match play(FINE_HZ) {
        Err(LowerError::Simulate(SimulateError::TooLong)) => play(COARSE_HZ),
        report => report,
    }
}

/// Kernels and collectives that are only their costs.
pub(crate) struct ClosedForm<'a> {
    cluster: &'a Cluster,
    machine: Machine<'a>,
    tiles: Option<TileModel<'a>>,
}

impl<'a> ClosedForm<'a> {
    pub fn new(cluster: &'a Cluster, machine: Machine<'a>) -> Self {
        let tiles = (cluster.chip().kind == ChipKind::Gpu).then(|| TileModel::new(cluster.chip()));
        Self { cluster, machine, tiles }
    }
}

impl Target for ClosedForm<'_> {
    fn overlaps(&self) -> bool {
        self.cluster.chip().kind == ChipKind::Gpu
    }

    fn bytes(&self, ty: Type) -> u64 {
        ty.bytes()
    }

    fn group(&mut self, _: &Region, _: &Group, _: &mut Kernels) -> Option<KernelId> {
        None
    }

    fn cost(&mut self, region: &Region, group: &Group) -> Option<(f64, Unit)> {
        self.tiles.as_mut()?.cost(region, group)
    }

    fn copy(&mut self, _: Type, _: &mut Kernels) -> Option<KernelId> {
        None
    }

    /// It holds the links of every dimension that it spans for its whole time.
    fn collective(&self, collective: Collective, operands: &[Type], results: &[Type]) -> Kernel {
        let bytes = operands.iter().map(|ty| ty.bytes()).fold(0, u64::saturating_add);
        let cycles = self.machine.cycles(self.cluster.collective_seconds(&collective, bytes));
        let mut links: Vec<_> = self.cluster.spans(collective.groups).iter().map(|span| span.dimension as u8).collect();
        links.dedup();
        let op = Op::Collective(Intern::new(collective));
        let body = links
            .into_iter()
            .map(|link| Operation::Stated { op: op.clone(), unit: Unit::Link(link), cycles, latency: 0 }.into());
        Kernel { arguments: [operands, results].concat(), body: body.collect(), ..Kernel::default() }
    }
}
