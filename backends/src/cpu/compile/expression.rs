//! The instructions of one loop: each value at the index that its user needs, down to tensors in memory.

use rustc_hash::FxHashMap;
use shardwright_graph::eval::Tensor;
use shardwright_graph::{ElementType, Op, Shape, Value};
use smallvec::smallvec;

use super::access::{Access, Affine, Obstacle, Variable};
use super::{Compiler, Failure};
use crate::cpu::fused::{Instruction, Start, View};
use crate::cpu::lanes;

/// A value is worth storing before it is broadcast to this many times its size.
const WORTH_STORING: usize = 8;

pub struct Expression<'a, 'b> {
    pub compiler: &'a mut Compiler<'b>,
    sizes: Shape,
    pub views: Vec<View>,
    pub starts: Vec<Start>,
    pub instructions: Vec<Instruction>,
    known: FxHashMap<(Value, Access), usize>,
    /// The outputs that this loop computes in full on its way: each with its place, and its instruction.
    pub passed: Vec<(Value, Affine, usize)>,
    /// The last instruction that rounds to a narrow float, its operand, and that type.
    rounding: Option<(usize, usize, ElementType)>,
}

/// What a value is, once the ops that only pick its elements are looked through.
#[expect(clippy::large_enum_variant, reason = "it is matched as soon as it is made")]
enum Source {
    Stored(usize, ElementType, Affine),
    Computed(Value, Access),
}

impl<'a, 'b> Expression<'a, 'b> {
    pub fn new(compiler: &'a mut Compiler<'b>, sizes: Shape) -> Self {
        let (views, starts, instructions, known, passed, rounding) = Default::default();
        Self { compiler, sizes, views, starts, instructions, known, passed, rounding }
    }

    /// The instruction that gives the elements of `value` at `access`.
    pub fn compute(&mut self, value: Value, access: Access) -> Result<usize, Failure> {
        if let Some(&known) = self.known.get(&(value, access.clone())) {
            return Ok(known);
        }
        let (ty, is_pending) = (self.compiler.region.ty(value), self.compiler.is_pending_output(value));
        let result = match self.source(value, access.clone())? {
            Source::Stored(buffer, element, place) => {
                let view = self.view(buffer, element, &place);
                self.push(Instruction::Load(view, lanes::load(element)))
            }
            Source::Computed(source, access) if source != value => self.compute(source, access)?,
            Source::Computed(..) => self.apply(value, &access)?,
        };
        if is_pending
            && ty.elements() == self.sizes.iter().product::<usize>()
            && self.passed.iter().all(|it| it.0 != value)
        {
            let place = Affine::flat(&access, ty.shape());
            self.passed.extend(place.uses_all(&self.sizes).then_some((value, place, result)));
        }
        self.known.insert((value, access), result);
        Ok(result)
    }

    /// Where `value` is, if it is only some elements of a stored tensor.
    pub fn stored_view(&mut self, value: Value, access: Access) -> Option<View> {
        let Ok(Source::Stored(buffer, element, place)) = self.source(value, access) else { return None };
        let view = self.view(buffer, element, &place);
        Some(self.views.swap_remove(view)).filter(|view| view.shifts.is_empty())
    }

    pub fn view(&mut self, buffer: usize, element: ElementType, place: &Affine) -> usize {
        let mut view = View {
            buffer,
            element,
            base: place.constant,
            strides: smallvec![0; self.sizes.len()],
            shifts: smallvec![],
        };
        for &(variable, _, factor) in &place.terms {
            match variable {
                Variable::Dim(dim) => view.strides[dim] += factor,
                Variable::Start(start) => view.shifts.push((start, factor)),
            }
        }
        self.views.push(view);
        self.views.len() - 1
    }

    pub fn push(&mut self, instruction: Instruction) -> usize {
        self.instructions.push(instruction);
        self.instructions.len() - 1
    }

    /// What to store as `element` in place of `result`, which nothing else will read. A store rounds by itself.
    pub fn before_rounding(&mut self, result: usize, element: ElementType) -> usize {
        match self.rounding {
            Some((rounded, exact, to))
                if (rounded, to) == (result, element) && result + 1 == self.instructions.len() =>
            {
                self.instructions.pop();
                exact
            }
            _ => result,
        }
    }

    /// The scalar `value` as a start from zero to `greatest`.
    pub fn start(&mut self, value: Value, greatest: usize) -> Result<Affine, Failure> {
        let region = self.compiler.region;
        if let Some(start) = region.integer(value).or((greatest == 0).then_some(0)) {
            return Ok(Affine::default().scaled(0, start.clamp(0, greatest as i128) as isize));
        }
        self.starts.push(Start { buffer: self.compiler.store(value)?, element: region.ty(value).element(), greatest });
        Ok(Affine::term(Variable::Start(self.starts.len() - 1), greatest + 1))
    }

