//! The two files of a writable layer.
//!
//! `<id>.data` is an LSMT header followed by slots of one block. `<id>.log` is a magic number with
//! a version, followed by 16-byte records that say which blocks went where. A record is written
//! after its data and never changed. A block keeps its slot, so it gets at most two records: one
//! when it is first zeroed and one when it first holds data.
//!
//! A killed process loses no write, so every record counts. Neither file is valid after a power cut.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use zerocopy::{FromBytes, Immutable, IntoBytes, little_endian::U32};

use super::map::{Place, Run};
use crate::{LayerId, disk::remove_if_present, error::ensure, lsmt::Record};

const MAGIC: [u8; 16] = *b"CPCEWLOG\x01\0\0\0\0\0\0\0";
pub const WRITABLE_MODE: u32 = 0o600;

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
    log: File,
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

    /// Opens what a crash left, and returns the runs in its log.
    pub fn reopen(folder: &Path, id: LayerId) -> io::Result<Option<(Self, Vec<Run>)>> {
        let [data, log] = paths(folder, id);
        let bytes = match fs::read(&log) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes?,
        };
        let Some((magic, body)) = bytes.split_first_chunk() else { return Ok(None) };
        ensure(*magic == MAGIC, "its log has an unknown format")?;
        let records: Vec<LogRecord> =
            body.as_chunks::<16>().0.iter().map(|&bytes| zerocopy::transmute!(bytes)).collect();
        ensure(records.iter().all(|it| it.crc == it.crc()), "its log fails its checksum")?;
        if records.is_empty() {
            return Ok(None);
        }

        // An interrupted seal leaves the file read-only.
        fs::set_permissions(&data, Permissions::from_mode(WRITABLE_MODE))?;
        let open = |path| File::options().read(true).write(true).open(path);
        let files = Self { data: open(data)?, log: open(log)? };
        let runs = records.iter().map(|record| Run {
            block: record.block.get(),
            count: record.count.get(),
            place: Place::decode(record.place.get()),
        });
        Ok(Some((files, runs.collect())))
    }

    /// Writes `run` as record `number`.
    pub fn record(&self, number: u32, run: Run) -> io::Result<()> {
        let [block, count, place] = [run.block, run.count, run.place.encode()].map(U32::new);
        let mut record = LogRecord { block, count, place, crc: U32::ZERO };
        record.crc = record.crc();
        self.log.write_all_at(record.as_bytes(), LogRecord::offset(number))
    }

    pub fn remove(folder: &Path, id: LayerId) -> io::Result<()> {
        paths(folder, id).iter().rev().try_for_each(|path| remove_if_present(path))
    }
}
