//! Reads the parts of a request, with errors in the API's own form that name the field.

use std::io;

use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::error::{ApiError, Result};

pub(crate) const MAX_BODY: usize = 1 << 20;

/// A JSON body. An empty one counts as `{}`.
pub(crate) struct Body<T, const MAX: usize = MAX_BODY>(pub(crate) T);

impl<T: DeserializeOwned, S: Sync, const MAX: usize> FromRequest<S> for Body<T, MAX> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        parse(&read_body(request.into_body(), MAX).await?).map(Self)
    }
}

pub(crate) async fn read_body(body: axum::body::Body, most: usize) -> Result<bytes::Bytes> {
    axum::body::to_bytes(body, most).await.map_err(|_| {
        let message = format!("the request body is cut short, or larger than {most} bytes");
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    })
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let invalid = |reason: String| ApiError::invalid(format!("invalid request body: {reason}"));
    let text = Some(bytes.trim_ascii()).filter(|text| !text.is_empty()).unwrap_or(b"{}");
    if !text.starts_with(b"{") {
        return Err(invalid("it must be a JSON object".to_owned()));
    }
    let mut json = serde_json::Deserializer::from_slice(text);
    let value = serde_path_to_error::deserialize(&mut json).map_err(|e| invalid(e.to_string()))?;
    json.end().map_err(|error| invalid(error.to_string()))?;
    Ok(value)
}

pub(crate) struct Query<T>(pub(crate) T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let query = axum::extract::Query::try_from_uri(&parts.uri);
        Ok(Self(query.map_err(|rejection| ApiError::invalid(rejection.body_text()))?.0))
    }
}

/// A request as the orchestrator takes it.
pub(crate) fn boxed(request: Request) -> Request<coppice_machine::Body> {
    request.map(|body| body.map_err(Into::into).boxed_unsync())
}

/// The variable segments of the path.
pub(crate) struct Id<T = String>(pub(crate) T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Id<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let path = Path::from_request_parts(parts, state).await;
        Ok(Self(path.map_err(|rejection| ApiError::invalid(rejection.body_text()))?.0))
    }
}

/// An upload, for a thread that may block. It is read to its end even after a failure: closing on it
/// would reset the connection, and the client would never see the reason.
pub(crate) fn blocking_reader(body: axum::body::Body) -> Box<dyn io::Read + Send> {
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
    Box::new(SyncIoBridge::new(StreamReader::new(stream::poll_fn(move |cx| chunks.poll_recv(cx)))))
}
