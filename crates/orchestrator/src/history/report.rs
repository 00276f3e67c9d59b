//! Reads what is remembered of sandboxes.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use coppice_model::{Error, Position, Record, Result};
use coppice_protocol::api::StringMap;
use coppice_protocol::records::{Command, Event, Report, Summary};
use jiff::Timestamp;

use super::History;

impl History {
    /// Sandboxes that live or have ended, newest first, from beyond `after`.
    pub async fn summaries(
        self: &Arc<Self>,
        owner: &str,
        metadata: &StringMap,
        after: Option<Position>,
        limit: u32,
    ) -> Result<Vec<Summary>> {
        self.flush().await;
        let after = after.map_or((i64::MAX, String::new()), |(at, id)| (at.as_microsecond(), id));
        Ok(self.store.catalog.histories(owner, metadata, after, limit).await?)
    }

    /// `live` is the sandbox's record if this node has it. A crash may have lost its summary.
    pub(crate) async fn events(
        self: &Arc<Self>,
        owner: &str,
        id: &str,
        live: Option<&Record>,
    ) -> Result<(Summary, Vec<(Timestamp, Event)>)> {
        self.flush().await;
        let known = self.store.catalog.history(id).await?;
        let known = known.filter(|(of, _)| of == owner).map(|(_, summary)| summary);
        let known = known.or_else(|| live.map(Summary::from));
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

    /// `stalled` is how long its present VM has waited for the host's CPUs.
    pub(crate) fn report(
        summary: Summary,
        events: Vec<(Timestamp, Event)>,
        stalled: Duration,
    ) -> Report {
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
        report
    }
}
