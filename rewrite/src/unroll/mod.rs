//! Unrolling the loops over layers, so that each layer has its own ops and its own weights.
//!
//! Ops on whole stacks are written as they come, but only as recipes: whoever reads a stack asks for its layers
//! ([`layers`]), which are made from the recipe. The recipes are then dead, and are removed.

mod layers;

use cranelift_entity::SecondaryMap;
use shardwright_graph::analysis::{CountedLoop, counted_loop};
use shardwright_graph::eval::{Tensor, evaluate_op};
use shardwright_graph::*;

use crate::grad::parameters_like;
use layers::Layers;

/// The most ops that one loop may become. A longer one runs over time steps, not layers.
const MAX_OPS: u64 = 2_000_000;

/// The same inlined program, with its loops over stacks unrolled and each stack replaced by its layers.
///
/// A loop is unrolled if it is counted, and reads a stack of floats one entry at a time at its counter. A layer keeps
/// the stack's dimension, with size one. What remains of a stacked argument is a static slice for each layer, under the
/// argument's sharding in the other dimensions; a stacked result is a concatenation. A loop around such loops, as over
/// microbatches, stays, and takes and carries layers in the place of stacks.
pub fn unroll_layers(module: &Module) -> Module {
    let Function { body, arguments: ports, .. } = module.main();
    let mut out = Layers::new(ports);
    let copy = |&parameter: &Value| out.b.copy(body, body.definition(parameter), &[], Vec::new()).get(0);
    let arguments: Vec<_> = body.parameters().iter().map(copy).collect();
    let outputs = write(&mut out, body, &arguments, false);
    let outputs: Vec<_> = outputs.into_iter().map(|output| out.whole(output)).collect();
    let mut unrolled = out.b.finish(&outputs);
    unrolled.remove_dead();
    module.with_body(unrolled)
}

/// Writes `region` on `arguments`, and returns its outputs. It is an `iteration` if it lies in an unrolled loop.
fn write(out: &mut Layers, region: &Region, arguments: &[Value], iteration: bool) -> ValueList {
    let mut map = ValueMap::with_capacity(region.value_bound());
    map.bind(region.parameters(), arguments);
    for (_, node) in region.nodes().filter(|(_, node)| node.op != Op::Parameter) {
        let operands = map.all(&node.operands);
        out.b.origin = node.origin;
        let inlined = match node.op {
            Op::While => match scan(region, node) {
                Some(Scan { counted, .. }) => Some(unroll(out, node, counted, &operands)),
                None => holds_scan(node).then(|| around_scans(out, node, &operands)),
            },
            Op::Case if iteration => out.b.integer(operands[0]).map(|index| {
                let branch = usize::try_from(index).ok().and_then(|index| node.regions.get(index));
                write(out, branch.unwrap_or(&node.regions[node.regions.len() - 1]), &operands[1..], true)
            }),
            _ if iteration => fold(&mut out.b, region, node, &operands).map(|number| [number][..].into()),
            _ => None,
        };
        let results = match inlined {
            Some(results) => {
                out.b.origin = node.origin;
                node.results.iter().zip(results).map(|(old, new)| out.like(new, &region[old])).collect()
            }
            None => out.add(region, node, &operands, iteration),
        };
        map.bind(node.results.iter(), results);
    }
    region.outputs().iter().map(|&output| map[output]).collect()
}

fn unroll(out: &mut Layers, node: &Node, counted: CountedLoop, operands: &[Value]) -> ValueList {
    let (body, carried, mut values) = (&node.regions[1], node.results.len(), ValueList::from_slice(operands));
    for trip in 0..i128::from(counted.trips.min(out.max_trips)) {
        out.b.origin = node.origin;
        let ty = out.b.ty(values[counted.counter]);
        values[counted.counter] = out.b.fill_integer(counted.start + trip * counted.step, ty);
        for (value, &parameter) in values[..carried].iter_mut().zip(body.parameters()) {
            if !out.is_stack(*value) {
                *value = out.like(*value, &body[parameter]);
            }
        }
        let outputs = write(out, body, &values, true);
        values[..carried].copy_from_slice(&outputs);
    }
    values[..carried].into()
}

