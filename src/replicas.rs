//! `--replicas` and `--shared`.

use shardwright_graph::analysis::has_exchange;
use shardwright_graph::{Axes, Donation, Function, Module, Op, Region, Transfer};
use shardwright_rewrite::{Replicas, pair_state};

use crate::pin::{describe_arguments, matching};
use crate::{Cause, Options};

/// Makes `module` stand for one of its replicas, which must be as many as `given` says.
pub(crate) fn take(module: &mut Module, given: &Options) -> Result<Replicas, Cause> {
    let replicas = Replicas::take(module);
    if given.replicas.is_some_and(|count| count != replicas.count()) {
        let only = "to StableHLO whose number of replicas is still open; for a model, use --parallel";
        return Err(Cause::Inapplicable { option: "--replicas", only });
    }
    Ok(replicas)
}

/// The program of all `replicas`, from that of one.
pub(crate) fn wrap(replicas: Replicas, mut module: Module, options: &Options) -> Result<Module, Cause> {
    // With one device in each replica, the ids that these ops list are the replicas'.
    if replicas.count() > 1 && module.mesh.devices() > 1 && lists_ids(&module.main().body) {
        let option = "more than one device in each replica";
        return Err(Cause::Inapplicable { option, only: "to a program without send, recv or ragged_all_to_all" });
    }
    let mut shared = vec![false; module.main().arguments.len()];
    for pattern in &options.shared {
        let numbers = matching(pattern, module.main());
        if numbers.is_empty() {
            let arguments = describe_arguments(module.main());
            return Err(Cause::NothingToShare { pattern: pattern.clone(), arguments });
        }
        numbers.into_iter().for_each(|number| shared[number] = true);
    }
    if shares_state(module.main(), options) {
        pair_state(module.main_mut()).map_err(Cause::SharedState)?;
    }
    Ok(replicas.wrap(module, &shared)?)
}

/// Whether a shared argument is donated. [`wrap`] then pairs the state, while the types are still one replica's.
pub(crate) fn shares_state(main: &Function, options: &Options) -> bool {
    let mut shared = options.shared.iter().flat_map(|pattern| matching(pattern, main));
    shared.any(|number| main.arguments[number].donation != Donation::Kept)
}

/// Has the `replicate` of a partitioned module run over `axes`, if the program has replicas of its own.
pub(crate) fn name(module: &mut Module, axes: Axes) {
    let body = &mut module.main_mut().body;
    let found = body.nodes().find(|(_, node)| matches!(node.op, Op::Replicate(_))).map(|(id, _)| id);
    if let Some(id) = found.filter(|_| !axes.is_empty()) {
        body.set_op(id, Op::Replicate(axes));
    }
}

/// Whether an op of `body` lists the ids of its devices, which would be those of the first replica alone.
fn lists_ids(body: &Region) -> bool {
    let mut sends = false;
    body.walk(&mut |_, node| {
        sends |= matches!(node.op, Op::Transfer(it) if matches!(*it, Transfer::Send { host: false, .. }));
    });
    sends || has_exchange(body)
}
