//! Adds a rewrite that a `--rules` pattern cannot express, since it reads shapes and attributes: a product need not
//! multiply the zeros that pad its left operand. Run it with `cargo run --example rewrite`.

#![expect(clippy::print_stdout, reason = "an example shows its results")]

use shardwright::graph::eval::{Tolerance, compare};
use shardwright::graph::{Literal, Op, PadDim, SliceDim};
use shardwright::rewrite::{Class, Graph, Rewrite, Term};
use shardwright::{Backend, Inputs, Options, Program, RunOptions, plan, run, verify};

/// 96 features, padded to the 256 rows of a weight.
const PROGRAM: &str = "
func.func @main(%x: tensor<32x96xf32>, %w: tensor<256x64xf32>) -> tensor<32x64xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %0 = stablehlo.pad %x, %zero, low = [0, 32], high = [0, 128], interior = [0, 0]
    : (tensor<32x96xf32>, tensor<f32>) -> tensor<32x256xf32>
  %1 = stablehlo.dot %0, %w : (tensor<32x256xf32>, tensor<256x64xf32>) -> tensor<32x64xf32>
  return %1 : tensor<32x64xf32>
}";

/// Zero times infinity is not zero, so the rule needs fast math.
static SKIP_PADDING: Rewrite =
    Rewrite::new("skip-padding", "dot(pad(x, 0), w) = dot(x, slice(w))", |op| matches!(op, Op::Dot(_)), skip_padding)
        .with_fast_math();

/// A class that equals `product`. A rule only adds equals: the optimizer later takes the cheapest of each class.
fn skip_padding(graph: &mut Graph, product: &Term) -> Option<Class> {
    let (Op::Dot(dot), &[padded, w]) = (&product.op, &product.operands[..]) else { return None };
    let (&[left], &[right]) = (&dot.contracting[0][..], &dot.contracting[1][..]) else { return None };

    // A class holds every known way to compute a value. One of them has to add zeros, to the summed dimension only.
    let zero = Literal::from_integers(graph.ty(padded).element(), [0]);
    let (x, edges) = graph.members(padded).iter().find_map(|term| {
        let Op::Pad(dims) = term.op else { return None };
        let is_alone = dims.iter().enumerate().all(|(at, &dim)| at == left || dim == PadDim::NONE);
        let only_adds = dims[left].low >= 0 && dims[left].high >= 0;
        (is_alone && only_adds && graph.splat(term.operands[1]) == Some(&zero)).then(|| (term.operands[0], dims[left]))
    })?;

    // The rows of `w` that meet elements of `x`.
    let mut shape = graph.ty(w).shape().to_vec();
    let mut dims = vec![SliceDim { start: 0, stride: 1 }; shape.len()];
    shape[right] = graph.ty(x).shape()[left];
    dims[right] = SliceDim { start: edges.low as usize, stride: edges.interior + 1 };
    let rows = graph.add(Op::Slice(dims[..].into()), &[w], graph.ty(w).with_shape(&shape));
    Some(graph.add(product.op.clone(), &[x, rows], product.ty))
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let program = Program::new("padded.mlir", PROGRAM);
    let mut options = Options { cluster: Some("ideal:4".into()), fast_math: true, ..Options::default() };
    let before = plan(&program, &options)?.summary;

    options.extensions.rewrites.push(&SKIP_PADDING);
    options.explain_rewrites = true;
    let after = plan(&program, &options)?.summary;
    after.rewriting.iter().flat_map(|rewriting| &rewriting.explanations).for_each(|chain| print!("{chain}"));
    println!("FLOPs a device: {} before, {} after", before.matmul_flops_per_device, after.matmul_flops_per_device);
    assert_eq!(after.matmul_flops_per_device * 256, before.matmul_flops_per_device * 96);
    assert!(after.step_seconds < before.step_seconds);

    // The checker starts from the rewritten program. The reference backend does not rewrite, so it tests the rule.
    assert!(verify(&program, &options)?.holds());
    let outputs = |backend| run(&program, Inputs::Random(0), &RunOptions { backend, ..<_>::default() }, &options);
    compare(&outputs(Backend::Cpu)?.outputs[0], &outputs(Backend::Reference)?.outputs[0], Tolerance::new(0.0, 1e-5))?;

    // It is a rule like any other.
    options.no_rule.push("skip-padding".into());
    assert_eq!(plan(&program, &options)?.summary.matmul_flops_per_device, before.matmul_flops_per_device);
    Ok(())
}

#[test]
fn runs() {
    main().unwrap();
}
