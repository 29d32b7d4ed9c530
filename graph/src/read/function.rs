//! Functions, their ports, and the calls between them.

use std::borrow::Cow;

use cranelift_entity::{EntityRef, PrimaryMap};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Reader;
use super::attributes::Dictionary;
use super::cursor::Cursor;
use super::error::{Parsed, ReadError, check_count, unsupported};
use super::scope::Argument;
use super::syntax::{Body, check_type};
use super::types::{Nested, NestedList, flatten};
use crate::module::MEMORY_KIND;
use crate::{Attributes, Builder, Donation, Function, FunctionId, MemorySpace, Name, Op, Origin, Port, Region};
use crate::{Type, ValueList};

/// The functions so far. Until the end of the text, they are numbered by their first mention.
#[derive(Default)]
pub(super) struct Functions<'a> {
    ids: FxHashMap<Cow<'a, str>, FunctionId>,
    mentions: PrimaryMap<FunctionId, Mention<'a>>,
    /// The definitions, in the order of the text.
    defined: PrimaryMap<FunctionId, Function>,
    public: Vec<FunctionId>,
}

struct Mention<'a> {
    at: usize,
    name: Cow<'a, str>,
    definition: Option<FunctionId>,
}

/// What both forms of a function say.
struct Definition<'a> {
    at: usize,
    name: Cursor<'a>,
    is_public: bool,
    arguments: Vec<Argument<'a>>,
    argument_attributes: Vec<Dictionary<'a>>,
    results: NestedList<Type>,
    result_attributes: Vec<Dictionary<'a>>,
    body: Body,
}

/// The types of a function's parameters and outputs.
type Signature = [SmallVec<[Type; 4]>; 2];

impl<'a> Functions<'a> {
    /// The function that a symbol names, which may be defined later.
    pub fn mention(&mut self, c: &mut Cursor<'a>) -> Parsed<FunctionId> {
        let (at, name) = (c.start(), c.symbol()?);
        Ok(*self.ids.entry(name.clone()).or_insert_with(|| self.mentions.push(Mention { at, name, definition: None })))
    }

    /// The functions in the order of the text, and the entry.
    pub fn finish(mut self) -> Parsed<(PrimaryMap<FunctionId, Function>, FunctionId)> {
        let definition = |mention: &Mention| {
            mention.definition.ok_or_else(|| ReadError::Undefined(format!("@{}", mention.name)).at(mention.at))
        };
        let definitions = self.mentions.values().map(definition).collect::<Parsed<Vec<_>>>()?;
        let entry = match (self.ids.get("main"), &*definitions, &*self.public) {
            (Some(main), ..) => definitions[main.index()],
            (_, &[only], _) | (_, _, &[only]) => only,
            (_, [], _) => return Err(ReadError::Empty.at(0)),
            _ => return Err(ReadError::NoEntry.at(0)),
        };
        let signature = |Function { body, .. }: &Function| [body.types(body.parameters()), body.types(body.outputs())];
        let signatures: Vec<_> = self.defined.values().map(signature).collect();
        self.defined.values_mut().for_each(|function| link(&mut function.body, &definitions, &signatures));
        Ok((self.defined, entry))
    }
}

/// A region that passes its parameters to `callee`.
pub(super) fn calling(callee: FunctionId, parameters: &[Type], results: &[Type], origin: Origin) -> Region {
    let mut b = Builder::new();
    b.origin = origin;
    let operands: ValueList = parameters.iter().map(|&ty| b.parameter(ty)).collect();
    let outputs: ValueList =
        b.node(Op::Call(callee), &operands, results, Vec::new(), Attributes::EMPTY).iter().collect();
    b.finish(&outputs)
}

