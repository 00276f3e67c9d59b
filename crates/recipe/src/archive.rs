//! The index of a tar that a build copies from.
//!
//! Nothing is unpacked on the host.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use coppice_protocol::paths::normalise;
use flate2::read::MultiGzDecoder;
use globset::{GlobBuilder, GlobMatcher};
use tar::{EntryType, Header};

use crate::Pick;

const MAX_ENTRIES: usize = 2_000_000;
const MAX_UNPACKED: u64 = 64 << 30;
/// For one entry. `tar` would read long names of any length into memory.
const MAX_HEADERS: usize = 1 << 20;
/// As in Linux.
const MAX_PATH: usize = 4095;
/// For all paths, link targets and extended attributes, which the index keeps in memory.
const MAX_NAMES: usize = 256 << 20;
const GZIP: &[u8] = b"\x1f\x8b";

pub struct Archive {
    pub(crate) file: File,
    pub(crate) entries: BTreeMap<PathBuf, Entry>,
}

#[derive(Clone, Default)]
pub(crate) struct Entry {
    /// The type flag of its header.
    pub(crate) kind: u8,
    pub(crate) mode: u32,
    pub(crate) owner: (u64, u64),
    pub(crate) time: u64,
    pub(crate) link: PathBuf,
    pub(crate) device: (u32, u32),
    pub(crate) xattrs: Vec<(OsString, Vec<u8>)>,
    pub(crate) offset: u64,
    pub(crate) size: u64,
}

pub(crate) fn glob(pattern: &str) -> io::Result<GlobMatcher> {
    let pattern = normalise(pattern.as_ref());
    let glob = GlobBuilder::new(&pattern.to_string_lossy()).literal_separator(true).build();
    let glob = glob.map_err(io::Error::other)?;
    // A matcher panics where a set gives an error: on a pattern that is too deep or too large.
    globset::GlobSet::new([&glob]).map_err(io::Error::other)?;
    Ok(glob.compile_matcher())
}

/// The bytes of a file from one offset to another.
pub(crate) struct Part<'a>(pub(crate) &'a File, pub(crate) u64, pub(crate) u64);

impl Read for Part<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(file, at, end) = self;
        let len = usize::try_from(*end - *at).map_or(buffer.len(), |left| left.min(buffer.len()));
        file.read_at(&mut buffer[..len], *at).inspect(|&count| *at += count as u64)
    }
}

/// A tar whose content is skipped, so that all that is read is headers.
struct Headers<'a>(&'a File, &'a Cell<usize>);

impl Read for Headers<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(count);
        self.1.set(left.ok_or_else(|| io::Error::other("a header is too long"))?);
        Ok(count)
    }
}

impl Seek for Headers<'_> {
    fn seek(&mut self, to: io::SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }
}

/// The extended attributes in the PAX headers that precede an entry. `tar` cuts PAX records at
/// newlines, and so loses binary values that hold one, as some capabilities do.
fn xattrs(mut headers: Part) -> io::Result<Vec<(OsString, Vec<u8>)>> {
    const LINUX: [&[u8]; 4] = [b"user.", b"trusted.", b"security.capability", b"system.posix_acl"];
    fn next_record<'a>(records: &mut &'a [u8]) -> Option<&'a [u8]> {
        let digits = records.iter().position(|&byte| byte == b' ')?;
        let length = str::from_utf8(&records[..digits]).ok()?.parse().ok()?;
        records.split_off(..length)?.get(digits + 1..)?.strip_suffix(b"\n")
    }
    let (mut found, mut header) = (Vec::new(), Header::new_old());
    while headers.1 < headers.2 {
        headers.read_exact(header.as_mut_bytes())?;
        let (size, mut body) = (header.entry_size()?, Vec::new());
        (&mut headers).take(size.min(MAX_HEADERS as u64)).read_to_end(&mut body)?;
        headers.1 = headers.1.next_multiple_of(512);
        let mut records = if header.entry_type().is_pax_local_extensions() { &*body } else { &[] };
        while let Some(record) = next_record(&mut records) {
            if let Some(pair) = record.strip_prefix(b"SCHILY.xattr.")
                && LINUX.iter().any(|start| pair.starts_with(start))
                && let Some(at) = pair.iter().position(|&byte| byte == b'=')
            {
                found.push((OsStr::from_bytes(&pair[..at]).into(), pair[at + 1..].into()));
            }
        }
    }
    Ok(found)
}

