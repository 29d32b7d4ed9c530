//! The `shardwright` command.

#[global_allocator]
static ALLOCATOR: shardwright::cli::Allocator = shardwright::cli::Allocator;

fn main() -> std::process::ExitCode {
    shardwright::cli::main(std::env::args_os()).into()
}
