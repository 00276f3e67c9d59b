//! A container's mounts, and the copies that stand in for read-only binds.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use coppice_client::{Body, Envd};
use coppice_protocol::api::JsonMap;
use coppice_protocol::container::BIND_SOURCE;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tokio_util::io::ReaderStream;

use crate::container::Settings;
use crate::error::{Error, Result};
use crate::wire::refuse_rest;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    Bind,
    /// One with no name is only a folder of the container's own disk.
    Volume,
    Tmpfs,
}

/// As an inspect shows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Mount {
    pub(crate) r#type: Kind,
    pub(crate) name: String,
    pub(crate) source: String,
    pub(crate) destination: String,
    /// Its options.
    pub(crate) mode: String,
    #[serde(rename = "RW")]
    pub(crate) is_writable: bool,
}

impl Mount {
    pub(crate) fn new(kind: Kind, source: &str, destination: &str, is_writable: bool) -> Self {
        let (name, source) = if kind == Kind::Volume { (source, "") } else { ("", source) };
        let (name, source, destination) = (name.into(), source.into(), destination.into());
        Self { r#type: kind, name, source, destination, mode: String::new(), is_writable }
    }

    /// `[SOURCE:]TARGET[:OPTIONS]`.
    pub(crate) fn from_text(text: &str) -> Result<Self> {
        let (source, target, mode) = match text.split(':').collect::<Vec<_>>()[..] {
            [target] => ("", target, ""),
            [source, target] => (source, target, ""),
            [source, target, mode] => (source, target, mode),
            _ => {
                return Err(Error::invalid(format!("invalid volume specification: '{text:.200}'")));
            }
        };
        // Labels, propagation and caching concern only a folder that is shared live.
        let known =
            ["ro", "rw", "z", "Z", "rprivate", "private", "cached", "delegated", "consistent"];
        if let Some(option) = mode.split_terminator(',').find(|option| !known.contains(option)) {
            return Err(Error::refused(format_args!("the mount option {option:.64}"), ""));
        }
        let kind = if source.starts_with('/') { Kind::Bind } else { Kind::Volume };
        let is_writable = !mode.split(',').any(|option| option == "ro");
        Self { mode: mode.into(), ..Self::new(kind, source, target, is_writable) }.checked()
    }

    /// An entry of `Mounts`.
    pub(crate) fn from_fields(fields: &JsonMap) -> Result<Self> {
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "PascalCase")]
        struct Fields {
            r#type: String,
            source: String,
            target: String,
            read_only: bool,
            volume_options: JsonMap,
            tmpfs_options: JsonMap,
        }
        let mut given = Fields::deserialize(fields)
            .map_err(|error| Error::invalid(format!("Mounts: {error}")))?;
        let other =
            |_| Error::refused(format_args!("a mount of the type {:.64}", given.r#type), "");
        let kind = serde_json::from_value(given.r#type.clone().into()).map_err(other)?;
        let mut number = |name| given.tmpfs_options.remove(name)?.as_u64().filter(|&it| it > 0);
        let options = [
            number("SizeBytes").map(|it| format!("size={it}")),
            number("Mode").map(|it| format!("mode={it:o}")),
        ];
        let read_only = (kind == Kind::Tmpfs && given.read_only).then(|| "ro".into());
        refuse_rest("TmpfsOptions.", &given.tmpfs_options)?;
        refuse_rest("VolumeOptions.", &given.volume_options)?;
        let mode = options.into_iter().chain([read_only]).flatten().collect::<Vec<_>>().join(",");
        Self { mode, ..Self::new(kind, &given.source, &given.target, !given.read_only) }.checked()
    }

    fn checked(self) -> Result<Self> {
        if self.r#type != Kind::Bind {
            return Ok(self);
        }
        let live = |why| {
            Error::refused(format_args!("a live bind of the host's {:.200}", self.source), why)
        };
        match std::fs::metadata(&self.source) {
            Ok(found) if !found.is_dir() && !found.is_file() => {
                Err(live("a socket or a device cannot be copied in"))
            }
            _ if self.is_writable => Err(live(
                "make it read-only (:ro) and it is copied in, or use a volume or `docker cp` for what is written",
            )),
            Err(error) => Err(Error::invalid(format!(
                "cannot read the bind source path {:.200}: {error}",
                self.source
            ))),
            Ok(_) => Ok(self),
        }
    }
}

/// The sources of a container's binds, each with a fingerprint of what was last copied.
pub(crate) struct Copies(Vec<(String, tokio::sync::Mutex<Option<u64>>)>);

impl Copies {
    pub(crate) fn new(settings: &Settings) -> Self {
        let binds = settings.mounts.iter().filter(|mount| mount.r#type == Kind::Bind);
        Self(binds.map(|mount| (mount.source.clone(), Default::default())).collect())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Copies in those that have changed.
    pub(crate) async fn refresh(&self, envd: &Envd) -> Result<()> {
        for (index, (source, copied)) in self.0.iter().enumerate() {
            let mut copied = copied.lock().await;
            let (path, before) = (source.clone(), *copied);
            let packed = spawn_blocking(move || {
                let now = Some(fingerprint(path.as_ref())?);
                (now != before).then(|| pack(path.as_ref())).transpose().map(|tar| (tar, now))
            });
            let unreadable = |error| {
                Error::invalid(format!("cannot copy the bind source path {source}: {error}"))
            };
            let (Some(tar), now) = packed.await?.map_err(unreadable)? else { continue };
            envd.put_bind(index, upload(tar)).await?;
            *copied = now;
        }
        Ok(())
    }
}

pub(crate) fn upload(file: std::fs::File) -> Body {
    Body::wrap_stream(ReaderStream::with_capacity(tokio::fs::File::from(file), 256 << 10))
}

fn fingerprint(source: &Path) -> io::Result<u64> {
    let mut hasher = DefaultHasher::new();
    for entry in walkdir::WalkDir::new(source) {
        let entry = entry?;
        let found = if entry.depth() == 0 { source.metadata()? } else { entry.metadata()? };
        (entry.path(), found.len(), found.ctime(), found.ctime_nsec()).hash(&mut hasher);
    }
    Ok(hasher.finish())
}

fn pack(source: &Path) -> io::Result<std::fs::File> {
    let (mut tar, source) =
        (tar::Builder::new(io::BufWriter::new(tempfile::tempfile()?)), source.canonicalize()?);
    tar.follow_symlinks(false);
    tar.sparse(false);
    match source.is_dir() {
        true => tar.append_dir_all(BIND_SOURCE, source)?,
        false => tar.append_path_with_name(source, BIND_SOURCE)?,
    }
    let mut file = tar.into_inner()?.into_inner()?;
    file.rewind().map(|()| file)
}
