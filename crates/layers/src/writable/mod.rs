//! The writable layer on top of a stack.
//!
//! A block gets a slot in the data file when it first holds data and is overwritten there, so the
//! file never outgrows the device and sealing only has to append an index. Checksums are kept in
//! memory until then: no order of writes could keep stored ones in step with data that is
//! overwritten in place. Blocks written before a crash get theirs when the layer is sealed.
//!
//! It survives the death of its process, and not a power cut, which ends its VM too. So there is no
//! flush: only a layer that has been sealed and synced is meant to last.

mod backlog;
mod files;
mod map;
mod upper;

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::Instant,
};

use parking_lot::{Mutex, RwLock};

use self::{
    backlog::Backlog,
    files::Files,
    map::Place,
    upper::{Content, Upper},
};
use crate::{
    BLOCK, BLOCK_LEN, Error, LayerDir, LayerId, Result, Stack, check_range, check_size,
    disk::start_writeback,
    lsmt::{MAX_ENTRIES, Record, Segment},
    to_usize,
};

/// What a writable layer has done to the file system's space, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    /// What it takes, together with the layers that it has sealed since it was opened.
    pub stored: u64,
    /// Data in the stack below that was discarded since the last seal. Only a merge can free it.
    pub hidden: u64,
}

/// A device that takes writes on top of a sealed stack. Reads run in parallel; writes take turns.
///
/// Its files are created by the first write, and stay for [`reopen`](Self::reopen) until it is
/// sealed or [`discard`](Self::discard)ed.
pub struct Writable {
    folder: PathBuf,
    size: AtomicU64,
    state: RwLock<State>,
    backlog: Mutex<Backlog>,
    /// After a failed sync the kernel may drop the data, and report the next sync as good.
    has_lost_data: AtomicBool,
}

struct State {
    /// The name of the files, and of the layer that they will become.
    id: LayerId,
    base: Arc<Stack>,
    upper: Option<Upper>,
    sealed_bytes: u64,
    discarded: bool,
}

impl Writable {
    /// An empty layer on `base`, of the same size. It will keep its files in `folder`.
    pub fn new(folder: &Path, id: LayerId, base: Arc<Stack>) -> Result<Self> {
        check_size(base.size())?;
        Ok(Self {
            folder: folder.to_owned(),
            size: base.size().into(),
            state: RwLock::new(State { id, base, upper: None, sealed_bytes: 0, discarded: false }),
            backlog: Mutex::new(Backlog::new(Instant::now())),
            has_lost_data: AtomicBool::new(false),
        })
    }

    /// Takes up layer `id` again, undoing a seal into `dir` that was not committed.
    pub fn reopen(folder: &Path, id: LayerId, base: Arc<Stack>, dir: &LayerDir) -> Result<Self> {
        let mut writable = Self::new(folder, id, base)?;
        withdraw(dir, id)?;
        writable.state.get_mut().upper = Upper::reopen(folder, id, writable.size())
            .map_err(|error| Error::reading(id, error))?;
        Ok(writable)
    }

    pub fn size(&self) -> u64 {
        self.size.load(Relaxed)
    }

    /// The ID that the next seal will give this layer.
    pub fn id(&self) -> LayerId {
        self.state.read().id
    }

    /// The sealed stack below.
    pub fn base(&self) -> Arc<Stack> {
        self.state.read().base.clone()
    }

    /// Fills `buf` from any offset within the device.
    pub fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<()> {
        check_range(offset, buf.len() as u64, 1, self.size())?;
        let (start, len) = whole_blocks(offset, buf.len());
        if len == buf.len() {
            return self.state.read().read(buf, offset);
        }
        let mut whole = vec![0; len];
        self.state.read().read(&mut whole, start)?;
        buf.copy_from_slice(&whole[to_usize(offset - start)..][..buf.len()]);
        Ok(())
    }

    /// Writes `data` at any offset within the device. Blocks of zeros take no space.
    pub fn write_at(&self, data: &[u8], offset: u64) -> Result<()> {
        check_range(offset, data.len() as u64, 1, self.size())?;
        if data.is_empty() {
            return Ok(());
        }
        let describe = |data: &[u8]| Content::of_each(data).collect::<Vec<_>>();
        let (start, len) = whole_blocks(offset, data.len());
        let write = |state: &mut State, data: &[u8], contents: &[Content]| {
            let added = state.write(&self.folder, data, start, contents)?;
            self.backlog.lock().note(len as u64, added);
            Ok(())
        };
        if len == data.len() {
            let contents = describe(data);
            return write(&mut self.state.write(), data, &contents);
        }
        let mut whole = vec![0; len];
        let mut state = self.state.write();
        let (skip, last) = (to_usize(offset - start), len - BLOCK_LEN);
        if skip != 0 || last == 0 {
            state.read(&mut whole[..BLOCK_LEN], start)?;
        }
        if skip + data.len() != len && last != 0 {
            state.read(&mut whole[last..], start + last as u64)?;
        }
        whole[skip..][..data.len()].copy_from_slice(data);
        write(&mut state, &whole, &describe(&whole))
    }

