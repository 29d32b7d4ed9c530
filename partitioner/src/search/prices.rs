//! The price of every reshard between two lists of layouts.
//!
//! What the planner does with even tiles depends only on which axes share a dimension before and after. It plans each
//! such pattern once, on a tensor made for the purpose, which gives a fixed time and a time for each byte.
//!
//! Padding changes the ways that are open, so a reshard of uneven tiles is planned on its own. On three or more axes
//! those are too many, and one that both gathers and splits is priced by the way that always exists.

use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};
use shardwright_graph::*;
use smallvec::SmallVec;

use crate::reshard::Planner;

/// What an axis does in a layout. From `FIRST_DIM` on, it splits a dimension.
type Roles = SmallVec<[u8; 8]>;
const COPIES: u8 = 0;
const SUMMED: u8 = 1;
const OTHERWISE_REDUCED: u8 = 2;
const FIRST_DIM: u8 = 3;

/// On so many axes, every way can be tried.
const FEW_AXES: usize = 2;
/// The most axes whose roles before and after fit in a pattern.
const MOST_AXES: usize = 6;
/// The bytes of the tensor on which a pattern is planned, at least and at most.
const SAMPLE_BYTES: usize = 1 << 28;
const MOST_SAMPLE_BYTES: usize = 1 << 48;

pub struct Prices<'a> {
    pub planner: Planner<'a>,
    axes: &'a [Axis],
    /// Each layout's place in `casts`, if it has one.
    places: FxHashMap<Layout, Option<usize>>,
    /// The roles that layouts have, each with the rates to the others that have been asked for.
    casts: IndexMap<Roles, Vec<Option<[f64; 2]>>, FxBuildHasher>,
    patterns: FxHashMap<u64, [f64; 2]>,
}

/// One end of a reshard.
struct End {
    layout: Layout,
    cast: Option<usize>,
    /// The dimensions whose tiles have padding, as bits.
    uneven: u64,
    /// Those of all tiles together.
    bytes: f64,
}

impl<'a> Prices<'a> {
    pub fn new(planner: Planner<'a>, axes: &'a [Axis]) -> Self {
        Self { planner, axes, places: <_>::default(), casts: <_>::default(), patterns: <_>::default() }
    }

    /// The seconds from each of `from` to each of `to`, row by row.
    pub fn table(&mut self, ty: Type, from: &[Layout], to: &[Layout]) -> Vec<f64> {
        let [from, to] = [from, to].map(|layouts| Vec::from_iter(layouts.iter().map(|&layout| self.end(ty, layout))));
        let (is_many, mut table) = (self.axes.len() > FEW_AXES, Vec::with_capacity(from.len() * to.len()));
        for from in &from {
            table.extend(to.iter().map(|to| match from.cast.zip(to.cast) {
                _ if from.layout == to.layout => 0.0,
                Some((before, after))
                    if from.uneven | to.uneven == 0 || is_many && from.is_even_where_it_differs(to) =>
                {
                    let [fixed, each] = self.rates(before, after);
                    fixed + each * from.bytes
                }
                Some(_) if is_many && from.loses_axes_to(to) && to.loses_axes_to(from) => {
                    self.planner.seconds_through_whole(ty, from.layout, to.layout)
                }
                _ => self.planner.seconds(ty, from.layout, to.layout),
            }));
        }
        table
    }

    fn end(&mut self, ty: Type, layout: Layout) -> End {
        let cast = *self.places.entry(layout).or_insert_with(|| {
            let entry = self.casts.entry(roles_of(self.axes, layout)?);
            let place = entry.index();
            entry.or_default();
            Some(place)
        });
        let dims = ty.shape().iter().zip(layout.dims()).rev();
        let uneven = dims.fold(0, |bits, (size, axes)| bits << 1 | u64::from(!size.is_multiple_of(axes.size())));
        End { layout, cast, uneven, bytes: if uneven == 0 { ty } else { layout.padded_type(ty) }.bytes() as f64 }
    }

    fn rates(&mut self, before: usize, after: usize) -> [f64; 2] {
        if let Some(&Some(rates)) = self.casts[before].get(after) {
            return rates;
        }
        let [from, to] = [before, after].map(|place| self.casts.keys()[place].clone());
        let (rates, count) = (self.pattern_rates(&from, &to), self.casts.len());
        self.casts[before].resize(count, None);
        *self.casts[before][after].insert(rates)
    }

