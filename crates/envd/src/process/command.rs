//! One command, from its start to the end of its output.

use std::cell::{Cell, OnceCell, RefCell};
use std::io;
use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};
use std::time::Duration;

use coppice_protocol::envd::connect::{Code, Error};
use coppice_protocol::envd::process::{Config, End, Input, Size};
use rustix::buffer::spare_capacity;
use rustix::process::{self, Pid, Signal, WaitStatus};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Mutex, Notify};
use tokio::time::Instant;

use super::backlog::{Backlog, CHUNK, Source};
use super::pace::Pace;
use super::spawn::{self, Ends, Spawned};
use super::{BACKLOG, Commands, Role};
use crate::server::link::Receipt;
use crate::server::rpc::until;

/// A command waits, for however long, while a subscriber is this far behind. One that has gone
/// stops counting when its connection closes.
const WINDOW: u64 = 128 << 10;
/// How long the pipes may stay open after the first process has exited, as in `docker exec`.
const LINGER: Duration = Duration::from_secs(2);
/// After so many large reads in a row the other output gets one, so that a flood cannot starve it.
const LONGEST_TURN: u32 = 64;

type Pipe = Rc<AsyncFd<OwnedFd>>;
/// The outputs that are still open: a terminal, or stdout and stderr.
pub type Outputs = [Option<(Source, Pipe)>; 2];

/// How far a subscriber has read.
pub type Cursor = Cell<u64>;

pub struct Command {
    pub pid: Pid,
    inner_pid: u32,
    pub role: Role,
    pub tag: Option<String>,
    /// Emptied when the command ends.
    pub config: RefCell<Config>,
    pub has_terminal: bool,
    pub started: Instant,
    pub backlog: RefCell<Backlog>,
    pub cursors: RefCell<Vec<Weak<Cursor>>>,
    /// Of the latest stream.
    pub receipt: RefCell<Option<Rc<Receipt>>>,
    /// Whether the latest stream broke while output was waiting for it.
    pub broke_behind: Cell<bool>,
    /// Set when the process is reaped.
    pub status: OnceCell<WaitStatus>,
    /// Set when the backlog holds the last of the output too.
    pub ended: OnceCell<Instant>,
    pub timed_out: Cell<bool>,
    /// Told of every change above.
    pub changed: Notify,
    killed: Cell<bool>,
    input: RefCell<Option<Pipe>>,
    /// Keeps concurrent inputs whole and in order.
    writing: Mutex<()>,
}

impl Command {
    pub fn new(
        Spawned { pid, inner_pid, ends, .. }: Spawned,
        role: Role,
        config: Config,
        tag: Option<String>,
    ) -> io::Result<(Rc<Self>, Outputs)> {
        let watch = |fd, interest| crate::poll::register(fd, interest).map(Rc::new);
        let has_terminal = matches!(ends, Ends::Terminal(_));
        let (input, outputs) = match ends {
            Ends::Terminal(master) => {
                let master = watch(master, Interest::READABLE | Interest::WRITABLE)?;
                (Some(master.clone()), [Some((Source::Pty, master)), None])
            }
            Ends::Pipes { stdin, stdout, stderr } => {
                let stdout = (Source::Stdout, watch(stdout, Interest::READABLE)?);
                let stderr = (Source::Stderr, watch(stderr, Interest::READABLE)?);
                let stdin = stdin.map(|fd| watch(fd, Interest::WRITABLE)).transpose()?;
                (stdin, [Some(stdout), Some(stderr)])
            }
        };
        let command = Self {
            pid,
            inner_pid,
            role,
            tag,
            config: config.into(),
            has_terminal,
            started: Instant::now(),
            backlog: RefCell::default(),
            cursors: RefCell::default(),
            receipt: RefCell::default(),
            broke_behind: Cell::default(),
            status: OnceCell::new(),
            ended: OnceCell::new(),
            timed_out: Cell::default(),
            changed: Notify::new(),
            killed: Cell::default(),
            input: input.into(),
            writing: Mutex::default(),
        };
        Ok((Rc::new(command), outputs))
    }

    /// Its PID as other commands see it.
    pub fn id(&self) -> u32 {
        self.inner_pid
    }

    /// Where envd's own remarks go.
    pub fn remarks(&self) -> Source {
        if self.has_terminal { Source::Pty } else { Source::Stderr }
    }

