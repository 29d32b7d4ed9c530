//! The contest for one program: the search's best few, beside propagation and the classic strategies.

use shardwright_graph::{Layout, MemorySpace, Mesh, Module, Op};
use shardwright_partitioner::{Found, Limits, Search};

use super::classic::Classic;
use super::contest::Winner;
use super::roles::{Usage, batch_of};
use super::{Candidate, Contest, Estimate, Figures, Progress, Recipe, Sharded, sharder, variants};
use crate::Cause;
use crate::pipeline::Pipeline;
use crate::unannotate::needs_mesh;

/// The ops that are partitioned and simulated for the search's own candidates in the first round, which sets their number.
const SIMULATED_OPS: usize = 200_000;
const MOST_CANDIDATES: usize = 6;
/// A mesh whose estimate is this many times the best is not simulated: no overlap makes up for that.
const HOPELESS: f64 = 2.0;
/// How often a mesh is searched again because its plan needs more memory than was estimated.
const RETRIES: usize = 2;
/// The part of the tightened limit that a retry may use, since the next plan's estimate errs a little differently.
const RETRY_MARGIN: f64 = 0.98;

/// A result of the search that was entered in the contest.
struct Entered {
    number: usize,
    found: Found,
    figures: Option<Figures>,
}

/// The best plan of an optimized program.
pub(crate) fn search(base: &Pipeline) -> Result<Pipeline<'static>, Cause> {
    let mut contest = Contest::new(&base.options.watch);
    let proposed = sharder::candidates(base);
    if !proposed.is_empty() && !base.options.searches() {
        contest.run(proposed);
        return Ok(contest.finish()?.pipeline);
    }
    let entered = compete(base, &Search::new(&base.module)?, &mut contest);
    let first_variant = contest.len();
    if !proposed.is_empty() {
        contest.run(proposed);
    }
    variants::compete(base, &mut contest);
    let Winner { number, mut pipeline } = contest.finish()?;
    if number >= first_variant {
        return Ok(pipeline);
    }
    let sizes = |mesh: Mesh| mesh.axes.iter().map(|&(_, size)| size).collect::<Vec<_>>();
    let is_on_mesh = |entry: &&Entered| sizes(entry.found.mesh) == sizes(pipeline.module.mesh);
    let own = entered.iter().find(|entry| entry.number == number);
    let nearest = own.or(entered.iter().rfind(is_on_mesh)).or(entered.first());
    if let Some(summary) = &mut pipeline.search {
        summary.estimate = nearest.map(|entry| estimate(&entry.found));
    }
    if let Some(partitioned) = pipeline.partitioned().filter(|_| base.is_mesh_open) {
        let named = Usage::of(partitioned, &batch_of(base.module.main())).named_mesh();
        pipeline.rename_axes(named);
    }
    Ok(pipeline)
}

/// Runs all rounds, and gives the search's own entries.
fn compete(base: &Pipeline, search: &Search, contest: &mut Contest) -> Vec<Entered> {
    let watch = &base.options.watch;
    let limits = |memory_bytes| Limits { memory_bytes, stop: &watch.stop };
    let memory = base.cluster.memory_bytes();
    let found = match base.is_mesh_open {
        true => shortlist(search.over_meshes(&base.cluster, limits(memory)), base.module.op_count()),
        false => vec![search.on_mesh(base.module.mesh, &base.cluster, limits(memory))],
    };
    let others = baselines(base, contest);
    let mut entered = enter(base, search, (found, memory), others, contest);

    // The search's first choice may need more memory than it thought.
    let (mut latest, mut limit) = (0, memory.unwrap_or(0));
    for _ in 0..RETRIES {
        let Some(Entered { found, figures: Some(figures), .. }) = entered.get(latest) else { break };
        // Less memory costs time, so nothing is to be gained if a plan that fits is as fast already.
        let is_beaten =
            contest.leader().is_some_and(|(_, best)| best.fits() && best.step_seconds <= figures.step_seconds);
        if figures.fits() || !found.fits || is_beaten || watch.is_stopped() {
            break;
        }
        let share = 1.0 - figures.excess_bytes as f64 / figures.peak_memory_bytes as f64;
        limit = limit.min((found.peak_bytes as f64 * share * RETRY_MARGIN) as u64);
        watch.tell(Progress::Solving);
        let again = search.on_mesh(found.mesh, &found.cluster, limits(Some(limit)));
        if again.peak_bytes >= found.peak_bytes {
            break;
        }
        latest = entered.len();
        entered.extend(enter(base, search, (vec![again], Some(limit)), Vec::new(), contest));
    }
    entered
}

