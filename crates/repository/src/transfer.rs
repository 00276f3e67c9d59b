//! Brings chunks into the cache: each once however many ask, neighbours in one request.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use coppice_layers::{CHUNK, Fetch, LayerId, REPAIRS, Wanted, chunks_of, is_damage};
use coppice_protocol::error_chain;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, try_join_all};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{OnceCell, Semaphore};
use tokio::time::{Instant, sleep, timeout_at};

use crate::ledger::runs;
use crate::{Blob, Cache, blocking};

/// In chunks: one request, and how far from a reader the cache may fetch.
const LONGEST_RUN: u64 = 8;
const AHEAD: Range<u64> = 6..32;
const BEHIND: u64 = 5;
/// Requests for one layer that no reader has asked for.
const GUESSES_IN_FLIGHT: usize = 8;
const BACKOFF: Range<Duration> = Duration::from_millis(50)..Duration::from_secs(2);
/// One read of a guest can reach the cache as hundreds of requests, one after another. So that they do
/// not each wait out an outage, a chunk whose wait ran out this recently gets a single try.
const OVERDUE_FOR: Duration = Duration::from_secs(10);
/// How long readers wait for that try. It goes on without them.
const OVERDUE_WAIT: Duration = Duration::from_secs(2);
/// Layers whose tables and connections stay at hand.
const REMOTES_KEPT: usize = 1024;

type Job = Shared<BoxFuture<'static, Result<(), (io::ErrorKind, String)>>>;

pub(crate) struct Remote {
    found: OnceCell<(u64, Arc<dyn Blob>)>,
    jobs: Mutex<HashMap<u64, Job>>,
    /// When chunks were last given up on. Any chunk that arrives ends the outage for all.
    given_up: Mutex<HashMap<u64, Instant>>,
    guesses: Semaphore,
}

impl Remote {
    pub(crate) fn note_damage(&self) {
        self.found.get().into_iter().for_each(|(_, blob)| blob.note_damage());
    }

    fn is_overdue(&self, chunk: u64) -> bool {
        self.given_up.lock().get(&chunk).is_some_and(|at| at.elapsed() < OVERDUE_FOR)
    }
}

pub(crate) async fn finish(jobs: Vec<Job>) -> io::Result<()> {
    try_join_all(jobs).await.map(drop).map_err(|(kind, why)| io::Error::new(kind, why))
}

const NO_ANSWER: &str = "there was no answer";

fn too_late(patience: Duration, why: &str) -> io::Error {
    let message = format!("it is not cached, and could not be fetched in {patience:?}: {why}");
    io::Error::new(io::ErrorKind::TimedOut, message)
}

impl Cache {
    /// Does what a reader wants, and returns when it can read again.
    pub async fn serve(self: &Arc<Self>, wanted: Wanted) -> io::Result<()> {
        match wanted {
            Wanted::File(layer) => self.summon(layer).await,
            Wanted::Discard(layer, ranges) => self.discard(layer, ranges).await,
            Wanted::Fill(layer, bytes) => {
                let (chunks, lacking) = self.lacking(layer, &bytes)?;
                let jobs = self.start(layer, lacking.clone(), false);
                self.read_ahead(layer, &chunks);
                match finish(jobs).await {
                    // The damage may be in another chunk of a request that this reader joined.
                    Err(error) if is_damage(&error) => {
                        finish(self.start(layer, lacking, false)).await
                    }
                    done => done,
                }
            }
        }
    }

    /// The chunks that hold some bytes, and those of them that are not here.
    fn lacking(&self, layer: LayerId, bytes: &Range<u64>) -> io::Result<(Range<u64>, Vec<u64>)> {
        let file = self.file(layer)?;
        let (chunks, mut lacking) = (chunks_of(&(bytes.start..bytes.end.min(file.size()))), vec![]);
        for chunk in chunks.clone() {
            // The file knows better than the ledger: a chunk may be there in part.
            lacking.extend(file.lacks(chunk)?.then_some(chunk));
        }
        Ok((chunks, lacking))
    }

