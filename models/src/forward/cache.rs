//! Writing to the cache, and attending to it.

use shardwright_graph::attention::{Attention, Decoding};
use shardwright_graph::{BinaryOp, SliceDim, Value};

use super::attention::Context;
use super::block::Block;
use crate::Narrow;
use crate::narrow::widen;

impl Block<'_> {
    /// Writes `new` into array `at` of the cache, if there is one.
    pub(super) fn remember(&mut self, at: usize, new: Value, context: &mut Context) {
        let Some(&array) = context.cache.get(at) else { return };
        self.enter("layers/attention/cache");
        let Some(narrow) = Narrow::of(self.b.ty(array).element()) else { return self.write(at, new, context) };
        let [numbers, scales] = narrow.quantize(self.b, new, &[3]);
        let scales = self.b.reshape(scales, &[self.shape(scales), &[1]].concat());
        self.write(at, numbers, context);
        self.write(at + context.cache.len() / 2, scales, context);
    }

    /// What `query` at `position` takes from the cache. The values are the first `width` elements of its last array.
    pub(super) fn recall(&mut self, query: Value, position: Value, width: usize, context: &Context) -> Value {
        self.enter("layers/attention/context");
        // A cache holds nothing from before the window.
        let attention = self.attention_within(None);
        let [batch, room, heads] = [1, 2, 3].map(|dim| self.shape(context.cache[0])[dim]);
        let used = self.settings.context.map_or(room, |tokens| tokens.min(room));
        self.flops += attention.model_flops(self.shape(query), &[batch, used, heads, width]);
        // The kernel needs all positions of a sequence on one device.
        let layer = self.index.filter(|_| self.settings.flash && self.settings.axes.sequence.is_empty());
        let mixed = if let Some(layer) = layer {
            let (operands, mut inner) = ([&[query, layer, position], &context.cache[..]].concat(), self.b.inner());
            let given: Vec<_> = operands.iter().map(|&operand| inner.parameter(self.b.ty(operand))).collect();
            let mut block = Block::new(&mut inner, self.model, self.settings, Vec::new());
            block.index = Some(given[1]);
            let mixed = block.read_all(attention, given[0], given[2], &given[3..], width);
            Decoding { context: used }.add(self.b, &operands, inner.finish(&[mixed]))
        } else {
            self.read_all(attention, query, position, &context.cache, width)
        };
        self.mark(mixed, &self.head_dims(mixed), "context")
    }

    /// [`recall`](Self::recall) in plain ops, which read every position and mask those that are not in use.
    fn read_all(
        &mut self,
        attention: Attention,
        query: Value,
        position: Value,
        cache: &[Value],
        width: usize,
    ) -> Value {
        let mut arrays: Vec<_> = cache.iter().map(|&array| self.unstack(array)).collect();
        if Narrow::of(self.b.ty(cache[0]).element()).is_some() {
            let scales = arrays.split_off(cache.len() / 2);
            for (array, scales) in arrays.iter_mut().zip(scales) {
                let scales = self.b.reshape(scales, &self.shape(scales)[..3]);
                *array = widen(self.b, *array, scales, &[0, 1, 2], self.settings.compute);
            }
        }
        let value = self.columns(arrays[arrays.len() - 1], 0, width);
        attention.unfused(self.b, [query, arrays[0], value], Some(position), |_, _, value| value)
    }

    fn write(&mut self, at: usize, new: Value, context: &mut Context) {
        let (room, length) = (self.shape(context.cache[at])[2], self.shape(new)[1]);
        let slot = context.position.map(|position| match context.layer.window {
            Some(window) => self.with_number(BinaryOp::Remainder, position, window as f64),
            None => position,
        });
        let place = [self.index.map(|index| (0, index)), slot.map(|slot| (2, slot))];
        let starts = self.starts(5, &Vec::from_iter(place.into_iter().flatten()));
        // The tokens of the last, partial lap around the window, then those that are left of the lap before.
        let lap = length - length % room;
        let runs = [lap..length, length.saturating_sub(room)..lap].into_iter().filter(|run| !run.is_empty());
        let runs = runs.map(|run| self.b.slice_dim(new, 1, SliceDim { start: run.start, stride: 1 }, run.len()));
        let runs: Vec<_> = runs.collect();
        let kept = self.b.concatenate(&runs, 1);
        let update = self.b.reshape(kept, &[&[1], self.shape(kept)].concat());
        context.cache[at] = self.b.dynamic_update_slice(context.cache[at], update, &starts);
    }
}
