//! Edits by path.

use std::collections::{BTreeMap, btree_map};
use std::io::Read;

use crate::blocks::Disk;
use crate::directory::{Directory, Entry};
use crate::error::{Error, Result};
use crate::inode::{Attributes, Inode, Kind, MAX_LINKS};
use crate::layout::ROOT_INODE;
use crate::path::{self, Path};
use crate::volume::Volume;

/// As in Linux.
const MAX_SYMLINKS: u32 = 40;
const ROOT_REPLACED: Error = Error::Invalid("the root must be a directory");

/// What to put at a path.
pub enum Node<'a> {
    File(&'a mut dyn Read),
    Directory,
    Symlink(&'a [u8]),
    CharDevice { major: u32, minor: u32 },
    BlockDevice { major: u32, minor: u32 },
    Fifo,
}

/// One name of a resolved path, and what it names, if that exists.
type Step = (Box<[u8]>, Option<Entry>);

/// One edit of a file system, which is consistent only after [`Editor::finish`].
///
/// Symlinks among a path's parents are followed as in a chroot. The last name is never followed.
/// A directory keeps its times when its entries change.
pub struct Editor<'a> {
    volume: Volume<'a>,
    directories: BTreeMap<u32, Directory>,
}

impl<'a> Editor<'a> {
    /// Starts an empty file system on a disk that is all zeros.
    pub fn format(disk: &'a mut dyn Disk, uuid: [u8; 16]) -> Result<Self> {
        let mut volume = Volume::format(disk, uuid)?;
        volume.set_inode(ROOT_INODE, &plain_directory())?;
        Ok(Self { volume, directories: [(ROOT_INODE, Directory::new(ROOT_INODE))].into() })
    }

    /// Goes on from what an earlier editor finished.
    pub fn open(disk: &'a mut dyn Disk) -> Result<Self> {
        Ok(Self { volume: Volume::open(disk)?, directories: BTreeMap::new() })
    }

    /// Puts `node` at `path`, making any missing parents. It replaces what is there, except that a
    /// directory put on a directory changes only its attributes.
    pub fn add(&mut self, path: &Path, node: Node, attributes: &Attributes) -> Result<()> {
        let is_directory = matches!(node, Node::Directory);
        let Some((name, parents)) = path.names().split_last() else {
            return if is_directory {
                self.update(ROOT_INODE, attributes)
            } else {
                Err(ROOT_REPLACED)
            };
        };
        let parent = self.make_directories(parents)?;
        if let Some(entry) = self.directory(parent)?.entries.get_mut(*name)
            && is_directory
            && entry.kind == Kind::Directory
        {
            entry.fresh = true;
            let number = entry.inode;
            return self.update(number, attributes);
        }

        let kind = match node {
            Node::File(_) => Kind::File,
            Node::Directory => Kind::Directory,
            Node::Symlink(_) => Kind::Symlink,
            Node::CharDevice { .. } => Kind::CharDevice,
            Node::BlockDevice { .. } => Kind::BlockDevice,
            Node::Fifo => Kind::Fifo,
        };
        let mut inode = Inode::new(kind);
        self.volume.set_attributes(&mut inode, kind, attributes)?;
        match node {
            Node::File(content) => self.volume.write_content(&mut inode, content)?,
            Node::Symlink(target) => self.volume.write_symlink(&mut inode, target)?,
            Node::CharDevice { major, minor } | Node::BlockDevice { major, minor } => {
                inode.set_device(major, minor)?;
            }
            Node::Directory | Node::Fifo => {}
        }
        self.create(parent, name, kind, &inode).map(drop)
    }

    /// Makes `path` another name of `target`.
    pub fn link(&mut self, path: &Path, target: &Path) -> Result<()> {
        let (name, parents) = path.names().split_last().ok_or(ROOT_REPLACED)?;
        let mut found = None;
        if let Some((name, parents)) = target.names().split_last()
            && let Some(parent) = self.find_directory(parents)?
        {
            found = self.directory(parent)?.entries.get(*name).copied();
        }
        let target = found.ok_or(Error::Invalid("the hard link's target does not exist"))?;
        if target.kind == Kind::Directory {
            return Err(Error::Invalid("the hard link's target is a directory"));
        }
        let mut inode = self.volume.inode(target.inode)?;
        if inode.links.get() >= MAX_LINKS {
            return Err(Error::Limit("65,000 links to one file"));
        }
        inode.links += 1;
        self.volume.set_inode(target.inode, &inode)?;
        let parent = self.make_directories(parents)?;
        self.insert(parent, name, target.inode, target.kind)
    }

    /// Removes what the previous state has in the directory `parents`: at and below `name`, or all
    /// of it. What this edit added stays, whether it came before or comes after.
    pub fn remove_inherited(&mut self, parents: &[&[u8]], name: Option<&[u8]>) -> Result<()> {
        let Some(parent) = self.find_directory(parents)? else { return Ok(()) };
        let mut pending = Vec::new();
        match name {
            Some(name) => pending.extend(self.remove_unless_fresh(parent, name)?),
            None => pending.push(parent),
        }
        while let Some(number) = pending.pop() {
            let directory = self.directory(number)?;
            if !std::mem::replace(&mut directory.all_fresh, true) {
                for name in directory.entries.keys().cloned().collect::<Vec<_>>() {
                    pending.extend(self.remove_unless_fresh(number, &name)?);
                }
            }
        }
        Ok(())
    }

