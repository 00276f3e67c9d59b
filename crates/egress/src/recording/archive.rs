//! A recording as one file, for another node or for safe keeping.
//!
//! It is a tar with `bodies/SHA256` for each body, `requests/KEY.json` for each request after its
//! bodies, and last `recording.json`, by which a whole file is told from one that was cut short.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, Read, Write};
use std::sync::Arc;

use bytes::Bytes;
use coppice_layers::LayerDir;
use coppice_model::traffic::check_name;
use coppice_model::{Context, Error, Result};
use coppice_protocol::egress::Recording;
use coppice_supervise::unblock;
use futures_util::{Stream, TryStreamExt, stream};
use http_body_util::BodyDataStream;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::sync::mpsc;

use super::entry::Entry;
use super::{Recordings, check_complete};
use crate::content::Content;
use crate::service::Gateways;

const FORMAT: u32 = 1;
const MAX_JSON: u64 = 16 << 20;
const PAGE: u32 = 64;
const BLOCK: u64 = 512;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Summary {
    format: u32,
    as_of: Option<Timestamp>,
    requests: u64,
}

type Sink = mpsc::Sender<io::Result<Bytes>>;

async fn send(sink: &Sink, bytes: impl Into<Bytes>) -> io::Result<()> {
    sink.send(Ok(bytes.into())).await.map_err(|_| io::ErrorKind::BrokenPipe.into())
}

async fn send_file(
    sink: &Sink,
    path: &str,
    len: u64,
    body: crate::message::Body,
) -> io::Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_path(path)?;
    header.set_size(len);
    header.set_mode(0o644);
    header.set_cksum();
    send(sink, header.as_bytes().to_vec()).await?;
    let mut chunks = BodyDataStream::new(body);
    while let Some(chunk) = chunks.try_next().await? {
        send(sink, chunk).await?;
    }
    send(sink, (len..len.next_multiple_of(BLOCK)).map(|_| 0).collect::<Vec<u8>>()).await
}

async fn send_json(sink: &Sink, path: &str, value: &impl Serialize) -> io::Result<()> {
    let json = serde_json::to_vec(value)?;
    send_file(sink, path, json.len() as u64, crate::message::whole(json)).await
}

/// One file of an archive.
pub struct Member(Kind);

enum Kind {
    Body(Content, File),
    Request(Entry),
    Summary(Summary),
}

/// Reads an archive, and checks each member by itself. It blocks.
pub fn read_archive(
    archive: impl Read,
    dir: &LayerDir,
    mut found: impl FnMut(Member) -> io::Result<()>,
) -> io::Result<()> {
    let invalid = |why: String| io::Error::new(io::ErrorKind::InvalidData, why);
    let mut archive = tar::Archive::new(archive);
    // Raw, since the library would hold a long name of any length in memory.
    for entry in archive.entries()?.raw(true) {
        let mut entry = entry.map_err(|error| match error.kind() {
            io::ErrorKind::Other => {
                invalid("it is cut short, or no plain tar: unpack it if it is compressed".into())
            }
            _ => error,
        })?;
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let member = match path.split_once('/') {
            Some(("bodies", name)) => {
                let (mut file, mut hasher) = (tempfile::tempfile_in(dir.path())?, Sha256::new());
                let (mut reader, mut bytes) =
                    (io::BufReader::with_capacity(1 << 20, &mut entry), 0);
                while let chunk @ [_, ..] = reader.fill_buf()? {
                    let len = chunk.len();
                    hasher.update(chunk);
                    dir.ensure_room(len as u64).and_then(|()| file.write_all(chunk))?;
                    reader.consume(len);
                    bytes += len as u64;
                }
                let content = Content { sha256: hasher.finalize().into(), bytes };
                if hex::encode(content.sha256) != name {
                    return Err(invalid(format!("{path:.100} is damaged or cut short")));
                }
                Kind::Body(content, file)
            }
            Some(("requests", _)) => {
                let entry: Entry =
                    serde_json::from_reader(io::BufReader::new(entry.take(MAX_JSON)))?;
                let is_key =
                    entry.key.len() == 32 && entry.key.bytes().all(|it| it.is_ascii_hexdigit());
                if !is_key || entry.answers.iter().any(|answer| answer.stored.head().is_none()) {
                    return Err(invalid(format!("{path:.100} is no request with its answers")));
                }
                Kind::Request(entry)
            }
            None if path == "recording.json" => {
                Kind::Summary(serde_json::from_reader(entry.take(MAX_JSON))?)
            }
            _ => return Err(invalid(format!("it has the file `{:.100}`", path.escape_debug()))),
        };
        found(Member(member))?;
    }
    Ok(())
}

impl Gateways {
    pub async fn export(
        self: Arc<Self>,
        owner: String,
        name: String,
    ) -> Result<impl Stream<Item = io::Result<Bytes>>> {
        let head = self.recordings.info(&owner, &name).await?;
        check_complete(&head)?;
        let (sink, mut chunks) = mpsc::channel(4);
        tokio::spawn(async move {
            if let Err(error) = self.write_archive(&owner, &head, &sink).await {
                let _ = sink.send(Err(error)).await;
            }
        });
        Ok(stream::poll_fn(move |cx| chunks.poll_recv(cx)))
    }

