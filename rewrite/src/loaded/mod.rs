//! Rules from a text file. Each is read ([`parse`]) into two [`pattern`]s, and tried on random inputs ([`trial`]).

mod parse;
mod pattern;
mod trial;

use std::sync::Arc;

use egg::Id;
use shardwright_graph::{ElementType, Op, Type};

use self::pattern::Pattern;
use crate::egraph::{Graph, Term};

/// The rules of one file, all of which have passed their trials. `docs/rewriting.md` describes the format.
#[derive(Clone, Debug, Default)]
pub struct RuleFile {
    text: Arc<str>,
    rules: Arc<[LoadedRule]>,
}

/// Why a file of rules was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {reason}")]
pub struct RuleError {
    /// The line of the rule, counted from 1.
    pub line: usize,
    /// What is wrong with it.
    pub reason: String,
}

#[derive(Debug)]
pub(crate) struct LoadedRule {
    pub name: &'static str,
    pub needs_fast_math: bool,
    /// The element types at which it applies.
    types: Vec<ElementType>,
    variables: Vec<String>,
    left: Pattern,
    right: Pattern,
}

impl RuleFile {
    /// Reads the rules, and tries each against the reference evaluator.
    pub fn parse(text: &str) -> Result<Self, RuleError> {
        let mut rules: Vec<LoadedRule> = Vec::new();
        for (at, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
            let line = line.split_once('#').map_or(line, |(rule, _)| rule).trim();
            if line.is_empty() {
                continue;
            }
            let error = |reason| RuleError { line: at + 1, reason };
            let rule = parse::rule(line).map_err(error)?;
            let mut taken = crate::rule_names().chain(rules.iter().map(|rule| rule.name));
            if taken.any(|name| name == rule.name) {
                return Err(error(format!("there is a rule named `{}` already", rule.name)));
            }
            rules.push(LoadedRule { types: trial::passed_types(&rule).map_err(error)?, ..rule });
        }
        Ok(Self { text: text.into(), rules: rules.into() })
    }

    /// The text that it was read from.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The names of its rules.
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.rules.iter().map(|rule| rule.name)
    }

    /// Whether it has a rule of this name that is used only with fast math.
    pub fn needs_fast_math(&self, name: &str) -> bool {
        self.rules.iter().any(|rule| rule.name == name && rule.needs_fast_math)
    }

    pub(crate) fn rules(&self) -> &[LoadedRule] {
        &self.rules
    }
}

impl PartialEq for RuleFile {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for RuleFile {}

impl LoadedRule {
    /// The classes of the variables, for each way in which `term` has the form of the left side.
    pub fn matches(&self, graph: &Graph, term: &Term) -> Vec<Vec<Id>> {
        let mut found = self.left.matches(graph, term, self.variables.len());
        found.retain(|classes| self.types.contains(&graph.ty(classes[0]).element()));
        found
    }

    /// The class of the right side, if the shapes of the variables give both sides the type `ty`.
    pub fn apply(&self, graph: &mut Graph, classes: &[Id], ty: Type) -> Option<Id> {
        let types: Vec<Type> = classes.iter().map(|&class| graph.ty(class)).collect();
        if self.left.ty(&types)? != ty {
            return None;
        }
        self.right.build(ty, classes, &types, &mut |op, operands, ty| match op {
            Op::Constant(literal) => graph.literal(literal, ty),
            op => graph.add(op, operands, ty),
        })
    }
}
