//! A copy of a region, followed by its backward pass.

use cranelift_entity::SecondaryMap;
use shardwright_graph::attention::{Kernel, Pass};
use shardwright_graph::{BinaryOp, Builder, MemorySpace, Node, Op, Region, Value, ValueList, ValueMap};

use super::activity::{Activity, Flags, Signature, is_pairwise, passes};
use super::decompose::decompose;
use super::marks::{is_stop, name_of, strip_marks, unmark};
use super::rules::{self, Site};
use super::split::{Choices, Joint};
use super::{GradError, Keep, Outcome, loops, nested};

/// The backward pass of an op with regions, to be written when the sweep reaches it.
pub(super) type Pullback<'a> = Box<dyn FnOnce(&mut Tape<'a>) + 'a>;

/// How the cotangent of a value that a loop only reads builds up from one iteration to the next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Accumulator {
    /// Each iteration adds to it.
    Added,
    /// Each iteration fills a slice of its own.
    Filled,
}

pub(super) struct Tape<'a> {
    pub source: &'a Region,
    pub keep: &'a Keep,
    pub b: Builder,
    pub activity: Activity,
    pub choices: Choices,
    /// The copy of each value of the source.
    pub primal: ValueMap,
    /// The cotangent so far of each value of the source; `None` is zero.
    cotangents: SecondaryMap<Value, Option<Value>>,
    accumulators: SecondaryMap<Value, Option<Accumulator>>,
    /// The active nodes, in order.
    steps: Vec<(&'a Node, Option<Pullback<'a>>)>,
}

impl<'a> Tape<'a> {
    /// Writes the forward pass. The cotangents of the parameters in `accumulators` are carried through a loop.
    pub fn record(
        source: &'a Region,
        signature: &Signature,
        accumulators: &[(usize, Accumulator)],
        keep: &'a Keep,
    ) -> Outcome<Self> {
        let mut tape = Self {
            source,
            keep,
            b: Builder::with_capacity(3 * source.node_count()),
            activity: Activity::of(source, signature),
            choices: Choices { kept: SecondaryMap::new(), scores: Flags::new() },
            primal: ValueMap::with_capacity(source.value_bound()),
            cotangents: SecondaryMap::new(),
            accumulators: SecondaryMap::new(),
            steps: Vec::new(),
        };
        accumulators.iter().for_each(|&(at, kind)| tape.accumulators[source.parameters()[at]] = Some(kind));
        for (_, node) in source.nodes() {
            tape.b.origin = node.origin;
            let is_active = node.op != Op::Parameter && node.results.iter().any(|value| tape.activity.has(value));
            let pullback = match node.op {
                Op::While if is_active => Some(loops::record(&mut tape, node)?),
                Op::Case if is_active => Some(nested::record_case(&mut tape, node)?),
                Op::Manual(manual) if is_active => Some(nested::record_manual(&mut tape, node, *manual)?),
                _ => {
                    tape.copy(node);
                    None
                }
            };
            if is_active {
                tape.steps.push((node, pullback));
            }
        }
        Ok(tape)
    }

    /// Both passes of `source`. After its own parameters the region takes the cotangents of the signature's outputs,
    /// and then those so far of the parameters in `accumulators`.
    pub fn joint(
        source: &'a Region,
        signature: &Signature,
        accumulators: &[(usize, Accumulator)],
        keep: &'a Keep,
    ) -> Outcome<Joint> {
        let mut tape = Self::record(source, signature, accumulators, keep)?;
        let forward_values = tape.b.value_bound();
        let outputs = signature.outputs.iter().map(|&at| source.outputs()[at]);
        for value in outputs.chain(accumulators.iter().map(|&(at, _)| source.parameters()[at])) {
            tape.b.origin = source.definition(value).origin;
            let cotangent = tape.b.parameter(source.ty(value));
            tape.add(value, cotangent);
        }
        tape.sweep()?;
        let choices = std::mem::take(&mut tape.choices);
        let mut region = tape.finish(&signature.inputs);
        region.remove_dead();
        Ok(Joint { region, forward_values, outputs: source.outputs().len(), choices })
    }

    /// Writes the backward pass, from the cotangents added so far.
    pub fn sweep(&mut self) -> Outcome<()> {
        while let Some((node, pullback)) = self.steps.pop() {
            self.b.origin = node.origin;
            match pullback {
                _ if node.results.iter().all(|value| self.cotangents[value].is_none()) => {}
                Some(pullback) => pullback(self),
                None => self.pull(node)?,
            }
        }
        Ok(())
    }

    /// The region, which returns the source's outputs and the cotangents of the parameters in `inputs`.
    pub fn finish(mut self, inputs: &[usize]) -> Region {
        let mut outputs = self.primal.all(self.source.outputs());
        for &at in inputs {
            outputs.push(self.cotangent(self.source.parameters()[at]));
        }
        self.b.finish(&outputs)
    }

