//! Reads a converted disk with e2fsprogs, and compares it with what umoci unpacks.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use coppice_layers::LayerId;
use rustix::fs::FileType;
use tempfile::TempDir;

use crate::build::Image;
use crate::{Store, sh};

/// A stack as one sparse file, which e2fsck has passed.
pub struct Disk {
    dir: TempDir,
    pub path: PathBuf,
}

#[derive(Debug, Default, PartialEq)]
struct Facts {
    mode: u32,
    owner: (u32, u32),
    mtime: (i64, i64),
    links: u64,
    device: (u32, u32),
    /// The CRC of a file's content or of a symlink's target.
    content: u32,
    xattrs: BTreeMap<String, Vec<u8>>,
    /// The first of the inode's names.
    alias: String,
}

type Tree = BTreeMap<String, (u64, Facts)>;

impl Disk {
    pub fn checked(store: &Store, layers: &[LayerId]) -> Self {
        let dir = TempDir::new().unwrap();
        let path = dir.path().join("disk");
        let (stack, file) = (store.dir.stack(layers).unwrap(), File::create(&path).unwrap());
        file.set_len(stack.size()).unwrap();
        for extent in stack.extents().filter(|extent| !extent.zeroed) {
            let mut bytes = vec![0; extent.len.try_into().unwrap()];
            stack.read_at(&mut bytes, extent.offset).unwrap();
            file.write_all_at(&bytes, extent.offset).unwrap();
        }
        // Some faults, such as wrong totals, do not show in the exit status.
        let report = sh("e2fsck -fn \"$1\" 2>&1", &[&path]);
        let plain = |line: &str| line.starts_with("Pass ") || line.contains(" files (");
        assert!(report.lines().skip(1).all(plain), "{report}");
        Self { dir, path }
    }

    /// The answer to each command.
    pub fn debugfs(&self, commands: impl IntoIterator<Item = String>) -> Vec<String> {
        let script: String = commands.into_iter().map(|command| command + "\n").collect();
        fs::write(self.dir.path().join("script"), script).unwrap();
        let output = sh("cd \"$1\"; debugfs -f script disk", &[&self.dir.path()]);
        let answers = output.split("debugfs: ").skip(1);
        answers.map(|answer| answer.split_once('\n').unwrap().1.into()).collect()
    }

    pub fn cat(&self, path: &str) -> String {
        self.debugfs([format!("cat {path}")]).remove(0)
    }

    pub fn paths(&self) -> BTreeMap<String, u64> {
        let mut paths = BTreeMap::from([(String::new(), 2)]);
        let mut level = vec![(String::new(), 2)];
        while !level.is_empty() {
            let listings = self.debugfs(level.iter().map(|(_, inode)| format!("ls -p <{inode}>")));
            for ((parent, _), listing) in std::mem::take(&mut level).iter().zip(listings) {
                for line in listing.lines() {
                    if let [_, inode, mode, _, _, name, ..] =
                        line.split('/').collect::<Vec<_>>()[..]
                        && !["", ".", ".."].contains(&name)
                    {
                        let (path, inode) = (format!("{parent}/{name}"), inode.parse().unwrap());
                        level.extend(mode.starts_with("04").then(|| (path.clone(), inode)));
                        paths.insert(path, inode);
                    }
                }
            }
        }
        paths
    }

    fn tree(&self) -> Tree {
        let paths = self.paths();
        let ask = |verb| self.debugfs(paths.values().map(|inode| format!("{verb} <{inode}>")));
        let (mut tree, mut dumps) = (Tree::new(), Vec::new());
        for (((path, inode), stat), list) in paths.iter().zip(ask("stat")).zip(ask("ea_list")) {
            let mut facts = parse_stat(&stat);
            match stat.split_once("Fast link dest: \"") {
                Some((_, rest)) => facts.content = crc(rest.rsplit_once('"').unwrap().0.as_bytes()),
                None if stat.contains("Type: regular") || stat.contains("Type: symlink") => {
                    dumps.push((path, None, format!("dump <{inode}> out{}", dumps.len())));
                }
                None => {}
            }
            for name in list.lines().skip(1).filter_map(|line| line.split_whitespace().next()) {
                let command = format!("ea_get -f out{} <{inode}> {name}", dumps.len());
                dumps.push((path, Some(name.to_owned()), command));
            }
            tree.insert(path.clone(), (*inode, facts));
        }
        self.debugfs(dumps.iter().map(|(_, _, command)| command.clone()));
        for (index, (path, xattr, _)) in dumps.into_iter().enumerate() {
            let (facts, out) = (&mut tree.get_mut(path).unwrap().1, format!("out{index}"));
            let out = self.dir.path().join(out);
            match xattr {
                Some(name) => facts.add_xattr(name, fs::read(out).unwrap()),
                None => facts.content = crc(File::open(out).unwrap()),
            }
        }
        tree
    }

    /// Compares with a folder, file for file.
    pub fn assert_matches(&self, root: &Path) {
        let mut expected = Tree::new();
        read_folder(root, String::new(), &mut expected);
        let (actual, mut expected) = (with_aliases(self.tree()), with_aliases(expected));
        let names = |tree: &BTreeMap<String, _>| tree.keys().cloned().collect::<BTreeSet<_>>();
        let odd = &names(&actual) ^ &names(&expected);
        assert!(odd.is_empty(), "only on one side: {odd:?}");
        let now = self.path.metadata().unwrap().mtime();
        for ((path, actual), expected) in actual.iter().zip(expected.values_mut()) {
            // umoci stamps a directory with the present time when it makes an implicit one in it.
            let is_directory = FileType::from_raw_mode(expected.mode) == FileType::Directory;
            if is_directory && (expected.mtime.0 - now).abs() < 3600 {
                expected.mtime = actual.mtime;
            }
            assert_eq!(actual, expected, "{path}");
        }
    }
}

