//! Inlining, with the tidying that it makes possible.
//!
//! A backward sweep over each function ([`plan`]) finds what is live, once for each set of results that its callers
//! use. A forward sweep ([`emit`]) then writes every live op once, straight into its final region.

mod emit;
mod keep;
mod plan;

use std::mem;

use shardwright_graph::{Located, Module, Name};

pub(crate) use self::emit::constrain;
pub use self::keep::inline_around_composites;

/// The most ops that an inlined program may have.
const MAX_OPS: usize = 10_000_000;

/// The deepest nesting of calls and regions.
const MAX_DEPTH: usize = 200;

/// Why a program cannot be inlined.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InlineError {
    /// A function calls itself, directly or through others.
    #[error("function @{0} calls itself; recursion cannot be compiled, so write it as a loop")]
    Recursion(Name),
    /// The result would be too large.
    #[error("with its calls inlined the program has more than {MAX_OPS} ops; roll repeated calls into a loop")]
    TooLarge,
    /// Calls and regions nest too deeply.
    #[error("calls and regions nest more than {MAX_DEPTH} deep")]
    TooDeep,
}

/// The same program as one function, with no calls and no dead code. The module must be valid.
///
/// - Annotations on a callee's ports or on a call's results become sharding constraints.
/// - A composite with no rule of its own becomes its decomposition.
/// - A value that a loop carries unchanged becomes a read-only operand, and unused values leave loops and branches.
/// - Splat constants that a loop or branch reads are copied into it.
pub fn inline(mut module: Module) -> Result<Module, Located<InlineError>> {
    let plan = plan::plan_entry(&module)?;
    let body = if plan.changes_nothing { mem::take(&mut module.main_mut().body) } else { emit::entry(&module, &plan) };
    Ok(module.with_body(body))
}
