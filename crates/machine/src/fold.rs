//! Turns a VM's dirty pages into a memory layer.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{Receiver, sync_channel};

use coppice_layers::{LayerDir, LayerId, LayerWriter};
use coppice_model::{Context, Result};
use coppice_vmm::{Dirty, PAGE};

use crate::page_cache::{ViewFile, is_resident};

/// Changed pages pass from the thread that finds them to the one that stores them in batches of
/// about this many bytes.
const BATCH: usize = 512 << 10;
const BATCHES_IN_FLIGHT: usize = 4;
const BATCHES_PER_WRITE_BEHIND: usize = 16;

/// Runs of pages: the offset and length of each, and all their bytes.
#[derive(Default)]
struct Batch {
    runs: Vec<(u64, usize)>,
    data: Vec<u8>,
}

impl Batch {
    fn push(&mut self, offset: u64, page: &[u8]) {
        match self.runs.last_mut() {
            Some((start, len)) if *start + *len as u64 == offset => *len += PAGE,
            _ => self.runs.push((offset, PAGE)),
        }
        self.data.extend_from_slice(page);
    }
}

/// Writes the dirty pages that differ from the layers below into a new layer. With `write_behind`
/// they go to the disk meanwhile.
///
/// Engines report more than has changed: QEMU all that was written since the restore, Firecracker
/// also pages written with what they held. A capture never waits for the repository: a page whose
/// old content is not on this node counts as changed.
pub(crate) fn fold(
    dir: &LayerDir,
    below: &[LayerId],
    view: Option<ViewFile>,
    dirty: &Dirty,
    size: u64,
    write_behind: bool,
) -> Result<Vec<LayerId>> {
    let stack = dir.stack(below).ok();
    let is_whole: Vec<_> = below.iter().map(|&layer| dir.is_whole(layer)).collect();
    // The VM's view has cached what the guest changed. The layers behind it would be read from disk.
    let mapped =
        view.iter().flat_map(|it| &it.layers).zip(below).take_while(|(a, b)| a == b).count();
    let view = view.and_then(|view| File::open(view.path).ok());
    let from_view = move |layer: usize, old: &mut [u8], offset| {
        view.as_ref().filter(|_| layer < mapped).is_some_and(|view| {
            (is_whole[layer] || is_resident(view, offset, old.len()))
                && view.read_exact_at(old, offset).is_ok()
        })
    };
    let mut layer = dir.writer(LayerId::random(), size)?;
    let (full, to_store) = sync_channel(BATCHES_IN_FLIGHT);
    let (emptied, empty) = std::sync::mpsc::channel();
    let find = move || {
        let (mut old, mut batch) = (Vec::new(), Batch::default());
        let send = |batch| full.send(batch).map_err(|_| io::Error::other("the writer has ended"));
        dirty.for_each(|offset, pages: &[u8]| {
            old.resize(pages.len(), 0);
            let is_known = below.is_empty()
                || stack
                    .as_ref()
                    .is_some_and(|it| it.read_with(&mut old, offset, &from_view).is_ok());
            let pairs = pages.chunks(PAGE).zip(old.chunks(PAGE)).zip((offset..).step_by(PAGE));
            for ((page, _), offset) in pairs.filter(|((new, old), _)| !is_known || new != old) {
                batch.push(offset, page);
            }
            if batch.data.len() >= BATCH {
                send(std::mem::replace(&mut batch, empty.try_recv().unwrap_or_default()))?;
            }
            Ok(())
        })?;
        send(batch)
    };
    std::thread::scope(|scope| {
        let finder =
            std::thread::Builder::new().spawn_scoped(scope, find).step("start a thread")?;
        store(&mut layer, to_store, write_behind, |batch| drop(emptied.send(batch)))?;
        let found = finder.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        found.step("read the guest's memory")
    })?;
    Ok(layer.finish()?)
}

fn store(
    layer: &mut LayerWriter,
    batches: Receiver<Batch>,
    write_behind: bool,
    reuse: impl Fn(Batch),
) -> Result<()> {
    for (mut batch, count) in batches.into_iter().zip(1usize..) {
        let mut rest = batch.data.as_slice();
        for (offset, len) in batch.runs.drain(..) {
            let (run, after) = rest.split_at(len);
            layer.write(offset, run).step("store the guest's memory")?;
            rest = after;
        }
        batch.data.clear();
        reuse(batch);
        if write_behind && count % BATCHES_PER_WRITE_BEHIND == 0 {
            layer.write_behind();
        }
    }
    Ok(())
}
