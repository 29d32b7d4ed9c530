//! The outer search for a model: classic strategies, recomputation, microbatches and pipelines, and each op's sharding.

use std::num::NonZeroUsize;

use num_integer::Integer;
use rayon::prelude::*;
use shardwright_cluster::Cluster;
use shardwright_graph::{Mesh, Module};
use shardwright_models::{self as models, Parallel, Remat, Step, StepOptions, divisors};

use super::estimate::Estimator;
use super::shortlist::{Choice, Guess, Rank, Shortlist};
use super::{Built, Model, ModelStep, RematChoice};
use crate::pipeline::Pipeline;
use crate::search::{self, Candidate, Contest, Enough, Need, Sharded};
use crate::unannotate::unannotate;
use crate::{Cause, Options, Strategy, target};

/// The most rounds of classic strategies, each of which learns from those before.
const ROUNDS: usize = 4;
/// On more devices there are half as many rounds, since a simulation may have to route the flows of all of them.
const MANY_DEVICES: usize = 4096;
/// How each of a round's strategies is picked.
const ROUND: [Rank; 4] = [Rank::Expectation, Rank::Expectation, Rank::Hope, Rank::Hope];
/// The most plans that are simulated only to be reported. A pipeline takes as long as ten others, since it is unrolled.
const ALTERNATIVES: usize = 2;
/// How often the cluster is doubled, when nothing fits, to find one that would do.
const MOST_DOUBLINGS: usize = 12;
const MOST_STAGES: usize = 32;
const MOST_INTERLEAVE: usize = 4;
/// Once a choice is expected to need less than this share of the memory, those that only save more are left out.
const ROOMY: f64 = 0.75;
/// A choice that is expected to need more than this many times the memory is left out, unless it needs the least.
pub(super) const HOPELESS: f64 = 1.3;

/// The step that the user asked for, with its strategy open.
#[derive(Clone, Copy)]
struct Problem<'a> {
    model: &'a Model,
    step: &'a StepOptions,
    cluster: &'a Cluster,
    options: &'a Options,
    default_chip: &'a str,
}

/// Whether each op's sharding is searched in a step that `is_annotated` or not. A strategy's annotations are complete,
/// so they are only propagated, unless the user gives the strategy and asks for more.
pub(crate) fn is_searched(is_annotated: bool, options: &Options) -> bool {
    let is_asked = options.strategy == Some(Strategy::Search) && options.model.parallel.is_some();
    !is_annotated || is_asked || (options.ignore_annotations && options.searches())
}

