//! Fusion groups as tasks on buffers.
//!
//! A view shares its operand's buffer. A value is written over another where that is dead, and straight to where
//! the region must leave it; where neither can be done, it is copied. A task that overwrites a buffer comes after all
//! that read it, so any order of the tasks that keeps their dependences computes the same.

use cranelift_entity::SecondaryMap;
use shardwright_graph::analysis::{Group, GroupKind, Schedule, is_invariant, stated_trips};
use shardwright_graph::{MemorySpace, Node, Op, Origin, Region, Value};
use shardwright_simulator::{KernelId, SimulateError, Unit};
use smallvec::SmallVec;

use super::{Action, BufferId, Flow, Home, Library, Plan, Regions, Task, TaskId};

/// The step at which returned values are last needed.
const END: usize = usize::MAX;
/// The bit of the link to the host, beyond those of the topology.
const HOST_LINK: u8 = 1 << 7;

/// What a region may do with the memory of the one around it.
#[derive(Default)]
pub(super) struct Boundary {
    /// For each parameter, whether the region may overwrite it. Those beyond the end it may not.
    pub writable: Vec<bool>,
    /// Where each output goes. Those beyond the end go nowhere.
    pub destinations: Vec<Destination>,
}

/// Where a region leaves an output.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Destination {
    /// Wherever it is.
    Anywhere,
    /// In a buffer that holds nothing else.
    Own,
    /// Over this parameter.
    Parameter(usize),
    /// In a buffer that the region around it provides.
    Given,
}

/// The tasks of `region`, in the order of `schedule`.
pub(super) fn plan(
    region: &Region,
    schedule: &Schedule,
    boundary: &Boundary,
    library: &mut Library,
) -> Result<Plan, SimulateError> {
    let (plan, values, contents, last_effect) = Default::default();
    let mut planner = Planner { region, library, plan, values, contents, last_effect, step: 0, streams_weights: false };
    planner.find_last_uses(schedule);
    let destinations = planner.bind(boundary);
    planner.streams_weights = schedule.groups.iter().any(|group| planner.waits_for_weights(group));
    for (group, step) in schedule.groups.iter().zip(1..) {
        planner.step = step;
        planner.add_group(group)?;
    }
    planner.return_outputs(boundary, &destinations)?;
    Ok(planner.plan)
}

struct Planner<'a, 'b> {
    region: &'a Region,
    library: &'a mut Library<'b>,
    plan: Plan,
    values: SecondaryMap<Value, Stored>,
    contents: SecondaryMap<BufferId, Contents>,
    last_effect: Option<TaskId>,
    /// The current group, counted from one.
    step: usize,
    /// Whether some product waits for its weights, so that it pays to keep activations near and fetch weights ahead.
    streams_weights: bool,
}

#[derive(Clone, Copy, Default)]
struct Stored {
    buffer: Option<BufferId>,
    /// The task after which it can be read.
    producer: Option<TaskId>,
    /// The last step that needs it or a view of it.
    until: usize,
    /// Where the region leaves it or a view of it.
    destination: Option<BufferId>,
}

#[derive(Clone, Default)]
struct Contents {
    until: usize,
    is_writable: bool,
    /// The task that wrote it last, and those that have read it since.
    users: SmallVec<[TaskId; 4]>,
}

/// The results of `group` that share an operand's buffer, each with that operand.
fn views<'a>(region: &'a Region, group: &'a Group) -> impl Iterator<Item = (Value, Value)> + 'a {
    let node = &region[group.anchor];
    let shares = move |at: usize| group.kind == GroupKind::View || node.op == Op::While && is_invariant(node, at);
    let pairs = node.results.iter().zip(node.operands.iter().copied());
    pairs.enumerate().filter(move |&(at, _)| shares(at)).map(|(_, pair)| pair)
}

