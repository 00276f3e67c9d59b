//! Goes down both trees at once, and reports the paths that differ.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use coppice_protocol::diff::{Change, Detail, Difference, Exclusions, File, Piece, Scope, Side};

use crate::filesystem::{Filesystem, ROOT};
use crate::inode::Inode;
use crate::{Error, Result};

/// As in Linux. No program can name a longer path in one call.
const MAX_PATH: usize = 4095;

/// What a name stands for in the old file system, and in the new one.
type Pair<T> = [Option<T>; 2];

struct Walk<'a> {
    sides: [&'a Filesystem<'a>; 2],
    /// Any other inode that has the same name on both sides is unchanged, with all below it.
    leads: Option<&'a BTreeSet<u32>>,
    exclusions: Exclusions,
    detail: Detail,
    entered: BTreeSet<(Side, u32)>,
}

pub fn walk<'a>(
    (old, new): (&'a Filesystem<'a>, &'a Filesystem<'a>),
    leads: Option<&'a BTreeSet<u32>>,
    scope: &Scope,
    detail: Detail,
) -> Result<()> {
    let exclusions = scope.exclusions().map_err(|error| Error::Refused(error.to_string()))?;
    let mut walk = Walk { sides: [old, new], leads, exclusions, detail, entered: BTreeSet::new() };
    let mut folders = Vec::new();
    for &number in leads.into_iter().flatten() {
        for fs in walk.sides {
            // In the new file system the number may be another file's by now, or free.
            let folder = fs.inode(number).ok().filter(|it| it.is_directory() && it.links() > 0);
            let blocks = folder.and_then(|it| fs.directory_blocks(&it).ok()).unwrap_or_default();
            folders.extend(blocks.into_iter().take(256).map(|block| fs.place(block)));
        }
    }
    old.disks.prefetch(folders)?;
    for pattern in &scope.excluded {
        // What is behind a link has another path, and would not be left out.
        let plain = pattern.split('/').take_while(|name| !name.contains(['*', '?', '[']));
        let plain = plain.collect::<Vec<_>>().join("/");
        if scope.paths.iter().any(|path| Path::new(&plain).starts_with(path)) {
            look_up(old, plain.as_ref())?;
        }
    }
    for path in scope.paths.iter().map(Path::new) {
        let inodes = [look_up(old, path)?, look_up(new, path)?];
        if !path.ancestors().any(|it| walk.exclusions.matches(it)) {
            walk.visit(path, inodes)?;
        }
    }
    Ok(())
}

/// No link is followed. In the old file system a link is refused, since whoever named the path
/// would expect what is behind it.
fn look_up(fs: &Filesystem, path: &Path) -> Result<Option<u32>> {
    let mut inode = fs.inode(ROOT)?;
    let above: Vec<_> = path.ancestors().collect();
    for (step, name) in above.into_iter().rev().filter_map(|it| Some((it, it.file_name()?))) {
        let mut found = None;
        if inode.is_directory() {
            let blocks = fs.directory_blocks(&inode)?;
            fs.prefetch(blocks.iter().copied())?;
            for block in blocks {
                fs.read_entries(block, |entry| {
                    found = found.or((entry.name == name.as_bytes()).then_some(entry.inode));
                })?;
            }
        }
        let Some(number) = found else { return Ok(None) };
        inode = fs.inode(number)?;
        if fs.side == Side::Old && inode.is_symlink() {
            let target = String::from_utf8_lossy(&fs.describe(&inode)?.target).into_owned();
            let step = step.display();
            return Err(Error::Refused(format!(
                "{step} is a link to {target}: name the real path"
            )));
        }
    }
    Ok(Some(inode.number))
}

