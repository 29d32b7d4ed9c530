//! Output files and folders, written whole or not at all.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tempfile::TempDir;

use crate::error::{Cause, Error};
use crate::overwrite::InputFiles;

/// The folder of every [`Draft`]. Files are made and moved only under this lock, so whoever holds it sees no half step.
static DRAFTS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// A hidden folder of files that are not in their places yet.
pub(crate) struct Draft {
    folder: TempDir,
    names: Vec<OsString>,
}

/// Replaces the file at `path` with what `write` produces. If anything fails, what was there stays.
///
/// A file keeps its permissions and a symbolic link its target. Pipes and devices, `/dev/stdout` among them, cannot be
/// replaced, and are written directly.
pub fn write_file(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Error> {
    replace(path, write).map_err(|source| refusal(path, source))
}

/// Puts all the files that `write` adds into the folder at `path`, which is made if need be, or else none of them.
///
/// Some are numbered, as `prefix`, a number and `suffix`. Those of an earlier and larger set are removed, since a reader
/// would take them for part of this one. None of the `inputs` is replaced or removed.
pub(crate) fn write_folder(
    path: &Path,
    inputs: &InputFiles,
    [prefix, suffix]: [&str; 2],
    write: impl FnOnce(&mut Draft) -> io::Result<()>,
) -> Result<(), Error> {
    let number = |name: &OsString| name.to_str()?.strip_prefix(prefix)?.strip_suffix(suffix)?.parse::<usize>().ok();
    let fail = |source| refusal(path, source);
    let folder = std::path::absolute(path).map_err(fail)?;
    let mut draft = Draft::new(folder.ancestors().find(|above| above.exists()).unwrap_or(&folder)).map_err(fail)?;
    write(&mut draft).map_err(fail)?;
    let last = draft.names.iter().filter_map(number).max();
    let present = fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.file_name());
    let stale: Vec<_> = present.filter(|name| number(name) > last).collect();
    draft.names.iter().chain(&stale).try_for_each(|name| inputs.check([path.join(name)]))?;
    let _lock = drafts();
    fs::create_dir_all(path).map_err(fail)?;
    draft
        .names
        .iter()
        .try_for_each(|name| fs::rename(draft.folder.path().join(name), path.join(name)))
        .map_err(fail)?;
    stale.iter().try_for_each(|name| fs::remove_file(path.join(name))).map_err(fail)
}

/// Removes all that is half written, for a process that is about to end. Every writer then waits forever. Files that
/// are being moved into place arrive first if the caller `may_wait`; otherwise nothing is removed.
pub(crate) fn discard_drafts(may_wait: bool) {
    let Some(drafts) = may_wait.then(drafts).or_else(|| DRAFTS.try_lock().ok()) else { return };
    drafts.iter().for_each(|folder| _ = fs::remove_dir_all(folder));
    std::mem::forget(drafts);
}

impl Draft {
    /// Adds a file with what `write` produces.
    pub fn add(&mut self, name: &str, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
        fill(&self.create(name)?, write)
    }

    fn new(parent: &Path) -> io::Result<Self> {
        let mut drafts = drafts();
        // Only the error's kind is kept, since its text names the draft.
        let folder = TempDir::with_prefix_in(".shardwright-", parent).map_err(|error| error.kind())?;
        drafts.push(folder.path().into());
        Ok(Self { folder, names: Vec::new() })
    }

    fn create(&mut self, name: &str) -> io::Result<File> {
        self.names.push(name.into());
        let _lock = drafts();
        File::create_new(self.folder.path().join(name))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let mut drafts = drafts();
        _ = fs::remove_dir_all(self.folder.path());
        drafts.retain(|folder| folder != self.folder.path());
    }
}

fn drafts() -> MutexGuard<'static, Vec<PathBuf>> {
    DRAFTS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    const NAME: &str = "draft";
    let (target, old) = match fs::metadata(path) {
        Ok(old) if !old.is_file() || is_descriptor(path) => {
            return fill(&File::options().append(true).open(path)?, write);
        }
        Ok(old) => (fs::canonicalize(path)?, Some(old)),
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        Err(_) if path.is_symlink() => return replace(&path.with_file_name(fs::read_link(path)?), write),
        Err(_) => (std::path::absolute(path)?, None),
    };
    let mut draft = Draft::new(target.parent().unwrap_or(&target))?;
    let file = draft.create(NAME)?;
    old.map_or(Ok(()), |old| file.set_permissions(old.permissions()))?;
    fill(&file, write)?;
    let _lock = drafts();
    fs::rename(draft.folder.path().join(NAME), &target)
}

fn fill(file: &File, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let mut buffered = BufWriter::new(file);
    write(&mut buffered)?;
    buffered.flush()
}

/// Whether `path` names an open file, as `/dev/stdout` does. Renaming over that file would cut off whoever holds it.
fn is_descriptor(path: &Path) -> bool {
    path.starts_with("/dev/fd") || (path.starts_with("/dev") || path.starts_with("/proc")) && path.is_symlink()
}

fn refusal(path: &Path, source: io::Error) -> Error {
    Cause::Write { name: path.display().to_string(), source }.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out");
        write_file(&path, |out| out.write_all(b"old")).unwrap();
        let failed = write_file(&path, |out| out.write_all(&[0; 100_000]).and(Err(io::Error::other("disk full"))));
        assert!(failed.unwrap_err().to_string().ends_with("disk full"));
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_folder_gets_all_of_its_files_or_none_and_loses_those_of_a_larger_set() {
        let parent = tempfile::tempdir().unwrap();
        let path = parent.path().join("new/out");
        let write = |count: usize, end: io::Result<()>| {
            let part = |draft: &mut Draft, at| draft.add(&format!("part{at}.txt"), |out| write!(out, "{count}"));
            write_folder(&path, &InputFiles::default(), ["part", ".txt"], |draft| {
                (0..count).try_for_each(|at| part(draft, at)).and(end)
            })
        };
        let contents = || {
            let mut files: Vec<_> = fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()).collect();
            files.sort();
            files.iter().map(|file| fs::read_to_string(file).unwrap()).collect::<Vec<_>>()
        };
        assert!(write(2, Err(io::Error::other("disk full"))).is_err());
        assert_eq!(fs::read_dir(&parent).unwrap().count(), 0);
        write(3, Ok(())).unwrap();
        fs::write(path.join("parts.txt"), "mine").unwrap();
        assert!(write(2, Err(io::Error::other("disk full"))).is_err());
        assert_eq!(contents(), ["3", "3", "3", "mine"]);
        write(2, Ok(())).unwrap();
        assert_eq!(contents(), ["2", "2", "mine"]);
    }

    #[cfg(unix)]
    #[test]
    fn links_and_permissions_survive() {
        use std::os::unix::fs::{PermissionsExt, symlink};

        let folder = tempfile::tempdir().unwrap();
        let (target, link) = (folder.path().join("target"), folder.path().join("link"));
        symlink("target", &link).unwrap();
        write_file(&link, |out| out.write_all(b"old")).unwrap();
        fs::set_permissions(&target, fs::Permissions::from_mode(0o640)).unwrap();
        write_file(&link, |out| out.write_all(b"new")).unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read(&target).unwrap(), b"new");
        assert_eq!(fs::metadata(&target).unwrap().permissions().mode() & 0o777, 0o640);
    }
}
