//! A Hugging Face checkpoint: one safetensors file, or a folder of its shards.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};

use shardwright_graph::ElementType;
use shardwright_graph::eval::Tensor;
use shardwright_models::Architecture;
use wildmatch::WildMatch;

use super::safetensors::Safetensors;
use super::{ArrayError, Arrays};
use crate::Cause;

/// What `transformers` calls its files. Some folders also hold the same weights in another layout.
const SHARDS: &str = "model*.safetensors";

/// Open files, of which only the indices have been read.
pub(crate) struct Checkpoint {
    path: PathBuf,
    shards: Vec<Safetensors<BufReader<File>>>,
}

impl Checkpoint {
    pub fn open(path: &Path) -> Result<Self, Cause> {
        let open = |file: PathBuf| {
            let shard = File::open(&file).map_err(ArrayError::Io).map(BufReader::new).and_then(Safetensors::open);
            shard.map_err(|source| error(&file, source))
        };
        let files = files(path).map_err(|source| error(path, source.into()))?;
        Ok(Self { path: path.into(), shards: files.into_iter().map(open).collect::<Result<_, _>>()? })
    }

    /// The type of its largest tensor, if a model can compute in that.
    pub fn element(&self) -> Option<ElementType> {
        let largest = self.shards.iter().flat_map(Safetensors::types).flatten().max_by_key(|ty| ty.elements())?;
        Some(largest.element()).filter(|element| element.is_float() && element.bits() >= 16)
    }

    /// The weights of `model`, as `element`.
    pub fn load(mut self, model: &Architecture, element: ElementType) -> Result<Vec<Tensor>, Cause> {
        let (mut names, mut places) = (Vec::new(), Vec::new());
        for (number, shard) in self.shards.iter().enumerate() {
            names.extend(shard.names());
            places.extend(shard.types().enumerate().map(|(at, ty)| (number, at, ty)));
        }
        let read = |place: usize| {
            let (shard, at, ty) = places[place];
            self.shards[shard].elements(at, ty.ok_or_else(|| io::Error::other("its elements are packed"))?)
        };
        model.load_weights(&names, element, read).map_err(|source| error(&self.path, source.into()))
    }
}

/// The shards in a folder, or else the one file.
pub(crate) fn files(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut names = fs::read_dir(path)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.retain(|name| WildMatch::new(SHARDS).matches(&name.to_string_lossy()));
    names.sort();
    if names.is_empty() {
        return Err(io::Error::other(format!("it has no file named {SHARDS}")));
    }
    Ok(names.into_iter().map(|name| path.join(name)).collect())
}

fn error(path: &Path, source: ArrayError) -> Cause {
    Cause::Weights { name: path.display().to_string(), source }
}
