//! NumPy's `.npz` archives: a zip file with one `.npy` file for each array.
//!
//! NumPy has no bf16, 8-bit floats or 4-bit integers. JAX saves those as raw items of their width (`V2`, `V1`), which
//! say nothing of their type, so an array is always read as the type that the program expects.
//!
//! Headers are read here because npyz refuses `f1`, as which f8E5M2 is saved, and allocates what a header claims.

use std::borrow::Cow;
use std::io::{self, Read, Seek, Write};

use shardwright_graph::eval::{Tensor, evaluate_op};
use shardwright_graph::{ElementKind, ElementType, Op, Shape, Type};
use strum::VariantArray;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::{ArrayError, Arrays, Unreadable, describe, read_elements, saved_shape};

pub(super) const NPY_MAGIC: &[u8] = b"\x93NUMPY";
const NPY_VERSION: &[u8] = &[1, 0];
/// The data of a `.npy` file starts at a multiple of this.
const NPY_ALIGNMENT: usize = 64;
/// NumPy's own limit when it loads a file.
const MAX_HEADER_BYTES: usize = 10_000;

pub(super) struct Npz<R>(ZipArchive<R>);

/// Drops all that follows a failed write. A zip writer goes on as it is dropped, and would print its own error.
struct UntilFailure<'a>(Option<&'a mut dyn Write>);

/// What a `.npy` file says before its data.
struct Header {
    /// The bytes up to the data.
    size: usize,
    /// The letter and width of the elements, as in `f4`.
    code: String,
    big_endian: bool,
    column_major: bool,
    shape: Shape,
}

impl<R: Read + Seek> Npz<R> {
    pub fn open(file: R) -> Result<Self, ArrayError> {
        Ok(Self(ZipArchive::new(file)?))
    }
}

impl<R: Read + Seek> Arrays for Npz<R> {
    fn names(&self) -> Vec<String> {
        self.0.file_names().map(|name| name.strip_suffix(".npy").unwrap_or(name).into()).collect()
    }

    fn shape(&mut self, at: usize) -> io::Result<Shape> {
        Ok(Header::read(&mut self.0.by_index(at).map_err(io::Error::other)?)?.shape)
    }

    fn read(&mut self, at: usize, expected: Type) -> Result<Tensor, Unreadable> {
        let mut file = self.0.by_index(at).map_err(io::Error::other)?;
        let (header, element) = (Header::read(&mut file)?, expected.element());
        header.check(expected, file.size())?;

        let reversed: Shape = expected.shape().iter().rev().copied().collect();
        let stored = if header.column_major { expected.with_shape(&reversed) } else { expected };
        let mut tensor = read_elements(&mut file, stored)?;
        // Reading on to the end makes the archive check its checksum.
        if file.read(&mut [0])? > 0 {
            return Err(io::Error::other("it is longer than the archive says").into());
        }
        if header.big_endian {
            tensor.as_mut_slice().chunks_mut(element.real().width()).for_each(<[u8]>::reverse);
        }
        if header.column_major {
            let transpose = Op::Transpose((0..expected.rank()).rev().collect());
            tensor = evaluate_op(&transpose, &[tensor], &[expected]).map_err(io::Error::other)?.remove(0);
        }
        Ok(tensor)
    }

    fn locate(&mut self, at: usize, expected: Type) -> Result<Option<u64>, Unreadable> {
        let mut file = self.0.by_index(at).map_err(io::Error::other)?;
        let header = Header::read(&mut file)?;
        header.check(expected, file.size())?;
        let is_plain = file.compression() == CompressionMethod::Stored && !header.big_endian && !header.column_major;
        Ok(is_plain.then(|| file.data_start() + header.size as u64))
    }
}

impl Header {
    /// Checks that this header, in a `.npy` file of `file_bytes`, is that of an `expected` array.
    fn check(&self, expected: Type, file_bytes: u64) -> Result<(), Unreadable> {
        let element = expected.element();
        let is_element = self.code == numpy_code(element) || (self.code == "f1" && element == ElementType::F8E5M2);
        if !is_element || *self.shape != *expected.shape() {
            return Err(Unreadable::Mismatch(describe(&self.shape, element_name(&self.code))));
        }
        let (needed, held) = (expected.elements() * element.width(), file_bytes.saturating_sub(self.size as u64));
        if held != needed as u64 {
            return Err(io::Error::other(format!("a {expected} takes {needed} bytes, but it has {held}")).into());
        }
        Ok(())
    }

