//! A program as variables, the tensors that flow between them, and the memory that they take.
//!
//! An op is a variable whose choices are its splits. A value gets a variable of its own only where that can pay: if
//! several users share a reshard, if its terms are combined, or if something is asked of it. Elementwise ops that only
//! feed each other are one variable.

use std::collections::VecDeque;
use std::ops::Range;

use cranelift_entity::{EntityRef, PrimaryMap, entity_impl};
use petgraph::unionfind::UnionFind;
use rustc_hash::FxHashMap;
use shardwright_graph::analysis::{self, Buffer, GroupKind, Schedule};
use shardwright_graph::*;
use smallvec::SmallVec;

use super::choices::{Domain, OpDomain, TileDomain};
use super::frame::{Frame, is_narrow_side};
use super::timeline::{self, Timeline};
use crate::Shardings;
use crate::lower::ASSUMED_TRIPS;
use crate::propagate::network::Network;
use crate::shardings::NodeFacts;
use crate::signature::Signature;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct VariableId(u32);
entity_impl!(VariableId);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DomainId(u32);
entity_impl!(DomainId);

/// One tensor of a variable. A variable of tiles has only tensor 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Port {
    pub variable: VariableId,
    pub tensor: usize,
}

pub struct Variable {
    pub domain: DomainId,
    /// For an op, how often it runs. For tiles, the bytes of memory traffic if they were whole.
    pub weight: f64,
}

/// A tensor on its way from one layout to another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Flow {
    pub ends: [Port; 2],
    pub ty: Type,
    /// The axes of the manual regions that it is in, or enters or leaves.
    pub manual: Axes,
}

/// The memory that a port's tile takes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tile {
    pub port: Port,
    pub ty: Type,
    /// Whether only what exceeds an even share counts, as for an operand that is gathered while an op runs.
    pub is_excess: bool,
}

#[derive(Default)]
pub struct Survey {
    pub domains: PrimaryMap<DomainId, Domain>,
    pub variables: PrimaryMap<VariableId, Variable>,
    /// The variable that stands for each. They share a domain.
    pub leaders: Vec<VariableId>,
    /// Each with how often it flows.
    pub flows: Vec<(Flow, u64)>,
    pub tiles: Vec<(Tile, Range<u64>)>,
    /// The port that gives each tensor its layout.
    pub ports: Vec<Option<Port>>,
    /// Each op's first result, variable and signature.
    pub ops: Vec<(usize, VariableId, Intern<Signature>)>,
    /// The arguments that may be copied into another layout for all their users, each with the port of its copy.
    pub copies: Vec<(usize, Port)>,
}

impl Survey {
    pub fn of(module: &Module, network: &Network, seeds: &Shardings) -> Self {
        let (main, count) = (module.main(), network.tensors.len());
        let mut walk = Walk {
            network,
            seeds,
            survey: Self { ports: vec![None; count], ..Self::default() },
            sources: vec![None; count],
            leaders: network.tensors.iter().map(|tensor| tensor.leader as usize).collect(),
            is_tied: vec![false; count],
            merged: Vec::new(),
            known: FxHashMap::default(),
        };
        walk.tie_state(main);
        for tensor in (0..count).filter(|&tensor| walk.leaders[tensor] != tensor) {
            (walk.is_tied[tensor], walk.is_tied[walk.leaders[tensor]]) = (true, true);
        }
        let schedule = Schedule::of(&main.body);
        let donations: Vec<_> = main.arguments.iter().map(|port| port.donation).collect();
        let buffers = analysis::program_buffers(&main.body, &schedule, &donations);
        let frame = Frame::new(&main.body, &seeds.body, Timeline::new(&main.body, &schedule, 0), 1, Axes::NONE);
        main.body.parameters().iter().for_each(|&parameter| walk.argument(&frame, parameter));
        walk.visit(&frame, &buffers);
        for (result, &output) in (seeds.first_result..).zip(main.body.outputs()) {
            let port = walk.own_port(result, Axes::NONE, false);
            walk.read(&frame, output, port);
        }
        let mut sets = UnionFind::new(walk.survey.variables.len());
        walk.merged.iter().for_each(|&(a, b)| _ = sets.union(a.index(), b.index()));
        Self { leaders: sets.into_labeling().into_iter().map(VariableId::new).collect(), ..walk.survey }
    }
}

/// Whether `argument` reaches `output` on a way without a matrix product.
fn is_update(region: &Region, output: Value, argument: Value) -> bool {
    let mut is_reached = vec![false; region.value_bound()];
    is_reached[argument.index()] = true;
    for (_, node) in region.nodes().filter(|(_, node)| !matches!(node.op, Op::Dot(_) | Op::Convolution(_))) {
        if node.operands.iter().any(|operand| is_reached[operand.index()]) {
            node.results.iter().for_each(|result| is_reached[result.index()] = true);
        }
    }
    is_reached[output.index()]
}

