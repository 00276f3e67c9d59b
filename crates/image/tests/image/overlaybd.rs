//! Images that are pushed to `docker-registry`, and read from it by range through a front with faults.

use std::io::Cursor;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use axum::Router;
use axum::extract::Path;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use coppice_image::{Access, Connections, Converted, ErrorKind};
use coppice_layers::{Layer, Stack};
use serde_json::{Value, json};

use crate::inspect::Disk;
use crate::registry::{DockerRegistry, image, serve};
use crate::{Store, assert_fails, sh};

pub fn operator() -> Access {
    Access { is_operator: true, ..Access::default() }
}

/// A registry with `app:plain` and `app:converted`, and the bytes of that disk.
async fn registry() -> (DockerRegistry, Vec<u8>) {
    let (registry, store, mut image) =
        (DockerRegistry::start(false).await, Store::new(), image("top"));
    registry.push(&image.source(), "app:plain", "oci");
    let Converted { layers, config, .. } = store.import(&image.source()).unwrap();
    let (target, scratch) = (format!("{}/app:converted", registry.address), store.dir.path());
    let push =
        || coppice_image::push(&target, operator(), (&store.dir, &layers), config.clone(), scratch);
    assert_eq!(push().await.unwrap(), push().await.unwrap());
    assert_eq!(store.files(), layers.len());
    (registry, data(&store.dir.stack(&layers).unwrap()))
}

fn data(stack: &Stack) -> Vec<u8> {
    let read = |extent: coppice_layers::Extent| {
        let mut bytes = vec![0; extent.len.try_into().unwrap()];
        stack.read_at(&mut bytes, extent.offset).map(|()| bytes).unwrap()
    };
    stack.extents().filter(|extent| !extent.zeroed).flat_map(read).collect()
}

/// The disk of an image that stayed in its registry, fetched a MiB at a time.
async fn fetch(image: &Converted) -> Vec<u8> {
    assert_eq!(image.remote.len(), image.layers.len());
    let (connections, mut layers) = (Connections::default(), Vec::new());
    for (_, remote) in &image.remote {
        let (blob, mut bytes) = (connections.open(remote, operator()).await.unwrap(), Vec::new());
        for start in (0..remote.size).step_by(1 << 20) {
            bytes.extend(blob.read(start..remote.size.min(start + (1 << 20))).await.unwrap());
        }
        let mut archive = tar::Archive::new(Cursor::new(&bytes));
        let names = archive.entries().unwrap().map(|it| it.unwrap().path_bytes().into_owned());
        assert_eq!(names.collect::<Vec<_>>(), [b"overlaybd.commit"]);
        layers.push(Arc::new(Layer::open("blob", bytes).unwrap()));
    }
    data(&Stack::new(layers).unwrap())
}

async fn relay(url: String, mut headers: HeaderMap) -> Response {
    headers.remove("host");
    let answer = reqwest::Client::builder().no_proxy().build().unwrap().get(url).headers(headers);
    let answer = answer.send().await.unwrap();
    (answer.status(), answer.headers().clone(), answer.bytes().await.unwrap()).into_response()
}

