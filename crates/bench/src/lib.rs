//! Measures a node against the bare engine.
//!
//! Coppice is driven through its HTTP API. The bare engine restores the same snapshot with no
//! jail, no block daemon and no catalog: a new process on flat local files, which gets the same
//! requests to envd. The two take turns, and each sample waits for the host to fall quiet, so
//! that neither pays for the other's background work.

mod bare;
mod create;
mod host;
mod lifecycle;
mod memory;
mod report;
mod subject;

pub use report::Report;

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use coppice_orchestrator::Node;

use crate::bare::Bare;
use crate::subject::Subject;

#[derive(clap::Args)]
pub struct Options {
    /// Samples of each measure
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// The groups of measures to take [default: all]
    #[arg(long, value_name = "GROUP", value_delimiter = ',')]
    only: Vec<Group>,
    /// How many idle sandboxes memory is averaged over
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    sandboxes: u32,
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
}

/// A node, and where its API listens.
pub struct Target<'a> {
    pub node: &'a Node,
    pub owner: &'a str,
    pub url: &'a str,
    pub key: &'a str,
}

struct Run<'a> {
    node: &'a Node,
    owner: &'a str,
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
    let &Target { node, owner, .. } = target;
    progress("flatten the template for the bare engine");
    let (_, snapshot) = node.runnable(owner, subject::TEMPLATE).await?;
    let report = Report::new(node, &snapshot.manifest, options.rounds);
    let bare = Bare::new(node, snapshot, scratch)?;
    let mut run = Run { node, owner, coppice: Subject::new(target)?, bare, options, report };
    // Both start from a warm page cache.
    run.create_round().await?;
    for &group in <Group as clap::ValueEnum>::value_variants() {
        if !options.only.is_empty() && !options.only.contains(&group) {
            continue;
        }
        let name = clap::ValueEnum::to_possible_value(&group);
        progress(&format!("measure {}", name.as_ref().map_or("", |name| name.get_name())));
        match group {
            Group::Create => run.create().await?,
            Group::Memory => run.memory().await?,
            Group::Pause => run.pause().await?,
            Group::Fork => run.fork().await?,
            Group::Generations => run.generations().await?,
            Group::Written => run.written().await?,
        }
    }
    Ok(run.report)
}

/// Removes the sandboxes and snapshots that a run left, as one that is cut short does.
pub async fn tidy(target: &Target<'_>) -> Result<()> {
    Subject::new(target)?.tidy().await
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
