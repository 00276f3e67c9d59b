//! The node's side of the talk with a helper. The helper has parsed a guest's disk, so all that it
//! says is untrusted, and bounded.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use coppice_machine::Duplex;
use coppice_model::{Context, Error, Result};
use coppice_protocol::diff::{BLOCK, Job, MAX_READ, Message, Piece, Side};
use coppice_protocol::paths::normalise;
use coppice_tasks::blocking;
use futures_util::StreamExt;
use tokio::io::{AsyncWriteExt, BufWriter};
use tokio_util::codec::{FramedRead, LinesCodec, LinesCodecError};

use super::content::{Disks, length};

const MAX_LINE: usize = 64 << 20;
const MAX_PATHS: u64 = 1_000_000;
const MAX_SPOOLED: usize = 1 << 30;
const READ_LIMIT: Duration = Duration::from_secs(45);
const STEP: &str = "compare two disks";

/// A forged file system can wear a helper out. That must not look like a failure of the machine.
pub(super) fn too_much() -> Error {
    Error::BadFiles(
        "its disk cannot be read: that takes a helper VM too much time or memory".into(),
    )
}

/// Returns `spool`, with a line for each difference.
pub(super) async fn run(
    stream: impl Duplex,
    job: Job,
    disks: &Arc<Disks>,
    spool: File,
) -> Result<File> {
    let (from, mut to) = tokio::io::split(stream);
    to.write_all(&[serde_json::to_vec(&job).step(STEP)?, b"\n".into()].concat())
        .await
        .step(STEP)?;
    let mut lines = FramedRead::new(from, LinesCodec::new_with_max_length(MAX_LINE));
    let (mut spool, exclusions) =
        (BufWriter::new(tokio::fs::File::from_std(spool)), job.scope.exclusions().step(STEP)?);
    let (mut paths, mut spooled, mut content, mut linked) = (0, 0, 0u64, HashSet::new());
    loop {
        let line = match lines.next().await {
            None | Some(Err(LinesCodecError::MaxLineLengthExceeded)) => return Err(too_much()),
            Some(line) => line.step(STEP)?,
        };
        let mut difference = match serde_json::from_str(&line).step(STEP)? {
            Message::Read(blocks) => {
                let disks = disks.clone();
                let bytes = in_time(blocking(move || read(&disks, blocks))).await?;
                tracing::debug!(bytes = bytes.len(), "a helper VM reads");
                to.write_all(&bytes).await.step(STEP)?;
                continue;
            }
            Message::Found(difference) => difference,
            Message::Done => break,
            Message::Refused(why) => return Err(Error::Invalid(format!("{why:.500}"))),
            Message::Unreadable(Side::New, why) => {
                return Err(Error::BadFiles(format!("its disk cannot be read: {why:.200}")));
            }
            Message::Unreadable(Side::Old, why) => {
                return Err(Error::Invalid(format!(
                    "the disk to compare with cannot be read: {why:.200}"
                )));
            }
        };
        let path = Path::new(OsStr::from_bytes(&difference.path));
        if Path::new("/").join(normalise(path)) != path || !job.scope.contains(&exclusions, path) {
            return Err("the helper VM named a path that was not asked for").step(STEP);
        }
        if let Some(contents) = difference.unless_equal.take() {
            let disks = disks.clone();
            if blocking(move || disks.are_equal(&contents).step("read a file")).await? {
                continue;
            }
        }
        let line = serde_json::to_string(&difference).step(STEP)? + "\n";
        let stored = difference.file.filter(|it| it.links < 2 || linked.insert(it.inode));
        content = content.saturating_add(stored.map_or(0, |it| length(&it.content)));
        (paths, spooled) = (paths + 1, spooled + line.len());
        if paths > MAX_PATHS || spooled > MAX_SPOOLED {
            return Err(Error::BadFiles(format!("more than {MAX_PATHS} paths have changed")));
        } else if content > disks.size(Side::New) {
            return Err(Error::BadFiles(format!(
                "with {:.200}, its changed files are larger than its disk, counting their holes",
                path.display()
            )));
        }
        spool.write_all(line.as_bytes()).await.step("write a scratch file")?;
    }
    spool.flush().await.step("write a scratch file")?;
    Ok(spool.into_inner().into_std().await)
}

/// A repository that stalls must not use up the time that the files are given.
async fn in_time(read: impl Future<Output = Result<Vec<u8>>>) -> Result<Vec<u8>> {
    let late = |_| Error::Unavailable("the layers of the disks cannot be read for now".into());
    tokio::time::timeout(READ_LIMIT, read).await.map_err(late)?
}

fn read(disks: &Disks, blocks: Vec<(Side, Range<u64>)>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for (side, range) in blocks {
        let piece =
            Piece::Stored(range.start.saturating_mul(BLOCK)..range.end.saturating_mul(BLOCK));
        if piece.bytes() > MAX_READ * BLOCK - bytes.len() as u64 {
            return Err("the helper VM asked for too much").step(STEP);
        }
        let start = bytes.len();
        bytes.resize(start + usize::try_from(piece.bytes()).step(STEP)?, 0);
        disks.content(side, &[piece]).read_exact(&mut bytes[start..]).step("read a disk")?;
    }
    Ok(bytes)
}
