//! Giving custom calls their factor rules and costs, from a user's code, from `--kernels` or built in.

mod attention;
mod known;
mod paged;

use cranelift_entity::SecondaryMap;
use shardwright_graph::analysis::is_invariant;
use shardwright_graph::{
    Attributes, DescribeError, Description, Intern, Literal, Module, NodeId, Op, Region, Type, Value,
};

use self::known::Known;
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
    /// For each operand, the constant that its elements come from, if there is one.
    pub constants: &'a [Option<Constant>],
}

/// A constant of the program. An operand may be a tile of it, or have its elements repeated or in another order.
#[derive(Clone, Debug)]
pub struct Constant {
    /// Its elements.
    pub literal: Literal,
    /// Its own type.
    pub ty: Type,
}

impl Call<'_> {
    /// The MLIR text of the attribute called `key`, without the quotes of a string.
    pub fn attribute(&self, key: &str) -> Option<&'static str> {
        let (_, text) = self.attributes.iter().find(|(name, _)| name.as_str() == key)?;
        Some(text.as_str().trim_matches('"'))
    }
}

impl Constant {
    /// The share of its elements that are not zero, if they are integers and were not elided.
    pub fn nonzero_share(&self) -> Option<f64> {
        let Self { literal, ty } = self;
        let elements = if literal.is_splat(ty.element()) { 1 } else { ty.elements().max(1) };
        let nonzero = (0..elements).map(|at| Some(usize::from(literal.integer_at(ty.element(), at)? != 0)));
        Some(nonzero.sum::<Option<usize>>()? as f64 / elements as f64)
    }
}

/// Describes each custom call of `module` that `options` know, or that is built in.
pub(crate) fn describe(module: &mut Module, options: &Options) -> Result<(), Cause> {
    let from_file = options.kernels.iter().map(|kernels| kernels as &dyn CallModel);
    let models: Vec<_> = options.extensions.calls.iter().map(|model| &**model).chain(from_file).collect();
    for function in module.functions.values_mut() {
        let mut has_work = false;
        function.body.walk(&mut |_, node| {
            has_work |= matches!(node.op, Op::CustomCall(op) if !models.is_empty() || Known::covers(&op.target));
        });
        if has_work {
            describe_region(&mut function.body, &[], &models)?;
        }
    }
    Ok(())
}

type Constants = Vec<Option<Constant>>;

/// Takes the constants that the parameters are made of, and gives those of the outputs.
fn describe_region(
    region: &mut Region,
    parameters: &[Option<Constant>],
    models: &[&dyn CallModel],
) -> Result<Constants, Cause> {
    let mut constants = SecondaryMap::<Value, Option<Constant>>::new();
    region.parameters().iter().zip(parameters).for_each(|(&value, constant)| constants[value] = constant.clone());
    for id in Vec::from_iter(region.nodes().map(|(id, _)| id)) {
        let node = &region[id];
        let mut given: Constants = node.operands.iter().map(|&operand| constants[operand].clone()).collect();
        match node.op {
            Op::While => (0..given.len()).filter(|&at| !is_invariant(node, at)).for_each(|at| given[at] = None),
            Op::Case => given = given.into_iter().skip(1).collect(),
            _ => {}
        }
        let passes_on = matches!(node.op, Op::While | Op::Case | Op::Manual(_) | Op::Launch(_) | Op::Composite(_));
        let mut returned = Vec::new();
        for inner in region.regions_mut(id) {
            returned = describe_region(inner, if passes_on { &given } else { &[] }, models)?;
        }
        let node = &region[id];
        let results = node.results;
        let made = match &node.op {
            Op::Constant(literal) => vec![Some(Constant { literal: literal.clone(), ty: region.ty(node.result()) })],
            Op::Reshape | Op::Broadcast(_) | Op::Transpose(_) | Op::Slice(_) | Op::DynamicSlice => given,
            Op::ShardingConstraint | Op::OptimizationBarrier | Op::PropagationBarrier(_) => given,
            // A scan stacks what its backward pass needs.
            Op::DynamicUpdateSlice => given.split_off(1),
            Op::CustomCall(_) => describe_call(region, id, &given, models).map(|()| Vec::new())?,
            op if passes_on && *op != Op::Case => returned,
            _ => Vec::new(),
        };
        results.iter().zip(made).for_each(|(result, constant)| constants[result] = constant);
    }
    Ok(region.outputs().iter().map(|&output| constants[output].clone()).collect())
}

fn describe_call(
    region: &mut Region,
    id: NodeId,
    constants: &[Option<Constant>],
    models: &[&dyn CallModel],
) -> Result<(), Cause> {
    let node = &region[id];
    let Op::CustomCall(op) = node.op else { return Ok(()) };
    let (operands, results) = (&region.types(&node.operands), &region.result_types(node));
    let call = Call { target: op.target.as_str(), attributes: node.attributes, operands, results, constants };
    // A built-in cost would not follow the tiles of the call's own rule.
    let mut models = models.iter().copied().chain(op.rule.is_none().then_some(&Known as &dyn CallModel));
    let Some((model, description)) = models.find_map(|it| Some((it, it.describe(&call).transpose()?))) else {
        return Ok(());
    };
    let described = description.and_then(|it| it.apply(&op, operands, results));
    let described = described.map_err(|cause| Cause::Describe {
        target: call.target.into(),
        from: model.source(&call),
        source: Box::new(node.origin.error(cause)),
    })?;
    region.set_op(id, Op::CustomCall(Intern::new(described)));
    Ok(())
}
