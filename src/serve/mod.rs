//! `serve`: prefill and decode of a model as one service, in a steady state of continuous batching.

mod batch;
mod service;

use std::collections::BTreeMap;

use clap::Args;
use rayon::prelude::*;
use shardwright_cluster::{ChipKind, Cluster};
use shardwright_models::{Parallel, Step};

use self::batch::greatest;
pub use self::service::{Phase, Service};
use crate::units::parse_seconds;
use crate::{Cause, Error, ModelOptions, Options, Program, Watch, open_cluster, plan};

const PROMPT: usize = 1024;
const GENERATE: usize = 256;
/// The most sequences that one replica of the model decodes at once.
const MOST_SEQUENCES: usize = 1 << 14;

/// The requests, and the limits on their latency. Each field is the command-line option of the same name.
#[derive(Args, Clone, Debug, Default, PartialEq)]
#[command(next_help_heading = "Serving")]
pub struct Workload {
    /// The tokens of a request's prompt [default: 1024]
    #[arg(long, value_name = "N")]
    pub prompt: Option<usize>,
    /// The tokens that a request generates [default: 256]
    #[arg(long, value_name = "N")]
    pub generate: Option<usize>,
    /// Prefill on a slice of its own, which sends each cache over the data-centre network [default: on --cluster]
    #[arg(long, value_name = "CLUSTER")]
    pub prefill_cluster: Option<String>,
    /// The strategy of that slice, as in --parallel [default: the fastest]
    #[arg(long, value_name = "KIND=N,...")]
    pub prefill_parallel: Option<Parallel>,
    /// The longest time for each token, as in `30ms`
    #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
    pub max_token_time: Option<f64>,
    /// The longest time to the first token
    #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
    pub max_first_token: Option<f64>,
}

struct Problem<'a> {
    program: &'a Program,
    workload: &'a Workload,
    prompt: usize,
    generate: usize,
    decode: Side,
    /// The slice of prefill, if it has its own.
    prefill: Option<Side>,
}

struct Side {
    options: Options,
    cluster: Cluster,
}

/// Plans the service with the most throughput that fits, within the limits of `workload`. `--batch` and `--parallel`
/// in `options` hold, and are otherwise chosen.
pub fn serve(program: &Program, workload: &Workload, options: &Options) -> Result<Service, Error> {
    let refuse = |option, only| Err(Cause::Inapplicable { option, only }.into());
    let Some(config) = program.model().map(|model| &model.json) else {
        return refuse("serve", "to a built-in model or a config.json");
    };
    if let Some(saved) = program.saved() {
        // A saved plan gives the model, its number formats and the cluster. Its sizes and strategy are those of one step.
        let merged = options.over(&saved.options);
        let ModelOptions { dtype, weight_dtype, cache_dtype, attention, .. } = merged.model;
        let model = ModelOptions { dtype, weight_dtype, cache_dtype, attention, ..options.model.clone() };
        let unplanned = Program::from_reader(program.name(), config.as_bytes())?;
        return serve(&unplanned, workload, &Options { model, strategy: options.strategy, ..merged });
    } else if options.model.step.is_some() || options.model.seq.is_some() || options.model.context.is_some() {
        return refuse("--step, --seq or --context", "to one step; size a service with --prompt and --generate");
    } else if workload.prefill_parallel.is_some() && workload.prefill_cluster.is_none() {
        return refuse("--prefill-parallel", "with --prefill-cluster; on one slice, both phases share --parallel");
    } else if options.cluster.is_none() {
        return refuse("serve", "with a --cluster");
    } else if [workload.prompt, workload.generate].contains(&Some(0)) {
        return refuse("serve", "with a --prompt and a --generate of at least 1");
    }
    let side = |options: Options| Ok::<_, Error>(Side { cluster: open_cluster(&options)?, options });
    let options = Options { watch: Watch::default(), ..options.clone() };
    let own_slice = |cluster: &String| {
        let model = ModelOptions { parallel: workload.prefill_parallel, ..options.model.clone() };
        side(Options { cluster: Some(cluster.clone()), slices: None, slow: Vec::new(), model, ..options.clone() })
    };
    let (prompt, generate) = (workload.prompt.unwrap_or(PROMPT), workload.generate.unwrap_or(GENERATE));
    let prefill = workload.prefill_cluster.as_ref().map(own_slice).transpose()?;
    let problem = Problem { program, workload, prompt, generate, prefill, decode: side(options.clone())? };

    let apart = problem.prefill.as_ref().map(|side| {
        let cost = |phase: &Phase| (phase.load().max(1.0), phase.step_seconds);
        best(side.strategies(true), |parallel| problem.prefill(side, parallel), cost)
    });
    let apart = apart.transpose()?;
    let cost =
        |it: &Service| (it.memory_load().max(1.0), problem.lateness(it).max(1.0), -it.tokens_per_second_per_chip);
    best(problem.decode.strategies(false), |parallel| problem.service(parallel, apart.as_ref()), cost)
}

