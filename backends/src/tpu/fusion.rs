//! A fusion group, apart from where it stands. Equal fusions share one kernel.

use shardwright_graph::analysis::Group;
use shardwright_graph::{
    BinaryOp, Combiner, Comparison, Dims, Dot, ElementKind, ElementType, Literal, Op, Region, Shape, Type, Value,
};
use shardwright_simulator::Machine;
use smallvec::SmallVec;

use super::view::Contraction;
use crate::argmax::extremum;

/// Ops over numbered values: first the inputs, and then the result of each op.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Fusion {
    pub inputs: SmallVec<[Type; 4]>,
    ops: Vec<FusedOp>,
    pub outputs: SmallVec<[usize; 2]>,
}

#[derive(PartialEq, Eq, Hash)]
pub(super) struct FusedOp {
    pub op: Op,
    pub operands: SmallVec<[usize; 3]>,
    pub ty: Type,
}

impl Fusion {
    /// The ops of `group`, if each is an argmax or has one result, and none is quantized.
    pub fn of(region: &Region, group: &Group) -> Option<Self> {
        let mut values: SmallVec<[(Value, usize); 32]> = group.inputs.iter().copied().zip(0..).collect();
        let number =
            |values: &[(Value, usize)], value: &Value| Some(values.iter().rfind(|(other, _)| other == value)?.1);
        let ops = Vec::with_capacity(group.nodes.len());
        let mut new = Self { inputs: region.types(&group.inputs), ops, outputs: SmallVec::new() };
        for node in group.nodes.iter().map(|&id| &region[id]) {
            let mut touched = node.operands.iter().copied().chain(node.results.iter());
            if touched.any(|value| region.ty(value).quantization().is_some()) {
                return None;
            }
            let operands: SmallVec<[_; 4]> =
                node.operands.iter().map(|operand| number(&values, operand)).collect::<Option<_>>()?;
            if node.results.len() == 1 {
                let is_identity = matches!(node.op, Op::ShardingConstraint | Op::PropagationBarrier(_));
                let op = if is_identity { Op::Reshape } else { node.op.clone() };
                values.push((node.result(), new.push(op, &operands, region.ty(node.result()))));
            } else {
                let (Op::Reduce(dims, _), Some(op)) = (&node.op, extremum(node)) else { return None };
                values.extend(node.results.iter().zip(new.best_and_index(op, *dims, &operands)?));
            }
        }
        new.outputs = group.outputs.iter().map(|output| number(&values, output)).collect::<Option<_>>()?;
        Some(new)
    }

    /// The fusion that returns its input.
    pub fn copy(ty: Type) -> Self {
        Self { inputs: SmallVec::from_slice(&[ty]), ops: Vec::new(), outputs: SmallVec::from_slice(&[0]) }
    }

    /// The same values, with a product written as multiplications and a sum if the vector unit is faster at it. That
    /// is so when it sums nothing or pairs up vectors, and would leave the arrays all but empty.
    pub fn vectorized(&self, machine: &Machine) -> Self {
        let mut new = Self { inputs: self.inputs.clone(), ops: Vec::new(), outputs: SmallVec::new() };
        let mut numbers: Vec<_> = (0..self.inputs.len()).collect();
        for FusedOp { op, operands, ty } in &self.ops {
            let operands: SmallVec<[_; 3]> = operands.iter().map(|&operand| numbers[operand]).collect();
            let types: SmallVec<[_; 3]> = operands.iter().map(|&operand| new.ty(operand)).collect();
            numbers.push(match (op, Contraction::of(op, &types, *ty)) {
                (Op::Dot(dot), Some(form)) if suits_vector_unit(dot, &form, types[0].element(), machine) => {
                    new.multiply_and_sum(dot, &form, &operands, *ty)
                }
                _ => new.push(op.clone(), &operands, *ty),
            });
        }
        new.outputs = self.outputs.iter().map(|&output| numbers[output]).collect();
        new
    }

    /// The op that computes `value`, unless that is an input.
    pub fn definition(&self, value: usize) -> Option<&FusedOp> {
        self.ops.get(value.checked_sub(self.inputs.len())?)
    }

    /// Each op, with its value.
    pub fn ops(&self) -> impl Iterator<Item = (usize, &FusedOp)> {
        (self.inputs.len()..).zip(&self.ops)
    }

    /// The type of `value`.
    pub fn ty(&self, value: usize) -> Type {
        self.definition(value).map_or_else(|| self.inputs[value], |fused| fused.ty)
    }

