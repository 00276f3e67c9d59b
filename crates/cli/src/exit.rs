//! Exit statuses, and how errors are shown.

use std::io::Write;
use std::process::ExitCode;

use coppice_protocol::envd::process::End;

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

/// The status that a shell would give.
pub fn of_command(end: &End) -> u8 {
    match end.status.strip_prefix("signal: ").and_then(signal_number) {
        Some(signal) => by_signal(signal),
        None => u8::try_from(end.exit_code).unwrap_or(u8::MAX),
    }
}

/// envd describes a signal as the C library does, but for case, or else gives its number.
fn signal_number(description: &str) -> Option<i32> {
    let describes = |&signal: &i32| {
        // SAFETY: for a standard signal, `strsignal` returns a constant C string.
        let text = unsafe { std::ffi::CStr::from_ptr(libc::strsignal(signal)) };
        text.to_bytes().eq_ignore_ascii_case(description.as_bytes())
    };
    (1..32).find(describes).or_else(|| description.rsplit(' ').next()?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_keeps_its_lines_and_cannot_steer_the_terminal() {
        assert_eq!(format_error(&anyhow::anyhow!("a\x1b[2J\nb")), "error: a?[2J\nb\n");
    }

    #[test]
    fn statuses_are_those_of_a_shell() {
        for (exit_code, status, expected) in [
            (3, "exit status 3", 3),
            (-1, "signal: interrupt", 130),
            (-1, "signal: killed", 137),
            (-1, "signal: segmentation fault", 139),
            (-1, "signal: signal 40", 168),
            (-1, "", 255),
        ] {
            let end = End { exit_code, status: status.into(), ..End::default() };
            assert_eq!(of_command(&end), expected, "{status}");
        }
    }
}
