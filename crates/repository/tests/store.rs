//! A cache over a repository in a folder, with faults injected between the two.
#![cfg(test)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use coppice_layers::{CHUNK, LayerDir, LayerId};
use coppice_repository::{Blob, Cache, Limits, Location, Owner, Repository};
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::task::spawn_blocking;

const SIZE: u64 = 32 << 20;

/// Every word holds its own offset.
fn content(range: Range<u64>) -> Vec<u8> {
    range.step_by(8).flat_map(|offset| (offset + 1).to_le_bytes()).collect()
}

struct Faulty {
    blob: Arc<dyn Blob>,
    requests: Mutex<Vec<Range<u64>>>,
    is_down: AtomicBool,
    /// How many requests came while it was down.
    refusals: AtomicU32,
    /// How many more answers are corrupt.
    lies: AtomicU32,
}

#[async_trait]
impl Blob for Faulty {
    async fn read(&self, bytes: Range<u64>) -> io::Result<Bytes> {
        if self.is_down.load(SeqCst) {
            self.refusals.fetch_add(1, SeqCst);
            return Err(io::Error::other("it is down"));
        }
        self.requests.lock().push(bytes.clone());
        let mut data = Vec::from(self.blob.read(bytes).await?);
        if self.lies.fetch_update(SeqCst, SeqCst, |lies| lies.checked_sub(1)).is_ok() {
            data.iter_mut().step_by(4096).for_each(|byte| *byte ^= 1);
        }
        Ok(data.into())
    }
}

struct Node {
    layer: LayerId,
    size: u64,
    remote: Arc<Faulty>,
    dir: LayerDir,
    cache: Arc<Cache>,
    folder: Arc<TempDir>,
}

#[async_trait]
impl Owner for Node {
    async fn find(&self, _: LayerId) -> io::Result<(u64, Arc<dyn Blob>)> {
        Ok((self.size, self.remote.clone()))
    }

    async fn touched(&self) -> Vec<(LayerId, Vec<u64>)> {
        self.dir.take_touched()
    }

    fn release(&self, _: LayerId) {}
}

fn repository(folder: &TempDir, catalog: &str) -> Arc<Repository> {
    let location = Location::Folder(folder.path().join("repository"));
    Arc::new(Repository::open(location, catalog.into()).unwrap())
}

impl Node {
    /// Its one layer is only in the repository.
    async fn empty(limit: u64) -> Arc<Self> {
        let (folder, layer) = (TempDir::new().unwrap(), LayerId::random());
        let source = LayerDir::open(folder.path().join("source")).unwrap();
        let mut writer = source.writer(layer, SIZE).unwrap();
        writer.write(0, &content(0..SIZE)).unwrap();
        writer.finish().unwrap();
        let repository = repository(&folder, "ours");
        repository.create().await.unwrap();
        let digest = Repository::digest(&source, layer).await.unwrap();
        let object = repository.put(File::open(source.file(layer)).unwrap(), digest).await.unwrap();
        assert!(object.stored_size < object.size / 2);
        let (size, (requests, is_down, refusals, lies)) = (object.size, Default::default());
        let remote =
            Arc::new(Faulty { blob: repository.blob(object), requests, is_down, refusals, lies });
        Self::open(folder.into(), layer, size, remote, limit).await
    }

    async fn open(
        folder: Arc<TempDir>,
        layer: LayerId,
        size: u64,
        remote: Arc<Faulty>,
        limit: u64,
    ) -> Arc<Self> {
        let dir = LayerDir::open(folder.path().join("layers")).unwrap();
        let node = Arc::new_cyclic(|node: &Weak<Self>| {
            let limits = Limits { bytes: limit, patience: Duration::from_secs(2) };
            let cache = Cache::new(dir.clone(), limits, node.clone());
            Self { layer, size, remote, dir: dir.fetching(cache.fetcher()), cache, folder }
        });
        node.cache.load().await.unwrap();
        node
    }

    async fn restart(&self) -> Arc<Self> {
        let (remote, limit) = (self.remote.clone(), self.cache.limits.bytes);
        Self::open(self.folder.clone(), self.layer, self.size, remote, limit).await
    }