/// Copies all of `from` to a nameless file in `scratch`.
pub(crate) fn spool(from: impl Read, scratch: &Path) -> io::Result<File> {
    let mut file = tempfile::tempfile_in(scratch)?;
    if io::copy(&mut from.take(MAX_UNPACKED), &mut file)? == MAX_UNPACKED {
        return Err(io::Error::other("it unpacks to more than 64 GiB"));
    }
    file.rewind().map(|()| file)
}

impl Archive {
    /// Reads a tar's index. A gzipped one is first unpacked to a nameless file in `scratch`.
    pub fn open(mut file: File, scratch: &Path) -> io::Result<Arc<Self>> {
        let mut magic = [0; 2];
        file.rewind()?;
        if file.read_exact_at(&mut magic, 0).is_ok() && magic == GZIP {
            file = spool(MultiGzDecoder::new(file), scratch)?;
        }
        let (mut entries, length) = (BTreeMap::<PathBuf, Entry>::new(), file.metadata()?.len());
        let budget = Cell::new(MAX_HEADERS);
        let (mut names, mut end) = (0, 0);
        let mut tar = tar::Archive::new(Headers(&file, &budget));
        for entry in tar.entries_with_seek()? {
            let entry = entry?;
            budget.set(MAX_HEADERS);
            let (header, path) = (entry.header(), entry.path()?);
            let bad = |why| io::Error::other(format!("{:.200} {why}", path.display()));
            let (offset, size) = (entry.raw_file_position(), entry.size());
            if path.components().any(|part| part == Component::ParentDir) {
                return Err(bad("escapes the archive"));
            } else if offset.saturating_add(size) > length {
                return Err(bad("is cut short"));
            } else if entries.len() == MAX_ENTRIES {
                return Err(bad("is one file too many"));
            }
            let extensions = Part(&file, end, entry.raw_header_position());
            end = (offset + size).next_multiple_of(512);
            let link = entry.link_name()?.unwrap_or_default().into_owned();
            // The guest's `tar` would end a name at a NUL, and so see another than was checked.
            let is_possible = |name: &Path| {
                name.as_os_str().len() <= MAX_PATH && !name.as_os_str().as_bytes().contains(&0)
            };
            if !is_possible(&path) || !is_possible(&link) {
                return Err(bad("has a name or target with a NUL byte or over 4095 bytes"));
            }
            let found = match header.entry_type() {
                EntryType::Link => {
                    entries.get(&normalise(&link)).ok_or_else(|| bad("links to nothing"))?.clone()
                }
                kind @ (EntryType::Regular
                | EntryType::Directory
                | EntryType::Symlink
                | EntryType::Char
                | EntryType::Block
                | EntryType::Fifo) => Entry {
                    kind: kind.as_byte(),
                    mode: header.mode()? & 0o7777,
                    owner: (header.uid().unwrap_or(0), header.gid().unwrap_or(0)),
                    time: header.mtime().unwrap_or(0),
                    size: if kind.is_file() { size } else { 0 },
                    device: match (header.device_major(), header.device_minor()) {
                        (Ok(Some(major)), Ok(Some(minor))) => (major, minor),
                        _ => (0, 0),
                    },
                    xattrs: xattrs(extensions)?,
                    link,
                    offset,
                },
                EntryType::GNUSparse => return Err(bad("is stored as a sparse file")),
                _ => continue,
            };
            names += path.as_os_str().len() + found.link.as_os_str().len();
            for (name, value) in &found.xattrs {
                names += 128 + name.len() + value.len();
            }
            if names > MAX_NAMES {
                return Err(bad("takes the archive's names past 256 MiB"));
            }
            entries.insert(normalise(&path), found);
        }
        Ok(Arc::new(Self { file, entries }))
    }

    /// The text of a file of at most `most` bytes, if there is such a file.
    pub fn text(&self, path: &str, most: u64) -> io::Result<Option<String>> {
        let path = normalise(path.as_ref());
        let path = path.iter().fold(PathBuf::new(), |at, part| self.follow(&at.join(part)));
        let Some(entry) = self.entries.get(&path) else { return Ok(None) };
        let size = usize::try_from(entry.size).ok().filter(|_| entry.size <= most);
        let large = || io::Error::other(format!("{} has more than {most} bytes", path.display()));
        let mut bytes = vec![0; size.ok_or_else(large)?];
        self.file.read_exact_at(&mut bytes, entry.offset)?;
        crate::decode(&bytes).map(Some)
    }

