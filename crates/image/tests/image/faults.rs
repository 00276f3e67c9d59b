//! Where credentials go, what a lookup costs, and which failures are tried again.

use std::fs;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, Request};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{any, get};
use coppice_image::{Access, Credentials, ErrorKind};
use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};

use crate::build::digest;
use crate::inspect::Disk;
use crate::registry::{DockerRegistry, image, serve};
use crate::{Store, assert_fails};

const PATIENCE: Duration = Duration::from_secs(60);

type Log = Arc<Mutex<Vec<String>>>;

fn access(username: &str) -> Access {
    let credentials = Some(Credentials { username: username.into(), password: "secret".into() });
    Access { credentials, is_operator: true, ..Access::default() }
}

fn challenge(text: &str) -> Response {
    (StatusCode::UNAUTHORIZED, [("www-authenticate", text)]).into_response()
}

/// A server that answers `answer(path)`, and logs each request's method and `Authorization`.
async fn recorder(answer: fn(&str) -> Response) -> (String, Log) {
    let log = Log::default();
    let seen = log.clone();
    let handle = async move |request: Request| {
        let login = request.headers().get("authorization").map_or("-", |it| it.to_str().unwrap());
        seen.lock().unwrap().push(format!("{} {login}", request.method()));
        answer(request.uri().path())
    };
    (serve(|_| Router::new().fallback(handle)).await, log)
}

#[tokio::test]
async fn no_hop_of_a_redirect_gets_the_password() {
    let (cdn, log) = recorder(|path| match path {
        "/1" => Redirect::temporary("/2").into_response(),
        "/2" => Redirect::to("/3").into_response(),
        _ => "manifest".into_response(),
    })
    .await;
    let onward = Redirect::temporary(&format!("http://{cdn}/1"));
    let registry = serve(|address| {
        let api = async move |Path(name): Path<String>, headers: HeaderMap| match &*name {
            "token" => challenge(&format!(r#"Bearer realm="http://{address}/token""#)),
            _ if !headers.contains_key("authorization") => challenge("Basic"),
            // A redirect within the registry keeps it.
            "app" => Redirect::temporary("/v2/moved/manifests/latest").into_response(),
            _ => Redirect::temporary(&format!("http://{cdn}/1")).into_response(),
        };
        let token = any(async move || onward);
        Router::new().route("/v2/{name}/manifests/latest", get(api)).route("/token", token)
    })
    .await;

    let found = coppice_image::resolve(&format!("{registry}/app"), access("alice"), PATIENCE).await;
    assert_eq!(found.unwrap(), digest(b"manifest"));
    let url = format!("http://alice:secret@{registry}/v2/app/manifests/latest");
    let file = coppice_image::download(&url, access("alice")).await.unwrap();
    assert_eq!(file.text().await.unwrap(), "manifest");
    // An identity token travels in the body.
    let found =
        coppice_image::resolve(&format!("{registry}/token"), access("<token>"), PATIENCE).await;
    assert_fails(found, ErrorKind::Unreachable, "it leads a body to another server");
    assert_eq!(*log.lock().unwrap(), [["HEAD -"; 3], ["GET -"; 3], ["GET -"; 3]].concat());
}

#[tokio::test]
async fn a_mirror_gets_no_password_and_its_refusal_is_not_final() {
    let (registry, store) = (DockerRegistry::start(true).await, Store::new());
    let reference = registry.push(&image("private").source(), "private", "oci");
    let (asking, log) = recorder(|_| challenge("Basic")).await;
    let (broken, _) = recorder(|_| "no manifest".into_response()).await;
    let places = [&asking, &broken, &registry.address];
    let mirrors = places.map(|at| format!("{}={at}", registry.address).parse().unwrap());
    let access = Access { mirrors: mirrors.into(), ..access("alice") };
    let pulled = coppice_image::pull(&reference, access, &store.dir, store.log.clone()).await;
    assert_eq!(Disk::checked(&store, &pulled.unwrap().layers).cat("top"), "private");
    assert_eq!(*log.lock().unwrap(), ["GET -"; 2]);
}

#[tokio::test]
async fn a_tag_is_resolved_with_head_where_that_gives_a_digest() {
    let (registry, log) = recorder(|path| match path.contains("terse") {
        true => "manifest".into_response(),
        false => [("docker-content-digest", digest(b"manifest"))].into_response(),
    })
    .await;
    for (name, requests) in [("app", &["HEAD -"][..]), ("terse", &["HEAD -", "GET -"])] {
        let found =
            coppice_image::resolve(&format!("{registry}/{name}"), access("a"), PATIENCE).await;
        assert_eq!(found.unwrap(), digest(b"manifest"));
        assert_eq!(std::mem::take(&mut *log.lock().unwrap()), requests);
    }
}

/// Passes connections on to `target`, but closes the first two.
async fn unsteady(target: String) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        for _ in 0..2 {
            drop(listener.accept().await);
        }
        while let Ok((mut client, _)) = listener.accept().await {
            let mut server = TcpStream::connect(&target).await.unwrap();
            tokio::spawn(
                async move { tokio::io::copy_bidirectional(&mut client, &mut server).await },
            );
        }
    });
    address
}

