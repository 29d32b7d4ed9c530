//! A layer's product in each scheme.

use shardwright_graph::BinaryOp::{Add, Maximum, Multiply};
use shardwright_graph::ElementType::{F16, I32};
use shardwright_graph::*;

use super::Affine;
use super::lift::Site;
use super::numbers::{SCALE, fold, spread, with_broadcast, with_number};
use super::writer::{Writer, annotate};

/// Sums of products of integers, and what they stand for.
pub(super) struct Sums {
    pub value: Value,
    /// The scales, which run along `dims`.
    pub scales: Value,
    pub dims: Shape,
    pub is_rectified: bool,
}

impl Writer<'_> {
    /// The result of the layer `node`, with its bias and activation.
    pub fn quantized_layer(&mut self, node: &Node, layer: usize, affines: [Option<Affine>; 2]) -> Value {
        let site = &self.task.lifted.sites[layer];
        let mut bias = site.bias.map(|dim| (self.map[node.operands[2]], dim));
        let product = if self.task.format.scheme.is_static() {
            let mut sums = self.static_sums(node, site, affines);
            if let Some(steps) = bias.and_then(|bias| whole_bias(&mut self.b, bias, &sums, site.terms)) {
                (sums.value, bias) = (with_broadcast(&mut self.b, Add, sums.value, steps, &sums.dims), None);
            }
            let product = sums.dequantize(&mut self.b);
            self.sums.extend(bias.is_none().then_some((node.result(), sums)));
            product
        } else {
            self.quantized_product(node, site, affines)
        };
        let product = self.b.convert(product, site.ty.element());
        let result = epilogue(&mut self.b, product, bias, site.is_rectified);
        annotate(&mut self.b, result, self.source[node.result()]);
        result
    }

    /// The product alone, in any float type.
    pub fn quantized_product(&mut self, node: &Node, site: &Site, affines: [Option<Affine>; 2]) -> Value {
        let scheme = self.task.format.scheme;
        if scheme.is_static() {
            return self.static_sums(node, site, affines).dequantize(&mut self.b);
        }
        if scheme.is_weight_only() {
            return self.float_product(node, site);
        }
        let operands = [0, 1].map(|side| self.by_channel(node, site, side));
        let ty = site.ty.with_element(if scheme.element().is_integer() { I32 } else { SCALE });
        let sums = self.b.op(narrow_op(&site.op), &operands.map(|[numbers, _]| numbers), ty);
        let floats = self.b.convert(sums, SCALE);
        (0..2).fold(floats, |it, side| with_broadcast(&mut self.b, Multiply, it, operands[side][1], &site.kept[side].1))
    }

    /// An operand's numbers, and its scales along the dimensions that the result keeps.
    fn by_channel(&mut self, node: &Node, site: &Site, side: usize) -> [Value; 2] {
        let (value, kept) = (node.operands[side], &site.kept[side].0);
        let shape = self.source.ty(value).shape();
        let group = channels(shape, kept);
        let is_weight = side == site.side && site.has_weight;
        let [numbers, scales] = if is_weight { self.weight(value, &group) } else { self.narrow_here(value, &group) };
        let sizes: Shape = kept.iter().map(|&dim| shape[dim]).collect();
        [numbers, fold(&mut self.b, scales, |b, scales| [b.reshape(scales, &sizes)])[0]]
    }

    /// The product of float activations and narrow weights.
    fn float_product(&mut self, node: &Node, site: &Site) -> Value {
        let (mut operands, weight) = (self.map.all(&node.operands[..site.operands()]), node.operands[site.side]);
        let (ty, kept) = (self.source.ty(weight), &site.kept[site.side].0);
        // The scales of a block, or of one of several matrices, must come before the product.
        let blocks = self.task.format.block.and_then(|block| blocks(ty.shape(), kept, block));
        if let Some(group) = blocks.or_else(|| site.is_ragged().then(|| channels(ty.shape(), kept))) {
            let ([numbers, scales], b) = (self.weight(weight, &group), &mut self.b);
            let (numbers, scales) = (b.convert(numbers, SCALE), spread(b, scales, ty.shape(), &group));
            let floats = b.binary(Multiply, numbers, scales);
            operands[site.side] = b.convert(floats, ty.element());
            return b.op(site.op.clone(), &operands, site.ty);
        }
        // With the scales after the product, only a conversion stands between the stored weight and its use.
        let ([numbers, scales], b) = (self.by_channel(node, site, site.side), &mut self.b);
        operands[site.side] = b.convert(numbers, ty.element());
        // Unscaled sums would overflow f16.
        let sums = if site.ty.element() == F16 { site.ty.with_element(SCALE) } else { site.ty };
        let sums = b.op(site.op.clone(), &operands, sums);
        let floats = b.convert(sums, SCALE);
        with_broadcast(b, Multiply, floats, scales, &site.kept[site.side].1)
    }

    /// The sums of `(activation - zero point) * weight`.
    fn static_sums(&mut self, node: &Node, site: &Site, affines: [Option<Affine>; 2]) -> Sums {
        let (kept, dims) = &site.kept[site.side];
        let affine = affines[1 - site.side].expect("a static layer has a range for each activation");
        let mut input = self.activation(node.operands[1 - site.side], affine);
        let ([weight, scales], scale_dims) = match affines[site.side] {
            None => (self.by_channel(node, site, site.side), dims.clone()),
            Some(other) => {
                let scale = self.b.fill_float(other.scale, Type::scalar(SCALE));
                ([self.activation(node.operands[site.side], other), scale], Shape::new())
            }
        };
        let (b, mut op, zero) = (&mut self.b, narrow_op(&site.op), affine.zero_point);
        if let Op::Convolution(convolution) = &mut op
            && zero != 0
        {
            // A convolution pads with the integer 0, which does not stand for zero.
            let mut padding = vec![PadDim::NONE; convolution.input.len()];
            convolution.input[2..].iter().zip(&*convolution.window).for_each(|(&dim, it)| padding[dim] = it.padding);
            let filler = b.fill_integer(zero.into(), b.ty(input).with_shape(&[]));
            input = b.pad(input, filler, &padding);
            let window = convolution.window.iter().map(|&dim| WindowDim { padding: PadDim::NONE, ..dim }).collect();
            *convolution = Intern::new(Convolution { window, ..**convolution });
        }
        let operands = if site.side == 1 { [input, weight] } else { [weight, input] };
        let mut value = b.op(op, &operands, site.ty.with_element(I32));
        if zero != 0 {
            let summed: Shape = (0..b.ty(weight).rank()).filter(|dim| !kept.contains(dim)).collect();
            let [correction] = fold(b, weight, |b, weight| {
                let wide = b.convert(weight, I32);
                let totals = b.reduce(Add, wide, &summed);
                [with_number(b, Multiply, totals, -zero as f64)]
            });
            value = with_broadcast(b, Add, value, correction, dims);
        }
        let [scales] = fold(b, scales, |b, scales| [with_number(b, Multiply, scales, affine.scale)]);
        Sums { value, scales, dims: scale_dims, is_rectified: site.is_rectified }
    }
}

