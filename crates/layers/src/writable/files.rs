//! The two files of a writable layer.
//!
//! `<id>.data` is an LSMT header followed by slots of one block. `<id>.log` is a magic number with
//! a version, followed by 16-byte records that say which blocks went where. A record is written
//! after its data and never changed. A block keeps its slot, so it gets at most two records: one
//! when it is first zeroed and one when it first holds data.
//!
//! A killed process loses no write, so every record counts. A power cut may keep a record and lose
//! its data, so a flush syncs the data and then adds a mark that vouches for the records so far.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use zerocopy::{FromBytes, Immutable, IntoBytes, little_endian::U32};

use super::{
    Crash,
    map::{Place, Run},
};
use crate::{LayerId, disk::remove_if_present, error::ensure, lsmt::Record};

const MAGIC: [u8; 16] = *b"CPCEWLOG\x01\0\0\0\0\0\0\0";
pub const WRITABLE_MODE: u32 = 0o600;

/// A run, or with a `count` of 0 a mark that vouches for the first `block` records.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct LogRecord {
    block: U32,
    count: U32,
    place: U32,
    crc: U32,
}

impl LogRecord {
    fn crc(&self) -> U32 {
        crc32c::crc32c(&self.as_bytes()[..12]).into()
    }

    fn offset(number: u32) -> u64 {
        MAGIC.len() as u64 + u64::from(number) * size_of::<Self>() as u64
    }
}

pub struct Files {
    pub data: File,
    pub log: File,
}

/// What a log says.
pub struct Replay {
    pub runs: Vec<Run>,
    pub records: u32,
}

fn paths(folder: &Path, id: LayerId) -> [PathBuf; 2] {
    ["data", "log"].map(|extension| folder.join(format!("{id}.{extension}")))
}

impl Files {
    pub fn create(folder: &Path, id: LayerId, size: u64) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(true).mode(WRITABLE_MODE);
        let [data, log] = paths(folder, id);
        let files = Self { data: options.open(data)?, log: options.open(log)? };
        files.data.write_all_at(Record::writable(id, size).as_bytes(), 0)?;
        files.log.write_all_at(&MAGIC, 0)?;
        Ok(files)
    }

    /// Opens what a crash left, and cuts the log to the records that can be trusted.
    pub fn reopen(folder: &Path, id: LayerId, crash: Crash) -> io::Result<Option<(Self, Replay)>> {
        let [data, log] = paths(folder, id);
        let bytes = match fs::read(&log) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes?,
        };
        let Some((magic, body)) = bytes.split_first_chunk().filter(|(magic, _)| **magic != [0; 16])
        else {
            return Ok(None);
        };
        ensure(*magic == MAGIC, "its log has an unknown format")?;
        let stored = body.as_chunks::<16>().0;
        let mut records: Vec<LogRecord> = (stored.iter())
            .map(|&bytes| zerocopy::transmute!(bytes))
            .take_while(|record: &LogRecord| record.crc == record.crc())
            .collect();
        let written = records.len();
        match crash {
            Crash::Process => ensure(written == stored.len(), "its log fails its checksum")?,
            Crash::Power => {
                let mark = records.iter().rfind(|record| record.count == 0);
                records.truncate(mark.map_or(0, |mark| mark.block.get() as usize));
            }
        }
        if records.is_empty() {
            return Ok(None);
        }

        // An interrupted seal leaves the file read-only.
        fs::set_permissions(&data, Permissions::from_mode(WRITABLE_MODE))?;
        let open = |path| File::options().read(true).write(true).open(path);
        let files = Self { data: open(data)?, log: open(log)? };
        let mut count = u32::try_from(records.len()).map_err(io::Error::other)?;
        if crash == Crash::Power {
            // The mark may have gone with the records that it did not vouch for.
            files.mark(count, count)?;
            count += 1;
            files.log.set_len(LogRecord::offset(count))?;
            files.log.sync_data()?;
        }
        let runs = records.iter().filter(|record| record.count != 0).map(|record| Run {
            block: record.block.get(),
            count: record.count.get(),
            place: Place::decode(record.place.get()),
        });
        Ok(Some((files, Replay { runs: runs.collect(), records: count })))
    }

    /// Writes `run` as record `number`.
    pub fn record(&self, number: u32, run: Run) -> io::Result<()> {
        let [block, count, place] = [run.block, run.count, run.place.encode()].map(U32::new);
        let mut record = LogRecord { block, count, place, crc: U32::ZERO };
        record.crc = record.crc();
        self.log.write_all_at(record.as_bytes(), LogRecord::offset(number))
    }

    /// Writes, as record `number`, that the data of the first `vouched` records is synced.
    pub fn mark(&self, number: u32, vouched: u32) -> io::Result<()> {
        self.record(number, Run { block: vouched, count: 0, place: Place::Below })
    }

    pub fn remove(folder: &Path, id: LayerId) -> io::Result<()> {
        paths(folder, id).iter().rev().try_for_each(|path| remove_if_present(path))
    }
}
