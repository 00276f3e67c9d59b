//! The disks and views that are attached, and what can be done to them.
//!
//! A record is written before a request is answered and removed before anything it names, so a new
//! worker finds all that clients know of. What no record names is left over, and is removed.

use std::{
    collections::{HashMap, HashSet},
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use coppice_layers::{LayerDir, LayerId, Writable};
use coppice_protocol::error_chain;
use parking_lot::Mutex;

use super::{
    DaemonArgs,
    cache::Cache,
    fetch::{Deferred, Supplier},
    log,
    records::{Record, Records, Served},
    space::Gauge,
    volume::Volume,
};
use crate::{
    Backend, Error, Rate, Result,
    error::Context,
    fuse::{Content, Files, Published},
    layout,
    protocol::{Attachment, DiskUsage, Health, Key, Kind},
    ublk::{Device, Devices},
};

pub struct Service {
    dir: LayerDir,
    supplier: Supplier,
    writable_folder: PathBuf,
    gauge: Arc<Gauge>,
    records: Records,
    files: Arc<Files>,
    devices: Devices,
    cache: Cache,
    attached: Mutex<HashMap<Key, Slot>>,
}

/// Requests for one key take turns. It is empty once released.
type Slot = Arc<Mutex<Option<Attached>>>;

struct Attached {
    record: Record,
    frontend: Frontend,
    /// A disk's data. Views have none of their own.
    volume: Option<Arc<Volume>>,
}

/// What a VMM opens. Dropping it takes that away.
enum Frontend {
    File(Arc<Published>),
    Device(Device),
}

impl Attached {
    fn describe(&self, key: Key) -> Attachment {
        let (backend, path) = match &self.frontend {
            Frontend::File(file) => (Backend::Fuse, Path::new(layout::MOUNT).join(file.name())),
            Frontend::Device(device) => (Backend::Ublk, device.path()),
        };
        let kind = if self.volume.is_some() { Kind::Disk(backend) } else { Kind::View };
        let Record { name, layers, .. } = self.record.clone();
        Attachment { key, kind, name, path, layers }
    }
}

impl Service {
    /// Takes up all that the last worker served.
    pub fn recover(args: &DaemonArgs, files: Arc<Files>) -> Result<Self> {
        let dir = LayerDir::open(&args.layers)?.fetching(Arc::new(Deferred));
        let supplier = Supplier(args.dir.clone());
        let service = Self {
            cache: Cache::new(dir.clone(), supplier.clone(), files.clone())?,
            dir,
            supplier,
            writable_folder: args.dir.join(layout::WRITABLE),
            gauge: Gauge::new(args.dir.join(layout::WRITABLE)),
            records: Records(args.dir.join(layout::RECORDS)),
            files,
            devices: Devices::new(&args.dir).cannot("examine the daemon's folder")?,
            attached: Mutex::default(),
        };
        let mut views = HashMap::new();
        let (mut writables, mut devices) = (HashSet::new(), HashSet::new());
        for (key, record) in service.records.load().cannot("read the records")? {
            let (name, served) = (record.name.clone(), record.served);
            match service.reattach(key, record, &mut views) {
                Ok(attached) => {
                    service.attached.lock().insert(key, Arc::new(Mutex::new(Some(attached))));
                    if let Served::Disk { writable, ublk, .. } = served {
                        writables.insert(writable.to_string());
                        devices.extend(ublk);
                    }
                }
                Err(error) => {
                    log(format_args!("{name} is lost: {}", error_chain(&error)));
                    service.records.remove(key).cannot("remove a record")?;
                }
            }
        }
        service.devices.remove_all_but(&devices);
        for entry in fs::read_dir(&service.writable_folder).cannot("list writable layers")? {
            let path = entry.cannot("list writable layers")?.path();
            if !path.file_stem().is_some_and(|id| writables.contains(&*id.to_string_lossy())) {
                fs::remove_file(path).cannot("remove a writable layer")?;
            }
        }
        Ok(service)
    }

    fn reattach(
        &self,
        key: Key,
        record: Record,
        views: &mut HashMap<Key, Arc<Published>>,
    ) -> Result<Attached> {
        match record.served {
            Served::View { file } => {
                let view = match views.get(&file) {
                    Some(view) => view.clone(),
                    None => self.cache.view(&record.layers, Some(file))?,
                };
                views.insert(file, view.clone());
                Ok(Attached { record, frontend: Frontend::File(view), volume: None })
            }
            Served::Disk { writable, ublk, rate } => {
                let (folder, base) = (&self.writable_folder, self.cache.stack(&record.layers)?);
                let writable = Writable::reopen(folder, writable, base, &self.dir)?;
                let volume = Volume::new(&record.name, writable, rate, &self.supplier, &self.gauge);
                let frontend = match ublk {
                    Some(id) => Frontend::Device(
                        self.devices.recover(id, &volume).cannot("recover its ublk device")?,
                    ),
                    None => self.disk_file(key, &volume),
                };
                Ok(Attached { record, frontend, volume: Some(volume) })
            }
        }
    }

    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    pub fn is_empty(&self) -> bool {
        self.attached.lock().is_empty()
    }

    pub fn check_folder(&self, layers: &Path) -> Result<()> {
        if layers.canonicalize().is_ok_and(|layers| layers == self.dir.path()) {
            return Ok(());
        }
        let (ours, theirs) = (self.dir.path().display(), layers.display());
        Err(Error::Refused(format!("the running block daemon serves {ours}, not {theirs}")))
    }

    pub fn attach(
        &self,
        key: Key,
        name: String,
        layers: Vec<LayerId>,
        backend: Backend,
        rate: Rate,
    ) -> Result<Attachment> {
        self.add(key, layers, |layers| {
            let (writable, base) = (LayerId::random(), self.cache.stack(&layers)?);
            let empty = Writable::new(&self.writable_folder, writable, base)?;
            let volume = Volume::new(&name, empty, rate, &self.supplier, &self.gauge);
            let device = (backend == Backend::Ublk).then(|| self.devices.add(&volume));
            let (ublk, frontend) = match device {
                Some(Ok(device)) => (Some(device.id()), Frontend::Device(device)),
                Some(Err(error)) => {
                    log(format_args!("disk {name} gets a FUSE file, since ublk failed: {error}"));
                    (None, self.disk_file(key, &volume))
                }
                None => (None, self.disk_file(key, &volume)),
            };
            let record = Record::new(name, layers, Served::Disk { writable, ublk, rate });
            Ok(Attached { record, frontend, volume: Some(volume) })
        })
    }

    pub fn view(&self, key: Key, name: String, layers: Vec<LayerId>) -> Result<Attachment> {
        self.add(key, layers, |layers| {
            let view = self.cache.view(&layers, None)?;
            let record = Record::new(name, layers, Served::View { file: view.key() });
            Ok(Attached { record, frontend: Frontend::File(view), volume: None })
        })
    }

    pub fn list(&self) -> Vec<Attachment> {
        let slots = self.attached.lock().clone();
        slots.iter().filter_map(|(&key, slot)| Some(slot.lock().as_ref()?.describe(key))).collect()
    }

    pub fn seal(&self, key: Key) -> Result<Vec<LayerId>> {
        self.with_disk(key, |record, volume| {
            let sealed = volume.writable.seal(&self.dir, |sealed, next| {
                let mut new = record.clone();
                new.layers.extend(sealed);
                if let Served::Disk { writable, .. } = &mut new.served {
                    *writable = next;
                }
                self.records.replace(key, &new).map(|()| *record = new)
            })?;
            if !sealed.is_empty() {
                self.cache.offer(record.layers.clone(), volume.writable.base());
            }
            Ok(record.layers.clone())
        })
    }

    pub fn restack(&self, key: Key, from: &[LayerId], to: Vec<LayerId>) -> Result<()> {
        self.with_disk(key, |record, volume| {
            if record.layers != from && record.layers != to {
                let name = &record.name;
                return Err(Error::Refused(format!("disk {name} was sealed during the merge")));
            }
            let old = volume.writable.base();
            volume.writable.restack(self.cache.stack(&to)?)?;
            let new = Record::new(record.name.clone(), to, record.served);
            if let Err(error) = self.records.replace(key, &new) {
                volume.writable.restack(old)?;
                return Err(error).cannot("record the new stack");
            }
            *record = new;
            Ok(())
        })
    }

    pub fn write_errors(&self, key: Key) -> Result<Option<String>> {
        self.with_disk(key, |_, volume| Ok(volume.take_write_error()))
    }

    pub fn uncache(&self, key: Key) -> Result<()> {
        // It waits for the disk, so it must not hold up a seal.
        Ok(self.volume(key)?.writable.uncache()?)
    }

    pub fn volume(&self, key: Key) -> Result<Arc<Volume>> {
        self.with_disk(key, |_, volume| Ok(volume.clone()))
    }

    pub fn health(&self, key: Key) -> Health {
        let slot = self.attached.lock().get(&key).cloned().unwrap_or_default();
        match &*slot.lock() {
            Some(Attached { volume: Some(volume), .. }) => volume.health(),
            Some(Attached { frontend: Frontend::File(file), .. }) => {
                match self.files.get(file.key()) {
                    Some(Content::View(view)) => view.health(),
                    _ => Health::default(),
                }
            }
            _ => Health::default(),
        }
    }

    pub fn usage(&self, kept_for_pauses: u64) -> Vec<DiskUsage> {
        self.gauge.keep_for_pauses(kept_for_pauses);
        let keys: Vec<_> = self.attached.lock().keys().copied().collect();
        let all = keys.into_iter().filter_map(|key| Some(self.volume(key).ok()?.usage(key)));
        all.filter(|usage| usage.is_waiting || usage.hidden_bytes > 0).collect()
    }

    pub fn touched(&self) -> Vec<(LayerId, Vec<u64>)> {
        self.dir.take_touched()
    }

    pub fn release(&self, key: Key) -> Result<()> {
        let Some(slot) = self.attached.lock().get(&key).cloned() else { return Ok(()) };
        let mut slot = slot.lock();
        self.records.remove(key).cannot("remove a record")?;
        self.attached.lock().remove(&key);
        let Some(Attached { record, frontend, volume }) = slot.take() else { return Ok(()) };
        self.cache.touch(&record.layers);
        volume.iter().for_each(|volume| volume.stop_waiting());
        drop(frontend);
        Ok(volume.map_or(Ok(()), |volume| volume.writable.discard())?)
    }

    pub fn release_all(&self) {
        for attachment in self.list() {
            if let Err(error) = self.release(attachment.key) {
                log(format_args!("{}: {}", attachment.name, error_chain(&error)));
            }
        }
    }

    fn disk_file(&self, key: Key, volume: &Arc<Volume>) -> Frontend {
        Frontend::File(Arc::new(self.files.publish(key, Content::Disk(volume.clone()))))
    }

    /// Makes and records `key`, unless an earlier try of the same request did.
    fn add(
        &self,
        key: Key,
        layers: Vec<LayerId>,
        make: impl FnOnce(Vec<LayerId>) -> Result<Attached>,
    ) -> Result<Attachment> {
        if layers.is_empty() {
            return Err(Error::Refused("a disk or view needs at least one layer".into()));
        }
        let slot = self.attached.lock().entry(key).or_default().clone();
        let mut slot = slot.lock();
        if let Some(attached) = &*slot {
            return Ok(attached.describe(key));
        }
        let made = make(layers).and_then(|attached| {
            let action = format_args!("record {}", attached.record.name);
            self.records.create(key, &attached.record).cannot(action)?;
            Ok(slot.insert(attached).describe(key))
        });
        made.inspect_err(|_| _ = self.attached.lock().remove(&key))
    }

    fn with_disk<T>(
        &self,
        key: Key,
        act: impl FnOnce(&mut Record, &Arc<Volume>) -> Result<T>,
    ) -> Result<T> {
        let slot = self.attached.lock().get(&key).cloned().unwrap_or_default();
        match &mut *slot.lock() {
            Some(Attached { record, volume: Some(volume), .. }) => act(record, volume),
            _ => Err(Error::Refused("the block daemon has lost this disk".into())),
        }
    }
}