    /// The fixed seconds of a reshard, and those for each byte of the whole tensor.
    fn pattern_rates(&mut self, before: &Roles, after: &Roles) -> [f64; 2] {
        // Dimensions are numbered in the order in which they first appear.
        let (mut dims, mut roles) = (SmallVec::<[u8; 12]>::new(), SmallVec::<[u8; 12]>::new());
        for &role in before.iter().chain(after) {
            let known = dims.iter().position(|&dim| dim == role);
            roles.push(if role < FIRST_DIM { role } else { FIRST_DIM + known.unwrap_or(dims.len()) as u8 });
            if role >= FIRST_DIM && known.is_none() {
                dims.push(role);
            }
        }
        let pattern = roles.iter().fold(0, |pattern, &role| pattern << 4 | u64::from(role));
        *self.patterns.entry(pattern).or_insert_with(|| {
            let (before, after) = roles.split_at(before.len());
            let [from, to] = [before, after].map(|roles| with_roles(self.axes, roles, dims.len() + 1));
            // Any axes may pass through any dimension on the way, unless that would make the tensor too large, or
            // the ways too many.
            let all = self.planner.free.size();
            let is_small = self.axes.len() <= FEW_AXES
                && all.checked_pow(dims.len() as u32).is_some_and(|elements| elements <= MOST_SAMPLE_BYTES);
            let size = |(from, &to): (&Axes, &Axes)| if is_small { all } else { from.union(to).size() };
            let mut shape: Shape = from.dims().iter().zip(to.dims()).map(size).collect();
            shape[dims.len()] = 1;
            let elements: usize = shape.iter().product();
            let length = SAMPLE_BYTES.div_ceil(elements).max(2);
            let [sample, double] = [length, 2 * length].map(|length| {
                shape[dims.len()] = length;
                Type::new(&shape, ElementType::I8)
            });
            let plan = self.planner.plan(sample, from, to);
            let (once, twice) = (plan.seconds, self.planner.path_seconds(double, from, &plan.steps));
            [(2.0 * once - twice).max(0.0), (twice - once).max(0.0) / (elements as f64 * length as f64)]
        })
    }
}

impl End {
    fn is_even_where_it_differs(&self, other: &Self) -> bool {
        let uneven = self.uneven | other.uneven;
        self.pairs(other).enumerate().all(|(dim, (own, theirs))| own == theirs || uneven >> dim & 1 == 0)
    }

    /// Whether it splits a dimension that `other` does not split alike.
    fn loses_axes_to(&self, other: &Self) -> bool {
        self.pairs(other).any(|(own, theirs)| own != theirs && !own.is_empty())
    }

    fn pairs(&self, other: &Self) -> impl Iterator<Item = (&Axes, &Axes)> {
        self.layout.dims().iter().zip(other.layout.dims())
    }
}

/// The role of each axis, if that says all about `layout`.
fn roles_of(axes: &[Axis], layout: Layout) -> Option<Roles> {
    let role = |&axis: &Axis| match layout.dims().iter().position(|dim| dim.overlaps(axis.into())) {
        Some(dim) => FIRST_DIM + dim as u8,
        None if !layout.unreduced().overlaps(axis.into()) => COPIES,
        None if layout.reduction() == BinaryOp::Add => SUMMED,
        None => OTHERWISE_REDUCED,
    };
    let roles: Roles = axes.iter().map(role).collect();
    let rebuilt = with_roles(axes, &roles, layout.dims().len());
    let says_all = rebuilt.with_unreduced(rebuilt.unreduced(), layout.reduction()) == layout;
    (says_all && axes.len() <= MOST_AXES).then_some(roles)
}

fn with_roles(axes: &[Axis], roles: &[u8], rank: usize) -> Layout {
    let having = |wanted: &dyn Fn(u8) -> bool| -> Axes {
        axes.iter().zip(roles).filter(|&(_, &role)| wanted(role)).map(|(&axis, _)| axis).collect()
    };
    let reduction = if roles.contains(&OTHERWISE_REDUCED) { BinaryOp::Maximum } else { BinaryOp::Add };
    Layout::new((0..rank).map(|dim| having(&|role| role == FIRST_DIM + dim as u8)))
        .with_unreduced(having(&|role| role == SUMMED || role == OTHERWISE_REDUCED), reduction)
}
