//! A trainer's loop: a group of rollouts on one task, each graded in a fork that is thrown away.
//! The model is simulated by a delay.

use std::time::Duration;

use anyhow::{Context, Result};
use coppice_protocol::api::Sandbox;
use futures_util::future::try_join_all;

use crate::host::{self, Gauge};
use crate::report::columns;
use crate::{Run, timed};

const GROUP: u32 = 8;
const TURNS: u32 = 3;
const MODEL_DELAY: Duration = Duration::from_secs(2);
/// Each round takes minutes in emulation.
const MOST_ROUNDS: u32 = 3;
const READING_INTERVAL: Duration = Duration::from_millis(100);
/// Stands for a checkout and an install: it writes files, and leaves them cached.
const PREPARE: &str = "mkdir task && cp -r /usr/lib/python3*/{email,json} task && \
    yes coppice | head -c 32M > task/data && python3 -S -m compileall -qf task/json";
const GRADE: &str = "test -s task/data && mapfile turns < task/answer && test ${#turns[@]} = 3";

impl Run<'_> {
    pub(crate) async fn rollouts(&mut self) -> Result<()> {
        let mut rows = Vec::new();
        for _ in 0..self.options.rounds.min(MOST_ROUNDS) {
            let [forked_rate, forked_peak] = self.group(self.forked_group()).await?;
            let fresh = (0..GROUP).map(async |_| self.episode(&self.prepared().await?).await);
            let [fresh_rate, fresh_peak] = self.group(try_join_all(fresh)).await?;
            rows.push([forked_rate, fresh_rate, forked_peak, fresh_peak]);
        }
        let [forked_rate, fresh_rate, forked_peak, fresh_peak] = columns(&rows);
        let fresh = "a fresh sandbox for each";
        self.report.add("episodes, forked", "/h", &forked_rate).against(fresh, &fresh_rate);
        self.report.add("peak memory, forked", "MiB", &forked_peak).against(fresh, &fresh_peak);
        Ok(())
    }

    /// Episodes an hour, and the most that the host's memory grew by.
    async fn group(&self, work: impl Future<Output = Result<Vec<()>>>) -> Result<[f64; 2]> {
        host::settle().await?;
        let (gauge, mut peak) = (Gauge::start(f64::from(GROUP) * 256.0)?, 0f64);
        let watch = async {
            loop {
                tokio::time::sleep(READING_INTERVAL).await;
                peak = peak.max(gauge.change_mib()?);
            }
        };
        let ms = tokio::select! {
            done = timed(work) => done?.0,
            failed = watch => return failed,
        };
        self.coppice.tidy().await?;
        Ok([f64::from(GROUP) * 3.6e6 / ms, peak])
    }

    async fn prepared(&self) -> Result<Sandbox> {
        let sandbox = self.coppice.create().await?;
        self.coppice.run(&sandbox, PREPARE).await.map(|()| sandbox)
    }

    async fn forked_group(&self) -> Result<Vec<()>> {
        let source = self.prepared().await?;
        let children = self.coppice.fork(&source, GROUP).await?;
        self.coppice.kill(&source).await?;
        try_join_all(children.iter().map(|child| self.episode(child))).await
    }

    async fn episode(&self, sandbox: &Sandbox) -> Result<()> {
        for turn in 0..TURNS {
            tokio::time::sleep(MODEL_DELAY).await;
            self.coppice.run(sandbox, &format!("echo {turn} >> task/answer")).await?;
        }
        let grader = self.coppice.fork(sandbox, 1).await?.pop().context("a fork has no child")?;
        self.coppice.run(&grader, GRADE).await?;
        self.coppice.kill(&grader).await?;
        self.coppice.kill(sandbox).await
    }
}
