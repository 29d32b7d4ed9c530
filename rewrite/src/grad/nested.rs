//! Branches and manual regions. The forward op gains results for its residuals, and a second op of its kind reads them.

use shardwright_graph::*;

use super::activity::{Signature, arguments};
use super::loops::inner;
use super::marks::holds_names;
use super::split::{Access, Split};
use super::tape::{Pullback, Tape};
use super::{Outcome, Remat};

/// Writes the forward `case`. Each branch gives its own residuals, and zeros for those of the others.
pub(super) fn record_case<'a>(tape: &mut Tape<'a>, node: &'a Node) -> Outcome<Pullback<'a>> {
    let (signature, splits) = split_regions(tape, node)?;
    let operands = tape.primal.all(&node.operands);
    let branch = |taken: usize| {
        let (mut b, parameters) = inner(&tape.b, &operands[1..]);
        let (mut outputs, residuals) = splits[taken].forward(&mut b, &parameters);
        for (number, split) in splits.iter().enumerate() {
            if number == taken {
                outputs.extend_from_slice(&residuals);
            } else {
                outputs.extend(split.residuals.iter().map(|&(value, _)| b.fill_integer(0, split.region().ty(value))));
            }
        }
        b.finish(&outputs)
    };
    let branches = (0..splits.len()).map(branch).collect();
    let results = case(&mut tape.b, &operands, branches, node.attributes);
    let residuals = define(tape, node, results, &splits);

    Ok(Box::new(move |tape| {
        let given = backward_operands(tape, node, &signature, &residuals);
        let mut first = 0;
        let branch = |split: &Split| {
            let (mut b, parameters) = inner(&tape.b, &given[1..]);
            let (arguments, rest) = parameters.split_at(operands.len() - 1);
            let own = &rest[first..][..split.residuals.len()];
            first += own.len();
            let outputs = backward(&mut b, split, arguments, own, &rest[residuals.len()..]);
            b.finish(&outputs)
        };
        let branches = splits.iter().map(branch).collect();
        let terms = case(&mut tape.b, &given, branches, Attributes::EMPTY);
        signature.inputs.iter().zip(terms.iter()).for_each(|(&at, term)| tape.add(arguments(node)[at], term));
    }))
}

/// Writes the forward manual region. A residual leaves it with a new first dimension, split over all manual axes.
pub(super) fn record_manual<'a>(tape: &mut Tape<'a>, node: &'a Node, manual: Manual) -> Outcome<Pullback<'a>> {
    let (signature, splits) = split_regions(tape, node)?;
    let (body, split) = (&node.regions[0], &splits[0]);
    let mut b = tape.b.inner();
    let parameters: ValueList = body.parameters().iter().map(|&old| b.parameter(body.ty(old))).collect();
    let (mut outputs, residuals) = split.forward(&mut b, &parameters);
    let (mut types, mut stacked, mut tiles) = (tape.source.result_types(node), Vec::new(), Vec::new());
    for residual in residuals {
        let ty = b.ty(residual);
        let tile = ty.with_shape(&[&[1], ty.shape()].concat());
        outputs.push(b.reshape(residual, tile.shape()));
        types.push(tile.with_size(0, manual.axes.size()));
        let layout = Layout::replicated(tile.rank()).with_dim(0, manual.axes);
        let open = (1..tile.rank()).fold(0, |open, dim| open | 1 << dim);
        stacked.push(Intern::new(ShardingData { open, ..*layout.closed() }));
        tiles.push(tile);
    }
    let op =
        Op::Manual(Intern::new(Manual { outputs: manual.outputs.iter().chain(&stacked).copied().collect(), ..manual }));
    let results = tape.b.node(op, &tape.primal.all(&node.operands), &types, vec![b.finish(&outputs)], node.attributes);
    let residuals = define(tape, node, results, &splits);

    Ok(Box::new(move |tape| {
        // Along these axes a value is a copy. Its cotangent is shared among the copies, and summed over them.
        let copies = |sharding: Sharding| manual.axes.without(sharding.layout.used_axes());
        let mut b = tape.b.inner();
        let arguments: ValueList = body.parameters().iter().map(|&old| b.parameter(body.ty(old))).collect();
        let unstack = |&tile: &Type| {
            let parameter = b.parameter(tile);
            b.reshape(parameter, &tile.shape()[1..])
        };
        let own: ValueList = tiles.iter().map(unstack).collect();
        let share = |&at: &usize| {
            let (ty, count) = (body.ty(body.outputs()[at]), copies(manual.outputs[at]).size());
            let cotangent = b.parameter(ty);
            if count == 1 {
                return cotangent;
            }
            let count = b.fill_float(count as f64, ty);
            b.binary(BinaryOp::Divide, cotangent, count)
        };
        let cotangents: ValueList = signature.outputs.iter().map(share).collect();
        let mut outputs = backward(&mut b, &splits[0], &arguments, &own, &cotangents);
        for (term, axes) in outputs.iter_mut().zip(signature.inputs.iter().map(|&at| copies(manual.inputs[at]))) {
            if axes.size() > 1 {
                *term = b.collective(CollectiveKind::AllReduce(Combiner::Binary(BinaryOp::Add)), axes, *term);
            }
        }
        let given = signature.outputs.iter().map(|&at| dual(manual.outputs[at]));
        let op = Op::Manual(Intern::new(Manual {
            axes: manual.axes,
            inputs: manual.inputs.iter().copied().chain(stacked).chain(given).collect(),
            outputs: signature.inputs.iter().map(|&at| dual(manual.inputs[at])).collect(),
        }));
        let types: Vec<_> = signature.inputs.iter().map(|&at| tape.source.ty(node.operands[at])).collect();
        let operands = backward_operands(tape, node, &signature, &residuals);
        let terms = tape.b.node(op, &operands, &types, vec![b.finish(&outputs)], Attributes::EMPTY);
        signature.inputs.iter().zip(terms.iter()).for_each(|(&at, term)| tape.add(node.operands[at], term));
    }))
}

