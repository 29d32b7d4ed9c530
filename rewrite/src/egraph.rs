//! The e-graph of one region: its terms, what is known of each class, and where each term came from.

use std::mem::{self, Discriminant};

use cranelift_entity::EntityRef;
use egg::{Analysis, DidMerge, Id, Language};
use shardwright_graph::{Literal, NodeId, Op, Rule, Type, Value};
use smallvec::SmallVec;

use crate::factors::Rules;

/// An op with one result, applied to classes. [`Op::Parameter`] stands for any value that comes from a boundary.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Term {
    /// Keeps terms apart that are otherwise equal; zero if they may merge. A boundary's value has its own number.
    instance: u32,
    /// The class of each operand.
    pub operands: SmallVec<[Id; 4]>,
    /// What it computes.
    pub op: Op,
    /// The type of its result.
    pub ty: Type,
}

/// Where a term came from.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Provenance {
    /// The node of the input that it is, or that it was derived from.
    pub node: NodeId,
    /// The rule that derived it.
    pub rule: Option<&'static str>,
}

/// An e-graph in which every term has a number, in order of creation, and a provenance.
pub struct Graph {
    egraph: egg::EGraph<Term, Clock>,
    provenances: Vec<Provenance>,
    rules: Rules,
    /// The provenance that new terms get.
    pub(crate) provenance: Provenance,
}

/// What holds for every term of a class.
#[derive(Debug)]
struct Facts {
    ty: Type,
    constant: Option<Literal>,
    /// Whether it is computed from scalars and constants alone, so that only its users decide how it is sharded.
    is_unanchored: bool,
    /// When the class last gained a term or a fact.
    changed: u32,
}

/// The analysis. Its time is the number of changes to classes so far.
struct Clock(u32);

impl Term {
    /// The value of the input that this term stands for, if it comes from a boundary.
    pub(crate) fn boundary(&self) -> Option<Value> {
        matches!(self.op, Op::Parameter).then(|| Value::new(self.instance as usize))
    }
}

impl Graph {
    pub(crate) fn new() -> Self {
        Self {
            egraph: egg::EGraph::new(Clock(0)),
            provenances: Vec::new(),
            rules: Rules::default(),
            provenance: Provenance::default(),
        }
    }

    /// Every term ever added, by number. Each is in the class [`find`](Self::find) of its number.
    pub(crate) fn terms(&self) -> &[Term] {
        self.egraph.nodes()
    }

    pub(crate) fn provenance_of(&self, term: Id) -> Provenance {
        self.provenances[usize::from(term)]
    }

    pub(crate) fn find(&self, id: Id) -> Id {
        self.egraph.find(id)
    }

    /// Whether two classes are known to be equal.
    pub fn same(&self, a: Id, b: Id) -> bool {
        self.find(a) == self.find(b)
    }

    /// The ways to compute a class.
    pub fn members(&self, class: Id) -> &[Term] {
        &self.egraph[class].nodes
    }

    /// The type of a class.
    pub fn ty(&self, class: Id) -> Type {
        self.egraph[class].data.ty
    }

    /// The value of a class, if it is a constant.
    pub fn constant(&self, class: Id) -> Option<&Literal> {
        self.egraph[class].data.constant.as_ref()
    }

    /// The one element of a constant class in which all are equal.
    pub fn splat(&self, class: Id) -> Option<&Literal> {
        let Facts { ty, constant, .. } = &self.egraph[class].data;
        constant.as_ref().filter(|literal| literal.is_splat(ty.element()))
    }

    /// Whether a class already holds what [`literal`](Self::literal) would add, or a plain constant.
    pub(crate) fn is_literal(&self, class: Id) -> bool {
        let is_literal = |term: &Term| match term.op {
            Op::Broadcast(dims) => dims.is_empty() && self.constant(term.operands[0]).is_some(),
            _ => matches!(term.op, Op::Constant(_)),
        };
        self.constant(class).is_some() && self.members(class).iter().any(is_literal)
    }

    pub(crate) fn now(&self) -> u32 {
        self.egraph.analysis.0
    }

    pub(crate) fn has_changed_since(&self, class: Id, time: u32) -> bool {
        self.egraph[class].data.changed > time
    }

    /// A value that the e-graph cannot see into.
    pub(crate) fn boundary(&mut self, value: Value, ty: Type) -> Id {
        self.insert(Term { instance: value.as_u32(), operands: SmallVec::new(), op: Op::Parameter, ty })
    }

