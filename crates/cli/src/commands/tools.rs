//! Runs the standard programs that `upload` and `download` need in the guest.

use anyhow::{Result, bail, ensure};
use coppice_client::{Command, Process, ProcessEvent};

const MAX_STDERR: usize = 4096;

/// Uses the guest tools' BusyBox if the image lacks the program.
pub fn tool(words: &[&str]) -> Command {
    let script = r#"PATH=$PATH:/.coppice/bin; umask 0; exec "$@""#;
    Command::new("/bin/bash", ["-c", script, "coppice"].iter().chain(words).copied())
}

/// Waits for a tool, and makes its complaints the error if it fails.
pub async fn finish(
    mut process: Process,
    mut output: impl FnMut(&[u8]) -> std::io::Result<()>,
) -> Result<()> {
    let mut stderr = Vec::new();
    loop {
        match process.next().await? {
            ProcessEvent::Stdout(bytes) => output(&bytes)?,
            ProcessEvent::Stderr(bytes) => {
                stderr.extend(bytes);
                stderr.truncate(MAX_STDERR);
            }
            ProcessEvent::End(end) if end.exited && end.exit_code == 0 => return Ok(()),
            ProcessEvent::End(end) => {
                ensure!(!stderr.is_empty(), "{}", end.status);
                bail!("{}", String::from_utf8_lossy(&stderr).trim());
            }
        }
    }
}
