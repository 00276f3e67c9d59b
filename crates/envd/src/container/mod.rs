//! The main process: its starts, its ends and what is reported of it.

mod health;
pub mod keep_alive;
mod log;
mod mounts;
mod routes;
mod stats;

use std::cell::{Cell, OnceCell, RefCell};
use std::fs::{self, File};
use std::rc::Rc;
use std::time::Duration;

use coppice_protocol::container::{Health, HealthState, Main, Phase, Restart, Status, Stop};
use coppice_protocol::control::{self, Event};
use jiff::Timestamp;
use rustix::process::{Signal, kill_process};
use tokio::sync::Notify;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use self::log::Log;
use self::mounts::Mounts;
use crate::boot::reserve::CGROUP;
use crate::identity::Identity;
use crate::journal::Journal;
use crate::process::{Command, Commands};
use crate::server::http::Failure;
use crate::{init_tool, reclaim};

/// The first and the longest pause before a restart, and how long a run resets it, as in Docker.
const BACKOFF: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(60)];
const STEADY: Duration = Duration::from_secs(10);
const SYS_ADMIN: u64 = 1 << 21;
/// Until its `exec`, a new process is still envd.
const ENVD: &str = "/proc/self/exe";

/// What a client has asked to follow the end of the present run.
#[derive(Clone, Copy, PartialEq)]
enum Next {
    Stop,
    Restart,
}

/// As of the latest identity.
struct Setup {
    main: Rc<Main>,
    identity: Rc<Identity>,
    /// Empty for the default user.
    user: &'static str,
    lacks_volumes: bool,
}

/// One run of the main process. Dropping it takes its mounts away.
struct Run {
    command: Rc<Command>,
    setup: Rc<Setup>,
    oom_kills: u64,
    _mounts: Mounts,
}

pub struct Container {
    commands: Rc<Commands>,
    journal: Rc<Journal>,
    setup: RefCell<Option<Rc<Setup>>>,
    /// In the folder of the root disk that no program sees.
    log: OnceCell<Rc<Log>>,
    status: RefCell<Status>,
    running: RefCell<Option<Rc<Command>>>,
    next: Cell<Option<Next>>,
    /// It has run since the boot.
    has_run: Cell<bool>,
    /// Told of every change to the status, to `next` and to the wall clock.
    changed: Notify,
}

impl Container {
    pub fn new(commands: Rc<Commands>, journal: Rc<Journal>) -> Rc<Self> {
        let (setup, log, status, running, next, has_run, changed) = Default::default();
        Rc::new(Self { commands, journal, setup, log, status, running, next, has_run, changed })
    }

    /// Follows a new identity. A guest that had a main process when it was saved keeps it.
    pub fn configure(
        self: &Rc<Self>,
        (container, init): (Option<control::Container>, Option<String>),
        identity: &Rc<Identity>,
        hidden: &str,
    ) -> Result<(), Failure> {
        let (earlier, identity) = (self.setup.borrow().clone(), identity.clone());
        let of_init =
            |program| Main { command: vec![program], restart: Restart::Always, ..Main::default() };
        let (main, user, status, lacks_volumes) = match (container, init.clone(), &earlier) {
            (Some(it), ..) => (it.main.into(), "", it.status, it.lacks_volumes),
            (None, _, Some(earlier)) => {
                (earlier.main.clone(), earlier.user, Status::default(), false)
            }
            (None, Some(program), None) => {
                (of_init(program).into(), "root", Status::default(), false)
            }
            (None, None, None) => return Ok(()),
        };
        let setup = Rc::new(Setup { main, identity, user, lacks_volumes });
        self.setup.replace(Some(setup.clone()));
        let known_version = status.version;
        if earlier.is_none() {
            // The disk may be that of an image which was made of another container.
            let log = Log::new(hidden, setup.main.log_bytes, status.starts == 0);
            self.log.get_or_init(|| log.into());
            // Files may be copied into them before the first start, which reports any failure.
            setup.main.folders.iter().for_each(|path| drop(std::fs::create_dir_all(path)));
            self.status.replace(status.clone());
            self.status.borrow_mut().lose_process(Timestamp::now());
        }
        // After a rollback the guest is behind the node, which takes only later versions.
        if *self.status.borrow() != status {
            self.update(|status| status.version = status.version.max(known_version));
        }
        self.changed.notify_waiters();
        if earlier.is_none() && init.is_some() { self.start() } else { Ok(()) }
    }

