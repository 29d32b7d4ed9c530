//! Gives dynamic dimensions their sizes, so that no later pass sees one.
//!
//! The reader leaves [`Type::DYNAMIC`] in types, and marks each op whose sizes are operands. From the entry's
//! arguments on, every region is then copied with static types. Arithmetic on sizes becomes constants on the way, and
//! a function is copied once for each set of shapes and sizes that it is called with. The module is not verified yet,
//! so nothing here trusts an op's attributes.

mod arguments;
mod infer;
mod operands;
mod sizes;

use cranelift_entity::PrimaryMap;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

pub use arguments::ReadOptions;
pub(super) use operands::{SIZED_BY_OPERANDS, SIZED_LIKE_OPERAND, takes_sizes};

use super::ReadError;
use crate::{Attributes, Builder, Function, FunctionId, Literal, Located, Module, Name, Node, Op, Region, Type};
use crate::{ValueList, ValueMap};

/// The deepest nesting of calls and regions together.
const MAX_DEPTH: usize = 128;
/// The most nodes that copies of functions may add to a program.
const MAX_ADDED_NODES: usize = 1 << 20;

type Refined<T> = Result<T, Located<ReadError>>;
type Types = SmallVec<[Type; 4]>;

/// What is known about a parameter.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Known {
    ty: Type,
    value: Option<Literal>,
}

struct Refiner<'a> {
    source: &'a Module,
    functions: PrimaryMap<FunctionId, Function>,
    copies: FxHashMap<(FunctionId, Vec<Known>), FunctionId>,
    names: FxHashSet<Name>,
    depth: usize,
    nodes_left: usize,
}

/// A node on its way to being static.
struct Pending {
    op: Op,
    operands: ValueList,
    types: Types,
    regions: Vec<Region>,
    attributes: Attributes,
}

/// `module` with static shapes, and only the functions that its entry reaches. If it is not `is_dynamic`, this only
/// checks that `options` fit it.
pub(super) fn refine(module: Module, is_dynamic: bool, options: &ReadOptions) -> Refined<Module> {
    let arguments = options.argument_types(module.main())?;
    if !is_dynamic {
        return Ok(module);
    }
    let mut refiner = Refiner {
        source: &module,
        functions: PrimaryMap::new(),
        copies: FxHashMap::default(),
        names: FxHashSet::default(),
        depth: 0,
        nodes_left: module.op_count() + MAX_ADDED_NODES,
    };
    let entry = refiner.function(module.entry, arguments.into_iter().map(Known::of_type).collect())?;
    let attributes = without(module.attributes, "jax.uses_shape_polymorphism");
    Ok(Module { functions: refiner.functions, entry, attributes, name: module.name, mesh: module.mesh })
}

impl Known {
    fn of_type(ty: Type) -> Self {
        Self { ty, value: None }
    }
}

