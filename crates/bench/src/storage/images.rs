//! Makes images on the root file system of `base`, and puts them in a registry.

use std::fs::File;
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use anyhow::Result;
use sha2::{Digest, Sha256};

use super::link::Link;
use super::servers::{Server, output};
use crate::Run;

const FILE_BYTES: usize = 64 << 10;
const FILES_A_FOLDER: u32 = 256;

pub struct Images {
    registry: Server,
    pub link: Link,
    rootfs: PathBuf,
}

/// Fills `buffer` with noise. Masked by 0x0f it compresses to half, about as programs do.
pub fn noise(state: &mut u64, mask: u8, buffer: &mut [u8]) {
    for word in buffer.as_chunks_mut().0 {
        *state ^= *state << 13;
        *state ^= *state >> 7;
        *state ^= *state << 17;
        *word = (*state & u64::from_ne_bytes([mask; 8])).to_ne_bytes();
    }
}

/// Folders of files under `/opt/data`, each with a list `sums` of their digests.
pub fn write_layer(path: &Path, name: &str, mib: u32, mask: u8) -> Result<()> {
    let mut tar = tar::Builder::new(BufWriter::new(File::create(path)?));
    let mut add = |name: String, data: &[u8]| {
        let mut header = tar::Header::new_gnu();
        header.set_size(data.len() as u64);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        tar.append_data(&mut header, name, data)
    };
    let mut state = Sha256::digest(name).iter().fold(1, |all, &byte| all << 8 | u64::from(byte));
    let (mut data, files) = (vec![0; FILE_BYTES], mib * 16);
    for folder in 0..files.div_ceil(FILES_A_FOLDER) {
        let mut sums = String::new();
        for file in 0..FILES_A_FOLDER.min(files - folder * FILES_A_FOLDER) {
            noise(&mut state, mask, &mut data);
            sums += &format!("{:x}  {file}\n", Sha256::digest(&data));
            add(format!("opt/data/{folder}/{file}"), &data)?;
        }
        add(format!("opt/data/{folder}/sums"), sums.as_bytes())?;
    }
    tar.into_inner()?.into_inner()?;
    Ok(())
}

impl Images {
    pub async fn start(run: &Run<'_>) -> Result<Self> {
        let registry = Server::registry(run.scratch).await?;
        let link = Link::to(registry.address).await?;
        let this = Self { registry, link, rootfs: run.rootfs.into() };
        let base = this.in_layout("base");
        output("umoci", &[&"init", &"--layout", &this.registry.folder.path().join("oci")]).await?;
        output("umoci", &[&"new", &"--image", &base]).await?;
        output("umoci", &[&"raw", &"add-layer", &"--image", &base, &this.rootfs]).await?;
        Ok(this)
    }

    fn in_layout(&self, name: &str) -> String {
        format!("{}/oci:{name}", self.registry.folder.path().display())
    }

    pub fn direct(&self, name: &str) -> String {
        format!("{}/{name}", self.registry.address)
    }

    pub fn slow(&self, name: &str) -> String {
        format!("{}/{name}", self.link.address)
    }

    /// The MiB that must go on top of the base for an image of `mib`.
    pub fn to_reach(&self, mib: u32) -> Result<u32> {
        Ok(mib.saturating_sub((self.rootfs.metadata()?.len() >> 20).try_into()?))
    }

    /// The base and `mib` more. Returns its reference through the slow link.
    pub async fn publish(&self, name: &str, mib: u32) -> Result<String> {
        self.publish_masked(name, mib, 0x0f).await
    }

    pub async fn publish_noise(&self, name: &str, mib: u32) -> Result<String> {
        self.publish_masked(name, mib, 0xff).await
    }

    async fn publish_masked(&self, name: &str, mib: u32, mask: u8) -> Result<String> {
        let (base, layer) = (self.in_layout("base"), self.registry.folder.path().join("layer.tar"));
        if mib > 0 {
            tokio::task::block_in_place(|| write_layer(&layer, name, mib, mask))?;
            output("umoci", &[&"raw", &"add-layer", &"--image", &base, &"--tag", &name, &layer])
                .await?;
            std::fs::remove_file(layer)?;
        }
        let from = format!("oci:{}", if mib > 0 { self.in_layout(name) } else { base });
        copy(&from, &format!("docker://{}", self.direct(name))).await?;
        Ok(self.slow(name))
    }

    /// What a container runtime does before it can start an image.
    pub async fn unpack(&self, image: &str, folder: &Path) -> Result<()> {
        let layout = format!("{}/oci:image", folder.display());
        copy(&format!("docker://{image}"), &format!("oci:{layout}")).await?;
        output("umoci", &[&"unpack", &"--image", &layout, &folder.join("bundle")]).await.map(drop)
    }
}

async fn copy(from: &str, to: &str) -> Result<()> {
    let plain = ["--src-tls-verify=false", "--dest-tls-verify=false"];
    output("skopeo", &[&"--insecure-policy", &"copy", &"-q", &plain[0], &plain[1], &from, &to])
        .await?;
    Ok(())
}
