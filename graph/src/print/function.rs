//! The module, its functions and their signatures.

use std::mem;

use super::attributes::Dictionary;
use super::text::{Id, Quoted, Symbol, Typed, put};
use super::{Printer, TypedList};
use crate::module::MEMORY_KIND;
use crate::*;

/// A generous guess at the length of an op's line. Reserved memory costs nothing until it is written.
const BYTES_PER_OP: usize = 256;

impl Printer<'_> {
    /// The whole text.
    pub(super) fn module(mut self) -> String {
        let module = self.module;
        let bodies = || {
            let functions = module.functions.values().map(|function| &function.body);
            functions.chain(self.substitutes.map(|substitutes| substitutes.manual_body))
        };
        let (nodes, channel) = (bodies().map(Region::node_count).sum::<usize>(), bodies().map(last_channel).max());
        self.out.reserve(nodes.max(4096) * BYTES_PER_OP);
        self.channel = channel.unwrap_or(0);

        self.header();
        let has_axes = !module.mesh.axes.is_empty();
        if has_axes {
            self.declare_mesh(module.mesh);
        }
        let meshes_end = self.out.len();
        for (id, function) in &module.functions {
            self.function(function, id == module.entry);
        }
        while !self.outlined.is_empty() {
            for (name, body) in mem::take(&mut self.outlined) {
                self.function(&Function::new(&name, body), false);
            }
        }
        put!(&mut self, "}\n");
        self.out.push_str(&self.aliases);

        // Only now is it known which other meshes are needed.
        let mut text = mem::take(&mut self.out);
        for (mesh, _) in mem::take(&mut self.meshes).into_iter().skip(has_axes.into()).filter(|&(_, used)| used) {
            self.declare_mesh(mesh);
        }
        if !self.out.is_empty() {
            text.insert_str(meshes_end, &self.out);
        }
        text
    }

    /// The name of a function that does what `region` does.
    pub(super) fn outline(&mut self, region: &Region, stem: &str) -> Name {
        if let Some(&Node { op: Op::Call(callee), .. }) = region.only_op() {
            return self.module.functions[callee].name;
        }
        let name = self.new_symbol(stem);
        self.outlined.push((name, region.clone()));
        name
    }

    fn header(&mut self) {
        let module = self.module;
        put!(self, "module");
        if let Some(name) = module.name {
            put!(self, " ", Symbol(name));
        }
        let (devices, mut dictionary) = (module.mesh.devices(), Dictionary::default());
        if devices > 1 || !module.attributes.is_empty() {
            put!(self, " attributes");
        }
        if devices > 1 {
            // Collectives name devices by their partition.
            self.key(&mut dictionary, "mhlo.num_partitions");
            put!(self, devices, " : i32");
            self.key(&mut dictionary, "mhlo.num_replicas");
            put!(self, "1 : i32");
        }
        self.close(dictionary, module.attributes);
        put!(self, " {\n");
    }

    fn function(&mut self, function: &Function, is_entry: bool) {
        let body = &function.body;
        let arguments: TypedList = (0..)
            .zip(body.parameters())
            .map(|(at, &value)| Typed { id: Id::Argument(at), ty: body.ty(value) })
            .collect();
        put!(self, if is_entry { "  func.func public " } else { "  func.func private " }, Symbol(function.name), "(");
        self.commas(arguments.iter().zip(&function.arguments), |printer, (&argument, port)| {
            put!(printer, argument);
            printer.port(Dictionary::default(), port, argument.ty);
            if let Some(name) = port.name {
                put!(printer, " loc(", Quoted(&name), ")");
            }
        });
        put!(self, ")");
        if !function.results.is_empty() {
            put!(self, " -> (");
            self.commas(body.outputs().iter().zip(&function.results), |printer, (&output, port)| {
                put!(printer, body.ty(output));
                let mut dictionary = Dictionary::default();
                if let Some(name) = port.name {
                    printer.key(&mut dictionary, "jax.result_info");
                    put!(printer, Quoted(&name));
                }
                printer.port(dictionary, port, body.ty(output));
            });
            put!(self, ")");
        }
        put!(self, " {\n");
        (self.depth, self.values) = (1, 0);
        self.body(body, &arguments, "return");
        put!(self, "\n");
    }

    fn port(&mut self, mut dictionary: Dictionary, port: &Port, ty: Type) {
        if port.placement.memory != MemorySpace::Device {
            self.key(&mut dictionary, MEMORY_KIND);
            put!(self, "\"", port.memory_kind(), "\"");
        }
        if port.sharding.is_some() || port.placement.devices != DeviceSet::ALL {
            self.key(&mut dictionary, "sdy.sharding");
            put!(self, "#sdy.sharding");
            self.annotation(port.sharding, port.placement, ty.rank());
        }
        match port.donation {
            Donation::Kept => {}
            Donation::Donated => {
                self.key(&mut dictionary, "jax.buffer_donor");
                put!(self, true);
            }
            Donation::Aliased(result) => {
                self.key(&mut dictionary, "tf.aliasing_output");
                put!(self, result, " : i32");
            }
        }
        self.close(dictionary, port.attributes);
    }
}

/// The greatest channel handle that a send or receive in `region` has, or zero.
fn last_channel(region: &Region) -> i64 {
    let channel = |(_, node): (NodeId, &Node)| match &node.op {
        Op::Transfer(transfer) => match **transfer {
            Transfer::Send { channel, .. } | Transfer::Receive { channel, .. } => channel,
            Transfer::Infeed | Transfer::Outfeed => 0,
        },
        _ => node.regions.iter().map(last_channel).fold(0, i64::max),
    };
    if region.has_effects() { region.nodes().map(channel).fold(0, i64::max) } else { 0 }
}
