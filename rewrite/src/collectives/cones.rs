//! Saturating each collective together with the ops around it.
//!
//! A cone is a tree of collectives, slices, converts, broadcasts and sums, of which only the root is read from outside.
//! It is copied into a region of its own, so the e-graphs are tiny, and equal cones of repeated layers share one.

use std::rc::Rc;

use cranelift_entity::EntityRef;
use rustc_hash::FxHashMap;
use shardwright_cluster::Cluster;
use shardwright_graph::{BinaryOp, Builder, Groups, Node, NodeId, Op, Origin, Region, Type, Value, ValueList};
use smallvec::smallvec;

use super::offsets::own_offset;
use super::writer::Writer;
use super::{Fired, Pass, is_plain};
use crate::Options;
use crate::optimize::optimize_region;
use crate::rules::RuleSet;

/// The most ops on tensors in a cone.
const MAX_OPS: usize = 12;

pub(super) struct Cones<'a> {
    cluster: &'a Cluster,
    options: Options,
    rules: RuleSet,
    /// The better form of each distinct cone so far, if it has one.
    known: FxHashMap<Form, Option<Rc<Better>>>,
    pub fired: Fired,
}

/// The ops of a cone, with their operands and types.
type Form = Vec<(Op, ValueList, Type)>;

struct Better {
    region: Region,
    rules: Vec<&'static str>,
}

/// What takes the place of a cone's root. The rest of the cone is dead then.
pub(super) struct Replacement {
    better: Rc<Better>,
    inputs: ValueList,
    /// That of its first collective, which says why devices communicate.
    origin: Origin,
}

/// A cone on its way into a region of its own.
struct Excerpt<'a> {
    region: &'a Region,
    is_output: &'a [bool],
    b: Builder,
    inputs: ValueList,
    members: Vec<NodeId>,
    origin: Origin,
}

impl<'a> Cones<'a> {
    pub fn new(cluster: &'a Cluster, options: &Options) -> Self {
        // The checker could not prove a user's rule.
        let options = Options { disabled: options.disabled.clone(), ..Options::default() };
        let rules = RuleSet::after_partitioning(&options);
        Self { cluster, options, rules, known: FxHashMap::default(), fired: Fired::new() }
    }

    fn improve(&mut self, cone: &Region) -> Option<Rc<Better>> {
        let saturate = |before: &Form| {
            let (region, _) = optimize_region(cone, self.cluster, &self.rules, &self.options);
            let mut rules: Vec<_> = region.nodes().filter_map(|(_, node)| node.origin.rule()).collect();
            rules.sort_unstable();
            rules.dedup();
            let collectives = |form: &Form| -> Vec<_> {
                form.iter().filter(|(op, ..)| matches!(op, Op::Collective(_))).map(|it| (it.0.clone(), it.2)).collect()
            };
            let after = collectives(&form(&region));
            // Only this rule leaves no op to name it.
            rules.extend((rules.is_empty() && after.len() < collectives(before).len()).then_some("part-of-gather"));
            (after != collectives(before)).then(|| Rc::new(Better { region, rules }))
        };
        self.known.entry(form(cone)).or_insert_with_key(saturate).clone()
    }
}

impl Pass for Cones<'_> {
    type Changes = FxHashMap<NodeId, Replacement>;

    fn find(&mut self, region: &Region) -> Option<Self::Changes> {
        region.nodes().find(|(_, node)| is_collective(node))?;
        let mut is_output = vec![false; region.value_bound()];
        region.outputs().iter().for_each(|output| is_output[output.index()] = true);
        let (mut changes, mut is_taken) = (FxHashMap::default(), vec![false; region.node_bound()]);
        for (id, node) in region.nodes().rev() {
            if is_taken[id.index()] || !is_promising(region, node) || !is_member(region, node) {
                continue;
            }
            let (b, inputs, members, origin) = <_>::default();
            let mut excerpt = Excerpt { region, is_output: &is_output, b, inputs, members, origin };
            let root = excerpt.add(id);
            let Excerpt { b, inputs, members, origin, .. } = excerpt;
            if let Some(better) = self.improve(&b.finish(&[root])) {
                members.iter().for_each(|member| is_taken[member.index()] = true);
                better.rules.iter().for_each(|&rule| *self.fired.entry(rule).or_default() += 1);
                changes.insert(id, Replacement { better, inputs, origin });
            }
        }
        (!changes.is_empty()).then_some(changes)
    }

    fn write(&mut self, changes: Self::Changes, out: &mut Writer) {
        for (id, node) in out.old.nodes() {
            let Some(Replacement { better, inputs, origin }) = changes.get(&id) else {
                out.copy(id);
                continue;
            };
            let mut cone = better.region.clone();
            better.region.nodes().for_each(|(id, _)| *cone.origin_mut(id) = *origin);
            let inputs = out.values(inputs);
            let root = out.b.splice(&cone, &inputs)[0];
            out.define(node.result(), root);
        }
    }
}