    /// Writes the metadata, growing the file system until a guest can store `free_bytes` more.
    /// Returns the size of the disk.
    pub fn finish(mut self, free_bytes: u64) -> Result<u64> {
        for (number, directory) in self.directories {
            if directory.changed {
                self.volume.write_directory(number, &directory)?;
            }
        }
        self.volume.finish(free_bytes)
    }

    fn directory(&mut self, number: u32) -> Result<&mut Directory> {
        Ok(match self.directories.entry(number) {
            btree_map::Entry::Occupied(slot) => slot.into_mut(),
            btree_map::Entry::Vacant(slot) => slot.insert(self.volume.read_directory(number)?),
        })
    }

    fn update(&mut self, directory: u32, attributes: &Attributes) -> Result<()> {
        let mut inode = self.volume.inode(directory)?;
        self.volume.set_attributes(&mut inode, Kind::Directory, attributes)?;
        self.volume.set_inode(directory, &inode)
    }

    fn create(&mut self, parent: u32, name: &[u8], kind: Kind, inode: &Inode) -> Result<u32> {
        let number = self.volume.add_inode(kind, inode)?;
        if kind == Kind::Directory {
            self.directories.insert(number, Directory::new(parent));
        }
        self.insert(parent, name, number, kind)?;
        Ok(number)
    }

    fn insert(&mut self, parent: u32, name: &[u8], inode: u32, kind: Kind) -> Result<()> {
        let directory = self.directory(parent)?;
        directory.changed = true;
        let replaced = directory.entries.insert(name.into(), Entry { inode, kind, fresh: true });
        replaced.map_or(Ok(()), |entry| self.release(entry))
    }

    /// Returns the entry's inode if it is a directory that stays.
    fn remove_unless_fresh(&mut self, parent: u32, name: &[u8]) -> Result<Option<u32>> {
        let directory = self.directory(parent)?;
        let Some(&entry) = directory.entries.get(name) else { return Ok(None) };
        if entry.fresh {
            return Ok((entry.kind == Kind::Directory).then_some(entry.inode));
        }
        directory.entries.remove(name);
        directory.changed = true;
        self.release(entry).map(|()| None)
    }

    /// Unlinks what a removed entry named, and all below it.
    fn release(&mut self, entry: Entry) -> Result<()> {
        let mut pending = vec![entry];
        while let Some(Entry { inode, kind, .. }) = pending.pop() {
            if kind == Kind::Directory {
                pending.extend(self.directory(inode)?.entries.values());
                self.directories.remove(&inode);
            }
            self.volume.unlink(inode, kind)?;
        }
        Ok(())
    }

    /// The same path with no symlink in it.
    fn resolve(&mut self, names: &[&[u8]]) -> Result<Vec<Step>> {
        let mut pending: Vec<Box<[u8]>> = names.iter().rev().map(|&name| name.into()).collect();
        let mut steps = Vec::new();
        let mut symlinks = 0;
        while let Some(name) = pending.pop() {
            if *name == *b".." {
                steps.pop();
                continue;
            }
            let entry = match directory_at(&steps) {
                Some(parent) => self.directory(parent)?.entries.get(&name).copied(),
                None => None,
            };
            let Some(Entry { inode, kind: Kind::Symlink, .. }) = entry else {
                steps.push((name, entry));
                continue;
            };
            symlinks += 1;
            if symlinks > MAX_SYMLINKS {
                return Err(Error::Invalid("the path has too many levels of symlinks"));
            }
            let target = self.volume.read_symlink(inode)?;
            if target.starts_with(b"/") {
                steps.clear();
            }
            pending.extend(path::names(&target).rev().map(Box::from));
        }
        Ok(steps)
    }

    fn find_directory(&mut self, names: &[&[u8]]) -> Result<Option<u32>> {
        Ok(directory_at(&self.resolve(names)?))
    }

    /// Makes what is missing of a path of directories, marks it all fresh, and returns the last.
    fn make_directories(&mut self, names: &[&[u8]]) -> Result<u32> {
        let mut parent = ROOT_INODE;
        for (name, _) in self.resolve(names)? {
            parent = match self.directory(parent)?.entries.get_mut(&name) {
                Some(entry) if entry.kind == Kind::Directory => {
                    entry.fresh = true;
                    entry.inode
                }
                Some(_) => return Err(Error::Invalid("a parent in the path is not a directory")),
                None => {
                    let name = path::check_name(&name)?;
                    self.create(parent, name, Kind::Directory, &plain_directory())?
                }
            };
        }
        Ok(parent)
    }
}

/// The directory at the end of a resolved path, if there is one.
fn directory_at(steps: &[Step]) -> Option<u32> {
    let Some((_, entry)) = steps.last() else { return Some(ROOT_INODE) };
    entry.filter(|entry| entry.kind == Kind::Directory).map(|entry| entry.inode)
}

fn plain_directory() -> Inode {
    let mut inode = Inode::new(Kind::Directory);
    inode.set_attributes(Kind::Directory, &Attributes { mode: 0o755, ..Attributes::default() });
    inode
}
