//! Writing the ops of one microbatch.

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;
use shardwright_graph::*;

use super::follow::{Cut, Follower, Plan, Time};
use super::{BatchError, Outcome};
use crate::microbatch::{Digit, Feed, Role, identity};

/// The longest chain of shared ops that is rewritten for one microbatch. Past it the whole value is sliced.
const MAX_DEPTH: usize = 300;

/// A region for one microbatch, under construction.
pub(super) struct Emitter<'a> {
    follower: &'a mut Follower,
    source: &'a Region,
    plan: &'a Plan,
    b: Builder,
    /// The number of the microbatch. The decomposition of a composite cannot be told it.
    counter: Option<Value>,
    /// Each value that has been written, in the role that the plan gives it.
    own: SecondaryMap<Value, Option<Value>>,
    /// Values in other roles.
    recast: FxHashMap<(Value, Role), Value>,
    /// For the step itself: the values before the loop, and what feeds each parameter so far.
    outside: Option<(&'a ValueMap, Vec<Feed>)>,
    depth: usize,
}

impl<'a> Emitter<'a> {
    /// The region that gives one microbatch's share of `results`, and what it reads of the values before the loop.
    pub fn step(
        follower: &'a mut Follower,
        step: &'a Region,
        plan: &'a Plan,
        whole: &'a ValueMap,
        results: &[Value],
    ) -> Outcome<(Region, Vec<Feed>)> {
        let mut this = Self::new(follower, step, plan, Builder::with_capacity(step.node_count()));
        this.counter = Some(this.b.parameter(Type::scalar(ElementType::I32)));
        this.outside = Some((whole, vec![Feed::Counter]));
        // A constraint or barrier often gathers a weight or ends its life, so it and what follows from it stay with
        // their users. A constraint on a layer of an argument only says where that layer is.
        let mut stays = SecondaryMap::<Value, bool>::new();
        for (id, node) in step.nodes().filter(|(_, node)| !node.results.is_empty()) {
            if let Some(cut) = plan.cut(id) {
                this.write(node, cut)?;
                node.results.iter().for_each(|result| stays[result] = plan.roles[result] == Role::Shared);
            } else if plan.time(id) == Time::Before && !node.has_effects() {
                let constrains = node.op == Op::ShardingConstraint && !is_sliced_argument(step, node.operands[0]);
                if constrains || node.operands.iter().any(|&operand| stays[operand]) {
                    this.repeat(node)?;
                    node.results.iter().for_each(|result| stays[result] = true);
                }
            }
        }
        let outputs =
            results.iter().map(|&result| this.get(result, plan.roles[result])).collect::<Outcome<Vec<_>>>()?;
        let mut region = this.b.finish(&outputs);
        region.remove_dead();
        Ok((region, this.outside.map(|(_, feeds)| feeds).unwrap_or_default()))
    }

    fn new(follower: &'a mut Follower, source: &'a Region, plan: &'a Plan, b: Builder) -> Self {
        let (own, recast) = Default::default();
        Self { follower, source, plan, b, counter: None, own, recast, outside: None, depth: 0 }
    }

    /// A region of an op. If it is `counted`, its last parameter is the number of the microbatch.
    fn inner(&mut self, source: &Region, plan: &Plan, counted: bool) -> Outcome<Region> {
        let mut this = Emitter::new(self.follower, source, plan, self.b.inner());
        for &old in source.parameters() {
            let new = this.b.parameter(share(source.ty(old), plan.roles[old]));
            this.annotate(old, new);
            this.own[old] = Some(new);
        }
        this.counter = counted.then(|| this.b.parameter(Type::scalar(ElementType::I32)));
        for (id, node) in source.nodes().filter(|(_, node)| node.op != Op::Parameter && !node.results.is_empty()) {
            match plan.cut(id) {
                Some(cut) => this.write(node, cut)?,
                None => this.repeat(node)?,
            }
        }
        let outputs = source.outputs().iter().zip(&plan.outputs).map(|(&output, &role)| this.get(output, role));
        let outputs = outputs.collect::<Outcome<Vec<_>>>()?;
        let mut region = this.b.finish(&outputs);
        region.remove_dead();
        Ok(region)
    }

