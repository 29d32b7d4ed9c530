//! Sizes with units, and the ranges that a cluster file's numbers must lie in. Checking a number while it is
//! deserialized is what gives the error its line.

use std::fmt;

use serde::de::{Deserialize, Deserializer, Error, Visitor};

use crate::ClusterError;

/// Reads a positive size such as `80GiB`, `1.5 TB`, `16e9` or `4096`. Case does not matter.
pub fn parse_bytes(text: &str) -> Result<u64, ClusterError> {
    let lower = text.trim().to_ascii_lowercase().replace('_', "");
    let number = lower.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = &lower[number.len()..];
    let scale = |base: u64, units: [&str; 5]| (0..).zip(units).find(|&(_, u)| u == unit).map(|(n, _)| base.pow(n));
    let scale = scale(1000, ["", "kb", "mb", "gb", "tb"]).or_else(|| scale(1024, ["b", "kib", "mib", "gib", "tib"]));
    let bytes = scale.zip(number.trim().parse::<f64>().ok()).map(|(scale, number)| (number * scale as f64).round());
    match bytes {
        Some(bytes) if (1.0..i64::MAX as f64).contains(&bytes) => Ok(bytes as u64),
        _ => Err(ClusterError::BadSize(text.into())),
    }
}

pub(crate) fn size<'de, D: Deserializer<'de>>(input: D) -> Result<u64, D::Error> {
    input.deserialize_any(SizeVisitor)
}

pub(crate) fn some_size<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    size(input).map(Some)
}

pub(crate) fn count<'de, D: Deserializer<'de>>(input: D) -> Result<usize, D::Error> {
    checked(input, "a count from 1 to 65536", |count| (1..=1 << 16).contains(count))
}

pub(crate) fn some_count<'de, D: Deserializer<'de>>(input: D) -> Result<Option<usize>, D::Error> {
    count(input).map(Some)
}

pub(crate) fn torus_rank<'de, D: Deserializer<'de>>(input: D) -> Result<usize, D::Error> {
    checked(input, "1, 2 or 3 dimensions", |rank| (1..=3).contains(rank))
}

pub(crate) fn positive<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    // Beyond these, times overflow.
    checked(input, "a positive number, from 1e-9 to 1e30", |number| (1e-9..=1e30).contains(number))
}

pub(crate) fn at_least_one<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    checked(input, "a ratio from 1 to 1000", |ratio| (1.0..=1000.0).contains(ratio))
}

pub(crate) fn seconds<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    checked(input, "seconds, from 0 to 1", |seconds| (0.0..=1.0).contains(seconds))
}

pub(crate) fn fraction<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    checked(input, "a fraction above 0 and at most 1", |fraction| (1e-9..=1.0).contains(fraction))
}

pub(crate) fn some_fraction<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    fraction(input).map(Some)
}

fn checked<'de, D, T>(input: D, expected: &str, is_valid: impl Fn(&T) -> bool) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + fmt::Display,
{
    let value = T::deserialize(input)?;
    if is_valid(&value) { Ok(value) } else { Err(Error::custom(format!("expected {expected}, found {value}"))) }
}

struct SizeVisitor;

impl Visitor<'_> for SizeVisitor {
    type Value = u64;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a whole number of bytes, or a size such as \"80GiB\"")
    }

    fn visit_i64<E: Error>(self, bytes: i64) -> Result<u64, E> {
        self.visit_str(&bytes.to_string())
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<u64, E> {
        parse_bytes(text).map_err(E::custom)
    }
}
