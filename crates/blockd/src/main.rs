//! The block daemon without the rest of `coppice`, for this crate's tests.

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
enum Command {
    /// Start the block daemon
    Blockd(coppice_blockd::DaemonArgs),
}

fn main() -> ExitCode {
    let Command::Blockd(args) = Command::parse();
    match coppice_blockd::run(args) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{}", coppice_protocol::error_chain(&error));
            ExitCode::FAILURE
        }
    }
}