impl Excerpt<'_> {
    fn add(&mut self, id: NodeId) -> Value {
        let (region, node) = (self.region, &self.region[id]);
        self.members.push(id);
        if is_collective(node) {
            self.origin = node.origin;
        }
        let operands: ValueList = if node.op == Op::DynamicSlice {
            let mut operands: ValueList = smallvec![self.operand(node.operands[0])];
            for (dim, &start) in node.operands[1..].iter().enumerate() {
                let (ty, offset) = (region.ty(start), own_offset(region, start).filter(|_| is_cut(region, node, dim)));
                let step = self.b.fill_integer(offset.map_or(0, |(_, step)| step as i128), ty);
                operands.push(offset.map_or(step, |(axes, _)| {
                    let coordinate = self.b.op(Op::AxisIndex(axes), &[], ty);
                    self.b.binary(BinaryOp::Multiply, coordinate, step)
                }));
            }
            operands
        } else {
            node.operands.iter().map(|&operand| self.operand(operand)).collect()
        };
        self.b.op(node.op.clone(), &operands, region.ty(node.result()))
    }

    fn operand(&mut self, value: Value) -> Value {
        let (region, node) = (self.region, self.region.definition(value));
        // A broadcast costs nothing to repeat.
        let is_own = || {
            matches!(node.op, Op::Broadcast(_)) || (!self.is_output[value.index()] && region.users(value).count() == 1)
        };
        if self.members.len() < MAX_OPS && is_member(region, node) && is_own() {
            return self.add(region[value].node);
        }
        self.inputs.push(value);
        self.b.parameter(region.ty(value))
    }
}

fn form(region: &Region) -> Form {
    region.nodes().map(|(_, node)| (node.op.clone(), node.operands.clone(), region.ty(node.result()))).collect()
}

fn is_collective(node: &Node) -> bool {
    matches!(node.op, Op::Collective(collective) if matches!(collective.groups, Groups::Axes(_)))
}

/// Whether some rule may apply to `node` and the op before it.
fn is_promising(region: &Region, node: &Node) -> bool {
    let before = || region.definition(node.operands[0]);
    match node.op {
        Op::Collective(_) => matches!(before().op, Op::Collective(_) | Op::Convert | Op::Broadcast(_)),
        Op::Slice(_) | Op::DynamicSlice | Op::Convert | Op::Binary(BinaryOp::Add | BinaryOp::Subtract) => {
            is_collective(before())
        }
        _ => false,
    }
}

fn is_member(region: &Region, node: &Node) -> bool {
    let has_law = match node.op {
        Op::Collective(_) => is_collective(node),
        Op::Slice(_) | Op::Convert | Op::Broadcast(_) => true,
        Op::Binary(BinaryOp::Add | BinaryOp::Subtract) => {
            node.operands.iter().all(|&operand| is_collective(region.definition(operand)))
        }
        Op::DynamicSlice => node.operands[1..].iter().enumerate().all(|(dim, &start)| {
            let room = region.ty(node.operands[0]).shape()[dim] - region.ty(node.result()).shape()[dim];
            room == 0 || own_offset(region, start).is_some_and(|(axes, step)| (axes.size() - 1) * step <= room)
        }),
        _ => false,
    };
    has_law && is_plain(region, node)
}

fn is_cut(region: &Region, slice: &Node, dim: usize) -> bool {
    region.ty(slice.operands[0]).shape()[dim] != region.ty(slice.result()).shape()[dim]
}
