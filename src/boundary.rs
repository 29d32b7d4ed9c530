//! The shardings of a plan's arguments and results, in the terms that frameworks use.

use serde::Serialize;
use shardwright_backends::xla;
use shardwright_graph::{Layout, MemorySpace, Mesh, Port};
use shardwright_partitioner::propagate;

use crate::pipeline::Pipeline;
use crate::plan::DEFAULT_CHIP;
use crate::summary::as_object;
use crate::{Cause, Error, Options, Plan, Program, Strategy};

/// A plan's mesh, and how its arguments and results lie on it.
#[derive(Clone, Debug, Serialize)]
pub struct Boundary {
    /// The axes, major first. One of which a sharding uses a part is cut in two, as in `--emit partitioned`.
    #[serde(serialize_with = "as_object")]
    pub mesh: Vec<(String, usize)>,
    /// The id of the device at each position.
    pub device_ids: Vec<usize>,
    /// The arguments.
    pub arguments: Vec<PortSharding>,
    /// The results.
    pub results: Vec<PortSharding>,
}

/// How one argument or result is split.
#[derive(Clone, Debug, Serialize)]
pub struct PortSharding {
    /// The program's name for it.
    pub name: Option<String>,
    /// For each dimension, its axes, major first.
    pub axes: Vec<Vec<String>>,
    /// XLA's name for its memory, if that is the host's.
    pub memory_kind: Option<&'static str>,
}

impl Plan {
    /// The shardings of the arguments and results, if the plan is one program for every device.
    pub fn boundary(&self) -> Result<Boundary, Error> {
        let (mesh, main) = (xla::boundary_mesh(&self.module).map_err(Cause::from)?, self.module.main());
        let port = |port: &Port| PortSharding {
            name: port.name.map(|name| name.to_string()),
            axes: port.sharding.iter().flat_map(|it| names(&mesh, it.layout)).collect(),
            memory_kind: (port.placement.memory == MemorySpace::Host).then(|| port.memory_kind()),
        };
        Ok(Boundary {
            mesh: mesh.axes.iter().map(|&(name, size)| (name.to_string(), size)).collect(),
            device_ids: (0..mesh.devices()).map(|position| mesh.device_id(position)).collect(),
            arguments: main.arguments.iter().map(port).collect(),
            results: main.results.iter().map(port).collect(),
        })
    }

    /// The plan as StableHLO that XLA runs as it is, like `compile --emit partitioned`.
    pub fn partitioned(&self) -> Result<String, Error> {
        Ok(xla::export(&self.module).map_err(Cause::from)?)
    }

    /// The step time if only the [`boundary`](Self::boundary) is given to a framework, and propagation does the rest.
    /// `program` and `options` are those that the plan was made from. A model has no such time.
    pub fn propagated_seconds(&self, program: &Program, options: &Options) -> Result<Option<f64>, Error> {
        if self.summary.model.is_some() || !self.summary.regions.is_empty() {
            return Ok(None);
        }
        let time = || {
            let mesh =
                Some(Mesh { device_ids: <_>::default(), ..self.module.mesh }).filter(|_| options.replicas.is_none());
            let options = Options { strategy: Some(Strategy::Propagate), mesh, ..options.clone() };
            let mut pipeline = Pipeline::optimized(program, &options, DEFAULT_CHIP)?;
            let (main, planned) = (pipeline.module.main_mut(), self.module.main());
            let ports = main.arguments.iter_mut().chain(&mut main.results);
            ports
                .zip(planned.arguments.iter().chain(&planned.results))
                .for_each(|(port, it)| port.sharding = it.sharding);
            let shardings = propagate(&pipeline.module, &pipeline.cluster)?;
            Ok(Some(pipeline.try_out(shardings)?.1.step_seconds))
        };
        time().map_err(|cause: Cause| program.error(cause))
    }
}

fn names(mesh: &Mesh, layout: Layout) -> impl Iterator<Item = Vec<String>> {
    let named = |&axes| mesh.name_axes(axes).into_iter().flatten().map(|axis| axis.name.to_string()).collect();
    layout.dims().iter().map(named)
}
