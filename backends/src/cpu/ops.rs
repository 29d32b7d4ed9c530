//! Threads and one-op kernels for the interpreter.

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use shardwright_graph::eval::{Backend, Devices, EvalError, Matrices, PerDevice, Task, Tensor};
use shardwright_graph::{Builder, ElementKind, ElementType, Located, Module, Op, Origin, Type, ValueList};

use super::compile::Compiled;
use super::context::{Context, Pointer};
use super::product::{Factor, Product, sum_type};

/// With fewer elements, compiling an op takes longer than interpreting it.
const WORTH_COMPILING: usize = 128;

/// Applies `work` to the kernels and threads that suit `module`.
pub(crate) fn with_backend<T: Send>(
    module: &Module,
    work: impl FnOnce(&dyn Backend) -> Result<T, Located<EvalError>> + Send,
) -> Result<T, Located<EvalError>> {
    if module.device_programs().is_some_and(|programs| programs.len() > 1) {
        let pool = ThreadPoolBuilder::new().build();
        let pool = pool.map_err(|cause| Origin::default().error(EvalError::NoThread(cause.to_string())))?;
        return work(&Pooled(pool));
    }
    // From within the pool, sharing out an op's work does not put this thread to sleep.
    rayon::scope(|_| work(&Cpu))
}

pub(super) struct Cpu;

/// For regions that each have a thread, and hand their ops to one pool. It is not the global pool, whose only thread
/// could be the one that waits for the regions.
struct Pooled(ThreadPool);

impl Backend for Cpu {
    fn run_tasks(&self, tasks: Vec<Task<'_>>) {
        tasks.into_par_iter().for_each(|task| task());
    }

    fn kernel(&self, op: &Op, operands: &mut Vec<Tensor>, ty: Type) -> Option<Tensor> {
        let largest = operands.iter().map(|operand| operand.ty().elements()).fold(ty.elements(), usize::max);
        // A sort comes here without its comparator, and the others are no work.
        let is_left = matches!(op, Op::Sort { .. } | Op::Reshape | Op::Constant(_) | Op::ShardingConstraint);
        if largest < WORTH_COMPILING || is_left {
            return None;
        }
        let mut b = Builder::new();
        let parameters: ValueList = operands.iter().map(|operand| b.parameter(operand.ty())).collect();
        let result = b.op(op.clone(), &parameters, ty);
        let kernel = Compiled::new(&b.finish(&[result]))?;
        let mut buffers: Vec<_> = operands.iter().map(Pointer::reading).collect();
        let is_free = |operand: &Tensor| operand.ty() == ty && !operand.is_shared() && op.is_elementwise();
        let updated = matches!(op, Op::DynamicUpdateSlice | Op::Scatter(..)).then_some(0);
        let mut result = match updated.or_else(|| operands.iter().position(is_free)) {
            // If an updated operand is shared, writing copies it, and its other holder keeps the original alive.
            Some(at) => operands.remove(at),
            None => Tensor::zeros(ty),
        };
        let mut scratch: Vec<_> = kernel.scratch.iter().map(|&ty| Tensor::zeros(ty)).collect();
        buffers.extend([&mut result].into_iter().chain(&mut scratch).map(Pointer::writing));
        // SAFETY: The buffers have the kernel's types, and the result lies over an operand only as the planner's do.
        unsafe { kernel.run(&[Context::alone(&buffers)]) };
        Some(result)
    }

    fn matmul(&self, lhs: &Matrices, rhs: &Matrices, ty: Type) -> Option<Tensor> {
        let element = lhs.tensor.element();
        let wide = match element.kind() {
            _ if rhs.tensor.element() != element || ty.element().kind() != element.kind() => return None,
            _ if sum_type(element).is_some_and(|sum| sum.bits() >= ty.element().bits()) => element,
            ElementKind::Float if ty.element() == ElementType::F64 => ElementType::F64,
            ElementKind::Float => ElementType::F32,
            _ => return None,
        };
        let operands = [lhs, rhs].map(|side| self.convert(side.tensor.clone(), wide));
        let factor = |buffer: usize, side: &Matrices, order: [usize; 3]| Factor {
            buffer,
            base: 0,
            steps: order.map(|at| vec![(side.shape[at], side.strides[at] as isize)]),
        };
        let (factors, columns) = ([factor(0, lhs, [0, 1, 2]), factor(1, rhs, [0, 2, 1])], rhs.shape[2]);
        let mut sums = Tensor::zeros(ty.with_element(sum_type(wide)?));
        let product = Product::new(wide, factors, 2, [lhs.shape[1] * columns, columns]);
        let buffers = [Pointer::reading(&operands[0]), Pointer::reading(&operands[1]), Pointer::writing(&mut sums)];
        // SAFETY: The matrices lie within their tensors, and the sums have an element for each row and column.
        unsafe { product.run(&[Context::alone(&buffers)]) };
        Some(self.convert(sums, ty.element()))
    }
}

impl Cpu {
    fn convert(&self, tensor: Tensor, element: ElementType) -> Tensor {
        let ty = tensor.ty().with_element(element);
        let converted = (ty != tensor.ty()).then(|| self.kernel(&Op::Convert, &mut vec![tensor.clone()], ty));
        converted.flatten().unwrap_or_else(|| tensor.convert(element))
    }
}

impl Backend for Pooled {
    fn run_tasks(&self, tasks: Vec<Task<'_>>) {
        self.0.install(|| Cpu.run_tasks(tasks));
    }

    fn kernel(&self, op: &Op, operands: &mut Vec<Tensor>, ty: Type) -> Option<Tensor> {
        self.0.install(|| Cpu.kernel(op, operands, ty))
    }

    fn matmul(&self, lhs: &Matrices, rhs: &Matrices, ty: Type) -> Option<Tensor> {
        self.0.install(|| Cpu.matmul(lhs, rhs, ty))
    }
}

/// A backend, with a function that runs whole device programs in its place: see [`Backend::run_program`].
pub(crate) struct WithPrograms<'a>(pub &'a dyn Backend, pub &'a RunProgram<'a>);

type Ran = Option<Result<PerDevice, Located<EvalError>>>;
type RunProgram<'a> = dyn Fn(usize, &dyn Devices, &dyn Fn() -> PerDevice) -> Ran + Sync + 'a;

impl Backend for WithPrograms<'_> {
    fn run_tasks(&self, tasks: Vec<Task<'_>>) {
        self.0.run_tasks(tasks);
    }

    fn kernel(&self, op: &Op, operands: &mut Vec<Tensor>, ty: Type) -> Option<Tensor> {
        self.0.kernel(op, operands, ty)
    }

    fn matmul(&self, lhs: &Matrices, rhs: &Matrices, ty: Type) -> Option<Tensor> {
        self.0.matmul(lhs, rhs, ty)
    }

    fn run_program(&self, number: usize, devices: &dyn Devices, inputs: &dyn Fn() -> PerDevice) -> Ran {
        self.1(number, devices, inputs)
    }
}