    /// The class of `op` on `operands`, whose result must have the type `ty`.
    pub fn add(&mut self, op: Op, operands: &[Id], ty: Type) -> Id {
        let instance = if self.stays_apart(&op, operands, ty) { self.provenance.node.index() as u32 + 1 } else { 0 };
        self.insert(Term { instance, operands: SmallVec::from_slice(operands), op, ty })
    }

    /// The class of a term that may be shared, if it exists already.
    pub(crate) fn lookup(&self, op: Op, operands: &[Id], ty: Type) -> Option<Id> {
        self.egraph.lookup(Term { instance: 0, operands: SmallVec::from_slice(operands), op, ty })
    }

    /// The factor rule of a term.
    pub(crate) fn rule(&mut self, term: &Term) -> Rule {
        let types = term.operands.iter().map(|&operand| self.ty(operand)).chain([term.ty]).collect();
        self.rules.of_op(&term.op, types)
    }

    /// A constant. A splat is a broadcast scalar.
    pub fn literal(&mut self, literal: Literal, ty: Type) -> Id {
        if ty.rank() == 0 || !literal.is_splat(ty.element()) {
            return self.add(Op::Constant(literal), &[], ty);
        }
        let scalar = self.add(Op::Constant(literal), &[], ty.with_shape(&[]));
        self.add(Op::Broadcast(Default::default()), &[scalar], ty)
    }

    /// Merges two classes, and says whether they were apart.
    pub(crate) fn union(&mut self, a: Id, b: Id) -> bool {
        assert_eq!(self.ty(a), self.ty(b), "{:?} changed a type", self.provenance.rule);
        self.egraph.union(a, b)
    }

    /// Merges the terms that unions have made equal.
    pub(crate) fn rebuild(&mut self) {
        self.egraph.rebuild();
    }

    fn insert(&mut self, term: Term) -> Id {
        let id = self.egraph.add(term);
        self.provenances.resize(self.egraph.nodes().len(), self.provenance);
        id
    }

    /// Whether sharing the op would pass shardings between users that have nothing else in common. That is so when
    /// it has a dimension that no operand decides. Constants, iotas and broadcast scalars may be shared all the
    /// same, because the partitioner makes one for each user. A gather that is written twice is meant to save
    /// memory.
    fn stays_apart(&self, op: &Op, operands: &[Id], ty: Type) -> bool {
        match op {
            Op::Collective(_) => true,
            _ if operands.is_empty() || ty.rank() == 0 => false,
            Op::Broadcast(dims) if dims.is_empty() => false,
            Op::Broadcast(_) if ty.elements() > self.ty(operands[0]).elements() => true,
            _ => operands.iter().all(|&operand| self.egraph[operand].data.is_unanchored),
        }
    }
}

impl Language for Term {
    type Discriminant = Discriminant<Op>;

    fn discriminant(&self) -> Self::Discriminant {
        mem::discriminant(&self.op)
    }

    fn matches(&self, other: &Self) -> bool {
        (self.instance, &self.op, self.ty, self.operands.len())
            == (other.instance, &other.op, other.ty, other.operands.len())
    }

    fn children(&self) -> &[Id] {
        &self.operands
    }

    fn children_mut(&mut self) -> &mut [Id] {
        &mut self.operands
    }
}

impl Analysis<Term> for Clock {
    type Data = Facts;

    fn make(egraph: &mut egg::EGraph<Term, Self>, term: &Term, _: Id) -> Facts {
        let mut operands = term.operands.iter().map(|&operand| &egraph[operand].data);
        let constant = match &term.op {
            Op::Constant(literal) => literal.bytes().map(|_| literal.clone()),
            Op::Broadcast(_) => {
                egraph[term.operands[0]].data.constant.clone().filter(|literal| literal.is_splat(term.ty.element()))
            }
            _ => None,
        };
        let is_unanchored =
            term.ty.rank() == 0 || (term.boundary().is_none() && operands.all(|operand| operand.is_unanchored));
        Facts { ty: term.ty, constant, is_unanchored, changed: 0 }
    }

    fn merge(&mut self, into: &mut Facts, from: Facts) -> DidMerge {
        let learns = |a: &Facts, b: &Facts| {
            (a.constant.is_none() && b.constant.is_some()) || (!a.is_unanchored && b.is_unanchored)
        };
        let did_merge = DidMerge(learns(into, &from), learns(&from, into));
        into.constant = into.constant.take().or(from.constant);
        into.is_unanchored |= from.is_unanchored;
        did_merge
    }

    /// egg calls this whenever a class is made, merged or learns a fact.
    fn modify(egraph: &mut egg::EGraph<Term, Self>, class: Id) {
        egraph.analysis.0 += 1;
        egraph[class].data.changed = egraph.analysis.0;
    }
}
