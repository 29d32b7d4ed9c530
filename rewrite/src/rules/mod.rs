//! The rewrite rules.
//!
//! A rule is a function from a term to a class that equals it. Unless it reorders sums or needs fast math,
//! the two agree bit for bit on
//! all inputs, infinities and signed zeros included, and one is NaN wherever the other is. There is no blanket
//! commutativity or associativity: they multiply the size of the e-graph, and gain nothing by themselves.

mod collectives;
mod constants;
mod converts;
mod factors;
mod identities;
mod picks;
mod products;
mod shapes;
mod siblings;
mod slices;
mod transposes;

use egg::Id;
use shardwright_graph::Op;

pub(crate) use self::siblings::MERGE_SIBLINGS;
use crate::Options;
use crate::egraph::{Graph, Term};

/// A named equality between two ways to compute a value.
#[derive(Clone, Copy, Debug)]
pub struct Rewrite {
    /// The name that reports and [`Options::disabled`] use.
    pub name: &'static str,
    /// The identity, on one line.
    pub identity: &'static str,
    /// Whether it can change results, and so needs [`Options::fast_math`].
    pub needs_fast_math: bool,
    /// Whether it rests on the linearity of products, reductions or collectives, and so can change rounding.
    pub reorders_sums: bool,
    /// The ops that it may apply to.
    pub(crate) root: fn(&Op) -> bool,
    pub(crate) search: Search,
}

/// How a rule finds a class that equals a term.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Search {
    /// From the term alone.
    Term(fn(&mut Graph, &Term) -> Option<Id>),
    /// From the term and each term of its first operand that has one of these ops.
    Pair(fn(&Op) -> bool, fn(&mut Graph, &Term, &Term) -> Option<Id>),
    /// From all the terms for values of the input at once, when the other rules are done.
    Together(fn(&mut Graph, &[Id]) -> Equalities),
}

/// Terms, each with a class that equals it.
type Equalities = Vec<(Id, Id)>;

/// The rules that are in use.
pub(crate) struct RuleSet(Vec<&'static Rewrite>);

/// Every rule, in the order in which they are tried.
pub fn rules() -> impl Iterator<Item = &'static Rewrite> {
    let cleaning = [constants::RULES, identities::RULES, shapes::RULES, transposes::RULES, converts::RULES];
    cleaning
        .into_iter()
        .chain([slices::RULES, factors::RULES, picks::RULES, products::RULES, siblings::RULES])
        .flatten()
}

/// The rules that only the second saturation has.
pub(crate) fn of_collectives() -> impl Iterator<Item = &'static Rewrite> {
    collectives::RULES.iter()
}

impl Rewrite {
    /// A rule for [`Options::added`]. For each term whose op is a `root`, `search` may add terms to the graph and give
    /// a class that equals the term. Nothing checks that, and a class of another type is a panic.
    pub const fn new(
        name: &'static str,
        identity: &'static str,
        root: fn(&Op) -> bool,
        search: fn(&mut Graph, &Term) -> Option<Id>,
    ) -> Self {
        Self::exact(name, identity, root, Search::Term(search))
    }

    /// The same rule, to be used only under [`Options::fast_math`].
    pub const fn with_fast_math(self) -> Self {
        Self { needs_fast_math: true, ..self }
    }

    const fn exact(name: &'static str, identity: &'static str, root: fn(&Op) -> bool, search: Search) -> Self {
        Self { name, identity, needs_fast_math: false, reorders_sums: false, root, search }
    }

    const fn linear(name: &'static str, identity: &'static str, root: fn(&Op) -> bool, search: Search) -> Self {
        Self { reorders_sums: true, ..Self::exact(name, identity, root, search) }
    }

    const fn fast(name: &'static str, identity: &'static str, root: fn(&Op) -> bool, search: Search) -> Self {
        Self { needs_fast_math: true, ..Self::exact(name, identity, root, search) }
    }
}

/// Rules are told apart by their names.
impl PartialEq for Rewrite {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Rewrite {}

impl RuleSet {
    pub fn new(options: &Options) -> Self {
        let all = rules().chain(options.added.iter().copied());
        Self(all.filter(|rule| options.allows(rule.name, rule.needs_fast_math)).collect())
    }

    /// The rules of the second saturation. They are those whose results the checker can prove.
    pub fn after_partitioning(options: &Options) -> Self {
        let shared = ["no-op", "slice-first", "broadcast-last", "narrow-first", "factor-out"];
        let all = rules().filter(|rule| shared.contains(&rule.name)).chain(of_collectives());
        Self(all.filter(|rule| options.allows(rule.name, rule.needs_fast_math)).collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = &'static Rewrite> {
        self.0.iter().copied()
    }
}

/// The test of whether an op matches a pattern.
macro_rules! ops {
    ($pattern:pat) => {
        |op| matches!(op, $pattern)
    };
}
use ops;
