//! The `process.Process` service.

use std::rc::Rc;
use std::time::Duration;

use coppice_protocol::envd::Empty;
use coppice_protocol::envd::connect::{Code, Error, encode, encode_end};
use coppice_protocol::envd::process::{
    Info, ListResponse, SelectRequest, SendInputRequest, SendSignalRequest, Signal,
    StreamInputRequest, UpdateRequest,
};
use futures_util::stream::{self, StreamExt};
use hyper::body::Incoming;
use rustix::process;

use super::Commands;
use super::command::Command;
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
                let command =
                    self.start(identity, &call.user, call.deadline, messages.only().await?)?;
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
        let live = self.live.borrow();
        let listed = live.values().filter(|command| command.role != super::Role::Probe);
        ListResponse { processes: listed.map(info).collect() }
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

async fn within(call: &Call, work: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
    tokio::select! {
        biased;
        result = work => result,
        () = rpc::until(call.deadline) => Err(rpc::deadline_exceeded()),
    }
}