    /// Makes any range read as zeros, and frees the space that this layer took for it. The cost
    /// follows the data in the range and not its length, since a guest may trim its whole disk.
    pub fn zero(&self, offset: u64, len: u64) -> Result<()> {
        check_range(offset, len, 1, self.size())?;
        let end = offset + len;
        let first = offset.next_multiple_of(BLOCK).min(end);
        let last = (end - end % BLOCK).max(first);
        for (from, to) in [(offset, first), (last, end)] {
            self.write_at(&[0; BLOCK_LEN][..to_usize(to - from)], from)?;
        }
        if first == last { Ok(()) } else { self.state.write().zero(&self.folder, first, last) }
    }

    /// Whether a write to this range would take no new space.
    pub fn stores(&self, offset: u64, len: usize) -> bool {
        let (state, (start, len)) = (self.state.read(), whole_blocks(offset, len));
        let blocks = state.blocks(start, len).ok().zip(state.upper.as_ref());
        blocks.is_some_and(|((block, end), upper)| upper.stores(block..end))
    }

    pub fn usage(&self) -> Usage {
        self.state.read().usage()
    }

    /// Whether enough has been written to call [`write_behind`](Self::write_behind).
    /// Only one caller is told so.
    pub fn claim_write_behind(&self) -> bool {
        self.backlog.lock().claim(Instant::now)
    }

    /// Starts writing data to the disk, so that a later sync finds little left. It can block on a
    /// busy disk, so call it where no guest waits.
    pub fn write_behind(&self) {
        let files = self.state.read().upper.as_ref().map(|upper| upper.files.clone());
        if let Some(files) = files {
            start_writeback(&files.data);
        }
    }

    /// Sends what has been written to the disk, and drops it from the page cache.
    pub fn uncache(&self) -> Result<()> {
        let files = self.state.read().upper.as_ref().map(|upper| upper.files.clone());
        if let Some(files) = files {
            let synced = files.data.sync_data();
            self.has_lost_data.fetch_or(synced.is_err(), Relaxed);
            synced.map_err(|error| Error::io("sync", self.id(), error))?;
            crate::disk::uncache(&files.data);
        }
        Ok(())
    }

    /// Seals what was written into `dir`, unsynced, and goes on with an empty layer above it.
    /// Returns the new layers: none if nothing was written, and normally one.
    ///
    /// `commit` gets those layers and the next writable layer's ID while I/O is held back, and
    /// records them. Until it succeeds, a failure or a crash leaves this layer writable and intact.
    pub fn seal(
        &self,
        dir: &LayerDir,
        commit: impl FnOnce(&[LayerId], LayerId) -> io::Result<()>,
    ) -> Result<Vec<LayerId>> {
        let mut state = self.state.write();
        let (id, next) = (state.id, LayerId::random());
        if self.has_lost_data.load(Relaxed) {
            let reason = io::Error::other("the host's disk has failed to store part of it");
            return Err(Error::io("seal", id, reason));
        }
        let Some(upper) = state.upper.as_mut().filter(|upper| !upper.map.is_empty()) else {
            return Ok(Vec::new());
        };
        let index = upper.index().map_err(|error| Error::reading(id, error))?;
        let sealed = state.store(dir, &index).and_then(|ids| {
            let layers = ids.iter().map(|&id| dir.layer(id)).collect::<Result<_>>()?;
            let base = state.base.under(layers)?;
            commit(&ids, next).map_err(|error| Error::io("record", id, error))?;
            Ok((ids, base))
        });
        match sealed {
            Ok((ids, base)) => {
                state.sealed_bytes = state.usage().stored;
                (state.id, state.base, state.upper) = (next, Arc::new(base), None);
                // The seal stands even if the old names cannot be removed.
                let _ = Files::remove(&self.folder, id);
                Ok(ids)
            }
            Err(error) => {
                // The next seal overwrites whatever these cannot undo.
                let _ = withdraw(dir, id);
                let _ = state.upper.as_ref().map(Upper::unseal);
                Err(error)
            }
        }
    }

    /// Swaps the sealed stack for one with equal content. A device that has never been written may
    /// take any stack, and gets its size.
    pub fn restack(&self, base: Arc<Stack>) -> Result<()> {
        let (mut state, old, new) = (self.state.write(), self.size(), base.size());
        if new != old && (state.upper.is_some() || state.sealed_bytes > 0) {
            return Err(Error::Invalid(format!("a stack of {new} bytes cannot replace {old}")));
        }
        check_size(new)?;
        self.size.store(new, Relaxed);
        state.base = base;
        Ok(())
    }

