//! A long search on the terminal: a line of progress, and Ctrl-C.

use std::io::{self, IsTerminal};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use crate::{Progress, Watch};
use indicatif::{ProgressBar, ProgressDrawTarget};
use signal_hook::consts::SIGINT;
use signal_hook::flag;

use super::terminal::Terminal;

/// A search that ends sooner shows nothing.
const PATIENCE: Duration = Duration::from_millis(500);
const TICK: Duration = Duration::from_millis(100);

/// Shows a search's progress if standard error is a terminal. The first Ctrl-C within a search stops that search, and
/// any other ends the process.
pub fn watch(terminal: Terminal) -> Watch {
    let (stop, is_fatal) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicBool::new(true)));
    // The actions run in this order. If they are refused, Ctrl-C ends the process as usual.
    _ = flag::register_conditional_default(SIGINT, is_fatal.clone())
        .and_then(|_| flag::register(SIGINT, is_fatal.clone()))
        .and_then(|_| flag::register(SIGINT, stop.clone()));

    let (is_stopped, is_told, line) = (stop.clone(), AtomicBool::new(false), Mutex::new(None::<ProgressBar>));
    let progress = move |progress: Progress| {
        let is_stopped = is_stopped.load(Ordering::SeqCst);
        let mut line = line.lock().unwrap_or_else(PoisonError::into_inner);
        if progress == Progress::Finished {
            is_fatal.store(true, Ordering::SeqCst);
            line.take().iter().for_each(ProgressBar::finish_and_clear);
            if is_stopped && !is_told.swap(true, Ordering::SeqCst) {
                terminal.remark("note", "the search was interrupted, so this is the best plan so far");
            }
        } else {
            is_fatal.store(is_stopped, Ordering::SeqCst);
            let advice = if is_stopped { "stopping; Ctrl-C again quits" } else { "Ctrl-C takes the best so far" };
            if io::stderr().is_terminal() {
                line.get_or_insert_with(spinner).set_message(format!("{progress} ({advice})"));
            }
        }
    };
    Watch { stop, progress: Some(Arc::new(progress)) }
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