impl Walk<'_> {
    fn is_untouched(&self, inode: u32) -> bool {
        self.leads.is_some_and(|leads| !leads.contains(&inode))
    }

    /// Says whether the old file system has something excluded here, which must stay in a replica.
    fn visit(&mut self, path: &Path, [old, new]: Pair<u32>) -> Result<bool> {
        if old == new && old.is_none_or(|it| self.is_untouched(it)) {
            return Ok(false);
        } else if self.exclusions.matches(path) {
            return Ok(old.is_some());
        }
        let read = |side: usize, number: Option<u32>| number.map(|it| self.sides[side].inode(it));
        let inodes = [read(0, old).transpose()?, read(1, new).transpose()?];
        let folders = inodes.each_ref().map(|it| it.as_ref().filter(|it| it.is_directory()));
        if path.as_os_str().len() > MAX_PATH {
            return match self.detail {
                Detail::Path => self.report(path, &inodes, true).map(|()| false),
                _ => Err(self.sides[1].unreadable("a path is longer than 4095 bytes".into())),
            };
        }
        if folders[1].is_some() {
            self.report(path, &inodes, false)?;
            return self.enter(path, folders);
        } else if folders[0].is_some() && self.enter(path, folders)? {
            return Ok(true);
        }
        self.report(path, &inodes, false).map(|()| false)
    }

    fn enter(&mut self, path: &Path, folders: Pair<&Inode>) -> Result<bool> {
        let children = self.children(folders)?;
        let sides = self.sides;
        let mut has_excluded = false;
        for batch in Vec::from_iter(children).chunks(1024) {
            let inodes = batch.iter().flat_map(|(_, pair)| pair.iter().zip(sides));
            sides[0].disks.prefetch(inodes.filter_map(|(inode, fs)| fs.inode_place((*inode)?)))?;
            for (name, pair) in batch {
                if name.is_empty() || name.contains(&b'/') || name.contains(&0) {
                    return Err(sides[usize::from(pair[1].is_some())].damaged("a name"));
                }
                has_excluded |= self.visit(&path.join(OsStr::from_bytes(name)), *pair)?;
            }
        }
        Ok(has_excluded)
    }

    /// The names in either folder that may differ.
    fn children(&mut self, folders: Pair<&Inode>) -> Result<BTreeMap<Vec<u8>, Pair<u32>>> {
        // Each block, by its place, with its number on each side that has it.
        let mut blocks = BTreeMap::<_, Pair<u64>>::new();
        for (side, (fs, folder)) in self.sides.into_iter().zip(folders).enumerate() {
            let Some(folder) = folder else { continue };
            if !self.entered.insert((fs.side, folder.number)) {
                return Err(fs.damaged("the tree of folders"));
            }
            for block in fs.directory_blocks(folder)? {
                blocks.entry(fs.place(block)).or_default()[side] = Some(block);
            }
        }
        let (mut children, blocks) = (BTreeMap::<_, Pair<u32>>::new(), Vec::from_iter(blocks));
        for batch in blocks.chunks(1024) {
            self.sides[0].disks.prefetch(batch.iter().map(|(place, _)| *place))?;
            for (_, numbers) in batch {
                let side = usize::from(numbers[0].is_none());
                let is_shared = numbers.iter().all(Option::is_some);
                let mut has_twins = false;
                self.sides[side].read_entries(numbers[side].unwrap_or_default(), |entry| {
                    if !(is_shared && self.is_untouched(entry.inode)) {
                        let pair = children.entry(entry.name.to_vec()).or_default();
                        for (known, _) in pair.iter_mut().zip(numbers).filter(|it| it.1.is_some()) {
                            has_twins |= known.replace(entry.inode).is_some();
                        }
                    }
                })?;
                // The kernel might choose the other one.
                if has_twins {
                    return Err(self.sides[side].damaged("a folder, which has one name twice,"));
                }
            }
        }
        children.retain(|_, [old, new]| old != new || old.is_some_and(|it| !self.is_untouched(it)));
        Ok(children)
    }

    /// With `is_sure` a path that is on both sides counts as modified.
    fn report(&self, path: &Path, inodes: &Pair<Inode>, is_sure: bool) -> Result<()> {
        let ([old, new], wants_file) = (self.sides, self.detail != Detail::Path);
        let (change, file, unless_equal) = match inodes {
            [_, None] => (Change::Deleted, None, None),
            [None, Some(after)] => {
                (Change::Added, wants_file.then(|| new.describe(after)).transpose()?, None)
            }
            [Some(before), Some(after)] => {
                let is_as_long = before.size() == after.size() || after.is_directory();
                let (before, after) = (old.describe(before)?, new.describe(after)?);
                let may_be_equal =
                    !is_sure && is_as_long && self.has_same_attributes(&before, &after);
                let is_shared = |piece: &Piece| match piece {
                    Piece::Stored(bytes) => old.disks.is_shared(bytes),
                    _ => true,
                };
                if may_be_equal
                    && before.content == after.content
                    && after.content.iter().all(is_shared)
                {
                    return Ok(());
                }
                let contents = may_be_equal.then(|| [before.content, after.content.clone()]);
                (Change::Modified, wants_file.then_some(after), contents)
            }
        };
        let path = path.as_os_str().as_bytes().to_vec();
        Ok(old.disks.host.found(Difference { path, change, unless_equal, file })?)
    }

    fn has_same_attributes(&self, a: &File, b: &File) -> bool {
        // A file that has only gained or lost a name is not modified: that name is reported.
        // A replica needs all of its names, so that they are linked again.
        let is_as_linked = match self.detail {
            Detail::Replica => a.links.max(b.links) <= 1,
            _ => a.links == b.links || a.inode == b.inode,
        };
        (a.mode, a.owner, a.device, &a.xattrs, &a.target)
            == (b.mode, b.owner, b.device, &b.xattrs, &b.target)
            && is_as_linked
            && (a.modified == b.modified || self.detail != Detail::Replica)
    }
}
