//! Communication whose devices are named by id in an op's attributes: sends, receives and `ragged_all_to_all`.

use super::channels::{Channels, Lane};
use super::collective::running_groups;
use super::movement::part;
use super::ops::Site;
use super::settings::{malformed, text, text_in};
use super::spread::Spread;
use super::view::View;
use super::{EvalError, Tensor};
use crate::read::integer_rows;
use crate::{Attributes, Groups, Mesh, Module, Name, Op, Region, Transfer};

/// The settings that list ids: the groups of an exchange, and pairs as StableHLO and as JAX write them.
const GROUPS: &str = "replica_groups";
const PAIRS: &str = "source_target_pairs";
const QUOTED_PAIRS: &str = "_xla_send_recv_source_target_pairs";

/// Puts `module` on `mesh`, which has the same positions as its own and other ids. Ops that name devices by id get the
/// new ids of the same positions.
pub fn renumber_devices(module: &mut Module, mesh: Mesh) {
    let old = std::mem::replace(&mut module.mesh, mesh);
    if old.device_ids != mesh.device_ids {
        module.functions.values_mut().for_each(|function| renumber_region(&mut function.body, old, mesh));
    }
}

/// Runs `transfer` on the devices at `running`, of a region whose devices are `members`. A host that is no region of the
/// plan neither takes nor gives data.
pub fn run(
    channels: &Channels,
    site: &Site<'_>,
    transfer: Transfer,
    operands: &[Spread],
    [running, members]: [&[usize]; 2],
    mesh: Mesh,
) -> Result<Vec<Spread>, EvalError> {
    let unsupported = |why| EvalError::Unsupported { op: site.op.name(), why };
    let zeros = || site.types.iter().map(|&ty| Tensor::zeros(ty));
    // The queue of the device at `position`, which is the sender or the receiver of a pair.
    let lane = |pairs: &[Vec<usize>], end: usize, position: usize| match pairs {
        [] => members.binary_search(&position).ok().map(Lane::Rank),
        _ => pairs.iter().find(|pair| pair[end] == position).map(|pair| Lane::To(pair[1])),
    };
    match transfer {
        Transfer::Infeed | Transfer::Receive { host: true, .. } => {
            return Err(unsupported("there is no host to feed it; pass the data as an argument"));
        }
        Transfer::Outfeed | Transfer::Send { host: true, .. } => {
            return Err(unsupported("there is no host to take its data; return the data as a result"));
        }
        Transfer::Send { channel, .. } => {
            let pairs = pairs(site, mesh).ok_or_else(|| malformed(site))?;
            for (device, &position) in running.iter().enumerate() {
                if let Some(lane) = lane(&pairs, 0, position) {
                    channels.send((channel, lane), Spread::list(operands, device));
                }
            }
        }
        Transfer::Receive { channel, .. } => {
            let pairs = pairs(site, mesh).ok_or_else(|| malformed(site))?;
            let receive = |&position: &usize| {
                let Some(lane) = lane(&pairs, 1, position) else { return Ok(zeros().collect()) };
                match channels.receive((channel, lane)) {
                    Some(sent) if sent.iter().map(Tensor::ty).eq(site.types.iter().copied()) => Ok(sent),
                    Some(_) => Err(unsupported("the send on its channel has other types")),
                    None => Err(EvalError::NeverSent(channel)),
                }
            };
            let received: Vec<_> = running.iter().map(receive).collect::<Result<_, _>>()?;
            return Ok(Spread::from_lists(&received, site.types.len()));
        }
    }
    Ok(zeros().map(Spread::shared).collect())
}

/// Each device writes runs of its operand's rows into the outputs of its group, as many runs to each member.
pub fn ragged_all_to_all(
    site: &Site<'_>,
    operands: &[Spread],
    running: &[usize],
    mesh: Mesh,
) -> Result<Vec<Spread>, EvalError> {
    let op = site.op.name();
    let ([input, output, starts, sizes, places, _], &[ty]) = (operands, site.types) else {
        return Err(malformed(site));
    };
    let groups = exchange_groups(site.attributes, mesh).ok_or_else(|| malformed(site))?;
    let (source, runs) = (input.on(0).ty(), sizes.on(0).ty().elements());
    let fits = output.on(0).ty() == ty
        && source.element() == ty.element()
        && source.shape().get(1..).is_some_and(|row| Some(row) == ty.shape().get(1..))
        && [starts, places].iter().all(|list| list.on(0).shape() == [runs]);
    let mut results: Vec<_> = (0..running.len()).map(|device| output.on(device).clone()).collect();
    for group in running_groups(op, groups, running, mesh.devices())? {
        if !fits || !runs.is_multiple_of(group.len()) {
            return Err(malformed(site));
        }
        for &sender in &group {
            let lists = [starts, sizes, places].map(|list| list.on(sender).to_integers());
            for run in (0..runs).filter(|&run| lists[1][run] != 0) {
                let [start, size, place] =
                    lists.each_ref().map(|list| usize::try_from(list[run]).unwrap_or(usize::MAX));
                if start.saturating_add(size) > source.shape()[0] || place.saturating_add(size) > ty.shape()[0] {
                    return Err(EvalError::Unsupported { op, why: "its offsets and sizes reach outside its operands" });
                }
                let mut rows = View::whole(ty.shape());
                rows.narrow(0, place, 1, size);
                rows.write(&mut results[group[run * group.len() / runs]], &part(input.on(sender), 0, start, size));
            }
        }
    }
    Ok(vec![results.into_iter().collect()])
}

