//! Exit statuses, and how errors are shown.

use std::io::Write;
use std::process::ExitCode;

use crate::output::sanitise;

/// `--timeout` ended the command.
pub const TIMED_OUT: u8 = 124;
/// A failure of our own, where the other statuses belong to the user's command.
pub const OWN_FAILURE: u8 = 125;

/// Ends the program without a message, with the status of death by this signal.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("stopped by signal {0}")]
pub struct Stopped(pub i32);

pub fn report(error: &anyhow::Error, status: u8) -> ExitCode {
    if let Some(&Stopped(signal)) = error.downcast_ref() {
        return by_signal(signal).into();
    }
    print_error(error);
    status.into()
}

pub fn print_error(error: &anyhow::Error) {
    let _ = std::io::stderr().write_all(format_error(error).as_bytes());
}

/// An error may quote a guest.
fn format_error(error: &anyhow::Error) -> String {
    format!("error: {error:#}").lines().map(|line| sanitise(line) + "\n").collect()
}

pub fn by_signal(signal: i32) -> u8 {
    u8::try_from(signal.saturating_add(128)).unwrap_or(u8::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_keeps_its_lines_and_cannot_steer_the_terminal() {
        assert_eq!(format_error(&anyhow::anyhow!("a\x1b[2J\nb")), "error: a?[2J\nb\n");
    }
}
