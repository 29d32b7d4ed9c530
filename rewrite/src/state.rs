//! Which result is the next value of each donated argument.
//!
//! JAX gives a donated buffer to the first result of its type. That says nothing of meaning: where a step returns its
//! loss before its state, a scalar of the state is aliased to the loss.

use rustc_hash::{FxHashMap, FxHashSet};
use shardwright_graph::{Donation, Function, Type};

/// A donated argument whose next value cannot be told from other results.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "cannot tell which {ty} result is the next value of {argument}; donate only state, and return it in the order of \
    the arguments and under their own keys, from a program with argument names"
)]
pub struct UnclearState {
    argument: String,
    ty: Type,
}

/// Aliases each donated argument of `main` to its next value, so that [`Function::state`] is no guess.
///
/// An alias holds if its result has the argument's name or none, as with variables and TensorFlow's programs. Any other
/// donated argument may take a result of its type, and prefers those whose path ends in its own. The pairing must be
/// the only one possible, or the only one that keeps the order of the arguments.
pub fn pair_state(main: &mut Function) -> Result<(), UnclearState> {
    let donors = donors(main);
    let mut taken = FxHashSet::default();
    let is_forced = donors.iter().all(|(_, results)| results.len() == 1 && taken.insert(results[0]));
    let mut next: Vec<_> = donors.iter().map(|(_, results)| results[0]).collect();
    if !is_forced {
        let unclear = |argument: usize| UnclearState {
            argument: main.argument_label(argument),
            ty: main.body.ty(main.body.parameters()[argument]),
        };
        // The pairing in order is unique if the earliest is also the latest.
        let (mut least, mut end) = (0, main.results.len());
        for ((argument, results), next) in donors.iter().zip(&mut next) {
            *next = *results.iter().find(|&&result| result >= least).ok_or_else(|| unclear(*argument))?;
            least = *next + 1;
        }
        for ((argument, results), &next) in donors.iter().zip(&next).rev() {
            if results.iter().any(|&result| next < result && result < end) {
                return Err(unclear(*argument));
            }
            end = next;
        }
    }
    for ((argument, _), result) in donors.into_iter().zip(next) {
        main.arguments[argument].donation = Donation::Aliased(result);
    }
    Ok(())
}

/// Each donated argument whose next value is not stated, with the results that could be that, if there are any.
fn donors(main: &Function) -> Vec<(usize, Vec<usize>)> {
    let [arguments, results] = [main.body.parameters(), main.body.outputs()].map(|values| main.body.types(values));
    let stated = |argument: usize| match main.arguments[argument].donation {
        Donation::Aliased(at) if [None, main.arguments[argument].name].contains(&main.results[at].name) => Some(at),
        _ => None,
    };
    let taken: FxHashSet<_> = (0..arguments.len()).filter_map(stated).collect();
    let mut free = FxHashMap::<Type, Vec<usize>>::default();
    (0..results.len()).filter(|at| !taken.contains(at)).for_each(|at| free.entry(results[at]).or_default().push(at));

    let candidates = |argument: usize| {
        let alike = free.get(&arguments[argument])?;
        // The first part of a name is the function's parameter, which no result has.
        let path = main.arguments[argument].name.and_then(|name| Some(&name.as_str()[name.find(['[', '.'])?..]));
        let has_path = |&at: &usize| main.results[at].name.zip(path).is_some_and(|(name, path)| name.ends_with(path));
        let named: Vec<_> = alike.iter().copied().filter(has_path).collect();
        let is_chance = |&at: &usize| main.results[at].name.is_some_and(|name| is_only_a_position(&name));
        Some((argument, if named.is_empty() || named.iter().any(is_chance) { alike.clone() } else { named }))
    };
    let is_open = |&argument: &usize| main.arguments[argument].donation != Donation::Kept && stated(argument).is_none();
    (0..arguments.len()).filter(is_open).filter_map(candidates).collect()
}

/// Whether a result's `name` is as `result[1]`, which ends as `state[1]` does whatever else the step returns before it.
fn is_only_a_position(name: &str) -> bool {
    let index = name.split_once('[').and_then(|(_, rest)| rest.strip_suffix(']'));
    !name.contains('.') && index.is_some_and(|index| index.parse::<usize>().is_ok())
}

#[cfg(test)]
mod tests {
    use shardwright_graph::{Builder, ElementType, Name};

    use super::*;

    /// The state of a step whose ports are vectors of these names and sizes. It is aliased as JAX would.
    fn check(arguments: &[(&str, usize)], results: &[(&str, usize)]) -> Result<Vec<usize>, String> {
        let (mut b, ty) = (Builder::new(), |size| Type::new(&[size], ElementType::F32));
        arguments.iter().for_each(|&(_, size)| _ = b.parameter(ty(size)));
        let outputs: Vec<_> = results.iter().map(|&(_, size)| b.fill_integer(0, ty(size))).collect();
        let mut main = Function::new("main", b.finish(&outputs));
        let ports = main.arguments.iter_mut().zip(arguments).chain(main.results.iter_mut().zip(results));
        ports.for_each(|(port, &(name, _))| port.name = (!name.is_empty()).then(|| Name::new(name)));
        main.arguments.iter_mut().for_each(|port| port.donation = Donation::Donated);
        for (argument, result) in main.state().into_iter().enumerate() {
            main.arguments[argument].donation = result.map_or(Donation::Donated, Donation::Aliased);
        }
        pair_state(&mut main).map_err(|error| error.argument)?;
        Ok(main.state().into_iter().flatten().collect())
    }

    #[test]
    fn a_loss_is_not_taken_for_state() {
        let results = [("result[0]", 1), ("result[1].scale", 1), ("result[1].w", 8)];
        assert_eq!(check(&[("state.scale", 1), ("state.w", 8)], &results), Ok(vec![1, 2]));
        assert_eq!(check(&[("", 1), ("", 8)], &results), Err("arg0".into()));
        assert_eq!(check(&[("", 8), ("", 1)], &[("result[0]", 1), ("result[1]", 8), ("result[2]", 1)]), Ok(vec![1, 2]));
    }

    #[test]
    fn the_same_position_is_not_the_same_name() {
        let after_a_loss = |first| [("result[0]", 1), ("result[1]", first), ("result[2]", 8)];
        assert_eq!(check(&[("state[0]", 8), ("state[1]", 8)], &after_a_loss(8)), Ok(vec![1, 2]));
        assert_eq!(check(&[("state[0]", 1), ("state[1]", 8)], &after_a_loss(1)), Err("arg0 (state[0])".into()));
        let nested = [("result[0]", 1), ("result[1][0]", 8), ("result[1][1]", 1)];
        assert_eq!(check(&[("state[0]", 8), ("state[1]", 1)], &nested), Ok(vec![1, 2]));
    }

    #[test]
    fn only_distinct_types_may_change_places() {
        let results = [("result[0]", 1), ("result[1]", 8), ("result[2]", 8)];
        assert_eq!(check(&[("", 8), ("", 1)], &results[..2]), Ok(vec![1, 0]));
        assert_eq!(check(&[("", 8), ("", 1), ("", 8)], &results), Err("arg1".into()));
    }

    #[test]
    fn an_alias_to_an_unnamed_result_holds() {
        assert_eq!(check(&[("w", 8)], &[("", 8), ("", 8)]), Ok(vec![0]));
    }
}
