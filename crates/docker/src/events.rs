//! Events. Those of containers are told from the changes to their records, so a client also sees
//! what other front ends and the node itself have done.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::response::Response;
use coppice_protocol::api::{NewSandbox, StringMap};
use coppice_protocol::container::{HealthState, Phase, Status};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::broadcast;

use crate::Engine;
use crate::container::Container;
use crate::error::{Error, Result};
use crate::filters::Filters;
use crate::wire::{JSON, Params, Shared, streamed};

/// For clients that ask for the past.
const KEPT: usize = 1024;
/// How often the node's list is read while a client listens.
const POLL: Duration = Duration::from_secs(1);

struct Event {
    at: Timestamp,
    kind: &'static str,
    action: String,
    id: String,
    attributes: StringMap,
}

/// A container as it was last seen.
#[derive(Clone)]
struct Seen {
    /// Its labels, name and image.
    attributes: StringMap,
    status: Status,
}

pub(crate) struct Events {
    recent: Mutex<VecDeque<Arc<Event>>>,
    sender: broadcast::Sender<Arc<Event>>,
    seen: Mutex<HashMap<String, Seen>>,
}

impl Default for Events {
    fn default() -> Self {
        Self {
            recent: Mutex::default(),
            sender: broadcast::Sender::new(8 * KEPT),
            seen: Mutex::default(),
        }
    }
}

fn attributes(labels: &StringMap, name: &str, image: &str) -> StringMap {
    labels
        .clone()
        .into_iter()
        .chain([("name".into(), name.into()), ("image".into(), image.into())])
        .collect()
}

impl Seen {
    fn of(container: &Container) -> Self {
        let attributes = attributes(&container.info.metadata, container.name(), container.image());
        Self { attributes, status: Status { phase: container.phase(), ..container.status.clone() } }
    }

    /// What has happened between this and `now`.
    fn changes(&self, now: &Self) -> Vec<(String, Option<(&'static str, String)>)> {
        let (old, new) = (&self.status, &now.status);
        let health = |status: &Status| {
            status.health.as_ref().map(|it| it.state).filter(|_| status.is_alive())
        };
        let is_health_news =
            health(new).filter(|&it| it != HealthState::Starting && Some(it) != health(old));
        let (has_ended, has_started) =
            (new.exits > old.exits && new.starts > 0, new.starts > old.starts);
        let plain = |is_so: bool, action: &str| is_so.then(|| (action.to_owned(), None));
        let died =
            has_ended.then(|| ("die".to_owned(), Some(("exitCode", new.exit_code.to_string()))));
        let old_name =
            self.attributes.get("name").filter(|&name| Some(name) != now.attributes.get("name"));
        let all = [
            old_name.map(|name| ("rename".to_owned(), Some(("oldName", format!("/{name}"))))),
            plain(has_started && !old.is_alive(), "start"),
            plain(has_ended && new.oom_killed, "oom"),
            died,
            plain(has_started && old.is_alive(), "start"),
            plain(new.phase == Phase::Paused && old.phase != Phase::Paused, "pause"),
            plain(new.phase == Phase::Running && old.phase == Phase::Paused, "unpause"),
            is_health_news.map(|state| {
                (format!("health_status: {}", json!(state).as_str().unwrap_or_default()), None)
            }),
        ];
        all.into_iter().flatten().collect()
    }
}

impl Events {
    pub(crate) fn emit(&self, kind: &'static str, action: &str, id: &str, attributes: StringMap) {
        let event = Arc::new(Event {
            at: Timestamp::now(),
            kind,
            action: action.into(),
            id: id.into(),
            attributes,
        });
        let mut recent = self.recent.lock();
        recent.truncate(KEPT - 1);
        recent.push_front(event.clone());
        let _ = self.sender.send(event);
    }

    /// For an image, a network or a volume.
    pub(crate) fn emit_named(&self, kind: &'static str, action: &str, id: &str, name: &str) {
        self.emit(kind, action, id, [("name".into(), name.into())].into());
    }

    /// Something that this process has done to a container, and that its record does not show.
    pub(crate) fn note<const N: usize>(
        &self,
        container: &Container,
        action: &str,
        more: [(&str, String); N],
    ) {
        let mut attributes = Seen::of(container).attributes;
        attributes.extend(more.map(|(name, value)| (name.to_owned(), value)));
        self.emit("container", action, container.id(), attributes);
    }

    pub(crate) fn note_created(&self, id: &str, new: &NewSandbox) {
        let name = new.container.as_ref().and_then(|it| it.name.as_deref()).unwrap_or(id);
        let attributes = attributes(
            &new.metadata.clone().unwrap_or_default(),
            name,
            new.image.as_deref().unwrap_or_default(),
        );
        self.add(id, attributes);
    }

    fn add(&self, id: &str, attributes: StringMap) {
        if let std::collections::hash_map::Entry::Vacant(entry) = self.seen.lock().entry(id.into())
        {
            self.emit("container", "create", id, attributes.clone());
            entry.insert(Seen { attributes, status: Status::default() });
        }
    }

