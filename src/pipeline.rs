//! The passes, in order. Each takes the module and gives the next, so that only one or two are ever in memory.

mod collectives;
mod guard;

use shardwright_cluster::Cluster;
use shardwright_graph::{self as graph, Mesh, Module};
use shardwright_partitioner::{self as partitioner, Order, Proof, Shardings};
use shardwright_rewrite as rewrite;
use shardwright_simulator::Report;

use crate::model::{self, Built};
use crate::plan::{self, DEFAULT_CHIP};
use crate::saved::Saved;
use crate::search::{Recipe, Sharded, Source};
use crate::unannotate::unannotate;
use crate::{
    Cause, Figures, ModelStep, Options, Program, RewriteSummary, SearchSummary, Shortfall, placement, replicas,
    rewriting, search, stages, target,
};

/// An inlined module on its way through the passes, with the cluster that it is for.
pub(crate) struct Pipeline<'a> {
    pub module: Module,
    pub cluster: Cluster,
    /// The options in force: those given, over those of a saved plan.
    pub options: Options,
    /// For a model, the step that the module is.
    pub step: Option<ModelStep>,
    /// The account of equality saturation, once it has run.
    pub rewriting: Option<RewriteSummary>,
    /// The module before that, until the two have been compared.
    unrewritten: Option<Module>,
    /// The account of the search, once there has been one.
    pub search: Option<SearchSummary>,
    /// Whether neither the program nor an option says what the mesh is.
    pub is_mesh_open: bool,
    /// How the shardings are chosen, once the search has settled that.
    pub recipe: Recipe,
    /// What it was made from, if a search may start again from there.
    pub source: Option<Source<'a>>,
    replicas: rewrite::Replicas,
    /// The order in which a pipeline's stages work.
    order: Order,
    /// The saved plan whose stages take the place of the passes, as long as no option changes it.
    saved: Option<&'a Saved>,
    /// What [`try_out`](Self::try_out) made of the optimized module.
    chosen: Option<Box<Chosen>>,
    report: Option<Report>,
}

struct Chosen {
    shardings: Shardings,
    partitioned: Module,
    proof: Proof,
}

/// A program before any pass.
pub(crate) struct Input {
    pub module: Module,
    /// For a model, the step that the module is.
    pub step: Option<ModelStep>,
    /// Its plan, if one had to be made to settle that step.
    pub trial: Option<Pipeline<'static>>,
}

/// The program as it is written, or a model's step.
pub(crate) fn read(program: &Program, options: &Options, default_chip: &str) -> Result<Input, Cause> {
    if options.grad.is_some() && (program.model().is_some() || program.saved().is_some()) {
        return Err(Cause::Inapplicable { option: "--grad", only: "to StableHLO, not to a model or a saved plan" });
    }
    rewriting::check_names(&Saved::options_under(program.saved(), options))?;
    let Some(model) = program.model() else {
        // The text is read first: it may be a damaged config.json.
        let module = read_imported(program, options)?;
        let only = "to a built-in model or a config.json, and this is StableHLO";
        options.model.first_for_models().map_or(Ok(()), |option| Err(Cause::Inapplicable { option, only }))?;
        return Ok(Input { module, step: None, trial: None });
    };
    let built = match program.saved().map(|saved| (saved, options.over(&saved.options))) {
        Some((saved, options)) if options == saved.options => {
            let step = saved.model.as_ref().map(|(_, step)| step.clone());
            return Ok(Input { module: saved.input.clone(), step, trial: None });
        }
        Some((_, options)) => model.build(&options, DEFAULT_CHIP),
        None => model.build(options, default_chip),
    };
    built.map(|Built { module, step, trial }| Input { module, step: Some(step), trial })
}

fn read_imported(program: &Program, options: &Options) -> Result<Module, Cause> {
    if let Some(saved) = program.saved() {
        if options.dynamic_size.is_some() || !options.shape.is_empty() {
            return Err(Cause::FixedShapes);
        }
        return Ok(saved.input.clone());
    }
    let sizes = graph::ReadOptions {
        shapes: options.shape.clone(),
        dynamic_size: options.dynamic_size,
        replicas: options.replicas,
    };
    let module = graph::read_with(program.text(), &sizes)?;
    graph::verify(&module)?;
    match &options.grad {
        Some(patterns) => crate::grad::differentiate(module, patterns),
        None => Ok(module),
    }
}

impl<'a> Pipeline<'a> {
    /// Reads and inlines the program, and applies the options that concern its mesh and annotations.
    pub fn start(program: &'a Program, options: &Options, default_chip: &str) -> Result<Self, Cause> {
        let Input { module, step, .. } = read(program, options, default_chip)?;
        Self::start_from(module, step, program.saved(), options, default_chip)
    }