    /// Tells the node the status again, since it may have died before it recorded that.
    pub fn report(&self) {
        if self.setup.borrow().is_some() {
            self.journal.note(&Event::Container(self.status.borrow().clone().into()));
        }
    }

    /// Whether the guest would miss nothing if its VM were ended until the next request.
    pub fn may_rest(&self) -> bool {
        let status = self.status.borrow();
        let is_starting =
            status.health.as_ref().is_some_and(|it| it.state == HealthState::Starting);
        match status.phase {
            Phase::Paused => true,
            Phase::Restarting => false,
            Phase::Running if is_starting => false,
            _ => !reclaim::has_work(self.running.borrow().as_deref()),
        }
    }

    fn update(&self, change: impl FnOnce(&mut Status)) {
        change(&mut self.status.borrow_mut());
        self.status.borrow_mut().version += 1;
        self.report();
        self.changed.notify_waiters();
    }

    async fn until(&self, is_so: impl Fn() -> bool) {
        while !is_so() {
            self.changed.notified().await;
        }
    }

    fn phase(&self) -> Phase {
        self.status.borrow().phase
    }

    fn setup(&self) -> Result<Rc<Setup>, Failure> {
        self.setup.borrow().clone().ok_or_else(no_main)
    }

    fn log(&self) -> Result<&Rc<Log>, Failure> {
        self.log.get().ok_or_else(no_main)
    }

    fn start(self: &Rc<Self>) -> Result<(), Failure> {
        if self.status.borrow().is_alive() {
            return Err(Failure::new(409, "the container is running"));
        }
        if self.setup()?.lacks_volumes {
            return Err(Failure::new(412, "the container has only copies of its volumes"));
        }
        self.status.borrow_mut().restarts = 0;
        spawn_local(self.clone().supervise(self.launch()?));
        Ok(())
    }

    /// Starts a run, and reports it or its failure.
    fn launch(&self) -> Result<Run, Failure> {
        let run = self.spawn(self.setup()?).map_err(|why| {
            self.update(|status| {
                let is_missing = why.contains("not found") || why.contains("no such file");
                (status.exit_code, status.error) =
                    (if is_missing { 127 } else { 126 }, why.clone());
                status.exits += 1;
                if status.starts > 0 {
                    status.phase = Phase::Exited;
                }
            });
            self.log.get().inspect(|log| log.end_run());
            Failure::new(400, why)
        })?;
        self.running.replace(Some(run.command.clone()));
        let (now, main) = (Timestamp::now(), &run.setup.main);
        self.update(|status| {
            *status = Status {
                version: status.version,
                phase: Phase::Running,
                starts: status.starts + 1,
                exits: status.exits,
                restarts: status.restarts,
                exit_code: status.exit_code,
                finished_at: status.finished_at,
                started_at: Some(now),
                sleeps_until: keep_alive::sleep_time(&main.command)
                    .and_then(|it| now.checked_add(it).ok()),
                health: main.health.as_ref().map(|_| Health::default()),
                ..Status::default()
            }
        });
        Ok(run)
    }

