//! Factor rules as users write them, with the sizes left to each call.

use std::str::FromStr;

use super::DescribeError;
use crate::{BinaryOp, Factor, FactorKind, Intern, Rule, RuleData, TensorFactors, Type};

const SUMMED: FactorKind = FactorKind::Reduced(BinaryOp::Add);

/// A factor rule that takes its sizes from a call. It is written as rules display, `(m,k),(k,n) -> (m,n) k:add`, or as
/// in Shardy, `([i,k],[k,j])->([i,j]) reduction={k}`. `docs/kernels.md` has the notation.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RulePattern {
    rule: RuleData,
    /// The name of each factor, and its size if that is stated.
    factors: Vec<(String, Option<usize>)>,
}

/// What is left of a rule's text.
struct Tokens<'a>(&'a str);

impl RulePattern {
    /// The number of the factor called `name`.
    pub fn factor(&self, name: &str) -> Result<usize, DescribeError> {
        self.factors
            .iter()
            .position(|(known, _)| known == name)
            .ok_or_else(|| DescribeError::UnknownFactor(name.into()))
    }

    /// The rule for a call with `operands` and `results` of these types.
    pub fn fit(&self, operands: &[Type], results: &[Type]) -> Result<Rule, DescribeError> {
        let mut dims = Vec::new();
        for (what, tensors, types) in
            [("operand", &self.rule.operands, operands), ("result", &self.rule.results, results)]
        {
            if tensors.len() != types.len() {
                return Err(DescribeError::Count { what, rule: tensors.len(), call: types.len() });
            }
            for (at, (tensor, &ty)) in tensors.iter().zip(types).enumerate() {
                if tensor.len() != ty.rank() {
                    return Err(DescribeError::Rank { tensor: format!("{what} {at}"), rank: tensor.len(), ty });
                }
                let split = tensor.iter().enumerate().filter(|(_, factors)| !factors.is_empty());
                dims.extend(split.map(|(dimension, factors)| (factors, dimension, ty, (what, at))));
            }
        }
        // A dimension gives the size of its last unknown factor. Those with one factor go first, as they are surest.
        dims.sort_by_key(|(factors, ..)| factors.len());
        let mut sizes: Vec<_> = self.factors.iter().map(|&(_, size)| size).collect();
        let known = |factors: &[usize], sizes: &[Option<usize>]| {
            factors.iter().filter_map(|&factor| sizes[factor]).fold(1, usize::saturating_mul)
        };
        for &(factors, dimension, ty, _) in (0..sizes.len()).flat_map(|_| &dims) {
            if let [&last] = Vec::from_iter(factors.iter().filter(|&&factor| sizes[factor].is_none()))[..] {
                sizes[last] = Some(ty.shape()[dimension] / known(factors, &sizes).max(1));
            }
        }
        let mut rule = self.rule.clone();
        for ((factor, size), (name, _)) in rule.factors.iter_mut().zip(&sizes).zip(&self.factors) {
            factor.size = size.ok_or_else(|| DescribeError::UnknownSize(name.clone()))?;
        }
        match dims.iter().find(|(factors, dimension, ty, _)| known(factors, &sizes) != ty.shape()[*dimension]) {
            None => Ok(Intern::new(rule)),
            Some(&(factors, dimension, ty, (what, at))) => {
                let sized = factors.iter().map(|&it| format!("{}={}", self.factors[it].0, rule.factors[it].size));
                let factors = sized.collect::<Vec<_>>().join(" x ");
                Err(DescribeError::Size { factors, dimension, tensor: format!("{what} {at}"), ty })
            }
        }
    }

    /// The operands or the results. Shardy has brackets around each, and parentheses around all.
    fn side(&mut self, tokens: &mut Tokens, is_shardy: bool) -> Result<Vec<TensorFactors>, DescribeError> {
        let [open, close, expected] = if is_shardy { ["[", "]", "`,` or `]`"] } else { ["(", ")", "`,` or `)`"] };
        if is_shardy {
            tokens.expect("(", "`(`")?;
        }
        let mut tensors = Vec::new();
        while tokens.eat(open) {
            let mut dims = Vec::new();
            while !tokens.eat(close) {
                if !dims.is_empty() {
                    tokens.expect(",", expected)?;
                }
                let names = tokens.take("a factor or `_`", |word| match word {
                    "_" | "*" => Some(Vec::new()),
                    _ => letters(word),
                })?;
                dims.push(Vec::from_iter(names.into_iter().map(|name| self.add(name))));
            }
            let all = dims.concat();
            if let Some(at) = (0..all.len()).find(|&at| all[..at].contains(&all[at])) {
                return Err(DescribeError::Repeated(self.factors[all[at]].0.clone()));
            }
            tensors.push(dims.iter().map(|dim| dim[..].into()).collect());
            tokens.eat(",");
        }
        if is_shardy {
            tokens.expect(")", "`[` or `)`")?;
        }
        Ok(tensors)
    }

