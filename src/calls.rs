//! Giving custom calls their factor rules and costs, from `--kernels` or from a user's code.

use shardwright_graph::{Attributes, DescribeError, Description, Intern, Module, Op, Region, Type};

use crate::{Cause, Options};

/// What knows the factor rules and the costs of some custom calls.
pub trait CallModel: Send + Sync {
    /// The rule and the cost of `call`, or nothing if it is not one that this knows.
    fn describe(&self, call: &Call) -> Result<Option<Description>, DescribeError>;

    /// Where the description of `call` comes from, for errors.
    fn source(&self, _call: &Call) -> String {
        "its description".into()
    }
}

/// A custom call of the program, before it is partitioned.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    /// The name after the `@`.
    pub target: &'a str,
    /// Its attributes, such as `backend_config`.
    pub attributes: Attributes,
    /// The types of its operands.
    pub operands: &'a [Type],
    /// The types of its results.
    pub results: &'a [Type],
}

impl Call<'_> {
    /// The MLIR text of the attribute called `key`, without the quotes of a string.
    pub fn attribute(&self, key: &str) -> Option<&'static str> {
        let (_, text) = self.attributes.iter().find(|(name, _)| name.as_str() == key)?;
        Some(text.as_str().trim_matches('"'))
    }
}

/// Describes each custom call of `module` that `options` know.
pub(crate) fn describe(module: &mut Module, options: &Options) -> Result<(), Cause> {
    let from_file = options.kernels.iter().map(|kernels| kernels as &dyn CallModel);
    let models: Vec<_> = options.extensions.calls.iter().map(|model| &**model).chain(from_file).collect();
    if models.is_empty() {
        return Ok(());
    }
    module.functions.values_mut().try_for_each(|function| describe_region(&mut function.body, &models))
}

fn describe_region(region: &mut Region, models: &[&dyn CallModel]) -> Result<(), Cause> {
    for id in Vec::from_iter(region.nodes().map(|(id, _)| id)) {
        region.regions_mut(id).iter_mut().try_for_each(|inner| describe_region(inner, models))?;
        let node = &region[id];
        let Op::CustomCall(op) = node.op else { continue };
        let (operands, results) = (&region.types(&node.operands), &region.result_types(node));
        let call = Call { target: op.target.as_str(), attributes: node.attributes, operands, results };
        let Some((model, description)) = models.iter().find_map(|it| Some((it, it.describe(&call).transpose()?)))
        else {
            continue;
        };
        let described = description.and_then(|it| it.apply(&op, operands, results));
        let described = described.map_err(|cause| Cause::Describe {
            target: call.target.into(),
            from: model.source(&call),
            source: Box::new(node.origin.error(cause)),
        })?;
        region.set_op(id, Op::CustomCall(Intern::new(described)));
    }
    Ok(())
}