    /// Removes the layer's files and lets go of the stack. Reads and writes fail from now on.
    pub fn discard(&self) -> Result<()> {
        let mut state = self.state.write();
        (state.base, state.upper, state.discarded) = (Arc::default(), None, true);
        Files::remove(&self.folder, state.id).map_err(|error| Error::io("remove", state.id, error))
    }
}

impl State {
    /// The blocks of an aligned range within the device, if that is still in use.
    fn blocks(&self, offset: u64, len: usize) -> Result<(u32, u32)> {
        let number = |offset: u64| u32::try_from(offset / BLOCK).ok().filter(|_| !self.discarded);
        let blocks = number(offset).zip(number(offset + len as u64));
        blocks.ok_or_else(|| Error::Missing { layer: self.id.to_string() })
    }

    /// Reads whole blocks.
    fn read(&self, mut buf: &mut [u8], offset: u64) -> Result<()> {
        let (mut block, end) = self.blocks(offset, buf.len())?;
        let Some(upper) = &self.upper else { return self.base.read_at(buf, offset) };
        while block < end {
            let run = upper.map.run(block, end);
            let part;
            (part, buf) = buf.split_at_mut(run.count as usize * BLOCK_LEN);
            match run.place {
                Place::Below => self.base.read_at(part, u64::from(block) * BLOCK)?,
                Place::Zeroed => part.fill(0),
                Place::Slot(slot) => {
                    upper.read(part, slot).map_err(|error| Error::reading(self.id, error))?;
                }
            }
            block += run.count;
        }
        Ok(())
    }

    /// Writes whole blocks, and returns the bytes by which the data file grew.
    fn write(&mut self, folder: &Path, data: &[u8], at: u64, contents: &[Content]) -> Result<u64> {
        let (block, _) = self.blocks(at, data.len())?;
        let (id, upper) = (self.id, self.upper(folder)?);
        let end = upper.data_end();
        upper.write(block, data, contents).map_err(|error| Error::io("write", id, error))?;
        Ok(upper.data_end() - end)
    }

    /// Zeroes whole blocks. Those that no layer stores are zeros already, and get no entry.
    fn zero(&mut self, folder: &Path, from: u64, to: u64) -> Result<()> {
        let (block, end) = self.blocks(from, to_usize(to - from))?;
        let (id, base) = (self.id, self.base.clone());
        let failed = |error| Error::io("discard blocks of", id, error);
        if let Some(upper) = &mut self.upper {
            for blocks in upper.map.written_in(block..end) {
                upper.zero(blocks, false).map_err(failed)?;
            }
        }
        for stored in base.stored_in(from..to) {
            let (start, len) = whole_blocks(stored.start, to_usize(stored.end - stored.start));
            let (block, end) = self.blocks(start, len)?;
            self.upper(folder)?.zero(block..end, true).map_err(failed)?;
        }
        Ok(())
    }

    /// The first call creates the files.
    fn upper(&mut self, folder: &Path) -> Result<&mut Upper> {
        match &mut self.upper {
            Some(upper) => Ok(upper),
            none => Upper::create(folder, self.id, self.base.size())
                .map(|upper| none.insert(upper))
                .map_err(|error| Error::io("write", self.id, error)),
        }
    }

    fn usage(&self) -> Usage {
        let upper = self.upper.as_ref();
        Usage {
            stored: self.sealed_bytes + upper.map_or(0, Upper::stored_bytes),
            hidden: upper.map_or(0, |upper| upper.hidden * BLOCK),
        }
    }

    /// Puts the written blocks in `dir`: in place, or as a copy if they are too scattered for one
    /// layer's index or `dir` is on another file system.
    fn store(&self, dir: &LayerDir, index: &[Segment]) -> Result<Vec<LayerId>> {
        if let Some(upper) = self.upper.as_ref().filter(|_| index.len() <= MAX_ENTRIES) {
            let header = Record::writable(self.id, self.base.size());
            withdraw(dir, self.id)?;
            match upper.seal(&header, index).and_then(|()| dir.publish(self.id, &upper.files.data))
            {
                Ok(()) => return Ok(vec![self.id]),
                Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {}
                Err(error) => return Err(Error::io("seal", self.id, error)),
            }
        }
        let mut writer = dir.writer(self.id, self.base.size())?;
        for segment in index {
            match segment.position() {
                Some(_) => {
                    writer.copy(segment.offset, segment.len, |buf, at| self.read(buf, at))?
                }
                None => writer.zero(segment.offset, segment.len)?,
            }
        }
        writer.finish()
    }
}

/// The offset and length of the whole blocks that hold a range.
fn whole_blocks(offset: u64, len: usize) -> (u64, usize) {
    (offset - offset % BLOCK, (to_usize(offset % BLOCK) + len).next_multiple_of(BLOCK_LEN))
}

/// Removes the layers that an uncommitted seal of `id` put in `dir`.
fn withdraw(dir: &LayerDir, mut id: LayerId) -> Result<()> {
    while dir.contains(id) {
        dir.remove(id)?;
        id = id.overflow();
    }
    Ok(())
}
