//! The code for one element of a value, from the elements of its operands that it needs.

use rustc_hash::FxHashMap;
use shardwright_graph::{ElementType, Indexing, Node, Op, PadDim, Region, Value};

use super::element::Scalar;
use super::writer::{Index, Writer, scaled};

impl Writer<'_> {
    /// The element of `value` at an index within its shape.
    pub fn value(&mut self, value: Value, at: &Index) -> Option<Scalar> {
        let ty = self.region.ty(value);
        let at = if ty.rank() == 0 { &Index::scalar() } else { at };
        if ty.elements() == 0 {
            return Scalar::zero(ty.element());
        } else if let Some(known) = self.recall(value, at) {
            return Some(known);
        }
        let scalar = match self.stored.get(&value) {
            Some(&place) => self.access(place, ty.element(), at).and_then(|element| self.variable(&element))?,
            None => self.compute(value, at)?,
        };
        self.remember(value, at, &scalar);
        Some(scalar)
    }

    pub fn value_at(&mut self, value: Value, dims: Vec<String>) -> Option<Scalar> {
        self.value(value, &Index::from_dims(dims, self.region.ty(value).shape()))
    }

    /// The element at `dims` of `value` with the padding `pads` of `fill`.
    pub fn padded(&mut self, value: Value, pads: &[PadDim], dims: &[String], fill: &Scalar) -> Option<Scalar> {
        let (mut tests, mut inner) = (Vec::new(), Vec::new());
        for ((pad, dim), &size) in pads.iter().zip(dims).zip(self.region.ty(value).shape()) {
            let step = pad.interior.checked_add(1)?;
            let at = self.index(if pad.low == 0 { dim.clone() } else { format!("{dim} - {}", pad.low) });
            if *pad != PadDim::NONE {
                tests.push(format!("{at} >= 0 && {at} < {}", size.checked_mul(step)?));
            }
            tests.extend((step > 1).then(|| format!("{at} % {step} == 0")));
            inner.push(if step > 1 { format!("({at} / {step})") } else { at });
        }
        if tests.is_empty() {
            return self.value_at(value, inner)?.convert(fill.element);
        }
        let result = [self.variable(fill)?];
        self.block(&format!("if ({})", tests.join(" && ")), |w| {
            w.value_at(value, inner).and_then(|element| w.assign(&result, &[element]))
        })?;
        result.into_iter().next()
    }

    /// The element `at` of a block of shape `part` in a tensor of shape `whole`, which begins at `starts` if it can.
    pub fn in_block(&mut self, starts: &[Value], [whole, part]: [&[usize]; 2], at: &Index) -> Option<Index> {
        let mut dims = at.dims.clone();
        for (dim, &start) in starts.iter().enumerate().filter(|&(dim, _)| whole[dim] > part[dim]) {
            let start = self.value(start, at)?.text;
            dims[dim] = self.index(format!("clamp_start({start}, {}) + {}", whole[dim] - part[dim], dims[dim]));
        }
        Some(Index::from_dims(dims, whole))
    }

    /// The element of a gather's or scatter's operand that goes with the element `at` of its windows, and the tests
    /// that say whether the window lay within the operand before it was clamped.
    pub fn in_operand(
        &mut self,
        indexing: &Indexing,
        indices: Value,
        [operand, windows]: [&[usize]; 2],
        at: &Index,
    ) -> Option<(Index, Vec<String>)> {
        let mut vector = vec!["0".to_string(); self.region.ty(indices).rank()];
        indexing.index_dims(windows.len()).for_each(|(own, dim)| vector[dim] = at.dims[own].clone());
        let within = |dim: Option<usize>| dim.map_or("0".into(), |dim| at.dims[dim].clone());
        let mut dims: Vec<String> = indexing.window_dim_of_operand(operand.len()).map(within).collect();
        for (&dim, &index_dim) in indexing.operand_batch_dims.iter().zip(indexing.index_batch_dims.iter()) {
            dims[dim] = vector[index_dim].clone();
        }
        let (sizes, mut tests) = (indexing.window_sizes(operand, windows), Vec::new());
        for (component, &dim) in indexing.index_map.iter().enumerate() {
            if let Some(slot) = vector.get_mut(indexing.index_vector_dim) {
                *slot = component.to_string();
            }
            let (start, last) = (self.value_at(indices, vector.clone())?.text, operand[dim].saturating_sub(sizes[dim]));
            tests.push(format!("is_start({start}, {last})"));
            dims[dim] = self.index(format!("clamp_start({start}, {last}) + {}", dims[dim]));
        }
        Some((Index::from_dims(dims, operand), tests))
    }

    /// The outputs of `region`, which is straight-line code on scalars, each in a variable of its own.
    pub fn call(&mut self, region: &Region, arguments: &[Scalar]) -> Option<Vec<Scalar>> {
        let mut scalars = FxHashMap::default();
        for (&parameter, argument) in region.parameters().iter().zip(arguments) {
            scalars.insert(parameter, argument.convert(region.ty(parameter).element())?);
        }
        for (_, node) in region.nodes().filter(|(_, node)| node.op != Op::Parameter) {
            let [ty] = *region.result_types(node) else { return None };
            let operands: Vec<_> = node.operands.iter().map(|it| scalars.get(it).cloned()).collect::<Option<_>>()?;
            let scalar = match &node.op {
                _ if ty.elements() != 1 => return None,
                Op::Constant(literal) => Scalar::constant(literal, ty.element())?,
                Op::Reshape | Op::Broadcast(_) | Op::ShardingConstraint => operands[0].clone(),
                op => Scalar::apply(op, &operands, ty.element())?,
            };
            scalars.insert(node.result(), self.variable(&scalar)?);
        }
        region.outputs().iter().map(|output| self.variable(scalars.get(output)?)).collect()
    }

    fn compute(&mut self, value: Value, at: &Index) -> Option<Scalar> {
        let region = self.region;
        let (node, ty) = (region.definition(value), region.ty(value));
        let (x, element) = (node.operands.as_slice(), ty.element());
        let shape = |at: usize| region.ty(x[at]).shape();
        let number = |text: String| Scalar { text: format!("i64({text})"), element: ElementType::I64 }.convert(element);
        let scalar = match &node.op {
            Op::Constant(literal) => Scalar::constant(literal, element)?,
            Op::Iota(dim) => number(at.dims[*dim].clone())?,
            Op::PartitionId => number("id".into())?,
            Op::AxisIndex(axes) => number(axes.iter().fold("0".into(), |major, axis| {
                format!("({major}) * {0} + position / {1} % {0}", axis.size, axis.stride)
            }))?,
            Op::Reduce(..) | Op::ReduceWindow(..) | Op::Dot(_) | Op::Convolution(_) => {
                let results = self.fold(node, at)?;
                node.results.iter().zip(&results).for_each(|(result, scalar)| self.remember(result, at, scalar));
                return results.into_iter().nth(region.result_number(value));
            }
            op if op.is_elementwise() || *op == Op::BitcastConvert && shape(0) == ty.shape() => {
                let operands: Vec<_> = x.iter().map(|&operand| self.value(operand, at)).collect::<Option<_>>()?;
                match &*node.regions {
                    [function] => return self.call(function, &operands)?.pop(),
                    _ => Scalar::apply(op, &operands, element)?,
                }
            }
            _ => return self.moved(node, at),
        };
        self.variable(&scalar)
    }

    /// The element of an op that only moves elements.
    fn moved(&mut self, node: &Node, at: &Index) -> Option<Scalar> {
        let (&source, rest) = node.operands.split_first()?;
        let (from, to) = (self.region.ty(source).shape(), self.region.ty(node.results.iter().next()?).shape());
        let mut dims = at.dims.clone();
        let at = match &node.op {
            Op::ShardingConstraint | Op::PropagationBarrier(_) => at.clone(),
            Op::Reshape => Index::from_flat(&self.index(at.flat.clone()), from),
            Op::Broadcast(map) => {
                let dim = |(&dim, &size): (&usize, &usize)| if size == 1 { "0".into() } else { dims[dim].clone() };
                Index::from_dims(map.iter().zip(from).map(dim).collect(), from)
            }
            Op::Transpose(map) => {
                map.iter().zip(&at.dims).for_each(|(&dim, own)| dims[dim] = own.clone());
                Index::from_dims(dims, from)
            }
            Op::Reverse(reversed) => {
                reversed.iter().for_each(|&dim| dims[dim] = format!("({} - {})", from[dim] - 1, dims[dim]));
                Index::from_dims(dims, from)
            }
            Op::Slice(slices) => {
                for (dim, slice) in dims.iter_mut().zip(slices.iter()).filter(|(_, it)| it.start > 0 || it.stride > 1) {
                    *dim = format!("({} + {})", slice.start, scaled(dim, slice.stride));
                }
                Index::from_dims(dims, from)
            }
            Op::DynamicSlice => self.in_block(rest, [from, to], at)?,
            Op::Gather(indexing) => self.in_operand(indexing, rest[0], [from, to], at)?.0,
            Op::Pad(pads) => return self.value(rest[0], at).and_then(|fill| self.padded(source, pads, &dims, &fill)),
            Op::Concatenate(dim) => return self.concatenated(&node.operands, *dim, at),
            _ => return None,
        };
        self.value(source, &at)
    }

    fn concatenated(&mut self, parts: &[Value], dim: usize, at: &Index) -> Option<Scalar> {
        let result = [self.variable(&Scalar::zero(self.region.ty(parts[0]).element())?)?];
        let (along, mut start) = (self.index(at.dims[dim].clone()), 0);
        for &part in parts {
            let (end, mut dims) = (start + self.region.ty(part).shape()[dim], at.dims.clone());
            dims[dim] = if start == 0 { along.clone() } else { format!("({along} - {start})") };
            self.block(&format!("if ({along} >= {start} && {along} < {end})"), |w| {
                w.value_at(part, dims).and_then(|element| w.assign(&result, &[element]))
            })?;
            start = end;
        }
        result.into_iter().next()
    }
}
