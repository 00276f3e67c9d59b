//! A key's recordings: requests with their answers, under a name.
//!
//! A recording is a row in the catalog, with one more for each request. Bodies are layers.

mod archive;
mod entry;
mod matching;
mod record;
mod replay;

pub use archive::read_archive;
pub use matching::canonical_body;
pub(crate) use record::Recorder;
pub(crate) use replay::replay;

use std::sync::Arc;

use coppice_catalog::Kind;
use coppice_model::traffic::{AS_OF, Traffic};
use coppice_model::{Error, Result, clock};
use coppice_protocol::egress::{RecordedAnswer, Recording};
use coppice_store::{Exclusive, Store};
use jiff::Timestamp;

use self::entry::Entry;

pub struct Recordings {
    pub(crate) store: Arc<Store>,
}

fn missing(name: &str) -> Error {
    Error::NotFound(format!("there is no recording `{name:.128}`"))
}

impl Recordings {
    async fn lock(&self, owner: &str, name: &str) -> Result<Exclusive> {
        self.store.exclusive(format!("recording {owner} {name}")).await
    }

    async fn head(&self, owner: &str, name: &str) -> Result<Option<Recording>> {
        Ok(self.store.catalog.recording((owner, name)).await?)
    }

    async fn put_head(&self, owner: &str, head: &Recording) -> Result<()> {
        self.store.catalog.put_recording((owner, &head.name), head).await?;
        Ok(self.store.catalog.sync().await?)
    }

    async fn begin(
        &self,
        owner: &str,
        name: &str,
        as_of: Option<Timestamp>,
        complete: bool,
    ) -> Result<Recording> {
        // Dates are shown and compared to the second.
        let as_of = as_of.and_then(|at| Timestamp::from_second(at.as_second()).ok());
        let head =
            Recording { name: name.into(), created_at: clock::now(), as_of, requests: 0, complete };
        self.put_head(owner, &head).await.map(|()| head)
    }

    /// Makes the recording that is to be recorded to, and checks that one fits what is asked of it.
    pub(crate) async fn prepare(&self, owner: &str, traffic: &Traffic) -> Result<()> {
        let Some(name) = traffic.recording() else { return Ok(()) };
        let head = match (self.head(owner, name).await?, &traffic.record) {
            (Some(head), _) => head,
            // A 404 would tell the SDKs that the template is missing.
            (None, None) => return Err(Error::Invalid(missing(name).to_string())),
            (None, Some(_)) => {
                let _alone = self.lock(owner, name).await?;
                match self.head(owner, name).await? {
                    Some(head) => head,
                    None => self.begin(owner, name, traffic.as_of, true).await?,
                }
            }
        };
        check_complete(&head)?;
        // Dates are shown to the second, and may be given back so.
        let [made, asked] = [head.as_of, traffic.as_of].map(|at| at.map(|at| at.as_second()));
        if made != asked && (asked.is_some() || traffic.record.is_some()) {
            let advice = match head.as_of {
                Some(at) => format!("with {AS_OF}={at:.0}: give that date"),
                None => format!("without {AS_OF}: leave that out"),
            };
            return Err(Error::Conflict(format!(
                "the recording `{name}` was made {advice}, or use another recording"
            )));
        }
        Ok(())
    }

    async fn counted(&self, owner: &str, head: Recording) -> Result<Recording> {
        Ok(Recording {
            requests: self.store.catalog.count_recorded((owner, &head.name)).await?,
            ..head
        })
    }

    pub async fn info(&self, owner: &str, name: &str) -> Result<Recording> {
        self.counted(owner, self.head(owner, name).await?.ok_or_else(|| missing(name))?).await
    }

    /// Up to `limit` by name, from beyond `after`.
    pub async fn list(&self, owner: &str, after: &str, limit: usize) -> Result<Vec<Recording>> {
        let mut all: Vec<Recording> =
            self.store.catalog.resources((owner, Kind::Recording), "").await?;
        all.sort_by(|a, b| a.name.cmp(&b.name));
        let mut page = Vec::new();
        for head in all.into_iter().filter(|head| *head.name > *after).take(limit) {
            page.push(self.counted(owner, head).await?);
        }
        Ok(page)
    }

    /// The answers to up to `limit` requests from beyond `after`, under each request's key.
    pub async fn requests(
        &self,
        owner: &str,
        name: &str,
        after: &str,
        limit: u32,
    ) -> Result<Vec<(String, Vec<RecordedAnswer>)>> {
        self.head(owner, name).await?.ok_or_else(|| missing(name))?;
        let entries: Vec<Entry> =
            self.store.catalog.recorded_after((owner, name), (after, limit)).await?;
        Ok(entries.into_iter().map(|entry| (entry.key.clone(), entry.view())).collect())
    }

    pub async fn remove(&self, owner: &str, name: &str) -> Result<()> {
        let _alone = self.lock(owner, name).await?;
        self.head(owner, name).await?.ok_or_else(|| missing(name))?;
        self.discard(owner, name).await
    }

    async fn discard(&self, owner: &str, name: &str) -> Result<()> {
        // PostgreSQL's first removal does not see a row that is added while it runs.
        while let layers @ [_, ..] = &self.store.catalog.remove_recording((owner, name)).await?[..]
        {
            self.store.review(&layers.concat());
        }
        Ok(self.store.catalog.sync().await?)
    }
}

fn check_complete(Recording { name, complete, .. }: &Recording) -> Result<()> {
    let partial =
        || format!("the recording `{name}` is being imported, or its import was cut short");
    complete.then_some(()).ok_or_else(|| Error::Conflict(partial()))
}
