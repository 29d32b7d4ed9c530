//! Splash and flash attention, which work through the scores in blocks and skip those that are all masked.

use base64::prelude::{BASE64_STANDARD, Engine};
use shardwright_graph::attention::{Attention, Kernel, Pass};
use shardwright_graph::{Description, Type};

use super::Call;
use super::known::{bytes, json_number, split_tables};

/// What the cost of one kernel depends on.
struct Blocks {
    pass: Pass,
    /// The query, the key and the value.
    inputs: [Type; 3],
    /// The size of a query's head, and of a value's.
    sizes: [f64; 2],
    /// The queries and the keys of a block.
    block: [f64; 2],
    /// The blocks that it computes for each head.
    visited: f64,
    is_masked: bool,
}

/// Splash attention. A table among its operands has an entry for each block of its grid, which is zero to skip it.
pub(super) fn splash(call: &Call, name: &str) -> Option<Description> {
    let (tables, rest) = split_tables(call);
    let (pass, inputs) = (pass_of(name), *rest.first_chunk()?);
    let metadata = call.attribute("mhlo.frontend_attributes")?;
    let suffix = match pass {
        Pass::Forward => "",
        Pass::QueryGradient => "_dq",
        Pass::KeyGradients => "_dkv",
    };
    let size = |side| json_number(metadata, &format!("block_{side}{suffix}")).filter(|&size| size > 0.0);
    let block = [size("q")?, size("kv")?];
    let form = |at: usize, layout| {
        let [length, size] = last_two(inputs[at])?;
        Some(if json_number(metadata, layout) == Some(2.0) { [size, length] } else { [length, size] })
    };
    let ([queries, head_size], [keys, value_size]) = (form(0, "q_layout")?, form(2, "v_layout")?);
    let all = [(queries / block[0]).ceil(), (keys / block[1]).ceil()];
    // The table comes after that of the next block to fetch. A narrow mask has a narrower grid.
    let at = usize::from(tables.len() > 1);
    let grid = tables.get(at).map_or(Some(all), |&table| last_two(table))?;
    // A mask that is a function takes the positions of the queries last. Of those, the causal one has a whole grid.
    let is_computed = rest.last().is_some_and(|ty| ty.element().integer_range().is_some() && ty.rank() == 2)
        && rest.iter().filter(|ty| ty.element().integer_range().is_some()).count() % 2 == 1;
    let share = tables.get(at).and_then(|_| call.constants[at].as_ref()?.nonzero_share());
    let visited = match share {
        Some(share) => share * grid[0] * grid[1],
        None if is_computed && grid == all && queries == keys => causal_blocks(all, block),
        None => grid[0] * grid[1],
    };
    let is_masked = is_computed || visited < all[0] * all[1];
    Blocks { pass, inputs, sizes: [head_size, value_size], block, visited, is_masked }.describe(call)
}

/// Flash attention. Only its compiled body, which is MLIR bytecode, says whether it is causal and what its blocks are.
pub(super) fn flash(call: &Call, name: &str) -> Option<Description> {
    let (pass, inputs) = (pass_of(name), *call.operands.first_chunk()?);
    let (_, rest) = call.attribute("backend_config")?.split_once("\\22body\\22")?;
    let body = BASE64_STANDARD.decode(rest.split("\\22").nth(1)?).ok()?;
    // It needs the positions of queries and keys for nothing but the causal mask.
    let is_causal = body.windows(8).any(|word| word == b"tpu.iota");
    let ([queries, head_size], [keys, value_size]) = (last_two(inputs[0])?, last_two(inputs[2])?);
    let all = flash_grid(&body, inputs[0].shape(), keys, pass)?;
    let block = [queries / all[0], keys / all[1]];
    let visited = if is_causal { causal_blocks(all, block) } else { all[0] * all[1] };
    Blocks { pass, inputs, sizes: [head_size, value_size], block, visited, is_masked: is_causal }.describe(call)
}

impl Blocks {
    fn describe(self, call: &Call) -> Option<Description> {
        let Self { pass, inputs: [query, key, value], sizes: [head_size, value_size], block, visited, is_masked } =
            self;
        let blocks = visited * query.elements() as f64 / last_two(query)?.iter().product::<f64>().max(1.0);
        let scores = blocks * block[0] * block[1];
        // Splash's fused backward kernel also gives the gradient of the query.
        let fused = if pass == Pass::KeyGradients && call.results.len() == 3 { 2.0 * head_size } else { 0.0 };
        // One side stays in the scratchpad, and the other is read again for each block: keys and values, or else
        // queries and the cotangents of their results.
        let (rows, once) = match pass {
            Pass::KeyGradients => (block[0], bytes(&[query]) * (1.0 + value_size / head_size.max(1.0))),
            _ => (block[1], bytes(&[key, value])),
        };
        let streamed = blocks * rows * (head_size + value_size) * key.element().width() as f64;
        let attention = Attention { causal: is_masked, ..Attention::causal(1) };
        Some(Description {
            flops: Some((scores * (pass.flops_per_score(head_size, value_size) + fused)).into()),
            vector_ops: Some((scores * Kernel { attention, pass }.steps().len() as f64).into()),
            transcendentals: Some(scores.into()),
            bytes: Some(((bytes(call.operands) - once).max(0.0) + streamed + bytes(call.results)).into()),
            ..Description::default()
        })
    }
}

fn pass_of(name: &str) -> Pass {
    match name.split('_').find(|&word| word == "dq" || word == "dkv") {
        Some("dq") => Pass::QueryGradient,
        Some(_) => Pass::KeyGradients,
        None => Pass::Forward,
    }
}

fn last_two(ty: Type) -> Option<[f64; 2]> {
    ty.shape().last_chunk().map(|sizes| sizes.map(|size| size as f64))
}

/// How many of `all` blocks have a key that is not after their last query.
fn causal_blocks(all: [f64; 2], block: [f64; 2]) -> f64 {
    // A grid of more rows than this is sampled, so that no shape takes long.
    let rows = all[0].min(65536.0);
    let seen = |row: u32| (f64::from(row) * all[0] / rows * block[0] / block[1]).ceil().min(all[1]);
    (1..=rows as u32).map(seen).sum::<f64>() * all[0] / rows.max(1.0)
}

/// The blocks of queries and of keys in a flash kernel's grid: of the arrays of four numbers in its `body`, the one
/// which divides the `query` and the `keys` into windows that are among those arrays too.
fn flash_grid(body: &[u8], query: &[usize], keys: f64, pass: Pass) -> Option<[f64; 2]> {
    // In bytecode such an array is its length and its size in bytes, each shifted over a set bit, and then its data.
    let data = body.windows(34).filter_map(|window| window.strip_prefix(&[4 << 1 | 1, 32 << 1 | 1]));
    let numbers = |data: &[u8]| [0, 1, 2, 3].map(|at| u64::from_le_bytes(data.as_chunks().0[at]) as f64);
    let arrays: Vec<_> = data.map(numbers).collect();
    let [batch, heads, queries, size] = <[usize; 4]>::try_from(query).ok()?.map(|size| size as f64);
    arrays.iter().find_map(|&[batches, own_heads, outer, inner]| {
        let grid = if pass == Pass::KeyGradients { [inner, outer] } else { [outer, inner] };
        let has_window = |length: f64| arrays.contains(&[batch / batches, 1.0, length, size]);
        (own_heads == heads && has_window(queries / grid[0]) && has_window(keys / grid[1])).then_some(grid)
    })
}
