//! The least that a start costs: a bare loop that makes the same system calls for a namespace, a
//! cgroup and a jail, on plain files. It has no API, catalog, block daemon, governor or guest.

use std::path::Path;

use anyhow::{Context, Result};
use coppice_machine::Launcher;
use coppice_vmm::{EngineKind, Launch, Start, Vm};

use futures_util::future::try_join_all;

use super::{Run, SAMPLES_FOR_A_ROUND, cores, cpu_ms_of_each, p99};
use crate::host;

const FLOOD_ROUNDS: u32 = 30;

impl Run<'_> {
    pub(super) async fn floor(&mut self, folder: &Path) -> Result<()> {
        let node = &self.served.node;
        let Launcher { host, jailer, network, .. } = &*node.hypervisor.launcher;
        let network = network.as_ref().context("the node has no network")?;
        let (_, base) = node.library.templates.get(coppice_model::OPERATOR, super::BASE).await?;
        let file = folder.join("flat");
        std::fs::write(&file, [0; 4096])?;
        rustix::fs::chmod(&file, 0o666.into())?;
        // Returns the milliseconds from a namespace that is ready until the VMM's program runs.
        let start_and_end = async |rests: bool| {
            let attached = network.make().await?;
            let launch = Launch {
                id: coppice_model::ids::id(),
                engine: EngineKind::Firecracker,
                program: host.program.clone(),
                machine: base.manifest.machine,
                baseline: None,
                confinement: jailer.clone(),
                network: attached.namespace.clone(),
                disks: vec![file.clone()],
            };
            let (state, memory) = (base.state.clone(), file.clone());
            let start = Start::Restore { state, memory, delta: None };
            if rests {
                tokio::time::sleep(host::POLL).await;
            }
            let (began, mut ms) = (std::time::Instant::now(), 0.0);
            let vm = Vm::launch(launch, start, || ms = began.elapsed().as_secs_f64() * 1e3).await?;
            vm.kill().await;
            anyhow::Ok(ms)
        };
        let (mut times, mut requests) = (Vec::new(), Vec::new());
        for _ in 0..self.options.rounds * SAMPLES_FOR_A_ROUND {
            tokio::time::sleep(host::POLL).await;
            requests.push(crate::timed(self.served.api.client.health()).await?.0);
            times.push(start_and_end(true).await?);
        }
        let cpu_ms = cpu_ms_of_each(async || start_and_end(false).await.map(drop)).await?;
        let flood = try_join_all((0..4 * cores()).map(async |_| {
            for _ in 0..FLOOD_ROUNDS {
                start_and_end(false).await?;
            }
            anyhow::Ok(())
        }));
        let (commands, _) = self.commands_during(flood).await?;
        self.report.add("floor: p99 of a command beside bare starts", "ms", &[p99(&commands)]);
        self.report.add("floor: a request that does nothing", "ms", &requests);
        self.report.add("floor: a jail and its process", "ms", &times);
        self.report.add("floor: starts and ends a second, for each core", "", &[1e3 / cpu_ms]);
        Ok(())
    }
}
