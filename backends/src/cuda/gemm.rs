//! Products as calls to cuBLAS, whose matrices are column-major.

use rustc_hash::FxHashMap;
use shardwright_graph::ElementType::{self, BF16, F16, F32, F64};
use shardwright_graph::{Node, Op, Region, Value};

use super::routine::Place;
use super::writer::strides;

/// `result = first * second` for each of a batch, where the result has `rows` and `columns` and is dense.
///
/// A row-major product is the column-major product of its operands in the other order.
#[derive(Clone, Copy, Debug)]
pub(super) struct Gemm {
    pub factors: [Matrix; 2],
    pub result: Place,
    pub batch: i32,
    pub rows: i32,
    pub columns: i32,
    pub depth: i32,
    /// The type of the factors, and that of the result.
    pub elements: [ElementType; 2],
}

/// A batch of matrices in memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Matrix {
    pub place: Place,
    pub is_transposed: bool,
    /// The distance between columns as they are stored.
    pub leading: i32,
    pub batch_stride: i64,
}

/// A tensor in memory, with the distance between neighbours along each dimension.
pub(super) type Strided = (Place, Vec<usize>);

/// Whether cuBLAS can compute `node`.
pub(super) fn is_gemm(region: &Region, node: &Node) -> bool {
    let Op::Dot(_) = node.op else { return false };
    let types = [node.operands[0], node.operands[1], node.result()].map(|value| region.ty(value));
    let has_types = matches!(
        types.map(|ty| ty.element()),
        [F64, F64, F64] | [F32, F32, F32] | [BF16, BF16, BF16 | F32] | [F16, F16, F16 | F32]
    );
    has_types && types.iter().all(|ty| ty.elements() > 0)
}

/// Where `value` lies, if it is only another view of something stored.
pub(super) fn strided(region: &Region, stored: &FxHashMap<Value, Place>, value: Value) -> Option<Strided> {
    let (node, dense) = (region.definition(value), strides(region.ty(value).shape()));
    if let Some(&place) = stored.get(&value) {
        return Some((place, dense));
    }
    let &operand = node.operands.first()?;
    match node.op {
        Op::Transpose(dims) => {
            strided(region, stored, operand).map(|(place, of)| (place, dims.iter().map(|&dim| of[dim]).collect()))
        }
        Op::Reshape => {
            let (place, of) = strided(region, stored, operand)?;
            (of == strides(region.ty(operand).shape())).then_some((place, dense))
        }
        _ => None,
    }
}

impl Matrix {
    /// A tensor of `shape` whose batch, rows and columns are these `dims`, if cuBLAS can read it where it is.
    pub fn new((place, strides): &Strided, shape: &[usize], dims: &[Vec<usize>; 3]) -> Option<Self> {
        // The size and stride of some dimensions as one.
        let merged = |dims: &[usize]| {
            dims.iter().rev().filter(|&&dim| shape[dim] > 1).try_fold((1, 1), |(size, stride), &dim| match size {
                1 => Some((shape[dim], strides[dim])),
                _ => (strides[dim] == size * stride).then_some((size * shape[dim], stride)),
            })
        };
        let [batch, rows, columns] = [merged(&dims[0])?, merged(&dims[1])?, merged(&dims[2])?];
        let (is_transposed, leading) = match (rows, columns) {
            ((size, 1), (_, stride)) => (false, stride.max(size)),
            ((_, stride), (size, 1)) => (true, stride.max(size)),
            _ => return None,
        };
        let batch_stride = if batch.0 > 1 { batch.1 as i64 } else { 0 };
        Some(Self { place: *place, is_transposed, leading: leading.try_into().ok()?, batch_stride })
    }
}
