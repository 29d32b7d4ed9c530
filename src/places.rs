//! Where an op is in the user's code: a line, and the scopes around it.

use std::borrow::Cow;
use std::path::{MAIN_SEPARATOR, Path};

use shardwright_graph::{Name, Origin, Source};

/// What JAX adds to a name stack for its own control flow and calls.
const JAX_SCOPES: [&str; 12] = [
    "while",
    "body",
    "body_pred",
    "cond",
    "scan",
    "checkpoint",
    "remat",
    "remat2",
    "rematted_computation",
    "eval_jaxpr",
    "closed_call",
    "shard_map",
];

/// A file and a line in it, with a scope; or a name in a model, or no file for a line of the program's text.
pub(crate) type PlaceKey = (Option<Name>, u32, Option<Name>);

/// The place in the user's own code, or else in the program's text.
pub(crate) fn place_key(origin: Origin) -> PlaceKey {
    let scope = || origin.source.and_then(|source| scope(*source));
    match origin.source.and_then(|source| source.users_frames().next()) {
        Some(frame) if frame.file.is_some() => (frame.file, frame.line, scope()),
        Some(frame) if origin.line == 0 => (frame.name, 0, None),
        _ => (None, origin.line, scope()),
    }
}

/// The same as text, as in `layers.py:12 in decoder/layers_*/mlp`.
pub(crate) fn place(origin: Origin) -> String {
    spell(place_key(origin))
}

/// The place without its scope.
pub(crate) fn line(origin: Origin) -> String {
    let (file, line, _) = place_key(origin);
    spell((file, line, None))
}

/// `text` for a reader in the working directory: paths below that are relative. Files and JSON keep them whole.
pub fn with_relative_paths(text: &str) -> String {
    std::env::current_dir().map_or_else(|_| text.into(), |folder| relative_to(&folder, text))
}

fn relative_to(folder: &Path, text: &str) -> String {
    text.replace(&format!(" {}{MAIN_SEPARATOR}", folder.display()), " ")
}

fn spell((file, line, scope): PlaceKey) -> String {
    let line = match (file, line) {
        (Some(name), 0) => name.to_string(),
        (Some(file), line) => format!("{file}:{line}"),
        (None, line) => format!("line {line}"),
    };
    if let Some(scope) = scope { format!("{line} in {scope}") } else { line }
}

/// The user's scopes in the name of an op, after those in the names of the calls that it was inlined from.
fn scope(source: Source) -> Option<Name> {
    let frames = std::iter::successors(Some(source), |frame| frame.caller.map(|caller| *caller));
    let stacks = frames.filter_map(|frame| Some(frame.name?.as_str().rsplit_once('/')?.0));
    let mut scopes: Vec<_> = stacks.flat_map(|stack| stack.rsplit('/')).filter_map(users_scope).collect();
    scopes.reverse();
    (!scopes.is_empty()).then(|| Name::new(&scopes.join("/")))
}

/// A part of a name stack without its transformations, as `transpose(jvp(mlp))`, unless JAX made it. A final number
/// becomes `*`, so that unrolled layers add up.
fn users_scope(part: &str) -> Option<Cow<'_, str>> {
    let (around, name) = part.trim_end_matches(')').rsplit_once('(').unwrap_or(("", part.trim_end_matches(')')));
    let is_branch = name.starts_with("branch_") && name.ends_with("_fun");
    if name.is_empty() || around.ends_with("jit") || name.contains("->") || is_branch || JAX_SCOPES.contains(&name) {
        return None;
    }
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let is_numbered = stem != name && (stem.is_empty() || stem.ends_with(['_', '.']));
    Some(if is_numbered { format!("{stem}*").into() } else { name.into() })
}

#[cfg(test)]
mod tests {
    use shardwright_graph::Intern;

    use super::*;

    /// The place of an op with the first of `names`, called from ops with the others.
    fn check(names: &[&str]) -> String {
        let frame = |caller, name: &&str| {
            let (name, file) = (Some(Name::new(name)), Some(Name::new("a.py")));
            Some(Intern::new(Source { name, file, line: 7, column: 0, caller }))
        };
        place(Origin { source: names.iter().rev().fold(None, frame), ..Origin::at(3, 1) })
    }

    #[test]
    fn only_the_users_scopes_are_shown() {
        assert_eq!(check(&["jit(step)/transpose(jvp(Net))/Block_12/fc1/dot_general"]), "a.py:7 in Net/Block_*/fc1");
        assert_eq!(check(&["jit(step)/jvp()/while/body/checkpoint/ij,jk->ik/dot_general", "Net.apply"]), "a.py:7");
        assert_eq!(check(&["up/max", "jit(step)/vmap(jit(f))/layers/3/jit(relu)"]), "a.py:7 in layers/*/up");
    }

    #[cfg(unix)]
    #[test]
    fn only_paths_below_the_folder_become_relative() {
        let text = "at /a/b/c.py:1, at /x/a/c.py:2, at /ab/c.py:3";
        assert_eq!(relative_to(Path::new("/a"), text), "at b/c.py:1, at /x/a/c.py:2, at /ab/c.py:3");
        assert_eq!(relative_to(Path::new("/"), text), text);
    }
}
