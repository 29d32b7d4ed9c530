//! The rows that experts really get, in buffers that have room for the worst case.
//!
//! When the load is balanced a device receives as many rows as it sends, so the smaller side of a `ragged_all_to_all`
//! bounds the rows in the larger. Dimensions that hold the same rows form a class: those that share a factor, those
//! that a gather or a scatter permutes, and those that pass into or out of a region. A class has no direction, so the
//! bound reaches the products before an exchange as well as those after it.

use cranelift_entity::SecondaryMap;
use petgraph::unionfind::UnionFind;
use smallvec::SmallVec;

use crate::eval::exchange_groups;
use crate::{
    Collective, CollectiveKind, CustomCall, FactorKind, Intern, Load, Mesh, Module, Node, Op, RaggedDot, Region, Type,
    Value, rule_of,
};

/// Gives each ragged product, grouped matmul kernel and ragged exchange of an inlined `module` its [`Load`], with
/// `imbalance` times the mean on the busiest device. A product that no exchange bounds keeps the mean that it has.
pub fn balance_experts(module: &mut Module, imbalance: f64) {
    let (mesh, body) = (module.mesh, &mut module.main_mut().body);
    let mut has_experts = false;
    body.walk(&mut |_, node| {
        has_experts |= is_exchange(node) || imbalance > 1.0 && matches!(node.op, Op::RaggedDot(_))
    });
    if has_experts {
        let mut rows = Rows::default();
        rows.add_region(body, false);
        set_loads(body, &mut rows.loads().into_iter(), imbalance, mesh);
    }
}

/// Whether `region` has a `ragged_all_to_all`, at any depth.
pub fn has_exchange(region: &Region) -> bool {
    region.nodes().any(|(_, node)| is_exchange(node) || node.regions.iter().any(has_exchange))
}

/// The all-to-all that moves as much as `node` does, and the type of its operand, if `node` is a ragged exchange that
/// [`balance_experts`] has seen.
pub fn as_all_to_all(region: &Region, node: &Node) -> Option<(Collective, Type)> {
    let Op::CustomCall(call) = node.op else { return None };
    let groups = call.exchange?;
    let larger = node.operands.iter().take(2).map(|&side| region.ty(side)).max_by_key(|ty| ty.elements())?;
    let part = (larger.elements() as f64 * call.load.share() / groups.size() as f64).round() as usize;
    let kind = CollectiveKind::AllToAll { split: 0, concat: 0 };
    Some((Collective { kind, groups }, larger.with_shape(&[groups.size(), part.max(1)])))
}

/// The left matrix and the result's columns, if a kernel of these types is megablox's `gmm`, or `tgmm` for its weights'
/// gradient. Their name is only `kernel`, so they are told by their first operands: the number of tiles, the groups'
/// offsets, each tile's group and rows, and the first group.
pub fn grouped_product(operands: &[Type], results: &[Type]) -> Option<(Type, usize)> {
    let ([tiles, offsets, groups, rows, first], &[left, right, ..]) = operands.split_first_chunk()? else {
        return None;
    };
    let are_tables = [tiles, offsets, groups, rows, first].iter().all(|ty| ty.element().integer_range().is_some());
    (are_tables && tiles.rank() == 0 && offsets.rank() == 1 && groups == rows && first.shape() == [1]).then_some(())?;
    match (left.rank(), right.rank(), results.first()?.shape()) {
        (2, 3, &[_, columns]) | (2, 2, &[_, _, columns]) => Some((left, columns)),
        _ => None,
    }
}

/// A dimension of a value, numbered through all regions.
type Dim = usize;

/// A dimension and its size.
type Side = (Dim, usize);

#[derive(Default)]
struct Rows {
    dims: usize,
    /// Dimensions that hold the same rows.
    links: Vec<[Dim; 2]>,
    exchanges: Vec<[Side; 2]>,
    /// The rows of each op that has a load, in the order of [`set_loads`], if they are one device's.
    loaded: Vec<Option<Side>>,
}

/// A region, with the first dimension of each of its values.
struct Numbered<'a> {
    region: &'a Region,
    first: SecondaryMap<Value, Dim>,
}