    /// Writes a node of shared values as it is.
    fn repeat(&mut self, node: &Node) -> Outcome<()> {
        let operands = node.operands.iter().map(|&operand| self.get(operand, Role::Shared));
        let operands = operands.collect::<Outcome<ValueList>>()?;
        let results = self.b.copy(self.source, node, &operands, node.regions.to_vec());
        node.results.iter().zip(results.iter()).for_each(|(old, new)| self.own[old] = Some(new));
        Ok(())
    }

    /// Writes `node` for one microbatch.
    fn write(&mut self, node: &Node, cut: &Cut) -> Outcome<()> {
        // A barrier holds back only what the loop works on: its other operands pass it by.
        let is_barrier = node.op == Op::OptimizationBarrier;
        let (plan, source) = (self.plan, self.source);
        let is_held = |at: &usize| !is_barrier || !plan.late[node.operands[*at]];
        let operands = (0..node.operands.len()).filter(is_held).map(|at| self.get(node.operands[at], cut.operands[at]));
        let mut operands = operands.collect::<Outcome<ValueList>>()?;
        let kept = || (0..node.results.len()).filter(is_held).map(|at| (node.results.get(at), cut.results[at]));
        let types: Vec<_> = kept().map(|(result, role)| share(source.ty(result), role)).collect();

        let counter = self.counter.filter(|_| !cut.regions.is_empty() && !matches!(node.op, Op::Composite(_)));
        operands.extend(counter);
        self.b.origin = node.origin;
        let regions = if cut.regions.is_empty() {
            node.regions.to_vec()
        } else {
            let regions = node.regions.iter().zip(&cut.regions);
            regions.map(|(region, plan)| self.inner(region, plan, counter.is_some())).collect::<Outcome<_>>()?
        };
        let op = resized(&node.op, cut, counter.is_some());
        for ((old, role), new) in kept().zip(self.b.node(op, &operands, &types, regions, node.attributes).iter()) {
            self.annotate(old, new);
            if role == plan.roles[old] && plan.cut(source[old].node).is_some() {
                self.own[old] = Some(new);
            } else {
                self.recast.insert((old, role), new);
            }
        }
        Ok(())
    }

    fn annotate(&mut self, old: Value, new: Value) {
        let ValueInfo { sharding, placement, .. } = self.source[old];
        self.b.set_sharding(new, sharding);
        self.b.set_placement(new, placement);
    }

    /// `value` in `role`, which is its own unless the value can be had whole.
    fn get(&mut self, value: Value, role: Role) -> Outcome<Value> {
        let own = self.own[value].filter(|_| self.plan.roles[value] == role);
        if let Some(known) = own.or_else(|| self.recast.get(&(value, role)).copied()) {
            return Ok(known);
        }
        self.depth += 1;
        let made = match role {
            Role::Shared => self.shared(value),
            Role::Part(digit) => self.part(value, digit),
            Role::Term(op) => self.once(value, op),
        }?;
        self.depth -= 1;
        self.recast.insert((value, role), made);
        Ok(made)
    }

    /// A value from before the loop. What takes no memory until it is used is made again.
    fn shared(&mut self, value: Value) -> Outcome<Value> {
        let (source, node) = (self.source, self.source.definition(value));
        let is_free = matches!(node.op, Op::Broadcast(_) | Op::Iota(_))
            || (matches!(node.op, Op::Constant(_)) && source.splat(value).is_some());
        if !is_free || self.depth > MAX_DEPTH {
            return Ok(self.import(value, Feed::Whole, source.ty(value)));
        }
        let operands = node.operands.iter().map(|&operand| self.get(operand, Role::Shared));
        let operands = operands.collect::<Outcome<ValueList>>()?;
        Ok(self.b.copy(source, node, &operands, Vec::new()).get(0))
    }

