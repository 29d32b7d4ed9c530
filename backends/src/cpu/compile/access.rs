//! Which element of a tensor a loop needs at each index of its space.

use shardwright_graph::Shape;
use smallvec::{SmallVec, smallvec};

use crate::cpu::offsets::strides;

/// A dimension of the loop's space, or one of its run-time starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Variable {
    Dim(usize),
    Start(usize),
}

/// A variable, the number of its values, and what it is multiplied by.
pub type Term = (Variable, usize, isize);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Affine {
    pub constant: isize,
    pub terms: SmallVec<[Term; 2]>,
}

/// The index in each dimension of a tensor.
pub type Access = SmallVec<[Affine; 4]>;

/// Why an index cannot be followed through a reshape.
pub enum Obstacle {
    /// It can once this dimension of the space is cut in two, with a minor part of this size.
    Cut(usize, usize),
    Uneven,
}

/// The space of a loop over a shape: each of its dimensions, cut into one or more.
pub struct Space(Vec<Shape>);

impl Affine {
    pub fn term(variable: Variable, size: usize) -> Self {
        Self { constant: 0, terms: if size > 1 { smallvec![(variable, size, 1)] } else { smallvec![] } }
    }

    /// `constant + factor * self`.
    pub fn scaled(&self, factor: isize, constant: isize) -> Self {
        let terms = self.terms.iter().map(|&(variable, size, own)| (variable, size, own * factor)).collect();
        Self { constant: constant + self.constant * factor, terms }
    }

    pub fn plus(mut self, other: &Self) -> Self {
        self.constant += other.constant;
        self.terms.extend(other.terms.iter().copied());
        self
    }

    /// The place in a row-major tensor of `shape`.
    pub fn flat(access: &[Self], shape: &[usize]) -> Self {
        access
            .iter()
            .zip(strides(shape))
            .fold(Self::default(), |sum, (index, stride)| sum.plus(&index.scaled(stride, 0)))
    }

    /// The index in a tensor of `shape` that has this place.
    pub fn unflattened(&self, shape: &[usize]) -> Result<Access, Obstacle> {
        let strides = strides(shape);
        let constant = |(&stride, &size): (&isize, &usize)| Self {
            constant: self.constant / stride % size as isize,
            ..Self::default()
        };
        let mut access: Access = strides.iter().zip(shape).map(constant).collect();
        for &(variable, size, factor) in &self.terms {
            let dim = (0..shape.len()).find(|&dim| shape[dim] > 1 && strides[dim] <= factor).ok_or(Obstacle::Uneven)?;
            let (step, span) = (factor / strides[dim], shape[dim] as isize);
            if factor % strides[dim] != 0 {
                return Err(Obstacle::Uneven);
            } else if step * (size as isize - 1) >= span {
                let minor = (span / step) as usize;
                let is_even = span % step == 0 && minor > 1 && size.is_multiple_of(minor);
                return Err(if let (Variable::Dim(own), true) = (variable, is_even) {
                    Obstacle::Cut(own, minor)
                } else {
                    Obstacle::Uneven
                });
            }
            access[dim].terms.push((variable, size, step));
        }
        let greatest = |index: &Self| {
            index.terms.iter().fold(index.constant, |sum, &(_, size, step)| sum + step * (size as isize - 1))
        };
        let carries = access.iter().zip(shape).any(|(index, &size)| greatest(index) >= size as isize);
        if carries { Err(Obstacle::Uneven) } else { Ok(access) }
    }

    /// Whether each index of a space of `sizes` has an element of its own, if the tensor has as many. Only a broadcast
    /// makes indices meet.
    pub fn uses_all(&self, sizes: &[usize]) -> bool {
        let dims = self.terms.iter().filter(|(variable, ..)| matches!(variable, Variable::Dim(_)));
        dims.count() == sizes.iter().filter(|&&size| size > 1).count()
    }
}

impl Space {
    pub fn new(shape: &[usize]) -> Self {
        Self(shape.iter().map(|&size| smallvec![size]).collect())
    }

    pub fn sizes(&self) -> Shape {
        self.0.iter().flatten().copied().collect()
    }

    /// The index in each dimension of the shape.
    pub fn indices(&self) -> Access {
        let mut dims = 0..;
        let index = |parts: &Shape| {
            let own: Access =
                parts.iter().zip(&mut dims).map(|(&size, dim)| Affine::term(Variable::Dim(dim), size)).collect();
            Affine::flat(&own, parts)
        };
        self.0.iter().map(index).collect()
    }

    pub fn cut(&mut self, mut dim: usize, minor: usize) {
        for parts in &mut self.0 {
            if dim < parts.len() {
                parts[dim] /= minor;
                return parts.insert(dim + 1, minor);
            }
            dim -= parts.len();
        }
    }
}
