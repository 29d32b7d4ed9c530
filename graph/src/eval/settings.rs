//! The settings of ops whose attributes the IR keeps as text.

use super::ops::Site;
use crate::Attributes;

/// The text from the value of `key` on, where `key` is an attribute or an entry of one that is a dictionary.
pub fn text(site: &Site<'_>, key: &str) -> Option<&'static str> {
    text_in(site.attributes, key)
}

/// Like [`text`], for the `attributes` of any op.
pub fn text_in(attributes: Attributes, key: &str) -> Option<&'static str> {
    attributes.iter().find_map(|(name, text)| {
        let text = text.as_str();
        let entry =
            |(at, _): (usize, &str)| text[at + 1..].trim_start().strip_prefix(key)?.trim_start().strip_prefix('=');
        if name.as_str() == key {
            Some(text)
        } else {
            text.match_indices(['{', ',']).find_map(entry).map(str::trim_start)
        }
    })
}

pub fn number(site: &Site<'_>, key: &str) -> Option<f64> {
    text(site, key)?.split([':', ',', '}']).next()?.trim().parse().ok()
}

pub fn flag(site: &Site<'_>, key: &str) -> bool {
    text(site, key).is_some_and(|value| value.starts_with("true"))
}

/// LAPACK's options are letters, which the program holds as numbers.
pub fn has_letter(site: &Site<'_>, key: &str, letter: u8) -> bool {
    number(site, key) == Some(letter.into())
}

/// The error for an op whose types and settings, which the verifier does not know, make no sense.
pub fn malformed(site: &Site<'_>) -> super::EvalError {
    super::EvalError::Unsupported { op: site.op.name(), why: "its operands, results or settings are not as expected" }
}
