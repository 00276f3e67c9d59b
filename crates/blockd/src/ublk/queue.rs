//! The thread that serves one ublk device.
//!
//! Data is copied through the character device into buffers that all devices share, so an idle
//! disk holds none.

use std::{
    fs::File,
    io,
    os::{fd::AsRawFd, unix::fs::FileExt},
    ptr,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
};

use io_uring::{IoUring, opcode::UringCmd16, types::Fd};
use parking_lot::Mutex;
use rustix::{
    io::Errno,
    mm::{MapFlags, ProtFlags},
    thread::CapabilitySet,
};

use super::abi;
use crate::daemon::{log, volume::Volume};

/// Some kernels, 6.12 among them, notice a dead server at once only if some tag is free, and
/// otherwise after 30 s. So this is well above what one VMM keeps in flight.
pub const DEPTH: u16 = 128;
pub const MAX_TRANSFER: u32 = 1 << 20;
pub const MAX_DISCARD: u32 = 1 << 30;
const DESCRIPTORS_LEN: usize = DEPTH as usize * size_of::<abi::Descriptor>();
const SPARE_BUFFERS: usize = 8;

#[derive(Default)]
pub struct Buffers(Mutex<Vec<Vec<u8>>>);

impl Buffers {
    fn lend<T>(&self, borrower: impl FnOnce(&mut [u8]) -> T) -> T {
        let spare = self.0.lock().pop();
        let mut buffer = spare.unwrap_or_else(|| vec![0; MAX_TRANSFER as usize]);
        let result = borrower(&mut buffer);
        let mut spares = self.0.lock();
        if spares.len() < SPARE_BUFFERS {
            spares.push(buffer);
        }
        result
    }
}

/// Starts the thread and waits until it has asked for requests. It ends when the device stops.
pub fn spawn(id: u32, volume: Arc<Volume>, buffers: Arc<Buffers>) -> io::Result<JoinHandle<()>> {
    let (report, ready) = mpsc::channel();
    let thread = thread::Builder::new().name(format!("ublk{id}")).spawn(move || {
        let mut queue = match Queue::open(id) {
            Ok(queue) => queue,
            Err(error) => return report.send(Err(error)).unwrap_or(()),
        };
        _ = report.send(Ok(()));
        if let Err(error) = queue.serve(&volume, &buffers) {
            log(format_args!("ublk device {id} has failed: {error}"));
        }
    })?;
    ready.recv().map_err(io::Error::other)?.map(|()| thread)
}

struct Queue {
    ring: IoUring,
    device: File,
    /// The kernel's array of `DEPTH` requests, mapped read-only.
    descriptors: *mut abi::Descriptor,
}

impl Queue {
    fn open(id: u32) -> io::Result<Self> {
        let device = File::options().read(true).write(true).open(format!("/dev/ublkc{id}"))?;
        // Completions wait until this thread asks for them, instead of interrupting it.
        let mut ring = IoUring::builder();
        let ring = ring.setup_single_issuer().setup_defer_taskrun().build(DEPTH.into())?;
        let (protection, flags) = (ProtFlags::READ, MapFlags::SHARED | MapFlags::POPULATE);
        // SAFETY: the kernel picks the address, so no existing memory is affected.
        let mapping = unsafe {
            rustix::mm::mmap(ptr::null_mut(), DESCRIPTORS_LEN, protection, flags, &device, 0)?
        };
        let mut queue = Self { ring, device, descriptors: mapping.cast() };

        // The kernel looks for partitions only on disks whose serving thread is privileged.
        let mut capabilities = rustix::thread::capabilities(None)?;
        capabilities.effective.remove(CapabilitySet::SYS_ADMIN);
        rustix::thread::set_capabilities(None, capabilities)?;

        (0..DEPTH).try_for_each(|tag| queue.push(abi::FETCH, tag, 0))?;
        queue.ring.submit()?;
        // A refusal completes at once. Starting the device would wait for ever after one.
        let refusal = queue.ring.completion().next().map(|done| done.result());
        refusal.map_or(Ok(queue), |errno| Err(io::Error::from_raw_os_error(-errno)))
    }

    fn serve(&mut self, volume: &Arc<Volume>, buffers: &Buffers) -> io::Result<()> {
        let mut live_tags = DEPTH;
        while live_tags > 0 {
            match self.ring.submit_and_wait(1) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                entered => entered?,
            };
            loop {
                let Some(done) = self.ring.completion().next() else { break };
                let tag = u16::try_from(done.user_data()).map_err(io::Error::other)?;
                if done.result() < 0 {
                    live_tags -= 1;
                    continue;
                }
                let result = buffers.lend(|buffer| self.perform(tag, volume, buffer));
                let result = result.unwrap_or_else(|errno| -errno.raw_os_error());
                if let Some(delay) = volume.pacer.delay(usize::try_from(result).unwrap_or(0)) {
                    thread::sleep(delay);
                }
                self.push(abi::COMMIT_AND_FETCH, tag, result)?;
            }
        }
        Ok(())
    }

    /// Carries out request `tag`, and returns the bytes it moved.
    fn perform(&self, tag: u16, volume: &Arc<Volume>, buffer: &mut [u8]) -> Result<i32, Errno> {
        // SAFETY: tags are below `DEPTH`, so this is within the mapping, and the kernel leaves a
        // descriptor alone from the fetch until the commit.
        let request = unsafe { self.descriptors.add(tag.into()).read_volatile() };
        let operation = request.operation.to_le_bytes()[0];
        let (offset, position) =
            (request.start_sector.saturating_mul(512), abi::data_position(tag));
        if operation == abi::OP_DISCARD {
            return volume.discard(offset, u64::from(request.sectors) * 512, &|| ()).map(|()| 0);
        }
        let data = buffer.get_mut(..request.sectors as usize * 512).ok_or(Errno::INVAL)?;
        match operation {
            abi::OP_READ => {
                volume.read(data, offset, &|| ())?;
                self.device.write_all_at(data, position).map_err(|_| Errno::IO)?;
            }
            abi::OP_WRITE => {
                self.device.read_exact_at(data, position).map_err(|_| Errno::IO)?;
                volume.write(data, offset, &|| ())?;
            }
            _ => return Err(Errno::OPNOTSUPP),
        }
        i32::try_from(data.len()).map_err(|_| Errno::INVAL)
    }

    fn push(&mut self, command: u32, tag: u16, result: i32) -> io::Result<()> {
        let argument = zerocopy::transmute!(abi::IoCommand { queue: 0, tag, result, address: 0 });
        let entry = UringCmd16::new(Fd(self.device.as_raw_fd()), command).cmd(argument).build();
        // SAFETY: the command refers to no memory, and the ring is dropped before the device.
        unsafe { self.ring.submission().push(&entry.user_data(tag.into())) }
            .map_err(io::Error::other)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: `open` made this mapping, and no reference into it is ever kept.
        let _ = unsafe { rustix::mm::munmap(self.descriptors.cast(), DESCRIPTORS_LEN) };
    }
}
