//! One build's state and log.

use std::collections::VecDeque;
use std::time::Duration;

use coppice_model::{Error, Result, Size, Wanted, clock, ids};
use coppice_protocol::builds::{BuildInfo, BuildLog, BuildState, BuildStatus, BuiltConfig, Reason};
use coppice_protocol::error_chain;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

/// Of commands' output. Each line counts with what it takes to hold it.
const MAX_OUTPUT: usize = 8 << 20;
const MAX_LINE: usize = 4096;
const LINES_IN_AN_ERROR: usize = 10;
/// How long a build that has ended, or was never started, is remembered.
const KEPT: Duration = Duration::from_secs(3600);

pub struct Job {
    pub(super) id: String,
    pub(super) owner: String,
    pub(super) template_id: String,
    pub(super) name: String,
    pub(super) tags: Vec<String>,
    pub(super) wanted: Wanted,
    /// The CPUs and memory that a create may ask for.
    pub(super) most: (Option<u32>, Option<u32>),
    pub cancel: CancellationToken,
    created_at: Timestamp,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    is_started: bool,
    /// With why it failed, if it did.
    ended: Option<(Timestamp, Option<Reason>)>,
    config: Option<BuiltConfig>,
    image_id: Option<String>,
    step: String,
    logs: Vec<BuildLog>,
    output: usize,
    unfinished: Vec<u8>,
    /// The step's last lines.
    tail: VecDeque<String>,
}

impl Progress {
    fn log(&mut self, level: &str, message: String) {
        let (timestamp, step) = (clock::now(), self.step.clone());
        self.logs.push(BuildLog { timestamp, message, level: level.to_owned(), step });
    }

    fn end_line(&mut self) {
        let line =
            String::from_utf8_lossy(&std::mem::take(&mut self.unfinished)).trim_end().to_owned();
        if line.is_empty() {
            return;
        }
        if self.output < MAX_OUTPUT {
            self.output += line.len() + size_of::<BuildLog>();
            let is_last = self.output >= MAX_OUTPUT;
            let kept = if is_last { "[further output is not kept]" } else { &line };
            self.log("info", kept.to_owned());
        }
        self.tail.truncate(LINES_IN_AN_ERROR - 1);
        self.tail.push_front(line);
    }

    fn state(&self) -> BuildState {
        match &self.ended {
            Some((_, None)) => BuildState::Ready,
            Some(_) => BuildState::Error,
            None if self.is_started => BuildState::Building,
            None => BuildState::Waiting,
        }
    }
}

impl Job {
    pub(super) fn new(
        owner: &str,
        template_id: String,
        name: String,
        tags: Vec<String>,
        wanted: Wanted,
        most: (Option<u32>, Option<u32>),
    ) -> Self {
        let (id, owner, created_at) = (ids::uuid(), owner.to_owned(), clock::now());
        let (cancel, progress) = Default::default();
        Self { id, owner, template_id, name, tags, wanted, most, cancel, created_at, progress }
    }

    pub(super) fn is_building(&self) -> bool {
        self.progress.lock().state() == BuildState::Building
    }

    pub(super) fn begin(&self) -> Result<()> {
        let mut progress = self.progress.lock();
        if std::mem::replace(&mut progress.is_started, true) {
            return Err(Error::Conflict(format!("build {} has been started already", self.id)));
        }
        progress.step = "base".into();
        Ok(())
    }

    /// Says what happens from here on.
    pub(super) fn enter(&self, step: impl ToString, message: String) {
        let mut progress = self.progress.lock();
        progress.end_line();
        progress.tail.clear();
        progress.step = step.to_string();
        progress.log("info", message);
    }

    pub(super) fn say(&self, message: String) {
        self.progress.lock().log("info", message);
    }

    pub(super) fn describe(&self, config: BuiltConfig) {
        self.progress.lock().config = Some(config);
    }

    pub(super) fn note_image(&self, id: String) {
        self.progress.lock().image_id = Some(id);
    }

    pub(super) fn output(&self, bytes: &[u8]) {
        let mut progress = self.progress.lock();
        for &byte in bytes {
            // Progress bars end their lines with a carriage return.
            if byte == b'\n' || byte == b'\r' || progress.unfinished.len() == MAX_LINE {
                progress.end_line();
            }
            progress.unfinished.extend((byte != b'\n' && byte != b'\r').then_some(byte));
        }
    }

    pub(super) fn end(&self, result: Result<()>) {
        let mut progress = self.progress.lock();
        progress.end_line();
        let reason = result.err().map(|error| {
            let cause = error_chain(&error);
            progress.log("error", cause.clone());
            let tail: String = progress.tail.iter().rev().flat_map(|line| ["\n", line]).collect();
            Reason { message: cause + &tail, step: progress.step.clone() }
        });
        progress.ended = Some((clock::now(), reason));
    }

    pub(super) fn has_ended(&self) -> bool {
        self.progress.lock().ended.is_some()
    }

    pub(super) fn is_stale(&self) -> bool {
        let progress = self.progress.lock();
        let since = progress.ended.as_ref().map_or(self.created_at, |&(at, _)| at);
        progress.state() != BuildState::Building
            && clock::now().duration_since(since).unsigned_abs() > KEPT
    }

    pub(super) fn status(&self, offset: usize, limit: usize) -> BuildStatus {
        let progress = self.progress.lock();
        let log_entries: Vec<_> = progress.logs.iter().skip(offset).take(limit).cloned().collect();
        BuildStatus {
            template_id: self.template_id.clone(),
            build_id: self.id.clone(),
            status: progress.state(),
            logs: log_entries.iter().map(|entry| entry.message.clone()).collect(),
            log_entries,
            reason: progress.ended.as_ref().and_then(|(_, reason)| reason.clone()),
            config: progress.config.clone(),
            image_id: progress.image_id.clone(),
        }
    }

    pub(super) fn info(&self, default: Size) -> BuildInfo {
        let (progress, size) = (self.progress.lock(), self.wanted.or(default));
        BuildInfo {
            build_id: self.id.clone(),
            status: progress.state(),
            tags: self.tags.clone(),
            created_at: self.created_at,
            updated_at: progress.logs.last().map_or(self.created_at, |entry| entry.timestamp),
            cpu_count: size.cpus,
            memory_mb: size.memory_mib,
        }
    }
}
