//! What a product's `algorithm` does to its operands, as ops, for backends whose products take operands as they are.

use shardwright_graph::{Module, Node, Op, Region, Type, ValueList};

/// Rounds the operands of each product to the precision types of its algorithm.
pub fn round_operands(module: &mut Module) {
    for function in module.functions.values_mut() {
        let mut is_needed = false;
        function.body.walk(&mut |region, node| is_needed |= (0..2).any(|side| !steps(region, node, side).is_empty()));
        if is_needed {
            function.body = rounded(&function.body);
        }
    }
}

fn rounded(region: &Region) -> Region {
    region.rebuild(|b, node, operands| {
        let mut operands = ValueList::from_slice(operands);
        b.origin = node.origin;
        for (side, operand) in operands.iter_mut().enumerate().take(2) {
            *operand = steps(region, node, side).into_iter().fold(*operand, |value, (op, ty)| b.op(op, &[value], ty));
        }
        b.copy(region, node, &operands, node.regions.iter().map(rounded).collect()).into()
    })
}

fn steps(region: &Region, node: &Node, side: usize) -> Vec<(Op, Type)> {
    match &node.op {
        Op::Dot(dot) => dot.rounding(side, region.ty(node.operands[side])),
        Op::RaggedDot(ragged) => ragged.dot.rounding(side, region.ty(node.operands[side])),
        _ => Vec::new(),
    }
}
