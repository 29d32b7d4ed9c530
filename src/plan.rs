//! `plan`: partition a program, simulate it, and sum up what that found.

use std::path::Path;

use rustc_hash::FxHashMap;
use shardwright_cluster::Cluster;
use shardwright_graph::analysis::{self, Counts, MemoryProfile, MemoryUse, Schedule};
use shardwright_graph::{DeviceProgram, ElementType, Groups, Mesh, Module};
use shardwright_simulator::{CollectiveTime, RegionReport, Report, Uncosted};

use crate::breakdown::Breakdown;
use crate::overwrite::InputFiles;
use crate::pipeline::{self, Pipeline};
use crate::places::{place, place_key};
use crate::saved::Saved;
use crate::summary::{
    CollectiveSummary, LargeValue, MemorySplit, ModelSummary, RegionSummary, Shortfall, Summary, TimeSplit,
};
use crate::target::real_axes;
use crate::{Cause, CompositeSummary, Error, Figures, ModelStep, Options, Program, RewriteSummary, SearchSummary};

/// The chip of the cluster when none is named.
pub(crate) const DEFAULT_CHIP: &str = "ideal";

/// What [`plan`] gives.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The partitioned program.
    pub module: Module,
    /// The cluster that it is for.
    pub cluster: Cluster,
    /// All that the simulation found.
    pub report: Report,
    /// The figures that matter most.
    pub summary: Summary,
    pub(crate) inputs: InputFiles,
}

/// Optimizes, shards, partitions, lowers and simulates `program`. A plan that does not fit in memory is no error: its
/// summary says so.
pub fn plan(program: &Program, options: &Options) -> Result<Plan, Error> {
    make_plan(program, options).map_err(|cause| program.error(cause))
}

/// Like [`plan`], and writes the plan to a file, whole or not at all. [`Program::open`] reads it back.
pub fn save_plan(program: &Program, options: &Options, path: &Path) -> Result<Plan, Error> {
    let (saved, plan) = keep_stages(program, options).map_err(|cause| program.error(cause))?;
    plan.inputs.write(path, |out| saved.write(out))?;
    Ok(plan)
}

/// What a search compares the partitioned `module` by.
pub(crate) fn figures(module: &Module, report: &Report) -> Figures {
    let Work { matmul_flops, kernel_flops, bytes_sent } = Work::of(module, report);
    Figures {
        step_seconds: report.step_seconds,
        communication_seconds: report.split.exposed_communication,
        bubble_seconds: report.split.bubble,
        flops: matmul_flops + kernel_flops,
        bytes_sent,
        peak_memory_bytes: report.peak_memory_bytes,
        excess_bytes: Shortfall::of(report).map_or(0, |shortfall| shortfall.peak_bytes - shortfall.limit_bytes),
    }
}

fn keep_stages(program: &Program, options: &Options) -> Result<(Saved, Plan), Cause> {
    if options.extensions != <_>::default() {
        return Err(Cause::SavedExtensions);
    }
    let read = pipeline::read(program, options, DEFAULT_CHIP)?;
    let (input, model) = (read.module.clone(), program.model().map(|model| model.json.clone()).zip(read.step.clone()));
    let pipeline = Pipeline::optimized_from(read, program, options, DEFAULT_CHIP)?;
    let (optimized, options) = (pipeline.module.clone(), pipeline.options.clone());
    let advised = pipeline.advise()?;
    // The search may have cut the step into microbatches.
    let optimized = if advised.options.model == options.model { optimized } else { advised.module.clone() };
    let (recipe, plan) = (advised.recipe, finish(program, advised)?);
    let (cluster, partitioned, search) = (plan.cluster.clone(), plan.module.clone(), plan.summary.search.clone());
    let rewriting = plan.summary.rewriting.clone();
    Ok((
        Saved {
            source: program.name().into(),
            model,
            options,
            cluster,
            input,
            optimized,
            partitioned,
            rewriting,
            search,
            recipe,
        },
        plan,
    ))
}

fn make_plan(program: &Program, options: &Options) -> Result<Plan, Cause> {
    finish(program, Pipeline::optimized(program, options, DEFAULT_CHIP)?.advise()?)
}

/// Takes an optimized program through the rest of the passes.
pub(crate) fn finish(program: &Program, optimized: Pipeline) -> Result<Plan, Cause> {
    let census = optimized.step.is_none().then(|| shardwright_rewrite::recognize(&optimized.module));
    let mut pipeline = optimized.partition()?;
    let report = pipeline.simulate()?;
    let Pipeline { module, cluster, step, rewriting, search, options, .. } = pipeline;
    let composites = census.and_then(|census| CompositeSummary::of(census, &options, &module, &cluster, &report));
    let summary = Summary { composites, ..summarize(program, &module, &cluster, &report, step, rewriting, search) };
    Ok(Plan { module, cluster, report, summary, inputs: InputFiles::of(program, &options) })
}

