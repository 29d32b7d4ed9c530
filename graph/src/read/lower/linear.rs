//! Linear algebra.

use super::{Draft, indexing};
use crate::read::MAX_RANK;
use crate::read::attributes::{Dictionary, sizes, variant, variant_name};
use crate::read::cursor::Cursor;
use crate::read::error::{Parsed, ReadError, check_count, invalid};
use crate::read::kind::Kind;
use crate::{Convolution, Dims, Dot, FftKind, Intern, Name, Op, Precision, RaggedDot, Shape, TriangularSolve};

pub(super) fn dot(d: &mut Draft) -> Parsed<Op> {
    let mut dot = product(d, "dot_dimension_numbers")?;
    if d.kind == Kind::Dot {
        dot.contracting = [[d.first_input()?.rank().saturating_sub(1)].into(), [0].into()];
    }
    Ok(Op::Dot(Intern::new(dot)))
}

pub(super) fn ragged_dot(d: &mut Draft) -> Parsed<Op> {
    let dot = product(d, "ragged_dot_dimension_numbers")?;
    match (&*d.attributes.dims("lhs_ragged_dimensions")?, &*d.attributes.dims("rhs_group_dimensions")?) {
        (&[ragged_dim], group @ ([] | [_])) => {
            Ok(Op::RaggedDot(Intern::new(RaggedDot::new(dot, ragged_dim, group.first().copied()))))
        }
        _ => Err(invalid(d.at, "a ragged dot has one ragged dimension, and at most one group dimension")),
    }
}

pub(super) fn convolution(d: &mut Draft) -> Parsed<Op> {
    let ([lhs, rhs], result) = (d.inputs()?, d.result()?);
    let [input, kernel, output] = d.attributes.required("dimension_numbers", convolution_dims)?;
    for (dims, ty) in [(input, lhs), (kernel, rhs), (output, result)] {
        if dims.len() != ty.rank() || dims.len() != input.len() || dims.iter().any(|&dim| dim >= ty.rank()) {
            return Err(invalid(d.at, format!("the dimension numbers of this convolution do not fit {ty}")));
        }
    }
    let extents: Shape = kernel[2..].iter().map(|&dim| rhs.shape()[dim]).collect();
    let convolution =
        Convolution { input, kernel, output, window: indexing::window(d, &extents)?, precision: precision(d)? };
    // The groups follow from the sizes once those are known, but the result's batch then needs their count.
    if [lhs, rhs, result].iter().any(|ty| ty.is_dynamic()) {
        d.attributes.take("feature_group_count");
        return Ok(Op::Convolution(Intern::new(convolution)));
    }
    // The sizes of empty tensors imply nothing, and their groups change nothing.
    if lhs.elements() == 0 || rhs.elements() == 0 {
        d.attributes.take("feature_group_count");
        d.attributes.take("batch_group_count");
    }
    d.attributes.implied("feature_group_count", &[convolution.feature_groups(lhs.shape(), rhs.shape())])?;
    d.attributes.implied("batch_group_count", &[convolution.batch_groups(lhs.shape(), result.shape())])?;
    Ok(Op::Convolution(Intern::new(convolution)))
}

pub(super) fn fft(d: &mut Draft) -> Parsed<Op> {
    let ([operand], result) = (d.inputs()?, d.result()?);
    let kind = d.attributes.required("fft_type", variant)?;
    let lengths = d.attributes.required("fft_length", sizes)?;
    let whole = if kind == FftKind::Irfft { result } else { operand };
    if !whole.shape().ends_with(&lengths) {
        return Err(invalid(d.at, format!("the lengths {lengths:?} are not the last dimensions of {whole}")));
    }
    Ok(Op::Fft(kind, lengths.len()))
}

