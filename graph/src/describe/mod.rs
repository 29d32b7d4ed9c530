//! What a user says about a custom call: a factor rule and a cost, written without the sizes of any one call.

mod formula;
mod notation;
#[cfg(test)]
mod tests;

pub use formula::Formula;
pub use notation::RulePattern;

use crate::{CallCost, CustomCall, Intern, Type};

/// A factor rule and a cost for custom calls. The figures are those of a [`CallCost`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Description {
    /// How the call may be split. It takes the place of any rule that the program gives.
    pub rule: Option<RulePattern>,
    /// Two for each multiply-add on the matrix units.
    pub flops: Option<Formula>,
    /// Simple operations, each on one element.
    pub vector_ops: Option<Formula>,
    /// Operations such as `exp`.
    pub transcendentals: Option<Formula>,
    /// The bytes read and written. By default, those of the operands and results.
    pub bytes: Option<Formula>,
    /// The whole time, in place of the one that the other figures give.
    pub seconds: Option<Formula>,
}

/// Why a description cannot be read, or does not suit a call.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it all")]
pub enum DescribeError {
    #[error("expected {expected} in the rule, and found {found}")]
    Syntax { expected: &'static str, found: String },
    #[error("`{0}` is twice in one tensor of the rule; each letter is one factor")]
    Repeated(String),
    #[error("the rule has no factor `{0}`")]
    UnknownFactor(String),
    #[error("`{0}` is summed, so no result can have it")]
    SummedResult(String),
    #[error("`{0}` is no factor and no number of zero or more; write a sum of products, as in `2*m*k*n + 1e6`")]
    Atom(String),
    #[error("a formula can only be divided by a positive number, not by `{0}`")]
    Divisor(String),
    #[error("the cost names the factor `{0}`, but the call has no rule")]
    NoRule(String),
    #[error("the number of {what}s is {rule} in the rule, but {call} in the call")]
    Count { what: &'static str, rule: usize, call: usize },
    #[error("the rule gives {tensor} rank {rank}, but it is {ty}")]
    Rank { tensor: String, rank: usize, ty: Type },
    #[error("the rule has {factors} for dimension {dimension} of {tensor}, but that is {ty}")]
    Size { factors: String, dimension: usize, tensor: String, ty: Type },
    #[error("the call's types do not give the size of `{0}`; each letter is one factor, and `{0}=8` states a size")]
    UnknownSize(String),
}

impl Description {
    /// `call` with this rule and this cost, for `operands` and `results` of these types.
    pub fn apply(&self, call: &CustomCall, operands: &[Type], results: &[Type]) -> Result<CustomCall, DescribeError> {
        let added_rule = self.rule.as_ref().map(|rule| rule.fit(operands, results)).transpose()?;
        let number = |name: &str| match (&self.rule, call.rule) {
            (Some(rule), _) => rule.factor(name),
            (None, Some(own)) => (0..own.factors.len())
                .find(|&at| shardy_name(at) == name)
                .ok_or_else(|| DescribeError::UnknownFactor(name.into())),
            (None, None) => Err(DescribeError::NoRule(name.into())),
        };
        let amount = |formula: &Option<Formula>| formula.as_ref().map(|formula| formula.amount(number)).transpose();
        let cost = CallCost {
            flops: amount(&self.flops)?,
            vector_ops: amount(&self.vector_ops)?,
            transcendentals: amount(&self.transcendentals)?,
            bytes: amount(&self.bytes)?,
            seconds: amount(&self.seconds)?,
        };
        Ok(CustomCall { added_rule, cost: (cost != CallCost::default()).then(|| Intern::new(cost)), ..*call })
    }
}

/// What Shardy calls the factor with this `number`.
fn shardy_name(number: usize) -> String {
    ('i'..='z').nth(number).map_or_else(|| format!("z_{}", number - usize::from(b'z' - b'i')), String::from)
}
