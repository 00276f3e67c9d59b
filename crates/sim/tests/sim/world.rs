//! The hosts, their servers, and what goes wrong with them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use coppice_assets::{Assets, Digest};
use coppice_cluster::{ClusterNode, Joining, Member};
use coppice_layers::LayerDir;
use coppice_library::{Config, Library};
use coppice_machine::Capacity;
use coppice_model::{Result, Runtime, Size};
use coppice_orchestrator::{Sandboxes, Webhooks};
use coppice_repository::{Location, Repository};
use coppice_store::{DataDir, Ownership, Standalone, Storage, Store};
use coppice_tasks::Tasks;
use coppice_vmm::{Cpu, EngineKind};
use object_store::memory::InMemory;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::catalog::Database;
use crate::guest::{Content, Guest};
use crate::machine::FakeHypervisor;
use crate::model::Model;
use crate::peers::Others;

pub const LEASE: Duration = Duration::from_secs(20);
pub const INJECTED: &str = "injected fault";

pub struct World {
    pub root: PathBuf,
    pub is_cluster: bool,
    pub database: Database,
    /// The repository's. A single node may have none.
    pub objects: Option<Arc<InMemory>>,
    pub hosts: Vec<Host>,
    pub model: Mutex<Model>,
    /// A fault, and how many steps of any operation pass before it.
    pub armed: Mutex<Option<(Fault, u32)>>,
    pub runtime: Handle,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Fail,
    Panic,
    Crash,
}

/// Between a host and the catalog.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Connection {
    #[default]
    Sound,
    Flaky,
    Cut,
}

#[derive(Default)]
pub struct Host {
    pub index: usize,
    /// By name. One that has exited stays until its disks are released.
    pub guests: Mutex<BTreeMap<String, Arc<Guest>>>,
    pub connection: Mutex<Connection>,
    /// Absent until its server answers.
    server: Mutex<Option<Server>>,
    process: Mutex<Option<(Arc<Process>, Arc<Tasks>)>>,
    /// The data folder gets a new name when its server dies. The dead server's tasks are still in
    /// the runtime, and must not reach its files.
    generation: AtomicU32,
    /// When it was last found down or cut off.
    pub troubled_at: Mutex<Option<Instant>>,
}

/// One run of a host's server. Once it is dead, nothing that it does has any effect.
pub struct Process {
    pub world: &'static World,
    pub host: &'static Host,
    pub death: CancellationToken,
}

#[derive(Clone)]
pub struct Server {
    pub process: Arc<Process>,
    pub sandboxes: Arc<Sandboxes>,
    pub cluster: Option<Arc<ClusterNode>>,
}

impl Process {
    pub fn is_dead(&self) -> bool {
        self.death.is_cancelled()
    }
}

impl Host {
    pub fn new(index: usize) -> Self {
        Self { index, ..Self::default() }
    }

    pub fn name(&self) -> String {
        format!("node{}", self.index)
    }

    pub fn server(&self) -> Option<Server> {
        self.server.lock().clone()
    }

    pub fn is_troubled(&self) -> bool {
        self.server().is_none() || *self.connection.lock() != Connection::Sound
    }

    /// Whether it has been down or cut off since `time`.
    pub fn was_troubled(&self, time: Instant) -> bool {
        self.is_troubled() || self.troubled_at.lock().is_some_and(|at| at >= time)
    }

    pub fn connect(&self, connection: Connection) {
        if std::mem::replace(&mut *self.connection.lock(), connection) != Connection::Sound {
            *self.troubled_at.lock() = Some(Instant::now());
        }
    }

    pub fn remove_guest(&self, guest: &Guest) {
        guest.exited.cancel();
        self.guests.lock().remove(&guest.name);
    }
}

impl World {
    pub fn folder(&self, host: &Host) -> PathBuf {
        self.root.join(format!("{}.{}", host.name(), host.generation.load(Relaxed)))
    }

    pub fn named(&self, name: &str) -> &Host {
        self.hosts.iter().find(|host| host.name() == name).unwrap()
    }

    pub fn repository(&self) -> Option<Repository> {
        let location = Location::Folder("/nowhere".into());
        Some(Repository::over(self.objects.clone()?, location, "simulation".into()))
    }

    /// Its guests run on.
    pub fn kill_server(&self, host: &Host) {
        let Some((process, tasks)) = host.process.lock().take() else { return };
        tracing::info!("the server of {} ends", host.name());
        process.death.cancel();
        *host.server.lock() = None;
        let old = self.folder(host);
        host.generation.fetch_add(1, Relaxed);
        std::fs::rename(old, self.folder(host)).unwrap();
        self.runtime.spawn(async move { tasks.stop_loops().await });
    }

