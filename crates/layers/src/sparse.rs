//! Layer files that are only a cache, since the layer has another copy somewhere.
//!
//! Any chunk of such a file may be a hole. No table says which: a reader that gets zeros looks for
//! a hole, and asks for it to be filled. The layer's checksums have the last word, so neither an
//! eviction during a read nor a power cut during a fill can pass for data.

use std::{
    fs::{self, File, Metadata, Permissions},
    io,
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use rustix::fs::{FallocateFlags, SeekFrom};
use serde::{Deserialize, Serialize};

use crate::{BLOCK, BLOCK_LEN, LayerDir, LayerId, Source, to_usize};

/// The unit of fetching and of eviction, in bytes.
pub const CHUNK: u64 = 256 << 10;
/// How often damage is fetched again before it counts as an error.
pub const REPAIRS: u32 = 3;
/// The sticky bit marks a file as a cache.
const MARK: u32 = 0o1000;

/// What a reader needs before it can go on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum Wanted {
    #[error("layer {0} has no file")]
    File(LayerId),
    #[error("layer {0} lacks the bytes {1:?}")]
    Fill(LayerId, Range<u64>),
    /// The ranges are damaged, and must become holes.
    #[error("layer {0} is damaged in the bytes {1:?}")]
    Discard(LayerId, Vec<Range<u64>>),
}

/// Brings what a [`LayerDir`] lacks. An error ends the read that asked.
pub trait Fetch: Send + Sync {
    fn fetch(&self, wanted: Wanted) -> io::Result<()>;
}

pub(crate) fn is_marked(file: &Metadata) -> bool {
    file.mode() & MARK != 0
}

/// The numbers of the chunks that hold a range of bytes.
pub fn chunks_of(bytes: &Range<u64>) -> Range<u64> {
    bytes.start / CHUNK..bytes.end.div_ceil(CHUNK)
}

fn has_hole(file: &File, bytes: &Range<u64>) -> io::Result<bool> {
    Ok(rustix::fs::seek(file, SeekFrom::Hole(bytes.start))? < bytes.end)
}

impl LayerDir {
    /// Whether a layer's file is here, and is no cache.
    pub fn is_whole(&self, id: LayerId) -> bool {
        fs::metadata(self.file(id)).is_ok_and(|file| !is_marked(&file))
    }

    /// A layer's file, if it is here and is a cache.
    pub fn cached(&self, id: LayerId) -> io::Result<Option<CachedFile>> {
        if !self.contains(id) || self.is_whole(id) {
            return Ok(None);
        }
        CachedFile::open(File::options().read(true).write(true).open(self.file(id))?)
    }

    /// Turns a file into a cache, once its layer is safe elsewhere. One that has another name, as in
    /// a backup made of hard links, must stay whole.
    pub fn make_cache(&self, id: LayerId) -> io::Result<()> {
        let file = File::open(self.file(id))?;
        if file.metadata()?.nlink() == 1 { CachedFile::mark(&file) } else { Ok(()) }
    }

    /// Gives a layer that has no file here a cache, all of it a hole.
    pub fn add_cache(&self, id: LayerId, size: u64) -> io::Result<()> {
        let file = self.unnamed_file()?;
        file.set_len(size)?;
        CachedFile::mark(&file)?;
        self.publish(id, &file)
    }
}

/// A marked file, as the keeper of the cache handles it.
pub struct CachedFile {
    file: File,
    size: u64,
}

impl CachedFile {
    /// Nothing, unless `file` is marked.
    fn open(file: File) -> io::Result<Option<Self>> {
        let metadata = file.metadata()?;
        Ok(is_marked(&metadata).then_some(Self { file, size: metadata.len() }))
    }

