//! The daemon: a worker that serves, and a keeper that only stays alive.
//!
//! ```text
//! launcher --starts--> worker <--each restarts the other--> keeper
//! ```
//!
//! A guest dies on its next page fault if the FUSE connection closes, so both processes hold it,
//! along with the folder's lock and the listening socket. The worker keeps nothing in memory alone
//! that a guest needs: it starts by reading the records of what is attached, every time.
//!
//! The launcher is the process that a client runs. If it gets the lock, no connection has survived,
//! so it clears away whatever an earlier daemon left before it mounts.

mod cache;
mod control;
pub(crate) mod fetch;
mod peer;
mod records;
mod service;
mod space;
pub(crate) mod volume;
mod waits;

use std::{
    fmt,
    fs::{self, File, Permissions, TryLockError},
    io::{self, Write},
    os::unix::{fs::PermissionsExt, net::UnixListener},
    path::PathBuf,
    process,
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::peer::{Kept, Link, Role};
use crate::{Result, error::Context, fuse, layout};

/// The log starts afresh at a launch once it is this long.
const LOG_LIMIT: u64 = 1 << 20;

#[derive(Clone, Debug, clap::Args)]
pub struct DaemonArgs {
    /// The daemon's own folder
    #[arg(long)]
    dir: PathBuf,
    /// The folder of sealed layers
    #[arg(long)]
    layers: PathBuf,
    /// Set when one of the daemon's processes starts the other
    #[arg(long, hide = true)]
    role: Option<Role>,
}

/// Runs `<program> blockd`. Started by a client, it returns once the daemon is listening.
pub fn run(args: DaemonArgs) -> Result<()> {
    let Some(role) = args.role else { return launch(args) };
    daemonise();
    let (link, kept) = Link::inherit().cannot("take over from the daemon's other process")?;
    match role {
        Role::Keeper => peer::keep(&args, link, &kept),
        Role::Worker => control::serve(args, link, kept),
    }
}

fn launch(mut args: DaemonArgs) -> Result<()> {
    for path in [&mut args.dir, &mut args.layers] {
        *path = (fs::create_dir_all(&*path).and_then(|()| path.canonicalize()))
            .cannot(format_args!("create {}", path.display()))?;
    }
    let Some(lock) = claim(&args).cannot(format_args!("prepare {}", args.dir.display()))? else {
        return Ok(());
    };
    let listener = layout::short_path(&args.dir, layout::SOCKET)
        .and_then(|(_folder, path)| UnixListener::bind(path))
        .cannot(format_args!("listen in {}", args.dir.display()))?;
    let mount = args.dir.join(layout::MOUNT);
    let fuse = fuse::mount(&mount).cannot(format_args!("mount FUSE on {}", mount.display()))?;
    // The worker takes the launcher's exit for the death of its keeper, and starts one.
    let started = Link::spawn(&args, Role::Worker, &Kept { lock, listener, fuse });
    started.map(drop).inspect_err(|_| fuse::unmount(&mount)).cannot("start the daemon's worker")
}

/// Locks the folder and empties it, unless a daemon is running there.
fn claim(args: &DaemonArgs) -> io::Result<Option<File>> {
    let path = |name| args.dir.join(name);
    fs::set_permissions(&args.dir, Permissions::from_mode(0o700))?;
    let lock = File::create(path(layout::LOCK))?;
    match lock.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => return Ok(None),
        Err(TryLockError::Error(error)) => return Err(error),
    }
    fuse::unmount(&path(layout::MOUNT));
    for folder in [layout::MOUNT, layout::RECORDS, layout::WRITABLE] {
        unless_missing(fs::remove_dir_all(path(folder)))?;
        fs::create_dir(path(folder))?;
    }
    unless_missing(fs::remove_file(path(layout::SOCKET)))?;
    if fs::metadata(path(layout::LOG)).is_ok_and(|log| log.len() > LOG_LIMIT) {
        fs::remove_file(path(layout::LOG))?;
    }
    Ok(Some(lock))
}

/// Makes this process fit to outlive its parent. The daemon works without any one of these.
fn daemonise() {
    let _ = rustix::process::setsid();
    let _ = fs::write("/proc/self/oom_score_adj", "-1000");
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    // A thread that died alone would leave its guest waiting. A dead worker is replaced.
    std::panic::set_hook(Box::new(|panic| {
        log(format_args!("{panic}"));
        process::abort();
    }));
}

fn unless_missing(result: io::Result<()>) -> io::Result<()> {
    result
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Adds a line to the log, if the disk has room for it.
pub(crate) fn log(message: fmt::Arguments<'_>) {
    let line = format!("{:.3} [{}] {message}\n", jiff::Timestamp::now(), process::id());
    let _ = io::stderr().write_all(line.as_bytes());
}
