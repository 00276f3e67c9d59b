//! Byte streams to a guest, and single requests over them.

use std::io;

use async_trait::async_trait;
use coppice_net::Namespace;
use coppice_protocol::control;
use hyper::body::Incoming;
use hyper::upgrade::Upgraded;
use hyper::{Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use super::Body;

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// The way to one guest's TCP ports.
#[async_trait]
pub trait Ports: Send + Sync {
    async fn connect(&self, port: u16) -> io::Result<Box<dyn Duplex>>;
}

#[async_trait]
impl Ports for Namespace {
    async fn connect(&self, port: u16) -> io::Result<Box<dyn Duplex>> {
        Ok(Box::new(Self::connect(self, port).await?))
    }
}

/// Sends one request, on a connection that ends when the answer is dropped.
pub(crate) async fn call(
    stream: Box<dyn Duplex>,
    request: Request<Body>,
) -> io::Result<Response<Incoming>> {
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.map_err(io::Error::other)?;
    tokio::spawn(connection.with_upgrades());
    sender.send_request(request).await.map_err(io::Error::other)
}

/// A byte stream to a port on the guest's loopback, which envd relays.
pub(super) async fn dial(ports: &dyn Ports, port: u16) -> io::Result<TokioIo<Upgraded>> {
    let request = Request::get(format!("{}/{port}", control::DIAL_ROUTE));
    let request = request.header(header::CONNECTION, "upgrade").header(header::UPGRADE, "tcp");
    let request = request.body(Body::default()).map_err(io::Error::other)?;
    let response = call(ports.connect(control::PORT).await?, request).await?;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    hyper::upgrade::on(response).await.map(TokioIo::new).map_err(io::Error::other)
}
