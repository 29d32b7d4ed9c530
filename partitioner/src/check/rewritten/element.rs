//! The normal form of one element of a per-device value, at a symbolic index on a symbolic device.
//!
//! The element is followed back to values that are known to be equal in both programs. Ops that only move elements
//! change the place and leave no mark. Sums across devices are merged, and go inside of additions.

use shardwright_graph::*;

use super::index::{Index, Variable};

#[derive(Debug, PartialEq)]
pub enum Element {
    /// That of a known value, on a device, at an index.
    Known(Value, Index, Vec<Index>),
    /// An elementwise op.
    Apply(Op, ElementType, Vec<Element>),
    /// A matrix product over dimensions of these sizes.
    Product(Intern<Dot>, ElementType, Shape, Box<[Element; 2]>),
    /// What the members of a group hold, with the axes that each generation of variable runs over.
    Across(Exchange, Vec<Axes>, Box<Element>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Exchange {
    /// All of them, combined.
    Combined(BinaryOp),
    /// That of the member who sends to this rank, or zero.
    Received(Collective, Index),
}

/// Which element is meant.
#[derive(Clone)]
pub struct Place {
    pub device: Index,
    pub index: Vec<Index>,
    /// The axes that each generation of variable runs over so far.
    pub groups: Vec<Axes>,
    /// The number of products around it.
    pub products: usize,
}

/// One of the two programs.
pub struct Tracer<'a> {
    pub region: &'a Region,
    /// The name that both programs share for a value, if they do.
    pub known: &'a dyn Fn(Value) -> Option<Value>,
}

impl Place {
    pub fn new(device: Index, index: impl Iterator<Item = Index>) -> Self {
        Self { device, index: index.collect(), groups: Vec::new(), products: 0 }
    }

    /// Moves to any member of the group along `axes`. Each part of those takes the variable of the first generation
    /// that is free there, so names do not depend on how nested sums are grouped. Gives the part of each generation.
    fn enter(&mut self, mut axes: Axes) -> Option<Vec<Axes>> {
        let mut parts = Vec::new();
        while !axes.is_empty() {
            let generation = parts.len();
            self.groups.resize(self.groups.len().max(generation + 1), Axes::NONE);
            let (free, taken) = (axes.without(self.groups[generation]), axes.within(self.groups[generation]));
            (free.size() * taken.size() == axes.size()).then_some(())?;
            self.groups[generation] = self.groups[generation].union(free);
            self.device = self.device.moved(free, Index::of_member(generation, free));
            parts.push(free.sorted());
            axes = taken;
        }
        Some(parts)
    }
}

impl Tracer<'_> {
    pub fn element(&self, value: Value, mut place: Place) -> Option<Element> {
        if let Some(known) = (self.known)(value) {
            return Some(Element::Known(known, place.device, place.index));
        }
        let (node, ty) = (self.region.definition(value), self.region.ty(value));
        let source = *node.operands.get(self.region.result_number(value))?;
        let (before, index) = (self.region.ty(source).shape(), &mut place.index);
        let is_plain = |value: Value| self.region.ty(value).quantization().is_none();
        (ty.elements() > 0 && is_plain(value) && is_plain(source) && node.regions.is_empty()).then_some(())?;
        match node.op {
            Op::Convert if self.region.ty(source) == ty => {}
            Op::Convert | Op::Binary(_) => {
                let operands = node.operands.iter().map(|&operand| self.element(operand, place.clone()));
                return Some(Element::Apply(node.op.clone(), ty.element(), operands.collect::<Option<_>>()?));
            }
            Op::Dot(dot) => return self.product(node, dot, place),
            Op::Collective(collective) => return self.sent(*collective, source, ty, place),
            Op::Reshape => *index = reshaped(index, ty.shape(), before),
            Op::Broadcast(dims) => {
                let pick = |(&dim, &size): (&usize, &usize)| if size == 1 { 0.into() } else { index[dim].clone() };
                *index = dims.iter().zip(before).map(pick).collect();
            }
            Op::Slice(cuts) => {
                index.iter_mut().zip(&*cuts).for_each(|(at, cut)| *at = at.times(cut.stride).plus(&cut.start.into()));
            }
            Op::DynamicSlice => {
                // In a dimension that is taken whole, any start is clamped to zero.
                for dim in (0..ty.rank()).filter(|&dim| before[dim] != ty.shape()[dim]) {
                    let start = self.number(node.operands[1 + dim], &place.device)?;
                    (start.greatest() + ty.shape()[dim] <= before[dim]).then_some(())?;
                    index[dim] = index[dim].plus(&start);
                }
            }
            Op::Concatenate(dim) => {
                for &piece in &node.operands {
                    let length = self.region.ty(piece).shape()[dim];
                    if index[dim].greatest() < length {
                        return self.element(piece, place);
                    }
                    index[dim] = (index[dim].least() >= length).then(|| index[dim].minus(length))?;
                }
                return None;
            }
            _ => return None,
        }
        self.element(source, place)
    }