/// The groups that the `attributes` of a `ragged_all_to_all` name, if they are groups of devices of `mesh`.
pub fn exchange_groups(attributes: Attributes, mesh: Mesh) -> Option<Groups> {
    let listed = positions(integer_rows(text_in(attributes, GROUPS)?)?, mesh)?;
    let mut members = listed.concat();
    members.sort_unstable();
    let are_distinct = !members.is_empty() && members.windows(2).all(|pair| pair[0] != pair[1]);
    are_distinct.then(|| Groups::from_lists(&listed, mesh.devices()))
}

/// The positions of each sender and its receiver, as StableHLO writes them or as JAX does: `"{{0,1},{1,2}}"`.
fn pairs(site: &Site<'_>, mesh: Mesh) -> Option<Vec<Vec<usize>>> {
    let ids = match (text(site, PAIRS), text(site, QUOTED_PAIRS)) {
        (Some(matrix), _) => integer_rows(matrix)?,
        (_, Some(quoted)) => quoted_pairs(quoted)?,
        _ => Vec::new(),
    };
    positions(ids, mesh).filter(|pairs| pairs.iter().all(|pair| pair.len() == 2))
}

fn quoted_pairs(text: &str) -> Option<Vec<Vec<i64>>> {
    let ids = text.split('"').nth(1)?.split(['{', '}', ',', ' ']).filter(|id| !id.is_empty());
    Some(ids.map(|id| id.parse().ok()).collect::<Option<Vec<_>>>()?.chunks(2).map(Vec::from).collect())
}

fn renumber_region(region: &mut Region, old: Mesh, new: Mesh) {
    for id in Vec::from_iter(region.nodes().map(|(id, _)| id)) {
        region.regions_mut(id).iter_mut().for_each(|inner| renumber_region(inner, old, new));
        let keys: &[&str] = match region[id].op {
            Op::Transfer(_) => &[PAIRS, QUOTED_PAIRS],
            Op::CustomCall(call) if call.target.as_str() == "ragged_all_to_all" => &[GROUPS],
            _ => continue,
        };
        let attributes = region[id].attributes.iter().map(|&attribute| {
            let text = keys.iter().find_map(|key| renumbered(attribute, key, old, new));
            (attribute.0, text.map_or(attribute.1, |text| Name::new(&text)))
        });
        region.set_attributes(id, attributes.collect());
    }
}

/// The text of `attribute` with other ids under `key`, if it has such a list and the list names devices of `old`.
fn renumbered(attribute: (Name, Name), key: &str, old: Mesh, new: Mesh) -> Option<String> {
    let value = text_in([attribute].into(), key)?;
    let before = attribute.1.as_str().strip_suffix(value)?;
    let listed = |ids| {
        let row = |row: Vec<usize>| Vec::from_iter(row.into_iter().map(|position| new.device_id(position)));
        Some(format!("{:?}", Vec::from_iter(positions(ids, old)?.into_iter().map(row))))
    };
    Some(if key == QUOTED_PAIRS {
        let pairs = listed(quoted_pairs(value)?)?.replace('[', "{").replace(']', "}").replace(' ', "");
        format!("{before}\"{pairs}\"{}", value.splitn(3, '"').nth(2)?)
    } else {
        let ids = integer_rows(value).filter(|ids| !ids.is_empty())?;
        format!("{before}dense<{}>{}", listed(ids)?, value.split_once('>')?.1)
    })
}

fn positions(ids: Vec<Vec<i64>>, mesh: Mesh) -> Option<Vec<Vec<usize>>> {
    let position = |id: i64| (0..mesh.devices()).find(|&position| mesh.device_id(position) as i64 == id);
    ids.into_iter().map(|row| row.into_iter().map(position).collect()).collect()
}
