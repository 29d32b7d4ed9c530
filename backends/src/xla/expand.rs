//! Ops that XLA lacks, in terms of ops that it has.

use shardwright_graph::*;

/// The ops that stand in for `node`, as a region from its operands to its results, if XLA cannot take it as it is.
pub(super) fn expand(mesh: Mesh, region: &Region, node: &Node) -> Option<Region> {
    let start = || {
        let mut b = Builder::new();
        b.origin = node.origin;
        b
    };
    let start_with_operands = || {
        let mut b = start();
        let operands: Vec<Value> = node.operands.iter().map(|&operand| b.parameter(region.ty(operand))).collect();
        (b, operands)
    };
    let is_on_host = |value: Value| region[value].placement.memory == MemorySpace::Host;
    match node.op {
        Op::AxisIndex(axes) => {
            let mut b = start();
            let index = axis_index(&mut b, mesh, axes);
            let index = b.convert(index, region.ty(node.result()).element());
            Some(b.finish(&[index]))
        }
        Op::Collective(collective) if collective.kind == CollectiveKind::Broadcast => {
            let (mut b, operands) = start_with_operands();
            let results: Vec<Value> =
                operands.iter().map(|&operand| broadcast(&mut b, mesh, collective.groups, operand)).collect();
            Some(b.finish(&results))
        }
        // Shardy's export fails on a collective with several results.
        Op::Collective(collective) if node.operands.len() > 1 => {
            let (mut b, operands) = start_with_operands();
            let types = region.result_types(node);
            let results = packed(&mut b, node, *collective, &operands, &types).unwrap_or_else(|| {
                let alone = |(&operand, &ty)| {
                    b.node(node.op.clone(), &[operand], &[ty], node.regions.to_vec(), node.attributes).get(0)
                };
                operands.iter().zip(&types).map(alone).collect()
            });
            Some(b.finish(&results))
        }
        // XLA finds the tensors that are on the host from the moves around their updates and slices.
        Op::DynamicUpdateSlice if is_on_host(node.result()) && !is_on_host(node.operands[1]) => {
            let (mut b, mut operands) = start_with_operands();
            operands[1] = moved(&mut b, operands[1], MemorySpace::Host);
            let updated = b.op(node.op.clone(), &operands, region.ty(node.result()));
            Some(b.finish(&[updated]))
        }
        Op::DynamicSlice | Op::Slice(_) if is_on_host(node.operands[0]) && !is_on_host(node.result()) => {
            let (mut b, operands) = start_with_operands();
            let slice = b.op(node.op.clone(), &operands, region.ty(node.result()));
            let slice = moved(&mut b, slice, MemorySpace::Device);
            Some(b.finish(&[slice]))
        }
        _ => None,
    }
}

/// An all-reduce or a gather of several `operands` as one of a buffer that holds them all, if they are alike.
fn packed(
    b: &mut Builder,
    node: &Node,
    collective: Collective,
    operands: &[Value],
    types: &[Type],
) -> Option<Vec<Value>> {
    let (kind, rows) = match collective.kind {
        CollectiveKind::AllGather(_) => (CollectiveKind::AllGather(0), collective.groups.size()),
        kind @ CollectiveKind::AllReduce(_) => (kind, 1),
        _ => return None,
    };
    types.iter().all(|ty| ty.with_shape(&[]) == types[0].with_shape(&[])).then_some(())?;
    let flat: Vec<_> = operands.iter().map(|&operand| b.reshape(operand, &[1, b.ty(operand).elements()])).collect();
    let (buffer, op) = (b.concatenate(&flat, 1), Op::Collective(Intern::new(Collective { kind, ..collective })));
    let sent = b.node(op, &[buffer], &[b.ty(buffer).with_size(0, rows)], node.regions.to_vec(), node.attributes).get(0);
    let mut start = 0;
    let unpack = |(&operand, ty): (&Value, &Type)| {
        let tile = b.ty(operand);
        let mut part = b.slice(sent, &[0, start], &[rows, tile.elements()]);
        start += tile.elements();
        if let CollectiveKind::AllGather(dim) = collective.kind {
            let stacked = b.reshape(part, &[&[rows], tile.shape()].concat());
            part = b.transpose(stacked, &(1..=dim).chain([0]).chain(dim + 1..=tile.rank()).collect::<Vec<_>>());
        }
        b.reshape(part, ty.shape())
    };
    Some(operands.iter().zip(types).map(unpack).collect())
}

