//! A large region as parts that no rule sees across, so that like parts are saturated once, and unlike ones in parallel.
//!
//! An op is in one part with its operands and with their other users. Parts end at boundaries, at scalars, and at values
//! with very many users, such as a mask that all layers read. Each part has its own copy of the constants that it needs.
//! The terms that the parts choose are then added to one e-graph, with no rules, which merges those that are equal.

use std::hash::Hash;

use cranelift_entity::EntityRef;
use egg::Id;
use petgraph::unionfind::UnionFind;
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use shardwright_graph::{Builder, ElementType, Node, Op, Region, Type, Value, ValueList};
use smallvec::SmallVec;

use super::extract::Choices;
use super::saturate::{Saturated, boundaries};
use super::{Report, Solved};
use crate::egraph::{Graph, Provenance};

/// A region with fewer nodes is saturated whole.
const LEAST_NODES: usize = 4096;
/// A value with more uses is not looked through.
const MOST_USES: u32 = 32;
/// The most ops that are copied into a part for one filled tensor.
const MOST_COPIED_OPS: u32 = 16;
/// A larger constant is not folded, so a part need not know it.
const MOST_COPIED_ELEMENTS: usize = 1024;

struct Split<'a> {
    region: &'a Region,
    /// For each node.
    boundaries: Vec<bool>,
    /// For each value: whether the parts that use it compute it too, whether it is needed outside its part, and that part.
    is_copied: Vec<bool>,
    is_exported: Vec<bool>,
    homes: Vec<Option<usize>>,
    /// The values that each part reads or computes, in order. Its own region numbers them so.
    parts: Vec<Vec<Value>>,
}

/// A value of a part, with nothing that tells the part from one like it.
#[derive(PartialEq, Eq, Hash)]
struct Step<'a> {
    op: &'a Op,
    operands: ValueList,
    ty: Type,
    is_output: bool,
}

/// Adds the chosen terms of all parts to one e-graph.
struct Joiner<'a> {
    split: &'a Split<'a>,
    solved: Vec<&'a Solved>,
    graph: Graph,
    /// The class of each value of the region, and of each class of each part.
    classes: Vec<Id>,
    added: Vec<Vec<Option<Id>>>,
}

/// The result of `solve` on the parts of `region`, unless it is small or mostly one part.
pub(super) fn solve_by_parts(region: &Region, solve: impl Fn(&Region) -> Solved + Sync) -> Option<Solved> {
    let split = (region.node_count() >= LEAST_NODES).then(|| Split::of(region))?;
    if split.parts.iter().any(|part| 2 * part.len() > region.node_count()) {
        return None;
    }
    let forms: Vec<_> = (0..split.parts.len()).into_par_iter().map(|part| split.form(part)).collect();
    let (firsts, kinds) = kinds(forms.iter());
    let solved: Vec<_> = firsts.par_iter().map(|&part| solve(&split.build(part, &forms[part]))).collect();
    drop(forms);
    let mut report = Report::default();
    for (part, &kind) in kinds.iter().enumerate() {
        report.absorb(&solved[kind].report, firsts[kind] == part);
    }
    let (graph, classes) = join(&split, kinds.iter().map(|&kind| &solved[kind]).collect());
    let choices = Choices::all_but_first(graph.terms().len());
    Some(Solved { saturated: Saturated::without_rules(graph, classes, split.boundaries), choices, report })
}

/// The place of the first key of each kind, and the kind of each key.
pub(super) fn kinds<K: Hash + Eq>(keys: impl Iterator<Item = K>) -> (Vec<usize>, Vec<usize>) {
    let (mut firsts, mut numbers) = (Vec::new(), FxHashMap::default());
    let kind = |(at, key)| {
        *numbers.entry(key).or_insert_with(|| {
            firsts.push(at);
            firsts.len() - 1
        })
    };
    let kinds = keys.enumerate().map(kind).collect();
    (firsts, kinds)
}

impl<'a> Split<'a> {
    fn of(region: &'a Region) -> Self {
        let (count, boundaries) = (region.value_bound(), boundaries(region));
        let (mut uses, mut is_exported) = (vec![0u32; count], vec![false; count]);
        for (id, node) in region.nodes() {
            for operand in node.operands.iter().map(|operand| operand.index()) {
                uses[operand] += 1;
                is_exported[operand] |= boundaries[id.index()];
            }
        }
        region.outputs().iter().for_each(|output| is_exported[output.index()] = true);

        let ops = || region.nodes().filter(|(id, _)| !boundaries[id.index()]).map(|(_, node)| node);
        let is_scalar = |value: Value| region.ty(value).rank() == 0;
        let (mut fills, mut is_copied, mut is_on_scalars) = (vec![None; count], vec![false; count], vec![false; count]);
        let mut sets = UnionFind::<u32>::new(count);
        for node in ops() {
            let (value, at) = (node.result(), node.result().index());
            fills[at] = fill_ops(region, node, &fills);
            is_on_scalars[at] = is_scalar(value) && node.operands.iter().all(|&operand| is_scalar(operand));
            is_copied[at] = fills[at].is_some()
                || match node.op {
                    Op::Constant(_) => region.ty(value).elements() <= MOST_COPIED_ELEMENTS,
                    Op::Broadcast(dims) => dims.is_empty() && !is_scalar(value),
                    _ => matches!(node.op, Op::Iota(_)),
                };
            for &operand in node.operands.iter().filter(|operand| !is_copied[at] && !is_copied[operand.index()]) {
                let joins = match is_scalar(operand) {
                    true => is_on_scalars[at] && is_on_scalars[operand.index()],
                    false => uses[operand.index()] <= MOST_USES,
                };
                if joins {
                    sets.union(value.as_u32(), operand.as_u32());
                }
            }
        }

        let (mut numbers, mut homes, mut parts) = (vec![None; count], vec![None; count], Vec::<Vec<Value>>::new());
        for value in ops().map(Node::result).filter(|value| !is_copied[value.index()] || is_exported[value.index()]) {
            let part = *numbers[sets.find_mut(value.as_u32()) as usize].get_or_insert(parts.len());
            parts.resize_with(parts.len().max(part + 1), Vec::new);
            parts[part].push(value);
            homes[value.index()] = Some(part);
        }
        let mut split = Self { region, boundaries, is_copied, is_exported, homes, parts };
        split.add_operands();
        split
    }

