//! The checker: a proof that the per-device program computes the original one, at sizes that cannot be run.
//!
//! A *tile claim* says that on every device a per-device value is that device's tile of an original value in some
//! layout: its elements outside the padding equal the original's, once terms are combined along unreduced axes. The
//! claims about parameters hold by the meaning of `parallel_execute`. The partitioner's witness derives every other
//! claim from earlier ones, and the checker confirms each derivation from the code alone:
//!
//! - [`rules`]: an op on tiles gives tiles, if its operands and results split each factor of its rule alike, padding
//!   is masked where it is reduced, and terms pass only through operands that the op is linear in.
//! - [`digits`]: collectives, slices and reshapes only move the digits of an index between devices and tiles.
//! - [`trace`]: each block of a moved tile comes from the same element of the same value as in the original.
//! - [`addressed`]: run-time indices are clamped against the whole tensor and shifted by the tile's start.
//! - [`regions`]: loops and branches keep their claims, by induction over their regions.
//! - [`trusted`]: the code is exactly that of a named algorithm, whose conditions hold.
//!
//! So the outputs are tiles of the original outputs, up to the order of sums. A wrong witness can only make the check
//! fail. It does trust the factor rules, which it takes from the partitioner's cache of them.

mod addressed;
mod block;
mod digits;
mod position;
mod regions;
mod rewritten;
mod rules;
#[cfg(test)]
mod tests;
mod trace;
mod trusted;

use std::collections::BTreeMap;
use std::rc::Rc;

use cranelift_entity::EntityRef;
use rustc_hash::{FxHashMap, FxHashSet};
use shardwright_graph::*;
use smallvec::SmallVec;

pub use self::rewritten::check_rewritten;
use crate::shardings::RegionFacts;
use crate::signature::Signature;
use crate::witness::{Basis, Step, Tile, TileId, Witness};
use crate::{PartitionError, Shardings};

/// How many ops of the per-device program the checker vouches for, and how.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Proof {
    /// The ops that are part of a derivation that it confirmed.
    pub proved: usize,
    /// The ops of each named algorithm, which it recognized but did not prove.
    pub trusted: BTreeMap<&'static str, usize>,
    /// The ops that no derivation accounts for. Any at all means that the program is not verified.
    pub unchecked: usize,
}

/// Why a derivation does not hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Flaw {
    #[error("it is not the original op, on tiles of the original operands")]
    Op,
    #[error("its tiles do not have the layouts that its factor rule needs")]
    Layout,
    #[error("it loses, repeats or misuses the terms of an unreduced value")]
    Terms,
    #[error("it does not leave each device with the tile that its users expect")]
    Reshard,
    #[error("an element of it comes from the wrong place, or is padding")]
    Element,
    #[error("its indices are not clamped and shifted to the tile")]
    Index,
    #[error("its regions do not receive or return the tiles that they should")]
    Region,
    #[error("an op with effects is missing or out of order")]
    Effect,
    #[error("it is not the code of the algorithm that it claims to be")]
    Algorithm,
}

type Verdict<T = ()> = Result<T, Flaw>;
type Failure = Located<PartitionError>;