    /// Like [`start`](Self::start), and optimizes it.
    pub fn optimized(program: &'a Program, options: &Options, default_chip: &str) -> Result<Self, Cause> {
        Self::optimized_from(read(program, options, default_chip)?, program, options, default_chip)
    }

    /// Like [`optimized`](Self::optimized), for a program that has been read.
    pub fn optimized_from(
        input: Input,
        program: &'a Program,
        given: &Options,
        default_chip: &str,
    ) -> Result<Self, Cause> {
        let (saved, source) = (program.saved(), Some(Source { program, given: given.clone() }));
        match input.trial {
            Some(trial) => Ok(Self { options: Saved::options_under(saved, given), ..trial }),
            None => {
                Ok(Self { source, ..Self::start_from(input.module, input.step, saved, given, default_chip)? }
                    .optimize())
            }
        }
    }

    /// Like [`start`](Self::start), for a program that has been read.
    pub fn start_from(
        mut input: Module,
        step: Option<ModelStep>,
        saved: Option<&'a Saved>,
        given: &Options,
        default_chip: &str,
    ) -> Result<Self, Cause> {
        let options = Saved::options_under(saved, given);
        let default_chip = if saved.is_some() { DEFAULT_CHIP } else { default_chip };
        let known = saved.filter(|_| given.cluster.is_none()).map(|saved| &saved.cluster);
        let describe = |module: &mut Module| {
            crate::calls::describe(module, &options).and_then(|()| crate::trips::state(module, &options.trips))
        };
        if input.replicate().is_some() {
            describe(&mut input)?;
            return Self::start_partitioned(input, options, default_chip, known);
        }
        // Attention is recognized from plain ops.
        let keeps_composites = step.is_none() && !crate::composites::wants_flash(&options);
        let inline = if keeps_composites { rewrite::inline_around_composites } else { rewrite::inline };
        let mut module = rewrite::lift_variables(inline(input)?)?;
        describe(&mut module)?;
        if step.is_none() {
            crate::composites::fuse(&mut module, &options);
        }
        let replicas = replicas::take(&mut module, given)?;
        if options.ignore_annotations {
            module = unannotate(&module);
        }
        let is_mesh_open = [module.mesh.devices(), replicas.count(), options.model.stages()] == [1; 3]
            && options.mesh.is_none()
            && options.shard.is_empty();
        let (mesh, cluster) =
            placement::widen(&module, |own| target::settle(own, replicas.count(), &options, default_chip, known))?;
        let cluster = options.extensions.price(cluster);
        // Unlike devices have their positions, which no mesh can arrange.
        let is_mesh_open = is_mesh_open && !cluster.is_mixed();
        module.mesh = mesh;
        for pin in &options.shard {
            pin.apply(&mesh, module.main_mut()).map_err(|source| Cause::Pin { pin: pin.clone(), source })?;
        }
        let (module, order) = stages::cut(module, &options, step.is_some())?;
        let module = if options.model.stages() > 1 { module } else { placement::place(module, &cluster, &options)? };
        let mut module = replicas::wrap(replicas, module, &options)?;
        target::assign(&mut module, &options.devices)?;
        graph::analysis::balance_experts(&mut module, options.imbalance.unwrap_or(1.0));
        let cluster = cluster.with_device_order(module.mesh.device_ids);
        // A cluster file may have changed under its name.
        let saved = saved.filter(|saved| saved.options == options && saved.cluster.to_toml() == cluster.to_toml());
        Ok(Self { step, is_mesh_open, order, replicas, saved, ..Self::new(module, cluster, options) })
    }

    /// Regions text is a plan already, which runs as it is written once its channels are checked.
    fn start_partitioned(
        mut module: Module,
        options: Options,
        default_chip: &str,
        known: Option<&Cluster>,
    ) -> Result<Self, Cause> {
        let Options { cluster, slices, memory, slow, set, all_chips, devices, no_placement, .. } = options.clone();
        let (kernels, extensions) = (options.kernels.clone(), options.extensions.clone());
        let bare = Options {
            strategy: options.strategy,
            imbalance: options.imbalance,
            kernels,
            extensions,
            trips: options.trips.clone(),
            ..Options::default()
        };
        if options != (Options { cluster, slices, memory, slow, set, all_chips, devices, no_placement, ..bare }) {
            let option = "an option other than --cluster, --slices, --memory, --slow, --set, --all-chips, --imbalance, --kernels, --trips and --devices";
            return Err(Cause::Inapplicable { option, only: "to a program that is not partitioned yet" });
        }
        partitioner::check_channels(&module)?;
        let own = Options { mesh: Some(module.mesh), ..options.clone() };
        let (mesh, cluster) = target::settle(module.mesh, 1, &own, default_chip, known)?;
        module.mesh = mesh;
        target::assign(&mut module, &options.devices)?;
        graph::analysis::balance_experts(&mut module, options.imbalance.unwrap_or(1.0));
        let cluster = options.extensions.price(cluster).with_device_order(module.mesh.device_ids);
        Ok(Self::new(module, cluster, options))
    }

