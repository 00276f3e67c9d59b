//! Tells how two disks differ. A helper VM reads their file systems, and the node only serves it blocks.

mod content;
mod exchange;
mod helpers;
mod tar;

pub(crate) use helpers::Helpers;

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};
use std::sync::Arc;
use std::time::Duration;

use coppice_layers::LayerId;
use coppice_machine::{Body, guest};
use coppice_model::{Context, Result};
use coppice_protocol::diff::{Detail, Difference, Job, Scope};
use coppice_protocol::records::{ChangedPath, Fault};
use coppice_store::Pins;
use coppice_tasks::blocking;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use self::content::Disks;
use crate::library::Library;

/// A forged file system can make the work as long as it likes.
const TIME_LIMIT: Duration = Duration::from_secs(600);
const BUFFER: usize = 256 << 10;

type Found<'a> = &'a mut dyn Iterator<Item = io::Result<Difference>>;

/// What was found. It waits in a file, so no helper has to wait for a slow reader.
pub struct Differences {
    lines: File,
    disks: Arc<Disks>,
    _pins: Pins,
}

impl Library {
    /// The caller keeps the layers of both disks pinned until this returns.
    pub async fn diff(
        self: &Arc<Self>,
        owner: &str,
        [old, new]: [&[LayerId]; 2],
        scope: Scope,
        detail: Detail,
    ) -> Result<Differences> {
        let (mut steps, layers) = (self.tasks.steps("diff"), [old, new].concat());
        let (_pins, dir, ids) =
            (self.store.pin(&layers), self.store.dir.clone(), [old, new].map(Vec::from));
        self.store.summon(&layers).await?;
        let _turn = self.tasks.locks.turn(format!("diffs of {owner}"), self.tasks.cores * 2).await;
        steps.lap("turn");
        let open = blocking(move || Disks::open(&dir, &ids));
        let ((disks, differing), helper) = tokio::try_join!(open, self.take_helper(owner).boxed())?;
        steps.lap("helper");
        let (disks, spool) = (Arc::new(disks), tempfile::tempfile_in(&self.scratch));
        let compare = async {
            let stream = guest::open_diff(helper.link()).await.step("reach the helper VM")?;
            let job = Job { differing, scope, detail };
            exchange::run(stream, job, &disks, spool.step("make a scratch file")?).await
        };
        let lines = tokio::select! {
            lines = tokio::time::timeout(TIME_LIMIT, compare) => lines.map_err(|_| exchange::too_much()),
            loss = helper.lost() => match loss.verdict.fault {
                Fault::Guest => Err(exchange::too_much()),
                Fault::Machine => Err(loss).step("compare two disks"),
            },
        };
        match lines {
            Ok(Ok(_)) => self.keep_helper(owner, helper),
            _ => self.tasks.spawn(helper.end()),
        }
        steps.lap("compare");
        Ok(Differences { lines: lines??, disks, _pins })
    }
}

impl Differences {
    /// A JSON array of [`ChangedPath`].
    pub fn into_list(self) -> Body {
        self.stream(|differences, _, to| {
            to.write_all(b"[")?;
            for (difference, index) in differences.zip(0..) {
                let Difference { path, change, .. } = difference?;
                to.write_all(if index == 0 { b"" } else { b"," })?;
                serde_json::to_writer(&mut *to, &ChangedPath { path: text_of(&path), change })?;
            }
            to.write_all(b"]")
        })
    }

    /// The added and modified files.
    pub fn into_tar(self) -> Body {
        self.stream(|differences, disks, to| tar::write(differences, disks, to, false))
    }

    /// The tar that turns the old disk's files into the new one's, as envd takes it.
    pub fn into_replica(self) -> Body {
        self.stream(|differences, disks, to| tar::write(differences, disks, to, true))
    }

    fn stream(mut self, write: fn(Found, &Disks, &mut dyn Write) -> io::Result<()>) -> Body {
        let (reader, writer) = tokio::io::duplex(BUFFER);
        let mut to = BufWriter::with_capacity(BUFFER, SyncIoBridge::new(writer));
        let written = tokio::task::spawn_blocking(move || {
            let _pins = self._pins;
            self.lines.rewind()?;
            let parse = |line: io::Result<String>| Ok(serde_json::from_str(&line?)?);
            write(&mut BufReader::new(self.lines).lines().map(parse), &self.disks, &mut to)?;
            to.flush()
        });
        // A failure breaks the stream, so that what came before it does not look whole.
        let failure = stream::once(written)
            .filter_map(async |written| written.map_err(io::Error::from).flatten().err().map(Err));
        let bytes = ReaderStream::with_capacity(reader, BUFFER).chain(failure);
        StreamBody::new(bytes.map_ok(Frame::data).map_err(Into::into)).boxed_unsync()
    }
}

/// Names that are not UTF-8 stay apart from each other.
fn text_of(path: &[u8]) -> String {
    let escaped = |it: std::str::Utf8Chunk| {
        format!("{}{}", it.valid().replace(r"\x", r"\x5cx"), it.invalid().escape_ascii())
    };
    path.utf8_chunks().map(escaped).collect()
}
