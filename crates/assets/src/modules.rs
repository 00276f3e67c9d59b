//! Picks the kernel modules that a guest needs to reach its disk and network, and those that it
//! may load later, to run containers.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use crate::error::Context;
use crate::kernel::decompress;
use crate::{Error, Result};

const WANTED: [&str; 4] = ["virtio_mmio", "virtio_blk", "virtio_net", "virtio_balloon"];

const ON_DEMAND: &str = "overlay bridge br_netfilter veth tun loop dummy nf_tables nft_compat \
    nft_chain_nat nft_ct nft_masq nft_nat nft_fib_ipv4 nf_conntrack_netlink ip_tables iptable_filter \
    iptable_nat iptable_raw xt_addrtype xt_comment xt_conntrack xt_MASQUERADE xt_nat xt_tcpudp \
    xt_mark xt_set ip_set_hash_net xfrm_user";
/// What the kernel runs to load a module: `load -q -- NAME`.
const LOADER: &str = r#"#!/.coppice/bin/sh
PATH=/.coppice/bin
cd /.coppice/modules
while read -r name files; do
    [ "$name" = "$3" ] || continue
    for file in $files; do insmod "$file" 2>/dev/null; done
    exit 0
done <index
exit 1
"#;

/// The files that let a guest load [`ON_DEMAND`] when its kernel asks. The modules stay compressed.
pub fn on_demand(dir: &Path) -> Result<Vec<(String, Vec<u8>)>> {
    let mut tree = Tree::of(dir)?;
    let (mut index, mut files) = (String::new(), BTreeMap::new());
    let wanted = ON_DEMAND.split_whitespace().filter(|name| tree.files.contains_key(*name));
    let mut names: Vec<_> = wanted.map(str::to_owned).collect();
    let mut done = BTreeSet::new();
    while let Some(name) = names.pop() {
        if !done.insert(name.clone()) {
            continue;
        }
        tree.seen.clear();
        tree.visit(&name)?;
        let order = std::mem::take(&mut tree.order);
        let file =
            |name: &String| tree.files[name].file_name().unwrap_or_default().display().to_string();
        let list = order.iter().map(|(name, _)| file(name)).collect::<Vec<_>>().join(" ");
        let fields = order.last().into_iter().flat_map(|(_, own)| own.split(|&byte| byte == 0));
        let aliases =
            fields.filter_map(|field| str::from_utf8(field.strip_prefix(b"alias=")?).ok());
        index.extend(aliases.chain([&*name]).map(|alias| format!("{alias} {list}\n")));
        let path = &tree.files[&name];
        files.insert(file(&name), fs::read(path).cannot("read", path)?);
        names.extend(order.into_iter().map(|(name, _)| name));
    }
    files.extend([("index".into(), index.into()), ("load".into(), LOADER.into())]);
    Ok(files.into_iter().collect())
}

/// Names and uncompressed content, each after those it depends on. A driver that is not under
/// `dir` is taken to be built in.
pub fn select(dir: &Path) -> Result<Vec<(String, Vec<u8>)>> {
    let mut tree = Tree::of(dir)?;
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

impl<'a> Tree<'a> {
    fn of(dir: &'a Path) -> Result<Self> {
        let mut tree =
            Self { dir, files: BTreeMap::new(), seen: BTreeSet::new(), order: Vec::new() };
        tree.scan(dir)?;
        if tree.files.is_empty() { Err(Error::NoModules(dir.into())) } else { Ok(tree) }
    }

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
