//! Requests, responses and errors of plain HTTP.

use std::io;

use bytes::Bytes;
use coppice_protocol::envd::connect::{self, Code, MAX_MESSAGE};
use futures_util::stream::{LocalBoxStream, Stream, StreamExt, TryStreamExt};
use http_body_util::{BodyExt, Either, Full, Limited, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::header::{AsHeaderName, CONTENT_TYPE, HeaderValue};
use hyper::{HeaderMap, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;

type Body = Either<Full<Bytes>, StreamBody<LocalBoxStream<'static, io::Result<Frame<Bytes>>>>>;
pub type Request = hyper::Request<Incoming>;
pub type Response = hyper::Response<Body>;

/// Why a plain route failed. It is also the body of the answer.
#[derive(Debug, Serialize)]
pub struct Failure {
    pub code: u16,
    message: String,
}

impl Failure {
    pub fn new(code: u16, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    pub fn response(self) -> Response {
        json(self.code, &self)
    }
}

impl From<connect::Error> for Failure {
    fn from(error: connect::Error) -> Self {
        Self::new(error.code.http_status(), error.message)
    }
}

pub fn empty(status: u16) -> Response {
    whole(status, Bytes::new())
}

pub fn whole(status: u16, body: Bytes) -> Response {
    with_status(status, Either::Left(Full::new(body)))
}

pub fn streamed(status: u16, body: impl Stream<Item = io::Result<Bytes>> + 'static) -> Response {
    with_status(status, Either::Right(StreamBody::new(body.map_ok(Frame::data).boxed_local())))
}

pub fn json(status: u16, value: &impl Serialize) -> Response {
    let Ok(body) = serde_json::to_vec(value) else { return empty(500) };
    let mut response = whole(status, body.into());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

fn with_status(status: u16, body: Body) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() =
        StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    response
}

/// A header's value, if it is there and is text.
pub fn header(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    str::from_utf8(headers.get(name)?.as_bytes()).ok()
}

/// The content type without its parameters.
pub fn media_type(headers: &HeaderMap) -> String {
    let value = header(headers, CONTENT_TYPE).unwrap_or_default();
    value.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
}

pub fn query<T: DeserializeOwned>(uri: &hyper::Uri) -> Result<T, Failure> {
    serde_urlencoded::from_str(uri.query().unwrap_or_default())
        .map_err(|error| Failure::new(400, format!("malformed query: {error}")))
}

pub async fn read_json<T: DeserializeOwned>(body: Incoming) -> Result<T, connect::Error> {
    let body = Limited::new(body, MAX_MESSAGE).collect().await.map_err(|error| {
        connect::Error::new(Code::InvalidArgument, format!("cannot read the request: {error}"))
    })?;
    let body = body.to_bytes();
    connect::parse(if body.is_empty() { b"{}" } else { &body })
}
