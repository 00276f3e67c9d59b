//! The figures that other platforms publish: times as a client sees them, on the default settings.

use anyhow::Result;
use coppice_protocol::templates::BASE;
use futures_util::future::try_join_all;

use crate::report::columns;
use crate::subject::from_template;
use crate::{Run, sample, timed};

const AT_ONCE: u32 = 50;
const CHILDREN: u32 = 100;
const MOST_FORKS: u32 = 3;

impl Run<'_> {
    pub(crate) async fn headline(&mut self) -> Result<()> {
        let (coppice, mut rows) = (self.coppice, Vec::new());
        self.make_demand(&from_template(BASE), AT_ONCE).await?;
        self.served.await_pools().await?;
        let crowd = try_join_all((0..AT_ONCE).map(|_| timed(coppice.create()))).await?;
        coppice.tidy().await?;
        for _ in 0..self.options.rounds {
            self.served.await_pools().await?;
            let (create, sandbox) = timed(coppice.create()).await?;
            let (command, ()) = timed(coppice.run(&sandbox, "true")).await?;
            self.served.await_pools().await?;
            let (pause, ()) = timed(coppice.pause(&sandbox)).await?;
            let (resume, _) = sample(coppice.resume(&sandbox)).await?;
            coppice.kill(&sandbox).await?;
            rows.push([create, create + command, pause, resume]);
        }
        let names = [
            "one create",
            "one create, until its first command has ended",
            "one pause",
            "one resume",
        ];
        for (name, times) in names.into_iter().zip(columns(&rows)) {
            self.report.add(name, "ms", &times);
        }
        let crowd: Vec<_> = crowd.into_iter().map(|(time, _)| time).collect();
        self.report.add("each of 50 creates at once", "ms", &crowd);

        let mut forks = Vec::new();
        for _ in 0..self.options.rounds.min(MOST_FORKS) {
            let source = coppice.used().await?;
            self.served.await_pools().await?;
            forks.push(timed(coppice.fork(&source, CHILDREN)).await?.0);
            coppice.tidy().await?;
        }
        self.report.add("fork of 100, until all have started", "ms", &forks);
        Ok(())
    }
}
