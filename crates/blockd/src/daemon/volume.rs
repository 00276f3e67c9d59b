//! The data of disks and memory views, as FUSE and ublk reach it.
//!
//! A read or write calls its `on_wait` whenever it has to wait for a layer to be fetched.

use std::{
    fmt, io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use coppice_layers::{Error, Stack, Writable};
use coppice_protocol::error_chain;
use parking_lot::Mutex;
use rustix::io::Errno;

use super::{fetch::Supplier, log};
use crate::rate::{Pacer, Rate};

/// Logs the I/O errors of one file, ever more rarely, since a guest can cause any number.
#[derive(Default)]
struct ErrorLog(AtomicU64);

impl ErrorLog {
    /// Returns what the guest is told.
    fn report(&self, subject: fmt::Arguments<'_>, error: Error) -> Errno {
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

pub struct View {
    pub stack: Arc<Stack>,
    supplier: Supplier,
    errors: ErrorLog,
}

impl View {
    pub fn new(stack: Arc<Stack>, supplier: &Supplier) -> Self {
        Self { stack, supplier: supplier.clone(), errors: ErrorLog::default() }
    }

    pub fn read(&self, buf: &mut [u8], offset: u64, on_wait: &dyn Fn()) -> Result<(), Errno> {
        let keep_waiting = || {
            on_wait();
            true
        };
        (self.supplier.patiently(keep_waiting, || self.stack.read_at(buf, offset)))
            .map_err(|error| self.errors.report(format_args!("a memory view"), error))
    }
}

pub struct Volume {
    supplier: Supplier,
    is_released: AtomicBool,
    name: String,
    pub writable: Writable,
    pub pacer: Pacer,
    errors: ErrorLog,
    first_write_error: Mutex<Option<String>>,
    writing_behind: AtomicBool,
}

impl Volume {
    pub fn new(name: &str, writable: Writable, rate: Rate, supplier: &Supplier) -> Arc<Self> {
        Arc::new(Self {
            supplier: supplier.clone(),
            is_released: AtomicBool::new(false),
            name: name.to_owned(),
            writable,
            pacer: Pacer::new(rate),
            errors: ErrorLog::default(),
            first_write_error: Mutex::default(),
            writing_behind: AtomicBool::new(false),
        })
    }

    /// Fails the requests that wait for a fetch. A VMM cannot end before they are answered.
    pub fn stop_waiting(&self) {
        self.is_released.store(true, Relaxed);
    }

    fn patiently(
        &self,
        on_wait: &dyn Fn(),
        work: impl FnMut() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let keep_waiting = || {
            on_wait();
            !self.is_released.load(Relaxed)
        };
        self.supplier.patiently(keep_waiting, work)
    }

    pub fn read(&self, buf: &mut [u8], offset: u64, on_wait: &dyn Fn()) -> Result<(), Errno> {
        let read = self.patiently(on_wait, || self.writable.read_at(buf, offset));
        read.map_err(|error| self.failed(error))
    }

    pub fn write(
        self: &Arc<Self>,
        data: &[u8],
        offset: u64,
        on_wait: &dyn Fn(),
    ) -> Result<(), Errno> {
        // A write of part of a block reads the rest.
        let written = self.patiently(on_wait, || self.writable.write_at(data, offset));
        written.map_err(|error| self.write_failed(error))?;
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