impl Planner<'_, '_> {
    fn find_last_uses(&mut self, schedule: &Schedule) {
        self.values.resize(self.region.value_bound());
        self.region.outputs().iter().for_each(|&output| self.values[output].until = END);
        for (at, group) in schedule.groups.iter().enumerate().rev() {
            let needs = group.inputs.iter().map(|&input| (input, at + 1));
            let shared: SmallVec<[_; 4]> =
                views(self.region, group).map(|(view, of)| (of, self.values[view].until)).collect();
            for (value, until) in needs.chain(shared) {
                self.values[value].until = self.values[value].until.max(until);
            }
        }
    }

    /// Gives the parameters their buffers, and returns the one that each output must end in.
    fn bind(&mut self, boundary: &Boundary) -> Vec<Option<BufferId>> {
        let region = self.region;
        for (at, &parameter) in region.parameters().iter().enumerate() {
            let buffer = self.buffer(0, Home::Parameter(at), boundary.writable.get(at) == Some(&true));
            self.store(parameter, buffer);
        }
        let destination = |(at, (&destination, &output)): (usize, (&Destination, &Value))| {
            let buffer = match destination {
                Destination::Anywhere | Destination::Own => return None,
                Destination::Parameter(parameter) => self.buffer_of(region.parameters()[parameter]),
                Destination::Given => self.buffer(0, Home::Output(at), true),
            };
            self.values[viewed(region, output)].destination.get_or_insert(buffer);
            self.values[output].destination.get_or_insert(buffer);
            Some(buffer)
        };
        boundary.destinations.iter().zip(region.outputs()).enumerate().map(destination).collect()
    }

    fn add_group(&mut self, group: &Group) -> Result<(), SimulateError> {
        let (region, node) = (self.region, &self.region[group.anchor]);
        for (view, operand) in views(region, group) {
            self.values[view].buffer = Some(self.buffer_of(operand));
            self.values[view].producer = self.values[operand].producer;
        }
        if group.kind == GroupKind::View && !matches!(node.op, Op::OptimizationBarrier | Op::AfterAll) {
            return Ok(());
        }
        let is_collective = matches!(node.op, Op::Collective(_));
        let inputs = if is_collective { &node.operands } else { &group.inputs };
        let outputs = if is_collective || !node.regions.is_empty() && group.kind == GroupKind::Control {
            node.results.iter().collect()
        } else {
            group.outputs.clone()
        };
        let reads: SmallVec<[BufferId; 4]> = inputs.iter().map(|&input| self.buffer_of(input)).collect();
        let overwritten = group.overwritten(region);
        let shape = |value: Value| region.ty(value).shape();
        let is_pointwise =
            group.is_pointwise(region) && outputs.iter().all(|&output| shape(output) == shape(outputs[0]));
        let in_place = group.in_place(region, |value| self.values[value].buffer.ok_or(value));
        let mut writes = SmallVec::<[BufferId; 4]>::new();
        for &output in &outputs {
            if self.values[output].buffer.is_none() {
                let old = (region[output].node == group.anchor).then(|| overwritten.get(region.result_number(output)));
                let buffer = match old.flatten() {
                    Some(&old) => self.take_or_copy(old, output, in_place[region.result_number(output)])?,
                    // A transfer that waited for its destination to be free would overlap with nothing.
                    None if group.kind == GroupKind::Transfer && self.values[output].destination.is_some() => {
                        self.allocate(output)
                    }
                    None => self.place(output, if is_pointwise { inputs } else { &[] }),
                };
                self.store(output, buffer);
                writes.push(buffer);
            }
        }

        let heavy = group.kind == GroupKind::Control || group.work.matrix_operands.is_some();
        let mut task = Task {
            heavy,
            weight_bytes: self.streams_weights.then(|| self.weight_bytes(group)).flatten(),
            ..Task::default()
        };
        task.after.extend(inputs.iter().filter_map(|&input| self.values[input].producer));
        if node.has_effects() {
            task.after.extend(self.last_effect.replace(self.plan.graph.tasks.next_key()));
        }
        let action = match group.kind {
            GroupKind::View => Action::Barrier,
            GroupKind::Control => self.regions(group, &mut task)?,
            GroupKind::Collective => {
                let (kernel, collective, bytes) = self.library.collective(region, group);
                let link = |unit| if let Unit::Link(dimension) = unit { 1 << dimension } else { 0 };
                task.links = Some(self.library.time(kernel)?.links().map(|(unit, ..)| link(unit)).sum());
                task.holds_core = self.library.cluster.holds_core(&collective);
                Action::Launch {
                    kernel,
                    arguments: [&*reads, &*writes].concat().into(),
                    op: node.op.name(),
                    origin: node.origin,
                    collective: Some((collective, bytes)),
                }
            }
            _ => {
                let kernel = self.library.group(region, group);
                while let Some(&ty) = self.library.arguments(kernel).get(reads.len() + writes.len()) {
                    let bytes = self.library.request(ty);
                    writes.push(self.buffer(bytes, Home::Arena, false));
                }
                task.links = self.library.time(kernel)?.links().next().map(|_| HOST_LINK);
                launch(kernel, &reads, &writes, node.op.name(), node.origin)
            }
        };
        let id = self.add_task(task, action, &reads, &writes)?;
        outputs.iter().for_each(|&output| self.values[output].producer = Some(id));
        Ok(())
    }

