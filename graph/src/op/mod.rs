//! The ops of the IR, with StableHLO's meaning.
//!
//! An op never repeats a size that its types give, such as the limits of a slice. So the op that runs on a tile is
//! the same as the op that runs on the whole tensor.

mod collective;
mod cost;
mod elementwise;
mod indexing;
mod linear;
mod load;
mod structure;

pub use collective::{Collective, CollectiveKind, Groups};
pub use cost::{Amount, CallCost};
pub use elementwise::{BinaryOp, Combiner, Comparison, UnaryOp};
pub use indexing::{Indexing, PadDim, SliceDim, Window, WindowDim};
pub use linear::{Convolution, Dot, FftKind, Precision, RaggedDot, TriangularSolve};
pub use load::Load;
pub use structure::{
    Composite, CustomCall, DeviceProgram, Flow, Manual, RngAlgorithm, RngDistribution, Target, Transfer,
};

use serde::{Deserialize, Serialize};

use crate::{Axes, Dims, FunctionId, Intern, List, Literal, Name};

/// What a node computes. Operands come in StableHLO's order unless a variant says otherwise.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Op {
    /// A value that the region receives.
    Parameter,
    /// Fixed data.
    Constant(Literal),
    /// Each element's index along this dimension.
    Iota(usize),

    /// An elementwise function of one operand.
    Unary(UnaryOp),
    /// An elementwise function of two operands.
    Binary(BinaryOp),
    /// An elementwise comparison.
    Compare {
        /// The relation.
        direction: Comparison,
        /// Whether floats compare in IEEE's total order.
        total_order: bool,
    },
    /// `select(predicate, on_true, on_false)`. The predicate may be a scalar.
    Select,
    /// `clamp(least, operand, greatest)`. The bounds may be scalars.
    Clamp,
    /// `a * b + c`, rounded once.
    Fma,
    /// Conversion to the result's element type.
    Convert,
    /// The same bits as another element type. A last dimension appears or goes if the widths differ.
    BitcastConvert,
    /// Rounding to a narrower float format, kept in the same type.
    ReducePrecision {
        /// The exponent width of that format.
        exponent_bits: u32,
        /// Its mantissa width.
        mantissa_bits: u32,
    },
    /// Its region, applied to each element.
    Map,

    /// Operand dimension `d` becomes result dimension `dims[d]`, and the rest repeat it.
    Broadcast(Dims),
    /// The same elements in the result's shape.
    Reshape,
    /// Result dimension `d` is operand dimension `dims[d]`.
    Transpose(Dims),
    /// These dimensions, backwards.
    Reverse(Dims),
    /// Evenly spaced elements, as many as the result holds.
    Slice(List<SliceDim>),
    /// `pad(operand, scalar)`.
    Pad(List<PadDim>),
    /// The operands, joined along this dimension.
    Concatenate(usize),
    /// `dynamic_slice(operand, starts...)`, of the result's shape. Starts are clamped.
    DynamicSlice,
    /// `dynamic_update_slice(operand, update, starts...)`. Starts are clamped.
    DynamicUpdateSlice,
    /// `gather(operand, indices)`. Starts are clamped.
    Gather(Intern<Indexing>),
    /// `scatter(operands..., indices, updates...)`. Windows that are out of bounds are dropped.
    Scatter(Intern<Indexing>, Combiner),

    /// A general matrix product.
    Dot(Intern<Dot>),
    /// `ragged_dot(lhs, rhs, group_sizes)`.
    RaggedDot(Intern<RaggedDot>),
    /// `convolution(input, kernel)`.
    Convolution(Intern<Convolution>),
    /// `reduce(operands..., initial values...)` over these dimensions, which are sorted.
    Reduce(Dims, Combiner),
    /// `reduce_window(operands..., initial values...)`.
    ReduceWindow(Window, Combiner),
    /// `select_and_scatter(operand, source, initial value)`. Region 0 selects; a region that scatters is region 1.
    SelectAndScatter(Window, Combiner),
    /// The operands, ordered together by the region.
    Sort {
        /// The dimension to sort along.
        dimension: usize,
        /// Whether the program asks that equal keys keep their order.
        stable: bool,
    },
    /// The greatest values along the last dimension and their indices, as many as the results hold.
    TopK,
    /// A Fourier transform over this many trailing dimensions.
    Fft(FftKind, usize),
    /// The Cholesky factor of each matrix.
    Cholesky {
        /// Whether it reads and writes the lower triangle.
        lower: bool,
    },
    /// `triangular_solve(a, b)`.
    TriangularSolve(TriangularSolve),
    /// `rng(a, b)`: numbers of the result's shape from a hidden state.
    Rng(RngDistribution),
    /// `rng_bit_generator(state)`, which gives the next state and the bits.
    RngBitGenerator(RngAlgorithm),

    /// A loop. The operands are the carried values, one for each result, and then the values that it only reads.
    /// Region 0, the condition, and region 1, the body, both take all of them; the body returns the carried ones.
    While,
    /// `case(index, values...)`. Each region is a branch that takes all the values; an index out of range runs the
    /// last.
    Case,
    /// A call.
    Call(FunctionId),
    /// A named op whose region is its decomposition.
    Composite(Intern<Composite>),
    /// A call to code outside the program. Its called computations are its regions.
    CustomCall(Intern<CustomCall>),
    /// Its operands, unchanged; nothing is moved or merged across it.
    OptimizationBarrier,
    /// A token that follows all of its operands.
    AfterAll,
    /// Data to or from outside the region. The token is the last operand and the last result.
    Transfer(Intern<Transfer>),
    /// `read(handle)`: the tensor that a variable holds now.
    Read,
    /// `write(handle, tensor)`: replaces what a variable holds. It has no results.
    Write,
    /// An op that we do not know, under its full name. Its attributes are in the node.
    Opaque(Name),

    /// Its operand, in the sharding and placement of its result.
    ShardingConstraint,
    /// Gives its operand the same sharding as all others with this group number. It has no results.
    ShardingGroup(u64),
    /// Its operand; shardings propagate through it only in this direction.
    PropagationBarrier(Flow),
    /// A region that the user partitioned over some axes.
    Manual(Intern<Manual>),
    /// Its region, applied to its operands, on one part of the cluster only.
    Launch(Intern<Target>),
    /// Communication among devices, applied to each operand.
    Collective(Intern<Collective>),
    /// The device's coordinate along these axes, as an integer scalar.
    AxisIndex(Axes),
    /// The device's id, which is [`Mesh::device_id`](crate::Mesh::device_id) of its position.
    PartitionId,
    /// Runs its region on every replica. Devices that differ only along these axes are replicas of each other: they
    /// run the same program. An operand whose layout uses the axes is per-replica, and any other is shared. Replicas
    /// meet only in collectives.
    Replicate(Axes),
    /// Runs all its regions at once, each on its own devices and on tiles of the operands.
    ParallelExecute(List<DeviceProgram>),
}