/// Gives calls their final numbers, and the called computations of custom calls their types.
fn link(region: &mut Region, definitions: &[FunctionId], signatures: &[Signature]) {
    // A call counts as an effect.
    if !region.has_effects() {
        return;
    }
    for node in region.graph.node_weights_mut() {
        if let Op::Call(callee) = &mut node.op {
            *callee = definitions[callee.index()];
        }
        for inner in &mut node.regions {
            link(inner, definitions, signatures);
            let first = inner.nodes().next().map(|(_, first)| first.op.clone());
            if let (Op::CustomCall(_), Some(Op::Call(callee))) = (&node.op, first) {
                let [parameters, results] = &signatures[callee.index()];
                *inner = calling(callee, parameters, results, node.origin);
            }
        }
    }
}

impl<'a> Reader<'a> {
    /// `public @name(arguments) -> (results) attributes {...} { ... }`.
    pub(super) fn pretty_function(&mut self, c: &mut Cursor<'a>, at: usize) -> Parsed<()> {
        let is_public = c.eat_word("public") || !(c.eat_word("private") || c.eat_word("nested"));
        if c.peek() != b'@' {
            return Err(c.expected("the function's `@name`"));
        }
        let name = c.atom()?;
        let (mut arguments, mut argument_attributes) = (Vec::new(), Vec::new());
        c.expect(b'(')?;
        if c.peek().is_ascii_alphabetic() {
            return Err(unsupported(at, "a function without a body"));
        }
        c.items(b')', |c| {
            let mut attributes = Dictionary::new(c.at);
            arguments.push(self.argument(c, &mut attributes)?);
            argument_attributes.push(attributes);
            Ok(())
        })?;
        let (mut results, mut result_attributes) = (NestedList::new(), Vec::new());
        if c.eat_text("->") {
            if c.eat(b'(') {
                c.items(b')', |c| {
                    results.push(self.types.one(c)?);
                    self.port_attributes(c).map(|attributes| result_attributes.push(attributes))
                })?;
            } else {
                results.push(self.types.one(c)?);
            }
        }
        if c.eat_word("attributes") {
            c.skip_group()?;
        }
        let body = self.body(c, &mut arguments, &mut None)?;
        self.define(Definition {
            at,
            name,
            is_public,
            arguments,
            argument_attributes,
            results,
            result_attributes,
            body,
        })
    }

    pub(super) fn generic_function(&mut self, c: &mut Cursor<'a>, at: usize) -> Parsed<()> {
        let (mut attributes, mut arguments) = (Dictionary::new(at), Vec::new());
        c.expect_text("()")?;
        self.properties(c, &mut attributes)?;
        c.expect(b'(')?;
        let body = self.body(c, &mut arguments, &mut None)?;
        self.generic_ending(c, &mut attributes)?;

        let [parameters, results] = attributes.required("function_type", |c| self.types.function(c))?;
        check_count(at, "arguments", arguments.len(), parameters.len())?;
        for (argument, declared) in arguments.iter().zip(&parameters) {
            check_type(argument.at, || format!("`{}`", argument.name), &argument.ty, declared)?;
        }
        let name = attributes.required("sym_name", Cursor::atom)?;
        let is_public = attributes.optional("sym_visibility", Cursor::string)?.is_none_or(|text| text == "public");
        let mut list = |key, count| match attributes.optional(key, |c| c.list(b"[]", |c| self.port_attributes(c)))? {
            Some(list) => check_count(at, "attribute dictionaries", list.len(), count).map(|()| list.into_vec()),
            None => Ok(Vec::new()),
        };
        let (argument_attributes, result_attributes) =
            (list("arg_attrs", arguments.len())?, list("res_attrs", results.len())?);
        self.define(Definition {
            at,
            name,
            is_public,
            arguments,
            argument_attributes,
            results,
            result_attributes,
            body,
        })
    }

