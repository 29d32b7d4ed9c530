//! The kernel with which one new token attends to a cache.

use super::kernel::{ATTRIBUTES, BATCH, CONTEXT, GROUP, HEADS, KEYS, QUERY, VALUE_SIZE};
use super::{Attention, Fused, Kernel, Pass};
use crate::analysis::Work;
use crate::*;

const NAME: &str = "shardwright.decode_attention";
/// The factor of the cache's layers. The widths of its arrays follow.
const LAYERS: usize = VALUE_SIZE + 1;
/// The operands before the cache.
const LEADING: usize = 3;

/// A kernel that reads one layer of a cache where it lies, and only the positions that are in use.
///
/// Its operands are the query, the layer's number, the query's position, and then the arrays of the cache, each
/// `[layers, batch, positions, key heads, width]`. Its decomposition says what they hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decoding {
    /// The positions in use in a sequence, on average. Only its cost depends on them.
    pub context: usize,
}

impl Decoding {
    /// The kernel that `node` is, if any. One that communicates is just a composite.
    pub fn of(region: &Region, node: &Node) -> Option<Self> {
        let Op::Composite(composite) = node.op else { return None };
        composite.rule.filter(|_| composite.name.as_str() == NAME && node.operands.len() > LEADING)?;
        let tensors = node.operands[LEADING..].iter().copied().chain([node.operands[0]]).chain(node.results.iter());
        let has_form = node.results.len() == 1 && tensors.into_iter().all(|value| region.ty(value).rank() == 5);
        let communicates = node.regions[0].nodes().any(|(_, node)| matches!(node.op, Op::Collective(_)));
        let (_, text) = node.attributes.iter().find(|(name, _)| name.as_str() == ATTRIBUTES)?;
        let context = text.strip_prefix("{context = ")?.split(':').next()?.trim().parse().ok()?;
        (has_form && !communicates).then_some(Self { context })
    }

    /// Adds the composite, whose `decomposition` gives the context.
    pub fn add(self, b: &mut Builder, operands: &[Value], decomposition: Region) -> Value {
        let (ty, cache) = (decomposition.ty(decomposition.outputs()[0]), &operands[LEADING..]);
        let (query, first) = (b.ty(operands[0]).shape(), b.ty(cache[0]).shape());
        let widths = cache.iter().map(|&array| b.ty(array).shape()[4]);
        let sizes = query.iter().copied().chain([first[2], ty.shape()[4], first[0]]).chain(widths);
        let factor = |(number, size)| {
            let kind = if matches!(number, BATCH | HEADS | GROUP) { FactorKind::Free } else { FactorKind::Whole };
            Factor { size, kind, blocked: false }
        };
        let tensor = |dims: &[usize]| -> TensorFactors { dims.chunks(1).map(List::from).collect() };
        let arrays = (1..=cache.len()).map(|at| tensor(&[LAYERS, BATCH, KEYS, HEADS, LAYERS + at]));
        let rule = RuleData {
            factors: sizes.enumerate().map(factor).collect(),
            operands: [QUERY, &[], &[]].into_iter().map(tensor).chain(arrays).collect(),
            results: vec![tensor(CONTEXT)],
            ..RuleData::default()
        };
        let op = Op::Composite(Intern::new(Composite { name: Name::new(NAME), rule: Some(Intern::new(rule)) }));
        let attributes = [(Name::new(ATTRIBUTES), Name::new(&format!("{{context = {} : i64}}", self.context)))];
        b.node(op, operands, &[ty], vec![decomposition], attributes.into()).get(0)
    }

    /// The FLOPs of `composite` on a full cache, if it is such a kernel and its factors have the sizes `tiles`.
    pub fn flops(composite: &Composite, tiles: impl Iterator<Item = f64>) -> Option<f64> {
        let sizes = (composite.name.as_str() == NAME).then(|| tiles.take(LAYERS).collect::<Vec<_>>())?;
        Some(Pass::Forward.flops(&sizes.try_into().ok()?))
    }

    /// The arithmetic of `node`, which is this kernel.
    pub(crate) fn arithmetic(self, region: &Region, node: &Node) -> Work {
        let (query, room) = (region.ty(node.operands[0]), region.ty(node.operands[LEADING]).shape()[2]);
        let mut sizes = [region.ty(node.result()).shape()[4]; 7];
        sizes[..KEYS].copy_from_slice(query.shape());
        sizes[KEYS] = self.context.min(room);
        let kernel = Kernel { attention: Attention::causal(1), pass: Pass::Forward };
        let operands = (query.element(), Precision::Default);
        let mut work = Fused { kernel, sizes, all_queries: sizes[1], operands }.arithmetic();
        // Each narrow element is widened.
        for (at, &array) in node.operands.iter().enumerate().skip(LEADING) {
            if region.ty(array).element().bits() < query.element().bits() {
                work.vector_ops += region.ty(array).elements() as f64 * self.share_read(region, node, at);
            }
        }
        work
    }

    /// The share of its operand `at` that `node`, which is this kernel, reads.
    pub(crate) fn share_read(self, region: &Region, node: &Node, at: usize) -> f64 {
        match *region.ty(node.operands[at]).shape() {
            [layers, _, room, ..] if at >= LEADING => self.context.min(room) as f64 / (layers * room).max(1) as f64,
            _ => 1.0,
        }
    }
}
