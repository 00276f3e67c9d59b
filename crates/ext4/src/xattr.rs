//! Extended attributes: in the inode while they fit, and the rest in one block.

use std::collections::BTreeMap;

use crate::error::{Error, Result};
use crate::layout::{BLOCK, Block, get, narrow, put};

const MAGIC: u32 = 0xea02_0000;
const ENTRY_HEADER: usize = 16;
const BLOCK_HEADER: usize = 32;
/// The zero word that ends a list of entries.
const END: usize = 4;

struct Xattr<'a> {
    namespace: u8,
    name: &'a [u8],
    value: Vec<u8>,
}

impl<'a> Xattr<'a> {
    fn new(name: &'a [u8], value: &[u8]) -> Result<Option<Self>> {
        if name.len() > 255 || name.contains(&0) {
            return Err(Error::Invalid("an extended attribute has an invalid name"));
        }
        let acl = |namespace| Ok(Some(Self { namespace, name: b"", value: disk_acl(value)? }));
        match name {
            b"system.posix_acl_access" => acl(2),
            b"system.posix_acl_default" => acl(3),
            _ => Ok([(1, "user."), (4, "trusted."), (6, "security.")].into_iter().find_map(
                |(namespace, prefix)| {
                    let name = name.strip_prefix(prefix.as_bytes())?;
                    (!name.is_empty()).then(|| Self { namespace, name, value: value.to_vec() })
                },
            )),
        }
    }

    fn entry_size(&self) -> usize {
        ENTRY_HEADER + self.name.len().next_multiple_of(4)
    }

    fn size(&self) -> usize {
        self.entry_size() + self.value.len().next_multiple_of(4)
    }

    fn hash(&self) -> u32 {
        let hash = self.name.iter().fold(0u32, |hash, &byte| hash.rotate_left(5) ^ u32::from(byte));
        self.value.chunks(4).fold(hash, |hash, chunk| {
            let mut word = [0; 4];
            put(&mut word, 0, chunk);
            hash.rotate_left(16) ^ u32::from_le_bytes(word)
        })
    }
}

/// Fills an inode's `space`, and returns the block for what did not fit.
pub fn encode(xattrs: &BTreeMap<Vec<u8>, Vec<u8>>, space: &mut [u8]) -> Result<Option<Block>> {
    let mut all = Vec::new();
    for (name, value) in xattrs {
        all.extend(Xattr::new(name, value)?);
    }
    // The kernel's search of a block relies on this order.
    all.sort_by_key(|xattr| (xattr.namespace, xattr.name.len(), xattr.name));
    let mut room = space.len() - size_of_val(&MAGIC) - END;
    let (inside, outside): (Vec<_>, Vec<_>) = all
        .into_iter()
        .partition(|xattr| room.checked_sub(xattr.size()).inspect(|&left| room = left).is_some());

    space.fill(0);
    if !inside.is_empty() {
        put(space, 0, MAGIC.to_le_bytes());
        lay_out(&inside, &mut space[size_of_val(&MAGIC)..], 0);
    }
    if outside.is_empty() {
        return Ok(None);
    }
    if outside.iter().map(Xattr::size).sum::<usize>() > BLOCK - BLOCK_HEADER - END {
        return Err(Error::Invalid("the extended attributes take more than 4 KiB"));
    }
    let hash = outside.iter().fold(0u32, |hash, xattr| hash.rotate_left(16) ^ xattr.hash());
    let (references, blocks) = (1, 1);
    let mut block = [0; BLOCK];
    put(&mut block, 0, [MAGIC, references, blocks, hash].map(u32::to_le_bytes).as_flattened());
    lay_out(&outside, &mut block, BLOCK_HEADER);
    Ok(Some(block))
}

/// Entries go up from `at`, and values down from the end.
fn lay_out(xattrs: &[Xattr], space: &mut [u8], mut at: usize) {
    let mut value_at = space.len();
    for xattr in xattrs {
        value_at -= xattr.value.len().next_multiple_of(4);
        put(space, value_at, &xattr.value);
        put(space, at, [narrow(xattr.name.len()), xattr.namespace]);
        put(space, at + 2, u16::to_le_bytes(narrow(value_at)));
        put(space, at + 8, u32::to_le_bytes(narrow(xattr.value.len())));
        put(space, at + 12, xattr.hash().to_le_bytes());
        put(space, at + ENTRY_HEADER, xattr.name);
        at += xattr.entry_size();
    }
}

/// Converts a POSIX ACL from the form of the system calls to ext4's, in which only the entries for
/// a named user or group have an ID.
fn disk_acl(value: &[u8]) -> Result<Vec<u8>> {
    const MALFORMED: Error = Error::Invalid("a POSIX ACL is malformed");
    let entries = value.strip_prefix(&2u32.to_le_bytes());
    let entries = entries.filter(|entries| entries.len() % 8 == 0).ok_or(MALFORMED)?;
    let mut acl = 1u32.to_le_bytes().to_vec();
    for entry in entries.chunks_exact(8) {
        match u16::from_le_bytes(get(entry, 0)) {
            0x02 | 0x08 => acl.extend(entry),
            0x01 | 0x04 | 0x10 | 0x20 => acl.extend(&entry[..4]),
            _ => return Err(MALFORMED),
        }
    }
    Ok(acl)
}
