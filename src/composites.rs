//! `--attention` for an imported program, and the account of its composites in a summary.

use serde::Serialize;
use shardwright_cluster::Cluster;
use shardwright_graph::Module;
use shardwright_models::AttentionMethod;
use shardwright_rewrite::{self as rewrite, Census};
use shardwright_simulator::Report;

use crate::units::{bytes, count, seconds};
use crate::{Options, Shortfall};

/// The softmaxes, norms and attentions that were recognized. A loop's body counts once.
#[derive(Clone, Debug, Serialize)]
pub struct CompositeSummary {
    /// Softmaxes and log-softmaxes, with those of attention.
    pub softmaxes: usize,
    /// Layer norms, RMS norms and the like.
    pub norms: usize,
    /// Attentions that can be fused. One that is recomputed counts again.
    pub attentions: usize,
    /// Those of them that have a backward pass.
    pub attention_gradients: usize,
    /// Whether the plan has them as flash kernels.
    pub fused: bool,
    /// If not, what that would save.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flash: Option<FlashSaving>,
}

/// What `--attention flash` would save if the shardings stayed as they are. A loss is negative.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct FlashSaving {
    /// Of the step.
    pub saved_seconds: f64,
    /// Of a device's peak memory.
    pub saved_bytes: i64,
    /// Whether the plan would fit.
    pub fits: bool,
}

impl CompositeSummary {
    /// The account of a program with this `census`, unless it has none. `report` is that of its `partitioned` form.
    pub(crate) fn of(
        census: Census,
        options: &Options,
        partitioned: &Module,
        cluster: &Cluster,
        report: &Report,
    ) -> Option<Self> {
        let Census { softmaxes, norms, attentions, attention_gradients } = census;
        let fused = attentions > 0 && wants_flash(options);
        let flash = (attentions > 0 && !fused).then(|| FlashSaving::of(partitioned.clone(), cluster, report)).flatten();
        (census != Census::default()).then_some(Self {
            softmaxes,
            norms,
            attentions,
            attention_gradients,
            fused,
            flash,
        })
    }

    /// The lines of the text summary, for a plan that `fits` or does not.
    pub(crate) fn lines(&self, fits: bool) -> impl Iterator<Item = String> {
        let softmaxes = format!("{} softmax{}", self.softmaxes, if self.softmaxes == 1 { "" } else { "es" });
        let mut found = format!("{softmaxes}, {}, {}", count(self.norms, "norm"), count(self.attentions, "attention"));
        if self.attention_gradients > 0 {
            found += &format!(" ({} with gradients)", self.attention_gradients);
        }
        found += if self.fused { ", as flash kernels" } else { "" };
        [found].into_iter().chain(self.flash.map(|flash| flash.line(fits)))
    }
}

impl FlashSaving {
    /// Fusing each device's own program takes one more simulation, and no second search.
    fn of(mut partitioned: Module, cluster: &Cluster, report: &Report) -> Option<Self> {
        let fused = rewrite::fuse_attention(&mut partitioned)
            .then(|| shardwright_backends::time(&partitioned, cluster))?
            .ok()?;
        Some(Self {
            saved_seconds: report.step_seconds - fused.step_seconds,
            saved_bytes: report.peak_memory_bytes.wrapping_sub(fused.peak_memory_bytes) as i64,
            fits: Shortfall::of(&fused).is_none(),
        })
    }

    fn line(self, fits_now: bool) -> String {
        let (time, memory) = (seconds(self.saved_seconds.abs()), bytes(self.saved_bytes.unsigned_abs() as f64));
        let change = match (self.saved_seconds >= 0.0, self.saved_bytes >= 0) {
            (true, true) => format!("save about {time} and {memory}"),
            (true, false) => format!("save about {time} and cost {memory}"),
            (false, true) => format!("cost about {time} and save {memory}"),
            (false, false) => format!("cost about {time} and {memory}"),
        };
        format!("--attention flash would {change} a device{}", if self.fits && !fits_now { ", and fit" } else { "" })
    }
}

/// Fuses the attention of an inlined, imported program, if `options` ask for that.
pub(crate) fn fuse(module: &mut Module, options: &Options) {
    if wants_flash(options) {
        rewrite::fuse_attention(module);
    }
}

pub(crate) fn wants_flash(options: &Options) -> bool {
    options.model.attention == Some(AttentionMethod::Flash)
}
