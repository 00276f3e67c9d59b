//! Commands to `/dev/ublk-control`, one at a time.

use std::{
    fs::File,
    io,
    os::fd::AsRawFd,
    process,
    time::{Duration, Instant},
};

use io_uring::{
    IoUring,
    opcode::UringCmd80,
    squeue::Entry128,
    types::{Fd, SubmitArgs, Timespec},
};
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use super::abi;

pub const PATH: &str = "/dev/ublk-control";
/// Adding a device takes milliseconds. A driver that crashes in it never answers.
const ADD_LIMIT: Duration = Duration::from_secs(20);

pub struct Control {
    file: File,
    ring: IoUring<Entry128>,
}

impl Control {
    pub fn open() -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(PATH)?;
        Ok(Self { file, ring: IoUring::builder().build(2)? })
    }

    /// Sends a command that has no argument, or only the ID of the serving process.
    pub fn order(&mut self, command: u32, device: u32) -> Result<(), Errno> {
        self.exchange(command, device, &mut ())
    }

    /// Sends a command for which the kernel reads or fills `argument`. After `TIMEDOUT`, which only
    /// `ADD_DEV` gives, this must not be used again: the late answer would pass for the next one's.
    pub fn exchange<T: FromBytes + IntoBytes>(
        &mut self,
        command: u32,
        device: u32,
        argument: &mut T,
    ) -> Result<(), Errno> {
        let mut copy = argument.as_mut_bytes().to_vec();
        let header = abi::ControlCommand {
            device,
            queue: u16::MAX,
            len: u16::try_from(copy.len()).map_err(|_| Errno::INVAL)?,
            address: if copy.is_empty() { 0 } else { copy.as_mut_ptr() as u64 },
            data: process::id().into(),
            unused: 0,
        };
        let mut bytes = [0; 80];
        bytes[..size_of_val(&header)].copy_from_slice(header.as_bytes());
        let entry = UringCmd80::new(Fd(self.file.as_raw_fd()), command).cmd(bytes).build();
        // SAFETY: `copy` outlives the kernel's use of it: it is freed only once the command is
        // complete, and is leaked otherwise.
        unsafe { self.ring.submission().push(&entry) }.map_err(|_| Errno::BUSY)?;
        let deadline = (command == abi::ADD_DEV).then(|| Instant::now() + ADD_LIMIT);
        let Some(result) = await_result(&mut self.ring, deadline) else {
            std::mem::forget(copy);
            return Err(Errno::TIMEDOUT);
        };
        argument.as_mut_bytes().copy_from_slice(&copy);
        if result < 0 { Err(Errno::from_raw_os_error(-result)) } else { Ok(()) }
    }

    pub fn features(&mut self) -> Result<u64, Errno> {
        let mut features = 0u64;
        self.exchange(abi::GET_FEATURES, u32::MAX, &mut features).map(|()| features)
    }

    pub fn info(&mut self, device: u32) -> Result<abi::DeviceInfo, Errno> {
        let mut info = abi::DeviceInfo::default();
        self.exchange(abi::GET_DEV_INFO, device, &mut info).map(|()| info)
    }
}

/// Submits what is queued, and waits for its result. `None` if the deadline comes first.
fn await_result(ring: &mut IoUring<Entry128>, deadline: Option<Instant>) -> Option<i32> {
    let second = Timespec::new().sec(1);
    loop {
        // Entering the ring fails only when interrupted, short of memory or out of time.
        let _ = ring.submitter().submit_with_args(1, &SubmitArgs::new().timespec(&second));
        if let Some(done) = ring.completion().next() {
            return Some(done.result());
        }
        if deadline.is_some_and(|deadline| Instant::now() > deadline) {
            return None;
        }
    }
}
