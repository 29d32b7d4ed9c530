//! No command writes over a file that it reads, or two things to one file.

use std::path::{Path, PathBuf};

use crate::{Cause, Error};

/// Refuses `outputs` that name one of the `inputs` or each other, under any spelling or through a link.
pub fn check<'a>(
    inputs: impl IntoIterator<Item = &'a Path>,
    outputs: impl IntoIterator<Item = &'a PathBuf>,
) -> Result<(), Error> {
    let mut used: Vec<_> =
        inputs.into_iter().filter_map(|path| Some((path.canonicalize().ok()?, "an input"))).collect();
    for output in outputs {
        if output == Path::new("-") {
            return Err(Cause::Inapplicable { option: "`-` as an output", only: "to `compile`; name a file" }.into());
        }
        let Some(target) = target(output) else { continue };
        if let Some(&(_, role)) = used.iter().find(|(path, _)| *path == target) {
            return Err(Cause::Overwrite { name: output.display().to_string(), role }.into());
        }
        used.push((target, "another output"));
    }
    Ok(())
}

/// The file that writing to `path` makes or replaces. Pipes and devices lose nothing.
fn target(path: &Path) -> Option<PathBuf> {
    match path.canonicalize() {
        Ok(target) => target.is_file().then_some(target),
        Err(_) => Some(std::path::absolute(path).ok()?.parent()?.canonicalize().ok()?.join(path.file_name()?)),
    }
}
