//! A plan on one screen, or as one JSON object.

use std::fmt::{self, Display, Formatter};

use comfy_table::{CellAlignment, Table, presets};
use serde::{Serialize, Serializer};
use shardwright_graph::{Groups, Origin};
use shardwright_simulator::Report;

use crate::units::{bytes, count, flops, large, percent, seconds};
use crate::{Breakdown, CompositeSummary, LinkSummary, ModelStep, RewriteSummary, SearchSummary};

/// How many entries of each list the text shows. JSON has them all.
const COLLECTIVES_SHOWN: usize = 5;
const REGIONS_SHOWN: usize = 8;
const VALUES_SHOWN: usize = 3;
const UNCOSTED_SHOWN: usize = 3;

/// The figures of a plan. The fields are the keys of `plan --json`, and sizes are for one device: the busiest
/// or the fullest, where they run different programs.
#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    /// The program's name.
    pub program: String,
    /// The cluster, with its shape.
    pub cluster: String,
    /// The number of devices.
    pub devices: usize,
    /// The mesh axes that have more than one device, major first.
    #[serde(serialize_with = "as_object")]
    pub mesh: Vec<(String, usize)>,
    /// Each physical dimension of the cluster, with the mesh axes on it.
    pub links: Vec<LinkSummary>,
    /// The parts of the cluster that are slowed, as `--slow` spells them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub slow: Vec<String>,
    /// The figures that only a model has.
    #[serde(flatten)]
    pub model: Option<ModelSummary>,
    /// The length of one step.
    pub step_seconds: f64,
    /// Where that time goes.
    pub time: TimeSplit,
    /// Each region, unless the plan is one program for every device.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub regions: Vec<RegionSummary>,
    /// The FLOPs of matrix products and convolutions.
    pub matmul_flops_per_device: u128,
    /// The FLOPs of custom kernels and ragged products.
    pub kernel_flops_per_device: u128,
    /// Those FLOPs as a share of what the chip's bf16 peak allows in the step. Recomputation counts as work.
    pub utilization: f64,
    /// The bytes that collectives and sends move.
    pub bytes_sent_per_device: u64,
    /// The most device memory in use at once.
    pub peak_memory_bytes: u64,
    /// The device's memory, if it has a limit.
    pub memory_limit_bytes: Option<u64>,
    /// Whether the peak is within the limit.
    pub fits: bool,
    /// What fills the memory at the peak.
    pub memory: MemorySplit,
    /// The most host memory in use at once.
    pub host_memory_bytes: u64,
    /// The largest values in memory at the peak, largest first.
    pub largest_values: Vec<LargeValue>,
    /// The collectives, the one that the core waits for longest first.
    pub collectives: Vec<CollectiveSummary>,
    /// The ops and loops whose cost is unknown, which the figures leave out.
    pub uncosted: Vec<String>,
    /// What equality saturation did, if it ran.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rewriting: Option<RewriteSummary>,
    /// The softmaxes, norms and attentions of an imported program, if it has any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub composites: Option<CompositeSummary>,
    /// After a search, how far its best plan is above the lower bound of the additive cost model: 0.01 is 1%.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gap: Option<f64>,
    /// The account of that search.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub search: Option<SearchSummary>,
    /// The verdict of a budget, if the plan was held to one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budget: Option<crate::Verdict>,
    /// Where the time and the memory go.
    #[serde(flatten)]
    pub breakdown: Breakdown,
}

/// A model's step, and how fast it goes.
#[derive(Clone, Debug, Serialize)]
pub struct ModelSummary {
    /// The step.
    #[serde(flatten)]
    pub step: ModelStep,
    /// The tokens that the whole cluster works through in a second.
    pub tokens_per_second: f64,
    /// The model's FLOPs as a share of what the cluster's bf16 peak allows in the step.
    pub model_flops_utilization: f64,
}

/// Seconds that add up to the step.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct TimeSplit {
    /// The matrix unit works.
    pub matrix_seconds: f64,
    /// The vector unit works, in time that the matrix unit leaves.
    pub vector_seconds: f64,
    /// Both wait for memory, or for a kernel to start.
    pub memory_seconds: f64,
    /// The core waits for a collective.
    pub communication_seconds: f64,
    /// The device waits for other regions, or is done before them.
    pub bubble_seconds: f64,
}

