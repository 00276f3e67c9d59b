//! Measures a node against the bare engine.
//!
//! Coppice is driven through its HTTP API. The bare engine restores the same snapshot with no
//! jail, no block daemon and no catalog: a new process on flat local files, which gets the same
//! requests to envd. The two take turns, and each sample waits for the host to fall quiet, so
//! that neither pays for the other's background work.

mod bare;
mod cluster;
mod cpu;
mod create;
mod crowd;
mod host;
mod lifecycle;
mod memory;
mod options;
mod programs;
mod proxy;
mod reclaim;
mod report;
mod rollouts;
mod runtimes;
mod storage;
mod subject;

pub use options::Options;
pub use report::Report;

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use coppice_model::OPERATOR;
use coppice_orchestrator::Node;
use coppice_protocol::templates::BASE;
use futures_util::future::LocalBoxFuture;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::net::TcpListener;

use crate::bare::Bare;
use crate::options::Group;
use crate::report::Stages;
use crate::subject::Subject;

/// A node, and where its API listens.
pub struct Target<'a> {
    pub node: &'a Arc<Node>,
    pub url: &'a str,
    pub key: &'a str,
    /// Stands in for a model's server. The node has opened it to its guests.
    pub model: &'a TcpListener,
    /// The node's folder of assets, and the root file system of `base` as a tar.
    pub assets: &'a Path,
    pub rootfs: &'a Path,
}

struct Run<'a> {
    node: &'a Node,
    model: &'a TcpListener,
    assets: &'a Path,
    rootfs: &'a Path,
    scratch: &'a Path,
    coppice: Subject,
    bare: Bare,
    options: &'a Options,
    report: Report,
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
    let &Target { node, model, url, key, assets, rootfs } = target;
    if let Some(program) = options.only.iter().find_map(|group| group.lacks()) {
        anyhow::bail!("one of these measures needs {program} on PATH");
    }
    progress("flatten the template for the bare engine");
    let (_, snapshot) = node.library.booter.runnable(OPERATOR, BASE).await?;
    let report = Report::new(node, &snapshot.manifest, options.rounds);
    let bare = Bare::new(node, snapshot, scratch)?;
    let coppice = Subject::new(url, key)?;
    let mut run = Run { node, model, assets, rootfs, scratch, coppice, bare, options, report };
    // Both start from a warm page cache.
    run.create_round(&mut Stages::default()).await?;
    run.bare_round().await?;
    for &group in <Group as clap::ValueEnum>::value_variants() {
        if !options.only.is_empty() && !options.only.contains(&group) {
            continue;
        }
        let name = clap::ValueEnum::to_possible_value(&group);
        let name = name.as_ref().map_or("", |name| name.get_name());
        if let Some(program) = group.lacks() {
            run.report.skip(format!("{name}, which needs {program}"));
            continue;
        }
        progress(&format!("measure {name}"));
        match group {
            Group::Create => run.create().await?,
            Group::Pool => run.pool().await?,
            Group::Own => run.own_time().await?,
            Group::Burst => run.burst().await?,
            Group::Resume => run.resume().await?,
            Group::Crowd => run.crowd().await?,
            Group::Proxy => run.proxied_command().await?,
            Group::Nginx => run.against_nginx().await?,
            Group::Runtimes => run.runtimes().await?,
            Group::Rollouts => run.rollouts().await?,
            Group::Memory => run.memory().await?,
            Group::Pause => run.pause().await?,
            Group::Fork => run.fork().await?,
            Group::Generations => run.generations().await?,
            Group::Written => run.written().await?,
            Group::Sharing => run.sharing().await?,
            Group::Overcommit => run.overcommit().await?,
            Group::Agent => run.agent().await?,
            Group::Hibernation => run.hibernation().await?,
            Group::Cpu => run.idle_cpu().await?,
            Group::Neighbour => run.neighbour().await?,
            Group::Images => run.cold_images().await?,
            Group::Restore => run.cold_template().await?,
            Group::Base => run.shared_base().await?,
            Group::Cache => run.small_cache().await?,
            Group::Catalog => run.large_catalog().await?,
            Group::Cluster => run.cluster().await?,
            Group::Blocks => run.blocks().await?,
        }
    }
    Ok(run.report)
}

impl Run<'_> {
    /// Like [`sample`], and adds the node's stages of `work` to `stages`.
    async fn staged<T>(
        &self,
        stages: &mut Stages,
        work: impl Future<Output = Result<T>>,
    ) -> Result<(f64, T)> {
        self.await_calm().await?;
        host::settle().await?;
        self.node.store.tasks.stages.take();
        timed(work).await.inspect(|_| stages.add(self.node.store.tasks.stages.take()))
    }

    async fn await_calm(&self) -> Result<()> {
        host::until("the work that follows a start", || {
            Arc::strong_count(&self.node.hypervisor.busy) == 1
        })
        .await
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

/// Removes the sandboxes and snapshots that a run left, as one that is cut short does.
pub async fn tidy(target: &Target<'_>) -> Result<()> {
    Subject::new(target.url, target.key)?.tidy().await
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
