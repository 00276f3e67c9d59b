//! Times the steps of an operation, and lets tests make any of them fail.

use std::fmt::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use crate::error::{Context, Result};

/// Logs its times at debug level when dropped.
pub(crate) struct Steps {
    operation: &'static str,
    fault_file: Option<Arc<Path>>,
    last: Instant,
    times: String,
}

impl Steps {
    pub(crate) fn new(operation: &'static str, fault_file: Option<Arc<Path>>) -> Self {
        Self { operation, fault_file, last: Instant::now(), times: String::new() }
    }

    /// Marks the end of a step. If the fault file reads `fail <operation>.<step>` this fails, and
    /// on `crash <operation>.<step>` the process dies as if killed.
    pub(crate) fn done(&mut self, step: &str) -> Result<()> {
        let elapsed = std::mem::replace(&mut self.last, Instant::now()).elapsed();
        if tracing::enabled!(tracing::Level::DEBUG) {
            let _ = write!(self.times, " {step}={elapsed:.1?}");
        }
        let Some(file) = &self.fault_file else { return Ok(()) };
        let name = format!("{}.{step}", self.operation);
        match std::fs::read_to_string(file).unwrap_or_default().trim().split_once(' ') {
            Some((kind, at)) if at == name => {
                tracing::warn!("injected fault: {kind} {name}");
                if kind == "crash" {
                    std::process::abort();
                }
                Err("injected fault").step(format!("pass {name}"))
            }
            _ => Ok(()),
        }
    }
}

impl Drop for Steps {
    fn drop(&mut self) {
        tracing::debug!("{}:{}", self.operation, self.times);
    }
}