fn summarize(
    program: &Program,
    module: &Module,
    cluster: &Cluster,
    report: &Report,
    step: Option<ModelStep>,
    rewriting: Option<RewriteSummary>,
    search: Option<SearchSummary>,
) -> Summary {
    let Work { matmul_flops, kernel_flops, bytes_sent } = Work::of(module, report);
    let Contents { memory, host_bytes, largest_values } = Contents::of(module, report);
    let peak_flops = bf16_peak(busiest(report).map_or(cluster, |region| cluster.part(region.devices)));
    let share =
        |flops: f64, peak: f64| if report.step_seconds > 0.0 { flops / (report.step_seconds * peak) } else { 0.0 };
    let cluster_flops: f64 = cluster.groups().map(|(_, group)| group.devices() as f64 * bf16_peak(group)).sum();
    let split = report.split;
    Summary {
        program: program.name().into(),
        cluster: cluster.to_string(),
        devices: cluster.devices(),
        mesh: real_axes(&module.mesh).map(|(name, size)| (name.to_string(), size)).collect(),
        links: crate::links::summarize(&module.mesh, cluster, report),
        slow: cluster.slow().iter().map(ToString::to_string).collect(),
        model: step.map(|step| ModelSummary {
            tokens_per_second: step.tokens as f64 / report.step_seconds,
            model_flops_utilization: share(step.model_flops, cluster_flops),
            step,
        }),
        rewriting,
        composites: None,
        budget: None,
        step_seconds: report.step_seconds,
        time: TimeSplit {
            matrix_seconds: split.matrix,
            vector_seconds: split.vector,
            memory_seconds: split.memory_stalls,
            communication_seconds: split.exposed_communication,
            bubble_seconds: split.bubble,
        },
        regions: report.regions.iter().map(|region| region_summary(region, cluster)).collect(),
        matmul_flops_per_device: matmul_flops.round() as u128,
        kernel_flops_per_device: kernel_flops.round() as u128,
        utilization: share(matmul_flops + kernel_flops, peak_flops),
        bytes_sent_per_device: bytes_sent.round() as u64,
        peak_memory_bytes: report.peak_memory_bytes,
        memory_limit_bytes: report.memory_limit_bytes,
        fits: Shortfall::of(report).is_none(),
        memory: split_memory(report.peak_memory_bytes, memory),
        host_memory_bytes: host_bytes,
        largest_values,
        collectives: collectives(&module.mesh, &report.collectives),
        uncosted: report.uncosted.iter().map(Uncosted::to_string).collect(),
        gap: search.as_ref().and_then(|search| search.estimate).map(|estimate| estimate.gap()),
        search,
        breakdown: Breakdown::of(report, cluster),
    }
}

/// The FLOPs of the device that computes the most, and the bytes of the one that sends the most.
struct Work {
    matmul_flops: f64,
    kernel_flops: f64,
    bytes_sent: f64,
}

impl Work {
    fn of(module: &Module, report: &Report) -> Self {
        if report.regions.is_empty() {
            let Counts { matmul_flops, kernel_flops, bytes_sent, .. } = analysis::count(&module.main().body);
            return Self { matmul_flops, kernel_flops, bytes_sent };
        }
        Self {
            matmul_flops: busiest(report).map_or(0.0, |region| region.matmul_flops),
            kernel_flops: busiest(report).map_or(0.0, |region| region.kernel_flops),
            bytes_sent: regions_on(report, false).map(|region| region.bytes_sent).fold(0.0, f64::max),
        }
    }
}

/// What the summary says of the fullest device's memory.
struct Contents {
    memory: MemoryUse,
    host_bytes: u64,
    largest_values: Vec<LargeValue>,
}

impl Contents {
    fn of(module: &Module, report: &Report) -> Self {
        if let Some((program, profile)) = report.regions.is_empty().then(|| fullest_device(module)).flatten() {
            let largest = profile.largest.iter().map(|value| LargeValue {
                bytes: value.ty.bytes(),
                ty: value.ty.to_string(),
                name: match value.parameter {
                    Some(parameter) => module.main().argument_label(program.inputs[parameter].0),
                    None => format!("{} at {}", value.node.op.name(), place(value.node.origin)),
                },
            });
            return Self { memory: profile.peak, host_bytes: profile.host_bytes, largest_values: largest.collect() };
        }
        let offloaded = regions_on(report, false).map(|region| region.host_bytes).max().unwrap_or(0);
        let hosts_own = regions_on(report, true).map(|region| region.peak_memory_bytes).max().unwrap_or(0);
        Self {
            memory: MemoryUse { arguments: report.argument_bytes, temporaries: u64::MAX, ..MemoryUse::default() },
            host_bytes: hosts_own.saturating_add(offloaded),
            largest_values: Vec::new(),
        }
    }
}

