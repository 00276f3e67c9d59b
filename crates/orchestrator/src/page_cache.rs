//! Keeps the host from caching a VM's pages twice.
//!
//! A memory view is a file of its own, so what is read through it is cached for the view and for
//! the layer behind it. The same holds for a layer that was written into a VM.

use std::fs::File;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::ptr::null_mut;

use coppice_layers::{LayerDir, LayerId};
use futures_util::future::{BoxFuture, try_join_all};
use rustix::fs::{Advice, fadvise};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::blocking;
use crate::error::{Context, Result};
use crate::instance::Instance;
use crate::manifest::Manifest;
use crate::node::Node;

const SMALLEST_GAP: u64 = 256 << 10;

/// What leaves the page cache. Each includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Uncache {
    /// The VM's memory layers.
    Layers,
    /// The zeros that its view gave for memory that the guest had not used before.
    FreeMemory,
    /// What it has written to its root disk, where its swap files are.
    Swap,
}

impl Instance {
    /// The work of that, which needs nothing of the sandbox's task.
    pub(crate) fn uncache(&self, node: &Node, what: Uncache) -> BoxFuture<'static, Result<()>> {
        let (dir, view) = (node.store.local.clone(), self.view_file());
        let chain = self.manifest.memory.iter().flat_map(|memory| memory.chain.layers.clone());
        let layers: Vec<_> = chain.chain(view.iter().flat_map(|it| it.layers.clone())).collect();
        let disk = (what >= Uncache::Swap).then(|| self.root_disk().uncache());
        Box::pin(async move {
            blocking(move || {
                let view = view.filter(|_| what >= Uncache::FreeMemory);
                view.map(|view| view.uncache_gaps(&dir)).transpose()?;
                layers.into_iter().for_each(|layer| dir.uncache(layer));
                Result::Ok(())
            })
            .await?;
            Ok(try_join_all(disk).await.map(drop)?)
        })
    }
}

/// A memory view, for as long as a VM holds it.
pub(crate) struct ViewFile {
    pub(crate) path: PathBuf,
    pub(crate) layers: Vec<LayerId>,
}

impl ViewFile {
    /// Pages that a VM has mapped stay.
    fn uncache_gaps(&self, dir: &LayerDir) -> Result<()> {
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
pub(crate) async fn uncache_saved(node: &Node, before: &Manifest, saved: &Manifest) -> Result<()> {
    let (dir, known) = (node.store.dir.clone(), before.layers());
    let memory = saved.memory.iter().flat_map(|memory| memory.chain.layers.iter().copied());
    let new = saved.layers().into_iter().filter(|layer| !known.contains(layer));
    let layers: Vec<_> = new.chain(memory).collect();
    blocking(move || {
        layers.into_iter().for_each(|layer| dir.uncache(layer));
        Result::Ok(())
    })
    .await
}
