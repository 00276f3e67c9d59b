//! What must hold after every step, and what must be gone at the end.

use std::collections::{BTreeMap, BTreeSet};

use coppice_layers::{LayerDir, LayerId};
use coppice_model::Record;
use futures_util::TryStreamExt;
use jiff::{SignedDuration, Timestamp};
use object_store::ObjectStore;

use crate::catalog::at_once;
use crate::client::{LIMITED, QUOTA};
use crate::guest::Guest;
use crate::world::{Host, World};

/// Failures at a deadline are tried again after 10 s.
const OVERDUE: SignedDuration = SignedDuration::from_secs(30);

impl World {
    /// The catalog's sandboxes, by ID.
    pub fn records(&self) -> BTreeMap<String, Record> {
        let node = if self.is_cluster { "node" } else { "'node0'" };
        let rows = self
            .database
            .rows::<(String, Option<String>)>(&format!("SELECT record, {node} FROM sandboxes"));
        let records = rows
            .into_iter()
            .map(|(text, node)| Record { node, ..serde_json::from_str(&text).unwrap() });
        records.map(|record| (record.id.clone(), record)).collect()
    }

    fn files(&self, host: &Host) -> BTreeSet<LayerId> {
        LayerDir::open(self.folder(host).join("layers"))
            .and_then(|dir| dir.list())
            .unwrap()
            .into_iter()
            .collect()
    }

    /// The digests of the repository's objects.
    fn stored(&self) -> BTreeSet<String> {
        let Some(objects) = &self.objects else { return BTreeSet::new() };
        let listed: Vec<_> = at_once(objects.list(Some(&"layers".into())).try_collect()).unwrap();
        listed.iter().map(|object| object.location.filename().unwrap().to_owned()).collect()
    }

    /// No sandbox has two writers. A guest whose server has died can reach no client and no record.
    pub fn check_one_writer(&self, guest: &Guest) {
        let is_writer = |other: &Guest| {
            other.sandbox == guest.sandbox && other.runs() && !other.state.lock().server.is_dead()
        };
        let hosts =
            self.hosts.iter().filter(|host| host.guests.lock().values().any(|it| is_writer(it)));
        assert!(hosts.count() <= 1, "sandbox {} runs on two hosts", guest.sandbox);
    }

    /// How many sandboxes of the key with a quota count as running.
    pub fn quota_used(&self, records: &BTreeMap<String, Record>) -> usize {
        // A single node that cannot remove a record leaves it for its next start.
        let is_live = |id: &str| {
            self.is_cluster
                || self.hosts[0].server().is_some_and(|it| it.sandboxes.status(id).is_ok())
        };
        records
            .values()
            .filter(|it| it.owner == LIMITED && !it.is_paused() && is_live(&it.id))
            .count()
    }

