//! Ops whose regions are partitioned too: the claims about their operands hold for the regions' parameters, and the
//! regions' outputs must then be tiles in the layouts of the results.

use cranelift_entity::EntityRef;
use rustc_hash::FxHashMap;
use shardwright_graph::*;

use super::rules::require_tiles_of;
use super::{Derivation, Failure, Flaw, Frame, Given, Shared, Verdict, failure, require};
use crate::algorithms::{self, Algorithm};
use crate::witness::{Basis, Tile, Witness};

impl<'a> Frame<'a> {
    /// Checks a loop, branch or composite, and returns the algorithm that it has to trust, if any.
    pub(super) fn with_regions(
        &self,
        shared: &mut Shared,
        id: NodeId,
        derivation: &Derivation,
        blame: impl Fn(Flaw) -> Failure,
    ) -> Result<Option<Algorithm>, Failure> {
        let (node, Derivation { step, premises, conclusions }) = (&self.source[id], derivation);
        let local = self.same_boundary(shared, id, derivation).map_err(&blame)?;
        let (skipped, carried) =
            (usize::from(node.op == Op::Case), if node.op == Op::While { conclusions.len() } else { 0 });
        let layouts: Vec<_> = conclusions.iter().map(|tile| tile.layout).collect();
        let algorithm = if let Basis::Algorithm(_, algorithm) = step.basis { Some(algorithm) } else { None };
        // The first place at which the regions receive each captured value.
        let (operands, mut captured) = (&node.operands[skipped..], FxHashMap::<Value, usize>::default());
        let mut twins = Vec::new();
        for (place, &operand) in operands.iter().enumerate().skip(carried) {
            let first = *captured.entry(operand).or_insert(place);
            twins.extend((first != place).then_some((place, first)));
        }
        for (number, (source, own)) in node.regions.iter().zip(&local.regions).enumerate() {
            let frame = self.inner(id, number, own, derivation).ok_or_else(|| blame(Flaw::Region))?;
            let (mut given, parameters) = (Given::default(), source.parameters());
            given.twins.extend(twins.iter().map(|&(place, first)| (parameters[place], parameters[first])));
            for (at, (tile, &parameter)) in premises[skipped..].iter().zip(own.parameters()).enumerate() {
                // What a loop carries changes as it runs, so it stands for its own parameter only.
                let place = if at < carried {
                    (operands[at] == tile.value).then_some(at)
                } else {
                    captured.get(&tile.value).copied()
                };
                given.claims.extend(place.map(|place| (parameters[place], parameter, tile.layout)));
            }
            let returned = match (node.op == Op::While && number == 0, algorithm) {
                (false, _) => layouts.clone(),
                (true, None) => vec![Layout::replicated(0)],
                (true, Some(_)) => {
                    vec![own_flags(node, local, &layouts, frame.witness).ok_or_else(|| blame(Flaw::Algorithm))?]
                }
            };
            frame.check_whole(shared, &given, &own.outputs().iter().copied().zip(returned).collect::<Vec<_>>())?;
        }
        Ok(algorithm)
    }

    /// Inside a manual region a value is already a tile along the manual axes, so its code stands in place.
    pub(super) fn manual(
        &self,
        shared: &mut Shared,
        covered: &mut [bool],
        id: NodeId,
        manual: &Manual,
        derivation: &Derivation,
        mut rests_on: impl FnMut(usize),
    ) -> Result<(), Failure> {
        let (node, Derivation { premises, conclusions, .. }) = (&self.source[id], derivation);
        let blame = |flaw| failure(node, flaw);
        require_tiles_of(node, derivation).map_err(blame)?;
        let tiles = premises.iter().chain(conclusions).zip(manual.inputs.iter().chain(&*manual.outputs));
        let inside = tiles.map(|(tile, sharding)| Some((tile.local, self.inside(tile, sharding.layout, manual.axes)?)));
        let inside = inside.collect::<Option<Vec<_>>>().ok_or_else(|| blame(Flaw::Layout))?;
        let (inputs, outputs) = inside.split_at(premises.len());
        let claims = node.regions[0].parameters().iter().zip(inputs);
        let given = Given::new(claims.map(|(&value, &(local, layout))| (value, local, layout)));
        let frame = self.inner(id, 0, self.local, derivation).ok_or_else(|| blame(Flaw::Region))?;
        let used = Frame { manual: self.manual.union(manual.axes), ..frame }.check(shared, covered, &given, outputs)?;
        premises.iter().enumerate().filter(|(_, tile)| used.contains(&tile.local)).for_each(|(at, _)| rests_on(at));
        Ok(())
    }

