//! Ops that have no rule of their own, written in ops that do. Only the backward pass uses these forms.

use shardwright_graph::*;

/// A region that equals `node`, if that is the way to differentiate it in the operands `active`.
pub(super) fn decompose(source: &Region, node: &Node, active: &[usize]) -> Option<Region> {
    use BinaryOp::{Add, Maximum, Minimum};
    let is_plain = |dim: &WindowDim| dim.dilation == 1 && dim.padding.interior == 0;
    let expand: &dyn Fn(&mut Builder, &[Value]) -> Option<ValueList> = match node.op {
        _ if node.has_effects() => return None,
        Op::Composite(_) => return Some(node.regions[0].clone()),
        Op::Map => &|b, operands| lift(b, &node.regions[0], operands),
        Op::Reduce(_, Combiner::Binary(Add | Maximum | Minimum)) | Op::ReduceWindow(_, Combiner::Binary(Add))
            if active == [0] =>
        {
            return None;
        }
        Op::ReduceWindow(window, Combiner::Binary(Maximum | Minimum))
            if active == [0] && window.iter().all(is_plain) =>
        {
            return None;
        }
        Op::Reduce(dims, combiner) => &move |b, operands| Reduction { node, combiner }.tree(b, operands, &dims),
        Op::ReduceWindow(window, combiner) => {
            &move |b, operands| Reduction { node, combiner }.windows(b, operands, &window)
        }
        _ => return None,
    };
    let mut b = Builder::new();
    b.origin = node.origin;
    let mut operands: ValueList = node.operands.iter().map(|&operand| b.parameter(source.ty(operand))).collect();
    if node.op != Op::Map {
        // A reduction may accumulate in a wider type than its operands have.
        for (operand, result) in operands.iter_mut().zip(node.results.iter().cycle()) {
            *operand = b.convert(*operand, source.ty(result).element());
        }
    }
    let outputs = expand(&mut b, &operands)?;
    Some(b.finish(&outputs))
}

/// Applies a `region` on scalars to each element of `arguments`, if all its ops are elementwise.
fn lift(b: &mut Builder, region: &Region, arguments: &[Value]) -> Option<ValueList> {
    let shape = b.ty(*arguments.first()?).shape();
    let mut map = ValueMap::new();
    for (_, node) in region.nodes() {
        let result = node.results.iter().next().filter(|&result| region.ty(result).rank() == 0)?;
        let (ty, operands) = (region.ty(result).with_shape(shape), map.all(&node.operands));
        map[result] = match &node.op {
            Op::Parameter => arguments[region.parameter_number(result)?],
            Op::Constant(literal) => b.fill(literal.clone(), ty),
            Op::Broadcast(_) | Op::Reshape => operands[0],
            op if op.is_elementwise() => {
                b.node(op.clone(), &operands, &[ty], node.regions.to_vec(), node.attributes).get(0)
            }
            _ => return None,
        };
    }
    Some(map.all(region.outputs()))
}

struct Reduction<'a> {
    node: &'a Node,
    combiner: Combiner,
}

impl Reduction<'_> {
    /// A reduction that halves each dimension until one element is left.
    fn tree(&self, b: &mut Builder, operands: &[Value], dims: &[usize]) -> Option<ValueList> {
        let (values, initial) = operands.split_at(operands.len() / 2);
        let (shape, mut values) = (b.ty(values[0]).shape(), ValueList::from_slice(values));
        for &dim in dims {
            let mut size = Some(shape[dim]).filter(|&size| size > 0)?;
            while size > 1 {
                let half = size / 2;
                let [left, right] = [0, 1].map(|start| slices(b, &values, dim, SliceDim { start, stride: 2 }, half));
                let mut joined = self.combine(b, &left, &right)?;
                if size % 2 == 1 {
                    let rest = slices(b, &values, dim, SliceDim { start: size - 1, stride: 1 }, 1);
                    joined.iter_mut().zip(rest).for_each(|(value, rest)| *value = b.concatenate(&[*value, rest], dim));
                }
                (values, size) = (joined, size - half);
            }
        }
        let kept: Shape = (0..shape.len()).filter(|dim| !dims.contains(dim)).map(|dim| shape[dim]).collect();
        let values: ValueList = values.iter().map(|&value| b.reshape(value, &kept)).collect();
        self.start_from(b, initial, &values)
    }

    /// Windows, one dimension at a time, from runs whose lengths are powers of two.
    fn windows(&self, b: &mut Builder, operands: &[Value], window: &[WindowDim]) -> Option<ValueList> {
        let (values, initial) = operands.split_at(operands.len() / 2);
        let (shape, padding) = (b.ty(values[0]).shape(), window.iter().map(|dim| dim.padding).collect::<Vec<_>>());
        let mut runs: ValueList =
            values.iter().zip(initial).map(|(&value, &edge)| b.pad(value, edge, &padding)).collect();
        for (dim, along) in window.iter().enumerate() {
            let (mut total, mut covered, mut length) = (None::<ValueList>, 0, 1);
            loop {
                if along.size & length != 0 {
                    let first = SliceDim { start: covered * along.dilation, stride: along.stride };
                    let part = slices(b, &runs, dim, first, along.count(shape[dim]));
                    total = Some(if let Some(total) = total { self.combine(b, &total, &part)? } else { part });
                    covered += length;
                }
                if covered == along.size {
                    break;
                }
                let (shift, size) = (length * along.dilation, b.ty(runs[0]).shape()[dim]);
                let [left, right] =
                    [0, shift].map(|start| slices(b, &runs, dim, SliceDim { start, stride: 1 }, size - shift));
                (runs, length) = (self.combine(b, &left, &right)?, 2 * length);
            }
            runs = total?;
        }
        self.start_from(b, initial, &runs)
    }

    fn start_from(&self, b: &mut Builder, initial: &[Value], values: &[Value]) -> Option<ValueList> {
        let shape = b.ty(values[0]).shape();
        let initial: ValueList = initial.iter().map(|&value| b.broadcast(value, shape, &[])).collect();
        self.combine(b, &initial, values)
    }

    fn combine(&self, b: &mut Builder, left: &[Value], right: &[Value]) -> Option<ValueList> {
        match self.combiner {
            Combiner::Binary(op) => Some(ValueList::from_slice(&[b.binary(op, left[0], right[0])])),
            Combiner::Replace => Some(right.into()),
            Combiner::Region => lift(b, self.node.regions.last()?, &[left, right].concat()),
        }
    }
}

fn slices(b: &mut Builder, values: &[Value], dim: usize, slice: SliceDim, size: usize) -> ValueList {
    values.iter().map(|&value| b.slice_dim(value, dim, slice, size)).collect()
}