    /// The types of the inputs and then of the outputs.
    pub fn argument_types(&self) -> Vec<Type> {
        self.inputs.iter().copied().chain(self.outputs.iter().map(|&output| self.ty(output))).collect()
    }

    fn push(&mut self, op: Op, operands: &[usize], ty: Type) -> usize {
        self.ops.push(FusedOp { op, operands: operands.into(), ty });
        self.inputs.len() + self.ops.len() - 1
    }

    /// The best elements by `op`, and then the least index at which each stands.
    fn best_and_index(&mut self, op: BinaryOp, dims: Dims, operands: &[usize]) -> Option<[usize; 2]> {
        let &[values, indices, initial, initial_index] = operands else { return None };
        let (ty, index) = (self.ty(values), self.ty(initial_index));
        let kept: Dims = (0..ty.rank()).filter(|dim| !dims.contains(dim)).collect();
        let result = ty.with_shape(&kept.iter().map(|&dim| ty.shape()[dim]).collect::<Shape>());
        let best = self.push(Op::Reduce(dims, Combiner::Binary(op)), &[values, initial], result);
        let never = self.push(Op::Constant(Literal::identity(BinaryOp::Minimum, index.element())?), &[], index);
        let repeated = self.push(Op::Broadcast(kept), &[best], ty);
        let [candidates, first] =
            [[repeated, values, indices], [best, initial, initial_index]].map(|[best, values, indices]| {
                let flags = self.ty(best).with_element(ElementType::Bool);
                let [equal, is_nan] = [(Comparison::Eq, best), (Comparison::Ne, values)].map(|(direction, other)| {
                    self.push(Op::Compare { direction, total_order: false }, &[other, values], flags)
                });
                let wins = self.push(Op::Binary(BinaryOp::Or), &[equal, is_nan], flags);
                self.push(Op::Select, &[wins, indices, never], flags.with_element(index.element()))
            });
        let least =
            self.push(Op::Reduce(dims, Combiner::Binary(BinaryOp::Minimum)), &[candidates, never], self.ty(first));
        Some([best, self.push(Op::Binary(BinaryOp::Minimum), &[least, first], self.ty(first))])
    }

    fn multiply_and_sum(&mut self, dot: &Dot, form: &Contraction, operands: &[usize], result: Type) -> usize {
        let [batch, m, k, _] = &form.dims;
        let terms = Type::new(&[result.shape(), k].concat(), accumulator(result.element()));
        let factors = [0, 1].map(|side| {
            let ty = self.ty(operands[side]);
            let mut dims = Shape::from_elem(0, ty.rank());
            let batched = dot.batch[side].iter().copied().zip(0..);
            let free = dot.free_dims(side, ty.rank()).zip(batch.len() + side * m.len()..);
            let summed = dot.contracting[side].iter().copied().zip(result.rank()..);
            batched.chain(free).chain(summed).for_each(|(dim, place)| dims[dim] = place);
            let wide = self.push(Op::Convert, &operands[side..=side], ty.with_element(terms.element()));
            self.push(Op::Broadcast(dims.as_slice().into()), &[wide], terms)
        });
        let mut sums = self.push(Op::Binary(BinaryOp::Multiply), &factors, terms);
        if !k.is_empty() {
            let zero =
                self.push(Op::Constant(Literal::from_integers(terms.element(), [0])), &[], terms.with_shape(&[]));
            let sum = Op::Reduce((result.rank()..terms.rank()).collect(), Combiner::Binary(BinaryOp::Add));
            sums = self.push(sum, &[sums, zero], terms.with_shape(result.shape()));
        }
        self.push(Op::Convert, &[sums], result)
    }
}

/// The type in which products are summed for a result of `element`.
pub(super) fn accumulator(element: ElementType) -> ElementType {
    match element.kind() {
        _ if element.bits() >= 32 => element,
        ElementKind::Float => ElementType::F32,
        _ => ElementType::I32,
    }
}

fn suits_vector_unit(dot: &Dot, form: &Contraction, element: ElementType, machine: &Machine) -> bool {
    let sizes @ [_, m, k, n] = form.dims.each_ref().map(|dims| dims.iter().product::<usize>());
    let terms = sizes.iter().fold(1, |terms: u64, &size| terms.saturating_mul(size as u64));
    let on_arrays = machine.matmul_cycles(sizes, element, dot.precision[0].max(dot.precision[1]));
    (k == 1 || m.min(n) == 1) && machine.vector_cycles(&Op::Fma, terms, element).saturating_mul(2) < on_arrays
}
