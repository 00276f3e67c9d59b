//! How Docker's clients write requests, and how answers are streamed to them.

use std::convert::Infallible;
use std::str::FromStr;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequest, FromRequestParts, Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use coppice_protocol::api::JsonMap;
use futures_util::stream;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::Engine;
use crate::error::{Error, Result};

pub(crate) type Shared = State<Arc<Engine>>;

const MAX_BODY: usize = 8 << 20;
pub(crate) const JSON: &str = "application/json";

/// A request's query. An empty value counts as none.
pub(crate) struct Params(pub(crate) Vec<(String, String)>);

impl<S: Sync> FromRequestParts<S> for Params {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        let pairs = form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes());
        Ok(Self(pairs.into_owned().filter(|(_, value)| !value.is_empty()).collect()))
    }
}

impl Params {
    pub(crate) fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| &**value)
    }

    pub(crate) fn get<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        self.all(name).next()
    }

    pub(crate) fn flag(&self, name: &str) -> bool {
        self.get(name)
            .is_some_and(|it| !["0", "no", "false", "none"].contains(&&*it.to_lowercase()))
    }

    pub(crate) fn parse<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let bad = |value| Error::invalid(format!("invalid value for {name}: {value:.100}"));
        self.get(name).map(|value: &str| value.parse().map_err(|_| bad(value))).transpose()
    }

    pub(crate) fn json<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T> {
        parse_json(self.get(name).unwrap_or_default().as_bytes())
            .map_err(|error| Error::invalid(format!("{name}: {error}")))
    }

    /// Seconds since the Unix epoch, perhaps with a fraction. 0 stands for no time.
    pub(crate) fn time(&self, name: &str) -> Result<Option<Timestamp>> {
        let Some(text) = self.get(name) else { return Ok(None) };
        let since_epoch = format!("{text}s").parse().and_then(Timestamp::from_duration);
        let time = since_epoch
            .map_err(|_| Error::invalid(format!("invalid time for {name}: {text:.100}")))?;
        Ok(Some(time).filter(|time| *time != Timestamp::UNIX_EPOCH))
    }
}

/// A JSON body. As in Go, a null counts as nothing at all.
pub(crate) struct Given<T>(pub(crate) T);

impl<T: DeserializeOwned + Default, S: Sync> FromRequest<S> for Given<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        read_json(request.into_body()).await.map(Self)
    }
}

pub(crate) async fn read_json<T: DeserializeOwned + Default>(body: Body) -> Result<T> {
    let large =
        |_| Error::new(413, format!("the body is cut short, or larger than {MAX_BODY} bytes"));
    parse_json(&axum::body::to_bytes(body, MAX_BODY).await.map_err(large)?)
}

pub(crate) fn parse_json<T: DeserializeOwned + Default>(bytes: &[u8]) -> Result<T> {
    fn drop_nulls(value: &mut Value) {
        match value {
            Value::Object(fields) => {
                fields.retain(|_, field| !field.is_null());
                fields.values_mut().for_each(drop_nulls);
            }
            Value::Array(items) => items.iter_mut().for_each(drop_nulls),
            _ => {}
        }
    }
    let invalid = |error| Error::invalid(format!("invalid JSON: {error}"));
    let text = Some(bytes.trim_ascii()).filter(|text| !text.is_empty()).unwrap_or(b"null");
    let mut value = serde_json::from_slice(text).map_err(invalid)?;
    drop_nulls(&mut value);
    Ok(serde_json::from_value::<Option<T>>(value).map_err(invalid)?.unwrap_or_default())
}

/// Whether a value asks for nothing. Go's clients send every field.
pub(crate) fn is_zero(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(is_set) => !is_set,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.values().all(is_zero),
    }
}

/// Refuses the first of the fields which no code has read that asks for something.
pub(crate) fn refuse_rest(of: &str, rest: &JsonMap) -> Result<()> {
    let asked = rest.iter().find(|(_, value)| !is_zero(value));
    asked.map_or(Ok(()), |(field, _)| Err(Error::refused(format_args!("{of}{field:.64}"), "")))
}

pub(crate) fn random_id() -> Result<String> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|error| Error::new(500, error.to_string()))?;
    Ok(hex::encode(bytes))
}

/// Docker's word for no time is Go's zero.
pub(crate) fn time(at: Option<Timestamp>) -> String {
    at.map_or_else(|| "0001-01-01T00:00:00Z".into(), |at| format!("{at:.9}"))
}

/// Where a streamed answer goes.
#[derive(Clone)]
pub(crate) struct Sink(mpsc::Sender<Result<Bytes>>);

impl Sink {
    pub(crate) async fn bytes(&self, bytes: impl Into<Bytes>) {
        // If the client has gone, the work is being dropped.
        let _ = self.0.send(Ok(bytes.into())).await;
    }

    pub(crate) async fn line(&self, value: Value) {
        self.bytes(format!("{value}\n")).await;
    }
}

/// An answer whose head goes out at once. `work` is dropped if the client goes, and its failure
/// breaks the connection, so that the answer does not look whole.
pub(crate) fn streamed<F>(content_type: &'static str, work: impl FnOnce(Sink) -> F) -> Response
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let (sender, mut receiver) = mpsc::channel(8);
    let work = work(Sink(sender.clone()));
    let task = AbortOnDropHandle::new(tokio::spawn(async move {
        if let Err(error) = work.await {
            let _ = sender.send(Err(error)).await;
        }
    }));
    let chunks = stream::poll_fn(move |context| {
        let _task = &task;
        receiver.poll_recv(context)
    });
    ([(CONTENT_TYPE, content_type)], Body::from_stream(chunks)).into_response()
}

/// Like [`streamed`], for work that reports in JSON without waiting, and whose failure is its last line.
pub(crate) async fn progress<F>(
    work: impl FnOnce(mpsc::UnboundedSender<Value>) -> F,
) -> Result<Response>
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let (sender, mut lines) = mpsc::unbounded_channel();
    let task = AbortOnDropHandle::new(tokio::spawn(work(sender)));
    // What fails before it has said anything gets a status, which clients tell apart.
    let Some(first) = lines.recv().await else { return task.await?.map(|()| ().into_response()) };
    Ok(streamed(JSON, |sink| async move {
        sink.line(first).await;
        while let Some(line) = lines.recv().await {
            sink.line(line).await;
        }
        if let Err(error) = task.await? {
            sink.line(error.as_progress()).await;
        }
        Ok(())
    }))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_field_that_asks_for_something_is_refused() {
        let rest = |value: Value| refuse_rest("HostConfig.", value.as_object().unwrap());
        rest(json!({"A": 0, "B": [], "C": {"D": "", "E": false}})).unwrap();
        let refusal = rest(json!({"A": 0, "Dns": ["192.0.2.1"]})).unwrap_err();
        assert_eq!(refusal.message, "Coppice does not support HostConfig.Dns");
    }

    #[test]
    fn a_time_keeps_its_nanoseconds() {
        let time = |text: &str| Params(vec![("t".into(), text.into())]).time("t");
        assert_eq!(
            time("1700000000.000000001").unwrap().unwrap().as_nanosecond(),
            1_700_000_000_000_000_001
        );
        assert_eq!(time("0").unwrap(), None);
        assert_eq!(time("soon").unwrap_err().status, 400);
    }
}