    /// One request's worth of a layer's file, for another node. What is missing is fetched first.
    /// `NotFound` if this node neither has the layer nor is getting it.
    pub async fn lend(self: &Arc<Self>, layer: LayerId, bytes: Range<u64>) -> io::Result<Vec<u8>> {
        let len = bytes.end.checked_sub(bytes.start).filter(|&len| len <= LONGEST_RUN * CHUNK);
        let len =
            len.and_then(|len| usize::try_from(len).ok()).ok_or(io::ErrorKind::InvalidInput)?;
        if self.remotes.lock().contains_key(&layer) {
            self.summon(layer).await?;
        }
        let file = std::fs::File::open(self.dir.file(layer))?;
        if !self.dir.is_whole(layer) {
            let (chunks, lacking) = self.lacking(layer, &bytes)?;
            self.ledger.lock().touch(layer, chunks);
            finish(self.start(layer, lacking, false)).await?;
        }
        blocking(move || {
            let mut data = vec![0; len];
            file.read_exact_at(&mut data, bytes.start).map(|()| data)
        })
        .await
    }

    /// For a folder that is read on threads that may block.
    pub fn fetcher(self: &Arc<Self>) -> Arc<dyn Fetch> {
        Arc::new(Waiting(self.clone(), Handle::current()))
    }

