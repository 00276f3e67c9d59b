//! The routes that make templates from images, and that keep, convert and publish images.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use coppice_image::Credentials;
use coppice_library::{Progress, Pushed as What, Source};
use coppice_model::Wanted;
use coppice_protocol::images::{Image, ImageQuery, PullImage, TagImage};
use coppice_protocol::storage::{Convert, Converted, Push, Pushed};
use coppice_protocol::templates::{self, Pull, PullEvent};
use futures_util::stream;
use tokio::sync::{mpsc, watch};

use crate::auth::Caller;
use crate::error::{ApiError, Result, ensure};
use crate::extract::{Body, Query, blocking_reader};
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
    build(caller, pull, Source::Stream(blocking_reader(body))).await
}

/// Makes a template from an image, and streams its progress.
async fn build(Caller { node, owner, .. }: Caller, pull: Pull, source: Source) -> Result<Response> {
    let size =
        Wanted { cpus: pull.cpu_count, memory_mib: pull.memory_mb, disk_mib: pull.disk_size_mb }
            .or(node.config.library.size);
    let (report, progress) = reporter();
    let work = node.library.pull(&owner, &pull.name, size, pull.image, source, report).await?;
    Ok(with_progress(progress, async move {
        Ok(PullEvent::Done(views::alone(&node, &work.await?, views::template).await?.into()))
    }))
}

/// Only the latest progress is kept, so a slow client does not slow the work.
fn reporter() -> (Progress, watch::Receiver<Option<PullEvent>>) {
    let (latest, progress) = watch::channel(None);
    let report = move |step: &str, done, total| {
        latest.send_replace(Some(PullEvent::Progress { step: step.to_owned(), done, total }));
    };
    (Arc::new(report), progress)
}

fn with_progress(
    mut progress: watch::Receiver<Option<PullEvent>>,
    work: impl Future<Output = Result<PullEvent>> + Send + 'static,
) -> Response {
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
        let last = tokio::select! { result = work => result, never = follow => never };
        let _ = events.send(Some(last.unwrap_or_else(|it| PullEvent::Error(it.into_body())))).await;
    });
    views::lines(stream::poll_fn(move |cx| lines.poll_recv(cx)))
}

pub(crate) async fn pull(
    Caller { node, owner, .. }: Caller,
    Body(pull): Body<PullImage>,
) -> Response {
    let ((report, progress), login) = (reporter(), credentials(pull.credentials));
    with_progress(progress, async move {
        Ok(PullEvent::Image(
            node.library.images.pull_named(owner, pull.image, login, report).await?.into(),
        ))
    })
}

pub(crate) async fn list(
    Caller { node, owner, .. }: Caller,
    Query(query): Query<ImageQuery>,
) -> Result<Json<Vec<Image>>> {
    Ok(Json(node.library.images.list(&owner, query.name.as_deref()).await?))
}

pub(crate) async fn tag(
    Caller { node, owner, .. }: Caller,
    Body(tag): Body<TagImage>,
) -> Result<Json<Image>> {
    Ok(Json(node.library.images.tag(owner, tag.image, &tag.name).await?))
}

pub(crate) async fn remove(
    Caller { node, owner, .. }: Caller,
    Query(query): Query<ImageQuery>,
) -> Result<StatusCode> {
    let name = query.name.ok_or_else(|| ApiError::invalid("name is missing"))?;
    node.library.images.remove(owner, name).await?;
    Ok(StatusCode::NO_CONTENT)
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
