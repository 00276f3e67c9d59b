//! Create, the first command and the next.

use anyhow::Result;

use crate::bare::Captures;
use crate::{Run, sample, timed};

impl Run<'_> {
    pub(crate) async fn create(&mut self) -> Result<()> {
        let mut rounds = Vec::new();
        for _ in 0..self.options.rounds {
            rounds.push(self.create_round().await?);
        }
        for (index, name) in ["create", "first command", "next command"].into_iter().enumerate() {
            let (coppice, bare): (Vec<_>, Vec<_>) =
                rounds.iter().map(|(c, b)| (c[index], b[index])).unzip();
            let measure = self.report.add(name, "ms", &coppice).against("bare engine", &bare);
            if index == 0 {
                measure.within(1.25);
            }
        }
        Ok(())
    }

    /// Coppice's three times, and the bare engine's.
    pub(crate) async fn create_round(&self) -> Result<([f64; 3], [f64; 3])> {
        let (create, sandbox) = sample(self.coppice.create()).await?;
        let command = async || timed(self.coppice.run(&sandbox, "true")).await;
        let coppice = [create, command().await?.0, command().await?.0];
        self.coppice.kill(&sandbox).await?;

        let (restore, vm) = sample(self.bare.restore(self.bare.place(Captures::InMemory)?)).await?;
        let bare = [restore, timed(vm.run("true")).await?.0, timed(vm.run("true")).await?.0];
        vm.end().await;
        Ok((coppice, bare))
    }
}