fn moved(b: &mut Builder, value: Value, memory: MemorySpace) -> Value {
    let result = b.op(Op::ShardingConstraint, &[value], b.ty(value));
    b.set_placement(result, Placement { memory, ..Placement::default() });
    result
}

/// The device's coordinate along `axes`.
fn axis_index(b: &mut Builder, mesh: Mesh, axes: Axes) -> Value {
    if !mesh.device_ids.is_empty() {
        return look_up(b, mesh, |position| axes.index(position));
    }
    let ty = Type::scalar(ElementType::UI32);
    let with = |b: &mut Builder, op: BinaryOp, value: Value, number: usize| {
        let number = b.fill_integer(number as i128, ty);
        b.binary(op, value, number)
    };
    let position = b.op(Op::PartitionId, &[], ty);
    let mut index = None;
    for axis in axes.iter() {
        let mut digit = position;
        if axis.stride > 1 {
            digit = with(b, BinaryOp::Divide, digit, axis.stride);
        }
        if axis.end() < mesh.devices() {
            digit = with(b, BinaryOp::Remainder, digit, axis.size);
        }
        if let Some(major) = index {
            let scaled = with(b, BinaryOp::Multiply, major, axis.size);
            digit = b.binary(BinaryOp::Add, scaled, digit);
        }
        index = Some(digit);
    }
    index.unwrap_or_else(|| b.fill_integer(0, ty))
}

/// The device's own entry in a table that has `entry(position)` for each device.
fn look_up(b: &mut Builder, mesh: Mesh, entry: impl Fn(usize) -> usize) -> Value {
    let mut by_id = vec![0; mesh.devices()];
    (0..mesh.devices()).for_each(|position| by_id[mesh.device_id(position)] = entry(position) as i128);
    let ty = Type::new(&[mesh.devices()], ElementType::UI32);
    let table = b.constant(Literal::from_integers(ty.element(), by_id), ty);
    let id = b.op(Op::PartitionId, &[], ty.with_shape(&[]));
    let found = b.dynamic_slice(table, &[id], &[1]);
    b.reshape(found, &[])
}

/// A broadcast as rounds of permutes, each of which doubles the number of members that have the value. Unlike a
/// masked sum, this keeps every bit. A device that is in no group gets zeros.
fn broadcast(b: &mut Builder, mesh: Mesh, groups: Groups, operand: Value) -> Value {
    let (ty, members) = (b.ty(operand), groups.size());
    let rank = match groups {
        Groups::Axes(axes) => axis_index(b, mesh, axes),
        Groups::Listed(lists) => {
            let mut ranks = vec![members; mesh.devices()];
            lists.iter().flat_map(|group| group.iter().enumerate()).for_each(|(rank, &member)| ranks[member] = rank);
            look_up(b, mesh, |position| ranks[position])
        }
    };
    let keep_below = |b: &mut Builder, holders: usize, held: Value, other: Value| {
        let holders = b.fill_integer(holders as i128, b.ty(rank));
        let holds = b.compare(Comparison::Lt, rank, holders);
        b.select(holds, held, other)
    };
    if members == 1 {
        let zeros = b.fill_integer(0, ty);
        return keep_below(b, 1, operand, zeros);
    }
    let rounds = std::iter::successors(Some(1), |holders| Some(2 * holders)).take_while(|&holders| holders < members);
    rounds.fold(operand, |held, holders| {
        let pairs = (0..holders.min(members - holders)).map(|sender| (sender, sender + holders)).collect();
        let permute = Collective { kind: CollectiveKind::Permute(pairs), groups };
        let received = b.op(Op::Collective(Intern::new(permute)), &[held], ty);
        keep_below(b, holders, held, received)
    })
}
