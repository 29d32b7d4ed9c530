//! Strategies of a library user's own, as candidates in the contest.

use shardwright_cluster::Cluster;
use shardwright_graph::{self as graph, Layout, Mesh, Module, Value};

use super::{Candidate, Sharded};
use crate::Cause;
use crate::pipeline::Pipeline;

/// A way to choose shardings. What it proposes is completed by propagation, partitioned, checked and simulated.
pub trait Sharder: Send + Sync {
    /// What the summary calls its plan.
    fn name(&self) -> &str;

    /// Its shardings for an inlined `module`, or why it has none. It may be asked both before and after rewriting.
    fn propose(&self, module: &Module, cluster: &Cluster) -> Result<Proposal, String>;
}

/// What a [`Sharder`] decides.
#[derive(Clone, Debug)]
pub struct Proposal {
    /// A mesh of all the devices. It must be the module's own if the program or an option gives one.
    pub mesh: Mesh,
    /// Layouts on that mesh for values of the entry function's body. A value that has an annotation keeps it.
    pub layouts: Vec<(Value, Layout)>,
}

/// A candidate for each strategy in the options of `base`.
pub(super) fn candidates<'a>(base: &'a Pipeline) -> Vec<Candidate<'a>> {
    let strategies = base.options.extensions.strategies.iter();
    let candidates = strategies.map(|sharder| {
        Candidate::new(sharder.name(), move || {
            let annotated = sharder.propose(&base.module, &base.cluster).and_then(|it| annotate(base, it));
            Sharded::propagated(annotated.map_err(|why| Cause::Sharder { name: sharder.name().into(), why })?)
        })
    });
    candidates.collect()
}

fn annotate(base: &Pipeline, Proposal { mesh, layouts }: Proposal) -> Result<Pipeline<'static>, String> {
    let own = base.module.mesh;
    if mesh.devices() != own.devices() {
        return Err(format!("its mesh has {} devices, and the plan has {}", mesh.devices(), own.devices()));
    } else if mesh.axes != own.axes && !base.is_mesh_open {
        return Err(format!("its mesh is not the one that is given, {}", crate::target::describe(&own)));
    }
    let mut pipeline = if mesh.axes == own.axes { base.fork() } else { base.fork().on_mesh(mesh) };
    let main = pipeline.module.main_mut();
    for (value, layout) in layouts {
        if value.as_u32() as usize >= main.body.value_bound() {
            return Err(format!("the entry function has no value {value}"));
        }
        match main.body.parameter_number(value) {
            Some(number) => _ = main.arguments[number].sharding.get_or_insert(layout.closed()),
            None => main.body.set_sharding(value, main.body[value].sharding.or(Some(layout.closed()))),
        }
    }
    graph::verify(&pipeline.module).map_err(|error| error.cause.to_string())?;
    Ok(pipeline)
}
