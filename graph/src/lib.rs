//! The Shardwright IR, and what follows from it alone. This crate knows nothing of hardware, files or terminals.
//!
//! ```
//! use shardwright_graph::{BinaryOp, Builder, ElementType, Function, Mesh, Module, Type};
//!
//! let mut b = Builder::new();
//! let x = b.parameter(Type::new(&[8, 4], ElementType::F32));
//! let sums = b.reduce(BinaryOp::Add, x, &[1]);
//! let module = Module::new(Mesh::new([("data", 2)]), Function::new("main", b.finish(&[sums])));
//! assert_eq!(module.main().body.ty(sums).to_string(), "tensor<8xf32>");
//! ```

pub mod analysis;
pub mod attention;
mod axes;
mod builder;
mod copy;
mod describe;
mod element;
pub mod eval;
mod float;
pub mod generate;
mod intern;
mod lineage;
mod literal;
mod mesh;
mod module;
mod op;
mod origin;
mod pack;
mod print;
mod read;
mod region;
mod rule;
mod sharding;
mod types;
mod verify;

pub use axes::{Axes, Axis};
pub use builder::Builder;
pub use copy::ValueMap;
pub use describe::{DescribeError, Description, Formula, RulePattern};
pub use element::{ElementKind, ElementType};
pub use float::FloatFormat;
pub use intern::{Dims, Intern, List, Name};
pub use lineage::{Derived, Lineage};
pub use literal::Literal;
pub use mesh::{Mesh, NamedAxis};
pub use module::{Attributes, Donation, Function, FunctionId, Module, Port};
pub use op::*;
pub use origin::{Located, Origin, Reason, Source};
pub use pack::{Packed, UnpackError};
pub use print::{Substitutes, print, print_node, print_with};
pub use read::{ReadError, ReadOptions, read, read_with};
pub use region::{Edge, Node, NodeId, Region, Results, Value, ValueInfo, ValueList};
pub use rule::*;
pub use sharding::{DeviceSet, Layout, MemorySpace, Placement, Sharding, ShardingData};
pub use types::{Quantization, Shape, Type};
pub use verify::{Part, VerifyError, Violation, verify};