impl Numbered<'_> {
    fn side(&self, value: Value, dim: usize) -> Side {
        (self.first[value] + dim, self.region.ty(value).shape()[dim])
    }

    /// Whether `value` holds no tokens, so that unrelated buffers may share it.
    fn is_filler(&self, value: Value) -> bool {
        self.region.splat(value).is_some() || matches!(self.region.definition(value).op, Op::Iota(_))
    }
}

impl Rows {
    fn add_region<'a>(&mut self, region: &'a Region, is_local: bool) -> Numbered<'a> {
        let mut own = Numbered { region, first: SecondaryMap::with_capacity(region.value_bound()) };
        for (_, node) in region.nodes() {
            for result in node.results.iter() {
                own.first[result] = self.dims;
                self.dims += region.ty(result).rank();
            }
            let is_local_inside = is_local || matches!(node.op, Op::Manual(_) | Op::ParallelExecute(_));
            for inner in &node.regions {
                let inner = self.add_region(inner, is_local_inside);
                self.link_region(&own, node, &inner);
            }
            self.link_op(&own, node);
            if has_load(node) {
                let rows = self.rows_of(&own, node);
                self.loaded.push(rows.filter(|_| is_local || is_exchange(node)));
            }
        }
        own
    }

    fn link_region(&mut self, outer: &Numbered, node: &Node, inner: &Numbered) {
        let operands = match node.op {
            Op::Case => &node.operands[1..],
            Op::While | Op::Manual(_) | Op::Launch(_) | Op::Composite(_) => &node.operands[..],
            _ => return,
        };
        self.link_values(outer, operands.iter().copied(), inner, inner.region.parameters());
        self.link_values(outer, node.results.iter(), inner, inner.region.outputs());
        if node.op == Op::While {
            self.link_values(outer, node.results.iter(), inner, inner.region.parameters());
        }
    }

    fn link_values(&mut self, a: &Numbered, these: impl Iterator<Item = Value>, b: &Numbered, those: &[Value]) {
        for (this, &that) in these.zip(those).filter(|&(this, &that)| !a.is_filler(this) && !b.is_filler(that)) {
            let rank = a.region.ty(this).rank().min(b.region.ty(that).rank());
            self.links.extend((0..rank).map(|dim| [a.first[this] + dim, b.first[that] + dim]));
        }
    }

    fn link_op(&mut self, own: &Numbered, node: &Node) {
        match &node.op {
            Op::OptimizationBarrier => return self.link_values(own, node.results.iter(), own, &node.operands),
            // Rows are padded to whole tiles at their end, and cut back.
            Op::Pad(_) => return self.link_values(own, node.results.iter(), own, &node.operands),
            Op::Slice(dims) if dims.iter().all(|dim| dim.start == 0 && dim.stride == 1) => {
                return self.link_values(own, node.results.iter(), own, &node.operands);
            }
            _ => {}
        }
        let rule = rule_of(own.region, node);
        let indices = matches!(node.op, Op::Gather(_) | Op::Scatter(..)).then(|| node.operands[node.results.len()]);
        let mut seen = SmallVec::<[Option<Side>; 8]>::from_elem(None, rule.factors.len());
        for (tensor, value) in rule.tensors().zip(node.operands.iter().copied().chain(node.results.iter())) {
            for (dim, factors) in tensor.iter().enumerate().filter(|_| !own.is_filler(value)) {
                let (&[factor], side) = (&factors[..], own.side(value, dim)) else { continue };
                let first = *seen[factor].get_or_insert(side);
                self.link_equal(first, side);
                // As many indices as there are rows put them in another order.
                if let Some(indices) = indices.filter(|_| rule.factors[factor].kind == FactorKind::Addressed) {
                    (0..own.region.ty(indices).rank()).for_each(|dim| self.link_equal(side, own.side(indices, dim)));
                }
            }
        }
    }

    fn link_equal(&mut self, (a, a_size): Side, (b, b_size): Side) {
        if a != b && a_size == b_size && a_size > 1 {
            self.links.push([a, b]);
        }
    }

    /// The rows that the load of `node` is a share of.
    fn rows_of(&mut self, own: &Numbered, node: &Node) -> Option<Side> {
        if let Op::RaggedDot(ragged) = node.op {
            return Some(own.side(node.operands[0], ragged.ragged_dim));
        }
        if is_exchange(node) {
            let sides = [*node.operands.first()?, node.results.iter().next()?];
            let sides =
                sides.iter().all(|&it| own.region.ty(it).rank() > 0).then(|| sides.map(|it| own.side(it, 0)))?;
            self.exchanges.push(sides);
            return sides.into_iter().max_by_key(|&(_, rows)| rows);
        }
        let matrices = grouped_rows(own.region, node)?;
        let first = own.side(matrices[0], 0);
        matrices.iter().filter(|&&it| !own.is_filler(it)).for_each(|&it| self.link_equal(first, own.side(it, 0)));
        Some(first)
    }

    /// For each op that has a load, the balanced one, if an exchange bounds it.
    fn loads(self) -> Vec<Option<Load>> {
        let mut classes = UnionFind::<usize>::new(self.dims);
        for [a, b] in self.links {
            classes.union(a, b);
        }
        let (class, mut live) = (classes.into_labeling(), vec![usize::MAX; self.dims]);
        // A buffer may be sent on, as in an exchange in two hops. Bounds only fall, to sizes that the program has.
        let mut has_changed = true;
        while std::mem::take(&mut has_changed) {
            for sides in &self.exchanges {
                let [a, b] = sides.map(|(dim, rows)| rows.min(live[class[dim]]));
                for &(dim, rows) in sides {
                    if a.min(b) < rows.min(live[class[dim]]) {
                        (live[class[dim]], has_changed) = (a.min(b), true);
                    }
                }
            }
        }
        let load = |(dim, rows): Side| {
            (live[class[dim]] < rows).then(|| Load::balanced(live[class[dim]] as f64 / rows as f64))
        };
        self.loaded.into_iter().map(|rows| rows.and_then(load)).collect()
    }
}

