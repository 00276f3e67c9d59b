//! The commands that run on a node's own host.

mod bench;
mod choice;
mod cluster;
mod doctor;
mod files;
mod front;
mod host_limits;
mod serve;
mod settings;
mod setup;
mod telemetry;

pub use settings::with_file_defaults;

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, ensure};
use coppice_cluster::{ClusterNode, Joining};
use coppice_orchestrator::{Config, Node};
use coppice_store::DataDir;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing_subscriber::filter::LevelFilter;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Get the guest kernel and Firecracker, and build the template `base`
    Setup(setup::Setup),
    /// Run a node
    Serve(serve::Serve),
    /// Answer for a cluster, as its nodes do, without running VMs
    Gateway(cluster::Gateway),
    /// Move a stopped node's catalog and layers into a cluster
    Migrate(cluster::Migrate),
    /// Say what this host offers, what will be used, and how to improve it
    Doctor(doctor::Doctor),
    /// Measure a node of its own against the bare engine
    Bench(bench::Bench),
    /// The block daemon, which a node starts by itself
    #[command(hide = true)]
    Blockd(coppice_blockd::DaemonArgs),
    /// Starts VMMs for the node that started it
    #[command(hide = true)]
    Spawner,
}

pub fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Setup(setup) => as_root(LevelFilter::WARN, setup.run())?,
        Command::Serve(serve) => as_root(LevelFilter::INFO, serve.run())?,
        Command::Gateway(gateway) => logging(LevelFilter::INFO, gateway.run())?,
        Command::Migrate(migrate) => logging(LevelFilter::WARN, migrate.run())?,
        Command::Bench(bench) => as_root(LevelFilter::WARN, bench.run())?,
        Command::Doctor(doctor) => return doctor.run(),
        Command::Blockd(args) => coppice_blockd::run(args)?,
        Command::Spawner => coppice_vmm::run_spawner()?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Runs a command that starts VMs.
fn as_root(level: LevelFilter, work: impl Future<Output = Result<()>>) -> Result<()> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "this needs root, to make namespaces, devices and jails: run it with sudo"
    );
    logging(level, work)
}

/// Logs at `level`, unless `COPPICE_LOG` names another.
fn logging(level: LevelFilter, work: impl Future<Output = Result<()>>) -> Result<()> {
    let _telemetry = telemetry::Telemetry::start(level)?;
    // A sandbox takes about ten descriptors, and the usual soft limit is 1024.
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;

    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(work);
    // An image that is still being converted is not worth waiting for.
    runtime.shutdown_background();
    result
}

/// Cancelled by SIGINT or SIGTERM.
fn stop_on_signal() -> Result<CancellationToken> {
    let stop = CancellationToken::new();
    for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
        let (mut signal, stop) = (signal(kind)?, stop.clone());
        tokio::spawn(async move {
            signal.recv().await;
            stop.cancel();
        });
    }
    Ok(stop)
}

/// Opens a node, by itself or in the cluster that it is `joining`.
async fn open(
    folder: DataDir,
    config: Config,
    joining: Option<&Joining>,
) -> coppice_model::Result<(Arc<Node>, Option<Arc<ClusterNode>>)> {
    match joining {
        Some(joining) => {
            ClusterNode::open(folder, config, joining).await.map(|(node, it)| (node, Some(it)))
        }
        None => Ok((Node::open(folder, config).await?, None)),
    }
}