/// The best plan of `step`, or nothing if no classic strategy divides its sizes.
pub(super) fn search(
    model: &Model,
    step: &StepOptions,
    cluster: &Cluster,
    options: &Options,
    default_chip: &str,
) -> Result<Option<Built>, Cause> {
    let problem = Problem { model, step, cluster, options, default_chip };
    let (guesses, dropping): (Vec<_>, Vec<_>) =
        problem.guesses(false).into_iter().partition(|guess| problem.may_win(guess.choice.parallel));
    if guesses.is_empty() {
        return Ok(None);
    }
    let mut list = Shortlist::new(guesses, problem.memory_bytes());
    let mut contest = Contest::new(&options.watch);
    let tried = problem.run_classics(&mut contest, &mut list);

    let leader = contest.leader();
    let classic = leader.map(|(number, _)| list.choice(tried[number]).clone());
    let mut general = classic.as_ref().filter(|_| cluster.devices() > 1).map(|choice| problem.general(choice));
    let to_beat = leader.filter(|(_, best)| best.fits()).map(|(_, best)| best.step_seconds);
    if leader.is_some() {
        list.extend(dropping);
    }
    if leader.is_some() && (cluster.slices() > 1 || to_beat.is_none()) && !options.watch.is_stopped() {
        list.extend(problem.guesses(true));
    }
    for _ in 0..ALTERNATIVES {
        let next = list.take_fastest(to_beat.unwrap_or(f64::INFINITY), Rank::Expectation, |choice| {
            !problem.may_win(choice.parallel)
        });
        let skipped = usize::from(general.is_some());
        let candidates = general.take().into_iter().chain(next.map(|number| problem.classic(list.choice(number))));
        let outcomes = contest.run(candidates.collect());
        let Some((number, figures)) = next.and_then(|number| Some((number, outcomes[skipped]?))) else { break };
        if figures.fits() && to_beat.is_none_or(|seconds| figures.step_seconds < seconds) {
            break;
        }
        list.record(number, &figures);
    }

    let winner = contest.finish()?;
    let (module, step) = match (tried.get(winner.number), &classic) {
        (Some(&number), _) => model.step(&problem.step_for(list.choice(number)), options.mesh)?,
        (None, choice) => problem.bare(choice.as_ref().expect("only classic strategies run without a leader"))?,
    };
    let mut trial = winner.pipeline;
    trial.step = Some(step.clone());
    if let (Some(summary), Some((closest, figures))) = (&mut trial.search, classic.zip(leader.map(|(_, best)| best)))
        && contest.leader().is_some_and(|(_, best)| !best.fits())
    {
        summary.enough = problem.enough(&closest, figures.peak_memory_bytes);
    }
    Ok(Some(Built { module, step, trial: Some(trial) }))
}

impl<'a> Problem<'a> {
    /// Simulates the most promising strategies, and gives their numbers in `list` in the order of the contest.
    fn run_classics(self, contest: &mut Contest, list: &mut Shortlist) -> Vec<usize> {
        let mut tried = Vec::new();
        let rounds = if self.cluster.devices() > MANY_DEVICES { ROUNDS / 2 } else { ROUNDS };
        for round in 0..rounds {
            let best = contest.leader().map(|(_, best)| best);
            let to_beat = best.filter(|best| best.fits()).map(|best| best.step_seconds);
            let seconds = to_beat.unwrap_or(f64::INFINITY);
            // The strategy of `--strategy propagate` is always among them.
            let plain = list.take_fastest(seconds, Rank::Expectation, |choice| choice.parallel == self.step.parallel);
            let mut next = Vec::from_iter(plain);
            next.extend(ROUND[next.len()..].iter().filter_map(|&by| list.take_fastest(seconds, by, |_| true)));
            if to_beat.is_none() && (next.is_empty() || round + 1 == rounds) {
                next.extend(list.take_smallest(best.map_or(f64::INFINITY, |best| best.peak_memory_bytes as f64)));
            }
            let outcomes = contest.run(next.iter().map(|&number| self.classic(list.choice(number))).collect());
            for (&number, figures) in next.iter().zip(outcomes) {
                figures.inspect(|figures| list.record(number, figures));
            }
            tried.extend(next);
        }
        tried
    }

    /// Doubles the cluster until a choice is expected to fit. Estimates are scaled as that of the `closest` choice,
    /// which needs `peak_bytes`, would have to be.
    fn enough(self, closest: &Choice, peak_bytes: u64) -> Option<Enough> {
        if self.options.mesh.is_some() || self.cluster.is_mixed() || self.options.watch.is_stopped() {
            return None;
        }
        let step = self.step_for(closest);
        let costs = Estimator::new(&self.model.architecture).split(&step, self.cluster).costs(&step);
        let ratio = peak_bytes as f64 / costs.under(&step.remat, &step.offload, 1).bytes;
        search::grow(self.cluster, self.options, 2, MOST_DOUBLINGS, |larger, _| {
            let step = StepOptions { batch: self.options.model.batch.unwrap_or(larger.devices()), ..self.step.clone() };
            let problem = Problem { step: &step, cluster: larger, ..self };
            let mut guesses = problem.guesses(false);
            guesses.retain(|guess| problem.may_win(guess.choice.parallel));
            let least = guesses.iter().map(|guess| guess.estimate.bytes * ratio).reduce(f64::min)?;
            Some(Need { peak_bytes: least as u64, fits: least <= self.memory_bytes(), growth: Some(2) })
        })
    }