    fn read(file: &mut impl Read) -> io::Result<Self> {
        let malformed = || io::Error::other("it does not start with a .npy header");
        let (mut start, mut length) = ([0; NPY_MAGIC.len() + NPY_VERSION.len()], [0; size_of::<u32>()]);
        file.read_exact(&mut start)?;
        let length_bytes = match start.strip_prefix(NPY_MAGIC) {
            Some([1, _]) => size_of::<u16>(),
            Some([2 | 3, _]) => size_of::<u32>(),
            _ => return Err(malformed()),
        };
        file.read_exact(&mut length[..length_bytes])?;
        let length = u32::from_le_bytes(length) as usize;
        if length > MAX_HEADER_BYTES {
            return Err(io::Error::other(format!("its header claims {length} bytes")));
        }
        let mut text = vec![0; length];
        file.read_exact(&mut text)?;
        Self::parse(&String::from_utf8_lossy(&text), start.len() + length_bytes + length).ok_or_else(malformed)
    }

    /// Reads a Python dictionary such as `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }`.
    fn parse(text: &str, size: usize) -> Option<Self> {
        let text = text.replace('"', "'");
        let field = |key| Some(text.rsplit_once(key)?.1.trim_start().strip_prefix(':')?.trim_start());
        let descr = match field("'descr'")?.strip_prefix('\'') {
            Some(plain) => plain.split_once('\'')?.0,
            None => "records",
        };
        let order = field("'fortran_order'").filter(|order| order.starts_with("True") || order.starts_with("False"))?;
        let sizes = field("'shape'")?.strip_prefix('(')?.split_once(')')?.0.trim().split_terminator(',');
        Some(Self {
            size,
            code: descr.trim_start_matches(['<', '>', '|', '=']).into(),
            big_endian: descr.starts_with('>'),
            column_major: order.starts_with("True"),
            shape: sizes.map(|size| size.trim().parse().ok()).collect::<Option<_>>()?,
        })
    }
}

pub(super) fn write(out: &mut dyn Write, arrays: &[(String, Tensor)]) -> io::Result<()> {
    let mut archive = ZipWriter::new_stream(UntilFailure(Some(out)));
    for (name, tensor) in arrays {
        let (ty, mut data) = (tensor.ty(), Cow::Borrowed(tensor.bytes()));
        // A tensor sign-extends narrow integers, and NumPy leaves their high bits zero.
        if is_narrow_integer(ty.element()) {
            data.to_mut().iter_mut().for_each(|byte| *byte &= (1 << ty.element().bits()) - 1);
        }
        let header = npy_header(ty);
        let options = SimpleFileOptions::default()
            .compression_method(CompressionMethod::Stored)
            .large_file(u32::try_from(header.len() + data.len()).is_err());
        archive.start_file(format!("{name}.npy"), options)?;
        archive.write_all(&header)?;
        archive.write_all(&data)?;
    }
    archive.finish()?;
    Ok(())
}

impl Write for UntilFailure<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Some(out) = self.0.take() {
            out.write_all(bytes)?;
            self.0 = Some(out);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn npy_header(ty: Type) -> Vec<u8> {
    let sizes: String = saved_shape(ty).iter().map(|size| format!("{size},")).collect();
    let text = format!("{{'descr': '<{}', 'fortran_order': False, 'shape': ({sizes}), }}", numpy_code(ty.element()));
    let before = NPY_MAGIC.len() + NPY_VERSION.len() + size_of::<u16>();
    let width = (before + text.len() + 1).next_multiple_of(NPY_ALIGNMENT) - before - 1;
    let text = format!("{text:width$}\n");
    [NPY_MAGIC, NPY_VERSION, &(text.len() as u16).to_le_bytes(), text.as_bytes()].concat()
}

/// NumPy's letter and width for an element type.
fn numpy_code(element: ElementType) -> String {
    let letter = match element.kind() {
        ElementKind::Bool | ElementKind::Token => 'b',
        ElementKind::Signed if !is_narrow_integer(element) => 'i',
        ElementKind::Unsigned if !is_narrow_integer(element) => 'u',
        ElementKind::Float if element.bits() >= 16 && element != ElementType::BF16 => 'f',
        ElementKind::Complex => 'c',
        _ => 'V',
    };
    format!("{letter}{}", element.width().max(1))
}

/// The program's spelling of NumPy's `code`, where it has one.
fn element_name(code: &str) -> &str {
    match code {
        "V1" => "raw bytes",
        "O" => "Python objects",
        "f1" => ElementType::F8E5M2.name(),
        _ => ElementType::VARIANTS.iter().find(|&&known| numpy_code(known) == code).map_or(code, |known| known.name()),
    }
}

fn is_narrow_integer(element: ElementType) -> bool {
    element.is_integer() && element.bits() < 8
}
