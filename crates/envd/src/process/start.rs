//! From a request for a command to its entry in the table.
//!
//! Nothing here yields, so a command is in the table before it can be reaped.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;

use coppice_protocol::container::{MAIN_TAG, Main};
use coppice_protocol::control::Event;
use coppice_protocol::envd::connect::{Code, Error};
use coppice_protocol::envd::process::{Config, Exec, Pty, Size, StartRequest};
use rustix::io::Errno;
use rustix::process;
use tokio::time::Instant;

use super::spawn::{Confinement, Streams, spawn};
use super::{Command, Commands, Enclosure, Role};
use crate::identity::Identity;

/// How one command is to run, beyond its request.
struct Setting<'a> {
    role: Role,
    /// Empty for the default user.
    user: &'a str,
    deadline: Option<Instant>,
    /// Of the container that it runs in.
    main: &'a Main,
    confinement: Confinement<'a>,
}

impl Commands {
    pub fn start(
        self: &Rc<Self>,
        identity: &Identity,
        user: &str,
        deadline: Option<Instant>,
        request: StartRequest,
    ) -> Result<Rc<Command>, Error> {
        self.start_beside_main(identity, Role::Command, (user, deadline), request)
    }

    pub fn start_probe(
        self: &Rc<Self>,
        identity: &Identity,
        command: &[String],
        deadline: Instant,
    ) -> Result<Rc<Command>, Error> {
        self.start_beside_main(identity, Role::Probe, ("", Some(deadline)), request_for(command))
    }

    /// Runs `command` as PID 1 of a new namespace, which later commands join.
    pub fn start_main(
        self: &Rc<Self>,
        identity: &Identity,
        (main, command): (&Rc<Main>, &[String]),
        user: &str,
        cgroup: Option<&File>,
    ) -> Result<Rc<Command>, Error> {
        let size = |(rows, cols)| Pty { size: Size { cols, rows } };
        let (pty, tag, stdin) = (main.terminal.map(size), Some(MAIN_TAG.into()), Some(main.stdin));
        let request = StartRequest { pty, tag, stdin, ..request_for(command) };
        let cgroup = cgroup.or(self.cgroup.as_ref()).map(AsFd::as_fd);
        let confinement = Confinement { cgroup, is_main: true, ..Confinement::default() };
        let setting = Setting { role: Role::Main, user, deadline: None, main, confinement };
        let command = self.launch(identity, setting, request)?;
        // One that has ended already has no namespace to join.
        let namespace = File::open(format!("proc/{}/ns/pid", command.pid.as_raw_pid())).ok();
        let enclosure = |namespace| Enclosure { main: main.clone(), namespace, is_frozen: false };
        self.enclosure.replace(namespace.map(enclosure));
        Ok(command)
    }

    fn start_beside_main(
        self: &Rc<Self>,
        identity: &Identity,
        role: Role,
        (user, deadline): (&str, Option<Instant>),
        request: StartRequest,
    ) -> Result<Rc<Command>, Error> {
        let (enclosure, none) = (self.enclosure.borrow(), Main::default());
        let conflict =
            |state| Err(Error::new(Code::AlreadyExists, format!("the container {state}")));
        match &*enclosure {
            // The child would be frozen before its `exec`, for which envd waits.
            Some(Enclosure { is_frozen: true, .. }) => return conflict("is paused"),
            None if request.exec.is_some() => return conflict("is not running"),
            _ => {}
        }
        let confinement = Confinement {
            cgroup: self.cgroup.as_ref().map(AsFd::as_fd),
            namespace: enclosure.as_ref().map(|it| it.namespace.as_fd()),
            ..Confinement::default()
        };
        let main = enclosure.as_ref().map_or(&none, |it| &it.main);
        self.launch(identity, Setting { role, user, deadline, main, confinement }, request)
    }

