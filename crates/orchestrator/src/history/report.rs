//! Reads what is remembered of sandboxes.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use coppice_catalog::HistoryFilter;
use coppice_model::{Error, Record, Result, clock};
use coppice_protocol::records::{Command, Event, Fault, Report, Requested, Run, Summary};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use jiff::Timestamp;

use super::History;

const EXPORTED_IN_A_PAGE: u32 = 256;
/// The events of one sandbox may take tens of MiB.
const EXPORTED_AT_ONCE: usize = 2;
const MAX_RUNS: usize = 500;

fn time(microseconds: i64) -> Timestamp {
    Timestamp::from_microsecond(microseconds).unwrap_or_default()
}

fn no_record(id: &str) -> Error {
    Error::NotFound(format!("there is no record of sandbox {id:.64}"))
}

impl History {
    /// Sandboxes that live or have ended, newest first.
    pub async fn summaries(
        self: &Arc<Self>,
        owner: &str,
        filter: &HistoryFilter,
        limit: u32,
    ) -> Result<Vec<Summary>> {
        self.flush().await;
        Ok(self.store.catalog.histories(owner, filter, limit).await?)
    }

    /// The same in full, a few at a time.
    pub fn export(
        self: Arc<Self>,
        owner: String,
        filter: HistoryFilter,
    ) -> impl Stream<Item = Result<Report>> + Send {
        let this = self.clone();
        let pages = stream::try_unfold(filter, move |filter| {
            let (this, owner) = (this.clone(), owner.clone());
            async move {
                let page = this.summaries(&owner, &filter, EXPORTED_IN_A_PAGE).await?;
                let last =
                    page.last().map(|it| (it.started_at.as_microsecond(), it.sandbox_id.clone()));
                let rest = last.map(|last| HistoryFilter { before: Some(last), ..filter });
                Result::Ok(rest.map(|rest| (stream::iter(page).map(Result::Ok), rest)))
            }
        });
        let report = move |summary: Summary| {
            let this = self.clone();
            async move {
                let events = this.events_of(&summary.sandbox_id).await?;
                Ok(Self::report(summary, events, Duration::ZERO))
            }
        };
        pages.try_flatten().map_ok(report).try_buffered(EXPORTED_AT_ONCE)
    }

    /// Sums up the sandboxes of each value of the label `key`. The latest run comes first.
    pub async fn runs(self: &Arc<Self>, owner: &str, key: &str) -> Result<Vec<Run>> {
        self.flush().await;
        let mut runs = HashMap::<String, (Run, f64)>::new();
        for row in self.store.catalog.runs(owner, key).await? {
            let (run, sum) = runs.entry(row.value).or_default();
            if row.fault != Fault::Machine.to_string() {
                (run.rewarded, *sum) = (run.rewarded + row.rewarded, *sum + row.reward_sum);
            }
            run.sandboxes += row.count;
            *run.end_reasons.entry(row.end_reason).or_default() += row.count;
            *run.faults.entry(row.fault).or_default() += row.count;
            run.last_started_at = run.last_started_at.max(time(row.last_started_at));
        }
        let finish = |(value, (run, sum)): (String, (Run, f64))| Run {
            value,
            mean_reward: (run.rewarded > 0).then(|| sum / run.rewarded as f64),
            ..run
        };
        let mut runs: Vec<_> = runs.into_iter().map(finish).collect();
        runs.sort_by_key(|run| std::cmp::Reverse(run.last_started_at));
        runs.truncate(MAX_RUNS);
        Ok(runs)
    }

    /// Notes a reward durably.
    pub async fn set_reward(
        self: &Arc<Self>,
        owner: &str,
        id: &str,
        reward: Option<f64>,
    ) -> Result<()> {
        self.flush().await;
        match self.store.catalog.set_reward(owner, id, reward).await? {
            true => Ok(self.store.catalog.sync().await?),
            false => Err(no_record(id)),
        }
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
        Ok((known.ok_or_else(|| no_record(id))?, self.events_of(id).await?))
    }

    async fn events_of(&self, id: &str) -> Result<Vec<(Timestamp, Event)>> {
        let events = self.store.catalog.events(id).await?;
        Ok(events.into_iter().map(|(at, event)| (time(at), event)).collect())
    }

    /// `stalled` is how long its present VM has waited for the host.
    pub(crate) fn report(
        summary: Summary,
        events: Vec<(Timestamp, Event)>,
        stalled: Duration,
    ) -> Report {
        let (commands, refused, mut running) = (Vec::new(), BTreeMap::new(), HashMap::new());
        // The guest reports a command on one connection, and the proxy sees it on another. So
        // either may come first, and waits here by its PID.
        let (mut untold, mut early) = (HashMap::new(), HashMap::new());
        let life = summary.started_at.duration_until(summary.ended_at.unwrap_or_else(clock::now));
        let mut report = Report {
            summary,
            commands,
            oom_kills: 0,
            disk_full: false,
            host_disk_full: false,
            refused,
            requests: Vec::new(),
            stalled_ms: stalled.as_millis().try_into().unwrap_or(u64::MAX),
            unresponsive: false,
            truncated: false,
        };
        for (started_at, event) in events {
            match event {
                Event::CommandStarted { pid, command, user } => {
                    running.insert(pid, report.commands.len());
                    let told = early.remove(&pid);
                    untold.extend(told.is_none().then_some((pid, report.commands.len())));
                    let (turn, output) = told.unwrap_or_default();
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
                        turn,
                        output,
                    });
                }
                Event::Transcript { pid, turn, output } => match untold.remove(&pid) {
                    Some(index) => {
                        (report.commands[index].turn, report.commands[index].output) =
                            (turn, output);
                    }
                    None => drop(early.insert(pid, (turn, output))),
                },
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
                Event::Request(exchange) => {
                    report.requests.push(Requested { at: started_at, exchange })
                }
                Event::Stalled { ms } => report.stalled_ms = report.stalled_ms.saturating_add(ms),
                Event::Truncated => report.truncated = true,
                Event::Unresponsive => report.unresponsive = true,
                Event::Responsive | Event::Resumed | Event::Woken => report.unresponsive = false,
                Event::RolledBack | Event::Recovered { .. } => {
                    report.unresponsive = false;
                    running.clear();
                    early.clear();
                }
                _ => {}
            }
        }
        // A VM can wait for a CPU and for the disk at once.
        report.stalled_ms = report.stalled_ms.min(life.as_millis().try_into().unwrap_or(0));
        report
    }
}