    /// The choices that the user's options allow, with or without stages.
    fn guesses(self, has_stages: bool) -> Vec<Guess> {
        let (model, step) = (&self.model.architecture, self.step);
        if has_stages && step.step != Step::Train {
            return Vec::new();
        }
        let experts = model.layers.iter().filter_map(|layer| layer.experts).fold(0, |all, each| each.count.gcd(&all));
        let (batch, devices) = (step.batch, self.cluster.devices());
        let pp = if has_stages { devices } else { 1 };
        let most = Parallel { dp: batch, pp, fsdp: batch, ep: experts.max(1), cp: step.seq, tp: model.attention.heads };
        let stages = if has_stages { 2..=MOST_STAGES.min(model.layers.len()) } else { 1..=1 };
        let mut all = Parallel::all(devices, most);
        all.retain(|&parallel| {
            stages.contains(&parallel.pp)
                && self.options.mesh.is_none_or(|mesh| parallel.lies_on(&mesh))
                && self.options.shard.iter().all(|pin| pin.suits(&self.options.mesh.unwrap_or(parallel.mesh())))
        });
        let estimator = Estimator::new(model);
        all.into_par_iter().flat_map_iter(|parallel| self.guesses_for(&estimator, parallel)).collect()
    }

    /// The microbatches and policies that are worth a thought under `parallel`, from the fastest to the smallest.
    fn guesses_for(self, estimator: &Estimator, parallel: Parallel) -> Vec<Guess> {
        let (model, limit) = (&self.model.architecture, self.memory_bytes());
        let mut step = StepOptions { parallel, ..self.step.clone() };
        if models::check(model, &step).is_err() {
            return Vec::new();
        }
        let (is_training, own) = (step.step == Step::Train, step.batch / parallel.batch_shards());
        let sizes: Vec<_> = match step.microbatch {
            Some(size) => vec![Some(size)],
            None if !is_training => vec![None],
            None => {
                let sizes = divisors(own).into_iter().rev().filter(|size| own / size >= parallel.pp);
                sizes.map(|size| Some(size).filter(|&size| size < own)).collect()
            }
        };
        let policies = match &self.options.model.remat {
            Some(RematChoice::Fixed(remat)) => vec![remat.clone()],
            _ if is_training => Remat::ladder(step.attention),
            _ => vec![Remat::None],
        };
        let deepest = if parallel.pp > 1 { MOST_INTERLEAVE.min(model.layers.len() / parallel.pp) } else { 1 };

        let (split, mut guesses) = (estimator.split(&step, self.cluster), Vec::new());
        for (at, &microbatch) in sizes.iter().enumerate() {
            step.microbatch = microbatch;
            let (costs, mut is_settled) = (split.costs(&step), false);
            for interleave in 1..=deepest {
                for (rung, remat) in policies.iter().enumerate() {
                    let estimate = costs.under(remat, &step.offload, interleave);
                    let is_least = parallel.pp == 1 && rung + 1 == policies.len() && (at == 0 || at + 1 == sizes.len());
                    if estimate.bytes <= HOPELESS * limit || is_least {
                        let choice = Choice { parallel, microbatch, remat: remat.clone(), interleave };
                        guesses.push(Guess::new(choice, step.microbatches(), estimate));
                    }
                    if estimate.bytes < ROOMY * limit {
                        // In a pipeline, smaller microbatches also shorten the bubble.
                        is_settled = rung == 0 && parallel.pp == 1;
                        break;
                    }
                }
            }
            if is_settled {
                break;
            }
        }
        guesses
    }

