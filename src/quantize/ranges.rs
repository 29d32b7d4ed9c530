//! The range of each activation, from a stream of its values, in memory of a fixed size.

use clap::ValueEnum;
use rayon::prelude::*;
use serde::Serialize;
use shardwright_graph::eval::Tensor;

const BINS: usize = 8192;
/// The share of the values that percentiles cut off at each end.
const TAIL: f64 = 1e-4;
/// The steps between the ends of an int8 range.
const STEPS: f64 = 255.0;
/// How many places the search for the least error tries for each end.
const CANDIDATES: usize = 128;

/// How samples set the range of an activation. Every range includes zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Ranges {
    /// The least and the greatest value of all
    #[default]
    MinMax,
    /// The means of each sample's least and greatest value
    Mean,
    /// The 0.01th and 99.99th percentiles of the values other than zero
    Percentile,
    /// The range with the least squared error from rounding and clipping
    Mse,
}

pub(super) struct Observers {
    method: Ranges,
    tensors: Vec<Observer>,
}

#[derive(Clone, Default)]
struct Observer {
    min: f64,
    max: f64,
    sums: (f64, f64),
    samples: usize,
    /// Counts in equal bins from `-reach` to `reach`. Zeros are left out, since every range holds them exactly.
    bins: Vec<u64>,
    reach: f64,
}

impl Ranges {
    pub(super) fn needs_only_extremes(self) -> bool {
        matches!(self, Self::MinMax | Self::Mean)
    }
}

impl Observers {
    pub fn new(tensors: usize, method: Ranges) -> Self {
        let bins = vec![0; if method.needs_only_extremes() { 0 } else { BINS }];
        Self { method, tensors: vec![Observer { bins, ..Observer::default() }; tensors] }
    }

    /// Takes one sample's `f32` values for each tensor, and says whether all are finite.
    pub fn add(&mut self, values: &[Tensor]) -> bool {
        self.tensors.par_iter_mut().zip(values).all(|(observer, values)| observer.add(values.as_slice()))
    }

    pub fn ranges(&self) -> Vec<(f64, f64)> {
        self.tensors.par_iter().map(|observer| observer.range(self.method)).collect()
    }
}

impl Observer {
    fn add(&mut self, values: &[f32]) -> bool {
        // The bits of a float order its magnitude, with infinities and NaNs last, and integer maxima are vectorized.
        let farthest = |sign: u32| {
            let bits = values.iter().map(|x| (x.to_bits() ^ sign).cast_signed()).fold(0, i32::max);
            f64::from(f32::from_bits(bits.cast_unsigned()))
        };
        let (min, max) = (-farthest(1 << 31), farthest(0));
        if !(min.is_finite() && max.is_finite()) {
            return false;
        }
        (self.min, self.max) = (self.min.min(min), self.max.max(max));
        (self.sums, self.samples) = ((self.sums.0 + min, self.sums.1 + max), self.samples + 1);
        if !self.bins.is_empty() && min < max {
            self.grow(max.max(-min));
            let (scale, middle) = (1.0 / self.width(), (BINS / 2) as f64);
            for &x in values {
                self.bins[((f64::from(x) * scale + middle) as u32 as usize).min(BINS - 1)] += u64::from(x != 0.0);
            }
        }
        true
    }

    /// Doubles the reach until it is `needed`. Bins merge in pairs, so no count is ever split.
    fn grow(&mut self, needed: f64) {
        if self.reach == 0.0 {
            self.reach = needed;
        }
        while self.reach < needed {
            let mut merged = vec![0; BINS];
            self.bins.iter().enumerate().for_each(|(bin, count)| merged[BINS / 4 + bin / 2] += count);
            (self.bins, self.reach) = (merged, 2.0 * self.reach);
        }
    }

    fn width(&self) -> f64 {
        2.0 * self.reach / BINS as f64
    }

    /// The middle and the count of each bin that is not empty, in rising order.
    fn filled(&self) -> Vec<(f64, f64)> {
        let filled = self.bins.iter().enumerate().filter(|&(_, &count)| count > 0);
        filled.map(|(bin, &count)| ((bin as f64 + 0.5) * self.width() - self.reach, count as f64)).collect()
    }

    fn range(&self, method: Ranges) -> (f64, f64) {
        let samples = self.samples.max(1) as f64;
        let (min, max) = match method {
            Ranges::MinMax => (self.min, self.max),
            Ranges::Mean => (self.sums.0 / samples, self.sums.1 / samples),
            Ranges::Percentile => self.percentiles(),
            Ranges::Mse => self.least_error(),
        };
        (min.clamp(self.min, 0.0), max.clamp(0.0, self.max))
    }

