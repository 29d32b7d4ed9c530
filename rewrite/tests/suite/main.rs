//! Tests of the passes through the public interface.

mod algebra;
mod awkward;
mod batches;
mod generated;
mod inline;
mod loaded;
mod picks;
mod quantize;
mod replicas;
mod rules;
mod saturation;
mod scale;
mod unroll;
mod variables;

use shardwright_graph::eval::{Tensor, Tolerance, compare, evaluate};
use shardwright_graph::{Builder, Function, Mesh, Module, Op, Region, Type, Value};

/// Panics unless both modules give the same bits, or both NaN, in every element.
#[track_caller]
fn assert_same_results(original: &Module, rewritten: &Module, inputs: &[Tensor], context: &str) {
    let elements = |module| -> Vec<_> {
        let results = evaluate(module, inputs).unwrap_or_else(|error| panic!("{context}: {error}"));
        results.iter().map(|result| (result.ty(), bits(result))).collect()
    };
    assert!(
        elements(original) == elements(rewritten),
        "{context}: results differ\n{}",
        shardwright_graph::print(rewritten)
    );
}

/// Panics unless `rewritten` is valid, and both modules agree within `tolerance`.
#[track_caller]
fn assert_close(original: &Module, rewritten: &Module, inputs: &[Tensor], tolerance: Tolerance, context: &str) {
    shardwright_graph::verify(rewritten).unwrap_or_else(|error| panic!("{context}: {error}"));
    let [expected, got] = [original, rewritten].map(|module| evaluate(module, inputs).unwrap());
    assert_eq!(got.len(), expected.len());
    for (got, expected) in got.iter().zip(&expected) {
        compare(got, expected, tolerance).unwrap_or_else(|error| panic!("{context}: {error}"));
    }
}

fn random_inputs(module: &Module) -> Vec<Tensor> {
    let (body, mut rng) = (&module.main().body, fastrand::Rng::with_seed(1));
    let random = |ty: Type| Tensor::from_floats(ty, (0..ty.elements()).map(|_| rng.f64() - 0.5));
    body.types(body.parameters()).into_iter().map(random).collect()
}

/// The bytes of each element, or `None` for a NaN.
fn bits(tensor: &Tensor) -> Vec<Option<Vec<u8>>> {
    let floats = if tensor.element().is_float() { tensor.to_floats() } else { Vec::new() };
    let elements = tensor.bytes().chunks(tensor.element().width()).enumerate();
    elements.map(|(at, bytes)| (!floats.get(at).is_some_and(|value| value.is_nan())).then(|| bytes.to_vec())).collect()
}

/// A module with one result.
fn program(build: impl FnOnce(&mut Builder) -> Value) -> Module {
    let mut b = Builder::new();
    let result = build(&mut b);
    Module::new(Mesh::default(), Function::new("main", b.finish(&[result])))
}

/// Reads a valid module, in which `$T` stands for `tensor<4xf32>` and `$I` for `tensor<i32>`.
#[track_caller]
fn module(text: &str) -> Module {
    let module = shardwright_graph::read(&text.replace("$T", "tensor<4xf32>").replace("$I", "tensor<i32>")).unwrap();
    shardwright_graph::verify(&module).unwrap();
    module
}

/// One line for each op and one for the outputs, with inner regions indented.
fn outline(region: &Region) -> String {
    let list = |values: &[Value]| values.iter().map(Value::to_string).collect::<Vec<_>>().join(", ");
    let mut text = String::new();
    for (_, node) in region.nodes().filter(|(_, node)| node.op != Op::Parameter) {
        let results: Vec<Value> = node.results.iter().collect();
        text +=
            format!("{} = {}({})\n", list(&results), node.op.name(), list(&node.operands)).trim_start_matches(" = ");
        for inner in &node.regions {
            text += &format!("  with {}\n", list(inner.parameters()));
            text.extend(outline(inner).lines().map(|line| format!("    {line}\n")));
        }
    }
    text + "return " + &list(region.outputs())
}
