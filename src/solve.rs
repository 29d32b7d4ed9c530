//! `solve`: the sharding solver, on a problem in the format of the IOPDDL contest.

use std::fmt;
use std::io::{self, Read};
use std::path::Path;
use std::time::{Duration, Instant};

use serde::Serialize;
use shardwright_solver::{Budget, Solution, StopReason, read_contest};

use crate::error::{Cause, Error};
use crate::program::{MAX_STREAM_BYTES, expand, read_file, read_stream};
use crate::units;

/// The best choices that were found for a problem.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Solved {
    /// The total cost of the choices.
    pub cost: u128,
    /// No choices that fit cost less.
    pub lower_bound: u128,
    /// The most that the choices use at any moment.
    pub peak: u64,
    /// The problem's limit on that.
    pub usage_limit: Option<u64>,
    /// Whether the peak is within the limit.
    pub fits: bool,
    /// Whether the search ended before its time did, because it had nothing left to try.
    pub complete: bool,
    /// The strategy of each node.
    pub choices: Vec<usize>,
}

/// Solves the problem in a JSON file, plain or gzipped. The time includes reading it.
pub fn solve(file: &Path, time: Duration) -> Result<Solved, Error> {
    solve_bytes(file.display().to_string(), time, || read_file(file))
}

/// Like [`solve`], from a stream.
pub fn solve_from_reader(name: &str, reader: impl Read, time: Duration) -> Result<Solved, Error> {
    solve_bytes(name.into(), time, || read_stream(reader, 0, MAX_STREAM_BYTES))
}

fn solve_bytes(name: String, time: Duration, read: impl FnOnce() -> io::Result<Vec<u8>>) -> Result<Solved, Error> {
    let budget = Budget { deadline: Instant::now().checked_add(time), ..Budget::UNLIMITED };
    let problem = read().and_then(expand).and_then(|json| read_contest(&json).map_err(io::Error::other));
    let problem = problem.map_err(|source| Cause::Load { name, source })?;
    let Solution { choices, cost, lower_bound, peak, fits, stopped } = shardwright_solver::solve(&problem, &budget);
    let complete = stopped == StopReason::Optimal;
    Ok(Solved { cost, lower_bound, peak, usage_limit: problem.limit(), fits, complete, choices })
}

impl fmt::Display for Solved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { cost, lower_bound, peak, .. } = *self;
        writeln!(f, "Nodes        {}; --json lists their choices", self.choices.len())?;
        writeln!(f, "Cost         {cost}")?;
        if self.fits && lower_bound == cost {
            writeln!(f, "Lower bound  {lower_bound}, so this is optimal")?;
        } else if self.fits {
            let gap = units::percent((cost - lower_bound) as f64, cost as f64);
            writeln!(f, "Lower bound  {lower_bound}, {gap} below the cost")?;
        }
        match self.usage_limit {
            None => writeln!(f, "Peak usage   {peak}, with no limit"),
            Some(limit) if self.fits => writeln!(f, "Peak usage   {peak} of {limit}"),
            Some(limit) if self.complete => writeln!(f, "Peak usage   {peak}; nothing fits in {limit}"),
            Some(limit) => writeln!(f, "Peak usage   {peak}; nothing that fits in {limit} was found in time"),
        }
    }
}
