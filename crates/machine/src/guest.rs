//! What the node itself asks of envd. Every answer is untrusted, and bounded in size and time.

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use coppice_model::{Context, Error, Result, ids};
use coppice_protocol::control::{self, Init, Trust};
use coppice_protocol::envd;
use coppice_protocol::networks::Endpoint;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::{Request, Response, StatusCode};
use tokio::time::{Instant, sleep, timeout};

use crate::link::{Body, Duplex, Link, Ports, call};

const GATEWAY: &str = "the egress gateway";
const MAX_ANSWER: usize = 64 << 10;
const CLOCK_LIMIT: Duration = Duration::from_secs(60);
const PREPARE_LIMIT: Duration = Duration::from_secs(15);
const FLUSH_LIMIT: Duration = Duration::from_secs(120);
const FLUSH_PROBE_INTERVAL: Duration = Duration::from_secs(5);
const HEALTH_LIMIT: Duration = Duration::from_secs(10);

/// Waits for envd to listen, gives it its identity, and returns its stream of events. Callers
/// set the time limit.
pub async fn init(ports: &dyn Ports, mut init: Init) -> io::Result<Incoming> {
    let stream = loop {
        // A guest that is still booting refuses, or does not answer. Starting again keeps the
        // kernel's pauses between attempts short.
        match timeout(Duration::from_secs(2), ports.connect(control::PORT)).await {
            Ok(Ok(stream)) => break stream,
            _ => sleep(Duration::from_millis(20)).await,
        }
    };
    init.now_nanos = now_nanos();
    init.entropy = ids::random_bytes();
    match call(stream, post(control::INIT_ROUTE, serde_json::to_vec(&init)?)?).await? {
        response if response.status().is_success() => {
            match init.trust.is_none() || response.headers().contains_key(control::TRUST_HEADER) {
                true => Ok(response.into_body()),
                false => Err(io::Error::new(io::ErrorKind::InvalidInput, too_old(GATEWAY))),
            }
        }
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

fn post(route: &str, body: Vec<u8>) -> io::Result<Request<Body>> {
    let body = Full::from(body).map_err(Into::into).boxed_unsync();
    Request::post(route).body(body).map_err(io::Error::other)
}

/// Posts to a control route. False if the guest is busy.
pub async fn order(link: &Link, route: &str, body: Vec<u8>, limit: Duration) -> io::Result<bool> {
    let order = async {
        let response = link.control(post(route, body)?).await?;
        match response.status() {
            StatusCode::CONFLICT => Ok(false),
            _ => read(response).await.map(|_| true),
        }
    };
    timeout(limit, order).await?
}

/// Corrects the clock of a guest that has stood still. One that does not answer stays late.
pub async fn set_clock(link: Arc<Link>) {
    // The first request after a restore is slow, so its time is stale when it arrives.
    for _ in 0..2 {
        let _ =
            order(&link, control::CLOCK_ROUTE, now_nanos().to_string().into(), CLOCK_LIMIT).await;
    }
}

/// Gives a guest its addresses in private networks, in place of those that it had.
pub async fn set_addresses(link: &Link, networks: &[Endpoint]) -> Result<()> {
    let addresses = networks.iter().map(|it| (it.address.addr(), it.address.prefix_len()));
    let body = serde_json::json!(addresses.collect::<Vec<_>>()).to_string().into();
    match order(link, control::ADDRESSES_ROUTE, body, CLOCK_LIMIT).await {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => {
            Err(too_old("private networks and `init`"))
        }
        answer => answer.map(drop).step("give the guest its addresses"),
    }
}

/// Has a guest trust the egress gateway, or no longer.
pub async fn set_trust(link: &Link, trust: Option<&Trust>) -> Result<()> {
    let body = serde_json::json!(trust).to_string().into();
    match order(link, control::TRUST_ROUTE, body, CLOCK_LIMIT).await {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => {
            trust.map_or(Ok(()), |_| Err(too_old(GATEWAY)))
        }
        answer => answer.map(drop).step("have the guest trust the egress gateway"),
    }
}

/// A connection on which a generic guest compares two disks.
pub async fn open_diff(link: &Link) -> io::Result<impl Duplex + use<>> {
    let port = read(link.control(post(control::DIFF_ROUTE, Vec::new())?).await?).await?;
    link.open(serde_json::from_slice(&port)?).await.map_err(io::Error::other)
}

/// Has a guest unpack a tar of another sandbox's files onto its root disk.
pub async fn carry(link: &Link, tar: Body) -> Result<()> {
    let request = Request::post(control::CARRY_ROUTE).body(tar).step("carry the files")?;
    let response = link.control(request).await.step("carry the files")?;
    match response.status() {
        StatusCode::NO_CONTENT => Ok(()),
        StatusCode::NOT_FOUND => Err(too_old("`coppice.carry`")),
        StatusCode::BAD_REQUEST => Err(Error::BadFiles(format!(
            "the carried files do not fit: {}",
            refusal(response).await
        ))),
        _ => Err(refusal(response).await).step("carry the files"),
    }
}

fn too_old(feature: &str) -> Error {
    Error::Invalid(format!(
        "its guest tools are too old for {feature}: run `coppice setup` for `base`, build any other \
         template again, or start with `memory: false`"
    ))
}

/// Readies a guest for a capture that may be restored more than once, so that its programs draw
/// other numbers in each clone. A guest that does not answer, or whose envd predates
/// the route, is captured all the same.
pub async fn prepare_clone(link: &Link) {
    if let Err(error) = order(link, control::PREPARE_CLONE_ROUTE, Vec::new(), PREPARE_LIMIT).await {
        tracing::warn!(%error, "the guest did not prepare to be cloned");
    }
}

/// Whether the guest writes out its files before a capture. Its memory holds them otherwise, and
/// they would be missing from a boot of that disk.
#[derive(Clone, Copy)]
pub enum Flush {
    No,
    /// If it can. Otherwise the sandbox's record says so.
    Try,
    Must,
}

/// Has the guest write out its files. A guest with much to write gets the time for that, and
/// one whose envd is silent does not: that fails before the SDKs would give up.
pub async fn flush(link: &Link, flush: Flush) -> Result<()> {
    let patience = match flush {
        Flush::No => return Ok(()),
        Flush::Try => Duration::from_secs(15),
        Flush::Must => Duration::from_secs(40),
    };
    let silence = async {
        let mut answered = Instant::now();
        loop {
            tokio::time::sleep(FLUSH_PROBE_INTERVAL).await;
            match check_health(link).await {
                Ok(()) => answered = Instant::now(),
                Err(error) if answered.elapsed() >= patience => return error,
                Err(_) => {}
            }
        }
    };
    let flushed = tokio::select! {
        flushed = order(link, control::SYNC_ROUTE, Vec::new(), FLUSH_LIMIT) => flushed.map(drop),
        error = silence => Err(error),
    };
    flushed.step("flush the guest's files")
}

pub async fn check_health(link: &Link) -> io::Result<()> {
    ask(link, get("/health", "")?).await.map(drop)
}

pub async fn metrics(link: &Link, token: &str) -> io::Result<envd::Metrics> {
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
    let parsed = serde_json::from_str::<serde_json::Value>(&text).unwrap_or_default();
    let text = parsed["message"].as_str().unwrap_or(&text).replace('"', "`");
    let kind = if status == StatusCode::NOT_FOUND {
        io::ErrorKind::Unsupported
    } else {
        io::ErrorKind::Other
    };
    io::Error::new(kind, format!("envd answered {status}: {}", text.escape_debug()))
}
