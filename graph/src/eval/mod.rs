//! The reference evaluator: the plain meaning of every op, which every pass and backend is compared with.
//!
//! Ops mean what the StableHLO specification says, and what XLA does where that leaves it open. Real functions are
//! computed in `f64` by the `libm` crate and rounded once, so results are the same on every machine. Dots,
//! convolutions and the sums of `reduce` accumulate in `f64`; scatters, collectives and
//! [long windows](crate::WindowDim::is_long) add in at least `f32`.
//!
//! ```
//! use shardwright_graph::eval::{Tensor, evaluate};
//! use shardwright_graph::{BinaryOp, Builder, ElementType, Function, Mesh, Module, Type};
//!
//! let ty = Type::new(&[2, 2], ElementType::F32);
//! let mut b = Builder::new();
//! let x = b.parameter(ty);
//! let sums = b.reduce(BinaryOp::Add, x, &[1]);
//! let module = Module::new(Mesh::default(), Function::new("main", b.finish(&[sums])));
//! let outputs = evaluate(&module, &[Tensor::from_floats(ty, [1.0, 2.0, 3.0, 4.0])]).unwrap();
//! assert_eq!(outputs[0].to_floats(), [3.0, 7.0]);
//! ```

mod backend;
mod channels;
mod codec;
mod collective;
mod compare;
mod complex;
mod custom;
mod dot;
mod elementwise;
mod fft;
mod indexing;
mod interpreter;
mod linalg;
mod movement;
mod ops;
mod quantized;
mod random;
mod real;
mod reduce;
mod scalar;
mod settings;
mod solve;
mod sort;
mod spread;
mod tensor;
#[cfg(test)]
mod tests;
mod tiles;
mod transfer;
mod variables;
mod view;

pub use backend::{Backend, Devices, PerDevice, Reference, Task};
pub use collective::running_groups;
pub use compare::{Mismatch, Tolerance, compare};
pub use dot::Matrices;
pub use random::random_inputs;
pub use tensor::{Tensor, check_memory, is_checking_memory};
pub(crate) use transfer::exchange_groups;
pub use transfer::renumber_devices;

use crate::{Attributes, ElementType, Located, Module, Op, Origin, Type};

/// Why a program gave no result.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say what each variant and field is")]
pub enum EvalError {
    #[error("the assertion {name} failed: {mismatch}")]
    AssertionFailed { name: &'static str, mismatch: Mismatch },
    #[error("the program takes {expected} arguments, but {given} were given")]
    ArgumentCount { expected: usize, given: usize },
    #[error("argument {index} must be {expected}, but is {given}")]
    ArgumentType { index: usize, expected: Type, given: Type },
    #[error("{given} bytes are not the data of a {ty}")]
    DataLength { ty: Type, given: usize },
    #[error("the exporter elided the data of this constant, so the program can be planned but not run")]
    ElidedConstant,
    #[error("the custom call @{0} is code outside the program, so it can be planned but not run")]
    UnknownCustomCall(&'static str),
    #[error("the meaning of {0} is unknown, so it can be planned but not run")]
    UnknownOp(&'static str),
    #[error("{op} cannot run: {why}")]
    Unsupported { op: &'static str, why: &'static str },
    #[error("{op} is not defined on {element}")]
    Undefined { op: &'static str, element: ElementType },
    #[error("there is not enough memory for a {0}")]
    OutOfMemory(Type),
    #[error("calls and regions nest more than {0} deep; does a function call itself?")]
    TooDeep(usize),
    #[error("device {waiting} would wait forever at {op}, which device {absent} does not reach with it")]
    AbsentDevice { op: &'static str, waiting: usize, absent: usize },
    #[error("device {device} runs {op}, but is in none of its groups")]
    NoGroup { op: &'static str, device: usize },
    #[error("this receive would wait forever: no send on channel {0} can come before it")]
    NeverSent(i64),
    #[error("the device's code is wrong: {0}")]
    Fault(String),
    #[error("{0}")]
    Device(String),
    #[error("cannot start a thread: {0}")]
    NoThread(String),
    #[error("no device holds some part of result {0}")]
    MissingTile(usize),
    #[error("devices {} and {} should hold copies of result {result}, but {mismatch}", devices[0], devices[1])]
    CopiesDiffer { result: usize, devices: [usize; 2], mismatch: Mismatch },
}

/// Runs a module that [`verify`](crate::verify()) accepts, whole or partitioned, on whole `inputs`. The input for a
/// variable is what it holds at first.
///
/// In a partitioned module, the padding of uneven tiles is filled with NaNs or large integers, and devices that hold
/// copies of a result must agree.
pub fn evaluate(module: &Module, inputs: &[Tensor]) -> Result<Vec<Tensor>, Located<EvalError>> {
    evaluate_on(&Reference, module, inputs)
}

/// Like [`evaluate`], and leaves in `inputs` what each variable holds at the end.
pub fn evaluate_in_place(module: &Module, inputs: &mut [Tensor]) -> Result<Vec<Tensor>, Located<EvalError>> {
    check_inputs(module, inputs)?;
    let variables = variables::Variables::new(inputs);
    let outputs = interpreter::run_main(&Reference, module, &variables)?;
    inputs.clone_from_slice(&variables.into_tensors());
    Ok(outputs)
}

/// Like [`evaluate`], with the kernels and threads of `backend`.
pub fn evaluate_on(
    backend: &dyn Backend,
    module: &Module,
    inputs: &[Tensor],
) -> Result<Vec<Tensor>, Located<EvalError>> {
    check_inputs(module, inputs)?;
    interpreter::run_main(backend, module, &variables::Variables::new(inputs))
}

/// Checks that there is one input of the right type for each argument of `module`.
pub fn check_inputs(module: &Module, inputs: &[Tensor]) -> Result<(), Located<EvalError>> {
    let body = &module.main().body;
    let (expected, given) = (body.parameters().len(), inputs.len());
    if expected != given {
        return Err(Origin::default().error(EvalError::ArgumentCount { expected, given }));
    }
    for (index, (&parameter, input)) in body.parameters().iter().zip(inputs).enumerate() {
        let (expected, given) = (body.ty(parameter).held(), input.ty());
        if expected != given {
            return Err(body.definition(parameter).origin.error(EvalError::ArgumentType { index, expected, given }));
        }
    }
    Ok(())
}

/// Applies one op that has no regions and involves no other device, giving results of `types`.
pub fn evaluate_op(op: &Op, operands: &[Tensor], types: &[Type]) -> Result<Vec<Tensor>, EvalError> {
    evaluate_op_on(&Reference, op, operands.to_vec(), types)
}

/// Like [`evaluate_op`], with the kernels of `backend`.
pub fn evaluate_op_on(
    backend: &dyn Backend,
    op: &Op,
    operands: Vec<Tensor>,
    types: &[Type],
) -> Result<Vec<Tensor>, EvalError> {
    let site = ops::Site { op, types, attributes: Attributes::EMPTY, backend, regions: op, seed: 0 };
    types.iter().try_for_each(|&ty| check_memory(ty))?;
    site.apply(operands)
}
