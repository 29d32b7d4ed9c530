//! Measures one core of this machine, as the cpu backend uses it, into a cluster.

use shardwright_cluster::Cluster;
use shardwright_graph::ElementType;

use crate::{Cause, Error, Inputs, Options, Program, RunOptions};

/// The side of the matrices, which is large enough to reach the full rate.
const SIDE: usize = 768;
/// The elements of a tensor that no cache holds, and of one that the second level does.
const LARGE: usize = 1 << 24;
const SMALL: usize = 1 << 16;
/// The trips of a loop whose kernels do next to nothing.
const TRIPS: usize = 10_000;

/// The cluster of `options`, whose chip must be a `cpu`, with the rates that this machine's cores reach.
pub fn measure_cluster(options: &Options) -> Result<Cluster, Error> {
    let cluster = crate::open_cluster(options)?;
    let program = Program::new("the cluster", "");
    if cluster.chip().kind != shardwright_cluster::ChipKind::Cpu {
        return Err(program.error(Cause::Inapplicable { option: "--measure", only: "to a cluster of cpu chips" }));
    }
    let (chip, mut settings) =
        (cluster.chip(), vec!["chip.matrix.sustained=1.0".to_string(), "chip.memory.sustained=1.0".into()]);
    let unit_flops = (2 * chip.matrix.count * chip.matrix.size * chip.matrix.size) as f64 * chip.clock_hz;
    for (element, sum, keys) in [
        (ElementType::F32, "f32", &["f32", "f32_highest", "f8"][..]),
        (ElementType::BF16, "f32", &["bf16"]),
        (ElementType::I8, "i32", &["i8"]),
        (ElementType::F64, "f64", &["f64"]),
    ] {
        let (ty, result) = (format!("tensor<{SIDE}x{SIDE}x{element}>"), format!("tensor<{SIDE}x{SIDE}x{sum}>"));
        let dot = format!("%r = stablehlo.dot_general %x, %y, contracting_dims = [1] x [0] : ({ty}, {ty}) -> {result}");
        let rate = 2.0 * (SIDE as f64).powi(3) / seconds(&ty, &result, &dot)? / unit_flops;
        settings.extend(keys.iter().map(|key| format!("chip.matrix.rates.{key}={rate:.3}")));
    }

    let [large, small] = [LARGE, SMALL].map(|elements| format!("tensor<{elements}xf32>"));
    let bytes = 12.0 * LARGE as f64 / seconds(&large, &large, &format!("%r = stablehlo.add %x, %y : {large}"))?;
    let each = seconds(&small, &small, &format!("%r = stablehlo.exponential %x : {small}"))? / SMALL as f64;
    let cycles = (each * chip.clock_hz * chip.vector.elements() as f64).round().max(1.0);
    let counting = format!(
        "%zero = stablehlo.constant dense<0> : tensor<i32>
         %r = stablehlo.while(%i = %zero) : tensor<i32> cond {{
           %end = stablehlo.constant dense<{TRIPS}> : tensor<i32>
           %more = stablehlo.compare LT, %i, %end : (tensor<i32>, tensor<i32>) -> tensor<i1>
           stablehlo.return %more : tensor<i1>
         }} do {{
           %one = stablehlo.constant dense<1> : tensor<i32>
           %next = stablehlo.add %i, %one : tensor<i32>
           stablehlo.return %next : tensor<i32>
         }}"
    );
    let launch = seconds("tensor<i32>", "tensor<i32>", &counting)? / TRIPS as f64;
    settings.extend([
        format!("chip.memory.bytes_per_second={bytes:.2e}"),
        // A byte that is sent is read once and written once.
        format!("chip.interconnect.link.bytes_per_second={:.2e}", bytes / 2.0),
        format!("chip.vector.transcendental_cycles={cycles}"),
        format!("chip.kernel_seconds={launch:.1e}"),
    ]);
    let set = |cluster: Cluster, setting: &String| cluster.with_setting(setting);
    settings.iter().try_fold(cluster.clone(), set).map_err(|cause| program.error(cause.into()))
}

/// The median time on one thread of `body`, which gives `%r` from `%x` and `%y`.
fn seconds(operand: &str, result: &str, body: &str) -> Result<f64, Error> {
    let text = format!("func.func @main(%x: {operand}, %y: {operand}) -> {result} {{ {body}\n return %r : {result} }}");
    let program = Program::new("a measurement", text);
    let (run, options) =
        (RunOptions { time: 9, ..RunOptions::default() }, Options { no_rewrite: true, ..Options::default() });
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build();
    let pool = pool.map_err(|cause| shardwright_graph::eval::EvalError::NoThread(cause.to_string()));
    let pool = pool.map_err(|cause| program.error(shardwright_graph::Origin::default().error(cause).into()))?;
    pool.install(|| crate::run(&program, Inputs::Random(0), &run, &options)).map(|run| run.run_seconds)
}
