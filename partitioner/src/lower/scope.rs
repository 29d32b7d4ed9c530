//! The tiles that exist of each value of a region, and how to get one in any layout.

use std::rc::Rc;

use cranelift_entity::EntityRef;
use rustc_hash::FxHashMap;
use shardwright_graph::*;
use smallvec::SmallVec;

use super::movement::View;
use super::terms;
use crate::Shardings;
use crate::emit::Emitter;
use crate::reshard::emit_step;
use crate::shardings::RegionFacts;
use crate::strategy::{Chooser, Offer};
use crate::witness::{Basis, Tile, TileId, Witness};

/// Operands of an op with regions, by number, each with a layout in which a region reads it.
pub type Captures = indexmap::IndexSet<(usize, Layout), rustc_hash::FxBuildHasher>;

/// Ops that are at most this many apart always share a gather.
const NEARBY: usize = 64;

/// What the lowering of all regions shares.
pub struct Context<'a> {
    pub shardings: &'a Shardings,
    pub chooser: Chooser<'a>,
    /// The bytes that a device may still spend on keeping tensors through a loop to save traffic.
    pub room: u64,
    /// The origin of each reshard so far, with the tensor that it moves.
    pub reshards: Vec<(Origin, usize)>,
}

/// The lowering of one region.
pub struct Scope<'a, 's> {
    pub source: &'a Region,
    pub facts: &'a RegionFacts,
    pub context: &'s mut Context<'a>,
    pub out: &'s mut Emitter,
    pub witness: Witness,
    /// The layout that each value's users are expected to want.
    pub expected: Vec<Layout>,
    /// For each value, whether its terms may be worth keeping apart until its user has run.
    pub deferrable: Vec<bool>,
    /// In a loop's body, the values whose terms can be added up over all `trips` before they are combined.
    pub accumulated: FxHashMap<Value, terms::Apart>,
    pub trips: u64,
    /// Whether layouts follow from those of the parameters alone, as in a kernel, which cannot communicate.
    pub follows_operands: bool,
    pub slots: Vec<Slot>,
    /// The tiles that the region's op passes in besides its carried values: an operand's number, and a layout.
    pub captures: Captures,
    /// The parameters that exist for the first captures.
    captured: Vec<Value>,
}

/// The tiles of one value.
#[derive(Clone, Default)]
pub struct Slot {
    pub tiles: SmallVec<[TileId; 4]>,
    pub pending: Pending,
    /// The number of the last node that read the value.
    pub last_use: usize,
}

/// Where the tiles of a value come from that has none yet.
#[derive(Clone, Default)]
pub enum Pending {
    #[default]
    Nothing,
    /// From the region's op, as its operand with this number.
    Captured(usize, Offer),
    /// From moving the elements of other tiles.
    View(Rc<View>),
    /// From this parameter of a loop, which gets its layout when the first term is added to it.
    Accumulator(Value),
}

impl<'a, 's> Scope<'a, 's> {
    pub fn new(source: &'a Region, facts: &'a RegionFacts, context: &'s mut Context<'a>, out: &'s mut Emitter) -> Self {
        let mut expected = context.shardings.layouts[facts.first..][..source.value_bound()].to_vec();
        terms::expect_constrained(source, facts, &mut expected);
        let (slots, deferrable) = (vec![Slot::default(); source.value_bound()], terms::deferrable(source, facts, []));
        let (witness, captures, captured) = (Witness::default(), Captures::default(), Vec::new());
        Self {
            source,
            facts,
            context,
            out,
            witness,
            expected,
            deferrable,
            accumulated: FxHashMap::default(),
            trips: 1,
            follows_operands: false,
            slots,
            captures,
            captured,
        }
    }

    /// Adds a per-device parameter for the tile of a parameter.
    pub fn parameter(&mut self, value: Value, layout: Layout) -> Value {
        self.out.origin = self.source.definition(value).origin;
        let local = self.out.parameter(layout.tile_type(self.source.ty(value)));
        self.receive(Tile { value, local, layout });
        local
    }

