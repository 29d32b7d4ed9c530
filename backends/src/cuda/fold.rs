//! The ops that combine many elements into one. None uses atomics, so a kernel always adds in the same order.

use shardwright_graph::{BinaryOp, Combiner, Convolution, Dot, ElementType, Node, Op, PadDim, Region, WindowDim};

use super::element::{Scalar, c_type, widened};
use super::writer::{Index, Writer, scaled};

/// The threads of a block.
pub(super) const THREADS: usize = 256;
/// The threads of a warp, which is the smallest team.
const WARP: usize = 32;
/// With this many results, a reduction over leading dimensions has enough threads at one for each.
const MANY_RESULTS: usize = 4096;
/// A loop of one thread.
pub(super) const ALONE: (&str, usize) = ("0", 1);

/// How many threads should work on each result of `node`: a power of two, and no more than it has terms.
pub(super) fn team(region: &Region, node: &Node) -> usize {
    let Op::Reduce(dims, combiner) = node.op else { return 1 };
    let shape = region.ty(node.operands[0]).shape();
    let terms: usize = dims.iter().map(|&dim| shape[dim]).product();
    let has_any_order = matches!(combiner, Combiner::Binary(op) if op.is_reduction()) || combiner == Combiner::Region;
    // Neighbouring threads should read neighbouring elements.
    let reduces_rows = shape.iter().rposition(|&size| size > 1).is_some_and(|last| dims.contains(&last));
    let is_worth = terms >= WARP && (reduces_rows || region.ty(node.results.get(0)).elements() < MANY_RESULTS);
    if has_any_order && is_worth { THREADS.min(1 << terms.ilog2()) } else { 1 }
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
        let is_sum =
            matches!(node.op, Op::Dot(_) | Op::Convolution(_) | Op::Reduce(_, Combiner::Binary(BinaryOp::Add)));
        let mut totals = Vec::new();
        for (number, ty) in types.iter().enumerate() {
            let first = match node.op {
                Op::Dot(_) | Op::Convolution(_) => Scalar::zero(ty.element())?,
                _ => self.value(node.operands[types.len() + number], at)?,
            };
            totals.push(self.variable(&first.convert(if is_sum { widened(ty.element()) } else { ty.element() })?)?);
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

    fn reduce(&mut self, node: &Node, dims: &[usize], combiner: Combiner, totals: &[Scalar], at: &Index) -> Option<()> {
        let inputs = &node.operands[..totals.len()];
        let shape: Vec<_> = dims.iter().map(|&dim| self.region.ty(inputs[0]).shape()[dim]).collect();
        let terms = |w: &mut Self, k: &Index| -> Option<Vec<_>> {
            inputs.iter().map(|&input| w.value_at(input, interleave(dims, &k.dims, &at.dims))).collect()
        };
        let team = self.team;
        if team == 1 {
            return self.each(&shape, ALONE, |w, k| terms(w, &k).and_then(|it| w.combine(node, combiner, totals, &it)));
        }
        // Each thread starts from its first term, since the initial value need not be an identity.
        let own: Vec<_> = totals.iter().map(|total| self.variable(total)).collect::<Option<_>>()?;
        self.each(&shape, ("lane", team), |w, k| {
            let terms = terms(w, &k)?;
            w.block(&format!("if ({} == lane)", k.flat), |w| w.assign(&own, &terms))?;
            w.block("else", |w| w.combine(node, combiner, &own, &terms))
        })?;
        let arrays: Vec<_> = totals.iter().map(|total| (self.name("shared"), total.element)).collect();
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
        self.combine(node, combiner, totals, &slot("0"))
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
        let [input, kernel, output] = [node.operands[0], node.operands[1], node.result()].map(|it| self.region.ty(it));
        let feature_groups = dims.feature_groups(input.shape(), kernel.shape());
        let batch_groups = dims.batch_groups(input.shape(), output.shape());
        let own: Vec<_> = dims.output.iter().map(|&dim| at.dims[dim].clone()).collect();
        let summed: Vec<_> = dims.kernel[1..].iter().map(|&dim| kernel.shape()[dim]).collect();
        let per_group = output.shape()[dims.output[1]] / (feature_groups * batch_groups);
        let in_group = |groups: usize, size: usize, index: &String| match groups {
            1 => index.clone(),
            _ => format!("({} / {per_group} * {size} + {index})", own[1]),
        };
        let mut pads = vec![PadDim::NONE; input.rank()];
        dims.input[2..].iter().zip(dims.window.iter()).for_each(|(&dim, window)| pads[dim] = window.padding);
        self.each(&summed, ALONE, |w, k| {
            let batch = in_group(batch_groups, output.shape()[dims.output[0]], &own[0]);
            let mut read = vec![batch, in_group(feature_groups, summed[0], &k.dims[0])];
            read.extend(dims.window.iter().enumerate().map(|(d, it)| in_window(it, &own[2 + d], &k.dims[1 + d])));
            let (read, zero) = (interleave(&dims.input, &read, &[]), Scalar::zero(input.element())?);
            let element = w.padded(node.operands[0], &pads, &read, &zero)?;
            let weight =
                w.value_at(node.operands[1], interleave(&dims.kernel, &[&own[1..2], &k.dims].concat(), &[]))?;
            w.add_product(total, [element, weight])
        })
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
