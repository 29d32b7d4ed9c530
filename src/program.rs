//! A program's text, and where it came from.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flate2::bufread::MultiGzDecoder;
use shardwright_models::{Builtin, ConfigError, Note};

use crate::convert::to_stablehlo;
use crate::error::{Cause, Error};
use crate::excerpt::Excerpt;
use crate::model::{Model, ModelStep};
use crate::saved::{self, Saved};
use crate::{memory, units};

/// The most text that a compressed file may expand to, or a pipe may deliver.
pub(crate) const MAX_STREAM_BYTES: u64 = 4 << 30;
/// Beyond [`FREELY_EXPANDED_BYTES`], no real program compresses better than this, weights least of all.
const MAX_EXPANSION: u64 = 200;
const FREELY_EXPANDED_BYTES: u64 = 512 << 20;
/// Deflate cannot compress better than this, so a file that claims to is damaged.
const MAX_DEFLATE_RATIO: u64 = 1032;

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
/// What describes the model of a Hugging Face folder.
const CONFIG: &str = "config.json";

/// StableHLO text, a model or a saved plan, under the name that errors call it by.
#[derive(Clone, Debug)]
pub struct Program {
    name: String,
    text: String,
    file: Option<PathBuf>,
    saved: Option<Arc<Saved>>,
    /// The model that this is, or that the saved plan was made from.
    model: Option<Arc<Model>>,
}

impl Program {
    /// A program that is already in memory.
    pub fn new(name: impl Into<String>, text: impl Into<String>) -> Self {
        Self { name: name.into(), text: text.into(), file: None, saved: None, model: None }
    }

    /// A built-in model, such as `llama3.1-70b`.
    pub fn built_in(name: &str) -> Result<Self, Error> {
        let known =
            Builtin::named(name).ok_or_else(|| io::Error::other(ConfigError::UnknownName { name: name.into() }));
        known
            .and_then(|known| Self::of_model(known.name, known.json.into()))
            .map_err(|source| Cause::Load { name: name.into(), source }.into())
    }

    /// Loads StableHLO, a `config.json` or its folder, or a saved plan, plain or gzipped. A plan takes the name of its
    /// source. Where there is no such file, `path` may be the name of a built-in model.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let (path, name) = (path.as_ref(), path.as_ref().display().to_string());
        let file = if path.is_dir() { path.join(CONFIG) } else { path.into() };
        // A name that is nearly right gets a suggestion.
        if !file.is_file() && Builtin::named(&name).is_some() || !path.exists() && Builtin::nearest(&name).is_some() {
            return Self::built_in(&name);
        }
        let bytes = match path.is_dir() && !file.exists() {
            true => Err(io::Error::other(format!("it is a directory without a {CONFIG}"))),
            false => read_file(&file),
        };
        Ok(Self { file: Some(file), ..Self::decode(name, bytes)? })
    }

    /// Like [`open`](Self::open), from a stream.
    pub fn from_reader(name: impl Into<String>, reader: impl Read) -> Result<Self, Error> {
        Self::decode(name.into(), read_stream(reader, 0, MAX_STREAM_BYTES))
    }

    /// The name that errors and summaries use.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The text, which is empty for a model or a saved plan.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// What a `config.json` says that the model's graph leaves out, one sentence each.
    pub fn warnings(&self) -> Vec<String> {
        self.notes().map(Note::to_string).collect()
    }

    /// Refuses to compute a model's `step` if what the graph leaves out would change the numbers.
    pub(crate) fn check_complete(&self, step: Option<&ModelStep>) -> Result<(), Cause> {
        let note = step.and_then(|step| self.notes().find(|note| note.changes(step.step, step.seq)));
        note.map_or(Ok(()), |note| Err(Cause::LeftOut(note.clone())))
    }

    /// The file that it was read from, if any.
    pub(crate) fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    fn notes(&self) -> impl Iterator<Item = &Note> {
        self.model().into_iter().flat_map(|model| &model.notes)
    }

    pub(crate) fn saved(&self) -> Option<&Saved> {
        self.saved.as_deref()
    }

    pub(crate) fn model(&self) -> Option<&Model> {
        self.model.as_deref()
    }

    /// The error for `cause`, with the line of this program that it is about.
    pub(crate) fn error(&self, cause: Cause) -> Error {
        let excerpt = cause.origin().and_then(|origin| Excerpt::new(self, origin));
        Error::new(cause, excerpt)
    }

    fn of_model(name: &str, json: String) -> io::Result<Self> {
        Ok(Self { model: Some(Arc::new(Model::new(json)?)), ..Self::new(name, "") })
    }

    fn decode(name: String, bytes: io::Result<Vec<u8>>) -> Result<Self, Error> {
        let program = bytes.and_then(expand).and_then(|bytes| {
            if !bytes.starts_with(saved::MAGIC) {
                let text = into_text(to_stablehlo(bytes)?)?;
                return if Model::is_config(&text) { Self::of_model(&name, text) } else { Ok(Self::new(&name, text)) };
            }
            let saved = Saved::read(&bytes)?;
            let model = saved.model.as_ref().map(|(json, _)| Model::new(json.clone()).map(Arc::new));
            let (name, model) = (saved.source.clone(), model.transpose()?);
            Ok(Self { saved: Some(Arc::new(saved)), model, ..Self::new(name, "") })
        });
        program.map_err(|source| Cause::Load { name, source }.into())
    }
}