    fn percentiles(&self) -> (f64, f64) {
        let filled = self.filled();
        let tail = TAIL * filled.iter().map(|bin| bin.1).sum::<f64>();
        let end = |bins: &mut dyn Iterator<Item = &(f64, f64)>| {
            let mut passed = 0.0;
            for &(middle, count) in bins {
                passed += count;
                if passed > tail {
                    return middle;
                }
            }
            0.0
        };
        (end(&mut filled.iter()) - self.width() / 2.0, end(&mut filled.iter().rev()) + self.width() / 2.0)
    }

    /// A clipped value errs by its distance from the range, and any other by a uniform share of a step.
    fn least_error(&self) -> (f64, f64) {
        let filled = self.filled();
        let total: f64 = filled.iter().map(|bin| bin.1).sum();
        // Each place for one end, with the number of values beyond it and their squared error.
        let ends = |extreme: f64, side: f64| -> Vec<(f64, f64, f64)> {
            let clip = |end: f64| {
                let beyond = filled.iter().map(|&(middle, count)| (side * (middle - end), count));
                let beyond = beyond.filter(|&(distance, _)| distance > 0.0);
                beyond.fold((end, 0.0, 0.0), |sums, (by, count)| (end, sums.1 + count, sums.2 + count * by * by))
            };
            (1..=CANDIDATES).rev().map(|step| clip(extreme * step as f64 / CANDIDATES as f64)).collect()
        };
        let (lows, highs) = (ends(self.min, -1.0), ends(self.max, 1.0));
        let error = |low: &(f64, f64, f64), high: &(f64, f64, f64)| {
            low.2 + high.2 + (total - low.1 - high.1) * ((high.0 - low.0) / STEPS).powi(2) / 12.0
        };
        let pairs = lows.iter().flat_map(|low| highs.iter().map(move |high| (error(low, high), (low.0, high.0))));
        pairs.min_by(|a, b| a.0.total_cmp(&b.0)).map_or((self.min, self.max), |(_, range)| range)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn range(method: Ranges, samples: &[&[f32]]) -> (f64, f64) {
        let mut observer = Observers::new(1, method).tensors.remove(0);
        assert!(samples.iter().all(|sample| observer.add(sample)));
        assert!(observer.bins.len() <= BINS);
        observer.range(method)
    }

    #[test]
    fn extremes_and_their_means_include_zero() {
        let samples: [&[f32]; 2] = [&[-1.0, 2.0], &[-3.0, 0.5, 6.0]];
        assert_eq!(range(Ranges::MinMax, &samples), (-3.0, 6.0));
        assert_eq!(range(Ranges::Mean, &samples), (-2.0, 4.0));
        for &method in Ranges::value_variants() {
            assert_eq!(range(method, &[&[0.0, -0.0], &[]]), (0.0, 0.0));
            assert_eq!(range(method, &[&[1.0, 2.0]]), (0.0, 2.0));
        }
    }

    #[test]
    fn percentiles_drop_outliers_in_any_order() {
        let bulk: Vec<f32> = (0..100_000).map(|at| at as f32 / 50_000.0 - 1.0).collect();
        let (tiny, outliers): (&[f32], &[f32]) = (&[1e-9], &[-20.0, 50.0]);
        for samples in [[tiny, &bulk, outliers], [outliers, &bulk, tiny]] {
            let (min, max) = range(Ranges::Percentile, &samples);
            assert!((min + 1.0).abs() < 0.03 && (max - 1.0).abs() < 0.03, "{min} {max}");
        }
    }

    #[test]
    fn least_error_beats_the_other_methods_on_a_long_tail() {
        let mut random = fastrand::Rng::with_seed(0);
        let values: Vec<f32> = (0..200_000).map(|_| -(1.0 - random.f32()).ln()).chain([20.0]).collect();
        let error = |method| {
            let max = range(method, &[&values]).1;
            let rounded = |x: f64| (x.min(max) / max * STEPS).round() / STEPS * max;
            values.iter().map(|&x| (rounded(x.into()) - f64::from(x)).powi(2)).sum::<f64>()
        };
        assert!(error(Ranges::Mse) < error(Ranges::MinMax).min(error(Ranges::Percentile)));
    }

    #[test]
    fn values_must_be_finite() {
        for bad in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            assert!(!Observer::default().add(&[1.0, bad, -1.0]));
        }
    }
}
