//! Compiles a fusion group into stages: fused loops, products, gathers, scatters, sorts and scans.
//!
//! Work starts from the outputs. A loop takes in every elementwise op and view that it meets, and whatever else it
//! needs is stored by an earlier stage: in its own output if it is one, and otherwise in scratch space that the plan
//! provides.

mod access;
mod anchors;
mod expression;
mod orderings;
mod simplify;

use cranelift_entity::SecondaryMap;
use shardwright_graph::analysis::keeps_positions;
use shardwright_graph::{Op, Region, Type, Value};

use self::access::{Access, Affine, Space};
use self::expression::Expression;
use super::context::Context;
use super::fused::{Instruction, Loop, Reduction};
use super::indexed::Indexed;
use super::lanes::{self, Reducer};
use super::ordered::{Scan, Sort};
use super::product::Product;

/// A kernel whose buffers are its inputs, its outputs, and then its scratch space.
pub struct Compiled {
    stages: Vec<Stage>,
    pub scratch: Vec<Type>,
}

enum Stage {
    Loop(Box<Loop>),
    Product(Box<Product>),
    Indexed(Indexed),
    Sort(Sort),
    Scan(Scan),
}

enum Failure {
    /// The loop must start again, with a dimension of its space cut in two.
    Cut(usize, usize),
    /// The kernel is left to the interpreter.
    Unsupported,
}

struct Compiler<'a> {
    region: &'a Region,
    stages: Vec<Stage>,
    scratch: Vec<Type>,
    /// The buffer that holds each value, row-major, after the stages so far.
    homes: SecondaryMap<Value, Option<usize>>,
    /// The buffer that each output must end in.
    outputs: SecondaryMap<Value, Option<usize>>,
    /// Whether an output may lie where an input does, so that only the last loop may write any.
    is_in_place: bool,
}

/// What a loop does with one value.
struct Root {
    value: Value,
    access: Access,
    buffer: usize,
    place: Affine,
}

/// The roots of a loop, from the indices of its space.
type Roots<'a> = &'a dyn Fn(&mut Expression, Access) -> Result<Vec<Root>, Failure>;

impl Compiled {
    /// Compiles the ops of a fusion group. An op that updates its operand finds that in its output's buffer.
    pub fn new(group: &Region) -> Option<Self> {
        let shape = |value: Value| group.ty(value).shape();
        let is_pointwise = group.nodes().all(|(_, node)| node.op == Op::Parameter || keeps_positions(&node.op));
        Self::compile(group, is_pointwise && group.outputs().iter().all(|&it| shape(it) == shape(group.outputs()[0])))
    }

    /// The same, for outputs that never lie where an input does.
    pub fn apart(group: &Region) -> Option<Self> {
        Self::compile(group, false)
    }

    fn compile(group: &Region, is_in_place: bool) -> Option<Self> {
        // What has effects, or no result, would not be reached from the outputs.
        group.nodes().all(|(_, node)| !node.has_effects() && !node.results.is_empty()).then_some(())?;
        let region = &simplify::simplify(orderings::rewrite(group).as_ref().unwrap_or(group))?;
        let (stages, scratch, homes, outputs) = Default::default();
        let mut compiler = Compiler { region, stages, scratch, homes, outputs, is_in_place };
        region.parameters().iter().enumerate().for_each(|(at, &input)| compiler.homes[input] = Some(at));
        compiler.write_outputs().ok()?;
        Some(Self { stages: compiler.stages, scratch: compiler.scratch })
    }

    /// The buffer that devices gain by sharing, if any, and how many of them should then run together.
    pub fn sharing(&self) -> Option<(usize, usize)> {
        let mut products = self.stages.iter().filter_map(|stage| match stage {
            Stage::Product(product) => Some(product.sharing()),
            _ => None,
        });
        products.next().filter(|_| products.next().is_none())
    }

    /// Runs on each of `devices`, which have the same threads.
    ///
    /// # Safety
    ///
    /// Their buffers have the kernel's types, and overlap only as the buffer planner lets a group's. If there are
    /// several, they have the same buffer where [`sharing`](Self::sharing) says.
    pub unsafe fn run(&self, devices: &[Context]) {
        let each = |run: &(dyn Fn(&Context) + Sync)| devices[0].spread(devices.len(), |at| run(&devices[at]));
        for stage in &self.stages {
            // SAFETY: Each stage was compiled for those buffers.
            unsafe {
                match stage {
                    Stage::Loop(fused) => each(&|device| fused.run(device)),
                    Stage::Product(product) => product.run(devices),
                    Stage::Indexed(indexed) => each(&|device| indexed.run(device)),
                    Stage::Sort(sort) => each(&|device| sort.run(device)),
                    Stage::Scan(scan) => each(&|device| scan.run(device)),
                }
            }
        }
    }
}

