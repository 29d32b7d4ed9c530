//! `--parallel pp=N`, `--microbatch`, `--interleave` and `--schedule`: a step as a pipeline.

use std::{fs, io};

use shardwright_graph::{Function, Module, Origin};
use shardwright_partitioner::Order;
use shardwright_partitioner::pipeline::{self, Schedule};
use shardwright_rewrite as rewrite;

use crate::pin::{describe_arguments, matching};
use crate::{Cause, ModelOptions, Options};

/// Unrolls the layers of an inlined step and cuts it into the stages that `options` ask for, if any. A model's step
/// `has_microbatches` from the start; any other gets them here.
pub(crate) fn cut(mut module: Module, options: &Options, has_microbatches: bool) -> Result<(Module, Order), Cause> {
    let (patterns, options) = (&options.batch_arguments, &options.model);
    let (stages, schedule) = (options.stages(), schedule(options)?);
    let examples = options.examples_in_microbatch().filter(|_| !has_microbatches);
    // Which arguments are updated shows best while the stacks are whole.
    let arguments = examples.map(|_| batch_arguments(module.main(), patterns)).transpose()?;
    if schedule.is_some() {
        module = rewrite::unroll_layers(&module);
    }
    if let Some((examples, arguments)) = examples.zip(arguments) {
        split_batch(module.main_mut(), &arguments, examples, schedule.is_some())?;
    } else if !patterns.is_empty() {
        let only = "to StableHLO with --microbatch or --parallel pp=N";
        return Err(Cause::Inapplicable { option: "--batch-arguments", only });
    }
    match schedule {
        Some(schedule) => Ok(pipeline::cut(module, stages, options.groups(), &schedule)?),
        None => Ok((module, Order::default())),
    }
}

/// The schedule of the pipeline, if there is one.
pub(crate) fn schedule(options: &ModelOptions) -> Result<Option<Schedule>, Cause> {
    if options.stages() == 1 {
        let option =
            options.schedule.as_ref().map(|_| "--schedule").or((options.groups() > 1).then_some("--interleave"));
        let refuse = |option| Err(Cause::Inapplicable { option, only: "to a pipeline; give --parallel pp=N" });
        return option.map_or(Ok(None), refuse);
    }
    let given = options.schedule.as_deref().unwrap_or(if options.groups() > 1 { "interleaved" } else { "1f1b" });
    let name = if is_text(given) { "of the saved plan" } else { given.trim() };
    let schedule = self_contained(given).map_err(|source| Cause::Load { name: name.into(), source })?;
    let schedule = if is_text(&schedule) { Schedule::from_toml(&schedule) } else { Schedule::named(name) };
    schedule.map(Some).map_err(|source| Cause::Schedule { name: name.into(), source })
}

/// A value of `--schedule` that needs no file: a file's text takes the place of its name.
pub(crate) fn self_contained(schedule: &str) -> io::Result<String> {
    let is_file = !is_text(schedule) && schedule.trim().to_ascii_lowercase().ends_with(".toml");
    if is_file { Ok(fs::read_to_string(schedule.trim())? + "\n") } else { Ok(schedule.into()) }
}

fn is_text(schedule: &str) -> bool {
    schedule.ends_with('\n')
}

/// The arguments that match any of `patterns`; with none, those that look like a batch.
fn batch_arguments(main: &Function, patterns: &[String]) -> Result<Vec<usize>, Cause> {
    if patterns.is_empty() {
        return rewrite::batch_arguments(&main.body).map_err(Cause::UnknownBatch);
    }
    let named = |pattern: &String| match matching(pattern, main) {
        matches if matches.is_empty() => {
            Err(Cause::NoBatchArgument { pattern: pattern.clone(), arguments: describe_arguments(main) })
        }
        matches => Ok(matches),
    };
    Ok(patterns.iter().map(named).collect::<Result<Vec<_>, _>>()?.concat())
}

/// The size of the batch in `arguments`, and the number of shards that their annotations split it into.
pub(crate) fn batch(main: &Function, arguments: &[usize]) -> Result<(usize, usize), Cause> {
    let batch = rewrite::batch_size(&main.body, arguments).map_err(|cause| Origin::default().error(cause))?;
    let shardings = arguments.iter().filter_map(|&at| main.arguments[at].sharding);
    Ok((batch, shardings.map(|sharding| sharding.layout.dims()[0].size()).max().unwrap_or(1)))
}

/// Makes `main` a loop over microbatches with this many `examples` in each shard of the batch. One microbatch needs
/// the loop only if it `is_pipeline`.
fn split_batch(main: &mut Function, arguments: &[usize], examples: usize, is_pipeline: bool) -> Result<(), Cause> {
    let (batch, shards) = batch(main, arguments)?;
    let each = examples.saturating_mul(shards);
    if each == 0 || !batch.is_multiple_of(each) {
        return Err(Cause::Microbatch { batch, examples, shards });
    }
    if batch > each || is_pipeline {
        main.body = rewrite::split_batch(&main.body, arguments, batch / each)?;
    }
    Ok(())
}