    pub async fn start_server(&'static self, host: &'static Host) {
        if host.process.lock().is_some() {
            return;
        }
        let process = Arc::new(Process { world: self, host, death: CancellationToken::new() });
        match process.death.run_until_cancelled(self.open(&process)).await {
            Some(Ok(server)) if !process.is_dead() => {
                *host.server.lock() = Some(server);
                *host.troubled_at.lock() = Some(Instant::now());
            }
            Some(Err(error)) if !process.is_dead() => {
                tracing::info!("{} cannot start: {error}", host.name());
                self.kill_server(host);
            }
            _ => {}
        }
    }

    /// Wires the parts together as `Node` and `ClusterNode` do.
    async fn open(&'static self, process: &Arc<Process>) -> Result<Server> {
        let (host, faulty) = (process.host, process.clone());
        let tasks = Tasks::new(1, Some(Arc::new(move |step| self.pass(&faulty, step))));
        let folder = DataDir::lock(&self.folder(host)).await?;
        *host.process.lock() = Some((process.clone(), tasks.clone()));
        let catalog = Arc::new(self.database.catalog.intercepted(process.clone()).unwrap());
        let seconds = LEASE.as_secs().try_into().unwrap();
        let (name, url, certificate) = (Some(host.name()), None, None);
        let joining = Joining {
            catalog: String::new(),
            name,
            url,
            certificate,
            lease_seconds: seconds,
            lost_seconds: seconds,
        };
        let member = match self.is_cluster {
            true => Some(Member::new(&folder, catalog.clone(), &joining).await?),
            false => None,
        };
        let ownership: Arc<dyn Ownership> = match &member {
            Some(member) => member.clone(),
            None => Arc::new(Standalone(catalog.clone())),
        };
        let (layers, repository) =
            (LayerDir::open(folder.path().join("layers"))?, self.repository().map(Arc::new));
        let storage = Storage { fetch_seconds: 30, ..Storage::default() };
        let store = Store::open(
            layers,
            (catalog, repository),
            ownership,
            tasks,
            &storage,
            Default::default(),
        )
        .await?;
        let assets = Assets::open(&DataDir::assets(folder.path()))?;
        let machine = coppice_machine::Host { assets, runtime: runtime(), program: PathBuf::new() };
        let hypervisor = Arc::new(FakeHypervisor {
            host: machine.into(),
            process: process.clone(),
            store: store.clone(),
        });
        let (capacity, config) = (
            Capacity::new(store),
            Config { size: Size::DEFAULT, cache_seconds: 3600, builds: None },
        );
        let library = Library::open(
            &folder,
            config,
            Default::default(),
            hypervisor.clone(),
            capacity.clone(),
        )?;
        let (webhooks, queue_time) = (Webhooks::default(), Duration::from_secs(50));
        let sandboxes =
            Sandboxes::open(library, hypervisor, capacity, (&webhooks, None), queue_time).await?;
        let cluster = match member {
            Some(member) => Some(ClusterNode::join(member, sandboxes.clone(), &folder).await?),
            None => None,
        };
        sandboxes.recover(true).await?;
        if let Some(cluster) = &cluster {
            cluster.start();
            cluster.meet(Arc::new(Others(process.clone()))).await;
        }
        Ok(Server { process: process.clone(), sandboxes, cluster })
    }

    /// Says whether a step is to fail.
    fn pass(&self, process: &Process, step: &str) -> bool {
        let is_due = |(_, left): &mut (Fault, u32)| {
            *left = left.wrapping_sub(1);
            *left == u32::MAX
        };
        // A panic while a server starts ends its process.
        let is_starting = process.host.server().is_none();
        let due = if process.is_dead() { None } else { self.armed.lock().take_if(is_due) };
        let Some((fault, _)) = due else { return false };
        tracing::info!("{INJECTED}: {fault:?} at {step} on {}", process.host.name());
        match fault {
            Fault::Fail => {}
            Fault::Panic if !is_starting => panic!("{INJECTED}"),
            Fault::Panic | Fault::Crash => self.kill_server(process.host),
        }
        true
    }

    pub fn add_guest(&self, host: &Host, guest: &Arc<Guest>) {
        host.guests.lock().insert(guest.name.clone(), guest.clone());
        self.model.lock().note_vm(&guest.sandbox, host.index);
        self.check_one_writer(guest);
    }

    /// A guest that has `content` is about to write to a slot. Returns the number to write.
    pub fn write(&self, sandbox: &str, content: Content, slot: usize) -> u64 {
        self.model.lock().write(self, sandbox, content, slot)
    }
}

pub fn runtime() -> Arc<Runtime> {
    Arc::new(Runtime {
        engine: EngineKind::Firecracker,
        engine_version: "fake".into(),
        firecracker: None,
        cpu: Cpu { model: "fake".into(), features: Default::default(), baseline: None },
        kernel: Digest::of(b"kernel"),
        initramfs: Digest::of(b"initramfs"),
        control: 0,
    })
}
