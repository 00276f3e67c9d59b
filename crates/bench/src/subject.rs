//! Coppice, through its HTTP API.

use anyhow::{Result, bail, ensure};
use coppice_client::{Client, SandboxFilter, SnapshotFilter};
use coppice_machine::{Body, guest};
use coppice_protocol::api::{
    API_KEY_HEADER, Connect, Fork, Forked, NewSandbox, Pause, SANDBOX_ID_HEADER,
    SANDBOX_PORT_HEADER, Sandbox,
};
use coppice_protocol::envd::{self, connect, process};
use coppice_protocol::templates::BASE;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{Method, Request, Response, header};
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use serde_json::json;

const LIFETIME: u32 = 4 * 3600;

/// Marks the benchmark's own sandboxes.
fn label() -> (String, String) {
    ("coppice-bench".to_owned(), "true".to_owned())
}

pub fn from_template(template: &str) -> NewSandbox {
    NewSandbox { template_id: template.to_owned(), ..NewSandbox::default() }
}

pub fn labelled(new: NewSandbox, key: &str, value: &str) -> NewSandbox {
    NewSandbox { metadata: Some([(key.into(), value.into())].into()), ..new }
}

pub struct Subject {
    pub client: Client,
    key: String,
    /// The HTTP client that the bare engine is reached with too.
    pub http: legacy::Client<HttpConnector, Body>,
}

impl Subject {
    pub fn new(url: &str, key: &str) -> Result<Self> {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        let http = legacy::Client::builder(TokioExecutor::new()).build(connector);
        Ok(Self { client: Client::new(url, key)?, key: key.to_owned(), http })
    }

    /// The same node, over connections of its own.
    pub fn another(&self) -> Result<Self> {
        Self::new(self.client.url(), &self.key)
    }

    pub async fn create(&self) -> Result<Sandbox> {
        self.create_as(from_template(BASE)).await
    }

    pub async fn create_as(&self, new: NewSandbox) -> Result<Sandbox> {
        let metadata = Some(new.metadata.into_iter().flatten().chain([label()]).collect());
        let new = NewSandbox { timeout: Some(LIFETIME), metadata, ..new };
        Ok(self.client.create(&new).await?)
    }

    /// A new sandbox that has run `command`.
    pub async fn start(&self, new: NewSandbox, command: &str) -> Result<Sandbox> {
        let sandbox = self.create_as(new).await?;
        self.run(&sandbox, command).await.map(|()| sandbox)
    }

    /// One request to the control plane, read to its end.
    pub async fn get(&self, path: &str) -> Result<()> {
        let request = Request::get(format!("{}{path}", self.client.url()));
        let request = request.header(API_KEY_HEADER, &self.key).body(Body::default())?;
        let response = self.http.request(request).await?;
        ensure!(response.status().is_success(), "{path} answered {}", response.status());
        Ok(response.into_body().collect().await.map(drop)?)
    }

    /// A new sandbox that has run one command.
    pub async fn used(&self) -> Result<Sandbox> {
        self.start(from_template(BASE), "true").await
    }

    pub async fn run(&self, sandbox: &Sandbox, text: &str) -> Result<()> {
        succeeded(self.send(sandbox, command(&sandbox.envd_access_token, text)?).await?).await
    }

    pub async fn write(&self, sandbox: &Sandbox, path: &str, content: Vec<u8>) -> Result<()> {
        self.file(sandbox, Method::POST, path, content).await.map(drop)
    }

    pub async fn read(&self, sandbox: &Sandbox, path: &str) -> Result<String> {
        self.file(sandbox, Method::GET, path, Vec::new()).await
    }

    async fn file(
        &self,
        sandbox: &Sandbox,
        method: Method,
        path: &str,
        body: Vec<u8>,
    ) -> Result<String> {
        let request = Request::builder()
            .method(method)
            .uri(format!("{}?path={path}", envd::files::ROUTE))
            .header(header::CONTENT_TYPE, "application/octet-stream")
            .header(envd::TOKEN_HEADER, &sandbox.envd_access_token)
            .body(Full::from(body).map_err(Into::into).boxed_unsync())?;
        Ok(String::from_utf8(guest::read(self.send(sandbox, request).await?).await?.into())?)
    }