    /// Records a tile that the region is given.
    pub fn receive(&mut self, tile: Tile) -> TileId {
        let id = self.witness.conclude(Basis::Parameter, &[], self.out, [tile]);
        self.slots[tile.value.index()].tiles.push(id);
        id
    }

    /// Lowers every node, and returns the outputs in `layouts`, which `user` needs.
    pub fn lower(mut self, layouts: &[Layout], user: Name) -> (Vec<Value>, Witness) {
        self.lower_nodes();
        (self.outputs(layouts, user), self.witness)
    }

    pub fn outputs(&mut self, layouts: &[Layout], user: Name) -> Vec<Value> {
        let source = self.source;
        for (&output, &layout) in source.outputs().iter().zip(layouts) {
            let tile = self.tile(output, layout, (source.definition(output).origin, user.as_str()));
            self.witness.outputs.push(tile);
        }
        self.witness.outputs.iter().map(|&tile| self.local(tile)).collect()
    }

    pub fn local(&self, tile: TileId) -> Value {
        self.witness.tiles[tile].local
    }

    /// The tiles that a user of `value` can start from.
    pub fn offer(&self, value: Value) -> Offer {
        let slot = &self.slots[value.index()];
        let layout = |&tile: &TileId| self.witness.tiles[tile].layout;
        match (&slot.pending, slot.tiles.first().map(layout), slot.tiles.last().map(layout)) {
            _ if self.facts.is_flexible(value) => Offer::Any,
            (&Pending::Captured(_, Offer::Invariant { layout, repeats, .. }), ..) => {
                Offer::Invariant { layout, repeats, room: self.context.room }
            }
            (&Pending::Captured(_, offer), ..) => offer,
            (_, Some(first), Some(last)) => Offer::Held([first, last]),
            (Pending::View(view), ..) => Offer::Held([view.layout; 2]),
            _ => Offer::Held([self.expected[value.index()]; 2]),
        }
    }

    /// The tile of `value` in `layout`, if it exists.
    pub fn existing(&self, value: Value, layout: Layout) -> Option<TileId> {
        self.slots[value.index()].tiles.iter().copied().find(|&tile| self.witness.tiles[tile].layout == layout)
    }

