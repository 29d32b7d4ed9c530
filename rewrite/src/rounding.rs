//! What a product's `algorithm` does to its operands, as ops, for backends whose products take operands as they are.

use shardwright_graph::{Module, Node, Op, Region, Type, ValueList};

/// Rounds the operands of each product to the precision types of its algorithm.
pub fn round_operands(module: &mut Module) {
    for function in module.functions.values_mut() {
        let mut is_needed = false;
        function.body.walk(&mut |region, node| is_needed |= steps(region, node).iter().any(|it| !it.is_empty()));
        if is_needed {
            function.body = rounded(&function.body);
        }
    }
}

fn rounded(region: &Region) -> Region {
    region.rebuild(|b, node, operands| {
        let mut operands = ValueList::from_slice(operands);
        b.origin = node.origin;
        for (operand, steps) in operands.iter_mut().zip(steps(region, node)) {
            *operand = steps.into_iter().fold(*operand, |value, (op, ty)| b.op(op, &[value], ty));
        }
        b.copy(region, node, &operands, node.regions.iter().map(rounded).collect()).into()
    })
}

fn steps(region: &Region, node: &Node) -> [Vec<(Op, Type)>; 2] {
    node.op.operand_rounding(&region.types(&node.operands))
}
