//! The text of one kernel: its variables, scopes, indices and buffers.

use rustc_hash::FxHashMap;
use shardwright_graph::{ElementType, Region, Value};

use super::element::{Scalar, c_type};
use super::fold::Partials;
use super::routine::Place;

/// A value that is read at many indices is written out for each, which can double the text with every op.
const MOST_LINES: usize = 20_000;
/// A kernel's parameters take at most 4 KiB.
const MOST_BUFFERS: usize = 500;

/// An element of a tensor. Both forms are C expressions that need no brackets, so only the one that is used costs
/// anything.
#[derive(Clone)]
pub(super) struct Index {
    pub dims: Vec<String>,
    /// Its number in row-major order.
    pub flat: String,
}

impl Index {
    pub fn scalar() -> Self {
        Self::from_dims(Vec::new(), &[])
    }

    pub fn from_dims(dims: Vec<String>, shape: &[usize]) -> Self {
        let terms = dims.iter().zip(shape).zip(strides(shape)).filter(|&((dim, &size), _)| size > 1 && dim != "0");
        let terms: Vec<_> = terms.map(|((dim, _), stride)| scaled(dim, stride)).collect();
        let flat = if terms.is_empty() { "0".into() } else { format!("({})", terms.join(" + ")) };
        Self { dims, flat }
    }

    pub fn from_flat(flat: &str, shape: &[usize]) -> Self {
        let elements: usize = shape.iter().product();
        let dim = |(&size, stride): (&usize, usize)| match (stride, size * stride == elements) {
            _ if size <= 1 || elements == 0 => "0".into(),
            (1, true) => flat.into(),
            (1, false) => format!("({flat} % {size})"),
            (_, true) => format!("({flat} / {stride})"),
            (_, false) => format!("({flat} / {stride} % {size})"),
        };
        Self { dims: shape.iter().zip(strides(shape)).map(dim).collect(), flat: flat.into() }
    }
}

/// The distances between neighbours along each dimension of a dense tensor.
pub(super) fn strides(shape: &[usize]) -> Vec<usize> {
    (1..=shape.len()).map(|next| shape[next..].iter().product()).collect()
}

pub(super) fn scaled(index: &str, factor: usize) -> String {
    if factor == 1 { index.into() } else { format!("{index} * {factor}") }
}

/// A kernel under construction. Its methods give `None` for what a kernel cannot do.
pub(super) struct Writer<'a> {
    pub region: &'a Region,
    /// The values that earlier stages, or the caller, left in memory.
    pub stored: &'a FxHashMap<Value, Place>,
    /// What they left of reductions, by the first result of each.
    pub partials: &'a FxHashMap<Value, Partials>,
    /// How many threads work on one element of a reduction.
    pub team: usize,
    pub buffers: Vec<(Place, ElementType)>,
    pub lines: Vec<String>,
    /// The elements that each open block has computed.
    scopes: Vec<FxHashMap<(Value, String), Scalar>>,
    names: usize,
}

impl<'a> Writer<'a> {
    pub fn new(
        region: &'a Region,
        stored: &'a FxHashMap<Value, Place>,
        partials: &'a FxHashMap<Value, Partials>,
        team: usize,
    ) -> Self {
        let (buffers, lines) = Default::default();
        Self { region, stored, partials, team, buffers, lines, scopes: vec![FxHashMap::default()], names: 0 }
    }

    pub fn line(&mut self, text: impl AsRef<str>) {
        self.lines.push("  ".repeat(self.scopes.len()) + text.as_ref());
    }

    /// Writes `head`, and a block with what `body` writes.
    pub fn block(&mut self, head: &str, body: impl FnOnce(&mut Self) -> Option<()>) -> Option<()> {
        self.line(format!("{head} {{"));
        self.scopes.push(FxHashMap::default());
        body(self)?;
        self.scopes.pop();
        self.line("}");
        Some(())
    }

    /// Writes a loop over the elements of `shape`, which takes every `step`th from `first` on.
    pub fn each(
        &mut self,
        shape: &[usize],
        (first, step): (&str, usize),
        body: impl FnOnce(&mut Self, Index) -> Option<()>,
    ) -> Option<()> {
        let (k, count) = (self.name("k"), shape.iter().product::<usize>());
        let head = format!("for (Index {k} = {first}; {k} < {count}; {k} += {step})");
        self.block(&head, |w| body(w, Index::from_flat(&k, shape)))
    }

    pub fn name(&mut self, prefix: &str) -> String {
        self.names += 1;
        format!("{prefix}{}", self.names)
    }

    /// A name for an index.
    pub fn index(&mut self, text: String) -> String {
        if text.chars().all(char::is_alphanumeric) {
            return text;
        }
        let name = self.name("at");
        self.line(format!("const Index {name} = {text};"));
        name
    }

    /// A new variable, which starts as `first`.
    pub fn variable(&mut self, first: &Scalar) -> Option<Scalar> {
        let name = self.name("v");
        self.line(format!("{} {name} = {};", c_type(first.element)?, first.text));
        (self.lines.len() < MOST_LINES).then_some(Scalar { text: name, element: first.element })
    }

    /// Sets each of `targets` in turn.
    pub fn assign(&mut self, targets: &[Scalar], values: &[Scalar]) -> Option<()> {
        for (target, value) in targets.iter().zip(values) {
            self.line(format!("{} = {};", target.text, value.convert(target.element)?.text));
        }
        Some(())
    }

    /// An element in memory, to be read or assigned.
    pub fn access(&mut self, place: Place, element: ElementType, at: &Index) -> Option<Scalar> {
        let known = self.buffers.iter().position(|&buffer| buffer == (place, element));
        let number = known.unwrap_or_else(|| {
            self.buffers.push((place, element));
            self.buffers.len() - 1
        });
        let flat = at.flat.strip_prefix('(').and_then(|flat| flat.strip_suffix(')')).unwrap_or(&at.flat);
        (number < MOST_BUFFERS).then(|| Scalar { text: format!("b{number}[{flat}]"), element })
    }

    pub fn recall(&self, value: Value, at: &Index) -> Option<Scalar> {
        let key = (value, at.flat.clone());
        self.scopes.iter().find_map(|scope| scope.get(&key)).cloned()
    }

    pub fn remember(&mut self, value: Value, at: &Index, scalar: &Scalar) {
        if let Some(scope) = self.scopes.last_mut() {
            scope.insert((value, at.flat.clone()), scalar.clone());
        }
    }
}
