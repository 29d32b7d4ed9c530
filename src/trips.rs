//! `--trips`: counts for the loops whose own count is not known.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use shardwright_graph::analysis::{trip_count, with_stated_trips};
use shardwright_graph::{Module, Op, Origin, Region};

use crate::places::{line, place};
use crate::{Cause, SyntaxError};

/// How often some loops are taken to run, as in `100`, `12=100` or `model.py:40=100`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trips {
    /// The loop's place as `uncosted` gives it, with or without its folders, or its line in the program's text.
    /// Without one, the count is for all loops that no other names.
    pub place: Option<String>,
    /// The runs of its body.
    pub count: u64,
}

impl FromStr for Trips {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        let (place, count) = text.rsplit_once('=').map_or((None, text), |(place, count)| (Some(place.trim()), count));
        let count = count.trim().parse::<u32>().map_err(|_| {
            SyntaxError("expected a count, or a loop's place and its count, as in `100` or `model.py:40=100`".into())
        })?;
        Ok(Self { place: place.map(String::from), count: count.into() })
    }
}

/// Gives each loop of an inlined `module` that has no count the one that `trips` has for it.
pub(crate) fn state(module: &mut Module, trips: &[Trips]) -> Result<(), Cause> {
    if trips.is_empty() {
        return Ok(());
    }
    let mut loops = Vec::new();
    state_in(&mut module.main_mut().body, trips, &mut loops);
    let mut names = trips.iter().filter_map(|it| it.place.as_ref());
    let Some(name) = names.find(|name| !loops.iter().any(|&origin| is_at(origin, name))) else { return Ok(()) };
    let places: indexmap::IndexSet<_> = loops.into_iter().map(place).collect();
    let others = if places.is_empty() { "none".into() } else { Vec::from_iter(places).join(", ") };
    Err(Cause::NoLoop { place: name.clone(), others })
}

fn state_in(region: &mut Region, trips: &[Trips], loops: &mut Vec<Origin>) {
    for id in Vec::from_iter(region.nodes().filter(|(_, node)| !node.regions.is_empty()).map(|(id, _)| id)) {
        region.regions_mut(id).iter_mut().for_each(|inner| state_in(inner, trips, loops));
        let node = &region[id];
        if node.op != Op::While || trip_count(region, node).is_some() {
            continue;
        }
        loops.push(node.origin);
        let named = trips.iter().rfind(|it| it.place.as_ref().is_some_and(|name| is_at(node.origin, name)));
        if let Some(trips) = named.or_else(|| trips.iter().rfind(|it| it.place.is_none())) {
            region.set_attributes(id, with_stated_trips(node.attributes, trips.count));
        }
    }
}

fn is_at(origin: Origin, name: &str) -> bool {
    let is_whole = |before: &str| before.is_empty() || before.ends_with(['/', '\\']);
    name.parse() == Ok(origin.line)
        || [place(origin), line(origin)].iter().any(|it| it.strip_suffix(name).is_some_and(is_whole))
}
