//! Safetensors: the length of a JSON header, the header, and then the data of each array.
//!
//! The crate reads, checks and writes the header. Its functions for whole files would hold all the data twice.

use std::cmp::Reverse;
use std::io::{self, Read, Seek, SeekFrom, Write};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use shardwright_graph::eval::Tensor;
use shardwright_graph::{ElementType, Shape, Type};
use strum::VariantArray;

use super::{ArrayError, Arrays, Unreadable, describe, read_elements, saved_shape};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const LENGTH_BYTES: usize = size_of::<u64>();

pub(super) struct Safetensors<R> {
    file: R,
    data_start: u64,
    arrays: Vec<(String, TensorInfo)>,
}

impl<R: Read + Seek> Safetensors<R> {
    pub fn open(mut file: R) -> Result<Self, ArrayError> {
        let mut length = [0; LENGTH_BYTES];
        file.read_exact(&mut length)?;
        let length = u64::from_le_bytes(length);
        if length > MAX_HEADER_BYTES {
            return Err(ArrayError::Safetensors(format!("its header claims {length} bytes")));
        }
        let header: Metadata = serde_json::from_reader(file.by_ref().take(length))
            .map_err(|error| ArrayError::Safetensors(error.to_string()))?;
        let data_start = LENGTH_BYTES as u64 + length;
        let (claimed, size) = (data_start.saturating_add(header.data_len() as u64), file.seek(SeekFrom::End(0))?);
        if claimed != size {
            return Err(ArrayError::Safetensors(format!("its header describes {claimed} bytes, but it has {size}")));
        }
        let mut arrays: Vec<_> = header.tensors().into_iter().map(|(name, info)| (name, info.clone())).collect();
        arrays.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(Self { file, data_start, arrays })
    }

    /// The type of each array, unless its elements are packed.
    pub fn types(&self) -> impl Iterator<Item = Option<Type>> {
        self.arrays.iter().map(|(_, info)| Some(Type::new(&info.shape, element(info.dtype)?)))
    }

    /// Reads the array at this place, which is known to be of `ty`.
    pub fn elements(&mut self, at: usize, ty: Type) -> io::Result<Tensor> {
        self.file.seek(SeekFrom::Start(self.data_start + self.arrays[at].1.data_offsets.0 as u64))?;
        read_elements(&mut self.file, ty)
    }
}

impl<R: Read + Seek> Arrays for Safetensors<R> {
    fn names(&self) -> Vec<String> {
        self.arrays.iter().map(|(name, _)| name.clone()).collect()
    }

    fn shape(&mut self, at: usize) -> io::Result<Shape> {
        Ok(self.arrays[at].1.shape.as_slice().into())
    }

    fn read(&mut self, at: usize, expected: Type) -> Result<Tensor, Unreadable> {
        self.locate(at, expected)?;
        Ok(self.elements(at, expected)?)
    }

    fn locate(&mut self, at: usize, expected: Type) -> Result<Option<u64>, Unreadable> {
        let (_, info) = &self.arrays[at];
        if dtype(expected.element()) != Some(info.dtype) || info.shape != expected.shape() {
            let element = element(info.dtype).map_or(format!("packed {:?}", info.dtype), |known| known.to_string());
            return Err(Unreadable::Mismatch(describe(&info.shape, &element)));
        }
        Ok(Some(self.data_start + info.data_offsets.0 as u64))
    }
}

pub(super) fn write(out: &mut dyn Write, arrays: &[(String, Tensor)]) -> io::Result<()> {
    // With the widest elements first, every array is aligned for readers that map the file.
    let mut arrays: Vec<_> = arrays.iter().collect();
    arrays.sort_by_key(|(_, tensor)| Reverse(tensor.element().width()));
    let (mut infos, mut end) = (Vec::new(), 0);
    for (name, tensor) in &arrays {
        let dtype = dtype(tensor.element()).ok_or_else(|| {
            io::Error::other(format!("{name} is a {}, which safetensors cannot hold; write an .npz file", tensor.ty()))
        })?;
        let data_offsets = (end, end + tensor.bytes().len());
        infos.push((name.clone(), TensorInfo { dtype, shape: saved_shape(tensor.ty()).to_vec(), data_offsets }));
        end = data_offsets.1;
    }
    let mut header = serde_json::to_vec(&Metadata::new(None, infos).map_err(io::Error::other)?)?;
    header.resize(header.len().next_multiple_of(LENGTH_BYTES), b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    arrays.iter().try_for_each(|(_, tensor)| out.write_all(tensor.bytes()))
}

fn element(stored: Dtype) -> Option<ElementType> {
    ElementType::VARIANTS.iter().copied().find(|&element| dtype(element) == Some(stored))
}

/// The format's name for an element type that it stores in whole bytes.
pub(super) fn dtype(element: ElementType) -> Option<Dtype> {
    use ElementType::*;
    Some(match element {
        Bool | Token => Dtype::BOOL,
        I8 => Dtype::I8,
        I16 => Dtype::I16,
        I32 => Dtype::I32,
        I64 => Dtype::I64,
        UI8 => Dtype::U8,
        UI16 => Dtype::U16,
        UI32 => Dtype::U32,
        UI64 => Dtype::U64,
        F8E4M3FN => Dtype::F8_E4M3,
        F8E4M3FNUZ => Dtype::F8_E4M3FNUZ,
        F8E5M2 => Dtype::F8_E5M2,
        F8E5M2FNUZ => Dtype::F8_E5M2FNUZ,
        F8E8M0FNU => Dtype::F8_E8M0,
        BF16 => Dtype::BF16,
        F16 => Dtype::F16,
        F32 => Dtype::F32,
        F64 => Dtype::F64,
        ComplexF32 => Dtype::C64,
        _ => return None,
    })
}
