//! A performance test that needs no hardware. Copy it into your crate's `tests/`.

use shardwright::{Budget, Error, Options, Program, Strategy, Verdict, plan};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples");

fn verdict() -> Result<Verdict, Error> {
    let program = Program::open(format!("{FOLDER}/qwen3_train.mlir.gz"))?;
    let options = Options { cluster: Some("tpu-v5e:8".into()), strategy: Some(Strategy::Propagate), ..<_>::default() };
    Ok(Budget::open(format!("{FOLDER}/budget/budget.toml"))?.check(&plan(&program, &options)?))
}

#[test]
fn the_step_keeps_to_its_budget() -> Result<(), Error> {
    let verdict = verdict()?;
    assert!(verdict.holds, "{verdict}");
    Ok(())
}

#[expect(clippy::print_stdout, reason = "an example shows its result")]
fn main() -> Result<(), Error> {
    print!("{}", verdict()?);
    Ok(())
}
