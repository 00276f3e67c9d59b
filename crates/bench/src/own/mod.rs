//! The node's own cost, at native speed. The VMM is a stand-in that runs no guest, and all else is
//! real. None of these figures is the time that a sandbox takes to start.

mod floor;
mod locks;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use coppice_assets::Assets;
use coppice_library::Source;
use coppice_model::OPERATOR;
use coppice_orchestrator::Config;
use coppice_protocol::api::Sandbox;
use coppice_protocol::memory::Hibernate;
use coppice_protocol::templates::BASE;
use coppice_protocol::watching::Percentiles;
use coppice_store::DataDir;
use coppice_vmm::EngineKind;
use futures_util::future::try_join_all;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use rustix::process::{Resource, getrlimit};
use tokio::time::sleep;

use crate::report::{Report, Stages};
use crate::served::Served;
use crate::{Options, Target, host, timed};

const STAND_IN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/stand_in"));
/// As many as a node has on a large host.
const WORKERS: usize = 96;
const FEW: u32 = 20;
const SAMPLES_FOR_A_ROUND: u32 = 5;
const DESCRIPTORS_EACH: u64 = 9;
/// The stages that would be the engine's and the guest's.
const NOT_OURS: [&str; 2] = ["vm", "envd"];
const SUSTAINED: Duration = Duration::from_secs(8);
const BETWEEN_COMMANDS: Duration = Duration::from_millis(2);

struct Run<'a> {
    served: &'a Served,
    options: &'a Options,
    report: &'a mut Report,
    alive: Vec<Sandbox>,
}

pub(crate) async fn measure(
    target: &Target<'_>,
    options: &Options,
    scratch: &Path,
    report: &mut Report,
) -> Result<()> {
    let needed = DESCRIPTORS_EACH * u64::from(options.alive) + 1500;
    ensure!(
        getrlimit(Resource::Nofile).current.is_none_or(|limit| limit >= needed),
        "`own` needs {needed} open files: raise that limit, or lower --alive"
    );
    let folder = tempfile::tempdir_in(scratch)?;
    install_stand_in(target.assets, folder.path())?;
    let mut config =
        Config { engine: EngineKind::Firecracker, baseline: None, ..target.config.clone() };
    // The governor expects each start to take a guest's memory, and would make room for that.
    config.rules.hibernate = Hibernate::Never;
    config.network.iter_mut().for_each(|network| network.open.clear());
    let without_pools = Config { pool: Some(0), spares: Some(0), ..config.clone() };
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(WORKERS).enable_all().build()?;
    let both = async {
        for (config, has_pools) in [(without_pools, false), (config, true)] {
            let served = runtime.spawn(Served::open(folder.path().into(), config)).await??;
            let mut run = Run { served: &served, options, report: &mut *report, alive: Vec::new() };
            let work = async {
                if has_pools {
                    run.with_pools().await
                } else {
                    run.without_pools(folder.path()).await
                }
            };
            let measured = target.unless_interrupted(work).await;
            measured.and(run.keep_alive(0).await).and(served.close().await)?;
        }
        Ok(())
    };
    let measured = both.await;
    runtime.shutdown_background();
    measured
}