    /// Moves output to the backlog until the command ends, and then discards that of the children
    /// that it left behind.
    pub async fn run(
        self: Rc<Self>,
        all: Rc<Commands>,
        mut outputs: Outputs,
        deadline: Option<Instant>,
    ) {
        let mut buffer = Vec::with_capacity(CHUNK);
        let mut pace = Pace::new(self.has_terminal);
        let (mut linger, mut turn) = (None, Turn::default());
        loop {
            if self.status.get().is_some() {
                let now = Instant::now();
                let limit = deadline.map_or(now + LINGER, |deadline| deadline.min(now + LINGER));
                let is_open = outputs.iter().any(Option::is_some) && !self.has_terminal;
                if !is_open || self.killed.get() || *linger.get_or_insert(limit) <= now {
                    break;
                }
            }
            // A child such as the `tee` of `> >(tee log)` has only the linger in which to pass on
            // what the command wrote, so a slow subscriber must not hold it back as early.
            let is_held = self.is_held(if linger.is_some() { BACKLOG } else { WINDOW });
            tokio::select! {
                source = read(&mut outputs, &mut buffer, &mut turn), if !is_held => {
                    let Some(source) = source else { continue };
                    all.record(&self, source, &buffer);
                    pace.after_read(buffer.len()).await;
                }
                () = self.changed.notified() => {}
                () = until(linger) => {}
                // The time limit is for the first process. What it leaves behind may live on.
                () = until(deadline), if !self.killed.get() => if self.status.get().is_none() {
                    self.timed_out.set(true);
                    self.signal(Signal::KILL);
                }
            }
        }
        for (source, pipe) in outputs.iter().flatten() {
            // All that was written before the end, but not a flood from a child that is left. A
            // terminal counts only a part of what it holds, which is less than the window.
            let mut left = rustix::io::ioctl_fionread(pipe).unwrap_or(0).max(WINDOW);
            while left > 0 && read_now(pipe.get_ref(), &mut buffer).is_ok_and(|count| count > 0) {
                all.record(&self, *source, &buffer);
                left = left.saturating_sub(buffer.len() as u64);
            }
        }
        self.input.take();
        self.config.take();
        let _ = self.ended.set(Instant::now());
        all.retire(&self);
        self.changed.notify_waiters();
        if self.has_terminal {
            return;
        }
        // The children may outlive the time for which the backlog is kept.
        drop(self);
        // Closing the pipes would kill them at their next write.
        while outputs.iter().any(Option::is_some) {
            read(&mut outputs, &mut buffer, &mut turn).await;
            pace.after_read(buffer.len()).await;
        }
    }

    /// Hands all its output to `take`, for which it waits as for any subscriber.
    pub async fn read_all(&self, mut take: impl AsyncFnMut(Source, Vec<u8>)) {
        let cursor = Rc::new(Cursor::new(0));
        self.cursors.borrow_mut().push(Rc::downgrade(&cursor));
        loop {
            let start = cursor.get().max(self.backlog.borrow().start());
            let next =
                self.backlog.borrow().read(start).map(|(from, bytes)| (from, bytes.to_vec()));
            match next {
                Some((source, bytes)) => {
                    cursor.set(start + bytes.len() as u64);
                    self.changed.notify_waiters();
                    take(source, bytes).await;
                }
                None if self.ended.get().is_some() => return,
                None => self.changed.notified().await,
            }
        }
    }

    /// The position of the slowest subscriber, from which all must stay in the backlog.
    pub fn needed(&self) -> Option<u64> {
        self.cursors.borrow().iter().filter_map(Weak::upgrade).map(|cursor| cursor.get()).min()
    }

    fn is_held(&self, window: u64) -> bool {
        self.needed().is_some_and(|position| self.backlog.borrow().cost_from(position) > window)
    }

    /// Signals the process group.
    pub fn signal(&self, signal: Signal) {
        // The number of a reaped leader is given out again only when its group is empty.
        if self.status.get().is_none() || process::test_kill_process(self.pid).is_err() {
            let _ = process::kill_process_group(self.pid, signal);
        }
        if signal == Signal::KILL {
            self.killed.set(true);
            self.changed.notify_waiters();
        }
    }

    pub async fn wait(&self) {
        while self.ended.get().is_none() {
            self.changed.notified().await;
        }
    }

