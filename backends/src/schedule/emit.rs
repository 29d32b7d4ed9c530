//! An arranged plan as the sequencer's steps.

use cranelift_entity::SecondaryMap;
use shardwright_simulator::{Addresses, Control, ControlKind, Exchange, Launch, Program, Step};

use super::{Action, BufferId, Flow, Home, Plan, Regions, Slot, offsets};

/// Fills in the steps and results of `program`, whose arena starts at `base`. Results that are given a buffer
/// go to `outputs`.
pub(super) fn emit(plan: &Plan, base: u64, outputs: &[u64], program: &mut Program) {
    let frame = Frame { plan, base, outside_bytes: base, parameters: &program.arguments.clone(), outputs };
    program.results = frame.addresses(&plan.outputs);
    program.steps = frame.steps(program);
}

/// A region, with the addresses that the one around it gives it.
struct Frame<'a> {
    plan: &'a Plan,
    base: u64,
    /// The bytes that are live around it.
    outside_bytes: u64,
    parameters: &'a [u64],
    outputs: &'a [u64],
}

impl Frame<'_> {
    fn steps(&self, program: &mut Program) -> Vec<Step> {
        let (mut steps, mut started) = (Vec::with_capacity(self.plan.slots.len()), SecondaryMap::new());
        for (&slot, own) in self.plan.slots.iter().zip(offsets::live_bytes(&self.plan.graph, &self.plan.slots)) {
            let live_bytes = self.outside_bytes + own;
            match (slot, &self.plan.actions[slot.task()]) {
                (Slot::Await(id), _) => steps.extend(Option::map(started[id], Step::Await)),
                (_, Action::Barrier) => {}
                (_, &Action::Launch { kernel, ref arguments, op, origin, collective }) => {
                    let (addresses, weight_bytes) =
                        (self.addresses(arguments), self.plan.graph.tasks[slot.task()].weight_bytes);
                    let launch = Launch { kernel, addresses, op, origin, live_bytes, weight_bytes };
                    steps.push(match self.plan.graph.tasks[slot.task()].links {
                        None => Step::Run(launch),
                        Some(_) => {
                            let operand_bytes = collective.map_or(0, |(_, bytes)| bytes);
                            let collective = collective.map(|(collective, _)| collective);
                            let exchange = program.exchanges.push(Exchange { collective, operand_bytes, launch });
                            started[slot.task()] = Some(exchange);
                            Step::Start(exchange)
                        }
                    });
                }
                (_, Action::Regions(regions)) => steps.extend(self.regions(regions, live_bytes, program)),
            }
        }
        steps
    }

    /// The step for a loop or a choice, unless it never runs.
    fn regions(&self, regions: &Regions, live_bytes: u64, program: &mut Program) -> Option<Step> {
        let (parameters, outputs) = (&self.addresses(&regions.parameters), &self.addresses(&regions.outputs));
        let outside_bytes = live_bytes - self.plan.graph.buffers[regions.arena];
        let frame = |plan| Frame { plan, base: self.address(regions.arena), outside_bytes, parameters, outputs };
        let (first, runs) = regions.plans.first()?;
        let (kind, address, ty) = match regions.flow {
            Flow::Counted => return (*runs > 0).then(|| Step::Repeat(*runs, frame(first).steps(program))),
            Flow::While(ty) => (ControlKind::While, frame(first).address(first.outputs[0]), ty),
            Flow::Case(index, ty) => (ControlKind::Case, self.address(index), ty),
        };
        let blocks = regions.plans.iter().map(|(plan, runs)| (*runs, frame(plan).steps(program))).collect();
        Some(Step::Control(Box::new(Control { kind, address, ty, blocks })))
    }

    fn addresses(&self, buffers: &[BufferId]) -> Addresses {
        buffers.iter().map(|&buffer| self.address(buffer)).collect()
    }

    fn address(&self, buffer: BufferId) -> u64 {
        match self.plan.homes[buffer] {
            Home::Arena => self.base + self.plan.offsets[buffer],
            Home::Parameter(at) => self.parameters[at],
            Home::Output(at) => self.outputs[at],
            Home::Fixed(address) => address,
        }
    }
}