    /// The layout within a manual region of a tile on its boundary, if that is split as the region's `own` says.
    fn inside(&self, tile: &Tile, own: Layout, manual: Axes) -> Option<Layout> {
        let dims = tile.layout.dims().iter().zip(own.dims()).zip(self.source.ty(tile.value).shape()).map(
            |((axes, own), size)| {
                let (by_hand, order) = (own.within(manual), tile.layout.order());
                let lines_up = |rest: &Axes| {
                    rest.is_empty() || (order.is_empty() && (by_hand.is_empty() || size.is_multiple_of(axes.size())))
                };
                axes.strip_prefix(by_hand).filter(|rest| !rest.overlaps(manual) && lines_up(rest))
            },
        );
        let inside = Layout::new(dims.collect::<Option<Vec<_>>>()?);
        let same_terms = (tile.layout.unreduced(), tile.layout.reduction()) == (own.unreduced(), own.reduction());
        let same_order = tile.layout.order() == own.order() || tile.layout.is_replicated();
        (same_terms && same_order).then(|| inside.with_unreduced(own.unreduced().without(manual), own.reduction()))
    }

    /// The per-device node, if it is the same op on the premises, and these meet what the op demands of them.
    fn same_boundary(&self, shared: &mut Shared, id: NodeId, derivation: &Derivation) -> Verdict<&Node> {
        let (node, Derivation { premises, conclusions, .. }) = (&self.source[id], derivation);
        self.same_op(node, derivation)?;
        require(conclusions.iter().map(|tile| tile.value).eq(node.results.iter()), Flaw::Op)?;
        let is_operand = |at: usize, layout: Layout| {
            premises.get(at).is_some_and(|tile| (tile.value, tile.layout) == (node.operands[at], layout))
        };
        match self.facts.signatures[id.index()] {
            // The decomposition is checked, but a target may run the op by its rule instead.
            Some(signature) => {
                require(self.relation(shared, node, signature, derivation)?.special.is_none(), Flaw::Layout)
            }
            None if matches!(node.op, Op::Launch(_)) => Ok(()),
            None if node.op == Op::Case => require(is_operand(0, Layout::replicated(0)), Flaw::Region),
            None => require(conclusions.iter().enumerate().all(|(at, tile)| is_operand(at, tile.layout)), Flaw::Region),
        }?;
        self.counterpart(node, derivation)
    }

    fn inner(&self, id: NodeId, number: usize, local: &'a Region, derivation: &Derivation) -> Option<Self> {
        let regions = &self.source[id].regions;
        let witness =
            self.witness.inner.get((derivation.step.inner_end as usize + number).checked_sub(regions.len())?)?;
        Some(Self { source: &regions[number], facts: &self.facts.node(id)?.regions[number], local, witness, ..*self })
    }
}

/// The layout of the condition of a loop in which each device tests only its own examples' flags.
fn own_flags(node: &Node, local: &Node, layouts: &[Layout], condition: &Witness) -> Option<Layout> {
    let examples = algorithms::example_layout(node, &local.regions[1], layouts)
        .filter(|_| !algorithms::communicates(&local.regions[0]))?;
    let last = condition
        .steps
        .last()
        .filter(|step| step.basis == Basis::Node(node.regions[0][node.regions[0].outputs()[0]].node))?;
    let flags = condition.tiles[*condition.premises.get(last.premises.start as usize)?];
    let is_output = condition.outputs.first()?.index() + 1 == condition.tiles.len();
    (is_output && flags.layout == examples)
        .then(|| Layout::replicated(0).with_unreduced(examples.split_axes(), BinaryOp::Or))
}