/// One device of a region, or one device's share of its host.
#[derive(Clone, Debug, Serialize)]
pub struct RegionSummary {
    /// The runs of positions that run it, each with its first and its last.
    pub devices: Vec<[usize; 2]>,
    /// Whether their hosts run it.
    pub on_host: bool,
    /// The chip that runs it.
    pub chip: String,
    /// The time in which it runs its code.
    pub busy_seconds: f64,
    /// The rest of the step.
    pub bubble_seconds: f64,
    /// The most of its memory that is in use at once.
    pub peak_memory_bytes: u64,
    /// The bytes of its collectives and sends.
    pub bytes_sent: u64,
}

/// Bytes that add up to the peak.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct MemorySplit {
    /// Arguments, and the results that replace donated ones.
    pub argument_bytes: u64,
    /// Other results.
    pub result_bytes: u64,
    /// Data in the program.
    pub constant_bytes: u64,
    /// Intermediate values.
    pub temporary_bytes: u64,
    /// Intermediate values that collectives return.
    pub collective_bytes: u64,
    /// Tile padding, gaps between buffers, and buffers that are held longer so that collectives overlap.
    pub overhead_bytes: u64,
}

/// A value that takes much memory.
#[derive(Clone, Debug, Serialize)]
pub struct LargeValue {
    /// The argument, or the op and its place.
    pub name: String,
    /// The type of one device's tile.
    #[serde(rename = "type")]
    pub ty: String,
    /// Its size.
    pub bytes: u64,
}

/// Collectives of one kind and size, from one place and for one reason, added up over the step.
#[derive(Clone, Debug, Default, Serialize)]
pub struct CollectiveSummary {
    /// The op's name.
    pub kind: &'static str,
    /// The mesh axes that it runs along.
    pub over: String,
    /// The place in the user's own code, or else in the program's text.
    pub source: String,
    /// The line in the program's text of the first of them.
    pub line: u32,
    /// Why it is there.
    pub reason: String,
    /// How often it runs.
    pub runs: u64,
    /// The bytes that a device sends.
    pub bytes_sent: u64,
    /// The time that it takes.
    pub seconds: f64,
    /// The part of that time in which the core waits.
    pub exposed_seconds: f64,
    /// Where the first of them came from.
    #[serde(skip)]
    pub origin: Origin,
    /// The devices that it runs among.
    #[serde(skip)]
    pub groups: Option<Groups>,
}

/// A plan's need for more memory than its devices have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortfall {
    /// The most memory in use at once.
    pub peak_bytes: u64,
    /// The memory of a device.
    pub limit_bytes: u64,
}

impl Shortfall {
    pub(crate) fn of(report: &Report) -> Option<Self> {
        Self::between(report.peak_memory_bytes, report.memory_limit_bytes)
    }

    pub(crate) fn between(peak_bytes: u64, limit_bytes: Option<u64>) -> Option<Self> {
        limit_bytes.filter(|&limit| peak_bytes > limit).map(|limit_bytes| Self { peak_bytes, limit_bytes })
    }
}

impl Display for Shortfall {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (peak, limit) = (bytes(self.peak_bytes as f64), bytes(self.limit_bytes as f64));
        write!(f, "the plan does not fit: each device needs {peak} and has {limit}")
    }
}

