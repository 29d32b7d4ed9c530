//! A rough time and memory for a classic strategy, from the model's sizes alone.
//!
//! It only decides which strategies are worth building. It follows the built step's products and collectives, at their
//! closed-form costs, and takes microseconds where a simulation takes milliseconds.

use shardwright_cluster::Cluster;
use shardwright_graph::analysis::Work;
use shardwright_graph::attention::Attention;
use shardwright_graph::{Axes, BinaryOp, Collective, CollectiveKind, Combiner, ElementType, Groups, Precision};
use shardwright_models::ValueName::{self, *};
use shardwright_models::{
    Architecture, Array, AttentionKind, AttentionMethod, AxisMapping, Layer, Logical, Narrow, Remat, Step, StepOptions,
};

const NAMES: [ValueName; 8] = [LayerInput, Query, Key, Value, Context, OutProj, MlpIn, MlpOut];
const GATHER: CollectiveKind = CollectiveKind::AllGather(0);
const SCATTER: CollectiveKind = CollectiveKind::ReduceScatter(0, Combiner::Binary(BinaryOp::Add));
const SUM: CollectiveKind = CollectiveKind::AllReduce(Combiner::Binary(BinaryOp::Add));
const EXCHANGE: CollectiveKind = CollectiveKind::AllToAll { split: 0, concat: 1 };
/// The bytes of a master weight, and of each of its moments and sums.
const WIDE: f64 = 4.0;
/// How often a layer's forward pass reads or writes the residual stream outside its products.
const STREAM_PASSES: f64 = 10.0;
/// The share of the matrix units' rate that an attention kernel reaches, between its masks and exponentials.
const ATTENTION_RATE: f64 = 0.65;
/// Of two things that can run at once, this share of the shorter is taken to show.
const UNHIDDEN: f64 = 0.2;

/// A step's time, and the memory of its fullest device.
#[derive(Clone, Copy, Debug)]
pub(super) struct Estimate {
    pub seconds: f64,
    pub bytes: f64,
}

/// A model's weights, sorted for estimates.
pub(super) struct Estimator<'a> {
    model: &'a Architecture,
    /// Each kind of layer, with how many there are and the matrices of a stack of them.
    kinds: Vec<(Layer, f64, Vec<Array>)>,
    /// The embedding, and the output matrix if it is another.
    tables: Vec<Array>,
}

/// One way to split a step, on a cluster.
pub(super) struct Split<'a> {
    model: &'a Architecture,
    cluster: Cluster,
    place: Box<dyn Fn(Axes) -> Axes>,
    axes: AxisMapping,
    /// The bytes of an element in the step's type.
    narrow: f64,
    /// The same for a matrix of the layers, as it is gathered and multiplied.
    weight: f64,
    kinds: Vec<(Layer, f64, Vec<Matrix>)>,
    tables: Vec<Matrix>,
    /// The time to add up all gradients over the devices that hold the same weights.
    sum_seconds: f64,
}

/// The costs of a split with one size of microbatch, from which those of each policy follow.
pub(super) struct Costs {
    /// Each kind of layer and its count, and then what is outside the layers.
    blocks: Vec<(f64, Block)>,
    is_training: bool,
    stages: f64,
    microbatches: f64,
    /// The time of one transfer between stages.
    send_seconds: f64,
    /// The time that is spent once in a step.
    once_seconds: f64,
    /// Weights, their state and gradients, and the cache.
    state_bytes: f64,
}

/// One layer's matrix on one device.
struct Matrix {
    gives: ValueName,
    /// The rows and columns that it is used with.
    sides: [f64; 2],
    /// How many such matrices the device uses: one, or its experts.
    count: f64,
    is_routed: bool,
    /// The elements that the device stores.
    stored: f64,
    /// The bytes of an element, as it is gathered and multiplied.
    width: f64,
    /// The type that sets the rate of its products.
    element: ElementType,
    /// The axes that split it between its uses.
    gathered: Axes,
    gather_seconds: f64,
    scatter_seconds: f64,
}