/// A loop that stays, with its body unrolled and an operand for each layer of a stack.
fn around_scans(out: &mut Layers, node: &Node, operands: &[Value]) -> ValueList {
    // One trip of each inner loop shows which values are stacks. Any answer gives the right results.
    let (body, mut trial) = (&node.regions[1], Layers::new(&[]));
    trial.max_trips = 1;
    let mut values: ValueList = body.parameters().iter().map(|&old| trial.b.parameter(body.ty(old))).collect();
    let outputs = write(&mut trial, body, &values, false);
    values[..outputs.len()].copy_from_slice(&outputs);
    let dims: Vec<_> = values.iter().map(|&value| trial.layer_dim(value)).collect();

    let operands: Vec<_> = operands.iter().zip(&dims).map(|(&operand, &dim)| out.unstack(operand, dim)).collect();
    let rewrite = |region: &Region, output_dims: &[Option<usize>]| {
        let mut inside = Layers::new(&[]);
        (inside.b.origin, inside.max_trips) = (node.origin, out.max_trips);
        let argument = |((layers, &dim), &old): ((&Vec<Value>, &Option<usize>), &Value)| {
            let parameters = parameters_like(&mut inside.b, &out.b, layers);
            let stack = inside.stack(&parameters, dim);
            inside.like(stack, &region[old])
        };
        let arguments: Vec<_> = operands.iter().zip(&dims).zip(region.parameters()).map(argument).collect();
        let outputs = write(&mut inside, region, &arguments, false).into_iter().zip(output_dims);
        let outputs: Vec<_> = outputs.flat_map(|(output, &dim)| inside.unstack(output, dim)).collect();
        let mut region = inside.b.finish(&outputs);
        region.remove_dead();
        region
    };
    let regions = vec![rewrite(&node.regions[0], &[None]), rewrite(body, &dims)];
    let (carried, flat) = (&operands[..node.results.len()], operands.concat());
    out.b.origin = node.origin;
    let results = out.b.node(Op::While, &flat, &out.b.types(&carried.concat()), regions, node.attributes);
    results.iter().zip(flat).for_each(|(result, operand)| out.b.set_placement(result, out.b[operand].placement));
    let mut results = results.iter();
    let restack =
        |(layers, dim): (&Vec<Value>, _)| out.stack(&Vec::from_iter(results.by_ref().take(layers.len())), dim);
    carried.iter().zip(dims).map(restack).collect()
}

fn holds_scan(outer: &Node) -> bool {
    let body = &outer.regions[1];
    body.nodes().any(|(_, node)| node.op == Op::While && (scan(body, node).is_some() || holds_scan(node)))
}

/// What a value in the body of a loop changes with.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Varies {
    #[default]
    Never,
    WithCounter,
    Otherwise,
}

/// A loop over the layers of stacks.
struct Scan {
    counted: CountedLoop,
    /// The operands that the stacks come from.
    stacks: ValueList,
}

/// What `outer` scans, if it is a loop over layers.
fn scan(region: &Region, outer: &Node) -> Option<Scan> {
    let (counted, body) = (counted_loop(region, outer)?, &outer.regions[1]);
    if outer.regions[0].has_effects() || counted.trips.saturating_mul(body.op_count() as u64) > MAX_OPS {
        return None;
    }
    let (mut varies, mut stacks, mut reads_layers) = (SecondaryMap::<Value, Varies>::new(), ValueList::new(), false);
    for (at, &parameter) in body.parameters()[..outer.results.len()].iter().enumerate() {
        varies[parameter] = if at == counted.counter { Varies::WithCounter } else { Varies::Otherwise };
    }
    for (_, node) in body.nodes() {
        let Some(most) = node.operands.iter().map(|&operand| varies[operand]).max() else { continue };
        node.results.iter().for_each(|result| varies[result] = most);
        // A loop that goes through the same layers on each trip is over something else, such as microbatches.
        let is_fixed = |stack: &Value| varies[*stack] == Varies::Never;
        if scan(body, node).is_some_and(|inner| !inner.stacks.is_empty() && inner.stacks.iter().all(is_fixed)) {
            return None;
        }
        if node.op == Op::DynamicSlice && most == Varies::WithCounter && is_fixed(&node.operands[0]) {
            let (stack, layer) = (body.ty(node.operands[0]), body.ty(node.result()));
            let is_layer = |dim: usize| stack.shape()[dim] as u64 >= counted.trips && stack.with_size(dim, 1) == layer;
            if stack.element().is_float() && (0..stack.rank()).any(is_layer) {
                reads_layers = true;
                stacks.extend(body.parameter_number(node.operands[0]).map(|at| outer.operands[at]));
            }
        }
    }
    reads_layers.then_some(Scan { counted, stacks })
}

/// The constant that `node` gives, if it is arithmetic on known integers.
fn fold(b: &mut Builder, region: &Region, node: &Node, operands: &[Value]) -> Option<Value> {
    if !node.op.is_elementwise() || !node.regions.is_empty() {
        return None;
    }
    let ty = region.ty(node.result());
    ty.element().integer_range().filter(|_| ty.rank() == 0 && ty.quantization().is_none())?;
    let known = |&operand: &Value| Some(Tensor::from_integers(b.ty(operand), [b.integer(operand)?]));
    let numbers: Vec<_> = operands.iter().map(known).collect::<Option<_>>()?;
    Some(b.constant(evaluate_op(&node.op, &numbers, &[ty]).ok()?.first()?.to_literal(), ty))
}
