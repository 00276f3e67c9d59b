//! What sandboxes that do nothing cost the host's memory.
//!
//! Every figure is a change in the whole host's free memory, so page cache and kernel memory count.

use std::time::Duration;

use anyhow::{Result, ensure};
use coppice_orchestrator::Rules;
use coppice_protocol::memory::Hibernate;
use coppice_vmm::EngineKind;
use tokio::time::sleep;

use crate::{Run, host};

const IDLE: Duration = Duration::from_secs(15);
/// Hibernation is not asked to keep up with more than this many new sandboxes.
const BATCH: u32 = 50;

impl Run<'_> {
    /// One more sandbox is there throughout, so what all of them share is not counted.
    pub(crate) async fn memory(&mut self) -> Result<()> {
        let limit = match self.node.config.engine {
            EngineKind::Firecracker => 10.0,
            EngineKind::Qemu => 48.0,
        };
        let count = f64::from(self.options.sandboxes);
        self.coppice.used().await?;
        sleep(IDLE).await;
        let gauge = host::Gauge::start(2.0 * limit * count)?;
        let sandboxes = self.several(0..self.options.sandboxes, |_| self.coppice.used()).await?;
        sleep(IDLE).await;
        let idle = gauge.growth_mib()? / count;
        self.report.add("memory of an idle sandbox", "MiB", &[idle]).at_most(limit);

        let cycle = async |sandbox| {
            self.coppice.pause(sandbox).await?;
            self.coppice.resume(sandbox).await
        };
        self.several(&sandboxes, cycle).await?;
        sleep(IDLE).await;
        let each = gauge.growth_mib()? / count;
        let resumed = self.report.add("the same after a pause and resume", "MiB", &[each]);
        resumed.against("before", &[idle]).within(1.25);
        self.coppice.tidy().await
    }

    /// Each sandbox keeps its own number in its memory and on its disk.
    pub(crate) async fn hibernation(&mut self) -> Result<()> {
        const PATHS: [&str; 2] = ["/dev/shm/number", "/home/user/number"];
        let (count, usual) = (self.options.hibernated, self.node.config.rules);
        let eager = Rules { hibernate: Hibernate::Always, hibernate_after_seconds: 0, ..usual };
        self.node.governor.configure(eager, self.node.config.memory_limit_mib)?;
        let all_asleep =
            || host::until("sandboxes to hibernate", || self.node.sandboxes.memory().awake == 0);
        let fill = async |number: u32| {
            let sandbox = self.coppice.create().await?;
            for path in PATHS {
                self.coppice.write(&sandbox, path, number.to_string().into()).await?;
            }
            Ok((sandbox, number))
        };
        // The first brings in what all of them share.
        fill(count).await?;
        all_asleep().await?;
        sleep(IDLE).await;
        // A host that reclaims cold files by itself would otherwise hide the growth.
        host::drop_page_cache()?;
        let (gauge, mut sandboxes) =
            (host::Gauge::start(f64::from(64 * BATCH + count))?, Vec::new());
        for first in (0..count).step_by(BATCH as usize) {
            sandboxes.extend(self.several(first..count.min(first + BATCH), fill).await?);
            host::until("sandboxes to hibernate", || {
                self.node.sandboxes.memory().awake < BATCH / 2
            })
            .await?;
        }
        all_asleep().await?;
        sleep(IDLE).await;
        ensure!(self.node.sandboxes.memory().hibernated == count + 1, "some sandboxes have ended");
        let each = 1024.0 * gauge.growth_mib()? / f64::from(count);

        self.node.governor.configure(usual, self.node.config.memory_limit_mib)?;
        let check = async |(sandbox, number)| {
            let mut is_intact = true;
            for path in PATHS {
                is_intact &= self.coppice.read(&sandbox, path).await? == u32::to_string(&number);
            }
            self.coppice.kill(&sandbox).await.map(|()| is_intact)
        };
        let intact: u32 = self.several(sandboxes, check).await?.into_iter().map(u32::from).sum();
        self.report.add("memory of a hibernated sandbox", "KiB", &[each]).at_most(256.0);
        self.report
            .add("woken with their state intact", "", &[intact.into()])
            .at_least(count.into());
        self.coppice.tidy().await
    }
}
