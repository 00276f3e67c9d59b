//! Adds a request and its answer to a recording, while both pass.

use std::fs::File;
use std::sync::Arc;

use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::Body as _;
use hyper::header::{self, HeaderValue};
use parking_lot::Mutex;

use super::entry::{Answer, Entry};
use super::matching::{Fingerprint, key, variant};
use crate::content::{CONDITIONS, Stored, select};
use crate::credentials::{redact, tokens};
use crate::gateway::Gateway;
use crate::mask::Mask;
use crate::message::{Body, Head, Response, Result, Stop, content_length, text};
use crate::spool::{Finish, Spool};

/// How often another node may have changed an entry while this one was adding to it.
const TRIES: usize = 16;

#[derive(Clone)]
pub(crate) struct Recorder {
    gateway: Arc<Gateway>,
    name: String,
    /// As the guest sent it.
    head: Head,
    body: Arc<Mutex<Fingerprint>>,
}

impl Recorder {
    /// Also returns the request to send, which asks for an answer that can serve any client.
    pub(crate) fn new(
        gateway: &Arc<Gateway>,
        name: &str,
        mut head: Head,
        body: Body,
    ) -> (Self, Head, Body) {
        let this = Self {
            gateway: gateway.clone(),
            name: name.into(),
            head: head.clone(),
            body: Arc::default(),
        };
        if head.is_read() {
            head.remove(&CONDITIONS);
        }
        head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let seen = this.body.clone();
        let body = body.map_frame(move |frame| {
            frame.data_ref().into_iter().for_each(|data| seen.lock().update(data));
            frame
        });
        (this, head, body.boxed_unsync())
    }

    /// The guest gets the end of its answer only once that is durable, so a replay lacks nothing
    /// that the guest had.
    pub(crate) async fn keep(self, response: Response) -> Result<Response> {
        if text(response.headers(), header::CONTENT_TYPE).starts_with("application/grpc") {
            // Its outcome is in its trailers, which are not stored.
            return Ok(response);
        }
        let (extensions, has_body) =
            (response.extensions().clone(), !response.body().is_end_stream());
        let (response, this) =
            (Mask::new(&tokens(&self.head.headers)).apply(response), self.clone());
        let finish: Finish = Box::new(move |spool, body| {
            Box::pin(async move {
                let added =
                    this.add(Stored::new(spool.status, &spool.headers, body), &spool.file).await;
                added.map_err(|stop| Stop::failed(format!("cannot record it: {}", stop.reason)))
            })
        });
        let spool = Spool::start(&self.gateway, response, finish)?;
        let len = content_length(&spool.headers);
        let (mut response, range) = select(&self.head, spool.status, spool.headers.clone(), len);
        if !has_body || range.is_empty() || len.is_some_and(|len| range.end < len) {
            spool.wait(u64::MAX).await?;
        }
        if has_body {
            *response.body_mut() = spool.read(range);
        }
        *response.extensions_mut() = extensions;
        Ok(response)
    }

    async fn add(&self, stored: Stored, file: &Arc<File>) -> Result<()> {
        let (Gateway { shared, client, .. }, head) = (&*self.gateway, &self.head);
        let (store, recording) = (&shared.store, (&*client.owner, &*self.name));
        let is_part = [StatusCode::PARTIAL_CONTENT, StatusCode::RANGE_NOT_SATISFIABLE]
            .iter()
            .any(|it| *it == stored.status);
        let range = if is_part { text(&head.headers, header::RANGE) } else { "" };
        let key = key(head, &head.method, &self.body.lock().finish(head), range);
        let answer = Answer { variant: variant(head), by: client.id.clone(), times: 1, stored };
        let _in_order =
            store.tasks.locks.lock(format!("record {} {} {key}", client.owner, self.name)).await;
        for _ in 0..TRIES {
            let old = store.catalog.recorded(recording, &key).await?;
            let mut entry = match &old {
                Some(text) => serde_json::from_str(text)?,
                None => Entry {
                    key: key.clone(),
                    method: head.method.to_string(),
                    url: format!("{:.2000}", redact(&head.uri.to_string())),
                    answers: Vec::new(),
                },
            };
            let before = entry.layers();
            if !entry.add(answer.clone()) {
                return Ok(());
            }
            let _pins = (store.pin(&before), answer.stored.body.put(store, file.clone()).await?);
            if store
                .catalog
                .swap_recorded(recording, &key, &entry.layers(), (old.as_deref(), &entry))
                .await?
            {
                return Ok(store.catalog.sync().await?);
            }
            shared
                .recordings
                .head(&client.owner, &self.name)
                .await?
                .ok_or_else(|| super::missing(&self.name))?;
        }
        Err(Stop::failed("others keep changing its entry"))
    }
}