#[tokio::test]
async fn broken_connections_a_busy_token_service_and_cut_blobs_are_tried_again() {
    let image = Arc::new(image("top"));
    let manifest = fs::read(image.path(&image.manifest())).unwrap();
    let refusals = Arc::new(Mutex::new(vec![]));
    let pending = refusals.clone();
    let token = async move || match pending.lock().unwrap().pop() {
        Some(status) => Err::<_, StatusCode>(status),
        None => Ok(json!({"token": "granted"}).to_string()),
    };
    let tokens = unsteady(serve(|_| Router::new().route("/", get(token))).await).await;
    let answers = Arc::new(Mutex::new(0));
    let api = async move |Path([name, kind, id]): Path<[String; 3]>, headers: HeaderMap| {
        if !headers.contains_key("authorization") {
            return challenge(&format!(r#"Bearer realm="http://{tokens}/""#));
        } else if kind == "manifests" {
            return manifest.into_response();
        }
        let blob = fs::read(image.path(&json!({"digest": id}))).unwrap();
        let range = headers.get("range").filter(|_| name == "ranges");
        let start =
            range.map_or(0, |it| it.to_str().unwrap()[6..].trim_matches('-').parse().unwrap());
        // Without ranges, each answer gets further than the one before.
        let length = match &*name {
            "ranges" => 400 << 10,
            _ => {
                let mut answers = answers.lock().unwrap();
                *answers += 1;
                *answers << 20
            }
        };
        let end = blob.len().min(start + length);
        let cut = stream::iter((end < blob.len()).then_some(())).then(async |()| {
            tokio::time::sleep(Duration::from_millis(50)).await;
            Err(std::io::Error::other("cut"))
        });
        let body = Body::from_stream(stream::iter([Ok(blob[start..end].to_vec())]).chain(cut));
        let range = [("content-range", format!("bytes {start}-{}/{}", blob.len() - 1, blob.len()))];
        match start {
            0 => body.into_response(),
            _ => (StatusCode::PARTIAL_CONTENT, range, body).into_response(),
        }
    };
    let registry = serve(|_| Router::new().route("/v2/{name}/{kind}/{id}", get(api))).await;
    for name in ["ranges", "whole"] {
        *refusals.lock().unwrap() = vec![StatusCode::TOO_MANY_REQUESTS, StatusCode::BAD_GATEWAY];
        let (store, reference) =
            (Store::new(), format!("{}/{name}", unsteady(registry.clone()).await));
        let layers = store.pull(&reference, None).await.unwrap().layers;
        assert_eq!(Disk::checked(&store, &layers).cat("top"), "top");
    }
}
