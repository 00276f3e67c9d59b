//! The server's half of the Connect protocol.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use coppice_protocol::envd::connect::{self, Code, Decoder, Error, Frame};
use futures_util::stream::{self, LocalBoxStream, StreamExt};
use http_body_util::BodyExt;
use hyper::HeaderMap;
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, CONTENT_ENCODING, CONTENT_TYPE, HeaderValue};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep_until};

use super::http::{self, Response, header};

const DEFAULT_KEEPALIVE: Duration = Duration::from_secs(90);

/// Encoded frames, the end frame last.
pub type Frames = LocalBoxStream<'static, Bytes>;

/// What the headers of a call say.
pub struct Call {
    /// Empty for the default user.
    pub user: String,
    pub deadline: Option<Instant>,
    pub keepalive: Duration,
}

impl Call {
    pub fn new(headers: &HeaderMap) -> Result<Self, Error> {
        let encodings =
            [header(headers, CONTENT_ENCODING), header(headers, "connect-content-encoding")];
        if let Some(name) = encodings.into_iter().flatten().find(|&name| name != "identity") {
            return Err(Error::new(Code::Unimplemented, format!("unsupported encoding {name}")));
        }
        // Ten digits are the protocol's limit, and keep the sums below from overflowing.
        let number = |name| match header(headers, name).map(|text| (text.len(), text.parse())) {
            None | Some((_, Ok(0))) => Ok(None),
            Some((..=10, Ok(number))) => Ok(Some(number)),
            Some(_) => Err(Error::new(Code::InvalidArgument, format!("malformed header {name}"))),
        };
        let timeout = number(connect::TIMEOUT_HEADER)?.map(Duration::from_millis);
        let keepalive = number(connect::KEEPALIVE_HEADER)?.map(Duration::from_secs);
        let user = header(headers, AUTHORIZATION).and_then(|value| value.strip_prefix("Basic "));
        let user = user.map_or(Some(String::new()), basic_user);
        Ok(Self {
            user: user.ok_or_else(|| Error::new(Code::Unauthenticated, "malformed user name"))?,
            deadline: timeout.map(|timeout| Instant::now() + timeout),
            keepalive: keepalive.unwrap_or(DEFAULT_KEEPALIVE),
        })
    }
}

/// All before the last colon, so that `uid:gid` can be a user.
fn basic_user(encoded: &str) -> Option<String> {
    let text = String::from_utf8(STANDARD.decode(encoded).ok()?).ok()?;
    Some(text.rsplit_once(':').map_or(text.as_str(), |(user, _)| user).into())
}

/// Waits until `instant`, or for ever.
pub async fn until(instant: Option<Instant>) {
    match instant {
        Some(instant) => sleep_until(instant).await,
        None => std::future::pending().await,
    }
}

pub fn deadline_exceeded() -> Error {
    Error::new(Code::DeadlineExceeded, "the time limit was reached")
}

pub fn no_such_method(method: &str) -> Error {
    Error::new(Code::Unimplemented, format!("no method {method} takes this content type"))
}

/// The messages of a streamed request.
pub struct Messages {
    body: Incoming,
    decoder: Decoder,
}

impl Messages {
    pub fn new(body: Incoming) -> Self {
        Self { body, decoder: Decoder::default() }
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Error> {
        let invalid = |message| Err(Error::new(Code::InvalidArgument, message));
        loop {
            match self.decoder.pop()? {
                Some(Frame::Message(message)) => return Ok(Some(message)),
                Some(Frame::End(_)) => return invalid("a request has no end frame"),
                None => {}
            }
            match self.body.frame().await {
                Some(Ok(frame)) => self.decoder.push(&frame.into_data().unwrap_or_default()),
                None if self.decoder.is_empty() => return Ok(None),
                _ => return invalid("the request was cut short"),
            }
        }
    }

    /// The one message of a call that streams only its answer.
    pub async fn only<T: DeserializeOwned>(mut self) -> Result<T, Error> {
        match (self.next().await?, self.next::<T>().await?) {
            (Some(message), None) => Ok(message),
            _ => Err(Error::new(Code::InvalidArgument, "expected exactly one message")),
        }
    }
}

pub fn reply(message: &impl Serialize) -> Result<Response, Error> {
    Ok(http::json(200, message))
}

pub fn unary(result: Result<Response, Error>) -> Response {
    result.unwrap_or_else(|error| http::json(error.code.http_status(), &error))
}

pub fn streaming(result: Result<Frames, Error>) -> Response {
    let frames = result
        .unwrap_or_else(|error| stream::iter([connect::encode_end(Some(error))]).boxed_local());
    let mut response = http::streamed(200, frames.map(Ok));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(connect::STREAM_TYPE));
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(name: &'static str, value: &str) -> Result<Call, Code> {
        let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
        Call::new(&headers).map_err(|error| error.code)
    }

    #[test]
    fn the_user_may_name_a_group() {
        for user in ["root", "5:6"] {
            let value = format!("Basic {}", STANDARD.encode(format!("{user}:")));
            assert_eq!(call("authorization", &value).unwrap().user, user);
        }
        assert_eq!(call("authorization", "Basic !").err(), Some(Code::Unauthenticated));
    }

    #[test]
    fn absurd_times_are_refused() {
        for value in ["-1", "soon", "18446744073709551615"] {
            assert_eq!(call(connect::TIMEOUT_HEADER, value).err(), Some(Code::InvalidArgument));
        }
        assert_eq!(call(connect::TIMEOUT_HEADER, "0").unwrap().deadline, None);
    }
}
