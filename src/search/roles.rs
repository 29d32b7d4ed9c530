//! What each mesh axis does in a plan, in users' words. It is read from the per-device code, whatever the model.

use cranelift_entity::SecondaryMap;
use rustc_hash::{FxHashMap, FxHashSet};
use shardwright_graph::{
    Axes, Axis, CollectiveKind, DeviceProgram, Function, Groups, Layout, Mesh, Module, Node, Op, Region, Type, Value,
};
use shardwright_rewrite::batch_arguments;

/// The kinds of parallelism, in the order in which they are named.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    /// Its devices are the stages of a pipeline, or otherwise run different code.
    Regions,
    /// It splits the batch, and all its devices have the weights.
    Data,
    /// The same, but each has a part of the optimizer's state.
    OptimizerState,
    /// It splits weights, which are gathered for their products.
    Fsdp,
    /// The same, while it splits a later dimension of the batch.
    SequenceFsdp,
    /// It splits a later dimension of the batch, and no weights.
    Sequence,
    /// It splits stacks of weights, of which each meets its own rows.
    Expert,
    /// It splits weights, which stay split through their products.
    Tensor,
    /// It splits neither the examples nor the weights, but features, or values that are made from them.
    Other,
    /// Its devices all do the same.
    Idle,
}

/// How a partitioned program uses its arguments.
pub(super) struct Usage {
    mesh: Mesh,
    inputs: Vec<Input>,
    /// Each time that a weight enters a matrix product.
    products: Vec<Product>,
    /// The axes along which devices hold or do anything different, and those along which their code differs.
    used: Axes,
    unlike: Axes,
}

struct Input {
    ty: Type,
    layout: Layout,
    is_batch: bool,
}

#[derive(Clone, Copy)]
struct Product {
    weight: Weight,
    /// Whether it is many products, each with a matrix of its own.
    is_grouped: bool,
}

/// A value that is made from an input other than the batch, and from no activation.
#[derive(Clone, Copy)]
struct Weight {
    input: usize,
    gathered: Axes,
}

#[derive(Clone, Copy, Default)]
enum Source {
    #[default]
    Constant,
    Weight(Weight),
    Activation,
}

impl Role {
    /// The words for it, and the name of a mesh axis that has it.
    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Regions => ("different code", "stage"),
            Self::Data => ("data parallel", "data"),
            Self::OptimizerState => ("data parallel with split optimizer state", "data"),
            Self::Fsdp => ("FSDP", "fsdp"),
            Self::SequenceFsdp => ("sequence parallel with FSDP", "sequence"),
            Self::Sequence => ("sequence parallel", "sequence"),
            Self::Expert => ("expert parallel", "expert"),
            Self::Tensor => ("tensor parallel", "model"),
            Self::Other => ("activations split", "split"),
            Self::Idle => ("replicated", "devices"),
        }
    }
}

/// The arguments that hold the batch. Where that is not clear, as when no weight is updated, it is the integers, or
/// else what the left side of the first product is made from.
pub(super) fn batch_of(step: &Function) -> Vec<usize> {
    batch_arguments(&step.body).map(|batch| without_weights(&step.body, batch)).unwrap_or_else(|_| {
        let types = step.body.types(step.body.parameters());
        let is_text = |ty: Type| ty.rank() > 0 && ty.element().is_integer() && ty.element().bits() >= 32;
        let text: Vec<_> = (0..types.len()).filter(|&at| is_text(types[at])).collect();
        if !text.is_empty() {
            return text;
        }
        let product = step.body.nodes().find(|(_, node)| matches!(node.op, Op::Dot(_) | Op::Convolution(_)));
        let input = product.and_then(|(_, product)| first_source(&step.body, product.operands[0]));
        Vec::from_iter(input.filter(|&at| types[at].rank() > 0))
    })
}

/// Weights that happen to have as many rows as the batch pass for a part of it. If that leaves the step no weights, they
/// are the arguments whose first product has them on its right.
fn without_weights(step: &Region, batch: Vec<usize>) -> Vec<usize> {
    let is_matrix = |&at: &usize| step.ty(step.parameters()[at]).rank() > 1;
    if (0..step.parameters().len()).filter(is_matrix).count() > batch.iter().filter(|at| is_matrix(at)).count() {
        return batch;
    }
    let mut is_on_right = FxHashMap::default();
    for (_, node) in step.nodes().filter(|(_, node)| matches!(&node.op, Op::Dot(dot) if dot.batch[0].is_empty())) {
        for (side, &operand) in node.operands.iter().enumerate() {
            let mut value = operand;
            while let [only] = step.definition(value).operands[..] {
                value = only;
            }
            if let Some(at) = step.parameter_number(value) {
                is_on_right.entry(at).or_insert(side == 1);
            }
        }
    }
    batch.into_iter().filter(|at| is_on_right.get(at) != Some(&true)).collect()
}

