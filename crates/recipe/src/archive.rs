//! Picks files from a tar, and writes the tar that puts them where a `COPY` wants them.
//!
//! Nothing is unpacked on the host.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use coppice_protocol::paths::normalise;
use flate2::read::MultiGzDecoder;
use globset::{GlobBuilder, GlobMatcher};
use sha2::{Digest, Sha256};
use tar::{EntryType, Header};

use crate::Copy;

const MAX_ENTRIES: usize = 2_000_000;
const MAX_UNPACKED: u64 = 64 << 30;
/// For one entry. `tar` would read long names of any length into memory.
const MAX_HEADERS: usize = 1 << 20;
/// As in Linux.
const MAX_PATH: usize = 4095;
/// For all paths and link targets, which the index keeps in memory.
const MAX_NAMES: usize = 256 << 20;
const GZIP: &[u8] = b"\x1f\x8b";

pub struct Archive {
    file: File,
    entries: BTreeMap<PathBuf, Entry>,
}

#[derive(Clone, Default)]
struct Entry {
    /// The type flag of its header.
    kind: u8,
    mode: u32,
    owner: (u64, u64),
    time: u64,
    link: PathBuf,
    offset: u64,
    size: u64,
}

/// A file of an archive, or a folder with all that is in it.
#[derive(Clone)]
pub struct Pick {
    archive: Arc<Archive>,
    root: PathBuf,
    /// What it was asked for as, which differs from `root` behind a link.
    path: PathBuf,
}

/// What only the guest knows about a copy.
pub struct Placement {
    /// The new name of the one file, unless the files go into a folder.
    pub rename: Option<PathBuf>,
    pub owner: Option<(u64, u64)>,
}

pub(crate) fn glob(pattern: &str) -> io::Result<GlobMatcher> {
    let pattern = normalise(pattern.as_ref());
    let glob = GlobBuilder::new(&pattern.to_string_lossy()).literal_separator(true).build();
    let glob = glob.map_err(io::Error::other)?;
    // A matcher panics where a set gives an error: on a pattern that is too deep or too large.
    globset::GlobSet::new([&glob]).map_err(io::Error::other)?;
    Ok(glob.compile_matcher())
}

struct Part<'a>(&'a File, u64, u64);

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
        self.1.set(
            self.1
                .get()
                .checked_sub(count)
                .ok_or_else(|| io::Error::other("a header is too long"))?,
        );
        Ok(count)
    }
}

impl Seek for Headers<'_> {
    fn seek(&mut self, to: io::SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }
}

impl Archive {
    /// Reads a tar's index. A gzipped one is first unpacked to a nameless file in `scratch`.
    pub fn open(mut file: File, scratch: &Path) -> io::Result<Arc<Self>> {
        let mut magic = [0; 2];
        file.rewind()?;
        if file.read_exact_at(&mut magic, 0).is_ok() && magic == GZIP {
            let packed = std::mem::replace(&mut file, tempfile::tempfile_in(scratch)?);
            if io::copy(&mut MultiGzDecoder::new(packed).take(MAX_UNPACKED), &mut file)?
                == MAX_UNPACKED
            {
                return Err(io::Error::other("it unpacks to more than 64 GiB"));
            }
            file.rewind()?;
        }
        let (mut entries, length) = (BTreeMap::<PathBuf, Entry>::new(), file.metadata()?.len());
        let budget = Cell::new(MAX_HEADERS);
        let mut names = 0;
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
                kind @ (EntryType::Regular | EntryType::Directory | EntryType::Symlink) => Entry {
                    kind: kind.as_byte(),
                    mode: header.mode()? & 0o7777,
                    owner: (header.uid().unwrap_or(0), header.gid().unwrap_or(0)),
                    time: header.mtime().unwrap_or(0),
                    size: if kind.is_file() { size } else { 0 },
                    link,
                    offset,
                },
                EntryType::GNUSparse => return Err(bad("is stored as a sparse file")),
                // Devices and pipes are not copied.
                _ => continue,
            };
            names += path.as_os_str().len() + found.link.as_os_str().len();
            if names > MAX_NAMES {
                return Err(bad("takes the archive's names past 256 MiB"));
            }
            entries.insert(normalise(&path), found);
        }
        Ok(Arc::new(Self { file, entries }))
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

    fn below<'a>(&'a self, root: &'a Path) -> impl Iterator<Item = (&'a Path, &'a Entry)> {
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

