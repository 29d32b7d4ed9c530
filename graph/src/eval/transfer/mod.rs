//! Communication whose devices are named by id in an op's attributes: sends, receives and `ragged_all_to_all`.

mod ids;

use self::ids::pairs;
pub use self::ids::{exchange_groups, renumber_devices};
use super::channels::{Channels, Lane};
use super::collective::running_groups;
use super::movement::part;
use super::ops::Site;
use super::settings::malformed;
use super::spread::Spread;
use super::view::View;
use super::{EvalError, Tensor};
use crate::{Mesh, Transfer};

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
