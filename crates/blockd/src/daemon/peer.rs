//! The link between worker and keeper, and the keeper's whole life.
//!
//! The link is a socket pair. It first carries the descriptors that must never close. After that
//! the worker sends 8-byte messages, and the end of the stream tells either side that every thread
//! of the other is gone.

use std::{
    env,
    fs::File,
    io::{self, IoSlice, IoSliceMut, Read, Write},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{
            net::{UnixListener, UnixStream},
            process::{CommandExt, ExitStatusExt},
        },
    },
    process::{Child, Command, ExitStatus, Stdio},
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use super::{DaemonArgs, log};
use crate::{Error, Result, error::Context, fuse, layout, protocol::Key};

/// The message that tells the keeper to exit. Any other is the key of a FUSE file that is gone.
const QUIT: u64 = 0;
/// After this many workers in a row have failed by themselves within `STARTUP_WINDOW`, guests are better
/// off with errors than with waiting.
const EARLY_FAILURES: u32 = 5;
const STARTUP_WINDOW: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Role {
    Worker,
    Keeper,
}

/// What stays open for as long as one of the two processes lives.
pub struct Kept {
    pub lock: File,
    pub listener: UnixListener,
    pub fuse: File,
}

pub struct Link {
    stream: UnixStream,
    /// The other process, if this one started it.
    child: Option<Child>,
}

impl Link {
    pub fn spawn(args: &DaemonArgs, role: Role, kept: &Kept) -> io::Result<Self> {
        let (stream, theirs) = UnixStream::pair()?;
        let descriptors = [kept.lock.as_fd(), kept.listener.as_fd(), kept.fuse.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        rights.push(SendAncillaryMessage::ScmRights(&descriptors));
        sendmsg(&stream, &[IoSlice::new(&[0])], &mut rights, SendFlags::empty())?;

        let log = File::options().create(true).append(true).open(args.dir.join(layout::LOG));
        let role = match role {
            Role::Worker => "worker",
            Role::Keeper => "keeper",
        };
        // This very program, even if an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0(env::args_os().next().unwrap_or_default()).args(["blockd", "--role", role]);
        command.arg("--dir").arg(&args.dir).arg("--layers").arg(&args.layers).current_dir("/");
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        command.stderr(log.map_or_else(|_| Stdio::null(), Stdio::from));
        Ok(Self { stream, child: Some(command.spawn()?) })
    }

    /// The other end of [`spawn`](Self::spawn).
    pub fn inherit() -> io::Result<(Self, Kept)> {
        let stream = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut rights = RecvAncillaryBuffer::new(&mut space);
        recvmsg(&stream, &mut [IoSliceMut::new(&mut [0])], &mut rights, RecvFlags::CMSG_CLOEXEC)?;
        let received: Vec<_> = match rights.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(descriptors)) => descriptors.collect(),
            _ => Vec::new(),
        };
        let [lock, listener, fuse] = received.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
        let kept = Kept { lock: lock.into(), listener: listener.into(), fuse: fuse.into() };
        Ok((Self { stream, child: None }, kept))
    }

    /// Starts the other process again. Being short of memory or processes is worth waiting out.
    fn respawn(args: &DaemonArgs, role: Role, kept: &Kept) -> Self {
        loop {
            match Self::spawn(args, role, kept) {
                Ok(link) => return link,
                Err(error) => log(format_args!("cannot start the {role:?}: {error}")),
            }
            thread::sleep(RETRY_PAUSE);
        }
    }

    /// The next message, or `None` when the other process is dead.
    fn receive(&mut self) -> Option<u64> {
        let mut message = [0; 8];
        self.stream.read_exact(&mut message).ok().map(|()| u64::from_ne_bytes(message))
    }

    /// Reaps the other process. Gives its status if it ended by itself.
    fn failure(self) -> Option<ExitStatus> {
        let status = self.child?.wait().ok()?;
        (!matches!(status.signal(), Some(libc::SIGKILL | libc::SIGTERM))).then_some(status)
    }
}

/// Restarts the worker until it says to quit.
pub fn keep(args: &DaemonArgs, mut link: Link, kept: &Kept) -> Result<()> {
    // Evicting a file waits for lookups in flight, and cannot be interrupted. A worker killed at
    // that moment would wait for itself for ever, so a thread of the keeper does it.
    let (gone, to_evict) = mpsc::channel();
    let device = kept.fuse.try_clone().cannot("copy the FUSE descriptor")?;
    let evict = move || to_evict.iter().for_each(|key| fuse::evict(&device, key));
    thread::Builder::new().spawn(evict).cannot("start a thread")?;

    let mut failures = 0;
    loop {
        let started = Instant::now();
        while let Some(message) = link.receive() {
            if message == QUIT || gone.send(Key(message)).is_err() {
                return Ok(());
            }
        }
        match link.failure().filter(|_| started.elapsed() < STARTUP_WINDOW) {
            Some(status) if failures + 1 == EARLY_FAILURES => {
                return Err(Error::Start(format!("its worker keeps failing ({status})")));
            }
            Some(_) => failures += 1,
            None => failures = 0,
        }
        thread::sleep(RETRY_PAUSE * failures);
        log(format_args!("the worker died; starting another"));
        link = Link::respawn(args, Role::Worker, kept);
    }
}

/// The worker's hold on its keeper, whom it restarts.
pub struct Keeper {
    state: Mutex<Watch>,
    gone: Condvar,
}

struct Watch {
    /// `None` once the keeper has quit.
    stream: Option<UnixStream>,
    unsent: Vec<u8>,
    quitting: bool,
}

impl Keeper {
    pub fn watch(args: DaemonArgs, mut link: Link, kept: Arc<Kept>) -> io::Result<Arc<Self>> {
        let state = Mutex::new(Watch {
            stream: Some(link.stream.try_clone()?),
            unsent: Vec::new(),
            quitting: false,
        });
        let keeper = Arc::new(Self { state, gone: Condvar::new() });
        let watched = keeper.clone();
        thread::Builder::new().name("keeper".into()).spawn(move || {
            loop {
                while link.receive().is_some() {}
                if let Some(status) = link.failure().filter(|status| !status.success()) {
                    log(format_args!("the keeper failed ({status})"));
                    thread::sleep(RETRY_PAUSE);
                }
                let mut state = watched.state.lock();
                if state.quitting {
                    state.stream = None;
                    watched.gone.notify_all();
                    return;
                }
                link = Link::respawn(&args, Role::Keeper, &kept);
                state.stream = link.stream.try_clone().ok();
                state.send(&[]);
            }
        })?;
        Ok(keeper)
    }

    /// Has the kernel drop a file's name and cached pages. Failing that, they age out.
    pub fn evict(&self, file: Key) {
        self.state.lock().send(&[file.0]);
    }

    /// Ends the keeper and waits for it.
    pub fn quit(&self) {
        let mut state = self.state.lock();
        state.quitting = true;
        state.send(&[QUIT]);
        self.gone.wait_while(&mut state, |state| state.stream.is_some());
    }
}

impl Watch {
    /// Sends `messages`, after any that found no keeper alive.
    fn send(&mut self, messages: &[u64]) {
        self.unsent.extend(messages.iter().flat_map(|message| message.to_ne_bytes()));
        if self.stream.as_mut().is_some_and(|stream| stream.write_all(&self.unsent).is_ok()) {
            self.unsent.clear();
        }
    }
}