/// Checks that `partitioned` computes `original`.
pub fn check(
    original: &Module,
    shardings: &Shardings,
    partitioned: &Module,
    witness: &Witness,
) -> Result<Proof, Failure> {
    let (main, programs) = (original.main(), partitioned.device_programs().unwrap_or_default());
    let at_boundary =
        || Origin::default().error(PartitionError::Unproved { op: "parallel_execute".into(), flaw: Flaw::Region });
    let [(program, local)] = programs[..] else { return Err(at_boundary()) };
    let in_order = |tiles: &[(usize, Layout)], count| tiles.iter().map(|&(number, _)| number).eq(0..count);
    if !in_order(&program.inputs, main.arguments.len()) || !in_order(&program.outputs, main.results.len()) {
        return Err(at_boundary());
    }
    let inputs = main.body.parameters().iter().zip(local.parameters()).zip(&*program.inputs);
    let given = Given::new(inputs.map(|((&value, &local), &(_, layout))| (value, local, layout)));
    let outputs: Vec<_> =
        local.outputs().iter().zip(&*program.outputs).map(|(&local, &(_, layout))| (local, layout)).collect();
    let mut shared = Shared {
        devices: original.mesh.devices(),
        index_type: shardings.index_type,
        proof: Proof::default(),
        tile_types: FxHashMap::default(),
        relations: FxHashMap::default(),
        permutes: FxHashSet::default(),
        senders: block::Senders::of(local),
    };
    let frame = Frame { source: &main.body, facts: &shardings.body, local, witness, manual: Axes::NONE };
    frame.check_whole(&mut shared, &given, &outputs)?;
    Ok(shared.proof)
}

/// What the checks of all regions share.
struct Shared {
    devices: usize,
    index_type: ElementType,
    proof: Proof,
    /// The tile type of each type under each layout that is well formed outside the manual axes.
    tile_types: FxHashMap<(Type, Layout, Axes), Option<Type>>,
    relations: FxHashMap<RelationKey, Verdict<Rc<rules::Relation>>>,
    permutes: FxHashSet<(Intern<Collective>, Layout, Layout, Axes)>,
    senders: block::Senders,
}

type RelationKey = (Intern<Signature>, SmallVec<[Layout; 4]>);

/// The claims that hold on entry to a region.
#[derive(Default)]
struct Given {
    /// An original parameter, a per-device value and a layout.
    claims: FxHashSet<(Value, Value, Layout)>,
    /// For an original parameter that receives the same value as an earlier one: that one, whose claims it shares.
    twins: FxHashMap<Value, Value>,
}

impl Given {
    fn new(claims: impl Iterator<Item = (Value, Value, Layout)>) -> Self {
        Self { claims: claims.collect(), ..Self::default() }
    }

    fn holds(&self, tile: &Tile) -> bool {
        self.claims.contains(&(*self.twins.get(&tile.value).unwrap_or(&tile.value), tile.local, tile.layout))
    }
}

/// An original region, and the per-device region that has its code.
#[derive(Clone, Copy)]
struct Frame<'a> {
    source: &'a Region,
    facts: &'a RegionFacts,
    local: &'a Region,
    witness: &'a Witness,
    /// The axes of enclosing manual regions, along which devices hold unrelated values.
    manual: Axes,
}

/// One step of a witness, with its tiles.
struct Derivation<'a> {
    step: &'a Step,
    premises: SmallVec<[Tile; 4]>,
    conclusions: SmallVec<[Tile; 2]>,
}

