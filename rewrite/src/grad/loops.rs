//! Counted loops. The forward loop stacks its residuals, and a second loop reads them from the last to the first.

use shardwright_graph::analysis::{CountedLoop, counted_loop};
use shardwright_graph::*;

use super::activity::Signature;
use super::marks::{holds_names, strip_marks};
use super::split::{Access, Split, before};
use super::tape::{Accumulator, Pullback, Tape};
use super::{GradError, Outcome};

struct Loop<'a> {
    node: &'a Node,
    counted: CountedLoop,
    signature: Signature,
    split: Split,
    /// The type of the number of an iteration.
    index: Type,
    /// The type and placement of the stack of each residual.
    stacks: Vec<(Type, Placement)>,
}

/// Writes the forward loop for `node`.
pub(super) fn record<'a>(tape: &mut Tape<'a>, node: &'a Node) -> Outcome<Pullback<'a>> {
    let counted = counted_loop(tape.source, node).ok_or(node.origin.error(GradError::UncountedLoop))?;
    let (body, carried, signature) = (&node.regions[1], node.results.len(), tape.activity.within(node));
    let accumulator = |&at: &usize| {
        let operand = node.operands[at];
        let starts_empty = !tape.is_accumulated(operand);
        (at, if starts_empty && is_sliced_once(body, at, counted) { Accumulator::Filled } else { Accumulator::Added })
    };
    let accumulators: Vec<_> = signature.inputs[signature.outputs.len()..].iter().map(accumulator).collect();
    let access = |at| match at {
        _ if at == counted.counter => Access::Given,
        _ if at < carried => Access::Carried,
        _ => Access::Invariant,
    };
    let access: Vec<_> = (0..node.operands.len()).map(access).collect();
    let split = Tape::joint(body, &signature, &accumulators, tape.keep)?.split(&access, &tape.keep.remat);
    let stack = |&(value, memory): &(Value, MemorySpace)| {
        let ty = split.region().ty(value);
        let shape: Shape = [counted.trips.max(1) as usize].iter().chain(ty.shape()).copied().collect();
        (ty.with_shape(&shape), Placement { memory, ..Placement::default() })
    };
    let stacks = split.residuals.iter().map(stack).collect();
    let index = Type::scalar(if i32::try_from(counted.trips).is_ok() { ElementType::I32 } else { ElementType::I64 });
    let this = Loop { node, counted, signature, split, index, stacks };
    let stacks = this.forward(tape);
    Ok(Box::new(move |tape| this.backward(tape, &stacks)))
}

impl Loop<'_> {
    /// Writes the loop with its stacks, and with a counter from zero if it has none. Returns the full stacks.
    fn forward(&self, tape: &mut Tape) -> ValueList {
        let (node, CountedLoop { counter, start, step, .. }) = (self.node, self.counted);
        let (carried, count) = (node.results.len(), self.stacks.len());
        let counts_from_zero = (start, step) == (0, 1) && tape.source.ty(node.operands[counter]) == self.index;
        let mut added: ValueList =
            self.stacks.iter().map(|&(ty, placement)| zeros(&mut tape.b, ty, placement)).collect();
        added.extend((!counts_from_zero).then(|| tape.b.fill_integer(0, self.index)));
        let mut operands = tape.primal.all(&node.operands);
        operands.insert_from_slice(carried, &added);
        let enter = |region: &Region| {
            let (mut b, mut own) = inner(&tape.b, &operands);
            let added: ValueList = own.drain(carried..carried + added.len()).collect();
            region.parameters().iter().zip(&own).for_each(|(&old, &new)| b.set_sharding(new, region[old].sharding));
            (b, own, added)
        };

        let (mut b, own, _) = enter(&node.regions[0]);
        let continues = b.splice(&strip_marks(&node.regions[0]), &own);
        let condition = b.finish(&continues);

        let (mut b, own, added) = enter(&node.regions[1]);
        let index = if counts_from_zero { own[counter] } else { added[count] };
        let (mut outputs, residuals) = self.split.forward(&mut b, &own);
        for (&stack, residual) in added.iter().zip(residuals) {
            let (starts, shape) = layer(&mut b, stack, index);
            let update = b.reshape(residual, &shape);
            let written = b.dynamic_update_slice(stack, update, &starts);
            b.set_placement(written, b[stack].placement);
            outputs.push(written);
        }
        outputs.extend((!counts_from_zero).then(|| next(&mut b, index)));

        let results = repeat(&mut tape.b, &operands, condition, b.finish(&outputs), node.attributes);
        tape.define(node, results.iter());
        if holds_names(node) {
            // Its body is a layer, and has made its own choice: a loop around it does not run it again.
            results.iter().for_each(|result| tape.pin(result, tape.b[result].placement.memory));
        }
        results.iter().skip(carried).take(count).collect()
    }

    /// Writes the loop that carries a counter and the cotangents, and reads the stacks and what the first loop read.
    fn backward(&self, tape: &mut Tape, stacks: &[Value]) {
        let (node, Signature { inputs, outputs }) = (self.node, &self.signature);
        let CountedLoop { counter, start, step, trips } = self.counted;
        let mut operands = ValueList::from_slice(&[tape.b.fill_integer(0, self.index)]);
        operands.extend(outputs.iter().map(|&at| tape.cotangent(node.results.get(at))));
        for operand in inputs[outputs.len()..].iter().map(|&at| node.operands[at]) {
            // A loop within a loop goes on with the outer one's sum.
            let sum = if tape.is_accumulated(operand) { tape.take(operand) } else { None };
            operands.push(sum.unwrap_or_else(|| tape.b.fill_float(0.0, tape.source.ty(operand))));
        }
        operands.extend_from_slice(stacks);
        operands.extend(tape.primal.all(&node.operands[node.results.len()..]));

        let (mut b, parameters) = inner(&tape.b, &operands);
        let bound = b.fill_integer(trips.into(), self.index);
        let continues = b.compare(Comparison::Lt, parameters[0], bound);
        let condition = b.finish(&[continues]);

        let (mut b, parameters) = inner(&tape.b, &operands);
        let (cotangents, rest) = parameters[1..].split_at(inputs.len());
        let (stacks, invariants) = rest.split_at(stacks.len());
        let last = b.fill_integer(i128::from(trips) - 1, self.index);
        let index = b.binary(BinaryOp::Subtract, last, parameters[0]);
        let read = |&stack: &Value| {
            let (starts, shape) = layer(&mut b, stack, index);
            let slice = b.op(Op::DynamicSlice, &[&[stack], &*starts].concat(), b.ty(stack).with_shape(&shape));
            b.reshape(slice, &shape[1..])
        };
        let residuals: ValueList = stacks.iter().map(read).collect();

        let ty = tape.source.ty(node.operands[counter]);
        let count = b.convert(index, ty.element());
        let mut count = b.broadcast(count, ty.shape(), &[]);
        for (op, term, neutral) in [(BinaryOp::Multiply, step, 1), (BinaryOp::Add, start, 0)] {
            if term != neutral {
                let term = b.fill_integer(ty.element().wrap(term), ty);
                count = b.binary(op, count, term);
            }
        }
        let carried = (0..node.results.len()).map(|at| (at == counter).then_some(count));
        let arguments: Vec<_> = carried.chain(invariants.iter().copied().map(Some)).collect();
        let (cotangents, accumulators) = cotangents.split_at(outputs.len());
        let mut returned = self.split.backward(&mut b, &arguments, &residuals, cotangents, accumulators);
        returned.insert(0, next(&mut b, parameters[0]));

        let results = repeat(&mut tape.b, &operands, condition, b.finish(&returned), Attributes::EMPTY);
        inputs.iter().zip(results.iter().skip(1)).for_each(|(&at, term)| tape.add(node.operands[at], term));
    }
}

