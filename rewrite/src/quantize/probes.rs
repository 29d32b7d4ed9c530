//! Measurements of layers, as further results. Loops and choices pass them out.

use shardwright_graph::BinaryOp::{Add, Maximum, Minimum, Multiply, Subtract};
use shardwright_graph::analysis::trip_count;
use shardwright_graph::*;

use super::lift::Range;
use super::numbers::{SCALE, with_broadcast, with_number};
use super::products::epilogue;
use super::writer::{Goal, Writer, annotate};

/// The number of a tensor or layer, and its measurement.
pub(super) type Probe = (usize, Value);

/// An inner region that is not finished, with its outputs and probes.
type Part = (Builder, Vec<Value>, Vec<Probe>);

impl Writer<'_> {
    /// Measures the activations of a layer that no earlier one has.
    pub fn observe(&mut self, layer: usize, operands: &[Value], extremes: bool) {
        for (range, &operand) in self.task.lifted.sites[layer].ranges.iter().zip(operands) {
            // Tensors are numbered in the order of their first use.
            let &Some(Range::Observed(tensor)) = range else { continue };
            if self.probes.last().is_some_and(|&(last, _)| tensor <= last) {
                continue;
            }
            let b = &mut self.b;
            let mut value = b.convert(operand, SCALE);
            if extremes {
                let ends = [Minimum, Maximum].map(|op| total(b, op, value));
                value = b.concatenate(&ends, 0);
            }
            self.probes.push((tensor, value));
        }
    }

    /// Writes a layer in float, and measures the error that quantizing its product would make.
    pub fn compare(&mut self, node: &Node, layer: usize, operands: &[Value]) -> Value {
        let site = &self.task.lifted.sites[layer];
        let quantized = self.task.affines(layer).map(|affines| self.quantized_product(node, site, affines));
        let b = &mut self.b;
        let product = b.op(site.op.clone(), &operands[..site.operands()], site.ty);
        let exact = b.convert(product, SCALE);
        let quantized = quantized.map_or(exact, |it| b.convert(it, SCALE));
        let errors = b.binary(Subtract, quantized, exact);
        let deviations = site.ty.shape().split_last().map_or(exact, |(&size, rows)| {
            let sums = b.reduce(Add, exact, &[rows.len()]);
            let means = with_number(b, Multiply, sums, 1.0 / size as f64);
            with_broadcast(b, Subtract, exact, means, &Shape::from_iter(0..rows.len()))
        });
        let both = [errors, deviations].map(|value| {
            let squares = b.binary(Multiply, value, value);
            total(b, Add, squares)
        });
        self.probes.push((layer, b.concatenate(&both, 0)));
        epilogue(b, product, site.bias.map(|dim| (operands[2], dim)), site.is_rectified)
    }

    /// The measurements of the whole program, which are in order.
    pub fn readings(&self) -> impl Iterator<Item = Value> {
        self.probes.iter().map(|&(_, value)| value)
    }

    /// Adds the loop or choice `node`, with a further result for each probe of its regions.
    pub fn with_probes(&mut self, node: &Node, mut operands: ValueList, mut parts: Vec<Part>) -> ValueList {
        let slots: Vec<usize> = parts.iter().flat_map(|(.., probes)| probes).map(|&(slot, _)| slot).collect();
        let mut types = self.source.result_types(node);
        let count = types.len();
        let regions = if node.op == Op::Case {
            // Only errors are measured in branches, and one that does not run makes none.
            let ty = Type::new(&[2], SCALE);
            types.extend(slots.iter().map(|_| ty));
            let finish = |(mut b, mut outputs, probes): Part| {
                let own = |slot: &usize| probes.iter().find(|probe| probe.0 == *slot).map(|probe| probe.1);
                outputs.extend(slots.iter().map(|slot| own(slot).unwrap_or_else(|| b.fill_float(0.0, ty))));
                b.finish(&outputs)
            };
            parts.into_iter().map(finish).collect()
        } else {
            parts.iter_mut().for_each(|(_, outputs, probes)| outputs.extend(probes.iter().map(|probe| probe.1)));
            let mut regions: Vec<_> = parts.into_iter().map(|(b, outputs, _)| b.finish(&outputs)).collect();
            if !slots.is_empty() {
                let trips = trip_count(self.source, node).unwrap_or(1) as usize;
                let initial = self.initial(&regions[1].types(&regions[1].outputs()[count..]), trips);
                types.extend(self.b.types(&initial));
                operands.insert_from_slice(count, &initial);
                regions = regions.iter().zip([false, true]).map(|it| self.carrying(it, count, &types)).collect();
            }
            regions
        };
        let results = self.b.node(node.op.clone(), &operands, &types, regions, node.attributes);
        node.results.iter().zip(results.iter()).for_each(|(old, new)| annotate(&mut self.b, new, self.source[old]));
        self.probes.extend(slots.into_iter().zip(results.iter().skip(count)));
        results.iter().take(count).collect()
    }

    /// What a loop starts with for probes of these types, and then a counter.
    fn initial(&mut self, types: &[Type], trips: usize) -> ValueList {
        let mut initial = ValueList::new();
        for &ty in types {
            initial.push(match self.task.goal {
                Goal::Observe { extremes: true } => {
                    self.b.constant(Literal::from_floats(SCALE, [f64::INFINITY, f64::NEG_INFINITY]), ty)
                }
                Goal::Observe { .. } => self.b.fill_float(0.0, ty.with_shape(&[&[trips], ty.shape()].concat())),
                _ => self.b.fill_float(0.0, ty),
            });
        }
        initial.push(self.b.fill_integer(0, Type::scalar(ElementType::I32)));
        initial
    }

    /// A region of a loop that carried `count` values, and now carries all of `types`.
    fn carrying(&self, (region, is_body): (&Region, bool), count: usize, types: &[Type]) -> Region {
        let mut b = self.b.inner();
        let copy = |b: &mut Builder, &old: &Value| b.copy(region, region.definition(old), &[], Vec::new()).get(0);
        let mut own: ValueList = region.parameters()[..count].iter().map(|old| copy(&mut b, old)).collect();
        let state: ValueList = types[count..].iter().map(|&ty| b.parameter(ty)).collect();
        own.extend(region.parameters()[count..].iter().map(|old| copy(&mut b, old)));
        let mut outputs = b.splice(region, &own);
        if is_body {
            let trip = state[state.len() - 1];
            for (output, &earlier) in outputs[count..].iter_mut().zip(&state) {
                *output = merge(&mut b, self.task.goal, earlier, *output, trip);
            }
            outputs.push(with_number(&mut b, Add, trip, 1.0));
        }
        b.finish(&outputs)
    }
}

/// The measurement of the `earlier` trips of a loop together with that of this `trip`.
fn merge(b: &mut Builder, goal: Goal, earlier: Value, value: Value, trip: Value) -> Value {
    match goal {
        Goal::Observe { extremes: true } => {
            let ends = [(Minimum, 0), (Maximum, 1)].map(|(op, at)| {
                let both = b.binary(op, earlier, value);
                b.slice(both, &[at], &[1])
            });
            b.concatenate(&ends, 0)
        }
        Goal::Observe { .. } => {
            let shape = [&[1], b.ty(value).shape()].concat();
            let mut starts = vec![b.fill_integer(0, b.ty(trip)); shape.len()];
            starts[0] = trip;
            let update = b.reshape(value, &shape);
            b.dynamic_update_slice(earlier, update, &starts)
        }
        _ => b.binary(Add, earlier, value),
    }
}

/// All of `value` combined by `op`, as a vector of one element.
fn total(b: &mut Builder, op: BinaryOp, value: Value) -> Value {
    let scalar = b.reduce(op, value, &Shape::from_iter(0..b.ty(value).rank()));
    b.reshape(scalar, &[1])
}
