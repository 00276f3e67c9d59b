//! Pulls from `docker-registry`, and from a scripted registry for what that cannot be made to do.

use std::collections::HashMap;
use std::fs::{self, File};
use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, Query};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use base64::prelude::{BASE64_STANDARD, Engine};
use coppice_image::ErrorKind::{Invalid, NotFound, Unreachable};
use coppice_image::{Converted, Credentials, Error};
use futures_util::{StreamExt, stream};
use serde_json::json;
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpSocket};

use crate::build::{ARCHITECTURE, Image, Tar};
use crate::inspect::Disk;
use crate::overlaybd::operator;
use crate::{Random, Store, assert_fails, sh};

/// The user `alice` with the password `secret`.
const HTPASSWD: &str = "alice:$2b$04$dxEOPN/y6Pd3fSKcpSn1cO/WUCrVJzHSl3V2pr.VerjMCoqvOMUWy";

pub struct DockerRegistry {
    process: Child,
    pub address: String,
    dir: TempDir,
}

impl DockerRegistry {
    pub async fn start(private: bool) -> Self {
        let dir = TempDir::new().unwrap();
        let path = |name| dir.path().join(name);
        // It does not tell which port it was given, so one is chosen for it.
        let address =
            TcpListener::bind("127.0.0.1:0").await.unwrap().local_addr().unwrap().to_string();
        let mut config = json!({
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": path("data")}},
            "http": {"addr": address},
        });
        if private {
            fs::write(path("htpasswd"), HTPASSWD).unwrap();
            config["auth"] = json!({"htpasswd": {"realm": "test", "path": path("htpasswd")}});
        }
        fs::write(path("config"), config.to_string()).unwrap();
        let log = File::create(path("log")).unwrap();
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(path("config")).stdout(log.try_clone().unwrap()).stderr(log);
        let mut this = Self { process: command.spawn().unwrap(), address, dir };
        while !this.log().contains("listening on") {
            assert!(this.process.try_wait().unwrap().is_none(), "{}", this.log());
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        this
    }

    fn log(&self) -> String {
        fs::read_to_string(self.dir.path().join("log")).unwrap()
    }

    pub fn push(&self, source: &str, name: &str, format: &str) -> String {
        let reference = format!("{}/{name}", self.address);
        let script = r#"skopeo --insecure-policy copy --all --dest-tls-verify=false \
            --dest-creds alice:secret --format "$3" "$1" "docker://$2""#;
        sh(script, &[&source, &reference, &format]);
        reference
    }

    /// The file that holds a blob.
    fn blob(&self, descriptor: &serde_json::Value) -> std::path::PathBuf {
        let hex = &descriptor["digest"].as_str().unwrap()["sha256:".len()..];
        self.dir
            .path()
            .join(format!("data/docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]))
    }
}

impl Drop for DockerRegistry {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl Store {
    pub async fn pull(&self, reference: &str, password: Option<&str>) -> Result<Converted, Error> {
        let credentials =
            password.map(|it| Credentials { username: "alice".into(), password: it.into() });
        let access = coppice_image::Access { credentials, is_operator: true, ..Default::default() };
        coppice_image::pull(reference, access, &self.dir, self.log.clone()).await
    }
}

pub fn image(top: &str) -> Image {
    let base = Tar::default().file("base", Random(0).bytes(3 << 20));
    Image::new(&[base.finish(), Tar::default().file("top", top).finish()])
}

#[tokio::test]
async fn tags_digests_and_indexes() {
    let (registry, mut image) = (DockerRegistry::start(false).await, image("top"));
    let local = Store::new();
    let expected = local.bytes(&local.import(&image.source()).unwrap().layers);
    let index = image.index(&["s390x", ARCHITECTURE, "riscv64"]);
    let all = image.tag("all", index.clone());
    let by_digest = format!("{}/team/app@{}", registry.address, index["digest"].as_str().unwrap());
    for reference in [
        registry.push(&all, "team/app", "oci"),
        registry.push(&all, "team/app:docker", "v2s2"),
        by_digest.clone(),
    ] {
        let store = Store::new();
        let converted = store.pull(&reference, None).await.unwrap();
        assert_eq!(converted.config.env["ARCH"], ARCHITECTURE);
        let resolved =
            coppice_image::resolve(&reference, operator(), Duration::from_secs(60)).await;
        assert_eq!(converted.digest, Some(resolved.unwrap()));
        assert_eq!(*store.log.claims.lock().unwrap(), converted.layers);
        assert!(store.bytes(&converted.layers) == expected);
    }

    let missing = format!("{}/team/app:v9", registry.address);
    let cause = format!("the registry {} has no image team/app:v9", registry.address);
    assert_fails(local.pull(&missing, None).await, NotFound, &cause);
    let foreign = image.index(&["s390x"]);
    let foreign = registry.push(&image.tag("foreign", foreign), "foreign", "oci");
    assert_fails(local.pull(&foreign, None).await, Invalid, "is for linux/s390x");
    fs::write(registry.blob(&index), fs::read_to_string(registry.blob(&index)).unwrap() + " ")
        .unwrap();
    assert_fails(local.pull(&by_digest, None).await, Invalid, "the manifest is damaged");
}

#[tokio::test]
async fn a_cached_base_is_not_downloaded_and_a_damaged_one_is_refused() {
    let (registry, store) = (DockerRegistry::start(false).await, Store::new());
    let (mut first, mut second) = (image("first"), image("second"));
    store.pull(&registry.push(&first.source(), "first", "oci"), None).await.unwrap();
    let reference = registry.push(&second.source(), "second", "oci");

    let base = registry.blob(&second.layers[0]);
    let mut bytes = fs::read(&base).unwrap();
    bytes[4] ^= 1; // gzip's time stamp, which only the digest covers
    fs::write(base, bytes).unwrap();
    let layers = store.pull(&reference, None).await.unwrap().layers;
    assert_eq!((Disk::checked(&store, &layers).cat("top"), store.files()), ("second".into(), 3));

    let empty = Store::new();
    assert_fails(empty.pull(&reference, None).await, Invalid, "the layer is damaged: its digest");
    assert_eq!(empty.files(), 0);
}

#[tokio::test]
async fn basic_authentication() {
    let (registry, store) = (DockerRegistry::start(true).await, Store::new());
    let reference = registry.push(&image("private").source(), "private", "oci");
    assert_fails(store.pull(&reference, None).await, Invalid, "needs credentials");
    let wrong = store.pull(&reference, Some("guess")).await;
    assert_fails(wrong, Invalid, r#"refused the credentials of "alice""#);
    let layers = store.pull(&reference, Some("secret")).await.unwrap().layers;
    assert_eq!(Disk::checked(&store, &layers).cat("top"), "private");
}

pub async fn serve(router: impl FnOnce(String) -> Router) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(axum::serve(listener, router(address.clone())).into_future());
    address
}

/// Serves `image` with tokens that are good for one request, and its blobs from a second server.
/// The repository's name chooses a fault.
async fn scripted_registry(image: Image) -> String {
    let manifest = fs::read(image.path(&image.manifest())).unwrap();
    let image = Arc::new(image);
    let blob = async move |Path((name, digest)): Path<(String, String)>, headers: HeaderMap| {
        assert!(!headers.contains_key("authorization"));
        let bytes = fs::read(image.path(&json!({"digest": digest}))).unwrap();
        let start = stream::iter(bytes.get(..2 << 20).map(|start| Ok(start.to_vec())));
        let failure = async {
            tokio::task::yield_now().await;
            Err(std::io::Error::other("cut"))
        };
        match &*name {
            "cut" if bytes.len() > 2 << 20 => Body::from_stream(start.chain(stream::once(failure))),
            "stalled" if bytes.len() > 2 << 20 => Body::from_stream(start.chain(stream::pending())),
            _ => bytes.into(),
        }
    };
    let storage = serve(|_| Router::new().route("/{name}/{digest}", get(blob))).await;

    let issued = Arc::new(AtomicU32::new(0));
    let valid = issued.clone();
    let token = async move |Query(query): Query<HashMap<String, String>>, headers: HeaderMap| {
        assert!(query["service"] == "a,b" && query["scope"].ends_with(":pull"));
        let alice = format!("Basic {}", BASE64_STANDARD.encode("alice:secret"));
        match headers.get("authorization") {
            None => Ok(json!({"access_token": "anonymous"}).to_string()),
            Some(it) if *it == alice => {
                Ok(json!({"token": issued.load(SeqCst).to_string()}).to_string())
            }
            Some(_) => Err(StatusCode::UNAUTHORIZED),
        }
    };
    serve(|address| {
        let api = async move |Path([name, kind, id]): Path<[String; 3]>,
                              headers: HeaderMap|
                    -> Response {
            let expected = format!("Bearer {}", valid.load(SeqCst));
            if headers.get("authorization").is_none_or(|it| *it != expected) {
                let challenge = format!(r#"Bearer service="a,b",realm="http://{address}/token""#);
                return (StatusCode::UNAUTHORIZED, [("www-authenticate", challenge)])
                    .into_response();
            }
            if name == "loop" {
                return Redirect::temporary("/v2/loop/manifests/latest").into_response();
            }
            valid.fetch_add(1, SeqCst);
            match (&*name, &*kind) {
                ("busy", _) => {
                    let body = json!({"errors": [{"message": "slow down"}]}).to_string();
                    (StatusCode::TOO_MANY_REQUESTS, body).into_response()
                }
                ("endless", _) => Body::from_stream(stream::repeat_with(|| {
                    std::io::Result::Ok(vec![b' '; 65536])
                }))
                .into_response(),
                (_, "manifests") => manifest.into_response(),
                _ => Redirect::temporary(&format!("http://{storage}/{name}/{id}")).into_response(),
            }
        };
        Router::new().route("/token", get(token)).route("/v2/{name}/{kind}/{id}", get(api))
    })
    .await
}

#[tokio::test]
async fn tokens_redirects_and_faults() {
    let (address, store) = (scripted_registry(image("top")).await, Store::new());
    let unreachable = format!("cannot reach the registry {address}");
    for (name, password, kind, cause) in [
        ("app", None, NotFound, "has no image app:latest, or denies access"),
        ("app", Some("guess"), Invalid, "refused the credentials"),
        ("busy", Some("secret"), Unreachable, "429 Too Many Requests (slow down)"),
        ("loop", Some("secret"), Unreachable, "too many redirects"),
        ("endless", Some("secret"), Invalid, "larger than 8 MiB"),
        ("cut", Some("secret"), Unreachable, &unreachable),
    ] {
        assert_fails(store.pull(&format!("{address}/{name}"), password).await, kind, cause);
    }
    assert_eq!(store.files(), 0);
    let layers = store.pull(&format!("{address}/app"), Some("secret")).await.unwrap().layers;
    assert_eq!(Disk::checked(&store, &layers).cat("top"), "top");
}

#[tokio::test]
async fn a_dropped_pull_ends_its_conversion() {
    let (address, store) = (scripted_registry(image("top")).await, Store::new());
    let until = async |condition: &dyn Fn() -> bool| {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let reference = format!("{address}/stalled");
    let started = || store.log.progress.lock().unwrap().len() > 1;
    tokio::select! {
        outcome = store.pull(&reference, Some("secret")) => panic!("{outcome:?}"),
        () = until(&started) => {}
    }
    // The conversion holds the observer for as long as it runs.
    until(&|| Arc::strong_count(&store.log) == 1).await;
    assert_eq!(store.files(), 0);
}

#[tokio::test]
async fn a_registry_that_is_down_is_named() {
    // Bound, so the port is ours, but not listening.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap();
    let outcome = Store::new().pull(&format!("{address}/app"), None).await;
    assert_fails(outcome, Unreachable, &format!("cannot reach the registry {address}"));
}
