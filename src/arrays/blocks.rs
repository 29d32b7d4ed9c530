//! Parts of arrays, read without the rest.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read, Seek, SeekFrom};
use std::path::Path;

use serde::Deserialize;
use shardwright_graph::eval::Tensor;
use shardwright_graph::{Function, Type};

use super::{ArrayError, read_each, with_file};
use crate::Cause;

/// A box of elements within an array.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Block {
    start: Vec<usize>,
    shape: Vec<usize>,
}

/// Reads the `wanted` blocks of each argument of `main`, which do not overlap. Every array's name and type is checked,
/// even if none of it is wanted.
pub(crate) fn read_blocks(path: &Path, main: &Function, wanted: &[Vec<Block>]) -> Result<Vec<Vec<Tensor>>, Cause> {
    with_file(path, |index| read(index, BufReader::new(File::open(path)?), main, wanted))
}

impl Block {
    /// This block of `tensor`.
    pub fn of(&self, tensor: &Tensor) -> io::Result<Tensor> {
        if self.shape == tensor.shape() {
            return Ok(tensor.clone());
        }
        self.read(&mut Cursor::new(tensor.bytes()), 0, tensor.ty())
    }

    /// This block of the row-major array of `ty` that starts at `offset` in `file`.
    fn read(&self, file: &mut (impl Read + Seek), offset: u64, ty: Type) -> io::Result<Tensor> {
        let (whole, width) = (ty.shape(), ty.element().width());
        // Each row is contiguous in the file: it spans the last dimension that is cut, and those after it.
        let cut = (0..whole.len()).rfind(|&at| self.shape[at] != whole[at]).unwrap_or(0);
        let row_bytes = self.shape[cut..].iter().product::<usize>() * width;
        let mut bytes = vec![0; self.shape[..cut].iter().product::<usize>() * row_bytes];
        file.seek(SeekFrom::Start(offset))?;
        let mut position = 0;
        for (mut number, row) in bytes.chunks_mut(row_bytes.max(1)).enumerate() {
            let (mut start, mut stride) = (0, width);
            for at in (0..whole.len()).rev() {
                let rows = if at < cut { self.shape[at] } else { 1 };
                start += (self.start[at] + number % rows) * stride;
                (number, stride) = (number / rows, stride * whole[at]);
            }
            file.seek_relative((start - position) as i64)?;
            file.read_exact(row)?;
            position = start + row_bytes;
        }
        Tensor::from_bytes(ty.with_shape(&self.shape), &bytes).map_err(io::Error::other)
    }
}

/// `index` and `data` are the same file.
fn read(
    index: impl Read + Seek,
    mut data: impl Read + Seek,
    main: &Function,
    wanted: &[Vec<Block>],
) -> Result<Vec<Vec<Tensor>>, ArrayError> {
    let none = |_| Vec::new();
    read_each(
        index,
        main,
        none,
        |_| None,
        |arrays, argument, at, ty| {
            let blocks = wanted[argument].iter();
            let elements: usize = blocks.clone().map(|block| block.shape.iter().product::<usize>()).sum();
            let tensors: io::Result<_> = match arrays.locate(at, ty)? {
                _ if blocks.len() == 0 => Ok(Vec::new()),
                Some(offset) if elements < ty.elements() => {
                    blocks.map(|block| block.read(&mut data, offset, ty)).collect()
                }
                _ => {
                    let whole = arrays.read(at, ty)?;
                    blocks.map(|block| block.of(&whole)).collect()
                }
            };
            Ok(tensors?)
        },
    )
}

#[cfg(test)]
mod tests {
    use shardwright_graph::{Builder, ElementType};

    use super::super::{npz, safetensors};
    use super::*;

    /// Checks a block of the 2x3x4 array that counts from zero, from files in which all other elements are damaged.
    fn check(start: [usize; 3], shape: [usize; 3], expected: &[i128]) {
        let ty = Type::new(&[2, 3, 4], ElementType::I16);
        let (tensor, block) = (Tensor::from_integers(ty, 0..24), Block { start: start.into(), shape: shape.into() });
        assert_eq!(block.of(&tensor).unwrap().to_integers(), expected);

        let mut b = Builder::new();
        b.parameter(ty);
        let main = Function::new("main", b.finish(&[]));
        for write in [npz::write, safetensors::write] {
            let mut file = Vec::new();
            write(&mut file, &[("arg0".into(), tensor.clone())]).unwrap();
            let offset = file.windows(48).position(|bytes| bytes == tensor.bytes()).unwrap();
            (0..24).filter(|at| !expected.contains(at)).for_each(|at| file[offset + 2 * at as usize] = 99);
            let blocks = read(Cursor::new(&file), Cursor::new(&file), &main, &[vec![block.clone()]]).unwrap();
            assert_eq!((blocks[0][0].shape(), &*blocks[0][0].to_integers()), (&shape[..], expected));
        }
    }

    #[test]
    fn a_block_is_read_without_the_rest() {
        check([1, 0, 0], [1, 3, 4], &Vec::from_iter(12..24));
        check([0, 2, 0], [2, 1, 4], &[8, 9, 10, 11, 20, 21, 22, 23]);
        check([0, 1, 2], [2, 2, 2], &[6, 7, 10, 11, 18, 19, 22, 23]);
        check([0, 0, 0], [2, 3, 4], &Vec::from_iter(0..24));
        check([0, 3, 0], [2, 0, 4], &[]);
    }
}