pub(super) fn triangular_solve(d: &mut Draft) -> Parsed<Op> {
    let (transpose, conjugate) = match d.attributes.required("transpose_a", variant_name)? {
        "NO_TRANSPOSE" => (false, false),
        "TRANSPOSE" => (true, false),
        "ADJOINT" => (true, true),
        other => return Err(ReadError::unknown("keyword", other, ["NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"]).at(d.at)),
    };
    Ok(Op::TriangularSolve(TriangularSolve {
        left_side: d.attributes.flag("left_side")?,
        lower: d.attributes.flag("lower")?,
        unit_diagonal: d.attributes.flag("unit_diagonal")?,
        transpose,
        conjugate,
    }))
}

/// A product whose dimensions, in the generic form, are in the struct called `key`.
fn product(d: &mut Draft, key: &str) -> Parsed<Dot> {
    let precision = precision(d)?;
    let attributes = &mut d.attributes;
    attributes.unpack(key)?;
    let algorithm = attributes.optional("algorithm", |c| {
        c.skip_prefix();
        let inside = c.rest().strip_prefix('<').and_then(|rest| rest.strip_suffix('>'));
        inside.map(|text| Name::new(text.trim())).ok_or_else(|| c.expected("an algorithm in `<>`"))
    })?;
    Ok(Dot {
        batch: [attributes.dims("lhs_batching_dimensions")?, attributes.dims("rhs_batching_dimensions")?],
        contracting: [attributes.dims("lhs_contracting_dimensions")?, attributes.dims("rhs_contracting_dimensions")?],
        precision,
        algorithm,
    })
}

fn precision(d: &mut Draft) -> Parsed<[Precision; 2]> {
    match *d.attributes.optional("precision_config", |c| c.list(b"[]", variant))?.unwrap_or_default() {
        [] => Ok(Default::default()),
        [both] => Ok([both; 2]),
        [lhs, rhs] => Ok([lhs, rhs]),
        ref more => Err(ReadError::Count { what: "precisions", expected: 2, found: more.len() }.at(d.at)),
    }
}

/// `[b, 0, f]x[0, i, o]->[b, 0, f]`, or the same as a struct.
fn convolution_dims(c: &mut Cursor) -> Parsed<[Dims; 3]> {
    c.skip_prefix();
    let mut whole = *c;
    c.eat(b'<');
    if c.peek() != b'[' {
        let mut fields = Dictionary::of_struct(&mut whole)?;
        let mut dims = |first, second, spatial| {
            let special = [fields.required(first, Cursor::size)?, fields.required(second, Cursor::size)?];
            Parsed::Ok(special.iter().chain(&*fields.dims(spatial)?).copied().collect())
        };
        return Ok([
            dims("input_batch_dimension", "input_feature_dimension", "input_spatial_dimensions")?,
            dims("kernel_output_feature_dimension", "kernel_input_feature_dimension", "kernel_spatial_dimensions")?,
            dims("output_batch_dimension", "output_feature_dimension", "output_spatial_dimensions")?,
        ]);
    }
    let input = labelled_dims(c, *b"bf")?;
    c.expect(b'x')?;
    let kernel = labelled_dims(c, *b"oi")?;
    c.expect_text("->")?;
    Ok([input, kernel, labelled_dims(c, *b"bf")?])
}

/// Where the two `letters` are in a list of labels, and then where each spatial dimension is.
fn labelled_dims(c: &mut Cursor, letters: [u8; 2]) -> Parsed<Dims> {
    let at = c.start();
    let roles = c.list(b"[]", |c| match letters.iter().position(|&letter| c.eat(letter)) {
        Some(role) => Ok(role),
        None => c.size().map(|spatial| spatial + 2),
    })?;
    check_count(at, "dimensions here", roles.len(), roles.len().clamp(2, MAX_RANK))?;
    let dims: Option<Dims> = (0..roles.len()).map(|role| roles.iter().position(|&other| other == role)).collect();
    dims.ok_or_else(|| invalid(at, "each dimension of a convolution must appear once"))
}
