//! Ctrl-C and other requests to end, none of which leaves a half-written file.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, LazyLock};

/// Whether a search is going on, which the first Ctrl-C only stops.
pub static IS_SEARCHING: AtomicBool = AtomicBool::new(false);
/// Whether Ctrl-C has stopped a search.
pub static STOP: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Starts the thread that answers signals.
#[cfg(unix)]
pub fn listen() -> std::io::Result<()> {
    use std::sync::atomic::Ordering::SeqCst;

    use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};

    let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM, SIGXFSZ])?;
    let answer = |signal| match signal {
        // The write that passed the limit on a file's size fails with an error of its own.
        SIGXFSZ => {}
        SIGINT if IS_SEARCHING.load(SeqCst) && !STOP.swap(true, SeqCst) => {}
        _ => {
            crate::output::discard_drafts(true);
            _ = signal_hook::low_level::emulate_default_handler(signal);
        }
    };
    std::thread::Builder::new().spawn(move || signals.forever().for_each(answer)).map(drop)
}

/// Other systems end the process at once.
#[cfg(not(unix))]
pub fn listen() -> std::io::Result<()> {
    Ok(())
}
