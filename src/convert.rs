//! The forms of a program that only jaxlib reads. A Python process turns them into StableHLO text.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::process::Stdio;

use crate::python::{self, MISSING_PACKAGE};

const SCRIPT: &str = include_str!("convert.py");
const INSTALL_HINT: &str = "run `pip install jax flatbuffers`, or set SHARDWRIGHT_PYTHON to a Python that has them";

const BYTECODE_MAGIC: &[u8] = b"ML\xefR";

/// A form other than StableHLO text, under the name that the script knows it by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
enum Form {
    Bytecode,
    Vhlo,
    Export,
    Hlo,
}

/// The StableHLO text of `bytes` if they are in one of jaxlib's forms, and otherwise `bytes` as they are.
pub(crate) fn to_stablehlo(bytes: Vec<u8>) -> io::Result<Vec<u8>> {
    match Form::of(&bytes) {
        Some(form) => form.convert(&bytes, &python::interpreter()),
        None => Ok(bytes),
    }
}

impl Form {
    fn of(bytes: &[u8]) -> Option<Self> {
        if let Some(rest) = bytes.strip_prefix(BYTECODE_MAGIC) {
            // One byte of version comes before the name of the producer.
            let is_portable = rest.get(1..).is_some_and(|producer| producer.starts_with(b"StableHLO_v"));
            return Some(if is_portable { Self::Vhlo } else { Self::Bytecode });
        }
        // An export is a flatbuffer without an identifier: a small offset to its root, and bytecode somewhere inside.
        if matches!(bytes, [_, _, 0, 0, ..]) && bytes.windows(BYTECODE_MAGIC.len()).any(|part| part == BYTECODE_MAGIC) {
            return Some(Self::Export);
        }
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        text.trim_ascii_start().starts_with(b"HloModule").then_some(Self::Hlo)
    }

    fn convert(self, bytes: &[u8], python: &OsStr) -> io::Result<Vec<u8>> {
        let what = match self {
            Self::Bytecode => "MLIR bytecode",
            Self::Vhlo => "a StableHLO portable artifact",
            Self::Export => "a `jax.export` file",
            Self::Hlo => "HLO text",
        };
        let missing = |cause: &str| {
            let python = python.display();
            io::Error::other(format!("it is {what}, which needs JAX, but `{python}` failed ({cause}); {INSTALL_HINT}"))
        };
        let mut child = python::command(python, SCRIPT)
            .arg(<&str>::from(self))
            .env("JAX_PLATFORMS", "cpu")
            .stderr(Stdio::piped())
            .spawn()
            .map_err(|error| missing(&error.to_string()))?;
        // The script reads all of its input before it writes anything. If it dies first, its own message says more.
        let sent = child.stdin.take().expect("it is piped").write_all(bytes);
        let output = child.wait_with_output()?;
        let message = String::from_utf8_lossy(&output.stderr);
        match output.status.code() {
            Some(0) => sent.map(|()| output.stdout),
            Some(MISSING_PACKAGE) => Err(missing(message.trim())),
            _ => {
                let cause =
                    if message.trim().is_empty() { output.status.to_string() } else { message.trim().to_owned() };
                Err(io::Error::other(format!("it looks like {what}, but jaxlib cannot convert it: {cause}")))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forms_are_known_by_their_content() {
        assert_eq!(Form::of(b"ML\xefR\x0dMLIR24.0.0git\0"), Some(Form::Bytecode));
        assert_eq!(Form::of(b"ML\xefR\x0dStableHLO_v1.25.1\0"), Some(Form::Vhlo));
        assert_eq!(Form::of(b"\x40\0\0\0\0\0:\0ML\xefR\x0dStableHLO_v1.25.1\0"), Some(Form::Export));
        assert_eq!(Form::of(b"\xef\xbb\xbf\nHloModule jit_step"), Some(Form::Hlo));
        assert_eq!(Form::of(b"module @HloModule {}"), None);
        assert_eq!(Form::of(&[0; 64]), None);
    }

    #[test]
    fn a_missing_python_gets_an_install_hint() {
        let message = Form::Hlo.convert(b"HloModule m", "/no/such/python".as_ref()).unwrap_err().to_string();
        assert!(message.starts_with("it is HLO text, which needs JAX, but `/no/such/python` failed"), "{message}");
        assert!(message.ends_with(INSTALL_HINT), "{message}");
    }
}
