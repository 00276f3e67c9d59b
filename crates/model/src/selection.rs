//! Which sandboxes a listing is to have, and in which order.

use coppice_catalog::label;
use jiff::Timestamp;

use crate::record::Record;

/// The catalog knows this label too.
const RUNNING: &str = "running";

/// A sandbox's place in a listing: when it started, and its ID.
pub type Position = (Timestamp, String);

/// Up to `limit` sandboxes by age, from beyond `after`.
#[derive(Clone)]
pub struct Page {
    pub ascending: bool,
    pub after: Option<Position>,
    pub limit: usize,
}

impl Page {
    /// Newest first.
    pub const ALL: Self = Self { ascending: false, after: None, limit: usize::MAX };
    pub const NEWEST: Self = Self { ascending: false, after: None, limit: 1 };
}

/// What is absent may be anything.
#[derive(Clone, Default)]
pub struct Selection {
    pub owner: Option<String>,
    pub metadata: Vec<(String, String)>,
    pub is_paused: Option<bool>,
    pub template_id: Option<String>,
    pub since: Option<Timestamp>,
    pub idempotency_key: Option<String>,
    /// The ID of a volume.
    pub writes: Option<String>,
    pub only_containers: bool,
    /// Of a container.
    pub name: Option<String>,
    /// The ID of a volume that a container has mounted for itself, and not as a fork's copy.
    pub mounts: Option<String>,
    /// The ID of a network.
    pub network: Option<String>,
}

impl Selection {
    pub fn all_of(owner: &str) -> Self {
        Self { owner: Some(owner.to_owned()), ..Self::default() }
    }

    pub fn matches(&self, record: &Record) -> bool {
        let key = record.idempotency.as_ref().map(|known| &known.key);
        self.owner.iter().all(|owner| record.owner == *owner)
            && self.is_paused.is_none_or(|is_paused| record.is_paused() == is_paused)
            && self.since.is_none_or(|since| record.started_at >= since)
            && self.template_id.iter().all(|id| record.template_id == *id)
            && self.metadata.iter().all(|(key, value)| record.metadata.get(key) == Some(value))
            && self.idempotency_key.iter().all(|wanted| key == Some(wanted))
            && self.writes.iter().all(|id| record.written_volumes().any(|it| it.id == *id))
            && (!self.only_containers || record.container.is_some())
            && self.name.iter().all(|name| record.name() == Some(name))
            && self.mounts.iter().all(|id| record.container_volumes().any(|own| own == id))
            && self.network.iter().all(|id| record.networks.iter().any(|it| it.network_id == *id))
    }

    /// What a cluster's catalog finds them by.
    pub fn labels(&self) -> Vec<String> {
        let state = self.is_paused.map(|is_paused| if is_paused { "paused" } else { RUNNING });
        let named = [
            ("template", &self.template_id),
            ("key", &self.idempotency_key),
            ("writes", &self.writes),
            ("name", &self.name),
            ("mounts", &self.mounts),
            ("network", &self.network),
        ];
        let named = named.into_iter().filter_map(|(kind, name)| Some(tagged(kind, name.as_ref()?)));
        let metadata = self.metadata.iter().map(|(key, value)| label(key, value));
        let words = state.into_iter().chain(self.only_containers.then_some("container"));
        metadata.chain(words.map(str::to_owned)).chain(named).collect()
    }
}

fn tagged(kind: &str, name: &str) -> String {
    format!("{kind} {}", serde_json::Value::from(name))
}

impl Record {
    pub fn position(&self) -> Position {
        (self.started_at, self.id.clone())
    }

    /// Those of every selection that it is in. They are stored.
    pub fn labels(&self) -> Vec<String> {
        let narrowest = Selection {
            metadata: self.metadata.clone().into_iter().collect(),
            is_paused: Some(self.is_paused()),
            template_id: Some(self.template_id.clone()),
            idempotency_key: self.idempotency.clone().map(|known| known.key),
            only_containers: self.container.is_some(),
            name: self.name().map(str::to_owned),
            ..Selection::default()
        };
        let mounts = self.container_volumes().map(|id| tagged("mounts", id));
        let networks = self.networks.iter().map(|it| tagged("network", &it.network_id));
        let volumes = self.written_volumes().map(|volume| tagged("writes", &volume.id));
        narrowest.labels().into_iter().chain(volumes).chain(mounts).chain(networks).collect()
    }

    fn container_volumes(&self) -> impl Iterator<Item = &String> {
        let has_any = self.container.as_ref().is_some_and(|it| !it.volumes.is_empty());
        self.volumes.iter().filter(move |_| has_any).map(|volume| &volume.id)
    }
}
