//! Building regions, one node at a time.
//!
//! The shorthands infer result types and trust their operands; [`verify`](crate::verify()) checks a finished module.

use std::ops::Deref;

use cranelift_entity::PrimaryMap;
use petgraph::stable_graph::StableDiGraph;
use smallvec::smallvec;

use crate::*;

/// A region under construction. It dereferences to the nodes so far.
#[derive(Debug, Default)]
pub struct Builder {
    pub(crate) region: Region,
    /// The origin that new nodes get.
    pub origin: Origin,
}

impl Builder {
    /// An empty region.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty region with room for `nodes`.
    pub fn with_capacity(nodes: usize) -> Self {
        let (graph, values) = (StableDiGraph::with_capacity(nodes, 2 * nodes), PrimaryMap::with_capacity(nodes));
        Self { region: Region { graph, values, ..Region::default() }, origin: Origin::default() }
    }

    /// An empty region whose nodes get this builder's origin.
    pub fn inner(&self) -> Self {
        Self { origin: self.origin, ..Self::default() }
    }

    /// The finished region, which returns `outputs`.
    pub fn finish(mut self, outputs: &[Value]) -> Region {
        self.region.outputs = outputs.to_vec();
        self.region
    }

    /// Adds the next parameter. It may come after other nodes.
    pub fn parameter(&mut self, ty: Type) -> Value {
        let value = self.op(Op::Parameter, &[], ty);
        self.region.parameters.push(value);
        value
    }

    /// Changes the type of a parameter that nothing reads yet.
    pub fn retype_parameter(&mut self, parameter: Value, ty: Type) {
        debug_assert!(self.users(parameter).next().is_none());
        self.region.values[parameter].ty = ty;
    }

    /// Adds an op with one result.
    pub fn op(&mut self, op: Op, operands: &[Value], ty: Type) -> Value {
        self.node(op, operands, &[ty], Vec::new(), Attributes::EMPTY).get(0)
    }

    /// Adds any op.
    pub fn node(
        &mut self,
        op: Op,
        operands: &[Value],
        types: &[Type],
        regions: Vec<Region>,
        attributes: Attributes,
    ) -> Results {
        let Region { graph, values, last_effect, .. } = &mut self.region;
        let results = Results { start: values.len() as u32, end: (values.len() + types.len()) as u32 };
        let (regions, origin) = (regions.into_boxed_slice(), self.origin);
        let node = Node { op, operands: ValueList::from_slice(operands), results, regions, attributes, origin };
        let has_effects = node.has_effects();
        let id = graph.add_node(node);
        for (at, &operand) in operands.iter().enumerate() {
            graph.add_edge(values[operand].node, id, Edge::Operand(at as u32));
        }
        if has_effects && let Some(earlier) = last_effect.replace(id) {
            graph.add_edge(earlier, id, Edge::Effect);
        }
        for &ty in types {
            values.push(ValueInfo { ty, node: id, sharding: None, placement: Placement::default() });
        }
        results
    }

    /// Sets the sharding annotation of `value`.
    pub fn set_sharding(&mut self, value: Value, sharding: Option<Sharding>) {
        self.region.set_sharding(value, sharding);
    }

    /// Sets the placement of `value`.
    pub fn set_placement(&mut self, value: Value, placement: Placement) {
        self.region.set_placement(value, placement);
    }

    /// A constant.
    pub fn constant(&mut self, literal: Literal, ty: Type) -> Value {
        self.op(Op::Constant(literal), &[], ty)
    }

    /// A tensor of `ty` filled with the one element of `literal`: a scalar constant, broadcast.
    pub fn fill(&mut self, literal: Literal, ty: Type) -> Value {
        let scalar = self.constant(literal, ty.with_shape(&[]));
        self.broadcast(scalar, ty.shape(), &[])
    }

    /// A tensor of `ty` filled with a whole number.
    pub fn fill_integer(&mut self, value: i128, ty: Type) -> Value {
        self.fill(Literal::from_integers(ty.element(), [value]), ty)
    }

    /// A tensor of `ty` filled with a real number.
    pub fn fill_float(&mut self, value: f64, ty: Type) -> Value {
        self.fill(Literal::from_floats(ty.element(), [value]), ty)
    }

    /// An elementwise function of one operand.
    pub fn unary(&mut self, op: UnaryOp, operand: Value) -> Value {
        let ty = self.ty(operand);
        let ty = match op {
            UnaryOp::IsFinite => ty.with_element(ElementType::Bool),
            UnaryOp::Abs | UnaryOp::Real | UnaryOp::Imag => ty.with_element(ty.element().real()),
            _ => ty,
        };
        self.op(Op::Unary(op), &[operand], ty)
    }

