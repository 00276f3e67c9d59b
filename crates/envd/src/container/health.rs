//! Health checks, by Docker's rules.

use std::time::Duration;

use coppice_protocol::container::{Health, HealthCheck, HealthState, Main, Phase};
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::Container;

/// A status must fit one line of the journal, in which a byte may take six.
const MAX_OUTPUT: usize = 2048;

fn time_or(nanos: u64, seconds: u64) -> Duration {
    if nanos == 0 { Duration::from_secs(seconds) } else { Duration::from_nanos(nanos) }
}

impl Container {
    /// Checks one run for as long as this is polled, if the container has a check.
    pub(super) async fn check_health(&self, main: &Main) {
        let Some(HealthCheck { command, timing }) = &main.health else { return };
        let (began, mut health) = (Instant::now(), Health::default());
        let retries = if timing.retries == 0 { 3 } else { timing.retries };
        loop {
            let is_early = |health: &Health| {
                health.state == HealthState::Starting
                    && began.elapsed() < time_or(timing.start_period, 0)
            };
            let (early, usual) = (time_or(timing.start_interval, 5), time_or(timing.interval, 30));
            sleep(if is_early(&health) { early } else { usual }).await;
            self.until(|| self.phase() == Phase::Running).await;
            let is_excused = is_early(&health);
            let (exit_code, output) = self.probe(command, time_or(timing.timeout, 30)).await;
            let (state, failing_streak) = match health.failing_streak + 1 {
                _ if exit_code == 0 => (HealthState::Healthy, 0),
                _ if is_excused => (health.state, health.failing_streak),
                streak if streak >= retries => (HealthState::Unhealthy, retries),
                streak => (health.state, streak),
            };
            // Each report is a write to the catalog, so one that says nothing new is left out.
            if (state, failing_streak) != (health.state, health.failing_streak) {
                let checked_at = Some(Timestamp::now());
                health = Health { state, failing_streak, checked_at, exit_code, output };
                self.update(|status| status.health = Some(health.clone()));
            }
        }
    }

    async fn probe(&self, command: &[String], limit: Duration) -> (i32, String) {
        let Ok(setup) = self.setup() else { return (-1, String::new()) };
        let probe =
            match self.commands.start_probe(&setup.identity, command, Instant::now() + limit) {
                Ok(probe) => probe,
                Err(error) => return (-1, error.message),
            };
        let mut output = Vec::new();
        let keep = async |_, bytes: Vec<u8>| {
            output.extend(bytes);
            output.truncate(MAX_OUTPUT);
        };
        probe.read_all(keep).await;
        match probe.end().filter(|_| !probe.timed_out.get()) {
            Some(end) => (end.shell_status().into(), String::from_utf8_lossy(&output).into()),
            None => (-1, format!("Health check exceeded timeout ({limit:?})")),
        }
    }
}
