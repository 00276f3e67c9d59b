//! The threads that answer FUSE requests. They keep no state about open files, so any worker can
//! answer any request.

use std::{
    cell::Cell,
    fs::File,
    io::{self, Read},
    os::fd::AsRawFd,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use rustix::{fs::OFlags, io::Errno, ioctl};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{BUFFER, Content, Files, abi, buffer::Buffer, open_device, send};
use crate::{
    daemon::{log, volume::Volume},
    protocol::Key,
};

/// Names and attributes never change, so the kernel may cache them for a year.
const CACHE_SECONDS: u64 = 365 * 24 * 3600;
/// What comes before the data of a write. That of a read is put in the same place.
const HEADERS: usize = size_of::<abi::InHeader>() + size_of::<abi::Transfer>();

struct Server {
    device: File,
    files: Arc<Files>,
    on_close: Box<dyn Fn() + Send + Sync>,
    /// Threads that wait for a request. Another is started when none is left.
    waiting: AtomicUsize,
    /// Threads that may yet be started.
    spare: AtomicUsize,
}

/// Serves the connection on other threads. `on_close` is called when the kernel ends it.
pub fn serve(
    connection: &File,
    files: Arc<Files>,
    on_close: impl Fn() + Send + Sync + 'static,
) -> io::Result<()> {
    // Linux 6.9 and later hand out again what a dead worker left unanswered. Before that, the best
    // there is is a descriptor of the worker's own, whose closing fails those requests.
    let device = match send(connection, 0, abi::NOTIFY_RESEND, &[]) {
        Ok(()) => connection.try_clone()?,
        Err(_) => private_descriptor(connection)?,
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let server = Arc::new(Server {
        device,
        files,
        on_close: Box::new(on_close),
        waiting: AtomicUsize::new(0),
        spare: AtomicUsize::new((2 * cores).clamp(4, 64)),
    });
    server.add_thread()?;
    server.add_thread()
}

fn private_descriptor(connection: &File) -> io::Result<File> {
    let device = open_device()?;
    let original = connection.as_raw_fd().cast_unsigned();
    // SAFETY: this ioctl reads one u32, the descriptor whose connection is to be shared.
    unsafe { ioctl::ioctl(&device, ioctl::Setter::<{ abi::IOCTL_CLONE }, u32>::new(original))? };
    Ok(device)
}

impl Server {
    fn add_thread(self: &Arc<Self>) -> io::Result<()> {
        let (server, buffer) = (self.clone(), Buffer::new(HEADERS, BUFFER - HEADERS)?);
        self.waiting.fetch_add(1, SeqCst);
        let spawned = thread::Builder::new().name("fuse".into()).spawn(move || server.work(buffer));
        spawned.map(drop).inspect_err(|_| _ = self.waiting.fetch_sub(1, SeqCst))
    }

    fn work(self: Arc<Self>, mut buffer: Buffer) {
        // Every page must be present. The kernel cannot fault one in for a process that is being
        // killed, and would fail the request instead of keeping it for a resend.
        buffer.fill(1);
        loop {
            let len = match (&self.device).read(&mut buffer) {
                Ok(len) => len,
                Err(error) => match Errno::from_io_error(&error) {
                    Some(Errno::INTR | Errno::AGAIN | Errno::NOENT) => continue,
                    _ => return (self.on_close)(),
                },
            };
            if self.waiting.fetch_sub(1, SeqCst) == 1
                && self.spare.fetch_update(SeqCst, SeqCst, |spare| spare.checked_sub(1)).is_ok()
                && let Err(error) = self.add_thread()
            {
                log(format_args!("cannot start another FUSE thread: {error}"));
            }
            // A thread that has to wait for a fetch or for space hands its place to a new one, so
            // that however many wait, other guests go on.
            let is_replaced = Cell::new(false);
            let on_wait = || is_replaced.set(is_replaced.get() || self.add_thread().is_ok());
            if let Ok((header, _)) = abi::InHeader::read_from_prefix(&buffer[..len])
                && let Err(errno) = self.answer(&header, &mut buffer, len, &on_wait)
            {
                self.reply(header.unique, Err(errno));
            }
            if is_replaced.get() {
                return;
            }
            self.waiting.fetch_add(1, SeqCst);
        }
    }

    /// Replies, unless it returns an error. The request is the first `len` bytes of `buffer`.
    fn answer(
        self: &Arc<Self>,
        header: &abi::InHeader,
        buffer: &mut [u8],
        len: usize,
        on_wait: &dyn Fn(),
    ) -> Result<(), Errno> {
        let body = &buffer[size_of::<abi::InHeader>()..len];
        let file = || self.files.get(Key(header.node)).ok_or(Errno::IO);
        let unique = header.unique;
        match header.opcode {
            abi::READ => {
                let ((request, _), file) = (parse::<abi::Transfer>(body)?, file()?);
                let left = usize::try_from(file.size().saturating_sub(request.offset));
                let len = left.unwrap_or(usize::MAX).min(request.size as usize);
                let data = buffer[HEADERS..].get_mut(..len).ok_or(Errno::INVAL)?;
                match &file {
                    _ if data.is_empty() => {}
                    Content::Disk(volume) => volume.read(data, request.offset, on_wait)?,
                    Content::View(view) => view.read(data, request.offset, on_wait)?,
                }
                match &file {
                    Content::Disk(volume) => self.reply_paced(unique, volume, len, data),
                    Content::View(..) => self.reply(unique, Ok(data)),
                }
            }
            abi::WRITE => {
                let (request, data) = parse::<abi::Transfer>(body)?;
                let Content::Disk(volume) = file()? else { return Err(Errno::ROFS) };
                if request.offset.saturating_add(data.len() as u64) > volume.writable.size() {
                    return Err(Errno::FBIG);
                }
                volume.write(data, request.offset, on_wait)?;
                self.reply_paced(unique, &volume, data.len(), [request.size, 0].as_bytes());
            }
            abi::FALLOCATE => {
                let (request, _) = parse::<abi::FallocateIn>(body)?;
                let Content::Disk(volume) = file()? else { return Err(Errno::ROFS) };
                if request.mode != libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE {
                    return Err(Errno::OPNOTSUPP);
                }
                let offset = request.offset.min(volume.writable.size());
                volume.discard(
                    offset,
                    request.len.min(volume.writable.size() - offset),
                    on_wait,
                )?;
                self.reply_paced(unique, &volume, 0, &[]);
            }
            abi::LOOKUP => {
                let key = body.strip_suffix(&[0]).and_then(Key::parse).ok_or(Errno::NOENT)?;
                let entry = abi::EntryOut {
                    node: key.0,
                    entry_seconds: CACHE_SECONDS,
                    attr_seconds: CACHE_SECONDS,
                    attr: self.attributes(key.0)?,
                    ..Default::default()
                };
                self.reply_with(unique, &entry);
            }
            // QEMU tells a guest a disk's size only by setting it, to what it is.
            abi::SETATTR if body.get(16..24) != Some(&file()?.size().to_ne_bytes()) => {
                return Err(Errno::PERM);
            }
            abi::GETATTR | abi::SETATTR => {
                let attr = self.attributes(header.node)?;
                self.reply_with(
                    unique,
                    &abi::AttrOut { seconds: CACHE_SECONDS, unused: [0; 2], attr },
                );
            }
            abi::OPEN => {
                let access = OFlags::from_bits_retain(parse(body)?.0) & OFlags::ACCMODE;
                let caching = match file().map_err(|_| Errno::NOENT)? {
                    // The layers are in the page cache already, and the guest has its own.
                    Content::Disk(_) => abi::OPEN_DIRECT_IO,
                    Content::View(..) if access == OFlags::RDONLY => abi::OPEN_KEEP_CACHE,
                    Content::View(..) => return Err(Errno::ROFS),
                };
                let flags = caching | abi::OPEN_NO_FLUSH;
                self.reply_with(unique, &abi::OpenOut { flags, ..Default::default() });
            }
            abi::STATFS => {
                let status =
                    abi::StatfsOut { block_size: 4096, name_len: 255, ..Default::default() };
                self.reply_with(unique, &status);
            }
            abi::OPENDIR => self.reply_with(unique, &abi::OpenOut::default()),
            // The folder lists as empty, so that nothing that walks the data folder reads guests.
            abi::READDIR | abi::RELEASE | abi::RELEASEDIR | abi::DESTROY => {
                self.reply_with(unique, &());
            }
            abi::FORGET | abi::BATCH_FORGET => {}
            // The kernel remembers this answer, and stops asking for attributes and syncs. It then
            // reports each sync as done, which is all that a writable layer needs.
            _ => return Err(Errno::NOSYS),
        }
        Ok(())
    }

    /// A disk that is over its rate waits on a thread of its own, and holds up no other.
    fn reply_paced(self: &Arc<Self>, unique: u64, volume: &Volume, moved: usize, body: &[u8]) {
        let later = volume.pacer.delay(moved).and_then(|delay| {
            let (server, body) = (self.clone(), body.to_vec());
            let reply = move || {
                thread::sleep(delay);
                server.reply(unique, Ok(&body));
            };
            thread::Builder::new().name("paced".into()).spawn(reply).ok()
        });
        if later.is_none() {
            self.reply(unique, Ok(body));
        }
    }

    fn attributes(&self, node: u64) -> Result<abi::Attr, Errno> {
        let (mode, size) = match self.files.get(Key(node)) {
            Some(file @ Content::Disk(_)) => (libc::S_IFREG | 0o666, file.size()),
            Some(file @ Content::View(..)) => (libc::S_IFREG | 0o444, file.size()),
            None if node == abi::ROOT => (libc::S_IFDIR | 0o555, 0),
            None => return Err(Errno::NOENT),
        };
        let sectors = size / 512;
        Ok(abi::Attr { inode: node, size, sectors, mode, links: 1, ..Default::default() })
    }

    fn reply_with(&self, unique: u64, value: &(impl IntoBytes + Immutable)) {
        self.reply(unique, Ok(value.as_bytes()));
    }

    fn reply(&self, unique: u64, result: Result<&[u8], Errno>) {
        // It fails if the request was withdrawn or the connection is closed. Nobody waits then.
        let _ = match result {
            Ok(body) => send(&self.device, unique, 0, body),
            Err(errno) => send(&self.device, unique, -errno.raw_os_error(), &[]),
        };
    }
}

fn parse<T: FromBytes>(body: &[u8]) -> Result<(T, &[u8]), Errno> {
    T::read_from_prefix(body).map_err(|_| Errno::INVAL)
}