    pub async fn send(
        &self,
        sandbox: &Sandbox,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>> {
        *request.uri_mut() = format!("{}{}", self.client.url(), request.uri()).parse()?;
        request.headers_mut().insert(SANDBOX_ID_HEADER, sandbox.sandbox_id.parse()?);
        request.headers_mut().insert(SANDBOX_PORT_HEADER, envd::PORT.into());
        Ok(self.http.request(request).await?)
    }

    pub async fn pause(&self, sandbox: &Sandbox) -> Result<()> {
        Ok(self.client.pause(&sandbox.sandbox_id, &Pause::default()).await?)
    }

    pub async fn resume(&self, sandbox: &Sandbox) -> Result<Sandbox> {
        let connect = Connect { timeout: Some(LIFETIME), ..Connect::default() };
        Ok(self.client.connect(&sandbox.sandbox_id, &connect).await?)
    }

    pub async fn fork(&self, sandbox: &Sandbox, count: u32) -> Result<Vec<Sandbox>> {
        let fork = Fork { count: Some(count), timeout: Some(LIFETIME), ..Fork::default() };
        let children = self.client.fork(&sandbox.sandbox_id, &fork).await?.into_iter();
        let started = |child| match child {
            Forked::Sandbox(sandbox) => Ok(sandbox),
            Forked::Error(error) => bail!("a fork failed: {}", error.message),
        };
        children.map(started).collect()
    }

    pub async fn kill(&self, sandbox: &Sandbox) -> Result<()> {
        Ok(self.client.kill(&sandbox.sandbox_id).await?)
    }

    /// Removes all the benchmark's sandboxes, and their snapshots.
    pub async fn tidy(&self) -> Result<()> {
        let filter = SandboxFilter { metadata: [label()].into(), ..SandboxFilter::default() };
        for sandbox in self.client.sandboxes(&filter).await? {
            let filter =
                SnapshotFilter { sandbox_id: Some(sandbox.sandbox_id.clone()), name: None };
            for snapshot in self.client.snapshots(&filter).await? {
                self.client.remove_template(&snapshot.snapshot_id).await?;
            }
            self.client.kill(&sandbox.sandbox_id).await?;
        }
        Ok(())
    }
}

/// Reads a command's stream, which must end with exit status 0.
pub async fn succeeded(response: Response<Incoming>) -> Result<()> {
    stdout(response).await.map(drop)
}

/// The same, and returns what it printed.
pub async fn stdout(response: Response<Incoming>) -> Result<String> {
    let (mut frames, mut printed) = (connect::Decoder::default(), Vec::new());
    frames.push(&guest::read(response).await?);
    while let Some(frame) = frames.pop::<process::EventResponse>()? {
        match frame {
            connect::Frame::Message(process::EventResponse { event: process::Event::End(end) }) => {
                ensure!(end.exited && end.exit_code == 0, "a command failed: {}", end.status);
                return Ok(String::from_utf8(printed)?);
            }
            connect::Frame::Message(process::EventResponse {
                event: process::Event::Data(process::Output::Stdout(bytes)),
            }) => printed.extend(bytes),
            connect::Frame::End(Some(error)) => return Err(error.into()),
            _ => {}
        }
    }
    bail!("a command's stream has no end")
}

/// The request with which the SDKs run a shell command.
pub fn command(access_token: &str, text: &str) -> Result<Request<Body>> {
    program(access_token, "/bin/bash", &["-l", "-c", text])
}

/// The request that runs a program.
pub fn program(access_token: &str, path: &str, args: &[&str]) -> Result<Request<Body>> {
    let process = json!({"cmd": path, "args": args});
    let body = Full::new(connect::encode(&json!({"process": process, "stdin": false})));
    let request = Request::post(format!("{}Start", envd::process::SERVICE))
        .header(header::CONTENT_TYPE, connect::STREAM_TYPE)
        .header(envd::TOKEN_HEADER, access_token);
    request.body(body.map_err(Into::into).boxed_unsync()).map_err(Into::into)
}
