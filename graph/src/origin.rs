//! Where an op came from, and why a pass inserted it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Intern, Layout, Mesh, Name};

/// The history of an op. Whatever a pass makes from an op keeps that op's place, and adds a reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Origin {
    /// The line in the program's text, from one; zero for a program that was not read from text.
    pub line: u32,
    /// The byte within that line, from one.
    pub column: u32,
    /// The place in the user's own code, if the program records it.
    pub source: Option<Intern<Source>>,
    /// Why a pass inserted the op; `None` for the user's own.
    pub reason: Option<Intern<Reason>>,
}

/// A place in the code that the program was exported from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Source {
    /// The exporter's name for the op, such as `jit(step)/mlp/dot_general`.
    pub name: Option<Name>,
    /// The file of the innermost frame.
    pub file: Option<Name>,
    /// The line in that file.
    pub line: u32,
    /// The column in that line.
    pub column: u32,
    /// The frame that called this one.
    pub caller: Option<Intern<Source>>,
}

/// Why a pass inserted an op.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Reason {
    /// The named rewrite rule produced it.
    Rewrite(Name),
    /// A value was in one layout and was needed in another.
    Reshard {
        /// The layout that the value had.
        from: Layout,
        /// The layout that was needed.
        to: Layout,
        /// What needed it: an op's name, or a result of the program.
        user: Name,
    },
    /// The named op needs elements that another device holds.
    Exchange(Name),
    /// The named op needs its tile's place in the whole tensor.
    Position(Name),
    /// The named op must not see padding, or must count a value only once.
    Mask(Name),
    /// It is a step of the named distributed algorithm.
    Algorithm(Name),
}

/// An error, with the op that it is about.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}")]
pub struct Located<E> {
    /// The place to show.
    pub origin: Origin,
    /// What is wrong there.
    pub cause: E,
}

impl Origin {
    /// A place in the program's text.
    pub fn at(line: u32, column: u32) -> Self {
        Self { line, column, ..Self::default() }
    }

    /// The same place, for an op inserted for `reason`.
    pub fn because(self, reason: Reason) -> Self {
        Self { reason: Some(Intern::new(reason)), ..self }
    }

    /// The rewrite rule that made the op, if one did.
    pub fn rule(self) -> Option<&'static str> {
        if let Reason::Rewrite(rule) = *self.reason? { Some(rule.as_str()) } else { None }
    }

    /// An error at this place.
    pub fn error<E>(self, cause: E) -> Located<E> {
        Located { origin: self, cause }
    }
}

impl Reason {
    /// The reason as a phrase, with the axis names of `mesh`.
    pub fn describe(&self, mesh: &Mesh) -> String {
        match *self {
            Self::Rewrite(rule) => format!("rewritten by {rule}"),
            Self::Reshard { from, to, user } => {
                format!("{user} needs {} but gets {}", mesh.describe_layout(to), mesh.describe_layout(from))
            }
            Self::Exchange(op) => format!("{op} needs elements from other devices"),
            Self::Position(op) => format!("{op} needs the position of its tile"),
            Self::Mask(op) => format!("{op} must count each element once"),
            Self::Algorithm(name) => format!("a step of the {name}"),
        }
    }
}

impl Source {
    /// This frame and its callers, without those in installed Python packages, unless all are.
    pub fn users_frames(&self) -> impl Iterator<Item = Source> + use<> {
        let frames = std::iter::successors(Some(*self), |frame| frame.caller.map(|caller| *caller));
        let is_own =
            |frame: &Source| frame.file.is_some_and(|file| !file.contains("-packages") && !file.starts_with("<frozen"));
        let has_own = frames.clone().any(|frame| is_own(&frame));
        frames.filter(move |frame| !has_own || is_own(frame))
    }
}

/// Displays `file:line` if it is known, and otherwise the name.
impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.file, self.name) {
            (Some(file), _) => write!(f, "{file}:{}", self.line),
            (None, name) => f.write_str(name.map_or("unknown", Name::as_str)),
        }
    }
}
