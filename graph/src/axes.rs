//! Mesh axes as digits of a device's position.
//!
//! Devices are numbered by their row-major position in the module's mesh. A named axis, a sub-axis, a run of
//! adjacent axes and an axis of another mesh are then all the same thing: one digit of that number. Axes of size one
//! vanish, and equal splits have equal representations.

use std::fmt;
use std::ops::Deref;

use num_integer::Integer;
use smallvec::SmallVec;

use crate::List;

/// The digit `position / stride % size`.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Axis {
    /// The distance between neighbours along the axis.
    pub stride: usize,
    /// The number of devices along the axis.
    pub size: usize,
}

/// An interned list of disjoint axes, major to minor, read together as one mixed-radix number. Adjacent digits are
/// always merged.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Axes(List<Axis>);

impl Axis {
    /// The stride of the next digit up.
    pub fn end(self) -> usize {
        self.stride * self.size
    }

    /// The coordinate of the device at `position`.
    pub fn index(self, position: usize) -> usize {
        position / self.stride % self.size
    }

    /// Whether the two digits are not independent of each other.
    pub fn overlaps(self, other: Self) -> bool {
        !self.stride.is_multiple_of(other.end()) && !other.stride.is_multiple_of(self.end())
    }

    /// Whether `other` is a sub-axis of this one.
    pub fn contains(self, other: Self) -> bool {
        other.stride.is_multiple_of(self.stride) && self.end().is_multiple_of(other.end())
    }

    /// Splits into a major part of size `major`, which must divide the size, and the rest.
    pub fn split(self, major: usize) -> (Self, Self) {
        let minor = self.size / major;
        (Self { stride: self.stride * minor, size: major }, Self { stride: self.stride, size: minor })
    }

    /// The part that is a sub-axis of both, if they have one.
    fn shared(self, other: Self) -> Option<Self> {
        let (stride, end) = (self.stride.lcm(&other.stride), self.end().gcd(&other.end()));
        end.is_multiple_of(stride).then_some(Self { stride, size: end / stride })
    }

    /// The largest major part that is independent of `other`. It has size one if there is none.
    fn above(self, other: Self) -> Self {
        let stride = self.stride.lcm(&other.end());
        let size = if self.end().is_multiple_of(stride) { self.end() / stride } else { 1 };
        Self { stride, size }
    }

    /// The largest minor part that is independent of `other`.
    fn below(self, other: Self) -> Self {
        let size =
            if other.stride.is_multiple_of(self.stride) { (other.stride / self.stride).gcd(&self.size) } else { 1 };
        Self { stride: self.stride, size }
    }
}

impl Axes {
    /// No axes.
    pub const NONE: Self = Self(List::EMPTY);

    /// The axis that runs over all of `devices` positions.
    pub fn all(devices: usize) -> Self {
        Axis { stride: 1, size: devices }.into()
    }

