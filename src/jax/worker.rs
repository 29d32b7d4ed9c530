//! The Python process of a run. Each message to or from it is a length, as eight bytes, and that many bytes.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::process::Child;

use serde::de::DeserializeOwned;

use super::XlaError;
use crate::python::{self, MISSING_PACKAGE};

const SCRIPT: &str = include_str!("worker.py");
/// The script's exit status when the last line of its log says what went wrong.
const EXPLAINED: i32 = 4;
/// What comes before the cause, when `jax.distributed` ends a process.
const LOST_PROCESS: &str = "to see all the previous output. absl::Status: ";

/// The running script. It ends when its input closes, so it never outlives this process.
pub(super) struct Worker {
    child: Child,
    /// Its standard error. Unlike a pipe, a file never fills up and stalls it.
    log: File,
}

impl Worker {
    pub fn start() -> Result<Self, XlaError> {
        let log = tempfile::tempfile()?;
        let child = python::command(&python::interpreter(), SCRIPT).stderr(log.try_clone()?).spawn();
        Ok(Self { child: child.map_err(|error| XlaError::Missing(error.to_string()))?, log })
    }

    pub fn send(&mut self, bytes: &[u8]) -> Result<(), XlaError> {
        let input = self.child.stdin.as_mut().expect("it is piped");
        let sent = input.write_all(&(bytes.len() as u64).to_le_bytes()).and_then(|()| input.write_all(bytes));
        sent.or_else(|_| Err(self.failure()?))
    }

    pub fn receive(&mut self) -> Result<Vec<u8>, XlaError> {
        let output = self.child.stdout.as_mut().expect("it is piped");
        let (mut length, mut bytes) = ([0; size_of::<u64>()], Vec::new());
        let read = output.read_exact(&mut length).and_then(|()| {
            // No message is this long, and any text that a Python prints as it starts seems to be.
            if length[length.len() - 1] != 0 {
                return Err(io::ErrorKind::InvalidData.into());
            }
            output.take(u64::from_le_bytes(length)).read_to_end(&mut bytes)
        });
        match read {
            Ok(count) if count as u64 == u64::from_le_bytes(length) => Ok(bytes),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                Err(XlaError::Missing("it prints text of its own".into()))
            }
            _ => Err(self.failure()?),
        }
    }

    pub fn receive_json<T: DeserializeOwned>(&mut self) -> Result<T, XlaError> {
        Ok(serde_json::from_slice(&self.receive()?).map_err(io::Error::from)?)
    }

    /// Why the script has closed its pipes.
    fn failure(&mut self) -> io::Result<XlaError> {
        let (status, mut log) = (self.child.wait()?, Vec::new());
        self.log.rewind()?;
        self.log.read_to_end(&mut log)?;
        let log = String::from_utf8_lossy(&log);
        let last = log.trim_end().lines().last().unwrap_or("it gave no message");
        Ok(match status.code() {
            Some(MISSING_PACKAGE) => XlaError::Missing(last.into()),
            Some(EXPLAINED) => XlaError::Failed(last.into()),
            _ => {
                // XLA logs a fatal error as `F0102 time thread file:line] message`, and then a stack.
                let is_fatal = |line: &&str| line.starts_with("F0") || line.starts_with("F1");
                let fatal = log.lines().find(is_fatal).and_then(|line| line.split_once("] "));
                let message = fatal.map_or(last, |(_, message)| message);
                XlaError::Failed(match message.split_once(LOST_PROCESS) {
                    Some((_, why)) => format!("a process has died, or is later than --host-timeout allows ({why})"),
                    None => format!("JAX ended with {status}: {message}"),
                })
            }
        })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