impl Display for Summary {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} on {} ({})\n", self.program, self.cluster, count(self.devices, "device"))?;
        let axes: Vec<_> = self.mesh.iter().map(|(name, size)| format!("{name}={size}")).collect();
        section(f, "Model", self.model.iter().flat_map(|model| model_lines(&model.step)))?;
        section(f, "Mesh", [if axes.is_empty() { "one device".into() } else { axes.join(", ") }])?;
        let strategy = self.search.iter().map(|search| search.strategy.clone());
        section(f, "Strategy", strategy.filter(|words| !words.is_empty()))?;
        section(f, "Links", self.links.iter().map(LinkSummary::to_string))?;
        section(f, "Slow", (!self.slow.is_empty()).then(|| self.slow.join(", ")))?;
        section(f, "Step", self.time_lines())?;
        section(f, "Busy", self.breakdown.unit_line())?;
        section(f, "Critical", self.breakdown.path_lines(self.step_seconds))?;
        section(f, "Regions", self.region_lines())?;
        let speed = self.model.iter().map(|model| {
            let utilization = percent(model.model_flops_utilization, 1.0);
            format!("{} tokens a second, {utilization} model FLOPs utilization", large(model.tokens_per_second))
        });
        section(f, "Speed", speed)?;
        let work = flops((self.matmul_flops_per_device + self.kernel_flops_per_device) as f64);
        section(f, "Compute", [format!("{work} a device, {} of the bf16 peak", percent(self.utilization, 1.0))])?;
        let sender = if self.regions.len() > 1 { "the busiest" } else { "each" };
        section(f, "Traffic", [format!("{} sent by {sender} device", bytes(self.bytes_sent_per_device as f64))])?;
        section(f, "Memory", self.memory_lines())?;
        let largest = self.largest_values.iter().take(if self.fits { 0 } else { VALUES_SHOWN });
        section(
            f,
            "Largest",
            largest.map(|value| format!("{} {}: {}", bytes(value.bytes as f64), value.ty, value.name)),
        )?;
        let rest = and_more(self.uncosted.len(), UNCOSTED_SHOWN);
        section(f, "Uncosted", self.uncosted.iter().take(UNCOSTED_SHOWN).cloned().chain(rest))?;
        section(f, "Found", self.composites.iter().flat_map(|composites| composites.lines(self.fits)))?;
        section(f, "Rewrites", self.rewriting.iter().flat_map(RewriteSummary::lines))?;
        self.search.iter().flat_map(SearchSummary::sections).try_for_each(|(title, lines)| section(f, title, lines))?;
        self.write_collectives(f)?;
        self.budget.iter().try_for_each(|verdict| write!(f, "\n{verdict}"))?;
        self.rewriting.iter().flat_map(|rewriting| &rewriting.explanations).try_for_each(|chain| write!(f, "\n{chain}"))
    }
}

impl MemorySplit {
    /// Each part with its size. One below a thousandth of the peak is nothing to act on.
    pub(crate) fn phrases(&self) -> Vec<String> {
        let peak = self.kinds().iter().fold(0, |peak, &(_, size)| size.saturating_add(peak));
        let kinds = self.kinds().into_iter().filter(|&(_, size)| size > peak / 1000);
        kinds.map(|(kind, size)| format!("{kind} {}", bytes(size as f64))).collect()
    }

    /// Each part with its name.
    pub(crate) fn kinds(&self) -> [(&'static str, u64); 6] {
        [
            ("arguments", self.argument_bytes),
            ("results", self.result_bytes),
            ("constants", self.constant_bytes),
            ("temporaries", self.temporary_bytes),
            ("collectives", self.collective_bytes),
            ("overhead", self.overhead_bytes),
        ]
    }
}

impl RegionSummary {
    /// What runs it.
    pub(crate) fn label(&self) -> String {
        let run =
            |&[first, last]: &[usize; 2]| if first == last { first.to_string() } else { format!("{first}-{last}") };
        let mut runs: Vec<_> = self.devices.iter().take(VALUES_SHOWN).map(run).collect();
        runs.extend((self.devices.len() > VALUES_SHOWN).then(|| "...".into()));
        format!("{} {}", if self.on_host { "host of" } else { &self.chip }, runs.join(","))
    }
}

impl Summary {
    fn time_lines(&self) -> Vec<String> {
        let TimeSplit { matrix_seconds, vector_seconds, memory_seconds, communication_seconds, bubble_seconds } =
            self.time;
        let [matrix, vector, memory, communication] =
            [matrix_seconds, vector_seconds, memory_seconds, communication_seconds]
                .map(|part| percent(part, self.step_seconds));
        let caveat = if self.uncosted.is_empty() { "" } else { ", a lower bound without what is uncosted" };
        let host = if self.host_memory_bytes > 0 { " and the host" } else { "" };
        let bubble = match self.regions.len() {
            0 => String::new(),
            _ => format!(", bubble {}", percent(bubble_seconds, self.step_seconds)),
        };
        vec![
            format!("{}{caveat}", seconds(self.step_seconds)),
            format!(
                "matrix unit {matrix}, vector unit {vector}, waiting for memory {memory}, for collectives{host} {communication}{bubble}"
            ),
        ]
    }

