//! Plans as files. `docs/command-line.md` describes the format.

use std::io::{self, Write};

use flate2::{Crc, CrcWriter};
use serde::{Deserialize, Serialize};
use shardwright_cluster::Cluster;
use shardwright_graph::{Module, Packed};

use crate::search::Recipe;
use crate::{ModelStep, Options, RewriteSummary, SearchSummary, stages};

/// The start of a MessagePack array of four, and its first item. The version, the contents and the checksum follow.
pub(crate) const MAGIC: &[u8] = b"\x94\xb0shardwright plan";
/// Goes up whenever [`Contents`], or an IR type within it, changes.
const FORMAT: u32 = 13;
/// MessagePack's marker for 32 bits, so that the checksum is always the last four bytes.
const CHECKSUM_MARKER: u8 = 0xce;

/// All that a plan file holds.
#[derive(Debug)]
pub(crate) struct Saved {
    /// The name of the program that was planned.
    pub source: String,
    /// For a model, its `config.json` and the step that was built.
    pub model: Option<(String, ModelStep)>,
    pub options: Options,
    pub cluster: Cluster,
    /// The program as it was read, from which other options plan it again.
    pub input: Module,
    pub optimized: Module,
    pub partitioned: Module,
    pub rewriting: Option<RewriteSummary>,
    pub search: Option<SearchSummary>,
    pub recipe: Recipe,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    source: String,
    model: Option<(String, ModelStep)>,
    options: Options,
    /// As a cluster file, so that a plan does not change when a preset does.
    cluster: String,
    modules: Packed,
    rewriting: Option<RewriteSummary>,
    search: Option<SearchSummary>,
    recipe: Recipe,
}

impl Saved {
    /// The options in force: those `given`, over those of the `saved` plan if there is one.
    pub fn options_under(saved: Option<&Self>, given: &Options) -> Options {
        saved.map_or_else(|| given.clone(), |saved| given.over(&saved.options))
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut options = self.options.clone();
        options.model.schedule = options.model.schedule.as_deref().map(stages::self_contained).transpose()?;
        let contents = Contents {
            source: self.source.clone(),
            model: self.model.clone(),
            options,
            cluster: self.cluster.to_toml(),
            modules: Packed::new(&[&self.input, &self.optimized, &self.partitioned]),
            rewriting: self.rewriting.clone(),
            search: self.search.clone(),
            recipe: self.recipe,
        };
        let mut out = io::BufWriter::new(CrcWriter::new(out));
        out.write_all(MAGIC)?;
        rmp_serde::encode::write(&mut out, &FORMAT).map_err(write_error)?;
        rmp_serde::encode::write(&mut out, &contents).map_err(write_error)?;
        out.write_all(&[CHECKSUM_MARKER])?;
        out.flush()?;
        let checksum = out.get_ref().crc().sum();
        out.write_all(&checksum.to_be_bytes())?;
        out.flush()
    }

    /// Reads a file that starts with [`MAGIC`].
    pub fn read(file: &[u8]) -> io::Result<Self> {
        // The version comes first, so that a newer file is not called damaged.
        let mut rest = &file[MAGIC.len()..];
        let format: u32 = rmp_serde::from_read(&mut rest).map_err(damaged)?;
        if format != FORMAT {
            let remedy = if format > FORMAT { "upgrade Shardwright" } else { "plan the program again" };
            let why = format!("the plan has format {format}, and this version reads format {FORMAT}; {remedy}");
            return Err(io::Error::other(why));
        }
        if file.split_last_chunk().is_none_or(|(summed, &sum)| checksum(summed) != u32::from_be_bytes(sum)) {
            return Err(damaged("its checksum is wrong, so it was cut short or changed"));
        }
        let Contents { source, model, options, cluster, modules, rewriting, search, recipe } =
            rmp_serde::from_slice(rest).map_err(damaged)?;
        let cluster = Cluster::from_toml(&cluster).map_err(damaged)?;
        let modules = modules.unpack().map_err(damaged)?;
        let [input, optimized, partitioned] = modules.try_into().map_err(|_| damaged("it lacks a stage"))?;
        let stages = [&input, &optimized, &partitioned].map(|module| module.device_programs().is_some());
        if stages[1..] != [stages[0], true] || partitioned.mesh.devices() != optimized.mesh.devices() {
            return Err(damaged("its stages do not belong together"));
        }
        if partitioned.mesh.devices() != cluster.devices() {
            return Err(damaged("its mesh does not fit its cluster"));
        }
        shardwright_partitioner::check_channels(&partitioned).map_err(damaged)?;
        Ok(Self { source, model, options, cluster, input, optimized, partitioned, rewriting, search, recipe })
    }
}

/// Gives back the system's own error, which rmp-serde wraps in words that hide it.
fn write_error(error: rmp_serde::encode::Error) -> io::Error {
    match error {
        rmp_serde::encode::Error::InvalidValueWrite(cause) => cause.into(),
        other => io::Error::other(other),
    }
}

fn checksum(bytes: &[u8]) -> u32 {
    let mut crc = Crc::new();
    crc.update(bytes);
    crc.sum()
}

fn damaged(why: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("the plan is damaged: {why}"))
}

#[cfg(test)]
mod tests {
    use shardwright_graph::{generate, print};

    use super::*;
    use crate::{Program, Stage, compile, plan, save_plan};

    /// A generated program, and the file of its plan.
    fn generated(seed: u64) -> (Program, Vec<u8>) {
        let module = generate::program(seed, &generate::Options::default()).module;
        let (program, file) = (Program::new("generated", print(&module)), tempfile::NamedTempFile::new().unwrap());
        save_plan(&program, &Options::default(), file.path()).unwrap();
        (program, std::fs::read(file.path()).unwrap())
    }

    /// The text of each stage and the summary, or why there is none.
    fn outcome(program: &Program) -> Vec<Result<String, String>> {
        let stages = [Stage::Input, Stage::Optimized, Stage::Annotated, Stage::Partitioned, Stage::Regions];
        let texts = stages.into_iter().map(|stage| Ok(compile(program, stage, &Options::default())?.text));
        let summary = plan(program, &Options::default()).map(|plan| format!("{:?}", plan.summary));
        texts.chain([summary]).map(|text| text.map_err(|error| error.to_string())).collect()
    }

    #[test]
    fn generated_plans_come_back_the_same() {
        for seed in 0..40 {
            let (program, file) = generated(seed);
            let saved = Program::from_reader("saved", &file[..]).unwrap();
            assert_eq!(outcome(&saved), outcome(&program), "seed {seed}");
            let mut again = Vec::new();
            Saved::read(&file).unwrap().write(&mut again).unwrap();
            assert!(again == file, "seed {seed}");
        }
    }

    #[test]
    fn damage_is_refused_and_never_panics_even_under_a_right_checksum() {
        let mut random = fastrand::Rng::with_seed(0);
        for seed in 0..8 {
            let (_, file) = generated(seed);
            for _ in 0..60 {
                assert!(Saved::read(&file[..random.usize(MAGIC.len()..file.len())]).is_err());
                let (mut damaged, end) = (file.clone(), file.len() - size_of::<u32>());
                damaged[random.usize(MAGIC.len()..end)] ^= 1 << random.u8(..8);
                assert!(Saved::read(&damaged).is_err());
                let sum = checksum(&damaged[..end]);
                damaged[end..].copy_from_slice(&sum.to_be_bytes());
                _ = Program::from_reader("forged", &damaged[..]).map(|forged| outcome(&forged));
            }
        }
    }
}
