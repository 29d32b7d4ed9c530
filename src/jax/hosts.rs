//! One run on several hosts, each of which starts the same command.

use std::num::{NonZeroU16, NonZeroUsize};

use clap::Args;
use serde::Serialize;

use super::XlaError;
use crate::{Backend, Cause};

const DEFAULT_TIMEOUT_SECONDS: u16 = 120;

/// The processes that share a run on [`Backend::Xla`]. By default, this one is alone.
#[derive(Args, Clone, Debug, Default, PartialEq, Eq)]
#[command(next_help_heading = "Many hosts, with --backend xla", about = None, long_about = None)]
pub struct Hosts {
    /// Where process 0 listens for the others
    #[arg(long, value_name = "HOST:PORT")]
    pub coordinator: Option<String>,
    /// How many processes share the devices equally
    #[arg(long, value_name = "N")]
    pub processes: Option<NonZeroUsize>,
    /// Which of them this is, from 0; only process 0 gets the results
    #[arg(long, value_name = "I")]
    pub process: Option<usize>,
    /// Give up on a process that does not join, or is silent, for this many seconds [default: 120]
    #[arg(long, value_name = "S")]
    pub host_timeout: Option<NonZeroU16>,
}

/// [`Hosts`] that are complete and agree with each other.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Group<'a> {
    coordinator: &'a str,
    pub processes: usize,
    pub process: usize,
    timeout: u16,
}

impl Hosts {
    /// Whether this process gets the results.
    pub fn has_results(&self) -> bool {
        self.process.unwrap_or(0) == 0
    }

    /// Refuses options that are incomplete, or are not for `backend`.
    pub(crate) fn check(&self, backend: Backend) -> Result<(), Cause> {
        if self.group()?.is_some() && backend != Backend::Xla {
            return Err(Cause::Inapplicable { option: "--coordinator", only: "to --backend xla" });
        }
        Ok(())
    }

    pub(super) fn group(&self) -> Result<Option<Group<'_>>, XlaError> {
        let (Some(coordinator), Some(processes), Some(process)) = (&self.coordinator, self.processes, self.process)
        else {
            return if *self == Self::default() { Ok(None) } else { Err(XlaError::IncompleteHosts) };
        };
        let is_address = |(host, port): (&str, &str)| !host.is_empty() && port.parse::<NonZeroU16>().is_ok();
        if !coordinator.rsplit_once(':').is_some_and(is_address) {
            return Err(XlaError::Address(coordinator.clone()));
        }
        if process >= processes.get() {
            return Err(XlaError::NoSuchProcess { process, processes: processes.get() });
        }
        let timeout = self.host_timeout.map_or(DEFAULT_TIMEOUT_SECONDS, NonZeroU16::get);
        Ok(Some(Group { coordinator, processes: processes.get(), process, timeout }))
    }
}
