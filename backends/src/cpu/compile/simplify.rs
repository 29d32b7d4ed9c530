//! Rewrites a kernel's ops into the few forms that the compiler takes.
//!
//! Afterwards products and reductions work in lanes, from operands without padding, and a reduction's initial value is
//! combined by an op of its own. Bounds and predicates have the shape of their result. A `reduce_window` without a
//! window is a scan along the first dimension.

use shardwright_graph::*;

use crate::cpu::lanes::{lane, reducer};
use crate::cpu::product::sum_type;

/// `region` in those forms, unless it has a type without lanes or a tensor without elements.
pub fn simplify(region: &Region) -> Option<Region> {
    let is_plain = |ty: Type| ty.quantization().is_none() && ty.elements() > 0 && lane(ty.element()).is_some();
    region.try_rebuild(|b, node, operands| {
        node.results.iter().all(|result| is_plain(region.ty(result))).then(|| {
            match simpler(b, region, node, operands) {
                Some(value) => ValueList::from_slice(&[value]),
                None => b.copy(region, node, operands, node.regions.to_vec()).into(),
            }
        })
    })
}

/// Whether a reduction is in the form that [`simplify`] gives.
pub fn is_in_lanes(region: &Region, node: &Node) -> bool {
    node.operands.len() == 1 && lane(region.ty(node.operands[0]).element()) == Some(region.ty(node.result()).element())
}

fn simpler(b: &mut Builder, region: &Region, node: &Node, operands: &[Value]) -> Option<Value> {
    let ty = (node.results.len() == 1).then(|| region.ty(node.result()))?;
    let spread = |b: &mut Builder, value: Value| {
        if b.ty(value).rank() == 0 { b.broadcast(value, ty.shape(), &[]) } else { value }
    };
    Some(match node.op {
        Op::ShardingConstraint | Op::PropagationBarrier(_) => operands[0],
        Op::Select => {
            let predicate = spread(b, operands[0]);
            b.select(predicate, operands[1], operands[2])
        }
        Op::Clamp => {
            let [least, greatest] = [0, 2].map(|at| spread(b, operands[at]));
            let raised = b.binary(BinaryOp::Maximum, operands[1], least);
            b.binary(BinaryOp::Minimum, raised, greatest)
        }
        Op::Compare { direction, total_order: true } if b.ty(operands[0]).element().is_float() => {
            let [left, right] = [0, 1].map(|at| total_order_key(b, operands[at]));
            b.compare(direction, left, right)
        }
        // Out of range, a float saturates, and an integer would wrap.
        Op::Convert
            if b.ty(operands[0]).element().is_float() && ty.element().is_integer() && ty.element().bits() < 32 =>
        {
            let (wide, (least, greatest)) = (b.convert(operands[0], ElementType::I32), ty.element().integer_range()?);
            let [least, greatest] = [least, greatest].map(|bound| b.fill_integer(bound, b.ty(wide)));
            let raised = b.binary(BinaryOp::Maximum, wide, least);
            let within = b.binary(BinaryOp::Minimum, raised, greatest);
            b.convert(within, ty.element())
        }
        Op::Reduce(_, Combiner::Binary(op)) | Op::ReduceWindow(_, Combiner::Binary(op)) => {
            reduction(b, node, op, operands, ty)?
        }
        Op::Scatter(_, Combiner::Binary(_)) if operands.len() == 3 && ty.element() != ElementType::Bool => {
            let lane = lane(ty.element()).filter(|&lane| lane != ty.element())?;
            let [operand, updates] = [0, 2].map(|at| b.convert(operands[at], lane));
            let result = b.op(node.op.clone(), &[operand, operands[1], updates], ty.with_element(lane));
            b.convert(result, ty.element())
        }
        Op::Dot(dot) => {
            let ([lhs, rhs], sum) = factors(b, operands, ty)?;
            let product = b.op(Op::Dot(dot), &[lhs, rhs], ty.with_element(sum));
            b.convert(product, ty.element())
        }
        Op::Convolution(convolution) => {
            let ([input, kernel], sum) = factors(b, operands, ty)?;
            let mut padding = vec![PadDim::NONE; ty.rank()];
            convolution.input[2..]
                .iter()
                .zip(convolution.window.iter())
                .for_each(|(&dim, it)| padding[dim] = it.padding);
            let zero = b.fill_integer(0, b.ty(input).with_shape(&[]));
            let padded = b.pad(input, zero, &padding);
            // The result has its features last.
            let order: Shape = [convolution.output[0]]
                .iter()
                .chain(&convolution.output[2..])
                .chain([&convolution.output[1]])
                .copied()
                .collect();
            let output = [0, ty.rank() - 1].into_iter().chain(1..ty.rank() - 1).collect();
            let op = Convolution { output, window: unpadded(convolution.window), ..*convolution };
            let shape: Shape = order.iter().map(|&dim| ty.shape()[dim]).collect();
            let product = b.op(Op::Convolution(Intern::new(op)), &[padded, kernel], Type::new(&shape, sum));
            let back: Shape =
                (0..ty.rank()).map(|dim| order.iter().position(|&own| own == dim)).collect::<Option<_>>()?;
            let product = b.transpose(product, &back);
            b.convert(product, ty.element())
        }
        _ => return None,
    })
}