/// The results that are worth simulating, of those `found`, best first, for a program of so many `ops`.
fn shortlist(mut found: Vec<Found>, ops: usize) -> Vec<Found> {
    let Some((best, fits)) = found.first().map(|best| (best.seconds, best.fits)) else { return found };
    found.retain(|other| !fits || (other.fits && other.seconds <= best * HOPELESS));
    // Meshes that only cut one plan's axes differently have the same figures.
    found.dedup_by_key(|found| (found.seconds, found.peak_bytes));
    found.truncate((SIMULATED_OPS / ops.max(1)).clamp(1, MOST_CANDIDATES));
    found
}

/// Runs a round of what was `found` within `memory`, and of the `others`.
fn enter(
    base: &Pipeline,
    search: &Search,
    (found, memory): (Vec<Found>, Option<u64>),
    others: Vec<Candidate>,
    contest: &mut Contest,
) -> Vec<Entered> {
    let candidates = found.iter().map(|found| {
        Candidate::new("search", move || {
            let mut pipeline = base.fork();
            pipeline.recipe = Recipe::Search(memory);
            pipeline.module.mesh.axes = found.mesh.axes;
            pipeline.cluster = found.cluster.clone().with_device_order(pipeline.module.mesh.device_ids);
            Ok(Sharded { pipeline, shardings: search.shardings(found) })
        })
    });
    let first = contest.len();
    let figures = contest.run(candidates.chain(others).collect());
    (first..).zip(found).zip(figures).map(|((number, found), figures)| Entered { number, found, figures }).collect()
}

/// Plain propagation and, for a program with nothing pinned, the classic strategies. Those whose arguments alone take
/// more than the memory lose at once.
fn baselines<'a>(base: &'a Pipeline, contest: &mut Contest) -> Vec<Candidate<'a>> {
    let propagation = Candidate::new("propagation", || Sharded::propagated(base.fork()));
    let propagation = propagation.with_option("--strategy propagate");
    if !is_bare(&base.module) {
        return vec![propagation];
    }
    let main = base.module.main();
    let whole = main.body.types(main.body.parameters()).iter().map(|ty| Layout::replicated(ty.rank())).collect();
    let mut all = vec![(propagation, whole)];
    for classic in Classic::ALL.into_iter().filter(|_| !batch_of(main).is_empty()) {
        let make = move || {
            let mut pipeline =
                if base.is_mesh_open { base.fork().on_mesh(classic.mesh(&base.cluster)) } else { base.fork() };
            pipeline.recipe = Recipe::Classic(classic);
            Ok(Sharded { shardings: pipeline.recipe.follow(&mut pipeline)?, pipeline })
        };
        all.push((Candidate::new(classic.label(), make), classic.layouts(main, &base.cluster)));
    }
    let viable = all.into_iter().filter_map(|(candidate, layouts): (_, Vec<Layout>)| {
        let tiles = main.body.parameters().iter().zip(&main.arguments).zip(layouts);
        let held = tiles.filter(|((_, port), _)| port.placement.memory == MemorySpace::default());
        let bytes = held.map(|((&value, _), layout)| layout.tile_type(main.body.ty(value)).bytes());
        match bytes.fold(0, u64::saturating_add).checked_sub(base.cluster.memory_bytes().unwrap_or(u64::MAX)) {
            Some(excess @ 1..) => contest.dismiss(candidate, excess),
            _ => return Some(candidate),
        }
        None
    });
    viable.collect()
}

/// Whether nothing in `module` says how a value is split or where it is.
pub(super) fn is_bare(module: &Module) -> bool {
    let main = module.main();
    let mut is_bare = main.arguments.iter().chain(&main.results).all(|port| port.sharding.is_none());
    main.body.walk(&mut |region, node| {
        is_bare &= !needs_mesh(&node.op) && !matches!(node.op, Op::Launch(_));
        is_bare &= node.results.iter().all(|result| region[result].sharding.is_none());
    });
    is_bare
}

fn estimate(found: &Found) -> Estimate {
    Estimate { seconds: found.seconds, lower_bound_seconds: found.lower_bound, peak_memory_bytes: found.peak_bytes }
}
