//! Settles the mesh and the cluster from the program and the options.

use std::fs;

use shardwright_cluster::{Chip, Cluster};
use shardwright_graph::eval::renumber_devices;
use shardwright_graph::{Mesh, Module, Name, Origin};
use shardwright_partitioner::fix_partition_ids;
use shardwright_partitioner::pipeline::staged_mesh;

use crate::plan::DEFAULT_CHIP;
use crate::{Cause, Error, Options};

/// The one axis of a mesh that neither the program nor the user gave.
const DEFAULT_AXIS: &str = "devices";

/// The cluster that `options` name. [`Cluster::to_toml`] makes a file of it, which `--cluster` takes.
pub fn open_cluster(options: &Options) -> Result<Cluster, Error> {
    Ok(cluster(options, DEFAULT_CHIP, 1, None)?)
}

/// The mesh to split over and the cluster that holds it, with one copy of the mesh for each of `replicas` or each stage.
///
/// `own` is the mesh that the module's annotations refer to, and `default_chip` serves when no cluster is named. `known` is
/// the cluster that the options name, if it need not be looked up.
pub(crate) fn settle(
    own: Mesh,
    replicas: usize,
    options: &Options,
    default_chip: &str,
    known: Option<&Cluster>,
) -> Result<(Mesh, Cluster), Cause> {
    // On one device no annotation says anything, so any mesh can take the place of such a one.
    let is_bound = own.devices() > 1;
    let mesh = match options.mesh {
        Some(given) if !is_bound => given,
        Some(given) if !real_axes(&given).eq(real_axes(&own)) => {
            let remedy = if options.ignore_annotations {
                "the program's manual regions and collectives are written for that mesh"
            } else {
                "add --ignore-annotations to replace it"
            };
            return Err(Cause::OtherMesh { given: describe(&given), own: describe(&own), remedy });
        }
        _ => own,
    };

    let stages = options.model.stages();
    if stages > 1 && replicas > 1 {
        return Err(Cause::Inapplicable { option: "pp in --parallel", only: "to a program without replicas" });
    }
    let whole = staged_mesh(mesh.with_replicas(replicas), stages.min(usize::MAX / mesh.devices()));
    let cluster = cluster(options, default_chip, whole.devices(), known)?;
    if whole.devices() == cluster.devices() {
        Ok((mesh, cluster.arranged_for(&whole)))
    } else if !cluster.devices().is_multiple_of(replicas) {
        Err(mismatch(&whole, &cluster, "every replica needs the same number, so change --cluster or --replicas"))
    } else if stages > 1 && (is_bound || options.mesh.is_some() || !cluster.devices().is_multiple_of(stages)) {
        Err(mismatch(&whole, &cluster, "each stage takes the program's whole mesh, so change --cluster or pp"))
    } else if !is_bound && options.mesh.is_none() {
        let mesh = Mesh::new([(DEFAULT_AXIS, cluster.devices() / (replicas * stages))]);
        Ok((mesh, cluster.arranged_for(&staged_mesh(mesh.with_replicas(replicas), stages))))
    } else if is_bound && !options.ignore_annotations {
        Err(mismatch(&whole, &cluster, "change --cluster, or give --ignore-annotations and another --mesh"))
    } else {
        Err(mismatch(&whole, &cluster, if is_bound { "change --cluster" } else { "change --cluster or --mesh" }))
    }
}

/// Puts the device `ids[p]` at each position `p` of the module's mesh, if there are any `ids`. Its results stay the same.
pub(crate) fn assign(module: &mut Module, ids: &[usize]) -> Result<(), Cause> {
    let devices = module.mesh.devices();
    if ids.is_empty() {
        return Ok(());
    } else if ids.len() != devices {
        return Err(Cause::Devices(format!("has length {}, but the mesh has {devices} positions", ids.len())));
    }
    let mut is_taken = vec![false; devices];
    for &id in ids {
        match is_taken.get_mut(id) {
            None => {
                return Err(Cause::Devices(format!(
                    "names device {id}, but the mesh has only devices below {devices}"
                )));
            }
            Some(true) => return Err(Cause::Devices(format!("names device {id} twice"))),
            Some(is_taken) => *is_taken = true,
        }
    }
    let mesh = Mesh { device_ids: if ids.is_sorted() { &[] } else { ids }.into(), ..module.mesh };
    if mesh != module.mesh {
        fix_partition_ids(module).map_err(|Origin { line, .. }| {
            Cause::Devices(format!("would change the `partition_id` at line {line}, since the mesh has its own order"))
        })?;
        renumber_devices(module, mesh);
    }
    Ok(())
}

/// The cluster that the options name, or else one of `default_chip` with this many `devices`.
pub(crate) fn cluster(
    options: &Options,
    default_chip: &str,
    devices: usize,
    known: Option<&Cluster>,
) -> Result<Cluster, Cause> {
    let cluster = match (&options.cluster, known) {
        (Some(_), Some(known)) => known.clone().with_slices(options.slices.unwrap_or(known.slices()))?,
        (Some(spec), None) => named_cluster(spec, options.slices)?,
        (None, _) => Cluster::with_devices(Chip::preset(default_chip)?, devices, options.slices)?,
    };
    let cluster = options.set.iter().try_fold(cluster, |cluster, setting| cluster.with_setting(setting))?;
    let cluster = cluster.with_slow(options.slow.iter().copied())?;
    let cluster = if options.all_chips { cluster.with_all_chips_routed() } else { cluster };
    Ok(match options.memory {
        Some(bytes) => cluster.with_memory(bytes),
        None => cluster,
    })
}

/// The number of devices, with the arithmetic if a chip has several.
pub(crate) fn describe_devices(cluster: &Cluster) -> String {
    match cluster.chip().devices {
        1 => cluster.devices().to_string(),
        each => format!("{} chips x {each} = {}", cluster.chips(), cluster.devices()),
    }
}

/// The axes that have more than one device. Frameworks declare many that do not.
pub(crate) fn real_axes(mesh: &Mesh) -> impl Iterator<Item = (Name, usize)> + use<> {
    mesh.axes.as_slice().iter().copied().filter(|&(_, size)| size > 1)
}

fn named_cluster(spec: &str, slices: Option<usize>) -> Result<Cluster, Cause> {
    let spec = spec.trim();
    if !spec.to_ascii_lowercase().ends_with(".toml") {
        return Ok(Cluster::parse(spec, slices)?);
    }
    let text = fs::read_to_string(spec).map_err(|source| Cause::Load { name: spec.into(), source })?;
    let cluster = Cluster::from_toml(&text).map_err(|source| Cause::ClusterFile { name: spec.into(), source })?;
    Ok(match slices {
        Some(slices) => cluster.with_slices(slices)?,
        None => cluster,
    })
}

fn mismatch(mesh: &Mesh, cluster: &Cluster, remedy: &'static str) -> Cause {
    let sizes: Vec<_> = real_axes(mesh).map(|(_, size)| size.to_string()).collect();
    let product = if sizes.len() > 1 { sizes.join(" x ") + " = " } else { String::new() };
    let available = describe_devices(cluster);
    let arithmetic = format!("{product}{}", mesh.devices());
    Cause::DeviceCount { mesh: describe(mesh), arithmetic, cluster: cluster.to_string(), available, remedy }
}

/// A mesh as `--mesh` spells it.
pub(crate) fn describe(mesh: &Mesh) -> String {
    let shown = mesh.axes.iter().filter(|&&(_, size)| size > 1 || mesh.devices() == 1);
    shown.map(|(name, size)| format!("{name}={size}")).collect::<Vec<_>>().join(",")
}
