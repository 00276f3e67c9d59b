//! Finds sandboxes: in the node's table, or in a cluster's catalog.

use std::sync::Arc;

use coppice_catalog::{Search, label};
use jiff::Timestamp;

use crate::error::Result;
use crate::node::Node;
use crate::record::Record;
use crate::table::Position;

const PAGE: u32 = 1000;
/// The catalog knows this label too.
pub(crate) const RUNNING: &str = "running";

/// What is absent may be anything.
#[derive(Clone, Default)]
pub struct Selection {
    pub owner: String,
    pub metadata: Vec<(String, String)>,
    pub is_paused: Option<bool>,
    pub template_id: Option<String>,
    pub since: Option<Timestamp>,
    pub idempotency_key: Option<String>,
    /// The ID of a volume.
    pub writes: Option<String>,
}

impl Selection {
    pub fn all_of(owner: &str) -> Self {
        Self { owner: owner.to_owned(), ..Self::default() }
    }

    fn matches(&self, record: &Record) -> bool {
        let key = record.idempotency.as_ref().map(|known| &known.key);
        record.owner == self.owner
            && self.is_paused.is_none_or(|is_paused| record.is_paused() == is_paused)
            && self.since.is_none_or(|since| record.started_at >= since)
            && self.template_id.iter().all(|id| record.template_id == *id)
            && self.metadata.iter().all(|(key, value)| record.metadata.get(key) == Some(value))
            && self.idempotency_key.iter().all(|wanted| key == Some(wanted))
            && self.writes.iter().all(|id| record.written_volumes().any(|it| it.id == *id))
    }

    fn labels(&self) -> Vec<String> {
        let state = self.is_paused.map(|is_paused| if is_paused { "paused" } else { RUNNING });
        let named = [
            ("template", &self.template_id),
            ("key", &self.idempotency_key),
            ("writes", &self.writes),
        ];
        let named = named.into_iter().filter_map(|(kind, name)| Some(tagged(kind, name.as_ref()?)));
        let metadata = self.metadata.iter().map(|(key, value)| label(key, value));
        metadata.chain(state.map(str::to_owned)).chain(named).collect()
    }
}

fn tagged(kind: &str, name: &str) -> String {
    format!("{kind} {}", serde_json::Value::from(name))
}

impl Record {
    /// Those of every selection that it is in. They are stored.
    pub(crate) fn labels(&self) -> Vec<String> {
        let narrowest = Selection {
            metadata: self.metadata.clone().into_iter().collect(),
            is_paused: Some(self.is_paused()),
            template_id: Some(self.template_id.clone()),
            idempotency_key: self.idempotency.clone().map(|known| known.key),
            ..Selection::default()
        };
        let volumes = self.written_volumes().map(|volume| tagged("writes", &volume.id));
        narrowest.labels().into_iter().chain(volumes).collect()
    }
}

impl Node {
    /// Up to `limit` sandboxes by age, from beyond `after`. In a cluster it asks no other node.
    pub async fn select(
        &self,
        wanted: &Selection,
        ascending: bool,
        after: Option<Position>,
        limit: usize,
    ) -> Result<Vec<Arc<Record>>> {
        if self.store.member.is_none() {
            return Ok(self.table.list(ascending, after, limit, |record| wanted.matches(record)));
        }
        let floor = wanted.since.filter(|_| ascending).map(|since| (since, String::new()));
        let after = after.max(floor).map(|(at, id)| (at.as_microsecond(), id));
        let (labels, mut found) = (&wanted.labels(), Vec::new());
        let size = u32::try_from(limit).unwrap_or(PAGE).min(PAGE);
        let mut search = Search { owner: &wanted.owner, labels, ascending, after, limit: size };
        loop {
            let page = self.store.catalog.search::<Record>(&search).await?;
            let last = page.last().filter(|_| page.len() == size as usize).map(|(it, _)| it);
            let last = last.filter(|it| wanted.since.is_none_or(|since| it.started_at >= since));
            search.after = last.map(|it| (it.started_at.as_microsecond(), it.id.clone()));
            let records = page.into_iter().map(|(record, node)| Record { node, ..record });
            found.extend(records.filter(|record| wanted.matches(record)).map(Arc::new));
            if search.after.is_none() || found.len() >= limit {
                found.truncate(limit);
                return Ok(found);
            }
        }
    }

    /// Every owner's, even if their key is revoked.
    pub async fn select_all(&self) -> Result<Vec<Arc<Record>>> {
        if self.store.member.is_none() {
            return Ok(self.records());
        }
        let mut all = Vec::new();
        for owner in self.store.catalog.sandbox_owners().await? {
            all.extend(self.select(&Selection::all_of(&owner), false, None, usize::MAX).await?);
        }
        Ok(all)
    }

    pub(crate) async fn select_one(&self, wanted: &Selection) -> Result<Option<Arc<Record>>> {
        Ok(self.select(wanted, false, None, 1).await?.pop())
    }
}
