//! The layers, as counted loops over stacked weights.

use shardwright_graph::{Attributes, BinaryOp, Builder, Comparison, ElementType, Op, Region, Type, Value};
use shardwright_rewrite::name_value;

use super::attention::Context;
use super::block::{Block, RESIDUAL};
use super::{Inputs, in_stack};
use crate::Logical::{Batch, Sequence, Whole};
use crate::arrays::Part;
use crate::stacks::{Stack, loops};
use crate::{Array, Layer, Rope};

/// What the layers of one stack use, besides the residual stream.
struct StackInputs<'a> {
    layer: Layer,
    weights: Vec<(&'a Array, Value)>,
    cache: Vec<Value>,
    rotation: Option<[Value; 2]>,
}

impl Block<'_> {
    /// The residual stream and the cache after all layers.
    pub(super) fn layers(
        &mut self,
        mut hidden: Value,
        weights: &[(&Array, Value)],
        inputs: Inputs,
    ) -> (Value, Vec<Value>) {
        let is_narrow = inputs.cache.iter().any(|&array| self.b.ty(array).element().bits() == 8);
        let arrays = self.model.scaled_cache(0, 0, is_narrow);
        let cache: Vec<_> = arrays.iter().zip(inputs.cache.iter().copied()).collect();
        let (mut rotations, mut written) = (Vec::<(Rope, [Value; 2])>::new(), Vec::new());
        for stacks in loops(&self.model.layers) {
            let stack_inputs = |&Stack { first, .. }: &Stack| {
                let layer = self.model.layers[first];
                let rotation = layer.rope.map(|rope| {
                    let known = rotations.iter().find(|(other, _)| *other == rope).map(|&(_, tables)| tables);
                    known.unwrap_or_else(|| {
                        let tables = self.rotation(rope, self.shape(hidden)[1], inputs.position);
                        rotations.push((rope, tables));
                        tables
                    })
                });
                let cache = in_stack(&cache, Some(first)).into_iter().map(|(_, value)| value).collect();
                StackInputs { layer, weights: in_stack(weights, Some(first)), cache, rotation }
            };
            let each: Vec<_> = stacks.iter().map(stack_inputs).collect();
            let results = self.repeat(stacks[0].count, hidden, &each, inputs.position);
            hidden = results[0];
            written.extend(&results[1..]);
        }
        (hidden, written)
    }

    /// Runs a layer of each stack `trips` times, and gives the residual stream and then the cache.
    fn repeat(&mut self, trips: usize, hidden: Value, stacks: &[StackInputs], position: Option<Value>) -> Vec<Value> {
        self.enter("layers");
        let counter = Type::scalar(ElementType::I32);
        let mut operands = vec![self.b.fill_integer(0, counter), hidden];
        operands.extend(stacks.iter().flat_map(|stack| &stack.cache));
        let carried = self.b.types(&operands);

        let mut body = self.b.inner();
        let parameters: Vec<_> = carried.iter().map(|&ty| body.parameter(ty)).collect();
        let mut read = |body: &mut Builder, outer: Value| {
            operands.push(outer);
            body.parameter(self.b.ty(outer))
        };
        let position = position.map(|position| read(&mut body, position));
        let one = body.fill_integer(1, counter);
        let mut outputs = vec![body.binary(BinaryOp::Add, parameters[0], one), parameters[1]];
        for stack in stacks {
            let weights = stack.weights.iter().map(|&(array, value)| (array, read(&mut body, value))).collect();
            let rotation = stack.rotation.map(|tables| tables.map(|table| read(&mut body, table)));
            let cache = parameters[outputs.len()..][..stack.cache.len()].to_vec();
            let mut context = Context { layer: stack.layer, rotation, position, cache };
            let mut block = Block::new(&mut body, self.model, self.settings, weights);
            block.index = Some(parameters[0]);
            outputs[1] = block.layer(outputs[1], &mut context);
            outputs.extend(context.cache);
            self.flops += block.flops * trips as f64;
        }
        let regions = vec![self.counts_to(trips, &operands), body.finish(&outputs)];
        self.b.node(Op::While, &operands, &carried, regions, Attributes::EMPTY).iter().skip(1).collect()
    }

    fn counts_to(&self, trips: usize, operands: &[Value]) -> Region {
        let mut b = self.b.inner();
        let parameters: Vec<_> = operands.iter().map(|&operand| b.parameter(self.b.ty(operand))).collect();
        let bound = b.fill_integer(trips as i128, b.ty(parameters[0]));
        let goes_on = b.compare(Comparison::Lt, parameters[0], bound);
        b.finish(&[goes_on])
    }

    fn layer(&mut self, hidden: Value, context: &mut Context) -> Value {
        self.enter("layers/attention/norm");
        let hidden = self.mark(hidden, RESIDUAL, "layer_input");
        let input = self.block_input(Part::AttentionNorm, hidden);
        let output = self.attention(input, context);
        self.enter("layers/attention/residual");
        let hidden = self.join(hidden, output, "out_proj", Part::AttentionPostNorm);

        self.enter("layers/mlp/norm");
        let input = self.block_input(Part::MlpNorm, hidden);
        let output = match context.layer.experts {
            Some(experts) => self.experts(experts, input),
            None => self.mlp(input),
        };
        self.enter("layers/mlp/residual");
        self.join(hidden, output, "mlp_out", Part::MlpPostNorm)
    }

    /// Sequence parallelism normalizes a device's own positions, and gathers them once for all projections.
    fn block_input(&mut self, norm: Part, hidden: Value) -> Value {
        let input = self.norm(norm, self.model.norm, hidden);
        if self.settings.axes.residual_sequence.is_empty() {
            return input;
        }
        let input = self.constrain(input, RESIDUAL);
        self.constrain(input, &[Batch, Sequence, Whole])
    }

    fn join(&mut self, hidden: Value, output: Value, name: &str, post_norm: Part) -> Value {
        let output = name_value(self.b, output, name);
        let output = if self.model.post_norms { self.norm(post_norm, self.model.norm, output) } else { output };
        let sum = self.b.binary(BinaryOp::Add, hidden, output);
        self.constrain(sum, RESIDUAL)
    }
}
