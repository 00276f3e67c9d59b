//! The node's routes, as [`coppice_protocol::control`] describes them.

use std::cell::Cell;
use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::rc::Rc;
use std::time::Duration;

use coppice_protocol::control::{
    ADDRESSES_ROUTE, CARRY_ROUTE, CLOCK_ROUTE, DIAL_ROUTE, DIFF_ROUTE, EVENTS_ROUTE, INIT_ROUTE,
    Init, PAGE_OUT_ROUTE, PREPARE_CLONE_ROUTE, REST_ROUTE, SYNC_ROUTE, TRIM_ROUTE, TRUST_HEADER,
    TRUST_ROUTE, Trust, VOLUME_ROUTE,
};
use coppice_protocol::error_chain;
use futures_util::FutureExt;
use hyper::Method;
use hyper::header::{CONNECTION, HeaderValue, UPGRADE};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncWriteExt, copy_bidirectional_with_sizes};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::Daemon;
use super::http::{self, Failure, Request, Response};
use super::link::{Link, Socket};
use crate::files::{archive, blocking, volume};
use crate::identity::{Identity, refresh_kernel, set_clock};
use crate::openssl::Generators;
use crate::{Step, diff, reclaim, sync, warn};

const TUNNEL_BUFFER: usize = 32 << 10;
/// A process that is stuck in the kernel may keep others from its memory.
const EXPIRY_LIMIT: Duration = Duration::from_secs(5);

struct Connection {
    daemon: Rc<Daemon>,
    link: Rc<Link>,
    /// Where the connection leads once HTTP is done with it.
    dialed: Cell<Option<TcpStream>>,
}

pub(super) async fn serve(daemon: Rc<Daemon>, socket: Socket) {
    let connection = Rc::new(Connection { daemon, link: socket.link(), dialed: Cell::default() });
    let service = service_fn(|request| {
        let answer = connection.clone().route(request);
        answer.map(|result| Ok::<_, Infallible>(result.unwrap_or_else(Failure::response)))
    });
    let served = super::http1().serve_connection(TokioIo::new(socket), service);
    if let (Ok(parts), Some(mut inner)) =
        (served.without_shutdown().await, connection.dialed.take())
        && inner.write_all(&parts.read_buf).await.is_ok()
    {
        let mut outer = parts.io.into_inner();
        let copy =
            copy_bidirectional_with_sizes(&mut outer, &mut inner, TUNNEL_BUFFER, TUNNEL_BUFFER);
        if copy.await.is_err() {
            // A clean close would pass a broken response off as a whole one.
            connection.link.reset_on_close();
        }
    }
}

impl Connection {
    async fn route(self: Rc<Self>, request: Request) -> Result<Response, Failure> {
        let uri = request.uri().clone();
        if let Some(rest) = uri.path().strip_prefix(VOLUME_ROUTE)
            && let ["", index, kind] = rest.split('/').collect::<Vec<_>>()[..]
            && let Some(root) = index.parse().ok().and_then(|index| self.daemon.drives.path(index))
        {
            return Ok(volume::serve(root, kind, request).await);
        }
        let (head, body) = request.into_parts();
        let port = |path: &str| path.strip_prefix(DIAL_ROUTE)?.strip_prefix('/')?.parse().ok();
        match (head.method, head.uri.path(), port(head.uri.path())) {
            (Method::POST, INIT_ROUTE, _) => self.init(http::read_json(body).await?).await,
            (Method::GET, EVENTS_ROUTE, _) => {
                self.daemon.container.report();
                Ok(http::streamed(200, self.daemon.journal.follow()))
            }
            (Method::POST, ADDRESSES_ROUTE, _) => {
                done(self.set_addresses(http::read_json(body).await?))
            }
            (Method::POST, TRUST_ROUTE, _) => {
                let trust = http::read_json(body).await?;
                let identity = self.daemon.identity.borrow().clone();
                done(identity.map_or(Ok(()), |identity| self.set_trust(trust, &identity)))
            }
            (Method::POST, REST_ROUTE, _) if !self.daemon.container.may_rest() => {
                Ok(http::empty(409))
            }
            (Method::POST, SYNC_ROUTE | REST_ROUTE, _) => {
                let drives = (0..).map_while(|index| self.daemon.drives.path(index));
                done(sync::sync(drives.chain(["/".into()]).collect()).await)
            }
            (Method::POST, PREPARE_CLONE_ROUTE, _) => {
                self.daemon.generators.replace(blocking(Generators::find).await?);
                Ok(http::empty(204))
            }
            (Method::POST, DIFF_ROUTE, _) if self.daemon.guest.image.get().is_none() => {
                let port = diff::listen().map_err(|error| Failure::new(500, error.to_string()))?;
                Ok(http::json(200, &port))
            }
            (Method::POST, CARRY_ROUTE, _) => match archive::carry(body).await? {
                Ok(()) => Ok(http::empty(204)),
                Err(error) => Err(Failure::new(400, error.to_string())),
            },
            (Method::POST, TRIM_ROUTE, _) => done(reclaim::trim().await),
            (Method::POST, PAGE_OUT_ROUTE, _) => done(reclaim::page_out(&self.daemon.guest).await),
            (Method::POST, CLOCK_ROUTE, _) => done(set_clock(http::read_json(body).await?)),
            (Method::GET, _, Some(port)) => self.dial(port).await,
            (_, path, _) => Err(Failure::new(404, format!("no route {path}"))),
        }
    }

