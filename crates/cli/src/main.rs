//! The `coppice` command: a node (`node`), and its client (`commands`).

mod commands;
mod exit;
#[cfg(target_os = "linux")]
mod node;
mod output;
mod pipe;
mod progress;
mod session;
mod signals;
mod target;
mod terminal;
mod values;
mod variables;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};

pub const DEFAULT_DATA_DIR: &str = "/var/lib/coppice";

/// Sandboxes for agents: microVMs that start from a snapshot, pause and fork
#[derive(Parser)]
#[command(name = "coppice", version)]
#[allow(clippy::large_enum_variant, reason = "there is only ever one")]
enum Cli {
    #[cfg(target_os = "linux")]
    #[command(flatten)]
    Node(node::Command),
    #[command(flatten)]
    Client(commands::Command),
}

fn main() -> ExitCode {
    // Parse again only if a file of settings is named: flags such as --env-file may read a pipe.
    let matches = Cli::command().get_matches();
    #[cfg(target_os = "linux")]
    let matches = match node::with_file_defaults(Cli::command, &matches) {
        Ok(merged) => merged.map_or(matches, clap::Command::get_matches),
        Err(error) => return exit::report(&error, 1),
    };
    match Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()) {
        #[cfg(target_os = "linux")]
        Cli::Node(command) => node::run(command).unwrap_or_else(|error| exit::report(&error, 1)),
        Cli::Client(command) => {
            let failure = command.failure_status();
            commands::run(command).unwrap_or_else(|error| exit::report(&error, failure))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_consistent_flags() {
        // clap checks this itself only in debug builds.
        fn check(command: &clap::Command) {
            let mut flags: Vec<_> = command.get_arguments().filter_map(|a| a.get_long()).collect();
            flags.sort_unstable();
            assert!(flags.windows(2).all(|pair| pair[0] != pair[1]), "{flags:?}");
            command.get_subcommands().for_each(check);
        }
        check(&Cli::command());
    }
}
