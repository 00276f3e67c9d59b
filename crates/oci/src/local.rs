//! Images in the client's own files.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use coppice_protocol::paths::normalise;
use serde::Deserialize;

use crate::blob::{Blob, Budget};
use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::manifest::{self, Descriptor, Document, Image, MAX_DOCUMENT, MAX_NESTING};
use crate::{Config, stream};

pub const LAYOUT_PREFIX: &str = "oci:";
pub const ARCHIVE_PREFIX: &str = "docker-archive:";

/// An image that can be sent to a node, as a [`stream`].
#[derive(Clone, Debug)]
pub struct LocalImage {
    id: Digest,
    header: Vec<u8>,
    layers: Vec<Slice>,
}

impl LocalImage {
    /// Opens `oci:DIR[:TAG]` or `docker-archive:FILE`. Returns `None` for any other text.
    pub fn parse(source: &str) -> Option<Result<Self>> {
        if let Some(rest) = source.strip_prefix(LAYOUT_PREFIX) {
            let (dir, tag) =
                rest.split_once(':').map_or((rest, None), |(dir, tag)| (dir, Some(tag)));
            return Some(Self::from_layout(dir.as_ref(), tag));
        }
        source.strip_prefix(ARCHIVE_PREFIX).map(|path| Self::from_archive(path.as_ref()))
    }

    /// An image whose one layer is this tar file, which may be compressed. Reads it through.
    pub fn from_rootfs_tar(path: impl AsRef<Path>, config: Config) -> Result<Self> {
        let layer = Slice::whole(path.as_ref().into())?;
        let blob = Blob { size: layer.size, digest: None };
        let diff_id = blob.read(layer.open()?, &Budget::after(0), |_| Ok(()))?;
        Self::new(&Image { config, diff_ids: vec![diff_id] }.encode(), vec![(layer, None)])
    }

    /// How many bytes [`export`](Self::export) writes.
    pub fn size(&self) -> u64 {
        self.header.len() as u64 + self.layers.iter().map(|layer| layer.size).sum::<u64>()
    }

    /// The digest of the image's configuration.
    pub fn id(&self) -> String {
        self.id.into()
    }

    pub fn export(&self, mut output: impl Write) -> Result<()> {
        output.write_all(&self.header).map_err(Error::Transfer)?;
        for layer in &self.layers {
            let mut input = io::BufReader::with_capacity(256 << 10, layer.open()?);
            if io::copy(&mut input, &mut output).map_err(Error::Transfer)? != layer.size {
                return Err(layer.truncated());
            }
        }
        output.flush().map_err(Error::Transfer)
    }

    fn new(config: &[u8], layers: Vec<(Slice, Option<Digest>)>) -> Result<Self> {
        Image::parse(config, layers.len())?;
        let (blobs, layers): (Vec<_>, _) =
            layers.into_iter().map(|(it, digest)| (Blob { size: it.size, digest }, it)).unzip();
        Ok(Self { id: Digest::of(config), header: stream::header(&blobs, config)?, layers })
    }

    fn from_layout(dir: &Path, tag: Option<&str>) -> Result<Self> {
        let blob = |descriptor: &Descriptor| {
            let slice = Slice::whole(dir.join("blobs/sha256").join(descriptor.digest.hex()))?;
            if slice.size < descriptor.size {
                return Err(slice.truncated());
            }
            Ok(Slice { size: descriptor.size, ..slice })
        };
        let document = |what, descriptor: &Descriptor| {
            let bytes = blob(descriptor)?.document()?;
            descriptor.digest.verify(what, Digest::of(&bytes)).map(|()| bytes)
        };

        let mut current = Document::parse(&Slice::whole(dir.join("index.json"))?.document()?)?;
        if let Document::Index(entries) = &mut current {
            keep_tagged(entries, tag, dir)?;
        }
        for _ in 0..=MAX_NESTING {
            match current {
                Document::Index(entries) => {
                    current =
                        Document::parse(&document("the manifest", manifest::choose(&entries)?)?)?;
                }
                Document::Manifest(manifest) if manifest.is_overlaybd() => {
                    return Err(Error::Overlaybd);
                }
                Document::Manifest(manifest) => {
                    let config = document("the configuration", &manifest.config)?;
                    let layers = manifest.layers.iter().map(|it| Ok((blob(it)?, Some(it.digest))));
                    return Self::new(&config, layers.collect::<Result<_>>()?);
                }
            }
        }
        Err(Error::invalid("the image's indexes are nested too deeply"))
    }

