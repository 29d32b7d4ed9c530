//! Flash attention as a grid. A block keeps some rows of one sequence, and visits the other's unmasked tiles. In each
//! visit, products and the softmax take turns.
//!
//! On a GPU one kernel gives all three gradients, and computes the scores once. So the kernel for the keys bears the
//! scores and the softmax, and that for the queries only its own product, which it adds into memory at each visit.

use shardwright_graph::Region;
use shardwright_graph::analysis::Group;
use shardwright_graph::attention::{BLOCK, Fused, Pass};

use super::{Cost, Gpu, Grid, SPLITS, STORE_COST};

/// The queries, and the keys, of a tile of scores.
const TILE: usize = 128;
/// The fewest rows that a tensor core multiplies.
const LEAST_ROWS: f64 = 16.0;
/// The bytes of an element of a running sum.
const SUM_BYTES: f64 = 4.0;

/// The cost of `group`, if it is attention.
pub(super) fn cost(region: &Region, group: &Group, gpu: Gpu) -> Option<Cost> {
    let (node, work, chip) = (&region[group.anchor], &group.work, gpu.chip);
    let (fused, operands) = (Fused::of(region, node)?, work.matrix_operands?);
    let [batch, queries, heads, sharing, head_size, keys, value_size] = fused.sizes.map(|size| size as f64);
    let (kernel, tile) = (fused.kernel, TILE as f64);
    let (element, both_sizes) = (f64::from(operands.0.bits()) / 8.0, head_size + value_size);
    let scores = batch * queries * heads * sharing * keys * fused.visited_share(BLOCK);
    let softmax = chip.vector.cycles(work) / scores * gpu.multiprocessors / chip.clock_hz;

    // Going forwards, the query heads that share a key head share blocks too.
    let is_forward = kernel.pass == Pass::Forward;
    let (sequences, kept, visited) =
        if is_forward { (batch * heads, queries * sharing, keys) } else { (batch * heads * sharing, keys, queries) };
    let rows = ((kept / LEAST_ROWS).ceil() * LEAST_ROWS).min(tile);
    // For each score, its FLOPs and its softmax. For each row of a visited tile, and of the kept one, its bytes.
    let (flops, softmax, streamed, loaded, stored) = match kernel.pass {
        Pass::Forward => (2.0 * both_sizes, softmax, both_sizes * element, head_size * element, value_size * element),
        Pass::KeyGradients => {
            let bytes = both_sizes * element;
            (4.0 * both_sizes, softmax, bytes, bytes, bytes)
        }
        Pass::QueryGradient => (2.0 * head_size, 0.0, head_size * SUM_BYTES * STORE_COST, 0.0, 0.0),
    };
    // A block's first loads and last stores have nothing to hide behind.
    let waits = if stored > 0.0 { 2.0 * chip.memory.latency_seconds } else { 0.0 };
    let ends = waits + gpu.load_seconds(rows * (loaded + stored * STORE_COST));
    let all_visits = (visited / tile).ceil() * fused.visited_share(TILE);
    let grid = |splits: f64| {
        let visits = (all_visits / splits).max(1.0);
        Grid {
            blocks: sequences * (kept / rows).ceil() * splits,
            operands,
            flops: visits * rows * tile * flops,
            serial_seconds: visits * rows * tile * softmax + ends,
            stages: visits,
            streamed_bytes: visits * tile * streamed,
            stored_bytes: if splits > 1.0 { rows * value_size * SUM_BYTES } else { 0.0 },
            memory_bytes: work.bytes_moved() as f64,
            is_split: splits > 1.0,
        }
    };
    Some(gpu.quickest(SPLITS.into_iter().filter(|&splits| is_forward || splits == 1.0).map(grid)))
}
