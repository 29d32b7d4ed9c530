//! The attributes of ops that hold regions, reach outside the program, or steer partitioning.

use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr};

use crate::{Axes, CallCost, DeviceSet, Groups, Intern, Layout, List, Load, Name, Rule, Sharding};

/// A named op with a decomposition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Composite {
    /// The op's name, with its namespace. Its `composite_attributes` and `version` are in the node.
    pub name: Name,
    /// Its factor rule, if it has one of its own. Such a composite is partitioned and costed as one op.
    pub rule: Option<Rule>,
}

/// A call to code outside the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CustomCall {
    /// The name of the code. Its `backend_config` and the like are in the node.
    pub target: Name,
    /// Whether it does more than compute its results.
    pub has_side_effect: bool,
    /// The factor rule that the program gives it.
    pub rule: Option<Rule>,
    /// A rule from outside the program, which takes the place of that one. It is not printed.
    pub added_rule: Option<Rule>,
    /// What it costs, in the factors of its [`factor_rule`](Self::factor_rule). It is not printed.
    pub cost: Option<Intern<CallCost>>,
    /// For a grouped matmul or a ragged exchange, the share of its rows that hold tokens. It is not printed.
    pub load: Load,
    /// For a ragged exchange, the groups that its attributes name. They are not printed from here.
    pub exchange: Option<Groups>,
}

impl CustomCall {
    /// A call with only what its program says.
    pub fn new(target: Name, has_side_effect: bool, rule: Option<Rule>) -> Self {
        Self { target, has_side_effect, rule, added_rule: None, cost: None, load: Load::FULL, exchange: None }
    }

    /// The rule that it is split by.
    pub fn factor_rule(&self) -> Option<Rule> {
        self.added_rule.or(self.rule)
    }
}

/// Data that leaves or enters a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Transfer {
    /// From the host's input queue.
    Infeed,
    /// To the host's output queue.
    Outfeed,
    /// To the receive on the same channel. Between two regions of a `parallel_execute` it never blocks, the i-th
    /// device of one sends to the i-th of the other, and `host` is false even if one of them runs on hosts.
    Send {
        /// The channel's handle.
        channel: i64,
        /// Whether the receiver is the host.
        host: bool,
    },
    /// From the send on the same channel.
    Receive {
        /// The channel's handle.
        channel: i64,
        /// Whether the sender is the host.
        host: bool,
    },
}

/// The direction in which shardings may cross a barrier.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, EnumString, IntoStaticStr, Serialize, Deserialize,
)]
#[strum(serialize_all = "UPPERCASE")]
pub enum Flow {
    /// Neither way.
    None,
    /// From operand to result.
    Forward,
    /// From result to operand.
    Backward,
}

/// A region that sees tiles along its manual axes, and whole tensors along the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Manual {
    /// The manual axes, in mesh order. In each dimension of a sharding they come before any other.
    pub axes: Axes,
    /// The sharding of each operand.
    pub inputs: List<Sharding>,
    /// The sharding of each result.
    pub outputs: List<Sharding>,
}

/// A part of the cluster: the devices with one coordinate along some axes, or their hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Target {
    /// The axes that tell the parts apart, such as a pipeline's. They split no value.
    pub axes: Axes,
    /// The coordinate along them.
    pub index: usize,
    /// Whether the devices' hosts are meant.
    pub on_host: bool,
}

/// One region of a `parallel_execute`: the code that a set of devices run on their tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceProgram {
    /// The devices that run it.
    pub devices: DeviceSet,
    /// Whether their hosts run it instead, once for each of the devices.
    pub on_host: bool,
    /// For each parameter of the region, the operand that it is a tile of, and in which layout.
    pub inputs: List<(usize, Layout)>,
    /// For each output of the region, the result that it is a tile of, and in which layout.
    pub outputs: List<(usize, Layout)>,
}

/// The distribution of `rng`.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, EnumString, IntoStaticStr, Serialize, Deserialize,
)]
#[strum(serialize_all = "UPPERCASE")]
#[expect(missing_docs, reason = "the variants are StableHLO's names")]
pub enum RngDistribution {
    Uniform,
    Normal,
}

/// The generator of `rng_bit_generator`.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, EnumString, IntoStaticStr, Serialize, Deserialize,
)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[expect(missing_docs, reason = "the variants are StableHLO's names")]
pub enum RngAlgorithm {
    Default,
    ThreeFry,
    Philox,
}

impl Target {
    /// The devices that it means, or whose hosts it means, in a mesh of `devices`.
    pub fn devices(self, devices: usize) -> DeviceSet {
        if self.axes.is_empty() {
            return DeviceSet::ALL;
        }
        DeviceSet::only((0..devices).filter(|&position| self.axes.index(position) == self.index))
    }
}

impl Transfer {
    /// StableHLO's name without the dialect.
    pub fn name(self) -> &'static str {
        match self {
            Self::Infeed => "infeed",
            Self::Outfeed => "outfeed",
            Self::Send { .. } => "send",
            Self::Receive { .. } => "recv",
        }
    }
}