/// The parameter that `value` comes from through first operands, if it comes from one.
fn first_source(region: &Region, mut value: Value) -> Option<usize> {
    while let Some(&operand) = region.definition(value).operands.first() {
        value = operand;
    }
    region.parameter_number(value)
}

impl Usage {
    /// Reads the `partitioned` form of a step with these `batch` arguments.
    pub fn of(partitioned: &Module, batch: &[usize]) -> Self {
        let (mesh, body) = (partitioned.mesh, &partitioned.main().body);
        let mut usage = Self { mesh, inputs: Vec::new(), products: Vec::new(), used: Axes::NONE, unlike: Axes::NONE };
        let operands = partitioned.replicate().map_or(&[][..], |replicate| &replicate.operands);
        for (program, code) in partitioned.device_programs().into_iter().flatten() {
            usage.note_devices(program);
            let sources = program.inputs.iter().map(|&(number, layout)| {
                let is_batch = first_source(body, operands[number]).is_some_and(|number| batch.contains(&number));
                let weight = Weight { input: usage.inputs.len(), gathered: Axes::NONE };
                usage.inputs.push(Input { ty: body.ty(operands[number]), layout, is_batch });
                if is_batch { Source::Activation } else { Source::Weight(weight) }
            });
            let sources: Vec<_> = sources.collect();
            usage.follow(partitioned, code, &sources);
        }
        usage
    }

    /// The plan in words: `FSDP over 64, tensor parallel over 4`. `is_pipeline` says what its regions are.
    pub fn describe(&self, is_pipeline: bool) -> String {
        let cuts = self.inputs.iter().flat_map(|input| input.layout.dims()).flat_map(|axes| axes.as_slice());
        let mesh = self.mesh.with_whole_axes(cuts.copied()).unwrap_or(self.mesh);
        let axes = mesh.digits().map(|(_, axis)| axis).filter(|axis| axis.size > 1);
        let mut roles: Vec<_> = axes.map(|axis| (self.role(axis), axis.size)).collect();
        roles.sort();
        let parts = roles.chunk_by(|a, b| a.0 == b.0).map(|alike| {
            let words = if is_pipeline && alike[0].0 == Role::Regions { "pipeline" } else { alike[0].0.words().0 };
            format!("{words} over {}", alike.iter().map(|&(_, size)| size).product::<usize>())
        });
        parts.collect::<Vec<_>>().join(", ")
    }

    /// The mesh with each axis named after its role.
    pub fn named_mesh(&self) -> Mesh {
        let stems: Vec<_> = self.mesh.digits().map(|(_, axis)| (self.role(axis).words().1, axis.size)).collect();
        let axes = stems.iter().enumerate().map(|(at, &(stem, size))| {
            let among = |axes: &[(&str, usize)]| axes.iter().filter(|&&(other, _)| other == stem).count();
            let name = if among(&stems) > 1 { format!("{stem}_{}", among(&stems[..at])) } else { stem.into() };
            (name.as_str().into(), size)
        });
        Mesh { axes: axes.collect(), ..self.mesh }
    }

