//! The options that every operation takes.

use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};
use shardwright_cluster::{Slow, parse_bytes};
use shardwright_graph::{Mesh, Shape};

use crate::{Extensions, Kernels, ModelOptions, Pin, Rules, Trips, Watch};

/// Where a program runs and how it is split. Each field is the command-line option of the same name.
#[derive(Args, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Options {
    /// The size of every dynamic dimension of the arguments [default for `run`: from the inputs]
    #[arg(long, value_name = "N", help_heading = "Program")]
    pub dynamic_size: Option<usize>,

    /// The shape of one argument with dynamic dimensions, by name or index, as in `tokens=8x128`
    #[arg(long, value_name = "ARG=AxB", value_parser = parse_shape, help_heading = "Program")]
    pub shape: Vec<(String, Shape)>,

    /// Also return the gradient of the first result, for the float arguments that match [default: all]
    #[arg(long, value_name = "PATTERN,...", num_args = 0..=1, require_equals = true, value_delimiter = ',', help_heading = "Program")]
    pub grad: Option<Vec<String>>,

    /// The program is one replica's, and its arrays get a leading replica axis [default: the program's, or 1]
    #[arg(long, value_name = "N", help_heading = "Program")]
    pub replicas: Option<usize>,

    /// Arguments, by name or index, that all replicas share: they and their updates get no replica axis
    #[arg(long, value_name = "PATTERN", help_heading = "Program")]
    pub shared: Vec<String>,

    /// The arguments that --microbatch cuts, by name or index [default: those that no result updates]
    #[arg(long, value_name = "PATTERN,...", value_delimiter = ',', help_heading = "Program")]
    pub batch_arguments: Vec<String>,

    /// The hardware: `CHIP:N`, `CHIP:AxBxC` or `FILE.toml` [default: `ideal` (`cpu` for `run` and `quantize`), as large as the mesh]
    #[arg(long, help_heading = "Cluster")]
    pub cluster: Option<String>,

    /// The chips form N equal slices, joined by the data-centre network
    #[arg(long, value_name = "N", help_heading = "Cluster")]
    pub slices: Option<usize>,

    /// Memory per device in place of the chip's, in bytes or as in `80GiB`
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes, help_heading = "Cluster")]
    pub memory: Option<u64>,

    /// The mesh, major axis first, as in `data=8,model=4` [default: the program's, or searched]
    #[arg(long, value_name = "AXIS=SIZE,...", value_parser = parse_mesh, help_heading = "Sharding")]
    pub mesh: Option<Mesh>,

    /// The id of the device at each position of the mesh, as in `0,2,1,3` [default: the program's]
    #[arg(long, value_name = "ID,...", value_delimiter = ',', help_heading = "Sharding")]
    pub devices: Vec<usize>,

    /// Pin arguments by name or index, as in `*mlp*=_,model` or `3=data+model`; a later pin wins
    #[arg(long, value_name = "PATTERN=SPEC", help_heading = "Sharding")]
    pub shard: Vec<Pin>,

    /// How the shardings left open are chosen [default: search]
    #[arg(long, value_enum, help_heading = "Sharding")]
    pub strategy: Option<Strategy>,

    /// Drop the program's mesh and annotations first
    #[arg(long, help_heading = "Sharding")]
    pub ignore_annotations: bool,

    /// Keep embedding tables of at least this size on the hosts, with their lookups and updates [default: 1MiB]
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes, help_heading = "Sharding")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "1MiB")]
    pub host_embeddings: Option<u64>,

    /// One program for all devices, whatever the pins, host ops and kinds of device
    #[arg(long, conflicts_with = "host_embeddings", help_heading = "Sharding")]
    pub no_placement: bool,

    /// No equality saturation and no constant folding
    #[arg(long, help_heading = "Rewriting")]
    pub no_rewrite: bool,

    /// Also use rewrites that assume finite values or reorder elementwise arithmetic
    #[arg(long, conflicts_with = "no_rewrite", help_heading = "Rewriting")]
    pub fast_math: bool,

    /// Rewrite rules to leave out, from `list rules` or from --rules
    #[arg(
        long,
        value_name = "NAME,...",
        value_delimiter = ',',
        conflicts_with = "no_rewrite",
        help_heading = "Rewriting"
    )]
    pub no_rule: Vec<String>,

    /// More rewrite rules, each of which is first tried on random inputs
    #[arg(long, value_name = "FILE", value_parser = |path: &str| Rules::open(path))]
    #[arg(conflicts_with = "no_rewrite", help_heading = "Rewriting")]
    pub rules: Option<Rules>,

    /// In `plan`, show the chain of rules from each rewritten value's form in the input to the chosen one
    #[arg(long, conflicts_with = "no_rewrite", help_heading = "Rewriting")]
    pub explain_rewrites: bool,

    /// The step of a built-in model or a `config.json`.
    #[command(flatten)]
    pub model: ModelOptions,

    /// A part at a share of its speed, as in `chip:5=0.5`, `link:0-1=0.25`, `link:3=0.5` or `network:3=0.1`
    #[arg(long, value_name = "PART=SPEED,...", value_delimiter = ',', help_heading = "Cluster")]
    #[serde(default)]
    pub slow: Vec<Slow>,

    /// Time every collective by routing the flows of all chips, where one device would stand for all
    #[arg(long, help_heading = "Cluster")]
    #[serde(default)]
    pub all_chips: bool,

    /// Factor rules and costs for custom calls, such as Pallas kernels
    #[arg(long, value_name = "FILE.toml", value_parser = |path: &str| Kernels::open(path), help_heading = "Program")]
    #[serde(default)]
    pub kernels: Option<Kernels>,

    /// How often loops without a known count run: all of them, or one by its place, as in `model.py:40=100`
    #[arg(long, value_name = "[PLACE=]N,...", value_delimiter = ',', help_heading = "Program")]
    #[serde(default)]
    pub trips: Vec<Trips>,

    /// The tokens of the busiest device's experts over the mean, as far as its buffers have room [default: 1]
    #[arg(long, value_name = "FACTOR", value_parser = parse_imbalance, help_heading = "Program")]
    #[serde(default)]
    pub imbalance: Option<f64>,

    /// Rewrites, sharding rules, costs and strategies in Rust. It is no command-line option.
    #[arg(skip)]
    #[serde(skip)]
    pub extensions: Extensions,

    /// Change a key of the cluster's file, as in `chip.memory.bytes_per_second=4e12`
    #[arg(long, value_name = "KEY=VALUE", help_heading = "Cluster")]
    pub set: Vec<String>,

    /// Follows and stops the search. It is no command-line option.
    #[arg(skip)]
    #[serde(skip)]
    pub watch: Watch,
}