/// One layer's work on one microbatch.
#[derive(Default)]
struct Block {
    /// For each name, the time of the products that give it.
    products: [f64; NAMES.len()],
    /// And of the elementwise work and collectives that nothing hides.
    between: [f64; NAMES.len()],
    /// The bytes of each named value.
    values: [f64; NAMES.len()],
    /// The bytes of unfused attention's scores.
    scores: f64,
    /// The bytes without a name that are kept unless the layer is recomputed.
    unnamed: f64,
    gather_seconds: f64,
    /// The time of scattering gradients, as the part that holds the core and the part that does not.
    scatter_seconds: [f64; 2],
    /// What it holds while it runs.
    working_bytes: f64,
}

impl<'a> Estimator<'a> {
    pub fn new(model: &'a Architecture) -> Self {
        let weights = model.weights();
        let mut kinds: Vec<(Layer, f64, Vec<Array>)> = Vec::new();
        for (number, layer) in model.layers.iter().enumerate() {
            let matrices =
                weights.iter().filter(|array| array.first_layer() == Some(number) && array.gives().is_some());
            match kinds.iter_mut().find(|(other, ..)| other == layer) {
                Some((_, count, _)) => *count += 1.0,
                None => kinds.push((*layer, 1.0, matrices.cloned().collect())),
            }
        }
        let tables = weights.into_iter().filter(|array| array.dims.contains(&Logical::Vocab)).collect();
        Self { model, kinds, tables }
    }

    /// What follows from `step.parallel`, whatever the microbatches.
    pub fn split(&self, step: &StepOptions, cluster: &Cluster) -> Split<'a> {
        let (cluster, place) = cluster.clone().sketched_for(&step.parallel.mesh());
        let mut split = Split {
            model: self.model,
            cluster,
            place: Box::new(place),
            axes: step.parallel.mapping(),
            narrow: f64::from(step.compute().bits() / 8),
            weight: step.weight_dtype.map_or(step.dtype, Narrow::element).width() as f64,
            kinds: Vec::new(),
            tables: Vec::new(),
            sum_seconds: 0.0,
        };
        for (layer, count, arrays) in &self.kinds {
            let matrices = arrays.iter().map(|array| split.matrix(step, array, *count)).collect();
            split.kinds.push((*layer, *count, matrices));
        }
        split.tables = self.tables.iter().map(|array| split.matrix(step, array, 1.0)).collect();
        split
    }
}

