//! The places of the elements that some dimensions of a tensor run over.

use std::ops::Range;

/// A size and a stride for each of some dimensions, major first.
pub type Steps = Vec<(usize, isize)>;

/// The offset of each index, in row-major order.
pub struct Offsets {
    pub table: Vec<isize>,
    /// The table is made of runs of this many adjacent elements.
    pub run: usize,
    /// The distance between neighbours in the table, if it is always the same.
    pub stride: Option<isize>,
}

impl Offsets {
    pub fn new(steps: &[(usize, isize)]) -> Self {
        let (mut table, mut run) = (vec![0], 1);
        for &(size, stride) in steps.iter().rev().filter(|&&(size, _)| size != 1) {
            let inner = table.len();
            run *= if run == inner && stride == inner as isize { size.max(1) } else { 1 };
            table.reserve_exact(inner * size.saturating_sub(1));
            for index in 1..size as isize {
                (0..inner).for_each(|at| table.push(table[at] + index * stride));
            }
            table.truncate(inner * size);
        }
        let stride = table.get(1).copied().unwrap_or(0);
        let is_even = table.windows(2).all(|pair| pair[1] - pair[0] == stride);
        Self { table, run, stride: is_even.then_some(stride) }
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// The runs that make up `range`: the first index of each, and its length.
    pub fn runs(&self, range: Range<usize>) -> impl Iterator<Item = (usize, usize)> + Clone {
        let run = self.run;
        let first = (range.start, (run - range.start % run).min(range.len()));
        let next = move |&(at, length): &(usize, usize)| Some((at + length, run.min(range.end - at - length)));
        std::iter::successors(Some(first), next).take_while(|&(_, length)| length > 0)
    }
}

/// The strides of a row-major tensor.
pub fn strides(shape: &[usize]) -> super::fused::Strides {
    (0..shape.len()).map(|dim| shape[dim + 1..].iter().product::<usize>() as isize).collect()
}
