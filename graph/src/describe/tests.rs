use super::*;
use crate::ElementType;

/// A call from the first two `shapes` to the third, described by `rule` and `flops`.
fn describe(rule: &str, flops: &str, shapes: [&[usize]; 3]) -> Result<CustomCall, DescribeError> {
    let description = Description { rule: Some(rule.parse()?), flops: Some(flops.parse()?), ..Description::default() };
    let types = shapes.map(|shape| Type::new(shape, ElementType::F32));
    description.apply(&CustomCall::new("f".into(), false, None), &types[..2], &types[2..])
}

fn flops(call: &CustomCall, shapes: [&[usize]; 3]) -> f64 {
    let types = shapes.map(|shape| Type::new(shape, ElementType::F32));
    call.work(&types[..2], &types[2..]).unwrap().matrix_flops
}

const PRODUCT: [&[usize]; 3] = [&[8, 6], &[6, 4], &[8, 4]];

#[test]
fn both_notations_give_one_rule() {
    for rule in [
        "(i,k),(k,j) -> (i,j) k:add",
        "([i, k], [k, j])->([i, j]) reduction={k}",
        "#sdy.op_sharding_rule<([i, k], [k, j])->([i, j]) {i=8, j=4, k=6} reduction={k}, custom>",
    ] {
        let call = describe(rule, "2*i*j*k", PRODUCT).unwrap();
        assert_eq!(call.factor_rule().unwrap().to_string(), "(a,b),(b,c) -> (a,c) b:add");
        assert_eq!(flops(&call, PRODUCT), 384.0);
    }
}

#[test]
fn a_cost_follows_the_tile_through_compound_dimensions() {
    let call = describe("(hd,_),(h) -> (hd)", "h*d*d/2 + 1e+2", [&[32, 3], &[4], &[32]]).unwrap();
    assert_eq!(flops(&call, [&[32, 3], &[4], &[32]]), 228.0);
    assert_eq!(flops(&call, [&[16, 3], &[2], &[16]]), 164.0);
    assert_eq!(flops(&call, [&[4, 3], &[1], &[4]]), 108.0);
}

#[test]
fn mistakes_are_named() {
    let check = |rule, flops, expected: &str| {
        let error = describe(rule, flops, PRODUCT).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    };
    check("m k, k n -> m n", "1", "a tensor such as `(m,k)`, or `->`, in the rule, and found `m`");
    check("(m,k),(k,n) -> (m,n", "1", "found its end");
    check("(m,k),(k,n) -> (m,n) k:max", "1", "`add` or `whole`");
    check("(m,k),(k,n) -> (m,n) n:add", "1", "`n` is summed");
    check("(m,m),(k,n) -> (m,n)", "1", "`m` is twice");
    check("(m,k) -> (m,n)", "1", "operands is 1 in the rule, but 2");
    check("(m),(k,n) -> (m,n)", "1", "gives operand 0 rank 1");
    check("(m,k),(n,k) -> (m,n)", "1", "k=6 for dimension 1 of operand 1");
    check("(ab,k),(k,n) -> (ab,n)", "1", "do not give the size of `a`");
    check("(ab,k),(k,n) -> (ab,n) a=3", "1", "a=3 x b=2 for dimension 0");
    for (flops, expected) in [("2*q", "no factor `q`"), ("-1", "`-1` is no"), ("mk", "`mk` is no"), ("m/k", "by `k`")] {
        check("(m,k),(k,n) -> (m,n)", flops, expected);
    }
}
