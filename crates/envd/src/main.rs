//! The init and daemon of a guest. `docs/guest.md` says what it offers.
//!
//! One process does both jobs, and one thread does all but file I/O. As PID 1 it can be killed
//! neither by a signal nor for want of memory. It sets no timer while no command runs and no client waits, so an
//! idle guest never wakes for it.
//!
//! Its root is the image, but its working directory stays in the initramfs, which commands do not
//! see. So an absolute path means what it means to a command, whereas a relative one, such as
//! `proc/meminfo` or `dev/null`, leads to a mount or device of envd's own, which the guest's root
//! cannot unmount, cover or delete.

mod accounts;
mod boot;
mod container;
mod copy_tool;
mod diff;
mod drives;
mod files;
mod identity;
mod init_tool;
mod journal;
mod metrics;
mod names;
mod openssl;
mod poll;
mod process;
mod reclaim;
mod server;
mod sudo;
mod swap;
mod sync;
mod trust;

use std::io::{self, Write};
use std::process::ExitCode;

use coppice_protocol::error_chain;

/// A step that failed, and why.
#[derive(Debug, thiserror::Error)]
#[error("cannot {step}")]
struct Error {
    step: String,
    source: io::Error,
}

type Result<T, E = Error> = std::result::Result<T, E>;

trait Step<T> {
    /// Names the step, in words that follow "cannot".
    fn step(self, step: impl ToString) -> Result<T>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, step: impl ToString) -> Result<T> {
        self.map_err(|error| Error { step: step.to_string(), source: error.into() })
    }
}

/// Reports on the console a failure that the guest can live with.
fn warn(result: Result<()>) {
    if let Err(error) = result {
        let _ = writeln!(io::stderr(), "envd: warning: {}", error_chain(&error));
    }
}

fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|word| word == init_tool::WORD) {
        return init_tool::run(std::env::args_os().skip(2));
    }
    if !rustix::process::getpid().is_init() {
        let mut args = std::env::args_os();
        if args.next().is_some_and(|name| std::path::Path::new(&name).ends_with("sudo")) {
            let Err(error) = sudo::run(args);
            eprintln!("sudo: {error}");
        } else if args.next().is_some_and(|word| word == "copy") {
            let Err(error) = copy_tool::run(args) else { return ExitCode::SUCCESS };
            eprintln!("{error}");
        } else {
            eprintln!("envd: this is the init of a guest, and runs only as PID 1");
        }
        return ExitCode::FAILURE;
    }
    let Err(error) = run();
    eprintln!("envd: fatal: {}", error_chain(&error));
    let _ = rustix::termios::tcdrain(io::stderr());
    // A restart ends a microVM as a panic would, without burying that line under a trace.
    let _ = rustix::system::reboot(rustix::system::RebootCommand::Restart);
    ExitCode::FAILURE
}

fn run() -> Result<std::convert::Infallible> {
    let guest = boot::boot()?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .on_thread_start(|| warn(boot::reserve::prefer_this_thread()))
        .build()
        .step("start the runtime")?;
    tokio::task::LocalSet::new().block_on(&runtime, server::serve(guest))
}