fn set_loads(region: &mut Region, loads: &mut impl Iterator<Item = Option<Load>>, imbalance: f64, mesh: Mesh) {
    for id in Vec::from_iter(region.nodes().map(|(id, _)| id)) {
        region.regions_mut(id).iter_mut().for_each(|inner| set_loads(inner, loads, imbalance, mesh));
        let node = &region[id];
        if !has_load(node) {
            continue;
        }
        let found = loads.next().flatten();
        let load = |own: Load| found.unwrap_or(own).with_imbalance(imbalance);
        let op = match node.op {
            Op::RaggedDot(ragged) => Op::RaggedDot(Intern::new(RaggedDot { load: load(ragged.load), ..*ragged })),
            Op::CustomCall(call) => {
                // A cost from the user takes the place of the links' time.
                let is_timed = is_exchange(node) && call.cost.is_none() && node.operands.len() == 6;
                let exchange = is_timed.then(|| exchange_groups(node.attributes, mesh)).flatten();
                Op::CustomCall(Intern::new(CustomCall { load: load(call.load), exchange, ..*call }))
            }
            _ => continue,
        };
        region.set_op(id, op);
    }
}

fn has_load(node: &Node) -> bool {
    matches!(node.op, Op::RaggedDot(_)) || is_exchange(node) || is_call_of(node, "tpu_custom_call")
}

fn is_exchange(node: &Node) -> bool {
    is_call_of(node, "ragged_all_to_all")
}

fn is_call_of(node: &Node, target: &str) -> bool {
    matches!(node.op, Op::CustomCall(call) if call.target.as_str() == target)
}

/// The matrices of rows of a grouped matmul, from its left operand on.
fn grouped_rows(region: &Region, node: &Node) -> Option<SmallVec<[Value; 4]>> {
    let (left, _) = grouped_product(&region.types(&node.operands), &region.result_types(node))?;
    let values = node.operands.iter().copied().chain(node.results.iter());
    Some(values.filter(|&value| matches!(region.ty(value).shape(), &[rows, _] if rows == left.shape()[0])).collect())
}