    /// The axes, which live as long as the process.
    #[inline]
    pub fn as_slice(self) -> &'static [Axis] {
        self.0.as_slice()
    }

    /// The number of devices that differ only along these axes.
    #[inline]
    pub fn size(self) -> usize {
        self.iter().map(|axis| axis.size).product()
    }

    /// The mixed-radix coordinate of the device at `position`.
    pub fn index(self, position: usize) -> usize {
        self.iter().fold(0, |index, axis| index * axis.size + axis.index(position))
    }

    /// The position that has coordinate `index` along these axes, and otherwise the coordinates of `position`.
    pub fn with_index(self, mut position: usize, mut index: usize) -> usize {
        for axis in self.iter().rev() {
            position = position - axis.index(position) * axis.stride + index % axis.size * axis.stride;
            index /= axis.size;
        }
        position
    }

    /// These axes, with `minor` after them.
    pub fn then(self, minor: Self) -> Self {
        match (self.is_empty(), minor.is_empty()) {
            (true, _) => minor,
            (_, true) => self,
            _ => self.iter().chain(minor.iter()).copied().collect(),
        }
    }

    /// The same set of axes in mesh order, in which equal sets compare equal.
    pub fn sorted(self) -> Self {
        if self.is_sorted_by(|a, b| a >= b) {
            return self;
        }
        let mut axes = SmallVec::<[Axis; 6]>::from_slice(&self);
        axes.sort_unstable_by(|a, b| b.cmp(a));
        axes.into_iter().collect()
    }

    /// Whether any axis overlaps one of `other`.
    #[inline]
    pub fn overlaps(self, other: Self) -> bool {
        self.iter().any(|axis| other.iter().any(|&other| axis.overlaps(other)))
    }

    /// Whether every axis of `other` lies within these.
    pub fn contains(self, other: Self) -> bool {
        other.is_empty() || {
            let merged = self.sorted();
            other.iter().all(|&axis| merged.iter().any(|whole| whole.contains(axis)))
        }
    }

    /// The parts that are independent of `other`, in their order.
    pub fn without(self, other: Self) -> Self {
        if !self.overlaps(other) {
            return self;
        }
        other.iter().fold(self, |rest, &other| {
            let unit = Axis { stride: 1, size: 1 };
            let parts =
                |&axis: &Axis| if axis.overlaps(other) { [axis.above(other), axis.below(other)] } else { [axis, unit] };
            rest.iter().flat_map(parts).collect()
        })
    }

    /// The parts that lie within `other`, in their order.
    pub fn within(self, other: Self) -> Self {
        if !self.overlaps(other) {
            return Self::NONE;
        }
        let other = other.sorted().as_slice();
        self.iter().flat_map(|&axis| other.iter().filter_map(move |&other| axis.shared(other))).collect()
    }

    /// Both sets of axes, in mesh order.
    pub fn union(self, other: Self) -> Self {
        self.then(other.without(self)).sorted()
    }

    /// The longest prefix that is independent of `other`.
    pub fn prefix_outside(self, other: Self) -> Self {
        let Some(first) = self.iter().position(|axis| other.iter().any(|&other| axis.overlaps(other))) else {
            return self;
        };
        let overlapping = other.iter().filter(|&&other| self[first].overlaps(other));
        let part = overlapping.map(|&other| self[first].above(other)).min_by_key(|part| part.size);
        self[..first].iter().copied().chain(part).collect()
    }

    /// The longest prefix whose size divides `size`, and the rest.
    pub fn split_dividing(self, mut size: usize) -> (Self, Self) {
        for (at, axis) in self.iter().enumerate() {
            if !size.is_multiple_of(axis.size) {
                let (major, minor) = axis.split(size.gcd(&axis.size));
                let head = self[..at].iter().copied().chain([major]).collect();
                return (head, [minor].into_iter().chain(self[at + 1..].iter().copied()).collect());
            }
            size /= axis.size;
        }
        (self, Self::NONE)
    }

    /// What follows `prefix`, if these axes begin with it.
    pub fn strip_prefix(self, prefix: Self) -> Option<Self> {
        if prefix.is_empty() {
            return Some(self);
        } else if self == prefix {
            return Some(Self::NONE);
        } else if self.first()?.end() != prefix[0].end() {
            return None;
        }
        let (head, rest) = self.split_dividing(prefix.size());
        (head == prefix).then_some(rest)
    }

    /// The longest list that both begin with.
    pub fn common_prefix(self, other: Self) -> Self {
        let Some(at) = self.iter().zip(other.iter()).position(|(a, b)| a != b) else {
            return if self.len() < other.len() { self } else { other };
        };
        let (a, b) = (self[at], other[at]);
        let shared = (a.end() == b.end()).then(|| a.split(a.size.gcd(&b.size)).0);
        self[..at].iter().copied().chain(shared).collect()
    }
}

impl FromIterator<Axis> for Axes {
    fn from_iter<I: IntoIterator<Item = Axis>>(axes: I) -> Self {
        let mut merged = SmallVec::<[Axis; 6]>::new();
        for axis in axes.into_iter().filter(|axis| axis.size > 1) {
            match merged.last_mut() {
                Some(major) if major.stride == axis.end() => *major = Axis { size: major.size * axis.size, ..axis },
                _ => merged.push(axis),
            }
        }
        Self(merged.into_iter().collect())
    }
}

impl From<Axis> for Axes {
    fn from(axis: Axis) -> Self {
        Self::from_iter([axis])
    }
}

impl Deref for Axes {
    type Target = [Axis];

    #[inline]
    fn deref(&self) -> &[Axis] {
        self.as_slice()
    }
}

impl fmt::Debug for Axis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.size, self.stride)
    }
}

impl fmt::Debug for Axes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn axes(digits: &[(usize, usize)]) -> Axes {
        digits.iter().map(|&(size, stride)| Axis { stride, size }).collect()
    }

    #[test]
    fn adjacent_digits_merge_and_unit_axes_vanish() {
        assert_eq!(axes(&[(2, 4), (1, 4), (4, 1)]), Axes::all(8));
        assert_eq!(axes(&[(4, 1), (2, 4)]).len(), 2);
        assert_eq!(axes(&[(4, 1), (2, 4)]).sorted(), Axes::all(8));
    }

    #[test]
    fn set_operations_split_axes() {
        let middle = axes(&[(2, 2)]);
        assert_eq!(Axes::all(8).without(middle), axes(&[(2, 4), (2, 1)]));
        assert_eq!(Axes::all(8).within(middle), middle);
        let (halves, thirds) = (axes(&[(2, 3)]), axes(&[(3, 2)]));
        assert!(halves.overlaps(thirds) && !halves.contains(thirds) && halves.within(thirds).is_empty());
        assert_eq!(Axes::all(8).prefix_outside(middle), axes(&[(2, 4)]));
        assert_eq!(Axes::all(12).split_dividing(10), (axes(&[(2, 6)]), axes(&[(6, 1)])));
        assert_eq!(Axes::all(8).common_prefix(axes(&[(2, 4), (2, 1)])), axes(&[(2, 4)]));
        assert_eq!(Axes::all(8).strip_prefix(axes(&[(2, 4)])), Some(Axes::all(4)));
    }

    #[test]
    fn an_index_can_be_set_and_read_back() {
        let swapped = axes(&[(2, 1), (3, 4)]);
        for (position, index) in (0..12).flat_map(|position| (0..6).map(move |index| (position, index))) {
            let moved = swapped.with_index(position, index);
            assert_eq!((swapped.index(moved), moved / 2 % 2), (index, position / 2 % 2));
        }
    }
}
