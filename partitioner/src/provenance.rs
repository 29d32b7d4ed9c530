//! Where the layouts of a plan came from.
//!
//! A split is followed from tensor to tensor along the factors of ops, as far as the finished plan keeps it, to the
//! nearest annotation that asks for it. That needs no record of how it was chosen, so it serves any strategy.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};
use shardwright_cluster::Cluster;
use shardwright_graph::*;

use crate::propagate::network::{self, ABSENT, Link, Network};
use crate::shardings::RegionFacts;
use crate::{PartitionError, Shardings, lower};

/// The answers to "why" for one module and its shardings.
pub struct Provenance<'a> {
    shardings: &'a Shardings,
    network: Network,
    /// The links of each leading tensor.
    links: Vec<Vec<u32>>,
    sites: FxHashMap<u32, (Site, Option<Sharding>)>,
    has_annotations: bool,
    /// For the origin of each reshard, the value that it moves.
    reshards: FxHashMap<Origin, usize>,
    values: Vec<Traced>,
}

/// A place where a sharding can be written down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Site {
    /// The argument with this number.
    Argument(usize),
    /// The result with this number.
    Result(usize),
    /// An annotation on an op.
    Constraint(Origin),
    /// The boundary of a manual region.
    Manual(Origin),
}

/// The site that one dimension's split, or its being whole, goes back to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Anchor {
    /// The site.
    pub site: Site,
    /// Its layout in the plan.
    pub layout: Layout,
    /// The dimension there.
    pub dim: usize,
    /// The axes that split that dimension and matter here; none if it matters that it is whole.
    pub axes: Axes,
    /// Whether an annotation says so. Otherwise the strategy chose it.
    pub is_given: bool,
    tensor: u32,
}

/// A value of the program, in its layout.
#[derive(Clone, Copy, Debug)]
pub struct Traced {
    /// The name of the op that makes it.
    pub op: &'static str,
    /// Where that op came from.
    pub origin: Origin,
    /// Which argument it is, if any.
    pub argument: Option<usize>,
    /// Its whole type.
    pub ty: Type,
    /// Its layout.
    pub layout: Layout,
    tensor: usize,
}

/// Two layouts of one value that met.
#[derive(Clone, Copy, Debug)]
pub struct Meeting {
    /// The value.
    pub value: Traced,
    /// The layout that it had, and where that came from.
    pub held: (Layout, Option<Anchor>),
    /// The layout that was needed, and where that came from.
    pub needed: (Layout, Option<Anchor>),
}

/// Which links of a value a trace may start with.
#[derive(Clone, Copy)]
enum Side {
    Producer,
    /// Those of the users with this name, if there are any.
    User(Name),
    Any,
}

impl<'a> Provenance<'a> {
    /// Lowers `module` once more, to see which value each reshard is for.
    pub fn new(module: &Module, shardings: &'a Shardings, cluster: &Cluster) -> Result<Self, Located<PartitionError>> {
        let (network, ..) = network::build(module)?;
        let mut links = vec![Vec::new(); network.tensors.len()];
        for (number, link) in (0..).zip(&network.links) {
            let members = network.members[link.members.start as usize..link.members.end as usize].iter();
            for &member in members.filter(|&&member| member != ABSENT) {
                links[network.tensors[member as usize].leader as usize].push(number);
            }
        }
        let (sites, reshards, values) = <_>::default();
        let mut this = Self { shardings, network, links, sites, has_annotations: false, reshards, values };
        let main = module.main();
        for (index, (port, &value)) in main.arguments.iter().zip(main.body.parameters()).enumerate() {
            this.add_site(shardings.body.tensor(value), Site::Argument(index), port.sharding);
        }
        for (index, port) in main.results.iter().enumerate() {
            this.add_site(shardings.first_result + index, Site::Result(index), port.sharding);
        }
        this.add_region(&main.body, &shardings.body, true);
        this.values.sort_by_key(|value| value.tensor);
        for (origin, tensor) in lower::reshards(module, shardings, cluster).into_iter().rev() {
            this.reshards.extend(this.values.binary_search_by_key(&tensor, |it| it.tensor).ok().map(|at| (origin, at)));
        }
        Ok(this)
    }

    /// Every value, arguments first.
    pub fn values(&self) -> &[Traced] {
        &self.values
    }

    /// Where the split of one dimension of `value` came from.
    pub fn anchor(&self, value: &Traced, dim: usize) -> Option<Anchor> {
        self.find_split(value.tensor, dim, value.layout.dims()[dim], Side::Any)
    }

