//! Runs the node's own commands in a guest, through envd's public protocol.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use coppice_protocol::api::StringMap;
use coppice_protocol::control::TOOLS;
use coppice_protocol::envd::connect::{self, Decoder, Frame};
use coppice_protocol::envd::process::{End, Event, EventResponse, Output, SERVICE};
use coppice_protocol::envd::{PORT, TOKEN_HEADER};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{Request, Response, header};
use serde_json::json;
use tokio::io::AsyncReadExt;

use crate::guest;
use crate::link::Link;

const INPUT_CHUNK: u64 = 768 << 10;
const MAX_CAPTURED: usize = 4 << 20;
const WARM_UP: [&str; 4] = ["/bin/bash", "-l", "-c", ":"];

#[derive(Default)]
pub struct Command {
    pub argv: Vec<String>,
    pub env: StringMap,
    /// The guest's default if empty.
    pub user: String,
    pub cwd: Option<String>,
    /// Read from where it stands.
    pub input: Option<File>,
}

impl Command {
    /// A script that runs as root with the guest tools alone, whatever the image holds.
    pub fn script(text: &str, args: &[&str]) -> Self {
        let shell = format!("{TOOLS}/bash");
        let argv = [&shell, "--norc", "-ec", text, "sh"].into_iter().chain(args.iter().copied());
        let (argv, env) =
            (argv.map(str::to_owned).collect(), [("PATH".into(), TOOLS.into())].into());
        Self { argv, env, user: "0".into(), cwd: Some("/".into()), input: None }
    }

    /// Passes the variables on its input instead. envd shows those of a running command to whoever
    /// lists the sandbox's commands.
    pub fn with_unlisted_env(mut self) -> io::Result<Self> {
        if !self.env.is_empty() {
            let pairs = std::mem::take(&mut self.env).into_iter();
            let pairs: String = pairs.map(|(name, value)| format!("{name}={value}\0")).collect();
            self.input = Some(in_memory(pairs.as_bytes())?);
            let script =
                format!(r#"mapfile -d '' all; exec {TOOLS}/env -- "${{all[@]}}" "$@" </dev/null"#);
            self.argv.splice(..0, Self::script(&script, &[]).argv);
        }
        Ok(self)
    }
}

/// A file that holds `bytes`, and is on no disk.
pub fn in_memory(bytes: &[u8]) -> io::Result<File> {
    let mut file = File::from(rustix::fs::memfd_create("text", rustix::fs::MemfdFlags::CLOEXEC)?);
    file.write_all(bytes).and_then(|()| file.rewind()).map(|()| file)
}

#[derive(Clone)]
pub struct Shell {
    pub link: Arc<Link>,
    pub token: String,
}

impl Shell {
    /// Dropping the future leaves the command running.
    pub async fn run(
        &self,
        command: Command,
        mut output: impl FnMut(Output) -> io::Result<()> + Send,
    ) -> io::Result<End> {
        let Command { argv, env, user, cwd, mut input } = command;
        let (program, args) = argv.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let process = json!({"cmd": program, "args": args, "envs": env, "cwd": cwd});
        let start = connect::encode(&json!({"process": process, "stdin": input.is_some()}));
        let mut body = self.post("Start", connect::STREAM_TYPE, &user, start).await?.into_body();
        let (mut decoder, mut feeding) = (Decoder::default(), tokio::task::JoinSet::new());
        while let Some(frame) = body.frame().await {
            decoder.push(&frame.map_err(io::Error::other)?.into_data().unwrap_or_default());
            while let Some(frame) = decoder.pop().map_err(io::Error::other)? {
                match frame {
                    Frame::Message(EventResponse { event: Event::Start { pid } }) => {
                        input.take().map(|input| feeding.spawn(self.clone().feed(pid, input)));
                    }
                    Frame::Message(EventResponse { event: Event::Data(data) }) => output(data)?,
                    Frame::Message(EventResponse { event: Event::End(end) }) => {
                        return match feeding.try_join_next() {
                            Some(Ok(Err(unread))) if end.exit_code == 0 => Err(unread),
                            _ => Ok(end),
                        };
                    }
                    Frame::End(Some(error)) => {
                        let code = json!(error.code).to_string().replace('"', "");
                        return Err(io::Error::other(format!("{code}: {:.300}", error.message)));
                    }
                    _ => {}
                }
            }
        }
        Err(io::Error::other("the guest's answer was cut short"))
    }

    /// Runs a login shell, as every command of the SDKs does, whatever its exit status.
    pub async fn warm_up(&self) -> io::Result<()> {
        let command = Command { argv: WARM_UP.map(str::to_owned).into(), ..Command::default() };
        self.run(command, |_| Ok(())).await.map(drop)
    }

    /// The output of a command that must succeed.
    pub async fn output(&self, command: Command) -> io::Result<Vec<u8>> {
        let mut out = Vec::new();
        let keep = |bytes: &[u8]| {
            out.extend(bytes);
            if out.len() > MAX_CAPTURED { Err(io::Error::other("too much output")) } else { Ok(()) }
        };
        self.pipe(command, keep).await.map(|()| out)
    }

    /// Passes on the output of a command that must succeed.
    pub async fn pipe(
        &self,
        command: Command,
        mut to: impl FnMut(&[u8]) -> io::Result<()> + Send,
    ) -> io::Result<()> {
        let mut errors = Vec::new();
        let end = self.run(command, |output| match output {
            Output::Stdout(bytes) => to(&bytes),
            Output::Stderr(bytes) | Output::Pty(bytes) => {
                errors.extend(bytes.iter().take(1000usize.saturating_sub(errors.len())));
                Ok(())
            }
        });
        match end.await? {
            End { exit_code: 0, .. } => Ok(()),
            End { status, .. } => Err(io::Error::other(format!(
                "{} ({status:.100})",
                String::from_utf8_lossy(&errors).trim()
            ))),
        }
    }

    /// Fails only if the input cannot be read: a command need not read all of it.
    async fn feed(self, pid: u32, input: File) -> io::Result<()> {
        let mut input = tokio::fs::File::from_std(input);
        let call = async |method, body: serde_json::Value| {
            guest::read(self.post(method, connect::UNARY_TYPE, "", body.to_string().into()).await?)
                .await
        };
        let fed = loop {
            let mut chunk = Vec::new();
            match (&mut input).take(INPUT_CHUNK).read_to_end(&mut chunk).await {
                Ok(1..) => {}
                last => break last.map(drop),
            }
            let body =
                json!({"process": {"pid": pid}, "input": {"stdin": BASE64_STANDARD.encode(chunk)}});
            if call("SendInput", body).await.is_err() {
                break Ok(());
            }
        };
        let _ = call("CloseStdin", json!({"process": {"pid": pid}})).await;
        fed
    }

    async fn post(
        &self,
        method: &str,
        kind: &str,
        user: &str,
        body: Bytes,
    ) -> io::Result<Response<Incoming>> {
        let login = format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:")));
        let request = Request::post(format!("{SERVICE}{method}"))
            .header(header::CONTENT_TYPE, kind)
            .header(header::AUTHORIZATION, login)
            .header(TOKEN_HEADER, &self.token)
            .body(Full::new(body).map_err(Into::into).boxed_unsync());
        self.link.send(PORT, request.map_err(io::Error::other)?).await.map_err(io::Error::other)
    }
}