    /// Reads and checks the MiBs in `range`.
    async fn read(&self, range: Range<u64>) -> io::Result<()> {
        let (dir, layer) = (self.dir.clone(), self.layer);
        let read = move || {
            let (stack, mut buffer) = (dir.stack(&[layer])?, vec![0; 1 << 20]);
            for offset in range.map(|mib| mib << 20) {
                stack.read_at(&mut buffer, offset)?;
                assert!(buffer == content(offset..offset + (1 << 20)));
            }
            Ok(())
        };
        spawn_blocking(read).await?
    }

    fn space(&self) -> u64 {
        self.dir.file(self.layer).metadata().unwrap().blocks() * 512
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn readers_share_merged_requests() {
    let node = Node::empty(2 * SIZE).await;
    node.read(20..21).await.unwrap();
    assert!(node.space() < SIZE / 2);
    futures_util::future::try_join_all((0..8).map(|_| node.read(0..32))).await.unwrap();
    let requests = node.remote.requests.lock();
    let fetched: u64 = requests.iter().map(|range| range.end - range.start).sum();
    assert!(
        fetched < SIZE + SIZE / 4 && (requests.len() as u64) < SIZE / CHUNK / 2,
        "{requests:?}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_cache_keeps_its_bound_and_what_is_hot() {
    let node = Node::empty(SIZE / 4).await;
    for mib in 1..32 {
        node.read(0..1).await.and(node.read(mib..mib + 1).await).unwrap();
        assert!(node.space() <= SIZE / 4 + (64 << 10));
    }
    node.remote.is_down.store(true, SeqCst);
    node.read(0..1).await.unwrap();
    let error = coppice_protocol::error_chain(&node.read(5..6).await.unwrap_err());
    assert!(error.contains("could not be fetched in 2s: it is down"), "{error}");

    let recover = async {
        tokio::time::sleep(Duration::from_millis(200)).await;
        node.remote.is_down.store(false, SeqCst);
    };
    tokio::join!(node.read(9..10), recover).0.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_pieces_of_one_read_do_not_each_wait_out_an_outage() {
    let node = Node::empty(2 * SIZE).await;
    node.cache.summon(node.layer).await.unwrap();
    let piece = || node.cache.lend(node.layer, 9 << 20..(9 << 20) + 4096);
    node.remote.is_down.store(true, SeqCst);
    assert_eq!(piece().await.unwrap_err().kind(), io::ErrorKind::TimedOut);
    assert!(node.remote.refusals.swap(0, SeqCst) > 1);
    for _ in 0..5 {
        assert_eq!(piece().await.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }
    assert_eq!(node.remote.refusals.load(SeqCst), 5);
    node.remote.is_down.store(false, SeqCst);
    node.read(9..10).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn damage_is_fetched_again_and_never_read() {
    let node = Node::empty(2 * SIZE).await;
    node.remote.lies.store(1, SeqCst);
    node.read(0..32).await.unwrap();

    // As a power cut might leave it: data, the checksum table and the trailer are all wrong.
    let file = File::options().write(true).open(node.dir.file(node.layer)).unwrap();
    for offset in [9 << 20, node.size - 20_000, node.size - 4090] {
        file.write_all_at(&[7; 100], offset).unwrap();
        let node = node.restart().await;
        assert!(node.cache.usage().bytes >= SIZE);
        node.read(0..32).await.unwrap();
    }

    node.remote.lies.store(u32::MAX, SeqCst);
    file.write_all_at(&[7; 100], 9 << 20).unwrap();
    assert_eq!(node.read(8..10).await.unwrap_err().kind(), io::ErrorKind::InvalidData);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_trace_brings_all_that_was_read() {
    let first = Node::empty(2 * SIZE).await;
    let recording = first.cache.record(&[first.layer]).await;
    first.read(3..4).await.and(first.read(17..19).await).unwrap();
    let trace = recording.finish().await;
    first.dir.remove(first.layer).unwrap();

    let second = first.restart().await;
    second.cache.prefetch(&[second.layer], &trace).await.unwrap();
    second.remote.is_down.store(true, SeqCst);
    second.read(3..4).await.and(second.read(17..19).await).unwrap();
}

#[tokio::test]
async fn a_repository_serves_one_catalog() {
    let folder = TempDir::new().unwrap();
    assert_eq!(repository(&folder, "a").check().await.unwrap_err().kind(), io::ErrorKind::NotFound);
    repository(&folder, "a").create().await.unwrap();
    let other = repository(&folder, "b");
    for refused in [other.create().await, other.delete("00").await] {
        assert!(refused.unwrap_err().to_string().contains("another catalog"));
    }
}
