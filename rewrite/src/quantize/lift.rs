//! Finding layers, and wrapping each in a composite: `layer(lhs, rhs)` or `layer(lhs, rhs, bias)`.

use rustc_hash::FxHashMap;
use shardwright_graph::analysis::{expected_trips, matrix_flops, trip_count};
use shardwright_graph::*;

use super::activations::{given_range, rectified};
use super::numbers::is_wide;
use super::products::epilogue;
use super::writer::{annotate, outer_operand};
use super::{Affine, Layer, Lifted};

/// The name of a layer's composite, before its number.
const PREFIX: &str = "shardwright.quantizable_";

/// What the passes know of a layer.
#[derive(Clone, Debug)]
pub(super) struct Site {
    /// The dot or convolution.
    pub op: Op,
    /// Its result.
    pub ty: Type,
    /// The operand that has no zero point: the weight, if there is one.
    pub side: usize,
    pub has_weight: bool,
    /// For each operand, the dimensions that a scale may run along, in order, and the result's dimension for each.
    pub kept: [(Shape, Shape); 2],
    /// The length of its sums.
    pub terms: usize,
    /// Where each activation's range comes from.
    pub ranges: [Option<Range>; 2],
    /// Whether it runs a known number of times, so that calibration can see all that it reads.
    pub is_observable: bool,
    /// The dimension of the result that a bias runs along.
    pub bias: Option<usize>,
    /// Whether it ends in a ReLU.
    pub is_rectified: bool,
}

impl Site {
    /// Whether it multiplies groups of rows, whose sizes are its third operand, by a matrix each.
    pub fn is_ragged(&self) -> bool {
        matches!(self.op, Op::RaggedDot(_))
    }

    /// The number of operands of its product.
    pub fn operands(&self) -> usize {
        2 + usize::from(self.is_ragged())
    }
}

/// The source of an activation's range.
#[derive(Clone, Copy, Debug)]
pub(super) enum Range {
    /// Calibration of the tensor with this number.
    Observed(usize),
    /// A quantize and dequantize pair in the program.
    Given(Affine),
}

#[derive(Clone, Copy)]
struct Weight {
    ty: Type,
    argument: Option<usize>,
}

/// A product with the ops after it that join its layer.
struct Pattern {
    product: NodeId,
    bias: Option<(Value, usize)>,
    is_rectified: bool,
}

struct Lifter<'a> {
    main: &'a Function,
    layers: Vec<Layer>,
    sites: Vec<Site>,
    tensors: usize,
    names: FxHashMap<String, usize>,
}

pub(super) fn lift(module: &Module, is_weight: &[bool]) -> Lifted {
    let main = module.main();
    let weight = |(at, &value): (usize, &Value)| {
        stored(main.body.ty(value), Some(at)).filter(|_| is_weight.get(at) == Some(&true))
    };
    let weights: Vec<_> = main.body.parameters().iter().enumerate().map(weight).collect();
    let mut lifter = Lifter { main, layers: Vec::new(), sites: Vec::new(), tensors: 0, names: FxHashMap::default() };
    let body = lifter.region(&main.body, &weights, 1.0, true);
    Lifted { module: module.with_body(body), layers: lifter.layers, sites: lifter.sites, tensors: lifter.tensors }
}

/// The number of the layer that `node` is, if any.
pub(super) fn layer_of(node: &Node) -> Option<usize> {
    let Op::Composite(composite) = &node.op else { return None };
    composite.name.strip_prefix(PREFIX).filter(|_| composite.rule.is_none())?.parse().ok()
}

/// Whether layers are sought in region `at` of `node`.
fn is_entered(node: &Node, at: usize) -> bool {
    matches!((&node.op, at), (Op::While, 1) | (Op::Case, _))
}