    fn has_gone(&self, id: &str) -> bool {
        self.recent.lock().iter().any(|event| event.id == id && event.action == "destroy")
    }

    /// Tells of what has changed since it was last seen. The first sight of one tells nothing.
    pub(crate) fn observe(&self, container: &Container) {
        let (now, mut seen) = (Seen::of(container), self.seen.lock());
        match seen.get_mut(container.id()) {
            Some(before) if before.status.version <= now.status.version => {
                self.advance(container.id(), before, now)
            }
            None if !self.has_gone(container.id()) => drop(seen.insert(container.id().into(), now)),
            _ => {}
        }
    }

    fn advance(&self, id: &str, before: &mut Seen, now: Seen) {
        for (action, more) in before.changes(&now) {
            let more = more.map(|(name, value)| (name.to_owned(), value));
            self.emit(
                "container",
                &action,
                id,
                now.attributes.clone().into_iter().chain(more).collect(),
            );
        }
        *before = now;
    }

    pub(crate) fn note_gone(&self, id: &str) {
        let Some(mut before) = self.seen.lock().remove(id) else { return };
        let mut last = before.clone();
        last.status.lose_process(Timestamp::now());
        self.advance(id, &mut before, last);
        self.emit("container", "destroy", id, before.attributes);
    }
}

impl Engine {
    /// With `is_news`, a container that was not known has just been created.
    async fn look_for_changes(&self, labels: StringMap, is_news: bool) -> Result<()> {
        let has_labels =
            |seen: &Seen| labels.iter().all(|(key, value)| seen.attributes.get(key) == Some(value));
        let known = self
            .events
            .seen
            .lock()
            .iter()
            .filter(|(_, it)| has_labels(it))
            .map(|(id, _)| id.clone())
            .collect();
        let mut missing: HashSet<String> = known;
        for container in self.containers(labels.clone()).await? {
            if !missing.remove(container.id()) && is_news && !self.events.has_gone(container.id()) {
                self.events.add(container.id(), Seen::of(&container).attributes);
            }
            self.events.observe(&container);
        }
        // The end of one that this process looks after is told with its exit code.
        missing
            .iter()
            .filter(|id| self.live(id).is_none())
            .for_each(|id| self.events.note_gone(id));
        Ok(())
    }
}

impl Event {
    fn is_in(&self, filters: &Filters) -> bool {
        let attribute = |name| self.attributes.get(name).map_or("", String::as_str);
        let is = |kind: &'static str| {
            move |name: &str| {
                self.kind == kind && (self.id.starts_with(name) || attribute("name") == name)
            }
        };
        filters.allows_labels(&self.attributes)
            && filters.any("type", |kind| kind == self.kind)
            && filters.any("event", |action| {
                action == self.action || self.action.split(':').next() == Some(action)
            })
            && filters.any("image", |name| attribute("image") == name || is("image")(name))
            && ["container", "network", "volume"]
                .into_iter()
                .all(|kind| filters.any(kind, is(kind)))
    }

    fn view(&self) -> Value {
        json!({
            "Type": self.kind,
            "Action": self.action,
            "Actor": {"ID": self.id, "Attributes": self.attributes},
            "scope": "local",
            "time": self.at.as_second(),
            "timeNano": i64::try_from(self.at.as_nanosecond()).unwrap_or(0),
            "status": self.action,
            "id": self.id,
            "from": self.attributes.get("image"),
        })
    }
}

pub(crate) async fn stream(State(engine): Shared, params: Params) -> Result<Response> {
    let filters =
        Filters::parse(&params, &["type", "event", "container", "image", "network", "volume"])?;
    let (since, until) = (params.time("since")?, params.time("until")?);
    let wants_past = params.get("since").or(params.get("until")).is_some();
    engine.look_for_changes(filters.label_pairs(), false).await?;
    let (past, mut events) = {
        let recent = engine.events.recent.lock();
        (
            recent.iter().rev().filter(|_| wants_past).cloned().collect::<Vec<_>>(),
            engine.events.sender.subscribe(),
        )
    };
    Ok(streamed(JSON, |sink| async move {
        let is_wanted = |it: &Event| {
            it.is_in(&filters)
                && since.is_none_or(|at| it.at >= at)
                && until.is_none_or(|at| it.at <= at)
        };
        for event in past.iter().filter(|event| is_wanted(event)) {
            sink.line(event.view()).await;
        }
        let relay = async {
            loop {
                let event = events
                    .recv()
                    .await
                    .map_err(|_| Error::new(500, "the client fell behind the events"))?;
                if is_wanted(&event) {
                    sink.line(event.view()).await;
                }
            }
        };
        let poll = async {
            while until.is_none_or(|until| Timestamp::now() < until) {
                tokio::time::sleep(POLL).await;
                // The next round makes up for one that fails.
                let _ = engine.look_for_changes(filters.label_pairs(), true).await;
            }
        };
        tokio::select! {
            biased;
            failed = relay => failed,
            () = poll => Ok(()),
        }
    }))
}
