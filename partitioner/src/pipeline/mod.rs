//! Pipelines: a step with a loop over microbatches, cut into stages that work on different microbatches at once.
//!
//! [`cut`] knows nothing of models. It lines up the loop's body from the first layer to the last, with each backward op
//! beside the forward op that it belongs to (`line`), and cuts that line into chunks (`balance`). The passes of each
//! chunk become launches (`body`), and so does the work before and after the loop (`outer`). The result is still a
//! sequential program that computes the same, but for the order of sums; a [`Schedule`] only says in which order each stage takes its share.

mod balance;
mod body;
mod launches;
mod line;
mod outer;
mod schedule;
mod sums;

pub use schedule::{Extent, Pass, Schedule, ScheduleError, Task};
use shardwright_graph::analysis::{counted_loop, has_exchange};
use shardwright_graph::{Axes, Axis, Function, Intern, Located, Mesh, Module, Op, Origin, Sharding, Target};

use crate::devices::{fix_partition_ids, repeat_groups};
use crate::split::{self, Order};

/// The mesh axis that numbers the stages.
const STAGES: &str = "pp";

/// Why a step cannot be cut into stages.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it all")]
pub enum CutError {
    #[error("the step has no loop over microbatches to cut into stages")]
    NoLoop,
    #[error(
        "the mesh axis `pp` is for the stages, but the program splits a tensor along it; give that axis another name"
    )]
    StagesSplit,
    #[error(
        "the forward pass has only {places} matrix products to share among {chunks} chunks; lower pp or --interleave"
    )]
    TooShallow { places: usize, chunks: usize },
    #[error("{0} has side effects, whose order a pipeline would not keep")]
    Effects(&'static str),
    #[error("{0} names devices by their ids, which only the first stage would have")]
    NamesDevices(&'static str),
    #[error("{0} needs a result of the microbatch before, so microbatches cannot overlap")]
    Recurrent(&'static str),
    #[error("the schedule does not suit this pipeline: {0}")]
    Schedule(ScheduleError),
}

/// `mesh` with an axis for the `stages`. Unless it has one, called `pp`, that is a new major axis. Its own axes keep their
/// digits, so annotations hold as they are.
pub fn staged_mesh(mesh: Mesh, stages: usize) -> Mesh {
    if stage_axis(mesh, stages).is_some() { mesh } else { mesh.repeated(STAGES, stages) }
}

/// Cuts an inlined step into `stages` times `interleave` chunks, and gives it with the order that `schedule` asks for.
///
/// The step's last counted loop runs over its microbatches, and holds the layers unrolled. The result's mesh is the
/// module's [`staged_mesh`].
pub fn cut(
    mut module: Module,
    stages: usize,
    interleave: usize,
    schedule: &Schedule,
) -> Result<(Module, Order), Located<CutError>> {
    let axes = stage_axis(module.mesh, stages).unwrap_or(Axis { stride: module.mesh.devices(), size: stages }).into();
    if splits_along(module.main(), axes) {
        return Err(Origin::default().error(CutError::StagesSplit));
    }
    let targets: Vec<_> = (0..stages).map(|index| Intern::new(Target { axes, index, on_host: false })).collect();
    if stage_axis(module.mesh, stages).is_none() {
        repeat_on_stages(&mut module, stages)?;
    }

    let main = &mut module.main_mut().body;
    main.remove_dead();
    let mut effects = Vec::new();
    main.walk(&mut |_, node| {
        if node.op.has_effects() && !matches!(node.op, Op::ShardingGroup(_)) {
            effects.push(node.origin.error(CutError::Effects(node.op.name())));
        }
    });
    effects.into_iter().next().map_or(Ok(()), Err)?;
    let found = main.nodes().rev().find_map(|(id, node)| Some((id, counted_loop(main, node)?)));
    let (id, counted) =
        found.filter(|(_, counted)| counted.trips > 0).ok_or(Origin::default().error(CutError::NoLoop))?;
    let origin = main[id].origin;
    let (microbatches, chunks) = (counted.trips as usize, stages.saturating_mul(interleave));

    let step = &mut main.regions_mut(id)[1];
    step.remove_dead();
    let line = line::Line::of(step, counted.counter)?;
    let chunk_at = balance::chunks(&line.costs, &line.crossing, chunks).map_err(|cause| origin.error(cause))?;
    let tasks = schedule.orders(Extent { stages, interleave, microbatches });
    let tasks = tasks.map_err(|cause| origin.error(CutError::Schedule(cause)))?;
    let staged = body::stage(step, &line, &chunk_at, &targets, schedule.has_weight_pass());

    // A pass with nothing to do has no launch, such as the first chunk's B, for which nobody waits.
    let launched = |task: &Task| {
        Some(split::Task { launch: staged.launches[task.chunk][task.pass as usize]?, iteration: task.microbatch })
    };
    let orders =
        targets.iter().zip(&tasks).map(|(target, tasks)| (**target, tasks.iter().filter_map(launched).collect()));
    let order = Order(orders.collect());
    *step = staged.region;
    *main = outer::stage(main, id, &staged.homes, &targets);
    Ok((module, order))
}

/// Gives each of the `stages` a copy of the module's mesh, on which its ops mean what they did.
fn repeat_on_stages(module: &mut Module, stages: usize) -> Result<(), Located<CutError>> {
    if has_exchange(&module.main().body) {
        return Err(Origin::default().error(CutError::NamesDevices("ragged_all_to_all")));
    }
    fix_partition_ids(module).map_err(|origin| origin.error(CutError::NamesDevices("partition_id")))?;
    let mesh = module.mesh;
    repeat_groups(&mut module.main_mut().body, mesh.devices(), stages);
    module.mesh = staged_mesh(mesh, stages);
    Ok(())
}

fn stage_axis(mesh: Mesh, stages: usize) -> Option<Axis> {
    mesh.axis(STAGES).filter(|axis| axis.size == stages)
}

/// Whether an annotation or a manual region of `main` uses any of `axes`.
fn splits_along(main: &Function, axes: Axes) -> bool {
    let overlaps = |used: Axes| used.without(axes) != used;
    let uses = |sharding: Option<Sharding>| sharding.is_some_and(|sharding| overlaps(sharding.layout.used_axes()));
    let mut found = main.arguments.iter().chain(&main.results).any(|port| uses(port.sharding));
    main.body.walk(&mut |region, node| {
        found |= node.results.iter().any(|result| uses(region[result].sharding));
        found |= matches!(node.op, Op::Manual(manual) if overlaps(manual.axes));
    });
    found
}

#[cfg(test)]
mod tests;