    /// An elementwise function of two operands of one type.
    pub fn binary(&mut self, op: BinaryOp, lhs: Value, rhs: Value) -> Value {
        let ty = self.ty(lhs);
        let complex = ty.element().complex().filter(|_| op == BinaryOp::Complex);
        self.op(Op::Binary(op), &[lhs, rhs], complex.map_or(ty, |element| ty.with_element(element)))
    }

    /// An elementwise comparison.
    pub fn compare(&mut self, direction: Comparison, lhs: Value, rhs: Value) -> Value {
        self.op(
            Op::Compare { direction, total_order: false },
            &[lhs, rhs],
            self.ty(lhs).with_element(ElementType::Bool),
        )
    }

    /// An elementwise choice.
    pub fn select(&mut self, predicate: Value, on_true: Value, on_false: Value) -> Value {
        self.op(Op::Select, &[predicate, on_true, on_false], self.ty(on_true))
    }

    /// `operand` as `element`; itself if it already is.
    pub fn convert(&mut self, operand: Value, element: ElementType) -> Value {
        self.unless_same(Op::Convert, &[operand], self.ty(operand).with_element(element))
    }

    /// `operand` repeated to `shape`, where its dimensions become `dims`; itself if that changes nothing.
    pub fn broadcast(&mut self, operand: Value, shape: &[usize], dims: &[usize]) -> Value {
        let ty = self.ty(operand).with_shape(shape);
        if ty == self.ty(operand) && dims.is_sorted() {
            operand
        } else {
            self.op(Op::Broadcast(dims.into()), &[operand], ty)
        }
    }

    /// `operand` in `shape`; itself if it already is.
    pub fn reshape(&mut self, operand: Value, shape: &[usize]) -> Value {
        self.unless_same(Op::Reshape, &[operand], self.ty(operand).with_shape(shape))
    }

    /// `operand` with its dimensions in the order of `dims`; itself if they already are.
    pub fn transpose(&mut self, operand: Value, dims: &[usize]) -> Value {
        let ty = self.ty(operand);
        let shape: Shape = dims.iter().map(|&dim| ty.shape()[dim]).collect();
        if dims.is_sorted() { operand } else { self.op(Op::Transpose(dims.into()), &[operand], ty.with_shape(&shape)) }
    }

    /// The block of `shape` at `starts`; `operand` itself if that is all of it.
    pub fn slice(&mut self, operand: Value, starts: &[usize], shape: &[usize]) -> Value {
        let dims = starts.iter().map(|&start| SliceDim { start, stride: 1 }).collect();
        self.unless_same(Op::Slice(dims), &[operand], self.ty(operand).with_shape(shape))
    }

    /// `size` elements of one dimension, `slice.stride` apart; `operand` itself if that is all of it.
    pub fn slice_dim(&mut self, operand: Value, dimension: usize, slice: SliceDim, size: usize) -> Value {
        let ty = self.ty(operand);
        let dims = (0..ty.rank()).map(|dim| if dim == dimension { slice } else { SliceDim::WHOLE }).collect();
        self.unless_same(Op::Slice(dims), &[operand], ty.with_size(dimension, size))
    }

    /// `operand` padded with the scalar `value`; itself if there is no padding.
    pub fn pad(&mut self, operand: Value, value: Value, dims: &[PadDim]) -> Value {
        if dims.iter().all(|&dim| dim == PadDim::NONE) {
            return operand;
        }
        let ty = self.ty(operand);
        let shape: Shape = dims.iter().zip(ty.shape()).map(|(dim, &size)| dim.padded(size).unwrap_or(0)).collect();
        self.op(Op::Pad(dims.into()), &[operand, value], ty.with_shape(&shape))
    }

    /// `operand` with zeros after it, up to a whole number of tiles in `layout`; itself if it has no need of them.
    pub fn pad_to_tiles(&mut self, operand: Value, layout: Layout) -> Value {
        let ty = self.ty(operand);
        if layout.divides(ty.shape()) {
            return operand;
        }
        let sizes = layout.padded_type(ty).shape().iter().zip(ty.shape());
        let dims: Vec<_> =
            sizes.map(|(padded, size)| PadDim { high: (padded - size) as i64, ..PadDim::NONE }).collect();
        let zero = self.fill_integer(0, ty.with_shape(&[]));
        self.pad(operand, zero, &dims)
    }

    /// `operands` joined along `dimension`; the operand itself if there is just one.
    pub fn concatenate(&mut self, operands: &[Value], dimension: usize) -> Value {
        if let [only] = *operands {
            return only;
        }
        let size = operands.iter().map(|&operand| self.ty(operand).shape()[dimension]).sum();
        self.op(Op::Concatenate(dimension), operands, self.ty(operands[0]).with_size(dimension, size))
    }

