//! The stages of the ops that no loop takes in.

use shardwright_graph::{Combiner, Convolution, Dot, Node, Op, PadDim, Shape, Value};

use super::access::{Access, Affine, Space};
use super::expression::Expression;
use super::simplify::is_in_lanes;
use super::{Compiler, Failure, Root, Stage};
use crate::cpu::fused::View;
use crate::cpu::indexed::{Direction, Indexed};
use crate::cpu::lanes;
use crate::cpu::offsets::Steps;
use crate::cpu::ordered::{Scan, Sort};
use crate::cpu::product::{Factor, Product, sum_type};

impl Compiler<'_> {
    /// Adds the stages that store `value`, and gives its buffer.
    pub(super) fn add_anchor(&mut self, value: Value) -> Result<usize, Failure> {
        let (region, node) = (self.region, self.region.definition(value));
        let (ty, operands) = (region.ty(value), &node.operands);
        let is_product = || {
            sum_type(region.ty(operands[0]).element()) == Some(ty.element())
                && region.ty(operands[1]).element() == region.ty(operands[0]).element()
        };
        let buffer = match node.op {
            Op::Sort { dimension, .. } if node.regions.is_empty() => return self.sort(node, dimension, value),
            Op::TopK if operands.len() == 3 => return self.sort(node, ty.rank() - 1, value),
            Op::ReduceWindow(window, Combiner::Binary(op))
                if window.is_empty() && operands.len() == 1 && ty.rank() > 0 =>
            {
                let (buffer, accumulate) =
                    (self.destination(value), Scan::step(op, ty.element()).ok_or(Failure::Unsupported)?);
                self.copy(&[(operands[0], buffer)])?;
                self.stages.push(Stage::Scan(Scan { buffer, ty, accumulate }));
                return Ok(buffer);
            }
            _ if node.results.len() != 1 => return Err(Failure::Unsupported),
            Op::Reduce(..) | Op::ReduceWindow(..) if is_in_lanes(region, node) => return self.reduce(node),
            Op::Dot(dot) if is_product() => return self.dot(node, &dot),
            Op::Convolution(convolution) if is_product() => return self.convolve(node, &convolution),
            Op::Scatter(..) if region.definition(operands[0]).op == Op::Convert => {
                let buffer = self.allocate(ty);
                self.copy(&[(operands[0], buffer)]).map(|()| buffer)?
            }
            Op::DynamicUpdateSlice | Op::Scatter(..) => self.outputs[value].ok_or(Failure::Unsupported)?,
            _ => self.destination(value),
        };
        match node.op {
            Op::Pad(ref dims) => self.pad(node, dims, buffer)?,
            Op::Concatenate(dim) => {
                let mut start = 0;
                for &part in operands {
                    self.place(part, buffer, ty.shape(), &|_, mut indices| {
                        indices[dim].constant += start;
                        Ok(indices)
                    })?;
                    start += region.ty(part).shape()[dim] as isize;
                }
            }
            Op::DynamicUpdateSlice => self.place(operands[1], buffer, ty.shape(), &|expression, indices| {
                let room = |dim: usize| ty.shape()[dim] - region.ty(operands[1]).shape()[dim];
                (0..ty.rank())
                    .map(|dim| Ok(expression.start(operands[2 + dim], room(dim))?.plus(&indices[dim])))
                    .collect()
            })?,
            Op::Gather(indexing) => {
                let buffers = [self.store(operands[0])?, self.store(operands[1])?, buffer];
                let types = [region.ty(operands[0]), region.ty(operands[1]), ty];
                self.stages.push(Stage::Indexed(Indexed::new(&indexing, buffers, types, Direction::Gather)));
            }
            Op::Scatter(indexing, combiner) => {
                let combine = match combiner {
                    Combiner::Replace => None,
                    Combiner::Binary(op) => {
                        Some(lanes::reducer(op, ty.element()).ok_or(Failure::Unsupported)?.accumulate)
                    }
                    Combiner::Region => return Err(Failure::Unsupported),
                };
                let (buffers, types) = (
                    [buffer, self.store(operands[1])?, self.store(operands[2])?],
                    [0, 1, 2].map(|at| region.ty(operands[at])),
                );
                self.stages.push(Stage::Indexed(Indexed::new(&indexing, buffers, types, Direction::Scatter(combine))));
            }
            _ => return Err(Failure::Unsupported),
        }
        Ok(buffer)
    }

    /// Adds a loop that writes each element of `part` to the index that `position` gives it in a tensor of `shape`.
    fn place(
        &mut self,
        part: Value,
        buffer: usize,
        shape: &[usize],
        position: &dyn Fn(&mut Expression, Access) -> Result<Access, Failure>,
    ) -> Result<(), Failure> {
        self.add_loop(self.region.ty(part).shape(), None, &|expression, access| {
            let place = Affine::flat(&position(expression, access.clone())?, shape);
            Ok(vec![Root { value: part, access, buffer, place }])
        })
    }

    /// Stores all results of a sort by keys, and gives the buffer of `value`.
    fn sort(&mut self, node: &Node, dimension: usize, value: Value) -> Result<usize, Failure> {
        let (keys, mut tensors) = ((self.store(node.operands[0])?, self.region.ty(node.operands[0])), Vec::new());
        for (&operand, result) in node.operands[1..].iter().zip(node.results.iter()) {
            let (before, after) = (self.store(operand)?, self.destination(result));
            tensors.push((before, after, self.region.ty(result).element()));
            self.homes[result] = Some(after);
        }
        self.stages.push(Stage::Sort(Sort {
            keys,
            dimension,
            kept: self.region.ty(value).shape()[dimension],
            tensors,
        }));
        self.homes[value].ok_or(Failure::Unsupported)
    }

    fn pad(&mut self, node: &Node, dims: &[PadDim], buffer: usize) -> Result<(), Failure> {
        let (before, shape) = (self.region.ty(node.operands[0]).shape(), self.region.ty(node.result()).shape());
        // The operand's elements that negative edges leave: the first, its place, and their number.
        let kept = |dim: usize| {
            let (low, step) = (dims[dim].low as isize, dims[dim].interior as isize + 1);
            let first = ((-low).max(0) + step - 1) / step;
            let end = ((shape[dim] as isize - low + step - 1).div_euclid(step)).min(before[dim] as isize);
            (first, low + first * step, (end - first).max(0) as usize)
        };
        let kept: Vec<_> = (0..shape.len()).map(kept).collect();
        let counts: Shape = kept.iter().map(|&(.., count)| count).collect();
        let mut fill = |starts: &[usize], sizes: &[usize]| {
            self.add_loop(sizes, None, &|_, indices| {
                let indices: Access =
                    indices.iter().zip(starts).map(|(index, &start)| index.scaled(1, start as isize)).collect();
                Ok(vec![Root {
                    value: node.operands[1],
                    access: Access::new(),
                    buffer,
                    place: Affine::flat(&indices, shape),
                }])
            })
        };
        let zeros = vec![0; shape.len()];
        if counts.contains(&0) || dims.iter().any(|dim| dim.interior > 0) {
            fill(&zeros, shape)?;
        } else {
            for (dim, &(_, start, count)) in kept.iter().enumerate() {
                for edge in
                    [0..start as usize, start as usize + count..shape[dim]].into_iter().filter(|edge| !edge.is_empty())
                {
                    let (mut starts, mut sizes) = (zeros.clone(), shape.to_vec());
                    (starts[dim], sizes[dim]) = (edge.start, edge.len());
                    fill(&starts, &sizes)?;
                }
            }
        }
        if counts.contains(&0) {
            return Ok(());
        }
        self.add_loop(&counts, None, &|_, indices| {
            let access = indices.iter().zip(&kept).map(|(index, &(first, ..))| index.scaled(1, first)).collect();
            let to: Access =
                (0..shape.len()).map(|dim| indices[dim].scaled(dims[dim].interior as isize + 1, kept[dim].1)).collect();
            Ok(vec![Root { value: node.operands[0], access, buffer, place: Affine::flat(&to, shape) }])
        })
    }

    fn reduce(&mut self, node: &Node) -> Result<usize, Failure> {
        let (value, ty) = (node.operands[0], self.region.ty(node.result()));
        let (Op::Reduce(_, Combiner::Binary(op)) | Op::ReduceWindow(_, Combiner::Binary(op))) = node.op else {
            return Err(Failure::Unsupported);
        };
        let (reducer, buffer) = (lanes::reducer(op, ty.element()), self.allocate(ty));
        let root = |access: Access, kept: Access| {
            Ok(vec![Root { value, access, buffer, place: Affine::flat(&kept, ty.shape()) }])
        };
        match node.op {
            Op::ReduceWindow(window, _) if ty.rank() > 0 => {
                // The result's last dimension stays last, so that whole rows are combined.
                let (rank, last) = (ty.rank(), ty.rank() - 1);
                let shape: Shape = ty.shape()[..last]
                    .iter()
                    .copied()
                    .chain(window.iter().map(|it| it.size))
                    .chain([ty.shape()[last]])
                    .collect();
                self.add_loop(&shape, reducer, &|_, indices| {
                    let kept: Access = indices[..last].iter().chain([&indices[last + rank]]).cloned().collect();
                    let index = |dim: usize| {
                        kept[dim]
                            .scaled(window[dim].stride as isize, 0)
                            .plus(&indices[last + dim].scaled(window[dim].dilation as isize, 0))
                    };
                    root((0..rank).map(index).collect(), kept)
                })?;
            }
            Op::Reduce(dims, _) => self.add_loop(self.region.ty(value).shape(), reducer, &|_, indices| {
                root(
                    indices.clone(),
                    (0..indices.len()).filter(|dim| !dims.contains(dim)).map(|dim| indices[dim].clone()).collect(),
                )
            })?,
            _ => return Err(Failure::Unsupported),
        }
        Ok(buffer)
    }

    /// The operand of a product where it lies, or else where it is stored first.
    fn operand(&mut self, value: Value) -> Result<View, Failure> {
        let space = Space::new(self.region.ty(value).shape());
        let view = |this: &mut Self| Expression::new(this, space.sizes()).stored_view(value, space.indices());
        match view(self) {
            Some(view) => Ok(view),
            None => self.store(value).and_then(|_| view(self).ok_or(Failure::Unsupported)),
        }
    }

    fn dot(&mut self, node: &Node, dot: &Dot) -> Result<usize, Failure> {
        let (views, mut free) = ([self.operand(node.operands[0])?, self.operand(node.operands[1])?], [1; 2]);
        let factors = [0, 1].map(|side| {
            let (view, shape) = (&views[side], self.region.ty(node.operands[side]).shape());
            let steps = |dims: &mut dyn Iterator<Item = usize>| -> Steps {
                dims.map(|dim| (shape[dim], view.strides[dim])).collect()
            };
            free[side] = dot.free_dims(side, shape.len()).map(|dim| shape[dim]).product();
            let [batch, terms] = [dot.batch, dot.contracting].map(|dims| steps(&mut dims[side].iter().copied()));
            Factor {
                buffer: view.buffer,
                base: view.base,
                steps: [batch, steps(&mut dot.free_dims(side, shape.len())), terms],
            }
        });
        Ok(self.multiply(node, factors, [free[0] * free[1], free[1]]))
    }

    /// A matrix for each group, with a window in each row, times the kernel.
    fn convolve(&mut self, node: &Node, convolution: &Convolution) -> Result<usize, Failure> {
        let (input, kernel) = (self.operand(node.operands[0])?, self.operand(node.operands[1])?);
        let [images, weights, result] =
            [node.operands[0], node.operands[1], node.result()].map(|value| self.region.ty(value).shape());
        let (by_feature, features) = (convolution.feature_groups(images, weights), result[result.len() - 1]);
        let ([batch, feature], [outputs, inputs]) =
            ([0, 1].map(|at| convolution.input[at]), [0, 1].map(|at| convolution.kernel[at]));
        let by_batch = images[batch] / result[0];
        let own = features / (by_feature * by_batch);
        let groups = vec![
            (by_batch, input.strides[batch] * result[0] as isize),
            (by_feature, input.strides[feature] * weights[inputs] as isize),
        ];
        let (mut rows, mut windows, mut taps, mut base) =
            (vec![(result[0], input.strides[batch])], Steps::new(), Steps::new(), input.base);
        for (at, window) in convolution.window.iter().enumerate() {
            let stride = input.strides[convolution.input[2 + at]];
            let step = stride * window.dilation as isize;
            rows.push((result[1 + at], stride * window.stride as isize));
            windows.push((window.size, if window.reversed { -step } else { step }));
            base += if window.reversed { step * (window.size as isize - 1) } else { 0 };
            taps.push((window.size, kernel.strides[convolution.kernel[2 + at]]));
        }
        // The terms run along whichever of the features and the windows are adjacent in the input.
        let at = if input.strides[feature] == 1 { windows.len() } else { 0 };
        windows.insert(at, (weights[inputs], input.strides[feature]));
        taps.insert(at, (weights[inputs], kernel.strides[inputs]));
        let steps = [
            vec![(by_feature * by_batch, kernel.strides[outputs] * own as isize)],
            vec![(own, kernel.strides[outputs])],
            taps,
        ];
        let factors = [
            Factor { buffer: input.buffer, base, steps: [groups, rows, windows] },
            Factor { buffer: kernel.buffer, base: kernel.base, steps },
        ];
        Ok(self.multiply(node, factors, [own, features]))
    }

    fn multiply(&mut self, node: &Node, factors: [Factor; 2], apart: [usize; 2]) -> usize {
        let buffer = self.outputs[node.result()]
            .or_else(|| self.output_over(node.result()))
            .unwrap_or_else(|| self.destination(node.result()));
        let product = Product::new(self.region.ty(node.operands[0]).element(), factors, buffer, apart);
        self.stages.push(Stage::Product(Box::new(product)));
        buffer
    }

    /// The kernel's only output, if it is like `value` and follows from it element by element, and so can replace it.
    fn output_over(&self, value: Value) -> Option<usize> {
        let (region, &[output]) = (self.region, self.region.outputs()) else { return None };
        let mut pending = vec![value];
        let mut seen = Vec::new();
        while let Some(next) = pending.pop() {
            for (user, _) in region.users(next) {
                (region[user].op.is_elementwise() || region[user].op == Op::Reshape).then_some(())?;
                if !seen.contains(&user) {
                    seen.push(user);
                    pending.push(region[user].result());
                }
            }
        }
        let [own, other] = [value, output].map(|value| region.ty(value));
        self.outputs[output]
            .filter(|_| (own.elements(), own.element().width()) == (other.elements(), other.element().width()))
    }
}