    fn from_archive(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Saved {
            config: PathBuf,
            layers: Vec<PathBuf>,
        }

        let name = path.display();
        let members = members(path)?;
        let member = |member: &Path| {
            let missing = || Error::invalid(format!("{name} lacks {}", member.display()));
            members.get(&normalise(member)).cloned().ok_or_else(missing)
        };
        let list = member("manifest.json".as_ref())?.document()?;
        let images: Vec<Saved> = manifest::parse("the archive's manifest.json", &list)?;
        let [image] = &images[..] else {
            return Err(Error::invalid(format!("{name} holds {} images, not one", images.len())));
        };
        let config = member(&image.config)?.document()?;
        let stem = image.config.file_stem().and_then(|stem| stem.to_str());
        if let Some(digest) = stem.and_then(Digest::from_hex) {
            digest.verify("the configuration", Digest::of(&config))?;
        }
        let layers = image.layers.iter().map(|layer| Ok((member(layer)?, None)));
        Self::new(&config, layers.collect::<Result<_>>()?)
    }
}

/// Narrows a layout's index to one tag, which may go unnamed if there is no other.
fn keep_tagged(entries: &mut Vec<Descriptor>, tag: Option<&str>, dir: &Path) -> Result<()> {
    let tags: BTreeSet<_> = entries.iter().filter_map(Descriptor::tag).collect();
    let dir = dir.display();
    match tag {
        None if tags.len() > 1 => {
            Err(Error::invalid(format!("{dir} has the tags {tags:?}; name one as oci:{dir}:TAG")))
        }
        None => Ok(()),
        Some(tag) if tags.contains(tag) => {
            entries.retain(|entry| entry.tag() == Some(tag));
            Ok(())
        }
        Some(tag) => Err(Error::NotFound(format!("{dir} has no tag {tag:?}, only {tags:?}"))),
    }
}

/// The files of a tar archive. Docker stores a repeated layer as a link to its first copy.
fn members(path: &Path) -> Result<HashMap<PathBuf, Slice>> {
    let whole = Slice::whole(path.into())?;
    // Leave out the tar library's error, which would quote the bytes that are not a header.
    let unreadable =
        |_| Error::invalid(format!("{} is not an intact, uncompressed tar file", path.display()));
    let mut archive = tar::Archive::new(whole.open()?.into_inner());
    let (mut files, mut links) = (HashMap::new(), Vec::new());
    for entry in archive.entries_with_seek().map_err(unreadable)? {
        let entry = entry.map_err(unreadable)?;
        let name = normalise(&entry.path().map_err(unreadable)?);
        let (start, size) = (entry.raw_file_position(), entry.size());
        match entry.link_name().map_err(unreadable)? {
            Some(target) if entry.header().entry_type().is_symlink() => {
                links.push((normalise(&name.with_file_name("").join(target)), name));
            }
            Some(target) => links.push((normalise(&target), name)),
            None if start.saturating_add(size) > whole.size => return Err(whole.truncated()),
            None => drop(files.insert(name, Slice { path: path.into(), start, size })),
        }
    }
    for (target, name) in links {
        files.extend(files.get(&target).cloned().map(|slice| (name, slice)));
    }
    Ok(files)
}

/// A part of a file.
#[derive(Clone, Debug)]
struct Slice {
    path: PathBuf,
    start: u64,
    size: u64,
}

impl Slice {
    fn whole(path: PathBuf) -> Result<Self> {
        let metadata = path.metadata().map_err(Error::file(&path))?;
        if !metadata.is_file() {
            return Err(Error::invalid(format!("{} is not a regular file", path.display())));
        }
        Ok(Self { path, start: 0, size: metadata.len() })
    }

    fn open(&self) -> Result<io::Take<File>> {
        let mut file = File::open(&self.path).map_err(Error::file(&self.path))?;
        file.seek(SeekFrom::Start(self.start)).map_err(Error::file(&self.path))?;
        Ok(file.take(self.size))
    }

    fn document(&self) -> Result<Vec<u8>> {
        if self.size > MAX_DOCUMENT {
            return Err(manifest::too_large(&format!("a document in {}", self.path.display())));
        }
        let mut bytes = Vec::new();
        self.open()?.read_to_end(&mut bytes).map_err(Error::file(&self.path))?;
        Ok(bytes)
    }

    fn truncated(&self) -> Error {
        Error::invalid(format!("{} is truncated", self.path.display()))
    }
}