    fn role(&self, axis: Axis) -> Role {
        let axis = Axes::from(axis);
        if self.unlike.overlaps(axis) {
            return Role::Regions;
        }
        let split_dim = |input: &Input| input.layout.dims().iter().position(|axes| axes.overlaps(axis));
        // What most bytes of weights do decides.
        let mut votes = [Role::Tensor, Role::Expert, Role::Fsdp, Role::Data].map(|role| (role, 0.0));
        for &Product { weight, is_grouped } in &self.products {
            let input = &self.inputs[weight.input];
            let role = match split_dim(input) {
                None => Role::Data,
                Some(_) if weight.gathered.overlaps(axis) => Role::Fsdp,
                Some(dim) if is_grouped && dim + 2 < input.ty.rank() => Role::Expert,
                Some(_) => Role::Tensor,
            };
            votes.iter_mut().filter(|vote| vote.0 == role).for_each(|vote| vote.1 += input.ty.bytes() as f64);
        }
        let weights = votes.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).map_or(Role::Data, |(role, _)| role);
        let batch = self.inputs.iter().filter(|input| input.is_batch);
        // The last dimension of a batch of floats holds features, and is no sequence.
        let is_position = |ty: Type, dim: usize| dim == 0 || dim + 1 < ty.rank() || ty.element().is_integer();
        let splits = batch.filter_map(|input| Some((input.ty, split_dim(input)?)));
        let splits = splits.filter(|&(ty, dim)| is_position(ty, dim));
        let batch_dim = splits.map(|(ty, dim)| (ty.bytes(), dim)).max().map(|(_, dim)| dim);
        match (weights, batch_dim) {
            (Role::Fsdp, Some(1..)) => Role::SequenceFsdp,
            (Role::Data, Some(1..)) => Role::Sequence,
            (Role::Data, Some(0)) if self.splits_state(axis) => Role::OptimizerState,
            (Role::Data, None) if self.used.overlaps(axis) => Role::Other,
            (Role::Data, None) => Role::Idle,
            _ => weights,
        }
    }

    /// Whether `axis` splits most bytes of the inputs that have the shape of a weight and enter no product.
    fn splits_state(&self, axis: Axes) -> bool {
        let mut is_weight = vec![false; self.inputs.len()];
        self.products.iter().for_each(|product| is_weight[product.weight.input] = true);
        let inputs = |wanted| self.inputs.iter().zip(&is_weight).filter(move |&(_, &is)| is == wanted).map(|it| it.0);
        let shapes: FxHashSet<_> = inputs(true).map(|input| input.ty.shape()).collect();
        let state = inputs(false).filter(|input| !input.is_batch && shapes.contains(input.ty.shape()));
        let sign = |input: &Input| if input.layout.split_axes().overlaps(axis) { 1.0 } else { -1.0 };
        state.map(|input| sign(input) * input.ty.bytes() as f64).sum::<f64>() > 0.0
    }

    fn note_devices(&mut self, program: DeviceProgram) {
        for &(_, layout) in program.inputs.iter().chain(program.outputs.iter()) {
            self.used = self.used.union(layout.used_axes());
        }
        let Some(first) = program.devices.runs(self.mesh.devices()).flatten().next() else { return };
        for axes in self.mesh.digits().map(|(_, axis)| Axes::from(axis)) {
            if !(0..axes.size()).all(|index| program.devices.contains(axes.with_index(first, index))) {
                self.unlike = self.unlike.union(axes);
            }
        }
    }

    /// Follows the weights through `region`, and gives the sources of its outputs.
    fn follow(&mut self, module: &Module, region: &Region, parameters: &[Source]) -> Vec<Source> {
        let mut sources = SecondaryMap::<Value, Source>::with_capacity(region.value_bound());
        region.parameters().iter().zip(parameters).for_each(|(&parameter, &source)| sources[parameter] = source);
        let mut operands = Vec::new();
        for (_, node) in region.nodes().filter(|(_, node)| !matches!(node.op, Op::Parameter)) {
            operands.clear();
            // A scalar, such as a rate or the number of a layer, makes nothing a weight or an activation.
            let source = |&operand| if region.ty(operand).rank() == 0 { Source::Constant } else { sources[operand] };
            operands.extend(node.operands.iter().map(source));
            if self.pass(module, region, node, &mut operands) {
                node.results.iter().zip(&operands).for_each(|(result, &source)| sources[result] = source);
            } else {
                let merged = self.merge(&operands);
                node.results.iter().for_each(|result| sources[result] = merged);
            }
        }
        region.outputs().iter().map(|&output| sources[output]).collect()
    }

    /// Turns the `sources` of a node's operands into those of its results, unless its results mix them all.
    fn pass(&mut self, module: &Module, region: &Region, node: &Node, sources: &mut Vec<Source>) -> bool {
        let is_grouped = match &node.op {
            Op::Dot(dot) => !dot.batch[0].is_empty(),
            Op::RaggedDot(_) => true,
            Op::Convolution(_) => false,
            Op::OptimizationBarrier => return true,
            &Op::AxisIndex(axes) => {
                self.used = self.used.union(axes);
                return false;
            }
            Op::Collective(collective) if let Groups::Axes(axes) = collective.groups => {
                self.used = self.used.union(axes);
                for source in sources {
                    if let (Source::Weight(weight), CollectiveKind::AllGather(_)) = (source, collective.kind) {
                        weight.gathered = weight.gathered.union(axes);
                    }
                }
                return true;
            }
            Op::While => {
                // What starts as zeros is filled by the loop.
                let filled = sources.iter_mut().filter(|source| matches!(source, Source::Constant));
                filled.for_each(|source| *source = Source::Activation);
                *sources = self.follow(module, &node.regions[1], sources);
                return true;
            }
            Op::Case => {
                let given = sources.split_off(1);
                node.regions.iter().for_each(|branch| *sources = self.follow(module, branch, &given));
                return true;
            }
            &Op::Call(callee) => {
                *sources = self.follow(module, &module.functions[callee].body, sources);
                return true;
            }
            Op::Transfer(_) => {
                *sources = vec![Source::Activation];
                return false;
            }
            _ => return false,
        };
        for (&source, &operand) in sources.iter().zip(&node.operands) {
            if let (Source::Weight(weight), 2..) = (source, region.ty(operand).rank()) {
                self.products.push(Product { weight, is_grouped });
            }
        }
        sources[0] = Source::Activation;
        true
    }

    /// An activation if any of `sources` is one, and otherwise the largest weight.
    fn merge(&self, sources: &[Source]) -> Source {
        let size = |source: &Source| match source {
            Source::Constant => 0,
            Source::Weight(weight) => self.inputs[weight.input].ty.bytes(),
            Source::Activation => u64::MAX,
        };
        sources.iter().copied().max_by_key(size).unwrap_or_default()
    }
}
