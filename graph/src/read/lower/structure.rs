//! Ops that hold regions, call functions or reach outside the program.

use super::{Draft, Lowered, constrain, indexing};
use crate::read::attributes::Dictionary;
use crate::read::cursor::Cursor;
use crate::read::error::{Parsed, invalid};
use crate::read::function::{calling, memory_space};
use crate::read::kind::Kind;
use crate::read::{Reader, refine, rule};
use crate::{
    Builder, Combiner, Composite, CustomCall, ElementType, Intern, Name, Op, Placement, Region, Rule, Shape, Transfer,
    Type,
};

/// Takes the op's regions, but not a last one that a [`Combiner`] describes.
pub(super) fn combiner(b: &mut Builder, d: &mut Draft) -> Parsed<Combiner> {
    if let Some(name) = d.attributes.take("applies") {
        let Kind::Binary(op) = Kind::of(name.at, name.rest(), false)? else {
            return Err(name.expected("an elementwise op of two operands"));
        };
        return Ok(Combiner::Binary(op));
    }
    d.keep_regions(if d.kind == Kind::SelectAndScatter { 2 } else { 1 })?;
    widen_operands(b, d);
    let combiner = d.regions.last().and_then(simple_combiner);
    d.regions.truncate(d.regions.len() - usize::from(combiner.is_some()));
    Ok(combiner.unwrap_or(Combiner::Region))
}

pub(super) fn sort(d: &mut Draft) -> Parsed<Op> {
    d.keep_regions(1)?;
    let (rank, written) = (d.first_input()?.rank(), d.attributes.optional("dimension", Cursor::integer)?.unwrap_or(-1));
    let dimension = usize::try_from(if written < 0 { written + rank as i64 } else { written })
        .map_err(|_| invalid(d.at, format!("a tensor of rank {rank} has no dimension {written}")))?;
    Ok(Op::Sort { dimension, stable: d.attributes.flag("is_stable")? })
}

pub(super) fn map(d: &mut Draft) -> Parsed<Op> {
    d.keep_regions(1)?;
    let all: Shape = (0..d.first_input()?.rank()).collect();
    d.attributes.implied("dimensions", &all).map(|()| Op::Map)
}

/// A true predicate is index one, so the branches swap.
pub(super) fn if_as_case(b: &mut Builder, d: &mut Draft) -> Parsed<Op> {
    let predicate = d.first_input()?;
    if predicate != Type::scalar(ElementType::Bool) {
        return Err(invalid(d.at, format!("the predicate of an `if` must be a tensor<i1>, but is a {predicate}")));
    }
    d.keep_regions(2)?;
    d.regions.reverse();
    d.operands[0] = b.convert(d.operands[0], ElementType::I32);
    Ok(Op::Case)
}

pub(super) fn transfer(d: &mut Draft) -> Parsed<Op> {
    let transfer = match d.kind {
        Kind::Infeed => Transfer::Infeed,
        Kind::Outfeed => Transfer::Outfeed,
        _ => {
            let (channel, host) =
                (d.attributes.required("channel_handle", channel)?, d.attributes.flag("is_host_transfer")?);
            d.attributes.keep("source_target_pairs");
            if d.kind == Kind::Send { Transfer::Send { channel, host } } else { Transfer::Receive { channel, host } }
        }
    };
    Ok(Op::Transfer(Intern::new(transfer)))
}

/// The handle in `#stablehlo.channel_handle<handle = 1, type = 1>`.
pub(super) fn channel(c: &mut Cursor) -> Parsed<i64> {
    Dictionary::of_struct(c)?.required("handle", Cursor::integer)
}

impl<'a> Reader<'a> {
    pub(super) fn composite(&mut self, d: &mut Draft<'a>) -> Parsed<Op> {
        let name = Name::new(&d.attributes.required("name", Cursor::string)?);
        let callee = d.attributes.required("decomposition", |c| self.functions.mention(c))?;
        d.regions.push(calling(callee, &d.operand_types, &d.types, self.scopes.builder().origin));
        Ok(Op::Composite(Intern::new(Composite { name, rule: given_rule(d)? })))
    }

    pub(super) fn custom_call(&mut self, d: &mut Draft<'a>) -> Parsed<Op> {
        let target = Name::new(&d.attributes.required("call_target_name", Cursor::symbol)?);
        if let Some(op) = wrapped_op(d, &target)? {
            return Ok(op);
        }
        self.types.has_dynamic |= refine::takes_sizes(&target);
        let callees = d.attributes.optional("called_computations", |c| c.list(b"[]", |c| self.functions.mention(c)))?;
        // Their types are filled in once all functions are known.
        let origin = self.scopes.builder().origin;
        d.regions.extend(callees.into_iter().flatten().map(|callee| calling(callee, &[], &[], origin)));
        // An assertion must run even if the program does not say so.
        let has_side_effect = d.attributes.flag("has_side_effect")? || target.starts_with("check.");
        Ok(Op::CustomCall(Intern::new(CustomCall::new(target, has_side_effect, given_rule(d)?))))
    }

