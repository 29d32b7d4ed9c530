//! Whole numbers that depend on the device, on an element's index and on the variables of sums, as sums of digits.

use std::rc::Rc;

use shardwright_graph::Axes;
use smallvec::SmallVec;

/// A number that runs over a range from zero.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Variable {
    /// The position of the device that is asked about.
    Device,
    /// The index in one dimension of the value that is asked about.
    Index(usize),
    /// The position of another member of a group. Collectives that overlap have different generations.
    Member(usize),
    /// One summed dimension of a product, at a depth of nesting.
    Summed(usize, usize),
    /// An index whose digits do not part where they were needed to.
    Of(Rc<Index>),
}

/// `scale * (variable / weight % size)`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Digit {
    variable: Variable,
    weight: usize,
    size: usize,
    scale: usize,
}

/// A constant plus digits, which are sorted and joined so that equal sums mostly compare equal.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Index {
    constant: usize,
    digits: SmallVec<[Digit; 2]>,
}

impl Index {
    /// A variable that takes `size` values.
    pub fn all(variable: Variable, size: usize) -> Self {
        Self::new(0, [Digit { variable, weight: 1, size, scale: 1 }])
    }

    pub fn least(&self) -> usize {
        self.constant
    }

    pub fn greatest(&self) -> usize {
        self.digits.iter().fold(self.constant, |sum, digit| sum + digit.scale * (digit.size - 1))
    }

    pub fn plus(&self, other: &Self) -> Self {
        Self::new(self.constant + other.constant, self.digits.iter().chain(&other.digits).cloned())
    }

    /// This less `number`, which is at most [`least`](Self::least).
    pub fn minus(&self, number: usize) -> Self {
        Self { constant: self.constant - number, digits: self.digits.clone() }
    }

    pub fn times(&self, factor: usize) -> Self {
        let scaled = |digit: &Digit| Digit { scale: digit.scale * factor, ..digit.clone() };
        Self::new(self.constant * factor, self.digits.iter().map(scaled))
    }

    /// The quotient and the remainder.
    pub fn divided(&self, divisor: usize) -> (Self, Self) {
        let (mut above, mut below) = (Vec::new(), Vec::new());
        for digit in self.digits.iter().cloned() {
            let Digit { weight, size, scale, .. } = digit;
            let steps = divisor / scale;
            if scale.is_multiple_of(divisor) {
                above.push(Digit { scale: scale / divisor, ..digit });
            } else if divisor.is_multiple_of(scale) && size.is_multiple_of(steps) {
                above.push(Digit { weight: weight * steps, size: size / steps, scale: 1, ..digit.clone() });
                below.push(Digit { size: steps, ..digit });
            } else {
                below.push(digit);
            }
        }
        let (quotient, rest) = (Self::new(self.constant / divisor, above), Self::new(self.constant % divisor, below));
        if rest.greatest() < divisor {
            return (quotient, rest);
        }
        let (size, variable) = (rest.greatest() / divisor + 1, Variable::Of(Rc::new(rest)));
        let carry = Self::new(0, [Digit { variable: variable.clone(), weight: divisor, size, scale: 1 }]);
        (quotient.plus(&carry), Self::all(variable, divisor))
    }

    /// The coordinate along `axes` of the device at this position.
    pub fn along(&self, axes: Axes) -> Self {
        axes.iter().fold(Self::default(), |rank, axis| {
            rank.times(axis.size).plus(&self.divided(axis.stride).0.divided(axis.size).1)
        })
    }

    /// This position, with the coordinate `rank` along `axes`.
    pub fn moved(&self, axes: Axes, mut rank: Self) -> Self {
        axes.iter().rev().fold(self.clone(), |position, axis| {
            let own;
            (rank, own) = rank.divided(axis.size);
            let (above, below) = (position.divided(axis.end()).0, position.divided(axis.stride).1);
            above.times(axis.end()).plus(&own.times(axis.stride)).plus(&below)
        })
    }

    /// The coordinate along `axes` of a position that is a variable.
    pub fn of_member(generation: usize, axes: Axes) -> Self {
        let end = axes.iter().map(|axis| axis.end()).max().unwrap_or(1);
        Self::all(Variable::Member(generation), end).along(axes)
    }

    fn new(constant: usize, digits: impl IntoIterator<Item = Digit>) -> Self {
        let mut digits: SmallVec<[Digit; 2]> = digits.into_iter().filter(|it| it.size > 1 && it.scale > 0).collect();
        digits.sort_unstable();
        digits.dedup_by(|major, minor| {
            let follows = major.variable == minor.variable
                && (major.weight, major.scale) == (minor.weight * minor.size, minor.scale * minor.size);
            minor.size *= if follows { major.size } else { 1 };
            follows
        });
        Self { constant, digits }
    }
}

impl From<usize> for Index {
    fn from(constant: usize) -> Self {
        Self::new(constant, [])
    }
}
