//! A disk's data, as FUSE and ublk reach it.

use std::{
    fmt, io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use coppice_layers::{Error, Writable};
use coppice_protocol::error_chain;
use parking_lot::Mutex;
use rustix::io::Errno;

use super::log;
use crate::rate::{Pacer, Rate};

/// Logs the I/O errors of one file, ever more rarely, since a guest can cause any number.
#[derive(Default)]
pub struct ErrorLog(AtomicU64);

impl ErrorLog {
    /// Returns what the guest is told.
    pub fn report(&self, subject: fmt::Arguments<'_>, error: Error) -> Errno {
        let count = self.0.fetch_add(1, Relaxed) + 1;
        if count < 8 || count.is_power_of_two() {
            log(format_args!("{subject}: I/O error {count}: {}", error_chain(&error)));
        }
        match io::Error::from(error).kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Errno::NOSPC,
            _ => Errno::IO,
        }
    }
}

pub struct Volume {
    name: String,
    pub writable: Writable,
    pub pacer: Pacer,
    errors: ErrorLog,
    first_write_error: Mutex<Option<String>>,
    writing_behind: AtomicBool,
}

impl Volume {
    pub fn new(name: &str, writable: Writable, rate: Rate) -> Arc<Self> {
        Arc::new(Self {
            name: name.to_owned(),
            writable,
            pacer: Pacer::new(rate),
            errors: ErrorLog::default(),
            first_write_error: Mutex::default(),
            writing_behind: AtomicBool::new(false),
        })
    }

    pub fn read(&self, buf: &mut [u8], offset: u64) -> Result<(), Errno> {
        self.writable.read_at(buf, offset).map_err(|error| self.failed(error))
    }

    pub fn write(self: &Arc<Self>, data: &[u8], offset: u64) -> Result<(), Errno> {
        self.writable.write_at(data, offset).map_err(|error| self.write_failed(error))?;
        if self.writable.claim_write_behind() && !self.writing_behind.swap(true, Relaxed) {
            let volume = self.clone();
            let spawned = thread::Builder::new().name("write-behind".into()).spawn(move || {
                volume.writable.write_behind();
                volume.writing_behind.store(false, Relaxed);
            });
            if spawned.is_err() {
                self.writing_behind.store(false, Relaxed);
            }
        }
        Ok(())
    }

    pub fn flush(&self) -> Result<(), Errno> {
        self.writable.flush().map_err(|error| self.write_failed(error))
    }

    pub fn take_write_error(&self) -> Option<String> {
        self.first_write_error.lock().take()
    }

    fn write_failed(&self, error: Error) -> Errno {
        self.first_write_error.lock().get_or_insert_with(|| error_chain(&error));
        self.failed(error)
    }

    fn failed(&self, error: Error) -> Errno {
        self.errors.report(format_args!("disk {}", self.name), error)
    }
}
