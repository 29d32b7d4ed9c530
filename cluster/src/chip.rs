//! One chip. The fields are the keys of a cluster file, and every figure is for one device.

use serde::{Deserialize, Serialize};
use shardwright_graph::analysis::Work;
use shardwright_graph::{ElementType, Precision};

use crate::SharedCostModel;
use crate::units::{count, fraction, positive, seconds, size, some_count, some_fraction, some_size, torus_rank};

/// An accelerator, and how several of them are joined.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Chip {
    /// Its name in `--cluster`.
    pub name: String,
    /// Its family.
    pub kind: ChipKind,
    /// The devices on one chip.
    #[serde(deserialize_with = "count")]
    pub devices: usize,
    /// Cycles a second.
    #[serde(deserialize_with = "positive")]
    pub clock_hz: f64,
    /// The fixed cost of starting a kernel.
    #[serde(deserialize_with = "seconds")]
    pub kernel_seconds: f64,
    /// The units that multiply matrices.
    pub matrix: MatrixUnits,
    /// The units that do all other arithmetic.
    pub vector: VectorUnits,
    /// The fast memory that the units work in.
    pub scratchpad: Scratchpad,
    /// A GPU's L2 cache. If absent, it has the size and the bandwidth of `scratchpad`.
    pub cache: Option<Cache>,
    /// The device's main memory.
    pub memory: Memory,
    /// The link to the host's memory.
    pub host: Link,
    /// The links to other devices.
    pub interconnect: Interconnect,
    /// Times for ops from a library user's code. It is no key of the file.
    #[serde(skip)]
    pub cost_model: Option<SharedCostModel>,
}

/// The families of chips.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ChipKind {
    /// A few large systolic arrays.
    Tpu,
    /// Many small multiprocessors.
    Gpu,
    /// A processor core.
    Cpu,
    /// A yardstick: only matrix FLOPs and bytes sent take time, and they never overlap.
    Ideal,
}

/// Square arrays of multiply-add cells.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MatrixUnits {
    /// The number of arrays.
    #[serde(deserialize_with = "count")]
    pub count: usize,
    /// The rows, and the columns, of one array.
    #[serde(deserialize_with = "count")]
    pub size: usize,
    /// The share of the peak that a large product reaches.
    #[serde(deserialize_with = "fraction")]
    pub sustained: f64,
    /// What stays in the cells of a systolic array.
    #[serde(default)]
    pub dataflow: Dataflow,
    /// Whether a systolic array loads its next weights while it multiplies by the present ones.
    #[serde(default = "MatrixUnits::default_overlap")]
    pub overlaps_loading: bool,
    /// The rows of weights that a systolic array loads in the time that one row takes to stream in.
    #[serde(default = "MatrixUnits::default_load_rows", deserialize_with = "count")]
    pub load_rows: usize,
    /// How fast a cell works.
    pub rates: MatrixRates,
}

/// What stays in the cells of a systolic array while the rest of a product streams through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Dataflow {
    /// The right operand, as in a TPU.
    #[default]
    WeightStationary,
    /// The left operand.
    InputStationary,
    /// The sums.
    OutputStationary,
}

/// Multiply-adds per cell and cycle, by the type of the operands.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MatrixRates {
    /// 16-bit floats.
    #[serde(deserialize_with = "positive")]
    pub bf16: f64,
    /// Floats of 8 bits or fewer.
    #[serde(deserialize_with = "positive")]
    pub f8: f64,
    /// Integers of 8 bits or fewer.
    #[serde(deserialize_with = "positive")]
    pub i8: f64,
    /// 32-bit floats at the default precision, which lets a chip round them first.
    #[serde(deserialize_with = "positive")]
    pub f32: f64,
    /// 32-bit floats at the highest precision, and integers of 16 or 32 bits.
    #[serde(deserialize_with = "positive")]
    pub f32_highest: f64,
    /// 64-bit types.
    #[serde(deserialize_with = "positive")]
    pub f64: f64,
}

/// Units that work on registers of `sublanes` by `lanes` 32-bit elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VectorUnits {
    /// The number of units, which is the number of cores.
    #[serde(deserialize_with = "count")]
    pub count: usize,
    /// The rows of a register.
    #[serde(deserialize_with = "count")]
    pub sublanes: usize,
    /// The columns of a register.
    #[serde(deserialize_with = "count")]
    pub lanes: usize,
    /// The simple instructions that a unit starts each cycle.
    #[serde(deserialize_with = "count")]
    pub alus: usize,
    /// The cycles between a unit's transcendental instructions.
    #[serde(deserialize_with = "count")]
    pub transcendental_cycles: usize,
    /// The cycles between a unit's transpose instructions.
    #[serde(deserialize_with = "count")]
    pub transpose_cycles: usize,
}

/// On-chip memory.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scratchpad {
    /// Its size, over all cores of the device.
    #[serde(deserialize_with = "size")]
    pub bytes: u64,
    /// The part that the tiles of a product may take, if not all. The rest can hold an operand whole.
    #[serde(default, deserialize_with = "some_size")]
    pub tile_bytes: Option<u64>,
    /// Its bandwidth.
    #[serde(deserialize_with = "positive")]
    pub bytes_per_second: f64,
}

/// The memory that a GPU's multiprocessors share.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cache {
    /// Its size.
    #[serde(deserialize_with = "size")]
    pub bytes: u64,
    /// The rate at which tiles arrive in all multiprocessors. A load that is multicast counts for each.
    #[serde(deserialize_with = "positive")]
    pub bytes_per_second: f64,
}

