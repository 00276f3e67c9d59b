//! The `process.Process` service.

use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use coppice_protocol::control::Event;
use coppice_protocol::envd::Empty;
use coppice_protocol::envd::connect::{Code, Error, encode, encode_end};
use coppice_protocol::envd::process::{
    Config, Info, ListResponse, SelectRequest, SendInputRequest, SendSignalRequest, Signal,
    StartRequest, StreamInputRequest, UpdateRequest,
};
use futures_util::stream::{self, StreamExt};
use hyper::body::Incoming;
use rustix::process;

use super::Commands;
use super::command::Command;
use super::spawn::{Spawned, Streams, spawn};
use super::subscriber::{Role, subscribe};
use crate::identity::Identity;
use crate::server::http::{Response, read_json};
use crate::server::link::Link;
use crate::server::rpc::{self, Call, Frames, Messages, reply};

/// How long a kill waits for the process to be gone. One stuck in the kernel takes longer.
const KILL_WAIT: Duration = Duration::from_secs(2);

impl Commands {
    pub async fn unary(&self, method: &str, call: Call, body: Incoming) -> Result<Response, Error> {
        match method {
            "List" => {
                read_json::<Empty>(body).await?;
                return reply(&self.list());
            }
            "Update" => {
                let UpdateRequest { process, pty } = read_json(body).await?;
                let command = self.running(&process)?;
                pty.map_or(Ok(()), |pty| command.resize(pty.size))?;
            }
            "SendInput" => {
                let SendInputRequest { process, input } = read_json(body).await?;
                within(&call, self.running(&process)?.write(input)).await?;
            }
            "SendSignal" => {
                let SendSignalRequest { process, signal } = read_json(body).await?;
                let command = self.running(&process)?;
                match signal {
                    Signal::Term => command.signal(process::Signal::TERM),
                    Signal::Kill => {
                        command.signal(process::Signal::KILL);
                        let _ = tokio::time::timeout(KILL_WAIT, command.wait()).await;
                    }
                }
            }
            "CloseStdin" => {
                let SelectRequest { process } = read_json(body).await?;
                self.running(&process)?.close_stdin()?;
            }
            _ => return Err(rpc::no_such_method(method)),
        }
        reply(&Empty {})
    }

    pub async fn streaming(
        self: &Rc<Self>,
        identity: &Identity,
        link: &Rc<Link>,
        method: &str,
        call: Call,
        messages: Messages,
    ) -> Result<Frames, Error> {
        match method {
            "Start" => {
                let command = self.start(identity, &call, messages.only().await?)?;
                Ok(subscribe(command, Role::Starter, &call, link))
            }
            "Connect" => {
                let SelectRequest { process } = messages.only().await?;
                Ok(subscribe(self.running_or_ended(&process)?, Role::Follower, &call, link))
            }
            "StreamInput" => {
                within(&call, self.stream_input(messages)).await?;
                Ok(stream::iter([encode(&Empty {}), encode_end(None)]).boxed_local())
            }
            _ => Err(rpc::no_such_method(method)),
        }
    }

    fn list(&self) -> ListResponse {
        let info = |command: &Rc<Command>| Info {
            config: command.config.borrow().clone(),
            pid: command.id(),
            tag: command.tag.clone(),
        };
        ListResponse { processes: self.live.borrow().values().map(info).collect() }
    }

    /// Does not yield, so the command is in the table before it can be reaped.
    fn start(
        self: &Rc<Self>,
        identity: &Identity,
        call: &Call,
        request: StartRequest,
    ) -> Result<Rc<Command>, Error> {
        let StartRequest { process: config, pty, tag, stdin } = request;
        let invalid = |message| Err(Error::new(Code::InvalidArgument, message));
        if config.cmd.is_empty() {
            return invalid("no program was named".into());
        }
        if let Some(name) = config.envs.keys().find(|name| name.is_empty() || name.contains('=')) {
            return invalid(format!("{name:?} cannot be the name of a variable"));
        }
        let caller = identity.caller(&call.user)?;
        let (user, wanted) = (&caller.user, config.cwd.as_deref().unwrap_or_default());
        let cwd = match caller.resolve(wanted)? {
            cwd if cwd.is_dir() => cwd,
            // Accounts such as `nobody` have no home.
            _ if wanted.is_empty() => "/".into(),
            cwd => return invalid(format!("cwd '{}' does not exist", cwd.display())),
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
        let env = identity.environment(user, &config.envs);
        let cgroup = self.cgroup.as_ref().map(AsFd::as_fd);
        let Spawned { pid, ends, failure } = streams
            .and_then(|streams| spawn(&config, &env, &cwd, user, streams, cgroup))
            .map_err(failed)?;
        let remark = failure.map(|errno| format!("{}: {errno}\n", config.cmd));
        let text = describe(&config);
        let (command, outputs) = Command::new(pid, ends, config, tag).map_err(|error| {
            let _ = process::kill_process_group(pid, process::Signal::KILL);
            failed(error)
        })?;
        self.live.borrow_mut().insert(command.id(), command.clone());
        self.journal.note(&Event::Started {
            pid: command.id(),
            command: text,
            user: user.name.clone(),
        });
        let all = self.clone();
        self.journal.sample_while(move || !all.live.borrow().is_empty());
        if let Some(remark) = remark {
            self.record(&command, command.remarks(), remark.as_bytes());
        }
        tokio::task::spawn_local(command.clone().run(self.clone(), outputs, call.deadline));
        Ok(command)
    }

    async fn stream_input(&self, mut messages: Messages) -> Result<(), Error> {
        let mut command = None;
        while let Some(message) = messages.next().await? {
            match (message, &command) {
                (StreamInputRequest::Start { process }, _) => {
                    command = Some(self.running(&process)?)
                }
                (StreamInputRequest::Data { input }, Some(command)) => command.write(input).await?,
                (StreamInputRequest::Data { .. }, None) => {
                    return Err(Error::new(Code::InvalidArgument, "input came before start"));
                }
                (StreamInputRequest::Keepalive(_), _) => {}
            }
        }
        Ok(())
    }
}

/// The start of a command's text, without the shell that the SDKs put around it.
fn describe(Config { cmd, args, .. }: &Config) -> String {
    match &args[..] {
        [login, command, text] if login == "-l" && command == "-c" => format!("{text:.2000}"),
        _ => format!("{:.2000}", [std::slice::from_ref(cmd), args].concat().join(" ")),
    }
}

async fn within(call: &Call, work: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
    tokio::select! {
        biased;
        result = work => result,
        () = rpc::until(call.deadline) => Err(rpc::deadline_exceeded()),
    }
}