    fn launch(
        self: &Rc<Self>,
        identity: &Identity,
        Setting { role, user, deadline, main, confinement }: Setting<'_>,
        StartRequest { process: config, pty, tag, stdin, exec }: StartRequest,
    ) -> Result<Rc<Command>, Error> {
        let invalid = |message| Error::new(Code::InvalidArgument, message);
        if config.cmd.is_empty() {
            return Err(invalid("no program was named".into()));
        }
        if let Some(name) = config.envs.keys().find(|name| name.is_empty() || name.contains('=')) {
            return Err(invalid(format!("{name:?} cannot be the name of a variable")));
        }
        let mut caller = identity.caller(user)?;
        for name in &main.groups {
            let id = caller.accounts.group_id(name).or_else(|| name.parse().ok());
            caller
                .user
                .groups
                .push(id.ok_or_else(|| invalid(format!("no group is named {name}")))?);
        }
        let (user, wanted) = (&caller.user, config.cwd.as_deref().unwrap_or_default());
        let cwd = match caller.resolve(wanted)? {
            cwd if cwd.is_dir() => cwd,
            // Accounts such as `nobody` have no home.
            _ if wanted.is_empty() => "/".into(),
            cwd => return Err(invalid(format!("cwd '{}' does not exist", cwd.display()))),
        };

        let failed = |error: io::Error| {
            let is_callers = error.kind() == io::ErrorKind::InvalidInput;
            let code = if is_callers { Code::InvalidArgument } else { Code::Internal };
            Error::new(code, format!("cannot start the command: {error}"))
        };
        let streams = match pty {
            Some(pty) => Streams::terminal(user, pty.size),
            None => Streams::pipes(user, stdin.unwrap_or(true)),
        };
        let is_privileged = exec.is_some_and(|exec| exec.privileged);
        let confinement = Confinement {
            dropped_capabilities: if is_privileged { 0 } else { main.dropped_capabilities },
            no_new_privileges: main.no_new_privileges,
            ulimits: &main.ulimits,
            ..confinement
        };
        let mut env = identity.environment(user, &config.envs);
        if exec.is_some() && pty.is_some() {
            env.entry("TERM".into()).or_insert_with(|| "xterm".into());
        }
        let spawned = streams.and_then(|it| spawn(&config, &env, &cwd, user, it, &confinement));
        let spawned = spawned.map_err(failed)?;
        let (pid, failure) = (spawned.pid, spawned.failure);
        if let Some(errno) = failure.filter(|_| exec.is_some()) {
            return Err(not_run(&config.cmd, errno));
        }
        let remark = failure.map(|errno| format!("{}: {errno}\n", config.cmd));
        let text = describe(&config);
        let (command, outputs) = Command::new(spawned, role, config, tag).map_err(|error| {
            let _ = process::kill_process_group(pid, process::Signal::KILL);
            failed(error)
        })?;
        self.live.borrow_mut().insert(pid.as_raw_pid().unsigned_abs(), command.clone());
        if role != Role::Probe {
            let (pid, user) = (command.id(), user.name.clone());
            self.journal.note(&Event::Started { pid, command: text, user });
            let all = self.clone();
            self.journal.sample_while(move || all.is_busy());
        }
        if let Some(remark) = remark {
            self.record(&command, command.remarks(), remark.as_bytes());
        }
        tokio::task::spawn_local(command.clone().run(self.clone(), outputs, deadline));
        Ok(command)
    }

    /// Whether a command runs, other than a main process that only keeps its container alive.
    fn is_busy(&self) -> bool {
        let is_busy = |command: &Rc<Command>| match command.role {
            Role::Command => true,
            Role::Main => crate::reclaim::has_work(Some(command)),
            Role::Probe => false,
        };
        self.live.borrow().values().any(is_busy)
    }
}

fn request_for(command: &[String]) -> StartRequest {
    let mut words = command.iter().cloned();
    let cmd = words.next().unwrap_or_default();
    let process = Config { cmd, args: words.collect(), ..Config::default() };
    let exec = Some(Exec::default());
    StartRequest { process, stdin: Some(false), exec, ..StartRequest::default() }
}

/// Docker's clients choose their exit status by these words.
fn not_run(program: &str, errno: Errno) -> Error {
    let (code, why) = match errno {
        Errno::NOENT if program.contains('/') => {
            (Code::NotFound, "no such file or directory".into())
        }
        Errno::NOENT => (Code::NotFound, "executable file not found in $PATH".into()),
        Errno::ACCESS => (Code::PermissionDenied, "permission denied".into()),
        other => (Code::PermissionDenied, other.to_string().to_lowercase()),
    };
    Error::new(code, format!("exec: {program:.200?}: {why}"))
}

/// The start of a command's text, without the shell that the SDKs put around it.
fn describe(Config { cmd, args, .. }: &Config) -> String {
    match &args[..] {
        [login, command, text] if login == "-l" && command == "-c" => format!("{text:.2000}"),
        _ => {
            let words = std::iter::once(cmd).chain(args).map(String::as_str);
            format!("{:.2000}", shlex::try_join(words).unwrap_or_default())
        }
    }
}
