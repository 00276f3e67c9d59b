//! Picks the kernel modules that a guest needs to reach its disk and network, and those that it
//! may load later.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use crate::error::Context;
use crate::kernel::decompress;
use crate::{Digest, Error, Result};

/// Loaded at boot: the drivers, and what passes frames between the card and the guest's `eth0`.
const WANTED: &str =
    "virtio_mmio virtio_blk virtio_net virtio_balloon veth sch_ingress cls_u32 act_mirred";

/// Loaded on demand: every module below these folders, which hold the firewall, bridges and `tc`...
const ON_DEMAND_FOLDERS: &str = "/netfilter/ /net/bridge/ /net/sched/";
/// ...and these. They stay in each guest's memory, compressed, so the rarely used are left out.
const ON_DEMAND: &str = "overlay fuse cuse binfmt_misc squashfs erofs isofs udf vfat msdos exfat xfs \
    btrfs configfs autofs4 nls_ascii nls_cp437 nls_iso8859_1 nls_utf8 quota_v2 loop dm_mod dm_crypt \
    xts essiv af_alg algif_hash algif_skcipher tun dummy ifb macvlan ipvlan 8021q bonding vrf vxlan \
    ipip ip_gre sit wireguard xfrm_user sctp tls tcp_bbr tcp_diag udp_diag raw_diag unix_diag \
    netlink_diag af_packet_diag ts_bm ts_kmp";
/// What loads a module. The kernel runs `load -q -- NAME`, and iptables `load NAME -q`. Each line
/// of the index has a name or an alias, and then the files to load for it, in order.
const LOADER: &str = r#"#!/.coppice/bin/sh
PATH=/.coppice/bin
cd /.coppice/modules
for word; do case $word in -*) ;; *) name=$word; break ;; esac; done
files=$(awk -v name="$name" '$1 == name { $1 = ""; print }' index)
[ -n "$files" ] || { echo "there is no module '$name' in /.coppice/modules/index" >&2; exit 1; }
for file in $files; do
    grep -qs live "/sys/module/${file%%.*}/initstate" || insmod "$file"
done
exit 0
"#;

/// Changes whenever a release chooses other modules, which makes setup choose them again.
pub fn selection() -> Digest {
    Digest::of([WANTED, ON_DEMAND_FOLDERS, ON_DEMAND, LOADER].join("\n").as_bytes())
}

/// The files that let a guest load modules when its kernel asks. The modules stay compressed.
pub fn on_demand(dir: &Path) -> Result<Vec<(String, Vec<u8>)>> {
    let mut tree = Tree::of(dir)?;
    for (name, path) in tree.files.clone() {
        let path = path.to_string_lossy();
        if ON_DEMAND_FOLDERS.split_whitespace().any(|folder| path.contains(folder))
            || ON_DEMAND.split_whitespace().any(|wanted| wanted == name)
        {
            tree.visit(&name)?;
        }
    }
    let (mut index, mut files) = (String::new(), Vec::new());
    let mut needs = BTreeMap::<&str, Vec<String>>::new();
    for (name, content) in &tree.order {
        let path = &tree.files[name];
        let file = path.file_name().unwrap_or_default().display().to_string();
        let (others, mut seen) = (dependencies(content), BTreeSet::new());
        let all = others.iter().filter_map(|other| needs.get(other.as_str())).flatten();
        let list: Vec<_> = all.chain([&file]).filter(|file| seen.insert(*file)).cloned().collect();
        // The kernel asks for `block-major-7` when nothing answers to `block-major-7-0`.
        let aliases = fields(content, "alias=").map(|alias| alias.trim_end_matches("-*"));
        index.extend(aliases.chain([&**name]).map(|alias| format!("{alias} {}\n", list.join(" "))));
        files.push((file, fs::read(path).cannot("read", path)?));
        needs.insert(name, list);
    }
    files.extend([("index".into(), index.into()), ("load".into(), LOADER.into())]);
    Ok(files)
}

/// The values of `key` in a module's `.modinfo`, which is a run of NUL-terminated `key=value`.
fn fields<'a>(module: &'a [u8], key: &'a str) -> impl Iterator<Item = &'a str> {
    let values = module.split(|&byte| byte == 0).filter_map(|it| it.strip_prefix(key.as_bytes()));
    values.filter_map(|value| str::from_utf8(value).ok())
}

/// To the kernel, `-` and `_` in a module's name are the same.
fn dependencies(module: &[u8]) -> Vec<String> {
    let list = fields(module, "depends=").next().unwrap_or_default();
    list.split_terminator(',').map(|name| name.replace('-', "_")).collect()
}

/// Names and uncompressed content, each after those it depends on. A driver that is not under
/// `dir` is taken to be built in.
pub fn select(dir: &Path) -> Result<Vec<(String, Vec<u8>)>> {
    let mut tree = Tree::of(dir)?;
    for name in WANTED.split_whitespace() {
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
        let name = name.to_owned();
        if !self.seen.insert(name.clone()) {
            return Ok(());
        }
        let Some(path) = self.files.get(&name) else {
            return Err(Error::MissingModule { name, dir: self.dir.into() });
        };
        let content = fs::read(path).and_then(|bytes| decompress(&bytes)).cannot("read", path)?;
        for other in dependencies(&content) {
            self.visit(&other)?;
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
    fn the_index_has_each_alias_with_all_that_it_needs() {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join("netfilter")).unwrap();
        for (file, content) in [
            ("netfilter/xt_nat.ko", [module("nat,crc-16"), b"alias=ipt_SNAT\0".into()].concat()),
            ("nat.ko", module("crc_16")),
            ("crc-16.ko", module("")),
            ("loop.ko", [module(""), b"alias=block-major-7-*\0".into()].concat()),
            ("unrelated.ko", module("absent")),
        ] {
            fs::write(dir.path().join(file), content).unwrap();
        }
        let files: BTreeMap<_, _> = on_demand(dir.path()).unwrap().into_iter().collect();
        let index = str::from_utf8(&files["index"]).unwrap();
        for line in ["ipt_SNAT crc-16.ko nat.ko xt_nat.ko", "block-major-7 loop.ko"] {
            assert!(index.lines().any(|it| it == line), "{index}");
        }
        assert!(files.contains_key("crc-16.ko") && !files.contains_key("unrelated.ko"));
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