/// Integers in the total order of the floats of `value`.
pub fn total_order_key(b: &mut Builder, value: Value) -> Value {
    let is_wide = b.ty(value).element() == ElementType::F64;
    let (float, integer) =
        if is_wide { (ElementType::F64, ElementType::I64) } else { (ElementType::F32, ElementType::I32) };
    let value = b.convert(value, float);
    let bits = b.op(Op::BitcastConvert, &[value], b.ty(value).with_element(integer));
    let [top, one] = [integer.bits() - 1, 1].map(|shift| b.fill_integer(shift.into(), b.ty(bits)));
    let signs = b.binary(BinaryOp::ShiftRightArithmetic, bits, top);
    let flips = b.binary(BinaryOp::ShiftRightLogical, signs, one);
    b.binary(BinaryOp::Xor, bits, flips)
}

/// A reduction with no initial value as its operand, which only this compiler takes.
fn reduction(b: &mut Builder, node: &Node, op: BinaryOp, operands: &[Value], ty: Type) -> Option<Value> {
    let (lane, mut terms) = (lane(ty.element())?, operands[0]);
    let op = if ty.element() == ElementType::Bool && op == BinaryOp::Add { BinaryOp::Or } else { op };
    reducer(op, lane)?;
    let initial = b.convert(operands[1], lane);
    let with_initial = |b: &mut Builder, total: Value| {
        let initial = b.broadcast(initial, ty.shape(), &[]);
        let total = b.binary(op, initial, total);
        Some(b.convert(total, ty.element()))
    };
    // Padding holds the initial value, which a scan counts only once.
    let is_once = || op.is_idempotent() || b.splat(operands[1]) == Literal::identity(op, ty.element()).as_ref();
    if let Op::ReduceWindow(window, _) = node.op
        && let Some((dim, is_reversed)) = WindowDim::cumulative(&window, b.ty(terms).shape()).filter(|_| is_once())
    {
        let flip = |b: &mut Builder, it: Value| {
            if is_reversed { b.op(Op::Reverse([dim].into()), &[it], b.ty(it)) } else { it }
        };
        let order: Shape = [dim].into_iter().chain((0..ty.rank()).filter(|&other| other != dim)).collect();
        // A short sum rounds at every step, which the other ops of a narrow float need not or cannot do here.
        let is_long_sum = op == BinaryOp::Add && WindowDim::is_long(&window);
        let is_wide = !ty.element().is_float() || op.is_idempotent() || is_long_sum;
        let terms = if is_wide { b.convert(terms, lane) } else { terms };
        let terms = flip(b, terms);
        let rows = b.transpose(terms, &order);
        let totals = b.op(Op::ReduceWindow(std::iter::empty().collect(), Combiner::Binary(op)), &[rows], b.ty(rows));
        let totals = b.transpose(totals, &(1..=dim).chain([0]).chain(dim + 1..ty.rank()).collect::<Shape>());
        let totals = flip(b, totals);
        let totals = b.convert(totals, lane);
        return with_initial(b, totals);
    }
    let inner = match node.op {
        Op::Reduce(dims, _) => Op::Reduce(dims, Combiner::Binary(op)),
        // In lanes it would not round at every step, as the scan does.
        Op::ReduceWindow(window, _)
            if ty.element().is_float()
                && lane != ty.element()
                && WindowDim::cumulative(&window, b.ty(terms).shape()).is_some() =>
        {
            return None;
        }
        Op::ReduceWindow(window, _) => {
            terms = b.pad(terms, operands[1], &window.iter().map(|it| it.padding).collect::<Vec<_>>());
            Op::ReduceWindow(unpadded(window), Combiner::Binary(op))
        }
        _ => return None,
    };
    let terms = b.convert(terms, lane);
    let total = b.op(inner, &[terms], ty.with_element(lane));
    with_initial(b, total)
}

/// The operands of a product in a type that this processor multiplies, and the type that it sums them in.
fn factors(b: &mut Builder, operands: &[Value], ty: Type) -> Option<([Value; 2], ElementType)> {
    use ElementType::*;
    // Widening them only hides that the narrow instructions would do.
    let narrowest = |value: Value| match b.definition(value) {
        Node { op: Op::Convert, operands, .. }
            if matches!((b.ty(operands[0]).element(), b.ty(value).element()), (BF16, F32) | (I8, I32)) =>
        {
            operands[0]
        }
        _ => value,
    };
    let narrow = [narrowest(operands[0]), narrowest(operands[1])];
    let elements = [b.ty(operands[0]), b.ty(operands[1]), ty].map(Type::element);
    let is_wide = elements.iter().any(|element| element.bits() == 64);
    let sum = match (elements.iter().all(|it| it.is_float()), elements.iter().all(|it| it.is_integer())) {
        (true, _) => {
            if is_wide {
                F64
            } else {
                F32
            }
        }
        (_, true) => {
            if is_wide {
                I64
            } else {
                I32
            }
        }
        _ => return None,
    };
    let [left, right] = narrow.map(|value| b.ty(value).element());
    let is_native = left == right && sum_type(left) == Some(sum);
    Some((if is_native { narrow } else { narrow.map(|value| b.convert(value, sum)) }, sum))
}

fn unpadded(window: Window) -> Window {
    window.iter().map(|&dim| WindowDim { padding: PadDim::NONE, ..dim }).collect()
}
