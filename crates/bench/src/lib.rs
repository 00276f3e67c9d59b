//! Measures a node against the bare engine.
//!
//! Coppice is driven through its HTTP API. The bare engine restores the same snapshot with no
//! jail, no block daemon and no catalog: a new process on flat local files, which gets the same
//! requests to envd. The two take turns, and each sample waits for the host to fall quiet, so
//! that neither pays for the other's background work.

mod bare;
mod changes;
mod cluster;
mod cpu;
mod create;
mod crowd;
mod docker;
mod egress;
mod headline;
mod host;
mod lifecycle;
mod memory;
mod options;
mod own;
mod programs;
mod proxy;
mod reclaim;
mod report;
mod rollouts;
mod runtimes;
mod served;
mod storage;
mod subject;
mod turns;
mod unconfined;

pub use options::Options;
pub use report::Report;

use std::path::Path;

use std::time::Instant;

use anyhow::{Context, Result};
use coppice_model::OPERATOR;
use coppice_orchestrator::{Config, Node};
use coppice_protocol::templates::BASE;
use futures_util::future::LocalBoxFuture;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::bare::Bare;
use crate::options::Group;
use crate::report::Stages;
use crate::served::Served;
use crate::subject::Subject;

/// A data folder that has the template `base`, and what its node needs.
pub struct Target<'a> {
    pub folder: &'a Path,
    pub config: Config,
    /// Cancelled to end the run early.
    pub interrupt: CancellationToken,
    /// Stands in for a model's server. The node has opened it to its guests.
    pub model: &'a TcpListener,
    /// The node's folder of assets, and the root file system of `base` as a tar.
    pub assets: &'a Path,
    pub rootfs: &'a Path,
}

struct Run<'a> {
    served: &'a Served,
    node: &'a Node,
    model: &'a TcpListener,
    assets: &'a Path,
    rootfs: &'a Path,
    scratch: &'a Path,
    coppice: &'a Subject,
    bare: Bare,
    options: &'a Options,
    report: &'a mut Report,
}

/// Takes the measures. `scratch` is an empty folder on the node's own disk.
///
/// The future is boxed because the caller's crate would otherwise compile all of it again.
#[inline(never)]
pub fn run<'a>(
    target: &'a Target<'a>,
    options: &'a Options,
    scratch: &'a Path,
    progress: &'a dyn Fn(&str),
) -> LocalBoxFuture<'a, Result<Report>> {
    Box::pin(measure(target, options, scratch, progress))
}

async fn measure(
    target: &Target<'_>,
    options: &Options,
    scratch: &Path,
    progress: &dyn Fn(&str),
) -> Result<Report> {
    if let Some(program) = options.only.iter().find_map(|group| group.lacks()) {
        anyhow::bail!("one of these measures needs {program}");
    }
    let mut report = Report::new(options.rounds);
    let (lacking, groups): (Vec<_>, Vec<_>) = options.groups().partition(|it| it.lacks().is_some());
    for (group, program) in lacking.into_iter().filter_map(|it| Some((it, it.lacks()?))) {
        report.skip(format!("{group}, which needs {program}"));
    }
    let without_pools = Config { pool: Some(0), spares: Some(0), ..target.config.clone() };
    for (mut config, has_pools) in [(without_pools, false), (target.config.clone(), true)] {
        let is_due = |group: &Group| *group != Group::Own && group.has_pools() == has_pools;
        let groups: Vec<_> = groups.iter().copied().filter(is_due).collect();
        if groups.is_empty() {
            continue;
        }
        let site = match groups.contains(&Group::Egress) {
            true => Some(egress::Site::start(scratch, &mut config).await?),
            false => None,
        };
        let served = Served::open(target.folder.into(), config).await?;
        let work = async {
            progress("flatten the template for the bare engine");
            let (Served { node, api: coppice, .. }, report) = (&served, &mut report);
            let (_, snapshot) = node.library.booter.runnable(OPERATOR, BASE).await?;
            report.describe(node, &snapshot.manifest);
            let (&Target { model, assets, rootfs, .. }, bare) =
                (target, Bare::new(node, snapshot, scratch)?);
            let mut run = Run {
                served: &served,
                node,
                model,
                assets,
                rootfs,
                scratch,
                coppice,
                bare,
                options,
                report,
            };
            // Both start from a warm page cache.
            run.create_round(BASE, &mut Stages::default()).await?;
            run.bare_round().await?;
            for group in groups {
                progress(&format!("measure {group}"));
                run.measure(group, site.as_ref()).await?;
            }
            Ok(())
        };
        target.unless_interrupted(work).await.and(served.close().await)?;
    }
    if groups.contains(&Group::Own) {
        progress("measure own");
        own::measure(target, options, scratch, &mut report).await?;
    }
    Ok(report)
}