struct Walk<'a> {
    network: &'a Network,
    seeds: &'a Shardings,
    survey: Survey,
    /// Where the users of each tensor get it.
    sources: Vec<Option<Port>>,
    leaders: Vec<usize>,
    is_tied: Vec<bool>,
    merged: Vec<(VariableId, VariableId)>,
    known: FxHashMap<Domain, DomainId>,
}

impl Walk<'_> {
    /// A result that is like an argument is taken to be its next value, even if the program does not say so.
    /// Otherwise a plan could leave to the next step what it takes to get its state back into place. One such
    /// pair alone may be chance, as in `x @ w` with a square `w`, unless the result is an update of the argument.
    fn tie_state(&mut self, main: &Function) {
        let (tensors, body, first_result) = (&self.network.tensors, &self.seeds.body, self.seeds.first_result);
        let results = first_result..first_result + main.results.len();
        let mut is_free: Vec<_> = tensors.iter().map(|tensor| tensor.annotation.is_none()).collect();
        for (number, tensor) in tensors.iter().enumerate().filter(|(number, tensor)| tensor.leader as usize != *number)
        {
            (is_free[number], is_free[tensor.leader as usize]) = (false, false);
        }
        let mut arguments = FxHashMap::<Type, VecDeque<Value>>::default();
        for &argument in main.body.parameters().iter().filter(|&&argument| is_free[body.tensor(argument)]) {
            arguments.entry(main.body.ty(argument)).or_default().push_back(argument);
        }
        let free = results.zip(main.body.outputs()).filter(|&(result, _)| is_free[result]);
        let like = |(result, &output): (usize, _)| {
            Some((result, output, arguments.get_mut(&tensors[result].ty)?.pop_front()?))
        };
        let pairs: Vec<_> = free.filter_map(like).collect();
        let has_state = pairs.len() > 1 || main.arguments.iter().any(|port| port.donation != Donation::default());
        for &(result, output, argument) in &pairs {
            if has_state || is_update(&main.body, output, argument) {
                self.leaders[result] = body.tensor(argument);
            }
        }
    }

    fn argument(&mut self, frame: &Frame, value: Value) {
        let tensor = frame.facts.tensor(value);
        let port = self.own_port(tensor, Axes::NONE, false);
        if frame.other_uses[value.index()] < 2 || frame.region.ty(value).rank() == 0 {
            return;
        }
        let uses = frame.region.users(value).filter(|&(user, _)| !frame.region[user].op.is_elementwise());
        let moments = uses.filter_map(|(user, _)| Some(frame.timeline.group(user)?.1));
        if let Some(life) = moments.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)) {
            let copy = self.copy(tensor, Axes::NONE, life);
            self.flow(frame, [port, copy], frame.region.ty(value), frame.manual);
            self.survey.copies.push((tensor, copy));
        }
    }

    /// A variable for a copy of a tensor in another layout, which takes no memory if it is no other.
    fn copy(&mut self, tensor: usize, manual: Axes, life: Range<u64>) -> Port {
        let port = self.variable(Domain::Tiles(TileDomain { is_copy: true, ..self.tiles_of(tensor, manual) }), 0.0);
        self.survey.tiles.push((Tile { port, ty: self.network.tensors[tensor].ty, is_excess: false }, life));
        *self.sources[tensor].insert(port)
    }

    fn visit(&mut self, frame: &Frame, buffers: &[Buffer]) {
        let Frame { region, facts, .. } = *frame;
        for (id, node) in region.nodes().filter(|(_, node)| node.op != Op::Parameter) {
            let is_flexible = node.results.iter().all(|result| facts.is_flexible(result));
            match (&node.op, facts.signatures[id.index()], facts.node(id)) {
                _ if is_flexible => {}
                (Op::OptimizationBarrier | Op::ShardingConstraint | Op::PropagationBarrier(_), ..) => {
                    node.operands.iter().zip(node.results.iter()).for_each(|(&from, to)| self.pass(frame, from, to));
                }
                (_, Some(signature), _) => self.op(frame, id, signature),
                (_, None, Some(inner)) => self.control(frame, id, inner),
                _ => {
                    node.results.iter().for_each(|result| _ = self.own_port(facts.tensor(result), frame.manual, false))
                }
            }
        }
        for buffer in buffers {
            if let (Some(port), Some(life)) =
                (self.survey.ports[facts.tensor(buffer.value)], frame.timeline.life(buffer))
            {
                self.survey.tiles.push((Tile { port, ty: region.ty(buffer.value), is_excess: false }, life));
            }
        }
    }

    /// `to` holds the elements of `from`.
    fn pass(&mut self, frame: &Frame, from: Value, to: Value) {
        let (tensor, source) = (frame.facts.tensor(to), self.sources[frame.facts.tensor(from)]);
        if source.is_some() && self.is_plain(tensor) && frame.facts.uses[to.index()] <= 1 {
            (self.survey.ports[tensor], self.sources[tensor]) = (source, source);
        } else {
            let port = self.own_port(tensor, frame.manual, false);
            self.read(frame, from, port);
        }
    }

    fn op(&mut self, frame: &Frame, id: NodeId, signature: Intern<Signature>) {
        let (Frame { region, facts, manual, .. }, node) = (frame, &frame.region[id]);
        if signature.types.iter().all(|ty| ty.rank() == 0) {
            return;
        }
        let values = || node.operands.iter().copied().chain(node.results.iter());
        let group = frame.timeline.group(id);
        let is_run = group.as_ref().is_some_and(|(group, _)| group.kind != GroupKind::View);
        let is_moved = |value: Value| is_run && frame.timeline.is_stored(value) && !facts.is_flexible(value);
        let (gives_terms, first) = (frame.gives_terms(node, &signature), facts.tensor(node.results.get(0)));
        let is_tiles = node.op.is_elementwise() && !gives_terms;
        let variable = if is_tiles {
            let bytes: u64 = values().filter(|&value| is_moved(value)).map(|value| region.ty(value).bytes()).sum();
            self.variable(Domain::Tiles(self.tiles_of(first, *manual)), bytes as f64 * frame.runs as f64).variable
        } else {
            let seed = |value: Value| (!facts.is_flexible(value)).then(|| self.seeds.layouts[facts.tensor(value)]);
            let updated = analysis::updated_operands(node).len();
            let is_updated = |at: usize| at < updated || updated > 0 && at >= node.operands.len();
            let domain = OpDomain {
                signature,
                linear_sets: frame.linear_sets(node, &signature),
                moved: values().enumerate().map(|(at, value)| is_moved(value) && !is_updated(at)).collect(),
                seeds: values().map(seed).collect(),
                manual: *manual,
            };
            self.variable(Domain::Op(Box::new(domain)), frame.runs as f64).variable
        };
        self.survey.ops.push((first, variable, signature));
        let port = |tensor: usize| Port { variable, tensor: if is_tiles { 0 } else { tensor } };
        for (at, &operand) in node.operands.iter().enumerate() {
            let tensor = facts.tensor(operand);
            // An argument is at hand as it is stored, even beside a copy.
            let source = if is_tiles { self.survey.ports[tensor] } else { self.sources[tensor] };
            let Some(source) = source.filter(|_| region.ty(operand).rank() > 0) else { continue };
            let domains = [source.variable, variable].map(|variable| self.survey.variables[variable].domain);
            if is_tiles && domains[0] == domains[1] && self.is_fused(frame, operand) {
                self.merged.push((source.variable, variable));
            } else {
                self.flow(frame, [source, port(at)], region.ty(operand), *manual);
            }
        }
        for (at, result) in (node.operands.len()..).zip(node.results.iter()) {
            let (tensor, ty, has_terms) = (facts.tensor(result), region.ty(result), frame.has_terms[result.index()]);
            let is_shared = facts.uses[result.index()] > 1 && !self.is_fused(frame, result);
            if ty.rank() == 0 && has_terms {
                // The lowering combines the terms of scalars, such as those of a norm, in one collective.
            } else if self.is_plain(tensor) && !is_shared && !gives_terms {
                (self.survey.ports[tensor], self.sources[tensor]) = (Some(port(at)), Some(port(at)));
            } else {
                let own = self.own_port(tensor, *manual, has_terms);
                self.flow(frame, [port(at), own], ty, *manual);
            }
        }
        if let Some((_, moment)) = group.filter(|(group, _)| group.kind != GroupKind::Elementwise && !is_tiles) {
            for (at, value) in values().enumerate().filter(|&(_, value)| is_moved(value) && region.ty(value).rank() > 1)
            {
                self.survey
                    .tiles
                    .push((Tile { port: port(at), ty: region.ty(value), is_excess: true }, moment.clone()));
            }
        }
    }

    /// Whether `value` only passes from one elementwise op to others, where no reshard is better than elsewhere.
    fn is_fused(&self, frame: &Frame, value: Value) -> bool {
        let node = frame.region.definition(value);
        frame.other_uses[value.index()] == 0
            && node.op.is_elementwise()
            && !is_narrow_side(frame.region, node, value)
            && self.is_plain(frame.facts.tensor(value))
    }

    /// A loop, a choice, a launch or a manual region.
    fn control(&mut self, frame: &Frame, id: NodeId, facts: &NodeFacts) {
        let node = &frame.region[id];
        let own = |result: Value| self.own_port(frame.facts.tensor(result), frame.manual, false);
        let mut results: Vec<_> = node.results.iter().map(own).collect();
        let Some((group, life)) = frame.timeline.group(id) else { return };
        let operands = &node.operands[usize::from(node.op == Op::Case)..];
        let (carried, mut runs, mut manual) =
            (if node.op == Op::While { results.len() } else { 0 }, frame.runs, frame.manual);
        operands.iter().zip(&results[..carried]).for_each(|(&operand, &port)| self.read(frame, operand, port));
        let mut boundary = Vec::new();
        if let Op::Manual(region) = node.op {
            manual = manual.union(region.axes);
            let tensors = facts.boundary..facts.boundary + operands.len() + results.len();
            boundary.extend(tensors.map(|tensor| self.own_port(tensor, frame.manual, false)));
            operands.iter().zip(&boundary).for_each(|(&operand, &port)| self.read(frame, operand, port));
            for ((result, port), &inner) in node.results.iter().zip(&mut results).zip(&boundary[operands.len()..]) {
                self.flow(frame, [inner, std::mem::replace(port, inner)], frame.region.ty(result), frame.manual);
            }
        } else if node.op == Op::While {
            let trips = group.counted.map(|counted| counted.trips).or_else(|| analysis::stated_trips(node));
            runs = runs.saturating_mul(trips.unwrap_or(ASSUMED_TRIPS).max(1));
        }
        let mut now = life.start + 1;
        for (number, ((region, facts), schedule)) in
            node.regions.iter().zip(&facts.regions).zip(&group.regions).enumerate()
        {
            let inner = Frame::new(region, facts, Timeline::new(region, schedule, now), runs, manual);
            now += timeline::length(schedule);
            for (at, (&operand, &parameter)) in operands.iter().zip(region.parameters()).enumerate() {
                let (tensor, ty) = (facts.tensor(parameter), region.ty(parameter));
                if at < carried {
                    self.own_port(tensor, manual, false);
                } else if facts.uses[parameter.index()] == 0 || ty.rank() == 0 {
                } else if let Some(&outside) = boundary.get(at) {
                    let port = self.own_port(tensor, manual, false);
                    self.flow(frame, [outside, port], ty, manual);
                } else if !frame.facts.is_flexible(operand) {
                    let port = self.copy(tensor, manual, life.clone());
                    self.survey.ports[tensor] = Some(port);
                    self.read(frame, operand, port);
                }
            }
            self.visit(&inner, &analysis::inner_buffers(node, number, schedule));
            if node.op != Op::While || number == 1 {
                region.outputs().iter().zip(&results).for_each(|(&output, &port)| self.read(&inner, output, port));
            }
        }
    }

    /// `value` flows to `port`, unless any device can make any tile of it.
    fn read(&mut self, frame: &Frame, value: Value, port: Port) {
        let ty = frame.region.ty(value);
        if let Some(source) = self.sources[frame.facts.tensor(value)].filter(|_| ty.rank() > 0) {
            self.flow(frame, [source, port], ty, frame.manual);
        }
    }

    fn flow(&mut self, frame: &Frame, ends: [Port; 2], ty: Type, manual: Axes) {
        if ends[0] != ends[1] {
            self.survey.flows.push((Flow { ends, ty, manual }, frame.runs));
        }
    }

    fn is_plain(&self, tensor: usize) -> bool {
        !self.is_tied[tensor] && self.network.tensors[tensor].annotation.is_none()
    }

    /// The variable of a tensor itself, and of those that are tied to it.
    fn own_port(&mut self, tensor: usize, manual: Axes, has_terms: bool) -> Port {
        let leader = self.leaders[tensor];
        let port = self.survey.ports[leader].unwrap_or_else(|| {
            let asked = self.network.tensors[leader];
            let has_terms = has_terms && self.is_plain(leader);
            let domain = TileDomain {
                annotation: asked.annotation,
                even: asked.even,
                has_terms,
                ..self.tiles_of(leader, manual)
            };
            self.variable(Domain::Tiles(domain), 0.0)
        });
        (self.survey.ports[leader], self.survey.ports[tensor]) = (Some(port), Some(port));
        *self.sources[tensor].insert(port)
    }

    fn tiles_of(&self, tensor: usize, manual: Axes) -> TileDomain {
        let (shape, seed) = (SmallVec::from_slice(self.network.tensors[tensor].ty.shape()), self.seeds.layouts[tensor]);
        TileDomain {
            shape,
            seed: seed.reduced(),
            manual,
            annotation: None,
            even: false,
            has_terms: false,
            is_copy: false,
        }
    }

    fn variable(&mut self, domain: Domain, weight: f64) -> Port {
        let domains = &mut self.survey.domains;
        let domain = *self.known.entry(domain).or_insert_with_key(|domain| domains.push(domain.clone()));
        Port { variable: self.survey.variables.push(Variable { domain, weight }), tensor: 0 }
    }
}