impl Split<'_> {
    pub fn costs(&self, step: &StepOptions) -> Costs {
        let (parallel, microbatches) = (step.parallel, step.microbatches());
        let sequences = step.batch / microbatches / parallel.batch_shards();
        let tokens = (sequences * step.new_tokens().div_ceil(parallel.cp)) as f64;
        let layers = self
            .kinds
            .iter()
            .map(|(layer, count, matrices)| (*count, self.layer(step, layer, matrices, sequences, tokens)));
        let head = self.head(step, if step.step == Step::Prefill { sequences as f64 } else { tokens });
        let blocks = layers.chain([(1.0, head)]).collect();

        let stored = |matrices: &[Matrix]| matrices.iter().map(|matrix| matrix.stored).sum::<f64>();
        let in_layers: f64 = self.kinds.iter().map(|(_, count, matrices)| count * stored(matrices)).sum();
        let (stages, is_training) = (parallel.pp as f64, step.step == Step::Train);
        let weights = in_layers / stages + stored(&self.tables) / stages.min(self.tables.len() as f64);
        let has_sums = microbatches > 1 || parallel.pp > 1;
        let (once_seconds, state_bytes) = if is_training {
            let sums = if has_sums { WIDE } else { 0.0 };
            let summing = self.sum_seconds / stages * sums.max(self.narrow) / self.narrow;
            (
                summing + self.stream(weights * (7.0 * WIDE + 3.0 * self.narrow)),
                weights * (3.0 * WIDE + 2.0 * self.narrow + sums),
            )
        } else {
            let tiles = |arrays: Vec<(Array, ElementType)>| {
                let each = arrays.iter().map(|(array, element)| array.layout(&self.axes).tile_type(array.ty(*element)));
                each.map(|tile| tile.bytes() as f64).sum::<f64>()
            };
            let cache = tiles(step.cache(self.model));
            let read = step.context.filter(|_| step.attention == AttentionMethod::Flash && parallel.cp == 1);
            let share = read.map_or(1.0, |context| context as f64 / step.seq as f64);
            (self.stream(share * cache), tiles(step.weights(self.model)) + cache)
        };
        let stream_bytes = tokens * self.model.embed as f64 * self.narrow / parallel.tp as f64;
        let pair = parallel.mesh().axis("pp").map_or(Axes::NONE, Axes::from);
        let send_seconds = self.collective(GATHER, pair, stream_bytes);
        Costs {
            blocks,
            is_training,
            stages,
            microbatches: microbatches as f64,
            send_seconds,
            once_seconds,
            state_bytes,
        }
    }

    fn matrix(&mut self, step: &StepOptions, array: &Array, layers: f64) -> Matrix {
        let (layout, mut sides) = (array.layout(&self.axes), Vec::new());
        let (mut count, mut gathered) = (1.0, Axes::NONE);
        for ((&size, &dim), &axes) in array.shape.iter().zip(&array.dims).zip(layout.dims()) {
            match dim {
                Logical::Layer => {}
                Logical::Expert => count = (size / axes.size()) as f64,
                _ => {
                    let spare = axes.without(self.axes.heads);
                    gathered = gathered.union(spare);
                    sides.push((size * spare.size() / axes.size()) as f64);
                }
            }
        }
        let sides = [sides[0], sides[1..].iter().product()];
        let used = count * sides[0] * sides[1];
        let (stored, copies) = (used / gathered.size() as f64, self.axes.batch.union(self.axes.sequence));
        self.sum_seconds += self.collective(SUM, copies.without(layout.split_axes()), layers * stored * self.narrow);
        let (width, element) =
            if array.gives().is_some() { (self.weight, step.dtype) } else { (self.narrow, step.compute()) };
        let [gather_seconds, scatter_seconds] = [(GATHER, width), (SCATTER, self.narrow)]
            .map(|(kind, width)| self.collective(kind, gathered, used * width));
        let (gives, is_routed) = (array.gives().unwrap_or(MlpOut), array.dims.contains(&Logical::Expert));
        Matrix { gives, sides, count, is_routed, stored, width, element, gathered, gather_seconds, scatter_seconds }
    }

    fn layer(&self, step: &StepOptions, layer: &Layer, matrices: &[Matrix], sequences: usize, tokens: f64) -> Block {
        let (model, tp, ep) = (self.model, step.parallel.tp as f64, step.parallel.ep as f64);
        let visits = layer.experts.map_or(0.0, |experts| {
            let worst = ep * (experts.top_k as f64).min(experts.count as f64 / ep);
            tokens * step.expert_capacity().map_or(worst, |factor| worst.min(factor * experts.top_k as f64))
        });
        let mut block = Block::default();
        for matrix in matrices {
            let rows = if matrix.is_routed { visits } else { tokens };
            // Room that no token fills takes memory, but no time.
            let top_k = layer.experts.filter(|_| matrix.is_routed).map_or(1, |experts| experts.top_k);
            self.add_product(&mut block, step, matrix, tokens * top_k as f64);
            if !matches!(matrix.gives, OutProj | MlpOut) {
                let width = matrix.sides[usize::from(matrix.sides[0] == model.embed as f64)];
                block.values[matrix.gives as usize] += rows * width * self.narrow;
            }
        }

        let (heads, width) = (model.attention.heads / step.parallel.tp, model.attention.head_dim);
        let value_width =
            if let AttentionKind::Latent(latent) = model.attention.kind { latent.value_dim } else { width };
        let attention = Attention { scale: 1.0, causal: true, window: layer.window, soft_cap: None };
        let shape = |length, width| [sequences, length, heads, 1, width];
        let flops = attention
            .model_flops(&shape(step.new_tokens(), width), &shape(step.context.unwrap_or(step.seq), value_width));
        let is_flash = step.attention == AttentionMethod::Flash && (step.step != Step::Decode || step.parallel.cp == 1);
        block.scores = if is_flash { 0.0 } else { tokens * (heads * step.seq) as f64 * self.narrow };
        let flops = if is_flash { flops } else { 2.0 * flops } / step.parallel.cp as f64;
        block.products[Context as usize] =
            self.kernel(step.compute(), flops / ATTENTION_RATE, 0.0) + self.stream(6.0 * block.scores);
        let attended = (block.values[Key as usize] + block.values[Value as usize]) * step.parallel.cp as f64;
        block.between[Context as usize] = self.collective(GATHER, self.axes.sequence, attended);
        block.values[Context as usize] = tokens * (heads * value_width) as f64 * self.narrow;

        let stream = tokens * model.embed as f64 * self.narrow;
        let [enter, leave] = [GATHER, SCATTER].map(|kind| self.collective(kind, self.axes.heads, stream));
        let routed = visits * model.embed as f64 * self.narrow;
        let mut routing = 0.0;
        if layer.experts.is_some() {
            routing = self.stream(4.0 * routed)
                + self.collective(EXCHANGE, self.axes.expert, routed / tp)
                + self.collective(GATHER, self.axes.mlp, routed);
        }
        // Tensor parallelism keeps the outputs of norms as well, to gather them again.
        block.unnamed = if tp > 1.0 { 2.0 * stream / tp } else { 0.0 };
        block.between[LayerInput as usize] =
            2.0 * enter + self.stream(STREAM_PASSES * stream / tp + 1.5 * block.values[MlpIn as usize]);
        block.between[OutProj as usize] = leave;
        block.between[MlpIn as usize] = routing;
        block.between[MlpOut as usize] = leave + routing;
        block.values[LayerInput as usize] = stream / tp;
        block.values[OutProj as usize] = stream / tp;
        // Only the weights of experts, and a norm that follows, need the MLP's output for their gradients.
        block.values[MlpOut as usize] = routed + if model.post_norms { stream / tp } else { 0.0 };
        let named: f64 = block.values.iter().sum();
        block.working_bytes += attended
            + 2.0 * (stream + routed + block.scores)
            + if step.step == Step::Train { 1.5 } else { 1.0 } * named;
        block
    }

    /// The embedding, the logits and the loss.
    fn head(&self, step: &StepOptions, tokens: f64) -> Block {
        let mut block = Block::default();
        let Some(table) = self.tables.last() else { return block };
        self.add_product(&mut block, step, table, tokens);
        let logits = tokens * (self.model.vocab / step.parallel.tp) as f64 * self.narrow;
        block.between[LayerInput as usize] = self.stream(2.0 * logits) + block.gather_seconds;
        let tiles = if step.step == Step::Train { step.loss_tiles(self.model) } else { 1 };
        block.working_bytes += logits / tiles as f64;
        // A loop adds up the whole table's gradient before it is scattered.
        if tiles > 1 || step.microbatches() > 1 {
            block.working_bytes += table.sides[0] * table.sides[1] * WIDE;
        }
        block
    }

    fn add_product(&self, block: &mut Block, step: &StepOptions, matrix: &Matrix, rows: f64) {
        let [height, width] = matrix.sides;
        let weights = matrix.count * height * width * matrix.width;
        let (flops, activations) = (2.0 * rows * height * width, rows * (height + width) * self.narrow);
        let ways = matrix.gathered.size() as f64;
        // With few rows, the weights stay where they are, and the rows of all their devices come to them.
        if step.step != Step::Train && activations * ways < weights {
            let summed = rows * ways * height.min(width) * self.narrow;
            block.products[matrix.gives as usize] +=
                self.kernel(matrix.element, flops, weights / ways + activations * ways)
                    + self.collective(EXCHANGE, matrix.gathered, activations)
                    + self.collective(SCATTER, matrix.gathered, summed);
            return;
        }
        block.products[matrix.gives as usize] += self.kernel(matrix.element, flops, weights + activations);
        block.gather_seconds += matrix.gather_seconds;
        block.scatter_seconds[usize::from(!self.cluster.chip().interconnect.reduces_on_core)] += matrix.scatter_seconds;
        if ways > 1.0 {
            block.working_bytes += weights * if step.step == Step::Train { 2.0 } else { 1.0 };
        }
    }

    fn kernel(&self, element: ElementType, matrix_flops: f64, bytes: f64) -> f64 {
        let matrix_operands = Some((element, Precision::Default));
        self.cluster.roofline_seconds(&Work {
            matrix_flops,
            matrix_operands,
            bytes_read: bytes as u64,
            ..Work::default()
        })
    }

    /// The time to read or write `bytes`.
    fn stream(&self, bytes: f64) -> f64 {
        bytes / self.cluster.chip().memory.sustained_bytes_per_second()
    }

    /// The time of a collective whose larger end has `bytes`.
    fn collective(&self, kind: CollectiveKind, axes: Axes, bytes: f64) -> f64 {
        if axes.is_empty() {
            return 0.0;
        }
        let axes = (self.place)(axes);
        let operand = if kind == GATHER { bytes / axes.size() as f64 } else { bytes };
        self.cluster.collective_seconds(&Collective { kind, groups: Groups::Axes(axes) }, operand as u64)
    }
}

