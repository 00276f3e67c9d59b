//! From a create or a resume to the end of the first command: alone, warm, and in a crowd.

use anyhow::{Result, ensure};
use futures_util::future::{join_all, try_join_all};

use crate::bare::{BareVm, Captures};
use crate::report::{Stages, columns};
use crate::{Run, host, sample, timed};

const BURST: u32 = 50;
const RESUMED_TOGETHER: u32 = 10;
/// Each round of a burst takes a minute in emulation.
const MOST_BURSTS: u32 = 3;
/// A 99th percentile needs many samples.
const OWN_SAMPLES_FOR_A_ROUND: u32 = 10;
/// The stages that are the engine's and the guest's.
const NOT_OURS: [&str; 2] = ["vm", "envd"];

#[derive(Clone, Copy)]
enum Begin {
    Create,
    Resume,
}

impl Run<'_> {
    pub(crate) async fn create(&mut self) -> Result<()> {
        let (coppice, bare, stages) = self.create_rounds(false).await?;
        for (index, name) in ["create", "first command", "next command"].into_iter().enumerate() {
            let measure = self.report.add(name, "ms", &coppice[index]);
            measure.against("bare engine", &bare[index]);
            (index == 0).then(|| measure.within(1.25));
        }
        let measure = self.report.add("create and command, pool off", "ms", &coppice[3]);
        measure.staged(&stages).against("bare engine", &bare[3]).within(1.1);
        Ok(())
    }

    pub(crate) async fn pool(&mut self) -> Result<()> {
        self.open_pool().await?;
        let (coppice, bare, stages) = self.create_rounds(true).await?;
        self.report.add("create, pool warm", "ms", &coppice[0]).against("bare engine", &bare[0]);
        let measure = self.report.add("create and command, pool warm", "ms", &coppice[3]);
        measure.staged(&stages).against("bare engine", &bare[3]).within(0.25);
        self.close_pool().await
    }

    pub(crate) async fn own_time(&mut self) -> Result<()> {
        for (name, is_warm) in
            [("own time in a create, pool off", false), ("own time in a create, pool warm", true)]
        {
            if is_warm {
                self.open_pool().await?;
            }
            let (mut own, mut stages) = (Vec::new(), Stages::default());
            for _ in 0..self.options.rounds * OWN_SAMPLES_FOR_A_ROUND {
                self.await_pool(is_warm).await?;
                self.node.store.tasks.stages.take();
                let (whole, sandbox) = timed(self.coppice.create()).await?;
                let taken = self.node.store.tasks.stages.take();
                let theirs = taken.iter().filter(|([_, stage], _)| NOT_OURS.contains(stage));
                let theirs: Vec<_> =
                    theirs.filter(|([operation, _], _)| *operation != "warm").collect();
                ensure!(theirs.len() == NOT_OURS.len(), "a create had other stages: {taken:?}");
                own.push(whole - theirs.iter().flat_map(|(_, ms)| ms).sum::<f64>());
                stages.add(taken);
                self.coppice.kill(&sandbox).await?;
            }
            self.report.add(name, "ms", &own).staged(&stages).with_p99_at_most(3.0, 10.0);
        }
        self.close_pool().await
    }

    pub(crate) async fn burst(&mut self) -> Result<()> {
        let rounds = self.options.rounds.min(MOST_BURSTS);
        let names = ["create and command, 50 at once", "create and command, 50 at once, spares"];
        self.together(names, Begin::Create, BURST, rounds).await
    }

    pub(crate) async fn resume(&mut self) -> Result<()> {
        let names = ["resume and command", "resume and command, spares"];
        self.together(names, Begin::Resume, 1, self.options.rounds).await?;
        let names = ["resume and command, 10 at once", "resume and command, 10 at once, spares"];
        self.together(names, Begin::Resume, RESUMED_TOGETHER, self.options.rounds).await
    }

    /// Measures `count` starts at once with the pools off, and with a spare for each.
    async fn together(
        &mut self,
        names: [&'static str; 2],
        begin: Begin,
        count: u32,
        rounds: u32,
    ) -> Result<()> {
        let (mut rows, mut stages) = (Vec::new(), [Stages::default(), Stages::default()]);
        for _ in 0..rounds {
            let off = self.coppice_together(begin, count, 0, &mut stages[0]).await?;
            let spared = self.coppice_together(begin, count, count, &mut stages[1]).await?;
            rows.push([off, spared, self.bare_together(count).await?]);
        }
        let [off, spared, bare] = columns(&rows);
        for ((name, times), stages) in names.into_iter().zip([off, spared]).zip(&stages) {
            let measure = self.report.add(name, "ms", &times).staged(stages);
            measure.against("bare engine", &bare).within(1.1);
        }
        Ok(())
    }

    /// The time until `count` sandboxes have each started and run a command.
    async fn coppice_together(
        &self,
        begin: Begin,
        count: u32,
        spares: u32,
        stages: &mut Stages,
    ) -> Result<f64> {
        let prepare = async |_| match begin {
            Begin::Create => Ok(None),
            Begin::Resume => {
                let sandbox = self.coppice.used().await?;
                self.coppice.pause(&sandbox).await.map(|()| Some(sandbox))
            }
        };
        let paused = self.several(0..count, prepare).await?;
        self.keep_spares(spares).await?;
        let starts = paused.iter().map(async |paused| match paused {
            Some(sandbox) => {
                self.coppice.resume(sandbox).await?;
                self.coppice.run(sandbox, "true").await
            }
            None => self.coppice.used().await.map(drop),
        });
        let (time, _) = self.staged(stages, try_join_all(starts)).await?;
        self.keep_spares(0).await?;
        self.coppice.tidy().await?;
        self.await_calm().await.map(|()| time)
    }

    async fn keep_spares(&self, count: u32) -> Result<()> {
        let (hypervisor, wanted) = (&self.node.hypervisor, count.try_into()?);
        hypervisor.spares.limit(wanted);
        let shape = coppice_machine::Shape::of(&hypervisor.launcher, &self.bare.snapshot);
        shape.iter().for_each(|shape| hypervisor.spares.expect(shape, wanted));
        host::until("the spares", || self.node.sandboxes.memory().spares == count).await
    }

    /// The time until `count` bare VMs have each been restored and run a command.
    async fn bare_together(&self, count: u32) -> Result<f64> {
        let places = (0..count).map(|_| self.bare.place(Captures::InMemory));
        let starts = places.collect::<Result<Vec<_>>>()?.into_iter().map(async |place| {
            let vm = self.bare.restore(place).await?;
            vm.run("true").await.map(|()| vm)
        });
        let (time, vms) = sample(try_join_all(starts)).await?;
        join_all(vms.into_iter().map(BareVm::end)).await;
        Ok(time)
    }

    /// Gives the pool room for one VM, and the demand for it.
    async fn open_pool(&self) -> Result<()> {
        self.node.hypervisor.warm.limit(1);
        for _ in 0..5 {
            self.coppice.kill(&self.coppice.create().await?).await?;
        }
        Ok(())
    }

    async fn close_pool(&self) -> Result<()> {
        self.node.hypervisor.warm.limit(0);
        self.await_pool(false).await
    }

    async fn await_pool(&self, is_warm: bool) -> Result<()> {
        self.await_calm().await?;
        host::until("the pool", || self.node.sandboxes.memory().warm == u32::from(is_warm)).await
    }

    /// Coppice's times and the bare engine's: create, first command, next command, and the sum of
    /// the first two.
    async fn create_rounds(&self, is_warm: bool) -> Result<([Vec<f64>; 4], [Vec<f64>; 4], Stages)> {
        let (mut coppice, mut bare, mut stages) = (Vec::new(), Vec::new(), Stages::default());
        for _ in 0..self.options.rounds {
            self.await_pool(is_warm).await?;
            coppice.push(self.create_round(&mut stages).await?);
            // The bare engine must not share the host with the pool's work.
            self.await_pool(is_warm).await?;
            bare.push(self.bare_round().await?);
        }
        Ok((columns(&coppice), columns(&bare), stages))
    }

    pub(crate) async fn create_round(&self, stages: &mut Stages) -> Result<[f64; 4]> {
        let (create, sandbox) = self.staged(stages, self.coppice.create()).await?;
        let command = async || timed(self.coppice.run(&sandbox, "true")).await;
        let (first, next) = (command().await?.0, command().await?.0);
        stages.add(vec![(["command", "first"], vec![first])]);
        self.coppice.kill(&sandbox).await?;
        Ok([create, first, next, create + first])
    }

    pub(crate) async fn bare_round(&self) -> Result<[f64; 4]> {
        let (restore, vm) = sample(self.bare.restore(self.bare.place(Captures::InMemory)?)).await?;
        let (first, next) = (timed(vm.run("true")).await?.0, timed(vm.run("true")).await?.0);
        vm.end().await;
        Ok([restore, first, next, restore + first])
    }
}