    fn source(&mut self, mut value: Value, mut access: Access) -> Result<Source, Failure> {
        let region = self.compiler.region;
        loop {
            let (node, ty) = (region.definition(value), region.ty(value));
            let stored = |buffer: usize, access: &Access| {
                Ok(Source::Stored(buffer, ty.element(), Affine::flat(access, ty.shape())))
            };
            if let Some(buffer) = self.compiler.homes[value] {
                return stored(buffer, &access);
            }
            let Some(&operand) = node.operands.first() else { return Ok(Source::Computed(value, access)) };
            let before = region.ty(operand).shape();
            access = match node.op {
                Op::Broadcast(dims) => {
                    let is_work = region.definition(operand).op.is_elementwise() && region.ty(operand).elements() > 1;
                    if is_work && ty.elements() >= WORTH_STORING * region.ty(operand).elements() {
                        self.compiler.store(operand)?;
                    }
                    dims.iter()
                        .zip(before)
                        .map(|(&dim, &size)| if size == 1 { Affine::default() } else { access[dim].clone() })
                        .collect()
                }
                Op::Transpose(dims) => {
                    let mut moved = access.clone();
                    dims.iter().zip(access).for_each(|(&dim, index)| moved[dim] = index);
                    moved
                }
                Op::Reverse(dims) => {
                    dims.iter().for_each(|&dim| access[dim] = access[dim].scaled(-1, before[dim] as isize - 1));
                    access
                }
                Op::Slice(cuts) => access
                    .iter()
                    .zip(&*cuts)
                    .map(|(index, cut)| index.scaled(cut.stride as isize, cut.start as isize))
                    .collect(),
                Op::DynamicSlice => {
                    let mut shifted = |dim: usize| {
                        Ok(self.start(node.operands[1 + dim], before[dim] - ty.shape()[dim])?.plus(&access[dim]))
                    };
                    (0..before.len()).map(&mut shifted).collect::<Result<_, Failure>>()?
                }
                Op::Reshape => match Affine::flat(&access, ty.shape()).unflattened(before) {
                    Ok(access) if self.compiler.homes[operand].is_none() => access,
                    Err(Obstacle::Cut(dim, minor)) if self.compiler.is_computed_in_loops(operand) => {
                        return Err(Failure::Cut(dim, minor));
                    }
                    _ => return stored(self.compiler.store(operand)?, &access),
                },
                Op::BitcastConvert if ty.element().bits() < 32 || ty.shape() != before => {
                    let is_bytes = [ty, region.ty(operand)].iter().all(|ty| ty.element().bits() >= 8);
                    return if is_bytes {
                        stored(self.compiler.store(operand)?, &access)
                    } else {
                        Err(Failure::Unsupported)
                    };
                }
                _ if self.compiler.is_computed_in_loops(value) => return Ok(Source::Computed(value, access)),
                _ => return stored(self.compiler.store(value)?, &access),
            };
            value = operand;
            // An output on the way must be seen as such.
            if self.compiler.is_pending_output(value) && self.compiler.is_computed_in_loops(value) {
                return Ok(Source::Computed(value, access));
            }
        }
    }

    fn apply(&mut self, value: Value, access: &Access) -> Result<usize, Failure> {
        let region = self.compiler.region;
        let (node, ty) = (region.definition(value), region.ty(value));
        let (element, lane) = (ty.element(), lanes::lane(ty.element()).ok_or(Failure::Unsupported)?);
        let (op, from, operands): (_, _, smallvec::SmallVec<[usize; 3]>) = match node.op {
            Op::Constant(ref literal) if literal.is_splat(element) => {
                let scalar =
                    Tensor::from_literal(literal, ty.with_shape(&[])).map_err(|_| Failure::Unsupported)?.convert(lane);
                let bits = scalar.bytes().iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
                return Ok(self.push(Instruction::Constant(bits, lane.width())));
            }
            Op::Iota(dim) => {
                let view = self.view(0, ElementType::I64, &access[dim]);
                (&Op::Convert, ElementType::I64, smallvec![self.push(Instruction::Offsets(view))])
            }
            Op::AxisIndex(axes) => {
                (&Op::Convert, ElementType::I64, smallvec![self.push(Instruction::Position(Some(axes)))])
            }
            Op::PartitionId => (&Op::Convert, ElementType::I64, smallvec![self.push(Instruction::Position(None))]),
            Op::BitcastConvert => return self.compute(node.operands[0], access.clone()),
            ref op if op.is_elementwise() => {
                let operands = node.operands.iter().map(|&operand| self.compute(operand, access.clone()));
                (op, region.ty(node.operands[node.operands.len() - 1]).element(), operands.collect::<Result<_, _>>()?)
            }
            _ => return Err(Failure::Unsupported),
        };
        let mut result = operands[0];
        if *op != Op::Convert || lanes::lane(from) != Some(lane) || element == ElementType::Bool {
            let function = lanes::function(op, from, element).ok_or(Failure::Unsupported)?;
            result = self.push(Instruction::Apply(
                function,
                [0, 1, 2].map(|at| *operands.get(at).unwrap_or(&result)),
                lane.width(),
            ));
        }
        if let Some(narrow) = lanes::narrowing(element).filter(|_| *op != Op::Select) {
            let spare = if element.is_float() {
                result
            } else {
                self.push(Instruction::Constant((32 - element.bits()).into(), 4))
            };
            self.rounding = element.is_float().then_some((self.instructions.len(), result, element));
            result = self.push(Instruction::Apply(narrow, [result, spare, result], 4));
        }
        Ok(result)
    }
}
