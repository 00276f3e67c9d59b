//! Picks the kernel modules that a guest needs to reach its disk and network.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use crate::error::Context;
use crate::kernel::decompress;
use crate::{Error, Result};

const WANTED: [&str; 4] = ["virtio_mmio", "virtio_blk", "virtio_net", "virtio_balloon"];

/// Names and uncompressed content, each after those it depends on. A driver that is not under
/// `dir` is taken to be built in.
pub fn select(dir: &Path) -> Result<Vec<(String, Vec<u8>)>> {
    let mut tree = Tree { dir, files: BTreeMap::new(), seen: BTreeSet::new(), order: Vec::new() };
    tree.scan(dir)?;
    if tree.files.is_empty() {
        return Err(Error::NoModules(dir.into()));
    }
    for name in WANTED {
        if tree.files.contains_key(name) {
            tree.visit(name)?;
        }
    }
    Ok(tree.order)
}

struct Tree<'a> {
    dir: &'a Path,
    files: BTreeMap<String, PathBuf>,
    seen: BTreeSet<String>,
    order: Vec<(String, Vec<u8>)>,
}

impl Tree<'_> {
    fn scan(&mut self, dir: &Path) -> Result<()> {
        for entry in fs::read_dir(dir).cannot("list", dir)? {
            let entry = entry.cannot("list", dir)?;
            if entry.file_type().cannot("list", dir)?.is_dir() {
                self.scan(&entry.path())?;
            } else if let Some((name, "" | ".xz" | ".zst" | ".gz")) =
                entry.file_name().to_string_lossy().rsplit_once(".ko")
            {
                self.files.insert(name.replace('-', "_"), entry.path());
            }
        }
        Ok(())
    }

    fn visit(&mut self, name: &str) -> Result<()> {
        // To the kernel, `-` and `_` in a module's name are the same.
        let name = name.replace('-', "_");
        if !self.seen.insert(name.clone()) {
            return Ok(());
        }
        let Some(path) = self.files.get(&name) else {
            return Err(Error::MissingModule { name, dir: self.dir.into() });
        };
        let content = fs::read(path).and_then(|bytes| decompress(&bytes)).cannot("read", path)?;
        // The .modinfo section is a run of NUL-terminated `key=value` strings.
        let depends = content.split(|&byte| byte == 0).find_map(|s| s.strip_prefix(b"depends="));
        for other in String::from_utf8_lossy(depends.unwrap_or_default()).split_terminator(',') {
            self.visit(other)?;
        }
        self.order.push((name, content));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::tests::gzip;

    fn module(depends: &str) -> Vec<u8> {
        format!("\x7fELF\0license=GPL\0depends={depends}\0").into_bytes()
    }

    #[test]
    fn dependencies_come_first_and_once() {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join("net")).unwrap();
        for (file, content) in [
            ("virtio_blk.ko", module("virtio-ring")),
            ("virtio-ring.ko", module("")),
            ("net/virtio_net.ko.gz", gzip(&module("net_failover,virtio_ring"))),
            ("net/net_failover.ko", module("failover")),
            ("net/failover.ko", module("")),
            ("unrelated.ko", module("absent")),
        ] {
            fs::write(dir.path().join(file), content).unwrap();
        }
        let (names, contents): (Vec<_>, Vec<_>) = select(dir.path()).unwrap().into_iter().unzip();
        assert_eq!(names, ["virtio_ring", "virtio_blk", "failover", "net_failover", "virtio_net"]);
        assert_eq!(contents[4], module("net_failover,virtio_ring"));

        fs::remove_file(dir.path().join("net/failover.ko")).unwrap();
        let error = select(dir.path()).unwrap_err();
        assert!(matches!(error, Error::MissingModule { name, .. } if name == "failover"));
    }
}