    /// The block of `shape` at the scalar `starts`.
    pub fn dynamic_slice(&mut self, operand: Value, starts: &[Value], shape: &[usize]) -> Value {
        let mut operands: ValueList = smallvec![operand];
        operands.extend_from_slice(starts);
        self.unless_same(Op::DynamicSlice, &operands, self.ty(operand).with_shape(shape))
    }

    /// `operand` with `update` written at the scalar `starts`.
    pub fn dynamic_update_slice(&mut self, operand: Value, update: Value, starts: &[Value]) -> Value {
        let mut operands: ValueList = smallvec![operand, update];
        operands.extend_from_slice(starts);
        self.op(Op::DynamicUpdateSlice, &operands, self.ty(operand))
    }

    /// `operand` combined by `op` over the sorted `dims`, starting from the identity of `op`, or zero if it has none.
    pub fn reduce(&mut self, op: BinaryOp, operand: Value, dims: &[usize]) -> Value {
        let ty = self.ty(operand);
        let identity = Literal::identity(op, ty.element()).unwrap_or_else(|| Literal::from_integers(ty.element(), [0]));
        let initial = self.constant(identity, ty.with_shape(&[]));
        let shape: Shape = (0..ty.rank()).filter(|dim| !dims.contains(dim)).map(|dim| ty.shape()[dim]).collect();
        self.op(Op::Reduce(dims.into(), Combiner::Binary(op)), &[operand, initial], ty.with_shape(&shape))
    }

    /// A matrix product with results of `element`.
    pub fn dot(&mut self, dot: Dot, lhs: Value, rhs: Value, element: ElementType) -> Value {
        let shape = dot.result_shape(self.ty(lhs).shape(), self.ty(rhs).shape());
        self.op(Op::Dot(Intern::new(dot)), &[lhs, rhs], Type::new(&shape, element))
    }

    /// A collective among the devices that differ only along `axes`.
    pub fn collective(&mut self, kind: CollectiveKind, axes: Axes, operand: Value) -> Value {
        let (ty, members) = (self.ty(operand), axes.size());
        let mut shape = Shape::from_slice(ty.shape());
        match kind {
            CollectiveKind::AllGather(dim) => shape[dim] *= members,
            CollectiveKind::ReduceScatter(dim, _) => shape[dim] /= members,
            CollectiveKind::AllToAll { split, concat } => {
                shape[split] /= members;
                shape[concat] *= members;
            }
            CollectiveKind::AllReduce(_) | CollectiveKind::Broadcast | CollectiveKind::Permute(_) => {}
        }
        let collective = Intern::new(Collective { kind, groups: Groups::Axes(axes) });
        self.op(Op::Collective(collective), &[operand], ty.with_shape(&shape))
    }

    /// `operand` under a sharding constraint.
    pub fn constrain(&mut self, operand: Value, sharding: Sharding) -> Value {
        let result = self.op(Op::ShardingConstraint, &[operand], self.ty(operand));
        self.set_sharding(result, Some(sharding));
        result
    }

    /// Adds the next parameter: the handle of a variable that holds a tensor of `ty`.
    pub fn variable(&mut self, ty: Type) -> Value {
        self.parameter(ty.variable())
    }

    /// What the variable of `handle` holds, after all the writes so far.
    pub fn read(&mut self, handle: Value) -> Value {
        self.op(Op::Read, &[handle], self.ty(handle).held())
    }

    /// Makes the variable of `handle` hold `tensor`.
    pub fn write(&mut self, handle: Value, tensor: Value) {
        self.node(Op::Write, &[handle, tensor], &[], Vec::new(), Attributes::EMPTY);
    }

    fn unless_same(&mut self, op: Op, operands: &[Value], ty: Type) -> Value {
        if ty == self.ty(operands[0]) { operands[0] } else { self.op(op, operands, ty) }
    }
}

impl Deref for Builder {
    type Target = Region;

    fn deref(&self) -> &Region {
        &self.region
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dead_nodes_go_and_users_follow() {
        let mut b = Builder::new();
        let x = b.parameter(Type::new(&[4], ElementType::F32));
        let unused = b.unary(UnaryOp::Negate, x);
        b.unary(UnaryOp::Abs, unused);
        let sum = b.binary(BinaryOp::Add, x, x);
        let mut region = b.finish(&[sum]);
        region.remove_dead();
        assert_eq!(region.op_count(), 1);
        assert_eq!(region.users(x).collect::<Vec<_>>(), [(region[sum].node, 1), (region[sum].node, 0)]);
    }
}
