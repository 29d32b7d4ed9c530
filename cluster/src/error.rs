//! Why a cluster cannot be made.

use thiserror::Error;

/// A description that names no cluster.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[expect(missing_docs, reason = "the messages say what the fields are")]
pub enum ClusterError {
    #[error("unknown chip `{name}`; {hint}")]
    UnknownChip { name: String, hint: String },
    #[error("`{0}` is not a cluster; write CHIP:N or CHIP:AxBxC with positive numbers, such as tpu-v5p:64")]
    BadSpec(String),
    #[error("`{0}` is not a size; write bytes, or a number and a unit such as 80GiB or 16GB")]
    BadSize(String),
    #[error("a cluster has from 1 to {most} devices")]
    DeviceCount { most: usize },
    #[error("{chips} chips do not form {slices} equal slices")]
    UnevenSlices { chips: usize, slices: usize },
    #[error("a slice of {chip} has at most {most} chips, not {chips}; use more slices")]
    SliceTooLarge { chip: String, chips: usize, most: usize },
    #[error("a shape of {chip} chips has at most {most} dimensions, not {given}")]
    TooManyDimensions { chip: String, given: usize, most: usize },
    #[error("a {chip} chip is {per_chip} devices, so no number of them makes {devices}")]
    PartialChip { chip: String, per_chip: usize, devices: usize },
    #[error("give at least one `[[group]]` of chips")]
    NoGroups,
    #[error("a cluster of unlike devices cannot be cut into slices; set `slices` in each of its groups")]
    MixedSlices,
    #[error(
        "`{0}` is not a slow part; write chip:N, link:A-B, link:N or network:N, and the share of its speed that is \
         left, from 0.001 to 1, as in chip:5=0.5"
    )]
    BadSlow(String),
    #[error("cannot slow {part} of {cluster}: {why}")]
    NoSuchPart { part: String, cluster: String, why: String },
    #[error("cannot set {setting}: {why}")]
    BadSetting { setting: String, why: String },
    /// A mistake in a cluster file. Lines and columns count from one.
    #[error("line {line}, column {column}: {message}")]
    File { line: usize, column: usize, message: String },
}
