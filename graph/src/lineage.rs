//! What a pass claims about its result, for a checker to confirm.

use cranelift_entity::SecondaryMap;
use cranelift_entity::packed_option::PackedOption;
use rustc_hash::FxHashMap;

use crate::{FunctionId, Module, NodeId, Value};

/// A module that a pass made from another, with the same functions.
#[derive(Clone, Debug)]
pub struct Derived {
    /// The new module.
    pub module: Module,
    /// The claims about each function that changed.
    pub functions: FxHashMap<FunctionId, Lineage>,
}

/// Which values of a new region equal those of the region that it replaces.
#[derive(Clone, Debug, Default)]
pub struct Lineage {
    /// For each old value that is still computed, the new one.
    pub values: SecondaryMap<Value, PackedOption<Value>>,
    /// The same for each inner region that changed, by its old node and its number there.
    pub inner: FxHashMap<(NodeId, usize), Lineage>,
}
