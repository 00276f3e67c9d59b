//! What idle sandboxes cost the host's CPUs, and what a busy one costs its neighbour.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coppice_vmm::Meter;
use tokio::time::sleep;

use crate::{Run, host, timed};

const SETTLE: Duration = Duration::from_secs(30);
const WINDOW: Duration = Duration::from_secs(60);
/// Two loops for each vCPU, and writers that wait for the disk.
const SATURATE: &str = "exec >/dev/null 2>&1
    head -c 4M /dev/urandom > /dev/shm/data
    for _ in $(seq $((2 * $(nproc)))); do while :; do :; done & done
    for n in 1 2; do
        while :; do dd if=/dev/shm/data of=load$n bs=1M oflag=direct conv=fsync,notrunc status=none; done &
    done";
const COMMANDS_A_ROUND: u32 = 6;

/// How often a VMM's threads have gone to sleep, and so woken.
fn sleeps(vmm: &Meter) -> u64 {
    let threads = fs::read_dir(format!("/proc/{}/task", vmm.0.as_raw_pid()));
    let counts = threads.into_iter().flatten().flatten().filter_map(|thread| {
        let status = fs::read_to_string(thread.path().join("status")).ok()?;
        let count = status.lines().find_map(|it| it.strip_prefix("voluntary_ctxt_switches:"))?;
        count.trim().parse::<u64>().ok()
    });
    counts.sum()
}

/// Wake-ups a second, for each of the VMMs.
async fn wake_ups(vmms: &[Meter]) -> Vec<f64> {
    let (before, start): (Vec<_>, _) = (vmms.iter().map(sleeps).collect(), Instant::now());
    sleep(WINDOW / 2).await;
    let counts = vmms.iter().zip(before).map(|(vmm, before)| sleeps(vmm).saturating_sub(before));
    counts.map(|count| count as f64 / start.elapsed().as_secs_f64()).collect()
}

impl Run<'_> {
    pub(crate) async fn idle_cpu(&mut self) -> Result<()> {
        let sandboxes = self.several(0..self.options.idle, |_| self.coppice.used()).await?;
        let meter = |id| self.node.sandboxes.status(id).ok()?.meter;
        let vmms: Option<Vec<_>> = sandboxes.iter().map(|it| meter(&it.sandbox_id)).collect();
        let vmms = vmms.context("a sandbox has no VM")?;
        sleep(SETTLE).await;
        let of_vmms = || vmms.iter().filter_map(|vmm| vmm.cpu()).sum::<Duration>();
        let of_node = || host::own_cpu(self.node.store.dir.path());
        let (guests, own, start) = (of_vmms(), of_node()?, Instant::now());
        sleep(WINDOW).await;
        let percent = |time: Duration| [100.0 * time.div_duration_f64(start.elapsed())];
        let (own, guests) = (percent(of_node()? - own), percent(of_vmms().saturating_sub(guests)));
        self.report.add("CPU of the node, all VMs idle", "%", &own).at_most(2.0);
        self.report.add("CPU of those VMs", "%", &guests);

        let ours = wake_ups(&vmms).await;
        self.coppice.tidy().await?;
        let stock = self.bare.boot(self.node.hypervisor.launcher.host.boot(String::new())).await?;
        stock.run("true").await?;
        sleep(SETTLE).await;
        let theirs = wake_ups(&[stock.vm.meter()]).await;
        stock.end().await;
        let measure = self.report.add("wake-ups of an idle VM", "/s", &ours);
        measure.against("stock kernel settings", &theirs).within(1.0 / 3.0);
        self.bare.reset_disk()
    }

    pub(crate) async fn neighbour(&mut self) -> Result<()> {
        let (neighbour, hog) = (self.coppice.used().await?, self.coppice.used().await?);
        let p95 = async || {
            let mut times = Vec::new();
            for _ in 0..COMMANDS_A_ROUND * self.options.rounds {
                sleep(Duration::from_millis(500)).await;
                times.push(timed(self.coppice.run(&neighbour, "true")).await?.0);
            }
            times.sort_by(f64::total_cmp);
            anyhow::Ok([times[(times.len() * 95).div_ceil(100) - 1]])
        };
        self.coppice.run(&neighbour, "true").await?;
        let quiet = p95().await?;
        self.coppice.run(&hog, SATURATE).await?;
        sleep(Duration::from_secs(10)).await;
        let loaded = p95().await?;
        let measure = self.report.add("p95 of a command beside a hog", "ms", &loaded);
        measure.against("quiet", &quiet).within(3.0);
        self.coppice.tidy().await
    }
}