    /// One microbatch's part of an argument, or of a shared value that meets the batch.
    fn part(&mut self, value: Value, digit: Digit) -> Outcome<Value> {
        let (source, role) = (self.source, Role::Part(digit));
        let (node, ty) = (source.definition(value), digit.cut(source.ty(value)));
        let has_examples = self.plan.cut(source[value].node).is_some();
        self.b.origin = node.origin;
        match &node.op {
            _ if self.depth > MAX_DEPTH => {}
            Op::Constant(literal) if literal.is_splat(ty.element()) => return Ok(self.b.constant(literal.clone(), ty)),
            Op::OptimizationBarrier => return self.get(node.operands[source.result_number(value)], role),
            Op::Iota(along) if *along == digit.dim => {
                let all = self.b.op(Op::Iota(0), &[], ty.with_shape(&[source.ty(value).shape()[digit.dim]]));
                let own = self.slice(all, Digit { dim: 0, ..digit })?;
                return Ok(self.b.broadcast(own, ty.shape(), &[digit.dim]));
            }
            _ if has_examples || node.op == Op::Parameter => {}
            _ => {
                if let Some(cut) = self.follower.backwards(source, value, digit) {
                    self.write(node, &cut)?;
                    return self.get(value, role);
                }
            }
        }
        if self.own[value].is_none() || self.plan.roles[value] != Role::Shared {
            return Ok(self.import(value, |whole| Feed::Part(whole, digit), ty));
        }
        let whole = self.get(value, Role::Shared)?;
        self.slice(whole, digit)
    }

    /// Terms that add up to a shared value: the first microbatch has it, and the others nothing.
    fn once(&mut self, value: Value, op: BinaryOp) -> Outcome<Value> {
        let (whole, ty) = (self.get(value, Role::Shared)?, self.source.ty(value));
        let is_zero = |literal: &Literal| literal.bytes().is_some_and(|bytes| bytes.iter().all(|&byte| byte == 0));
        let is_identity = |literal: &Literal| {
            (op == BinaryOp::Add && is_zero(literal)) || Literal::identity(op, ty.element()).as_ref() == Some(literal)
        };
        if op.is_idempotent() || self.source.splat(value).is_some_and(is_identity) {
            return Ok(whole);
        }
        let counter = self.counter()?;
        let (zero, nothing) = (self.b.fill_integer(0, self.b.ty(counter)), identity(&mut self.b, op, ty));
        let is_first = self.b.compare(Comparison::Eq, counter, zero);
        Ok(self.b.select(is_first, whole, nothing))
    }

    fn slice(&mut self, whole: Value, digit: Digit) -> Outcome<Value> {
        let (counter, part) = (self.counter()?, digit.cut(self.b.ty(whole)));
        let dealt = self.b.reshape(whole, &digit.dealt(part, digit.count));
        Ok(digit.pick(&mut self.b, dealt, part, counter))
    }

    fn counter(&self) -> Outcome<Value> {
        self.counter.ok_or(self.b.origin.error(BatchError::Mixes("composite")))
    }

    /// A new parameter for a value from before the loop. Inner regions have all their values, and import none.
    fn import(&mut self, value: Value, feed: impl Fn(Value) -> Feed, ty: Type) -> Value {
        if let Some((whole, feeds)) = &mut self.outside {
            feeds.push(feed(whole[value]));
        }
        self.b.parameter(ty)
    }
}

/// The type of what one microbatch holds.
fn share(whole: Type, role: Role) -> Type {
    if let Role::Part(digit) = role { digit.cut(whole) } else { whole }
}

/// `op` with the sizes in its rule cut, and with room for the counter if it is `counted`.
fn resized(op: &Op, cut: &Cut, counted: bool) -> Op {
    let rule = |rule: Option<Rule>| {
        let mut rule = RuleData::clone(&*rule?);
        cut.factor.into_iter().for_each(|(factor, count)| rule.factors[factor].size /= count);
        Some(Intern::new(rule))
    };
    match op {
        Op::Composite(old) => Op::Composite(Intern::new(Composite { rule: rule(old.rule), ..**old })),
        Op::CustomCall(old) if old.added_rule.is_some() => {
            Op::CustomCall(Intern::new(CustomCall { added_rule: rule(old.added_rule), ..**old }))
        }
        Op::CustomCall(old) => Op::CustomCall(Intern::new(CustomCall { rule: rule(old.rule), ..**old })),
        Op::Manual(old) if counted => {
            let inputs = old.inputs.iter().copied().chain([Layout::replicated(0).closed()]).collect();
            Op::Manual(Intern::new(Manual { inputs, ..**old }))
        }
        _ => op.clone(),
    }
}

fn is_sliced_argument(step: &Region, value: Value) -> bool {
    let node = step.definition(value);
    matches!(node.op, Op::Slice(_)) && step.parameter_number(node.operands[0]).is_some()
}
