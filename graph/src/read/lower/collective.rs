//! StableHLO's collectives, whose device ids become positions in the mesh.

use super::{Draft, Lowered, structure};
use crate::read::attributes::{Dictionary, dense_integers, sizes};
use crate::read::cursor::Cursor;
use crate::read::error::{Parsed, check_limit, invalid, unsupported};
use crate::read::kind::Kind;
use crate::read::replicas::Ids;
use crate::read::sharding::AxisReader;
use crate::read::{MAX_DEVICES, Reader, meshes};
use crate::{Axes, BinaryOp, Collective, CollectiveKind, Combiner, Groups, Intern, List, Mesh, Op};

impl<'a> Reader<'a> {
    pub(super) fn collective(&mut self, d: &mut Draft<'a>) -> Parsed<Op> {
        let has_channel = has_channel(d)?;
        let has_global_ids = d.attributes.flag("use_global_device_ids")?;
        let ids = Ids::of(d.kind, has_channel, has_global_ids);
        let names_replicas =
            self.meshes.replicas > 1 || d.kind == Kind::CrossReplicaSum && self.meshes.main.devices() > 1;
        let mut groups = d.attributes.required("replica_groups", |c| {
            if names_replicas && c.clone().peek() != b'#' {
                self.meshes.replica_groups(c, ids)
            } else {
                self.groups(c, ids)
            }
        })?;
        // Without global ids the one group names the one replica, and a channel makes these ops span its partitions.
        if !has_global_ids
            && !names_replicas
            && groups == Groups::from_lists(&[vec![self.meshes.position(d.at, 0)?]], self.meshes.main.devices())
        {
            groups = Groups::Axes(if ids == Ids::WholeReplicas { self.meshes.main.all_axes() } else { Axes::NONE });
        }
        let b = self.scopes.builder();
        let kind = match d.kind {
            Kind::AllGather => CollectiveKind::AllGather(d.attributes.required("all_gather_dim", Cursor::size)?),
            Kind::AllReduce => CollectiveKind::AllReduce(structure::combiner(b, d)?),
            Kind::CrossReplicaSum => CollectiveKind::AllReduce(Combiner::Binary(BinaryOp::Add)),
            Kind::ReduceScatter => {
                let dimension = d.attributes.required("scatter_dimension", Cursor::size)?;
                CollectiveKind::ReduceScatter(dimension, structure::combiner(b, d)?)
            }
            Kind::AllToAll => {
                d.attributes.implied("split_count", &[groups.size()])?;
                let split = d.attributes.required("split_dimension", Cursor::size)?;
                CollectiveKind::AllToAll { split, concat: d.attributes.required("concat_dimension", Cursor::size)? }
            }
            _ => CollectiveKind::Broadcast,
        };
        Ok(Op::Collective(Intern::new(Collective { kind, groups })))
    }

    /// An all-reduce whose result only each group's first member keeps. The others get zeros.
    pub(super) fn collective_reduce(&mut self, d: &mut Draft<'a>) -> Parsed<Lowered> {
        if d.attributes.flag("has_dynamic_root")? {
            return Err(unsupported(d.at, "a `collective_reduce` whose root depends on data"));
        }
        d.kind = Kind::AllReduce;
        let op @ Op::Collective(sum) = self.collective(d)? else { unreachable!("an all-reduce is a collective") };
        let keep = Op::Collective(Intern::new(Collective { kind: CollectiveKind::Permute([(0, 0)].into()), ..*sum }));
        let b = self.scopes.builder();
        let sums = b.node(op, &d.operands, &d.types, std::mem::take(&mut d.regions), List::EMPTY);
        Ok(Lowered::Values(sums.iter().map(|sum| b.op(keep.clone(), &[sum], b.ty(sum))).collect()))
    }

    pub(super) fn collective_permute(&mut self, d: &mut Draft<'a>) -> Parsed<Op> {
        let ids = d.attributes.required("source_target_pairs", sizes)?;
        let crosses_replicas =
            !has_channel(d)? && (self.meshes.replicas > 1 || self.meshes.main.devices() > 1 || *ids == [0, 0]);
        let (pairs, []) = ids.as_chunks() else { return Err(invalid(d.at, "each source must have a target")) };
        let member = |id| match self.meshes.replicas {
            _ if crosses_replicas => self.meshes.replica(d.at, id),
            1 => self.member(d.at, id),
            _ => self.meshes.position(d.at, id),
        };
        let pair = |&[source, target]: &[usize; 2]| Ok((member(source)?, member(target)?));
        let pairs = pairs.iter().map(pair).collect::<Parsed<Vec<_>>>()?;
        let (pairs, groups) = match ids.iter().max() {
            _ if crosses_replicas => (pairs, Groups::Axes(self.meshes.replica_axes())),
            Some(&last) if last >= self.meshes.main.devices() => {
                (pairs, Groups::Listed([List::from_iter(0..=last)].into()))
            }
            _ => within_fewest_axes(pairs, self.meshes.main),
        };
        let kind = CollectiveKind::Permute(pairs.into_iter().collect());
        Ok(Op::Collective(Intern::new(Collective { kind, groups })))
    }

