//! Reads what is remembered of sandboxes.

use std::collections::{BTreeMap, HashMap};

use coppice_protocol::api::StringMap;
use coppice_protocol::records::{Command, Event, Metric, Report, Summary};
use jiff::Timestamp;

use crate::error::{Error, Result};
use crate::guest;
use crate::node::Node;
use crate::table::Position;

/// A sample that is this many seconds old will do in place of a new one.
const FRESH: i64 = 2;

impl Node {
    /// Sandboxes that live or have ended, newest first, from beyond `after`.
    pub async fn summaries(
        &self,
        owner: &str,
        metadata: &StringMap,
        after: Option<Position>,
        limit: u32,
    ) -> Result<Vec<Summary>> {
        self.history.flush().await;
        let after = after.map_or((i64::MAX, String::new()), |(at, id)| (at.as_microsecond(), id));
        Ok(self.store.catalog.histories(owner, metadata, after, limit).await?)
    }

    pub async fn events(
        &self,
        owner: &str,
        id: &str,
    ) -> Result<(Summary, Vec<(Timestamp, Event)>)> {
        self.history.flush().await;
        let known = self.store.catalog.history(id).await?;
        let known = known.filter(|(of, _)| of == owner).map(|(_, summary)| summary);
        let known = known.or_else(|| Some(Summary::from(&*self.info(owner, id).ok()?)));
        let summary = known
            .ok_or_else(|| Error::NotFound(format!("there is no record of sandbox {id:.64}")))?;
        let events = self.store.catalog.events(id).await?.into_iter();
        Ok((
            summary,
            events
                .map(|(at, event)| (Timestamp::from_microsecond(at).unwrap_or_default(), event))
                .collect(),
        ))
    }

    pub async fn report(&self, owner: &str, id: &str) -> Result<Report> {
        let stalled = match self.table.owned(owner, id) {
            Ok(status) => {
                status.ask(self, |s| Box::pin(async { Ok(s.stalled()) })).await.unwrap_or_default()
            }
            Err(_) => std::time::Duration::ZERO,
        };
        let (summary, events) = self.events(owner, id).await?;
        let (commands, refused, mut running) = (Vec::new(), BTreeMap::new(), HashMap::new());
        let mut report = Report {
            summary,
            commands,
            oom_kills: 0,
            disk_full: false,
            host_disk_full: false,
            refused,
            stalled_ms: stalled.as_millis().try_into().unwrap_or(u64::MAX),
            unresponsive: false,
            truncated: false,
        };
        for (started_at, event) in events {
            match event {
                Event::CommandStarted { pid, command, user } => {
                    running.insert(pid, report.commands.len());
                    let (duration_ms, exit_code, status, timed_out) = Default::default();
                    report.commands.push(Command {
                        pid,
                        command,
                        user,
                        started_at,
                        duration_ms,
                        exit_code,
                        status,
                        timed_out,
                    });
                }
                Event::CommandEnded { pid, exit_code, status, duration_ms, timed_out } => {
                    if let Some(command) =
                        running.remove(&pid).map(|index| &mut report.commands[index])
                    {
                        (command.duration_ms, command.exit_code) =
                            (Some(duration_ms), Some(exit_code));
                        (command.status, command.timed_out) = (Some(status), timed_out);
                    }
                }
                Event::OomKill { count } => report.oom_kills += u64::from(count),
                Event::DiskFull => report.disk_full = true,
                Event::HostDiskFull => report.host_disk_full = true,
                Event::Refused { target } => *report.refused.entry(target).or_default() += 1,
                Event::Stalled { ms } => report.stalled_ms += ms,
                Event::Truncated => report.truncated = true,
                Event::Unresponsive => report.unresponsive = true,
                Event::Responsive | Event::Resumed | Event::Woken => report.unresponsive = false,
                Event::RolledBack | Event::Recovered { .. } => {
                    report.unresponsive = false;
                    running.clear();
                }
                _ => {}
            }
        }
        Ok(report)
    }

    /// A guest samples itself only while commands run, so asking takes a sample too.
    pub async fn metrics(&self, owner: &str, id: &str) -> Result<Vec<Metric>> {
        let status = self.table.owned(owner, id)?;
        let latest = status.watch.samples.lock().back().map_or(0, |sample| sample.timestamp_unix);
        if let Some(link) =
            status.link.as_ref().filter(|_| Timestamp::now().as_second() - latest >= FRESH)
            && let Ok(metrics) = guest::metrics(link, &status.record.access_token).await
        {
            status.watch.sample(&metrics);
        }
        Ok(status.watch.samples.lock().iter().cloned().collect())
    }
}
