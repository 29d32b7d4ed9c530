use insta::assert_snapshot;

use super::*;

/// The place and cause of the error in each of `texts`.
fn errors<T: AsRef<str>>(texts: impl IntoIterator<Item = T>) -> String {
    let describe = |text: T| {
        let error = read(text.as_ref()).expect_err(text.as_ref());
        format!("{}:{}: {error}\n", error.origin.line, error.origin.column)
    };
    texts.into_iter().map(describe).collect()
}

/// A program with `ops` from its second line on.
fn around(ops: &str) -> String {
    format!(
        "func.func @main(%x: tensor<4xf32>, %n: tensor<i32>) {{\n{ops}\nreturn\n}}\nsdy.mesh @mesh = <[\"model\"=4]>"
    )
}

#[test]
fn mistakes_in_ops() {
    assert_snapshot!(errors([
        "%0 = stablehlo.negat %x : tensor<4xf32>",
        "%0 = stablehlo.negate %missing : tensor<4xf32>",
        "%0 = stablehlo.negate %x#1 : tensor<4xf32>",
        "%x = stablehlo.negate %x : tensor<4xf32>",
        "%0 = stablehlo.negate %x : tensor<4xf32>\n%1 = stablehlo.negate %n : tensor<4xf32>",
        "%0:2 = stablehlo.negate %x : tensor<4xf32>",
        "%0 = stablehlo.negate %x : tensor<4xf33>",
        "%0 = stablehlo.negate %x : tensor<*xf32>",
        "%0 = stablehlo.negate %x tensor<4xf32>",
        "%0 = stablehlo.negate %x, fast = true : tensor<4xf32>",
        "%0 = stablehlo.negate %x {a, a} : tensor<4xf32>",
        "%0 = stablehlo.reverse %x : tensor<4xf32>",
        "%0 = stablehlo.slice %x [2:5] : (tensor<4xf32>) -> tensor<3xf32>",
        "%0 = stablehlo.slice %x [0:2] : (tensor<4xf32>) -> tensor<3xf32>",
        "%0 = stablehlo.dynamic_slice %x, %n, sizes = [2] : (tensor<4xf32>, tensor<i32>) -> tensor<3xf32>",
        "%0 = stablehlo.constant dense<[1, 2]> : tensor<3xi8>",
        "%0 = stablehlo.constant dense<256> : tensor<i8>",
        "%0 = stablehlo.constant dense<\"0x0102\"> : tensor<3xi8>",
        "call @absent() : () -> ()",
        "\"stablehlo.map\"(%n) ({ ^bb0(%e: tensor<i32>): stablehlo.return %n : tensor<i32> }) : (tensor<i32>) -> ()",
    ].map(around)), @r"
    2:6: unknown op `stablehlo.negat`; did you mean `stablehlo.negate`?
    2:23: `%missing` is not defined
    2:23: `%x#1` is not defined
    2:1: `%x` is defined twice
    3:23: `%n` has type tensor<i32>, but the text says tensor<4xf32>
    2:1: the number of names for results is 2, but should be 1
    2:37: unknown element type `f33`; did you mean `f32`?
    2:35: a tensor of unknown rank is not supported
    2:26: expected `:` and the op's type, but found `tensor`
    2:34: unknown field `fast`
    2:30: `a` is defined twice
    2:6: the attribute `dimensions` is missing
    2:6: 2:5:1 is not a slice of a dimension of size 4
    2:6: this slice has shape [2], but the text says tensor<3xf32>
    2:46: `slice_sizes` is 2, but the types imply 3
    2:31: the number of items in this list is 2, but should be 3
    2:31: expected a value of type i8, but found `256`
    2:31: the number of bytes in this constant is 2, but should be 3
    2:6: `@absent` is not defined
    2:64: the use of `%n`, which is not a constant, from outside this region is not supported
    ");
}

#[test]
fn impossible_annotations() {
    assert_snapshot!(errors([
        r#"@mesh, [{"modle"}]"#,
        r#"@mush, [{"model"}]"#,
        r#"@mesh, [{"model"}], replicated={"model":(1)2}"#,
        r#"@mesh, [{"model"}, {}]"#,
        r#"@mesh, [{"model":(1)3}]"#,
        r#"mesh<["a"=2]>, [{"a"}]"#,
        r#"mesh<[], device_ids=[4]>, []"#,
    ].map(|sharding| around(&format!("%0 = sdy.sharding_constraint %x <{sharding}> : tensor<4xf32>")))), @r"
    2:43: unknown mesh axis `modle`; did you mean `model`?
    2:34: unknown mesh `mush`; did you mean `mesh`?
    2:66: mesh axis `model` is used twice
    2:33: this sharding has rank 2, but is for a tensor<4xf32>
    2:43: (1)3 is not a sub-axis of `model`, of size 4
    2:34: this mesh has 2 devices, but the program's largest has 4
    2:34: there is no device 4 in a program for 4
    ");
}

#[test]
fn mistakes_in_modules() {
    assert_snapshot!(errors([
        "",
        "\u{1}ML\u{ef}R",
        "func.func @a() { return } func.func @b() { return }",
        "func.func @a() { return } func.func @a() { return }",
        "func.func @a() { }",
        "func.func @a(%x: tensor<f32>) -> tensor<i32> { return %x : tensor<f32> }",
        "func.func @a() attributes {name = \"cut",
    ]), @r"
    1:1: the program is empty: it has no function
    1:1: expected a function or a mesh, but found `\u{1}`
    1:1: the program has several functions, and none is called `main`
    1:27: `@a` is defined twice
    1:18: expected a `return` at the end of the region, but found `}`
    1:48: result 0 of the function has type tensor<f32>, but the text says tensor<i32>
    1:35: this string has no closing quote
    ");
}

#[test]
fn limits_are_errors() {
    assert_snapshot!(errors([
        format!("func.func @main() attributes {{a = {}", "[".repeat(100_000)),
        format!("func.func @main(%a: {}", "tuple<".repeat(100_000)),
        format!("func.func @main() {{ {}", "\"a.b\"() ({".repeat(100_000)),
        format!("#loc = loc({}", "fused[".repeat(100_000)),
        format!("func.func @main(%a: tensor<{}f32>)", "1x".repeat(65)),
        format!("func.func @main(%a: tensor<{}f32>)", "9999999999x".repeat(4)),
        "sdy.mesh @mesh = <[\"x\"=9999999, \"y\"=9999999]>".to_owned(),
    ]), @r"
    1:1058: too large: the nesting of brackets exceeds the limit of 1024
    1:410: too large: the nesting of tuples exceeds the limit of 64
    1:671: too large: the nesting of regions exceeds the limit of 64
    1:402: too large: the nesting of locations exceeds the limit of 64
    1:21: too large: the rank of this tensor exceeds the limit of 64
    1:21: too large: the number of elements in this tensor exceeds the limit of 72057594037927936
    1:18: too large: the number of devices exceeds the limit of 1048576
    ");
}

#[test]
fn a_product_has_an_algorithm_or_a_precision() {
    let product = "%0 = stablehlo.dot_general %x, %x, contracting_dims = [0] x [0], precision = [HIGH, HIGH],
        algorithm = <lhs_precision_type = bf16> : (tensor<4xf32>, tensor<4xf32>) -> tensor<f32>";
    let error = verify(&read(&around(product)).unwrap()).unwrap_err().to_string();
    assert!(error.ends_with("it cannot have both an algorithm and a precision"), "{error}");
}
