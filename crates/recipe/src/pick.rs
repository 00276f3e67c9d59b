//! Files picked from an archive, and the tar that puts them where a `COPY` wants them.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coppice_protocol::paths::normalise;
use flate2::read::MultiGzDecoder;
use globset::GlobMatcher;
use sha2::{Digest, Sha256};
use tar::{EntryType, Header};

use crate::archive::{Entry, Part, glob, spool};
use crate::{Archive, Copy, mode};

/// What is mounted there hides an image's files, and must not be written to.
const MOUNTED: [&str; 4] = ["/dev", "/proc", "/sys", "/.coppice"];

/// A file of an archive, or a folder with all that is in it.
#[derive(Clone)]
pub struct Pick {
    pub(crate) archive: Arc<Archive>,
    pub(crate) root: PathBuf,
    /// What it was asked for as, which differs from `root` behind a link.
    pub(crate) path: PathBuf,
}

/// What only the guest knows about a copy.
#[derive(Clone, Default)]
pub struct Placement {
    /// Where the tar will be unpacked.
    pub folder: PathBuf,
    /// The new name of the one file, unless the files go into a folder.
    pub rename: Option<PathBuf>,
    pub owner: Option<(u64, u64)>,
}

/// What the guest must know of a tar besides its bytes.
#[derive(Default)]
pub struct Written {
    /// The folders that hold its files, and have no entry in it.
    pub parents: BTreeSet<PathBuf>,
    /// It makes `/bin` a link.
    pub links_bin: bool,
}

/// How a file may hold a tar.
pub enum Packing {
    /// It is one, and here it is without its compression.
    Tar(File),
    /// It is compressed, and this program of the guest's reads it. Both formats let a file decide
    /// how much time or memory its reader takes.
    Compressed(&'static str, File),
}

/// Whether `start` begins with the header of a tar.
pub fn is_tar(start: &[u8]) -> bool {
    start.get(..512).map(Header::from_byte_slice).is_some_and(|header| {
        let mut summed = header.clone();
        summed.set_cksum();
        header.cksum().is_ok_and(|sum| summed.cksum().is_ok_and(|right| right == sum))
    })
}

fn start_of(from: impl Read) -> Vec<u8> {
    let mut start = Vec::new();
    // What cannot be read is no archive, and is copied as it is.
    let _ = from.take(512).read_to_end(&mut start);
    start
}

impl Pick {
    /// The whole of `file`, under a name. `time` is in seconds since the Unix epoch.
    pub fn file(name: &str, mode: u32, time: u64, file: File) -> io::Result<Self> {
        let size = file.metadata()?.len();
        let entry = Entry { kind: b'0', mode, time, size, ..Entry::default() };
        let archive = Arc::new(Archive { file, entries: [(name.into(), entry)].into() });
        Ok(Self { archive, root: name.into(), path: name.into() })
    }

    /// For `--parents`, which leaves out the folders that come before a `/./` in the pattern.
    pub fn after_pivot(self, pattern: &str) -> Self {
        let before = normalise(pattern.split_once("/./").unwrap_or_default().0.as_ref());
        Self { path: self.path.iter().skip(before.iter().count()).collect(), ..self }
    }

    pub fn is_folder(&self) -> bool {
        self.archive.entries.get(&self.root).is_none_or(|entry| entry.kind == b'5')
    }

    fn content(&self, entry: &Entry) -> Part<'_> {
        Part(&self.archive.file, entry.offset, entry.offset + entry.size)
    }

    /// Judges by content, as `ADD` does. The files that it returns are nameless ones in `scratch`.
    pub fn packing(&self, scratch: &Path) -> io::Result<Option<Packing>> {
        let Some(entry) = self.archive.entries.get(&self.root) else { return Ok(None) };
        let start = start_of(self.content(entry));
        let for_guest = |program| {
            spool(self.content(entry), scratch).map(|file| Some(Packing::Compressed(program, file)))
        };
        let open = || -> io::Result<Box<dyn Read>> {
            Ok(match start[..] {
                [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(self.content(entry))),
                // The second is a skippable frame, with which a zstd file may begin.
                [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                    Box::new(zstd::Decoder::new(self.content(entry))?)
                }
                _ => Box::new(self.content(entry)),
            })
        };
        match start[..] {
            _ if is_tar(&start_of(open()?)) => Ok(Some(Packing::Tar(spool(open()?, scratch)?))),
            [b'B', b'Z', b'h', ..] => for_guest("bzcat"),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => for_guest("xzcat"),
            _ => Ok(None),
        }
    }