/// Converts `tars`, checks the file system after every layer, and compares the last with umoci's.
pub fn check_against_umoci(tars: &[Vec<u8>]) -> Disk {
    let (store, mut image) = (Store::new(), Image::new(tars));
    let layers = store.import(&image.source()).unwrap().layers;
    let disk = (1..=layers.len())
        .map(|n| Disk::checked(&store, &layers[..n]))
        .fold(None, |_, it| Some(it));
    let disk = disk.unwrap();
    if rustix::process::geteuid().is_root() {
        sh("cd \"$1\"; umoci raw unpack --image .:latest rootfs", &[&image.dir.path()]);
        disk.assert_matches(&image.dir.path().join("rootfs"));
    } else {
        // Past the test harness, which would hide it.
        let note = b"SKIPPED: the comparison with umoci needs root\n";
        std::io::Write::write_all(&mut std::io::stderr(), note).unwrap();
    }
    disk
}

impl Facts {
    fn add_xattr(&mut self, name: String, mut value: Vec<u8>) {
        // The ID of an ACL entry that names nobody is arbitrary.
        if name.starts_with("system.posix_acl") {
            let unnamed = value[4..].chunks_mut(8).filter(|entry| ![2, 8].contains(&entry[0]));
            unnamed.for_each(|entry| entry[4..].fill(0));
        }
        self.xattrs.insert(name, value);
    }
}

fn parse_stat(stat: &str) -> Facts {
    let field =
        |name| stat.split_once(name).map(|(_, rest)| rest.split_whitespace().next().unwrap());
    let number = |name| field(name).unwrap().parse::<i64>().unwrap();
    let id = |name| u32::try_from(number(name).rem_euclid(1 << 32)).unwrap();
    let kind = match field("Type:").unwrap() {
        "regular" => FileType::RegularFile,
        "directory" => FileType::Directory,
        "symlink" => FileType::Symlink,
        "character" => FileType::CharacterDevice,
        "block" => FileType::BlockDevice,
        "FIFO" => FileType::Fifo,
        other => panic!("type {other}"),
    };
    let (seconds, extra) = field("mtime: 0x").unwrap().split_once(':').unwrap();
    let seconds = i64::from(u32::from_str_radix(seconds, 16).unwrap().cast_signed());
    let extra = i64::from_str_radix(extra, 16).unwrap();
    let (major, minor) = field("major/minor number:").unwrap_or("0:0").split_once(':').unwrap();
    Facts {
        mode: kind.as_raw_mode() | u32::from_str_radix(field("Mode:").unwrap(), 8).unwrap(),
        owner: (id("User:"), id("Group:")),
        mtime: (seconds + ((extra & 3) << 32), extra >> 2),
        links: id("Links:").into(),
        device: (major.parse().unwrap(), minor.parse().unwrap()),
        ..Facts::default()
    }
}

fn read_folder(path: &Path, name: String, tree: &mut Tree) {
    let stat = path.symlink_metadata().unwrap();
    let mut facts = Facts {
        mode: stat.mode(),
        owner: (stat.uid(), stat.gid()),
        mtime: (stat.mtime(), stat.mtime_nsec()),
        links: stat.nlink(),
        device: (rustix::fs::major(stat.rdev()), rustix::fs::minor(stat.rdev())),
        ..Facts::default()
    };
    let (mut keys, mut value) = ([0; 8192], [0; 8192]);
    let length = rustix::fs::llistxattr(path, &mut keys).unwrap();
    for key in str::from_utf8(&keys[..length]).unwrap().split_terminator('\0') {
        let length = rustix::fs::lgetxattr(path, key, &mut value).unwrap();
        if key != "security.selinux" {
            facts.add_xattr(key.into(), value[..length].into());
        }
    }
    if stat.is_file() {
        facts.content = crc(File::open(path).unwrap());
    } else if stat.is_symlink() {
        facts.content = crc(path.read_link().unwrap().as_os_str().as_encoded_bytes());
    } else if stat.is_dir() {
        // Not every host file system counts a directory's links.
        facts.links = 2;
        for child in path.read_dir().unwrap().map(Result::unwrap) {
            facts.links += u64::from(child.file_type().unwrap().is_dir());
            read_folder(&child.path(), format!("{name}/{}", child.file_name().display()), tree);
        }
    }
    tree.insert(name, (stat.ino(), facts));
}

fn with_aliases(tree: Tree) -> BTreeMap<String, Facts> {
    let mut first = BTreeMap::new();
    let aliased = |(path, (inode, facts)): (String, _)| {
        let alias = first.entry(inode).or_insert(path.clone()).clone();
        (path, Facts { alias, ..facts })
    };
    tree.into_iter().map(aliased).collect()
}

fn crc(content: impl Read) -> u32 {
    let mut reader = flate2::CrcReader::new(content);
    std::io::copy(&mut reader, &mut std::io::sink()).unwrap();
    reader.crc().sum()
}
