//! Reading and changing the device ids in attributes that the IR keeps as text.

use crate::eval::ops::Site;
use crate::eval::settings::{text, text_in};
use crate::read::integer_rows;
use crate::{Attributes, Groups, Mesh, Module, Name, Op, Region};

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

/// The groups that the `attributes` of a `ragged_all_to_all` name, if they are groups of devices of `mesh`.
pub fn exchange_groups(attributes: Attributes, mesh: Mesh) -> Option<Groups> {
    let listed = positions(integer_rows(text_in(attributes, GROUPS)?)?, mesh)?;
    let mut members = listed.concat();
    members.sort_unstable();
    let are_distinct = !members.is_empty() && members.windows(2).all(|pair| pair[0] != pair[1]);
    are_distinct.then(|| Groups::from_lists(&listed, mesh.devices()))
}

/// The positions of each sender and its receiver, as StableHLO writes them or as JAX does: `"{{0,1},{1,2}}"`.
pub fn pairs(site: &Site<'_>, mesh: Mesh) -> Option<Vec<Vec<usize>>> {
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
