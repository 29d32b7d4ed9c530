//! Lowering ops whose regions are partitioned too.

use cranelift_entity::EntityRef;
use shardwright_graph::*;

use super::ops::Tiles;
use super::scope::{Captures, Pending, Scope};
use super::terms::accumulator_chain;
use crate::algorithms::{self, Algorithm};
use crate::emit::Emitter;
use crate::shardings::NodeFacts;
use crate::strategy::{Offer, Strategy};
use crate::witness::{Basis, Tile, TileId, Witness};

/// What a loop whose count is unknown is taken to repeat, when deciding what to move out of it.
pub const ASSUMED_TRIPS: u64 = 8;

/// A region that is lowered, but may still gain parameters that another region of its op needs.
struct Open {
    out: Emitter,
    outputs: Vec<Value>,
    witness: Witness,
    captures: usize,
}

impl<'a> Scope<'a, '_> {
    pub fn lower_while(&mut self, id: NodeId) {
        let (node, facts) = (&self.source[id], self.node_facts(id));
        let (carried, room) = (node.results.len(), self.context.room);
        let trips = analysis::expected_trips(self.source, node).unwrap_or(ASSUMED_TRIPS).max(1);
        let (shardings, parameters) = (self.context.shardings, node.regions[1].parameters());
        let searched =
            |at: usize| shardings.searched.as_ref().map(|_| shardings.layouts[facts.regions[1].tensor(parameters[at])]);
        let offers: Vec<_> = (carried..node.operands.len())
            .map(|at| (at, self.loop_offer(node.operands[at], searched(at), trips)))
            .collect();
        let mut layouts: Vec<_> = node.results.iter().map(|result| self.expected[result.index()]).collect();
        let mut captures = Captures::default();
        // A stack that an outer loop adds up, as it does the gradients of layers, may hold terms.
        let are_terms: Vec<_> = node.results.iter().map(|result| self.accumulated.contains_key(&result)).collect();

        let body = self.open(
            id,
            1,
            &offers,
            &mut captures,
            |scope| {
                let is_ignored = |at: usize| facts.regions[0].uses[node.regions[0].parameters()[at].index()] == 0;
                for (at, &parameter) in scope.source.parameters()[..carried].iter().enumerate() {
                    let chain = accumulator_chain(scope.source, scope.facts, at, are_terms[at]);
                    if let Some(chain) = chain.filter(|_| is_ignored(at)) {
                        let is_stack = scope.source.definition(chain[1]).op == Op::DynamicUpdateSlice;
                        scope.declare_accumulator(&chain, trips, is_stack);
                    } else {
                        scope.parameter(parameter, layouts[at]);
                    }
                }
            },
            |scope| {
                scope.source.parameters()[..carried].iter().map(|parameter| scope.expected[parameter.index()]).collect()
            },
        );
        layouts = body.witness.outputs.iter().map(|&tile| body.witness.tiles[tile].layout).collect();

        let mut basis = Basis::Node(id);
        let independent = algorithms::example_layout(node, &body.out, &layouts);
        let condition = self.open(
            id,
            0,
            &offers,
            &mut captures,
            |scope| {
                scope
                    .source
                    .parameters()
                    .iter()
                    .zip(&layouts)
                    .for_each(|(&parameter, &layout)| _ = scope.parameter(parameter, layout));
                scope.deferrable[scope.source.outputs()[0].index()] = independent.is_some();
            },
            |scope| {
                let output = scope.source.outputs()[0];
                let local = independent
                    .map(|examples| Layout::replicated(0).with_unreduced(examples.split_axes(), BinaryOp::Or));
                let is_local = |&local: &Layout| {
                    let flags = scope.source.definition(output).operands[0];
                    let is_own = independent.is_some_and(|examples| scope.offer(flags) == Offer::Held([examples; 2]));
                    is_own && scope.existing(output, local).is_some() && !algorithms::communicates(scope.out)
                };
                let layout =
                    local.filter(is_local).inspect(|_| basis = Basis::Algorithm(id, Algorithm::IndependentLoop));
                vec![layout.unwrap_or(Layout::replicated(0))]
            },
        );
        self.context.room = room;
        let operands = self.operand_tiles(node, &layouts);
        self.close(id, basis, operands, vec![condition, body], &captures, &layouts);
    }

    pub fn lower_case(&mut self, id: NodeId) {
        let node = &self.source[id];
        let offers = self.plain_offers(node, 1);
        let layouts: Vec<_> = node.results.iter().map(|result| self.expected[result.index()]).collect();
        let mut captures = Captures::default();
        let branches = (0..node.regions.len())
            .map(|number| self.open(id, number, &offers, &mut captures, |_| {}, |_| layouts.clone()))
            .collect();
        let operands = self.operand_tiles(node, &[Layout::replicated(0)]);
        self.close(id, Basis::Node(id), operands, branches, &captures, &layouts);
    }

    /// A launch runs once, so the terms of its results may stay apart just as if its ops stood in its place.
    pub fn lower_launch(&mut self, id: NodeId) {
        let (node, trips) = (&self.source[id], self.trips);
        let results = node.results.iter().zip(node.regions[0].outputs().iter().copied());
        let deferred: Vec<_> = results
            .clone()
            .filter(|(result, _)| self.deferrable[result.index()])
            .map(|(result, output)| (output, self.accumulated.get(&result).copied()))
            .collect();
        let expected: Vec<_> = results.map(|(result, output)| (output, self.expected[result.index()])).collect();
        let returned = |scope: &mut Scope| {
            let layout = |&(output, expected): &(Value, Layout)| match scope.offer(output) {
                Offer::Held([terms, _]) if scope.deferrable[output.index()] && !terms.unreduced().is_empty() => terms,
                _ => expected,
            };
            expected.iter().map(layout).collect()
        };
        let (offers, mut captures) = (self.plain_offers(node, 0), Captures::default());
        let body = self.open(id, 0, &offers, &mut captures, |scope| scope.defer_outputs(&deferred, trips), returned);
        let layouts: Vec<_> = body.witness.outputs.iter().map(|&tile| body.witness.tiles[tile].layout).collect();
        self.close(id, Basis::Node(id), Tiles::new(), vec![body], &captures, &layouts);
    }

    /// A composite stays one op, whose decomposition is partitioned between the layouts that its rule gave.
    pub fn lower_composite(&mut self, id: NodeId, operands: &[TileId], strategy: &Strategy) {
        let (inputs, outputs) = strategy.layouts.split_at(operands.len());
        let declare = |scope: &mut Scope| {
            scope.follows_operands = true;
            scope
                .source
                .parameters()
                .iter()
                .zip(inputs)
                .for_each(|(&parameter, &layout)| _ = scope.parameter(parameter, layout));
        };
        let body = self.open(id, 0, &[], &mut Captures::default(), declare, |_| outputs.to_vec());
        self.close(id, Basis::Node(id), operands.into(), vec![body], &Captures::default(), outputs);
    }

    /// The body of a manual region is already per-device along its axes, so it is lowered in place over the rest.
    pub fn lower_manual(&mut self, id: NodeId, manual: &Manual) {
        let (node, facts) = (&self.source[id], self.node_facts(id));
        let values = node.operands.iter().copied().chain(node.results.iter());
        let boundary = values.zip(&self.context.shardings.layouts[facts.boundary..]);
        let (outside, inside): (Vec<_>, Vec<_>) =
            boundary.map(|(value, &layout)| split_manual(self.source.ty(value), layout, manual.axes)).unzip();
        let operands = self.operand_tiles(node, &outside);
        let locals: Vec<_> = operands.iter().map(|&tile| self.local(tile)).collect();

        let free = self.context.chooser.planner.free;
        self.context.chooser.planner.free = free.without(manual.axes);
        let mut scope = Scope::new(&node.regions[0], &facts.regions[0], self.context, self.out);
        for ((&value, local), &layout) in node.regions[0].parameters().iter().zip(locals).zip(&inside) {
            scope.receive(Tile { value, local, layout });
        }
        let (results, witness) = scope.lower(&inside[operands.len()..], node.op.name().into());
        self.context.chooser.planner.free = free;
        self.witness.inner.push(witness);
        self.define_results(node, Basis::Node(id), &operands, results.into(), &outside[operands.len()..]);
    }

    fn node_facts(&self, id: NodeId) -> &'a NodeFacts {
        self.facts.node(id).expect("propagation visits the regions of this op")
    }

    /// The operands from `first` on, for a region that runs at most once.
    fn plain_offers(&self, node: &Node, first: usize) -> Vec<(usize, Offer)> {
        let plain = |offer| if let Offer::Invariant { layout, .. } = offer { Offer::Held([layout; 2]) } else { offer };
        (first..node.operands.len()).map(|at| (at, plain(self.offer(node.operands[at])))).collect()
    }

    /// A search has already decided in which layout a loop gets what it only reads.
    fn loop_offer(&self, value: Value, searched: Option<Layout>, trips: u64) -> Offer {
        match self.offer(value) {
            Offer::Any => Offer::Any,
            _ if let Some(layout) = searched => Offer::Held([layout; 2]),
            Offer::Held([layout, _]) => Offer::Invariant { layout, repeats: trips, room: 0 },
            Offer::Invariant { layout, repeats, room } => {
                Offer::Invariant { layout, repeats: repeats.saturating_mul(trips), room }
            }
        }
    }

    /// Lowers one region of a node. Its last parameters stand for the operands in `offers`, and are captured when
    /// they are first needed; `declare` adds the others. `returned` then gives the layouts of its outputs.
    fn open(
        &mut self,
        id: NodeId,
        number: usize,
        offers: &[(usize, Offer)],
        captures: &mut Captures,
        declare: impl FnOnce(&mut Scope),
        returned: impl FnOnce(&mut Scope) -> Vec<Layout>,
    ) -> Open {
        let (outer, facts) = (self.source, self.node_facts(id));
        let (node, source) = (&outer[id], &outer[id].regions[number]);
        let mut out = Emitter::new(Builder::with_capacity(source.node_count() * 5 / 4), self.out.index_type);
        out.origin = node.origin;
        let mut scope = Scope::new(source, &facts.regions[number], self.context, &mut out);
        declare(&mut scope);
        for (parameter, &(operand, offer)) in source.parameters().iter().rev().zip(offers.iter().rev()) {
            scope.slots[parameter.index()].pending = Pending::Captured(operand, offer);
        }
        scope.captures = std::mem::take(captures);
        scope.declare_captures(|operand| outer.ty(node.operands[operand]));
        scope.lower_nodes();
        let layouts = returned(&mut scope);
        let outputs = scope.outputs(&layouts, node.op.name().into());
        *captures = scope.captures;
        let witness = scope.witness;
        Open { out, outputs, witness, captures: captures.len() }
    }

    /// Adds the per-device op for a node, on `operands` and then the captures.
    fn close(
        &mut self,
        id: NodeId,
        basis: Basis,
        mut operands: Tiles,
        regions: Vec<Open>,
        captures: &Captures,
        layouts: &[Layout],
    ) {
        let node = &self.source[id];
        operands.extend(
            captures.iter().map(|&(at, layout)| self.tile(node.operands[at], layout, (node.origin, node.op.name()))),
        );
        let locals: ValueList = operands.iter().map(|&tile| self.local(tile)).collect();
        let finish = |mut open: Open| {
            let missing = &locals[locals.len() - (captures.len() - open.captures)..];
            missing.iter().for_each(|&local| _ = open.out.parameter(self.out.ty(local)));
            self.witness.inner.push(open.witness);
            let mut region = open.out.builder.finish(&open.outputs);
            region.remove_dead();
            region
        };
        let regions = regions.into_iter().map(finish).collect();
        let types: Vec<_> =
            node.results.iter().zip(layouts).map(|(result, layout)| layout.tile_type(self.source.ty(result))).collect();
        self.out.origin = node.origin;
        let results = self.out.node(node.op.clone(), &locals, &types, regions, node.attributes);
        self.define_results(node, basis, &operands, results.iter().collect(), layouts);
    }
}

/// The layout of a tensor on a manual region's boundary as it is outside, and as what is left of it inside.
fn split_manual(ty: Type, layout: Layout, manual: Axes) -> (Layout, Layout) {
    let dims = layout.dims().iter().zip(ty.shape()).map(|(&axes, size)| {
        let by_hand = axes.within(manual);
        // Padding would shift the tiles inside against those outside.
        let lines_up = layout.order().is_empty() && (by_hand.is_empty() || size.is_multiple_of(axes.size()));
        let rest = if lines_up { axes.without(manual) } else { Axes::NONE };
        (by_hand.then(rest), rest)
    });
    let (outside, inside): (Vec<_>, Vec<_>) = dims.unzip();
    (
        layout.with_dims(outside),
        Layout::new(inside).with_unreduced(layout.unreduced().without(manual), layout.reduction()),
    )
}
