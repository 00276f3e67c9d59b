//! From a create or a resume to the end of the first command: alone, warm, and in a crowd.

use anyhow::Result;
use coppice_protocol::api::{NewSandbox, NewSnapshot};
use coppice_protocol::templates::BASE;
use futures_util::future::{join_all, try_join_all};

use crate::bare::{BareVm, Captures};
use crate::report::{Stages, columns};
use crate::subject::from_template;
use crate::{Run, sample, timed};

const BURST: u32 = 50;
const RESUMED_TOGETHER: u32 = 10;
/// Each round of a burst takes a minute in emulation.
const MOST_BURSTS: u32 = 3;
/// More starts than a template needs to get warm VMs.
pub(crate) const DEMAND: u32 = 5;

#[derive(Clone, Copy)]
enum Begin {
    Create,
    Resume,
}

impl Run<'_> {
    pub(crate) async fn create(&mut self) -> Result<()> {
        let (coppice, bare, stages) = self.create_rounds(BASE).await?;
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
        self.make_demand(&from_template(BASE), DEMAND).await?;
        let (coppice, bare, stages) = self.create_rounds(BASE).await?;
        self.report.add("create, pool warm", "ms", &coppice[0]).against("bare engine", &bare[0]);
        let measure = self.report.add("create and command, pool warm", "ms", &coppice[3]);
        measure.staged(&stages).against("bare engine", &bare[3]).within(0.25);

        let source = self.coppice.used().await?.sandbox_id;
        let snapshot =
            self.coppice.client.snapshot(&source, &NewSnapshot::default()).await?.snapshot_id;
        self.make_demand(&from_template(&snapshot), DEMAND).await?;
        let (coppice, bare, stages) = self.create_rounds(&snapshot).await?;
        let measure = self.report.add("the same from a snapshot", "ms", &coppice[3]);
        measure.staged(&stages).against("bare engine", &bare[3]);
        self.coppice.tidy().await
    }

    pub(crate) async fn burst(&mut self) -> Result<()> {
        let rounds = self.options.rounds.min(MOST_BURSTS);
        self.together("create and command, 50 at once", Begin::Create, BURST, rounds).await
    }

    pub(crate) async fn resume(&mut self) -> Result<()> {
        let rounds = self.options.rounds;
        self.together("resume and command", Begin::Resume, 1, rounds).await?;
        self.together("resume and command, 10 at once", Begin::Resume, RESUMED_TOGETHER, rounds)
            .await
    }

    /// Starts `count` at once and ends them, as the group before would have in a training run.
    pub(crate) async fn make_demand(&self, wanted: &NewSandbox, count: u32) -> Result<()> {
        let creates = (0..count).map(|_| self.coppice.create_as(wanted.clone()));
        let sandboxes = try_join_all(creates).await?;
        self.several(&sandboxes, |sandbox| self.coppice.kill(sandbox)).await.map(drop)
    }

    async fn together(
        &mut self,
        name: &'static str,
        begin: Begin,
        count: u32,
        rounds: u32,
    ) -> Result<()> {
        let (mut rows, mut stages) = (Vec::new(), Stages::default());
        for _ in 0..rounds {
            let coppice = self.coppice_together(begin, count, &mut stages).await?;
            rows.push([coppice, self.bare_together(count).await?]);
        }
        let [coppice, bare] = columns(&rows);
        self.report
            .add(name, "ms", &coppice)
            .staged(&stages)
            .against("bare engine", &bare)
            .within(1.05);
        Ok(())
    }

    /// The time until `count` sandboxes have each started and run a command.
    async fn coppice_together(&self, begin: Begin, count: u32, stages: &mut Stages) -> Result<f64> {
        let prepare = async |_| match begin {
            Begin::Create => Ok(None),
            Begin::Resume => {
                let sandbox = self.coppice.used().await?;
                self.coppice.pause(&sandbox).await.map(|()| Some(sandbox))
            }
        };
        let paused = self.several(0..count, prepare).await?;
        self.make_demand(&from_template(BASE), count.max(2 * DEMAND)).await?;
        self.served.await_pools().await?;
        let starts = paused.iter().map(async |paused| match paused {
            Some(sandbox) => {
                self.coppice.resume(sandbox).await?;
                self.coppice.run(sandbox, "true").await
            }
            None => self.coppice.used().await.map(drop),
        });
        let (time, _) = self.staged(stages, try_join_all(starts)).await?;
        self.coppice.tidy().await?;
        self.served.await_pools().await.map(|()| time)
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

    /// Coppice's times and the bare engine's: create, first command, next command, and the sum of
    /// the first two.
    async fn create_rounds(
        &self,
        template: &str,
    ) -> Result<([Vec<f64>; 4], [Vec<f64>; 4], Stages)> {
        let (mut coppice, mut bare, mut stages) = (Vec::new(), Vec::new(), Stages::default());
        for _ in 0..self.options.rounds {
            self.served.await_pools().await?;
            coppice.push(self.create_round(template, &mut stages).await?);
            // The bare engine must not share the host with the pool's work.
            self.served.await_pools().await?;
            bare.push(self.bare_round().await?);
        }
        Ok((columns(&coppice), columns(&bare), stages))
    }

    pub(crate) async fn create_round(
        &self,
        template: &str,
        stages: &mut Stages,
    ) -> Result<[f64; 4]> {
        let (create, sandbox) =
            self.staged(stages, self.coppice.create_as(from_template(template))).await?;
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
