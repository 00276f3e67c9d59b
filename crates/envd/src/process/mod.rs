//! Commands: the table of those that run or lately ended, and the reaping of all processes.

mod backlog;
mod command;
mod pace;
mod service;
mod spawn;
mod start;
mod subscriber;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use coppice_protocol::container::Main;
use coppice_protocol::control::Event;
use coppice_protocol::envd::connect::{Code, Error};
use coppice_protocol::envd::process::Selector;
use rustix::process::{WaitOptions, wait};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub use self::backlog::Source;
pub use self::command::Command;
use crate::journal::Journal;

/// The output kept of one command.
const BACKLOG: u64 = 1 << 20;
/// The output kept of all commands, beyond what subscribers are about to read.
const ALL_BACKLOGS: u64 = 8 << 20;
/// How long an ended command is remembered, and how many are.
const RETENTION: Duration = Duration::from_secs(600);
const MAX_ENDED: usize = 10_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// A client's.
    Command,
    Main,
    /// A health check, which no record or listing shows.
    Probe,
}

/// What commands share with a main process, while there is one.
pub struct Enclosure {
    pub main: Rc<Main>,
    /// Its PID namespace.
    pub namespace: File,
    pub is_frozen: bool,
}

pub struct Commands {
    pub enclosure: RefCell<Option<Enclosure>>,
    /// See [`coppice_protocol::control::Init::building`].
    pub building: Cell<bool>,
    cgroup: Option<File>,
    journal: Rc<Journal>,
    /// By the PID that envd sees.
    live: RefCell<BTreeMap<u32, Rc<Command>>>,
    /// Oldest first.
    ended: RefCell<VecDeque<Rc<Command>>>,
    /// The cost of all backlogs.
    kept: Cell<u64>,
}

impl Commands {
    /// Must be called while the process has one thread, for later ones to inherit its signal mask.
    pub fn new(cgroup: Option<File>, journal: Rc<Journal>) -> io::Result<Rc<Self>> {
        let signals = crate::poll::register(child_signals()?, Interest::READABLE)?;
        let (enclosure, building, live, ended, kept) = Default::default();
        let commands = Rc::new(Self { enclosure, building, cgroup, journal, live, ended, kept });
        tokio::task::spawn_local(commands.clone().reap(signals));
        Ok(commands)
    }

    async fn reap(self: Rc<Self>, signals: AsyncFd<OwnedFd>) {
        while let Ok(mut ready) = signals.readable().await {
            // At most one SIGCHLD is pending at a time.
            let _ = rustix::io::read(&signals, &mut [0; size_of::<libc::signalfd_siginfo>()]);
            ready.clear_ready();
            while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                if let Some(command) = self.live.borrow().get(&pid.as_raw_pid().unsigned_abs()) {
                    let _ = command.status.set(status);
                    if self.building.get() {
                        // SAFETY: this only sends a signal, to every process but envd.
                        unsafe { libc::kill(-1, libc::SIGKILL) };
                    }
                    command.changed.notify_waiters();
                }
            }
        }
    }

    fn running(&self, selector: &Selector) -> Result<Rc<Command>, Error> {
        let live = self.live.borrow();
        let found = live.values().find(|command| selects(selector, command));
        found.cloned().ok_or_else(|| {
            let message = match selector {
                Selector::Pid(pid) => format!("process with pid {pid} not found"),
                Selector::Tag(tag) => format!("process with tag {tag} not found"),
            };
            Error::new(Code::NotFound, message)
        })
    }

    fn running_or_ended(&self, selector: &Selector) -> Result<Rc<Command>, Error> {
        self.forget_old();
        self.running(selector).or_else(|error| {
            let ended = self.ended.borrow();
            ended.iter().rfind(|command| selects(selector, command)).cloned().ok_or(error)
        })
    }

    /// Adds output to a backlog, within the bounds.
    fn record(&self, command: &Command, source: Source, bytes: &[u8]) {
        let before = command.backlog.borrow().cost();
        command.backlog.borrow_mut().push(source, bytes);
        self.kept.update(|kept| kept + command.backlog.borrow().cost() - before);
        self.trim(command, BACKLOG);
        if self.kept.get() > ALL_BACKLOGS {
            // Making room for more than this write keeps the search rare.
            let (ended, live) = (self.ended.borrow(), self.live.borrow());
            for other in ended.iter().chain(live.values()) {
                let Some(excess) = self.kept.get().checked_sub(ALL_BACKLOGS - BACKLOG) else {
                    break;
                };
                let limit = other.backlog.borrow().cost().saturating_sub(excess);
                self.trim(other, limit);
            }
        }
        command.changed.notify_waiters();
    }

    fn trim(&self, command: &Command, limit: u64) {
        let before = command.backlog.borrow().cost();
        if before > limit {
            let needed = command.needed().unwrap_or(u64::MAX);
            command.backlog.borrow_mut().trim(limit, needed);
            self.kept.update(|kept| kept + command.backlog.borrow().cost() - before);
        }
    }

    fn retire(&self, command: &Rc<Command>) {
        self.journal.check_disk();
        if let Some(end) = command.end().filter(|_| command.role != Role::Probe) {
            let millis = command.started.elapsed().as_millis().try_into().unwrap_or(u64::MAX);
            let (pid, code, late) = (command.id(), end.exit_code, command.timed_out.get());
            self.journal.note(&Event::Ended { pid, code, status: end.status, millis, late });
        }
        // By identity: if its pipes outlasted it, its PID may be another command's by now.
        self.live.borrow_mut().retain(|_, other| !Rc::ptr_eq(other, command));
        match command.role {
            Role::Probe => self.kept.update(|kept| kept - command.backlog.borrow().cost()),
            _ => self.ended.borrow_mut().push_back(command.clone()),
        }
        self.forget_old();
    }

    /// Runs when there is work anyway, since a timer would wake an idle guest.
    fn forget_old(&self) {
        let mut ended = self.ended.borrow_mut();
        while let Some(oldest) = ended.front()
            && (ended.len() > MAX_ENDED
                || oldest.ended.get().is_some_and(|at| at.elapsed() > RETENTION))
        {
            self.kept.update(|kept| kept - oldest.backlog.borrow().cost());
            ended.pop_front();
        }
    }
}

fn selects(selector: &Selector, command: &Command) -> bool {
    match selector {
        Selector::Pid(pid) => command.id() == *pid,
        Selector::Tag(tag) => command.tag.as_ref() == Some(tag),
    }
}

/// Turns SIGCHLD into a descriptor.
fn child_signals() -> io::Result<OwnedFd> {
    // SAFETY: a zeroed set is an empty one, and the calls use it only while they run. A descriptor
    // that `signalfd` returns has no other owner.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigaddset(&raw mut set, libc::SIGCHLD);
        libc::sigprocmask(libc::SIG_BLOCK, &raw const set, std::ptr::null_mut());
        match libc::signalfd(-1, &raw const set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
            -1 => Err(io::Error::last_os_error()),
            fd => Ok(OwnedFd::from_raw_fd(fd)),
        }
    }
}
