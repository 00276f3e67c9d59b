//! `envd docker-init PROGRAM...`: PID 1 for a container that asks for an init. It passes signals on
//! to the program, reaps orphans, and exits as the program does.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use rustix::process::{WaitOptions, wait};

pub const WORD: &str = "docker-init";

pub fn run(mut args: impl Iterator<Item = OsString>) -> ExitCode {
    // The `sudo` of builds is a set-user-ID copy of this program.
    if rustix::process::getuid() != rustix::process::geteuid() {
        return ExitCode::FAILURE;
    }
    let program = args.next().unwrap_or_default();
    supervise(Command::new(&program).args(args)).unwrap_or_else(|error| {
        eprintln!("{WORD}: cannot run {}: {error}", program.display());
        ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 })
    })
}

fn supervise(command: &mut Command) -> io::Result<ExitCode> {
    // SAFETY: the calls use the set only while they run. The closure makes one system call.
    let all = unsafe {
        let mut all = std::mem::zeroed();
        libc::sigfillset(&raw mut all);
        libc::sigprocmask(libc::SIG_BLOCK, &raw const all, std::ptr::null_mut());
        command.pre_exec(|| {
            libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut());
            Ok(())
        });
        all
    };
    let child = command.spawn()?.id().cast_signed();
    loop {
        // SAFETY: the call only reads the set.
        match unsafe { libc::sigwaitinfo(&raw const all, std::ptr::null_mut()) } {
            -1 | libc::SIGCHLD => {}
            // SAFETY: this only sends a signal.
            signal => _ = unsafe { libc::kill(child, signal) },
        }
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if pid.as_raw_pid() == child {
                let code = status.exit_status().or(status.terminating_signal().map(|it| 128 + it));
                return Ok(code.and_then(|it| u8::try_from(it).ok()).unwrap_or(1).into());
            }
        }
    }
}
