//! Cutting whole tensors into the tiles of a layout, and putting them together again.

use std::collections::BTreeMap;

use super::movement::pad;
use super::ops::Site;
use super::spread::{Spread, run_distinct};
use super::view::View;
use super::{Backend, EvalError, Tensor, Tolerance, compare};
use crate::{Axes, Combiner, Layout, Literal, PadDim, Shape, Type};

/// What one device holds of a tensor.
#[derive(Clone)]
pub struct Tile {
    pub layout: Layout,
    /// The device's position in the mesh.
    pub position: usize,
    pub tensor: Tensor,
}

/// The part of `layout` that lies along the `manual` axes.
pub fn manual_layout(layout: Layout, manual: Axes) -> Layout {
    let tiled = layout.with_dims(layout.dims().iter().map(|axes| axes.within(manual)));
    tiled.with_unreduced(layout.unreduced().within(manual), layout.reduction())
}

/// The tile of `whole` for each of the devices at `positions`. Along unreduced axes, the first device gets the value
/// and the rest get terms that change nothing.
pub fn cut(backend: &dyn Backend, whole: &Spread, layout: Layout, positions: &[usize]) -> Result<Spread, EvalError> {
    let job = |(device, &position): (usize, &usize)| {
        let whole = whole.on(device);
        let has_value = term_number(layout, position) == 0 || layout.reduction().is_idempotent();
        (whole, has_value.then(|| layout.tile_start(whole.shape(), position)))
    };
    let tile = |(whole, start): (&Tensor, Option<Shape>)| {
        let (ty, codec) = (layout.tile_type(whole.ty()), whole.codec());
        let Some(start) = start else {
            let undefined = EvalError::Undefined { op: layout.reduction().name(), element: ty.element() };
            return Tensor::from_literal(&Literal::identity(layout.reduction(), ty.element()).ok_or(undefined)?, ty);
        };
        let poison = codec.encode_float(if ty.element().integer_range().is_some() { f64::INFINITY } else { f64::NAN });
        // A pad with negative edges is a slice.
        let edges = start.iter().zip(ty.shape()).zip(whole.shape()).map(|((&start, &tile), &size)| PadDim {
            low: -(start as i64),
            high: (start + tile) as i64 - size as i64,
            interior: 0,
        });
        Ok(pad(whole, if backend.checks_partitioning() { poison } else { 0 }, &edges.collect::<Vec<_>>()))
    };
    let jobs = positions.iter().enumerate().map(job).collect();
    Ok(run_distinct(backend, jobs, |(whole, start)| (whole.address(), start.clone()), tile)?.into_iter().collect())
}

/// Result number `result` of the site, from its `tiles`. Of tiles that are copies the first counts, and the others
/// must equal it if `check_copies` is set.
pub fn assemble(site: &Site<'_>, result: usize, tiles: &[Tile], check_copies: bool) -> Result<Tensor, EvalError> {
    let ty = site.types[result];
    let mut blocks = BTreeMap::<(Shape, Shape), BTreeMap<usize, &Tile>>::new();
    for tile in tiles {
        let start = tile.layout.tile_start(ty.shape(), tile.position);
        let room = ty.shape().iter().zip(&start).map(|(size, &start)| size.saturating_sub(start));
        let sizes: Shape = room.zip(tile.tensor.shape()).map(|(room, &size)| room.min(size)).collect();
        let unpadded = ty.with_shape(&sizes);
        let terms = blocks.entry((start, sizes)).or_default();
        let first = *terms.entry(term_number(tile.layout, tile.position)).or_insert(tile);
        if check_copies && first.tensor.address() != tile.tensor.address() {
            let devices = [first.position, tile.position];
            compare(&tile.without_padding(unpadded), &first.without_padding(unpadded), Tolerance::EXACT)
                .map_err(|mismatch| EvalError::CopiesDiffer { result, devices, mismatch })?;
        }
    }
    let (mut whole, mut covered) = (None, 0);
    for ((start, sizes), terms) in blocks {
        let unpadded = ty.with_shape(&sizes);
        let Some(layout) = terms.values().next().map(|tile| tile.layout) else { continue };
        let terms: Vec<_> = terms.values().map(|tile| tile.without_padding(unpadded)).collect();
        let block = match terms.as_slice() {
            [only] => only.clone(),
            _ => site.combine(&terms, Combiner::Binary(layout.reduction()), unpadded)?,
        };
        if unpadded == ty {
            return Ok(block);
        }
        View::block(ty.shape(), &start, &sizes).write(whole.get_or_insert_with(|| Tensor::zeros(ty)), &block);
        covered += unpadded.elements();
    }
    if covered < ty.elements() {
        Err(EvalError::MissingTile(result))
    } else {
        Ok(whole.unwrap_or_else(|| Tensor::zeros(ty)))
    }
}

impl Tile {
    /// The leading block of type `ty`.
    fn without_padding(&self, ty: Type) -> Tensor {
        if ty == self.tensor.ty() {
            return self.tensor.clone();
        }
        View::block(self.tensor.shape(), &vec![0; ty.rank()], ty.shape()).read(&self.tensor, ty)
    }
}

/// Which of the terms of an unreduced layout the device at `position` holds.
fn term_number(layout: Layout, position: usize) -> usize {
    layout.unreduced().index(layout.order().iter().position(|&holder| holder == position).unwrap_or(position))
}
