//! The routes that make templates from images, and that convert and publish images.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use coppice_image::Credentials;
use coppice_library::{Pushed as What, Source};
use coppice_model::Wanted;
use coppice_protocol::storage::{Convert, Converted, Push, Pushed};
use coppice_protocol::templates::{self, Pull, PullEvent};
use futures_util::{StreamExt, stream};
use tokio::sync::{mpsc, watch};
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::auth::Caller;
use crate::error::{ApiError, Result, ensure};
use crate::extract::{Body, Query};
use crate::views;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) fn credentials(given: Option<templates::Credentials>) -> Option<Credentials> {
    given.map(|given| Credentials { username: given.username, password: given.password })
}

pub(crate) async fn from_registry(caller: Caller, Body(mut pull): Body<Pull>) -> Result<Response> {
    if ["oci:", "docker-archive:"].iter().any(|local| pull.image.starts_with(local)) {
        return Err(ApiError::invalid(
            "image names a local source, and a request cannot name the node's files: \
             use `coppice pull`, which uploads it",
        ));
    }
    let credentials = credentials(pull.credentials.take());
    let source = if pull.if_changed { Source::RegistryIfChanged } else { Source::Registry };
    build(caller, pull, source(credentials)).await
}

pub(crate) async fn from_body(
    caller: Caller,
    Query(pull): Query<Pull>,
    body: axum::body::Body,
) -> Result<Response> {
    ensure(!pull.if_changed, "ifChanged is for an image in a registry")?;
    // The upload is read to its end even after a failure. Closing on it would reset the
    // connection, and the client would never see the reason.
    let (sender, mut chunks) = mpsc::channel(8);
    tokio::spawn(async move {
        let mut body = body.into_data_stream();
        while let Some(chunk) = body.next().await {
            let broken = chunk.is_err();
            let _ = sender.send(chunk.map_err(io::Error::other)).await;
            if broken {
                break;
            }
        }
    });
    let reader = StreamReader::new(stream::poll_fn(move |cx| chunks.poll_recv(cx)));
    build(caller, pull, Source::Stream(Box::new(SyncIoBridge::new(reader)))).await
}

/// Makes a template from an image, and streams its progress.
async fn build(Caller { node, owner, .. }: Caller, pull: Pull, source: Source) -> Result<Response> {
    let size =
        Wanted { cpus: pull.cpu_count, memory_mib: pull.memory_mb, disk_mib: pull.disk_size_mb }
            .or(node.config.library.size);
    // Only the latest progress is kept, so a slow client does not slow the build.
    let (latest, mut progress) = watch::channel(None);
    let report = move |step: &str, done, total| {
        latest.send_replace(Some(PullEvent::Progress { step: step.to_owned(), done, total }));
    };
    let work =
        node.library.pull(&owner, &pull.name, size, pull.image, source, Arc::new(report)).await?;

    let (events, mut lines) = mpsc::channel(1);
    tokio::spawn(async move {
        let follow = async {
            while progress.changed().await.is_ok() {
                let event = progress.borrow_and_update().clone();
                let _ = events.send(event).await;
                tokio::time::sleep(PROGRESS_INTERVAL).await;
            }
            std::future::pending().await
        };
        let work = async { views::alone(&node, &work.await?, views::template).await };
        let last = match tokio::select! { result = work => result, never = follow => never } {
            Ok(template) => PullEvent::Done(Box::new(template)),
            Err(error) => PullEvent::Error(ApiError::from(error).into_body()),
        };
        let _ = events.send(Some(last)).await;
    });
    let lines = stream::poll_fn(move |cx| lines.poll_recv(cx))
        .map(|event| Ok::<_, Infallible>(Bytes::from(format!("{}\n", serde_json::json!(event)))));
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], axum::body::Body::from_stream(lines))
        .into_response())
}

pub(crate) async fn convert(
    Caller { node, owner, .. }: Caller,
    Body(Convert { image, credentials: login, refresh }): Body<Convert>,
) -> Result<Json<Converted>> {
    let login = credentials(login);
    let (layers, was_known) =
        node.library.images.convert_ahead(owner, image.clone(), login, refresh).await?;
    Ok(Json(Converted { image, layers, was_known }))
}

pub(crate) async fn push(
    Caller { node, owner, .. }: Caller,
    Body(push): Body<Push>,
) -> Result<Json<Pushed>> {
    let what = match (push.template, push.image, push.image_credentials) {
        (Some(template), None, None) => What::Template(template),
        (None, Some(image), login) => What::Image(image, credentials(login)),
        _ => return Err(ApiError::invalid("give either template, or image and its credentials")),
    };
    let image =
        node.library.push(&owner, what, &push.target, credentials(push.credentials)).await?;
    Ok(Json(Pushed { image }))
}
