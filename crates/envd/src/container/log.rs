//! The main process's output. It is kept on the root disk, so that it outlives a stop, and those
//! who follow it get it from memory, so that a full disk costs them nothing.
//!
//! The file is the offset of its oldest frame, in eight big-endian bytes, and then the frames. Old
//! frames are given back by punching a hole.

use std::cell::{Cell, RefCell};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use coppice_protocol::container::LogFrame;
use futures_util::stream::{self, Stream, StreamExt};
use rustix::fs::FallocateFlags;
use tokio::sync::mpsc;

use crate::files::blocking;
use crate::process::Source;

const KEPT: u64 = 64 << 20;
const HEADER: u64 = 8;
const BLOCK: u64 = 128 << 10;

/// What the file has.
#[derive(Clone)]
struct Stored {
    file: Arc<File>,
    start: u64,
    /// A frame begins here, and becomes the oldest once enough follows it.
    next_start: u64,
    end: u64,
}

pub struct Log {
    pub folder: String,
    kept: u64,
    stored: RefCell<Option<Stored>>,
    /// Held from the end of a frame's write until every follower has it.
    writing: tokio::sync::Mutex<()>,
    followers: RefCell<Vec<mpsc::Sender<Bytes>>>,
    latest_nanos: Cell<u64>,
}

impl Log {
    pub fn new(folder: &str, kept: Option<u64>, is_new: bool) -> Self {
        let (stored, writing, followers, latest_nanos) = Default::default();
        let (folder, kept) = (folder.into(), kept.unwrap_or(KEPT));
        let log = Self { folder, kept, stored, writing, followers, latest_nanos };
        if is_new {
            let _ = fs::remove_file(log.path());
        }
        log
    }

    fn path(&self) -> String {
        format!("{}/log", self.folder)
    }

    fn open(&self, create: bool) -> io::Result<Stored> {
        if let Some(stored) = self.stored.borrow().clone() {
            return Ok(stored);
        }
        let file = File::options().read(true).write(true).create(create).open(self.path())?;
        let mut header = [0; 8];
        file.read_at(&mut header, 0)?;
        let end = file.metadata()?.len().max(HEADER);
        let start = u64::from_be_bytes(header).clamp(HEADER, end);
        let stored = Stored { file: file.into(), start, next_start: start, end };
        Ok(self.stored.borrow_mut().insert(stored).clone())
    }

    /// Each is later than the last, since a reader whose stream broke tells by that which it has had.
    fn frame(&self, stream: u8, bytes: Vec<u8>) -> Bytes {
        let now = u64::try_from(jiff::Timestamp::now().as_nanosecond()).unwrap_or(0);
        self.latest_nanos.update(|latest| now.max(latest + 1));
        LogFrame { stream, nanos: self.latest_nanos.get(), bytes: bytes.into() }.encode()
    }

    /// Returns when every follower has room for it, so a slow one slows the process down.
    pub async fn write(&self, source: Source, bytes: Vec<u8>) {
        let turn = self.writing.lock().await;
        let frame = self.frame(if source == Source::Stderr { 2 } else { 1 }, bytes);
        if let Ok(stored) = self.open(true) {
            // Anyone who reads the old frames holds the file too.
            let kept = Some(self.kept).filter(|_| Arc::strong_count(&stored.file) == 2);
            let frame = frame.clone();
            if let Ok(Ok(stored)) = blocking(move || stored.append(&frame, kept)).await {
                self.stored.replace(Some(stored));
            }
        }
        self.followers.borrow_mut().retain(|follower| !follower.is_closed());
        let followers = self.followers.borrow().clone();
        drop(turn);
        for follower in followers {
            let _ = follower.send(frame.clone()).await;
        }
    }

    /// Ends the streams that follow the output.
    pub fn end_run(&self) {
        self.followers.take();
    }

    /// `follows` is asked at the moment that parts what was kept from what is new.
    pub async fn read(
        self: Rc<Self>,
        history: bool,
        follows: impl FnOnce() -> bool,
    ) -> impl Stream<Item = io::Result<Bytes>> + 'static {
        let _turn = self.writing.lock().await;
        let (sender, mut new) = mpsc::channel(4);
        self.followers.borrow_mut().extend(follows().then_some(sender));
        let old = stream::try_unfold(self.open(false).ok().filter(|_| history), async |stored| {
            let Some(stored) = stored.filter(|it: &Stored| it.start < it.end) else {
                return Ok(None);
            };
            let (block, rest) =
                blocking(|| stored.next_block()).await.map_err(io::Error::other)??;
            Ok(Some((block, Some(rest))))
        });
        let new = stream::poll_fn(move |context| new.poll_recv(context));
        old.chain(stream::iter([self.frame(0, Vec::new())]).chain(new).map(Ok))
    }
}

impl Stored {
    /// Drops old frames, as long as `kept` bytes stay.
    fn append(mut self, frame: &[u8], kept: Option<u64>) -> io::Result<Self> {
        if let Err(error) = self.file.write_all_at(frame, self.end) {
            return self.file.set_len(self.end).and(Err(error));
        }
        self.end += frame.len() as u64;
        if kept.is_some_and(|kept| self.end - self.next_start >= kept)
            && self.file.write_all_at(&self.next_start.to_be_bytes(), 0).is_ok()
        {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = rustix::fs::fallocate(&self.file, hole, HEADER, self.next_start - HEADER);
            (self.start, self.next_start) = (self.next_start, self.end);
        }
        Ok(self)
    }

    fn next_block(self) -> io::Result<(Bytes, Self)> {
        let len = (self.end - self.start).min(BLOCK);
        let mut block = vec![0; usize::try_from(len).map_err(io::Error::other)?];
        self.file.read_exact_at(&mut block, self.start)?;
        Ok((block.into(), Self { start: self.start + len, ..self }))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::TryStreamExt;

    use super::*;

    #[tokio::test]
    async fn old_output_goes_in_whole_frames_and_the_rest_outlives_a_boot() {
        let folder = tempfile::tempdir().unwrap();
        let open =
            |is_new| Rc::new(Log::new(folder.path().to_str().unwrap(), Some(10_000), is_new));
        let log = open(true);
        for number in 0..100 {
            log.write(Source::Stdout, vec![number; 1000]).await;
        }
        let read = async |log: Rc<Log>| {
            let blocks: Vec<_> = log.read(true, || false).await.try_collect().await.unwrap();
            let mut bytes = blocks.concat()[..].into();
            let frames = std::iter::from_fn(|| LogFrame::decode(&mut bytes));
            frames.filter_map(|frame| frame.bytes.first().copied()).collect::<Vec<_>>()
        };
        assert_eq!(read(open(false)).await, (90..100).collect::<Vec<_>>());
        assert_eq!(read(open(true)).await, [0; 0]);
    }
}