impl Frame<'_> {
    /// Checks a region that has a per-device region to itself, and counts the ops that nothing accounts for.
    fn check_whole(&self, shared: &mut Shared, given: &Given, outputs: &[(Value, Layout)]) -> Result<(), Failure> {
        let mut covered = vec![false; self.local.node_bound()];
        self.check(shared, &mut covered, given, outputs)?;
        for (_, node) in self.local.nodes().filter(|(id, node)| !covered[id.index()] && node.op != Op::Parameter) {
            if node.has_effects() {
                return Err(failure(node, Flaw::Effect));
            }
            shared.proof.unchecked += 1 + node.regions.iter().map(Region::op_count).sum::<usize>();
        }
        Ok(())
    }

    /// Confirms, last first, the derivations that the outputs and effects depend on. Returns the given values that
    /// they rest on.
    fn check(
        &self,
        shared: &mut Shared,
        covered: &mut [bool],
        given: &Given,
        outputs: &[(Value, Layout)],
    ) -> Result<FxHashSet<Value>, Failure> {
        let mut received = FxHashSet::default();
        let (witness, mut needed) = (self.witness, vec![false; self.witness.tiles.len()]);
        for (at, &value) in self.source.outputs().iter().enumerate() {
            let holds = |&&tile: &&TileId| {
                let tile = witness.tiles[tile];
                tile.value == value && outputs.get(at) == Some(&(tile.local, tile.layout))
            };
            let tile = witness
                .outputs
                .get(at)
                .filter(holds)
                .ok_or_else(|| failure(self.source.definition(value), Flaw::Region))?;
            needed[tile.index()] |= self.is_live(witness.tiles[*tile].local);
        }
        let all = self.source.nodes().rev().filter(|_| self.source.has_effects());
        let mut effects = all.filter(|(_, node)| acts(node)).peekable();
        let (mut end, mut later_effect) = (witness.tiles.len(), self.local.node_bound());
        for step in witness.steps.iter().rev() {
            let tiles = end - step.conclusions as usize..end;
            end = tiles.start;
            let acts = effects
                .next_if(|&(id, _)| matches!(step.basis, Basis::Node(own) | Basis::Algorithm(own, _) if own == id));
            if acts.is_none() && !needed[tiles.clone()].contains(&true) {
                continue;
            }
            let ids = &witness.premises[step.premises.start as usize..step.premises.end as usize];
            let premises = ids.iter().map(|&id| witness.tiles[id]).collect();
            let derivation =
                Derivation { step, premises, conclusions: tiles.map(|id| witness.tiles[TileId::new(id)]).collect() };
            if let Some((_, node)) = acts
                && std::mem::replace(&mut later_effect, step.last_node.index()) <= step.last_node.index()
            {
                return Err(failure(node, Flaw::Effect));
            }
            if step.basis == Basis::Parameter {
                received.extend(derivation.conclusions.iter().map(|tile| tile.local));
            }
            self.confirm(shared, covered, given, &derivation, |premise| needed[ids[premise].index()] = true)?;
        }
        effects.next().map_or(Ok(received), |(_, node)| Err(failure(node, Flaw::Effect)))
    }

    /// Confirms one derivation, and reports the premises that it rests on to `rests_on`.
    fn confirm(
        &self,
        shared: &mut Shared,
        covered: &mut [bool],
        given: &Given,
        derivation: &Derivation,
        mut rests_on: impl FnMut(usize),
    ) -> Result<(), Failure> {
        let Derivation { step, premises, conclusions } = derivation;
        if let Basis::Node(id) = step.basis
            && let Op::Manual(manual) = self.source[id].op
        {
            return self.manual(shared, covered, id, &manual, derivation, rests_on);
        }
        let blame = |flaw| failure(self.own_node(derivation).unwrap_or_else(|| self.original(derivation)), flaw);
        if !conclusions.iter().all(|tile| self.is_well_formed(shared, tile)) {
            return Err(blame(Flaw::Layout));
        }
        let code = self.code(derivation, &mut rests_on);
        let mut algorithm = None;
        match step.basis {
            Basis::Parameter if conclusions.iter().all(|tile| given.holds(tile)) => {
                return Ok(());
            }
            Basis::Parameter => Err(Flaw::Region),
            Basis::Reshard => self.reshard(shared, premises[0], conclusions[0], &code),
            Basis::Moved => self.moved(shared, premises, conclusions[0], &code),
            Basis::Node(id) | Basis::Algorithm(id, _) if self.facts.node(id).is_some() => {
                algorithm = self.with_regions(shared, id, derivation, blame)?;
                Ok(())
            }
            Basis::Node(id) => self.by_rule(shared, id, derivation, &code),
            Basis::Algorithm(id, claimed) => self.by_algorithm(shared, id, *algorithm.insert(claimed), derivation),
        }
        .map_err(blame)?;
        for id in code.into_iter().filter(|id| !std::mem::replace(&mut covered[id.index()], true)) {
            let node = &self.local[id];
            let is_checked_inside = is_partitioned_inside(&node.op);
            let Proof { proved, trusted, .. } = &mut shared.proof;
            let count = algorithm.map_or(proved, |algorithm| trusted.entry(algorithm.name()).or_default());
            *count += 1 + node.regions.iter().filter(|_| !is_checked_inside).map(Region::op_count).sum::<usize>();
        }
        Ok(())
    }

    /// The per-device nodes between a derivation's premises and its conclusions.
    fn code(&self, derivation: &Derivation, rests_on: &mut impl FnMut(usize)) -> SmallVec<[NodeId; 8]> {
        let (mut code, mut pending) = (SmallVec::new(), ValueList::new());
        pending.extend(derivation.conclusions.iter().map(|tile| tile.local).filter(|&local| self.is_live(local)));
        if let Some(node) = self.own_node(derivation).filter(|_| derivation.conclusions.is_empty()) {
            code.push(derivation.step.last_node);
            pending.extend_from_slice(&node.operands);
        }
        // A loop has a premise for each operand, and may have thousands.
        let mut premises: SmallVec<[_; 4]> = derivation.premises.iter().map(|tile| tile.local).zip(0..).collect();
        premises.sort_unstable();
        while let Some(value) = pending.pop() {
            let later = &premises[premises.partition_point(|&(local, _)| local < value)..];
            let own = later.iter().take_while(|&&(local, _)| local == value);
            if own.map(|&(_, at)| rests_on(at)).count() == 0 && !code.contains(&self.local[value].node) {
                code.push(self.local[value].node);
                pending.extend_from_slice(&self.local.definition(value).operands);
            }
        }
        code
    }

    /// The per-device node that gives a derivation's conclusions, or that is there for its effects.
    fn own_node(&self, derivation: &Derivation) -> Option<&Node> {
        let id = derivation.conclusions.first().map_or(derivation.step.last_node, |tile| self.local[tile.local].node);
        self.local.graph().node_weight(id)
    }

    /// Whether the code of a per-device value is there. If nothing reads it, it is gone, and no claim rests on it.
    fn is_live(&self, local: Value) -> bool {
        self.local.graph().contains_node(self.local[local].node)
    }

    fn original(&self, derivation: &Derivation) -> &Node {
        match derivation.step.basis {
            Basis::Node(id) | Basis::Algorithm(id, _) => &self.source[id],
            _ => self.source.definition(derivation.conclusions[0].value),
        }
    }

    /// Whether a tile's layout uses each free axis at most once, and the per-device value has the tile's type.
    fn is_well_formed(&self, shared: &mut Shared, tile: &Tile) -> bool {
        let (ty, layout) = (self.source.ty(tile.value), tile.layout);
        let expected = shared.tile_types.entry((ty, layout, self.manual)).or_insert_with(|| {
            let all = layout.dims().iter().copied().chain([layout.unreduced(), self.manual]).flat_map(Axes::as_slice);
            let axes: SmallVec<[Axis; 8]> = all.copied().collect();
            let is_disjoint = (0..axes.len()).all(|at| axes[..at].iter().all(|other| !other.overlaps(axes[at])));
            (is_disjoint && layout.dims().len() == ty.rank()).then(|| layout.tile_type(ty))
        });
        *expected == Some(self.local.ty(tile.local))
    }
}

/// Whether an op stays, with per-device code in its regions.
fn is_partitioned_inside(op: &Op) -> bool {
    matches!(op, Op::While | Op::Case | Op::Composite(_) | Op::Launch(_))
}

/// Whether a node does something when it runs, besides computing its results.
fn acts(node: &Node) -> bool {
    let inside = || node.regions.iter().any(|region| region.nodes().any(|(_, node)| acts(node)));
    node.has_effects() && !matches!(node.op, Op::ShardingGroup(_)) && (node.op.has_effects() || inside())
}

fn require(condition: bool, flaw: Flaw) -> Verdict {
    if condition { Ok(()) } else { Err(flaw) }
}

fn failure(node: &Node, flaw: Flaw) -> Failure {
    node.origin.error(PartitionError::Unproved { op: node.op.name().into(), flaw })
}
