//! Makes layers and images.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{EntryType, Header};
use tempfile::TempDir;

pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

/// A tar archive. Names go in PAX records, so they can be anything.
#[derive(Clone, Default)]
pub struct Tar {
    bytes: Vec<u8>,
    pax: Vec<u8>,
    mode: Option<u32>,
}

impl Tar {
    /// Adds a PAX record to the next entry.
    pub fn pax(mut self, key: &str, value: impl AsRef<[u8]>) -> Self {
        let body = [b" ", key.as_bytes(), b"=", value.as_ref(), b"\n"].concat();
        let length = (body.len()..).find(|n| n.to_string().len() + body.len() == *n).unwrap();
        self.pax.extend([length.to_string().into_bytes(), body].concat());
        self
    }

    pub fn xattr(self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.pax(&format!("SCHILY.xattr.{name}"), value)
    }

    /// Sets the mode of the next entry.
    pub fn mode(self, mode: u32) -> Self {
        Self { mode: Some(mode), ..self }
    }

    pub fn file(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, content.as_ref(), |_| {})
    }

    pub fn dir(self, path: &str) -> Self {
        self.entry(EntryType::Directory, path, b"", |_| {})
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.pax("linkpath", target).entry(EntryType::Symlink, path, b"", |_| {})
    }

    pub fn link(self, path: &str, target: &str) -> Self {
        self.pax("linkpath", target).entry(EntryType::Link, path, b"", |_| {})
    }

    pub fn node(self, kind: EntryType, path: &str, major: u32, minor: u32) -> Self {
        self.entry(kind, path, b"", |header| {
            header.set_device_major(major).unwrap();
            header.set_device_minor(minor).unwrap();
        })
    }

    pub fn entry(
        self,
        kind: EntryType,
        path: &str,
        data: &[u8],
        edit: impl Fn(&mut Header),
    ) -> Self {
        let Self { mut bytes, pax, mode } = self.pax("path", path);
        let mut append = |kind, data: &[u8], edit: &dyn Fn(&mut Header)| {
            let mut header = Header::new_ustar();
            header.set_entry_type(kind);
            header.set_size(data.len() as u64);
            header.set_mode(mode.unwrap_or(0o751));
            header.set_mtime(1_000_000_000 + bytes.len() as u64);
            edit(&mut header);
            header.set_cksum();
            bytes.extend([header.as_bytes(), data].concat());
            bytes.resize(bytes.len().next_multiple_of(512), 0);
        };
        append(EntryType::XHeader, &pax, &|_| {});
        append(kind, data, &edit);
        Self { bytes, ..Self::default() }
    }

    pub fn finish(self) -> Vec<u8> {
        [self.bytes, vec![0; 1024]].concat()
    }
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

/// An image in an OCI layout. Its documents can be edited until it is tagged.
pub struct Image {
    pub dir: TempDir,
    pub config: Value,
    pub layers: Vec<Value>,
    tags: Vec<Value>,
}

impl Image {
    pub fn new(tars: &[Vec<u8>]) -> Self {
        Self::packed(tars, gzip)
    }

    pub fn packed(tars: &[Vec<u8>], pack: impl Fn(&[u8]) -> Vec<u8>) -> Self {
        let diff_ids: Vec<_> = tars.iter().map(|tar| digest(tar)).collect();
        let config = json!({
            "os": "linux",
            "architecture": ARCHITECTURE,
            "config": {},
            "rootfs": {"type": "layers", "diff_ids": diff_ids},
        });
        let mut this = Self { dir: TempDir::new().unwrap(), config, layers: vec![], tags: vec![] };
        fs::create_dir_all(this.dir.path().join("blobs/sha256")).unwrap();
        fs::write(this.dir.path().join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
        let kind = "application/vnd.oci.image.layer.v1.tar+gzip";
        this.layers = tars.iter().map(|tar| this.blob(kind, pack(tar))).collect();
        this
    }

    pub fn blob(&self, kind: &str, bytes: impl AsRef<[u8]>) -> Value {
        let bytes = bytes.as_ref();
        let descriptor = json!({"mediaType": kind, "digest": digest(bytes), "size": bytes.len()});
        fs::write(self.path(&descriptor), bytes).unwrap();
        descriptor
    }

    pub fn path(&self, descriptor: &Value) -> PathBuf {
        self.dir.path().join("blobs").join(descriptor["digest"].as_str().unwrap().replace(':', "/"))
    }

    pub fn manifest(&self) -> Value {
        let config = self.blob("application/vnd.oci.image.config.v1+json", self.config.to_string());
        let manifest = json!({
            "schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": self.layers,
        });
        self.blob(MANIFEST, manifest.to_string())
    }

    /// An index with this image once for each architecture, which is also its `ARCH` variable.
    pub fn index(&mut self, architectures: &[&str]) -> Value {
        let entry = |architecture| {
            self.config["architecture"] = json!(architecture);
            self.config["config"]["Env"] = json!([format!("ARCH={architecture}")]);
            let mut manifest = self.manifest();
            manifest["platform"] = json!({"os": "linux", "architecture": architecture});
            manifest
        };
        let manifests: Vec<_> = architectures.iter().map(entry).collect();
        let index = json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": manifests});
        self.blob(INDEX, index.to_string())
    }

    /// Names a manifest or index, and returns its `oci:` source.
    pub fn tag(&mut self, tag: &str, mut descriptor: Value) -> String {
        descriptor["annotations"] = json!({"org.opencontainers.image.ref.name": tag});
        self.tags.retain(|other| other["annotations"] != descriptor["annotations"]);
        self.tags.push(descriptor);
        let index = json!({"schemaVersion": 2, "manifests": self.tags});
        fs::write(self.dir.path().join("index.json"), index.to_string()).unwrap();
        format!("oci:{}:{tag}", self.dir.path().display())
    }

    pub fn source(&mut self) -> String {
        self.tag("latest", self.manifest())
    }
}
