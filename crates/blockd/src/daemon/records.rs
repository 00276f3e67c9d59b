//! What a new worker must know about each disk and each holder of a view.
//!
//! Records are never synced. They matter only while the FUSE connection lasts, and no connection
//! outlasts the page cache.

use std::{
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use coppice_layers::LayerId;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::{Deserialize, Serialize};

use super::{log, unless_missing};
use crate::{Rate, protocol::Key};

const VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    pub name: String,
    pub layers: Vec<LayerId>,
    pub served: Served,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Served {
    /// A ublk device, or else the FUSE file that has the record's key.
    Disk {
        writable: LayerId,
        ublk: Option<u32>,
        rate: Rate,
    },
    View {
        file: Key,
    },
}

impl Record {
    pub fn new(name: String, layers: Vec<LayerId>, served: Served) -> Self {
        Self { version: VERSION, name, layers, served }
    }
}

pub struct Records(pub PathBuf);

impl Records {
    fn path(&self, key: Key) -> PathBuf {
        self.0.join(key.to_string())
    }

    /// A crash may tear a new record, but then no client has heard of it.
    pub fn create(&self, key: Key, record: &Record) -> io::Result<()> {
        write(&self.path(key), record)
    }

    pub fn replace(&self, key: Key, record: &Record) -> io::Result<()> {
        let draft = self.path(key).with_extension("new");
        write(&draft, record)?;
        // A guest is stopped meanwhile, and ext4 answers a rename over a file with a disk write.
        match renameat_with(CWD, &draft, CWD, self.path(key), RenameFlags::EXCHANGE) {
            // The next draft overwrites one that cannot be removed.
            Ok(()) => fs::remove_file(draft).or(Ok(())),
            Err(_) => fs::rename(draft, self.path(key)),
        }
    }

    pub fn remove(&self, key: Key) -> io::Result<()> {
        unless_missing(fs::remove_file(self.path(key)))
    }

    /// Every whole record. Anything else is removed.
    pub fn load(&self) -> io::Result<Vec<(Key, Record)>> {
        let mut records = Vec::new();
        for entry in fs::read_dir(&self.0)? {
            let entry = entry?;
            let record = serde_json::from_slice::<Record>(&fs::read(entry.path())?).ok();
            let record = record.filter(|record| record.version == VERSION);
            match Key::parse(entry.file_name().as_bytes()).zip(record) {
                Some(whole) => records.push(whole),
                None => {
                    log(format_args!("removing the unfinished record {:?}", entry.file_name()));
                    fs::remove_file(entry.path())?;
                }
            }
        }
        Ok(records)
    }
}

fn write(path: &Path, record: &Record) -> io::Result<()> {
    fs::write(path, serde_json::to_vec(record)?).inspect_err(|_| _ = fs::remove_file(path))
}