impl Costs {
    /// The estimate under `remat`, with the values in `offload` on the host and `interleave` chunks in each stage.
    pub fn under(&self, remat: &Remat, offload: &[ValueName], interleave: usize) -> Estimate {
        let is_kept = |name: ValueName| match remat {
            _ if name == LayerInput || offload.contains(&name) => true,
            Remat::None | Remat::Attention => true,
            Remat::AllBut(kept) => kept.contains(&name),
            Remat::Full => false,
        };
        let together = |a: f64, b: f64| a.max(b) + UNHIDDEN * a.min(b);
        let (mut seconds, mut longest, mut kept, mut working) = (0.0, 0.0f64, 0.0, 0.0f64);
        for (count, block) in &self.blocks {
            let [products, between] = [block.products, block.between].map(|each| each.iter().sum::<f64>());
            let mut each = together(products + between, block.gather_seconds);
            if self.is_training {
                // The gradients of attention compute its scores again.
                let mut backward =
                    2.0 * products + block.products[Context as usize] + between + block.between[LayerInput as usize];
                for name in NAMES {
                    let at = name as usize;
                    if !is_kept(name) && block.values[at] > 0.0 {
                        backward += block.products[at] + block.between[at];
                    } else if !offload.contains(&name) {
                        kept += count * block.values[at];
                    }
                }
                kept += match remat {
                    Remat::None => count * (block.unnamed + block.scores),
                    Remat::Attention => count * block.unnamed,
                    _ => 0.0,
                };
                let [holding, free] = block.scatter_seconds;
                each += holding + together(backward, block.gather_seconds + free);
            }
            (seconds, longest, working) = (seconds + count * each, longest.max(each), working.max(block.working_bytes));
        }
        let (stages, chunks) = (self.stages, interleave as f64);
        if stages == 1.0 {
            return Estimate {
                seconds: self.microbatches * seconds + self.once_seconds,
                bytes: self.state_bytes + kept + working,
            };
        }
        // Stages are cut between layers, so the slowest has about half a layer more than its share.
        let stage = seconds / stages + longest / 2.0 + 2.0 * chunks * self.send_seconds * UNHIDDEN;
        let ahead = if interleave > 1 { stages + (stages - 1.0) / chunks } else { stages };
        Estimate {
            seconds: (self.microbatches + (stages - 1.0) / chunks) * stage + self.once_seconds,
            bytes: self.state_bytes + kept / stages * ahead.min(self.microbatches) + working,
        }
    }
}
