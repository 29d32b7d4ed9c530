//! The form of the source files.

use std::fs;
use std::path::{Path, PathBuf};

const MOST_LINES: usize = 1000;

/// The Rust files under `folder`, without what was built or is hidden.
fn sources(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    let own =
        entries.filter(|entry| entry.file_name() != "target" && !entry.file_name().to_string_lossy().starts_with('.'));
    own.flat_map(|entry| if entry.file_type().unwrap().is_dir() { sources(&entry.path()) } else { vec![entry.path()] })
        .filter(|path| path.extension().is_some_and(|extension| extension == "rs"))
        .collect()
}

#[test]
fn files_are_short_finished_and_introduced() {
    let (files, mut faults) = (sources(Path::new(env!("CARGO_MANIFEST_DIR"))), Vec::new());
    assert!(files.iter().any(|path| path.ends_with("graph/src/lib.rs")));
    for path in files {
        let text = fs::read_to_string(&path).unwrap();
        let is_test = path.file_stem().is_some_and(|stem| stem == "tests") || path.iter().any(|part| part == "tests");
        let checks = [
            (text.lines().count() > MOST_LINES, "is too long"),
            ([concat!("TO", "DO"), concat!("FIX", "ME")].iter().any(|mark| text.contains(mark)), "has work left in it"),
            (!is_test && !text.starts_with("//!"), "has no module header"),
        ];
        faults.extend(checks.iter().filter(|check| check.0).map(|(_, fault)| format!("{} {fault}", path.display())));
    }
    assert!(faults.is_empty(), "{faults:#?}");
}