    /// Every site with the same split as `anchor`, which is one of them.
    pub fn peers(&self, anchor: Anchor) -> Vec<Anchor> {
        let (mut peers, axes) = (Vec::new(), anchor.axes);
        let has = |layout: Layout, dim: usize| layout.dims()[dim].overlaps(axes);
        self.spread(anchor.tensor as usize, anchor.dim, Side::Any, has, |tensor, dim| {
            let (&(site, annotation), layout) = (self.sites.get(&tensor)?, self.shardings.layouts[tensor as usize]);
            peers.push(Anchor { site, layout, dim, axes, is_given: annotation.is_some(), tensor });
            None
        });
        peers
    }

    /// Whether the reshard with this `origin` moves `value`.
    pub fn moves(&self, origin: Origin, value: &Traced) -> bool {
        self.reshards.get(&origin).is_some_and(|&at| self.values[at].tensor == value.tensor)
    }

    /// What made the collective with this `origin` along `axes` necessary, if it is part of a reshard.
    pub fn meeting(&self, origin: Origin, axes: Axes) -> Option<Meeting> {
        let Reason::Reshard { from, to, user } = *origin.reason? else { return None };
        let value = self.values[*self.reshards.get(&origin)?];
        let (tensor, user) = (value.tensor, Side::User(user));
        // The first dimension that `layout` splits over some of the axes, and `other` does not.
        let own = |layout: Layout, other: Layout| {
            let own = |dim: usize| layout.dims()[dim].without(other.dims()[dim]).within(axes);
            (0..value.ty.rank()).map(|dim| (dim, own(dim))).find(|(_, axes)| !axes.is_empty())
        };
        let held = match own(from, to) {
            _ if from.unreduced().overlaps(axes) => self.find_sum(tensor, from.unreduced().within(axes)),
            split => split.and_then(|(dim, axes)| self.find_split(tensor, dim, axes, Side::Producer)),
        };
        let needed = match (own(to, from), own(from, to)) {
            (Some((dim, axes)), _) => self.find_split(tensor, dim, axes, user),
            (_, Some((dim, axes))) => self.find_whole(tensor, dim, axes, user),
            _ => None,
        };
        Some(Meeting { value, held: (from, held), needed: (to, needed) })
    }

    fn add_region(&mut self, region: &Region, facts: &RegionFacts, is_main: bool) {
        for (id, node) in region.nodes() {
            for value in node.results.iter() {
                let (tensor, argument) = (facts.tensor(value), region.parameter_number(value).filter(|_| is_main));
                let (op, ty, layout) = (node.op.name(), region.ty(value), self.shardings.layouts[tensor]);
                self.values.push(Traced { op, origin: node.origin, argument, ty, layout, tensor });
                if region[value].sharding.is_some() {
                    self.add_site(tensor, Site::Constraint(node.origin), region[value].sharding);
                }
            }
            let Some(inner) = facts.node(id) else { continue };
            if let Op::Manual(manual) = node.op {
                for (tensor, &sharding) in (inner.boundary..).zip(manual.inputs.iter().chain(&*manual.outputs)) {
                    self.add_site(tensor, Site::Manual(node.origin), Some(sharding));
                }
            }
            node.regions.iter().zip(&inner.regions).for_each(|(region, facts)| self.add_region(region, facts, false));
        }
    }

    fn add_site(&mut self, tensor: usize, site: Site, annotation: Option<Sharding>) {
        self.has_annotations |= annotation.is_some();
        let known = self.sites.entry(self.network.tensors[tensor].leader).or_insert((site, annotation));
        if known.1.is_none() && annotation.is_some() {
            *known = (site, annotation);
        }
    }

    /// The nearest annotation that splits the dimension over `axes`, or else the nearest argument or result.
    fn find_split(&self, tensor: usize, dim: usize, axes: Axes, side: Side) -> Option<Anchor> {
        let mut chosen = None;
        let has = |layout: Layout, dim: usize| layout.dims()[dim].overlaps(axes);
        let given = self.spread(tensor, dim, side, has, |tensor, dim| {
            let (&(site, annotation), layout) = (self.sites.get(&tensor)?, self.shardings.layouts[tensor as usize]);
            let is_given = annotation.is_some_and(|it| has(it.layout, dim));
            let anchor = Anchor { site, layout, dim, axes: layout.dims()[dim].within(axes), is_given, tensor };
            chosen = chosen.or(matches!(site, Site::Argument(_) | Site::Result(_)).then_some(anchor));
            if is_given { Some(anchor) } else { chosen.filter(|_| !self.has_annotations) }
        });
        given.or(chosen)
    }

