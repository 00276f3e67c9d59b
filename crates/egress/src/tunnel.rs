//! Carries a connection whose content the gateway does not read.

use std::io;
use std::time::Duration;

use coppice_net::Route;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio_util::io::{ReaderStream, StreamReader};

use crate::dial::{Dialer, Protocol};
use crate::evidence::Evidence;
use crate::message::{Body, Io, Result, Stop, streamed};

/// A guest that is silent for this long may be waiting for its server to speak.
const SILENCE: Duration = Duration::from_millis(200);
const BUFFER: usize = 32 << 10;

pub(crate) struct Tunnel<'a> {
    pub(crate) dialer: &'a Dialer,
    pub(crate) route: &'a Route,
    pub(crate) host: String,
    /// The guest's TLS has been ended, so the server's has to be begun.
    pub(crate) has_tls: bool,
}

impl Tunnel<'_> {
    pub(crate) fn is_possible(&self) -> bool {
        !self.dialer.gateway.is_strict() || self.dialer.gateway.leaves_alone(&self.host)
    }

    fn evidence(&self) -> Evidence {
        Evidence::tunnel(&self.dialer.gateway, &self.host, self.route.asked.port())
    }

    async fn open(&self) -> Result<Io> {
        let asked = self.route.asked;
        if !self.is_possible() {
            return Err(Stop::refused("it is not HTTP, and its host is not in coppice.live"));
        }
        let otherwise = (!self.dialer.gateway.is_strict()).then_some(*asked.ip());
        self.dialer.locate(&self.host, asked.port(), otherwise).await?;
        let tls = self.has_tls.then_some(Protocol::Other);
        Ok(self.dialer.open(&self.host, asked.port(), tls).await?.0)
    }

    /// Returns when the server has spoken first, if it ever does. A server may take only one
    /// connection, so that is left in `opened` for a guest that speaks after all.
    pub(crate) async fn server_speaks(&self, opened: &mut Option<BufReader<Io>>) -> io::Result<()> {
        if self.is_possible() && !matches!(self.route.asked.port(), 80 | 443) {
            tokio::time::sleep(SILENCE).await;
            let asked = self.route.asked;
            // The guest may yet send a name that its policy allows.
            if self.route.find(&self.host, asked.port(), Some(*asked.ip())).await.is_ok() {
                let server = self.open().await.map_err(|stop| self.evidence().fail(&stop))?;
                return opened.insert(BufReader::new(server)).fill_buf().await.map(drop);
            }
        }
        std::future::pending().await
    }

    pub(crate) async fn carry(&self, guest: Io, server: Option<Io>) -> io::Result<()> {
        let evidence = self.evidence();
        let server = match server {
            Some(server) => server,
            None => match self.open().await {
                Ok(server) => server,
                Err(stop) => return Err(evidence.fail(&stop)),
            },
        };
        let (from_server, to_server) = split(server);
        relay(guest, evidence.count(from_server), to_server).await
    }
}

pub(crate) type Writer = tokio::io::WriteHalf<Io>;

pub(crate) fn split(server: Io) -> (Body, Writer) {
    let (reader, writer) = tokio::io::split(server);
    (streamed(ReaderStream::with_capacity(reader, BUFFER)), writer)
}

/// Copies both ways until both have ended.
pub(crate) async fn relay(guest: Io, from_server: Body, mut to_server: Writer) -> io::Result<()> {
    let (mut from_guest, mut to_guest) = tokio::io::split(guest);
    let mut from_server = StreamReader::new(http_body_util::BodyDataStream::new(from_server));
    let inwards = async {
        tokio::io::copy_buf(&mut from_server, &mut to_guest).await?;
        to_guest.shutdown().await
    };
    let outwards = async {
        match tokio::io::copy(&mut from_guest, &mut to_server).await {
            // Many clients close without telling TLS.
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
            _ => to_server.shutdown().await,
        }
    };
    tokio::try_join!(inwards, outwards).map(drop)
}
