//! One host's sandboxes and templates: opening, draining and closing.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use coppice_assets::Assets;
use coppice_blockd::{Backend, Blockd, Rate};
use coppice_layers::LayerDir;
use coppice_net::Network;
use coppice_protocol::error_chain;
use coppice_supervise::supervise;
use coppice_vmm::{Baseline, EngineKind, Jailer};
use futures_util::future::join_all;
use ring::hmac;
use tokio::sync::{Mutex, RwLock, RwLockReadGuard, Semaphore, watch};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use crate::builds::Jobs;
use crate::cache::Underway;
use crate::data_dir::DataDir;
use crate::error::{Context, Elsewhere, Error, Result};
use crate::governor::{Governor, Rules};
use crate::history::{History, Webhooks};
use crate::host::Host;
use crate::keys::Keys;
use crate::locks::Locks;
use crate::member::{Joining, Member};
use crate::pool::Pool;
use crate::stages::Stages;
use crate::steps::Steps;
use crate::store::{Storage, Store};
use crate::table::Table;
use crate::templates::{Shown, Size};
use crate::volumes::Writers;

#[derive(Clone)]
pub struct Config {
    /// The `coppice` program, which is also the block daemon.
    pub program: PathBuf,
    pub engine: EngineKind,
    pub block: Backend,
    /// The CPU features of new VMs, if not the host's.
    pub baseline: Option<Baseline>,
    pub cluster: Option<Joining>,
    /// Absent for a node that only builds templates, and leaves the host's network alone.
    pub network: Option<coppice_net::Config>,
    /// Of templates that name none.
    pub size: Size,
    /// Without credentials.
    pub registries: coppice_image::Access,
    pub storage: Storage,
    /// How long an unused build step, booted image or upload is kept.
    pub cache_seconds: u32,
    /// How long a sandbox is remembered after its end.
    pub record_seconds: u32,
    /// How many builds of one key run at once, if not one for each core.
    pub builds: Option<std::num::NonZeroU16>,
    pub webhooks: Webhooks,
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
    pub host: Host,
    pub config: Config,
    pub stages: Arc<Stages>,
    pub(crate) data_dir: DataDir,
    pub(crate) store: Arc<Store>,
    pub(crate) blockd: Blockd,
    pub(crate) network: Option<Arc<Network>>,
    pub(crate) jailer: Arc<Jailer>,
    pub(crate) governor: Governor,
    pub(crate) table: Table,
    pub(crate) pool: Pool,
    /// Everything that must finish before the node closes.
    pub(crate) tasks: TaskTracker,
    /// More starts at once than these allow would only make each of them slower.
    pub(crate) restores: Semaphore,
    pub(crate) boots: Semaphore,
    pub(crate) captures: Arc<Semaphore>,
    /// For work that reads whole layers.
    pub(crate) merges: Semaphore,
    pub(crate) cores: usize,
    /// Each start under way holds a clone.
    pub(crate) starting: Arc<()>,
    pub(crate) locks: Locks,
    pub(crate) keys: Keys,
    pub(crate) history: Arc<History>,
    pub(crate) jobs: Jobs,
    pub(crate) underway: Underway,
    pub(crate) shown: Shown,
    pub(crate) writers: Writers,
    /// Signs upload links.
    pub(crate) ticket_key: hmac::Key,
    pub(crate) closing: CancellationToken,
    pub(crate) stopped_for: watch::Sender<Duration>,
    /// Whether VMs may start. Each start read-locks it.
    pub(crate) open: RwLock<bool>,
    fault_file: Option<Arc<Path>>,
    /// Background work that has no end.
    chores: Mutex<JoinSet<()>>,
}

impl Node {
    /// Opens a data folder, and adopts the sandboxes that are in it.
    pub async fn open(mut data_dir: DataDir, config: Config) -> Result<Arc<Self>> {
        config.size.check()?;
        let (catalog, member) = match &config.cluster {
            Some(joining) => {
                let member = Member::new(&data_dir, joining).await?;
                (member.catalog.clone(), Some(member))
            }
            None => (data_dir.open_catalog(config.storage.catalog.as_deref()).await?.into(), None),
        };
        let path = data_dir.path();
        let host =
            Host::new(Assets::open(&DataDir::assets(path))?, config.engine, config.baseline)?;
        let store =
            Store::open(path, catalog, member, &config.storage, config.registries.clone()).await?;
        let mut chores = JoinSet::new();
        let daemon = coppice_blockd::Config {
            program: config.program.clone(),
            dir: path.join("blockd"),
            layers: store.dir.path().to_owned(),
            backend: config.block,
        };
        let blockd = store.serve(daemon, &mut chores).await?;
        let network = match &config.network {
            Some(network) => Some(Network::start(network.clone()).await?),
            None => None,
        };
        std::fs::create_dir_all(path.join("uploads")).step("make the folder of uploads")?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let node = Arc::new(Self {
            host,
            jailer: data_dir.jailer(&config.cgroup).into(),
            governor: Governor::new(config.rules, cores),
            data_dir,
            blockd,
            network,
            table: Table::default(),
            pool: Pool::new(config.pool, config.spares, cores),
            stages: Arc::default(),
            tasks: TaskTracker::new(),
            restores: Semaphore::new(cores * 4),
            boots: Semaphore::new(cores),
            captures: Arc::new(Semaphore::new(cores * 2)),
            cores,
            merges: Semaphore::new(cores.div_ceil(4)),
            starting: Arc::default(),
            locks: Locks::default(),
            keys: Keys::default(),
            history: History::start(store.clone(), &config.webhooks, &mut chores)?,
            jobs: Jobs::default(),
            underway: Underway::default(),
            shown: Shown::default(),
            writers: Writers::default(),
            ticket_key: hmac::Key::new(hmac::HMAC_SHA256, &crate::ids::random_bytes::<32>()),
            closing: CancellationToken::new(),
            stopped_for: watch::Sender::default(),
            open: RwLock::new(true),
            fault_file: config.fault_file.as_deref().map(Arc::from),
            chores: chores.into(),
            store,
            config,
        });
        node.keys.load(node.store.catalog.keys().await?);
        node.govern(node.config.rules, node.config.memory_limit_mib)?;
        if let Some(member) = &node.store.member {
            node.join(member).await?;
            let member = member.clone();
            node.start_loop("the lease", move |node| node.keep_lease(member.clone())).await;
        }
        node.recover().await?;
        // `coppice setup` opens the node without the server's retention settings, so it must not
        // expire anything.
        if node.network.is_some() {
            node.start_loop("expiry", Self::keep_expiring).await;
            node.start_loop("the memory governor", Self::keep_governing).await;
            let pooling = node.clone();
            node.tasks.spawn(supervise("the pool", move || pooling.clone().keep_pools()));
            if let Some(member) = node.store.member.clone() {
                let other = member.clone();
                node.start_loop("freezing", move |node| node.keep_freezing(other.clone())).await;
                node.start_loop("the steward", move |node| node.keep_tending(member.clone())).await;
            }
        }
        Ok(node)
    }

