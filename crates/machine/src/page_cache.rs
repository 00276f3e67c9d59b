//! Keeps the host from caching a VM's pages twice.
//!
//! A memory view is a file of its own, so what is read through it is cached for the view and for
//! the layer behind it. The same holds for a layer that was written into a VM.

use std::collections::HashMap;
use std::fs::File;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use coppice_layers::{LayerDir, LayerId};
use coppice_model::{Context, Manifest, Result};
use coppice_store::Store;
use coppice_tasks::blocking;
use parking_lot::Mutex;
use rustix::fs::{Advice, fadvise};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

const SMALLEST_GAP: u64 = 256 << 10;

/// Every guest on a view takes its free pages from the view's gaps, so dropping those costs them
/// all a read. Without memory pressure that is done at most once in this time.
const GAP_INTERVAL: Duration = Duration::from_secs(30);

/// When the gaps of each view were last dropped.
#[derive(Default)]
pub struct UncachedViews(Mutex<HashMap<PathBuf, Instant>>);

impl UncachedViews {
    /// Whether it is time to drop the gaps of `view` again. Only one caller is told so.
    pub(crate) fn claim(&self, view: &ViewFile) -> bool {
        let mut recent = self.0.lock();
        recent.retain(|_, at| at.elapsed() < GAP_INTERVAL);
        !recent.contains_key(&view.path)
            && recent.insert(view.path.clone(), Instant::now()).is_none()
    }
}

/// A memory view, for as long as a VM holds it.
pub(crate) struct ViewFile {
    pub(crate) path: PathBuf,
    pub(crate) layers: Vec<LayerId>,
}

impl ViewFile {
    /// Pages that a VM has mapped stay.
    pub(crate) fn uncache_gaps(&self, dir: &LayerDir) -> Result<()> {
        // Their indexes may have been evicted.
        let Ok(stack) = dir.stack(&self.layers) else { return Ok(()) };
        let file = File::open(&self.path).step("open a view")?;
        let data = stack.extents().filter(|it| !it.zeroed).map(|it| (it.offset, it.len));
        let mut start = 0;
        for (offset, len) in data.chain([(stack.size(), 0)]) {
            if offset - start >= SMALLEST_GAP {
                let gap = NonZeroU64::new(offset - start);
                fadvise(&file, start, gap, Advice::DontNeed).step("advise on a view")?;
            }
            start = offset + len;
        }
        Ok(())
    }
}

/// Whether a range of whole pages can be read from the page cache alone.
pub(crate) fn is_resident(file: &File, offset: u64, len: usize) -> bool {
    let mut pages = vec![0; len.div_ceil(rustix::param::page_size())];
    // SAFETY: the kernel picks the mapping's address, and nothing reads it. `pages` has a byte for
    // each of its pages.
    unsafe {
        let Ok(map) = mmap(null_mut(), len, ProtFlags::READ, MapFlags::PRIVATE, file, offset)
        else {
            return false;
        };
        let is_known = libc::mincore(map, len, pages.as_mut_ptr()) == 0;
        let _ = munmap(map, len);
        is_known && pages.iter().all(|page| page & 1 == 1)
    }
}

/// Drops the layers that a sandbox's last capture added, and all of its memory layers. They are
/// synced, and other VMs read the template's through their view.
pub async fn uncache_saved(store: &Store, before: &Manifest, saved: &Manifest) -> Result<()> {
    let (dir, known) = (store.dir.clone(), before.layers());
    let memory = saved.memory.iter().flat_map(|memory| memory.chain.layers.iter().copied());
    let new = saved.layers().into_iter().filter(|layer| !known.contains(layer));
    let layers: Vec<_> = new.chain(memory).collect();
    blocking(move || {
        layers.into_iter().for_each(|layer| dir.uncache(layer));
        Result::Ok(())
    })
    .await
}
