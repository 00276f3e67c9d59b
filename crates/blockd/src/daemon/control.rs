//! The worker's main loop and its connections to clients.

use std::{
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    os::{fd::OwnedFd, unix::net::UnixStream},
    process,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

use coppice_protocol::error_chain;
use parking_lot::{RwLock, RwLockWriteGuard};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use serde::{Serialize, de::IgnoredAny};

use super::{
    DaemonArgs, log,
    peer::{Keeper, Kept, Link},
    service::Service,
};
use crate::{
    Error, Result,
    error::Context,
    fuse, layout,
    protocol::{Envelope, Request, VERSION},
};

/// How long a new worker with nothing attached waits for its first client.
const FIRST_CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REQUEST: u64 = 1 << 20;

struct Worker {
    args: DaemonArgs,
    service: Service,
    keeper: Arc<Keeper>,
    /// Every request holds this shared, so that none is half done when the worker exits.
    gate: RwLock<()>,
    clients: AtomicUsize,
    /// Makes the main loop look again at what can expire.
    wake: OwnedFd,
}

pub fn serve(args: DaemonArgs, link: Link, kept: Kept) -> Result<()> {
    let kept = Arc::new(kept);
    let keeper = Keeper::watch(args.clone(), link, kept.clone()).cannot("watch the keeper")?;
    let evictor = keeper.clone();
    let files = Arc::new(fuse::Files::new(move |file| evictor.evict(file)));
    let worker = Arc::new(Worker {
        service: Service::recover(&args, files.clone())?,
        args,
        keeper,
        gate: RwLock::new(()),
        clients: AtomicUsize::new(0),
        wake: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .cannot("make an eventfd")?,
    });
    let bereft = worker.clone();
    fuse::serve(&kept.fuse, files, move || {
        let gate = bereft.gate.write();
        log(format_args!("the FUSE connection is closed; giving up all disks and views"));
        bereft.service.release_all();
        bereft.exit(gate)
    })
    .cannot("serve FUSE")?;
    worker.run(&kept).cannot("wait for clients")
}

impl Worker {
    fn run(self: &Arc<Self>, kept: &Kept) -> io::Result<()> {
        let cache = self.service.cache();
        let mut first_client_by = Some(Instant::now() + FIRST_CLIENT_TIMEOUT);
        loop {
            first_client_by = first_client_by.filter(|&deadline| Instant::now() < deadline);
            if first_client_by.is_none() && self.clients.load(SeqCst) == 0 {
                self.exit_if_unused();
            }
            let deadline = first_client_by.into_iter().chain(cache.expire()).min();
            let timeout = deadline.map(|at| at.saturating_duration_since(Instant::now()));
            let mut ready = [
                PollFd::new(&kept.listener, PollFlags::IN),
                PollFd::new(&self.wake, PollFlags::IN),
                PollFd::from_borrowed_fd(cache.deletions(), PollFlags::IN),
            ];
            let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
            rustix::io::retry_on_intr(|| poll(&mut ready, timeout.as_ref()))?;
            let [client, woken, deleted] = ready.map(|source| !source.revents().is_empty());
            if client {
                first_client_by = None;
                if let Err(error) =
                    kept.listener.accept().and_then(|(to, _)| self.spawn_handler(to))
                {
                    log(format_args!("cannot accept a client: {error}"));
                    thread::sleep(Duration::from_millis(100));
                }
            }
            if woken {
                rustix::io::read(&self.wake, &mut [0; 8])?;
            }
            if deleted {
                cache.drop_deleted();
            }
        }
    }

    fn spawn_handler(self: &Arc<Self>, stream: UnixStream) -> io::Result<()> {
        let worker = self.clone();
        self.clients.fetch_add(1, SeqCst);
        let spawned = thread::Builder::new().name("client".into()).spawn(move || {
            // However a client goes away, it asks again for what it still wants.
            let _ = worker.serve_client(&stream);
            worker.clients.fetch_sub(1, SeqCst);
            worker.wake();
        });
        spawned.map(drop).inspect_err(|_| _ = self.clients.fetch_sub(1, SeqCst))
    }

    fn serve_client(&self, mut stream: &UnixStream) -> io::Result<()> {
        let mut reader = BufReader::new(stream);
        loop {
            let mut line = String::new();
            reader.by_ref().take(MAX_REQUEST).read_line(&mut line)?;
            if !line.ends_with('\n') {
                return Ok(());
            }
            let request = parse(&line);
            let leaves_idle_entries = matches!(
                request,
                Ok(Request::Seal { .. } | Request::Restack { .. } | Request::Release { .. })
            );
            let mut reply = match request {
                Ok(request) => self.answer(request),
                Err(error) => encode::<()>(Err(error)),
            }?;
            reply.push(b'\n');
            stream.write_all(&reply)?;
            if leaves_idle_entries {
                self.wake();
            }
        }
    }

    fn answer(&self, request: Request) -> io::Result<Vec<u8>> {
        match request {
            Request::Shutdown => self.exit_if_unused(),
            // Wait for the requests in flight, so that a new server lists what the previous one
            // asked for just before it died.
            Request::List => drop(self.gate.write()),
            _ => {}
        }
        let (_gate, service) = (self.gate.read(), &self.service);
        match request {
            Request::Hello { layers } => encode(service.check_folder(&layers)),
            Request::Attach { key, name, layers, backend, rate } => {
                encode(service.attach(key, name, layers, backend, rate))
            }
            Request::View { key, name, layers } => encode(service.view(key, name, layers)),
            Request::List => encode(Ok(service.list())),
            Request::Seal { key } => encode(service.seal(key)),
            Request::Restack { key, from, to } => encode(service.restack(key, &from, to)),
            Request::WriteErrors { key } => encode(service.write_errors(key)),
            Request::Health { key } => encode(Ok(service.health(key))),
            Request::Uncache { key } => encode(service.uncache(key)),
            Request::Touched => encode(Ok(service.touched())),
            Request::Usage { kept_for_pauses } => encode(Ok(service.usage(kept_for_pauses))),
            Request::Favour { key } => encode(service.volume(key).map(|it| it.share.favour())),
            Request::StopWaiting { key } => encode(service.volume(key).map(|it| it.stop_waiting())),
            Request::Release { key } => encode(service.release(key)),
            Request::Shutdown => encode(Ok(())),
        }
    }

    fn wake(&self) {
        // It fails only when the count is so high that a wake-up is pending anyway.
        let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }

    fn exit_if_unused(&self) {
        let gate = self.gate.write();
        if self.service.is_empty() {
            self.exit(gate);
        }
    }

    fn exit(&self, _gate: RwLockWriteGuard<'_, ()>) -> ! {
        // The next launcher removes a socket that is left.
        let _ = fs::remove_file(self.args.dir.join(layout::SOCKET));
        self.keeper.quit();
        fuse::unmount(&self.args.dir.join(layout::MOUNT));
        process::exit(0)
    }
}

fn parse(line: &str) -> Result<Request> {
    let action = "understand a request to the block daemon";
    let version = serde_json::from_str::<Envelope<IgnoredAny>>(line).cannot(action)?.version;
    if version != VERSION {
        return Err(Error::Refused(format!(
            "the running block daemon speaks version {VERSION}, not {version}: \
             drain the node with the release that started it"
        )));
    }
    Ok(serde_json::from_str::<Envelope<Request>>(line).cannot(action)?.request)
}

fn encode<T: Serialize>(result: Result<T>) -> io::Result<Vec<u8>> {
    Ok(serde_json::to_vec(&result.map_err(|error| error_chain(&error)))?)
}
