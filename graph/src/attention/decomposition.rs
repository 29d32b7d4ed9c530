//! Attention and its gradients in plain ops.

use super::{Attention, Pass, Stage};
use crate::{BinaryOp, Builder, Comparison, Dot, ElementType, Op, Type, UnaryOp, Value, ValueList};

/// The score of a hidden key. It is finite, so that a row of padding gives no NaN.
pub const HIDDEN: f64 = -1e30;
/// The dimensions of the scores that a row's statistics have.
const ROWS: [usize; 4] = [0, 1, 2, 3];

pub(super) struct Forward {
    pub context: Value,
    /// The greatest score of each row.
    peaks: Value,
    /// The sum of each row's exponentials, relative to its peak.
    sums: Value,
}

impl Attention {
    /// The results of the kernel for `pass`.
    pub(super) fn decompose(self, b: &mut Builder, pass: Pass, operands: &[Value]) -> ValueList {
        let [query, key, value] = [operands[0], operands[1], operands[2]];
        let wide = widened(b.ty(query).element());
        let products = pairwise(b, query, key, wide);
        if pass == Pass::Forward {
            let Forward { context, peaks, sums } = self.forward(b, products, value, None, &mut |_, _, value| value);
            let logs = b.unary(UnaryOp::Log, sums);
            return [context, b.binary(BinaryOp::Add, peaks, logs)][..].into();
        }
        let (cotangent, log_sum, mean) = (operands[3], operands[4], operands[5]);
        let (scores, squashed) = self.scores(b, products, None);
        let shifted = by_row(b, BinaryOp::Subtract, scores, log_sum);
        let probabilities = b.unary(UnaryOp::Exponential, shifted);
        let pulled = pairwise(b, cotangent, value, wide);
        let centred = by_row(b, BinaryOp::Subtract, pulled, mean);
        let mut slopes = b.binary(BinaryOp::Multiply, probabilities, centred);
        if let Some(squashed) = squashed {
            let (one, square) = (b.fill_float(1.0, b.ty(squashed)), b.binary(BinaryOp::Multiply, squashed, squashed));
            let derivative = b.binary(BinaryOp::Subtract, one, square);
            slopes = b.binary(BinaryOp::Multiply, slopes, derivative);
        }
        let slopes = scaled(b, slopes, self.scale);
        if pass == Pass::QueryGradient {
            [over_keys(b, slopes, key)][..].into()
        } else {
            [over_queries(b, slopes, query), over_queries(b, probabilities, cotangent)][..].into()
        }
    }

    pub(super) fn forward(
        self,
        b: &mut Builder,
        products: Value,
        value: Value,
        position: Option<Value>,
        mark: &mut dyn FnMut(&mut Builder, Stage, Value) -> Value,
    ) -> Forward {
        let (scores, _) = self.scores(b, products, position);
        let scores = mark(b, Stage::Scores, scores);
        let peaks = b.reduce(BinaryOp::Maximum, scores, &[4]);
        let peaks = mark(b, Stage::Peaks, peaks);
        let shifted = by_row(b, BinaryOp::Subtract, scores, peaks);
        let weights = b.unary(UnaryOp::Exponential, shifted);
        let sums = b.reduce(BinaryOp::Add, weights, &[4]);
        let probabilities = by_row(b, BinaryOp::Divide, weights, sums);
        let probabilities = b.convert(probabilities, b.ty(value).element());
        let probabilities = mark(b, Stage::Scores, probabilities);
        Forward { context: over_keys(b, probabilities, value), peaks, sums }
    }