/// Gives `folder` the assets of `real`, with the stand-in as their Firecracker.
fn install_stand_in(real: &Path, folder: &Path) -> Result<()> {
    let (own, program) = (DataDir::assets(folder), folder.join("stand-in"));
    let assets = Assets::open(&own)?;
    std::fs::copy(real.join("installed.json"), own.join("installed.json"))?;
    for file in std::fs::read_dir(real.join("sha256"))? {
        let file = file?;
        std::os::unix::fs::symlink(file.path(), own.join("sha256").join(file.file_name()))?;
    }
    std::fs::write(&program, STAND_IN)?;
    rustix::fs::chmod(&program, 0o755.into())?;
    Ok(assets.set_firecracker(&program).map(drop)?)
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn p99(samples: &[f64]) -> f64 {
    Percentiles::of(samples.iter().copied()).p99
}

impl Run<'_> {
    async fn without_pools(&mut self, folder: &Path) -> Result<()> {
        let (node, empty) = (&self.served.node, Source::Empty(0o755));
        let size = node.config.library.size;
        let pull = node.library.pull(
            OPERATOR,
            BASE,
            size,
            "stand-in".into(),
            empty,
            Arc::new(|_, _, _| {}),
        );
        let template = pull.await?.await?;
        self.report.describe(node, &template.record.manifest);

        self.keep_alive(FEW).await?;
        let (few, _) = self.own_times(false).await?;
        self.keep_alive(self.options.alive).await?;
        let (many, stages) = self.own_times(false).await?;
        self.report
            .add("stand-in: own time in a create, pool off", "ms", &many)
            .staged(&stages)
            .at_most(3.0);
        self.report
            .add("stand-in: the same", "ms", &many)
            .against("with 20 alive", &few)
            .within(1.2);
        self.locks().await?;
        self.floor(folder).await
    }

    /// The bursts have a client of their own, so that its many connections end with them.
    async fn bursts(&mut self) -> Result<()> {
        let (api, burst) = (self.served.api.another()?, self.options.alive / 4);
        self.keep_alive(self.options.alive - burst).await?;
        self.served.await_pools().await?;
        let (quiet, ()) = self.commands_during(sleep(SUSTAINED / 2).map(Ok)).await?;
        let (creating, made) =
            self.commands_during(try_join_all((0..burst).map(|_| api.create()))).await?;
        self.served.await_pools().await?;
        let (killing, _) =
            self.commands_during(try_join_all(made.iter().map(|it| api.kill(it)))).await?;
        for (name, times) in [
            ("stand-in: p99 of a command in a burst of creates", creating),
            ("stand-in: p99 of a command in a burst of kills", killing),
        ] {
            self.report
                .add(name, "ms", &[p99(&times)])
                .against("quiet", &[p99(&quiet)])
                .within(3.0);
        }
        Ok(())
    }

    async fn with_pools(&mut self) -> Result<()> {
        let api = &self.served.api;
        self.bursts().await?;
        self.keep_alive(self.options.alive).await?;
        let (warm, stages) = self.own_times(true).await?;
        self.report
            .add("stand-in: own time in a create, pool warm", "ms", &warm)
            .staged(&stages)
            .at_most(1.0);
        let cpu_ms = cpu_ms_of_each(async || api.kill(&api.create().await?).await).await?;
        self.report
            .add("stand-in: creates and kills a second, for each core", "", &[1e3 / cpu_ms])
            .at_least(250.0);
        Ok(())
    }

    async fn keep_alive(&mut self, count: u32) -> Result<()> {
        let (api, count) = (&self.served.api, usize::try_from(count)?);
        let surplus = self.alive.split_off(count.min(self.alive.len()));
        let kills = stream::iter(&surplus).map(|sandbox| api.kill(sandbox));
        kills.buffer_unordered(4 * cores()).try_collect::<()>().await?;
        let creates = stream::iter(self.alive.len()..count).map(|_| api.create());
        self.alive.extend(creates.buffer_unordered(4 * cores()).try_collect::<Vec<_>>().await?);
        host::settle().await
    }

    /// Whole creates as the client sees them, less the stand-in's stages.
    async fn own_times(&self, is_warm: bool) -> Result<(Vec<f64>, Stages)> {
        let (mut own, mut stages) = (Vec::new(), Stages::default());
        let hypervisor = &self.served.node.sandboxes.services.hypervisor;
        self.served.await_pools().await?;
        for _ in 0..self.options.rounds * SAMPLES_FOR_A_ROUND {
            self.served.await_calm().await?;
            host::until("a warm VM", || !is_warm || hypervisor.pooled().0 > 0).await?;
            let (whole, sandbox, taken) = self.served.staged(self.served.api.create()).await?;
            let theirs =
                taken.0.iter().filter(|([of, stage], _)| *of != "warm" && NOT_OURS.contains(stage));
            let theirs: Vec<_> = theirs.flat_map(|(_, ms)| ms).collect();
            let was_warm = taken.0.iter().any(|([of, _], _)| *of == "handover");
            ensure!(
                theirs.len() == NOT_OURS.len() && was_warm == is_warm,
                "a create had other stages: {:?}",
                taken.0
            );
            own.push(whole - theirs.into_iter().sum::<f64>());
            stages.add(taken.0);
            self.served.api.kill(&sandbox).await?;
        }
        Ok((own, stages))
    }

    /// The times of commands in one sandbox while `work` goes on. They have a thread of their own,
    /// so that they do not wait for the client that does the work.
    async fn commands_during<T>(
        &self,
        work: impl Future<Output = Result<T>>,
    ) -> Result<(Vec<f64>, T)> {
        let (api, sandbox) = (self.served.api.another()?, self.alive[0].clone());
        let (going_on, is_over) = std::sync::mpsc::channel::<()>();
        let commands = tokio::task::spawn_blocking(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let mut times = Vec::new();
            while is_over.recv_timeout(BETWEEN_COMMANDS)
                == Err(std::sync::mpsc::RecvTimeoutError::Timeout)
            {
                times.push(runtime.block_on(timed(api.run(&sandbox, "true")))?.0);
            }
            anyhow::Ok(times)
        });
        let value = work.await;
        drop(going_on);
        Ok((commands.await??, value?))
    }
}

/// Repeats `work` on all cores for a while. Returns the whole host's CPU time for each repetition,
/// with what the kernel cleans up afterwards.
async fn cpu_ms_of_each(work: impl AsyncFn() -> Result<()>) -> Result<f64> {
    host::settle().await?;
    let (before, start) = (host::busy_ms()?, Instant::now());
    let repeat = async |_| {
        let mut count = 0u32;
        while start.elapsed() < SUSTAINED {
            work().await?;
            count += 1;
        }
        anyhow::Ok(count)
    };
    let count: u32 = try_join_all((0..4 * cores()).map(repeat)).await?.into_iter().sum();
    host::settle().await?;
    Ok((host::busy_ms()? - before) / f64::from(count))
}
