//! The walk that turns a lifted module back into plain ops, for any goal.
//!
//! Narrow values are made on demand, next to the float ones. Whichever nothing reads in the end are removed.

use std::mem;

use rustc_hash::FxHashMap;
use shardwright_graph::*;

use super::lift::{Range, layer_of};
use super::probes::Probe;
use super::products::Sums;
use super::{Affine, Format, Lifted};
use crate::inline;

/// What to write.
pub(super) struct Task<'a> {
    pub lifted: &'a Lifted,
    pub goal: Goal<'a>,
    pub format: Format,
    pub ranges: &'a [(f64, f64)],
}

#[derive(Clone, Copy)]
pub(super) enum Goal<'a> {
    Observe { extremes: bool },
    Compare,
    Quantize { chosen: &'a [bool] },
}

/// An argument, and the shape of its tiles that share a scale.
pub(super) type Narrowed = (usize, Shape);

/// Where the narrow numbers of weight arguments come from.
#[derive(Clone, Copy, Default)]
pub(super) enum Arguments<'a> {
    /// The program makes them.
    #[default]
    Float,
    /// New parameters, so that an old one that still has users is needed in float.
    Trial,
    /// These arguments are narrow, and their scales follow the others.
    Narrow(&'a [Narrowed]),
}

/// One region being written. Maps are keyed by values of `source`.
pub(super) struct Writer<'a> {
    pub task: &'a Task<'a>,
    pub source: &'a Region,
    pub b: Builder,
    pub map: ValueMap,
    /// The op that holds the region, and the writer of the region that holds that.
    pub outer: Option<(&'a Node, Box<Writer<'a>>)>,
    /// The values of the outer builder that have become further operands of that op.
    pub imports: Vec<Value>,
    /// Numbers and scales, by the shape of the tiles that share a scale.
    pub narrowed: FxHashMap<(Value, Shape), [Value; 2]>,
    /// Statically quantized activations.
    pub stored: FxHashMap<Value, Vec<(Affine, Value)>>,
    /// The results of layers that are whole in integers.
    pub sums: FxHashMap<Value, Sums>,
    pub probes: Vec<Probe>,
    pub arguments: Arguments<'a>,
    /// The arguments that a trial has asked for.
    pub wanted: Vec<Narrowed>,
}

impl Task<'_> {
    /// The module, and the narrow arguments that a trial would like.
    pub fn write(&self, arguments: Arguments) -> (Module, Vec<Narrowed>) {
        let main = self.lifted.module.main();
        let mut writer = Writer { arguments, ..Writer::new(self, &main.body) };
        writer.parameters();
        if let Arguments::Narrow(narrowed) = arguments {
            narrowed.iter().for_each(|narrowed| writer.narrow_parameter(narrowed));
        }
        let mut outputs = writer.nodes();
        outputs.extend(writer.readings());
        let mut module = self.lifted.module.with_body(writer.b.finish(&outputs));
        let main = module.main_mut();
        main.arguments.resize(main.body.parameters().len(), Port::default());
        main.results.resize(outputs.len(), Port::default());
        // Inlining takes unused float weights out of loops.
        (inline(module).expect("a module that has been inlined has no calls"), writer.wanted)
    }

    /// The static scales of the operands of `layer`, or `None` if it stays in float.
    pub fn affines(&self, layer: usize) -> Option<[Option<Affine>; 2]> {
        let site = &self.lifted.sites[layer];
        let affine = |side: usize| match site.ranges[side].filter(|_| self.format.scheme.is_static()) {
            None => Some(None),
            Some(Range::Given(affine)) => Some(Some(affine)),
            Some(Range::Observed(tensor)) => Affine::covering(*self.ranges.get(tensor)?, side == site.side).map(Some),
        };
        Some([affine(0)?, affine(1)?]).filter(|_| self.lifted.obstacle(self.format.scheme, layer).is_none())
    }

    /// Like [`affines`](Self::affines), if `node` is a layer that the result has in narrow numbers.
    pub fn chosen(&self, node: &Node) -> Option<[Option<Affine>; 2]> {
        let Goal::Quantize { chosen } = self.goal else { return None };
        self.affines(layer_of(node).filter(|&layer| chosen.get(layer) == Some(&true))?)
    }
}