    /// Whether `value` is a parameter that the region only reads.
    fn is_fixed(&self, value: Value) -> bool {
        self.region.parameter_number(value).is_some()
            && self.values[value].buffer.is_some_and(|buffer| !self.contents[buffer].is_writable)
    }

    /// The bytes that `group` reads of fixed values, if all else that it touches fits in the room of a kernel.
    fn weight_bytes(&self, group: &Group) -> Option<u64> {
        let bytes = |values: &[Value]| {
            let others = values.iter().filter(|&&value| !self.is_fixed(value));
            others.map(|&value| self.region.ty(value).bytes()).fold(0, u64::saturating_add)
        };
        let (read, room) = (bytes(&group.inputs), self.library.cluster.chip().scratchpad.tile_bytes?);
        (read.saturating_add(bytes(&group.outputs)) <= room).then(|| group.work.bytes_read.saturating_sub(read))
    }

    /// Whether `group` is a product that takes one layer of a stack of weights, and longer to load it than to multiply.
    fn waits_for_weights(&self, group: &Group) -> bool {
        let (region, chip) = (self.region, self.library.cluster.chip());
        let Some((element, _)) = group.work.matrix_operands else { return false };
        let is_layer = |node: &Node| node.op == Op::DynamicSlice && self.is_fixed(node.operands[0]);
        let multiplying = group.work.matrix_flops / chip.peak_flops(element);
        let is_longer = |bytes: u64| bytes as f64 / chip.memory.sustained_bytes_per_second() > multiplying;
        group.nodes.iter().any(|&id| is_layer(&region[id])) && self.weight_bytes(group).is_some_and(is_longer)
    }

