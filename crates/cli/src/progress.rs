//! Progress on standard error: a bar on a terminal, and otherwise a line for each step.

use std::collections::HashSet;
use std::io::{IsTerminal, Write, stderr};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;

/// Draws nothing before the first step, and leaves the terminal clean when dropped.
#[derive(Default)]
pub struct Bar {
    terminal_only: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    bar: Option<ProgressBar>,
    printed: HashSet<String>,
}

impl Bar {
    pub fn new() -> Self {
        Self::default()
    }

    /// For work of one step, which is not worth a line in a log.
    pub fn terminal_only() -> Self {
        Self { terminal_only: true, state: Mutex::default() }
    }

    /// Takes the bar off the screen until the next step, to make way for other output.
    pub fn clear(&self) {
        if let Some(bar) = self.state.lock().bar.take() {
            bar.finish_and_clear();
        }
    }

    /// `done` of `total` bytes of `step`. A `total` of 0 means that it is not known.
    pub fn progress(&self, step: &str, done: u64, total: u64) {
        let mut state = self.state.lock();
        if !stderr().is_terminal() {
            if !self.terminal_only && state.printed.insert(step.into()) {
                let _ = writeln!(stderr(), "{step}");
            }
            return;
        }
        let bar = state.bar.get_or_insert_with(|| {
            let bar = ProgressBar::new_spinner();
            bar.enable_steady_tick(Duration::from_millis(100));
            bar
        });
        let began = bar.position() == 0 && done > 0;
        if bar.message() != step || bar.length() != Some(total) || began {
            let template = match (done, total) {
                (0, 0) => "{spinner} {msg} ({elapsed})",
                (_, 0) => "{spinner} {msg} {bytes} ({elapsed})",
                _ => "{spinner} {msg} {wide_bar} {bytes}/{total_bytes} ({elapsed})",
            };
            bar.set_style(ProgressStyle::with_template(template).expect("the templates are valid"));
            bar.set_message(step.to_owned());
            bar.set_length(total);
        }
        bar.set_position(done);
    }
}

#[cfg(target_os = "linux")]
impl coppice_assets::Progress for Bar {
    fn progress(&self, step: &str, done: u64, total: u64) {
        self.progress(step, done, total);
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.clear();
    }
}
