//! Scalars that say where a device's own part of a tensor starts.

use shardwright_graph::{Axes, BinaryOp, Comparison, Op, Region, Value};

/// The axes and the step, if `value` is the device's coordinate along those axes times that step.
///
/// JAX divides the device's number to get a coordinate, and wraps a start around in case it is negative.
pub(super) fn own_offset(region: &Region, value: Value) -> Option<(Axes, usize)> {
    let node = region.definition(value);
    let operand = |at: usize| own_offset(region, node.operands[at]);
    let number = |at: usize| usize::try_from(region.integer(node.operands[at])?).ok().filter(|&number| number > 0);
    // The digits above and below a place value.
    let cut = |(axes, step): (Axes, usize), place: usize| {
        let (major, minor) = axes.split_dividing((axes.size() / place).max(1));
        (step == 1 && (minor.size() == place || place >= axes.size())).then_some((major, minor))
    };
    let (axes, step) = match node.op {
        Op::AxisIndex(axes) => (axes, 1),
        Op::Convert | Op::Reshape => operand(0)?,
        Op::Binary(BinaryOp::Multiply) => {
            let ((axes, step), factor) = operand(0).zip(number(1)).or_else(|| operand(1).zip(number(0)))?;
            (axes, step.checked_mul(factor)?)
        }
        Op::Binary(BinaryOp::Divide) => (cut(operand(0)?, number(1)?)?.0, 1),
        Op::Binary(BinaryOp::Remainder) => (cut(operand(0)?, number(1)?)?.1, 1),
        Op::Select => {
            let test = region.definition(node.operands[0]);
            let asks_if_negative = matches!(test.op, Op::Compare { direction: Comparison::Lt, .. })
                && test.operands[0] == node.operands[2]
                && region.integer(test.operands[1]) == Some(0);
            operand(2).filter(|_| asks_if_negative)?
        }
        _ => return None,
    };
    let (_, greatest) = region.ty(value).element().integer_range()?;
    ((axes.size() - 1).checked_mul(step)? as i128 <= greatest).then_some((axes, step))
}