impl Op {
    /// A short name for messages: StableHLO's without the dialect, or the target of a custom call.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Parameter => "parameter",
            Self::Constant(_) => "constant",
            Self::Iota(_) => "iota",
            Self::Unary(op) => op.name(),
            Self::Binary(op) => op.name(),
            Self::Compare { .. } => "compare",
            Self::Select => "select",
            Self::Clamp => "clamp",
            Self::Fma => "fma",
            Self::Convert => "convert",
            Self::BitcastConvert => "bitcast_convert",
            Self::ReducePrecision { .. } => "reduce_precision",
            Self::Map => "map",
            Self::Broadcast(_) => "broadcast_in_dim",
            Self::Reshape => "reshape",
            Self::Transpose(_) => "transpose",
            Self::Reverse(_) => "reverse",
            Self::Slice(_) => "slice",
            Self::Pad(_) => "pad",
            Self::Concatenate(_) => "concatenate",
            Self::DynamicSlice => "dynamic_slice",
            Self::DynamicUpdateSlice => "dynamic_update_slice",
            Self::Gather(_) => "gather",
            Self::Scatter(..) => "scatter",
            Self::Dot(_) => "dot_general",
            Self::RaggedDot(_) => "ragged_dot",
            Self::Convolution(_) => "convolution",
            Self::Reduce(..) => "reduce",
            Self::ReduceWindow(..) => "reduce_window",
            Self::SelectAndScatter(..) => "select_and_scatter",
            Self::Sort { .. } => "sort",
            Self::TopK => "top_k",
            Self::Fft(..) => "fft",
            Self::Cholesky { .. } => "cholesky",
            Self::TriangularSolve(_) => "triangular_solve",
            Self::Rng(_) => "rng",
            Self::RngBitGenerator(_) => "rng_bit_generator",
            Self::While => "while",
            Self::Case => "case",
            Self::Call(_) => "call",
            Self::Composite(composite) => composite.name.as_str(),
            Self::CustomCall(call) => call.target.as_str(),
            Self::OptimizationBarrier => "optimization_barrier",
            Self::AfterAll => "after_all",
            Self::Transfer(transfer) => transfer.name(),
            Self::Read => "read",
            Self::Write => "write",
            Self::Opaque(name) => name.as_str(),
            Self::ShardingConstraint => "sharding_constraint",
            Self::ShardingGroup(_) => "sharding_group",
            Self::PropagationBarrier(_) => "propagation_barrier",
            Self::Manual(_) => "manual_computation",
            Self::Launch(_) => "launch",
            Self::Collective(collective) => collective.kind.name(),
            Self::AxisIndex(_) => "axis_index",
            Self::PartitionId => "partition_id",
            Self::Replicate(_) => "replicate",
            Self::ParallelExecute(_) => "parallel_execute",
        }
    }

    /// Whether each element of the result depends only on the same element of each operand that is not a scalar.
    pub fn is_elementwise(&self) -> bool {
        use Op::*;
        matches!(
            self,
            Unary(_) | Binary(_) | Compare { .. } | Select | Clamp | Fma | Convert | ReducePrecision { .. } | Map
        )
    }

    /// Whether a partitioned module may have it around its `replicate`, where it only says which part of an argument
    /// or result is meant.
    pub fn is_glue(&self) -> bool {
        matches!(self, Self::Slice(_) | Self::Reshape | Self::Concatenate(_))
    }

    /// Whether the op itself may do more than compute its results. A call may, until it is inlined.
    pub fn has_effects(&self) -> bool {
        match self {
            Self::CustomCall(call) => call.has_side_effect,
            Self::Call(_) | Self::Transfer(_) | Self::Opaque(_) | Self::Rng(_) | Self::ShardingGroup(_) => true,
            Self::Read | Self::Write => true,
            _ => false,
        }
    }
}