impl Compiler<'_> {
    fn write_outputs(&mut self) -> Result<(), Failure> {
        let region = self.region;
        let outputs: Vec<_> = region.outputs().iter().copied().zip(region.parameters().len()..).collect();
        if self.is_in_place {
            return self.copy(&outputs);
        }
        outputs.iter().rev().for_each(|&(output, buffer)| self.outputs[output] = Some(buffer));
        // An update comes last, since the other outputs may need what it overwrites.
        let is_update = |value: Value| matches!(region.definition(value).op, Op::DynamicUpdateSlice | Op::Scatter(..));
        let (updates, others): (Vec<_>, Vec<_>) = outputs.iter().rev().partition(|&&(output, _)| is_update(output));
        for (output, buffer) in others.into_iter().chain(updates) {
            if self.store(output)? != buffer {
                self.copy(&[(output, buffer)])?;
            }
        }
        Ok(())
    }

    fn is_pending_output(&self, value: Value) -> bool {
        self.outputs[value].is_some() && self.homes[value].is_none()
    }

    /// Whether a loop computes `value` for itself.
    fn is_computed_in_loops(&self, value: Value) -> bool {
        use Op::*;
        let op = &self.region.definition(value).op;
        let picks =
            matches!(op, Broadcast(_) | Reshape | Transpose(_) | Reverse(_) | Slice(_) | DynamicSlice | BitcastConvert);
        let is_made = matches!(op, Constant(_) | Iota(_) | AxisIndex(_) | PartitionId);
        self.homes[value].is_none() && (picks || is_made || op.is_elementwise())
    }

    /// The buffer that holds `value`, once the stages that it needs have been added.
    fn store(&mut self, value: Value) -> Result<usize, Failure> {
        if let Some(buffer) = self.homes[value] {
            return Ok(buffer);
        }
        let buffer = match self.is_computed_in_loops(value) {
            true => {
                let buffer = self.destination(value);
                self.copy(&[(value, buffer)]).map(|()| buffer)
            }
            false => self.add_anchor(value),
        };
        buffer.inspect(|&buffer| self.homes[value] = Some(buffer))
    }

    fn destination(&mut self, value: Value) -> usize {
        self.outputs[value].unwrap_or_else(|| self.allocate(self.region.ty(value)))
    }

    fn allocate(&mut self, ty: Type) -> usize {
        self.scratch.push(ty);
        self.region.parameters().len() + self.region.outputs().len() + self.scratch.len() - 1
    }

    /// Adds a loop that writes values of one shape, each to its buffer.
    fn copy(&mut self, values: &[(Value, usize)]) -> Result<(), Failure> {
        let Some(shape) = values.first().map(|&(value, _)| self.region.ty(value).shape()) else { return Ok(()) };
        let roots = |_: &mut Expression, indices: Access| {
            let place = Affine::flat(&indices, shape);
            Ok(values
                .iter()
                .map(|&(value, buffer)| Root { value, access: indices.clone(), buffer, place: place.clone() })
                .collect())
        };
        self.add_loop(shape, None, &roots)
    }

    /// Adds a loop over `shape`. With a reducer, its one root is accumulated into scratch space.
    fn add_loop(&mut self, shape: &[usize], reducer: Option<Reducer>, roots: Roots) -> Result<(), Failure> {
        let mut space = Space::new(shape);
        loop {
            match self.try_loop(&space, reducer, roots) {
                Err(Failure::Cut(dim, minor)) => space.cut(dim, minor),
                outcome => return outcome,
            }
        }
    }

    fn try_loop(&mut self, space: &Space, reducer: Option<Reducer>, roots: Roots) -> Result<(), Failure> {
        let (region, first_scratch) = (self.region, self.region.parameters().len() + self.region.outputs().len());
        let mut expression = Expression::new(self, space.sizes());
        let roots = roots(&mut expression, space.indices())?;
        let results = roots.iter().map(|root| expression.compute(root.value, root.access.clone()));
        let mut results: Vec<_> = results.collect::<Result<_, _>>()?;
        // An input that is only passed on could be overwritten before it is written out.
        let is_input = |&result: &usize| matches!(expression.instructions[result], Instruction::Load(..));
        if expression.compiler.is_in_place && results.iter().skip(1).any(is_input) {
            return Err(Failure::Unsupported);
        }
        let mut passed = std::mem::take(&mut expression.passed);
        passed.retain(|&(value, ..)| {
            let is_root = |root: &Root| Some(root.buffer) == expression.compiler.outputs[value];
            expression.compiler.is_pending_output(value) && !roots.iter().any(is_root)
        });
        if let ([result], [], None) = (&mut results[..], &passed[..], reducer) {
            *result = expression.before_rounding(*result, region.ty(roots[0].value).element());
        }
        let mut write = |value: Value, buffer: usize, place: &Affine, result: usize, reducer: Option<Reducer>| {
            let element = region.ty(value).element();
            let view = expression.view(buffer, element, place);
            expression.push(Instruction::Write(
                view,
                reducer.map_or(lanes::store(element), |it| it.accumulate),
                result,
            ));
            view
        };
        let outputs = region.outputs();
        for (value, place, result) in &passed {
            let at = outputs.iter().position(|output| output == value).expect("only outputs are noted");
            write(*value, region.parameters().len() + at, place, *result, None);
        }
        let views: Vec<_> = roots
            .iter()
            .zip(results)
            .map(|(root, result)| write(root.value, root.buffer, &root.place, result, reducer))
            .collect();
        let Expression { views: all, starts, instructions, .. } = expression;
        passed.iter().for_each(|&(value, ..)| self.homes[value] = self.outputs[value]);

        let reduction = reducer.map(|reducer| Reduction {
            view: views[0],
            reducer,
            elements: self.scratch[roots[0].buffer - first_scratch].elements(),
            copies: 1,
        });
        let product = match self.stages.last_mut() {
            Some(Stage::Product(product)) if product.epilogue.is_none() && reducer.is_none() => Some(product),
            _ => None,
        };
        let product = product.filter(|product| product.lines_up_with(&space.sizes(), &all));
        let inner = product.as_ref().and_then(|product| product.extent()).map(|[_, columns]| columns);
        let fused = Loop::new(space.sizes(), all, starts, instructions, reduction, inner);
        if let Some(Reduction { elements, copies, .. }) = fused.reduction() {
            let totals = &mut self.scratch[roots[0].buffer - first_scratch];
            *totals = totals.with_shape(&[copies * elements]);
        }
        match product.filter(|product| product.extent() == Some(fused.extent())) {
            Some(product) => product.epilogue = Some(fused),
            None => self.stages.push(Stage::Loop(Box::new(fused))),
        }
        Ok(())
    }
}
