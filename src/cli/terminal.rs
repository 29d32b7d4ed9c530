//! Data on standard output, messages on standard error.

use std::fmt::Display;
use std::io::{self, Write};

use crate::{Cause, Error};
use serde::Serialize;
use serde_json::json;

use super::Status;

/// The two standard streams, in the format that the user chose.
#[derive(Clone, Copy)]
pub struct Terminal {
    pub json: bool,
}

impl Terminal {
    /// Prints a command's answer, as JSON or as text.
    pub fn answer(self, answer: &(impl Serialize + Display)) -> Result<(), Error> {
        if self.json { self.object(answer) } else { self.text(&crate::with_relative_paths(&printable(answer))) }
    }

    pub fn object(self, object: &impl Serialize) -> Result<(), Error> {
        let text = serde_json::to_string_pretty(object).map_err(|error| stdout_error(error.into()))?;
        self.text(&(text + "\n"))
    }

    pub fn text(self, text: &str) -> Result<(), Error> {
        let mut stdout = io::stdout().lock();
        unless_closed(stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).map_err(stdout_error))
    }

    /// Prints a warning or a note. If standard error is closed there is nobody to tell.
    pub fn remark(self, level: &str, message: impl Display) {
        let _ = writeln!(io::stderr(), "{level}: {}", printable(message));
    }

    /// Reports `error`, and gives the exit status for it.
    pub fn fail(self, error: &Error) -> Status {
        let _ = writeln!(io::stderr(), "{}", error.render());
        if self.json {
            let place =
                error.excerpt().map(|at| json!({"file": at.file, "line": at.origin.line, "column": at.origin.column}));
            let _ = self.object(&json!({"error": error.cause().to_string(), "place": place}));
        }
        if error.is_failed_assertion() { Status::No } else { Status::BadInput }
    }
}

/// A reader that stops early, as `head` does, is not a failure.
pub fn unless_closed(written: Result<(), Error>) -> Result<(), Error> {
    written.or_else(|error| match error.cause() {
        Cause::Write { source, .. } if source.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        _ => Err(error),
    })
}

/// `text` without control characters, which a program's names may hold and a terminal would obey.
fn printable(text: impl Display) -> String {
    text.to_string().replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")
}

fn stdout_error(source: io::Error) -> Error {
    Cause::Write { name: "standard output".into(), source }.into()
}