    fn mark(file: &File) -> io::Result<()> {
        file.set_permissions(Permissions::from_mode(MARK | 0o600))
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// The bytes of a run of chunks that lie within the file.
    pub fn bytes_of(&self, chunks: &Range<u64>) -> Range<u64> {
        let at = |chunk: u64| chunk.saturating_mul(CHUNK).min(self.size);
        at(chunks.start)..at(chunks.end)
    }

    pub fn lacks(&self, chunk: u64) -> io::Result<bool> {
        let bytes = self.bytes_of(&(chunk..chunk + 1));
        Ok(!bytes.is_empty() && has_hole(&self.file, &bytes)?)
    }

    /// The chunks that take any space.
    pub fn held(&self) -> io::Result<Vec<Range<u64>>> {
        let (mut runs, mut position) = (Vec::new(), 0);
        loop {
            let start = match rustix::fs::seek(&self.file, SeekFrom::Data(position)) {
                Err(rustix::io::Errno::NXIO) => return Ok(runs),
                start => start?,
            };
            let run = chunks_of(&(start..rustix::fs::seek(&self.file, SeekFrom::Hole(start))?));
            position = run.end * CHUNK;
            runs.push(run);
        }
    }

    pub fn fill(&self, first_chunk: u64, data: &[u8]) -> io::Result<()> {
        self.file.write_all_at(data, first_chunk * CHUNK)
    }

    pub fn evict(&self, chunks: &Range<u64>) -> io::Result<()> {
        // Up to the end of a block, or the last one would only be zeroed.
        let bytes = self.bytes_of(chunks);
        let len = bytes.end.next_multiple_of(BLOCK) - bytes.start;
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if !bytes.is_empty() {
            rustix::fs::fallocate(&self.file, punch, bytes.start, len)?;
        }
        Ok(())
    }
}

/// A bit for each chunk of a file that has been read.
pub(crate) struct Touched(Box<[AtomicU64]>);

impl Touched {
    pub(crate) fn new(size: u64) -> Self {
        Self((0..size.div_ceil(64 * CHUNK)).map(|_| AtomicU64::new(0)).collect())
    }

    fn note(&self, bytes: &Range<u64>) {
        for chunk in chunks_of(bytes) {
            let (word, bit) = (self.0.get(to_usize(chunk / 64)), 1 << (chunk % 64));
            if let Some(word) = word.filter(|word| word.load(Relaxed) & bit == 0) {
                word.fetch_or(bit, Relaxed);
            }
        }
    }

    pub(crate) fn take(&self) -> Vec<u64> {
        let words = self.0.iter().map(|word| word.swap(0, Relaxed)).zip(0..);
        let set = |(word, n): (u64, u64)| {
            (0..64).filter(move |bit| word >> bit & 1 == 1).map(move |bit| 64 * n + bit)
        };
        words.filter(|&(word, _)| word != 0).flat_map(set).collect()
    }
}

/// A file of a layer folder. It may become a cache while it is open.
pub(crate) struct LayerFile {
    pub id: LayerId,
    pub file: File,
    pub size: u64,
    pub fetch: Option<Arc<dyn Fetch>>,
    pub touched: Option<Arc<Touched>>,
}

impl LayerFile {
    fn fetcher(&self) -> io::Result<Option<&Arc<dyn Fetch>>> {
        let is_cache = is_marked(&self.file.metadata()?);
        Ok(self.fetch.as_ref().filter(|_| is_cache))
    }
}

impl Source for LayerFile {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(buf, offset)?;
        let bytes = offset..offset + buf.len() as u64;
        self.touched.iter().for_each(|touched| touched.note(&bytes));
        let (head, rest) = buf.split_at(buf.len().min(to_usize(offset.wrapping_neg() % BLOCK)));
        let is_zeros = |piece: &[u8]| !piece.is_empty() && *piece == [0; BLOCK_LEN][..piece.len()];
        if (is_zeros(head) || rest.chunks(BLOCK_LEN).any(is_zeros))
            && let Some(fetcher) = self.fetcher()?
        {
            if has_hole(&self.file, &bytes)? {
                fetcher.fetch(Wanted::Fill(self.id, bytes))?;
            }
            // Read again even if no hole was found: one may have been filled since the first read.
            self.file.read_exact_at(buf, offset)?;
        }
        Ok(())
    }

    fn repair(&self, ranges: Vec<Range<u64>>) -> io::Result<bool> {
        let Some(fetcher) = self.fetcher()? else { return Ok(false) };
        fetcher.fetch(Wanted::Discard(self.id, ranges)).map(|()| true)
    }
}
