//! Gives a custom call a factor rule and a cost, so that it is split and timed like a built-in op. Run it with
//! `cargo run --example sharding_rule`.

#![expect(clippy::print_stdout, reason = "an example shows its results")]

use std::sync::Arc;

use shardwright::graph::eval::{Backend, Tensor, Tolerance, compare, evaluate_on, random_inputs};
use shardwright::graph::{DescribeError, Description, Op, Type, read};
use shardwright::{Call, CallModel, Options, Program, parse_mesh, plan, verify};

/// `@l1_distances` gives the distance from each of 32 points to each of 16 centres.
const PROGRAM: &str = r#"
func.func @main(%points: tensor<32x64xf32>, %centres: tensor<16x64xf32>) -> tensor<32x16xf32> {
  %0 = stablehlo.custom_call @l1_distances(%points, %centres) {backend_config = "3"}
    : (tensor<32x64xf32>, tensor<16x64xf32>) -> tensor<32x16xf32>
  return %0 : tensor<32x16xf32>
}"#;

struct Distances;

impl CallModel for Distances {
    fn describe(&self, call: &Call) -> Result<Option<Description>, DescribeError> {
        if call.target != "l1_distances" {
            return Ok(None);
        }
        // Unlike a `--kernels` file, code can read the call's attributes. This one has its FLOPs for each coordinate.
        let each = call.attribute("backend_config").unwrap_or("3");
        Ok(Some(Description {
            // Points and centres split freely. Split coordinates give terms, which have to be added.
            rule: Some("(p,d),(c,d) -> (p,c) d:add".parse()?),
            flops: Some(format!("{each}*p*c*d").parse()?),
            ..Description::default()
        }))
    }
}

/// The kernel itself, to test the rule with.
impl Backend for Distances {
    fn kernel(&self, op: &Op, operands: &mut Vec<Tensor>, ty: Type) -> Option<Tensor> {
        let ("l1_distances", [points, centres]) = (op.name(), &operands[..]) else { return None };
        let (depth, points, centres) = (points.shape()[1], points.to_floats(), centres.to_floats());
        let distance = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| (a - b).abs()).sum();
        let all = points.chunks(depth).flat_map(|a| centres.chunks(depth).map(move |b| distance(a, b)));
        Some(Tensor::from_floats(ty, all))
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let program = Program::new("distances.mlir", PROGRAM);
    let mut options = Options {
        cluster: Some("ideal:8".into()),
        mesh: Some(parse_mesh("data=4,model=2")?),
        shard: vec!["0=data,model".parse()?, "1=_,model".parse()?],
        ..Options::default()
    };
    let opaque = plan(&program, &options)?.summary;
    options.extensions.calls.push(Arc::new(Distances));
    let described = plan(&program, &options)?;
    for (name, summary) in [("opaque", &opaque), ("described", &described.summary)] {
        let (sent, flops) = (summary.bytes_sent_per_device, summary.kernel_flops_per_device);
        println!("{name}: {sent} bytes sent and {flops} FLOPs a device, uncosted {:?}", summary.uncosted);
    }
    assert_eq!((opaque.uncosted.len(), described.summary.uncosted.len()), (1, 0));
    assert_eq!(described.summary.kernel_flops_per_device, 3 * 32 * 16 * 64 / 8);
    assert!(described.summary.bytes_sent_per_device * 10 < opaque.bytes_sent_per_device);

    // The checker proves the plan given the rule. Running the kernel on tiles and on whole tensors tests the rule.
    assert!(verify(&program, &options)?.holds());
    let whole = read(PROGRAM)?;
    let inputs = random_inputs(&whole, 0);
    let [got, expected] = [&described.module, &whole].map(|module| evaluate_on(&Distances, module, &inputs));
    Ok(compare(&got?[0], &expected?[0], Tolerance::new(0.0, 1e-5))?)
}

#[test]
fn runs() {
    main().unwrap();
}
