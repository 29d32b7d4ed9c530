//! Writing the chosen terms as a region. Each goes where the input first computed its class, or just before its first
//! user if the class is new.

use egg::Id;
use shardwright_graph::{Builder, Op, Reason, Region, Value, ValueList};

use super::extract::Choices;
use super::saturate::Saturated;

struct Emitter<'a> {
    b: Builder,
    input: &'a Region,
    saturated: &'a Saturated,
    choices: &'a Choices,
    /// The value of each class, once it is written.
    values: Vec<Option<Value>>,
}

/// The region with its dead nodes still in it, and the value of each class. `inner` yields the new inner regions of all
/// the nodes, in order.
pub(super) fn emit(
    input: &Region,
    saturated: &Saturated,
    choices: &Choices,
    mut inner: impl Iterator<Item = Region>,
) -> (Region, Vec<Option<Value>>) {
    let (b, values) = (Builder::with_capacity(input.node_count()), vec![None; saturated.graph.terms().len()]);
    let mut emitter = Emitter { b, input, saturated, choices, values };
    for (id, node) in input.nodes() {
        if saturated.is_boundary(id) {
            let mut operands = emitter.write_all(&node.operands);
            if matches!(node.op, Op::While | Op::DynamicUpdateSlice | Op::Scatter(..)) {
                emitter.unshare(&mut operands[..node.results.len()]);
            }
            let results = emitter.b.copy(input, node, &operands, inner.by_ref().take(node.regions.len()).collect());
            for (old, new) in node.results.iter().zip(results.iter()) {
                emitter.values[usize::from(saturated.class(old))].get_or_insert(new);
            }
        } else if choices.get(saturated.class(node.result())).is_some() {
            emitter.write(saturated.class(node.result()));
        }
    }
    let outputs = emitter.write_all(input.outputs());
    (emitter.b.finish(&outputs), emitter.values)
}

impl Emitter<'_> {
    fn write_all(&mut self, values: &[Value]) -> ValueList {
        values.iter().map(|&value| self.write(self.saturated.class(value))).collect()
    }

    fn write(&mut self, class: Id) -> Value {
        if let Some(value) = self.values[usize::from(class)] {
            return value;
        }
        let graph = &self.saturated.graph;
        let id = self.choices.get(class).expect("a class with a user has a term");
        let (term, provenance) = (&graph.terms()[usize::from(id)], graph.provenance_of(id));
        let mut operands: ValueList = term.operands.iter().map(|&operand| self.write(graph.find(operand))).collect();
        if matches!(term.op, Op::DynamicUpdateSlice | Op::Scatter(..)) {
            self.unshare(&mut operands[..1]);
        }
        let origin = self.input[provenance.node].origin;
        self.b.origin = provenance.rule.map_or(origin, |rule| origin.because(Reason::Rewrite(rule.into())));
        *self.values[usize::from(class)].insert(self.b.op(term.op.clone(), &operands, term.ty))
    }

    /// Makes a filled tensor anew for each operand that is overwritten in place. A shared one, such as the zeros that
    /// all the stacks of a scan start from, would have to be copied and kept.
    fn unshare(&mut self, operands: &mut [Value]) {
        for operand in operands {
            let (node, ty) = (self.b.definition(*operand), self.b.ty(*operand));
            let is_filled = match node.op {
                Op::Broadcast(dims) => dims.is_empty(),
                Op::Constant(_) => ty.rank() > 0 && self.b.splat(*operand).is_some(),
                _ => false,
            };
            if is_filled && !self.b[*operand].is_annotated() {
                let node = node.clone();
                self.b.origin = node.origin;
                *operand = self.b.node(node.op, &node.operands, &[ty], Vec::new(), node.attributes).get(0);
            }
        }
    }
}
