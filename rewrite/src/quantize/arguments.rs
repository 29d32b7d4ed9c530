//! Weights that the caller passes in narrow.

use shardwright_graph::*;

use super::Quantized;
use super::numbers::{narrow_groups, scale_shape};
use super::writer::{Arguments, Narrowed, Task};

/// The program of `task`, in which each argument is narrow that is only needed so, and with one set of scales.
pub(super) fn narrowed(task: &Task) -> Quantized {
    let (trial, mut wanted) = task.write(Arguments::Trial);
    let body = &trial.main().body;
    let is_unused = |at: usize| {
        let parameter = body.parameters()[at];
        body.users(parameter).next().is_none() && !body.outputs().contains(&parameter)
    };
    wanted.sort_unstable();
    let alone = wanted.chunk_by(|one, other| one.0 == other.0).filter(|ways| ways.len() == 1 && is_unused(ways[0].0));
    let narrowed: Vec<Narrowed> = alone.flatten().cloned().collect();

    let (mut module, _) = task.write(Arguments::Narrow(&narrowed));
    let old = task.lifted.module.main();
    let mut b = Builder::new();
    let mut outputs: Vec<_> = old.body.parameters().iter().map(|&it| b.parameter(old.body.ty(it))).collect();
    for (argument, group) in &narrowed {
        let shape = scale_shape(b.ty(outputs[*argument]).shape(), group);
        let ports = &mut module.main_mut().arguments;
        ports[*argument].donation = Donation::Kept;
        ports[outputs.len()] = scale_port(ports[*argument], &shape);
        let [numbers, scales] = narrow_groups(&mut b, outputs[*argument], group, task.format.scheme.element());
        outputs[*argument] = numbers;
        outputs.push(scales);
    }
    let named = |ports: &[Port]| ports.iter().map(|port| Port { name: port.name, ..Port::default() }).collect();
    let (arguments, results) = (named(&old.arguments), named(&module.main().arguments));
    let converter = Function { arguments, results, ..Function::new("main", b.finish(&outputs)) };
    Quantized { module, converter: (!narrowed.is_empty()).then(|| Module::new(Mesh::default(), converter)) }
}

/// The port for scales of `shape`, which are split like their weight wherever they have enough elements.
fn scale_port(weight: Port, shape: &[usize]) -> Port {
    let sharding = weight.sharding.map(|sharding| {
        let dims = sharding.layout.dims().iter().zip(shape);
        let dims = dims.map(|(&axes, size)| if size.is_multiple_of(axes.size()) { axes } else { Axes::NONE });
        Intern::new(ShardingData { layout: sharding.layout.with_dims(dims), priorities: List::EMPTY, ..*sharding })
    });
    let name = weight.name.map(|name| Name::new(&format!("{name}_scale")));
    Port { name, sharding, placement: weight.placement, ..Port::default() }
}
