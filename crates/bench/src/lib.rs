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
mod host;
mod lifecycle;
mod memory;
mod reclaim;
mod report;
mod storage;
mod subject;

pub use report::Report;

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use coppice_orchestrator::Node;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::net::TcpListener;

use crate::bare::Bare;
use crate::subject::Subject;

#[derive(clap::Args)]
pub struct Options {
    /// Samples of each measure
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// The groups of measures to take [default: all whose programs are installed]
    #[arg(long, value_name = "GROUP", value_delimiter = ',')]
    only: Vec<Group>,
    /// How many idle sandboxes memory is averaged over
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    sandboxes: u32,
    /// How many work before they idle, for `sharing` and `overcommit`
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    working: u32,
    /// How many idle, for `cpu`
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    idle: u32,
    /// How many hibernate
    #[arg(long, value_name = "N", default_value_t = 2000, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    hibernated: u32,
    /// The size of the image in `images`
    #[arg(long, value_name = "MIB", default_value_t = 1024, value_parser = clap::value_parser!(u32).range(256..=65_536))]
    image_mib: u32,
    /// How many templates the large catalog has
    #[arg(long, value_name = "N", default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(1..))]
    templates: u32,
    /// How many nodes `cluster` simulates
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    nodes: u32,
    /// How many sandboxes it places on them
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(100..))]
    placements: u32,
    /// The late generation that is compared with the first
    #[arg(long, value_name = "N", default_value_t = 200)]
    generations: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Group {
    /// Create, first command, next command
    Create,
    /// Host memory for each idle sandbox
    Memory,
    /// Pause, resume and the size of a snapshot
    Pause,
    /// Fork of 1 and of 16
    Fork,
    /// Pause and resume after many of them
    Generations,
    /// Pause after 1 GiB was written
    Written,
    /// Host memory when many have read one file
    Sharing,
    /// Allocated over used memory, after work and a rest
    Overcommit,
    /// The memory of an agent that waits for a model, under pressure
    Agent,
    /// Host memory for each hibernated sandbox
    Hibernation,
    /// Host CPU and wake-ups of idle sandboxes
    Cpu,
    /// A command beside a guest that saturates CPU and disk
    Neighbour,
    /// An empty node starts a converted image, and a plain one
    Images,
    /// An empty node restores a template from S3
    Restore,
    /// The stored bytes of images on one base
    Base,
    /// Images worth ten times the cache
    Cache,
    /// A million templates
    Catalog,
    /// The block path, with fio
    Blocks,
    /// A real gateway and PostgreSQL, with simulated nodes
    Cluster,
}

impl Group {
    /// The first program that it needs and that is not installed.
    fn lacks(self) -> Option<&'static str> {
        let needed: &[_] = match self {
            Self::Images => &["docker-registry", "skopeo", "umoci"],
            Self::Restore | Self::Base | Self::Cache => {
                &["docker-registry", "skopeo", "umoci", "minio"]
            }
            Self::Blocks => &["fio", "qemu-img", "qemu-storage-daemon"],
            Self::Cluster => return cluster::postgres::programs().is_none().then_some("initdb"),
            _ => &[],
        };
        needed.iter().copied().find(|name| coppice_vmm::find_program(name).is_none())
    }
}

/// A node, and where its API listens.
pub struct Target<'a> {
    pub node: &'a Node,
    pub owner: &'a str,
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
    owner: &'a str,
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
pub async fn run(
    target: &Target<'_>,
    options: &Options,
    scratch: &Path,
    progress: &dyn Fn(&str),
) -> Result<Report> {
    let &Target { node, owner, model, url, key, assets, rootfs } = target;
    if let Some(program) = options.only.iter().find_map(|group| group.lacks()) {
        anyhow::bail!("one of these measures needs {program} on PATH");
    }
    progress("flatten the template for the bare engine");
    let (_, snapshot) = node.runnable(owner, subject::TEMPLATE).await?;
    let report = Report::new(node, &snapshot.manifest, options.rounds);
    let bare = Bare::new(node, snapshot, scratch)?;
    let coppice = Subject::new(url, key)?;
    let mut run =
        Run { node, owner, model, assets, rootfs, scratch, coppice, bare, options, report };
    // Both start from a warm page cache.
    run.create_round().await?;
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
