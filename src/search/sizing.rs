//! The smallest cluster on which a program would fit, when it does not fit on the one given.

use shardwright_cluster::Cluster;
use shardwright_graph::Mesh;
use shardwright_partitioner::{Found, Limits, Search};

use super::program::is_bare;
use super::{Enough, Progress};
use crate::pipeline::Pipeline;
use crate::unannotate::unannotate;
use crate::{Options, Shortfall};

/// The ops that are searched in all, which sets the number of sizes that are tried.
const SEARCHED_OPS: usize = 200_000;
const MOST_SIZES: usize = 8;
/// No larger cluster is tried. Few exist, and arranging a mesh on one can take a list of its devices.
const MOST_DEVICES: usize = 1 << 15;
/// For a larger program or cluster, only the closest plan's mesh is grown.
const MOST_OPS_OVER_MESHES: usize = 20_000;
const MOST_DEVICES_OVER_MESHES: usize = 512;
/// If a larger cluster leaves more than this of the memory needed, then what remains cannot be split.
const STALLED: f64 = 0.95;

/// What a plan is expected to need on a cluster.
pub(crate) struct Need {
    pub peak_bytes: u64,
    pub fits: bool,
    /// How many times as large the next cluster should be, unless none would help.
    pub growth: Option<usize>,
}

/// Doubles the cluster of the `closest` plan, an optimized module, until the search expects a plan to fit. Its
/// estimates are scaled as the closest plan's would have to be. A program that is written for its devices has no answer.
pub(crate) fn enough(closest: &Pipeline, shortfall: Shortfall) -> Option<Enough> {
    let watch = &closest.options.watch;
    let module = unannotate(&closest.module);
    if !is_bare(&module) || closest.cluster.is_mixed() || watch.is_stopped() {
        return None;
    }
    watch.tell(Progress::Sizing);
    let enough = Search::new(&module).ok().and_then(|search| double(closest, &search, module.op_count(), shortfall));
    watch.tell(Progress::Finished);
    enough
}

fn double(closest: &Pipeline, search: &Search, ops: usize, shortfall: Shortfall) -> Option<Enough> {
    let (Pipeline { cluster, module, options, is_mesh_open, .. }, watch) = (closest, &closest.options.watch);
    let Shortfall { peak_bytes, limit_bytes } = shortfall;
    let limits = |memory_bytes| Limits { memory_bytes, stop: &watch.stop };
    let estimated = match closest.search.as_ref()?.estimate?.peak_memory_bytes {
        0 => search.on_mesh(module.mesh, cluster, limits(None)).peak_bytes,
        bytes => bytes,
    };
    let ratio = peak_bytes as f64 / estimated.max(1) as f64;
    let limits = || limits(Some((limit_bytes as f64 / ratio) as u64));

    // Memory shrinks no faster than devices are added, unless it was annotations that wasted it.
    let least =
        |peak_bytes: u64| usize::try_from(peak_bytes.div_ceil(limit_bytes.max(1))).ok()?.checked_next_power_of_two();
    let (first, is_unpinned) = (if *is_mesh_open { least(peak_bytes)? } else { 1 }, !is_mesh_open);
    let given = Enough { cluster: None, devices: cluster.devices(), peak_memory_bytes: peak_bytes, is_unpinned };
    let mut before = peak_bytes;
    let last = grow(cluster, options, first, (SEARCHED_OPS / ops.max(1)).clamp(2, MOST_SIZES), |larger, times| {
        let found = if ops <= MOST_OPS_OVER_MESHES && larger.devices() <= MOST_DEVICES_OVER_MESHES {
            search.over_meshes(larger, limits()).into_iter().min_by_key(|found| (!found.fits, found.peak_bytes))
        } else {
            let mesh = stretched(module.mesh, times);
            Some(search.on_mesh(mesh, &larger.clone().arranged_for(&mesh), limits()))
        };
        let Found { fits, peak_bytes, .. } = found.filter(|_| !watch.is_stopped())?;
        let peak_bytes = (peak_bytes as f64 * ratio) as u64;
        let is_stalled = peak_bytes as f64 > std::mem::replace(&mut before, peak_bytes) as f64 * STALLED && times > 1;
        Some(Need { peak_bytes, fits, growth: least(peak_bytes).filter(|_| !is_stalled).map(|times| times.max(2)) })
    });
    (!watch.is_stopped()).then(|| last.map_or(given, |last| Enough { is_unpinned, ..last }))
}

/// Tries at most so many `sizes` of `cluster`, from so many `times` its own, until the `need` on one fits. It gives the
/// last that was tried.
pub(crate) fn grow(
    cluster: &Cluster,
    options: &Options,
    mut times: usize,
    sizes: usize,
    mut need: impl FnMut(&Cluster, usize) -> Option<Need>,
) -> Option<Enough> {
    let mut last = None;
    for _ in 0..sizes {
        let Some(larger) = grown(cluster, times) else { break };
        let Some(Need { peak_bytes, fits, growth }) = need(&larger, times) else { break };
        let cluster = fits.then(|| spell(&larger, options));
        last = Some(Enough { cluster, devices: larger.devices(), peak_memory_bytes: peak_bytes, is_unpinned: false });
        let Some(next) = growth.filter(|_| !fits).and_then(|growth| times.checked_mul(growth)) else { break };
        times = next;
    }
    last
}

/// So many `times` the chips of `cluster`, in as many slices if they can hold them.
fn grown(cluster: &Cluster, times: usize) -> Option<Cluster> {
    let devices = cluster.devices().checked_mul(times).filter(|&devices| devices <= MOST_DEVICES)?;
    let with = |slices| Cluster::with_devices(cluster.chip().clone(), devices, slices).ok();
    with(Some(cluster.slices())).or_else(|| with(None))
}

/// What takes the place of the cluster in `options`, for a `larger` one.
fn spell(larger: &Cluster, options: &Options) -> String {
    let slices = options.slices.map(|_| format!(" --slices {}", larger.slices())).unwrap_or_default();
    format!("{}:{}{slices}", larger.chip().name, larger.chips())
}

/// `mesh` for so many `times` the devices. The shorter of two axes grows, since the longer may have used up its dimensions.
fn stretched(mesh: Mesh, times: usize) -> Mesh {
    let mut sizes: Vec<_> = mesh.axes.iter().map(|&(_, size)| size).filter(|&size| size > 1).collect();
    sizes.resize(sizes.len().max(2), 1);
    sizes.iter_mut().min().into_iter().for_each(|shortest| *shortest *= times);
    sizes.retain(|&size| size > 1);
    let names: Vec<_> = (0..sizes.len()).map(|number| format!("axis_{number}")).collect();
    Mesh::new(names.iter().map(String::as_str).zip(sizes))
}
