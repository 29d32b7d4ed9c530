//! Whole programs.

use std::collections::VecDeque;

use cranelift_entity::{PrimaryMap, entity_impl};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::{Axes, DeviceProgram, List, MemorySpace, Mesh, Name, Node, Op, Placement, Region, Sharding};

/// The attribute that marks a module as one replica's program. The replicas are the major axis of its mesh.
pub(crate) const REPLICAS: &str = "shardwright.replicas";
/// The attribute that names the memory of a port.
pub(crate) const MEMORY_KIND: &str = "mhlo.memory_kind";

/// A function of a module.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FunctionId(u32);
entity_impl!(FunctionId, "@");

/// Attributes that the IR carries without interpreting them: each a name and its value as MLIR text. The text of a
/// unit attribute is empty.
pub type Attributes = List<(Name, Name)>;

/// A program: functions over one mesh of devices.
///
/// The entry of a partitioned module has the global signature and a closed sharding on every port. Its body is one
/// [`Op::Replicate`], whose region is one [`Op::ParallelExecute`] on all the parameters in order. A plan with several
/// device programs may have [glue](Op::is_glue) around the `replicate`, and more functions, which are per-device code.
#[derive(Clone, Debug)]
pub struct Module {
    /// The module's symbol.
    pub name: Option<Name>,
    /// The mesh that all axes refer to.
    pub mesh: Mesh,
    /// The functions.
    pub functions: PrimaryMap<FunctionId, Function>,
    /// The function that runs.
    pub entry: FunctionId,
    /// The module's other attributes.
    pub attributes: Attributes,
}

/// A named region.
#[derive(Clone, Debug)]
pub struct Function {
    /// The function's symbol.
    pub name: Name,
    /// What it computes.
    pub body: Region,
    /// One port for each parameter of the body.
    pub arguments: Vec<Port>,
    /// One port for each output of the body.
    pub results: Vec<Port>,
}

/// What a signature says about an argument or result, besides its type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    /// The user's name for it, such as `params['embedding']`.
    pub name: Option<Name>,
    /// Its sharding annotation.
    pub sharding: Option<Sharding>,
    /// The devices and memory that hold it.
    pub placement: Placement,
    /// For an argument, whether its buffer may be reused.
    pub donation: Donation,
    /// Its other attributes.
    pub attributes: Attributes,
}

/// Whether the caller gives up an argument's buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Donation {
    /// The caller keeps it.
    #[default]
    Kept,
    /// Any result may take it.
    Donated,
    /// The result with this number takes it.
    Aliased(usize),
}

impl Port {
    /// XLA's name for its memory. The passes know one memory of the host, but callers must get the kind that they named.
    pub fn memory_kind(&self) -> &'static str {
        let named = self.attributes.iter().find(|(key, _)| key.as_str() == MEMORY_KIND);
        match self.placement.memory {
            MemorySpace::Device => "device",
            MemorySpace::Host => named.map_or("pinned_host", |(_, kind)| kind.as_str().trim().trim_matches('"')),
        }
    }
}

impl Function {
    /// A function with blank ports.
    pub fn new(name: &str, body: Region) -> Self {
        let arguments = vec![Port::default(); body.parameters().len()];
        let results = vec![Port::default(); body.outputs().len()];
        Self { name: name.into(), body, arguments, results }
    }

    /// A function with the same name and ports, and another body.
    pub fn with_body(&self, body: Region) -> Self {
        Self { name: self.name, body, arguments: self.arguments.clone(), results: self.results.clone() }
    }

    /// For each argument, the result of the same type that is its next value: the one that it is aliased to, or, if
    /// it is only donated, the first one that is left, as JAX pairs them.
    pub fn state(&self) -> Vec<Option<usize>> {
        let [arguments, results] = [self.body.parameters(), self.body.outputs()].map(|values| self.body.types(values));
        let mut is_free = vec![true; results.len()];
        let aliased = |(port, ty): (&Port, _)| match port.donation {
            Donation::Aliased(at) if results.get(at) == Some(ty) => std::mem::take(&mut is_free[at]).then_some(at),
            _ => None,
        };
        let mut state: Vec<_> = self.arguments.iter().zip(&arguments).map(aliased).collect();
        let mut free = FxHashMap::<_, VecDeque<usize>>::default();
        (0..results.len()).filter(|&at| is_free[at]).for_each(|at| free.entry(results[at]).or_default().push_back(at));
        for at in (0..state.len()).filter(|&at| self.arguments[at].donation == Donation::Donated) {
            state[at] = free.get_mut(&arguments[at]).and_then(VecDeque::pop_front);
        }
        state
    }

    /// An argument for people: `arg3`, with the user's name for it if it has one.
    pub fn argument_label(&self, index: usize) -> String {
        match self.arguments[index].name {
            Some(name) => format!("arg{index} ({name})"),
            None => format!("arg{index}"),
        }
    }
}

impl Module {
    /// A module of one function.
    pub fn new(mesh: Mesh, main: Function) -> Self {
        let mut functions = PrimaryMap::new();
        let entry = functions.push(main);
        Self { name: None, mesh, functions, entry, attributes: Attributes::EMPTY }
    }

    /// The function that runs.
    pub fn main(&self) -> &Function {
        &self.functions[self.entry]
    }

    /// The function that runs, to change.
    pub fn main_mut(&mut self) -> &mut Function {
        &mut self.functions[self.entry]
    }

    /// A module like this one whose only function has the ports of `main` and another body.
    pub fn with_body(&self, body: Region) -> Self {
        Self { name: self.name, attributes: self.attributes, ..Self::new(self.mesh, self.main().with_body(body)) }
    }

    /// The axis of the replicas, if the module is one replica's program: each has values of its own.
    pub fn replica_axes(&self) -> Axes {
        let is_marked = self.attributes.iter().any(|(key, _)| key.as_str() == REPLICAS);
        self.mesh.digits().take(is_marked.into()).map(|(_, axis)| axis).collect()
    }

    /// Removes the [`replica_axes`](Self::replica_axes) from the mesh, which leaves one replica's, and returns them.
    pub fn take_replica_axes(&mut self) -> Axes {
        let replicas = self.replica_axes();
        if let [axis] = *replicas {
            self.attributes = self.attributes.iter().copied().filter(|(key, _)| key.as_str() != REPLICAS).collect();
            self.mesh.axes = self.mesh.axes[1..].into();
            self.mesh.device_ids = self.mesh.device_ids.iter().take(axis.stride).map(|id| id % axis.stride).collect();
        }
        replicas
    }

    /// The number of ops in all functions.
    pub fn op_count(&self) -> usize {
        self.functions.values().map(|function| function.body.op_count()).sum()
    }

    /// The `replicate` of a partitioned module. Device programs refer to its operands and results by number.
    pub fn replicate(&self) -> Option<&Node> {
        let (_, node) = self.main().body.nodes().rfind(|(_, node)| !node.op.is_glue())?;
        matches!(node.op, Op::Replicate(_)).then_some(node)
    }

    /// Each distinct per-device program of a partitioned module, or `None` if the module is not partitioned.
    pub fn device_programs(&self) -> Option<Vec<(DeviceProgram, &Region)>> {
        let [replica] = &*self.replicate()?.regions else { return None };
        let (_, parallel) = replica.nodes().next_back()?;
        let Op::ParallelExecute(programs) = &parallel.op else { return None };
        Some(programs.iter().copied().zip(&parallel.regions).collect())
    }
}
