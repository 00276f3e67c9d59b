//! One image layer to one disk layer.

use std::io::{self, Read};

use coppice_ext4::Editor;
use coppice_layers::{LayerDir, LayerId};

use crate::blob::{Blob, Budget};
use crate::digest::Digest;
use crate::disk::LayerDisk;
use crate::error::{Error, Result};
use crate::unpack::unpack;
use crate::{Config, Converted, Observer};

/// Changes whenever the same archive would lead to different edits. With the editor's version it is
/// part of every layer's ID, since a layer is valid only on the exact blocks of its parent.
const VERSION: u32 = 1;
/// Progress is reported once in this many bytes.
const PROGRESS_STEP: u64 = 1 << 20;

/// The conversion of one layer.
pub struct Step {
    pub blob: Blob,
    diff_id: Digest,
    name: [u8; 16],
    parents: Vec<LayerId>,
    count: usize,
}

impl Step {
    /// The steps of an image, bottom first.
    pub fn plan(blobs: impl IntoIterator<Item = Blob>, diff_ids: &[Digest]) -> Vec<Self> {
        let mut steps = Vec::new();
        let mut chain_id = None;
        for (blob, &diff_id) in blobs.into_iter().zip(diff_ids) {
            let chain = chain_id.map_or(diff_id, |below| Digest::of(format!("{below} {diff_id}")));
            chain_id = Some(chain);
            let key = Digest::of(format!("coppice {VERSION} {} {chain}", coppice_ext4::VERSION));
            let parents = steps.iter().map(Self::id).collect();
            steps.push(Self { blob, diff_id, name: key.half(), parents, count: diff_ids.len() });
        }
        steps
    }

    pub fn id(&self) -> LayerId {
        LayerId::from_bytes(self.name)
    }

    /// Writes the layer. It appears only once its source has been verified.
    pub fn convert(
        &self,
        source: impl Read,
        dir: &LayerDir,
        observer: &dyn Observer,
    ) -> Result<()> {
        let mut disk = LayerDisk::new(dir, &self.parents, self.id())?;
        let budget = Budget::after(disk.previous_size());
        let mut editor = match self.parents[..] {
            [] => Editor::format(&mut disk, self.name)?,
            _ => Editor::open(&mut disk)?,
        };
        self.read(source, &budget, observer, |tar| unpack(tar, &mut editor, &budget))?;
        let size = editor.finish(0)?;
        disk.finish(size)
    }

    /// Checks that `source` holds this layer.
    pub fn verify(&self, source: impl Read, observer: &dyn Observer) -> Result<()> {
        self.read(source, &Budget::after(0), observer, |_| Ok(()))
    }

    fn read(
        &self,
        source: impl Read,
        budget: &Budget,
        observer: &dyn Observer,
        consume: impl FnOnce(&mut dyn Read) -> Result<()>,
    ) -> Result<()> {
        self.report(observer, 0);
        let source = Reporting { source, step: self, observer, done: 0 };
        self.diff_id.verify("the unpacked layer", self.blob.read(source, budget, consume)?)
    }

    pub fn report(&self, observer: &dyn Observer, done: u64) {
        let step = format!("layer {} of {}", self.parents.len() + 1, self.count);
        observer.progress(&step, done, self.blob.size);
    }

    /// Says which layer an error is about.
    pub fn add_context(&self, error: Error) -> Error {
        let name = self.blob.digest.unwrap_or(self.diff_id).to_string();
        let number = self.parents.len() + 1;
        Error::Layer { number, count: self.count, name, source: error.into() }
    }
}

/// Whether a layer exists, intact and durable. A file has its name before it is synced, so after a
/// power cut only its checksums can tell. Converting again replaces a damaged one.
pub fn is_stored(dir: &LayerDir, layer: LayerId) -> Result<bool> {
    if dir.verify(layer).is_err() {
        return Ok(false);
    }
    dir.sync(&[layer]).map(|()| true).map_err(Error::store)
}

/// An image with no files, whose root has `mode`. Blocks.
pub fn empty(mode: u32, dir: &LayerDir, observer: &dyn Observer) -> Result<Converted> {
    let mut root = tar::Header::new_ustar();
    root.as_old_mut().name[0] = b'.';
    root.set_entry_type(tar::EntryType::Directory);
    root.set_mode(mode);
    for set in [tar::Header::set_size, tar::Header::set_uid, tar::Header::set_gid] {
        set(&mut root, 0);
    }
    root.set_cksum();
    let archive = [root.as_bytes(), &[0; 1024][..]].concat();
    let blob = Blob { size: archive.len() as u64, digest: None };
    let steps = Step::plan([blob], &[Digest::of(&archive)]);
    for step in &steps {
        observer.claim(step.id());
        if !is_stored(dir, step.id())? {
            step.convert(&archive[..], dir, observer)?;
        }
    }
    let layers = steps.iter().map(Step::id).collect();
    Ok(Converted { layers, config: Config::default(), remote: Vec::new(), digest: None })
}

struct Reporting<'a, R> {
    source: R,
    step: &'a Step,
    observer: &'a dyn Observer,
    done: u64,
}

impl<R: Read> Read for Reporting<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        let before = self.done;
        self.done += length as u64;
        if before / PROGRESS_STEP != self.done / PROGRESS_STEP || self.done == self.step.blob.size {
            self.step.report(self.observer, self.done);
        }
        Ok(length)
    }
}