impl<'a> Writer<'a> {
    fn new(task: &'a Task<'a>, source: &'a Region) -> Self {
        Self {
            task,
            source,
            b: Builder::with_capacity(source.node_count()),
            map: ValueMap::new(),
            outer: None,
            imports: Vec::new(),
            narrowed: FxHashMap::default(),
            stored: FxHashMap::default(),
            sums: FxHashMap::default(),
            probes: Vec::new(),
            arguments: Arguments::Float,
            wanted: Vec::new(),
        }
    }

    /// The op of `node` on narrow `operands`, with its annotations.
    pub fn replay(&mut self, node: &Node, operands: &[Value]) -> Value {
        let info = self.source[node.result()];
        let value = self.b.op(node.op.clone(), operands, info.ty.with_element(self.b.ty(operands[0]).element()));
        annotate(&mut self.b, value, info);
        value
    }

    fn parameters(&mut self) {
        for &parameter in self.source.parameters() {
            self.map[parameter] = self.b.copy(self.source, self.source.definition(parameter), &[], Vec::new()).get(0);
        }
    }

    /// Writes all but the parameters, and returns the outputs.
    fn nodes(&mut self) -> Vec<Value> {
        let source = self.source;
        for (_, node) in source.nodes().filter(|(_, node)| node.op != Op::Parameter) {
            self.b.origin = node.origin;
            let operands = self.map.all(&node.operands);
            let results = match layer_of(node) {
                Some(layer) => [self.layer(node, layer, &operands)].into_iter().collect(),
                None if matches!(node.op, Op::While | Op::Case) => self.control(node, operands),
                None => self.b.copy(source, node, &operands, node.regions.to_vec()).iter().collect(),
            };
            self.map.bind(node.results.iter(), results);
        }
        self.map.all(source.outputs()).to_vec()
    }

    fn layer(&mut self, node: &Node, layer: usize, operands: &[Value]) -> Value {
        match self.task.goal {
            Goal::Observe { extremes } => self.observe(layer, operands, extremes),
            Goal::Compare => return self.compare(node, layer, operands),
            Goal::Quantize { .. } => {}
        }
        match self.task.chosen(node) {
            Some(affines) => self.quantized_layer(node, layer, affines),
            None => self.b.splice(&node.regions[0], operands)[0],
        }
    }

    /// Writes a loop or a choice, with the further operands and results that its regions need.
    fn control(&mut self, node: &'a Node, mut operands: ValueList) -> ValueList {
        let (mut imports, mut parts) = (Vec::new(), Vec::new());
        for region in &node.regions {
            let outer = mem::replace(self, Self::new(self.task, region));
            self.parameters();
            imports.iter().for_each(|&import| _ = self.b.parameter(outer.b.ty(import)));
            (self.outer, self.imports) = (Some((node, Box::new(outer))), imports);
            let outputs = self.nodes();
            let (_, outer) = self.outer.take().expect("it was just set");
            let inner = mem::replace(self, *outer);
            imports = inner.imports;
            parts.push((inner.b, outputs, inner.probes));
        }
        for ((b, ..), region) in parts.iter_mut().zip(&node.regions) {
            let known = b.parameters().len() - region.parameters().len();
            imports[known..].iter().for_each(|&import| _ = b.parameter(self.b.ty(import)));
        }
        operands.extend(imports);
        self.b.origin = node.origin;
        self.with_probes(node, operands, parts)
    }
}

/// The operand of a loop or choice that its regions always get as parameter `at`.
pub(super) fn outer_operand(node: &Node, at: usize) -> Option<Value> {
    if node.op == Op::Case {
        Some(node.operands[at + 1])
    } else {
        (at >= node.results.len()).then(|| node.operands[at])
    }
}

/// Gives `value` the annotations of `like`.
pub(super) fn annotate(b: &mut Builder, value: Value, like: ValueInfo) {
    b.set_sharding(value, like.sharding);
    b.set_placement(value, like.placement);
}
