//! Files of named arrays: a run's inputs and outputs.

mod blocks;
mod checkpoint;
mod names;
mod npz;
mod safetensors;

use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::path::Path;

use shardwright_graph::eval::Tensor;
use shardwright_graph::{ElementType, Function, Port, Region, Shape, Type};

pub(crate) use self::blocks::{Block, read_blocks};
pub(crate) use self::checkpoint::{Checkpoint, files as checkpoint_files};
pub(crate) use self::names::result_names;
use crate::error::{Cause, Error};
use crate::output::write_file;
use crate::units::count;

/// Why a file does not hold a program's inputs or weights.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it all")]
pub enum ArrayError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Checkpoint(#[from] shardwright_models::CheckpointError),
    #[error("it is neither an .npz archive nor a .safetensors file")]
    UnknownFormat,
    #[error("it is one .npy array without a name; save the inputs with `np.savez`")]
    LoneArray,
    #[error("it is not a readable .npz archive ({0})")]
    Archive(#[from] zip::result::ZipError),
    #[error("it is not a readable .safetensors file ({0})")]
    Safetensors(String),
    #[error("it has no array for {argument}, which is {expected}; name it arg{index}, or as the program does")]
    Missing { argument: String, index: usize, expected: Type },
    #[error("{argument} must be {expected}, but the array is {given}")]
    Mismatch { argument: String, expected: Type, given: String },
    #[error("the array `{name}` is damaged ({source})")]
    Damaged { name: String, source: io::Error },
    #[error("it has an array `{name}`, but the program takes only {}", count(*.arguments, "argument"))]
    Extra { name: String, arguments: usize },
    #[error("it has an array `{name}`, but no argument has that name; did you mean `{suggestion}`?")]
    Misspelt { name: String, suggestion: String },
    #[error("the arrays `{first}` and `{second}` are both for {argument}")]
    Twice { first: String, second: String, argument: String },
}

/// An open file of arrays, of which only the index has been read.
trait Arrays {
    fn names(&self) -> Vec<String>;

    /// The shape of the array at this place in [`names`](Self::names).
    fn shape(&mut self, at: usize) -> io::Result<Shape>;

    /// Reads the array at this place in [`names`](Self::names), after checking its type and its size in the file.
    fn read(&mut self, at: usize, expected: Type) -> Result<Tensor, Unreadable>;

    /// Checks the array as [`read`](Self::read) does, and says where its elements start in the file, if they lie there
    /// plain, little-endian and row-major.
    fn locate(&mut self, at: usize, expected: Type) -> Result<Option<u64>, Unreadable>;
}

enum Unreadable {
    /// It has this other type.
    Mismatch(String),
    Damaged(io::Error),
}

impl From<io::Error> for Unreadable {
    fn from(error: io::Error) -> Self {
        Self::Damaged(error)
    }
}

/// Writes arrays under distinct names, whole or not at all: as safetensors if `path` ends so, and otherwise as `.npz`.
pub fn write_arrays(path: &Path, arrays: &[(String, Tensor)]) -> Result<(), Error> {
    let is_safetensors = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("safetensors"));
    write_file(path, |out| if is_safetensors { safetensors::write(out, arrays) } else { npz::write(out, arrays) })
}

/// Reads an array for each argument of `main`. The file's contents tell its format.
pub(crate) fn read_inputs(path: &Path, main: &Function) -> Result<Vec<Tensor>, Cause> {
    with_file(path, |file| read(file, main))
}

/// Like [`read_inputs`], for a file that need not have them all.
pub(crate) fn read_present(path: &Path, main: &Function) -> Result<Vec<Option<Tensor>>, Cause> {
    with_file(path, |file| {
        read_each(file, main, |_| None, |_| Some(None), |arrays, _, at, ty| arrays.read(at, ty).map(Some))
    })
}

/// Like [`read_present`], for a file of weights.
pub(crate) fn read_weights(path: &Path, main: &Function) -> Result<Vec<Option<Tensor>>, Cause> {
    read_present(path, main).map_err(|cause| match cause {
        Cause::Inputs { name, source } => Cause::Weights { name, source },
        other => other,
    })
}

/// Like [`read_inputs`], where `weights` stand in for the arrays that the file lacks.
pub(crate) fn read_beside(path: &Path, main: &Function, weights: &[Option<Tensor>]) -> Result<Vec<Tensor>, Cause> {
    let absent = |index: usize| weights[index].clone();
    with_file(path, |file| read_each(file, main, Tensor::zeros, absent, |arrays, _, at, ty| arrays.read(at, ty)))
}

/// The shape of the array for each of a function's `arguments`, where the file has one.
pub(crate) fn read_shapes(path: &Path, arguments: &[Port]) -> Result<Vec<Option<Shape>>, Cause> {
    let main = Function { arguments: arguments.to_vec(), ..Function::new("main", Region::default()) };
    with_file(path, |file| {
        let mut arrays = open(file)?;
        let names = arrays.names();
        let mut shape = |at| arrays.shape(at).map_err(|source| ArrayError::Damaged { name: names[at].clone(), source });
        names::assign(&names, &main)?.places.into_iter().map(|place| place.map(&mut shape).transpose()).collect()
    })
}

fn with_file<T>(path: &Path, read: impl FnOnce(BufReader<File>) -> Result<T, ArrayError>) -> Result<T, Cause> {
    let found = File::open(path).map_err(ArrayError::Io).and_then(|file| read(BufReader::new(file)));
    found.map_err(|source| Cause::Inputs { name: path.display().to_string(), source })
}