    fn sent(&self, collective: Collective, source: Value, ty: Type, mut place: Place) -> Option<Element> {
        let Groups::Axes(axes) = collective.groups else { return None };
        let (rank, before) = (place.device.along(axes), self.region.ty(source).shape());
        let (split, concat) = match collective.kind {
            CollectiveKind::AllGather(dim) => (None, Some(dim)),
            CollectiveKind::ReduceScatter(dim, _) => (Some(dim), None),
            CollectiveKind::AllToAll { split, concat } => (Some(split), Some(concat)),
            _ => (None, None),
        };
        let mut part = Shape::from_slice(before);
        split.into_iter().for_each(|dim| part[dim] /= axes.size());
        if let Some(dim) = concat {
            let sender;
            (sender, place.index[dim]) = place.index[dim].divided(part[dim]);
            place.device = place.device.moved(axes, sender);
        }
        if let Some(dim) = split {
            place.index[dim] = place.index[dim].plus(&rank.times(part[dim]));
        }
        let exchange = match collective.kind {
            CollectiveKind::AllGather(_) | CollectiveKind::AllToAll { .. } => return self.element(source, place),
            CollectiveKind::Broadcast => {
                return self.element(source, Place { device: place.device.moved(axes, 0.into()), ..place });
            }
            CollectiveKind::Permute(_) => Exchange::Received(collective, rank),
            // Only an op with an identity is taken to be associative and commutative.
            CollectiveKind::AllReduce(combiner) | CollectiveKind::ReduceScatter(_, combiner) => match combiner {
                Combiner::Binary(op) if Literal::identity(op, ty.element()).is_some() => Exchange::Combined(op),
                _ => return None,
            },
        };
        let parts = place.enter(axes)?;
        Some(across(exchange, &parts, self.element(source, place)?))
    }

    fn product(&self, node: &Node, dot: Intern<Dot>, place: Place) -> Option<Element> {
        let (batch, mut free) = (&place.index[..dot.batch[0].len()], place.index[dot.batch[0].len()..].iter());
        let sizes: Shape =
            dot.contracting[0].iter().map(|&dim| self.region.ty(node.operands[0]).shape()[dim]).collect();
        let mut factor = |side: usize| {
            let place_in = |dims: Dims, dim: usize| dims.iter().position(|&own| own == dim);
            let index = |dim: usize| match (place_in(dot.batch[side], dim), place_in(dot.contracting[side], dim)) {
                (Some(at), _) => Some(batch[at].clone()),
                (_, Some(at)) => Some(Index::all(Variable::Summed(place.products, at), sizes[at])),
                _ => free.next().cloned(),
            };
            let index = (0..self.region.ty(node.operands[side]).rank()).map(index).collect::<Option<_>>()?;
            self.element(node.operands[side], Place { index, products: place.products + 1, ..place.clone() })
        };
        let factors = Box::new([factor(0)?, factor(1)?]);
        Some(Element::Product(dot, self.region.ty(node.result()).element(), sizes, factors))
    }

    /// An integer scalar that is never negative, and depends only on the position of the `device`.
    fn number(&self, value: Value, device: &Index) -> Option<Index> {
        let node = self.region.definition(value);
        let operand = |at: usize| self.number(node.operands[at], device);
        let constant = |at: usize| operand(at).filter(|it| it.least() == it.greatest()).map(|it| it.least());
        let number = match node.op {
            Op::Constant(_) => usize::try_from(self.region.integer(value)?).ok()?.into(),
            Op::AxisIndex(axes) => device.along(axes),
            Op::Convert | Op::Reshape => operand(0)?,
            Op::Binary(BinaryOp::Add) => operand(0)?.plus(&operand(1)?),
            Op::Binary(BinaryOp::Multiply) => {
                let (number, factor) = operand(0).zip(constant(1)).or_else(|| operand(1).zip(constant(0)))?;
                number.greatest().checked_mul(factor).map(|_| number.times(factor))?
            }
            Op::Binary(BinaryOp::Divide) => operand(0)?.divided(constant(1).filter(|&it| it > 0)?).0,
            Op::Binary(BinaryOp::Remainder) => operand(0)?.divided(constant(1).filter(|&it| it > 0)?).1,
            Op::Select => {
                let test = self.region.definition(node.operands[0]);
                let Op::Compare { direction: Comparison::Lt, .. } = test.op else { return None };
                let [left, right] = [0, 1].map(|at| self.number(test.operands[at], device));
                (left?.least() >= right?.greatest()).then(|| operand(2))??
            }
            _ => return None,
        };
        let (_, greatest) = self.region.ty(value).element().integer_range()?;
        (number.greatest() as i128 <= greatest.min(i128::from(i64::MAX / 2))).then_some(number)
    }
}

/// The index in `to` of the element that is at `index` in `from`.
pub fn reshaped(index: &[Index], from: &[usize], to: &[usize]) -> Vec<Index> {
    if from == to {
        return index.to_vec();
    }
    let mut rest = index.iter().zip(from).fold(Index::default(), |flat, (at, &size)| flat.times(size).plus(at));
    let mut result = vec![Index::default(); to.len()];
    for (at, &size) in result.iter_mut().zip(to).rev() {
        (rest, *at) = rest.divided(size);
    }
    result
}

fn across(exchange: Exchange, parts: &[Axes], term: Element) -> Element {
    let is_linear = matches!(exchange, Exchange::Combined(BinaryOp::Add) | Exchange::Received(..));
    match term {
        Element::Apply(op @ Op::Binary(BinaryOp::Add | BinaryOp::Subtract), element, terms) if is_linear => {
            Element::Apply(op, element, terms.into_iter().map(|term| across(exchange.clone(), parts, term)).collect())
        }
        Element::Across(inner @ Exchange::Combined(_), mut all, term) if inner == exchange => {
            all.resize(all.len().max(parts.len()), Axes::NONE);
            all.iter_mut().zip(parts).for_each(|(all, &part)| *all = all.union(part));
            Element::Across(exchange, all, term)
        }
        term => Element::Across(exchange, parts.to_vec(), Box::new(term)),
    }
}
