//! The verifier. Later passes index by an op's attributes without checking them, on the strength of what holds here:
//!
//! - **Types** have at most 64 dimensions and a size that fits a machine word. A token is a scalar. A quantized type
//!   stores integers, and has one positive scale, or one for each index of its dimension.
//! - **Ops** meet the constraints of the StableHLO specification on operands, results, attributes and regions.
//!   Products may mix element types, and quantized types may differ in their scales and zero points.
//! - **Constants** hold one element or all of them.
//! - **Calls** match their callee's signature, and no function reaches itself.
//! - **Variables** are only read, written, annotated, or passed through calls, loops, branches and launches. The entry
//!   returns none, and a partitioned module has none.
//! - **The mesh** has distinct names and no empty axis, and its device ids are a permutation.
//! - **Shardings** have their value's rank, and their axes are parts of the mesh that do not overlap. Inside a manual
//!   region they split nothing along its axes. A device order is a permutation, and placements lie in the mesh.
//! - **Factor rules** have their op's ranks, and use a factor at most once in a tensor.
//! - **Manual regions** see even tiles. Their axes come first in each dimension and are not manual already.
//! - **Collectives** have groups of one size, in which each device that runs the op appears once. They stay within
//!   the manual axes and the devices of their region. All replicas run the same programs.
//! - **A partitioned module** has the form that [`Module`] describes, and no other module has a `replicate` or a
//!   `parallel_execute`. Device programs run on separate devices or hosts, see tiles, and together give every result.
//!   The other functions are checked as part of each device program that calls them.
//!
//! Checking an op that is right allocates nothing, unless it has a rule or is the first with its sharding or groups.

mod elementwise;
mod error;
mod linear;
mod movement;
mod parallel;
mod reduction;
mod site;
mod structure;
#[cfg(test)]
mod tests;
mod variables;

use cranelift_entity::EntityRef;
use petgraph::graph::{DiGraph, NodeIndex};
use rustc_hash::FxHashSet;

pub use self::error::{Part, VerifyError, Violation};
use self::site::{Check, Site, count, require};
use crate::*;

/// The most dimensions in a tensor: a set of them is one word.
pub(crate) const MAX_RANK: usize = 64;
/// The most elements in a tensor, and the greatest stride or padding, so that sizes in bytes are far from overflow.
pub(crate) const MAX_ELEMENTS: usize = 1 << 56;
/// The most devices in a mesh. Passes keep tables with an entry for each.
pub(crate) const MAX_DEVICES: usize = 1 << 20;

/// Checks every invariant of the IR, and reports the first one that is broken.
pub fn verify(module: &Module) -> Result<(), Located<VerifyError>> {
    let in_module = |violation| Origin::default().error(VerifyError::Module(violation));
    parallel::mesh(module.mesh).map_err(in_module)?;
    require(module.functions.is_valid(module.entry), "it has no entry function").map_err(in_module)?;
    let is_partitioned = module.device_programs().is_some();
    let mut verifier = Verifier {
        module,
        calls: DiGraph::new(),
        has_variables: false,
        shardings: <_>::default(),
        groups: <_>::default(),
        reached: <_>::default(),
        pending: Vec::new(),
    };
    for id in module.functions.keys() {
        verifier.calls.add_node(id);
    }
    let mut names = FxHashSet::default();
    for (id, function) in &module.functions {
        let origin = function.body.nodes().next().map(|(_, node)| node.origin).unwrap_or_default();
        let in_function = |violation| origin.error(VerifyError::Function { name: function.name, violation });
        require(names.insert(function.name), "another function has its name").map_err(in_function)?;
        verifier.signature(function).map_err(in_function)?;
        if id == module.entry {
            variables::entry(&function.body).map_err(in_function)?;
        }
        if is_partitioned && id != module.entry {
            continue;
        } else if is_partitioned {
            parallel::partitioned_form(module).map_err(in_function)?;
        }
        let stage = if is_partitioned { Stage::Entry } else { Stage::Global };
        let scope = Scope { function: id, stage, manual: None, replicas: Axes::NONE, devices: DeviceSet::ALL };
        verifier.region(&function.body, scope)?;
    }
    if is_partitioned {
        verifier.device_functions()?;
    }
    verifier.no_recursion()
}

/// What has been learned about a module so far.
struct Verifier<'a> {
    module: &'a Module,
    /// An edge from each caller to its callee, with the place of the call.
    calls: DiGraph<FunctionId, Origin>,
    /// Whether any value so far is the handle of a variable.
    has_variables: bool,
    /// The shardings that are known to be right under some manual axes.
    shardings: FxHashSet<(Sharding, Axes)>,
    /// The collectives whose groups are known to be right in some scope.
    groups: FxHashSet<(Intern<Collective>, Scope)>,
    /// The functions that device programs call, each in the scope of its caller.
    reached: FxHashSet<Scope>,
    /// Those of them that are not checked yet.
    pending: Vec<Scope>,
}

