//! A loop's body as a line from the first layer to the last.
//!
//! The forward ops, which the loss depends on, have their positions in program order. Every other op stands with the
//! forward values and weights that it reads, and never after a backward op that it reads. So wherever the line is cut,
//! forward values only go up and backward values only come down.

use cranelift_entity::SecondaryMap;
use shardwright_graph::analysis::{Work, count, expected_trips, matrix_flops};
use shardwright_graph::attention::Fused;
use shardwright_graph::{Located, Node, Op, Region, Value};

use super::CutError;

/// The shares of a step's matrix work that its loss may depend on. With less, a scalar is a mere statistic. With more,
/// it comes from gradients, or the step has no backward pass.
const FORWARD_SHARES: [f64; 2] = [0.1, 0.55];

/// Where each op of a body stands.
pub(super) struct Line {
    /// What each value follows from.
    pub sources: SecondaryMap<Value, Source>,
    /// For each node, whether it is in the forward pass.
    pub is_forward: Vec<bool>,
    /// The position of each node whose source is [`Source::Work`].
    pub positions: Vec<usize>,
    /// The cost of the ops at each position.
    pub costs: Vec<Cost>,
    /// The bytes that are needed on both sides of a cut just before each position.
    pub crossing: Vec<i128>,
}

/// What a value follows from. The first three take only light work, which each reader repeats for itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Source {
    /// Constants and scalar parameters.
    #[default]
    Constants,
    /// Those, and tensors of integers, such as tokens.
    Indices,
    /// Those constants, and this one tensor of floats, such as a weight.
    Array(Value),
    /// Work that is done once.
    Work,
    /// An accumulator.
    Carried,
}

/// The work of some ops.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cost {
    pub matrix_flops: f64,
    pub bytes: f64,
}

impl Line {
    /// The line of a loop's `body`, in which the carried value `counter` counts the microbatches.
    pub fn of(body: &Region, counter: usize) -> Result<Self, Located<CutError>> {
        let sources = sources(body, counter)?;
        let mut flops = vec![0.0; body.node_bound()];
        body.nodes().for_each(|(id, node)| flops[id.index()] = all_matrix_flops(body, node));
        let is_forward = forward_pass(body, &flops);
        let positions = vec![0; body.node_bound()];
        let mut line = Self { sources, is_forward, positions, costs: Vec::new(), crossing: Vec::new() };
        let work = body.nodes().filter(|(_, node)| line.source(node) == Source::Work);
        let work: Vec<_> = work.map(|(id, node)| (id.index(), node)).collect();
        let length = line.place(body, &work, &flops);
        line.measure(body, &work, &flops, length);
        Ok(line)
    }

    /// What the results of `node` follow from.
    pub fn source(&self, node: &Node) -> Source {
        node.results.iter().next().map_or(Source::Work, |result| self.sources[result])
    }

    /// The values that `node` needs from elsewhere: results of work, and the arrays behind its other operands.
    pub fn reads(&self, node: &Node) -> impl Iterator<Item = Value> {
        node.operands.iter().filter_map(|&operand| match self.sources[operand] {
            Source::Work => Some(operand),
            Source::Array(array) => Some(array),
            _ => None,
        })
    }

    /// Gives all `work` its positions, and returns their number.
    fn place(&mut self, body: &Region, work: &[(usize, &Node)], flops: &[f64]) -> usize {
        let (forward, backward): (Vec<_>, Vec<_>) = work.iter().copied().partition(|&(id, _)| self.is_forward[id]);
        let mut positions = std::mem::take(&mut self.positions);
        // The home of a forward value or a weight is with its last forward reader. A backward product looks for the last
        // forward product, which is the one that it differentiates.
        let mut homes = SecondaryMap::<Value, Option<usize>>::with_capacity(body.value_bound());
        let mut products = homes.clone();
        for (position, &(id, node)) in forward.iter().enumerate() {
            positions[id] = position;
            self.reads(node).filter(|_| flops[id] > 0.0).for_each(|value| products[value] = Some(position));
            self.reads(node).chain(node.results.iter()).for_each(|value| homes[value] = Some(position));
        }
        let last = forward.len().saturating_sub(1);
        let maker = |value: Value| (self.sources[value] == Source::Work).then(|| body[value].node.index());
        for &(id, node) in &backward {
            let home = |value| products[value].filter(|_| flops[id] > 0.0).or(homes[value]);
            let bounds = self.reads(node).filter_map(|value| home(value).or(maker(value).map(|at| positions[at])));
            positions[id] = bounds.min().unwrap_or(last);
        }

        // Ops that read nothing with a home now stand as late as they can. Two kinds go further down, so that a
        // cotangent crosses a cut only once: its copies go to their readers, and ops that merely sum it up, as for the
        // gradient of a bias, go with its lowest reader.
        let mut readers: Vec<Option<[usize; 2]>> = vec![None; body.node_bound()];
        let mut leaves = Vec::new();
        for &(id, node) in backward.iter().rev() {
            if flops[id] == 0.0 && self.reads(node).all(|value| homes[value].is_none()) {
                let Some([_, highest]) = readers[id] else {
                    leaves.push((id, node));
                    continue;
                };
                let mut reads = self.reads(node);
                if let (Some(only), None) = (reads.next(), reads.next())
                    && body.ty(only).bytes() <= body.ty(node.result()).bytes()
                {
                    positions[id] = highest;
                }
            }
            self.reads(node).filter_map(maker).for_each(|at| widen(&mut readers[at], positions[id]));
        }
        for &(id, node) in leaves.iter().rev() {
            let lowest = |at: usize| readers[at].map_or(positions[at], |[lowest, _]| lowest);
            positions[id] = self.reads(node).filter_map(maker).map(lowest).min().unwrap_or(last);
        }
        self.positions = positions;
        last + 1
    }