/// The cheapest outcome of `strategies`, or the last one's error if none has any.
fn best<T: Send, C: PartialOrd>(
    strategies: Vec<Parallel>,
    plan: impl Fn(Parallel) -> Result<T, Error> + Sync + Send,
    cost: impl Fn(&T) -> C,
) -> Result<T, Error> {
    let outcomes: Vec<_> = strategies.into_par_iter().with_max_len(1).map(plan).collect();
    let better = |a, b| match (a, b) {
        (Ok(a), Ok(b)) => Ok(if cost(&b) < cost(&a) { b } else { a }),
        (Ok(only), Err(_)) => Ok(only),
        (Err(_), other) => other,
    };
    outcomes.into_iter().reduce(better).expect("there is always a strategy")
}

impl Side {
    /// The given strategy, or else those that keep each replica of the model within a slice.
    fn strategies(&self, splits_sequences: bool) -> Vec<Parallel> {
        // A large model needs several nodes of GPUs, and those are joined well enough.
        let slices = if self.cluster.chip().kind == ChipKind::Gpu { 1 } else { self.cluster.slices() };
        let (devices, slice) = (self.cluster.devices(), self.cluster.devices() / slices);
        let cp = if splits_sequences { slice } else { 1 };
        let mut all = Parallel::all(devices, Parallel { dp: devices, cp, tp: slice, ..Parallel::NONE });
        all.retain(|parallel| slice.is_multiple_of(parallel.cp * parallel.tp));
        all.reverse();
        self.options.model.parallel.map_or(all, |given| vec![given])
    }
}

