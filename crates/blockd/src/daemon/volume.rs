//! The data of disks and memory views, as FUSE and ublk reach it.
//!
//! A read or write calls its `on_wait` whenever it has to wait for a layer to be fetched, or for
//! space. A write never fails for lack of space: the guest has already told its programs that the
//! data is written, and would go on with a damaged file system.

use std::{
    fmt, io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use coppice_layers::{Error, Stack, Writable};
use coppice_protocol::error_chain;
use parking_lot::Mutex;
use rustix::io::Errno;

use super::{
    fetch::Supplier,
    log,
    space::{Gauge, Share},
    waits::Waits,
};
use crate::{
    protocol::{DiskUsage, Health, Key},
    rate::{Pacer, Rate},
};

/// How often a write that waits for space is tried again.
const RETRY: Duration = Duration::from_millis(50);
/// Many VMs share a view, so its error says something of one of them only for this long.
const RECENT: Duration = Duration::from_secs(10);

/// Logs the I/O errors of one file, ever more rarely, since a guest can cause any number.
#[derive(Default)]
struct ErrorLog {
    count: AtomicU64,
    /// The latest that was the host's, and not that of a request which asked for the impossible.
    latest: Mutex<Option<(Instant, String)>>,
}

impl ErrorLog {
    /// Returns what the guest is told.
    fn report(&self, subject: fmt::Arguments<'_>, error: Error) -> Errno {
        let count = self.count.fetch_add(1, Relaxed) + 1;
        if !matches!(error, Error::Invalid(_)) {
            *self.latest.lock() = Some((Instant::now(), error_chain(&error)));
        }
        if count < 8 || count.is_power_of_two() {
            log(format_args!("{subject}: I/O error {count}: {}", error_chain(&error)));
        }
        if error.is_out_of_space() { Errno::NOSPC } else { Errno::IO }
    }
}

pub struct View {
    pub stack: Arc<Stack>,
    supplier: Supplier,
    errors: ErrorLog,
    waits: Waits,
}

impl View {
    pub fn new(stack: Arc<Stack>, supplier: &Supplier) -> Self {
        Self {
            stack,
            supplier: supplier.clone(),
            errors: ErrorLog::default(),
            waits: Waits::default(),
        }
    }

    pub fn read(&self, buf: &mut [u8], offset: u64, on_wait: &dyn Fn()) -> Result<(), Errno> {
        let read = self.waits.time(on_wait, |on_wait| {
            let keep_waiting = || {
                on_wait();
                true
            };
            self.supplier.with_fetches(keep_waiting, || self.stack.read_at(buf, offset))
        });
        read.map_err(|error| self.errors.report(format_args!("a memory view"), error))
    }

    pub fn health(&self) -> Health {
        let error = self.errors.latest.lock().clone().filter(|(at, _)| at.elapsed() < RECENT);
        Health { error: error.map(|it| it.1), ..self.waits.health() }
    }
}

pub struct Volume {
    supplier: Supplier,
    is_released: AtomicBool,
    name: String,
    pub writable: Writable,
    pub pacer: Pacer,
    pub(super) share: Share,
    /// How many requests wait for space.
    waiting: AtomicU64,
    waits: Waits,
    errors: ErrorLog,
    first_write_error: Mutex<Option<String>>,
    writing_behind: AtomicBool,
}

impl Volume {
    pub(super) fn new(
        name: &str,
        writable: Writable,
        rate: Rate,
        supplier: &Supplier,
        gauge: &Arc<Gauge>,
    ) -> Arc<Self> {
        Arc::new(Self {
            supplier: supplier.clone(),
            is_released: AtomicBool::new(false),
            name: name.to_owned(),
            share: Share::new(gauge.clone(), writable.usage().stored),
            waiting: AtomicU64::new(0),
            writable,
            pacer: Pacer::new(rate),
            waits: Waits::default(),
            errors: ErrorLog::default(),
            first_write_error: Mutex::default(),
            writing_behind: AtomicBool::new(false),
        })
    }

    /// Fails the requests that wait. A VMM cannot end before they are answered.
    pub fn stop_waiting(&self) {
        self.is_released.store(true, Relaxed);
    }

    fn with_fetches(
        &self,
        on_wait: &dyn Fn(),
        work: impl FnMut() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let keep_waiting = || {
            on_wait();
            !self.is_released.load(Relaxed)
        };
        self.supplier.with_fetches(keep_waiting, work)
    }

    /// Repeats `work` for as long as it runs out of space. It holds no lock while it waits.
    fn change(
        &self,
        on_wait: &dyn Fn(),
        work: impl Fn() -> Result<(), Error>,
    ) -> Result<(), Errno> {
        let must_wait = |result: &Result<(), Error>| {
            result.as_ref().is_err_and(Error::is_out_of_space) && !self.is_released.load(Relaxed)
        };
        let result = self.waits.time(on_wait, |on_wait| {
            // A change to part of a block reads the rest.
            let mut result = self.with_fetches(on_wait, &work);
            if must_wait(&result) {
                on_wait();
                self.waiting.fetch_add(1, Relaxed);
                while must_wait(&result) {
                    thread::sleep(RETRY);
                    result = self.with_fetches(on_wait, &work);
                }
                self.waiting.fetch_sub(1, Relaxed);
            }
            result
        });
        self.share.note(self.writable.usage().stored);
        result.map_err(|error| self.write_failed(error))
    }

    pub fn read(&self, buf: &mut [u8], offset: u64, on_wait: &dyn Fn()) -> Result<(), Errno> {
        let read = self.waits.time(on_wait, |on_wait| {
            self.with_fetches(on_wait, || self.writable.read_at(buf, offset))
        });
        read.map_err(|error| self.failed(error))
    }

    pub fn write(
        self: &Arc<Self>,
        data: &[u8],
        offset: u64,
        on_wait: &dyn Fn(),
    ) -> Result<(), Errno> {
        self.check_end(offset, data.len() as u64)?;
        self.change(on_wait, || {
            if self.share.admits(data.len() as u64) || self.writable.stores(offset, data.len()) {
                return self.writable.write_at(data, offset);
            }
            let action = "take more of the host's disk".into();
            Err(Error::Io { action, source: io::Error::from(Errno::NOSPC) })
        })?;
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

    pub fn discard(&self, offset: u64, len: u64, on_wait: &dyn Fn()) -> Result<(), Errno> {
        self.check_end(offset, len)?;
        self.change(on_wait, || self.writable.zero(offset, len))
    }

    /// A device may be larger than its stack. A write beyond that is the guest's own mistake, and
    /// must not count as a failure of the disk, which would fail a capture.
    fn check_end(&self, offset: u64, len: u64) -> Result<(), Errno> {
        if offset.saturating_add(len) <= self.writable.size() { Ok(()) } else { Err(Errno::IO) }
    }

    pub fn usage(&self, key: Key) -> DiskUsage {
        let usage = self.writable.usage();
        DiskUsage {
            key,
            name: self.name.clone(),
            stored_bytes: usage.stored,
            recent_bytes: self.share.recent_bytes(),
            hidden_bytes: usage.hidden,
            is_waiting: self.waiting.load(Relaxed) > 0,
        }
    }

    pub fn health(&self) -> Health {
        Health { error: self.errors.latest.lock().clone().map(|it| it.1), ..self.waits.health() }
    }

    pub fn take_write_error(&self) -> Option<String> {
        self.first_write_error.lock().take()
    }

    fn write_failed(&self, error: Error) -> Errno {
        self.first_write_error.lock().get_or_insert_with(|| error_chain(&error));
        self.failed(error)
    }

    fn failed(&self, error: Error) -> Errno {
        // Its VMM is being ended, and the request was only cut short for that.
        if self.is_released.load(Relaxed) {
            return Errno::IO;
        }
        self.errors.report(format_args!("disk {}", self.name), error)
    }
}