/// A region under construction that takes values like `operands`, with its parameters.
pub(crate) fn inner(outer: &Builder, operands: &[Value]) -> (Builder, ValueList) {
    let mut b = outer.inner();
    let parameters = parameters_like(&mut b, outer, operands);
    (b, parameters)
}

/// Adds a parameter to `b` for each of the `operands` in `outer`.
pub(crate) fn parameters_like(b: &mut Builder, outer: &Region, operands: &[Value]) -> ValueList {
    let parameter = |&operand: &Value| {
        let parameter = b.parameter(outer.ty(operand));
        b.set_placement(parameter, outer[operand].placement);
        parameter
    };
    operands.iter().map(parameter).collect()
}

/// Whether the only use of parameter `at` is a slice that no two iterations share an element of.
fn is_sliced_once(body: &Region, at: usize, counted: CountedLoop) -> bool {
    let stack = body.parameters()[at];
    let mut users = body.users(stack);
    let (Some((user, 0)), None) = (users.next(), users.next()) else { return false };
    let (slice, last) = (&body[user], counted.start + counted.step * (i128::from(counted.trips) - 1));
    let is_at_counter = |(dim, &start): (usize, &Value)| {
        let places = 0..body.ty(stack).shape()[dim] as i128;
        before(body, start, |op| *op == Op::Reshape) == body.parameters()[counted.counter]
            && body.ty(slice.result()).shape()[dim] == 1
            && places.contains(&counted.start)
            && places.contains(&last)
    };
    slice.op == Op::DynamicSlice
        && !body.outputs().contains(&stack)
        && slice.operands[1..].iter().enumerate().any(is_at_counter)
}

fn repeat(b: &mut Builder, operands: &[Value], condition: Region, body: Region, attributes: Attributes) -> Results {
    let types = body.types(body.outputs());
    let results = b.node(Op::While, operands, &types, vec![condition, body], attributes);
    results.iter().zip(operands).for_each(|(result, &operand)| b.set_placement(result, b[operand].placement));
    results
}

fn zeros(b: &mut Builder, ty: Type, placement: Placement) -> Value {
    let zeros = b.fill(Literal::new(ty.element(), vec![0; ty.element().width()]), ty);
    b.set_placement(zeros, placement);
    zeros
}

fn next(b: &mut Builder, counter: Value) -> Value {
    let one = b.fill_integer(1, b.ty(counter));
    b.binary(BinaryOp::Add, counter, one)
}

/// The starts and shape of entry `index` of `stack`.
fn layer(b: &mut Builder, stack: Value, index: Value) -> (ValueList, Shape) {
    let (zero, ty) = (b.fill_integer(0, b.ty(index)), b.ty(stack));
    ((0..ty.rank()).map(|dim| if dim == 0 { index } else { zero }).collect(), ty.with_size(0, 1).shape().into())
}