impl Target<'_> {
    async fn unless_interrupted(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        self.interrupt.run_until_cancelled(Box::pin(work)).await.context("it was interrupted")?
    }
}

impl Run<'_> {
    async fn measure(&mut self, group: Group, site: Option<&egress::Site>) -> Result<()> {
        match group {
            Group::Headline => self.headline().await,
            Group::Create => self.create().await,
            Group::FirstStart => self.first_start().await,
            Group::FirstStartPool => self.first_start_from_pool().await,
            Group::Docker => self.docker().await,
            Group::Pool => self.pool().await,
            Group::Burst => self.burst().await,
            Group::Resume => self.resume().await,
            Group::Crowd => self.crowd().await,
            Group::Proxy => self.proxied_command().await,
            Group::Nginx => self.against_nginx().await,
            Group::Runtimes => self.runtimes().await,
            Group::Rollouts => self.rollouts().await,
            Group::Changes => self.changes(false).await,
            Group::ChangesPool => self.changes(true).await,
            Group::Turns => self.turns().await,
            Group::Egress => self.egress(site.context("its server is missing")?).await,
            Group::EgressCreate => self.egress_create().await,
            Group::Memory => self.memory().await,
            Group::ImageMemory => self.image_memory().await,
            Group::Pause => self.pause().await,
            Group::Fork => self.fork().await,
            Group::Generations => self.generations().await,
            Group::Written => self.written().await,
            Group::Sharing => self.sharing().await,
            Group::Overcommit => self.overcommit().await,
            Group::Agent => self.agent().await,
            Group::Hibernation => self.hibernation().await,
            Group::Cpu => self.idle_cpu().await,
            Group::Neighbour => self.neighbour().await,
            Group::Images => self.cold_images().await,
            Group::Restore => self.cold_template().await,
            Group::Base => self.shared_base().await,
            Group::Cache => self.small_cache().await,
            Group::Catalog => self.large_catalog().await,
            Group::Cluster => self.cluster().await,
            Group::GuestDisk => self.guest_disk().await,
            Group::Blocks => self.blocks().await,
            // It has nodes of its own.
            Group::Own => Ok(()),
        }
    }

    /// Like [`sample`], and adds the node's stages of `work` to `stages`.
    async fn staged<T>(
        &self,
        stages: &mut Stages,
        work: impl Future<Output = Result<T>>,
    ) -> Result<(f64, T)> {
        self.served.await_calm().await?;
        host::settle().await?;
        let (time, value, taken) = self.served.staged(work).await?;
        stages.add(taken.0);
        Ok((time, value))
    }

    /// Does `work` for each item, as many at once as the host has cores.
    async fn several<I: IntoIterator, T, F: Future<Output = Result<T>>>(
        &self,
        items: I,
        work: impl FnMut(I::Item) -> F,
    ) -> Result<Vec<T>> {
        let cores = std::thread::available_parallelism()?.get();
        stream::iter(items).map(work).buffered(cores).try_collect().await
    }
}

/// The milliseconds that `work` took, and its result.
async fn timed<T, E>(work: impl Future<Output = Result<T, E>>) -> Result<(f64, T), E> {
    let start = Instant::now();
    let value = work.await?;
    Ok((start.elapsed().as_secs_f64() * 1e3, value))
}

/// Like [`timed`], once the host is quiet.
async fn sample<T, E: Into<anyhow::Error>>(
    work: impl Future<Output = Result<T, E>>,
) -> Result<(f64, T)> {
    host::settle().await?;
    timed(work).await.map_err(Into::into)
}
