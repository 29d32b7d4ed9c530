//! Nothing is written over a file that it was made from, and no two things to one file.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::arrays::checkpoint_files;
use crate::{Cause, Error, Options, Program, write_file};

/// The files that an answer is made from, with links resolved.
#[derive(Clone, Debug, Default)]
pub(crate) struct InputFiles(Vec<PathBuf>);

impl InputFiles {
    /// The file of `program`, and those that `options` name.
    pub fn of(program: &Program, options: &Options) -> Self {
        let Options { cluster, model, rules, kernels, .. } = options;
        let named = [cluster, &model.schedule].into_iter().flatten().map(|name| name.trim());
        let opened = [rules.as_ref().and_then(|it| it.file.as_ref()), kernels.as_ref().and_then(|it| it.file.as_ref())];
        Self::default().and(program.file()).and(named).and(opened.into_iter().flatten())
    }

    /// These and more. A folder stands for the shards of its checkpoint, and a name that is no file for nothing.
    pub fn and(mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Self {
        let files = paths.into_iter().flat_map(|path| checkpoint_files(path.as_ref()).unwrap_or_default());
        self.0.extend(files.filter_map(|file| file.canonicalize().ok()));
        self
    }

    /// Refuses `outputs` that name one of these files or each other, under any spelling or through a link.
    pub fn check(&self, outputs: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<(), Error> {
        let mut written = Vec::new();
        for output in outputs {
            let output = output.as_ref();
            if output == Path::new("-") {
                return Err(
                    Cause::Inapplicable { option: "`-` as an output", only: "to `compile`; name a file" }.into()
                );
            }
            let Some(target) = target(output) else { continue };
            let used = [(&self.0, "an input"), (&written, "another output")];
            if let Some((_, role)) = used.into_iter().find(|(files, _)| files.contains(&target)) {
                return Err(Cause::Overwrite { name: output.display().to_string(), role }.into());
            }
            written.push(target);
        }
        Ok(())
    }

    /// [`write_file`], unless `path` is one of these.
    pub fn write(&self, path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Error> {
        self.check([path]).and_then(|()| write_file(path, write))
    }
}

/// The file that writing to `path` makes or replaces. Pipes and devices lose nothing.
fn target(path: &Path) -> Option<PathBuf> {
    match path.canonicalize() {
        Ok(target) => target.is_file().then_some(target),
        Err(_) => Some(std::path::absolute(path).ok()?.parent()?.canonicalize().ok()?.join(path.file_name()?)),
    }
}