    /// Plans the regions of a loop, a choice or a named op.
    fn regions(&mut self, group: &Group, task: &mut Task) -> Result<Action, SimulateError> {
        let node = &self.region[group.anchor];
        let outputs: Vec<_> = node.results.iter().map(|result| self.buffer_of(result)).collect();
        let operands = &node.operands[usize::from(node.op == Op::Case)..];
        let mut parameters: Vec<_> = operands.iter().map(|&operand| self.buffer_of(operand)).collect();
        let mut plan_region =
            |at: usize, boundary: &Boundary| plan(&node.regions[at], &group.regions[at], boundary, self.library);
        let mut plans = Vec::new();
        if node.op == Op::While {
            parameters[..outputs.len()].copy_from_slice(&outputs);
            let writable: Vec<_> = (0..outputs.len()).map(|at| !is_invariant(node, at)).collect();
            let destination = |at| if writable[at] { Destination::Parameter(at) } else { Destination::Anywhere };
            let boundary = Boundary { destinations: (0..outputs.len()).map(destination).collect(), writable };
            let trips = group.counted.map(|counted| counted.trips).or_else(|| stated_trips(node));
            // The sequencer counts a counted loop by itself.
            if group.counted.is_none() {
                plans.push((plan_region(0, &Boundary::default())?, trips.unwrap_or(1) + 1));
            }
            plans.push((plan_region(1, &boundary)?, trips.unwrap_or(1)));
            if trips.is_none() {
                self.library.note_uncosted(self.region, group);
            }
        } else {
            let boundary = Boundary { writable: Vec::new(), destinations: vec![Destination::Given; outputs.len()] };
            for at in 0..node.regions.len() {
                plans.push((plan_region(at, &boundary)?, 0));
            }
            plans.iter_mut().max_by_key(|(plan, _)| plan.time()).into_iter().for_each(|(_, runs)| *runs = 1);
        }
        task.time = plans.iter().fold(0, |time, (plan, runs)| time.saturating_add(plan.time().saturating_mul(*runs)));
        let arena = self.buffer(0, Home::Arena, false);
        task.buffers.push(arena);
        let flow = match node.op {
            Op::While if group.counted.is_none() => Flow::While(node.regions[0].ty(node.regions[0].outputs()[0])),
            Op::Case => Flow::Case(self.buffer_of(node.operands[0]), self.region.ty(node.operands[0])),
            _ => Flow::Counted,
        };
        Ok(Action::Regions(Box::new(Regions { plans, flow, parameters, outputs, arena })))
    }

    /// A buffer for `value`: its destination, or that of one of `inputs`, or a new one.
    fn place(&mut self, value: Value, inputs: &[Value]) -> BufferId {
        let region = self.region;
        let form = |value: Value| (region.ty(value).elements(), region.ty(value).element().bits());
        let mut dying = inputs.iter().filter(|&&input| form(input) == form(value) && self.can_overwrite(input, value));
        let destination = self.values[value].destination.filter(|&destination| {
            self.contents[destination].until < self.step
                || dying.clone().any(|&input| self.values[input].buffer == Some(destination))
        });
        // A parameter's buffer is left for the output that must end there.
        let local =
            dying.find_map(|&input| self.values[input].buffer.filter(|&buffer| self.plan.homes[buffer] == Home::Arena));
        destination.or(local).unwrap_or_else(|| self.allocate(value))
    }

    /// The buffer in which `new` starts out as `old`, an operand of its op, which may change that `in_place` or not.
    fn take_or_copy(&mut self, old: Value, new: Value, in_place: bool) -> Result<BufferId, SimulateError> {
        let from = self.buffer_of(old);
        if in_place && self.can_overwrite(old, new) {
            return Ok(from);
        }
        let to = self.place(new, &[]);
        self.copy(old, from, to, self.region.definition(new).origin)?;
        Ok(to)
    }

    fn can_overwrite(&self, old: Value, new: Value) -> bool {
        let is_dying = |buffer| self.contents[buffer].is_writable && self.contents[buffer].until == self.step;
        let fits = |buffer| match self.plan.homes[buffer] {
            Home::Arena => self.plan.graph.buffers[buffer] >= self.library.target.bytes(self.region.ty(new)),
            _ => true,
        };
        let is_near = self.region[old].placement.memory == self.region[new].placement.memory;
        is_near && self.values[old].buffer.is_some_and(|buffer| is_dying(buffer) && fits(buffer))
    }

