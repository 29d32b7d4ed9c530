//! The float products that are no layers, and so stay in float under every scheme.

use shardwright_graph::{Op, Origin, Region};

use super::lift::layer_of;
use super::numbers::is_wide;

/// A float product that is no layer.
#[derive(Clone, Copy, Debug)]
pub struct Unreached {
    /// Where it came from.
    pub origin: Origin,
    /// Its op.
    pub op: &'static str,
    /// Why it is no layer.
    pub why: &'static str,
}

/// Adds those of a lifted `region` to `found`. If layers were not sought there, `closed` says why.
pub(super) fn find(region: &Region, closed: Option<&'static str>, found: &mut Vec<Unreached>) {
    for (_, node) in region.nodes().filter(|(_, node)| layer_of(node).is_none()) {
        let own = match &node.op {
            Op::RaggedDot(it) if it.group_dim.is_none() => Some("it has no matrix for each group"),
            Op::Dot(dot) if dot.contracting[0].is_empty() => None,
            Op::Dot(_) | Op::RaggedDot(_) => Some("its result is no float"),
            Op::Convolution(_) => Some("it has batch groups"),
            _ => None,
        };
        if let Some(own) = own.filter(|_| node.operands[..2].iter().all(|&operand| is_wide(region.ty(operand)))) {
            found.push(Unreached { origin: node.origin, op: node.op.name(), why: closed.unwrap_or(own) });
        }
        for (at, inner) in node.regions.iter().enumerate() {
            let why = match (&node.op, at) {
                (Op::While, 1) | (Op::Case, _) => None,
                (Op::While, _) => Some("it is in a loop's condition"),
                (Op::Manual(_), _) => Some("it is in a shard_map"),
                (Op::Launch(_), _) => Some("it is in a launch"),
                _ => Some("it is in a fused kernel"),
            };
            find(inner, closed.or(why), found);
        }
    }
}
