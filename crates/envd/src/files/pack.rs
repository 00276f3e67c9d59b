//! Writes files as a tar, with their owners, times, links and extended attributes.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use tar::{EntryType, Header};

/// Linux's limit for a value, and for the list of names.
const MAX_XATTR: usize = 64 << 10;
const NOT_THE_IMAGES: [&str; 2] = ["/lost+found", "/.coppice"];
const KERNELS: [&str; 3] = ["/proc", "/sys", "/dev"];

pub struct Packer<W: Write> {
    tar: tar::Builder<W>,
    /// Whether an entry is left out. What is below it is not.
    omits: fn(&Path, &Metadata) -> bool,
    /// By device and inode, the first name of each file that has several.
    names: HashMap<(u64, u64), PathBuf>,
    /// Names keep a leading `./`, which the tar library would drop.
    pub keeps_dot: bool,
}

impl<W: Write> Packer<W> {
    pub fn new(to: W, omits: fn(&Path, &Metadata) -> bool) -> Self {
        Self { tar: tar::Builder::new(to), omits, names: HashMap::new(), keeps_dot: false }
    }

    pub fn finish(self) -> io::Result<()> {
        self.tar.into_inner()?.flush()
    }

    /// Adds `path` and all below it, as `name`.
    pub fn add(&mut self, path: &Path, name: &Path) -> io::Result<()> {
        let metadata = path.symlink_metadata()?;
        if metadata.file_type().is_socket() || NOT_THE_IMAGES.map(Path::new).contains(&path) {
            return Ok(());
        }
        if !(self.omits)(path, &metadata) {
            self.add_entry(path, name, &metadata)?;
        }
        if metadata.is_dir() && !KERNELS.map(Path::new).contains(&path) {
            for entry in fs::read_dir(path)?.collect::<io::Result<Vec<_>>>()? {
                match self.add(&entry.path(), &name.join(entry.file_name())) {
                    // A running program has removed it since the listing.
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    added => added?,
                }
            }
        }
        Ok(())
    }

    fn add_entry(&mut self, path: &Path, name: &Path, metadata: &Metadata) -> io::Result<()> {
        let mut header = Header::new_gnu();
        header.set_metadata(metadata);
        header.set_mode(metadata.mode() & 0o7777);
        header.set_device_major(rustix::fs::major(metadata.rdev()))?;
        header.set_device_minor(rustix::fs::minor(metadata.rdev()))?;
        let content = metadata.is_file().then(|| File::open(path)).transpose()?;
        let mut link = metadata.is_symlink().then(|| path.read_link()).transpose()?;
        let mut records = xattrs(path)?;
        if metadata.is_file() && metadata.nlink() > 1 {
            let first = self.names.entry((metadata.dev(), metadata.ino())).or_insert(name.into());
            if first != name {
                header.set_entry_type(EntryType::Link);
                header.set_size(0);
                (link, records) = (Some(first.clone()), Vec::new());
            }
        }
        // Readers would prefer the library's own entry for a long name to this one.
        let short = if self.keeps_dot { Path::new("entry") } else { name };
        records.extend(self.keeps_dot.then(|| ("path".into(), name.as_os_str().as_bytes().into())));
        self.tar.append_pax_extensions(records.iter().map(|(key, value)| (&**key, &**value)))?;
        match (link, content) {
            (Some(target), _) => self.tar.append_link(&mut header, short, target),
            // It must have the size that its header gives, even if it is being written.
            (None, Some(file)) => {
                let exact = file.chain(io::repeat(0)).take(metadata.len());
                self.tar.append_data(&mut header, short, exact)
            }
            (None, None) => self.tar.append_data(&mut header, short, io::empty()),
        }
    }
}

pub(super) fn xattr_names(path: &Path) -> io::Result<Vec<Vec<u8>>> {
    let mut names = Vec::with_capacity(MAX_XATTR);
    rustix::fs::llistxattr(path, rustix::buffer::spare_capacity(&mut names))?;
    Ok(names.split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(Into::into).collect())
}

/// As PAX records.
fn xattrs(path: &Path) -> io::Result<Vec<(String, Vec<u8>)>> {
    let record = |name: Vec<u8>| {
        let mut value = Vec::with_capacity(MAX_XATTR);
        rustix::fs::lgetxattr(path, &*name, rustix::buffer::spare_capacity(&mut value))?;
        Ok((format!("SCHILY.xattr.{}", String::from_utf8_lossy(&name)), value))
    };
    xattr_names(path)?.into_iter().map(record).collect()
}
