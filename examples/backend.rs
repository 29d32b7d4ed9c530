//! Executes a plan on a backend whose matrix unit takes 8-bit integers, to see what that does to the results. Run it
//! with `cargo run --example backend`.

#![expect(clippy::print_stdout, reason = "an example shows its results")]

use std::sync::atomic::{AtomicUsize, Ordering};

use shardwright::graph::Type;
use shardwright::graph::eval::{Backend, Matrices, Task, Tensor, evaluate, evaluate_on, random_inputs};
use shardwright::{Options, Program, parse_mesh, plan};

const PROGRAM: &str = "
func.func @main(%x: tensor<16x32xf32>, %up: tensor<32x64xf32>, %down: tensor<64x32xf32>) -> tensor<16x32xf32> {
  %0 = stablehlo.dot %x, %up : (tensor<16x32xf32>, tensor<32x64xf32>) -> tensor<16x64xf32>
  %1 = stablehlo.tanh %0 : tensor<16x64xf32>
  %2 = stablehlo.dot %1, %down : (tensor<16x64xf32>, tensor<64x32xf32>) -> tensor<16x32xf32>
  return %2 : tensor<16x32xf32>
}";

/// The interpreter does whatever a backend declines: here collectives, control flow and every other op.
#[derive(Default)]
struct Int8 {
    flops: AtomicUsize,
}

impl Backend for Int8 {
    /// A thread for each device.
    fn run_tasks(&self, tasks: Vec<Task<'_>>) {
        std::thread::scope(|scope| tasks.into_iter().for_each(|task| _ = scope.spawn(task)));
    }

    /// Products and convolutions of every form arrive as batches of matrices, with one device's tiles.
    fn matmul(&self, lhs: &Matrices, rhs: &Matrices, ty: Type) -> Option<Tensor> {
        if !lhs.tensor.element().is_float() {
            return None;
        }
        let ([batch, rows, depth], columns) = (lhs.shape, rhs.shape[2]);
        self.flops.fetch_add(2 * batch * rows * depth * columns, Ordering::Relaxed);
        let ((left, left_scale), (right, right_scale)) = (quantize(lhs), quantize(rhs));
        let products = (0..batch * rows * columns).map(|at| {
            let (matrix, row, column) = (at / (rows * columns), at / columns % rows, at % columns);
            let sum: i32 = (0..depth).map(|k| left([matrix, row, k]) * right([matrix, k, column])).sum();
            f64::from(sum) * left_scale * right_scale
        });
        Some(Tensor::from_floats(ty, products))
    }
}

/// Each element as an integer from -127 to 127, and the one scale of them all.
fn quantize(matrices: &Matrices) -> (impl Fn([usize; 3]) -> i32, f64) {
    let floats = matrices.tensor.to_floats();
    let scale = floats.iter().fold(f64::MIN_POSITIVE, |largest, x| largest.max(x.abs())) / 127.0;
    let element = move |index: [usize; 3]| {
        let offset: usize = index.iter().zip(matrices.strides).map(|(index, stride)| index * stride).sum();
        (floats[offset] / scale).round() as i32
    };
    (element, scale)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let options = Options {
        cluster: Some("tpu-v5e:4".into()),
        mesh: Some(parse_mesh("data=2,model=2")?),
        shard: vec!["0=data".parse()?, "1=_,model".parse()?, "2=model".parse()?],
        strategy: Some(shardwright::Strategy::Propagate),
        ..Options::default()
    };
    let plan = plan(&Program::new("perceptron.mlir", PROGRAM), &options)?;

    // The plan's module takes and gives whole tensors, and runs each device's program on its tiles.
    let (backend, inputs) = (Int8::default(), random_inputs(&plan.module, 0));
    let got = evaluate_on(&backend, &plan.module, &inputs)?[0].to_floats();
    let exact = evaluate(&shardwright::graph::read(PROGRAM)?, &inputs)?[0].to_floats();

    let squares: f64 = got.iter().zip(&exact).map(|(got, exact)| (got - exact).powi(2)).sum();
    let error = (squares / exact.iter().map(|x| x * x).sum::<f64>()).sqrt();
    let flops = backend.flops.into_inner();
    println!(
        "{flops} FLOPs in int8 on {} devices, with a relative error of {:.2}%",
        plan.summary.devices,
        error * 100.0
    );
    assert_eq!(flops as u128, 4 * plan.summary.matmul_flops_per_device);
    assert!((1e-4..0.05).contains(&error));
    Ok(())
}

#[test]
fn runs() {
    main().unwrap();
}