    /// Runs a background loop until the node closes, and starts it again if it panics.
    async fn start_loop<F: Future<Output = ()> + Send + 'static>(
        self: &Arc<Self>,
        name: &'static str,
        run: impl Fn(Arc<Self>) -> F + Send + 'static,
    ) {
        let node = self.clone();
        self.chores.lock().await.spawn(supervise(name, move || run(node.clone())));
    }

    async fn keep_expiring(self: Arc<Self>) {
        let Config { cache_seconds, record_seconds, .. } = self.config;
        let interval = (cache_seconds.min(record_seconds) / 2).clamp(1, 300);
        loop {
            tokio::time::sleep(Duration::from_secs(interval.into())).await;
            if self.steps("expiry").fails_at("begin").is_err() {
                continue;
            }
            self.jobs.expire();
            let histories = match self.store.member {
                Some(_) => Ok(()),
                None => {
                    self.store.catalog.expire_histories(record_seconds).await.map_err(Error::from)
                }
            };
            if let Err(error) = histories
                .and(self.expire_cached(cache_seconds).await)
                .and(self.expire_uploads().await)
            {
                tracing::warn!(error = error_chain(&error), "cannot remove what has expired");
            }
        }
    }

    pub fn layers(&self) -> &LayerDir {
        &self.store.dir
    }

    /// How long the latest capture kept its guest from running.
    pub fn last_stop(&self) -> Duration {
        *self.stopped_for.borrow()
    }

    /// Finishes what is under way and lets go. Running sandboxes run on, for the next node on this
    /// folder to adopt. If there are none, nothing is left on the host.
    pub async fn close(&self) -> Result<()> {
        self.closing.cancel();
        self.take_work(false).await;
        *self.open.write().await = false;
        let leave = self.table.all().into_iter().map(async |status| {
            status.ask(self, |sandbox| Box::pin(async { Ok(sandbox.leave()) })).await
        });
        let idle = !join_all(leave).await.into_iter().any(|left| matches!(left, Ok(true)));
        self.table.all().iter().for_each(|status| self.table.remove(&status.record));
        self.tasks.close();
        self.tasks.wait().await;
        self.history.flush().await;
        self.chores.lock().await.shutdown().await;
        self.store.close().await?;
        self.blockd.shutdown().await;
        if let Some(cgroups) = self.jailer.cgroups.as_ref().filter(|_| idle) {
            cgroups.close();
        }
        if let Some(network) = &self.network {
            network.stop(idle).await?;
        }
        Ok(())
    }

    /// The right to start a VM. Draining and closing wait for those who hold it.
    pub(crate) async fn admit(&self) -> Result<RwLockReadGuard<'_, bool>> {
        let open = Some(self.open.read().await).filter(|open| **open);
        open.ok_or_else(|| match self.store.member {
            Some(_) => Error::Elsewhere(Elsewhere::Any(None)),
            None => Error::Unavailable("the node is stopping".to_owned()),
        })
    }

    /// Runs `work` to its end even if the caller goes away.
    pub(crate) async fn detached<T, F>(
        self: &Arc<Self>,
        work: impl FnOnce(Arc<Self>) -> F,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.tasks.spawn(work(self.clone()).in_current_span()).await?
    }

    /// For long work that no sandbox depends on: it is dropped when the node closes.
    pub(crate) async fn until_closing<T>(
        &self,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let stopping = || Err(Error::Unavailable("the node is stopping".to_owned()));
        self.closing.run_until_cancelled(work).await.unwrap_or_else(stopping)
    }

    pub(crate) fn steps(&self, operation: &'static str) -> Steps {
        Steps::new(operation, self.stages.clone(), self.fault_file.clone())
    }
}