/// Decompresses `bytes` if they are gzip, whatever the file is called.
pub(crate) fn expand(bytes: Vec<u8>) -> io::Result<Vec<u8>> {
    if !bytes.starts_with(GZIP_MAGIC) {
        return Ok(bytes);
    }
    // Gzip ends with the expanded size, so the text never has to be moved while it grows.
    let claimed = bytes.last_chunk().map_or(0, |&size| u32::from_le_bytes(size).into());
    let expected = u64::min(claimed, bytes.len() as u64 * MAX_DEFLATE_RATIO);
    let limit = (bytes.len() as u64 * MAX_EXPANSION).clamp(FREELY_EXPANDED_BYTES, MAX_STREAM_BYTES);
    read_stream(MultiGzDecoder::new(&bytes[..]), expected.min(limit), limit).map_err(|error| match error.kind() {
        io::ErrorKind::OutOfMemory | io::ErrorKind::FileTooLarge => error,
        _ => io::Error::other(format!("the gzip data is damaged ({error})")),
    })
}

pub(crate) fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return read_stream(File::open(path)?, 0, MAX_STREAM_BYTES);
    }
    check_room(metadata.len())?;
    fs::read(path)
}

/// Reads a stream that is expected to have `expected` bytes, but may never end.
pub(crate) fn read_stream(mut stream: impl Read, expected: u64, limit: u64) -> io::Result<Vec<u8>> {
    // One more than is expected, so that the end is found in the same step.
    let (mut bytes, mut step) = (Vec::new(), expected + 1);
    loop {
        check_room(step)?;
        bytes.try_reserve_exact(step as usize)?;
        if (stream.by_ref().take(step).read_to_end(&mut bytes)? as u64) < step {
            return Ok(bytes);
        }
        let Some(room) = limit.checked_sub(bytes.len() as u64) else {
            let why = format!("it runs past the limit of {}; give it as a plain file", units::bytes(limit as f64));
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, why));
        };
        step = (bytes.len() as u64 / 2).min(room) + 1;
    }
}

fn check_room(bytes: u64) -> io::Result<()> {
    memory::check(bytes).map_err(|error| io::Error::new(io::ErrorKind::OutOfMemory, error))
}

fn into_text(bytes: Vec<u8>) -> io::Result<String> {
    String::from_utf8(bytes).map_err(|error| {
        io::Error::other(format!("it is not StableHLO text: byte {} is not UTF-8", error.utf8_error().valid_up_to()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_may_reach_its_limit_but_not_pass_it() {
        for expected in [0, 999, 1000] {
            assert_eq!(read_stream(io::repeat(7).take(1000), expected, 1000).unwrap(), [7; 1000]);
            assert_eq!(read_stream(io::repeat(7), expected, 1000).unwrap_err().kind(), io::ErrorKind::FileTooLarge);
        }
    }
}