    /// XLA's move to a memory space, as a constraint. A sharding on it becomes a second one.
    pub(super) fn move_to_memory(&mut self, d: &mut Draft<'a>) -> Parsed<Lowered> {
        let ([operand], ty) = (d.inputs()?, d.result()?);
        if operand != ty {
            return Err(invalid(d.at, format!("a move to other memory cannot turn a {operand} into a {ty}")));
        }
        let mut frontend = d.attributes.required("mhlo.frontend_attributes", Dictionary::of_struct)?;
        let memory = frontend.required("_xla_buffer_placement", memory_space)?;
        d.attributes = Dictionary::new(d.at);
        let b = self.scopes.builder();
        let moved = b.op(Op::ShardingConstraint, &d.operands, ty);
        b.set_placement(moved, Placement { memory, ..Placement::default() });
        let constrained = d.annotations.drain(..).fold(moved, |value, annotation| constrain(b, value, annotation));
        Ok(Lowered::Values([constrained][..].into()))
    }

    /// An assertion of StableHLO's tests, as a custom call. An expected value becomes its second operand.
    pub(super) fn check(&mut self, d: &mut Draft<'a>) -> Parsed<Op> {
        if d.name.ends_with("_const") {
            let [ty] = d.inputs()?;
            let expected = d.attributes.required("value", |c| self.literal(c, ty))?;
            d.operands.push(self.scopes.builder().constant(expected, ty));
        }
        // The op's default is tighter than that of the custom call with its name.
        if d.name == "check.expect_almost_eq" {
            let tolerance = d.attributes.take("tolerance").unwrap_or(Cursor::new("1.0e-4"));
            d.attributes.add("tolerance", tolerance);
        }
        ["tolerance", "min_ulp_difference", "max_ulp_difference"].into_iter().for_each(|key| d.attributes.keep(key));
        Ok(Op::CustomCall(Intern::new(CustomCall::new(d.name.into(), true, None))))
    }
}

/// Whether a custom call moves its operand to a memory space.
pub(super) fn is_move(d: &Draft) -> bool {
    let target = d.attributes.peek("call_target_name").and_then(|mut c| c.symbol().ok());
    target.is_some_and(|target| target == "annotate_device_placement")
}

fn given_rule(d: &mut Draft) -> Parsed<Option<Rule>> {
    d.attributes.optional("sdy.sharding_rule", |c| rule::rule(c, &d.operand_types, &d.types))
}

/// The op behind a custom call such as `@mhlo.topk`, which is how exporters write what StableHLO lacks.
fn wrapped_op(d: &mut Draft, target: &str) -> Parsed<Option<Op>> {
    let Some(kind @ (Kind::TopK | Kind::Unary(_))) = Kind::known(target).filter(|_| target.starts_with("mhlo.")) else {
        return Ok(None);
    };
    let inner = d.attributes.optional("mhlo.attributes", Dictionary::of_struct)?;
    d.attributes = inner.unwrap_or(Dictionary::new(d.at));
    Ok(Some(if let Kind::Unary(op) = kind { Op::Unary(op) } else { indexing::top_k(d)? }))
}

/// The combiner that says all that `region` does, if there is one.
pub(in crate::read) fn simple_combiner(region: &Region) -> Option<Combiner> {
    let (&[old, new], &[output]) = (region.parameters(), region.outputs()) else { return None };
    let node = region.definition(output);
    if region.ty(old).rank() != 0 || region.ty(old) != region.ty(new) || region.ty(old) != region.ty(output) {
        return None;
    }
    match (&node.op, region.node_count()) {
        (Op::Parameter, 2) if output == new => Some(Combiner::Replace),
        (&Op::Binary(op), 3) if *node.operands == [old, new] || op.is_reduction() && *node.operands == [new, old] => {
            Some(Combiner::Binary(op))
        }
        _ => None,
    }
}

/// Converts the operands of an op whose region combines wider elements than they hold.
fn widen_operands(b: &mut Builder, d: &mut Draft) {
    let Some(region) = d.regions.last() else { return };
    let count = region.outputs().len().max(1);
    for (number, operand) in d.operands.iter_mut().enumerate() {
        let combined = match d.kind {
            Kind::Scatter if number == count => continue,
            Kind::SelectAndScatter if number == 0 => continue,
            Kind::Scatter if number > count => number - 1,
            _ => number,
        };
        let Some(&output) = region.outputs().get(combined % count) else { continue };
        let (from, to) = (b.ty(*operand), region.ty(output));
        let is_wider = from.element().bits() <= to.element().bits() && from.element() != to.element();
        let is_alike =
            from.element().kind() == to.element().kind() || from.element().is_integer() && to.element().is_integer();
        if is_wider && is_alike {
            *operand = b.op(Op::Convert, &[*operand], to.with_shape(from.shape()));
        }
    }
}