    fn measure(&mut self, body: &Region, work: &[(usize, &Node)], flops: &[f64], length: usize) {
        self.costs = vec![Cost::default(); length];
        let mut spans = SecondaryMap::<Value, Option<[usize; 2]>>::with_capacity(body.value_bound());
        for &(id, node) in work {
            let position = self.positions[id];
            self.costs[position].matrix_flops += flops[id];
            self.costs[position].bytes += Work::of_op(body, node).bytes_moved() as f64;
            self.reads(node).chain(node.results.iter()).for_each(|value| widen(&mut spans[value], position));
        }
        let mut changes = vec![0; length + 1];
        for (value, [first, last]) in spans.iter().filter_map(|(value, span)| Some((value, (*span)?))) {
            changes[first + 1] += i128::from(body.ty(value).bytes());
            changes[last + 1] -= i128::from(body.ty(value).bytes());
        }
        for position in 1..length {
            changes[position] += changes[position - 1];
        }
        changes.truncate(length);
        self.crossing = changes;
    }
}

/// Whether `node` is cheap enough to run again instead of having its result sent.
pub(super) fn is_light(region: &Region, node: &Node) -> bool {
    use Op::*;
    let is_costly = matches!(node.op, CustomCall(_) | Collective(_) | Fft(..) | Cholesky { .. } | TriangularSolve(_));
    // An outer product, as for a table of rotary angles, is no more work than its result is large.
    !is_costly
        && node.regions.is_empty()
        && node.results.len() == 1
        && matrix_flops(region, node) <= 2.0 * region.ty(node.result()).elements() as f64
}

fn widen(span: &mut Option<[usize; 2]>, position: usize) {
    let [first, last] = span.unwrap_or([position; 2]);
    *span = Some([first.min(position), last.max(position)]);
}

fn sources(body: &Region, counter: usize) -> Result<SecondaryMap<Value, Source>, Located<CutError>> {
    let mut sources = SecondaryMap::with_capacity(body.value_bound());
    for (at, &parameter) in body.parameters().iter().enumerate() {
        let ty = body.ty(parameter);
        sources[parameter] = match body.outputs().get(at) {
            Some(&next) if at != counter && next != parameter => Source::Carried,
            _ if ty.rank() == 0 => Source::Constants,
            _ if ty.element().is_float() => Source::Array(parameter),
            _ => Source::Indices,
        };
    }
    for (_, node) in body.nodes().filter(|(_, node)| node.op != Op::Parameter) {
        let join = |joined, &operand: &Value| match (joined, sources[operand]) {
            (Source::Carried, _) | (_, Source::Carried) => Source::Carried,
            (Source::Constants, other) | (other, Source::Constants) => other,
            (one, other) if one == other => one,
            _ => Source::Work,
        };
        let start = if is_light(body, node) { Source::Constants } else { Source::Work };
        let source = node.operands.iter().fold(start, join);
        if source == Source::Carried && all_matrix_flops(body, node) > 0.0 {
            return Err(node.origin.error(CutError::Recurrent(node.op.name())));
        }
        node.results.iter().for_each(|result| sources[result] = source);
    }
    Ok(sources)
}

/// The matrix FLOPs of `node`, with those of its regions.
fn all_matrix_flops(region: &Region, node: &Node) -> f64 {
    if Fused::of(region, node).is_some() || matches!(node.op, Op::CustomCall(_)) {
        return Work::of_op(region, node).matrix_flops;
    }
    let inner: f64 = node.regions.iter().map(count).map(|counts| counts.matmul_flops + counts.kernel_flops).sum();
    matrix_flops(region, node) + inner * expected_trips(region, node).unwrap_or(1) as f64
}

/// For each node, whether a loss depends on it. Any answer that holds the operands of its nodes gives right results.
fn forward_pass(body: &Region, flops: &[f64]) -> Vec<bool> {
    let total: f64 = flops.iter().sum();
    let mut is_forward = vec![false; body.node_bound()];
    let mut forward_flops = 0.0;
    for &output in body.outputs().iter().filter(|&&output| body.ty(output).rank() == 0) {
        let (mut pending, mut added) = (vec![body[output].node], Vec::new());
        while let Some(id) = pending.pop() {
            if !std::mem::replace(&mut is_forward[id.index()], true) {
                added.push(id.index());
                pending.extend(body[id].operands.iter().map(|&operand| body[operand].node));
            }
        }
        let joined = forward_flops + added.iter().map(|&id| flops[id]).sum::<f64>();
        if joined <= FORWARD_SHARES[1] * total {
            forward_flops = joined;
        } else {
            added.into_iter().for_each(|id| is_forward[id] = false);
        }
    }
    if forward_flops < FORWARD_SHARES[0] * total {
        is_forward.fill(true);
    }
    is_forward
}