/// A device's main memory.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Memory {
    /// Its size, if it has a limit.
    #[serde(default, deserialize_with = "some_size")]
    pub bytes: Option<u64>,
    /// Its peak bandwidth, reads and writes together.
    #[serde(deserialize_with = "positive")]
    pub bytes_per_second: f64,
    /// The share of the peak that a long transfer reaches.
    #[serde(deserialize_with = "fraction")]
    pub sustained: f64,
    /// The wait for the first byte of a transfer.
    #[serde(deserialize_with = "seconds")]
    pub latency_seconds: f64,
}

/// A connection that carries data both ways at once.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Link {
    /// One device's share of its bandwidth, one way.
    #[serde(deserialize_with = "positive")]
    pub bytes_per_second: f64,
    /// The time of one hop.
    #[serde(deserialize_with = "seconds")]
    pub latency_seconds: f64,
}

/// How devices are joined.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Interconnect {
    /// The arrangement of the chips in a slice.
    pub topology: Topology,
    /// The most chips in a slice, which for GPUs is a node.
    #[serde(default, deserialize_with = "some_count")]
    pub most_chips: Option<usize>,
    /// Which dimensions of a torus close into rings. With no rule, none do.
    pub wraparound: Option<Wraparound>,
    /// The share of any link's bandwidth that a large collective reaches.
    #[serde(deserialize_with = "fraction")]
    pub sustained: f64,
    /// The fixed cost of a collective.
    #[serde(deserialize_with = "seconds")]
    pub collective_seconds: f64,
    /// Whether the core does the sums of a collective within a slice, and can run no kernel meanwhile.
    #[serde(default)]
    pub reduces_on_core: bool,
    /// If a GPU node's switch can add (NVLS), the share of the sustained bandwidth at which it does.
    #[serde(default, deserialize_with = "some_fraction")]
    pub switch_reduction: Option<f64>,
    /// The link to each neighbour in a torus, or to the switch.
    pub link: Link,
    /// The link between the devices of one chip, if it is not like `link`.
    pub on_chip: Option<Link>,
    /// The link to the data-centre network, which joins slices.
    pub network: Link,
}

/// The arrangement of the chips in a slice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Topology {
    /// A grid with this many dimensions, in which a chip is joined to its neighbours.
    Torus(#[serde(deserialize_with = "torus_rank")] usize),
    /// Every chip reaches every other through a switch that never blocks.
    Switch,
}

/// Which dimensions of a torus close into rings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wraparound {
    /// Those of exactly this size.
    AxisOf(#[serde(deserialize_with = "count")] usize),
    /// All of them, if every size is a multiple of this.
    MultiplesOf(#[serde(deserialize_with = "count")] usize),
}

impl Chip {
    /// The peak matrix FLOPs a second of one device, for operands of `element` at the default precision.
    pub fn peak_flops(&self, element: ElementType) -> f64 {
        self.matrix.flops_per_cycle(element, Precision::Default) * self.clock_hz
    }

    /// The time of a kernel with next to no work. On a TPU it waits for its first load and for its last store.
    pub fn least_kernel_seconds(&self) -> f64 {
        self.kernel_seconds + if self.kind == ChipKind::Tpu { 2.0 * self.memory.latency_seconds } else { 0.0 }
    }
}

impl MatrixUnits {
    /// The peak FLOPs of all arrays in one cycle.
    pub fn flops_per_cycle(&self, element: ElementType, precision: Precision) -> f64 {
        2.0 * (self.count * self.size * self.size) as f64 * self.rate(element, precision)
    }

    /// Multiply-adds per cell and cycle.
    pub fn rate(&self, element: ElementType, precision: Precision) -> f64 {
        let rates = &self.rates;
        if element.is_complex() {
            return self.rate(element.real(), precision) / 4.0;
        }
        match (element.bits(), element.is_float(), precision) {
            (..=8, true, _) => rates.f8,
            (..=8, false, _) => rates.i8,
            (16, true, _) => rates.bf16,
            (32, true, Precision::Default) => rates.f32,
            // Three passes, where the highest precision takes six.
            (32, true, Precision::High) => rates.f32.min(2.0 * rates.f32_highest),
            (..=32, ..) => rates.f32_highest,
            _ => rates.f64,
        }
    }

    fn default_overlap() -> bool {
        true
    }

    fn default_load_rows() -> usize {
        2
    }
}

impl VectorUnits {
    /// The elements in one register of every unit.
    pub fn elements(&self) -> usize {
        self.count * self.sublanes * self.lanes
    }

    /// The cycles that all units take for the simple ops of `work` or for its transcendentals, whichever is more.
    pub fn cycles(&self, work: &Work) -> f64 {
        let simple = work.vector_ops / self.alus as f64;
        simple.max(work.transcendentals * self.transcendental_cycles as f64) / self.elements() as f64
    }
}

impl Memory {
    /// The bytes a second that a long transfer reaches.
    pub fn sustained_bytes_per_second(&self) -> f64 {
        self.bytes_per_second * self.sustained
    }
}

impl Wraparound {
    /// Whether a dimension of `size` closes in a slice of `shape`.
    pub(crate) fn closes(self, size: usize, shape: &[usize]) -> bool {
        match self {
            Self::AxisOf(full) => size == full,
            Self::MultiplesOf(side) => shape.iter().all(|size| size.is_multiple_of(side)),
        }
    }
}
