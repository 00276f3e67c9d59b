//! Times the stages of an operation, and lets tests make any of them fail.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::Span;

use crate::error::{Context, Result};
use crate::stages::Stages;

/// The target of an operation's span, and of the event that ends each of its stages.
pub const STAGE_TARGET: &str = "coppice::stage";

pub(crate) struct Steps {
    operation: &'static str,
    stages: Arc<Stages>,
    fault_file: Option<Arc<Path>>,
    last: Instant,
    span: Span,
}

impl Steps {
    pub(crate) fn new(
        operation: &'static str,
        stages: Arc<Stages>,
        fault_file: Option<Arc<Path>>,
    ) -> Self {
        let span = tracing::trace_span!(target: STAGE_TARGET, "stages", otel.name = operation);
        Self { operation, stages, fault_file, last: Instant::now(), span }
    }

    /// Marks the end of a stage.
    pub(crate) fn lap(&mut self, stage: &'static str) {
        let elapsed = std::mem::replace(&mut self.last, Instant::now()).elapsed();
        self.stages.add(self.operation, stage, elapsed);
        let ms = elapsed.as_secs_f64() * 1e3;
        tracing::trace!(target: STAGE_TARGET, parent: &self.span, ms, "{stage}");
    }

    /// [`Self::lap`], then [`Self::fails_at`].
    pub(crate) fn done(&mut self, stage: &'static str) -> Result<()> {
        self.lap(stage);
        self.fails_at(stage)
    }

    /// Does what the fault file says, if that reads `<fault> <operation>.<step>`: `fail` fails,
    /// `panic` panics, `crash` dies as if killed, and `hold` waits until the file changes.
    pub(crate) fn fails_at(&self, step: &str) -> Result<()> {
        let Some(file) = &self.fault_file else { return Ok(()) };
        let name = format!("{}.{step}", self.operation);
        let read = || std::fs::read_to_string(file).unwrap_or_default();
        let fault = read();
        let Some((kind, _)) = fault.trim().split_once(' ').filter(|(_, at)| *at == name) else {
            return Ok(());
        };
        tracing::warn!("injected fault: {kind} {name}");
        match kind {
            "crash" => std::process::abort(),
            "panic" => panic!("injected fault"),
            "hold" => tokio::task::block_in_place(|| {
                while read() == fault {
                    std::thread::sleep(Duration::from_millis(20));
                }
                Ok(())
            }),
            _ => Err("injected fault").step(format!("pass {name}")),
        }
    }
}
