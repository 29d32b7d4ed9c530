//! The commands that compare plans: `sweep` and `diff`.

use std::path::PathBuf;

use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};

use super::Status;
use super::commands::{Job, load};
use super::terminal::{Terminal, unless_closed};
use crate::{Error, Options, Tolerance, Variation, Workload};

#[derive(Args)]
pub struct Sweep {
    /// An option, or a key of the cluster's file, and its values, as in `batch=256,512`; more of one name add up
    #[arg(long, value_name = "NAME=VALUE,...", num_args = 1.., required = true)]
    vary: Vec<Variation>,
    /// Write one row for each point
    #[arg(long, value_name = "FILE.csv")]
    csv: Option<PathBuf>,
    /// Draw time against memory
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Plan each point as `serve` does, and draw latency against throughput; any option of serving says so too
    #[arg(long)]
    serve: bool,
    #[command(flatten)]
    job: Job,
    #[command(flatten)]
    workload: Workload,
}

#[derive(Args)]
pub struct Diff {
    /// The first plan: a saved one, or any program
    before: PathBuf,
    /// The second
    after: PathBuf,
    /// Print Markdown, for a pull request
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
    #[command(flatten)]
    tolerance: Tolerance,
    #[command(flatten)]
    options: Options,
}

impl Sweep {
    pub fn execute(self, terminal: Terminal) -> Result<Status, Error> {
        let (program, options) = (self.job.load(terminal)?, &self.job.options);
        let workload = (self.serve || self.workload != Workload::default()).then_some(&self.workload);
        crate::sweep::input_files(&program, &self.vary, workload, options).check(self.csv.iter().chain(&self.plot))?;
        let style = ProgressStyle::with_template("{bar:30} {pos} of {len} points, {eta} left");
        let bar = ProgressBar::no_length().with_style(style.expect("the template is valid"));
        let progress = |_, total: usize| {
            bar.set_length(total as u64);
            bar.inc(1);
        };
        let sweep = crate::sweep(&program, &self.vary, workload, options, &progress);
        bar.finish_and_clear();
        let sweep = sweep?;
        // The table comes first, so that a file that cannot be written loses no work.
        terminal.answer(&sweep)?;
        self.csv.iter().try_for_each(|file| unless_closed(sweep.write_csv(file)))?;
        self.plot.iter().try_for_each(|file| unless_closed(sweep.write_plot(file)))?;
        Ok(Status::of(sweep.best.is_some()))
    }
}

impl Diff {
    pub fn execute(self, terminal: Terminal) -> Result<Status, Error> {
        let plan = |path| crate::plan(&load(path, terminal)?, &self.options);
        let (before, after) = rayon::join(|| plan(&self.before), || plan(&self.after));
        let diff = crate::diff(&before?, &after?, &self.tolerance);
        if self.markdown { terminal.text(&diff.markdown()) } else { terminal.answer(&diff) }?;
        Ok(Status::of(diff.holds()))
    }
}
