//! One sandbox's network namespace.

use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use coppice_protocol::control::{GATEWAY, GATEWAY_MAC, GUEST, GUEST_MAC, PREFIX_LEN};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};
use tokio::net::{TcpSocket, TcpStream};

use crate::netlink::Netlink;
use crate::{Error, Step};

/// The name of the tap device in every namespace. Snapshots hold it.
pub const TAP: &str = "tap0";
/// The group that may attach to a tap device. It owns nothing else.
pub const TAP_GROUP: u32 = 2_000_000_000;
pub(crate) const UPLINK: &str = "uplink";
/// The MACs of the two ends of a link to the host. No two links meet, so all have the same ones.
pub(crate) const UPLINK_MAC: [u8; 6] = [0x02, 0xc0, 0x99, 0x1c, 0xe0, 0x04];
pub(crate) const HOST_MAC: [u8; 6] = [0x02, 0xc0, 0x99, 0x1c, 0xe0, 0x03];

/// Settings for [`Netlink::configure`].
pub(crate) const FORWARD: (u16, u32) = (1, 1);
/// Each forged ARP request would take an entry of the ARP table that the whole host shares. Either
/// of these two stops them, and a namespace may inherit a sysctl that overrides one.
const FILTER_REVERSE_PATH: (u16, u32) = (8, 1);
const ANSWER_ARP_ONLY_FROM_SUBNET: (u16, u32) = (19, 2);

#[derive(Debug)]
pub struct Namespace {
    fd: OwnedFd,
}

impl Namespace {
    /// Makes a namespace with a tap device and no way out. It blocks.
    pub fn isolated() -> Result<Self, Error> {
        Self::with(|| add_tap().step("make a tap device"))
    }

    /// Makes a namespace, and runs `furnish` in it.
    pub(crate) fn with(furnish: impl FnOnce() -> Result<(), Error>) -> Result<Self, Error> {
        let original = RestoreNamespace::current().step("open the node's network namespace")?;
        // SAFETY: only the network namespace is unshared, not the descriptor table.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }
            .step("make a network namespace")?;
        let namespace = Self { fd: current().step("open a new network namespace")? };
        // Guests get IPv4 only. The setting is absent from kernels without IPv6.
        let _ = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
        furnish()?;
        drop(original);
        Ok(namespace)
    }

    /// Takes over the namespace of a running VMM.
    pub fn from_fd(fd: OwnedFd) -> Self {
        Self { fd }
    }

    /// Routes the guest's traffic over [`UPLINK`].
    pub(crate) fn route_out(&self, own: Ipv4Addr, host: Ipv4Addr) -> io::Result<()> {
        let netlink = self.enter(Netlink::route)?;
        let index = netlink.index_of(UPLINK)?;
        netlink.configure(index, &[FORWARD])?;
        netlink.add_address(index, own, 31)?;
        netlink.set_up(index, None)?;
        netlink.add_neighbour(index, host, HOST_MAC)?;
        netlink.add_default_route(host)
    }

    /// A path by which other processes of the host can enter it, for as long as this lives.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.fd.as_raw_fd())
    }

    /// Its end of the link to the host, which the guest's traffic comes from.
    pub fn address(&self) -> io::Result<std::net::IpAddr> {
        let socket = self.enter(|| std::net::UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)))?;
        // This sends nothing. It only has the kernel choose a source for an address far away.
        socket.connect((Ipv4Addr::new(192, 0, 2, 1), 9))?;
        Ok(socket.local_addr()?.ip())
    }

    /// Runs `work` with the calling thread inside the namespace. Sockets that it makes stay there.
    pub fn enter<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let _original = RestoreNamespace::current()?;
        move_into_link_name_space(self.fd.as_fd(), Some(LinkNameSpaceType::Network))?;
        work()
    }

    /// The tap device, for a VMM that does not open it by name.
    pub fn open_tap(&self) -> io::Result<OwnedFd> {
        self.enter(open_tap).map(Into::into)
    }

    /// Connects to a port of the guest.
    pub async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        self.dial(SocketAddrV4::new(GUEST, port)).await
    }

    pub(crate) async fn dial(&self, to: SocketAddrV4) -> io::Result<TcpStream> {
        let stream = self.enter(TcpSocket::new_v4)?.connect(to.into()).await?;
        tune(&stream)?;
        Ok(stream)
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Sets the options of a connection with a guest. It closes by reset, because a socket that
/// lingered for a VM that has ended would keep the whole namespace alive.
pub(crate) fn tune(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    Ok(rustix::net::sockopt::set_socket_linger(stream, Some(std::time::Duration::ZERO))?)
}

fn current() -> io::Result<OwnedFd> {
    Ok(File::open("/proc/thread-self/ns/net")?.into())
}

/// Takes the thread back to the namespace that it was in.
struct RestoreNamespace(OwnedFd);

impl RestoreNamespace {
    fn current() -> io::Result<Self> {
        current().map(Self)
    }
}

impl Drop for RestoreNamespace {
    fn drop(&mut self) {
        if let Err(error) = move_into_link_name_space(self.0.as_fd(), None) {
            // The thread would go on to make other sandboxes' sockets in this one's namespace.
            tracing::error!(%error, "cannot leave a sandbox's network namespace");
            std::process::abort();
        }
    }
}

/// Attaches to the tap device of the thread's namespace, making it if need be.
fn open_tap() -> io::Result<File> {
    /// A `struct ifreq` that holds a name and flags.
    #[repr(C, align(8))]
    struct Request([u8; 16], libc::c_int, [u8; 20]);

    let tun = File::options().read(true).write(true).open("/dev/net/tun")?;
    let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR;
    let mut request = Request([0; 16], flags, [0; 20]);
    request.0[..TAP.len()].copy_from_slice(TAP.as_bytes());
    // SAFETY: TUNSETIFF reads and writes one `ifreq`, whose size and (on little-endian machines)
    // layout `request` has. The other two take their argument by value.
    let failed = unsafe {
        libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &raw mut request) < 0
            || libc::ioctl(tun.as_raw_fd(), libc::TUNSETPERSIST, 1usize) < 0
            || libc::ioctl(tun.as_raw_fd(), libc::TUNSETGROUP, TAP_GROUP as usize) < 0
    };
    if failed {
        return Err(io::Error::last_os_error());
    }
    Ok(tun)
}

fn add_tap() -> io::Result<()> {
    // A process forked meanwhile would share the descriptor until its exec, and so keep the device
    // busy. A thread with a descriptor table of its own cannot pass it on. Unlike `unshare`, this
    // does not copy the node's thousands of descriptors into that table.
    let make = || {
        // SAFETY: only this thread's new table loses descriptors, and it uses none of those.
        if unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_UNSHARE) }
            < 0
        {
            return Err(io::Error::last_os_error());
        }
        open_tap().map(drop)
    };
    let made = std::thread::Builder::new().spawn(make)?.join();
    made.map_err(|_| io::Error::other("its thread panicked"))??;
    let netlink = Netlink::route()?;
    let index = netlink.index_of(TAP)?;
    netlink.configure(index, &[FORWARD, FILTER_REVERSE_PATH, ANSWER_ARP_ONLY_FROM_SUBNET])?;
    netlink.set_up(index, Some(GATEWAY_MAC))?;
    netlink.add_address(index, GATEWAY, PREFIX_LEN)?;
    netlink.add_neighbour(index, GUEST, GUEST_MAC)
}
