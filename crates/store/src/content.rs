//! Keeps plain files as layers that are named by their content, so that each is stored once, and is
//! uploaded, cached and collected like any other layer.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use coppice_layers::{BLOCK, BLOCK_LEN, LayerId};
use coppice_model::{Context, Result};
use coppice_tasks::blocking;

use crate::pins::Pins;
use crate::store::Store;

const PIECE: usize = 1 << 20;

impl Store {
    /// Makes the first `len` bytes of `file` the layer `id`, which is durable on return. In a
    /// cluster it is in the repository too.
    pub async fn put_content(
        self: &Arc<Self>,
        id: LayerId,
        file: Arc<File>,
        len: u64,
    ) -> Result<Pins> {
        let (pins, _alone) = (self.pin(&[id]), self.tasks.locks.lock(format!("put {id}")).await);
        self.ownership.vouch(&[id]).await?;
        // The cache of a layer that another node has freed must not pass for that layer.
        if !self.dir.is_whole(id) && !self.catalog.without_copy(&[id]).await?.is_empty() {
            self.dir.remove(id)?;
            self.cache.forget(id);
        }
        let dir = self.local.clone();
        let write = move || {
            let mut writer = dir.writer(id, len.next_multiple_of(BLOCK))?;
            for offset in (0..len).step_by(PIECE) {
                let mut piece =
                    vec![0; usize::try_from(len - offset).map_or(PIECE, |it| it.min(PIECE))];
                file.read_exact_at(&mut piece, offset).step("read a file to be stored")?;
                piece.resize(piece.len().next_multiple_of(BLOCK_LEN), 0);
                writer.write(offset, &piece)?;
            }
            match writer.finish()?[..] {
                [_] => Ok(()),
                _ => Err("it has too many gaps for one layer").step("store a file"),
            }
        };
        if !self.dir.contains(id) {
            blocking(write).await?;
        }
        self.publish(vec![id]).await.map(|()| pins)
    }
}