    fn port_attributes(&self, c: &mut Cursor<'a>) -> Parsed<Dictionary<'a>> {
        let mut attributes = Dictionary::new(c.at);
        self.dictionary(c, &mut attributes).map(|()| attributes)
    }

    fn define(&mut self, mut definition: Definition<'a>) -> Parsed<()> {
        let Body { builder, outputs, end, .. } = definition.body;
        check_count(end, "returned values", outputs.len(), definition.results.len())?;
        for (number, (output, declared)) in outputs.iter().zip(&definition.results).enumerate() {
            let actual = output.map(&mut |value| builder.ty(value));
            check_type(end, || format!("result {number} of the function"), &actual, declared)?;
        }

        let named = definition.arguments.iter().map(|argument| {
            let name = argument.origin.source.filter(|source| source.file.is_none()).and_then(|source| source.name);
            (&argument.ty, name)
        });
        let arguments = self.ports(named, definition.argument_attributes)?;
        let results = self.ports(definition.results.iter().map(|ty| (ty, None)), definition.result_attributes)?;

        let functions = &mut self.functions;
        let id = functions.mention(&mut definition.name)?;
        let (mention, body) = (&mut functions.mentions[id], builder.finish(&flatten(&outputs)));
        let id = functions.defined.push(Function { name: Name::new(&mention.name), body, arguments, results });
        if mention.definition.replace(id).is_some() {
            return Err(ReadError::Redefined(format!("@{}", mention.name)).at(definition.at));
        }
        functions.public.extend(definition.is_public.then_some(id));
        Ok(())
    }

    /// One port for each tensor. The parts of a tuple share its attributes, and are numbered after its name.
    fn ports<'t>(
        &mut self,
        typed: impl Iterator<Item = (&'t Nested<Type>, Option<Name>)>,
        attributes: Vec<Dictionary<'a>>,
    ) -> Parsed<Vec<Port>> {
        let (mut ports, mut attributes) = (Vec::new(), attributes.into_iter());
        for (ty, name) in typed {
            let (first, mut attributes) = (ports.len(), attributes.next().unwrap_or(Dictionary::new(0)));
            let annotations = self.xla_port(&mut attributes, &flatten([ty]))?;
            let port = self.port(ty, name, attributes)?;
            if ty.is_leaf() {
                ports.push(port);
            } else {
                let name = |part| port.name.map(|name| Name::new(&format!("{name}[{part}]")));
                ports.extend((0..flatten([ty]).len()).map(|part| Port { name: name(part), ..port }));
            }
            for (port, annotation) in ports[first..].iter_mut().zip(annotations) {
                (port.sharding, port.placement.devices) = (port.sharding.or(annotation.sharding), annotation.devices);
            }
        }
        Ok(ports)
    }

    fn port(&mut self, ty: &Nested<Type>, name: Option<Name>, mut attributes: Dictionary<'a>) -> Parsed<Port> {
        let mut port = Port { name, ..Port::default() };
        if let Some(mut text) = attributes.take("sdy.sharding") {
            let &Nested::Leaf(ty) = ty else { return Err(unsupported(text.at, "a sharding on a tuple")) };
            let annotation = self.sharding(&mut text, ty)?;
            (port.sharding, port.placement.devices) = (annotation.sharding, annotation.devices);
        }
        for key in ["jax.arg_info", "jax.result_info"] {
            let name = attributes.optional(key, Cursor::string)?.filter(|name| !name.is_empty());
            port.name = name.map(|name| Name::new(&name)).or(port.name);
        }
        if attributes.flag("jax.buffer_donor")? {
            port.donation = Donation::Donated;
        }
        if let Some(result) = attributes.optional("tf.aliasing_output", Cursor::size)? {
            port.donation = Donation::Aliased(result);
        }
        if let Some(mut kind) = attributes.peek(MEMORY_KIND) {
            port.placement.memory = memory_space(&mut { kind })?;
            // This one says more than the placement does, so it stays an attribute.
            if kind.string()? != "unpinned_host" {
                attributes.take(MEMORY_KIND);
            }
        }
        port.attributes = attributes.finish()?;
        Ok(port)
    }
}

pub(super) fn memory_space(c: &mut Cursor) -> Parsed<MemorySpace> {
    let at = c.start();
    match &*c.string()? {
        "device" => Ok(MemorySpace::Device),
        "pinned_host" | "unpinned_host" => Ok(MemorySpace::Host),
        other => Err(ReadError::unknown("memory kind", other, ["device", "pinned_host", "unpinned_host"]).at(at)),
    }
}
