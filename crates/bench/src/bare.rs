//! The engine by itself.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use coppice_layers::{LayerDir, LayerId};
use coppice_machine::{Link, guest};
use coppice_net::Namespace;
use coppice_orchestrator::Node;
use coppice_protocol::envd;
use coppice_store::Snapshot;
use coppice_vmm::{EngineKind, Launch, Start, Vm};
use serde_json::json;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use crate::subject;
use crate::unconfined::Unconfined;

const TOKEN: &str = "0000000000000000000000000000000000000000000000000000000000000000";

/// A template as flat files.
pub struct Bare {
    pub snapshot: Arc<Snapshot>,
    layers: LayerDir,
    engine: EngineKind,
    program: PathBuf,
    scratch: PathBuf,
}

/// Where a VM's captures go.
#[derive(Clone, Copy)]
pub enum Captures {
    /// The fastest place, for those that need not last.
    InMemory,
    OnDisk,
}

/// What a VM needs that is not timed: a tap device, and a working folder.
pub struct Place {
    namespace: Arc<Namespace>,
    dir: TempDir,
}

pub struct BareVm {
    pub vm: Vm,
    link: Link,
    engine: EngineKind,
    place: Place,
}

impl Bare {
    pub fn new(node: &Node, snapshot: Arc<Snapshot>, scratch: &Path) -> Result<Self> {
        let memory = snapshot.manifest.memory.as_ref().context("the template has no memory")?;
        flatten(&node.store.dir, &memory.chain.layers, &scratch.join("memory"))?;
        let (engine, program) =
            (memory.runtime.engine, node.hypervisor.launcher.host.program(&memory.runtime));
        let bare = Self {
            snapshot,
            layers: node.store.dir.clone(),
            engine,
            program,
            scratch: scratch.into(),
        };
        bare.reset_disk()?;
        Ok(bare)
    }

    /// All VMs share one disk file, so it must be reset after one has written much.
    pub fn reset_disk(&self) -> Result<()> {
        flatten(&self.layers, &self.snapshot.manifest.disk.layers, &self.scratch.join("disk"))
    }

    pub fn place(&self, captures: Captures) -> Result<Place> {
        let parent = match captures {
            Captures::InMemory => Path::new("/dev/shm"),
            Captures::OnDisk => &self.scratch,
        };
        Ok(Place {
            namespace: Arc::new(Namespace::isolated()?),
            dir: tempfile::tempdir_in(parent)?,
        })
    }

    /// Starts a new process, loads the snapshot, and waits for envd to take an identity.
    pub async fn restore(&self, place: Place) -> Result<BareVm> {
        let (state, memory) = (self.snapshot.state.clone(), self.scratch.join("memory"));
        self.start(place, Start::Restore { state, memory, delta: None }).await
    }

    /// Boots the template's disk, which must be reset afterwards.
    pub async fn boot(&self, start: Start) -> Result<BareVm> {
        self.start(self.place(Captures::InMemory)?, start).await
    }

    async fn start(&self, place: Place, start: Start) -> Result<BareVm> {
        let manifest = &self.snapshot.manifest;
        let launch = Launch {
            id: "bare".to_owned(),
            engine: self.engine,
            program: self.program.clone(),
            machine: manifest.machine,
            baseline: manifest.memory.as_ref().and_then(|memory| memory.runtime.cpu.baseline),
            confinement: Arc::new(Unconfined(place.dir.path().into())),
            network: place.namespace.clone(),
            disks: vec![self.scratch.join("disk")],
        };
        let vm = Vm::launch(launch, start, || ()).await?;
        tokio::select! {
            answer = guest::init(&*place.namespace, manifest.identity("bare", TOKEN)) => drop(answer?),
            words = vm.exited() => anyhow::bail!("the bare VM ended: {words}"),
        }
        Ok(BareVm { vm, link: Link::new(place.namespace.clone()), engine: self.engine, place })
    }

    /// A new VM that has run one command.
    pub async fn used(&self, captures: Captures) -> Result<BareVm> {
        let vm = self.restore(self.place(captures)?).await?;
        vm.run("true").await?;
        Ok(vm)
    }
}

impl BareVm {
    pub async fn run(&self, text: &str) -> Result<()> {
        self.output(text).await.map(drop)
    }

    pub async fn output(&self, text: &str) -> Result<String> {
        subject::stdout(self.link.send(envd::PORT, subject::command(TOKEN, text)?).await?).await
    }

    /// Stops it, saves what has changed, and syncs that.
    pub async fn save_changes(&self) -> Result<()> {
        self.vm.pause().await?;
        self.vm.save(Default::default()).await?;
        Ok(File::open(self.place.dir.path().join("dirty"))?.sync_all()?)
    }

    /// Stops it, and takes the engine's own snapshot of all its memory, synced.
    pub async fn save_all(&self) -> Result<()> {
        self.vm.pause().await?;
        // A socket's path must be short.
        let folder = PathBuf::from(format!("/proc/{}/cwd", self.vm.meter().0.as_raw_pid()));
        let mut api = BufReader::new(UnixStream::connect(folder.join("api.sock")).await?);
        if self.engine == EngineKind::Firecracker {
            let body = json!({"snapshot_path": "state", "mem_file_path": "full"}).to_string();
            let head = format!("PUT /snapshot/create HTTP/1.1\r\nContent-Length: {}", body.len());
            api.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await?;
            let status = api.lines().next_line().await?.unwrap_or_default();
            ensure!(status.contains(" 204"), "Firecracker answered {status}");
            return Ok(());
        }
        let listener = UnixListener::bind(folder.join("full.sock"))?;
        for command in [
            json!({"execute": "qmp_capabilities"}),
            json!({"execute": "migrate-set-parameters", "arguments": {"max-bandwidth": 1u64 << 40}}),
            json!({"execute": "migrate", "arguments": {"uri": "unix:full.sock"}}),
        ] {
            api.write_all(command.to_string().as_bytes()).await?;
        }
        let (mut stream, mut file) =
            (listener.accept().await?.0.into_std()?, File::create(folder.join("full"))?);
        stream.set_nonblocking(false)?;
        std::io::copy(&mut stream, &mut file)?;
        Ok(file.sync_all()?)
    }

    pub async fn end(self) {
        self.vm.kill().await;
    }
}

/// Writes a stack as a sparse file, and syncs it so that no write-back disturbs a sample.
fn flatten(dir: &LayerDir, layers: &[LayerId], path: &Path) -> Result<()> {
    const CHUNK: usize = 1 << 20;
    let (stack, file) = (dir.stack(layers)?, File::create(path)?);
    file.set_len(stack.size())?;
    let mut buffer = vec![0; CHUNK];
    for extent in stack.extents().filter(|extent| !extent.zeroed) {
        let end = extent.offset + extent.len;
        for offset in (extent.offset..end).step_by(CHUNK) {
            let piece = &mut buffer[..usize::try_from(end - offset)?.min(CHUNK)];
            stack.read_at(piece, offset)?;
            file.write_all_at(piece, offset)?;
        }
    }
    Ok(file.sync_all()?)
}
