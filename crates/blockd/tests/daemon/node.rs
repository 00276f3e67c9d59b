//! The setting of a test: a data folder, and ways to look at and kill its daemon.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use coppice_blockd::{Backend, Blockd, Config, fuse_usable, ublk_usable};
use coppice_layers::{LayerDir, LayerId};
use rustix::{
    mount::{MountPropagationFlags, UnmountFlags},
    process::{Pid, Signal},
    thread::UnshareFlags,
};
use tempfile::TempDir;

pub type Outcome = Result<(), Box<dyn std::error::Error + Send + Sync>>;

pub const SIZE: u64 = 64 << 20;
/// The first mebibyte of the base layer holds this byte, and the rest nothing.
pub const BASE: u8 = 0xBA;

/// Makes a FUSE test and a ublk test of each `async fn(&Node) -> Outcome`.
macro_rules! on_both_backends {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[test]
            fn fuse() {
                crate::node::run(coppice_blockd::Backend::Fuse, super::$test);
            }

            #[test]
            fn ublk() {
                crate::node::run(coppice_blockd::Backend::Ublk, super::$test);
            }
        }
    )+};
}
pub(crate) use on_both_backends;

pub struct Node {
    pub config: Config,
    pub layers: LayerDir,
    pub base: LayerId,
    scratch: TempDir,
}

/// Runs `test`, then checks that the daemon leaves nothing behind.
pub fn run(backend: Backend, test: impl AsyncFnOnce(&Node) -> Outcome) {
    let usable = if backend == Backend::Ublk { ublk_usable() } else { Ok(()) };
    if let Err(reason) = usable.and_then(|()| fuse_usable()) {
        return skip(&reason);
    }
    let node = Node::new(backend).expect("a data folder in a new mount namespace");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome: Outcome = runtime.expect("a runtime").block_on(async {
        test(&node).await?;
        eventually("all is released", || node.leftovers() == 0).await;
        node.connect().await?.shutdown().await;
        eventually("the daemon exits", || node.processes("").is_empty()).await;
        assert!(!node.is_mounted());
        Ok(())
    });
    outcome.expect("the test");
}

/// Says so past the test harness, which hides what a passing test prints.
pub fn skip(reason: &str) {
    let test = std::thread::current();
    let line = format!("SKIPPED {}: {reason}\n", test.name().unwrap_or_default());
    io::stderr().write_all(line.as_bytes()).expect("a standard error");
}

impl Node {
    fn new(backend: Backend) -> io::Result<Self> {
        // SAFETY: only unsharing the descriptor table could confuse other threads, and it stays.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS)? };
        let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        rustix::mount::mount_change("/", private)?;

        // A small file system that a test can fill, at a path too long for a socket address.
        let scratch = TempDir::new()?;
        let flags = rustix::mount::MountFlags::empty();
        rustix::mount::mount("scratch", scratch.path(), "tmpfs", flags, c"size=48m")?;
        let root = scratch.path().join("long".repeat(40));
        let layers = LayerDir::open(root.join("layers"))?;
        let mut writer = layers.writer(LayerId::random(), SIZE)?;
        writer.write(0, &vec![BASE; 1 << 20])?;
        let base = writer.finish()?[0];

        // Copied to another machine, the tests find the program on the PATH.
        let built = Path::new(env!("CARGO_BIN_EXE_coppice-blockd"));
        let program = if built.exists() { built.into() } else { "coppice-blockd".into() };
        let config =
            Config { program, dir: root.join("blockd"), layers: layers.path().into(), backend };
        Ok(Self { config, layers, base, scratch })
    }

    pub async fn connect(&self) -> coppice_blockd::Result<Blockd> {
        Blockd::start(self.config.clone()).await
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// The processes of this node's daemon whose role starts with `role`.
    pub fn processes(&self, role: &str) -> Vec<Pid> {
        let (role, dir) = (format!("--role\0{role}"), format!("{}\0", self.config.dir.display()));
        let ours = |entry: io::Result<fs::DirEntry>| {
            let entry = entry.ok()?;
            let command = fs::read_to_string(entry.path().join("cmdline")).ok()?;
            (command.contains(&role) && command.contains(&dir)).then_some(())?;
            Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)
        };
        fs::read_dir("/proc").expect("/proc").filter_map(ours).collect()
    }

    /// Kills the worker or the keeper, and waits for its successor.
    pub async fn kill(&self, role: &str) {
        self.await_pair().await;
        let victim = self.processes(role)[0];
        signal(victim, Signal::KILL);
        eventually("a successor", || self.processes(role).iter().any(|&pid| pid != victim)).await;
    }

    /// Kills both processes, leaving neither the time to restart the other.
    pub async fn kill_all(&self) {
        self.await_pair().await;
        let pair = self.processes("");
        for fate in [Signal::STOP, Signal::KILL] {
            pair.iter().for_each(|&pid| signal(pid, fate));
        }
        eventually("both die", || self.processes("").is_empty()).await;
    }

    /// Waits until there is exactly one worker and one keeper.
    pub async fn await_pair(&self) {
        let has = |role| self.processes(role).len() == 1;
        eventually("a worker and a keeper", || has("worker") && has("keeper")).await;
    }

    /// Whether the worker has a deleted file open.
    pub fn holds_deleted_files(&self) -> bool {
        let worker = self.processes("worker")[0].as_raw_nonzero();
        let open = fs::read_dir(format!("/proc/{worker}/fd")).expect("the worker's descriptors");
        open.filter_map(|fd| fs::read_link(fd.ok()?.path()).ok())
            .any(|file| file.to_string_lossy().ends_with("(deleted)"))
    }

    pub fn is_mounted(&self) -> bool {
        let mounts = fs::read_to_string("/proc/thread-self/mounts").expect("the mount table");
        mounts.contains(&*self.config.dir.to_string_lossy())
    }

    /// The number of records and files of writable layers.
    pub fn leftovers(&self) -> usize {
        let count = |name| self.config.dir.join(name).read_dir().map_or(0, Iterator::count);
        count("attached") + count("writable")
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.config.dir.join("log")).unwrap_or_default()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the daemon's log:\n{}", self.log());
            // Without its mount the daemon removes its devices and exits.
            let flags = UnmountFlags::FORCE | UnmountFlags::DETACH;
            let _ = rustix::mount::unmount(self.config.dir.join("mnt"), flags);
        }
        let _ = rustix::mount::unmount(self.scratch.path(), UnmountFlags::DETACH);
    }
}

pub fn signal(pid: Pid, signal: Signal) {
    rustix::process::kill_process(pid, signal).expect("a process of this test's daemon");
}

pub async fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    for _ in 0..6000 {
        if holds() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("waited in vain: {what}");
}

/// A disk, opened as a VMM does.
pub struct Drive(pub File);

#[repr(align(4096))]
struct Aligned([u8; 65536]);

impl Drive {
    pub fn open(path: &Path) -> io::Result<Self> {
        File::options().read(true).write(true).custom_flags(libc::O_DIRECT).open(path).map(Self)
    }

    pub fn fill(&self, offset: u64, len: usize, byte: u8) -> io::Result<()> {
        self.0.write_all_at(&Aligned([byte; _]).0[..len], offset)
    }

    pub fn read(&self, offset: u64, len: usize) -> io::Result<Vec<u8>> {
        let mut buffer = Aligned([0xEE; _]);
        self.0.read_exact_at(&mut buffer.0[..len], offset)?;
        Ok(buffer.0[..len].to_vec())
    }
}
