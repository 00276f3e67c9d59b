//! Commands to `/dev/ublk-control`, one at a time.

use std::{fs::File, io, os::fd::AsRawFd, process};

use io_uring::{IoUring, opcode::UringCmd80, squeue::Entry128, types::Fd};
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use super::abi;

pub const PATH: &str = "/dev/ublk-control";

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

    /// Sends a command for which the kernel reads or fills `argument`.
    pub fn exchange<T: FromBytes + IntoBytes>(
        &mut self,
        command: u32,
        device: u32,
        argument: &mut T,
    ) -> Result<(), Errno> {
        let argument = argument.as_mut_bytes();
        let header = abi::ControlCommand {
            device,
            queue: u16::MAX,
            len: u16::try_from(argument.len()).map_err(|_| Errno::INVAL)?,
            address: if argument.is_empty() { 0 } else { argument.as_mut_ptr() as u64 },
            data: process::id().into(),
            unused: 0,
        };
        let mut bytes = [0; 80];
        bytes[..size_of_val(&header)].copy_from_slice(header.as_bytes());
        let entry = UringCmd80::new(Fd(self.file.as_raw_fd()), command).cmd(bytes).build();
        // SAFETY: any bytes are valid for `argument`, and it stays borrowed while the kernel may
        // use it: the loop below ends only once the command is complete.
        unsafe { self.ring.submission().push(&entry) }.map_err(|_| Errno::BUSY)?;
        loop {
            // Entering the ring fails only when interrupted or short of memory.
            let _ = self.ring.submit_and_wait(1);
            match self.ring.completion().next().map(|done| done.result()) {
                Some(0..) => return Ok(()),
                Some(errno) => return Err(Errno::from_raw_os_error(-errno)),
                None => {}
            }
        }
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
