//! Products and convolutions as calls to cuBLAS, whose matrices are column-major.

use rustc_hash::FxHashMap;
use shardwright_graph::ElementType::{self, BF16, F16, F32, F64};
use shardwright_graph::{Convolution, Dot, Node, Op, PadDim, Region, Type, Value};

use super::fold::interleave;
use super::routine::{Place, Planner, Stage};
use super::writer::{Index, strides};

/// The most elements that the patches of a convolution may take of the scratch space.
const MOST_PATCH_ELEMENTS: usize = 1 << 28;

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
type Strided = (Place, Vec<usize>);

/// Whether cuBLAS takes the types of a product or a convolution.
pub(super) fn is_gemm(region: &Region, node: &Node) -> bool {
    let types = [node.operands[0], node.operands[1], node.result()].map(|value| region.ty(value));
    let has_types = matches!(
        types.map(|ty| ty.element()),
        [F64, F64, F64] | [F32, F32, F32] | [BF16, BF16, BF16 | F32] | [F16, F16, F16 | F32]
    );
    has_types && types.iter().all(|ty| ty.elements() > 0)
}

/// Whether a convolution is computed as the product of its weights with the input's patch for each place in the result.
pub(super) fn has_patches(region: &Region, node: &Node, dims: &Convolution) -> bool {
    let [input, kernel, output] = [node.operands[0], node.operands[1], node.result()].map(|value| region.ty(value));
    let each = |ty: Type| ty.elements() / output.shape()[dims.output[1]];
    is_gemm(region, node)
        && dims.feature_groups(input.shape(), kernel.shape()) * dims.batch_groups(input.shape(), output.shape()) == 1
        && each(output).saturating_mul(each(kernel)) <= MOST_PATCH_ELEMENTS
}

fn size(shape: &[usize], dims: &[usize]) -> usize {
    dims.iter().map(|&dim| shape[dim]).product()
}

impl Planner<'_> {
    pub fn dot(&mut self, node: &Node, dot: &Dot) -> Option<()> {
        let [left, right] = [0, 1].map(|side| self.region.ty(node.operands[side]).shape());
        let free = |side: usize, shape: &[usize]| dot.free_dims(side, shape.len()).collect::<Vec<_>>();
        let first = [dot.batch[1].to_vec(), free(1, right), dot.contracting[1].to_vec()];
        let second = [dot.batch[0].to_vec(), dot.contracting[0].to_vec(), free(0, left)];
        let factors = [self.matrix(node.operands[1], &first)?, self.matrix(node.operands[0], &second)?];
        let [batch, rows, depth] = first.map(|dims| size(right, &dims));
        self.gemm(node, factors, [batch, rows, size(left, &second[2]), depth])
    }

    pub fn convolve(&mut self, node: &Node, dims: &Convolution) -> Option<()> {
        let [kernel, output] = [node.operands[1], node.result()].map(|value| self.region.ty(value).shape());
        let (feature, outputs) = (dims.output[1], vec![dims.kernel[0]]);
        let summed: Vec<_> = (0..kernel.len()).filter(|&dim| dim != outputs[0]).collect();
        let (before, after) = (Vec::from_iter(0..feature), Vec::from_iter(feature + 1..output.len()));
        let [outer, inner, depth] = [size(output, &before), size(output, &after), size(kernel, &summed)];
        // The result is dense either way: with its features last, or as a matrix for each place before them.
        if inner == 1 {
            let patches = self.patches(node, dims, &summed, [Vec::new(), vec![feature], before])?;
            let weights = self.matrix(node.operands[1], &[Vec::new(), outputs, summed])?;
            self.gemm(node, [weights, patches], [1, output[feature], outer, depth])
        } else {
            let patches = self.patches(node, dims, &summed, [before, after, vec![feature]])?;
            let weights = self.matrix(node.operands[1], &[Vec::new(), summed, outputs])?;
            self.gemm(node, [patches, weights], [outer, inner, output[feature], depth])
        }
    }

    /// The patches as matrices. They have the result's shape, with the weights' `summed` dimensions for its features.
    fn patches(&mut self, node: &Node, dims: &Convolution, summed: &[usize], form: [Vec<usize>; 3]) -> Option<Matrix> {
        let mut window = dims.window.iter();
        if dims.input == dims.output && window.all(|it| it.size == 1 && it.stride == 1 && it.padding == PadDim::NONE) {
            return self.matrix(node.operands[0], &form);
        }
        let (kernel, output) = (self.region.ty(node.operands[1]), self.region.ty(node.result()));
        let ty = output.with_size(dims.output[1], size(kernel.shape(), summed)).with_element(kernel.element());
        let (place, patch) = (self.scratch(ty), kernel.with_size(dims.kernel[0], 1));
        self.kernel(ty.elements(), 1, |w| {
            let at = Index::from_flat("i", ty.shape());
            let within = Index::from_flat(&at.dims[dims.output[1]], patch.shape());
            let term: Vec<_> = dims.kernel[1..].iter().map(|&dim| within.dims[dim].clone()).collect();
            let scalar = w.in_patch(node, dims, &at, &term)?;
            let target = w.access(place, ty.element(), &at)?;
            w.assign(&[target], &[scalar])
        })?;
        Matrix::new(&(place, strides(ty.shape())), ty.shape(), &form)
    }

    /// Stores the result of `node`. The sizes are the batch, the rows, the columns and the depth.
    fn gemm(&mut self, node: &Node, factors: [Matrix; 2], sizes: [usize; 4]) -> Option<()> {
        let [Ok(batch), Ok(rows), Ok(columns), Ok(depth)] = sizes.map(i32::try_from) else { return None };
        let elements = [node.operands[0], node.result()].map(|value| self.region.ty(value).element());
        let result = self.home(node.result());
        self.stored.insert(node.result(), result);
        self.routine.stages.push(Stage::Gemm(Gemm { factors, result, batch, rows, columns, depth, elements }));
        Some(())
    }

    /// `value` as matrices whose batch, rows and columns are `dims`: where it is, or else in the scratch space.
    fn matrix(&mut self, value: Value, dims: &[Vec<usize>; 3]) -> Option<Matrix> {
        let ty = self.region.ty(value);
        if let Some(matrix) =
            strided(self.region, &self.stored, value).and_then(|it| Matrix::new(&it, ty.shape(), dims))
        {
            return Some(matrix);
        }
        let (order, place) = ([&*dims[0], &dims[2], &dims[1]].concat(), self.scratch(ty));
        let shape: Vec<_> = order.iter().map(|&dim| ty.shape()[dim]).collect();
        self.kernel(ty.elements(), 1, |w| {
            let at = Index::from_flat("i", &shape);
            let scalar = w.value_at(value, interleave(&order, &at.dims, &[]))?;
            let target = w.access(place, ty.element(), &at)?;
            w.assign(&[target], &[scalar])
        })?;
        let mut steps = vec![0; ty.rank()];
        order.iter().zip(strides(&shape)).for_each(|(&dim, stride)| steps[dim] = stride);
        Matrix::new(&(place, steps), ty.shape(), dims)
    }
}

/// Where `value` lies, if it is only another view of something stored.
fn strided(region: &Region, stored: &FxHashMap<Value, Place>, value: Value) -> Option<Strided> {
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
    fn new((place, strides): &Strided, shape: &[usize], dims: &[Vec<usize>; 3]) -> Option<Self> {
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
