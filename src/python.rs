//! The Python process in which our scripts call JAX.

use std::env;
use std::ffi::{OsStr, OsString};
use std::process::{Command, Stdio};

/// A script's exit status when an import fails.
pub(crate) const MISSING_PACKAGE: i32 = 3;

/// The Python that is to have JAX.
pub(crate) fn interpreter() -> OsString {
    env::var_os("SHARDWRIGHT_PYTHON").unwrap_or_else(|| "python3".into())
}

/// The command that runs `script`, with pipes for its input and output.
pub(crate) fn command(python: &OsStr, script: &str) -> Command {
    let mut command = Command::new(python);
    // Without a safe path, `-c` imports from the working directory.
    command.args(["-c", script]).env("PYTHONSAFEPATH", "1").stdin(Stdio::piped()).stdout(Stdio::piped());
    command
}
