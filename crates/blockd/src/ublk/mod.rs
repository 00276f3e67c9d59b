//! Disks as ublk block devices.
//!
//! It speaks to the kernel directly: `libublk` needs libclang to build and brings an executor for
//! each device, where one blocking thread and ten commands do.
//!
//! Devices are made with user recovery and reissue. When the worker dies the kernel holds their
//! requests, those in flight included, until the next worker takes them over.

mod abi;
mod control;
mod host;
mod queue;

use std::{
    collections::HashSet,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use rustix::io::Errno;

pub use self::host::{drain, trial, usable};
use self::{control::Control, queue::Buffers};
use crate::daemon::{log, volume::Volume};

const REQUIRED_FEATURES: u64 =
    abi::F_USER_RECOVERY | abi::F_USER_RECOVERY_REISSUE | abi::F_USER_COPY;
/// How long the kernel may take to let go of a dead worker. It covers one request timeout.
const RECOVERY_LIMIT: Duration = Duration::from_secs(60);

/// The ublk devices of one daemon.
pub struct Devices {
    /// Marks a device as ours, in the kernel. It is derived from the daemon's folder.
    owner_tag: u64,
    buffers: Arc<Buffers>,
    /// The flags of new devices, known once the host is prepared for the first.
    flags: OnceLock<u64>,
}

/// A device that exists until this is dropped.
pub struct Device {
    id: u32,
    thread: Option<JoinHandle<()>>,
    /// Ends when the device is served again, or has been given up.
    recovery: Option<JoinHandle<io::Result<JoinHandle<()>>>>,
    owner_tag: u64,
}

impl Devices {
    pub fn new(dir: &Path) -> io::Result<Self> {
        let folder = fs::metadata(dir)?;
        let owner_tag =
            u64::from_be_bytes(*b"coppice\0") ^ folder.dev().rotate_left(40) ^ folder.ino();
        Ok(Self { owner_tag, buffers: Arc::default(), flags: OnceLock::new() })
    }

    pub fn add(&self, volume: &Arc<Volume>) -> io::Result<Device> {
        let mut control = Control::open()?;
        let flags = match self.flags.get() {
            Some(&flags) => flags,
            None => {
                host::keep_udev_off()?;
                let optional = control.features()? & abi::F_NO_AUTO_PART_SCAN;
                *self.flags.get_or_init(|| REQUIRED_FEATURES | optional)
            }
        };
        let mut device = loop {
            let random = getrandom::u32().map_err(|error| io::Error::other(error.to_string()))?;
            let id = host::IDS.start + random % (host::IDS.end - host::IDS.start);
            let mut info = abi::DeviceInfo {
                queues: 1,
                depth: queue::DEPTH,
                max_transfer: queue::MAX_TRANSFER,
                id,
                flags,
                owner_tag: self.owner_tag,
                ..Default::default()
            };
            match control.exchange(abi::ADD_DEV, id, &mut info) {
                Err(Errno::EXIST) => {}
                Err(Errno::ACCESS) if host::raise_device_limit() => {}
                added => break added.map(|()| self.own(id))?,
            }
        };
        let mut params = abi::Params {
            len: size_of::<abi::Params>().try_into().map_err(io::Error::other)?,
            types: abi::PARAMS_BASIC | abi::PARAMS_DISCARD,
            // It claims no volatile cache, so the kernel answers flushes by itself.
            shifts: [9, 12, 12, 12],
            max_sectors: queue::MAX_TRANSFER / 512,
            sectors: volume.writable.size() / 512,
            discard_granularity: 4096,
            max_discard_sectors: queue::MAX_DISCARD / 512,
            // The kernel accepts no other number.
            max_discard_segments: 1,
            ..Default::default()
        };
        control.exchange(abi::SET_PARAMS, device.id, &mut params)?;
        device.thread = Some(queue::spawn(device.id, volume.clone(), self.buffers.clone())?);
        control.order(abi::START_DEV, device.id)?;
        Ok(device)
    }

    /// Takes over a dead worker's device, in the background: the kernel needs a while for each.
    pub fn recover(&self, id: u32, volume: &Arc<Volume>) -> io::Result<Device> {
        if Control::open()?.info(id)?.owner_tag != self.owner_tag {
            return Err(io::Error::other("its number now belongs to another program"));
        }
        let (mut device, owner_tag) = (self.own(id), self.owner_tag);
        let (volume, buffers) = (volume.clone(), self.buffers.clone());
        device.recovery = Some(thread::Builder::new().name("recover".into()).spawn(move || {
            take_over(id, &volume, &buffers).inspect_err(|error| {
                // Remove the device, so that its guest gets I/O errors and does not wait for ever.
                log(format_args!("cannot recover ublk device {id}: {error}"));
                remove(id, owner_tag, None);
            })
        })?);
        Ok(device)
    }

    /// Removes the devices that earlier workers made and that no record names.
    pub fn remove_all_but(&self, wanted: &HashSet<u32>) {
        let id = |entry: io::Result<fs::DirEntry>| {
            entry.ok()?.file_name().to_str()?.strip_prefix("ublkc")?.parse().ok()
        };
        let ids = fs::read_dir("/sys/class/ublk-char").into_iter().flatten().filter_map(id);
        for id in ids.filter(|id| host::IDS.contains(id) && !wanted.contains(id)) {
            remove(id, self.owner_tag, None);
        }
    }

    fn own(&self, id: u32) -> Device {
        Device { id, thread: None, recovery: None, owner_tag: self.owner_tag }
    }
}

impl Device {
    pub fn id(&self) -> u32 {
        self.id
    }

    pub fn path(&self) -> PathBuf {
        format!("/dev/ublkb{}", self.id).into()
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        let recovered = self.recovery.take().and_then(|recovery| recovery.join().ok()?.ok());
        remove(self.id, self.owner_tag, recovered.or(self.thread.take()));
    }
}

fn take_over(id: u32, volume: &Arc<Volume>, buffers: &Arc<Buffers>) -> io::Result<JoinHandle<()>> {
    let mut control = Control::open()?;
    let deadline = Instant::now() + RECOVERY_LIMIT;
    let thread = loop {
        let started = match control.order(abi::START_USER_RECOVERY, id) {
            // `EINVAL` means that the previous worker started the recovery, and then died.
            Ok(()) | Err(Errno::INVAL) => queue::spawn(id, volume.clone(), buffers.clone()),
            Err(errno) => Err(errno.into()),
        };
        match started {
            Err(error)
                if error.kind() == io::ErrorKind::ResourceBusy && Instant::now() < deadline =>
            {
                thread::sleep(Duration::from_millis(20));
            }
            started => break started?,
        }
    };
    control.order(abi::END_USER_RECOVERY, id)?;
    Ok(thread)
}

/// Removes device `id` if it is ours. Whoever still has it open gets errors.
fn remove(id: u32, owner_tag: u64, thread: Option<JoinHandle<()>>) {
    let removed = Control::open().and_then(|mut control| {
        if !control.info(id).is_ok_and(|info| info.owner_tag == owner_tag) {
            return Ok(());
        }
        control.order(abi::STOP_DEV, id)?;
        if let Some(thread) = thread {
            // The join cannot fail, since a panic in any thread ends the whole daemon.
            let _ = thread.join();
        }
        if control.order(abi::DEL_DEV_ASYNC, id).is_err() {
            // Older kernels have only a command that waits for the last user to close the device.
            thread::Builder::new().spawn(move || control.order(abi::DEL_DEV, id))?;
        }
        Ok(())
    });
    if let Err(error) = removed {
        log(format_args!("cannot remove ublk device {id}: {error}"));
    }
}
