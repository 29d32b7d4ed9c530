//! Marks that steer differentiation. Each is a reshape that changes nothing, with an attribute, so a marked program
//! runs anywhere.

use shardwright_graph::{Attributes, Builder, Name, Node, Op, Region, Value, ValueList};

const NAME: &str = "shardwright.name";
const STOP: &str = "shardwright.stop_gradient";

/// `value`, under a name that [`Keep`](super::Keep) can refer to.
pub fn name_value(b: &mut Builder, value: Value, name: &str) -> Value {
    mark(b, value, NAME, &format!("\"{}\"", name.escape_default()))
}

/// `value`, as a constant to differentiation.
pub fn stop_gradient(b: &mut Builder, value: Value) -> Value {
    mark(b, value, STOP, "")
}

/// `region` without the marks of [`name_value`] and [`stop_gradient`].
pub fn strip_marks(region: &Region) -> Region {
    strip(region, &|node| name_of(node).is_some() || is_stop(node))
}

/// `region` without the marks that `is_chosen`.
pub(super) fn strip(region: &Region, is_chosen: &dyn Fn(&Node) -> bool) -> Region {
    region.rebuild(|b, node, operands| {
        if is_chosen(node) {
            return ValueList::from_slice(&[unmark(b, region, node, operands[0])]);
        }
        let regions = node.regions.iter().map(|inner| strip(inner, is_chosen)).collect();
        b.copy(region, node, operands, regions).into()
    })
}

/// What stands for the mark `node` once it is gone: its operand, unless it has another job as well.
pub(super) fn unmark(b: &mut Builder, source: &Region, node: &Node, operand: Value) -> Value {
    b.origin = node.origin;
    let result = source[node.result()];
    let value = b.reshape(operand, result.ty.shape());
    result.sharding.map_or(value, |sharding| b.constrain(value, sharding))
}

pub(super) fn name_of(node: &Node) -> Option<Name> {
    attribute(node, NAME).map(|text| Name::new(text.trim_matches('"')))
}

pub(super) fn is_stop(node: &Node) -> bool {
    attribute(node, STOP).is_some()
}

/// Whether any value within the regions of `node` has a name.
pub(super) fn holds_names(node: &Node) -> bool {
    let is_or_holds = |(_, inner): (_, &Node)| attribute(inner, NAME).is_some() || holds_names(inner);
    node.regions.iter().any(|region| region.nodes().any(is_or_holds))
}

fn attribute(node: &Node, key: &str) -> Option<Name> {
    node.attributes.iter().find(|(name, _)| node.op == Op::Reshape && name.as_str() == key).map(|&(_, text)| text)
}

fn mark(b: &mut Builder, value: Value, key: &str, text: &str) -> Value {
    let attributes = Attributes::from([(Name::new(key), Name::new(text))]);
    b.node(Op::Reshape, &[value], &[b.ty(value)], Vec::new(), attributes).get(0)
}