impl Sums {
    fn dequantize(&self, b: &mut Builder) -> Value {
        let floats = b.convert(self.value, SCALE);
        with_broadcast(b, Multiply, floats, self.scales, &self.dims)
    }
}

/// `product`, plus a vector along one dimension, and then through a ReLU.
pub(super) fn epilogue(b: &mut Builder, product: Value, bias: Option<(Value, usize)>, is_rectified: bool) -> Value {
    let biased = bias.map_or(product, |(bias, dim)| with_broadcast(b, Add, product, bias, &[dim]));
    if is_rectified { with_number(b, Maximum, biased, 0.0) } else { biased }
}

/// A bias in the scale of `sums`, if it is known to fit beside them. That of a channel with tiny weights does not.
fn whole_bias(b: &mut Builder, (bias, dim): (Value, usize), sums: &Sums, terms: usize) -> Option<Value> {
    let ty = Some(b.ty(bias)).filter(|_| *sums.dims == [dim])?;
    let room = f64::from(i32::MAX) - terms as f64 * 255.0 * 128.0;
    let number = |value: Value, at| match &b.definition(value).op {
        Op::Constant(literal) => literal.float_at(b.ty(value).element(), at),
        _ => None,
    };
    let steps =
        |at| Some((number(bias, at)? / number(sums.scales, at)?).round_ties_even()).filter(|it| it.abs() < room);
    let steps: Vec<f64> = (0..ty.elements()).map(steps).collect::<Option<_>>()?;
    Some(b.constant(Literal::from_floats(I32, steps), ty.with_element(I32)))
}

/// The tiles that each hold all the terms of a sum.
fn channels(shape: &[usize], kept: &[usize]) -> Shape {
    (0..shape.len()).map(|dim| if kept.contains(&dim) { 1 } else { shape[dim] }).collect()
}

/// The tiles of `block` terms along the longest summed dimension of a weight that it divides.
fn blocks(shape: &[usize], kept: &[usize], block: usize) -> Option<Shape> {
    let summed = (0..shape.len()).filter(|dim| !kept.contains(dim) && shape[*dim].is_multiple_of(block));
    let cut = summed.max_by_key(|&dim| shape[dim])?;
    Some((0..shape.len()).map(|dim| if dim == cut { block } else { 1 }).collect())
}

/// The product `op`, without what it asks of float arithmetic.
fn narrow_op(op: &Op) -> Op {
    let precision = Default::default();
    match op {
        Op::Dot(dot) => Op::Dot(Intern::new(Dot { precision, algorithm: None, ..**dot })),
        Op::Convolution(convolution) => Op::Convolution(Intern::new(Convolution { precision, ..**convolution })),
        _ => op.clone(),
    }
}
