//! Finding the batch in an index: `x[arange(n), y]` reads each row with that row's own index.

use shardwright_graph::*;

/// The most ops between a count and the index that it becomes.
const MAX_DEPTH: usize = 32;

/// `region` with batch dimensions in the place of index components that only count, or `None` if it has none.
pub(super) fn with_batch_dims(region: &Region) -> Option<Region> {
    let mut is_found = false;
    region.walk(&mut |region, node| is_found |= batched(region, node).is_some());
    if !is_found {
        return None;
    }
    let (mut b, mut map) = (Builder::with_capacity(region.node_count()), ValueMap::new());
    for (_, node) in region.nodes() {
        let mut operands = map.all(&node.operands);
        let regions =
            node.regions.iter().map(|inner| with_batch_dims(inner).unwrap_or_else(|| inner.clone())).collect();
        let changed = batched(region, node).map(|(indexing, kept)| {
            b.origin = node.origin;
            let kept: ValueList = kept.iter().map(|&component| map[component]).collect();
            operands[node.results.len()] = b.concatenate(&kept, indexing.index_vector_dim);
            let indexing = Intern::new(indexing);
            let op = if let Op::Scatter(_, by) = node.op { Op::Scatter(indexing, by) } else { Op::Gather(indexing) };
            Node { op, ..node.clone() }
        });
        let results = b.copy(region, changed.as_ref().unwrap_or(node), &operands, regions);
        map.bind(node.results.iter(), results.iter());
    }
    Some(b.finish(&map.all(region.outputs())))
}

/// For a gather or scatter with such components: its new dimension numbers, and the components that remain.
fn batched(region: &Region, node: &Node) -> Option<(Indexing, ValueList)> {
    let (Op::Gather(old) | Op::Scatter(old, _)) = node.op else { return None };
    let (whole, indices) = (region.ty(node.operands[0]), region.definition(node.operands[node.results.len()]));
    let is_component = |&part: &Value| region.ty(part).shape()[old.index_vector_dim] == 1;
    if indices.op != Op::Concatenate(old.index_vector_dim) || !indices.operands.iter().all(is_component) {
        return None;
    }
    let mut pairs: Vec<_> = old.operand_batch_dims.iter().copied().zip(old.index_batch_dims.iter().copied()).collect();
    let (mut kept, mut index_map) = (ValueList::new(), Shape::new());
    for (&component, &dim) in indices.operands.iter().zip(&*old.index_map) {
        let matches = |&along: &usize| {
            let is_new = along != old.index_vector_dim && pairs.iter().all(|&(_, other)| other != along);
            is_new && old.collapsed_dims.contains(&dim) && region.ty(component).shape()[along] == whole.shape()[dim]
        };
        match counts_along(region, component, MAX_DEPTH).filter(matches) {
            Some(along) => pairs.push((dim, along)),
            None => {
                kept.push(component);
                index_map.push(dim);
            }
        }
    }
    pairs.sort_unstable();
    let indexing = Indexing {
        collapsed_dims: old.collapsed_dims.iter().copied().filter(|&dim| pairs.iter().all(|p| p.0 != dim)).collect(),
        operand_batch_dims: pairs.iter().map(|&(dim, _)| dim).collect(),
        index_batch_dims: pairs.iter().map(|&(_, along)| along).collect(),
        index_map: index_map[..].into(),
        sorted: false,
        ..*old
    };
    (1..indices.operands.len()).contains(&kept.len()).then_some((indexing, kept))
}

/// The dimension along which `value` holds 0, 1, 2 and so on, whatever the other indices are.
fn counts_along(region: &Region, value: Value, depth: usize) -> Option<usize> {
    let (node, ty) = (region.definition(value), region.ty(value));
    let operand = |at: usize| counts_along(region, node.operands[at], depth.checked_sub(1)?);
    let is = |value: Value, number| region.integer(value) == Some(number);
    let from = || region.ty(node.operands[0]).shape();
    let along = match &node.op {
        Op::Iota(along) => *along,
        Op::Constant(literal) if ty.rank() == 1 => {
            (0..ty.elements()).all(|at| literal.integer_at(ty.element(), at) == Some(at as i128)).then_some(0)?
        }
        Op::Convert | Op::ShardingConstraint => operand(0)?,
        Op::Broadcast(dims) => operand(0).filter(|&dim| from()[dim] == ty.shape()[dims[dim]]).map(|dim| dims[dim])?,
        Op::Reshape => {
            let (dim, place) =
                (operand(0)?, |shape: &[usize], dim| (shape[..dim].iter().product::<usize>(), shape[dim]));
            (0..ty.rank()).find(|&to| place(ty.shape(), to) == place(from(), dim))?
        }
        // An `arange` comes as `start + step * iota`.
        Op::Binary(op @ (BinaryOp::Add | BinaryOp::Multiply)) => {
            operand(1 - node.operands.iter().position(|&term| is(term, (*op == BinaryOp::Multiply).into()))?)?
        }
        // Exporters wrap negative indices around.
        Op::Select => {
            let test = region.definition(node.operands[0]);
            let is_less = matches!(test.op, Op::Compare { direction: Comparison::Lt, .. });
            operand(2).filter(|_| is_less && test.operands[0] == node.operands[2] && is(test.operands[1], 0))?
        }
        _ => return None,
    };
    ty.element().integer_range().filter(|&(_, greatest)| ty.shape()[along] as i128 - 1 <= greatest).map(|_| along)
}
