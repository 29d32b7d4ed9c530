//! Gathers in pieces, so that the products that read them start sooner.
//!
//! The pieces lie along a dimension that is free in every product. So no sum changes, and each piece is still a gather
//! that uses all the links.

use rustc_hash::FxHashMap;
use shardwright_cluster::Cluster;
use shardwright_graph::analysis::matrix_flops;
use shardwright_graph::{CollectiveKind, Node, NodeId, Op, Region, Shape, SliceDim, Value, ValueList};

use super::writer::Writer;
use super::{Pass, is_plain};

pub(super) const RULE: (&str, &str) = (
    "overlap-gather",
    "dot(all_gather(x), y) = concatenate(dot(all_gather(slice(x)), y), ...), along a free dimension, if the core waits",
);

const PIECES: [usize; 2] = [2, 4];
/// A piece fills whole passes of a matrix unit if it has a multiple of this many rows.
const ROWS: usize = 128;

pub(super) struct Overlap<'a> {
    pub cluster: &'a Cluster,
    pub exposed: &'a dyn Fn(&Node) -> f64,
    pub fired: usize,
}

/// How a gather is cut.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    dim: usize,
    pieces: usize,
    /// The number of devices, if `dim` is the gathered dimension: then a piece has some rows of each.
    interleaved: Option<usize>,
}

impl Overlap<'_> {
    fn cut(&self, region: &Region, node: &Node) -> Option<Cut> {
        let Op::Collective(collective) = node.op else { return None };
        let CollectiveKind::AllGather(gathered) = collective.kind else { return None };
        let exposed = Some((self.exposed)(node)).filter(|&seconds| seconds > 0.0 && is_plain(region, node))?;
        let (value, tile) = (node.result(), region.ty(node.operands[0]));
        let (mut free, mut work, mut joined): (Shape, _, _) = ((0..tile.rank()).collect(), 0.0, 0);
        for (user, side) in region.users(value) {
            let product = &region[user];
            let Op::Dot(dot) = product.op else { return None };
            (is_plain(region, product) && product.operands[1 - side] != value).then_some(())?;
            free.retain(|dim| dot.free_dims(side, tile.rank()).any(|own| own == *dim));
            work += self.cluster.matmul_seconds(matrix_flops(region, product), tile.element());
            joined += region.ty(product.result()).bytes();
        }
        let rows: usize = free.iter().map(|&dim| region.ty(value).shape()[dim]).product();
        let joining = joined as f64 / self.cluster.chip().memory.sustained_bytes_per_second();
        let gain = |pieces: usize| {
            let more = (pieces - 1) as f64;
            exposed.min(work) * more / pieces as f64 - more * self.cluster.collective_seconds(&collective, 0) - joining
        };
        let cut = |pieces: usize| {
            let dim = *free.iter().find(|&&dim| tile.shape()[dim].is_multiple_of(pieces))?;
            let interleaved = (dim == gathered).then(|| collective.groups.size());
            (rows.is_multiple_of(pieces * ROWS) && gain(pieces) > 0.0).then_some(Cut { dim, pieces, interleaved })
        };
        let best = PIECES.into_iter().filter_map(cut).max_by(|a, b| gain(a.pieces).total_cmp(&gain(b.pieces)));
        best.filter(|_| !region.outputs().contains(&value))
    }
}

impl Pass for Overlap<'_> {
    type Changes = FxHashMap<NodeId, Cut>;

    fn find(&mut self, region: &Region) -> Option<Self::Changes> {
        let mut cuts = FxHashMap::default();
        for (id, node) in region.nodes() {
            let Some(cut) = self.cut(region, node) else { continue };
            // A product is cut for one of its operands only.
            let mut operands = region.users(node.result()).flat_map(|(user, _)| &region[user].operands);
            if operands.all(|&operand| !cuts.contains_key(&region[operand].node)) {
                cuts.insert(id, cut);
            }
        }
        self.fired += cuts.len();
        (!cuts.is_empty()).then_some(cuts)
    }

    fn write(&mut self, cuts: Self::Changes, out: &mut Writer) {
        let (old, mut gathered) = (out.old, FxHashMap::<Value, (Cut, ValueList)>::default());
        for (id, node) in old.nodes() {
            out.b.origin = node.origin;
            if let Some(&cut) = cuts.get(&id) {
                gathered.insert(node.result(), (cut, gather_pieces(out, node, cut)));
            } else if let Some(side) = node.operands.iter().position(|operand| gathered.contains_key(operand)) {
                let (cut, pieces) = &gathered[&node.operands[side]];
                let product = multiply_pieces(out, node, side, *cut, pieces);
                out.define(node.result(), product);
            } else {
                out.copy(id);
            }
        }
    }
}

fn gather_pieces(out: &mut Writer, gather: &Node, Cut { dim, pieces, .. }: Cut) -> ValueList {
    let (tile, whole) = (out.value(gather.operands[0]), out.old.ty(gather.result()));
    let length = out.b.ty(tile).shape()[dim] / pieces;
    let piece = |at: usize| {
        let part = out.b.slice_dim(tile, dim, SliceDim { start: at * length, stride: 1 }, length);
        out.b.op(gather.op.clone(), &[part], whole.with_size(dim, whole.shape()[dim] / pieces))
    };
    (0..pieces).map(piece).collect()
}

fn multiply_pieces(out: &mut Writer, product: &Node, side: usize, cut: Cut, pieces: &[Value]) -> Value {
    let Op::Dot(dot) = product.op else { unreachable!("only products read a gather that is cut") };
    let (whole, other) = (out.old.ty(product.result()), out.value(product.operands[1 - side]));
    let rank = |side: usize| out.old.ty(product.operands[side]).rank();
    let before = dot.batch[0].len() + side * dot.free_dims(0, rank(0)).count();
    let dim = before + dot.free_dims(side, rank(side)).take_while(|&free| free != cut.dim).count();
    let part = whole.with_size(dim, whole.shape()[dim] / cut.pieces);
    let mut shape = Shape::from_slice(part.shape());
    if let Some(devices) = cut.interleaved {
        shape[dim] /= devices;
        shape.insert(dim, devices);
    }
    let multiply = |&piece: &Value| {
        let operands = if side == 0 { [piece, other] } else { [other, piece] };
        let result = out.b.op(product.op.clone(), &operands, part);
        out.b.reshape(result, &shape)
    };
    let parts: ValueList = pieces.iter().map(multiply).collect();
    let joined = out.b.concatenate(&parts, dim + usize::from(cut.interleaved.is_some()));
    out.b.reshape(joined, whole.shape())
}