    /// The last event, once all output is in the backlog.
    pub fn end(&self) -> Option<End> {
        let status = self.ended.get().and(self.status.get())?;
        let (exit_code, text) = match (status.exit_status(), status.terminating_signal()) {
            (Some(code), _) => (code, format!("exit status {code}")),
            (None, signal) => (-1, End::describe_signal(signal.unwrap_or(0))),
        };
        let error = (exit_code != 0).then(|| text.clone());
        Some(End { exit_code, exited: exit_code >= 0, status: text, error })
    }

    /// Returns when the command has been given all of `input`.
    pub async fn write(&self, input: Input) -> Result<(), Error> {
        let failed =
            |why: &str| Error::new(Code::Internal, format!("process {}: {why}", self.id()));
        let bytes = match (input, self.has_terminal) {
            (Input::Stdin(bytes), false) | (Input::Pty(bytes), true) => bytes,
            (_, true) => return Err(failed("it has a terminal, and takes only pty input")),
            (_, false) => return Err(failed("it has no terminal")),
        };
        let pipe = self.input.borrow().clone();
        let pipe = pipe.ok_or_else(|| failed("stdin is closed, or was not asked for"))?;
        let write = async {
            let _turn = self.writing.lock().await;
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                let mut ready = pipe.writable().await?;
                let closed = ready.ready().is_write_closed();
                match ready.try_io(|pipe| Ok(rustix::io::write(pipe, rest)?)) {
                    Ok(written) => rest = &rest[written?..],
                    // A hung-up terminal stays ready for ever.
                    Err(_) if closed => return Err(io::ErrorKind::BrokenPipe.into()),
                    Err(_) => {}
                }
            }
            io::Result::Ok(())
        };
        tokio::select! {
            biased;
            result = write => result.map_err(|error| failed(&format!("cannot write: {error}"))),
            () = self.wait() => Err(failed("it ended before it read its input")),
        }
    }

    /// Writes that have begun still finish.
    pub fn close_stdin(&self) -> Result<(), Error> {
        if self.has_terminal {
            return Err(Error::new(
                Code::Internal,
                "a terminal has no stdin to close: send Ctrl-D",
            ));
        }
        self.input.take();
        Ok(())
    }

    pub fn resize(&self, size: Size) -> Result<(), Error> {
        let terminal = self.input.borrow().clone().filter(|_| self.has_terminal);
        let terminal = terminal.ok_or_else(|| io::Error::other("the process has none"));
        terminal.and_then(|terminal| spawn::resize(terminal.get_ref(), size)).map_err(|error| {
            Error::new(Code::Internal, format!("cannot resize the terminal: {error}"))
        })
    }
}

/// The output that was read last, and how often in a row.
type Turn = (usize, u32);

/// Fills `buffer` from either output, or closes one that has ended and returns `None`.
///
/// Two pipes keep no common order, yet graders look for a test's stdout between markers on stderr. So
/// what is likeliest to be older goes first: the rest of the output that was being read, or else
/// stdout, which a program flushes just before its shell writes the next marker.
async fn read(outputs: &mut Outputs, buffer: &mut Vec<u8>, turn: &mut Turn) -> Option<Source> {
    async fn ready(output: &Option<(Source, Pipe)>) -> bool {
        let Some((_, pipe)) = output else { return std::future::pending().await };
        pipe.readable().await.is_ok_and(|guard| !guard.ready().is_read_closed())
    }
    let mut first = if turn.1 < LONGEST_TURN { turn.0 } else { 1 - turn.0 };
    loop {
        let (index, open) = tokio::select! {
            biased;
            open = ready(&outputs[first]) => (first, open),
            open = ready(&outputs[1 - first]) => (1 - first, open),
        };
        let (source, pipe) = outputs[index].as_ref()?;
        match pipe.try_io(Interest::READABLE, |pipe| read_now(pipe, buffer)) {
            Ok(1..) => {
                let is_flood = index == turn.0 && buffer.len() >= CHUNK / 2;
                *turn = (index, if is_flood { turn.1 % LONGEST_TURN + 1 } else { 0 });
                return Some(*source);
            }
            Err(error) if open && error.kind() == io::ErrorKind::WouldBlock => first = 0,
            // A terminal reports its end as an error.
            _ => return outputs[index].take().and(None),
        }
    }
}

fn read_now(pipe: &OwnedFd, buffer: &mut Vec<u8>) -> io::Result<usize> {
    buffer.clear();
    Ok(rustix::io::read(pipe, spare_capacity(buffer))?)
}