    /// Covers names, types, modes and content, but not times.
    pub fn digest(&self) -> io::Result<String> {
        let mut hash = Sha256::new();
        for (name, entry) in self.archive.below(&self.root) {
            let Entry { kind, mode, link, device, xattrs, size, .. } = entry;
            write!(hash, "{:?}", (&self.path, name, kind, mode, link, device, xattrs, size))?;
            io::copy(&mut self.content(entry), &mut hash)?;
        }
        Ok(hex::encode(hash.finalize()))
    }

    /// Writes a tar to be unpacked in the folder that the files go to. The guest's `tar` knows no
    /// extended attributes, so those go to `xattrs`, each as a path, a name and a value in JSON.
    pub fn write(
        picks: &[Self],
        copy: &Copy,
        placement: &Placement,
        to: &File,
        xattrs: impl Write,
    ) -> io::Result<Written> {
        let excludes =
            copy.excludes.iter().map(|pattern| glob(pattern)).collect::<io::Result<Vec<_>>>()?;
        let mut tar = tar::Builder::new(io::BufWriter::with_capacity(1 << 20, to));
        let mut xattrs = io::BufWriter::new(xattrs);
        let (mut written, mut folders) = (Written::default(), Vec::new());
        for pick in picks {
            let start = match &placement.rename {
                Some(name) => name,
                None if copy.keeps_parents => &pick.path,
                None if pick.is_folder() => Path::new(""),
                None => pick.path.file_name().unwrap_or_default().as_ref(),
            };
            let mut first_names = HashMap::<u64, PathBuf>::new();
            for (name, entry) in pick.archive.below(&pick.root) {
                let path = normalise(&start.join(name));
                let in_guest = placement.folder.join(&path);
                let is_excluded =
                    |glob: &GlobMatcher| path.ancestors().any(|path| glob.is_match(path));
                if path == Path::new("")
                    || excludes.iter().any(is_excluded)
                    || MOUNTED.iter().any(|mounted| in_guest.starts_with(mounted))
                {
                    continue;
                }
                let mut header = header_of(entry, copy, placement)?;
                written.parents.extend(path.parent().map(Path::to_owned));
                for (name, value) in &entry.xattrs {
                    let record = (path.as_os_str().as_bytes(), name.as_bytes(), value);
                    serde_json::to_writer(&mut xattrs, &record)?;
                }
                if entry.kind == b'2' {
                    written.links_bin |= in_guest == Path::new("/bin");
                    tar.append_link(&mut header, path, &entry.link)?;
                } else if entry.kind == b'5' {
                    tar.append_data(&mut header, &path, io::empty())?;
                    folders.push((path, entry));
                } else if let Some(first) = first_names.get(&entry.offset) {
                    header.set_entry_type(EntryType::Link);
                    tar.append_link(&mut header, path, first)?;
                } else {
                    header.set_size(entry.size);
                    tar.append_data(&mut header, &path, pick.content(entry))?;
                    first_names.insert(entry.offset, path);
                }
            }
        }
        // Filling a folder changes its date, and a second entry sets it back.
        for (path, entry) in folders {
            tar.append_data(&mut header_of(entry, copy, placement)?, &path, io::empty())?;
            written.parents.remove(&path);
        }
        xattrs.flush()?;
        tar.into_inner()?.flush().map(|()| written)
    }
}

fn header_of(entry: &Entry, copy: &Copy, placement: &Placement) -> io::Result<Header> {
    let (mut header, (uid, gid)) = (Header::new_gnu(), placement.owner.unwrap_or(entry.owner));
    let mode =
        copy.mode.as_ref().and_then(|text| mode::apply(text, entry.mode, entry.kind == b'5'));
    header.set_entry_type(EntryType::new(entry.kind));
    header.set_mode(mode.unwrap_or(entry.mode));
    header.set_uid(uid);
    header.set_gid(gid);
    header.set_mtime(entry.time);
    header.set_size(0);
    header.set_device_major(entry.device.0)?;
    header.set_device_minor(entry.device.1)?;
    Ok(header)
}

