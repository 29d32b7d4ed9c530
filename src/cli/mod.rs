//! The `shardwright` command. This folder is the only code that touches the terminal.

mod allocator;
mod commands;
mod progress;
mod quantize;
mod signals;
mod studies;
mod terminal;

use std::error::Error as _;
use std::ffi::OsString;

use clap::Parser;

pub use self::allocator::Allocator;
use self::commands::Command;
use self::terminal::Terminal;

/// A cluster-aware partitioning compiler for StableHLO programs
#[derive(Parser)]
#[command(
    name = "shardwright",
    version,
    after_help = "Exit status: 0 for success, 1 when the answer is no, 2 for bad input or usage."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,

    /// Print one JSON object on standard output, and nothing else
    #[arg(long, global = true, help_heading = "Output")]
    json: bool,
}

/// How a command ended.
#[derive(Clone, Copy)]
enum Status {
    Success = 0,
    /// An assertion failed, or the plan does not fit.
    No = 1,
    BadInput = 2,
}

impl Status {
    fn of(is_yes: bool) -> Self {
        if is_yes { Self::Success } else { Self::No }
    }
}

/// Workers lower candidate plans, and so need as much stack as the main thread has.
pub const STACK_BYTES: usize = 8 << 20;

/// Runs a command line, whose first word is the command's own name, and gives its exit status.
pub fn main(words: impl IntoIterator<Item = OsString>) -> u8 {
    let Arguments { command, json } = Arguments::parse_from(words);
    let terminal = Terminal { json };
    if let Err(why) = start_threads() {
        terminal.remark("error", format_args!("cannot start a thread: {why}; RAYON_NUM_THREADS=1 asks for the fewest"));
        return Status::BadInput as u8;
    }
    let status = command.execute(terminal).unwrap_or_else(|error| terminal.fail(&error));
    status as u8
}

fn start_threads() -> Result<(), String> {
    signals::listen().map_err(|error| error.to_string())?;
    // An error without a source only says that there is a pool already.
    let refusal = rayon::ThreadPoolBuilder::new().stack_size(STACK_BYTES).build_global().err();
    refusal.and_then(|error| error.source().map(ToString::to_string)).map_or(Ok(()), Err)
}