    /// Everything that a path with wildcards names. It may name nothing.
    pub fn select(self: &Arc<Self>, pattern: &str) -> io::Result<Vec<Pick>> {
        let pick = |root, path| Pick { archive: self.clone(), root, path };
        let path = normalise(pattern.as_ref());
        let root = path.iter().fold(PathBuf::new(), |at, part| self.follow(&at.join(part)));
        if let Some(root) = [root, path.clone()].into_iter().find(|root| self.has(root)) {
            return Ok(vec![pick(root, path)]);
        }
        let glob = glob(pattern)?;
        let topmost = |path: &'_ PathBuf| {
            let matches = |path: &&Path| *path != Path::new("") && glob.is_match(path);
            path.ancestors().filter(matches).last().map(Path::to_owned)
        };
        let roots: BTreeSet<_> = self.entries.keys().filter_map(topmost).collect();
        Ok(roots.into_iter().map(|root| pick(root.clone(), root)).collect())
    }

    /// The file or folder at `path`. A link there is not followed.
    pub fn at(self: &Arc<Self>, path: &Path) -> Option<Pick> {
        let path = normalise(path);
        self.has(&path).then(|| Pick { archive: self.clone(), root: path.clone(), path })
    }

    /// What an SDK's upload holds for `pattern`. The SDK has done the matching, and as at E2B the
    /// files keep their places below the last folder that comes before any wildcard.
    pub fn select_uploaded(self: &Arc<Self>, pattern: &str) -> io::Result<Vec<Pick>> {
        let path = normalise(pattern.as_ref());
        let is_plain = |part: &&OsStr| {
            let bytes = part.as_bytes();
            let is_escaped = |at: usize| bytes[..at].ends_with(b"\\");
            (0..bytes.len()).all(|at| !b"*?[{".contains(&bytes[at]) || is_escaped(at))
        };
        let folder: PathBuf = path.iter().take_while(is_plain).collect();
        if folder == path || self.has(&path) {
            return self.select(pattern);
        }
        self.select(&folder.to_string_lossy())
    }

    pub(crate) fn below<'a>(
        &'a self,
        root: &'a Path,
    ) -> impl Iterator<Item = (&'a Path, &'a Entry)> {
        let rest = self.entries.range(root.to_owned()..);
        rest.map_while(move |(path, entry)| Some((path.strip_prefix(root).ok()?, entry)))
    }

    fn has(&self, path: &Path) -> bool {
        path == Path::new("") || self.below(path).next().is_some()
    }

    /// Where a link leads, if that is in the archive.
    fn follow(&self, path: &Path) -> PathBuf {
        let step = |path: &PathBuf| {
            let link = self.entries.get(path).filter(|entry| entry.kind == b'2')?;
            Some(normalise(&path.parent()?.join(&link.link))).filter(|target| self.has(target))
        };
        std::iter::successors(Some(path.to_owned()), step).take(16).last().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Opens a tar of one symlink, and `copies` hard links to it.
    fn open(path: &str, target: &str, copies: usize) -> Result<usize, String> {
        let mut tar = tar::Builder::new(tempfile::tempfile().unwrap());
        let mut header = Header::new_ustar();
        header.set_mode(0o777);
        header.set_size(0);
        header.set_entry_type(EntryType::Symlink);
        let names = [("path", path.as_bytes()), ("linkpath", target.as_bytes())];
        tar.append_pax_extensions(names).unwrap();
        tar.append_link(&mut header, "unused", "unused").unwrap();
        header.set_entry_type(EntryType::Link);
        for copy in 0..copies {
            tar.append_link(&mut header, copy.to_string(), path).unwrap();
        }
        let archive = Archive::open(tar.into_inner().unwrap(), &std::env::temp_dir());
        archive.map(|archive| archive.entries.len()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_pattern_that_nests_too_deeply_is_an_error() {
        glob(&("{a,b".repeat(90) + &"}".repeat(90))).unwrap_err();
    }

    #[test]
    fn names_that_linux_cannot_have_are_refused() {
        let (longest, too_long) = ("a".repeat(MAX_PATH), "a".repeat(MAX_PATH + 1));
        assert_eq!(open(&longest, &longest, 0), Ok(1));
        for (path, target) in [("..\0/a", "b"), ("a", "b\0c"), (&too_long, "b"), ("a", &too_long)] {
            assert!(open(path, target, 0).unwrap_err().contains("a NUL byte or over 4095 bytes"));
        }
    }

    #[test]
    fn hard_links_cannot_multiply_a_name_without_limit() {
        let target = "a".repeat(MAX_PATH);
        assert_eq!(open("link", &target, 2), Ok(3));
        assert!(open("link", &target, MAX_NAMES / MAX_PATH).unwrap_err().contains("256 MiB"));
    }
}
