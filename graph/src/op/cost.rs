//! The cost that a custom call carries. It is a function of the call's types, so it holds for a tile as for the whole.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::analysis::Work;
use crate::{CustomCall, List, Precision, RuleData, Type};

/// What one device does in one run of a custom call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CallCost {
    /// Two for each multiply-add on the matrix units, which run at the element type of the largest operand.
    pub flops: Option<Amount>,
    /// Simple operations, each on one element.
    pub vector_ops: Option<Amount>,
    /// Operations such as `exp`, each on one element.
    pub transcendentals: Option<Amount>,
    /// The bytes read and written. By default, those of the operands and results.
    pub bytes: Option<Amount>,
    /// Its whole time, in place of the one that the other figures give.
    pub seconds: Option<Amount>,
}

/// A sum of terms, each a number times the sizes of some factors of the call's rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Amount(List<(u64, List<usize>)>);

impl Amount {
    /// The sum of `terms`, each a coefficient and the numbers of its factors.
    pub fn new(terms: impl IntoIterator<Item = (f64, List<usize>)>) -> Self {
        Self(terms.into_iter().map(|(coefficient, factors)| (coefficient.to_bits(), factors)).collect())
    }

    /// The same `number`, however the call is split.
    pub fn fixed(number: f64) -> Self {
        Self::new([(number, List::EMPTY)])
    }

    fn at(self, sizes: &[usize]) -> f64 {
        let size = |&factor: &usize| sizes.get(factor).map_or(1.0, |&size| size as f64);
        self.0.iter().map(|(bits, factors)| f64::from_bits(*bits) * factors.iter().map(size).product::<f64>()).sum()
    }
}

impl CustomCall {
    /// What it does on `operands` and `results` of these types, if it has a cost.
    pub fn work(&self, operands: &[Type], results: &[Type]) -> Option<Work> {
        let cost = self.cost?;
        let sizes =
            self.factor_rule().map(|rule| tile_sizes(&rule, operands.iter().chain(results))).unwrap_or_default();
        let at = |amount: Option<Amount>| amount.map(|amount| amount.at(&sizes));
        let [read, written] =
            [operands, results].map(|types| types.iter().map(|ty| ty.bytes()).fold(0, u64::saturating_add));
        let moved = at(cost.bytes).map_or(read.saturating_add(written), |bytes| bytes.round() as u64);
        // A grouped matmul moves its stack of weights whole, however few rows it has.
        let (share, stacks) = (self.load.share(), |types: &[Type]| {
            types.iter().filter(|ty| ty.rank() == 3).map(|ty| ty.bytes()).fold(0, u64::saturating_add)
        });
        let live =
            |bytes: u64, whole: u64| bytes.saturating_sub((bytes.saturating_sub(whole) as f64 * (1.0 - share)) as u64);
        let at = |amount| at(amount).map(|figure| figure * share);
        let largest = operands.iter().max_by_key(|ty| ty.elements()).or(results.first());
        Some(Work {
            matrix_flops: at(cost.flops).unwrap_or(0.0),
            matrix_operands: cost.flops.and(largest).map(|ty| (ty.element(), Precision::Default)),
            vector_ops: at(cost.vector_ops).unwrap_or(0.0),
            transcendentals: at(cost.transcendentals).unwrap_or(0.0),
            bytes_read: live(moved.saturating_sub(written), stacks(operands)),
            bytes_written: live(written.min(moved), stacks(results)),
            stated_seconds: at(cost.seconds),
        })
    }
}

/// The size of each factor in tiles of these `types`. A factor is only split once those before it in its dimension are
/// down to one, so a tile is filled from its last factor.
fn tile_sizes<'a>(rule: &RuleData, types: impl Iterator<Item = &'a Type>) -> SmallVec<[usize; 8]> {
    let mut sizes: SmallVec<[usize; 8]> = rule.factors.iter().map(|factor| factor.size).collect();
    for (tensor, ty) in rule.tensors().zip(types) {
        for (factors, &length) in tensor.iter().zip(ty.shape()) {
            let mut rest = length;
            for &factor in factors.iter().rev() {
                let own = rest.min(rule.factors[factor].size);
                sizes[factor] = sizes[factor].min(own);
                rest /= own.max(1);
            }
        }
    }
    sizes
}
