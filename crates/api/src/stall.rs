//! Gives up on a request whose client has stopped sending its body.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use hyper::body::{Body as _, Frame, SizeHint};
use tokio::time::{Sleep, sleep};

use crate::error::ApiError;
use crate::target;

pub(crate) const STALL_LIMIT: Duration = Duration::from_secs(60);

/// Runs `answer`, and makes its response a 408 if it has waited `limit` for a piece of the body.
/// Time in which the body is not being read, as when a guest is slow, does not count.
pub(crate) async fn guard<F: Future<Output = Response>>(
    limit: Duration,
    request: Request,
    answer: impl FnOnce(Request) -> F,
) -> Response {
    // A stream of no stated length into a sandbox may be a command's input, and silent for hours.
    let may_rest =
        request.body().size_hint().exact().is_none() && target::named(request.headers()).is_some();
    let is_timed = !may_rest && !request.body().is_end_stream();
    let has_stalled = is_timed.then(Arc::<AtomicBool>::default);
    let request = match has_stalled.clone() {
        Some(has_stalled) => {
            request.map(|body| Body::new(Timed { body, limit, wait: None, has_stalled }))
        }
        None => request,
    };
    let response = answer(request).await;
    if !has_stalled.is_some_and(|it| it.load(Relaxed)) {
        return response;
    }
    let message = format!("nothing of the request's body has come for {} s", limit.as_secs());
    ([(header::CONNECTION, "close")], ApiError::new(StatusCode::REQUEST_TIMEOUT, message))
        .into_response()
}

struct Timed {
    body: Body,
    limit: Duration,
    /// Begins when the reader first finds nothing.
    wait: Option<Pin<Box<Sleep>>>,
    has_stalled: Arc<AtomicBool>,
}

impl hyper::body::Body for Timed {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let Self { body, limit, wait, has_stalled } = self.get_mut();
        if let Poll::Ready(frame) = Pin::new(body).poll_frame(cx) {
            *wait = None;
            return Poll::Ready(frame);
        }
        ready!(wait.get_or_insert_with(|| Box::pin(sleep(*limit))).as_mut().poll(cx));
        has_stalled.store(true, Relaxed);
        Poll::Ready(Some(Err(axum::Error::new(io::Error::from(io::ErrorKind::TimedOut)))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

#[cfg(test)]
mod tests {
    use coppice_protocol::api::SANDBOX_ID_HEADER;
    use futures_util::{StreamExt, stream};
    use http_body_util::BodyExt;

    use super::*;

    const LIMIT: Duration = Duration::from_millis(100);

    /// The client waits `gap` before each of six pieces, and the server `rest` after each.
    async fn status(header: &str, gap: Duration, rest: Duration) -> u16 {
        let pieces = stream::iter(0..6).then(move |_| async move {
            sleep(gap).await;
            Ok::<_, io::Error>("piece")
        });
        let request = Request::builder().header(header, "x").body(Body::from_stream(pieces));
        let read = async |request: Request| {
            let mut body = request.into_body();
            while let Some(Ok(_)) = body.frame().await {
                sleep(rest).await;
            }
            ().into_response()
        };
        guard(LIMIT, request.unwrap(), read).await.status().as_u16()
    }

    #[tokio::test]
    async fn only_a_silent_client_is_given_up() {
        let statuses = tokio::join!(
            status("any", LIMIT * 1000, Duration::ZERO),
            status("any", LIMIT / 2, Duration::ZERO),
            status("any", LIMIT / 10, LIMIT * 2),
            status(SANDBOX_ID_HEADER, LIMIT * 2, Duration::ZERO),
        );
        assert_eq!(statuses, (408, 200, 200, 200));
    }
}