    /// Either all of it is there afterwards, or nothing. `archive` is read on a thread that may block.
    pub async fn import(
        self: &Arc<Self>,
        owner: String,
        name: String,
        archive: Box<dyn Read + Send>,
    ) -> Result<Recording> {
        check_name(&name)?;
        let import = |this: Arc<Self>| async move {
            let recordings = &this.recordings;
            let _alone = recordings.lock(&owner, &name).await?;
            match recordings.head(&owner, &name).await? {
                Some(known) if known.complete => {
                    return Err(Error::Conflict(format!("there is a recording `{name}` already")));
                }
                _ => recordings.discard(&owner, &name).await?,
            }
            let head = recordings.begin(&owner, &name, None, false).await?;
            match this
                .store
                .tasks
                .until_closing(recordings.take_archive(&owner, head, archive))
                .await
            {
                Ok(head) => Ok(head),
                Err(error) => recordings.discard(&owner, &name).await.and(Err(error)),
            }
        };
        self.store.tasks.detached(self, import).await
    }

    async fn write_archive(&self, owner: &str, head: &Recording, sink: &Sink) -> io::Result<()> {
        let (store, mut sent, mut after, mut requests) =
            (&self.store, HashSet::new(), String::new(), 0);
        loop {
            let reading = store.reading.read().await;
            let page =
                store.catalog.recorded_after::<Entry>((owner, &head.name), (&after, PAGE)).await;
            let page = page.map_err(io::Error::other)?;
            let _pins = store.pin(&page.iter().flat_map(Entry::layers).collect::<Vec<_>>());
            drop(reading);
            let Some(last) = page.last() else { break };
            after.clone_from(&last.key);
            for entry in &page {
                for body in
                    entry.answers.iter().map(|answer| answer.stored.body).collect::<Vec<_>>()
                {
                    if sent.insert(body) {
                        let path = format!("bodies/{}", hex::encode(body.sha256));
                        send_file(sink, &path, body.bytes, body.read(self, 0..body.bytes).await?)
                            .await?;
                    }
                }
                send_json(sink, &format!("requests/{}.json", entry.key), entry).await?;
                requests += 1;
            }
        }
        let now = self.recordings.head(owner, &head.name).await.map_err(io::Error::other)?;
        if now.is_none_or(|now| now.created_at != head.created_at) {
            return Err(io::Error::other("the recording was deleted meanwhile"));
        }
        send_json(sink, "recording.json", &Summary { format: FORMAT, as_of: head.as_of, requests })
            .await?;
        send(sink, &[0; 1024][..]).await
    }
}

impl Recordings {
    async fn take_archive(
        &self,
        owner: &str,
        mut head: Recording,
        archive: Box<dyn Read + Send>,
    ) -> Result<Recording> {
        let bad = |why: &dyn std::fmt::Display| {
            Error::Invalid(format!("that is not a whole exported recording: {why}"))
        };
        let (store, (sender, mut members)) = (&self.store, mpsc::channel(2));
        let dir = store.dir.clone();
        let pass = move |member| {
            sender.blocking_send(member).map_err(|_| io::ErrorKind::BrokenPipe.into())
        };
        let reader = tokio::spawn(unblock(move || read_archive(archive, &dir, pass)));
        let (mut bodies, mut pins, mut summary) = (HashSet::new(), Vec::new(), None);
        while let Some(Member(member)) = members.recv().await {
            match member {
                Kind::Body(content, file) => {
                    pins.push(content.put(store, file.into()).await?);
                    bodies.insert(content);
                }
                // An entry must not name a layer that another key stored, and this one does not have.
                Kind::Request(entry)
                    if entry.answers.iter().any(|it| !bodies.contains(&it.stored.body)) =>
                {
                    return Err(bad(&format!("it lacks a body of {:.200}", entry.url)));
                }
                Kind::Request(entry) => {
                    let (catalog, layers) = (&store.catalog, entry.layers());
                    head.requests += u64::from(
                        catalog
                            .swap_recorded((owner, &head.name), &entry.key, &layers, (None, &entry))
                            .await?,
                    );
                }
                Kind::Summary(found) => summary = Some(found),
            }
        }
        match reader.await.step("read the archive")?.flatten() {
            Err(error) if error.kind() == io::ErrorKind::StorageFull => {
                return Err(Error::DiskFull(error.to_string()));
            }
            read => read.map_err(|error| {
                bad(&format!("{:.200}", error.to_string().escape_debug().to_string()))
            })?,
        }
        match summary {
            Some(Summary { format: FORMAT, as_of, requests }) if requests == head.requests => {
                let head = Recording { as_of, complete: true, ..head };
                self.put_head(owner, &head).await.map(|()| head)
            }
            Some(Summary { format: FORMAT, .. }) | None => {
                Err(bad(&"its end is missing, or some of its requests are"))
            }
            Some(Summary { format, .. }) => {
                Err(bad(&format!("its format {format} is newer than this Coppice")))
            }
        }
    }
}
