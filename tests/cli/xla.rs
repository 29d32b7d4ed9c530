//! What `run --backend xla` refuses before it needs JAX. The Python tests run it.

use insta::assert_snapshot;

use crate::{command, transcript};

fn check(options: &str) -> String {
    transcript(command(&format!("run {options}")).env("SHARDWRIGHT_PYTHON", "no-such-python"))
}

#[test]
fn a_missing_python_gets_an_install_hint() {
    let message = check("matmul.mlir --backend xla");
    assert!(message.contains("--backend xla needs JAX, but `no-such-python` failed"), "{message}");
    assert!(message.contains("run `pip install jax`, or set SHARDWRIGHT_PYTHON"), "{message}");
}

#[test]
fn a_plan_without_an_export_is_refused() {
    let message = check("llama3-8b --backend xla --cluster tpu-v5p:8 --parallel pp=2,fsdp=4");
    assert!(message.contains("the plan has no SPMD form"), "{message}");
}

#[test]
fn the_options_of_many_hosts_must_agree() {
    let messages = [
        "--backend xla --processes 2",
        "--backend xla --coordinator 127.0.0.1 --processes 2 --process 0",
        "--backend xla --coordinator 127.0.0.1:1 --processes 2 --process 2",
        "--backend xla --coordinator 127.0.0.1:1 --processes 2 --process 0",
        "--coordinator 127.0.0.1:1 --processes 2 --process 0",
    ]
    .map(|options| check(&format!("matmul.mlir {options}")).replace("status 2\nstderr:\n", ""));
    assert_snapshot!(messages.concat(), @r"
    error: a run on many hosts needs all of --coordinator, --processes and --process
    error: --coordinator 127.0.0.1 is not HOST:PORT
    error: --process 2 is not among --processes 2, which count from 0
    error: the plan has 1 device, which 2 processes cannot share equally; name the devices of all hosts with --cluster
    error: --coordinator applies only to --backend xla
    ");
}
