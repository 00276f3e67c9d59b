//! Wires one host's parts together, starts their loops, and closes them.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use coppice_assets::Assets;
use coppice_blockd::{Backend, Rate};
use coppice_catalog::Catalog;
use coppice_layers::LayerDir;
use coppice_library::Library;
use coppice_machine::{Capacity, Host, Launcher, LocalHypervisor, jailer};
use coppice_model::Result;
use coppice_net::Network;
use coppice_protocol::error_chain;
use coppice_store::{DataDir, Ownership, Standalone, Storage, Store, open_repository};
use coppice_tasks::{Tasks, faults_from_file};
use coppice_vmm::{Baseline, EngineKind};

use crate::governor::{Governor, Rules};
use crate::history::{History, Webhooks};
use crate::hooks::Hooks;
use crate::keys::Keys;
use crate::sandboxes::Sandboxes;

#[derive(Clone)]
pub struct Config {
    /// The `coppice` program, which is also the block daemon.
    pub program: PathBuf,
    pub engine: EngineKind,
    pub block: Backend,
    /// The CPU features of new VMs, if not the host's.
    pub baseline: Option<Baseline>,
    /// Absent for a node that only builds templates, and leaves the host's network alone.
    pub network: Option<coppice_net::Config>,
    pub library: coppice_library::Config,
    /// Without the network.
    pub egress: coppice_egress::Config,
    /// Without credentials.
    pub registries: coppice_image::Access,
    pub storage: Storage,
    /// How long a sandbox is remembered after its end.
    pub record_seconds: u32,
    pub webhooks: Webhooks,
    pub hooks: Option<Hooks>,
    pub rules: Rules,
    /// Of all VMs together.
    pub memory_limit_mib: Option<u32>,
    /// The most warm VMs, if not a few for each core.
    pub pool: Option<u16>,
    /// The most spares, if not a few for each warm VM.
    pub spares: Option<u16>,
    /// How long a request may wait for memory.
    pub queue_seconds: u32,
    /// What the VMs' cgroups go under.
    pub cgroup: PathBuf,
    /// Of each disk.
    pub disk_rate: Rate,
    /// For tests: a file that names a step to fail at.
    pub fault_file: Option<PathBuf>,
}

pub struct Node {
    pub config: Config,
    pub data_dir: DataDir,
    pub sandboxes: Arc<Sandboxes>,
    pub library: Arc<Library>,
    pub keys: Arc<Keys>,
    pub history: Arc<History>,
    pub governor: Arc<Governor>,
    pub hypervisor: Arc<LocalHypervisor>,
    pub capacity: Arc<Capacity>,
    pub store: Arc<Store>,
}

impl Node {
    /// Opens the data folder of a node that is in no cluster, and adopts the sandboxes in it.
    pub async fn open(mut data_dir: DataDir, config: Config) -> Result<Arc<Self>> {
        let catalog = Arc::new(data_dir.open_catalog(config.storage.catalog.as_deref()).await?);
        let node =
            Self::new(data_dir, config, catalog.clone(), Arc::new(Standalone(catalog))).await?;
        node.start().await.map(|()| node)
    }

    /// It has no sandboxes until [`Self::start`].
    pub async fn new(
        data_dir: DataDir,
        config: Config,
        catalog: Arc<Catalog>,
        ownership: Arc<dyn Ownership>,
    ) -> Result<Arc<Self>> {
        let (path, cores) =
            (data_dir.path(), std::thread::available_parallelism().map_or(1, usize::from));
        config.library.size.check()?;
        let tasks = Tasks::new(cores, config.fault_file.clone().map(faults_from_file));
        let host =
            Host::new(Assets::open(&DataDir::assets(path))?, config.engine, config.baseline)?;
        let repository = open_repository(path, &catalog, &config.storage).await?;
        let (layers, registries) =
            (LayerDir::open(path.join("layers"))?, config.registries.clone());
        let store = Store::open(
            layers,
            (catalog, repository),
            ownership,
            tasks.clone(),
            &config.storage,
            registries,
        )
        .await?;
        let daemon = coppice_blockd::Config {
            program: config.program.clone(),
            dir: path.join("blockd"),
            layers: store.dir.path().to_owned(),
            backend: config.block,
        };
        let blockd = store.serve(daemon).await?;
        let network = match &config.network {
            Some(network) => Some(Network::start(network.clone()).await?),
            None => None,
        };
        let mut egress = config.egress.clone();
        egress.network.clone_from(&network);
        let capacity = Capacity::new(store.clone());
        let launcher = Launcher {
            host,
            blockd,
            network,
            jailer: jailer(&data_dir, &config.cgroup)?.into(),
            disk_rate: config.disk_rate,
            empties: Default::default(),
            uncached_views: Default::default(),
            capacity: capacity.clone(),
            store: store.clone(),
            tasks,
        };
        let hypervisor = LocalHypervisor::new(launcher, config.pool, config.spares);
        let library =
            Library::open(&data_dir, config.library, egress, hypervisor.clone(), capacity.clone())?;
        let queue_time = Duration::from_secs(config.queue_seconds.into());
        let sandboxes = Sandboxes::open(
            library.clone(),
            hypervisor.clone(),
            capacity.clone(),
            (&config.webhooks, config.hooks.clone()),
            queue_time,
        )
        .await?;
        let governor = Governor::new(sandboxes.clone(), hypervisor.launcher.clone(), config.rules);
        governor.configure(config.rules, config.memory_limit_mib)?;
        let (keys, history) = (sandboxes.services.keys.clone(), sandboxes.services.history.clone());
        Ok(Arc::new(Self {
            config,
            data_dir,
            sandboxes,
            library,
            keys,
            history,
            governor,
            hypervisor,
            capacity,
            store,
        }))
    }

    /// Adopts the sandboxes that are in its folder, and starts the loops of a node that serves.
    pub async fn start(self: &Arc<Self>) -> Result<()> {
        // `coppice setup` opens the node without the server's retention settings, so it must not
        // expire anything.
        let serves = self.config.network.is_some();
        self.sandboxes.recover(serves).await?;
        if serves {
            self.store.tasks.start_loop("expiry", self, Self::keep_expiring);
            self.governor.start();
            self.hypervisor.start_pools();
        }
        Ok(())
    }

    async fn keep_expiring(self: Arc<Self>) {
        let Config { library, record_seconds, .. } = self.config;
        let interval = (library.cache_seconds.min(record_seconds) / 2).clamp(1, 300);
        loop {
            tokio::time::sleep(Duration::from_secs(interval.into())).await;
            if self.store.tasks.steps("expiry").fails_at("begin").is_err() {
                continue;
            }
            if let Err(error) =
                self.history.expire(record_seconds).await.and(self.library.expire(None).await)
            {
                tracing::warn!(error = error_chain(&error), "cannot remove what has expired");
            }
        }
    }

    /// Finishes what is under way and lets go. Running sandboxes run on, for the next node on this
    /// folder to adopt. If there are none, nothing is left on the host.
    pub async fn close(&self) -> Result<()> {
        self.hypervisor.close(self.sandboxes.close().await?).await
    }
}