/// How the shardings that annotations leave open are chosen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Strategy {
    /// Search for the fastest plan that fits
    #[default]
    Search,
    /// Spread the annotations from op to op
    Propagate,
}

/// Why the text of an option was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SyntaxError(pub(crate) String);

impl SyntaxError {
    /// A mistake at a byte of a file's `text`.
    pub(crate) fn at(text: &str, offset: usize, message: impl std::fmt::Display) -> Self {
        Self(format!("line {}: {message}", text[..text.floor_char_boundary(offset)].matches('\n').count() + 1))
    }
}

impl Options {
    /// The options of a saved plan, with those that are given here in their place.
    pub(crate) fn over(&self, saved: &Self) -> Self {
        // Slices, memory and slow parts describe one cluster, and do not carry over to another.
        let is_same_cluster = self.cluster.is_none() || self.cluster == saved.cluster;
        let wants_rewrites =
            self.fast_math || self.rules.is_some() || !self.no_rule.is_empty() || !self.extensions.rewrites.is_empty();
        Self {
            dynamic_size: saved.dynamic_size,
            shape: saved.shape.clone(),
            grad: saved.grad.clone(),
            replicas: saved.replicas,
            shared: if self.shared.is_empty() { &saved.shared } else { &self.shared }.clone(),
            batch_arguments: if self.batch_arguments.is_empty() { saved } else { self }.batch_arguments.clone(),
            cluster: self.cluster.as_ref().or(saved.cluster.as_ref()).cloned(),
            slices: self.slices.or(saved.slices.filter(|_| is_same_cluster)),
            memory: self.memory.or(saved.memory.filter(|_| is_same_cluster)),
            slow: saved.slow.iter().filter(|_| is_same_cluster).chain(&self.slow).copied().collect(),
            set: saved.set.iter().filter(|_| is_same_cluster).chain(&self.set).cloned().collect(),
            all_chips: self.all_chips || saved.all_chips,
            mesh: self.mesh.or(saved.mesh),
            devices: if self.devices.is_empty() && is_same_cluster { &saved.devices } else { &self.devices }.clone(),
            shard: if self.shard.is_empty() { &saved.shard } else { &self.shard }.clone(),
            // Spelling out the saved plan's default changes nothing.
            strategy: self.strategy.filter(|&given| given != saved.strategy.unwrap_or_default()).or(saved.strategy),
            ignore_annotations: self.ignore_annotations || saved.ignore_annotations,
            host_embeddings: self.host_embeddings.or(saved.host_embeddings.filter(|_| !self.no_placement)),
            no_placement: self.no_placement || (saved.no_placement && self.host_embeddings.is_none()),
            no_rewrite: self.no_rewrite || (saved.no_rewrite && !wants_rewrites),
            fast_math: self.fast_math || (saved.fast_math && !self.no_rewrite),
            no_rule: if self.no_rule.is_empty() { saved } else { self }.no_rule.clone(),
            rules: self.rules.as_ref().or(saved.rules.as_ref()).cloned(),
            explain_rewrites: self.explain_rewrites || saved.explain_rewrites,
            model: self.model.over(&saved.model, is_same_cluster),
            kernels: self.kernels.as_ref().or(saved.kernels.as_ref()).cloned(),
            trips: if self.trips.is_empty() { saved } else { self }.trips.clone(),
            imbalance: self.imbalance.or(saved.imbalance),
            extensions: self.extensions.clone(),
            watch: self.watch.clone(),
        }
    }

