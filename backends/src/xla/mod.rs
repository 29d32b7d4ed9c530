//! Partitioned modules as StableHLO that XLA runs without partitioning anything itself.
//!
//! `main` keeps its global signature, and hands tiles to one `sdy.manual_computation` over all axes, whose body is the
//! device program. That program is printed from where it is; only the small frame around it is built here.

mod expand;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use shardwright_graph::*;

/// Why a module has no form that XLA can run.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ExportError {
    /// The module has not been through the partitioner.
    #[error("the program is not partitioned")]
    NotPartitioned,
    /// Some devices run other code than the rest, or none.
    #[error("the plan has no SPMD form: its devices do not all run the same program, which XLA requires")]
    NoSpmdForm,
    /// The layouts of the arguments and results divide the devices in ways that no one mesh describes.
    #[error("no one mesh has the axes of all arguments and results, which a manual computation requires")]
    NoCommonMesh,
    /// An argument or result is a partial sum, on which XLA aborts.
    #[error("XLA takes no unreduced argument or result: reduce it, or give its terms a leading dimension")]
    UnreducedPort,
}

/// The text of a verified, partitioned module, for XLA. Elided constants stay elided.
pub fn export(module: &Module) -> Result<String, ExportError> {
    let (program, body, mesh) = spmd_form(module)?;
    let mut framed = Module { mesh, ..module.with_body(frame(&module.main().body, program, mesh)) };
    // The printer counts the devices of the mesh, whatever the source said.
    let is_count = |key: &str| matches!(key, "mhlo.num_partitions" | "mhlo.num_replicas");
    framed.attributes = module.attributes.iter().copied().filter(|(key, _)| !is_count(key)).collect();
    framed.main_mut().name = "main".into();
    drop_unequal_aliases(framed.main_mut());

    let expand = |region: &Region, node: &Node| expand::expand(mesh, region, node);
    Ok(print_with(&framed, Substitutes { manual_body: &in_mesh_order(body, program), expand: &expand }))
}

/// The mesh of the [`export`], in which every axis of an argument or a result is a whole one.
pub fn boundary_mesh(module: &Module) -> Result<Mesh, ExportError> {
    Ok(spmd_form(module)?.2)
}

fn spmd_form(module: &Module) -> Result<(DeviceProgram, &Region, Mesh), ExportError> {
    let programs = module.device_programs().ok_or(ExportError::NotPartitioned)?;
    let devices = module.mesh.devices();
    let is_plain = module.functions.len() == 1 && module.main().body.only_op().is_some();
    let (program, body) = match *programs {
        [(program, body)] if is_plain && !program.on_host && program.devices.runs(devices).eq(Some(0..devices)) => {
            (program, body)
        }
        _ => return Err(ExportError::NoSpmdForm),
    };
    let layouts = program.inputs.iter().chain(program.outputs.iter()).map(|&(_, layout)| layout);
    if layouts.clone().any(|layout| !layout.unreduced().is_empty()) {
        return Err(ExportError::UnreducedPort);
    }
    // A manual computation cannot take sub-axes. Positions stay the same in a finer mesh, and so do all tiles.
    let axes = layouts.flat_map(Layout::dims).flat_map(|axes| axes.as_slice());
    let mesh = module.mesh.with_whole_axes(axes.copied()).ok_or(ExportError::NoCommonMesh)?;
    Ok((program, body, mesh))
}

/// The text of a verified module on whole tensors, for XLA to partition by its annotations.
pub fn export_annotated(mut module: Module) -> String {
    drop_unequal_aliases(module.main_mut());
    let expand = |region: &Region, node: &Node| match node.op {
        Op::AxisIndex(_) => expand::expand(module.mesh, region, node),
        _ => None,
    };
    print_with(&module, Substitutes { manual_body: &Region::default(), expand: &expand })
}

/// A function with the signature of `global` around a manual computation that has no body. A manual computation
/// takes only even tiles, so uneven arguments are padded, and uneven results sliced.
fn frame(global: &Region, program: DeviceProgram, mesh: Mesh) -> Region {
    let mut b = Builder::new();
    let arguments: Vec<Value> = global.parameters().iter().map(|&value| b.parameter(global.ty(value))).collect();
    let operands: Vec<Value> =
        program.inputs.iter().map(|&(at, layout)| b.pad_to_tiles(arguments[at], layout)).collect();
    let whole = global.types(global.outputs());
    let types: Vec<Type> = program.outputs.iter().map(|&(at, layout)| layout.padded_type(whole[at])).collect();
    let shardings = |ports: List<(usize, Layout)>| ports.iter().map(|&(_, layout)| unordered(layout)).collect();
    let manual =
        Manual { axes: mesh.all_axes(), inputs: shardings(program.inputs), outputs: shardings(program.outputs) };
    let results = b.node(Op::Manual(Intern::new(manual)), &operands, &types, Vec::new(), Attributes::EMPTY);
    let mut outputs = vec![Value::default(); whole.len()];
    for (&(at, _), result) in program.outputs.iter().zip(results.iter()) {
        let is_even = b.ty(result) == whole[at];
        outputs[at] = if is_even { result } else { b.slice(result, &vec![0; whole[at].rank()], whole[at].shape()) };
    }
    b.finish(&outputs)
}

fn unordered(layout: Layout) -> Sharding {
    if layout.order().is_empty() { layout.closed() } else { layout.with_order(List::EMPTY).closed() }
}

/// The device program, taking and giving tiles in the mesh's own order: a manual computation has just one mesh.
fn in_mesh_order(body: &Region, program: DeviceProgram) -> Cow<'_, Region> {
    if program.inputs.iter().chain(program.outputs.iter()).all(|(_, layout)| layout.order().is_empty()) {
        return Cow::Borrowed(body);
    }
    let reorder = |b: &mut Builder, tile: Value, layout: Layout, pair: fn((usize, &usize)) -> (usize, usize)| {
        let pairs: List<_> = layout.order().iter().enumerate().map(pair).collect();
        if pairs.is_empty() { tile } else { b.collective(CollectiveKind::Permute(pairs), Axes::all(pairs.len()), tile) }
    };
    let mut b = Builder::new();
    let mut tiles: Vec<Value> = body.parameters().iter().map(|&parameter| b.parameter(body.ty(parameter))).collect();
    for (tile, &(_, layout)) in tiles.iter_mut().zip(program.inputs.iter()) {
        *tile = reorder(&mut b, *tile, layout, |(position, &holder)| (position, holder));
    }
    let mut outputs = b.splice(body, &tiles);
    for (tile, &(_, layout)) in outputs.iter_mut().zip(program.outputs.iter()) {
        *tile = reorder(&mut b, *tile, layout, |(position, &holder)| (holder, position));
    }
    Cow::Owned(b.finish(&outputs))
}

/// XLA refuses an alias between tiles of different sizes, so such an argument is only donated.
fn drop_unequal_aliases(main: &mut Function) {
    let Function { body, arguments, results, .. } = main;
    let tile = |port: &Port, value: Value| {
        port.sharding.map_or(body.ty(value), |sharding| sharding.layout.tile_type(body.ty(value))).bytes()
    };
    for (port, &parameter) in arguments.iter_mut().zip(body.parameters()) {
        if let Donation::Aliased(at) = port.donation
            && tile(port, parameter) != tile(&results[at], body.outputs()[at])
        {
            port.donation = Donation::Donated;
        }
    }
}
