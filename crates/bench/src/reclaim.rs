//! How much memory comes back from sandboxes that have worked.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use coppice_model::OPERATOR;
use coppice_orchestrator::Rules;
use coppice_protocol::api::{NewSnapshot, Sandbox};
use coppice_protocol::control::GATEWAY;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;

use crate::subject::from_template;
use crate::{Run, host};

/// Direct writes keep the files out of the template's memory.
const MAKE_FILES: &str = "set -e; mkdir small
    dd if=/dev/urandom of=large bs=1M count=200 oflag=direct status=none
    dd if=large bs=1M count=100 iflag=direct status=none |
        split -b 1M --filter='dd of=$FILE bs=1M iflag=fullblock oflag=direct status=none' - small/";
const ALLOCATE_AND_READ: &str = "python3 -Sc 'b\"x\" * (300 << 20)' && cat small/* > /dev/null";
/// Random bytes do not compress. It fails unless they, and the model's reply, are intact.
const AGENT: &str = r#"
import os, socket, sys, zlib
block = os.urandom(1 << 20)
heap = [block[n:] + block[:n] for n in range(1, 201)]
before = [zlib.crc32(part) for part in heap]
model = socket.create_connection((sys.argv[1], int(sys.argv[2])))
model.sendall(b"?")
reply = model.makefile("rb").read()
sys.exit(reply != b"first,second" or before != [zlib.crc32(part) for part in heap])
"#;
const SETTLE: Duration = Duration::from_secs(15);

impl Run<'_> {
    /// A template with the files, none of which the host has cached, and one sandbox of it.
    async fn with_files(&self) -> Result<String> {
        let source = self.coppice.used().await?;
        self.coppice.run(&source, MAKE_FILES).await?;
        let made =
            self.coppice.client.snapshot(&source.sandbox_id, &NewSnapshot::default()).await?;
        self.coppice.start(from_template(&made.snapshot_id), "true").await?;
        Ok(made.snapshot_id)
    }

    /// The host's growth when `--working` sandboxes have each run `command`, and then idled.
    async fn growth_after(&self, template: &str, command: &str, idle_seconds: u64) -> Result<f64> {
        sleep(SETTLE).await;
        let manifest =
            &self.node.library.templates.get(OPERATOR, template).await?.1.manifest.clone();
        let own = &manifest.disk.layers[manifest.disk.base..];
        own.iter().for_each(|&layer| self.node.store.dir.uncache(layer));
        let gauge = host::Gauge::start(150.0 * f64::from(self.options.working))?;
        let work = |_| self.coppice.start(from_template(template), command);
        let sandboxes: Vec<Sandbox> = self.several(0..self.options.working, work).await?;
        sleep(Duration::from_secs(idle_seconds)).await;
        let growth = gauge.growth_mib();
        self.several(&sandboxes, |sandbox| self.coppice.kill(sandbox)).await.and(growth)
    }

    pub(crate) async fn sharing(&mut self) -> Result<()> {
        let template = self.with_files().await?;
        let growth = self.growth_after(&template, "cat large > /dev/null", 60).await?;
        let measure = self.report.add("growth when all read one file", "MiB", &[growth]);
        if self.node.config.engine.reports_free_pages() {
            measure.at_most(200.0 + 16.0 * f64::from(self.options.working));
        }
        self.coppice.tidy().await
    }

    pub(crate) async fn overcommit(&mut self) -> Result<()> {
        let (template, config) = (self.with_files().await?, &self.node.config);
        let templates = &self.node.library.templates;
        let size = templates.get(OPERATOR, &template).await?.1.manifest.machine.memory_mib;
        let allocated = f64::from(size) * f64::from(self.options.working);
        for (reclaim, name) in [(true, "allocated over used"), (false, "the same with reclaim off")]
        {
            let rules = Rules { reclaim, ..config.rules };
            self.node.governor.configure(rules, config.memory_limit_mib)?;
            let used = self.growth_after(&template, ALLOCATE_AND_READ, 30).await?;
            let measure = self.report.add(name, "x", &[allocated / used]);
            if reclaim && config.engine.reports_free_pages() {
                measure.at_least(20.0);
            }
        }
        self.node.governor.configure(config.rules, config.memory_limit_mib)?;
        self.coppice.tidy().await
    }

    /// The pressure is real: the VMs' cgroup is limited to a little more than the agent's VM holds.
    pub(crate) async fn agent(&mut self) -> Result<()> {
        let config = &self.node.config;
        sleep(SETTLE).await;
        let (gauge, sandbox) = (host::Gauge::start(512.0)?, self.coppice.used().await?);
        let meter =
            || self.node.sandboxes.status(&sandbox.sandbox_id).ok().and_then(|status| status.meter);
        let vmm = meter().context("the agent has no VM")?;
        let command =
            format!("python3 -Sc '{AGENT}' {GATEWAY} {}", self.model.local_addr()?.port());
        let private_mib = || {
            let bytes = vmm.private_bytes().context("the agent's VM has ended")?;
            anyhow::Ok(u32::try_from(bytes >> 20)?)
        };
        let model = async {
            let mut call = self.model.accept().await?.0;
            call.read_u8().await?;
            call.write_all(b"first,").await?;
            sleep(SETTLE).await;
            let (held, grown) = (private_mib()?, gauge.growth_mib()?);
            let before = [grown, held.into()];
            self.node.governor.configure(config.rules, Some(held + 200))?;
            sleep(Duration::from_secs(90)).await;
            // The limit also evicts template pages that were cached before, so this may be negative.
            let after = [gauge.change_mib()?, private_mib()?.into()];
            self.node.governor.configure(config.rules, config.memory_limit_mib)?;
            call.write_all(b"second").await?;
            Ok((before, after))
        };
        let ((before, after), ()) = tokio::try_join!(model, self.coppice.run(&sandbox, &command))?;
        ensure!(meter() == Some(vmm), "the agent's VM was replaced");
        let names = ["a waiting agent under pressure", "its VM's private memory"];
        for ((name, before), after) in names.into_iter().zip(before).zip(after) {
            self.report.add(name, "MiB", &[after]).against("before", &[before]).within(0.5);
        }
        self.coppice.tidy().await
    }
}
