//! What fills a device's memory when it is fullest.

use serde::Serialize;
use shardwright_graph::analysis::{LiveValue, MemoryKind};
use shardwright_graph::{DeviceProgram, Donation};

use crate::plan::fullest_device;
use crate::units::bytes;
use crate::{LargeValue, MemorySplit, Plan, RegionSummary};

/// The memory peak of the fullest device.
#[derive(Clone, Debug, Serialize)]
pub struct PeakAccount {
    /// When in the step it is first reached.
    pub seconds: f64,
    /// The device's memory, if it has a limit.
    pub limit_bytes: Option<u64>,
    /// Its parts, by kind.
    pub memory: MemorySplit,
    /// The largest values in it. A plan with several regions has none.
    pub values: Vec<PeakValue>,
    /// Those regions, each with its own peak.
    pub regions: Vec<RegionSummary>,
}

/// A large value that is alive at the peak.
#[derive(Clone, Debug, Serialize)]
pub struct PeakValue {
    /// Its name, tile and size.
    #[serde(flatten)]
    pub value: LargeValue,
    /// Why it is there, and what would make it smaller.
    pub why: String,
}

impl PeakAccount {
    pub(super) fn of(plan: &Plan, top: usize) -> Self {
        let summary = &plan.summary;
        let highest = summary.breakdown.memory_over_time.iter().rev().max_by_key(|&&(_, bytes)| bytes);
        let fullest = summary.regions.is_empty().then(|| fullest_device(&plan.module)).flatten();
        let values = fullest.iter().flat_map(|(program, profile)| {
            let value = |(live, value): (&LiveValue, &LargeValue)| PeakValue {
                value: value.clone(),
                why: why(plan, program, live),
            };
            profile.largest.iter().zip(&summary.largest_values).take(top).map(value)
        });
        Self {
            seconds: highest.map_or(0.0, |&(seconds, _)| seconds),
            limit_bytes: summary.memory_limit_bytes,
            memory: summary.memory,
            values: values.collect(),
            regions: summary.regions.clone(),
        }
    }
}

fn why(plan: &Plan, program: &DeviceProgram, live: &LiveValue) -> String {
    let (mesh, main) = (plan.module.mesh, plan.module.main());
    if let Some((index, layout)) = live.parameter.map(|parameter| program.inputs[parameter]) {
        let spare = mesh.all_axes().without(layout.used_axes());
        let saved = bytes(live.ty.bytes() as f64 * (1.0 - 1.0 / spare.size() as f64));
        return match spare.is_empty() {
            true => "an argument, split over all devices".into(),
            false => {
                let (label, axes) = (main.argument_label(index), mesh.describe_axes(spare));
                format!("an argument with copies along {axes}; splitting {label} there too would free {saved}")
            }
        };
    }
    let donates = main.arguments.iter().any(|port| port.donation != Donation::Kept);
    let flash = plan.summary.composites.as_ref().is_some_and(|found| found.flash.is_some_and(|it| it.saved_bytes > 0));
    match (live.kind, live.node.origin.reason) {
        (MemoryKind::Collective, Some(reason)) => format!("a collective's result: {}", reason.describe(&mesh)),
        (MemoryKind::Collective, None) => "the result of a collective of the program's own".into(),
        (MemoryKind::Result, _) if !donates => "a result; donating the argument that it replaces would free it".into(),
        (MemoryKind::Result | MemoryKind::Argument, _) => "a result that takes the place of no argument".into(),
        (MemoryKind::Constant, _) => "data in the program; as an argument it could be split".into(),
        (MemoryKind::Temporary, _) => {
            let also = if flash { "; if it holds attention scores, try --attention flash" } else { "" };
            format!("kept for a later op; recompute it, or use microbatches{also}")
        }
    }
}