    /// Makes sure that a layer has a file.
    pub async fn summon(self: &Arc<Self>, layer: LayerId) -> io::Result<()> {
        if self.dir.contains(layer) {
            return Ok(());
        }
        let found =
            self.find(layer, &self.remote(layer)).await.map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => {
                    io::Error::new(error.kind(), format!("layer {layer} is missing"))
                }
                _ => error,
            });
        let (cache, size) = (self.clone(), found?.0);
        blocking(move || cache.dir.add_cache(layer, size).and_then(|()| cache.survey(layer))).await
    }

    /// Files that are read together lie together, and a reader that has come a long way in order
    /// will probably go as far again.
    fn read_ahead(self: &Arc<Self>, layer: LayerId, chunks: &Range<u64>) {
        let behind = {
            let (ledger, near) = (self.ledger.lock(), chunks.start.saturating_sub(AHEAD.end));
            (near..chunks.start).rev().take_while(|&chunk| ledger.has(layer, chunk)).count() as u64
        };
        let ahead = behind.max(AHEAD.start).min(self.limits.bytes / 16 / CHUNK);
        let around = chunks.start.saturating_sub(BEHIND)..chunks.end + ahead;
        drop(self.guess(layer, around.collect()));
    }

    /// Starts to fetch those of some ascending chunks that the ledger lacks.
    pub(crate) fn guess(self: &Arc<Self>, layer: LayerId, mut chunks: Vec<u64>) -> Vec<Job> {
        {
            let ledger = self.ledger.lock();
            let end = ledger.size(layer).unwrap_or(0).div_ceil(CHUNK);
            chunks.retain(|&chunk| chunk < end && !ledger.has(layer, chunk));
        }
        if chunks.is_empty() { Vec::new() } else { self.start(layer, chunks, true) }
    }

    fn start(self: &Arc<Self>, layer: LayerId, mut chunks: Vec<u64>, is_guess: bool) -> Vec<Job> {
        let remote = self.remote(layer);
        let (mut jobs, mut awaited) = (remote.jobs.lock(), Vec::new());
        chunks.retain(|chunk| jobs.get(chunk).inspect(|&job| awaited.push(job.clone())).is_none());
        let (overdue, fresh): (Vec<_>, _) =
            chunks.into_iter().partition(|&it| remote.is_overdue(it));
        let marked = |chunks, is_overdue| {
            runs(chunks, LONGEST_RUN).into_iter().map(move |it| (it, is_overdue))
        };
        for (run, is_overdue) in marked(fresh, false).chain(marked(overdue, true)) {
            let (cache, remote, chunks) = (self.clone(), remote.clone(), run.clone());
            // A task of its own: others may wait for it after the first reader has gone.
            let task = tokio::spawn(async move {
                let done =
                    cache.persist(layer, &remote, chunks.clone(), is_guess, is_overdue).await;
                remote.jobs.lock().retain(|chunk, _| !chunks.contains(chunk));
                done
            });
            let (deadline, patience) = (Instant::now() + OVERDUE_WAIT, self.limits.patience);
            let job = async move {
                match is_overdue {
                    true => timeout_at(deadline, task)
                        .await
                        .map_err(|_| too_late(patience, NO_ANSWER))??,
                    false => task.await?,
                }
            };
            let job = job
                .map(|done| done.map_err(|error| (error.kind(), error_chain(&error))))
                .boxed()
                .shared();
            jobs.extend(run.map(|chunk| (chunk, job.clone())));
            awaited.push(job);
        }
        awaited
    }

    async fn persist(
        self: &Arc<Self>,
        layer: LayerId,
        remote: &Remote,
        chunks: Range<u64>,
        is_guess: bool,
        is_overdue: bool,
    ) -> io::Result<()> {
        let (patience, mut pause) = (self.limits.patience, BACKOFF.start);
        let mut repairs = 0..REPAIRS;
        let (deadline, mut why) = (Instant::now() + patience, NO_ANSWER.to_owned());
        loop {
            let turn = if is_guess { remote.guesses.acquire().await.ok() } else { None };
            match self.transfer(layer, remote, chunks.clone(), deadline).await {
                Err(error) if error.kind() == io::ErrorKind::TimedOut && pause > BACKOFF.start => {}
                Err(error) if is_damage(&error) && repairs.next().is_none() => return Err(error),
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    why = error_chain(&error);
                }
                done => return done.inspect(|()| remote.given_up.lock().clear()),
            }
            drop(turn);
            if is_overdue || Instant::now() + pause >= deadline {
                remote.given_up.lock().extend(chunks.map(|chunk| (chunk, Instant::now())));
                return Err(too_late(patience, &why));
            }
            if pause == BACKOFF.start {
                tracing::warn!(%layer, error = why, "cannot fetch a layer yet");
            }
            sleep(pause).await;
            pause = (2 * pause).min(BACKOFF.end);
        }
    }

    /// Only the wait for the remote is cut short: a write must end before its turn does.
    async fn transfer(
        self: &Arc<Self>,
        layer: LayerId,
        remote: &Remote,
        chunks: Range<u64>,
        deadline: Instant,
    ) -> io::Result<()> {
        let bytes = self.file(layer)?.bytes_of(&chunks);
        let read = async { self.find(layer, remote).await?.1.read(bytes.clone()).await };
        let asked = Instant::now();
        let data = timeout_at(deadline, read).await??;
        tracing::trace!(%layer, ?chunks, time = ?asked.elapsed(), "fetched");
        if data.len() as u64 != bytes.end - bytes.start {
            return Err(io::Error::other("the answer has the wrong length"));
        }
        self.fill(layer, chunks, data).await
    }

    async fn find(&self, layer: LayerId, remote: &Remote) -> io::Result<(u64, Arc<dyn Blob>)> {
        remote.found.get_or_try_init(async || self.owner()?.find(layer).await).await.cloned()
    }

    fn remote(&self, layer: LayerId) -> Arc<Remote> {
        let mut remotes = self.remotes.lock();
        if remotes.len() >= REMOTES_KEPT && !remotes.contains_key(&layer) {
            remotes.retain(|_, remote| Arc::strong_count(remote) > 1);
        }
        let (found, jobs, given_up) = Default::default();
        let new = || {
            Arc::new(Remote { found, jobs, given_up, guesses: Semaphore::new(GUESSES_IN_FLIGHT) })
        };
        remotes.entry(layer).or_insert_with(new).clone()
    }
}

struct Waiting(Arc<Cache>, Handle);

impl Fetch for Waiting {
    fn fetch(&self, wanted: Wanted) -> io::Result<()> {
        let (cache, (reply, answer)) = (self.0.clone(), std::sync::mpsc::channel());
        self.1.spawn(async move { reply.send(cache.serve(wanted).await) });
        answer.recv().map_err(|_| io::Error::other("the node is stopping"))?
    }
}