fn open<'a>(mut file: impl Read + Seek + 'a) -> Result<Box<dyn Arrays + 'a>, ArrayError> {
    let mut start = Vec::new();
    file.by_ref().take(9).read_to_end(&mut start)?;
    file.rewind()?;
    match start[..] {
        [b'P', b'K', 3 | 5, 4 | 6, ..] => Ok(Box::new(npz::Npz::open(file)?)),
        [_, _, _, _, 0, 0, 0, 0, b'{'] => Ok(Box::new(safetensors::Safetensors::open(file)?)),
        _ if start.starts_with(npz::NPY_MAGIC) => Err(ArrayError::LoneArray),
        _ => Err(ArrayError::UnknownFormat),
    }
}

fn read(file: impl Read + Seek, main: &Function) -> Result<Vec<Tensor>, ArrayError> {
    read_each(file, main, Tensor::zeros, |_| None, |arrays, _, at, expected| arrays.read(at, expected))
}

/// What `take` makes of each argument of `main`, from its index, its array's place and its type. A token has no array.
/// Any other argument without one gets what `absent` has for its index, or else is an error.
fn read_each<T>(
    file: impl Read + Seek,
    main: &Function,
    token: fn(Type) -> T,
    absent: impl Fn(usize) -> Option<T>,
    mut take: impl FnMut(&mut dyn Arrays, usize, usize, Type) -> Result<T, Unreadable>,
) -> Result<Vec<T>, ArrayError> {
    let mut arrays = open(file)?;
    let names = arrays.names();
    let names::Matching { places, surplus } = names::assign(&names, main)?;
    let mut inputs = Vec::new();
    for (index, (place, expected)) in places.into_iter().zip(main.body.types(main.body.parameters())).enumerate() {
        let argument = main.argument_label(index);
        inputs.push(match place {
            _ if expected.element() == ElementType::Token => token(expected),
            Some(at) => take(&mut *arrays, index, at, expected).map_err(|why| match why {
                Unreadable::Mismatch(given) => ArrayError::Mismatch { argument, expected, given },
                Unreadable::Damaged(source) => ArrayError::Damaged { name: names[at].clone(), source },
            })?,
            None => absent(index).ok_or(ArrayError::Missing { argument, index, expected })?,
        });
    }
    match surplus {
        Some(at) => Err(ArrayError::Extra { name: names[at].clone(), arguments: inputs.len() }),
        None => Ok(inputs),
    }
}

/// Reads the little-endian, row-major elements of `ty` straight into a tensor.
fn read_elements(file: &mut impl Read, ty: Type) -> io::Result<Tensor> {
    let mut tensor = Tensor::zeros(ty);
    file.read_exact(tensor.as_mut_slice())?;
    // Narrow elements leave bits of their byte unused, which writers fill in different ways.
    if ty.element().bits() < 8 { Tensor::from_bytes(ty, tensor.bytes()).map_err(io::Error::other) } else { Ok(tensor) }
}

/// The shape under which a value is saved. A token is an empty array of booleans, as in JAX.
fn saved_shape(ty: Type) -> &'static [usize] {
    if ty.element() == ElementType::Token { &[0] } else { ty.shape() }
}

/// An array's type, spelt as the program's are.
fn describe(shape: &[usize], element: &str) -> String {
    let sizes: String = shape.iter().map(|size| format!("{size}x")).collect();
    format!("tensor<{sizes}{element}>")
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use shardwright_graph::Builder;
    use strum::VariantArray;

    use super::*;

    type Writer = fn(&mut dyn io::Write, &[(String, Tensor)]) -> io::Result<()>;

    /// A function with an argument of each type, and arrays for it.
    fn case(elements: impl Iterator<Item = ElementType>) -> (Function, Vec<(String, Tensor)>) {
        let mut b = Builder::new();
        let arrays = elements.enumerate().map(|(index, element)| {
            let ty = Type::new(if element == ElementType::Token { &[] } else { &[2, 3] }, element);
            b.parameter(ty);
            let values = [1.0, -1.0, 0.0, 2.0, -2.0, 1.0].into_iter().take(ty.elements() * element.width().min(1));
            (format!("arg{index}"), Tensor::from_floats(ty, values))
        });
        let arrays = arrays.collect();
        (Function::new("main", b.finish(&[])), arrays)
    }

    /// Checks that the arrays come back, and that no damage to their file causes a panic.
    fn check(write: Writer, keep: fn(&ElementType) -> bool) {
        let (main, arrays) = case(ElementType::VARIANTS.iter().copied().filter(keep));
        let mut file = Vec::new();
        write(&mut file, &arrays).unwrap();
        assert!(read(Cursor::new(&file), &main).unwrap().iter().eq(arrays.iter().map(|(_, tensor)| tensor)));

        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..1000 {
            assert!(read(Cursor::new(&file[..random.usize(..file.len())]), &main).is_err());
            let mut damaged = file.clone();
            for _ in 0..random.usize(1..4) {
                damaged[random.usize(..file.len())] = random.choice([random.clone().u8(..), 0, 255, b'9']).unwrap();
            }
            assert!(read(Cursor::new(damaged), &main).map_or(true, |inputs| inputs.len() == arrays.len()));
        }
    }

    #[test]
    fn npz_holds_every_type_and_survives_damage() {
        check(npz::write, |_| true);
    }

    #[test]
    fn safetensors_holds_its_types_and_survives_damage() {
        check(safetensors::write, |&element| safetensors::dtype(element).is_some());
    }
}