    /// The masked scores, and the `tanh` of the soft cap.
    fn scores(self, b: &mut Builder, products: Value, position: Option<Value>) -> (Value, Option<Value>) {
        let products = b.convert(products, widened(b.ty(products).element()));
        let mut scores = scaled(b, products, self.scale / self.soft_cap.unwrap_or(1.0));
        let squashed = self.soft_cap.map(|cap| {
            let squashed = b.unary(UnaryOp::Tanh, scores);
            scores = scaled(b, squashed, cap);
            squashed
        });
        let ty = b.ty(scores);
        if let Some(visible) = self.mask(b, ty.shape()[2], ty.shape()[4], position) {
            let (visible, hidden) = (b.broadcast(visible, ty.shape(), &[2, 4]), b.fill_float(HIDDEN, ty));
            scores = b.select(visible, scores, hidden);
        }
        (scores, squashed)
    }

    /// Which keys each query sees, unless it sees all.
    fn mask(self, b: &mut Builder, queries: usize, keys: usize, position: Option<Value>) -> Option<Value> {
        let window = self.window.filter(|&window| window < keys);
        if !self.causal && window.is_none() {
            return None;
        }
        let ty = Type::new(&[queries, keys], ElementType::I32);
        let [rows, columns] = [0, 1].map(|dim| b.op(Op::Iota(dim), &[], ty));
        let ahead = b.binary(BinaryOp::Subtract, columns, rows);
        // A key is as many positions back as `ahead` is less than the position of the first query.
        let mut bound = |direction, back: usize| {
            let limit = match position {
                Some(position) => {
                    let back = b.fill_integer(back as i128, b.ty(position));
                    let limit = b.binary(BinaryOp::Subtract, position, back);
                    b.broadcast(limit, ty.shape(), &[])
                }
                None => b.fill_integer(keys as i128 - queries as i128 - back as i128, ty),
            };
            b.compare(direction, ahead, limit)
        };
        let bounds = [self.causal.then(|| bound(Comparison::Le, 0)), window.map(|back| bound(Comparison::Gt, back))];
        bounds.into_iter().flatten().reduce(|past, near| b.binary(BinaryOp::And, past, near))
    }
}

/// The product of each row of a tensor like the query with each row of one like the key.
pub(super) fn pairwise(b: &mut Builder, by_query: Value, by_key: Value, element: ElementType) -> Value {
    b.dot(by_head([0, 2], &[4], &[3]), by_query, by_key, element)
}

/// The type that a softmax computes in.
pub(super) fn widened(element: ElementType) -> ElementType {
    if element == ElementType::F64 { element } else { ElementType::F32 }
}

/// For each query, the rows of a tensor like the key, summed with `weights` that are like the scores.
fn over_keys(b: &mut Builder, weights: Value, by_key: Value) -> Value {
    let sums = weighted(b, by_head([0, 1], &[4], &[1]), weights, by_key);
    b.transpose(sums, &[0, 2, 1, 3, 4])
}

/// For each key, the rows of a tensor like the query, summed with `weights` that are like the scores.
fn over_queries(b: &mut Builder, weights: Value, by_query: Value) -> Value {
    let sums = weighted(b, by_head([0, 1], &[2, 3], &[1, 3]), weights, by_query);
    b.transpose(sums, &[0, 2, 1, 3])
}

fn weighted(b: &mut Builder, dot: Dot, weights: Value, rows: Value) -> Value {
    let element = b.ty(rows).element();
    let weights = b.convert(weights, element);
    b.dot(dot, weights, rows, element)
}

/// A product for each sequence and key head, which the left operand has in the dimensions `batch`.
fn by_head(batch: [usize; 2], left: &[usize], right: &[usize]) -> Dot {
    Dot { batch: [batch.into(), [0, 2].into()], contracting: [left.into(), right.into()], ..Dot::default() }
}

fn by_row(b: &mut Builder, op: BinaryOp, scores: Value, statistic: Value) -> Value {
    let repeated = b.broadcast(statistic, b.ty(scores).shape(), &ROWS);
    b.binary(op, scores, repeated)
}

fn scaled(b: &mut Builder, value: Value, factor: f64) -> Value {
    let factor = b.fill_float(factor, b.ty(value));
    b.binary(BinaryOp::Multiply, value, factor)
}
