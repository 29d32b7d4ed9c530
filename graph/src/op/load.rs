//! How much of a buffer of experts' rows is in use.

use serde::{Deserialize, Serialize};

/// The share of an op's rows that hold tokens. Shapes are those of the worst case, and time follows this share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Load {
    // Both are the bits of an `f64`, so that ops can be interned.
    mean: u64,
    busiest: u64,
}

impl Load {
    /// Every row, on every device.
    pub const FULL: Self = Self::balanced(1.0);

    /// The same `share` of the rows on every device.
    pub const fn balanced(share: f64) -> Self {
        let bits = share.min(1.0).to_bits();
        Self { mean: bits, busiest: bits }
    }

    /// The same mean, with `imbalance` times as many rows on the busiest device, as far as it has room.
    pub(crate) fn with_imbalance(self, imbalance: f64) -> Self {
        Self { busiest: (f64::from_bits(self.mean) * imbalance.max(1.0)).min(1.0).to_bits(), ..self }
    }

    /// The share on the busiest device, which the others wait for.
    pub fn share(self) -> f64 {
        f64::from_bits(self.busiest)
    }
}
