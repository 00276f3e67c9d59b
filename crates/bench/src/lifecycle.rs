//! Pause, resume, snapshot and fork. Every guest has run one command, and is then idle.

use anyhow::Result;
use coppice_model::OPERATOR;
use coppice_protocol::api::{NewSnapshot, Sandbox};
use futures_util::future::try_join_all;

use crate::bare::{BareVm, Captures};
use crate::report::{Stages, columns, median};
use crate::{Run, sample};

const WIDE_FORK: u32 = 16;
/// Writing 1 GiB takes minutes in emulation.
const MOST_WRITTEN_ROUNDS: u32 = 3;
const WRITE_GIB: &str = "yes coppice | head -c 1G > written && sync";

impl Run<'_> {
    pub(crate) async fn pause(&mut self) -> Result<()> {
        let (mut rows, mut stages) = (Vec::new(), Default::default());
        for _ in 0..self.options.rounds {
            let [pause, resume] = self.first_cycle(&mut stages).await?;
            let (restore, vm) =
                sample(self.bare.restore(self.bare.place(Captures::InMemory)?)).await?;
            vm.end().await;
            let vm = self.bare.used(Captures::OnDisk).await?;
            let (full, ()) = sample(vm.save_all()).await?;
            vm.end().await;
            rows.push([pause, full, resume, restore, self.second_snapshot().await?]);
        }
        let [pause, full, resume, restore, stored] = columns(&rows);
        self.report
            .add("resume", "ms", &resume)
            .staged(&stages[1])
            .against("bare restore", &restore)
            .within(1.25);
        self.report
            .add("pause, idle", "ms", &pause)
            .staged(&stages[0])
            .against("bare full snapshot", &full)
            .within(0.1);
        self.report.add("second snapshot after 1 MiB", "MiB", &stored).at_most(16.0);
        Ok(())
    }

    pub(crate) async fn written(&mut self) -> Result<()> {
        let (mut rows, mut stages) = (Vec::new(), Stages::default());
        for _ in 0..self.options.rounds.min(MOST_WRITTEN_ROUNDS) {
            let sandbox = self.coppice.used().await?;
            self.coppice.run(&sandbox, WRITE_GIB).await?;
            let (pause, ()) = self.staged(&mut stages, self.coppice.pause(&sandbox)).await?;
            self.coppice.kill(&sandbox).await?;

            let vm = self.bare.used(Captures::OnDisk).await?;
            vm.run(WRITE_GIB).await?;
            rows.push([pause, sample(vm.save_changes()).await?.0]);
            vm.end().await;
            self.bare.reset_disk()?;
        }
        let [pause, save] = columns(&rows);
        let measure = self.report.add("pause after 1 GiB written", "ms", &pause).staged(&stages);
        measure.against("bare save and sync", &save).within(1.1);
        Ok(())
    }

    pub(crate) async fn fork(&mut self) -> Result<()> {
        let (mut rows, mut stages) = (Vec::new(), Stages::default());
        for _ in 0..self.options.rounds {
            let [_, stop_one] = self.one_fork(1, &mut Stages::default()).await?;
            let [wide, stop_wide] = self.one_fork(WIDE_FORK, &mut stages).await?;

            let source = self.bare.used(Captures::InMemory).await?;
            let capture = async {
                source.vm.pause().await?;
                source.vm.save(Default::default()).await?;
                source.vm.resume().await
            };
            let (capture, ()) = sample(capture).await?;
            let places = (0..WIDE_FORK).map(|_| self.bare.place(Captures::InMemory));
            let restores =
                places.collect::<Result<Vec<_>>>()?.into_iter().map(|p| self.bare.restore(p));
            let (restores, vms) = sample(try_join_all(restores)).await?;
            futures_util::future::join_all(vms.into_iter().chain([source]).map(BareVm::end)).await;
            rows.push([stop_one, stop_wide, capture, wide, restores]);
        }
        let [stop_one, stop_wide, capture, wide, restores] = columns(&rows);
        for (name, stop) in
            [("source stopped, fork of 1", stop_one), ("source stopped, fork of 16", stop_wide)]
        {
            self.report
                .add(name, "ms", &stop)
                .against("bare incremental capture", &capture)
                .within(2.0);
        }
        let measure = self
            .report
            .add("fork of 16", "ms", &wide)
            .staged(&stages)
            .against("16 bare restores", &restores);
        measure.at_most(median(&capture) + 1.25 * median(&restores));
        Ok(())
    }

    pub(crate) async fn generations(&mut self) -> Result<()> {
        let old = self.coppice.used().await?;
        for generation in 1..self.options.generations {
            self.coppice.pause(&old).await?;
            self.coppice.resume(&old).await?;
            self.coppice.run(&old, &format!("echo {generation} >> generations")).await?;
        }
        let mut rows = Vec::new();
        for _ in 0..self.options.rounds {
            let [late_pause, late_resume] = self.cycle(&old, &mut Default::default()).await?;
            let [pause, resume] = self.first_cycle(&mut Default::default()).await?;
            self.coppice.run(&old, "true").await?;
            rows.push([late_pause, pause, late_resume, resume]);
        }
        let [late_pause, pause, late_resume, resume] = columns(&rows);
        self.report
            .add("pause, late generation", "ms", &late_pause)
            .against("generation 1", &pause)
            .within(1.25);
        self.report
            .add("resume, late generation", "ms", &late_resume)
            .against("generation 1", &resume)
            .within(1.25);
        self.coppice.tidy().await
    }

    /// The times of a pause and a resume.
    async fn cycle(&self, sandbox: &Sandbox, stages: &mut [Stages; 2]) -> Result<[f64; 2]> {
        Ok([
            self.staged(&mut stages[0], self.coppice.pause(sandbox)).await?.0,
            self.staged(&mut stages[1], self.coppice.resume(sandbox)).await?.0,
        ])
    }

    async fn first_cycle(&self, stages: &mut [Stages; 2]) -> Result<[f64; 2]> {
        let sandbox = self.coppice.used().await?;
        let times = self.cycle(&sandbox, stages).await?;
        self.coppice.kill(&sandbox).await?;
        Ok(times)
    }

    /// The time until all children have answered, and the time for which the source stood still.
    async fn one_fork(&self, count: u32, stages: &mut Stages) -> Result<[f64; 2]> {
        let source = self.coppice.used().await?;
        let mut own = Stages::default();
        let (whole, _) = self.staged(&mut own, self.coppice.fork(&source, count)).await?;
        let is_stopped = |[operation, stage]: &[&str; 2]| {
            *operation == "capture" && ["stop", "save", "seal", "resume"].contains(stage)
        };
        let stopped =
            own.0.iter().filter(|(name, _)| is_stopped(name)).flat_map(|(_, ms)| ms).sum();
        stages.add(own.0);
        self.coppice.tidy().await?;
        Ok([whole, stopped])
    }

    /// The MiB that a snapshot adds to the one before, after the guest wrote 1 MiB.
    async fn second_snapshot(&self) -> Result<f64> {
        let sandbox = self.coppice.used().await?;
        let take = async || {
            let info =
                self.coppice.client.snapshot(&sandbox.sandbox_id, &NewSnapshot::default()).await?;
            anyhow::Ok(self.node.library.templates.get(OPERATOR, &info.snapshot_id).await?.1)
        };
        let first = take().await?.manifest.layers();
        self.coppice.run(&sandbox, "head -c 1M /dev/urandom > changed && sync").await?;
        let second = take().await?;
        let mut bytes = second.state.len() as u64;
        for layer in second.manifest.layers().into_iter().filter(|layer| !first.contains(layer)) {
            bytes += self.node.store.dir.stored_bytes(layer)?;
        }
        self.coppice.tidy().await?;
        Ok(bytes as f64 / f64::from(1 << 20))
    }
}
