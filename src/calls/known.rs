//! The custom calls that need no description: JAX's Pallas kernels for TPUs, and approximate top-k.
//!
//! A Pallas kernel is compiled for the tiles of its `shard_map`, so it gets a fixed cost and no rule.

use shardwright_graph::analysis::grouped_product;
use shardwright_graph::{DescribeError, Description, Type};

use super::{Call, CallModel, attention, paged};

const PALLAS: &str = "tpu_custom_call";
const APPROXIMATE_TOP_K: &str = "ApproxTopK";

/// The built-in descriptions.
pub(super) struct Known;

impl Known {
    /// Whether it may know a call to `target`.
    pub fn covers(target: &str) -> bool {
        matches!(target, PALLAS | APPROXIMATE_TOP_K)
    }
}

impl CallModel for Known {
    fn describe(&self, call: &Call) -> Result<Option<Description>, DescribeError> {
        Ok(match call.target {
            PALLAS => pallas(call),
            APPROXIMATE_TOP_K => approximate_top_k(call),
            _ => None,
        })
    }
}

/// The whole number after `key` in JSON that is within an MLIR string, where each quote starts with a backslash.
pub(super) fn json_number(text: &str, key: &str) -> Option<f64> {
    let (_, rest) = text.split_once(&format!("\\22{key}\\"))?;
    leading_number(rest.split_once(':')?.1).map(|number| number as f64)
}

/// The bytes of tensors of these `types`.
pub(super) fn bytes(types: &[Type]) -> f64 {
    types.iter().map(|ty| ty.bytes() as f64).sum()
}

/// The integer tables that come first among a kernel's operands, and the operands after them.
pub(super) fn split_tables<'a>(call: &Call<'a>) -> (&'a [Type], &'a [Type]) {
    call.operands.split_at(call.operands.iter().take_while(|ty| ty.element().integer_range().is_some()).count())
}

fn leading_number(text: &str) -> Option<u64> {
    text.trim_start().split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

fn pallas(call: &Call) -> Option<Description> {
    let name = call.attribute("kernel_name").unwrap_or_default();
    if name.starts_with("splash_m") {
        attention::splash(call, name)
    } else if name.starts_with("_flash_attention_") {
        // Its own estimate counts the blocks that it skips.
        attention::flash(call, name)
    } else if name.starts_with("paged_flash_attention_kernel") {
        paged::paged(call)
    } else if name == "ragged_paged_attention_kernel" {
        paged::ragged(call)
    } else {
        megablox(call).or_else(|| own_estimate(call))
    }
}

/// The kernel's `pl.CostEstimate`, unless that is empty or has traffic to other chips, whose route it does not give.
fn own_estimate(call: &Call) -> Option<Description> {
    let (_, estimate) = call.attribute("backend_config")?.split_once("\\22cost_estimate\\22")?;
    let figure = |key| json_number(estimate, key).filter(|&number| number > 0.0).map(Into::into);
    let description = Description {
        flops: figure("flops"),
        transcendentals: figure("transcendentals"),
        bytes: figure("bytes_accessed"),
        ..Description::default()
    };
    (description != Description::default() && figure("remote_bytes_transferred").is_none()).then_some(description)
}

/// A grouped matmul of megablox, with every row in use.
fn megablox(call: &Call) -> Option<Description> {
    let (left, columns) = grouped_product(call.operands, call.results)?;
    let flops = 2.0 * left.elements() as f64 * columns as f64;
    Some(Description { flops: Some(flops.into()), ..own_estimate(call).unwrap_or_default() })
}

/// One pass over each row, with a comparison for each element and a choice for each operand. Rows are independent.
fn approximate_top_k(call: &Call) -> Option<Description> {
    let (_, rest) = call.attribute("mhlo.backend_config")?.split_once("reduction_dim =")?;
    let (reduced, count) = (leading_number(rest)? as usize, call.results.len());
    let factors: Vec<_> = ('a'..='z').take(call.operands.first()?.rank()).map(String::from).collect();
    let whole = factors.get(reduced)?;
    let input = format!("({})", factors.join(","));
    let operands = [vec![input.as_str(); count], vec!["()"; count]].concat().join(",");
    let results = vec![input.replace(whole, "_"); count].join(",");
    Some(Description {
        rule: Some(format!("{operands} -> {results} {whole}:whole").parse().ok()?),
        vector_ops: Some(format!("{}*{}", count + 1, factors.join("*")).parse().ok()?),
        ..Description::default()
    })
}