/// The sharding of the cotangent of a value in `sharding`. Each term of a partial sum gets the whole cotangent.
pub(super) fn dual(sharding: Sharding) -> Sharding {
    Intern::new(ShardingData { layout: sharding.layout.reduced(), ..*sharding })
}

fn split_regions(tape: &Tape, node: &Node) -> Outcome<(Signature, Vec<Split>)> {
    let (signature, access) = (tape.activity.within(node), vec![Access::Given; arguments(node).len()]);
    // Without names inside, the loop around the op keeps or recomputes it as a whole.
    let remat = if holds_names(node) { &tape.keep.remat } else { &Remat::None };
    let split = |region| Ok(Tape::joint(region, &signature, &[], tape.keep)?.split(&access, remat));
    let splits = node.regions.iter().map(split).collect::<Outcome<_>>()?;
    Ok((signature, splits))
}

/// Enters the results of the forward op, and returns those that are residuals.
fn define(tape: &mut Tape, node: &Node, results: Results, splits: &[Split]) -> ValueList {
    tape.define(node, results.iter());
    let residuals: ValueList = results.iter().skip(node.results.len()).collect();
    if holds_names(node) {
        let chosen = splits.iter().flat_map(|split| &split.residuals);
        residuals.iter().zip(chosen).for_each(|(&residual, &(_, memory))| tape.pin(residual, memory));
    }
    residuals
}

/// The operands of the forward op, its residuals, and the cotangents of its results.
fn backward_operands(tape: &mut Tape, node: &Node, signature: &Signature, residuals: &[Value]) -> ValueList {
    let mut operands = tape.primal.all(&node.operands);
    operands.extend_from_slice(residuals);
    operands.extend(signature.outputs.iter().map(|&at| tape.cotangent(node.results.get(at))));
    operands
}

fn backward(
    b: &mut Builder,
    split: &Split,
    arguments: &[Value],
    residuals: &[Value],
    cotangents: &[Value],
) -> ValueList {
    let arguments: Vec<_> = arguments.iter().copied().map(Some).collect();
    split.backward(b, &arguments, residuals, cotangents, &[])
}

fn case(b: &mut Builder, operands: &[Value], branches: Vec<Region>, attributes: Attributes) -> Results {
    let types = branches[0].types(branches[0].outputs());
    b.node(Op::Case, operands, &types, branches, attributes)
}
