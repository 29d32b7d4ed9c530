//! Which layers stay in float. Each layer has a reason for that, or none.

use serde::Serialize;
use shardwright_rewrite::quantize::{Layer, Lifted, Scheme};
use wildmatch::WildMatch;

use super::{FloatProducts, QuantizeError, QuantizeOptions};
use crate::Cause;

/// A sensitive layer has this many times the median error, and so adds as much noise as sixteen usual layers.
const OUTLIER: f64 = 4.0;
/// No layer with less error than this is sensitive, however exact the others are.
const HARMLESS: f64 = 0.04;
const NAMES_SHOWN: usize = 8;

/// Why a layer stays in float.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    /// The options leave it out by name.
    #[strum(to_string = "excluded")]
    Excluded,
    /// Its error is far above that of the other layers.
    #[strum(to_string = "sensitive")]
    Sensitive,
    /// It is among the worst layers, with which the output error is over the limit.
    #[strum(to_string = "--max-error")]
    MaxError,
    /// The scheme cannot take it, for this reason.
    #[strum(to_string = "{0}")]
    #[serde(untagged)]
    Obstacle(&'static str),
}

/// The reasons that need no measurement.
pub(super) fn by_name(lifted: &Lifted, scheme: Scheme, asked: &QuantizeOptions) -> Result<Vec<Option<Reason>>, Cause> {
    let layers = lifted.layers();
    if layers.is_empty() {
        let unreached = FloatProducts::of(lifted).into_iter().next();
        return Err(unreached.map_or(QuantizeError::NoLayers, QuantizeError::Unreached).into());
    }
    let globs = |option, patterns: &[String]| {
        let glob = |pattern: &String| {
            let glob = WildMatch::new(pattern);
            if layers.iter().any(|layer| glob.matches(&layer.name)) {
                return Ok(glob);
            }
            let names = layers.iter().take(NAMES_SHOWN).map(|layer| layer.name.as_str());
            let names: Vec<_> = names.chain((layers.len() > NAMES_SHOWN).then_some("...")).collect();
            Err(QuantizeError::NoMatch { option, pattern: pattern.clone(), layers: names.join(", ") })
        };
        patterns.iter().map(glob).collect::<Result<Vec<_>, _>>()
    };
    let (include, exclude) = (globs("--include", &asked.include)?, globs("--exclude", &asked.exclude)?);
    let reason = |(index, layer): (usize, &Layer)| {
        let is_in = |globs: &[WildMatch]| globs.iter().any(|glob| glob.matches(&layer.name));
        if let Some(obstacle) = lifted.obstacle(scheme, index) {
            return Some(Reason::Obstacle(obstacle));
        }
        (is_in(&exclude) || !include.is_empty() && !is_in(&include)).then_some(Reason::Excluded)
    };
    Ok(layers.iter().enumerate().map(reason).collect())
}

pub(super) fn chosen(reasons: &[Option<Reason>]) -> Vec<bool> {
    reasons.iter().map(Option::is_none).collect()
}

/// Leaves in float the layers whose errors are outliers.
pub(super) fn spare_sensitive(reasons: &mut [Option<Reason>], errors: &[f64]) {
    let worst = worst_first(reasons, errors);
    let Some(&median) = worst.get(worst.len() / 2) else { return };
    let limit = (OUTLIER * errors[median]).clamp(HARMLESS, f64::MAX);
    worst.into_iter().filter(|&layer| errors[layer] > limit).for_each(|layer| reasons[layer] = Some(Reason::Sensitive));
}

/// Leaves the fewest of the worst layers in float for the output error to be within `limit`, and gives that error.
pub(super) fn meet_limit(
    reasons: &mut [Option<Reason>],
    errors: &[f64],
    limit: Option<f64>,
    measure: impl Fn(&[bool]) -> Result<f64, Cause>,
) -> Result<f64, Cause> {
    let worst = worst_first(reasons, errors);
    // Sparing `enough` layers is known to give `error`, and sparing fewer than `least` to give too much.
    let (mut least, mut enough, mut error, mut spared) = (0, worst.len(), 0.0, 0);
    while least < enough {
        let mut chosen = chosen(reasons);
        worst[..spared].iter().for_each(|&layer| chosen[layer] = false);
        match measure(&chosen)? {
            measured if limit.is_none_or(|limit| measured <= limit) => (enough, error) = (spared, measured),
            _ => least = spared + 1,
        }
        spared = least.midpoint(enough);
    }
    worst[..enough].iter().for_each(|&layer| reasons[layer] = Some(Reason::MaxError));
    Ok(error)
}

/// The layers that have no reason to stay in float.
fn worst_first(reasons: &[Option<Reason>], errors: &[f64]) -> Vec<usize> {
    let mut layers: Vec<_> = (0..reasons.len()).filter(|&layer| reasons[layer].is_none()).collect();
    layers.sort_by(|&a, &b| errors[b].total_cmp(&errors[a]));
    layers
}