    /// Adds `term` to the cotangent of `value`.
    pub fn add(&mut self, value: Value, term: Value) {
        let term = rules::cast(&mut self.b, term, self.source.ty(value).element());
        let sum = self.cotangents[value].map_or(term, |sum| self.b.binary(BinaryOp::Add, sum, term));
        self.cotangents[value] = Some(sum);
    }

    /// The cotangent of `value`, written out even if it is zero.
    pub fn cotangent(&mut self, value: Value) -> Value {
        self.cotangents[value].unwrap_or_else(|| self.b.fill_float(0.0, self.source.ty(value)))
    }

    /// Removes the cotangent of `value`, for an op that gives it back with more added.
    pub fn take(&mut self, value: Value) -> Option<Value> {
        self.cotangents[value].take()
    }

    /// Whether `value` is a parameter whose cotangent is carried through a loop.
    pub fn is_accumulated(&self, value: Value) -> bool {
        self.accumulators[value].is_some()
    }

    /// Makes `results` the copies of the results of `node`, with their annotations.
    pub fn define(&mut self, node: &Node, results: impl Iterator<Item = Value>) {
        for (old, new) in node.results.iter().zip(results) {
            self.primal[old] = new;
            self.b.set_sharding(new, self.source[old].sharding);
            self.b.set_placement(new, self.source[old].placement);
        }
    }

    /// Has the enclosing loop keep `value`, a value of the tape, in `memory`.
    pub fn pin(&mut self, value: Value, memory: MemorySpace) {
        self.choices.kept[value] = Some(memory);
    }

    fn copy(&mut self, node: &Node) {
        let (operands, name) = (self.primal.all(&node.operands), name_of(node));
        if name.is_some() || is_stop(node) {
            let value = unmark(&mut self.b, self.source, node, operands[0]);
            self.primal[node.result()] = value;
            if let Some(name) = name {
                self.choices.name(&self.b, value, name, self.keep);
            }
        } else {
            let results = self.b.copy(self.source, node, &operands, node.regions.iter().map(strip_marks).collect());
            self.primal.bind(node.results.iter(), results.iter());
        }
    }

    /// Passes the cotangents of the results of `node` to its operands.
    fn pull(&mut self, node: &Node) -> Outcome<()> {
        let operands = self.primal.all(&node.operands);
        let results: ValueList = node.results.iter().map(|value| self.primal[value]).collect();
        let Signature { mut inputs, mut outputs } = self.activity.within(node);
        inputs.retain(|&at| passes(self.source, node, at));
        outputs.retain(|&at| self.cotangents[node.results.get(at)].is_some());
        if node.op == Op::OptimizationBarrier {
            let given: ValueList = outputs.iter().map(|&at| self.cotangent(node.results.get(at))).collect();
            let held = rules::barrier(&mut self.b, &given);
            outputs.iter().zip(held.iter()).for_each(|(&at, term)| self.add(node.operands[at], term));
            return Ok(());
        }
        if let Some(Kernel { attention, pass: Pass::Forward }) = Kernel::of(node) {
            let (context, log_sum) = (self.cotangent(node.result()), self.cotangents[node.results.get(1)]);
            let (given, made) = ([0, 1, 2].map(|at| operands[at]), [results[0], results[1]]);
            let terms = attention.flash_backward(&mut self.b, given, made, context, log_sum);
            inputs.iter().for_each(|&at| self.add(node.operands[at], terms[at]));
            return Ok(());
        }
        if let Some(region) = decompose(self.source, node, &inputs) {
            let signature = Signature { inputs, outputs };
            let joint = Tape::joint(&region, &signature, &[], self.keep)?;
            let mut given = operands;
            given.extend(signature.outputs.iter().map(|&at| self.cotangent(node.results.get(at))));
            let terms = self.b.splice(&joint.region, &given);
            self.b.origin = node.origin;
            let terms = signature.inputs.iter().zip(&terms[joint.outputs..]);
            terms.for_each(|(&at, &term)| self.add(node.operands[at], term));
            return Ok(());
        }
        for at in inputs {
            let number = if is_pairwise(&node.op) { at } else { outputs[0] };
            let Some(cotangent) = self.cotangents[node.results.get(number)] else { continue };
            let operand = node.operands[at];
            // Slices and gathers add to a sum in place, so that they cost no more than what they read.
            let is_in_place =
                node.op == Op::DynamicSlice || matches!(node.op, Op::Gather(_)) && self.is_accumulated(operand);
            let sum = if is_in_place { self.take(operand) } else { None };
            let is_filled = self.accumulators[operand] == Some(Accumulator::Filled);
            let site = Site { node, operands: &operands, result: results[number], cotangent, at, sum, is_filled };
            let term = rules::pull(&mut self.b, &site);
            self.add(operand, term.ok_or_else(|| node.origin.error(GradError::NoDerivative(node.op.name())))?);
        }
        Ok(())
    }
}