    /// Copies the outputs that are not where they must be.
    fn return_outputs(&mut self, boundary: &Boundary, destinations: &[Option<BufferId>]) -> Result<(), SimulateError> {
        let region = self.region;
        let mut is_claimed = SecondaryMap::<BufferId, bool>::new();
        destinations.iter().flatten().for_each(|&buffer| is_claimed[buffer] = true);
        let mut moves = Vec::new();
        for (at, &output) in region.outputs().iter().enumerate() {
            let (mut buffer, origin) = (self.buffer_of(output), region.definition(output).origin);
            let destination = destinations.get(at).copied().flatten();
            let needs_own = match destination {
                // Its buffer is another output's destination, so it must get out of the way first.
                Some(destination) => destination != buffer && is_claimed[buffer],
                None if boundary.destinations.get(at) == Some(&Destination::Own) => {
                    !self.contents[buffer].is_writable || std::mem::replace(&mut is_claimed[buffer], true)
                }
                None => false,
            };
            if needs_own {
                let own = self.allocate(output);
                self.copy(output, std::mem::replace(&mut buffer, own), own, origin)?;
            }
            moves.extend(destination.filter(|&to| to != buffer).map(|to| (output, buffer, to, origin)));
            self.plan.outputs.push(destination.unwrap_or(buffer));
        }
        self.plan.graph.kept = self.plan.outputs.clone();
        moves.into_iter().try_for_each(|(value, from, to, origin)| self.copy(value, from, to, origin))
    }

    fn copy(&mut self, value: Value, from: BufferId, to: BufferId, origin: Origin) -> Result<(), SimulateError> {
        let action = launch(self.library.copy(self.region.ty(value)), &[from], &[to], "copy", origin);
        let after = self.values[value].producer.into_iter().chain(self.contents[from].users.first().copied()).collect();
        self.add_task(Task { after, ..Task::default() }, action, &[from], &[to]).map(drop)
    }

    fn add_task(
        &mut self,
        mut task: Task,
        action: Action,
        reads: &[BufferId],
        writes: &[BufferId],
    ) -> Result<TaskId, SimulateError> {
        let id = self.plan.graph.tasks.next_key();
        if let Action::Launch { kernel, .. } = action {
            task.time = self.library.time(kernel)?.cycles;
        }
        for &buffer in writes {
            task.after.append(&mut std::mem::take(&mut self.contents[buffer].users));
        }
        task.buffers.extend(reads.iter().chain(writes).copied());
        task.buffers.sort_unstable();
        task.buffers.dedup();
        task.buffers.iter().for_each(|&buffer| self.contents[buffer].users.push(id));
        task.after.sort_unstable();
        task.after.dedup();
        self.plan.actions.push(action);
        Ok(self.plan.graph.tasks.push(task))
    }

    fn store(&mut self, value: Value, buffer: BufferId) {
        self.values[value].buffer = Some(buffer);
        // Even a value that nothing reads keeps the other outputs of its group out of its buffer.
        let until = self.values[value].until;
        self.contents[buffer].until = if self.step > 0 { until.max(self.step + 1) } else { until };
    }

    /// The buffer of a value. Only a constant has none until it is read.
    fn buffer_of(&mut self, value: Value) -> BufferId {
        if let Some(buffer) = self.values[value].buffer {
            return buffer;
        }
        let buffer = match &self.region.definition(value).op {
            Op::Constant(literal) => {
                let address = self.library.constant(self.region, value, literal);
                self.buffer(0, Home::Fixed(address), false)
            }
            _ => self.allocate(value),
        };
        *self.values[value].buffer.insert(buffer)
    }

    fn allocate(&mut self, value: Value) -> BufferId {
        let (bytes, home) = match self.region[value].placement.memory {
            MemorySpace::Device => (self.library.request(self.region.ty(value)), Home::Arena),
            MemorySpace::Host => (0, Home::Fixed(self.library.reserve(self.region, value))),
        };
        self.buffer(bytes, home, true)
    }

    fn buffer(&mut self, bytes: u64, home: Home, is_writable: bool) -> BufferId {
        let buffer = self.plan.graph.buffers.push(bytes);
        self.plan.homes[buffer] = home;
        self.contents[buffer].is_writable = is_writable;
        buffer
    }
}

/// The value that `value` is a reshape of, or itself.
fn viewed(region: &Region, mut value: Value) -> Value {
    while region.definition(value).op == Op::Reshape {
        value = region.definition(value).operands[0];
    }
    value
}

fn launch(kernel: KernelId, reads: &[BufferId], writes: &[BufferId], op: &'static str, origin: Origin) -> Action {
    Action::Launch { kernel, arguments: reads.iter().chain(writes).copied().collect(), op, origin, collective: None }
}
