mod custom;
mod devices;
mod ops;

use strum::VariantArray;

use super::*;
use crate::{Literal, read};

/// The results of a program without arguments, one on each line, or its error.
fn outcome(text: &str) -> String {
    describe(evaluate(&read(text).unwrap(), &[]))
}

fn describe(outcome: Result<Vec<Tensor>, Located<EvalError>>) -> String {
    match outcome {
        Ok(outputs) => outputs.iter().map(|output| format!("{output:?}")).collect::<Vec<_>>().join("\n"),
        Err(error) => format!("line {}: {error}", error.origin.line),
    }
}

#[test]
fn every_type_survives_literals_and_bytes() {
    for &element in ElementType::VARIANTS.iter().filter(|&&element| element != ElementType::Token) {
        let ty = Type::new(&[3], element);
        for values in [[1, 0, -2], [1, 1, 1]] {
            let literal = Literal::from_integers(element, values);
            let tensor = Tensor::from_literal(&literal, ty).unwrap();
            assert_eq!(tensor.to_literal(), literal);
            assert_eq!(Tensor::from_bytes(ty, tensor.bytes()), Ok(tensor));
        }
        assert_eq!(Tensor::from_bytes(ty, &[0]), Err(EvalError::DataLength { ty, given: 1 }));
    }
}

#[test]
fn a_mismatch_names_the_first_wrong_element() {
    let tensor = |values: [f64; 4]| Tensor::from_floats(Type::new(&[2, 2], ElementType::F32), values);
    let (got, expected) = (tensor([f64::NAN, -0.0, 100.5, 2.0]), tensor([f64::NAN, 0.0, 100.0, f64::INFINITY]));
    let message = |tolerance| compare(&got, &expected, tolerance).unwrap_err().to_string();
    assert_eq!(message(Tolerance::EXACT), "element [1, 0] is 100.5, not 100.0 (2 of 4 differ)");
    assert_eq!(message(Tolerance::new(0.0, 0.01)), "element [1, 1] is 2.0, not inf (1 of 4 differ)");
}

#[test]
fn assertions_hold_just_within_their_tolerance() {
    let holds = |name: &str, value: &str| {
        let (name, settings) = name.split_once(' ').unwrap_or((name, ""));
        let text = format!(
            "func.func @main() {{
              %a = stablehlo.constant dense<2.0> : tensor<f32>
              %b = stablehlo.constant dense<{value}> : tensor<f32>
              stablehlo.custom_call @check.{name}(%a, %b) {settings} : (tensor<f32>, tensor<f32>) -> ()
              return
            }}"
        );
        match evaluate(&read(&text).unwrap(), &[]).map_err(|error| error.cause) {
            Ok(_) => true,
            Err(EvalError::AssertionFailed { .. }) => false,
            Err(other) => panic!("{other}"),
        }
    };
    for (name, within, outside) in [
        ("expect_eq", "2.0", "2.0000002"),
        ("expect_close", "2.0000007", "2.000001"),
        ("expect_close {min_ulp_difference = 2 : ui64}", "2.0000005", "2.0000002"),
        ("expect_almost_eq", "2.0009", "2.0011"),
        ("eq", "2.00009", "2.00011"),
    ] {
        assert!(holds(name, within) && !holds(name, outside), "{name}");
    }
}

#[test]
fn what_cannot_run_says_why() {
    let failure = |op: &str| outcome(&format!("func.func @main() {{\n %0 = {op}\n return }}"));
    insta::assert_snapshot!(failure("stablehlo.constant dense_resource<__elided__> : tensor<4xf32>"), @"line 2: the exporter elided the data of this constant, so the program can be planned but not run");
    insta::assert_snapshot!(failure("stablehlo.custom_call @mine() : () -> tensor<f32>"), @"line 2: the custom call @mine is code outside the program, so it can be planned but not run");
    insta::assert_snapshot!(failure("stablehlo.iota dim = 0 : tensor<1000000x1000000x1000xf32>"), @"line 2: there is not enough memory for a tensor<1000000x1000000x1000xf32>");

    let module = read("func.func @main(%x: tensor<2xf32>) { return }").unwrap();
    insta::assert_snapshot!(describe(evaluate(&module, &[])), @"line 0: the program takes 1 arguments, but 0 were given");
    insta::assert_snapshot!(describe(evaluate(&module, &[Tensor::zeros(Type::scalar(ElementType::I8))])), @"line 1: argument 0 must be tensor<2xf32>, but is tensor<i8>");
}

#[test]
fn endless_recursion_is_an_error() {
    let mut module = read("func.func @main() { return }").unwrap();
    let mut b = crate::Builder::new();
    b.node(Op::Call(module.entry), &[], &[], Vec::new(), Attributes::EMPTY);
    module.main_mut().body = b.finish(&[]);
    assert!(matches!(evaluate(&module, &[]).unwrap_err().cause, EvalError::TooDeep(_)));
}
