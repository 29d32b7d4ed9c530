//! Softmaxes, norms and attention in a program of plain ops, found by dataflow and factor rules.
//!
//! Fusing moves the program's own ops into composites and repeats some of them there. It changes no result.

mod causal;
mod kernels;
mod labels;
mod masks;
mod replace;
mod rows;
mod scores;

use rustc_hash::FxHashSet;
use shardwright_graph::attention::{Part, Recognized};
use shardwright_graph::{Module, Node, NodeId, Op, Placement, Region};

use kernels::Kernel;
use rows::Softmax;
use scores::Scores;

/// How many of each composite a program has. A loop's body counts once, and a recomputation counts again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Census {
    /// Softmaxes and log-softmaxes, with those of attention.
    pub softmaxes: usize,
    /// Divisions of rows by their root mean square or their standard deviation.
    pub norms: usize,
    /// Attentions that [`fuse_attention`] would fuse, or has fused.
    pub attentions: usize,
    /// Those of them that have a backward pass.
    pub attention_gradients: usize,
}

/// Counts the composites of a module.
pub fn recognize(module: &Module) -> Census {
    let mut census = Census::default();
    module.functions.values().for_each(|function| census.add(&function.body));
    census
}

/// Replaces each attention by kernels that store no scores, and says whether there was any.
pub fn fuse_attention(module: &mut Module) -> bool {
    module.functions.values_mut().fold(false, |found, function| fuse(&mut function.body) | found)
}

impl Census {
    fn add(&mut self, region: &Region) {
        for (id, node) in region.nodes() {
            match Recognized::of(node).map(|kernel| kernel.part) {
                Some(part) => {
                    self.softmaxes += usize::from(part == Part::Forward);
                    self.add_kernel(part);
                }
                None => {
                    self.softmaxes += usize::from(Softmax::at(region, id).is_some());
                    self.norms += usize::from(rows::is_norm(region, node));
                    node.regions.iter().for_each(|inner| self.add(inner));
                }
            }
        }
        attentions(region).iter().flatten().for_each(|kernel| self.add_kernel(kernel.recognized.part));
    }

    fn add_kernel(&mut self, part: Part) {
        self.attentions += usize::from(part == Part::Forward);
        self.attention_gradients += usize::from(part == Part::KeyGradients);
    }
}

fn fuse(region: &mut Region) -> bool {
    masks::sink(region);
    let owners: Vec<_> = region.nodes().filter(|(_, node)| is_searched(node)).map(|(id, _)| id).collect();
    let mut found = false;
    for id in owners {
        region.regions_mut(id).iter_mut().for_each(|inner| found |= fuse(inner));
    }
    let fused = replace::replace(region, attentions(region));
    fused.map(|fused| *region = fused).is_some() || found
}

/// The kernels of each attention of `region` itself.
fn attentions(region: &Region) -> Vec<Vec<Kernel>> {
    let (mut taken, mut returned) = (FxHashSet::<NodeId>::default(), None);
    let mut attention = |softmax: Softmax| {
        let returned = returned.get_or_insert_with(|| region.outputs().iter().copied().collect());
        let scores = Scores::around(region, &softmax, returned)?;
        let kernels = scores.nodes.iter().all(|id| !taken.contains(id)).then(|| kernels::of(region, &scores))??;
        taken.extend(&scores.nodes);
        Some(kernels)
    };
    region.nodes().filter_map(|(id, _)| attention(Softmax::at(region, id)?)).collect()
}

/// Whether attention may stand in the regions of `node`. A composite is a kernel already.
fn is_searched(node: &Node) -> bool {
    !node.regions.is_empty() && !matches!(node.op, Op::Composite(_) | Op::CustomCall(_) | Op::Opaque(_))
}

/// Whether `op` only rearranges, repeats, rounds or annotates its operand.
fn is_view(op: &Op) -> bool {
    is_annotation(op)
        || matches!(op, Op::Reshape | Op::Transpose(_) | Op::Broadcast(_) | Op::Convert | Op::ReducePrecision { .. })
}

fn is_annotation(op: &Op) -> bool {
    matches!(op, Op::ShardingConstraint | Op::PropagationBarrier(_))
}

/// Whether each element of the result of `node` needs one element of each operand, so that a kernel can compute a
/// block of it. Gradients have reductions over dimensions of size one, which qualify.
fn is_local(region: &Region, node: &Node) -> bool {
    let elements = |value| region.ty(value).elements();
    let fits = match node.op {
        Op::Reduce(..) => node.results.len() == 1 && elements(node.result()) == elements(node.operands[0]),
        _ => node.op.is_elementwise() || is_view(&node.op),
    };
    fits && node.regions.is_empty() && region[node.result()].placement == Placement::default()
}
