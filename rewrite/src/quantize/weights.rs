//! Narrow weights. They are made where the weight is stored, and then follow its way to the product.

use shardwright_graph::*;

use super::activations::{dequantized, unquantized};
use super::numbers::{SCALE, clamp, fold, is_wide, narrow_groups, scale_shape, spread};
use super::writer::{Arguments, Narrowed, Writer, annotate, outer_operand};

impl Writer<'_> {
    /// The narrow numbers of the weight `value`, and a scale for each tile of shape `group`.
    pub fn weight(&mut self, value: Value, group: &[usize]) -> [Value; 2] {
        let key = (value, Shape::from_slice(group));
        if let Some(&both) = self.narrowed.get(&key) {
            return both;
        }
        let both = (self.received(value, group).or_else(|| self.viewed(value, group)))
            .or_else(|| self.given(value, group))
            .unwrap_or_else(|| self.narrow_here(value, group));
        self.narrowed.insert(key, both);
        both
    }

    /// The same for any value, from its floats.
    pub fn narrow_here(&mut self, value: Value, group: &[usize]) -> [Value; 2] {
        *self.narrowed.entry((value, Shape::from_slice(group))).or_insert_with(|| {
            let element = self.task.format.scheme.element();
            let both = fold(&mut self.b, self.map[value], |b, value| narrow_groups(b, value, group, element));
            annotate(&mut self.b, both[0], self.source[value]);
            both
        })
    }

    /// Makes an argument narrow, and adds the parameter for its scales.
    pub fn narrow_parameter(&mut self, (argument, group): &Narrowed) {
        let value = self.source.parameters()[*argument];
        let [numbers, scales] = self.narrow_types(value, group);
        self.b.retype_parameter(self.map[value], numbers);
        let both = [self.map[value], self.b.parameter(scales)];
        self.narrowed.insert((value, group.clone()), both);
        // The ops between it and its products are still written in float, though nothing will read them.
        self.map[value] = self.b.convert(both[0], self.source.ty(value).element());
    }

    fn narrow_types(&self, value: Value, group: &[usize]) -> [Type; 2] {
        let ty = self.source.ty(value);
        [ty.with_element(self.task.format.scheme.element()), Type::new(&scale_shape(ty.shape(), group), SCALE)]
    }

    /// A parameter's, as further parameters.
    fn received(&mut self, value: Value, group: &[usize]) -> Option<[Value; 2]> {
        let at = self.source.parameter_number(value)?;
        match (&mut self.outer, self.arguments) {
            (Some((node, outer)), _) => self.imports.extend(outer.weight(outer_operand(node, at)?, group)),
            (None, Arguments::Trial) => self.wanted.push((at, group.into())),
            (None, _) => return None,
        }
        Some(self.narrow_types(value, group).map(|ty| self.b.parameter(ty)))
    }

    /// Those of an op that keeps each group whole, from its operand's.
    fn viewed(&mut self, value: Value, group: &[usize]) -> Option<[Value; 2]> {
        let node = self.source.definition(value);
        let operand = *node.operands.first().filter(|&&operand| is_wide(self.source.ty(operand)))?;
        let [from, to] = [operand, value].map(|value| self.source.ty(value).shape());
        let before: Shape = match &node.op {
            Op::Convert | Op::ShardingConstraint => group.into(),
            Op::Transpose(dims) => {
                let mut before = Shape::from_slice(group);
                dims.iter().zip(group).for_each(|(&dim, &group)| before[dim] = group);
                before
            }
            Op::Reshape => regroup(to, group, from)?,
            Op::Slice(_) | Op::DynamicSlice if (0..to.len()).all(|dim| group[dim] == 1 || from[dim] == to[dim]) => {
                group.into()
            }
            _ => return None,
        };
        let [numbers, scales] = self.weight(operand, &before);
        if node.op == Op::Convert && !self.source[value].is_annotated() {
            return Some([numbers, scales]);
        }
        let (mut operands, ty) = (self.map.all(&node.operands), self.narrow_types(value, group)[1]);
        operands[0] = numbers;
        let numbers = self.replay(node, &operands);
        let scales = match node.op {
            Op::Convert | Op::ShardingConstraint => scales,
            Op::DynamicSlice => self.b.dynamic_slice(scales, &operands[1..], ty.shape()),
            _ => fold(&mut self.b, scales, |b, scales| [b.op(node.op.clone(), &[scales], ty)])[0],
        };
        Some([numbers, scales])
    }

    /// Those that the program's own quantized type gives, if it is symmetric and the format can hold them.
    fn given(&mut self, value: Value, group: &[usize]) -> Option<[Value; 2]> {
        let given = dequantized(self.source, value)?.quantization()?;
        let [numbers, scales] = self.narrow_types(value, group);
        let (least, greatest) = numbers.element().integer_range()?;
        let fits = least <= given.range.0.into() && greatest >= given.range.1.into();
        if !fits || given.zero_points.iter().any(|&zero| zero != 0) || given.dimension.is_some_and(|dim| group[dim] > 1)
        {
            return None;
        }
        let literal = Literal::from_floats(SCALE, given.scales.iter().map(|&bits| f64::from_bits(bits)));
        let listed = self.b.constant(literal, Type::new(given.dimension.map(|_| given.scales.len()).as_slice(), SCALE));
        let spread_out = |b: &mut Builder, listed| [b.broadcast(listed, scales.shape(), given.dimension.as_slice())];
        let [scales] = fold(&mut self.b, listed, spread_out);
        let (floats, b) = (self.map[unquantized(self.source, value)], &mut self.b);
        let (floats, steps) = (b.convert(floats, SCALE), spread(b, scales, numbers.shape(), group));
        let scaled = b.binary(BinaryOp::Divide, floats, steps);
        let scaled = clamp(b, scaled, given.range.0 as f64, given.range.1 as f64);
        let rounded = b.unary(UnaryOp::RoundNearestEven, scaled);
        Some([b.convert(rounded, numbers.element()), scales])
    }
}

/// The tiles of `other` that hold the same elements as the tiles `group` of `shape`, if there are any.
fn regroup(shape: &[usize], group: &[usize], other: &[usize]) -> Option<Shape> {
    // From the minor end, the runs of positions that are within a tile or that count tiles.
    let mut runs: Vec<(bool, usize)> = Vec::new();
    let parts = shape.iter().zip(group).rev().flat_map(|(&size, &group)| [(true, group), (false, size / group)]);
    for (is_within, size) in parts.filter(|&(_, size)| size > 1) {
        match runs.last_mut().filter(|run| run.0 == is_within) {
            Some(run) => run.1 *= size,
            None => runs.push((is_within, size)),
        }
    }
    let mut regrouped = Shape::new();
    for &size in other {
        // A dimension may count tiles, and then run within them.
        let (mut left, mut group) = (size, 1);
        for is_within in [false, true] {
            let Some(run) = runs.last_mut().filter(|run| run.0 == is_within) else { continue };
            let taken = left.min(run.1);
            if !left.is_multiple_of(taken) || !run.1.is_multiple_of(taken) {
                return None;
            }
            (left, run.1, group) = (left / taken, run.1 / taken, if is_within { taken } else { 1 });
            runs.pop_if(|run| run.1 == 1);
        }
        regrouped.push((left == 1).then_some(group)?);
    }
    Some(regrouped)
}
