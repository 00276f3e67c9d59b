//! What the node itself asks of envd. Every answer is untrusted, and bounded in size and time.

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use coppice_net::Namespace;
use coppice_protocol::control::{self, Init, Mount};
use coppice_protocol::envd::{self, connect};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::upgrade::Upgraded;
use hyper::{Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::ids::random_bytes;
use crate::link::{Body, Link};
use crate::manifest::{Drive, Manifest};

const MAX_ANSWER: usize = 64 << 10;
const CLOCK_LIMIT: Duration = Duration::from_secs(60);
const PREPARE_LIMIT: Duration = Duration::from_secs(15);
const HEALTH_LIMIT: Duration = Duration::from_secs(10);

/// An identity with the manifest's defaults. [`init`] fills in the clock and the randomness.
pub fn identity(sandbox_id: &str, access_token: &str, manifest: &Manifest) -> Init {
    let mount = |drive: &Drive| Mount { path: drive.path.clone(), read_only: drive.read_only };
    Init {
        sandbox_id: sandbox_id.to_owned(),
        access_token: access_token.to_owned(),
        env: manifest.defaults.env.clone(),
        user: manifest.defaults.user.clone(),
        workdir: manifest.defaults.workdir.clone(),
        mounts: manifest.drives.iter().map(mount).collect(),
        ..Init::default()
    }
}

/// Waits for envd to listen, gives it its identity, and returns its stream of events. Callers
/// set the time limit.
pub async fn init(namespace: &Namespace, mut init: Init) -> io::Result<Incoming> {
    let stream = loop {
        // A guest that is still booting refuses, or does not answer. Starting again keeps the
        // kernel's pauses between attempts short.
        match timeout(Duration::from_secs(2), namespace.connect(control::PORT)).await {
            Ok(Ok(stream)) => break stream,
            _ => sleep(Duration::from_millis(20)).await,
        }
    };
    init.now_nanos = now_nanos();
    init.entropy = random_bytes();
    let request = Request::post(control::INIT_ROUTE).body(serde_json::to_vec(&init)?);
    match call(stream, request).await? {
        response if response.status().is_success() => Ok(response.into_body()),
        // A guest that cannot do what the client asked for, such as a mount over a file.
        response if response.status() == StatusCode::BAD_REQUEST => {
            Err(io::Error::new(io::ErrorKind::InvalidInput, refusal(response).await))
        }
        response => Err(refusal(response).await),
    }
}

fn now_nanos() -> u64 {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    u64::try_from(now.as_nanos()).unwrap_or(u64::MAX)
}

/// Posts to a control route. False if the guest is busy, or its envd is older than the route.
pub(crate) async fn order(
    link: &Link,
    route: &str,
    body: Vec<u8>,
    limit: Duration,
) -> io::Result<bool> {
    let request = Request::post(route).body(Full::from(body).map_err(Into::into).boxed_unsync());
    let order = async {
        let response = link.control(request.map_err(io::Error::other)?).await?;
        match response.status() {
            StatusCode::CONFLICT | StatusCode::NOT_FOUND => Ok(false),
            _ => read(response).await.map(|_| true),
        }
    };
    timeout(limit, order).await?
}

/// Corrects the clock of a guest that has stood still. One that does not answer stays late.
pub(crate) async fn set_clock(link: Arc<Link>) {
    // The first request after a restore is slow, so its time is stale when it arrives.
    for _ in 0..2 {
        let _ =
            order(&link, control::CLOCK_ROUTE, now_nanos().to_string().into(), CLOCK_LIMIT).await;
    }
}

/// Readies a guest for a capture that may be restored more than once, so that its programs draw
/// other numbers in each clone. A guest that does not answer is captured all the same.
pub async fn prepare_clone(link: &Link) {
    if let Err(error) = order(link, control::PREPARE_CLONE_ROUTE, Vec::new(), PREPARE_LIMIT).await {
        tracing::warn!(%error, "the guest did not prepare to be cloned");
    }
}

/// Has the guest write out its file systems.
pub(crate) async fn sync(namespace: &Namespace, limit: Duration) -> io::Result<()> {
    let sync = async {
        let request = Request::post(control::SYNC_ROUTE).body(Vec::new());
        read(call(namespace.connect(control::PORT).await?, request).await?).await.map(drop)
    };
    timeout(limit, sync).await?
}

/// A byte stream to a port on the guest's loopback.
pub(crate) async fn dial(namespace: &Namespace, port: u16) -> io::Result<TokioIo<Upgraded>> {
    let request = Request::get(format!("{}/{port}", control::DIAL_ROUTE));
    let request = request.header(header::CONNECTION, "upgrade").header(header::UPGRADE, "tcp");
    let response = call(namespace.connect(control::PORT).await?, request.body(Vec::new())).await?;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    hyper::upgrade::on(response).await.map(TokioIo::new).map_err(io::Error::other)
}

pub(crate) async fn check_health(link: &Link) -> io::Result<()> {
    ask(link, get("/health", "")?).await.map(drop)
}

pub(crate) async fn metrics(link: &Link, token: &str) -> io::Result<envd::Metrics> {
    Ok(serde_json::from_slice(&ask(link, get("/metrics", token)?).await?)?)
}

pub(crate) fn get(path: &str, token: &str) -> io::Result<Request<Body>> {
    Request::get(path)
        .header(envd::TOKEN_HEADER, token)
        .body(Body::default())
        .map_err(io::Error::other)
}

async fn ask(link: &Link, request: Request<Body>) -> io::Result<Bytes> {
    let answer =
        async { read(link.send(envd::PORT, request).await.map_err(io::Error::other)?).await };
    timeout(HEALTH_LIMIT, answer).await?
}

/// The request with which the SDKs run a shell command.
pub fn command(access_token: &str, text: &str) -> io::Result<Request<Body>> {
    program(access_token, "/bin/bash", &["-l", "-c", text])
}

/// The request that runs a program.
pub fn program(access_token: &str, path: &str, args: &[&str]) -> io::Result<Request<Body>> {
    let process = json!({"cmd": path, "args": args});
    let body = Full::new(connect::encode(&json!({"process": process, "stdin": false})));
    let request = Request::post(format!("{}Start", envd::process::SERVICE))
        .header(header::CONTENT_TYPE, connect::STREAM_TYPE)
        .header(envd::TOKEN_HEADER, access_token);
    request.body(body.map_err(Into::into).boxed_unsync()).map_err(io::Error::other)
}

/// The body of a successful answer.
pub async fn read(response: Response<Incoming>) -> io::Result<Bytes> {
    if !response.status().is_success() {
        return Err(refusal(response).await);
    }
    let body = Limited::new(response.into_body(), MAX_ANSWER).collect().await;
    Ok(body.map_err(io::Error::other)?.to_bytes())
}

async fn refusal(response: Response<Incoming>) -> io::Error {
    let status = response.status();
    let body = Limited::new(response.into_body(), MAX_ANSWER).collect().await.unwrap_or_default();
    let text: String = String::from_utf8_lossy(&body.to_bytes()).chars().take(300).collect();
    io::Error::other(format!("envd answered {status}: {}", text.escape_debug()))
}

async fn call(
    stream: TcpStream,
    request: hyper::http::Result<Request<Vec<u8>>>,
) -> io::Result<Response<Incoming>> {
    let request = request.map_err(io::Error::other)?.map(Full::<Bytes>::from);
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.map_err(io::Error::other)?;
    // It ends when the sender and the answer are dropped.
    tokio::spawn(connection.with_upgrades());
    sender.send_request(request).await.map_err(io::Error::other)
}
