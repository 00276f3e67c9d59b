//! Commands and files in a sandbox.

use std::time::Duration;

use bytes::Bytes;
use coppice_protocol::api::StringMap;
use coppice_protocol::envd::connect::{self, Decoder, Frame};
use coppice_protocol::envd::filesystem::{Entry, EntryResponse, PathRequest};
use coppice_protocol::envd::process::{
    Config, End, Event, EventResponse, Exec, Input, Output, Pty, SelectRequest, Selector,
    SendInputRequest, SendSignalRequest, Signal, Size, StartRequest, UpdateRequest,
};
use coppice_protocol::envd::{Empty, files};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Body, Method, RequestBuilder, Response};
use serde::Serialize;

use crate::Result;
use crate::transport::Transport;

const PROCESS: &str = "process.Process";
const FILESYSTEM: &str = "filesystem.Filesystem";

/// Clones share their connections.
#[derive(Clone, Debug)]
pub struct Envd {
    pub(crate) transport: Transport,
    user: Option<String>,
}

/// A program and its arguments. No shell reads them.
#[derive(Clone, Debug, Default)]
pub struct Command {
    pub program: String,
    pub args: Vec<String>,
    pub env: StringMap,
    pub cwd: Option<String>,
    /// Gives it a pipe to [`Envd::send_input`] instead of `/dev/null`.
    pub stdin: bool,
    pub pty: Option<Size>,
    /// Kills it after this long, which shows as [`crate::Error::is_deadline`].
    pub timeout: Option<Duration>,
    pub exec: Option<Exec>,
}

impl Command {
    pub fn new<S: Into<String>>(program: &str, args: impl IntoIterator<Item = S>) -> Self {
        let args = args.into_iter().map(Into::into).collect();
        Self { program: program.into(), args, ..Self::default() }
    }

    /// What the SDKs run for a command line.
    pub fn shell(script: &str) -> Self {
        Self::new("/bin/bash", ["-l", "-c", script])
    }
}

/// A command that has ended, and all it printed.
#[derive(Clone, Debug, Default)]
pub struct Finished {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub end: End,
}

impl Envd {
    pub(crate) fn over(transport: Transport) -> Self {
        Self { transport: transport.bounded(), user: None }
    }

    /// Acts as this user. `None` is the template's default.
    pub fn with_user(self, user: Option<String>) -> Self {
        Self { user, ..self }
    }

    /// Runs a command to its end.
    pub async fn run(&self, command: &Command) -> Result<Finished> {
        let mut process = self.start(command).await?;
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        loop {
            match process.next().await? {
                ProcessEvent::Stdout(bytes) => stdout.extend(bytes),
                ProcessEvent::Stderr(bytes) => stderr.extend(bytes),
                ProcessEvent::End(end) => return Ok(Finished { stdout, stderr, end }),
            }
        }
    }

    pub async fn start(&self, command: &Command) -> Result<Process> {
        let Command { program, args, env, cwd, stdin, pty, timeout, exec } = command.clone();
        let start = StartRequest {
            process: Config { cmd: program, args, envs: env, cwd },
            pty: pty.map(|size| Pty { size }),
            tag: None,
            stdin: Some(stdin),
            exec,
        };
        let mut request = self.rpc(PROCESS, "Start");
        if let Some(timeout) = timeout {
            request = request.header(connect::TIMEOUT_HEADER, timeout.as_millis().to_string());
        }
        self.subscribe(request, &start).await
    }

    /// Goes on with a command's output from where an earlier stream broke.
    pub async fn reattach(&self, pid: u32) -> Result<Process> {
        self.subscribe(self.rpc(PROCESS, "Connect"), &SelectRequest { process: pid.into() }).await
    }

    async fn subscribe(
        &self,
        request: RequestBuilder,
        message: &impl Serialize,
    ) -> Result<Process> {
        let request = request.header(CONTENT_TYPE, connect::STREAM_TYPE);
        let response = self.transport.send(request.body(connect::encode(message))).await?;
        let transport = self.transport.clone();
        let mut process =
            Process { pid: 0, transport, response, frames: Decoder::default(), end: None };
        match process.event().await? {
            Event::Start { pid } => Ok(Process { pid, ..process }),
            _ => Err(self.transport.malformed("the first event is not `start`")),
        }
    }

    pub async fn send_input(&self, process: impl Into<Selector>, input: Input) -> Result<()> {
        self.tell("SendInput", &SendInputRequest { process: process.into(), input }).await
    }

    pub async fn close_stdin(&self, process: impl Into<Selector>) -> Result<()> {
        self.tell("CloseStdin", &SelectRequest { process: process.into() }).await
    }

