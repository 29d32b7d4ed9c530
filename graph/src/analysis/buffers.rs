//! When each stored value takes memory.
//!
//! A view shares its operand's buffer. A kernel that can overwrite an operand takes over its buffer, if nothing reads
//! that later. A donated argument or a loop's carry is a slot: it is always reserved, and the result that is paired
//! with it takes memory of its own only while the slot is still in use.

use cranelift_entity::EntityRef;

use super::scope::is_invariant;
use super::{Group, GroupKind, Schedule};
use crate::{MemorySpace, Op, Region, Value};

/// Memory that a value takes for a run of steps. Step `i` is group `i` of the schedule, and one more step ends it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    /// The value that it is allocated for.
    pub value: Value,
    /// Its size.
    pub bytes: u64,
    /// What it is for.
    pub kind: MemoryKind,
    /// Where it is.
    pub space: MemorySpace,
    /// The first step in which it is taken.
    pub first: usize,
    /// The last.
    pub last: usize,
}

/// What memory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MemoryKind {
    /// An argument, and the result that takes its place if it is donated.
    Argument,
    /// A result.
    Result,
    /// Data in the program.
    Constant,
    /// An intermediate value.
    Temporary,
    /// An intermediate value that a collective returns.
    Collective,
}

/// Who provides the memory of a region's parameters and outputs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Owner {
    /// The region is the whole program.
    Program,
    /// The op around it holds the parameters, and each output replaces its parameter.
    Loop,
    /// The op around it holds both.
    Branch,
}

/// The buffers of `region`. `slots` has, for each output, the parameter whose memory it may take.
pub(super) fn buffers(region: &Region, schedule: &Schedule, owner: Owner, slots: &[Option<Value>]) -> Vec<Buffer> {
    let end = schedule.groups.len();
    let mut storage = Storage::new(region, schedule);
    for (at, &output) in region.outputs().iter().enumerate().rev() {
        let slot = slots.get(at).copied().flatten();
        slot.into_iter().for_each(|slot| storage.lives[slot.index()].inside = Some(slot));
        let life = storage.life(output);
        (life.last, life.slot, life.returned_as) = (end, slot, Some(at));
    }
    for (step, group) in schedule.groups.iter().enumerate() {
        storage.write_outputs(step, group);
    }

    let buffer = |value: Value, kind, first, last| Buffer {
        value,
        bytes: region.ty(value).bytes(),
        kind,
        space: region[value].placement.memory,
        first,
        last,
    };
    let mut buffers = Vec::new();
    if owner == Owner::Program {
        buffers.extend(region.parameters().iter().map(|&value| buffer(value, MemoryKind::Argument, 0, end)));
    }
    for (_, node) in region.nodes().filter(|(_, node)| matches!(node.op, Op::Constant(_))) {
        let life = storage.lives[node.result().index()];
        if life.first.is_none() && (life.is_read || life.returned_as.is_some()) {
            buffers.push(buffer(node.result(), MemoryKind::Constant, 0, end));
        }
    }
    for group in &schedule.groups {
        for &value in &group.outputs {
            let life = storage.lives[value.index()];
            let Some(first) = life.first.filter(|_| life.inside.is_none()) else { continue };
            let kind = match (life.returned_as, owner, group.kind) {
                (Some(_), Owner::Branch, _) => continue,
                (Some(_), Owner::Program, _) => MemoryKind::Result,
                (_, _, GroupKind::Collective) => MemoryKind::Collective,
                _ => MemoryKind::Temporary,
            };
            let until = match life.slot.map(|slot| storage.lives[slot.index()]) {
                Some(slot) => {
                    if slot.is_read {
                        slot.slot_last.max(slot.last) + 1
                    } else {
                        0
                    }
                }
                None => life.last.max(first) + usize::from(!life.is_overwritten),
            };
            buffers.extend((first < until).then(|| buffer(value, kind, first, until - 1)));
        }
    }
    // A result that is an argument, a constant or another result is copied.
    for (at, &output) in region.outputs().iter().enumerate().filter(|_| owner == Owner::Program) {
        let life = *storage.life(output);
        if slots.get(at).copied().flatten().is_none() && (life.first.is_none() || life.returned_as != Some(at)) {
            buffers.push(buffer(output, MemoryKind::Result, end, end));
        }
    }
    buffers
}

/// The life of a value that is not a view, together with its views.
#[derive(Clone, Copy, Default)]
struct Life {
    /// The step that stores it. Parameters and constants have none.
    first: Option<usize>,
    /// The last step that needs it.
    last: usize,
    is_read: bool,
    /// Whether another value takes over its buffer in that step.
    is_overwritten: bool,
    /// The first output that it is.
    returned_as: Option<usize>,
    /// The slot of that output.
    slot: Option<Value>,
    /// The slot that it is, or was written into.
    inside: Option<Value>,
    /// For a slot, the last step that needs a value which was written into it.
    slot_last: usize,
}

struct Storage<'a> {
    region: &'a Region,
    /// For each value, the one whose buffer it is a view of, or itself.
    roots: Vec<Value>,
    lives: Vec<Life>,
}

impl<'a> Storage<'a> {
    fn new(region: &'a Region, schedule: &Schedule) -> Self {
        let roots = (0..region.value_bound()).map(Value::new).collect();
        let mut storage = Self { region, roots, lives: vec![Life::default(); region.value_bound()] };
        for (step, group) in schedule.groups.iter().enumerate() {
            let node = &region[group.anchor];
            if group.kind != GroupKind::View {
                for &input in &group.inputs {
                    let life = storage.life(input);
                    (life.last, life.is_read) = (step, true);
                }
            }
            if group.kind == GroupKind::View || node.op == Op::While {
                for (at, (result, operand)) in node.results.iter().zip(&node.operands).enumerate() {
                    if node.op != Op::While || is_invariant(node, at) {
                        storage.roots[result.index()] = storage.roots[operand.index()];
                    }
                }
            }
        }
        storage
    }

    fn life(&mut self, value: Value) -> &mut Life {
        &mut self.lives[self.roots[value.index()].index()]
    }

    fn write_outputs(&mut self, step: usize, group: &Group) {
        let region = self.region;
        let is_pointwise = group.is_pointwise(region);
        let overwritten = group.overwritten(region);
        let in_place = group.in_place(region, |value| self.roots[value.index()]);
        for &output in &group.outputs {
            if self.roots[output.index()] != output {
                continue;
            }
            self.life(output).first = Some(step);
            if region[output].node == group.anchor && !overwritten.is_empty() {
                let number = region.result_number(output);
                if in_place[number] {
                    self.take_over(step, overwritten[number], output);
                }
            } else if is_pointwise {
                // Another result's slot is left for that result.
                let slot = self.life(output).slot;
                let _ = group.inputs.iter().any(|&input| {
                    let alike = region.ty(input).elements() == region.ty(output).elements();
                    alike && self.life(input).inside == slot && self.take_over(step, input, output)
                });
            }
        }
    }

    /// Writes `new` over `old`, if nothing forbids that.
    fn take_over(&mut self, step: usize, old: Value, new: Value) -> bool {
        let (region, life) = (self.region, *self.life(old));
        let is_writable = life.first.is_some() || life.inside.is_some();
        let fits = region.ty(old).bytes() == region.ty(new).bytes() && region[old].placement == region[new].placement;
        if !is_writable || !fits || life.last != step || life.is_overwritten {
            return false;
        }
        self.life(old).is_overwritten = true;
        self.life(new).inside = life.inside;
        if let Some(slot) = life.inside {
            self.lives[slot.index()].slot_last = self.life(new).last;
        }
        true
    }
}