#[cfg(test)]
mod tests {
    use std::io::Seek;

    use super::*;

    /// A tar of empty files, each with an attribute whose value has a newline.
    fn tar_of(names: &[&str]) -> Vec<u8> {
        let (mut tar, mut header) = (tar::Builder::new(Vec::new()), Header::new_gnu());
        header.set_mode(0o644);
        header.set_size(0);
        for name in names {
            tar.append_pax_extensions([("SCHILY.xattr.user.a", &b"\n\0"[..])]).unwrap();
            tar.append_data(&mut header, name, io::empty()).unwrap();
        }
        tar.into_inner().unwrap()
    }

    fn file_of(bytes: &[u8]) -> File {
        spool(bytes, &std::env::temp_dir()).unwrap()
    }

    fn archive(names: &[&str]) -> Arc<Archive> {
        Archive::open(file_of(&tar_of(names)), &std::env::temp_dir()).unwrap()
    }

    /// The names in the tar, and the extended attributes.
    fn copied(picks: &[Pick], copy: &Copy) -> (Vec<String>, String) {
        let (mut tar, mut xattrs) = (file_of(b""), Vec::new());
        Pick::write(picks, copy, &Placement::default(), &tar, &mut xattrs).unwrap();
        tar.rewind().unwrap();
        let mut tar = tar::Archive::new(tar);
        let names =
            tar.entries().unwrap().map(|it| it.unwrap().path().unwrap().display().to_string());
        (names.collect(), String::from_utf8(xattrs).unwrap())
    }

    #[test]
    fn an_sdks_wildcards_keep_the_tree_below_the_folder_before_them() {
        for (pattern, uploaded, expected) in [
            ("src/**/*.py", &["src/a/m.py", "src/b/m.py"][..], &["a/m.py", "b/m.py"][..]),
            ("./src/*", &["src/a/m.py", "src/n.py"], &["a/m.py", "n.py"]),
            ("s?c/a/*.py", &["src/a/m.py"], &["src/a/m.py"]),
            ("*.txt", &["one.txt"], &["one.txt"]),
        ] {
            let picks = archive(uploaded).select_uploaded(pattern).unwrap();
            assert!(picks[0].is_folder(), "{pattern}");
            assert_eq!(copied(&picks, &Copy::default()).0, expected);
        }
        for pattern in ["a/[b].c", r"a/\[b\].c"] {
            assert!(!archive(&["a/[b].c"]).select_uploaded(pattern).unwrap()[0].is_folder());
        }
    }

    #[test]
    fn parents_begin_at_the_pivot_and_attributes_stay_whole() {
        let copy = Copy { keeps_parents: true, ..Copy::default() };
        for (pattern, expected) in [("./a/b/c", "a/b/c"), ("/*/./b/*", "b/c"), ("a/b/./c", "c")] {
            let pick = archive(&["a/b/c"]).select(pattern).unwrap().remove(0).after_pivot(pattern);
            let xattr = serde_json::json!([expected.as_bytes(), b"user.a", b"\n\0"]).to_string();
            assert_eq!(copied(&[pick], &copy), (vec![expected.into()], xattr));
        }
    }

    #[test]
    fn archives_are_known_by_their_content() {
        let packing = |bytes: &[u8]| {
            let pick = Pick::file("a.tar.xz", 0o644, 0, file_of(bytes)).unwrap();
            pick.packing(&std::env::temp_dir()).unwrap().map(|packing| match packing {
                Packing::Tar(_) => "tar",
                Packing::Compressed(program, _) => program,
            })
        };
        let (tar, zstd) = (tar_of(&["a"]), |bytes: &[u8]| zstd::encode_all(bytes, 1).unwrap());
        assert_eq!([packing(&tar), packing(&zstd(&tar))], [Some("tar"); 2]);
        assert_eq!([packing(b""), packing(&zstd(&[b'a'; 600])), packing(&[0; 1024])], [None; 3]);
        assert_eq!(packing(b"BZh9"), Some("bzcat"));
    }
}
