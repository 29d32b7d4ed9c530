//! `list`: the models, chips, pipeline schedules, rewrite rules, stages and backends that are built in.

use std::fmt;

use clap::ValueEnum;
use serde::{Serialize, Serializer};
use shardwright_cluster::{Chip, ChipKind, Topology};
use shardwright_graph::ElementType;
use shardwright_models::{BUILTINS, Builtin};
use shardwright_partitioner::pipeline::Schedule;
use shardwright_rewrite::{Rewrite, collective_rules, rules};

use crate::model::Model;
use crate::{Backend, Cause, Error, Stage, units};

/// What can be listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum, strum::Display)]
#[serde(rename_all = "lowercase")]
pub enum Topic {
    /// The models that can be planned by name
    Models,
    /// The chips of `--cluster`
    Chips,
    /// The pipeline schedules of `--schedule`
    Schedules,
    /// The rewrite rules
    Rules,
    /// The stages of `compile --emit`
    Stages,
    /// The backends of `run`
    Backends,
}

/// The entries of some topics. In JSON each topic is a key.
#[derive(Clone, Debug)]
pub struct Listing(pub Vec<(Topic, Vec<Entry>)>);

/// One model, chip, schedule, rule, stage or backend.
#[derive(Clone, Debug, Serialize)]
pub struct Entry {
    /// Its name.
    pub name: String,
    /// One line about it.
    pub description: String,
    /// All the figures of a chip.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chip: Option<Chip>,
}

/// Lists one topic, or all of them.
pub fn list(topic: Option<Topic>) -> Result<Listing, Error> {
    let topics = topic.as_ref().map_or(Topic::value_variants(), std::slice::from_ref);
    Ok(Listing(topics.iter().map(|&topic| Ok((topic, entries(topic)?))).collect::<Result<_, Cause>>()?))
}

fn entries(topic: Topic) -> Result<Vec<Entry>, Cause> {
    Ok(match topic {
        Topic::Models => BUILTINS.iter().map(model_entry).collect::<Result<_, _>>()?,
        Topic::Chips => Chip::names().map(|name| Chip::preset(name).map(chip_entry)).collect::<Result<_, _>>()?,
        Topic::Schedules => Schedule::names().map(schedule_entry).collect::<Result<_, _>>()?,
        Topic::Rules => rules().map(rule_entry).chain(collective_rules().map(collective_entry)).collect(),
        Topic::Stages => option_values::<Stage>(),
        Topic::Backends => option_values::<Backend>(),
    })
}

fn model_entry(&Builtin { name, json }: &Builtin) -> Result<Entry, Cause> {
    let model = Model::new(json.into()).map_err(|source| Cause::Load { name: name.into(), source })?;
    Ok(Entry { name: name.into(), description: model.to_string(), chip: None })
}

fn chip_entry(chip: Chip) -> Entry {
    let description = if chip.kind == ChipKind::Ideal {
        "A yardstick: only matrix FLOPs and bytes sent take time, and memory has no limit".into()
    } else {
        let flops = units::flops(chip.peak_flops(ElementType::BF16));
        let size = chip.memory.bytes.map_or("memory".into(), |bytes| units::bytes(bytes as f64));
        let bandwidth = units::bytes(chip.memory.bytes_per_second);
        let links = match chip.interconnect.topology {
            Topology::Torus(rank) => format!("{rank}D torus"),
            Topology::Switch => "switch".into(),
        };
        let devices = if chip.devices > 1 { format!("{} devices, each with ", chip.devices) } else { String::new() };
        format!("{devices}{flops}/s in bf16, {size} at {bandwidth}/s, {links}")
    };
    Entry { name: chip.name.clone(), description, chip: Some(chip) }
}

fn schedule_entry(name: &str) -> Result<Entry, Cause> {
    let schedule = Schedule::named(name).map_err(|source| Cause::Schedule { name: name.into(), source })?;
    Ok(Entry { name: name.into(), description: schedule.description, chip: None })
}

fn rule_entry(rule: &Rewrite) -> Entry {
    let description = format!("{}{}", rule.identity, if rule.needs_fast_math { " (with --fast-math)" } else { "" });
    Entry { name: rule.name.into(), description, chip: None }
}

fn collective_entry((name, identity): (&str, &str)) -> Entry {
    Entry { name: name.into(), description: format!("{identity} (after partitioning)"), chip: None }
}

fn option_values<T: ValueEnum>() -> Vec<Entry> {
    let values = T::value_variants().iter().filter_map(T::to_possible_value);
    let entry = |value: clap::builder::PossibleValue| Entry {
        name: value.get_name().into(),
        description: value.get_help().map(ToString::to_string).unwrap_or_default(),
        chip: None,
    };
    values.map(entry).collect()
}

impl Serialize for Listing {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(topic, entries)| (topic, entries)))
    }
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (at, (topic, entries)) in self.0.iter().enumerate() {
            writeln!(f, "{}{topic}", if at > 0 { "\n" } else { "" })?;
            let width = entries.iter().map(|entry| entry.name.len()).max().unwrap_or(0);
            entries.iter().try_for_each(|entry| writeln!(f, "  {:width$}  {}", entry.name, entry.description))?;
        }
        Ok(())
    }
}