impl Problem<'_> {
    fn phase(&self, side: &Side, model: ModelOptions) -> Result<Phase, Error> {
        let (batch, parallel) = (model.batch.unwrap_or(1), model.parallel.unwrap_or(Parallel::NONE));
        let plan = plan(self.program, &Options { model, ..side.options.clone() })?;
        let (summary, body) = (plan.summary, &plan.module.main().body);
        // The results are the logits, and then the cache.
        let cache_bytes: f64 = body.outputs().iter().skip(1).map(|&cache| body.ty(cache).bytes() as f64).sum();
        Ok(Phase {
            cluster: summary.cluster,
            parallel: parallel.to_string(),
            replicas: parallel.batch_shards(),
            batch,
            step_seconds: summary.step_seconds,
            peak_memory_bytes: summary.peak_memory_bytes,
            memory_limit_bytes: summary.memory_limit_bytes,
            busy: 0.0,
            argument_bytes: summary.memory.argument_bytes,
            cache_bytes: cache_bytes / batch as f64,
        })
    }

    /// One prompt for each replica.
    fn prefill(&self, side: &Side, parallel: Parallel) -> Result<Phase, Error> {
        let (batch, seq) = (Some(parallel.batch_shards()), Some(self.prompt));
        let given = side.options.model.clone();
        self.phase(side, ModelOptions { step: Some(Step::Prefill), batch, seq, parallel: Some(parallel), ..given })
    }

    /// The service under one strategy for decoding, at its best batch.
    fn service(&self, parallel: Parallel, apart: Option<&Phase>) -> Result<Service, Error> {
        let prefill = apart.cloned().map_or_else(|| self.prefill(&self.decode, parallel), Ok)?;
        let (shards, given, mut known) = (parallel.batch_shards(), &self.decode.options.model, BTreeMap::new());
        let mut at = |batch: usize| -> Result<Service, Error> {
            if let Some(service) = known.get(&batch) {
                return Ok(Service::clone(service));
            }
            // A cache has room for the whole request, and holds half of the generated tokens on average.
            let (seq, context) =
                (self.prompt.saturating_add(self.generate), self.prompt.saturating_add(self.generate / 2));
            let (step, parallel) = (Some(Step::Decode), Some(parallel));
            let model = ModelOptions {
                step,
                batch: Some(batch),
                seq: Some(seq),
                context: Some(context),
                parallel,
                ..given.clone()
            };
            let service = self.combine(prefill.clone(), self.phase(&self.decode, model)?);
            Ok(known.entry(batch).or_insert(service).clone())
        };
        let largest = greatest(MOST_SEQUENCES, |each| Ok(at(each * shards)?.memory_load()))?;
        let batch = match (given.batch, self.workload.max_token_time) {
            (Some(batch), _) => batch,
            (_, Some(limit)) => {
                greatest(largest.max(1), |each| Ok(at(each * shards)?.token_seconds / limit))?.max(1) * shards
            }
            _ => largest.max(1) * shards,
        };
        Ok(Service { largest_batch: largest * shards, ..at(batch)? })
    }

    fn combine(&self, mut prefill: Phase, mut decode: Phase) -> Service {
        // The time that a request takes of each phase's cluster. Prefill gives the first token.
        let steps = (self.generate - 1).max(1) as f64;
        let shares = [prefill.step_seconds / prefill.batch as f64, steps * decode.step_seconds / decode.batch as f64];
        let (mut chips, mut token_seconds, mut transfer_seconds) =
            (self.decode.cluster.chips(), decode.step_seconds, None);
        let period = match &self.prefill {
            Some(side) => {
                chips += side.cluster.chips();
                // Each device of a replica sends or receives its part of the cache.
                let ends = [(&side.cluster, prefill.replicas), (&self.decode.cluster, decode.replicas)];
                let [out, back] = ends.map(|(cluster, replicas)| {
                    let share = prefill.cache_bytes * replicas as f64 / cluster.devices() as f64;
                    let seconds = cluster.chip().interconnect.network.seconds(share as u64);
                    (seconds, seconds / replicas as f64)
                });
                transfer_seconds = Some(out.0.max(back.0));
                shares[0].max(shares[1]).max(out.1).max(back.1)
            }
            None => {
                token_seconds *= 1.0 + shares[0] / shares[1];
                // The caches of the batch stay while a prompt is read.
                prefill.peak_memory_bytes += decode.argument_bytes.saturating_sub(prefill.argument_bytes);
                shares[0] + shares[1]
            }
        };
        (prefill.busy, decode.busy) = (shares[0] / period, shares[1] / period);
        let mut service = Service {
            prompt: self.prompt,
            generate: self.generate,
            first_token_seconds: prefill.step_seconds + transfer_seconds.unwrap_or(0.0),
            token_seconds,
            requests_per_second: 1.0 / period,
            tokens_per_second_per_chip: self.generate as f64 / period / chips as f64,
            largest_batch: 0,
            fits: false,
            within_limits: false,
            transfer_seconds,
            prefill,
            decode,
        };
        (service.fits, service.within_limits) = (service.memory_load() <= 1.0, self.lateness(&service) <= 1.0);
        service
    }

    /// The greatest ratio of a time to its limit.
    fn lateness(&self, service: &Service) -> f64 {
        let ratio = |seconds: f64, limit: Option<f64>| limit.map_or(0.0, |limit| seconds / limit);
        let Workload { max_token_time, max_first_token, .. } = *self.workload;
        ratio(service.token_seconds, max_token_time).max(ratio(service.first_token_seconds, max_first_token))
    }
}
