//! `--grad`: a program that also gives its gradients, and `--check`, which tests them.

use std::fmt;

use serde::Serialize;
use shardwright_graph::{Function, Module, Name, Port};
use shardwright_rewrite::{self as rewrite, Keep};

use crate::pin::{describe_arguments, matching};
use crate::pipeline::Pipeline;
use crate::plan::DEFAULT_CHIP;
use crate::{Cause, Error, Inputs, Options, Program};

/// What [`check_gradient`] gives.
#[derive(Clone, Debug, Serialize)]
pub struct GradientReport {
    /// The outcome for each chosen argument.
    pub arguments: Vec<ArgumentCheck>,
}

/// How the gradient for one argument compares with central differences.
#[derive(Clone, Debug, Serialize)]
pub struct ArgumentCheck {
    /// The argument's number and name.
    pub argument: String,
    /// Whether they agree.
    pub holds: bool,
    /// The number of derivatives that were compared.
    pub entries: usize,
    /// The greatest relative error among them.
    pub error: f64,
    /// That derivative, by reverse mode.
    pub derivative: f64,
    /// That derivative, by a central difference.
    pub difference: f64,
}

/// Compares the Jacobian of the first result with central differences at `inputs`, for the arguments that
/// [`Options::grad`] chooses, or else for all that hold floats.
pub fn check_gradient(program: &Program, inputs: Inputs, options: &Options) -> Result<GradientReport, Error> {
    check(program, inputs, options).map_err(|cause| program.error(cause))
}

fn check(program: &Program, inputs: Inputs, options: &Options) -> Result<GradientReport, Cause> {
    let Pipeline { module, step, .. } =
        Pipeline::start(program, &Options { grad: None, ..options.clone() }, DEFAULT_CHIP)?;
    program.check_complete(step.as_ref())?;
    let wrt = chosen(module.main(), options.grad.as_deref().unwrap_or_default())?;
    crate::memory::check_run(&module, false)?;
    let checks = rewrite::check_gradient(&module, &wrt, &Keep::default(), &inputs.load(&module)?)?;
    let describe = |check: rewrite::GradientCheck| ArgumentCheck {
        argument: module.main().argument_label(check.argument),
        holds: check.holds(),
        entries: check.entries,
        error: check.error,
        derivative: check.derivative,
        difference: check.difference,
    };
    Ok(GradientReport { arguments: checks.into_iter().map(describe).collect() })
}

/// `module`, with one more result for each argument that `patterns` choose. It is sharded like that argument.
pub(crate) fn differentiate(module: Module, patterns: &[String]) -> Result<Module, Cause> {
    let mut module = rewrite::lift_variables(rewrite::inline(module)?)?;
    let main = module.main_mut();
    let wrt = chosen(main, patterns)?;
    main.body = rewrite::gradient(&main.body, &wrt, &Keep::default())?;
    for Port { name, sharding, .. } in wrt.into_iter().map(|index| main.arguments[index]) {
        let name = name.map(|name| Name::new(&format!("grad({name})")));
        main.results.push(Port { name, sharding, ..Port::default() });
    }
    Ok(module)
}

/// The float arguments that match any of `patterns`, in order; all of them if there is no pattern.
fn chosen(main: &Function, patterns: &[String]) -> Result<Vec<usize>, Cause> {
    let mut chosen = Vec::new();
    for pattern in patterns.iter().map(String::as_str).chain(patterns.is_empty().then_some("*")) {
        let mut matches = matching(pattern, main);
        matches.retain(|&index| main.body.ty(main.body.parameters()[index]).element().is_float());
        if matches.is_empty() {
            return Err(Cause::NothingToVary { pattern: pattern.into(), arguments: describe_arguments(main) });
        }
        chosen.extend(matches);
    }
    chosen.sort_unstable();
    chosen.dedup();
    Ok(chosen)
}

impl GradientReport {
    /// Whether all gradients agree with their differences.
    pub fn holds(&self) -> bool {
        self.arguments.iter().all(|argument| argument.holds)
    }
}

impl fmt::Display for GradientReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "The gradients {} central differences.\n", if self.holds() { "match" } else { "do not match" })?;
        for ArgumentCheck { argument, holds, entries, error, derivative, difference } in &self.arguments {
            write!(f, "{argument}: {entries} derivatives, greatest error {error:.1e}")?;
            if !holds {
                write!(f, ", where reverse mode gives {derivative:.6e} and the difference {difference:.6e}")?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