    /// Whether the shardings left open are searched for.
    pub(crate) fn searches(&self) -> bool {
        self.strategy.unwrap_or_default() == Strategy::Search
    }
}

fn parse_imbalance(text: &str) -> Result<f64, SyntaxError> {
    let factor = text.trim().parse().ok().filter(|factor: &f64| factor.is_finite() && *factor >= 1.0);
    factor.ok_or_else(|| SyntaxError("the busiest device's load over the mean is a number of at least 1".into()))
}

/// Reads a mesh such as `data=8,model=4`.
pub fn parse_mesh(text: &str) -> Result<Mesh, SyntaxError> {
    let mut axes: Vec<(&str, usize)> = Vec::new();
    let mut devices = 1;
    for part in text.trim().trim_end_matches(',').split(',').map(str::trim) {
        let axis = part.split_once('=').and_then(|(name, size)| Some((name.trim(), size.trim().parse().ok()?)));
        let Some((name, size)) = axis.filter(|&(name, size)| is_axis_name(name) && size > 0) else {
            return Err(SyntaxError(format!("`{part}` is not a name and a positive size, as in `data=8`")));
        };
        if axes.iter().any(|&(other, _)| other == name) {
            return Err(SyntaxError(format!("axis `{name}` is there twice")));
        }
        devices = usize::checked_mul(devices, size).ok_or_else(|| SyntaxError("that is too many devices".into()))?;
        axes.push((name, size));
    }
    Ok(Mesh::new(axes))
}

fn parse_shape(text: &str) -> Result<(String, Shape), SyntaxError> {
    let sizes = |shape: &str| shape.split_terminator('x').map(|size| size.trim().parse().ok()).collect::<Option<_>>();
    let parsed = text.rsplit_once('=').and_then(|(argument, shape)| Some((argument.into(), sizes(shape)?)));
    parsed.ok_or_else(|| SyntaxError("expected an argument and its shape, as in `tokens=8x128` or `0=8x128`".into()))
}

/// Whether `--shard` could refer to an axis of this name.
fn is_axis_name(name: &str) -> bool {
    !["", "_", "None"].contains(&name) && name.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c))
}