    /// Adds to each part what it copies and what it imports.
    fn add_operands(&mut self) {
        let mut last_parts = vec![usize::MAX; self.homes.len()];
        for (part, values) in self.parts.iter_mut().enumerate() {
            let mut pending = values.clone();
            while let Some(value) = pending.pop() {
                for &operand in &self.region.definition(value).operands {
                    let at = operand.index();
                    if self.homes[at] != Some(part) && std::mem::replace(&mut last_parts[at], part) != part {
                        values.push(operand);
                        if self.is_copied[at] { pending.push(operand) } else { self.is_exported[at] = true }
                    }
                }
            }
            values.sort_unstable();
        }
    }

    fn form(&self, part: usize) -> Vec<Step<'a>> {
        let (region, values) = (self.region, &self.parts[part]);
        let step = |&value: &Value| {
            let (node, ty, is_own) =
                (region.definition(value), region.ty(value), self.homes[value.index()] == Some(part));
            if !is_own && !self.is_copied[value.index()] {
                return Step { op: &Op::Parameter, operands: ValueList::new(), ty, is_output: false };
            }
            let operands = node.operands.iter().map(|&operand| self.local(part, operand)).collect();
            Step { op: &node.op, operands, ty, is_output: is_own && self.is_exported[value.index()] }
        };
        values.iter().map(step).collect()
    }

    fn build(&self, part: usize, form: &[Step]) -> Region {
        let (mut b, mut outputs) = (Builder::with_capacity(form.len()), Vec::new());
        for (step, &value) in form.iter().zip(&self.parts[part]) {
            b.origin = self.region.definition(value).origin;
            let value = match step.op {
                Op::Parameter => b.parameter(step.ty),
                op => b.op(op.clone(), &step.operands, step.ty),
            };
            outputs.extend(step.is_output.then_some(value));
        }
        b.finish(&outputs)
    }

    /// The number of `value` within a part that has it.
    fn local(&self, part: usize, value: Value) -> Value {
        Value::new(self.parts[part].partition_point(|&other| other < value))
    }
}

/// How many ops it takes to compute `node`, if they are few and all its elements are one constant.
fn fill_ops(region: &Region, node: &Node, fills: &[Option<u32>]) -> Option<u32> {
    let keeps_fills = match &node.op {
        Op::Constant(literal) => literal.is_splat(region.ty(node.result()).element()),
        op => op.is_elementwise() || matches!(op, Op::Broadcast(_) | Op::Reshape | Op::Transpose(_) | Op::Slice(_)),
    };
    let ops = node.operands.iter().try_fold(1, |ops, operand| Some(ops + fills[operand.index()]?))?;
    (keeps_fills && ops <= MOST_COPIED_OPS).then_some(ops)
}

/// The e-graph, and the class of each value in it. The first class stands for the values that are no longer needed.
fn join<'a>(split: &'a Split<'a>, solved: Vec<&'a Solved>) -> (Graph, Vec<Id>) {
    let (region, mut graph) = (split.region, Graph::new());
    let gone = graph.boundary(Value::new(region.value_bound()), Type::scalar(ElementType::Bool));
    let added = solved.iter().map(|solved| vec![None; solved.saturated.graph.terms().len()]).collect();
    let mut joiner = Joiner { split, solved, graph, classes: vec![gone; region.value_bound()], added };
    for (id, node) in region.nodes() {
        for value in node.results.iter() {
            if split.boundaries[id.index()] {
                joiner.graph.provenance = Provenance { node: id, rule: None };
                joiner.classes[value.index()] = joiner.graph.boundary(value, region.ty(value));
            } else if let Some(part) = split.homes[value.index()] {
                let class = joiner.solved[part].saturated.class(split.local(part, value));
                joiner.classes[value.index()] = joiner.add(part, class).unwrap_or(gone);
            }
        }
    }
    (joiner.graph, joiner.classes)
}

impl Joiner<'_> {
    /// The class of the whole for a class of a part, if the part needs that.
    fn add(&mut self, part: usize, class: Id) -> Option<Id> {
        if let Some(added) = self.added[part][usize::from(class)] {
            return Some(added);
        }
        let (Solved { saturated: Saturated { graph, .. }, choices, .. }, split) = (self.solved[part], self.split);
        let (id, values) = (choices.get(class)?, &split.parts[part]);
        let (term, made) = (&graph.terms()[usize::from(id)], graph.provenance_of(id));
        if let Some(import) = term.boundary() {
            return Some(self.classes[values[import.index()].index()]);
        }
        let operands = term.operands.iter().map(|&operand| self.add(part, graph.find(operand)));
        let operands: SmallVec<[Id; 4]> = operands.collect::<Option<_>>()?;
        self.graph.provenance = Provenance { node: split.region[values[made.node.index()]].node, ..made };
        Some(*self.added[part][usize::from(class)].insert(self.graph.add(term.op.clone(), &operands, term.ty)))
    }
}
