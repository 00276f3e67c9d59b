//! A small process that starts VMMs for the node.
//!
//! A fork of the node itself would copy its page tables and thousands of descriptors, and stop all
//! its other threads meanwhile. The spawner has one thread and next to no memory. Its mount
//! namespace is empty, so a jail has none of the host's mounts to copy and then remove.
//!
//! The node sends each [`Order`] as one message, with its descriptors. The first of those is a
//! pipe. The new process writes its ID there, and then either runs the VMM, which closes the pipe,
//! or writes why it cannot. The process is the node's child, and not the spawner's.

use std::io::{self, IoSlice, IoSliceMut, PipeReader, PipeWriter, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use rustix::process::Pid;

use crate::confine::{self, Order};

/// The subcommand of this program that must lead to [`run_spawner`].
const COMMAND: &str = "spawner";
const MAX_ORDER: usize = 32 << 10;
const MAX_DESCRIPTORS: usize = 64;
/// `libc` gives this flag a type that is too small for it.
const CLONE_INTO_CGROUP: u64 = 1 << 33;

type Ancillary = [MaybeUninit<u8>; rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];

/// The node's end. The process ends when this is dropped, or the node dies.
pub(crate) struct Spawner(Mutex<(OwnedFd, Child)>);

impl Spawner {
    pub(crate) fn start() -> io::Result<Self> {
        launch().map(|running| Self(running.into()))
    }

    /// It blocks while the spawner is behind.
    pub(crate) fn order(&self, order: &Order, descriptors: &[OwnedFd]) -> io::Result<Report> {
        let (reader, writer) = io::pipe()?;
        let all = [writer.as_fd()].into_iter().chain(descriptors.iter().map(AsFd::as_fd));
        self.send(&serde_json::to_vec(order)?, &all.collect::<Vec<_>>()).map(|()| Report(reader))
    }

    fn send(&self, order: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let send = |socket: &OwnedFd| {
            let mut space: Ancillary = [MaybeUninit::uninit(); _];
            let mut rights = SendAncillaryBuffer::new(&mut space);
            if !rights.push(SendAncillaryMessage::ScmRights(descriptors)) {
                return Err(Errno::TOOBIG);
            }
            let flags = SendFlags::NOSIGNAL;
            rustix::io::retry_on_intr(|| {
                rustix::net::sendmsg(socket, &[IoSlice::new(order)], &mut rights, flags)
            })
        };
        let mut running = self.0.lock();
        let mut sent = send(&running.0);
        if matches!(sent, Err(Errno::PIPE | Errno::CONNRESET)) {
            tracing::warn!("the spawner has ended; starting it again");
            std::mem::replace(&mut *running, launch()?).1.wait()?;
            sent = send(&running.0);
        }
        Ok(sent.map(drop)?)
    }
}

/// The pipe of one order.
pub(crate) struct Report(PipeReader);

impl Report {
    /// Returns the new process, and whether it runs the VMM. It blocks.
    pub(crate) fn wait(mut self) -> io::Result<(Pid, io::Result<()>)> {
        let mut report = Vec::new();
        self.0.read_to_end(&mut report)?;
        let ended = || io::Error::other("the spawner has ended");
        let (pid, failure) = report.split_first_chunk().ok_or_else(ended)?;
        let error = io::Error::other(String::from_utf8_lossy(failure));
        match Pid::from_raw(i32::from_ne_bytes(*pid)) {
            Some(pid) => Ok((pid, if failure.is_empty() { Ok(()) } else { Err(error) })),
            None => Err(error),
        }
    }
}

impl Drop for Spawner {
    fn drop(&mut self) {
        let (_, process) = self.0.get_mut();
        let _ = process.kill().and_then(|()| process.wait());
    }
}

fn launch() -> io::Result<(OwnedFd, Child)> {
    let (own, theirs) = rustix::net::socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )?;
    // The file that the node was started from may have been replaced by another release.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("coppice").arg(COMMAND).env_clear().process_group(0);
    Ok((own, command.stdin(theirs).stdout(Stdio::null()).spawn()?))
}

/// Serves the node on standard input until that closes. The process must have no other thread.
pub fn run_spawner() -> io::Result<()> {
    // This takes the lowest free number, so that no order's descriptor is `INHERITED`.
    let _placeholder = std::fs::File::open("/dev/null")?;
    confine::prepare_spawner()?;
    let mut text = vec![0; MAX_ORDER];
    loop {
        let mut space: Ancillary = [MaybeUninit::uninit(); _];
        let mut rights = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(&mut text)];
        let received =
            rustix::net::recvmsg(io::stdin(), parts, &mut rights, RecvFlags::CMSG_CLOEXEC)?;
        let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = rights.drain().next() else {
            return Ok(());
        };
        let Some(mut report) = descriptors.next().map(PipeWriter::from) else { continue };
        if let Err(error) =
            start(&text[..received.bytes], &descriptors.collect::<Vec<_>>(), &mut report)
        {
            let _ = report.write_all(format!("\0\0\0\0{error}").as_bytes());
        }
    }
}

fn start(order: &[u8], descriptors: &[OwnedFd], report: &mut PipeWriter) -> io::Result<()> {
    let order: Order = serde_json::from_slice(order)?;
    // Moving a process into a cgroup afterwards would hold up every fork on the host for an RCU
    // grace period.
    let cgroup = order.cgroup.map(|it| it.of(descriptors)).transpose()?;
    let flags = u64::from((libc::CLONE_PARENT | libc::CLONE_NEWNS).cast_unsigned());
    // A `struct clone_args`, of which the flags are the first field and the cgroup is the last.
    let mut args = [0u64; 11];
    args[0] = flags | cgroup.map_or(0, |_| CLONE_INTO_CGROUP);
    args[10] = cgroup.map_or(0, |it| it.as_raw_fd().cast_unsigned().into());
    // SAFETY: the kernel only reads `args`. The child gets a copy of the memory, as after a fork,
    // and since there is no other thread, no lock in that copy is held.
    match unsafe { libc::syscall(libc::SYS_clone3, args.as_ptr(), size_of_val(&args)) } {
        ..0 => Err(io::Error::last_os_error()),
        0 => {
            let _ = report.write_all(&std::process::id().to_ne_bytes());
            let Err(error) = order.carry_out(descriptors);
            let _ = report.write_all(error.to_string().as_bytes());
            // SAFETY: it ends the process at once, and runs none of the spawner's exit handlers.
            unsafe { libc::_exit(127) }
        }
        _ => Ok(()),
    }
}