impl Lifter<'_> {
    /// `source` with its layers lifted. It gets these weights as parameters, and runs `trips` times.
    fn region(&mut self, source: &Region, parameters: &[Option<Weight>], trips: f64, is_observable: bool) -> Region {
        let patterns: FxHashMap<NodeId, Pattern> = source.nodes().filter_map(|(id, _)| pattern(source, id)).collect();
        let (mut b, mut map) = (Builder::with_capacity(source.node_count()), ValueMap::new());
        let mut weights: FxHashMap<Value, Weight> =
            source.parameters().iter().zip(parameters).filter_map(|(&value, &weight)| Some((value, weight?))).collect();
        let mut tensors = FxHashMap::default();
        for (id, node) in source.nodes() {
            if let Some(pattern) = patterns.get(&id) {
                let product = &source[pattern.product];
                let (mut site, weight) = site(source, pattern, &weights, is_observable);
                let has_ranges = is_observable && !site.is_ragged();
                for side in (0..2).filter(|&side| has_ranges && (side != site.side || weight.is_none())) {
                    let operand = product.operands[side];
                    let given = given_range(source, operand).filter(|it| side != site.side || it.zero_point == 0);
                    site.ranges[side] = Some(given.map(Range::Given).unwrap_or_else(|| {
                        self.tensors += usize::from(!tensors.contains_key(&operand));
                        Range::Observed(*tensors.entry(operand).or_insert(self.tensors - 1))
                    }));
                }
                map[node.result()] = wrap(&mut b, source, pattern, node.result(), &map, self.layers.len());
                let layer = Layer {
                    name: self.name(product, weight.and_then(|weight| weight.argument)),
                    origin: product.origin,
                    op: product.op.name(),
                    weight: weight.map(|weight| weight.ty),
                    weight_argument: weight.and_then(|weight| weight.argument),
                    flops: matrix_flops(source, product) * trips,
                };
                self.layers.push(layer);
                self.sites.push(site);
                continue;
            }
            weights.extend(viewed(source, node, &weights).map(|weight| (node.result(), weight)));
            let inner = |(at, inner): (usize, &Region)| {
                if !is_entered(node, at) {
                    return inner.clone();
                }
                let weight = |at| weights.get(&outer_operand(node, at)?).copied();
                let parameters: Vec<_> = (0..inner.parameters().len()).map(weight).collect();
                let is_counted = trip_count(source, node).is_some_and(|trips| trips > 0);
                let trips = trips * expected_trips(source, node).unwrap_or(1) as f64;
                self.region(inner, &parameters, trips, is_observable && is_counted)
            };
            let regions = node.regions.iter().enumerate().map(inner).collect();
            let operands = map.all(&node.operands);
            let results = b.copy(source, node, &operands, regions);
            map.bind(node.results.iter(), results.iter());
        }
        let mut region = b.finish(&map.all(source.outputs()));
        region.remove_dead();
        region
    }

    fn name(&mut self, product: &Node, argument: Option<usize>) -> String {
        let scope = product.origin.source.and_then(|source| source.name).map(|name| {
            let parts = name.split('/').filter(|part| !part.starts_with("jit("));
            parts.collect::<Vec<_>>().join("/")
        });
        let name = (argument.and_then(|at| self.main.arguments[at].name).map(|name| name.as_str().to_owned()))
            .or(scope.filter(|scope| scope.contains('/')))
            .or(argument.map(|at| format!("arg{at}")))
            .unwrap_or_else(|| product.op.name().to_owned());
        let mut unique = name.clone();
        while self.names.contains_key(&unique) {
            let count = self.names.entry(name.clone()).or_default();
            *count += 1;
            unique = format!("{name}#{count}");
        }
        self.names.insert(unique.clone(), 1);
        unique
    }
}

fn stored(ty: Type, argument: Option<usize>) -> Option<Weight> {
    (is_wide(ty) || ty.quantization().is_some()).then_some(Weight { ty, argument })
}

/// The weight that `node` is or shows.
fn viewed(region: &Region, node: &Node, weights: &FxHashMap<Value, Weight>) -> Option<Weight> {
    let operand = || weights.get(&node.operands[0]).copied();
    match node.op {
        Op::Constant(_) => stored(region.ty(node.result()), None),
        Op::Transpose(_) | Op::Reshape | Op::DynamicSlice | Op::ShardingConstraint => operand(),
        Op::Convert => stored(region.ty(node.result()), None).and(operand()),
        Op::Slice(_) => operand().map(|it| Weight { ty: it.ty.with_shape(region.ty(node.result()).shape()), ..it }),
        _ => None,
    }
}

/// The layer that starts at `product`, if any, with its last node.
fn pattern(region: &Region, product: NodeId) -> Option<(NodeId, Pattern)> {
    let node = &region[product];
    let fits = match &node.op {
        Op::Dot(dot) => !dot.contracting[0].is_empty(),
        Op::Convolution(it) => {
            it.batch_groups(region.ty(node.operands[0]).shape(), region.ty(node.result()).shape()) == 1
        }
        Op::RaggedDot(it) => it.group_dim.is_some(),
        _ => false,
    };
    if !fits || !node.operands[..2].iter().chain([&node.result()]).all(|&value| is_wide(region.ty(value))) {
        return None;
    } else if matches!(node.op, Op::RaggedDot(_)) {
        return Some((product, Pattern { product, bias: None, is_rectified: false }));
    }
    let next = |id: NodeId| {
        let value = region[id].result();
        let mut users = region.users(value);
        let is_inner = !region[value].is_annotated() && !region.outputs().contains(&value);
        users.next().filter(|_| is_inner && users.next().is_none())
    };
    let biased = next(product).filter(|&(id, _)| region[id].op == Op::Binary(BinaryOp::Add)).and_then(|(id, at)| {
        let other = region[id].operands[1 - at];
        // A sum of two products of rank one belongs to neither.
        let is_product = matches!(region.definition(other).op, Op::Dot(_));
        Some((id, vector(region, other).filter(|_| !is_product)?))
    });
    let last = biased.map_or(product, |(id, _)| id);
    let relu = next(last).map(|(id, _)| id).filter(|&id| rectified(region, &region[id]).is_some());
    Some((relu.unwrap_or(last), Pattern { product, bias: biased.map(|(_, bias)| bias), is_rectified: relu.is_some() }))
}

