//! A fusion group as a few stages on the GPU, and the source of all their kernels.
//!
//! Most groups are one kernel. A product for cuBLAS has kernels before it for operands that it cannot read where they
//! are, and one after it for the ops that follow it.

use rustc_hash::FxHashMap;
use shardwright_graph::analysis::updated_operands;
use shardwright_graph::{Builder, ElementType, Indexing, Node, Op, Region, Type, Value, ValueList};

use super::element::c_type;
use super::fold::{ALONE, Division, Partials, THREADS, interleave, total_element};
use super::gemm::{Gemm, has_patches, is_gemm};
use super::writer::{Index, Writer};

/// The functions that kernels call.
const PRELUDE: &str = include_str!("prelude.cu");
/// The parts of a scratch space, and the boxes of a collective, start at multiples of this.
pub(super) const ALIGNMENT: u64 = 256;
/// Indices have 32 bits if no tensor has more elements, which leaves room for their sums.
const MOST_SHORT_INDICES: usize = 1 << 30;

/// Some bytes into an argument of a routine: an input, an output, or after those its scratch space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub argument: usize,
    pub offset: u64,
}

/// One call on a stream.
#[derive(Debug)]
pub(super) enum Stage {
    /// A kernel, which takes its buffers and then the device's position and id.
    Kernel {
        number: usize,
        blocks: u32,
        threads: u32,
        buffers: Vec<Place>,
    },
    Gemm(Gemm),
    Copy {
        from: Place,
        to: Place,
        bytes: u64,
    },
}

/// How a GPU computes a region.
#[derive(Debug, Default)]
pub(super) struct Routine {
    pub stages: Vec<Stage>,
    pub scratch_bytes: u64,
}

/// The distinct kernels of a program, each as its text after its name.
#[derive(Default)]
pub(super) struct Kernels {
    numbers: FxHashMap<String, usize>,
    texts: Vec<String>,
}

/// The bytes of a dense tensor.
pub(super) fn bytes(ty: Type) -> u64 {
    ty.elements() as u64 * ty.element().width() as u64
}

impl Kernels {
    pub fn name(number: usize) -> String {
        format!("kernel{number}")
    }

    pub fn count(&self) -> usize {
        self.texts.len()
    }

    /// A source file with the kernels that have these `numbers`.
    pub fn source(&self, numbers: impl Iterator<Item = usize>) -> String {
        let kernel = |number| format!("\nextern \"C\" __global__ void {}{}\n", Self::name(number), self.texts[number]);
        std::iter::once(PRELUDE.into()).chain(numbers.map(kernel)).collect()
    }

    /// The routine for `region`, unless it has to be computed on the host.
    pub fn routine(&mut self, region: &Region) -> Option<Routine> {
        let (region, count) = (&without_composites(region), self.count());
        let stored = region.parameters().iter().copied().zip((0..).map(Place::of)).collect();
        let (partials, routine) = Default::default();
        let mut planner = Planner { region, stored, partials, routine, kernels: self };
        let routine = planner.plan().map(|()| planner.routine);
        if routine.is_none() {
            self.texts.drain(count..).for_each(|text| _ = self.numbers.remove(&text));
        }
        routine
    }
}

impl Place {
    fn of(argument: usize) -> Self {
        Self { argument, offset: 0 }
    }
}

/// `region` with each composite replaced by its decomposition.
fn without_composites(region: &Region) -> Region {
    let mut b = Builder::new();
    let mut copies: FxHashMap<_, _> = region.parameters().iter().map(|&it| (it, b.parameter(region.ty(it)))).collect();
    for (_, node) in region.nodes().filter(|(_, node)| node.op != Op::Parameter) {
        let operands: ValueList = node.operands.iter().map(|operand| copies[operand]).collect();
        let results = match (&node.op, &*node.regions) {
            (Op::Composite(_), [body]) => b.splice(&without_composites(body), &operands),
            _ => b.copy(region, node, &operands, node.regions.to_vec()).iter().collect(),
        };
        copies.extend(node.results.iter().zip(results));
    }
    b.finish(&region.outputs().iter().map(|output| copies[output]).collect::<ValueList>())
}

/// A routine under construction.
pub(super) struct Planner<'a> {
    pub region: &'a Region,
    pub stored: FxHashMap<Value, Place>,
    /// By the first result of their reduction.
    partials: FxHashMap<Value, Partials>,
    pub routine: Routine,
    kernels: &'a mut Kernels,
}