    fn add(&mut self, name: &str) -> usize {
        self.factor(name).unwrap_or_else(|_| {
            self.factors.push((name.into(), None));
            self.rule.factors.push(Factor { size: 0, kind: FactorKind::Free, blocked: false });
            self.factors.len() - 1
        })
    }

    /// One of `k:add`, `k=8` and `reduction={k}`.
    fn property(&mut self, tokens: &mut Tokens) -> Result<(), DescribeError> {
        let word =
            tokens.take("a factor's kind or size, as in `k:add` or `k=8`", |word| letters(word).and(Some(word)))?;
        let factor = self.factor(word)?;
        if tokens.eat("=") {
            self.factors[factor].1 = Some(tokens.take("a size", |size| size.parse().ok())?);
            return Ok(());
        }
        tokens.expect(":", "`:` or `=`")?;
        self.rule.factors[factor].kind = tokens.take("`add` or `whole`", |kind| match kind {
            "add" => Some(SUMMED),
            "whole" => Some(FactorKind::Whole),
            _ => None,
        })?;
        Ok(())
    }

    /// The `={i, j}` after one of Shardy's kinds.
    fn set(&mut self, tokens: &mut Tokens, change: fn(&mut Factor)) -> Result<(), DescribeError> {
        tokens.expect("=", "`=`")?;
        tokens.expect("{", "`{`")?;
        while !tokens.eat("}") {
            let factor = self.factor(tokens.take("a factor or `}`", |word| letters(word).and(Some(word)))?)?;
            change(&mut self.rule.factors[factor]);
            tokens.eat(",");
        }
        Ok(())
    }
}

impl FromStr for RulePattern {
    type Err = DescribeError;

    fn from_str(text: &str) -> Result<Self, DescribeError> {
        let wrapped = text.trim().strip_prefix("#sdy.op_sharding_rule<").and_then(|text| text.strip_suffix('>'));
        let (tokens, is_shardy) = (&mut Tokens(wrapped.unwrap_or(text)), text.contains('['));
        let mut pattern = Self::default();
        pattern.rule.operands = pattern.side(tokens, is_shardy)?;
        tokens.expect("->", "a tensor such as `(m,k)`, or `->`,")?;
        pattern.rule.results = pattern.side(tokens, is_shardy)?;
        while !tokens.0.trim().is_empty() {
            if tokens.eat("reduction") {
                pattern.set(tokens, |factor| factor.kind = SUMMED)?;
            } else if tokens.eat("need_replication") {
                pattern.set(tokens, |factor| factor.kind = FactorKind::Whole)?;
            } else if tokens.eat("permutation") {
                pattern.set(tokens, |factor| factor.kind = FactorKind::Neighbours)?;
            } else if tokens.eat("blocked_propagation") {
                pattern.set(tokens, |factor| factor.blocked = true)?;
            } else if !["{", "}", ",", "custom"].into_iter().any(|filler| tokens.eat(filler)) {
                pattern.property(tokens)?;
            }
        }
        let rule = &pattern.rule;
        match (0..rule.factors.len()).find(|&at| rule.factors[at].kind == SUMMED && rule.in_results(at)) {
            Some(factor) => Err(DescribeError::SummedResult(pattern.factors[factor].0.clone())),
            None => Ok(pattern),
        }
    }
}

impl<'a> Tokens<'a> {
    /// What `read` makes of the next word, arrow or sign. If that is nothing, the token stays.
    fn next<T>(&mut self, read: impl FnOnce(&'a str) -> Option<T>) -> Result<T, &'a str> {
        let text = self.0.trim_start();
        let word = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len());
        let sign = if text.starts_with("->") { 2 } else { text.chars().next().map_or(0, char::len_utf8) };
        let (token, rest) = text.split_at(word.max(sign));
        read(token).inspect(|_| self.0 = rest).ok_or(token)
    }

    fn take<T>(&mut self, expected: &'static str, read: impl FnOnce(&'a str) -> Option<T>) -> Result<T, DescribeError> {
        self.next(read).map_err(|token| DescribeError::Syntax {
            expected,
            found: if token.is_empty() { "its end".into() } else { format!("`{token}`") },
        })
    }

    fn eat(&mut self, wanted: &str) -> bool {
        self.next(|token| (token == wanted).then_some(())).is_ok()
    }

    fn expect(&mut self, wanted: &str, expected: &'static str) -> Result<(), DescribeError> {
        self.take(expected, |token| (token == wanted).then_some(()))
    }
}

/// The factors in `word`, if it is nothing else. Each is a letter, which may have a number as in Shardy's `z_1`.
pub(super) fn letters(mut word: &str) -> Option<Vec<&str>> {
    let mut names = Vec::new();
    while names.is_empty() || !word.is_empty() {
        let rest = word.strip_prefix(|c: char| c.is_ascii_alphabetic())?;
        let rest =
            rest.strip_prefix('_').map_or(rest, |number| number.trim_start_matches(|c: char| c.is_ascii_digit()));
        names.push(&word[..word.len() - rest.len()]);
        word = rest;
    }
    Some(names)
}
