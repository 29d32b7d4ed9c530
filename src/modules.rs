//! A plan as one StableHLO module for each region, with the schedule that joins them.

use std::fmt::Write;

use shardwright_graph::*;

/// The name and the text of the schedule, and then of each region of a partitioned module.
pub(crate) fn modules(module: &Module) -> Vec<(String, String)> {
    let programs = module.device_programs().unwrap_or_default();
    let files = programs.iter().enumerate().map(|(number, (_, body))| {
        let name = format!("region_{number}");
        (format!("{name}.mlir"), print(&standalone(module, &name, body)))
    });
    [("schedule.txt".into(), schedule(module, &programs))].into_iter().chain(files).collect()
}

/// A module whose `main` is `body`, with the functions that it reaches.
fn standalone(module: &Module, name: &str, body: &Region) -> Module {
    let entry = Function::new(&module.main().name, Region::default());
    let mut part = Module { name: Some(name.into()), ..Module::new(module.mesh, entry) };
    let mut functions = vec![(module.entry, part.entry)];
    let mut next = 0;
    while let Some(&(old, new)) = functions.get(next) {
        let source = if next == 0 { body } else { &module.functions[old].body };
        let body = with_callees(source, &mut |callee| {
            functions.iter().find(|pair| pair.0 == callee).map(|pair| pair.1).unwrap_or_else(|| {
                let id = part.functions.push(Function::new("", Region::default()));
                functions.push((callee, id));
                id
            })
        });
        part.functions[new] = Function::new(&module.functions[old].name, body);
        next += 1;
    }
    part
}

fn with_callees(region: &Region, renumber: &mut dyn FnMut(FunctionId) -> FunctionId) -> Region {
    region.rebuild(|b, node, operands| {
        let regions = node.regions.iter().map(|inner| with_callees(inner, renumber)).collect();
        match node.op {
            Op::Call(callee) => {
                b.copy(region, &Node { op: Op::Call(renumber(callee)), ..node.clone() }, operands, regions)
            }
            _ => b.copy(region, node, operands, regions),
        }
        .into()
    })
}

/// Where each region runs, what its arguments and results are tiles of, and the order of its calls and transfers.
/// All lines are comments, so that the text can stand before the modules.
fn schedule(module: &Module, programs: &[(DeviceProgram, &Region)]) -> String {
    let (main, mesh, mut lines) = (&module.main().body, module.mesh, Vec::new());
    let Some(replicate) = module.replicate() else { return String::new() };
    let names = |values: &[Value]| values.iter().map(Value::to_string).collect::<Vec<_>>().join(", ");
    lines.push(format!("The program takes ({}) and gives ({}).", names(main.parameters()), names(main.outputs())));
    let glue = main.nodes().filter(|(_, node)| node.op.is_glue());
    lines.extend(glue.map(|(_, node)| format!("  {}", print_node(module, main, node))));
    for (number, (program, body)) in programs.iter().enumerate() {
        let ids = program.devices.runs(mesh.devices()).flatten().map(|position| mesh.device_id(position));
        let hosts = if program.on_host { "the hosts of " } else { "" };
        lines.push(format!("region_{number} runs on {hosts}devices {:?}.", ids.collect::<Vec<_>>()));
        let inputs = program.inputs.iter().map(|&(at, layout)| ("takes", replicate.operands[at], layout));
        let outputs = program.outputs.iter().map(|&(at, layout)| ("gives", replicate.results.get(at), layout));
        let port = |(verb, value, layout)| format!("  {verb} its tile of {value} in {}", mesh.describe_layout(layout));
        lines.extend(inputs.chain(outputs).map(port));
        lines.extend(body.nodes().filter_map(|(_, node)| match node.op {
            Op::Call(callee) => Some(format!("  calls @{}", module.functions[callee].name)),
            Op::Transfer(transfer) => match *transfer {
                Transfer::Send { channel, .. } => Some(format!("  sends on channel {channel}")),
                Transfer::Receive { channel, .. } => Some(format!("  receives on channel {channel}")),
                Transfer::Infeed | Transfer::Outfeed => None,
            },
            _ => None,
        }));
    }
    lines.iter().flat_map(|line| line.split(['\n', '\r'])).fold(String::new(), |mut text, line| {
        _ = writeln!(text, "// {line}");
        text
    })
}