/// The repository's name chooses how it misbehaves. Tokens and links to blobs soon expire.
async fn front(registry: &DockerRegistry) -> String {
    let (behind, clock) =
        (format!("http://{}/v2/app", registry.address), Arc::new(AtomicU32::new(0)));
    let (base, now) = (behind.clone(), clock.clone());
    let link = async move |Path((expiry, digest)): Path<(u32, String)>, headers: HeaderMap| {
        assert!(!headers.contains_key("authorization"));
        match now.fetch_add(1, SeqCst) < expiry {
            true => relay(format!("{base}/blobs/{digest}"), headers).await,
            false => StatusCode::FORBIDDEN.into_response(),
        }
    };
    let storage = serve(|_| Router::new().route("/{expiry}/{digest}", get(link))).await;
    let inspect = r#"skopeo inspect --raw --tls-verify=false "docker://$1/app:converted""#;
    let manifest = sh(inspect, &[&registry.address]);
    let digest = sh(r#"printf %s "$1" | sha256sum | cut -c -64"#, &[&manifest]);
    let referrers = json!({"manifests": [{
        "digest": format!("sha256:{}", digest.trim()),
        "size": manifest.len(),
        "artifactType": "application/vnd.containerd.overlaybd.native.v1+json",
    }]});
    serve(|address| {
        let now = clock.clone();
        let token = async move || json!({"token": (now.load(SeqCst) + 8).to_string()}).to_string();
        let api = async move |Path([name, kind, id]): Path<[String; 3]>, mut headers: HeaderMap| {
            let now = clock.fetch_add(1, SeqCst);
            let expiry = headers.get("authorization").and_then(|it| it.to_str().ok()?[7..].parse().ok());
            if name == "expiring" && expiry <= Some(now) {
                let challenge = format!(r#"Bearer realm="http://{address}/token""#);
                return (StatusCode::UNAUTHORIZED, [("www-authenticate", challenge)]).into_response();
            }
            match (&*name, &*kind) {
                ("busy", _) if now % 5 == 1 => {
                    return (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "0")]).into_response();
                }
                ("busy", _) if now % 5 == 3 => return StatusCode::BAD_GATEWAY.into_response(),
                ("closed", _) => {
                    return (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "900")]).into_response();
                }
                ("linked", "blobs") => {
                    return Redirect::temporary(&format!("http://{storage}/{}/{id}", now + 6))
                        .into_response();
                }
                ("referrers", "referrers") => return referrers.to_string().into_response(),
                ("private", _) if !headers.contains_key("authorization") => {
                    return StatusCode::UNAUTHORIZED.into_response();
                }
                ("hollow", "manifests") => {
                    let mut manifest: Value = serde_json::from_str(&manifest).unwrap();
                    for layer in manifest["layers"].as_array_mut().unwrap() {
                        layer["annotations"]["containerd.io/snapshot/overlaybd/acceleration-layer"] =
                            "yes".into();
                    }
                    return manifest.to_string().into_response();
                }
                ("tagged", "manifests") if id.starts_with("sha256-") => {
                    return referrers.to_string().into_response();
                }
                ("turbo", "manifests") => {
                    let mut manifest: Value = serde_json::from_str(&manifest).unwrap();
                    manifest["layers"][1]["annotations"]["containerd.io/snapshot/overlaybd/version"] =
                        "0.1.0-turbo.ociv1".into();
                    return manifest.to_string().into_response();
                }
                ("whole", _) => drop(headers.remove("range")),
                // It honours only the probe.
                ("fickle", _) if headers.get("range").is_some_and(|it| it != "bytes=0-2047") => {
                    headers.remove("range");
                }
                _ => {}
            }
            relay(format!("{behind}/{kind}/{id}"), headers).await
        };
        Router::new().route("/token", get(token)).route("/v2/{name}/{kind}/{id}", get(api))
    })
    .await
}

#[tokio::test]
async fn ranges_are_read_through_every_fault() {
    let ((registry, expected), store) = (registry().await, Store::new());
    let front = front(&registry).await;
    for name in ["app", "expiring", "busy", "linked", "fickle"] {
        let image = store.pull(&format!("{front}/{name}:converted"), None).await.unwrap();
        assert!(fetch(&image).await == expected, "{name}");
    }
    let public = store.pull(&format!("{front}/app:converted"), Some("secret")).await.unwrap();
    assert!(fetch(&public).await == expected);
    assert!(public.remote.iter().all(|(_, remote)| remote.credentials.is_none()));
    let pull = async |name| store.pull(&format!("{front}/{name}:converted"), None).await;
    assert_fails(pull("closed").await, ErrorKind::Unreachable, "asked for no requests for 8");
    assert_fails(pull("turbo").await, ErrorKind::Invalid, "turboOCI is not supported");
    assert_fails(pull("hollow").await, ErrorKind::Invalid, "no disk layer");
    assert_eq!(store.files(), 0);

    // An attached conversion does not make a plain image lazy, and a lazy image does not come to
    // depend on a request's password.
    for name in ["referrers:plain", "tagged:plain", "whole:converted", "private:converted"] {
        let store = Store::new();
        let image = store.pull(&format!("{front}/{name}"), Some("secret")).await.unwrap();
        assert!(image.remote.is_empty(), "{name}");
        assert_eq!(Disk::checked(&store, &image.layers).cat("top"), "top");
    }
}
