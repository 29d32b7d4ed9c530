//! The ops that combine many elements into one. None uses atomics, so a kernel always adds in the same order.

use shardwright_graph::{BinaryOp, Combiner, Convolution, Dot, ElementType, Node, Op, PadDim, Region, WindowDim};

use super::element::{Scalar, c_type, widened};
use super::routine::Place;
use super::writer::{Index, Writer, scaled};

/// The threads of a block.
pub(super) const THREADS: usize = 256;
/// The threads of a warp, which is the smallest team.
const WARP: usize = 32;
/// About as many threads as a large GPU keeps under way.
const BUSY_THREADS: usize = 1 << 18;
/// A thread should have this many terms, over which to spread the cost of combining its total with others.
const OWN_TERMS: usize = 8;
/// Fewer parts do not pay for a second kernel.
const FEWEST_PARTS: usize = 4;
/// A loop of one thread.
pub(super) const ALONE: (&str, usize) = ("0", 1);

/// How threads share the terms of each result. Each gets at least one.
pub(super) struct Division {
    /// If there are several, a first kernel stores the total of each, and these are the terms of the last.
    pub parts: usize,
    /// The threads for each part: a power of two.
    pub team: usize,
    /// The same for each result, in the last kernel.
    pub last_team: usize,
}

/// The totals of the parts of a reduction.
pub(super) struct Partials {
    /// The parts, and then the shape of the results.
    pub shape: Vec<usize>,
    /// One for each result.
    pub buffers: Vec<(Place, ElementType)>,
}

impl Division {
    pub fn of(region: &Region, node: &Node) -> Self {
        let whole = |team| Self { parts: 1, team, last_team: team };
        let dims = match node.op {
            Op::Reduce(dims, Combiner::Region) => dims,
            Op::Reduce(dims, Combiner::Binary(op)) if op.is_reduction() => dims,
            _ => return whole(1),
        };
        let (shape, results) = (region.ty(node.operands[0]).shape(), region.ty(node.results.get(0)).elements());
        let terms: usize = dims.iter().map(|&dim| shape[dim]).product();
        let team_for =
            |terms: usize| if terms < WARP { 1 } else { (1 << (terms / OWN_TERMS).ilog2()).clamp(WARP, THREADS) };
        // Neighbouring threads should read neighbouring elements.
        let reduces_rows = shape.iter().rposition(|&size| size > 1).is_some_and(|last| dims.contains(&last));
        let team = if reduces_rows || results < WARP { team_for(terms) } else { 1 };
        let parts = (BUSY_THREADS / results.max(1)).min(terms / (2 * OWN_TERMS)) / team;
        if parts < FEWEST_PARTS { whole(team) } else { Self { parts, team, last_team: team_for(parts) } }
    }
}

/// The type in which `node` keeps the total for a result of type `element`.
pub(super) fn total_element(node: &Node, element: ElementType) -> ElementType {
    let is_sum = match node.op {
        Op::ReduceWindow(window, Combiner::Binary(BinaryOp::Add)) => WindowDim::is_long(&window),
        Op::Dot(_) | Op::Convolution(_) | Op::Reduce(_, Combiner::Binary(BinaryOp::Add)) => true,
        _ => false,
    };
    if is_sum { widened(element) } else { element }
}

/// The index with `inner` in the dimensions `dims`, and `outer` in the others.
pub(super) fn interleave(dims: &[usize], inner: &[String], outer: &[String]) -> Vec<String> {
    let mut rest = outer.iter();
    let pick = |dim| dims.iter().position(|&it| it == dim).map(|at| &inner[at]).or_else(|| rest.next());
    (0..inner.len() + outer.len()).filter_map(pick).cloned().collect()
}

/// Where the element `within` of the window with this `number` lies in the padded input.
fn in_window(window: &WindowDim, number: &str, within: &str) -> String {
    let within = if window.reversed { &format!("({} - 1 - {within})", window.size) } else { within };
    format!("({} + {})", scaled(number, window.stride), scaled(within, window.dilation))
}

