//! The guest's end of TCP connections on the tap device.
//!
//! The link reorders nothing and every answer fits one segment, so each segment from the node gets
//! at most one in reply, and nothing is ever sent again.

use std::collections::HashMap;
use std::ffi::{c_int, c_ulong};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;

use crate::http::Request;

/// Where the headers begin, after virtio's. The node sends no IP options.
const ETHERNET: usize = 10;
const IP: usize = ETHERNET + 14;
const TCP: usize = IP + 20;
const FIN: u8 = 1;
const SYN: u8 = 2;
const RST: u8 = 4;
const ACK: u8 = 16;

unsafe extern "C" {
    fn ioctl(fd: c_int, request: c_ulong, ...) -> c_int;
}

pub fn open_tap() -> io::Result<File> {
    const TUNSETIFF: c_ulong = 0x4004_54ca;
    let tap = File::options().read(true).write(true).open("/dev/net/tun")?;
    // A `struct ifreq` with the name, and `IFF_TAP | IFF_NO_PI | IFF_VNET_HDR`.
    let mut request = [u64::from_le_bytes(*b"tap0\0\0\0\0"), 0, 0x5002, 0, 0];
    // SAFETY: this request reads and writes one `ifreq`, whose size `request` has.
    match unsafe { ioctl(tap.as_raw_fd(), TUNSETIFF, request.as_mut_ptr()) } {
        0 => Ok(tap),
        _ => Err(io::Error::last_os_error()),
    }
}

#[derive(Default)]
struct Connection {
    /// The sequence numbers of the next bytes to send and to receive.
    sent: u32,
    expected: u32,
    received: Vec<u8>,
}

pub fn serve(mut tap: File, answer: fn(&Request) -> Vec<u8>) -> io::Result<()> {
    let (mut connections, mut buffer) = (HashMap::<u32, Connection>::new(), [0; 2048]);
    loop {
        let len = tap.read(&mut buffer)?;
        let frame = &buffer[..len];
        if len < TCP + 20 || frame[IP] != 0x45 || frame[IP + 9] != 6 {
            continue;
        }
        let word =
            |at: usize| frame[at..at + 4].iter().fold(0, |all, &it| all << 8 | u32::from(it));
        let (ports, sequence, flags) = (word(TCP), word(TCP + 4), frame[TCP + 13]);
        let data = frame.get(TCP + usize::from(frame[TCP + 12] >> 4) * 4..).unwrap_or_default();
        if flags & RST != 0 {
            connections.remove(&ports);
            continue;
        }
        if flags & SYN != 0 {
            connections.insert(ports, Connection { expected: sequence, ..Connection::default() });
        }
        let (control, mut reply) = (flags & (SYN | FIN), Vec::new());
        let Some(connection) = connections.get_mut(&ports).filter(|it| it.expected == sequence)
        else {
            continue;
        };
        if control == 0 && data.is_empty() {
            continue;
        }
        let space = |data: &[u8]| u32::try_from(data.len()).unwrap_or(0) + u32::from(control != 0);
        connection.expected = sequence.wrapping_add(space(data));
        connection.received.extend(data);
        reply.extend(Request::take(&mut connection.received).iter().flat_map(answer));
        tap.write_all(&segment(frame, connection, control | ACK, &reply))?;
        connection.sent = connection.sent.wrapping_add(space(&reply));
    }
}

/// The frame that answers `to`.
fn segment(to: &[u8], connection: &Connection, flags: u8, data: &[u8]) -> Vec<u8> {
    let swapped = |at: usize, len: usize| [&to[at + len..at + 2 * len], &to[at..at + len]].concat();
    let length = |len: usize| u16::try_from(len).unwrap_or(0).to_be_bytes();
    let (addresses, numbers) = (swapped(IP + 12, 4), [connection.sent, connection.expected]);
    let rest = [0x50, flags, 0xff, 0xff, 0, 0, 0, 0];
    let mut tcp =
        [&swapped(TCP, 2), numbers.map(u32::to_be_bytes).as_flattened(), &rest, data].concat();
    let sum = checksum(&[&addresses[..], &[0, 6], &length(tcp.len()), &tcp].concat());
    tcp[16..18].copy_from_slice(&sum);
    let mut ip =
        [&[0x45, 0], &length(20 + tcp.len())[..], &[0, 0, 0x40, 0, 64, 6, 0, 0], &addresses]
            .concat();
    let sum = checksum(&ip);
    ip[10..12].copy_from_slice(&sum);
    [&[0; ETHERNET], &swapped(ETHERNET, 6)[..], &[8, 0], &ip, &tcp].concat()
}

fn checksum(bytes: &[u8]) -> [u8; 2] {
    let words =
        bytes.chunks(2).map(|pair| u16::from_be_bytes([pair[0], *pair.get(1).unwrap_or(&0)]));
    let add = |sum: u16, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    };
    (!words.fold(0, add)).to_be_bytes()
}