impl Planner<'_> {
    fn plan(&mut self) -> Option<()> {
        let region = self.region;
        let mut is_quantized = false;
        region.walk(&mut |inner, node| {
            let is_computed = |ty: &Type| ty.quantization().is_some() && region.node_count() > 1;
            is_quantized |= inner.result_types(node).iter().any(is_computed);
        });
        if is_quantized || region.has_effects() {
            return None;
        }
        let nodes = || region.nodes().map(|(_, node)| node);
        let is_fold =
            |node: &&Node| matches!(node.op, Op::Reduce(..) | Op::ReduceWindow(..) | Op::Dot(_) | Op::Convolution(_));
        let (folds, mut fused): (Vec<_>, _) = (nodes().filter(is_fold).collect(), None);
        for &node in &folds {
            self.reduce_parts(node)?;
            match &node.op {
                Op::Dot(dot) if is_gemm(region, node) => self.dot(node, dot)?,
                Op::Convolution(dims) if has_patches(region, node, dims) => self.convolve(node, dims)?,
                // Fusion gives a group just one, and sees to it that each of its elements is needed once.
                _ if folds.len() == 1 => fused = Some(node),
                _ => {
                    let results: Vec<_> = node.results.iter().map(|result| (result, self.home(result))).collect();
                    self.map(&results, Division::of(region, node).last_team)?;
                    self.stored.extend(results);
                }
            }
        }
        let update = nodes().find(|node| !updated_operands(node).is_empty());
        self.outputs(fused, update)?;
        update.map_or(Some(()), |node| self.update(node))
    }

    /// Writes the outputs that are not there yet, apart from those of `update`, with a kernel for each size.
    fn outputs(&mut self, fused: Option<&Node>, update: Option<&Node>) -> Option<()> {
        let (region, mut pending) = (self.region, Vec::new());
        for (&output, to) in region.outputs().iter().zip((region.parameters().len()..).map(Place::of)) {
            match self.stored.get(&output) {
                Some(&from) if from == to => {}
                Some(&from) => self.routine.stages.push(Stage::Copy { from, to, bytes: bytes(region.ty(output)) }),
                None if update.is_some_and(|node| node.results.iter().any(|result| result == output)) => {}
                None => pending.push((output, to)),
            }
        }
        let size = |value: Value| region.ty(value).elements();
        pending.sort_by_key(|&(output, _)| size(output));
        pending.chunk_by(|a, b| size(a.0) == size(b.0)).try_for_each(|outputs| {
            let fold = fused.filter(|node| size(node.results.get(0)) == size(outputs[0].0));
            self.map(outputs, fold.map_or(1, |node| Division::of(region, node).last_team))
        })
    }

    /// Stores values of one size. An output may be an input's buffer, so all are computed before any is stored.
    fn map(&mut self, outputs: &[(Value, Place)], team: usize) -> Option<()> {
        let region = self.region;
        self.kernel(region.ty(outputs[0].0).elements(), team, |w| {
            let (mut targets, mut scalars) = (Vec::new(), Vec::new());
            for &(value, place) in outputs {
                let at = Index::from_flat("i", region.ty(value).shape());
                scalars.push(w.value(value, &at)?);
                targets.push(w.access(place, region.ty(value).element(), &at)?);
            }
            if team > 1 {
                w.line("if (lane > 0) return;");
            }
            w.assign(&targets, &scalars)
        })
    }

    /// The schedule has already put each updated operand where its result goes.
    fn update(&mut self, node: &Node) -> Option<()> {
        let region = self.region;
        updated_operands(node).iter().try_for_each(|&operand| region.parameter_number(operand).map(drop))?;
        let target = |result: Value| Some((self.output_place(result)?, region.ty(result).element()));
        let targets: Vec<_> = node.results.iter().map(target).collect::<Option<_>>()?;
        if let Op::Scatter(indexing, _) = &node.op {
            return self.scatter(node, indexing, &targets);
        }
        let (whole, part) = (region.ty(node.result()), region.ty(node.operands[1]));
        self.kernel(part.elements(), 1, |w| {
            let at = Index::from_flat("i", part.shape());
            let scalar = w.value(node.operands[1], &at)?;
            let at = w.in_block(&node.operands[2..], [whole.shape(), part.shape()], &at)?;
            let target = w.access(targets[0].0, whole.element(), &at)?;
            w.assign(&[target], &[scalar])
        })
    }

    /// Updates that cannot meet get threads of their own, and each thread takes the others in order.
    fn scatter(&mut self, node: &Node, indexing: &Indexing, targets: &[(Place, ElementType)]) -> Option<()> {
        let Op::Scatter(_, combiner) = node.op else { return None };
        let (&indices, updates) = node.operands[targets.len()..].split_first()?;
        let [operand, windows] = [node.operands[0], updates[0]].map(|value| self.region.ty(value).shape());
        let by_index = indexing.index_dims(windows.len()).filter(|(_, dim)| !indexing.index_batch_dims.contains(dim));
        let sliding = indexing.window_dim_of_operand(operand.len()).enumerate().filter_map(|(dim, own)| {
            own.filter(|&own| indexing.index_map.contains(&dim) && windows[own] < operand[dim])
        });
        let serial: Vec<_> = by_index.map(|(own, _)| own).chain(sliding).filter(|_| !indexing.unique).collect();
        let inner: Vec<_> = serial.iter().map(|&dim| windows[dim]).collect();
        let outer: Vec<_> = (0..windows.len()).filter(|dim| !serial.contains(dim)).map(|dim| windows[dim]).collect();
        self.kernel(if operand.contains(&0) { 0 } else { outer.iter().product() }, 1, |w| {
            w.each(&inner, ALONE, |w, k| {
                let at = Index::from_dims(interleave(&serial, &k.dims, &Index::from_flat("i", &outer).dims), windows);
                let (to, tests) = w.in_operand(indexing, indices, [operand, windows], &at)?;
                tests.iter().for_each(|test| w.line(format!("if (!{test}) continue;")));
                let terms: Vec<_> = updates.iter().map(|&update| w.value(update, &at)).collect::<Option<_>>()?;
                let totals = targets.iter().map(|&(place, element)| w.access(place, element, &to));
                let totals: Vec<_> = totals.collect::<Option<_>>()?;
                w.combine(node, combiner, &totals, &terms)
            })
        })
    }

    /// The first pass of a reduction in parts.
    fn reduce_parts(&mut self, node: &Node) -> Option<()> {
        let (Division { parts, team, .. }, types) = (Division::of(self.region, node), self.region.result_types(node));
        if parts == 1 {
            return Some(());
        }
        let shape = [&[parts], types[0].shape()].concat();
        let elements = types.iter().map(|ty| total_element(node, ty.element()));
        let buffers = elements.map(|element| (self.scratch(Type::new(&shape, element)), element)).collect();
        let partials = Partials { shape, buffers };
        self.kernel(parts * types[0].elements(), team, |w| w.reduce_part(node, &partials))?;
        self.partials.insert(node.results.get(0), partials);
        Some(())
    }

    /// Adds a kernel in which a `team` of threads runs `body` for each `i` below `count`.
    pub fn kernel(&mut self, count: usize, team: usize, body: impl FnOnce(&mut Writer) -> Option<()>) -> Option<()> {
        if count == 0 {
            return Some(());
        }
        let region = self.region;
        let mut w = Writer::new(region, &self.stored, &self.partials, team);
        let mut types = region.nodes().flat_map(|(_, node)| region.result_types(node));
        let bits = if types.all(|ty| ty.elements() <= MOST_SHORT_INDICES) { 32 } else { 64 };
        w.line(format!("typedef i{bits} Index;"));
        let (blocks, threads) = if team > 1 { (count, team) } else { (count.div_ceil(THREADS), THREADS) };
        if team > 1 {
            w.line("const Index i = blockIdx.x, lane = threadIdx.x;");
        } else {
            w.line(format!("const Index i = Index(blockIdx.x) * {THREADS} + threadIdx.x;"));
            w.line(format!("if (i >= {count}) return;"));
        }
        body(&mut w)?;
        let parameter = |(number, &(_, element))| Some(format!("{}* b{number}, ", c_type(element)?));
        let parameters: String = w.buffers.iter().enumerate().map(parameter).collect::<Option<_>>()?;
        let text = format!("({parameters}int position, int id) {{\n{}\n}}", w.lines.join("\n"));
        let Kernels { numbers, texts } = &mut *self.kernels;
        let number = *numbers.entry(text).or_insert_with_key(|text| {
            texts.push(text.clone());
            texts.len() - 1
        });
        let (blocks, buffers) = (i32::try_from(blocks).ok()? as u32, w.buffers.iter().map(|it| it.0).collect());
        self.routine.stages.push(Stage::Kernel { number, blocks, threads: threads as u32, buffers });
        Some(())
    }

    fn output_place(&self, value: Value) -> Option<Place> {
        let number = self.region.outputs().iter().position(|&output| output == value)?;
        Some(Place::of(self.region.parameters().len() + number))
    }

    /// Where to store `value`.
    pub fn home(&mut self, value: Value) -> Place {
        self.output_place(value).unwrap_or_else(|| self.scratch(self.region.ty(value)))
    }

    pub fn scratch(&mut self, ty: Type) -> Place {
        let offset = self.routine.scratch_bytes;
        self.routine.scratch_bytes += bytes(ty).next_multiple_of(ALIGNMENT);
        Place { argument: self.region.parameters().len() + self.region.outputs().len(), offset }
    }
}