    /// The tile of `value` in `layout`, made if need be for `user`: an op's origin and name.
    pub fn tile(&mut self, value: Value, layout: Layout, user: (Origin, &'static str)) -> TileId {
        if let Some(tile) = self.existing(value, layout) {
            return tile;
        }
        if self.facts.is_flexible(value) && self.existing(value, layout.reduced()).is_none() {
            self.lower_by_rule(self.source[value].node, Some(layout.reduced()));
        }
        let is_empty = self.slots[value.index()].tiles.is_empty();
        match self.slots[value.index()].pending.clone() {
            Pending::Captured(operand, offer) => self.capture(value, operand, offer, layout),
            Pending::View(view) if is_empty => self.realize(value, &view),
            Pending::Accumulator(local) if is_empty => {
                self.start_accumulator(value, local, self.expected[value.index()])
            }
            _ => {}
        }
        self.existing(value, layout).unwrap_or_else(|| self.reshard(value, layout, user))
    }

    /// Records the tiles of a node's results, which are the conclusions of one step.
    pub fn define(&mut self, basis: Basis, premises: &[TileId], tiles: impl IntoIterator<Item = Tile>) {
        let first = self.witness.conclude(basis, premises, self.out, tiles);
        for id in (first.index()..self.witness.tiles.len()).map(TileId::new) {
            self.slots[self.witness.tiles[id].value.index()].tiles.push(id);
        }
    }

    /// Brings a new value into its expected layout at once if it must, or if waiting would only hold more memory.
    pub fn settle(&mut self, value: Value, node: &Node) {
        let Offer::Held([held, _]) = self.offer(value) else { return };
        let terms = self.terms_of_copies(value, held).filter(|_| self.source[value].sharding.is_none());
        let expected = terms.unwrap_or(self.expected[value.index()]);
        if held == expected || self.facts.uses[value.index()] == 0 {
            return;
        }
        let elements = |layout: Layout| layout.tile_shape(self.source.ty(value).shape()).iter().product::<usize>();
        let may_wait = if held.unreduced().is_empty() {
            // A search means the users to share the reshard.
            let is_shared = self.context.shardings.searched.is_some() && self.facts.uses[value.index()] > 1;
            elements(held) <= elements(expected) && !is_shared
        } else {
            self.deferrable[value.index()] && terms.is_none()
        };
        if !may_wait || self.source[value].sharding.is_some() {
            let first_user = self.source.users(value).last().map(|(user, _)| &self.source[user]);
            let tile =
                self.tile(value, expected, (node.origin, first_user.map_or("the result", |user| user.op.name())));
            self.slots[value.index()] = Slot { tiles: [tile][..].into(), ..Slot::default() };
        }
    }

    /// Drops those tiles of a node's operands that are larger than the search meant to keep, if they were last needed
    /// long ago. A weight is then gathered again for the backward pass.
    pub fn forget_gathers(&mut self, id: NodeId) {
        let searched = self.context.shardings.searched.as_ref();
        let Some(kept) = searched.map(|searched| &searched.kept).filter(|kept| !kept.is_empty()) else { return };
        for &operand in &self.source[id].operands {
            let (slot, tiles) = (&mut self.slots[operand.index()], &self.witness.tiles);
            if id.index() - std::mem::replace(&mut slot.last_use, id.index()) > NEARBY && slot.tiles.len() > 1 {
                let (first, ways) = (slot.tiles[0], kept[self.facts.tensor(operand)].split_axes().size());
                slot.tiles.retain(|&mut tile| tile == first || tiles[tile].layout.split_axes().size() >= ways);
            }
        }
    }

    /// Adds the parameters for all of `captures` that have none yet.
    pub fn declare_captures(&mut self, types: impl Fn(usize) -> Type) {
        for &(operand, layout) in &self.captures[self.captured.len()..] {
            self.captured.push(self.out.parameter(layout.tile_type(types(operand))));
        }
    }

    /// Has the region's op pass in a tile of `value`: in `layout` itself if that is worth its memory.
    fn capture(&mut self, value: Value, operand: usize, offer: Offer, layout: Layout) {
        let bytes = layout.tile_type(self.source.ty(value)).bytes();
        let passed = match offer {
            Offer::Any => layout,
            Offer::Held([_, last]) if last == layout => layout,
            Offer::Invariant { layout: held, .. } if held != layout && bytes <= self.context.room => {
                self.context.room -= if self.context.room == u64::MAX { 0 } else { bytes };
                layout
            }
            Offer::Held([held, _]) | Offer::Invariant { layout: held, .. } => held,
        };
        if self.existing(value, passed).is_none() {
            let (at, is_new) = self.captures.insert_full((operand, passed));
            if is_new {
                self.declare_captures(|_| self.source.ty(value));
            }
            self.receive(Tile { value, local: self.captured[at], layout: passed });
        }
    }

    fn reshard(&mut self, value: Value, to: Layout, (origin, user): (Origin, &str)) -> TileId {
        let (ty, planner) = (self.source.ty(value), &mut self.context.chooser.planner);
        let tiles = self.slots[value.index()].tiles.iter();
        let plans = tiles.map(|&tile| (tile, planner.plan(ty, self.witness.tiles[tile].layout, to)));
        let cheapest = plans.min_by(|a, b| a.1.seconds.total_cmp(&b.1.seconds));
        let (mut id, plan) = cheapest.expect("a value has a tile once its node is lowered");
        let mut tile = self.witness.tiles[id];
        self.out.origin = origin.because(Reason::Reshard { from: tile.layout, to, user: user.into() });
        self.context.reshards.push((self.out.origin, self.facts.tensor(value)));
        for &step in &plan.steps {
            let local = emit_step(self.out, tile.local, ty, tile.layout, step, planner.free);
            tile = Tile { value, local, layout: step.to };
            id = self.witness.conclude(Basis::Reshard, &[id], self.out, [tile]);
        }
        self.slots[value.index()].tiles.push(id);
        id
    }
}