impl Pick {
    /// The whole of `file`, under a name.
    pub fn file(name: &str, mode: u32, file: File) -> io::Result<Self> {
        let entry = Entry { kind: b'0', mode, size: file.metadata()?.len(), ..Entry::default() };
        let archive = Arc::new(Archive { file, entries: [(name.into(), entry)].into() });
        Ok(Self { archive, root: name.into(), path: name.into() })
    }

    pub fn called(self, path: &str) -> Self {
        Self { path: normalise(path.as_ref()), ..self }
    }

    pub fn is_folder(&self) -> bool {
        self.archive.entries.get(&self.root).is_none_or(|entry| entry.kind == b'5')
    }

    fn content(&self, entry: &Entry) -> Part<'_> {
        Part(&self.archive.file, entry.offset, entry.offset + entry.size)
    }

    /// If it is a tar, the option with which `tar` reads it, and its bytes.
    pub fn as_tar(&self) -> Option<(&'static str, impl Read)> {
        let entry = self.archive.entries.get(&self.root)?;
        let is_tar = |from: &mut dyn Read| {
            let mut block = [0; 262];
            from.read_exact(&mut block).is_ok() && block.ends_with(b"ustar")
        };
        let is_named =
            |ends: &[&str]| ends.iter().any(|end| self.path.to_string_lossy().ends_with(end));
        let kinds = [
            ("-x", is_tar(&mut self.content(entry))),
            ("-xz", is_tar(&mut MultiGzDecoder::new(self.content(entry)))),
            ("-xj", is_named(&[".tar.bz2", ".tbz2", ".tbz"])),
            ("-xJ", is_named(&[".tar.xz", ".txz"])),
        ];
        kinds.into_iter().find(|(_, is)| *is).map(|(option, _)| (option, self.content(entry)))
    }

    /// Covers names, types, modes and content, but not times.
    pub fn digest(&self) -> io::Result<String> {
        let mut hash = Sha256::new();
        for (name, entry @ Entry { kind, mode, link, size, .. }) in self.archive.below(&self.root) {
            write!(hash, "{:?}", (&self.path, name, kind, mode, link, size))?;
            io::copy(&mut self.content(entry), &mut hash)?;
        }
        Ok(hex::encode(hash.finalize()))
    }

    /// Writes a tar to be unpacked in the folder that the files go to.
    pub fn write(picks: &[Self], copy: &Copy, placement: &Placement, to: &File) -> io::Result<()> {
        let excludes =
            copy.excludes.iter().map(|pattern| glob(pattern)).collect::<io::Result<Vec<_>>>()?;
        let mode = copy.mode.as_ref().and_then(|mode| u32::from_str_radix(mode, 8).ok());
        let mut tar = tar::Builder::new(io::BufWriter::with_capacity(1 << 20, to));
        for pick in picks {
            let start = match &placement.rename {
                Some(name) => name,
                None if copy.keeps_parents => &pick.path,
                None if pick.is_folder() => Path::new(""),
                None => pick.path.file_name().unwrap_or_default().as_ref(),
            };
            let mut written = HashMap::<u64, PathBuf>::new();
            for (name, entry) in pick.archive.below(&pick.root) {
                let path = normalise(&start.join(name));
                let is_excluded =
                    |glob: &GlobMatcher| path.ancestors().any(|path| glob.is_match(path));
                if path == Path::new("") || excludes.iter().any(is_excluded) {
                    continue;
                }
                let (mut header, (uid, gid)) =
                    (Header::new_gnu(), placement.owner.unwrap_or(entry.owner));
                header.set_entry_type(EntryType::new(entry.kind));
                header.set_mode(mode.unwrap_or(entry.mode));
                header.set_uid(uid);
                header.set_gid(gid);
                header.set_mtime(entry.time);
                header.set_size(0);
                if entry.kind == b'2' {
                    tar.append_link(&mut header, path, &entry.link)?;
                } else if let Some(first) = written.get(&entry.offset) {
                    header.set_entry_type(EntryType::Link);
                    tar.append_link(&mut header, path, first)?;
                } else {
                    header.set_size(entry.size);
                    tar.append_data(&mut header, &path, pick.content(entry))?;
                    written.insert(entry.offset, path);
                }
            }
        }
        tar.into_inner()?.flush()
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