/// What the ops around a region say about it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Scope {
    function: FunctionId,
    stage: Stage,
    /// The axes along which values are tiles, if the region is in a manual one or a device program.
    manual: Option<Axes>,
    replicas: Axes,
    devices: DeviceSet,
}

/// Where a region is in the partitioned form.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Stage {
    /// In a module that is not partitioned.
    Global,
    /// The body of the function.
    Entry,
    /// The region of the `replicate`.
    Replica,
    /// In a device program.
    Device,
}

impl Verifier<'_> {
    fn signature(&mut self, function: &Function) -> Check {
        let body = &function.body;
        structure::boundary(body)?;
        count("argument ports", function.arguments.len(), body.parameters().len())?;
        count("result ports", function.results.len(), body.outputs().len())?;
        let arguments = function.arguments.iter().zip(body.parameters()).zip((0..).map(Part::Argument));
        let results = function.results.iter().zip(body.outputs()).zip((0..).map(Part::Result));
        for ((port, &value), part) in arguments.chain(results) {
            self.annotation(part, body.ty(value), port.sharding, port.placement, Axes::NONE)?;
            if let Donation::Aliased(result) = port.donation {
                part.require(result < function.results.len(), "is aliased to a result that does not exist")?;
            }
        }
        Ok(())
    }

    fn region(&mut self, region: &Region, scope: Scope) -> Result<(), Located<VerifyError>> {
        for (_, node) in region.nodes() {
            let site = Site { region, node };
            let in_op = |violation| node.origin.error(VerifyError::in_op(region, node, violation));
            self.node(site, scope).map_err(in_op)?;
            for (at, inner) in node.regions.iter().enumerate() {
                self.region(inner, self.inner_scope(node, at, scope))?;
            }
            if self.has_variables {
                variables::handles(site, scope.stage == Stage::Global).map_err(in_op)?;
            }
        }
        Ok(())
    }

    fn inner_scope(&self, node: &Node, at: usize, scope: Scope) -> Scope {
        match node.op {
            Op::Manual(manual) => Scope { manual: Some(scope.manual.unwrap_or_default().union(manual.axes)), ..scope },
            Op::Replicate(replicas) => Scope { stage: Stage::Replica, replicas, ..scope },
            Op::ParallelExecute(programs) => {
                let manual = Some(self.module.mesh.all_axes());
                Scope { stage: Stage::Device, manual, devices: programs[at].devices, ..scope }
            }
            _ => scope,
        }
    }

    fn node(&mut self, site: Site, scope: Scope) -> Check {
        for (at, value) in site.node.results.iter().enumerate() {
            let ValueInfo { ty, sharding, placement, .. } = site.region[value];
            structure::ty(Part::Result(at), ty)?;
            self.has_variables |= ty.is_variable();
            if sharding.is_some() || placement.devices != DeviceSet::ALL {
                self.annotation(Part::Result(at), ty, sharding, placement, scope.manual.unwrap_or_default())?;
            }
        }
        site.node.regions.iter().try_for_each(structure::boundary)?;
        match &site.node.op {
            Op::Parameter => site.arity(0, 1, 0),
            Op::Constant(literal) => structure::constant(site, literal),
            Op::Iota(dim) => movement::iota(site, *dim),
            Op::Unary(op) => elementwise::unary(site, *op),
            Op::Binary(op) => elementwise::binary(site, *op),
            Op::Compare { total_order, .. } => elementwise::compare(site, *total_order),
            Op::Select => elementwise::select(site),
            Op::Clamp => elementwise::clamp(site),
            Op::Fma => elementwise::fma(site),
            Op::Convert => elementwise::convert(site),
            Op::BitcastConvert => elementwise::bitcast_convert(site),
            Op::ReducePrecision { exponent_bits, .. } => elementwise::reduce_precision(site, *exponent_bits),
            Op::Map => elementwise::map(site),
            Op::Broadcast(dims) => movement::broadcast(site, dims),
            Op::Reshape => movement::reshape(site),
            Op::Transpose(dims) => movement::transpose(site, dims),
            Op::Reverse(dims) => movement::reverse(site, dims),
            Op::Slice(dims) => movement::slice(site, dims),
            Op::Pad(dims) => movement::pad(site, dims),
            Op::Concatenate(dim) => movement::concatenate(site, *dim),
            Op::DynamicSlice => movement::dynamic_slice(site),
            Op::DynamicUpdateSlice => movement::dynamic_update_slice(site),
            Op::Gather(indexing) => movement::gather(site, indexing),
            Op::Scatter(indexing, combiner) => movement::scatter(site, indexing, *combiner),
            Op::Dot(dot) => linear::dot(site, dot),
            Op::RaggedDot(ragged) => linear::ragged_dot(site, ragged),
            Op::Convolution(convolution) => linear::convolution(site, convolution),
            Op::Reduce(dims, combiner) => reduction::reduce(site, dims, *combiner),
            Op::ReduceWindow(window, combiner) => reduction::reduce_window(site, window, *combiner),
            Op::SelectAndScatter(window, combiner) => reduction::select_and_scatter(site, window, *combiner),
            Op::Sort { dimension, .. } => reduction::sort(site, *dimension),
            Op::TopK => reduction::top_k(site),
            Op::Fft(kind, rank) => linear::fft(site, *kind, *rank),
            Op::Cholesky { .. } => linear::cholesky(site),
            Op::TriangularSolve(solve) => linear::triangular_solve(site, *solve),
            Op::Rng(distribution) => elementwise::rng(site, *distribution),
            Op::RngBitGenerator(algorithm) => elementwise::rng_bit_generator(site, *algorithm),
            Op::While => structure::while_loop(site),
            Op::Case => structure::case(site),
            Op::Launch(_) => structure::applies_region(site),
            Op::Call(callee) => self.call(site, scope, *callee),
            Op::Composite(composite) => {
                structure::applies_region(site)?;
                structure::rule(site, composite.rule)
            }
            Op::CustomCall(call) => structure::rule(site, call.rule).and(structure::rule(site, call.added_rule)),
            Op::OptimizationBarrier => structure::identity(site, site.node.operands.len()),
            Op::AfterAll => structure::after_all(site),
            Op::Transfer(transfer) => structure::transfer(site, **transfer),
            Op::Read => variables::read(site),
            Op::Write => variables::write(site),
            Op::Opaque(_) => Ok(()),
            Op::ShardingConstraint | Op::PropagationBarrier(_) => structure::identity(site, 1),
            Op::ShardingGroup(_) => site.arity(1, 0, 0),
            Op::Manual(manual) => self.manual(site, manual, scope),
            Op::Collective(collective) => self.collective(site, *collective, scope),
            Op::AxisIndex(axes) => self.axis_index(site, *axes, scope),
            Op::PartitionId => {
                site.arity(0, 1, 0)?;
                site.result(0).is_scalar(ElementType::UI32)
            }
            Op::Replicate(axes) => self.replicate(site, *axes, scope),
            Op::ParallelExecute(programs) => self.parallel_execute(site, programs, scope),
        }
    }

    /// Checks the functions of a partitioned module besides its entry, which is checked already.
    fn device_functions(&mut self) -> Result<(), Located<VerifyError>> {
        let module = self.module;
        let mut is_called = vec![false; module.functions.len()];
        while let Some(scope) = self.pending.pop() {
            is_called[scope.function.index()] = true;
            self.region(&module.functions[scope.function].body, scope)?;
        }
        let mut others = module.functions.iter().filter(|&(id, _)| id != module.entry);
        others.try_for_each(|(id, function)| {
            require(is_called[id.index()], "no device program calls it")
                .map_err(|violation| Origin::default().error(VerifyError::Function { name: function.name, violation }))
        })
    }

    fn call(&mut self, site: Site, scope: Scope, callee: FunctionId) -> Check {
        require(self.module.functions.is_valid(callee), "its callee does not exist")?;
        let (caller, inside) = (scope.function, Scope { function: callee, ..scope });
        if scope.stage == Stage::Device && self.reached.insert(inside) {
            self.pending.push(inside);
        }
        let body = &self.module.functions[callee].body;
        structure::boundary(body)?;
        site.arity(body.parameters().len(), body.outputs().len(), 0)?;
        site.operands().zip(body.parameters()).try_for_each(|(operand, &parameter)| operand.is(body.ty(parameter)))?;
        site.results().zip(body.outputs()).try_for_each(|(result, &output)| result.is(body.ty(output)))?;
        self.calls.add_edge(NodeIndex::new(caller.index()), NodeIndex::new(callee.index()), site.node.origin);
        Ok(())
    }

    fn no_recursion(&self) -> Result<(), Located<VerifyError>> {
        let Err(cycle) = petgraph::algo::toposort(&self.calls, None) else { return Ok(()) };
        let name = self.module.functions[self.calls[cycle.node_id()]].name;
        let call = self.calls.edges_directed(cycle.node_id(), petgraph::Incoming).next();
        Err(call.map(|call| *call.weight()).unwrap_or_default().error(VerifyError::Recursion(name)))
    }
}