    fn region_lines(&self) -> impl Iterator<Item = String> {
        let line = |region: &RegionSummary| {
            let (busy, peak) =
                (percent(region.busy_seconds, self.step_seconds), bytes(region.peak_memory_bytes as f64));
            format!("{}: busy {busy}, {peak}", region.label())
        };
        self.regions.iter().take(REGIONS_SHOWN).map(line).chain(and_more(self.regions.len(), REGIONS_SHOWN))
    }

    fn memory_lines(&self) -> Vec<String> {
        let peak = self.peak_memory_bytes as f64;
        let verdict = match self.memory_limit_bytes.map(|limit| limit as f64) {
            None => "a device, with no limit".into(),
            Some(limit) if self.fits => format!("of {} a device ({})", bytes(limit), percent(peak, limit)),
            Some(limit) => format!("of {} a device: DOES NOT FIT, by {}", bytes(limit), bytes(peak - limit)),
        };
        let kinds = self.memory.phrases();
        let mut lines = vec![format!("{} {verdict}", bytes(peak))];
        lines.extend((!kinds.is_empty()).then(|| kinds.join(", ")));
        lines.extend(
            (self.host_memory_bytes > 0).then(|| format!("and {} on the host", bytes(self.host_memory_bytes as f64))),
        );
        lines
    }

    fn write_collectives(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let shown = &self.collectives[..self.collectives.len().min(COLLECTIVES_SHOWN)];
        if shown.is_empty() {
            return Ok(());
        }
        writeln!(f, "\nCostliest collectives ({} of {})", shown.len(), self.collectives.len())?;
        let mut table = Table::new();
        table.load_preset(presets::NOTHING).set_header(["exposed", "total", "runs", "sent", "what, where and why"]);
        for row in shown {
            table.add_row([
                seconds(row.exposed_seconds),
                seconds(row.seconds),
                row.runs.to_string(),
                bytes(row.bytes_sent as f64),
                format!("{} over {} at {}\n  {}", row.kind, row.over, row.source, row.reason),
            ]);
        }
        table.column_iter_mut().take(4).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
        writeln!(f, "{}", table.trim_fmt())
    }
}

fn model_lines(step: &ModelStep) -> impl Iterator<Item = String> {
    let (parameters, sequences) = (large(step.parameters as f64), count(step.batch, "sequence"));
    let size = format!("{parameters} parameters; {} on {sequences} of {}", step.step, count(step.seq, "token"));
    let recomputed = step.remat.as_deref().map(|policy| match policy {
        "none" => "recomputes nothing".into(),
        "attention" => "recomputes the attention scores".into(),
        "full" => "recomputes each layer from its input".into(),
        names => format!("recomputes all but {}", names.replace(',', ", ")),
    });
    [size].into_iter().chain(recomputed)
}

/// The line that ends a list of which only some are shown.
pub(crate) fn and_more(all: usize, shown: usize) -> Option<String> {
    (all > shown).then(|| format!("and {} more", all - shown))
}

/// Writes `lines`, the first beside `title`; nothing if there are none.
pub(crate) fn section(f: &mut Formatter<'_>, title: &str, lines: impl IntoIterator<Item = String>) -> fmt::Result {
    let titles = [title].into_iter().chain(std::iter::repeat(""));
    titles.zip(lines).try_for_each(|(title, line)| writeln!(f, "{title:10}{line}"))
}

pub(crate) fn as_object<S: Serializer, T: Serialize>(pairs: &[(String, T)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pairs.iter().map(|(name, value)| (name, value)))
}