    pub async fn signal(&self, pid: u32, signal: Signal) -> Result<()> {
        self.tell("SendSignal", &SendSignalRequest { process: Selector::Pid(pid), signal }).await
    }

    pub async fn resize(&self, process: impl Into<Selector>, size: Size) -> Result<()> {
        self.tell("Update", &UpdateRequest { process: process.into(), pty: Some(Pty { size }) })
            .await
    }

    pub async fn stat(&self, path: &str) -> Result<Entry> {
        self.entry("Stat", path).await
    }

    /// Makes the parents too. A folder that exists is an error with status 409.
    pub async fn make_dir(&self, path: &str) -> Result<Entry> {
        self.entry("MakeDir", path).await
    }

    /// Writes a file, and makes its parents. [`Body::wrap_stream`] streams the content.
    pub async fn upload(&self, path: &str, content: impl Into<Body>) -> Result<()> {
        let request =
            self.file(Method::POST, path).header(CONTENT_TYPE, "application/octet-stream");
        let content = content.into();
        let response = match content.as_bytes() {
            Some(_) => self.transport.send(request.body(content)).await?,
            None => self.transport.send_duplex(request.body(content)).await?,
        };
        self.transport.json::<Vec<files::Written>>(response).await.map(drop)
    }

    pub async fn download(&self, path: &str) -> Result<Download> {
        self.stream(self.file(Method::GET, path)).await
    }

    pub(crate) async fn stream(&self, request: RequestBuilder) -> Result<Download> {
        let response = self.transport.send(request).await?;
        Ok(Download { transport: self.transport.clone(), response })
    }

    fn file(&self, method: Method, path: &str) -> RequestBuilder {
        let username = self.user.clone().unwrap_or_default();
        let query = files::Query { path: path.into(), username, ..files::Query::default() };
        self.transport.request(method, &["files"]).query(&query)
    }

    fn rpc(&self, service: &str, method: &str) -> RequestBuilder {
        let request = self.transport.request(Method::POST, &[service, method]);
        let request = request.header("connect-protocol-version", "1");
        match &self.user {
            Some(user) => request.basic_auth(user, None::<&str>),
            None => request,
        }
    }

    async fn tell(&self, method: &str, message: &impl Serialize) -> Result<()> {
        self.transport.call::<Empty>(self.rpc(PROCESS, method).json(message)).await.map(drop)
    }

    async fn entry(&self, method: &str, path: &str) -> Result<Entry> {
        let request = self.rpc(FILESYSTEM, method).json(&PathRequest { path: path.into() });
        Ok(self.transport.call::<EntryResponse>(request).await?.entry)
    }
}

/// The output of a command. Dropping it leaves the command running.
#[derive(Debug)]
pub struct Process {
    pub pid: u32,
    transport: Transport,
    response: Response,
    frames: Decoder,
    end: Option<End>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ProcessEvent {
    /// Also what it writes to its terminal.
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    End(End),
}

impl Process {
    /// Loses nothing when it is cancelled.
    pub async fn next(&mut self) -> Result<ProcessEvent> {
        loop {
            if let Some(end) = &self.end {
                // Only a connection whose answer was read to the end is used again.
                while let Ok(Some(_)) = self.response.chunk().await {}
                return Ok(ProcessEvent::End(end.clone()));
            }
            match self.event().await? {
                Event::Data(Output::Stdout(bytes) | Output::Pty(bytes)) => {
                    return Ok(ProcessEvent::Stdout(bytes));
                }
                Event::Data(Output::Stderr(bytes)) => return Ok(ProcessEvent::Stderr(bytes)),
                Event::End(end) => self.end = Some(end),
                Event::Start { .. } | Event::Keepalive(_) => {}
            }
        }
    }

    async fn event(&mut self) -> Result<Event> {
        let early = "the stream ended before the command did";
        loop {
            match self.frames.pop().map_err(|error| self.transport.malformed(error))? {
                Some(Frame::Message(EventResponse { event })) => return Ok(event),
                Some(Frame::End(Some(error))) => return Err(error.into()),
                Some(Frame::End(None)) => return Err(self.transport.broken(early)),
                None => match self.transport.chunk(&mut self.response).await? {
                    Some(chunk) => self.frames.push(&chunk),
                    None => return Err(self.transport.broken(early)),
                },
            }
        }
    }
}

/// The content of a file, a tar or a log, as it arrives.
#[derive(Debug)]
pub struct Download {
    transport: Transport,
    response: Response,
}

impl Download {
    pub async fn chunk(&mut self) -> Result<Option<Bytes>> {
        self.transport.chunk(&mut self.response).await
    }
}