    /// Whether a plan under `parallel` is one SPMD module with the model's own results. Any other has to be asked for.
    fn may_win(self, parallel: Parallel) -> bool {
        parallel.pp == 1 && !self.drops_tokens(parallel)
    }

    fn drops_tokens(self, parallel: Parallel) -> bool {
        parallel.ep > 1 && StepOptions { parallel, ..self.step.clone() }.expert_capacity().is_some()
    }

    /// The step under `choice`, planned as its options plan it.
    fn classic(self, choice: &Choice) -> Candidate<'a> {
        let (step, mut options) = (self.step_for(choice), self.options.clone());
        options.model.parallel = Some(choice.parallel);
        options.model.microbatch = choice.microbatch;
        options.model.interleave = NonZeroUsize::new(choice.interleave);
        let label = match (choice.parallel.pp > 1, self.drops_tokens(choice.parallel)) {
            (true, true) => "pipeline that can drop tokens",
            (true, false) => "pipeline",
            (false, true) => "classic strategy that can drop tokens",
            (false, false) => "classic strategy",
        };
        let mut candidate = Candidate::new(label, move || {
            let (module, step) = self.model.step(&step, options.mesh)?;
            Sharded::propagated(Pipeline::start_from(module, Some(step), None, &options, self.default_chip)?.optimize())
        });
        candidate.may_win = self.may_win(choice.parallel);
        let strategy = if self.options.strategy.is_some() { " --strategy propagate" } else { "" };
        candidate.with_option(self.spell(choice) + strategy)
    }

    /// The step with the policy and the microbatches of `choice`, and a sharding searched for each op.
    fn general(self, choice: &Choice) -> Candidate<'a> {
        let mut option = self.spell(choice) + " --ignore-annotations";
        if let Some(mesh) = self.pinned_mesh(choice).filter(|_| self.options.mesh.is_none()) {
            option += &format!(" --mesh {}", target::describe(&mesh));
        }
        let choice = choice.clone();
        let candidate = Candidate::new("search", move || {
            let (module, step) = self.bare(&choice)?;
            Pipeline::start_from(module, Some(step), None, self.options, self.default_chip)?.optimize().searched()
        });
        candidate.with_option(option)
    }

    /// The step of `choice` without its annotations. Its loss and its experts keep the tiles that suit the cluster.
    fn bare(self, choice: &Choice) -> Result<(Module, ModelStep), Cause> {
        let (module, step) = self.model.step(&self.step_for(choice), None)?;
        let module = Module { mesh: self.pinned_mesh(choice).unwrap_or_default(), ..unannotate(&module) };
        Ok((module, ModelStep { parallel: None, ..step }))
    }

    /// The mesh that the user gave, or that the user's pins refer to.
    fn pinned_mesh(self, choice: &Choice) -> Option<Mesh> {
        self.options.mesh.or((!self.options.shard.is_empty()).then(|| choice.parallel.mesh()))
    }

    fn step_for(self, choice: &Choice) -> StepOptions {
        let Choice { parallel, microbatch, remat, .. } = choice.clone();
        StepOptions { parallel, microbatch, remat, ..self.step.clone() }
    }

    /// The options that turn the user's command into `choice`.
    fn spell(self, choice: &Choice) -> String {
        let given = &self.options.model;
        let has_policy = self.step.step == Step::Train && !matches!(given.remat, Some(RematChoice::Fixed(_)));
        let options = [
            Some(format!("--parallel {}", choice.parallel)),
            choice.microbatch.filter(|_| given.microbatch.is_none()).map(|size| format!("--microbatch {size}")),
            (choice.interleave > 1).then(|| format!("--interleave {}", choice.interleave)),
            has_policy.then(|| format!("--remat {}", choice.remat)),
        ];
        options.into_iter().flatten().collect::<Vec<_>>().join(" ")
    }

    fn memory_bytes(self) -> f64 {
        self.cluster.memory_bytes().map_or(f64::INFINITY, |bytes| bytes as f64)
    }
}
