//! Prices matrix products as a kernel library with one large block size would run them, which changes both the plan
//! that the search picks and the time of the step. Run it with `cargo run --example cost_model`.

#![expect(clippy::print_stdout, reason = "an example shows its results")]

use std::sync::Arc;

use shardwright::cluster::{Cluster, CostModel};
use shardwright::graph::{Op, Type};
use shardwright::{Options, Plan, Program, parse_mesh, plan};

const PROGRAM: &str = "
func.func @main(%x: tensor<8192x512xbf16>, %w: tensor<512x1024xbf16>) -> tensor<8192x1024xbf16> {
  %0 = stablehlo.dot %x, %w : (tensor<8192x512xbf16>, tensor<512x1024xbf16>) -> tensor<8192x1024xbf16>
  return %0 : tensor<8192x1024xbf16>
}";

/// Every product is cut into blocks, and part of a block takes as long as a whole one.
struct Blocks {
    rows: usize,
    depth: usize,
    columns: usize,
    /// The share of the chip's sustained rate that a block reaches.
    efficiency: f64,
}

impl CostModel for Blocks {
    fn seconds(&self, op: &Op, operands: &[Type], results: &[Type], cluster: &Cluster) -> Option<f64> {
        // Any other op keeps its built-in cost. The types are those of one device's tiles.
        let (Op::Dot(_), &[rows, columns]) = (op, results.first()?.shape()) else { return None };
        let depth = operands[0].elements() / rows.max(1);
        let padded = rows.next_multiple_of(self.rows)
            * depth.next_multiple_of(self.depth)
            * columns.next_multiple_of(self.columns);
        Some(cluster.matmul_seconds(2.0 * padded as f64, operands[0].element()) / self.efficiency)
    }
}

/// Prints a plan, and gives the layout of its result.
fn show(name: &str, plan: &Plan) -> String {
    let sharding = plan.module.main().results[0].sharding.expect("a plan has a sharding on every result");
    let layout = plan.module.mesh.describe_layout(sharding.layout);
    println!("{name:<31} result {layout}, {:.1} us", plan.summary.step_seconds * 1e6);
    layout
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let program = Program::new("product.mlir", PROGRAM);
    let mut options =
        Options { cluster: Some("tpu-v5e:4".into()), mesh: Some(parse_mesh("x=4")?), ..Options::default() };

    // Splitting the rows reads the fewest bytes.
    let built_in = plan(&program, &options)?;
    assert_eq!(show("built-in costs:", &built_in), "[{x}, {}]");

    // With blocks as tall as the input, that split saves nothing, so the search splits the columns.
    options.extensions.costs = Some(Arc::new(Blocks { rows: 8192, depth: 128, columns: 128, efficiency: 0.4 }));
    let searched = plan(&program, &options)?;
    assert_eq!(show("blocks:", &searched), "[{}, {x}]");
    assert!(searched.summary.step_seconds > built_in.summary.step_seconds);

    // The simulator uses the model too: the first plan's split takes four times as many blocks.
    let module = &built_in.module;
    let seconds = shardwright::backends::time(module, &searched.cluster)?.step_seconds;
    println!("{:<31} {:.1} us", "the first plan under blocks:", seconds * 1e6);
    assert!((3.9..4.1).contains(&(seconds / searched.summary.step_seconds)));
    Ok(())
}

#[test]
fn runs() {
    main().unwrap();
}