    /// The same without the stages of a saved plan, for a module that is no longer that plan's.
    pub fn changed(self) -> Self {
        Self { saved: None, ..self }
    }

    pub fn optimize(mut self) -> Self {
        if let Some(saved) = self.saved {
            self.rewriting = saved.rewriting.clone();
            let input = std::mem::replace(&mut self.module, saved.optimized.clone());
            let mesh = input.mesh;
            self.unrewritten = self.rewriting.as_ref().is_some_and(|it| it.undone).then_some(input);
            if mesh != saved.optimized.mesh {
                return self.on_mesh(saved.optimized.mesh);
            }
        } else if !self.options.no_rewrite && self.module.replicate().is_none() {
            let (module, summary) = rewriting::optimize(&self.module, &self.cluster, &self.options);
            let input = std::mem::replace(&mut self.module, module);
            self.rewriting = Some(summary);
            self.remember(input);
        }
        self
    }

    /// A copy from which to make one candidate of a search.
    pub fn fork(&self) -> Pipeline<'static> {
        self.fork_with(self.module.clone())
    }

    fn fork_with(&self, module: Module) -> Pipeline<'static> {
        Pipeline {
            step: self.step.clone(),
            rewriting: self.rewriting.clone(),
            replicas: self.replicas,
            order: self.order.clone(),
            ..Pipeline::new(module, self.cluster.clone(), self.options.clone())
        }
    }

    /// The same on another `mesh` of the same devices, in the same order.
    pub fn on_mesh(mut self, mesh: Mesh) -> Self {
        self.module.mesh = Mesh { axes: mesh.axes, ..self.module.mesh };
        self.cluster = self.cluster.arranged_for(&mesh).with_device_order(self.module.mesh.device_ids);
        self
    }

    /// Partitions and simulates the optimized module under `shardings`, and keeps both for the passes that follow.
    pub fn try_out(mut self, shardings: Shardings) -> Result<(Self, Figures), Cause> {
        let (partitioned, proof) = self.partition_by(&shardings)?;
        let report = self.report.take().map_or_else(|| shardwright_backends::time(&partitioned, &self.cluster), Ok)?;
        let figures = plan::figures(&partitioned, &report);
        (self.chosen, self.report) = (Some(Box::new(Chosen { shardings, partitioned, proof })), Some(report));
        Ok((self, figures))
    }

    /// The winner of a search of its own, as a candidate in another.
    pub fn searched(mut self) -> Result<Sharded, Cause> {
        self.options.watch.progress = None;
        let mut won = search::search(&self)?;
        let shardings = won.chosen.take().expect("a search tries its winner out").shardings;
        Ok(Sharded { pipeline: won, shardings })
    }

    /// A copy with the shardings that have been settled, unless the program came partitioned.
    pub fn sharded(&self) -> Result<Option<Sharded>, Cause> {
        if self.module.replicate().is_some() {
            return Ok(None);
        }
        let mut pipeline = Pipeline { recipe: self.recipe, ..self.fork() };
        let shardings = match &self.chosen {
            Some(chosen) => chosen.shardings.clone(),
            None => self.recipe.follow(&mut pipeline)?,
        };
        Ok(Some(Sharded { pipeline, shardings }))
    }

    /// What [`try_out`](Self::try_out) made.
    pub fn partitioned(&self) -> Option<&Module> {
        self.chosen.as_ref().map(|chosen| &chosen.partitioned)
    }

    /// Takes the names of `mesh`, whose axes have the same sizes. Layouts do not refer to names.
    pub fn rename_axes(&mut self, mesh: Mesh) {
        self.module.mesh.axes = mesh.axes;
        self.chosen.iter_mut().for_each(|chosen| chosen.partitioned.mesh.axes = mesh.axes);
    }

    /// Searches and, if nothing fits, also looks for a cluster that would do.
    pub fn advise(self) -> Result<Self, Cause> {
        let mut next = self.choose()?;
        if next.saved.is_some() {
            return Ok(next);
        }
        if next.search.is_some() && next.chosen.is_none() {
            let shardings = next.recipe.follow(&mut next)?;
            next = next.try_out(shardings)?.0;
        }
        // A model's batch and mesh follow from its cluster, so its step cannot be taken to another.
        let shortfall =
            next.report.as_ref().and_then(Shortfall::of).filter(|_| next.search.is_some() && next.step.is_none());
        let enough = shortfall.and_then(|shortfall| search::enough(&next, shortfall));
        if let Some(search) = next.search.as_mut().filter(|_| enough.is_some()) {
            search.enough = enough;
        }
        Ok(next)
    }

    pub fn annotate(self) -> Result<Self, Cause> {
        let mut next = self.choose()?;
        let shardings = match next.chosen.take() {
            Some(chosen) => chosen.shardings,
            None => next.recipe.follow(&mut next)?,
        };
        Ok(Self { module: partitioner::annotate(&next.module, &shardings, &next.cluster)?, ..next })
    }

    pub fn partition(self) -> Result<Self, Cause> {
        match self.saved {
            Some(saved) => Ok(Self { module: saved.partitioned.clone(), ..self.choose()? }),
            None if self.module.replicate().is_some() => Ok(self),
            None => Ok(self.partition_afresh()?.0),
        }
    }

    /// The partitioned module of the saved plan, if that is still in force.
    pub fn saved_partition(&self) -> Option<&'a Module> {
        self.saved.map(|saved| &saved.partitioned)
    }

    pub fn partition_afresh(self) -> Result<(Self, Proof), Cause> {
        let mut next = self.choose()?;
        let (module, proof) = match next.chosen.take() {
            Some(chosen) => (chosen.partitioned, chosen.proof),
            None => {
                let shardings = next.recipe.follow(&mut next)?;
                next.partition_by(&shardings)?
            }
        };
        Ok((Self { module, ..next }, proof))
    }

    /// The simulation of the partitioned module, which the search may have made already.
    pub fn simulate(&mut self) -> Result<Report, Cause> {
        Ok(self.report.take().map_or_else(|| shardwright_backends::time(&self.module, &self.cluster), Ok)?)
    }

    fn new(module: Module, cluster: Cluster, options: Options) -> Self {
        let (replicas, order) = <_>::default();
        let (step, rewriting, unrewritten, search, recipe, source, saved, chosen, report) = <_>::default();
        Self {
            module,
            cluster,
            options,
            step,
            rewriting,
            unrewritten,
            search,
            is_mesh_open: false,
            recipe,
            source,
            replicas,
            order,
            saved,
            chosen,
            report,
        }
    }

    /// Searches, unless that has been done or the strategy is another.
    fn choose_shardings(mut self) -> Result<Self, Cause> {
        if let Some(saved) = self.saved {
            let mesh = saved.partitioned.mesh;
            let placed = if self.module.mesh == mesh { self } else { self.on_mesh(mesh) };
            return Ok(Self { search: saved.search.clone(), recipe: saved.recipe, ..placed });
        }
        let searches = match &self.step {
            Some(step) => model::is_searched(step.parallel.is_some(), &self.options),
            None => self.options.searches(),
        };
        let has_sharders = !self.options.extensions.strategies.is_empty();
        let searches = searches || has_sharders;
        if self.chosen.is_some() || self.search.is_some() || !searches || self.module.replicate().is_some() {
            return Ok(self);
        } else if self.module.mesh.devices() == 1 && !search::needs_microbatches(&self) {
            self.search = Some(SearchSummary { estimate: Some(<_>::default()), ..SearchSummary::default() });
            return Ok(self);
        }
        // Some programs can be run but not timed. For any other, the passes that follow report what failed.
        Ok(match search::search(&self) {
            Ok(winner) => Self { is_mesh_open: self.is_mesh_open, ..winner },
            Err(cause) if has_sharders && !self.options.searches() => return Err(cause),
            Err(_) => Self { search: Some(SearchSummary::default()), ..self },
        })
    }

    fn partition_by(&mut self, shardings: &Shardings) -> Result<(Module, Proof), Cause> {
        let (mut single, mut proof) = partitioner::partition(&self.module, shardings, &self.cluster)?;
        replicas::name(&mut single, self.replicas.axes(&self.module.mesh));
        let ops = single.op_count();
        let regions = partitioner::split(single, &self.order)?;
        // The split is checked too, so the calls, transfers and repeated ops that it adds are proved.
        proof.proved = (proof.proved + regions.op_count()).saturating_sub(ops);
        let regions = self.rewrite_collectives(regions, &mut proof);
        Ok((regions, proof))
    }
}
