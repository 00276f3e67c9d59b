use std::{
    collections::HashMap,
    fs::{self, File, Metadata},
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use rustix::fs::{AtFlags, CWD, Mode, OFlags};

use crate::{
    Error, Fetch, Layer, LayerId, LayerWriter, REPAIRS, Result, Space, Stack, Wanted,
    disk::{remove_if_present, start_writeback, sync_folder, uncache},
    sparse::{LayerFile, Touched, is_marked},
};

/// The extension of a file that is about to replace a damaged layer.
const UNFINISHED: &str = "unfinished";
/// How many closed layers' reads are remembered for [`LayerDir::take_touched`].
const TOUCHED_KEPT: usize = 4096;

/// A folder of sealed layers: one read-only file each, named by its ID.
///
/// Clones share their open layers. Several processes may use one folder.
#[derive(Clone)]
pub struct LayerDir(Arc<Shared>);

struct Shared {
    path: PathBuf,
    fetch: Option<Arc<dyn Fetch>>,
    touched: Mutex<HashMap<LayerId, Arc<Touched>>>,
    open: Mutex<HashMap<LayerId, (Stamp, Weak<Layer>)>>,
    synced: Mutex<HashMap<LayerId, Stamp>>,
    kept_free: AtomicU64,
}

/// Tells whether a name still leads to the same, unchanged file.
#[derive(Clone, Copy)]
struct Stamp {
    inode: u64,
    len: u64,
    /// Absent for a cache, which is written to all the time.
    modified: Option<(i64, i64)>,
}

impl Stamp {
    fn is_unchanged(self, now: Self) -> bool {
        (self.inode, self.len) == (now.inode, now.len)
            && (now.modified.is_none() || self.modified == now.modified)
    }
}

impl From<Metadata> for Stamp {
    fn from(file: Metadata) -> Self {
        let modified = (!is_marked(&file)).then(|| (file.mtime(), file.mtime_nsec()));
        Self { inode: file.ino(), len: file.len(), modified }
    }
}

impl LayerDir {
    /// Opens the folder, and creates it if need be.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let dir = Self::new(path.as_ref(), None);
        fs::create_dir_all(dir.path()).map_err(|error| dir.error("create", error))?;
        Ok(dir)
    }

    /// The same folder, for readers that ask `fetch` for the layers and chunks that it lacks.
    pub fn fetching(&self, fetch: Arc<dyn Fetch>) -> Self {
        Self::new(self.path(), Some(fetch))
    }

    fn new(path: &Path, fetch: Option<Arc<dyn Fetch>>) -> Self {
        let (touched, open, synced, kept_free) = Default::default();
        Self(Arc::new(Shared { path: path.to_owned(), fetch, touched, open, synced, kept_free }))
    }

    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Makes new layers fail rather than leave less than `bytes` of the file system available.
    /// It holds for this handle and its clones.
    pub fn keep_free(&self, bytes: u64) {
        self.0.kept_free.store(bytes, Relaxed);
    }

    /// Fails if `bytes` more would leave less than is to be kept free.
    pub fn ensure_room(&self, bytes: u64) -> io::Result<()> {
        let kept = self.0.kept_free.load(Relaxed);
        if kept > 0 && Space::of(self.path())?.available < kept.saturating_add(bytes) {
            let reason = "the host's disk is nearly full, and the rest is kept for sandboxes";
            return Err(io::Error::new(io::ErrorKind::StorageFull, reason));
        }
        Ok(())
    }

    /// Where the layer is, or would be.
    pub fn file(&self, id: LayerId) -> PathBuf {
        self.path().join(id.to_string())
    }

    pub fn contains(&self, id: LayerId) -> bool {
        self.file(id).exists()
    }

    /// Opens a layer, or shares it if it is open and its file has not changed.
    pub fn layer(&self, id: LayerId) -> Result<Arc<Layer>> {
        let stamp = self.metadata(id)?.into();
        let shared = |open: &HashMap<_, (Stamp, Weak<Layer>)>| {
            open.get(&id).filter(|(seen, _)| seen.is_unchanged(stamp))?.1.upgrade()
        };
        if let Some(layer) = shared(&self.0.open.lock()) {
            return Ok(layer);
        }
        let layer = Arc::new(self.load(id, Some(self.touched(id, stamp.len)))?);
        let mut open = self.0.open.lock();
        if let Some(loaded_meanwhile) = shared(&open) {
            return Ok(loaded_meanwhile);
        }
        if open.len() == open.capacity() {
            open.retain(|_, (_, layer)| layer.strong_count() > 0);
        }
        open.insert(id, (stamp, Arc::downgrade(&layer)));
        Ok(layer)
    }

    /// Opens a stack, bottom first.
    pub fn stack(&self, ids: &[LayerId]) -> Result<Stack> {
        Stack::new(ids.iter().map(|&id| self.layer(id)).collect::<Result<_>>()?)
    }

    /// Starts a new layer for a device of `virtual_size` bytes.
    pub fn writer(&self, id: LayerId, virtual_size: u64) -> Result<LayerWriter> {
        LayerWriter::new(self.clone(), id, virtual_size)
    }

    /// Copies what shows of a run of adjacent layers into new, unsynced ones that can take its
    /// place in any stack. The old layers stay.
    pub fn merge(&self, ids: &[LayerId]) -> Result<Vec<LayerId>> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let stack = self.stack(ids)?;
        let mut writer = self.writer(LayerId::random(), stack.size())?;
        for extent in stack.extents() {
            if extent.zeroed {
                writer.zero(extent.offset, extent.len)?;
            } else {
                writer.copy(extent.offset, extent.len, |buf, offset| stack.read_at(buf, offset))?;
            }
        }
        writer.finish()
    }

    /// Makes layers survive a power cut. One that is already synced costs a `stat`.
    pub fn sync(&self, ids: &[LayerId]) -> Result<()> {
        let mut pending = Vec::new();
        for &id in ids {
            let stamp = self.metadata(id)?.into();
            if !self.is_synced(id, stamp) {
                let file = File::open(self.file(id)).map_err(|error| Error::reading(id, error))?;
                start_writeback(&file);
                pending.push((id, stamp, file));
            }
        }
        if pending.is_empty() {
            return Ok(());
        }
        for (id, _, file) in &pending {
            file.sync_all().map_err(|error| Error::io("sync", id, error))?;
        }
        sync_folder(self.path()).map_err(|error| self.error("sync", error))?;
        self.0.synced.lock().extend(pending.into_iter().map(|(id, stamp, _)| (id, stamp)));
        Ok(())
    }

    /// A cache has nothing to lose.
    fn is_synced(&self, id: LayerId, now: Stamp) -> bool {
        now.modified.is_none()
            || self.0.synced.lock().get(&id).is_some_and(|it| it.is_unchanged(now))
    }

    /// Reads a layer afresh and checks every checksum, unless it is a cache: that mends itself.
    pub fn verify(&self, id: LayerId) -> Result<()> {
        if is_marked(&self.metadata(id)?) { Ok(()) } else { self.load(id, None)?.verify() }
    }

    /// Verifies a layer, unless this process has synced it and its file has not changed since.
    pub fn verify_unless_known(&self, id: LayerId) -> Result<()> {
        if !self.is_synced(id, self.metadata(id)?.into()) {
            self.verify(id)?;
            self.sync(&[id])?;
        }
        Ok(())
    }

    /// Drops a layer from the page cache. What is not on the disk yet is sent there, and stays.
    pub fn uncache(&self, id: LayerId) {
        let _ = File::open(self.file(id)).map(|file| uncache(&file));
    }

    /// The disk space that a layer takes when all of it is here.
    pub fn stored_bytes(&self, id: LayerId) -> Result<u64> {
        let file = self.metadata(id)?;
        Ok(if is_marked(&file) { file.len() } else { file.blocks() * 512 })
    }

    /// Stores a blob from a registry as layer `id`, unsynced, with a checksum for each block.
    pub fn add_blob(&self, id: LayerId, blob: &Layer) -> Result<()> {
        let store = || {
            self.ensure_room(blob.data_bytes())?;
            let (file, codec) = (self.unnamed_file()?, crate::zfile::Codec::Lz4);
            crate::zfile::compress(blob.lsmt(), io::BufWriter::new(&file), codec, 4096)?;
            self.publish(id, &file)
        };
        store().map_err(|error| Error::io("store", id, error))
    }

    /// The chunks of each layer that this process has read since it last asked.
    pub fn take_touched(&self) -> Vec<(LayerId, Vec<u64>)> {
        let mut taken = Vec::new();
        self.0.touched.lock().retain(|&id, touched| {
            let is_open = Arc::strong_count(touched) > 1;
            taken.extend(Some((id, touched.take())).filter(|(_, chunks)| !chunks.is_empty()));
            is_open
        });
        taken
    }

    fn touched(&self, id: LayerId, size: u64) -> Arc<Touched> {
        let mut all = self.0.touched.lock();
        if all.len() >= TOUCHED_KEPT && all.len() == all.capacity() {
            all.retain(|_, touched| Arc::strong_count(touched) > 1);
        }
        all.entry(id).or_insert_with(|| Arc::new(Touched::new(size))).clone()
    }

    /// Removes a layer if it is there. Whoever has it open can go on reading.
    pub fn remove(&self, id: LayerId) -> Result<()> {
        self.0.open.lock().remove(&id);
        self.0.synced.lock().remove(&id);
        remove_if_present(&self.file(id)).map_err(|error| Error::io("remove", id, error))
    }

    /// Every layer, in the order of their IDs.
    pub fn list(&self) -> Result<Vec<LayerId>> {
        let id = |path: &PathBuf| path.file_name()?.to_str()?.parse().ok();
        let mut ids: Vec<_> = self.entries()?.iter().filter_map(id).collect();
        ids.sort_unstable();
        Ok(ids)
    }

    /// Removes what a crash left while a damaged layer was being replaced.
    pub fn remove_unfinished(&self) -> Result<()> {
        let entries = self.entries()?;
        let mut unfinished =
            entries.iter().filter(|path| path.extension().is_some_and(|end| end == UNFINISHED));
        unfinished.try_for_each(|path| remove_if_present(path).map_err(|e| self.error("clean", e)))
    }

    /// A file on the folder's file system that vanishes when closed, unless it is published.
    pub(crate) fn unnamed_file(&self) -> io::Result<File> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        Ok(rustix::fs::open(self.path(), flags, Mode::RUSR)?.into())
    }

    /// Gives `file` the name of layer `id`, unless an intact layer has it.
    pub(crate) fn publish(&self, id: LayerId, file: &File) -> io::Result<()> {
        let from = format!("/proc/self/fd/{}", file.as_raw_fd());
        let link = |to: &Path| rustix::fs::linkat(CWD, &from, CWD, to, AtFlags::SYMLINK_FOLLOW);
        match link(&self.file(id)) {
            Err(rustix::io::Errno::EXIST) if self.verify(id).is_ok() => Ok(()),
            Err(rustix::io::Errno::EXIST) => {
                let spare = self.file(LayerId::random()).with_extension(UNFINISHED);
                link(&spare)?;
                fs::rename(spare, self.file(id))
            }
            linked => Ok(linked?),
        }
    }

    /// A cache that makes no sense is emptied, and tried again.
    fn load(&self, id: LayerId, touched: Option<Arc<Touched>>) -> Result<Layer> {
        for _ in 0..REPAIRS {
            match (self.parse(id, touched.clone()), &self.0.fetch) {
                (Err(Error::Damaged { .. }), Some(fetcher)) if !self.is_whole(id) => {
                    let all = Wanted::Discard(id, std::iter::once(0..u64::MAX).collect());
                    fetcher.fetch(all).map_err(|error| Error::reading(id, error))?;
                }
                (parsed, _) => return parsed,
            }
        }
        self.parse(id, touched)
    }

    fn parse(&self, id: LayerId, touched: Option<Arc<Touched>>) -> Result<Layer> {
        let source = File::open(self.file(id)).and_then(|file| {
            let (size, fetch) = (file.metadata()?.len(), self.0.fetch.clone());
            Ok(LayerFile { id, file, size, fetch, touched })
        });
        let layer = Layer::open(&id.to_string(), source.map_err(|e| Error::reading(id, e))?)?;
        if layer.id() != Some(id) && !layer.is_wrapped() {
            let reason = "its file holds another layer".into();
            return Err(Error::Damaged { layer: id.to_string(), reason });
        }
        Ok(layer)
    }

    fn metadata(&self, id: LayerId) -> Result<Metadata> {
        let look = || fs::metadata(self.file(id));
        let found = look().or_else(|error| match &self.0.fetch {
            Some(fetcher) if error.kind() == io::ErrorKind::NotFound => {
                fetcher.fetch(Wanted::File(id)).and_then(|()| look())
            }
            _ => Err(error),
        });
        found.map_err(|error| Error::reading(id, error))
    }

    fn entries(&self) -> Result<Vec<PathBuf>> {
        fs::read_dir(self.path())
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
            .map_err(|error| self.error("list", error))
    }

    fn error(&self, verb: &str, source: io::Error) -> Error {
        Error::Io { action: format!("{verb} the layer folder {}", self.path().display()), source }
    }
}

impl std::fmt::Debug for LayerDir {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("LayerDir").field(&self.path()).finish()
    }
}
