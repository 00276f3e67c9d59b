//! What one more idle sandbox costs the host.

use std::time::Duration;

use anyhow::Result;
use coppice_vmm::EngineKind;

use crate::{Run, host};

const IDLE: Duration = Duration::from_secs(10);

impl Run<'_> {
    /// Counts all of the host's memory, with page cache and kernel memory. One sandbox is there
    /// throughout, so what all of them share is not counted.
    pub(crate) async fn memory(&mut self) -> Result<()> {
        self.coppice.used().await?;
        tokio::time::sleep(IDLE).await;
        let before = host::free_mib()?;
        for _ in 0..self.options.sandboxes {
            self.coppice.used().await?;
        }
        tokio::time::sleep(IDLE).await;
        let each = (before - host::free_mib()?) / f64::from(self.options.sandboxes);
        let limit = match self.node.config.engine {
            EngineKind::Firecracker => 16.0,
            EngineKind::Qemu => 64.0,
        };
        self.report.add("memory of an idle sandbox", "MiB", &[each]).at_most(limit);
        self.coppice.tidy().await
    }
}