    fn spawn(&self, setup: Rc<Setup>) -> Result<Run, String> {
        let main = &setup.main;
        let folder = self.log.get().map_or("", |log| &log.folder);
        let mut mounts = Mounts::prepare(main, folder, self.has_run.replace(true))
            .map_err(|error| coppice_protocol::error_chain(&error))?;
        // An init such as systemd needs a cgroup that it can have to itself.
        let own = format!("{CGROUP}/main");
        let cgroup = (main.dropped_capabilities & SYS_ADMIN == 0).then(|| {
            let _ = fs::create_dir(&own);
            File::options().write(true).open(format!("{own}/cgroup.procs")).ok()
        });
        let init = [ENVD, init_tool::WORD].into_iter().filter(|_| main.init).map(String::from);
        let command: Vec<_> = init.chain(main.command.iter().cloned()).collect();
        let (oom_kills, cgroup) = (stats::oom_kills(), cgroup.flatten());
        let started = self.commands.start_main(
            &setup.identity,
            (main, &command),
            setup.user,
            cgroup.as_ref(),
        );
        mounts.adopt_proc();
        Ok(Run {
            command: started.map_err(|error| error.message)?,
            setup,
            oom_kills,
            _mounts: mounts,
        })
    }

    /// Sees runs to their ends, for as long as another is to follow.
    async fn supervise(self: Rc<Self>, mut run: Run) {
        let mut backoff = BACKOFF[0];
        loop {
            let exit_code = self.finish(&run).await;
            let (policy, oom_killed) = (run.setup.main.restart, stats::oom_kills() > run.oom_kills);
            if run.command.started.elapsed() >= STEADY {
                backoff = BACKOFF[0];
            }
            self.running.take();
            self.set_frozen(false);
            self.commands.enclosure.take();
            drop(run);

            let restarts = self.status.borrow().restarts;
            let is_due = match policy {
                Restart::Never => false,
                Restart::Always => true,
                Restart::OnFailure(most) => exit_code != 0 && (most == 0 || restarts < most),
            };
            let again = self.next.get().map_or(is_due, |next| next == Next::Restart);
            self.log.get().inspect(|log| log.end_run());
            self.update(|status| {
                status.phase = if again { Phase::Restarting } else { Phase::Exited };
                (status.exit_code, status.oom_killed) = (exit_code, oom_killed);
                (status.finished_at, status.sleeps_until) = (Some(Timestamp::now()), None);
                status.health.iter_mut().for_each(|it| it.state = HealthState::Unhealthy);
                status.exits += 1;
            });
            if again && timeout(backoff, self.until(|| self.next.get().is_some())).await.is_err() {
                self.status.borrow_mut().restarts += 1;
                backoff = (2 * backoff).min(BACKOFF[1]);
            }
            match (self.next.take(), again) {
                (_, false) => return,
                (Some(Next::Stop), true) => return self.update(|it| it.phase = Phase::Exited),
                _ => {}
            }
            let Ok(next) = self.launch() else { return };
            run = next;
        }
    }

    /// Returns the exit code, once the log has all the output.
    async fn finish(&self, Run { command, setup, .. }: &Run) -> i32 {
        let has_slept = Cell::new(false);
        let output = command.read_all(async |source, bytes| {
            if let Some(log) = self.log.get() {
                log.write(source, bytes).await;
            }
        });
        let alarm = async {
            self.sleep_is_over().await;
            has_slept.set(command.status.get().is_none());
            self.signal(libc::SIGKILL)
        };
        let others = async {
            let _ = tokio::join!(alarm, self.check_health(&setup.main));
            std::future::pending().await
        };
        tokio::select! {
            () = output => {}
            () = others => {}
        }
        let code = command.end().map_or(Status::KILLED, |end| end.shell_status().into());
        if has_slept.get() { 0 } else { code }
    }

    /// Goes by the wall clock. `sleep` itself does not count the time for which the VM was saved.
    async fn sleep_is_over(&self) {
        loop {
            let end = self.status.borrow().sleeps_until.filter(|_| self.phase() == Phase::Running);
            match end.map(|end| Duration::try_from(Timestamp::now().duration_until(end))) {
                Some(Err(_past)) => return,
                // The delay lets a `sleep` that is on time end by itself.
                Some(Ok(left)) => drop(timeout(left + BACKOFF[0], self.changed.notified()).await),
                None => self.changed.notified().await,
            }
        }
    }