/// The vector that `value` repeats, and the dimension that it runs along.
fn vector(region: &Region, value: Value) -> Option<(Value, usize)> {
    let (node, shape) = (region.definition(value), region.ty(value).shape());
    let (source, dim) = match node.op {
        _ if shape.len() == 1 => (value, 0),
        _ if region[value].is_annotated() => return None,
        Op::Broadcast(dims) => vector(region, node.operands[0]).map(|(source, dim)| (source, dims[dim]))?,
        Op::Reshape => {
            let (source, _) = vector(region, node.operands[0])?;
            let size = region.ty(source).elements();
            (source, shape.iter().position(|&it| it == size).filter(|_| region.ty(value).elements() == size)?)
        }
        _ => return None,
    };
    (region.ty(source).elements() == shape[dim]).then_some((source, dim))
}

fn site(
    region: &Region,
    pattern: &Pattern,
    weights: &FxHashMap<Value, Weight>,
    is_observable: bool,
) -> (Site, Option<Weight>) {
    let node = &region[pattern.product];
    let shapes = [0, 1].map(|side| region.ty(node.operands[side]).shape());
    let found = [0, 1].map(|side| weights.get(&node.operands[side]));
    let mut kept = [Vec::new(), Vec::new()];
    match &node.op {
        Op::Dot(dot) => {
            let mut next = dot.batch[0].len()..;
            for side in 0..2 {
                kept[side].extend(dot.batch[side].iter().copied().zip(0..));
                kept[side].extend(dot.free_dims(side, shapes[side].len()).zip(&mut next));
                kept[side].sort_unstable();
            }
        }
        Op::Convolution(it) => kept = [vec![(it.input[0], it.output[0])], vec![(it.kernel[0], it.output[1])]],
        // The result has no dimension for the groups, so these scales never follow the product.
        Op::RaggedDot(it) => {
            kept[1].extend((0..shapes[1].len()).filter(|dim| !it.dot.contracting[1].contains(dim)).map(|dim| (dim, 0)));
        }
        _ => {}
    }
    let kept: [(Shape, Shape); 2] = kept.map(|pairs| pairs.into_iter().unzip());
    let side = usize::from(found[1].is_some() || found[0].is_none() || !matches!(node.op, Op::Dot(_)));
    let summed = shapes[1].iter().enumerate().filter(|(dim, _)| !kept[1].0.contains(dim));
    let site = Site {
        op: node.op.clone(),
        ty: region.ty(node.result()),
        side,
        has_weight: found[side].is_some(),
        terms: summed.map(|(_, size)| size).product(),
        kept,
        ranges: [None; 2],
        is_observable,
        bias: pattern.bias.map(|(_, dim)| dim),
        is_rectified: pattern.is_rectified,
    };
    (site, found[side].copied())
}

/// Adds the composite of layer `number`, which stands for `result` of `source`.
fn wrap(b: &mut Builder, source: &Region, pattern: &Pattern, result: Value, map: &ValueMap, number: usize) -> Value {
    let product = &source[pattern.product];
    let operands: ValueList =
        product.operands.iter().chain(pattern.bias.as_ref().map(|it| &it.0)).map(|&it| map[it]).collect();
    b.origin = product.origin;
    let mut body = b.inner();
    let parameters: ValueList = operands.iter().map(|&operand| body.parameter(b.ty(operand))).collect();
    let value = body.copy(source, product, &parameters[..product.operands.len()], Vec::new()).get(0);
    let value = epilogue(&mut body, value, pattern.bias.map(|(_, dim)| (parameters[2], dim)), pattern.is_rectified);
    annotate(&mut body, value, source[result]);
    let op = Op::Composite(Intern::new(Composite { name: Name::new(&format!("{PREFIX}{number}")), rule: None }));
    let wrapped = b.node(op, &operands, &[source.ty(result)], vec![body.finish(&[value])], Attributes::EMPTY).get(0);
    annotate(b, wrapped, source[result]);
    wrapped
}
