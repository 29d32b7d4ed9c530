//! Adds a search strategy, and finds where it keeps up with the built-in search and where it falls behind. Run it with
//! `cargo run --example strategy`.

#![expect(clippy::print_stdout, reason = "an example shows its results")]

use std::sync::Arc;

use shardwright::cluster::Cluster;
use shardwright::graph::{Layout, Mesh, Module, Op};
use shardwright::{Options, Program, Proposal, Sharder, Strategy, plan, verify};

/// Tensor parallelism: weights are split by columns and by rows in turn, so that each pair needs one reduction.
struct Alternate;

impl Sharder for Alternate {
    fn name(&self) -> &str {
        "alternate"
    }

    fn propose(&self, module: &Module, cluster: &Cluster) -> Result<Proposal, String> {
        let (body, mesh) = (&module.main().body, Mesh::new([("model", cluster.devices())]));
        let products = body.nodes().filter(|(_, node)| matches!(node.op, Op::Dot(_)));
        let weights = products.map(|(_, node)| node.operands[1]).filter(|&weight| body.ty(weight).rank() == 2);
        let layouts = [1, 0].map(|dim| Layout::replicated(2).with_dim(dim, mesh.all_axes()));
        // Propagation finds the layouts of all other values.
        let layouts: Vec<_> = weights.zip(layouts.into_iter().cycle()).collect();
        if layouts.is_empty() { Err("the program has no weights".into()) } else { Ok(Proposal { mesh, layouts }) }
    }
}

/// A two-layer perceptron on so many `tokens`.
fn perceptron(tokens: usize) -> Program {
    let (x, hidden) = (format!("tensor<{tokens}x4096xbf16>"), format!("tensor<{tokens}x16384xbf16>"));
    let (up, down) = ("tensor<4096x16384xbf16>", "tensor<16384x4096xbf16>");
    let text = format!(
        "func.func @main(%x: {x}, %up: {up}, %down: {down}) -> {x} {{
           %0 = stablehlo.dot %x, %up : ({x}, {up}) -> {hidden}
           %1 = stablehlo.tanh %0 : {hidden}
           %2 = stablehlo.dot %1, %down : ({hidden}, {down}) -> {x}
           return %2 : {x}
         }}"
    );
    Program::new("perceptron.mlir", text)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let built_in = Options { cluster: Some("tpu-v5e:4".into()), ..Options::default() };
    // Beside the search, it is one more candidate. Without the search, it is the only one.
    let mut both = built_in.clone();
    both.extensions.strategies.push(Arc::new(Alternate));
    let alone = Options { strategy: Some(Strategy::Propagate), ..both.clone() };

    let mut ratios = Vec::new();
    for tokens in [16, 16384] {
        let program = perceptron(tokens);
        let [own, searched] = [plan(&program, &alone)?, plan(&program, &built_in)?].map(|it| it.summary.step_seconds);
        println!("{tokens:>5} tokens: alternate {:.0} us, the search {:.0} us", own * 1e6, searched * 1e6);
        assert!(verify(&program, &alone)?.holds());
        ratios.push(own / searched);
    }
    assert!(ratios[0] < 1.05 && ratios[1] > 1.05, "reductions grow with the tokens, and weights do not");

    let search = plan(&perceptron(16384), &both)?.summary.search.expect("there was a search");
    let own = search.runners_up.iter().find(|it| it.source == "alternate").expect("it was in the contest");
    println!("The winner is from {}, and alternate is {}", search.source, own.why);

    // A strategy that gives up loses the contest. If it is alone, that is an error.
    let bare =
        Program::new("bare.mlir", "func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> { return %x : tensor<8xf32> }");
    assert!(plan(&bare, &both).is_ok());
    assert!(plan(&bare, &alone).is_err_and(|error| error.to_string().ends_with("the program has no weights")));
    Ok(())
}

#[test]
fn runs() {
    main().unwrap();
}
