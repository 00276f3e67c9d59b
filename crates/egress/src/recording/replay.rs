//! Answers a request from a recording, and asks no server.

use coppice_protocol::egress::Outcome;
use futures_util::TryStreamExt;
use http_body_util::BodyDataStream;
use hyper::{Method, header};

use super::entry::{Entry, nth};
use super::matching::{Fingerprint, key, variant};
use crate::gateway::Gateway;
use crate::message::{Body, Head, Response, Result, Stop, text};

/// For each sandbox. Further requests that have several answers always get the first.
const MAX_COUNTED: usize = 1024;

pub(crate) async fn replay(
    gateway: &Gateway,
    name: &str,
    head: Head,
    body: Body,
) -> Result<Response> {
    let (store, client) = (&gateway.shared.store, &gateway.client);
    if head.headers.contains_key(header::UPGRADE) {
        return Err(Stop::refused("a WebSocket cannot be replayed: put its host in coppice.live"));
    }
    let (mut chunks, mut fingerprint) = (BodyDataStream::new(body), Fingerprint::default());
    while let Some(chunk) = chunks.try_next().await? {
        fingerprint.update(&chunk);
    }
    let (body, range, variant) =
        (fingerprint.finish(&head), text(&head.headers, header::RANGE), variant(&head));
    // A whole answer has any of its parts, and that to a `GET` has the one to a `HEAD`.
    let mut keys =
        vec![key(&head, &head.method, &body, range), key(&head, &head.method, &body, "")];
    keys.extend((head.method == Method::HEAD).then(|| key(&head, &Method::GET, &body, "")));
    keys.dedup();
    for key in keys {
        let reading = store.reading.read().await;
        let Some(entry) = store.catalog.recorded((&client.owner, name), &key).await? else {
            continue;
        };
        let entry: Entry = serde_json::from_str(&entry)?;
        let sequence = entry.sequence(&variant, text(&head.headers, header::ACCEPT));
        let before = match sequence[..] {
            [first, _, ..] => {
                let (counts, id) =
                    (&mut client.tally.lock().replayed, format!("{key:.12}{}", first.variant));
                let before = counts.get(&id).copied().unwrap_or(0);
                if before > 0 || counts.len() < MAX_COUNTED {
                    counts.insert(id, before.saturating_add(1));
                }
                before
            }
            _ => 0,
        };
        let Some(answer) = nth(&sequence, before) else { continue };
        let _pins = store.pin(answer.stored.body.layer().as_slice());
        drop(reading);
        let mut response = answer.stored.answer(&gateway.shared, &head).await?;
        response.extensions_mut().insert(Outcome::Replayed);
        return Ok(response);
    }
    Err(Stop::refused(format!("it is not in the recording `{name}`")))
}