    /// The nearest annotation that keeps `axes` off the dimension: it closes that, or has them split another.
    fn find_whole(&self, tensor: usize, dim: usize, axes: Axes, side: Side) -> Option<Anchor> {
        let lacks = |layout: Layout, dim: usize| !layout.dims()[dim].overlaps(axes);
        self.spread(tensor, dim, side, lacks, |tensor, dim| {
            let layout = self.shardings.layouts[tensor as usize];
            match layout.dims().iter().position(|other| other.overlaps(axes)) {
                Some(other) => self.find_split(tensor as usize, other, axes, Side::Any),
                None => {
                    let &(site, _) = self.sites.get(&tensor).filter(|it| it.1.is_some_and(|it| !it.is_open(dim)))?;
                    Some(Anchor { site, layout, dim, axes: Axes::NONE, is_given: true, tensor })
                }
            }
        })
    }

    /// Goes back to the op that sums over a dimension which `axes` split, and finds where that split came from.
    fn find_sum(&self, tensor: usize, axes: Axes) -> Option<Anchor> {
        let (mut queue, mut seen) = (VecDeque::from([self.network.tensors[tensor].leader]), FxHashSet::default());
        while let Some(tensor) = queue.pop_front() {
            for link in self.links_of(tensor, Side::Producer) {
                let signature = link.signature;
                for (at, operand) in self.members(link).take_while(|&(at, _)| at < signature.operand_count()) {
                    let dims =
                        signature.factors(at).as_slice().iter().zip(self.shardings.layouts[operand as usize].dims());
                    let mut summed = dims.enumerate().filter(|(_, (factors, split))| {
                        split.overlaps(axes) && factors.iter().any(|&factor| !signature.rule.in_results(factor))
                    });
                    if let Some((dim, _)) = summed.next() {
                        return self.find_split(operand as usize, dim, axes, Side::Any);
                    }
                    queue.extend(seen.insert(operand).then_some(operand));
                }
            }
        }
        None
    }

    /// Visits the dimensions that share a factor with the first, nearest first and as far as they `agree`.
    fn spread(
        &self,
        tensor: usize,
        dim: usize,
        side: Side,
        agree: impl Fn(Layout, usize) -> bool,
        mut visit: impl FnMut(u32, usize) -> Option<Anchor>,
    ) -> Option<Anchor> {
        let start = (self.network.tensors[tensor].leader, dim);
        let (mut queue, mut seen) = (VecDeque::from([(start, side)]), FxHashSet::from_iter([start]));
        while let Some(((tensor, dim), side)) = queue.pop_front() {
            if agree(self.shardings.layouts[tensor as usize], dim)
                && let Some(anchor) = visit(tensor, dim)
            {
                return Some(anchor);
            }
            for link in self.links_of(tensor, side) {
                let own = self.members(link).filter(|&(_, member)| member == tensor);
                for &factor in own.flat_map(|(at, _)| link.signature.factors(at)[dim].as_slice()) {
                    let shared = |(at, member)| Some((member, link.signature.dim_of(at, factor)?));
                    for next in self.members(link).filter_map(shared) {
                        if agree(self.shardings.layouts[next.0 as usize], next.1) && seen.insert(next) {
                            queue.push_back((next, Side::Any));
                        }
                    }
                }
            }
        }
        None
    }

    fn links_of(&self, tensor: u32, side: Side) -> Vec<&Link> {
        let mut links: Vec<_> =
            self.links[tensor as usize].iter().map(|&at| &self.network.links[at as usize]).collect();
        let gives =
            |link: &Link| self.members(link).any(|(at, it)| it == tensor && at >= link.signature.operand_count());
        links.retain(|link| matches!(side, Side::Any) || gives(link) == matches!(side, Side::Producer));
        if let Side::User(name) = side
            && links.iter().any(|link| link.signature.op.name() == name.as_str())
        {
            links.retain(|link| link.signature.op.name() == name.as_str());
        }
        links
    }

    /// The leading tensors of a link, each with its place in it.
    fn members(&self, link: &Link) -> impl Iterator<Item = (usize, u32)> {
        let members = self.network.members[link.members.start as usize..link.members.end as usize].iter().enumerate();
        members.filter(|&(_, &member)| member != ABSENT).map(|(at, &it)| (at, self.network.tensors[it as usize].leader))
    }
}