    pub fn check(&self) {
        let (records, stored) = (self.records(), self.stored());
        let objects = self.database.rows::<(String, String)>("SELECT layer, digest FROM objects");
        let uploaded = objects.into_iter().filter(|(_, digest)| stored.contains(digest));
        let uploaded: BTreeSet<LayerId> =
            uploaded.map(|(layer, _)| layer.parse().unwrap()).collect();

        // Nothing acknowledged is lost.
        let mut model = self.model.lock();
        let ended: Vec<_> =
            model.sandboxes.keys().filter(|id| !records.contains_key(*id)).cloned().collect();
        for id in ended {
            assert!(model.may_have_ended(self, &id), "sandbox {id} is lost");
            model.sandboxes.remove(&id);
        }
        for (id, _) in model.sandboxes.iter().filter(|(_, expected)| expected.is_paused) {
            assert!(records[id].is_paused(), "sandbox {id} is no longer paused");
            let is_safe =
                !self.is_cluster || records[id].layers().iter().all(|it| uploaded.contains(it));
            assert!(is_safe, "the pause of sandbox {id} would not outlive its node");
        }
        let templates = self.database.rows::<(String,)>("SELECT id FROM templates");
        for id in model.snapshots.keys() {
            assert!(templates.contains(&(id.clone(),)), "snapshot {id} is lost");
        }

        // No layer in use is freed.
        let files: Vec<_> = self.hosts.iter().map(|host| self.files(host)).collect();
        let is_there = |layer: &LayerId, host: Option<&Host>| {
            let is_whole = |host: &Host| {
                LayerDir::open(self.folder(host).join("layers")).unwrap().is_whole(*layer)
            };
            uploaded.contains(layer)
                || host.is_some_and(|it| files[it.index].contains(layer) && is_whole(it))
        };
        for (layer, holder) in
            self.database.rows::<(String, String)>("SELECT layer, holder FROM layer_uses")
        {
            let host = match records.get(&holder) {
                Some(record) => record.node.as_ref().map(|name| self.named(name)),
                None => self.hosts.first().filter(|_| !self.is_cluster),
            };
            assert!(is_there(&layer.parse().unwrap(), host), "layer {layer} of {holder} is gone");
        }
        for host in &self.hosts {
            for guest in host.guests.lock().values().filter(|it| !it.exited.is_cancelled()) {
                let state = guest.state.lock();
                let is_whole = state.server.is_dead()
                    || state.stacks.concat().iter().all(|it| is_there(it, Some(host)));
                assert!(is_whole, "a layer of the VM {} is gone", guest.name);
            }
        }

        // Quotas hold, and a volume has one writer.
        assert!(self.quota_used(&records) <= QUOTA as usize, "a key is over its quota");
        let is_writer =
            |it: &&Record| it.written_volumes().count() > 0 && model.sandboxes.contains_key(&it.id);
        let writers =
            records.values().filter(is_writer).filter(|it| !model.may_have_ended(self, &it.id));
        assert!(writers.count() <= 1, "the volume has two writers");
    }

    /// Once all has been well for a while, the records, the servers and the VMs agree.
    pub fn check_settled(&self) {
        let records = self.records();
        for record in records.values() {
            let (id, host) = (&record.id, record.node.as_ref().map(|name| self.named(name)));
            assert!(!self.model.lock().killed.contains(id), "sandbox {id} has outlived its kill");
            let is_overdue = record.deadline().is_some_and(|at| at < Timestamp::now() - OVERDUE);
            assert!(
                !is_overdue || record.is_spilled() && record.end_at > Timestamp::now(),
                "sandbox {id} is stuck"
            );
            let status = host.map(|host| host.server().unwrap().sandboxes.status(id));
            assert!(status.is_none_or(|it| it.is_ok()), "sandbox {id} is unknown to its node");
        }
    }

    /// Nothing leaks: with every sandbox and snapshot removed, only the template and the volume are left.
    pub fn check_empty(&self) {
        let used = self.database.rows::<(String,)>("SELECT layer FROM layer_uses");
        let used: BTreeSet<LayerId> =
            used.into_iter().map(|(layer,)| layer.parse().unwrap()).collect();
        assert_eq!(self.records().into_keys().collect::<Vec<_>>(), [""; 0], "records are left");
        for host in &self.hosts {
            assert_eq!(host.guests.lock().keys().collect::<Vec<_>>(), [""; 0], "VMs are left");
            assert_eq!(
                host.server().unwrap().sandboxes.services.table.records().len(),
                0,
                "entries are left"
            );
            assert_eq!(
                &self.files(host) - &used,
                BTreeSet::new(),
                "layers are left on {}",
                host.name()
            );
        }
        let wanted = self
            .database
            .rows::<(String,)>("SELECT digest FROM objects JOIN layer_uses USING (layer)");
        let wanted = wanted.into_iter().map(|(digest,)| digest).collect();
        assert_eq!(&self.stored() - &wanted, BTreeSet::new(), "objects are left in the repository");
        let locks =
            "SELECT name FROM locks WHERE name <> 'steward' AND until > unixepoch('subsec') + 19";
        assert!(
            !self.is_cluster || self.database.rows::<(String,)>(locks).is_empty(),
            "locks are still renewed"
        );
    }
}
