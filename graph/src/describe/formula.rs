//! Costs as sums of products.

use std::str::FromStr;

use super::DescribeError;
use crate::Amount;

/// A sum of products of numbers and factors, such as `4*b*s*s*d/2 + 1e6`. A factor stands for its size in the tile.
#[derive(Clone, Debug, PartialEq)]
pub struct Formula(Vec<(f64, Vec<String>)>);

impl Formula {
    /// The names of its factors.
    pub fn factors(&self) -> impl Iterator<Item = &str> {
        self.0.iter().flat_map(|(_, names)| names).map(String::as_str)
    }

    /// The same with the `number` of each factor in place of its name.
    pub(super) fn amount(
        &self,
        number: impl Fn(&str) -> Result<usize, DescribeError>,
    ) -> Result<Amount, DescribeError> {
        let terms = self.0.iter().map(|(coefficient, names)| {
            Ok((*coefficient, names.iter().map(|name| number(name)).collect::<Result<_, _>>()?))
        });
        Ok(Amount::new(terms.collect::<Result<Vec<_>, _>>()?))
    }
}

impl From<f64> for Formula {
    fn from(number: f64) -> Self {
        Self(vec![(number, Vec::new())])
    }
}

impl FromStr for Formula {
    type Err = DescribeError;

    fn from_str(text: &str) -> Result<Self, DescribeError> {
        // The sign of an exponent, as in `1e+9`, does not end a term.
        let mut before = [' '; 2];
        let ends_term = |c: char| {
            let [digit, e] = before;
            before = [e, c];
            c == '+' && !(digit.is_ascii_digit() && matches!(e, 'e' | 'E'))
        };
        text.split(ends_term).map(product).collect::<Result<_, _>>().map(Self)
    }
}

fn product(text: &str) -> Result<(f64, Vec<String>), DescribeError> {
    let number = |text: &str| text.parse::<f64>().ok().filter(|number| number.is_finite() && *number >= 0.0);
    let (mut coefficient, mut names) = (1.0, Vec::new());
    for quotient in text.split('*') {
        let mut parts = quotient.split('/').map(str::trim);
        let atom = parts.next().unwrap_or_default();
        match number(atom) {
            Some(number) => coefficient *= number,
            None if super::notation::letters(atom).is_some_and(|names| names.len() == 1) => names.push(atom.into()),
            None => return Err(DescribeError::Atom(if atom.is_empty() { text.trim() } else { atom }.into())),
        }
        for divisor in parts {
            coefficient /= number(divisor).filter(|&it| it > 0.0).ok_or(DescribeError::Divisor(divisor.into()))?;
        }
    }
    Ok((coefficient, names))
}
