//! Fetches each package file once for all of a key's sandboxes.
//!
//! The files are in the catalog's cache, beside build steps, and expire as those do.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use coppice_model::ids::digest;
use coppice_protocol::egress::Outcome;
use coppice_protocol::error_chain;
use hyper::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use serde_json::json;

use super::Dated;
use crate::content::{Stored, select};
use crate::credentials::is_header;
use crate::gateway::Gateway;
use crate::message::{Head, Response, Result, content_length};
use crate::spool::{Finish, Spool};

/// Those under way, by their keys in the cache.
pub(super) type Downloads = Mutex<HashMap<String, Weak<Spool>>>;

impl Dated<'_> {
    /// The answer to `head`, from the cache or else from `fetch`, which is then cached. `version`
    /// tells different answers for one URL apart. `admit` may refuse a 200 by its headers.
    pub(super) async fn cached(
        &self,
        head: &Head,
        version: &str,
        fetch: impl Future<Output = Result<Response>>,
        admit: &(dyn Fn(&HeaderMap) -> Result<()> + Sync),
    ) -> Result<Response> {
        let Gateway { shared, client, rules, .. } = &**self.gateway;
        // A private file serves only those who have the same credentials.
        let sent = head.headers.iter().filter(|(name, _)| is_header(name) && *name != "cookie");
        let sent: Vec<_> = sent.map(|(_, value)| value.as_bytes()).collect();
        let added: Vec<_> =
            rules.of(head.host()).iter().flat_map(|it| &it.headers).map(|(_, it)| &it.0).collect();
        let key = digest(
            json!(["package", client.owner, head.uri.to_string(), version, sent, added])
                .to_string(),
        );
        let (store, downloads) = (&shared.store, &shared.packages.downloads);

        let alone = store.tasks.locks.lock(key.clone()).await;
        let under_way =
            downloads.lock().get(&key).and_then(Weak::upgrade).filter(|it| !it.has_failed());
        let reading = store.reading.read().await;
        if under_way.is_none()
            && let Some((stored, _)) = store.catalog.cached::<Stored>(&client.owner, &key).await?
        {
            let _pins = store.pin(stored.body.layer().as_slice());
            drop((alone, reading));
            admit(&stored.head().unwrap_or_default().1)?;
            let mut response = stored.answer(&self.gateway.shared, head).await?;
            response.extensions_mut().insert(Outcome::Cached);
            return Ok(response);
        }
        drop(reading);
        let (spool, outcome) = match under_way {
            Some(spool) => (admit(&spool.headers).map(|()| spool)?, Outcome::Cached),
            None => {
                let answer = fetch.await?;
                if answer.status() != StatusCode::OK {
                    return Ok(answer);
                }
                admit(answer.headers())?;
                let spool =
                    Spool::start(self.gateway, answer, keep(self.gateway.clone(), key.clone()))?;
                let mut downloads = downloads.lock();
                downloads.retain(|_, spool| spool.strong_count() > 0);
                downloads.insert(key, Arc::downgrade(&spool));
                (spool, Outcome::Live)
            }
        };
        drop(alone);
        let (mut response, range) =
            select(head, spool.status, spool.headers.clone(), content_length(&spool.headers));
        *response.body_mut() = spool.read(range);
        response.extensions_mut().insert(outcome);
        Ok(response)
    }
}

/// A file that cannot be cached still reaches those who are reading it.
fn keep(gateway: Arc<Gateway>, key: String) -> Finish {
    Box::new(move |spool, body| {
        Box::pin(async move {
            let (store, stored) =
                (&gateway.shared.store, Stored::new(spool.status, &spool.headers, body));
            let put = async {
                let _pins = body.put(store, spool.file.clone()).await?;
                let key = (&*gateway.client.owner, &*key);
                coppice_model::Result::Ok(
                    store.catalog.put_cached(key, body.layer().as_slice(), &stored, &[]).await?,
                )
            };
            if let Err(error) = put.await {
                tracing::warn!(error = error_chain(&error), "cannot cache a package");
            }
            Ok(())
        })
    })
}