    /// A matrix of ids, or `#stablehlo.replica_group_mesh_axes<mesh = @mesh, axes = [...]>`.
    fn groups(&mut self, c: &mut Cursor<'a>, kind: Ids) -> Parsed<Groups> {
        let at = c.start();
        if c.byte() != b'#' {
            let (ids, shape) = dense_integers(c)?;
            let Some(&width) = shape.last().filter(|_| !ids.is_empty()) else {
                // No groups mean one of all, and all of the one replica is each device by itself.
                return Ok(Groups::Axes(if kind == Ids::Replicas { Axes::NONE } else { self.meshes.main.all_axes() }));
            };
            // The devices of a mesh are partitions, and do not stand in for replicas that are not there.
            let are_replicas = matches!(kind, Ids::Replicas | Ids::WholeReplicas) && self.meshes.main.devices() > 1;
            let member = |id: usize| self.member(at, if are_replicas { self.meshes.replica(at, id)? } else { id });
            // Short groups are padded with -1.
            let group = |row: &[i64]| row.iter().filter(|&&id| id != -1).map(|&id| member(id as usize)).collect();
            let listed = ids.chunks(width).map(group).collect::<Parsed<Vec<_>>>()?;
            return Ok(Groups::from_lists(&listed, self.meshes.main.devices()));
        }
        let mut fields = Dictionary::of_struct(c)?;
        let mesh = fields.required("mesh", |c| self.meshes.reference(c))?;
        let mut reader = AxisReader::new(mesh);
        let axis = |c: &mut Cursor| {
            let (at, mut fields) = (c.start(), Dictionary::of_struct(c)?);
            let name = fields.required("name", Cursor::string)?;
            reader.named(at, &name, fields.optional("sub_axis_info", meshes::sub_axis)?)
        };
        let groups = Groups::Axes(fields.required("axes", |c| c.list(b"[]", axis))?.into_iter().collect());
        let order = self.meshes.order(at, mesh)?;
        if order.is_empty() {
            return Ok(groups);
        }
        let mut listed = groups.members(order.len());
        listed.iter_mut().flatten().for_each(|position| *position = order[*position]);
        Ok(Groups::from_lists(&listed, order.len()))
    }

    /// The position of a device. A program without a mesh is one replica's, and its ids stay those of replicas.
    fn member(&self, at: usize, id: usize) -> Parsed<usize> {
        if self.meshes.main.devices() > 1 {
            return self.meshes.position(at, id);
        }
        check_limit(at, "a device id", id, MAX_DEVICES).map(|()| id)
    }
}

fn has_channel(d: &mut Draft) -> Parsed<bool> {
    Ok(d.attributes.optional("channel_handle", structure::channel)?.is_some_and(|handle| handle > 0))
}

/// Pairs of positions as pairs of ranks, without the axes along which every group does the same.
fn within_fewest_axes(mut pairs: Vec<(usize, usize)>, mesh: Mesh) -> (Vec<(usize, usize)>, Groups) {
    pairs.sort_unstable();
    let mut axes = mesh.all_axes();
    for (_, axis) in mesh.digits().filter(|(_, axis)| axis.size > 1) {
        let along = Axes::from(axis);
        let stays = |&(source, target): &(usize, usize)| axis.index(source) == axis.index(target);
        let has_neighbour = |&(source, target): &(usize, usize)| {
            let next = |position| along.with_index(position, (axis.index(position) + 1) % axis.size);
            pairs.binary_search(&(next(source), next(target))).is_ok()
        };
        if pairs.iter().all(stays) && pairs.iter().all(has_neighbour) {
            pairs.retain(|&(source, _)| axis.index(source) == 0);
            axes = axes.without(along);
        }
    }
    (pairs.into_iter().map(|(source, target)| (axes.index(source), axes.index(target))).collect(), Groups::Axes(axes))
}
