//! What the entries of an OCI layer do to a file system.

use std::io::Read;

use coppice_ext4::{Editor, MAX_INODES, Node, Path};
use tar::EntryType;

use crate::archive::{Archive, Entry, in_entry};
use crate::blob::Budget;
use crate::error::{Error, Result};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// What the tar wrappers of overlaybd and turboOCI layers begin with.
const OVERLAYBD_FILES: [&[u8]; 2] = [b"overlaybd.commit", b"ext4.fs.meta"];

pub fn unpack(tar: impl Read, editor: &mut Editor, budget: &Budget) -> Result<()> {
    unpack_with(tar, editor, budget, true)
}

/// For an archive of files, in which a name that starts with `.wh.` is a name like any other.
pub fn unpack_plain(tar: impl Read, editor: &mut Editor, budget: &Budget) -> Result<()> {
    unpack_with(tar, editor, budget, false)
}

fn unpack_with(tar: impl Read, editor: &mut Editor, budget: &Budget, is_layer: bool) -> Result<()> {
    let mut archive = Archive::new(tar);
    for index in 0..=MAX_INODES {
        let Some(entry) = archive.next()? else { return Ok(()) };
        if is_layer && index == 0 && OVERLAYBD_FILES.contains(&&entry.path[..]) {
            return Err(Error::Overlaybd);
        }
        let path = entry.path.clone();
        apply(entry, archive.data(), editor, budget, is_layer)
            .map_err(|error| in_entry(&path, error))?;
    }
    Err(Error::invalid(format!("the layer has more than {MAX_INODES} entries")))
}

fn apply(
    entry: Entry,
    data: impl Read,
    editor: &mut Editor,
    budget: &Budget,
    is_layer: bool,
) -> Result<()> {
    let path = Path::parse(&entry.path)?;
    if is_layer
        && let Some((&name, parents)) = path.names().split_last()
        && let Some(hidden) = name.strip_prefix(WHITEOUT)
    {
        if matches!(hidden, b"" | b"." | b"..") {
            return Err(Error::invalid("the whiteout names no file"));
        }
        return Ok(editor.remove_inherited(parents, (name != OPAQUE).then_some(hidden))?);
    }

    let (major, minor) = entry.device;
    let mut content;
    let node = match entry.kind {
        EntryType::Regular => {
            // The stored bytes are charged as they are read.
            budget.check(entry.map.size)?;
            budget.charge(entry.map.size - entry.map.stored())?;
            content = entry.map.expand(data);
            Node::File(&mut content)
        }
        EntryType::Link => return Ok(editor.link(&path, &Path::parse(&entry.link)?)?),
        EntryType::Directory => Node::Directory,
        EntryType::Symlink => Node::Symlink(&entry.link),
        EntryType::Char => Node::CharDevice { major, minor },
        EntryType::Block => Node::BlockDevice { major, minor },
        EntryType::Fifo => Node::Fifo,
        other => {
            let flag = char::from(other.as_byte());
            return Err(Error::invalid(format!("the entry's type {flag:?} is unknown")));
        }
    };
    Ok(editor.add(&path, node, &entry.attributes)?)
}
