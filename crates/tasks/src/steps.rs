//! Times the stages of an operation, and lets tests make any of them fail.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_model::{Context, Result};
use tracing::Span;

use crate::stages::Stages;

/// The target of an operation's span, and of the event that ends each of its stages.
pub const STAGE_TARGET: &str = "coppice::stage";

/// Told each `<operation>.<step>` that is passed, and says whether it is to fail.
pub type Faults = Arc<dyn Fn(&str) -> bool + Send + Sync>;

pub struct Steps {
    operation: &'static str,
    stages: Arc<Stages>,
    faults: Option<Faults>,
    last: Instant,
    span: Span,
}

impl Steps {
    pub(crate) fn new(
        operation: &'static str,
        stages: Arc<Stages>,
        faults: Option<Faults>,
    ) -> Self {
        let span = tracing::trace_span!(target: STAGE_TARGET, "stages", otel.name = operation);
        Self { operation, stages, faults, last: Instant::now(), span }
    }

    /// Marks the end of a stage.
    pub fn lap(&mut self, stage: &'static str) {
        let elapsed = std::mem::replace(&mut self.last, Instant::now()).elapsed();
        self.stages.add(self.operation, stage, elapsed);
        let ms = elapsed.as_secs_f64() * 1e3;
        tracing::trace!(target: STAGE_TARGET, parent: &self.span, ms, "{stage}");
    }

    /// [`Self::lap`], then [`Self::fails_at`].
    pub fn done(&mut self, stage: &'static str) -> Result<()> {
        self.lap(stage);
        self.fails_at(stage)
    }

    /// Fails if a test has put a fault at this step.
    pub fn fails_at(&self, step: &str) -> Result<()> {
        let Some(faults) = &self.faults else { return Ok(()) };
        let name = format!("{}.{step}", self.operation);
        if faults(&name) { Err("injected fault").step(format!("pass {name}")) } else { Ok(()) }
    }
}

/// Does what `file` says, if that reads `<fault> <operation>.<step>`: `fail` fails, `panic` panics,
/// `crash` dies as if killed, and `hold` waits until the file changes.
pub fn faults_from_file(file: PathBuf) -> Faults {
    Arc::new(move |step| {
        let read = || std::fs::read_to_string(&file).unwrap_or_default();
        let fault = read();
        let Some((kind, _)) = fault.trim().split_once(' ').filter(|(_, at)| *at == step) else {
            return false;
        };
        tracing::warn!("injected fault: {kind} {step}");
        match kind {
            "crash" => std::process::abort(),
            "panic" => panic!("injected fault"),
            "hold" => tokio::task::block_in_place(|| {
                while read() == fault {
                    std::thread::sleep(Duration::from_millis(20));
                }
                false
            }),
            _ => true,
        }
    })
}
