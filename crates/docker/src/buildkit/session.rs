//! A BuildKit session: a connection on which the client is the server, and gives its files and secrets.

use std::fs::File;
use std::io::{BufWriter, Write};

use futures_util::stream;
use hyper::client::conn::http2::SendRequest;
use hyper::http::uri::PathAndQuery;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioExecutor;
use tar::{EntryType, Header};
use tokio::sync::mpsc;
use tonic::body::Body;
use tonic::client::{Grpc, GrpcService};
use tonic::metadata::MetadataKey;
use tonic::{Code, Status, Streaming};
use tonic_prost::ProstCodec;

use super::messages::{Data, Packet, Stat, Text};
use crate::error::{Error, Result};

#[derive(Clone)]
pub(super) struct Session(SendRequest<Body>);

fn failed(why: impl std::fmt::Display) -> Error {
    Error::invalid(format!("cannot get the build's files from the client: {why}"))
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        failed(status.message())
    }
}

impl Session {
    /// The future serves the connection to its end.
    pub(super) async fn open(
        stream: Upgraded,
    ) -> hyper::Result<(Self, impl Future<Output = hyper::Result<()>>)> {
        let (sender, connection) =
            hyper::client::conn::http2::handshake(TokioExecutor::new(), stream).await?;
        Ok((Self(sender), connection))
    }

    fn grpc(
        &self,
    ) -> Grpc<
        impl GrpcService<Body, ResponseBody = hyper::body::Incoming, Error = hyper::Error, Future: Send>
        + use<>,
    > {
        let mut sender = self.0.clone();
        let service = tower::service_fn(move |request| sender.send_request(request));
        Grpc::with_origin(service, hyper::Uri::from_static("http://session"))
    }

    /// Nothing if the client was not given it.
    pub(super) async fn secret(&self, id: String) -> Result<Option<Vec<u8>>> {
        let path = PathAndQuery::from_static("/moby.buildkit.secrets.v1.Secrets/GetSecret");
        let request = tonic::Request::new(Text { text: id });
        match self.grpc().unary(request, path, ProstCodec::<Text, Data>::default()).await {
            Err(status) if matches!(status.code(), Code::NotFound | Code::Unimplemented) => {
                Ok(None)
            }
            answer => Ok(Some(answer?.into_inner().data)),
        }
    }

    /// What the client has read from its standard input.
    pub(super) async fn upload(&self, name: &str) -> Result<File> {
        let path = PathAndQuery::from_static("/moby.upload.v1.Upload/Pull");
        let mut request = tonic::Request::new(stream::empty());
        request.metadata_mut().insert("urlpath", name.parse().map_err(failed)?);
        let codec = ProstCodec::<Data, Data>::default();
        let mut pieces = self.grpc().streaming(request, path, codec).await?.into_inner();
        let mut file = tempfile::tempfile()?;
        while let Some(Data { data }) = pieces.message().await? {
            file.write_all(&data)?;
        }
        Ok(file)
    }

    /// One of the client's folders as a tar. `filter` is `followpaths` for only these paths, or
    /// `exclude-patterns` for all but these.
    pub(super) async fn folder(
        &self,
        name: &str,
        filter: &'static str,
        values: &[String],
    ) -> Result<File> {
        let (requests, mut receiver) = mpsc::unbounded_channel();
        let mut request =
            tonic::Request::new(stream::poll_fn(move |context| receiver.poll_recv(context)));
        for (key, value) in values.iter().map(|it| (filter, &**it)).chain([("dir-name", name)]) {
            let value: String = form_urlencoded::byte_serialize(value.as_bytes()).collect();
            request.metadata_mut().append(key, value.parse().map_err(failed)?);
            let flag =
                MetadataKey::from_bytes(format!("{key}-encoded").as_bytes()).map_err(failed)?;
            request.metadata_mut().insert(flag, 1.into());
        }
        let path = PathAndQuery::from_static("/moby.filesync.v1.FileSync/DiffCopy");
        let mut packets = self
            .grpc()
            .streaming(request, path, ProstCodec::<Packet, Packet>::default())
            .await?
            .into_inner();
        let mut listing = Vec::new();
        while let Some(stat) = next(&mut packets).await?.stat {
            listing.push(stat);
        }
        let mut tar = tar::Builder::new(BufWriter::new(tempfile::tempfile()?));
        for (stat, id) in listing.iter().zip(0..) {
            let Some(mut header) = header_of(stat) else { continue };
            match header.entry_type() {
                EntryType::Regular => {
                    let (expected, mut size) = (usize::try_from(stat.size).map_err(failed)?, 0);
                    header.set_size(expected as u64);
                    tar.append_data(&mut header, &stat.path, std::io::empty())?;
                    let _ =
                        requests.send(Packet { kind: Packet::REQUEST, id, ..Packet::default() });
                    while let data @ [_, ..] = &next(&mut packets).await?.data[..] {
                        tar.get_mut().write_all(data)?;
                        size += data.len();
                    }
                    // The client sends a file that it cannot open as an empty one.
                    if size != expected {
                        let path = &stat.path;
                        return Err(failed(format_args!("{path} cannot be read, or has changed")));
                    }
                    tar.get_mut().write_all(&[0; 512][..size.next_multiple_of(512) - size])?;
                }
                EntryType::Directory => {
                    tar.append_data(&mut header, &stat.path, std::io::empty())?
                }
                _ => tar.append_link(&mut header, &stat.path, &stat.target)?,
            }
        }
        let _ = requests.send(Packet { kind: Packet::END, ..Packet::default() });
        next(&mut packets).await?;
        tar.into_inner()?.into_inner().map_err(failed)
    }
}

async fn next(packets: &mut Streaming<Packet>) -> Result<Packet> {
    match packets.message().await?.ok_or_else(|| failed("it ended early"))? {
        packet if packet.kind == Packet::ERROR => {
            Err(failed(String::from_utf8_lossy(&packet.data)))
        }
        packet => Ok(packet),
    }
}

/// Nothing for a socket, a pipe or a device.
fn header_of(Stat { mode, modified, target, .. }: &Stat) -> Option<Header> {
    let mut header = Header::new_gnu();
    header.set_entry_type(match mode {
        _ if mode & 1 << 31 != 0 => EntryType::Directory,
        _ if mode & 1 << 27 != 0 => EntryType::Symlink,
        _ if mode & 0b111 << 24 != 0 => return None,
        _ if target.is_empty() => EntryType::Regular,
        _ => EntryType::Link,
    });
    header.set_mode(mode >> 12 & 0o6000 | mode >> 11 & 0o1000 | mode & 0o777);
    header.set_mtime((modified / 1_000_000_000).try_into().unwrap_or(0));
    header.set_size(0);
    Some(header)
}