    fn signal(&self, number: i32) -> Result<(), Failure> {
        let running = self.running.borrow().clone().filter(|it| it.status.get().is_none());
        let running = running.ok_or_else(not_running)?;
        if !(1..=libc::SIGRTMAX()).contains(&number) {
            return Err(Failure::new(400, format!("invalid signal: {number}")));
        }
        // SAFETY: it is a valid number, and goes to another process, so envd's C library never sees it.
        let _ = kill_process(running.pid, unsafe { Signal::from_raw_unchecked(number) });
        Ok(())
    }

    async fn stop(&self, Stop { signal, seconds, restart }: Stop) -> Result<(), Failure> {
        let before = self.status.borrow().clone();
        if !before.is_alive() {
            return Err(not_running());
        }
        if self.running.borrow().as_ref().is_some_and(|it| it.status.get().is_none()) {
            self.signal(signal)?;
        }
        self.next.set(Some(if restart { Next::Restart } else { Next::Stop }));
        self.changed.notify_waiters();
        self.set_frozen(false);
        let is_over = || {
            let status = self.status.borrow();
            !status.is_alive() || status.starts > before.starts
        };
        let Some(grace) = seconds.map(|seconds| Duration::from_secs(seconds.into())) else {
            self.until(is_over).await;
            return Ok(());
        };
        let ends_soon = before.sleeps_until.is_some_and(|at| at < Timestamp::now() + grace);
        let grace = if !ends_soon && self.ignores(signal) { Duration::ZERO } else { grace };
        if timeout(grace, self.until(is_over)).await.is_err() {
            let _ = self.signal(libc::SIGKILL);
            self.until(is_over).await;
        }
        Ok(())
    }

    /// Whether it is sure that waiting after this signal would change nothing. The kernel drops a
    /// signal for which PID 1 has no handler, and a keep-alive has no work to finish.
    fn ignores(&self, signal: i32) -> bool {
        let Some(main) = self.running.borrow().clone() else { return false };
        let status = crate::accounts::read_text(format!("proc/{}/status", main.pid.as_raw_pid()));
        let lacks = |name: &str| {
            let mask = status.lines().find_map(|line| line.strip_prefix(name));
            let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
            mask.is_some_and(|mask| mask >> (signal - 1).clamp(0, 63) & 1 == 0)
        };
        lacks("SigCgt:") && lacks("SigBlk:") && !reclaim::has_work(Some(&main))
    }

    fn set_frozen(&self, is_frozen: bool) {
        let mut enclosure = self.commands.enclosure.borrow_mut();
        if let Some(enclosure) = enclosure.as_mut().filter(|it| it.is_frozen != is_frozen)
            && fs::write(format!("{CGROUP}/cgroup.freeze"), u8::from(is_frozen).to_string()).is_ok()
        {
            enclosure.is_frozen = is_frozen;
            self.update(|it| it.phase = if is_frozen { Phase::Paused } else { Phase::Running });
        }
    }

    async fn pause(&self, pauses: bool) -> Result<(), Failure> {
        match (self.phase(), pauses) {
            (Phase::Running, true) | (Phase::Paused, false) => self.set_frozen(pauses),
            (Phase::Paused, true) => {
                return Err(Failure::new(409, "the container is already paused"));
            }
            (_, true) => return Err(not_running()),
            (_, false) => return Err(Failure::new(409, "the container is not paused")),
        }
        while self.phase() == Phase::Paused && stats::field("cgroup.events", "frozen") == 0 {
            sleep(Duration::from_millis(5)).await;
        }
        let is_done = (self.phase() == Phase::Paused) == pauses;
        is_done
            .then_some(())
            .ok_or_else(|| Failure::new(500, "the container's cgroup did not follow"))
    }
}

fn no_main() -> Failure {
    Failure::new(400, "this sandbox has no main process")
}

fn not_running() -> Failure {
    Failure::new(409, "the container is not running")
}
