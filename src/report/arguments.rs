//! Which devices hold which part of each argument.

use std::collections::BTreeSet;

use serde::Serialize;
use shardwright_graph::{Axis, Layout, MemorySpace, Module, Op, Region, Value};

/// An argument of a partitioned program.
#[derive(Serialize)]
pub(super) struct Argument {
    pub name: String,
    pub ty: String,
    pub sharding: String,
    /// The most that a device holds of it.
    pub bytes: u64,
    shape: &'static [usize],
    /// For each dimension, the names of the axes that split it, and the stride and size of each of their digits.
    dims: Vec<(String, Vec<[usize; 2]>)>,
    /// See [`Layout::order`].
    order: &'static [usize],
    holders: Vec<Holder>,
}

/// A region that takes an argument, or parts of it.
#[derive(Serialize)]
struct Holder {
    #[serde(skip)]
    region: usize,
    #[serde(skip)]
    bytes: u64,
    /// The start and the end of each run of positions.
    devices: Vec<[usize; 2]>,
    on_host: bool,
    /// The parts that it takes, such as a stage's layers, each as a dimension, a start and an end. None is the whole.
    cuts: BTreeSet<[usize; 3]>,
}

impl Argument {
    pub fn all(module: &Module) -> Vec<Self> {
        let (main, mesh) = (module.main(), &module.mesh);
        let argument = |(number, &parameter): (usize, &Value)| {
            let ty = main.body.ty(parameter);
            let layout = main.arguments[number].sharding.map_or(Layout::replicated(ty.rank()), |own| own.layout);
            let digits = |axes: &[Axis]| axes.iter().map(|axis| [axis.stride, axis.size]).collect();
            Self {
                name: main.argument_label(number),
                ty: ty.to_string(),
                sharding: mesh.describe_layout(layout),
                bytes: 0,
                shape: ty.shape(),
                dims: layout.dims().iter().map(|&axes| (mesh.describe_axes(axes), digits(&axes))).collect(),
                order: layout.order().as_slice(),
                holders: Vec::new(),
            }
        };
        let mut arguments: Vec<_> = main.body.parameters().iter().enumerate().map(argument).collect();
        let Some((replicate, programs)) = module.replicate().zip(module.device_programs()) else { return arguments };
        for (region, (program, _)) in programs.into_iter().enumerate() {
            for &(operand, layout) in program.inputs.iter() {
                let value = replicate.operands[operand];
                let Some((number, cuts)) = source(&main.body, value) else { continue };
                let Self { holders, bytes, .. } = &mut arguments[number];
                let mut holder = holders.pop_if(|last| last.region == region).unwrap_or_else(|| Holder {
                    region,
                    bytes: 0,
                    devices: program.devices.runs(mesh.devices()).map(|run| [run.start, run.end]).collect(),
                    on_host: program.on_host || main.arguments[number].placement.memory == MemorySpace::Host,
                    cuts: BTreeSet::new(),
                });
                holder.cuts.extend(cuts);
                holder.bytes = holder.bytes.saturating_add(layout.tile_type(main.body.ty(value)).bytes());
                *bytes = holder.bytes.max(*bytes);
                holders.push(holder);
            }
        }
        arguments
    }
}

/// The argument that the glue before `replicate` makes `value` from, and the cuts that it makes in it.
fn source(body: &Region, mut value: Value) -> Option<(usize, Vec<[usize; 3]>)> {
    let mut cuts = Vec::new();
    loop {
        if let Some(number) = body.parameter_number(value) {
            return Some((number, cuts));
        }
        let node = body.definition(value);
        let operand = *node.operands.first()?;
        cuts.clear();
        if let Op::Slice(dims) = &node.op {
            let sizes = body.ty(value).shape().iter().zip(body.ty(operand).shape());
            let cut = dims.iter().zip(sizes).enumerate().filter(|(_, (_, (part, whole)))| part != whole);
            cuts.extend(
                cut.map(|(at, (dim, (&part, &whole)))| [at, dim.start, whole.min(dim.start + part * dim.stride)]),
            );
        }
        value = operand;
    }
}