fn regions_on(report: &Report, host: bool) -> impl Iterator<Item = &RegionReport> {
    report.regions.iter().filter(move |region| region.on_host == host)
}

/// The region of devices that computes the most, if the plan has regions.
fn busiest(report: &Report) -> Option<&RegionReport> {
    let flops = |region: &RegionReport| region.matmul_flops + region.kernel_flops;
    regions_on(report, false).max_by(|a, b| flops(a).total_cmp(&flops(b)))
}

fn bf16_peak(cluster: &Cluster) -> f64 {
    cluster.chip().peak_flops(ElementType::BF16)
}

fn region_summary(region: &RegionReport, cluster: &Cluster) -> RegionSummary {
    let RegionReport { on_host, busy_seconds, bubble_seconds, peak_memory_bytes, .. } = *region;
    RegionSummary {
        devices: region.devices.runs(cluster.devices()).map(|run| [run.start, run.end - 1]).collect(),
        on_host,
        chip: region.chip.clone(),
        busy_seconds,
        bubble_seconds,
        peak_memory_bytes,
        bytes_sent: region.bytes_sent.round() as u64,
    }
}

/// Shares out the lowered program's peak among the kinds of the memory profile. That is taken before scheduling, which
/// mostly needs more, but can find an order with fewer temporaries.
fn split_memory(mut bytes: u64, kinds: MemoryUse) -> MemorySplit {
    let mut take = |wanted: u64| {
        let taken = wanted.min(bytes);
        bytes -= taken;
        taken
    };
    MemorySplit {
        argument_bytes: take(kinds.arguments),
        result_bytes: take(kinds.results),
        constant_bytes: take(kinds.constants),
        collective_bytes: take(kinds.collectives),
        temporary_bytes: take(kinds.temporaries),
        overhead_bytes: take(u64::MAX),
    }
}

/// The device program that needs the most memory, with its profile.
pub(crate) fn fullest_device(module: &Module) -> Option<(DeviceProgram, MemoryProfile<'_>)> {
    let profiles = module.device_programs().into_iter().flatten().map(|(program, region)| {
        let donations = analysis::device_donations(module.main(), &program);
        (program, analysis::memory_profile(region, &Schedule::of(region), &donations))
    });
    profiles.max_by_key(|(_, profile)| profile.peak.total())
}

/// The mesh axes that a collective runs along.
pub(crate) fn describe_groups(mesh: &Mesh, groups: Groups) -> String {
    match groups {
        Groups::Axes(axes) => mesh.describe_axes(axes),
        listed => format!("groups of {}", listed.size()),
    }
}

/// Adds up collectives that are alike, as those of unrolled layers are, and puts the costliest first.
pub(crate) fn collectives(mesh: &Mesh, timed: &[CollectiveTime]) -> Vec<CollectiveSummary> {
    let mut rows: Vec<CollectiveSummary> = Vec::new();
    let mut row_numbers = FxHashMap::default();
    for &CollectiveTime { op, collective, origin, operand_bytes, runs, seconds, exposed_seconds } in timed {
        let user_line = origin
            .source
            .map(|_| place_key(origin))
            .filter(|(file, _, scope)| file.or(*scope).is_some())
            .map(|(file, line, scope)| (file.map(|file| (file, line)), scope));
        let key = (op, collective.groups, user_line, origin.reason, operand_bytes);
        let number = *row_numbers.entry(key).or_insert_with(|| {
            rows.push(CollectiveSummary {
                kind: op,
                over: describe_groups(mesh, collective.groups),
                source: place(origin),
                line: origin.line,
                reason: origin.reason.map_or("the program asks for it".into(), |reason| reason.describe(mesh)),
                origin,
                groups: Some(collective.groups),
                ..CollectiveSummary::default()
            });
            rows.len() - 1
        });
        let row = &mut rows[number];
        row.runs = row.runs.saturating_add(runs);
        let sent = runs as f64 * collective.kind.bytes_sent(collective.groups.size(), operand_bytes);
        row.bytes_sent = row.bytes_sent.saturating_add(sent.round() as u64);
        row.seconds += seconds;
        row.exposed_seconds += exposed_seconds;
    }
    rows.sort_by(|a, b| b.exposed_seconds.total_cmp(&a.exposed_seconds).then(b.seconds.total_cmp(&a.seconds)));
    rows
}