impl Refiner<'_> {
    fn function(&mut self, id: FunctionId, parameters: Vec<Known>) -> Refined<FunctionId> {
        let key = (id, parameters);
        if let Some(&copy) = self.copies.get(&key) {
            return Ok(copy);
        }
        let Function { name, body, arguments, results } = &self.source.functions[id];
        let (mut unique, mut number) = (*name, self.names.len());
        while !self.names.insert(unique) {
            (unique, number) = (Name::new(&format!("{name}_{number}")), number + 1);
        }
        let body = self.region(body, &key.1)?;
        let function = Function { name: unique, body, arguments: arguments.clone(), results: results.clone() };
        Ok(*self.copies.entry(key).or_insert(self.functions.push(function)))
    }

    /// Parameters beyond those in `parameters` keep their types.
    fn region(&mut self, source: &Region, parameters: &[Known]) -> Refined<Region> {
        let (mut b, mut map) = (Builder::with_capacity(source.node_count()), ValueMap::new());
        self.depth += 1;
        for (_, node) in source.nodes() {
            b.origin = node.origin;
            let limit = |what, limit| Err(node.origin.error(ReadError::Limit { what, limit }));
            if self.depth > MAX_DEPTH {
                return limit("the nesting of calls in a dynamic program, which may be recursive,", MAX_DEPTH);
            }
            let Some(left) = self.nodes_left.checked_sub(1) else {
                return limit("the number of ops that calls with different shapes add", MAX_ADDED_NODES);
            };
            self.nodes_left = left;
            if node.op == Op::Parameter {
                let declared = source.ty(node.result());
                let known = parameters.get(b.parameters().len()).cloned().unwrap_or(Known::of_type(declared));
                let ty = infer::settle(declared, known.ty.shape()).map_err(|cause| node.origin.error(cause))?;
                let parameter = b.parameter(ty);
                let value = known.value.filter(|_| ty == known.ty);
                map[node.result()] = value.map_or(parameter, |value| b.constant(value, ty));
                continue;
            }
            let operands = node.operands.iter().map(|&operand| map[operand]).collect();
            let results = self.node(&mut b, source, node, operands)?;
            map.bind(node.results.iter(), results);
        }
        self.depth -= 1;
        let mut region = b.finish(&map.all(source.outputs()));
        region.remove_dead();
        Ok(region)
    }

    fn node(&mut self, b: &mut Builder, source: &Region, node: &Node, operands: ValueList) -> Refined<ValueList> {
        let here = |cause| node.origin.error(cause);
        let (op, types) = (node.op.clone(), source.result_types(node));
        let mut p = Pending { op, operands, types, regions: Vec::new(), attributes: node.attributes };
        self.enter(b, node, &mut p)?;
        if !operands::consume(b, &mut p, &self.functions).map_err(here)? {
            return Ok(ValueList::new());
        }
        // What a callee or region returns says more about the results than the op does.
        let inner = match p.op {
            Op::Call(callee) => Some(&self.functions[callee].body),
            Op::Case | Op::Composite(_) | Op::Manual(_) => p.regions.first(),
            _ => None,
        };
        let returned = inner.map(|inner| inner.types(inner.outputs())).unwrap_or_default();
        infer::results(&mut p, b, &returned).map_err(here)?;

        let is_annotated = node.results.iter().any(|value| source[value].is_annotated());
        if !is_annotated && let Some(literal) = sizes::fold(b, &p) {
            (p.op, p.operands, p.attributes) = (Op::Constant(literal), ValueList::new(), Attributes::EMPTY);
        }
        let mut results: ValueList =
            b.node(p.op.clone(), &p.operands, &p.types, p.regions, p.attributes).iter().collect();
        for (old, &new) in node.results.iter().zip(&results) {
            b.set_sharding(new, source[old].sharding);
            b.set_placement(new, source[old].placement);
        }
        if let Op::Call(callee) = p.op {
            let body = &self.functions[callee].body;
            for (result, &output) in results.iter_mut().zip(body.outputs()) {
                if let Some(value) = sizes::literal(body, output).filter(|_| body.ty(output) == b.ty(*result)) {
                    *result = b.constant(value.clone(), body.ty(output));
                }
            }
        }
        Ok(results)
    }

    /// Refines the callee and the regions of `node` for its operands.
    fn enter(&mut self, b: &Builder, node: &Node, p: &mut Pending) -> Refined<()> {
        if node.regions.is_empty() && !matches!(node.op, Op::Call(_)) {
            return Ok(());
        }
        let know = |&value| Known { ty: b.ty(value), value: sizes::literal(b, value).cloned() };
        let mut known: Vec<Known> = p.operands.iter().map(know).collect();
        match (&node.op, &*node.regions) {
            (&Op::Call(callee), _) => return self.function(callee, known).map(|copy| p.op = Op::Call(copy)),
            (Op::While, [_, body]) => {
                for (number, (known, output)) in known.iter_mut().zip(body.outputs()).enumerate() {
                    known.value.take_if(|_| body.parameters().get(number) != Some(output));
                }
            }
            (Op::Case, _) => known = known.into_iter().skip(1).collect(),
            (Op::Composite(_), _) => {}
            (Op::Manual(manual), _) => {
                for (known, &sharding) in known.iter_mut().zip(manual.inputs.iter()) {
                    let sizes = known.ty.shape().iter().zip(infer::manual_parts(manual, sharding));
                    let tile = known.ty.with_shape(&sizes.map(|(size, parts)| size / parts).collect::<Vec<_>>());
                    if tile != known.ty {
                        *known = Known::of_type(tile);
                    }
                }
            }
            _ => known.clear(),
        }
        p.regions = node.regions.iter().map(|region| self.region(region, &known)).collect::<Refined<_>>()?;
        Ok(())
    }
}

impl Pending {
    /// Removes an attribute, and returns its text.
    fn take(&mut self, key: &str) -> Option<&'static str> {
        let value = self.attributes.iter().find(|(name, _)| **name == *key)?.1;
        self.attributes = without(self.attributes, key);
        Some(value.as_str())
    }
}

fn without(attributes: Attributes, key: &str) -> Attributes {
    attributes.iter().copied().filter(|(name, _)| **name != *key).collect()
}
