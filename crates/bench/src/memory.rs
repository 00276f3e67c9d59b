//! What one more idle sandbox costs the host.

use std::time::Duration;

use anyhow::{Result, ensure};
use coppice_vmm::EngineKind;

use crate::{Run, host};

/// The kernel starts to evict cached pages well before nothing is free.
const RESERVE_MIB: f64 = 1024.0;
const IDLE: Duration = Duration::from_secs(10);

impl Run<'_> {
    /// Counts all of the host's memory, with page cache and kernel memory. One sandbox is there
    /// throughout, so what all of them share is not counted.
    pub(crate) async fn memory(&mut self) -> Result<()> {
        let limit = match self.node.config.engine {
            EngineKind::Firecracker => 16.0,
            EngineKind::Qemu => 64.0,
        };
        let count = f64::from(self.options.sandboxes);
        self.coppice.used().await?;
        tokio::time::sleep(IDLE).await;
        let before = host::free_mib()?;
        // Or sandboxes would take their memory from the page cache, and seem to cost nothing.
        let needed = RESERVE_MIB + 2.0 * limit * count;
        ensure!(before > needed, "measuring memory needs {needed} MiB free: drop the page cache");
        for _ in 0..self.options.sandboxes {
            self.coppice.used().await?;
        }
        tokio::time::sleep(IDLE).await;
        let each = (before - host::free_mib()?) / count;
        ensure!(each > 0.0, "another program freed memory during the measure: use a quiet host");
        self.report.add("memory of an idle sandbox", "MiB", &[each]).at_most(limit);
        self.coppice.tidy().await
    }
}