    async fn init(&self, mut init: Init) -> Result<Response, Failure> {
        if init.access_token.is_empty() {
            return Err(Failure::new(400, "the access token is empty"));
        }
        // First, so that a clone that fails here no longer honours its source's token.
        self.daemon.identity.take();
        self.daemon.drop_connections(&self.link).await;
        self.daemon.journal.clear();
        self.daemon.commands.building.set(init.building);
        let failed = |status| move |error| Failure::new(status, error_chain(&error));
        refresh_kernel(&init).map_err(failed(500))?;
        if init.stays_generic {
            self.daemon.identity.replace(Some(Rc::new(Identity::generic(init.access_token))));
            return Ok(http::streamed(200, self.daemon.journal.follow()));
        }
        let image = self.daemon.guest.enter_image().map_err(failed(500))?;
        let fills = init.container.is_some();
        self.daemon.drives.mount(&init.mounts, fills).await.map_err(failed(400))?;
        warn(self.set_addresses(Vec::new()).step("leave the private networks"));
        let main = (init.container.clone(), init.init.take());
        let trust = init.trust.take();
        let identity = Rc::new(Identity::take(init, &self.daemon.guest, image));
        warn(self.set_trust(trust, &identity).step("trust the egress gateway"));
        // After the kernel's generator has been reseeded, since theirs will draw from it.
        let generators = self.daemon.generators.borrow().clone();
        if !generators.is_empty() {
            let _ = timeout(EXPIRY_LIMIT, blocking(move || generators.expire())).await;
        }
        self.daemon.container.configure(main, &identity, &image.hidden_folder())?;
        self.daemon.identity.replace(Some(identity));
        let mut response = http::streamed(200, self.daemon.journal.follow());
        response.headers_mut().insert(TRUST_HEADER, HeaderValue::from_static("1"));
        Ok(response)
    }

    fn set_trust(&self, trust: Option<Trust>, identity: &Identity) -> io::Result<()> {
        let mut trusted = self.daemon.trusted.borrow_mut();
        let written = trusted.set(trust);
        identity.trust.replace(trusted.variables());
        written
    }

    fn set_addresses(&self, addresses: Vec<(Ipv4Addr, u8)>) -> io::Result<()> {
        if let Some(image) = self.daemon.guest.image.get() {
            image.names.set_address(addresses.first().map(|&(address, _)| address));
        }
        self.daemon.addresses.set(addresses)
    }

    async fn dial(&self, port: u16) -> Result<Response, Failure> {
        let stream = connect(port).await.map_err(|error| {
            Failure::new(502, format!("cannot connect to port {port}: {error}"))
        })?;
        self.dialed.set(Some(stream));
        let mut response = http::empty(101);
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("upgrade"));
        response.headers_mut().insert(UPGRADE, HeaderValue::from_static("tcp"));
        Ok(response)
    }
}

fn done(result: io::Result<()>) -> Result<Response, Failure> {
    let status =
        |error: &io::Error| if error.kind() == io::ErrorKind::ResourceBusy { 409 } else { 500 };
    result
        .map(|()| http::empty(204))
        .map_err(|error| Failure::new(status(&error), error.to_string()))
}

async fn connect(port: u16) -> io::Result<TcpStream> {
    let stream = match TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await {
        Ok(stream) => stream,
        Err(error) => TcpStream::connect((Ipv6Addr::LOCALHOST, port)).await.map_err(|_| error)?,
    };
    stream.set_nodelay(true)?;
    Ok(stream)
}
