//! Create, list and kill, with few sandboxes present and with ten times as many.

use anyhow::Result;

use crate::report::{Stages, columns};
use crate::{Run, host, timed};

/// These take so little that more samples are cheap.
const SAMPLES_FOR_A_ROUND: u32 = 3;
const LISTS: usize = 20;

impl Run<'_> {
    pub(crate) async fn crowd(&mut self) -> Result<()> {
        let few = self.options.idle.div_ceil(10);
        // Half of the samples with few come before those with many, and half after, since a host's
        // speed drifts.
        let half = (self.options.rounds * SAMPLES_FOR_A_ROUND).div_ceil(2);
        self.several(0..few, async |_| self.coppice.used().await).await?;
        let mut among_few = self.crowd_rows(few, half, &mut Stages::default()).await?;
        let more = self.several(0..9 * few, async |_| self.coppice.used().await).await?;
        let mut stages = Stages::default();
        let among_many = self.crowd_rows(few, 2 * half, &mut stages).await?;
        self.several(&more, |sandbox| self.coppice.kill(sandbox)).await?;
        among_few.extend(self.crowd_rows(few, half, &mut Stages::default()).await?);
        let names = ["create, 10x present", "list, 10x present", "kill, 10x present"];
        let samples = columns(&among_many).into_iter().zip(columns(&among_few));
        for (index, (name, (many, few))) in names.into_iter().zip(samples).enumerate() {
            let measure = self.report.add(name, "ms", &many);
            measure.against("with a tenth present", &few).within(1.2);
            (index == 0).then(|| measure.staged(&stages));
        }
        self.coppice.tidy().await
    }

    async fn crowd_rows(
        &self,
        page: u32,
        count: u32,
        stages: &mut Stages,
    ) -> Result<Vec<[f64; 3]>> {
        let (path, mut rows) = (format!("/v2/sandboxes?limit={}", page.min(100)), Vec::new());
        for _ in 0..count {
            let (create, sandbox) = self.staged(stages, self.coppice.create()).await?;
            self.served.await_calm().await?;
            host::settle().await?;
            let mut lists = Vec::new();
            for _ in 0..LISTS {
                lists.push(timed(self.coppice.get(&path)).await?.0);
            }
            let (kill, ()) = timed(self.coppice.kill(&sandbox)).await?;
            rows.push([create, crate::report::median(&lists), kill]);
        }
        Ok(rows)
    }
}