impl Writer<'_> {
    /// One element of each result of a reduction, a window, a product or a convolution.
    pub fn fold(&mut self, node: &Node, at: &Index) -> Option<Vec<Scalar>> {
        let types = self.region.result_types(node);
        let mut totals = Vec::new();
        for (number, ty) in types.iter().enumerate() {
            let first = match node.op {
                Op::Dot(_) | Op::Convolution(_) => Scalar::zero(ty.element())?,
                _ => self.value(node.operands[types.len() + number], at)?,
            };
            totals.push(self.variable(&first.convert(total_element(node, ty.element()))?)?);
        }
        match &node.op {
            Op::Reduce(dims, combiner) => self.reduce(node, dims, *combiner, &totals, at),
            Op::ReduceWindow(window, combiner) => self.reduce_window(node, window, *combiner, &totals, at),
            Op::Dot(dot) => self.dot(node, dot, &totals, at),
            Op::Convolution(convolution) => self.convolve(node, convolution, &totals, at),
            _ => None,
        }?;
        totals.iter().zip(types).map(|(total, ty)| self.variable(&total.convert(ty.element())?)).collect()
    }

    /// Combines `terms` into `totals`.
    pub fn combine(&mut self, node: &Node, combiner: Combiner, totals: &[Scalar], terms: &[Scalar]) -> Option<()> {
        let combined = match combiner {
            Combiner::Replace => terms.to_vec(),
            Combiner::Region => self.call(node.regions.last()?, &[totals, terms].concat())?,
            Combiner::Binary(op) => {
                let ([total], [term]) = (totals, terms) else { return None };
                vec![Scalar::apply(&Op::Binary(op), &[total.clone(), term.convert(total.element)?], total.element)?]
            }
        };
        self.assign(totals, &combined)
    }

    /// Stores element `i` of `partials`. Each part takes every so many of the terms.
    pub fn reduce_part(&mut self, node: &Node, partials: &Partials) -> Option<()> {
        let Op::Reduce(dims, combiner) = node.op else { return None };
        let (at, team) = (Index::from_flat("i", &partials.shape), self.team);
        let first = self.index(if team > 1 { format!("{} * {team} + lane", at.dims[0]) } else { at.dims[0].clone() });
        let elements: Vec<_> = partials.buffers.iter().map(|it| it.1).collect();
        let terms = |w: &mut Self, k: &Index| w.terms(node, &dims, k, &at.dims[1..]);
        let shape = self.reduced_shape(node, &dims);
        let totals = self.share(node, combiner, &elements, &shape, (&first, partials.shape[0] * team), terms)?;
        if team > 1 {
            self.line("if (lane > 0) return;");
        }
        let targets = partials.buffers.iter().map(|&(place, element)| self.access(place, element, &at));
        let targets: Vec<_> = targets.collect::<Option<_>>()?;
        self.assign(&targets, &totals)
    }

    fn reduced_shape(&self, node: &Node, dims: &[usize]) -> Vec<usize> {
        dims.iter().map(|&dim| self.region.ty(node.operands[0]).shape()[dim]).collect()
    }

    /// Term `k` of each input of a reduction over `dims`, for the results `at`.
    fn terms(&mut self, node: &Node, dims: &[usize], k: &Index, at: &[String]) -> Option<Vec<Scalar>> {
        let inputs = &node.operands[..node.results.len()];
        inputs.iter().map(|&input| self.value_at(input, interleave(dims, &k.dims, at))).collect()
    }

    fn reduce(&mut self, node: &Node, dims: &[usize], combiner: Combiner, totals: &[Scalar], at: &Index) -> Option<()> {
        let partials = self.partials.get(&node.results.get(0));
        let shape = partials.map_or_else(|| self.reduced_shape(node, dims), |it| vec![it.shape[0]]);
        let terms = |w: &mut Self, k: &Index| match partials {
            Some(Partials { shape, buffers }) => {
                let at = Index::from_dims([&*k.dims, &at.dims].concat(), shape);
                buffers.iter().map(|&(place, element)| w.access(place, element, &at)).collect()
            }
            None => w.terms(node, dims, k, &at.dims),
        };
        if self.team == 1 {
            return self.each(&shape, ALONE, |w, k| terms(w, &k).and_then(|it| w.combine(node, combiner, totals, &it)));
        }
        let elements: Vec<_> = totals.iter().map(|total| total.element).collect();
        let shared = self.share(node, combiner, &elements, &shape, ("lane", self.team), terms)?;
        self.combine(node, combiner, totals, &shared)
    }

    /// The totals of a team, each of whose threads takes every `step`th of the `terms` in `shape` from its `first` on.
    fn share(
        &mut self,
        node: &Node,
        combiner: Combiner,
        elements: &[ElementType],
        shape: &[usize],
        (first, step): (&str, usize),
        terms: impl FnOnce(&mut Self, &Index) -> Option<Vec<Scalar>>,
    ) -> Option<Vec<Scalar>> {
        // Each thread starts from its first term, since the initial value need not be an identity.
        let own: Vec<_> = elements.iter().map(|&it| self.variable(&Scalar::zero(it)?)).collect::<Option<_>>()?;
        self.each(shape, (first, step), |w, k| {
            let terms = terms(w, &k)?;
            w.block(&format!("if ({} == {first})", k.flat), |w| w.assign(&own, &terms))?;
            w.block("else", |w| w.combine(node, combiner, &own, &terms))
        })?;
        let team = self.team;
        if team == 1 {
            return Some(own);
        }
        let arrays: Vec<_> = elements.iter().map(|&element| (self.name("shared"), element)).collect();
        for (name, element) in &arrays {
            self.line(format!("__shared__ {} {name}[{team}];", c_type(*element)?));
        }
        let slot = |at: &str| -> Vec<_> {
            arrays.iter().map(|&(ref name, element)| Scalar { text: format!("{name}[{at}]"), element }).collect()
        };
        self.assign(&slot("lane"), &own)?;
        self.line("__syncthreads();");
        self.block(&format!("for (int half = {}; half > 0; half /= 2)", team / 2), |w| {
            w.block("if (lane < half)", |w| w.combine(node, combiner, &slot("lane"), &slot("lane + half")))?;
            w.line("__syncthreads();");
            Some(())
        })?;
        Some(slot("0"))
    }

    fn reduce_window(
        &mut self,
        node: &Node,
        window: &[WindowDim],
        combiner: Combiner,
        totals: &[Scalar],
        at: &Index,
    ) -> Option<()> {
        let (shape, pads): (Vec<_>, Vec<_>) = window.iter().map(|dim| (dim.size, dim.padding)).unzip();
        let fills: Vec<_> = totals.iter().map(|total| self.variable(total)).collect::<Option<_>>()?;
        self.each(&shape, ALONE, |w, k| {
            let dims: Vec<_> = (0..shape.len()).map(|d| in_window(&window[d], &at.dims[d], &k.dims[d])).collect();
            let terms = node.operands.iter().zip(&fills).map(|(&input, fill)| w.padded(input, &pads, &dims, fill));
            let terms: Vec<_> = terms.collect::<Option<_>>()?;
            w.combine(node, combiner, totals, &terms)
        })
    }

    fn dot(&mut self, node: &Node, dot: &Dot, total: &[Scalar], at: &Index) -> Option<()> {
        let left = self.region.ty(node.operands[0]);
        let shape: Vec<_> = dot.contracting[0].iter().map(|&dim| left.shape()[dim]).collect();
        let (batch, free) = at.dims.split_at(dot.batch[0].len());
        let free: [_; 2] = free.split_at(dot.free_dims(0, left.rank()).count()).into();
        self.each(&shape, ALONE, |w, k| {
            let mut factor = |side: usize| {
                let dims = [dot.batch[side].as_slice(), &dot.contracting[side]].concat();
                w.value_at(node.operands[side], interleave(&dims, &[batch, &k.dims].concat(), free[side]))
            };
            let factors = [factor(0)?, factor(1)?];
            w.add_product(total, factors)
        })
    }

    fn convolve(&mut self, node: &Node, dims: &Convolution, total: &[Scalar], at: &Index) -> Option<()> {
        let summed: Vec<_> =
            dims.kernel[1..].iter().map(|&dim| self.region.ty(node.operands[1]).shape()[dim]).collect();
        self.each(&summed, ALONE, |w, k| {
            let (element, feature) = (w.in_patch(node, dims, at, &k.dims)?, &at.dims[dims.output[1]..][..1]);
            let weight = w.value_at(node.operands[1], interleave(&dims.kernel, &[feature, &k.dims].concat(), &[]))?;
            w.add_product(total, [element, weight])
        })
    }

    /// What a convolution reads for its result `at` and a `term`: an input feature, and then a place in the window.
    pub fn in_patch(&mut self, node: &Node, dims: &Convolution, at: &Index, term: &[String]) -> Option<Scalar> {
        let [input, kernel, output] = [node.operands[0], node.operands[1], node.result()].map(|it| self.region.ty(it));
        let feature_groups = dims.feature_groups(input.shape(), kernel.shape());
        let batch_groups = dims.batch_groups(input.shape(), output.shape());
        let own: Vec<_> = dims.output.iter().map(|&dim| at.dims[dim].clone()).collect();
        let per_group = output.shape()[dims.output[1]] / (feature_groups * batch_groups);
        let in_group = |groups: usize, size: usize, index: &String| match groups {
            1 => index.clone(),
            _ => format!("({} / {per_group} * {size} + {index})", own[1]),
        };
        let mut pads = vec![PadDim::NONE; input.rank()];
        dims.input[2..].iter().zip(dims.window.iter()).for_each(|(&dim, window)| pads[dim] = window.padding);
        let batch = in_group(batch_groups, output.shape()[dims.output[0]], &own[0]);
        let mut read = vec![batch, in_group(feature_groups, kernel.shape()[dims.kernel[1]], &term[0])];
        read.extend(dims.window.iter().enumerate().map(|(d, it)| in_window(it, &own[2 + d], &term[1 + d])));
        self.padded(node.operands[0], &pads, &interleave(&dims.input, &read, &[]), &Scalar::zero(input.element())?)
    }

    fn add_product(&mut self, total: &[Scalar], [left, right]: [Scalar; 2]) -> Option<()> {
        let element: ElementType = total[0].element;
        if !element.is_float() && (left.element.is_float() || right.element.is_float()) {
            return None;
        }
        let operands = [left.convert(element)?, right.convert(element)?, total[0].clone()];
        self.assign(total, &[Scalar::apply(&Op::Fma, &operands, element)?])
    }
}
