//! A long search on the terminal: a line of progress, and Ctrl-C.

use std::io::{self, IsTerminal};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use crate::{Progress, Watch};
use indicatif::{ProgressBar, ProgressDrawTarget};

use super::signals::{IS_SEARCHING, STOP};
use super::terminal::Terminal;

/// A search that ends sooner shows nothing.
const PATIENCE: Duration = Duration::from_millis(500);
const TICK: Duration = Duration::from_millis(100);

/// Shows a search's progress if standard error is a terminal. The first Ctrl-C within a search stops that search, and
/// any other ends the process.
pub fn watch(terminal: Terminal) -> Watch {
    let (is_told, line) = (AtomicBool::new(false), Mutex::new(None::<ProgressBar>));
    let progress = move |progress: Progress| {
        IS_SEARCHING.store(progress != Progress::Finished, Ordering::SeqCst);
        let is_stopped = STOP.load(Ordering::SeqCst);
        let mut line = line.lock().unwrap_or_else(PoisonError::into_inner);
        if progress == Progress::Finished {
            line.take().iter().for_each(ProgressBar::finish_and_clear);
            if is_stopped && !is_told.swap(true, Ordering::SeqCst) {
                terminal.remark("note", "the search was interrupted, so this is the best plan so far");
            }
        } else {
            let advice = if is_stopped { "stopping; Ctrl-C again quits" } else { "Ctrl-C takes the best so far" };
            if io::stderr().is_terminal() {
                line.get_or_insert_with(spinner).set_message(format!("{progress} ({advice})"));
            }
        }
    };
    Watch { stop: STOP.clone(), progress: Some(Arc::new(progress)) }
}

fn spinner() -> ProgressBar {
    let spinner = ProgressBar::with_draw_target(None, ProgressDrawTarget::hidden());
    spinner.set_style(indicatif::ProgressStyle::default_spinner());
    let late = spinner.clone();
    thread::spawn(move || {
        thread::sleep(PATIENCE);
        if !late.is_finished() {
            late.set_draw_target(ProgressDrawTarget::stderr());
            late.enable_steady_tick(TICK);
        }
    });
    spinner
}
