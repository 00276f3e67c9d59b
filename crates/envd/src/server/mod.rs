//! The listeners and their connections.

mod control;
pub mod http;
pub mod link;
mod public;
pub mod rpc;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use coppice_protocol::control::{GATEWAY, PORT as CONTROL_PORT};
use coppice_protocol::envd::PORT;
use hyper::server::conn::http1;
use rustix::net::{SocketFlags, sockopt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::{AbortHandle, spawn_local};

use self::link::{Link, Socket};
use crate::boot::{Guest, network};
use crate::container::Container;
use crate::drives::Drives;
use crate::files::watch::Watchers;
use crate::identity::Identity;
use crate::journal::Journal;
use crate::openssl::Generators;
use crate::process::Commands;
use crate::trust::Trusted;
use crate::{Result, Step};

struct Daemon {
    guest: Guest,
    /// Absent until the first `Init`.
    identity: RefCell<Option<Rc<Identity>>>,
    commands: Rc<Commands>,
    container: Rc<Container>,
    addresses: network::Addresses,
    watchers: Watchers,
    journal: Rc<Journal>,
    drives: Drives,
    trusted: RefCell<Trusted>,
    /// As found before the latest capture for clones.
    generators: RefCell<Generators>,
    /// For programs in the guest, and for the node unless its connections arrive there too.
    public: Vec<TcpListener>,
    connections: RefCell<BTreeMap<u64, (Rc<Link>, AbortHandle)>>,
    accepted: Cell<u64>,
}

pub async fn serve(mut guest: Guest) -> Result<Infallible> {
    let mut public = vec![listen(PORT).step("listen for clients")?];
    let control = match network::start(|| Ok([listen(CONTROL_PORT)?, listen(PORT)?]))? {
        Some([control, from_node]) => {
            public.push(from_node);
            control
        }
        None => listen(CONTROL_PORT).step("listen for the node")?,
    };
    let journal = Journal::new();
    let commands =
        Commands::new(guest.cgroup.take(), journal.clone()).step("watch for ended processes")?;
    let daemon = Rc::new(Daemon {
        container: Container::new(commands.clone(), journal.clone()),
        commands,
        addresses: network::Addresses::default(),
        guest,
        identity: RefCell::default(),
        watchers: Watchers::default(),
        journal,
        drives: Drives::default(),
        trusted: RefCell::default(),
        generators: RefCell::default(),
        public,
        connections: RefCell::default(),
        accepted: Cell::default(),
    });
    loop {
        let (accepted, is_control) = tokio::select! {
            biased;
            accepted = control.accept() => (accepted, true),
            accepted = daemon.accept_client() => (accepted, false),
        };
        match accepted {
            Ok((stream, _)) if !is_control => daemon.adopt(Socket::new(stream), public::serve),
            Ok((stream, peer)) if peer.ip() == GATEWAY => {
                daemon.adopt(Socket::new(stream), control::serve);
            }
            Ok(_) => {}
            // Descriptors or memory ran out, and may come back.
            Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
        }
    }
}

fn listen(port: u16) -> io::Result<TcpListener> {
    let socket = TcpSocket::new_v4()?;
    // Accepted sockets inherit this.
    socket.set_nodelay(true)?;
    socket.bind(SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)))?;
    socket.listen(1024)
}

fn http1() -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder.auto_date_header(false).max_buf_size(128 << 10);
    builder
}

impl Daemon {
    async fn accept_client(&self) -> io::Result<(TcpStream, SocketAddr)> {
        poll_fn(|context| {
            // The node's listener is last, and comes first so that no program can starve it.
            let mut polls = self.public.iter().rev().map(|listener| listener.poll_accept(context));
            polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
        })
        .await
    }

    fn adopt<F>(self: &Rc<Self>, socket: Socket, serve: fn(Rc<Self>, Socket) -> F)
    where
        F: Future<Output = ()> + 'static,
    {
        let id = self.accepted.replace(self.accepted.get() + 1);
        let (daemon, link) = (self.clone(), socket.link());
        let task = spawn_local(async move {
            serve(daemon.clone(), socket).await;
            daemon.connections.borrow_mut().remove(&id);
        });
        self.connections.borrow_mut().insert(id, (link, task.abort_handle()));
    }

    /// Resets every connection but `kept`, those that wait to be accepted too.
    async fn drop_connections(&self, kept: &Rc<Link>) {
        let is_other = |_: &u64, (link, _): &mut (Rc<Link>, _)| !Rc::ptr_eq(link, kept);
        let others: Vec<_> = self.connections.borrow_mut().extract_if(.., is_other).collect();
        for (_, (link, task)) in &others {
            link.reset_on_close();
            task.abort();
        }
        // A socket closes when the runtime next comes to its task.
        while others.iter().any(|(_, (_, task))| !task.is_finished()) {
            tokio::task::yield_now().await;
        }
        for listener in &self.public {
            while let Ok(socket) = rustix::net::accept_with(listener, SocketFlags::CLOEXEC) {
                let _ = sockopt::set_socket_linger(socket, Some(Duration::ZERO));
            }
        }
    }
}
